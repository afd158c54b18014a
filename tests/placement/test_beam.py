import itertools

import numpy as np
import pytest

from workbench import WorkbenchError, placement
from workbench.placement import simulation
from workbench.placement.beam.guide import Guide
from workbench.placement.beam.outlook import outlook_of
from workbench.placement.beam.searching import best_schedule


@pytest.mark.parametrize("devices", [1, 2, 4])
def test_the_beams_own_times_are_the_simulators(random_problem, devices):
    guide = Guide.untrained(np.random.default_rng(0))
    for seed in range(60):
        problem = random_problem(seed, 1 + seed % 25, devices, constrained=seed % 2)
        device, finish_ms = best_schedule(problem, outlook_of(problem), guide, 8)
        order = simulation.order_of(problem, device, finish_ms)
        assert simulation.fault(problem, device, order) is None
        assert simulation.cost_ms(problem, "makespan", device, order) == pytest.approx(finish_ms.max())


def test_a_wide_beam_finds_the_best_list_schedule():
    for seed in range(8):
        problem = placement.generate(9, seed=seed)
        devices = np.array(list(itertools.product((0, 1), repeat=9)))
        orders = np.tile(outlook_of(problem).steps.operator, (len(devices), 1))
        best_ms = simulation.insert_in_order(problem, devices, orders).max(axis=1).min()
        assert placement.solve(problem, "beam", samples=512).cost_ms == pytest.approx(best_ms, rel=0.01)


@pytest.mark.parametrize("devices", [2, 4])
def test_the_shipped_guide_beats_heft_on_graphs_unlike_its_own(devices):
    problems = [placement.generate(150, devices, seed, skips=True) for seed in range(4)]
    ratios = [placement.solve(p, "beam").cost_ms / placement.solve(p, "heft").cost_ms for p in problems]
    assert np.mean(ratios) < 0.99


def test_a_constant_that_is_needed_late_does_not_mislead_it(real):
    assert placement.solve(real("hope/inception-resnet-v2/redmi"), "beam").cost_ms < 1.01 * 1712.4


def test_training_mends_a_bad_guide(monkeypatch, tmp_path):
    monkeypatch.setattr("workbench.placement.beam.guide._BY_HAND", (-0.05, *[0] * 10))
    seen, unseen = placement.generate(40, skips=True), placement.generate(120, seed=5, skips=True)
    before = Guide.untrained(np.random.default_rng(0))
    after = placement.train([seen], steps=20, method="beam")
    after.save(tmp_path / "guide.json")
    plans = [
        placement.solve(unseen, "beam", policy=p, samples=4) for p in (before, after, tmp_path / "guide.json")
    ]
    assert plans[0].cost_ms > 1.1 * plans[1].cost_ms and plans[1] == plans[2]


def test_when_every_schedule_runs_out_of_memory_it_packs():
    sizes = {"a": 1, "b": 1, "c": 3}
    operators = [{"name": n, "cost_ms": {"x": 1, "y": 9}, "memory_bytes": b} for n, b in sizes.items()]
    devices = [{"name": "x", "memory_bytes": 3}, {"name": "y", "memory_bytes": 2}]
    problem = placement.load({"devices": devices, "operators": operators})
    assert placement.solve(problem, "beam", samples=1).device_of == {"a": "y", "b": "y", "c": "x"}


def test_misuse_is_named(tmp_path):
    (tmp_path / "short.json").write_text('{"parameters": [1, 2]}')
    problem = placement.generate(6)
    for options, message in [
        ({"objective": "sequential"}, "use auto"),
        ({"reward": lambda device_of: 1.0}, "drop reward"),
        ({"policy": 3}, "must come from train"),
        ({"policy": tmp_path / "short.json"}, "this has 2"),
        ({"samples": 10**9}, "takes up to"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            placement.solve(problem, "beam", **options)
