"""Whether two functions' outputs are the same answer."""

import dataclasses
import numbers
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError


def snapshot(output: Any) -> Any:
    """A copy with tensors as arrays. Without it, two functions that fill one buffer would always agree."""
    torch, pd = sys.modules.get("torch"), sys.modules.get("pandas")
    if torch is not None and isinstance(output, torch.Tensor):
        dense = output.detach().to_dense().cpu()
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy().copy()
    if isinstance(output, np.ndarray | np.generic | numbers.Number):
        return np.array(output)
    if pd is not None and isinstance(output, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(output)
        return {"index": list(frame.index), "columns": {name: np.array(frame[name]) for name in frame}}
    if isinstance(output, Mapping):
        return {key: snapshot(value) for key, value in output.items()}
    if dataclasses.is_dataclass(output) and not isinstance(output, type):
        fields = (field.name for field in dataclasses.fields(output) if field.compare)
        return {name: snapshot(getattr(output, name)) for name in fields}
    if isinstance(output, Iterator):  # timing the call would time none of the work
        raise WorkbenchError(
            "A function returned an iterator, whose work is not done yet; wrap it in list()."
        )
    if isinstance(output, list | tuple):
        return [snapshot(value) for value in output]
    if hasattr(output, "toarray"):
        return output.toarray()
    return output


def relative_error(actual: Any, expected: Any, where: str = "output") -> float:
    """The largest difference between two snapshots, over the largest magnitude in the same array.

    Whatever is not floating point must be equal; a difference of that kind, or of structure, raises.
    """
    if isinstance(expected, dict) and isinstance(actual, dict) and actual.keys() == expected.keys():
        return max((relative_error(actual[k], expected[k], f"{where}[{k!r}]") for k in expected), default=0.0)
    if isinstance(expected, list) and isinstance(actual, list) and len(actual) == len(expected):
        pairs = enumerate(zip(actual, expected, strict=True))
        return max((relative_error(a, e, f"{where}[{i}]") for i, (a, e) in pairs), default=0.0)
    if isinstance(expected, np.ndarray) or isinstance(actual, np.ndarray):
        return _array_error(np.asarray(actual), np.asarray(expected), where)
    try:
        differs = isinstance(expected, list | dict) or bool(actual != expected)
    except (ValueError, RuntimeError, TypeError):
        raise WorkbenchError(f"{where}, a {type(actual).__name__}, cannot be compared; pass check=") from None
    if differs:
        raise WorkbenchError(f"{where} is {actual!r:.60}, not {expected!r:.60}")
    return 0.0


def _array_error(actual: np.ndarray, expected: np.ndarray, where: str) -> float:
    if actual.shape != expected.shape:
        raise WorkbenchError(f"{where} has shape {actual.shape}, not {expected.shape}")
    kinds = {actual.dtype.kind, expected.dtype.kind}
    if not (kinds & set("fc") and kinds <= set("fciub")):
        if not np.array_equal(actual, expected):
            raise WorkbenchError(f"{where} differs in {np.sum(actual != expected)} of {actual.size} values")
        return 0.0
    finite = np.isfinite(expected)
    if not (finite.all() and np.isfinite(actual).all()):
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            raise WorkbenchError(f"{where} lacks a NaN or infinity that the other has")
        actual, expected = actual[finite], expected[finite]
        if not np.isfinite(actual).all():
            raise WorkbenchError(f"{where} has a NaN or infinity that the other lacks")
    difference = float(np.abs(actual - expected).max(initial=0))
    magnitude = max(float(np.abs(side).max(initial=0)) for side in (actual, expected))
    return difference / magnitude if difference else 0.0
