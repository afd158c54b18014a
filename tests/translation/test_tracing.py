"""Traces against what the operators really read and write."""

import itertools
import tracemalloc
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch_geometric.nn import GCN

from workbench import WorkbenchError
from workbench.translation import Machine, Trace, kernel_trace, simulate, trace
from workbench.translation.requests import REQUEST
from workbench.translation.tracing.allocator import Allocator
from workbench.translation.tracing.classic import KERNELS

SMALL_PAGES = Machine(page_bytes=256, cus=3)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def requests_of(one, machine=SMALL_PAGES):
    return pd.concat(one.chunks(machine), ignore_index=True)


def pages_by_allocation(one, write):
    """Counted from each allocation's start, which is a multiple of these pages."""
    starts = {
        op.allocation.number: op.allocation.address // 256
        for k in one.sources[0].kernels
        for op in k.operands
    }
    rows = requests_of(one).query("write == @write")
    return {number: set(group.page - starts[number]) for number, group in rows.groupby("allocation")}


def randn(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


INDEX = torch.tensor([3, 90, 41, 3, 17])
READS = {
    "strided mm": (lambda a, b: a[::3, 64:192] @ b[:, 70:].T[:128], randn(60, 400), randn(50, 300)),
    "bmm": (lambda a, b: torch.bmm(a[::2], b[1:4].mT), randn(6, 20, 70), randn(8, 30, 70)),
    "mv": (lambda a, b: a[5:9] @ b[:300], randn(20, 300), randn(900)),
    "strided convolution": (
        lambda x, w: F.conv2d(x, w, stride=(4, 1)),
        randn(2, 3, 17, 128),
        randn(8, 3, 2, 3),
    ),
    "dilated groups": (
        lambda x, w: F.conv2d(x, w, None, (5, 1), 0, (3, 1), 2),
        randn(1, 4, 14, 128),
        randn(6, 2, 2, 3),
    ),
    "transposed": (lambda x, w: F.conv_transpose1d(x[:, :, :100], w), randn(2, 3, 640), randn(3, 40, 3)),
    "broadcast": (lambda a, b: a[::2, None] * b[:, :128], randn(8, 128), randn(5, 512)),
    "reduction": (lambda a: a[:, 1::2].sum(0), randn(5, 6, 128)),
    "embedding": (lambda table, index: F.embedding(index + 1, table), randn(100, 128), INDEX),
    "index_select": (lambda table, index: table.index_select(1, index), randn(3, 100, 64), INDEX),
    "two indices": (lambda table, index: table[:, index % 4, -index], randn(2, 4, 100, 64), INDEX),
    "gather": (lambda table, index: table.gather(1, index.view(5, 1) * 9), randn(6, 1024), INDEX),
    "gathered rows": (
        lambda table, index: table[:, :64].gather(0, index[:, None].expand(5, 64)),
        randn(100, 128),
        INDEX,
    ),
    "cat": (lambda a, b: torch.cat([a[:, :64], b[:4]], 1), randn(4, 256), randn(9, 128)),
    "attention": (
        lambda q, k: F.scaled_dot_product_attention(q, k[:, :, :40], k[:, :, 60:]),
        randn(2, 2, 20, 64),
        randn(2, 2, 100, 64),
    ),
}


@pytest.mark.parametrize("name", READS)
def test_a_pattern_reads_exactly_the_pages_that_the_result_depends_on(name):
    """Autograd is the oracle: an element is read if it has a gradient."""
    function, *inputs = READS[name]
    one = trace(Function(function), inputs, gpus=1, tile=16)
    assert one.unpatterned_share == 0
    leaves = [tensor.clone().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    out = function(*leaves)
    out.backward(randn(*out.shape))
    read, written = pages_by_allocation(one, 0), pages_by_allocation(one, 1)
    for number, leaf in enumerate(leaves):
        if leaf.requires_grad:
            assert read[number] == set((leaf.grad.flatten().nonzero().flatten() // 64).tolist())
    assert written[max(written)] == set(range(-(-out.numel() // 64)))


def test_a_scatter_writes_only_its_rows():
    one = trace(
        Function(lambda out, index, rows: out.index_add_(0, index, rows)),
        (randn(100, 64), INDEX, randn(5, 64)),
        1,
    )
    assert pages_by_allocation(one, 1) == {0: {3, 17, 41, 90}}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_products_requests_equal_a_plain_loop_over_its_tiles(transposed):
    rows, columns, depth, tile = 40, 50, 70, 16
    right = randn(columns, depth).T if transposed else randn(depth, columns)
    one = trace(Function(torch.mm), (randn(rows, depth), right), gpus=1, tile=tile)
    starts = [operand.allocation.address for operand in one.sources[0].kernels[0].operands]
    address = [
        start + 4 * torch.arange(shape[0] * shape[1]).as_strided(shape, strides).numpy()
        for start, shape, strides in zip(
            starts,
            [(rows, depth), right.shape, (rows, columns)],
            [(depth, 1), right.stride(), (columns, 1)],
            strict=True,
        )
    ]
    expected = {cu: [] for cu in range(3)}
    for block, (m, n) in enumerate(itertools.product(range(0, rows, tile), range(0, columns, tile))):
        tiles = [
            part
            for k in range(0, depth, 32)
            for part in (
                address[0][m : m + tile, k : k + 32],
                address[1][k : k + 32, n : n + tile].T
                if transposed
                else address[1][k : k + 32, n : n + tile],
            )
        ]
        for part in [*tiles, address[2][m : m + tile, n : n + tile]]:
            expected[block % 3] += Counter(
                line // 4 for row in part for line in np.unique(row // 64).tolist()
            ).items()
    ours = {cu: list(zip(own.page, own.accesses, strict=True)) for cu, own in requests_of(one).groupby("cu")}
    assert ours == expected


def small_network():
    torch.manual_seed(0)
    layers = [
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(),
        nn.Flatten(2),
    ]
    encoder = nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    return nn.Sequential(*layers, encoder, nn.Linear(64, 256)), randn(4, 3, 16, 16)


@pytest.mark.parametrize("training", [False, True])
def test_tracing_changes_nothing_and_needs_no_values(training):
    model, images = small_network()
    state, random_state = (
        {name: value.clone() for name, value in model.state_dict().items()},
        torch.get_rng_state(),
    )
    shapes_only, executed = (
        trace(model, images, training=training, execute=execute) for execute in (False, True)
    )
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and all(weight.grad is None for weight in model.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert shapes_only.unpatterned_share == executed.unpatterned_share == 0
    assert {"matmul", "convolution", "attention", "pooling"} <= set(shapes_only.operators.pattern)
    assert simulate(shapes_only).requests == pytest.approx(simulate(executed).requests, rel=0.02)
    on_meta = trace(model.to("meta"), images, training=training)
    pd.testing.assert_frame_equal(requests_of(on_meta), requests_of(shapes_only))


def test_a_model_that_needs_its_values_is_executed():
    model = Function(lambda x: x[x.sum(1) > 0] * 2 if x.mean() < 1 else x)
    assert "mul" in set(trace(model, randn(9, 9)).operators.operator)
    with pytest.raises(WorkbenchError, match="without values"):
        trace(model, torch.empty(9, 9, device="meta"))


def test_the_share_without_a_pattern_is_reported():
    x = randn(64, 64)
    one = trace(Function(lambda x: torch.flip(x, [0]) + x), x)
    assert one.unpatterned_share == pytest.approx(2 / 5)
    assert one.operators.set_index("operator").pattern.to_dict() == {"add": "element-wise", "flip": "none"}
    assert "40.0%" in repr(one)
    routed = Function(lambda x: x[x.argmax(1)])
    assert trace(routed, x).unpatterned_share > 0 == trace(routed, x, execute=True).unpatterned_share
    assert trace(Function(torch.mm), (x.to_sparse(), x)).unpatterned_share == 1


def test_a_gnn_follows_its_edges():
    edges = torch.randint(50, (2, 200), generator=torch.Generator().manual_seed(0))
    one = trace(GCN(16, 16, 2), {"x": randn(50, 16), "edge_index": edges}, training=True)
    assert {"gather", "scatter"} <= set(one.operators.pattern)
    assert one.unpatterned_share < 0.1
    assert simulate(one).requests > 0


IMAGES, NO_INDEX = randn(2, 4, 8, 8), torch.zeros(0, dtype=torch.long)
LAYERS = {
    "LSTM": (nn.LSTM(8, 8), IMAGES[0]),
    "GRU": (nn.GRU(8, 8), IMAGES[0]),
    "Conv3d": (nn.Conv3d(2, 2, 3, padding="same"), IMAGES),
    "depthwise": (nn.Conv2d(4, 8, 3, 2, 1, groups=4), IMAGES.contiguous(memory_format=torch.channels_last)),
    "ConvTranspose2d": (
        nn.Sequential(nn.ConvTranspose2d(4, 6, 2, 2, groups=2), nn.AdaptiveAvgPool2d(3)),
        IMAGES,
    ),
    "norms": (nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.RMSNorm(8), nn.PReLU()), IMAGES),
    "resampling": (nn.Sequential(nn.Linear(8, 8), nn.Upsample(scale_factor=2), nn.AvgPool2d(2)), IMAGES),
    "EmbeddingBag": (nn.EmbeddingBag(100, 8), INDEX[None]),
    "sparse gradient": (nn.Embedding(100, 8, sparse=True), INDEX),
    "half precision": (nn.Linear(8, 8).bfloat16(), IMAGES.bfloat16()),
    "cross entropy": (
        nn.Sequential(nn.Linear(8, 99), Function(lambda x: F.cross_entropy(x, INDEX))),
        IMAGES[0, 0, :5],
    ),
    "no edges": (GCN(8, 8, 1, add_self_loops=False), (IMAGES[0, 0], NO_INDEX.view(2, 0))),
}


@pytest.mark.parametrize("name", LAYERS)
def test_any_layer_can_be_traced_through_a_training_step(name):
    one = trace(*LAYERS[name], parallelism="tensor", training=True)
    assert 0 < simulate(one).cold_walks <= one.footprint_pages() + 2
    assert "weight update" in set(one.operators.operator)


def gpus_by_page(rows):
    return rows.groupby("page").gpu.nunique()


def test_data_parallel_gpus_share_the_weights_and_nothing_else():
    model, x = nn.Linear(256, 512, bias=False), randn(32, 256)
    shared = requests_of(trace(model, x))
    assert set(gpus_by_page(shared.query("allocation == 0"))) == {4}
    assert set(gpus_by_page(shared.query("allocation != 0"))) == {1}
    assert set(gpus_by_page(requests_of(trace(model, x, parallelism="replicated")))) == {1}


@pytest.mark.parametrize(("parallelism", "copies"), [("data", 1), ("replicated", 4), ("tensor", 1)])
def test_a_training_step_writes_every_weight_once(parallelism, copies):
    one = trace(nn.Linear(256, 512, bias=False), randn(32, 256), parallelism=parallelism, training=True)
    updates = requests_of(one).query("allocation == 0 and write == 1")
    assert updates.page.is_unique and len(updates) == copies * 256 * 512 * 4 // 256
    assert updates.groupby("gpu").size().tolist() == [len(updates) // 4] * 4


@pytest.mark.parametrize("stored_transposed", [False, True])
def test_under_tensor_parallelism_a_weights_page_belongs_to_one_gpu(stored_transposed):
    model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.ReLU(), nn.Linear(512, 256, bias=False))
    for layer in (model[0], model[2]) if stored_transposed else ():
        layer.weight = nn.Parameter(layer.weight.detach().T.contiguous().T)
    rows = requests_of(trace(model, randn(32, 256), parallelism="tensor", training=True))
    assert set(gpus_by_page(rows.query("allocation < 2"))) == {1}
    assert set(gpus_by_page(rows.query("allocation == 2"))) == {4}  # the input


def test_freed_activations_give_their_addresses_to_later_ones():
    deep = trace(nn.Sequential(*[nn.Tanh()] * 50), randn(256, 256), gpus=1)
    assert deep.footprint_pages() == simulate(deep).cold_walks == 3 * 64


@given(st.lists(st.integers(-3000, 3000), max_size=60))
def test_live_allocations_never_overlap(actions):
    allocator, live = Allocator(), []
    for action in actions:
        if action > 0:
            live.append((allocator.allocate(action), action))
        elif live:
            allocator.free(*live.pop(action % len(live)))
        assert all(start + size <= later for (start, size), (later, _) in itertools.pairwise(sorted(live)))
    assert all(start % 512 == 0 and start + size <= allocator.end for start, size in live)


@pytest.mark.parametrize("name", KERNELS)
def test_a_classic_kernel_covers_its_footprint_on_every_gpu(name):
    one = kernel_trace(name, 3)
    rows = requests_of(one, Machine(cus=2))
    assert rows.page.nunique() == pytest.approx(one.footprint_pages(), abs=4)
    assert 2 <= one.footprint_pages() / 256 <= 3.1
    assert set(rows.gpu) == {0, 1, 2, 3} and set(rows.write) == {0, 1}


def test_a_transpose_reads_rows_and_writes_columns():
    rows = requests_of(kernel_trace("MT", 8), Machine())  # 1024 x 1024, so a row is a page
    second_block = rows.query("gpu == 0 and cu == 1")
    assert second_block.page.tolist() == [*range(64), *range(1024 + 64, 1024 + 128)]
    assert set(rows.accesses) == {4}


def test_the_buffers_size_changes_no_request():
    one, machine = kernel_trace("MM", 12), Machine()
    buffer = np.zeros(30_000, REQUEST)
    parts = [buffer["page"][: batch.requests].copy() for batch in one.batches(0, machine, buffer)]
    assert len(parts) > 5
    assert np.array_equal(np.concatenate(parts), requests_of(one, machine).page)


@pytest.mark.parametrize("timed", [False, True])
def test_memory_does_not_grow_with_a_traces_length(timed):
    one, peaks = kernel_trace("MM", 6), []
    simulate(one, timed=timed)
    for times in (2, 40):
        tracemalloc.start()
        simulate(one.repeated(times), timed=timed)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.05 * peaks[0] < 100e6


@pytest.mark.parametrize("machine", ["least-tlb", Machine.preset("grit", placement="oasis")])
def test_an_exported_trace_counts_the_same(machine):
    one = trace(*small_network(), training=True)
    stored = Trace.from_arrays(**requests_of(one, "least-tlb"))
    machine = one.machine_for(machine).replace(memory_share=None)
    assert (
        simulate(stored, machine=machine).tenants.values.tolist()
        == simulate(one, machine=machine).tenants.values.tolist()
    )


def test_a_preset_grows_to_fit_a_model():
    assert simulate(trace(nn.Linear(8, 8), randn(2, 8), gpus=8)).machine.gpus == 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ResNet-50", "BERT", "GPT-2"])
@pytest.mark.parametrize("training", [False, True])
def test_the_published_models_have_patterns_for_all_their_bytes(name, training):
    pytest.importorskip("transformers")
    from workbench.models.stand_ins import published

    model, inputs = published(name, 1)
    one = trace(model, inputs, training=training)
    assert one.unpatterned_share < 1e-3
    assert one.footprint_pages() * 4096 > sum(4 * weight.numel() for weight in model.parameters())
