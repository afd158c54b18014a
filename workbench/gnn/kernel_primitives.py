"""The primitives on our CPU kernels, with their backward passes. Signatures follow torch_primitives.py.

`spare` says that the addend is the caller's to give away, so the result may overwrite it.
"""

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
from workbench.gnn.torch_state import may_hook_saved_tensors, needs_plain_operators, version_of


def _tracked(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def in_memory(tensor: Any) -> Any:
    """Autograd and saved-tensor hooks may hand over any layout, and a kernel reads plain rows."""
    return None if tensor is None else tensor.float().resolve_neg().contiguous()


def is_plain_pass(grad: Tensor) -> bool:
    """Whether a backward pass must run on torch's operators, as with `create_graph=True`."""
    return torch.is_grad_enabled() or needs_plain_operators(grad)


def keeps_nonzeros(x: Tensor) -> bool:
    """Not under saved-tensor hooks, which may round what they take for floats and are here indices."""
    return x.numel() <= zero_skipping.MOST_KEPT_FLOATS and not may_hook_saved_tensors()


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
        (left, right, own), (x,) = ctx.scales, ctx.saved_tensors
        x = scaled(right, in_memory(x)) if for_values else None
        grad_x = grad_values = None
        if needs_plain_operators(grad):
            grad_values, grad_x = torch_primitives.plain_gradients(ctx.matrix, x, scaled(left, grad), for_x)
            if grad_x is not None:
                grad_x = summed(scaled(right, grad_x), None if own is None else scaled(own, grad))
        else:
            grad = in_memory(grad)
            if x is not None:
                dots = torch_primitives.entry_dots if torch.is_grad_enabled() else sparse.entry_dots
                grad_values = dots(ctx.matrix.pattern, scaled(left, grad), x)
            if for_x:
                grad_x = spmm(ctx.matrix.transposed(), grad, right, left, own)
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
        for_x, for_weight = ctx.needs_input_grad[:2]
        nonzeros = None
        if skip_zeros and for_weight and keeps_nonzeros(x):
            # They stand for x, which the caller may then edit; only a plain pass needs x itself.
            nonzeros, ctx.x, ctx.version = zero_skipping.room_for_nonzeros(x), x, version_of(x)
        ctx.save_for_backward(
            x if for_weight and nonzeros is None else None, weight if for_x else None, nonzeros
        )
        ctx.options = groups, left, skip_zeros
        if skip_zeros:
            return zero_skipping.gemm(x, weight, left, addend, bias, None, nonzeros)
        return dense.gemm(x, weight, groups, left, addend, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_weight, for_addend, for_bias = ctx.needs_input_grad[:4]
        (x, weight, nonzeros), (groups, left, skip_zeros) = ctx.saved_tensors, ctx.options
        grad_x = grad_weight = None
        x = x if nonzeros is None else ctx.x
        if is_plain_pass(grad):
            if nonzeros is not None and version_of(x) != ctx.version:
                raise WorkbenchError(
                    "Mostly-zero features were edited in place, and a batched, traced or differentiable "
                    "backward pass needs them. Write h = h + layer(h), not h += layer(h)."
                )
            grad_x, grad_weight = torch_primitives.gemm_gradients(x, weight, groups, scaled(left, grad))
        else:
            x, grad = in_memory(x), in_memory(grad)
            if for_weight and skip_zeros:
                grad_weight = zero_skipping.weight_gradient(x, grad, left, nonzeros)
            elif for_weight:
                grad_weight = dense.weight_gradient(x, grad, groups, left)
            if for_x:
                transposed = weight.float().unflatten(1, (groups, -1)).permute(2, 1, 0).flatten(1)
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
        gradients: tuple[Tensor, Tensor | None]
        if is_plain_pass(grad):
            gradients = torch_primitives.attention_gradients(pattern, scores, x, shared, slope, keep, grad)
        else:
            scores, x, keep, coefficients, grad = map(in_memory, (scores, x, keep, coefficients, grad))
            gradients = attention.backward(pattern, scores, x, shared, slope, keep, coefficients, grad, for_x)
        return *gradients, grad.sum(0) if for_bias else None, None, None, None, None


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
