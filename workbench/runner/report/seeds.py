"""A table from each run of a sweep, as means over the seeds with their intervals."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.intervals import mean_with_interval
from workbench.core.style import new_figure, styled
from workbench.runner.comparing import row_labels, stacked, unused_name
from workbench.runner.report.tables import Cells, cells_of, heading_of, text_of, with_digits

# A run's own interval, and its count of seeds, cover the noise within it. The sweep's interval takes that in.
_NOT_A_QUANTITY = re.compile(r"(^|[_ ])(low|high|lowest|highest)(_(ms|s|pct))?$|^seeds$")
_SAID_OF_A_ROW = ("unit", "input", "kind")
_MOST_PANELS, _MOST_LINES = 6, 21


@dataclass(frozen=True)
class Means:
    """`rows` has a row for each group, which the columns `swept` and `labels` name.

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
        seeds = list(map(_range_of, zip(*(each.seeds for each in self.figures.values()), strict=True)))
        start = cells_of(self.rows.assign(**{unused_name("seeds", self.rows): seeds}))
        columns = [list(map(_with_margin, each["mean"], each.high)) for each in self.figures.values()]
        rows = [(*first, *rest) for first, *rest in zip(start.rows, *columns, strict=True)]
        return Cells([*start.names, *self.figures], start.is_numeric + [True] * len(columns), rows)


def _range_of(counts: Iterable[int]) -> str:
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
    said = [name for name in _SAID_OF_A_ROW if name in own and name not in (*labels, *quantities)]
    said = [name for name in said if table[name].groupby(group).nunique().max() == 1]
    by_run = table[quantities].astype(float).groupby([group, table[run]]).mean()
    figures = {name: _intervals(by_run[name]) for name in quantities}
    return Means(
        table.loc[~group.duplicated(), [*keys, *said]].reset_index(drop=True), swept, labels, figures
    )


def _is_number(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column.dropna()) in ("integer", "floating", "mixed-integer-float")


def _may_label(table: pd.DataFrame, name: str, swept: list[str], run: str) -> bool:
    """Text does. Numbers do if one seed of each point has all that the others have, which may lack rows."""
    if not _is_number(table[name]):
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
    numbers = [name for name in table if _is_number(table[name]) and name not in labels]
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
        return text_of(mean) + " ± 0" * (margin < math.inf)
    decimals = max(0, 1 - math.floor(math.log10(margin)))
    if decimals > 5 or max(abs(mean), margin) >= 1e15:
        return f"{with_digits(mean, 4)} ± {margin:.2g}"
    return f"{round(mean, decimals) + 0.0:.{decimals}f} ± {margin:.{decimals}f}"


@styled()
def plot_means(means: Means, across: str | None) -> Figure:
    """A panel for each quantity, against `across`, or with only seeds swept against the rows' labels."""
    rows, keys = means.rows, [*means.swept, *means.labels]
    varying = [name for name, each in means.figures.items() if each["mean"].nunique() > 1]
    quantities = (varying or list(means.figures))[:_MOST_PANELS]
    if across is None:
        across = next((name for name in means.swept if _is_number(rows[name])), next(iter(means.swept), None))
    elif f"sweep_{across}" in means.swept and across not in keys:
        across = f"sweep_{across}"
    elif across not in keys:
        raise unknown_name("swept parameter or label", across, keys)
    names = _names(rows, [key for key in keys if key != across], means.swept)
    figure = (
        _plot_rows(means, quantities, names)
        if across is None
        else _plot_lines(means, quantities, names, across)
    )
    count = _range_of(count for name in quantities for count in means.figures[name].seeds)
    if count not in ("0", "1"):
        kinds = "".join(f", {kind}" for kind in rows["kind"].dropna().unique()[:2]) if "kind" in rows else ""
        figure.suptitle(f"Means over {count} seeds with 95% intervals{kinds}")
    return figure


def _names(rows: pd.DataFrame, keys: list[str], swept: list[str]) -> pd.Series:
    def said(key: str, value: object) -> str:
        return str(value) if isinstance(value, str) and key not in swept else f"{key}={text_of(value)}"

    names = [", ".join(said(key, rows[key][row]) for key in keys) for row in rows.index]
    return pd.Series(names, dtype=object)


def _margins(figures: pd.DataFrame) -> pd.Series:
    return (figures.high - figures["mean"]).clip(lower=0)


def _plot_rows(means: Means, quantities: list[str], names: pd.Series) -> Figure:
    shown = names[: 3 * _MOST_LINES]
    figure = new_figure(3 + 1.8 * len(quantities), 1.3 + 0.22 * len(shown))
    panels = figure.subplots(1, len(quantities), sharey=True, squeeze=False)[0]
    for axes, quantity in zip(panels, quantities, strict=True):
        own = means.figures[quantity].loc[shown.index]
        axes.errorbar(own["mean"], shown.index, xerr=_margins(own), fmt="o", markersize=4, capsize=2)
        axes.set_xlabel(heading_of(quantity))
        axes.grid()
    panels[0].set_yticks(shown.index, [name[:60] for name in shown])
    panels[0].set_ylim(len(shown) - 0.5, -0.5)
    if len(shown) < len(names):
        panels[0].set_ylabel(f"the first {len(shown)} of {len(names)} rows")
    return figure


def _plot_lines(means: Means, quantities: list[str], names: pd.Series, across: str) -> Figure:
    values, lines = means.rows[across], list(dict.fromkeys(names))
    is_scale = _is_number(values) and not values.hasnans
    places = (
        values.astype(float) if is_scale else pd.Series(pd.factorize(values.map(text_of))[0], dtype=float)
    )
    is_log = is_scale and places.min() > 0 and places.max() >= 8 * places.min()
    ticks, shown = places.drop_duplicates(), lines[:_MOST_LINES]
    columns = 2 if len(quantities) == 4 else min(len(quantities), 3)
    height = math.ceil(len(quantities) / columns)
    figure = new_figure(2.5 + 3 * columns, max(0.5 + 2.5 * height, 0.8 + 0.2 * len(shown)))
    for place, quantity in enumerate(quantities, 1):
        axes = figure.add_subplot(height, columns, place)
        for (number, line), marker in zip(enumerate(shown), cycle("o" * 7 + "s" * 7 + "^" * 7)):
            at = places[names == line].sort_values()
            own = means.figures[quantity].loc[at.index]
            aside = 0 if is_scale else 0.6 * ((number + 0.5) / len(shown) - 0.5)
            look: dict[str, Any] = {
                "marker": marker,
                "markersize": 4,
                "capsize": 2,
                "linestyle": "-" if is_scale else "",
            }
            axes.errorbar(at + aside, own["mean"], _margins(own), linewidth=1, label=line[:50], **look)
        axes.set(xlabel=across, ylabel=heading_of(quantity), xscale="log" if is_log else "linear")
        if len(ticks) <= 10 or not is_scale:
            texts = [text_of(value)[-24:] for value in values[ticks.index]]
            axes.set_xticks(ticks, texts, rotation=30 * (sum(map(len, texts)) > 36))
            axes.set_xticks([], minor=True)
        if not is_scale:
            axes.set_xlim(-0.5, len(ticks) - 0.5)
        axes.grid(axis="y")
    if len(lines) > 1:
        title = f"the first {len(shown)} of {len(lines)}" if len(shown) < len(lines) else None
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", title=title)
    return figure
