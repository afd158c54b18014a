"""DGL's layers, rewritten. Imported only for a model that has some."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.gnn import expressions
from workbench.gnn.compositions import Candidate, candidates_of
from workbench.gnn.execution import Call
from workbench.gnn.graph_cache import Structure
from workbench.gnn.layers import aggregation
from workbench.gnn.layers.aggregation import degree_power
from workbench.gnn.layers.base import (
    MOST_HOPS,
    Features,
    UnhandledError,
    bias_free,
    check_indices,
    check_unread_features,
    checked_bias,
    checked_weight,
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
from workbench.gnn.layers.traced import TracedDgl
from workbench.gnn.pattern import build_pattern
from workbench.gnn.sparse_matrix import SparseMatrix

os.environ.setdefault("DGLBACKEND", "pytorch")  # else DGL writes a settings file into the user's home
import dgl
import dgl.nn.pytorch as dglnn

_SCALING_OF_NORM = {"both": "in-out", "right": "in", "left": "out", "none": "none"}


class _RewrittenDgl(TracedDgl):
    def _read(
        self, graph: Any, feat: Any, edge_weight: Any
    ) -> tuple[Structure, Tensor | None, Features, Features]:
        """The structure, a weight for each edge or None, and the sources' and targets' features."""
        require(
            isinstance(graph, dgl.DGLGraph) and len(graph.etypes) == 1,
            "the graph has not exactly one edge type",
        )
        x, x_targets = self._feature_pair(feat)
        require(isinstance(x, Tensor) and isinstance(x_targets, Tensor), "DGL takes no sparse features")
        source_type, _, target_type = graph.canonical_etypes[0]
        shape = (graph.num_dst_nodes(target_type), graph.num_src_nodes(source_type))
        if graph.is_block and not isinstance(feat, tuple):
            x_targets = sample_of(x)[: shape[0]]
        require(
            shape == (shape_of(x_targets)[0], shape_of(x)[0]) and shape[0],
            "the features do not fit the graph",
        )
        try:
            sources, targets = graph.edges()
        except dgl.DGLError:
            raise UnhandledError("the graph is restricted to formats other than COO") from None
        check_indices(sources, x)
        if edge_weight is not None:
            is_column = isinstance(edge_weight, Tensor) and edge_weight.dim() == 2
            edge_weight = checked_weight(
                edge_weight.squeeze(1) if is_column else edge_weight, x, sources.shape, "edge_weight"
            )
        structure = self._engine.structure(
            ("dgl", shape), (targets, sources), partial(build_pattern, shape=shape)
        )
        if not getattr(self, "_allow_zero_in_degree", True):
            require(not structure.has_empty_rows, "a node has no incoming edge, which DGL refuses")
        check_unread_features(structure, x)
        return structure, edge_weight, x, x_targets

    def _symmetric(self, graph: Any, feat: Any, edge_weight: Any) -> tuple[PreparedGraph, str, Features]:
        """SGConv's and TAGConv's normalisation: by in-degree twice or, with weights, DGL's EdgeWeightNorm."""
        structure, weights, x, _ = self._read(graph, feat, edge_weight)
        require(graph.is_homogeneous and not isinstance(feat, tuple), "the graph is not homogeneous")
        require(weights is None or edge_weight.dim() == 1, "edge_weight is not a vector")
        like, pattern = sample_of(x), structure.pattern

        def make(weights: Tensor | None) -> dict[str, Any]:
            if weights is None:
                return {"A": SparseMatrix(pattern), "D": degree_power(pattern.degrees, -0.5, like)}
            return {"A": SparseMatrix.from_edges(pattern, dglnn.EdgeWeightNorm("both")(graph, weights))}

        return (
            self._engine.prepare(structure, like.dtype, weights, make),
            "both" if weights is None else "none",
            x,
        )


def _then(out: Any, *functions: Any) -> Any:
    for function in functions:
        out = out if function is None else function(out)
    return out


