"""Traced layers against their originals. They must also have run, as a wrong one falls back."""

import copy
import gc
import io
import math
import random
import warnings
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_geometric.nn as pyg
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops, degree, scatter, softmax

from workbench import WorkbenchError, gnn
from workbench.gnn.fusion import running
from workbench.gnn.fusion.program import Place
from workbench.gnn.layers.tracing import functions, operators, trial
from workbench.gnn.study.convolutions import Inputs, convolution, convolution_names
from workbench.gnn.study.implementations import installed_dgl
from workbench.gnn.study.setup import TRACED_LAYERS
from workbench.gnn.study.traced_layers import case_of
from workbench.gnn.study.traced_speed import outputs_and_gradients
from workbench.gnn.tape import Tape

NODES, WIDTH = 40, 24


def traced(model):
    return gnn.optimize(model, race=False)


@pytest.fixture
def given(messy_edges):
    return Inputs(messy_edges(), NODES, WIDTH)


def assert_near(actual, expected):
    for found, right in zip(actual, expected, strict=True):
        assert type(found) is torch.Tensor
        assert_close(
            found, right, rtol=0, atol=1e-4 * float(right.detach().nan_to_num().abs().max()), equal_nan=True
        )


def assert_traced(layer, *inputs, reason="", fast=None):
    """In training, and in inference up to its replay. Returns the optimized layer."""
    fast, results = fast or traced(copy.deepcopy(layer)), []
    for model in (fast, layer):
        torch.manual_seed(1)
        outputs, gradients = outputs_and_gradients(model, inputs)
        if model is fast:
            report = gnn.explain(fast)
            assert report.choice.str.startswith("traced").all(), report.reason.tolist()
            assert all(reason in each if reason else not each for each in report.reason), (
                report.reason.tolist()
            )
        with torch.no_grad():
            results.append(
                [*outputs, gradients, *(out for _ in range(5) for out in trial.leaves_of(model(*inputs)))]
            )
    assert_near(*results)
    return fast


class Called(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.layer, self.calling = case.layer, case.calling

    def forward(self, *inputs):
        return self.calling(self.layer, *inputs)


class Own(pyg.MessagePassing):
    """With any message, and any code around `propagate`."""

    def __init__(self, message=lambda _, x_i, x_j, e: x_j * x_i, around=None, **options):
        super().__init__(**options)
        self.lin, self.wide, self.scale = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(2 * WIDTH, 7),
            nn.Parameter(torch.rand(WIDTH)),
        )
        self.function, self.around = message, around or (lambda _, x, send: send(x))

    def forward(self, x, edge_index, e=None):
        return self.around(self, x, lambda x: self.propagate(edge_index, x=x, e=e))

    def message(self, x_i, x_j, e):
        return self.function(self, x_i, x_j, e)


@pytest.mark.parametrize("name", TRACED_LAYERS)
def test_the_named_layers_are_fused_whole(given, name, monkeypatch):
    case, sizes, run_pass = case_of(name, given), [0], running._run_pass

    def noting(plan, stage, on, arrays):
        run_pass(plan, stage, on, arrays)
        ops = [plan.ops[number] for number in arrays]
        sizes.extend(op.size for op in ops if op.place == Place.EDGE and op.name not in ("input", "output"))

    monkeypatch.setattr(running, "_run_pass", noting)
    assert_traced(Called(case), given.x, *case.rest)
    assert max(sizes) <= 4  # a number for each head at most


@pytest.mark.slow
@pytest.mark.parametrize("name", convolution_names())
def test_every_convolution(given, name):
    try:
        layer, inputs = convolution(name, given)
        expected = outputs_and_gradients(layer.eval(), inputs)
    except ImportError as error:
        pytest.skip(f"PyG's own layer cannot run: {error}")
    with warnings.catch_warnings(action="ignore"):
        fast = traced(copy.deepcopy(layer))
    outputs, gradients = outputs_and_gradients(fast, inputs)
    assert_near([*outputs, gradients], [*expected[0], expected[1]])
    assert gnn.explain(fast).rewritten.all() == (name != "ARMAConv")


