"""A temporal graph: directed edges sorted by time, with their index."""

import copy
from fractions import Fraction
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.motifs.durations import Clock
from workbench.motifs.kernels.indexing import build_index
from workbench.motifs.kernels.lists import IN, OUT, PAIR

MAX_GRAPH_EDGES = 500_000_000  # three lists of them must fit int32 slots
MAX_GRAPH_VERTICES = 800_000_000  # two lists for each, and one for each pair, must have int32 numbers


def check_size(edges: int, vertices: int = 0) -> None:
    if edges > MAX_GRAPH_EDGES:
        raise WorkbenchError(f"The graph has {edges:,} edges, and the limit is {MAX_GRAPH_EDGES:,}.")
    if vertices > MAX_GRAPH_VERTICES:
        raise WorkbenchError(f"The graph has {vertices:,} vertices, and the limit is {MAX_GRAPH_VERTICES:,}.")


def _read_only_copy(values: np.ndarray) -> np.ndarray:
    """The kernels check no bounds, so users never hold the arrays that those read."""
    copied = values.copy()
    copied.flags.writeable = False
    return copied


class TemporalGraph:
    """Directed, timestamped edges, sorted and indexed once. Get one from `load_graph` or `generate`.

    In its arrays, which are read-only, vertices are numbered from 0. Edges are numbered from 0 in time
    order, and equal times keep the order of their rows.

    Attributes:
        name: of the file, the data set or the generated graph.
        num_vertices, num_edges: duplicate edges count. Self-loops are left out, as they never match.
        self_loops: how many rows were self-loops.

    Example:
        >>> import pandas as pd
        >>> from workbench import motifs
        >>> edges = pd.DataFrame({"source": [0, 1, 0], "target": [1, 2, 2], "time": [3, 9, 5]})
        >>> graph = motifs.load_graph(edges)
        >>> graph.sources.tolist(), graph.targets.tolist(), graph.ticks.tolist()
        ([0, 0, 1], [1, 2, 2], [3, 5, 9])
        >>> starts, edges = graph.by_target
        >>> edges[starts[2] : starts[3]].tolist()
        [1, 2]
    """

    def __init__(self, ends: np.ndarray, ticks: np.ndarray, ids: pd.Index, clock: Clock, name: str) -> None:
        """`ends` holds each row's source and target as places in `ids`. Neither array is changed."""
        check_size(len(ticks), len(ids))
        is_loop = ends[:, OUT] == ends[:, IN]
        self.self_loops = int(is_loop.sum())
        if self.self_loops:
            ends, ticks = ends[~is_loop], ticks[~is_loop]
        if (ticks[1:] < ticks[:-1]).any():
            order = np.argsort(ticks, kind="stable")
            ends, ticks = ends[order], ticks[order]
        self.name, self.num_vertices, self.num_edges = name, len(ids), len(ticks)
        self._ids, self._clock = ids, clock
        self._ticks = np.require(ticks, np.int64, ["C", "W"])
        self._index = build_index(np.require(ends, np.int32, ["C", "W"]), len(ids))
        self._longest_pair = int(np.diff(self._index.starts[2 * len(ids) :]).max())

    @cached_property
    def sources(self) -> np.ndarray:
        """Each edge's source vertex: int32, of shape (num_edges,)."""
        return _read_only_copy(self._index.ends[:, OUT])

    @cached_property
    def targets(self) -> np.ndarray:
        """Each edge's target vertex: int32, of shape (num_edges,)."""
        return _read_only_copy(self._index.ends[:, IN])

    @cached_property
    def ticks(self) -> np.ndarray:
        """Each edge's time, ascending: int64, of shape (num_edges,).

        Integer times are their own ticks. Fractions and dates are scaled to whole numbers.
        """
        return _read_only_copy(self._ticks)

    @cached_property
    def by_source(self) -> tuple[np.ndarray, np.ndarray]:
        """`(starts, edges)`: `edges[starts[v] : starts[v + 1]]` are those that leave v, ascending."""
        return self._lists(OUT, self.num_vertices)

    @cached_property
    def by_target(self) -> tuple[np.ndarray, np.ndarray]:
        """As `by_source`, for the edges that enter each vertex."""
        return self._lists(IN, self.num_vertices)

    @cached_property
    def by_pair(self) -> tuple[np.ndarray, np.ndarray]:
        """As `by_source`, with a list for each (source, target) that has edges, sorted by those two."""
        return self._lists(PAIR, len(self._index.pair_target))

    def _lists(self, family: int, lists: int) -> tuple[np.ndarray, np.ndarray]:
        starts = self._index.starts[family * self.num_vertices :][: lists + 1]
        edges = self._index.slots[starts[0] : starts[-1]]
        return _read_only_copy(starts - starts[0]), _read_only_copy(edges)

    @cached_property
    def _both_ways(self) -> "TemporalGraph":
        """Each edge, and right after it the same edge reversed."""
        ends = np.stack([self._index.ends, self._index.ends[:, ::-1]], axis=1).reshape(-1, 2)
        return TemporalGraph(ends, self._ticks.repeat(2), self._ids, self._clock, self.name)

    def _in_ticks(self) -> Self:
        """For one call of a user's method: its times are in ticks, and no change to it reaches this graph."""
        graph, unit_s = copy.copy(self), self._clock.unit_s
        graph._clock = Clock(Fraction(1), unit_s and unit_s / self._clock.ticks_per_unit)
        for array in ("sources", "targets", "ticks", "by_source", "by_target", "by_pair"):
            vars(graph).pop(array, None)
        return graph

    def to_frame(self) -> pd.DataFrame:
        """`source`, `target` and `time` in time order, with your ids. Dates become seconds since 1970."""
        ends, per_unit = self._index.ends, self._clock.ticks_per_unit
        times = self._ticks.copy() if per_unit == 1 else self._ticks / float(per_unit)
        return pd.DataFrame(
            {"source": self._ids[ends[:, OUT]], "target": self._ids[ends[:, IN]], "time": times}
        )

    def __repr__(self) -> str:
        loops = f", {self.self_loops:,} self-loops set aside" if self.self_loops else ""
        return (
            f"TemporalGraph({self.name!r}: {self.num_vertices:,} vertices, {self.num_edges:,} edges{loops})"
        )
