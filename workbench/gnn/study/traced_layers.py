"""The layers that `optimize` traces, each as PyG, torch.compile and DGL run it at their best.

DGL lacks most of them, so they are written on its operators, with the PyG layer's parameters.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, degree, softmax, sort_edge_index

from workbench.gnn.study.convolutions import EDGE_WIDTH, HEADS, RELATIONS, Inputs, convolution
from workbench.gnn.study.implementations import (
    Applied,
    Bound,
    compiled,
    csr_adjacency,
    installed_dgl,
    with_options,
)
from workbench.gnn.study.setup import COMPILED, DGL, PYG_CSR, PYG_DEFAULT, PYG_PREPARED, Method

# How a layer is called, from the layer, the features and the rest of its arguments.
Calling = Callable[..., Tensor]


class Gated(pyg.MessagePassing):
    """A layer as a user might write it: each neighbour passes a gate that both ends set."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="mean")
        self.gate, self.value = nn.Linear(2 * width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return x + self.propagate(edge_index, x=x, value=self.value(x))

    def message(self, x_i: Tensor, x_j: Tensor, value_j: Tensor) -> Tensor:
        return self.gate(torch.cat([x_i, x_j], dim=-1)).sigmoid() * value_j


class DistanceAttention(pyg.MessagePassing):
    """Another: a node attends to the neighbours that are most like it."""

    def __init__(self, width: int) -> None:
        super().__init__(aggr="sum")
        self.lin = nn.Linear(width, width)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.propagate(edge_index, h=self.lin(x))

    def message(self, h_i: Tensor, h_j: Tensor, index: Tensor, size_i: int) -> Tensor:
        return softmax(-(h_i - h_j).square().mean(dim=-1, keepdim=True), index, num_nodes=size_i) * h_j


def _plainly(layer: Any, x: Tensor, *rest: Any) -> Tensor:
    return layer(x, *rest)


def _with_first_features(layer: Any, x: Tensor, *rest: Any) -> Tensor:
    return layer(x, x, *rest)


def _as_pair(layer: Any, x: Tensor, *rest: Any) -> Tensor:
    return layer((x, x), *rest)


def _by_type(layer: Any, x: Tensor, edges: dict[Any, Tensor]) -> Tensor:
    out = layer({"a": x, "b": x}, edges)
    return out["a"] + out["b"]


class _Called(Bound):
    def __init__(self, calling: Calling, layer: Any, *rest: Any) -> None:
        super().__init__(layer, *rest)
        self.calling = calling

    def forward(self, x: Tensor) -> Tensor:
        return self.calling(self.layer, x, *self.graph)


class _Applied(Applied):
    def __init__(self, method: Method, case: "Case") -> None:
        layer = with_options(case.layer, **{"cached": True} if hasattr(case.layer, "cached") else {})
        parameters = list(layer.parameters())
        first = case.rest[0]
        super().__init__(method(layer), parameters, torch.empty(0) if isinstance(first, dict) else first)
        self._case, self._rest = case, copy.deepcopy(case.rest if isinstance(first, dict) else case.rest[1:])

    def forward(self, x: Tensor) -> Tensor:
        return self._case.calling(self.layer, x, *(self.graph if self.graph[0].numel() else ()), *self._rest)


class Case(NamedTuple):
    layer: nn.Module
    rest: tuple[Any, ...]  # the arguments after the features
    calling: Calling = _plainly


def case_of(name: str, given: Inputs) -> Case:
    width, edges = given.width, (given.edge_index,)
    match name:
        case "GAT edge features":
            return Case(
                pyg.GATConv(width, width // HEADS, HEADS, edge_dim=EDGE_WIDTH), (*edges, given.edge_attr)
            )
        case "GAT pair":
            return Case(pyg.GATConv((width, width), width // HEADS, HEADS), edges, _as_pair)
        case "GCNII":
            return Case(convolution("GCN2Conv", given)[0], edges, _with_first_features)
        case "GraphSAGE max":
            return Case(pyg.SAGEConv(width, width, aggr="max"), edges)
        case "Hetero GATv2":
            relations = given.by_type[1]
            layers = {
                kind: pyg.GATv2Conv(width, width // HEADS, HEADS, add_self_loops=False) for kind in relations
            }
            return Case(pyg.HeteroConv(layers), (relations,), _by_type)
        case "own: gated":
            return Case(Gated(width), edges)
        case "own: distance attention":
            return Case(DistanceAttention(width), edges)
    stock = {"LightGCN": "LGConv", "APPNP": "APPNP", "GraphConv": "GraphConv"}.get(name, f"{name}Conv")
    layer, (_, *rest) = convolution(stock, given)
    return Case(layer, tuple(rest))


def _prepared(name: str, case: Case, nodes: int) -> Case:
    """With self-loops and normalisation done ahead of the calls, and the edges sorted by target."""
    layer: Any = case.layer
    edges, *features = case.rest
    if isinstance(edges, dict):
        relations = {kind: sort_edge_index(each, sort_by_row=False) for kind, each in edges.items()}
        return case._replace(layer=copy.deepcopy(layer), rest=(relations,))
    options, data = {}, features[0] if features else None
    if name in ("LightGCN", "APPNP", "GCNII"):
        (edges, data), options = (
            gcn_norm(edges, None, nodes, add_self_loops=name != "LightGCN"),
            {"normalize": False},
        )
    elif getattr(layer, "add_self_loops", False):
        (edges, data), options = add_self_loops(edges, data, "mean", nodes), {"add_self_loops": False}
    edges, data = sort_edge_index(edges, data, sort_by_row=False)
    if name == "Cheb":  # it has no option for this
        laplacian = sort_edge_index(*layer.__norm__(edges, nodes, None, "sym"), sort_by_row=False)
        options["__norm__"] = partial(_constant, laplacian)  # type: ignore[assignment]
    return case._replace(
        layer=with_options(layer, **options), rest=(edges,) if data is None else (edges, data)
    )


def _constant(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _dgl_graph(edge_index: Tensor, nodes: int) -> Any:
    graph = installed_dgl().graph(tuple(edge_index.int()), num_nodes=nodes)
    graph.create_formats_()
    return graph


def _attended(graph: Any, scores: Tensor, values: Tensor) -> Tensor:
    ops = installed_dgl().ops
    return ops.u_mul_e_sum(graph, values, ops.edge_softmax(graph, scores)).flatten(1)


def _gatv2_on_dgl(layer: Any, x: Tensor, graph: Any) -> Tensor:
    sources, targets = (lin(x).unflatten(1, (HEADS, -1)) for lin in (layer.lin_l, layer.lin_r))
    hidden = functional.leaky_relu(installed_dgl().ops.u_add_v(graph, sources, targets), layer.negative_slope)
    return _attended(graph, (hidden * layer.att).sum(-1, keepdim=True), sources) + layer.bias


def _gat_on_dgl(layer: Any, x: Tensor, graph: Any, edge_attr: Tensor | None = None) -> Tensor:
    sources = (layer.lin or layer.lin_src)(x).unflatten(1, (HEADS, -1))
    targets = sources if layer.lin else layer.lin_dst(x).unflatten(1, (HEADS, -1))
    scores = installed_dgl().ops.u_add_v(
        graph, (sources * layer.att_src).sum(-1), (targets * layer.att_dst).sum(-1)
    )
    if edge_attr is not None:
        scores = scores + (layer.lin_edge(edge_attr).unflatten(1, (HEADS, -1)) * layer.att_edge).sum(-1)
    return (
        _attended(graph, functional.leaky_relu(scores, layer.negative_slope)[..., None], sources) + layer.bias
    )


def _transformer_on_dgl(layer: Any, x: Tensor, graph: Any) -> Tensor:
    query, key, value = (
        lin(x).unflatten(1, (HEADS, -1)) for lin in (layer.lin_query, layer.lin_key, layer.lin_value)
    )
    scores = installed_dgl().ops.u_dot_v(graph, key, query) / layer.out_channels**0.5
    return _attended(graph, scores, value) + layer.lin_skip(x)


def _gine_on_dgl(layer: Any, x: Tensor, graph: Any, edge_attr: Tensor) -> Tensor:
    ops = installed_dgl().ops
    return layer.nn(
        ops.copy_e_sum(graph, ops.u_add_e(graph, x, layer.lin(edge_attr)).relu_()) + (1 + layer.eps) * x
    )


def _rgcn_on_dgl(layer: Any, x: Tensor, graphs: list[Any]) -> Tensor:
    out = torch.addmm(layer.bias, x, layer.root)
    for graph, weight in zip(graphs, layer.weight, strict=True):
        out = torch.addmm(out, installed_dgl().ops.copy_u_mean(graph, x), weight)
    return out


def _sage_max_on_dgl(layer: Any, x: Tensor, graph: Any) -> Tensor:
    return layer.lin_l(installed_dgl().ops.copy_u_max(graph, x).nan_to_num(neginf=0)) + layer.lin_r(x)


def _gated_on_dgl(layer: Any, x: Tensor, graph: Any) -> Tensor:
    ops, (own, other) = installed_dgl().ops, layer.gate.weight.chunk(2, dim=1)
    gates = ops.u_add_v(graph, x @ other.t(), functional.linear(x, own, layer.gate.bias)).sigmoid_()
    return x + ops.u_mul_e_mean(graph, layer.value(x), gates)


def _distance_on_dgl(layer: Any, x: Tensor, graph: Any) -> Tensor:
    h = layer.lin(x)
    return _attended(graph, -installed_dgl().ops.u_sub_v(graph, h, h).square().mean(-1, keepdim=True), h)


def _hetero_on_dgl(layer: Any, x: Tensor, graphs: list[Any]) -> Tensor:
    first, second = (
        _gatv2_on_dgl(conv, x, graph) for conv, graph in zip(layer.convs.values(), graphs, strict=True)
    )
    return first + second


_ON_DGL: dict[str, Calling] = {
    "GATv2": _gatv2_on_dgl,
    "Transformer": _transformer_on_dgl,
    "GAT edge features": _gat_on_dgl,
    "GAT pair": _gat_on_dgl,
    "GINE": _gine_on_dgl,
    "GraphSAGE max": _sage_max_on_dgl,
    "own: gated": _gated_on_dgl,
    "own: distance attention": _distance_on_dgl,
}


def _on_dgl(name: str, prepared: Case, nodes: int) -> Bound:
    layer: Any = copy.deepcopy(prepared.layer)
    edges, *data = prepared.rest
    if name == "Hetero GATv2":
        return _Called(_hetero_on_dgl, layer, [_dgl_graph(each, nodes) for each in edges.values()])
    if name == "RGCN":
        graphs = [_dgl_graph(edges[:, data[0] == relation], nodes) for relation in range(RELATIONS)]
        return _Called(_rgcn_on_dgl, layer, graphs)
    graph, ops = _dgl_graph(edges, nodes), installed_dgl().ops
    if name in _ON_DGL:
        return _Called(_ON_DGL[name], layer, graph, *data)
    # The rest sum their neighbours. DGL is fastest without weights, so they scale as its own layers do.
    scale = degree(edges[1], nodes).clamp(min=1).rsqrt()[:, None]
    after = -scale if name == "Cheb" else scale
    if name == "GraphConv":
        layer.propagate = lambda _, x, **__: ops.copy_u_sum(graph, x[0])
    else:
        layer.propagate = lambda _, x, **__: ops.copy_u_sum(graph, x * scale) * after
    return _Called(prepared.calling, layer, *prepared.rest)


def everyone_on(name: str, given: Inputs, methods: dict[str, Method], compiles: bool) -> dict[str, nn.Module]:
    """Each a function of the features. A method gets the plain edges, and any `cached=True`."""
    case = case_of(name, given)
    prepared = _prepared(name, case, given.nodes)
    models: dict[str, nn.Module] = {label: _Applied(method, case) for label, method in methods.items()}
    models[PYG_DEFAULT] = _Called(case.calling, copy.deepcopy(case.layer), *case.rest)
    models[PYG_PREPARED] = _Called(prepared.calling, prepared.layer, *prepared.rest)
    if name in (
        "GraphConv",
        "LightGCN",
        "APPNP",
        "GCNII",
        "GraphSAGE max",
    ):  # the others turn CSR back into edges
        edges, *weights = prepared.rest
        adjacency = csr_adjacency(edges, weights[0] if weights else None, given.nodes)
        models[PYG_CSR] = _Called(prepared.calling, copy.deepcopy(prepared.layer), adjacency)
    if compiles:
        models[COMPILED] = compiled(
            _Called(prepared.calling, *copy.deepcopy((prepared.layer, *prepared.rest)))
        )
    if installed_dgl():
        models[DGL] = _on_dgl(name, prepared, given.nodes)
    return models