OPTIONS = {
    "dropout": lambda: pyg.GATv2Conv(WIDTH, 5, 3, dropout=0.4, share_weights=True, concat=False),
    "gate": lambda: pyg.TransformerConv(WIDTH, 5, 3, beta=True, dropout=0.2),
    "min": lambda: pyg.GraphConv(WIDTH, 8, aggr="min"),
    "mean": lambda: pyg.GraphConv(WIDTH, 2, aggr="mean"),
    "several": lambda: pyg.SAGEConv(WIDTH, 8, aggr=["max", "mean", "var", "softmax"]),
    "backwards": lambda: pyg.GATv2Conv(WIDTH, 8, flow="target_to_source"),
    "cached": lambda: pyg.APPNP(3, 0.2, dropout=0.3, cached=True),
    "many hops": lambda: pyg.SSGConv(WIDTH, 4, 0.1, K=70),
    "subclass": lambda: type("Mine", (pyg.GCNConv,), {})(WIDTH, 300),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(given, name):
    assert_traced(OPTIONS[name](), given.x, given.edge_index)


def test_ties_of_a_maximum_share_the_gradient_as_in_torch(given):
    assert_traced(pyg.SAGEConv(WIDTH, 4, aggr="max"), given.x.round().relu(), given.edge_index)


def test_a_pair_of_different_sizes_and_returned_attention(given):
    edges = given.edge_index[:, given.edge_index[1] < 33].int().long()
    layer, pair = pyg.GATConv((WIDTH, 5), 4, 2), (given.x, torch.randn(33, 5))
    fast = assert_traced(layer, pair, edges)
    assert_close(*(model(pair, edges, return_attention_weights=True) for model in (fast, layer)))
    assert gnn.explain(fast).choice[0] == "traced"


def test_linear_messages_are_reassociated(messy_edges):
    x, edges = torch.randn(3000, 8), messy_edges(3000, 90_000)
    widening, narrowing = traced(type("Mine", (pyg.GCNConv,), {})(8, 256)), traced(pyg.GraphConv(256, 8))
    narrowing(widening(x, edges), edges)
    choices = [gnn.explain(each).choice[0] for each in (widening, narrowing)]
    assert choices == ["traced, aggregate first", "traced, transform first"]


MESSAGES = {
    "more activations": lambda s, i, j, e: (
        F.selu(j) + F.mish(i) * F.relu6(4 * j) + F.hardtanh(i.contiguous()) * (i != j)
    ),
    "pieces": lambda s, i, j, e: (
        torch.mul(*j.chunk(2, dim=-1)) * torch.linalg.norm(i.split([3, 21], 1)[0], 1, 1, True)
    ),
    "activations": lambda s, i, j, e: (
        F.elu(j) + F.gelu(i) * F.silu(j) - F.softplus(3 * j, 2) + F.gelu(j, approximate="tanh")
    ),
    "arithmetic": lambda s, i, j, e: (
        (2 - j) ** 2 / (1 + i.abs()) + 1 / (j.square() + 1).sqrt() - (-i).exp().log()
    ),
    "choices": lambda s, i, j, e: (
        torch.where(i > j, i, j.clamp(-0.5, 0.5)) * (j >= 0)
        + torch.maximum(i, j).masked_fill(e[:, :1] < 0, 2)
    ),
    "norms": lambda s, i, j, e: (
        F.normalize(j) * (i - j).norm(dim=1, keepdim=True)
        + F.layer_norm(j, (WIDTH,), s.scale) * F.cosine_similarity(i, j)[:, None]
    ),
    "shapes": lambda s, i, j, e: (
        torch.stack([i[:, :5], j[:, 3:13:2]], 2).transpose(1, 2).softmax(-1).flatten(1).repeat(1, 2)
    ),
    "products": lambda s, i, j, e: (
        s.wide(torch.cat([s.lin(j - i).relu_(), i], 1)) * (j @ s.scale).unsqueeze(-1)
    ),
    "batched": lambda s, i, j, e: torch.bmm(i.view(-1, 4, 6), j.view(-1, 6, 4)).mean(1) * e[:, :4],
    "in place": lambda s, i, j, e: (j.view(-1, 4, 6).mul_(2), j.add_(i), F.leaky_relu(j, inplace=True))[-1],
    "no gradient": lambda s, i, j, e: j * torch.no_grad()(torch.tanh)(i * s.scale) + i.detach(),
}


@pytest.mark.parametrize("name", MESSAGES)
def test_a_users_message(given, name):
    assert_traced(Own(MESSAGES[name]), given.x, given.edge_index, given.edge_attr)


def test_an_unknown_function_runs_on_real_tensors_and_is_named(given):
    assert_traced(Own(lambda s, i, j, e: (i + j).cumsum(1) * j), given.x, given.edge_index, reason="cumsum")


def edits_its_input_after(layer, x, send):
    h = x * 2
    out = send(h)
    h.zero_()
    h += out
    return h


def edits_a_product_after(layer, x, send):
    out = send(h := layer.lin(x))
    h[3] = 7
    return torch.cat([out, h])


def stores(layer, x, send):
    layer.stored = [out := send(x)]
    return out.tanh()


@pytest.mark.parametrize("around", [edits_its_input_after, edits_a_product_after, stores])
def test_code_around_propagate(given, around):
    fast = assert_traced(layer := Own(around=around), given.x, given.edge_index)
    assert_near(getattr(fast, "stored", []), getattr(layer, "stored", []))


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def test_an_autograd_function_keeps_its_gradient(given):
    assert_traced(Own(around=lambda s, x, send: Reversed.apply(send(s.lin(x)))), given.x, given.edge_index)
    fast = traced(layer := Own(lambda s, i, j, e: Reversed.apply(j)))
    found, right = (outputs_and_gradients(m, (given.x, given.edge_index)) for m in (fast, layer))
    assert_close(found, right)
    assert "autograd.Function" in gnn.explain(fast).reason[0]


def test_a_function_on_real_tensors_keeps_its_gradient_at_every_size():
    class Halved(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 0.5)
        backward = staticmethod(lambda ctx, grad: grad * 0.5)

    layer, edges = (
        Own(around=lambda s, x, send: send(Halved.apply(x + s.lin.weight[0]))),
        torch.randint(30, (2, 200)),
    )
    fast = traced(layer)
    for nodes in (30, 2000):
        gradients = []
        for model in (fast, layer):
            layer.zero_grad()
            model(torch.ones(nodes, WIDTH, requires_grad=True), edges).sum().backward()
            gradients.append([layer.lin.weight.grad])
        assert_near(*gradients)
    assert gnn.explain(fast).choice[0] == "traced"


@pytest.mark.parametrize(
    "make", [lambda: pyg.EdgeConv(nn.Linear(2 * WIDTH, WIDTH)), lambda: pyg.CGConv(WIDTH)]
)
def test_a_residual_in_place_after_a_product_moved_to_the_nodes(given, make):
    def gradients(model):
        hidden = 2 * given.x.requires_grad_()
        hidden += model(hidden, given.edge_index)
        return torch.autograd.grad(hidden.sin().sum(), [given.x, *model.parameters()])

    assert_near(gradients(traced(layer := make())), gradients(layer))


def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def edits_a_viewed_constant(out):
    ones = torch.ones(NODES)
    view = ones.flatten().t()
    ones += 1
    return out * view[:, None]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "turn",
    [
        Reversed.apply,
        lambda out: torch.jit.script(halved)(out),
        lambda out: out.unsqueeze_(-1),
        edits_a_viewed_constant,
    ],
)
def test_a_later_call_that_cannot_be_traced_runs_once(given, turn):
    def around(layer, x, send):
        layer.calls += 1
        out = send(F.dropout(layer.norm(x.mul_(2))))
        return turn(out) if layer.calls > 1 else out

    layer = Own(around=around)
    layer.calls, layer.norm = 0, nn.BatchNorm1d(WIDTH)
    fast, results = traced(copy.deepcopy(layer)), []
    for model in (fast, layer):
        torch.manual_seed(1)
        outs = [model(given.x.clone(), given.edge_index) for _ in range(2)]
        results.append(
            [
                *outs,
                model.norm.running_mean,
                model.norm.num_batches_tracked.float(),
                torch.tensor(model.calls + 0.0),
            ]
        )
    assert_near(*results)
    assert "cannot be traced" in gnn.explain(fast).reason[0]
    fast._engine.tracing.verdicts.clear()
    fast.calls = 0
    fast(given.x.requires_grad_() * 1, given.edge_index)
    with pytest.raises(WorkbenchError, match="Run the step again"):
        fast(given.x * 1, given.edge_index)


