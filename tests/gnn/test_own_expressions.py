"""Scalars, differences and element-wise products in the IR, predicted times, and `gnn.layer`."""

import copy
import pickle

import pytest
import torch
import torch_geometric.nn as pyg
from torch.testing import assert_close
from torch_geometric.utils import remove_self_loops

from workbench import WorkbenchError, gnn
from workbench.gnn import ir

A, B, D = ir.adjacency("A"), ir.adjacency("B", weighted=True), ir.diagonal("D")
H, G, W, V, c = ir.features("H"), ir.features("G"), ir.weight("W"), ir.weight("V"), ir.scalar("c")
FORMULAS = [
    "(0.9 * D @ A @ D @ H + 0.1 * G) @ W",
    "((1 + c) * H + A @ H) @ W",
    "(D - A) @ H @ W / 4",
    "H @ (W - 2 * V) - -B @ (c * H) @ W",
    "B @ H - (1 - c) * B @ G",
    "(A @ H @ W) * (G @ V) * 3 + (H * H) @ W",
    "c * c * A @ B @ H - 0.5 * (4 * H)",
    "2 * H @ W",
]


def operands():
    links, dense = (torch.rand(2, 9, 9) < 0.4).float(), {"H": (9, 6), "G": (9, 6), "W": (6, 4), "V": (6, 4)}
    given = {
        name: torch.randn(shape, requires_grad=True) for name, shape in (dense | {"D": (9,), "c": ()}).items()
    }
    return given | {"A": links[0], "B": links[1] * torch.rand(9, 9)}


@pytest.mark.parametrize("formula", FORMULAS)
def test_every_candidate_and_the_layer_compute_the_formula(formula):
    expression, given = eval(formula), operands()
    expected = eval(formula, given | {"D": given["D"].diag()})
    used = {leaf.name: given[leaf.name] for leaf in ir.leaves_of(expression) if leaf.name in given}
    used |= {name: used[name].to_sparse() for name in used.keys() & {"A", "B"}}
    wanted, layer = [each for each in used.values() if each.requires_grad], gnn.layer(expression)
    right = torch.autograd.grad(expected.sin().sum(), wanted)
    for run in [*(candidate.run for candidate in gnn.candidates(expression, prune=False)[:60]), layer]:
        actual = run(**used)
        assert_close(
            [actual, *torch.autograd.grad(actual.sin().sum(), wanted)],
            [expected, *right],
            rtol=1e-3,
            atol=1e-3,
        )
    for name in gnn.explain(layer).candidates[0]:
        forced = gnn.layer(expression, selector=lambda *_, name=name: name)
        with torch.no_grad():
            assert_close([forced(**used), forced(**used)], [expected] * 2, rtol=1e-4, atol=1e-4)


def test_a_difference_still_shares_one_sparse_product():
    assert min(candidate.primitives["spmm"] for candidate in gnn.candidates(A @ H - 2 * A @ G)) == 1


def test_predicted_times_follow_the_widths_the_graph_and_the_mode():
    def times_ms(**options):
        return {each.text: each.predicted_ms for each in gnn.candidates(A @ H @ W, **options)}

    rising, falling = times_ms(widths={"in": 8, "out": 512}), times_ms(widths={"in": 512, "out": 8})
    assert (min(rising, key=rising.get), min(falling, key=falling.get)) == ("(A H) W", "A (H W)")
    for more in ({"edges": 10**7}, {"training": True}):
        assert all(times_ms(**more)[text] > usual for text, usual in times_ms().items())


