"""The study's figures. Each takes tables, and times nothing."""

import itertools
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FormatStrFormatter, LogLocator, NullLocator

from workbench.core.checks import one_of
from workbench.core.style import BLUE, COLOUR_OF_KIND, GREEN, GREY, ORANGE, PURPLE, SKY, new_figure, styled
from workbench.core.timing import geomean
from workbench.gnn.compositions import Candidate
from workbench.gnn.study.setup import MODES, OURS
from workbench.gnn.trees import Node

_COLOUR_OF_OP = {
    "spmm": BLUE,
    "attend": BLUE,
    "gemm": ORANGE,
    "fold": ORANGE,
    "sddmm": GREEN,
    "merge": GREEN,
    "attention": PURPLE,
}
_LABEL_OF_OP = {
    "spmm": "SpMM",
    "attend": "SpMM",
    "gemm": "GEMM",
    "fold": "fold",
    "sddmm": "SDDMM",
    "attention": "softmax",
}


def _draw_tree(axes: Axes, root: Node) -> None:
    """Operands along the bottom. A shared sub-expression is drawn once; its next use is a dashed line."""
    places: dict[Node, tuple[float, float]] = {}
    slots = itertools.count()

    def place(node: Node) -> tuple[float, float]:
        if node.op == "leaf":
            spot: tuple[float, float] = (next(slots), 0)
            axes.text(
                *spot, node.text, ha="center", va="center", bbox={"fc": "white", "ec": "none", "pad": 1.5}
            )
            return spot
        below = [(places[arg], "--") if arg in places else (place(arg), "-") for arg in node.args]
        own = [x for (x, _), line in below if line == "-"] or [x for (x, _), _ in below]
        places[node] = spot = (float(np.mean(own)), 1 + max(y for (_, y), _ in below))
        for (x, y), line in below:
            axes.plot([spot[0], x], [spot[1], y], line, color=GREY, lw=1, zorder=0)
        box = {"boxstyle": "round,pad=0.25", "fc": _COLOUR_OF_OP.get(node.op, GREY), "ec": "none"}
        label = _LABEL_OF_OP.get(node.op, node.op.replace("diagonal product", "D x D"))
        axes.text(*spot, label, ha="center", va="center", color="white", fontsize=8, weight="bold", bbox=box)
        return spot

    height = place(root)[1]
    axes.set(xlim=(-0.6, next(slots) - 0.4), ylim=(-0.4, height + 0.4))
    axes.axis("off")


@styled()
def draw_candidates(candidates: list[Candidate], title: str = "") -> Figure:
    """The association trees, four to a row."""
    rows = -(-len(candidates) // 4)
    figure = new_figure(11, 2.5 * rows + 0.3)
    for position, candidate in enumerate(candidates, 1):
        axes = figure.add_subplot(rows, min(4, len(candidates)), position)
        _draw_tree(axes, candidate.tree)
        axes.set_title("\n".join([candidate.name, *textwrap.wrap(candidate.text, 36)]), fontsize=9)
    figure.suptitle(title)
    return figure


def _ratio_axis(axes: Axes, label: str) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        minor_locator=NullLocator(),
        major_formatter=FormatStrFormatter("%gx"),
    )
    axes.axvline(1, color="black", lw=0.8)
    axes.set_xlabel(label)
    axes.grid(axis="x")


def _methods(cells: pd.DataFrame) -> pd.Series:
    return cells.method if "method" in cells else pd.Series(OURS, cells.index)


def _labels(names: pd.Series, methods: pd.Series) -> pd.Series:
    return names if set(methods) == {OURS} else names + ": " + methods


def _note_failures(figure: Figure, cells: pd.DataFrame) -> None:
    counts = _methods(cells)[cells.speedup.isna()].value_counts(sort=False)
    if len(counts):
        listed = ", ".join(f"{name} ({count})" for name, count in counts.items())
        figure.supxlabel(
            textwrap.fill(f"Not drawn, cells that failed or were wrong: {listed}", 120), fontsize=8
        )


