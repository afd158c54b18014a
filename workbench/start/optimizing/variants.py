"""Calls of other sizes than the examples', on which an export must still be right."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.models.calls import Call
from workbench.models.layout import Arrays, Layout, filled, is_array, is_tensor, leaves, template_of
from workbench.start.optimizing.running import MASK

Axes = list[tuple[str, int]]  # each an array's path and one of its axes
_MOST_ROWS = 3


def variants(call: Call, layout: Layout) -> Iterator[Call]:
    """With a batch or a length changed, and with padding. The model may refuse any of them."""
    arrays = layout.arrays(call)
    first_axes, second_axes = defaultdict[int, Axes](list), defaultdict[int, Axes](list)
    for path, array in arrays.items():
        if array.ndim:
            first_axes[array.shape[0]].append((path, 0))
        if array.ndim == 3 or (array.ndim == 2 and array.dtype.kind in "iub"):  # tokens, frames or edges
            second_axes[array.shape[1]].append((path, 1))
    is_batch = len(first_axes) == 1  # a graph's nodes can grow, and cannot shrink
    for size, axes in first_axes.items():
        for other in sorted({1, size + 1 if size <= _MOST_ROWS or not is_batch else _MOST_ROWS} - {size}):
            yield _with_arrays(call, layout, _resized(arrays, axes, other))
    for size, axes in second_axes.items():
        for other in sorted({-(-size // 2), size + 3, 2 * size} - {size}):
            yield _with_arrays(call, layout, _resized(arrays, axes, other))
    if MASK in arrays and arrays[MASK].ndim == 2 and arrays[MASK].shape[1] > 1:
        padded = _resized(arrays, first_axes[len(arrays[MASK])], _MOST_ROWS)
        padded[MASK][0, -(-padded[MASK].shape[1] // 3) :] = 0
        padded[MASK][1] = 1
        yield _with_arrays(call, layout, padded)


def _resized(arrays: Arrays, axes: Axes, size: int) -> Arrays:
    """Cut or repeated. Repeated rows of floats are scaled, so that a model that mixes its rows shows it."""
    resized = dict(arrays)
    for path, axis in axes:
        before = arrays[path].shape[axis]
        resized[path] = array = np.take(arrays[path], np.arange(size) % max(before, 1), axis)
        if array.dtype.kind == "f" and path != MASK:
            array.swapaxes(0, axis)[before:] *= 0.75
    return resized


def _with_arrays(call: Call, layout: Layout, arrays: Arrays) -> Call:
    def like(old: Any, new: np.ndarray) -> Any:
        return old.new_tensor(new) if is_tensor(old) else new

    olds = (leaf for _, leaf in leaves(call) if is_array(leaf))
    return filled(template_of(call), map(like, olds, (arrays[path] for path in layout.arrays(call))))
