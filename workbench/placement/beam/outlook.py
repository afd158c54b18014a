"""What lies ahead of each step of a list schedule, whichever devices the earlier steps chose."""

import heapq
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from workbench.placement import graphs
from workbench.placement.kernels.beam import MEASURES, Steps
from workbench.placement.problem import Problem
from workbench.placement.search.heft import longest_transfer_ms, mean_cost_ms, upward_rank_ms

FEATURES = 8
_MOST_READY = 6  # to look ahead at
_NEAR, _FAR = 6, 32  # windows, in steps


class Outlook(NamedTuple):
    steps: Steps  # with no weights yet
    slots: int
    features: np.ndarray  # by step; ratios only, so that a guide carries over to other machines


def outlook_of(problem: Problem) -> Outlook:
    """Operators are taken in HEFT's order."""
    rank_ms, cost_ms = upward_rank_ms(problem), mean_cost_ms(problem)
    order = np.argsort(-rank_ms, kind="stable")
    first_member = graphs.first_of_each(problem.group, order)[problem.group[order]]
    partner = np.where(first_member == order, -1, first_member)
    ready, live, live_ms = _frontiers(problem, order, rank_ms)
    slot = _slots(problem, order, partner)

    def packed(lists: list[list[int]]) -> tuple[np.ndarray, np.ndarray]:
        starts = np.array([0, *accumulate(map(len, lists))])
        return starts, np.array([v for each in lists for v in each], dtype=np.int64)

    (ready_start, all_ready), (live_start, all_live) = packed(ready), packed(live)
    left_ms = np.append(rank_ms[order][1:], 0)
    steps = Steps(
        order,
        slot,
        partner,
        ready_start,
        all_ready,
        np.repeat(left_ms, np.diff(ready_start)) - (rank_ms - cost_ms)[all_ready],
        live_start,
        all_live,
        np.repeat(left_ms, np.diff(live_start)) - np.array(live_ms, dtype=float),
        _prices(problem.allowed_cost_ms[order]),
        np.zeros((len(order), MEASURES)),
        _ahead(cost_ms[order], _FAR) / _FAR + 0.05 * cost_ms.mean() + 1e-12,
    )
    return Outlook(steps, int(slot.max()) + 1, _features(problem, steps, cost_ms[order], left_ms))


def _frontiers(
    problem: Problem, order: np.ndarray, rank_ms: np.ndarray
) -> tuple[list[list[int]], list[list[int]], list[float]]:
    """After each step: the ready operators, the unread ones, and the longest path behind each of those."""
    count, place, rank = len(order), np.argsort(order), rank_ms.tolist()
    latest_first = problem.edges[np.argsort(-place[problem.edges[:, 1]], kind="stable")]
    parents: list[list[int]] = [[] for _ in range(count)]
    unplaced_children: list[list[int]] = [[] for _ in range(count)]
    for parent, child in latest_first.tolist():
        parents[child].append(parent)
        unplaced_children[parent].append(child)
    waiting, steps_of, operators = list(map(len, parents)), place.tolist(), order.tolist()
    queue: list[int] = []  # sources stay out: a constant is ready from the start, however late it is needed
    unread: dict[int, None] = {}
    ready, live, live_ms = [], [], []
    for step, v in enumerate(operators):
        if parents[v]:
            heapq.heappop(queue)
        for parent in parents[v]:
            unplaced_children[parent].pop()
            if not unplaced_children[parent]:
                del unread[parent]
        for child in unplaced_children[v]:
            unread[v] = None
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(queue, steps_of[child])
        urgent = [operators[later] for later in sorted(queue[: 2**_MOST_READY])[:_MOST_READY]]
        ready.append(urgent or operators[step + 1 : step + 2])
        live.append(list(unread))
        live_ms += [rank[unplaced_children[u][-1]] for u in unread]
    return ready, live, live_ms


def _slots(problem: Problem, order: np.ndarray, partner: np.ndarray) -> np.ndarray:
    """As registers are allocated: an operator keeps its slot until its last reader or partner is placed."""
    count, place = len(order), np.argsort(order)
    last_use = place.copy()
    np.maximum.at(last_use, problem.edges[:, 0], place[problem.edges[:, 1]])
    np.maximum.at(last_use, partner[partner >= 0], np.flatnonzero(partner >= 0))
    start, expiring = (part.tolist() for part in graphs.grouped(last_use, np.arange(count), count))
    slot, spare, total = [0] * count, list[int](), 0
    for step, v in enumerate(order.tolist()):
        slot[v], total = (spare.pop(), total) if spare else (total, total + 1)
        spare += [slot[u] for u in expiring[start[step] : start[step + 1]]]
    return np.array(slot)


def _ahead(values: np.ndarray, window: int) -> np.ndarray:
    """For each step, the sum over the next steps."""
    sums = np.cumsum(values, axis=0)
    return sums[np.minimum(np.arange(len(sums)) + window, len(sums) - 1)] - sums


def _prices(cost_ms: np.ndarray) -> np.ndarray:
    """Halfway between the devices' speeds, and prices at which each would draw as much of the work ahead."""
    devices, finite = cost_ms.shape[1], np.isfinite(cost_ms)
    cost_ms = np.where(finite, cost_ms, 100 * cost_ms[finite].max()) + 1e-3 * cost_ms[finite].mean() + 1e-12
    price = np.ones_like(cost_ms)
    for _ in range(6):
        appeal = ((price * cost_ms).min(axis=1, keepdims=True) / (price * cost_ms)) ** 4
        drawn_ms = cost_ms * appeal / appeal.sum(axis=1, keepdims=True)
        load_ms = _ahead(drawn_ms, _FAR) + drawn_ms.mean(axis=0)
        price *= (load_ms / load_ms.mean(axis=1, keepdims=True)).clip(0.1, devices) ** 0.3
    price = np.sqrt(price / np.where(finite, cost_ms, cost_ms.min(axis=1, keepdims=True)).sum(axis=0))
    return price / price.sum(axis=1, keepdims=True)


def _features(problem: Problem, steps: Steps, cost_ms: np.ndarray, left_ms: np.ndarray) -> np.ndarray:
    count, devices = problem.cost_ms.shape
    transfer_ms, tiny_ms = longest_transfer_ms(problem)[steps.operator], 0.05 * cost_ms.mean() + 1e-12
    work_ms = {window: _ahead(cost_ms, window) + tiny_ms for window in (1, _NEAR, _FAR)}
    path_ms = {w: left_ms - left_ms[np.minimum(np.arange(count) + w, count - 1)] + tiny_ms for w in work_ms}
    ratios = [
        *(work_ms[w] / path_ms[w] / devices for w in (_NEAR, _FAR)),  # how much can run side by side
        work_ms[1] * _FAR / work_ms[_FAR],
        work_ms[_NEAR] * _FAR / _NEAR / work_ms[_FAR],
        4 * (_ahead(transfer_ms, _FAR) + tiny_ms) / work_ms[_FAR],
        (np.diff(steps.ready_start) + 1) / 4,
        (np.diff(steps.live_start) + 1) / 6,
        (steps.price.max(axis=1) / steps.price.min(axis=1)),
    ]
    return np.tanh(np.log(np.column_stack(ratios)))
