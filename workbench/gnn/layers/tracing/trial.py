"""Whether tracing a layer gives the original's answer, and sooner. It is tried on copies."""

import copy
import math
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch_geometric.data.data import BaseData

from workbench.gnn.layers.base import library_class
from workbench.gnn.layers.engine import Engine
from workbench.gnn.layers.replay import LayerState
from workbench.gnn.layers.tracing.facts import leaves_of, mapped
from workbench.gnn.layers.tracing.trace import Trace, is_edge_index
from workbench.gnn.layers.tracing.undo import is_dgl_graph
from workbench.gnn.layers.tracing.values import Report, Scope, UntraceableError
from workbench.gnn.sharing import scratch_copy
from workbench.gnn.tape import record

OUTPUT_RTOL = 1e-4
_GRADIENT_RTOL = 2e-2  # in norm: rounding puts a few units on the other side of a ReLU's kink or a maximum
_MOST_TRIED_FLOATS = 2**24  # edges x width; the original could not hold a larger graph's messages cheaply
_MOST_ROUNDS, _ENOUGH_S = 7, 0.03
_CLEAR_LEAD = 1.5


class Style(NamedTuple):
    remembers: bool  # what follows from the graph alone
    defers: bool  # products and sums at the nodes


class Verdict(NamedTuple):
    style: Style | None  # None if the original is to run
    reason: str = ""
    lasts: bool = True  # False if it says something of these inputs only


@contextmanager
def _restored(buffers: list[Tensor]) -> Iterator[None]:
    """The random numbers, and the real layer's buffers, which its copy can reach through a closure."""
    python_state, numpy_state, values = (
        random.getstate(),
        np.random.get_state(),
        [each.clone() for each in buffers],
    )
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for buffer, value in zip(buffers, values, strict=True):
            if buffer.layout is torch.strided and not torch.equal(buffer, value):
                buffer.data.copy_(value)


class _Attempt:
    """A copy of the layer and of its arguments, to be called as often as is wanted."""

    def __init__(
        self, layer: Any, call: tuple[Any, Any], style: Style | None, is_forgetful: bool = False
    ) -> None:
        self._layer: Any = scratch_copy(layer, library_class if style is None else type)
        self._buffers = list(layer.buffers())
        self._call, self._style, self._is_forgetful = call, style, is_forgetful
        self._engine, self.report, self.seconds = Engine(layer._engine.policy), Report(), math.inf

    def __call__(self) -> tuple[list[Any], list[Tensor | None]]:
        """The outputs and the gradients."""
        copies: dict[int, Any] = {}
        wanted = [parameter for parameter in self._layer.parameters() if parameter.requires_grad]
        args, kwargs = mapped(partial(_copied, copies=copies, wanted=wanted), self._call)
        with _restored(self._buffers):
            start = perf_counter()
            outputs = leaves_of(self._forward(args, kwargs))
            seconds = perf_counter() - start
        outputs = [tensor for output in outputs for tensor in _contents(output)]
        tracked = [output for output in outputs if isinstance(output, Tensor) and output.requires_grad]
        gradients: Any = []
        if tracked and wanted:
            probes = [
                torch.arange(each.numel(), device="cpu").sin().view(each.shape).to(each) for each in tracked
            ]
            start = perf_counter()
            gradients = torch.autograd.grad(tracked, wanted, probes, allow_unused=True)
            seconds += perf_counter() - start
        self.seconds = min(self.seconds, seconds)
        return outputs, list(gradients)

    def time_replay(self) -> None:
        """Repeated inference on a small graph is replayed, and that is the time that counts."""
        args, kwargs = mapped(partial(_copied, copies={}, wanted=[]), self._call)
        flat = (*args, *kwargs.values())

        def call(*given: Any) -> Any:
            return self._forward(given[: len(args)], dict(zip(kwargs, given[len(args) :], strict=True)))

        if self._style and self._style.remembers and LayerState(self._layer).is_known:
            with _restored(self._buffers):
                _, tape = record(call, flat)
            for _ in range(_MOST_ROUNDS):
                start = perf_counter()
                if tape and tape.replay(flat) is not None:
                    self.seconds = min(self.seconds, perf_counter() - start)

    def _forward(self, args: Any, kwargs: Any) -> Any:
        if self._style is None:
            return self._layer.forward(*args, **kwargs)
        scope = Scope(self._engine, self._style.defers, self._is_forgetful)
        result = Trace(scope, self._style.remembers).run(self._layer._original, args, kwargs)
        self._engine.tracing.keep(scope.derived)
        self.report = scope.report
        return result


def _contents(output: Any) -> list[Any]:
    if isinstance(output, BaseData):
        return leaves_of(output.to_dict())
    if is_dgl_graph(output):
        return [frame[key] for frame in (*output._node_frames, *output._edge_frames) for key in frame]
    return (
        leaves_of([*output.values()] if isinstance(output, dict) else [*output])
        if isinstance(output, dict | tuple)
        else [output]
    )


def _copied(given: Any, copies: dict[int, Any], wanted: list[Any]) -> Any:
    again: Callable[[Any], Any] = partial(_copied, copies=copies, wanted=wanted)
    if isinstance(given, BaseData):
        return copy.copy(given).apply(again)
    if is_dgl_graph(given):
        graph = given.local_var()
        for frame in (*graph._node_frames, *graph._edge_frames):
            frame.update({key: again(frame[key]) for key in frame})
        return graph
    if isinstance(given, nn.Module):
        return scratch_copy(given, type)
    if not isinstance(given, Tensor):
        return given
    if id(given) not in copies:
        leaf = given.detach().requires_grad_(given.requires_grad and torch.is_grad_enabled())
        wanted += [leaf] * leaf.requires_grad
        copies[id(given)] = given, leaf.clone()
    return copies[id(given)][1]


