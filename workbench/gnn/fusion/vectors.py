"""Arithmetic on vectors of floats, written down in LLVM's assembly language.

Nothing here lets LLVM reorder or contract, so a value has the same bits in every kernel that computes it.
The gradient of a maximum depends on that.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_LN2_HIGH = 0.693359375  # few enough bits that its product with an exponent is exact
_ROUNDER = 1.5 * 2**23 + 126  # adding it rounds to a whole number n, and leaves n + 126 in the low bits
_ROOT_HALF_BITS = 0x3F3504F3
# Abramowitz and Stegun, formula 7.1.26; within 1.5e-7.
_ERF_SCALE, _ERF_SERIES = 0.3275911, (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


class Writer:
    """Instructions go to `lines`, which its user may exchange for those of another block."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._count = itertools.count()

    def new_name(self) -> str:
        return f"%v{next(self._count)}"

    def put(self, instruction: str) -> str:
        name = self.new_name()
        self.lines.append(f"{name} = {instruction}")
        return name

    def vector(self, instruction: str, lanes: int) -> Vector:
        return Vector(self, self.put(instruction), lanes)

    def constant(self, value: float, lanes: int) -> Vector:
        bits = struct.pack(">d", np.float32(value)).hex()
        return Vector(self, _listed([f"float 0x{bits}"] * lanes), lanes)

    def spread(self, scalar: str, lanes: int) -> Vector:
        alone = self.vector(f"insertelement <1 x float> poison, float {scalar}, i32 0", 1)
        return assembled([(alone, 0)] * lanes)


@dataclass(frozen=True, eq=False)
class Vector:
    writer: Writer
    name: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x float>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, other: Vector | float) -> Vector:
        return other if isinstance(other, Vector) else self.writer.constant(other, self.lanes)

    def join(self, instruction: str, other: Vector | float) -> Vector:
        return self.writer.vector(f"{instruction} {self}, {self.like(other).name}", self.lanes)

    def __add__(self, other: Vector | float) -> Vector:
        return self.join("fadd", other)

    def __sub__(self, other: Vector | float) -> Vector:
        return self.join("fsub", other)

    def __mul__(self, other: Vector | float) -> Vector:
        return self.join("fmul", other)

    def __truediv__(self, other: Vector | float) -> Vector:
        return self.join("fdiv", other)

    def call(self, intrinsic: str, *others: Vector | float) -> Vector:
        function, args = f"{self.type} @llvm.{intrinsic}.v{self.lanes}f32", [self, *map(self.like, others)]
        self.writer.declarations.add(f"declare {function}({', '.join(arg.type for arg in args)})")
        return self.writer.vector(f"call {function}({', '.join(map(str, args))})", self.lanes)

    def fma(self, factor: Vector | float, addend: Vector | float) -> Vector:
        return self.call("fmuladd", factor, addend)

    def choose(self, test: str, other: Vector | float, yes: Vector | float, no: Vector | float) -> Vector:
        """`yes if self <test> other else no`, with one of LLVM's tests, such as "olt"."""
        holds = self.writer.put(f"fcmp {test} {self}, {self.like(other).name}")
        return self.writer.vector(
            f"select <{self.lanes} x i1> {holds}, {self.like(yes)}, {self.like(no)}", self.lanes
        )

    def on_bits(self, *steps: tuple[str, int], ending: str = "bitcast") -> Vector:
        """Integer instructions on the floats' bits, and the `ending` that makes floats of them again."""
        kind = f"<{self.lanes} x i32>"
        bits = self.writer.put(f"bitcast {self} to {kind}")
        for instruction, operand in steps:
            bits = self.writer.put(f"{instruction} {kind} {bits}, {_listed([f'i32 {operand}'] * self.lanes)}")
        return self.writer.vector(f"{ending} {kind} {bits} to {self.type}", self.lanes)


def _listed(items: Sequence[str]) -> str:
    return f"<{', '.join(items)}>"


def _shuffled(first: Vector, second: Vector, lanes: Sequence[int | None]) -> Vector:
    mask = _listed([f"i32 {'poison' if lane is None else lane}" for lane in lanes])
    return first.writer.vector(f"shufflevector {first}, {second}, <{len(lanes)} x i32> {mask}", len(lanes))


def assembled(places: Sequence[tuple[Vector, int]]) -> Vector:
    """A vector of the given lanes of others."""
    first, *others = dict.fromkeys(vector for vector, _ in places)
    if not others and [lane for _, lane in places] == list(range(first.lanes)):
        return first
    if len(others) == 1 and others[0].lanes == first.lanes:
        return _shuffled(first, others[0], [lane + first.lanes * (v is not first) for v, lane in places])

    def moved(source: Vector) -> Vector:
        return _shuffled(source, source, [lane if vector is source else None for vector, lane in places])

    result = moved(first)
    for source in others:
        blend = [at + len(places) * (vector is source) for at, (vector, _) in enumerate(places)]
        result = _shuffled(result, moved(source), blend)
    return result


def extreme(name: str, so_far: Vector, x: Vector) -> Vector:
    """The "max" or "min", which is NaN if either is."""
    return x.choose("uno", x, x, x.choose("ogt" if name == "max" else "olt", so_far, x, so_far))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _split_power(x: Vector) -> tuple[Vector, Vector]:
    """`half` and `excess`, with e**x = 2 half (1 + excess) and `half` a power of two."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    exponent = rounded - _ROUNDER
    rest = exponent.fma(_LN2_HIGH - math.log(2), exponent.fma(-_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(power) for power in range(2, 7)])
    return rounded.on_bits(("shl", 23)), series.fma(rest * rest, rest)


def exp(x: Vector) -> Vector:
    """It is 0 below -86, which keeps subnormals out."""
    half, excess = _split_power(x)
    return x.choose("olt", -86, 0, x.choose("ogt", 88.73, math.inf, excess.fma(2, 2) * half))


def expm1(x: Vector) -> Vector:
    """For x <= 0."""
    half, excess = _split_power(x)
    power = half + half
    return x.choose("olt", -30, -1, power.fma(excess, power - 1))


def log(x: Vector) -> Vector:
    normal = x * x.choose("olt", 2.0**-126, 2.0**24, 1)
    exponent = normal.on_bits(("sub", _ROOT_HALF_BITS), ("ashr", 23), ending="sitofp")
    near_one = normal.on_bits(("sub", _ROOT_HALF_BITS), ("and", 2**23 - 1), ("add", _ROOT_HALF_BITS))
    ratio = (near_one - 1) / (near_one + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / odd for odd in range(1, 11, 2)])
    result = (exponent - x.choose("olt", 2.0**-126, 24, 0)).fma(math.log(2), series)
    return x.choose("ogt", 0, x.choose("olt", math.inf, result, x), x.choose("oeq", 0, -math.inf, math.nan))


def log1p(x: Vector) -> Vector:
    """For finite x. The quotient makes up for what 1 + x rounded away."""
    whole = x + 1
    return whole.choose("oeq", 1, x, log(whole) * (x / (whole - 1)))


def sqrt(x: Vector) -> Vector:
    return x.call("sqrt")


def tanh(x: Vector) -> Vector:
    below = expm1(x.call("fabs") * -2)
    return (below / (below + 2)).call("copysign", x)


def sigmoid(x: Vector) -> Vector:
    return x.like(1) / (exp(x * -1) + 1)


def erf(x: Vector) -> Vector:
    series = _polynomial(x.like(1) / x.call("fabs").fma(_ERF_SCALE, 1), _ERF_SERIES)
    return (x.like(1) - series * exp(x * x * -1)).call("copysign", x)
