"""GEMM for a tall matrix and a small weight, and its weight gradient.

BLAS libraries are tuned for square shapes and cannot fuse a scaling or a sum; the cost model picks
between them and these. With `groups`, each block of x's columns meets its own block of the weight's.
"""

from typing import Any

import numpy as np
from torch import Tensor

from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.launch import Kernel, members_for, next_ticket, own_share, team_size
from workbench.gnn.kernels.rows import Dense, Finish, finish_block, plain_finish
from workbench.gnn.kernels.simd import (
    LANES,
    LINE_FLOATS,
    floats,
    fma,
    inlined,
    keep_alive,
    lanes_of,
    load,
    prefetch,
    present,
    shifted,
    spread,
    store,
    total,
    zeros1,
    zeros2,
)
from workbench.gnn.tape import taped

MOST_WEIGHT_ELEMENTS = 2**21  # each thread packs its own copy of the weight
_TILE_ROWS = 6  # by 2 registers: 12 accumulators, which fit AVX2's 16 registers
_CHUNK_FLOATS = 2**15  # of x: long enough for the processor's own prefetching to catch on
_CHUNKS_PER_MEMBER = 12
_PREFETCH_FLOATS = 768
_PANEL_GROUP_FLOATS = 2**16  # as much of the weight as stays in the second-level cache
_REDUCED_ROWS = 64
_STRIP_COLUMNS = 48  # whole tiles and whole registers
_TWO_COLUMN_CHUNK_ROWS = 512


@inlined
def _panel_width(width: int) -> int:
    return LANES if width <= LANES else 2 * LANES


@inlined
def _aligned(buffer: np.ndarray) -> Any:
    return floats((np.int64(buffer.ctypes.data) + 63) & -64)


@inlined
def _finish_row(sums: Any, finish: Finish, out: Dense, row: int, at: int, count: int) -> None:
    if present(finish.row_scale):
        sums = sums * spread(finish.row_scale[row], sums)
    if count >= lanes_of(sums):  # a masked store is slow on some processors
        finish_block(sums, finish, out, row, at, lanes_of(sums))
    else:
        finish_block(sums, finish, out, row, at, count)


@inlined
def _tile(
    zeros: Any, a: Dense, a_step: int, panel: Any, depth: int, soon: Any,
    finish: Finish, out: Dense, row: int, rows: int, at: int, count: int,
) -> None:  # fmt: skip
    """Up to six rows of `a` times one packed panel. A tile at the edge repeats its last row."""
    lanes, last = lanes_of(zeros), rows - 1
    r0, r1, r2 = row * a.stride, min(row + 1, last) * a.stride, min(row + 2, last) * a.stride
    r3, r4, r5 = min(row + 3, last) * a.stride, min(row + 4, last) * a.stride, min(row + 5, last) * a.stride
    c0 = c1 = c2 = c3 = c4 = c5 = zeros
    for below in range(_TILE_ROWS, 2 * _TILE_ROWS):  # else a shallow product waits for its stores
        for line in range(0, lanes, LINE_FLOATS):
            prefetch(out.data, (row + below) * out.stride + at + line)
    for k in range(depth):
        prefetch(soon, k * _TILE_ROWS)
        b, step = load(panel, k * lanes, lanes, zeros), k * a_step
        c0 = fma(spread(a.data[r0 + step], b), b, c0)
        c1 = fma(spread(a.data[r1 + step], b), b, c1)
        c2 = fma(spread(a.data[r2 + step], b), b, c2)
        c3 = fma(spread(a.data[r3 + step], b), b, c3)
        c4 = fma(spread(a.data[r4 + step], b), b, c4)
        c5 = fma(spread(a.data[r5 + step], b), b, c5)
    _finish_row(c0, finish, out, row, at, count)
    if row + 1 < rows:
        _finish_row(c1, finish, out, row + 1, at, count)
    if row + 2 < rows:
        _finish_row(c2, finish, out, row + 2, at, count)
    if row + 3 < rows:
        _finish_row(c3, finish, out, row + 3, at, count)
    if row + 4 < rows:
        _finish_row(c4, finish, out, row + 4, at, count)
    if row + 5 < rows:
        _finish_row(c5, finish, out, row + 5, at, count)


