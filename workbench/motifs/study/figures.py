"""The study's charts. Each takes tables, and times nothing."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.core.rivals import OK
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, new_figure, styled
from workbench.motifs.durations import Clock
from workbench.motifs.study.comparisons import PRESTOS
from workbench.motifs.study.tables import SAMPLERS
from workbench.motifs.study.three_edges import SECOND_EDGES, THIRD_EDGES

_LEAST_ERROR_PCT = 0.01  # where a logarithmic axis shows an exact count
_LOOK = {
    "tilted": ("tilted (ours)", BLUE, "o"),
    "timest": ("TIMEST", GREEN, "s"),
    "teacups": ("TEACUPS", ORANGE, "^"),
    "presto-a": ("PRESTO-A", PURPLE, "v"),
    "presto-e": ("PRESTO-E", RED, "x"),
    "exact trees": ("exact, by trees", SKY, "D"),
    "backtracking": ("exact, by backtracking", GREY, "P"),
}


def _looks(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Stock methods keep their colours. Any others take dark ones in turn."""
    colours, markers = cycle(("black", "#8C510A", "#542788", "#8E0152", "#4D6B00")), cycle("*Xp<d2")
    styles = {
        name: _LOOK.get(name) or (name, next(colours), next(markers)) for name in dict.fromkeys(methods)
    }
    return {name: dict(zip(("label", "color", "marker"), look, strict=True)) for name, look in styles.items()}


def _with_status(name: str, statuses: Iterable[str]) -> str:
    """As in "mine (failed)", which explains the missing points."""
    return next((f"{name} ({status.partition(':')[0]})" for status in statuses if status != OK), name)


def _by_method(table: pd.DataFrame) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    for method, look in _looks(table.method).items():
        rows = table[table.method == method]
        yield rows, look | {"label": _with_status(look["label"], rows.get("status", ()))}


def _names(table: pd.DataFrame) -> pd.Series:
    return table.graph + ", " + table.motif + ", " + table.delta


def _logarithmic(axes: Axes, which: str) -> None:
    """The style switches off math text, in which Matplotlib writes its powers of ten."""
    for name in which:
        axes.set(**{f"{name}scale": "log"})
        axis = getattr(axes, f"{name}axis")
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())


def _rows(axes: Axes, labels: list[str]) -> None:
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(axis="y")


@styled()
def plot_paper_table(table: pd.DataFrame) -> Figure:
    """Each method's error and time, from `tables.paper_table`."""
    figure = new_figure(9, 1.8 + 0.27 * len(table))
    errors, times = figure.subplots(1, 2, sharey=True)
    rows = np.arange(len(table))
    rivals = [column.removesuffix("_error_pct") for column in table if column.endswith("_error_pct")][
        len(SAMPLERS) :
    ]
    looks = _looks([*_LOOK, *rivals])
    for method in (*SAMPLERS, *rivals):
        name, look = method if method in rivals else method.replace("-", "_"), looks[method]
        label = _with_status(look["label"], table.get(f"{name}_status", ()))
        errors.plot(
            table[f"{name}_error_pct"].clip(lower=_LEAST_ERROR_PCT), rows, ls="", **look | {"label": label}
        )
        if method not in PRESTOS:  # whose time is given, not needed
            times.plot(table[f"{name}_s"], rows, ls="", **look | {"label": ""})
    times.plot(table.exact_trees_s, rows, ls="", **looks["exact trees"])
    done = table.backtracking_finished.to_numpy(bool)
    times.plot(table.backtracking_s[done], rows[done], ls="", **looks["backtracking"])
    times.plot(
        table.backtracking_s[~done], rows[~done], ">", color=GREY, mfc="none", label="backtracking, stopped"
    )
    is_clipped = (table.filter(like="_error_pct") < _LEAST_ERROR_PCT).any(axis=None)
    error_label = "median error (%); no estimate counts as 100" + f"; exact as {_LEAST_ERROR_PCT}" * int(
        is_clipped
    )
    for axes, label in ((errors, error_label), (times, "time (s)")):
        _logarithmic(axes, "x")
        _rows(axes, list(_names(table)))
        axes.set_xlabel(label)
    figure.legend(loc="outside lower center", ncols=4)
    figure.suptitle("Error and time on the paper's motifs (measured)")
    return figure


