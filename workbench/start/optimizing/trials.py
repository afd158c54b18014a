"""Building, checking and timing candidates. This runs in another process, which may be ended at any time."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from workbench.core.agreement import relative_error
from workbench.core.errors import WorkbenchError, first_line
from workbench.core.timing import compare
from workbench.models.calls import Call
from workbench.models.layout import (
    PLAIN_VALUE,
    Arrays,
    Layout,
    arrays_in,
    leaves,
    template_of,
)
from workbench.models.onnx_graphs import read_model
from workbench.models.saved import ONNX_RUNTIME, ORIGINAL, TORCH, Recipe
from workbench.start.optimizing import graphs
from workbench.start.optimizing.guard import Drop, Metric, drop_of
from workbench.start.optimizing.result import graph_caller
from workbench.start.optimizing.running import MASK, open_module
from workbench.start.optimizing.subject import Batch, in_pieces, rows_of
from workbench.start.optimizing.variants import variants

TOLERANCE = 1e-4
PLAIN, FUSED = "plain", "fused"  # the folders of the float32 graphs
_CALIBRATION_ROWS = 64
_TIMING_S, _RACE_S, _MOST_READINGS = 0.8, 3.0, 50


class _ChangingResult:
    """Stands for an output whose length or plain values depend on the call, which a graph would freeze."""


def _form(output: Any) -> list[Any]:
    return [(path, leaf if isinstance(leaf, PLAIN_VALUE) else None) for path, leaf in leaves(output)]


@dataclass
class Trials:
    """All that a new process needs to go on is in its fields and under `root`."""

    model: Any
    examples: list[Call]
    validation: list[Batch]
    metric: Metric | None
    layout: Layout
    root: Path
    checks: list[tuple[Call, list[np.ndarray]]]  # calls with the original's outputs; the examples come first

    def prepare(self) -> tuple[Layout, list[Any], list[Batch]]:
        """Runs the original, and finds which sizes it takes. Returns the fields that this fills."""
        if isinstance(self.model, Path):
            graphs.edited(self.model, self._folder(PLAIN), lambda model: None)
            self.layout.output = template_of([np.empty(0)] * len(read_model(self.model).graph.output))
        try:
            outputs = [self._run(ORIGINAL, call) for call in self.examples]
        except Exception as error:  # the user's forward may raise anything
            raise WorkbenchError(f"The model does not run on the inputs: {first_line(error)}") from error
        self.checks += zip(self.examples, map(arrays_in, outputs), strict=True)
        output, call = outputs[-1], self.examples[-1]
        self.layout.output = template_of(output)
        if any(_form(each) != _form(output) for each in outputs):
            self.layout.output = template_of(_ChangingResult())
        if not self.checks[0][1]:
            raise WorkbenchError(f"The model returns a {type(output).__name__} with no tensor to compare.")
        if relative_error(arrays_in(self._run(ORIGINAL, call)), self.checks[-1][1]) > TOLERANCE:
            raise WorkbenchError("The model's outputs differ between two calls, even in eval mode.")
        by_size = sorted((batch.call for batch in self.validation), key=self._size)
        widest = [call for call in by_size[:1] + by_size[-1:] if self._has_new_length(call)]
        for call in [*variants(self.examples[0], self.layout), *widest]:
            with suppress(Exception):
                if _form(other := self._run(ORIGINAL, call)) == _form(output):
                    self.checks.append((call, arrays_in(other)))
                    self.layout.note(call)
        if len(self.validation) == 1 and all(
            spans[0][0] < spans[0][1] for spans in self.layout.sizes.values() if spans
        ):
            self.validation = in_pieces(self.validation[0])
        if self.validation:  # so that a faulty metric or labels fail at once
            first = [self._run(ORIGINAL, self.validation[0].call)]
            drop_of(first, first, self.validation[:1], self.metric)
        return self.layout, self.checks, self.validation

    def export(self) -> tuple[Layout, list[Any], set[str]]:
        """With free axes if that gives the right answers, and else for the first example's sizes alone."""
        if not isinstance(self.model, Path):
            try:
                self._export()
            except Exception:
                fixed = replace(self.layout, dtypes={}, sizes={})
                fixed.note(self.examples[0])
                if fixed.sizes == self.layout.sizes or any(map(fixed.misfit, self.examples)):
                    raise
                before = self.layout, self.checks
                self.layout, self.checks = fixed, [each for each in self.checks if not fixed.misfit(each[0])]
                try:
                    self._export()
                except Exception:
                    self.layout, self.checks = before
                    raise
        operators = {node.op_type for node in read_model(self.root / PLAIN / "model.onnx").graph.node}
        return self.layout, self.checks, operators

    def fuse(self) -> bool:
        """Whether its attention could be rewritten as `chunked` does that of its text models."""
        from workbench.chunked.text.fusion import rewrite_attention

        heads = getattr(getattr(self.model, "config", None), "num_attention_heads", 0)
        for first_token in (True, False) if heads else ():
            with suppress(Exception):
                edit = partial(rewrite_attention, heads=heads, first_token=first_token, is_portable=False)
                graphs.edited(self.root / PLAIN / "model.onnx", self._folder(FUSED), edit)
                if self._error_of_graph(FUSED) <= TOLERANCE:
                    return True
        return False

    def build(self, recipe: Recipe, source: str, builder: Callable[..., None]) -> None:
        feeds = [self.layout.arrays(self.examples[0])] if recipe.precision == "float32" else self._calibration
        builder(self.root / source / "model.onnx", feeds, folder=self._folder(recipe.folder))

    def measure(self, recipe: Recipe) -> dict[str, float]:
        """Its largest error on the checks, and a first reading of its time."""
        start_s = perf_counter()
        error, times_s = (
            0.0 if recipe == ORIGINAL else self._error(recipe),
            list[float](),
        )  # which warms it up
        first_s = perf_counter() - start_s
        while sum(times_s) < _TIMING_S and len(times_s) < _MOST_READINGS:
            start_s = perf_counter()
            self._run_examples(recipe)
            times_s.append(perf_counter() - start_s)
        return {"error": error, "median_ms": 1e3 * float(np.median(times_s)), "setup_s": first_s}

    def validate(self, recipe: Recipe, exact: Recipe) -> Drop:
        """`exact` is a fast candidate that gives the original's answers."""
        judged = self.validation[self._calibrating :]
        if "exact" not in self._kept:
            self._kept["exact"] = [self._run(exact, batch.call) for batch in judged]
        return drop_of(
            [self._run(recipe, batch.call) for batch in judged], self._kept["exact"], judged, self.metric
        )

    def race(self, recipes: list[Recipe]) -> Any:
        calls = {str(recipe): partial(self._run_examples, recipe) for recipe in recipes}
        return compare(calls, budget_s=_RACE_S, warmup=0, check=False).to_dict("records")

    def answers(self, recipe: Recipe) -> list[np.ndarray]:
        return arrays_in(self._run(recipe, self.examples[0]))

    def close(self, recipes: list[Recipe]) -> None:
        for recipe in recipes:
            self._kept.pop(recipe, None)

    @cached_property
    def _kept(self) -> dict[Any, Any]:
        return {}

    @cached_property
    def _timed_calls(self) -> list[Call]:
        return deepcopy(self.examples)

    @cached_property
    def _calibrating(self) -> int:
        """How many of the first batches calibrate: a quarter at most."""
        rows = np.cumsum([rows_of(batch.call) or 1 for batch in self.validation])
        return min(len(rows) // 4 or int(len(rows) > 1), 1 + int(np.searchsorted(rows, _CALIBRATION_ROWS)))

    @property
    def _calibration(self) -> list[Arrays]:
        calls = [batch.call for batch in self.validation[: self._calibrating]] or self.examples
        return list(map(self.layout.arrays, calls))

    def _run(self, recipe: Recipe, call: Call) -> Any:
        """On a copy, since a model may write to its inputs."""
        return self._opened(recipe)(deepcopy(call))

    def _run_examples(self, recipe: Recipe) -> None:
        for call in self._timed_calls:
            self._opened(recipe)(call)

    def _opened(self, recipe: Recipe) -> Callable[[Call], Any]:
        if recipe not in self._kept:
            if recipe.backend == TORCH and not isinstance(self.model, Path):
                self._kept[recipe] = open_module(recipe, self.model)
            else:
                graph = Recipe(ONNX_RUNTIME, folder=PLAIN) if recipe == ORIGINAL else recipe
                self._kept[recipe] = graph_caller(graph, self.root, self.layout)
        return self._kept[recipe]

    def _error(self, recipe: Recipe) -> float:
        """A lower precision may change whole numbers, such as a class, so only its floats count."""

        def counted(arrays: list[np.ndarray]) -> list[np.ndarray]:
            return [each for each in arrays if recipe.precision == "float32" or each.dtype.kind == "f"]

        return max(
            relative_error(counted(arrays_in(self._run(recipe, call))), counted(exact))
            for call, exact in self.checks
        )

    def _error_of_graph(self, folder: str) -> float:
        recipe = Recipe(ONNX_RUNTIME, folder=folder)
        try:
            return self._error(recipe)
        finally:
            self.close([recipe])

    def _export(self) -> None:
        # A trace of one row, or of a mask that hides nothing, leaves out steps that other calls need.
        calls = [call for call, _ in self.checks]
        traced = max(
            calls,
            key=lambda call: (not self.layout.arrays(call).get(MASK, np.ones(1)).all(), rows_of(call) != 1),
        )
        graphs.export_module(self.model, traced, self.layout, self._folder(PLAIN))
        if (error := self._error_of_graph(PLAIN)) > TOLERANCE:
            raise WorkbenchError(f"Its ONNX graph's outputs differ by {error:.1g}.")

    def _folder(self, name: str) -> Path:
        shutil.rmtree(self.root / name, ignore_errors=True)
        (self.root / name).mkdir()
        return self.root / name

    def _size(self, call: Call) -> int:
        return sum(array.size for array in self.layout.arrays(call).values()) // (rows_of(call) or 1)

    def _has_new_length(self, call: Call) -> bool:
        return any(axis or not rows_of(call) for _, axis in self.layout.beyond(self.layout.arrays(call)))
