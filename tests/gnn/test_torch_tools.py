"""Under each of torch's and PyG's other tools, an optimized layer gives what the library's gives."""

import copy
import gc
import io
import math
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch import func, nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad, functional, graph
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrizations, parametrize, prune
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_geometric import explain
from torch_geometric.utils import get_embeddings

from workbench import WorkbenchError, gnn
from workbench.gnn import ir
from workbench.gnn.layers.engine import Policy
from workbench.gnn.rewriting import optimize_with
from workbench.gnn.study.implementations import installed_dgl

pytestmark = pytest.mark.filterwarnings("ignore")
NODES, ANY = 40, {"allow_zero_in_degree": True}
LAYERS = {
    "gcn": pyg.GCNConv,
    "gcn no loops": partial(pyg.GCNConv, add_self_loops=False),
    "gat": partial(pyg.GATConv, heads=2, concat=False),
    "gat no loops": partial(pyg.GATConv, add_self_loops=False),
    "gin": lambda a, b: pyg.GINConv(nn.Sequential(nn.Linear(a, 4), nn.ReLU(), nn.Linear(4, b))),
    "gin mlp": lambda a, b: pyg.GINConv(pyg.MLP([a, b, b], norm=None), train_eps=True),
    "sage": pyg.SAGEConv,
    "sage no root": partial(pyg.SAGEConv, root_weight=False),
    "sage project": partial(pyg.SAGEConv, project=True),
    "sgc": partial(pyg.SGConv, K=2),
    "tag": partial(pyg.TAGConv, K=2),
    "dgl gcn": lambda a, b: installed_dgl().nn.GraphConv(a, b, **ANY),
    "dgl gat": lambda a, b: installed_dgl().nn.GATConv(a, b // 2, 2, **ANY),
    "dgl gin": lambda a, b: installed_dgl().nn.GINConv(nn.Linear(a, b)),
    "dgl sage": lambda a, b: installed_dgl().nn.SAGEConv(a, b, "mean"),
    "dgl sgc": lambda a, b: installed_dgl().nn.SGConv(a, b, 2, **ANY),
    "dgl tag": lambda a, b: installed_dgl().nn.TAGConv(a, b, 2),
}
TRACED = {
    "gatv2": partial(pyg.GATv2Conv, heads=2, concat=False),
    "graph": pyg.GraphConv,
    "sage max": partial(pyg.SAGEConv, aggr="max"),
    "cheb": partial(pyg.ChebConv, K=3),
}
WEIGHTED = [name for name in LAYERS if name.startswith(("gcn", "sgc", "tag", "dgl"))]


def layers(*quick, among=LAYERS):
    marked = [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in among]
    return pytest.mark.parametrize("name", marked)


class Net(nn.Module):
    """A layer with its graph, in which the last three nodes have no edges."""

    def __init__(self, name, edges, width_in=8, width_out=8):
        super().__init__()
        self.is_dgl, self.edges, self.weights = name.startswith("dgl"), edges, None
        if self.is_dgl and not installed_dgl():
            pytest.skip("DGL 1.1.3 has no wheel for this Python or platform")
        self.conv = (LAYERS | TRACED)[name](width_in, width_out)

    def forward(self, x):
        options = {} if self.weights is None else {"edge_weight": self.weights}
        if self.is_dgl:
            return self.conv(installed_dgl().graph(tuple(self.edges), num_nodes=NODES), x, **options).flatten(
                1
            )
        return self.conv(x, self.edges, **options)


def gradients(net, x, out=None, grad=None):
    out = net(x) if out is None else out
    wanted = [tensor for tensor in (x, *net.parameters()) if tensor.requires_grad]
    grad = torch.arange(out.numel()).sin().view_as(out).to(out) if grad is None else grad
    return [out, *torch.autograd.grad(out, wanted, grad)]


def inferred(net, x, calls=5):
    """By the last of them, the call is replayed."""
    with torch.no_grad():
        return [net(x) for _ in range(calls)]


def both_modes(net, x):
    return inferred(net, x) + gradients(net, x)


def in_every_order(net, x):
    """The optimized model, and one for each of its candidates on the kernels and on torch's operators."""
    fast = gnn.optimize(copy.deepcopy(net))
    fast(x)
    names = set(gnn.explain(fast).candidates[0])
    policies = [Policy(kernels, composition=name) for name in names for kernels in (True, False)]
    return [fast, *(optimize_with(copy.deepcopy(net), policy) for policy in policies)]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-4, atol=2e-4, equal_nan=True)


