"""Trained policies on networks and phones that they were not trained on."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.progress import progress
from workbench.placement import Plan, Problem, generate, load, solve, train
from workbench.placement.study import split
from workbench.placement.study.rows import BEAM, BEAM_CONTROL, EQUAL_TIME, HSDAG, HSDAG_CONTROL
from workbench.placement.study.setup import Outcome, Setup, check_setup

CONTROL = Path(__file__).with_name("control.json")  # the beam's guide with no network, trained as ours was
DRAWS = 100
RULE_GAIN = 4.0  # the best on the training side


def _problems(setup: Setup) -> tuple[list[Problem], list[Problem]]:
    """To train on, and to report on."""
    if setup.input == "real":
        return [load(name) for name in split.TRAINING], [
            load(name) for name in split.TEST[: setup.scale.unseen]
        ]
    operators = 20 if setup.scale.name == "smoke" else 300
    unseen = [generate(operators, seed=100 + i, skips=i % 2 == 1) for i in range(setup.scale.unseen)]
    return list(setup.phones.values()), unseen


def _best_known(setup: Setup, problems: list[Problem]) -> list[list[Plan]]:
    """For each problem, long searches by every method that could hold its best plan."""
    effort, jobs = setup.scale.yardstick_effort, list[tuple[Problem, str, dict[str, Any]]]()
    for problem in problems:
        moves = math.ceil(effort * 12_000 * len(problem.operators))  # in units of `auto`'s
        jobs += [(problem, "annealing", {"seed": seed, "moves": moves}) for seed in setup.seeds]
        jobs += [(problem, "exact", {"seed": setup.first_seed, "time_limit_s": 5 * effort})]
        jobs += [(problem, "beam", {"samples": math.ceil(1000 * effort)})]
    plans, each = setup.solve_all(jobs, "the best known plans"), len(jobs) // len(problems)
    return [plans[first : first + each] for first in range(0, len(plans), each)]


def _typical(setup: Setup, search: Callable[..., Plan]) -> Outcome:
    """The median cost and time over the seeds."""
    plans = [search(seed=seed) for seed in setup.seeds]
    medians: dict[str, Any] = {key: median(getattr(p, key) for p in plans) for key in ("cost_ms", "search_s")}
    return Outcome.of(plans[0])._replace(**medians)


def _autos_time_s(setup: Setup, problem: Problem, target: Outcome) -> float:
    """With time limits that grow by half, the first at which `auto` is as good; NaN if it never is."""
    whole = _typical(setup, partial(solve, problem))
    for limit_s in np.geomspace(1, 1.5**20, 21) * target.search_s / 8:
        found = (
            whole
            if limit_s >= whole.search_s
            else _typical(setup, partial(solve, problem, time_limit_s=limit_s))
        )
        if found.cost_ms <= target.cost_ms:
            return found.search_s
        if found is whole:
            break
    return math.nan


def unseen_networks(setup: Setup) -> pd.DataFrame:
    """A row for each unseen problem and method, with its gap over the best plan known and its time.

    `beam` is the shipped policy, and HSDAG's is trained here on the same side of the split. Both get 100
    samples, as do their controls with no network and any rival. Annealing gets the time that `beam` took.
    `auto_s` is the time that `auto` needs to do as well as a policy.
    """
    check_setup(setup)
    seen, unseen = _problems(setup)
    policy: Any = train(seen, seed=setup.first_seed, steps=setup.scale.training_steps)
    solve(unseen[0], "beam", samples=1)  # loads the kernel, so that no search's time holds that
    rows = []
    for problem, long in zip(progress(unseen, "unseen problems"), _best_known(setup, unseen), strict=True):
        drawn = partial(solve, problem, samples=DRAWS)
        searches: dict[str, Callable[..., Plan]] = {
            BEAM: partial(drawn, "beam"),
            BEAM_CONTROL: partial(drawn, "beam", policy=CONTROL),
            HSDAG: partial(drawn, "hsdag", policy=policy),
            HSDAG_CONTROL: partial(drawn, "hsdag", policy=policy.without_learning(RULE_GAIN)),
            "heft": partial(solve, problem, "heft"),
        }
        found = {method: _typical(setup, search) for method, search in searches.items()}
        found[EQUAL_TIME] = _typical(
            setup, partial(solve, problem, "annealing", time_limit_s=found[BEAM].search_s)
        )
        best_ms = min(*(plan.cost_ms for plan in long), *(each.cost_ms for each in found.values()))
        found |= setup.solve_rivals(problem, setup.first_seed, DRAWS)
        rows += [
            {
                "problem": problem.name,
                "method": method,
                "cost_ms": outcome.cost_ms,
                "best_known_ms": best_ms,
                "bound_ms": max(plan.bound_ms for plan in long),
                "gap_pct": 100 * (outcome.cost_ms / best_ms - 1),
                "search_s": outcome.search_s,
                "auto_s": _autos_time_s(setup, problem, outcome) if method in (BEAM, HSDAG) else math.nan,
                "input": setup.input,
                "kind": "simulated",
                "status": outcome.status,
            }
            for method, outcome in found.items()
        ]
    return pd.DataFrame(rows)
