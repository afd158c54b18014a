"""A timed L2 miss on a machine that places pages: a local walk, then a fault to the host.

The host serves one fault at a time for a page, and pins the page until its answer has reached the GPU.
So no answer can go stale on its way.
"""

from workbench.translation.engine import directory, events, faults, hierarchy, memory, units, walkers
from workbench.translation.engine.compiling import compiled, rarely_called
from workbench.translation.engine.designs import trans_fw
from workbench.translation.engine.searching import lowest_bit
from workbench.translation.engine.state import NONE, PEER_HIT, SHARED_HIT, State

WALK_QUEUE_ENTRIES = 64  # of a GPU; beyond them, IDYLL's flushes hold their migration up


@compiled
def _resolve(sim: State, job: int) -> None:
    """Place the page, and send the invalidations that its transfer must wait for."""
    fields, work = sim.jobs[job], sim.work
    sim.pages[fields.page].pinned = 1
    fields.mapping = faults.resolve(sim, sim.slots[fields.slot].request, fields.page)
    fields.host_bytes, fields.peer_bytes = work.host_bytes, work.peer_bytes
    fields.acks, fields.began = 0, sim.run.now
    sent = sim.run.now + sim.fault_cycles + work.cycles
    shot_down = sent + sim.host_link_cycles + sim.shootdown_cycles
    for position in range(work.orders):
        order = sim.orders[position]
        child = events.new_job(sim, events.INVALIDATION, NONE, order.gpu, order.key)
        walk = sim.jobs[child]
        walk.stage, walk.pool, walk.entries = events.AT_WALKERS, order.gpu, order.entries
        if not sim.defers or sim.pools[order.gpu].length >= WALK_QUEUE_ENTRIES:
            walk.parent = job
            fields.acks += 1
        events.schedule(sim, child, shot_down)
    if sim.host_updates and (work.host_bytes or work.peer_bytes):
        update = events.new_job(sim, events.INVALIDATION, NONE, fields.gpu, fields.key)
        sim.jobs[update].stage, sim.jobs[update].pool, sim.jobs[update].parent = (
            events.AT_WALKERS,
            sim.gpus,
            job,
        )
        fields.acks += 1
        events.schedule(sim, update, sent)
    if sim.defers and work.shootdowns:
        for gpu in range(sim.gpus):
            walkers.use_idle_walker(sim, gpu)
    fields.stage, fields.ready = (
        events.ACKNOWLEDGED,
        shot_down + sim.host_link_cycles if work.shootdowns else sent,
    )
    if not fields.acks:
        events.schedule(sim, job, fields.ready)


@compiled
def _acknowledge(sim: State, job: int) -> None:
    """A walk that a fault may be waiting for has ended."""
    fields = sim.jobs[job]
    if fields.parent != NONE:
        fault = sim.jobs[fields.parent]
        fault.ready = max(fault.ready, sim.run.now + (sim.host_link_cycles if fields.pool < sim.gpus else 0))
        if fields.pool == sim.gpus:  # its wait is the host queue's, and so no part of the migration
            fault.queue_cycles += fields.queue_cycles
            fault.host_queue_cycles += fields.queue_cycles
            fault.since += fields.queue_cycles
        fault.acks -= 1
        if fault.acks == 0:
            events.schedule(sim, fields.parent, fault.ready)
    events.end_job(sim, job)


