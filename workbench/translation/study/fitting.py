"""Fits what the papers leave unsaid to their baselines' figures. `refit` is the command.

It runs no paper's design. The search is seeded and its budget is counted in requests, so it gives the same
file on any machine.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.checks import one_of
from workbench.translation import Machine, Stats
from workbench.translation.study import baselines
from workbench.translation.study.experiments import Experiment, Settings, machine_of
from workbench.translation.study.papers import PAPERS, star_machine
from workbench.translation.tracing.launches import Launches

FITS = Path(__file__).with_name("fits.json")
KEPT = 3  # fits for each paper
AS_GOOD = 1.15  # a misfit up to this many times the best one's
_DRAWS_SHARE = 0.15  # of the budget
_MOST_TRIES = 1000  # so that a search with few choices ends, though it spends nothing
_MOST_SAMPLES = 5  # in one run of an application that could be made shorter


class _Search:
    def __init__(self, paper: str, size: float) -> None:
        self.paper, self.choices = PAPERS[paper], PAPERS[paper].choices
        self.random, self.budget_requests = np.random.default_rng(0), self.paper.budget_requests * size
        self.tried: dict[tuple[int, ...], float] = {}  # by the position of each choice
        self._experiment = Experiment(paper, {}, size)

    def settings(self, point: tuple[int, ...]) -> dict[str, Any]:
        return {name: values[at] for (name, values), at in zip(self.choices.items(), point, strict=True)}

    @property
    def share_spent(self) -> float:
        runs = [run for run in self._experiment.done.values() if isinstance(run, Stats)]
        return sum(run.requests + run.restarted_requests for run in runs) / self.budget_requests

    def _is_too_long(self, experiment: Experiment) -> bool:
        def spans(name: str) -> int:
            (source,) = experiment.workload(name).trace().sources
            assert isinstance(source, Launches)
            return source.passes * sum(launch.running * len(launch.spans) for launch in source.launches)

        repeated = [name for name in self.paper.footprints_mb if experiment.settings[f"{name} passes"] > 1]
        return any(spans(name) > _MOST_SAMPLES * self.paper.sample * experiment.size for name in repeated)

    def misfit(self, point: tuple[int, ...]) -> float:
        if point not in self.tried:
            experiment = self._experiment.but(**self.settings(point))
            if self.tried and (self.share_spent > 1 or self._is_too_long(experiment)):
                return np.inf
            self.tried[point] = baselines.misfit(experiment)
        return self.tried[point]

    def _moved(self, point: tuple[int, ...], axis: int, step: int) -> Iterator[tuple[int, ...]]:
        count = len(list(self.choices.values())[axis])
        for at in range(point[axis] + step, count if step > 0 else -1, step):
            yield (*point[:axis], at, *point[axis + 1 :])

    def _descend(self, point: tuple[int, ...]) -> tuple[int, ...]:
        """Move each setting in turn, the applications' first, for as long as that helps."""
        machine = len(self.paper.unsaid)
        for axis in [*range(machine, len(point)), *self.random.permutation(machine)]:
            start, is_ordered = point, not isinstance(list(self.choices.values())[axis][0], str)
            for step in (1, -1):
                for other in self._moved(start, axis, step):
                    if self.misfit(other) < self.misfit(point):
                        point = other
                    elif is_ordered:
                        break
                if point != start and is_ordered:
                    break
        return point

    def _shaken(self, point: tuple[int, ...], reach: int) -> tuple[int, ...]:
        counts = np.array([len(values) for values in self.paper.unsaid.values()])
        moved = np.clip(
            point[: len(counts)] + self.random.integers(-reach, reach + 1, len(counts)), 0, counts - 1
        )
        return (*moved.tolist(), *point[len(counts) :])

    def run(self) -> None:
        """Random draws about the middle, then descents; one that ends early starts again nearby."""
        point = tuple(
            0 if name.endswith("passes") else (len(values) - 1) // 2 for name, values in self.choices.items()
        )
        self.misfit(point)
        for _ in range(_MOST_TRIES):
            if self.share_spent >= _DRAWS_SHARE:
                break
            self.misfit(self._shaken(point, 2))
        point = min(self.tried, key=self.misfit)
        for _ in range(_MOST_TRIES):
            if self.share_spent > 1:
                break
            lower = self._descend(point)
            point = self._shaken(min(self.tried, key=self.misfit), 1) if lower == point else lower

    def kept(self) -> list[tuple[int, ...]]:
        """The best, and of those about as good, the ones whose machines are farthest from the others."""
        ranked, machine = sorted(self.tried, key=self.misfit), len(self.paper.unsaid)
        good, kept = (
            [each for each in ranked if self.tried[each] <= AS_GOOD * self.tried[ranked[0]]],
            ranked[:1],
        )

        def apart(point: tuple[int, ...]) -> tuple[int, int]:
            steps = np.abs(np.subtract(kept, point))
            return steps[:, :machine].sum(axis=1).min(), steps.sum(axis=1).min()

        while len(kept) < min(KEPT, len(good)):
            kept.append(max(good, key=apart))
        return kept


def fit(paper: str, size: float = 1) -> list[Settings]:
    """The paper's best settings first, each with its `misfit`. `size` scales the inputs and the budget."""
    search = _Search(one_of("paper", paper, PAPERS), size)
    search.run()
    return [{"misfit": round(search.tried[point], 4), **search.settings(point)} for point in search.kept()]


def frozen() -> dict[str, list[Settings]]:
    return json.loads(FITS.read_text(encoding="utf-8"))


def fitted_machine(paper: str) -> Machine:
    """The machine that best fits the baseline of least-TLB, Trans-FW, IDYLL, GRIT, OASIS or STAR.

    STAR's has TLBs of the published size, where its experiments here have an eighth of that.
    """
    machine = machine_of(paper, frozen()[one_of("paper", paper, PAPERS)][0])
    return (
        machine.replace(l2=star_machine(1).l2, shared=star_machine(1).shared) if paper == "STAR" else machine
    )