def owner_of_weight(net):
    return next(part for part in net.modules() if isinstance(part._parameters.get("weight"), torch.Tensor))


def edited(edit):
    def tool(net, x):
        edit(net)
        return both_modes(net, x)

    return tool


def on_weight(edit):
    return edited(lambda net: edit(owner_of_weight(net)))


def within(context):
    def tool(net, x):
        with context():
            results = both_modes(net, x)
        return results + both_modes(net, x)

    return tool


def autocast(net, x):
    """Older torch would reuse, in training, the weights that it had cast for inference in the same block."""
    with torch.autocast("cpu"):
        results = inferred(net, x)
    with torch.autocast("cpu"):
        results += gradients(net, x) + both_modes(net, x)
    return results + both_modes(net, x)


def backward_within(context):
    def tool(net, x):
        out = net(x)
        with context():
            results = gradients(net, x, out)
        return results + gradients(net, x)

    return tool


def doubled(net):
    return {name: 2 * parameter.detach() for name, parameter in net.named_parameters()}


def counting(run):
    with FlopCounterMode(display=False) as counter:
        run()
    return counter.get_total_flops()


class Squashing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result.tanh() if function in (nn.functional.linear, torch.matmul) else result


def dual(net, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(net(forward_ad.make_dual(x, x.cos()))).tangent


def dual_gradient(net, x):
    out = net(x)
    with forward_ad.dual_level():
        (grad,) = torch.autograd.grad(out, x, forward_ad.make_dual(out.detach(), out.detach().cos()))
        return forward_ad.unpack_dual(grad).tangent


def batched_gradients(net, x):
    out = net(x)
    return torch.autograd.grad(out, [x, *net.parameters()], torch.randn(3, *out.shape), is_grads_batched=True)


def vmapped_backward(net, x):
    backward = partial(torch.autograd.grad, out := net(x), [x, *net.parameters()], retain_graph=True)
    return func.vmap(backward)(torch.randn(3, *out.shape))


def traced_backward(net, x):
    out = net(x)
    traced = make_fx(lambda grad: torch.autograd.grad(out, [x, *net.parameters()], grad))(out.detach())
    return traced(out.detach().cos())


def fake(net, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        shape = net(x).shape
    return [torch.tensor(shape), *both_modes(net, x)]


def fake_backward(net, x):
    out = net(x)
    with FakeTensorMode(allow_non_fake_inputs=True):
        torch.autograd.grad(out, x, torch.ones(out.shape))
    return gradients(net, x)


def second_derivatives(net, x):
    first = torch.autograd.grad(net(x).square().mean(), [x, *net.parameters()], create_graph=True)
    return gradients(net, x, torch.cat([grad.flatten() for grad in first]))


def residual(net, x):
    hidden = 2 * x
    hidden += net(hidden)
    return gradients(net, x, hidden)


def frozen_residual(net, x):
    return residual(net.requires_grad_(False), x)


def edited_input(net, x):
    out = net(x := x.detach().clone())
    x.zero_()
    return gradients(net, x, out)


def edited_graph(net, x):
    net.edges = net.edges.clone()
    out = net(x)
    net.edges = net.edges.roll(1, 0)
    return gradients(net, x, out) + both_modes(net, x)


def inference_features(net, x):
    with torch.inference_mode():
        x = x.clone()
    return gradients(net, x)


def trained(net, x):
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5, foreach=True)
    for _ in range(2):
        optimizer.zero_grad()
        net(x).square().mean().backward()
        nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
    return both_modes(net, x)


@contextmanager
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def swap_in_weights(net):
    with swapping():
        net.load_state_dict(net.state_dict() | doubled(net))
        net.double().float()


def reloaded(net):
    torch.save(net, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def hook_parts(register):
    def edit(net):
        for part in list(net.modules())[1:]:
            register(part)

    return edited(edit)


def halve(tensors):
    return tuple(t / 2 if isinstance(t, torch.Tensor) and t.is_floating_point() else t for t in tensors)


def transposed_in_memory(tensor):
    return tensor.t().contiguous().t() if tensor.dim() == 2 else tensor


TOOLS = {
    "prune": on_weight(lambda part: prune.l1_unstructured(part, "weight", 0.5)),
    "prune for good": on_weight(
        lambda part: prune.remove(prune.l1_unstructured(part, "weight", 3), "weight")
    ),
    "parametrize": on_weight(lambda part: parametrize.register_parametrization(part, "weight", nn.Tanh())),
    "weight norm": on_weight(parametrizations.weight_norm),
    "spectral norm": on_weight(parametrizations.spectral_norm),
    "old weight norm": on_weight(nn.utils.weight_norm),
    "old spectral norm": on_weight(nn.utils.spectral_norm),
    "clip and step": trained,
    "from a vector": edited(
        lambda net: nn.utils.vector_to_parameters(torch.randn(999) / 4, net.parameters())
    ),
    "reset": edited(
        lambda net: [part.reset_parameters() for part in net.modules() if hasattr(part, "weight")]
    ),
    "assign": edited(lambda net: net.load_state_dict(net.state_dict() | doubled(net), assign=True)),
    "swap": edited(swap_in_weights),
    "share memory": lambda net, x: [net.share_memory()(x).share_memory_(), *both_modes(net, x)],
    "quantize": lambda net, x: inferred(torch.ao.quantization.quantize_dynamic(net, {nn.Linear}), x),
    "deepcopy": lambda net, x: both_modes(copy.deepcopy(net), x),
    "pickle": lambda net, x: both_modes(reloaded(net), x),
    "functional call": lambda net, x: (
        [*inferred(partial(func.functional_call, net, doubled(net)), x), net(x)]
    ),
    "grad": lambda net, x: func.grad(lambda p: func.functional_call(net, p, x).square().mean())(doubled(net)),
    "vmap": lambda net, x: func.vmap(net)(torch.stack([x, 2 * x])),
    "jacrev": lambda net, x: func.jacrev(lambda x: net(x).sum(0))(x),
    "jvp": lambda net, x: func.jvp(net, (x,), (x.cos(),)),
    "functionalize": lambda net, x: func.functionalize(net)(x),
    "dual": dual,
    "dual gradient": dual_gradient,
    "second derivatives": second_derivatives,
    "batched gradients": batched_gradients,
    "vmapped backward": vmapped_backward,
    "vectorized hessian": lambda net, x: functional.hessian(lambda x: net(x).sin().sum(), x, vectorize=True),
    "zero gradient": lambda net, x: gradients(net, x, net(x).sgn()),
    "make_fx": lambda net, x: make_fx(net)(x)(2 * x),
    "make_fx before dispatch": lambda net, x: make_fx(net, pre_dispatch=True)(x)(2 * x),
    "make_fx of backward": traced_backward,
    "fake tensors": fake,
    "fake backward": fake_backward,
    "flop counter": lambda net, x: [counting(lambda: net(x)), counting(lambda: inferred(net, x.detach()))],
    "function mode": within(Squashing),
    "default device": within(lambda: torch.device("cpu")),
    "jit trace": lambda net, x: torch.jit.trace(net, x, check_trace=False)(2 * x),
    "autocast": autocast,
    "anomaly mode": within(torch.autograd.detect_anomaly),
    "counted backward": backward_within(lambda: FlopCounterMode(display=False)),
    "checkpoint": lambda net, x: gradients(net, x, checkpoint(net, x, use_reentrant=False)),
    "saved on cpu": within(graph.save_on_cpu),
    "saved transposed": within(lambda: graph.saved_tensors_hooks(transposed_in_memory, lambda saved: saved)),
    "forward hooks": hook_parts(lambda part: part.register_forward_hook(lambda _, __, out: out / 2)),
    "pre-hooks": hook_parts(lambda part: part.register_forward_pre_hook(lambda _, given: halve(given))),
    "dropout's hook": hook_parts(
        lambda part: type(part) is nn.Dropout and part.register_forward_hook(lambda _, __, out: out / 2)
    ),
    "backward hooks": hook_parts(lambda part: part.register_full_backward_hook(lambda _, g, __: halve(g))),
    "global hook": within(lambda: torch_module.register_module_forward_hook(lambda _, __, out: out + 1)),
    "global backward hook": within(
        lambda: torch_module.register_module_full_backward_pre_hook(lambda _, grads: halve(grads))
    ),
    "edited output": lambda net, x: gradients(net, x, net(x).mul_(2).relu_()),
    "edited input": edited_input,
    "edited graph": edited_graph,
    "residual": residual,
    "frozen residual": frozen_residual,
    "inference features": inference_features,
}
COMPILERS = {
    "compile": lambda net, x: both_modes(torch.compile(net, backend="aot_eager"), x),
    "export": lambda net, x: torch.export.export(net, (x,)).module()(2 * x),
    "strict export": lambda net, x: torch.export.export(net, (x,), strict=True).module()(2 * x),
    "symbolic trace": lambda net, x: torch.fx.symbolic_trace(net)(x),
    "script": lambda net, x: torch.jit.script(net.conv)(x, net.edges),
}
# DGL's own kernels read the memory of tensors that have none, and no tracer sees them.
BEYOND_DGL = [TOOLS["functionalize"], fake, fake_backward, traced_backward, COMPILERS["export"]]
BACKWARD_TOOLS = [name for name in TOOLS if re.search("residual|input|gradient|backward$|saved", name)]


def assert_same_under(tool, net, x, optimized):
    """Whether the library itself can do it. If so, the optimized models must, with the same result."""
    if getattr(net, "is_dgl", False) and tool in BEYOND_DGL + [second_derivatives] * hasattr(
        net.conv, "attn_l"
    ):
        return False
    try:
        torch.manual_seed(1)
        expected = tool(net, x)
    except Exception:
        return False
    for fast in optimized:
        torch.manual_seed(1)
        assert_same(tool(fast, x), expected)
    return True


@layers("gin", "gat")
@pytest.mark.parametrize("tool", TOOLS)
def test_first_and_replayed_calls(messy_edges, name, tool):
    net, x = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True)
    optimized = [gnn.optimize(copy.deepcopy(net)) for _ in range(2)]
    inferred(optimized[1], x)
    assert gnn.explain(optimized[1]).rewritten.all()
    # So that no tool is passed over for a slip of its own: PyG's GIN works under every one.
    assert assert_same_under(TOOLS[tool], net, x, optimized) or name != "gin"


@layers("gatv2", among=TRACED)
@pytest.mark.parametrize(
    "tool", [*TOOLS, *(pytest.param(name, marks=pytest.mark.slow) for name in COMPILERS)]
)
def test_traced_layers(messy_edges, name, tool):
    if tool in COMPILERS:
        torch.compiler.reset()
    net, x = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True)
    optimized = [gnn.optimize(copy.deepcopy(net), race=False) for _ in range(2)]
    both_modes(optimized[1], x)
    assert gnn.explain(optimized[1]).choice[0].startswith("traced")
    assert_same_under((TOOLS | COMPILERS)[tool], net, x, optimized)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gcn", "gat", "gin", "sgc", "dgl sage"])
