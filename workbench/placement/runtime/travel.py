"""A plan in a runtime's own terms, so that it runs there with no code of ours. Each is loaded to check it."""

import json
import platform
import re
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.machine import usable_cores
from workbench.models.runtimes import onnxruntime_session
from workbench.placement.runtime import onnx_files
from workbench.placement.runtime.fusion import TAG, tagged_in
from workbench.placement.runtime.onnx_model import OnnxModel

RUNTIMES = ("openvino", "onnxruntime")
_ASSIGNMENT, _RECORD = "session.layer_assignment_settings", "session.record_ep_graph_assignment_info"
# ONNX Runtime's word for the device of each provider. It has one provider of a kind in a session.
_DESIGNATORS = {"CPU": "cpu", "CUDA": "cuda", "Dml": "dml", "ROCM": "gpu", "MIGraphX": "gpu", "QNN": "npu"}


def target_of(device: str, runtime: str, given: Mapping[str, str]) -> str:
    """The runtime's name for one of a plan's devices: OpenVINO's device, or ONNX Runtime's provider."""
    owner, _, name = given.get(device, device).rpartition(":")
    if device not in given and owner != runtime and name.lower() not in ("cpu", "gpu", "cuda"):
        raise WorkbenchError(f"Say what {device!r} is in {runtime}, as in devices={{{device!r}: 'CPU'}}.")
    if runtime == "openvino":
        return "GPU" if name.lower() == "cuda" else name.upper()
    known = {provider.lower(): provider for provider in _DESIGNATORS} | {"gpu": "CUDA"}
    if (provider := known.get(name.lower().removesuffix("executionprovider"))) is None:
        raise WorkbenchError(
            f"ONNX Runtime assigns layers to {', '.join(_DESIGNATORS)}, and not to {name!r}."
        )
    return provider


def for_openvino(model: OnnxModel, targets: list[str], folder: Path, feeds: Any) -> list[Any] | None:
    """Write `model.xml`, `model.bin` and `placement.json`. Gives the outputs for `feeds`, if there are any.

    OpenVINO does not save a node's affinity with the model, so that stands apart, by the node's name.
    """
    openvino = require("openvino", "placement")
    core = openvino.Core()  # our own, since stand-ins are registered with it
    converted = _with_all_inputs(core.read_model(str(model.whole(tagged=True).path)), model)
    _with_private_constants(converted)
    nodes = converted.get_ordered_ops()
    owner = _owners(nodes)
    for i, node in enumerate(nodes):
        plain = TAG.sub(lambda match: f"{model.names[int(match[1])]}/", node.get_friendly_name())
        node.set_friendly_name(f"{plain.rstrip('/')}#{i}")  # unique, which a converted name need not be
    for port, name in zip(converted.outputs, model.outputs, strict=True):
        port.get_tensor().set_names({name})
    openvino.save_model(converted, str(folder / "model.xml"), compress_to_fp16=False)
    affinity = {node.get_friendly_name(): targets[owner[node.get_name()]] for node in nodes}
    config = {"INFERENCE_PRECISION_HINT": "f32"}  # as it was profiled; left alone, OpenVINO lowers it
    devices = sorted(set(targets), key=lambda name: (name == "CPU", name))
    _write(folder, "openvino", device=f"HETERO:{','.join(devices)}", config=config, affinity=affinity)

    saved, loaded = _read(folder), core.read_model(str(folder / "model.xml"))
    here = {name: name if _starts(core, name) else _stand_in(core, i) for i, name in enumerate(devices)}
    _warn_of([name for name in devices if here[name] != name])
    for node in loaded.get_ops():
        node.get_rt_info()["affinity"] = here[saved["affinity"][node.get_friendly_name()]]
    compiled = core.compile_model(loaded, f"HETERO:{','.join(dict.fromkeys(here.values()))}", saved["config"])
    if feeds is None:
        return None
    results = compiled([feeds[name] for name in model.inputs])
    return [results[i] for i in range(len(model.outputs))]


def _with_all_inputs(converted: Any, model: OnnxModel) -> Any:
    """OpenVINO drops an input that nothing reads, which would shift the others in a call by place."""
    openvino, helper = require("openvino", "placement"), require("onnx", "placement").helper
    ports, parameters = converted.inputs, []
    if len(ports) == len(model.inputs):
        return converted
    for name, declared in model.inputs.items():
        if port := next((port for port in ports if name in port.get_names()), None):
            parameters.append(port.get_node())
            continue
        kind = declared.type.tensor_type
        shape = openvino.PartialShape([size.dim_value or -1 for size in kind.shape.dim])
        element = openvino.Type(helper.tensor_dtype_to_np_dtype(kind.elem_type))
        parameters.append(openvino.op.Parameter(element, shape))
        parameters[-1].output(0).get_tensor().set_names({name})
    return openvino.Model(converted.get_results(), parameters)


