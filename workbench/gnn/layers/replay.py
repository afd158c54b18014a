"""Repeated inference on a small graph, where the checks and the selection would outlast the kernels.

Once calls repeat, one is recorded, and later ones are replayed for as long as the layer, the inputs'
shapes and the graph's contents stay as they were.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP
from torch_geometric.nn import Linear as PygLinear
from torch_geometric.nn.aggr import MaxAggregation, MeanAggregation, MinAggregation, SumAggregation

from workbench.gnn.cost_model import this_machines_model
from workbench.gnn.tape import Tape, record

_MOST_FEATURES = 2**22  # beyond this the Python does not show, and recording would hold every intermediate
_FEWEST_REPEATS, _MOST_REPEATS = 2, 1024
# A replay skips the Python of a layer's parts, so only those whose Python we know may be skipped.
_KNOWN_PARTS = {nn.Linear, nn.ReLU, nn.Identity, nn.Sequential, nn.ModuleList}
_KNOWN_PARTS |= {PygLinear, MLP, SumAggregation, MeanAggregation, MaxAggregation, MinAggregation}


class LayerState:
    """Every attribute, part, hook and parameter of a layer, by identity."""

    def __init__(self, layer: nn.Module) -> None:
        modules = list(layer.modules())
        tables = [vars(module) for module in modules]
        inner = [value for table in tables for value in table.values() if isinstance(value, dict | list)]
        self._empty = [held for held in inner if not held]
        self._views = [
            held.values() if isinstance(held, dict) else held for held in tables[1:] + inner if held
        ]
        self._held = self._everything(layer)
        self._tensors = [held for held in self._held if isinstance(held, Tensor)]
        self.is_known = (
            not any(map(callable, tables[0].values()))  # GIN takes any function, and others an activation
            and all(type(part) in _KNOWN_PARTS and _is_inert(part) for part in modules[1:])
            and all(tensor.layout == torch.strided for tensor in self._tensors)
            and not any(map(nn.parameter.is_lazy, self._tensors))
        )
        self._aliases = [tensor.data for tensor in self._tensors] if self.is_known else []

    def _everything(self, layer: nn.Module) -> list[Any]:
        # The engine holds us, and a cycle would keep its graphs after the layer has gone.
        return [*{**vars(layer), "_engine": None}.values(), *chain.from_iterable(self._views)]

    def holds(self, layer: nn.Module) -> bool:
        now = self._everything(layer)
        return (
            len(now) == len(self._held)
            and all(map(is_, now, self._held))
            and not any(self._empty)
            and all(map(Tensor.is_set_to, self._tensors, self._aliases))  # `.data` may have been replaced
        )


def _is_inert(part: nn.Module) -> bool:
    has_hooks = part._forward_hooks or part._forward_pre_hooks
    return not has_hooks and not any(map(callable, vars(part).values()))


def signature_of(arguments: tuple[Any, ...]) -> Hashable | None:
    """All but the contents of a call's arguments, or None if the call is not one to replay."""
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    parts: list[Any] = [torch.get_num_threads(), this_machines_model()]
    for argument in arguments:
        if argument is None:
            parts.append(None)
        elif type(argument) is Tensor and argument.is_cpu and argument.layout is torch.strided:
            parts.append((argument.shape, argument.stride(), argument.dtype, argument.is_neg()))
        else:
            return None
    x = arguments[0]
    fits = x is not None and x.dtype is torch.float32 and x.numel() <= _MOST_FEATURES
    return tuple(parts) if fits else None


@dataclass(frozen=True, eq=False)
class _Recording:
    signature: Hashable
    state: LayerState
    tape: Tape
    decision: Any
    report: Any


class Replayer:
    """One layer's recording, and when to make one."""

    def __init__(self) -> None:
        self._recording: _Recording | None = None
        self._last_call: tuple[Any, ...] = ()
        self._repeats, self._repeats_wanted = 0, _FEWEST_REPEATS

    def replay(self, layer: Any, signature: Hashable, arguments: tuple[Any, ...]) -> Tensor | None:
        recording = self._recording
        if recording is None:
            return None
        is_same = recording.signature == signature and recording.state.holds(layer)
        out = recording.tape.replay(arguments) if is_same else None
        if out is None:
            self._recording, self._repeats = None, 0
        else:
            layer._engine.decision, layer._engine.tracing.report = recording.decision, recording.report
            self._repeats_wanted -= self._repeats_wanted > _FEWEST_REPEATS
        return out

    def run(
        self, layer: Any, fast: Callable[..., Any], signature: Hashable, arguments: tuple[Any, ...]
    ) -> Any:
        """`fast(*arguments)`, recorded if the last calls were alike."""
        if self._repeats < self._repeats_wanted:
            out = fast(*arguments)
            call = _described(layer, signature)
            self._repeats = self._repeats + 1 if call == self._last_call else 1
            self._last_call = call
            return out
        # Wait longer each time, so that recordings which are never used cost little.
        self._repeats, self._repeats_wanted = 0, min(2 * self._repeats_wanted, _MOST_REPEATS)
        state = LayerState(layer)
        if not (state.is_known and layer._engine.policy.kernels and layer._engine.policy.replay):
            return fast(*arguments)
        out, tape = record(fast, arguments)
        # The same graph and plan as before: nothing was prepared or cached on the way.
        if tape and _described(layer, signature) == self._last_call and state.holds(layer):
            self._recording = _Recording(
                signature, state, tape, layer._engine.decision, layer._engine.tracing.report
            )
        return out


def _described(layer: Any, signature: Hashable) -> tuple[Any, ...]:
    engine = layer._engine
    return signature, engine.graphs[:1], engine.decision and engine.decision.chosen, engine.tracing.kept[:1]
