"""Summaries of the experiments' tables, and the paper's figures."""

import math
from functools import cache
from pathlib import Path

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.timing import geomean
from workbench.placement.study.rows import (
    LABELS,
    OUR_NAMES,
    checked_runs,
    checked_table,
    in_order,
    summed_status,
    with_status,
)


@cache
def _published() -> pd.DataFrame:
    return pd.read_csv(Path(__file__).with_name("paper_tables.csv")).assign(kind="published")


def published() -> pd.DataFrame:
    """A row for each figure and source, with a column for each network. Times are in ms, searches in s."""
    wide = _published().pivot_table("value", ["table", "row", "source", "kind"], "network", sort=False)
    return wide.rename_axis(columns=None).reset_index()


def published_value(table: str, row: str, network: str) -> float:
    """One of the paper's figures, or NaN where it has none."""
    return _published().set_index(["table", "row", "network"]).value.get((table, row, network), math.nan)


def gaps(runs: pd.DataFrame) -> pd.DataFrame:
    """Per cent over the optimum, with a row for every method in `runs`.

    A row of `runs` needs only `phone`, `method` and `gap_pct`. The columns are `method`, `<phone>_pct` (the
    median of the seeds), `worst_pct` (of all runs), `seeds`, `samples`, `search_s` (the median), `input`,
    `kind` and `status`. A gap is left empty if any run behind it gave no plan.
    """
    runs = checked_runs(runs)
    by_method = runs.groupby("method")
    medians = runs.groupby(["method", "phone"]).gap_pct.agg(lambda gaps_pct: gaps_pct.median(skipna=False))
    table = medians.unstack()[runs.phone.unique()].add_suffix("_pct")
    table = table.assign(
        worst_pct=by_method.gap_pct.agg(lambda gaps_pct: gaps_pct.max(skipna=False)),
        seeds=by_method.seed.nunique(),
        samples=by_method.samples.max(),
        search_s=by_method.search_s.median(),
        input=by_method.input.first(),
        kind=by_method.kind.first(),
        status=by_method.status.agg(summed_status),
    )
    table = table.loc[in_order(runs.method)].rename(index=LABELS)
    return table.rename_axis(columns=None).reset_index().round(3)


def optima(runs: pd.DataFrame) -> pd.DataFrame:
    """Each phone's latency on one device and at best, and how long the proof took."""
    runs = checked_table("runs", runs, "phone", "method", "cost_ms", "proved", "search_s", "input", "kind")
    runs = runs[runs.method.isin(["cpu", "gpu", "exact"])]
    if runs.method.nunique() < 3:
        raise WorkbenchError("runs must have rows of the methods cpu, gpu and exact.")
    latency_ms = runs.pivot_table("cost_ms", "phone", "method", sort=False)[
        ["cpu", "gpu", "exact"]
    ].add_suffix("_ms")
    proofs = runs[runs.method == "exact"].set_index("phone")[["proved", "search_s", "input", "kind"]]
    speedup = latency_ms[["cpu_ms", "gpu_ms"]].min(axis=1) / latency_ms.exact_ms
    return latency_ms.assign(speedup=speedup).join(proofs).rename_axis(columns=None).reset_index()


def latency(by_method: pd.DataFrame) -> pd.DataFrame:
    """The paper's Table 2, from `latency_by_method`: each method's latency and gains on each network."""
    by_method = checked_table("by_method", by_method, "network", "method")
    shown = by_method.drop(columns=["search_s", "published_search_s"], errors="ignore")
    place = {method: i for i, method in enumerate(in_order(shown.method))}
    shown = pd.concat(
        [
            rows.sort_values("method", key=lambda m: m.map(place))
            for _, rows in shown.groupby("network", sort=False)
        ],
        ignore_index=True,
    )
    return shown.replace({"method": LABELS}).round({name: 2 for name in shown if name.endswith("_pct")})


def search_times(by_method: pd.DataFrame) -> pd.DataFrame:
    """The paper's Table 5. Ours ask a simulator and the paper's ran each sample, so they do not compare."""
    columns = ["network", "method", "published_search_s", "search_s", "samples"]
    by_method = checked_table("by_method", by_method, *columns)
    searched = (by_method.samples > 0) | (by_method.method == "exact") | ~by_method.method.isin(OUR_NAMES)
    table = by_method[columns].assign(kind="measured", status=with_status(by_method).status)
    return table[searched].replace({"method": LABELS}).reset_index(drop=True)


def reach(optima: pd.DataFrame) -> pd.DataFrame:
    """From `best_possible`: each network's largest gains, and on how many machines they reach the paper's."""
    optima = checked_table(
        "optima", optima, "network", "published_pct", "in_turn_pct", "at_once_pct", "misfit_pct"
    )
    table = (
        optima.assign(reaches=optima.in_turn_pct >= optima.published_pct)
        .groupby("network", sort=False)
        .agg(
            published_pct=("published_pct", "first"),
            optimum_pct=("in_turn_pct", "median"),
            low_pct=("in_turn_pct", "min"),
            high_pct=("in_turn_pct", "max"),
            machines_that_reach_it=("reaches", "sum"),
            machines=("reaches", "size"),
            at_once_pct=("at_once_pct", "median"),
            worst_misfit_pct=("misfit_pct", "max"),
        )
    )
    return table.reset_index().round(2).assign(kind="simulated")


def unseen_summary(unseen: pd.DataFrame) -> pd.DataFrame:
    """From `unseen_networks`: each method's geometric mean of the gaps and the times, and its worst gap."""
    unseen = with_status(checked_table("unseen", unseen, "method", "gap_pct", "search_s", "auto_s", "input"))
    rows = [
        {
            "method": LABELS.get(method, method),
            "gap_pct": 100 * (geomean(1 + runs.gap_pct / 100) - 1),
            "worst_pct": runs.gap_pct.max(skipna=False),
            "search_s": geomean(runs.search_s),
            "auto_s": geomean(runs.auto_s),
            "problems": len(runs),
            "input": runs.input.iloc[0],
            "kind": "simulated",
            "status": summed_status(runs.status),
        }
        for method, runs in unseen.groupby("method", sort=False)
    ]
    return pd.DataFrame(rows).round(3)
