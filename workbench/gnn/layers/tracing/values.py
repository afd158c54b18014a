"""Tensors that have not been computed yet, and the graph that they lie on."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workbench.gnn.graph_cache import Structure, find_structure, private_copy
from workbench.gnn.layers.engine import Engine
from workbench.gnn.pattern import Loops, as_constants, build_pattern
from workbench.gnn.torch_state import version_of


class UnfusedError(Exception):
    """This one function must run on real tensors."""


class UntraceableError(Exception):
    """The whole call must run as before."""


def fusable(condition: Any) -> None:
    if not condition:
        raise UnfusedError


class Node:
    """`rows` vectors of `size` floats; a constant has no rows. Once it has a `value`, its op is "leaf".

    Besides a program's operations there are "gather" and "dense", a product with a matrix.
    """

    __slots__ = (
        *("args", "depth", "domain", "holder", "is_own", "op", "option", "requires_grad"),
        *("rows", "size", "uses", "value", "version"),
    )

    def __init__(
        self,
        op: str,
        rows: int,
        size: int,
        args: tuple[Node, ...] = (),
        option: Any = None,
        domain: Domain = None,
    ) -> None:
        self.op, self.rows, self.size, self.args, self.option, self.domain = (
            op,
            rows,
            size,
            args,
            option,
            domain,
        )
        self.value: Any = None
        self.version: int | None = None
        self.holder: Any = None  # a weak reference to the cell through which the layer can reach it
        self.requires_grad = self.is_own = False
        self.uses = self.depth = 0
        for arg in args:
            arg.uses += 1
            self.depth = max(self.depth, arg.depth + 1)
            self.requires_grad |= arg.requires_grad

    @classmethod
    def leaf(cls, tensor: Tensor, rows: int, size: int) -> Node:
        node = cls("leaf", rows, size)
        node.value, node.version = tensor, version_of(tensor)
        node.requires_grad = tensor.requires_grad and torch.is_grad_enabled()
        return node

    def become(self, value: Tensor) -> None:
        """From now on a leaf, with a tensor that nobody else has seen."""
        self.op, self.args, self.domain, self.depth = "leaf", (), None, 0
        self.value, self.version, self.is_own = value, version_of(value), True

    @property
    def is_on_edges(self) -> bool:
        return self.domain is not None and self.domain[1] is None

    @property
    def is_held(self) -> bool:
        cell = self.holder and self.holder()
        return cell is not None and cell.node is self

    @property
    def is_editable(self) -> bool:
        """Whether the caller might edit it before the backward pass, as in `h += conv(h)`."""
        return self.is_held if self.is_own else not isinstance(self.value, torch.nn.Parameter)

    def tensor(self) -> Tensor:
        if version_of(self.value) != self.version:
            raise UntraceableError("it edits a tensor in a way that cannot be followed")
        is_cut_off = self.value.requires_grad and not self.requires_grad and torch.is_grad_enabled()
        return self.value.detach() if is_cut_off else self.value


@dataclass(eq=False)
class Graph:
    """Edges with two ends, 0 and 1: a 2 x edges tensor, or two vectors."""

    indices: tuple[Node, ...]
    target: int  # the end that messages usually go to
    structures: dict[Any, Structure]
    is_private: bool = False  # then the indices never change, and `structures` lasts
    sizes: list[int | None] = field(default_factory=lambda: [None, None])

    @property
    def edges(self) -> int:
        return self.indices[0].value.shape[-1]

    def end(self, end: int) -> Tensor:
        return self.indices[end].tensor() if len(self.indices) == 2 else self.indices[0].tensor()[end]

    def has_nodes(self, end: int, count: int) -> bool:
        """Whether that many nodes at that end agree with what was seen before."""
        if self.sizes[end] is None:
            self.sizes[end] = count
        return self.sizes[end] == count

    def size(self, end: int) -> int:
        return self.sizes[end] or int(self.end(end).max()) + 1


# The graph that a value still has to be computed on, and the end that it lies at; None is the edges.
Domain = tuple[Graph, int | None] | None


@dataclass
class Report:
    is_generated: bool = False  # whether a generated kernel went over edges
    is_linear: bool = False  # whether the IR did
    unfused: str = ""  # the first function that took a real tensor of edges x width


@dataclass(eq=False)
class Scope:
    """What the values of one traced call share."""

    engine: Engine
    defers: bool  # whether products and sums at the nodes wait for what follows them
    is_forgetful: bool = False  # to time a call on a new graph
    graphs: dict[Any, Graph] = field(default_factory=dict)
    ends: dict[int, tuple[Graph, int, Tensor]] = field(default_factory=dict)  # by address
    derived: list[Any] = field(default_factory=list)
    report: Report = field(default_factory=Report)

    def watch(self, key: Any, graph: Graph) -> None:
        self.graphs[key] = graph
        for end in (0, 1):
            index = graph.end(end)
            self.ends[index.data_ptr()] = graph, end, index

    def has_new_graph(self) -> bool:
        known = {id(kept) for call in self.engine.tracing.kept for kept in call}
        return any(type(used) is Structure and id(used) not in known for used in self.derived)

    def end_of(self, index: Any, shape: tuple[int, ...] | None = None) -> tuple[Graph, int]:
        """Which end `index` is: as a vector, or spread over a `shape` that has a row for each edge."""
        fusable(type(index) is Tensor and index.layout == torch.strided and index.data_ptr() in self.ends)
        graph, end, whole = self.ends[index.data_ptr()]
        fusable(
            index.dtype == whole.dtype and index.shape == (shape or whole.shape) and len(index) == len(whole)
        )
        stride, *others = index.stride()
        fusable(stride == whole.stride(0))
        fusable(not any(step and size > 1 for step, size in zip(others, index.shape[1:], strict=True)))
        return graph, end

    def structure(self, graph: Graph, end: int) -> Structure:
        """The graph, sorted by that end."""
        shape = (graph.size(end), graph.size(1 - end))
        key = (shape, Loops.KEEP, end)

        def build(*indices: Tensor) -> Any:
            ends = indices if len(indices) == 2 else indices[0]
            return build_pattern(ends[end], ends[1 - end], shape)

        if key not in graph.structures:
            indices = tuple(node.tensor() for node in graph.indices)
            if graph.is_private or self.is_forgetful:
                with as_constants():
                    copies = indices if graph.is_private else tuple(map(private_copy, indices))
                    graph.structures[key] = Structure(key, copies, build(*copies))
            else:
                likely = [
                    kept for call in self.engine.tracing.kept for kept in call if type(kept) is Structure
                ]
                graph.structures[key] = find_structure(key, indices, build, likely)
        self.derived.append(graph.structures[key])
        return graph.structures[key]


def size_of(shape: tuple[int, ...]) -> int:
    return math.prod(shape[1:])
