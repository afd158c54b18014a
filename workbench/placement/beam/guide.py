"""The beam's policy: a small network that says, from the graph ahead, how to weigh a partial schedule."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from workbench.core.checks import number
from workbench.core.errors import WorkbenchError
from workbench.core.files import input_path, user_path, write_atomically
from workbench.placement.beam.outlook import FEATURES, Outlook
from workbench.placement.formats import json_files
from workbench.placement.kernels.beam import MEASURES, Steps

SHIPPED = Path(__file__).with_name("shipped.json")
_FORMAT, _VERSION = "workbench-placement-guide", 1
_OUTPUTS = MEASURES + 1  # the last sets the grain
_HIDDEN = 8
_SIZES = (_OUTPUTS, (FEATURES + 1) * _HIDDEN, _HIDDEN * _OUTPUTS)
_BY_HAND = (1, 0, 0.5, 0.8, 0, 0.2, 0.2, 0.2, 0.4, 0.4, -0.6)  # where training starts


@dataclass(frozen=True, eq=False, repr=False)
class Guide:
    """Get one from `train(problems, method="beam")`, and apply it with `solve(..., "beam", policy=...)`."""

    parameters: np.ndarray  # constant weights and then, unless it is the control, the network's two layers

    def __repr__(self) -> str:
        return f"Guide({len(self.parameters)} parameters)"

    @staticmethod
    def untrained(rng: np.random.Generator, network: bool = True) -> Guide:
        layers = [rng.normal(0, 0.7, _SIZES[1]), np.zeros(_SIZES[2])] if network else []
        return Guide(np.concatenate([_BY_HAND, *layers]))

    def weighted(self, outlook: Outlook) -> Steps:
        """The outlook's steps, with this guide's weights."""
        constant, first, second = np.split(self.parameters, np.cumsum(_SIZES)[:2])
        outputs = np.tile(constant, (len(outlook.features), 1))
        if len(first):
            layer = first.reshape(-1, _HIDDEN)
            outputs += np.tanh(outlook.features @ layer[1:] + layer[0]) @ second.reshape(_HIDDEN, -1) / 2
        grain = outlook.steps.grain * np.exp(3 * outputs[:, -1].clip(-3, 1))
        return outlook.steps._replace(weight=outputs[:, :-1].copy(), grain=grain)

    def save(self, path: str | Path) -> None:
        """As JSON, which `solve` takes by its path."""
        content = {"format": _FORMAT, "version": _VERSION, "parameters": self.parameters.tolist()}
        write_atomically(user_path(path), json.dumps(content) + "\n")

    @staticmethod
    def load(path: str | Path) -> Guide:
        """Read what `save` wrote."""
        path = input_path(path)
        content = json_files.read(path)
        with json_files.naming(path):
            json_files.check_format(content, _FORMAT, _VERSION)
            json_files.record("The guide", content, ("parameters",), ("format", "version"))
            values = json_files.typed("parameters", content["parameters"], list)
            if len(values) not in (_OUTPUTS, sum(_SIZES)):
                raise WorkbenchError(f"A guide has {sum(_SIZES)} parameters, and this has {len(values)}.")
            return Guide(np.array([number("A parameter", value, -1e6, 1e6) for value in values]))


@cache
def shipped() -> Guide:
    return Guide.load(SHIPPED)