@inlined
def _tiles(
    a: Dense, a_step: int, packed: Any, depth: int, width: int, soon: Any, soon_stride: int,
    finish: Finish, out: Dense, first: int, last: int,
) -> None:  # fmt: skip
    """Rows `first:last` of `a` times a packed matrix, while the lines at `soon` are fetched."""
    panel_width = _panel_width(width)
    group_width = max(1, _PANEL_GROUP_FLOATS // (depth * panel_width)) * panel_width
    for group in range(0, width, group_width):
        for row in range(first, last, _TILE_ROWS):
            ahead = shifted(soon, row * soon_stride)
            for at in range(group, min(group + group_width, width), panel_width):
                panel = shifted(packed, at * depth)
                if panel_width == LANES:
                    _tile(zeros1(), a, a_step, panel, depth, ahead, finish, out, row, last, at, width - at)
                else:
                    _tile(zeros2(), a, a_step, panel, depth, ahead, finish, out, row, last, at, width - at)


@Kernel
def _gemm(
    team: int, _member: int, rows: int, depth: int, width: int, groups: int, x: int,
    weight: int, weight_row_step: int, weight_column_step: int, left: int, addend: int, bias: int, out: int,
) -> None:  # fmt: skip
    panel_width = _panel_width(width)
    padded = (width + panel_width - 1) // panel_width * panel_width
    buffer = np.zeros(groups * padded * depth + 16, np.float32)
    packed = _aligned(buffer)
    for group in range(groups):
        for column in range(width):
            source = shifted(floats(weight), (group * width + column) * weight_column_step)
            target = (group * padded + column - column % panel_width) * depth + column % panel_width
            for k in range(depth):
                packed[target + k * panel_width] = source[k * weight_row_step]
    wanted = min(max(16 * _TILE_ROWS, _CHUNK_FLOATS // depth), rows // (_CHUNKS_PER_MEMBER * team_size(team)))
    chunk_rows = (wanted // _TILE_ROWS + 1) * _TILE_ROWS
    first = next_ticket(team) * chunk_rows
    while first < rows:
        for group in range(groups):
            at = group * width
            a = Dense(shifted(floats(x), group * depth), groups * depth)
            finish = Finish(floats(left), floats(0), shifted(floats(addend), at), shifted(floats(bias), at))
            _tiles(
                a, 1, shifted(packed, group * padded * depth), depth, width,
                shifted(a.data, max(_PREFETCH_FLOATS, _TILE_ROWS * a.stride)), a.stride,
                finish, Dense(shifted(floats(out), at), groups * width),
                first, min(first + chunk_rows, rows),
            )  # fmt: skip
        first = next_ticket(team) * chunk_rows
    keep_alive(buffer)


@Kernel
def _two_column_gemm(
    team: int, _member: int, rows: int, depth: int, groups: int, x: int, columns: int, out: int
) -> None:
    """Attention's scores. A tile would be mostly padding, so these are dot products."""
    zeros, whole = zeros2(), depth - depth % (2 * LANES)
    first = next_ticket(team) * _TWO_COLUMN_CHUNK_ROWS
    while first < rows:
        for group in range(groups):
            u, v = (
                shifted(floats(columns), 2 * group * depth),
                shifted(floats(columns), (2 * group + 1) * depth),
            )
            for row in range(first, min(first + _TWO_COLUMN_CHUNK_ROWS, rows)):
                source, with_u, with_v = shifted(floats(x), (row * groups + group) * depth), zeros, zeros
                for at in range(0, whole, 2 * LANES):
                    part = load(source, at, 2 * LANES, zeros)
                    with_u = fma(part, load(u, at, 2 * LANES, zeros), with_u)
                    with_v = fma(part, load(v, at, 2 * LANES, zeros), with_v)
                if whole < depth:
                    part = load(source, whole, depth - whole, zeros)
                    with_u = fma(part, load(u, whole, depth - whole, zeros), with_u)
                    with_v = fma(part, load(v, whole, depth - whole, zeros), with_v)
                floats(out)[2 * (row * groups + group)] = total(with_u)
                floats(out)[2 * (row * groups + group) + 1] = total(with_v)
        first = next_ticket(team) * _TWO_COLUMN_CHUNK_ROWS


@taped
def gemm(
    x: Tensor,
    weight: Tensor,
    groups: int = 1,
    left: Tensor | None = None,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`diag(left) x weight + addend + bias`. The weight may have any strides."""
    rows, (depth, columns) = x.shape[0], weight.shape
    out = new_floats(rows, columns) if out is None else out
    if columns == 2 * groups and left is addend is bias is None:
        _two_column_gemm(members_for(x.numel()), rows, depth, groups, x, weight.t().contiguous(), out)
        return out
    members = members_for(rows * depth * columns // 4)
    _gemm(
        members, rows, depth, columns // groups, groups, x, weight, *weight.stride(), left, addend, bias, out
    )
    return out


@Kernel
def _weight_gradient(
    team: int,
    member: int,
    rows: int,
    depth: int,
    width: int,
    groups: int,
    x: int,
    grad: int,
    left: int,
    sums: int,
) -> None:
    panel_width = _panel_width(width)
    padded = (width + panel_width - 1) // panel_width * panel_width
    buffer = np.zeros((padded + _STRIP_COLUMNS) * _REDUCED_ROWS + 16, np.float32)
    packed = _aligned(buffer)
    strip = shifted(packed, padded * _REDUCED_ROWS)
    own_sums = shifted(floats(sums), member * depth * groups * width)
    start, stop = own_share(team, member, rows)
    for first in range(start, stop, _REDUCED_ROWS):
        count = min(_REDUCED_ROWS, stop - first)
        for group in range(groups):
            for i in range(count):
                scale = spread(floats(left)[first + i] if present(floats(left)) else np.float32(1), zeros1())
                source = shifted(floats(grad), ((first + i) * groups + group) * width)
                for at in range(0, width, LANES):
                    prefetch(source, _REDUCED_ROWS * groups * width + at)
                    target = (at - at % panel_width) * count + i * panel_width + at % panel_width
                    store(packed, target, LANES, load(source, at, width - at, zeros1()) * scale)
            block = shifted(floats(x), (first * groups + group) * depth)
            soon = shifted(block, _REDUCED_ROWS * groups * depth + group * depth * (_REDUCED_ROWS - 1))
            for k in range(0, depth, _STRIP_COLUMNS):
                # Rows of x lie a power of two apart and would evict each other, so copy a strip of them.
                for i in range(count):
                    for at in range(0, _STRIP_COLUMNS, LANES):
                        part = load(block, i * groups * depth + k + at, depth - k - at, zeros1())
                        store(strip, i * _STRIP_COLUMNS + at, LANES, part)
                out = Dense(shifted(own_sums, (k * groups + group) * width), groups * width)
                _tiles(
                    Dense(strip, 1), _STRIP_COLUMNS, packed, count, width,
                    shifted(soon, k * _REDUCED_ROWS), _REDUCED_ROWS,
                    plain_finish(out.data, floats(0)), out, 0, min(_STRIP_COLUMNS, depth - k),
                )  # fmt: skip
    keep_alive(buffer)


def weight_gradient(x: Tensor, grad: Tensor, groups: int = 1, left: Tensor | None = None) -> Tensor:
    """`x.T diag(left) grad`."""
    rows, depth, columns = x.shape[0], x.shape[1] // groups, grad.shape[1]
    members = members_for(rows * depth * columns // 4)
    sums = new_floats(members, depth, columns).zero_()
    _weight_gradient(members, rows, depth, columns // groups, groups, x, grad, left, sums)
    return sums.sum(0)
