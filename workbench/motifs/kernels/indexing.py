"""Building a graph's lists, by counting sorts, and each edge's reach in time."""

import numpy as np

from workbench.motifs.kernels.lists import IN, OUT, Index, as_int, find_pair, kernel


def build_index(ends: np.ndarray, vertices: int) -> Index:
    """`ends` holds int32 sources and targets, sorted by time."""
    edges = len(ends)
    slots = np.empty(3 * edges, np.int32)
    by_source, by_target, by_pair = slots[:edges], slots[edges : 2 * edges], slots[2 * edges :]
    starts = np.zeros((2, vertices + 1), np.int32)
    for end in (OUT, IN):
        starts[end, 1:] = np.bincount(ends[:, end], minlength=vertices).cumsum()
    by_pair[:] = np.arange(edges, dtype=np.int32)
    _distribute(ends, OUT, by_pair, starts[OUT].copy(), by_source)
    _distribute(ends, IN, by_pair, starts[IN].copy(), by_target)
    _distribute(ends, OUT, by_target, starts[OUT].copy(), by_pair)

    pair_of, pair_start, pair_target = (np.empty(edges, np.int32) for _ in range(3))
    first_pair = np.empty(vertices + 1, np.int32)
    pairs = _number_pairs(ends, by_pair, starts[OUT], pair_of, first_pair, pair_start, pair_target)
    closing = np.full(2, 3 * edges)
    all_starts = [starts[OUT, :-1], starts[IN, :-1] + edges, pair_start[:pairs] + 2 * edges, closing]
    index = Index(
        vertices,
        ends,
        slots,
        np.concatenate(all_starts, dtype=np.int32),
        pair_of,
        first_pair,
        pair_target[:pairs].copy(),
        np.empty(pairs, np.int32),
    )
    _find_reverses(index)
    return index


@kernel
def _distribute(ends: np.ndarray, end: int, order: np.ndarray, cursor: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(order)):
        vertex = ends[order[i], end]
        out[cursor[vertex]] = order[i]
        cursor[vertex] += 1


@kernel
def _number_pairs(
    ends: np.ndarray,
    by_pair: np.ndarray,
    starts: np.ndarray,
    pair_of: np.ndarray,
    first_pair: np.ndarray,
    pair_start: np.ndarray,
    pair_target: np.ndarray,
) -> int:
    vertices, pairs = len(starts) - 1, 0
    for source in range(vertices):
        first_pair[source] = pairs
        for slot in range(starts[source], starts[source + 1]):
            target = ends[by_pair[slot], IN]
            if slot == starts[source] or target != pair_target[pairs - 1]:
                pair_start[pairs], pair_target[pairs] = slot, target
                pairs += 1
            pair_of[by_pair[slot]] = 2 * vertices + pairs - 1
    first_pair[vertices] = pairs
    return pairs


@kernel
def _find_reverses(index: Index) -> None:
    for source in range(index.vertices):
        for pair in range(index.first_pair[source], index.first_pair[source + 1]):
            index.reverse[pair] = find_pair(index, as_int(index.pair_target[pair]), source)


@kernel
def fill_reach(ticks: np.ndarray, delta: int, reach: np.ndarray, column: int) -> None:
    """Two columns: the first position within `delta` before each edge, and the end of those after it.

    `ticks` and `delta` are unsigned, so that a difference is right even where it passes 2**63.
    """
    low = high = 0
    for edge in range(len(ticks)):
        while ticks[edge] - ticks[low] > delta:
            low += 1
        while high < len(ticks) and ticks[high] - ticks[edge] <= delta:
            high += 1
        reach[edge, column], reach[edge, column + 1] = low, high
