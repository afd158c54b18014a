"""Recording the kernels and torch operators that a call runs, to run them again without the Python between.

Whatever the call reads from a tensor in order to decide something goes on the tape with its answer, and
a replay that gets another answer stops. Tensors that are not arguments are held by reference, so an edit
in place is seen.
"""

import threading
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")
_NO_SLOT = -1


class _Entry(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]
    slots: tuple[tuple[int, int], ...]  # a place among the arguments, and the slot that fills it
    result: int  # its slot, or _NO_SLOT if the result must equal `answer`
    answer: Any = None
    frees: tuple[int, ...] = ()


class Tape(NamedTuple):
    entries: tuple[_Entry, ...]
    blanks: tuple[None, ...]
    result: int

    def replay(self, inputs: Sequence[Any]) -> Tensor | None:
        """The call's result on inputs of the recorded shapes, or None if it would have gone another way."""
        values = [*inputs, *self.blanks]
        for function, template, slots, result, answer, frees in self.entries:
            arguments = template.copy()
            for place, slot in slots:
                arguments[place] = values[slot]
            if result != _NO_SLOT:
                values[result] = function(*arguments)
            elif function(*arguments) != answer:
                return None
            for slot in frees:
                values[slot] = None
        return values[self.result]


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.values, self.inputs = list(inputs), len(inputs)  # kept alive, so that ids stay unique
        self.slot_of = {id(value): slot for slot, value in enumerate(inputs) if value is not None}
        self.entries: list[_Entry] = []
        self.written: set[int] = set()  # the storages that the call itself made
        self.spoilt = False

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if _current.recorder is self:
            self._add_operator(operator, args, kwargs or {}, result)
        return result

    def _add_operator(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        is_idle_dropout = operator is torch.ops.aten.dropout.default and not args[2]
        is_random = torch.Tag.nondeterministic_seeded in operator.tags and not is_idle_dropout
        # Something that we cannot see fills in an empty tensor, or one that lies in NumPy's memory.
        is_borrowed = "lift_fresh" in operator.name() and not result.untyped_storage().resizable()
        is_unseen = is_borrowed or "empty" in operator.name()
        edits_others = operator._schema.is_mutable and _storage(args[0]) not in self.written
        has_plain_options = not any(isinstance(option, Tensor) for option in kwargs.values())
        is_plain = has_plain_options and isinstance(result, Tensor | int | float)
        is_sized_by_data = torch.Tag.dynamic_output_shape in operator.tags
        if is_random or is_unseen or is_sized_by_data or edits_others or not is_plain:
            self.spoilt = True
        elif operator is torch.ops.aten.cat.default:
            self.add(partial(_cat, *args[1:] or (0,)), args[0], result)
        elif any(isinstance(item, Tensor) for arg in args if isinstance(arg, list) for item in arg):
            self.spoilt = True
        elif not self._is_view_of_constant(args, result):
            self.add(partial(operator, **kwargs), args, result)

    def _is_view_of_constant(self, args: Any, result: Any) -> bool:
        return _storage(result) == _storage(args[0]) != 0 and id(args[0]) not in self.slot_of

    def add(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        slots = {place: self.slot_of[id(arg)] for place, arg in enumerate(args) if id(arg) in self.slot_of}
        template = [None if place in slots else arg for place, arg in enumerate(args)]
        if not isinstance(result, Tensor):
            self.entries.append(_Entry(function, template, tuple(slots.items()), _NO_SLOT, result))
            return
        if _storage(result) not in map(_storage, args):
            self.written.add(_storage(result))
        self.slot_of[id(result)] = len(self.values)
        self.entries.append(_Entry(function, template, tuple(slots.items()), len(self.values)))
        self.values.append(result)

    def tape(self, result: Any) -> Tape | None:
        if self.spoilt or id(result) not in self.slot_of:
            return None
        needed, entries = {self.slot_of[id(result)]}, []
        for entry in reversed(self.entries):
            read = {slot for _, slot in entry.slots}
            # Plain aliases, as a view would keep torch from swapping the parameter behind it.
            arguments = [arg.data if isinstance(arg, Tensor) else arg for arg in entry.arguments]
            entries.append(entry._replace(arguments=arguments, frees=tuple(read - needed)))
            needed |= read
        blanks = (None,) * (len(self.values) - self.inputs)
        return Tape(tuple(reversed(entries)), blanks, self.slot_of[id(result)])


def _cat(dim: int, *tensors: Tensor) -> Tensor:
    return torch.cat(tensors, dim)


def _storage(value: Any) -> int:
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_dense else 0


class _Current(threading.local):
    recorder: _Recorder | None = None


_current = _Current()
_one_at_a_time = threading.Lock()  # torch keeps one flag for the dispatch modes of all threads


def taped(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Put the function on a tape as one entry. It returns a tensor, or an answer that must stay the same."""

    @wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        recorder = _current.recorder
        if recorder is None:
            return function(*args, **kwargs)
        _current.recorder = None
        try:
            result = function(*args, **kwargs)
        finally:
            _current.recorder = recorder
        recorder.spoilt |= bool(kwargs)
        recorder.add(function, args, result)
        return result

    return call


def record(function: Callable[..., Any], inputs: Sequence[Tensor | None]) -> tuple[Any, Tape | None]:
    """`function(*inputs)` without gradients, and its tape unless it did something that cannot be replayed."""
    # Aliases, lest an input be mistaken for a tensor that the function holds.
    aliases = [None if tensor is None else tensor.detach() for tensor in inputs]
    if not _one_at_a_time.acquire(blocking=False):
        return function(*inputs), None
    try:
        with _Recorder(aliases) as recorder:
            _current.recorder = recorder
            result = function(*aliases)
    finally:
        _current.recorder = None
        _one_at_a_time.release()
    return result, recorder.tape(result)
