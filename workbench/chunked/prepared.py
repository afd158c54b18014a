"""A model optimised once and saved with its weights packed, so that all its sessions map the same pages."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.optional import require
from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.files import sha256_of
from workbench.core.machine import machine_facts

_GRAPH = "model.onnx"
_FATAL_ONLY = 4  # errors reach the caller as exceptions; ONNX Runtime would also print them
_SAVE_PACKED_WEIGHTS = {
    "session.optimized_model_external_initializers_file_name": "weights.bin",
    "session.optimized_model_external_initializers_min_size_in_bytes": "1024",
    "session.save_external_prepacked_constant_initializers": "1",
}


class PreparedModel:
    """Opens sessions of any thread count over one copy of a model's weights."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.operators, self._files = inspect_model(source)
        self.key = self._current_key()
        provenance.note_data(f"onnx:{self.key['files'][0][:12]}", provenance.hash_of(self.key["files"]))
        self._folder = cached_folder("prepared", self.key, self._build)

    def open(self, threads: int) -> Any:
        try:
            return _open(self._folder / _GRAPH, threads)
        except Exception:  # the cache was cleared under us
            if self._current_key() != self.key:
                raise WorkbenchError(f"{self.source} has changed; open a new Session on it.") from None
            self._folder = cached_folder("prepared", self.key, self._build)
            return _open(self._folder / _GRAPH, threads)

    def _current_key(self) -> dict[str, Any]:
        try:
            hashes = [sha256_of(path) for path in self._files]
        except OSError as error:
            raise WorkbenchError(f"Cannot read {error.filename}: {error.strerror}.") from error
        facts = machine_facts()
        processor = [facts[name] for name in ("cpu", "cpu_model", "vector_isa", "architecture", "system")]
        return {"files": hashes, "onnxruntime": require("onnxruntime").__version__, "processor": processor}

    def _build(self, folder: Path) -> None:
        ort = require("onnxruntime")
        options = _options(threads=1)
        options.optimized_model_filepath = str(folder / _GRAPH)
        for name, value in _SAVE_PACKED_WEIGHTS.items():
            options.add_session_config_entry(name, value)
        try:
            ort.InferenceSession(str(self.source), options, ["CPUExecutionProvider"], enable_fallback=False)
            _open(folder / _GRAPH, threads=1)
        except Exception as error:
            raise WorkbenchError(f"ONNX Runtime cannot load {self.source}: {error}") from error


def _options(threads: int) -> Any:
    options = require("onnxruntime").SessionOptions()
    options.intra_op_num_threads = threads  # left at 0, it would ignore the quota and pin its threads
    options.log_severity_level = _FATAL_ONLY
    return options


def _open(graph: Path, threads: int) -> Any:
    ort = require("onnxruntime")
    options = _options(threads)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # it keeps a plan for every shape ever seen
    # An idle pool that spins would take cores from the next part.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    _register_shared_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")
    return ort.InferenceSession(str(graph), options, ["CPUExecutionProvider"], enable_fallback=False)


@cache
def _register_shared_arena() -> None:
    """One arena for activations, or each session would keep its own peak. Other sessions are unaffected."""
    ort = require("onnxruntime")
    memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator(memory, ort.OrtArenaCfg({}))
    except RuntimeError as error:
        if "already" not in str(error):  # the program's own arena serves as well
            raise


def plain_run(graph: Path, feeds: list[dict[str, np.ndarray]]) -> list[list[Any]]:
    """The outputs of a throwaway session, for checking a graph. It takes the inputs that it has."""
    session = require("onnxruntime").InferenceSession(str(graph), _options(1), ["CPUExecutionProvider"])
    return [
        session.run(None, {node.name: feed[node.name] for node in session.get_inputs()}) for feed in feeds
    ]


def input_names(source: Path) -> list[str]:
    graph = _read_model(source).graph
    weights = {tensor.name for tensor in graph.initializer}
    return [node.name for node in graph.input if node.name not in weights]


def _read_model(source: Path) -> Any:
    onnx = require("onnx")
    try:
        model = onnx.load(source, format="protobuf", load_external_data=False)
    except OSError as error:
        raise WorkbenchError(f"Cannot read the model {source}: {error.strerror}.") from error
    except Exception as error:
        raise WorkbenchError(f"{source} is damaged or is not an ONNX model: {error}") from error
    if not model.HasField("graph"):
        raise WorkbenchError(f"{source} is damaged or is not an ONNX model: it has no graph.")
    return model


def inspect_model(source: Path) -> tuple[frozenset[str], list[Path]]:
    """The model's operator types, and its files: the graph, then any that hold its weights."""
    model = _read_model(source)
    bodies = [body for top in (model.graph, *model.functions) for body in _with_subgraphs(top)]
    nodes = [node for body in bodies for node in body.node]
    tensors = [tensor for body in bodies for tensor in getattr(body, "initializer", ())]
    tensors += [attribute.t for node in nodes for attribute in node.attribute]
    locations = {entry.value for t in tensors for entry in t.external_data if entry.key == "location"}
    weights = [source.parent / location for location in sorted(locations)]
    if missing := [path for path in weights if not path.is_file()]:
        raise WorkbenchError(f"{source} keeps its weights in {missing[0]}, which is missing.")
    return frozenset(node.op_type for node in nodes), [source, *weights]


def _with_subgraphs(body: Any) -> Iterator[Any]:
    yield body
    for node in body.node:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _with_subgraphs(graph)
