"""The notebook's figures."""

from functools import partial
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from workbench.core.checks import table_with, whole_number
from workbench.core.claims import published_claims
from workbench.core.rivals import Rivals, attempt, load_rivals
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, new_figure, styled
from workbench.movement import RankProfile, distill
from workbench.movement.study.condensing import MATCHED, PAPER_ITERATIONS
from workbench.movement.study.distilling import HEADLINE_BUDGET
from workbench.movement.study.rival_rows import with_marks
from workbench.movement.study.setup import ALL_DATA
from workbench.movement.study.splitting import ALL_GATHER, DTENSOR, HEADLINE_RANKS
from workbench.ranks.figures import colours_of, failures_of, plot_traffic

__all__ = ["draw_methods", "plot_condensed", "plot_costs", "plot_partitions", "plot_sweep", "plot_traffic"]

_COLOURS = {
    "random": GREY,
    "herding": ORANGE,
    "kmeans": GREEN,
    "matching": PURPLE,
    "kernel": BLUE,
    ALL_DATA: "black",
}


def _log_x(axes: Any) -> None:
    axes.set_xscale("log")
    axes.xaxis.set(
        major_formatter=FuncFormatter(lambda value, _: f"{value:g}"), minor_formatter=NullFormatter()
    )


@styled()
def draw_methods(seed: int = 0, rivals: Rivals = ()) -> Figure:
    """Two generated arcs, each brought down to four points. `rivals` are further ways to distil."""
    shown = ["random", "herding", "kmeans", "matching"]
    methods = dict(zip(shown, shown, strict=True)) | load_rivals(rivals, shown)
    seed = whole_number("seed", seed, 0, 2**62)
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(300) % 2
    angles, signs = torch.rand(300, generator=generator) * torch.pi, 1 - 2 * labels[:, None]
    points = signs * torch.stack([angles.cos() - 0.5, angles.sin() - 0.25], 1) + 0.08 * torch.randn(
        300, 2, generator=generator
    )
    figure = new_figure(max(9, 1.7 * len(methods)), 2)
    options: Any = {"per_class": 4, "profiles": [RankProfile(1, 1)], "steps": 150, "seed": seed}
    for axes, (name, method) in zip(
        figure.subplots(1, len(methods), sharey=True), methods.items(), strict=True
    ):
        call = partial(distill, points, labels, method=method, **options)
        small, status = (call(), "") if name in shown else attempt(call)
        for label, colour in enumerate((BLUE, ORANGE)):
            axes.scatter(*points[labels == label].T, s=5, color=colour, alpha=0.25, linewidths=0)
            if small:
                axes.scatter(*small.inputs[small.labels == label].T, s=45, color=colour, edgecolors="black")
        axes.set(title=name if small else f"{name}: {status.partition(':')[0]}", xticks=[], yticks=[])
    return figure


