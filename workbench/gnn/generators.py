"""Generated graphs. Each is undirected: every edge is there in both directions, once."""

import math

import numpy as np
import torch
from torch import Tensor

from workbench.core.errors import WorkbenchError

MOST_GENERATED_EDGES = 400_000_000


def _require_size(edges: float) -> None:
    if edges > MOST_GENERATED_EDGES:
        raise WorkbenchError(
            f"That graph would have {edges:.3g} edges; the limit is {MOST_GENERATED_EDGES:,}."
        )


def _undirected(sources: np.ndarray, targets: np.ndarray, nodes: int) -> tuple[Tensor, int]:
    apart = sources != targets
    sources, targets = sources[apart].astype(np.int64), targets[apart].astype(np.int64)
    codes = np.sort(np.concatenate([sources * nodes + targets, targets * nodes + sources]))
    codes = codes[np.diff(codes, prepend=-1) > 0]
    return torch.from_numpy(np.stack(np.divmod(codes, nodes))), nodes


def mycielski(order: int, *, seed: int = 0) -> tuple[Tensor, int]:
    """Mycielski's graph of that chromatic number, as SuiteSparse's `mycielskian<order>`. It is very dense."""
    if order < 2:
        raise WorkbenchError(f"A Mycielski graph's order starts at 2, not {order}.")
    _require_size(7 * 3.0 ** (min(order, 99) - 2))
    sources, targets, nodes = np.array([0]), np.array([1]), 2
    for _ in range(order - 2):
        shadows = np.arange(nodes, 2 * nodes)
        sources, targets = (
            np.concatenate([sources, sources, targets, shadows]),
            np.concatenate([targets, targets + nodes, sources + nodes, np.full(nodes, 2 * nodes)]),
        )
        nodes = 2 * nodes + 1
    return _undirected(sources, targets, nodes)


def power_law(nodes: int, mean_degree: int = 16, *, seed: int = 0) -> tuple[Tensor, int]:
    """Chung and Lu's model with degree exponent 2.5, in random node order. Repeated edges merge."""
    _require_size(nodes * max(mean_degree, 1))
    rng = np.random.default_rng(seed)
    ranks = (nodes * rng.random((2, nodes * mean_degree // 2)) ** 3).astype(np.int64)
    sources, targets = rng.permutation(nodes)[ranks]
    return _undirected(sources, targets, nodes)


def road(nodes: int, *, seed: int = 0) -> tuple[Tensor, int]:
    """A grid with four streets in ten removed: low, even degrees and neighbours close in number."""
    _require_size(4 * nodes)
    side, crossings = math.isqrt(nodes), np.arange(nodes)
    east = crossings[crossings % side != side - 1]
    sources, targets = np.concatenate([east, crossings]), np.concatenate([east + 1, crossings + side])
    built = (targets < nodes) & (np.random.default_rng(seed).random(len(sources)) < 0.6)
    return _undirected(sources[built], targets[built], nodes)
