"""`optimize` and `explain`."""

import warnings
from typing import Any

import pandas as pd
from torch import nn
from torch.nn.utils import parametrize
from torch_geometric.nn import MessagePassing

from workbench.core.errors import WorkbenchError
from workbench.gnn.layers import pyg
from workbench.gnn.layers.base import ONLY_A_SMALL_PRODUCT, Rewritten, UnhandledError
from workbench.gnn.layers.engine import Decision, Engine, Policy
from workbench.gnn.layers.traced import Traced, passes_dgl_messages, traced_class
from workbench.gnn.selection import Selector, checked_selector
from workbench.gnn.sharing import shared_copy

_EXPLAINED = [
    "layer",
    "type",
    "rewritten",
    "choice",
    "tree",
    "candidates",
    "predicted_ms",
    "cost_model",
    "backend",
    "reason",
]
_COMPILED = {"rewritten": False, "reason": "under torch.compile the library's own code runs"}


def optimize(model: nn.Module, *, selector: Selector | None = None, race: bool = True) -> nn.Module:
    """A faster copy of a PyG or DGL model or layer, for inference and for training.

    Each GCN, GAT, GIN, SGC, TAGCN and GraphSAGE layer runs in the order of matrix products that suits its
    graph and widths, as in SENSEi (Lenadora et al., arXiv 2306.15155), on threaded CPU kernels. Any other
    message-passing layer, your own too, is traced and runs on kernels generated for it, once its first call
    has been checked against the original. What cannot be traced, differs or is slower runs as before, and
    `explain` says why. A model without a graph layer gives a warning.

    The copy shares the parameters and buffers, so an optimizer made for `model` trains both, and their
    `state_dict`s are interchangeable. `train()`, `eval()`, hooks, pruning and parametrizations act only on
    the one that they are applied to.

    Args:
        model: any module. It is left as it is.
        selector: your own `selector(predicted_ms, problem)`, which returns the name of the candidate to
            run. `predicted_ms` is the cost model's time for each candidate by name, the cheapest first.
            `problem` has `width_in`, `width_out`, `heads`, `density` (of the features), `trained` (the
            operands that need a gradient), `calls_per_graph` (1 on mini-batches), `threads` and `graph`,
            which has `targets`, `sources`, `entries`, `largest_degree`, `degree_variation`, `empty_share`
            and `distance`, all rounded. Answers are reused, so they must depend on the arguments alone.
            By default the cheapest runs.
        race: whether a traced layer is also timed against its original, and gives way if it is slower.
            With False, which code runs never depends on a timing.

    Returns:
        A module that takes the same calls as `model`.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import GCNConv
        >>> from workbench import gnn
        >>> layer, x, edges = GCNConv(8, 4), torch.randn(50, 8), torch.randint(50, (2, 200))
        >>> torch.allclose(gnn.optimize(layer)(x, edges), layer(x, edges), atol=1e-5)
        True
        >>> fixed = gnn.optimize(layer, selector=lambda predicted_ms, problem: "dynamic, aggregate first")
        >>> _ = fixed(x, edges)
        >>> gnn.explain(fixed).choice[0]
        'dynamic, aggregate first'
    """
    if not isinstance(race, bool):
        raise WorkbenchError(f"race must be True or False, not {race!r:.60}.")
    optimized = optimize_with(model, Policy(selector=checked_selector(selector), race=race))
    if not any(isinstance(module, Rewritten) for module in optimized.modules()):
        reasons = (
            "; ".join(dict.fromkeys(explain(optimized).reason))
            or "it has no PyG or DGL message-passing layer"
        )
        warnings.warn(
            f"gnn.optimize changed nothing in this {type(model).__name__}: {reasons}.", stacklevel=2
        )
    return optimized


def optimize_with(model: nn.Module, policy: Policy) -> nn.Module:
    _require_module("optimize", model)
    optimized = shared_copy(model, _optimized_class)
    originals = set(model.modules())
    for module in optimized.modules():
        if isinstance(module, Rewritten) and module not in originals:
            module._engine = Engine(policy)
    return optimized


