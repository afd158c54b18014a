"""SpMM and the two kinds of SDDMM."""

import numpy as np
from torch import Tensor

from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.launch import Kernel, members_for
from workbench.gnn.kernels.rows import Csr, Dense, Finish, dot_rows, multiply_rows, next_rows
from workbench.gnn.kernels.simd import floats, ints, present
from workbench.gnn.pattern import Pattern
from workbench.gnn.tape import taped


@Kernel
def _spmm(
    team: int, _member: int, rows: int, width: int, indptr: int, columns: int, values: int, x: int,
    left: int, right: int, own: int, addend: int, bias: int, out: int,
) -> None:  # fmt: skip
    matrix = Csr(ints(indptr), ints(columns), floats(values), floats(right))
    finish = Finish(floats(left), floats(own), floats(addend), floats(bias))
    first, last = next_rows(team, matrix.indptr, rows)
    while first < rows:
        multiply_rows(first, last, width, matrix, Dense(floats(x), width), finish, Dense(floats(out), width))
        first, last = next_rows(team, matrix.indptr, rows)


@taped
def spmm(
    pattern: Pattern,
    values: Tensor | None,
    x: Tensor,
    left: Tensor | None = None,
    right: Tensor | None = None,
    own: Tensor | None = None,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`diag(left) A diag(right) x + diag(own) x + addend + bias`, in one pass."""
    rows, width = pattern.shape[0], x.shape[1]
    out = new_floats(rows, width) if out is None else out
    members = members_for((pattern.entries + rows) * width)
    _spmm(
        members, rows, width, pattern.indptr, pattern.columns, values, x, left, right, own, addend, bias, out
    )
    return out


@Kernel
def _entry_dots(
    team: int, _member: int, rows: int, width: int, indptr: int, columns: int, a: int, b: int, out: int
) -> None:
    first, last = next_rows(team, ints(indptr), rows)
    while first < rows:
        by_row, by_column = Dense(floats(a), width), Dense(floats(b), width)
        dot_rows(first, last, width, ints(indptr), ints(columns), by_row, by_column, floats(out))
        first, last = next_rows(team, ints(indptr), rows)


def entry_dots(pattern: Pattern, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T` at the pattern's entries."""
    out, width = new_floats(pattern.entries), a.shape[1]
    members = members_for(pattern.entries * width)
    _entry_dots(members, pattern.shape[0], width, pattern.indptr, pattern.columns, a, b, out)
    return out


@Kernel
def _scale_entries(
    team: int,
    _member: int,
    rows: int,
    indptr: int,
    columns: int,
    values: int,
    left: int,
    right: int,
    out: int,
) -> None:
    first, last = next_rows(team, ints(indptr), rows)
    while first < rows:
        for row in range(first, last):
            for entry in range(ints(indptr)[row], ints(indptr)[row + 1]):
                value = floats(values)[entry] if present(floats(values)) else np.float32(1)
                if present(floats(left)):
                    value *= floats(left)[row]
                if present(floats(right)):
                    value *= floats(right)[ints(columns)[entry]]
                floats(out)[entry] = value
        first, last = next_rows(team, ints(indptr), rows)


def scale_entries(
    pattern: Pattern, values: Tensor | None, left: Tensor | None, right: Tensor | None
) -> Tensor:
    """The values of `diag(left) A diag(right)`."""
    out, members = new_floats(pattern.entries), members_for(8 * pattern.entries)
    _scale_entries(members, pattern.shape[0], pattern.indptr, pattern.columns, values, left, right, out)
    return out
