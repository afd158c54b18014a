"""Reading torch's sparse tensors, whose indices nothing has checked."""

import torch
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.gnn.pattern import Loops, Pattern, build_pattern


def sparse_parts(matrix: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
    """A CSR or COO matrix's index tensors and values."""
    if matrix.layout == torch.sparse_csr:
        return (matrix.crow_indices(), matrix.col_indices()), matrix.values()
    if not matrix.is_coalesced():
        raw = matrix._indices()
        if ((raw < 0) | (raw >= raw.new_tensor(matrix.shape)[:, None])).any():
            raise WorkbenchError(f"A sparse matrix of shape {tuple(matrix.shape)} has an index out of range.")
        matrix = matrix.coalesce()
    return (matrix.indices(),), matrix.values()


def rows_and_columns(indices: tuple[Tensor, ...], rows: int) -> tuple[Tensor, Tensor]:
    if len(indices) == 1:
        return indices[0][0], indices[0][1]
    indptr, columns = indices
    if len(indptr) != rows + 1 or indptr[0] != 0 or indptr[-1] != len(columns) or (indptr.diff() < 0).any():
        raise WorkbenchError(
            "A CSR matrix's row pointers are out of range: they must rise from 0 to its entries."
        )
    return torch.repeat_interleave(indptr.diff()), columns


def build_from_sparse(
    indices: tuple[Tensor, ...], shape: tuple[int, int], loops: Loops = Loops.KEEP
) -> Pattern:
    return build_pattern(*rows_and_columns(indices, shape[0]), shape, loops)
