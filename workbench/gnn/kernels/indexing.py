"""Sorting edges into CSR, and comparing a graph with the one that was sorted."""

import numba
import numpy as np
import torch
from torch import Tensor

from workbench.gnn.kernels.launch import Kernel, members_for, next_ticket, own_share
from workbench.gnn.kernels.simd import ints
from workbench.gnn.tape import taped


@numba.njit(cache=True, nogil=True)
def counting_sort(
    targets: np.ndarray, sources: np.ndarray, rows: int, columns: int, drop_loops: bool, added_loops: int
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """The first edge out of range (or -1), and the `indptr`, `columns` and `origin` of a `Pattern`."""
    indptr = np.zeros(rows + 2, np.int32)
    for edge in range(len(targets)):
        target, source = targets[edge], sources[edge]
        if not (0 <= target < rows and 0 <= source < columns):
            return edge, indptr, indptr, indptr
        indptr[target + 2] += not (drop_loops and target == source)
    for row in range(rows):
        indptr[row + 2] += indptr[row + 1] + (row < added_loops)
    sorted_sources, origin = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.int32)
    position = 0
    for edge in range(len(targets) + added_loops):
        if edge < len(targets):
            target, source = targets[edge], sources[edge]
            if drop_loops and target == source:
                continue
        else:
            target = source = edge - len(targets)
        entry = indptr[target + 1]
        sorted_sources[entry], origin[entry] = source, position
        indptr[target + 1] += 1
        position += 1
    return -1, indptr[:-1], sorted_sources, origin


@Kernel
def _differ(team: int, member: int, words: int, a: int, b: int) -> None:
    """A member that finds a difference says so by drawing a ticket."""
    start, stop = own_share(team, member, words)
    for block in range(start, stop, 4096):
        bits = np.int32(0)
        for i in range(block, min(block + 4096, stop)):
            bits = np.int32(bits | (ints(a)[i] ^ ints(b)[i]))
        if bits:
            next_ticket(team)
            return


@taped
def same_contents(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if not (a.is_cpu and a.is_contiguous() and b.is_contiguous() and a.element_size() % 4 == 0):
        return torch.equal(a, b)
    words = a.nbytes // 4
    return not _differ(members_for(words), words, a, b)
