"""`optimize`: which candidates are tried, in what order, and which wins."""

import math
import shutil
import tempfile
import warnings
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

from tqdm import tqdm

from workbench.core.checks import function, number
from workbench.core.errors import WorkbenchError
from workbench.core.progress import bar_options
from workbench.core.timing import paired_speedup
from workbench.models import int8
from workbench.models.runtimes import has_bfloat16, int8_for_openvino
from workbench.models.saved import (
    CHOSEN,
    GRAPH,
    ONNX_RUNTIME,
    OPENVINO,
    ORIGINAL,
    PLACEMENT,
    TORCH,
    Recipe,
    Saved,
    this_cpu,
    weights_hash,
)
from workbench.start.optimizing import graphs
from workbench.start.optimizing.guard import Metric
from workbench.start.optimizing.result import Optimized
from workbench.start.optimizing.running import MASK, ROWS, UNPADDED
from workbench.start.optimizing.subject import batches_of, empty_layout, examples_of, loaded, rows_of
from workbench.start.optimizing.trials import FUSED, PLAIN, TOLERANCE, Trials
from workbench.start.optimizing.worker import Worker

OUT_OF_TIME = "not tried: too little of the budget was left"
_PASSES = "slower"  # the fate of a sound candidate that is not chosen
_CLEARLY_FASTER = 1.03
_NEAR = 1.25  # a first reading within this factor of the best goes to the final race
_FAR, _CHEAP_MS = 2.0, 100  # the original goes too, unless it is this much slower and takes this long
_FINALISTS = 3
_FINAL_SHARE = 0.12  # of the budget, kept for the final race
_LEAST_PATIENCE_S = 120  # for the steps without which there is no result
_COMPILING_S = 45  # torch.compile is not started with less time left
_CONVOLUTION_FORMS = {"": 0.0, "a tenth in float32": 0.1, "a quarter in float32": 0.25}


