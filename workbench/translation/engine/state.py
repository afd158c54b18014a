"""Everything that the engines read and change. Compiled functions take it as `sim`."""

from typing import Any

import numpy as np

from workbench.translation.engine.compiling import expose
from workbench.translation.requests import REQUEST

NONE = -1
CU_MARKS = 32  # a page-table entry marks the L1s that may hold it, by their number modulo this
# How a request was answered. Each has exactly one outcome.
OUTCOMES = ("l1_hits", "l2_hits", "shared_hits", "peer_hits", "merged", "cold_walks", "other_walks")
L1_HIT, L2_HIT, SHARED_HIT, PEER_HIT, MERGED, COLD_WALK, OTHER_WALK = range(len(OUTCOMES))
OUTCOME_COUNT = len(OUTCOMES)
# An engine returns the number of a stream that needs its next batch, or one of these.
NEEDS_ROOM, OUT_OF_TIME = -1, -2


def _record(names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names.split()], align=True)


_WORD = np.dtype(np.int64)
# The machine's fields that compiled code reads under the same name.
MACHINE_SETTINGS = [
    *("gpus", "cus", "page_bytes", "page_bits", "walk_levels", "level_cycles", "walk_cache_entries"),
    *("host_walkers", "host_link_cycles", "peer_link_cycles", "host_gb_per_s", "peer_gb_per_s"),
    *("requests_in_flight", "miss_registers", "fault_cycles", "shootdown_cycles", "counter_threshold"),
    *("table_bits", "host_queue_entries", "broadcasts", "invalidation_walks", "replays"),
    *("rewrite_cycles", "shared_shootdown", "host_updates", "relearn_faults"),
]
_SETTINGS = [
    *MACHINE_SETTINGS,
    *("l1_cycles", "l2_cycles", "shared_cycles", "slot_bits", "memory_pages", "policy", "audit"),
    *("first_l2", "first_shared", "first_walk_cache", "grit_cache"),  # positions in `tlbs`; L1s come first
    *("stream_count", "slot_count", "claim_mask", "index_mask", "index_limit", "page_limit"),
    *("infinite", "static_ways", "least_tlb", "spills", "star", "trans_fw", "sharer_bits", "defers"),
    *("forward_queue", "resident_cells", "owner_cells", "resident_slots", "owner_slots", "l2_cells"),
    *("start", "star_layout", "endless_walk_cache", "free_invalidations", "hooks", "callback"),
]
_ARRAYS = {
    # The trace: each stream owns a stretch of BATCH_REQUESTS in the first three.
    "requests": REQUEST,
    "following": np.dtype(np.int32),  # the same compute unit's next request
    "issue_cycles": _WORD,
    "streams": _record("next end turn counted kernel access_cycles paced origin fresh active_slots"),
    # Results: a row for each tenant, and a last one for restarted tenants.
    "outcomes": _WORD,
    "counts": _record(
        "cycles translation_cycles lookup_cycles queue_cycles walk_cycles link_cycles migration_cycles "
        "merged_cycles faults migrations copies evictions invalidations moved_bytes remote_bytes "
        "probes false_probes skipped_walks forwards wrong_mappings l2_misses needless_invalidations "
        "design_hits prefetches miss_cycles register_cycles host_queue_cycles host_walk_cycles "
        "move_cycles move_wait_cycles gpu_walks short_gpu_walks peer_cache_hits short_peer_cache_hits"
    ),
    # All TLBs and walk caches. The next six have an item for each entry, or for each slot of each entry.
    "tlbs": _record("first sets ways slot_bits evictions slots_at_eviction"),
    "tags": _WORD,
    "ages": np.dtype([(name, np.int32) for name in ("older", "newer", "head")], align=True),
    "mappings": _WORD,
    "marks": _WORD,  # least-TLB's spill bits and owners, STAR's layouts
    "partners": _WORD,  # STAR's second tags
    "checks": np.dtype(np.int8),  # STAR's check bits
    "scratch": _WORD,
    "filters": np.dtype(np.int32),
    # Pages.
    "index": _record("key kind value"),
    "pages": _record("key walked holders version pinned sharers faults written"),
    "entries": _record("mapping cus buffered older newer"),  # of each GPU's page table
    "gpu_states": _record(
        "resident oldest newest shared_entries l2_entries filter_cells "
        "misses first_waiting last_waiting host_link_free peer_link_free"
    ),
    "orders": _record("gpu key entries"),  # invalidating walks that the last fault calls for
    "bases": _record("table stamp used"),  # IDYLL's buffers
    "offsets": _WORD,
    "wishes": _record("gpu key request"),  # the walks that a design of one's own has asked for
    # The timing engine.
    "heap": _WORD,
    "units": _record("next woken stream busy_until"),
    "slots": _record(
        "request unit issued next_waiter last_waiter next_miss first_follower last_follower "
        "upgrade registered"
    ),
    "jobs": _record(
        "stage task slot key gpu pool entries levels mapping outcome sibling lost queued previous next "
        "page peers since began ready parent acks host_bytes peer_bytes host_queue_cycles host_walk_cycles "
        "lookup_cycles queue_cycles walk_cycles link_cycles migration_cycles merged_cycles"
    ),
    "pools": _record("walkers busy length first last"),
    "claims": _record("key where next"),
    "claim_buckets": _WORD,
}
_SINGLES = {
    "run": _record(
        "now turn turn_left pages indexed set_aside owner_cells bases events jobs free_job "
        "first_blocked last_blocked admitted needs_room wished granted free_slot"
    ),
    "work": _record("orders shootdowns host_bytes peer_bytes cycles"),  # what the last fault or lookup costs
}
_POSITION = {name: position for position, name in enumerate([*_SETTINGS, *_ARRAYS, *_SINGLES])}
COUNTS = _ARRAYS["counts"].names or ()


class State:
    """Settings are 0, and arrays absent, until they are set."""

    def __init__(self) -> None:
        words = np.zeros(len(_POSITION), np.int64)
        vars(self).update(dict.fromkeys(_SETTINGS, 0), _words=words, address=words.ctypes.data)
        for name, dtype in _SINGLES.items():
            single = np.zeros(1, dtype)
            words[_POSITION[name]] = single.ctypes.data
            vars(self)[name] = single.view(np.recarray)[0]

    def __setattr__(self, name: str, value: Any) -> None:
        self._words[_POSITION[name]] = value.ctypes.data if name in _ARRAYS else value
        vars(self)[name] = value

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"The state's {name!r} has not been allocated.")

    def allocate(self, name: str, length: int, fill: int = 0) -> Any:
        array = np.zeros(length, _ARRAYS[name])
        if fill:
            array[:] = fill
        setattr(self, name, array.view(np.recarray) if array.dtype.names else array)
        return getattr(self, name)


expose(State, _SETTINGS, _ARRAYS, _SINGLES)
