"""How much arithmetic and memory traffic each operator needs, from its shapes."""

import math
from typing import Any, NamedTuple

import numpy as np

from workbench.core.extras import require
from workbench.models.onnx_graphs import inner_nodes
from workbench.placement import graphs
from workbench.placement.runtime import onnx_files
from workbench.placement.runtime.onnx_model import Node, OnnxModel

_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout", "Shape", "Size")
_SELECTIONS = ("Gather", "GatherElements", "GatherND", "Slice")  # they read only what they write
_PRODUCTS = (
    "MatMul",
    "MatMulInteger",
    "QLinearMatMul",
    "FusedMatMul",
    "MatMulNBits",
    "DynamicQuantizeMatMul",
)
_KERNEL_INPUT = {"Conv": 1, "FusedConv": 1, "ConvInteger": 1, "QLinearConv": 3}


class Work(NamedTuple):
    flops: float
    traffic_bytes: float
    weight_bytes: float


class Facts(NamedTuple):
    """What is known of a model's operators for one set of inputs, without timing them."""

    types: list[str]
    shapes: list[tuple[int, ...]]
    work: list[Work]
    size_bytes: dict[str, int]  # of the inputs, and of what operators make
    touches: list[list[str]]  # the values that each reads or makes
    inner_types: list[set[str]]  # its own, and those in its bodies
    possible_types: set[str]
    inseparable: np.ndarray  # pairs of operators that must share a back end


def onnx_facts(model: OnnxModel, feeds: dict[str, Any]) -> Facts:
    sizes, nodes = _Sizes(model, feeds), model.operators
    # Sequences and maps cannot pass between runtimes.
    bound = [(model.maker[v], r) for v in model.readers if not model.is_tensor(v) for r in model.readers[v]]
    return Facts(
        [node.proto.op_type for node in nodes],
        [sizes.shapes.get(node.makes[0], ()) for node in nodes],
        [sizes.work(node) for node in nodes],
        {value: sizes.size_bytes(value) for value in (*model.inputs, *model.maker)},
        [[*node.reads, *node.makes] for node in nodes],
        [{inner.op_type for inner in inner_nodes(node.proto)} for node in nodes],
        {schema.name for schema in require("onnx", "placement").defs.get_all_schemas()},
        graphs.distinct_edges(np.array(bound)),
    )


class _Sizes:
    """A model's tensors, for one set of inputs."""

    def __init__(self, model: OnnxModel, feeds: dict[str, Any]) -> None:
        self.model, self.shapes = model, model.shapes(feeds)

    def elements(self, value: str) -> int:
        return math.prod(self.shapes[value]) if value in self.shapes else 0

    def size_bytes(self, value: str) -> int:
        if value not in self.shapes:
            return 0
        return self.elements(value) * _item_bytes(self.model.types[value].tensor_type.elem_type)

    def work(self, node: Node) -> Work:
        """A loop's body is not looked into: it counts as one pass over what it reads and writes."""
        constants, weights = self.model.constants_behind(node.reads)
        inline = (tensor for each in (node, *constants) for tensor in onnx_files.inner_tensors(each.proto))
        weight_bytes = sum(map(self.size_bytes, weights))
        weight_bytes += sum(math.prod(tensor.dims) * _item_bytes(tensor.data_type) for tensor in inline)
        if node.proto.op_type in _VIEWS:
            return Work(0, 0, weight_bytes)
        written = sum(map(self.size_bytes, node.makes))
        read = written if node.proto.op_type in _SELECTIONS else sum(map(self.size_bytes, node.reads))
        return Work(self._flops(node), read + written, weight_bytes)

    def _flops(self, node: Node) -> float:
        kind, made = node.proto.op_type, self.elements(node.makes[0])
        shapes = [self.shapes.get(value) or (1,) for value in node.proto.input]
        attributes = {attribute.name: attribute for attribute in node.proto.attribute}
        if kind in _KERNEL_INPUT:
            return 2 * made * math.prod(shapes[_KERNEL_INPUT[kind]][1:])
        if kind == "ConvTranspose":
            return 2 * math.prod(shapes[0]) * math.prod(shapes[1][1:])
        if kind in _PRODUCTS:
            return 2 * made * shapes[0][-1]
        if kind == "Gemm":
            return 2 * made * shapes[0][0 if "transA" in attributes and attributes["transA"].i else -1]
        if kind in ("LSTM", "GRU", "RNN"):
            return 2 * math.prod(shapes[0][:2]) * (math.prod(shapes[1]) + math.prod(shapes[2]))
        if kind == "Einsum" and len(shapes) == 2:  # exact for a matrix product
            return 2 * math.sqrt(made * math.prod(shapes[0]) * math.prod(shapes[1]))
        if "kernel_shape" in attributes:
            return made * math.prod(attributes["kernel_shape"].ints)
        return made if kind in _SELECTIONS else max([made, *map(math.prod, shapes)])


def _item_bytes(element_type: int) -> int:
    return require("onnx", "placement").helper.tensor_dtype_to_np_dtype(element_type).itemsize
