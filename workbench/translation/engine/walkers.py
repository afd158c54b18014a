"""Pools of page walkers, each with a queue and a walk cache. The GPUs' come first, then the host's."""

from workbench.translation.engine import directory, events, tlb
from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.designs import idyll
from workbench.translation.engine.state import NONE, State

SHORT_WALK_LEVELS = 2


@compiled
def _prefix(sim: State, key: int, levels_below: int) -> int:
    """A walk cache's tag. The tenant stays in it at every level."""
    table = (key & tlb.PAGE_MASK) >> sim.table_bits * levels_below
    return ((key & ~tlb.PAGE_MASK) | table) << 3 | levels_below


@compiled
def levels_to_read(sim: State, pool: int, key: int, touches: bool) -> int:
    """The levels below the longest prefix of the key that the pool's cache holds."""
    for levels in range(1, sim.walk_levels if sim.walk_cache_entries else 0):
        prefix = _prefix(sim, key, levels)
        if sim.endless_walk_cache:
            if sim.index[directory.locate(sim, directory.WALK_CACHE + pool, prefix)].value:
                return levels
            continue
        entry = tlb.find(sim, sim.first_walk_cache + pool, prefix)
        if entry != NONE:
            if touches:
                tlb.touch(sim, entry)
            return levels
    return sim.walk_levels


@compiled
def _start(sim: State, job: int) -> None:
    """A walk pays for each level that it reads, and one more for each further entry."""
    fields = sim.jobs[job]
    levels = levels_to_read(sim, fields.pool, fields.key, True)
    waited, cycles = sim.run.now - fields.since, (levels + fields.entries - 1) * sim.level_cycles
    if fields.task == events.INVALIDATION:
        cycles += fields.entries * sim.rewrite_cycles
    sim.pools[fields.pool].busy += 1
    fields.stage, fields.levels = events.WALKED, levels
    if fields.task == events.REPLAY:  # Trans-FW's paper counts it with the link
        fields.link_cycles += waited + cycles
    else:
        fields.queue_cycles += waited
        fields.walk_cycles += cycles
    if fields.pool == sim.gpus or fields.task == events.FORWARD:
        fields.host_queue_cycles, fields.host_walk_cycles = waited, cycles
    events.schedule(sim, job, sim.run.now + cycles)


@compiled
def _unlink(sim: State, job: int) -> None:
    fields = sim.jobs[job]
    pool = sim.pools[fields.pool]
    if fields.previous == NONE:
        pool.first = fields.next
    else:
        sim.jobs[fields.previous].next = fields.next
    if fields.next == NONE:
        pool.last = fields.previous
    else:
        sim.jobs[fields.next].previous = fields.previous
    pool.length -= 1
    fields.queued = 0


@compiled
def enqueue(sim: State, job: int) -> None:
    fields = sim.jobs[job]
    pool, fields.since = sim.pools[fields.pool], sim.run.now
    if pool.busy < pool.walkers:
        _start(sim, job)
        return
    fields.queued, fields.previous, fields.next = 1, pool.last, NONE
    if pool.last == NONE:
        pool.first = job
    else:
        sim.jobs[pool.last].next = job
    pool.last = job
    pool.length += 1


@compiled
def use_idle_walker(sim: State, gpu: int) -> None:
    """IDYLL drains its buffer on a walker that has nothing else to do."""
    if sim.pools[gpu].busy < sim.pools[gpu].walkers:
        key, entries = idyll.drain(sim, gpu)
        if entries:
            job = events.new_job(sim, events.INVALIDATION, NONE, gpu, key)
            sim.jobs[job].pool, sim.jobs[job].entries = gpu, entries
            enqueue(sim, job)


@compiled
def finish(sim: State, job: int) -> None:
    """Cache the prefixes that the walk has read, and give its walker the next job."""
    fields = sim.jobs[job]
    if sim.walk_cache_entries:
        for levels in range(fields.levels - 1, 0, -1):
            prefix = _prefix(sim, fields.key, levels)
            if sim.endless_walk_cache:
                sim.index[directory.locate(sim, directory.WALK_CACHE + fields.pool, prefix)].value = 1
            else:
                tlb.fill(sim, sim.first_walk_cache + fields.pool, prefix, 1)
    pool = sim.pools[fields.pool]
    pool.busy -= 1
    waiting = pool.first
    if waiting != NONE:
        _unlink(sim, waiting)
        _start(sim, waiting)
    elif sim.defers and fields.pool < sim.gpus:
        use_idle_walker(sim, fields.pool)


@compiled
def win(sim: State, job: int) -> None:
    """The first answer counts. Its sibling leaves the queue, or else has its answer dropped."""
    sibling = sim.jobs[job].sibling
    if sibling != NONE:
        sim.jobs[job].sibling = sim.jobs[sibling].sibling = NONE
        sim.jobs[sibling].lost = 1
        if sim.jobs[sibling].queued:
            _unlink(sim, sibling)
            events.end_job(sim, sibling)