@styled()
def plot_headline(cells: pd.DataFrame) -> Figure:
    """A dot for each graph and widths, in a row for each layer and method, from `speedups`."""
    drawn = cells.assign(row=_labels(cells.layer, _methods(cells))).dropna(subset="speedup")
    rows = list(dict.fromkeys(drawn.row))
    figure = new_figure(8, 1.3 + 0.39 * len(rows))
    axes = figure.subplots()
    for (mode, group), shift, colour in zip(
        drawn.groupby("mode"), (-0.18, 0.18), (BLUE, ORANGE), strict=False
    ):
        axes.scatter(
            group.speedup, group.row.map(rows.index) + shift, s=16, color=colour, alpha=0.6, lw=0, label=mode
        )
        means = group.groupby("row").speedup.agg(geomean)
        axes.scatter(means, means.index.map(rows.index) + shift, marker="|", s=140, color="black")
    axes.set_yticks(range(len(rows)), rows)
    axes.invert_yaxis()
    axes.set_title("Measured speed-up over the best rival in each cell")
    _ratio_axis(axes, "a dot for each graph and widths; the bar is their geomean")
    figure.legend(loc="outside right upper")
    _note_failures(figure, cells)
    return figure


@styled()
def plot_grid(cells: pd.DataFrame, mode: str) -> Figure:
    """Speed-up by layer, graph, method and widths, from `speedups`."""
    timed = cells[cells["mode"] == one_of("mode", mode, MODES)]
    cells = timed.assign(graph=_labels(timed.graph, _methods(timed))).dropna(subset="speedup")
    panels = [cells[cells.layer == layer] for layer in dict.fromkeys(cells.layer)]
    bands = [band for band in (panels[:2], panels[2:]) if band]
    heights = [0.28 * pd.concat(band).graph.nunique() + 1.2 for band in bands]
    figure = new_figure(11, sum(heights) + 0.3)
    for band, part in zip(
        bands, figure.subfigures(len(bands), height_ratios=heights, squeeze=False).flat, strict=True
    ):
        for panel, axes in zip(
            band, part.subplots(1, len(band), sharey=True, squeeze=False).flat, strict=True
        ):
            grid = panel.pivot_table(index="graph", columns="widths", values="speedup", sort=False)
            grid = grid.reindex(pd.concat(band).graph.unique())  # the panels of a band share their rows
            axes.imshow(np.log2(grid), cmap="RdBu", norm=TwoSlopeNorm(0, -1, 5), aspect="auto")
            for (row, column), value in np.ma.ndenumerate(np.ma.masked_invalid(grid.to_numpy())):
                colour = "white" if not 0.65 < value < 8 else "black"
                axes.text(
                    column,
                    row,
                    f"{value:.1f}" if value > 1.1 else f"{value:.2f}",
                    ha="center",
                    va="center",
                    color=colour,
                )
            axes.set_xticks(range(grid.shape[1]), grid.columns.str.replace("->", "\nto "))
            axes.set_yticks(range(len(grid)), grid.index)
            axes.set_title(panel.layer.iloc[0])
    figure.suptitle(f"Measured {mode} speed-up over the best rival, by graph and widths")
    _note_failures(figure, timed)
    return figure


def _paired_bars(axes: Axes, labels: pd.Series, series: dict[str, tuple[pd.Series, str]]) -> None:
    height = 0.8 / len(series)
    for position, (name, (values, colour)) in enumerate(series.items()):
        known = values.notna().to_numpy()
        places = np.arange(len(labels))[known] + (position - (len(series) - 1) / 2) * height
        axes.bar_label(
            axes.barh(places, values[known], height, color=colour, label=name),
            fmt="%.2f",
            padding=2,
            fontsize=8,
            bbox={"fc": "white", "ec": "none", "pad": 0.5},
        )
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.axvline(1, color="black", lw=0.8, zorder=0)
    axes.margins(x=0.12)


@styled()
def plot_sources(gains: pd.DataFrame) -> Figure:
    """Re-association beside kernels, by widths, from `sources_of_gain`."""
    figure = new_figure(10, 4)
    groups = gains[gains["mode"] == "inference"].groupby("layer", sort=False)
    for (layer, group), axes in zip(groups, figure.subplots(1, 2), strict=True):
        means = (
            group.groupby("widths", sort=False)[["reassociation", "kernels", "our_choice"]]
            .agg(geomean)
            .reset_index()
        )
        series = {
            "re-association alone, on torch's operators": (means.reassociation, BLUE),
            "then our kernels": (means.kernels, SKY),
            "then choosing again, with folding": (means.our_choice, GREEN),
        }
        _paired_bars(axes, means.widths, series)
        axes.set(title=f"{layer} inference", xlabel="measured speed-up, geomean over graphs", ylabel="widths")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@styled()