@styled()
def plot_error_curve(table: pd.DataFrame) -> Figure:
    """From `error_against_samples`."""
    figure = new_figure(6.5, 3.5)
    axes = figure.subplots()
    for rows, look in _by_method(table):
        axes.plot(rows.samples, rows.rms_error_pct, **look)
    _logarithmic(axes, "xy")
    axes.set(xlabel="samples", ylabel=f"root-mean-square error (%), {table.seeds[0]} seeds")
    axes.set_title(f"Error against samples: {_names(table)[0]} (measured)")
    axes.grid()
    axes.legend()
    return figure


def _width_points(axes: Axes, rows: pd.DataFrame, label: str, color: str, marker: str) -> None:
    """Hollow where the width itself is not to be trusted."""
    faces = [color if trusted else "white" for trusted in rows.trusted]
    widths = rows.half_width_pct.replace(np.inf, np.nan)
    axes.plot([], [], marker, color=color, label=label)
    for place, (width, face) in enumerate(zip(widths, faces, strict=True)):
        axes.plot(width, place, marker, color=color, mfc=face)


@styled()
def plot_ablations(trees: pd.DataFrame, constraints: pd.DataFrame) -> Figure:
    """From `ablate_trees` and `ablate_constraints`."""
    figure = new_figure(9.5, 4)
    by_tree, by_design = figure.subplots(1, 2)
    for rows, look in _by_method(trees):
        _width_points(by_tree, rows, **look)
    _rows(by_tree, list(rows.tree + np.where(rows.picked_by_authors, " (authors')", "")))
    by_tree.set(title=f"The tree: {_names(trees)[0]}", ylabel="motif edges in the tree")
    cases = constraints.groupby(_names(constraints), sort=False)
    for (name, rows), colour, marker in zip(cases, (PURPLE, ORANGE, SKY, RED), "osD^", strict=False):
        _width_points(by_design, rows, name, colour, marker)
        by_design.plot(
            rows.half_width_pct.replace(np.inf, np.nan), range(len(rows)), color=colour, lw=1, zorder=1
        )
    _rows(by_design, list(rows.design.str.replace("twins", "leaves")))  # the stored name is a released one
    by_design.set_title("Constraints and windows, added in turn")
    for axes in (by_tree, by_design):
        _logarithmic(axes, "x")
        axes.set_xlabel("95% half-width (%); hollow: not trusted")
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, fontsize=8, columnspacing=0.5)
    figure.suptitle(f"The interval after {trees.samples.max():,} samples (measured)")
    return figure


@styled()
def plot_coverage(table: pd.DataFrame) -> Figure:
    """How often the intervals hold, from `coverage`."""
    figure = new_figure(9, 1.7 + 0.36 * len(table))
    held, marked = figure.subplots(1, 2, sharey=True, width_ratios=(2.2, 1))
    rows = np.arange(len(table))
    held.axvline(95, color="black", lw=0.8, label="95%")
    held.plot(
        table.held_of_trusted_pct, rows, "o", color=BLUE, label="the method's own, of those marked trusted"
    )
    held.plot(table.textbook_held_pct, rows, "x", color=RED, label="mean ± 1.96 standard errors, of all")
    held.set(xlabel="intervals that hold the truth (%)")
    held.set_xlim(right=101)
    marked.bar_label(marked.barh(rows, table.trusted_pct, height=0.5, color=SKY), fmt="%.0f", padding=2)
    marked.set(xlabel="marked trusted (%)", xlim=(0, 120), xticks=(0, 50, 100))
    methods = [_with_status(row.method, [getattr(row, "status", OK)]) for row in table.itertuples()]
    _rows(held, list(_names(table) + "\n" + methods + ", " + table.stopping))
    figure.legend(loc="outside lower center", ncols=3)
    figure.suptitle(f"How often the intervals hold, over {table.seeds[0]} seeds (measured)")
    return figure


