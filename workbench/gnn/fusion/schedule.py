"""Which loop computes what.

The forward pass goes row by row, with a loop over the row's edges for each reduction that waits on another:
three for attention. The backward pass does the same, and then goes column by column. An edge's wide values
are computed again wherever they are needed. Only narrow, costly ones are stored, such as attention's scores.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from workbench.gnn.fusion.derivative import differentiate
from workbench.gnn.fusion.program import FUNCTIONS, REDUCTIONS, SOURCES, Place, Program, reachable

FORWARD, BACK_BY_ROW, BACK_BY_COLUMN = range(3)
ALWAYS_NARROW = 4  # floats; a value is also narrow if the widest gathered one is this many times its size
_COSTS = {"div": 4, "at_row": 3, "at_column": 3, "detach": 0, **dict.fromkeys(FUNCTIONS, 10)}
_STORED_FROM_COST = 10


@dataclass
class Loop:
    reductions: list[int] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)
    loads: set[int] = field(default_factory=set)  # what an earlier loop stored
    visited: set[int] = field(default_factory=set)


@dataclass
class Pass:
    loops: list[Loop] = field(default_factory=list)
    writes: list[int] = field(default_factory=list)  # once for each node, after the loops
    loads: set[int] = field(default_factory=set)  # nodes' values that an earlier pass stored
    scratch: list[int] = field(default_factory=list)  # edges' values that are stored for one row at a time
    arrays: list[int] = field(default_factory=list)  # all else that it reads or writes


class Schedule:
    """The passes of a program that ends in an `output`, with gradients for the inputs `wanted`."""

    def __init__(self, program: Program, wanted: tuple[bool, ...]) -> None:
        self.result = len(program) - 1
        self.ops, self.gradients = differentiate(program, wanted) if any(wanted) else (program, [])
        self.passes = [Pass(), Pass(), Pass()]
        moved = [op.size for op in program if op.name in ("at_row", "at_column", *REDUCTIONS)]
        self.narrow_size = max(ALWAYS_NARROW, max(moved, default=0) // ALWAYS_NARROW)
        self._costs: list[int] = []
        for op in self.ops:
            inner = sum(self._costs[arg] for arg in op.args if self.ops[arg].place == Place.EDGE)
            self._costs.append(inner + _COSTS.get(op.name, 1) * math.ceil(op.size / 8))
        self._edge_home: dict[int, tuple[int, int]] = {}  # the first pass and loop that compute it
        self._row_home: dict[int, int] = {}
        self._readers: dict[int, set[int]] = defaultdict(set)
        self._plan_writes(FORWARD, [self.result])
        self._plan_backward(list(dict.fromkeys(number for _, number in self.gradients)))
        self._place_stores()
        backward = reachable(self.ops, [number for _, number in self.gradients])
        self.saved_inputs = [n for n in backward if n < self.result and self.ops[n].name == "input"]
        self.kept = [n for n in self.passes[FORWARD].arrays if self._readers[n] - {FORWARD}]

    def _plan_backward(self, writes: list[int]) -> None:
        by_place = defaultdict(list)
        for number in writes:
            by_place[self.ops[self.ops[number].args[0]].place].append(number)
        self._plan_writes(BACK_BY_ROW, by_place[Place.ROW])
        self._plan_reductions(BACK_BY_ROW, writes)
        # What is written for each edge joins a loop that runs anyway.
        goes_by_column = bool(by_place[Place.COLUMN]) and not self.passes[BACK_BY_ROW].loops
        self._plan_writes(BACK_BY_COLUMN if goes_by_column else BACK_BY_ROW, by_place[Place.EDGE])
        self._plan_writes(BACK_BY_COLUMN, by_place[Place.COLUMN])

    def _levels(self, stage: int) -> list[int]:
        """For each operation, how many of the pass's loops must have ended."""
        levels: list[int] = []
        for number, op in enumerate(self.ops):
            is_ready = stage == BACK_BY_COLUMN or (stage != FORWARD and number <= self.result)
            waited = max((levels[arg] for arg in op.args), default=0) + (op.name in REDUCTIONS)
            levels.append(0 if is_ready else waited)
        return levels

    def _loop(self, stage: int, level: int) -> Loop:
        loops = self.passes[stage].loops
        loops += [Loop() for _ in range(level + 1 - len(loops))]
        return loops[level]

    def _plan_reductions(self, stage: int, roots: list[int]) -> None:
        levels = self._levels(stage)
        for number in sorted(reachable(self.ops, roots), key=levels.__getitem__):
            op = self.ops[number]
            is_here = (op.name == "column_sum") == (stage == BACK_BY_COLUMN)
            if op.name in REDUCTIONS and is_here and number not in self._row_home:
                self._row_home[number], level = stage, levels[op.args[0]]
                self._loop(stage, level).reductions.append(number)
                self._need_at_edges(op.args[0], stage, level)

    def _plan_writes(self, stage: int, writes: list[int]) -> None:
        self._plan_reductions(stage, writes)
        levels = self._levels(stage)
        for number in writes:
            (written,) = self.ops[number].args
            self.passes[stage].arrays.append(number)
            if self.ops[written].place == Place.EDGE:
                level = max(levels[written], len(self.passes[stage].loops) - 1)
                self._loop(stage, level).writes.append(number)
                self._need_at_edges(written, stage, level)
            else:
                self.passes[stage].writes.append(number)
                self._need_at_nodes(written, stage)

    def _need_at_edges(self, number: int, stage: int, level: int) -> None:
        op, loop = self.ops[number], self._loop(stage, level)
        if number in loop.visited:
            return
        loop.visited.add(number)
        if op.name in SOURCES or op.place != Place.EDGE:
            self._need_at_nodes(number, stage)
            return
        home = self._edge_home[number] = min(self._edge_home.get(number, (stage, level)), (stage, level))
        if home < (stage, level) and op.size <= self.narrow_size and self._costs[number] >= _STORED_FROM_COST:
            loop.loads.add(number)
            self._readers[number].add(stage)
            return
        for arg in op.args:
            self._need_at_edges(arg, stage, level)

    def _need_at_nodes(self, number: int, stage: int) -> None:
        op = self.ops[number]
        if op.name in SOURCES:
            self.passes[stage].arrays += [number] * (op.name == "input")
            return
        is_from_afar = stage == BACK_BY_COLUMN and op.place == Place.ROW
        if is_from_afar and number not in self._row_home:
            self._need_at_nodes(number, BACK_BY_ROW)
        home = self._row_home.setdefault(number, stage)
        if home < stage and (is_from_afar or op.name in REDUCTIONS):
            self.passes[stage].loads.add(number)
            self._readers[number].add(stage)
        elif op.name not in REDUCTIONS:
            for arg in dict.fromkeys(op.args):
                self._need_at_nodes(arg, stage)

    def _place_stores(self) -> None:
        for number, readers in sorted(self._readers.items()):
            if self.ops[number].place == Place.EDGE:
                stage, level = self._edge_home[number]
                self.passes[stage].loops[level].writes.append(number)
            else:
                stage = self._row_home[number]
                self.passes[stage].writes.append(number)
            if readers == {stage}:
                self.passes[stage].scratch.append(number)
            else:
                for user in (stage, *readers):
                    self.passes[user].arrays.append(number)
        for each in self.passes:
            each.arrays = sorted(set(each.arrays))
