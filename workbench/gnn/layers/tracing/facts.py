"""What follows from a graph alone, such as its self-loops and normalisation, kept from call to call.

A fact is a tensor that is known by the contents of the layer's arguments and by the functions applied to
them. Its value is kept only if something other than a fact has read it. Layers share facts, which last as
long as one of them keeps them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from workbench.gnn.graph_cache import private_copy
from workbench.gnn.kernels.indexing import same_contents
from workbench.gnn.pattern import as_constants

WIDEST_FLOATS = 16
_NESTS = {tuple, list, dict}
CONSTANTS = {int, float, bool, str, type(None), type(Ellipsis), torch.Size, torch.dtype, torch.device}
FACTORIES = frozenset({"arange", "full", "ones", "zeros"})
PURE = FACTORIES | {
    *(
        "abs",
        "add",
        "all",
        "and",
        "any",
        "bincount",
        "bool",
        "cat",
        "clamp",
        "clone",
        "contiguous",
        "div",
        "eq",
    ),
    *(
        "expand",
        "flip",
        "float",
        "ge",
        "getitem",
        "gt",
        "index_add",
        "index_select",
        "int",
        "invert",
        "item",
        "le",
    ),
    *("logical_not", "long", "lt", "masked_fill", "max", "min", "mul", "ne", "neg", "new_full", "new_ones"),
    *(
        "new_zeros",
        "ones_like",
        "or",
        "pow",
        "radd",
        "rdiv",
        "reciprocal",
        "repeat",
        "reshape",
        "rmul",
        "rsqrt",
    ),
    *(
        "rsub",
        "rtruediv",
        "scatter_add",
        "setitem",
        "sqrt",
        "squeeze",
        "stack",
        "sub",
        "sum",
        "to",
        "truediv",
    ),
    *("unsqueeze", "view", "where", "zeros_like"),
}


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0


def mapped(function: Callable[[Any], Any], given: Any) -> Any:
    """Through tuples, lists and dicts."""
    kind = type(given)
    if kind is dict:
        return {key: mapped(function, item) for key, item in given.items()} if given else {}
    if kind not in _NESTS:
        return function(given)
    return kind([mapped(function, item) if type(item) in _NESTS else function(item) for item in given])


def leaves_of(given: Any) -> list[Any]:
    if type(given) not in _NESTS:
        return [given]
    found: list[Any] = []
    for item in given.values() if type(given) is dict else given:
        found += leaves_of(item) if type(item) in _NESTS else (item,)
    return found


class Fact:
    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe  # None for an argument; else function, arguments, options and whether it writes
        self._recent: Callable[[], Tensor | None] = lambda: None
        self._version = 0
        self._viewed: Tensor | None = None
        self.kept: Tensor | None = None
        self.base: Fact | None = None  # what it is a view of
        self.answer: Any = None  # if it is a Python number and no tensor
        self.shape, self.dtype = torch.Size(), torch.float32
        self.structures: dict[Any, Any] = {}

    def remember(self, value: Tensor) -> None:
        self._recent, self._version = weakref.ref(value), value._version
        self.shape, self.dtype = value.shape, value.dtype

    def intact(self) -> Tensor | None:
        value = self._recent()
        return value if value is not None and value._version == self._version else None

    def computed(self) -> Any:
        function, args, kwargs, writes = self._recipe
        args, kwargs = mapped(lambda arg: arg.value() if type(arg) is Fact else arg, (args, kwargs))
        with as_constants():
            if not writes:
                return function(*args, **kwargs)
            function(target := args[0].clone(), *args[1:], **kwargs)
            return target

    def value(self) -> Tensor:
        if self.base is not None:
            return self.computed()
        if (value := self.intact()) is None:
            self.remember(value := self.computed())
            self.kept, self.structures = None, {}
        return value

    def read(self) -> Tensor:
        """The value, which is kept from now on."""
        if self.base is not None:
            if (whole := self.base.read()) is not self._viewed:
                self.kept, self._viewed = self.computed(), whole
            return self.kept  # type: ignore[return-value]
        self.kept = value = self.value()
        return value


_arguments: weakref.WeakSet[Fact] = weakref.WeakSet()
_derived: weakref.WeakValueDictionary[Hashable, Fact] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def fact_of(argument: Tensor, likely: list[Any]) -> Fact:
    with _lock:
        alive = sorted(_arguments, key=lambda fact: fact not in likely)
    for fact in alive:
        if (known := fact.intact()) is not None and same_contents(known, argument):
            return fact
    fact = Fact(None)
    fact.kept = private_copy(argument)
    fact.remember(fact.kept)
    with _lock:
        _arguments.add(fact)
    return fact


def recalled(key: Hashable) -> Fact | None:
    return _derived.get(key)


def derive(
    key: Hashable, function: Any, args: Any, kwargs: dict[str, Any], writes: bool
) -> tuple[Fact | None, Any]:
    """`function` of facts and constants: the fact, unless the result is not one to keep, and the result."""
    fact = Fact((function, args, kwargs, writes))
    first = args[0].value() if args and type(args[0]) is Fact else None
    result = fact.computed()
    if isinstance(result, int | float):
        fact.answer = result
    elif type(result) is not Tensor or not result.is_cpu:
        return None, result
    else:
        if first is not None and not writes and storage_of(result) == storage_of(first):
            fact.base = args[0]
        elif result.is_floating_point() and result.shape[1:].numel() > (
            WIDEST_FLOATS if function.__name__ not in FACTORIES else 1
        ):
            return None, result
        fact.remember(result)
    with _lock:
        return _derived.setdefault(key, fact), result
