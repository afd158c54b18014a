"""How a model's call becomes a graph's inputs, and the graph's outputs what the model returns."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.models.calls import Call

Arrays = dict[str, np.ndarray]
Template = dict[str, Any]  # `kind`, and for a container its `items` and perhaps its `class`
PLAIN_VALUE = bool | int | float | str


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    """A sparse tensor is none: like a graph object, it can only be handed on."""
    return isinstance(value, np.ndarray) or (is_tensor(value) and str(value.layout) == "torch.strided")


def as_array(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return value
    value = value.detach().cpu()
    return (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy()


def as_call(inputs: Any) -> Call:
    """A tuple holds arguments by place, and a mapping by name. Anything else is the one argument."""
    if isinstance(inputs, Mapping):
        return Call((), dict(inputs))
    return (
        inputs if isinstance(inputs, Call) else Call(inputs if isinstance(inputs, tuple) else (inputs,), {})
    )


def layout_of(module: Any) -> "Layout":
    try:
        parameters = list(inspect.signature(module.forward).parameters.values())
    except ValueError:  # compiled code has no signature
        parameters = []
    by_place = [
        each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
    ]
    return Layout(by_place, defaulted=[each.name for each in parameters if each.default is not None])


def _fields_as_dict(value: Any) -> Any:
    is_record = is_dataclass(value) and not isinstance(value, Mapping | type)
    return {each.name: getattr(value, each.name) for each in fields(value)} if is_record else value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """All that tuples, lists, mappings and dataclasses hold, each under a dotted path."""
    value = _fields_as_dict(value)
    if not isinstance(value, Mapping | tuple | list):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
        yield from leaves(inner, f"{path}.{key}" if path else str(key))


def has_tensors(value: Any) -> bool:
    return any(is_tensor(leaf) for _, leaf in leaves(value))


def arrays_in(value: Any) -> list[np.ndarray]:
    return [as_array(leaf) for _, leaf in leaves(value) if is_array(leaf)]


def template_of(value: Any) -> Template:
    if isinstance(by_key := _fields_as_dict(value), Mapping):
        items = [[key, template_of(inner)] for key, inner in by_key.items()]
        return {"kind": "dict", "items": items, "class": type(value)}
    if isinstance(value, tuple | list):
        items = [[key, template_of(inner)] for key, inner in enumerate(value)]
        return {"kind": "list" if isinstance(value, list) else "tuple", "items": items, "class": type(value)}
    return {"kind": "array"} if is_array(value) else {"kind": "other", "value": value}


def filled(template: Template, arrays: Iterator[Any]) -> Any:
    """The value of which it is the template, with these arrays in it."""
    if "items" not in template:
        return next(arrays) if template["kind"] == "array" else template["value"]
    items = {key: filled(inner, arrays) for key, inner in template["items"]}
    kind = template.get("class", {"dict": Fields, "list": list, "tuple": tuple}[template["kind"]])
    if template["kind"] == "dict":
        return kind(**items) if hasattr(kind, "__dataclass_fields__") else kind(items)
    return kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())


def changed(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy, with that function of each array."""
    return filled(template_of(value), (change(leaf) for _, leaf in leaves(value) if is_array(leaf)))


class Fields(dict[str, Any]):
    """Stands in for an output's own class, such as one of transformers', where that is not loaded."""

    def __missing__(self, place: Any) -> Any:
        if not isinstance(place, int):
            raise KeyError(place)
        return list(self.values())[place]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass
class Layout:
    """What calls a result takes. Without the classes in `output`, it is plain JSON."""

    parameters: list[str]  # the model's, by place
    dtypes: dict[str, str] = field(default_factory=dict)  # of each array, by its path
    sizes: dict[str, list[list[int]]] = field(default_factory=dict)  # the least and most checked on each axis
    constants: dict[str, Any] = field(default_factory=dict)  # the other arguments
    output: Template = field(default_factory=dict)
    defaulted: list[str] = field(default_factory=list)  # parameters for which None is not the default
    is_traced: bool = True  # then an axis that was checked at one size is fixed at it

    def named(self, call: Call) -> dict[str, Any]:
        names = [*self.parameters, *(f"input{i}" for i in range(len(self.parameters), len(call.args)))]
        given = dict(zip(names, call.args, strict=False)) | call.kwargs
        return {path: leaf for path, leaf in leaves(given) if leaf is not None or path in self.defaulted}

    def arrays(self, call: Call) -> Arrays:
        return {path: as_array(leaf) for path, leaf in self.named(call).items() if is_array(leaf)}

    def note(self, call: Call) -> None:
        """Count a call among those that were checked."""
        self.constants = {path: leaf for path, leaf in self.named(call).items() if not is_array(leaf)}
        for path, array in self.arrays(call).items():
            self.dtypes[path] = array.dtype.name
            spans = self.sizes.get(path) or [[size, size] for size in array.shape]
            self.sizes[path] = [[min(a, n), max(b, n)] for (a, b), n in zip(spans, array.shape, strict=True)]

    def misfit(self, call: Call, is_exact: bool = True) -> str:
        """Why a graph of the checked calls cannot take this one. Without `is_exact`, any size will do."""
        given = self.named(call)
        if given.keys() != self.dtypes.keys() | self.constants.keys():
            return (
                f"it takes {', '.join([*self.dtypes, *self.constants])}, not {', '.join(given) or 'nothing'}"
            )
        for path, value in self.constants.items():
            if isinstance(value, PLAIN_VALUE | None) and (is_array(given[path]) or given[path] != value):
                return f"{path} must be {value!r}"
        for path, dtype in self.dtypes.items():
            value, spans = given[path], self.sizes[path]
            if not is_array(value) or str(value.dtype).removeprefix("torch.") != dtype:
                return (
                    f"{path} must be an array of {dtype}, not {getattr(value, 'dtype', type(value).__name__)}"
                )
            is_other = any(a == b != n for (a, b), n in zip(spans, value.shape, strict=False))
            if value.ndim != len(spans) or (is_exact and self.is_traced and is_other):
                wanted = ", ".join(str(a) if a == b else "any" for a, b in spans)
                return f"{path} must have the shape ({wanted}), not {tuple(value.shape)}"
        return ""

    def beyond(self, arrays: Arrays) -> dict[tuple[str, int], int]:
        """The size of each axis that lies outside those checked."""
        return {
            (path, axis): size
            for path, array in arrays.items()
            for axis, (size, (a, b)) in enumerate(zip(array.shape, self.sizes[path], strict=True))
            if not a <= size <= b
        }

    def require_plain(self) -> None:
        """A graph holds tensors and fixed values, and no other objects."""
        returned = [leaf for path, leaf in leaves(self.output) if path.rpartition(".")[2] == "value"]
        for verb, values in (("takes", self.constants.values()), ("returns", returned)):
            for value in values:
                if not isinstance(value, PLAIN_VALUE | None):
                    raise WorkbenchError(
                        f"The model {verb} a {type(value).__name__}, which no graph can hold."
                    )


def without_classes(template: Template) -> Template:
    if "items" not in template:
        return template
    return {
        "kind": template["kind"],
        "items": [[key, without_classes(each)] for key, each in template["items"]],
    }
