"""OASIS (HPCA 2025): each allocation learns a policy from a fault on a page that another GPU holds."""

import numpy as np

from workbench.translation.engine import directory
from workbench.translation.engine.compiling import compiled
from workbench.translation.engine.policies import COUNTER, DUPLICATION, ON_TOUCH
from workbench.translation.engine.state import State
from workbench.translation.requests import BATCH_BITS


@compiled
def policy_for(sim: State, request: int, holders: int, write: bool) -> int:
    fields = sim.requests[request]
    if not holders & ~(1 << np.int64(fields.gpu)):
        return ON_TOUCH
    item = sim.index[
        directory.locate(sim, directory.ALLOCATION, np.int64(fields.tenant) << 32 | fields.allocation)
    ]
    kernel = sim.streams[request >> BATCH_BITS].kernel  # counted from 1
    learnt_in, faults, policy = item.value >> 8, item.value >> 2 & 63, item.value & 3
    if learnt_in != kernel or faults == sim.relearn_faults:
        faults, policy = 0, COUNTER if write else DUPLICATION
    item.value = kernel << 8 | (faults + 1) << 2 | policy
    return policy
