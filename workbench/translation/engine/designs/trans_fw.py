"""Trans-FW (HPCA 2023): skip a local walk that will fail, and let a page's owner walk for a busy host.

`sim.filters` holds each GPU's filter of mapped pages and then the host's filter of owners. The paper's
filters never refuse a page, and only err more as they fill; that is `bounded=False`. A bounded one stands
aside while it has more fingerprints than slots.
"""

from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.designs import filters
from workbench.translation.engine.designs.baseline import Plan
from workbench.translation.engine.state import NONE, State

_GROUP_BITS = 3  # eight neighbouring pages share a fingerprint


def install(plan: Plan, bounded: bool = True) -> None:
    plan.require_queues_and_placement("trans-fw")
    sim, machine = plan.sim, plan.machine
    sim.trans_fw, sim.forward_queue = True, int(machine.forward_threshold * machine.host_walkers)
    sim.resident_cells, sim.owner_cells = filters.cells_of(125, 13), filters.cells_of(1000, 11)
    sim.resident_slots, sim.owner_slots = (125 * 4, 1000 * 2) if bounded else (2**62, 2**62)
    sim.allocate("filters", machine.gpus * sim.resident_cells + sim.owner_cells)


@compiled
def _resident_cell(sim: State, gpu: int, key: int) -> int:
    return gpu * sim.resident_cells + filters.cell(key >> _GROUP_BITS, sim.resident_cells)


@compiled
def _owner_cell(sim: State, gpu: int, key: int) -> int:
    return sim.gpus * sim.resident_cells + filters.cell(
        (key >> _GROUP_BITS) * sim.gpus + gpu, sim.owner_cells
    )


@compiled
def note_mapped(sim: State, gpu: int, key: int, change: int) -> None:
    sim.gpu_states[gpu].filter_cells += filters.add(sim, _resident_cell(sim, gpu, key), change)


@compiled
def note_owner(sim: State, gpu: int, key: int, change: int) -> None:
    sim.run.owner_cells += filters.add(sim, _owner_cell(sim, gpu, key), change)


@compiled
def is_absent(sim: State, gpu: int, key: int) -> bool:
    fits = sim.gpu_states[gpu].filter_cells <= sim.resident_slots
    return fits and sim.filters[_resident_cell(sim, gpu, key)] == 0


@compiled
def helper_for(sim: State, gpu: int, key: int) -> int:
    """The GPU that should walk beside the host, or NONE."""
    if sim.pools[sim.gpus].length > sim.forward_queue and sim.run.owner_cells <= sim.owner_slots:
        for step in range(1, sim.gpus):
            owner = (gpu + step) % sim.gpus
            if sim.filters[_owner_cell(sim, owner, key)]:
                return owner
    return NONE
