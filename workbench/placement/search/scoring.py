"""Scores sampled placements, with the same repair, decoder and budget for every method."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.placement import graphs, simulation
from workbench.placement.kernels.schedule import make_fit
from workbench.placement.task import Found, Task

_MOST_BATCH_CELLS = 2_000_000
_EXECUTED_SAMPLES = 40  # each costs a compilation


class Scores(NamedTuple):
    cost_ms: np.ndarray  # infinite for a placement that cannot run
    finish_ms: np.ndarray | None  # by placement and operator, where the objective is a time line

    def for_learning(self) -> np.ndarray:
        """The costs, with a failure counted as twice the worst success."""
        finite = np.isfinite(self.cost_ms)
        return np.where(finite, self.cost_ms, 2 * self.cost_ms[finite].max(initial=0)) + 1e-12


class Scorer:
    """Scores batches of placements, counts them, and keeps the best."""

    def __init__(self, task: Task, default_samples: int) -> None:
        self.task = task
        self.budget = task.samples or (default_samples if task.reward is None else _EXECUTED_SAMPLES)
        self.spent = 0
        self._best: Found | None = None
        self._history: list[tuple[int, float]] = []
        problem, units = task.problem, task.units
        self._unit_bytes = graphs.sum_by(units.of, problem.operator_bytes)
        self._allowed = np.isfinite(graphs.sum_by(units.of, problem.cost_ms))

    @property
    def progress(self) -> float:
        """From 0 to 1, by samples or by time, whichever runs out first."""
        limit_s = self.task.time_limit_s
        by_time = 1 - self.task.remaining_s / limit_s if self.spent and math.isfinite(limit_s) else 0
        return max(self.spent / self.budget, by_time)

    def batch(self, wanted: int) -> int:
        """How many placements to draw next; 0 when the search is over."""
        room = max(2, _MOST_BATCH_CELLS // self.task.problem.cost_ms.size)
        if self.task.reward is not None:
            room = min(room, 4)
        return 0 if self.progress >= 1 else min(wanted, room, self.budget - self.spent)

    def repaired(self, devices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Valid placements near the given ones, and whether each could be made so.

        For a pipeline each device keeps its number of units, and takes them as one run.
        """
        task = self.task
        choices, fits = task.units.devices(devices), np.empty(len(devices), dtype=bool)
        if task.pipeline:
            choices.sort(axis=1)
        make_fit(choices, self._unit_bytes, self._allowed, task.problem.arrays.memory, task.pipeline, fits)
        return np.ascontiguousarray(choices[:, task.units.of]), fits

    def __call__(self, devices: np.ndarray) -> Scores:
        devices, fits = self.repaired(devices)
        cost_ms, finish_ms = self._times_ms(devices, fits)
        cost_ms = np.where(fits, cost_ms, math.inf)
        self._record(devices, cost_ms)
        return Scores(cost_ms, finish_ms if fits.all() else None)

    def without_repair(self, devices: np.ndarray, orders: np.ndarray | None) -> np.ndarray:
        """The costs of placements as they are given, which are infinite where they break a constraint."""
        task = self.task
        cost_ms = simulation.batch_cost_ms(task.problem, task.objective, devices, orders)
        for row in np.flatnonzero(np.isfinite(cost_ms)) if task.pipeline or task.reward else ():
            if not task.is_valid(devices[row]):
                cost_ms[row] = math.inf
            elif task.reward is not None:
                cost_ms[row] = task.reward(devices[row])
        self._record(devices, cost_ms, orders)
        return cost_ms

    def _record(self, devices: np.ndarray, cost_ms: np.ndarray, orders: np.ndarray | None = None) -> None:
        best_ms = self._history[-1][1] if self._history else math.inf
        for row in np.flatnonzero(cost_ms < best_ms):
            if cost_ms[row] < best_ms:
                best_ms = float(cost_ms[row])
                self._best = Found(devices[row].copy(), None if orders is None else orders[row].copy())
                self._history.append((self.spent + int(row) + 1, best_ms))
        self.spent += len(devices)

    def _times_ms(self, devices: np.ndarray, fits: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        task = self.task
        if task.reward is not None:
            return np.array(
                [task.reward(row) if ok else 0 for row, ok in zip(devices, fits, strict=True)]
            ), None
        if task.objective == "makespan":
            finish_ms = simulation.decoded_finish_ms(task.problem, devices)
            return finish_ms.max(axis=1), finish_ms
        loads, elapsed = simulation.loads_ms(task.problem, devices)
        return (loads.sum(axis=1), elapsed) if task.objective == "sequential" else (loads.max(axis=1), None)

    def found(self) -> Found:
        if self._best is None:
            raise WorkbenchError(f"None of {self.spent:,} sampled placements could run; try method='auto'.")
        return self.with_effort(self._best)

    def with_effort(self, found: Found) -> Found:
        """`found` with the samples that were counted here and, if it is the best of them, its reward."""
        is_best = self._best is not None and np.array_equal(found.device, self._best.device)
        measured_ms = self._history[-1][1] if is_best and self.task.reward is not None else None
        return replace(found, samples=self.spent, history=tuple(self._history), measured_ms=measured_ms)
