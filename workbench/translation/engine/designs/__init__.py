"""The designs by name. Each is a function that checks the machine and switches its mechanism on."""

from collections.abc import Callable
from functools import partial

from workbench.translation.engine.designs import (
    baseline,
    idyll,
    infinite,
    least_tlb,
    limits,
    star,
    static_ways,
    trans_fw,
)
from workbench.translation.engine.designs.baseline import Plan


def _trans_fw_and_idyll(plan: Plan) -> None:
    trans_fw.install(plan, bounded=False)
    idyll.install(plan)


DESIGNS: dict[str, Callable[[Plan], None]] = {
    "baseline": baseline.install,
    "infinite": infinite.install,
    "static-ways": static_ways.install,
    "least-tlb": least_tlb.install,
    "least-tlb-spill": partial(least_tlb.install, spills=True),
    "least-tlb-no-spill": partial(least_tlb.install, spills=False),
    "star": star.install,
    "star-sequential": partial(star.install, only_layout=star.BY_LOW_BITS),
    "star-stride": partial(star.install, only_layout=star.BY_HIGH_BITS),
    "trans-fw": trans_fw.install,
    "trans-fw-unbounded": partial(trans_fw.install, bounded=False),
    "idyll": idyll.install,
    "idyll-sharers": partial(idyll.install, buffer=False),
    "idyll-buffer": partial(idyll.install, sharer_bits=False),
    "trans-fw+idyll": _trans_fw_and_idyll,
    "endless-walk-cache": limits.endless_walk_cache,
    "free-invalidation": limits.free_invalidation,
    "free-migration": limits.free_migration,
}