@compiled
def _transfer(sim: State, job: int) -> None:
    fields, now = sim.jobs[job], sim.run.now
    gpu, done = sim.gpu_states[fields.gpu], now
    if fields.host_bytes:
        done = gpu.host_link_free = max(gpu.host_link_free, now) - (-fields.host_bytes // sim.host_gb_per_s)
    if fields.peer_bytes:
        gpu.peer_link_free = max(gpu.peer_link_free, now) - (-fields.peer_bytes // sim.peer_gb_per_s)
        done = max(done, gpu.peer_link_free + sim.peer_link_cycles)
        counts = sim.counts[directory.row_of(sim, sim.slots[fields.slot].request)]
        counts.move_cycles += done + sim.host_link_cycles - fields.began
        counts.move_wait_cycles += now - fields.began - sim.fault_cycles
    fields.stage, fields.migration_cycles = events.AT_GPU, done - fields.since
    fields.link_cycles += sim.host_link_cycles
    events.schedule(sim, job, done + sim.host_link_cycles)


@compiled
def _unpin(sim: State, job: int) -> int:
    """Hand the page to the next fault that waits for it, and return that job, or NONE."""
    fields = sim.jobs[job]
    slot, sim.pages[fields.page].pinned = sim.slots[fields.slot], 0
    events.release(sim, fields.slot, sim.gpus)
    heir = slot.first_follower
    if heir != NONE:
        heirs_slot = sim.slots[events.claim(sim, sim.jobs[heir].slot, fields.key, sim.gpus)]
        heirs_slot.first_follower, heirs_slot.last_follower = sim.jobs[heir].next, slot.last_follower
    return heir


@compiled
def _left_l2(sim: State, job: int) -> None:
    fields = sim.jobs[job]
    slot, fields.page = sim.slots[fields.slot], directory.page_of(sim, fields.key)
    row, is_miss = directory.row_of(sim, slot.request), fields.task == events.MISS
    if sim.start and is_miss:
        memory.place_at_start(sim, row, fields.page, fields.gpu)
    skips = sim.entries[fields.page * sim.gpus + fields.gpu].buffered != 0
    skips = skips or (sim.trans_fw != 0 and trans_fw.is_absent(sim, fields.gpu, fields.key))
    if is_miss and (skips or slot.upgrade):
        sim.counts[row].skipped_walks += not slot.upgrade
        events.send(sim, job, events.AT_SHARED, sim.host_link_cycles, sim.shared_cycles)
    else:
        fields.pool = fields.gpu
        walkers.enqueue(sim, job)


@compiled
def _walk_at_host(sim: State, job: int) -> None:
    fields = sim.jobs[job]
    owner = trans_fw.helper_for(sim, fields.gpu, fields.key) if sim.trans_fw else NONE
    if owner != NONE:
        sim.counts[directory.row_of(sim, sim.slots[fields.slot].request)].forwards += 1
        forward = events.fork(sim, job, events.FORWARD)
        sim.jobs[forward].pool, sim.jobs[forward].page = owner, fields.page
        events.send(sim, forward, events.AT_WALKERS, sim.host_link_cycles, 0)
    fields.pool = sim.gpus
    walkers.enqueue(sim, job)


@compiled
def _walked_at_gpu(sim: State, job: int) -> bool:
    """Whether the walk answers the GPU's own miss."""
    fields = sim.jobs[job]
    fields.mapping = memory.read_entry(sim, fields.page, fields.pool)
    if fields.task == events.MISS:
        request = sim.slots[fields.slot].request
        counts = sim.counts[directory.row_of(sim, request)]
        counts.gpu_walks += 1
        counts.short_gpu_walks += fields.levels <= walkers.SHORT_WALK_LEVELS
        if fields.mapping and faults.allows(sim, request, fields.mapping):
            fields.outcome = hierarchy.outcome_of_walk(sim, fields.page)
            return True
        events.send(sim, job, events.AT_SHARED, sim.host_link_cycles, sim.shared_cycles)
    elif fields.task == events.PREFETCH:
        return True
    elif fields.mapping:  # the owner answers the asker itself, so the link is paid once, with the page
        events.send(sim, job, events.TRANSLATED, 0, 0)
    else:
        events.end_job(sim, job)
    return False


@compiled
def _is_blocked(sim: State, job: int) -> bool:
    """A full queue at the host holds every later fault on the link, even one that its TLB would answer."""
    run, fields = sim.run, sim.jobs[job]
    if run.admitted == job:
        run.admitted = NONE
        return False
    if run.first_blocked == NONE and sim.pools[sim.gpus].length < sim.host_queue_entries:
        return False
    if run.first_blocked == NONE:
        run.first_blocked = job
    else:
        sim.jobs[run.last_blocked].next = job
    run.last_blocked, fields.next, fields.since = job, NONE, run.now
    return True


@compiled
def admit(sim: State) -> None:
    """Let the first blocked fault in, if there is room."""
    run = sim.run
    if run.admitted == NONE and sim.pools[sim.gpus].length < sim.host_queue_entries:
        fields = sim.jobs[run.first_blocked]
        run.admitted, run.first_blocked = run.first_blocked, fields.next
        fields.link_cycles += run.now - fields.since
        events.schedule(sim, run.admitted, run.now)


@rarely_called
def _peek_at_owners_cache(sim: State, job: int) -> None:
    """How far the walk cache of the GPU that holds the page could have taken this fault."""
    fields = sim.jobs[job]
    others = sim.pages[fields.page].holders & ~(1 << fields.gpu)
    if others:
        levels = walkers.levels_to_read(sim, lowest_bit(others), fields.key, False)
        counts = sim.counts[directory.row_of(sim, sim.slots[fields.slot].request)]
        counts.peer_cache_hits += levels < sim.walk_levels
        counts.short_peer_cache_hits += levels <= walkers.SHORT_WALK_LEVELS


@compiled
def _at_host(sim: State, job: int) -> bool:
    """Whether the host has the translation now, and no other fault on the page is being served."""
    fields = sim.jobs[job]
    if fields.stage == events.AT_SHARED:
        if sim.host_queue_entries and _is_blocked(sim, job):
            return False
        if sim.audit:
            _peek_at_owners_cache(sim, job)
        fields.outcome = SHARED_HIT
        if not hierarchy.look_up_shared(sim, fields.gpu, fields.key):
            _walk_at_host(sim, job)
            return False
    else:
        outcome = hierarchy.finish_walk(sim, fields.gpu, fields.key)[1]
        fields.outcome = PEER_HIT if fields.task == events.FORWARD else outcome
        walkers.win(sim, job)
    fields.since = sim.run.now
    return events.leads(sim, job)


@compiled
def step(sim: State, job: int) -> None:
    fields, is_answered, next_fault = sim.jobs[job], False, NONE
    if fields.stage == events.LEFT_L2:
        _left_l2(sim, job)
    elif fields.task == events.INVALIDATION:
        _acknowledge(sim, job)
    elif fields.stage == events.ACKNOWLEDGED:
        _transfer(sim, job)
    elif fields.stage == events.AT_GPU and sim.replays:
        fields.task, fields.pool = events.REPLAY, fields.gpu
        walkers.enqueue(sim, job)
    elif fields.stage == events.AT_GPU or fields.task == events.REPLAY:
        is_answered, next_fault = True, _unpin(sim, job)
    elif fields.stage == events.WALKED and fields.pool < sim.gpus:
        is_answered = _walked_at_gpu(sim, job)
    elif _at_host(sim, job):
        next_fault = job
    if is_answered:
        units.deliver(sim, job)
    if next_fault != NONE:
        _resolve(sim, next_fault)
