"""What a simulation returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

import pandas as pd

from workbench.translation.engine.state import COUNTS, OUTCOME_COUNT, OUTCOMES, State
from workbench.translation.machine import Machine


@dataclass(frozen=True, kw_only=True)
class Stats:
    """Simulated counts, over the first run of every tenant. Get one from `simulate`.

    A request has one outcome, so `l1_hits + l2_hits + shared_hits + peer_hits + merged + walks == requests`.
    Cycles are None unless the run was timed.

    Attributes:
        design, machine: what was simulated.
        peer_hits: answered by another GPU's L2 (least-TLB) or walkers (Trans-FW).
        merged: answered along with an earlier miss on the same page.
        cold_walks, other_walks: each page's first walk, which no TLB can save, and the rest of `walks`.
        probes, false_probes: least-TLB's lookups in other GPUs' L2s, and those that found nothing.
        skipped_walks: local walks that Trans-FW or IDYLL knew would fail.
        forwards: walks that Trans-FW also sent to the page's owner.
        slots_at_eviction: the mean number of sub-entries in use when the shared TLB evicts.
        faults: that the host served.
        migrations, copies, evictions: pages moved between GPUs, duplicated, and put out of a full memory.
        invalidations: one for each GPU that is told to drop a page.
        moved_bytes: of whole pages, to and from the host too.
        remote_bytes: accessed on another GPU, where they lie.
        wrong_mappings: stale ones, or another page's or tenant's; None without `audit=True`.
        cycles: until the last tenant is done.
        translation_cycles: the requests' waits for their translations, summed. The next six add up to it.
        lookup_cycles, walk_cycles, link_cycles: in TLBs, in page tables and on links.
        queue_cycles: for a miss register or a walker.
        migration_cycles: for fault handling, invalidation and transfer.
        merged_cycles: for another request's miss.
        tenants: a DataFrame of the same counts, with a row for each tenant.
        l2_misses: that left the L2; a miss that merges with another there is not one.
        needless_invalidations: those that went to a GPU with no mapping of the page.
        miss_cycles: the time of the `l2_misses`, once they had a miss register.
        register_cycles, host_queue_cycles: the parts of `queue_cycles` spent on a register, and at the host.
        host_walk_cycles: the part of `walk_cycles` spent at the host, or at an owner in its place.
        move_cycles, move_wait_cycles: of migrations and copies, and their part spent on invalidations.
        gpu_walks, short_gpu_walks: misses' timed walks before a fault, and those of one or two levels.
        peer_cache_hits, short_peer_cache_hits: with `audit=True`, the timed faults whose prefix was in the
            walk cache of the page's holder, and those that it left one or two levels to read.
        design_hits, prefetches: the `l2_hits` that a `Design` answered, and the walks that it started.
        restarted_requests: those of tenants that had started again, which are in no other count.
        counters: what a `Design` has counted.

    Example:
        >>> from workbench import translation
        >>> stats = translation.simulate(translation.Trace.from_arrays([7, 7, 7], cu=[0, 0, 1]))
        >>> stats.walks, stats.l1_hits, stats.l2_hits, stats.cycles
        (1, 1, 1, None)
    """

    design: str
    machine: Machine = field(repr=False)
    requests: int
    l1_hits: int
    l2_hits: int
    shared_hits: int
    peer_hits: int
    merged: int
    walks: int
    cold_walks: int
    other_walks: int
    probes: int = field(repr=False)
    false_probes: int = field(repr=False)
    skipped_walks: int = field(repr=False)
    forwards: int = field(repr=False)
    slots_at_eviction: float = field(repr=False)
    faults: int
    migrations: int
    copies: int
    evictions: int = field(repr=False)
    invalidations: int
    moved_bytes: int = field(repr=False)
    remote_bytes: int = field(repr=False)
    wrong_mappings: int | None = field(repr=False)
    cycles: int | None
    translation_cycles: int | None = field(repr=False)
    lookup_cycles: int | None = field(repr=False)
    queue_cycles: int | None = field(repr=False)
    walk_cycles: int | None = field(repr=False)
    link_cycles: int | None = field(repr=False)
    migration_cycles: int | None = field(repr=False)
    merged_cycles: int | None = field(repr=False)
    tenants: pd.DataFrame = field(repr=False, compare=False)
    kind: str = "simulated"
    l2_misses: int = field(default=0, repr=False)
    needless_invalidations: int = field(default=0, repr=False)
    miss_cycles: int | None = field(default=None, repr=False)
    register_cycles: int | None = field(default=None, repr=False)
    host_queue_cycles: int | None = field(default=None, repr=False)
    host_walk_cycles: int | None = field(default=None, repr=False)
    move_cycles: int | None = field(default=None, repr=False)
    move_wait_cycles: int | None = field(default=None, repr=False)
    gpu_walks: int = field(default=0, repr=False)
    short_gpu_walks: int = field(default=0, repr=False)
    peer_cache_hits: int = field(default=0, repr=False)
    short_peer_cache_hits: int = field(default=0, repr=False)
    design_hits: int = field(default=0, repr=False)
    prefetches: int = field(default=0, repr=False)
    restarted_requests: int = field(default=0, repr=False)
    counters: dict[str, float] = field(default_factory=dict, repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        """The plain values, to make a table's row from."""
        names = [item.name for item in fields(self) if item.name not in ("machine", "tenants", "counters")]
        return {name: getattr(self, name) for name in names}


def stats_of(sim: State, design: str, machine: Machine, timed: bool, requests: dict[str, int]) -> Stats:
    """`requests` is what the trace gave each tenant, counted apart from the engine."""
    outcomes = sim.outcomes.reshape(-1, OUTCOME_COUNT)[: len(requests)]
    columns = {"requests": list(requests.values()), **dict(zip(OUTCOMES, outcomes.T, strict=True))}
    columns["walks"] = columns["cold_walks"] + columns["other_walks"]
    absent = [
        name
        for name in COUNTS
        if (name.endswith("cycles") and not timed) or (name == "wrong_mappings" and not sim.audit)
    ]
    columns |= {name: sim.counts[name][: len(requests)] for name in COUNTS if name not in absent}
    tenants = pd.DataFrame(columns, index=pd.Index(list(requests), name="tenant"))
    totals: dict[str, Any] = {
        name: int(values.max() if name == "cycles" else values.sum()) for name, values in tenants.items()
    }
    shared = sim.tlbs[sim.first_l2 + sim.gpus : sim.first_walk_cache]
    evictions = shared.evictions.sum()
    totals["slots_at_eviction"] = float(shared.slots_at_eviction.sum() / evictions) if evictions else math.nan
    totals |= dict.fromkeys(absent) | {"restarted_requests": int(sim.outcomes[-OUTCOME_COUNT:].sum())}
    return Stats(design=design, machine=machine, tenants=tenants, **totals)
