from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from workbench import placement
from workbench.placement.runtime import cuts


def test_what_a_cut_costs_is_learned_through_drift(monkeypatch):
    """A machine on which each cut takes 2 ms, and whose speed changes from round to round."""
    model = nn.Sequential(*(nn.Tanh() if i % 2 else nn.Linear(8, 8) for i in range(30)))
    plain = placement.profile(model, torch.ones(1, 8), ["onnxruntime", "openvino"], repeats=1, probes=0)
    rng = np.random.default_rng(0)
    plain = replace(plain, cost_ms=rng.uniform(0.5, 3, (30, 2)), send_ms=0 * plain.send_ms)
    plain = replace(plain, receive_ms=plain.send_ms)

    def true_ms(device):
        return plain.cost_ms[np.arange(30), device].sum() + 2 * np.count_nonzero(np.diff(device))

    class Runner:
        def __init__(self, model, backends, device, order):
            self.time_ms = true_ms(device)

        def __call__(self, feeds): ...

        @staticmethod
        def whole(model, backend):
            return Runner(model, [], np.full(30, plain.devices.index(backend.name)), None)

    def compare(calls, check, rounds):
        drift = rng.permutation(np.geomspace(0.7, 1 / 0.7, rounds))
        return pd.DataFrame(
            {"name": list(calls), "samples_ms": [f.func.time_ms * drift for f in calls.values()]}
        )

    monkeypatch.setattr(cuts, "Runner", Runner)
    monkeypatch.setattr(cuts, "compare", compare)
    problem, devices = cuts.calibrated(plain, 6, 9), rng.integers(2, size=(20, 30))
    assert placement.evaluate(problem, devices) == pytest.approx(list(map(true_ms, devices)), rel=0.01)
    hopeful, careful = (
        np.array([p.devices.index(d) for d in placement.solve(p).device_of.values()])
        for p in (plain, problem)
    )
    assert true_ms(careful) <= plain.cost_ms.sum(axis=0).min() < true_ms(hopeful)


@pytest.mark.parametrize(("noise", "devices"), [(0.0, 2), (0.04, 2), (0.06, 1)])
def test_auto_splits_only_for_a_gain_beyond_the_noise(tmp_path, noise, devices):
    operators = [{"name": "a", "cost_ms": {"x": 10, "y": 20}}, {"name": "b", "cost_ms": {"x": 10, "y": 9}}]
    content = {"devices": [{"name": "x"}, {"name": "y"}], "operators": operators, "objective": "sequential"}
    placement.load(content | {"noise": noise}).save(tmp_path / "costs.json")
    problem = placement.load(tmp_path / "costs.json")
    plan = placement.solve(problem)
    assert len(set(plan.device_of.values())) == devices and plan.bound_ms == pytest.approx(19)
    assert placement.solve(problem, "exact").cost_ms == 19
