"""The timing engine's bookkeeping: the event heap, the pool of jobs, and the table of misses under way.

A *slot* is a compute unit's place for one request in flight. A *job* is a message on its way through the
machine. They share one range of numbers, slots first, and each has at most one event pending. An event is
its time with that number below it, so events of one cycle run in the order of their numbers.
"""

from workbench.translation.engine import directory
from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.state import NONE, State

NUMBER_BITS = 22
LAST_CYCLE = 2**40
# A job's task,
MISS, PROBE, FORWARD, INVALIDATION, REPLAY, PREFETCH = range(6)
# and the stage at which its pending event finds it.
LEFT_L2, AT_SHARED, AT_WALKERS, WALKED, AT_PEER, TRANSLATED, ACKNOWLEDGED, AT_GPU = range(8)


@compiled
def schedule(sim: State, number: int, cycle: int) -> None:
    heap, position = sim.heap, sim.run.events
    event = (cycle if cycle < LAST_CYCLE else LAST_CYCLE) << NUMBER_BITS | number
    sim.run.events += 1
    while position and heap[(position - 1) >> 1] > event:
        heap[position] = heap[(position - 1) >> 1]
        position = (position - 1) >> 1
    heap[position] = event


@compiled
def advance(sim: State) -> int:
    """Move the clock to the next event, and return its number."""
    heap, first = sim.heap, sim.heap[0]
    sim.run.events -= 1
    size = sim.run.events
    last, position, child = heap[size], 0, 1
    while child < size:  # down to a leaf without a branch that could be mispredicted, then back up
        child += heap[child + 1] < heap[child]
        heap[position] = heap[child]
        position, child = child, 2 * child + 1
    while position and heap[(position - 1) >> 1] >= last:
        heap[position] = heap[(position - 1) >> 1]
        position = (position - 1) >> 1
    heap[position] = last
    sim.run.now = first >> NUMBER_BITS
    return first & ((1 << NUMBER_BITS) - 1)


@compiled
def send(sim: State, job: int, stage: int, link_cycles: int, lookup_cycles: int) -> None:
    """Have the job arrive at a stage after these delays, which it is charged."""
    fields = sim.jobs[job]
    fields.stage = stage
    fields.link_cycles += link_cycles
    fields.lookup_cycles += lookup_cycles
    schedule(sim, job, sim.run.now + link_cycles + lookup_cycles)


@compiled
def new_job(sim: State, task: int, slot: int, gpu: int, key: int) -> int:
    job = sim.run.free_job
    if job == NONE:
        job = sim.slot_count + sim.run.jobs
        sim.run.jobs += 1
    else:
        sim.run.free_job = sim.jobs[job].next
    fields = sim.jobs[job]
    fields.task, fields.slot, fields.gpu, fields.key, fields.entries = task, slot, gpu, key, 1
    fields.sibling = fields.parent = fields.next = NONE
    fields.lost = fields.queued = fields.migration_cycles = fields.merged_cycles = 0
    fields.lookup_cycles = fields.queue_cycles = fields.walk_cycles = fields.link_cycles = 0
    fields.host_queue_cycles = fields.host_walk_cycles = 0
    return job


@compiled
def fork(sim: State, job: int, task: int) -> int:
    """A sibling: a second job that seeks the same miss's answer by another way."""
    first = sim.jobs[job]
    sibling = new_job(sim, task, first.slot, first.gpu, first.key)
    second = sim.jobs[sibling]
    second.lookup_cycles, second.link_cycles = first.lookup_cycles, first.link_cycles
    second.queue_cycles, second.walk_cycles = first.queue_cycles, first.walk_cycles
    first.sibling, second.sibling = sibling, job
    return sibling


@compiled
def end_job(sim: State, job: int) -> None:
    fields = sim.jobs[job]
    if fields.sibling != NONE:
        sim.jobs[fields.sibling].sibling = NONE
    fields.next, sim.run.free_job = sim.run.free_job, job


@compiled
def _bucket(sim: State, key: int, where: int) -> int:
    return directory.scramble(key + (where << 57)) & sim.claim_mask


@compiled
def claim(sim: State, slot: int, key: int, where: int) -> int:
    """The slot whose miss on the key is under way at a GPU or, for `where == sim.gpus`, beyond the GPUs.

    If there is none, it is now `slot`.
    """
    bucket = _bucket(sim, key, where)
    other = sim.claim_buckets[bucket]
    while other != NONE:
        if sim.claims[other].key == key and sim.claims[other].where == where:
            return other >> 1
        other = sim.claims[other].next
    own = 2 * slot + (where == sim.gpus)
    sim.claims[own].key, sim.claims[own].where, sim.claims[own].next = key, where, sim.claim_buckets[bucket]
    sim.claim_buckets[bucket] = own
    return slot


@compiled
def release(sim: State, slot: int, where: int) -> None:
    own = 2 * slot + (where == sim.gpus)
    bucket = _bucket(sim, sim.claims[own].key, where)
    other = sim.claim_buckets[bucket]
    if other == own:
        sim.claim_buckets[bucket] = sim.claims[own].next
        return
    while sim.claims[other].next != own:
        other = sim.claims[other].next
    sim.claims[other].next = sim.claims[own].next


@compiled
def leads(sim: State, job: int) -> bool:
    """Whether the job is the first beyond the GPUs for its page. If not, it now follows the one that is."""
    fields = sim.jobs[job]
    leader = claim(sim, fields.slot, fields.key, sim.gpus)
    slot = sim.slots[leader]
    if leader == fields.slot:
        slot.first_follower = NONE
        return True
    if slot.first_follower == NONE:
        slot.first_follower = job
    else:
        sim.jobs[slot.last_follower].next = job
    slot.last_follower, fields.next = job, NONE
    return False