def explain(optimized: nn.Module) -> pd.DataFrame:
    """What each graph layer chose at its last call, or why it runs on the library's code.

    Args:
        optimized: what `optimize` returned, or a module that contains it.

    Returns:
        A row for each graph layer: its name (`layer`) and `type`; whether it is `rewritten`, and if not the
        `reason`; the `choice` and its bracketing (`tree`); the lists `candidates` and `predicted_ms`, the
        cheapest first, with the backward pass if that call needed gradients; the `cost_model` (analytic or
        learned); and the `backend` (our kernels or torch's operators, and the kinds of GEMM). A traced
        layer's `choice` starts with "traced", and its `reason` names any function that could not be fused.

    Example:
        >>> import torch
        >>> from torch_geometric.nn import GATv2Conv
        >>> from workbench import gnn
        >>> fast = gnn.optimize(GATv2Conv(8, 8), race=False)
        >>> _ = fast(torch.randn(50, 8), torch.randint(50, (2, 200)))
        >>> gnn.explain(fast)[["rewritten", "choice", "backend"]].values.tolist()
        [[True, 'traced', 'generated kernels']]
    """
    _require_module("explain", optimized)
    rows = [
        {
            "layer": name,
            "type": type(module).__name__,
            "candidates": [],
            "predicted_ms": [],
            **(_COMPILED if "_orig_mod" in name.split(".") else _explained(module)),
        }
        for name, module in optimized.named_modules()
        if _is_graph_layer(module)
    ]
    texts = dict.fromkeys(("choice", "tree", "cost_model", "backend", "reason"), "")
    return pd.DataFrame([texts | row for row in rows], columns=_EXPLAINED).astype({"rewritten": bool})


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise WorkbenchError(f"{function} takes a torch.nn.Module, not a {type(model).__name__}.")


def _is_dgl_layer(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("dgl.nn.pytorch.conv") for cls in type(module).__mro__)


def _is_graph_layer(module: Any) -> bool:
    return (
        isinstance(module, MessagePassing | Rewritten)
        or _is_dgl_layer(module)
        or passes_dgl_messages(module.__class__)
    )


def _rewrites(module: nn.Module) -> dict[type, type]:
    if not _is_dgl_layer(module):
        return pyg.REWRITES
    from workbench.gnn.layers import dgl

    return dgl.REWRITES


def _optimized_class(module: Any) -> type:
    if isinstance(module, Rewritten) or not _is_graph_layer(module) or _why_left_alone(module):
        return type(module)
    return _rewrites(module).get(type(module)) or traced_class(module.__class__)


def _why_left_alone(module: nn.Module) -> str:
    if "forward" in vars(module):
        return "its forward was replaced"
    if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
        return "its parameters are uninitialised; call it once before optimize"
    return "it is parametrized" if parametrize.is_parametrized(module) else ""


def _explained(module: nn.Module) -> dict[str, Any]:
    if not isinstance(module, Rewritten):
        reason = _why_left_alone(module) or "it was not rewritten; pass explain what optimize returned"
        return {"rewritten": False, "reason": reason}
    engine = module._engine
    if engine.fallback_reason == ONLY_A_SMALL_PRODUCT:
        return {"rewritten": True, "choice": "plain", "backend": "torch", "reason": ONLY_A_SMALL_PRODUCT}
    if obstacle := _obstacle(module):
        return {"rewritten": False, "reason": obstacle}
    if engine.fallback_reason:
        return {"rewritten": False, "reason": f"at its last call, {engine.fallback_reason}"}
    chosen = _decided(engine.decision) if engine.decision else {}
    if report := engine.tracing.report:
        return chosen | {
            "rewritten": True,
            "choice": ", ".join(filter(None, ["traced", chosen.get("choice")])),
            "backend": ", ".join(
                filter(None, ["generated kernels" * report.is_generated, chosen.get("backend")])
            ),
            "reason": report.unfused
            and f"{report.unfused} is not fused, and takes a tensor of edges x width",
        }
    if chosen:
        return chosen
    if _refusal(module):
        return {"rewritten": True, "reason": "it is traced at its first call"}
    names = [candidate.name for candidate in module.candidates()]
    return {"rewritten": True, "candidates": names, "reason": "it chooses at its first call"}


def _refusal(module: Rewritten) -> str:
    """Why the layer has no rewrite of its own, as it is set up."""
    try:
        module.check_options()
    except UnhandledError as reason:
        return str(reason) or "there is none"
    return ""


def _obstacle(module: Rewritten) -> str:
    """Why the layer can be neither rewritten nor traced, whatever the call."""
    try:
        if isinstance(module, Traced) and _refusal(module):
            module.check_traceable()
    except UnhandledError as reason:
        return str(reason)
    return ""


def _decided(decision: Decision) -> dict[str, Any]:
    chosen, problem = decision.chosen, decision.problem
    gemms = ["sparse features"] * problem.stored_sparse or sorted(set(chosen.methods) - {""})
    return {
        "rewritten": True,
        "choice": chosen.candidate.name,
        "tree": chosen.candidate.text,
        "candidates": [plan.candidate.name for plan in decision.plans],
        "predicted_ms": [float(f"{plan.predicted_ms:.3g}") for plan in decision.plans],
        "cost_model": decision.cost_model.kind,
        "backend": ", ".join(["kernels" if problem.on_kernels else "torch", *gemms]),
    }
