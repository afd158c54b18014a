"""What the user gave: the model, its example calls and its validation data."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError, first_line
from workbench.core.files import input_path
from workbench.models.calls import Call
from workbench.models.hub import model_folder, quiet_transformers
from workbench.models.layout import Layout, as_array, as_call, changed, is_array, is_tensor, layout_of, leaves
from workbench.models.onnx_graphs import read_model

_VALIDATION_ROWS = 8  # in a batch cut from one large one


class Batch(NamedTuple):
    call: Call
    labels: Any = None


def loaded(model: Any) -> Any:
    """The path of an ONNX file, or else a module of our own, in eval mode."""
    if not isinstance(model, str | os.PathLike):
        from workbench.models.copies import private_copy

        module = private_copy(model).eval()
        if devices := {tensor.device.type for tensor in module.state_dict().values() if is_array(tensor)} - {
            "cpu"
        }:
            raise WorkbenchError(
                f"optimize searches the CPU's back ends, and the model is on {min(devices)}."
            )
        return module
    if str(model).lower().endswith(".onnx"):
        read_model(path := input_path(model).absolute())
        return path
    folder = model_folder(os.fspath(model) if isinstance(model, str) else Path(model))
    with quiet_transformers() as transformers:
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
            module = kind.from_pretrained(folder, dtype="float32")
        except Exception as error:
            raise WorkbenchError(f"transformers cannot load {model}: {first_line(error)}") from error
    module.config.use_cache = False
    return module.eval()


def empty_layout(model: Any) -> Layout:
    if not isinstance(model, Path):
        return layout_of(model)
    graph = read_model(model).graph
    weights = {tensor.name for tensor in graph.initializer}
    return Layout([node.name for node in graph.input if node.name not in weights], is_traced=False)


def examples_of(inputs: Any, layout: Layout) -> list[Call]:
    """A list holds several examples."""
    calls = [as_call(each) for each in (inputs if isinstance(inputs, list) else [inputs])]
    if not calls or inputs is None:
        raise WorkbenchError("optimize needs example inputs: a tensor, a tuple of them, or a dict by name.")
    if any(isinstance(leaf, str) for leaf in calls[0].args[:1]):
        raise WorkbenchError(
            "inputs are what the model itself takes. Tokenise texts first, and pass the result."
        )
    calls = [changed(call, lambda array: array.detach() if is_tensor(array) else array) for call in calls]
    for number, call in enumerate(calls):
        if number and (misfit := layout.misfit(call, is_exact=False)):
            raise WorkbenchError(f"Example {number} is unlike the first: {misfit}.")
        layout.note(call)
    return calls


def batches_of(validation: Any, layout: Layout) -> list[Batch]:
    """From (inputs, labels) pairs or inputs alone. One such item stands for a list of one."""

    def batch(item: Any) -> Batch | str:
        if isinstance(item, Mapping) and "labels" in item and "labels" not in layout.dtypes:
            item = {name: value for name, value in item.items() if name != "labels"}, item["labels"]
        if isinstance(item, tuple | list) and len(item) > 1:
            first = item[0] if len(item) == 2 else item[:-1]
            inputs = as_call(tuple(first) if isinstance(first, list) else first)
            if not layout.misfit(inputs, is_exact=False) and not _is_example(item[-1], layout):
                return Batch(inputs, item[-1])
        call = as_call(tuple(item) if isinstance(item, list) else item)
        return layout.misfit(call, is_exact=False) or Batch(call)

    if not isinstance(validation, list) and isinstance(whole := batch(validation), Batch):
        return [whole]
    if not isinstance(validation, Iterable) or isinstance(validation, str | Mapping) or is_array(validation):
        raise WorkbenchError(f"validation does not fit the model: {batch(validation)}.")
    batches = []
    for number, item in enumerate(validation):
        if isinstance(made := batch(item), str):
            raise WorkbenchError(
                f"Item {number} of validation is no batch like inputs, with or without labels: {made}."
            )
        batches.append(made)
    if len({each.labels is None for each in batches}) != 1:
        raise WorkbenchError("validation needs one or more batches, all with labels or all without.")
    return batches


def _is_example(value: Any, layout: Layout) -> bool:
    """A tuple of two batches without labels is no pair."""
    return isinstance(value, Mapping | tuple) and not layout.misfit(as_call(value), is_exact=False)


def rows_of(call: Call) -> int:
    """The batch size, or 0 where the arrays do not share a first axis."""
    sizes = {leaf.shape[:1] for _, leaf in leaves(call) if is_array(leaf)}
    return sum(sizes.pop()) if len(sizes) == 1 else 0


def in_pieces(batch: Batch) -> list[Batch]:
    """A lone batch as several, so that some can calibrate and the others judge."""
    rows = rows_of(batch.call)
    if batch.labels is not None and np.shape(as_array(batch.labels))[:1] != (rows,):
        return [batch]
    cuts = [slice(start, start + _VALIDATION_ROWS) for start in range(0, rows, _VALIDATION_ROWS)]
    labels = [None if batch.labels is None else batch.labels[cut] for cut in cuts]
    calls = [changed(batch.call, lambda array, cut=cut: array[cut]) for cut in cuts]  # type: ignore[misc]
    return list(map(Batch, calls, labels)) or [batch]
