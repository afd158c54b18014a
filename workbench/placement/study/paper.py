"""The paper's tables, on a described copy of its machine."""

import pandas as pd

from workbench.placement import Plan, solve
from workbench.placement.learning.coarsening import coarsen
from workbench.placement.learning.features import PAPER_FEATURES
from workbench.placement.study.rows import AT_ONCE
from workbench.placement.study.setup import Outcome, Setup, check_setup
from workbench.placement.study.tables import published_value

_LEFT_OUT = {
    "all": (),
    "without shape": ("shape",),
    "without position": ("position",),
    "without structure": ("degrees", "fractal"),
}


def graph_statistics(setup: Setup) -> pd.DataFrame:
    """The paper counts OpenVINO's nodes, weights among them. We place ONNX operators."""
    check_setup(setup)
    rows = [
        {
            "network": name,
            "published_nodes": published_value("graph", "nodes", name),
            "published_edges": published_value("graph", "edges", name),
            "openvino_nodes": len(setup.networks[name].graph.nodes),
            "openvino_edges": setup.networks[name].graph.edge_count,
            "operators": len(problem.operators),
            "operator_edges": len(problem.edges),
            "after_co_location": coarsen(problem, chains=True).count,
            "weights": setup.networks[name].weights,
        }
        for name, problem in setup.described.items()
    ]
    return pd.DataFrame(rows).assign(kind="measured")


def latency_by_method(setup: Setup) -> pd.DataFrame:
    """Latency and search time on the paper's machine, with a row for each network and method or rival.

    Every sampling method gets the same number of samples.
    """
    check_setup(setup)
    options = {"seed": setup.first_seed, "samples": setup.scale.table_samples}
    methods = ("hsdag-paper", "hsdag", "rnn", "placeto", "random")
    cases = [(name, method) for method in methods for name in reversed(setup.described)]  # the longest first
    jobs = [(setup.described[name], method, options) for name, method in cases]
    sampled = dict(zip(cases, setup.solve_all(jobs, "the paper's table"), strict=True))
    rows = []
    for name, problem in setup.described.items():
        plans: dict[str, Plan] = {
            device: solve(problem, "single", device=device) for device in problem.devices
        }
        cpu_ms, single_ms = plans["cpu"].cost_ms, min(plan.cost_ms for plan in plans.values())
        plans |= {method: sampled[name, method] for method in reversed(methods)}
        plans |= {
            method: solve(problem, method, seed=setup.first_seed) for method in ("heft", "annealing", "exact")
        }
        plans[AT_ONCE] = solve(problem, "auto", "makespan", setup.first_seed, time_limit_s=2)
        outcomes = {method: Outcome.of(plan) for method, plan in plans.items()}
        outcomes |= setup.solve_rivals(problem, setup.first_seed, setup.scale.table_samples)
        rows += [
            {
                "network": name,
                "method": method,
                "published_ms": published_value("latency", method, name),
                "cost_ms": outcome.cost_ms,
                "gain_over_cpu_pct": 100 * (1 - outcome.cost_ms / cpu_ms),
                "gain_over_best_single_pct": 100 * (1 - outcome.cost_ms / single_ms),
                "samples": outcome.samples,
                "search_s": outcome.search_s,
                "published_search_s": published_value("search", method, name),
                "kind": "simulated",
                "status": outcome.status,
            }
            for method, outcome in outcomes.items()
        ]
    return pd.DataFrame(rows)


def feature_ablation(setup: Setup) -> pd.DataFrame:
    """Both recipes with the paper's features alone, less one kind at a time."""
    check_setup(setup)
    recipes = {"hsdag-paper": "paper_recipe_ms", "hsdag": "improved_recipe_ms"}
    cases = [
        (name, row, method) for method in recipes for name in reversed(setup.described) for row in _LEFT_OUT
    ]
    options = {"seed": setup.first_seed, "samples": setup.scale.paper_samples}
    jobs = [
        (setup.described[name], method, {**options, "features": set(PAPER_FEATURES) - set(_LEFT_OUT[row])})
        for name, row, method in cases
    ]
    plans = dict(zip(cases, setup.solve_all(jobs, "features"), strict=True))
    rows = [
        {
            "network": name,
            "features": row,
            "published_ms": published_value("ablation", row, name),
            **{column: plans[name, row, method].cost_ms for method, column in recipes.items()},
        }
        for name in setup.described
        for row in _LEFT_OUT
    ]
    return pd.DataFrame(rows).assign(samples=setup.scale.paper_samples, kind="simulated")