class GraphConv(_RewrittenDgl, dglnn.GraphConv):
    def forward(self, graph: Any, feat: Any, weight: Any = None, edge_weight: Any = None) -> Tensor:
        return self._fast_or_original(self._fast, graph, feat, weight, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.gcn, _SCALING_OF_NORM[self._norm])

    def _fast(self, graph: Any, feat: Any, weight: Any, edge_weight: Any) -> Tensor:
        require(weight is None or self.weight is None, "a weight is given to a layer that has one")
        structure, weights, x, _ = self._read(graph, feat, edge_weight)
        like, pattern, norm = sample_of(x), structure.pattern, self._norm
        weight, width = self.weight if weight is None else weight, shape_of(x)[1]
        if weight is not None:
            weight, width = checked_weight(weight, x, (width, self._out_feats)), self._out_feats
        require(width, "the layer has no outputs")
        bias = checked_bias(self.bias, x, width)

        def make(weights: Tensor | None) -> dict[str, Any]:
            exponent = -0.5 if norm == "both" else -1
            return {
                "A": SparseMatrix.from_edges(pattern, weights),
                "D": degree_power(pattern.degrees, exponent, like),
                "C": degree_power(
                    torch.bincount(pattern.columns, minlength=pattern.shape[1]), exponent, like
                ),
            }

        prepared = self._engine.prepare(structure, (norm, like.dtype), weights, make)
        out = aggregation.run_chain(self, prepared, _SCALING_OF_NORM[norm], 1, x, weight, bias)
        return _then(out, self._activation)


class SGConv(_RewrittenDgl, dglnn.SGConv):
    _cached_h: Any

    def forward(self, graph: Any, feat: Any, edge_weight: Any = None) -> Tensor:
        return self._fast_or_original(self._fast, graph, feat, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.sgc, "both", False, self._k, not self._cached and self.norm is None)

    def check_options(self) -> None:
        require(1 <= self._k <= MOST_HOPS, f"k is not from 1 to {MOST_HOPS}")

    def _fast(self, graph: Any, feat: Any, edge_weight: Any) -> Tensor:
        if self._cached_h is not None:
            x = self._features(self._cached_h)
            return self._engine.linear(x, *linear_parts(self.fc, x), record=True)
        prepared, scaling, x = self._symmetric(graph, feat, edge_weight)
        parameters = linear_parts(self.fc, x)
        if not self._cached and self.norm is None:
            return aggregation.run_chain(self, prepared, scaling, self._k, x, *parameters)
        hidden = _then(aggregation.run_chain(self, prepared, scaling, self._k, x), self.norm)
        if self._cached:
            self._cached_h = hidden
        return self._apply_linear(self.fc, hidden)


class TAGConv(_RewrittenDgl, dglnn.TAGConv):
    def forward(self, graph: Any, feat: Any, edge_weight: Any = None) -> Tensor:
        return self._fast_or_original(self._fast, graph, feat, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.tagcn, "both", False, self._k)

    def check_options(self) -> None:
        require(self._k <= MOST_HOPS, f"k is over {MOST_HOPS}")

    def _fast(self, graph: Any, feat: Any, edge_weight: Any) -> Tensor:
        prepared, scaling, x = self._symmetric(graph, feat, edge_weight)
        weight, bias = linear_parts(self.lin, x, inputs=self._k + 1)
        out = aggregation.run_tagcn(self, prepared, scaling, x, list(weight.chunk(self._k + 1)), bias)
        return _then(out, self._activation)


class GINConv(_RewrittenDgl, dglnn.GINConv):
    def forward(self, graph: Any, feat: Any, edge_weight: Any = None) -> Tensor:
        return self._fast_or_original(self._fast, graph, feat, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.gin, "in" if self._aggregator_type == "mean" else "none")

    def check_options(self) -> None:
        require(self._aggregator_type in ("sum", "mean"), f"the aggregation is {self._aggregator_type}")

    def _fast(self, graph: Any, feat: Any, edge_weight: Any) -> Tensor:
        inputs = self._read(graph, feat, edge_weight)
        return _then(
            aggregation.run_gin(self, *inputs, self._aggregator_type == "mean", self.apply_func),
            self.activation,
        )


