"""A user's expression as a module."""

from collections.abc import Mapping
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from workbench.core.errors import WorkbenchError
from workbench.gnn import binding, ir
from workbench.gnn.compositions import Candidate, derived
from workbench.gnn.execution import Call
from workbench.gnn.graph_cache import Structure
from workbench.gnn.kernels.finite import all_finite
from workbench.gnn.layers.base import Rewritten
from workbench.gnn.layers.engine import Engine, Policy, PreparedGraph
from workbench.gnn.pattern import MOST_ENTRIES, Loops, build_pattern
from workbench.gnn.sparse_inputs import build_from_sparse, sparse_parts
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.torch_state import is_traced
from workbench.gnn.trees import Node


class _Edges(NamedTuple):
    structure: Structure
    weights: Tensor | None


@cache
def _derivation(expression: ir.Expression) -> tuple[tuple[Candidate, ...], dict[str, Node]]:
    """The candidates and all their leaves. Each has numbers of its own, multiplied out in its own way."""
    candidates = tuple(derived(expression))
    return candidates, {
        name: leaf for each in candidates for name, leaf in binding.leaves_by_name(each.tree).items()
    }


@lru_cache(maxsize=256)
def _checked_heads(candidates: tuple[Candidate, ...], shapes: tuple[tuple[str, binding.Shape], ...]) -> int:
    return max(binding.checked_heads(candidate.tree, dict(shapes)) for candidate in candidates)


