"""The samplers against the exact counters and against each other."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import median
from typing import Any

import pandas as pd

from workbench.core.errors import WorkbenchError
from workbench.core.progress import progress
from workbench.core.rivals import OK
from workbench.core.timing import SAMPLES_COLUMN, compare, median_interval
from workbench.motifs.estimation import DESIGNS
from workbench.motifs.exact import count_exactly
from workbench.motifs.results import Estimate
from workbench.motifs.study.setup import OURS, Case, Setup, published_cases
from workbench.motifs.workers import Workers

PRESTOS = ("presto-a", "presto-e")
HEADLINE_ERROR = 0.05
_ROUNDS = 7
_NEVER_REACHED = 1e-9
_MOST_SAMPLING_S = 10
_OVERRUN = 1.5  # of a time limit, since a method finishes the batch that it has begun


def race(setup: Setup) -> pd.DataFrame:
    """By case and method: the speed-up over backtracking at 5% error, and the error in equal time."""
    return pd.DataFrame(
        row for case in progress(setup.scale.races, "headline") for row in _headline(setup, case)
    )


def _headline(setup: Setup, case: Case) -> Iterator[dict[str, Any]]:
    backtracking_s, timed = _time_against_backtracking(setup, case)
    ours, _, ours_ms = timed[OURS]
    budget_s, exact = median(ours_ms) / 1e3, setup.exact(case)

    def in_equal_time(method: str) -> tuple[list[Estimate], str]:
        return setup.runs(case, method, _NEVER_REACHED, setup.seeds(_ROUNDS), time_limit_s=budget_s)

    def error_pct(runs: list[Estimate]) -> float:
        return _median([setup.error_pct(case, run.count) for run in runs])

    prestos = {
        f"{method.replace('-', '_')}_error_pct": error_pct(in_equal_time(method)[0]) for method in PRESTOS
    }
    for method in (OURS, *setup.rivals):
        runs, status, times_ms = timed.get(method, ([], OK, []))
        equal = ours[1:]
        if method != OURS:
            equal, status = in_equal_time(method) if status == OK else ([], status)
        if status != OK:
            runs, times_ms = [], []
        # A rival that did not reach 5% has no time to reach it. Ours then misses its target.
        counts = method == OURS or all(run.converged for run in runs)
        ratios = [1e3 * backtracking_s / time_ms for time_ms in times_ms if counts]
        speedup = median_interval(ratios) if ratios else (math.nan,) * 3
        equal_s = _median([run.seconds for run in equal])
        yield {
            **setup.labels(case),
            "method": method,
            "matches": float(exact.matches or 0),
            "backtracking_s": backtracking_s,
            "exact_trees_s": exact.seconds,
            "sampling_s": _median(times_ms) / 1e3,
            **dict(zip(("speedup", "low", "high"), speedup, strict=True)),
            "converged": bool(runs) and all(run.converged for run in runs),
            "sampling_error_pct": error_pct(runs[1:]),
            **prestos,
            "equal_time_error_pct": error_pct(equal),
            "equal_time_s": equal_s,
            "within_budget": equal_s <= _OVERRUN * budget_s,
            "status": status,
            "kind": "measured",
            SAMPLES_COLUMN: times_ms,
        }


def _median(values: list[float]) -> float:
    return median(values) if values else math.nan


def _time_against_backtracking(
    setup: Setup, case: Case
) -> tuple[float, dict[str, tuple[list[Estimate], str, list[float]]]]:
    """Backtracking's seconds; and the results, status and times in ms of each method that can aim for 5%.

    One count takes too long to repeat, so it is cut into shares, one for each interleaved round. The first
    call of each function is not timed.
    """
    problem, rivals = setup.problem(case), setup.rivals_with("rel_error", counters=True)
    shares, counts = iter([range(0), *(range(i, problem.edges, _ROUNDS) for i in range(_ROUNDS))]), []
    runs: dict[str, list[Estimate]] = {method: [] for method in (OURS, *rivals)}

    def backtrack() -> None:
        with Workers() as workers:
            counts.append(count_exactly(problem, workers, "backtracking", next(shares)) or 0)

    def sample(method: str, seeds: Iterator[int]) -> None:
        runs[method].append(
            setup.estimate(case, HEADLINE_ERROR, next(seeds), method, time_limit_s=_MOST_SAMPLING_S)
        )

    samplers = {method: partial(sample, method, iter(setup.seeds(_ROUNDS + 1))) for method in runs}
    options: dict[str, Any] = {"rounds": _ROUNDS, "warmup": 0, "check": False, "min_sample_s": 0}
    table = compare({"backtracking": backtrack, **samplers}, seed=setup.seed, may_fail=rivals, **options)
    rows, truth = {row["name"]: row for row in table.to_dict("records")}, setup.exact(case).matches
    if sum(counts) != truth:
        raise WorkbenchError(f"On {case}, backtracking counts {sum(counts)} and trees count {truth}.")
    timed = {}
    for method, results in runs.items():
        status = rows[method].get("status", OK)
        checked = setup.checked(method, results, truth, HEADLINE_ERROR) if status == OK else ([], status)
        timed[method] = (*checked, rows[method][SAMPLES_COLUMN])
    return sum(rows["backtracking"][SAMPLES_COLUMN]) / 1e3, timed


def _outcome(setup: Setup, case: Case, runs: list[Estimate], status: str) -> dict[str, Any]:
    """Of one run, or of none if the method failed."""
    if not runs:
        return {"trusted": False, "samples": 0, "status": status, "kind": "measured"}
    (result,) = runs
    return {
        "count": float(result.count),
        "seconds": result.seconds,
        "error_pct": setup.error_pct(case, result.count),
        "half_width_pct": 100 * result.rel_error,
        "trusted": result.trusted,
        "samples": result.samples,
        "status": status,
        "kind": "measured",
    }


def reach_one_percent(setup: Setup) -> pd.DataFrame:
    """The time to a trusted interval of 1%, with weights and pilots included, by method and seed."""
    case, rows = setup.scale.one_percent, []
    for method in (OURS, *setup.rivals_with("rel_error", counters=True)):
        for seed in setup.seeds(setup.scale.repeats):
            runs, status = setup.runs(case, method, 0.01, [seed])
            row = {"method": method, "seed": seed, "converged": any(run.converged for run in runs)}
            rows.append({**setup.labels(case), **row, **_outcome(setup, case, runs, status)})
    return pd.DataFrame(rows)


def paper_grid(setup: Setup) -> pd.DataFrame:
    """A row a run.

    As in the paper, the methods that take `samples` draw a fixed number. The others, such as PRESTO, get
    the time of the slowest stock tree sampler.
    """
    rows, by_samples = [], [*DESIGNS, *setup.rivals_with("samples")]
    for case in progress(setup.scale.grid, "the paper's grid"):
        labels = setup.labels(case)
        exacts = {
            "exact trees": setup.exact(case),
            "backtracking": setup.time_exact(case, "backtracking", setup.scale.patience_s),
        }
        for method, (matches, seconds) in exacts.items():
            outcome = {"count": matches if matches is None else float(matches), "seconds": seconds}
            rows.append({**labels, "method": method, "finished": matches is not None, **outcome})
        for seed in setup.seeds(setup.scale.repeats):
            results: dict[str, tuple[list[Estimate], str]] = {}
            for method in (*DESIGNS, *PRESTOS, *setup.rivals):
                if method in by_samples:
                    runs, status = setup.runs(case, method, 0.01, [seed], samples=setup.scale.samples)
                else:
                    slowest_s = max(run.seconds for design in DESIGNS for run in results[design][0])
                    runs, status = setup.runs(case, method, _NEVER_REACHED, [seed], time_limit_s=slowest_s)
                results[method] = runs, status
                finished = any(run.exact or run.samples > 0 or run.count > 0 for run in runs)
                rows.append(
                    {**labels, "method": method, "finished": finished, **_outcome(setup, case, runs, status)}
                )
    return pd.DataFrame(rows).fillna({"status": OK}).assign(kind="measured")


def at_paper_size(setup: Setup) -> pd.DataFrame:
    """The two papers' samplers as published, once each, and PRESTO in TEACUPS's time: a row a run."""
    rows, (seed,) = [], setup.seeds(1)
    cases = [(case, samples) for graph, samples in setup.scale.large for case in published_cases(graph)]
    for case, samples in progress(cases, "the papers' size"):
        labels: dict[str, Any] = setup.labels(case) | {"edges": setup.graphs[case.graph].num_edges}
        labels |= {"matches": float(setup.exact(case).matches or 0), "exact_s": setup.exact(case).seconds}
        results: dict[str, tuple[list[Estimate], str]] = {}
        for method in ("teacups", "timest", *PRESTOS, *setup.rivals):
            if method in (*DESIGNS, *setup.rivals_with("samples")):
                budget = {"samples": samples, "time_limit_s": math.inf}
            else:
                budget = {"time_limit_s": results["teacups"][0][0].seconds}
            results[method] = setup.runs(case, method, _NEVER_REACHED, [seed], **budget)
            rows.append({**labels, "method": method, **_outcome(setup, case, *results[method])})
    return pd.DataFrame(rows)
