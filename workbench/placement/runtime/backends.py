"""The interface of a back end, and ONNX Runtime's providers and OpenVINO's devices behind it."""

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.machine import usable_cores
from workbench.core.timing import compare
from workbench.models.runtimes import onnxruntime_session, openvino_compiled, openvino_core
from workbench.placement.devices import Device
from workbench.placement.runtime.fusion import TAG, Kernel, tagged_in

REFERENCE = "onnxruntime:CPU"  # whose answer for the whole model is taken to be right
PROBE_FLOATS = (256, 2**20)
_CPU_DEVICES = ("CPU", "Dnnl", "Xnnpack", "OpenVINO", "ACL")


class BackendError(WorkbenchError):
    """A back end could not compile or run a piece."""


class Piece(NamedTuple):
    """A model file. `inputs` and `outputs` are the whole model's names for them."""

    path: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operator_names: Sequence[str]  # of the whole model, by tag


@dataclass(frozen=True)
class Backend:
    name: str  # runtime:device
    threads: int

    @property
    def device(self) -> str:
        return self.name.partition(":")[2]

    @property
    def on_cpu(self) -> bool:
        return self.device in _CPU_DEVICES

    def compile(self, piece: Piece, *, profiling: bool = False, optimise: bool = True) -> Any:
        """A function from values by name to the piece's outputs, which the next call may overwrite."""
        with self.blamed(piece):
            if self.name.startswith("openvino:"):
                return _OpenVinoPiece(self, piece, profiling)
            return _OrtPiece(self, piece, profiling, optimise)

    def to_host(self, value: Any) -> Any:
        """One of its outputs, as another back end can read it."""
        return value

    def from_host(self, value: Any) -> Any:
        return value

    @property
    def has_own_memory(self) -> bool:
        """Whether values stay on its device between calls, so that a call's time holds no transfer."""
        return False

    def link(self) -> Device:
        """A call that only passes over a tensor takes the least that a cut adds: half in, and half out."""
        with tempfile.TemporaryDirectory(prefix="workbench-placement-") as folder:
            runs = {str(count): self.relu(count, Path(folder)) for count in PROBE_FLOATS}
            return link_of(self.name, *compare(runs, check=False, rounds=9).median_ms / 2)

    def relu(self, count: int, folder: Path) -> Callable[[], Any]:
        helper, path = require("onnx", "placement").helper, folder / f"relu{count}.onnx"
        x, y = ([helper.make_tensor_value_info(name, helper.TensorProto.FLOAT, [1, count])] for name in "xy")
        graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "probe", x, y)
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
        path.write_bytes(model.SerializeToString())
        return partial(self.compile(Piece(path, ("x",), ("y",), ())), {"x": np.ones((1, count), np.float32)})

    @contextmanager
    def blamed(self, piece: Piece) -> Iterator[None]:
        try:
            yield
        except (WorkbenchError, MemoryError):
            raise
        except Exception as error:  # the runtimes' errors share no narrower base
            cause = TAG.sub(lambda match: piece.operator_names[int(match[1])], " ".join(str(error).split()))
            raise BackendError(f"{self.name} failed: {cause[-700:]}") from None


def present() -> list[str]:
    providers = [
        name.removesuffix("ExecutionProvider")
        for name in require("onnxruntime", "placement").get_available_providers()
    ]
    names = [REFERENCE, *(f"onnxruntime:{name}" for name in providers if name not in ("CPU", "Azure"))]
    with suppress(WorkbenchError):  # OpenVINO is not installed
        names += [f"openvino:{device}" for device in openvino_core().available_devices]
    return names


def link_of(name: str, small_ms: float, large_ms: float) -> Device:
    """From the times to hand over as many floats as `PROBE_FLOATS` says."""
    rate = 4 * PROBE_FLOATS[1] / max(large_ms - small_ms, 1e-6) / 1e6
    return Device(name, gflops=math.inf, link_gb_per_s=rate, link_us=1e3 * small_ms)


def reference(threads: int | None = None) -> Backend:
    return Backend(REFERENCE, threads or usable_cores())


