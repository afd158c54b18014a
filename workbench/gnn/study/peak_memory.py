"""The peak memory of a GAT training step, in a process of its own."""

import json
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch_geometric.nn import GATConv

from workbench.core.errors import WorkbenchError
from workbench.gnn import load_graph, optimize
from workbench.gnn.study.setup import Setup

_HEADS, _WIDTH = 8, 32


def _peak_gb() -> float:
    """Linux's `ru_maxrss` would start from the parent's peak."""
    if sys.platform == "linux":
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _measure(graph_name: str) -> None:
    graph = load_graph(graph_name)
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
                "peak_gb": _peak_gb(),
            }
        )
    print(json.dumps(rows))


def peak_memory(setup: Setup) -> pd.DataFrame:
    """The whole process at its peak: Python, torch, the graph, and 256 features into 8 heads of 32."""
    program = f"import sys; from {__name__} import _measure; _measure(sys.argv[1])"
    child = subprocess.run(
        [sys.executable, "-P", "-c", program, setup.scale.memory_graph], capture_output=True, text=True
    )
    if child.returncode:
        raise WorkbenchError(
            f"The memory measurement ended with status {child.returncode}: {child.stderr[-500:]}"
        )
    table = pd.DataFrame(json.loads(child.stdout.splitlines()[-1]))
    return table.assign(
        one_edges_by_width_tensor_gb=table.edges * _HEADS * _WIDTH * 4 / 1e9,
        input="generated",
        kind="measured",
    )
