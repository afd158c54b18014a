"""How the time grows with the edges and with the window, and the largest graph's time and memory."""

import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.progress import progress
from workbench.motifs.estimation import estimate
from workbench.motifs.generator import generate
from workbench.motifs.study.races import RACE_ERROR
from workbench.motifs.study.setup import Case, Setup

_MOTIF, _DELTA = "cycle5", "1d"
_LARGEST_LIMIT_S = 240


def _three_ways(setup: Setup, case: Case) -> Iterator[dict[str, Any]]:
    labels = {**setup.labels(case), "edges": setup.graphs[case.graph].num_edges}
    sampled = setup.estimate(case, RACE_ERROR, setup.seed, time_limit_s=5 * setup.scale.patience_s)
    outcomes = {"tilted": (sampled.count, sampled.seconds, sampled.converged)}
    for name, method in (("exact trees", "trees"), ("backtracking", "backtracking")):
        matches, seconds = setup.time_exact(case, method, setup.scale.patience_s)
        outcomes[name] = (float("nan" if matches is None else matches), seconds, matches is not None)
    for name, outcome in outcomes.items():
        measured = dict(zip(("count", "seconds", "finished"), outcome, strict=True))
        yield {**labels, "method": name, **measured, "kind": "measured"}


def grow_edges(setup: Setup) -> pd.DataFrame:
    """Five-cycles within a day, to 5%, on generated graphs."""
    rows: list[dict[str, Any]] = []
    for edges in progress(setup.scale.sizes, "sizes"):
        graph = generate(edges, seed=setup.seed)
        rows += _three_ways(replace(setup, graphs={graph.name: graph}), Case(graph.name, _MOTIF, _DELTA))
    return pd.DataFrame(rows)


def grow_window(setup: Setup) -> pd.DataFrame:
    cases = [setup.scale.one_percent._replace(delta=delta) for delta in setup.scale.windows]
    return pd.DataFrame(row for case in progress(cases, "windows") for row in _three_ways(setup, case))


def _peak_gb() -> float:
    if sys.platform == "linux":  # where `ru_maxrss` would start from the parent's peak
        with open("/proc/self/status") as status:  # noqa: PTH123
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e9


def _measure_largest(edges: int, seed: int) -> None:
    started = perf_counter()
    graph = generate(edges, seed=seed)
    generating_s = perf_counter() - started
    result = estimate(graph, _MOTIF, _DELTA, 0.01, seed, exact_fallback=False, time_limit_s=_LARGEST_LIMIT_S)
    row = {"graph": graph.name, "input": "generated", "motif": _MOTIF, "delta": _DELTA, "edges": edges}
    row |= {"count": result.count, "half_width_pct": 100 * result.rel_error, "converged": result.converged}
    print(
        json.dumps(
            row | {"generating_s": generating_s, "estimating_s": result.seconds, "peak_gb": _peak_gb()}
        )
    )


def largest_graph(setup: Setup) -> pd.DataFrame:
    """Generate, index and estimate to 1%, in a process of its own, whose whole time and peak memory count."""
    program = (
        f"from {__name__} import _measure_largest as run; run({setup.scale.largest_edges}, {setup.seed})"
    )
    started = perf_counter()
    child = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    if child.returncode:
        raise WorkbenchError(f"The largest graph ended with status {child.returncode}: {child.stderr[-500:]}")
    return pd.DataFrame([json.loads(child.stdout)]).assign(total_s=perf_counter() - started, kind="measured")
