"""`estimate`: a count with a 95% interval, by sampling or, where that is cheaper, exactly."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cache

from workbench.core.checks import number, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.motifs.durations import Delta
from workbench.motifs.exact import count_exactly
from workbench.motifs.fallback import ExactFallback
from workbench.motifs.generator import generate
from workbench.motifs.graph import TemporalGraph
from workbench.motifs.intervals import Moments
from workbench.motifs.own_methods import Method, call_method
from workbench.motifs.patterns import MotifLike
from workbench.motifs.presto import PrestoSampler
from workbench.motifs.problem import Problem, pose
from workbench.motifs.results import Estimate, exact_result
from workbench.motifs.sampler import Design, TreeSampler
from workbench.motifs.sampling import Draws, Goal, choose_sampler
from workbench.motifs.trees import Tree, given_tree, is_short_path, teacups_path
from workbench.motifs.workers import Workers, thread_count

DESIGNS = {
    "tilted": Design(distinct=True, sorted_leaves=True, windows=None, tilt=0.55),
    "timest": Design(distinct=True, sorted_leaves=True, windows=True),
    "teacups": Design(),
}
METHODS = (*DESIGNS, "presto-a", "presto-e")
_SETUP_STEPS_PER_EDGE, _FEWEST_SAMPLING_STEPS = 30, 4_000_000


def estimate(
    graph: TemporalGraph,
    motif: MotifLike,
    delta: Delta,
    rel_error: float = 0.01,
    seed: int = 0,
    *,
    ties: str = "input",
    directed: bool = True,
    method: Method = "tilted",
    time_limit_s: float = 60.0,
    exact_fallback: bool = True,
    samples: int | None = None,
    tree: Sequence[int] | None = None,
    threads: int | None = None,
    progress: bool = True,
) -> Estimate:
    """Estimate what `count` would return, with a 95% interval.

    A draw is a spanning tree of the motif. If it had probability p and lies in X matches, then X / p is an
    unbiased estimate (TEACUPS, arXiv 2409.08975; TIMEST, arXiv 2507.20441). Unless time runs out, a seed
    gives one result on any number of threads.

    Args:
        graph, motif, delta, ties, directed, threads, progress: as for `count`.
        rel_error: the interval's half-width over the count, at which sampling stops.
        seed: of the draws.
        method: "tilted" (TIMEST with our weights), "timest", "teacups", "presto-a" or "presto-e"; or your
            own `function(graph, motif, delta, seed, ...)`. That gets a `TemporalGraph`, the motif as
            (source, target) pairs of roles such as `((0, 1), (1, 2), (2, 0))`, delta in the graph's ticks,
            and those of this call's options that it names. It returns a number, `(count, low, high)` or an
            `Estimate`. A function without `seed` is an exact counter.
        time_limit_s: after this, return what there is.
        exact_fallback: whether to count exactly where that is cheaper.
        samples: draw this many, whatever the error, and never count exactly.
        tree: the motif edges to sample, counted from 0 and with the root last; by default pilots choose.

    Returns:
        An `Estimate`. Printing it says whether the interval is to be trusted.

    Example:
        >>> from workbench import motifs
        >>> graph = motifs.generate(20_000)
        >>> result = motifs.estimate(graph, "cycle4", "1d", rel_error=0.05, exact_fallback=False)
        >>> result.trusted, abs(result.count / motifs.count(graph, "cycle4", "1d") - 1) < 0.1
        (True, True)
    """
    problem = pose(graph, motif, delta, ties, directed)
    if number("rel_error", rel_error, positive=True, finite=False) >= 1:
        raise WorkbenchError(f"rel_error is a fraction below 1, such as 0.05 for 5%, not {rel_error!r}.")
    goal = Goal(
        float(rel_error), None if samples is None else whole_number("samples", samples, 1, floats=True)
    )
    seed, time_limit_s = (
        whole_number("seed", seed, 0, floats=True),
        number("time_limit_s", time_limit_s, positive=True, finite=False),
    )
    may_count = bool(exact_fallback) and not goal.samples
    if callable(method):
        edges = None if tree is None else given_tree(problem.motif, tree).edges
        budget = {**asdict(goal), "time_limit_s": time_limit_s, "threads": thread_count(threads)}
        return call_method(method, problem, seed=seed, tree=edges, exact_fallback=may_count, **budget)
    one_of("method", method, METHODS)
    fixed_tree = _fixed_tree(problem, method, tree)
    compile_kernels()
    with Workers(threads, time_limit_s, "estimating" if progress else "") as workers:
        return _estimate(problem, method, fixed_tree, goal, seed, may_count, workers)


@cache
def compile_kernels() -> None:
    """So that compiling, once an installation, counts toward no time limit."""
    problem = pose(generate(100), "01 12", math.inf)
    with Workers(1) as workers:
        TreeSampler(problem, given_tree(problem.motif, [0, 1]), Design(), workers)
        count_exactly(problem, workers)


def _fixed_tree(problem: Problem, method: str, edges: Sequence[int] | None) -> Tree | None:
    if edges is None:
        return teacups_path(problem.motif) if method == "teacups" else None
    if method not in DESIGNS:
        raise WorkbenchError(f"{method} samples windows of time, so it takes no tree.")
    tree = given_tree(problem.motif, edges)
    if method == "teacups" and not is_short_path(problem.motif, tree):
        raise WorkbenchError(f'TEACUPS samples paths of 2 or 3 edges; for {list(edges)} use method="timest".')
    return tree


def _estimate(
    problem: Problem, method: str, tree: Tree | None, goal: Goal, seed: int, may_count: bool, workers: Workers
) -> Estimate:
    def exactly(matches: int | None) -> Estimate:
        assert matches is not None
        return exact_result(matches // problem.times_found, workers.elapsed_s)

    def give_way(moments: Moments) -> bool:
        growth = moments.growth_needed(goal.rel_error) if moments.hits else 8
        return fallback.beats(moments.steps * (growth - 1))

    if not problem.edges:
        return exactly(0)
    fallback = ExactFallback(problem, workers, may_count)
    if fallback.beats_trying(_FEWEST_SAMPLING_STEPS + _SETUP_STEPS_PER_EDGE * problem.edges):
        return exactly(fallback.matches)
    if method in DESIGNS:
        design = DESIGNS[method]
        sampler = (
            TreeSampler(problem, tree, design, workers)
            if tree
            else choose_sampler(problem, design, goal, workers, fallback.beats_tuning)
        )
        if fallback.matches is not None:
            return exactly(fallback.matches)
        if not sampler.total_weight:
            return exactly(0)  # every match holds a tree, and there is none
        draws, edges = Draws(sampler, seed, workers), sampler.tree.edges
    else:
        draws, edges = Draws(PrestoSampler(problem, method == "presto-e", workers), seed, workers), ()
    draws.pursue(goal, give_way)
    if fallback.matches is not None:
        return exactly(fallback.matches)
    moments = replace(draws.moments, largest=draws.moments.largest / problem.times_found)
    return summarize(moments, goal, method, edges, workers)


def summarize(moments: Moments, goal: Goal, method: str, tree: tuple[int, ...], workers: Workers) -> Estimate:
    converged = moments.growth_needed(goal.rel_error) <= 1
    cut_short = moments.samples < goal.samples if goal.samples else not converged
    notes = [moments.doubt, f"stopped by the time limit of {workers.time_limit_s:g} s" if cut_short else ""]
    count = moments.mean if moments.hits else math.nan
    return Estimate(
        count=count,
        low=count * max(1 - moments.rel_error, 0) if moments.hits else 0.0,
        high=count * (1 + moments.rel_error) if moments.hits else math.inf,
        trusted=not moments.doubt,
        converged=converged,
        method=method,
        seconds=workers.elapsed_s,
        note="; ".join(filter(None, notes)),
        samples=moments.samples,
        hits=moments.hits,
        effective_samples=moments.effective_samples,
        tree=tree,
    )
