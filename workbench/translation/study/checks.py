"""Two checks against outside answers that the notebook shows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from workbench.core.checks import whole_number
from workbench.translation import Machine, Tlb, Trace, simulate
from workbench.translation.engine import directory, hierarchy, tlb
from workbench.translation.engine.building import build
from workbench.translation.engine.designs import least_tlb
from workbench.translation.engine.simulation import drive
from workbench.translation.engine.state import NONE, OUTCOMES, State

_ANSWER_OF = {"shared_hits": "IOMMU", "peer_hits": "peer", "cold_walks": "miss", "other_walks": "miss"}


@dataclass(frozen=True)
class _Example:
    figure: str
    design: str
    entries: tuple[int, int]  # of an L2 and of the IOMMU TLB
    l2s: list[list[int]]  # oldest first
    shared: list[tuple[int, int]]  # page and owner
    requests: list[tuple[int, int]]  # GPU and page
    published: str


_ONE_EACH, _ASKS_A = [[1], [2], [3], [4]], [(0, 5), (1, 1), (2, 1), (3, 1)]
_UNEVEN, _ASKS_B = [[1, 2], [3], [4, 5], [6]], [(2, 0x11), (2, 7), (1, 0x12), (1, 0x13)]
_OWNED = list(zip(range(7, 15), (0, 0, 1, 2, 2, 2, 3, 0), strict=True))
_EXAMPLES = [
    _Example(
        "Fig. 10",
        "baseline",
        (1, 4),
        _ONE_EACH,
        [(1, 0), (2, 1), (3, 2), (4, 3)],
        _ASKS_A,
        "miss miss IOMMU IOMMU",
    ),
    _Example("Fig. 10", "least-tlb", (1, 4), _ONE_EACH, [], _ASKS_A, "miss IOMMU peer peer"),
    _Example("Fig. 13", "baseline", (2, 8), _UNEVEN, _OWNED, _ASKS_B, "miss miss miss miss"),
    _Example("Fig. 13", "least-tlb-spill", (2, 8), _UNEVEN, _OWNED, _ASKS_B, "miss peer miss miss"),
]


def _contents(sim: State, number: int) -> str:
    entries = [tlb.oldest(sim, number, 0)]
    while len(entries) < sim.tlbs[number].ways:
        entries.append(sim.ages[entries[-1]].newer)
    return "[" + " ".join(f"{tag:X}" for tag in sim.tags[entries] if tag != NONE) + "]"


def _replay(example: _Example) -> dict[str, str]:
    l2, shared = (Tlb(entries, entries, 1) for entries in example.entries)
    machine = Machine(cus=1, l1=Tlb(1, 1, 1), l2=l2, shared=shared)
    asks = [Trace.from_arrays([page], gpu) for gpu, page in example.requests]
    sim, answers = build(asks[0], machine, example.design, timed=False), []
    with np.errstate(over="ignore"):  # hashes wrap around, and here Python runs them
        for gpu, pages in enumerate(example.l2s):
            for page in np.array(pages):
                hierarchy.fill_l2(sim, gpu, page, directory.WRITABLE, NONE)
        for page, owner in example.shared:
            if sim.least_tlb:
                least_tlb.swap_into_shared(sim, owner, page, directory.WRITABLE)
            else:
                tlb.fill(sim, sim.first_shared, page, directory.WRITABLE)
    for ask in asks:
        sim.outcomes[:] = 0
        drive(sim, ask, machine, timed=False)
        outcome = OUTCOMES[sim.outcomes.argmax()]
        answers.append(_ANSWER_OF.get(outcome, outcome))
    return {
        "ours": " ".join(answers),
        "l2s_after": " ".join(_contents(sim, sim.first_l2 + gpu) for gpu in range(machine.gpus)),
        "iommu_after": _contents(sim, sim.first_shared),
    }


def worked_examples() -> pd.DataFrame:
    """least-TLB's two examples, replayed by the counting engine. Pages are in hexadecimal, oldest first."""
    return pd.DataFrame(
        {
            "example": example.figure,
            "design": example.design,
            "gpu_and_page": " ".join(f"({gpu},{page:X})" for gpu, page in example.requests),
            "published": example.published,
            **_replay(example),
            "kind": "simulated",
        }
        for example in _EXAMPLES
    )


def queue_check(seed: int = 0, requests: int = 200_000) -> pd.DataFrame:
    """One walker under Poisson arrivals of new pages, beside the M/D/1 mean wait, rho S / (2 (1 - rho))."""
    machine = Machine(gpus=1, cus=1, host_walkers=1, requests_in_flight=1024, miss_registers=1024)
    service, rows = machine.walk_levels * machine.level_cycles, []
    gaps = np.random.default_rng(whole_number("seed", seed)).exponential(
        size=whole_number("requests", requests, 1)
    )
    for load in (0.2, 0.5, 0.8):
        arrivals = np.round(np.cumsum(gaps) / gaps.mean() * service / load)
        stats = simulate(Trace.from_arrays(np.arange(requests), cycle=arrivals), timed=True, machine=machine)
        rows.append(
            (load, load * service / (2 * (1 - load)), (stats.queue_cycles or 0) / requests, "simulated")
        )
    return pd.DataFrame(rows, columns=["load", "formula_cycles", "our_cycles", "kind"])
