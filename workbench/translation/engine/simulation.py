"""`simulate`: feeds a trace to an engine, a batch at a time."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.translation.design import Design
from workbench.translation.engine import counting, directory, events, timing, units
from workbench.translation.engine.bridge import Bridge
from workbench.translation.engine.building import build
from workbench.translation.engine.state import NEEDS_ROOM, OUT_OF_TIME, State
from workbench.translation.engine.stats import Stats, stats_of
from workbench.translation.machine import Machine
from workbench.translation.requests import BATCH_REQUESTS, REQUEST, Batch
from workbench.translation.tracing.traces import Trace


def simulate(
    trace: Trace,
    design: str | Design | Callable[[], Design] = "baseline",
    timed: bool = False,
    *,
    machine: Machine | str | None = None,
    placement: str | None = None,
    audit: bool = False,
) -> Stats:
    """Run a trace through a machine's TLBs, walkers and page tables.

    Args:
        trace: the requests, from `trace`, `kernel_trace` or a method of `Trace`.
        design: baseline, infinite, static-ways, least-tlb, star, trans-fw or idyll, or a variant of one;
            or a `Design` of your own, or its class.
        timed: use the event-driven engine, which also models cycles.
        machine: a `Machine` or a preset's name; by default least-TLB's. A preset gains GPUs
            if a model or kernel was traced for more than it has.
        placement: on-touch, counter, duplication, grit or oasis, in place of the machine's own.
        audit: hold every mapping served against the truth, and count `wrong_mappings`.

    Returns:
        `Stats`: simulated counts, and cycles if `timed`.

    Example:
        >>> from workbench import translation
        >>> two_laps = translation.Trace.from_arrays(range(5000)).repeated(2)
        >>> [translation.simulate(two_laps, design).walks for design in ("baseline", "infinite")]
        [10000, 5000]
    """
    if not isinstance(trace, Trace):
        raise WorkbenchError(
            f"simulate takes a Trace, such as translation.trace returns, not a {type(trace).__name__}."
        )
    machine = trace.machine_for(machine)
    if placement is not None:
        machine = machine.replace(placement=placement)
    own = Bridge(design) if callable(design) or isinstance(design, Design) else None
    name = str(own.design.builds_on if own else design).lower()
    sim = build(trace, machine, name, bool(timed), own.hooks if own else 0)
    sim.audit = bool(audit)
    if own is None:
        return stats_of(sim, name, machine, bool(timed), drive(sim, trace, machine, bool(timed)))
    own.attach(sim, machine, [source.gpus for source in trace.sources])
    stats = stats_of(sim, own.name, machine, bool(timed), drive(sim, trace, machine, bool(timed), own.check))
    return replace(stats, counters=dict(own.counters))


def drive(
    sim: State, trace: Trace, machine: Machine, timed: bool, check: Callable[[], None] = lambda: None
) -> dict[str, int]:
    """Run to the end, and return each tenant's number of requests.

    A source that ends early starts again, uncounted, so that the others keep their competition.
    `check` raises what a hook has raised.
    """
    buffers = sim.requests.view(REQUEST, np.ndarray).reshape(-1, BATCH_REQUESTS)
    feeds: list[Iterator[Batch]] = [
        trace.batches(number, machine, buffer) for number, buffer in enumerate(buffers)
    ]
    requests, unfinished = np.zeros(len(trace.tenants), np.int64), set(range(len(feeds)))
    hungry = list(unfinished)
    while True:
        for number in hungry:
            batch = next(feeds[number], None)
            if batch is None:
                unfinished.discard(number)
                if not unfinished:
                    return dict(zip(trace.tenants, requests.tolist(), strict=True))
                sim.streams.counted[number], sim.streams.origin[number] = False, sim.run.now
                feeds[number] = trace.batches(number, machine, buffers[number])
                batch = next(feeds[number])
            if number in unfinished:
                tenants = buffers[number]["tenant"][: batch.requests]
                if len(trace.sources[number].tenants) == 1:
                    requests[tenants[0]] += batch.requests
                else:
                    requests += np.bincount(tenants, minlength=len(requests))
            _load(sim, number, batch, machine, timed)
        while (result := timing.run(sim) if timed else counting.count(sim)) == NEEDS_ROOM:
            check()
            directory.grow(sim)
        check()
        if result == OUT_OF_TIME:
            raise WorkbenchError(
                f"The simulated clock ends at {events.LAST_CYCLE:,} cycles; use a shorter trace."
            )
        hungry = [result]


def _load(sim: State, number: int, batch: Batch, machine: Machine, timed: bool) -> None:
    stream, first = sim.streams.view(np.ndarray)[number], number * BATCH_REQUESTS
    stream["next"], stream["end"], stream["fresh"] = first, first + batch.requests, True
    stream["kernel"] += batch.launches
    if timed:
        access_cycles = max(
            machine.access_cycles,
            batch.flops_per_access / machine.flops_per_cycle,
            batch.instructions_per_access * machine.instruction_cycles,
        )
        stream["access_cycles"] = round(access_cycles * 2**units.ACCESS_FRACTION_BITS)
        stream["paced"] = batch.issue_cycles is not None
        if batch.issue_cycles is not None:
            sim.issue_cycles[first : first + batch.requests] = batch.issue_cycles
