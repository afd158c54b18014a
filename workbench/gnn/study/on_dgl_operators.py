"""The paper's system: a composition run on DGL's own operators, and a cost model fitted to those."""

import random
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional

from workbench.gnn import expressions
from workbench.gnn.calibration import Jobs, fit_cost_model, random_operands
from workbench.gnn.compositions import Candidate, candidates_of
from workbench.gnn.cost_model import CostModel
from workbench.gnn.ir import SCORE_WIDTH
from workbench.gnn.pattern import Pattern
from workbench.gnn.study.implementations import installed_dgl
from workbench.gnn.trees import Node

_SLOPE = 0.2


def papers_candidates(layer: str) -> tuple[Candidate, ...]:
    """GCN's four, and GAT's two: folding is our addition."""
    found = candidates_of(expressions.gcn if layer == "GCN" else expressions.gat)
    return tuple(candidate for candidate in found if "fold" not in candidate.primitives)


def _attention(graph: Any, as_source: Tensor, as_target: Tensor) -> Tensor:
    ops = installed_dgl().ops
    return ops.edge_softmax(graph, functional.leaky_relu(ops.u_add_v(graph, as_source, as_target), _SLOPE))


class OnDgl:
    """The compositions of one of DGL's layers on one graph. What needs only the graph is computed once."""

    def __init__(self, layer: Any, graph: Any) -> None:
        self._graph, self._bias = graph, layer.bias
        self._lasting: dict[str, Any] = {"A": None, "D": graph.in_degrees().float().rsqrt()[:, None]}
        if hasattr(layer, "fc"):
            self._lasting |= {"W": layer.fc.weight.t(), "a": (layer.attn_l[0], layer.attn_r[0])}
        else:
            self._lasting["W"] = layer.weight

    def call(self, candidate: Candidate, x: Tensor) -> Callable[[], Tensor]:
        @torch.no_grad()
        def run() -> Tensor:
            return self._value(candidate.tree, {"H": x}) + self._bias

        return run

    def _value(self, node: Node, values: dict[str, Any]) -> Any:
        if node.text in self._lasting:
            return self._lasting[node.text]
        if node.text in values:
            return values[node.text]
        result = self._computed(node, [self._value(arg, values) for arg in node.args])
        if node.op == "sddmm":
            self._lasting[node.text] = result
        elif node.op == "gemm" and node.per_head:  # GAT may read it twice; anything else is let go at once
            values[node.text] = result
        return result

    def _computed(self, node: Node, args: list[Any]) -> Any:
        ops, (first, last) = installed_dgl().ops, (args[0], args[-1])
        match node.op:
            case "scale":
                return first * last
            case "sddmm":
                return ops.u_mul_v(self._graph, last, first)
            case "gemm" if (
                node.width == SCORE_WIDTH
            ):  # as DGL's layer does it, so that only the order differs
                return [(first * vector).sum(dim=-1, keepdim=True) for vector in last]
            case "gemm":
                return first @ last
            case "attention":
                return _attention(self._graph, *last)
        return (
            ops.copy_u_sum(self._graph, last) if first is None else ops.u_mul_e_sum(self._graph, last, first)
        )


def _jobs(pattern: Pattern, noise: Tensor, rng: random.Random) -> Jobs:
    dgl, (sparse, x), (dense, features, weight) = installed_dgl(), *random_operands(pattern, noise, rng)
    graph = dgl.graph((pattern.columns, pattern.rows), num_nodes=pattern.shape[0])
    graph.create_formats_()
    values, scale = noise[: pattern.entries, None], noise[: pattern.shape[0], None]
    return {
        sparse: lambda: dgl.ops.copy_u_sum(graph, x),
        sparse._replace(weighted=True): lambda: dgl.ops.u_mul_e_sum(graph, x, values),
        sparse._replace(primitive="attention"): lambda: dgl.ops.u_mul_e_sum(
            graph, x, _attention(graph, scale, scale)
        ),
        sparse._replace(primitive="entry scaling", width=1): lambda: dgl.ops.u_mul_v(graph, scale, scale),
        dense._replace(primitive="elementwise", width=sparse.width, depth=0): lambda: scale * x,
        dense: lambda: features @ weight,
    }


def fit_to_dgl(budget_s: float, seed: int) -> tuple[CostModel, pd.DataFrame]:
    return fit_cost_model(budget_s, seed, _jobs)
