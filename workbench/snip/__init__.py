"""SNIP: FP4 or FP8 for each linear layer of a model in training. The formats are emulated."""

from workbench.snip.applying import apply, remove
from workbench.snip.callback import TrainerCallback
from workbench.snip.numbers.quantizing import quantize
from workbench.snip.planning import Sensitivity, measure, plan
from workbench.snip.plans import Plan
from workbench.snip.products import Recipe
from workbench.snip.training import Refresher, train

__all__ = [
    "Plan",
    "Recipe",
    "Refresher",
    "Sensitivity",
    "TrainerCallback",
    "apply",
    "measure",
    "plan",
    "quantize",
    "remove",
    "train",
]
