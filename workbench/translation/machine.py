"""The simulated machine. Both engines read this one description. A cycle is a nanosecond."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from workbench.core.checks import number, of_type, one_of, power_of_two, whole_number
from workbench.core.errors import WorkbenchError, unknown_name

MOST_GPUS = 64  # a page's holders are the bits of one word
MOST_CUS = 1024
PAGE_BYTES_RANGE = (2**8, 2**30)
_MOST_CYCLES = 10**7
_MOST_TLB_SLOTS = 2**25
_MOST_IN_FLIGHT = 2**18

_WHOLE_RANGES = {
    "gpus": (1, MOST_GPUS),
    "cus": (1, MOST_CUS),
    "gpu_walkers": (0, 4096),
    "host_walkers": (0, 4096),
    "levels": (1, 6),
    "level_cycles": (1, _MOST_CYCLES),
    "walk_cache_entries": (0, 4096),
    "host_link_cycles": (0, _MOST_CYCLES),
    "peer_link_cycles": (0, _MOST_CYCLES),
    "host_gb_per_s": (1, 10**6),
    "peer_gb_per_s": (1, 10**6),
    "requests_in_flight": (1, 4096),
    "miss_registers": (1, _MOST_IN_FLIGHT),
    "access_cycles": (0, 10**4),
    "flops_per_cycle": (1, 10**6),
    "fault_cycles": (0, _MOST_CYCLES),
    "shootdown_cycles": (0, _MOST_CYCLES),
    "counter_threshold": (1, 2**40),
    "rewrite_cycles": (0, _MOST_CYCLES),
    "table_bits": (1, 9),
    "host_queue_entries": (0, 10**6),
    "relearn_faults": (1, 63),
}
STARTS = ("host", "toucher", "spread")


def _widen(settings: object, names: list[str]) -> None:
    """Products of NumPy's narrow integers would overflow, and they size the engines' arrays."""
    for name in names:
        object.__setattr__(settings, name, int(getattr(settings, name)))


@dataclass(frozen=True)
class Tlb:
    """A set-associative LRU TLB.

    Args:
        entries: in all, up to 2^22; a multiple of `ways`.
        ways: the entries of a set.
        cycles: of a lookup.
        sub_entries: the neighbouring pages that one entry covers under one tag; a power of two up to 32.

    Example:
        >>> from workbench import translation
        >>> machine = translation.Machine(l2=translation.Tlb(1024, ways=8, cycles=10))
        >>> machine.l2.sets
        128
    """

    entries: int
    ways: int
    cycles: int
    sub_entries: int = 1

    def __post_init__(self) -> None:
        whole_number("A TLB's entries", self.entries, 1, 2**22)
        whole_number("A TLB's ways", self.ways, 1, 2**16)
        whole_number("A TLB's cycles", self.cycles, 0, _MOST_CYCLES)
        power_of_two("A TLB's sub_entries", self.sub_entries, 1, 32)
        _widen(self, [field.name for field in fields(self)])
        if self.entries % self.ways:
            raise WorkbenchError(
                f"A TLB's {self.entries} entries do not make whole sets of {self.ways} ways."
            )

    @property
    def sets(self) -> int:
        """An entry's set is its tag modulo this number."""
        return self.entries // self.ways


