"""Ratios and their intervals, from the raw samples of interleaved rounds."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.rivals import OK
from workbench.core.timing import geomean, paired_speedup, verdict
from workbench.gnn.study.setup import COMPILED, DGL, OURS

_RESAMPLES = 2000
_FEWEST_ROUNDS = 6


@cache
def published() -> pd.DataFrame:
    """The paper's figures with their sources, by key."""
    files = (Path(__file__).with_name(name) for name in ("published.csv", "paper_tables.csv"))
    return pd.concat([pd.read_csv(file, index_col="key") for file in files], join="inner")


def comparisons(times: pd.DataFrame) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """Each comparison in a long table: the labels that stand before `name`, and its rows by name."""
    labels = list(times.columns[: times.columns.get_loc("name")])
    for values, rows in times.groupby(labels, sort=False):
        yield dict(zip(labels, values, strict=True)), rows.set_index("name")


def of_method(times: pd.DataFrame, method: str = OURS) -> pd.DataFrame:
    """That method's comparisons. A table without the column holds ours alone."""
    return times[times.method == method] if "method" in times else times


def method_of(rows: pd.DataFrame) -> str:
    return rows.method.iloc[0] if "method" in rows else OURS


def status_of(rows: pd.DataFrame) -> str:
    """The first failure among the rows, if there is one."""
    return next((status for status in rows.get("status", ()) if status != OK), OK)


def fastest(rows: pd.DataFrame, *prefixes: str) -> str | None:
    matching = rows.median_ms[rows.index.str.startswith(prefixes) & (rows.index != method_of(rows))]
    return matching.idxmin() if len(matching) else None


def best_rival(rows: pd.DataFrame) -> str:
    """The fastest of PyG, torch.compile and DGL, never a user's method."""
    name = fastest(rows, "PyG", DGL, COMPILED)
    assert name is not None
    return name


def round_ratios(rows: pd.DataFrame, slow: str | None, fast: str = OURS) -> np.ndarray:
    """`slow`'s time over `fast`'s in each round that both ran; one NaN if either is absent."""
    if slow not in rows.index or fast not in rows.index:
        return np.array([np.nan])
    return np.array([a / b for a, b in zip(rows.samples_ms[slow], rows.samples_ms[fast], strict=False)])


def ratio(rows: pd.DataFrame, slow: str | None, fast: str = OURS) -> float:
    return float(np.median(round_ratios(rows, slow, fast)))


def over_best_rival(rows: pd.DataFrame) -> dict[str, Any]:
    """The comparison's method over the fastest of PyG and DGL."""
    rival, method = best_rival(rows), method_of(rows)
    speedup, low, high = paired_speedup(rows.samples_ms[rival], rows.samples_ms[method])
    return {
        "method_ms": rows.median_ms[method],
        "ours_ms": rows.median_ms[OURS],
        "best_rival": rival,
        "rival_ms": rows.median_ms[rival],
        "speedup": speedup,
        "low": low,
        "high": high,
        "verdict": verdict(low, high),
    }


def geomean_interval(
    ratios_by_cell: list[np.ndarray], fewest_rounds: int = _FEWEST_ROUNDS
) -> tuple[float, float, float]:
    """The geomean of the cells' medians, with a 95% interval from resampling each cell's rounds.

    It covers this run's timing noise on these cells, not other graphs or another day.
    """
    overall = geomean([np.median(ratios) for ratios in ratios_by_cell])
    if min(map(len, ratios_by_cell)) < fewest_rounds:
        return overall, np.nan, np.nan
    rng = np.random.default_rng(0)
    medians = [np.median(rng.choice(ratios, (_RESAMPLES, len(ratios))), axis=1) for ratios in ratios_by_cell]
    low, high = np.quantile(np.exp(np.mean(np.log(medians), axis=0)), [0.025, 0.975])
    return overall, float(low), float(high)
