"""`optimize` as a drop-in: sharing, staleness, fallbacks, errors, copies and threads."""

import copy
import gc
import io
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.testing import assert_close

from workbench import WorkbenchError, gnn


@pytest.fixture
def inputs(messy_edges):
    return torch.randn(40, 6), messy_edges()


def python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout


def test_parameters_are_shared_and_the_original_is_untouched(inputs):
    model = pyg.GCN(6, 8, 2, norm="batch_norm")
    fast = gnn.optimize(model).eval()
    fast(*inputs)
    assert [id(p) for p in fast.parameters()] == [id(p) for p in model.parameters()]
    assert list(fast.state_dict()) == list(model.state_dict())
    assert type(model.convs[0]) is pyg.GCNConv
    assert isinstance(fast.convs[0], pyg.GCNConv)
    assert all(module.training for module in model.modules())
    assert not gnn.explain(model).rewritten.any()
    fast.double()
    assert_close(fast(inputs[0].double(), inputs[1]), model.eval()(inputs[0].double(), inputs[1]))


def test_training_follows_the_original(inputs):
    def train(net):
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        torch.manual_seed(3)
        for _ in range(8):
            optimizer.zero_grad()
            net(*inputs).square().mean().backward()
            optimizer.step()
        return net.state_dict()

    model = pyg.GAT(6, 8, 2, heads=2, dropout=0.3)
    assert_close(train(gnn.optimize(copy.deepcopy(model))), train(model))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_edits_through_numpy_are_seen(messy_edges, mode):
    layer = pyg.GCNConv(6, 4)
    fast = gnn.optimize(layer)
    with mode():
        x, edges = torch.randn(9000, 6), messy_edges(9000, 40_000)
        weights = torch.rand(edges.shape[1])
        for array, place, value in (
            (edges.numpy(), (0, -1), 8999),
            (weights.numpy(), 7, 9.0),
            (x.numpy(), 0, 1.0),
        ):
            before = fast(x, edges, weights)
            array[place] = value
            assert not torch.equal(fast(x, edges, weights), before)
            assert_close(fast(x, edges, weights), layer(x, edges, weights))


def test_a_graph_prepared_in_inference_mode_serves_training(inputs):
    for dtype in (torch.float32, torch.float64):
        layers = [pyg.GATConv(6, 8), pyg.GCNConv(8, 8, cached=True), pyg.SAGEConv(8, 8)]
        model = pyg.Sequential("x, e", [(layer, "x, e -> x") for layer in layers]).to(dtype)
        x = inputs[0].to(dtype)
        fast = gnn.optimize(model)
        with torch.inference_mode():
            fast(x, inputs[1])
        grads = [torch.autograd.grad(net(x, inputs[1]).sum(), layers[0].lin.weight) for net in (fast, model)]
        assert_close(*grads, rtol=1e-4, atol=1e-4)


def test_changed_options_and_eps_are_seen(inputs):
    gin, gcn = pyg.GINConv(nn.Linear(6, 4)), pyg.GCNConv(6, 4)
    optimized = [gnn.optimize(gin), gnn.optimize(gcn)]
    for fast in optimized:
        fast(*inputs)
    gin.eps.fill_(2.0)
    gcn.add_self_loops = optimized[1].add_self_loops = False
    assert_close([fast(*inputs) for fast in optimized], [gin(*inputs), gcn(*inputs)])


@pytest.mark.parametrize("kind", [pyg.GCNConv, pyg.SGConv])
def test_cached_layers_keep_their_first_graph_until_reset(inputs, messy_edges, kind):
    layer, other = kind(6, 4, cached=True), (inputs[0], messy_edges())
    fast = gnn.optimize(layer)
    with torch.no_grad():
        assert_close(fast(*inputs), layer(*inputs))
        for net in (fast, copy.deepcopy(fast), gnn.optimize(layer)):
            assert_close(net(*other), layer(*inputs))
        fast.reset_parameters()
        layer.reset_parameters()
        assert_close(fast(*other), layer(*other))


def test_layers_share_a_graph_and_old_batches_are_let_go(inputs, messy_edges):
    fast = gnn.optimize(pyg.GCN(6, 8, 2))
    fast(*inputs)
    first, second = (weakref.ref(conv._engine.graphs[0].structure) for conv in fast.convs)
    assert first() is second()
    for _ in range(2):
        fast(inputs[0], messy_edges())
    gc.collect()
    assert first() is None


