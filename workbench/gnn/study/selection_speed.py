"""Every composition timed: what re-association gives, how well it is chosen, and what choosing costs."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch

from workbench.core.progress import progress
from workbench.core.rivals import attempt
from workbench.gnn import expressions
from workbench.gnn.compositions import derived
from workbench.gnn.cost_model import ANALYTIC
from workbench.gnn.graph_features import graph_features
from workbench.gnn.kernels.indexing import same_contents
from workbench.gnn.layers.base import Rewritten
from workbench.gnn.layers.engine import Decision, Policy
from workbench.gnn.pattern import Loops, build_pattern
from workbench.gnn.selection import cheapest, forget_plans, plans_for, select
from workbench.gnn.study import implementations
from workbench.gnn.study.implementations import Bound, Cell
from workbench.gnn.study.layer_speed import cells
from workbench.gnn.study.methods import attempt_rival, labelled
from workbench.gnn.study.setup import MODES, PAPER_LAYERS, TORCH_CHOSEN, TORCH_FIXED, Graph, Method, Setup

PAPERS_POLICY = Policy(kernels=False, folding=False)  # none of our additions


def _decision(model: Bound, call: Callable[[], Any]) -> Decision:
    call()
    return model.decision


def _pick_of(method: Method, cell: Cell, decision: Decision) -> str | None:
    """None unless the method is `gnn.optimize` with a selector of its own; empty if that picks nothing."""
    layer = implementations.pyg_layer(cell.layer, cell.width_in, cell.width_out)
    fast = implementations.on_lasting_graph(cell, layer, method).layer
    if not isinstance(fast, Rewritten) or (selector := fast._engine.policy.selector) is cheapest:
        return None
    plan, _ = attempt(partial(select, selector, decision.plans, decision.problem))
    return plan.candidate.name if plan else ""


def _time_cell(cell: Cell, mode: str, setup: Setup) -> pd.DataFrame:
    layer, x = (
        implementations.pyg_layer(cell.layer, cell.width_in, cell.width_out),
        torch.randn(cell.graph.nodes, cell.width_in),
    )
    fixed, free = implementations.dgls_composition(cell), implementations.ours(cell, layer, setup.policy)
    decision = _decision(free, implementations.calls({"": free}, x, cell.width_out, mode)[""])
    names = sorted({plan.candidate.name for plan in decision.plans})
    policies = {name: replace(setup.policy, composition=name) for name in names}
    if cell.layer in PAPER_LAYERS:
        policies |= {
            TORCH_FIXED: Policy(kernels=False, composition=fixed),
            TORCH_CHOSEN: PAPERS_POLICY,
        }
    models = {name: implementations.ours(cell, layer, policy) for name, policy in policies.items()}
    times = setup.compare(
        implementations.calls(models, x, cell.width_out, mode),
        baseline=fixed,
        check=implementations.check_for(cell.layer, mode),
        patience_s=math.inf,
        warmup=cell.warmup,
    )
    analytic = plans_for(tuple(plan.candidate for plan in decision.plans), decision.problem, ANALYTIC)[0]
    picks = {
        "learned": decision.chosen.candidate.name,
        "analytic": analytic.candidate.name,
        "smaller_width": implementations.smaller_width_composition(cell),
    }
    picks["torch"] = models[TORCH_CHOSEN].decision.chosen.candidate.name if TORCH_CHOSEN in models else ""
    for name in setup.rivals:
        pick, _ = attempt_rival(partial(_pick_of, setup.methods[name], cell, decision), torch.get_rng_state())
        picks |= {} if pick is None else {name: pick}
    times = times.assign(**{f"picked_by_{selector}": times.name == name for selector, name in picks.items()})
    return labelled(times, **cell.labels, mode=mode)


def time_compositions(setup: Setup) -> pd.DataFrame:
    """Each candidate on our kernels, over DGL's association. GCN and GAT also run on torch's operators."""
    chosen = [cell for cell in cells(setup) if cell.layer != "SGC" and cell.layer in setup.scale.full_layers]
    jobs = [
        (cell, mode) for cell in chosen for mode in MODES if mode == "inference" or cell.layer in PAPER_LAYERS
    ]
    return pd.concat([_time_cell(*job, setup) for job in progress(jobs, "Compositions")], ignore_index=True)


def _overhead_calls(graph: Graph, setup: Setup) -> dict[str, Callable[[], Any]]:
    cell, shape = Cell("GCN", graph, *setup.scale.widths[0]), (graph.nodes, graph.nodes)
    model = implementations.ours(
        cell, implementations.pyg_layer("GCN", cell.width_in, cell.width_out), setup.policy
    )
    call = implementations.calls(
        {"": model}, torch.randn(graph.nodes, cell.width_in), cell.width_out, "inference"
    )[""]
    decision, (sources, targets), copy = _decision(model, call), graph.edge_index, graph.edge_index.clone()
    pattern, options = (
        build_pattern(targets, sources, shape, Loops.REPLACE),
        tuple(p.candidate for p in decision.plans),
    )

    def select_afresh() -> None:
        forget_plans()
        plans_for(options, decision.problem._replace(graph=graph_features(pattern)), setup.cost_model)

    return {
        "one call": call,
        "enumerate and prune": lambda: derived(expressions.gcn()),
        "select": select_afresh,
        "sort edges": lambda: build_pattern(targets, sources, shape, Loops.REPLACE),
        "transpose": lambda: replace(pattern).transposed,
        "compare contents": lambda: same_contents(graph.edge_index, copy),
    }


def time_overheads(setup: Setup) -> pd.DataFrame:
    """The work around a GCN layer at the first widths, beside one call of it."""
    graphs = progress(setup.grid + setup.further, "Overheads")
    tables = [
        labelled(setup.compare(_overhead_calls(graph, setup), check=False, warmup=4), **graph.labels)
        for graph in graphs
    ]
    return pd.concat(tables, ignore_index=True)
