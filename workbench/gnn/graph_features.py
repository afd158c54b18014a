"""What the cost models know of a graph."""

import math
from typing import NamedTuple

import numpy as np

from workbench.gnn.pattern import Pattern

_SAMPLED_ENTRIES = 128


def rounded(value: float, steps_per_doubling: int = 4) -> float:
    """To a geometric grid, so that similar mini-batches share one decision."""
    return 2 ** (round(steps_per_doubling * math.log2(value)) / steps_per_doubling) if value > 0 else 0.0


class GraphFeatures(NamedTuple):
    targets: float
    sources: float
    entries: float
    largest_degree: float = 0.0
    degree_variation: float = 0.0  # standard deviation over mean
    empty_share: float = 0.0
    distance: float = 0.0  # mean |target - source| over the nodes: small where neighbours lie close in memory


def graph_features(pattern: Pattern) -> GraphFeatures:
    targets, sources = pattern.shape
    if not pattern.entries:
        return GraphFeatures(rounded(targets), rounded(sources), 0.0, empty_share=1.0)
    indptr, degrees = pattern.indptr.cpu().numpy(), pattern.degrees.cpu().numpy()
    step = max(1, pattern.entries // _SAMPLED_ENTRIES)
    rows = np.searchsorted(indptr, np.arange(0, pattern.entries, step, dtype=np.int32), side="right") - 1
    distance = np.abs(pattern.columns[::step].cpu().numpy() - rows).mean() / max(pattern.shape)
    return GraphFeatures(
        rounded(targets),
        rounded(sources),
        rounded(pattern.entries),
        rounded(degrees.max(), 1),
        rounded(degrees.std() * targets / pattern.entries, 1),
        round(1 - int(np.count_nonzero(degrees)) / targets, 1),
        rounded(distance, 1),
    )
