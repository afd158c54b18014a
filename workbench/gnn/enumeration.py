"""Deriving every association tree of an expression.

Three choices are made in turn: how sums are distributed or factored; which neighbouring diagonals each
sparse matrix absorbs (the same everywhere, since the result is computed once); and where each chain's
brackets go.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache

from workbench.core.errors import WorkbenchError
from workbench.gnn import ir, trees
from workbench.gnn.ir import Barrier, Expression, Leaf, Product, Sum
from workbench.gnn.trees import Node

MOST_TREES = 20_000
Absorbed = dict[str, tuple[bool, bool]]  # by a sparse operand's name: the diagonal on its left, on its right
Thinning = Callable[[list[Node]], list[Node]]


def enumerate_trees(expression: Expression, thin: Thinning = lambda nodes: nodes) -> list[Node]:
    """The distinct trees. `thin` may drop some after each term of a sum, which keeps long sums tractable."""
    leaves = ir.leaves_of(expression)
    names = [leaf.name for leaf in leaves]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise WorkbenchError(f"Two different operands are named {repeated[0]}.")
    sparse = [leaf.name for leaf in leaves if leaf.kind == "sparse"]
    sides = list(itertools.product((False, True), (False, True)))
    found: list[Node] = []
    for form in _forms(expression):
        for choice in itertools.product(sides, repeat=len(sparse)):
            found += _trees(form, dict(zip(sparse, choice, strict=True)), thin)
    complete = _distinct(node for node in found if node.kind == "features")
    if not complete:
        raise WorkbenchError(
            f"`{expression}` cannot be computed: each product needs graph operands, then features, then "
            "weights whose widths follow on, and both sides of +, - or * need equal widths."
        )
    return thin(complete)


def _distinct(nodes: Iterable[Node | None]) -> list[Node]:
    found: dict[Node, None] = {}
    for node in filter(None, nodes):
        found[node] = None
        if len(found) > MOST_TREES:
            raise WorkbenchError(
                f"The expression has over {MOST_TREES:,} trees; prune it or write a shorter one."
            )
    return list(found)


def _forms(expression: Expression) -> list[Expression]:
    """As written, multiplied out, in Horner's form, and with each common ending taken out."""
    terms = list(map(ir.scalars_first, _expanded(expression)))
    forms = [expression, ir.total(*(ir.product(*term) for term in terms)), _horner(terms)]
    forms.append(_horner(list(map(_scalars_after_graph, terms))))
    for length in range(1, min(map(len, terms))):
        if len({term[-length:] for term in terms}) == 1:
            forms.append(
                ir.product(ir.total(*(ir.product(*term[:-length]) for term in terms)), *terms[0][-length:])
            )
    return list(dict.fromkeys(forms))


def _scalars_after_graph(term: tuple[Expression, ...]) -> tuple[Expression, ...]:
    """So that terms which differ in a scalar still have a common beginning."""
    scalars, rest = tuple(filter(ir.is_scalar, term)), tuple(itertools.filterfalse(ir.is_scalar, term))
    graph = tuple(
        itertools.takewhile(lambda each: isinstance(each, Leaf) and each.kind in trees.GRAPH_KINDS, rest)
    )
    return graph + scalars + rest[len(graph) :]


def _expanded(expression: Expression) -> list[tuple[Expression, ...]]:
    if isinstance(expression, Sum) and not ir.is_scalar(expression):
        return [term for part in expression.parts for term in _expanded(part)]
    if isinstance(expression, Product):
        return [sum(choice, ()) for choice in itertools.product(*map(_expanded, expression.parts))]
    return [(expression,)]


def _horner(terms: list[tuple[Expression, ...]]) -> Expression:
    """Take out the common beginnings of terms, again and again."""
    parts = []
    for first in dict.fromkeys(term[0] for term in terms):
        group = [term for term in terms if term[0] == first]
        if len(group) > 1 and all(len(term) > 1 for term in group):
            parts.append(ir.product(first, _horner([term[1:] for term in group])))
        else:
            parts += [ir.product(*term) for term in group]
    return ir.total(*parts)


def _trees(expression: Expression, absorbed: Absorbed, thin: Thinning) -> list[Node]:
    if isinstance(expression, Leaf):
        return [trees.leaf_node(expression)]
    if isinstance(expression, Barrier):
        inner = [
            [node for form in _forms(part) for node in _trees(form, absorbed, thin)]
            for part in expression.parts
        ]
        return _distinct(trees.apply(expression.function, args) for args in itertools.product(*inner))
    assert isinstance(expression, Sum | Product)
    options = [_trees(part, absorbed, thin) for part in expression.parts]
    if isinstance(expression, Product):
        chains = (_grouped(chain, absorbed) for chain in itertools.product(*options))
        return _distinct(node for chain in chains for node in _bracketings(chain))
    sums = options[0]
    for terms in options[1:]:
        sums = thin(_distinct(itertools.starmap(trees.add, itertools.product(sums, terms))))
    return sums


def _grouped(chain: tuple[Node, ...], absorbed: Absorbed) -> tuple[Node, ...]:
    """Do the products that need only the graph: diagonals into sparse matrices, then into each other."""
    done: list[Node] = []
    rest = list(chain)
    while rest:
        node = rest.pop(0)
        takes_left, takes_right = absorbed.get(node.text, (False, False))
        left = done.pop() if takes_left and done and done[-1].kind == "diagonal" else None
        right = rest.pop(0) if takes_right and rest and rest[0].kind == "diagonal" else None
        done.append(trees.sddmm(left, node, right))
    joined: list[Node] = []
    for node in done:
        if joined and node.kind == joined[-1].kind == "diagonal":
            node = trees.join_diagonals(joined.pop(), node)
        joined.append(node)
    return tuple(joined)


def _bracketings(chain: tuple[Node, ...]) -> list[Node]:
    def splits(start: int, stop: int) -> Iterator[Node | None]:
        for middle in range(start + 1, stop):
            for left in span(start, middle):
                yield from (trees.multiply(left, right) for right in span(middle, stop))

    @cache
    def span(start: int, stop: int) -> list[Node]:
        return [chain[start]] if stop == start + 1 else _distinct(splits(start, stop))

    return span(0, len(chain))
