"""Single layers against PyG and DGL: on lasting graphs, on mini-batches, and beside the machine's floors."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.core.progress import progress
from workbench.gnn.kernels import dense
from workbench.gnn.pattern import build_pattern
from workbench.gnn.study import implementations
from workbench.gnn.study.implementations import Bound, Cell
from workbench.gnn.study.methods import KINKED_RTOL, SMOOTH_RTOL, Job, labelled, time_methods
from workbench.gnn.study.setup import (
    LAYERS,
    MODES,
    OURS,
    PAPER_LAYERS,
    PYG_CSR,
    PYG_DEFAULT,
    Graph,
    Method,
    Setup,
    generated_graph,
)

_BATCHES = 6  # more than a layer remembers, so each is new when it comes round again
_FAN_OUT = (10, 10)


def cells(setup: Setup, layers: tuple[str, ...] = LAYERS) -> list[Cell]:
    return [
        Cell(layer, graph, *widths)
        for graph in setup.grid + setup.further
        for layer in layers
        for widths in setup.scale.widths
        if graph in setup.grid or layer in PAPER_LAYERS
    ]


def checks_for(layer: str, mode: str) -> dict[str, Any]:
    check = implementations.check_for(layer, mode)
    rtol = SMOOTH_RTOL if check is True else KINKED_RTOL
    return {"check": check, "gradient_rtol": rtol if mode == "training" else None}


def _layer_jobs(cell: Cell, mode: str, compiles: bool, methods: dict[str, Method]) -> list[Job]:
    x, models = (
        torch.randn(cell.graph.nodes, cell.width_in),
        implementations.everyone(cell, methods, compiles),
    )
    return [Job(x, models, implementations.calls(models, x, cell.width_out, mode, for_x=cell.layer != "SGC"))]


def _time_cell(setup: Setup, cell: Cell, mode: str) -> pd.DataFrame:
    is_headline = cell.layer in PAPER_LAYERS and mode == "inference" and cell.graph not in setup.further
    if compiles := setup.compiles and is_headline:
        torch.compiler.reset()
    jobs = partial(_layer_jobs, cell, mode, compiles)
    times = time_methods(setup, jobs, warmup=cell.warmup, **checks_for(cell.layer, mode))
    return labelled(times, **cell.labels, mode=mode)


def _modes(setup: Setup, cell: Cell) -> tuple[str, ...]:
    """The rivals take too long to train every layer at the widest widths."""
    is_narrow = (cell.width_in, cell.width_out) in setup.scale.widths[:2]
    is_trained = cell.layer in PAPER_LAYERS or (
        cell.layer in setup.scale.full_layers and (is_narrow or cell.layer == "SGC")
    )
    return MODES if is_trained else MODES[:1]


def time_layers(setup: Setup) -> pd.DataFrame:
    """A comparison for each layer, graph, widths, mode and method, with a row for each implementation."""
    tables = [
        _time_cell(setup, cell, mode)
        for cell in progress(cells(setup), "Layers")
        for mode in _modes(setup, cell)
    ]
    return pd.concat(tables, ignore_index=True)


def time_middling_widths(setup: Setup) -> pd.DataFrame:
    """As `time_layers`, for GCN inference at the widths that most models have, on one generated graph."""
    graph = generated_graph(setup.scale.mid_graph, setup.seed)
    chosen = [Cell("GCN", graph, *widths) for widths in setup.scale.mid_widths]
    return pd.concat([_time_cell(setup, cell, "inference") for cell in chosen], ignore_index=True)


def time_dgl_layers(setup: Setup) -> pd.DataFrame:
    """`optimize` on DGL's own layers, at two pairs of widths on one graph. Empty without DGL."""
    graph, tables = setup.grid[len(setup.grid) // 2], []
    chosen = [Cell(layer, graph, *widths) for layer in LAYERS for widths in setup.scale.widths[:2]]
    for cell in progress(chosen if implementations.installed_dgl() else [], "DGL's layers"):
        models, x = implementations.on_dgl(cell, setup.policy), torch.randn(graph.nodes, cell.width_in)
        times = setup.compare(implementations.calls(models, x, cell.width_out, "inference"))
        tables.append(labelled(times, **cell.labels, mode="inference"))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _sampled_batches(graph: Graph, seeds: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, int]]:
    """Two-hop neighbourhoods of random nodes, renumbered, as a neighbour loader makes them."""
    pattern = build_pattern(graph.edge_index[1], graph.edge_index[0], (graph.nodes, graph.nodes))
    indptr, neighbours = pattern.indptr.numpy(), pattern.columns.numpy()
    connected = np.flatnonzero(np.diff(indptr))
    for _ in range(_BATCHES):
        frontier, edges = rng.choice(connected, seeds), []
        for fan_out in _FAN_OUT:
            targets = np.repeat(frontier, fan_out)
            sources = neighbours[rng.integers(indptr[targets], indptr[targets + 1])]
            edges.append(np.stack([targets, sources]))
            frontier = np.unique(sources)
        nodes, renumbered = np.unique(np.unique(np.hstack(edges), axis=1)[::-1], return_inverse=True)
        yield torch.from_numpy(renumbered.reshape(2, -1)), len(nodes)


