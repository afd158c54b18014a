"""Which of torch's functions work on values, with the products, gathers and scatters among them.

Each takes the arguments of the function that it is named after. One that meets an argument that it does not
take raises `UnfusedError`, `TypeError` or `AttributeError`, before it has any effect.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.gnn.layers.base import with_contiguous_gradient
from workbench.gnn.layers.tracing import algebra, functions, shapes
from workbench.gnn.layers.tracing.algebra import ONE, Literal, Value, apply, lifted
from workbench.gnn.layers.tracing.shapes import Handler
from workbench.gnn.layers.tracing.values import Graph, Scope, fusable

_FEWEST_DEFERRED_ROWS = 32  # a product with fewer is hardly one of nodes
_FEWEST_DEFERRED_FLOATS = 2**15


def _matmul(x: Any, y: Any) -> Value:
    if type(x) is Value and isinstance(y, Tensor) and y.dim() == 1:
        fusable(len(x.shape) > 1 and y.shape == x.shape[-1:] and y.dtype is torch.float32)
        return functions.total(x * y, -1)
    if type(x) is Value and isinstance(y, Tensor) and y.dim() == 2:
        return algebra.multiplied(x, y)
    x, y = (lifted((x if type(x) is Value else y).scope, each) for each in (x, y))
    fusable(len(x.shape) == len(y.shape) > 2 and x.shape[-1] == y.shape[-2])
    return functions.total(x.reshaped(*x.shape[1:], 1) * y.reshaped(*y.shape[1:-2], 1, *y.shape[-2:]), -2)


def _deferred(scope: Scope, x: Any) -> Value:
    fusable(type(x) is Value or (scope.defers and isinstance(x, Tensor) and x.dim() == 2))
    fusable(type(x) is Value or len(x) >= _FEWEST_DEFERRED_ROWS)
    return lifted(scope, x)


def _linear(scope: Scope, input: Any, weight: Any, bias: Any = None) -> Value:
    fusable(algebra.is_dense(weight) and weight.dim() == 2)
    return algebra.multiplied(_deferred(scope, input), with_contiguous_gradient(weight).t(), bias)


def _product(scope: Scope, x: Any, y: Any) -> Value:
    return _matmul(x if type(y) is Value else _deferred(scope, x), y)


def _addmm(scope: Scope, addend: Any, x: Any, matrix: Any, *, beta: float = 1, alpha: float = 1) -> Value:
    fusable(beta and algebra.is_dense(matrix) and len(x.shape) == 2)
    if type(x) is type(addend) is Value and x.node is addend.node and x.shape == addend.shape:  # as in GCNII
        fusable(matrix.shape == (x.shape[1], x.shape[1]))
        return algebra.multiplied(
            x, matrix * alpha + torch.eye(len(matrix), dtype=matrix.dtype, device="cpu") * beta
        )
    product = algebra.multiplied(_deferred(scope, x), matrix if alpha == 1 else matrix * alpha)
    if isinstance(addend, Tensor) and addend.shape == product.shape:
        addend = lifted(scope, addend)
    return (addend if beta == 1 else addend * beta) + product


def _mul(scope: Scope, x: Any, y: Any) -> Value:
    """A multiple of real features waits too, as it is often added to what a kernel computes."""
    if Value not in (type(x), type(y)):
        x, y = (x, y) if isinstance(x, Tensor) and x.numel() >= _FEWEST_DEFERRED_FLOATS else (y, x)
        fusable(isinstance(x, Tensor) and x.numel() >= _FEWEST_DEFERRED_FLOATS)
        fusable(not isinstance(y, Tensor) or y.numel() == 1)
        x = _deferred(scope, x)
    return apply("mul", x, y)


def _filling(fill: float) -> Handler:
    def handler(scope: Scope, like: Any, *sizes: Any) -> Value:
        fusable(
            scope.graphs
            and (not like.is_mask if type(like) is Value else like.dtype is torch.float32 and like.is_cpu)
        )
        return algebra.filled(scope, shapes.sizes_in(sizes), fill)

    return handler


def _is_first(dim: Any, shape: tuple[int, ...]) -> bool:
    return type(dim) is int and dim in (0, -len(shape))


def _index_select(scope: Scope, x: Any, dim: int, index: Any) -> Value:
    graph, end = scope.end_of(index)
    fusable(_is_first(dim, x.shape))
    return algebra.gathered(lifted(scope, x), graph, end)


def _getitem(scope: Scope, x: Any, index: Any) -> Value:
    if isinstance(index, Tensor):
        return _index_select(scope, x, 0, index)
    fusable(type(x) is Value)
    return shapes.subscript(x, index)


def _reduced_into(scope: Scope, op: str, start: Any, dim: int, along: tuple[Graph, int], src: Any) -> Value:
    fusable(_is_first(dim, src.shape) and tuple(start.shape[1:]) == tuple(src.shape[1:]))
    start = lifted(scope, start)
    is_zero = (start.node.op, start.node.option) == ("literal", 0)
    fusable(is_zero or op == "sum")
    result = algebra.reduced(op, lifted(scope, src), *along, start.shape[0])
    return result if is_zero else start + result


def _scatter_add(scope: Scope, start: Any, dim: int, index: Any, src: Any) -> Value:
    return _reduced_into(scope, "sum", start, dim, scope.end_of(index, src.shape), src)


def _index_add(scope: Scope, start: Any, dim: int, index: Any, source: Any) -> Value:
    return _reduced_into(scope, "sum", start, dim, scope.end_of(index), source)


def _scatter_reduce(
    scope: Scope, start: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Value:
    fusable(reduce in (("sum",) if include_self else ("amax", "amin")))
    return _reduced_into(scope, reduce.removeprefix("a"), start, dim, scope.end_of(index, src.shape), src)


ON_VALUES: dict[str, Handler] = {
    **{name: partial(apply, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "lt", "le", "eq")},
    **dict.fromkeys(("add", "__add__", "__radd__"), functions.add),
    **dict.fromkeys(("sub", "__sub__"), functions.sub),
    **dict.fromkeys(("div", "true_divide", "__truediv__", "__div__"), lambda x, y: apply("div", x, y)),
    **dict.fromkeys(("__rtruediv__", "__rdiv__"), lambda x, y: apply("div", y, x)),
    **dict.fromkeys(("pow", "__pow__"), functions.power),
    **dict.fromkeys(
        ("neg", "__neg__"), lambda x: functions.to_float(x, x.is_mask or torch.float32) * functions.MINUS_ONE
    ),
    **dict.fromkeys(("abs", "__abs__"), functions.absolute),
    **dict.fromkeys(("clamp", "clip"), functions.clamp),
    **dict.fromkeys(("float", "to"), functions.to_float),
    **dict.fromkeys(("gt", "__gt__"), lambda x, y: apply("lt", y, x)),
    **dict.fromkeys(("ge", "__ge__"), lambda x, y: apply("le", y, x)),
    **{f"__{name}__": partial(apply, name) for name in ("lt", "le", "eq")},
    **{name: shapes.joining(name.removeprefix("con")) for name in ("cat", "concat", "stack")},
    "__rsub__": lambda x, y: apply("sub", y, x),
    "batch_norm": functions.batch_norm,
    "clamp_max": lambda x, max: functions.clamp(x, max=max),
    "clamp_min": lambda x, min: functions.clamp(x, min),
    "clone": lambda x: replace(x * ONE, is_mask=x.is_mask),
    "contiguous": lambda x: x,
    "hardtanh": functions.hardtanh,
    "mish": lambda x: x * apply("tanh", functions.softplus(x)),
    "ne": lambda x, y: apply("eq", apply("eq", x, y), 0.0),
    "relu6": lambda x: functions.hardtanh(x, 0.0, 6.0),
    "selu": functions.selu,
    "cosine_similarity": functions.cosine_similarity,
    "elu": functions.elu,
    "gelu": functions.gelu,
    "isinf": lambda x: apply("eq", functions.absolute(x), Literal(math.inf)),
    "layer_norm": functions.layer_norm,
    "leaky_relu": functions.leaky_relu,
    "masked_fill": lambda x, mask, value: functions.where(mask, value, x),
    "maximum": functions.maximum,
    "mean": functions.mean,
    "minimum": functions.minimum,
    "norm": functions.norm,
    "normalize": functions.normalize,
    "ones_like": lambda x: _filling(1)(x.scope, x, x.shape),
    "prelu": functions.prelu,
    "reciprocal": lambda x: functions.power(x, -1),
    "relu": functions.relu,
    "repeat": shapes.moving("repeat"),
    "rsqrt": lambda x: functions.power(x, -0.5),
    "silu": lambda x: x * apply("sigmoid", x),
    "softmax": functions.softmax,
    "softplus": functions.softplus,
    "square": lambda x: x * x,
    "sum": functions.total,
    "zeros_like": lambda x: _filling(0)(x.scope, x, x.shape),
}
RESHAPES: dict[str, Handler] = {
    **dict.fromkeys(("view", "reshape"), shapes.view),
    **{name: shapes.reshaping(name) for name in ("squeeze", "unsqueeze", "flatten", "unflatten")},
}
# In torch their results share memory with the argument, in a way that values do not follow.
OTHER_VIEWS: dict[str, Any] = {
    **{name: shapes.splitting(name) for name in ("chunk", "split")},
    **{name: shapes.moving(name) for name in ("transpose", "permute")},
    "detach": lambda x: replace(x, node=algebra.detached(x.node)),
    "expand": shapes.expand,
}
# These take the scope first, and may start a value from real tensors.
STARTERS: dict[str, Handler] = {
    **dict.fromkeys(("mul", "__mul__", "__rmul__"), _mul),
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm"), _product),
    "__getitem__": _getitem,
    "addmm": _addmm,
    "index_add": _index_add,
    "index_select": _index_select,
    "linear": _linear,
    "new_ones": _filling(1),
    "new_zeros": _filling(0),
    "scatter_add": _scatter_add,
    "scatter_reduce": _scatter_reduce,
}
# These are not known by name, as their namesakes take other arguments.
BY_FUNCTION: dict[Any, Handler] = {
    torch.where: functions.where,
    functional.dropout: functions.dropout,
    torch.linalg.norm: functions.vector_norm,
    torch.linalg.vector_norm: functions.vector_norm,
}
