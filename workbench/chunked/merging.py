"""Joining parts into one batch, where that is shown to leave every answer the same."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.chunked.parts import Feed, Part, Signature
from workbench.core.agreement import relative_error
from workbench.core.checks import one_of
from workbench.core.errors import WorkbenchError

Outputs = tuple[str, ...]
Run = Callable[[Outputs, Feed], list[Any]]

# These choose one scale for the whole batch. A trial could pass by luck, so they are refused by name.
_DYNAMIC_QUANTIZATION = {"DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
_ROUNDING = {*_DYNAMIC_QUANTIZATION, "QuantizeLinear", "MatMulNBits"}
_TRIAL_TOLERANCE = 2e-5
_ROUNDING_TOLERANCE = 0.5  # of the largest value, so that only gross errors fail
_LENGTH = -1  # in an output's layout, an axis as long as the padded one


@dataclass(frozen=True)
class Layout:
    """How to cut a batch's outputs back into parts."""

    # For each output its shape after the batch axis, with _LENGTH marks. None where nothing is padded.
    shapes: tuple[tuple[int, ...], ...] | None


class Merger:
    """Decides which parts may share a run, joins their feeds and splits their results."""

    def __init__(
        self,
        signature: Signature,
        operators: frozenset[str],
        pad: Mapping[str, Any] | None,
        allowed: bool | str,
    ) -> None:
        self._signature = signature
        self._padding = _checked_padding(signature, pad)
        self.obstacle = ""  # why this model's parts are never merged
        is_forced = isinstance(allowed, str) and bool(one_of("way to merge", allowed, ["always"]))
        is_rounded = is_forced and bool(operators & _ROUNDING)
        self._tolerance = _ROUNDING_TOLERANCE if is_rounded else _TRIAL_TOLERANCE
        if not allowed:
            self.obstacle = "merge=False"
        elif operators & _DYNAMIC_QUANTIZATION and not is_forced:
            self.obstacle = (
                'dynamic quantisation makes results depend on batch mates; merge="always" allows it'
            )
        elif not signature.has_batch_axis:
            self.obstacle = "the batch size is fixed"
        # By the outputs asked for and whether padded: a layout, or why the trial failed.
        self._verdicts: dict[tuple[Outputs, bool], Layout | str] = {}

    def status(self, outputs: Outputs) -> str:
        """In words, what is merged for these outputs, and why no more."""
        stacked, padded = (self._verdicts.get((outputs, is_padded)) for is_padded in (False, True))
        if self.obstacle or isinstance(stacked, str):
            return f"never: {self.obstacle or stacked}"
        if isinstance(padded, Layout):
            return "with padding"
        return "equal shapes only" + (f": {padded}" if padded else "")

    def families(self, parts: Sequence[Part], outputs: Outputs, run: Run) -> list[list[Part]]:
        """The parts in sets that may be merged, widest first in each. New kinds of merge are tried first."""
        if not self.obstacle:
            for padded in (True, False) if self._padding else (False,):
                families = self._grouped(parts, padded)
                if (outputs, padded) not in self._verdicts:
                    self._try(families, outputs, padded, run)
                if isinstance(self._verdicts.get((outputs, padded)), Layout):
                    return families
        return [[part] for part in parts]

    def join(self, parts: Sequence[Part]) -> Feed:
        feed = {}
        for name in parts[0].feed:
            arrays = [part.feed[name] for part in parts]
            if name not in self._padding:
                feed[name] = np.concatenate(arrays)
                continue
            axis, fill = self._padding[name]
            shape = [sum(map(len, arrays)), *arrays[0].shape[1:]]
            shape[axis] = max(array.shape[axis] for array in arrays)
            feed[name] = np.full(shape, fill, arrays[0].dtype)
            row = 0
            for array in arrays:
                feed[name][(slice(row, row + len(array)), *map(slice, array.shape[1:]))] = array
                row += len(array)
        return feed

    def split(self, parts: Sequence[Part], outputs: Outputs, results: list[Any]) -> list[list[np.ndarray]]:
        """Each part's share of a batch's results. Raises where they are not laid out as in the trial."""
        layout = self._verdicts.get((outputs, True))
        if not isinstance(layout, Layout) or parts[0].width == parts[-1].width:
            layout = Layout(None)
        return self._split(parts, results, layout)

    def _split(self, parts: Sequence[Part], results: list[Any], layout: Layout) -> list[list[np.ndarray]]:
        rows = sum(part.rows for part in parts)
        if any(not isinstance(result, np.ndarray) or result.shape[:1] != (rows,) for result in results):
            raise WorkbenchError("an output has no batch axis")
        shapes = layout.shapes or [()] * len(results)
        lengths = [self._length(part) if layout.shapes else 0 for part in parts]
        for result, shape in zip(results, layout.shapes or (), strict=False):
            if result.shape[1:] != tuple(max(lengths) if extent == _LENGTH else extent for extent in shape):
                raise WorkbenchError("an output's shape does not follow the padded length")
        shares, row = [], 0
        for part, length in zip(parts, lengths, strict=True):
            own_rows = slice(row, row + part.rows)
            shares.append(
                [
                    result[(own_rows, *(slice(length if n == _LENGTH else None) for n in shape))].copy()
                    for result, shape in zip(results, shapes, strict=True)
                ]
            )
            row += part.rows
        return shares

    def _length(self, part: Part) -> int:
        """The length that the part's paddable inputs share, or 0 where they share none."""
        lengths = {part.feed[n].shape[axis] for n, (axis, _) in self._padding.items() if n in part.feed}
        return lengths.pop() if len(lengths) == 1 else 0

    def _grouped(self, parts: Sequence[Part], padded: bool) -> list[list[Part]]:
        families: dict[Hashable, list[Part]] = defaultdict(list)
        for part in sorted(parts, key=lambda part: -part.width):
            if not part.has_batch_axis:
                families[part.index].append(part)
                continue
            stretches = self._padding if padded and self._length(part) else {}
            key = []
            for name, array in part.feed.items():
                shape = list(array.shape)
                if name in stretches:
                    shape[stretches[name][0]] = _LENGTH
                key.append((name, *shape[1:]))
            families[tuple(key)].append(part)
        return list(families.values())

    def _try(self, families: list[list[Part]], outputs: Outputs, padded: bool, run: Run) -> None:
        """Run a few unlike parts alone and together, and record whether the answers agree."""
        usable = [f for f in families if len(f) > 1 and (not padded or f[0].width > f[-1].width)]
        if not usable:
            return
        family = min(usable, key=lambda family: family[-1].size)
        short, other = family[-1], family[-2]
        if padded:
            longer = [part for part in family if part.width > short.width]
            other = next((part for part in longer if part.width <= 4 * short.width), longer[-1])
        members, alone = [], []
        for part in (short, other, _altered(short)):
            try:
                alone.append(run(outputs, part.feed))
                members.append(part)
            except Exception:
                if part is short or part is other:
                    return  # the real run will name the bad part
        if all(np.array_equal(part.feed[name], short.feed[name]) for part in members for name in short.feed):
            return  # copies of one part prove nothing
        try:
            layout = self._layout(members[:2], alone[:2]) if padded else Layout(None)
            together = self._split(members, run(outputs, self.join(members)), layout)
            if relative_error(together, alone) > self._tolerance:
                raise WorkbenchError(
                    "padding changes the results" if padded else "results depend on batch mates"
                )
            self._verdicts[outputs, padded] = layout
        except Exception as error:
            self._verdicts[outputs, padded] = str(error)
            if padded:
                warnings.warn(f"Parts will not be padded. In a trial, {error}.", stacklevel=2)

    def _layout(self, pair: list[Part], alone: list[list[Any]]) -> Layout:
        lengths = tuple(map(self._length, pair))
        shapes = []
        for first, second in zip(*alone, strict=True):
            extents = list(zip(np.shape(first)[1:], np.shape(second)[1:], strict=True))
            if any(both != lengths and both[0] != both[1] for both in extents):
                raise WorkbenchError("an output's shape does not follow the padded length")
            shapes.append(tuple(_LENGTH if both == lengths else both[0] for both in extents))
        return Layout(tuple(shapes))


