"""The inner loops over a range of CSR rows that SpMM, SDDMM, attention and sparse features share."""

from typing import Any, NamedTuple

import numpy as np

from workbench.gnn.kernels.launch import next_ticket, team_size
from workbench.gnn.kernels.simd import (
    LANES,
    LINE_FLOATS,
    floats,
    fma,
    inlined,
    lanes_of,
    load,
    prefetch,
    present,
    spread,
    store,
    total,
    zeros1,
    zeros2,
    zeros4,
    zeros8,
)

_ROW_COST_ENTRIES = 4  # finishing a row costs about as much as this many entries
_CHUNKS_PER_MEMBER = 12
_MOST_CHUNK_ENTRIES = 16_384
_PREFETCH_ENTRIES = 8


class Csr(NamedTuple):
    indptr: Any
    columns: Any
    values: Any  # optional
    column_scale: Any  # optional


class Dense(NamedTuple):
    data: Any
    stride: int


class Finish(NamedTuple):
    """What happens to a row's sum while it is still in registers. Every part is optional."""

    row_scale: Any
    own_scale: Any  # the weight of the operand's own row
    addend: Any  # laid out as the output, and may be the output
    bias: Any


@inlined
def plain_finish(addend: Any, bias: Any) -> Finish:
    return Finish(floats(0), floats(0), addend, bias)


@inlined
def _row_at_cost(indptr: Any, rows: int, cost: int) -> int:
    low, high = 0, rows
    while low < high:
        middle = (low + high) // 2
        if indptr[middle] + _ROW_COST_ENTRIES * middle < cost:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def next_rows(team: int, indptr: Any, rows: int) -> tuple[int, int]:
    """Claim a range of rows; ranges cost about the same. It starts at `rows` when none is left."""
    cost = indptr[rows] + _ROW_COST_ENTRIES * rows
    step = min(_MOST_CHUNK_ENTRIES, cost // (_CHUNKS_PER_MEMBER * team_size(team)) + 1)
    ticket = next_ticket(team)
    return _row_at_cost(indptr, rows, ticket * step), _row_at_cost(indptr, rows, (ticket + 1) * step)


@inlined
def finish_block(sums: Any, finish: Finish, out: Dense, row: int, at: int, count: int) -> None:
    if present(finish.addend):
        sums = sums + load(finish.addend, row * out.stride + at, count, sums)
    if present(finish.bias):
        sums = sums + load(finish.bias, at, count, sums)
    store(out.data, row * out.stride + at, count, sums)


@inlined
def _prefetch_row(like: Any, matrix: Csr, entry: int, end: int, x: Dense, at: int) -> None:
    ahead = matrix.columns[min(entry + _PREFETCH_ENTRIES, end - 1)] * x.stride + at
    for line in range(0, lanes_of(like), LINE_FLOATS):
        prefetch(x.data, ahead + line)


@inlined
def _multiply_block(
    zeros: Any, count: int, at: int, row: int, end: int, matrix: Csr, x: Dense, finish: Finish, out: Dense
) -> None:
    sums = zeros
    for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
        column = matrix.columns[entry]
        _prefetch_row(zeros, matrix, entry, end, x, at)
        weight = matrix.values[entry] if present(matrix.values) else np.float32(1)
        if present(matrix.column_scale):
            weight *= matrix.column_scale[column]
        sums = fma(spread(weight, zeros), load(x.data, column * x.stride + at, count, zeros), sums)
    if present(finish.row_scale):
        sums = sums * spread(finish.row_scale[row], zeros)
    if present(finish.own_scale):
        sums = fma(
            spread(finish.own_scale[row], zeros), load(x.data, row * x.stride + at, count, zeros), sums
        )
    finish_block(sums, finish, out, row, at, count)


@inlined
def multiply_rows(
    first: int, last: int, width: int, matrix: Csr, x: Dense, finish: Finish, out: Dense
) -> None:
    """Rows `first:last` of `matrix @ x`, the widest blocks of columns that fit in registers first."""
    end = matrix.indptr[last]
    at = 0
    while at + 8 * LANES <= width:
        for row in range(first, last):
            _multiply_block(zeros8(), 8 * LANES, at, row, end, matrix, x, finish, out)
        at += 8 * LANES
    if at + 4 * LANES <= width:
        for row in range(first, last):
            _multiply_block(zeros4(), 4 * LANES, at, row, end, matrix, x, finish, out)
        at += 4 * LANES
    if at + 2 * LANES <= width:
        for row in range(first, last):
            _multiply_block(zeros2(), 2 * LANES, at, row, end, matrix, x, finish, out)
        at += 2 * LANES
    while at < width:
        for row in range(first, last):
            _multiply_block(zeros1(), width - at, at, row, end, matrix, x, finish, out)
        at += LANES


@inlined
def _dot_block(
    zeros: Any, count: int, at: int, first: int, last: int, matrix: Csr, a: Dense, b: Dense, out: Any
) -> None:
    end = matrix.indptr[last]
    for row in range(first, last):
        own = load(a.data, row * a.stride + at, count, zeros)
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            _prefetch_row(zeros, matrix, entry, end, b, at)
            dot = total(own * load(b.data, matrix.columns[entry] * b.stride + at, count, zeros))
            out[entry] = out[entry] + dot if at else dot


@inlined
def dot_rows(
    first: int, last: int, width: int, indptr: Any, columns: Any, a: Dense, b: Dense, out: Any
) -> None:
    """`out[entry] = a[row] . b[column]` for the entries of rows `first:last`."""
    matrix, at = Csr(indptr, columns, floats(0), floats(0)), 0
    while at + 8 * LANES <= width:
        _dot_block(zeros8(), 8 * LANES, at, first, last, matrix, a, b, out)
        at += 8 * LANES
    while at + 2 * LANES <= width:
        _dot_block(zeros2(), 2 * LANES, at, first, last, matrix, a, b, out)
        at += 2 * LANES
    while at < width:
        _dot_block(zeros1(), width - at, at, first, last, matrix, a, b, out)
        at += LANES
