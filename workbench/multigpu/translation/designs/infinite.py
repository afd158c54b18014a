"""A shared TLB that never evicts: every walk behind it is a first touch."""

from workbench.multigpu.translation import directory
from workbench.multigpu.translation.compiling import compiled
from workbench.multigpu.translation.designs.baseline import Plan
from workbench.multigpu.translation.state import State


def install(plan: Plan) -> None:
    plan.require_shared()
    plan.sim.infinite = True


@compiled
def look_up(sim: State, gpu: int, key: int) -> int:
    page = directory.page_of(sim, key)
    return directory.true_mapping(sim, page, gpu) if sim.pages[page].walked else 0
