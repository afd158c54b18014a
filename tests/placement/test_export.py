import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from workbench import WorkbenchError, placement
from workbench.core.extras import require
from workbench.models.inception import miniature

onnx, ort, openvino = (require(name, "placement") for name in ("onnx", "onnxruntime", "openvino"))
DEVICES = [placement.Device(name, gflops=1) for name in ("cpu", "gpu")]
assigns_layers = pytest.mark.skipif(
    not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"), reason="ONNX Runtime is too old"
)


@pytest.fixture(scope="module")
def placed():
    torch.manual_seed(0)
    model, x = miniature().eval(), torch.randn(1, 3, 32, 32)
    problem = placement.profile(model, x, DEVICES)
    return model, x, placement.evaluate(problem, np.arange(len(problem.operators)) // 3 % 2)


def test_openvino_runs_the_plan_on_two_devices(placed, tmp_path):
    """Its CPU plug-in, registered under a second name, is the other device."""
    model, x, plan = placed
    with pytest.warns(UserWarning, match="CPU2 is not on this machine"):
        folder = placement.export(model, plan, tmp_path / "out", devices={"gpu": "CPU2"})
    core, saved = openvino.Core(), json.loads((folder / "placement.json").read_text())
    core.register_plugin(str(next(Path(openvino.__file__).parent.glob("libs/*cpu_plugin*"))), "CPU2")
    loaded = core.read_model(folder / "model.xml")
    for node in loaded.get_ops():
        node.get_rt_info()["affinity"] = saved["affinity"][node.get_friendly_name()]
    compiled = core.compile_model(loaded, saved["device"], saved["config"])
    assert set(compiled.get_property("EXECUTION_DEVICES")) == {"CPU", "CPU2"}
    np.testing.assert_allclose(compiled(x.numpy())[0], model(x).detach(), atol=1e-4)

    device_of = {node.get_name(): saved["affinity"][node.get_friendly_name()] for node in loaded.get_ops()}
    for kind, ours in (("Convolution", "Conv"), ("Relu", "Relu")):
        planned = [
            plan.device_of[n]
            for n, t in zip(plan.problem.operators, plan.problem.types, strict=True)
            if t == ours
        ]
        found = [device_of[node.get_name()] for node in loaded.get_ops() if node.get_type_name() == kind]
        assert (found.count("CPU"), found.count("CPU2")) == (planned.count("cpu"), planned.count("gpu"))
    for node in loaded.get_ops():  # a weight on another device would cross on every call
        for value in node.input_values():
            if value.get_node().get_type_name() == "Constant":
                assert device_of[value.get_node().get_name()] == device_of[node.get_name()]


@assigns_layers
def test_onnx_runtime_reads_the_layer_assignment(placed, tmp_path):
    model, x, plan = placed
    with pytest.warns(UserWarning, match="CUDA is not on this machine"):
        folder = placement.export(model, plan, tmp_path, "onnxruntime")
    saved, proto = json.loads((folder / "placement.json").read_text()), onnx.load(folder / "model.onnx")
    onnx.checker.check_model(proto)
    assert saved["config"] == {"session.layer_assignment_settings": "cuda(=on_CUDA); cpu(=on_CPU)"}
    notes = {node.name: entry.value for node in proto.graph.node for entry in node.metadata_props}
    assert notes == {name: {"cpu": "on_CPU", "gpu": "on_CUDA"}[d] for name, d in plan.device_of.items()}

    def session(setting):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.layer_assignment_settings", setting)
        return ort.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])

    (setting,) = saved["config"].values()
    np.testing.assert_allclose(
        session(setting).run(None, {"input0": x.numpy()})[0], model(x).detach(), atol=1e-4
    )
    with pytest.raises(Exception, match=r"(?i)layer"):  # so the runtime does parse it
        session(setting.replace(")", ""))


@pytest.mark.parametrize("runtime", ["openvino", pytest.param("onnxruntime", marks=assigns_layers)])
def test_a_saved_plan_for_an_onnx_file_needs_no_inputs(tmp_path, runtime):
    text = "g (float[N] x) => (float[N] y, float[N] z) { y = Relu(x) z = Exp(y) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>{text}'), tmp_path / "m.onnx")
    problem = placement.profile(tmp_path / "m.onnx", np.ones(3, np.float32), DEVICES[:1])
    placement.solve(problem).save(tmp_path / "plan.json")
    folder = placement.export(tmp_path / "m.onnx", tmp_path / "plan.json", tmp_path / "a" / "b", runtime)
    path = folder / ("model.xml" if runtime == "openvino" else "model.onnx")
    assert openvino.Core().compile_model(path, "CPU")({"x": np.zeros(5, np.float32)})["z"].tolist() == [1] * 5


@pytest.mark.parametrize("runtime", ["openvino", pytest.param("onnxruntime", marks=assigns_layers)])
def test_inputs_keep_their_places_and_weights_their_width(tmp_path, runtime):
    text = """g (float[2] unread, float[64] a, float[64] b) => (float[64] y) {
        scale = Constant <value = float {0.5}> ()
        wide = DequantizeLinear(w, scale)  r = Relu(b)  d = Sub(a, r)  y = MatMul(d, wide) }"""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]>{text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(2 * np.eye(64, dtype=np.int8), "w"))
    inputs = np.zeros(2, np.float32), np.full(64, 5, np.float32), np.ones(64, np.float32)
    plan = placement.solve(placement.profile(model, inputs, DEVICES[:1]))
    folder = placement.export(model, plan, tmp_path, runtime)
    assert sum(file.stat().st_size for file in folder.glob("*.bin")) < 5000
    if runtime == "openvino":
        y = openvino.Core().compile_model(folder / "model.xml", "CPU")(list(inputs))[0]
        assert y == pytest.approx(4, rel=0.01)
    else:
        assert [x.name for x in onnx.load(folder / "model.onnx").graph.input] == ["unread", "a", "b"]


def test_what_cannot_be_exported_is_named_and_leaves_nothing(placed, tmp_path, monkeypatch):
    model, x, plan = placed
    (tmp_path / "mine.txt").write_text("keep")

    def on(*devices):
        device_of = {name: devices[v % len(devices)] for v, name in enumerate(plan.order)}
        return placement.Plan(device_of, plan.order, "sequential", 1, 1)

    for arguments, message in [
        ((model, plan, tmp_path), "is there already"),
        ((model, plan, tmp_path / "out", "tensorrt"), "Unknown runtime"),
        ((model, on("cpu"), tmp_path / "out"), "needs inputs"),
        ((model, on("npu0"), tmp_path / "out"), "Say what 'npu0' is"),
        ((model, on("torch:cpu"), tmp_path / "out"), "on torch's operators"),
        ((model, on("onnxruntime:CPU", "openvino:CPU"), tmp_path / "out"), "not different devices"),
        ((nn.ReLU(), plan, tmp_path / "out"), "which the model does not have"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            placement.export(*arguments)
    monkeypatch.setattr("workbench.placement.runtime.travel.for_openvino", lambda *_: [np.ones((1, 10), "f")])
    with pytest.raises(WorkbenchError, match=r"nothing was written.*relative error"):
        placement.export(model, on("cpu"), tmp_path / "out", inputs=x)
    assert [file.name for file in tmp_path.iterdir()] == ["mine.txt"]
