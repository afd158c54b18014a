"""Device placement: HSDAG's reinforcement learning beside proved optima, from a model to a plan that runs."""

from typing import TYPE_CHECKING

from workbench.core.exports import on_first_use
from workbench.placement.devices import Device
from workbench.placement.exporting import export
from workbench.placement.generator import generate
from workbench.placement.loading import load
from workbench.placement.models import deploy, profile
from workbench.placement.plan import Plan
from workbench.placement.problem import Problem
from workbench.placement.solving import evaluate, solve
from workbench.placement.training import train

if TYPE_CHECKING:
    from workbench.placement.env.environment import PlacementEnv

__all__ = [
    "Device",
    "PlacementEnv",
    "Plan",
    "Problem",
    "deploy",
    "evaluate",
    "export",
    "generate",
    "load",
    "profile",
    "solve",
    "train",
]
__getattr__, __dir__ = on_first_use(__name__, {"PlacementEnv": ".env.environment"})  # it needs Gymnasium
