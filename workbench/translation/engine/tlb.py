"""Set-associative LRU arrays: every TLB, walk cache and other small cache.

A key is a page number with its tenant above it, so the tenant is part of every tag. A set's entries form a
ring in order of use, with a head between the newest and the oldest.
"""

import numpy as np

from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.searching import search
from workbench.translation.engine.state import NONE, State
from workbench.translation.requests import PAGE_NUMBER_BITS

PAGE_MASK = (1 << PAGE_NUMBER_BITS) - 1


@compiled
def shared_of(sim: State, key: int) -> int:
    """The shared TLB, or the tenant's part of it."""
    return sim.first_shared + (key >> PAGE_NUMBER_BITS if sim.static_ways else 0)


@compiled
def set_of(sim: State, tlb: int, key: int) -> int:
    """The first entry of the key's set: (page // sub-entries) mod sets."""
    shape = sim.tlbs[tlb]
    if shape.sets == 1:
        return shape.first
    number, sets = (key & PAGE_MASK) >> shape.slot_bits, shape.sets
    return shape.first + shape.ways * (number % sets if sets & (sets - 1) else number & (sets - 1))


@compiled
def find(sim: State, tlb: int, key: int) -> int:
    """The entry whose tag covers the key, or NONE."""
    shape = sim.tlbs[tlb]
    return search(sim.tags, set_of(sim, tlb, key), shape.ways, key >> shape.slot_bits)


@compiled
def oldest(sim: State, tlb: int, key: int) -> int:
    """An empty entry of the key's set, or else the least recently used."""
    return int(np.int64(sim.ages[sim.ages[set_of(sim, tlb, key)].head].newer))


@compiled
def _move(sim: State, entry: int, to_newest: bool) -> None:
    ages = sim.ages
    own = ages[entry]
    ages[own.older].newer, ages[own.newer].older = own.newer, own.older
    own.older, own.newer = (ages[own.head].older, own.head) if to_newest else (own.head, ages[own.head].newer)
    ages[own.older].newer = ages[own.newer].older = entry


@compiled
def touch(sim: State, entry: int) -> None:
    _move(sim, entry, True)


@compiled
def vacate(sim: State, entry: int) -> None:
    sim.tags[entry] = NONE
    _move(sim, entry, False)


def link_sets(sim: State, ways_of_sets: np.ndarray) -> None:
    """Make each set's ring, in the order of its ways. The heads come after all entries."""
    firsts, entries = np.cumsum(ways_of_sets) - ways_of_sets, int(ways_of_sets.sum())
    lasts, heads = firsts + ways_of_sets - 1, entries + np.arange(len(firsts))
    ages = sim.allocate("ages", entries + len(heads))
    ages.head[:entries] = np.repeat(heads, ways_of_sets)
    ages.older, ages.newer = np.arange(len(ages)) - 1, np.arange(len(ages)) + 1
    ages.older[firsts] = ages.newer[lasts] = heads
    ages.older[heads], ages.newer[heads] = lasts, firsts


@compiled
def slot_of(sim: State, tlb: int, entry: int, key: int) -> int:
    return (entry << sim.slot_bits) + (key & ((1 << sim.tlbs[tlb].slot_bits) - 1))


@compiled
def holds(sim: State, tlb: int, key: int) -> bool:
    """Unlike a lookup, this leaves the order of use alone."""
    entry = find(sim, tlb, key)
    return entry != NONE and sim.mappings[slot_of(sim, tlb, entry, key)] != 0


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
