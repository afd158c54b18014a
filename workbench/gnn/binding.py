"""Running a user's own expression: its operands are checked before any kernel trusts their shapes."""

from collections.abc import Container
from itertools import pairwise
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from workbench.core.errors import WorkbenchError
from workbench.gnn.execution import Call, GraphOperands, fits_kernels, run_steps
from workbench.gnn.ir import SCORE_WIDTH
from workbench.gnn.pattern import build_pattern
from workbench.gnn.sparse_inputs import build_from_sparse, sparse_parts
from workbench.gnn.sparse_matrix import SparseMatrix
from workbench.gnn.steps import Step
from workbench.gnn.torch_state import is_traced
from workbench.gnn.trees import GRAPH_KINDS, Node

Shape = tuple[int, int] | None  # a scalar has none


def run_on_tensors(tree: Node, steps: tuple[Step, ...], given: dict[str, Any]) -> Tensor:
    leaves = leaves_by_name(tree)
    operands = checked_operands(leaves, given)
    heads = checked_heads(tree, {name: shape_as(leaves[name], operands[name]) for name in leaves})
    if not steps:
        return operands[tree.text]
    bound = {name: _bound(leaf, operands[name]) for name, leaf in leaves.items()}
    graph = GraphOperands(
        {name: bound.pop(name) for name in leaves if leaves[name].kind in GRAPH_KINDS}, learned=True
    )
    on_kernels = all(map(fits_kernels, operands.values())) and not is_traced()
    return run_steps(steps, ("blas",) * len(steps), graph, Call(bound, heads=heads), on_kernels)


def leaves_by_name(tree: Node) -> dict[str, Node]:
    return {node.text: node for node in tree.walk() if node.op == "leaf"}


def checked_operands(
    leaves: dict[str, Node], given: dict[str, Any], unchecked: Container[str] = ()
) -> dict[str, Any]:
    """With each scalar, and each number that is written in the expression, as a vector of one entry."""
    named = [name for name in leaves if name.isidentifier()]
    if set(named) != given.keys():
        raise WorkbenchError(f"The operands are {', '.join(named)}; given were {', '.join(given) or 'none'}.")
    operands = {name: given[name] for name in named if not leaves[name].is_scalar}
    tensors = {name: tensor for name, tensor in operands.items() if name not in unchecked}
    for name, tensor in tensors.items():
        check_form(leaves[name], tensor)
    if len({(tensor.dtype, tensor.device) for tensor in tensors.values()}) > 1:
        raise WorkbenchError("The operands must have one dtype and lie on one device.")
    like = next(iter(tensors.values()))
    for name in leaves.keys() - operands.keys():
        scalar = given[name] if name in given else float(name)
        if not (isinstance(scalar, Real) or (isinstance(scalar, Tensor) and scalar.numel() == 1)):
            raise WorkbenchError(f"{name} must be a number, or a tensor of one.")
        operands[name] = torch.as_tensor(scalar, dtype=like.dtype, device=like.device).reshape(1)
    return operands


def shape_as(leaf: Node, tensor: Tensor) -> Shape:
    return None if leaf.is_scalar else (len(tensor), tensor.shape[-1])


def checked_heads(tree: Node, leaf_shapes: dict[str, Shape]) -> int:
    """The number of attention heads. Shapes that do not fit raise."""
    heads, shapes = _heads(tree, leaf_shapes), dict[Node, Shape]()
    for node in tree.walk():
        args = [shapes[arg] for arg in node.args]
        shapes[node] = leaf_shapes[node.text] if node.op == "leaf" else _shape(node, args, heads)
    return heads


def check_form(leaf: Node, tensor: Tensor) -> None:
    wanted = {"sparse": "a sparse matrix", "diagonal": "a vector"}.get(leaf.kind, "a dense matrix")
    if not (
        isinstance(tensor, Tensor)
        and tensor.is_floating_point()
        and tensor.numel()
        and tensor.dim() == (1 if leaf.kind == "diagonal" else 2)
        and (tensor.layout != torch.strided) == (leaf.kind == "sparse")
    ):
        raise WorkbenchError(f"{leaf.text} must be {wanted} of floating-point numbers, as a torch tensor.")


def _bound(leaf: Node, tensor: Tensor) -> Tensor | SparseMatrix:
    if leaf.kind != "sparse":
        return tensor.contiguous()
    if tensor.layout not in (torch.sparse_csr, torch.sparse_coo):
        raise WorkbenchError(f"{leaf.text} must be a CSR or COO matrix, not {tensor.layout}.")
    build_from_sparse(sparse_parts(tensor)[0], (tensor.shape[0], tensor.shape[1]))  # torch checks no index
    entries = tensor.to_sparse_coo().coalesce()
    if not leaf.weighted and not (entries.values() == 1).all():
        raise WorkbenchError(f"{leaf.text} has values other than 1; declare it with weighted=True.")
    rows, columns = entries.indices()
    pattern = build_pattern(rows, columns, (tensor.shape[0], tensor.shape[1]))
    return SparseMatrix.from_edges(pattern, entries.values() if leaf.weighted else None)


def _heads(tree: Node, shapes: dict[str, Any]) -> int:
    """From a per-head weight whose width is known: that of the scores, or of another weight's rows."""
    weights = [node for node in tree.walk() if node.op == "leaf" and node.kind == "weight"]
    known = {SCORE_WIDTH: 2, **{node.depth: shapes[node.text][0] for node in weights}}
    counts = (shapes[w.text][1] // known[w.width] for w in weights if w.per_head and w.width in known)
    return max(1, next(counts, 1))


def _shape(node: Node, given: list[Shape], heads: int) -> Shape:
    if not (args := [shape for shape in given if shape is not None]):
        return None
    if node.op == "merge" and len(args) == 1:  # a multiple of the identity is square
        args.append((args[0][0], args[0][0]))
    (rows, columns), last = args[0], args[-1]
    own_heads = heads if node.per_head else 1
    if node.op in ("add", "merge", "multiply"):
        fits, shape = args[0] == last, last
    elif node.op == "attention":
        fits, shape = rows <= columns and last == (columns, 2 * own_heads), args[0]
    elif node.op in ("gemm", "fold"):
        groups = heads if node.args[0].per_head else 1
        fits, shape = columns == groups * last[0] and last[1] % own_heads == 0, (rows, last[1])
    elif len(args) == 1:
        fits, shape = True, last
    else:
        copies = own_heads if node.op == "attend" and not node.args[1].per_head else 1
        fits, shape = all(a[1] == b[0] for a, b in pairwise(args)), (rows, copies * last[1])
    if not fits:
        raise WorkbenchError(f"The shapes in {node.text} do not fit: {' and '.join(map(str, args))}.")
    return shape
