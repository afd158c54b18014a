"""Episodes of placing a problem's operators, side by side. Nothing here knows of Gymnasium."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.placement import graphs
from workbench.placement.kernels import episodes as kernel
from workbench.placement.kernels.unfinished import empty_schedules
from workbench.placement.plan import Plan
from workbench.placement.search.heft import longest_transfer_ms, mean_cost_ms, upward_rank_ms
from workbench.placement.solving import evaluate
from workbench.placement.task import Task

_MOST_CELLS = 200_000_000  # of all observations together; 800 MB


class Episodes:
    """`over` says which have ended. Those keep their last state until they are restarted."""

    def __init__(self, task: Task, count: int) -> None:
        self.task, self.course = task, _course(task)
        problem, features = task.problem, self.course.features
        operators, devices = problem.cost_ms.shape
        self.node_width = features.shape[1] + devices + 1
        self.state_width = kernel.BY_DEVICE * devices + features.shape[1]
        if count > (most := _MOST_CELLS // (operators * self.node_width)):
            raise WorkbenchError(f"On this problem up to {most:,} environments run side by side.")
        self._schedules = empty_schedules(count, operators, devices)
        tensors = 0 if self.course.concurrent else len(problem.producer)
        self.now = kernel.Episodes(
            np.zeros(count, np.int64),
            np.zeros(count),
            np.zeros((count, tensors, devices), bool),
            np.zeros((count, devices), bool),
            np.zeros((count, self.state_width), np.float32),
        )
        self.over = np.ones(count, bool)
        self._arguments = problem.arrays, self.course, self._schedules, self.now
        self.restart(np.arange(count))
        if not self.now.mask.any():
            first = problem.operators[self.course.order[0]]
            raise WorkbenchError(f"No device can take the stage that operator {first!r} starts.")
        self.over[:] = True

    def restart(self, rows: np.ndarray) -> None:
        kernel.restart(*self._arguments, rows)
        self.over[rows] = False

    def advance(self, actions: Any) -> np.ndarray:
        """The rewards."""
        given, devices = np.asarray(actions), self.now.mask.shape[1]
        if given.dtype.kind not in "iu" or given.size != len(self.over):
            raise WorkbenchError(
                f"An action is a device's number, one for each of {len(self.over)} environment(s); "
                f"this is {actions!r:.60}."
            )
        if given.min() < 0 or given.max() >= devices:
            raise WorkbenchError(f"Actions run from 0 to {devices - 1}; this is {actions!r:.60}.")
        rewards = np.zeros(len(self.over))
        kernel.advance(*self._arguments, given.astype(np.int64).ravel(), rewards, self.over)
        return rewards

    @property
    def current(self) -> np.ndarray:
        """The operator that each episode places next, or its last one."""
        return self.course.order[np.minimum(self.now.position, len(self.course.order) - 1)]

    def write_nodes(self, nodes: np.ndarray) -> None:
        """By episode and operator: its features, its device as one hot, and whether it is the current one."""
        kernel.write_nodes(self.course, self._schedules, self.now, nodes)

    def placements(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Devices and run orders. Operators that an episode could not place are on device 0."""
        device, order = np.maximum(self._schedules.device[rows], 0), self.course.order
        if not self.course.concurrent:
            return device, np.tile(np.arange(len(order)), (len(rows), 1))
        finish_ms = self._schedules.finish[rows][:, order]
        cost_ms = self.task.problem.cost_ms[order, device[:, order]]
        return device, order[np.lexsort((-cost_ms, finish_ms))]

    def plan(self, row: int) -> Plan:
        if not self.over[row] or not self.now.position[row]:
            raise WorkbenchError("There is no plan until an episode has ended.")
        problem = self.task.problem
        if np.isinf(self.now.cost_ms[row]):
            stuck = problem.operators[self.current[row]]
            raise WorkbenchError(f"The episode ended with no device left for operator {stuck!r}.")
        (device,), (order,) = self.placements(np.array([row]))
        return replace(evaluate(problem, device, self.task.objective, order), contiguous=self.task.pipeline)


def _course(task: Task) -> kernel.Course:
    problem, units, count = task.problem, task.units, len(task.problem.operators)
    rank_ms, cost_ms = upward_rank_ms(problem), mean_cost_ms(problem)
    order = np.argsort(-rank_ms if task.objective == "makespan" else units.of, kind="stable")
    first_of_unit = graphs.first_of_each(units.of, order)
    transfer_ms = problem.send_ms + problem.receive_ms
    unit_ms = float(cost_ms.mean()) or 1.0
    amounts = np.column_stack(
        [
            problem.allowed_cost_ms / unit_ms,
            longest_transfer_ms(problem) / unit_ms,
            *(np.bincount(ends, minlength=count) for ends in problem.edges.T[::-1]),
        ]
    )
    shares = rank_ms / (rank_ms.max() or 1), np.argsort(order) / count
    slowest_ms = problem.cost_ms.max(axis=1, where=np.isfinite(problem.cost_ms), initial=0)
    edges = first_of_unit[units.edges]
    return kernel.Course(
        order,
        first_of_unit[units.of],
        graphs.sum_by(units.of, problem.cost_ms)[units.of],
        graphs.sum_by(units.of, problem.operator_bytes)[units.of],
        *graphs.grouped(edges[:, 1], edges[:, 0], count),
        np.arange(count),
        task.objective == "makespan",
        task.objective == "sequential",
        unit_ms,
        float(slowest_ms.sum() + transfer_ms.sum() + unit_ms),
        np.column_stack([1 - 1 / (1 + amounts), *shares]).astype(np.float32),
    )
