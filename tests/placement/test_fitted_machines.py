import numpy as np
import pytest

from workbench import placement
from workbench.placement.study import fitting, networks, tables
from workbench.placement.study.ir_graph import IrGraph
from workbench.placement.study.machines import machines, problem_on

GRAPH = IrGraph.of_rows(
    [
        ["x", "Parameter", [1, 10, 10, 10], []],
        ["half", "Constant", [20, 10, 3, 3], []],
        ["w", "Convert", [20, 10, 3, 3], [1]],
        ["conv", "Convolution", [1, 20, 10, 10], [0, 2]],
        ["relu", "Relu", [1, 20, 10, 10], [3]],
        ["y", "Result", [1, 20, 10, 10], [4]],
    ]
)
RATES = dict.fromkeys(fitting.RANGES, 1.0) | {"gpu_square_share": 0.5, "gpu_convolution_us": 50}


def cost_us(*on_cpu, tied=False):
    problem = problem_on(GRAPH, RATES, "one layer", tied)
    return 1e3 * placement.evaluate(problem, [int(name not in on_cpu) for name in problem.operators]).cost_ms


def test_a_layer_costs_what_it_does_by_hand():
    whole_us = (1 + 4) + (1 + 50 + 2 * 2000 * 90 / 500) + (1 + 8)  # upload, one fused kernel, download
    assert cost_us() == pytest.approx(whole_us)
    assert cost_us("half", "w") == pytest.approx(whole_us + 1 + 4 * 1.8)  # the weight crosses on every call
    assert cost_us("relu", "y") == pytest.approx(whole_us + 1 + 4 * 2 * 2)  # the Relu has a kernel of its own


def test_tied_weights_cannot_leave_their_reader():
    assert problem_on(GRAPH, RATES, "", tie_weights=True).group.tolist() == [0, 1, 1, 1, 2, 3]


def test_the_machines_lie_within_the_ranges_and_differ():
    low, high = np.array(list(fitting.RANGES.values())).T
    rates = machines()[list(fitting.RANGES)]
    assert ((rates >= low) & (rates <= high)).all(axis=None) and (rates.max() > 1.5 * rates.min()).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", [networks.INCEPTION, networks.RESNET, networks.BERT])
def test_every_machine_gives_the_published_single_device_times(name):
    graph = networks.network(name, pretrained=False).graph
    published_ms = [tables.published_value("latency", device, name) for device in ("cpu", "gpu")]
    for _, rates in machines().iterrows():
        assert problem_on(graph, rates, name).cost_ms.sum(axis=0) == pytest.approx(published_ms, rel=0.02)
