"""Turning a tree into a list of steps, with scalings and sums fused into the products beside them."""

from collections import Counter
from dataclasses import dataclass, replace

from workbench.gnn.trees import Node

_PRODUCTS = ("spmm", "gemm")


@dataclass(frozen=True)
class Step:
    """`result = diag(left) op(operand, diag(right) x) + diag(own) x + addend`; most parts are optional."""

    op: str  # spmm, gemm, attend, scale, add, multiply or an activation
    result: Node
    x: Node
    operand: Node | None = None  # the sparse matrix, the weight, the attention or the other factor
    left: Node | None = None
    right: Node | None = None
    own: Node | None = None
    addend: Node | None = None
    frees: tuple[str, ...] = ()  # intermediate results that no later step reads

    @property
    def inputs(self) -> list[Node]:
        """The node features that it reads."""
        scores = self.operand.args[1] if self.op == "attend" and self.operand else None
        factor = self.operand if self.op == "multiply" else None
        return [node for node in (self.x, self.addend, scores, factor) if node is not None]


def lower(tree: Node) -> tuple[Step, ...]:
    uses = Counter(arg for node in tree.walk() for arg in node.args)
    steps: dict[Node, Step] = {}

    def visit(node: Node) -> None:
        if node.op != "leaf" and node not in steps:
            step = _step_for(node, uses)
            for needed in step.inputs:
                visit(needed)
            steps[node] = step

    visit(tree)
    last_reader = {node: step for step in steps.values() for node in step.inputs if node in steps}
    return tuple(
        replace(step, frees=tuple(node.text for node, reader in last_reader.items() if reader is step))
        for step in steps.values()
    )


def _step_for(node: Node, uses: Counter[Node]) -> Step:
    def is_private(inner: Node, *ops: str) -> bool:
        return inner.op in ops and uses[inner] == 1

    def loose_scaling(x: Node) -> tuple[Node | None, Node]:
        """A scaling of `x` that the product below it cannot take, and what it scales."""
        if is_private(x, "scale") and not is_private(x.args[1], *_PRODUCTS):
            return x.args[0], x.args[1]
        return None, x

    match node.op, node.args:
        case "spmm", (matrix, x):
            right, x = loose_scaling(x)
            return Step("spmm", node, x, matrix, right=right)
        case "gemm", (x, weight):
            left, x = loose_scaling(x)
            return Step("gemm", node, x, weight, left=left)
        case "attend", (attention, x):
            return Step("attend", node, x, attention)
        case "multiply", (x, factor):
            return Step("multiply", node, x, factor)
        case "scale", (diagonal, x):
            if is_private(x, *_PRODUCTS) and (inner := _step_for(x, uses)).left is None:
                return replace(inner, result=node, left=diagonal)
            return Step("scale", node, x, left=diagonal)
        case "add", (first, second):
            for term, other in ((second, first), (first, second)):
                if is_private(term, "scale", *_PRODUCTS) and (inner := _step_for(term, uses)).op in _PRODUCTS:
                    if inner.op == "spmm" and is_private(other, "scale") and other.args[1] == inner.x:
                        return replace(inner, result=node, own=other.args[0])
                    return replace(inner, result=node, addend=other)
            return Step("add", node, first, addend=second)
    return Step(node.op, node, node.args[0])