def plot_selectors(selectors: pd.DataFrame) -> Figure:
    """From `table_vi`."""
    figure = new_figure(10, 1.4 + 0.35 * selectors.selector.nunique())
    for (layer, group), axes in zip(
        selectors.groupby("layer", sort=False), figure.subplots(1, 2), strict=True
    ):
        series = {
            "measured here": (
                group.speedup,
                COLOUR_OF_KIND["measured"],
            ),
            "published (second-hand): other graphs, machines and baselines": (
                group.published,
                COLOUR_OF_KIND["published"],
            ),
        }
        _paired_bars(axes, group.selector.where(group.speedup.notna(), group.selector + " (failed)"), series)
        axes.set(title=f"{layer} inference by selector", xlabel="speed-up, geomean")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


@styled()
def plot_floors(floors: pd.DataFrame) -> Figure:
    """From `floors`."""
    figure = new_figure(10, 0.24 * len(floors) / 2 + 1.4)
    for (layer, group), axes in zip(
        floors.groupby("layer", sort=False), figure.subplots(1, 2, sharey=True), strict=True
    ):
        labels = group.graph + ", " + group.widths
        for column, name, marker, colour in (
            ("memory_ms", "reading the inputs and writing the output", "s", GREEN),
            ("multiply_ms", "the dense multiply alone", "^", ORANGE),
            ("ours_ms", "our whole layer", "o", BLUE),
        ):
            axes.plot(group[column], labels, marker, color=colour, label=name, ms=5)
        axes.set(xscale="log", xlabel="measured time (ms)", title=f"{layer} inference beside its floors")
        axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_locator=NullLocator())
        axes.grid()
    axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


@styled()
def plot_by_size(cells: pd.DataFrame) -> Figure:
    """The paper's speed-up against the graph's size, from `paper_cells`."""
    figure = new_figure(11, 6.4)
    widths = cells.widths.str.split("->", expand=True).astype(int)
    cells = cells.assign(rises=widths[0] < widths[1])
    panels = figure.subplots(2, 2, sharex=True, sharey="row")
    for (layer, group), row in zip(cells.groupby("layer", sort=False), panels, strict=True):
        for axes, rises in zip(row, (True, False), strict=True):
            families = group[group.rises == rises].groupby("family", sort=False)
            for (family, own), colour in zip(families, (BLUE, ORANGE, GREEN, PURPLE, GREY), strict=False):
                for _, line in own.sort_values("entries").groupby("widths"):
                    axes.plot(line.entries, line.speedup, color=colour, lw=0.8, alpha=0.6)
                axes.plot(own.entries, own.speedup, "o", color=colour, ms=3.5, label=family)
            axes.axhline(1, color="black", lw=0.8)
            axes.set(
                xscale="log",
                yscale="log",
                title=f"{layer}, {'rising' if rises else 'equal or falling'} widths",
            )
            axes.yaxis.set(
                major_locator=LogLocator(subs=(1, 1.5, 2, 3, 5, 7)),
                minor_locator=NullLocator(),
                major_formatter=FormatStrFormatter("%gx"),
            )
        row[0].set_ylabel("measured speed-up over DGL's layer")
    for axes in panels[-1]:
        axes.xaxis.set(major_formatter=EngFormatter(sep=""), minor_locator=NullLocator())
        axes.set_xlabel("entries of the generated graph; a line for each pair of widths")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=5)
    return figure


@styled()
def plot_kernel_shares(shares: pd.DataFrame) -> Figure:
    """From `kernel_shares`. On a logarithmic axis the parts' factors lie end to end."""
    figure = new_figure(9, 1.5 + 0.4 * len(shares))
    axes, labels, reached = figure.subplots(), shares.layer + ", " + shares.graph, np.ones(len(shares))
    parts = shares.columns.drop(["layer", "graph", "input", "total", "kind"])
    for part, colour in zip(parts, (BLUE, ORANGE, GREEN, PURPLE), strict=True):
        gains = shares[part].to_numpy()
        bars = axes.barh(labels, reached * (gains - 1), left=reached, color=colour, label=part)
        for bar, start, gain in zip(bars, reached, gains, strict=True):
            text, middle = f"{gain:.2f}" if gain > 1.1 else "", bar.get_y() + bar.get_height() / 2
            axes.text(start * gain**0.5, middle, text, ha="center", va="center", color="white", fontsize=8)
        reached = reached * gains
    _ratio_axis(axes, "measured speed-up over torch's operators, geomean over widths")
    axes.set(title="Inference, with one more part of ours at each step", xlim=(0.9, None))
    axes.invert_yaxis()
    figure.legend(loc="outside lower center", ncols=4)
    return figure
