"""Exact counts: by backtracking over every edge (Mackey et al. 2018), or over a tree with derived counts."""

import math
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.checks import one_of
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import name_of
from workbench.motifs.durations import Delta
from workbench.motifs.graph import TemporalGraph
from workbench.motifs.kernels.derive import Partial
from workbench.motifs.kernels.lists import TIE_HI
from workbench.motifs.kernels.search import Search, advance
from workbench.motifs.own_methods import Method, call_method, options_of
from workbench.motifs.patterns import Motif, MotifLike
from workbench.motifs.problem import Problem, pose, scratch
from workbench.motifs.workers import Workers, thread_count

METHODS = ("trees", "backtracking")
_PAUSE_STEPS = 200_000
_UNWEIGHTED = np.empty(0, np.uint64)


class Stretch(NamedTuple):
    """What a search did between two pauses."""

    matches: int
    weighted: float
    steps: int
    first_edges: int


def count(
    graph: TemporalGraph,
    motif: MotifLike,
    delta: Delta,
    *,
    ties: str = "input",
    directed: bool = True,
    method: Method = "trees",
    threads: int | None = None,
    progress: bool = True,
) -> int:
    """The exact number of matches of a temporal motif. Ctrl-C stops it.

    A match gives each role its own vertex, keeps the motif's order of edges, and lasts at most `delta`.

    Args:
        graph: from `load_graph` or `generate`.
        motif: its edges in time order, as "01 12 20", "a->b, b->c" or a list of pairs; or a name such as
            "cycle4". It is connected, with at most 8 vertices and 16 edges.
        delta: the longest time from a match's first edge to its last, inclusive: a number in the unit of
            the graph's times, a `timedelta`, or text such as "1d".
        ties: "input" orders equal times as the rows came; with "strict" a match's times must increase.
        directed: with False, an edge of the graph matches an edge of the motif either way round.
        method: "trees" lists spanning trees and derives the rest; "backtracking" lists every edge (Mackey et
            al. 2018). Your own `function(graph, motif, delta)` is called as `estimate` describes.
        threads: by default, one a core.
        progress: whether a call of over a second shows a bar.

    Returns:
        A Python integer, however large.

    Example:
        >>> import pandas as pd
        >>> from workbench import motifs
        >>> rows = [("Ann", "Bob", 1), ("Ann", "Bob", 4), ("Bob", "Cy", 5), ("Cy", "Ann", 9)]
        >>> graph = motifs.load_graph(pd.DataFrame(rows, columns=["source", "target", "time"]))
        >>> [motifs.count(graph, "01 12 20", delta) for delta in (4, 5, 8)]
        [0, 1, 2]
    """
    problem = pose(graph, motif, delta, ties, directed)
    if callable(method):
        if "seed" in options_of(method):
            raise WorkbenchError(
                f"{name_of(method)} takes a seed, so it is an estimator; pass it to estimate."
            )
        return int(call_method(method, problem, threads=thread_count(threads), time_limit_s=math.inf).count)
    with Workers(threads, title="counting" if progress else "") as workers:
        matches = count_exactly(problem, workers, method)
    assert matches is not None
    return matches // problem.times_found


def count_exactly(
    problem: Problem,
    workers: Workers,
    method: str = "trees",
    first_edges: range | None = None,
    most_steps: float = math.inf,
) -> int | None:
    """The matches that start at `first_edges`; None if time ran out, or it takes over `most_steps`."""
    return search_exactly(problem, workers, method, first_edges, most_steps)[0]


def search_exactly(
    problem: Problem, workers: Workers, method: str, first_edges: range | None, most_steps: float
) -> tuple[int | None, int]:
    """`count_exactly`, with the steps that it took."""
    one_of("exact method", method, METHODS)
    motif = problem.motif
    levels = plan_levels(motif, spanning_edges(motif) if method == "trees" else set(range(len(motif.edges))))
    firsts = range(problem.edges) if first_edges is None else first_edges
    problem.reach  # noqa: B018 - built once, before the threads ask for it
    block, lock, steps = max(1, len(firsts) // (32 * workers.threads)), threading.Lock(), 0
    workers.share_done = 0.0

    def count_block(start: int) -> int | None:
        nonlocal steps
        matches, search = 0, stretches(problem, levels, firsts[start : start + block])
        while steps <= most_steps and not workers.must_stop():
            if (stretch := next(search, None)) is None:
                return matches
            matches += stretch.matches
            with lock:
                steps += stretch.steps
                workers.share_done += stretch.first_edges / len(firsts)
        return None

    counts = workers.map(count_block, range(0, len(firsts), block))
    return None if None in counts else sum(filter(None, counts)), steps


def spanning_edges(motif: Motif, given: tuple[int, ...] = (0,)) -> set[int]:
    """The `given` edges, and the earliest others that join every vertex to them."""
    chosen = set(given)
    while len(reached := motif.roles_of(motif.connected_order(chosen))) < motif.vertices:
        chosen.add(next(j for j, ends in enumerate(motif.edges) if len(reached.intersection(ends)) == 1))
    return chosen


def plan_levels(motif: Motif, listed: set[int]) -> np.ndarray:
    """The table that `Search` describes, for a search that lists these edges and derives the others."""
    order = motif.connected_order(listed)
    derived, levels = [ends for j, ends in enumerate(motif.edges) if j not in listed], []
    for depth, j in enumerate(order):
        placed, known = order[:depth], motif.roles_of(order[: depth + 1])
        new = [end for end in (0, 1) if depth and motif.edges[j][end] not in motif.roles_of(placed)]
        previous = max((other for other in placed if other < j), default=-1)
        following = min((other for other in placed if other > j), default=-1)
        levels.append([j, previous, following, *(new or [-1]), any(map(known.issuperset, derived))])
    return np.array(levels, np.int64)


def stretches(
    problem: Problem,
    levels: np.ndarray,
    firsts: range,
    end: int | None = None,
    weighing: tuple[np.ndarray, np.ndarray] = (_UNWEIGHTED, _UNWEIGHTED),
) -> Iterator[Stretch]:
    """Search from each of `firsts`, pausing every few milliseconds."""
    partial, cursors = problem.new_partial(), scratch((len(levels), 2), 0)
    cursors[0] = firsts.start, firsts.stop
    search, depth = Search(levels, cursors, firsts.step, problem.edges if end is None else end, *weighing), 0
    while depth >= 0:
        position = int(cursors[0, 0])
        depth, matches, weighted, is_huge = advance(
            problem.index, problem.reach, partial, search, depth, _PAUSE_STEPS
        )
        steps = int(partial.steps[0])
        if is_huge:
            matches, steps = matches + derive_without_limit(problem, partial), steps + _PAUSE_STEPS // 4
        yield Stretch(matches, weighted, steps, (int(cursors[0, 0]) - position) // firsts.step)


def derive_without_limit(problem: Problem, partial: Partial) -> int:
    """DeriveCnt in Python's integers: the increasing chains through each motif edge's candidates."""
    previous, chains = partial.edge_at[:1], np.ones(1, object)
    for edge, (start, stop) in zip(partial.edge_at[1:], partial.cuts[1:], strict=True):
        current = problem.index.slots[start:stop] if edge < 0 else np.array([edge])
        followable_from = problem.reach[previous, TIE_HI] if problem.reach.shape[1] > TIE_HI else previous + 1
        running = np.concatenate([np.zeros(1, object), chains.cumsum()])
        previous, chains = current, running[np.searchsorted(followable_from, current, "right")]
    return chains.sum()
