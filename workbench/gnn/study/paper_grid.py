"""SENSEi's own experiment: each composition on DGL's operators against DGL's layer.

The grid follows from what is known of the paper and from a rule for sizes. No timing enters it.
"""

import itertools
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from workbench.core.progress import progress
from workbench.gnn.cost_model import ANALYTIC, CostModel
from workbench.gnn.graph_features import graph_features
from workbench.gnn.pattern import Loops, Pattern, build_pattern
from workbench.gnn.selection import Plan, forget_plans, plans_for, typical_problem
from workbench.gnn.study import implementations
from workbench.gnn.study.implementations import Cell
from workbench.gnn.study.methods import labelled
from workbench.gnn.study.on_dgl_operators import OnDgl, fit_to_dgl, papers_candidates
from workbench.gnn.study.setup import DGL, PAPER_LAYERS, Graph, Setup, generated_graph

_CALLS_PER_GRAPH = 100  # the paper's iterations
_ROUNDS = 3


class Size(NamedTuple):
    generator: str
    nodes: int
    entries: int  # roughly


def _power_law(nodes: int, degree: int) -> Size:
    return Size(f"powerlaw-{nodes}-{degree}", nodes, nodes * degree)


# For each of the paper's kinds of graph, sizes that lie about eight times apart, the largest first.
KINDS = {
    "Mycielski": [Size(f"mycielski-{k}", 3 * 2 ** (k - 2), 7 * 3 ** (k - 2)) for k in (15, 13, 11, 9, 7)],
    "like Reddit": [
        _power_law(*size) for size in ((29_000, 490), (10_000, 173), (3600, 61), (1300, 22), (450, 8))
    ],
    "like ogbn-products": [_power_law(306_000 // 8**step, 50) for step in range(4)],
    "like com-Amazon": [_power_law(335_000 // 8**step, 6) for step in range(4)],
    "like belgium_osm": [Size(f"road-{n}", n, n * 12 // 5) for n in (1_000_000, 125_000, 15_625, 1953)],
}


def _rough_call_s(size: Size, width_in: int, width_out: int) -> float:
    """For the slowest composition on two cores: softmax, SpMM, passes over the nodes, and two GEMMs."""
    widest = max(width_in, width_out)
    return 1e-9 * (
        size.entries * (30 + 0.25 * widest) + size.nodes * (6 * widest + 0.04 * width_in * width_out)
    )


def grid(setup: Setup) -> pd.DataFrame:
    """A row for each kind, size and pair of widths. Claims are judged on the largest size of each."""
    rows = []
    for (kind, sizes), widths in itertools.product(
        KINDS.items(), itertools.product(setup.scale.paper_widths, repeat=2)
    ):
        fitting = [
            size for size in sizes if _rough_call_s(size, *widths) <= setup.scale.paper_call_s
        ] or sizes[-1:]
        rows += [
            (kind, size.generator, *widths, size is fitting[0]) for size in fitting[: setup.scale.paper_sizes]
        ]
    return pd.DataFrame(rows, columns=["family", "graph", "width_in", "width_out", "is_largest"])


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs_().max() <= 1e-4 * expected.abs().max())


def _plans(cell: Cell, pattern: Pattern, model: CostModel) -> tuple[Plan, ...]:
    """From nothing: the graph's features, and each primitive's predicted time."""
    forget_plans()
    problem = typical_problem(
        graph=graph_features(pattern),
        width_in=cell.width_in,
        width_out=cell.width_out,
        on_kernels=False,
        calls_per_graph=_CALLS_PER_GRAPH,
    )
    return plans_for(papers_candidates(cell.layer), problem, model)


def _time_cell(setup: Setup, cell: Cell, pattern: Pattern, model: CostModel, x: Tensor) -> pd.DataFrame:
    theirs = implementations.dgl_layer(
        cell, implementations.pyg_layer(cell.layer, cell.width_in, cell.width_out)
    )
    compositions = OnDgl(theirs.layer, *theirs.graph)
    calls: dict[str, Any] = implementations.calls({DGL: theirs}, x, cell.width_out, "inference")
    calls |= {candidate.name: compositions.call(candidate, x) for candidate in papers_candidates(cell.layer)}
    is_quick = cell.warmup and cell.graph.nodes * cell.width_in * cell.width_out < 2**28
    rounds = setup.scale.rounds or (_ROUNDS + 4 if is_quick else _ROUNDS)
    times = setup.compare(calls, check=_agree, rounds=rounds, warmup=int(bool(is_quick)), patience_s=0.25)
    selection = setup.compare(
        {"": partial(_plans, cell, pattern, model)}, check=False, rounds=_ROUNDS, warmup=0
    )
    picks = {
        "learned": _plans(cell, pattern, model)[0].candidate.name,
        "analytic": _plans(cell, pattern, ANALYTIC)[0].candidate.name,
        "smaller_width": implementations.smaller_width_composition(cell).replace("folded", "recompute"),
    }
    return times.assign(
        **{f"picked_by_{selector}": times.name == name for selector, name in picks.items()},
        is_dgls_order=times.name == implementations.dgls_composition(cell),
        selection_ms=selection.median_ms[0],
    )


def _time_graph(setup: Setup, graph: Graph, rows: pd.DataFrame, model: CostModel) -> list[pd.DataFrame]:
    pattern = build_pattern(graph.edge_index[1], graph.edge_index[0], (graph.nodes, graph.nodes), Loops.ADD)
    tables = []
    for row in rows.itertuples():
        x = torch.randn(graph.nodes, row.width_in)
        for layer in PAPER_LAYERS:
            cell = Cell(layer, graph, row.width_in, row.width_out)
            facts = {"family": row.family, "entries": pattern.entries, "is_largest": row.is_largest}
            tables.append(
                labelled(_time_cell(setup, cell, pattern, model, x), **cell.labels, mode="inference", **facts)
            )
    implementations.dgl_graph.cache_clear()
    return tables


def time_paper_grid(setup: Setup) -> pd.DataFrame:
    """A comparison for each cell of `grid` and for GCN and GAT: DGL's layer, then each composition.

    It is empty without DGL. The selectors' picks are marked, and `selection_ms` is what the learned one took.
    """
    if not implementations.installed_dgl():
        return pd.DataFrame()
    model, _ = fit_to_dgl(setup.scale.calibration_s / 2, setup.seed)
    tables = []
    for name, rows in progress(list(grid(setup).groupby("graph", sort=False)), "The paper's grid"):
        tables += _time_graph(setup, generated_graph(name, setup.seed), rows, model)
    return pd.concat(tables, ignore_index=True)
