"""Measuring a cost model on the caller's own parts, and remembering it."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from time import perf_counter

from workbench.chunked.costs import CostModel, Sample, thread_ladder
from workbench.chunked.parts import Part
from workbench.core.errors import WorkbenchError
from workbench.core.files import write_atomically

Batch = tuple[Part, ...]
Timer = Callable[[Batch, int], float]  # the milliseconds that a batch takes on that many threads

_BUDGET_S = 3.0
_MOST_ROUNDS = 5
_LONG_RUN_MS = 400.0  # after a run this long, the cost of larger ones is extrapolated
_REACH = 2.0  # how far beyond the measured sizes the model is trusted
_MOST_COPIES = 16


class Calibration:
    """The samples for one model on one machine. They grow when a job's sizes leave the measured range."""

    def __init__(self, path: Path, cores: int) -> None:
        self._path, self._ladder = path, thread_ladder(cores)
        self._samples: list[Sample] = []
        self._sizes = (math.inf, 0.0)
        self._has_batches = False
        self.model: CostModel | None = None
        with suppress(OSError, ValueError, TypeError, KeyError):  # a damaged file is measured again
            self._load()

    def covers(self, families: Sequence[Sequence[Part]]) -> bool:
        sizes = [part.size for family in families for part in family]
        in_range = self._sizes[0] / _REACH <= min(sizes) and max(sizes) <= self._sizes[1] * _REACH
        return in_range and (self._has_batches or all(len(family) == 1 for family in families))

    def measure(self, families: Sequence[Sequence[Part]], timer: Timer, afresh: bool = False) -> CostModel:
        batches = _probes(families)
        samples = self._timed(batches, timer)
        sizes = [part.size for family in families for part in family]
        if afresh:
            self._samples, self._sizes, self._has_batches = [], (math.inf, 0.0), False
        self._samples += samples
        self._sizes = (min(self._sizes[0], *sizes), max(self._sizes[1], *sizes))
        self._has_batches |= any(len(batch) > 1 for batch in batches)
        self.model = CostModel.fit(self._samples)
        stored: dict[str, object] = {
            "samples": self._samples,
            "sizes": self._sizes,
            "has_batches": self._has_batches,
        }
        stored["coefficients"] = list(self.model.coefficients.items())  # a fit would wait for SciPy to load
        with suppress(WorkbenchError):  # a full disk costs the next process a calibration, and no more
            write_atomically(self._path, json.dumps(stored))
        return self.model

    def _timed(self, batches: list[Batch], timer: Timer) -> list[Sample]:
        """The best of several rounds over all batches and thread counts, since noise only ever adds time."""
        times_ms: dict[tuple[int, int], list[float]] = defaultdict(list)
        deadline_s = perf_counter() + _BUDGET_S
        for _ in range(_MOST_ROUNDS):
            for position, batch in enumerate(batches):
                for threads in self._ladder:
                    times_ms[position, threads].append(timer(batch, threads))
                if position and times_ms[position, 1][0] > _LONG_RUN_MS:
                    break
            if perf_counter() > deadline_s:
                break
        return [
            Sample(threads, sum(p.rows for p in batches[position]), batches[position][0].width, min(ms))
            for (position, threads), ms in times_ms.items()
        ]

    def _load(self) -> None:
        stored = json.loads(self._path.read_bytes())
        samples = [Sample(*row) for row in stored["samples"]]
        smallest, largest = map(float, stored["sizes"])
        is_whole = {sample.threads for sample in samples} == set(self._ladder)
        if is_whole and all(0 < value < math.inf for sample in samples for value in sample):
            self._has_batches = bool(stored["has_batches"])
            fitted = {
                threads: (float(a), float(b), float(c))
                for threads, (a, b, c) in stored.get("coefficients", [])
            }
            self.model = CostModel(fitted) if sorted(fitted) == self._ladder else CostModel.fit(samples)
            self._samples, self._sizes = samples, (smallest, largest)


def _probes(families: Sequence[Sequence[Part]]) -> list[Batch]:
    """Up to four parts spread over the job's sizes, and batches of a small one; the cheapest first."""
    by_size = {part.size: part for family in families for part in family}
    smallest, largest = min(by_size), max(by_size)
    targets = [smallest * (largest / smallest) ** (third / 3) for third in range(4)]
    sizes = {min(by_size, key=lambda size: abs(math.log(size / target))) for target in targets}
    batches: list[Batch] = [(by_size[size],) for size in sizes]
    if mergeable := [family[-1] for family in families if len(family) > 1]:
        small = min(mergeable, key=lambda part: part.size)
        most = min(_MOST_COPIES, max(map(len, families)))
        batches += [(small,) * copies for copies in {max(2, most // 4), most}]
    return sorted(batches, key=lambda batch: len(batch) * batch[0].size)
