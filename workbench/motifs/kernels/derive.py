"""DeriveCnt: in how many ways the edges not yet placed complete a partial match."""

from typing import NamedTuple

import numpy as np

from workbench.motifs.kernels.lists import Index, after, as_int, before, find_pair, first_from, helper

# Work is counted in steps of very roughly 10 ns. Decisions rest on these, which no clock or thread changes.
LOOKUP_STEPS = 4


class Partial(NamedTuple):
    """One thread's partial match. The motif's first edge is always placed."""

    motif: np.ndarray  # source and target roles, by motif edge
    edge_at: np.ndarray  # the position that plays each motif edge, or -1
    vertex_at: np.ndarray  # the vertex that plays each role, or -1
    cuts: np.ndarray  # for each edge not placed, the slots that can play it
    ways: np.ndarray  # two rows, as long as the longest pair list
    steps: np.ndarray  # one counter


@helper
def fits(index: Index, reach: np.ndarray, partial: Partial, end: int) -> bool:
    """Whether the edges whose vertices are fixed can fall in order before position `end`.

    Each takes the earliest edge that it can, which also sets the start of its cut.
    """
    position = after(reach, partial.edge_at[0])
    for j in range(1, len(partial.edge_at)):
        edge = partial.edge_at[j]
        if edge < 0:
            source, target = partial.vertex_at[partial.motif[j, 0]], partial.vertex_at[partial.motif[j, 1]]
            if source < 0 or target < 0:
                continue
            partial.steps[0] += LOOKUP_STEPS
            pair = find_pair(index, source, target)
            stop = as_int(index.starts[pair + 1])
            slot = first_from(index.slots, as_int(index.starts[pair]), stop, position)
            if slot == stop:
                return False
            partial.cuts[j, 0], partial.cuts[j, 1] = slot, stop
            edge = as_int(index.slots[slot])
        if edge < position or edge >= end:
            return False
        position = after(reach, edge)
    return True


@helper
def derive(index: Index, reach: np.ndarray, partial: Partial, end: int) -> float:
    """The number of completions, once every vertex is fixed and `fits` has passed. Exact below 2**53.

    Going backwards, ways[j][i] counts the chains from motif edge j to the end of its gap that start at
    the i-th slot of j's cut or later.
    """
    slots, edge_at, cuts, ways = index.slots, partial.edge_at, partial.cuts, partial.ways
    total, ends_gap = 1.0, True
    for j in range(len(edge_at) - 1, 0, -1):
        if edge_at[j] >= 0:
            end, ends_gap = before(reach, edge_at[j]), True
            continue
        start, starts_gap = cuts[j, 0], edge_at[j - 1] >= 0
        stop = cuts[j, 1] = first_from(slots, start, cuts[j, 1], end)
        end, row = before(reach, as_int(slots[stop - 1])), j & 1
        partial.steps[0] += 2 + (0 if starts_gap and ends_gap else (stop - start) >> 1)
        chains = float(stop - start) if ends_gap else 0.0
        if not ends_gap:
            next_start, follower = cuts[j + 1, 0], cuts[j + 1, 1] - 1
            for slot in range(stop - 1, start - 1, -1):
                least = after(reach, as_int(slots[slot]))
                while follower > next_start and slots[follower - 1] >= least:
                    follower -= 1
                chains += ways[1 - row, follower - next_start]
                ways[row, slot - start] = chains
        elif not starts_gap:
            for slot in range(start, stop):
                ways[row, slot - start] = stop - slot
        if starts_gap:
            total *= chains
        ends_gap = False
    return total
