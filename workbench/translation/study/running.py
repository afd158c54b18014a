"""Many simulations at once, and each design's gain over its own baseline."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import pandas as pd
import torch

from workbench.core.progress import progress
from workbench.translation import Machine, Trace, simulate

Key = TypeVar("Key", bound=Hashable)
Result = TypeVar("Result")


def run_all(jobs: Mapping[Key, Callable[[], Result]], description: str | None) -> dict[Key, Result]:
    """The engines release the interpreter's lock, so threads use every core."""
    pool = ThreadPoolExecutor(min(8, torch.get_num_threads()))
    try:
        futures = {key: pool.submit(job) for key, job in jobs.items()}
        return {
            key: futures[key].result() for key in (progress(futures, description) if description else futures)
        }
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class Configuration:
    """A design or a placement, on the machine of its paper. The baseline is that machine as it comes."""

    machine: str
    design: str = "baseline"
    placement: str | None = None


PAPERS = {
    "least-TLB": Configuration("least-tlb", "least-tlb"),
    "STAR": Configuration("star", "star"),
    "Trans-FW": Configuration("trans-fw", "trans-fw"),
    "IDYLL": Configuration("idyll", "idyll"),
    "GRIT": Configuration("grit", placement="grit"),
    "OASIS": Configuration("grit", placement="oasis"),
}


def gains(cases: Mapping[Key, tuple[Trace, Mapping[str, Any]]], names: list[str]) -> pd.DataFrame:
    """Every design on every case: a trace, and changes to each machine. `names` label the cases' keys."""
    jobs = {}
    for key, (trace, changes) in cases.items():
        for paper in PAPERS.values():
            machine = Machine.preset(paper.machine, **{"gpus": trace.gpus, **changes})
            for each in (paper, Configuration(paper.machine)):
                jobs[key, each] = partial(
                    simulate, trace, each.design, True, machine=machine, placement=each.placement
                )
    results, rows = run_all(jobs, "simulating"), []
    for key in cases:
        for label, paper in PAPERS.items():
            ours, baseline = results[key, paper], results[key, Configuration(paper.machine)]
            rows.append(
                {
                    **dict(zip(names, key if isinstance(key, tuple) else (key,), strict=True)),
                    "design": label,
                    "machine": paper.machine,
                    "baseline_ms": (baseline.cycles or 0) / 1e6,
                    "modelled_ms": (ours.cycles or 0) / 1e6,
                    "speedup": (baseline.cycles or 0) / (ours.cycles or 1),
                    "kind": "simulated",
                }
            )
    return pd.DataFrame(rows)
