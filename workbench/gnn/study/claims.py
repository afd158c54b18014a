"""The scorecard: the paper's claims and the project's targets, each with a computed verdict."""

import math
from collections.abc import Iterator

import pandas as pd

from workbench.core.scorecard import Claim
from workbench.core.scorecard import scorecard as as_table
from workbench.gnn.study import tables
from workbench.gnn.study.contestants import installed_dgl
from workbench.gnn.study.ratios import published
from workbench.gnn.study.setup import PAPER_LAYERS, REFERENCE_GRAPHS, REFERENCE_WIDTHS, Setup

_LAYER_TARGETS = {
    ("GCN", "inference"): 2.3,
    ("GAT", "inference"): 5,
    ("GCN", "training"): 2,
    ("GAT", "training"): 4.5,
    **{(layer, "inference"): 1.5 for layer in ("GIN", "SGC", "SGC uncached", "TAGCN", "GraphSAGE")},
}
Figure = tuple[float, float, float]  # ours, and its interval


def scorecard(
    setup: Setup,
    layers: pd.DataFrame,
    compositions: pd.DataFrame,
    mini_batches: pd.DataFrame,
    epochs: pd.DataFrame,
    memory: pd.DataFrame,
) -> pd.DataFrame:
    """From the long tables of `time_layers`, `time_compositions`, `time_mini_batches` and `time_epochs`."""
    targets = _targets(setup, layers, compositions, mini_batches, epochs, memory)
    return as_table([*_paper_claims(setup, compositions), *targets])


def _claim(
    claim: str,
    goal: float,
    source: str,
    figure: Figure,
    unit: str,
    obstacle: str,
    note: str = "",
    at_most: bool = False,
) -> Claim:
    ours, low, high = figure
    verdict = (
        "not comparable" if obstacle else "met" if (ours <= goal if at_most else ours >= goal) else "missed"
    )
    close = "the goal lies within the interval" if low <= goal <= high and not obstacle else ""
    reason = "; ".join(filter(None, (obstacle, note, close)))
    return Claim(
        claim=claim,
        published=goal,
        source=source,
        ours=ours,
        low=low,
        high=high,
        unit=unit,
        verdict=verdict,
        reason=reason,
    )


def _bare(value: float) -> Figure:
    return value, math.nan, math.nan


def _why_not_reference(setup: Setup) -> str:
    if (
        tuple(graph.name for graph in setup.grid) != REFERENCE_GRAPHS
        or setup.scale.widths != REFERENCE_WIDTHS
    ):
        return "not the reference grid: that takes the paper scale and the real data"
    return "" if installed_dgl() else "DGL, a rival, is not installed"


def _paper_claims(setup: Setup, compositions: pd.DataFrame) -> Iterator[Claim]:
    timed, note = (
        compositions[compositions.layer.isin(PAPER_LAYERS)],
        "the paper's candidates alone, on torch's operators and smaller graphs",
    )
    for layer in PAPER_LAYERS:
        paper = published().loc[f"v1 {layer}"]
        gain = tables.reassociation_gain(timed[(timed.layer == layer) & (timed["mode"] == "inference")])
        yield _claim(paper.claim, paper.value, paper.source, gain, "x", _why_not_reference(setup), note)
    for mode, group in timed.groupby("mode"):
        paper, obstacle = published().loc[mode], "the paper's mean includes GPUs and WiseGraph"
        yield _claim(
            paper.claim, paper.value, paper.source, tables.reassociation_gain(group), "x", obstacle, note
        )


def _targets(
    setup: Setup,
    layers: pd.DataFrame,
    compositions: pd.DataFrame,
    mini_batches: pd.DataFrame,
    epochs: pd.DataFrame,
    memory: pd.DataFrame,
) -> Iterator[Claim]:
    def target(
        claim: str, goal: float, figure: Figure, unit: str = "x", note: str = "", at_most: bool = False
    ) -> Claim:
        return _claim(claim, goal, "project target", figure, unit, _why_not_reference(setup), note, at_most)

    grid = tables.on_grid(layers, setup)
    for (layer, mode), goal in _LAYER_TARGETS.items():
        figure = tables.overall_speedup(grid[(grid.layer == layer) & (grid["mode"] == mode)])
        yield target(f"{layer} {mode} over the best of PyG and DGL", goal, figure)
    cells = tables.speedups(layers)
    worst = cells.loc[cells.speedup.idxmin()]
    where = f"{worst.layer} {worst['mode']}, {worst.graph}, {worst.widths}"
    yield target("Worst cell of any layer", 0.95, (worst.speedup, worst.low, worst.high), note=where)
    slowest = f"worst cell {tables.speedups(mini_batches).speedup.min():.2f}x"
    yield target(
        "A new graph at every call, over PyG", 1.2, tables.overall_speedup(mini_batches), note=slowest
    )
    for row in tables.speedups(epochs[epochs.features == "dense"]).itertuples():
        yield target(f"Two-layer GCN epoch on {row.graph}", 4, (row.speedup, row.low, row.high))
    lost = tables.regret(compositions).set_index("cells_of").learned_pct["all"]
    yield target("Selector's regret, at most", 3, _bare(lost), "%", at_most=True)
    step = memory.loc[memory.peak_gb.idxmax()]
    size = f"{step.nodes:,} nodes, {step.edges:,} edges, attention dropout {step.attention_dropout:g}"
    yield target("GAT training step's peak memory, at most", 4, _bare(step.peak_gb), "GB", size, at_most=True)
