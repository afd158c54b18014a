"""Scaling with threads: measured up to this machine's cores, and simulated beyond them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from workbench.chunked.allocation import POLICIES
from workbench.chunked.costs import CostModel, Sample, thread_ladder
from workbench.chunked.session import Session
from workbench.chunked.study.models import Model
from workbench.chunked.study.scales import Grid
from workbench.chunked.study.simulation import simulated_ms
from workbench.chunked.study.strategies import AUTO, FIXED_RIVALS, PADDED, padded_feed, sequence_methods
from workbench.chunked.study.tables.measuring import measure, named, speedup

SINGLE_RUN = "single run"
_SHAPES = ((1, 16), (8, 16), (1, 48), (1, 128), (1, 384))  # (rows, length)
_MIXES = {"16-64-256": (16, 64, 256), "64 + 7x16": (64, *[16] * 7)}
_SIMULATED_MIXES = {
    "16-64-256": (16, 64, 256),
    "256 + 7x16": (256, *[16] * 7),
    "8 uneven": (480, 400, 290, 230, 170, 120, 60, 30),
}
_SIMULATED_CORES = (1, 2, 4, 8, 16, 32, 64)


def scaling_table(model: Model, grid: Grid) -> pd.DataFrame:
    """Single runs and whole mixes on 1, 2, 4... cores, in the same rounds. Speed-ups are over one core."""
    ours = model.encoder.session
    pad = dict.fromkeys(model.feeds([1])[0], 0)
    methods: dict[str, Callable[[], Any]] = {}
    facts = []
    for cores in thread_ladder(ours.cores):
        session = ours if cores == ours.cores else Session(ours.onnx_path, cores, pad=pad)
        jobs: list[tuple[str, list[int], str, Callable[[], Any]]] = []
        for rows, length in _SHAPES:
            lengths = [min(length, model.longest)] * rows
            run = partial(session.run, None, padded_feed(model.feeds(lengths)))
            jobs.append((f"{rows}x{length}", lengths, SINGLE_RUN, run))
        for mix, wanted in _MIXES.items():
            lengths = [min(length, model.longest) for length in wanted]
            jobs += [
                (mix, lengths, *pair) for pair in sequence_methods(session, model.feeds(lengths)).items()
            ]
        for mix, lengths, method, function in jobs:
            methods[f"{mix}, {method}, {cores}"] = function
            facts.append(
                {"mix": mix, "lengths": " ".join(map(str, lengths)), "method": method, "cores": cores}
            )

    timed = measure(methods, {}, rounds=grid.rounds, check=False, min_sample_s=0.04, seed=grid.seed)
    rows_out = [
        {
            "model": model.name,
            **fact,
            "input": "generated",
            "median_ms": row.median_ms,
            **named(speedup(timed, row.method, f"{fact['mix']}, {fact['method']}, 1")),
            "kind": "measured",
            "samples_ms": row.samples_ms,
        }
        for fact, row in zip(facts, timed.itertuples(), strict=True)
    ]
    return pd.DataFrame(rows_out)


def simulation_error_table(scaling: pd.DataFrame) -> pd.DataFrame:
    """The simulator, fitted to the single runs alone, beside the measured mixes."""
    costs, mixes = _fitted(scaling), scaling[scaling.method != SINGLE_RUN]
    table = mixes[["mix", "method", "cores", "median_ms"]].rename(columns={"median_ms": "measured_ms"})
    table["simulated_ms"] = [
        simulated_ms(row.method, _lengths(row.lengths), row.cores, costs) for row in mixes.itertuples()
    ]
    error_percent = 100 * (table.simulated_ms / table.measured_ms - 1)
    return table.assign(error_percent=error_percent, kind="simulated").reset_index(drop=True)


def simulated_table(scaling: pd.DataFrame) -> pd.DataFrame:
    """Each method's speed-up over the padded batch on the same number of cores."""
    costs, rows = _fitted(scaling), []
    methods = [*FIXED_RIVALS, *(f"prun {policy}" for policy in POLICIES), AUTO]
    for mix, lengths in _SIMULATED_MIXES.items():
        for cores in _SIMULATED_CORES:
            times_ms = {method: simulated_ms(method, lengths, cores, costs) for method in methods}
            padded_ms = times_ms.pop(PADDED)
            speedups = {method: padded_ms / time_ms for method, time_ms in times_ms.items()}
            rows.append({"mix": mix, "cores": cores, "padded_ms": padded_ms, **speedups, "kind": "simulated"})
    return pd.DataFrame(rows)


def _lengths(text: str) -> list[int]:
    return list(map(int, text.split()))


def _fitted(scaling: pd.DataFrame) -> CostModel:
    samples = []
    for row in scaling[scaling.method == SINGLE_RUN].itertuples():
        lengths = _lengths(row.lengths)
        samples.append(Sample(row.cores, len(lengths), lengths[0], row.median_ms))
    return CostModel.fit(samples)
