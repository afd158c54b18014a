"""DGL's sparse operators on values. `update_all`, `apply_edges` and `dgl.ops` all end in them."""

import importlib
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch.overrides import handle_torch_function

from workbench.gnn.layers.tracing import algebra
from workbench.gnn.layers.tracing.algebra import Value, apply, lifted
from workbench.gnn.layers.tracing.trace import active_trace
from workbench.gnn.layers.tracing.values import Graph, Node, Scope, UnfusedError, fusable
from workbench.gnn.pattern import MOST_ENTRIES

_SOURCE, _TARGET = 0, 1
_REDUCTIONS = {"sum": "sum", "max": "first max", "min": "first min"}


def _graph_of(scope: Scope, index: Any) -> Graph:
    """From DGL's own structure. It makes that anew for each call, around the same edges."""
    import dgl

    fusable(index.ctx == dgl.ndarray.cpu() and 1 < index.num_edges(0) < MOST_ENTRIES // 2)
    try:
        ends = index.edges(0, "eid")[:2]
    except dgl.DGLError:  # it is restricted to formats other than COO
        raise UnfusedError from None
    sizes = [index.num_nodes(kind) for kind in index.metagraph.find_edge(0)]
    key = (*(end.data_ptr() for end in ends), len(ends[0]), *sizes)
    if key not in scope.graphs:
        scope.watch(key, Graph(tuple(Node.leaf(end, 0, 0) for end in ends), _TARGET, {}, sizes=sizes))
    return scope.graphs[key]


def _messages(scope: Scope, graph: Graph, op: str, operands: tuple[Any, Any], places: str) -> Value:
    def at_edges(side: int) -> Value:
        value = lifted(scope, operands[side])
        if places[side] != "e":
            return algebra.gathered(value, graph, "uv".index(places[side]))
        fusable(value.shape[0] == graph.edges)
        return value

    if op.startswith("copy"):
        return at_edges(op == "copy_rhs")
    if op == "dot":
        return algebra.folded("bucket", at_edges(0) * at_edges(1), -1, keepdim=len(operands[0].shape) > 1)
    fusable(op in ("add", "sub", "mul", "div"))
    return apply(op, at_edges(0), at_edges(1))


def _gspmm(scope: Scope, index: Any, op: str, reduction: str, lhs: Any, rhs: Any) -> Value:
    fusable(reduction in _REDUCTIONS)
    graph = _graph_of(scope, index)
    messages = _messages(scope, graph, op, (lhs, rhs), "ue")
    return algebra.reduced(_REDUCTIONS[reduction], messages, graph, _TARGET, graph.size(_TARGET))


def _gspmm_by_relation(
    scope: Scope, index: Any, op: str, reduction: str, kinds: int, *operands: Any
) -> list[Any]:
    """For each kind of node, the sum over the relations that end in it."""
    fusable(reduction == "sum" and all(each is None or len(each.shape) > 1 for each in operands))
    sums: list[Any] = [None] * kinds
    for relation in range(index.number_of_etypes()):
        source, target = index.metagraph.find_edge(relation)
        part = _gspmm(
            scope, index.get_relation_graph(relation), op, "sum", operands[source], operands[kinds + relation]
        )
        sums[target] = part if sums[target] is None else sums[target] + part
    return [torch.empty(0) if each is None else each for each in sums]


def _gsddmm(
    scope: Scope, index: Any, op: str, lhs: Any, rhs: Any, lhs_at: str = "u", rhs_at: str = "v"
) -> Value:
    fusable(not (op.startswith("copy") and (lhs_at, rhs_at)[op == "copy_rhs"] == "e"))
    return _messages(scope, _graph_of(scope, index), op, (lhs, rhs), lhs_at + rhs_at)


def _edge_softmax(scope: Scope, index: Any, logits: Any, eids: Any, norm_by: str) -> Value:
    fusable(isinstance(eids, str) and norm_by in ("src", "dst"))
    graph, end = _graph_of(scope, index), _TARGET if norm_by == "dst" else _SOURCE
    return algebra.softmax_over_edges(lifted(scope, logits), graph, end, graph.size(end))


def _seen_by_traces(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def operator(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or active_trace() is None:
            return original(*args, **kwargs)
        return handle_torch_function(operator, args, *args, **kwargs)

    operator.handler = handler  # type: ignore[attr-defined]
    return operator


@cache
def let_traces_see_dgl() -> None:
    """DGL offers no hook, so its operators are wrapped. Outside a trace they do what they did."""
    for module_name, name, handler in (
        ("spmm", "gspmm_internal", _gspmm),
        ("spmm", "gspmm_internal_hetero", _gspmm_by_relation),
        ("sddmm", "gsddmm_internal", _gsddmm),
        ("edge_softmax", "edge_softmax_internal", _edge_softmax),
    ):
        module = importlib.import_module(f"dgl.ops.{module_name}")
        setattr(module, name, _seen_by_traces(getattr(module, name), handler))
