"""The paper's tables, on machines that fit its single-device times."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.progress import progress
from workbench.placement import Problem, evaluate, solve
from workbench.placement.learning.coarsening import coarsen
from workbench.placement.learning.features import PAPER_FEATURES
from workbench.placement.study.machines import DEVICES, machines, problem_on
from workbench.placement.study.networks import INCEPTION, RESNET
from workbench.placement.study.rows import AT_ONCE, TIED, summed_status
from workbench.placement.study.setup import Outcome, Setup, check_setup
from workbench.placement.study.tables import published_value

RECIPE, ALL = "hsdag-paper", "all"
LEFT_OUT = {
    "without shape": ("shape",),
    "without position": ("position",),
    "without structure": ("degrees", "fractal"),
}
_PAPERS_ALONE = "the paper's"  # the improved recipe's features, where its ablation starts
# The best of a small search on these graphs at 2,000 samples, on machines that Table 2 does not use.
_SETTINGS = {"rnn": {"learning_rate": 0.015, "entropy": 0.1}, "placeto": {"learning_rate": 0.03}}
Case = tuple[str, int, str, str]  # network, machine, method and features


def _problem(setup: Setup, network: str, machine: int, tied: bool = False) -> Problem:
    return problem_on(setup.networks[network].graph, machines().loc[machine], network, tied)


def graph_statistics(setup: Setup) -> pd.DataFrame:
    """The paper's Table 1, which counts OpenVINO's nodes, weights among them. `operators` are ONNX's."""
    check_setup(setup)
    rows = [
        {
            "network": name,
            "published_nodes": published_value("graph", "nodes", name),
            "published_edges": published_value("graph", "edges", name),
            "openvino_nodes": len(each.graph.nodes),
            "openvino_edges": each.graph.edge_count,
            "after_co_location": coarsen(_problem(setup, name, 0), chains=True).count,
            "kernels": each.graph.work.launches.sum(),
            "operators": len(each.model.names),
            "operator_edges": len(each.model.edges),
            "weights": each.weights,
        }
        for name, each in setup.networks.items()
    ]
    return pd.DataFrame(rows).assign(kind="measured")


def fitted_rates() -> pd.DataFrame:
    """Each rate's lowest, median and highest value over the machines that fit."""
    spread = machines().agg(["min", "median", "max"]).T.set_axis(["lowest", "median", "highest"], axis=1)
    return spread.rename_axis("rate").reset_index().assign(kind="simulated")


def best_possible(setup: Setup) -> pd.DataFrame:
    """What any placement can gain over the best single device, with a row for each network and machine.

    `in_turn_pct` is a minimum cut's gain, so no method can do better in the paper's setting. `at_once_pct`
    is what that plan or `beam`'s gains if the devices may run at once. `misfit_pct` is the fit's error.
    """
    check_setup(setup)
    rows = []
    for name, machine in progress(list(product(setup.networks, range(setup.scale.all_machines))), "optima"):
        problem = _problem(
            setup, name, machine, tied=True
        )  # no plan gains by parting a weight from its reader
        singles_ms = problem.cost_ms.sum(axis=0)
        published_ms = [published_value("latency", device, name) for device in DEVICES]
        in_turn = solve(problem, "exact")
        at_once = solve(problem, "beam", "makespan"), evaluate(problem, in_turn, "makespan")
        plans = in_turn, min(at_once, key=lambda plan: plan.cost_ms)
        rows.append(
            (
                name,
                machine,
                100 * np.abs(singles_ms / published_ms - 1).max(),
                100 * (1 - published_value("latency", RECIPE, name) / min(published_ms)),
                *(100 * (1 - plan.cost_ms / singles_ms.min()) for plan in plans),
            )
        )
    columns = ["network", "machine", "misfit_pct", "published_pct", "in_turn_pct", "at_once_pct"]
    return pd.DataFrame(rows, columns=columns).round(4).assign(kind="simulated")


def _sampled_cases(setup: Setup) -> list[Case]:
    """The longest first. The paper's verified ablation is Inception-V3's, so that gets every machine."""
    scale, cases = setup.scale, list[Case]()
    for name, machine in product(reversed(setup.networks), range(scale.machines)):
        ablated = LEFT_OUT if name == INCEPTION or machine < scale.ablated_machines else {}
        cases += [(name, machine, RECIPE, features) for features in (ALL, *ablated)]
        cases += [(name, machine, "hsdag", features) for features in ablated and (_PAPERS_ALONE, *ablated)]
        methods = ("hsdag", "rnn", "placeto", "random", *TIED)
        cases += [(name, machine, method, ALL) for method in methods]
    return sorted(cases, key=lambda case: (case[2] != RECIPE, case[0] == RESNET))


