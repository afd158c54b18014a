"""Racing a user's model against its optimized twin."""

import runpy
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.timing import compare
from workbench.gnn.rewriting import explain, optimize


def load_model(location: str) -> tuple[nn.Module, tuple[Any, ...]]:
    """Run `file.py:function`, which takes no arguments and returns a model and a tuple of its inputs."""
    file, _, function = location.rpartition(":")
    path = Path(file).expanduser()
    if not (path.is_file() and function.isidentifier()):
        raise WorkbenchError(
            f"model must be an existing file and a function in it, as net.py:build, not {location!r}."
        )
    build = runpy.run_path(str(path)).get(function)
    if not callable(build):
        raise WorkbenchError(f"{path} defines no function {function}.")
    provenance.note_file(path)
    match build():
        case (nn.Module() as model, tuple() | list() as inputs):
            return model, tuple(inputs)
    raise WorkbenchError(f"{location} must return a torch.nn.Module and a tuple of its inputs.")


def race(model: nn.Module, inputs: tuple[Any, ...]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Inference time before and after `optimize`, and what each layer chose. `model` keeps its mode."""
    twin, modes = optimize(model).eval(), {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            times = compare({"original": lambda: model(*inputs), "optimized": lambda: twin(*inputs)})
    finally:
        for module, mode in modes.items():
            module.training = mode
    return times, explain(twin)
