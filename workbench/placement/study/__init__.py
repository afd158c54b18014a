"""What the placement notebook is made of: experiments that return tables, and `figures` that draw them."""

from workbench.placement.study import figures, tables
from workbench.placement.study.claims import scorecard
from workbench.placement.study.deployments import deploy_networks, own_plans, own_problem
from workbench.placement.study.explorer import explorer, plot_what_if
from workbench.placement.study.paper import (
    best_possible,
    feature_ablation,
    fitted_rates,
    graph_statistics,
    latency_by_method,
    searches_on_machines,
)
from workbench.placement.study.phones import race, recipe_ablation, unseen_phones
from workbench.placement.study.scaling import largest_problem, pipelines, wide_networks
from workbench.placement.study.setup import prepare
from workbench.placement.study.stepping import environment_speed
from workbench.placement.study.unseen import unseen_networks

__all__ = [
    "best_possible",
    "deploy_networks",
    "environment_speed",
    "explorer",
    "feature_ablation",
    "figures",
    "fitted_rates",
    "graph_statistics",
    "largest_problem",
    "latency_by_method",
    "own_plans",
    "own_problem",
    "pipelines",
    "plot_what_if",
    "prepare",
    "race",
    "recipe_ablation",
    "scorecard",
    "searches_on_machines",
    "tables",
    "unseen_networks",
    "unseen_phones",
    "wide_networks",
]
