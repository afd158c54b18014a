"""A placement problem: operators, the tensors between them, and what each costs on each device."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.checks import number, of_type, one_of
from workbench.core.errors import WorkbenchError
from workbench.core.files import user_path, write_atomically
from workbench.placement import graphs

FORMAT, VERSION = "workbench-placement-problem", 1
OBJECTIVES = ("sequential", "makespan", "throughput")
MAX_DEVICES = 1024
MAX_COSTS = 20_000_000  # operators times devices


@dataclass(frozen=True)
class Operator:
    name: str
    cost_ms: Sequence[float]  # by device; infinite where it is not supported
    type: str = ""
    shape: tuple[int, ...] = ()  # of its first output
    memory_bytes: float = 0.0
    colocate: Hashable | None = None  # operators with the same label share a device
    backward: bool = False


@dataclass(frozen=True)
class Tensor:
    """It goes from device a to device b through the host's memory, in send_ms[a] + receive_ms[b]."""

    producer: str
    readers: Sequence[str]
    send_ms: Sequence[float]
    receive_ms: Sequence[float]


class Arrays(NamedTuple):
    """A problem as the kernels read it. Each `*_start` indexes the array after it."""

    cost: np.ndarray
    send: np.ndarray
    receive: np.ndarray
    producer: np.ndarray
    output_start: np.ndarray  # tensors are sorted by producer, so this indexes the tensors themselves
    reader_start: np.ndarray
    readers: np.ndarray
    input_start: np.ndarray
    inputs: np.ndarray
    group: np.ndarray
    group_bytes: np.ndarray
    group_allowed: np.ndarray
    memory: np.ndarray


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A graph of operators, with what each operator and each transfer costs on each device.

    Get one from `load`, `profile` or `generate`. Below there are N operators, D devices and T tensors, each
    known by its number. Operators are in topological order. Tensor `t` goes from device `a` to another
    device `b` in `send_ms[t, a] + receive_ms[t, b]`.

    Attributes:
        name: for tables and figures.
        objective: what `solve` minimises by default: sequential, makespan or throughput.
        devices: D names.
        kinds: for each device, whether its costs are "measured" or "simulated".
        memory_bytes: [D] each device's room; infinite if it has no limit.
        operators: N names.
        types: N operator types, such as "Conv"; empty where unknown.
        shapes: N shapes, each of the operator's first output; empty where unknown.
        cost_ms: [N, D] each operator's time on each device; infinite where it is not supported.
        operator_bytes: [N] the room that each operator takes on its device.
        group: [N] co-location groups, numbered from 0. The operators of one group must share a device.
        backward: [N] whether each operator belongs to a backward pass.
        producer: [T] the operator that makes each tensor, in rising order.
        reads: [R, 2] rows of (tensor, an operator that reads it), sorted.
        send_ms: [T, D] the time from each device to the host's memory.
        receive_ms: [T, D] the time from the host's memory to each device.
        kernels: from `profile`, a row for each kernel that ran: `device`, `kernel`, `time_ms`, and the
            `operators` that were fused into it. It is not saved.
        source: from `profile`, the model and its inputs, for `deploy`. It is not saved.
        noise: the share of a plan's time by which the costs may mislead, which `profile` measures. `auto`
            leaves the best single device only for a larger gain.

    Example:
        >>> from workbench import placement
        >>> problem = placement.generate(operators=12, devices=3)
        >>> problem.devices, problem.cost_ms.shape
        (('cpu', 'gpu0', 'gpu1'), (12, 3))
        >>> [problem.operators[v] for v in problem.edges[0]]
        ['conv0', 'conv1']
    """

    name: str
    objective: str
    devices: tuple[str, ...]
    kinds: tuple[str, ...]
    memory_bytes: np.ndarray
    operators: tuple[str, ...]
    types: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    cost_ms: np.ndarray
    operator_bytes: np.ndarray
    group: np.ndarray
    backward: np.ndarray
    producer: np.ndarray
    reads: np.ndarray
    send_ms: np.ndarray
    receive_ms: np.ndarray
    kernels: pd.DataFrame | None = None
    source: Any = field(default=None)
    noise: float = 0.0

    def __repr__(self) -> str:
        devices = ", ".join(f"{name} ({kind})" for name, kind in zip(self.devices, self.kinds, strict=True))
        return f"Problem({self.name!r}: {len(self.operators):,} operators on {devices}; {self.objective})"

    @cached_property
    def edges(self) -> np.ndarray:
        """[E, 2] rows of (parent, child), sorted, with one for each pair that a tensor joins."""
        return graphs.distinct_edges(np.column_stack([self.producer[self.reads[:, 0]], self.reads[:, 1]]))

    @cached_property
    def arrays(self) -> Arrays:
        """The problem as a named tuple of arrays, with adjacency lists in CSR form, for Numba kernels."""
        count, tensors = len(self.operators), len(self.producer)
        group_bytes = graphs.sum_by(self.group, self.operator_bytes)
        supported = np.isfinite(graphs.sum_by(self.group, self.cost_ms))
        memory = self.memory_bytes * (1 + 1e-12)  # a sum that fits exactly fits in any order of adding
        return Arrays(
            self.cost_ms,
            self.send_ms,
            self.receive_ms,
            self.producer,
            graphs.grouped(self.producer, self.producer, count)[0],
            *graphs.grouped(self.reads[:, 0], self.reads[:, 1], tensors),
            *graphs.grouped(self.reads[:, 1], self.reads[:, 0], count),
            self.group,
            group_bytes,
            supported & (group_bytes[:, None] <= memory),
            memory,
        )

    @property
    def allowed_cost_ms(self) -> np.ndarray:
        """[N, D] `cost_ms`, infinite also where the operator's group is unsupported or too large."""
        return np.where(self.arrays.group_allowed[self.group], self.cost_ms, math.inf)

    @property
    def memory_binds(self) -> bool:
        """Whether any placement could overfill a device."""
        return bool((self.arrays.group_bytes @ self.arrays.group_allowed > self.arrays.memory).any())

    def device_index(self, name: str) -> int:
        """The number of the device with that name."""
        one_of("device", name, self.devices)
        return self.devices.index(name)

    def to_frame(self) -> pd.DataFrame:
        """A row for each operator: `operator`, `type`, `memory_bytes`, and `<device>_ms` for each device."""
        costs = {f"{name}_ms": self.cost_ms[:, d] for d, name in enumerate(self.devices)}
        facts = {"operator": self.operators, "type": self.types, "memory_bytes": self.operator_bytes}
        return pd.DataFrame({**facts, **costs})

    def scaled(self, speed: Mapping[str, float] | None = None, link: float = 1.0) -> Problem:
        """A copy in which each device named in `speed`, and every transfer, is that many times as fast."""
        of_type("speed", speed, Mapping | None, "a dict by device name, such as {'gpu': 2}")
        factors, link = np.ones(len(self.devices)), number("link", link, positive=True, finite=False)
        for name, factor in (speed or {}).items():
            factors[self.device_index(name)] = number(f"The speed of {name!r}", factor, positive=True)
        unchanged = (factors == 1) & (link == 1)
        return replace(
            self,
            kinds=tuple(k if same else "simulated" for k, same in zip(self.kinds, unchanged, strict=True)),
            cost_ms=self.cost_ms / factors,
            send_ms=self.send_ms / link,
            receive_ms=self.receive_ms / link,
            kernels=None,
        )

    def save(self, path: str | Path) -> None:
        """Write our JSON, which `load` reads."""
        write_atomically(user_path(path), _as_json(self))