@pytest.mark.parametrize("kind", [pyg.GCNConv, pyg.GATConv, pyg.SAGEConv, pyg.TAGConv])
@pytest.mark.parametrize("bad", [40, -1, 2**32 + 1])
@pytest.mark.parametrize("row", [0, 1])
def test_an_index_out_of_range_is_an_error(inputs, kind, bad, row):
    fast = gnn.optimize(kind(6, 4))
    fast(*inputs)
    with pytest.raises(WorkbenchError, match="out of range"):
        fast(inputs[0][:20], inputs[1])
    inputs[1][row, 5] = bad
    with pytest.raises(WorkbenchError, match=r"Edge 5 .*out of range"):
        fast(*inputs)


@pytest.mark.parametrize(
    ("indptr", "columns"), [([0, 1, 2], [0, 7]), ([0, 5, 2], [0, 1]), ([0, 1, 9], [0, 1])]
)
def test_a_damaged_csr_matrix_is_an_error(indptr, columns):
    matrix = torch.sparse_csr_tensor(indptr, columns, [1.0, 1.0], (2, 2), check_invariants=False)
    for arguments in ((torch.randn(2, 2), matrix), (matrix, torch.tensor([[0], [1]]))):
        with pytest.raises(WorkbenchError, match="out of range"):
            gnn.optimize(pyg.GCNConv(2, 2))(*arguments)


def test_misfitting_inputs_get_the_librarys_error(inputs):
    (x, edges), fast = inputs, gnn.optimize(pyg.GCNConv(6, 4))
    for arguments in ((x[:, :5], edges), (x.double(), edges), (x, edges, torch.ones(3)), (x, edges.float())):
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            fast(*arguments)
    with pytest.raises(WorkbenchError, match=r"torch\.nn\.Module"):
        gnn.optimize("model.pt")


class Doubled(pyg.GCNConv):
    def forward(self, x, edge_index):
        return 2 * super().forward(x, edge_index)


def hooked():
    layer = pyg.GCNConv(6, 4)
    layer.register_message_forward_hook(lambda _layer, _inputs, out: 3 * out)
    return layer


def parametrized():
    layer = pyg.SAGEConv(6, 4)
    nn.utils.parametrizations.weight_norm(layer.lin_l)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: pyg.SAGEConv(6, 4, aggr="max"), "aggregation is max"),
        (lambda: pyg.GATConv(6, 4, edge_dim=2), "edge features"),
        (lambda: pyg.GATv2Conv(6, 4), "not worth tracing"),
        (lambda: Doubled(6, 4), "not worth tracing"),
        (hooked, "hooks"),
        (parametrized, "linear part"),
    ],
)
def test_unhandled_layers_run_as_before(assert_matches, inputs, make, reason):
    assert reason in assert_matches(make(), lambda layer: layer(*inputs), rewritten=False).reason[0]


def test_unhandled_calls_run_as_before(inputs):
    (x, edges), gat, gcn = inputs, pyg.GATConv(6, 4), pyg.GCNConv(6, 4)
    fast = gnn.optimize(gat)
    assert_close(fast(x, edges, return_attention_weights=True), gat(x, edges, return_attention_weights=True))
    assert "attention weights" in gnn.explain(fast).reason[0]
    fast = gnn.optimize(gcn)
    assert_close(fast(x.expand(2, -1, -1), edges), gcn(x.expand(2, -1, -1), edges))
    assert_close(*(torch.func.grad(lambda x, net=net: net(x, edges).sum())(x) for net in (fast, gcn)))
    with torch.autocast("cpu"):
        assert_close(fast(x, edges), gcn(x, edges))
    assert_close(torch.compile(fast, backend="eager")(x, edges), gcn(x, edges))


def test_lazy_sequential_and_heterogeneous_models(inputs):
    layers = [(pyg.SAGEConv((-1, -1), 8), "x, e -> x"), nn.ReLU(), (pyg.GCNConv(-1, 3), "x, e -> x")]
    model = pyg.Sequential("x, e", layers)
    fast = gnn.optimize(model)
    for _ in range(2):
        assert_close(fast(*inputs), model(*inputs))
    assert gnn.explain(fast).choice.all()

    kinds = [("a", "to", "b"), ("b", "to", "a")]
    model = pyg.to_hetero(pyg.GraphSAGE(6, 8, 2), (["a", "b"], kinds))
    fast, arguments = gnn.optimize(model), (dict.fromkeys("ab", inputs[0]), dict.fromkeys(kinds, inputs[1]))
    assert_close(fast(*arguments), model(*arguments))
    assert gnn.explain(fast).choice.all()


