"""`Trace`: what the simulator runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.checks import whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path
from workbench.translation.machine import MOST_GPUS, Machine
from workbench.translation.requests import BATCH_REQUESTS, MOST_TENANTS, REQUEST, Batch
from workbench.translation.tracing.files import read_trace
from workbench.translation.tracing.launches import Launches
from workbench.translation.tracing.programs import UNPATTERNED, Program
from workbench.translation.tracing.stored import Stored, store


class Trace:
    """Requests for page translations, to be simulated any number of times on any machine that fits them.

    Get one from `translation.trace`, `application` or `kernel_trace`, or from `from_arrays`, `from_file` or
    `mix`. A request is one compute unit's run of accesses to one page.

    Attributes:
        gpus: how many it runs on.
        tenants: the names of its address spaces.

    Example:
        >>> from workbench.translation import Trace
        >>> web, batch = Trace.from_arrays([1, 2, 1]), Trace.from_arrays([1, 5], gpu=[0, 1])
        >>> both = Trace.mix({"web": web, "batch": batch})
        >>> both.tenants, both.gpus, both.footprint_pages()
        (['web', 'batch'], 3, 4)
    """

    def __init__(
        self, sources: Sequence[Program | Stored | Launches], tenants: Sequence[str] | None = None
    ) -> None:
        self.sources = tuple(sources)  # each runs on GPUs of its own
        self.gpus = sum(source.gpus for source in sources)
        self.tenants: list[str] = []
        for name in tenants or [name for source in sources for name in source.tenants]:
            unique, copies = name, 1
            while unique in self.tenants:
                copies += 1
                unique = f"{name} ({copies})"
            self.tenants.append(unique)

    @staticmethod
    def from_arrays(
        page: Any,
        gpu: Any = 0,
        cu: Any = 0,
        *,
        tenant: Any = None,
        write: Any = None,
        accesses: Any = None,
        allocation: Any = None,
        kernel: Any = None,
        cycle: Any = None,
        page_bytes: int | None = None,
    ) -> Trace:
        """A request for each item of `page`. Every other column has that length, or is one value for all.

        Args:
            page: page numbers, below 2^52.
            write: 1 for a write; 0 by default.
            gpu, cu: who asks, numbered from 0. `cu` counts within its GPU.
            tenant: labels of address spaces.
            accesses: how many 64-byte accesses the request stands for; 1 by default.
            allocation: labels of the objects that OASIS decides for.
            kernel: a change of label is a launch, which waits for every earlier request.
            cycle: the timing engine issues the request no sooner.
            page_bytes: the size of these pages. Give it to simulate larger ones.
        """
        columns = {"page": page, "gpu": gpu, "cu": cu, "tenant": tenant, "write": write, "accesses": accesses}
        return Trace(
            [store(columns | {"allocation": allocation, "kernel": kernel, "cycle": cycle}, page_bytes)]
        )

    @staticmethod
    def from_file(path: str | Path, *, page_bytes: int | None = None, ignore: Sequence[str] = ()) -> Trace:
        """Read `from_arrays`' columns from delimited text or a .npz archive, less those in `ignore`.

        An `address` column may take the place of `page`; `page_bytes` is then 4096 by default.
        """
        names = list(ignore) if np.iterable(ignore) and not isinstance(ignore, str) else [ignore]
        if not all(isinstance(name, str) for name in names):
            raise WorkbenchError(f"ignore must be a list of column names, not {ignore!r:.60}.")
        return Trace([read_trace(input_path(path), page_bytes, names)])

    @staticmethod
    def mix(traces: Sequence[Trace] | Mapping[str, Trace]) -> Trace:
        """Tenants side by side, each on GPUs of its own and in an address space of its own."""
        parts = list(
            traces.values() if isinstance(traces, Mapping) else traces if isinstance(traces, Sequence) else []
        )
        if not parts or not all(isinstance(part, Trace) for part in parts):
            raise WorkbenchError("mix takes a list of traces, or a dict of them by name.")
        names = [name for part in parts for name in part.tenants]
        if isinstance(traces, Mapping):
            names = [
                str(key) if len(part.tenants) == 1 else f"{key}: {name}"
                for key, part in traces.items()
                for name in part.tenants
            ]
        mixed = Trace([source for part in parts for source in part.sources], names)
        if mixed.gpus > MOST_GPUS or len(names) > MOST_TENANTS:
            raise WorkbenchError(
                f"The mix has {len(names)} tenants on {mixed.gpus} GPUs; "
                f"the limits are {MOST_TENANTS} and {MOST_GPUS}."
            )
        return mixed

    def repeated(self, times: int) -> Trace:
        """The same requests several times over, with the TLBs left warm. It takes no more memory."""
        times = whole_number("times", times, 1, 10**9)
        return Trace([replace(source, passes=source.passes * times) for source in self.sources], self.tenants)

    @property
    def instructions(self) -> int:
        """That the wavefronts of its `application`s execute. Other traces count none."""
        return sum(source.instructions for source in self.sources if isinstance(source, Launches))

    @property
    def operators(self) -> pd.DataFrame:
        """A row for each `operator` and `pattern`: its `calls`, its operands' `bytes` and their `share`."""
        calls = [call for source in self.sources if isinstance(source, Program) for call in source.calls]
        groups = pd.DataFrame(calls, columns=["operator", "pattern", "bytes"]).groupby(
            ["operator", "pattern"]
        )
        table = groups["bytes"].agg(calls="size", bytes="sum").reset_index()
        table["share"] = table["bytes"] / table["bytes"].sum()
        return table.sort_values("bytes", ascending=False, kind="stable", ignore_index=True)

    @property
    def unpatterned_share(self) -> float:
        """The share of operands' bytes whose operator has no access pattern. Those are streamed once."""
        table = self.operators
        return float(table.share[table.pattern == UNPATTERNED].sum())

    def footprint_pages(self, page_bytes: int = 4096) -> int:
        """The pages that a model or kernel allocates, or that a stored trace touches."""
        page_bytes = whole_number("page_bytes", page_bytes, 1, floats=True)
        return sum(source.footprint_pages(page_bytes) for source in self.sources)

    def chunks(self, machine: Machine | str | None = None) -> Iterator[pd.DataFrame]:
        """The requests as that machine would see them, with `from_arrays`' columns, source by source."""
        machine, buffer, kernel = self.machine_for(machine), np.zeros(BATCH_REQUESTS, REQUEST), -1
        for number in range(len(self.sources)):
            for batch in self.batches(number, machine, buffer):
                kernel += batch.launches
                paced = {} if batch.issue_cycles is None else {"cycle": batch.issue_cycles}
                yield pd.DataFrame(buffer[: batch.requests]).astype(np.int64).assign(kernel=kernel, **paced)

    def machine_for(self, machine: Machine | str | None) -> Machine:
        """The machine that `simulate` would use."""
        if not isinstance(machine, Machine):
            machine = Machine.preset("least-tlb" if machine is None else machine)
            if not any(isinstance(source, Stored) for source in self.sources):
                machine = machine.replace(gpus=max(machine.gpus, self.gpus))
        if self.gpus > machine.gpus:
            raise WorkbenchError(
                f"The trace uses gpu {self.gpus - 1}, and the machine has {machine.gpus}, numbered from 0. "
                f"Pass machine=Machine(gpus={self.gpus})."
            )
        return machine

    def batches(self, number: int, machine: Machine, out: np.ndarray) -> Iterator[Batch]:
        """For the engines: one source's requests, written to `out` a batch at a time."""
        earlier = self.sources[:number]
        first_gpu, first_tenant = sum(one.gpus for one in earlier), sum(len(one.tenants) for one in earlier)
        return self.sources[number].batches(machine, out, first_gpu, first_tenant)

    def __repr__(self) -> str:
        gap = (
            f", {self.unpatterned_share:.1%} of bytes without an access pattern"
            if len(self.operators)
            else ""
        )
        return f"Trace(tenants {self.tenants} on {self.gpus} GPUs{gap})"