def _altered(part: Part) -> Part:
    """A batch mate unlike the part, in case the caller's parts are all alike."""
    rng = np.random.default_rng(0)
    feed = {}
    for name, array in part.feed.items():
        feed[name] = array.copy()
        if array.dtype.kind == "f":
            feed[name] *= 2
            feed[name] += rng.random(array.shape).astype(array.dtype)
        elif array.dtype.kind in "iub":
            feed[name].flat[(array.size + 1) // 2 :] = 0  # valid as an index and as a mask
    return Part(-1, feed, part.rows, part.width, part.has_batch_axis)


def _checked_padding(signature: Signature, pad: Mapping[str, Any] | None) -> dict[str, tuple[int, Any]]:
    """The axis and fill value of each input that may be padded."""
    if pad is not None and not isinstance(pad, Mapping):
        raise WorkbenchError(
            f'pad gives fill values by input name, as in {{"input_ids": 0}}, not {pad!r:.60}.'
        )
    padding = {}
    for name, fill in (pad or {}).items():
        one_of("input to pad", name, signature.inputs)
        spec = signature.inputs[name]
        if spec.dtype is None or not any(spec.free_axes):
            raise WorkbenchError(f"Input {name!r} cannot be padded: it has no free axis after the first.")
        try:
            typed = np.array(fill, spec.dtype)
            fits = typed.ndim == 0 and fill is not None and (spec.dtype.kind == "f" or typed == fill)
        except (ValueError, TypeError, OverflowError):
            fits = False
        if not fits:
            raise WorkbenchError(f"Input {name!r} is {spec.dtype}, and cannot be padded with {fill!r}.")
        padding[name] = (spec.free_axes[-1], typed)
    return padding
