"""Association trees, and the rules that label a grouping with a primitive."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from workbench.gnn.ir import SCORE_WIDTH, Leaf

GRAPH_KINDS = ("sparse", "diagonal")


@dataclass(frozen=True, eq=False)
class Node:
    """An operand (`op` is "leaf") or a primitive. Nodes of equal `text` are one common sub-expression."""

    op: str
    text: str
    kind: str  # as a `Leaf`'s, or attention; a scalar is a diagonal
    args: tuple[Node, ...] = field(default=(), repr=False)
    depth: str = ""
    width: str = ""
    weighted: bool = False
    per_head: bool = False
    on_targets: bool = False
    is_scalar: bool = False  # of a leaf

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Node) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    def walk(self) -> list[Node]:
        """Each distinct node once, after its arguments."""
        seen: dict[Node, None] = {}

        def visit(node: Node) -> None:
            if node not in seen:
                for arg in node.args:
                    visit(arg)
                seen[node] = None

        visit(self)
        return list(seen)


def leaf_node(leaf: Leaf) -> Node:
    is_scalar = leaf.kind in ("scalar", "number")
    return Node(
        "leaf",
        leaf.name,
        "diagonal" if is_scalar else leaf.kind,
        (),
        leaf.depth,
        leaf.width,
        leaf.weighted,
        leaf.per_head,
        leaf.on_targets,
        is_scalar,
    )


def _made(op: str, like: Node, args: tuple[Node, ...], joint: str = " ") -> Node:
    return replace(like, op=op, args=args, text=f"({joint.join(arg.text for arg in args)})")


def multiply(left: Node, right: Node) -> Node | None:
    """The product of two neighbours in a chain, or None where no primitive computes it."""
    pair = (left, right)
    match left.kind, right.kind:
        case "diagonal", "features":
            return _made("scale", right, pair)
        case "sparse", "features":
            return replace(_made("spmm", right, pair), on_targets=True)
        case "attention", "features" if left.per_head or not right.per_head:
            return replace(_made("attend", right, pair), on_targets=True, per_head=left.per_head)
        case "features", "weight" if left.width == right.depth and (right.per_head or not left.per_head):
            return replace(_made("gemm", left, pair), width=right.width, per_head=right.per_head)
        case "weight", "weight" if left.width == right.depth and left.per_head == right.per_head:
            return replace(_made("fold", left, pair), width=right.width)
    return None


def join_diagonals(left: Node, right: Node) -> Node:
    return _made("diagonal product", left, (left, right))


def sddmm(left: Node | None, matrix: Node, right: Node | None) -> Node:
    """A sparse matrix with the diagonals beside it multiplied in."""
    args = tuple(node for node in (left, matrix, right) if node is not None)
    return replace(_made("sddmm", matrix, args), weighted=True) if len(args) > 1 else matrix


def add(left: Node, right: Node) -> Node | None:
    if {left.kind, right.kind} == set(GRAPH_KINDS):
        diagonal, matrix = sorted((left, right), key=lambda node: node.kind)
        return replace(_made("merge", matrix, (diagonal, matrix), " + "), weighted=True)
    same_shape = (left.kind, left.depth, left.width, left.per_head) == (
        right.kind,
        right.depth,
        right.width,
        right.per_head,
    )
    if not same_shape or left.kind in ("sparse", "attention"):
        return None
    return replace(_made("add", left, (left, right), " + "), on_targets=left.on_targets or right.on_targets)


def apply(function: str, args: tuple[Node, ...]) -> Node | None:
    if function == "multiply":
        summed = add(*args)
        return _made(function, summed, args, " * ") if summed and summed.kind == "features" else None
    text = f"{function}({', '.join(unbracketed(arg) for arg in args)})"
    if function != "attention":
        return replace(args[0], op=function, args=args, text=text) if args[0].kind == "features" else None
    graph, scores = args
    if (graph.kind, scores.kind, scores.width) != ("sparse", "features", SCORE_WIDTH):
        return None
    return Node("attention", text, "attention", args, per_head=scores.per_head)


def unbracketed(node: Node) -> str:
    return node.text[1:-1] if node.text.startswith("(") else node.text
