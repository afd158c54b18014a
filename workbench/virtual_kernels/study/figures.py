"""The notebook's figures."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from workbench.core.checks import of_type, table_with
from workbench.core.errors import WorkbenchError
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, new_figure, styled
from workbench.ranks.figures import colours_of, failures_of, plot_traffic
from workbench.virtual_kernels.study.setup import (
    ALONE,
    DYNAMIC,
    EVEN,
    ONE_RANK,
    ONE_THREAD,
    TWO_RANKS,
    TWO_THREADS,
)
from workbench.virtual_kernels.study.timed_tables import NO_SLOWING

__all__ = ["plot_slow_rank", "plot_speed", "plot_timelines", "plot_traffic"]

_FAMILIES = {
    "convolution": (BLUE, ("convolution",)),
    "matrix product": (GREEN, ("mm", "attention")),
    "pooling": (ORANGE, ("pool",)),
    "other": (PURPLE, ("",)),
}
_WAITING = "#DDDDDD"
_COLOURS = {ONE_RANK: SKY, ALONE: SKY, TWO_THREADS: GREY, TWO_RANKS: BLUE, DYNAMIC: BLUE}


def _bars(axes: Any, table: pd.DataFrame, groups: pd.Series, baseline: str, target: float) -> None:
    places = {group: place for place, group in enumerate(dict.fromkeys(groups))}
    colours = colours_of(table.name[table.name != baseline], _COLOURS)
    height = 0.8 / len(colours)
    for index, (name, colour) in enumerate(colours.items()):
        rows = table[table.name == name]
        at = groups[rows.index].map(places) + (index - (len(colours) - 1) / 2) * height
        spread = np.nan_to_num([rows.speedup - rows.low, rows.high - rows.speedup])
        axes.barh(
            at, rows.speedup, height, color=colour, label=name, xerr=spread, error_kw={"elinewidth": 0.8}
        )
        for place, failure in zip(at, failures_of(rows), strict=True):
            if failure:
                axes.text(0.02, place, f"{name}: {failure}", color=colour, fontsize=6, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.axvline(target, color="black", linewidth=0.8, linestyle=":", label=f"target, {target}x")
    axes.set_yticks(list(places.values()), list(places))
    axes.set(xlim=0, ylim=(len(places) - 0.5, -0.5))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


@styled()
def plot_speed(speed: pd.DataFrame) -> Figure:
    """Each method's speed-up over the better of torch's own two threads and DTensor, by workload."""
    table_with("speed", speed, "workload name speedup low high")
    over = "the better of torch's two threads and DTensor" if "over_best_rival" in speed else ONE_THREAD
    if "over_best_rival" in speed:  # a stored run may not have it
        speed = speed.assign(speedup=speed.over_best_rival, low=speed.best_low, high=speed.best_high)
    figure = new_figure(8, 1.2 + 0.14 * len(speed))
    axes = figure.subplots()
    _bars(axes, speed, speed.workload, ONE_THREAD, 1)
    axes.set(xlabel=f"speed-up over {over} (measured; 95% intervals)", title="Two one-thread ranks")
    return figure


@styled()
def plot_slow_rank(table: pd.DataFrame) -> Figure:
    """Each method's speed-up over an even split, with rank 1 slowed."""
    table_with("table", table, "workload slowing name speedup low high")
    slowed = table[table.slowing != NO_SLOWING]
    figure = new_figure(8, 1.2 + 0.12 * len(slowed))
    axes = figure.subplots()
    _bars(axes, slowed, slowed.workload + " (" + slowed.slowing + ")", EVEN, 1.3)
    axes.set(xlabel="speed-up over an even split (measured; 95% intervals)", title="Rank 1 at half speed")
    return figure


def _family(op: str) -> str:
    return next(name for name, (_, words) in _FAMILIES.items() if any(word in op for word in words))


@styled()
def plot_timelines(timelines: Mapping[str, pd.DataFrame], title: str = "") -> Figure:
    """A panel for each table of physical kernels, and in it a row for each rank."""
    if not of_type("timelines", timelines, Mapping, "a dict of `Runtime.kernels` by title"):
        raise WorkbenchError("timelines is empty.")
    for name, kernels in timelines.items():
        table_with(f"The timeline {name!r}", kernels, "op rank start_ms wait_ms duration_ms")
    rows = sum(max(2, kernels["rank"].nunique()) + 1.5 for kernels in timelines.values())
    figure = new_figure(8, 1 + 0.32 * rows)
    panels = figure.subplots(len(timelines), sharex=True, squeeze=False)[:, 0]
    for axes, (name, kernels) in zip(panels, timelines.items(), strict=True):
        for rank, own in kernels.groupby("rank"):
            colours = [_FAMILIES[_family(op)][0] for op in own.op]
            waits = list(zip(own.start_ms - own.wait_ms, own.wait_ms, strict=True))
            axes.broken_barh(waits, (rank - 0.4, 0.8), color=_WAITING, linewidth=0)
            spans = list(zip(own.start_ms, own.duration_ms, strict=True))
            axes.broken_barh(spans, (rank - 0.4, 0.8), facecolors=colours, edgecolor="white", linewidth=0.2)
        ranks = range(max(2, kernels["rank"].max() + 1))
        axes.set_yticks(ranks, [f"rank {rank}" for rank in ranks])
        axes.set(ylim=(len(ranks) - 0.4, -0.6))
        axes.set_title(name, loc="left")
    panels[-1].set(xlabel="milliseconds since the call began (measured)", xlim=0)
    keys = [Patch(color=colour, label=name) for name, (colour, _) in _FAMILIES.items()]
    figure.legend(
        handles=[*keys, Patch(color=_WAITING, label="waiting for data")], loc="outside lower center", ncols=5
    )
    figure.suptitle(title)
    return figure
