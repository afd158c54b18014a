"""Checks of the numbers that users pass."""

import math
from numbers import Integral, Real

from workbench.core.errors import WorkbenchError


def whole(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise WorkbenchError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def power_of_two(name: str, value: object, low: int, high: int) -> int:
    number = whole(name, value, low, high)
    if number & (number - 1):
        raise WorkbenchError(f"{name} must be a power of two, not {value!r}.")
    return number


def real(name: str, value: object, low: float, high: float) -> float:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number <= high:
        raise WorkbenchError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return number
