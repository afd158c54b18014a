"""Graph attention, fused. Only the coefficients (heads x entries) are kept for the backward pass.

Shapes: `scores` is nodes x heads x 2, a node's score as a source and as a target. `x` has a block of
columns for each head or, if `shared`, one block for all. `keep` (heads x entries) is a dropout mask.
"""

import struct
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.launch import Kernel, members_for
from workbench.gnn.kernels.rows import Csr, Dense, Finish, dot_rows, multiply_rows, next_rows, plain_finish
from workbench.gnn.kernels.simd import (
    LANES,
    exp,
    first_of,
    floats,
    fma,
    inlined,
    ints,
    keep_alive,
    largest,
    load,
    present,
    shifted,
    spread,
    store,
    total,
    where_greater,
    zeros1,
    zeros2,
)
from workbench.gnn.pattern import Pattern
from workbench.gnn.tape import taped

_SAFE_LOGIT = 30.0  # within this, no sum of exponentials overflows or vanishes
_OVERRUN = 2 * LANES


def _bits_of(value: float) -> int:
    """A kernel takes integers only."""
    return struct.unpack("i", struct.pack("f", value))[0]


@inlined
def _spread_bits(bits: int) -> Any:
    return spread(np.int32(bits).view(np.float32), zeros1())


@inlined
def _gather_source_scores(begin: int, end: int, columns: Any, scores: Dense, out: Any) -> None:
    for entry in range(begin, end):
        out[entry] = scores.data[columns[entry] * scores.stride]


@inlined
def _logits(sources: Any, entry: int, count: int, target: Any, slope: Any) -> Any:
    raw = load(sources, entry, count, zeros1()) + target
    return first_of(count, where_greater(raw, zeros1(), raw, raw * slope), spread(-np.inf, raw))


@inlined
def _softmax_row(begin: int, end: int, sources: Any, target: Any, slope: Any, out: Any) -> None:
    """With the row's peak taken off first, which is safe for any scores."""
    peaks, sums = spread(-np.inf, target), zeros1()
    for entry in range(begin, end, LANES):
        logits = _logits(sources, entry, end - entry, target, slope)
        peaks = where_greater(logits, peaks, logits, peaks)
    peak = spread(largest(peaks), peaks)
    for entry in range(begin, end, LANES):
        powers = exp(_logits(sources, entry, end - entry, target, slope) - peak)
        sums = sums + powers
        store(out, entry, end - entry, powers)
    share = spread(np.float32(1) / total(sums), sums)
    for entry in range(begin, end, LANES):
        store(out, entry, end - entry, load(out, entry, end - entry, share) * share)


@inlined
def _softmax_rows(
    first: int, last: int, indptr: Any, sources: Any, targets: Dense, slope: Any, powers: Any, shares: Any
) -> None:
    """A coefficient is its entry's power times its row's share.

    Short rows waste most of a vector, so the exponentials are taken in one sweep across the rows.
    """
    begin, end, zeros = indptr[first], indptr[last], zeros1()
    for row in range(first, last):
        target = spread(targets.data[row * targets.stride], zeros)
        store(powers, indptr[row], 2 * LANES, spread(targets.data[row * targets.stride], zeros2()))
        for entry in range(indptr[row] + 2 * LANES, indptr[row + 1], LANES):
            store(powers, entry, LANES, target)  # what runs over, the next row overwrites
    extreme = zeros
    for entry in range(begin, end, LANES):
        raw = first_of(
            end - entry, load(sources, entry, LANES, zeros) + load(powers, entry, LANES, zeros), zeros
        )
        logits = where_greater(raw, zeros, raw, raw * slope)
        extreme = where_greater(logits * logits, extreme, logits * logits, extreme)
        store(powers, entry, LANES, exp(logits))
    if largest(extreme) > _SAFE_LOGIT**2:
        for row in range(first, last):
            target = spread(targets.data[row * targets.stride], zeros)
            _softmax_row(indptr[row], indptr[row + 1], sources, target, slope, powers)
            shares[row] = 1
        return
    for row in range(first, last):
        start, stop = indptr[row], indptr[row + 1]
        shares[row] = np.float32(1) / _sum_of(powers, start, stop) if stop > start else 0


@inlined
def _sum_of(values: Any, start: int, stop: int) -> float:
    """It reads up to two vectors past `stop`, so that most rows need no loop."""
    zeros = zeros2()
    sums = first_of(stop - start, load(values, start, 2 * LANES, zeros), zeros)
    for entry in range(start + 2 * LANES, stop, 2 * LANES):
        sums = sums + first_of(stop - entry, load(values, entry, 2 * LANES, zeros), zeros)
    return total(sums)


