"""The papers' applications, with the block shapes and addresses of MGPUSim's kernels.

The source is github.com/sarchlab/mgpusim at d01e70d, under amd/benchmarks. An instruction count is read from
the kernel's gfx942 binary there: the instructions outside its loops, plus each loop's times its turns. A
wavefront has 64 threads, and every element 4 bytes. Small constant tables are left out unless they are
shared, as each GPU has its own. Shapes that a footprint does not fix, such as a graph's degree, are ours.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from workbench.core.checks import number, of_type, one_of, whole_number
from workbench.core.errors import unknown_name
from workbench.translation.machine import MOST_GPUS
from workbench.translation.tracing.allocator import round_up
from workbench.translation.tracing.launches import DEALINGS, Array, Launch, Launches, in_turn, spans
from workbench.translation.tracing.traces import Trace

_CHANNELS, _FILTERS, _MASK = 8, 16, 3  # of the convolutions
_PATCH = _CHANNELS * _MASK**2


@dataclass
class _Memory:
    elements: int  # in all arrays
    parts: int  # that the host program cuts the grid into
    most_spans: float
    shares_tables: bool
    arrays: list[Array] = field(default_factory=list)
    end: int = 0

    def side(self, matrices: float, multiple: int) -> int:
        return max(1, round(math.sqrt(self.elements / matrices) / multiple)) * multiple

    def array(self, elements: int) -> Array:
        self.arrays.append(Array(len(self.arrays), self.end, 4 * elements))
        self.end += round_up(4 * elements, 4096)
        return self.arrays[-1]

    def with_table(self, launch: Launch, table: Array) -> Launch:
        """Every read is followed by one of a small table, if that is one page for all GPUs."""
        if not self.shares_tables:
            return launch
        reads, writes = launch.spans[:-1], launch.spans[-1:]
        of_table = spans(
            len(launch.arrays), 0 * reads["offset"], 4, times=reads["times"] * reads["size"] // 64
        )
        return replace(
            launch,
            arrays=[*launch.arrays, table],
            bases=lambda block: [*launch.bases(block), 0],
            spans=in_turn(np.stack([reads, of_table], axis=1).ravel(), writes),
        )

    def sampled(self, launches: list[Launch]) -> list[Launch]:
        """The same share of each launch's blocks, if all of them would be too many."""
        share = self.most_spans / sum(launch.blocks * len(launch.spans) for launch in launches)
        return [replace(launch, share=min(1.0, share)) for launch in launches]


def _rows(count: int, width: int, first: Any = 0) -> np.ndarray:
    """The offsets of a tile's rows; with a `first` element for each turn of a loop, a row of them each."""
    return 4 * np.add.outer(first, width * np.arange(count))


