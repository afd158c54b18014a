"""What the SNIP notebook is made of: experiments that return runs, `tables` of them, and `figures`."""

from workbench.snip.study import figures, resumed_tables, tables
from workbench.snip.study.claims import scorecard
from workbench.snip.study.costs import measure_costs
from workbench.snip.study.experiments import (
    check_estimates,
    compare_policies,
    continue_training,
    sweep_budgets,
    train_from_scratch,
)
from workbench.snip.study.explorer import explorer
from workbench.snip.study.own_model import check_model, try_model
from workbench.snip.study.resuming import resume_training
from workbench.snip.study.setup import prepare

__all__ = [
    "check_estimates",
    "check_model",
    "compare_policies",
    "continue_training",
    "explorer",
    "figures",
    "measure_costs",
    "prepare",
    "resume_training",
    "resumed_tables",
    "scorecard",
    "sweep_budgets",
    "tables",
    "train_from_scratch",
    "try_model",
]