@pytest.mark.parametrize("tool", COMPILERS)
def test_compilers(messy_edges, name, tool):
    torch.compiler.reset()
    net, x = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True)
    inferred(fast := gnn.optimize(copy.deepcopy(net)), x)
    assert assert_same_under(COMPILERS[tool], net, x, [fast]) or name != "gin" or tool == "symbolic trace"


@layers("sgc", "dgl gcn")
@pytest.mark.parametrize("tool", BACKWARD_TOOLS)
def test_the_backward_pass_of_every_order(messy_edges, name, tool):
    net, x = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True)
    assert assert_same_under(TOOLS[tool], net, x, in_every_order(net, x)) or name != "sgc"


@layers("sgc", among=WEIGHTED)
@pytest.mark.parametrize("tool", ["residual", "frozen residual", "batched gradients", "make_fx of backward"])
def test_with_learned_edge_weights(messy_edges, name, tool):
    net, x = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True)
    net.weights = nn.Parameter(torch.rand(net.edges.shape[1]) + 0.1)
    optimized = [gnn.optimize(copy.deepcopy(net))] if name == "dgl gat" else in_every_order(net, x)
    assert assert_same_under(TOOLS[tool], net, x, optimized) or name != "sgc"


def test_attentions_second_derivatives_are_right_where_dgls_own_are_not(messy_edges):
    fast = gnn.optimize(Net("dgl gat", messy_edges()))
    x = torch.randn(NODES, 8, requires_grad=True)
    on_kernels = second_derivatives(fast, x)
    x = x.detach().double().requires_grad_()
    assert torch.autograd.gradgradcheck(fast.double(), x, fast_mode=True)
    assert_same(on_kernels, [tensor.float() for tensor in second_derivatives(fast, x)])


