"""Running a program on its generated kernels, with gradients."""

import weakref
from array import array
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.gnn.fusion.codegen import HEADER
from workbench.gnn.fusion.machine_code import address_of
from workbench.gnn.fusion.program import Place, Program
from workbench.gnn.fusion.reference import Extent, interpret
from workbench.gnn.fusion.schedule import BACK_BY_COLUMN, BACK_BY_ROW, FORWARD, Schedule
from workbench.gnn.kernel_primitives import in_memory, is_plain_pass
from workbench.gnn.kernels.buffers import new_floats
from workbench.gnn.kernels.launch import launch, members_for, packer
from workbench.gnn.pattern import Pattern
from workbench.gnn.tape import taped

_ROW_COST_ENTRIES = 4
# Each block sums the constants' gradients by itself, so that their rounding does not depend on timing.
_BLOCK_ENTRIES, _FEWEST_BLOCKS, _MOST_BLOCKS = 4096, 16, 512
_pack = packer(1)


class Plan(Schedule):
    """A schedule with its kernels, each compiled when it first runs."""

    @cached_property
    def addresses(self) -> dict[int, int]:
        return {}

    @cached_property
    def inputs(self) -> list[int]:
        """The operations that are inputs, by slot."""
        return [
            number
            for _, number in sorted((op.option, n) for n, op in enumerate(self.ops) if op.name == "input")
        ]

    @cached_property
    def widest(self) -> int:
        return max(op.size for op in self.ops)


plan_for = lru_cache(maxsize=1024)(Plan)


class Operands(NamedTuple):
    """What a program runs on, beside its tensors."""

    rows: int
    pattern: Pattern | None
    numbers: Sequence[float]

    def extent(self) -> Extent:
        if (pattern := self.pattern) is None:
            return Extent(self.rows)
        # From the forward pass's arrays: under one of torch's tools a tensor may not show its memory.
        arrays, ends = _walk_over(pattern, False).arrays, np.empty((2, pattern.entries), np.int64)
        ends[:, arrays["edges"]] = (
            np.repeat(np.arange(self.rows), np.diff(arrays["indptr"])),
            arrays["neighbours"],
        )
        return Extent(*pattern.shape, *map(torch.from_numpy, ends))

    def count(self, place: Place) -> int:
        if self.pattern is None or place == Place.ROW:
            return self.rows
        return self.pattern.entries if place == Place.EDGE else self.pattern.shape[1]


