"""PyG's layers, rewritten."""

from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor
from torch.nn import functional
from torch_geometric.nn.aggr import MeanAggregation, SumAggregation
from torch_geometric.nn.conv.gcn_conv import gcn_norm

from workbench.gnn import expressions
from workbench.gnn.compositions import Candidate, candidates_of
from workbench.gnn.execution import Call
from workbench.gnn.layers import aggregation
from workbench.gnn.layers.base import (
    MOST_HOPS,
    ONLY_A_SMALL_PRODUCT,
    Features,
    bias_free,
    checked_bias,
    dropout_mask,
    has_hooks,
    linear_parts,
    require,
    sample_of,
    saved_by_linear,
    score_weight,
    shape_of,
)
from workbench.gnn.layers.engine import PreparedGraph
from workbench.gnn.layers.pyg_graphs import Edges, checked_weights, gcn_normalised, read_edges
from workbench.gnn.layers.traced import TracedPyg, check_message_passing
from workbench.gnn.pattern import Loops, as_constants
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.torch_primitives import summed

_FEWEST_BATCH_FLOATS = 2**19  # edges x width
_FEWEST_MULTIPLICATIONS = 2**25  # a lone product smaller than this is done sooner than planned


class _RewrittenPyg(TracedPyg):
    _aggregations: tuple[type, ...] = (SumAggregation,)

    def check_options(self) -> None:
        aggregator = self._modules.get("aggr_module")
        require(type(aggregator) in self._aggregations, f"the aggregation is {self.aggr}")
        require(self.node_dim in (0, -2), f"node_dim is {self.node_dim}")
        require(not has_hooks(aggregator), "its message passing has hooks")
        check_message_passing(self)

    def _is_small_batch(self, x: Any, edge_index: Any) -> bool:
        """Where PyG prepares nothing, it is done with a small new graph before we have sorted it."""
        if torch.compiler.is_compiling() or type(edge_index) is not Tensor or edge_index.is_sparse:
            return False
        engine, sources = self._engine, x[0] if type(x) is tuple else x
        if not (
            type(sources) is Tensor and sources.dim() and engine.meets_new_graph(edge_index.numel() // 2)
        ):
            return False
        is_small = edge_index.numel() // 2 * sources.shape[-1] < _FEWEST_BATCH_FLOATS
        if is_small:
            engine.fallback_reason = "its graphs kept changing, and were too small to be worth sorting"
        return is_small

    @property
    def _is_mean(self) -> bool:
        return type(self._modules["aggr_module"]) is MeanAggregation

    def _given_edges(
        self, graph: Any, weights: Tensor | None, x: Features, x_targets: Features, size: Any = None
    ) -> Edges:
        shape = (shape_of(x_targets)[0], shape_of(x)[0])
        require(size is None or tuple(size) == shape[::-1], "size is not that of the features")
        require(
            x is x_targets or self.flow == "source_to_target", "a bipartite graph flows from target to source"
        )
        return read_edges(self, graph, weights, x, shape, Loops.KEEP, Loops.KEEP)

    def _unnormalised(self, graph: Any, weights: Tensor | None, x: Features) -> PreparedGraph:
        edges = self._given_edges(graph, weights, x, x)
        return aggregation.unnormalised(self, edges.structure, checked_weights(edges, x), x)


class GCNConv(_RewrittenPyg, pyg.GCNConv):
    _cached_edge_index: Any

    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        return self._fast_or_original(self._fast, x, edge_index, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.gcn, "both" if self.normalize else "none")

    def _fast(self, x: Any, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        x = self._features(x)
        weight = bias_free(self.lin, x)
        bias = checked_bias(self.bias, x, weight.shape[1])
        if not self.normalize:
            graph = self._unnormalised(edge_index, edge_weight, x)
        elif self.cached or self._cached_edge_index is not None:
            graph = self._cached_graph(edge_index, edge_weight, x)
        else:
            graph = self._normalised(edge_index, edge_weight, x)
        scaling = "both" if "D" in graph.operands.values else "none"
        return aggregation.run_chain(self, graph, scaling, 1, x, weight, bias, saved_by_linear(weight))

    def _normalised(self, edge_index: Any, edge_weight: Tensor | None, x: Features) -> PreparedGraph:
        loop_weight = 2.0 if self.improved else 1.0
        return gcn_normalised(
            self, edge_index, edge_weight, x, shape_of(x)[0], self.add_self_loops, loop_weight
        )

    def _cached_graph(self, edge_index: Any, edge_weight: Tensor | None, x: Features) -> PreparedGraph:
        """PyG's own cache stays the truth, so resetting, copying and saving act as they do there."""
        require(isinstance(edge_index, Tensor), f"the graph is a {type(edge_index).__name__}")
        like, nodes, cache = sample_of(x), shape_of(x)[0], self._cached_edge_index
        pinned, fit = self._engine.pinned, (nodes, like.dtype, like.device)
        if pinned is not None and pinned[0] is cache and pinned[1] == fit:
            return pinned[2]
        if cache is None:
            graph = self._normalised(edge_index, edge_weight, x)
            require(not graph.operands.learned, "cached edge weights need a gradient")
            with as_constants():
                cache = gcn_norm(
                    edge_index, edge_weight, nodes, self.improved, self.add_self_loops, self.flow, like.dtype
                )
            self._cached_edge_index = cache
        else:
            graph = self._unnormalised(cache[0], cache[1], x)
            require(not graph.operands.learned, "cached edge weights need a gradient")
        self._engine.pinned = cache, fit, graph
        return graph


class SGConv(_RewrittenPyg, pyg.SGConv):
    _cached_x: Any

    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        propagated = self._cached_x
        if propagated is not None and propagated.numel() * self.out_channels < _FEWEST_MULTIPLICATIONS:
            self._engine.fallback_reason = ONLY_A_SMALL_PRODUCT
            return self.lin(propagated.detach())
        return self._fast_or_original(self._fast, x, edge_index, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.sgc, "both", False, self.K, not self.cached)

    def check_options(self) -> None:
        super().check_options()
        require(1 <= self.K <= MOST_HOPS, f"K is not from 1 to {MOST_HOPS}")

    def _fast(self, x: Any, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        if self._cached_x is not None:
            x = self._features(self._cached_x.detach())
            return self._engine.linear(x, *linear_parts(self.lin, x), record=True)
        x = self._features(x)
        parameters = linear_parts(self.lin, x)
        graph = gcn_normalised(self, edge_index, edge_weight, x, shape_of(x)[0], self.add_self_loops)
        if not self.cached:
            return aggregation.run_chain(self, graph, "both", self.K, x, *parameters)
        self._cached_x = aggregation.run_chain(self, graph, "both", self.K, x)
        return self._engine.linear(self._cached_x, *parameters)


class TAGConv(_RewrittenPyg, pyg.TAGConv):
    def forward(self, x: Any, edge_index: Any, edge_weight: Tensor | None = None) -> Tensor:
        return self._fast_or_original(self._fast, x, edge_index, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(
            expressions.tagcn, "both" if self.normalize else "none", False, len(self.lins) - 1
        )

    def check_options(self) -> None:
        super().check_options()
        require(len(self.lins) - 1 <= MOST_HOPS, f"K is over {MOST_HOPS}")

    def _fast(self, x: Any, edge_index: Any, edge_weight: Tensor | None) -> Tensor:
        x = self._features(x)
        weights = [bias_free(lin, x) for lin in self.lins]
        require(len({weight.shape for weight in weights}) == 1, "the linear parts differ in width")
        bias = checked_bias(self.bias, x, weights[0].shape[1])
        if self.normalize:
            graph = gcn_normalised(self, edge_index, edge_weight, x, shape_of(x)[0], add_loops=False)
        else:
            graph = self._unnormalised(edge_index, edge_weight, x)
        scaling = "both" if self.normalize else "none"
        return aggregation.run_tagcn(self, graph, scaling, x, weights, bias, saved_by_linear(weights[0]))


class GINConv(_RewrittenPyg, pyg.GINConv):
    _aggregations = (SumAggregation, MeanAggregation)

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._is_small_batch(x, edge_index):
            return self._original(x, edge_index, size)
        return self._fast_or_original(self._fast, x, edge_index, size)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.gin, "in" if self._is_mean else "none")

    def _fast(self, x: Any, edge_index: Any, size: Any) -> Tensor:
        x, x_targets = self._feature_pair(x)
        edges = self._given_edges(edge_index, None, x, x_targets, size)
        return aggregation.run_gin(
            self, edges.structure, checked_weights(edges, x), x, x_targets, self._is_mean, self.nn
        )


class SAGEConv(_RewrittenPyg, pyg.SAGEConv):
    _aggregations = (SumAggregation, MeanAggregation)

    def forward(self, x: Any, edge_index: Any, size: Any = None) -> Tensor:
        if self._is_small_batch(x, edge_index):
            return self._original(x, edge_index, size)
        return self._fast_or_original(self._fast, x, edge_index, size)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.sage, "in" if self._is_mean else "none", False, self.root_weight)

    def _fast(self, x: Any, edge_index: Any, size: Any) -> Tensor:
        x, x_targets = self._feature_pair(x)
        edges = self._given_edges(edge_index, None, x, x_targets, size)
        if self.project:
            x = self._engine.linear(x, *linear_parts(self.lin, x)).relu()
        call = aggregation.sage_parameters(self.lin_l, self.lin_r if self.root_weight else None, x, x_targets)
        if self.project:
            call.unchanging |= {"H"}
        out = aggregation.run_sage(self, edges.structure, checked_weights(edges, x), call, self._is_mean)
        return functional.normalize(out, p=2.0, dim=-1) if self.normalize else out


class GATConv(_RewrittenPyg, pyg.GATConv):
    def forward(
        self,
        x: Any,
        edge_index: Any,
        edge_attr: Any = None,
        size: Any = None,
        return_attention_weights: Any = None,
    ) -> Any:
        return self._fast_or_original(self._fast, x, edge_index, edge_attr, size, return_attention_weights)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.gat)

    def check_options(self) -> None:
        super().check_options()
        require(self.lin is not None, "sources and targets have weights of their own")
        require(self.lin_edge is None, "it takes edge features")

    def _fast(
        self, x: Any, edge_index: Any, edge_attr: Any, size: Any, return_attention_weights: Any
    ) -> Tensor:
        require(return_attention_weights is None, "the attention weights are asked for")
        require(not isinstance(x, tuple | list) and size is None, "the graph is bipartite")
        x, heads, width = self._features(x), self.heads, self.out_channels
        weight, nodes = bias_free(self.lin, x), shape_of(x)[0]
        require(weight.shape[1] == heads * width, "the weight is not heads x out_channels wide")
        call = Call({"H": x, "W": weight, "a": score_weight(self.att_src, self.att_dst, x, heads, width)})
        call.heads, call.slope, call.unchanging = heads, self.negative_slope, saved_by_linear(weight)
        averaged = not self.concat and heads > 1
        bias = checked_bias(self.bias, x, width if averaged else heads * width)
        residual = None if getattr(self, "res", None) is None else linear_parts(self.res, x)
        loops = Loops.REPLACE if self.add_self_loops else Loops.KEEP
        structure = read_edges(self, edge_index, None, x, (nodes, nodes), loops, loops).structure
        graph = self._engine.prepare(
            structure, "attention", None, lambda _: {"A": SparseMatrix(structure.pattern)}
        )
        if self.training and self.dropout:
            call.keep = dropout_mask(structure, heads, sample_of(x), self.dropout)
        call.bias = None if averaged else bias
        out = self._engine.run(self.candidates(), graph, call, width)
        if averaged:
            out = summed(out.unflatten(1, (heads, width)).mean(dim=1), bias)
        return out if residual is None else out + self._engine.linear(x, *residual)


REWRITES: dict[type, type] = {
    pyg.GCNConv: GCNConv,
    pyg.SGConv: SGConv,
    pyg.TAGConv: TAGConv,
    pyg.GINConv: GINConv,
    pyg.SAGEConv: SAGEConv,
    pyg.GATConv: GATConv,
}