@styled()
def plot_costs(table: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    """Accuracy against each of the three costs."""
    table_with("table", table, "method steps accuracy lowest highest input_mb distil_s")
    table_with("curves", curves, "method per_class steps accuracy gradient_mb")
    figure, colours = new_figure(9.5, 3.4), colours_of(table.method, _COLOURS)
    inputs, gradients, seconds = figure.subplots(1, 3, sharey=True)
    equal = table[table.steps == table.steps.min()]
    for method, rows in equal.groupby("method", sort=False):
        style = {"color": colours[method], "marker": "o", "markersize": 4}
        spread = [(rows.accuracy - rows.lowest).clip(0), (rows.highest - rows.accuracy).clip(0)]
        failure = failures_of(rows).max()
        label = method + (f": {failure}{' in part' * bool(rows.accuracy.count())}" if failure else "")
        inputs.errorbar(rows.input_mb, rows.accuracy, spread, label=label, elinewidth=0.8, **style)
        own = curves[
            (curves.method == method) & ((curves.per_class == HEADLINE_BUDGET) | (method == ALL_DATA))
        ]
        means = own.groupby("steps")[["gradient_mb", "accuracy"]].mean()
        gradients.plot(means.gradient_mb, means.accuracy, color=colours[method])
        if method != ALL_DATA:
            seconds.plot(rows.distil_s, rows.accuracy, linestyle="", **style)
    inputs.set(
        xlabel="input MB, host to ranks",
        ylabel="test accuracy, % (measured)",
        title=f"By budget, after {table.steps.min()} steps",
    )
    gradients.set(
        xlabel="gradient MB, between 2 ranks", title=f"Along training, at {HEADLINE_BUDGET} a class"
    )
    seconds.set(
        xlabel="seconds of distillation, on the host",
        title="Every budget",
        ylim=(max(0, equal.lowest.min() - 5), 100),
    )
    for axes in (inputs, gradients, seconds):
        _log_x(axes)
        axes.grid(axis="y")
    figure.legend(loc="outside lower center", ncols=6)
    return figure


@styled()
def plot_partitions(table: pd.DataFrame) -> Figure:
    """The dense MLP's traffic under each method, and what it costs in accuracy."""
    table = with_marks(
        table_with("table", table, "model ranks method predicted_bytes times_less points_lost")
    )
    rows = table[(table.model == "MLP") & (table.ranks == HEADLINE_RANKS)].sort_values(
        "predicted_bytes", kind="stable"
    )
    figure = new_figure(8.5, 1.2 + 0.28 * len(rows))
    sent, lost = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    colours = [
        GREEN if is_rival else GREY if method == ALL_GATHER else ORANGE if method in DTENSOR else BLUE
        for method, is_rival in zip(rows.method, rows.is_rival, strict=True)
    ]
    bars = sent.barh(rows.method, rows.predicted_bytes.fillna(0) / 1e6, color=colours)
    savings = [f"{less:.3g}x less" if less > 1 else "" for less in rows.times_less]
    sent.bar_label(bars, list(failures_of(rows) + savings), padding=3)
    sent.margins(x=0.18)
    sent.set(
        xlabel="MB between ranks, forward, for 256 samples",
        title=f"The MLP on {HEADLINE_RANKS} ranks (measured)",
    )
    lost.scatter(rows.points_lost, rows.method, color=colours)
    lost.axvline(0, color="black", linewidth=0.8)
    lost.axvline(1, color=RED, linestyle=":", linewidth=1)
    lost.set(xlabel="points lost (1 allowed)")
    return figure


@styled()
def plot_condensed(table: pd.DataFrame) -> Figure:
    """From `whole_set.condensed`, beside the published accuracy."""
    table_with("table", table, "samples iterations tested_width accuracy", "whole_set.condensed")
    figure = new_figure(7.5, 3.4)
    axes = figure.subplots()
    for (width, rows), colour in zip(table.groupby("tested_width"), (BLUE, ORANGE), strict=False):
        matched, control = rows[rows.samples == MATCHED], rows.accuracy[rows.samples != MATCHED].mean()
        axes.plot(
            matched.iterations, matched.accuracy, "o-", color=colour, label=f"condensed, tested {width} wide"
        )
        axes.axhline(control, color=colour, linestyle=":", label=f"random digits, tested {width} wide")
    published = published_claims(__package__)["digits"].rule.value
    axes.plot(PAPER_ITERATIONS, published, "D", color=GREY, label="published")
    axes.set(xlabel="iterations of gradient matching", ylabel="test accuracy (%)", title=table.data.iloc[0])
    _log_x(axes)
    figure.legend(loc="outside right center")
    return figure


@styled()
def plot_sweep(sweep: pd.DataFrame) -> Figure:
    """From `whole_set.pruning_sweep`: the mean over seeds, in a band from the lowest to the highest."""
    table_with("sweep", sweep, "method keep bytes_per_sample accuracy", "whole_set.pruning_sweep")
    figure, working = new_figure(7, 3.4), sweep.dropna(subset="accuracy")
    axes = figure.subplots()
    for method, colour in colours_of(working.method, {"assigned": BLUE, "random": GREY}).items():
        shares = working[working.method == method].groupby("keep")
        sent = shares.bytes_per_sample.mean()
        axes.plot(sent, shares.accuracy.mean(), "o-", color=colour, label=method)
        axes.fill_between(
            sent, shares.accuracy.min(), shares.accuracy.max(), color=colour, alpha=0.15, linewidth=0
        )
    axes.set(xlabel=f"bytes between {HEADLINE_RANKS} ranks, for a sample", ylabel="test accuracy (%)")
    axes.set_title(sweep.data.iloc[0])
    _log_x(axes)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.legend()
    return figure
