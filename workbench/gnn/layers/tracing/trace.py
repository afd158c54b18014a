"""The function mode under which a traced layer's `forward` runs."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from workbench.gnn.layers.tracing import facts, operators
from workbench.gnn.layers.tracing.algebra import Value, is_dense
from workbench.gnn.layers.tracing.evaluation import note_unfused
from workbench.gnn.layers.tracing.facts import Fact, leaves_of, mapped, storage_of
from workbench.gnn.layers.tracing.stand_ins import Known, Lazy, StandIn
from workbench.gnn.layers.tracing.undo import Undo
from workbench.gnn.layers.tracing.values import Graph, Node, Scope, UnfusedError, UntraceableError
from workbench.gnn.pattern import MOST_ENTRIES

_QUESTIONS = {"is_floating_point", "is_complex", "numel", "ndimension", "element_size", "get_device"}
_ATTRIBUTES = {"ndim", "is_nested", "is_meta", "is_sparse_csr", "is_quantized", "names"}
_SHAPED_LIKE = {
    Tensor.expand_as: Tensor.expand,
    Tensor.view_as: Tensor.view,
    Tensor.reshape_as: Tensor.reshape,
}
_AUGMENTED = {"iadd", "isub", "imul", "itruediv", "idiv", "ipow", "iand", "ior", "ixor", "ifloordiv", "imod"}
_EXPOSING = {"setitem", "set", "numpy", "array", "dlpack"}
_RESHAPING = {"squeeze", "unsqueeze", "t", "transpose", "resize", "resize_as", "as_strided", "detach"}
_WITH_STATISTICS = {"batch_norm", "instance_norm"}  # which edit their second and third arguments
_WATCHED = facts.FACTORIES | _WITH_STATISTICS
_ON_AUTOGRAD = {"register_hook", "retain_grad", "grad", "backward"}


class _Function(NamedTuple):
    name: str  # without the marks of a special or an in-place method
    writes: bool
    handler: Any
    table: Any
    is_pure: bool


@cache
def _described(function: Any) -> _Function:
    spelt = getattr(function, "__name__", "").partition(".")[0]
    if spelt == "__get__":
        return _Function(function.__self__.__name__, False, None, None, False)
    name, is_special = spelt.strip("_"), spelt.startswith("__")
    writes = name in _AUGMENTED or name in _EXPOSING or (spelt.endswith("_") and not is_special)
    name = name[1:] if name in _AUGMENTED else name
    if handler := operators.BY_FUNCTION.get(function):
        return _Function(name, False, handler, operators.ON_VALUES, name in facts.PURE)
    if hasattr(function, "handler"):
        return _Function(name, False, function.handler, operators.STARTERS, False)
    if not any(getattr(owner, spelt, None) == function for owner in (torch, Tensor, functional)):
        is_wrapped = any(getattr(Tensor, special) == function for special in ("__pow__", "__ipow__"))
        if not is_wrapped:
            return _Function(name, writes, None, None, False)
        writes = function == Tensor.__ipow__
    for table in (operators.STARTERS, operators.ON_VALUES, operators.RESHAPES, operators.OTHER_VIEWS):
        if handler := table.get(name) or table.get(f"__{name}__"):
            return _Function(name, writes, handler, table, name in facts.PURE)
    return _Function(name, writes, None, None, name in facts.PURE)


def active_trace() -> Trace | None:
    if not torch._C._len_torch_function_stack():
        return None
    return next((mode for mode in _get_current_function_mode_stack() if type(mode) is Trace), None)


def is_edge_index(tensor: Any) -> bool:
    is_tensor = type(tensor) is Known or is_dense(tensor)
    return is_tensor and tensor.dtype in (torch.int64, torch.int32) and tensor.dim() == 2 and len(tensor) == 2


def _real(given: Any) -> Any:
    return given.real_tensor() if isinstance(given, StandIn) else given


def _operand(given: Any) -> Any:
    return given.operand() if type(given) is Lazy else _real(given)


def _spell_out(arguments: Any, key: list[Any]) -> bool:
    """Add the arguments to the key, and say whether they are all facts and constants."""
    for each in arguments:
        kind = type(each)
        if kind is Known and each.own is None:
            key.append(each)
        elif kind in facts.CONSTANTS:
            key += kind, each
        elif kind in (tuple, list, slice):
            parts = (each.start, each.stop, each.step) if kind is slice else each
            key += kind, len(parts)
            if not _spell_out(parts, key):
                return False
        else:
            return False
    return True


class Trace(TorchFunctionMode):
    def __init__(self, scope: Scope, remembers: bool, undo: Undo | None = None) -> None:
        super().__init__()
        self._undo, self.refusal = undo, ""
        self.scope, self._remembers, self._is_training = scope, remembers, torch.is_grad_enabled()
        self._lent: set[int] = set()  # facts' memory that real tensors share
        self.stand_ins: list[weakref.ref[StandIn]] = []

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._remembers:
            counts = {each.shape[1] for each in leaves_of((args, kwargs)) if is_edge_index(each)}
            args, kwargs = mapped(lambda given: self._as_known(given, counts), (args, kwargs))
        try:
            with self:
                result = forward(*args, **kwargs)
        except RuntimeError:
            if not self.refusal:  # TorchScript passes our own error on as one of these
                raise
        if self.refusal:
            raise UntraceableError(self.refusal)
        del args, kwargs
        for stand_in in self._alive():  # the earliest first, so that the later ones are computed from them
            if type(stand_in) is Lazy:
                note_unfused(self.scope, stand_in.cell.node, "what it keeps or returns")
                stand_in.real_tensor()
        stand_in = None
        result = mapped(self._for_the_caller, result)
        self._replace_survivors()
        return result

    def _for_the_caller(self, given: Any) -> Any:
        if type(given) is Known:
            return given.lasting_tensor()
        tensor = _real(given)
        return tensor.clone() if type(tensor) is Tensor and storage_of(tensor) in self._lent else tensor

    def _as_known(self, given: Any, edge_counts: set[int]) -> Any:
        if not (is_dense(given) and given.dim() in (1, 2) and not given.requires_grad):
            return given
        is_narrow = given.dim() == 1 or given.shape[1] <= facts.WIDEST_FLOATS
        if not (is_edge_index(given) or (len(given) in edge_counts and is_narrow)):
            return given
        known = Known.blank(self, given.shape, given.dtype)
        known.given = given
        return known

    def _alive(self) -> list[Any]:
        return [alive for reference in self.stand_ins if (alive := reference()) is not None]

    def _replace_survivors(self) -> None:
        """Whatever the layer has stored, wherever, turns into a real tensor."""
        survivors = [
            (each, each.lasting_tensor() if type(each) is Known else _real(each)) for each in self._alive()
        ]
        self.stand_ins.clear()
        with torch._C.DisableTorchFunctionSubclass():
            for stand_in, tensor in survivors:
                try:
                    torch.utils.swap_tensors(stand_in, tensor.view(tensor.shape))
                except RuntimeError:
                    raise UntraceableError("it leaves a tensor with native code") from None

    def watch(self, edge_index: Any, target: int) -> None:
        """Gathers and scatters along these edges are traced from now on."""
        with torch._C.DisableTorchFunction():
            if not (is_edge_index(edge_index) and 1 < edge_index.shape[1] < MOST_ENTRIES // 2):
                return
            fact = edge_index.as_fact() if type(edge_index) is Known and edge_index.own is None else None
            key = fact or id(tensor := _real(edge_index))
            if key not in self.scope.graphs:
                tensor = _real(edge_index)
                graph = Graph((Node.leaf(tensor, 0, 0),), target, fact.structures if fact else {}, bool(fact))
                self.scope.watch(key, graph)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _SHAPED_LIKE and len(args) == 2 and (Lazy in types or Known in types):
            function, args = _SHAPED_LIKE[function], (args[0], args[1].shape)
            types = (type(args[0]),)
        about, has_values = _described(function), Lazy in types
        writes = about.writes or bool(kwargs.get("inplace"))
        if has_values or Known in types:
            if about.name in _QUESTIONS or about.name in _ATTRIBUTES:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if (
                about.name == "unbind"
                and type(args[0]) is Known
                and args[1:] in ((), (0,))
                and len(args[0]) == 2
            ):
                return tuple(
                    self.__torch_function__(Tensor.__getitem__, types, (args[0], row)) for row in (0, 1)
                )
        elif not (writes or "out" in kwargs or about.table is operators.STARTERS or about.name in _WATCHED):
            return function(*args, **kwargs)
        # Autograd knows nothing of stand-ins. Forward-mode AD is off only within an `autograd.Function`.
        is_within_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if is_within_function or about.name in _ON_AUTOGRAD:
            given = leaves_of((args, kwargs))
            if self._is_training and any(isinstance(each, StandIn) and each.requires_grad for each in given):
                raise UntraceableError("it has a hook or an autograd.Function in its message passing")
            return self.on_real_tensors(function, args, kwargs)
        if writes and about.name in _RESHAPING and isinstance(args[0], StandIn):
            raise UntraceableError(f"it calls {about.name}_ in its message passing")
        may_be_fact = self._remembers and about.is_pure and not has_values
        if may_be_fact and (found := self._derived(function, args, kwargs, writes)):
            return found[0]
        if about.handler and (has_values or about.table is operators.STARTERS):
            try:
                return self._deferred(about, writes, args, kwargs)
            except (UnfusedError, TypeError, AttributeError):
                pass
        return self.on_real_tensors(function, args, kwargs)

    def _derived(self, function: Any, args: Any, kwargs: dict[str, Any], writes: bool) -> tuple[Any] | None:
        key: list[Any] = [function, torch.get_default_dtype(), *kwargs]
        if "requires_grad" in kwargs or "out" in kwargs or not _spell_out((*args, *kwargs.values()), key):
            return None
        if writes:
            args[0].check_writable()
        spelt, value = tuple([each.as_fact() if type(each) is Known else each for each in key]), None
        if (fact := facts.recalled(spelt)) is None:
            as_facts = mapped(lambda each: each.as_fact() if type(each) is Known else each, (args, kwargs))
            fact, value = facts.derive(spelt, function, as_facts[0], as_facts[1], writes)
        if fact is None:
            return None if writes else (value,)
        self.scope.derived.append(fact)
        if fact.answer is not None:
            return (fact.answer,)
        if writes:
            args[0].fact, args[0].held = fact, value
            return (args[0],)
        return (Known.of(self, fact, value, args[0] if fact.base else None),)

    def _deferred(self, about: _Function, writes: bool, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.is_autocast_enabled("cpu"):
            raise UnfusedError
        first, is_sum = args[0], about.name in ("scatter_add", "index_add")
        is_open = type(first) is Lazy and first.cell.tensor is None
        if writes and not (is_sum or (is_open and (torch.is_grad_enabled() or not first.requires_grad))):
            raise UnfusedError
        operands, options = mapped(_operand, args), mapped(_operand, kwargs)
        options.pop("inplace", None)
        if writes and not is_open:
            operands = (operators.STARTERS["new_zeros"](self.scope, operands[0], first.shape), *operands[1:])
        value = about.handler(*[self.scope] * (about.table is operators.STARTERS), *operands, **options)
        if value is operands[0]:
            return first
        if type(value) is list:
            return tuple(
                self._viewing(first, part) if about.table is operators.OTHER_VIEWS else self._handed_out(part)
                for part in value
            )
        if writes:
            return self._written(first, value, is_open)
        if about.table is operators.RESHAPES:
            return Lazy.of(self, value, first.cell)
        if about.table is operators.OTHER_VIEWS or (about.name == "getitem" and value.node.op == "pick"):
            return self._viewing(first, value)
        return self._handed_out(value)

    def _handed_out(self, value: Any) -> Any:
        if type(value) is not Value:
            return value
        made = Lazy.of(self, value)
        return (
            made
            if self.scope.defers or value.node.is_on_edges or value.node.op == "literal"
            else made.real_tensor()
        )

    def _viewing(self, whole: Lazy, value: Value) -> Lazy:
        made = Lazy.of(self, value)
        whole.cell.is_frozen = made.cell.is_frozen = True
        return made

    def _written(self, target: Any, value: Value, is_open: bool) -> Any:
        if not is_open:
            return self.on_real_tensors(Tensor.add_, (target, Lazy.of(self, value)), {})
        if value.shape != target.shape or value.is_mask != (target.dtype is torch.bool):
            raise UnfusedError
        target.prepare_for_writing()
        target.cell.hold(value.node)
        return target if self.scope.defers or value.node.is_on_edges else target.real_tensor()

    def on_real_tensors(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        about = _described(function)
        written = leaves_of(kwargs["out"]) if "out" in kwargs else []
        written += leaves_of(args[0]) if args and (about.writes or kwargs.get("inplace")) else []
        for each in written:
            if isinstance(each, StandIn):
                each.prepare_for_writing()

        def real(given: Any) -> Any:
            if type(given) is Lazy:
                note_unfused(self.scope, given.cell.node, about.name)
            return _real(given)

        known = [
            each
            for each in leaves_of((args, kwargs))
            if type(each) is Known and each.own is None and each.fact
        ]
        args, kwargs = mapped(real, (args, kwargs))
        written += args[1:3] if about.name in _WITH_STATISTICS and kwargs.get("training", True) else ()
        for each in map(_real, written):
            if isinstance(each, Tensor):
                self._protect_from_edit(storage_of(each))
                if self._undo:
                    self._undo.before_edit(each)
        result = function(*args, **kwargs)
        for each in known:
            memory = storage_of(each.real_tensor())
            if any(type(part) is Tensor and storage_of(part) == memory for part in leaves_of(result)):
                each.is_lent = True
                self._lent.add(memory)
        return result

    def _protect_from_edit(self, storage: int) -> None:
        """Values that wait on this memory get a copy of it as it is."""
        if not storage:
            return
        alive = self._alive()
        kept = [each.kept for each in self.scope.derived if type(each) is Fact]
        kept += [each.given for each in alive if type(each) is Known]
        kept += [node.value for graph in self.scope.graphs.values() for node in graph.indices]
        if any(tensor is not None and storage_of(tensor) == storage for tensor in kept):
            raise UntraceableError("it edits its graph in place")
        cells = [each.cell for each in alive if type(each) is Lazy]
        waiting, seen = [cell.node for cell in cells if cell.tensor is None], set()
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                waiting += node.args
                if node.value is not None and storage_of(node.value) == storage:
                    with torch.set_grad_enabled(node.requires_grad):
                        node.become(node.tensor().clone())