def _job(setup: Setup, case: Case) -> tuple[Problem, str, dict[str, Any]]:
    name, machine, method, features = case
    options: dict[str, Any] = {"seed": setup.first_seed + machine, "samples": setup.scale.table_samples}
    if features != ALL:
        options["features"] = set(PAPER_FEATURES) - set(LEFT_OUT.get(features, ()))
    problem, method = _problem(setup, name, machine, method in TIED), TIED.get(method, method)
    return problem, method, options | _SETTINGS.get(method, {})


def searches_on_machines(setup: Setup) -> pd.DataFrame:
    """Every search behind Tables 2 and 3, by `network`, `machine`, `method` and `features`.

    Each machine has a seed of its own, so their range holds the search's luck too. It runs once a `setup`.
    """
    check_setup(setup)
    if "searches" not in setup.kept:
        cases = _sampled_cases(setup)
        plans = setup.solve_all([_job(setup, case) for case in cases], "the paper's tables")
        outcomes = dict(zip(cases, map(Outcome.of, plans), strict=True))
        setup.kept["searches"] = pd.concat(
            [
                _on_machine(setup, name, machine, outcomes)
                for name, machine in progress(
                    list(product(setup.networks, range(setup.scale.machines))), "rivals"
                )
            ],
            ignore_index=True,
        )
    return setup.kept["searches"].copy()


def _on_machine(setup: Setup, name: str, machine: int, sampled: dict[Case, Outcome]) -> pd.DataFrame:
    problem, seed = _problem(setup, name, machine), setup.first_seed + machine
    plans = {device: solve(problem, "single", device=device) for device in DEVICES}
    plans |= {method: solve(problem, method, seed=seed) for method in ("heft", "annealing", "exact")}
    plans[AT_ONCE] = solve(problem, "auto", "makespan", seed, time_limit_s=setup.scale.time_limit_s / 10)
    found = {(method, ALL): Outcome.of(plan) for method, plan in plans.items()}
    found |= {case[2:]: outcome for case, outcome in sampled.items() if case[:2] == (name, machine)}
    rivals = setup.solve_rivals(problem, seed, setup.scale.table_samples)
    found |= {(method, ALL): outcome for method, outcome in rivals.items()}
    rows = [
        {
            "network": name,
            "machine": machine,
            "method": method,
            "features": features,
            "cost_ms": outcome.cost_ms,
            "gain_over_cpu_pct": 100 * (1 - outcome.cost_ms / plans["cpu"].cost_ms),
            "gain_over_best_single_pct": 100 * (1 - outcome.cost_ms / min(plans[d].cost_ms for d in DEVICES)),
            "samples": outcome.samples,
            "search_s": outcome.search_s,
            "kind": "simulated",
            "status": outcome.status,
        }
        for (method, features), outcome in found.items()
    ]
    return pd.DataFrame(rows)


def latency_by_method(setup: Setup) -> pd.DataFrame:
    """Table 2, with a row for each network and method or rival. Every sampling method has the same budget.

    Figures are medians over the machines. `low_pct` and `high_pct` are the range of the gain over the best
    single device.
    """
    rows = []
    searches = searches_on_machines(setup).query(f"features == {ALL!r}")
    for (name, method), runs in searches.groupby(["network", "method"], sort=False):
        gains = runs.gain_over_best_single_pct
        rows.append(
            {
                "network": name,
                "method": method,
                "published_ms": published_value("latency", method, name),
                **runs[["cost_ms", "gain_over_cpu_pct", gains.name]].median(skipna=False),
                "low_pct": gains.min(skipna=False),
                "high_pct": gains.max(skipna=False),
                "machines": len(runs),
                "samples": runs.samples.min(),
                "search_s": runs.search_s.median(),
                "published_search_s": published_value("search", method, name),
                "kind": "simulated",
                "status": summed_status(runs.status),
            }
        )
    return pd.DataFrame(rows)


def feature_ablation(setup: Setup) -> pd.DataFrame:
    """Table 3: both recipes with the paper's features, less one kind at a time.

    `added_pct` is the latency that this adds to the paper's recipe on the same machine: the median, and then
    the range.
    """
    searches = searches_on_machines(setup)
    searches = searches[(searches.method == RECIPE) | (searches.features != ALL)].replace(
        {_PAPERS_ALONE: ALL}
    )
    rows = []
    for name, runs in searches.groupby("network", sort=False):
        times_ms = runs.pivot_table("cost_ms", "machine", ["method", "features"]).dropna()
        for features in (ALL, *LEFT_OUT):
            added_pct = 100 * (times_ms[RECIPE, features] / times_ms[RECIPE, ALL] - 1)
            rows.append(
                {
                    "network": name,
                    "features": features,
                    "published_ms": published_value("ablation", features, name),
                    "paper_recipe_ms": times_ms[RECIPE, features].median(),
                    "added_pct": added_pct.median(),
                    "low_pct": added_pct.min(),
                    "high_pct": added_pct.max(),
                    "improved_recipe_ms": times_ms["hsdag", features].median(),
                    "machines": len(times_ms),
                }
            )
    return pd.DataFrame(rows).assign(samples=setup.scale.table_samples, kind="simulated")
