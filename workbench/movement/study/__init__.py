"""What the data-movement notebook is made of."""

from workbench.movement.study import distilling, figures, splitting, whole_set
from workbench.movement.study.claims import scorecard
from workbench.movement.study.explorer import explorer, plot_pruning
from workbench.movement.study.setup import prepare
from workbench.movement.study.tables import own_model

__all__ = [
    "distilling",
    "explorer",
    "figures",
    "own_model",
    "plot_pruning",
    "prepare",
    "scorecard",
    "splitting",
    "whole_set",
]
