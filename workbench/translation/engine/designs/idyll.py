"""IDYLL (MICRO 2023): invalidate a page's sharers only, and let their page-table updates wait in a buffer."""

from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.designs.baseline import Plan
from workbench.translation.engine.state import NONE, State

_SHARER_BITS = 11
_BASES, _OFFSETS = 32, 16
_BASE_SHIFT = 9  # a base is one last-level table


def install(plan: Plan, sharer_bits: bool = True, buffer: bool = True) -> None:
    plan.require_queues_and_placement("idyll")
    plan.sim.sharer_bits, plan.sim.defers = sharer_bits, buffer
    plan.sim.allocate("bases", plan.machine.gpus * _BASES)
    plan.sim.allocate("offsets", plan.machine.gpus * _BASES * _OFFSETS)


@compiled
def may_share(sim: State, page: int, gpu: int) -> bool:
    return sim.pages[page].sharers >> gpu % _SHARER_BITS & 1 != 0


@compiled
def _row_of(sim: State, page: int, gpu: int) -> int:
    """The row of the GPU's buffer that has the page's base, or else an empty one, or else the idlest."""
    base, spare = sim.pages[page].key >> _BASE_SHIFT, gpu * _BASES
    for row in range(gpu * _BASES, (gpu + 1) * _BASES):
        if sim.bases[row].used and sim.bases[row].table == base:
            return row
        if sim.bases[row].stamp < sim.bases[spare].stamp:
            spare = row
    return spare


@compiled
def _flush(sim: State, row: int) -> tuple[int, int]:
    """Apply a row's invalidations. Returns a key under its base, and how many entries the walk rewrites."""
    buffered = sim.bases[row]
    entries, buffered.used, buffered.stamp = buffered.used, 0, 0
    for position in range(row * _OFFSETS, row * _OFFSETS + entries):
        sim.entries[sim.offsets[position] * sim.gpus + row // _BASES].buffered = 0
    return buffered.table << _BASE_SHIFT, entries


@compiled
def defer(sim: State, page: int, gpu: int) -> tuple[int, int]:
    """Buffer an invalidation. Returns what had to be flushed to make room, which may be no entries."""
    key, entries, entry = 0, 0, sim.entries[page * sim.gpus + gpu]
    if not entry.buffered:
        row, base = _row_of(sim, page, gpu), sim.pages[page].key >> _BASE_SHIFT
        buffered = sim.bases[row]
        if buffered.table != base or buffered.used == _OFFSETS:
            key, entries = _flush(sim, row)
        sim.run.bases += 1
        buffered.table, buffered.stamp = base, sim.run.bases
        sim.offsets[row * _OFFSETS + buffered.used] = page
        buffered.used += 1
        entry.buffered = 1
    return key, entries


@compiled
def note_mapping(sim: State, page: int, gpu: int) -> None:
    """A new mapping makes the GPU a sharer, and takes the place of a buffered invalidation."""
    sim.pages[page].sharers |= 1 << gpu % _SHARER_BITS
    entry = sim.entries[page * sim.gpus + gpu]
    if entry.buffered:
        row = _row_of(sim, page, gpu)
        buffered, position = sim.bases[row], row * _OFFSETS
        while sim.offsets[position] != page:
            position += 1
        buffered.used -= 1
        sim.offsets[position] = sim.offsets[row * _OFFSETS + buffered.used]
        entry.buffered = 0
        if not buffered.used:
            buffered.stamp = 0


@compiled
def drain(sim: State, gpu: int) -> tuple[int, int]:
    """Flush the least recently used base, for an idle walker."""
    oldest = NONE
    for row in range(gpu * _BASES, (gpu + 1) * _BASES):
        if sim.bases[row].used and (oldest == NONE or sim.bases[row].stamp < sim.bases[oldest].stamp):
            oldest = row
    if oldest == NONE:
        return 0, 0
    return _flush(sim, oldest)
