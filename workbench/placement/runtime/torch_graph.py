"""`torch.export`'s graph as named operators, any set of which can be made a graph of its own."""

import io
import operator
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, redirect_stderr
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from workbench.core.errors import WorkbenchError, first_line
from workbench.models.calls import Call
from workbench.models.onnx_export import exporting, traceable
from workbench.placement import graphs
from workbench.placement.runtime.work import Facts, Work

_SELECTIONS = ("embedding", "gather", "index", "index_select")  # they read only what they write


class TorchPiece(NamedTuple):
    """`graph` takes the `weights` and then the `inputs`, which like `outputs` are the whole graph's names."""

    graph: fx.GraphModule
    weights: tuple[Any, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class TorchGraph:
    """Operators are the nodes that depend on the inputs and lead to an output, in their functional forms.

    What depends on the weights alone is worked out once, and counts as a weight.
    """

    def __init__(self, module: nn.Module, call: Call) -> None:
        self.name = type(module).__name__
        with exporting():
            flat, copies, self.pack, _ = traceable(module, call, watch_values=False)
            program = _exported(flat, copies(), self.name)
        self._root, nodes = program.graph_module, list(program.graph.nodes)
        stored = {**program.state_dict, **program.constants}
        self.inputs: list[str] = []
        self._known: dict[fx.Node, Any] = {}
        for node, spec in zip(nodes, program.graph_signature.input_specs, strict=False):
            if spec.kind == InputKind.USER_INPUT:
                self.inputs.append(node.name)
            elif spec.kind == InputKind.TOKEN:
                raise WorkbenchError(f"{self.name} has side effects, such as printing, so it cannot be cut.")
            else:
                self._known[node] = stored[str(spec.target)]
        results = zip(nodes[-1].args[0], program.graph_signature.output_specs, strict=True)
        self._results = [node for node, spec in results if spec.kind == OutputKind.USER_OUTPUT]
        self.outputs = [node.name for node in self._results]
        self._nodes = {node.name: node for node in nodes}

        self.operators: list[list[fx.Node]] = []  # a node, and those that only unpack its results
        self.maker: dict[str, int] = {}
        self.random: list[str] = []
        for node in _live(nodes, self._results):
            self._add(node)
        self._check_is_stateless(program.graph_signature)
        if not self.operators:
            raise WorkbenchError(f"{self.name} has no operator between its inputs and its outputs.")
        self.names = [own[0].name for own in self.operators]
        self.readers: dict[str, list[int]] = {value: [] for value in self.maker}
        for v, own in enumerate(self.operators):
            for source in own[0].all_input_nodes:
                self.readers.get(source.name, []).append(v)
        pairs = [(self.maker[value], v) for value, readers in self.readers.items() for v in readers]
        self.edges = graphs.distinct_edges(np.array(pairs))

    def _check_is_stateless(self, signature: Any) -> None:
        """The functional graph returns what the module would write, and nothing here writes it back."""
        used = {
            *self._results,
            *(x for n in _live([*self._nodes.values()], self._results) for x in n.all_input_nodes),
        }
        for name, buffer in signature.inputs_to_buffers.items():
            if buffer in signature.buffers_to_mutate.values() and self._nodes[name] in used:
                raise WorkbenchError(
                    f"{self.name} updates its buffer {buffer.removeprefix('model.')!r} in each call, and a "
                    "plan keeps no state. Pass that value in and return the new one."
                )
        if signature.user_inputs_to_mutate:
            warnings.warn(
                f"{self.name} writes to an input; a plan leaves the caller's as it was.", stacklevel=2
            )

    def _add(self, node: fx.Node) -> None:
        sources, is_random = node.all_input_nodes, _is_random(node)
        if node.op == "get_attr":
            self._known[node] = operator.attrgetter(str(node.target))(self._root)
        elif not is_random and all(source in self._known for source in sources):
            with torch.no_grad():
                self._known[node] = _called(node, self._known.__getitem__)
        elif node.target is operator.getitem and sources[0].name in self.maker:
            self.maker[node.name] = self.maker[sources[0].name]
            self.operators[self.maker[node.name]].append(node)
        else:
            self.maker[node.name] = len(self.operators)
            self.operators.append([node])
            self.random += [node.name] * is_random

    def piece(
        self, operators: Sequence[int], outputs: Sequence[str] | None = None, tagged: bool = False
    ) -> TorchPiece:
        """These operators as a graph, by default with the outputs that the rest need. It is always tagged."""
        inside = set(operators)
        nodes = [node for v in sorted(inside) for node in self.operators[v]]
        wanted = [n for n in nodes if n in self._results or not inside.issuperset(self.readers[n.name])]
        if len(self.operators) - 1 in inside:  # someone must give the outputs that are constant
            wanted += [node for node in dict.fromkeys(self._results) if node in self._known]
        wanted = wanted if outputs is None else [self._nodes[name] for name in outputs]
        read = dict.fromkeys([*(source for node in nodes for source in node.all_input_nodes), *wanted])
        weights = [node for node in read if node in self._known]
        inputs = [n for n in read if n not in self._known and self.maker.get(n.name) not in inside]
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in (*weights, *inputs)}
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            copies[node].meta = {"operator": self.maker[node.name]}
        graph.output(tuple(copies[node] for node in wanted))
        names = (tuple(node.name for node in part) for part in (inputs, wanted))
        return TorchPiece(fx.GraphModule({}, graph), tuple(self._known[node] for node in weights), *names)

    def facts(self, feeds: dict[str, Any]) -> Facts:
        """From one run of the graph, on the device that the module is on."""
        values = self._known | {self._nodes[name]: value for name, value in feeds.items()}
        work, types = [], [_type_of(own[0]) for own in self.operators]
        for (node, *parts), kind in zip(self.operators, types, strict=True):
            counter = FlopCounterMode(display=False)  # it cannot look into a branch or a loop
            with torch.no_grad(), counter if _is_aten(node) else nullcontext():
                values[node] = _called(node, values.__getitem__)
            values |= {part: _called(part, values.__getitem__) for part in parts}
            written, sources = _bytes(values[node]), node.all_input_nodes
            read = written if kind in _SELECTIONS else _bytes([values[source] for source in sources])
            weight_bytes = _bytes([values[source] for source in sources if source in self._known])
            flops = counter.get_total_flops() or _attention_flops(kind, node, values) or written / 4
            is_view = getattr(node.target, "is_view", False)
            work.append(Work(*((0, 0) if is_view else (flops, read + written)), weight_bytes))
        first = [next(iter(_tensors(values[own[0]])), None) for own in self.operators]
        return Facts(
            types,
            [() if tensor is None else tuple(tensor.shape) for tensor in first],
            work,
            {name: _bytes(values[self._nodes[name]]) for name in (*self.inputs, *self.maker)},
            [[x.name for node in own for x in (node, *node.all_input_nodes)] for own in self.operators],
            [{kind} for kind in types],
            set(dir(torch.ops.aten)),
            np.empty((0, 2), np.int64),
        )


