"""What the host does about a fault, on a machine that places pages."""

import numpy as np

from workbench.translation.engine import directory, hooks, memory
from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.policies import (
    COUNTER,
    DUPLICATION,
    GRIT,
    OASIS,
    counter,
    duplication,
    grit,
    oasis,
    on_touch,
)
from workbench.translation.engine.state import State


@compiled
def allows(sim: State, request: int, mapping: int) -> bool:
    """False for a write to a read-only copy, and for the remote access that is to move the page."""
    if sim.requests[request].write and not mapping & directory.WRITABLE:
        return False
    return not (mapping & directory.REMOTE and counter.is_due(sim, request))


@compiled
def _policy_for(sim: State, request: int, page: int, write: bool) -> int:
    policy, record = sim.policy, sim.pages[page]
    if policy == GRIT:
        policy = grit.policy_for(sim, page, write)
    elif policy == OASIS:
        policy = oasis.policy_for(sim, request, record.holders, write)
    if sim.hooks & hooks.FAULT:
        gpu = int(np.int64(sim.requests[request].gpu))
        chosen = hooks.call(sim, hooks.FAULT, gpu, record.key, record.holders, request)
        policy = chosen if chosen else policy
    return policy


@compiled
def resolve(sim: State, request: int, page: int) -> int:
    """Place the page as the policy says, and return the mapping that the GPU is given."""
    work, row = sim.work, directory.row_of(sim, request)
    work.orders = work.shootdowns = work.host_bytes = work.peer_bytes = work.cycles = 0
    sim.counts[row].faults += 1
    gpu, write = int(np.int64(sim.requests[request].gpu)), sim.requests[request].write != 0
    holders, mapping = sim.pages[page].holders, memory.read_entry(sim, page, gpu)
    policy = COUNTER  # if the page is mapped, it is the access counter that calls
    if not mapping or (write and not mapping & directory.WRITABLE):
        policy = _policy_for(sim, request, page, write)
    if policy == COUNTER:
        holders = counter.holders_after(sim, request, holders, gpu, write)
    elif policy == DUPLICATION:
        holders = duplication.holders_after(holders, gpu, write)
    else:
        holders = on_touch.holders_after(gpu)
    memory.place(sim, row, page, gpu, holders)
    return memory.install(sim, page, gpu)
