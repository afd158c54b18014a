"""Computing a value: on the IR if it is linear, and otherwise as one program."""

from collections import Counter
from functools import cached_property

import torch
from torch import Tensor

from workbench.gnn.fusion import running
from workbench.gnn.fusion.program import AS_DGL, AS_TORCH, REDUCTIONS, SOURCES, Builder, Place, broadcasting
from workbench.gnn.fusion.reference import Extent, interpret
from workbench.gnn.fusion.schedule import ALWAYS_NARROW
from workbench.gnn.layers.tracing.linear import linear_form, run_linear
from workbench.gnn.layers.tracing.values import Graph, Node, Scope

MOST_INLINED_WEIGHTS = 2**13  # of a matrix that a kernel multiplies each edge by
_MOST_UNROLLED_FLOATS = 2**17  # over a program's operations; compiling more would take minutes
_FEWEST_FLOATS_WITHOUT_EDGES = 2**15  # below this, torch's operators are done sooner
_EXTREMES = {
    "max": ("max", AS_TORCH),
    "min": ("min", AS_TORCH),
    "first max": ("max", AS_DGL),
    "first min": ("min", AS_DGL),
}


def evaluate(scope: Scope, node: Node) -> Tensor:
    if node.value is None:
        with torch.set_grad_enabled(node.requires_grad), torch._C._DisableAutocast():
            node.become(_computed(scope, node))
    return node.value


def note_unfused(scope: Scope, node: Node, function: str) -> None:
    if node.is_on_edges and node.size > ALWAYS_NARROW:
        scope.report.unfused = scope.report.unfused or function


def _computed(scope: Scope, node: Node) -> Tensor:
    if node.op == "literal":
        return torch.full((node.rows, node.size), node.option, dtype=torch.float32, device="cpu")
    if not node.is_on_edges and (form := linear_form(node)):
        for operand in form.operands.values():
            evaluate(scope, operand)
        return run_linear(scope, form)
    return _Lowering(scope, node).run()


class _Lowering:
    """Writes a value as a program, and computes on the way whatever the program cannot."""

    def __init__(self, scope: Scope, root: Node) -> None:
        self._scope, self._root, self._builder = scope, root, Builder()
        self._graph: Graph | None = None
        self._row_end = 0
        if root.domain is not None:
            self._graph, end = root.domain
            self._row_end = self._graph.target if end is None else end
        self._numbers: list[float] = []
        self._inputs: list[Tensor] = []
        self._editable: list[bool] = []
        self._done: dict[tuple[Node, Place], int] = {}

    def run(self) -> Tensor:
        root, graph, end = self._root, self._graph, self._row_end
        place = Place.EDGE if root.is_on_edges else Place.ROW
        result = self._builder.add("output", place, root.size, (self._lower(root, place),))
        ops = tuple(self._builder.ops)
        has_edges = graph is not None and any(op.place == Place.EDGE for op in ops)
        rows = graph.size(end) if graph and has_edges else root.rows
        steps = sum(op.name not in SOURCES for op in ops) - 1
        if any(op.name in REDUCTIONS for op in ops):
            is_worth_it = True
        else:
            is_worth_it = steps > 1 and (
                has_edges or rows * max(op.size for op in ops) >= _FEWEST_FLOATS_WITHOUT_EDGES
            )
        if is_worth_it and sum(op.size for op in ops) <= _MOST_UNROLLED_FLOATS:
            pattern = self._scope.structure(graph, end).pattern if graph and has_edges else None
            self._scope.report.is_generated |= has_edges
            inputs = [tensor.resolve_neg().contiguous() for tensor in self._inputs]
            return running.run(ops, running.Operands(rows, pattern, self._numbers), inputs, self._editable)
        extent = Extent(rows)
        if graph and has_edges:
            extent = Extent(rows, graph.size(1 - end), graph.end(end).long(), graph.end(1 - end).long())
            if is_worth_it:
                self._scope.report.unfused = self._scope.report.unfused or "a message this large"
        (value,) = interpret(ops, [result], extent, dict(enumerate(self._inputs)), self._numbers)
        return (
            value.clone() if steps == 0 or ops[ops[result].args[0]].name == "detach" else value.contiguous()
        )

    @cached_property
    def _uses_within(self) -> Counter[Node]:
        uses, waiting = Counter[Node](), [self._root]
        while waiting:
            for arg in waiting.pop().args:
                uses[arg] += 1
                waiting += [arg] * (uses[arg] == 1 and arg.op != "dense")
        return uses

    def _stands_apart(self, node: Node, place: Place) -> bool:
        """Whether it is computed by itself, and then read from memory."""
        if node.value is not None or place == Place.COLUMN:
            return True
        if node is self._root:
            return False
        if place == Place.EDGE:
            return node.op == "dense" and node.args[0].size * node.size > MOST_INLINED_WEIGHTS
        if node.op in ("dense", "sum", "div") and linear_form(node):
            return True
        # A loop over the edges is too dear to run again for the value's other readers.
        return node.domain is not None and (
            node.is_held or (node.uses > 1 and node.uses > self._uses_within[node])
        )

    def _lower(self, node: Node, place: Place) -> int:
        place = place if node.rows else Place.CONSTANT
        if (node, place) not in self._done:
            self._done[node, place] = self._lowered(node, place)
        return self._done[node, place]

    def _lowered(self, node: Node, place: Place) -> int:
        add = self._builder.add
        if node.op == "number":
            self._numbers.append(node.option)
            return add("number", place, node.size, (), len(self._numbers) - 1)
        if self._stands_apart(node, place):
            return self._input(node, place)
        if node.op == "gather":
            if node.option[1] == self._row_end:
                return add("at_row", place, node.size, (self._lower(node.args[0], Place.ROW),))
            return add("at_column", place, node.size, (self._lower(node.args[0], Place.COLUMN),))
        if node.op == "sum" or node.op in _EXTREMES:
            name, option = _EXTREMES.get(node.op, ("sum", None))
            return add(name, place, node.size, (self._lower(node.args[0], Place.EDGE),), option)
        args = tuple(self._lower(arg, place) for arg in node.args)
        if node.op != "dense":
            return add(node.op, place, node.size, args, node.option)
        depth, width = node.args[0].size, node.size
        spread = add("pick", place, depth * width, args[:1], broadcasting((depth, 1), (depth, width)))
        terms = add("mul", place, depth * width, (spread, args[1]))
        product = add("bucket", place, width, (terms,), broadcasting((1, width), (depth, width)))
        return add("add", place, width, (product, args[2])) if len(args) == 3 else product

    def _input(self, node: Node, place: Place) -> int:
        if place == Place.EDGE and node.op == "dense":
            self._scope.report.unfused = self._scope.report.unfused or "a large linear layer"
        evaluate(self._scope, node)
        # A copy of the edges' own features would be the very tensor that a kernel is there to avoid.
        is_edge_data = place == Place.EDGE and node.size > 1 and node.value.grad_fn is None
        self._inputs.append(node.tensor())
        self._editable.append(node.is_editable and not is_edge_data)
        return self._builder.add("input", place, node.size, (), len(self._inputs) - 1)
