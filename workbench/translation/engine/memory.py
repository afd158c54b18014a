"""Which GPUs hold a page, and what changing that does to their page tables and TLBs.

A change takes effect at once. What it costs is left in `sim.work` and `sim.orders` for the timing engine.
"""

from workbench.translation.engine import directory, hooks, tlb
from workbench.translation.engine.compiling import compiled, rarely_called
from workbench.translation.engine.designs import idyll, trans_fw
from workbench.translation.engine.searching import lowest_bit
from workbench.translation.engine.state import CU_MARKS, NONE, State

EVICTIONS_PER_FAULT = 2  # one makes room; a second repays a fault that found every page pinned
AT_TOUCHER, SPREAD = 1, 2  # `sim.start`; 0 is the host
_SPREAD_RUN_BITS = 21


@compiled
def read_entry(sim: State, page: int, gpu: int) -> int:
    """What a walk of the GPU's own page table yields: a mapping, or 0."""
    return sim.entries[page * sim.gpus + gpu].mapping


@compiled
def _write_entry(sim: State, page: int, gpu: int, mapping: int) -> None:
    entry = sim.entries[page * sim.gpus + gpu]
    if sim.trans_fw and (entry.mapping == 0) != (mapping == 0):
        trans_fw.note_mapped(sim, gpu, sim.pages[page].key, 1 if mapping else -1)
    entry.mapping = mapping


@compiled
def _shoot_down(sim: State, page: int, gpu: int) -> None:
    entry, key = sim.entries[page * sim.gpus + gpu], sim.pages[page].key
    if sim.hooks & hooks.INVALIDATE and entry.mapping:
        hooks.call(sim, hooks.INVALIDATE, gpu, key, entry.mapping, NONE)
    if entry.cus:
        tlb.invalidate(sim, sim.first_l2 + gpu, key)
    while entry.cus:
        cu = lowest_bit(entry.cus)
        entry.cus ^= 1 << cu
        while cu < sim.cus:
            tlb.invalidate(sim, gpu * sim.cus + cu, key)
            cu += CU_MARKS


@compiled
def install(sim: State, page: int, gpu: int) -> int:
    """Write the page's mapping into the GPU's page table, and return it."""
    mapping = directory.true_mapping(sim, page, gpu)
    if mapping != sim.entries[page * sim.gpus + gpu].mapping:
        _shoot_down(sim, page, gpu)
    idyll.note_mapping(sim, page, gpu)
    _write_entry(sim, page, gpu, mapping)
    return mapping


@compiled
def _invalidate(sim: State, row: int, page: int) -> None:
    """A host that broadcasts tells every GPU, unless IDYLL knows the sharers."""
    for gpu in range(sim.gpus):
        is_mapped = read_entry(sim, page, gpu) != 0
        if (sim.sharer_bits and not idyll.may_share(sim, page, gpu)) or not (is_mapped or sim.broadcasts):
            continue
        sim.counts[row].invalidations += 1
        sim.counts[row].needless_invalidations += not is_mapped
        _shoot_down(sim, page, gpu)
        _write_entry(sim, page, gpu, 0)
        if sim.free_invalidations:
            continue
        sim.work.shootdowns += 1
        key, entries = sim.pages[page].key, 1
        if sim.defers:
            key, entries = idyll.defer(sim, page, gpu)
        if entries and sim.invalidation_walks:
            order = sim.orders[sim.work.orders]
            order.gpu, order.key, order.entries = gpu, key, entries
            sim.work.orders += 1
    sim.pages[page].sharers = 0


@compiled
def _note_residence(sim: State, page: int, gpu: int, change: int) -> None:
    """Keep each GPU's pages in a list, in order of arrival."""
    memory, entry = sim.gpu_states[gpu], sim.entries[page * sim.gpus + gpu]
    memory.resident += change
    if change > 0:
        entry.older, entry.newer = memory.newest, NONE
    if entry.older == NONE:
        memory.oldest = page if change > 0 else entry.newer
    else:
        sim.entries[entry.older * sim.gpus + gpu].newer = page if change > 0 else entry.newer
    if entry.newer == NONE:
        memory.newest = page if change > 0 else entry.older
    else:
        sim.entries[entry.newer * sim.gpus + gpu].older = entry.older
    if sim.trans_fw:
        trans_fw.note_owner(sim, gpu, sim.pages[page].key, change)


@compiled
def _set_holders(sim: State, row: int, page: int, holders: int) -> None:
    record = sim.pages[page]
    before, record.holders = record.holders, holders
    for gpu in range(sim.gpus):
        if (before ^ holders) >> gpu & 1:
            _note_residence(sim, page, gpu, 1 if holders >> gpu & 1 else -1)
    if sim.shared_shootdown and before != holders and sim.first_shared != NONE:
        tlb.invalidate(sim, tlb.shared_of(sim, record.key), record.key)
    only_adds_a_reader = directory.is_several(before) and holders & before == before
    if before and before != holders and not only_adds_a_reader:
        record.version += 1
        _invalidate(sim, row, page)
        for gpu in range(sim.gpus):
            if (before & holders) >> gpu & 1:
                install(sim, page, gpu)


@rarely_called
def place_at_start(sim: State, row: int, page: int, gpu: int) -> None:
    """At a page's first touch, put it where it has been all along, if that GPU has room. This is free."""
    record = sim.pages[page]
    if record.holders or record.version or record.walked:
        return
    if sim.start == SPREAD:
        gpu = ((record.key & tlb.PAGE_MASK) >> max(0, _SPREAD_RUN_BITS - sim.page_bits)) % sim.gpus
    if sim.gpu_states[gpu].resident < sim.memory_pages:
        _set_holders(sim, row, page, 1 << gpu)
        install(sim, page, gpu)


@compiled
def place(sim: State, row: int, page: int, gpu: int, holders: int) -> None:
    """Give the page to `holders`, a bit for each GPU. Only `gpu` may be new among them."""
    before, counts, memory = sim.pages[page].holders, sim.counts[row], sim.gpu_states[gpu]
    _set_holders(sim, row, page, holders)
    if not holders & ~before:
        return
    counts.moved_bytes += sim.page_bytes
    if before:
        sim.work.peer_bytes += sim.page_bytes
        counts.copies += directory.is_several(holders)
        counts.migrations += not directory.is_several(holders)
    else:
        sim.work.host_bytes += sim.page_bytes
    victim, evicted = memory.oldest, 0
    while memory.resident > sim.memory_pages and victim != page and evicted < EVICTIONS_PER_FAULT:
        newer = sim.entries[victim * sim.gpus + gpu].newer
        if not sim.pages[victim].pinned:
            others = sim.pages[victim].holders & ~(1 << gpu)
            _set_holders(sim, row, victim, others)
            if not others:
                counts.moved_bytes += sim.page_bytes
                sim.work.host_bytes += sim.page_bytes
            evicted += 1
        victim = newer
    counts.evictions += evicted
