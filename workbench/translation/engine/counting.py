"""The counting engine: each request is answered in full, in the trace's order, before the next."""

import numpy as np

from workbench.translation.engine import directory, faults, hierarchy, hooks, memory, tlb
from workbench.translation.engine.compiling import compiled, engine, rarely_called
from workbench.translation.engine.designs import least_tlb
from workbench.translation.engine.state import NEEDS_ROOM, NONE, PEER_HIT, SHARED_HIT, State


@compiled
def _beyond_gpu(sim: State, row: int, gpu: int, key: int) -> tuple[int, int]:
    mapping, outcome = hierarchy.look_up_shared(sim, gpu, key), SHARED_HIT
    if not mapping and sim.least_tlb:
        peers = least_tlb.named_peers(sim, gpu, key)
        if peers:
            mapping, outcome = least_tlb.probe(sim, row, peers, key), PEER_HIT
    if not mapping:
        mapping, outcome = hierarchy.finish_walk(sim, gpu, key)
    return mapping, outcome


@compiled
def _beyond_l2(sim: State, request: int, gpu: int, key: int) -> tuple[int, int]:
    page, row = 0, directory.row_of(sim, request)
    sim.counts[row].l2_misses += 1
    if sim.hooks & hooks.MISS:
        hooks.call(sim, hooks.MISS, gpu, key, 0, request)
    if sim.policy:
        page = directory.page_of(sim, key)
        if sim.start:
            memory.place_at_start(sim, row, page, gpu)
        mapping = memory.read_entry(sim, page, gpu)
        if mapping and faults.allows(sim, request, mapping):
            return mapping, hierarchy.outcome_of_walk(sim, page)
    mapping, outcome = _beyond_gpu(sim, row, gpu, key)
    if sim.policy:
        mapping = faults.resolve(sim, request, page)
    return mapping, outcome


@rarely_called
def _prefetch(sim: State) -> None:
    wish = sim.wishes[hooks.next_wish(sim)]
    if tlb.holds(sim, sim.first_l2 + wish.gpu, wish.key):
        return
    row = directory.row_of(sim, wish.request)
    sim.counts[row].prefetches += 1
    if sim.policy:
        mapping = memory.read_entry(sim, directory.page_of(sim, wish.key), wish.gpu)
    else:
        mapping = _beyond_gpu(sim, row, wish.gpu, wish.key)[0]
    if mapping:
        hierarchy.fill_l2(sim, wish.gpu, wish.key, mapping, NONE)


@engine
def count(sim: State) -> int:
    """Run until a stream has no more requests. Streams take turns of `turn` requests."""
    directory.reindex(sim)
    run = sim.run
    while True:
        if run.needs_room | run.wished:
            if run.needs_room:
                return NEEDS_ROOM
            _prefetch(sim)
            continue
        if run.turn_left == 0:
            run.turn = (run.turn + 1) % sim.stream_count
            run.turn_left = sim.streams[run.turn].turn
        stream = sim.streams[run.turn]
        request = stream.next
        if request == stream.end:
            return run.turn
        stream.next += 1
        run.turn_left -= 1
        gpu, cu = int(np.int64(sim.requests[request].gpu)), int(np.int64(sim.requests[request].cu))
        key = directory.key_of(sim, request)
        mapping, outcome = hierarchy.look_up_private(sim, request, gpu, cu, key)
        if not mapping or (sim.policy and not faults.allows(sim, request, mapping)):
            mapping, outcome = _beyond_l2(sim, request, gpu, key)
            hierarchy.fill_l2(sim, gpu, key, mapping, request)
            hierarchy.fill_l1(sim, gpu, cu, key, mapping)
        hierarchy.serve(sim, request, mapping, outcome)
