"""The true state of every page touched so far, and a hash index for it and for the policies' counters."""

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.state import State
from workbench.translation.machine import MOST_GPUS
from workbench.translation.requests import BATCH_BITS, MOST_TENANTS, PAGE_NUMBER_BITS

# What an item of the index stands for. The last two kinds have the number of a GPU or a pool added.
PAGE, GRIT_GROUP, ALLOCATION, COUNTER, WALK_CACHE = 1, 2, 3, 4, 4 + MOST_GPUS
# A mapping is the page's position in `sim.pages` plus one, its version, and these two bits. 0 is none.
WRITABLE, REMOTE = 1, 2
MOST_PAGES = 2**25
MOST_TABLE_ENTRIES = 2**27
_HEADROOM = 256  # more items than one request can add
_GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
_RUN_BITS = 3  # neighbouring keys stay neighbours in the index, for our own caches' sake


@compiled
def scramble(number: int) -> int:
    """31 well-mixed bits."""
    number *= _GOLDEN_RATIO
    return (((number ^ (number >> 29)) * _GOLDEN_RATIO) >> 33) & 0x7FFFFFFF


@compiled
def key_of(sim: State, request: int) -> int:
    return np.int64(sim.requests[request].tenant) << PAGE_NUMBER_BITS | sim.requests[request].page


@compiled
def row_of(sim: State, request: int) -> int:
    """Where the request is counted."""
    tenant = int(np.int64(sim.requests[request].tenant))
    return tenant if sim.streams[request >> BATCH_BITS].counted else MOST_TENANTS


@compiled
def locate(sim: State, kind: int, key: int) -> int:
    """The position in `sim.index` of an item, whose value starts at 0."""
    position = (scramble((key >> _RUN_BITS) + (kind << 56)) << _RUN_BITS) + (key & ((1 << _RUN_BITS) - 1))
    while True:
        position &= sim.index_mask
        item = sim.index[position]
        if item.kind == 0:
            item.kind, item.key = kind, key
            sim.run.indexed += 1
            sim.run.needs_room |= sim.run.indexed > sim.index_limit
        if item.key == key and item.kind == kind:
            return position
        position += (1 << _RUN_BITS) + 1  # odd, so that it reaches every position


@compiled
def page_of(sim: State, key: int) -> int:
    """The page's position in `sim.pages`."""
    item = sim.index[locate(sim, PAGE, key)]
    if item.value == 0:
        sim.pages[sim.run.pages].key = key
        sim.run.pages += 1
        sim.run.needs_room |= sim.run.pages >= sim.page_limit
        item.value = sim.run.pages
    return item.value - 1


@compiled
def page_in(mapping: int) -> int:
    return (mapping >> 32) - 1


@compiled
def is_several(gpu_bits: int) -> bool:
    return gpu_bits & (gpu_bits - 1) != 0


@compiled
def true_mapping(sim: State, page: int, gpu: int) -> int:
    """What the GPU should be told now."""
    record = sim.pages[page]
    rights = 0 if is_several(record.holders) else WRITABLE
    place = REMOTE if record.holders and not record.holders >> gpu & 1 else 0
    return (page + 1) << 32 | (record.version & 0x3FFFFFFF) << 2 | place | rights


@compiled
def reindex(sim: State) -> None:
    """Put back the items that `grow` has set aside."""
    for position in range(sim.index_mask + 1, sim.index_mask + 1 + sim.run.set_aside):
        item = sim.index[position]
        sim.index[locate(sim, item.kind, item.key)].value = item.value
    sim.run.set_aside = 0


def create(sim: State) -> None:
    _allocate_index(sim, 2**11, 0)
    _allocate_pages(sim, 2**8)


def grow(sim: State) -> None:
    """Make room for more pages. The engine finishes the job with `reindex`."""
    sim.run.needs_room = 0
    if sim.run.pages >= sim.page_limit:
        most = min(MOST_PAGES, MOST_TABLE_ENTRIES // sim.gpus) if sim.policy else MOST_PAGES
        if sim.page_limit >= most:
            raise WorkbenchError(f"The trace touches over {most:,} distinct pages; use larger pages.")
        pages, entries = sim.pages, sim.entries
        _allocate_pages(sim, min(most, 4 * sim.page_limit))
        sim.pages[: len(pages)], sim.entries[: len(entries)] = pages, entries
    if sim.run.indexed > sim.index_limit:
        items = sim.index[: sim.index_mask + 1]
        items, size = items[items.kind != 0], len(items) * (4 if len(items) < 2**22 else 2)
        _allocate_index(sim, size, len(items))
        sim.index[size:] = items
        sim.run.set_aside, sim.run.indexed = len(items), 0


def _allocate_index(sim: State, size: int, set_aside: int) -> None:
    sim.allocate("index", size + set_aside)
    sim.index_mask, sim.index_limit = size - 1, size * 5 // 8 - _HEADROOM


def _allocate_pages(sim: State, pages: int) -> None:
    sim.page_limit = pages
    sim.allocate("pages", pages)
    sim.allocate("entries", pages * sim.gpus if sim.policy else 0)
