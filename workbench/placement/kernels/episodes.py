"""The steps of `PlacementEnv`, for many episodes at once."""

from typing import NamedTuple

import numpy as np

from workbench.core.compiling import cached_njit
from workbench.placement.kernels.unfinished import GAPS, Schedules, arrival_at, opening, place
from workbench.placement.problem import Arrays

BY_DEVICE = 4  # how many figures of each device an observation starts with


class Course(NamedTuple):
    """What all episodes share. A unit is a set of operators that one action places."""

    order: np.ndarray  # of the operators
    first: np.ndarray  # by operator: the first one of its unit, by whose number the next three go
    unit_cost: np.ndarray
    unit_bytes: np.ndarray
    earlier_start: np.ndarray
    earlier: np.ndarray  # the units that a pipeline must have in an earlier stage, or in the same
    slot: np.ndarray  # every operator has its own
    concurrent: bool
    summed: bool  # whether the cost is the sum of the devices' times, or the largest
    unit_ms: float
    failure_ms: float
    features: np.ndarray  # by operator


class Episodes(NamedTuple):
    position: np.ndarray  # in the order
    cost_ms: np.ndarray  # of what is placed so far
    paid: np.ndarray  # by tensor and device: whether its transfer has been charged
    mask: np.ndarray
    state: np.ndarray  # the devices' figures, and the current operator's features


@cached_njit(inline="always")
def _transfer(g: Arrays, s: Schedules, e: Episodes, row: int, t: int, source: int, d: int) -> None:
    if source >= 0 and d >= 0 and source != d:
        s.free[row, source] += g.send[t, source] * (not e.paid[row, t, source])
        s.free[row, d] += g.receive[t, d] * (not e.paid[row, t, d])
        e.paid[row, t, source] = e.paid[row, t, d] = True


@cached_njit(inline="always")
def _add_load(g: Arrays, s: Schedules, e: Episodes, row: int, v: int, d: int) -> None:
    """`free` holds the loads. A transfer is charged once both its ends are placed."""
    s.device[row, v] = d
    s.free[row, d] += g.cost[v, d]
    for i in range(g.input_start[v], g.input_start[v + 1]):
        _transfer(g, s, e, row, g.inputs[i], s.device[row, g.producer[g.inputs[i]]], d)
    for t in range(g.output_start[v], g.output_start[v + 1]):
        for i in range(g.reader_start[t], g.reader_start[t + 1]):
            _transfer(g, s, e, row, t, d, s.device[row, g.readers[i]])


@cached_njit(inline="always")
def _end_on(g: Arrays, c: Course, s: Schedules, e: Episodes, row: int, v: int, d: int) -> float:
    """When the operator would end there or, for the other objectives, what it would add."""
    if c.concurrent:
        return opening(s, row, d, arrival_at(g, c.slot, s, row, v, d), g.cost[v, d])[0] + c.unit_cost[v, d]
    added = c.unit_cost[v, d] + s.free[row, d] * (not c.summed)
    for i in range(g.input_start[v], g.input_start[v + 1]):
        t = g.inputs[i]
        source = s.device[row, g.producer[t]]
        if source >= 0 and source != d and not e.paid[row, t, d]:
            added += g.receive[t, d] + g.send[t, source] * (not e.paid[row, t, source])
    return added


@cached_njit(inline="always")
def _observe(g: Arrays, c: Course, s: Schedules, e: Episodes, row: int) -> bool:
    """Write the mask and the state for the current operator. False means that no device can take it."""
    v, devices, stage = c.order[e.position[row]], len(g.memory), 0
    for i in range(c.earlier_start[v], c.earlier_start[v + 1]):
        stage = max(stage, s.device[row, c.earlier[i]])
    soonest, first_free = np.inf, np.inf
    for d in range(devices):
        has_room = s.used_bytes[row, d] + c.unit_bytes[v] <= g.memory[d]
        e.mask[row, d] = d >= stage and has_room and c.unit_cost[v, d] < np.inf
        first_free = min(first_free, s.free[row, d])
        if e.mask[row, d]:
            soonest = min(soonest, _end_on(g, c, s, e, row, v, d))
    for d in range(devices):
        late = _end_on(g, c, s, e, row, v, d) - soonest if e.mask[row, d] else np.inf
        e.state[row, d] = e.mask[row, d]
        e.state[row, devices + d] = 1 - c.unit_ms / (c.unit_ms + late)
        e.state[row, 2 * devices + d] = 1 - c.unit_ms / (c.unit_ms + (s.free[row, d] - first_free))
        e.state[row, 3 * devices + d] = min(1.0, s.used_bytes[row, d] / max(g.memory[d], 1.0))
    for k in range(c.features.shape[1]):
        e.state[row, BY_DEVICE * devices + k] = c.features[v, k]
    return soonest < np.inf


@cached_njit(_nrt=False)  # counting references to so many arrays would take most of the time
def restart(g: Arrays, c: Course, s: Schedules, e: Episodes, rows: np.ndarray) -> None:
    for row in rows:
        e.position[row], e.cost_ms[row] = 0, 0.0
        for v in range(len(c.order)):
            s.device[row, v] = -1
        for d in range(len(g.memory)):
            s.free[row, d] = s.used_bytes[row, d] = 0.0
            for k in range(GAPS):
                s.gaps[row, d, k, 0] = s.gaps[row, d, k, 1] = 0.0
            for t in range(e.paid.shape[1]):
                e.paid[row, t, d] = False
        _observe(g, c, s, e, row)


@cached_njit(_nrt=False)
def advance(
    g: Arrays, c: Course, s: Schedules, e: Episodes, action: np.ndarray, reward: np.ndarray, over: np.ndarray
) -> None:
    """One step of each episode that is not `over`. A masked action goes to the next device that is open."""
    count, devices = len(c.order), len(g.memory)
    for row in range(len(action)):
        if over[row]:
            continue
        d = action[row]
        while not e.mask[row, d]:
            d = (d + 1) % devices
        v = c.order[e.position[row]]
        s.used_bytes[row, d] += c.unit_bytes[v]
        while d >= 0:  # it goes on through the operators whose unit already has a device
            if c.concurrent:
                place(g, c.slot, s, row, v, d)
            else:
                _add_load(g, s, e, row, v, d)
            e.position[row] += 1
            v = c.order[min(e.position[row], count - 1)]
            d = s.device[row, c.first[v]] if e.position[row] < count else -1
        cost_ms = 0.0
        for d in range(devices):
            cost_ms = cost_ms + s.free[row, d] if c.summed else max(cost_ms, s.free[row, d])
        is_stuck = e.position[row] < count and not _observe(g, c, s, e, row)
        reward[row] = (e.cost_ms[row] - (c.failure_ms if is_stuck else cost_ms)) / c.unit_ms
        e.cost_ms[row] = np.inf if is_stuck else cost_ms
        over[row] = is_stuck or e.position[row] == count


@cached_njit(_nrt=False)
def write_nodes(c: Course, s: Schedules, e: Episodes, nodes: np.ndarray) -> None:
    """The columns of `nodes` (episodes by operators by columns) that follow the features."""
    (rows, count, columns), fixed = nodes.shape, c.features.shape[1]
    for row in range(rows):
        current = c.order[e.position[row]] if e.position[row] < count else -1
        for v in range(count):
            for column in range(fixed, columns - 1):
                nodes[row, v, column] = s.device[row, v] == column - fixed
            nodes[row, v, columns - 1] = v == current
