"""A program on torch's operators: the kernels' plain version, and what torch's other tools can see into."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.gnn.fusion.program import AS_DGL, COMPARISONS, ORDER_BITS, Op, Place, Program, reachable

_CPU: dict[str, Any] = {"device": "cpu"}


class Extent(NamedTuple):
    """The numbers of rows and columns, and each edge's two ends if there is a graph."""

    rows: int
    columns: int = 0
    row_of_edge: Any = None
    column_of_edge: Any = None

    def count(self, place: Place) -> int:
        return len(self.row_of_edge) if place == Place.EDGE else (1, self.rows, self.columns)[place]


def interpret(
    ops: Program, results: list[int], extent: Extent, inputs: Mapping[int, Tensor], numbers: Sequence[float]
) -> list[Tensor]:
    """Each result as a matrix. `inputs` are by slot."""
    needed, values = reachable(ops, results), {}
    last_reader = {arg: number for number in needed for arg in ops[number].args}
    for number in needed:
        op = ops[number]
        shape = (extent.count(op.place), op.size)
        if op.name == "input":
            values[number] = inputs[op.option].reshape(shape)
        elif op.name in ("number", "literal"):
            scalar = numbers[op.option] if op.name == "number" else op.option
            values[number] = torch.full((), scalar, dtype=torch.float32, **_CPU).expand(shape)
        else:
            values[number] = _computed(op, [values[arg] for arg in op.args], extent, shape)
        for arg in set(op.args).difference(results):
            if last_reader[arg] == number:
                del values[arg]
    return [values[number] for number in results]


def _computed(op: Op, args: list[Tensor], extent: Extent, shape: tuple[int, int]) -> Tensor:
    if op.name == "order":
        return (torch.arange(shape[0], **_CPU) + ORDER_BITS).int().view(torch.float32)[:, None].expand(shape)
    x, ends = args[0], extent.column_of_edge if "column" in op.name else extent.row_of_edge
    match op.name:
        case "output":
            return x
        case "total":
            return x.sum(0, keepdim=True)
        case "at_row" | "at_column":
            return x.index_select(0, ends)
        case "sum" | "column_sum":
            return x.new_zeros(shape).index_add(0, ends, x)
        case "max" | "min":
            empty = (math.inf if op.name == "min" else -math.inf) if op.option == AS_DGL else 0
            index = ends[:, None].expand(x.shape)
            return x.new_full(shape, empty).scatter_reduce(0, index, x, f"a{op.name}", include_self=False)
        case "pick":
            return x.index_select(1, torch.tensor(op.option.index, **_CPU))
        case "bucket":
            return x.new_zeros(shape).index_add(1, torch.tensor(op.option.index, **_CPU), x)
        case "peak":
            return x.detach()[:, torch.tensor(op.option.buckets, **_CPU)].amax(2)
        case "cat":
            return torch.cat(args, dim=1)
        case "where":
            return torch.where(x != 0, args[1], args[2])
    result = getattr(torch, op.name)(*args)
    return result.float() if op.name in COMPARISONS else result
