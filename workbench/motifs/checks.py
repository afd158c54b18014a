"""Checks of the numbers that users pass."""

import numbers

from workbench.core.errors import WorkbenchError


def whole_number(name: str, value: object, least: int) -> int:
    """A float such as 1e6 counts as whole."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < least or value % 1 != 0:
        raise WorkbenchError(f"{name} must be a whole number from {least}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise WorkbenchError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)
