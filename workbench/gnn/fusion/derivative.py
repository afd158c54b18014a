"""A program's backward pass, as further operations."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from workbench.gnn.fusion.program import AS_DGL, COMPARISONS, Builder, Op, Place, Program, lanes_of


@dataclass(frozen=True)
class _Term:
    builder: Builder
    number: int

    @property
    def op(self) -> Op:
        return self.builder.ops[self.number]

    def then(self, name: str, place: Place | None = None, size: int = 0, option: Any = None) -> _Term:
        place = self.op.place if place is None else place
        return _Term(
            self.builder, self.builder.add(name, place, size or self.op.size, (self.number,), option)
        )

    def join(self, name: str, *others: _Term | float) -> _Term:
        terms = [
            self,
            *(other if isinstance(other, _Term) else self.source("literal", other) for other in others),
        ]
        place, numbers = max(term.op.place for term in terms), tuple(term.number for term in terms)
        return _Term(self.builder, self.builder.add(name, place, self.op.size, numbers))

    def source(self, name: str, option: Any = None) -> _Term:
        return _Term(self.builder, self.builder.add(name, self.op.place, self.op.size, (), option))

    def at_edges(self) -> _Term:
        return self.then("at_row", Place.EDGE)

    def __add__(self, other: _Term | float) -> _Term:
        return self.join("add", other)

    def __rsub__(self, other: float) -> _Term:
        return self.source("literal", other).join("sub", self)

    def __mul__(self, other: _Term | float) -> _Term:
        return self.join("mul", other)

    def __truediv__(self, other: _Term) -> _Term:
        return self.join("div", other)


def differentiate(program: Program, wanted: tuple[bool, ...]) -> tuple[Program, list[tuple[int, int]]]:
    """The longer program, and pairs of an input's slot and an operation that adds to its gradient.

    The result's gradient is one more input, in the slot after the last.
    """
    builder, result = Builder(program), len(program) - 1
    is_varied: list[bool] = []
    for op in program:
        passes_on = op.name not in ("detach", "peak", *COMPARISONS) and any(is_varied[arg] for arg in op.args)
        is_varied.append(wanted[op.option] if op.name == "input" else passes_on)
    parts: dict[int, list[_Term]] = defaultdict(list)
    parts[result].append(_Term(builder, result).source("input", len(wanted)))
    gradients = []
    for number in reversed(range(len(program))):
        op = program[number]
        if not (is_varied[number] and parts[number]):
            continue
        if op.place == Place.CONSTANT:
            gradients += [(op.option, part.then("total", Place.CONSTANT).number) for part in parts[number]]
        elif op.name == "input":
            gradients.append((op.option, reduce(add, parts[number]).then("output").number))
        else:
            grad = reduce(add, parts[number])
            for position, arg in enumerate(op.args):
                if is_varied[arg]:
                    parts[arg].append(_through(_Term(builder, number), position, grad))
    return tuple(builder.ops), gradients


def _through(y: _Term, position: int, grad: _Term) -> _Term:
    """The gradient of one of y's arguments."""
    args = [_Term(y.builder, number) for number in y.op.args]
    x = args[position]
    match y.op.name, position:
        case ("add" | "output", _) | ("sub", 0):
            return grad
        case "sub", _:
            return grad * -1
        case "mul", _:
            return grad * args[1 - position]
        case "div", 0:
            return grad / args[1]
        case "div", _:
            return grad / x * y * -1
        case "where", 1:
            return args[0].join("where", grad, 0)
        case "where", _:
            return args[0].join("where", 0, grad)
        case "pick", _:
            return grad.then("bucket", size=x.op.size, option=y.op.option)
        case "bucket", _:
            return grad.then("pick", size=x.op.size, option=y.op.option)
        case "cat", _:
            start = sum(arg.op.size for arg in args[:position])
            return grad.then(
                "pick", None, x.op.size, lanes_of(tuple(range(start, start + x.op.size)), y.op.size)
            )
        case "at_row", _:
            return grad.then("sum", Place.ROW)
        case "at_column", _:
            return grad.then("column_sum", Place.COLUMN)
        case "sum", _:
            return grad.at_edges()
        case "max" | "min", _:
            return _to_the_extreme(x, y, grad)
    return _through_function(x, y, grad)


def _through_function(x: _Term, y: _Term, grad: _Term) -> _Term:
    match y.op.name:
        case "exp":
            return grad * y
        case "expm1":
            return grad * x.then("exp")
        case "log":
            return grad / x
        case "log1p":
            return grad / (x + 1)
        case "sqrt":
            return grad / (y * 2)
        case "tanh":
            return grad * (1 - y * y)
        case "sigmoid":
            return grad * (1 - y) * y
        case "erf":
            return grad * (x * x * -1).then("exp") * (2 / math.sqrt(math.pi))
    raise ValueError(y.op.name)


def _to_the_extreme(x: _Term, y: _Term, grad: _Term) -> _Term:
    is_extreme = x.join("eq", y.at_edges())
    if y.op.option == AS_DGL:
        order = x.source("order")
        first = is_extreme.join("where", order, math.inf).then("min", Place.ROW, option=AS_DGL)
        return order.join("eq", first.at_edges()).join("where", grad.at_edges(), 0)
    ties = is_extreme.then("sum", Place.ROW) + y.join("eq", 0)  # torch counts the zero that it started from
    return is_extreme * (grad / ties).at_edges()
