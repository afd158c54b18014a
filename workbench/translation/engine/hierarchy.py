"""The TLB levels as both engines use them. Each step hands over to the design that changes it."""

import numpy as np

from workbench.translation.engine import directory, hooks, tlb
from workbench.translation.engine.compiling import compiled, rarely_called
from workbench.translation.engine.designs import infinite, least_tlb, star
from workbench.translation.engine.policies import counter
from workbench.translation.engine.state import (
    COLD_WALK,
    CU_MARKS,
    L1_HIT,
    L2_HIT,
    NONE,
    OTHER_WALK,
    OUTCOME_COUNT,
    State,
)
from workbench.translation.requests import LINE_BYTES


@compiled
def _note_l1(sim: State, gpu: int, cu: int, mapping: int) -> None:
    """Remember which L1s a shootdown must search. This only saves us time; it changes no result."""
    if sim.policy:
        sim.entries[directory.page_in(mapping) * sim.gpus + gpu].cus |= 1 << cu % CU_MARKS


@compiled
def look_up_private(sim: State, request: int, gpu: int, cu: int, key: int) -> tuple[int, int]:
    """The mapping in the L1 or the L2, or 0, and the outcome of a hit."""
    l1 = gpu * sim.cus + cu
    mapping = tlb.look_up(sim, l1, key)
    if mapping:
        return mapping, L1_HIT
    mapping = tlb.look_up(sim, sim.first_l2 + gpu, key)
    if mapping and sim.spills:
        least_tlb.adopt(sim, gpu, key)
    if sim.hooks & hooks.LOOKUP:
        mapping = _ask_design(sim, request, gpu, key, mapping)
    if mapping:
        tlb.put(sim, tlb.oldest(sim, l1, key), key, mapping)
        _note_l1(sim, gpu, cu, mapping)
    return mapping, L2_HIT


@rarely_called
def _ask_design(sim: State, request: int, gpu: int, key: int, mapping: int) -> int:
    """A design's own structure is searched beside the L2. Its answer must be the page's mapping of today."""
    own = hooks.call(sim, hooks.LOOKUP, gpu, key, mapping, request)
    if mapping or not own:
        return mapping
    page = directory.page_of(sim, key)
    truth = (
        sim.entries[page * sim.gpus + gpu].mapping if sim.policy else directory.true_mapping(sim, page, gpu)
    )
    if own != truth:
        return hooks.call(sim, hooks.WRONG, gpu, key, own, request)
    sim.counts[directory.row_of(sim, request)].design_hits += 1
    _evict_and_fill(sim, gpu, key, own)
    return own


@compiled
def fill_l1(sim: State, gpu: int, cu: int, key: int, mapping: int) -> None:
    tlb.fill(sim, gpu * sim.cus + cu, key, mapping)
    _note_l1(sim, gpu, cu, mapping)


@rarely_called
def _report_victims(sim: State, gpu: int, key: int) -> None:
    l2 = sim.first_l2 + gpu
    entry, slot_bits = tlb.oldest(sim, l2, key), sim.tlbs[l2].slot_bits
    if sim.tags[entry] != NONE and tlb.find(sim, l2, key) == NONE:
        for slot in range(1 << slot_bits):
            mapping = sim.mappings[(entry << sim.slot_bits) + slot]
            if mapping:
                hooks.call(sim, hooks.EVICT, gpu, sim.tags[entry] << slot_bits | slot, mapping, NONE)


@compiled
def _evict_and_fill(sim: State, gpu: int, key: int, mapping: int) -> None:
    if sim.hooks & hooks.EVICT:
        _report_victims(sim, gpu, key)
    if sim.least_tlb:
        least_tlb.fill_l2(sim, gpu, key, mapping)
    else:
        tlb.fill(sim, sim.first_l2 + gpu, key, mapping)


@compiled
def fill_l2(sim: State, gpu: int, key: int, mapping: int, request: int) -> None:
    """An answer reaches the GPU. No `request` waits for a prefetch."""
    if sim.hooks:
        _note_l1(sim, gpu, 0, mapping)  # so that a shootdown searches the L2, even if no L1 is filled
        if sim.hooks & hooks.FILL and hooks.call(sim, hooks.FILL, gpu, key, mapping, request):
            return
    _evict_and_fill(sim, gpu, key, mapping)


@compiled
def look_up_shared(sim: State, gpu: int, key: int) -> int:
    """The mapping in the shared TLB, or 0. Any time beyond its latency is left in `sim.work.cycles`."""
    sim.work.cycles = 0
    if sim.first_shared == NONE:
        return 0
    if sim.infinite:
        return infinite.look_up(sim, gpu, key)
    if sim.least_tlb:
        return least_tlb.take_from_shared(sim, key)
    if sim.star:
        return star.look_up(sim, key)
    return tlb.look_up(sim, tlb.shared_of(sim, key), key)


@compiled
def outcome_of_walk(sim: State, page: int) -> int:
    outcome = OTHER_WALK if sim.pages[page].walked else COLD_WALK
    sim.pages[page].walked = 1
    return outcome


@compiled
def finish_walk(sim: State, gpu: int, key: int) -> tuple[int, int]:
    """The mapping and outcome of a walk of the page table behind the shared TLB, which it fills."""
    page = directory.page_of(sim, key)
    outcome, mapping = outcome_of_walk(sim, page), directory.true_mapping(sim, page, gpu)
    if sim.star:
        star.fill(sim, key, mapping)
    elif sim.first_shared != NONE and not (sim.least_tlb or sim.infinite):
        tlb.fill(sim, tlb.shared_of(sim, key), key, mapping)
    return mapping, outcome


@compiled
def serve(sim: State, request: int, mapping: int, outcome: int) -> None:
    """Count a request as answered. An audit holds its mapping against the truth for its tenant's page."""
    row = directory.row_of(sim, request)
    sim.outcomes[row * OUTCOME_COUNT + outcome] += 1
    if mapping & directory.REMOTE:
        sim.counts[row].remote_bytes += sim.requests[request].accesses * np.int64(LINE_BYTES)
        counter.count(sim, request)
    if sim.audit:
        page = directory.page_of(sim, directory.key_of(sim, request))
        truth = directory.true_mapping(sim, page, int(np.int64(sim.requests[request].gpu)))
        if mapping != truth or (sim.requests[request].write and not mapping & directory.WRITABLE):
            sim.counts[row].wrong_mappings += 1
