"""What the tables share: a call of `compare`, and ratios with intervals."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from itertools import cycle
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.intervals import mean_with_interval
from workbench.core.rivals import OK
from workbench.core.timing import SAMPLES_COLUMN, compare, paired_speedup

Ratio = tuple[float, float, float]  # the estimate and its 95% interval

_SPINNING_S = 0.1  # by default an ONNX Runtime pool spins for about half of this
_KEPT = [
    "method",
    "median_ms",
    "speedup",
    "low",
    "high",
    "rounds",
    "error",
    "status",
    "from_user",
    "kind",
    SAMPLES_COLUMN,
]


class ByTurns:
    """A method that is given the next of several calls' inputs each time, and keeps its outputs."""

    def __init__(self, method: Callable[[list[Any]], Any], calls: Sequence[list[Any]]) -> None:
        self._method, self._calls, self._turns = method, calls, cycle(range(len(calls)))
        self.outputs: list[Any] = [None] * len(calls)

    def __call__(self) -> Any:
        turn = next(self._turns)
        self.outputs[turn] = self._method(self._calls[turn])
        return self.outputs[turn]


def measure(
    methods: Mapping[str, Callable[[], Any]],
    labels: dict[str, Any],
    spinning: Collection[str] = (),
    rivals: Collection[str] = (),
    **options: Any,
) -> pd.DataFrame:
    """`compare`, with speed-ups over the first method, and columns in front that say what was measured.

    The methods named in `spinning` leave threads busy-waiting when they return, which would be billed to
    whichever runs next. So each is followed by a pause, and the pause is taken out of its time.
    Those named in `rivals` are the user's, and may fail.
    """
    pauses_ms: dict[str, list[float]] = {name: [] for name in spinning}

    def then_pause(name: str) -> Any:
        output = methods[name]()
        start_s = perf_counter()
        sleep(_SPINNING_S)
        pauses_ms[name].append(1e3 * (perf_counter() - start_s))
        return output

    timed = {name: partial(then_pause, name) if name in spinning else methods[name] for name in methods}
    table = compare(timed, warmup=0, may_fail=rivals, **options).rename(columns={"name": "method"})
    table = table.assign(status=table.get("status", OK), from_user=table.method.isin(list(rivals)))[_KEPT]
    samples_ms = dict(zip(table.method, table[SAMPLES_COLUMN], strict=True))
    for name, (_untimed, *pauses) in pauses_ms.items():
        samples_ms[name] = [time_ms - pause for time_ms, pause in zip(samples_ms[name], pauses, strict=True)]
    table[SAMPLES_COLUMN] = list(samples_ms.values())
    table["median_ms"] = [median(samples or [math.nan]) for samples in samples_ms.values()]
    first, *others = samples_ms.values()
    table[["speedup", "low", "high"]] = [(1.0, 1.0, 1.0), *(_paired(first, each) for each in others)]
    for position, (name, value) in enumerate(labels.items()):
        table.insert(position, name, value)
    return table


def _paired(over_ms: list[float], samples_ms: list[float]) -> Ratio:
    """A method that failed has no samples, and so no ratio."""
    return paired_speedup(over_ms, samples_ms) if len(over_ms) and len(samples_ms) else (math.nan,) * 3


def stock_rows(table: pd.DataFrame) -> pd.DataFrame:
    """Without the user's methods."""
    return table[~table.from_user].reset_index(drop=True) if "from_user" in table else table


def status_of(statuses: Mapping[str, str] | pd.Series) -> str:
    """For a row that sums up several methods or runs: each method's first failure, or else "ok"."""
    failures = {name: status for name, status in reversed(list(statuses.items())) if status != OK}
    is_one = len(set(statuses.keys())) == 1
    named = (status if is_one else f"{status} [{name}]" for name, status in sorted(failures.items()))
    return "; ".join(named) or OK


def status_in(rows: pd.DataFrame) -> str:
    return status_of(rows.set_index("method").get("status", {}))


def speedup(rows: pd.DataFrame, method: str, over: str, unit: str | None = None) -> Ratio:
    """How many times faster `method` is.

    For one comparison, that is the median ratio of its rounds. Where the column `unit` tells several apart
    (draws, pages), it is the geometric mean of theirs, with Student's interval over the units.
    """
    ratios = []
    for _, group in rows.groupby(unit) if unit else [(None, rows)]:
        samples_ms = group.set_index("method")[SAMPLES_COLUMN]
        if method in samples_ms and over in samples_ms:
            ratios.append(_paired(samples_ms[over], samples_ms[method]))
    return ratios[0] if len(ratios) == 1 else geometric_mean([ratio[0] for ratio in ratios])


def geometric_mean(values: Sequence[float]) -> Ratio:
    if len(values) < 2:
        return (values[0] if len(values) else math.nan), math.nan, math.nan
    mean, low, high = mean_with_interval(pd.Series(np.log(values)))
    return math.exp(mean), math.exp(low), math.exp(high)


def named(ratio: Ratio, name: str = "speedup") -> dict[str, float]:
    return dict(zip((name, "low", "high"), ratio, strict=True))
