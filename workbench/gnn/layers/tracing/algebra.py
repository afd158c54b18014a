"""Building values from others, with torch's rules for shapes. What does not fit raises `UnfusedError`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any

import torch
from torch import Tensor

from workbench.gnn.fusion.program import COMPARISONS, Lanes, broadcasting
from workbench.gnn.kernels.finite import all_finite
from workbench.gnn.layers.tracing.evaluation import MOST_INLINED_WEIGHTS, evaluate, note_unfused
from workbench.gnn.layers.tracing.values import Domain, Graph, Node, Scope, fusable, size_of
from workbench.gnn.torch_state import PLAIN_TENSORS

MOST_LANES = 2**14
_DEEPEST_AT_NODES, _DEEPEST = 48, 120  # both keep clear of Python's limit on recursion
_NARROW_DEPTH = 16  # such inputs are often positions, whose difference must be taken before any rounding


class Literal(float):
    """A constant that is compiled in. Any other number is passed at each call, as it may change."""


ZERO, ONE = Literal(0), Literal(1)


@dataclass(slots=True)
class Value:
    scope: Scope
    node: Node
    shape: tuple[int, ...]
    is_mask: bool = False  # of booleans, held as 0 and 1

    def reshaped(self, *trailing: int) -> Value:
        return Value(self.scope, self.node, (self.shape[0], *trailing), self.is_mask)

    def __add__(self, other: Any) -> Value:
        return apply("add", self, other)

    def __sub__(self, other: Any) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Any) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Any) -> Value:
        return apply("mul", self, other)

    def __truediv__(self, other: Any) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Any) -> Value:
        return apply("div", other, self)

    __radd__, __rmul__ = __add__, __mul__


def is_dense(tensor: Any) -> bool:
    return (
        type(tensor) in PLAIN_TENSORS
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def lifted(scope: Scope, x: Any) -> Value:
    """A real tensor as a value with a row for each entry of its first dimension."""
    if type(x) is Value:
        return x
    fusable(is_dense(x) and x.dtype is torch.float32 and x.dim() and len(x) > 1 and x.numel())
    return Value(scope, Node.leaf(x, len(x), size_of(x.shape)), tuple(x.shape))


def filled(scope: Scope, shape: tuple[int, ...], fill: float) -> Value:
    fusable(shape and shape[0] > 1 and size_of(shape) > 0)
    return Value(scope, Node("literal", shape[0], size_of(shape), option=float(fill)), shape)


def _made(op: str, rows: int, size: int, args: list[Node], option: Any, domain: Domain) -> Node:
    if not torch.is_grad_enabled():
        args = [detached(arg) for arg in args]
    node = Node(op, rows, size, tuple(args), option, domain)
    node.requires_grad &= op not in COMPARISONS and op != "peak"
    return node


def detached(node: Node) -> Node:
    if not node.requires_grad:
        return node
    if node.op == "leaf":
        return Node.leaf(node.tensor().detach(), node.rows, node.size)
    cut = Node("detach", node.rows, node.size, (node,), domain=node.domain)
    cut.requires_grad = False
    return cut


def _joined(scope: Scope, op: str, size: int, args: list[Node], option: Any = None) -> Node:
    """Row by row. One program serves one graph, so values that wait on another are computed first."""
    domain = None
    for arg in reversed(args):
        is_deep = arg.depth > (_DEEPEST if arg.is_on_edges else _DEEPEST_AT_NODES)
        if is_deep or (domain and arg.domain and arg.domain != domain):
            note_unfused(scope, arg, op)
            evaluate(scope, arg)
        domain = domain or arg.domain
    return _made(op, max(arg.rows for arg in args), size, args, option, domain)


def _is_float(operand: Any) -> bool:
    if type(operand) is Value:
        return not operand.is_mask
    return operand.is_floating_point() if isinstance(operand, Tensor) else isinstance(operand, float)


def _common_shape(first: tuple[int, ...], second: tuple[int, ...]) -> tuple[int, ...]:
    if first == second:
        return first
    dims = max(len(first), len(second))
    pairs = list(zip(*((1,) * (dims - len(shape)) + shape for shape in (first, second)), strict=True))
    fusable(all(a == b or 1 in (a, b) for a, b in pairs) and 0 not in first + second)
    return tuple(max(pair) for pair in pairs)


def _operand(scope: Scope, operand: Any, shape: tuple[int, ...]) -> Node:
    size = size_of(shape)
    if isinstance(operand, int | float):
        return Node("literal" if type(operand) is Literal else "number", 0, size, option=float(operand))
    if type(operand) is not Value:
        fusable(is_dense(operand) and not operand.is_complex())
        if operand.dtype is not torch.float32:
            fusable(not (operand.is_floating_point() and operand.dim()))
            operand = operand.float()
        if 0 in operand.stride() and not operand.requires_grad:  # undo `expand`
            operand = operand[tuple(slice(None) if step else slice(1) for step in operand.stride())]
        if operand.dim() < len(shape) or len(operand) == 1:
            is_whole = operand.numel() == size
            return Node.leaf(operand if is_whole else operand.expand(1, *shape[1:]), 0, size)
        operand = lifted(scope, operand)
    fusable(len(operand.shape) == len(shape) and operand.shape[0] == shape[0])
    return expanded(operand, shape).node


def expanded(x: Value, shape: tuple[int, ...]) -> Value:
    if x.shape == shape:
        return x
    fusable(size_of(shape) <= MOST_LANES)
    return picked(x, broadcasting(x.shape[1:], shape[1:]), shape[1:])


def apply(op: str, *operands: Any) -> Value:
    """An element-wise operation on values, tensors and numbers."""
    scope = next((operand.scope for operand in operands if type(operand) is Value), None)
    fusable(scope and all(isinstance(operand, Value | Tensor | int | float) for operand in operands))
    fusable(any(map(_is_float, operands[op == "where" :])))
    assert scope is not None
    shape = reduce(
        _common_shape, (tuple(each.shape) for each in operands if isinstance(each, Value | Tensor))
    )
    node = _joined(scope, op, size_of(shape), [_operand(scope, operand, shape) for operand in operands])
    return Value(scope, node, shape, op in COMPARISONS)


def picked(x: Value, lanes: Lanes, trailing: tuple[int, ...]) -> Value:
    node = _joined(x.scope, "pick", len(lanes.index), [x.node], lanes)
    return Value(x.scope, node, (x.shape[0], *trailing), x.is_mask)


def folded(op: str, x: Value, dims: Any, keepdim: bool) -> Value:
    """The "bucket" (sum) or "peak" over dimensions other than the first."""
    dims = dims if isinstance(dims, tuple | list) else [dims]
    fusable(dims and all(type(dim) is int and 0 < abs(dim) < len(x.shape) for dim in dims))
    fusable(not x.is_mask and x.node.size <= MOST_LANES)
    gone = {dim % len(x.shape) for dim in dims}
    kept = tuple(1 if dim in gone else size for dim, size in enumerate(x.shape))
    node = op == "bucket" and _folded_into_matrix(x, sorted(gone))
    node = node or _joined(x.scope, op, size_of(kept), [x.node], broadcasting(kept[1:], x.shape[1:]))
    shape = kept if keepdim else tuple(size for dim, size in enumerate(x.shape) if dim not in gone)
    return Value(x.scope, node, shape)


def _folded_into_matrix(x: Value, dims: list[int]) -> Node | None:
    """`((edge_attr @ W) * a).sum(-1)` as `edge_attr @ (W * a).sum(-1)`, which is far narrower."""
    if x.node.op != "mul" or not any(graph.edges == x.shape[0] for graph in x.scope.graphs.values()):
        return None
    product, factor = x.node.args
    if product.op != "dense" or len(product.args) > 2 or factor.op != "leaf" or factor.rows:
        return None
    features, matrix = product.args
    scaled = matrix.tensor().reshape(-1, *x.shape[1:]) * factor.tensor().reshape(x.shape[1:])
    narrow = scaled.sum(dims).reshape(features.size, -1)
    return multiplied(Value(x.scope, features, (features.rows, features.size)), narrow).node


def side_by_side(parts: list[Value]) -> Value:
    scope, size = parts[0].scope, sum(part.node.size for part in parts)
    fusable(
        size <= MOST_LANES and all(part.shape[0] == parts[0].shape[0] and not part.is_mask for part in parts)
    )
    return Value(scope, _joined(scope, "cat", size, [part.node for part in parts]), (parts[0].shape[0], size))


def gathered(x: Value, graph: Graph, end: int) -> Value:
    fusable(graph.has_nodes(end, x.shape[0]))
    may_move = (
        x.node.op == "dense" and len(x.node.args) == 2 and not x.node.is_on_edges
    )  # the IR may reorder it
    if x.node.domain != (graph, end) and not may_move:
        evaluate(x.scope, x.node)  # once for each node, and not for each of its edges
    node = _made("gather", graph.edges, x.node.size, [x.node], (graph, end), (graph, None))
    return Value(x.scope, node, (graph.edges, *x.shape[1:]), x.is_mask)


def reduced(op: str, x: Value, graph: Graph, end: int, nodes: int) -> Value:
    """Over each node's edges: "sum", "max" or "min", or DGL's "first max" or "first min"."""
    fusable(not x.is_mask and x.shape[0] == graph.edges and nodes > 1 and graph.has_nodes(end, nodes))
    scope, shape = x.scope, (nodes, *x.shape[1:])
    if x.node.domain not in (None, (graph, None)):
        evaluate(scope, x.node)
    if (op, x.node.op, x.node.option, x.node.size) == ("sum", "literal", 1, 1):
        return Value(scope, Node.leaf(scope.structure(graph, end).pattern.degrees.float(), nodes, 1), shape)
    return Value(scope, _made(op, nodes, x.node.size, [x.node], (graph, end), (graph, end)), shape)


def multiplied(x: Value, matrix: Any, bias: Any = None) -> Value:
    """`x @ matrix + bias`."""
    fusable(len(x.shape) > 1 and x.shape[-1] == x.node.size and not x.is_mask)
    fusable(is_dense(matrix) and matrix.dtype is torch.float32 and matrix.dim() == 2 and matrix.numel())
    depth, width = matrix.shape
    fusable(depth == x.node.size)
    fusable(bias is None or (is_dense(bias) and bias.dtype is torch.float32 and bias.shape == (width,)))
    if x.node.is_on_edges and (moved := _multiplied_at_nodes(x.scope, x.node, matrix)):
        return (moved if bias is None else moved + bias).reshaped(*x.shape[1:-1], width)
    if x.node.is_on_edges and depth * width > MOST_INLINED_WEIGHTS:
        note_unfused(x.scope, x.node, "a large linear layer")
        evaluate(x.scope, x.node)
    if x.node.depth > _DEEPEST_AT_NODES and not x.node.is_on_edges:
        evaluate(x.scope, x.node)
    args = [x.node, *(Node.leaf(given, 0, given.numel()) for given in (matrix, bias) if given is not None)]
    node = _made("dense", x.shape[0], width, args, None, x.node.domain if x.node.is_on_edges else None)
    return Value(x.scope, node, (*x.shape[:-1], width))


def _multiplied_at_nodes(scope: Scope, node: Node, matrix: Tensor) -> Value | None:
    """The product taken before the gathers in `node`, where there are far fewer rows."""

    def product(part: Node, rows: Tensor) -> Value:
        return multiplied(Value(scope, part, (part.rows, part.size)), rows)

    if node.op == "gather":
        x = node.args[0]
        if matrix.requires_grad and torch.is_grad_enabled():
            # The matrix's gradient would show a NaN at a node that no edge reads.
            if not all_finite(evaluate(scope, x).detach()):
                return None
            if x.is_editable:  # the product will save x, where the original saved what it had gathered
                x = Node.leaf(x.tensor().clone(), x.rows, x.size)
        return gathered(product(x, matrix), *node.option)
    if node.op == "cat":
        blocks = matrix.split([part.size for part in node.args])
        return reduce(add, map(product, node.args, blocks))
    if (
        node.op in ("add", "sub")
        and node.size > _NARROW_DEPTH
        and all(arg.op == "gather" for arg in node.args)
    ):
        return apply(node.op, *(product(arg, matrix) for arg in node.args))
    return None


def softmax_over_edges(x: Value, graph: Graph, end: int, nodes: int) -> Value:
    peaks = reduced("max", replace(x, node=detached(x.node)), graph, end, nodes)
    powers = apply("exp", x - gathered(peaks, graph, end))
    return powers / gathered(reduced("sum", powers, graph, end, nodes), graph, end)
