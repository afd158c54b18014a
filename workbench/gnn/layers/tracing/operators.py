"""torch's functions on values. Each takes the arguments of the function that it is named after.

One that meets an argument that it does not take raises `TypeError` or `UnfusedError`, before any effect.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, reduce
from operator import mul
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from workbench.gnn.fusion.program import Lanes, lanes_of
from workbench.gnn.layers.base import with_contiguous_gradient
from workbench.gnn.layers.tracing import algebra
from workbench.gnn.layers.tracing.algebra import MOST_LANES, ONE, ZERO, Literal, Value, apply, folded, lifted
from workbench.gnn.layers.tracing.values import Scope, fusable, size_of

Handler = Callable[..., Value]
_HALF, _MINUS_ONE = Literal(0.5), Literal(-1)
_FEWEST_DEFERRED_ROWS = 32  # a product with fewer is hardly one of nodes
_FEWEST_DEFERRED_FLOATS = 2**15


def _where(condition: Any, x: Any, y: Any) -> Value:
    fusable(
        condition.is_mask if type(condition) is Value else getattr(condition, "dtype", None) is torch.bool
    )
    return apply("where", condition, x, y)


def _if_less(a: Any, b: Any, x: Any, y: Any) -> Value:
    return apply("where", apply("lt", a, b), x, y)


def _add(x: Any, y: Any, *, alpha: float = 1) -> Value:
    return apply("add", x, y if alpha == 1 else y * alpha)


def _sub(x: Any, y: Any, *, alpha: float = 1) -> Value:
    return apply("sub", x, y if alpha == 1 else y * alpha)


def _pow(x: Value, exponent: float) -> Value:
    fusable(type(x) is Value and not x.is_mask and type(exponent) in (int, float))
    fusable(abs(exponent) in (0.5, 1, 2, 3, 4))
    power = apply("sqrt", x) if abs(exponent) == 0.5 else reduce(mul, [x] * (int(abs(exponent)) - 1), x * ONE)
    return power if exponent > 0 else ONE / power


def _abs(x: Value) -> Value:
    return _if_less(x, ZERO, x * _MINUS_ONE, apply("where", apply("eq", x, ZERO), ZERO, x))


def _clamp(x: Value, min: Any = None, max: Any = None) -> Value:
    fusable(type(x) is Value and (min, max) != (None, None) and not x.is_mask)
    fusable(all(bound is None or type(bound) in (int, float, Literal) for bound in (min, max)))
    x = x if min is None else _if_less(x, min, min, x)
    return x if max is None else _if_less(max, x, max, x)


def _maximum(x: Any, y: Any) -> Value:
    return _if_less(x, y, y, _if_less(y, x, x, apply("add", x, y) * _HALF))


def _minimum(x: Any, y: Any) -> Value:
    return _if_less(x, y, x, _if_less(y, x, y, apply("add", x, y) * _HALF))


def _relu(x: Value) -> Value:
    return apply("where", apply("le", x, ZERO), ZERO, x)


def _leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return _if_less(ZERO, x, x, x * negative_slope)


def _prelu(x: Value, weight: Tensor) -> Value:
    fusable(type(x) is Value and isinstance(weight, Tensor) and len(x.shape) > 1)
    return _if_less(ZERO, x, x, x * weight.view(-1, *[1] * (len(x.shape) - 2)))


def _elu(x: Value, alpha: float = 1.0) -> Value:
    return _if_less(ZERO, x, x, apply("expm1", _clamp(x, max=ZERO)) * alpha)


def _softplus(x: Value, beta: float = 1.0, threshold: float = 20.0) -> Value:
    fusable(threshold < 80)
    scaled = x if beta == 1 else x * beta
    smooth = apply("log1p", apply("exp", _clamp(scaled, max=threshold)))
    return _if_less(threshold, scaled, x, smooth if beta == 1 else smooth / beta)


def _gelu(x: Value, approximate: str = "none") -> Value:
    fusable(approximate in ("none", "tanh"))
    if approximate == "none":
        return x * _HALF * (apply("erf", x * Literal(math.sqrt(0.5))) + ONE)
    inner = (x + x * x * x * Literal(0.044715)) * Literal(math.sqrt(2 / math.pi))
    return x * _HALF * (apply("tanh", inner) + ONE)


def _dropout(x: Value, p: float = 0.5, training: bool = True) -> Value:
    """The mask is drawn as torch draws it, so a seed gives the original's result."""
    fusable(0 <= p <= 1 and not x.is_mask)
    if not (training and p):
        return x
    return x * functional.dropout(torch.ones(x.shape, dtype=torch.float32, device="cpu"), p, inplace=True)


