"""Any message-passing layer, traced: its own `forward` runs, and what it does along the edges is fused."""

from collections.abc import Hashable
from functools import cache, partial, wraps
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.data.data import BaseData
from torch_geometric.nn import MessagePassing

from workbench.core.errors import WorkbenchError
from workbench.gnn.layers.base import (
    Rewritten,
    UnhandledError,
    check_mode,
    has_hooks,
    is_replaced,
    library_class,
    require,
)
from workbench.gnn.layers.replay import signature_of
from workbench.gnn.layers.tracing.dgl_calls import let_traces_see_dgl
from workbench.gnn.layers.tracing.facts import CONSTANTS, leaves_of
from workbench.gnn.layers.tracing.trace import Trace, active_trace, is_edge_index
from workbench.gnn.layers.tracing.trial import Style, Verdict, judge
from workbench.gnn.layers.tracing.undo import Undo, is_dgl_graph
from workbench.gnn.layers.tracing.values import Scope, UntraceableError
from workbench.gnn.torch_state import PLAIN_TENSORS, may_hook_saved_tensors

_HOOKS = [
    f"_{stage}_forward_{when}hooks"
    for stage in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for when in ("pre_", "")
]
_REPLACEABLE = {
    "message",
    "aggregate",
    "message_and_aggregate",
    "update",
    "edge_update",
    "propagate",
    "edge_updater",
}
_DGL_CALLS = {"update_all", "multi_update_all", "apply_edges"}
_FEWEST_EDGES = 1000  # tracing a call takes as long as the original needs for these
_MINI_BATCHES_FROM, _LOOK_AGAIN_AFTER = 3, 128  # calls on new graphs
_MOST_VERDICTS, _MOST_UNDECIDED_TRIALS = 256, 3


