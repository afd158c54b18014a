"""The instructions for some lanes of an operation's value.

Widths are fixed in a program, so every value is unrolled into registers. They are asked for one register at
a time and from the result backwards, which keeps few of them alive at once.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from workbench.gnn.fusion import vectors
from workbench.gnn.fusion.program import COMPARISONS, FUNCTIONS, Op, Place
from workbench.gnn.fusion.schedule import Schedule
from workbench.gnn.fusion.vectors import Vector, Writer, assembled
from workbench.gnn.kernels.simd import LANES

Span = tuple[int, ...]  # some lanes of a value
_SUMS_AT_ONCE = 8  # registers; enough to hide a multiply-add's latency


def registers_of(size: int) -> list[Span]:
    return [register_at(start, size) for start in range(0, size, LANES)]


def register_at(lane: int, size: int) -> Span:
    start = lane - lane % LANES
    return tuple(range(start, min(start + LANES, size)))


def is_run(lanes: Sequence[int]) -> bool:
    return all(later == earlier + 1 for earlier, later in itertools.pairwise(lanes))


@dataclass
class Block:
    """Instructions that run together, and what they have computed."""

    lines: list[str] = field(default_factory=list)
    known: dict[Any, Any] = field(default_factory=dict)


class Lanewise:
    """Its subclass knows the loops, and so where values lie in memory."""

    def __init__(self, schedule: Schedule) -> None:
        self.ops, self._narrow_size, self.writer = schedule.ops, schedule.narrow_size, Writer()
        self.node_block = self.block = Block(self.writer.lines)

    def read(self, number: int, lanes: Span) -> Vector | None:
        """The lanes, if the value is not computed here."""
        raise NotImplementedError

    @contextmanager
    def writing_to(self, block: Block) -> Iterator[None]:
        outer, self.block, self.writer.lines = self.block, block, block.lines
        yield
        self.block, self.writer.lines = outer, outer.lines

    def value(self, number: int, lanes: Span) -> Vector:
        if (number, lanes) not in self.block.known:
            self.block.known[number, lanes] = self.read(number, lanes) or self._computed(number, lanes)
        return self.block.known[number, lanes]

    def from_registers(self, number: int, lanes: Span) -> Vector:
        size = self.ops[number].size
        return assembled([(self.value(number, register_at(lane, size)), lane % LANES) for lane in lanes])

    def added(self, number: int, lanes: Span, so_far: Vector | None) -> Vector:
        """`so_far` plus the lanes. A narrow product may be stored, and must round alike if it is not."""
        op = self.ops[number]
        if so_far is None:
            return self.value(number, lanes)
        if op.name == "mul" and op.size > self._narrow_size:
            return self.value(op.args[0], lanes).fma(self.value(op.args[1], lanes), so_far)
        return so_far + self.value(number, lanes)

    def _computed(self, number: int, lanes: Span) -> Vector:
        op = self.ops[number]
        if op.name == "literal":
            return self.writer.constant(op.option, len(lanes))
        if op.place != Place.EDGE and self.block is not self.node_block:
            with self.writing_to(self.node_block):  # once for the node, ahead of the loop
                return self.value(number, lanes)
        if op.name in ("at_row", "at_column", "detach"):
            return self.value(op.args[0], lanes)
        if op.name == "pick":
            return self.value(op.args[0], tuple(op.option.index[lane] for lane in lanes))
        if op.name == "cat":
            return self._side_by_side(op, lanes)
        if lanes != register_at(lanes[0], op.size):
            return self.from_registers(number, lanes)
        if op.name in ("bucket", "peak"):
            is_across = all(len(bucket) > 2 and is_run(bucket) for bucket in op.option.buckets)
            return self._across(op, lanes) if is_across else self._down(number, lanes)
        return self._elementwise(op, lanes)

    def _elementwise(self, op: Op, lanes: Span) -> Vector:
        if op.name == "where":
            test = self.ops[op.args[0]]
            yes, no = (self.value(arg, lanes) for arg in op.args[1:])
            if test.name in COMPARISONS and self.read(op.args[0], lanes) is None:
                return self.value(test.args[0], lanes).choose(
                    f"o{test.name}", self.value(test.args[1], lanes), yes, no
                )
            return self.value(op.args[0], lanes).choose("une", 0, yes, no)
        x, *others = (self.value(arg, lanes) for arg in op.args)
        if op.name in FUNCTIONS:
            return getattr(vectors, op.name)(x)
        return (
            x.choose(f"o{op.name}", others[0], 1, 0)
            if op.name in COMPARISONS
            else x.join(f"f{op.name}", *others)
        )

    def _side_by_side(self, op: Op, lanes: Span) -> Vector:
        places, start = dict[int, tuple[Vector, int]](), 0
        for arg in op.args:
            if own := [lane for lane in lanes if start <= lane < start + self.ops[arg].size]:
                vector = self.value(arg, tuple(lane - start for lane in own))
                places |= {lane: (vector, at) for at, lane in enumerate(own)}
            start += self.ops[arg].size
        return assembled([places[lane] for lane in lanes])

    def _joined(self, op: Op, members: Sequence[int | None], so_far: Vector | None) -> Vector:
        """`so_far` with one more member of each bucket. None stands for a bucket that has no more."""
        present = tuple(member for member in members if member is not None)
        if op.name == "bucket" and len(present) == len(members):
            return self.added(op.args[0], present, so_far)
        neutral, places = self.writer.constant(0 if op.name == "bucket" else -math.inf, 1), itertools.count()
        found = self.value(op.args[0], present) if present else neutral
        padded = assembled([(neutral, 0) if member is None else (found, next(places)) for member in members])
        return padded if so_far is None else _merged(op, so_far, padded)

    def _down(self, number: int, lanes: Span) -> Vector:
        """Buckets whose members lie in different registers, as in a product with a matrix."""
        op, first = self.ops[number], lanes[0] // LANES // _SUMS_AT_ONCE * _SUMS_AT_ONCE
        sums: dict[Span, Any] = dict.fromkeys(registers_of(op.size)[first : first + _SUMS_AT_ONCE])
        for turn in range(max(1, *(len(op.option.buckets[lane]) for span in sums for lane in span))):
            for span in sums:
                buckets = (op.option.buckets[lane] for lane in span)
                sums[span] = self._joined(
                    op, [b[turn] if turn < len(b) else None for b in buckets], sums[span]
                )
        self.block.known |= {(number, span): vector for span, vector in sums.items()}
        return sums[lanes]

    def _across(self, op: Op, lanes: Span) -> Vector:
        """Buckets of neighbouring lanes: each is summed to one register, then all are halved together."""
        buckets = [op.option.buckets[lane] for lane in lanes]
        width = min(LANES, 1 << (max(map(len, buckets)) - 1).bit_length())
        parts = []
        for bucket in buckets:
            vector = None
            for start in range(0, len(bucket), width):
                vector = self._joined(op, [*bucket[start : start + width], *[None] * width][:width], vector)
            assert vector is not None
            parts.append((vector, 0))
        while (width := width // 2) >= 1:
            halved = []
            for first in range(0, len(parts), LANES // width):
                together = parts[first : first + LANES // width]
                low, high = (
                    assembled([(each, start + half + at) for each, start in together for at in range(width)])
                    for half in (0, width)
                )
                merged = _merged(op, low, high)
                halved += [(merged, at * width) for at in range(len(together))]
            parts = halved
        return assembled(parts)


def _merged(op: Op, first: Vector, second: Vector) -> Vector:
    return first + second if op.name == "bucket" else vectors.extreme("max", first, second)