def bags_of_words():
    return nn.functional.one_hot(torch.randint(1990, (NODES,)), 2000).float()


def skipping_zeros(net, x):
    fast = gnn.optimize(net)
    fast(x)
    assert "skip zeros" in gnn.explain(fast).backend[0]
    return fast


def test_mostly_zero_features_may_be_edited_and_saved_in_half_precision(messy_edges):
    net, x = Net("sgc", messy_edges(), 2000, 64), bags_of_words()
    fast, expected = skipping_zeros(net, x), gradients(net, x)
    assert_same(edited_input(fast, x), expected)
    with graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        assert_same(edited_input(fast, x), expected)
    out, unedited = fast(x), x.clone()
    x.zero_()
    backward = partial(torch.autograd.grad, out.sum(), list(net.parameters()), create_graph=True)
    if hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks"):
        with pytest.raises(WorkbenchError, match="edited in place"):
            backward()
    else:  # this torch does not tell of its hooks, so the layer keeps a copy of the features
        assert_same(backward(), torch.autograd.grad(net(unedited).sum(), list(net.parameters())))


@layers("gcn no loops", "sage no root")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_parameter_shows_where_the_library_shows_it(messy_edges, name, bad):
    net, x = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True)
    optimized = in_every_order(net, x)
    for key in net.state_dict():
        for model in (net, *optimized):
            inferred(model, x)
            model.state_dict()[key].view(-1)[-1] = bad
        for fast in optimized:
            assert_same(inferred(fast, x, 1) + gradients(fast, x), inferred(net, x, 1) + gradients(net, x))
        for model in (net, *optimized):
            model.state_dict()[key].view(-1)[-1] = 0.5


