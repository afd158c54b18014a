"""An ONNX model as named operators, any set of which can be written out as a model of its own."""

import itertools
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import WorkbenchError
from workbench.core.extras import require
from workbench.models.onnx_graphs import inner_nodes
from workbench.placement import graphs
from workbench.placement.problem import checked_order
from workbench.placement.runtime import backends, onnx_files
from workbench.placement.runtime.backends import Piece
from workbench.placement.runtime.fusion import tag

_RANDOM = ("Random", "Bernoulli", "Multinomial")


class Node(NamedTuple):
    name: str
    proto: Any
    reads: list[str]
    makes: list[str]


class OnnxModel:
    """A private copy in a temporary folder, which goes when this object does.

    Operators are the nodes that depend on the inputs and lead to an output. Weights, and nodes that only
    transform them, are copied into each piece that reads them.
    """

    def __init__(self, source: Any, name: str = "model") -> None:
        self.name = name
        self.folder = Path(tempfile.mkdtemp(prefix="workbench-placement-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        self._serial = itertools.count()
        self._proto = onnx_files.read_skeleton(source, self.folder)
        graph = self._proto.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self._sparse = {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        constant = {*self.weights, *self._sparse}
        self.inputs = {value.name: value for value in graph.input if value.name not in constant}
        self.outputs = [value.name for value in graph.output]
        self.operators: list[Node] = []
        self.random: list[str] = []  # the operators that draw random numbers
        self._constant_maker: dict[str, tuple[int, Node]] = {}
        for place, node in enumerate(_live_nodes(graph, constant | self.inputs.keys())):
            is_random = any(inner.op_type.startswith(_RANDOM) for inner in inner_nodes(node.proto))
            self.random += [node.name] * is_random
            if is_random or not constant.issuperset(node.reads):
                self.operators.append(node)
            else:
                constant.update(node.makes)
                self._constant_maker |= dict.fromkeys(node.makes, (place, node))
        if not self.operators:
            raise WorkbenchError(f"{name} has no operator between its inputs and its outputs.")
        self.names = [node.name for node in self.operators]
        self.maker = {value: v for v, node in enumerate(self.operators) for value in node.makes}
        self.readers: dict[str, list[int]] = {value: [] for value in self.maker}
        for v, node in enumerate(self.operators):
            for value in filter(self.readers.__contains__, node.reads):
                self.readers[value].append(v)
        pairs = [(self.maker[value], v) for value, readers in self.readers.items() for v in readers]
        self.edges = graphs.distinct_edges(np.array(pairs))

    def constants_behind(self, values: Iterable[str]) -> tuple[list[Node], set[str]]:
        """The constant nodes, in order, and the weights that these values need."""
        nodes, seen, waiting = {}, set(), list(values)
        while waiting:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                if value in self._constant_maker:
                    place, node = self._constant_maker[value]
                    nodes[place] = node
                    waiting += node.reads
        return [nodes[place] for place in sorted(nodes)], {
            v for v in seen if v in self.weights or v in self._sparse
        }

    @cached_property
    def types(self) -> dict[str, Any]:
        """Each value's TypeProto, inferred anew: a file's own notes on shapes are often stale."""
        onnx, known = require("onnx", "placement"), {name: value.type for name, value in self.inputs.items()}
        whole = self._extract(range(len(self.operators)), list(self.inputs), [], known)
        inferred = onnx.shape_inference.infer_shapes(whole, data_prop=True).graph.value_info
        known |= {value.name: value.type for value in inferred if _is_complete(value.type)}
        for name, tensor in self.weights.items():
            known[name] = onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        wanted = {*self.outputs, *(value for node in self.operators for value in node.reads)}
        if missing := sorted(
            wanted - known.keys() - self._sparse.keys()
        ):  # behind ONNX Runtime's own operators
            whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in missing)
            probe = backends.reference().compile(
                self._write(whole, list(self.inputs), missing), optimise=False
            )
            known |= probe.output_types()
        return known

    def is_tensor(self, value: str) -> bool:
        return value in self.types and self.types[value].HasField("tensor_type")

    def piece(
        self, operators: Sequence[int], outputs: Sequence[str] | None = None, tagged: bool = False
    ) -> Piece:
        """Write these operators as a model. By default its outputs are those that the rest need.

        Args:
            tagged: put each operator's number into its name and its outputs', where a profiler will show it.
        """
        inside, nodes = set(operators), [self.operators[v] for v in sorted(operators)]
        read = dict.fromkeys(value for node in nodes for value in node.reads)
        inputs = [v for v in read if v in self.inputs or (v in self.maker and self.maker[v] not in inside)]
        if outputs is None:
            made = (value for node in nodes for value in node.makes)
            outputs = [v for v in made if v in self.outputs or not inside.issuperset(self.readers[v])]
            if len(self.operators) - 1 in inside:  # someone must give the outputs that are constant
                outputs += [
                    v for v in dict.fromkeys(self.outputs) if v not in self.maker and v not in self.inputs
                ]
        for value in inputs:
            if value not in self.types:
                raise WorkbenchError(
                    f"The model cannot be cut after operator {self.names[self.maker[value]]!r}: "
                    f"the type of its output {value!r} is unknown."
                )
        model = self._extract(sorted(inside), inputs, outputs, self.types)
        if tagged:
            self._tag(model, sorted(inside))
        return self._write(model, inputs, outputs)

    def whole(self, tagged: bool = False) -> Piece:
        """With the inputs and the outputs as the user's model lists them, read or not."""
        model = self._extract(range(len(self.operators)), list(self.inputs), self.outputs, self.types)
        if tagged:
            self._tag(model, range(len(self.operators)))
        return self._write(model, list(self.inputs), self.outputs)

    def _tag(self, model: Any, operators: Sequence[int]) -> None:
        for v, node in zip(operators, model.graph.node[-len(operators) :], strict=True):
            node.name = tag(v)
        tags = {value: f"{tag(v)}{k}" for v in operators for k, value in enumerate(self.operators[v].makes)}
        onnx_files.rename(model.graph, tags)

    def shapes(self, feeds: dict[str, Any]) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor for these inputs. Those that inference leaves open are found by a run."""
        onnx, shapes, unknown = require("onnx", "placement"), {}, []
        for value in filter(self.is_tensor, self.types):
            kind = self.types[value].tensor_type
            if kind.HasField("shape") and all(
                d.HasField("dim_value") and d.dim_value >= 0 for d in kind.shape.dim
            ):
                shapes[value] = tuple(d.dim_value for d in kind.shape.dim)
            else:
                unknown.append(value)
        if unknown:
            model = self._extract(range(len(self.operators)), list(self.inputs), [], self.types)
            asked = [f"{value}/workbench_shape" for value in unknown]
            model.graph.node.extend(
                onnx.helper.make_node("Shape", [a], [b]) for a, b in zip(unknown, asked, strict=True)
            )
            model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in asked)
            probe = backends.reference().compile(self._write(model, list(self.inputs), asked), optimise=False)
            shapes |= {value: tuple(size.tolist()) for value, size in zip(unknown, probe(feeds), strict=True)}
        return shapes

    def _extract(
        self, operators: Iterable[int], inputs: Sequence[str], outputs: Sequence[str], types: dict[str, Any]
    ) -> Any:
        onnx, nodes = require("onnx", "placement"), [self.operators[v] for v in operators]
        read = [value for node in nodes for value in node.reads]
        constants, weights = self.constants_behind([*read, *(outputs or self.outputs)])
        model = onnx.ModelProto(
            ir_version=max(self._proto.ir_version, 4), opset_import=self._proto.opset_import
        )
        model.functions.extend(self._proto.functions)
        graph = model.graph
        graph.name = "piece"
        for node in (*constants, *nodes):
            graph.node.append(node.proto)
            graph.node[-1].name = node.name
        graph.initializer.extend(self.weights[name] for name in sorted(weights & self.weights.keys()))
        graph.sparse_initializer.extend(self._sparse[name] for name in sorted(weights & self._sparse.keys()))
        graph.input.extend(onnx.ValueInfoProto(name=name, type=types[name]) for name in inputs)
        graph.output.extend(onnx.ValueInfoProto(name=name, type=types.get(name)) for name in outputs)
        return model

    def _write(self, model: Any, inputs: Sequence[str], outputs: Sequence[str]) -> Piece:
        path = self.folder / f"piece{next(self._serial)}.onnx"
        path.write_bytes(model.SerializeToString())
        return Piece(path, tuple(inputs), tuple(outputs), self.names)


def _is_complete(kind: Any) -> bool:
    if kind.HasField("sequence_type"):
        return _is_complete(kind.sequence_type.elem_type)
    return bool(kind.tensor_type.elem_type) or kind.WhichOneof("value") in ("map_type", "optional_type")


def _live_nodes(graph: Any, given: set[str]) -> list[Node]:
    """The nodes that an output depends on, in order. One without a name of its own is named by its output."""
    uses = Counter(node.name for node in graph.node)
    nodes = []
    for node in graph.node:
        makes = [value for value in node.output if value]
        name = node.name if node.name and uses[node.name] == 1 else f"{node.op_type}:{''.join(makes[:1])}"
        nodes.append(Node(name, node, onnx_files.names_read(node), makes))
    maker = {value: i for i, node in enumerate(nodes) for value in node.makes}
    readers = [(f"Operator {node.name!r} reads", node.reads) for node in nodes]
    for reader, values in (*readers, ("The model returns", [value.name for value in graph.output])):
        for value in values:
            if value not in maker and value not in given:
                raise WorkbenchError(f"{reader} {value!r}, which nothing makes.")
    pairs = [(maker[value], i) for i, node in enumerate(nodes) for value in node.reads if value in maker]
    order = checked_order([node.name for node in nodes], np.array(pairs, dtype=np.int64).reshape(-1, 2))
    needed, live = {value.name for value in graph.output}, []
    for node in (nodes[i] for i in order[::-1]):
        if needed.intersection(node.makes):
            needed.update(node.reads)
            live.append(node)
    return live[::-1]
