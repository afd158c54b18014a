"""HEFT (Topcuoglu, Hariri and Wu 2002), mindful of memory and co-location."""

import numpy as np

from workbench.placement import simulation
from workbench.placement.exact.packing import packed
from workbench.placement.exact.pipeline import first_pipeline
from workbench.placement.problem import Problem
from workbench.placement.search.scoring import Scorer
from workbench.placement.task import Found, Task


def mean_cost_ms(problem: Problem) -> np.ndarray:
    """By operator, over the devices that can take it."""
    cost_ms = problem.allowed_cost_ms
    return cost_ms.mean(axis=1, where=np.isfinite(cost_ms))


def longest_transfer_ms(problem: Problem) -> np.ndarray:
    """By operator: the longest of its outputs' transfers, each a mean over the devices."""
    longest_ms = np.zeros(len(problem.operators))
    np.maximum.at(longest_ms, problem.producer, (problem.send_ms + problem.receive_ms).mean(axis=1))
    return longest_ms


def upward_rank_ms(problem: Problem) -> np.ndarray:
    """The longest path from each operator to the end, at mean costs and mean transfers."""
    transfer_ms = (problem.send_ms + problem.receive_ms).mean(axis=1) * (len(problem.devices) > 1)
    rank = mean_cost_ms(problem)
    own = rank.tolist()
    for t, reader in problem.reads[::-1].tolist():  # later producers first
        parent = problem.producer[t]
        rank[parent] = max(rank[parent], own[parent] + transfer_ms[t] + rank[reader])
    return rank


def heft(task: Task) -> Found:
    """In order of upward rank, each operator takes the gap, on any device, in which it ends first."""
    problem = task.problem
    devices = np.full((1, len(problem.operators)), -1)
    order = np.argsort(-upward_rank_ms(problem), kind="stable")
    finish_ms = simulation.insert_in_order(problem, devices, order[None])
    if finish_ms is None:
        return first_pipeline(task) if task.pipeline else packed(task)
    if task.pipeline and not task.is_valid(devices[0]):
        devices, fits = Scorer(task, 1).repaired(devices)
        return Found(devices[0]) if fits[0] else first_pipeline(task)
    return Found(devices[0], simulation.order_of(problem, devices[0], finish_ms[0]))
