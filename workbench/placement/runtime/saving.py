"""A deployed plan as files: a graph for each segment, which `workbench.load_optimized` runs in turn."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workbench.core.extras import require
from workbench.models.graph_editing import save
from workbench.models.saved import PIECES
from workbench.placement.runtime.running import Runner


def write_pieces(runner: Runner, outputs: list[str], inputs: Mapping[str, str], folder: Path) -> None:
    """`inputs` holds the graph's name for each of the call's arrays."""
    folder.mkdir(exist_ok=True)
    pieces: list[dict[str, Any]] = []
    for number, (backend, piece) in enumerate(zip(runner.backends, runner.pieces, strict=True)):
        save(require("onnx", "placement").load(piece.path), folder / f"piece{number}.onnx")
        entry = {"backend": backend.name, "inputs": piece.inputs, "outputs": piece.outputs}
        pieces.append({"file": f"piece{number}.onnx", **entry})
    listed = {"inputs": dict(inputs), "pieces": pieces, "outputs": outputs}
    (folder / PIECES).write_text(json.dumps(listed, indent=1), encoding="utf-8")
