"""Running a placed model, segment by segment."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from workbench.placement.runtime import segments
from workbench.placement.runtime.backends import Backend, BackendError

Compiler = Callable[[Any, Backend, tuple[int, ...]], Any]


def compile_segment(model: Any, backend: Backend, operators: tuple[int, ...]) -> Any:
    try:
        return backend.compile(model.piece(operators))
    except BackendError as error:
        first, last = model.names[operators[0]], model.names[operators[-1]]
        which = f"operator {first!r}" if first == last else f"the operators from {first!r} to {last!r}"
        raise BackendError(f"Cannot compile {which}. {error}") from None


class Runner:
    """From inputs by name to the model's outputs. If `concurrent`, each device has a thread of its own."""

    def __init__(
        self,
        model: Any,
        backends: Sequence[Backend],
        device: np.ndarray,
        order: np.ndarray,
        concurrent: bool = False,
        compiler: Compiler = compile_segment,
    ) -> None:
        self._model = model  # its folder holds the weights
        self.segments = (segments.at_once if concurrent else segments.in_turn)(device, order, model.edges)
        self._devices = [int(device[segment[0]]) for segment in self.segments]
        self.backends = [backends[d] for d in self._devices]
        self._pieces = [
            compiler(model, b, tuple(s)) for b, s in zip(self.backends, self.segments, strict=True)
        ]
        self.pieces = [compiled.piece for compiled in self._pieces]
        maker = {value: i for i, piece in enumerate(self._pieces) for value in piece.piece.outputs}
        self._needs = [{maker[v] for v in piece.piece.inputs if v in maker} for piece in self._pieces]
        # As in the simulator, the device that made a value brings it to the host, if another reads it.
        self._leaving = {
            value
            for piece, d in zip(self._pieces, self._devices, strict=True)
            for value in piece.piece.inputs
            if value in maker and self._devices[maker[value]] != d
        }
        is_split = concurrent and len(self.segments) > 1
        self._threads = {d: ThreadPoolExecutor(1) for d in set(self._devices)} if is_split else {}
        self._lock = threading.Lock()  # a compiled piece reuses its buffers

    @staticmethod
    def whole(model: Any, backend: Backend) -> "Runner":
        count = len(model.operators)
        return Runner(model, [backend], np.zeros(count, np.int64), np.arange(count))

    def __call__(self, feeds: dict[str, Any]) -> list[Any]:
        results, on_host, on_device = dict(feeds), dict(feeds), {d: dict[str, Any]() for d in self._devices}

        def run(piece: Any, d: int, needs: Sequence[Future[None]] = ()) -> None:
            for future in needs:
                future.result()
            own = on_device[d]
            own |= {x: piece.backend.from_host(on_host[x]) for x in piece.piece.inputs if x not in own}
            for name, value in zip(piece.piece.outputs, piece(own), strict=True):
                own[name] = results[name] = value
                if name in self._leaving:
                    on_host[name] = piece.backend.to_host(value)

        with self._lock:
            futures: list[Future[None]] = []
            for piece, d, needs in zip(self._pieces, self._devices, self._needs, strict=True):
                if self._threads:
                    futures.append(self._threads[d].submit(run, piece, d, [futures[i] for i in needs]))
                else:
                    run(piece, d)
            if futures:
                wait(futures)
                for future in futures:
                    future.result()
            outputs = (results[name] for name in self._model.outputs)
            return [output.copy() if isinstance(output, np.ndarray) else output for output in outputs]
