"""The study's figures, each drawn from its tables."""

from collections import Counter
from collections.abc import Iterable
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from workbench.chunked.study.libraries import SENTENCE_TRANSFORMERS
from workbench.chunked.study.strategies import AUTO, BUCKETS, ONE_AT_A_TIME, PADDED, PROPORTIONAL
from workbench.chunked.study.tables.mixes import SUMMARY_COLUMNS
from workbench.chunked.study.tables.ocr import RAPIDOCR
from workbench.chunked.study.tables.precision import AUTO_PRECISION, FLOAT32, LOWEST_COSINE, MOST_POINTS_LOST
from workbench.chunked.study.tables.scaling import SINGLE_RUN
from workbench.chunked.study.tables.text import DENSE, ENCODER
from workbench.core.style import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, new_figure, styled

_COLOURS = {
    RAPIDOCR: "black",
    PADDED: GREY,
    ONE_AT_A_TIME: ORANGE,
    BUCKETS: GREEN,
    PROPORTIONAL: SKY,
    "prun one": PURPLE,
    "prun equal": RED,
    AUTO: BLUE,
}
_FURTHER_COLOURS = ("#8C510A", "#6A3D9A", "#BCBD22", "#E7298A", "#17BECF", "#004D40")


def _colours(methods: Iterable[str]) -> dict[str, str]:
    """The stock methods in their usual order and colours, then the others."""
    names = list(dict.fromkeys(methods))
    others = zip((name for name in names if name not in _COLOURS), cycle(_FURTHER_COLOURS))
    return {name: colour for name, colour in _COLOURS.items() if name in names} | dict(others)


def _methods_of(table: pd.DataFrame) -> list[str]:
    """In a table with a column of speed-ups for each method."""
    return [name for name in table.select_dtypes("number") if name not in SUMMARY_COLUMNS]


def _label(method: str, values: pd.Series) -> str:
    # Matplotlib leaves a label that starts with an underscore out of the legend.
    name = f" {method}" if method.startswith("_") else method
    return name if values.notna().any() else f"{name} (no result)"


