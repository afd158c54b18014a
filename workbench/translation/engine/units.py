"""The timing engine inside a GPU: compute units issue requests, misses merge, and answers come back."""

import numpy as np

from workbench.translation.engine import directory, events, faults, hierarchy, hooks, tlb
from workbench.translation.engine.compiling import compiled, rarely_called
from workbench.translation.engine.state import L1_HIT, MERGED, NONE, State
from workbench.translation.requests import BATCH_BITS, LINE_BYTES

# A stream's `access_cycles` is a fixed-point number.
ACCESS_FRACTION_BITS = 4


@compiled
def launch(sim: State, number: int) -> None:
    """Queue a stream's new batch by compute unit, and wake as many slots as there are requests for."""
    stream = sim.streams[number]
    stream.fresh = 0
    for request in range(stream.end - 1, stream.next - 1, -1):
        position = int(np.int64(sim.requests[request].gpu) * sim.cus + sim.requests[request].cu)
        unit = sim.units[position]
        if unit.next == NONE:
            unit.woken = 0
        sim.following[request], unit.next = unit.next, request
        if unit.woken < sim.requests_in_flight:
            events.schedule(sim, position * sim.requests_in_flight + unit.woken, sim.run.now)
            unit.woken += 1
            unit.stream = number
            stream.active_slots += 1


