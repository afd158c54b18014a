"""PyTorch's own kernels as a back end, on the CPU or on a CUDA device."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.utils import _pytree as pytree

from workbench.core.errors import first_line
from workbench.placement.devices import Device
from workbench.placement.runtime.backends import PROBE_FLOATS, Backend, BackendError, link_of
from workbench.placement.runtime.fusion import Kernel

_VIEWS = (torch.ops.aten.view.default, torch.ops.aten._unsafe_view.default)


def present() -> list[str]:
    """The first GPU has two names, of which the shorter comes first."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return ["torch:cpu", *(f"torch:cuda:{index}" if index else "torch:cuda" for index in gpus)]


@dataclass(frozen=True)
class TorchBackend(Backend):
    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def target(self) -> torch.device:
        return torch.device("cuda:0" if self.device == "cuda" else self.device)

    def compile(self, piece: Any, *, profiling: bool = False, optimise: bool = True) -> Any:
        with self.running():
            return _Compiled(self, piece)

    def to_host(self, value: Any) -> Any:
        return _moved(value, torch.device("cpu"))

    def from_host(self, value: Any) -> Any:
        return _moved(value, self.target)

    @property
    def has_own_memory(self) -> bool:
        return not self.on_cpu

    def link(self) -> Device:
        """The mean of a copy to the device and of one back. On the CPU a tensor stays where it is."""
        times_ms = []
        for count in PROBE_FLOATS:
            on_host, clock = torch.ones(count), _Clock(self.target)
            for _ in range(10):
                clock.tick()
                on_host.to(self.target).cpu()
            clock.tick()
            times_ms.append(float(np.median(clock.laps_ms())) / 2)
        return link_of(self.name, *times_ms)

    @contextmanager
    def running(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        if self.on_cpu:
            torch.set_num_threads(self.threads)
        try:
            with torch.no_grad():
                yield
        except (RuntimeError, AssertionError, IndexError) as error:
            raise BackendError(f"{self.name} failed: {first_line(error)}") from error
        finally:
            if self.on_cpu:
                torch.set_num_threads(threads)


class _Clock:
    """A CUDA kernel returns before it has run, so there the time is read from events in its stream."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._ticks = device, list[Any]()

    def tick(self) -> None:
        if self._device.type != "cuda":
            self._ticks.append(perf_counter())
            return
        self._ticks.append(torch.cuda.Event(enable_timing=True))
        self._ticks[-1].record(torch.cuda.current_stream(self._device))

    def laps_ms(self) -> np.ndarray:
        if self._device.type != "cuda":
            return 1e3 * np.diff(self._ticks)
        self._ticks[-1].synchronize()
        return np.array([a.elapsed_time(b) for a, b in zip(self._ticks, self._ticks[1:], strict=False)])


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device)
    return pytree.tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def _retargeted(module: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """A copy whose operators make their tensors on this device, and not on the one that was traced."""
    module = copy.deepcopy(module)
    for inner in module.modules():
        if isinstance(inner, fx.GraphModule):
            for node in inner.graph.nodes:
                node.args, node.kwargs = fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda x: device if isinstance(x, torch.device) else x
                )
                if node.target in _VIEWS:  # another device's kernel may have laid its result out otherwise
                    node.target = torch.ops.aten.reshape.default
            inner.recompile()
    return module.to(device)


class _Compiled:
    def __init__(self, backend: TorchBackend, piece: Any) -> None:
        self.backend, self.piece, self._device = backend, piece, backend.target
        self._graph = _retargeted(piece.graph, self._device)
        self._weights = [
            (_retargeted if isinstance(weight, fx.GraphModule) else _moved)(weight, self._device)
            for weight in piece.weights
        ]

    def _arguments(self, values: Mapping[str, Any]) -> list[Any]:
        return [*self._weights, *(_moved(values[name], self._device) for name in self.piece.inputs)]

    def __call__(self, values: Mapping[str, Any]) -> list[Any]:
        with self.backend.running():
            return list(self._graph.forward(*self._arguments(values)))

    def kernels(self, values: Mapping[str, Any], repeats: int) -> list[Kernel]:
        """From a copy of the graph that reads the clock after each node."""
        timed, clocks = copy.deepcopy(self._graph), list[_Clock]()
        nodes = [node for node in timed.graph.nodes if node.op == "call_function"]
        owners = [
            node.meta["operator"] for node in self.piece.graph.graph.nodes if node.op == "call_function"
        ]

        def tick() -> None:
            clocks[-1].tick()

        for node in nodes:
            with timed.graph.inserting_after(node):
                timed.graph.call_function(tick)
        timed.recompile()
        with self.backend.running():
            arguments = self._arguments(values)
            for _ in range(repeats + 1):
                clocks.append(_Clock(self._device))
                tick()
                timed.forward(*arguments)
        laps_ms = np.array([clock.laps_ms() for clock in clocks[1:]])
        return [
            Kernel(getattr(node.target, "__name__", ""), float(np.median(laps)), frozenset([owner]))
            for node, owner, laps in zip(nodes, owners, laps_ms.T, strict=True)
        ]