class ExpressionLayer(Rewritten, nn.Module):
    """See `gnn.layer`."""

    def __init__(
        self, expression: ir.Expression, degree_powers: Mapping[str, float], self_loops: bool, policy: Policy
    ) -> None:
        super().__init__()
        self.expression, self.degree_powers, self.self_loops = expression, dict(degree_powers), self_loops
        self.learned, self._engine = nn.ParameterDict(), Engine(policy)
        self.register_parameter("bias", None)
        if not self.candidates()[0].steps:
            raise WorkbenchError(f"`{expression}` computes nothing.")

    def candidates(self) -> tuple[Candidate, ...]:
        return _derivation(self.expression)[0]

    def extra_repr(self) -> str:
        return str(self.expression)

    def __prepare_scriptable__(self) -> nn.Module:
        raise WorkbenchError("A layer made by gnn.layer cannot be scripted.")

    @torch.compiler.disable
    def forward(self, *given: Any, **named: Any) -> Tensor:
        candidates, leaves = _derivation(self.expression)
        features, graphs = ir.names_of(self.expression, "features"), ir.names_of(self.expression, "sparse")
        operands = {**self.learned, **self._by_name(given, [features[0], *graphs[:1]], named), **named}
        from_degrees = {name: None for name in self.degree_powers if name not in operands}
        operands = binding.checked_operands(leaves, operands | from_degrees, {*graphs, *from_degrees})
        x = operands[features[0]]
        sizes = {leaves[name].on_targets: len(operands[name]) for name in reversed(features)}
        size = (sizes.get(True, len(x)), sizes.get(False, len(x)))
        edges = {name: self._edges(leaves[name], operands.pop(name), size, x) for name in graphs}
        shapes = {name: binding.shape_as(leaves[name], t) for name, t in operands.items() if t is not None}
        shapes |= {name: each.structure.pattern.shape for name, each in edges.items()}
        for name in from_degrees:
            shapes[name] = (edges[graphs[0]].structure.pattern.shape[0],) * 2
        heads = _checked_heads(candidates, tuple(shapes.items()))
        dense = {
            name: operands.pop(name).resolve_neg().contiguous()
            for name in features + ir.names_of(self.expression, "weight")
        }
        widths = {
            leaves[name].width: t.shape[1] // (heads if leaves[name].per_head else 1)
            for name, t in dense.items()
        }
        result = candidates[0].tree
        self._check_bias(widths[result.width] * (heads if result.per_head else 1), x)
        call = Call(dense, self.bias, heads, features=tuple(features), widths=tuple(widths.items()))
        # The kernels skip zeros, which would hide a weight's NaN, and no tracer can see into them.
        is_plain = is_traced() or not all(
            all_finite(dense[name]) for name in ir.names_of(self.expression, "weight")
        )
        engine = (
            Engine(Policy(kernels=False, selector=self._engine.policy.selector)) if is_plain else self._engine
        )
        with torch.autocast(x.device.type, enabled=False):
            return engine.run(
                candidates, self._prepared(engine, edges, operands, x), call, widths[result.width]
            )

    def _by_name(self, given: tuple[Any, ...], names: list[str], named: dict[str, Any]) -> dict[str, Any]:
        if len(given) == 3 == len(names) + 1:
            given = (given[0], given[1] if given[2] is None else given[1:])
        if len(given) > len(names) or named.keys() & names[: len(given)]:
            raise WorkbenchError(
                f"By position the layer takes {', '.join(names)} and edge weights, each once."
            )
        return dict(zip(names, given, strict=False))

    def _check_bias(self, width: int, x: Tensor) -> None:
        bias = self.bias
        if bias is not None and (bias.shape, bias.dtype, bias.device) != ((width,), x.dtype, x.device):
            raise WorkbenchError(
                f"The bias does not fit a result of width {width} and of the features' dtype."
            )

    def _edges(self, leaf: Node, graph: Any, size: tuple[int, int], x: Tensor) -> _Edges:
        graph, weights = graph if isinstance(graph, tuple | list) and len(graph) == 2 else (graph, None)
        is_matrix = isinstance(graph, Tensor) and graph.layout in (torch.sparse_coo, torch.sparse_csr)
        loops = Loops.ADD if self.self_loops else Loops.KEEP
        if is_matrix and weights is None:
            binding.check_form(leaf, graph)
            (indices, weights), size = sparse_parts(graph), (graph.shape[0], graph.shape[1])
            build = partial(_from_matrix, size, loops)
            weights = weights if leaf.weighted or not (weights == 1).all() else None
        elif isinstance(graph, Tensor) and _is_edge_index(graph):
            indices, build = (graph,), partial(_from_edges, size, loops)
        else:
            raise WorkbenchError(
                f"{leaf.text} must be an edge_index, one with its weights, or a CSR or COO matrix."
            )
        count = indices[-1].shape[-1]
        if weights is not None and not leaf.weighted:
            raise WorkbenchError(f"{leaf.text} has weights; declare it with weighted=True.")
        if weights is not None and not (
            isinstance(weights, Tensor) and (weights.shape, weights.dtype) == ((count,), x.dtype)
        ):
            raise WorkbenchError(
                f"{leaf.text} needs a weight of the features' dtype for each of its {count} edges."
            )
        if any(each.device != x.device for each in (*indices, weights) if each is not None):
            raise WorkbenchError("The operands must lie on one device.")
        if count + max(size) > MOST_ENTRIES:
            raise WorkbenchError(f"{leaf.text} has more than {MOST_ENTRIES:,} edges and nodes.")
        return _Edges(
            self._engine.structure((graph.layout, size, loops, "expression"), indices, build), weights
        )

    def _prepared(
        self, engine: Engine, edges: dict[str, _Edges], diagonals: dict[str, Any], x: Tensor
    ) -> PreparedGraph:
        """The engine keeps what follows from the graphs while one vector of their values stays the same."""
        given = {name: each.weights for name, each in edges.items()} | diagonals
        vectors = {name: vector for name, vector in sorted(given.items()) if vector is not None}
        lengths = [len(vector) for vector in vectors.values()]
        joined = torch.cat([*vectors.values()]) if vectors else None

        def make(kept: Tensor | None) -> dict[str, Any]:
            values = (
                vectors
                if kept is None or kept is joined
                else dict(zip(vectors, kept.split(lengths), strict=True))
            )
            operands: dict[str, Any] = {
                name: vector.resolve_neg().contiguous() for name, vector in values.items()
            }
            for name, (structure, _) in edges.items():
                if (weights := values.get(name)) is not None:
                    weights = nn.functional.pad(
                        weights, (0, structure.pattern.entries - len(weights)), value=1
                    )
                operands[name] = SparseMatrix.from_edges(structure.pattern, weights)
            for name in diagonals.keys() - operands.keys():
                degrees = operands[next(iter(edges))].row_sums(x)
                operands[name] = degrees.masked_fill(degrees == 0, 1).pow(self.degree_powers[name]) * (
                    degrees != 0
                )
            return operands

        structures = [each.structure for each in edges.values()] or [self._without_edges(x)]
        key = (*structures, *zip(vectors, lengths, strict=True), *self.degree_powers.items(), x.dtype)
        return engine.prepare(max(structures, key=lambda each: each.pattern.entries), key, joined, make)

    def _without_edges(self, x: Tensor) -> Structure:
        size, none = (len(x), len(x)), torch.zeros(2, 0, dtype=torch.long, device=x.device)
        return self._engine.structure((size, "no edges"), (none,), partial(_from_edges, size, Loops.KEEP))


def _is_edge_index(tensor: Tensor) -> bool:
    is_of_integers = tensor.layout is torch.strided and tensor.dtype in (torch.int32, torch.int64)
    return is_of_integers and tensor.dim() == 2 and len(tensor) == 2


def _from_edges(size: tuple[int, int], loops: Loops, edge_index: Tensor) -> Any:
    return build_pattern(edge_index[1], edge_index[0], size, loops)


def _from_matrix(size: tuple[int, int], loops: Loops, *indices: Tensor) -> Any:
    return build_from_sparse(indices, size, loops)
