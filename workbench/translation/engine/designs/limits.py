"""Machines that cannot be built. The papers use them to show how much one cost holds their baseline back."""

from workbench.translation.engine.designs.baseline import Plan

_ENDLESS_GB_PER_S = 2**40


def endless_walk_cache(plan: Plan) -> None:
    plan.require(plan.timed and plan.machine.walk_cache_entries, "timed=True and a machine with a walk cache")
    plan.sim.endless_walk_cache = True


def free_invalidation(plan: Plan) -> None:
    """An invalidation takes no time and no walker."""
    plan.require_queues_and_placement("idyll")
    plan.sim.free_invalidations = True


def free_migration(plan: Plan) -> None:
    """A fault still has to be translated, and then its page is there at once."""
    free_invalidation(plan)
    plan.sim.fault_cycles = plan.sim.peer_link_cycles = 0
    plan.sim.host_gb_per_s = plan.sim.peer_gb_per_s = _ENDLESS_GB_PER_S
