"""What the translation notebook is made of."""

from workbench.translation.study import claim_figures, figures, predictions, sweeps, tables
from workbench.translation.study.checks import queue_check, worked_examples
from workbench.translation.study.claims import scorecard
from workbench.translation.study.explorer import explorer, plot_gains
from workbench.translation.study.fitting import fitted_machine
from workbench.translation.study.networks import on_networks
from workbench.translation.study.own_model import load_own, race
from workbench.translation.study.setup import prepare
from workbench.translation.study.speed import long_run, module_to_table, time_engines

__all__ = [
    "claim_figures",
    "explorer",
    "figures",
    "fitted_machine",
    "load_own",
    "long_run",
    "module_to_table",
    "on_networks",
    "plot_gains",
    "predictions",
    "prepare",
    "queue_check",
    "race",
    "scorecard",
    "sweeps",
    "tables",
    "time_engines",
    "worked_examples",
]