@styled()
def plot_growth(by_edges: pd.DataFrame, by_window: pd.DataFrame) -> Figure:
    """From `grow_edges` and `grow_window`."""
    figure = new_figure(9, 3.7)
    left, right = figure.subplots(1, 2, sharey=True)
    by_window = by_window.assign(days=[Clock().ticks(delta) / 86400 for delta in by_window.delta])
    for axes, table, x in ((left, by_edges, "edges"), (right, by_window, "days")):
        for rows, look in _by_method(table):
            done, stopped = rows[rows.finished], rows[~rows.finished]
            axes.plot(done[x], done.seconds, **look)
            axes.plot(stopped[x], stopped.seconds, "^", color=look["color"], mfc="none")
        axes.grid()
    _logarithmic(left, "xy")
    _logarithmic(right, "x")
    left.set(xlabel="edges", ylabel="time (s); hollow: stopped unfinished")
    left.set_title(f"Generated graphs, {by_edges.motif[0]}, {by_edges.delta[0]}")
    right.set(xlabel="window (days)", title=f"{by_window.graph[0]}, {by_window.motif[0]}")
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.suptitle("Sampling to 5% against counting exactly (measured)")
    return figure


@styled()
def plot_three_edges(counts: pd.DataFrame) -> Figure:
    """The counts of `three_edge_motifs`, in Paranjape et al.'s grid."""
    figure = new_figure(7, 4)
    axes, matches = figure.subplots(), counts.matches.to_numpy().reshape(6, 6)
    shade = LogNorm(max(matches.min(), 1), max(matches.max(), 2), clip=True)
    axes.imshow(shade(np.maximum(matches, 1)), cmap="Blues", aspect="auto")
    for (row, column), value in np.ndenumerate(matches):
        colour = "white" if shade(max(value, 1)) > 0.6 else "black"
        axes.text(column, row, f"{value:,}", ha="center", va="center", color=colour)
    axes.set_xticks(range(6), ["→".join(edge) for edge in THIRD_EDGES])
    axes.set_yticks(range(6), ["→".join(edge) for edge in SECOND_EDGES])
    axes.set(xlabel="third edge", ylabel="second edge (the first is 0→1)")
    axes.set_title(f"Three-edge motifs in {counts.graph[0]} within {counts.delta[0]}: exact counts")
    return figure


@styled()
def plot_against_exact(table: pd.DataFrame) -> Figure:
    """From `against_exact`. A point below the line is faster than counting."""
    figure, working = new_figure(6, 4.2), table[table.status == OK]
    axes, ends = figure.subplots(), (working.exact_s.min() / 2, 2 * working.exact_s.max())
    axes.plot(ends, ends, color=GREY, linewidth=1, label="as fast as counting")
    axes.plot(ends, np.divide(ends, 10), ":", color=GREY, linewidth=1, label="ten times as fast")
    for method, look in _looks(working.method).items():
        for was_exact, rows in working[working.method == method].groupby("counted_exactly"):
            label = look["label"] + (", by counting exactly" if was_exact else "")
            fill = "none" if was_exact else "full"
            axes.plot(rows.exact_s, rows.estimate_s, **look | {"label": label}, linestyle="", fillstyle=fill)
    axes.set(xscale="log", yscale="log", xlabel="the best exact method (s)", ylabel="an estimate to 1% (s)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set(
            major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter()
        )
    axes.legend()
    return figure


@styled()
def plot_paper_size(runs: pd.DataFrame) -> Figure:
    """From `at_paper_size`: a panel for each graph."""
    graphs, motifs = runs.groupby("graph", sort=False), list(dict.fromkeys(runs.motif))
    figure, looks = new_figure(2 + 3 * graphs.ngroups, 3.2), _looks(runs.method[runs.status == OK])
    for axes, (graph, rows) in zip(
        figure.subplots(1, graphs.ngroups, sharey=True, squeeze=False)[0], graphs, strict=True
    ):
        for place, (method, look) in enumerate(looks.items()):
            own = rows[rows.method == method]
            across = own.motif.map(motifs.index) + 0.5 * ((place + 0.5) / len(looks) - 0.5)
            axes.plot(across, own.error_pct.clip(lower=_LEAST_ERROR_PCT), **look, linestyle="")
        samples = rows.samples[rows.method == "teacups"].max()
        axes.set(yscale="log", title=f"{graph} ({rows.input.iloc[0]})\n{samples:,} samples")
        axes.set_xticks(range(len(motifs)), motifs)
        axes.yaxis.set(
            major_formatter=FuncFormatter(lambda value, _: f"{value:g}%"), minor_formatter=NullFormatter()
        )
    figure.axes[0].set_ylabel("error against the exact count")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center")
    return figure
