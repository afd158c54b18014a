"""The study's charts. Each takes tables, and times nothing."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from workbench.core.errors import WorkbenchError
from workbench.core.rivals import OK
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, new_figure, styled
from workbench.placement.study.drawing import MARKERS, draw_graph, draw_timeline, look_of, plot_plan
from workbench.placement.study.rows import (
    AT_ONCE,
    LABELS,
    checked_runs,
    checked_table,
    in_order,
    summed_status,
    with_status,
)
from workbench.placement.study.tables import published_value

__all__ = [
    "draw_graph",
    "draw_timeline",
    "plot_gaps",
    "plot_learning",
    "plot_paper",
    "plot_plan",
    "plot_predictions",
    "plot_unseen",
]
_CURVE_COLOURS = (GREY, SKY, PURPLE, GREEN, RED, BLUE, ORANGE, "black")
_CURVE_MARKERS = ("", *MARKERS)  # for each round of the colours


def _plain_numbers(axis: Any) -> None:
    """The style switches off math text, in which Matplotlib writes its powers of ten."""
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    axis.set_minor_formatter(NullFormatter())


def _gap_axis(axes: Axes, which: str, gaps_pct: pd.Series) -> None:
    """Linear up to 1%, and logarithmic beyond."""
    getattr(axes, f"set_{which}scale")("symlog", linthresh=1, linscale=0.4)
    axis, finite = getattr(axes, f"{which}axis"), gaps_pct[np.isfinite(gaps_pct)]
    axis.set_ticks([-100, -10, -1, 0, 1, 3, 10, 30, 100, 300, 1000, 10_000])
    axes.set(**{f"{which}lim": (1.3 * min([0, *finite]) - 0.15, 1.3 * max([1, *finite]))})
    _plain_numbers(axis)


def _labels(runs: pd.DataFrame) -> dict[str, str]:
    """By method, in the order shown. One that failed or was wrong in any run says so."""
    statuses, labels = runs.groupby("method").status.agg(summed_status), {}
    for method in in_order(runs.method):
        mark = "" if statuses[method] == OK else f" ({statuses[method].partition(':')[0]})"
        labels[method] = f"{LABELS.get(method, method)}{mark}"
    return labels


@styled()
def plot_gaps(runs: pd.DataFrame) -> Figure:
    """Each run's gap to the optimum, with a row for every method in `runs` and a colour for each phone."""
    runs = checked_runs(runs)
    labels = _labels(runs)
    figure, methods = new_figure(8, 0.9 + 0.3 * len(labels)), list(labels)
    axes, phones = figure.subplots(), runs.groupby("phone", sort=False)
    for i, (phone, rows) in enumerate(phones):
        height = rows.method.map(methods.index) + min(0.16, 0.7 / len(phones)) * (i - (len(phones) - 1) / 2)
        axes.scatter(rows.gap_pct, height, s=16, alpha=0.85, linewidths=0, label=phone, **look_of(i))
    axes.set_yticks(range(len(methods)), list(labels.values()))
    _gap_axis(axes, "x", runs.gap_pct)
    axes.set(
        ylim=(len(methods) - 0.5, -0.5), xlabel="latency over the optimum (%), simulated; a point is a seed"
    )
    axes.grid()
    figure.legend(loc="outside upper right", ncols=4 if len(phones) <= 4 else 3)
    return figure


@styled()
def plot_learning(curves: pd.DataFrame, runs: pd.DataFrame) -> Figure:
    """The best gap so far against the samples: medians over the seeds, with their range.

    HEFT, and any method of yours that has runs and no curve, is a dashed line at its median gap.
    """
    curves, runs = checked_runs(curves, "curves"), checked_runs(runs)
    if curves.samples.isna().any():
        raise WorkbenchError("Every row of curves needs its samples.")
    level = runs[~runs.method.isin(curves.method) & ~runs.method.isin(LABELS.keys() - {"heft"})]
    drawn = pd.concat([runs[runs.method.isin(curves.method)], level, curves], ignore_index=True)
    labels, phones = _labels(drawn), curves.groupby("phone", sort=False)
    figure, lines = new_figure(9, 3.3), {}
    panels = figure.subplots(1, len(phones), sharey=True, squeeze=False)[0]
    for axes, (phone, rows) in zip(panels, phones, strict=True):
        for i, (method, label) in enumerate(labels.items()):
            turn, number = divmod(i, len(_CURVE_COLOURS))
            colour, marker = _CURVE_COLOURS[number], _CURVE_MARKERS[turn % len(_CURVE_MARKERS)]
            look: dict[str, Any] = {"color": colour, "marker": marker, "markersize": 4}
            if method in set(level.method):
                gap_pct = level[(level.phone == phone) & (level.method == method)].gap_pct.median()
                lines[label] = axes.axhline(gap_pct, linestyle="--", linewidth=1, **look)
                continue
            spread = rows[rows.method == method].groupby("samples").gap_pct.agg(["median", "min", "max"])
            (lines[label],) = axes.plot(
                spread["median"], **look | ({"marker": "o"} if len(spread) == 1 else {})
            )
            axes.fill_between(
                spread.index, spread["min"], spread["max"], color=colour, alpha=0.2, linewidth=0
            )
        axes.set(xscale="log", title=phone, xlabel="samples")
        _plain_numbers(axes.xaxis)
        _gap_axis(axes, "y", drawn.gap_pct)
        axes.grid()
    panels[0].set_ylabel("best so far, over the optimum (%)")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=6 if len(lines) <= 6 else 4)
    return figure


