"""The timing engine: an event loop over requests in flight, merged misses, walker queues and links."""

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.translation.engine import central_path, directory, events, fault_path, units, walkers
from workbench.translation.engine.compiling import engine
from workbench.translation.engine.state import NEEDS_ROOM, NONE, OUT_OF_TIME, State
from workbench.translation.machine import Machine
from workbench.translation.requests import BATCH_REQUESTS

_PREFETCHES_IN_FLIGHT = 64  # for each GPU


def prepare(sim: State, machine: Machine) -> None:
    unit_count = machine.gpus * machine.cus
    sim.slot_count = unit_count * machine.requests_in_flight
    spare_slots = machine.gpus * min(machine.miss_registers, _PREFETCHES_IN_FLIGHT) if sim.hooks else 0
    all_slots = sim.slot_count + spare_slots
    misses = min(all_slots, machine.gpus * machine.miss_registers)
    # A miss has its job, a sibling, losers still on a link, and its invalidations. Others are on a walker,
    # or are IDYLL's flushes, which can outlive the miss that caused them.
    jobs = misses * (9 + (len(sim.orders) if sim.policy else 0) * (2 if sim.defers else 1))
    jobs += machine.gpus * (machine.gpu_walkers + fault_path.WALK_QUEUE_ENTRIES) + machine.host_walkers
    numbers = sim.slot_count + jobs
    if numbers >= 1 << events.NUMBER_BITS:
        raise WorkbenchError("The machine can have too many misses under way at once: lower miss_registers.")
    sim.allocate("heap", numbers + 1)
    sim.allocate("jobs", numbers)
    sim.allocate("following", sim.stream_count * BATCH_REQUESTS)
    sim.allocate("issue_cycles", sim.stream_count * BATCH_REQUESTS)
    sim.allocate("units", unit_count).next = NONE
    slots = sim.allocate("slots", all_slots)
    slots.request, slots.unit = NONE, np.arange(all_slots) // machine.requests_in_flight
    slots.next_miss, slots.next_miss[-1] = np.arange(all_slots) + 1, NONE  # the spare ones' free list
    sim.run.free_slot = sim.slot_count if spare_slots else NONE
    pools = sim.allocate("pools", machine.gpus + 1)
    pools.walkers = [machine.gpu_walkers] * machine.gpus + [machine.host_walkers]
    pools.first = pools.last = sim.run.free_job = sim.run.first_blocked = sim.run.admitted = NONE
    sim.allocate("claims", 2 * all_slots)
    sim.claim_mask = (1 << (2 * all_slots).bit_length()) - 1
    sim.allocate("claim_buckets", sim.claim_mask + 1, NONE)


@engine
def run(sim: State) -> int:
    """Run until every request of some stream's batch is done."""
    directory.reindex(sim)
    for number in range(sim.stream_count):
        if sim.streams[number].fresh:
            units.launch(sim, number)
    while True:
        if sim.run.needs_room | sim.run.wished:
            if sim.run.needs_room:
                return NEEDS_ROOM
            units.prefetch(sim)
            continue
        number = events.advance(sim)
        if sim.run.now == events.LAST_CYCLE:
            return OUT_OF_TIME
        if number < sim.slot_count:
            if not units.issue(sim, number):
                stream = sim.units[sim.slots[number].unit].stream
                sim.streams[stream].active_slots -= 1
                if sim.streams[stream].active_slots == 0:
                    return stream
            continue
        job = sim.jobs[number]
        if job.stage == events.WALKED:
            walkers.finish(sim, number)
        if job.lost:
            events.end_job(sim, number)
        elif job.stage == events.AT_WALKERS:
            walkers.enqueue(sim, number)
        elif sim.policy:
            fault_path.step(sim, number)
        elif job.stage == events.AT_GPU:
            units.deliver(sim, number)
        else:
            central_path.step(sim, number)
        if sim.run.first_blocked != NONE:
            fault_path.admit(sim)
