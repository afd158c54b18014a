"""A torch module as a source. Tracing fixes shapes, so each new signature is exported anew."""

import inspect
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from workbench.core.errors import WorkbenchError
from workbench.core.machine import usable_cores
from workbench.models.calls import Call
from workbench.models.copies import private_copy
from workbench.models.layout import Layout, layout_of
from workbench.models.onnx_export import export, flattened
from workbench.placement.runtime.onnx_model import OnnxModel
from workbench.placement.runtime.sources import Export
from workbench.placement.runtime.torch_backend import TorchBackend
from workbench.placement.runtime.torch_graph import TorchGraph

_KEPT_EXPORTS = 8


class TorchSource:
    """For the back ends that read ONNX."""

    def __init__(self, module: nn.Module) -> None:
        self.module = private_copy(module)
        self.module.eval()
        self.eager: Callable[..., Any] | None = self._run_module
        self._exports: dict[Any, Export] = {}

    def _run_module(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = flattened(self._named(Call(args, kwargs)))
        copies = [
            leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves
        ]  # it may write to them
        args, kwargs = pytree.tree_unflatten(copies, structure)
        with torch.no_grad():
            return self.module(*args, **kwargs)

    def _named(self, call: Call) -> Call:
        """One form for a call, whether its arguments came by place, by name, or by name in one dict."""
        try:
            signature = inspect.signature(self.module.forward)
            args, kwargs = list(call.args), call.kwargs
            if len(args) == 1 and hasattr(args[0], "keys") and signature.parameters.keys() >= args[0].keys():
                args, kwargs = [], {**args[0], **kwargs}
            bound = signature.bind(*args, **kwargs)
        except (TypeError, ValueError):  # no signature, or a wrong call, which the module will report
            return call
        return Call(bound.args, bound.kwargs)

    def bind(self, call: Call) -> tuple[Export, dict[str, Any]]:
        call = self._named(call)
        leaves, structure = flattened(call)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        key = (
            repr(structure),  # older torch cannot hash it
            *((x.shape, x.dtype, x.device) if isinstance(x, Tensor) else repr(x) for x in leaves),
        )
        self._exports[key] = found = self._exports.pop(key, None) or self._export(call, tensors)
        if len(self._exports) > _KEPT_EXPORTS:
            del self._exports[next(iter(self._exports))]
        return found, self._feeds(found, tensors)

    def layout(self, call: Call) -> tuple[Layout, Call, dict[str, str]]:
        leaves, structure = flattened(self._named(call))
        call, layout = Call(*pytree.tree_unflatten(leaves, structure)), layout_of(self.module)
        layout.note(call)
        return layout, call, {path: f"input{place}" for place, path in enumerate(layout.arrays(call))}

    def _feeds(self, found: Export, tensors: list[Tensor]) -> dict[str, Any]:
        feeds = {f"input{i}": x for i, x in enumerate(tensors) if f"input{i}" in found.model.inputs}
        try:
            return {name: x.detach().cpu().contiguous().numpy() for name, x in feeds.items()}
        except TypeError as error:
            raise WorkbenchError(f"An input cannot be handed to the back ends: {error}.") from None

    def _export(self, call: Call, tensors: list[Tensor]) -> Export:
        with tempfile.TemporaryDirectory(prefix="workbench-placement-") as folder:
            pack = export(self.module, call, Path(folder) / "model.onnx")
            model = OnnxModel(Path(folder) / "model.onnx", type(self.module).__name__)
        home = tensors[0].device if tensors else "cpu"
        return Export.of_onnx(model, lambda outputs: pack([torch.from_numpy(y).to(home) for y in outputs]))


class ExportedSource(TorchSource):
    """For torch's own back ends."""

    def _feeds(self, found: Export, tensors: list[Tensor]) -> dict[str, Any]:
        return {name: x.detach() for name, x in zip(found.model.inputs, tensors, strict=True)}

    def _export(self, call: Call, tensors: list[Tensor]) -> Export:
        graph, home = TorchGraph(self.module, call), tensors[0].device if tensors else "cpu"
        # Outputs are copied, since one may be a weight or a view of one.
        reference = TorchBackend("torch:cpu", usable_cores())
        return Export(
            graph,
            graph.facts,
            reference,
            lambda outputs: graph.pack([y.detach().to(home, copy=True) for y in outputs]),
        )
