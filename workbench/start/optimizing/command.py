"""`workbench optimize`: the model by name, and its inputs from files or made up."""

import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError, first_line
from workbench.core.extras import require
from workbench.core.files import file_path
from workbench.core.user_code import load_model
from workbench.models.layout import Arrays
from workbench.models.onnx_graphs import read_model
from workbench.models.saved import empty_place
from workbench.start.optimizing.result import Optimized
from workbench.start.optimizing.running import MASK
from workbench.start.optimizing.search import optimize
from workbench.start.optimizing.subject import empty_layout, loaded

_TOKENS, _IMAGE_SIDE = 128, 224


def optimize_named(
    name: str,
    inputs_file: Path | None,
    validation_file: Path | None,
    max_drop: float,
    budget_s: float,
    out: Path | None,
) -> Optimized:
    if out:
        empty_place(out)
    inputs: Any = inputs_file and _arrays(inputs_file)
    validation: Any = validation_file and _arrays(validation_file)
    model, own_inputs = load_model(name) if ".py:" in name else (loaded(name), None)
    if not inputs and own_inputs is not None:
        inputs = own_inputs
    elif not inputs:
        inputs = (
            {key: rows[:1] for key, rows in validation.items() if key != "labels"}
            if validation
            else _generated(model)
        )
        shapes = ", ".join(f"{key} {array.shape}" for key, array in inputs.items())
        print(
            f"Timing on {'' if validation else 'generated '}inputs: {shapes}. --inputs sets others.",
            file=sys.stderr,
        )
    result = optimize(model, inputs, validation, max_drop=max_drop, budget_s=budget_s)
    if out:
        result.save(out)
    return result


def _arrays(path: Path) -> Arrays:
    try:
        with np.load(file_path(path)) as stored:
            return dict(stored)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise WorkbenchError(f"{path} must be an .npz file of arrays by name: {first_line(error)}") from error


def _generated(model: Any) -> Arrays:
    rng = np.random.default_rng(0)
    if isinstance(model, Path):
        nodes = {node.name: node.type.tensor_type for node in read_model(model).graph.input}
        return {name: _like(name, nodes[name], rng) for name in empty_layout(model).parameters}
    config, main = model.config, model.main_input_name
    if main == "pixel_values" and not config.is_encoder_decoder:
        side = getattr(config, "image_size", _IMAGE_SIDE)
        return {
            main: rng.standard_normal(
                (1, getattr(config, "num_channels", 3), *np.broadcast_to(side, 2)), np.float32
            )
        }
    if main == "input_ids" and not config.is_encoder_decoder:
        ids = rng.integers(
            config.vocab_size // 4,
            config.vocab_size // 2,
            (1, min(_TOKENS, getattr(config, "max_position_embeddings", _TOKENS) // 2)),
        )
        return {main: ids, MASK: np.ones_like(ids)}
    raise WorkbenchError(f"Inputs cannot be made up for a {type(model).__name__}; pass --inputs.")


def _like(name: str, kind: Any, rng: np.random.Generator) -> np.ndarray:
    dtype = require("onnx", "onnx").helper.tensor_dtype_to_np_dtype(kind.elem_type or 1)
    shape = [axis.dim_value or (_TOKENS if place else 1) for place, axis in enumerate(kind.shape.dim)]
    is_open = any(not axis.dim_value for axis in kind.shape.dim[1:])
    if not kind.elem_type or (is_open and dtype.kind == "f"):
        raise WorkbenchError(f"The model does not say how large its input {name!r} is; pass --inputs.")
    return (rng.standard_normal(shape) if dtype.kind == "f" else np.full(shape, "type" not in name)).astype(
        dtype
    )