@styled()
def timeline_figure(traces: dict[str, pd.DataFrame], lengths: list[int], cores: int) -> Figure:
    """A bar for each call of the model, labelled with its sequences' lengths."""
    figure = new_figure(8, 0.6 + len(traces) * min(3.0, 0.5 + 0.3 * cores))
    end_ms = max(trace.end_ms.max() for trace in traces.values())
    panels = figure.subplots(len(traces), sharex=True)
    for axes, (name, trace) in zip(panels, traces.items(), strict=True):
        for step in trace.itertuples():
            span_ms = step.end_ms - step.start_ms
            real_ms = span_ms * (1 - step.padding)
            for stretch in np.split(step.cores, np.flatnonzero(np.diff(step.cores) > 1) + 1):
                place = {"y": stretch.mean(), "height": len(stretch) - 0.1, "edgecolor": "white"}
                axes.barh(width=span_ms, left=step.start_ms, color="#DDDDDD", **place)
                axes.barh(width=real_ms, left=step.start_ms, color=SKY, **place)
            counts = Counter(lengths[index] for index in step.parts)
            label = " + ".join(f"{n}x{length}" if n > 1 else str(length) for length, n in counts.items())
            if span_ms / end_ms > 0.008 * len(label):
                axes.text(step.start_ms + span_ms / 2, place["y"], label, ha="center", va="center", size=7)
        axes.set(ylim=(cores - 0.5, -0.5), yticks=range(0, cores, max(1, cores // 8)), ylabel="core")
        axes.set_title(f"{name}: {trace.end_ms.max():.0f} ms", loc="left")
    panels[-1].set(xlim=(0, None), xlabel="time (ms); measured, the best of three")
    shares = [Patch(color=SKY, label="real tokens"), Patch(color="#DDDDDD", label="padding's share")]
    panels[-1].legend(handles=shares, loc="lower right")
    return figure


@styled()
def text_figure(text: pd.DataFrame) -> Figure:
    """Each method's rate of useful arithmetic, beside the machine's."""
    groups = text.groupby("data", sort=False)
    figure = new_figure(4.6 * len(groups), max(3.6, 0.8 + 0.26 * groups.size().max()))
    figure.suptitle(text.model.iloc[0])
    for axes, (data, group) in zip(figure.subplots(1, len(groups), squeeze=False)[0], groups, strict=True):
        rows = group[group.method != DENSE]
        own = _colours(rows.method[rows.from_user] if "from_user" in rows else []) | {ENCODER: BLUE}
        bars = axes.barh(
            rows.method, rows.gflop_per_s.fillna(0), color=[own.get(m, GREY) for m in rows.method]
        )
        times = [f"{ms:,.0f} ms a call" if ms > 0 else "" for ms in rows.median_ms]
        axes.bar_label(bars, times, padding=2, size=8)
        for place in np.flatnonzero(rows.median_ms.isna()):
            axes.text(0, place, " " + rows.status.iloc[place].partition(":")[0], va="center", size=8)
        dense = group.gflop_per_s[group.method == DENSE].item()
        axes.axvline(dense, color=RED, linestyle="--")
        axes.text(dense, 0, " dense multiply ", color=RED, ha="right", va="center", size=8)
        axes.invert_yaxis()
        axes.set_xlim(0, max(1.05 * dense, 1.4 * rows.gflop_per_s.max()))
        axes.set(title=f"{data}: {group.tokens.iloc[0]:,} tokens", xlabel="GFLOP/s on real tokens (measured)")
    return figure


@styled()
def quality_figure(precision: pd.DataFrame) -> Figure:
    """Each method's speed against the quality that it loses, by each measure that a task has."""
    timed = precision.dropna(subset="speedup")
    panels = []
    for task, rows in timed.groupby("task", sort=False):
        if rows.lowest_cosine.notna().any():
            panels.append((task, rows, 1 - rows.lowest_cosine, 1 - LOWEST_COSINE, "1 - lowest cosine"))
        if rows.score.notna().any():
            lost = rows.score.iloc[0] - rows.score
            panels.append((task, rows, lost, MOST_POINTS_LOST, f"{rows.measure.iloc[0]}: points lost"))
    columns = min(2, len(panels))
    lines = -(-len(panels) // columns)
    figure = new_figure(9, 1.0 + 2.5 * lines)
    styles = _styles(timed.method)
    for place, (task, rows, loss, bar, label) in enumerate(panels):
        axes, is_cosine = figure.add_subplot(lines, columns, place + 1), "cosine" in label
        for row, lost in zip(rows.itertuples(), loss.clip(lower=0) if is_cosine else loss, strict=True):
            spread = [[row.speedup - row.low], [row.high - row.speedup]]
            axes.errorbar(row.speedup, lost, xerr=spread, elinewidth=0.6, **styles[_family(row.method)])
        axes.axhline(bar, color=RED, linestyle="--", linewidth=1)
        axes.set_yscale("symlog", linthresh=bar / 10 if is_cosine else 2 * bar)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_ylim(max(4 * bar, 2 * loss.max()), min(-bar / (50 if is_cosine else 1), 2 * loss.min()))
        axes.set(xlim=(0, None), xlabel="speed-up over our float32 (measured)", ylabel=label)
        axes.set_title(task, loc="left", size=8)
    handles = [Line2D([], [], linestyle="", label=name, **style) for name, style in styles.items()]
    handles.append(Line2D([], [], color=RED, linestyle="--", label="the bar: a method passes above it"))
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def _family(method: str) -> str:
    """A classifier's pipeline stands where the other tasks have sentence-transformers."""
    return method.replace("pipeline", "library").replace(SENTENCE_TRANSFORMERS, "library")


def _styles(methods: Iterable[str]) -> dict[str, dict[str, Any]]:
    ours: dict[str, Any] = {
        FLOAT32: {"color": BLUE, "marker": "o"},
        AUTO_PRECISION: {"color": BLUE, "marker": "*", "ms": 13},
    }
    others = sorted({_family(name) for name in methods} - set(ours))
    looks = zip(others, cycle((GREEN, ORANGE, PURPLE, GREY, *_FURTHER_COLOURS)), cycle("sD^vP<X>p"))
    return {**ours, **{name: {"color": colour, "marker": marker} for name, colour, marker in looks}}


@styled()
def mixes_figure(summary: pd.DataFrame) -> Figure:
    """Each method's speed-up over the padded batch, mix by mix."""
    groups = summary.groupby("model", sort=False)
    figure = new_figure(9, 0.5 + 2.7 * len(groups))
    colours = _colours(_methods_of(summary))
    for axes, (model, group) in zip(figure.subplots(len(groups), squeeze=False)[:, 0], groups, strict=True):
        _grouped_bars(axes, group.mix, group, colours)
        axes.axhline(1, color=GREY, linewidth=1)
        axes.set(title=f"{model} (measured)", ylabel="speed-up over the padded batch")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(5, len(colours)))
    return figure


@styled()
def gain_figure(gain: pd.DataFrame) -> Figure:
    """The two factors of auto's gain, on a scale where they add up, and the rates behind them."""
    figure = new_figure(9, 1.4 + 0.26 * len(gain))
    split, rates = figure.subplots(1, 2, sharey=True)
    places = np.arange(len(gain))
    split.barh(places - 0.19, gain.padding_removed - 1, 0.38, left=1, color=ORANGE, label="padding removed")
    further = gain.total - gain.padding_removed
    split.barh(places + 0.19, further, 0.38, left=gain.padding_removed, color=SKY, label="then parallelism")
    split.plot(gain.total, places + 0.19, "o", color=BLUE, markersize=4, label="auto")
    split.axvline(1, color=GREY, linewidth=1)
    split.set_xscale("log", base=2)
    split.xaxis.set_major_formatter("{x:g}")
    split.set_xlim(left=min(0.5, 0.9 * gain.padding_removed.min()))
    several = gain.model.nunique() > 1
    split.set_yticks(places, gain.model + ": " + gain.mix if several else gain.mix)
    split.set_xlabel("speed-up over the padded batch (measured)")
    split.invert_yaxis()
    rates.plot(gain.padded_gflop_per_s, places, "s", color=GREY, markersize=4, label=PADDED)
    rates.plot(gain.auto_gflop_per_s, places, "o", color=BLUE, markersize=4)
    rates.axvline(gain.dense_gflop_per_s[0], color=RED, linestyle="--", label=DENSE)
    rates.set(xlim=(0, None), xlabel="GFLOP/s on real tokens (measured)")
    rates.grid(axis="y")
    figure.legend(loc="outside lower center", ncols=5)
    return figure


@styled()
def ocr_figure(stages: pd.DataFrame, boxes: pd.DataFrame) -> Figure:
    """The time of each stage, and the speed-up of recognition by the number of boxes."""
    figure = new_figure(9.5, 3.8)
    by_stage, by_boxes = figure.subplots(1, 2)
    times_ms = stages.pivot(index="stage", columns="method", values="median_ms").loc[stages.stage.unique()]
    colours = _colours(boxes.method)
    _grouped_bars(by_stage, times_ms.index, times_ms, {m: c for m, c in colours.items() if m in times_ms})
    by_stage.set(title=f"By stage: one page, {stages.boxes[0]} boxes (measured)", ylabel="time (ms)")
    for method, rows in boxes.groupby("method", sort=False):
        by_boxes.plot(rows.boxes, rows.speedup, "o-", color=colours[method], markersize=4)
    by_boxes.set_xscale("log", base=2)
    by_boxes.set_xticks(boxes.boxes.unique(), boxes.boxes.unique())
    by_boxes.set(ylim=(0, None), xlabel="boxes", ylabel="speed-up over RapidOCR")
    by_boxes.set_title("Recognition by number of boxes (measured)")
    figure.legend(loc="outside lower center", ncols=4)
    return figure


@styled()
def scaling_figure(scaling: pd.DataFrame, simulated: pd.DataFrame) -> Figure:
    """On the left what one run gains from more threads; then the methods on cores that we do not have."""
    mixes = simulated.groupby("mix", sort=False)
    figure = new_figure(11, 3.5)
    single, *panels = figure.subplots(1, 1 + len(mixes))
    most = scaling.cores.max()
    runs = scaling[(scaling.method == SINGLE_RUN) & (scaling.cores == most)]
    single.bar(runs.mix, runs.speedup, color="#444444")
    single.axhline(most, color=GREY, linestyle="--")
    single.set(title="One run (measured)", xlabel="sequences x tokens", ylabel=f"{most} threads over 1")
    single.tick_params(axis="x", labelsize=8)
    for axes, (mix, rows) in zip(panels, mixes, strict=True):
        for method, colour in _colours(_methods_of(simulated)).items():
            label = _label(method, simulated[method])
            axes.plot(rows.cores, rows[method], "o--", color=colour, markersize=3, label=label)
        axes.axhline(1, color=GREY, linewidth=1)
        axes.set_xscale("log", base=2)
        axes.set_xticks(rows.cores, rows.cores)
        axes.set(title=f"{mix} (simulated)", xlabel="cores", ylim=(0, None))
    panels[0].set_ylabel("speed-up over the padded batch")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
    return figure


def _grouped_bars(axes: Any, labels: Any, heights: pd.DataFrame, colours: dict[str, str]) -> None:
    places, width = np.arange(len(labels)), 0.8 / len(colours)
    for position, (method, colour) in enumerate(colours.items()):
        offset = (position - (len(colours) - 1) / 2) * width
        axes.bar(places + offset, heights[method], width, color=colour, label=_label(method, heights[method]))
    crowded = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"} if len(labels) > 7 else {}
    axes.set_xticks(places, labels, **crowded)
    axes.grid(axis="y")
