"""`optimize` beside the runtimes on each case."""

import math
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from workbench.chunked.study.tables.measuring import measure, named, speedup
from workbench.core.agreement import relative_error
from workbench.core.rivals import OK, WrongAnswerError, attempt
from workbench.core.timing import SAMPLES_COLUMN, compare
from workbench.models.layout import arrays_in, as_call
from workbench.models.saved import ONNX_RUNTIME, OPENVINO, read_saved
from workbench.start.optimizing.guard import drop_of
from workbench.start.optimizing.result import Optimized
from workbench.start.optimizing.search import optimize
from workbench.start.optimizing.subject import Batch
from workbench.start.optimizing.trials import TOLERANCE
from workbench.start.study.cases import Case
from workbench.start.study.rivals import rivals_of

EAGER, EXACT, LOSSY = "torch float32", "optimize", "optimize, within a point"
MAX_DROP = 0.01
_SAMPLE_S, _ROUNDS, _PATIENCE_S = 0.2, 9, 3.0
_LOADERS = {
    "load_optimized": "import workbench; run = lambda x: workbench.load_optimized(folder)(**x)",
    ONNX_RUNTIME: """import onnxruntime
run = lambda x: onnxruntime.InferenceSession(folder + "/graph/model.onnx").run(None, x)""",
    OPENVINO: """import glob
sys.modules["openvino_telemetry"] = None
import openvino
run = lambda x: openvino.Core().compile_model(max(glob.glob(folder + "/graph/model.*[lx]")), "CPU")(x)""",
}
_PROGRAM = """import os, sys, numpy
os.environ["ORT_DISABLE_TELEMETRY"], folder = "1", sys.argv[1]
{}
run(dict(numpy.load(sys.argv[2])))"""


class Benchmark(NamedTuple):
    summary: pd.DataFrame  # a row for each model and batch size
    timings: pd.DataFrame  # every method on each
    searches: pd.DataFrame  # every candidate of every search
    starts: pd.DataFrame  # a saved result in a new process, beside its graph in the bare runtime


