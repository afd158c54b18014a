"""Finding what the IR can compute: `addend + D A H W + bias`, of which most parts may be absent."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor

from workbench.gnn import expressions
from workbench.gnn.compositions import Candidate, candidates_of
from workbench.gnn.execution import Call, GraphOperands
from workbench.gnn.graph_cache import Structure
from workbench.gnn.kernels.finite import all_finite
from workbench.gnn.layers.base import UnhandledError, check_unread_features
from workbench.gnn.layers.engine import PreparedGraph
from workbench.gnn.layers.tracing.values import Graph, Node, Scope
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.torch_primitives import gemm, summed

_WIDEST_GENERATED = (
    256  # past this the sums spill out of the registers, and the IR's SpMM goes block by block
)


@dataclass
class LinearForm:
    operands: dict[str, Node] = field(default_factory=dict)  # H, and any of W, bias, Ht, weights and divisor
    along: tuple[Graph, int] | None = None  # the graph and the end that it sums at
    transforms_first: bool = False  # as the layer has it


def _is_free(node: Node, op: str) -> bool:
    """Whether nothing else reads it, so that it need never be computed."""
    return node.op == op and node.uses <= 1


def _row_factor(node: Node) -> Node | None:
    """The one number for each row that `node` spreads, if it is at hand."""
    factor = node.args[0] if node.op == "pick" else node
    return factor if factor.size == 1 and factor.rows and factor.domain is None else None


def _aggregation(node: Node) -> LinearForm | None:
    operands = {}
    if node.op == "div" and _is_free(node.args[0], "sum"):
        divisor = _row_factor(node.args[1])
        if divisor is None or divisor.requires_grad:
            return None
        operands["divisor"], node = divisor, node.args[0]
    if node.op != "sum":
        return None
    (graph, end), (message,) = node.option, node.args
    if message.op == "mul":
        for gathered, other in (message.args, message.args[::-1]):
            if gathered.op == "gather" and (weights := _row_factor(other)):
                operands["weights"], message = weights, gathered
    if message.op != "gather" or message.option != (graph, 1 - end):
        return None
    return LinearForm(operands | {"H": message.args[0]}, (graph, end))


def _term(node: Node) -> LinearForm | None:
    if node.op == "dense" and not node.is_on_edges:
        x, *parameters = node.args
        form = (x.uses <= 1 and _aggregation(x)) or LinearForm({"H": x})
        form.operands |= zip(("W", "bias"), parameters, strict=False)
        return form
    if (found := _aggregation(node)) is None:
        return None
    x = found.operands["H"]
    if _is_free(x, "dense") and len(x.args) == 2 and not x.is_held:
        found.operands |= zip(("H", "W"), x.args, strict=True)
        found.transforms_first = True
    return found if "W" in found.operands or x.size > _WIDEST_GENERATED else None


def linear_form(node: Node, sums: int = 2) -> LinearForm | None:
    """With up to `sums` additions around the product."""
    if node.op != "add" or not sums:
        return _term(node)
    for term, other in (node.args[::-1], node.args):
        role = "Ht" if other.rows else "bias"
        form = linear_form(term, sums - 1) if term.uses <= 1 and not term.is_held else None
        if form and role not in form.operands and other.op not in ("number", "literal"):
            form.operands[role] = other
            return form
    return None


def run_linear(scope: Scope, form: LinearForm) -> Tensor:
    """Its operands have their values."""
    given: dict[str, Any] = {}
    for name, node in form.operands.items():
        tensor = node.tensor().resolve_neg()
        if name in ("H", "Ht"):
            tensor = (
                tensor if tensor.shape == (node.rows, node.size) else tensor.reshape(node.rows, node.size)
            )
        elif name != "W" and tensor.dim() != 1:
            tensor = tensor.reshape(-1)
        given[name] = tensor if name == "W" else tensor.contiguous()
    x, weight, bias, addend = map(given.get, ("H", "W", "bias", "Ht"))
    assert x is not None
    is_finite = weight is None or all_finite(weight if weight.is_contiguous() else weight.t())
    if form.along is None:
        assert weight is not None
        if is_finite:
            return scope.engine.linear(x, weight, bias, addend=addend)
        return gemm(x, weight, addend=addend, bias=bias)
    scope.report.is_linear = True
    structure = scope.structure(*form.along)
    is_editable = form.operands["H"].is_editable
    if weight is None or (is_finite and _can_reassociate(structure, given)):
        return _aggregate(scope, structure, given, is_editable)
    # Where a NaN shows depends on the order of the products, so keep the layer's own.
    plain: dict[str, Tensor] = {name: given[name] for name in ("H", "weights", "divisor") if name in given}
    if form.transforms_first:
        return summed(_aggregate(scope, structure, plain | {"H": x @ weight}, False), addend, bias)
    return gemm(_aggregate(scope, structure, plain, is_editable), weight, addend=addend, bias=bias)


def _can_reassociate(structure: Structure, given: dict[str, Tensor]) -> bool:
    try:
        check_unread_features(structure, given["H"])
    except UnhandledError:
        return False
    return "weights" not in given or all_finite(given["weights"])


@cache
def _dynamic(candidates: tuple[Candidate, ...]) -> tuple[Candidate, ...]:
    return tuple(candidate for candidate in candidates if "sddmm" not in candidate.primitives)


def _aggregate(scope: Scope, structure: Structure, given: dict[str, Tensor], is_editable: bool) -> Tensor:
    weights, pattern = given.get("weights"), structure.pattern
    graph = PreparedGraph(structure, GraphOperands({"A": SparseMatrix(pattern)}))
    if weights is not None:
        graph = scope.engine.prepare(
            structure, "traced", weights, lambda weights: {"A": SparseMatrix.from_edges(pattern, weights)}
        )
    if "divisor" in given:
        operands = {"A": graph.operands.values["A"], "D": given["divisor"].reciprocal()}
        graph = PreparedGraph(structure, GraphOperands(operands, graph.operands.learned))
    call = Call({name: given[name] for name in ("H", "W", "Ht") if name in given}, given.get("bias"))
    call.unchanging = frozenset(() if is_editable else {"H"})
    scaling = "in" if "divisor" in given else "none"
    candidates = candidates_of(
        expressions.linear_message, scaling, weights is not None, "W" in given, "Ht" in given
    )
    if "divisor" in given:  # it is new at each call, so nothing is gained by multiplying it into the graph
        candidates = _dynamic(candidates)
    return scope.engine.run(candidates, graph, call, given.get("W", given["H"]).shape[1])
