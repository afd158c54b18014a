"""One pass of a schedule as a function in LLVM's assembly language.

It is a kernel as `kernels.launch` runs them, whose one argument is the address of a table of integers: first
those of `HEADER`, then the addresses of the pass's arrays. Threads draw blocks of nodes until none is left.
"""

import math

from workbench.gnn.fusion.lanewise import Block, Lanewise, Span, is_run, register_at, registers_of
from workbench.gnn.fusion.program import AS_TORCH, ORDER_BITS, Place
from workbench.gnn.fusion.schedule import BACK_BY_COLUMN, Loop, Schedule
from workbench.gnn.fusion.vectors import Vector, extreme
from workbench.gnn.kernels.simd import LINE_FLOATS

_COUNTS = ("blocks", "last_entry", "scratch_stride")
# For each entry of the CSR matrix: its other end, its place among the rows' entries, and its given place.
_BY_ENTRY = ("neighbours", "row_entries", "edges")
HEADER = (*_COUNTS, "bounds", "indptr", *_BY_ENTRY, "numbers", "scratch")
_PREFETCH_ENTRIES = 8
_MOST_PREFETCHED_LINES = 8  # the processor follows a longer row by itself
_STARTS = {"max": -math.inf, "min": math.inf}


def source_of(schedule: Schedule, stage: int, name: str) -> str:
    return _PassWriter(schedule, stage).function(name)


