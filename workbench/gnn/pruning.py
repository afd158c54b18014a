"""Dropping the trees that cannot win on any graph at any widths."""

import itertools
from collections import Counter

import numpy as np

from workbench.gnn.trees import Node

_MOST_ORDERED_WIDTHS = 5  # 120 orders; past that, widths are not compared with each other
Item = tuple[str, str]  # a primitive, and the width that its cost grows with


def _items(tree: Node) -> Counter[Item]:
    items: Counter[Item] = Counter()
    for node in tree.walk():
        heads = " by head" if node.per_head else ""
        if node.op in ("gemm", "fold"):
            items[f"{node.op} {node.args[0].width} {node.width}{heads}", ""] += 1
        elif node.kind == "features" and node.op != "leaf":
            items[node.op + heads, node.width] += 1
            if node.op == "spmm" and node.args[0].weighted:
                items["values read", ""] += 1
        elif node.op != "leaf":
            items[node.op, ""] += 1
    return items


def prune(trees: list[Node]) -> list[Node]:
    """Keep a tree if, for some order of the widths, no other does a subset of its work on operands no wider.

    Of trees that do the same work, the first stays.
    """
    counts = [_items(tree) for tree in trees]
    widths = sorted({width for items in counts for _, width in items} - {""})
    keys = sorted({(name, width) for items in counts for name, _ in items for width in ["", *widths]})
    exact = np.array([[items[key] for key in keys] for items in counts]).reshape(len(trees), len(keys))
    orders = itertools.permutations(widths) if len(widths) <= _MOST_ORDERED_WIDTHS else [()]
    kept = {index for order in orders for index in _undominated(exact @ _at_least_as_wide(keys, order))}
    return [trees[index] for index in sorted(kept)]


def _at_least_as_wide(keys: list[Item], order: tuple[str, ...]) -> np.ndarray:
    """Turns counts of primitives at each width into counts at that width or a greater one."""
    rank = {width: position for position, width in enumerate(order)}

    def counts_toward(item: Item, bound: Item) -> bool:
        both_ranked = item[1] in rank and bound[1] in rank
        return item == bound or (item[0] == bound[0] and both_ranked and rank[item[1]] > rank[bound[1]])

    return np.array([[counts_toward(item, bound) for bound in keys] for item in keys], int).reshape(
        len(keys), len(keys)
    )


def _undominated(work: np.ndarray) -> list[int]:
    front: list[int] = []
    for index in np.argsort(work.sum(axis=1), kind="stable"):
        if not (work[front] <= work[index]).all(axis=1).any():
            front.append(int(index))
    return front