def optimize(
    model: Any,
    inputs: Any,
    validation: Any = None,
    metric: Metric | None = None,
    max_drop: float = 0.0,
    *,
    budget_s: float = 180.0,
    compiles: bool = True,
    progress: bool = True,
) -> Optimized:
    """The fastest way to run a model's inference on this CPU that keeps its answers.

    By default a candidate counts only if it is within 1e-4 of the original's largest output. Candidates are
    tried in another process, so one that crashes or hangs is only a row of the table. The original wins
    unless another is clearly faster.

    Args:
        model: an `nn.Module`, which is never changed; a Hugging Face name or folder; or an ONNX file.
        inputs: one call, as a tensor, a tuple of arguments or a dict of them by name; or a list of such
            calls. Candidates are timed on these.
        validation: batches like `inputs`, each alone or in an (inputs, labels) pair. Up to the first quarter
            calibrates lower precisions, and the rest judges them.
        metric: `metric(outputs, labels)` scores a batch, higher being better. Without labels it is given the
            original's outputs. By default top-1 accuracy, or without labels the agreement of the top class.
        max_drop: how much of the metric may be lost; 0.01 is a point. Above 0, lower precisions are tried.
        budget_s: the time to keep within. Running the original and the final race are never cut short.
        compiles: whether to try `torch.compile`, which often takes longer than all the rest.
        progress: whether to show a bar.

    Returns:
        An `Optimized`, which is called as the model is.

    Example:
        >>> import torch
        >>> import workbench
        >>> model, x = torch.nn.Linear(8, 2), torch.randn(4, 8)
        >>> fast = workbench.optimize(model, x, budget_s=20, progress=False)
        >>> torch.allclose(fast(x), model(x), atol=1e-4), fast.table.name[0]
        (True, 'original')
    """
    deadline_s = monotonic() + (1 - _FINAL_SHARE) * number("budget_s", budget_s, positive=True)
    if number("max_drop", max_drop) and validation is None:
        raise WorkbenchError("max_drop needs validation data to measure the drop on.")
    if validation is not None and not max_drop:
        warnings.warn("validation is not used, since max_drop is 0. Try max_drop=0.01.", stacklevel=2)
    model = loaded(model)
    is_file, layout = isinstance(model, Path), empty_layout(model)
    examples, batches = examples_of(inputs, layout), batches_of(validation, layout) if max_drop else []
    metric = metric and function("metric", metric)
    style = bar_options(progress) | {"bar_format": "{l_bar}{bar}| {n:.0f} of {total:.0f} s", "delay": 0}
    with tempfile.TemporaryDirectory(prefix="workbench-") as scratch:
        trials = Trials(model, examples, batches, metric, layout, Path(scratch), [])
        with (
            closing(Worker(trials, Path(scratch, "log"))) as worker,
            tqdm(total=budget_s, **style) as bar,
        ):
            search = _Search(trials, worker, max_drop, deadline_s, bar)
            recipe, answers = search.run(compiles)
        folder = tempfile.TemporaryDirectory(prefix="workbench-", ignore_cleanup_errors=True)
        if is_file and recipe == ORIGINAL:
            recipe = Recipe(ONNX_RUNTIME, folder=PLAIN)
        if recipe.folder:
            shutil.move(trials.root / recipe.folder, Path(folder.name, GRAPH))
            recipe = recipe._replace(folder=GRAPH)
    if (
        recipe.precision != "float32"
        and metric is None
        and sum(each.dtype.kind == "f" for each in answers) > 1
    ):
        warnings.warn(
            "Only the first output was validated. Pass a metric that reads the others too.", stacklevel=2
        )
    rows = [{"name": str(each), **row} for each, row in search.rows.items()]
    saved = Saved(
        recipe,
        trials.layout,
        rows,
        trials.layout.arrays(examples[0]),
        answers,
        this_cpu(),
        "" if is_file else weights_hash(model),
    )
    result = Optimized(saved, folder, None if is_file else model)
    if recipe.backend == TORCH and recipe.steps:  # so that the caller's first call compiles nothing
        args, kwargs = deepcopy(examples[0])
        result(*args, **kwargs)
    return result


