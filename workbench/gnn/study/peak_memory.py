"""The peak memory of a training step, in a process of its own."""

from typing import Any

import pandas as pd
import torch
from torch_geometric.nn import GATConv

from workbench.core.errors import WorkbenchError
from workbench.core.fresh_process import call_in_fresh_process, peak_gb
from workbench.gnn import load_graph, optimize
from workbench.gnn.study.convolutions import Inputs, convolution
from workbench.gnn.study.setup import OURS, PYG_DEFAULT, Setup

_HEADS, _WIDTH = 8, 32


def _measure(graph_name: str, seed: int) -> list[dict[str, float]]:
    graph = load_graph(graph_name, seed=seed)
    layer: Any = optimize(GATConv(_HEADS * _WIDTH, _WIDTH, heads=_HEADS))
    x, optimizer = (
        torch.randn(graph.num_nodes, _HEADS * _WIDTH, requires_grad=True),
        torch.optim.Adam(layer.parameters()),
    )
    rows = []
    for dropout in (0.0, 0.6):  # the peak only rises, so the lighter case comes first
        layer.dropout = dropout
        for _ in range(2):
            optimizer.zero_grad()
            x.grad = None
            layer(x, graph.edge_index).square().mean().backward()
            optimizer.step()
        rows.append(
            {
                "nodes": graph.num_nodes,
                "edges": graph.num_edges,
                "attention_dropout": dropout,
                "peak_gb": peak_gb(),
            }
        )
    return rows


def peak_memory(setup: Setup) -> pd.DataFrame:
    """The whole process at its peak: Python, torch, the graph, and 256 features into 8 heads of 32."""
    table = pd.DataFrame(call_in_fresh_process(_measure, setup.scale.memory_graph, setup.seed))
    return table.assign(
        one_edges_by_width_tensor_gb=table.edges * _HEADS * _WIDTH * 4 / 1e9,
        input="generated",
        kind="measured",
    )


def _measure_traced(name: str, side: str, graph_name: str, seed: int, width: int) -> float:
    graph = load_graph(graph_name, seed=seed)
    layer, (x, *rest) = convolution(f"{name}Conv", Inputs(graph.edge_index, graph.num_nodes, width))
    layer = optimize(layer) if side == OURS else layer
    for _ in range(1 + (side == OURS)):  # our first step is also checked, and the second finds a full pool
        layer(x.detach().requires_grad_(), *rest).square().mean().backward()
    return peak_gb()


def traced_peak_memory(setup: Setup) -> pd.DataFrame:
    """The whole process at its peak, in a training step of GATv2 and of GINE, as PyG runs it and as we do."""
    graph, width, rows = setup.scale.memory_graph, setup.scale.traced_width, []
    for name in setup.scale.memory_layers:
        ours_gb = call_in_fresh_process(_measure_traced, name, OURS, graph, setup.seed, width)
        try:
            pyg_gb, note = (
                call_in_fresh_process(_measure_traced, name, PYG_DEFAULT, graph, setup.seed, width),
                "",
            )
        except WorkbenchError as error:  # it may not fit in memory
            pyg_gb, note = float("nan"), str(error)
        figures = {"pyg_gb": pyg_gb, "ours_gb": ours_gb, "share_of_pyg": ours_gb / pyg_gb, "note": note}
        rows.append(
            {
                "layer": name,
                "graph": graph,
                "input": "generated",
                "width": width,
                **figures,
                "kind": "measured",
            }
        )
    return pd.DataFrame(rows)
