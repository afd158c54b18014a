"""The primitives on our CPU kernels, with their backward passes. Signatures follow torch_primitives.py.

`spare` says that the addend is the caller's to give away, so the result may overwrite it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.gnn import torch_primitives
from workbench.gnn.kernels import attention, dense, sparse, zero_skipping
from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.pattern import Pattern
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.torch_primitives import scaled, summed


def _tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _in_memory(grad: Tensor) -> Tensor:
    """Autograd may hand over a gradient that has no memory for a kernel to read."""
    if not torch._C._has_storage(grad):
        raise WorkbenchError(
            "Optimized layers take no batched gradients; use the original model, or vectorize=False."
        )
    return (
        torch.zeros(grad.shape, dtype=grad.dtype, device="cpu")
        if grad._is_zerotensor()
        else grad.resolve_neg().contiguous()
    )


def _differentiable_gradients(
    function: Callable[..., Tensor], inputs: list[Tensor], grad: Tensor
) -> list[Any]:
    """For `create_graph=True`: gradients through the plain version, which can be differentiated again."""
    apart = [tensor.view_as(tensor) for tensor in inputs]  # one input may have been computed from another
    wanted = [tensor for tensor in apart if tensor.requires_grad]
    found = iter(torch.autograd.grad(function(*apart), wanted, grad, create_graph=True) if wanted else ())
    return [next(found) if tensor.requires_grad else None for tensor in apart]


class _Spmm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Any, addend: Any, bias: Any, matrix: SparseMatrix, scales: Any
    ) -> Tensor:
        ctx.matrix, ctx.scales = matrix, scales
        ctx.save_for_backward(x if matrix.requires_grad else None)
        left, right, own = scales
        return sparse.spmm(matrix.pattern, values, x, left, right, own, addend, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_values, for_addend, for_bias = ctx.needs_input_grad[:4]
        (left, right, own), grad = ctx.scales, _in_memory(grad)
        grad_values = None
        if for_values:
            dots = torch_primitives.entry_dots if torch.is_grad_enabled() else sparse.entry_dots
            grad_values = dots(ctx.matrix.pattern, scaled(left, grad), scaled(right, *ctx.saved_tensors))
        grad_x = spmm(ctx.matrix.transposed(), grad, right, left, own) if for_x else None
        return (
            grad_x,
            grad_values,
            grad if for_addend else None,
            grad.sum(0) if for_bias else None,
            None,
            None,
        )


def spmm(
    matrix: SparseMatrix,
    x: Tensor,
    left: Tensor | None = None,
    right: Tensor | None = None,
    own: Tensor | None = None,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    spare: bool = False,
) -> Tensor:
    if not _tracked(x, matrix.values, left, right, own, addend, bias):
        return sparse.spmm(
            matrix.pattern, matrix.values, x, left, right, own, addend, bias, addend if spare else None
        )
    if _tracked(left, right, own):  # a learned scaling stays outside, where autograd sees it
        product = scaled(left, spmm(matrix, scaled(right, x)))
        return summed(product, None if own is None else scaled(own, x), addend, bias)
    return _Spmm.apply(x, matrix.values, addend, bias, matrix, (left, right, own))


class _Gemm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, addend: Any, bias: Any, groups: int, left: Any, skip_zeros: bool
    ) -> Tensor:
        nonzeros = zero_skipping.room_for_nonzeros(x) if skip_zeros and ctx.needs_input_grad[1] else None
        ctx.save_for_backward(x, weight, nonzeros)
        ctx.options = groups, left, skip_zeros
        if skip_zeros:
            return zero_skipping.gemm(x, weight, left, addend, bias, None, nonzeros)
        return dense.gemm(x, weight, groups, left, addend, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_weight, for_addend, for_bias = ctx.needs_input_grad[:4]
        (x, weight, nonzeros), (groups, left, skip_zeros) = ctx.saved_tensors, ctx.options
        grad = _in_memory(grad)
        grad_x = grad_weight = None
        if torch.is_grad_enabled():
            grad_x, grad_weight = _differentiable_gradients(
                lambda x, weight: torch_primitives.gemm(x, weight, groups, left), [x, weight], grad
            )
        else:
            if for_weight and skip_zeros:
                grad_weight = zero_skipping.weight_gradient(x, grad, left, nonzeros)
            elif for_weight:
                grad_weight = dense.weight_gradient(x, grad, groups, left)
            if for_x:
                transposed = weight.unflatten(1, (groups, -1)).permute(2, 1, 0).flatten(1)
                fits = weight.numel() <= dense.MOST_WEIGHT_ELEMENTS
                grad_x = (dense.gemm if fits else torch_primitives.gemm)(grad, transposed, groups, left)
        return (
            grad_x,
            grad_weight,
            grad if for_addend else None,
            grad.sum(0) if for_bias else None,
            None,
            None,
            None,
        )


def gemm(
    x: Tensor,
    weight: Tensor,
    groups: int = 1,
    left: Tensor | None = None,
    addend: Tensor | None = None,
    bias: Tensor | None = None,
    spare: bool = False,
    skip_zeros: bool = False,
) -> Tensor:
    if not _tracked(x, weight, left, addend, bias):
        rest = left, addend, bias, addend if spare else None
        return zero_skipping.gemm(x, weight, *rest) if skip_zeros else dense.gemm(x, weight, groups, *rest)
    if _tracked(left):
        return summed(scaled(left, gemm(x, weight, groups, skip_zeros=skip_zeros)), addend, bias)
    return _Gemm.apply(x, weight, addend, bias, groups, left, skip_zeros)


def scale_entries(matrix: SparseMatrix, left: Tensor | None, right: Tensor | None) -> SparseMatrix:
    if _tracked(matrix.values, left, right):
        return torch_primitives.scale_entries(matrix, left, right)
    return SparseMatrix(matrix.pattern, sparse.scale_entries(matrix.pattern, matrix.values, left, right))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        scores: Tensor,
        x: Tensor,
        bias: Any,
        keep: Any,
        pattern: Pattern,
        shared: bool,
        slope: float,
    ) -> Tensor:
        coefficients = new_floats(scores.shape[1] // 2, pattern.entries)
        out = attention.forward(pattern, scores, x, shared, slope, keep, bias, coefficients)
        ctx.save_for_backward(scores, x, keep, coefficients)
        ctx.options = pattern, shared, slope
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _, for_x, for_bias = ctx.needs_input_grad[:3]
        (scores, x, keep, coefficients), (pattern, shared, slope) = ctx.saved_tensors, ctx.options
        grad = _in_memory(grad)
        if torch.is_grad_enabled():
            grad_scores, grad_x = _differentiable_gradients(
                lambda scores, x: torch_primitives.attend(pattern, scores, x, shared, slope, keep, None),
                [scores, x],
                grad,
            )
        else:
            grad_scores, grad_x = attention.backward(
                pattern, scores, x, shared, slope, keep, coefficients, grad, for_x
            )
        return grad_scores, grad_x, grad.sum(0) if for_bias else None, None, None, None, None


def attend(
    pattern: Pattern,
    scores: Tensor,
    x: Tensor,
    shared: bool,
    slope: float,
    keep: Tensor | None,
    bias: Tensor | None,
) -> Tensor:
    if _tracked(scores, x, bias):
        return _Attend.apply(scores, x, bias, keep, pattern, shared, slope)
    return attention.forward(pattern, scores, x, shared, slope, keep, bias)
