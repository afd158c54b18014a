import pytest
from hypothesis import given
from hypothesis import strategies as st

from workbench import WorkbenchError
from workbench.chunked import allocate


@pytest.mark.parametrize(
    ("sizes", "cores", "policy", "threads"),
    [
        ([16, 64, 256], 16, "proportional", [1, 3, 12]),
        ([100, 100, 100], 16, "proportional", [6, 5, 5]),
        ([512, 16, 16], 4, "proportional", [3, 1, 1]),
        ([9, 1, 1], 2, "proportional", [1, 1, 1]),
        ([0, 0], 4, "proportional", [2, 2]),
        ([7], 64, "proportional", [64]),
        ([], 4, "proportional", []),
        ([16, 64, 256], 16, "one", [1, 1, 1]),
        ([16, 64, 256], 16, "equal", [5, 5, 5]),
        ([1, 2, 3], 2, "equal", [1, 1, 1]),
    ],
)
def test_worked_examples(sizes, cores, policy, threads):
    assert allocate(sizes, cores, policy) == threads


@given(st.lists(st.integers(1, 512), min_size=1, max_size=64), st.integers(0, 64))
def test_proportional_uses_every_core_and_stays_within_one_of_each_share(sizes, spare):
    cores = len(sizes) + spare
    threads = allocate(sizes, cores)
    assert sum(threads) >= cores
    for size, count in zip(sizes, threads, strict=True):
        assert count >= 1
        assert abs(count - cores * size / sum(sizes)) < 1


@given(st.lists(st.integers(1, 512), min_size=2, max_size=9))
def test_the_policies_coincide_on_two_cores(sizes):
    assert allocate(sizes, 2) == allocate(sizes, 2, "one") == allocate(sizes, 2, "equal")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], 0), "cores must be"),
        (([1], 1.5), "cores must be"),
        (([1, -1], 2), "Part 1 has size -1"),
        (([float("nan")], 2), "Part 0 has size nan"),
        ((["3"], 2), "Part 0"),
        ((3, 2), "sizes must be a list"),
        (([1], 2, "equals"), "Did you mean 'equal'"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(WorkbenchError, match=message):
        allocate(*arguments)
