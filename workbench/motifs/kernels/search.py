"""The depth-first search behind both exact counters and PRESTO. It can pause after any step."""

from typing import NamedTuple

import numpy as np

from workbench.motifs.kernels.derive import LOOKUP_STEPS, Partial, derive, fits
from workbench.motifs.kernels.lists import (
    HI,
    IN,
    OUT,
    Index,
    after,
    as_int,
    before,
    cut,
    find_pair,
    helper,
    is_taken,
    kernel,
)

# The columns of `Search.levels`: the motif edge placed there, its nearest placed neighbours in motif
# order (-1: none later), which of its ends is a new vertex (-1: neither), and whether to call `fits`.
EDGE, PREVIOUS, NEXT, NEW_END, PRUNES = range(5)
_EXACT_IN_FLOAT = 2.0**53
_SCAN_BELOW = 24


class Search(NamedTuple):
    levels: np.ndarray
    cursors: np.ndarray  # by level, the next slot and the end; at level 0 these are positions
    stride: int  # between first edges
    end: int  # no match may reach this position
    # For PRESTO, a match counts 1 / (head[first edge] - tail[last edge]). Otherwise both are empty.
    head: np.ndarray
    tail: np.ndarray


@helper
def _candidates(
    index: Index, reach: np.ndarray, partial: Partial, level: np.ndarray, end: int, count_only: bool
) -> tuple[int, int, int]:
    """The slots to try at a level. With `count_only`, a count takes their place where that is quicker."""
    low = after(reach, partial.edge_at[level[PREVIOUS]])
    high = end if level[NEXT] < 0 else before(reach, partial.edge_at[level[NEXT]])
    source = partial.vertex_at[partial.motif[level[EDGE], OUT]]
    target = partial.vertex_at[partial.motif[level[EDGE], IN]]
    if level[NEW_END] < 0:
        edge_list = find_pair(index, source, target)
    else:
        edge_list = source if level[NEW_END] == IN else index.vertices + target
    start, stop = cut(index, edge_list, low, high)
    partial.steps[0] += LOOKUP_STEPS
    if not count_only or (level[NEW_END] >= 0 and stop - start < _SCAN_BELOW):
        return start, stop, 0
    count = stop - start
    for role in range(len(partial.vertex_at) if level[NEW_END] >= 0 else 0):
        used = partial.vertex_at[role]
        if used >= 0:
            pair = find_pair(index, used if source < 0 else source, used if target < 0 else target)
            first, last = cut(index, pair, low, high)
            count -= last - first
            partial.steps[0] += LOOKUP_STEPS
    return stop, stop, count


@kernel
def advance(
    index: Index, reach: np.ndarray, partial: Partial, search: Search, depth: int, steps: int
) -> tuple[int, int, float, bool]:
    """Go on from `depth` for about `steps`.

    Returns the depth to resume at (-1 when done), the matches found, their weighted sum, and whether the
    search paused on a partial match with too many completions for a float, which the caller must count.
    """
    levels, cursors, edge_at, vertex_at = search.levels, search.cursors, partial.edge_at, partial.vertex_at
    last_level, derives, weighs = len(levels) - 1, len(levels) < len(edge_at), len(search.head) > 0
    matches, weighted = 0, 0.0
    partial.steps[0] = 0
    while depth >= 0 and partial.steps[0] < steps and matches < 2**62:
        partial.steps[0] += 1
        j, new_end, cursor = levels[depth, EDGE], levels[depth, NEW_END], cursors[depth, 0]
        if new_end >= 0:
            vertex_at[partial.motif[j, new_end]] = -1
        if cursor >= cursors[depth, 1]:
            edge_at[j] = -1
            depth -= 1
            continue
        if depth == 0:
            edge = cursor
            cursors[0, 0] += search.stride
            vertex_at[0], vertex_at[1] = index.ends[edge, OUT], index.ends[edge, IN]
        else:
            edge = as_int(index.slots[cursor])
            cursors[depth, 0] += 1
            if new_end >= 0:
                vertex = as_int(index.ends[edge, new_end])
                if is_taken(vertex_at, vertex):
                    continue
                vertex_at[partial.motif[j, new_end]] = vertex
        edge_at[j] = edge
        end = min(search.end, as_int(reach[edge_at[0], HI]))
        if levels[depth, PRUNES] and not fits(index, reach, partial, end):
            continue
        if depth < last_level:
            depth += 1
            count_only = depth == last_level and not derives and not weighs
            start, stop, count = _candidates(index, reach, partial, levels[depth], end, count_only)
            cursors[depth, 0], cursors[depth, 1] = start, stop
            matches += count
            continue
        ways = derive(index, reach, partial, end) if derives else 1.0
        if weighs:
            weighted += ways / (search.head[edge_at[0]] - search.tail[edge_at[len(edge_at) - 1]])
        elif ways < _EXACT_IN_FLOAT:
            matches += int(ways)
        else:
            return depth, matches, weighted, True
    return depth, matches, weighted, False
