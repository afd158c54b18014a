"""Running a paper's applications and mixes under one choice of what it leaves unsaid."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from workbench.translation import Machine, Stats, Trace, application, simulate
from workbench.translation.study.papers import PAPERS, Paper
from workbench.translation.study.running import run_all

Key = TypeVar("Key")
Settings = Mapping[str, Any]
_MACHINE_FIELDS = {each.name for each in fields(Machine)}


@dataclass(frozen=True)
class Workload:
    name: str
    footprint_mb: float
    gpus: int
    passes: int
    options: tuple[tuple[str, Any], ...]

    def trace(self) -> Trace:
        name = self.name.removesuffix("_s")
        return application(name, self.footprint_mb, self.gpus, **dict(self.options)).repeated(self.passes)


def machine_of(paper: str, settings: Settings) -> Machine:
    return PAPERS[paper].machine.replace(**{name: settings[name] for name in _MACHINE_FIELDS & set(settings)})


def _simulate(tenants: tuple[Workload, ...], machine: Machine, design: Any) -> Stats:
    traces = [tenant.trace() for tenant in tenants]
    # Only a walk cache's audit is a figure; the rest of it would slow every other run.
    audit = design == "baseline" and machine.shared_shootdown
    return simulate(Trace.mix(traces), design, True, machine=machine, audit=audit)


def _shared_share(workload: Workload, machine: Machine) -> float:
    requests = pd.concat(replace(workload, passes=1).trace().chunks(machine), ignore_index=True)
    users = np.zeros((requests.page.max() + 1, workload.gpus), bool)
    users[requests.page, requests.gpu] = True
    return float(np.average((users.sum(axis=1) > 1)[requests.page], weights=requests.accesses))


@dataclass(frozen=True)
class Experiment:
    """`size` multiplies every footprint and sample. What has been simulated is kept in `done`."""

    name: str
    settings: Settings
    size: float = 1
    seed: int = 0
    done: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def paper(self) -> Paper:
        return PAPERS[self.name]

    @property
    def machine(self) -> Machine:
        return machine_of(self.name, self.settings)

    def but(self, size: float = 1, **changes: Any) -> Experiment:
        return replace(self, settings={**self.settings, **changes}, size=self.size * size)

    def workload(self, name: str, gpus: int | None = None) -> Workload:
        """Alone, an application has all GPUs, or on STAR's machine the largest instance."""
        gpus = gpus or (self.paper.shares[0] if self.name == "STAR" else self.machine.gpus)
        options = {
            key: self.settings[key]
            for key in ("dealing", "occupancy", "shared_tables")
            if key in self.settings
        }
        options |= {"sample": round(self.paper.sample * self.size), "seed": self.seed}
        size_mb = max(1 / 16, self.size * self.settings[f"{name} MB"])
        return Workload(name, size_mb, gpus, self.settings[f"{name} passes"], tuple(options.items()))

    def _results(self, jobs: Mapping[Key, tuple[Any, ...]]) -> dict[Key, Any]:
        """A job is a function and its arguments."""
        new = {job: partial(job[0], *job[1:]) for job in jobs.values() if job not in self.done}
        self.done.update(run_all(new, None))
        return {key: self.done[job] for key, job in jobs.items()}

    def alone(self, design: Any = "baseline", **changes: Any) -> pd.DataFrame:
        """A row of `Stats` for each application, with its `instructions`."""
        machine, workloads = self.machine.replace(**changes), map(self.workload, self.paper.applications)
        results = self._results({each: (_simulate, (each,), machine, design) for each in workloads})
        rows = {
            each.name: stats.as_dict()
            | {"instructions": each.trace().instructions, "counters": stats.counters}
            for each, stats in results.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index")

    def speedups(self, design: Any = "baseline", over: Settings | None = None, **changes: Any) -> pd.Series:
        """Of each application, over the baseline with the changes in `over`."""
        return self.alone(**(over or {})).cycles / self.alone(design, **changes).cycles

    def sharing(self) -> pd.Series:
        """The share of each application's accesses that go to pages of several GPUs."""
        machine = self.paper.machine.replace(gpus=self.machine.gpus)
        jobs = {name: (_shared_share, self.workload(name), machine) for name in self.paper.applications}
        return pd.Series(self._results(jobs))

    def together(self, design: Any = "baseline", mixes: Iterable[str] | None = None) -> pd.DataFrame:
        """A row for each tenant of each mix. Its `speed` is relative to the baseline with no other tenant."""
        tenants = {
            mix: tuple(map(self.workload, self.paper.mixes[mix].split("+"), self.paper.shares))
            for mix in mixes or self.paper.mixes
        }
        machine = self.machine
        jobs: dict[Any, tuple[Any, ...]] = {
            mix: (_simulate, each, machine, design) for mix, each in tenants.items()
        }
        jobs |= {one: (_simulate, (one,), machine, "baseline") for each in tenants.values() for one in each}
        results = self._results(jobs)
        return pd.concat(
            results[mix]
            .tenants.reset_index(drop=True)
            .assign(
                mix=mix,
                application=[one.name for one in each],
                speed=[results[one].cycles for one in each] / results[mix].tenants.cycles.to_numpy(),
                counters=[results[mix].counters, *[{}] * (len(each) - 1)],
            )
            for mix, each in tenants.items()
        ).reset_index(drop=True)

    def mix_speedups(self, design: Any) -> pd.Series:
        """As each paper has it: STAR's harmonic mean of the tenants' gains, least-TLB's weighted speed-up."""
        before, after = self.together(), self.together(design)
        if self.name == "STAR":
            return 1 / (before.speed / after.speed).groupby(before.mix, sort=False).mean()
        return after.groupby("mix", sort=False).speed.sum() / before.groupby("mix", sort=False).speed.sum()
