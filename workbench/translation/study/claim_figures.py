"""The figures that set ours beside the papers'."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from workbench.core.style import BLUE, GREY, ORANGE, RED, new_figure, styled
from workbench.translation.study.baselines import LEAST_RANK_CORRELATION, TOLERANCE

_BAND = "#E5E5E5"
_TIMES = FuncFormatter(lambda value, _position: f"{value:g}x")


def _label_rows(axes: Any, labels: Any) -> None:
    axes.set(yticks=range(len(labels)), yticklabels=list(labels), ylim=(len(labels) - 0.4, -0.6))


def _log_ratios(axes: Any, values: Any) -> None:
    low, high = min(np.nanmin(values), 0.95) / 1.08, max(np.nanmax(values), 1.05) * 1.08
    fine, coarse = (
        (0.5, 0.7, 0.85, 1, 1.2, 1.5, 2, 3, 4),
        (0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100),
    )
    ticks = [tick for tick in (fine if high / low < 6 else coarse) if low <= tick <= high]
    axes.set(xscale="log", xlim=(low, high), xticks=ticks)
    axes.xaxis.set(major_formatter=_TIMES, minor_formatter=NullFormatter())
    axes.axvline(1, color=GREY, linewidth=1, zorder=1)


@styled()
def plot_baselines(table: pd.DataFrame) -> Figure:
    """From `predictions.baseline_figures`. A hollow mark is a figure that the fit never saw."""
    figure = new_figure(8.5, 1.4 + 0.19 * len(table))
    panels = figure.subplots(2, height_ratios=[(~table.by_rank).sum(), table.by_rank.sum()])
    for axes, (by_rank, rows) in zip(panels, table.groupby("by_rank"), strict=True):
        ratios = rows[["ours", "lowest", "highest"]].div(rows.published, axis=0)
        ratios = ratios if by_rank else ratios.clip(0.1, 10)
        colours, heights = np.where(rows.matched, BLUE, RED), range(len(rows))
        axes.axvspan(
            *((LEAST_RANK_CORRELATION, 1) if by_rank else (1 - TOLERANCE, 1 + TOLERANCE)), color=_BAND
        )
        axes.hlines(heights, ratios.lowest, ratios.highest, colors=colours, linewidth=1)
        axes.scatter(
            ratios.ours, heights, 22, np.where(rows.fitted, colours, "white"), edgecolors=colours, zorder=3
        )
        _label_rows(
            axes, rows.paper + ": " + rows.figure.str.removesuffix(": rank correlation over the applications")
        )
        axes.tick_params(axis="y", labelsize=8)
        if by_rank:
            axes.set(xlabel="rank correlation with the paper's, over the applications")
        else:
            _log_ratios(axes, [0.1, 10])
            axes.set(xlabel="ours over published, cut off at tenfold")
    figure.suptitle(
        "The papers' baselines and ours (simulated). Grey is a match; a hollow mark was not fitted."
    )
    return figure


@styled()
def plot_predictions(table: pd.DataFrame, labels: str = "design") -> Figure:
    """From `predictions.headline`, or with `labels="varied"` from `predictions.sensitivity`."""
    figure = new_figure(8, 1.3 + 0.24 * len(table))
    axes, heights, slack = figure.subplots(), np.arange(len(table)), (table.published - 1).abs() / 3
    axes.barh(
        heights, 2 * slack, 0.7, table.published - slack, color=_BAND, label="within a third of the gain"
    )
    axes.plot(table.published, heights, "|", color="black", markersize=9, label="published")
    axes.hlines(heights, table.lowest, table.highest, color=ORANGE)
    axes.plot(table.ours, heights, "o", color=ORANGE, markersize=5, label="ours, and its range over the fits")
    failed = np.where(table.ours.isna(), " (failed)", "")
    _label_rows(axes, table.paper + ": " + table[labels].str.replace("/", " over ") + failed)
    _log_ratios(axes, [*(table.published + slack), *(table.published - slack), *table.lowest, *table.highest])
    axes.set(xlabel="mean speed-up over the paper's baseline (simulated)")
    figure.legend(loc="outside lower center", ncols=3)
    return figure


@styled()
def plot_by_workload(table: pd.DataFrame, designs: list[str]) -> Figure:
    """From `predictions.gains`: the best fit's speed-ups under those designs, a panel for each paper."""
    papers = (
        table[(table.fit == 0) & table.design.isin(designs)]
        .dropna(subset="speedup")
        .groupby("paper", sort=False)
    )
    figure = new_figure(9, 5.6)
    for axes, (paper, rows) in zip(figure.subplots(2, 3).ravel(), papers, strict=False):
        names = list(dict.fromkeys(rows.workload))
        for design, own in rows.groupby("design", sort=False):
            label = str(design).replace("/", " over ")
            axes.plot(own.speedup, own.workload.map(names.index), "o", markersize=4, label=label, alpha=0.85)
        _label_rows(axes, names)
        _log_ratios(axes, rows.speedup)
        axes.set_title(paper)
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=2, fontsize=8, columnspacing=0.5)
    figure.suptitle("Speed-up on each application or mix (simulated)")
    return figure


@styled()
def plot_networks(table: pd.DataFrame) -> Figure:
    """From `on_networks`."""
    labels = table.design + ", on " + table.machine + "'s machine"
    names, workloads = list(dict.fromkeys(labels)), table.groupby("workload", sort=False)
    figure = new_figure(8.5, 1.4 + 0.3 * len(names))
    axes = figure.subplots()
    for position, (workload, rows) in enumerate(workloads):
        heights = labels[rows.index].map(names.index) + 0.6 * ((position + 0.5) / workloads.ngroups - 0.5)
        axes.plot(rows.speedup, heights, "osD^vP"[position % 6], markersize=4.5, label=workload)
    _label_rows(axes, names)
    _log_ratios(axes, table.speedup)
    axes.set(xlabel="speed-up over that machine's baseline (simulated)")
    figure.legend(loc="outside lower center", ncols=min(4, workloads.ngroups))
    return figure
