"""From a kernel to its requests, a buffer at a time.

Blocks go round-robin over a GPU's compute units, in waves of one block each. Within a wave all units take
their first step, then their second. A tile makes one request for each page that it touches.
"""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from workbench.core.compiling import cached_njit
from workbench.translation.machine import Machine
from workbench.translation.requests import LINE_BITS, LINE_BYTES
from workbench.translation.tracing.kernels import (
    BATCH,
    FIRST_STEP,
    LAST_STEP,
    ON_EVERY_GPU,
    ROUND_ROBIN,
    Axis,
    K,
    Kernel,
    M,
    N,
)

# Columns of the arrays that describe a kernel to compiled code: for an operand's three axes,
_BATCH_AXIS, _OUTER, _INNER = range(3)
_ROLE, _SIZE, _STRIDE, _TABLE = range(4)
# for an operand,
_BASE, _LOW, _HIGH, _ITEM_BYTES, _WRITE, _WHEN, _ALLOCATION, _COPY_BYTES = range(8)
# and for a GPU's share of the loops. Its blocks are numbered from _FIRST_BLOCK, _WAVE_BLOCKS a wave.
_FIRST_BLOCK, _WAVE_BLOCKS, _START, _STOP = 0, 1, 2, 6

_compiled = numba.njit(
    forceinline=True, _nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


@_compiled
def _span(axes: Any, operand: int, which: int, sizes: Any, box: Any) -> tuple[int, int]:
    role, size = axes[operand, which, _ROLE], axes[operand, which, _SIZE]
    start, stop = box[0, role], box[1, role]
    if size != sizes[role]:
        share = size / sizes[role]
        start = int(start * share)
        stop = size if stop == sizes[role] else max(start + 1, int(stop * share))
    if axes[operand, which, _STRIDE] == 0 and axes[operand, which, _TABLE] < 0:
        stop = start + 1
    return start, stop


@_compiled
def _find_runs(
    runs: Any, tables: Any, table: int, stride: int, start: int, stop: int, item_bytes: int
) -> int:
    """Join a tile's inner offsets into ranges of bytes that skip no line."""
    if table < 0 and stride <= LINE_BYTES:
        runs[0, 0], runs[0, 1] = start * stride, (stop - 1) * stride + item_bytes
        return 1
    count = 0
    for position in range(start, stop):
        offset = position * stride if table < 0 else tables[table + position]
        if count and runs[count - 1, 0] <= offset <= runs[count - 1, 1] - item_bytes + LINE_BYTES:
            runs[count - 1, 1] = max(runs[count - 1, 1], offset + item_bytes)
        else:
            runs[count, 0], runs[count, 1] = offset, offset + item_bytes
            count += 1
    return count


@_compiled
def _touch_tile(
    out: Any, count: int, operand: int, gpu: int, description: Any, box: Any, runs: Any, page_bits: int
) -> int:
    """Append the pages and accesses of an operand's tile to `out`, and return the new count."""
    operands, axes, tables, sizes = description
    start, stop = _span(axes, operand, np.int64(_INNER), sizes, box)
    table, stride = axes[operand, _INNER, _TABLE], axes[operand, _INNER, _STRIDE]
    run_count = _find_runs(runs, tables, table, stride, start, stop, operands[operand, _ITEM_BYTES])
    start, stop = _span(axes, operand, np.int64(_BATCH_AXIS), sizes, box)
    table, stride = axes[operand, _BATCH_AXIS, _TABLE], axes[operand, _BATCH_AXIS, _STRIDE]
    shift = gpu * operands[operand, _COPY_BYTES]
    base = operands[operand, _BASE] + shift + (start * stride if table < 0 else tables[table + start])
    low, high = operands[operand, _LOW] + shift, operands[operand, _HIGH] + shift
    start, stop = _span(axes, operand, np.int64(_OUTER), sizes, box)
    table, stride = axes[operand, _OUTER, _TABLE], axes[operand, _OUTER, _STRIDE]
    first, highest_page, previous = count, -1, -(1 << 62)
    latest_page, latest = -1, np.uint64(0)  # most runs stay on the page of the one before
    for position in range(start, stop):
        row = base + (position * stride if table < 0 else tables[table + position])
        for run in range(run_count if row != previous else 0):
            address, end = max(low, row + runs[run, 0]), min(high, row + runs[run, 1])
            while address < end:
                page = address >> page_bits
                page_end = min(end, (page + 1) << page_bits)
                if page != latest_page:
                    earlier = count - 1 if page <= highest_page else first - 1
                    while earlier >= first and out[np.uint64(earlier)]["page"] != page:
                        earlier -= 1
                    latest_page, latest = page, np.uint64(earlier if earlier >= first else count)
                    if earlier < first:
                        out[latest]["page"], out[latest]["accesses"] = page, 0
                        count, highest_page = count + 1, max(highest_page, page)
                out[latest]["accesses"] += ((page_end - 1) >> LINE_BITS) - (address >> LINE_BITS) + 1
                address = page_end
        previous = row
    return count


@cached_njit(nogil=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")
def _fill(
    out: Any, cursor: Any, description: Any, shares: Any, tiles: Any, box: Any, runs: Any, settings: Any
) -> int:
    """Write requests until `room` are there or the kernel ends. `cursor` holds the wave, step and unit."""
    operands, _, _, _ = description
    cus, page_bits, first_gpu, tenant, waves, steps, room = settings
    count, wave, step, unit = int(np.int64(0)), cursor[0], cursor[1], cursor[2]
    while wave < waves and count < room:
        gpu, cu = unit // cus, unit % cus
        block, unit = shares[gpu, _FIRST_BLOCK] + wave * shares[gpu, _WAVE_BLOCKS] + cu, unit + 1
        for axis in range(N, BATCH - 1, -1):
            start, stop = shares[gpu, _START + axis], shares[gpu, _STOP + axis]
            tile_count = max(1, -((start - stop) // tiles[axis]))
            box[0, axis] = start + (block % tile_count if axis else block) * tiles[axis]
            box[1, axis] = min(stop, box[0, axis] + tiles[axis])
            block //= tile_count
        box[0, K] = shares[gpu, _START + K] + step * tiles[K]
        box[1, K] = min(shares[gpu, _STOP + K], box[0, K] + tiles[K])
        if (
            box[0, BATCH] >= box[1, BATCH]
            or box[0, M] >= box[1, M]
            or box[0, N] >= box[1, N]
            or box[0, K] >= box[1, K]
        ):
            unit = (gpu + 1) * cus  # this GPU's later units have no work either
        else:
            for operand in range(len(operands)):
                when = operands[operand, _WHEN]
                if (when == FIRST_STEP and step) or (
                    when == LAST_STEP and box[1, K] < shares[gpu, _STOP + K]
                ):
                    continue
                before, count = (
                    count,
                    _touch_tile(out, count, operand, gpu, description, box, runs, page_bits),
                )
                write, allocation = operands[operand, _WRITE], operands[operand, _ALLOCATION]
                for position in range(before, count):
                    request = out[np.uint64(position)]
                    request["gpu"], request["cu"], request["tenant"] = first_gpu + gpu, cu, tenant
                    request["write"], request["allocation"] = write, allocation
        if unit == len(shares) * cus:
            unit, step = 0, step + 1
            if step == steps:
                step, wave = 0, wave + 1
    cursor[0], cursor[1], cursor[2] = wave, step, unit
    return count


def _describe(kernel: Kernel, copy_bytes: int) -> tuple[np.ndarray, ...]:
    operands, axes, tables, length = [], [], [np.zeros(0, np.int64)], 0
    for operand in kernel.operands:
        allocation = operand.allocation
        low = allocation.address + (operand.copy or 0) * copy_bytes
        own_copy_bytes = copy_bytes if allocation.per_gpu and operand.copy is None else 0
        high, flags = (
            low + allocation.size_bytes,
            (operand.write, operand.when, allocation.number, own_copy_bytes),
        )
        operands.append((low + operand.offset, low, high, operand.item_bytes, *flags))
        roles = sorted(
            set(operand.axes) - {BATCH}, key=lambda role: (-operand.axes[role].finest_stride, role)
        )
        for role in (BATCH, *roles):
            axis = operand.axes.get(role, Axis())
            table = axis.table()
            axes.append((role, axis.size, axis.dims[0][1], -1 if table is None else length))
            if table is not None:
                tables.append(table)
                length += len(table)
    return (
        np.array(operands, np.int64),
        np.array(axes, np.int64).reshape(-1, 3, 4),
        np.concatenate(tables),
        np.array(kernel.sizes, np.int64),
    )


def _shares(kernel: Kernel, gpus: int, cus: int) -> np.ndarray:
    shares = np.tile(np.array([0, cus, 0, 0, 0, 0, *kernel.sizes], np.int64), (gpus, 1))
    if kernel.split == ROUND_ROBIN:
        shares[:, _FIRST_BLOCK], shares[:, _WAVE_BLOCKS] = np.arange(gpus) * cus, gpus * cus
    elif kernel.split != ON_EVERY_GPU:
        cuts = np.arange(gpus + 1) * kernel.sizes[kernel.split] // gpus
        shares[:, _START + kernel.split], shares[:, _STOP + kernel.split] = cuts[:-1], cuts[1:]
    return shares


def expand(
    kernel: Kernel,
    machine: Machine,
    out: np.ndarray,
    *,
    gpus: int,
    first_gpu: int,
    tenant: int,
    copy_bytes: int,
) -> Iterator[int]:
    """Fill `out` again and again, and yield how many requests it holds."""
    description, shares = _describe(kernel, copy_bytes), _shares(kernel, gpus, machine.cus)
    tiles = np.array([1, *kernel.tiles], np.int64)
    tile_counts = -((shares[:, _START:_STOP] - shares[:, _STOP:]) // tiles)
    waves, steps = -(-tile_counts[:, :K].prod(1).max() // shares[0, _WAVE_BLOCKS]), tile_counts[:, K].max()
    # An element makes one request at most, which bounds what the last step before a stop can add.
    extents = np.minimum(tiles, kernel.sizes) + 1
    room = len(out) - int(extents[description[1][:, _OUTER:, _ROLE]].prod(1).sum())
    assert room > 0, "no pattern has tiles this large"
    settings = tuple(map(int, (machine.cus, machine.page_bits, first_gpu, tenant, waves, steps, room)))
    cursor, box, runs = (
        np.zeros(3, np.int64),
        np.zeros((2, 4), np.int64),
        np.empty((extents.max(), 2), np.int64),
    )
    while steps and cursor[0] < waves:
        if count := _fill(out, cursor, description, shares, tiles, box, runs, settings):
            yield count
