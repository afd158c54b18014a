"""STAR (MICRO 2024): two sparsely used ranges share one entry of the shared TLB, half its slots each.

The range in `sim.tags` has the lower half, that in `sim.partners` the upper. `sim.marks` holds the layout.
"""

import numpy as np

from workbench.translation.engine import tlb
from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.designs.baseline import Plan
from workbench.translation.engine.searching import search
from workbench.translation.engine.state import NONE, State
from workbench.translation.requests import PAGE_NUMBER_BITS

SECOND_TAG_CYCLES = 10
_UNSHARED, BY_LOW_BITS, BY_HIGH_BITS = 0, 1, 2


def install(plan: Plan, only_layout: int = 0) -> None:
    plan.require(
        plan.require_shared().sub_entries >= 4 and not plan.machine.placement,
        "a shared TLB with 4 or more sub-entries and no page placement, such as machine='star' has",
    )
    plan.sim.star, plan.sim.star_layout = True, only_layout
    plan.sim.allocate("scratch", plan.require_shared().sub_entries)


@compiled
def _half(sim: State) -> int:
    return 1 << (sim.tlbs[sim.first_shared].slot_bits - 1)


@compiled
def _place(sim: State, entry: int, side: int, offset: int) -> tuple[int, int]:
    """The slot, and the check bit, of the page at `offset` in the range on that side."""
    first, half = entry << sim.slot_bits, _half(sim)
    if sim.marks[entry] == _UNSHARED:
        return first + offset, 0
    if sim.marks[entry] == BY_LOW_BITS:
        return first + side * half + (offset & (half - 1)), 1 if offset & half else 0
    return first + side * half + (offset >> 1), offset & 1


@compiled
def _find(sim: State, key: int) -> tuple[int, int]:
    """The entry that has the key's range, or NONE, and on which side."""
    shape = sim.tlbs[sim.first_shared]
    entry = tlb.find(sim, sim.first_shared, key)
    if entry != NONE:
        return entry, 0
    return search(sim.partners, tlb.set_of(sim, sim.first_shared, key), shape.ways, key >> shape.slot_bits), 1


@compiled
def look_up(sim: State, key: int) -> int:
    entry, side = _find(sim, key)
    if side:
        first = tlb.set_of(sim, sim.first_shared, key)
        for other in range(first, first + sim.tlbs[sim.first_shared].ways):
            if sim.partners[other] != NONE:
                sim.work.cycles = SECOND_TAG_CYCLES
    if entry == NONE:
        return 0
    slot, check = _place(sim, entry, side, key & (2 * _half(sim) - 1))
    if not sim.mappings[slot] or sim.checks[slot] != check:
        return 0
    tlb.touch(sim, entry)
    return sim.mappings[slot]


@compiled
def _lay_out(sim: State, entry: int, side: int, layout: int) -> None:
    """Keep only that side's range, on side 0 in a new layout. Of two pages that collide, the later stays."""
    first, pages = entry << sim.slot_bits, 2 * _half(sim)
    for offset in range(pages):
        slot, check = _place(sim, entry, side, offset)
        sim.scratch[offset] = sim.mappings[slot] if sim.checks[slot] == check else 0
    for slot in range(first, first + pages):
        sim.mappings[slot] = sim.checks[slot] = 0
    sim.marks[entry] = layout
    for offset in range(pages):
        if sim.scratch[offset]:
            slot, check = _place(sim, entry, 0, offset)
            sim.mappings[slot], sim.checks[slot] = sim.scratch[offset], check


@compiled
def _host_for(sim: State, key: int) -> int:
    """An unshared entry under half full, or NONE: the key's own tenant's first, the emptiest, the oldest."""
    shape, half = sim.tlbs[sim.first_shared], _half(sim)
    entry, host, best = tlb.oldest(sim, sim.first_shared, key), NONE, 4 * half
    for _ in range(shape.ways):
        used = tlb.used_slots(sim, entry << sim.slot_bits, 2 * half)
        if sim.partners[entry] == NONE and used < half:
            is_foreign = sim.tags[entry] >> (PAGE_NUMBER_BITS - shape.slot_bits) != key >> PAGE_NUMBER_BITS
            rank = used + half * is_foreign
            if rank < best:
                host, best = entry, rank
        entry = int(np.int64(sim.ages[entry].newer))
    return host


@compiled
def _is_contiguous(sim: State, entry: int) -> bool:
    runs, previous = 0, 0
    for slot in range(entry << sim.slot_bits, (entry << sim.slot_bits) + 2 * _half(sim)):
        runs += sim.mappings[slot] != 0 and previous == 0
        previous = sim.mappings[slot]
    return runs == 1


@compiled
def fill(sim: State, key: int, mapping: int) -> None:
    half, tag = _half(sim), key >> sim.tlbs[sim.first_shared].slot_bits
    entry, side = _find(sim, key)
    if entry == NONE:
        entry = tlb.oldest(sim, sim.first_shared, key)
        host = NONE if sim.tags[entry] == NONE else _host_for(sim, key)
        if host == NONE:
            tlb.retag(sim, sim.first_shared, entry, key)
            side, sim.partners[entry], sim.marks[entry] = 0, NONE, _UNSHARED
            for slot in range(entry << sim.slot_bits, (entry << sim.slot_bits) + 2 * half):
                sim.checks[slot] = 0
        else:
            entry, sim.partners[host] = host, tag
            layout = BY_LOW_BITS if _is_contiguous(sim, entry) else BY_HIGH_BITS
            _lay_out(sim, entry, 0, sim.star_layout if sim.star_layout else layout)
    elif (
        sim.partners[entry] != NONE
        and tlb.used_slots(sim, (entry << sim.slot_bits) + side * half, half) == half
    ):
        _lay_out(sim, entry, side, _UNSHARED)
        side, sim.tags[entry], sim.partners[entry] = 0, tag, NONE
    slot, check = _place(sim, entry, side, key & (2 * half - 1))
    sim.mappings[slot], sim.checks[slot] = mapping, check
    tlb.touch(sim, entry)
