"""Beam search over list schedules: all of them place the same operator, and the most promising go on."""

from typing import NamedTuple

import numpy as np

from workbench.core.compiling import cached_njit
from workbench.placement.kernels.unfinished import GAPS, Schedules, arrival_at, copy_row, opening, place
from workbench.placement.problem import Arrays

MEASURES = 10  # what `_promise` weighs
_MIXER = 1_000_003


class Steps(NamedTuple):
    """What is known of each step before any device is chosen. Each `*_start` indexes the arrays after it."""

    operator: np.ndarray
    slot: np.ndarray  # by operator: where a schedule holds its device and finish, while they are needed
    partner: np.ndarray  # the first operator of its co-located group, or -1
    ready_start: np.ndarray
    ready: np.ndarray  # the most urgent operators whose parents are all placed
    ready_slack: np.ndarray  # how much shorter the path after each is than the longest that is left
    live_start: np.ndarray
    live: np.ndarray  # the placed operators that are yet to be read
    live_slack: np.ndarray
    price: np.ndarray  # by device: what a millisecond of it is worth to the work ahead; they add up to 1
    weight: np.ndarray  # by measure
    grain: np.ndarray  # schedules whose times differ by less than this, apart from a shift, are alike


class Children(NamedTuple):
    promise: np.ndarray
    likeness: np.ndarray
    origin: np.ndarray  # the place, among those kept, of the schedule that each extends


@cached_njit(inline="always")
def _promise(g: Arrays, steps: Steps, step: int, s: Schedules, row: int) -> tuple[float, int]:
    """A weighted sum of times that stands for the makespan to come; and a hash that alike schedules share."""
    devices = len(g.memory)
    soonest, ready_path, ready_sum, added_work = np.inf, -np.inf, 0.0, 0.0
    first, last = steps.ready_start[step], steps.ready_start[step + 1]
    for i in range(first, last):
        v, end, added = steps.ready[i], np.inf, np.inf
        for d in range(devices):
            if g.cost[v, d] < np.inf:
                arrival = arrival_at(g, steps.slot, s, row, v, d)
                there = opening(s, row, d, arrival, g.cost[v, d])[0] + g.cost[v, d]
                soonest, end = min(soonest, arrival), min(end, there)
                added = min(added, steps.price[step, d] * max(0.0, there - s.free[row, d]))
        ready_path = max(ready_path, end - steps.ready_slack[i])
        ready_sum, added_work = ready_sum + end, added_work + added

    live_path, live_sum, likeness = 0.0, 0.0, 0
    for i in range(steps.live_start[step], steps.live_start[step + 1]):
        finish = max(s.finish[row, steps.slot[steps.live[i]]], soonest)
        live_path, live_sum = max(live_path, finish - steps.live_slack[i]), live_sum + finish
        likeness = likeness * _MIXER + s.device[row, steps.slot[steps.live[i]]]

    priced_free, free_sum, last_free, priced_gaps = 0.0, 0.0, 0.0, 0.0
    for d in range(devices):
        free, price = max(s.free[row, d], soonest), steps.price[step, d]  # idle time before that is lost
        priced_free, free_sum, last_free = priced_free + price * free, free_sum + free, max(last_free, free)
        likeness = likeness * _MIXER + int((free - ready_sum / (last - first)) // steps.grain[step])
        for k in range(GAPS):
            priced_gaps += price * max(0.0, s.gaps[row, d, k, 1] - max(soonest, s.gaps[row, d, k, 0]))

    measures = (
        priced_free,
        free_sum / devices,
        last_free,
        -priced_gaps,
        soonest,
        ready_path,
        ready_sum / (last - first),
        added_work,
        live_path,
        live_sum / max(1, steps.live_start[step + 1] - steps.live_start[step]),
    )
    total = 0.0
    for m in range(MEASURES):
        total += steps.weight[step, m] * measures[m]
    return total, likeness


@cached_njit(_nrt=False)  # counting references to so many arrays would take most of the time
def _extend(
    g: Arrays, steps: Steps, step: int, s: Schedules, kept: np.ndarray, first: int, children: Children
) -> int:
    """Write each kept schedule with the step's operator on each device, from row `first`. Gives how many."""
    v, partner, count = steps.operator[step], steps.partner[step], 0
    group = g.group[v]
    for b in range(len(kept)):
        for d in range(len(g.memory)):
            if partner >= 0:
                allowed = s.device[kept[b], steps.slot[partner]] == d
            else:
                has_room = s.used_bytes[kept[b], d] + g.group_bytes[group] <= g.memory[d]
                allowed = g.group_allowed[group, d] and has_room
            if allowed:
                row = first + count
                copy_row(s, kept[b], row)
                place(g, steps.slot, s, row, v, d)
                s.used_bytes[row, d] += g.group_bytes[group] * (partner < 0)
                if step < len(steps.operator) - 1:
                    children.promise[count], children.likeness[count] = _promise(g, steps, step, s, row)
                else:
                    children.promise[count], children.likeness[count] = 0.0, count
                    for other in range(len(g.memory)):
                        children.promise[count] = max(children.promise[count], s.free[row, other])
                children.origin[count] = b
                count += 1
    return count


@cached_njit(nogil=True)
def search(
    g: Arrays, steps: Steps, s: Schedules, parent: np.ndarray, chosen: np.ndarray, finish: np.ndarray
) -> int:
    """Fill the last three (steps by width), best first at each step. Gives how many schedules were completed.

    `s` has two halves of width times devices rows, which take turns to hold the schedules and their children.
    """
    width, half = parent.shape[1], len(s.free) // 2
    kept, alive = np.zeros(width, np.int64), 1
    children = Children(np.empty(half), np.empty(half, np.int64), np.empty(half, np.int64))
    seen_at = np.full(64 * width + 1, -1)  # by hash; a rare collision only drops a schedule
    for step in range(len(parent)):
        first, held = half * (1 - step % 2), steps.slot[steps.operator[step]]
        count, alive = _extend(g, steps, step, s, kept[:alive], first, children), 0
        for child in np.argsort(children.promise[:count]):
            key = children.likeness[child] % len(seen_at)
            if alive < width and seen_at[key] < step:  # of alike schedules, only the best goes on
                seen_at[key], kept[alive], parent[step, alive] = step, first + child, children.origin[child]
                chosen[step, alive] = s.device[first + child, held]
                finish[step, alive] = s.finish[first + child, held]
                alive += 1
    return alive