class SAGEConv(_RewrittenDgl, dglnn.SAGEConv):
    def forward(self, graph: Any, feat: Any, edge_weight: Any = None) -> Tensor:
        return self._fast_or_original(self._fast, graph, feat, edge_weight)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.sage)

    def check_options(self) -> None:
        require(self._aggre_type == "mean", f"the aggregation is {self._aggre_type}")
        is_plain = type(self.feat_drop) is nn.Dropout and not has_hooks(self.feat_drop)
        require(is_plain, "its Dropout is hooked or replaced")

    def _fast(self, graph: Any, feat: Any, edge_weight: Any) -> Tensor:
        structure, weights, x, x_targets = self._read(graph, feat, edge_weight)
        call = aggregation.sage_parameters(self.fc_neigh, self.fc_self, x, x_targets)
        require(self.fc_neigh.bias is None, "a linear part has a bias of its own")
        if self.feat_drop.training and self.feat_drop.p:
            dropped = self.feat_drop(feat[0] if isinstance(feat, tuple) else feat).contiguous()
            own = (
                self.feat_drop(feat[1]).contiguous()
                if isinstance(feat, tuple)
                else dropped[: shape_of(x_targets)[0]]
            )
            call.operands.update(H=dropped, Ht=own)
            call.unchanging = frozenset({"H", "Ht"})
        return _then(
            aggregation.run_sage(self, structure, weights, call, mean=True), self.activation, self.norm
        )


class GATConv(_RewrittenDgl, dglnn.GATConv):
    def forward(self, graph: Any, feat: Any, edge_weight: Any = None, get_attention: bool = False) -> Any:
        return self._fast_or_original(self._fast, graph, feat, edge_weight, get_attention)

    def candidates(self) -> tuple[Candidate, ...]:
        return candidates_of(expressions.gat)

    def check_options(self) -> None:
        require("fc" in self._modules, "sources and targets have weights of their own")
        for part, kind in (
            (self.leaky_relu, nn.LeakyReLU),
            (self.attn_drop, nn.Dropout),
            (self.feat_drop, nn.Dropout),
        ):
            require(type(part) is kind and not has_hooks(part), f"its {kind.__name__} is hooked or replaced")

    def _fast(self, graph: Any, feat: Any, edge_weight: Any, get_attention: bool) -> Tensor:
        require(not get_attention, "the attention weights are asked for")
        require(not isinstance(feat, tuple), "the features are a pair")
        structure, weights, x, _ = self._read(graph, feat, edge_weight)
        require(
            weights is None or (edge_weight.dim() == 1 and not weights.requires_grad),
            "edge_weight is learned",
        )
        heads, width, pattern = self._num_heads, self._out_feats, structure.pattern
        weight, scores = bias_free(self.fc, x), score_weight(self.attn_l, self.attn_r, x, heads, width)
        require(weight.shape[1] == heads * width, "the weight is not num_heads x out_feats wide")
        bias = checked_bias(self.bias if self.has_explicit_bias else None, x, heads * width)
        x = self.feat_drop(feat).contiguous()
        call = Call({"H": x, "W": weight, "a": scores}, bias, heads, self.leaky_relu.negative_slope)
        call.unchanging = saved_by_linear(weight)
        if self.attn_drop.training and self.attn_drop.p:
            call.keep = dropout_mask(structure, heads, x, self.attn_drop.p)
        if weights is not None:
            sorted_weights = weights.index_select(0, pattern.origin).expand(heads, -1)
            call.keep = sorted_weights.contiguous() if call.keep is None else call.keep * sorted_weights
        prepared = self._engine.prepare(structure, "attention", None, lambda _: {"A": SparseMatrix(pattern)})
        out = self._engine.run(self.candidates(), prepared, call, width).unflatten(1, (heads, width))
        if self.res_fc is not None:
            out = out + self._apply_linear(self.res_fc, x[: len(out)]).view(len(out), -1, width)
        return _then(out, self.activation or None)


REWRITES: dict[type, type] = {
    dglnn.GraphConv: GraphConv,
    dglnn.SGConv: SGConv,
    dglnn.TAGConv: TAGConv,
    dglnn.GINConv: GINConv,
    dglnn.SAGEConv: SAGEConv,
    dglnn.GATConv: GATConv,
}
