"""Where the gain of our kernels comes from: each part switched on in turn."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import pandas as pd
import torch

from workbench.core.progress import progress
from workbench.core.timing import geomean
from workbench.gnn.kernels.buffers import without_pool
from workbench.gnn.study import implementations
from workbench.gnn.study.layer_speed import cells
from workbench.gnn.study.methods import labelled
from workbench.gnn.study.ratios import comparisons, ratio
from workbench.gnn.study.setup import PAPER_LAYERS, Setup

# Each has what those before it have.
STEPS: dict[str, dict[str, Any]] = {
    "torch operators": {"kernels": False},
    "sparse kernels": {"dense_kernels": False, "replay": False},
    "dense multiply": {"replay": False},
    "buffer pool": {"replay": False},
    "replay": {},
}


def time_kernel_steps(setup: Setup) -> pd.DataFrame:
    """GCN and GAT inference on the grid's graphs, with one more part of ours in each row of a comparison."""
    tables = []
    for cell in progress(
        [each for each in cells(setup, PAPER_LAYERS) if each.graph in setup.grid], "Kernels"
    ):
        layer = implementations.pyg_layer(cell.layer, cell.width_in, cell.width_out)
        models = {
            name: implementations.ours(cell, layer, replace(setup.policy, **off))
            for name, off in STEPS.items()
        }
        x = torch.randn(cell.graph.nodes, cell.width_in)
        calls: dict[str, Callable[[], Any]] = implementations.calls(models, x, cell.width_out, "inference")
        calls |= {name: without_pool()(calls[name]) for name in ("sparse kernels", "dense multiply")}
        tables.append(labelled(setup.compare(calls, warmup=cell.warmup, patience_s=math.inf), **cell.labels))
    return pd.concat(tables, ignore_index=True)


def kernel_shares(times: pd.DataFrame) -> pd.DataFrame:
    """Each part's speed-up over the step before, by layer and graph, as a geomean over the widths."""
    steps = {after: (before, after) for before, after in pairwise(STEPS)} | {
        "total": ("torch operators", "replay")
    }
    table = pd.DataFrame(
        {**labels, **{name: ratio(rows, *pair) for name, pair in steps.items()}}
        for labels, rows in comparisons(times)
    )
    means = table.groupby(["layer", "graph", "input"], sort=False)[list(steps)].agg(geomean)
    return means.reset_index().assign(kind="measured")