def assert_same_where_finite(actual, expected):
    """A sum of infinities of both signs is NaN, so which of the two shows depends on the order."""
    assert_same(*([t.where(t.isfinite(), math.nan) for t in side] for side in (actual, expected)))


@layers("sage no root", "gat")
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("node", [5, NODES - 1])
def test_a_bad_feature_spreads_as_in_the_library(messy_edges, name, bad, node):
    net, x = Net(name, messy_edges(edges=30)), torch.randn(NODES, 8)
    optimized = in_every_order(net, x)
    x[node, 2] = bad
    for fast in optimized:
        assert_same_where_finite(both_modes(fast, x.requires_grad_()), both_modes(net, x))


@layers("gcn no loops", among=WEIGHTED)
@pytest.mark.parametrize("bad", [math.nan, math.inf, -9.0, 0.0])
@pytest.mark.parametrize("learned", [False, True])
def test_a_bad_edge_weight_spreads_as_in_the_library(messy_edges, name, bad, learned):
    net, x = Net(name, messy_edges(edges=30)), torch.randn(NODES, 8, requires_grad=True)
    optimized, weights = in_every_order(net, x), torch.rand(net.edges.shape[1]) + 0.1
    weights[20] = bad
    for model in (net, *optimized):
        model.weights = nn.Parameter(weights.clone(), learned)
    free = optimized[:1] if name in ("dgl sgc", "dgl tag") else optimized  # weights change their candidates
    if not assert_same_under(both_modes, net, x, free):
        with pytest.raises(installed_dgl().DGLError):
            optimized[0](x)


@layers("gcn no loops", "sage no root")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("node", [5, NODES - 1])
def test_a_bad_gradient_spreads_as_in_the_library(messy_edges, name, bad, node):
    net, x, grad = Net(name, messy_edges()), torch.randn(NODES, 8, requires_grad=True), torch.randn(NODES, 8)
    grad[node, 2] = bad
    expected = gradients(net, x, grad=grad)
    # From a node without incoming edges it reaches a matrix's gradient in one order of the products alone.
    compared = [i for i, t in enumerate(expected) if node == 5 or i < 2 or t.dim() == 1]
    for fast in in_every_order(net, x):
        actual = gradients(fast, x, grad=grad)
        assert_same_where_finite([actual[i] for i in compared], [expected[i] for i in compared])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_skipped_zeros_hide_nothing(messy_edges, bad):
    net, x, grad = Net("gcn", messy_edges(), 2000, 64), bags_of_words(), torch.randn(NODES, 64)
    fast, grad[5, 2] = skipping_zeros(net, x), bad
    assert_same_where_finite(gradients(fast, x, grad=grad), gradients(net, x, grad=grad))
    inferred(fast, x)
    net.conv.lin.weight.data[0, 1999] = bad
    assert inferred(fast, x)[0].isnan().sum() == NODES
    assert "NaN or infinite" in gnn.explain(fast).reason[0]


