"""A temporal graph: directed edges sorted by time, with their index."""

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.motifs.durations import Clock
from workbench.motifs.kernels.indexing import build_index
from workbench.motifs.kernels.lists import IN, OUT

MAX_GRAPH_EDGES = 500_000_000  # three lists of them must fit int32 slots


def check_size(edges: int) -> None:
    if edges > MAX_GRAPH_EDGES:
        raise WorkbenchError(f"The graph has {edges:,} edges, and the limit is {MAX_GRAPH_EDGES:,}.")


class TemporalGraph:
    """Get one from `load_graph` or `generate`.

    Attributes:
        num_vertices, num_edges: duplicates count, and self-loops do not, as they never match.
        self_loops: how many rows were self-loops.
    """

    def __init__(self, ends: np.ndarray, ticks: np.ndarray, ids: pd.Index, clock: Clock, name: str) -> None:
        """`ends` holds each row's source and target as places in `ids`. Neither array is changed."""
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

    def to_frame(self) -> pd.DataFrame:
        """The edges in time order. Times are in their own unit, and dates are seconds since 1970."""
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
