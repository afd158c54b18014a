"""Latencies worked by hand, the mechanisms that act on queues, and what must hold under any load."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.translation import Design, Machine, Tlb, Trace, kernel_trace, simulate, study
from workbench.translation.engine import counting, directory, memory, timing

PARTS = ("lookup", "queue", "walk", "link", "migration", "merged")
OUTCOMES = ("l1_hits", "l2_hits", "shared_hits", "peer_hits", "merged", "walks")


def paced(*requests, **columns):
    """(page, gpu) pairs, each long after the last."""
    page, gpu = zip(*requests, strict=True)
    return Trace.from_arrays(page, gpu, cycle=100_000 * np.arange(len(page)), **columns)


def cycles(stats):
    return {part: getattr(stats, f"{part}_cycles") for part in PARTS if getattr(stats, f"{part}_cycles")}


def test_a_miss_pays_for_every_level_and_link():
    stats = simulate(Trace.from_arrays([5], accesses=4), timed=True)
    assert cycles(stats) == {"lookup": 1 + 10 + 200, "link": 2 * 300, "walk": 500}
    assert stats.cycles == 1311 + 4 * 8
    assert simulate(Trace.from_arrays([5]), timed=True, machine=Machine(page_bytes=2**21)).walk_cycles == 400


def test_a_walk_pays_for_the_levels_below_its_longest_cached_prefix():
    trace = paced((0, 0), (1, 0), (512, 0), (512**2, 0), (0, 0), tenant=[0, 0, 0, 0, 1])
    stats = simulate(trace, timed=True, machine=Machine(walk_cache_entries=16))
    assert stats.tenants.walk_cycles.tolist() == [500 + 100 + 200 + 300, 500]


def test_misses_on_one_page_share_one_walk():
    stats = simulate(Trace.from_arrays([9] * 8, np.arange(8) // 4, np.arange(8) % 4), timed=True)
    assert (stats.walks, stats.merged, stats.cycles) == (1, 7, 1311 + 8)


def test_walkers_and_miss_registers_make_queues():
    trace = Trace.from_arrays(np.arange(16), cu=np.arange(16))
    assert simulate(trace, timed=True).queue_cycles == 8 * 500
    assert simulate(trace, timed=True, machine=Machine(miss_registers=8)).queue_cycles == 8 * 1311


def test_queue_waits_follow_the_md1_formula():
    table = study.queue_check(seed=1)
    np.testing.assert_allclose(table.formula_cycles, [62.5, 250, 1000])
    np.testing.assert_allclose(table.our_cycles, table.formula_cycles, rtol=0.05)


def test_least_tlbs_worked_examples():
    table = study.worked_examples()
    assert table.ours.tolist() == [
        "miss miss IOMMU IOMMU",
        "miss IOMMU peer peer",
        "miss miss miss miss",
        "miss peer miss miss",
    ]
    assert table.l2s_after[3] == "[1 2] [12 13] [11 7] [6 9]"
    assert table.iommu_after[3] == "[A B C D E 4 5 3]"


def test_least_tlbs_filter_errs_as_often_as_published():
    """GPU 0 fills its L2, and GPU 1 asks for other pages."""
    stats = simulate(Trace.from_arrays(np.arange(20_512), np.arange(20_512) >= 512), "least-tlb")
    assert stats.probes == stats.false_probes == pytest.approx(0.2 * 20_000, rel=0.1)


def test_least_tlb_gains_only_just_beyond_the_shared_tlbs_reach():
    for pages, baseline, least in [(4000, 4000, 4000), (5000, 100_000, 5000), (7000, 140_000, 140_000)]:
        trace = study.sweeps.loop(pages)
        assert (simulate(trace).walks, simulate(trace, "least-tlb").walks) == (baseline, least)


def test_a_fault_pays_for_both_walks_and_the_transfer():
    stats = simulate(Trace.from_arrays([5]), timed=True, machine="trans-fw")
    assert cycles(stats) == {"lookup": 211, "walk": 2 * 500, "link": 2 * 150, "migration": 1000 + 4096 // 32}


def test_a_migration_waits_for_its_invalidations_unless_idyll_defers_them():
    trace, machine = paced((5, 0), (5, 1)), Machine.preset("idyll", placement="on-touch")
    always = 1000 + 128 + 1000 + 150 + 100 + 150 + 14 + 150  # two faults, their transfers, and the shootdown
    for design, invalidations, walk_cycles in [
        ("baseline", 4, 500),  # GPUs 2 and 3 walk with a cold cache
        ("idyll-sharers", 1, 100),
        ("idyll-buffer", 4, 0),
        ("idyll", 1, 0),
    ]:
        stats = simulate(trace, design, True, machine=machine)
        assert (stats.invalidations, stats.migration_cycles) == (invalidations, always + walk_cycles)


def test_idylls_sharer_bits_alias_beyond_eleven_gpus():
    machine = Machine.preset("idyll", gpus=16, placement="on-touch")
    assert simulate(paced((5, 1), (5, 0)), "idyll", True, machine=machine).invalidations == 2


def test_trans_fw_skips_a_walk_only_for_an_absent_group_and_while_its_filter_fits():
    stats = simulate(paced((0, 0), (1, 0), (8, 0)), "trans-fw", True, machine="trans-fw")
    assert stats.skipped_walks == 2
    many = paced(*[(8 * group, 0) for group in range(600)])
    skipped = [
        simulate(many, name, True, machine="trans-fw").skipped_walks
        for name in ("trans-fw", "trans-fw-unbounded")
    ]
    assert skipped == pytest.approx([501, 600], abs=3)


def test_trans_fw_lets_the_owner_walk_for_a_busy_host():
    """GPU 0 takes 64 pages, and then GPU 1 asks for all of them at once."""
    turn = np.arange(128) // 64
    trace = Trace.from_arrays(np.arange(128) % 64, turn, np.arange(128) % 64, kernel=turn)
    machine = Machine.preset("trans-fw", shared=None, host_walkers=1, level_cycles=1000)
    ours, baseline = (simulate(trace, design, True, machine=machine) for design in ("trans-fw", "baseline"))
    patient = simulate(trace, "trans-fw", True, machine=machine.replace(forward_threshold=100))
    assert ours.forwards == 62 and ours.peer_hits > 32 and patient.forwards == 0
    assert ours.cycles < baseline.cycles and ours.cycles < patient.cycles


def test_a_replay_and_the_hosts_update_each_cost_a_walk():
    def parts(**changes):
        return cycles(simulate(paced((5, 0)), timed=True, machine=Machine.preset("trans-fw", **changes)))

    plain = parts()
    assert parts(replays=True) == plain | {"link": plain["link"] + 100}
    assert parts(host_updates=True, rewrite_cycles=70) == plain | {"migration": plain["migration"] + 170}


def test_a_moved_page_leaves_the_shared_tlb_if_the_machine_says_so():
    machines = (Machine.preset("trans-fw", shared_shootdown=each) for each in (False, True))
    assert [simulate(paced((5, 0), (5, 1)), machine=each).shared_hits for each in machines] == [1, 0]


def test_invalidations_go_to_all_or_to_those_that_map_the_page():
    for broadcasts, counts in ((True, (4, 3)), (False, (1, 0))):
        stats = simulate(paced((5, 0), (5, 1)), machine=Machine.preset("trans-fw", broadcasts=broadcasts))
        assert (stats.invalidations, stats.needless_invalidations) == counts


def test_a_full_host_queue_holds_faults_on_the_link():
    trace, machine = (
        Trace.from_arrays(np.arange(8), cu=np.arange(8)),
        Machine.preset("trans-fw", host_walkers=1),
    )
    machine = machine.replace(walk_cache_entries=0)
    free, bounded = (
        simulate(trace, timed=True, machine=machine.replace(host_queue_entries=n)) for n in (0, 1)
    )
    assert (free.host_queue_cycles, bounded.host_queue_cycles) == (28 * 500, 7 * 500)
    assert bounded.link_cycles - free.link_cycles == 21 * 500 and bounded.cycles == free.cycles


@pytest.mark.parametrize("timed", [False, True])
def test_a_page_may_start_on_a_gpu(timed):
    trace = paced((0, 1), (512, 1))  # the second run of 2 MB is GPU 1's
    machines = (Machine.preset("trans-fw", start=each) for each in ("host", "toucher", "spread"))
    runs = [simulate(trace, timed=timed, machine=each) for each in machines]
    assert [(run.faults, run.migrations, run.cold_walks) for run in runs] == [(2, 0, 2), (0, 0, 2), (1, 1, 2)]


def test_the_limit_studies_remove_their_cost_alone():
    trace, machine = paced((5, 0), (5, 1)), Machine.preset("trans-fw")
    real, free, instant = (
        simulate(trace, design, True, machine=machine)
        for design in ("baseline", "free-invalidation", "free-migration")
    )
    assert (real.move_wait_cycles, free.move_wait_cycles) == (150 + 100 + 500 + 150, 0)
    assert real.migration_cycles - free.migration_cycles == real.move_wait_cycles
    assert instant.migration_cycles == 2 and instant.walk_cycles == real.walk_cycles
    laps = paced(*[(page, 0) for page in (0, 2, 4, 1, 3, 5)])
    small = Machine(walk_cache_entries=1, table_bits=1, levels=2)
    walks = [
        simulate(laps, each, True, machine=small).walk_cycles for each in ("baseline", "endless-walk-cache")
    ]
    assert walks == [6 * 200, 3 * 200 + 3 * 100]


@st.composite
def busy_runs(draw):
    """Tiny machines and few pages, so that events meet in every order."""
    gpus, places = draw(st.sampled_from([1, 2, 3, 13, 64])), draw(st.booleans())
    designs = ["baseline", "infinite", "static-ways"]
    designs += (
        ["trans-fw", "idyll", "trans-fw+idyll", "idyll-buffer", "free-migration"]
        if places
        else ["least-tlb-spill", "least-tlb", "star"]
    )
    design = draw(st.sampled_from(designs))
    sub_entries = (
        1 if design.startswith("least") else 16 if design == "star" else draw(st.sampled_from([1, 4]))
    )
    machine = Machine(
        **{
            "gpus": gpus,
            "cus": 3,
            "l1": Tlb(2, 2, 1),
            "l2": Tlb(6, 3, 5, sub_entries),
            "shared": Tlb(8, 4, 9, sub_entries),
        },
        **{name: draw(st.sampled_from([1, 3])) for name in ("gpu_walkers", "host_walkers")},
        **{name: draw(st.sampled_from([1, 16])) for name in ("miss_registers", "requests_in_flight")},
        **{
            name: draw(st.sampled_from([0, 200]))
            for name in ("host_link_cycles", "peer_link_cycles", "fault_cycles")
        },
        walk_cache_entries=draw(st.sampled_from([0, 4])),
        placement=draw(st.sampled_from(["on-touch", "counter", "duplication", "grit", "oasis"]))
        if places
        else None,
        memory_share=draw(st.sampled_from([None, 0.01, 0.3])) if places else None,
        counter_threshold=10,
        **{
            name: draw(st.booleans())
            for name in ("broadcasts", "invalidation_walks", "replays", "shared_shootdown", "host_updates")
        },
        start=draw(st.sampled_from(["host", "toucher", "spread"])),
        host_queue_entries=draw(st.sampled_from([0, 1, 3])),
        rewrite_cycles=draw(st.sampled_from([0, 300])),
    )
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    page = random.integers(draw(st.sampled_from([3, 40, 400])), size=3000) * draw(st.sampled_from([1, 512]))
    columns = {
        name: random.integers(count, size=3000) for name, count in (("gpu", gpus), ("cu", 3), ("tenant", 2))
    }
    return columns | {"page": page, "write": random.random(3000) < 0.2}, design, machine


@given(busy_runs())
def test_every_request_and_cycle_is_accounted_for_and_no_mapping_is_stale(run):
    columns, design, machine = run
    stats = simulate(Trace.from_arrays(**columns), design, True, machine=machine, audit=True)
    assert stats.wrong_mappings == 0
    assert stats.tenants[list(OUTCOMES)].sum(axis=1).tolist() == np.bincount(columns["tenant"]).tolist()
    assert stats.cold_walks == len(set(zip(columns["tenant"], columns["page"], strict=True)))
    assert sum(cycles(stats).values()) == stats.translation_cycles


class Restless(Design):
    """Keeps every victim, and walks ahead."""

    def start(self, machine):
        self.kept = {}

    def evict(self, event):
        self.kept[event.key] = event.mapping

    def invalidate(self, event):
        self.kept.pop(event.key, None)

    def lookup(self, event):
        self.walk(event.page + 1)
        return self.kept.get(event.key)


@settings(max_examples=25)
@given(busy_runs())
def test_hooks_leave_every_request_and_cycle_accounted_for(run):
    columns, name, machine = run
    design = type("Restless", (Restless,), {"builds_on": name})
    stats = simulate(Trace.from_arrays(**columns), design, True, machine=machine, audit=True)
    assert stats.wrong_mappings == 0
    assert sum(getattr(stats, name) for name in OUTCOMES) == stats.requests
    assert sum(cycles(stats).values()) == stats.translation_cycles


@pytest.mark.parametrize("design", ["idyll", "idyll-buffer", "trans-fw"])
@pytest.mark.parametrize("placement", ["on-touch", "grit", "oasis"])
def test_no_mapping_is_stale_under_a_real_kernels_load(design, placement):
    machine = Machine.preset("grit", placement=placement, gpu_walkers=1, memory_share=0.2)
    stats = simulate(kernel_trace("MT", 8).repeated(2), design, True, machine=machine, audit=True)
    assert stats.wrong_mappings == 0
    assert stats.skipped_walks and stats.evictions
    assert sum(getattr(stats, name) for name in OUTCOMES) == stats.requests


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize(
    ("design", "machine"),
    [
        *((name, "least-tlb") for name in ("baseline", "infinite", "static-ways", "least-tlb")),
        ("star", "star"),
        ("baseline", "grit"),
    ],
)
def test_a_tenant_never_hits_anothers_entry(design, machine, timed):
    """Both ask for the same pages from the same compute units."""
    trace = Trace.from_arrays(
        np.repeat(np.arange(300), 2), np.repeat(np.arange(300) % 4, 2), tenant=["a", "b"] * 300
    )
    stats = simulate(trace, design, timed, machine=machine, audit=True)
    assert stats.tenants.cold_walks.to_dict() == {"a": 300, "b": 300}
    assert stats.wrong_mappings == 0


@pytest.fixture
def interpreted(monkeypatch):
    """The engines' source, run by Python: indexes are checked, and a test can break a part."""
    monkeypatch.setattr(counting, "count", counting.count.py_func)
    monkeypatch.setattr(timing, "run", timing.run.py_func)
    with np.errstate(over="ignore"):
        yield


