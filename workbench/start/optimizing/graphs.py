"""The graphs that candidates run: the export, with its attention rewritten, and in int8."""

import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.models import int8
from workbench.models.calls import Call
from workbench.models.graph_editing import save
from workbench.models.int8_convolutions import quantize_convolutions
from workbench.models.layout import Arrays, Layout, filled, is_array, leaves, template_of
from workbench.models.onnx_graphs import read_model
from workbench.models.saved import GRAPH
from workbench.start.optimizing.subject import rows_of


def export_module(module: Any, call: Call, layout: Layout, folder: Path) -> None:
    """An axis is left free if the checked calls differ in it."""
    import torch

    from workbench.models.copies import private_copy
    from workbench.models.onnx_export import export

    layout.require_plain()
    module, template = private_copy(module), template_of(call)
    with suppress(Exception):  # transformers' plain attention is the form that can be rewritten
        module.set_attn_implementation("eager")

    class OnTensors(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.module = module

        def forward(self, *tensors: Any) -> tuple[Any, ...]:
            args, kwargs = filled(template, iter(tensors))
            return tuple(leaf for _, leaf in leaves(self.module(*args, **kwargs)) if is_array(leaf))

    arrays = layout.arrays(call)
    free = {
        path: {axis: f"{path}_{axis}" for axis, (least, most) in enumerate(spans) if least < most}
        for path, spans in layout.sizes.items()
    }
    options = {"dynamic_axes": free} if any(free.values()) else {}
    export(
        OnTensors(),
        Call(tuple(arrays.values()), {}),
        folder / "model.onnx",
        input_names=list(arrays),
        **options,
    )


def edited(source: Path, folder: Path, edit: Callable[[Any], Any]) -> None:
    model = require("onnx", "onnx").load(source)
    edit(model)
    save(model, folder / "model.onnx")


def int8_products(
    source: Path, feeds: list[Arrays], by_token: bool, float_share: float, folder: Path
) -> None:
    def edit(model: Any) -> None:
        if not int8.quantize(model, feeds, by_token, float_share):
            raise WorkbenchError("It has no matrix product with weights.")

    edited(source, folder, edit)


def int8_convolutions(source: Path, feeds: list[Arrays], float_share: float, folder: Path) -> None:
    model = require("onnx", "onnx").load(source)
    quantize_convolutions(model, _row_by_row(model, feeds), folder / "model.onnx", float_share)


def _row_by_row(model: Any, feeds: list[Arrays]) -> list[Arrays]:
    """If the graph takes batches of any size."""
    if any(
        not node.type.tensor_type.shape.dim or node.type.tensor_type.shape.dim[0].dim_value
        for node in model.graph.input
    ):
        return feeds
    rows = [rows_of(Call((), feed)) for feed in feeds]
    single = [
        {name: feed[name][row : row + 1] for name in feed}
        for feed, count in zip(feeds, rows, strict=True)
        for row in range(count)
    ]
    return single or feeds


def other_devices() -> list[str]:
    """The runtimes' back ends that have a processor of their own."""
    from workbench.placement.runtime.backends import Backend, present

    return [name for name in present() if not Backend(name, 1).on_cpu]


def placed(source: Path, feeds: list[Arrays], folder: Path) -> None:
    from workbench import placement

    names = {node.name for node in read_model(source).graph.input}
    feed = {name: array for name, array in feeds[0].items() if name in names}
    deployed = placement.deploy(source, placement.solve(placement.profile(source, feed)))
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(deployed.save(Path(scratch, "plan")) / GRAPH, folder, dirs_exist_ok=True)