def test_the_trial_leaves_state_of_every_kind_alone(given):
    def around(layer, x, send):
        layer.seen["calls"] += 1
        layer.sums[0].add_(1)
        return layer.after(send(x)) * torch.rand(1, generator=layer.generator) * random.random()

    def outcome(convert):
        random.seed(0)
        layer = Own(around=around)
        layer.seen, layer.sums, layer.generator = (
            Counter(),
            [torch.zeros(1)],
            torch.Generator().manual_seed(0),
        )
        layer.norm, layer.after = nn.BatchNorm1d(WIDTH), lambda out: layer.norm(out)
        out = (model := convert(layer))(given.x, given.edge_index)
        return out, model.seen["calls"], model.sums[0], layer.norm.num_batches_tracked

    assert_close(outcome(traced), outcome(lambda layer: layer), rtol=1e-4, atol=1e-4)


def test_a_returned_alias_of_what_is_kept_is_the_callers_own(given):
    class Returning(Tutorial):
        def forward(self, *inputs):
            return super().forward(*inputs), self.norm.detach()

    inputs, fast = (given.x, given.edge_index, torch.rand(given.edges)), traced(layer := Returning())
    fast(*inputs)[1].numpy().fill(100)
    assert_near(fast(*inputs), layer(*inputs))