@styled()
def plot_predictions(times: pd.DataFrame) -> Figure:
    """Bars are measured, with 95% intervals; the marks are the simulator's predictions."""
    times = checked_table("times", times, "network", "plan", "median_ms", "low_ms", "high_ms", "predicted_ms")
    networks = times.groupby("network", sort=False)
    figure = new_figure(9, 2.9)
    panels = figure.subplots(1, len(networks), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, networks, strict=True):
        errors = (rows.median_ms - rows.low_ms, rows.high_ms - rows.median_ms)
        axes.barh(rows.plan, rows.median_ms, 0.6, xerr=errors, color=BLUE, label="measured")
        axes.scatter(
            rows.predicted_ms,
            rows.plan,
            color=ORANGE,
            marker="D",
            edgecolors="white",
            zorder=3,
            label="predicted",
        )
        if "transfers_only_ms" in rows:
            look: dict[str, Any] = {"facecolors": "white", "edgecolors": "black", "s": 18, "zorder": 2.5}
            axes.scatter(rows.transfers_only_ms, rows.plan, label="predicted from transfers alone", **look)
        axes.set(title=name, xlabel="ms a call")
        axes.grid(axis="x")
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@styled()
def plot_paper(searches: pd.DataFrame, optima: pd.DataFrame) -> Figure:
    """Each method's latency over the best single device's, with a point for each machine.

    The first row is the optimum on all the machines of `best_possible`, and a star is the paper's figure.
    """
    gain = "gain_over_best_single_pct"
    searches = with_status(checked_table("searches", searches, "network", "method", "features", gain))
    optima = checked_table("optima", optima, "network", "in_turn_pct")
    searches = searches[(searches.features == "all") & ~searches.method.isin(["exact", "heft", AT_ONCE])]
    labels, networks = _labels(searches), searches.groupby("network", sort=False)
    figure = new_figure(9.5, 1.3 + 0.26 * (len(labels) + 1))
    panels = figure.subplots(1, len(networks), sharey=True, squeeze=False)[0]
    for axes, (name, rows) in zip(panels, networks, strict=True):
        best = -optima.in_turn_pct[optima.network == name]
        axes.scatter(
            best, np.linspace(-0.3, 0.3, len(best)), s=6, color=GREEN, label="simulated: any placement"
        )
        height = rows.method.map(list(labels).index) + 1
        axes.scatter(
            -rows[gain], height, s=18, color=BLUE, alpha=0.7, linewidths=0, label="simulated: a method"
        )
        theirs_ms = np.array([published_value("latency", method, name) for method in labels])
        theirs = 100 * (theirs_ms / published_value("latency", "gpu", name) - 1)
        stars: dict[str, Any] = {"marker": "*", "s": 80, "color": ORANGE, "linewidths": 0, "zorder": 0.9}
        axes.scatter(theirs, np.arange(len(labels)) + 1, label="published", **stars)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xscale("symlog", linthresh=10, linscale=0.8)
        axes.set_xticks([-10, 0, 10, 100, 1000])
        axes.set(title=name, xlim=(-35, 1.5 * max(100, -rows[gain].min())))
        _plain_numbers(axes.xaxis)
        axes.grid()
    panels[0].set_yticks(range(len(labels) + 1), ["the optimum", *labels.values()])
    panels[0].set_ylim(len(labels) + 0.5, -0.6)
    panels[len(panels) // 2].set_xlabel("latency over the best single device's (%); left of 0 is a gain")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@styled()
def plot_unseen(unseen: pd.DataFrame) -> Figure:
    """Each method's gap over the best plan known, with a colour for each unseen problem."""
    unseen = checked_table("unseen", unseen, "problem", "method", "gap_pct")
    figure = plot_gaps(unseen.rename(columns={"problem": "phone"}))
    figure.axes[0].set_xlabel("latency over the best plan known (%), simulated")
    return figure
