"""What users bring: an ONNX model or a torch module, and inputs for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.extras import require
from workbench.models.calls import Call
from workbench.models.layout import Layout
from workbench.placement.runtime.backends import Backend, reference
from workbench.placement.runtime.onnx_model import OnnxModel
from workbench.placement.runtime.work import Facts, onnx_facts


@dataclass(eq=False)
class Export:
    """The user's model as a graph that can be cut, with what has been compiled from it."""

    model: Any  # an OnnxModel or a TorchGraph
    facts: Callable[[dict[str, Any]], Facts]  # for these inputs
    reference: Backend  # whose answer for the whole model is taken to be right
    as_result: Callable[[list[Any]], Any] = list  # from its outputs to what the user's model returns
    runners: dict[Any, Any] = field(default_factory=dict)

    @staticmethod
    def of_onnx(model: OnnxModel, as_result: Callable[[list[Any]], Any] = list) -> "Export":
        return Export(model, partial(onnx_facts, model), reference(), as_result)


class Source(Protocol):
    eager: Callable[..., Any] | None  # the user's own way to run the model, if it has one

    def bind(self, call: Call) -> tuple[Export, dict[str, Any]]:
        """The export that serves this call, and its inputs by name."""

    def layout(self, call: Call) -> tuple[Layout, Call, dict[str, str]]:
        """For saving: what calls it takes, this one in that form, and the export's name for each array."""


def calls_of(inputs: Any) -> list[Call]:
    """From one array, a tuple of them or a dict by name; or from a list of such tuples or dicts."""
    several = (
        isinstance(inputs, list) and inputs and all(isinstance(each, tuple | Mapping) for each in inputs)
    )
    return [
        Call((), dict(each))
        if isinstance(each, Mapping)
        else Call(tuple(each) if isinstance(each, tuple | list) else (each,), {})
        for each in (inputs if several else [inputs])
    ]


class OnnxSource:
    eager: Callable[..., Any] | None = None

    def __init__(self, model: OnnxModel) -> None:
        self.export = Export.of_onnx(model)

    def bind(self, call: Call) -> tuple[Export, dict[str, Any]]:
        args, feeds, inputs = list(call.args), call.kwargs, self.export.model.inputs
        if len(args) == 1 and isinstance(args[0], Mapping):
            args, feeds = [], {**args[0], **feeds}
        if len(args) > len(inputs):
            raise WorkbenchError(
                f"The model takes {', '.join(inputs) or 'no input'}, and got {len(args)} inputs."
            )
        feeds = {**dict(zip(inputs, args, strict=False)), **feeds}
        for name in feeds.keys() - inputs.keys():
            if name in self.export.model.weights:
                raise WorkbenchError(
                    f"{name!r} has a stored value, so it counts as a weight and cannot be fed."
                )
            raise unknown_name("input", name, inputs)
        for name in inputs.keys() - feeds.keys():
            raise WorkbenchError(f"The model needs the input {name!r}.")
        return self.export, {name: _checked(feeds[name], declared) for name, declared in inputs.items()}

    def layout(self, call: Call) -> tuple[Layout, Call, dict[str, str]]:
        names = list(self.export.model.inputs)
        layout, call = Layout(names, is_traced=False), Call((), self.bind(call)[1])
        layout.note(call)
        return layout, call, {name: name for name in names}


def _checked(value: Any, declared: Any) -> Any:
    if not declared.type.HasField("tensor_type"):
        return value
    kind = declared.type.tensor_type
    dtype = require("onnx", "placement").helper.tensor_dtype_to_np_dtype(kind.elem_type)
    try:
        original = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        array = original.astype(dtype, order="C", casting="same_kind", copy=False)
    except (TypeError, ValueError):
        given = getattr(value, "dtype", type(value).__name__)
        raise WorkbenchError(
            f"The input {declared.name!r} must be an array of {dtype}, not {given}."
        ) from None
    if array.dtype.kind in "iu" and array is not original and not np.array_equal(array, original):
        raise WorkbenchError(f"The input {declared.name!r} holds values that {dtype} cannot.")
    sizes = [d.dim_value if d.dim_value > 0 else d.dim_param or "any" for d in kind.shape.dim]
    if kind.HasField("shape") and (
        len(sizes) != array.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(sizes, array.shape, strict=True))
    ):
        raise WorkbenchError(
            f"The input {declared.name!r} has shape {list(array.shape)}; the model takes {sizes}."
        )
    return array