def _sampled(call: tuple[Any, Any]) -> tuple[Any, Any] | None:
    """The call with every nth edge and its features, if the graph is large."""
    tensors = [given for given in leaves_of(call) if isinstance(given, Tensor)]
    width = max(
        [64, *(tensor.shape[-1] for tensor in tensors if tensor.is_floating_point() and tensor.dim() > 1)]
    )
    counts = {tensor.shape[1] for tensor in tensors if is_edge_index(tensor)}
    step = max(counts, default=0) * width // _MOST_TRIED_FLOATS + 1

    def thinned(given: Any) -> Any:
        if is_edge_index(given):
            return given[:, ::step].contiguous()
        return given[::step] if isinstance(given, Tensor) and given.dim() and len(given) in counts else given

    return mapped(thinned, call) if step > 1 else None


def _difference(actual: Any, expected: Any) -> str:
    (outputs, gradients), (right_outputs, right_gradients) = actual, expected
    if len(outputs) != len(right_outputs):
        return "its result"
    for output, right in zip(outputs, right_outputs, strict=True):
        if not isinstance(right, Tensor):
            is_same = type(output) is type(right)
        elif not (type(output) is type(right) and (output.shape, output.dtype) == (right.shape, right.dtype)):
            is_same = False
        elif right.is_floating_point() and right.numel() and right.layout is torch.strided:
            is_same = bool((output - right).abs().max() <= OUTPUT_RTOL * right.abs().max())
        else:
            is_same = torch.equal(output.to_dense(), right.to_dense())
        if not is_same:
            return "its result"
    if [found is None for found in gradients] != [right is None for right in right_gradients]:
        return "a gradient"
    pairs = [
        (a.to_dense(), b.to_dense()) for a, b in zip(gradients, right_gradients, strict=True) if b is not None
    ]
    floor = 1e-4 * max(
        (right.norm() for _, right in pairs), default=0
    )  # for those that are zero but for rounding
    is_close = all((found - right).norm() <= _GRADIENT_RTOL * right.norm() + floor for found, right in pairs)
    return "" if is_close else "a gradient"


def _slowdown(traced: _Attempt, original: _Attempt, may_replay: bool) -> float:
    """The traced layer's best time over the original's. Its first call, which compiled, cannot count."""
    for rounds in range(1, _MOST_ROUNDS + 1):
        traced()
        if traced.seconds * _CLEAR_LEAD < original.seconds and (rounds > 1 or original.seconds > _ENOUGH_S):
            break
        original()
        if rounds > 1 and rounds * original.seconds > _ENOUGH_S:
            break
    if may_replay and traced.seconds > original.seconds:
        traced.time_replay()
    return traced.seconds / original.seconds


def judge(
    layer: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    styles: list[Style],
    is_lasting: bool,
    may_replay: bool,
) -> Verdict:
    """The first of the styles that works. `is_lasting` says whether the graph is expected to come again."""
    # Checkpointing counts the tensors that a call saves, and the trial is no part of the call.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        sample = _sampled((args, kwargs))
        for call in filter(None, (sample, (args, kwargs))):
            try:
                expected = (original := _Attempt(layer, call, None))()
            except (
                Exception
            ):  # the caller is about to get it from the original, unless the sample was at fault
                continue
            if not all(
                each.to_dense().isfinite().all() for each in leaves_of(expected) if isinstance(each, Tensor)
            ):
                return Verdict(
                    None, "it could not be checked, as its result has NaN or infinity", lasts=False
                )
            verdict, traced = _checked(
                partial(_Attempt, layer, call, is_forgetful=not is_lasting), styles, expected
            )
            if traced is None or not layer._engine.policy.race:
                return verdict
            # On a sample the work at the nodes weighs more than it will, which favours the original.
            if (slowdown := _slowdown(traced, original, may_replay)) > (_CLEAR_LEAD if call is sample else 1):
                graphs = "a graph" if is_lasting else "ever new graphs"
                return Verdict(None, f"tracing took {slowdown:.2f} times as long on {graphs} of this size")
            return verdict
    return Verdict(None, "the original raised an error in the trial", lasts=False)


def _checked(
    attempt: Callable[[Style], _Attempt], styles: list[Style], expected: Any
) -> tuple[Verdict, _Attempt | None]:
    reason = ""
    for style in styles:
        try:
            difference = _difference((traced := attempt(style))(), expected)
        except UntraceableError as error:
            reason = f"it cannot be traced: {error}"
        except Exception as error:
            reason = f"it cannot be traced: {type(error).__name__}: {str(error).partition(chr(10))[0]:.120}"
        else:
            if difference:
                reason = f"when traced, {difference} differed from the original's"
            elif traced.report.is_generated or traced.report.is_linear:
                return Verdict(style), traced
            else:
                cause = traced.report.unfused and f"{traced.report.unfused} cannot be fused"
                return Verdict(
                    None, cause or "no float32 messages with a row for each edge were reduced"
                ), None
    return Verdict(None, reason), None
