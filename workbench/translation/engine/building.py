"""From a machine and a design to the engines' empty state."""

import math

import numpy as np

from workbench.core.checks import one_of
from workbench.core.errors import unknown_name
from workbench.translation.engine import directory, memory, timing, tlb
from workbench.translation.engine.designs import DESIGNS
from workbench.translation.engine.designs.baseline import Plan
from workbench.translation.engine.policies import POLICIES, grit
from workbench.translation.engine.searching import LANES
from workbench.translation.engine.state import MACHINE_SETTINGS, NONE, OUTCOME_COUNT, State
from workbench.translation.machine import STARTS, Machine, Tlb
from workbench.translation.requests import BATCH_REQUESTS, MOST_TENANTS
from workbench.translation.tracing.traces import Trace


def build(trace: Trace, machine: Machine, design: str, timed: bool, hooks: int = 0) -> State:
    one_of("design", design, DESIGNS)
    sim = State()
    for name in MACHINE_SETTINGS:
        setattr(sim, name, getattr(machine, name))
    sim.start, sim.hooks = STARTS.index(machine.start), hooks
    if machine.placement is not None:
        if not isinstance(machine.placement, str) or machine.placement.lower() not in POLICIES:
            raise unknown_name("placement", machine.placement, POLICIES)
        sim.policy, sim.memory_pages = POLICIES[machine.placement.lower()], 2**62
        if machine.memory_share is not None:
            sim.memory_pages = math.ceil(machine.memory_share * trace.footprint_pages(machine.page_bytes))
    plan = Plan(
        design, sim, machine, timed, [gpus for part in trace.sources for gpus in part.gpus_of_tenants]
    )
    DESIGNS[design](plan)
    _lay_out_tlbs(sim, machine, plan.shared_tlbs)
    directory.create(sim)
    gpus = sim.allocate("gpu_states", machine.gpus)
    gpus.oldest = gpus.newest = gpus.first_waiting = NONE
    sim.allocate("orders", (1 + memory.EVICTIONS_PER_FAULT) * machine.gpus)
    sim.allocate("counts", MOST_TENANTS + 1)
    sim.allocate("outcomes", (MOST_TENANTS + 1) * OUTCOME_COUNT)
    sim.stream_count, sim.run.turn = len(trace.sources), NONE
    sim.allocate("requests", sim.stream_count * BATCH_REQUESTS)
    streams = sim.allocate("streams", sim.stream_count)
    streams.turn, streams.counted = [source.gpus * machine.cus for source in trace.sources], True
    if timed:
        timing.prepare(sim, machine)
    return sim


def _lay_out_tlbs(sim: State, machine: Machine, shared: list[Tlb]) -> None:
    sim.l1_cycles, sim.l2_cycles = machine.l1.cycles, machine.l2.cycles
    sim.shared_cycles = shared[0].cycles if shared else 0
    shapes = [machine.l1] * (machine.gpus * machine.cus)
    sim.first_l2 = len(shapes)
    shapes += [machine.l2] * machine.gpus
    sim.first_shared = len(shapes) if shared else NONE
    shapes += shared
    sim.first_walk_cache = len(shapes)
    if entries := machine.walk_cache_entries:
        shapes += [Tlb(entries, entries, 0)] * (machine.gpus + 1)
    sim.grit_cache = len(shapes)
    shapes.append(Tlb(grit.CACHE_ENTRIES, grit.CACHE_WAYS, 0))

    tlbs, sizes = sim.allocate("tlbs", len(shapes)), np.array([shape.entries for shape in shapes])
    tlbs.first = np.cumsum(sizes) - sizes
    tlbs.sets, tlbs.ways = [shape.sets for shape in shapes], [shape.ways for shape in shapes]
    tlbs.slot_bits = [shape.sub_entries.bit_length() - 1 for shape in shapes]
    sim.slot_bits, total = int(tlbs.slot_bits.max()), int(sizes.sum())
    tlb.link_sets(sim, np.repeat(tlbs.ways, tlbs.sets))
    sim.allocate("tags", total + LANES, NONE)
    sim.allocate("partners", total + LANES if sim.star else 0, NONE)
    sim.allocate("marks", total)
    sim.allocate("mappings", total << sim.slot_bits)
    sim.allocate("checks", total << sim.slot_bits)