def test_copies_and_saved_models_work(inputs, tmp_path):
    fast = gnn.optimize(pyg.GAT(6, 8, 2))
    expected = fast(*inputs)
    duplicate = copy.deepcopy(fast)
    torch.save((fast, inputs, expected), tmp_path / "fast.pt")
    nn.init.zeros_(fast.convs[0].lin.weight)
    assert_close(duplicate(*inputs), expected)
    assert_close(gnn.optimize(duplicate)(*inputs), expected)
    buffer = io.BytesIO()
    torch.save(duplicate.state_dict(), buffer)
    fast.load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))
    assert_close(fast(*inputs), expected)
    loading = (
        f"import torch; net, inputs, out = torch.load({str(tmp_path / 'fast.pt')!r}, weights_only=False)"
    )
    assert python(f"{loading}; print(torch.allclose(net(*inputs), out, atol=1e-5))") == "True\n"


def test_threads_may_share_a_layer_and_results_repeat(messy_edges):
    layer, x = pyg.GATConv(32, 32), torch.randn(2000, 32)
    fast, graphs = gnn.optimize(layer), [messy_edges(2000, 9000) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda edges: fast(x, edges), graphs * 5))
    assert_close(outs, [layer(x, edges) for edges in graphs] * 5)
    grads = [torch.autograd.grad(fast(x, graphs[0]).square().sum(), layer.lin.weight)[0] for _ in range(2)]
    assert torch.equal(*grads)


def test_thread_settings_survive_and_a_forked_child_still_runs():
    program = """
import os, sys, torch, torch_geometric.nn as pyg
from workbench import gnn
from workbench.gnn.kernels import dense
x, edges = torch.randn(3000, 64), torch.randint(3000, (2, 9000))
for threads in (1, 2):
    torch.set_num_threads(threads)
    gnn.optimize(pyg.GCNConv(64, 64))(x, edges)
    print(torch.get_num_threads(), end=" ", flush=True)
if os.fork() == 0:
    dense.gemm(x, x[:64])
    os._exit(0)
print(os.wait()[1], "dgl" in sys.modules)
"""
    assert python(program) == "1 2 0 False\n"


def test_explain_lists_costs_and_follows_the_widths(messy_edges):
    model = pyg.Sequential("x, e", [(pyg.GCNConv(8, 256), "x, e -> x"), (pyg.GCNConv(256, 8), "x, e -> x")])
    fast = gnn.optimize(model)
    assert gnn.explain(fast).candidates.map(len).tolist() == [4, 4]
    fast(torch.randn(3000, 8), messy_edges(3000, 90_000))
    report = gnn.explain(fast)
    assert [choice.split(", ")[1] for choice in report.choice] == ["aggregate first", "transform first"]
    assert all(costs == sorted(costs) for costs in report.predicted_ms)
    assert gnn.explain(nn.Linear(2, 2)).empty


def test_edits_to_sparse_features_are_seen(messy_edges):
    layer, x, edges = pyg.GCNConv(30, 4), torch.randn(40, 30).relu().to_sparse_csr(), messy_edges()
    fast = gnn.optimize(layer)
    fast(x, edges)
    x.values().numpy()[7] = 100
    torch.testing.assert_close(fast(x, edges), layer(x.to_dense(), edges), rtol=1e-4, atol=1e-4)


def test_a_selector_of_ones_own_is_asked_once_and_obeyed(inputs):
    asked = []

    def dearest(predicted_ms, problem):
        asked.append((problem.width_in, problem.width_out))
        return max(predicted_ms, key=predicted_ms.get)

    layer = pyg.GCNConv(6, 4)
    fast = gnn.optimize(layer, selector=dearest)
    for _ in range(3):
        assert_close(fast(*inputs), layer(*inputs))
    report = gnn.explain(fast)
    assert asked == [(6, 4)] and report.choice[0] == report.candidates[0][-1]
    with pytest.raises(WorkbenchError, match="transform first"):
        gnn.optimize(layer, selector=lambda *_: "precomputed, transform frist")(*inputs)
    with pytest.raises(WorkbenchError, match="selector"):
        gnn.optimize(layer, selector="learned")
