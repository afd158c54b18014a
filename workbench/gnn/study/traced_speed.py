"""Traced layers against their strongest rivals, and every PyG convolution against its original."""

import copy
import warnings
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from workbench.core.agreement import relative_error, snapshot
from workbench.core.progress import progress
from workbench.gnn.layers.tracing.facts import leaves_of, mapped
from workbench.gnn.rewriting import explain, optimize_with
from workbench.gnn.study import implementations
from workbench.gnn.study.convolutions import HEADS, Inputs, convolution, convolution_names
from workbench.gnn.study.layer_speed import checks_for
from workbench.gnn.study.methods import Job, labelled, time_methods
from workbench.gnn.study.setup import DGL, MODES, OURS, Graph, Method, Setup, generated_graph
from workbench.gnn.study.traced_layers import everyone_on

_ORIGINAL = "original"


def _jobs(setup: Setup, name: str, graph: Graph, mode: str, methods: dict[str, Method]) -> list[Job]:
    given = Inputs(graph.edge_index, graph.nodes, setup.scale.traced_width)
    models = everyone_on(name, given, methods, setup.compiles)
    return [Job(given.x, models, implementations.calls(models, given.x, given.width, mode))]


def time_traced_layers(setup: Setup) -> pd.DataFrame:
    """As `time_layers`, for layers that have no rewrite of their own, at one width."""
    tables, width = [], setup.scale.traced_width
    for name in progress(setup.scale.traced_layers, "Traced layers"):
        torch.compiler.reset()
        for mode in MODES:
            for graph in implementations.largest_first(setup.grid):
                warmup = implementations.Cell(name, graph, width, width).warmup
                jobs = partial(_jobs, setup, name, graph, mode)
                times = time_methods(setup, jobs, warmup=warmup, **checks_for(name, mode))
                tables.append(
                    labelled(times, layer=name, **graph.labels, widths=f"{width}->{width}", mode=mode)
                )
    return pd.concat(tables, ignore_index=True)


def time_traced_dgl_layers(setup: Setup) -> pd.DataFrame:
    """DGL's GATv2Conv and APPNPConv, optimized and as they are, on one graph. Empty without DGL."""
    if not (dgl := implementations.installed_dgl()):
        return pd.DataFrame()
    graph, width, tables = setup.grid[-1], setup.scale.traced_width, []
    edges, x = implementations.dgl_graph(graph, True), torch.randn(graph.nodes, width)
    layers = {
        "GATv2": dgl.nn.GATv2Conv(width, width // HEADS, HEADS, allow_zero_in_degree=True),
        "APPNP": dgl.nn.APPNPConv(10, 0.1),
    }
    for name, layer in layers.items():
        sides = {OURS: optimize_with(layer, setup.policy), DGL: layer}
        models = {side: implementations.Bound(each, edges, is_dgl=True) for side, each in sides.items()}
        for mode in MODES:
            check = implementations.check_for(name, mode)
            times = setup.compare(implementations.calls(models, x, width, mode), check=check)
            tables.append(labelled(times, layer=name, **graph.labels, widths=f"{width}->{width}", mode=mode))
    return pd.concat(tables, ignore_index=True)


def outputs_and_gradients(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[list[Tensor], Tensor]:
    """The gradients are those of the features and the parameters, end to end in one vector."""
    inputs = mapped(lambda each: each.detach().requires_grad_(each.is_floating_point()), inputs)
    outputs = leaves_of(layer(*inputs))
    wanted = [each for each in (*leaves_of(inputs), *layer.parameters()) if each.requires_grad]
    tracked = [output for output in outputs if output.requires_grad]
    probes = [torch.arange(each.numel()).sin().view(each.shape) for each in tracked]
    gradients = (
        torch.autograd.grad(tracked, wanted, probes, allow_unused=True, materialize_grads=True)
        if tracked
        else ()
    )
    return outputs, torch.cat([torch.zeros(1), *(gradient.flatten() for gradient in gradients)])


def _convolution_row(setup: Setup, name: str, given: Inputs) -> dict[str, Any]:
    try:
        layer, inputs = convolution(name, given)
        with torch.no_grad():
            layer.eval()(*inputs)
    except ImportError as error:
        return {"outcome": "not run", "reason": f"PyG's own layer cannot run here: {error}"}
    fast = optimize_with(copy.deepcopy(layer), setup.policy)
    (outputs, gradients), (right, right_gradients) = (
        outputs_and_gradients(each, inputs) for each in (fast, layer)
    )
    with torch.no_grad():
        times = setup.compare(
            {_ORIGINAL: lambda: layer(*inputs), OURS: lambda: fast(*inputs)}, warmup=4, budget_s=0.1
        )
    ours, report = times.set_index("name").loc[OURS], explain(fast)
    is_changed = bool(report.rewritten.any())
    return {
        "outcome": "left alone"
        if not is_changed
        else "sped up"
        if ours.verdict == "faster"
        else "no clear gain",
        **ours[["speedup", "low", "high"]],
        "output_error": max(ours.error, relative_error(snapshot(outputs), snapshot(right))),
        "gradient_error": relative_error(snapshot(gradients), snapshot(right_gradients)),
        "choice": "; ".join(dict.fromkeys(filter(None, report.choice))),
        "reason": "; ".join(dict.fromkeys(filter(None, report.reason)))
        if len(report)
        else "it passes no messages",
    }


def time_convolutions(setup: Setup) -> pd.DataFrame:
    """A row for each convolution of `torch_geometric.nn.conv`, against its original in inference.

    The errors are relative to the largest output, and to the largest gradient of a feature or a parameter.
    """
    graph = generated_graph(setup.scale.convolution_graph, setup.seed)
    given = Inputs(graph.edge_index, graph.nodes, setup.scale.traced_width)
    with warnings.catch_warnings(action="ignore"):  # PyG's, on its optional packages
        rows = [
            {"convolution": name, **graph.labels, **_convolution_row(setup, name, given), "kind": "measured"}
            for name in progress(setup.scale.convolutions or convolution_names(), "Convolutions")
        ]
    table = pd.DataFrame(rows)
    return table[[*table.columns.drop(["reason", "kind"]), "reason", "kind"]]
