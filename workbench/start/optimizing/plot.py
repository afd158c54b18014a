"""The figure of a search."""

import pandas as pd
from matplotlib.figure import Figure

from workbench.core.style import BLUE, GREY, RED, new_figure, styled
from workbench.models.saved import CHOSEN


@styled()
def candidates_figure(table: pd.DataFrame) -> Figure:
    figure = new_figure(8, 0.9 + 0.33 * len(table))
    axes, fates = figure.subplots(), table.fate.str.partition(":")[0]
    colours = [BLUE if fate == CHOSEN else GREY if fate.startswith("slower") else RED for fate in fates]
    bars = axes.barh(table.name, table.median_ms.fillna(0), color=colours)
    fates = fates.str.replace("^slower", "not the fastest", regex=True)  # it may well beat the original
    labels = [f"{x:.2f}x, {fate}" if x > 0 else fate for x, fate in zip(table.speedup, fates, strict=True)]
    axes.bar_label(bars, labels, padding=4, size=8)
    axes.invert_yaxis()
    axes.set(xlim=(0, 1.6 * table.median_ms.max()), xlabel="measured time for the examples (ms)")
    return figure
