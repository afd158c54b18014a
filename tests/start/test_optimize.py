"""`workbench.optimize` as a user calls it. Each search starts a process, so most are marked slow."""

import json
import os
import shutil
import subprocess
import sys
import time
import warnings
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import onnx
import pytest
import torch
import transformers
from torch import nn
from torch_geometric.nn import GAT

import workbench
from workbench import WorkbenchError, placement
from workbench.models.layout import Layout, as_call
from workbench.start import study
from workbench.start.optimizing import result as result_module
from workbench.start.optimizing import search
from workbench.start.optimizing.guard import drop_of
from workbench.start.optimizing.subject import Batch, batches_of
from workbench.start.optimizing.worker import Worker
from workbench.start.study.cases import Case

pytestmark = pytest.mark.filterwarnings("ignore:Axis . of")


@pytest.fixture(autouse=True, scope="module")
def no_compiler():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(search, "_COMPILING_S", 1e9)
        yield


def slowed(module, seconds=0.05):
    """So that a graph, in which a sleep leaves no trace, is sure to win."""
    module.register_forward_pre_hook(lambda *_: time.sleep(seconds))
    return module


def optimized(*arguments, **options):
    return workbench.optimize(*arguments, progress=False, **options)


def tokens(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(5, 99, mask.shape) * mask, "attention_mask": mask}


@pytest.fixture(scope="module")
def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(vocab_size=99, initializer_range=0.2, **sizes)
    return slowed(transformers.BertForSequenceClassification(config))


@pytest.fixture(scope="module")
def fast(bert):
    return optimized(bert, tokens(9, 9))


@pytest.fixture
def saved(fast, tmp_path):
    return fast.save(tmp_path / "fast")


def test_the_result_is_called_as_the_model_on_other_sizes_and_the_model_is_untouched(bert, fast):
    assert bert.training
    table, expected = (
        fast.table.set_index("name"),
        slowed(transformers.BertForSequenceClassification(bert.config), 0),
    )
    expected.load_state_dict(bert.state_dict())
    assert table.fate[fast.choice] == "chosen" != table.fate["original"]
    assert {"OpenVINO float32", "ONNX Runtime float32, fused attention, rows unpadded"} < set(table.index)
    assert (table.error.dropna() <= 1e-4).all()
    for inputs in (tokens(9, 9), tokens(4), tokens(70, 3, 20, 70, 11)):
        output = fast(inputs["input_ids"], attention_mask=inputs["attention_mask"])
        assert type(output) is transformers.modeling_outputs.SequenceClassifierOutput
        torch.testing.assert_close(output.logits, expected.eval()(**inputs).logits, atol=1e-4, rtol=0)
    assert len(fast.plot().axes[0].patches) == len(table)


def test_a_call_outside_what_was_checked_is_named(saved, bert):
    loaded, inputs = workbench.load_optimized(saved), tokens(40)
    with pytest.warns(UserWarning, match="Axis 1 of .* has size 40, and answers were checked from 5 to 18"):
        loaded(**inputs)
    with pytest.warns(UserWarning, match="has size 60"):
        assert loaded(**tokens(60))[0].shape == (1, 2)
    other = inputs | {"output_hidden_states": True}
    with pytest.raises(
        WorkbenchError, match=r"it takes input_ids, attention_mask, not .* output_hidden_states"
    ):
        loaded(**other)
    with pytest.warns(UserWarning, match="The original runs this call"):
        assert len(workbench.load_optimized(saved, bert)(**other).hidden_states) == 3


def test_a_saved_result_loads_without_torch_and_takes_arrays(fast, saved):
    script = """import sys, numpy as np, workbench
output = workbench.load_optimized(sys.argv[1])(np.arange(5, 14)[None], np.ones((1, 9), np.int64))
print(*output.logits[0], type(output.logits).__name__, *{"torch", "pandas"} & set(sys.modules))"""
    *logits, kind = subprocess.check_output([sys.executable, "-c", script, saved], text=True).split()
    expected = fast(torch.arange(5, 14)[None], torch.ones(1, 9).long()).logits[0]
    assert (list(map(float, logits)), kind) == (pytest.approx(expected.tolist(), abs=1e-5), "ndarray")
    assert workbench.load_optimized(saved).table.equals(fast.table)
    with pytest.raises(WorkbenchError, match="other weights"):
        workbench.load_optimized(saved, nn.Linear(1, 1))
    with pytest.raises(WorkbenchError, match="exists"):
        fast.save(saved)


