"""`estimate` as a user calls it, to 1% and free to count exactly, against the best exact method."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import pandas as pd

from workbench.core.progress import progress
from workbench.core.rivals import OK
from workbench.core.timing import compare
from workbench.motifs.exact import count_exactly
from workbench.motifs.results import Estimate
from workbench.motifs.study.setup import OURS, Case, Setup
from workbench.motifs.workers import Workers

REL_ERROR = 0.01
LONG_S = 10  # an exact count from which on sampling should be far faster
_REPEATED_S, _ROUNDS = 2, 5  # a longer exact count is timed once
_TRIAL_STRIDE = 16


def _best_exact(setup: Setup, case: Case) -> tuple[str, float]:
    """Backtracking runs in full only if it keeps pace with trees on a sixteenth of the first edges."""
    trees_s, problem = setup.exact(case).seconds, setup.problem(case)
    with Workers(time_limit_s=0.02 + 1.5 * trees_s / _TRIAL_STRIDE) as workers:
        if count_exactly(problem, workers, "backtracking", range(0, problem.edges, _TRIAL_STRIDE)) is None:
            return "trees", trees_s
    matches, seconds = setup.time_exact(case, "backtracking", trees_s)
    return ("backtracking", seconds) if matches is not None and seconds < trees_s else ("trees", trees_s)


def _row(setup: Setup, case: Case, method: str, best: str, exact_s: float) -> dict[str, Any]:
    rounds = _ROUNDS if exact_s < _REPEATED_S else 1
    seeds, results, exact_times_s = iter(setup.seeds(rounds + 1)), [], [exact_s]

    def sample() -> None:
        results.append(setup.estimate(case, REL_ERROR, next(seeds), method, exact_fallback=True))

    def timed() -> Iterator[Estimate]:
        if rounds == 1:
            sample()
        else:
            calls: dict[str, Any] = {best: partial(setup.time_exact, case, best), "estimate": sample}
            table = compare(calls, rounds=rounds, warmup=0, check=False, min_sample_s=0, seed=setup.seed)
            exact_times_s[:] = [time_ms / 1e3 for time_ms in table.samples_ms[0]]
        yield from results[-rounds:]

    runs, status = setup.checked(method, timed(), setup.exact(case).matches, REL_ERROR)
    row = {**setup.labels(case), "method": method, "best_exact": best, "exact_s": median(exact_times_s)}
    if status == OK:
        ratios = [one / run.seconds for one, run in zip(exact_times_s, runs, strict=True)]
        row |= {"estimate_s": median(run.seconds for run in runs), "speedup": median(ratios)}
        row |= {"lowest": min(ratios), "highest": max(ratios), "rounds": rounds}
        row["counted_exactly"] = all(run.exact for run in runs)
        row["error_pct"] = max(setup.error_pct(case, run.count) for run in runs)
    return row | {"converged": bool(runs) and all(run.converged for run in runs), "status": status}


def against_exact(setup: Setup) -> pd.DataFrame:
    """A row for each case and method. `error_pct` is the largest true error over the rounds."""
    rows, methods = [], (OURS, *setup.rivals_with("rel_error", counters=True))
    for case in progress([*setup.scale.against_exact, *setup.scale.large_cases], "against exact counting"):
        best = _best_exact(setup, case)
        rows += [_row(setup, case, method, *best) for method in methods]
    return pd.DataFrame(rows).assign(kind="measured")