@pytest.mark.parametrize(
    ("wrong", "reason"),
    [
        (lambda x: x * 1.001, "its result"),
        (lambda x: 2 * x - operators.OTHER_VIEWS["detach"](x), "a gradient"),
    ],
)
def test_a_trace_that_differs_is_not_used(given, monkeypatch, wrong, reason):
    monkeypatch.setattr(
        functions,
        "_if_less",
        lambda a, b, x, y: operators.apply("where", operators.apply("lt", a, b), wrong(x), y),
    )
    layer = Own(lambda s, i, j, e: F.leaky_relu(s.lin(j)))
    assert torch.equal((fast := traced(layer))(given.x, given.edge_index), layer(given.x, given.edge_index))
    assert f"{reason} differed" in gnn.explain(fast).reason[0]


def test_what_is_slower_or_small_runs_as_before(given, messy_edges, monkeypatch):
    fast, edges = gnn.optimize(pyg.GATv2Conv(WIDTH, 4)), messy_edges(edges=2000)
    fast(given.x, given.edge_index)
    assert "not worth tracing" in gnn.explain(fast).reason[0]
    for slowdown, mode in ((1.3, torch.no_grad), (0.5, torch.enable_grad)):
        monkeypatch.setattr(trial, "_slowdown", lambda *_, slowdown=slowdown: slowdown)
        with mode():
            fast(given.x, edges)
        report = gnn.explain(fast)
        assert (report.rewritten[0], "1.30 times as long" in report.reason[0]) == (slowdown < 1, slowdown > 1)


def test_the_race_counts_a_call_that_will_be_replayed_at_its_replays_time(given, monkeypatch):
    replays, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda *args: replays.append(out := replay(*args)) or out)
    layer, call = pyg.LGConv(), ((given.x, given.edge_index), {})
    with torch.no_grad():
        attempt = trial._Attempt(traced(layer), call, trial.Style(remembers=True, defers=True))
        attempt()
        attempt.seconds = math.inf
        attempt.time_replay()
    assert attempt.seconds < math.inf
    assert_near(replays[:1], [layer(*call[0])])


def test_small_mini_batches_are_left_to_pyg_until_a_graph_lasts(given):
    fast, reasons = gnn.optimize(pyg.SAGEConv(WIDTH, 4)), []
    for edges in (100, 101, 102, 102):
        with torch.no_grad():
            fast(given.x, given.edge_index[:, :edges])
        reasons.append("kept changing" in gnn.explain(fast).reason[0])
    assert reasons == [False, False, True, False]


def test_the_trial_leaves_nothing_behind(given, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_TRIED_FLOATS", 4000)  # so that it samples the edges
    mlp = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout())
    for layer, extra in (
        (pyg.GINEConv(mlp, edge_dim=16), [given.edge_attr]),
        (pyg.APPNP(2, 0.1, cached=True), []),
    ):
        fast = assert_traced(layer, given.x, given.edge_index, *extra)
        assert_close(fast.state_dict(), layer.state_dict())
        assert all(parameter.grad is None for parameter in fast.parameters())


