"""Every method on the phones' Inception-V3 profiles, against the proved optimum."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.progress import progress
from workbench.placement import Plan, Problem, evaluate, solve, train
from workbench.placement.learning.features import PAPER_FEATURES
from workbench.placement.loading import from_catalogue
from workbench.placement.study.setup import Outcome, Setup, check_setup
from workbench.placement.study.unseen import DRAWS, RULE_GAIN

SAMPLERS = ("rnn", "placeto", "hsdag", "random", "hsdag-paper")
AUTHORS = "HOPE's own plan"
_CURVE_POINTS = 30
_DRAW_SEEDS = 9
_CHANGES: dict[str, dict[str, Any]] = {
    "none": {},
    "no state": {"state": False},
    "no credit by block": {"credit": False},
    "no parsing": {"parsing": False},
    "the paper's features alone": {"features": PAPER_FEATURES},
    "cost features alone": {"features": ["cost"]},
    "chains merged first": {"chains": True},
}


class Comparison(NamedTuple):
    runs: pd.DataFrame
    curves: pd.DataFrame  # the best gap so far, by samples


def _row(setup: Setup, phone: str, outcome: Outcome, **labels: Any) -> dict[str, Any]:
    figures = {"cost_ms": outcome.cost_ms, "gap_pct": setup.gap_pct(phone, outcome), "proved": outcome.proved}
    effort = {"samples": outcome.samples, "search_s": outcome.search_s}
    facts = {"input": setup.input, "kind": "simulated", "status": outcome.status}
    return {"phone": phone, **labels, **figures, **effort, **facts}


def _curve(outcome: Outcome, optimum_ms: float) -> Iterator[tuple[int, float]]:
    """The best gap so far, at evenly spaced logarithms of the samples."""
    if outcome.history:
        when, best_ms = np.array(outcome.history).T
        for samples in np.unique(np.geomspace(when[0], outcome.samples, _CURVE_POINTS).round().astype(int)):
            yield samples, round(100 * (best_ms[when <= samples][-1] / optimum_ms - 1), 3)


def _authors_plan(phone: str, problem: Problem) -> Plan:
    path = from_catalogue(Path("hope/inception-v3", phone, "mDeviceMap-inception-v3-cpu-2.txt"))
    rows = [line.split() for line in path.read_text().splitlines() if line.strip()]
    device_of = {name: "cpu" if device == "0" else "gpu" for name, device in rows}
    return evaluate(problem, device_of, order=list(device_of))


def _our_plans(setup: Setup) -> Iterator[tuple[tuple[str, str, int], Plan]]:
    """By phone, method and seed. Those timed against a target run alone; the samplers share the cores."""
    for phone in progress(setup.phones, "phones"):
        problem = setup.phones[phone]
        plans = {device: solve(problem, "single", device=device) for device in problem.devices}
        plans |= {AUTHORS: _authors_plan(phone, problem)} if setup.input == "real" else {}
        plans |= {
            "heft": solve(problem, "heft"),
            "beam": solve(problem, "beam"),
            "exact": setup.optima[phone],
        }
        yield from (((phone, method, setup.first_seed), plan) for method, plan in plans.items())
        for method, seed in product(("annealing", "auto"), setup.seeds):
            yield (phone, method, seed), solve(problem, method, seed=seed)

    cases = [(phone, method, seed) for method in SAMPLERS for phone in setup.phones for seed in setup.seeds]
    budgets = dict.fromkeys(SAMPLERS, setup.scale.samples) | {"hsdag-paper": setup.scale.paper_samples}
    jobs = [
        (setup.phones[phone], method, {"seed": seed, "samples": budgets[method]})
        for phone, method, seed in cases
    ]
    yield from zip(cases, setup.solve_all(jobs, "learning"), strict=True)


def race(setup: Setup) -> Comparison:
    """Every method, and every rival, on each phone and with each seed.

    Returns:
        Two tables. `runs` has a row for each search: `phone`, `method`, `seed`, `cost_ms`, `gap_pct` (over
        the optimum), `proved`, `samples`, `search_s`, `input`, `kind` and `status`. `curves` has the best
        `gap_pct` after so many `samples`, by `phone`, `method` and `seed`.
    """
    check_setup(setup)
    outcomes = {case: Outcome.of(plan) for case, plan in _our_plans(setup)}
    for phone, seed in progress(list(product(setup.phones, setup.seeds)), "rivals") if setup.rivals else ():
        for name, outcome in setup.solve_rivals(setup.phones[phone], seed, setup.scale.samples).items():
            outcomes[phone, name, seed] = outcome
    rows, curves = [], []
    for (phone, method, seed), outcome in outcomes.items():
        rows.append(_row(setup, phone, outcome, method=method, seed=seed))
        points = _curve(outcome, setup.optima[phone].bound_ms)
        curves += [(phone, method, seed, *point, "simulated") for point in points]
    columns = ["phone", "method", "seed", "samples", "gap_pct", "kind"]
    return Comparison(pd.DataFrame(rows), pd.DataFrame(curves, columns=columns))


def recipe_ablation(setup: Setup) -> pd.DataFrame:
    """The improved recipe with one part changed, at a tenth of the samples and at all of them."""
    check_setup(setup)
    budgets = (setup.scale.samples // 10, setup.scale.samples)
    cases = [(change, samples, phone) for change in _CHANGES for samples in budgets for phone in setup.phones]
    jobs = [
        (setup.phones[p], "hsdag", {"seed": setup.first_seed, "samples": n, **_CHANGES[c]})
        for c, n, p in cases
    ]
    plans = setup.solve_all(jobs, "ablation")
    runs = pd.DataFrame(
        _row(setup, p, Outcome.of(plan), change=c) for (c, _, p), plan in zip(cases, plans, strict=True)
    )
    gaps = runs.groupby(["change", "samples"], sort=False).gap_pct.agg(
        mean_gap_pct="mean", worst_gap_pct="max"
    )
    return gaps.reset_index().assign(input=setup.input, kind="simulated")


def _train_and_apply(seen: list[Problem], unseen: Problem, steps: int, seed: int) -> dict[str, list[Plan]]:
    policy: Any = train(seen, seed=seed, steps=steps)
    seeds = range(seed, seed + _DRAW_SEEDS)
    rule = policy.without_learning(RULE_GAIN)
    return {
        "trained": [solve(unseen, "hsdag", seed=each, policy=policy, samples=DRAWS) for each in seeds],
        "untrained": [solve(unseen, "hsdag", seed=each, policy=rule, samples=DRAWS) for each in seeds],
        "random": [solve(unseen, "random", seed=each, samples=DRAWS) for each in seeds],
        "heft": [solve(unseen, "heft")],
    }


def unseen_phones(setup: Setup) -> pd.DataFrame:
    """HSDAG trained on the same network's other phones. `unseen_networks` is the harder test."""
    check_setup(setup)
    held_out, steps = list(setup.phones)[: setup.scale.held_out], setup.scale.training_steps
    jobs = [
        (
            [problem for name, problem in setup.phones.items() if name != phone],
            setup.phones[phone],
            steps,
            setup.first_seed,
        )
        for phone in held_out
    ]
    rows = []
    for phone, plans in zip(held_out, setup.side_by_side(_train_and_apply, jobs, "policies"), strict=True):
        gaps = {name: [setup.gap_pct(phone, plan) for plan in each] for name, each in plans.items()}
        medians = {f"{name}_gap_pct": np.median(values) for name, values in gaps.items()}
        spread = {"trained_best_pct": min(gaps["trained"]), "trained_worst_pct": max(gaps["trained"])}
        apply_s = np.median([plan.search_s for plan in plans["trained"]])
        rows.append({"phone": phone, **medians, **spread, "apply_s": apply_s})
    return pd.DataFrame(rows).assign(input=setup.input, kind="simulated")
