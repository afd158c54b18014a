from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench.chunked.costs import CostModel, Sample, thread_ladder
from workbench.chunked.parts import Part
from workbench.chunked.planning import Step, auto_plan, cheapest_batches, simulate

LENGTHS = st.lists(st.integers(1, 512), min_size=1, max_size=80)


def costs_on(cores):
    return CostModel({n: (1 + 3 / n, 0.25 / n**0.9, 1e-4 / n) for n in thread_ladder(cores)})


def family_of(lengths):
    return sorted((Part(i, {}, 1, n, True) for i, n in enumerate(lengths)), key=lambda part: -part.width)


def end_ms(steps, cores):
    return max(span.end_ms for span in simulate(steps, costs_on(cores), cores))


def test_the_fit_recovers_known_costs():
    truth = costs_on(2)
    shapes = [(1, 8), (4, 8), (1, 64), (1, 200), (1, 500)]
    fitted = CostModel.fit([Sample(n, *shape, truth.time_ms(n, *shape)) for n in (1, 2) for shape in shapes])
    for threads in (1, 2):
        assert fitted.coefficients[threads] == pytest.approx(truth.coefficients[threads])


@given(st.lists(st.integers(1, 200), min_size=1, max_size=8))
def test_grouping_is_as_cheap_as_the_best_of_all_cuts(lengths):
    costs, family = costs_on(1), family_of(lengths)

    def total_ms(batches):
        return sum(costs.time_ms(1, len(batch), batch[0].width) for batch in batches)

    every = [
        [family[a:b] for a, b in pairwise([0, *cuts, len(family)])]
        for count in range(len(family))
        for cuts in combinations(range(1, len(family)), count)
    ]
    assert total_ms(cheapest_batches(family, costs, 1e9)) == pytest.approx(min(map(total_ms, every)))


@given(LENGTHS, st.sampled_from([1, 2, 3, 16, 64]))
def test_a_plan_runs_each_part_once_and_never_shares_a_core(lengths, cores):
    steps = auto_plan([family_of(lengths)], costs_on(cores), cores)
    assert sorted(part.index for step in steps for part in step.parts) == list(range(len(lengths)))
    spans = simulate(steps, costs_on(cores), cores)
    for span in spans:
        running = [other for other in spans if other.start_ms <= span.start_ms < other.end_ms]
        busy = [core for other in running for core in other.cores]
        assert sum(other.step.threads for other in running) == len(set(busy)) <= cores


@given(LENGTHS, st.sampled_from([1, 2, 4, 16, 64]))
def test_by_its_own_costs_auto_is_within_a_tenth_of_every_fixed_plan(lengths, cores):
    family = family_of(lengths)
    fixed = [
        [Step(tuple(family), cores)],
        [Step((part,), cores) for part in family],
        [Step((part,), 1) for part in family],
    ]
    best_ms = min(end_ms(steps, cores) for steps in fixed)
    assert end_ms(auto_plan([family], costs_on(cores), cores), cores) <= 1.1 * best_ms


def test_a_dominant_part_gets_all_cores_and_short_ones_are_merged():
    first, *rest = auto_plan([family_of([512] + [8] * 6)], costs_on(2), 2)
    assert ([part.width for part in first.parts], first.threads) == ([512], 2)
    assert len(rest) <= 2
