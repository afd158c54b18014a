"""What a policy knows of each node: the paper's features, and ours on costs."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
from scipy.sparse import csgraph

from workbench.core.checks import one_of
from workbench.placement import graphs
from workbench.placement.learning.coarsening import Coarse
from workbench.placement.search.heft import longest_transfer_ms

PAPER_FEATURES = ("type", "degrees", "shape", "fractal", "position")
FEATURES = (*PAPER_FEATURES, "cost")
_DEGREES = 8  # higher ones share the last place
_POSITION_WIDTH = 16


def checked(features: Collection[str]) -> tuple[str, ...]:
    features = (
        [features] if isinstance(features, str) or not isinstance(features, Iterable) else list(features)
    )
    for name in features or [""]:
        one_of("feature", name, FEATURES)
    return tuple(name for name in FEATURES if name in features)


def fractal_dimension(count: int, edges: np.ndarray) -> np.ndarray:
    """The slope of log N(r) on log r, where N(r) other nodes lie within r hops; 0 with under two radii."""
    adjacency, slopes = graphs.adjacency(count, edges), np.zeros(count)
    for first in range(0, count, 256):
        sources = np.arange(first, min(first + 256, count))
        hops = csgraph.shortest_path(adjacency, directed=False, unweighted=True, indices=sources)
        for v, row in zip(sources, hops, strict=True):
            within = np.cumsum(np.bincount(row[np.isfinite(row)].astype(np.int64))[1:])
            if len(within) > 1:
                log_radius = np.log(np.arange(1, len(within) + 1))
                log_radius -= log_radius.mean()
                slopes[v] = log_radius @ np.log(within) / (log_radius @ log_radius)
    return slopes


def position_code(positions: np.ndarray, width: int = _POSITION_WIDTH) -> np.ndarray:
    """PE(p, 2i) = sin(p / 10000^(2i / d)), and PE(p, 2i + 1) the cosine of the same."""
    angles = positions[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(len(positions), width)


def of_structure(coarse: Coarse, features: Collection[str], types: Sequence[str]) -> np.ndarray:
    """The paper's features. A type that is not among `types` has no bit set."""
    problem, count = coarse.problem, coarse.count
    columns = [np.empty((count, 0))]
    if "type" in features:
        columns.append(coarse.mean(np.array(problem.types)[:, None] == np.array(types)))
    if "degrees" in features:
        degrees = (np.bincount(ends, minlength=count) for ends in coarse.edges.T)
        columns += [np.eye(_DEGREES)[np.minimum(degree, _DEGREES - 1)] for degree in degrees]
    if "shape" in features:
        last = np.zeros(count, np.int64)
        np.maximum.at(last, coarse.node_of, np.arange(len(coarse.node_of)))
        sizes = np.array([(*problem.shapes[v], 0, 0, 0, 0)[:4] for v in last], dtype=float)
        columns.append(np.log1p(sizes) / 4)  # raw sizes would drown the rest
    if "fractal" in features:
        columns.append(fractal_dimension(count, coarse.edges)[:, None])
    if "position" in features:
        columns.append(position_code(np.arange(count)))
    return np.hstack(columns)


def blocks_of(count: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each node's block, and whether it is the cut that ends one."""
    is_cut = graphs.cut_points(count, edges)
    return np.cumsum(is_cut) - is_cut, is_cut


def of_costs(coarse: Coarse) -> np.ndarray:
    """Ratios only, so that a policy carries over to faster and slower machines."""
    problem, allowed = coarse.problem, np.isfinite(coarse.cost_ms)
    mean_ms = coarse.cost_ms.mean(axis=1, where=allowed)
    tiny_ms = 0.01 * mean_ms.mean() + 1e-12
    cost_ms = np.where(allowed, coarse.cost_ms, 4 * mean_ms[:, None]) + tiny_ms
    mean_ms = mean_ms + tiny_ms
    block, is_cut = blocks_of(coarse.count, coarse.edges)
    block_ms = graphs.sum_by(block, cost_ms)[block]
    block_mean_ms = block_ms.mean(axis=1)

    above, below = np.zeros(coarse.count), np.zeros(coarse.count)  # longest paths within the block
    inner = coarse.edges[block[coarse.edges[:, 0]] == block[coarse.edges[:, 1]]].tolist()
    for parent, child in inner:
        above[child] = max(above[child], above[parent] + mean_ms[parent])
    for parent, child in reversed(inner):
        below[parent] = max(below[parent], below[child] + mean_ms[child])
    transfer_ms = np.zeros(coarse.count)
    np.maximum.at(transfer_ms, coarse.node_of, longest_transfer_ms(problem))
    size = graphs.sum_by(coarse.node_of, problem.operator_bytes)
    return np.column_stack(
        [
            2 * np.log(cost_ms / mean_ms[:, None]).clip(-2, 2),
            3 * np.log(block_ms / block_mean_ms[:, None]).clip(-2, 2),
            np.minimum(size[:, None] / np.maximum(problem.memory_bytes, 1), 1),
            np.log(mean_ms / mean_ms.mean()) / 2,
            transfer_ms / (transfer_ms + mean_ms),
            *(3 * path_ms / block_mean_ms for path_ms in (mean_ms, above, below)),
            is_cut,
        ]
    )
