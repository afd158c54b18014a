"""Each layer as PyG, DGL and we run it, with the same weights. None of them times or grades itself."""

import copy
import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
import torch_geometric.nn as pyg
from torch import Tensor, nn
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, sort_edge_index

from workbench.core.agreement import relative_error, snapshot
from workbench.gnn.layers.engine import Decision, Policy
from workbench.gnn.rewriting import optimize_with
from workbench.gnn.study.setup import COMPILED, DGL, OURS, PYG_CSR, PYG_DEFAULT, PYG_PREPARED, Graph, Method

_SGC_HOPS, _TAG_HOPS = 2, 3
_KINKED = ("GAT", "GIN", "max")
_WITH_LOOPS = ("GCN", "GAT", "SGC", "SGC uncached")


class Bound(nn.Module):
    """A layer with its graph: a function of the features alone."""

    def __init__(self, layer: Any, *graph: Any, is_dgl: bool = False) -> None:
        super().__init__()
        self.layer, self.graph, self.is_dgl = layer, graph, is_dgl

    @property
    def decision(self) -> Decision:
        """What an optimized layer chose at its last call."""
        return self.layer._engine.decision

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(*self.graph, x).flatten(1) if self.is_dgl else self.layer(x, *self.graph)


class Applied(Bound):
    """What a method made of a layer, on its own copy of the edges. Its parameters are that layer's."""

    def __init__(self, fast: Any, parameters: list[nn.Parameter], edge_index: Tensor) -> None:
        super().__init__(None, edge_index.clone())
        vars(self)["layer"] = fast  # not a submodule, whose parameters could be others or in another order
        self.weights, self._edge_index = nn.ParameterList(parameters), edge_index

    @property
    def has_changed_edges(self) -> bool:
        return not torch.equal(self.graph[0], self._edge_index)


@dataclass(frozen=True)
class Cell:
    layer: str
    graph: Graph
    width_in: int
    width_out: int

    @property
    def labels(self) -> dict[str, str]:
        return {"layer": self.layer, **self.graph.labels, "widths": f"{self.width_in}->{self.width_out}"}

    @property
    def warmup(self) -> int:
        """Small cells take a few calls to settle; large ones are warm after the call that checks them."""
        floats = self.graph.edge_index.shape[1] * max(self.width_in, self.width_out)
        return 4 if floats < 2**23 else 0


def pyg_layer(layer: str, width_in: int, width_out: int) -> nn.Module:
    """With PyG's default settings, but for SGC's cache, which is what sets "SGC" apart."""
    if layer == "GIN":
        return pyg.GINConv(
            nn.Sequential(nn.Linear(width_in, width_out), nn.ReLU(), nn.Linear(width_out, width_out))
        )
    if layer.startswith("SGC"):
        return pyg.SGConv(width_in, width_out, K=_SGC_HOPS, cached=layer == "SGC")
    if layer == "TAGCN":
        return pyg.TAGConv(width_in, width_out, K=_TAG_HOPS)
    return {"GCN": pyg.GCNConv, "GAT": pyg.GATConv, "GraphSAGE": pyg.SAGEConv}[layer](width_in, width_out)


def with_options(layer: nn.Module, **options: Any) -> nn.Module:
    changed = copy.deepcopy(layer)
    vars(changed).update(options)
    return changed


def csr_adjacency(edge_index: Tensor, weights: Tensor | None, nodes: int) -> Tensor:
    """The transposed adjacency with 32-bit indices, which MKL takes without a conversion."""
    order = torch.argsort(edge_index[1] * nodes + edge_index[0])
    indptr = torch.bincount(edge_index[1] + 1, minlength=nodes + 1).cumsum(0)
    values = torch.ones(len(order)) if weights is None else weights[order]
    with warnings.catch_warnings(action="ignore"):
        return torch.sparse_csr_tensor(indptr.int(), edge_index[0, order].int(), values, (nodes, nodes))


def as_csr(x: Tensor) -> Tensor:
    with warnings.catch_warnings(action="ignore"):
        return x.to_sparse_csr()


@lru_cache(maxsize=8)
def _pyg_graph(graph: Graph, layer: str) -> tuple[tuple[Any, ...], Tensor]:
    """The edges with whatever can be done ahead of the calls done, as an `edge_index` and as CSR."""
    edge_index, weights = graph.edge_index, None
    if layer in ("GCN", "TAGCN"):
        edge_index, weights = gcn_norm(edge_index, None, graph.nodes, add_self_loops=layer == "GCN")
    elif layer in _WITH_LOOPS:
        edge_index = sort_edge_index(add_self_loops(edge_index, num_nodes=graph.nodes)[0], sort_by_row=False)
    adjacency = csr_adjacency(edge_index, weights, graph.nodes)
    return (edge_index,) if weights is None else (edge_index, weights), adjacency


