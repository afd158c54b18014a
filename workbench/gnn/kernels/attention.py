"""Graph attention, fused. Only the coefficients (heads x entries) are kept for the backward pass.

Shapes: `scores` is nodes x heads x 2, a node's score as a source and as a target. `x` has a block of
columns for each head or, if `shared`, one block for all. `keep` (heads x entries) is a dropout mask.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.launch import Kernel, members_for
from workbench.gnn.kernels.rows import Csr, Dense, dot_rows, multiply_rows, next_rows, plain_finish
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
)
from workbench.gnn.pattern import Pattern

_SAFE_LOGIT = 40.0  # within this, no sum of exponentials overflows or vanishes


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
    first: int, last: int, indptr: Any, sources: Any, targets: Dense, slope: Any, spare: Any, out: Any
) -> None:
    """Short rows waste most of a vector, so the exponentials are taken in one sweep across the rows."""
    begin, end, zeros = indptr[first], indptr[last], zeros1()
    for row in range(first, last):
        target = spread(targets.data[row * targets.stride], zeros)
        store(spare, indptr[row], LANES, target)  # what runs over, the next row overwrites
        for entry in range(indptr[row] + LANES, indptr[row + 1], LANES):
            store(spare, entry, LANES, target)
    extreme = zeros
    for entry in range(begin, end, LANES):
        raw = load(sources, entry, end - entry, zeros) + load(spare, entry, end - entry, zeros)
        logits = where_greater(raw, zeros, raw, raw * slope)
        extreme = where_greater(logits * logits, extreme, logits * logits, extreme)
        store(spare, entry, LANES, exp(logits))
    if largest(extreme) > _SAFE_LOGIT**2:
        for row in range(first, last):
            target = spread(targets.data[row * targets.stride], zeros)
            _softmax_row(indptr[row], indptr[row + 1], sources, target, slope, out)
        return
    for row in range(first, last):
        start, stop = indptr[row], indptr[row + 1]
        sums = head = load(spare, start, stop - start, zeros)
        for entry in range(start + LANES, stop, LANES):
            sums = sums + load(spare, entry, stop - entry, zeros)
        share = spread(np.float32(1) / total(sums), zeros)
        store(out, start, stop - start, head * share)
        for entry in range(start + LANES, stop, LANES):
            store(out, entry, stop - entry, load(spare, entry, stop - entry, zeros) * share)


@Kernel
def _forward(
    team: int, _member: int, rows: int, width: int, heads: int, shared: int, indptr_at: int, columns_at: int,
    scores: int, slope_at: int, keep: int, x: int, bias: int, coefficients: int, out: int,
) -> None:  # fmt: skip
    indptr, columns, slope = ints(indptr_at), ints(columns_at), spread(floats(slope_at)[0], zeros1())
    first, last = next_rows(team, indptr, rows)
    while first < rows:
        begin, end = indptr[first], indptr[last]
        buffer = np.empty(2 * (end - begin) + LANES, np.float32)
        sources = shifted(floats(buffer.ctypes.data), -begin)
        scratch = shifted(sources, end - begin)
        for head in range(heads):
            by_node = Dense(shifted(floats(scores), 2 * head), 2 * heads)
            weights = shifted(floats(coefficients), head * indptr[rows])
            if not present(weights):
                weights = sources
            _gather_source_scores(begin, end, columns, by_node, sources)
            targets = Dense(shifted(by_node.data, 1), by_node.stride)
            _softmax_rows(first, last, indptr, sources, targets, slope, scratch, weights)
            if present(floats(keep)):
                for entry in range(begin, end):
                    scratch[entry] = weights[entry] * floats(keep)[head * indptr[rows] + entry]
                weights = scratch
            at = head * width
            block = Dense(floats(x), width) if shared else Dense(shifted(floats(x), at), heads * width)
            finish = plain_finish(floats(0), shifted(floats(bias), at))
            out_block = Dense(shifted(floats(out), at), heads * width)
            multiply_rows(
                first, last, width, Csr(indptr, columns, weights, floats(0)), block, finish, out_block
            )
        keep_alive(buffer)
        first, last = next_rows(team, indptr, rows)


def forward(
    pattern: Pattern,
    scores: Tensor,
    x: Tensor,
    shared: bool,
    slope: float,
    keep: Tensor | None = None,
    bias: Tensor | None = None,
    for_backward: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The attended rows and, if `for_backward`, the coefficients before dropout."""
    rows, heads = pattern.shape[0], scores.shape[1] // 2
    width = x.shape[1] if shared else x.shape[1] // heads
    out = new_floats(rows, heads * width)
    coefficients = new_floats(heads, pattern.entries) if for_backward else None
    _forward(
        members_for((pattern.entries + rows) * heads * (width + 16)), rows, width, heads, int(shared),
        pattern.indptr, pattern.columns, scores, new_floats(1).fill_(slope), keep, x, bias, coefficients, out,
    )  # fmt: skip
    return out, coefficients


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
    scores: int, slope_at: int, keep: int, x: int, coefficients: int, grad: int, grad_logits: int, grad_scores: int,
) -> None:  # fmt: skip
    indptr, columns, slope = ints(indptr_at), ints(columns_at), spread(floats(slope_at)[0], zeros1())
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
        buffer = np.empty(end - begin + LANES, np.float32)
        scratch = shifted(floats(buffer.ctypes.data), -begin)
        for head in range(heads):
            at, by_head = head * width, head * indptr[rows]
            for entry in range(begin, end):
                scratch[entry] = floats(grad_logits)[by_head + origin[entry]]
            for row in range(first, last):
                sums = zeros1()
                for entry in range(indptr[row], indptr[row + 1], LANES):
                    sums = sums + load(scratch, entry, indptr[row + 1] - entry, zeros1())
                floats(grad_scores)[2 * (row * heads + head)] = total(sums)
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
        scores, new_floats(1).fill_(slope), keep, x, coefficients, grad, grad_logits, grad_scores,
    )  # fmt: skip
    _backward_by_source(
        members, pattern.shape[1], width, heads, int(shared), transposed.indptr, transposed.columns,
        transposed.origin, keep, coefficients, grad, grad_logits, grad_scores, grad_x,
    )  # fmt: skip
    return grad_scores, grad_x