def _blocks_for(cost: int) -> int:
    return min(max(cost // _BLOCK_ENTRIES, _FEWEST_BLOCKS), _MOST_BLOCKS)


class _Walk:
    """A kernel's `header` for going over some nodes, and the arrays that it points to."""

    def __init__(
        self, bounds: np.ndarray, largest_degree: int = 0, entries: int = 0, **arrays: np.ndarray
    ) -> None:
        self.blocks, self.largest_degree, self.cost = (
            len(bounds) - 1,
            largest_degree,
            entries + int(bounds[-1]),
        )
        self.arrays = {"bounds": bounds.astype(np.int32), **arrays}
        self.header = dict.fromkeys(HEADER, 0) | {"blocks": self.blocks, "last_entry": entries - 1}
        self.header |= {name: held.ctypes.data for name, held in self.arrays.items()}


@lru_cache(maxsize=64)
def _walk_without_edges(rows: int) -> _Walk:
    return _Walk(np.linspace(0, rows, _blocks_for(_ROW_COST_ENTRIES * rows) + 1).round())


_walks: weakref.WeakKeyDictionary[Pattern, _Walk] = weakref.WeakKeyDictionary()


def _walk_over(pattern: Pattern, by_column: bool) -> _Walk:
    walked = pattern.transposed if by_column else pattern
    if (walk := _walks.get(walked)) is None:
        indptr, origin = walked.indptr.numpy(), walked.origin.numpy()
        costs = indptr + _ROW_COST_ENTRIES * np.arange(len(indptr))
        walk = _walks[walked] = _Walk(
            np.searchsorted(costs, np.linspace(0, costs[-1], _blocks_for(int(costs[-1])) + 1)),
            int(np.diff(indptr).max()),
            walked.entries,
            indptr=indptr,
            neighbours=walked.columns.numpy(),
            row_entries=origin,
            edges=pattern.origin.numpy()[origin] if by_column else origin,
        )
    return walk


def _run_pass(plan: Plan, stage: int, on: Operands, arrays: dict[int, Tensor]) -> None:
    """What it writes joins `arrays`, which are by operation."""
    this = plan.passes[stage]
    if not this.arrays:
        return
    if stage not in plan.addresses:
        plan.addresses[stage] = address_of(plan, stage)
    walk = _walk_over(on.pattern, stage == BACK_BY_COLUMN) if on.pattern else _walk_without_edges(on.rows)
    for number in this.arrays:
        if number not in arrays:
            op = plan.ops[number]
            is_total = op.name == "total"
            made = new_floats(walk.blocks if is_total else on.count(op.place), op.size)
            arrays[number] = made.zero_() if is_total else made
    members, numbers = members_for(walk.cost * (plan.widest + 8)), array("f", on.numbers)
    header = walk.header | {"numbers": numbers.buffer_info()[0]}
    if this.scratch:
        scratch = new_floats(members, walk.largest_degree * sum(plan.ops[n].size for n in this.scratch) + 16)
        header |= {"scratch": scratch.data_ptr(), "scratch_stride": scratch.shape[1]}
    table = array("q", [*header.values(), *(arrays[number].data_ptr() for number in this.arrays)])
    launch(plan.addresses[stage], members, _pack(table.buffer_info()[0]))


@taped
def _infer(plan: Plan, on: Operands, *inputs: Tensor) -> Tensor:
    arrays = dict(zip(plan.inputs, inputs, strict=True))
    _run_pass(plan, FORWARD, on, arrays)
    return arrays[plan.result]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Plan, on: Operands, *inputs: Tensor) -> Tensor:
        arrays = dict(zip(plan.inputs, inputs, strict=False))
        _run_pass(plan, FORWARD, on, arrays)
        ctx.plan, ctx.on, ctx.shapes = plan, on, [tensor.shape for tensor in inputs]
        ctx.save_for_backward(*(arrays[number] for number in plan.saved_inputs + plan.kept))
        return arrays[plan.result]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan, on = ctx.plan, ctx.on
        arrays = dict(zip(plan.saved_inputs + plan.kept, ctx.saved_tensors, strict=True)) | {
            plan.inputs[-1]: grad
        }
        results = [number for _, number in plan.gradients]
        if is_plain_pass(grad):
            inputs = {
                slot: arrays[number].float() for slot, number in enumerate(plan.inputs) if number in arrays
            }
            parts = interpret(plan.ops, results, on.extent(), inputs, on.numbers)
        else:
            arrays = {number: in_memory(tensor) for number, tensor in arrays.items()}
            _run_pass(plan, BACK_BY_ROW, on, arrays)
            _run_pass(plan, BACK_BY_COLUMN, on, arrays)
            parts = [arrays[n].sum(0) if plan.ops[n].name == "total" else arrays[n] for n in results]
        gradients: dict[int, Tensor] = {}
        for (slot, _), part in zip(plan.gradients, parts, strict=True):
            part = part.reshape(ctx.shapes[slot])
            gradients[slot] = gradients[slot] + part if slot in gradients else part
        return None, None, *map(gradients.get, range(len(ctx.shapes)))


def run(program: Program, on: Operands, inputs: list[Tensor], editable: Sequence[bool]) -> Tensor:
    """The result as a matrix. The inputs are contiguous, of float32, and of the program's sizes.

    The backward pass reads a copy of those that the caller might edit before it.
    """
    is_tracked = torch.is_grad_enabled()
    wanted = tuple(is_tracked and tensor.requires_grad for tensor in inputs)
    plan = plan_for(program, wanted)
    if not any(wanted):
        return _infer(plan, on, *inputs)
    copied = {plan.ops[number].option for number in plan.saved_inputs}
    inputs = [x.clone() if editable[slot] and slot in copied else x for slot, x in enumerate(inputs)]
    return _Fused.apply(plan, on, *inputs)