class _ConvertingToCsr(Bound):
    """PyG's sparse path, which on a new graph has to sort it first."""

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, implementations.csr_adjacency(self.graph[0], None, len(x)))


def _batch_jobs(
    cell: Cell, mode: str, batches: list[tuple[Tensor, int]], methods: dict[str, Method]
) -> list[Job]:
    layer, jobs = implementations.pyg_layer(cell.layer, cell.width_in, cell.width_out), []
    features, graphs = (
        [torch.randn(nodes, cell.width_in) for _, nodes in batches],
        [edges for edges, _ in batches],
    )
    by_method = {name: implementations.applied(method, layer, *graphs) for name, method in methods.items()}
    for place, (x, edges) in enumerate(zip(features, graphs, strict=True)):
        models: dict[str, torch.nn.Module] = {name: each[place] for name, each in by_method.items()}
        models[PYG_DEFAULT] = Bound(layer, edges)
        if cell.layer != "GAT":
            models[PYG_CSR] = _ConvertingToCsr(layer, edges)
        jobs.append(Job(x, models, implementations.calls(models, x, cell.width_out, mode)))
    return jobs


def time_mini_batches(setup: Setup) -> pd.DataFrame:
    """One layer on a new sampled graph at every call, all preparation included. A sample is six calls."""
    graph, rng, tables = setup.grid[-1], np.random.default_rng(setup.seed), []
    batches = {seeds: list(_sampled_batches(graph, seeds, rng)) for seeds in setup.scale.batch_seeds}
    layers = [layer for layer in LAYERS if layer != "SGC"]
    for seeds, name, widths in progress(
        itertools.product(batches, layers, setup.scale.widths[::2]), "Mini-batches"
    ):
        cell, edges_per_batch = (
            Cell(name, graph, *widths),
            round(np.mean([e.shape[1] for e, _ in batches[seeds]])),
        )
        for mode in MODES if name in setup.scale.full_layers else MODES[:1]:
            times = time_methods(
                setup, partial(_batch_jobs, cell, mode, batches[seeds]), **checks_for(name, mode)
            )
            tables.append(labelled(times, **cell.labels, batch_edges=edges_per_batch, mode=mode))
    return pd.concat(tables, ignore_index=True)


def _floor_calls(cell: Cell, setup: Setup) -> dict[str, Callable[[], Any]]:
    layer = implementations.pyg_layer(cell.layer, cell.width_in, cell.width_out)
    x, out = torch.randn(cell.graph.nodes, cell.width_in), torch.empty(cell.graph.nodes, cell.width_out)
    weight, entries = torch.randn(cell.width_in, cell.width_out), torch.ones(cell.graph.edge_index.shape[1])
    return {
        **implementations.calls(
            {OURS: implementations.ours(cell, layer, setup.policy)}, x, cell.width_out, "inference"
        ),
        "multiply, BLAS": lambda: torch.mm(x, weight, out=out),
        "multiply, tiled": lambda: dense.gemm(x, weight, out=out),
        "memory": lambda: (x.sum(), entries.sum(), out.fill_(1)),
    }


def time_floors(setup: Setup) -> pd.DataFrame:
    """Our forward pass beside the dense multiply alone, and beside its reading and writing alone."""
    on_grid = [cell for cell in cells(setup, PAPER_LAYERS) if cell.graph in setup.grid]
    tables = []
    for cell in progress(on_grid, "Floors"):
        nodes, edges = cell.graph.nodes, cell.graph.edge_index.shape[1]
        times = setup.compare(_floor_calls(cell, setup), check=False, warmup=4, patience_s=math.inf).assign(
            flop=2 * nodes * cell.width_in * cell.width_out,
            bytes=4 * (nodes * (cell.width_in + cell.width_out) + edges),
        )
        tables.append(labelled(times, **cell.labels))
    return pd.concat(tables, ignore_index=True)
