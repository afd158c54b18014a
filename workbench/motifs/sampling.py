"""Running a sampler in seeded batches, and choosing its tree by pilot runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from workbench.motifs.intervals import Moments
from workbench.motifs.problem import Problem
from workbench.motifs.sampler import LARGE_GRAPH_EDGES, Design, TreeSampler
from workbench.motifs.trees import ranked_trees
from workbench.motifs.workers import Workers

PILOT = None  # in place of a seed: pilots have a stream of their own, so the tree does not depend on the seed
STEPS_PER_SECOND = 1e8  # nominal: it turns a time limit into work without reading a clock
_GROWTH = (1.2, 4.0)  # of the samples, from one look at the interval to the next
_SHORTLIST = 12
_TUNING_SHARE = 0.3
_PILOT_EFFECTIVE = 200
_FEWEST_PILOT_STEPS = 3_000_000


class Sampler(Protocol):
    batch_size: int

    def draw(self, key: np.uint64, size: int) -> Moments | None: ...


@dataclass(frozen=True)
class Goal:
    rel_error: float
    samples: int | None = None  # a fixed number, in place of the error

    def steps_needed(self, pilot: Moments) -> float:
        return pilot.steps * (
            self.samples / pilot.samples if self.samples else pilot.growth_needed(self.rel_error)
        )


class Draws:
    """A growing sample. Batch i depends on the seed and i alone, and batches are summed in order."""

    def __init__(self, sampler: Sampler, seed: int | None, workers: Workers) -> None:
        self.moments = Moments()
        self._sampler, self._workers, self._batches = sampler, workers, 0
        self._entropy = [0] if seed is PILOT else [1, seed]

    def extend_to(self, samples: int) -> None:
        """Draw that many in all, or as many as the time limit allows."""
        size, missing = self._sampler.batch_size, samples - self.moments.samples

        def draw(i: int) -> Moments | None:
            seeds = np.random.SeedSequence(self._entropy, spawn_key=[self._batches + i])
            return self._sampler.draw(seeds.generate_state(1, np.uint64)[0], min(size, missing - i * size))

        drawn = self._workers.map(draw, range(math.ceil(missing / size)), until_stop=True)
        if not drawn and not self.moments.samples:
            drawn = [draw(0)]  # one batch, even if setting up took all the time
        self._batches += len(drawn)
        for batch in drawn:
            if batch is None:
                break  # to keep later ones would favour batches that are quick
            self.moments += batch

    def grow(self, factor: float) -> None:
        """By whole batches, and within bounds, since a factor judged from few draws may be far off."""
        wanted = self.moments.samples * min(max(factor, _GROWTH[0]), _GROWTH[1])
        batches = 2 * max(1, math.ceil(wanted / self._sampler.batch_size / 2))
        self.extend_to(batches * self._sampler.batch_size)

    def pursue(self, goal: Goal, give_way: Callable[[Moments], bool] = lambda _: False) -> None:
        """Draw until the goal is reached with a trusted interval, time runs out, or `give_way` says so."""
        if goal.samples:
            return self.extend_to(goal.samples)
        self.grow(1)
        while (growth := self.moments.growth_needed(goal.rel_error)) > 1 and not self._workers.must_stop():
            if give_way(self.moments):
                return
            self._workers.share_done = max(1 / growth, self._workers.elapsed_s / self._workers.time_limit_s)
            self.grow(1.05 * growth)


def choose_sampler(
    problem: Problem,
    design: Design,
    goal: Goal,
    workers: Workers,
    give_way: Callable[[float, float], bool] = lambda _tuning, _job: False,
) -> TreeSampler:
    """Try the ranked trees in turn, and keep the least variance x work. The pilots' draws are thrown away.

    Trying stops once it would cost a good share of the job itself, so an easy job takes the first tree.
    It also stops if `give_way` says so, given the steps of trying with one more tree, and those of the job.
    """
    trees = ranked_trees(problem.motif)[:_SHORTLIST]
    best: TreeSampler | None = None
    best_tree, best_score, spent, job_steps = trees[0], math.inf, 0, math.inf
    for tried, tree in enumerate(trees, 1):
        if problem.edges >= LARGE_GRAPH_EDGES:
            best = None  # one tree's weights at a time, though the best may then be built twice
        sampler = TreeSampler(problem, tree, design, workers)
        if not sampler.total_weight or len(trees) == 1:
            return sampler
        pilot = _pilot(sampler, workers)
        score = pilot.steps * pilot.rel_error**2
        if tried == 1 or score < best_score:
            best, best_tree, best_score, job_steps = sampler, tree, score, goal.steps_needed(pilot)
        spent += sampler.setup_steps + pilot.steps
        del sampler
        allowed = _TUNING_SHARE * min(job_steps, workers.time_limit_s * STEPS_PER_SECOND)
        with_next = spent / tried * (tried + 1)
        if with_next > allowed or workers.must_stop() or give_way(with_next, job_steps):
            break
    return best or TreeSampler(problem, best_tree, design, workers)


def _pilot(sampler: TreeSampler, workers: Workers) -> Moments:
    draws, most_steps = Draws(sampler, PILOT, workers), max(_FEWEST_PILOT_STEPS, sampler.setup_steps // 2)
    draws.grow(1)
    while draws.moments.effective_samples < _PILOT_EFFECTIVE and draws.moments.steps < most_steps:
        if workers.must_stop():
            break
        draws.grow(2)
    return draws.moments
