"""A model optimised once and saved with its weights packed, so that all its sessions map the same pages."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.chunked.cache import cached_folder, digest, empty, remembered
from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.machine import machine_facts
from workbench.models.onnx_graphs import inner_nodes, inner_tensors, read_model
from workbench.models.runtimes import onnxruntime_session

_GRAPH = "model.onnx"
_WITH_BRANCHES = {"If", "Loop", "Scan", "SequenceMap", "BeamSearch", "GreedySearch"}
_SAVE_WEIGHTS = {
    "session.optimized_model_external_initializers_file_name": "weights.bin",
    "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
}
_SAVE_PACKED_WEIGHTS = {**_SAVE_WEIGHTS, "session.save_external_prepacked_constant_initializers": "1"}
_ALIGNMENT_BYTES = 64


class PreparedModel:
    """Opens sessions of any thread count over one copy of a model's weights."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.operators, self._files, _ = inspect_model(source)
        self.key = self._current_key()
        provenance.note_data(f"onnx:{self.key['files'][0][:12]}", provenance.hash_of(self.key["files"]))
        self._folder = self._prepared_folder()

    def open(self, threads: int) -> Any:
        with suppress(Exception):  # the cache was cleared under us, or holds no copy
            return _open(self._folder / _GRAPH, threads)
        if self._current_key() != self.key:
            raise WorkbenchError(f"{self.source} has changed; open a new Session on it.")
        self._folder = self._prepared_folder()
        if (self._folder / _GRAPH).is_file():
            return _open(self._folder / _GRAPH, threads)
        return _open(self.source, threads, optimise=True)

    def _prepared_folder(self) -> Path:
        return cached_folder("prepared", [self.key, _ALIGNMENT_BYTES], self._build)

    def _current_key(self) -> dict[str, Any]:
        hashes, version = list(map(_digest, self._files)), require("onnxruntime", "chunked").__version__
        return {"files": hashes, "onnxruntime": version, "processor": processor()}

    def _build(self, folder: Path) -> None:
        try:
            saved = str(folder / _GRAPH)
            onnxruntime_session(self.source, 1, config=_SAVE_PACKED_WEIGHTS, optimized_model_filepath=saved)
            if not _is_aligned(folder / _GRAPH):
                empty(folder)
                onnxruntime_session(self.source, 1, config=_SAVE_WEIGHTS, optimized_model_filepath=saved)
            _open(folder / _GRAPH, threads=1)
        except Exception as error:
            # Up to 1.30, ONNX Runtime cannot save every graph with branches. Such a one runs from its source.
            with suppress(Exception):
                if self.operators & _WITH_BRANCHES and _open(self.source, 1, optimise=True):
                    return empty(folder)
            raise WorkbenchError(f"ONNX Runtime cannot load {self.source}: {error}") from error


def processor() -> list[str]:
    facts = machine_facts()
    return [facts[name] for name in ("cpu", "cpu_model", "vector_isa", "architecture", "system")]


def _digest(path: Path) -> str:
    try:
        return digest(path)
    except OSError as error:
        raise WorkbenchError(f"Cannot read the model {error.filename}: {error.strerror}.") from error


def _is_aligned(graph: Path) -> bool:
    """Up to 1.31, ONNX Runtime may save packed weights at offsets on which its own vector loads crash."""
    packed = [
        blob  # offset;length;checksum
        for entry in _external_data(read_model(graph))
        if entry.key.startswith("prepacked")
        for blob in entry.value.split("|")[1:]
    ]
    return all(int(blob.partition(";")[0]) % _ALIGNMENT_BYTES == 0 for blob in packed)


def _external_data(model: Any) -> list[Any]:
    outer = [node for body in (model.graph, *model.functions) for node in body.node]
    tensors = [*model.graph.initializer, *(tensor for node in outer for tensor in inner_tensors(node))]
    return [entry for tensor in tensors for entry in tensor.external_data]


def _open(graph: Path, threads: int, optimise: bool = False) -> Any:
    _register_shared_arena()
    shared = {"session.use_env_allocators": "1"}
    # A memory pattern is kept for every shape ever seen.
    return onnxruntime_session(graph, threads, optimise=optimise, config=shared, enable_mem_pattern=False)


@cache
def _register_shared_arena() -> None:
    """One arena for activations, or each session would keep its own peak. Other sessions are unaffected."""
    ort = require("onnxruntime", "chunked")
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
    except RuntimeError as error:
        if "already" not in str(error):  # the program's own arena serves as well
            raise


def plain_run(graph: Path, feeds: list[dict[str, np.ndarray]]) -> list[list[Any]]:
    """The outputs of a throwaway session, for checking a graph. It takes the inputs that it has."""
    session = onnxruntime_session(graph, 1)
    return [
        session.run(None, {node.name: feed[node.name] for node in session.get_inputs()}) for feed in feeds
    ]


class Contents(NamedTuple):
    operators: frozenset[str]
    files: list[Path]  # the graph, then any that hold its weights
    inputs: dict[str, str]  # NumPy's name for the type of each


def inspect_model(source: Path) -> Contents:
    """The answer is kept, since a graph that holds its weights takes long to parse."""
    operators, locations, inputs = remembered("contents", _digest(source), lambda: _contents(source))
    weights = [source.parent / location for location in locations]
    if missing := [path for path in weights if not path.is_file()]:
        raise WorkbenchError(f"{source} keeps its weights in {missing[0]}, which is missing.")
    return Contents(frozenset(operators), [source, *weights], inputs)


def _contents(source: Path) -> list[Any]:
    onnx = require("onnx", "chunked")  # so that the error names the extra that has all the rest too
    model = read_model(source)
    outer = [node for body in (model.graph, *model.functions) for node in body.node]
    operators = {inner.op_type for node in outer for inner in inner_nodes(node)}
    locations = {entry.value for entry in _external_data(model) if entry.key == "location"}
    weights = {tensor.name for tensor in model.graph.initializer}
    codes = {node.name: node.type.tensor_type.elem_type for node in model.graph.input}
    inputs = {
        name: onnx.helper.tensor_dtype_to_np_dtype(code).name if code else ""
        for name, code in codes.items()
        if name not in weights
    }
    return [sorted(operators), sorted(locations), inputs]
