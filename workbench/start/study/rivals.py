"""The runtimes as a user would call them, in float32 and by their default recipes for int8."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from workbench.core.extras import require
from workbench.core.machine import usable_cores
from workbench.core.progress import silence
from workbench.core.rivals import attempt
from workbench.models.layout import Arrays, Layout, as_call
from workbench.models.onnx_graphs import read_model
from workbench.models.runtimes import has_bfloat16, int8_for_openvino, openvino_core
from workbench.start.optimizing.graphs import export_module
from workbench.start.optimizing.subject import empty_layout
from workbench.start.study.cases import Case

Run = Callable[[Arrays], Any]
# From the arrays whose shapes it may be compiled for, or None for any.
Rival = Callable[[Arrays | None], Run]
_CALIBRATION_ROWS = 64  # as ours


def rivals_of(case: Case, folder: Path) -> tuple[Layout, dict[str, Rival], dict[str, str]]:
    """With the status of each that could not be made. The float32 ones have that word in their names."""
    layout, graph = empty_layout(case.model), folder / "model.onnx"
    for inputs in (*case.calls.values(), *(inputs for inputs, _ in case.validation + case.held_out)):
        layout.note(as_call(inputs))
    calibrating = case.validation[: _CALIBRATION_ROWS // max(case.calls)][: max(1, len(case.validation) // 4)]
    feeds = [layout.arrays(as_call(inputs)) for inputs, _ in calibrating]
    example = as_call(case.calls[max(case.calls)])
    if (status := attempt(partial(export_module, case.model, example, layout, folder))[1]) != "ok":
        return layout, {}, {"the export to ONNX": status}
    rivals: dict[str, Rival] = {
        "ONNX Runtime float32": partial(_onnxruntime, graph),
        "OpenVINO float32": partial(_openvino, graph, {"INFERENCE_PRECISION_HINT": "f32"}),
    }
    if not feeds:
        return layout, rivals, {}
    if has_bfloat16():
        rivals["OpenVINO defaults"] = partial(_openvino, graph, {})
    tools, waiting, failures = require("onnxruntime.quantization", "optimize"), iter(feeds), {}
    reader = SimpleNamespace(get_next=lambda: next(waiting, None))
    is_transformer = any(node.op_type == "Softmax" for node in read_model(graph).graph.node)
    dynamic, static = folder / "dynamic.onnx", folder / "static.onnx"
    for name, build, rival in (
        (
            "ONNX Runtime dynamic int8",
            partial(tools.quantize_dynamic, graph, dynamic),
            partial(_onnxruntime, dynamic),
        ),
        (
            "ONNX Runtime static int8",
            partial(tools.quantize_static, graph, static, reader),
            partial(_onnxruntime, static),
        ),
        (
            "OpenVINO int8",
            partial(int8_for_openvino, graph, feeds, is_transformer, folder),
            partial(_openvino, folder / "model.xml", {}),
        ),
    ):
        with silence():
            status = attempt(build)[1]
        if status == "ok":
            rivals[name] = rival
        else:
            failures[name] = status
    return layout, rivals, failures


def _onnxruntime(graph: Path, _: Arrays | None) -> Run:
    runtime = require("onnxruntime", "optimize")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    return partial(runtime.InferenceSession(str(graph), options, ["CPUExecutionProvider"]).run, None)


def _openvino(graph: Path, settings: dict[str, str], fixed: Arrays | None) -> Run:
    model = openvino_core().read_model(str(graph))
    if fixed:
        model.reshape({name: list(array.shape) for name, array in fixed.items()})
    ours = {"INFERENCE_NUM_THREADS": usable_cores(), "ENABLE_CPU_PINNING": False}
    request = openvino_core().compile_model(model, "CPU", settings | ours).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True).to_tuple()