def _with_private_constants(model: Any) -> None:
    """A constant on another device than its reader would cross on every call, and hide a shape's value."""
    passes = require("openvino.passes", "placement")
    for node in model.get_ops():
        if node.get_type_name() == "Convert" and node.get_input_element_type(0).bitwidth < 32:
            node.get_rt_info()["DisableConstantFolding_0"] = ""  # so that narrow weights stay narrow
    manager = passes.Manager()
    manager.register_pass(passes.ConstantFolding())
    manager.run_passes(model)
    for node in model.get_ops():
        if "DisableConstantFolding_0" in node.get_rt_info():
            del node.get_rt_info()["DisableConstantFolding_0"]
        if node.get_type_name() == "Constant":  # the file holds equal ones once
            for reader in list(node.output(0).get_target_inputs())[1:]:
                reader.replace_source_output(type(node)(node.get_tensor_view()).output(0))


def _stand_in(core: Any, number: int) -> str:
    """The CPU's plug-in under another name, so that the model is really cut as it would be."""
    maker = "arm" if platform.machine().lower() in ("arm64", "aarch64") else "intel"
    core.register_plugin(f"openvino_{maker}_cpu_plugin", name := f"CPU_{number}")
    return name


def _owners(nodes: list[Any]) -> dict[str, int]:
    """The operator that each node stands for. One that names none goes with a reader, or with its source."""
    owner: dict[str, int] = {}
    for node in reversed(nodes):
        tensors = [name for output in node.outputs() for name in output.get_names()]
        readers = [x.get_node().get_name() for output in node.outputs() for x in output.get_target_inputs()]
        found = tagged_in([node.get_friendly_name()]) or tagged_in(tensors)
        if node.get_type_name() in ("Parameter", "Constant", "Result"):
            found = frozenset()
        if found := found or frozenset(owner[reader] for reader in readers if reader in owner):
            owner[node.get_name()] = min(found)
    for node in nodes:
        sources = [owner[value.get_node().get_name()] for value in node.input_values()]
        owner.setdefault(node.get_name(), max(sources, default=0))
    return owner


def _starts(core: Any, device: str) -> bool:
    try:
        core.get_property(device, "FULL_DEVICE_NAME")
    except RuntimeError:
        return False
    return True


def for_onnxruntime(model: OnnxModel, targets: list[str], folder: Path, feeds: Any) -> list[Any] | None:
    """Write `model.onnx` with a `layer_ann` on each operator, its weights, and `placement.json`."""
    onnx, ort = require("onnx", "placement"), require("onnxruntime", "placement")
    if not hasattr(ort.InferenceSession, "get_provider_graph_assignment_info"):
        raise WorkbenchError(f"ONNX Runtime {ort.__version__} cannot assign layers to devices; upgrade it.")
    proto = onnx.load(model.whole().path, load_external_data=False)
    proto.ir_version = max(proto.ir_version, 10)  # the first in which nodes have metadata
    target = dict(zip(model.names, targets, strict=True))
    for node in proto.graph.node[-len(targets) :]:
        others = [(entry.key, entry.value) for entry in node.metadata_props if entry.key != "layer_ann"]
        del node.metadata_props[:]
        for key, value in (*others, ("layer_ann", f"on_{target[node.name]}")):
            node.metadata_props.add(key=key, value=value)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    shutil.copyfile(model.folder / onnx_files.WEIGHTS, folder / onnx_files.WEIGHTS)
    used = sorted(set(targets), key=lambda name: (name == "CPU", name))
    setting = "; ".join(f"{_DESIGNATORS[name]}(=on_{name})" for name in used)
    providers = [f"{name}ExecutionProvider" for name in dict.fromkeys([*used, "CPU"])]
    _write(folder, "onnxruntime", providers=providers, config={_ASSIGNMENT: setting})

    saved = _read(folder)
    session = onnxruntime_session(
        folder / "model.onnx",
        usable_cores(),
        provider=[_short(name) for name in saved["providers"] if name in ort.get_available_providers()],
        config=saved["config"] | {_RECORD: "1"},
    )
    started = set(map(_short, session.get_providers()))
    _warn_of([name for name in used if name not in started])
    for part in session.get_provider_graph_assignment_info():
        for node in part.get_nodes():
            if target.get(node.name) in started - {_short(part.ep_name)}:
                warnings.warn(
                    f"ONNX Runtime runs {node.name!r} on {_short(part.ep_name)}, and not as planned.",
                    stacklevel=3,
                )
    return None if feeds is None else session.run(None, {name: np.asarray(x) for name, x in feeds.items()})


def _short(provider: str) -> str:
    return re.sub("ExecutionProvider$", "", provider)


def _warn_of(absent: list[str]) -> None:
    if absent:
        warnings.warn(
            f"{' and '.join(absent)} is not on this machine, so the CPU stood in for it in the check.",
            stacklevel=4,
        )


def _write(folder: Path, runtime: str, **settings: Any) -> None:
    content = {"format": f"workbench-placement-{runtime}", "version": 1, **settings}
    (folder / "placement.json").write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def _read(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "placement.json").read_bytes())
