"""The matrix IR. Write a layer with `@`, `+`, `-` and `*`, for `gnn.candidates` or `gnn.layer`.

    A, D = ir.adjacency("A"), ir.diagonal("D")
    layer = D @ A @ D @ ir.features("H") @ ir.weight("W")

A product keeps no brackets, so the order in which it was written does not matter. Widths are names.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from workbench.core.checks import one_of
from workbench.core.errors import WorkbenchError

__all__ = ["Expression", "activation", "adjacency", "attention", "diagonal", "features", "scalar", "weight"]

ACTIVATIONS = ("relu", "leaky_relu", "elu", "gelu", "silu", "tanh", "sigmoid")
SCORE_WIDTH = "2"


class Expression:
    """A matrix expression. Get one from the functions of `gnn.ir`; operators build larger ones.

    `@` is the matrix product, and `+` and `-` join terms of one shape. `*` multiplies by a number or a
    `scalar`, or multiplies two feature matrices entry by entry.

    Example:
        >>> from workbench.gnn import ir
        >>> A, H = ir.adjacency("A"), ir.features("H")
        >>> print((A @ H + H) @ ir.weight("W"))
        (A H + H) W
        >>> print(0.9 * A @ H - H * H)
        0.9 A H + -1 (H * H)
    """

    def __matmul__(self, other: Expression) -> Expression:
        return product(self, _checked(other))

    def __add__(self, other: Expression | float) -> Expression:
        return total(self, _beside(self, other))

    def __radd__(self, other: float) -> Expression:
        return total(_beside(self, other), self)

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Expression | float) -> Expression:
        return self + -_beside(self, other)

    def __rsub__(self, other: float) -> Expression:
        return _beside(self, other) + -self

    def __mul__(self, other: Expression | float) -> Expression:
        factor = number(other) if isinstance(other, Real) else _checked(other)
        if is_scalar(factor) or is_scalar(self):
            return product(*scalars_first((*factors_of(factor), *factors_of(self))))
        return Barrier("multiply", (self, factor))

    __rmul__ = __mul__

    def __truediv__(self, other: float) -> Expression:
        if not isinstance(other, Real) or other == 0:
            raise WorkbenchError(
                f"An expression can be divided only by a number other than 0, not by {other}."
            )
        return self * (1 / other)


@dataclass(frozen=True)
class Leaf(Expression):
    name: str
    kind: str  # sparse, diagonal, features, weight, scalar, or number, whose name is its value
    depth: str = ""  # a weight's rows
    width: str = ""
    weighted: bool = False
    per_head: bool = False
    on_targets: bool = False

    def __post_init__(self) -> None:
        if self.kind != "number" and not (isinstance(self.name, str) and self.name.isidentifier()):
            raise WorkbenchError(f"An operand's name must be an identifier, not {self.name!r}.")

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Product(Expression):
    parts: tuple[Expression, ...]

    def __str__(self) -> str:
        return " ".join(f"({part})" if isinstance(part, Sum) else str(part) for part in self.parts)


@dataclass(frozen=True)
class Sum(Expression):
    parts: tuple[Expression, ...]

    def __str__(self) -> str:
        return " + ".join(map(str, self.parts))


@dataclass(frozen=True)
class Barrier(Expression):
    """A function that no product can be re-associated across."""

    function: str
    parts: tuple[Expression, ...]

    def __str__(self) -> str:
        if self.function == "multiply":
            return (
                f"({' * '.join(f'({part})' if isinstance(part, Sum) else str(part) for part in self.parts)})"
            )
        return f"{self.function}({', '.join(map(str, self.parts))})"


def adjacency(name: str, *, weighted: bool = False) -> Expression:
    """A graph: a sparse matrix with a row for each target and a column for each source.

    Args:
        name: an identifier, which is its keyword in a candidate's `run`.
        weighted: whether its entries have values. Otherwise they are all ones, which is cheaper.

    Returns:
        The operand.

    Example:
        >>> from workbench.gnn import ir
        >>> print(ir.adjacency("A", weighted=True) @ ir.features("H"))
        A H
    """
    return Leaf(name, "sparse", weighted=weighted)


def diagonal(name: str) -> Expression:
    """A factor for each node that is known with the graph, such as a power of its degree.

    Args:
        name: an identifier, which is its keyword in a candidate's `run`.

    Returns:
        The operand.

    Example:
        >>> from workbench.gnn import candidates, ir
        >>> A, D, H = ir.adjacency("A"), ir.diagonal("D"), ir.features("H")
        >>> sorted(candidate.name for candidate in candidates(D @ A @ D @ H))
        ['dynamic', 'precomputed']
    """
    return Leaf(name, "diagonal")


def features(name: str, width: str = "in", *, on_targets: bool = False) -> Expression:
    """A dense matrix with a row for each node.

    Args:
        name: an identifier, which is its keyword in a candidate's `run`.
        width: the name of its number of columns, which a weight's `rows` must match.
        on_targets: in a bipartite graph, whether its rows are the targets and not the sources.

    Returns:
        The operand.

    Example:
        >>> from workbench.gnn import ir
        >>> print(ir.adjacency("A") @ ir.features("H") + ir.features("T", on_targets=True))
        A H + T
    """
    return Leaf(name, "features", width=width, on_targets=on_targets)


def weight(name: str, rows: str = "in", columns: str = "out", *, per_head: bool = False) -> Expression:
    """A learned matrix.

    Args:
        name: an identifier, which is its keyword in a candidate's `run`.
        rows: the name of the width that it takes.
        columns: the name of the width that it gives.
        per_head: whether there is one for each attention head, side by side.

    Returns:
        The operand.

    Example:
        >>> from workbench.gnn import ir
        >>> print(ir.features("H") @ ir.weight("U", "in", "hidden") @ ir.weight("V", "hidden", "out"))
        H U V
    """
    return Leaf(name, "weight", depth=rows, width=columns, per_head=per_head)


def scalar(name: str) -> Expression:
    """One number that is given later or learned. A fixed one can be written as it is: `0.9 * H`.

    Args:
        name: an identifier, which is its keyword in a candidate's `run`.

    Returns:
        The operand.

    Example:
        >>> from workbench.gnn import ir
        >>> A, H = ir.adjacency("A"), ir.features("H")
        >>> print((1 + ir.scalar("eps")) * H + A @ H)
        (1 + eps) H + A H
    """
    return Leaf(name, "scalar")


def activation(function: str, operand: Expression) -> Expression:
    """An element-wise function. No product is re-associated across it.

    Args:
        function: relu, leaky_relu, elu, gelu, silu, tanh or sigmoid.
        operand: an expression with a row for each node.

    Returns:
        The expression `function(operand)`.

    Example:
        >>> from workbench.gnn import candidates, ir
        >>> hidden = ir.activation("relu", ir.features("H") @ ir.weight("W"))
        >>> len(candidates(ir.adjacency("A") @ hidden))
        1
    """
    one_of("activation", function, ACTIVATIONS)
    return Barrier(function, (_checked(operand),))


def attention(graph: Expression, scores: Expression) -> Expression:
    """GAT's coefficients: the row softmax of LeakyReLU(source's score + target's score) on the edges.

    Args:
        graph: an adjacency.
        scores: an expression of the width "2": each node's score as a source, then as a target.

    Returns:
        A sparse matrix to multiply features by. No product is re-associated across it.

    Example:
        >>> from workbench.gnn import candidates, ir
        >>> HW = ir.features("H") @ ir.weight("W")
        >>> gat = ir.attention(ir.adjacency("A"), HW @ ir.weight("a", "out", "2")) @ HW
        >>> {"reuse", "folded"} <= {candidate.name for candidate in candidates(gat)}
        True
    """
    return Barrier("attention", (_checked(graph), _checked(scores)))


def product(*parts: Expression) -> Expression:
    flat = tuple(factor for part in parts for factor in factors_of(part))
    return flat[0] if len(flat) == 1 else Product(flat)


def total(*parts: Expression) -> Expression:
    flat = tuple(term for part in parts for term in terms_of(part))
    return flat[0] if len(flat) == 1 else Sum(flat)


def number(value: Any) -> Expression:
    if not math.isfinite(value):
        raise WorkbenchError(f"A number in an expression must be finite, not {value}.")
    return Leaf(repr(float(value)).removesuffix(".0"), "number")


def is_scalar(expression: Expression) -> bool:
    return all(leaf.kind in ("scalar", "number") for leaf in leaves_of(expression))


def scalars_first(factors: tuple[Expression, ...]) -> tuple[Expression, ...]:
    """The same product, with its numbers multiplied out and its scalars in front."""
    numbers = [factor for factor in factors if isinstance(factor, Leaf) and factor.kind == "number"]
    others = sorted(
        (factor for factor in factors if factor not in numbers), key=lambda each: not is_scalar(each)
    )
    value = math.prod(float(each.name) for each in numbers)
    return tuple(others) if value == 1 and others else (number(value), *others)


def factors_of(expression: Expression) -> tuple[Expression, ...]:
    return expression.parts if isinstance(expression, Product) else (expression,)


def terms_of(expression: Expression) -> tuple[Expression, ...]:
    return expression.parts if isinstance(expression, Sum) else (expression,)


def leaves_of(expression: Expression) -> list[Leaf]:
    """The distinct operands, in the order of writing."""
    if isinstance(expression, Leaf):
        return [expression]
    assert isinstance(expression, Product | Sum | Barrier)
    return list(dict.fromkeys(leaf for part in expression.parts for leaf in leaves_of(part)))


def names_of(expression: Expression, kind: str) -> list[str]:
    return [leaf.name for leaf in leaves_of(expression) if leaf.kind == kind]


def check_expression(function: str, expression: object) -> None:
    if not isinstance(expression, Expression):
        raise WorkbenchError(f"{function} takes an expression of gnn.ir, not a {type(expression).__name__}.")


def _beside(expression: Expression, term: object) -> Expression:
    """A number is a term only beside scalars: beside a matrix it could mean ones or the identity."""
    return number(term) if isinstance(term, Real) and is_scalar(expression) else _checked(term)


def _checked(operand: object) -> Expression:
    if not isinstance(operand, Expression):
        raise WorkbenchError(
            f"An expression is built from gnn.ir operands, not from a {type(operand).__name__}."
        )
    return operand
