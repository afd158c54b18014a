"""A design of one's own: its hooks, the time that its walks take, and its mistakes."""

from collections import Counter, OrderedDict, defaultdict
from pathlib import Path

import numpy as np
import pytest

from workbench import WorkbenchError
from workbench.core.user_code import load_object
from workbench.translation import Design, Machine, Tlb, Trace, application, simulate, study

EXAMPLE = f"{Path(__file__).parents[2]}/examples/translation_rival.py:NextPage"
TINY = Machine(gpus=1, cus=1, l1=Tlb(1, 1, 1), l2=Tlb(4, 4, 10), shared=None)
both_engines = pytest.mark.parametrize("timed", [False, True])


class Victims(Design):
    def start(self, machine):
        self.kept = OrderedDict()

    def evict(self, event):
        self.kept[event.key] = event.mapping
        if len(self.kept) > 4:
            self.kept.popitem(last=False)

    def lookup(self, event):
        return self.kept.pop(event.key, None)

    def invalidate(self, event):
        self.kept.pop(event.key, None)


class Ahead(Design):
    def miss(self, event):
        self.walk(event.page + 1)


def paced(*requests):
    pages, gpus = np.transpose(requests)
    return Trace.from_arrays(pages, gpus, cycle=100_000 * np.arange(len(pages)))


def design_with(**hooks):
    return type("Mine", (Design,), hooks)


@both_engines
def test_a_victim_buffer_is_a_larger_l2(timed):
    trace = paced(*[(page, 0) for page in np.random.default_rng(0).integers(12, size=500)])
    own = simulate(trace, Victims, timed, machine=TINY)
    larger = simulate(trace, timed=timed, machine=TINY.replace(l2=Tlb(8, 8, 10)))
    assert (own.l2_hits, own.walks, own.cycles) == (larger.l2_hits, larger.walks, larger.cycles)
    assert own.design == "Victims" and own.design_hits > 100


@both_engines
def test_oasis_written_with_the_hooks_equals_ours(timed):
    class Oasis(Design):
        def start(self, machine):
            self.learnt = defaultdict(lambda: (0, 0, None))

        def fault(self, event):
            if set(event.holders) <= {event.gpu}:
                return "on-touch"
            kernel, faults, policy = self.learnt[event.allocation]
            if kernel != event.kernel or faults == 8:
                faults, policy = 0, "counter" if event.write else "duplication"
            self.learnt[event.allocation] = event.kernel, faults + 1, policy
            return policy

    trace = application("ST", 2)
    own, ours = (
        simulate(trace, Oasis, timed, machine="grit"),
        simulate(trace, timed=timed, machine="grit", placement="oasis"),
    )
    assert own.tenants.equals(ours.tenants) and own.copies and own.remote_bytes


def test_a_walk_ahead_takes_a_walker_and_a_request_waits_for_it():
    machine = TINY.replace(host_walkers=1, host_link_cycles=0)
    stats = simulate(Trace.from_arrays([0, 1], cycle=[0, 600]), Ahead, True, machine=machine)
    assert (stats.prefetches, stats.walks, stats.merged) == (1, 1, 1)
    assert stats.merged_cycles == 11 + 2 * 500 - 600
    useless = Trace.from_arrays(2 * np.arange(100))
    slowed, plain = (
        simulate(useless, design, True, machine=machine).cycles for design in (Ahead, "baseline")
    )
    assert slowed == pytest.approx(2 * plain, rel=0.02)


@both_engines
def test_a_walk_ahead_never_faults_and_is_shot_down(timed):
    machine = Machine.preset("trans-fw", cus=1, l1=Tlb(1, 1, 1), l2=Tlb(2, 2, 1))
    trace = paced((1, 0), (5, 0), (7, 0), (0, 0), (1, 1), (1, 0))
    stats = simulate(trace, Ahead, timed, machine=machine, audit=True)
    assert (stats.faults, stats.wrong_mappings) == (6, 0) and stats.prefetches


@both_engines
def test_a_fill_can_be_kept_out_of_the_l2(timed):
    never = design_with(fill=lambda self, event: False)
    assert simulate(paced(*[(0, 0), (1, 0)] * 5), never, timed, machine=TINY).walks == 10


def test_the_example_counts_its_useful_walks_and_an_instance_keeps_its_state():
    design = load_object(EXAMPLE, "rival")()
    stats = simulate(paced(*[(page, 0) for page in (0, 1, 2, 3, 10)]), design, True)
    assert stats.counters == {"prefetched": 3, "used": 2} and design.unused == {(0, 0, 11)}
    assert simulate(Trace.from_arrays([0, 9]), design).counters == {"prefetched": 2}


