"""A model's costs: measured on the back ends present, and estimated for described devices."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.agreement import relative_error, snapshot
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.timing import compare
from workbench.models.calls import Call
from workbench.placement import graphs
from workbench.placement.devices import Device
from workbench.placement.problem import Operator, Problem, Tensor, assemble
from workbench.placement.runtime import fusion
from workbench.placement.runtime.backends import Backend, BackendError
from workbench.placement.runtime.sources import Export, Source
from workbench.placement.runtime.work import Facts

# Only its ratio matters: it shares a fused kernel's time among the operators in it.
_TYPICAL = Device("typical", gflops=100, memory_gb_per_s=50, launch_us=0.1)


class Profiled(NamedTuple):
    """What `deploy` and the execution reward take from a problem."""

    source: Source
    calls: list[Call]
    backends: dict[str, Backend]
    tensor_bytes: np.ndarray


class _Part(NamedTuple):
    operators: range
    run: Any
    kernels: list[fusion.Kernel]


def profile(
    source: Source, calls: list[Call], devices: Sequence[Backend | Device], repeats: int, rtol: float | None
) -> Problem:
    """A transfer costs what the link does. `cuts.calibrated` adds what else a cut costs."""
    export, feeds = source.bind(calls[0])
    model, real = export.model, [device for device in devices if isinstance(device, Backend)]
    facts = export.facts(feeds)
    cost_ms, kernels = _measure(export, feeds, real, facts, repeats, rtol)
    links = [device if isinstance(device, Device) else device.link() for device in devices]
    for device, link in zip(devices, links, strict=True):
        if isinstance(device, Device):
            cost_ms[device.name] = _estimate(facts, device)
        if isinstance(device, Device) or device.has_own_memory:
            cost_ms[device.name] += _boundary_ms(model, facts, link)
    group = graphs.components(len(model.names), facts.inseparable)
    operators = [
        Operator(
            name,
            [cost_ms[device.name][v] for device in devices],
            facts.types[v],
            facts.shapes[v],
            facts.work[v].weight_bytes,
            int(group[v]),
        )
        for v, name in enumerate(model.names)
    ]
    tensors, tensor_bytes = [], []
    for value, readers in model.readers.items():
        transfer_ms = [link.transfer_ms(facts.size_bytes[value]) for link in links]
        names = [model.names[v] for v in readers]
        tensors.append(Tensor(model.names[model.maker[value]], names, transfer_ms, transfer_ms))
        tensor_bytes += [(model.maker[value], facts.size_bytes[value])] * bool(readers)
    problem = assemble(
        model.name,
        "sequential" if len({b.device if not b.on_cpu else "CPU" for b in real}) < len(real) else "makespan",
        {link.name: link.memory_gb * 1e9 for link in links},
        ["measured" if isinstance(device, Backend) else "simulated" for device in devices],
        operators,
        tensors,
    )
    sizes = np.array([size for _, size in sorted(tensor_bytes, key=lambda pair: pair[0])], dtype=float)
    return replace(problem, kernels=kernels, source=Profiled(source, calls, {b.name: b for b in real}, sizes))


def _estimate(facts: Facts, device: Device) -> np.ndarray:
    types = set().union(*facts.inner_types)
    for kind in set(device.unsupported) - types - facts.possible_types:
        raise unknown_name(f"operator type for {device.name!r}", kind, sorted(types))
    supported = [inner.isdisjoint(device.unsupported) for inner in facts.inner_types]
    return np.where(supported, [device.operator_ms(*work[:2]) for work in facts.work], math.inf)


def _boundary_ms(model: Any, facts: Facts, link: Device) -> np.ndarray:
    """Inputs start on the host and outputs end there. Their first reader, or their maker, pays."""
    cost_ms, crossing = np.empty(len(facts.work)), {*model.inputs, *model.outputs} & facts.size_bytes.keys()
    for v, touched in enumerate(facts.touches):
        own = crossing.intersection(touched)
        crossing -= own
        cost_ms[v] = sum(link.transfer_ms(facts.size_bytes[value]) for value in sorted(own))
    return cost_ms


def _measure(
    export: Export,
    feeds: dict[str, Any],
    real: list[Backend],
    facts: Facts,
    repeats: int,
    rtol: float | None,
) -> tuple[dict[str, np.ndarray], pd.DataFrame | None]:
    """Kernel times, scaled to add up to the wall time of calls that alternate between back ends."""
    if not real:
        return {}, None
    model, work, types, values = export.model, facts.work, facts.types, dict(feeds)
    parts = {backend.name: _supported_parts(export, backend, values, repeats) for backend in real}
    if rtol is not None and not model.random:
        _drop_the_wrong(export, feeds, parts, rtol)
    runs = {
        f"{name} {i}": partial(
            part.run, {x: part.run.backend.from_host(values[x]) for x in part.run.piece.inputs}
        )
        for name in parts
        for i, part in enumerate(parts[name])
    }
    walls_ms = iter(compare(runs, check=False, rounds=repeats).median_ms if runs else ())
    weights = np.array([_TYPICAL.operator_ms(*each[:2]) for each in work])
    cost_ms, rows = {name: np.full(len(work), math.inf) for name in parts}, []
    for name, (operators, _, kernels) in [(owner, part) for owner in parts for part in parts[owner]]:
        wall_ms = next(walls_ms)
        if not sum(kernel.time_ms for kernel in kernels):  # too fast for the profiler's clock
            kernels = [fusion.Kernel("whole", wall_ms, frozenset(operators))]
        scale = wall_ms / sum(kernel.time_ms for kernel in kernels)
        cost_ms[name][operators] = 0
        for kernel, found in zip(
            kernels, fusion.members_of(kernels, operators, types, model.edges), strict=True
        ):
            members = sorted(found)
            cost_ms[name][members] += scale * kernel.time_ms * weights[members] / weights[members].sum()
            rows.append((name, kernel.type, scale * kernel.time_ms, [model.names[v] for v in members]))
    return cost_ms, pd.DataFrame(rows, columns=["device", "kernel", "time_ms", "operators"])


def _drop_the_wrong(
    export: Export, feeds: dict[str, Any], parts: dict[str, list[_Part]], rtol: float
) -> None:
    """`deploy` would refuse a plan on a back end that gives another answer for the whole model."""
    model, judge = export.model, export.reference
    whole = {
        name: found[0].run
        for name, found in parts.items()
        if len(found) == 1 and len(found[0].operators) == len(model.names)
    }
    if not whole.keys() - {judge.name}:
        return
    reference = whole.pop(judge.name, None) or judge.compile(model.piece(range(len(model.names))))
    expected = snapshot(reference(feeds))
    for name, run in whole.items():
        try:
            check_close(run(feeds), expected, rtol)
        except WorkbenchError as cause:
            warnings.warn(
                f"{name} gets no operator, since it disagrees with {judge.name}: {cause}.",
                stacklevel=5,
            )
            parts[name] = []


def check_close(actual: Any, expected: Any, rtol: float) -> float:
    if (error := relative_error(snapshot(actual), expected)) > rtol:
        raise WorkbenchError(f"the relative error is {error:.2g}, and rtol is {rtol:g}")
    return error


def _supported_parts(export: Export, backend: Backend, values: dict[str, Any], repeats: int) -> list[_Part]:
    """The whole model if the back end runs it; else halves of halves, down to the operators that it lacks."""
    model, everything = export.model, range(len(export.model.operators))

    def attempt(operators: range) -> _Part:
        run = backend.compile(model.piece(operators, tagged=True), profiling=True)
        return _Part(operators, run, run.kernels(values, repeats))

    try:
        return [attempt(everything)]
    except BackendError:
        if backend.name == export.reference.name:
            raise
    read = [value for value, readers in model.readers.items() if readers]
    if not values.keys() >= set(read):
        whole = export.reference.compile(model.piece(everything, read), optimise=False)
        values |= zip(read, whole(values), strict=True)
    parts, failed = [], [everything]
    while failed:
        operators = failed.pop()
        for half in (
            (operators[: len(operators) // 2], operators[len(operators) // 2 :]) if len(operators) > 1 else ()
        ):
            try:
                parts.append(attempt(half))
            except WorkbenchError:
                failed.append(half)
    return parts
