"""The units that a pipeline's stages are made of, and the order that binds them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.placement import graphs
from workbench.placement.problem import Problem


@dataclass(frozen=True)
class Units:
    """Sets of operators that each go to one device. No edge may lead to an earlier stage."""

    of: np.ndarray  # by operator
    edges: np.ndarray

    @property
    def count(self) -> int:
        return int(self.of.max()) + 1

    def merged(self, labels: np.ndarray) -> "Units":
        """Join the units of equal label and those on a cycle, and number them in depth-first order."""
        count = int(labels.max()) + 1
        labels = graphs.components(count, graphs.distinct_edges(labels[self.edges]), "strong")[labels]
        edges = graphs.distinct_edges(labels[self.edges])
        number = np.argsort(graphs.topological_order(int(labels.max()) + 1, edges, depth_first=True))
        return Units(number[labels[self.of]], number[edges])

    def devices(self, device: np.ndarray) -> np.ndarray:
        """From a device for each operator (in the last axis) to one for each unit: its first operator's."""
        return np.ascontiguousarray(device[..., graphs.first_of_each(self.of)])

    def stage_order(self, device: np.ndarray, devices: int) -> np.ndarray | None:
        """The devices in pipeline order, or None if data comes back to one that it has left."""
        chosen = self.devices(device)
        order = graphs.topological_order(devices, graphs.distinct_edges(chosen[self.edges]))
        return order if len(order) == devices and (chosen[self.of] == device).all() else None


class UnitGraph(NamedTuple):
    """A problem on units of operators, as the kernels read it."""

    cost: np.ndarray
    size: np.ndarray
    memory: np.ndarray
    send: np.ndarray
    receive: np.ndarray
    producer: np.ndarray
    pins: np.ndarray  # by tensor: how many units make or read it
    touch_start: np.ndarray
    touches: np.ndarray  # by unit: the tensors that join it to others
    parent_start: np.ndarray  # the order of stages, if there is one
    parents: np.ndarray
    child_start: np.ndarray
    children: np.ndarray


def unit_graph(problem: Problem, units: Units) -> UnitGraph:
    tensors = np.arange(len(problem.producer))
    ends = np.concatenate([problem.reads, np.column_stack([tensors, problem.producer])])
    ends = np.unique(np.column_stack([ends[:, 0], units.of[ends[:, 1]]]), axis=0)
    pins = np.bincount(ends[:, 0], minlength=len(tensors))
    ends = ends[pins[ends[:, 0]] > 1]
    return UnitGraph(
        graphs.sum_by(units.of, problem.cost_ms),
        graphs.sum_by(units.of, problem.operator_bytes),
        problem.arrays.memory,
        problem.send_ms,
        problem.receive_ms,
        units.of[problem.producer],
        pins,
        *graphs.grouped(ends[:, 1], ends[:, 0], units.count),
        *graphs.grouped(units.edges[:, 1], units.edges[:, 0], units.count),
        *graphs.grouped(units.edges[:, 0], units.edges[:, 1], units.count),
    )


def free_units(problem: Problem) -> Units:
    """The co-located groups, in no order."""
    return Units(problem.group, np.empty((0, 2), np.int64))


def pipeline_units(problem: Problem) -> Units:
    """Stages are contiguous in the forward graph, and backward operators follow their group.

    As in Tarnawski et al., a group of backward operators alone is ordered by its edges, mirrored.
    """
    backward, between = problem.backward[problem.edges], problem.group[problem.edges]
    orphan = graphs.sum_by(problem.group, ~problem.backward) == 0
    mirrored = between[backward.all(axis=1) & orphan[between].any(axis=1), ::-1]
    edges = graphs.distinct_edges(np.concatenate([between[~backward.any(axis=1)], mirrored]))
    return Units(problem.group, edges).merged(np.arange(len(orphan)))


def with_idle_leaves_merged(problem: Problem, units: Units) -> tuple[Units, np.ndarray]:
    """Join each unit that takes no time to its only neighbour; also say which operators were moved so.

    Memory apart, no plan loses by it, and weights would otherwise multiply the possible stages.
    """
    idle = (graphs.sum_by(units.of, problem.cost_ms) == 0).all(axis=1)
    neighbours: list[set[int]] = [set() for _ in idle]
    for a, b in graphs.distinct_edges(units.of[problem.edges]).tolist():
        neighbours[a].add(b)
        neighbours[b].add(a)
    joined, waiting = [], np.flatnonzero(idle).tolist()
    while waiting:
        leaf = waiting.pop()
        if idle[leaf] and len(neighbours[leaf]) == 1:
            host = neighbours[leaf].pop()
            neighbours[host].remove(leaf)
            joined.append((leaf, host))
            waiting.append(host)
    pairs = np.array(joined, dtype=np.int64).reshape(-1, 2)
    return units.merged(graphs.components(units.count, pairs)), np.isin(units.of, pairs[:, 0])