class _PassWriter(Lanewise):
    def __init__(self, schedule: Schedule, stage: int) -> None:
        super().__init__(schedule)
        self._pass, self._is_by_column = schedule.passes[stage], stage == BACK_BY_COLUMN
        self._loop, self._entry = Loop(), ""

    def function(self, name: str) -> str:
        lines, put = self.writer.lines, self.writer.put
        lines.append("start:")
        for at, entry in enumerate([*HEADER, *(f"array{number}" for number in self._pass.arrays)]):
            place = put(f"getelementptr i64, ptr %table, i64 {at}")
            lines.append(f"%{entry} = load {'i64' if entry in _COUNTS else 'ptr'}, ptr {place}")
        own = put("mul i64 %member, %scratch_stride")
        lines += [f"%own_scratch = getelementptr float, ptr %scratch, i64 {own}", "br label %draw", "draw:"]
        lines.append("%block = atomicrmw add ptr %team, i64 1 monotonic")
        lines += [f"br i1 {put('icmp slt i64 %block, %blocks')}, label %drawn, label %done", "drawn:"]
        first, last = self._integer("%bounds", "%block"), self._integer("%bounds", put("add i64 %block, 1"))
        lines += ["br label %nodes", "nodes:", f"%node = phi i64 [{first}, %drawn], [%next_node, %ended]"]
        lines.append("%next_node = add i64 %node, 1")
        lines += [f"br i1 {put(f'icmp slt i64 %node, {last}')}, label %after0, label %draw", "after0:"]
        if self._pass.loops:
            self._begin, self._end = (self._integer("%indptr", node) for node in ("%node", "%next_node"))
        for level, loop in enumerate(self._pass.loops):
            self._write_loop(level, loop)
        self._write(self._pass.writes)
        lines += ["br label %ended", "ended:", "br label %nodes", "done:", "ret void"]
        opening = f"define void @{name}(ptr %team, i64 %member, ptr %table) nounwind {{"
        return "\n".join([*sorted(self.writer.declarations), opening, *lines, "}"])

    def _write_loop(self, level: int, loop: Loop) -> None:
        writer, body = self.writer, Block()
        self._loop, self._entry = loop, f"%entry{level}"
        phis, results = [], {}
        with self.writing_to(body):
            self._write(loop.writes)
            for number in loop.reductions:
                op = self.ops[number]
                for lanes in registers_of(op.size):
                    so_far = results[number, lanes] = Vector(writer, writer.new_name(), len(lanes))
                    if op.name in _STARTS:
                        after = extreme(op.name, so_far, self.value(op.args[0], lanes))
                    else:
                        after = self.added(op.args[0], lanes, so_far)
                    start = so_far.like(_STARTS.get(op.name, 0)).name
                    incoming = f"[{start}, %after{level}], [{after.name}, %body{level}]"
                    phis.append(f"{so_far.name} = phi {so_far.type} {incoming}")
            self._prefetch()
            following = writer.put(f"add i64 {self._entry}, 1")
        lines = writer.lines
        lines += [f"br label %edges{level}", f"edges{level}:", *phis]
        lines.append(f"{self._entry} = phi i64 [{self._begin}, %after{level}], [{following}, %body{level}]")
        has_more = writer.put(f"icmp slt i64 {self._entry}, {self._end}")
        lines += [
            f"br i1 {has_more}, label %body{level}, label %after{level + 1}",
            f"body{level}:",
            *body.lines,
        ]
        lines += [f"br label %edges{level}", f"after{level + 1}:"]
        self._loop, is_empty = Loop(), writer.put(f"icmp eq i64 {self._begin}, {self._end}")
        for (number, lanes), result in results.items():
            if self.ops[number].option == AS_TORCH:
                result = writer.vector(f"select i1 {is_empty}, {result.like(0)}, {result}", len(lanes))
            self.block.known[number, lanes] = result

    def _write(self, numbers: list[int]) -> None:
        for number in numbers:
            op = self.ops[number]
            for lanes in registers_of(op.size):
                if op.name == "total":
                    vector = self.added(op.args[0], lanes, self._load(number, lanes))
                else:
                    vector = self.value(op.args[0] if op.name == "output" else number, lanes)
                self.writer.lines.append(f"store {vector}, ptr {self._address(number, lanes[0])}, align 4")

    def read(self, number: int, lanes: Span) -> Vector | None:
        op, put = self.ops[number], self.writer.put
        if op.name == "number":
            place = put(f"getelementptr float, ptr %numbers, i64 {op.option}")
            return self.writer.spread(put(f"load float, ptr {place}"), len(lanes))
        if op.name == "order":
            entry = self._index("row_entries") if self._is_by_column else self._entry
            bits = put(f"add i32 {put(f'trunc i64 {entry} to i32')}, {ORDER_BITS}")
            return self.writer.spread(put(f"bitcast i32 {bits} to float"), len(lanes))
        if not (op.name == "input" or number in self._loop.loads or number in self._pass.loads):
            return None
        if is_run(lanes):
            return self._load(number, lanes)
        if len(set(lanes)) == 1:
            return self.writer.spread(put(f"load float, ptr {self._address(number, lanes[0])}"), len(lanes))
        assert lanes != register_at(lanes[0], op.size)
        return self.from_registers(number, lanes)

    def _load(self, number: int, lanes: Span) -> Vector:
        address = self._address(number, lanes[0])
        return self.writer.vector(f"load <{len(lanes)} x float>, ptr {address}, align 4", len(lanes))

    def _integer(self, array: str, index: str) -> str:
        put = self.writer.put
        narrow = put(f"load i32, ptr {put(f'getelementptr i32, ptr {array}, i64 {index}')}")
        return put(f"zext i32 {narrow} to i64")

    def _index(self, by_entry: str) -> str:
        if by_entry not in self.block.known:
            self.block.known[by_entry] = self._integer(f"%{by_entry}", self._entry)
        return self.block.known[by_entry]

    def _indexed_by(self, number: int) -> str:
        """One of `_BY_ENTRY`, or the index itself."""
        op = self.ops[number]
        if op.place == Place.CONSTANT:
            return "%block" if op.name == "total" else "0"
        if op.place != Place.EDGE:
            return "%node" if (op.place == Place.COLUMN) == self._is_by_column else "neighbours"
        if op.name in ("input", "output"):
            return "edges"
        return "row_entries" if self._is_by_column else self._entry

    def _row_of(self, array: str, index: str, size: int) -> str:
        return self.writer.put(f"getelementptr [{size} x float], ptr {array}, i64 {index}")

    def _address(self, number: int, lane: int) -> str:
        scratch, put = self._pass.scratch, self.writer.put
        if number not in self.block.known:
            if number in scratch:
                sizes = [self.ops[each].size for each in scratch]
                shared = self._row_of(
                    "%own_scratch", put(f"sub i64 {self._entry}, {self._begin}"), sum(sizes)
                )
                row = put(f"getelementptr float, ptr {shared}, i64 {sum(sizes[: scratch.index(number)])}")
            else:
                index = self._indexed_by(number)
                index = self._index(index) if index in _BY_ENTRY else index
                row = self._row_of(f"%array{number}", index, self.ops[number].size)
            self.block.known[number] = row
        return put(f"getelementptr float, ptr {self.block.known[number]}, i64 {lane}")

    def _prefetch(self) -> None:
        """The scattered rows that the loop's body will use some entries on."""
        writer, used = self.writer, [number for number in self._pass.arrays if number in self.block.known]
        writer.declarations |= {
            "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
            "declare i64 @llvm.smin.i64(i64, i64)",
        }
        later = writer.put(f"add i64 {self._entry}, {_PREFETCH_ENTRIES}")
        later = writer.put(f"call i64 @llvm.smin.i64(i64 {later}, i64 %last_entry)")
        for number in used:
            if (index := self._indexed_by(number)) in _BY_ENTRY:
                size = self.ops[number].size
                row = self._row_of(f"%array{number}", self._integer(f"%{index}", later), size)
                for lane in range(0, size, LINE_FLOATS)[:_MOST_PREFETCHED_LINES]:
                    line = writer.put(f"getelementptr float, ptr {row}, i64 {lane}")
                    writer.lines.append(f"call void @llvm.prefetch.p0(ptr {line}, i32 0, i32 3, i32 1)")
