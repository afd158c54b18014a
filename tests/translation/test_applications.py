"""The papers' applications against their kernels, thread by thread, and how their blocks are dealt."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from workbench import WorkbenchError
from workbench.translation import Machine, Trace, application, simulate
from workbench.translation.requests import REQUEST
from workbench.translation.tracing.applications import APPLICATIONS
from workbench.translation.tracing.launches import deal

FINE = Machine(gpus=1, cus=1024, page_bytes=256)


def requests_of(trace, machine=None):
    return pd.concat(trace.chunks(machine), ignore_index=True)


def grid(*sizes):
    return np.indices(sizes).reshape(len(sizes), -1)


def transposes(block, side):
    across, (x, y, row, lane) = side // 64, grid(16, 16, 4, 4)
    down, right = block % across, (block % across + block // across) % across
    yield 0, (4 * (16 * down + y) + row) * side + 4 * (16 * right + x) + lane
    yield 1, (4 * (16 * right + y) + row) * side + 4 * (16 * down + x) + lane


def multiplies(block, side):
    x, y, row, lane = grid(8, 8, 4, 4)
    column, top = 4 * (block % (side // 32) * 8 + x) + lane, 4 * (block // (side // 32) * 8 + y)
    for turn in range(side // 32):
        yield 0, (4 * y + row) * side + 32 * turn + 4 * x + lane
        yield 1, (32 * turn + 4 * y + row) * side + column
    yield 2, (top + row) * side + column


def convolves(block, side):
    thread, down, right = grid(64, 3, 3)
    y, x = np.divmod(64 * block + thread, side)
    yield 0, (y + down) * (side + 2) + x + right
    yield 1, 64 * block + thread


def smooths(block, side):
    pitch, (down, right) = -(-(side + 2) // 16) * 16, grid(18, 66)
    cells = (block % (side // 16) * 16 + down) * pitch + block // (side // 16) * 64 + right
    yield 0, cells
    yield 1, cells[(down % 17 > 0) & (right % 65 > 0)]


@pytest.mark.parametrize(
    ("name", "matrices", "threads"),
    [("MT", 2, transposes), ("MM", 3, multiplies), ("SC", 2, convolves), ("ST", 2, smooths)],
)
def test_each_block_touches_the_pages_that_its_threads_index(name, matrices, threads, side=192):
    trace = application(name, matrices * side**2 / 2**18, gpus=1)
    launch, found = trace.sources[0].launches[0], requests_of(trace, FINE).query("kernel == 0")
    assert found.cu.nunique() == launch.blocks > 8  # a compute unit each
    for block, own in found.groupby("cu"):
        expected = {
            (page, array == len(launch.arrays) - 1)
            for array, elements in threads(block, side)
            for page in (launch.arrays[array].address + 4 * elements) // 256
        }
        assert set(zip(own.page, own.write == 1, strict=True)) == expected


@pytest.mark.parametrize("name", APPLICATIONS)
def test_an_application_stays_in_its_arrays_and_has_about_its_footprint(name):
    trace = application(name, 2, dealing="divided", shared_tables=True)
    requests, pages = requests_of(trace), trace.footprint_pages()
    assert pages == pytest.approx(512, rel=0.2) or name in ("ATAX", "BICG")
    assert requests.page.min() == 0 and requests.page.max() < pages
    assert requests.page.nunique() > (0.6 if name == "MM" else 0.9) * pages  # MM reads only A's first rows
    assert requests.write.any() and requests.accesses.min() > 0 and trace.instructions > 0


@pytest.mark.parametrize("name", ["ATAX", "BFS", "BS", "C2D", "GEMM", "I2C", "MM", "PR"])
def test_a_sample_has_about_the_requests_asked_for_and_counts_only_their_instructions(name):
    whole, sample = (
        application(name, 4, sample=size) for size in (10**9, 200_000 if name == "BS" else 50_000)
    )
    all_requests, requests = simulate(whole).requests, simulate(sample).requests
    assert 20_000 < requests < min(250_000, all_requests / 2)
    assert sample.instructions / whole.instructions == pytest.approx(requests / all_requests, rel=0.25)


def test_instructions_follow_the_binaries():
    assert application("FIR", 2).instructions == 2**18 // 64 * (27 + 16 * 17)
    assert (
        Trace.mix([application("MT", 2).repeated(3), Trace.from_arrays([1])]).instructions == 3 * 64 * 4 * 119
    )


def test_instructions_take_time():
    trace, machine = application("AES", 1, gpus=1), Machine(gpus=1, cus=1, instruction_cycles=4)
    assert simulate(trace, timed=True, machine=machine).cycles == pytest.approx(
        4 * trace.instructions, rel=0.01
    )


def test_greedy_dealing_fills_a_gpu_before_the_next_and_divided_gives_each_a_part():
    def gpus(blocks, dealing):
        position, _, gpu, _ = (
            np.concatenate(column) for column in zip(*deal(blocks, 2, 3, dealing), strict=True)
        )
        assert sorted(position) == list(range(blocks))
        return gpu[position.argsort()].tolist()

    assert gpus(11, "greedy") == [0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1]
    assert gpus(11, "divided") == [0] * 6 + [1] * 5
    assert gpus(4, "greedy") == [0, 0, 1, 1]


def test_the_divided_transpose_shares_its_output_alone():
    """Half of its accesses, as in three of the papers."""
    users = requests_of(application("MT", 8, dealing="divided")).groupby(["write", "page"]).gpu.nunique()
    assert users[0].max() == 1 and users[1].min() > 1


def test_a_full_buffer_loses_no_access():
    trace, small, lines = application("KM", 1), np.zeros(500, REQUEST), Counter()
    for batch in trace.batches(0, Machine(), small):
        for request in small[: batch.requests]:
            lines[request["page"]] += request["accesses"]
    assert lines == requests_of(trace).groupby("page").accesses.sum().to_dict()


def test_the_seed_picks_the_graph():
    pages = [requests_of(application("PR", 4, seed=seed)).page for seed in (0, 0, 1)]
    assert pages[0].equals(pages[1]) and not pages[0].equals(pages[2])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"name": "LU"}, "application"),
        ({"footprint_mb": 0}, "footprint_mb"),
        ({"dealing": "fair"}, "dealing"),
        ({"occupancy": -1}, "occupancy"),
        ({"sample": 0}, "sample"),
        ({"gpus": 65}, "gpus"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(WorkbenchError, match=cause):
        application(**{"name": "Im2col"} | arguments)


@pytest.mark.parametrize("gpus", [8, 16, 64])
def test_more_gpus_transpose_the_same_matrix(gpus):
    four, more = (application("MT", 16, each, dealing="divided") for each in (4, gpus))
    assert more.instructions == four.instructions
