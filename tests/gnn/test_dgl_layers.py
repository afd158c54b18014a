import copy
import pickle

import pytest
import torch
from torch import nn

from workbench import gnn

dgl = pytest.importorskip("dgl", reason="DGL 1.1.3 has no wheel for this Python or platform")
import dgl.nn as dglnn  # noqa: E402

ANY = {"allow_zero_in_degree": True}
ON_BLOCKS = {
    **{
        f"gcn {norm}": lambda a, b, norm=norm: dglnn.GraphConv(a, b, norm, activation=torch.tanh, **ANY)
        for norm in ("both", "left", "right", "none")
    },
    "gin": lambda a, b: dglnn.GINConv(
        nn.Sequential(nn.Linear(a, b), nn.Tanh()), init_eps=0.2, learn_eps=True
    ),
    "gin mean": lambda a, b: dglnn.GINConv(None, "mean", learn_eps=True, activation=torch.tanh),
    "sage": lambda a, b: dglnn.SAGEConv(
        a, b, "mean", feat_drop=0.3, activation=torch.tanh, norm=nn.LayerNorm(b)
    ),
    "gat": lambda a, b: dglnn.GATConv(a, b, 1, **ANY),
    "gat heads": lambda a, b: dglnn.GATConv(
        a, b, 3, 0.2, 0.4, 0.1, residual=True, activation=torch.tanh, **ANY
    ),
}
LAYERS = ON_BLOCKS | {
    "sgc": lambda a, b: dglnn.SGConv(a, b, k=2, **ANY),
    "sgc norm": lambda a, b: dglnn.SGConv(a, b, k=2, norm=torch.tanh, **ANY),
    "tag": lambda a, b: dglnn.TAGConv(a, b, k=3, activation=torch.tanh),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("widths", [(5, 19), (70, 3)])
def test_messy_graph(assert_matches, messy_edges, name, widths):
    x, graph = torch.randn(40, widths[0], requires_grad=True), dgl.graph(tuple(messy_edges()), num_nodes=40)
    assert_matches(LAYERS[name](*widths), lambda layer: layer(graph, x), [x])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("learned", [False, True])
def test_edge_weights(assert_matches, messy_edges, name, learned):
    x, graph = torch.randn(40, 6, requires_grad=True), dgl.graph(tuple(messy_edges().int()), num_nodes=40)
    weights = (torch.rand(graph.num_edges()) + 0.1).requires_grad_(learned)
    handled = not (learned and name.startswith("gat"))
    assert_matches(
        LAYERS[name](6, 4),
        lambda layer: layer(graph, x, edge_weight=weights),
        [x, weights],
        rewritten=handled,
    )


@pytest.mark.parametrize("name", LAYERS)
def test_no_edges(assert_matches, name):
    x, graph = torch.randn(4, 6, requires_grad=True), dgl.graph(([], []), num_nodes=4)
    assert_matches(LAYERS[name](6, 4), lambda layer: layer(graph, x), [x])


@pytest.mark.parametrize("name", ON_BLOCKS)
def test_blocks(assert_matches, name):
    block = dgl.create_block((torch.randint(30, (60,)), torch.randint(8, (60,))), 30, 9)
    x = torch.randn(30, 6, requires_grad=True)
    assert_matches(LAYERS[name](6, 4), lambda layer: layer(block, x), [x])


def test_relations_of_a_heterogeneous_graph(assert_matches):
    ends = {("user", "buys", "item"): ([0, 1, 2], [1, 1, 0]), ("shop", "sells", "item"): ([0, 0], [0, 1])}
    graph, x = (
        dgl.heterograph(ends),
        {"user": torch.randn(3, 6), "item": torch.randn(2, 6), "shop": torch.randn(1, 6)},
    )
    model = dglnn.HeteroGraphConv({"buys": dglnn.SAGEConv(6, 4, "mean"), "sells": dglnn.GraphConv(6, 4)})
    assert_matches(model, lambda net: net(graph, x)["item"])


def test_zero_in_degree_is_refused_as_in_dgl():
    with pytest.raises(dgl.DGLError, match="0-in-degree"):
        gnn.optimize(dglnn.GraphConv(2, 2))(dgl.graph(([0], [1])), torch.randn(2, 2))


def test_a_graph_changed_in_place_is_prepared_again(messy_edges):
    graph, x, layer = (
        dgl.graph(tuple(messy_edges()), num_nodes=40),
        torch.randn(40, 6),
        LAYERS["gcn both"](6, 4),
    )
    fast = gnn.optimize(layer)
    fast(graph, x)
    graph.remove_edges(torch.tensor([0]))
    graph.add_edges([39], [38])
    for other in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        torch.testing.assert_close(other(graph, x), layer(graph, x))


def test_cached_sgc_keeps_its_first_input(messy_edges):
    graph, layer = dgl.graph(tuple(messy_edges()), num_nodes=40), dglnn.SGConv(6, 4, 2, cached=True, **ANY)
    fast = gnn.optimize(layer)
    for x in torch.randn(2, 40, 6):
        torch.testing.assert_close(fast(graph, x), layer(graph, x))


@pytest.mark.parametrize("make", [lambda: dglnn.SAGEConv(8, 2, "pool"), lambda: dglnn.EdgeConv(8, 2)])
def test_other_layers_are_traced(messy_edges, make):
    graph, x = dgl.graph(tuple(messy_edges()), num_nodes=40).add_self_loop(), torch.randn(40, 8)
    fast = gnn.optimize(layer := make(), race=False)
    torch.testing.assert_close(fast(graph, x), layer(graph, x))
    assert gnn.explain(fast).choice[0] == "traced"


def test_a_graph_restricted_to_csc_runs_as_before(messy_edges):
    graph, x = dgl.graph(tuple(messy_edges()), num_nodes=40).formats("csc"), torch.randn(40, 8)
    layer = dgl.nn.SAGEConv(8, 8, "mean")
    fast = gnn.optimize(layer)
    torch.testing.assert_close(fast(graph, x), layer(graph, x))
    assert "COO" in gnn.explain(fast).reason[0]
