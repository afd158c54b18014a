"""What every counter starts from: a graph, a motif, a window and a rule for ties."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from workbench.core.checks import of_type, one_of
from workbench.core.errors import WorkbenchError
from workbench.motifs.durations import Delta
from workbench.motifs.graph import TemporalGraph
from workbench.motifs.kernels.derive import Partial
from workbench.motifs.kernels.indexing import fill_reach
from workbench.motifs.kernels.lists import LO, TIE_HI, TIE_LO, Index
from workbench.motifs.kernels.weights import Windows
from workbench.motifs.patterns import Motif, MotifLike, parse_motif

TIE_RULES = ("input", "strict")
_CACHE_LINE_WORDS = 16
NO_WINDOWS = Windows(np.empty(0, np.int32), np.empty((0, 2, 2), np.int32))


@dataclass(frozen=True, eq=False)
class Problem:
    graph: TemporalGraph
    motif: Motif
    delta_ticks: int  # at most the graph's span
    strict: bool
    directed: bool = True  # if not, `graph` has each edge both ways

    @property
    def times_found(self) -> int:
        """Of each match. Without directions, a motif of two vertices finds it from either end."""
        return 1 if self.directed or self.motif.vertices > 2 else 2

    @property
    def index(self) -> Index:
        return self.graph._index

    @property
    def edges(self) -> int:
        return self.graph.num_edges

    def elapsed_ticks(self) -> np.ndarray:
        """Each edge's time since the first edge, unsigned."""
        ticks = self.graph._ticks.view(np.uint64)
        return ticks - ticks[:1]

    def reach_within(self, delta_ticks: int, strict: bool) -> np.ndarray:
        reach, ticks = np.empty((self.edges, 4 if strict else 2), np.int32), self.graph._ticks.view(np.uint64)
        fill_reach(ticks, np.uint64(delta_ticks), reach, LO)
        if strict:
            fill_reach(ticks, np.uint64(0), reach, TIE_LO)
        return reach

    @cached_property
    def reach(self) -> np.ndarray:
        reach = self.reach_within(self.delta_ticks, self.strict or not self.directed)
        if not (self.directed or self.strict):  # an edge ties with its own reverse, so no match holds both
            reach[:, TIE_LO] = np.arange(self.edges) & -2
            reach[:, TIE_HI] = reach[:, TIE_LO] + 2
        return reach

    @cached_property
    def windows(self) -> Windows:
        cell = self.elapsed_ticks() // np.uint64(max(self.delta_ticks, 1))
        opens = np.r_[True, cell[1:] != cell[:-1]]
        used, firsts = cell[opens], np.r_[np.flatnonzero(opens), self.edges]
        fences = np.empty((len(used), 2, 2), np.int32)
        for layer in (0, 1):
            window = used // 2 + used % 2 * layer
            for column, side in enumerate(("left", "right")):
                fences[:, layer, column] = firsts[window.searchsorted(window, side)]
        return Windows(opens.cumsum(dtype=np.int32) - 1, fences)

    def new_partial(self) -> Partial:
        length, longest = len(self.motif.edges), self.graph._longest_pair
        return Partial(
            motif=np.array(self.motif.edges, np.int64),
            edge_at=scratch((length,), -1),
            vertex_at=scratch((self.motif.vertices,), -1),
            cuts=scratch((length, 2), 0),
            ways=np.empty((2, longest + _CACHE_LINE_WORDS)),
            steps=scratch((1,), 0),
        )


def scratch(shape: tuple[int, ...], value: int) -> np.ndarray:
    """A small array on cache lines of its own, as threads that wrote to one line would stall each other."""
    padded = np.full(math.prod(shape) + 2 * _CACHE_LINE_WORDS, value, np.int64)
    return padded[_CACHE_LINE_WORDS:-_CACHE_LINE_WORDS].reshape(shape)


def pose(
    graph: TemporalGraph, motif: MotifLike, delta: Delta, ties: str = "input", directed: bool = True
) -> Problem:
    if not isinstance(graph, TemporalGraph):
        raise WorkbenchError(f"graph must come from motifs.load_graph, and is a {type(graph).__name__}.")
    one_of("rule for ties", ties, TIE_RULES)
    span = int(graph._ticks[-1]) - int(graph._ticks[0]) if graph.num_edges else 0
    parsed, delta_ticks = parse_motif(motif), min(graph._clock.ticks(delta), span)
    if of_type("directed", directed, bool | np.bool_, "True or False"):
        return Problem(graph, parsed, delta_ticks, ties == "strict")
    return Problem(graph._both_ways, parsed, delta_ticks, ties == "strict", directed=False)