@pytest.mark.parametrize("timed", [False, True])
def test_the_audit_catches_a_missing_shootdown_and_a_missing_tenant_tag(interpreted, monkeypatch, timed):
    def wrong_mappings(trace):
        return simulate(trace, timed=timed, machine="trans-fw", audit=True).wrong_mappings

    moved, shared = paced((5, 0), (5, 1), (5, 0)), paced((5, 0), (5, 0), tenant=[0, 1])
    assert wrong_mappings(moved) == wrong_mappings(shared) == 0
    monkeypatch.setattr(memory, "_shoot_down", lambda *_: None)
    assert wrong_mappings(moved) == 1
    look_up = memory.tlb.look_up
    monkeypatch.setattr(
        memory.tlb, "look_up", lambda sim, tlb, key: look_up(sim, tlb, key & memory.tlb.PAGE_MASK)
    )
    assert wrong_mappings(shared) == 1


@pytest.mark.parametrize(
    ("design", "machine"),
    [
        ("least-tlb-spill", Machine()),
        ("star", Machine.preset("star")),
        ("trans-fw", Machine.preset("trans-fw")),
        ("idyll", Machine.preset("grit", placement="grit")),
    ],
)
def test_compiled_code_does_what_its_source_says(request, design, machine):
    random = np.random.default_rng(0)
    trace = Trace.from_arrays(
        random.integers(40, size=100), random.integers(4, size=100), write=random.random(100) < 0.2
    )
    compiled = simulate(trace, design, True, machine=machine)
    request.getfixturevalue("interpreted")
    assert repr(simulate(trace, design, True, machine=machine).as_dict()) == repr(compiled.as_dict())


@pytest.mark.parametrize("timed", [False, True])
def test_a_tenant_that_ends_early_restarts_uncounted(timed):
    """Alone, the long loop fits the shared TLB. The short one keeps evicting it well after its own end."""
    machine = Machine(cus=1, l1=Tlb(1, 1, 1), l2=Tlb(1, 1, 1), shared=Tlb(8, 8, 1), requests_in_flight=1)
    short, long = Trace.from_arrays(np.arange(16)), Trace.from_arrays(np.arange(6)).repeated(50)
    assert simulate(long, timed=timed, machine=machine).other_walks == 0
    tenants = simulate(Trace.mix({"short": short, "long": long}), timed=timed, machine=machine).tenants
    assert tenants.requests.to_dict() == {"short": 16, "long": 300}
    assert tenants.walks["short"] == 16 and tenants.other_walks["long"] > 250


def test_too_many_pages_are_refused(monkeypatch):
    monkeypatch.setattr(directory, "MOST_PAGES", 5000)
    assert simulate(Trace.from_arrays(np.arange(4999))).cold_walks == 4999
    with pytest.raises(WorkbenchError, match="over 5,000 distinct pages"):
        simulate(Trace.from_arrays(np.arange(5001)))
