"""GEMM for features that are stored dense but are mostly zero, such as bags of words.

The non-zeros are found afresh at each call, so input dropout needs no cache and none can go stale.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.launch import Kernel, members_for, next_ticket, own_share
from workbench.gnn.kernels.rows import Csr, Dense, Finish, multiply_rows
from workbench.gnn.kernels.simd import (
    LANES,
    append_nonzeros,
    floats,
    fma,
    inlined,
    ints,
    keep_alive,
    load,
    longs,
    lowest_bit,
    nonzero_bits,
    prefetch,
    present,
    shifted,
    spread,
    store,
    zeros1,
    zeros2,
    zeros4,
)

_CHUNK_ROWS = 32
_PREFETCH_FLOATS = 1024
_SAMPLED_ROWS = 16


@inlined
def _compress_by_bits(row: Any, depth: int, columns: Any, values: Any, count: int) -> int:
    """Append a row's non-zeros to `columns` and `values`, and return the new count."""
    for at in range(0, depth, 4 * LANES):
        for line in range(0, 4 * LANES, 16):
            prefetch(row, at + line + _PREFETCH_FLOATS)
        bits = nonzero_bits(load(row, at, depth - at, zeros4()))
        while bits:
            column = at + lowest_bit(bits)
            columns[count], values[count] = column, row[column]
            count += 1
            bits &= bits - 1
    return count


@inlined
def _compress_by_vectors(row: Any, depth: int, columns: Any, values: Any, count: int) -> int:
    """The same with no branch to mispredict."""
    whole = depth - depth % LANES
    for at in range(0, whole, LANES):
        prefetch(row, at + _PREFETCH_FLOATS)
        count = append_nonzeros(load(row, at, LANES, zeros1()), at, columns, values, count)
    return append_nonzeros(load(row, whole, depth - whole, zeros1()), whole, columns, values, count)


_compress = _compress_by_vectors if LANES == 16 else _compress_by_bits


@Kernel
def _gemm(
    team: int, _member: int, rows: int, depth: int, width: int, x: int, weight: int,
    left: int, addend: int, bias: int, out: int,
) -> None:  # fmt: skip
    room = _CHUNK_ROWS * depth + LANES
    buffer = np.empty(2 * room + _CHUNK_ROWS + 1, np.int32)
    values, columns = floats(buffer.ctypes.data), shifted(ints(buffer.ctypes.data), room)
    indptr = shifted(columns, room)
    indptr[0] = 0
    first = next_ticket(team) * _CHUNK_ROWS
    while first < rows:
        count = min(_CHUNK_ROWS, rows - first)
        for i in range(count):
            indptr[i + 1] = _compress(
                shifted(floats(x), (first + i) * depth), depth, columns, values, indptr[i]
            )
        finish = Finish(
            shifted(floats(left), first), floats(0), shifted(floats(addend), first * width), floats(bias)
        )
        chunk, chunk_out = (
            Csr(indptr, columns, values, floats(0)),
            Dense(shifted(floats(out), first * width), width),
        )
        multiply_rows(0, count, width, chunk, Dense(floats(weight), width), finish, chunk_out)
        first = next_ticket(team) * _CHUNK_ROWS
    keep_alive(buffer)


def gemm(
    x: Tensor,
    weight: Tensor,
    left: Tensor | None = None,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`diag(left) x weight + addend + bias`."""
    rows, (depth, width) = x.shape[0], weight.shape
    out = new_floats(rows, width) if out is None else out
    _gemm(members_for(x.numel()), rows, depth, width, x, weight.contiguous(), left, addend, bias, out)
    return out


@inlined
def _scatter(
    zeros: Any,
    lanes: int,
    at: int,
    grad_row: Any,
    scale: float,
    columns: Any,
    values: Any,
    count: int,
    sums: Dense,
) -> None:
    scaled = load(grad_row, at, lanes, zeros) * spread(scale, zeros)
    for i in range(count):
        target = columns[i] * sums.stride + at
        store(
            sums.data,
            target,
            lanes,
            fma(spread(values[i], zeros), scaled, load(sums.data, target, lanes, zeros)),
        )


@Kernel
def _weight_gradient(
    team: int, member: int, rows: int, depth: int, width: int, x: int, grad: int, left: int, sums: int
) -> None:
    buffer = np.empty(2 * (depth + LANES), np.int32)
    values, columns = floats(buffer.ctypes.data), shifted(ints(buffer.ctypes.data), depth + LANES)
    own_sums = shifted(floats(sums), member * depth * width)
    start, stop = own_share(team, member, rows)
    for row in range(start, stop):
        count = _compress(shifted(floats(x), row * depth), depth, columns, values, 0)
        scale = floats(left)[row] if present(floats(left)) else np.float32(1)
        source, whole = shifted(floats(grad), row * width), width - width % (2 * LANES)
        for at in range(0, whole, 2 * LANES):
            _scatter(zeros2(), 2 * LANES, at, source, scale, columns, values, count, Dense(own_sums, width))
        for at in range(whole, width, LANES):
            _scatter(zeros1(), width - at, at, source, scale, columns, values, count, Dense(own_sums, width))
    keep_alive(buffer)


def weight_gradient(x: Tensor, grad: Tensor, left: Tensor | None = None) -> Tensor:
    """`x.T diag(left) grad`."""
    (rows, depth), width, members = x.shape, grad.shape[1], members_for(x.numel())
    sums = new_floats(members, depth, width).zero_()
    _weight_gradient(members, rows, depth, width, x, grad, left, sums)
    return sums.sum(0)


@Kernel
def _count_sampled(_team: int, _member: int, rows: int, depth: int, x: int, count: int) -> None:
    found = 0
    for sample in range(_SAMPLED_ROWS):
        row = shifted(floats(x), sample * rows // _SAMPLED_ROWS * depth)
        for column in range(depth):
            found += row[column] != 0
    longs(count)[0] = found


def sampled_density(x: Tensor) -> float:
    """The share of non-zeros in a few rows. It steers a choice between equal programs, nothing more."""
    count = torch.empty(1, dtype=torch.int64, device="cpu")
    _count_sampled(1, *x.shape, x, count)
    return int(count) / (_SAMPLED_ROWS * x.shape[1])