class _Search:
    def __init__(self, trials: Trials, worker: Worker, max_drop: float, deadline_s: float, bar: tqdm) -> None:
        self._trials, self._worker, self._max_drop = trials, worker, max_drop
        self._deadline_s, self._budget_s, self._bar = deadline_s, deadline_s - monotonic(), bar
        self.rows: dict[Recipe, dict[str, Any]] = {}

    def run(self, compiles: bool) -> tuple[Recipe, list[Any]]:
        """The winner, and its outputs on the first example. The likeliest winners are tried first."""
        trials = self._trials
        trials.layout, trials.checks, trials.validation = self._needed("prepare")
        self.rows[ORIGINAL] = {**self._needed("measure", ORIGINAL), "setup_s": 0.0, "fate": _PASSES}
        layers = [] if isinstance(trials.model, Path) else list(trials.model.modules())
        if any(hasattr(layer, "propagate") or type(layer).__module__.startswith("dgl") for layer in layers):
            self._try(Recipe(TORCH, steps=("gnn.optimize",)))
        self._try_graphs()
        steps = ("channels last",) * any(type(layer).__name__ == "Conv2d" for layer in layers)
        if steps:
            self._try(Recipe(TORCH, steps=steps))
        if layers and self._max_drop and find_spec("openvino") and has_bfloat16():
            self._try(Recipe(TORCH, "bfloat16", steps))
        if compiles and layers and any(map(shutil.which, ("c++", "g++", "clang++"))):
            compiled = Recipe(TORCH, steps=(*steps, "compiled"))
            best_ms, exact_ms = (self.rows[each]["median_ms"] for each in (self._sound()[0], self._exact()))
            if _NEAR * best_ms < exact_ms:
                self.rows[compiled] = {"fate": "not tried: a lower precision is well ahead of float32"}
            else:
                self._try(compiled, least_s=_COMPILING_S)
        winner = self._final_race()
        self.rows[winner]["fate"] = CHOSEN
        return winner, self._needed("answers", winner)

    def _try_graphs(self) -> None:
        trials, plain, start_s = self._trials, Recipe(ONNX_RUNTIME, folder=PLAIN), monotonic()
        try:
            trials.layout, trials.checks, operators = self._call("Exporting", "export")
        except WorkbenchError as error:
            self.rows[plain] = {"fate": f"failed: {error}"}
            return
        export_s = monotonic() - start_s
        if not isinstance(trials.model, Path):
            self._try(plain, spent_s=export_s)
        if has_openvino := find_spec("openvino"):
            self._try(Recipe(OPENVINO, folder=PLAIN), spent_s=export_s)
        source = plain
        if "Softmax" in operators and self._succeeds("Rewriting attention", "fuse"):
            self._try(
                source := Recipe(ONNX_RUNTIME, steps=("fused attention",), folder=FUSED), spent_s=export_s
            )
        schedule = self._try_schedules(source, export_s)
        if graphs.other_devices():
            self._try(Recipe(PLACEMENT, folder="placed"), (PLAIN, graphs.placed), export_s)
        if not self._max_drop:
            return
        is_transformer = {"Softmax", "MatMul"} <= operators
        if "Conv" in operators and not is_transformer:
            builders = {
                form: partial(graphs.int8_convolutions, float_share=share)
                for form, share in _CONVOLUTION_FORMS.items()
            }
        else:
            builders = {
                form: partial(graphs.int8_products, by_token=by_token, float_share=share)
                for form, (by_token, share) in int8.FORMS.items()
            }
        for position, (form, builder) in enumerate(builders.items()):
            recipe = Recipe(ONNX_RUNTIME, "int8", (form, *schedule) if form else schedule, f"int8-{position}")
            if not self._try(recipe, (source.folder, builder), export_s).startswith("loses"):
                break
        if has_openvino and has_bfloat16():
            self._try(Recipe(OPENVINO, "bfloat16", folder=PLAIN), spent_s=export_s)
        if has_openvino and find_spec("nncf"):
            builder = partial(int8_for_openvino, is_transformer=is_transformer)
            self._try(Recipe(OPENVINO, "int8", folder="int8-openvino"), (PLAIN, builder), export_s)

    def _try_schedules(self, source: Recipe, spent_s: float) -> tuple[str, ...]:
        """The step that int8 should take too, if one gains in float32."""
        if max(map(rows_of, self._trials.examples)) < 2 or not find_spec("filelock"):
            return ()
        for step in (UNPADDED, ROWS) if MASK in self._trials.layout.dtypes else (ROWS,):
            if self._try(recipe := source._replace(steps=(*source.steps, step)), spent_s=spent_s) == _PASSES:
                whole_ms = self.rows.get(source, self.rows[ORIGINAL]).get("median_ms", math.inf)
                return (step,) * (self.rows[recipe]["median_ms"] < whole_ms)
        return ()

    def _try(
        self,
        recipe: Recipe,
        build: tuple[str, Callable[..., None]] | None = None,
        spent_s: float = 0,
        least_s: float = 0,
    ) -> str:
        """Adds the candidate's row, and returns its fate."""
        row = self.rows[recipe] = dict[str, Any](
            fate=OUT_OF_TIME + f", as it needs {least_s:g} s" * bool(least_s)
        )
        if self._deadline_s - monotonic() <= least_s:
            return row["fate"]
        try:
            start_s = monotonic()
            if build:
                self._call(f"Building {recipe}", "build", recipe, *build)
            spent_s += monotonic() - start_s
            row |= self._call(f"Timing {recipe}", "measure", recipe)
            row["setup_s"] += spent_s
            row["fate"] = self._fate(recipe, row)
            best_ms = self.rows[self._sound()[0]]["median_ms"]
            if row["fate"] != _PASSES or row["median_ms"] > _NEAR * best_ms:
                self._needed("close", [recipe])
        except WorkbenchError as error:
            row["fate"] = f"failed: {error}"
        return row["fate"]

    def _fate(self, recipe: Recipe, row: dict[str, Any]) -> str:
        if recipe.precision == "float32":
            return _PASSES if row["error"] <= TOLERANCE else "changes the answers"
        if row["median_ms"] > _NEAR * self.rows[self._sound()[0]]["median_ms"]:
            return "slower, so not validated"
        row |= (drop := self._call(f"Validating {recipe}", "validate", recipe, self._exact()))._asdict()
        keeps = drop.drop <= self._max_drop * (1 + 1e-9) and not drop.expected_drop > self._max_drop
        return _PASSES if keeps else "loses over max_drop"

    def _sound(self) -> list[Recipe]:
        """Those that may win, the fastest first."""
        sound = [recipe for recipe, row in self.rows.items() if row["fate"] == _PASSES]
        return sorted(sound, key=lambda recipe: self.rows[recipe]["median_ms"])

    def _exact(self) -> Recipe:
        return next(each for each in self._sound() if each.precision == "float32")

    def _final_race(self) -> Recipe:
        """The first readings were not interleaved, so those near the best meet again."""
        sound, original_ms = self._sound(), self.rows[ORIGINAL]["median_ms"]
        near = [
            each for each in sound if self.rows[each]["median_ms"] <= _NEAR * self.rows[sound[0]]["median_ms"]
        ]
        finalists = near[:_FINALISTS]
        if original_ms < max(_FAR * self.rows[sound[0]]["median_ms"], _CHEAP_MS):
            finalists = list(dict.fromkeys([ORIGINAL, *finalists]))
        self._show("The final race")
        try:
            timed = (
                dict(zip(finalists, self._needed("race", finalists), strict=True)) if finalists[1:] else {}
            )
        except WorkbenchError as error:
            for recipe in set(finalists) - {ORIGINAL}:
                self.rows[recipe]["fate"] = f"failed: in the final race: {error}"
            timed, finalists = {}, [ORIGINAL]
        for recipe, row in self.rows.items():
            row["median_ms"] = timed.get(recipe, row).get("median_ms", math.nan)
            row["speedup"] = self.rows[ORIGINAL]["median_ms"] / row["median_ms"]
            if recipe in timed and ORIGINAL in timed:
                row |= {name: timed[recipe][name] for name in ("speedup", "low", "high")}
        # The original, and then float32, keep their place unless another is clearly faster.
        winner, *others = sorted(
            finalists,
            key=lambda each: (each != ORIGINAL, each.precision != "float32", self.rows[each]["median_ms"]),
        )
        for recipe in others:
            ratio, low, _ = paired_speedup(timed[winner]["samples_ms"], timed[recipe]["samples_ms"])
            if ratio > _CLEARLY_FASTER and (low > 1 or winner != ORIGINAL or ratio > _NEAR):
                winner = recipe
        return winner

    def _call(self, what: str, method: str, *arguments: Any) -> Any:
        """No one step may take over two thirds of the budget, so that a hang leaves time for the rest."""
        if (left_s := self._deadline_s - monotonic()) <= 0:
            raise WorkbenchError("The time budget was spent.")
        self._show(what)
        return self._worker.call(method, *arguments, timeout_s=min(left_s, 2 * self._budget_s / 3))

    def _succeeds(self, what: str, method: str) -> bool:
        try:
            return self._call(what, method)
        except WorkbenchError:
            return False

    def _needed(self, method: str, *arguments: Any) -> Any:
        return self._worker.call(method, *arguments, timeout_s=max(self._budget_s, _LEAST_PATIENCE_S))

    def _show(self, what: str) -> None:
        self._bar.n = min(self._budget_s, self._budget_s - (self._deadline_s - monotonic()))
        self._bar.set_description(what)