def _as_json(problem: Problem) -> str:
    def by_device(values: np.ndarray) -> dict[str, float | None]:
        pairs = zip(problem.devices, values.tolist(), strict=True)
        return {name: value if math.isfinite(value) else None for name, value in pairs}

    names, arrays, shared = problem.operators, problem.arrays, np.bincount(problem.group) > 1
    lists = {
        "devices": [
            {"name": name, "kind": kind, "memory_bytes": room}
            for (name, room), kind in zip(by_device(problem.memory_bytes).items(), problem.kinds, strict=True)
        ],
        "operators": [
            {
                "name": name,
                "type": problem.types[v],
                "cost_ms": by_device(problem.cost_ms[v]),
                "shape": problem.shapes[v],
                "memory_bytes": problem.operator_bytes[v],
                **({"colocate": int(problem.group[v])} if shared[problem.group[v]] else {}),
                **({"backward": True} if problem.backward[v] else {}),
            }
            for v, name in enumerate(names)
        ],
        "tensors": [
            {
                "from": names[producer],
                "to": [names[v] for v in arrays.readers[arrays.reader_start[t] : arrays.reader_start[t + 1]]],
                "send_ms": by_device(problem.send_ms[t]),
                "receive_ms": by_device(problem.receive_ms[t]),
            }
            for t, producer in enumerate(problem.producer)
        ],
    }
    head = {"format": FORMAT, "version": VERSION, "name": problem.name, "objective": problem.objective}
    parts = [json.dumps(head | ({"noise": problem.noise} if problem.noise else {}))[1:-1]]
    parts += [f'"{key}": [\n  ' + ",\n  ".join(map(json.dumps, rows)) + "\n ]" for key, rows in lists.items()]
    return "{" + ",\n ".join(parts) + "}\n"


def check_size(operators: int, devices: int) -> None:
    if not 1 <= devices <= MAX_DEVICES:
        raise WorkbenchError(f"A problem has from 1 to {MAX_DEVICES:,} devices, not {devices:,}.")
    if not 1 <= operators * devices <= MAX_COSTS:
        raise WorkbenchError(
            f"A problem needs an operator, and holds at most {MAX_COSTS:,} costs; "
            f"this one has {operators:,} operators on {devices:,} devices."
        )


