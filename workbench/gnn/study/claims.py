"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

from collections.abc import Callable, Iterator
from functools import partial

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.claims import Ours, Rule, paper_claims, target
from workbench.core.scorecard import Claim
from workbench.gnn.study import tables
from workbench.gnn.study.grid_tables import Judged, paper_cells
from workbench.gnn.study.implementations import installed_dgl
from workbench.gnn.study.ratios import of_method
from workbench.gnn.study.setup import (
    HINDSIGHT,
    OWN_LAYERS,
    PAPER_LAYERS,
    REFERENCE_GRAPHS,
    REFERENCE_WIDTHS,
    Setup,
)

Judge = Callable[..., Claim]
_LAYER_TARGETS = {
    ("GCN", "inference"): 2.3,
    ("GAT", "inference"): 5,
    ("GCN", "training"): 2,
    ("GAT", "training"): 4.5,
    **{(layer, "inference"): 1.5 for layer in ("GIN", "SGC", "SGC uncached", "TAGCN", "GraphSAGE")},
}


def scorecard(
    setup: Setup,
    layers: pd.DataFrame,
    compositions: pd.DataFrame,
    mini_batches: pd.DataFrame,
    epochs: pd.DataFrame,
    memory: pd.DataFrame,
    *,
    paper_grid: pd.DataFrame | None = None,
    traced: pd.DataFrame | None = None,
    middling: pd.DataFrame | None = None,
    convolutions: pd.DataFrame | None = None,
    traced_memory: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """From the tables of the `time_*` functions and of the two for memory.

    Without `paper_grid` the paper's claims are not comparable, and without another its targets are left out.
    """
    layers, mini_batches, epochs = map(
        of_method, (layers, mini_batches, epochs)
    )  # a rival changes no verdict
    traced, middling = (None if times is None else of_method(times) for times in (traced, middling))
    judge = partial(target, unless=_why_not_reference(setup))
    return core.scorecard(
        [
            *_paper_claims(setup, compositions, paper_grid),
            *_traced_targets(judge, traced, convolutions, traced_memory),
            *_layer_targets(judge, tables.on_grid(layers, setup), middling),
            _worst_cell(judge, [layers, mini_batches, traced, middling]),
            *_other_targets(judge, compositions, mini_batches, epochs, memory),
        ]
    )


def _why_not_reference(setup: Setup) -> str:
    if (
        tuple(graph.name for graph in setup.grid) != REFERENCE_GRAPHS
        or setup.scale.widths != REFERENCE_WIDTHS
    ):
        return "not the reference grid: that takes the paper scale and the real data"
    if not setup.compiles:
        return "torch.compile, a rival, did not run: that takes the paper scale and a C++ compiler"
    return "" if installed_dgl() else "DGL, a rival, is not installed"


def _paper_claims(setup: Setup, compositions: pd.DataFrame, grid: pd.DataFrame | None) -> list[Claim]:
    timed, note = compositions[compositions.layer.isin(PAPER_LAYERS)], "on torch's operators and small graphs"
    ours = {mode: Ours(*tables.reassociation_gain(rows), note=note) for mode, rows in timed.groupby("mode")}
    if grid is None or grid.empty:
        return paper_claims(__package__, ours, "the paper's grid did not run; it needs DGL")
    cells = paper_cells(grid).query("is_largest")
    sizes = f"generated graphs of up to {cells.entries.max() / 1e6:.2g} million entries; the paper's had 124"
    for layer in PAPER_LAYERS:
        judged = Judged(grid, layer)
        learned, optimal = judged.speedup("learned"), judged.speedup("optimal")[0]
        ours[f"v1 {layer}"] = Ours(*learned, note=sizes)
        # The two move together, so the interval is that of their ratio.
        shares = (100 * (optimal * kept - 1) / (optimal - 1) for kept in judged.speedup("learned", "optimal"))
        ours[f"VI {layer} share"] = Ours(*shares, note=f"{learned[0]:.2f}x of {optimal:.2f}x")
        others = [name for name in HINDSIGHT if (layer, name) != ("GCN", "widths only")]
        strongest = max(others, key=judged.speedup)
        ours[f"VI {layer} order"] = Ours(*judged.speedup("learned", strongest), note=f"over {strongest}")
    ours["VI GCN widths"] = Ours(*Judged(grid, "GCN").speedup("widths only", "learned"))
    ours["selection ms"] = Ours(cells.selection_ms.max(), note=sizes)
    ours["selection calls"] = Ours(cells.selection_in_calls.max(), note=sizes)
    return paper_claims(
        __package__, ours, "" if setup.scale.is_papers_grid else "the paper's grid takes the paper scale"
    )


def _traced_targets(
    judge: Judge, times: pd.DataFrame | None, convolutions: pd.DataFrame | None, memory: pd.DataFrame | None
) -> Iterator[Claim]:
    if times is not None:
        is_own = times.layer.isin(OWN_LAYERS)
        for name, rows, mode, goal in (
            ("Traced stock layers", times[~is_own], "inference", 3),
            ("Traced stock layers", times[~is_own], "training", 2.5),
            ("A user's own layers", times[is_own], "inference", 2),
            ("A user's own layers", times[is_own], "training", 2),
        ):
            ours = Ours(*tables.overall_speedup(rows[rows["mode"] == mode]))
            yield judge(f"{name}' {mode} over the best rival", Rule("at least", goal), "x", ours)
    for row in () if memory is None else memory.itertuples():
        ours = Ours(row.share_of_pyg, note=f"{row.ours_gb:.2f} GB against {row.pyg_gb:.2f}, on {row.graph}")
        yield judge(f"{row.layer} training step's peak memory over PyG's", Rule("at most", 0.2), "x", ours)
    if convolutions is not None:
        ours = Ours((convolutions.outcome == "sped up").sum(), note=f"of {len(convolutions)}")
        yield judge("PyG's convolutions that are sped up", Rule("at least", 30), "layers", ours)


def _layer_targets(judge: Judge, grid: pd.DataFrame, middling: pd.DataFrame | None) -> Iterator[Claim]:
    for (layer, mode), goal in _LAYER_TARGETS.items():
        ours = Ours(*tables.overall_speedup(grid[(grid.layer == layer) & (grid["mode"] == mode)]))
        yield judge(f"{layer} {mode} over the best rival", Rule("at least", goal), "x", ours)
    if middling is not None:
        ours = Ours(*tables.overall_speedup(middling))
        yield judge("GCN inference at widths 64 to 384 on 10,000 nodes", Rule("at least", 2), "x", ours)


def _worst_cell(judge: Judge, times: list[pd.DataFrame | None]) -> Claim:
    cells = pd.concat([tables.speedups(each) for each in times if each is not None], ignore_index=True)
    worst = cells.loc[cells.speedup.idxmin()]
    graph = worst.graph if pd.isna(worst.get("batch_edges")) else f"batches of {worst.batch_edges:.0f} edges"
    where = f"{worst.layer} {worst['mode']}, {graph}, {worst.widths}, against {worst.best_rival}"
    ours = Ours(worst.speedup, worst.low, worst.high, note=where)
    return judge("Worst cell of any layer, mini-batches included", Rule("at least", 0.95), "x", ours)


def _other_targets(
    judge: Judge,
    compositions: pd.DataFrame,
    mini_batches: pd.DataFrame,
    epochs: pd.DataFrame,
    memory: pd.DataFrame,
) -> Iterator[Claim]:
    slowest = f"worst cell {tables.speedups(mini_batches).speedup.min():.2f}x"
    ours = Ours(*tables.overall_speedup(mini_batches), note=slowest)
    yield judge("A new graph at every call, over PyG", Rule("at least", 1.2), "x", ours)
    for row in tables.speedups(epochs[epochs.features == "dense"]).itertuples():
        ours = Ours(row.speedup, row.low, row.high)
        yield judge(f"Two-layer GCN epoch on {row.graph}", Rule("at least", 4), "x", ours)
    lost = tables.regret(compositions).set_index("cells_of").learned_pct["all"]
    yield judge("Selector's regret, at most", Rule("at most", 3), "%", Ours(lost))
    step = memory.loc[memory.peak_gb.idxmax()]
    size = f"{step.nodes:,} nodes, {step.edges:,} edges, attention dropout {step.attention_dropout:g}"
    ours = Ours(step.peak_gb, note=size)
    yield judge("GAT training step's peak memory, at most", Rule("at most", 4), "GB", ours)
