"""Common kernels, tiled as a model's operators are. The papers' own programs are in applications.py."""

import math
from collections.abc import Callable

import numpy as np

from workbench.core.checks import number, whole_number
from workbench.core.errors import unknown_name
from workbench.translation.machine import MOST_GPUS
from workbench.translation.tracing.allocator import round_up
from workbench.translation.tracing.kernels import (
    Allocation,
    Axis,
    Kernel,
    M,
    Matrices,
    N,
    View,
    elementwise,
    product,
    streaming,
)
from workbench.translation.tracing.programs import Program
from workbench.translation.tracing.traces import Trace

_FLOAT_BYTES = 4
_PER_LINE = 16  # floats
_ITERATIONS = 4


class _Memory:
    def __init__(self, floats: int, seed: int) -> None:
        self.floats, self.random = floats, np.random.default_rng(seed)
        self.end = self._count = 0

    def side(self, matrices: int) -> int:
        """Of each of so many square matrices."""
        return max(64, math.isqrt(self.floats // matrices) // 64 * 64)

    def array(self, *shape: int) -> View:
        allocation = Allocation(self._count, self.end, _FLOAT_BYTES * math.prod(shape))
        self._count, self.end = self._count + 1, self.end + round_up(allocation.size_bytes, 4096)
        strides = tuple(_FLOAT_BYTES * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return View(allocation, 0, shape, strides, _FLOAT_BYTES)

    def matrix(self, rows: int, columns: int) -> Matrices:
        return Matrices.of(self.array(rows, columns))


def _pass(reads: list[View], writes: list[View], flops_per_access: float = 0.0) -> Kernel:
    kernel = elementwise(reads, writes)
    assert kernel is not None
    kernel.flops_per_access = flops_per_access
    return kernel


def _transpose(memory: _Memory) -> list[Kernel]:
    side = memory.side(2)
    source, target = memory.matrix(side, side), memory.matrix(side, side)
    return [Kernel("transpose", [source.along(M, N), target.along(N, M, write=True)], (64, 64, 1))]


def _stencil(memory: _Memory, iterations: int = _ITERATIONS) -> list[Kernel]:
    """Tiles of 16 x 64 read the rows above and below too, and the two grids change places."""
    side = memory.side(2)
    grids, kernels = [memory.array(side, side), memory.array(side, side)], []
    for iteration in range(iterations):
        source, target = grids[iteration % 2], grids[1 - iteration % 2]
        reads = [
            Matrices.of(source.with_dims(source.dims, rows * source.strides[0])).along(M, N)
            for rows in (-1, 1)
        ]
        kernels.append(Kernel("stencil", [*reads, Matrices.of(target).along(M, N, write=True)], (16, 64, 1)))
    return kernels


def _matmul(memory: _Memory) -> list[Kernel]:
    side = memory.side(3)
    return [product(memory.matrix(side, side), memory.matrix(side, side), memory.matrix(side, side), 128)]


def _pagerank(memory: _Memory) -> list[Kernel]:
    """Two iterations on a random graph of degree 16. A block takes 64 edges."""
    nodes = max(64, memory.floats // 34)
    edges = [memory.matrix(16 * nodes, 1).along(M, N) for _ in ("neighbour", "weight")]
    ranks = [memory.array(nodes), memory.array(nodes)]
    neighbours = Axis.over([(16 * nodes, 0)], _FLOAT_BYTES * memory.random.integers(nodes, size=16 * nodes))
    owners = Axis.over([(nodes, _FLOAT_BYTES), (16, 0)])
    return [
        streaming(
            "gather",
            [*edges, old.operand({M: neighbours, N: Axis()}), new.operand({M: owners, N: Axis()}, True)],
            64,
        )
        for old, new in (ranks, ranks[::-1])
    ]


def _fir(memory: _Memory) -> list[Kernel]:
    """16 taps."""
    rows = memory.floats // 32
    return [_pass([memory.array(rows, 16), memory.array(16)], [memory.array(rows, 16)], 16 * _PER_LINE)]


def _atax(memory: _Memory, chained: bool = True) -> list[Kernel]:
    """A^T (A x); for BICG, A x and A^T r."""
    side = memory.side(1)
    matrix, (x, y, z) = memory.matrix(side, side), (memory.matrix(side, 1) for _ in "xyz")
    return [
        product(matrix, x, y, 32),
        product(matrix.transposed, y if chained else memory.matrix(side, 1), z, 32),
    ]


def _kmeans(memory: _Memory) -> list[Kernel]:
    """Points of 32 features, stored by feature, against 16 centres."""
    count = memory.floats // 33
    points, centres, labels = memory.matrix(32, count).transposed, memory.matrix(32, 16), memory.array(count)
    nearest = Matrices.of(labels.with_dims([*labels.dims, (16, 0)]))
    return [product(points, centres, nearest, 256) for _ in range(_ITERATIONS)]


def _aes(memory: _Memory) -> list[Kernel]:
    """In place, with 14 rounds of about 4 operations a byte."""
    text = memory.array(memory.floats // 64, 64)
    return [_pass([text, memory.array(64)], [text], 14 * 4 * 64 / 2)]


def _butterflies(memory: _Memory, distances_for: Callable[[list[int]], list[int]]) -> list[Kernel]:
    """In place. Pairs under 2048 floats apart meet inside a block, in one pass (distance 0)."""
    data, kernels = memory.array(1 << (memory.floats.bit_length() - 1)), []
    for distance in distances_for([1 << bit for bit in range(11, memory.floats.bit_length() - 1)]):
        views = [data]
        if distance:
            dims = [(data.size // (2 * distance), 2 * distance * _FLOAT_BYTES), (distance, _FLOAT_BYTES)]
            views = [data.with_dims(dims), data.with_dims(dims, distance * _FLOAT_BYTES)]
        kernels.append(_pass(views, views))
    return kernels


def _bitonic_distances(far: list[int]) -> list[int]:
    return [distance for stage in range(len(far) + 1) for distance in [*far[:stage][::-1], 0]]


KERNELS: dict[str, Callable[[_Memory], list[Kernel]]] = {
    "MT": _transpose,
    "ST": _stencil,
    "MM": _matmul,
    "PR": _pagerank,
    "FIR": _fir,
    "ATAX": _atax,
    "BICG": lambda memory: _atax(memory, chained=False),
    "KM": _kmeans,
    "SC": lambda memory: _stencil(memory, iterations=1),
    "AES": _aes,
    "FFT": lambda memory: _butterflies(memory, lambda far: [0, *far]),
    "BS": lambda memory: _butterflies(memory, _bitonic_distances),
}


def kernel_trace(name: str, footprint_mb: float = 64, gpus: int = 4, *, seed: int = 0) -> Trace:
    """A common kernel in tiles of our choosing, dealt round-robin. For the papers' own, see `application`.

    Args:
        name: MT, ST, MM, PR, FIR, ATAX, BICG, KM, SC, AES, FFT or BS, as the papers call them.
        footprint_mb: about this many MiB of arrays, up to 16,384; for PR, up to 1,024.
        gpus: how many run it, up to 64.
        seed: of PR's random graph.

    Returns:
        A `Trace`, which makes its requests as they are simulated.

    Example:
        >>> from workbench import translation
        >>> transpose = translation.kernel_trace("MT", footprint_mb=2)
        >>> translation.simulate(transpose).cold_walks  # one for each page of 4 KB
        512
    """
    if str(name).upper() not in KERNELS:
        raise unknown_name("kernel", name, KERNELS)
    name = name.upper()
    most_mb = 2**10 if name == "PR" else 2**14  # PageRank's graph is really built
    floats = int(number("footprint_mb", footprint_mb, 1 / 16, most_mb) * 2**20) // _FLOAT_BYTES
    memory = _Memory(floats, whole_number("seed", seed, 0, 2**63 - 1))
    kernels = KERNELS[name](memory)
    calls = [
        (name, kernel.pattern, sum(operand.size_bytes for operand in kernel.operands)) for kernel in kernels
    ]
    return Trace([Program(name, whole_number("gpus", gpus, 1, MOST_GPUS), kernels, memory.end, calls=calls)])
