"""The study's charts. Each takes tables, and trains nothing."""

from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from workbench import snip
from workbench.core.checks import of_type, table_with
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import name_of
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, new_figure, styled
from workbench.snip.numbers.formats import FORMATS, Format
from workbench.snip.policies import UNIFORM, Policy
from workbench.snip.study.tables import MEASURES

_LOOK = {
    "snip": ("SNIP, our estimator", BLUE, "o", "-"),
    "snip-paper": ("SNIP, recalled formulas", SKY, "s", "-"),
    "loss-only": ("loss divergence alone", BLUE, "+", ":"),
    "weight-only": ("weight divergence alone", SKY, "x", ":"),
    "min-abs-err": ("least absolute error", ORANGE, "^", "-"),
    "min-rel-err": ("least relative error", RED, "v", "-"),
    "layer-type": ("by layer type", GREEN, "D", "-"),
    "layer-position": ("by layer position", PURPLE, "P", "-"),
    "random": ("random", GREY, "X", "-"),
    "high": ("high precision", "black", "o", "--"),
    "all-fp8": ("all FP8", GREEN, "s", "--"),
    "all-fp4": ("all FP4", RED, "D", "--"),
}
_DIVERGENCES = ("loss", "weight")


# For a user's rivals: dark, beside the stock palette.
_OTHER_COLOURS, _OTHER_MARKERS = ("#332288", "#882255", "#665511", "#114444", "#AA33CC"), "*hp<>d8"