@compiled
def _complete(sim: State, slot: int, mapping: int, outcome: int, lookup_cycles: int) -> None:
    """The translation is back. The slot is free again once the data has come and the unit has used it."""
    fields, now = sim.slots[slot], sim.run.now
    request, fields.request = fields.request, NONE
    hierarchy.serve(sim, request, mapping, outcome)
    counts, unit = sim.counts[directory.row_of(sim, request)], sim.units[fields.unit]
    ready, accesses = now + lookup_cycles, np.int64(sim.requests[request].accesses)
    counts.translation_cycles += ready - fields.issued
    counts.lookup_cycles += lookup_cycles
    if mapping & directory.REMOTE:
        gpu = sim.gpu_states[sim.requests[request].gpu]
        gpu.peer_link_free = max(gpu.peer_link_free, now) - (-accesses * LINE_BYTES // sim.peer_gb_per_s)
        ready = max(ready, gpu.peer_link_free) + 2 * sim.peer_link_cycles
    busy_cycles = accesses * sim.streams[request >> BATCH_BITS].access_cycles >> ACCESS_FRACTION_BITS
    unit.busy_until = max(unit.busy_until, now) + busy_cycles
    done = max(unit.busy_until, ready + busy_cycles)
    counts.cycles = max(counts.cycles, done)
    events.schedule(sim, slot, done)


@compiled
def _take_register(sim: State, slot: int, gpu: int, key: int) -> None:
    fields = sim.slots[slot]
    sim.gpu_states[gpu].misses += 1
    is_prefetch = slot >= sim.slot_count
    job = events.new_job(sim, events.PREFETCH if is_prefetch and sim.policy else events.MISS, slot, gpu, key)
    sim.jobs[job].queue_cycles, fields.registered = sim.run.now - fields.issued, sim.run.now
    if sim.hooks & hooks.MISS and not is_prefetch:
        hooks.call(sim, hooks.MISS, gpu, key, 0, fields.request)
    lookup_cycles = sim.l1_cycles + sim.l2_cycles
    if sim.policy:
        events.send(sim, job, events.LEFT_L2, 0, lookup_cycles)
    else:
        events.send(sim, job, events.AT_SHARED, sim.host_link_cycles, lookup_cycles + sim.shared_cycles)


@rarely_called
def prefetch(sim: State) -> None:
    """Start a design's walk in a spare slot, unless the page is here or on its way, or nothing is free."""
    wish, slot = sim.wishes[hooks.next_wish(sim)], sim.run.free_slot
    if (
        slot == NONE
        or sim.gpu_states[wish.gpu].misses >= sim.miss_registers
        or tlb.holds(sim, sim.first_l2 + wish.gpu, wish.key)
        or events.claim(sim, slot, wish.key, wish.gpu) != slot
    ):
        return
    fields = sim.slots[slot]
    sim.run.free_slot = fields.next_miss
    fields.request, fields.issued, fields.next_waiter, fields.last_waiter = (
        wish.request,
        sim.run.now,
        NONE,
        slot,
    )
    sim.counts[directory.row_of(sim, wish.request)].prefetches += 1
    _take_register(sim, slot, wish.gpu, wish.key)


@compiled
def _miss(sim: State, slot: int, gpu: int, key: int) -> None:
    fields, state = sim.slots[slot], sim.gpu_states[gpu]
    fields.next_waiter = NONE
    leader = events.claim(sim, slot, key, gpu)
    if leader != slot:
        sim.slots[sim.slots[leader].last_waiter].next_waiter = slot
    elif state.misses < sim.miss_registers:
        _take_register(sim, slot, gpu, key)
    else:
        if state.first_waiting == NONE:
            state.first_waiting = slot
        else:
            sim.slots[state.last_waiting].next_miss = slot
        state.last_waiting, fields.next_miss = slot, NONE
    sim.slots[leader].last_waiter = slot


@compiled
def issue(sim: State, slot: int) -> bool:
    """Issue the request that the slot holds, or else its unit's next. False if there is none."""
    fields = sim.slots[slot]
    if fields.request == NONE:
        unit = sim.units[fields.unit]
        if unit.next == NONE:
            return False
        fields.request, unit.next = unit.next, sim.following[unit.next]
        stream = sim.streams[unit.stream]
        if stream.paced and stream.origin + sim.issue_cycles[fields.request] > sim.run.now:
            events.schedule(sim, slot, stream.origin + sim.issue_cycles[fields.request])
            return True
    request, fields.issued = fields.request, sim.run.now
    gpu, cu = int(np.int64(sim.requests[request].gpu)), int(np.int64(sim.requests[request].cu))
    key = directory.key_of(sim, request)
    mapping, outcome = hierarchy.look_up_private(sim, request, gpu, cu, key)
    if mapping and (not sim.policy or faults.allows(sim, request, mapping)):
        _complete(sim, slot, mapping, outcome, sim.l1_cycles + (0 if outcome == L1_HIT else sim.l2_cycles))
    else:
        fields.upgrade = mapping != 0
        _miss(sim, slot, gpu, key)
    return True


@compiled
def _charge(sim: State, job: int) -> None:
    """Book a miss's time, by its parts."""
    answer = sim.jobs[job]
    fields = sim.slots[answer.slot]
    counts = sim.counts[directory.row_of(sim, fields.request)]
    counts.l2_misses += 1
    counts.miss_cycles += sim.run.now - fields.registered
    counts.register_cycles += fields.registered - fields.issued
    counts.lookup_cycles += answer.lookup_cycles
    counts.queue_cycles += answer.queue_cycles
    counts.walk_cycles += answer.walk_cycles
    counts.host_queue_cycles += answer.host_queue_cycles
    counts.host_walk_cycles += answer.host_walk_cycles
    counts.link_cycles += answer.link_cycles
    counts.migration_cycles += answer.migration_cycles
    counts.merged_cycles += answer.merged_cycles


@compiled
def deliver(sim: State, job: int) -> None:
    """A miss's answer reaches its GPU: fill the TLBs, and serve every request that waits for it."""
    answer = sim.jobs[job]
    gpu, key, mapping, slot = answer.gpu, answer.key, answer.mapping, answer.slot
    events.release(sim, slot, gpu)
    leader, request = sim.slots[slot], NONE
    if slot < sim.slot_count:
        request = leader.request
        _charge(sim, job)
    else:  # a prefetch, which may have found no mapping
        leader.next_miss, sim.run.free_slot, slot = sim.run.free_slot, slot, leader.next_waiter
    if mapping:
        hierarchy.fill_l2(sim, gpu, key, mapping, request)
    while slot != NONE:
        fields = sim.slots[slot]
        counts, outcome = sim.counts[directory.row_of(sim, fields.request)], answer.outcome
        if mapping:
            hierarchy.fill_l1(sim, gpu, fields.unit - gpu * sim.cus, key, mapping)
        if slot != answer.slot:
            outcome = MERGED
            counts.merged_cycles += sim.run.now - fields.issued
        if slot == answer.slot or not sim.policy or (mapping and faults.allows(sim, fields.request, mapping)):
            _complete(sim, slot, mapping, outcome, 0)
        else:  # such as a write that merged with a read: it tries again
            counts.translation_cycles += sim.run.now - fields.issued
            events.schedule(sim, slot, sim.run.now)
        slot = fields.next_waiter
    events.end_job(sim, job)
    state = sim.gpu_states[gpu]
    state.misses -= 1
    if state.first_waiting != NONE:
        slot, state.first_waiting = state.first_waiting, sim.slots[state.first_waiting].next_miss
        _take_register(sim, slot, gpu, directory.key_of(sim, sim.slots[slot].request))