class _OrtPiece:
    def __init__(self, backend: Backend, piece: Piece, profiling: bool, optimise: bool) -> None:
        self.backend, self.piece = backend, piece
        self._optimised = piece.path.with_suffix(".optimised")
        options: dict[str, Any] = {"provider": backend.device, "optimise": optimise}
        if profiling:
            options |= {"enable_profiling": True, "profile_file_prefix": str(piece.path)}
        if profiling and backend.device in ("CPU", "CUDA", "ROCM"):  # the others' kernels cannot be saved
            weights = {"session.optimized_model_external_initializers_file_name": self._optimised.name}
            options |= {"optimized_model_filepath": f"{self._optimised}.onnx", "config": weights}
        self._session = onnxruntime_session(piece.path, backend.threads, **options)
        self._optimised.unlink(missing_ok=True)
        if f"{backend.device}ExecutionProvider" not in self._session.get_providers():
            raise BackendError(f"{backend.name} is installed, but did not start.")

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        with self.backend.blamed(self.piece):
            return self._session.run(None, {name: values[name] for name in self.piece.inputs})

    def output_types(self) -> dict[str, Any]:
        onnx, types = require("onnx", "placement"), {}
        for output in self._session.get_outputs():
            if match := re.fullmatch(r"(seq\()?tensor\((\w+)\)+", output.type):
                element = onnx.TensorProto.DataType.Value(match[2].upper())
                shape = [size if isinstance(size, int) else None for size in output.shape]
                kind = onnx.helper.make_tensor_type_proto(element, None if match[1] else shape or None)
                types[output.name] = onnx.helper.make_sequence_type_proto(kind) if match[1] else kind
        return types

    def kernels(self, values: Mapping[str, Any], repeats: int) -> list[Kernel]:
        for _ in range(repeats + 1):
            self(values)
        times_us, types = defaultdict(list), {}
        for event in json.loads(Path(self._session.end_profiling()).read_bytes()):
            if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
                name = event["name"].removesuffix("_kernel_time")
                times_us[name].append(event["dur"])
                types[name] = event["args"].get("op_name", "")
        time_ms = {name: median(times[-repeats:]) / 1e3 for name, times in times_us.items()}
        path = Path(f"{self._optimised}.onnx")
        if not path.exists():
            return [Kernel(types[name], time, tagged_in([name])) for name, time in time_ms.items()]
        # Only the outermost graph counts: a loop's time holds its body's.
        return [
            Kernel(
                node.op_type,
                time_ms.get(node.name, 0),
                tagged_in([node.name, *node.output]),
                tagged_in(node.input),
            )
            for node in require("onnx", "placement").load(path, load_external_data=False).graph.node
        ]


def _for_openvino(name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu" or value.itemsize < 8:
        return value
    magnitudes = np.abs(value, dtype=float)
    if ((magnitudes > 2**31) & (magnitudes < 2.0**63)).any():  # the extremes only mean "to the end"
        raise BackendError(f"OpenVINO computes integers in 32 bits, and {name!r} holds larger ones.")
    return value.view(value.dtype.name)  # it does not know ONNX Runtime's "long long"


class _OpenVinoPiece:
    def __init__(self, backend: Backend, piece: Piece, profiling: bool) -> None:
        self.backend, self.piece = backend, piece
        settings: dict[str, Any] = {"PERFORMANCE_HINT": "LATENCY", "PERF_COUNT": profiling}
        if backend.device.startswith(("CPU", "GPU")):
            settings["EXECUTION_MODE_HINT"] = "ACCURACY"
        if backend.device == "CPU":  # pinning would stay on the caller's thread
            settings["ENABLE_CPU_PINNING"] = False
        self._settings, self._model = settings, openvino_core().read_model(str(piece.path))
        ports = self._model.inputs
        # It drops inputs that it has no use for, and may rename the rest.
        kept = [name for name in piece.inputs if any(name in port.get_names() for port in ports)]
        self._names = piece.inputs if len(ports) == len(piece.inputs) else kept
        # It compiles only for known ranks, and what a Loop or an If gives may have none until it has run.
        self._unranked = [i for i, port in enumerate(ports) if port.get_partial_shape().rank.is_dynamic]
        self._requests: dict[tuple[int, ...], Any] = {}
        if not self._unranked:
            self._select(())

    def _select(self, ranks: tuple[int, ...]) -> None:
        if ranks not in self._requests:
            model, shape = (
                self._model.clone() if ranks else self._model,
                require("openvino", "placement").PartialShape,
            )
            if ranks:
                model.reshape({i: shape([-1] * rank) for i, rank in zip(self._unranked, ranks, strict=True)})
            compiled = openvino_compiled(model, self.backend.device, self.backend.threads, **self._settings)
            self._requests[ranks] = compiled, compiled.create_infer_request()
        self._compiled, self._request = self._requests[ranks]

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        with self.backend.blamed(self.piece):
            feeds = {i: _for_openvino(name, values[name]) for i, name in enumerate(self._names)}
            self._select(tuple(feeds[i].ndim for i in self._unranked))
            results = self._request.infer(feeds, share_inputs=True, share_outputs=True)
            return [results[i] for i in range(len(self.piece.outputs))]

    def kernels(self, values: Mapping[str, Any], repeats: int) -> list[Kernel]:
        # The counters give the mean since the start. A median of three stretches leaves out a stall.
        counts, totals_ms = np.cumsum([1, *[-(-repeats // 3)] * 3]), defaultdict(list)
        for count in range(1, counts[-1] + 1):
            self(values)
            for entry in self._request.profiling_info if count in counts else ():
                totals_ms[entry.node_name].append(1e3 * count * entry.real_time.total_seconds())
        typical_ms = {
            name: np.median(np.diff(totals)) / (counts[1] - 1) for name, totals in totals_ms.items()
        }
        kernels, constant = [], set[str]()
        for node in self._compiled.get_runtime_model().get_ordered_ops():
            name, facts = node.get_friendly_name(), node.get_rt_info()
            kind, fused = (
                facts[key].astype(str) if key in facts else "" for key in ("layerType", "originalLayersNames")
            )
            sources = {value.get_node().get_friendly_name() for value in node.input_values()}
            if kind == "Const" or (sources and sources <= constant):
                constant.add(name)  # done once, at compilation, yet often named after the operator it serves
            elif kind not in ("Input", "Output"):
                time_ms = max(0.0, float(typical_ms.get(name, 0)))
                kernels.append(Kernel(kind, time_ms, tagged_in([fused]) or tagged_in([name])))
        return kernels
