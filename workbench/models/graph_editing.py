"""Finding patterns in an ONNX graph, and writing nodes in their place."""

import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.extras import require
from workbench.core.machine import usable_cores
from workbench.models.onnx_graphs import inner_nodes
from workbench.models.runtimes import onnxruntime_session

MICROSOFT = "com.microsoft"  # the domain of ONNX Runtime's own operators


class Links:
    """Which node makes each tensor of a graph, which nodes read it, and its value if it is a constant."""

    def __init__(self, graph: Any) -> None:
        self.makers = {name: node for node in graph.node for name in node.output}
        self.readers: dict[str, list[Any]] = defaultdict(list)
        for node in graph.node:
            for name in dict.fromkeys(all_inputs(node)):
                self.readers[name].append(node)
        self._results = {output.name for output in graph.output}
        self._constants = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                self._constants[node.output[0]] = node.attribute[0].t
            elif node.op_type == "Identity" and node.input[0] in self._constants:  # equal weights are shared
                self._constants[node.output[0]] = self._constants[node.input[0]]

    def constant_shape(self, name: str) -> tuple[int, ...] | None:
        return tuple(self._constants[name].dims) if name in self._constants else None

    def value(self, name: str) -> np.ndarray:
        return require("onnx", "onnx").numpy_helper.to_array(self._constants[name])

    def inputs(self, name: str, operator: str, order: list[int] | None = None) -> list[str]:
        """Those of the node that makes `name`. A LookupError says that it is of another kind."""
        node = self.makers[name]
        if node.op_type != operator or (order and list(node.attribute[0].ints) != order):
            raise LookupError(name)
        return list(node.input)

    def only_reader(self, name: str, operator: str) -> tuple[str, str]:
        """The other input and the output of the one node that reads `name`, or a LookupError."""
        readers = self.readers[name]
        if name in self._results or [node.op_type for node in readers] != [operator]:
            raise LookupError(name)
        return readers[0].input[readers[0].input[0] == name], readers[0].output[0]


class Steps:
    """Nodes being written, whose results are named under one prefix. An array as input becomes a constant."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []

    def add(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        onnx = require("onnx", "onnx")
        names = [
            each
            if isinstance(each, str)
            else self.add("Constant", value=onnx.numpy_helper.from_array(np.asarray(each)))
            for each in inputs
        ]
        output = output or f"{self.prefix}/{len(self.nodes)}"
        # ONNX Runtime 1.22 finds a node by its name when it saves the node's branches.
        self.nodes.append(onnx.helper.make_node(operator, names, [output], output, **attributes))
        return output

    def as_branch(self) -> Any:
        """The body of an `If`, less the constants: ONNX Runtime up to 1.30 saves those of a branch twice."""
        onnx = require("onnx", "onnx")
        result = onnx.helper.make_tensor_value_info(self.nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        computed = [node for node in self.nodes if node.op_type != "Constant"]
        return onnx.helper.make_graph(computed, self.prefix, [], [result])


def all_inputs(node: Any) -> list[str]:
    """With those that its bodies read."""
    return [name for inner in inner_nodes(node) for name in inner.input]


def replace(model: Any, new_nodes: Mapping[str, Sequence[Any]]) -> None:
    """Put nodes in the place of the maker of each tensor, and drop all that the outputs no longer need."""
    graph, helper = model.graph, require("onnx", "onnx").helper
    given = {node.name for node in graph.input}
    needed, kept = {output.name for output in graph.output}, []
    for node in reversed([new for old in graph.node for new in new_nodes.get(old.output[0], [old])]):
        if needed.intersection(node.output) - given:
            kept.append(node)
            needed.update(all_inputs(node))
    copied = helper.make_graph(kept[::-1], graph.name, [], [])
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.node.extend(copied.node)
    unused = {tensor.name for tensor in graph.initializer} - needed
    for entries in (graph.initializer, graph.input):
        for position in reversed(range(len(entries))):
            if entries[position].name in unused:
                del entries[position]
    if all(opset.domain != MICROSOFT for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(MICROSOFT, 1))


def save(model: Any, path: Path) -> None:
    """The weights leave the model for a file beside it, since a graph's own file holds 2 GB at most."""
    require("onnx", "onnx").save(model, path, save_as_external_data=True, location=f"{path.name}_data")


def inner_values(
    model: Any, names: list[str], feeds: Iterable[Mapping[str, np.ndarray]]
) -> Iterator[tuple[str, np.ndarray]]:
    """Each of these tensors with its value, for one feed after another. The model is left as it is."""
    onnx, watched = require("onnx", "onnx"), type(model)()
    watched.CopyFrom(model)
    watched.graph.ClearField("output")
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    with tempfile.TemporaryDirectory() as scratch:
        save(watched, Path(scratch, "model.onnx"))
        session = onnxruntime_session(Path(scratch, "model.onnx"), usable_cores(), enable_mem_pattern=False)
        for feed in feeds:
            given = {node.name: feed[node.name] for node in session.get_inputs()}
            yield from zip(names, session.run(names, given), strict=True)
        del session  # it maps a file of the folder
