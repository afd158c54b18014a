"""A plan that runs, checked against the whole model and timed beside each single back end."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.core import timing
from workbench.core.agreement import snapshot
from workbench.core.errors import WorkbenchError
from workbench.models.calls import Call
from workbench.models.layout import arrays_in, template_of
from workbench.models.saved import CHOSEN, GRAPH, PLACEMENT, Recipe, Saved, this_cpu, write_saved
from workbench.placement.names import check_names
from workbench.placement.plan import Plan
from workbench.placement.runtime.backends import Backend
from workbench.placement.runtime.onnx_model import OnnxModel
from workbench.placement.runtime.profiling import check_close
from workbench.placement.runtime.running import Runner
from workbench.placement.runtime.saving import write_pieces
from workbench.placement.runtime.sources import Export, OnnxSource, Source

PLAN, EAGER = "plan", "torch"


class Deployed:
    """Call it as you would the module; or, for ONNX, with inputs by place or name, for a list of outputs.

    Attributes:
        timings: the plan beside each single back end, with speed-ups over the best of those.
        recommendation: "plan" if that is clearly the fastest, else the name of the back end that is.
        error: the plan's largest difference from the whole model, over the output's largest magnitude.
        segments: a row for each run of operators on one back end.

    They are None until there are inputs: from `deploy`, from the profile, or from the first call.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        backend_of: Mapping[str, Backend],
        singles: list[Backend],
        rtol: float | None,
        rounds: int | None,
    ) -> None:
        self.plan = plan
        self.timings: pd.DataFrame | None = None
        self.recommendation: str | None = None
        self.error: float | None = None
        self.segments: pd.DataFrame | None = None
        self._source, self._backend_of, self._rtol, self._rounds = source, backend_of, rtol, rounds
        self._singles = {backend.name: backend for backend in (*backend_of.values(), *singles)}
        self._call: Call | None = None  # the first that was measured
        self._matched = False  # whether the plan has been found to fit the model
        if isinstance(source, OnnxSource):  # no inputs are needed to find out whether it compiles
            self._runner(source.export, PLAN)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.timings is None:
            self.measure([Call(args, kwargs)])
        return self._run(PLAN, Call(args, kwargs))

    def fastest(self, *args: Any, **kwargs: Any) -> Any:
        """The same call on whatever is recommended."""
        if self.recommendation is None:
            self.measure([Call(args, kwargs)])
        return self._run(str(self.recommendation), Call(args, kwargs))

    def check(self, *args: Any, **kwargs: Any) -> float:
        """The plan's error on further inputs. Beyond `rtol`, it raises."""
        return self._error(PLAN, Call(args, kwargs))

    def save(self, folder: str | Path) -> Path:
        """Write the plan and its graphs to a new or empty folder, for `workbench.load_optimized`.

        That runs the segments in turn. For a module it takes the sizes of the first inputs alone.
        """
        if self.timings is None or self._call is None:
            raise WorkbenchError("Call the plan once before saving it, or pass deploy inputs.")
        export, feeds = self._source.bind(self._call)
        if not isinstance(export.model, OnnxModel):
            raise WorkbenchError(
                "A plan on torch's back ends needs the module's own code. "
                "Save it with plan.save, and deploy it again."
            )
        layout, call, names = self._source.layout(self._call)
        layout.output = template_of(output := self._run(PLAN, self._call))
        rows = self.timings[["name", "median_ms", "speedup", "low", "high", "error"]].to_dict("records")
        rows = [row | {"fate": CHOSEN if row["name"] == PLAN else "not the plan"} for row in rows]
        inputs = {path: feeds.get(names[path], array) for path, array in layout.arrays(call).items()}
        saved = Saved(Recipe(PLACEMENT, folder=GRAPH), layout, rows, inputs, arrays_in(output), this_cpu())
        return write_saved(
            saved, folder, partial(write_pieces, self._runner(export, PLAN), export.model.outputs, names)
        )

    def __repr__(self) -> str:
        if self.timings is None or self.segments is None:
            return "Deployed(not yet checked or timed; the first call does both)"
        rows = self.timings.set_index("name")
        single, ours = rows.index[rows.verdict == "baseline"][0], rows.loc[PLAN]
        return (
            f"Deployed(use {'the plan' if self.recommendation == PLAN else self.recommendation}: "
            f"the plan takes {ours.median_ms:.3g} ms in {len(self.segments)} segment(s), "
            f"and {single} {rows.median_ms[single]:.3g} ms; "
            f"speed-up {ours.speedup:.2f}, from {ours.low:.2f} to {ours.high:.2f})"
        )

    def measure(self, calls: list[Call]) -> None:
        errors = {PLAN: max(self._error(PLAN, call) for call in calls)}
        for name in (*self._singles, *[EAGER] * (self._source.eager is not None)):
            try:
                errors[name] = max(self._error(name, call) for call in calls)
            except WorkbenchError as error:
                warnings.warn(f"{name} alone is left out of the comparison. {error}", stacklevel=3)

        def run_all(name: str) -> None:
            for call in calls:
                self._run(name, call)

        table = timing.compare(
            {name: partial(run_all, name) for name in errors}, rounds=self._rounds, check=False
        )
        # The plan is row 0. It is its own baseline only if no back end runs the whole model.
        best = table.median_ms[1:].idxmin() if len(table) > 1 else 0
        self.timings = against(table.assign(error=list(errors.values())), best)
        export, self._call = self._source.bind(calls[0])[0], calls[0]
        self.error, self.segments = errors[PLAN], _segment_table(export.model, self._runner(export, PLAN))
        verdict, single = (
            self.timings.verdict[0],
            self.timings.name[self.timings.verdict == "baseline"].iloc[0],
        )
        is_split = len(set(self.segments.backend)) > 1
        self.recommendation = PLAN if verdict == "faster" and is_split else single
        for name in export.runners.keys() - {PLAN, self.recommendation}:  # each holds a copy of the weights
            del export.runners[name]
        if verdict == "slower" and set(self.segments.backend) != {single}:
            warnings.warn(
                f"The plan is slower than {single} alone, which .fastest runs. {self!r}", stacklevel=3
            )

    def _run(self, name: str, call: Call) -> Any:
        if name == EAGER and self._source.eager is not None:
            return self._source.eager(*call.args, **call.kwargs)
        export, feeds = self._source.bind(call)
        if name not in export.runners and self.timings is not None:  # a module, traced anew for these inputs
            try:
                self._error(name, call)
            except WorkbenchError:
                export.runners.pop(name, None)
                raise
        return export.as_result(self._runner(export, name)(feeds))

    def _error(self, name: str, call: Call) -> float:
        """Against the module itself, or the whole ONNX model on ONNX Runtime's CPU provider."""
        export, feeds = self._source.bind(call)
        if name == EAGER:
            return 0.0
        ours = export.as_result(self._runner(export, name)(feeds))
        if self._rtol is None:
            return np.nan
        for operator in export.model.random:
            raise WorkbenchError(
                f"Operator {operator!r} is random, so outputs cannot be compared; pass rtol=None."
            )
        whole: Callable[..., Any] | None = self._source.eager
        expected = (
            whole(*call.args, **call.kwargs) if whole else self._runner(export, export.reference.name)(feeds)
        )
        try:
            return check_close(ours, snapshot(expected), self._rtol)
        except WorkbenchError as cause:
            who = (
                f"The plan, on {' and '.join(b.name for b in self._backend_of.values())},"
                if name == PLAN
                else name
            )
            raise WorkbenchError(
                f"{who} disagrees with the whole model: {cause}. Raise rtol, or profile with other devices."
            ) from None

    def _runner(self, export: Export, name: str) -> Runner:
        if name not in export.runners:
            export.runners[name] = self._build(export, name)
        return export.runners[name]

    def _build(self, export: Export, name: str) -> Runner:
        model, plan = export.model, self.plan
        if name != PLAN:
            return Runner.whole(model, self._singles.get(name) or export.reference)
        is_retraced = self._matched and plan.device_of.keys() != set(model.names)
        if not is_retraced:
            check_names(model.names, plan.device_of, "The plan")
        self._matched = True
        if len(self._backend_of) == 1:
            return self._runner(export, next(iter(self._backend_of.values())).name)
        if is_retraced:
            return self._by_analogy(model)
        index, devices = {operator: v for v, operator in enumerate(model.names)}, list(self._backend_of)
        device = np.array([devices.index(plan.device_of[operator]) for operator in model.names])
        order = np.array([index[operator] for operator in plan.order])
        place = np.argsort(order)[model.edges]
        for parent, child in model.edges[place[:, 0] > place[:, 1]][:1]:
            raise WorkbenchError(
                f"The plan runs {model.names[child]!r} before its input {model.names[parent]!r}."
            )
        return Runner(model, list(self._backend_of.values()), device, order, plan.objective == "makespan")

    def _by_analogy(self, model: Any) -> Runner:
        """Other inputs unrolled the module otherwise. A new operator goes where the one before it went."""
        devices, device = list(self._backend_of), [0]
        for operator in model.names:
            device.append(devices.index(self.plan.device_of.get(operator, devices[device[-1]])))
        return Runner(
            model, list(self._backend_of.values()), np.array(device[1:]), np.arange(len(model.names))
        )


def against(table: pd.DataFrame, best: Any) -> pd.DataFrame:
    """A table from `compare`, with its speed-ups taken over the row labelled `best`."""
    ratios = [timing.paired_speedup(table.samples_ms[best], samples) for samples in table.samples_ms]
    table[["speedup", "low", "high"]] = ratios
    table["verdict"] = [timing.verdict(low, high) for _, low, high in ratios]
    table.loc[best, "verdict"] = "baseline"
    return table


def _segment_table(model: Any, runner: Runner) -> pd.DataFrame:
    rows = [
        (backend.name, len(segment), model.names[segment[0]], model.names[segment[-1]])
        for backend, segment in zip(runner.backends, runner.segments, strict=True)
    ]
    return pd.DataFrame(rows, columns=["backend", "operators", "first", "last"])