def _pyg_variants(cell: Cell, layer: nn.Module) -> dict[str, Bound]:
    """PyG as it comes, and at its best. Normalising ahead of the calls is what `cached=True` does."""
    variants = {PYG_DEFAULT: Bound(copy.deepcopy(layer), cell.graph.edge_index)}
    edges, adjacency = _pyg_graph(cell.graph, cell.layer)
    options = {"normalize": False} if cell.layer in ("GCN", "TAGCN") else {}
    if cell.layer in _WITH_LOOPS:
        options["add_self_loops"] = False
    if cell.layer in ("GCN", "GAT", "TAGCN"):
        variants[PYG_PREPARED] = Bound(with_options(layer, **options), *edges)
    if cell.layer != "GAT":  # PyG's attention has no sparse product; it would turn CSR back into edges
        variants[PYG_CSR] = Bound(with_options(layer, **options), adjacency)
    return variants


@cache
def installed_dgl() -> Any:
    """The module, or None where it is not installed."""
    if find_spec("dgl") is None:
        return None
    os.environ.setdefault("DGLBACKEND", "pytorch")
    import dgl.nn

    return dgl


@lru_cache(maxsize=6)
def dgl_graph(graph: Graph, loops: bool) -> Any:
    edge_index = add_self_loops(graph.edge_index, num_nodes=graph.nodes)[0] if loops else graph.edge_index
    # Sorted by target, DGL's per-edge data lies in the order in which its kernels read it.
    made = installed_dgl().graph(
        tuple(sort_edge_index(edge_index, sort_by_row=False).int()), num_nodes=graph.nodes
    )
    made.create_formats_()
    return made


def dgl_layer(cell: Cell, layer: Any) -> Bound:
    """DGL's layer with `layer`'s weights, its sparse formats built and its in-degree check off."""
    conv, widths, unchecked = (
        installed_dgl().nn,
        (cell.width_in, cell.width_out),
        {"allow_zero_in_degree": True},
    )
    match cell.layer:
        case "GCN":
            made, state = (
                conv.GraphConv(*widths, **unchecked),
                {"weight": layer.lin.weight.t(), "bias": layer.bias},
            )
        case "GAT":
            made = conv.GATConv(*widths, 1, **unchecked)
            state = {
                "fc.weight": layer.lin.weight,
                "attn_l": layer.att_src,
                "attn_r": layer.att_dst,
                "bias": layer.bias,
            }
        case "GIN":
            made = conv.GINConv(copy.deepcopy(layer.nn))
            state = made.state_dict()
        case "TAGCN":
            made = conv.TAGConv(*widths, k=_TAG_HOPS)
            state = {
                "lin.weight": torch.cat([lin.weight for lin in layer.lins], dim=1),
                "lin.bias": layer.bias,
            }
        case "GraphSAGE":
            made = conv.SAGEConv(*widths, "mean")
            state = {"fc_neigh.weight": layer.lin_l.weight, "fc_self.weight": layer.lin_r.weight}
            state["fc_self.bias"] = layer.lin_l.bias
        case _:
            made = conv.SGConv(*widths, k=_SGC_HOPS, cached=layer.cached, **unchecked)
            state = {"fc.weight": layer.lin.weight, "fc.bias": layer.lin.bias}
    made.load_state_dict(state)
    return Bound(made, dgl_graph(cell.graph, cell.layer in _WITH_LOOPS), is_dgl=True)


def compiled(model: Bound) -> nn.Module:
    """Widths are compiled in, and one compilation serves graphs of every size."""
    logging.getLogger("torch._dynamo").setLevel(logging.ERROR)  # it reports each break in RGCN's graph
    for tensor in model.graph:
        for each in tensor.values() if isinstance(tensor, dict) else [tensor]:
            torch._dynamo.maybe_mark_dynamic(each, 0 if each.is_floating_point() else each.dim() - 1)
    return _Compiled(model)


def largest_first(graphs: list[Graph]) -> list[Graph]:
    """torch.compile plans its threads for the first graph that it meets."""
    return sorted(graphs, key=lambda graph: -graph.edge_index.shape[1])


