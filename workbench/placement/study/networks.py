"""The paper's three networks with its inputs, as ONNX files, exported once and kept in the cache."""

import json
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core import provenance
from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.core.files import PACKAGE_FOLDER, cache_folder, sha256_of, write_atomically
from workbench.models.calls import Call
from workbench.models.hub import ModelUnavailableError, model_folder
from workbench.placement.runtime.onnx_model import OnnxModel
from workbench.placement.study.ir_graph import IrGraph, converted

INCEPTION, RESNET, BERT, MINIATURE = "Inception-V3", "ResNet-50", "BERT-base", "miniature Inception"
_HUB_IDS = {RESNET: "microsoft/resnet-50", BERT: "google-bert/bert-base-uncased"}
# The authors' code feeds Inception-V3 both sizes. Only at 224 can their CPU have taken the published time.
INCEPTION_299 = "Inception-V3 at 299 pixels"
_IMAGE_SIDES = {INCEPTION: 224, INCEPTION_299: 299, RESNET: 224, MINIATURE: 64}
_SENTENCE = (101, 7592, 1010, 2026, 3899, 2003, 10140, 102)  # the tokens of "Hello, my dog is cute"


@dataclass(frozen=True)
class Network:
    name: str
    weights: str  # real or generated
    path: Path
    graph: IrGraph

    @property
    def inputs(self) -> tuple[np.ndarray, ...]:
        return _inputs(self.name)

    @cached_property
    def model(self) -> OnnxModel:
        return OnnxModel(self.path, self.name)


def _inputs(name: str) -> tuple[np.ndarray, ...]:
    rng = np.random.default_rng(0)
    if name == BERT:
        return np.array([_SENTENCE]), np.ones((1, len(_SENTENCE)), np.int64)
    return (rng.standard_normal((1, 3, _IMAGE_SIDES[name], _IMAGE_SIDES[name]), np.float32),)


def network(name: str, pretrained: bool) -> Network:
    """With trained weights if they are asked for and can be had. They do not affect the times."""
    if pretrained and name in _HUB_IDS:
        if found := _cached(name, "real"):
            return found
        try:
            return _export(name, "real", model_folder(_HUB_IDS[name]))
        except ModelUnavailableError as error:
            print(f"Using generated weights. {error}", file=sys.stderr)
    return _cached(name, "generated") or _export(name, "generated", None)


def _path(name: str, weights: str) -> Path:
    packages = ["torch", "openvino", *["transformers"] * (name in _HUB_IDS)]
    sources = [
        Path(__file__),
        Path(__file__).with_name("ir_graph.py"),
        *(PACKAGE_FOLDER / "models" / file for file in ("inception.py", "stand_ins.py")),
    ]
    try:
        key = [*map(sha256_of, sources), *map(metadata.version, packages)]
    except metadata.PackageNotFoundError as error:
        require(error.name, "placement")  # says how to install it
        raise
    return cache_folder() / "placement" / f"{name}-{weights}-{provenance.hash_of(key)[:12]}.onnx"


def _cached(name: str, weights: str) -> Network | None:
    path = _path(name, weights)
    with suppress(OSError, ValueError, KeyError):
        facts = json.loads(path.with_suffix(".json").read_bytes())
        if sha256_of(path) == facts["sha256"]:
            return Network(name, weights, path, IrGraph.of_rows(facts["graph"]))
    return None


def _export(name: str, weights: str, folder: Path | None) -> Network:
    import torch

    from workbench.models.onnx_export import export

    path = _path(name, weights)
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        draft = Path(scratch) / "model.onnx"
        export(_module(name, folder), Call(_inputs(name), {}), draft)
        graph = converted(draft)
        facts = {"sha256": sha256_of(draft), "graph": graph.nodes}
        for stale in path.parent.glob(f"{name}-{weights}-*"):
            stale.unlink(missing_ok=True)
        try:
            write_atomically(path, draft.read_bytes())
        except WorkbenchError as error:
            raise WorkbenchError(f"{error} Point WORKBENCH_CACHE at a folder with 1 GB of room.") from None
    write_atomically(path.with_suffix(".json"), json.dumps(facts))
    return Network(name, weights, path, graph)


def _module(name: str, folder: Path | None) -> Any:
    import torch

    from workbench.models import inception, stand_ins

    if name == BERT:
        module = stand_ins.architecture("BERT", folder, attn_implementation="eager", use_cache=False)
    elif name == RESNET:
        module = stand_ins.architecture(RESNET, folder)
    elif name in (INCEPTION, INCEPTION_299):
        module = torch.nn.Sequential(inception.ChannelScaling(), inception.inception_v3())
    else:
        module = inception.miniature()
    if folder:
        return module
    with torch.no_grad():  # equal or zero vectors would be merged or dropped, unlike trained ones
        for vector in (parameter for parameter in module.parameters() if parameter.ndim == 1):
            vector += 0.02 * torch.randn_like(vector)
    return module