def _looks(policies: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A policy without a look of its own gets one from its place among the others."""
    others = zip(cycle(_OTHER_COLOURS), cycle(_OTHER_MARKERS))
    # A legend leaves out a label that starts with an underscore.
    looks = {name: _LOOK.get(name) or (name.lstrip("_"), *next(others), "-.") for name in policies}
    keys = ("label", "color", "marker", "linestyle")
    return {name: dict(zip(keys, look, strict=True)) for name, look in looks.items()}


def _label_logarithms(axis: Any) -> None:
    """The style switches off math text, in which Matplotlib writes its powers of ten."""
    low, high = axis.get_view_interval()
    axis.set_major_locator(
        LogLocator(subs=(1,) if high > 100 * low else (1, 3) if high > 10 * low else (1, 2, 5), numticks=6)
    )
    axis.set_major_formatter(
        FuncFormatter(lambda value, _: f"{value:.0e}".replace("e-0", "e-").replace("e+0", "e"))
    )
    axis.set_minor_formatter(NullFormatter())


def _positive_values(format: Format) -> np.ndarray:
    steps = 2**format.mantissa_bits
    normal = np.outer(2.0 ** np.arange(format.min_exponent, 16), 1 + np.arange(steps) / steps).ravel()
    return np.append(np.arange(1, steps) / steps * 2.0**format.min_exponent, normal[normal <= format.largest])


@styled()
def plot_formats() -> Figure:
    """The values that each format holds, its rounding, and what an outlier does to a tile."""
    figure = new_figure(10, 3.1)
    values, rounding, tiles = figure.subplots(1, 3, width_ratios=(1.2, 1, 1.2))
    for row, name in enumerate(("e2m1", "e4m3", "e5m2")):
        held = np.log2(_positive_values(FORMATS[name]))
        values.vlines(held, row - 0.3, row + 0.3, color=BLUE, linewidth=0.6)
        values.text(0, row - 0.36, f"{name.upper()}: {len(held)} values", ha="center")
    values.set(
        title="Positive values that a format holds", xlabel="log2 of the value", ylim=(2.5, -0.7), yticks=[]
    )
    values.spines.left.set_visible(False)

    x = torch.linspace(0, 6, 400)
    draws = snip.quantize(x.repeat(200, 1), "e2m1", rounding="stochastic", seed=0, scale=1)
    rounding.plot(x, snip.quantize(x, "e2m1", scale=1), label="nearest")
    rounding.plot(x, draws.mean(0), label="stochastic, mean of 200")
    rounding.set(title="Rounding to E2M1", xlabel="value", ylabel="rounded")
    rounding.legend()

    x = torch.randn(128, generator=torch.Generator().manual_seed(0)).index_fill(0, torch.tensor(8), 30)
    tiles.plot(x, ".", color=GREY, markersize=3, label="exact")
    tiles.plot(snip.quantize(x, "nvfp4"), "o", fillstyle="none", markersize=4, label="NVFP4, tiles of 16")
    tiles.plot(snip.quantize(x, "e2m1"), "_", markersize=4, label="E2M1, one tile")
    tiles.set(title="Beside one value of 30 (off the chart)", xlabel="position", ylim=(-3.5, 5.9))
    tiles.legend(ncols=2, loc="upper center", columnspacing=0.5, handletextpad=0)
    return figure


def _draw_map(figure: Figure, axes: Axes, table: pd.DataFrame, costs: pd.Series, plan: snip.Plan) -> None:
    """Cost for each share of the FLOPs, which is what decides, with a dot on each layer kept out of FP4."""
    kinds = {kind: row for row, kind in enumerate(table.kind.unique())}
    rows, grid = table.kind.map(kinds), np.full((len(kinds), table.block.max() + 1), np.nan)
    grid[rows, table.block] = (costs / (100 * table.flops / table.flops.sum())).where(costs > 0)
    if np.isfinite(grid).any():
        image = axes.imshow(grid, norm=LogNorm(), cmap="YlOrRd", aspect="auto")
        bar = figure.colorbar(image, label="cost for 1% of the FLOPs", pad=0.01)
        _label_logarithms(bar.ax.yaxis)
    kept = np.array([precision != "fp4" for precision in plan.precision_of.values()])
    axes.plot(table.block[kept], rows[kept], "o", color="white", markeredgecolor="black", markersize=5)
    axes.set_yticks(range(len(kinds)), [kind[-30:] for kind in kinds])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="block")


@styled()
def plot_sensitivity(sensitivity: snip.Sensitivity, fp4_share: float = 0.75, model: str = "") -> Figure:
    """Each layer's two divergences, and SNIP's plan. The title names the `model`."""
    of_type("sensitivity", sensitivity, snip.Sensitivity, "a Sensitivity, from snip.measure")
    table, plan, figure = sensitivity.table, sensitivity.plan(fp4_share), new_figure(9, 5)
    for axes, measure in zip(figure.subplots(2), _DIVERGENCES, strict=True):
        _draw_map(figure, axes, table, table[f"{measure}_fp4"], plan)
        axes.set_title(f"{measure.capitalize()} divergence in FP4")
    figure.suptitle(
        (f"{model}\n" if model else "")
        + f"Dots mark the layers that SNIP keeps in FP8, with {plan.fp4_share:.0%} of the FLOPs in FP4"
    )
    return figure


@styled()
def plot_budget(sensitivity: snip.Sensitivity, fp4_share: float = 0.5, policy: Policy = "snip") -> Figure:
    """One policy's plan at one budget, and its cost by our estimator."""
    of_type("sensitivity", sensitivity, snip.Sensitivity, "a Sensitivity, from snip.measure")
    table, plan, figure = sensitivity.table, sensitivity.plan(fp4_share, policy=policy), new_figure(9, 2.7)
    axes = figure.subplots()
    _draw_map(figure, axes, table, in_fp4 := table.loss_fp4 + table.weight_fp4, plan)
    quantised = [(name, at) for name, at in plan.precision_of.items() if at != "high"]
    cost = sum(table.at[name, f"{of}_{at}"] for name, at in quantised for of in _DIVERGENCES)
    label = _LOOK[policy][0] if isinstance(policy, str) else name_of(policy)
    axes.set_title(
        f"{label}: {plan.fp4_share:.0%} of the FLOPs in FP4, dots on the rest; "
        f"predicted cost {cost / in_fp4.sum():.0%} of all-FP4's"
    )
    return figure


@styled()
def plot_sweep(sweep: pd.DataFrame) -> Figure:
    """Held-out loss against the FP4 share. A budget at which a policy failed has no point."""
    table_with("sweep", sweep, "policy fp4_share loss model text", "study.sweep_budgets")
    figure = new_figure(8, 3.9)
    axes = figure.subplots()
    for policy, look in reversed(_looks(sweep.policy.unique()).items()):
        rows = sweep[sweep.policy == policy].dropna(subset="loss")
        if policy == "high":
            axes.axhline(rows.loss.iloc[0], linewidth=1, color="black", linestyle="--", label=look["label"])
        elif policy not in UNIFORM and len(rows):
            axes.plot(rows.fp4_share, rows.loss, markersize=4, zorder=2 if policy in _LOOK else 3, **look)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="share of the FLOPs in FP4", ylabel="held-out loss (nats a token)")
    axes.set_title(f"{sweep.model.iloc[0]} on {sweep.text.iloc[0]}, before any training in FP4")
    axes.grid()
    figure.legend(loc="outside right center", reverse=True)
    return figure


