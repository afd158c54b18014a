import pytest
import torch
from torch.nn import functional

from workbench import WorkbenchError, gnn
from workbench.gnn import expressions, ir, pruning

A, D, H, W = ir.adjacency("A"), ir.diagonal("D"), ir.features("H"), ir.weight("W")
V, U = ir.weight("V", "out", "last"), ir.weight("U")


def dense_value(expression, operands):
    """The expression read literally, on dense matrices."""
    if isinstance(expression, ir.Leaf):
        value = operands[expression.name].to_dense()
        return torch.diag(value) if expression.kind == "diagonal" else value
    parts = [dense_value(part, operands) for part in expression.parts]
    if isinstance(expression, ir.Barrier) and expression.function == "attention":
        logits = functional.leaky_relu(parts[1][:, 0] + parts[1][:, 1:], 0.2)
        return logits.masked_fill(parts[0] == 0, -torch.inf).softmax(1)
    if isinstance(expression, ir.Barrier):
        return getattr(functional, expression.function)(parts[0])
    return sum(parts) if isinstance(expression, ir.Sum) else torch.linalg.multi_dot(parts)


def random_operands(expression, nodes=9):
    widths = {"in": 5, "out": 7, "last": 3, "2": 2}

    def make(leaf):
        if leaf.kind == "sparse":
            links = ((torch.rand(nodes, nodes) < 0.3) | torch.eye(nodes, dtype=torch.bool)).float()
            return (links * torch.rand(nodes, nodes) if leaf.weighted else links).to_sparse_csr()
        shape = {"diagonal": [nodes], "features": [nodes, widths.get(leaf.width)]}.get(leaf.kind)
        return torch.randn(shape or [widths[leaf.depth], widths[leaf.width]], requires_grad=True)

    return {leaf.name: make(leaf) for leaf in ir.leaves_of(expression)}


EXPRESSIONS = {
    "gcn": expressions.gcn(),
    "gat": expressions.gat(),
    "gin": expressions.gin("in"),
    "sgc": expressions.sgc(weighted=True),
    "tagcn": expressions.tagcn(hops=2),
    "sage": expressions.sage(),
    "two layers": A @ ir.activation("tanh", D @ A @ H @ W) @ V,
    "two weights": A @ H @ W @ V,
    "two graphs": A @ H @ W + D @ ir.adjacency("B", weighted=True) @ H @ U,
    "shared aggregate": A @ H @ W + A @ H @ U,
    "residual": (A @ A @ H + H) @ W,
    "two diagonals": (D + ir.diagonal("C")) @ A @ H,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_every_candidate_equals_the_dense_formula(name):
    operands = random_operands(EXPRESSIONS[name])
    trained = [operand for operand in operands.values() if operand.requires_grad]
    expected = dense_value(EXPRESSIONS[name], operands)
    expected_grads = torch.autograd.grad(expected.square().sum(), trained)
    for candidate in gnn.candidates(EXPRESSIONS[name], prune=False):
        out = candidate.run(**operands)
        with torch.no_grad():
            inferred = candidate.run(**operands)
        results = (out, inferred, *torch.autograd.grad(out.square().sum(), trained))
        for got, wanted in zip(results, (expected, expected, *expected_grads), strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4 * float(wanted.detach().abs().max()))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_pruning_along_the_way_equals_pruning_at_the_end(name):
    everything = [candidate.tree for candidate in gnn.candidates(EXPRESSIONS[name], prune=False)]
    assert [candidate.tree for candidate in gnn.candidates(EXPRESSIONS[name])] == pruning.prune(everything)


def test_the_known_compositions_are_derived():
    def names(expression):
        return {candidate.name for candidate in gnn.candidates(expression)}

    orders = ("aggregate first", "transform first")
    assert names(expressions.gcn()) == {
        f"{how}, {order}" for how in ("dynamic", "precomputed") for order in orders
    }
    assert names(expressions.gat()) == {"reuse", "recompute", "folded", "folded, reuse"}
    assert names(expressions.gin()) == {*orders, *(f"self term merged, {order}" for order in orders)}
    tagcn = gnn.candidates(expressions.tagcn(hops=8))
    assert all(candidate.primitives["spmm"] == 8 for candidate in tagcn)  # propagated once, or Horner's form
    assert {f"precomputed, {order}" for order in orders} <= {candidate.name for candidate in tagcn}


def test_a_chain_of_weights_has_all_its_bracketings():
    assert len(gnn.candidates(A @ H @ W @ V, prune=False)) == 5  # the third Catalan number


def test_nothing_moves_across_a_barrier():
    texts = {candidate.text for candidate in gnn.candidates(A @ ir.activation("relu", H @ W), prune=False)}
    assert texts == {"A relu(H W)"}


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: A @ A, "cannot be computed"),
        (lambda: H @ V, "cannot be computed"),
        (lambda: H + H @ W, "cannot be computed"),
        (lambda: A @ ir.features("A"), "named A"),
        (lambda: A @ 2, "not from a int"),
        (lambda: "A H", "not a str"),
    ],
)
def test_bad_expressions(make, cause):
    with pytest.raises(WorkbenchError, match=cause):
        gnn.candidates(make())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"H": torch.ones(4, 5)}, "do not fit"),
        ({"D": torch.ones(3)}, "do not fit"),
        ({"W": torch.ones(6, 7)}, "do not fit"),
        ({"A": torch.eye(9)}, "sparse matrix"),
        ({"A": (2 * torch.eye(9)).to_sparse()}, "weighted=True"),
        ({"W": torch.ones(5, 7).double()}, "one dtype"),
        ({"X": torch.ones(1)}, "The operands are"),
    ],
)
def test_bad_operands(change, cause):
    for candidate in gnn.candidates(expressions.gcn()):
        with pytest.raises(WorkbenchError, match=cause):
            candidate.run(**random_operands(expressions.gcn()) | change)


def test_an_adjacency_with_bad_indices_is_an_error():
    (candidate, *_) = gnn.candidates(gnn.ir.adjacency("A") @ gnn.ir.features("H"))
    for adjacency in (
        torch.sparse_csr_tensor([0, 50_000_000, 1, 2], [0, 1], [1.0, 1.0], (3, 3), check_invariants=False),
        torch.sparse_coo_tensor([[0, 1], [4, 1]], [1.0, 1.0], (3, 3), check_invariants=False),
    ):
        with pytest.raises(WorkbenchError, match="out of range"):
            candidate.run(A=adjacency, H=torch.ones(3, 2))
