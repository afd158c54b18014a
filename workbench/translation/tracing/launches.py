"""A source of requests that is a real program's kernel launches, each a grid of blocks.

Every block of a launch touches the same list of *spans*, at offsets from bases of its own. The blocks that
are resident at one time take turns, a span each. A block's consecutive spans on one page are one request.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from workbench.core.compiling import cached_njit
from workbench.translation.machine import Machine
from workbench.translation.requests import LINE_BITS, Batch

DEALINGS = ("greedy", "divided")
# `scatter` > 0 adds a random offset below it, the same one for spans with the same `draw`.
SPAN = np.dtype(
    [(name, np.int64) for name in ("column", "offset", "size", "write", "times", "scatter", "draw")]
)
_SAMPLED_RUNS = 4
_BLOCKS_AT_ONCE = 2**16
_SPARE_REQUESTS = 64  # more than one span makes, even on the smallest pages


@dataclass(frozen=True)
class Array:
    number: int
    address: int
    size_bytes: int


def spans(column: int, offsets: Any, size: int, *, write: bool = False, **others: Any) -> np.ndarray:
    """`size` bytes at each offset from the base in that column. `times` is how often each line is used."""
    made = np.zeros(np.shape(offsets) or 1, SPAN)
    for name, value in {
        "column": column,
        "offset": offsets,
        "size": size,
        "write": write,
        "times": 1,
    }.items():
        made[name] = value
    for name, value in others.items():
        made[name] = value
    return made


def in_turn(*parts: np.ndarray) -> np.ndarray:
    """One after the other; if they have a row for each turn of a loop, then within each turn."""
    return np.concatenate(parts, axis=-1).ravel()


@dataclass(frozen=True, eq=False)
class Launch:
    """`bases` gives, for block numbers, the byte offsets into each of `arrays`: the spans' columns."""

    blocks: int
    blocks_per_cu: int  # that fit its registers and local memory, and its 40 wavefronts
    instructions: int  # of a block's wavefronts
    arrays: Sequence[Array]
    bases: Callable[[np.ndarray], Sequence[Any]]
    spans: np.ndarray
    share: float = 1.0  # of the blocks that run, in evenly spaced runs

    @property
    def running(self) -> int:
        return min(self.blocks, max(_SAMPLED_RUNS, round(self.share * self.blocks)))

    def numbers(self, positions: np.ndarray) -> np.ndarray:
        length = -(-self.running // _SAMPLED_RUNS)
        return positions + positions // length * ((self.blocks - self.running) // _SAMPLED_RUNS)


def deal(blocks: int, gpus: int, room: int, dealing: str) -> Iterator[tuple[np.ndarray, ...]]:
    """Some waves at a time: each block's position in the grid, its wave, GPU and place there.

    A GPU has `room` for so many blocks. "greedy" fills it with the next blocks, up to an equal share, before
    the next GPU gets any. "divided" gives each GPU one part of the grid, as MGPUSim's host programs do.
    """
    share = -(-blocks // gpus)
    run = min(room, share)
    waves, at_once = -(-share // run), max(1, _BLOCKS_AT_ONCE // (run * gpus))
    for first in range(0, waves, at_once):
        wave, place, gpu = np.indices((min(at_once, waves - first), run, gpus)).reshape(3, -1)
        wave += first
        if dealing == "greedy":
            position = (wave * gpus + gpu) * run + place
        else:
            position = np.where(wave * run + place < share, gpu * share + wave * run + place, blocks)
        yield tuple(column[position < blocks] for column in (position, wave, gpu, place))


@numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _random(block: int, draw: int, seed: int) -> int:
    mixed = (block * 0x2545F4914F6CDD1D + draw) * 0x5851F42D4C957F2D + seed
    for _ in range(2):
        mixed = (mixed ^ (mixed >> 32) & 0xFFFFFFFF) * 0x369DEA0F31A53F85
    return mixed >> 20 & 0xFFFFFFFFFF


@cached_njit(nogil=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")
def _fill(out: Any, cursor: Any, blocks: Any, bases: Any, program: Any, arrays: Any, settings: Any) -> None:
    """Add requests until `out` is full or the waves end. `cursor`: wave, span, block and requests."""
    ends, numbers, gpus, cus, latest = blocks
    page_bits, tenant, seed = settings
    wave, step, block, count = cursor[0], cursor[1], cursor[2], cursor[3]
    while wave < len(ends) - 1 and count < len(out) - _SPARE_REQUESTS:
        span = program[step]
        column, offset = span["column"], bases[block, span["column"]] + span["offset"]
        if span["scatter"]:
            offset += _random(numbers[block], span["draw"], seed) % span["scatter"] & -4
        address = arrays[column, 1] + min(max(offset, 0), arrays[column, 2] - 1)
        end = min(address + span["size"], arrays[column, 1] + arrays[column, 2])
        while address < end:
            page = address >> page_bits
            page_end = min(end, (page + 1) << page_bits)
            lines = span["times"] * (((page_end - 1) >> LINE_BITS) - (address >> LINE_BITS) + 1)
            request = out[max(0, latest[block])]
            if latest[block] >= 0 and request["page"] == page and request["write"] == span["write"]:
                request["accesses"] += lines
            else:
                request, latest[block], count = out[count], count, count + 1
                request["page"], request["accesses"], request["write"] = page, lines, span["write"]
                request["gpu"], request["cu"], request["tenant"] = gpus[block], cus[block], tenant
                request["allocation"] = arrays[column, 0]
            address = page_end
        block += 1
        if block == ends[wave + 1]:
            step = (step + 1) % len(program)
            wave += step == 0
            block = ends[wave]
    cursor[0], cursor[1], cursor[2], cursor[3] = wave, step, block, count


@dataclass(frozen=True, eq=False)
class Launches:
    name: str
    gpus: int
    launches: Sequence[Launch]
    footprint_bytes: int
    dealing: str
    occupancy: float
    seed: int
    passes: int = 1
    page_bytes = None  # it serves any page size

    @property
    def tenants(self) -> list[str]:
        return [self.name]

    @property
    def gpus_of_tenants(self) -> list[int]:
        return [self.gpus]

    @property
    def instructions(self) -> int:
        return self.passes * sum(launch.running * launch.instructions for launch in self.launches)

    def footprint_pages(self, page_bytes: int) -> int:
        return -(-self.footprint_bytes // page_bytes)

    def batches(
        self, machine: Machine, out: np.ndarray, first_gpu: int, first_tenant: int
    ) -> Iterator[Batch]:
        for _ in range(self.passes):
            for launch in self.launches:
                lines = (launch.spans["times"] * -(-launch.spans["size"] >> LINE_BITS)).sum()
                for position, count in enumerate(self._expand(launch, machine, out, first_gpu, first_tenant)):
                    yield Batch(count, position == 0, instructions_per_access=launch.instructions / lines)

    def _expand(
        self, launch: Launch, machine: Machine, out: np.ndarray, first_gpu: int, tenant: int
    ) -> Iterator[int]:
        room = machine.cus * max(1, round(launch.blocks_per_cu * self.occupancy))
        arrays = np.array([(each.number, each.address, each.size_bytes) for each in launch.arrays], np.int64)
        cursor, settings = np.zeros(4, np.int64), (machine.page_bits, tenant, self.seed)
        for positions, waves, gpus, places in deal(launch.running, self.gpus, room, self.dealing):
            numbers, latest = launch.numbers(positions), np.full(len(positions), -1)
            bases = np.stack(np.broadcast_arrays(*launch.bases(numbers), numbers)[:-1], axis=1)
            ends = np.flatnonzero(np.diff(waves, prepend=-1, append=-1))
            blocks = ends, numbers, first_gpu + gpus, places % machine.cus, latest
            cursor[:3] = 0
            while cursor[0] < len(ends) - 1:
                _fill(out, cursor, blocks, bases, launch.spans, arrays, settings)
                if cursor[3] >= len(out) - _SPARE_REQUESTS:
                    yield int(cursor[3])
                    cursor[3], latest[:] = 0, -1
        if cursor[3]:
            yield int(cursor[3])