def test_hooks_that_only_watch_change_nothing():
    seen = Counter()
    names = ("lookup", "miss", "fill", "evict", "fault", "invalidate")
    watcher = design_with(**{name: lambda self, event, name=name: seen.update([name]) for name in names})
    trace, machine = application("ST", 1), Machine.preset("idyll", l2=Tlb(16, 4, 10))
    watched, plain = (simulate(trace, design, True, machine=machine) for design in (watcher, "baseline"))
    assert watched.tenants.equals(plain.tenants) and set(seen) == set(names)
    assert seen["miss"] == seen["fill"] == plain.l2_misses
    assert seen["invalidate"] == plain.invalidations - plain.needless_invalidations


@both_engines
@pytest.mark.parametrize(
    ("hooks", "error", "cause"),
    [
        ({"miss": lambda self, event: self.count("n", np.zeros(4)[event.page])}, IndexError, "out of bounds"),
        ({"miss": lambda self, event: self.walk(-1)}, WorkbenchError, "page of Mine's walk"),
        ({"miss": lambda self, event: self.walk(2**52)}, WorkbenchError, "page of Mine's walk"),
        ({"miss": lambda self, event: [self.walk(page) for page in range(65)]}, WorkbenchError, "over 64"),
        ({"fill": lambda self, event: self.walk(1)}, WorkbenchError, "only from lookup"),
        ({"lookup": lambda self, event: True}, WorkbenchError, "must return an event's"),
        ({"lookup": lambda self, event: 12345}, WorkbenchError, "does not have now"),
        ({"fault": lambda self, event: "grit"}, WorkbenchError, "must return on-touch"),
        ({"on_miss": lambda self, event: None}, WorkbenchError, "none of the hooks"),
        ({"miss": print, "builds_on": "best"}, WorkbenchError, "best"),
    ],
)
def test_a_mistake_ends_the_simulation_with_its_cause(hooks, error, cause, timed):
    with pytest.raises(error, match=cause):
        simulate(Trace.from_arrays(range(100)), design_with(**hooks), timed, machine="trans-fw")


def test_a_stale_mapping_is_refused():
    forgetful = type("Forgetful", (Victims,), {"invalidate": Design.invalidate})
    machine = Machine.preset("trans-fw", cus=1, l1=Tlb(1, 1, 1), l2=Tlb(1, 1, 1))
    trace = paced((0, 0), (1, 0), (0, 1), (0, 0))
    assert simulate(trace, Victims, machine=machine).faults == 4
    with pytest.raises(WorkbenchError, match="forget it in `invalidate`"):
        simulate(trace, forgetful, machine=machine)


def test_an_interrupt_in_a_hook_is_not_lost():
    def interrupt(self, event):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(Trace.from_arrays([1]), design_with(miss=interrupt))


@pytest.mark.parametrize("design", [dict, lambda machine: None])
def test_what_is_no_design_is_refused(design):
    with pytest.raises(WorkbenchError, match="The design"):
        simulate(Trace.from_arrays([1]), design)


def test_a_restarted_tenant_adds_to_no_counter():
    mix = Trace.mix([Trace.from_arrays(range(100)), Trace.from_arrays(range(2000))])
    stats = simulate(mix, design_with(miss=lambda self, event: self.count("misses")), True)
    assert stats.restarted_requests > 0 and stats.counters == {"misses": stats.l2_misses}


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"miss": Ahead.miss, "invalidated": Ahead.miss}, "Did you mean 'invalidate'"),
        ({"miss": Ahead.miss, "build_on": "idyll"}, "Did you mean 'builds_on'"),
        ({"miss": lambda self, event: event.page + 1}, "call self.walk"),
        ({"fill": lambda self, event: "no"}, "True, False or None"),
        ({"fault": lambda self, event: None}, "places no pages"),
        ({"miss": Ahead.miss, "__init__": lambda self: self.count("made")}, "only in a simulation"),
    ],
)
def test_a_mistake_that_would_change_nothing_is_refused(parts, message):
    with pytest.raises(WorkbenchError, match=message):
        simulate(Trace.from_arrays([0]), design_with(**parts))


def test_a_rival_cannot_take_a_rows_name_or_share_its_state():
    traces = {"mine": Trace.from_arrays([0])}
    with pytest.raises(WorkbenchError, match="rename your rival"):
        study.on_networks(traces, {"duplication alone": Ahead})
    with pytest.raises(WorkbenchError, match="not an instance"):
        study.on_networks(traces, [Ahead()])
