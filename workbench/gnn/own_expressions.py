"""`candidates` and `layer`, for a layer that the user has written in the IR."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from workbench.core.checks import number, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.gnn import ir
from workbench.gnn.compositions import Candidate, derived
from workbench.gnn.cost_model import this_machines_model
from workbench.gnn.graph_features import GraphFeatures
from workbench.gnn.layers.engine import Policy
from workbench.gnn.layers.expression import ExpressionLayer
from workbench.gnn.selection import Selector, checked_selector, plans_for, typical_problem

_USUAL_WIDTH = 64
_whole = partial(whole_number, least=1)
_real = partial(number, least=-float("inf"))


def candidates(
    expression: ir.Expression,
    *,
    prune: bool = True,
    nodes: int = 10_000,
    edges: int = 160_000,
    widths: Mapping[str, int] | None = None,
    training: bool = False,
) -> list[Candidate]:
    """Derive the re-associations of an expression, the offline half of SENSEi, and predict their times.

    Args:
        expression: a layer written in `gnn.ir`.
        prune: keep only those that can be the cheapest at some widths.
        nodes: in the graph that times are predicted for.
        edges: in that graph.
        widths: by name, such as `{"in": 32, "out": 256}`. Any other is 64.
        training: whether the times include the backward pass, for all features and weights.

    Returns:
        The candidates. Each has a `name`, its bracketing as `text`, a count of its `primitives`, its time
        by this machine's cost model as `predicted_ms`, and `run(**operands)`, which computes it with
        gradients: an adjacency is a torch sparse matrix, a diagonal is a vector, a scalar is a number, and
        features and weights are matrices.

    Example:
        >>> import torch
        >>> from workbench import gnn
        >>> from workbench.gnn import ir
        >>> layer = ir.adjacency("A") @ ir.features("H") @ ir.weight("W")
        >>> found = gnn.candidates(layer, widths={"in": 16, "out": 512})
        >>> [candidate.text for candidate in sorted(found, key=lambda each: each.predicted_ms)]
        ['(A H) W', 'A (H W)']
        >>> found[0].run(A=torch.ones(2, 2).to_sparse(), H=torch.ones(2, 3), W=torch.ones(3, 1)).tolist()
        [[6.0], [6.0]]
    """
    ir.check_expression("candidates", expression)
    found = derived(expression, prune)
    sizes = dict.fromkeys(_width_names(expression), _USUAL_WIDTH) | _checked_widths(expression, widths)
    nodes, dense = (
        _whole("nodes", nodes),
        ir.names_of(expression, "features") + ir.names_of(expression, "weight"),
    )
    problem = typical_problem(
        graph=GraphFeatures(nodes, nodes, whole_number("edges", edges)),
        width_in=sizes.get("in", _USUAL_WIDTH),
        width_out=sizes.get("out", _USUAL_WIDTH),
        trained=frozenset(dense if training else ()),
        widths=tuple(sizes.items()),
    )
    plans = plans_for.__wrapped__(tuple(found), problem, this_machines_model())
    times_ms = {plan.candidate: plan.predicted_ms for plan in plans}
    return [replace(candidate, predicted_ms=times_ms[candidate]) for candidate in found]


def layer(
    expression: ir.Expression,
    *,
    widths: Mapping[str, int] | None = None,
    heads: int = 1,
    bias: bool = False,
    scalars: Mapping[str, float] | None = None,
    degree_powers: Mapping[str, float] | None = None,
    self_loops: bool = False,
    selector: Selector | None = None,
) -> nn.Module:
    """A module that computes an expression in its cheapest bracketing, with the kernels and graph cache.

    Call it as `layer(x, edge_index)` or `layer(x, edge_index, edge_weight)`, which are the first features
    and the first adjacency, and give any other operand by name. An adjacency is an `edge_index`, a pair of
    one and its weights, or a torch sparse matrix with a row for each target. `gnn.explain` shows the choice.

    Args:
        expression: a layer written in `gnn.ir`.
        widths: by name, such as `{"in": 32, "out": 256}`. Each weight becomes a parameter, which stands
            in `layer.learned` under its name. Without widths, the weights are given at each call.
        heads: how many there are of each weight that was declared `per_head`.
        bias: whether a learned vector is added to the result. It needs `widths`.
        scalars: those that become parameters, with their first values.
        degree_powers: diagonals that are a power of the first adjacency's weighted in-degrees, such as
            `{"D": -0.5}`. They are 0 at a node without incoming edges.
        self_loops: whether every adjacency gets one more edge, of weight 1, from each node to itself.
        selector: as for `gnn.optimize`.

    Returns:
        The module.

    Example:
        >>> import torch
        >>> from workbench import gnn
        >>> from workbench.gnn import ir
        >>> A, D, H = ir.adjacency("A"), ir.diagonal("D"), ir.features("H")
        >>> high_pass = (H - 0.5 * D @ A @ D @ H) @ ir.weight("W")
        >>> layer = gnn.layer(high_pass, widths={"in": 8, "out": 4}, degree_powers={"D": -0.5})
        >>> layer(torch.randn(50, 8), torch.randint(50, (2, 200))).shape
        torch.Size([50, 4])
    """
    ir.check_expression("layer", expression)
    powers = _checked_options("degree_powers", degree_powers, ir.names_of(expression, "diagonal"), _real)
    if powers and not ir.names_of(expression, "sparse"):
        raise WorkbenchError("degree_powers needs an adjacency in the expression.")
    module = ExpressionLayer(
        expression, powers, bool(self_loops), Policy(selector=checked_selector(selector))
    )
    sizes, heads = {ir.SCORE_WIDTH: 2} | _checked_widths(expression, widths), _whole("heads", heads)
    if (widths or bias) and (missing := [name for name in _width_names(expression) if name not in sizes]):
        raise WorkbenchError(f"widths lacks {', '.join(map(repr, missing))}.")
    for leaf in ir.leaves_of(expression) if widths else ():
        if leaf.kind == "weight":
            blocks = [
                torch.empty(sizes[leaf.depth], sizes[leaf.width])
                for _ in range(heads if leaf.per_head else 1)
            ]
            _learn(module, leaf.name, torch.cat(list(map(nn.init.xavier_uniform_, blocks)), dim=1))
    for name, start in _checked_options("scalars", scalars, ir.names_of(expression, "scalar"), _real).items():
        _learn(module, name, torch.tensor(float(start)))
    if bias:
        result = module.candidates()[0].tree
        module.bias = nn.Parameter(torch.zeros(sizes[result.width] * (heads if result.per_head else 1)))
    return module


def _learn(module: ExpressionLayer, name: str, start: torch.Tensor) -> None:
    if hasattr(module.learned, name):
        raise WorkbenchError(f"A parameter cannot be named {name!r}, which torch's modules use.")
    module.learned[name] = nn.Parameter(start)


def _width_names(expression: ir.Expression) -> list[str]:
    names = (name for leaf in ir.leaves_of(expression) for name in (leaf.depth, leaf.width))
    return [name for name in dict.fromkeys(names) if name not in ("", ir.SCORE_WIDTH)]


def _checked_widths(expression: ir.Expression, widths: Mapping[str, int] | None) -> dict[str, int]:
    return _checked_options("widths", widths, _width_names(expression), _whole)


def _checked_options(
    option: str, given: Any, names: list[str], check: Callable[[str, Any], Any]
) -> dict[str, Any]:
    if not (given is None or isinstance(given, Mapping)):
        raise WorkbenchError(f"{option} takes numbers by name, not {given!r:.60}.")
    return {
        one_of(f"name in {option}", name, names): check(f"{option}[{name!r}]", value)
        for name, value in (given or {}).items()
    }