@styled()
def plot_estimates(estimates: pd.DataFrame) -> Figure:
    """The first seed's layers, predicted against true."""
    measures = " ".join(column for columns in MEASURES.values() for column in columns)
    table_with("estimates", estimates, f"{measures} model seed", "study.check_estimates")
    models = [rows[rows.seed == rows.seed.min()] for _, rows in estimates.groupby("model", sort=False)]
    figure = new_figure(10, 0.3 + 3 * len(models))
    for row, layers in zip(figure.subplots(len(models), 3, squeeze=False), models, strict=True):
        for axes, title in zip(row, ("loss", "weight", "this batch's change"), strict=True):
            ours, paper, true = (layers[column] for column in MEASURES[title])
            for predicted, label, style in ((ours, "ours", "o"), (paper, "recalled formulas", "^")):
                label = f"{label}: {predicted.corr(true, 'spearman'):.2f}"
                axes.loglog(true, predicted, style, markersize=4, label=label)
            axes.set(title=f"{layers.model.iloc[0]}: {title}", xlabel="true", ylabel="predicted")
            _label_logarithms(axes.xaxis)
            _label_logarithms(axes.yaxis)
            axes.legend(
                loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, handletextpad=0, columnspacing=0.5
            )
    figure.suptitle("One point a layer, quantised alone; the legends give rank correlations")
    return figure


@styled()
def plot_training(finals: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    """Training and held-out loss, from the two tables of a training experiment, without failed policies."""
    table_with("finals", finals, "policy seed loss model text", "a training experiment")
    table_with("curves", curves, "policy seed step loss", "a training experiment")
    looks = _looks(finals.policy.unique())
    policies = [name for name in looks if finals.loss[finals.policy == name].notna().all()]
    if missing := {"high", *policies} - (set(curves.policy) & set(policies)):
        raise WorkbenchError(f"finals and curves must be from one experiment; one lacks {min(missing)!r}.")
    figure = new_figure(10, 3.3 + 0.2 * max(0, len(policies) - 5))
    level, gap, ends = figure.subplots(1, 3, width_ratios=(1, 1, 0.9))
    losses = curves.pivot(index="step", columns=["policy", "seed"], values="loss")
    losses = losses.rolling(max(1, len(losses) // 20), min_periods=1).mean()
    held_out = finals.pivot(index="seed", columns="policy", values="loss")
    for row, policy in enumerate(policies):
        look, added = looks[policy], losses[policy] - losses["high"]
        line = look | {"marker": "", "linewidth": 1.2}
        level.plot(losses[policy].mean(axis=1), **line)
        gap.plot(added.mean(axis=1), **line | {"label": ""})
        gap.fill_between(
            added.index, added.min(axis=1), added.max(axis=1), color=look["color"], alpha=0.15, lw=0
        )
        final = held_out[policy] - held_out["high"]
        ends.plot(final, np.full(len(final), row), **look | {"linestyle": "", "label": "", "alpha": 0.7})
    level.set(title="Training loss, mean over seeds", xlabel="step", ylabel="nats a token")
    gap.set(title="Over high precision (band: seeds)", xlabel="step")
    for axes in (level, gap):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    ends.set(
        title="Held-out loss, by seed",
        xlabel="over high precision",
        ylim=(len(policies) - 0.5, -0.5),
    )
    ends.set_yticks(range(len(policies)), [looks[policy]["label"] for policy in policies])
    ends.xaxis.set_major_locator(MaxNLocator(4))
    ends.grid()
    figure.legend(loc="outside lower center", ncols=min(6, len(policies)))
    figure.suptitle(f"{finals.model.iloc[0]} on {finals.text.iloc[0]}")
    return figure


@styled()
def plot_resumed(summary: pd.DataFrame) -> Figure:
    """From `resumed_tables.resumed`: a panel for each model and budget, without failed policies."""
    table_with("summary", summary, "model policy budget added added_low added_high", "resumed_tables.resumed")
    shown = summary[summary.added.notna() & (summary.policy != "all-fp8")]
    looks, panels = _looks(shown.policy.unique()), shown.groupby(["model", "budget"], sort=False)
    figure, names = new_figure(2 + 1.7 * panels.ngroups, 1.3 + 0.24 * len(looks)), list(looks)
    for axes, ((model, budget), rows) in zip(
        figure.subplots(1, panels.ngroups, sharey=True, squeeze=False)[0], panels, strict=True
    ):
        for row in rows.itertuples():
            look, height = looks[row.policy], names.index(row.policy)
            axes.hlines(height, row.added_low, row.added_high, color=look["color"])
            axes.plot(row.added, height, look["marker"], color=look["color"], markersize=5)
        axes.axvline(0, color=GREY, linewidth=1, zorder=0)
        axes.set_yticks(range(len(names)), [look["label"] for look in looks.values()])
        axes.set(
            title=f"{model}\n{budget:.0%} FP4, {rows.steps.iloc[0]} steps", ylim=(len(names) - 0.5, -0.5)
        )
        axes.xaxis.set_major_locator(MaxNLocator(3))
    figure.supxlabel(
        "held-out loss over all-FP8's after resumed training, in nats (95% intervals)", fontsize=9
    )
    return figure
