"""Each paper's experiment: its machine, its applications, and the settings that it leaves unsaid."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.translation import Machine

Choices = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Paper:
    """Attributes:
    footprints_mb, passes: each application's choices; a published footprint is the only one.
    unsaid: the choices for the machine, and for `application`'s dealing and occupancy.
    sample: `application`'s.
    budget_requests: that its fit may simulate, which is about three minutes' worth.
    mixes: of tenants, and `shares`, the GPUs that each gets.
    """

    machine: Machine
    footprints_mb: Choices
    passes: tuple[int, ...]
    unsaid: Choices
    sample: int
    budget_requests: float
    mixes: Mapping[str, str] = field(default_factory=dict)
    shares: tuple[int, ...] = ()
    only_in_mixes: tuple[str, ...] = ()

    @property
    def applications(self) -> list[str]:
        return [name for name in self.footprints_mb if name not in self.only_in_mixes]

    @property
    def choices(self) -> dict[str, tuple[Any, ...]]:
        sizes = {f"{name} MB": choices for name, choices in self.footprints_mb.items()}
        return {**self.unsaid, **sizes, **{f"{name} passes": self.passes for name in self.footprints_mb}}


def _numbered(mixes: str) -> dict[str, str]:
    return {f"W{number}": mix for number, mix in enumerate(mixes.split(), 1)}


def _published(**footprints_mb: int) -> Choices:
    return {name: (size,) for name, size in footprints_mb.items()}


def star_machine(smaller: int = 8) -> Machine:
    machine = Machine.preset("star")
    assert machine.shared
    l2, l3 = (replace(tlb, entries=tlb.entries // smaller) for tlb in (machine.l2, machine.shared))
    return machine.replace(l2=l2, shared=l3)


_COMPUTE_UNIT = {
    "requests_in_flight": (1, 2, 4, 8, 16, 32, 64),
    "miss_registers": (8, 16, 32, 64, 128, 256, 512),
    "access_cycles": (0, 1, 2, 4, 8, 16, 32, 64),
    "instruction_cycles": (0.25, 0.5, 1, 2, 4, 8, 16, 32),
    "occupancy": (0.125, 0.25, 0.5, 1, 2),
}
_GPUS = {**_COMPUTE_UNIT, "dealing": ("greedy", "divided")}
_FAULTS = {
    **_GPUS,
    "table_bits": (1, 2, 3, 4, 6, 9),
    "fault_cycles": (0, 100, 250, 500, 1000, 2000, 4000),
    "rewrite_cycles": (0, 100, 200, 400, 800, 1600),
    "shootdown_cycles": (0, 100, 400, 1600),
}
_LINKS = {"host_link_cycles": (50, 150, 300, 600), "peer_link_cycles": (50, 150, 300, 600)}
_STARTS = {"start": ("host", "toucher", "spread")}
_INVALIDATION = dict.fromkeys(("broadcasts", "invalidation_walks", "replays", "host_updates"), (False, True))
_TABLES = {"shared_tables": (False, True)}
# Their host walks with "high bandwidth" (IDYLL, section 7.1), and a move is entered by walks (6.2, 6.3).
_DRIVER = Machine.preset("idyll", replays=True, host_updates=True, host_walkers=64)
_SIZES_MB = (2, 4, 8, 16, 32)

PAPERS = {
    "least-TLB": Paper(
        Machine.preset("least-tlb"),
        # "Sufficiently large to fill the TLB hierarchy", whose shared TLB covers 16 MB.
        dict.fromkeys(["FFT", "ST", "MT", "MM", "KM", "PR", "AES", "FIR", "BS", "SC"], (16, 20, 24, 32, 48)),
        (1, 2, 4, 8),
        _GPUS,
        sample=300_000,
        budget_requests=1.2e9,
        mixes=_numbered(
            "FIR+FFT+AES+SC FIR+FFT+MM+KM AES+SC+KM+PR FFT+SC+KM+MT AES+FIR+PR+ST "
            "FIR+AES+MT+ST FFT+SC+MT+ST KM+PR+MM+BS MM+KM+MT+ST MT+MT+ST+ST"
        ),
        shares=(1, 1, 1, 1),
        only_in_mixes=("SC",),
    ),
    "Trans-FW": Paper(
        Machine.preset("trans-fw", shared_shootdown=True, host_queue_entries=64),
        dict.fromkeys(["MT", "MM", "PR", "ST", "KM", "C2D", "SC", "I2C", "AES", "FIR"], _SIZES_MB),
        (1, 2, 4, 8),
        {**_FAULTS, **_STARTS, **_INVALIDATION, **_TABLES, "peer_gb_per_s": (16, 32, 64, 300)},
        sample=150_000,
        budget_requests=9e8,
    ),
    "IDYLL": Paper(
        _DRIVER,
        dict.fromkeys(["MT", "MM", "PR", "ST", "SC", "KM", "I2C", "C2D", "BS"], _SIZES_MB),
        (1, 2, 4, 8),
        _FAULTS | _LINKS | _TABLES,
        sample=200_000,
        budget_requests=9e8,
    ),
    "GRIT": Paper(
        _DRIVER.replace(placement="on-touch", memory_share=0.7),
        _published(BFS=32, BS=30, C2D=94, FIR=155, GEMM=16, MM=33, SC=131, ST=33),
        (1, 2, 4),
        _FAULTS | _LINKS | _STARTS,
        sample=600_000,
        budget_requests=7e8,
    ),
    "OASIS": Paper(
        _DRIVER.replace(placement="on-touch"),
        _published(BFS=32, C2D=92, FFT=48, I2C=80, MM=32, MT=64, PR=32, ST=32),
        (1, 2, 4),
        _FAULTS | _LINKS,
        sample=600_000,
        budget_requests=7e8,
    ),
    # An eighth of the paper's: its L2 and L3 TLBs, and footprints about the L3's reach, here 128 MB.
    "STAR": Paper(
        star_machine(),
        {
            **dict.fromkeys(("MT", "ST", "FIR", "FFT", "PR", "C2D"), (100, 140, 200)),
            **dict.fromkeys(("MT_s", "ST_s"), (60, 80, 100, 120, 140)),
            **dict.fromkeys(("ATAX", "BICG", "NW", "BFS"), (40, 60, 90, 120, 160)),
        },
        (1,),
        {
            **_COMPUTE_UNIT,
            "access_cycles": (0, 1, 2, 4),  # a compute unit is here a pair of SMs
            "instruction_cycles": (0.125, 0.25, 0.5, 1),
            "occupancy": (0.5, 1, 2, 4),
            "table_bits": (1, 2, 4, 9),
        },
        sample=100_000,
        budget_requests=1.6e9,
        mixes=_numbered(
            "MT+ATAX+BICG MT+ATAX+ST MT+NW+ST MT_s+ST_s+FIR MT_s+BFS+PR MT_s+FFT+FIR "
            "NW+C2D+ST_s ST_s+NW+FFT BFS+BFS+PR ST_s+FIR+FFT FFT+FFT+FIR"
        ),
        shares=(3, 2, 2),
        only_in_mixes=("MT_s", "ST_s"),
    ),
}
