"""A torch module as an ONNX file, without freezing a branch that depends on its data."""

import inspect
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils.weak import WeakIdKeyDictionary

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.models.calls import Call

_OPSET = 17
_TO_PYTHON = {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy"}
_TO_PYTHON |= {"is_nonzero", "equal", "allclose"}

Line = tuple[str, int]


def flattened(call: Call) -> tuple[list[Any], Any]:
    leaves, structure = pytree.tree_flatten((call.args, dict(sorted(call.kwargs.items()))))
    leaves = [torch.from_numpy(leaf.copy()) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
    for leaf in leaves:
        if not isinstance(leaf, Tensor | bool | int | float | str | None):
            raise WorkbenchError(
                f"A module's inputs must be tensors or plain values, not a {type(leaf).__name__}."
            )
    return leaves, structure


class _Flat(nn.Module):
    """Tensors in, tensors out."""

    def __init__(self, model: nn.Module, rebuild: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.rebuild = model, rebuild

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        args, kwargs = self.rebuild(tensors)
        return tuple(leaf for leaf in pytree.tree_leaves(self.model(*args, **kwargs)) if leaf is not None)


class _ValueWatch(TorchFunctionMode):
    """Notes the lines at which a value that depends on the inputs passes into Python."""

    def __init__(self, inputs: tuple[Tensor, ...]) -> None:
        super().__init__()
        self.lines: set[Line] = set()
        self._derived = WeakIdKeyDictionary(dict.fromkeys(inputs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if any(isinstance(x, Tensor) and x in self._derived for x in pytree.tree_leaves((args, kwargs))):
            if name in _TO_PYTHON:
                frame = sys._getframe(1)
                self.lines.add((frame.f_code.co_filename, frame.f_lineno))
            for made in pytree.tree_leaves(args[0] if name == "__setitem__" else result):
                if isinstance(made, Tensor):
                    self._derived[made] = None
        return result


@contextmanager
def exporting() -> Iterator[list[warnings.WarningMessage]]:
    """Quietly, and without the fused attention that has no ONNX form."""
    fast_attention, logger = torch.backends.mha.get_fastpath_enabled(), logging.getLogger("torch.onnx")
    level, no_graph_dump = logger.level, mock.patch.object(torch._C, "_jit_onnx_log", create=True)
    torch.backends.mha.set_fastpath_enabled(False)
    logger.setLevel(logging.ERROR)
    try:
        with torch.no_grad(), no_graph_dump, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield caught
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_attention)
        logger.setLevel(level)


class Traceable(NamedTuple):
    """A call of a module as a function from tensors to tensors."""

    flat: _Flat
    copies: Callable[[], tuple[Tensor, ...]]  # of the inputs, since the module may write to them
    pack: Callable[[list[Tensor]], Any]  # from the outputs to what the module returns
    lines: set[Line]  # at which a value that depends on the inputs passed into Python


def traceable(module: nn.Module, call: Call, watch_values: bool = True) -> Traceable:
    """It runs the module once, so that must be ours to change. `torch.cond` cannot run under the watch."""
    leaves, structure = flattened(call)

    def copies() -> tuple[Tensor, ...]:
        return tuple(leaf.detach().clone() for leaf in leaves if isinstance(leaf, Tensor))

    def rebuild(tensors: tuple[Tensor, ...]) -> Any:
        given = iter(tensors)
        return pytree.tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)

    args, kwargs = rebuild(tensors := copies())
    watch, blame = _ValueWatch(tensors), _blamed(f"{type(module).__name__} does not run on these inputs")
    with blame, watch if watch_values else nullcontext():
        results, packing = pytree.tree_flatten(module.eval()(*args, **kwargs))
    for result in results:
        if not isinstance(result, Tensor | None):
            raise WorkbenchError(
                f"The module returns a {type(result).__name__}, and only tensors can be deployed. "
                "For a Hugging Face model, pass use_cache=False."
            )
    is_tensor = [result is not None for result in results]

    def pack(outputs: list[Tensor]) -> Any:
        made = iter(outputs)
        return pytree.tree_unflatten([next(made) if wanted else None for wanted in is_tensor], packing)

    return Traceable(_Flat(module, rebuild).eval(), copies, pack, watch.lines)


def export(module: nn.Module, call: Call, path: Path, **options: Any) -> Callable[[list[Tensor]], Any]:
    """Write the module, which must be ours to change. The result packs outputs as the module does."""
    require("onnx", "onnx")
    with exporting() as caught:
        flat, copies, pack, lines = traceable(module, call)
        with _blamed(f"{type(module).__name__} cannot be exported"):
            write_onnx(flat, copies, path, **options)
        # The tracer warns of shapes too, which are safe here; and libraries skip some tests while it runs.
        for file, line in sorted(lines & {(each.filename, each.lineno) for each in caught})[:1]:
            with _blamed(
                f"{file}, line {line}, turns a value from the inputs into a Python one, which tracing would "
                "freeze. Use tensor operations there, or export to ONNX yourself. torch.jit.script failed too"
            ):
                write_onnx(_Flat(torch.jit.script(module), flat.rebuild).eval(), copies, path, **options)
    return pack


@contextmanager
def _blamed(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's forward may raise anything
        raise WorkbenchError(f"{what}: {error!s:.600}") from error


def write_onnx(flat: nn.Module, copies: Callable[[], tuple[Tensor, ...]], path: Path, **options: Any) -> None:
    """By the tracer, which takes seconds; or else by the newer exporter, which knows more operators."""
    options.setdefault("input_names", [f"input{i}" for i in range(len(copies()))])
    has_choice = "dynamo" in inspect.signature(torch.onnx.export).parameters
    is_scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in flat.modules())
    traced: Any = torch.jit.trace(flat, copies(), check_trace=False) if is_scripted else flat
    try:
        tracer: dict[str, Any] = {"dynamo": False} if has_choice else {}
        torch.onnx.export(traced, copies(), str(path), opset_version=_OPSET, **tracer, **options)
    except RuntimeError:
        # The newer exporter cannot match dynamic axes to forward(*tensors), and would hide the real cause.
        if is_scripted or not has_choice or "dynamic_axes" in options:
            raise
        require("onnxscript", "onnx")
        torch.onnx.export(flat, copies(), str(path), dynamo=True, verbose=False, **options)
