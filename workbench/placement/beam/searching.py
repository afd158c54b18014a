"""`beam`: list scheduling that keeps many partial schedules, and lets a guide choose among them."""

import os
from pathlib import Path

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.placement import simulation
from workbench.placement.beam.guide import Guide, shipped
from workbench.placement.beam.outlook import Outlook, outlook_of
from workbench.placement.exact.packing import packed
from workbench.placement.kernels import beam as kernel
from workbench.placement.kernels.unfinished import empty_schedules
from workbench.placement.problem import Problem
from workbench.placement.task import Found, Task

WIDTH = 100
_MOST_DEVICES = 32  # its work grows with their square
_MOST_CELLS = 50_000_000  # 1.2 GB


def beam(task: Task, *, policy: Guide | str | Path | None = None) -> Found:
    """`policy` is a guide from `train`, or its file; by default the one that ships with the package."""
    problem, width = task.problem, task.samples or WIDTH
    check_fits(problem, task.objective)
    if task.reward is not None:
        raise WorkbenchError("beam weighs unfinished schedules, which only the simulator can: drop reward.")
    if isinstance(policy, str | os.PathLike):
        policy = Guide.load(policy)
    if not isinstance(policy, Guide | None):
        raise WorkbenchError(
            f"policy must come from train(..., method='beam'), or be its file; this is a {policy!r:.60}."
        )
    outlook = outlook_of(problem)
    cells = len(problem.operators) + 2 * len(problem.devices) * (outlook.slots + 4 * len(problem.devices))
    if width * cells > _MOST_CELLS:
        raise WorkbenchError(f"On this problem beam takes up to {_MOST_CELLS // cells:,} samples.")
    if (best := best_schedule(problem, outlook, policy or shipped(), width)) is None:
        return packed(task)  # every schedule ran out of memory
    return Found(best[0], simulation.order_of(problem, *best), samples=width)


def check_fits(problem: Problem, objective: str) -> None:
    if objective != "makespan":
        raise WorkbenchError(f"beam minimises the makespan; for the {objective} objective use auto.")
    if len(problem.devices) > _MOST_DEVICES:
        raise WorkbenchError(f"beam takes up to {_MOST_DEVICES} devices, not {len(problem.devices):,}.")


def best_schedule(
    problem: Problem, outlook: Outlook, guide: Guide, width: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Each operator's device and finish time."""
    count, devices = problem.cost_ms.shape
    schedules = empty_schedules(2 * width * devices, outlook.slots, devices)
    parent, chosen = np.empty((2, count, width), np.int64)
    finish_ms, order = np.empty((count, width)), outlook.steps.operator
    if not kernel.search(problem.arrays, guide.weighted(outlook), schedules, parent, chosen, finish_ms):
        return None
    rows = np.zeros(count, np.int64)
    for step in range(count - 1, 0, -1):
        rows[step - 1] = parent[step, rows[step]]
    place = np.argsort(order)
    return chosen[place, rows[place]], finish_ms[place, rows[place]]