@dataclass(frozen=True, kw_only=True)
class Machine:
    """GPUs with their TLBs, page walkers and links. The defaults are least-TLB's machine; see `preset`.

    Without a `placement` there is one page table, behind the shared TLB. With one, each GPU walks a table
    of its own first, and a page that is not there faults to the host. A cycle is a nanosecond. No paper
    gives the values from `requests_in_flight` to `start`, so the defaults are ours;
    `study.fitted_machine` has those that fit a paper's baseline.

    Args:
        gpus: up to 64.
        cus: the compute units of a GPU, up to 1,024.
        page_bytes: a power of two from 256 bytes to 1 GiB.
        l1, l2, shared: the `Tlb` of each compute unit, of each GPU, and of all; `shared` may be None.
        gpu_walkers, host_walkers: the page walkers of each GPU, and of the host.
        levels, level_cycles: the page table's depth at 4 KB pages, and the time to read one level.
        walk_cache_entries: of each pool of walkers.
        host_link_cycles, peer_link_cycles: the latency, one way.
        host_gb_per_s, peer_gb_per_s: the bandwidth into a GPU.
        placement: "on-touch", "counter", "duplication", "grit", "oasis" or None.
        memory_share: each GPU's memory over the trace's footprint; None is no limit.
        counter_threshold: the remote accesses to a 64 KB group that move a page.
        forward_threshold: Trans-FW forwards a walk once the host's queue exceeds this many a walker.
        requests_in_flight: of each compute unit.
        miss_registers: of each L2.
        access_cycles: the least that a compute unit spends on 64 bytes.
        flops_per_cycle: of each compute unit.
        fault_cycles: the host's handling of a fault, once it has the translation.
        shootdown_cycles: to invalidate a page in a GPU's TLBs.
        instruction_cycles: that a compute unit spends on a wavefront's instruction, in an `application`.
        rewrite_cycles: for which a walker is held by each entry that it invalidates or that the host updates.
        table_bits: of a page number, that one level of the page table resolves. With fewer than 9, an entry
            of a walk cache covers fewer pages, and a walk is no deeper.
        start: where a page lies at first: on the "host", on the GPU that is its first "toucher", or
            "spread" over the GPUs in runs of 2 MB.
        host_queue_entries: with this many faults queued for the host's walkers, the rest wait on the link,
            before its TLB; 0 is no limit.
        broadcasts: whether an invalidation goes to every GPU, or only to those that map the page.
        invalidation_walks: whether an invalidation needs a walker of the GPU.
        replays: whether a GPU walks its table again to enter a fault's answer.
        shared_shootdown: whether a page that moves leaves the shared TLB too.
        host_updates: whether the host walks its table again to enter where a page has moved.
        relearn_faults: OASIS decides anew for an allocation after this many faults.

    Example:
        >>> from workbench import translation
        >>> machine = translation.Machine.preset("grit", gpus=8, page_bytes=2**21)
        >>> machine.placement, machine.walk_levels
        ('on-touch', 4)
    """

    gpus: int = 4
    cus: int = 64
    page_bytes: int = 4096
    l1: Tlb = Tlb(16, 16, 1)
    l2: Tlb = Tlb(512, 16, 10)
    shared: Tlb | None = Tlb(4096, 64, 200)
    gpu_walkers: int = 0
    host_walkers: int = 8
    levels: int = 5
    level_cycles: int = 100
    walk_cache_entries: int = 0
    host_link_cycles: int = 300
    peer_link_cycles: int = 300
    host_gb_per_s: int = 32
    peer_gb_per_s: int = 300
    placement: str | None = None
    memory_share: float | None = None
    counter_threshold: int = 256
    forward_threshold: float = 0.5
    requests_in_flight: int = 8
    miss_registers: int = 64
    access_cycles: int = 8
    flops_per_cycle: int = 128
    fault_cycles: int = 1000
    shootdown_cycles: int = 100
    instruction_cycles: float = 1.0
    rewrite_cycles: int = 0
    table_bits: int = 9
    start: str = "host"
    host_queue_entries: int = 0
    broadcasts: bool = True
    invalidation_walks: bool = True
    replays: bool = False
    shared_shootdown: bool = False
    host_updates: bool = False
    relearn_faults: int = 8

    def __post_init__(self) -> None:
        for name, (low, high) in _WHOLE_RANGES.items():
            whole_number(name, getattr(self, name), low, high)
        power_of_two("page_bytes", self.page_bytes, *PAGE_BYTES_RANGE)
        _widen(self, [*_WHOLE_RANGES, "page_bytes"])
        number("forward_threshold", self.forward_threshold, 0, 1e4)
        number("instruction_cycles", self.instruction_cycles, 0, 1e4)
        one_of("start", self.start, STARTS)
        for name in ("broadcasts", "invalidation_walks", "replays", "shared_shootdown", "host_updates"):
            of_type(name, getattr(self, name), bool, "True or False")
        self._check_tlbs()
        if self.gpus * self.cus * self.requests_in_flight > _MOST_IN_FLIGHT:
            raise WorkbenchError(f"gpus x cus x requests_in_flight may be {_MOST_IN_FLIGHT:,} at most.")
        if not self.gpu_walkers and not self.host_walkers:
            raise WorkbenchError("The machine has no page walker: set gpu_walkers or host_walkers.")
        if self.placement is not None and not (self.gpu_walkers and self.host_walkers):
            raise WorkbenchError(
                "Page placement needs a page table in each GPU and one in the host, so both gpu_walkers "
                "and host_walkers, as the machines 'trans-fw', 'idyll' and 'grit' have."
            )
        if self.memory_share is not None:
            number("memory_share", self.memory_share, 1e-6, 1e3)
            if self.placement is None:
                raise WorkbenchError("memory_share has no effect without a placement.")

    def _check_tlbs(self) -> None:
        levels = {"l1": self.l1, "l2": self.l2, **({} if self.shared is None else {"shared": self.shared})}
        for name, tlb in levels.items():
            if not isinstance(tlb, Tlb):
                raise WorkbenchError(f"{name} must be a Tlb(entries, ways, cycles), not {tlb!r}.")
        if self.l1.sub_entries > 1:
            raise WorkbenchError("An L1 has no sub-entries.")
        entries = self.gpus * (self.cus * self.l1.entries + self.l2.entries)
        entries += self.shared.entries if self.shared else 0
        if entries * max(tlb.sub_entries for tlb in levels.values()) > _MOST_TLB_SLOTS:
            raise WorkbenchError(f"All TLBs' entries x sub-entries may be {_MOST_TLB_SLOTS:,} at most.")

    @property
    def page_bits(self) -> int:
        """The bits of an address that lie within its page."""
        return self.page_bytes.bit_length() - 1

    @property
    def walk_levels(self) -> int:
        """A level resolves 9 bits, so a 2 MB page's walk is one level shorter."""
        return max(1, self.levels - max(0, self.page_bits - 12) // 9)

    @staticmethod
    def preset(name: str, **changes: Any) -> Machine:
        """A paper's machine (least-tlb, trans-fw, idyll, grit or star), with any field changed."""
        if not isinstance(name, str) or name.lower() not in PRESETS:
            raise unknown_name("machine", name, PRESETS)
        return PRESETS[name.lower()].replace(**changes)

    def replace(self, **changes: Any) -> Machine:
        """A copy with these fields changed."""
        known = [field.name for field in fields(self)]
        for name in changes:
            one_of("machine setting", name, known)
        return replace(self, **changes)


_TRANS_FW = Machine(
    l1=Tlb(32, 32, 1),
    shared=Tlb(2048, 64, 200),  # the latency is not given; this is least-TLB's
    gpu_walkers=8,
    host_walkers=16,
    walk_cache_entries=128,
    host_link_cycles=150,
    peer_link_cycles=150,
    placement="on-touch",
)
# IDYLL and GRIT list no host walkers and no link latency; they keep Trans-FW's.
_IDYLL = _TRANS_FW.replace(shared=None, placement="counter")
PRESETS = {
    "least-tlb": Machine(),
    "trans-fw": _TRANS_FW,
    "idyll": _IDYLL,
    "grit": _IDYLL.replace(placement="on-touch", memory_share=0.7),
    # One GPU: a "GPU" here is one of its 7 clusters, and a "CU" is the pair of SMs that shares an L1.
    "star": Machine(
        gpus=7,
        cus=8,
        page_bytes=2**16,
        l2=Tlb(128, 8, 10, sub_entries=16),
        shared=Tlb(1024, 8, 40, sub_entries=16),
        gpu_walkers=8,
        host_walkers=0,
        walk_cache_entries=128,
        host_link_cycles=0,
        peer_link_cycles=0,
    ),
}
