"""What a generated kernel computes: a list of operations, each on a short vector for every node or edge.

Rows are the nodes that messages are reduced at, and columns are the edges' other ends.

| Operation | Meaning |
|---|---|
| input, number | The tensor, or the scalar, in slot `option` |
| literal, order | The constant `option`; a number that rises with an edge's place in its row |
| at_row, at_column | A node's value, at each of its edges |
| sum, max, min, column_sum | Over a node's edges |
| total | Over all rows or edges, for a constant's gradient |
| pick, bucket, peak | Choose among a vector's lanes; add them up; take their maximum. `option` is a `Lanes` |
| cat | Vectors side by side |
| lt, le, eq, where | Comparisons give 0 or 1, and `where` chooses by its first argument |
| detach, output | The same value, without a gradient; written to memory |

The rest work lane by lane as torch's functions of the same names do.
"""

import hashlib
import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

SOURCES = ("input", "number", "literal", "order")
REDUCTIONS = ("sum", "max", "min", "column_sum")
COMPARISONS = ("lt", "le", "eq")
FUNCTIONS = ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "erf")
# The options of max and min. In torch ties share the gradient, and a row without edges gives 0.
# In DGL the first of them takes it, and such a row gives infinity.
AS_TORCH, AS_DGL = "torch", "DGL"
ORDER_BITS = 2**23  # an edge's place plus this, read as a float, is exact and not subnormal


class Place(IntEnum):
    CONSTANT = 0
    ROW = 1
    COLUMN = 2
    EDGE = 3


class Op(NamedTuple):
    name: str
    place: Place
    size: int
    args: tuple[int, ...] = ()  # earlier operations
    option: Any = None


Program = tuple[Op, ...]  # the last is its result


@dataclass(frozen=True, eq=False, repr=False)
class Lanes:
    """Lane i of a `pick` is lane `index[i]` of a vector of `sources`. A `bucket` is its transpose."""

    index: tuple[int, ...]
    sources: int

    @cached_property
    def buckets(self) -> list[list[int]]:
        members: list[list[int]] = [[] for _ in range(self.sources)]
        for lane, source in enumerate(self.index):
            members[source].append(lane)
        return members

    def __repr__(self) -> str:
        return hashlib.sha256(repr((self.index, self.sources)).encode()).hexdigest()


lanes_of = cache(Lanes)  # one object for each, as they are compared by identity


@cache
def broadcasting(shape: tuple[int, ...], to: tuple[int, ...]) -> Lanes:
    places = np.arange(math.prod(shape)).reshape(shape)
    return lanes_of(tuple(np.broadcast_to(places, to).ravel().tolist()), places.size)


class Builder:
    """A program that grows. An operation that it already has is not added again."""

    def __init__(self, ops: Program = ()) -> None:
        self._numbers = {op: number for number, op in enumerate(ops)}
        self.ops = list(ops)

    def add(self, name: str, place: Place, size: int, args: tuple[int, ...] = (), option: Any = None) -> int:
        op = Op(name, place, size, args, option)
        number = self._numbers.setdefault(op, len(self.ops))
        if number == len(self.ops):
            self.ops.append(op)
        return number


def reachable(ops: Program, roots: list[int]) -> list[int]:
    """The roots and all that they are computed from, in order."""
    found = set(roots)
    for number in reversed(range(len(ops))):
        if number in found:
            found.update(ops[number].args)
    return sorted(found)