class Tutorial(pyg.MessagePassing):
    def forward(self, x, edge_index, weights):
        edge_index, weights = add_self_loops(edge_index, weights, num_nodes=len(x))
        row, col = edge_index
        scale = degree(col, len(x)).pow(-0.5)
        scale[scale == math.inf] = 0
        self.norm = scale[row] * weights * scale[col]
        return self.propagate(edge_index, x=x, norm=self.norm)

    def message(self, x_j, norm):
        return norm.view(-1, 1) * x_j


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("make", [Tutorial, pyg.LGConv, lambda: pyg.ChebConv(WIDTH, 4, 3)])
def test_what_is_kept_of_a_graph_follows_every_edit(given, make, mode):
    layer, weights = make(), torch.rand(given.edges)
    fast, inputs = traced(layer), (given.x, given.edge_index, weights)
    edits = [
        lambda: given.edge_index.numpy().put(3, 39),
        lambda: weights.numpy().put(5, 9),
        lambda: given.x.add_(1),
    ]
    for edit in [*edits, lambda: getattr(fast, "norm", torch.ones(1)).zero_()]:
        with mode():
            assert_near([fast(*inputs) for _ in range(5)], [layer(*inputs)] * 5)
            edit()
    assert_traced(layer, *inputs, fast=fast)


def test_old_graphs_are_let_go_and_mini_batches_stay_right(given, messy_edges):
    fast = traced(layer := pyg.GATv2Conv(WIDTH, 4))
    fast(given.x, given.edge_index)
    kept = weakref.ref(fast._engine.tracing.kept[0][-1])
    for edges in [messy_edges() for _ in range(6)]:
        assert_near([fast(given.x, edges)], [layer(given.x, edges)])
    gc.collect()
    assert kept() is None and gnn.explain(fast).choice[0] == "traced"


def test_a_changing_number_compiles_nothing_new(given):
    fast = traced(layer := Own(lambda s, i, j, e: j * s.temperature))
    for step in range(4):
        layer.temperature = fast.temperature = 0.5 + step
        plans = running.plan_for.cache_info().misses
        assert_near([fast(given.x, given.edge_index)], [layer(given.x, given.edge_index)])
    assert running.plan_for.cache_info().misses == plans


@pytest.mark.parametrize("bad", [NODES, -1])
def test_an_index_out_of_range_is_an_error(given, bad):
    fast = traced(Own())
    fast(given.x, given.edge_index)
    given.edge_index[0, 5] = bad
    with pytest.raises(WorkbenchError, match="out of range"):
        fast(given.x, given.edge_index)
    with pytest.raises(IndexError):
        traced(Own())(given.x, given.edge_index)


@pytest.mark.parametrize(
    "make", [lambda: pyg.GraphConv(WIDTH, 2), lambda: pyg.EdgeConv(nn.Linear(2 * WIDTH, 4))]
)
@pytest.mark.parametrize("node", [5, NODES - 1])
def test_nan_spreads_as_in_the_original(given, make, node):
    fast = assert_traced(layer := make(), given.x, given.edge_index)
    given.x[node, 2] = math.nan
    (found, gradients), (right, right_gradients) = (
        outputs_and_gradients(m, (given.x, given.edge_index)) for m in (fast, layer)
    )
    assert_near([*found, gradients], [*right, right_gradients])


def test_heterogeneous_models(given):
    features, edges = given.by_type
    model = pyg.GAT(WIDTH, 8, 2, v2=True, heads=2, add_self_loops=False)
    assert_traced(pyg.to_hetero(model, (list(features), list(edges))), features, edges)
    lazy = traced(pyg.HeteroConv({kind: pyg.TransformerConv(-1, 4) for kind in edges}))
    assert_close(*(lazy(features, edges) for _ in range(2)))
    assert gnn.explain(lazy).choice.tolist() == ["traced"] * 2


def test_a_data_object_and_hand_written_scatters(given):
    class OnData(pyg.MessagePassing):
        def forward(self, data):
            return self.propagate(data.edge_index, x=data.x.mul_(2))

        def aggregate(self, inputs, index, dim_size):
            peaks = scatter(inputs, index, 0, dim_size, "max")[index]
            return torch.ones(dim_size, WIDTH).index_add_(
                0, index, softmax(inputs, index, num_nodes=dim_size) * peaks
            )

    fast = traced(layer := OnData())
    assert_near(*([model(Data(given.x.clone(), given.edge_index))] for model in (fast, layer)))
    assert gnn.explain(fast).choice[0] == "traced"


