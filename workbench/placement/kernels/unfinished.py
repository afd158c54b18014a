"""List schedules that grow by an operator at a time, for the beam and for the RL environment."""

from typing import NamedTuple

import numpy as np

from workbench.core.compiling import cached_njit
from workbench.placement.problem import Arrays

GAPS = 4  # of each device's idle spells, the latest so many can still be filled


class Schedules(NamedTuple):
    """Partial schedules, one a row."""

    finish: np.ndarray  # by slot, which is where a row holds an operator
    device: np.ndarray
    free: np.ndarray  # by device
    used_bytes: np.ndarray
    gaps: np.ndarray  # by device and gap: its start and its end


def empty_schedules(rows: int, slots: int, devices: int) -> Schedules:
    by_device = (np.zeros((rows, devices)) for _ in range(2))
    places = np.zeros((rows, slots)), np.zeros((rows, slots), np.int64)
    return Schedules(*places, *by_device, np.zeros((rows, devices, GAPS, 2)))  # type: ignore[call-arg]


@cached_njit(inline="always")
def arrival_at(g: Arrays, slot: np.ndarray, s: Schedules, row: int, v: int, d: int) -> float:
    latest = 0.0
    for i in range(g.input_start[v], g.input_start[v + 1]):
        t = g.inputs[i]
        held = slot[g.producer[t]]
        source = s.device[row, held]
        transfer = g.send[t, source] + g.receive[t, d] if source != d else 0.0
        latest = max(latest, s.finish[row, held] + transfer)
    return latest


@cached_njit(inline="always")
def opening(s: Schedules, row: int, d: int, arrival: float, cost: float) -> tuple[float, int]:
    """The earliest start on a device, and the gap that it lies in or -1."""
    start, gap = max(arrival, s.free[row, d]), -1
    for k in range(GAPS):
        within = max(arrival, s.gaps[row, d, k, 0])
        if within < start and within + cost <= s.gaps[row, d, k, 1]:
            start, gap = within, k
    return start, gap


@cached_njit(inline="always")
def copy_row(s: Schedules, old: int, new: int) -> None:
    for held in range(s.finish.shape[1]):
        s.finish[new, held], s.device[new, held] = s.finish[old, held], s.device[old, held]
    for d in range(s.free.shape[1]):
        s.free[new, d], s.used_bytes[new, d] = s.free[old, d], s.used_bytes[old, d]
        for k in range(GAPS):
            s.gaps[new, d, k, 0], s.gaps[new, d, k, 1] = s.gaps[old, d, k, 0], s.gaps[old, d, k, 1]


@cached_njit(inline="always")
def place(g: Arrays, slot: np.ndarray, s: Schedules, row: int, v: int, d: int) -> None:
    cost = g.cost[v, d]
    start, gap = opening(s, row, d, arrival_at(g, slot, s, row, v, d), cost)
    if gap < 0:
        idle_from, s.free[row, d] = s.free[row, d], start + cost
    else:
        idle_from, s.gaps[row, d, gap, 0] = s.gaps[row, d, gap, 0], start + cost
    if start > idle_from:
        oldest = 0
        for k in range(1, GAPS):
            oldest = k if s.gaps[row, d, k, 1] < s.gaps[row, d, oldest, 1] else oldest
        s.gaps[row, d, oldest, 0], s.gaps[row, d, oldest, 1] = idle_from, start
    s.finish[row, slot[v]], s.device[row, slot[v]] = start + cost, d
