"""A table from each run of a sweep, as means over the seeds with their intervals."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.intervals import mean_with_interval
from workbench.runner.comparing import row_labels, stacked, unused_name
from workbench.runner.report.tables import Cells, cells_of, text_of

# A run's own interval, and its count of seeds, cover the noise within it. The sweep's interval takes that in.
_NOT_A_QUANTITY = re.compile(r"(^|[_ ])(low|high|lowest|highest)(_(ms|s|pct))?$|^seeds$")


@dataclass(frozen=True)
class Means:
    """`rows` has a row for each group, which the columns `swept` and `labels` name, and the table's text.

    `figures` holds, for each quantity, a table in the same order with `mean`, `low`, `high` and `seeds`.
    """

    rows: pd.DataFrame
    swept: list[str]
    labels: list[str]
    figures: dict[str, pd.DataFrame]

    def to_frame(self) -> pd.DataFrame:
        ours = ["quantity", "mean", "low", "high", "seeds"]
        rows = self.rows.rename(columns={name: f"own_{name}" for name in ours})
        parts = [pd.concat([rows.assign(quantity=name), each], axis=1) for name, each in self.figures.items()]
        return pd.concat(parts, ignore_index=True)

    def to_cells(self) -> Cells:
        """Each quantity as the mean ± half its interval."""
        seeds = list(map(range_of, zip(*(each.seeds for each in self.figures.values()), strict=True)))
        table, keys = self.rows[[*self.swept, *self.labels]], len(self.swept) + len(self.labels)
        start = cells_of(table.assign(**{unused_name("seeds", self.rows): seeds}))
        columns = [list(map(_with_margin, each["mean"], each.high)) for each in self.figures.values()]
        texts = {name: self.rows[name].tolist() for name in self.rows.columns[keys:]}
        rows = [(*first, *rest) for first, *rest in zip(start.rows, *columns, *texts.values(), strict=True)]
        is_numeric = start.is_numeric + [True] * len(columns) + [False] * len(texts)
        return Cells([*start.names, *self.figures, *texts], is_numeric, rows)


def range_of(counts: Iterable[int]) -> str:
    """As "3", or "2 to 3" where a run lacked some of its figures."""
    found = sorted(set(counts) - {0}) or [0]
    return " to ".join(map(str, dict.fromkeys([found[0], found[-1]])))


def means_over_seeds(
    tables: Sequence[pd.DataFrame],
    points: Sequence[dict[str, object]],
    over: str,
    columns: Sequence[str] | None,
    by: Sequence[str] | None,
) -> Means:
    """`points` holds each table's parameters, other than its seed."""
    table = stacked(tables)
    if unknown := [name for name in (*(columns or ()), *(by or ())) if name not in table]:
        raise unknown_name("column", unknown[0], table.columns)
    own, sizes = list(table.columns), [len(each) for each in tables]
    run, swept = unused_name("run", own), []
    table[run] = np.repeat(range(len(tables)), sizes)
    for name in points[0]:
        swept.append(unused_name(name, table))
        table[swept[-1]] = pd.Series([point[name] for point in points]).repeat(sizes).to_numpy()
    within = [run, over] if over in own else [run]  # a run may have seeds of its own
    if by is None:
        free = [name for name in own if name != over and name not in (columns or ())]
        by = row_labels(table, [name for name in free if _may_label(table, name, swept, run)], within)
    labels = list(by)
    if table.duplicated([*within, *labels]).any():
        labels.append(unused_name("row", table))
        table[labels[-1]] = _places(table, swept, within, by)
    quantities = _quantities(table[own], columns, [over, *labels])
    keys = [*swept, *labels]
    group = table.groupby(keys, dropna=False, sort=False).ngroup() if keys else pd.Series(0, table.index)
    rows = table.loc[~group.duplicated(), keys].reset_index(drop=True)
    for name in own:
        if name not in (over, *labels) and not is_number(table[name]) and table[name].notna().any():
            rows[name] = [_agreed(texts) for _, texts in table[name].groupby(group)]
    by_run = table[quantities].astype(float).groupby([group, table[run]]).mean()
    figures = {name: _intervals(by_run[name]) for name in quantities}
    return Means(rows, swept, labels, figures)


def _agreed(texts: pd.Series) -> str:
    """What the seeds say, with a count of each where they differ, so that a failed check shows."""
    counts = Counter(map(text_of, texts.dropna()))
    if len(counts) < 2:
        return next(iter(counts), "")
    return "; ".join(f"{text} ({count} of {len(texts)})" for text, count in counts.most_common())


def is_number(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column.dropna()) in ("integer", "floating", "mixed-integer-float")


def _may_label(table: pd.DataFrame, name: str, swept: list[str], run: str) -> bool:
    """Text does. Numbers do if one seed of each point has all that the others have, which may lack rows."""
    if not is_number(table[name]):
        return True
    points = [point for _, point in table.groupby(swept, dropna=False)] if swept else [table]
    return all(point[name].nunique() == point.groupby(run)[name].nunique().max() for point in points)


def _places(table: pd.DataFrame, point: list[str], within: list[str], by: Sequence[str]) -> pd.Series:
    """Each row's number among those that nothing else tells apart."""
    alike = table.groupby([*within, *by], dropna=False)
    counts, keys = alike[within[0]].transform("size"), [table[name] for name in (*point, *by)]
    if (counts.groupby(keys, dropna=False).nunique().max() if keys else counts.nunique()) > 1:
        raise WorkbenchError("The runs' tables differ in length, and nothing names their rows; pass by=.")
    return alike.cumcount() + 1


def _quantities(table: pd.DataFrame, asked: Sequence[str] | None, labels: list[str]) -> list[str]:
    numbers = [name for name in table if is_number(table[name]) and name not in labels]
    if wrong := [name for name in asked or () if name not in numbers]:
        raise WorkbenchError(f"Column {wrong[0]!r} holds labels or no numbers, so it has no mean.")
    found = list(dict.fromkeys(asked or (name for name in numbers if not _NOT_A_QUANTITY.search(name))))
    if not found:
        raise WorkbenchError("The table has no numbers to average.")
    return found


def _intervals(by_run: pd.Series) -> pd.DataFrame:
    with np.errstate(invalid="ignore"):  # an infinite figure has no interval
        rows = [(*mean_with_interval(each.dropna()), each.count()) for _, each in by_run.groupby(level=0)]
    return pd.DataFrame(rows, columns=["mean", "low", "high", "seeds"])


def _with_margin(mean: float, high: float) -> str:
    """The margin has two digits, and the mean as many decimals."""
    margin = high - mean
    if not 1e-12 * abs(mean) < margin < math.inf:
        return text_of(mean)
    decimals = max(0, 1 - math.floor(math.log10(margin)))
    if decimals > 6 or max(abs(mean), margin) >= 1e15:
        return f"{mean:.3g} ± {margin:.2g}"
    return f"{round(mean, decimals) + 0.0:.{decimals}f} ± {margin:.{decimals}f}"
