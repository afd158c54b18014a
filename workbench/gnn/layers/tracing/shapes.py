"""torch's views, slices and concatenations on values. The first dimension must stay as it is."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from workbench.gnn.fusion.program import Lanes, lanes_of
from workbench.gnn.layers.tracing import algebra
from workbench.gnn.layers.tracing.algebra import MOST_LANES, Value, lifted
from workbench.gnn.layers.tracing.values import fusable, size_of

Handler = Callable[..., Value]


def sizes_in(sizes: tuple[Any, ...]) -> tuple[int, ...]:
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    fusable(sizes and all(type(size) is int for size in sizes))
    return sizes


def view(x: Value, *sizes: Any) -> Value:
    sizes, count = sizes_in(sizes), x.shape[0] * x.node.size
    fusable(sizes.count(-1) <= 1 and all(size > 0 or size == -1 for size in sizes))
    shape = tuple(count // -math.prod(sizes) if size == -1 else size for size in sizes)
    fusable(shape[0] == x.shape[0] and size_of(shape) == x.node.size)
    return x.reshaped(*shape[1:])


@cache
def _shape_after(function: str, shape: tuple[int, ...], *args: Any) -> tuple[int, ...]:
    return tuple(getattr(torch.empty(shape, device="meta"), function)(*args).shape)


def reshaping(function: str) -> Handler:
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
    """A function that only moves entries within each row, as found by trying it on their numbers."""
    size = x.node.size
    if (key := (key, x.shape[1:])) not in _moves:
        fusable(size <= MOST_LANES)
        places = move(torch.arange(2 * size, device="cpu").view(2, *x.shape[1:]))
        fusable(places.dim() and len(places) == 2 and 0 < places.numel() <= 2 * MOST_LANES)
        fusable(torch.equal(places[0] + size, places[1]) and places[0].max() < size)
        _moves[key] = lanes_of(tuple(places[0].flatten().tolist()), size), tuple(places.shape[1:])
    return algebra.picked(x, *_moves[key])


def moving(function: str) -> Handler:
    def handler(x: Value, *args: Any) -> Value:
        fusable(type(x) is Value)
        return _moved(x, (function, _hashable(args)), lambda places: getattr(places, function)(*args))

    return handler


def expand(x: Value, *sizes: Any) -> Value:
    first, *trailing = sizes_in(sizes)
    fusable(first in (-1, x.shape[0]) and len(trailing) == len(x.shape) - 1)
    return moving("expand")(x, -1, *trailing)


def subscript(x: Value, index: Any) -> Value:
    fusable(
        type(index) is tuple
        and index
        and (index[0] is Ellipsis or (type(index[0]) is slice and index[0] == slice(None)))
    )
    taken = sum(part is not None and part is not Ellipsis for part in index)
    fusable(index[0] is not Ellipsis or taken < len(x.shape))
    fusable(not any(isinstance(part, list | tuple) for part in index))
    return moving("__getitem__")(x, index)


def splitting(function: str) -> Callable[..., list[Value]]:
    def handler(x: Value, sizes: Any, dim: int = 0) -> list[Value]:
        fusable(type(x) is Value and type(dim) is int and 0 < abs(dim) < len(x.shape))
        parts, start = [], 0
        for piece in getattr(torch.empty(x.shape[dim], device="meta"), function)(sizes):
            parts.append(moving("narrow")(x, dim, start, len(piece)))
            start += len(piece)
        return parts

    return handler


def joining(function: str) -> Handler:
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