def _sum(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    return folded("bucket", x, dim, keepdim)


def _mean(x: Value, dim: Any = None, keepdim: bool = False) -> Value:
    total = _sum(x, dim, keepdim)
    return total / Literal(algebra.count_of(x, total))


def _norm(
    x: Value, p: Any = "fro", dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
) -> Value:
    fusable(p in (2, "fro") and out is dtype is None)
    squares = _sum(x * x, dim, keepdim)
    is_zero = apply("eq", squares, ZERO)  # where torch's gradient is zero
    return apply("where", is_zero, ZERO, apply("sqrt", apply("where", is_zero, ONE, squares)))


def _normalize(x: Value, p: float = 2.0, dim: int = 1, eps: float = 1e-12, out: Any = None) -> Value:
    return x / _clamp(_norm(x, p, dim, True, out), eps)


def _cosine_similarity(x: Value, y: Value, dim: int = 1, eps: float = 1e-8) -> Value:
    fusable(type(x) is type(y) is Value and x.shape == y.shape)
    return _sum(_normalize(x, 2, dim, eps) * _normalize(y, 2, dim, eps), dim)


def _softmax(x: Value, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
    fusable(dtype is None and type(_stacklevel) is int)
    powers = apply("exp", x - folded("peak", x, dim, True))
    return powers / _sum(powers, dim, True)


def _affine(x: Value, weight: Any, bias: Any) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(
    x: Value, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Value:
    fusable(type(x) is Value and tuple(normalized_shape) == x.shape[-1:])
    centred = x - _mean(x, -1, True)
    return _affine(centred * (ONE / apply("sqrt", _mean(centred * centred, -1, True) + eps)), weight, bias)


def _batch_norm(
    x: Value, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: float = 0.1, eps: float = 1e-5,
) -> Value:  # fmt: skip
    fusable(type(x) is Value and len(x.shape) == 2 and not training and running_var.shape == x.shape[1:])
    return _affine((x - running_mean) * (running_var + eps).rsqrt(), weight, bias)


def _sizes(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    fusable(sizes and all(type(size) is int for size in sizes))
    return sizes


def _view(x: Value, *sizes: Any) -> Value:
    sizes, count = _sizes(sizes), x.shape[0] * x.node.size
    fusable(sizes.count(-1) <= 1 and all(size > 0 or size == -1 for size in sizes))
    shape = tuple(count // -math.prod(sizes) if size == -1 else size for size in sizes)
    fusable(shape[0] == x.shape[0] and size_of(shape) == x.node.size)
    return x.reshaped(*shape[1:])


@cache
def _shape_after(function: str, shape: tuple[int, ...], *args: Any) -> tuple[int, ...]:
    return tuple(getattr(torch.empty(shape, device="meta"), function)(*args).shape)


def _reshaping(function: str) -> Handler:
    def handler(x: Value, *args: Any, **kwargs: Any) -> Value:
        fusable(not kwargs or (len(kwargs) == 1 and not args and kwargs.keys() <= {"dim", "start_dim"}))
        shape = _shape_after(function, (2, *x.shape[1:]), *args, *kwargs.values())
        fusable(shape[0] == 2 and size_of(shape) == x.node.size)
        return x.reshaped(*shape[1:])

    return handler


def _hashable(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return tuple(map(_hashable, argument))
    parts = (argument.start, argument.stop, argument.step) if type(argument) is slice else (argument,)
    fusable(all(part is None or part is Ellipsis or type(part) is int for part in parts))
    return repr(argument)


_moves: dict[Any, tuple[Lanes, tuple[int, ...]]] = {}


def _moved(x: Value, key: Any, move: Callable[[Tensor], Tensor]) -> Value:
    """A function that only moves entries about within each row, as found by trying it on the entries' numbers."""
    size = x.node.size
    if (key := (key, x.shape[1:])) not in _moves:
        fusable(size <= MOST_LANES)
        places = move(torch.arange(2 * size, device="cpu").view(2, *x.shape[1:]))
        fusable(places.dim() and len(places) == 2 and 0 < places.numel() <= 2 * MOST_LANES)
        fusable(torch.equal(places[0] + size, places[1]) and places[0].max() < size)
        _moves[key] = lanes_of(tuple(places[0].flatten().tolist()), size), tuple(places.shape[1:])
    return algebra.picked(x, *_moves[key])


def _moving(function: str) -> Handler:
    def handler(x: Value, *args: Any) -> Value:
        fusable(type(x) is Value)
        return _moved(x, (function, _hashable(args)), lambda places: getattr(places, function)(*args))

    return handler


def _expand(x: Value, *sizes: Any) -> Value:
    first, *trailing = _sizes(sizes)
    fusable(first in (-1, x.shape[0]) and len(trailing) == len(x.shape) - 1)
    return _moving("expand")(x, -1, *trailing)


def _subscript(x: Value, index: Any) -> Value:
    fusable(
        type(index) is tuple
        and index
        and (index[0] is Ellipsis or (type(index[0]) is slice and index[0] == slice(None)))
    )
    taken = sum(part is not None and part is not Ellipsis for part in index)
    fusable(index[0] is not Ellipsis or taken < len(x.shape))
    fusable(not any(isinstance(part, list | tuple) for part in index))
    return _moving("__getitem__")(x, index)


def _joining(function: str) -> Handler:
    def handler(parts: Any, dim: int = 0) -> Value:
        scope = next(part.scope for part in parts if type(part) is Value)
        values = [lifted(scope, part) for part in parts]
        dims = len(values[0].shape) + (function == "stack")
        fusable(type(dim) is int and 0 < abs(dim) < dims)
        flat, shapes = algebra.side_by_side(values), tuple(value.shape[1:] for value in values)
        if function == "cat" and all(len(shape) == 1 for shape in shapes):
            return flat

        def move(places: Tensor) -> Tensor:
            pieces = places.split([math.prod(shape) for shape in shapes], dim=1)
            return getattr(torch, function)([p.view(2, *s) for p, s in zip(pieces, shapes, strict=True)], dim)

        return _moved(flat, (function, shapes, dim), move)

    return handler


def _matmul(x: Any, y: Any) -> Value:
    if type(x) is Value and isinstance(y, Tensor) and y.dim() == 1:
        fusable(len(x.shape) > 1 and y.shape == x.shape[-1:] and y.dtype is torch.float32)
        return _sum(x * y, -1)
    if type(x) is Value and isinstance(y, Tensor) and y.dim() == 2:
        return algebra.multiplied(x, y)
    x, y = (lifted((x if type(x) is Value else y).scope, each) for each in (x, y))
    fusable(len(x.shape) == len(y.shape) > 2 and x.shape[-1] == y.shape[-2])
    return _sum(x.reshaped(*x.shape[1:], 1) * y.reshaped(*y.shape[1:-2], 1, *y.shape[-2:]), -2)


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
        return algebra.filled(scope, _sizes(sizes), fill)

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
    return _subscript(x, index)


def _reduced_into(scope: Scope, op: str, start: Any, dim: int, along: Any, src: Any) -> Value:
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


def _to_float(x: Value, dtype: Any = torch.float32) -> Value:
    fusable(type(x) is Value and dtype is torch.float32)
    return x * ONE if x.is_mask else x


ON_VALUES: dict[str, Handler] = {
    **{name: partial(apply, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid", "lt", "le", "eq")},
    **dict.fromkeys(("add", "__add__", "__radd__"), _add),
    **dict.fromkeys(("sub", "__sub__"), _sub),
    **dict.fromkeys(("div", "true_divide", "__truediv__", "__div__"), lambda x, y: apply("div", x, y)),
    **dict.fromkeys(("__rtruediv__", "__rdiv__"), lambda x, y: apply("div", y, x)),
    **dict.fromkeys(("pow", "__pow__"), _pow),
    **dict.fromkeys(("neg", "__neg__"), lambda x: _to_float(x, x.is_mask or torch.float32) * _MINUS_ONE),
    **dict.fromkeys(("abs", "__abs__"), _abs),
    **dict.fromkeys(("clamp", "clip"), _clamp),
    **dict.fromkeys(("float", "to"), _to_float),
    **dict.fromkeys(("gt", "__gt__"), lambda x, y: apply("lt", y, x)),
    **dict.fromkeys(("ge", "__ge__"), lambda x, y: apply("le", y, x)),
    **{f"__{name}__": partial(apply, name) for name in ("lt", "le", "eq")},
    **{name: _joining(name.removeprefix("con")) for name in ("cat", "concat", "stack")},
    "__rsub__": lambda x, y: apply("sub", y, x),
    "batch_norm": _batch_norm,
    "clamp_max": lambda x, max: _clamp(x, max=max),
    "clamp_min": lambda x, min: _clamp(x, min),
    "clone": lambda x: replace(x * ONE, is_mask=x.is_mask),
    "cosine_similarity": _cosine_similarity,
    "elu": _elu,
    "gelu": _gelu,
    "isinf": lambda x: apply("eq", _abs(x), Literal(math.inf)),
    "layer_norm": _layer_norm,
    "leaky_relu": _leaky_relu,
    "masked_fill": lambda x, mask, value: _where(mask, value, x),
    "maximum": _maximum,
    "mean": _mean,
    "minimum": _minimum,
    "norm": _norm,
    "normalize": _normalize,
    "ones_like": lambda x: _filling(1)(x.scope, x, x.shape),
    "prelu": _prelu,
    "reciprocal": lambda x: _pow(x, -1),
    "relu": _relu,
    "repeat": _moving("repeat"),
    "rsqrt": lambda x: _pow(x, -0.5),
    "silu": lambda x: x * apply("sigmoid", x),
    "softmax": _softmax,
    "softplus": _softplus,
    "square": lambda x: x * x,
    "sum": _sum,
    "zeros_like": lambda x: _filling(0)(x.scope, x, x.shape),
}
RESHAPES: dict[str, Handler] = {
    **dict.fromkeys(("view", "reshape"), _view),
    **{name: _reshaping(name) for name in ("squeeze", "unsqueeze", "flatten", "unflatten")},
}
# In torch their results share memory with the argument, in a way that values do not follow.
OTHER_VIEWS: dict[str, Handler] = {
    **{name: _moving(name) for name in ("transpose", "permute")},
    "detach": lambda x: replace(x, node=algebra.detached(x.node)),
    "expand": _expand,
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
# Namesakes elsewhere take their arguments in another order.
BY_FUNCTION: dict[Any, Handler] = {torch.where: _where, functional.dropout: _dropout}