class Traced(Rewritten):
    """Its subclasses may have a rewrite of their own, and are traced where that does not apply."""

    _remembers = True

    def check_traceable(self) -> None:
        require("parametrizations" not in self._modules, "it is parametrized")
        require(self._engine.policy.kernels, "the kernels are switched off")
        for part in self.modules():
            is_own = part is self
            require(is_own or not has_hooks(part), "a part of it has hooks or is uninitialised")
            require("parametrizations" not in part._modules, "a part of it is parametrized")
            require(not isinstance(part, torch.jit.ScriptModule), "a part of it is scripted")
            if isinstance(part, MessagePassing):
                check_message_passing(part)

    def _otherwise(self, why_not: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine = self._engine
        try:
            require(active_trace() is None, "it was traced as a part of the layer around it")
            check_mode()
            out = self._replayed_or_traced(args, kwargs)
        except UnhandledError as reason:
            is_new = active_trace() is None and why_not != str(reason)
            engine.fallback_reason = f"{why_not}, and {reason}" if why_not and is_new else str(reason)
        else:
            engine.fallback_reason = None
            return out
        return self._original(*args, **kwargs)

    def _replayed_or_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        engine, flat = self._engine, (*args, *kwargs.values())
        signature = signature_of(flat) if flat and _is_stock(library_class(self)) else None
        signature = (signature, *kwargs) if signature and kwargs else signature
        if signature is not None and (out := engine.replayer.replay(self, signature, flat)) is not None:
            return out
        key, verdict = self._verdict(args, kwargs, signature is not None)
        if verdict.style is None:
            if (new_graphs := engine.tracing.new_graphs) >= _MINI_BATCHES_FROM:
                engine.tracing.new_graphs = (new_graphs + 1) % _LOOK_AGAIN_AFTER
            raise UnhandledError(verdict.reason)
        run = partial(self._trace, verdict.style, undo := Undo(self, flat), tuple(kwargs))
        try:
            if signature is not None and verdict.style.remembers:
                return engine.replayer.run(self, run, signature, flat)
            return run(*flat)
        except UntraceableError as cause:  # the call took a turn that its trial had not
            engine.tracing.verdicts[key] = verdict = Verdict(None, f"it cannot be traced: {cause}")
        if not undo.apply():
            raise WorkbenchError(
                f"A {type(self).__name__} had edited its input in place, and then {verdict.reason}. "
                "Run the step again: the layer's own code runs from now on."
            )
        raise UnhandledError(verdict.reason)

    def _verdict(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], may_replay: bool
    ) -> tuple[Hashable, Verdict]:
        """For calls of this kind, from a trial of the first."""
        tracing, given = self._engine.tracing, leaves_of((args, kwargs))
        edges = max(map(_edges_in, given), default=0)
        is_small = 0 < edges < _FEWEST_EDGES and self._engine.policy.race
        require(not is_small, f"a graph of under {_FEWEST_EDGES:,} edges is not worth tracing")
        require(not torch.is_autocast_enabled("cpu"), "autocast is on")
        is_tracked = torch.is_grad_enabled()
        # A checkpoint runs the call again and must get the same verdict, whatever graphs came between.
        is_lasting = tracing.new_graphs < _MINI_BATCHES_FROM or (is_tracked and may_hook_saved_tensors())
        size = (
            edges or max((len(x) for x in given if isinstance(x, Tensor) and x.dim()), default=0)
        ).bit_length()
        switches = [
            value for name, value in vars(self).items() if type(value) in (bool, str) and name[0] != "_"
        ]
        key = (*switches, is_tracked, is_lasting, size // 2, *kwargs, *map(_kind_of, given))
        verdict = tracing.verdicts.get(key)
        if verdict is None or verdict.style is not None:
            self.check_traceable()
        if verdict is None:
            require(all(each.is_cpu for each in self.parameters()), "only layers on the CPU are traced")
            styles = [Style(True, True)] * (is_lasting and self._remembers)
            styles += [Style(False, True), Style(False, False)]
            verdict = judge(self, args, kwargs, styles, is_lasting, may_replay)
            if len(tracing.verdicts) >= _MOST_VERDICTS:
                tracing.verdicts.clear()
            tracing.undecided = 0 if verdict.lasts else tracing.undecided + 1
            if verdict.lasts or tracing.undecided >= _MOST_UNDECIDED_TRIALS:
                tracing.verdicts[key] = verdict
        return key, verdict

    def _trace(self, style: Style, undo: Undo, names: tuple[str, ...], *flat: Any) -> Any:
        engine, positional = self._engine, len(flat) - len(names)
        tracing, scope, engine.decision = engine.tracing, Scope(engine, style.defers), None
        # Under a default device, what a function makes depends on more than its arguments.
        trace = Trace(scope, style.remembers and not torch._C._len_torch_function_stack(), undo)
        out = trace.run(self._original, flat[:positional], dict(zip(names, flat[positional:], strict=True)))
        tracing.new_graphs = tracing.new_graphs + 1 if scope.has_new_graph() else 0
        tracing.keep(scope.derived)
        tracing.report = scope.report
        return out


class TracedPyg(Traced):
    def _check_input(self, edge_index: Any, size: Any) -> Any:
        """`propagate` and `edge_updater` both start here."""
        if not torch.compiler.is_compiling() and (trace := active_trace()):
            trace.watch(edge_index, int(self.flow == "source_to_target"))
        return super()._check_input(edge_index, size)  # type: ignore[misc]

    def _set_jittable_templates(self, raise_on_error: bool = False) -> None:
        """PyG calls this at each copy. On our class it would hide the `propagate` that explainers need."""


class TracedDgl(Traced):
    _remembers = False  # DGL's own functions read the memory of what they are given

    def check_traceable(self) -> None:
        super().check_traceable()
        let_traces_see_dgl()


def check_message_passing(layer: Any) -> None:
    state = vars(layer)
    require(not layer._explain, "it is being explained")
    replaced = any(is_replaced(layer, method) for method in _REPLACEABLE.intersection(state))
    require(not (replaced or any(map(state.get, _HOOKS))), "its message passing has hooks")


def _edges_in(given: Any) -> int:
    if isinstance(given, Tensor):
        return given.shape[1] if is_edge_index(given) else 0
    return given.num_edges if isinstance(given, BaseData) else given.num_edges() if is_dgl_graph(given) else 0


def _kind_of(given: Any) -> Any:
    """What a verdict depends on. An argument that a trial cannot be given rules tracing out."""
    if isinstance(given, Tensor):
        require(type(given) in PLAIN_TENSORS, f"an argument is a {type(given).__name__}")
        require(given.layout is torch.strided, "an argument is a sparse tensor")
        require(given.is_cpu, "only layers on the CPU are traced")
        return given.dtype, given.requires_grad, given.shape[1:] if given.is_floating_point() else given.dim()
    is_copyable = (
        type(given) in CONSTANTS
        or isinstance(given, BaseData | nn.Module | FunctionType)
        or is_dgl_graph(given)
    )
    require(is_copyable, f"an argument is a {type(given).__name__}")
    return given if type(given) is bool else type(given)


def _is_stock(cls: type) -> bool:
    """Then its Python depends only on the layer and the arguments, and a call can be replayed."""
    return cls.__module__.startswith("torch_geometric.nn.conv")


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType))
    )


@cache
def passes_dgl_messages(cls: type) -> bool:
    """Whether a method of the class mentions `update_all` or its like."""
    methods = (
        getattr(held, "__wrapped__", held) for base in cls.__mro__[:-2] for held in vars(base).values()
    )
    return any(
        _DGL_CALLS & _names_in(method.__code__) for method in methods if isinstance(method, FunctionType)
    )


def _blank(library: type) -> Any:
    return object.__new__(traced_class(library))


@cache
def traced_class(library: Any) -> type:
    """A subclass of the same name, whose `forward` is traced."""

    @wraps(library.forward)
    def forward(self: Traced, *args: Any, **kwargs: Any) -> Any:
        return (
            self._original(*args, **kwargs)
            if torch.compiler.is_compiling()
            else self._otherwise("", args, kwargs)
        )

    def check_options(self: Traced) -> None:
        raise UnhandledError

    def reduce(self: Any, _protocol: int) -> tuple[Any, ...]:
        return _blank, (library,), self.__getstate__()

    mixin = TracedPyg if issubclass(library, MessagePassing) else TracedDgl
    members = {
        "forward": forward,
        "check_options": check_options,
        "__reduce_ex__": reduce,
        "__module__": __name__,
    }
    return type(library)(library.__name__, (mixin, library), members)
