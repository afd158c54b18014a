"""Generated problems, for tests of scale and for machines without the data."""

import math
from dataclasses import replace

import numpy as np

from workbench.core.checks import whole_number
from workbench.placement.problem import Operator, Problem, Tensor, assemble, check_size

_TYPES = ("Conv", "Pool", "Add")
_TYPICAL_MS = (2.0, 0.6, 0.2)


def generate(operators: int = 100, devices: int = 2, seed: int = 0, *, skips: bool = False) -> Problem:
    """Cells of parallel branches, as in Inception, on a host and accelerators of differing speeds.

    The graph depends on the sizes alone and the costs on the seed, so seeds are like phones.

    Args:
        operators: how many.
        devices: how many, the host among them.
        seed: for the costs.
        skips: whether branches also read the cell before last, as in NASNet. No operator then cuts the graph.

    Returns:
        A `Problem` with simulated costs, no constraints, and the makespan as its objective.

    Example:
        >>> from workbench import placement
        >>> placement.generate(operators=30, seed=1)
        Problem('generated-30/1': 30 operators on cpu (simulated), gpu (simulated); makespan)
    """
    check_size(whole_number("operators", operators, 1), whole_number("devices", devices, 1))
    shape_rng, rng = np.random.default_rng(operators), np.random.default_rng(whole_number("seed", seed, 0))
    parents: list[list[int]] = [[]]
    joins = [0]
    while len(parents) < operators:
        ends = []
        for _ in range(shape_rng.integers(devices + 1, 2 * devices + 1)):
            last = joins[-2] if skips and len(joins) > 1 and shape_rng.random() < 0.4 else joins[-1]
            for _ in range(shape_rng.integers(1, 4)):
                if len(parents) < operators - 1:
                    parents.append([last])
                    last = len(parents) - 1
            ends.append(last)
        parents.append(ends)
        joins.append(len(parents) - 1)

    kinds = shape_rng.choice(2, operators, p=(0.8, 0.2))
    kinds[joins[1:]] = 2
    work_ms = np.take(_TYPICAL_MS, kinds) * shape_rng.lognormal(0, 0.7, operators)
    slowness = rng.lognormal(0, 0.3, devices) * rng.lognormal(0, 0.25, (len(_TYPES), devices))
    cost_ms = work_ms[:, None] * slowness[kinds] * rng.lognormal(0, 0.1, (operators, devices))
    channels = 32 * shape_rng.integers(1, 9, operators)
    transfer_ms = np.outer(0.05 + channels / 1000, np.arange(devices) > 0)
    names = [f"{_TYPES[kind].lower()}{v}" for v, kind in enumerate(kinds)]
    readers: list[list[str]] = [[] for _ in names]
    for name, its_parents in zip(names, parents, strict=True):
        for parent in its_parents:
            readers[parent].append(name)
    device_names = ["cpu", "gpu"] if devices == 2 else ["cpu", *(f"gpu{d}" for d in range(devices - 1))]
    return assemble(
        f"generated-{operators}/{seed}",
        "makespan",
        dict.fromkeys(device_names, math.inf),
        ["simulated"] * devices,
        [
            Operator(n, cost_ms[v], _TYPES[kinds[v]], (1, int(channels[v]), 17, 17))
            for v, n in enumerate(names)
        ],
        [Tensor(name, readers[v], transfer_ms[v], transfer_ms[v]) for v, name in enumerate(names)],
    )


def variant_of(problem: Problem, rng: np.random.Generator) -> Problem:
    """The problem on an imagined machine, whose devices, kinds of operator and links differ in speed."""
    kind = np.unique(problem.types, return_inverse=True)[1]
    devices = len(problem.devices)
    slowness = rng.lognormal(0, 0.6, devices) * rng.lognormal(0, 0.2, (kind.max() + 1, devices))[kind]
    link = rng.lognormal(0, 0.5)
    cost_ms = problem.cost_ms * slowness * rng.lognormal(0, 0.1, problem.cost_ms.shape)
    return replace(
        problem, cost_ms=cost_ms, send_ms=problem.send_ms * link, receive_ms=problem.receive_ms * link
    )
