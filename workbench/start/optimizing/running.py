"""Opening a candidate: a graph in a runtime, or the module with steps applied to it."""

import json
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.extras import require
from workbench.core.machine import usable_cores
from workbench.models.calls import Call
from workbench.models.layout import Arrays, as_array, changed, has_tensors, is_tensor, leaves
from workbench.models.runtimes import onnxruntime_session, openvino_compiled
from workbench.models.saved import OPENVINO, PIECES, PLACEMENT, Recipe

MASK = "attention_mask"
ROWS, UNPADDED = "rows side by side", "rows unpadded"
_PART_TOKENS, _SHORTEST_SHARE = 256, 0.85  # of a part of unpadded rows, and of its shortest over its longest

RunGraph = Callable[[Arrays], list[np.ndarray]]


def graph_file(folder: Path) -> Path:
    return folder / "model.xml" if (folder / "model.xml").exists() else folder / "model.onnx"


def open_graph(recipe: Recipe, root: Path) -> RunGraph:
    graph = graph_file(root / recipe.folder)
    if recipe.backend == PLACEMENT:
        return _in_pieces(root / recipe.folder)
    if recipe.backend == OPENVINO:
        return _in_openvino(graph, recipe.precision)
    if ROWS in recipe.steps or UNPADDED in recipe.steps:
        return _in_parts(graph, UNPADDED in recipe.steps)
    return _in_onnxruntime(graph)


def _in_onnxruntime(graph: Path, device: str = "CPU") -> RunGraph:
    session = onnxruntime_session(graph, usable_cores(), provider=device)
    names = [node.name for node in session.get_inputs()]  # an export drops those that it does not use
    return lambda arrays: session.run(None, {name: arrays[name] for name in names})


def _in_pieces(folder: Path) -> RunGraph:
    """A placement's segments, one after another."""
    listed, runs = json.loads((folder / PIECES).read_bytes()), []
    for piece in listed["pieces"]:
        (runtime, _, device), graph = piece["backend"].partition(":"), folder / piece["file"]
        is_openvino = runtime == "openvino"
        runs.append(
            _in_openvino(graph, "float32", device, piece["inputs"])
            if is_openvino
            else _in_onnxruntime(graph, device)
        )

    def run(arrays: Arrays) -> list[np.ndarray]:
        values = {name: arrays[path] for path, name in listed["inputs"].items()}
        for piece, run_piece in zip(listed["pieces"], runs, strict=True):
            values.update(zip(piece["outputs"], run_piece(values), strict=True))
        return [values[name] for name in listed["outputs"]]

    return run


def _in_openvino(graph: Path, precision: str, device: str = "CPU", inputs: Sequence[str] = ()) -> RunGraph:
    """It may rename an input, so `inputs` can give the graph's own names, in order."""
    settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY"}
    if device == "CPU":  # pinning would stay on the caller's thread
        hint = "bf16" if precision == "bfloat16" else "f32"
        settings |= {"INFERENCE_PRECISION_HINT": hint, "ENABLE_CPU_PINNING": False}
    compiled = openvino_compiled(str(graph), device, usable_cores(), **settings)
    request, lock = compiled.create_infer_request(), threading.Lock()
    places = {name: place for place, port in enumerate(compiled.inputs) for name in port.get_names()}
    if len(inputs) == len(compiled.inputs):
        places = {name: place for place, name in enumerate(inputs)}

    def run(arrays: Arrays) -> list[np.ndarray]:
        # The view renames ONNX Runtime's "long long", which OpenVINO does not know.
        feed = {
            places[name]: array.view(array.dtype.name) for name, array in arrays.items() if name in places
        }
        with lock:
            return list(request.infer(feed).to_tuple())

    return run


def _in_parts(graph: Path, drops_padding: bool) -> RunGraph:
    """The batch cut into parts for `chunked.Session`, by a fixed rule: measuring costs would stall a call."""
    from workbench.chunked.session import Session

    session = Session(graph, merge=False)
    names = [node.name for node in session.get_inputs()]

    def run(arrays: Arrays) -> list[np.ndarray]:
        count = len(arrays[names[0]])
        if drops_padding:
            lengths = (arrays[MASK] * np.arange(1, arrays[MASK].shape[1] + 1)).max(1).clip(1)
            parts = _by_length(lengths, session.cores)
            feeds = [{name: arrays[name][rows, : lengths[rows[0]]] for name in names} for rows in parts]
        else:
            parts = np.array_split(np.arange(count), min(count, session.cores))
            feeds = [{name: arrays[name][rows] for name in names} for rows in parts]
        places = np.argsort(np.concatenate(parts))
        outputs = zip(*session.prun(None, feeds, "proportional"), strict=True)
        return [np.concatenate(pieces)[places] for pieces in outputs]

    return run


def _by_length(lengths: np.ndarray, cores: int) -> list[Any]:
    most_tokens, parts = min(_PART_TOKENS, lengths.sum() / cores), list[list[int]]()
    for row in np.argsort(-lengths, kind="stable"):
        longest = lengths[parts[-1][0]] if parts else np.inf
        if lengths[row] >= _SHORTEST_SHARE * longest and (len(parts[-1]) + 1) * longest <= most_tokens:
            parts[-1].append(row)
        else:
            parts.append([row])
    return parts


def open_module(recipe: Recipe, module: Any) -> Callable[[Call], Any]:
    """The module must be ours, and stays as it is."""
    from workbench.models.copies import private_copy

    torch, is_channels_last = require("torch", "all"), "channels last" in recipe.steps
    if is_channels_last:
        module = private_copy(module).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if "gnn.optimize" in recipe.steps:
        from workbench import gnn

        module = gnn.optimize(module)
    if "compiled" in recipe.steps:
        module = torch.compile(module, dynamic=True)

    def taken(value: Any) -> Any:
        tensor = value if is_tensor(value) else torch.from_numpy(np.array(value))
        is_image = is_channels_last and tensor.ndim == 4
        return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor

    def given(tensor: Any) -> Any:
        tensor = tensor.contiguous() if is_channels_last else tensor
        return tensor.float() if recipe.precision == "bfloat16" and tensor.dtype == torch.bfloat16 else tensor

    def run(call: Call) -> Any:
        args, kwargs = changed(call, taken)
        with torch.no_grad(), torch.autocast("cpu", enabled=recipe.precision == "bfloat16"):
            output = module(*args, **kwargs)
        if any(isinstance(leaf, np.ndarray) for _, leaf in leaves(call)) and not has_tensors(call):
            return changed(output, as_array)
        return changed(output, given) if is_channels_last or recipe.precision == "bfloat16" else output

    return run
