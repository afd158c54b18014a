"""What a traced `forward` holds in place of tensors. They have a shape and no memory."""

from __future__ import annotations

import weakref
from typing import Any, Self

import torch
from torch import Tensor

from workbench.gnn.layers.tracing.algebra import Value
from workbench.gnn.layers.tracing.evaluation import evaluate
from workbench.gnn.layers.tracing.facts import Fact, fact_of
from workbench.gnn.layers.tracing.values import Node, UntraceableError

_CPU = torch.device("cpu")


class StandIn(Tensor):
    # Plain attributes and methods, as a question put to torch would cost a trip through the trace.
    shape: Any = None
    dtype: Any = None
    device, layout, is_cpu, is_cuda, is_sparse = _CPU, torch.strided, True, False, False
    trace: Any

    @classmethod
    def blank(cls, trace: Any, shape: tuple[int, ...], dtype: torch.dtype) -> Self:
        made = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_CPU)
        torch._C._set_throw_on_mutable_data_ptr(made)  # or native code would read address 0
        made.shape, made.dtype, made.trace = torch.Size(shape), dtype, trace
        trace.stand_ins.append(weakref.ref(made))
        return made

    def size(self, dim: Any = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return self.shape.numel()

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def requires_grad(self) -> bool:
        return self._is_tracked()

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.trace.on_real_tensors(Tensor.requires_grad_, (self, wanted), {})

    def _is_tracked(self) -> bool:
        raise NotImplementedError

    def real_tensor(self) -> Tensor:
        raise NotImplementedError

    def prepare_for_writing(self) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Where the trace does not see the call, as in another thread."""
        return _trace_among(args, kwargs).on_real_tensors(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        trace = _trace_among(args, kwargs)
        trace.refusal = "it hands a tensor to native or scripted code"
        raise UntraceableError(trace.refusal)


def _trace_among(*arguments: Any) -> Any:
    return next(
        each.trace for each in torch.utils._pytree.tree_leaves(arguments) if isinstance(each, StandIn)
    )


class Cell:
    """What a value's reshaped views share, so that an edit in place shows in all of them."""

    __slots__ = ("__weakref__", "is_frozen", "node", "tensor")

    def __init__(self, node: Node) -> None:
        self.tensor: Tensor | None = None  # once the layer has had it for real
        self.is_frozen = False  # whether it has, or is, a view of another kind
        self.hold(node)

    def hold(self, node: Node) -> None:
        self.node, node.holder = node, weakref.ref(self)


class Lazy(StandIn):
    """A value."""

    cell: Cell

    @classmethod
    def of(cls, trace: Any, value: Value, cell: Cell | None = None) -> Lazy:
        made = cls.blank(trace, value.shape, torch.bool if value.is_mask else torch.float32)
        made.cell = cell or Cell(value.node)
        return made

    def _is_tracked(self) -> bool:
        return (self.cell.node if self.cell.tensor is None else self.cell.tensor).requires_grad

    def operand(self) -> Value | Tensor:
        if self.cell.tensor is not None:
            return self.real_tensor()
        return Value(self.trace.scope, self.cell.node, tuple(self.shape), self.dtype is torch.bool)

    def real_tensor(self) -> Tensor:
        cell = self.cell
        if cell.tensor is None:
            value = evaluate(self.trace.scope, cell.node)
            cell.tensor, cell.node.is_own = value != 0 if self.dtype is torch.bool else value, False
        return cell.tensor if cell.tensor.shape == self.shape else cell.tensor.view(self.shape)

    def prepare_for_writing(self) -> None:
        if self.cell.is_frozen:
            raise UntraceableError("it edits a slice of a message in place")


class Known(StandIn):
    """A fact; or an argument of the layer, which becomes one when something is derived from it."""

    is_lent = False  # whether a real tensor shares its memory
    fact: Fact | None = None
    given: Tensor | None = None  # the argument
    own: Tensor | None = None  # a copy that the layer has edited, and which is no longer a fact
    base: Known | None = None
    views: Any = None  # a weak reference to something that each of its views holds
    held: Any = None

    @classmethod
    def of(cls, trace: Any, fact: Fact, value: Tensor | None, base: Known | None) -> Known:
        made = cls.blank(trace, fact.shape, fact.dtype)
        made.fact, made.base, made.held = fact, base, value
        if base is not None:
            made.held = (base.views and base.views()) or {"a view"}
            base.views = weakref.ref(made.held)
        return made

    def _is_tracked(self) -> bool:
        return self.own is not None and self.own.requires_grad

    def as_fact(self) -> Fact:
        if self.fact is None:
            assert self.given is not None
            scope = self.trace.scope
            self.fact = fact_of(self.given, [kept for call in scope.engine.tracing.kept for kept in call])
            scope.derived.append(self.fact)
        return self.fact

    def real_tensor(self) -> Tensor:
        if self.own is not None:
            return self.own
        return self.fact.read() if self.fact else self.given  # type: ignore[return-value]

    def check_writable(self) -> None:
        if self.is_lent or self.given is not None or self.base is not None or (self.views and self.views()):
            raise UntraceableError("it edits its edges' data, or a view of some, in place")

    def prepare_for_writing(self) -> None:
        if self.own is None:
            self.check_writable()
            self.own = self.as_fact().value().clone()

    def lasting_tensor(self) -> Tensor:
        """For the caller to keep."""
        if self.own is not None:
            return self.own
        return self.as_fact().read().clone() if self.given is None else self.given
