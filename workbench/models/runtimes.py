"""The one way to open a model in ONNX Runtime, and in OpenVINO."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from workbench.core.extras import require

_FATAL_ONLY = 4  # errors reach the caller as exceptions; ONNX Runtime would also print them


def onnxruntime_session(
    graph: str | Path,
    threads: int,
    *,
    provider: str | Sequence[str] = "CPU",
    optimise: bool = True,
    config: Mapping[str, str] | None = None,
    **attributes: Any,
) -> Any:
    """`config` holds session configuration entries, and `attributes` those of `SessionOptions`."""
    ort = require("onnxruntime", "onnx")
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads  # left at 0, it would ignore the quota and pin its threads
    options.log_severity_level = _FATAL_ONLY
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for name, value in attributes.items():
        setattr(options, name, value)
    # Threads that went on spinning after a call would take the cores from whatever runs next.
    for name, value in {"session.force_spinning_stop": "1", **(config or {})}.items():
        options.add_session_config_entry(name, value)
    providers = [
        f"{name}ExecutionProvider" for name in ([provider] if isinstance(provider, str) else provider)
    ]
    return ort.InferenceSession(str(graph), options, providers, enable_fallback=False)


@cache
def openvino_core() -> Any:
    return require("openvino", "openvino").Core()


def has_bfloat16() -> bool:
    """Whether OpenVINO finds instructions for it. Without them it would emulate it, or run float32."""
    return "BF16" in openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def openvino_compiled(model: Any, device: str, threads: int, **settings: Any) -> Any:
    """Compile a file or an `openvino.Model` in float32. Left alone, OpenVINO lowers the precision."""
    ours: dict[str, Any] = {"INFERENCE_PRECISION_HINT": "f32"} if device.startswith(("CPU", "GPU")) else {}
    if device == "CPU":
        ours["INFERENCE_NUM_THREADS"] = threads
    return openvino_core().compile_model(model, device, ours | settings)


def int8_for_openvino(
    source: Path, feeds: Sequence[Mapping[str, Any]], is_transformer: bool, folder: Path
) -> None:
    """NNCF's default recipe, written as `model.xml`."""
    openvino = require("openvino", "openvino")  # first, which keeps NNCF's telemetry off too
    nncf, model = require("nncf", "optimize"), openvino_core().read_model(str(source))
    names = {name for port in model.inputs for name in port.get_names()}
    data = nncf.Dataset([{name: feed[name] for name in feed if name in names} for feed in feeds])
    kind = nncf.ModelType.TRANSFORMER if is_transformer else None
    quantised = nncf.quantize(model, data, model_type=kind, subset_size=len(feeds))
    openvino.save_model(quantised, str(folder / "model.xml"), compress_to_fp16=False)