@inlined
def _scale_rows(first: int, last: int, indptr: Any, values: Any, shares: Any, out: Any) -> None:
    """It reads and writes up to two vectors past the last row."""
    for row in range(first, last):
        share = spread(shares[row], zeros2())
        for entry in range(indptr[row], indptr[row + 1], 2 * LANES):
            store(out, entry, 2 * LANES, load(values, entry, 2 * LANES, share) * share)


@Kernel
def _forward(
    team: int, _member: int, rows: int, width: int, heads: int, shared: int, indptr_at: int, columns_at: int,
    scores: int, slope_bits: int, keep: int, x: int, bias: int, coefficients: int, out: int,
) -> None:  # fmt: skip
    indptr, columns, slope = ints(indptr_at), ints(columns_at), _spread_bits(slope_bits)
    first, last = next_rows(team, indptr, rows)
    while first < rows:
        begin, end = indptr[first], indptr[last]
        room = end - begin + _OVERRUN
        buffer = np.empty(2 * room + last - first, np.float32)
        sources = shifted(floats(buffer.ctypes.data), -begin)
        weights, shares = shifted(sources, room), shifted(floats(buffer.ctypes.data), 2 * room - first)
        for head in range(heads):
            by_node, by_head = Dense(shifted(floats(scores), 2 * head), 2 * heads), head * indptr[rows]
            _gather_source_scores(begin, end, columns, by_node, sources)
            targets = Dense(shifted(by_node.data, 1), by_node.stride)
            _softmax_rows(first, last, indptr, sources, targets, slope, weights, shares)
            if present(floats(coefficients)):
                _scale_rows(first, last, indptr, weights, shares, sources)
                for entry in range(begin, end):
                    floats(coefficients)[by_head + entry] = sources[entry]
            if present(floats(keep)):
                for entry in range(begin, end):
                    weights[entry] *= floats(keep)[by_head + entry]
            at = head * width
            block = Dense(floats(x), width) if shared else Dense(shifted(floats(x), at), heads * width)
            finish = Finish(shares, floats(0), floats(0), shifted(floats(bias), at))
            out_block = Dense(shifted(floats(out), at), heads * width)
            multiply_rows(
                first, last, width, Csr(indptr, columns, weights, floats(0)), block, finish, out_block
            )
        keep_alive(buffer)
        first, last = next_rows(team, indptr, rows)


@taped
def forward(
    pattern: Pattern,
    scores: Tensor,
    x: Tensor,
    shared: bool,
    slope: float,
    keep: Tensor | None = None,
    bias: Tensor | None = None,
    coefficients: Tensor | None = None,
) -> Tensor:
    """The attended rows. `coefficients`, if given, receives those before dropout."""
    rows, heads = pattern.shape[0], scores.shape[1] // 2
    width = x.shape[1] if shared else x.shape[1] // heads
    out = new_floats(rows, heads * width)
    _forward(
        members_for((pattern.entries + rows) * heads * (width + 16)), rows, width, heads, int(shared),
        pattern.indptr, pattern.columns, scores, _bits_of(slope), keep, x, bias, coefficients, out,
    )  # fmt: skip
    return out


@inlined
def _softmax_row_backward(
    begin: int, end: int, weights: Any, dots: Any, sources: Any, target: Any, slope: Any, out: Any
) -> float:
    """ds = P (q - sum(P q)) LeakyReLU'. Returns the row's sum of ds."""
    zeros = sums = zeros1()
    for entry in range(begin, end, LANES):
        sums = fma(load(weights, entry, end - entry, zeros), load(dots, entry, end - entry, zeros), sums)
    mean, sums = spread(total(sums), zeros), zeros
    for entry in range(begin, end, LANES):
        count = end - entry
        grads = load(weights, entry, count, zeros) * (load(dots, entry, count, zeros) - mean)
        grads = where_greater(load(sources, entry, count, zeros) + target, zeros, grads, grads * slope)
        sums = sums + grads
        store(out, entry, count, grads)
    return total(sums)


