"""Plain graph routines. Nodes are numbers from 0, and edges an array of (parent, child) rows."""

import heapq

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


def grouped(keys: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """(start, values), with the values of key k at start[k]:start[k + 1]."""
    start = np.concatenate([[0], np.cumsum(np.bincount(keys, minlength=count))])
    return start.astype(np.int64), values[np.argsort(keys, kind="stable")].astype(np.int64)


def distinct_edges(edges: np.ndarray) -> np.ndarray:
    """Without repeats and self-loops."""
    edges = np.asarray(edges, dtype=np.int64).reshape(-1, 2)
    return np.unique(edges[edges[:, 0] != edges[:, 1]], axis=0)


def adjacency(count: int, edges: np.ndarray) -> sparse.csr_matrix:
    return sparse.coo_matrix((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), shape=(count, count)).tocsr()


def numbered_by_first(labels: np.ndarray) -> np.ndarray:
    """The same partition, with its parts numbered as they first appear."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse].astype(np.int64)


def first_of_each(labels: np.ndarray, order: np.ndarray | None = None) -> np.ndarray:
    """For each label, the first node that has it: by number, or in `order`."""
    order = np.arange(len(labels)) if order is None else order
    return order[np.unique(labels[order], return_index=True)[1]]


def components(count: int, edges: np.ndarray, connection: str = "weak") -> np.ndarray:
    return numbered_by_first(csgraph.connected_components(adjacency(count, edges), connection=connection)[1])


def sum_by(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The rows of `values`, added up by label."""
    sums = np.zeros((labels.max() + 1, *values.shape[1:]))
    np.add.at(sums, labels, values)
    return sums


def topological_order(
    count: int, edges: np.ndarray, priority: np.ndarray | None = None, depth_first: bool = False
) -> np.ndarray:
    """Of the nodes that are ready, the lowest priority (or number) goes first, or else the newest.

    Nodes on a cycle, and those behind one, are left out.
    """
    start, children = (part.tolist() for part in grouped(edges[:, 0], edges[:, 1], count))
    waiting = np.bincount(edges[:, 1], minlength=count).tolist()
    keys = list(range(count)) if priority is None else priority.tolist()
    ready = sorted((0, keys[node], node) for node in range(count) if not waiting[node])
    order: list[int] = []
    while ready:
        node = heapq.heappop(ready)[2]
        order.append(node)
        for child in children[start[node] : start[node + 1]]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, (-len(order) if depth_first else 0, keys[child], child))
    return np.array(order, dtype=np.int64)


def find_cycle(edges: np.ndarray, ordered: np.ndarray) -> list[int]:
    """A cycle among the nodes that `topological_order` left out, with its first node again at the end."""
    parent_of = {int(child): int(parent) for parent, child in edges[~np.isin(edges[:, 0], ordered)]}
    node, path = next(iter(parent_of)), dict[int, int]()
    while node not in path:
        path[node] = len(path)
        node = parent_of[node]
    return [node, *reversed(list(path)[path[node] :])]


def cut_points(count: int, edges: np.ndarray) -> np.ndarray:
    """Whether each node of a sorted graph follows all earlier ones and precedes all later ones."""
    first_child, last_parent = np.full(count, count), np.full(count, -1)
    np.minimum.at(first_child, edges[:, 0], edges[:, 1])
    np.maximum.at(last_parent, edges[:, 1], edges[:, 0])
    before = np.concatenate([[0], np.maximum.accumulate(first_child)[:-1]])
    after = np.concatenate([np.minimum.accumulate(last_parent[::-1])[::-1][1:], [count]])
    return (before <= np.arange(count)) & (after >= np.arange(count))


def ancestors(count: int, edges: np.ndarray) -> np.ndarray:
    """[v, u] says whether u leads to v, in a sorted graph."""
    reached = np.zeros((count, count), dtype=bool)
    for parent, child in edges[np.argsort(edges[:, 1], kind="stable")]:
        reached[child] |= reached[parent]
        reached[child, parent] = True
    return reached


def side_by_side(parts: list[tuple[int, np.ndarray]]) -> np.ndarray:
    """The edges of several (node count, edges) graphs as one."""
    firsts = np.cumsum([0, *(count for count, _ in parts)])
    return np.concatenate([edges + first for (_, edges), first in zip(parts, firsts, strict=False)])