class _Compiled(nn.Module):
    def __init__(self, model: Bound) -> None:
        super().__init__()
        self.model: Any = torch.compile(model)

    def forward(self, x: Tensor) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return self.model(x)


def applied(method: Method, layer: nn.Module, *graphs: Tensor, **options: Any) -> list[Applied]:
    """The method, given a copy of the layer with these options, on each of the graphs."""
    own = with_options(layer, **options)
    parameters = list(own.parameters())
    fast = method(own)
    return [Applied(fast, parameters, edge_index) for edge_index in graphs]


def on_lasting_graph(cell: Cell, layer: nn.Module, method: Method) -> Bound:
    """On a plain `edge_index`; with `cached=True` where the layer has that option."""
    return applied(method, layer, cell.graph.edge_index, **{"cached": True} if cell.layer == "GCN" else {})[0]


def ours(cell: Cell, layer: nn.Module, policy: Policy) -> Bound:
    return on_lasting_graph(cell, layer, partial(optimize_with, policy=policy))


def everyone(cell: Cell, methods: dict[str, Method], compiles: bool = False) -> dict[str, nn.Module]:
    layer = pyg_layer(cell.layer, cell.width_in, cell.width_out)
    models: dict[str, nn.Module] = {
        name: on_lasting_graph(cell, layer, method) for name, method in methods.items()
    }
    if compiles:
        models[COMPILED] = compiled(_pyg_variants(cell, layer)[PYG_PREPARED])
    return {
        **models,
        **_pyg_variants(cell, layer),
        **({DGL: dgl_layer(cell, layer)} if installed_dgl() else {}),
    }


def on_dgl(cell: Cell, policy: Policy) -> dict[str, Bound]:
    """DGL's layer, optimized and as it is."""
    plain = dgl_layer(cell, pyg_layer(cell.layer, cell.width_in, cell.width_out))
    return {OURS: Bound(optimize_with(plain.layer, policy), *plain.graph, is_dgl=True), DGL: plain}


def dgls_composition(cell: Cell) -> str:
    """The association that DGL's source fixes for this layer: the paper's baseline."""
    by_width = "transform first" if cell.width_in > cell.width_out else "aggregate first"
    fixed = {
        "GAT": "reuse",
        "GIN": "aggregate first",
        "GCN": f"dynamic, {by_width}",
        "GraphSAGE": f"dynamic, {by_width}",
    }
    return fixed.get(cell.layer, "dynamic, aggregate first")


def smaller_width_composition(cell: Cell) -> str:
    """The plain rule: aggregate at the smaller width, with what can be precomputed precomputed."""
    widens = cell.width_in < cell.width_out
    order = "aggregate first" if widens else "transform first"
    return {"GAT": "folded" if widens else "reuse", "GIN": order}.get(cell.layer, f"precomputed, {order}")


def calls(
    models: dict[str, Any], x: Tensor, width_out: int, mode: str, for_x: bool = True
) -> dict[str, Callable[[], Any]]:
    """A forward pass, or one with the backward pass for the parameters and, if `for_x`, the features."""
    x = x.detach().requires_grad_(for_x and mode == "training")
    grad = torch.randn(len(x), width_out) if mode == "training" else None

    def call_of(model: Any) -> Callable[[], Any]:
        wanted = [x] * x.requires_grad + list(model.parameters())

        def infer() -> Tensor:
            with torch.no_grad():
                return model(x)

        def train() -> tuple[Tensor, ...]:
            out = model(x)
            return out.detach(), *torch.autograd.grad(out, wanted, grad)[: int(x.requires_grad)]

        return train if mode == "training" else infer

    return {name: call_of(model) for name, model in models.items()}


def check_for(layer: str, mode: str) -> Any:
    """Agreement within 1e-4. Only a gradient through ReLU or LeakyReLU may stray in a few rows.

    Among millions of units, rounding puts a few on the other side of the kink, in any two implementations.
    """

    def agree_but_for_kinks(actual: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> bool:
        difference, grad = actual[1] - expected[1], expected[1]
        typical_row = difference.abs().amax(dim=1).median() <= 1e-4 * grad.abs().amax(dim=1).median()
        overall = difference.norm() <= 1e-2 * grad.norm()
        return (
            bool(typical_row and overall)
            and relative_error(snapshot(actual[0]), snapshot(expected[0])) <= 1e-4
        )

    return agree_but_for_kinks if mode == "training" and any(kind in layer for kind in _KINKED) else True
