"""The improved recipe's network, which can be saved and applied to other problems."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path, user_path, write_atomically
from workbench.placement.formats import json_files
from workbench.placement.learning.networks import Encoder, Graph, mlp

_FORMAT = "workbench-placement-policy"
_VERSION = 1
_HIDDEN = 64
_GAIN_STEP = 4.0  # the gain must grow far larger than a bias, in as many steps


@dataclass(frozen=True)
class Recipe:
    """What a policy was built for. docs/placement.md explains the switches."""

    devices: int
    objective: str
    types: Sequence[str]
    features: Sequence[str]
    inputs: int
    chains: bool
    parsing: bool
    state: bool


class Policy(nn.Module):
    """Get one from `train`, and apply it with `solve(problem, "hsdag", policy=policy)`."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.encoder = Encoder(recipe.inputs, _HIDDEN)
        self.head = mlp(_HIDDEN, 2 * _HIDDEN, recipe.devices + 1)
        for last in (self.head[-1], self.encoder.edge_scorer[-1]):  # start with no preference
            for parameter in last.parameters():
                nn.init.zeros_(parameter)

    def __repr__(self) -> str:
        return f"Policy({self.recipe.objective} on {self.recipe.devices} devices)"

    def forward(self, x_NF: Tensor, graph: Graph) -> tuple[Tensor, Tensor, Tensor]:
        """Each node's bias by device and its gain on the state, and the chance that each edge is kept."""
        z_NH, logits_E = self.encoder(x_NF, graph)
        outputs = self.head(z_NH)
        gain_N = _GAIN_STEP * outputs[:, -1] * self.recipe.state
        return outputs[:, :-1], gain_N, (logits_E - 1).sigmoid() * self.recipe.parsing

    def without_learning(self, gain: float) -> Policy:
        """A control: each node leans towards the device that would finish it first, as HEFT's do."""
        policy = Policy(replace(self.recipe, parsing=False, state=True))
        policy.get_parameter("head.3.bias").data[-1] = gain / _GAIN_STEP
        return policy

    def save(self, path: str | Path) -> None:
        """As JSON, which is small at this size and runs no code when read."""
        weights = {name: tensor.tolist() for name, tensor in self.state_dict().items()}
        content = {"format": _FORMAT, "version": _VERSION, "recipe": asdict(self.recipe), "weights": weights}
        write_atomically(user_path(path), json.dumps(content))

    @staticmethod
    def load(path: str | Path) -> Policy:
        """Read what `save` wrote."""
        path = input_path(path)
        content = json_files.read(path)
        with json_files.naming(path):
            json_files.check_format(content, _FORMAT, _VERSION)
            json_files.record("The policy", content, ("recipe", "weights"))
            try:
                weights = {name: torch.tensor(values) for name, values in content["weights"].items()}
                with torch.device(
                    "meta"
                ):  # the recipe's sizes take no memory until the weights bear them out
                    policy = Policy(Recipe(**content["recipe"]))
                policy.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
            except (AttributeError, RuntimeError, TypeError, ValueError) as error:
                raise WorkbenchError(f"The policy is damaged: {error}") from None
        return policy
