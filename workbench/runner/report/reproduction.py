"""The plot of what was reproduced: each paper's claims by verdict, and our figures against the published."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from workbench.core.style import BLUE, GREEN, GREY, ORANGE, RED, new_figure, styled
from workbench.runner.report.verdicts import Finding, Paper

CAPTION = (
    "Each point is a claim: how far our figure lies from the published one, with our interval. Right is "
    "better. A speed-up is taken by its gain over 1x, so -100% means no gain at all. An arrow lies off the "
    "scale. A claim with no published figure, or with 0, is counted and not drawn."
)
_LOOKS = {
    "met": (GREEN, "o"),
    "exceeded": (BLUE, "D"),
    "missed": (RED, "X"),
    "inconclusive": (ORANGE, "s"),
    "not comparable": ("#BDBDBD", "o"),
}
_EDGE_PCT = 150
_LESS_IS_BETTER = ("lower is better", "at most", "below")


def lead_pct(finding: Finding, figure: str) -> float:
    """How far `figure` is on the better side of the published one, in per cent of the published gain."""
    published = finding.figures["published"]
    gain = published - 1 if finding.unit == "x" and published != 1 else published
    return (
        _better_side(finding) * 100 * (finding.figures[figure] - published) / abs(gain) if gain else math.nan
    )


def _better_side(finding: Finding) -> float:
    """1 if more is better and -1 if less is. With no rule, only a miss or a speed-up tells which."""
    if finding.rule:
        return -1 if any(words in finding.rule for words in _LESS_IS_BETTER) else 1
    if finding.verdict == "missed":
        return math.copysign(1, finding.figures["published"] - finding.figures["ours"])
    return 1 if finding.unit == "x" else math.nan


@styled()
def plot_reproduction(papers: Sequence[Paper]) -> Figure:
    figure = new_figure(8, 1.5 + 0.25 * len(papers))
    counts, leads = figure.subplots(1, 2, sharey=True, width_ratios=[1, 2.2])
    for row, paper in enumerate(papers):
        left = 0
        for verdict, count in paper.counts.items():
            bar = counts.barh(row, count, 0.75, left, color=_LOOKS[verdict][0], edgecolor="white")
            ink = "black" if verdict in ("inconclusive", "not comparable") else "white"
            counts.bar_label(bar, label_type="center", fontsize=7, color=ink)
            left += count
        leads.axhspan(row - 0.5, row + 0.5, color="#F4F4F4" if row % 2 == 0 else "white", zorder=0)
        _draw_claims(leads, row, paper.findings)
    counts.set_yticks(range(len(papers)), [_label(paper) for paper in papers])
    counts.set(ylim=(len(papers) - 0.5, -0.5), xlabel="claims", title="The papers' claims by verdict")
    if any(_label(paper).endswith("*") for paper in papers):
        counts.set_xlabel("claims (* with simulated figures)")
    counts.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    leads.axvline(0, color=GREY, linewidth=1, zorder=1)
    leads.set_xticks([-100, -50, 0, 50, 100], ["-100%", "-50%", "equal", "+50%", "+100%"])
    leads.set(xlim=(-_EDGE_PCT - 6, _EDGE_PCT + 6), title="Ours against published")
    leads.set_xlabel("difference, as a share of the published gain; right is better")
    leads.spines["left"].set_visible(False)
    for axes in (counts, leads):
        axes.tick_params(left=False)
    keys = [Line2D([], [], color=c, marker=m, linestyle="", label=name) for name, (c, m) in _LOOKS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return figure


def _label(paper: Paper) -> str:
    return paper.name[:30] + "*" * any(finding.kind == "simulated" for finding in paper.findings)


def _draw_claims(axes: Axes, row: int, findings: Sequence[Finding]) -> None:
    drawn = [finding for finding in findings if not math.isnan(lead_pct(finding, "ours"))]
    if not drawn:
        axes.text(4, row, "no figure to draw", color=GREY, fontsize=7, va="center")
    for height, finding in zip(row + np.linspace(-0.45, 0.45, len(drawn) + 2)[1:-1], drawn, strict=True):
        colour, marker = _LOOKS[finding.verdict]
        lead, *ends = (lead_pct(finding, name) for name in ("ours", "low", "high"))
        marker = marker if abs(lead) <= _EDGE_PCT else ">" if lead > 0 else "<"
        layer = 2 if finding.verdict == "not comparable" else 3
        axes.plot(np.clip(ends, -_EDGE_PCT, _EDGE_PCT), [height] * 2, color=colour, linewidth=1, zorder=layer)
        look: dict[str, Any] = {
            "color": colour,
            "marker": marker,
            "markeredgecolor": "white",
            "markeredgewidth": 0.3,
        }
        axes.plot(np.clip(lead, -_EDGE_PCT, _EDGE_PCT), height, markersize=6, zorder=layer + 0.5, **look)
