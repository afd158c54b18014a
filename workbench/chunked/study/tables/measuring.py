"""What the tables share: a call of `compare`, and ratios with intervals."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from workbench.core.timing import SAMPLES_COLUMN, compare, paired_speedup

Ratio = tuple[float, float, float]  # the estimate and its 95% interval

_KEPT = ["method", "median_ms", "speedup", "low", "high", "rounds", "error", "kind", SAMPLES_COLUMN]


def measure(methods: Mapping[str, Callable[[], Any]], labels: dict[str, Any], **options: Any) -> pd.DataFrame:
    """`compare`, with columns in front that say what was measured."""
    table = compare(methods, warmup=0, **options).rename(columns={"name": "method"})[_KEPT]
    for position, (name, value) in enumerate(labels.items()):
        table.insert(position, name, value)
    return table


def speedup(rows: pd.DataFrame, method: str, over: str, unit: str | None = None) -> Ratio:
    """How many times faster `method` is.

    For one comparison, that is the median ratio of its rounds. Where the column `unit` tells several apart
    (draws, pages), it is the geometric mean of theirs, with Student's interval over the units.
    """
    ratios = []
    for _, group in rows.groupby(unit) if unit else [(None, rows)]:
        samples_ms = group.set_index("method")[SAMPLES_COLUMN]
        if method in samples_ms and over in samples_ms:
            ratios.append(paired_speedup(samples_ms[over], samples_ms[method]))
    return ratios[0] if len(ratios) == 1 else geometric_mean([ratio[0] for ratio in ratios])


def geometric_mean(values: Sequence[float]) -> Ratio:
    if len(values) < 2:
        return (values[0] if len(values) else math.nan), math.nan, math.nan
    logs = np.log(values)
    margin = stats.t.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs))
    return math.exp(logs.mean()), math.exp(logs.mean() - margin), math.exp(logs.mean() + margin)


def named(ratio: Ratio, name: str = "speedup") -> dict[str, float]:
    return dict(zip((name, "low", "high"), ratio, strict=True))
