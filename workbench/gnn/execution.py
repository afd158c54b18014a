"""Running a composition's steps."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.gnn import kernel_primitives, torch_primitives
from workbench.gnn.pattern import as_constants
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.steps import Step
from workbench.gnn.torch_primitives import scaled, summed
from workbench.gnn.trees import Node


def fits_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype == torch.float32


@dataclass
class GraphOperands:
    """A graph's sparse matrices and diagonals by name, and whatever has been computed from them alone."""

    values: dict[str, Any]
    learned: bool = False  # then they carry gradients, and serve one call only

    def value(self, node: Node | None, on_kernels: bool) -> Any:
        if node is None:
            return None
        if node.text not in self.values:
            args = [self.value(arg, on_kernels) for arg in node.args]
            with nullcontext() if self.learned else as_constants():
                self.values[node.text] = _graph_value(node, args, on_kernels)
        return self.values[node.text]


def _for_rows(diagonal: Any, rows: int) -> Any:
    """A scalar is held as a diagonal of one entry."""
    return diagonal if diagonal is None or len(diagonal) == rows else diagonal.expand(rows).contiguous()


def _graph_value(node: Node, args: list[Any], on_kernels: bool) -> Any:
    if node.op == "merge":
        return args[1].plus_diagonal(_for_rows(args[0], args[1].pattern.shape[0]))
    if node.op == "sddmm":
        left, matrix, right = [*args, None][:3] if node.args[0].kind == "diagonal" else [None, *args]
        assert matrix is not None
        left, right = map(_for_rows, (left, right), matrix.pattern.shape)
        return (kernel_primitives if on_kernels else torch_primitives).scale_entries(matrix, left, right)
    return args[0] + args[1] if node.op == "add" else args[0] * args[1]


@dataclass
class Call:
    """What one call of a layer brings. Features may be `SparseMatrix`es."""

    operands: dict[str, Any]
    bias: Tensor | None = None
    heads: int = 1
    slope: float = 0.2
    keep: Tensor | None = field(default=None, repr=False)  # attention's dropout mask
    # Features that the caller cannot edit before the backward pass, as a rule because the library saves them.
    unchanging: frozenset[str] = frozenset()
    features: tuple[str, ...] = ("H", "Ht")  # their names; the first gives the width "in"
    widths: tuple[tuple[str, int], ...] = ()  # by name, where "in" and "out" are not all


def run_steps(
    steps: tuple[Step, ...], methods: tuple[str, ...], graph: GraphOperands, call: Call, on_kernels: bool
) -> Tensor:
    """`methods` says for each GEMM step how it is done: "tiled", "skip zeros" or "blas"."""
    values = dict(call.operands)
    for step, method in zip(steps, methods, strict=True):
        result = _run_step(
            step, method, graph, call, values, call.bias if step is steps[-1] else None, on_kernels
        )
        values[step.result.text] = result = result.contiguous()
        for name in step.frees:
            del values[name]
    return result


def _dense(node: Node, values: dict[str, Any]) -> Tensor:
    value = values[node.text]
    return value.to_dense() if isinstance(value, SparseMatrix) else value


def _weight(node: Node, values: dict[str, Any], heads: int) -> Tensor:
    if node.op == "leaf":
        return values[node.text]
    first, second = (_weight(arg, values, heads) for arg in node.args)
    return (
        first + second
        if node.op == "add"
        else torch_primitives.gemm(first, second, heads if node.per_head else 1)
    )


def _run_step(
    step: Step,
    method: str,
    graph: GraphOperands,
    call: Call,
    values: dict[str, Any],
    bias: Tensor | None,
    on_kernels: bool,
) -> Tensor:
    primitives: Any = kernel_primitives if on_kernels else torch_primitives
    left = graph.value(step.left, on_kernels)
    addend = None if step.addend is None else _dense(step.addend, values)
    is_last_use = step.addend is not None and step.addend.text in step.frees and step.addend != step.x
    spare = is_last_use and not torch.is_grad_enabled()
    options = {"spare": spare} if on_kernels else {}
    if step.op == "gemm":
        assert step.operand is not None
        x, weight = values[step.x.text], _weight(step.operand, values, call.heads)
        if isinstance(x, SparseMatrix):
            return primitives.spmm(x, weight.contiguous(), left, None, None, addend, bias, **options)
        left = _for_rows(left, len(x))
        groups = call.heads if step.x.per_head else 1
        if method == "blas":
            return torch_primitives.gemm(x, weight, groups, left, addend, bias)
        return kernel_primitives.gemm(x, weight, groups, left, addend, bias, spare, method == "skip zeros")
    x = _dense(step.x, values)
    if step.op == "spmm":
        matrix, right, own = (graph.value(node, on_kernels) for node in (step.operand, step.right, step.own))
        rows, columns = matrix.pattern.shape
        left, right, own = _for_rows(left, rows), _for_rows(right, columns), _for_rows(own, rows)
        return primitives.spmm(matrix, x, left, right, own, addend, bias, **options)
    if step.op == "attend":
        assert step.operand is not None
        matrix, scores = graph.value(step.operand.args[0], on_kernels), _dense(step.operand.args[1], values)
        return primitives.attend(matrix.pattern, scores, x, not step.x.per_head, call.slope, call.keep, bias)
    if step.op == "multiply":
        assert step.operand is not None
        return summed(x * _dense(step.operand, values), bias)
    if step.op in ("scale", "add"):
        return summed(scaled(left, x), addend, bias)
    return summed(getattr(functional, step.op)(x), bias)