RESTRUCTURINGS = {
    "prune": lambda part: prune.l1_unstructured(part, "weight", 0.5),
    "parametrize": lambda part: parametrize.register_parametrization(part, "weight", nn.Tanh()),
    "weight norm": nn.utils.weight_norm,
}


@pytest.mark.parametrize("edit", RESTRUCTURINGS)
@pytest.mark.parametrize("order", [1, -1])
def test_restructuring_one_model_leaves_the_other_working(messy_edges, edit, order):
    net, x = Net("gcn", messy_edges()), torch.randn(NODES, 8)
    before, keys = net(x), list(net.state_dict())
    changed, other = (net, gnn.optimize(net))[::order]
    RESTRUCTURINGS[edit](changed.conv.lin)
    assert_same(other(x), before)
    assert list(other.state_dict()) == keys
    again = gnn.optimize(changed)
    assert_same(again(x), after := changed(x))
    undo = {"prune": prune.remove, "parametrize": parametrize.remove_parametrizations}
    undo.get(edit, nn.utils.remove_weight_norm)(again.conv.lin, "weight")
    assert_same(again(x), after)
    assert changed(x).shape == after.shape


@pytest.mark.parametrize("order", [1, -1])
def test_a_parameter_assigned_in_one_model_reaches_the_other(messy_edges, order):
    net, x = Net("gin", messy_edges()), torch.randn(NODES, 8)
    changed, other = (net, gnn.optimize(net))[::order]
    inferred(other, x)
    changed.load_state_dict({key: value + 1 for key, value in net.state_dict().items()}, assign=True)
    changed.conv.nn[0].bias = nn.Parameter(torch.ones(4))
    assert list(map(id, changed.parameters())) == list(map(id, other.parameters()))
    assert_same(inferred(other, x), inferred(changed, x))


def test_a_loading_hook_outlives_the_original():
    layer, seen = pyg.GCNConv(2, 2), []
    layer._register_load_state_dict_pre_hook(lambda module, *_: seen.append(module), with_module=True)
    fast = gnn.optimize(layer)
    del layer
    gc.collect()
    fast.load_state_dict(fast.state_dict())
    assert seen == [fast]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", [pyg.TAGConv, pyg.GCNConv, pyg.GATConv, pyg.SGConv])
def test_checkpoints_over_many_graphs(kind, reentrant):
    layer, x = kind(16, 64), torch.randn(500, 16, requires_grad=reentrant)
    graphs, found = [torch.randint(500, (2, 2000)) for _ in range(4)], []
    for model in (layer, gnn.optimize(layer)):
        layer.zero_grad()
        sum(
            checkpoint(model, x, edges, use_reentrant=reentrant).square().sum() for edges in graphs
        ).backward()
        found.append(torch.cat([parameter.grad.flatten() for parameter in layer.parameters()]))
    torch.testing.assert_close(*found, rtol=0, atol=1e-4 * found[0].abs().max())


def test_a_default_device_keeps_the_kernels(messy_edges):
    net, x = Net("gat", messy_edges()), torch.randn(NODES, 8)
    fast = gnn.optimize(net)
    with torch.device("meta"):
        out = inferred(fast, x)
    assert_same(out, inferred(net, x))
    assert gnn.explain(fast).rewritten.all()


def test_scripting_warns_and_compiling_is_explained(messy_edges):
    fast, inputs = gnn.optimize(pyg.GCNConv(8, 8)), (torch.randn(NODES, 8), messy_edges())
    with pytest.warns(UserWarning, match="optimize again"):
        assert_same(torch.jit.script(fast)(*inputs), fast(*inputs))
    report = gnn.explain(torch.compile(fast, backend="eager"))
    assert not report.rewritten[0] and "torch.compile" in report.reason[0]


def test_a_candidate_runs_under_a_dispatch_mode():
    (candidate, *_), links = gnn.candidates(ir.adjacency("A") @ ir.features("H")), torch.ones(4, 4).tril()
    x, sparse = torch.randn(4, 3), links.to_sparse()
    with FlopCounterMode(display=False):
        assert_same(candidate.run(A=sparse, H=x), links @ x)


