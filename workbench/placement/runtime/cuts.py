"""What a cut costs beyond its transfer, from splits of the model itself that are compiled and timed.

A cut adds a call, and hands the cores to other threads. Its tensor changes layout on both sides. And inside
a fused kernel, it leaves two kernels. So it is charged by the tensor, by the byte, and by the fused byte.
"""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
from scipy.optimize import nnls

from workbench.core.errors import WorkbenchError
from workbench.core.timing import compare, median_interval
from workbench.placement import graphs, simulation
from workbench.placement.problem import Problem
from workbench.placement.runtime.running import Runner
from workbench.placement.search.auto import auto
from workbench.placement.task import Task

_CUTS = (8, 16, 5, 24)  # of the random splits, in turn
_LEAST_NOISE = 0.02
_SEARCH_S = 2.0


def split_at(problem: Problem, cuts: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """Runs of operators that take the devices of `turns` in turn, as far as the constraints allow."""
    device = turns[np.searchsorted(cuts, np.arange(len(problem.operators)), side="right") % len(turns)]
    device = device[graphs.first_of_each(problem.group)][problem.group]
    allowed = problem.arrays.group_allowed[problem.group]
    return np.where(allowed[np.arange(len(device)), device], device, allowed.argmax(axis=1))


def calibrated(problem: Problem, probes: int, repeats: int) -> Problem:
    """The last splits are the search's own choices, since it finds whatever the costs get wrong."""
    names = problem.source.backends
    real = [d for d, name in enumerate(problem.devices) if name in names]
    real = [d for d in real if np.isfinite(problem.cost_ms[:, d]).any()]
    if not probes or not real or len(problem.devices) < 2 or not len(problem.producer):
        return problem
    try:
        bench = _Bench(problem, real, repeats)
    except _NothingToSplitError:
        return problem
    rng, count = np.random.default_rng(0), len(problem.operators)
    for i in range(probes - min(2, probes // 2)):
        cuts = rng.choice(np.arange(1, count), min(_CUTS[i % len(_CUTS)], count - 1), replace=False)
        bench.time(split_at(bench.problem, np.sort(cuts), np.roll(np.arange(len(bench.columns)), i)))
    for i in range(min(2, probes // 2)):
        known = bench.fitted(bench.problem, bench.columns) if i else bench.problem
        bench.time(auto(Task(replace(known, noise=0), "sequential", time_limit_s=_SEARCH_S)).device)
    return bench.fitted(problem, list(range(len(problem.devices))))


class _NothingToSplitError(Exception):
    """Some operator runs on described devices alone."""


class _Bench:
    """Times each split beside the whole model on each back end, so that the machine's drift cancels."""

    def __init__(self, problem: Problem, real: list[int], repeats: int) -> None:
        source, calls, backends, tensor_bytes = problem.source
        export, self._feeds = source.bind(calls[0])
        self._model, self._repeats, self._real = (
            export.model,
            2 * repeats,
            real,
        )  # a cut is a small difference
        self.columns = real * 2 if len(real) == 1 else real  # a lone back end is cut from itself
        self._backends = [backends[problem.devices[d]] for d in self.columns]
        self.problem = replace(
            problem,
            devices=tuple(f"{i}" for i in range(len(self.columns))),
            memory_bytes=problem.memory_bytes[self.columns],
            **{
                key: getattr(problem, key)[:, self.columns].copy()
                for key in ("cost_ms", "send_ms", "receive_ms")
            },
        )
        if not self.problem.arrays.group_allowed.any(axis=1).all():
            raise _NothingToSplitError
        self._profiled_ms = {d: problem.cost_ms[:, d].sum() for d in real}
        self._wholes = {
            d: Runner.whole(self._model, backends[problem.devices[d]])
            for d in real
            if np.isfinite(self._profiled_ms[d])
        }
        self._amounts = np.column_stack(
            [np.ones(len(tensor_bytes)), tensor_bytes, tensor_bytes * _is_fused(problem)]
        )
        self._timed: list[tuple[np.ndarray, dict[str, list[float]]]] = []

    def time(self, device: np.ndarray) -> None:
        if len(set(device)) == 1 or any(np.array_equal(device, other) for other, _ in self._timed):
            return
        try:
            runners = {"split": Runner(self._model, self._backends, device, np.arange(len(device)))}
            runners |= {str(d): runner for d, runner in self._wholes.items()}
            calls = {name: partial(runner, self._feeds) for name, runner in runners.items()}
            table = compare(calls, check=False, rounds=self._repeats)
        except WorkbenchError:  # a back end may refuse a piece of a model that it runs whole
            return
        self._timed.append((device, dict(zip(table.name, table.samples_ms, strict=True))))

    def fitted(self, problem: Problem, columns: list[int]) -> Problem:
        """`problem`, whose devices are those `columns` of the profile, with what has been timed."""
        if not self._timed:
            return problem
        scale, drifts, doubt = self._speeds()
        rescaled = replace(self.problem, cost_ms=self.problem.cost_ms * [scale[d] for d in self.columns])
        devices = np.array([device for device, _ in self._timed])
        measured_ms = np.array(
            [np.median(times["split"] / drift) for (_, times), drift in zip(self._timed, drifts, strict=True)]
        )
        extra_ms = measured_ms - simulation.batch_cost_ms(rescaled, "sequential", devices)
        amounts = np.array([self._ends(device) @ self._amounts for device in devices])
        rates = _rates(amounts / measured_ms[:, None], extra_ms / measured_ms)
        misfit = np.abs((amounts @ rates - extra_ms) / measured_ms).max()
        if len(devices) <= len(rates):  # the fit is then exact, and says nothing of its own error
            misfit = max(misfit, np.abs(extra_ms / measured_ms).max())
        charge_ms = np.outer(self._amounts @ rates, np.isin(columns, self._real))
        kernels = problem.kernels
        if kernels is not None and problem is not self.problem:
            by_name = {problem.devices[d]: factor for d, factor in scale.items()}
            kernels = kernels.assign(time_ms=kernels.time_ms * kernels.device.map(by_name))
        return replace(
            problem,
            cost_ms=problem.cost_ms * [scale.get(d, 1) for d in columns],
            send_ms=problem.send_ms + charge_ms,
            receive_ms=problem.receive_ms + charge_ms,
            kernels=kernels,
            noise=float(min(1, max(_LEAST_NOISE, misfit + doubt))),
        )

    def _speeds(self) -> tuple[dict[int, float], list[np.ndarray], float]:
        """The factor on each back end's costs; each round's slowness; and the doubt in those factors."""
        if not self._wholes:
            return dict.fromkeys(self._real, 1.0), [np.ones(1)] * len(self._timed), 0.0
        ratios = np.array(
            [np.concatenate([t[str(d)] for _, t in self._timed]) / self._profiled_ms[d] for d in self._wholes]
        )
        by_round = np.exp(np.log(ratios).mean(axis=0))
        level = float(np.median(by_round))
        middle, low, high = np.array([median_interval(row / by_round) for row in ratios]).T
        doubts = np.where(np.isnan(low), np.ptp(ratios / by_round, axis=1), high - low)
        scale = dict.fromkeys(self._real, level) | dict(zip(self._wholes, level * middle, strict=True))
        return scale, np.split(by_round / level, len(self._timed)), float(doubts.max())

    def _ends(self, device: np.ndarray) -> np.ndarray:
        """By tensor: how many devices it leaves or enters."""
        problem = self.problem
        present = np.zeros(problem.send_ms.shape, bool)
        present[np.arange(len(present)), device[problem.producer]] = True
        present[problem.reads[:, 0], device[problem.reads[:, 1]]] = True
        return present.sum(axis=1) * (present.sum(axis=1) > 1)


def _is_fused(problem: Problem) -> np.ndarray:
    """By tensor: whether some back end makes and reads it within one kernel."""
    assert problem.kernels is not None
    together = {pair for members in problem.kernels.operators for pair in combinations(members, 2)}
    names, (tensor, reader) = np.array(problem.operators, dtype=object), problem.reads.T
    pairs = zip(names[problem.producer[tensor]], names[reader], strict=True)
    return graphs.sum_by(tensor, np.array([pair in together for pair in pairs])) > 0


def _rates(amounts: np.ndarray, extra: np.ndarray) -> np.ndarray:
    """Least squares with no rate below 0.

    A few splits hardly tell the charges apart, so the worse they fit, the nearer to equal shares they stay.
    """
    sizes = np.linalg.norm(amounts, axis=0)
    used = sizes > 0
    columns, rates = amounts[:, used] / sizes[used], np.zeros(len(sizes))
    equal = nnls(columns.sum(axis=1, keepdims=True), extra)[0].repeat(used.sum())
    spare = len(extra) - used.sum()
    scatter = nnls(columns, extra)[1] / spare**0.5 if spare > 0 else _LEAST_NOISE
    pull = scatter / max(equal[0], _LEAST_NOISE)
    shares = nnls(np.vstack([columns, pull * np.eye(used.sum())]), np.concatenate([extra, pull * equal]))[0]
    rates[used] = shares / sizes[used]
    return rates
