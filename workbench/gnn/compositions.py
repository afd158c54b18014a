"""A layer's candidate compositions: the offline half of SENSEi."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from workbench.gnn import pruning
from workbench.gnn.binding import run_on_tensors
from workbench.gnn.enumeration import enumerate_trees
from workbench.gnn.ir import Expression
from workbench.gnn.steps import Step, lower
from workbench.gnn.trees import Node, unbracketed


@dataclass(frozen=True, eq=False, repr=False)
class Candidate:
    """One way to compute an expression."""

    tree: Node
    predicted_ms: float | None = None  # as `gnn.candidates` gives it

    @property
    def text(self) -> str:
        """The expression with its brackets."""
        return unbracketed(self.tree)

    @property
    def primitives(self) -> dict[str, int]:
        """How often each primitive runs, counting a common sub-expression once."""
        return dict(Counter(node.op for node in self.tree.walk() if node.op not in ("leaf", "attention")))

    @cached_property
    def name(self) -> str:
        """What sets it apart, in words. Candidates may share a name."""
        return ", ".join(_traits(self.tree.walk())) or "plain"

    def run(self, **operands: Any) -> Tensor:
        """Compute it, with gradients, on operands given by name.

        An adjacency is a torch sparse matrix, a diagonal is a vector, a scalar is a number or a tensor of
        one, and features and weights are matrices. The graph is sorted afresh at each call.
        """
        return run_on_tensors(self.tree, self.steps, operands)

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        return lower(self.tree)

    def __repr__(self) -> str:
        cost = "" if self.predicted_ms is None else f", predicted {self.predicted_ms:.3g} ms"
        return f"<{self.name}: {self.text}{cost}>"


def derived(expression: Expression, prune: bool = True) -> list[Candidate]:
    trees = enumerate_trees(expression, pruning.prune) if prune else enumerate_trees(expression)
    return [Candidate(tree) for tree in trees]


@cache
def candidates_of(layer: Callable[..., Expression], *options: Any) -> tuple[Candidate, ...]:
    """The pruned candidates of a built-in layer, derived once."""
    return tuple(derived(layer(*options)))


def _traits(nodes: list[Node]) -> list[str]:
    ops = {node.op for node in nodes}
    aggregated = [node.args[1] for node in nodes if node.op in ("spmm", "attend")]
    transformed = {any(inner.op == "gemm" for inner in operand.walk()) for operand in aggregated}
    if "attend" in ops:
        if "fold" in ops:
            return ["folded", "reuse"] if True in transformed else ["folded"]
        return ["reuse" if True in transformed else "recompute"]
    scaled = [node.args[1] for node in nodes if node.op == "scale"]
    is_dynamic = any(operand.op == "scale" for operand in aggregated) or any(
        inner.op == "spmm" for operand in scaled for inner in operand.walk()
    )
    traits = []
    if "sddmm" in ops:
        traits.append("half precomputed" if is_dynamic else "precomputed")
    elif is_dynamic or any(inner.op == "scale" for operand in aggregated for inner in operand.walk()):
        traits.append("dynamic")
    if "merge" in ops:
        traits.append("self term merged")
    if aggregated and "gemm" in ops:
        order = (
            "transform between" if len(transformed) > 1 else "transform first" if True in transformed else ""
        )
        traits.append(order or "aggregate first")
    return traits
