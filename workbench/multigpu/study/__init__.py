"""What the notebooks of this package are made of."""

from workbench.multigpu.study import figures, sweeps, tables
from workbench.multigpu.study.checks import queue_check, worked_examples
from workbench.multigpu.study.claims import scorecard
from workbench.multigpu.study.explorer import explorer, plot_gains
from workbench.multigpu.study.own_model import load_own, race
from workbench.multigpu.study.setup import prepare
from workbench.multigpu.study.speed import long_run, module_to_table, time_engines

__all__ = [
    "explorer",
    "figures",
    "load_own",
    "long_run",
    "module_to_table",
    "plot_gains",
    "prepare",
    "queue_check",
    "race",
    "scorecard",
    "sweeps",
    "tables",
    "time_engines",
    "worked_examples",
]
