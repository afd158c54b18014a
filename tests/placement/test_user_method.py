import contextlib
import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from workbench import WorkbenchError, placement
from workbench.core.rivals import WrongAnswerError
from workbench.placement import reference
from workbench.placement.names import as_arrays
from workbench.placement.problem import OBJECTIVES

PROBLEM = placement.generate(12)
ON_CPU, ON_GPU = (dict.fromkeys(PROBLEM.operators, device) for device in PROBLEM.devices)
CHAIN = placement.load(
    {
        "devices": [{"name": "cpu"}, {"name": "gpu", "memory_bytes": 10}],
        "operators": [
            {"name": "a", "cost_ms": {"cpu": 1, "gpu": None}},
            {"name": "b", "cost_ms": {"cpu": 1, "gpu": 1}, "memory_bytes": 6},
            {"name": "c", "cost_ms": {"cpu": 1, "gpu": 1}, "memory_bytes": 3, "colocate": "pair"},
            {"name": "d", "cost_ms": {"cpu": 1, "gpu": 1}, "memory_bytes": 3, "colocate": "pair"},
        ],
        "tensors": [{"from": parent, "to": [child]} for parent, child in ("ab", "bc", "cd")],
    }
)


def on_gpu(names):
    return {name: "gpu" if name in names else "cpu" for name in "abcd"}


def fastest_device(problem, seed):
    choices = problem.cost_ms.argmin(axis=1)
    return {name: problem.devices[d] for name, d in zip(problem.operators, choices, strict=True)}


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_a_function_is_scored_by_the_simulator(objective):
    plan = placement.solve(PROBLEM, fastest_device, objective, contiguous=False)
    assert plan == placement.solve(PROBLEM, method=fastest_device, objective=objective, contiguous=False)
    assert (plan.method, plan.device_of) == ("fastest_device", fastest_device(PROBLEM, 0))
    expected_ms = reference.cost_ms(PROBLEM, objective, *as_arrays(PROBLEM, plan.device_of, plan.order))
    assert plan.cost_ms == pytest.approx(expected_ms) and plan.problem is PROBLEM


def test_only_the_placement_and_order_of_a_returned_plan_count():
    honest = placement.solve(PROBLEM, "heft")
    boast = {"cost_ms": 0.1, "bound_ms": 99.0, "samples": 1, "history": ((1, 0.1),), "measured_ms": 0.1}
    plan = placement.solve(PROBLEM, lambda problem, seed: replace(honest, objective="throughput", **boast))
    assert plan == replace(honest, method="<lambda>") and not plan.optimal


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (None, "this is a NoneType"),
        ([0, 0, 0], r"int64 in shape \(3,\)"),
        ([0, 0, 0, 2], "no device number 2"),
        ({"a": "cpu"}, "leaves out operator 'b'"),
        (on_gpu("") | {"e": "cpu"}, "names operator 'e'"),
        (on_gpu("") | {"b": 1}, "Unknown device 1"),
        (on_gpu("a"), "does not support operator 'a'"),
        (on_gpu("c"), "must share a device"),
        (on_gpu("bcd"), "would hold 12 bytes"),
        (on_gpu("b"), "no pipeline"),
        (placement.Plan(on_gpu(""), tuple("bacd"), "throughput", 0, 0), "'b' comes before 'a'"),
    ],
)
def test_a_wrong_answer_is_refused(answer, message):
    with pytest.raises(WrongAnswerError, match=message):
        placement.solve(CHAIN, lambda problem, seed: answer, "throughput")


def test_a_change_to_the_problem_is_refused_and_reaches_nobody():
    def free_transfers(problem, seed):
        problem.arrays.send[:] = 0
        return ON_CPU

    with pytest.raises(WrongAnswerError, match=r"changed problem\.send_ms"):
        placement.solve(PROBLEM, free_transfers)
    assert np.array_equal(PROBLEM.send_ms, placement.generate(12).send_ms)


