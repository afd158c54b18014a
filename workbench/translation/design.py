"""A design of one's own: a class whose methods the engines call. See docs/translation.md."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.errors import WorkbenchError
from workbench.translation.machine import Machine


class Event(NamedTuple):
    """What a `Design`'s hook is told.

    Attributes:
        gpu, tenant, page: where it happens, and to which page of which address space, all by number.
        key: the three as one tuple, to index your own tables with.
        cycle: the simulated time; always 0 in the counting engine.
        mapping: the page's translation, a token that you may keep and return from `lookup`. None in a
            lookup that the L2 has missed, in a miss and in a fault.
        demanded: whether a request waits for this. It is False for a prefetch's fill.
        write, allocation, kernel: of that request; kernels count from 1.
        holders: in a fault, the GPUs that hold the page; empty if it is on the host.

    Example:
        >>> from workbench import translation
        >>> class Watch(translation.Design):
        ...     def miss(self, event):
        ...         print(event.gpu, event.page, event.write)
        >>> _ = translation.simulate(translation.Trace.from_arrays([7, 7], gpu=2, write=1), Watch)
        2 7 True
    """

    gpu: int
    tenant: int
    page: int
    cycle: int
    mapping: int | None
    demanded: bool
    write: bool
    allocation: int
    kernel: int
    holders: tuple[int, ...]

    @property
    def key(self) -> tuple[int, int, int]:
        """`(gpu, tenant, page)`."""
        return self[:3]


@dataclass
class Connection:
    """What a design reaches the running simulation by."""

    walk: Callable[[int], None]
    count: Callable[[str, int], None]


def _too_early(*_arguments: object) -> None:
    raise WorkbenchError("A design can walk and count only in a simulation, from `start` or a hook.")


class Design:
    """A design of your own. Override the hooks that you need, and pass the class to `simulate`.

    The hooks are plain Python, so keep any state that you like, and an error in one ends the simulation
    with that error. Each is given an `Event`.

    Attributes:
        builds_on: the built-in design that yours adds to.
        papers: the papers whose experiments it enters as a notebook's rival; all six if empty.

    Example:
        >>> from workbench import translation
        >>> class NextPage(translation.Design):
        ...     def miss(self, event):
        ...         self.walk(event.page + 1)
        ...         self.count("asked")
        >>> stats = translation.simulate(translation.Trace.from_arrays(range(100)), NextPage)
        >>> stats.l2_misses, stats.prefetches, stats.counters
        (50, 50, {'asked': 50})
    """

    builds_on: str = "baseline"
    papers: tuple[str, ...] = ()
    _connection = Connection(_too_early, _too_early)

    def start(self, machine: Machine) -> None:
        """Called before the first request: the place to make your tables."""

    def lookup(self, event: Event) -> int | None:
        """An L1 has missed, and the L2 was searched. If that missed too, you may return the mapping.

        It is then served at the L2's latency and enters the L2. A stale or wrong one is an error.
        """
        return None

    def miss(self, event: Event) -> None:
        """A miss leaves the L2. Those that merge with it are not reported."""

    def fill(self, event: Event) -> bool | None:
        """A miss's or a walk's answer reaches the GPU. Return False to keep it out of the L2."""
        return None

    def evict(self, event: Event) -> None:
        """The L2 drops a mapping to make room."""

    def fault(self, event: Event) -> str | None:
        """The host serves a fault. Return "on-touch", "counter" or "duplication" to overrule its policy.

        A move that an access counter asks for follows from an earlier choice, and is not reported.
        """
        return None

    def invalidate(self, event: Event) -> None:
        """The GPU's mapping of a page ends. Forget any copy that you keep."""

    def walk(self, page: int) -> None:
        """From `lookup`, `miss` or `fault`: have the event's GPU translate another page of its tenant.

        That takes a miss register, the links and a walker, as a miss does, and ends in `fill`. It is dropped
        if the page is in the L2 or on its way, or if no register is free. It never faults: where pages are
        placed, it ends at the GPU's own table.
        """
        self._connection.walk(page)

    def count(self, name: str, amount: int = 1) -> None:
        """Add to one of `Stats.counters`, unless the event is of a tenant that has started again."""
        self._connection.count(name, amount)
