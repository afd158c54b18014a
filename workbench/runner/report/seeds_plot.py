"""A sweep's means with error bars."""

import math
import re
from itertools import cycle
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from workbench.core.errors import unknown_name
from workbench.core.style import new_figure, styled
from workbench.runner.report.seeds import Means, is_number, range_of
from workbench.runner.report.tables import heading_of, text_of

_MOST_PANELS, _MOST_LINES = 6, 21
_A_RESULT = re.compile(r"speedup|^over|^ours|efficiency")


@styled()
def plot_means(means: Means, across: str | None) -> Figure:
    """A panel for each quantity, against `across`, or with only seeds swept against the rows' labels."""
    rows, keys = means.rows, [*means.swept, *means.labels]
    changing = [name for name in means.figures if _changes(means, name)] or list(means.figures)
    quantities = sorted(changing, key=lambda name: not _A_RESULT.search(name))[:_MOST_PANELS]
    if across is None:
        across = next((name for name in means.swept if is_number(rows[name])), next(iter(means.swept), None))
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
    count = range_of(count for name in quantities for count in means.figures[name].seeds)
    if count not in ("0", "1"):
        kinds = "".join(f", {kind}" for kind in rows["kind"].dropna().unique()[:2]) if "kind" in rows else ""
        some = f"; {len(quantities)} of {len(changing)} columns" * (len(quantities) < len(changing))
        figure.suptitle(f"Means over {count} seeds with 95% intervals{kinds}{some}")
    return figure


def _changes(means: Means, quantity: str) -> bool:
    """With the seed or the grid, as a published figure or a size does not."""
    figures, labels = means.figures[quantity], [means.rows[name] for name in means.labels]
    values = (
        figures["mean"].groupby(labels, dropna=False).nunique().max() if labels else figures["mean"].nunique()
    )
    return bool(values > 1 or (_margins(figures) > 1e-12 * figures["mean"].abs()).any())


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


def _aside(at: pd.Series, places: pd.Series, share: float, is_scale: bool, is_log: bool) -> pd.Series:
    """Moved a little, so that the lines' error bars do not hide each other."""
    if is_log:
        return at * (places.max() / places.min()) ** (0.06 * share)
    return at + share * (0.06 * (places.max() - places.min()) if is_scale else 0.6)


def _plot_lines(means: Means, quantities: list[str], names: pd.Series, across: str) -> Figure:
    values, lines = means.rows[across], list(dict.fromkeys(names))
    is_scale = is_number(values) and not values.hasnans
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
            at = _aside(at, places, (number + 0.5) / len(shown) - 0.5, is_scale, is_log)
            look: dict[str, Any] = {
                "marker": marker,
                "markersize": 4,
                "capsize": 2,
                "linestyle": "-" if is_scale else "",
            }
            axes.errorbar(at, own["mean"], _margins(own), linewidth=1, label=line[:70], **look)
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