def _exported(flat: nn.Module, tensors: tuple[Tensor, ...], name: str) -> Any:
    try:
        with redirect_stderr(io.StringIO()):  # a failure would print the graph so far
            return torch.export.export(flat, tensors, strict=False).run_decompositions({})
    except Exception as error:  # the user's forward may raise anything
        raise WorkbenchError(
            f"torch.export cannot trace {name}: {first_line(error)}. A branch on the inputs' values must be "
            "written with torch.cond or torch.where."
        ) from error


def _live(nodes: list[fx.Node], results: list[fx.Node]) -> list[fx.Node]:
    needed = set(results)
    for node in reversed(nodes[:-1]):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in nodes if node in needed and node.op != "placeholder"]


def _is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload)


def _type_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).partition(".")[0]


def _is_random(node: fx.Node) -> bool:
    """Dropout and attention are marked as random even where they are switched off."""
    if not _is_aten(node) or torch.Tag.nondeterministic_seeded not in node.target.tags:  # type: ignore[union-attr]
        return False
    arguments = node.target._schema.arguments  # type: ignore[union-attr]
    given = {a.name: a.default_value for a in arguments} | dict(node.kwargs)
    given |= {a.name: value for a, value in zip(arguments, node.args, strict=False)}
    return all(given.get(switch, True) for switch in ("train", "training", "dropout_p"))


def _attention_flops(kind: str, node: fx.Node, values: dict[fx.Node, Any]) -> int:
    """The counter knows only the GPU's attention kernels."""
    if kind != "scaled_dot_product_attention":
        return 0
    query, key = (values[source] for source in node.args[:2])  # type: ignore[index]
    return 4 * query.numel() * key.shape[-2]


def _called(node: fx.Node, value_of: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]


def _bytes(value: Any) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in _tensors(value))
