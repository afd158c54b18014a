"""The two passes that a tree's weights are made of."""

from typing import NamedTuple

import numpy as np

from workbench.motifs.kernels.lists import HI, LO, Index, after, as_int, before, helper, kernel


class Windows(NamedTuple):
    """TIMEST's sliding windows. Time is cut into cells of delta, and a window is two cells.

    The even windows form layer 0 and the odd ones layer 1, so an edge is in one window of each layer.
    With no windows both arrays are empty, and there is one layer.
    """

    cell_of: np.ndarray  # by position
    fences: np.ndarray  # by cell and layer, the window's first position and its end


@helper
def side_of(reach: np.ndarray, windows: Windows, layer: int, edge: int, later: bool) -> tuple[int, int]:
    """The positions that may play a child of `edge`."""
    if later:
        low, high = after(reach, edge), as_int(reach[edge, HI])
    else:
        low, high = as_int(reach[edge, LO]), before(reach, edge)
    if len(windows.cell_of):
        cell = windows.cell_of[edge]
        low = max(low, as_int(windows.fences[cell, layer, 0]))
        high = min(high, as_int(windows.fences[cell, layer, 1]))
    return low, high


@kernel
def add_range_sums(
    index: Index,
    reach: np.ndarray,
    windows: Windows,
    layer: int,
    later: bool,
    shift: int,
    reverse: bool,
    prefix: np.ndarray,
    base: int,
    sign: int,
    sums: np.ndarray,
    first_list: int,
    last_list: int,
) -> None:
    """For each edge of some lists, add to `sums` the weight of a partner list on one side of that edge.

    The partner is the list `shift` further on, or the reverse pair. `prefix` sums its weights from slot
    `base`; if it is empty, all weigh 1. Both lists are sorted, so two pointers replace binary searches.
    """
    slots, starts = index.slots, index.starts
    for own in range(first_list, last_list):
        partner = as_int(index.reverse[own - 2 * index.vertices]) if reverse else own + shift
        start = stop = as_int(starts[partner])
        end = starts[partner + 1]
        for slot in range(starts[own], starts[own + 1] if start < end else 0):
            edge = as_int(slots[slot])
            low, high = side_of(reach, windows, layer, edge, later)
            while start < end and slots[start] < low:
                start += 1
            while stop < end and slots[stop] < high:
                stop += 1
            sums[edge] += sign * (prefix[stop - base] - prefix[start - base] if len(prefix) else stop - start)


@kernel
def fill_prefix(weights: np.ndarray, scale: float, order: np.ndarray, prefix: np.ndarray) -> None:
    """Running sums of the scaled weights, rounded up, in `order` (if empty, as they stand).

    As integers they subtract exactly, and no weight, however small beside the others, becomes zero.
    """
    total = prefix[0] = 0
    for i in range(len(weights)):
        total += as_int(np.ceil(weights[as_int(order[i]) if len(order) else i] * scale))
        prefix[i + 1] = total