def test_copies_threads_and_checkpoints(given, messy_edges):
    fast, x = traced(layer := pyg.GATv2Conv(WIDTH, 4, 2)), given.x.requires_grad_()
    graphs = [messy_edges() for _ in range(5)]
    gradients = [
        torch.autograd.grad(sum(checkpoint(m, x, edges, use_reentrant=False).sum() for edges in graphs), x)
        for m in (fast, layer)
    ]
    assert_near(*gradients)
    with ThreadPoolExecutor(4) as pool:
        assert_near(
            list(pool.map(lambda edges: fast(x, edges), graphs * 3)),
            [layer(x, edges) for edges in graphs] * 3,
        )
    torch.save(fast, buffer := io.BytesIO())
    assert_traced(layer, x, graphs[0], fast=torch.load(io.BytesIO(buffer.getvalue()), weights_only=False))


def test_optimize_warns_when_it_changes_nothing():
    with pytest.warns(UserWarning, match="changed nothing.*no PyG or DGL"):
        gnn.optimize(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="call it once"):
        gnn.optimize(pyg.ARMAConv(-1, 2))
    with pytest.raises(WorkbenchError, match="race"):
        gnn.optimize(pyg.LGConv(), race="no")


class OnDgl(nn.Module):
    def __init__(self, message, reduction):
        super().__init__()
        self.lin, self.message, self.reduction = nn.Linear(WIDTH, WIDTH), message, reduction

    def forward(self, graph, x, e):
        function = installed_dgl().function
        graph.srcdata["h"], graph.dstdata["own"], graph.edata["e"] = self.lin(x).round(), x, e
        names = {"copy_u": ["h"], "copy_e": ["e"]}.get(
            self.message, ["h", "own" if self.message.endswith("v") else "e"]
        )
        graph.srcdata["h"] = graph.srcdata["h"] + (x - x.detach())
        graph.update_all(
            getattr(function, self.message)(*names, "m"), getattr(function, self.reduction)("m", "out")
        )
        return graph.dstdata["out"]


class WithGraph(nn.Module):
    def __init__(self, layer, edges):
        super().__init__()
        self.layer, self.edges = layer, edges

    def forward(self, *inputs):
        return self.layer(installed_dgl().graph(tuple(self.edges), num_nodes=NODES), *inputs)


@pytest.mark.skipif(not installed_dgl(), reason="DGL 1.1.3 has no wheel for this Python or platform")
@pytest.mark.parametrize(
    "name",
    ["GATv2Conv", "APPNPConv", "copy_u max", "u_mul_e mean", "u_sub_v min", "u_dot_v sum", "copy_e sum"],
)
def test_dgl(given, name):
    conv, extra = installed_dgl().nn, []
    if name == "GATv2Conv":
        layer = conv.GATv2Conv(WIDTH, 6, 2, attn_drop=0.3, residual=True, allow_zero_in_degree=True)
    elif name == "APPNPConv":
        layer = conv.APPNPConv(3, 0.1, edge_drop=0.2)
    else:
        layer, extra = OnDgl(*name.split()), [given.edge_attr[:, :1].contiguous()]
    assert_traced(WithGraph(layer, given.edge_index), given.x, *extra)


@pytest.mark.skipif(not installed_dgl(), reason="DGL 1.1.3 has no wheel for this Python or platform")
def test_dgl_over_several_edge_types(given):
    class Summing(nn.Module):
        def forward(self, a, b):
            graph.ndata["h"] = {"a": a, "b": b}
            graph.update_all(dgl.function.copy_u("h", "m"), dgl.function.sum("m", "out"))
            return graph.nodes["b"].data["out"]

    dgl, ends = installed_dgl(), tuple(given.edge_index)
    relations = {("a", "to", "b"): ends, ("b", "by", "b"): ends[::-1]}
    graph = dgl.heterograph(relations, dict.fromkeys("ab", NODES))
    assert_traced(Summing(), given.x, given.x.cos())
