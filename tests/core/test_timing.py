import dataclasses
import random
import time
import types

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import workbench
from workbench import WorkbenchError
from workbench.core import timing


class Clock:
    """Time that passes only when a function says so, which makes every verdict repeatable."""

    def __init__(self):
        self.now_s = 0.0
        self.calls = []

    def function(self, name, duration_s):
        def call():
            self.calls.append(name)
            self.now_s += duration_s()

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now_s)
    return clock


def test_ratio_samples_and_verdicts(clock):
    durations = {"a": lambda: 0.02, "b": lambda: 0.01, "c": lambda: 0.08}
    table = workbench.compare({k: clock.function(k, v) for k, v in durations.items()}, baseline="a", rounds=9)
    assert list(table.verdict) == ["baseline", "faster", "slower"]
    assert list(table.speedup) == pytest.approx([1, 2, 0.25])
    assert table.samples_ms[1] == pytest.approx([10] * 9)
    rounds = [tuple(clock.calls[i : i + 3]) for i in range(6, len(clock.calls), 3)]
    assert all(sorted(order) == ["a", "b", "c"] for order in rounds)
    assert len(set(rounds)) > 1


def test_warm_up_is_kept_apart(clock):
    durations = iter([5.0, 1.0] + [0.01] * 7)
    row = workbench.compare({"a": clock.function("a", lambda: next(durations))}, rounds=7).iloc[0]
    assert row.first_call_ms == pytest.approx(5000)
    assert max(row.samples_ms) == pytest.approx(10)


@pytest.mark.parametrize("rounds", [7, 17, 40])
def test_a_function_against_itself_rarely_wins_under_drift_and_spikes(clock, rounds):
    rng = random.Random(0)
    noisy = clock.function("f", lambda: 0.01 * rng.paretovariate(2) * (2 + np.sin(clock.now_s * 5)))
    verdicts = [
        workbench.compare({"a": noisy, "b": noisy}, rounds=rounds, seed=i).verdict[1] for i in range(600)
    ]
    assert 1 - verdicts.count("no clear difference") / len(verdicts) <= 0.065


@pytest.mark.slow
def test_a_real_function_against_itself_rarely_wins():
    def work():
        return sum(range(20_000))

    verdicts = [workbench.compare({"a": work, "b": work}, rounds=17).verdict[1] for _ in range(300)]
    assert verdicts.count("no clear difference") >= 270  # 5% of 300, and four standard deviations


@pytest.mark.parametrize("count", [6, 7, 20, 101])
def test_interval_equals_scipys(count):
    values = np.random.default_rng(count).normal(size=count)
    assert timing.median_interval(values)[1:] == tuple(stats.quantile_test(values).confidence_interval(0.95))


def test_too_few_rounds_give_no_verdict():
    table = workbench.compare({"a": lambda: time.sleep(0.01), "b": lambda: None}, rounds=3)
    assert table.verdict[1] == "no clear difference"
    assert np.isnan(table.low[1])


def test_only_a_distant_rival_runs_out_of_patience(clock):
    durations = {"ours": lambda: 0.1, "near": lambda: 3.0, "close": lambda: 4.0, "far": lambda: 9.0}
    table = workbench.compare({k: clock.function(k, v) for k, v in durations.items()}, rounds=8, patience_s=1)
    assert list(table.rounds) == [8, 8, 8, 1]


@pytest.mark.parametrize(
    ("expected", "actual", "cause"),
    [
        (np.ones(3), np.array([1, 1, 1.01]), "relative error"),
        (np.full(3, 1e-9), np.zeros(3), "relative error"),
        (torch.ones(3), torch.ones(3, 1), "shape"),
        (np.ones(2), np.array([1, np.nan]), "NaN"),
        (np.array([1, np.nan]), np.ones(2), "NaN"),
        ({"x": [1, 2]}, {"x": [1, 3]}, r"\['x'\]\[1\]"),
        (10**9, 10**9 + 1, "differs"),
        ([1], [1, 2], "not"),
        ("a", "b", "'b'"),
        (None, 1.0, "differs"),
        (pd.DataFrame({"x": [1.0]}), pd.DataFrame({"x": [2.0]}), "relative error"),
    ],
)
def test_disagreement_stops_before_timing(expected, actual, cause):
    calls = []
    with pytest.raises(WorkbenchError, match=f"'b' disagrees with 'a'.*{cause}"):
        workbench.compare({"a": lambda: expected, "b": lambda: calls.append(1) or actual})
    assert len(calls) == 1


def test_outputs_in_one_buffer_are_still_compared():
    buffer = torch.zeros(3)
    with pytest.raises(WorkbenchError, match="disagrees"):
        workbench.compare({"a": lambda: buffer.fill_(1), "b": lambda: buffer.fill_(2)})


def test_rounding_is_allowed_and_reported():
    table = workbench.compare({"a": lambda: torch.ones(2), "b": lambda: np.array([1, 1 + 1e-6])}, rounds=1)
    assert table.error[1] == pytest.approx(1e-6, rel=1e-3)


@pytest.mark.parametrize(
    ("functions", "options", "cause"),
    [
        ({}, {}, "needs functions"),
        ({"a": 3}, {}, "not its result"),
        ({"a": int}, {"baseline": "b"}, "Unknown baseline"),
        ({"a": int}, {"rounds": 0}, "rounds"),
        ({"a": int, "b": int}, {"check": lambda a, b: False}, "check returned False"),
    ],
)
def test_bad_arguments(functions, options, cause):
    with pytest.raises(WorkbenchError, match=cause):
        workbench.compare(functions, **options)


def test_dataclasses_are_compared_field_by_field():
    box = dataclasses.make_dataclass("Box", ["corners", "score"])
    same = {"a": lambda: box(np.ones(4), 0.5), "b": lambda: box(np.ones(4), 0.5 + 1e-9)}
    assert len(workbench.compare(same, rounds=1)) == 2
    with pytest.raises(WorkbenchError, match="disagrees"):
        workbench.compare({**same, "c": lambda: box(np.zeros(4), 0.5)})


def test_outputs_that_cannot_be_checked_are_refused():
    with pytest.raises(WorkbenchError, match="wrap it in list"):
        workbench.compare({"lazy": lambda: map(str, range(9))})
    with pytest.raises(WorkbenchError, match="pass check="):
        workbench.compare({name: lambda: types.SimpleNamespace(x=np.ones(2)) for name in "ab"})
