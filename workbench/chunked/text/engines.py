"""The back ends and precisions that can run a text model, and how each is opened.

Rounding to a few bits turns a difference of 1e-7 into one of 1e-2, and padding can make such differences. So
only ONNX Runtime's float32 pads. The others batch texts of equal length, so each is computed as it is alone.
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.chunked.cache import cached_folder
from workbench.chunked.parts import Feed
from workbench.chunked.prepared import inspect_model
from workbench.chunked.session import Session
from workbench.chunked.text.fusion import fused_graph
from workbench.chunked.text.model_files import files_key
from workbench.chunked.text.runtimes import ForeignSession, ctranslate2_opener, openvino_opener
from workbench.chunked.text.transformer import Transformer
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.models import int8
from workbench.models.graph_editing import Steps, replace, save
from workbench.models.runtimes import has_bfloat16

PRECISIONS = ("float32", "bfloat16", "int8", "auto")
ONNX_RUNTIME, OPENVINO, CTRANSLATE2 = "ONNX Runtime", "OpenVINO", "CTranslate2"
PACKAGES = {ONNX_RUNTIME: "onnxruntime", OPENVINO: "openvino", CTRANSLATE2: "ctranslate2"}
_ALONE = "a text a call"


class Engine(NamedTuple):
    backend: str
    precision: str
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.backend} {self.precision}" + f", {self.variant}" * bool(self.variant)


FLOAT32 = Engine(ONNX_RUNTIME, "float32")
Ladder = list[Engine]  # each is slower and more careful than the one before, and is tried if that one fails


def ladders(precision: str) -> list[Ladder]:
    """What this machine has for a precision, beside `FLOAT32`."""
    ours = [Engine(ONNX_RUNTIME, "int8", variant) for variant in int8.FORMS]
    if precision == "int8":
        return [ours]
    bfloat16 = [Engine(OPENVINO, "bfloat16", variant) for variant in ("", _ALONE)]
    if precision == "bfloat16":
        return [bfloat16] * has_bfloat16()
    found = [ours]
    if find_spec(PACKAGES[OPENVINO]):
        found += [bfloat16] * has_bfloat16() + [[Engine(OPENVINO, "float32")]]
    return found + [[Engine(CTRANSLATE2, "int8")]] * bool(find_spec(PACKAGES[CTRANSLATE2]))


@dataclass(frozen=True)
class Source:
    """A model's float32 graph, and all else that an engine is made from."""

    transformer: Transformer
    graph: Path
    pad_id: int
    cores: int
    calibration: Callable[[], list[Feed]]
    calibration_key: object

    def open(self, engine: Engine) -> Session:
        has_head = self.transformer.has_head
        if engine.backend == ONNX_RUNTIME:
            fused = fused_graph(self.graph, self.transformer.heads, has_head)
            if engine == FLOAT32:
                return Session(fused, self.cores, pad=self.fills())
            return Session(self._int8_graph(fused, engine.variant), self.cores)
        if engine.backend == OPENVINO:
            graph = fused_graph(self.graph, self.transformer.heads, has_head, is_portable=True)
            opener = openvino_opener(graph, has_head, engine.precision)
        else:
            opener = ctranslate2_opener(self.transformer, self.graph)
        key = [engine, files_key([], [PACKAGES[engine.backend]])]
        return ForeignSession(self.graph, has_head, opener, key, self.cores, engine.variant == _ALONE)

    def fills(self) -> dict[str, int] | None:
        """What each input is padded with, if the graph has a mask."""
        fills = {"input_ids": self.pad_id, "attention_mask": 0, "token_type_ids": 0, "position_ids": 0}
        names = list(inspect_model(self.graph).inputs)
        if "input_ids" not in names or not set(names) <= set(fills):
            raise WorkbenchError(f"{self.graph} takes {', '.join(names)}; we can supply {', '.join(fills)}.")
        return {name: fills[name] for name in names} if "attention_mask" in names else None

    def _int8_graph(self, fused: Path, variant: str) -> Path:
        def build(folder: Path) -> None:
            model = require("onnx", "chunked").load(fused)
            if mask_type := contents.inputs.get("attention_mask"):
                _drop_mask(model, mask_type)
            if not int8.quantize(model, self.calibration(), *int8.FORMS[variant]):
                raise WorkbenchError(f"{self.graph} has no matrix product with float32 weights.")
            save(model, folder / "model.onnx")

        contents = inspect_model(fused)
        files = files_key([*contents.files, Path(__file__), Path(int8.__file__)], [])
        return cached_folder("int8", [files, self.calibration_key, variant], build) / "model.onnx"


def _drop_mask(model: Any, dtype: str) -> None:
    """The mask becomes all ones, and no input."""
    steps = Steps("attention_mask/ones")
    steps.add("Expand", np.ones((), dtype), steps.add("Shape", "input_ids"), output="attention_mask")
    model.graph.input.remove(next(node for node in model.graph.input if node.name == "attention_mask"))
    first = model.graph.node[0]
    replace(model, {first.output[0]: [*steps.nodes, first]})
