"""Set-associative LRU arrays: every TLB, walk cache and other small cache.

A key is a page number with its tenant above it, so the tenant is part of every tag. An entry's stamp holds
the time of its last use and, below that, its way. Both searches are then reductions, which vectorise.
"""

from typing import Any

from workbench.multigpu.requests import PAGE_NUMBER_BITS
from workbench.multigpu.translation.compiling import compiled
from workbench.multigpu.translation.state import NONE, State

PAGE_MASK = (1 << PAGE_NUMBER_BITS) - 1
_WAY_MASK = 0xFFFF


@compiled
def set_of(sim: State, tlb: int, key: int) -> int:
    """The first entry of the key's set: (page // sub-entries) mod sets."""
    shape = sim.tlbs[tlb]
    number, sets = (key & PAGE_MASK) >> shape.slot_bits, shape.sets
    return shape.first + shape.ways * (number % sets if sets & (sets - 1) else number & (sets - 1))


@compiled
def search(tags: Any, first: int, ways: int, tag: int) -> int:
    found = 0
    for entry in range(first, first + ways):
        found |= entry + 1 if tags[entry] == tag else 0
    return found - 1


@compiled
def find(sim: State, tlb: int, key: int) -> int:
    """The entry whose tag covers the key, or NONE."""
    shape = sim.tlbs[tlb]
    return search(sim.tags, set_of(sim, tlb, key), shape.ways, key >> shape.slot_bits)


@compiled
def oldest(sim: State, tlb: int, key: int) -> int:
    """An empty entry of the key's set, or else the least recently used."""
    first, stamps, least = set_of(sim, tlb, key), sim.stamps, 1 << 62
    for entry in range(first, first + sim.tlbs[tlb].ways):
        stamp = stamps[entry]
        least = stamp if stamp < least else least
    return first + (least & _WAY_MASK)


@compiled
def touch(sim: State, entry: int) -> None:
    sim.run.stamp += _WAY_MASK + 1
    sim.stamps[entry] = sim.run.stamp | (sim.stamps[entry] & _WAY_MASK)


@compiled
def vacate(sim: State, entry: int) -> None:
    sim.tags[entry] = NONE
    sim.stamps[entry] &= _WAY_MASK


@compiled
def slot_of(sim: State, tlb: int, entry: int, key: int) -> int:
    return (entry << sim.slot_bits) + (key & ((1 << sim.tlbs[tlb].slot_bits) - 1))


@compiled
def look_up(sim: State, tlb: int, key: int) -> int:
    """The key's mapping, or 0."""
    entry = find(sim, tlb, key)
    if entry == NONE:
        return 0
    mapping = sim.mappings[slot_of(sim, tlb, entry, key)]
    if mapping:
        touch(sim, entry)
    return mapping


@compiled
def used_slots(sim: State, first_slot: int, slots: int) -> int:
    used = 0
    for slot in range(first_slot, first_slot + slots):
        used += sim.mappings[slot] != 0
    return used


@compiled
def retag(sim: State, tlb: int, entry: int, key: int) -> None:
    """Give the entry, emptied, to the key's range."""
    shape = sim.tlbs[tlb]
    if shape.slot_bits:
        first_slot, slots = entry << sim.slot_bits, 1 << shape.slot_bits
        if sim.tags[entry] != NONE:
            shape.evictions += 1
            shape.slots_at_eviction += used_slots(sim, first_slot, slots)
        for slot in range(first_slot, first_slot + slots):
            sim.mappings[slot] = 0
    sim.tags[entry] = key >> shape.slot_bits


@compiled
def put(sim: State, entry: int, key: int, mapping: int) -> None:
    """Overwrite an entry of a TLB that has no sub-entries."""
    sim.tags[entry] = key
    sim.mappings[entry << sim.slot_bits] = mapping
    touch(sim, entry)


@compiled
def fill(sim: State, tlb: int, key: int, mapping: int) -> None:
    entry = find(sim, tlb, key)
    if entry == NONE:
        entry = oldest(sim, tlb, key)
        retag(sim, tlb, entry, key)
    sim.mappings[slot_of(sim, tlb, entry, key)] = mapping
    touch(sim, entry)


@compiled
def invalidate(sim: State, tlb: int, key: int) -> None:
    entry = find(sim, tlb, key)
    if entry != NONE:
        sim.mappings[slot_of(sim, tlb, entry, key)] = 0
        if not used_slots(sim, entry << sim.slot_bits, 1 << sim.tlbs[tlb].slot_bits):
            vacate(sim, entry)