def benchmark(cases: Iterable[Case]) -> Benchmark:
    """For each model, a search without loss at each batch size, and one within a point on both together."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Axis . of")
        found = [_one_case(case) for case in cases]
    if not found:
        return Benchmark(*[pd.DataFrame()] * 4)
    timings, searches, starts = (pd.concat(tables, ignore_index=True) for tables in zip(*found, strict=True))
    rows = [_summary(group) for _, group in timings.groupby(["model", "batch"], sort=False)]
    return Benchmark(pd.DataFrame(rows), timings, searches, starts)


def _summary(rows: pd.DataFrame) -> dict[str, Any]:
    rows = rows[rows.status == OK]
    by_name, rivals = rows.set_index("method"), rows[~rows.method.isin([EXACT, LOSSY])]
    exact, keeping = rivals[rivals.method.str.endswith("float32")], rivals[rivals["drop"] <= MAX_DROP]
    best, best_keeping = (
        each.method[each.median_ms.idxmin()]
        for each in (exact, pd.concat([exact, keeping]).drop_duplicates("method"))
    )
    return {
        **rows.iloc[0][["model", "batch", "input"]],
        "best in float32": best,
        **_ratio("no loss", speedup(rows, EXACT, best)),
        **_ratio("within a point", speedup(rows, LOSSY, best)),
        "best that keeps the point": best_keeping,
        **_ratio("over that", speedup(rows, LOSSY, best_keeping)),
        "drop": by_name["drop"].get(LOSSY, math.nan),
        "kind": "measured",
    }


def _ratio(name: str, ratio: tuple[float, float, float]) -> dict[str, float]:
    return {name if key == "speedup" else f"{name}, {key}": value for key, value in named(ratio).items()}


def _one_case(case: Case) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    searches: list[pd.DataFrame] = []

    def searched(name: str, inputs: Any, *data: Any, **options: Any) -> Optimized:
        start_s = perf_counter()
        result = optimize(case.model, inputs, *data, progress=False, **options)
        labels = {"model": case.name, "search": name, "search_s": perf_counter() - start_s}
        searches.append(pd.DataFrame(labels | result.table.to_dict("list")).assign(kind="measured"))
        return result

    ours = {
        size: {EXACT: searched(f"batch {size}", call, compiles=False)} for size, call in case.calls.items()
    }
    lossy = case.validation and searched(LOSSY, list(case.calls.values()), case.validation, max_drop=MAX_DROP)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        layout, rivals, failures = rivals_of(case, Path(scratch))
        tables = []
        for size, inputs in case.calls.items():
            call, arrays = as_call(inputs), layout.arrays(as_call(inputs))
            models: dict[str, Any] = {EAGER: case.model, **ours[size], **({LOSSY: lossy} if lossy else {})}
            calls: dict[str, Any] = {
                name: partial(model, *call.args, **call.kwargs) for name, model in models.items()
            }
            statuses, expected = dict(failures), arrays_in(calls[EAGER]())
            if (error := relative_error(arrays_in(calls[EXACT]()), expected)) > TOLERANCE:
                raise WrongAnswerError(f"optimize changed the outputs of {case.name} by {error:.1g}.")
            for name, rival in rivals.items():
                calls[name], statuses[name] = attempt(partial(_checked, name, rival, arrays, expected))
            labels = {"model": case.name, "batch": size, "input": case.origin}
            left_out = [
                {**labels, "method": name, "status": why, SAMPLES_COLUMN: []}
                for name, why in statuses.items()
                if why != OK
            ]
            timed = _timed({name: each for name, each in calls.items() if each is not None}, labels)
            timed["choice"] = [getattr(models.get(name), "choice", "") for name in timed.method]
            tables.append(pd.DataFrame([*timed.to_dict("records"), *left_out]))
        timings = pd.concat(tables, ignore_index=True)
        runs: dict[str, Any] = {LOSSY: lambda call: lossy(*call.args, **call.kwargs)} if lossy else {}
        best_ms = timings[timings.method.str.endswith("float32")].groupby("batch").median_ms.min()
        # A recipe that is slower than float32 could not be the best, whatever its accuracy.
        for name in set(timings.method[timings.median_ms < timings.batch.map(best_ms)]) & set(rivals):
            runs[name] = partial(lambda run, call: run(layout.arrays(call)), rivals[name](None))
        drops = _drops(case, runs, ours[max(ours)][EXACT])
        starts = _start(case, lossy or ours[1][EXACT], layout.arrays(as_call(case.calls[1])), Path(scratch))
    return timings.join(drops, on="method").assign(kind="measured"), pd.concat(searches), starts


def _checked(name: str, rival: Any, arrays: Any, expected: list[np.ndarray]) -> Callable[[], Any]:
    call = partial(rival(arrays), arrays)
    error = relative_error(list(call()), expected)
    if name.endswith("float32") and error > TOLERANCE:
        raise WrongAnswerError(f"its outputs differ by {error:.1g}")
    return call


def _timed(calls: dict[str, Callable[[], Any]], labels: dict[str, Any]) -> pd.DataFrame:
    """A sample is several calls in a row, and a pause follows in which spinning threads come to rest."""
    start_s = perf_counter()
    calls[EXACT]()
    repeats = math.ceil(_SAMPLE_S / (perf_counter() - start_s))
    loops = {
        name: partial(lambda call: [call() for _ in range(repeats)], call) for name, call in calls.items()
    }
    loops = {EXACT: loops[EXACT], **loops}
    table = measure(loops, labels, loops, rounds=_ROUNDS, check=False, min_sample_s=0, patience_s=_PATIENCE_S)
    table[SAMPLES_COLUMN] = [[ms / repeats for ms in samples] for samples in table[SAMPLES_COLUMN]]
    return table.assign(median_ms=table.median_ms / repeats).drop(columns=["error", "from_user"])


def _drops(case: Case, runs: dict[str, Any], exact: Optimized) -> pd.DataFrame:
    """In top-1 accuracy, on labels that no search saw. `exact` has been checked against the model."""
    batches = [Batch(as_call(inputs), labels) for inputs, labels in case.held_out]
    expected = [exact(*batch.call.args, **batch.call.kwargs) for batch in batches]
    drops = {
        name: drop_of([run(batch.call) for batch in batches], expected, batches, None)
        for name, run in runs.items()
    }
    return pd.DataFrame(
        list(drops.values()), list(drops), ["drop", "drop_low", "drop_high", "expected_drop"], float
    )


def _start(case: Case, result: Optimized, arrays: dict[str, Any], scratch: Path) -> pd.DataFrame:
    folder = result.save(scratch / "saved")
    np.savez(scratch / "inputs.npz", **arrays)

    def started(loader: str) -> None:
        command = [sys.executable, "-P", "-W", "ignore", "-c", _PROGRAM.format(_LOADERS[loader])]
        subprocess.run([*command, folder, scratch / "inputs.npz"], check=True, capture_output=True)

    rows = []
    for backend in {read_saved(folder).recipe.backend} & set(_LOADERS):
        loaders = {name: partial(started, name) for name in ("load_optimized", backend)}
        ours, bare = compare(loaders, rounds=7, warmup=1, check=False).itertuples()
        times = {"ours_ms": ours.median_ms, "bare_ms": bare.median_ms}
        ratio = {"ratio": bare.speedup, "low": bare.low, "high": bare.high}
        rows.append({"model": case.name, "choice": result.choice, **times, **ratio, "kind": "measured"})
    return pd.DataFrame(rows)
