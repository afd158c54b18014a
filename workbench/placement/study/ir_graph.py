"""A network as the paper has it: OpenVINO's graph, in which weights and their casts are nodes too."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.extras import require
from workbench.models.runtimes import openvino_core

# Kinds of arithmetic that may each reach another share of a device's rate.
KINDS = ("pointwise", "square", "oblong", "product")
_NO_KERNEL = ("Parameter", "Result", "Reshape", "Squeeze", "Unsqueeze", "ShapeOf")
_ELEMENTWISE = ("Add", "Multiply", "Relu", "Gelu", "Tanh")
_TAKE_EPILOGUES = ("Convolution", "MatMul", "MVN", *_ELEMENTWISE)


class IrNode(NamedTuple):
    name: str
    type: str
    shape: tuple[int, ...]
    parents: tuple[int, ...]  # one for each input

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class IrWork(NamedTuple):
    """By node. An epilogue is an elementwise node that runs inside its parent's kernel."""

    launches: np.ndarray  # 1 for a node with a kernel of its own
    kind: np.ndarray  # an index into KINDS, or -1
    flops: np.ndarray
    elements: np.ndarray  # read and written
    epilogue_of: np.ndarray  # that parent, or -1


@dataclass(frozen=True)
class IrGraph:
    nodes: tuple[IrNode, ...]

    @staticmethod
    def of_rows(rows: list[list[Any]]) -> "IrGraph":
        return IrGraph(tuple(IrNode(name, kind, tuple(a), tuple(b)) for name, kind, a, b in rows))

    @property
    def edge_count(self) -> int:
        return sum(len(node.parents) for node in self.nodes)

    @cached_property
    def is_weight(self) -> list[bool]:
        """Whether each node is known before any input is."""
        known: list[bool] = []
        for node in self.nodes:
            known.append(node.type != "Parameter" and all(known[parent] for parent in node.parents))
        return known

    @cached_property
    def work(self) -> IrWork:
        readers = Counter(parent for node in self.nodes for parent in node.parents)
        rows = []
        for node, is_weight in zip(self.nodes, self.is_weight, strict=True):
            inputs = [self.nodes[parent] for parent in node.parents]
            read = node.elements if node.type.startswith("Gather") else sum(x.elements for x in inputs)
            hosts = [p for p in node.parents if readers[p] == 1 and self.nodes[p].type in _TAKE_EPILOGUES]
            if is_weight or node.type in _NO_KERNEL:
                rows.append((0, -1, 0, 0, -1))
            elif node.type in _ELEMENTWISE and hosts:
                rows.append((0, -1, 0, read - self.nodes[max(hosts)].elements, max(hosts)))
            else:
                rows.append((1, *_arithmetic(node, inputs), read + node.elements, -1))
        return IrWork(*np.array(rows).T)


def _arithmetic(node: IrNode, inputs: list[IrNode]) -> tuple[int, int]:
    if node.type == "Convolution":
        _, channels, height, width = inputs[1].shape
        kind = "oblong" if height != width else "square" if height > 1 else "pointwise"
        return KINDS.index(kind), 2 * node.elements * channels * height * width
    if node.type == "MatMul":
        return KINDS.index("product"), 2 * node.elements * inputs[0].shape[-1]
    return -1, 0


def converted(onnx_path: Path) -> IrGraph:
    """Through a file with half-precision weights, as `save_model` writes by default. It is left beside."""
    openvino, path = require("openvino", "placement"), str(onnx_path.with_suffix(".xml"))
    openvino.save_model(openvino.convert_model(str(onnx_path)), path, compress_to_fp16=True)
    ordered = openvino_core().read_model(path).get_ordered_ops()
    number = {node.get_name(): v for v, node in enumerate(ordered)}
    return IrGraph(
        tuple(
            IrNode(
                f"{node.get_type_name()}_{v}",
                node.get_type_name(),
                tuple(size.get_min_length() for size in node.get_output_partial_shape(0)),
                tuple(number[value.get_node().get_name()] for value in node.input_values()),
            )
            for v, node in enumerate(ordered)
        )
    )
