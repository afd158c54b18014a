import copy
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

from workbench import WorkbenchError, placement
from workbench.models.calls import Call
from workbench.placement.runtime import torch_backend
from workbench.placement.runtime.running import Runner
from workbench.placement.runtime.torch_graph import TorchGraph

GPU = placement.Device("gpu", gflops=1000, link_gb_per_s=10)
pytestmark = pytest.mark.filterwarnings("ignore:The plan is slower")


class Mixed(nn.Module):
    """In-place writes, several results of one operator, tensors made on the way, and a constant output."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 16), nn.BatchNorm1d(6)
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, tokens, gain=1.0):
        x = self.embed(tokens) + torch.arange(tokens.shape[1], device=tokens.device)[:, None]
        x[:, 0].mul_(gain)
        first, second = self.norm(self.block(x)).chunk(2, dim=-1)
        values, places = (first + second.new_ones(8)).max(dim=-1)
        return {"values": values, "more": (places, None), "scale": self.embed.weight.sum()}


def alternating(problem, objective=None):
    return placement.evaluate(problem, np.arange(len(problem.operators)) % 2, objective)


@pytest.fixture(scope="module")
def profiled():
    torch.manual_seed(0)
    model, inputs = Mixed(), {"tokens": torch.randint(50, (2, 6)), "gain": 2.0}
    return model, inputs, placement.profile(model, inputs, ["torch", GPU], repeats=2, probes=1)


def test_the_costs_of_a_module(profiled):
    problem = profiled[2]
    assert problem.devices == ("torch:cpu", "gpu") and problem.kinds == ("measured", "simulated")
    assert (
        "arange" not in problem.types and "getitem" not in problem.types and problem.types[0] == "embedding"
    )
    assert problem.operator_bytes[0] == 4 * 50 * 16 and problem.shapes[0] == (2, 6, 16)
    assert (problem.cost_ms[:, 0] > 0).all() and problem.cost_ms[:, 0].sum() == pytest.approx(
        problem.kernels.time_ms.sum()
    )


def test_a_described_device_counts_torchs_arithmetic():
    slow = placement.Device("slow", gflops=1e-6, unsupported=["relu"])
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU())
    problem = placement.profile(model, torch.ones(1, 3, 10, 10), ["torch:cpu", slow], probes=0)
    assert problem.cost_ms[:, 1].tolist() == [pytest.approx(2 * 8 * 8 * 8 * 27), np.inf]


@pytest.mark.parametrize("objective", ["sequential", "makespan"])
def test_a_module_cut_everywhere_gives_its_own_results(profiled, objective):
    model, inputs, problem = profiled
    state, original, threads = (
        copy.deepcopy(model.state_dict()),
        copy.deepcopy(model).eval(),
        torch.get_num_threads(),
    )
    plan = alternating(problem, objective)
    deployed = placement.deploy(model, plan, backends={"gpu": "torch:cpu"}, threads=1, rounds=1)
    assert len(deployed.segments) > 20 and set(deployed.timings.name) >= {"plan", "torch", "torch:cpu"}
    for tokens in (inputs["tokens"], torch.randint(50, (3, 6)))[: 1 + (objective == "makespan")]:
        torch.testing.assert_close(deployed(tokens, gain=2.0), original(tokens, 2.0), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert model.training and torch.get_num_threads() == threads


def test_no_operator_meets_a_tensor_of_another_device(profiled, monkeypatch):
    """torch's fake tensors refuse that as real ones do, and need no GPU."""
    model, inputs, _ = profiled
    graph = TorchGraph(copy.deepcopy(model), Call((), inputs))
    backends = [torch_backend.TorchBackend(name, 1) for name in ("torch:cpu", "torch:meta")]
    operators = np.arange(len(graph.names))
    for first in (0, 1):
        with FakeTensorMode(allow_non_fake_inputs=True):
            runner = Runner(graph, backends, (operators // 2 + first) % 2, operators)
            outputs = runner({graph.inputs[0]: inputs["tokens"]})
        makers = [graph.maker.get(name, operators[-1]) for name in graph.outputs]
        assert [y.device.type for y in outputs] == [("cpu", "meta")[(v // 2 + first) % 2] for v in makers]


def test_cuda_is_timed_by_its_events(monkeypatch):
    events = [Mock(**{"elapsed_time.return_value": ms}) for ms in (2.0, 3.0, None)]
    monkeypatch.setattr(torch.cuda, "Event", Mock(side_effect=events))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: f"stream of {device}")
    clock = torch_backend._Clock(torch.device("cuda:1"))
    for _ in events:
        clock.tick()
    assert clock.laps_ms().tolist() == [2, 3]
    events[0].record.assert_called_once_with("stream of cuda:1")
    events[2].synchronize.assert_called_once()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("objective", ["sequential", "makespan"])
def test_a_module_on_a_cpu_and_a_gpu(profiled, objective):
    model, inputs, _ = profiled
    problem = placement.profile(model, inputs, ["torch:cpu", "torch:cuda"])
    assert np.isfinite(problem.cost_ms).all() and (problem.send_ms[:, 1] > 0).all()
    deployed = placement.deploy(model, alternating(problem, objective))
    torch.testing.assert_close(
        deployed(**inputs), copy.deepcopy(model).eval()(**inputs), atol=1e-3, rtol=1e-3
    )


class Branching(nn.Module):
    def forward(self, x):
        return x.tanh() if x.sum() > 0 else x.exp()


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.rand(3)


class Conditional(nn.Module):
    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)).exp()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x + self.calls


@pytest.mark.slow
def test_both_sides_of_a_branch_run():
    model, x = Conditional(), torch.ones(3)
    plan = alternating(placement.profile(model, x, ["torch", GPU], probes=0))
    deployed = placement.deploy(model, plan, backends={"gpu": "torch"}, rounds=1)
    torch.testing.assert_close([deployed(x), deployed(-x)], [x.sin().exp(), x.cos().exp()])


def test_an_output_that_is_a_weight_is_the_callers_own():
    class Telling(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu_()), self.weight[0]

    model, x = Telling(3, 3), torch.ones(3)
    with pytest.warns(UserWarning, match="writes to an input"):
        deployed = placement.deploy(model, placement.solve(placement.profile(model, x, ["torch"])), rounds=1)
    deployed(x)[1].zero_()
    torch.testing.assert_close(deployed(x), model(x))


def test_what_cannot_be_done_is_named(capfd):
    x = torch.ones(3)
    for model, devices, message in [
        (Branching(), ["torch"], "torch.cond"),
        (Counting(), ["torch"], "updates its buffer 'calls'"),
        (nn.ReLU(), ["torch", "openvino"], "cannot have both"),
        ("model.onnx", ["torch"], "take a torch module"),
        (nn.ReLU(), ["torch:tpu"], "Unknown back end"),
        (nn.Identity(), ["torch"], "no operator"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            placement.profile(model, x, devices)
    with pytest.raises(WorkbenchError, match="'rand' is random"):
        placement.deploy(Noisy(), placement.solve(placement.profile(Noisy(), x, ["torch"])))
    assert capfd.readouterr() == ("", "")


@pytest.mark.slow
def test_it_needs_nothing_but_torch():
    program = """
import sys
sys.modules.update(dict.fromkeys(["onnx", "onnxruntime", "openvino", "gymnasium"]))
import torch
from workbench import placement
model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.ones(2, 4)
problem = placement.profile(model, x)
print(problem.devices[0], torch.allclose(placement.deploy(model, placement.solve(problem))(x), model(x)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "torch:cpu True\n", done.stderr