def assemble(
    name: str,
    objective: str,
    memory_bytes: Mapping[str, float],
    kinds: Sequence[str],
    operators: Sequence[Operator],
    tensors: Sequence[Tensor],
) -> Problem:
    """Check the parts and sort the operators. The keys of `memory_bytes` name the devices."""
    devices = tuple(memory_bytes)
    check_size(len(operators), len(devices))
    one_of("objective", objective, OBJECTIVES)
    tensors = [tensor for tensor in tensors if tensor.readers]
    operators = _sorted(operators, tensors)
    index = {operator.name: i for i, operator in enumerate(operators)}
    tensors.sort(key=lambda tensor: index[tensor.producer])
    names, producers = list(index), [tensor.producer for tensor in tensors]
    first_of: dict[Hashable, int] = {}
    labels = [
        i if o.colocate is None else first_of.setdefault(o.colocate, i) for i, o in enumerate(operators)
    ]
    reads = [(t, index[name]) for t, tensor in enumerate(tensors) for name in dict.fromkeys(tensor.readers)]
    problem = Problem(
        name=name,
        objective=objective,
        devices=devices,
        kinds=tuple(kinds),
        memory_bytes=np.array(list(memory_bytes.values()), dtype=float),
        operators=tuple(names),
        types=tuple(operator.type for operator in operators),
        shapes=tuple(operator.shape for operator in operators),
        cost_ms=_times("cost", [operator.cost_ms for operator in operators], names, devices),
        operator_bytes=np.array([operator.memory_bytes for operator in operators], dtype=float),
        group=graphs.numbered_by_first(np.array(labels)),
        backward=np.array([operator.backward for operator in operators], dtype=bool),
        producer=np.array([index[name] for name in producers], dtype=np.int64),
        reads=np.array(sorted(reads), dtype=np.int64).reshape(-1, 2),
        send_ms=_times("transfer time", [tensor.send_ms for tensor in tensors], producers, devices),
        receive_ms=_times("transfer time", [tensor.receive_ms for tensor in tensors], producers, devices),
    )
    _check_each_fits(problem)
    return problem


def _sorted(operators: Sequence[Operator], tensors: Sequence[Tensor]) -> list[Operator]:
    index = {operator.name: i for i, operator in enumerate(operators)}
    if len(index) < len(operators):
        repeated = Counter(operator.name for operator in operators).most_common(1)[0][0]
        raise WorkbenchError(f"Two operators are named {repeated!r}.")
    pairs = [(tensor.producer, reader) for tensor in tensors for reader in tensor.readers]
    for pair in pairs:
        for name in pair:
            if name not in index:
                raise WorkbenchError(
                    f"A tensor goes from {pair[0]!r} to {pair[1]!r}; {name!r} is no operator."
                )
    edges = np.array([(index[a], index[b]) for a, b in pairs], dtype=np.int64).reshape(-1, 2)
    return [operators[i] for i in checked_order(list(index), edges)]


def checked_order(names: Sequence[str], edges: np.ndarray) -> np.ndarray:
    """A topological order, as near to the given one as can be."""
    order = graphs.topological_order(len(names), edges)
    if len(order) < len(names):
        cycle = [repr(names[i]) for i in graphs.find_cycle(edges, order)]
        shown = cycle if len(cycle) < 10 else [*cycle[:6], "...", *cycle[-2:]]
        raise WorkbenchError(f"The graph has a cycle: {' -> '.join(shown)}.")
    return order


def _times(what: str, rows: list[Sequence[float]], names: list[str], devices: tuple[str, ...]) -> np.ndarray:
    times = np.array(rows, dtype=float).reshape(-1, len(devices))
    for row, d in np.argwhere(~(times >= 0))[:1]:
        raise WorkbenchError(
            f"Operator {names[row]!r} has a {what} of {times[row, d]:g} ms on {devices[d]!r}; "
            "it must be 0 or more."
        )
    return times


def _check_each_fits(problem: Problem) -> None:
    for group in np.flatnonzero(~problem.arrays.group_allowed.any(axis=1))[:1]:
        members = np.flatnonzero(problem.group == group)
        runs = np.isfinite(problem.cost_ms[members])
        if not runs.any(axis=1).all():
            nowhere = members[runs.any(axis=1).argmin()]
            raise WorkbenchError(f"No device supports operator {problem.operators[nowhere]!r}.")
        if not runs.all(axis=0).any():
            names = ", ".join(repr(problem.operators[v]) for v in members[~runs.all(axis=1)][:6])
            raise WorkbenchError(f"Operators {names} are co-located, but no one device supports them all.")
        largest = problem.operators[members[problem.operator_bytes[members].argmax()]]
        others = f", with the {len(members) - 1} co-located with it," if len(members) > 1 else ""
        raise WorkbenchError(
            f"Operator {largest!r}{others} needs {problem.arrays.group_bytes[group]:,.0f} bytes and fits no "
            f"device: the largest that supports it has {problem.memory_bytes[runs.all(axis=0)].max():,.0f}."
        )
