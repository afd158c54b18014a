"""The paper's reward: really run each sampled placement."""

import math
from functools import lru_cache

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.timing import compare
from workbench.placement import simulation
from workbench.placement.problem import Problem
from workbench.placement.runtime.running import Runner, compile_segment


class ExecutionReward:
    """A placement's time over the last five of ten runs, in ms; infinite if it fails."""

    def __init__(self, problem: Problem, objective: str) -> None:
        if problem.source is None or problem.source.backends.keys() != set(problem.devices):
            raise WorkbenchError("reward='execution' needs a problem from profile, with no described device.")
        if objective == "throughput":
            raise WorkbenchError("reward='execution' times single calls: use sequential or makespan.")
        source, calls, backends, _ = problem.source
        export, self._feeds = source.bind(calls[0])
        self._problem, self._model, self._concurrent = problem, export.model, objective == "makespan"
        self._backends = [backends[name] for name in problem.devices]
        self._compile = lru_cache(maxsize=64)(compile_segment)
        self._known_ms: dict[bytes, float] = {}

    def __call__(self, device: np.ndarray) -> float:
        if device.tobytes() not in self._known_ms:
            self._known_ms[device.tobytes()] = self._time_ms(device)
        return self._known_ms[device.tobytes()]

    def _time_ms(self, device: np.ndarray) -> float:
        order = (
            simulation.decoded_order(self._problem, device) if self._concurrent else np.arange(len(device))
        )
        try:
            runner = Runner(self._model, self._backends, device, order, self._concurrent, self._compile)
            times = compare(
                {"plan": lambda: runner(self._feeds)}, rounds=5, warmup=4, check=False, min_sample_s=0
            )
        except WorkbenchError:
            return math.inf
        return float(times.median_ms[0])