def test_on_another_cpu_it_checks_itself(saved, monkeypatch):
    monkeypatch.setattr(result_module, "this_cpu", lambda: ["another"])
    with pytest.warns(UserWarning, match="another kind of CPU. Its answers hold"):
        workbench.load_optimized(saved)
    monkeypatch.setattr(result_module, "open_graph", lambda *_: lambda arrays: [np.zeros((2, 2), np.float32)])
    with pytest.raises(WorkbenchError, match="another kind of CPU, and here its answers differ"):
        workbench.load_optimized(saved)


def test_a_damaged_or_later_folder_is_named(saved):
    manifest = json.loads((saved / "optimized.json").read_text())
    for damage, message in [
        (lambda: (saved / "sample.npz").write_bytes(b"junk"), "sample.npz has changed"),
        (lambda: (saved / "optimized.json").write_text(json.dumps(manifest | {"format": 2})), "has format 2"),
        (lambda: (saved / "optimized.json").write_text("{"), "is damaged"),
        (lambda: shutil.rmtree(saved), "is no saved result"),
    ]:
        damage()
        with pytest.raises(WorkbenchError, match=message):
            workbench.load_optimized(saved)


def test_a_crash_a_hang_or_a_lack_of_memory_is_an_error_and_the_next_call_works(tmp_path, monkeypatch):
    class Faulty:
        def run(self, action):
            print("noise")
            return action()

    worker = Worker(Faulty(), tmp_path / "log")
    for action, message in [
        (os.abort, r"died \(Abort"),
        (lambda: time.sleep(99), "stopped after 2 s"),
        (lambda: 1 / 0, "Zero"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            worker.call("run", action, timeout_s=2 if "stopped" in message else 60)
    pid = worker.call("run", os.getpid, timeout_s=60)
    monkeypatch.setattr("workbench.start.optimizing.worker._SPARE_MEMORY_SHARE", 1)
    with pytest.raises(WorkbenchError, match="out of memory"):
        worker.call("run", lambda: time.sleep(99), timeout_s=60)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_the_drop_is_paired_and_luck_with_the_labels_does_not_hide_it():
    exact = np.log([[0.9, 0.1]] * 8 + [[0.6, 0.4]] * 2)
    flipped = np.concatenate([exact[:7], exact[7:, ::-1]])
    call = as_call(exact)
    lucky = drop_of([flipped], [exact], [Batch(call, np.array([0] * 8 + [1, 1]))], None)
    assert (lucky.drop, lucky.expected_drop) == pytest.approx((-0.1, (0.8 + 0.2 + 0.2) / 10))
    assert lucky.drop_low < -0.1 < lucky.drop_high
    assert drop_of([flipped], [exact], [Batch(call)], None).drop == pytest.approx(0.3)
    assert drop_of([flipped], [exact], [Batch(call, np.array([0] * 8 + [-100] * 2))], None).drop == 1 / 8
    batches = [Batch(call, 0), Batch(as_call(exact[:5]), 0)]
    assert drop_of([1, 4], [4, 4], batches, lambda output, _: output).drop == pytest.approx(2)


def test_validation_is_read_with_or_without_labels():
    x, y, one, two = np.ones((4, 3)), np.arange(4), Layout(["x"]), Layout(["x", "edges"])
    one.note(as_call(x))
    two.note(as_call((x, y)))
    for layout, validation, has_labels in [
        (one, [(x, y), [x, y]], [True] * 2),
        (one, (x, y), [True]),
        (one, {"x": x, "labels": y}, [True]),
        (one, iter([x, x, {"x": x}]), [False] * 3),
        (one, [x, x], [False] * 2),
        (two, [(x, y)], [False]),
        (two, [((x, y), y), [x, y, y]], [True] * 2),
    ]:
        assert [batch.labels is not None for batch in batches_of(validation, layout)] == has_labels
    for validation, message in [
        ([x, y], "Item 1 .* float64"),
        ([x, (x, y)], "all with labels"),
        (3, "not fit"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            batches_of(validation, one)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((len, torch.ones(2)), {}, "must be a torch.nn.Module"),
        ((nn.ReLU(), None), {}, "needs example inputs"),
        ((nn.ReLU(), ["a text"]), {}, "Tokenise texts first"),
        ((nn.ReLU(), [torch.ones(2), torch.ones(2, 2)]), {}, "Example 1 is unlike the first"),
        ((nn.ReLU(), torch.ones(2)), {"max_drop": 0.01}, "needs validation"),
        (("absent.onnx", np.ones(2)), {}, "Cannot read the model"),
        pytest.param(
            (nn.Linear(3, 1), torch.ones(2)), {}, "does not run on the inputs", marks=pytest.mark.slow
        ),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(WorkbenchError, match=message):
        optimized(*arguments, **options)


@pytest.mark.slow
def test_a_branch_on_the_data_is_never_frozen_and_the_original_needs_its_code(tmp_path):
    class Branching(nn.Module):
        def forward(self, x, scale=1.0):
            return {"y": x * scale if float(x.numpy().sum()) > 0 else -x}

    fast = optimized(slowed(Branching()), {"x": torch.ones(2), "scale": 3.0})
    assert fast.choice == "original"
    assert fast.table.fate[1].startswith("failed")
    assert fast(-torch.ones(1))["y"] == 1
    with pytest.raises(WorkbenchError, match="runs the original's code"):
        workbench.load_optimized(folder := fast.save(tmp_path))
    assert workbench.load_optimized(folder, Branching())(torch.ones(1), 2)["y"] == 2


@pytest.mark.slow
def test_a_size_that_the_trace_freezes_goes_to_the_original():
    class Looping(nn.Module):
        def forward(self, x):
            return sum(row * place for place, row in enumerate(x))

    fast, x = optimized(slowed(Looping()), torch.ones(4, 2)), torch.ones(6, 2)
    assert fast.choice != "original"
    with pytest.warns(UserWarning, match=r"must have the shape \(4, 2\)"):
        torch.testing.assert_close(fast(x), Looping()(x))


@pytest.mark.slow
def test_a_number_in_the_output_and_an_explicit_none_are_not_frozen():
    @dataclass
    class Counted:
        y: torch.Tensor
        rows: int

    class Counting(nn.Module):
        def forward(self, x, scale=2.0):
            return Counted(x if scale is None else x * scale, int(x.shape[0]))

    fast = optimized(slowed(Counting()), x := torch.ones(4, 2))
    assert fast.choice != "original" and fast(x).y.sum() == 16
    with pytest.warns(UserWarning, match="The original runs this call"):
        assert (fast(x[:2]).rows, fast(x, scale=None).y.sum()) == (2, 8)


@pytest.mark.slow
def test_a_sparse_input_and_a_tuple_stay_in_torch_and_load_again(tmp_path):
    class Spreading(nn.Module):
        def forward(self, x, adjacency, shape):
            return (adjacency @ x).reshape(shape)

    call = (torch.ones(4, 1), torch.eye(4).to_sparse(), (2, 2))
    saved = optimized(Spreading(), call).save(tmp_path)
    torch.testing.assert_close(workbench.load_optimized(saved, Spreading())(*call), torch.ones(2, 2))


@pytest.mark.slow
def test_an_export_that_crashes_is_a_row():
    class Crashing(nn.Module):
        def forward(self, x):
            return os.abort() if torch.jit.is_tracing() else x + 1

    fast = optimized(Crashing(), torch.ones(2))
    assert (fast.choice, fast.table.fate[1]) == ("original", "failed: Its process died (Aborted).")


@pytest.mark.slow
@pytest.mark.parametrize("is_strict", [False, True])
def test_int8_counts_only_if_the_metric_holds(is_strict):
    torch.manual_seed(0)
    layers = [each for _ in range(3) for each in (nn.Conv2d(64, 64, 3), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), torch.randn(40, 64, 56, 56)
    scale = 1e6 if is_strict else 1
    table = optimized(model, x[:1], x, lambda new, old: -scale * (new - old).abs().mean(), 0.01).table
    int8 = table[table.name.str.contains("int8") & table["drop"].notna()]
    assert (int8.drop_low <= int8["drop"]).all()
    assert ((int8["drop"] > 0.01) == is_strict).all()
    assert (int8.fate.str.startswith("loses") == is_strict).all()
    assert table.name.str.contains("int8").any() and not table.fate.str.startswith("failed").any()


@pytest.mark.slow
def test_attention_without_a_mask_is_fused_too():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    table = optimized(model, torch.randn(1, 3, 224, 224)).table.set_index("name")
    assert table.error["ONNX Runtime float32, fused attention"] < 1e-4


@pytest.mark.slow
def test_a_graph_network_takes_other_graphs():
    model, graph = GAT(8, 16, 2, v2=True).eval(), lambda n: (torch.randn(n, 8), torch.randint(n, (2, 9 * n)))
    fast = optimized(model, graph(3000))
    assert "torch float32, gnn.optimize" in set(fast.table.name)
    torch.testing.assert_close(fast(*(other := graph(50))), model(*other), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_the_command_saves_an_onnx_file_and_a_hub_folder(bert, tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]> g (float[n, 3] x) => (float[n, 3] y) {y = Neg(x)}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    bert.save_pretrained(tmp_path / "bert")
    for model in ("model.onnx", "bert"):
        command = [
            sys.executable,
            "-m",
            "workbench",
            "optimize",
            model,
            "--out",
            f"{model}-fast",
            "--budget",
            "40",
        ]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert "chosen" in done.stdout, done.stderr
    assert (
        workbench.load_optimized(tmp_path / "model.onnx-fast")(x=np.ones((2, 3), np.float32))[0].sum() == -6
    )


@pytest.mark.parametrize("is_file", [False, True])
def test_a_deployed_placement_is_saved_in_the_same_form(is_file, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 3))
    x, source = torch.randn(1, 3, 16, 16), tmp_path / "model.onnx" if is_file else model
    if is_file:
        torch.onnx.export(model, (x,), source, dynamo=False)
    problem = placement.profile(source, x, ["onnxruntime", "openvino"], repeats=1, probes=0)
    plan = placement.evaluate(problem, dict(zip(problem.operators, cycle(problem.devices))))
    with warnings.catch_warnings(action="ignore"):
        placement.deploy(source, plan, rounds=1).save(tmp_path / "plan")
    output = workbench.load_optimized(tmp_path / "plan")((2 * x).numpy())
    np.testing.assert_allclose(output[0] if is_file else output, model(2 * x).detach(), atol=1e-5)
    assert len(list(tmp_path.glob("plan/graph/*.onnx"))) == 3


@pytest.mark.slow
def test_with_another_device_a_placement_is_raced(monkeypatch):
    monkeypatch.setattr(search.graphs, "other_devices", lambda: ["openvino:GPU"])
    table = optimized(nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.randn(2, 4)).table.set_index("name")
    assert table.error["placement float32"] < 1e-4


@pytest.mark.slow
def test_the_benchmark_sets_both_searches_beside_every_recipe():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 4)
    )
    batches = [(x, model(x).argmax(1)) for x in torch.randn(8, 4, 3, 32, 32)]
    calls = {1: batches[0][0][:1], 4: batches[0][0]}
    results = study.benchmark(
        [Case("CNN", "generated", slowed(model, 0.005), calls, batches[:4], batches[4:])]
    )
    assert set(results.timings.status) == {"ok"}
    assert {"ONNX Runtime static int8", "OpenVINO int8", "torch float32"} < set(results.timings.method)
    assert list(results.summary.batch) == [1, 4]
    assert results.summary[["no loss", "within a point", "drop"]].notna().all(axis=None)
    assert results.starts.ratio[0] > 0
    assert set(study.scorecard_table(results).verdict) == {"not comparable"}