@Kernel
def _backward_by_target(
    team: int, _member: int, rows: int, width: int, heads: int, shared: int, indptr_at: int, columns_at: int,
    scores: int, slope_bits: int, keep: int, x: int, coefficients: int, grad: int,
    grad_logits: int, grad_scores: int,
) -> None:  # fmt: skip
    indptr, columns, slope = ints(indptr_at), ints(columns_at), _spread_bits(slope_bits)
    first, last = next_rows(team, indptr, rows)
    while first < rows:
        begin, end = indptr[first], indptr[last]
        buffer = np.empty(2 * (end - begin) + LANES, np.float32)
        dots = shifted(floats(buffer.ctypes.data), -begin)
        sources = shifted(dots, end - begin)
        for head in range(heads):
            at, by_head = head * width, head * indptr[rows]
            block = Dense(floats(x), width) if shared else Dense(shifted(floats(x), at), heads * width)
            dot_rows(
                first,
                last,
                width,
                indptr,
                columns,
                Dense(shifted(floats(grad), at), heads * width),
                block,
                dots,
            )
            if present(floats(keep)):
                for entry in range(begin, end):
                    dots[entry] *= floats(keep)[by_head + entry]
            by_node = Dense(shifted(floats(scores), 2 * head), 2 * heads)
            _gather_source_scores(begin, end, columns, by_node, sources)
            weights, out = shifted(floats(coefficients), by_head), shifted(floats(grad_logits), by_head)
            for row in range(first, last):
                target = spread(by_node.data[row * by_node.stride + 1], slope)
                row_sum = _softmax_row_backward(
                    indptr[row], indptr[row + 1], weights, dots, sources, target, slope, out
                )
                floats(grad_scores)[2 * (row * heads + head) + 1] = row_sum
        keep_alive(buffer)
        first, last = next_rows(team, indptr, rows)


@Kernel
def _backward_by_source(
    team: int, _member: int, rows: int, width: int, heads: int, shared: int, indptr_at: int, columns_at: int,
    origin_at: int, keep: int, coefficients: int, grad: int, grad_logits: int, grad_scores: int, grad_x: int,
) -> None:  # fmt: skip
    indptr, columns, origin = ints(indptr_at), ints(columns_at), ints(origin_at)
    first, last = next_rows(team, indptr, rows)
    while first < rows:
        begin, end = indptr[first], indptr[last]
        buffer = np.empty(end - begin + _OVERRUN, np.float32)
        scratch = shifted(floats(buffer.ctypes.data), -begin)
        for head in range(heads):
            at, by_head = head * width, head * indptr[rows]
            for entry in range(begin, end):
                scratch[entry] = floats(grad_logits)[by_head + origin[entry]]
            for row in range(first, last):
                floats(grad_scores)[2 * (row * heads + head)] = _sum_of(scratch, indptr[row], indptr[row + 1])
            if not present(floats(grad_x)):
                continue
            for entry in range(begin, end):
                scratch[entry] = floats(coefficients)[by_head + origin[entry]]
                if present(floats(keep)):
                    scratch[entry] *= floats(keep)[by_head + origin[entry]]
            out = (
                Dense(floats(grad_x), width) if shared else Dense(shifted(floats(grad_x), at), heads * width)
            )
            finish = plain_finish(out.data if shared and head else floats(0), floats(0))
            block = Dense(shifted(floats(grad), at), heads * width)
            multiply_rows(first, last, width, Csr(indptr, columns, scratch, floats(0)), block, finish, out)
        keep_alive(buffer)
        first, last = next_rows(team, indptr, rows)


def backward(
    pattern: Pattern,
    scores: Tensor,
    x: Tensor,
    shared: bool,
    slope: float,
    keep: Tensor | None,
    coefficients: Tensor,
    grad: Tensor,
    for_x: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the scores and, if `for_x`, of x."""
    heads, transposed = scores.shape[1] // 2, pattern.transposed
    width = grad.shape[1] // heads
    members = members_for((pattern.entries + pattern.shape[0]) * heads * (width + 16))
    grad_logits, grad_scores = new_floats(heads, pattern.entries), torch.zeros_like(scores)
    grad_x = new_floats(*x.shape) if for_x else None
    _backward_by_target(
        members, pattern.shape[0], width, heads, int(shared), pattern.indptr, pattern.columns,
        scores, _bits_of(slope), keep, x, coefficients, grad, grad_logits, grad_scores,
    )  # fmt: skip
    _backward_by_source(
        members, pattern.shape[1], width, heads, int(shared), transposed.indptr, transposed.columns,
        transposed.origin, keep, coefficients, grad, grad_logits, grad_scores, grad_x,
    )  # fmt: skip
    return grad_scores, grad_x