def _transpose(memory: _Memory) -> list[Launch]:
    """Tiles of 64 x 64, numbered along diagonals. A thread moves four rows."""
    strips = min(memory.parts, 4)  # further GPUs share a strip, or the matrix would grow with their number
    side = memory.side(2, 64 * strips)
    tiles, strip = side // 64, side // 64 // strips
    rows = 4 * side * np.arange(64).reshape(16, 4).T.ravel()

    def bases(block: np.ndarray) -> list[np.ndarray]:
        row = block // (strip * tiles) * strip + block % strip
        column = (row + block // strip) % tiles
        return [256 * (row * side + column), 256 * (column * side + row)]

    arrays = [memory.array(side**2), memory.array(side**2)]
    return [
        Launch(
            tiles**2, 4, 4 * 119, arrays, bases, in_turn(spans(0, rows, 256), spans(1, rows, 256, write=True))
        )
    ]


def _stencil(memory: _Memory) -> list[Launch]:
    """Two iterations. A block takes 16 rows of 64, and blocks are numbered down the columns."""
    side = memory.side(2, 64)
    pitch, bands = round_up(side + 2, 16), side // 16
    grids = [memory.array((side + 2) * pitch) for _ in range(2)]
    touched = in_turn(
        spans(0, _rows(18, pitch), 4 * 66), spans(1, _rows(16, pitch, pitch + 1), 256, write=True)
    )

    def bases(block: np.ndarray) -> list[np.ndarray]:
        return [4 * (block % bands * 16 * pitch + block // bands * 64)] * 2

    return [Launch(bands * side // 64, 13, 728, arrays, bases, touched) for arrays in (grids, grids[::-1])]


def _matmul(memory: _Memory) -> list[Launch]:
    """Tiles of 32 x 32. MGPUSim's kernel indexes A by the local id, so every block reads its first rows."""
    side = memory.side(3, 32)
    tiles, depths = side // 32, np.arange(0, side, 32)
    loop = in_turn(spans(0, _rows(32, side, depths), 128), spans(1, _rows(32, side, depths * side), 128))
    touched = in_turn(loop, spans(2, _rows(32, side), 128, write=True))

    def bases(block: np.ndarray) -> list[Any]:
        return [0, 128 * (block % tiles), 128 * (block // tiles * side + block % tiles)]

    arrays = [memory.array(side**2) for _ in "ABC"]
    return memory.sampled([Launch(tiles**2, 16, 139 + tiles * (40 + 8 * 85), arrays, bases, touched)])


def _product(arrays: list[Array], rows: int, columns: int, depth: int) -> Launch:
    """D = A B + C in tiles of 16 x 16. A block clears its part of D first."""
    across, depths = columns // 16, np.arange(0, depth, 16)
    loop = in_turn(spans(0, _rows(16, depth, depths), 64), spans(1, _rows(16, columns, depths * columns), 64))
    result = spans(3, _rows(16, columns), 64, write=True)

    def bases(block: np.ndarray) -> list[np.ndarray]:
        row, column = np.divmod(block, across)
        return [64 * row * depth, 64 * column, *[64 * (row * columns + column)] * 2]

    touched = in_turn(result, loop, spans(2, _rows(16, columns), 64), result)
    return Launch(rows // 16 * across, 10, 4 * (104 + len(depths) * 188), arrays, bases, touched)


def _gemm(memory: _Memory) -> list[Launch]:
    side = memory.side(4, 16)
    return memory.sampled([_product([memory.array(side**2) for _ in "ABCD"], side, side, side)])


def _unfold(image: Array, patches: Array, side: int) -> Launch:
    """A block writes 8 x 8 of the matrix of patches, which has a column for each pixel."""
    pixels = side**2

    def bases(block: np.ndarray) -> list[np.ndarray]:
        band, first = block // (pixels // 8), block % (pixels // 8) * 8
        sources = []
        for row in range(8):
            channel, place = np.divmod(8 * band + row, _MASK**2)
            sources.append(4 * (channel * pixels + first + (place // _MASK - 1) * side + place % _MASK - 1))
        return [*sources, 4 * (8 * band * pixels + first)]

    touched = in_turn(*(spans(row, 0, 32) for row in range(8)), spans(8, _rows(8, pixels), 32, write=True))
    return Launch(pixels // 8 * _PATCH // 8, 40, 211, [*[image] * 8, patches], bases, touched)


def _im2col(memory: _Memory) -> list[Launch]:
    side = memory.side(_CHANNELS + _PATCH, 8)
    return memory.sampled([_unfold(memory.array(_CHANNELS * side**2), memory.array(_PATCH * side**2), side)])


def _stream(source: Array, target: Array, block_bytes: int, blocks_per_cu: int, instructions: int) -> Launch:
    touched = in_turn(spans(0, 0, block_bytes), spans(1, 0, block_bytes, write=True))
    blocks = -(-source.size_bytes // block_bytes)
    return Launch(
        blocks, blocks_per_cu, instructions, [source, target], lambda b: [block_bytes * b] * 2, touched
    )


def _conv2d(memory: _Memory) -> list[Launch]:
    """A layer's forward pass: the patches, their product with the filters, and a copy into the layout."""
    side = memory.side(_CHANNELS + _PATCH + 3 * _FILTERS, 8)
    image, patches, bias, product, result = (
        memory.array(rows * side**2) for rows in (_CHANNELS, _PATCH, _FILTERS, _FILTERS, _FILTERS)
    )
    multiply = _product([memory.array(_FILTERS * _PATCH), patches, bias, product], _FILTERS, side**2, _PATCH)
    return memory.sampled([_unfold(image, patches, side), multiply, _stream(product, result, 256, 40, 500)])


def _convolution(memory: _Memory) -> list[Launch]:
    """A block takes 64 pixels of a row."""
    side = memory.side(2, 64)
    pitch = side + _MASK - 1
    touched = in_turn(
        spans(0, _rows(_MASK, pitch), 4 * (63 + _MASK), times=_MASK), spans(1, 0, 256, write=True)
    )

    def bases(block: np.ndarray) -> list[np.ndarray]:
        return [4 * (64 * block // side * pitch + 64 * block % side), 256 * block]

    arrays = [memory.array(pitch**2), memory.array(side**2)]
    launch = Launch(side**2 // 64, 40, 60 + _MASK * (12 + _MASK * 16), arrays, bases, touched)
    return [memory.with_table(launch, memory.array(_MASK**2))]


def _fir(memory: _Memory, taps: int = 16) -> list[Launch]:
    signal, filtered = memory.array(memory.elements // 2), memory.array(memory.elements // 2)
    launch = _stream(signal, filtered, 1024, 10, 4 * (27 + taps * 17))
    reads = spans(0, 4 - 4 * taps, 1020 + 4 * taps, times=taps)
    return [replace(launch, spans=in_turn(reads, launch.spans[1:]))]


def _aes(memory: _Memory) -> list[Launch]:
    text = memory.array(memory.elements)
    return [_stream(text, text, 1024, 40, 184 + 13 * 253)]


def _fft(memory: _Memory) -> list[Launch]:
    """Transforms of 512 complex numbers, a block each."""
    signal = memory.array(memory.elements)
    return [_stream(signal, signal, 4096, 13, 4024)]


def _kmeans(memory: _Memory, features: int = 32, clusters: int = 5) -> list[Launch]:
    """The points are transposed, and then assigned twice."""
    points = max(1, memory.elements // (2 * features + 1) // 64) * 64
    by_point, by_feature, labels = (memory.array(points * width) for width in (features, features, 1))
    each = np.arange(features)
    # The threads read one feature of 64 points: 32 lines on each of two pages.
    swapped = in_turn(
        spans(0, _rows(2, 1024, 0 * each), 2048), spans(1, _rows(1, 0, each * points), 256, write=True)
    )
    swap = Launch(
        points // 64,
        40,
        16 + features * 14,
        [by_point, by_feature],
        lambda b: [256 * features * b, 256 * b],
        swapped,
    )
    touched = in_turn(spans(0, np.tile(_rows(features, points), clusters), 256), spans(1, 0, 256, write=True))
    instructions = 33 + clusters * (19 + features * 13)
    assign = Launch(points // 64, 40, instructions, [by_feature, labels], lambda b: [256 * b] * 2, touched)
    return [swap, *[memory.with_table(assign, memory.array(clusters * features))] * 2]


def _pagerank(memory: _Memory, degree: int = 16) -> list[Launch]:
    """Two iterations on a random graph, a wavefront for each node."""
    nodes = memory.elements // (2 * degree + 3)
    graph = [memory.array(nodes * width) for width in (1, degree, degree)]
    ranks, stretch = [memory.array(nodes), memory.array(nodes)], nodes // degree
    neighbours = spans(3, _rows(degree, stretch), 4, scatter=4 * stretch, draw=np.arange(degree))  # in order
    rank = spans(4, 0, 4, write=True)
    touched = in_turn(
        rank, spans(0, 0, 8), spans(1, 0, 4 * degree), spans(2, 0, 4 * degree), neighbours, rank
    )

    def bases(node: np.ndarray) -> list[Any]:
        return [4 * node, 4 * degree * node, 4 * degree * node, 0, 4 * node]

    return memory.sampled(
        [Launch(nodes, 40, 144, graph + pair, bases, touched) for pair in (ranks, ranks[::-1])]
    )


def _bfs(memory: _Memory, degree: int = 3) -> list[Launch]:
    """A launch for each level, a wavefront for 64 nodes. Frontiers are as large as a random graph's."""
    nodes = max(1, memory.elements // (degree + 2) // 64) * 64
    levels, starts, edges = (memory.array(nodes * width) for width in (1, 1, degree))

    def bases(block: np.ndarray) -> list[Any]:
        return [256 * block, 256 * block, 256 * degree * block, 0]

    launches, frontier, unseen, draws = [], 1 / nodes, 1 - 1 / nodes, 0
    while frontier * nodes >= 1:
        found, touched = unseen * -math.expm1(-degree * frontier), [spans(0, 0, 256)]
        visited = round(64 * frontier)
        for node in range(visited):
            touched += [
                spans(1, 256 * node // visited, 8),
                spans(2, 256 * degree * node // visited, 4 * degree),
            ]
            neighbours = spans(3, np.zeros(degree), 4, scatter=4 * nodes, draw=draws + np.arange(degree))
            new = neighbours[: int((node + 1) * found / frontier) - int(node * found / frontier)].copy()
            new["write"], draws = True, draws + degree
            touched += [neighbours, new]
        arrays = [levels, starts, edges, levels]
        launches.append(
            Launch(nodes // 64, 32, 60 + 32 * 15 + visited * 34, arrays, bases, in_turn(*touched))
        )
        frontier, unseen = found, unseen - found
    return memory.sampled(launches)


def _bitonic_sort(memory: _Memory) -> list[Launch]:
    """A launch for each pass, a block for 64 pairs. A sample is of passes, evenly spaced."""
    stages = max(7, round(math.log2(memory.elements)))
    keys, blocks = memory.array(2**stages), 2**stages // 128
    distances = [2 ** max(6, bit) for stage in range(stages) for bit in range(stage, -1, -1)]
    count = int(min(len(distances), max(8, memory.most_spans / (3 * blocks))))

    def one_pass(distance: int) -> Launch:
        def bases(block: np.ndarray) -> list[np.ndarray]:
            return [4 * (64 * block % distance + 64 * block // distance * 2 * distance)]

        pair = [0, 4 * distance]
        return Launch(
            blocks, 40, 38, [keys], bases, in_turn(spans(0, pair, 256), spans(0, pair, 256, write=True))
        )

    return [one_pass(distances[(2 * each + 1) * len(distances) // (2 * count)]) for each in range(count)]


def _matrix_vector(memory: _Memory, across_instructions: int) -> list[Launch]:
    """A thread for each row, then one for each column. A sample is of their loops' turns, evenly spaced."""
    side = memory.side(1, 256)
    turns = int(min(side, max(8, memory.most_spans / side)))
    taken = np.arange(turns) * side // turns
    matrix, first, second = memory.array(side**2), memory.array(side), memory.array(side)
    result = spans(1, 0, 1024, write=True)
    down = in_turn(spans(0, _rows(256, side, taken).ravel(), 4), result)
    across = in_turn(spans(0, 4 * side * taken, 1024), result)
    return [
        Launch(
            side // 256,
            10,
            4 * (28 + turns * 12),
            [matrix, first],
            lambda b: [1024 * side * b, 1024 * b],
            down,
        ),
        Launch(
            side // 256,
            10,
            4 * (22 + turns * across_instructions),
            [matrix, second],
            lambda b: [1024 * b] * 2,
            across,
        ),
    ]


def _needleman_wunsch(memory: _Memory) -> list[Launch]:
    """A launch for each antidiagonal of 64 x 64 tiles."""
    side = memory.side(2, 64)
    pitch, tiles = side + 1, side // 64
    arrays, inner = [memory.array(pitch**2), memory.array(pitch**2)], _rows(64, pitch, pitch + 1)
    edges = spans(1, _rows(64, pitch, pitch), 4), spans(1, 4, 256)
    touched = in_turn(spans(1, 0, 4), spans(0, inner, 256), *edges, spans(1, inner, 256, write=True))

    def diagonal(number: int) -> Launch:
        first = max(0, number - tiles + 1)

        def bases(block: np.ndarray) -> list[np.ndarray]:
            return [256 * ((number - first - block) * pitch + first + block)] * 2

        return Launch(min(number, tiles - 1) - first + 1, 1, 5700, arrays, bases, touched)

    return [diagonal(number) for number in range(2 * tiles - 1)]


APPLICATIONS: dict[str, Callable[[_Memory], list[Launch]]] = {
    "AES": _aes,
    "ATAX": partial(_matrix_vector, across_instructions=14),
    "BFS": _bfs,
    "BICG": partial(_matrix_vector, across_instructions=15),
    "BS": _bitonic_sort,
    "C2D": _conv2d,
    "FFT": _fft,
    "FIR": _fir,
    "GEMM": _gemm,
    "I2C": _im2col,
    "KM": _kmeans,
    "MM": _matmul,
    "MT": _transpose,
    "NW": _needleman_wunsch,
    "PR": _pagerank,
    "SC": _convolution,
    "ST": _stencil,
}
_OTHER_NAMES = {"CONV": "C2D", "CONV2D": "C2D", "IM": "I2C", "IM2COL": "I2C"}


def application(
    name: str,
    footprint_mb: float = 16,
    gpus: int = 4,
    *,
    dealing: str = "greedy",
    occupancy: float = 1,
    shared_tables: bool = False,
    sample: int | None = None,
    seed: int = 0,
) -> Trace:
    """One of the papers' applications, with the blocks, addresses and instruction counts of its real kernels.

    Args:
        name: AES, ATAX, BFS, BICG, BS, C2D (or Conv2d), FFT, FIR, GEMM, I2C (or Im2col), KM, MM, MT, NW, PR,
            SC or ST.
        footprint_mb: about this many MiB of arrays, from 1/16 to 16,384.
        gpus: how many run it, up to 64.
        dealing: "greedy" fills a GPU with blocks before the next gets any, as the papers say; "divided"
            gives each GPU one part of the grid, as MGPUSim's host programs do.
        occupancy: the blocks that a compute unit holds at once, over what an R9 Nano's does.
        shared_tables: whether SC's mask and KM's centres are one page for all GPUs, as the sharing in
            Trans-FW's and IDYLL's papers suggests. MGPUSim's host programs give each GPU a copy.
        sample: cuts ATAX, BFS, BICG, BS, C2D, GEMM, I2C, MM and PR to about this many requests, evenly spread
            over the work. The others make few requests for their size, and always run whole.
        seed: of the graphs of BFS and PR.

    Returns:
        A `Trace`, which makes its requests as they are simulated.

    Example:
        >>> from workbench import translation
        >>> transpose = translation.application("MT", footprint_mb=2)
        >>> transpose.instructions, translation.simulate(transpose).cold_walks
        (30464, 512)
    """
    known = _OTHER_NAMES.get(str(name).upper(), str(name).upper())
    if known not in APPLICATIONS:
        raise unknown_name("application", name, APPLICATIONS)
    gpus, dealing = whole_number("gpus", gpus, 1, MOST_GPUS), one_of("dealing", dealing, DEALINGS)
    memory = _Memory(
        elements=int(number("footprint_mb", footprint_mb, 1 / 16, 2**14) * 2**18),
        parts=gpus if dealing == "divided" else 1,
        shares_tables=of_type("shared_tables", shared_tables, bool, "True or False"),
        most_spans=math.inf if sample is None else whole_number("sample", sample, 1, floats=True),
    )
    launches = APPLICATIONS[known](memory)
    options = dealing, number("occupancy", occupancy, 0.01, 16), whole_number("seed", seed, 0, 2**63 - 1)
    return Trace([Launches(known, gpus, launches, memory.end, *options)])