def test_a_function_is_given_what_it_names():
    seen = []

    def place(problem, seed, objective, contiguous, samples=7, time_limit_s=None, *, width=0):
        seen.append(
            (problem.objective, seed, objective, contiguous, samples, math.ceil(time_limit_s / 20), width)
        )
        return ON_CPU

    placement.solve(PROBLEM, partial(place, width=1))
    placement.solve(PROBLEM, place, "throughput", 5, samples=9, time_limit_s=20, width=2)
    assert seen == [
        ("makespan", 0, "makespan", False, 7, 3, 1),
        ("throughput", 5, "throughput", True, 9, 1, 2),
    ]


def test_score_counts_samples_and_ends_the_search():
    costs_ms = []

    def endless(problem, seed, score):
        costs_ms.append(score(on_gpu("a")))
        costs_ms.append(score(on_gpu("")))
        while True:
            with contextlib.suppress(Exception):
                costs_ms.append(score(on_gpu("cd")))

    plan = placement.solve(CHAIN, endless, "throughput", samples=5)
    assert costs_ms == [math.inf, 4, 2, 2, 2]
    assert (plan.device_of, plan.samples, plan.history) == (on_gpu("cd"), 5, ((2, 4), (3, 2)))
    assert placement.solve(CHAIN, endless, samples=10**9, time_limit_s=0.5).samples < 10**9


@pytest.mark.parametrize(("answer", "measured_ms"), [(ON_GPU, 1), (ON_CPU, None)])
def test_a_reward_is_kept_only_for_the_placement_that_earned_it(answer, measured_ms):
    def place(problem, seed, score):
        assert [score(ON_CPU), score(ON_GPU)] == [2, 1]
        return answer

    plan = placement.solve(PROBLEM, place, reward=lambda device_of: 1 if device_of == ON_GPU else 2)
    assert (plan.measured_ms, plan.cost_ms) == (measured_ms, placement.evaluate(PROBLEM, answer).cost_ms)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: placement.solve(PROBLEM, lambda problem: {}), "must take a problem and a seed"),
        (lambda: placement.solve(PROBLEM, lambda problem, seed, width: {}), "missing .* 'width'"),
        (lambda: placement.solve(PROBLEM, fastest_device, width=1), "Unknown option of fastest_device"),
        (lambda: placement.solve(PROBLEM, fastest_device, samples=5), "not for fastest_device"),
        (lambda: placement.solve(PROBLEM, lambda problem, seed, samples: {}, reward=len), "through score"),
        (lambda: placement.solve(PROBLEM, ["heft"]), "Unknown method"),
        (lambda: placement.solve(PROBLEM, "hsdag", features=5), "Unknown feature"),
        (lambda: placement.solve("costs.json"), "from load or profile"),
        (lambda: placement.evaluate(PROBLEM, ON_CPU, order=5), "An order lists operators"),
        (lambda: placement.evaluate(PROBLEM, ON_CPU, order=[["conv0"]]), "An order lists operators"),
        (lambda: placement.Device("gpu", gflops=1, unsupported=None), "unsupported must be a list"),
        (lambda: placement.profile("m.onnx", (), devices=2), "devices must be a list"),
        (lambda: placement.profile("~nobody-here/m.onnx", (), devices=[]), "no user's home"),
        (
            lambda: placement.deploy("m.onnx", placement.evaluate(PROBLEM, ON_CPU), backends="cpu"),
            "backends must be a dict",
        ),
        (lambda: placement.Plan.load(None), "not a path"),
        (lambda: placement.evaluate(PROBLEM, ON_CPU).save("~nobody-here/plan.json"), "no user's home"),
        (lambda: PROBLEM.save(None), "not a path"),
        (lambda: PROBLEM.scaled(2), "speed must be a dict"),
    ],
)
def test_a_slip_in_any_call_is_named(call, message):
    with pytest.raises(WorkbenchError, match=message):
        call()