def masks(algorithm, **kinds):
    def tool(model, x, edges):
        config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
        explainer = explain.Explainer(model, algorithm(), "model", config, edge_mask_type="object", **kinds)
        return [explainer(x, edges, index=3).edge_mask, model(x, edges)]

    return tool


class OneLayer(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv, conv.add_self_loops = conv, False

    def forward(self, x, edge_index):
        return self.conv(x, edge_index)


def heterogeneous(convert):
    def tool(model, x, edges):
        kinds = [("a", "to", "b"), ("b", "to", "a")]
        return convert(OneLayer(model.convs[0]), (["a", "b"], kinds))(
            {"a": x, "b": -x}, dict.fromkeys(kinds, edges)
        )

    return tool


def message_hooks(model, x, edges):
    outs = []
    for stage in ("propagate", "message", "aggregate"):
        hook = getattr(model.convs[0], f"register_{stage}_forward_hook")(lambda _, __, out: 2 * out)
        outs.append(model(x, edges))
        hook.remove()
    return [*outs, model(x, edges)]


def own_propagate(model, x, edges):
    propagate = model.convs[0].propagate
    model.convs[0].propagate = lambda *given, **named: 2 * propagate(*given, **named)
    return model(x, edges)


def profiled(model, x, edges):
    from torch_geometric.profile.profiler import Profiler

    with Profiler(model):
        out = model(x, edges)
    return [out, model(x, edges)]


def after_reset(model, x, edges):
    model.reset_parameters()
    return model(x, edges)


def in_sequence(model, x, edges):
    return pyg.Sequential("x, e", [(model, "x, e -> x"), nn.Tanh()])(x, edges)


PYG_TOOLS = {
    "GNNExplainer": masks(partial(explain.GNNExplainer, epochs=2), node_mask_type="attributes"),
    "AttentionExplainer": masks(explain.AttentionExplainer),
    "GraphMaskExplainer": masks(partial(explain.GraphMaskExplainer, 2, epochs=2, log=False)),
    "to_hetero": heterogeneous(pyg.to_hetero),
    "to_hetero_with_bases": heterogeneous(
        partial(pyg.to_hetero_with_bases, num_bases=2, in_channels={"x": 8})
    ),
    "embeddings": get_embeddings,
    "message hooks": message_hooks,
    "own propagate": own_propagate,
    "profiler": profiled,
    "reset_parameters": after_reset,
    "Sequential": in_sequence,
}


@layers("GraphSAGE", among=["GraphSAGE", "GCN", "GAT", "GIN"])
@pytest.mark.parametrize("tool", PYG_TOOLS)
def test_pygs_tools_on_fresh_and_copied_models(messy_edges, name, tool):
    model, x, edges = getattr(pyg, name)(8, 8, 2, 1), torch.randn(NODES, 8), messy_edges()
    optimized = [gnn.optimize(copy.deepcopy(model)), reloaded(gnn.optimize(model))]
    inferred(lambda x: optimized[0](x, edges), x)
    works = assert_same_under(lambda net, x: PYG_TOOLS[tool](net, x, edges), model, x, optimized)
    assert works or name != "GraphSAGE" or tool == "AttentionExplainer"


@pytest.mark.parametrize("tool", PYG_TOOLS)
def test_pygs_tools_on_a_traced_model(messy_edges, tool):
    model, x, edges = pyg.GAT(8, 8, 2, 1, v2=True), torch.randn(NODES, 8), messy_edges()
    optimized = [gnn.optimize(copy.deepcopy(model), race=False), reloaded(gnn.optimize(model, race=False))]
    inferred(lambda x: optimized[0](x, edges), x)
    works = assert_same_under(lambda net, x: PYG_TOOLS[tool](net, x, edges), model, x, optimized)
    assert works or tool != "GNNExplainer"


@pytest.mark.parametrize("tool", ["GNNExplainer", "profiler", "message hooks"])
def test_the_kernels_run_again_once_a_tool_is_done(messy_edges, tool):
    fast = gnn.optimize(pyg.GCN(8, 8, 2, 1))
    PYG_TOOLS[tool](fast, torch.randn(NODES, 8), messy_edges())
    assert gnn.explain(fast).rewritten.all()