def test_a_layer_equals_pygs_gcn_and_keeps_its_graph(messy_edges):
    x, edges = torch.randn(40, 6), remove_self_loops(messy_edges())[0]
    options = {"widths": {"in": 6, "out": 4}, "bias": True, "degree_powers": {"D": -0.5}, "self_loops": True}
    layer, theirs, weights = (
        gnn.layer(D @ B @ D @ H @ W, **options),
        pyg.GCNConv(6, 4),
        torch.rand(edges.shape[1]),
    )
    theirs.load_state_dict({"lin.weight": layer.learned["W"].t(), "bias": layer.bias.data.uniform_()})
    for _ in range(2):
        assert_close(layer(x, edges, weights), theirs(x, edges, weights))
        prepared = layer._engine.graphs[0]
        assert_close(layer(H=x, B=(edges.clone(), weights)), theirs(x, edges, weights))
        assert layer._engine.graphs[0] is prepared
        weights.numpy()[3], edges.numpy()[:, 0] = 5, (38, 39)
    assert_close(
        *(
            torch.autograd.grad(m(x, edges, weights.requires_grad_()).sin().sum(), weights)
            for m in (layer, theirs)
        )
    )
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), gnn.optimize(layer)):
        assert_close(duplicate(x, edges), theirs(x, edges))
    assert_close(*(torch.func.grad(lambda x, m=m: m(x, edges).sin().sum())(x) for m in (layer, theirs)))
    assert_close(layer.double()(x.double(), edges), theirs.double()(x.double(), edges))


def test_learned_scalars_heads_and_more_widths(messy_edges):
    x, edges = torch.randn(40, 6), messy_edges()
    deep = ((1 + c) * H + A @ H) @ ir.weight("U", "in", "hidden") @ ir.weight("V", "hidden", "out")
    layer = gnn.layer(deep, widths={"in": 6, "hidden": 9, "out": 2}, scalars={"c": 0.5})
    expected = (1.5 * x + pyg.SimpleConv()(x, edges)) @ layer.learned["U"] @ layer.learned["V"]
    assert_close(out := layer(x, edges), expected, rtol=1e-4, atol=1e-4)
    out.sum().backward()
    assert all(parameter.grad.any() for parameter in layer.parameters())
    HW = H @ ir.weight("W", per_head=True)
    attention = ir.attention(A, HW @ ir.weight("a", "out", "2", per_head=True)) @ HW
    layer, theirs = (
        gnn.layer(attention, widths={"in": 6, "out": 4}, heads=3),
        pyg.GATConv(6, 4, 3, add_self_loops=False, bias=False),
    )
    source, target = layer.learned["a"].view(4, 3, 2).permute(2, 1, 0)[:, None]
    theirs.load_state_dict({"lin.weight": layer.learned["W"].t(), "att_src": source, "att_dst": target})
    assert_close(layer(x, edges), theirs(x, edges))


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda x, e: A + 1, "not from a int"),
        (lambda x, e: H * float("nan"), "finite"),
        (lambda x, e: H / G, "divided only by a number"),
        (lambda x, e: gnn.candidates(A * H), "cannot be computed"),
        (lambda x, e: gnn.candidates(H @ W, widths={"hidden": 3}), "hidden"),
        (lambda x, e: gnn.layer("A H"), "takes an expression"),
        (lambda x, e: gnn.layer(H), "computes nothing"),
        (lambda x, e: gnn.layer(H @ W, widths={"in": 3}), "lacks 'out'"),
        (lambda x, e: gnn.layer(D @ H, degree_powers={"D": 1}), "needs an adjacency"),
        (lambda x, e: gnn.layer(A @ H @ W)(x, e), "The operands are"),
        (lambda x, e: gnn.layer(A @ H @ W, widths={"in": 5, "out": 2})(x, e), "do not fit"),
        (lambda x, e: gnn.layer(D @ A @ H)(x, e, D=torch.ones(39)), "do not fit"),
        (lambda x, e: gnn.layer(A @ H)(x[:9], e), "out of range"),
        (lambda x, e: gnn.layer(A @ H)(x, e, torch.ones(e.shape[1])), "weighted=True"),
        (lambda x, e: gnn.layer(B @ H)(x, e, torch.ones(3)), "a weight of"),
        (lambda x, e: gnn.layer(A @ H)(x, e.float()), "must be an edge_index"),
    ],
)
def test_mistakes_are_named(messy_edges, mistake, cause):
    with pytest.raises(WorkbenchError, match=cause):
        mistake(torch.randn(40, 6), messy_edges())
