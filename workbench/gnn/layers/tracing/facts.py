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
    if type(given) in (tuple, list):
        return type(given)([mapped(function, item) for item in given])
    if type(given) is dict:
        return {key: mapped(function, item) for key, item in given.items()}
    return function(given)


def leaves_of(given: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, given)
    return found


class Fact:
    def __init__(self, recipe: Any) -> None:
        self._recipe = recipe  # None for an argument; else function, arguments, options and whether it writes
        self._recent: Callable[[], Tensor | None] = lambda: None
        self._version = 0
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
            self.base.read()
            return self.computed()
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


def is_constant(argument: Any) -> bool:
    if type(argument) is slice:
        return all(map(is_constant, (argument.start, argument.stop, argument.step)))
    kinds = (int, float, bool, str, torch.Size, torch.dtype, torch.device)
    return argument is None or argument is Ellipsis or type(argument) in kinds


def _key(given: Any) -> Hashable:
    if type(given) in (tuple, list):
        return type(given), *map(_key, given)
    return given if type(given) is Fact else repr(given)


def derive(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], writes: bool
) -> tuple[Fact | None, Any]:
    """`function` of facts and constants: the fact if the result is one, and the result if it had to be computed."""
    key = (function, _key(args), _key([*kwargs, *kwargs.values()]), torch.get_default_dtype())
    if (fact := _derived.get(key)) is not None:
        return fact, None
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
        elif result.is_floating_point() and result.dim() > 1 and result.shape[1:].numel() > WIDEST_FLOATS:
            return None, result
        fact.remember(result)
    with _lock:
        return _derived.setdefault(key, fact), result
