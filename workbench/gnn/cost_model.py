"""The predicted time of one primitive: an analytic estimate, corrected by boosted trees once calibrated."""

from __future__ import annotations

import json
import math
import os
import warnings
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.files import cache_folder, write_atomically
from workbench.core.machine import machine_facts
from workbench.gnn.graph_features import GraphFeatures
from workbench.gnn.kernels.simd import HAS_FMA256, LANES

FORMAT = 1
NO_GRAPH = GraphFeatures(0, 0, 0)


class Work(NamedTuple):
    """One run of a primitive. A GEMM is `heads` products of rows x depth by depth x width."""

    primitive: str
    rows: float
    width: int
    depth: int = 0
    heads: int = 1
    graph: GraphFeatures = NO_GRAPH
    weighted: bool = False
    gathers_scale: bool = False
    density: float = 1.0


# Round figures for one core of a recent server. Only their ratios matter.
_CALL_NS = 10_000
_FLOP_NS = 0.012
_STREAMED_FLOAT_NS = 0.25
_GATHERED_LINE_NS = 1.5
_ENTRY_NS = 0.8
_ROW_ENTRIES = 4


@cache
def _blas_flop_ns() -> float:
    """MKL is at its best on Intel's processors, and our tiles are written for wide x86 vectors."""
    is_intel = machine_facts()["cpu_model"].startswith("GenuineIntel")
    return _FLOP_NS * (0.4 if not HAS_FMA256 else 0.85 if is_intel else 1.2)


def analytic_ns(work: Work, threads: int) -> float:
    rows, width, depth, entries = work.rows, work.width, work.depth, work.graph.entries
    lines = math.ceil(width / 16)
    gathering = (entries + _ROW_ENTRIES * rows) * (_ENTRY_NS + lines * _GATHERED_LINE_NS)
    written = rows * width * _STREAMED_FLOAT_NS
    match work.primitive.removesuffix(" gradient"):
        case "spmm":
            ns = gathering + written + entries * _ENTRY_NS * (0.2 * work.weighted + 0.6 * work.gathers_scale)
        case "entry dots":
            ns = gathering + entries * _ENTRY_NS
        case "attention":  # the gradient is that of the scores; the features' is an SpMM
            ns = gathering + written + 3 * _ENTRY_NS * (entries + _ROW_ENTRIES * rows)
        case "tiled":
            padded = LANES if width <= LANES else math.ceil(width / (2 * LANES)) * 2 * LANES
            ns = rows * depth * (2 * padded * _FLOP_NS + _STREAMED_FLOAT_NS / 4) + written / 2
        case "blas":
            ns = rows * depth * (2 * max(width, 16) * _blas_flop_ns() + _STREAMED_FLOAT_NS) + 2 * written
        case "skip zeros":
            ns = (
                rows * depth * (_STREAMED_FLOAT_NS / 2 + work.density * (2 * _ENTRY_NS + lines * 0.5))
                + written
            )
        case "elementwise":
            ns = 3 * written
        case "entry scaling":
            ns = (entries + _ROW_ENTRIES * rows) * 2 * _ENTRY_NS
        case "sort":
            ns = (entries + rows) * 12 * _ENTRY_NS * threads
        case _:
            raise ValueError(work.primitive)
    return _CALL_NS + work.heads * ns / threads


def feature_vector(work: Work) -> list[float]:
    """What the trees split on. Saved models index into it, so only ever append."""
    graph, columns = work.graph, work.heads * work.width
    sizes = (work.rows, work.width, work.depth, work.heads, graph.entries, graph.entries / max(work.rows, 1))
    volumes = (work.rows * columns, work.rows * work.depth * work.heads, graph.sources * columns)
    shape = (graph.largest_degree, graph.degree_variation, graph.empty_share, graph.distance, work.density)
    return [*sizes, *volumes, *shape, work.weighted, work.gathers_scale, work.width % (2 * LANES)]


@dataclass(frozen=True, eq=False)
class Forest:
    """Boosted trees as flat arrays: stored without pickle, and quick to ask about one input.

    A leaf is its own left and right child.
    """

    offset: float
    depth: int
    roots: np.ndarray
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    right: np.ndarray
    value: np.ndarray

    def predict(self, features: list[float]) -> float:
        inputs, nodes = np.asarray(features, np.float32), self.roots
        for _ in range(self.depth):
            nodes = np.where(
                inputs[self.feature[nodes]] <= self.threshold[nodes], self.left[nodes], self.right[nodes]
            )
        return self.offset + float(self.value[nodes].sum())


@dataclass(frozen=True, eq=False)
class CostModel:
    """For each primitive, trees that predict log(measured / analytic), which keeps far-off sizes sane."""

    forests: dict[str, Forest] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return "learned" if self.forests else "analytic"

    def predict_ms(self, work: Work, threads: int) -> float:
        forest = self.forests.get(work.primitive)
        return (
            1e-6
            * analytic_ns(work, threads)
            * (math.exp(forest.predict(feature_vector(work))) if forest else 1)
        )


ANALYTIC = CostModel()
_loaded: dict[str | None, CostModel] = {}


def _model_path() -> Path:
    return cache_folder() / "gnn" / f"cost-model-{machine_facts()['id']}.json"


def save_for_this_machine(model: CostModel) -> None:
    forests = {name: vars(forest) for name, forest in model.forests.items()}
    write_atomically(
        _model_path(), json.dumps({"format": FORMAT, "forests": forests}, default=np.ndarray.tolist)
    )
    _loaded[os.environ.get("WORKBENCH_CACHE")] = model


def this_machines_model() -> CostModel:
    """The calibrated model if there is one, else the analytic."""
    cache_setting = os.environ.get("WORKBENCH_CACHE")
    if cache_setting not in _loaded:
        _loaded[cache_setting] = read_model(_model_path())
    return _loaded[cache_setting]


def read_model(path: Path) -> CostModel:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"format {stored['format']}")
        return CostModel({name: _forest(parts) for name, parts in stored["forests"].items()})
    except FileNotFoundError:
        return ANALYTIC
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        warnings.warn(f"{path} cannot be used ({error!r}); run gnn.calibrate() again.", stacklevel=2)
        return ANALYTIC


def _forest(parts: dict[str, Any]) -> Forest:
    arrays: dict[str, Any] = {name: np.array(part) for name, part in parts.items() if isinstance(part, list)}
    forest = Forest(**{**parts, **arrays})
    nodes = np.concatenate([forest.roots, forest.left, forest.right])
    # Follow every index once, so that damage raises here and not in the middle of a user's model.
    inputs = feature_vector(Work("spmm", 1, 1))
    (np.asarray(inputs)[forest.feature[nodes]] + forest.threshold[nodes] + forest.value[nodes]).sum()
    forest.predict(inputs)
    return forest
