"""The designs on neural networks or on the user's trace, alone and together, on the fitted machines."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from workbench.core.checks import of_type
from workbench.core.rivals import Rivals, attempt
from workbench.translation import Machine, Trace, simulate
from workbench.translation.study.fitting import fitted_machine
from workbench.translation.study.own_model import sizes_of, with_verdicts
from workbench.translation.study.predictions import TRANS_FW
from workbench.translation.study.running import run_all
from workbench.translation.study.setup import load_designs, papers_of

# A row's name; the paper whose machine it runs on, its design and its placement.
_ROWS: dict[str, tuple[str, Any, str | None]] = {
    "least-TLB": ("least-TLB", "least-tlb", None),
    "STAR": ("STAR", "star", None),
    "Trans-FW": ("Trans-FW", TRANS_FW, None),
    "GRIT": ("GRIT", "baseline", "grit"),
    "OASIS": ("OASIS", "baseline", "oasis"),
    "IDYLL": ("IDYLL", "idyll", None),
    # IDYLL's machine counts accesses, as today's GPUs do, and has the parts that the others need.
    "Trans-FW + IDYLL": ("IDYLL", "trans-fw+idyll", None),
    "OASIS alone": ("IDYLL", "baseline", "oasis"),
    "Trans-FW + IDYLL + OASIS": ("IDYLL", "trans-fw+idyll", "oasis"),
    "duplication alone": ("IDYLL", "baseline", "duplication"),
}


def _cycles(trace: Trace, machine: Machine, design: Any, placement: str | None) -> int:
    return simulate(trace, design, True, machine=machine, placement=placement).cycles or 0


def on_networks(traces: Mapping[str, Trace], rivals: Rivals = ()) -> pd.DataFrame:
    """Each design's speed-up over the baseline of the `machine` that it runs on, fitted to that paper."""
    of_type("traces", traces, Mapping, "a dict of traces by name")
    designs, jobs = load_designs(rivals, _ROWS), dict[tuple[str, str, str], Any]()
    rows = [(name, *row) for name, row in _ROWS.items()]
    rows += [(name, paper, design, None) for name, design in designs.items() for paper in papers_of(design)]
    for workload, trace in traces.items():
        sizes = {"gpus": of_type("trace", trace, Trace, "a translation.Trace").gpus, **sizes_of(trace)}
        for name, paper, design, placement in rows:
            run = partial(_cycles, trace, fitted_machine(paper).replace(**sizes))
            jobs[workload, paper, ""] = partial(run, "baseline", None)
            own = partial(run, design, placement)
            jobs[workload, paper, name] = partial(attempt, own) if name in designs else own
    results: dict[Any, Any] = run_all(jobs, "networks")
    table = []
    for workload in traces:
        for name, paper, _, _ in rows:
            found, baseline = results[workload, paper, name], results[workload, paper, ""]
            cycles, status = found if name in designs else (found, "ok")
            cycles = cycles or float("nan")
            table.append((workload, name, paper, baseline / 1e6, cycles / 1e6, baseline / cycles, status))
    columns = ["workload", "design", "machine", "baseline_ms", "modelled_ms", "speedup", "status"]
    return with_verdicts(pd.DataFrame(table, columns=columns).assign(kind="simulated"))
