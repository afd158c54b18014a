"""Each kernel against the dense formula in float64."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from workbench.gnn import torch_primitives
from workbench.gnn.kernels import attention, buffers, dense, sparse, zero_skipping
from workbench.gnn.kernels.indexing import same_contents
from workbench.gnn.pattern import Loops, build_pattern, build_pattern_with_torch

sizes = st.integers(1, 70) | st.sampled_from([128, 137, 300])
optional = st.tuples(*[st.booleans()] * 6)


def assert_near(actual, expected):
    scale = max(1.0, float(expected.abs().max())) if expected.numel() else 1
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=1e-4 * scale)


def random_pattern(rows, columns, entries):
    targets, sources = (torch.rand(entries) ** 3 * rows).long(), torch.randint(columns, (entries,))
    return build_pattern(targets, sources, (rows, columns))


def maybe(flags, *shapes):
    return [torch.randn(shape) if flag else None for flag, shape in zip(flags, shapes, strict=False)]


def value_or(tensor, default):
    return torch.tensor([default], dtype=torch.float64) if tensor is None else tensor.double()


@given(sizes, sizes, st.integers(0, 3000), optional)
def test_spmm_and_sddmm(rows, width, entries, flags):
    pattern, x = random_pattern(rows, rows, entries), torch.randn(rows, width)
    values, left, right, own, addend, bias = maybe(flags, entries, rows, rows, rows, (rows, width), width)
    places = (pattern.rows, pattern.columns)
    matrix = torch.zeros(rows, rows).double().index_put(places, value_or(values, 1), accumulate=True)
    scaled = value_or(left, 1)[:, None] * matrix * value_or(right, 1)
    expected = scaled @ x.double() + value_or(own, 0)[:, None] * x + value_or(addend, 0) + value_or(bias, 0)
    assert_near(sparse.spmm(pattern, values, x, left, right, own, addend, bias), expected)
    assert_near(
        sparse.spmm(pattern, sparse.scale_entries(pattern, values, left, right), x), scaled @ x.double()
    )
    assert_near(sparse.entry_dots(pattern, x, x + 1), (x.double() @ (x + 1).double().t())[places])


@given(sizes | st.just(2000), sizes, sizes | st.just(2), st.integers(1, 3), optional)
def test_gemms_and_their_weight_gradients(rows, depth, width, groups, flags):
    x = torch.randn(rows, groups * depth) * (torch.rand(rows, groups * depth) < 0.3)
    weight = torch.randn(groups * width, depth).t() if flags[3] else torch.randn(depth, groups * width)
    grad, exact = torch.randn(rows, groups * width), weight.double().requires_grad_()
    left, addend, bias = maybe(flags, rows, grad.shape, groups * width)
    product = value_or(left, 1)[:, None] * (x.double() @ torch.block_diag(*exact.chunk(groups, dim=1)))
    expected = product.detach() + value_or(addend, 0) + value_or(bias, 0)
    (expected_gradient,) = torch.autograd.grad(product, exact, grad.double())
    assert_near(dense.gemm(x, weight, groups, left, addend, bias), expected)
    assert_near(dense.weight_gradient(x, grad, groups, left), expected_gradient)
    if groups == 1:
        for nonzeros in (None, zero_skipping.room_for_nonzeros(x)):
            assert_near(zero_skipping.gemm(x, weight, left, addend, bias, None, nonzeros), expected)
            assert_near(zero_skipping.weight_gradient(x, grad, left, nonzeros), expected_gradient)


@given(sizes, sizes, st.integers(0, 3000), st.integers(1, 3), st.sampled_from([0.1, 1, 7, 20]), optional)
def test_attention_and_its_gradients(rows, width, entries, heads, spread, flags):
    pattern, shared = random_pattern(rows, rows, entries), flags[2]
    scores, x = spread * torch.randn(rows, 2 * heads), torch.randn(rows, width if shared else heads * width)
    keep, bias = maybe(flags, (heads, entries), heads * width)
    grad, coefficients = torch.randn(rows, heads * width), torch.empty(heads, entries)
    exact = [scores.double().requires_grad_(), x.double().requires_grad_()]
    expected = torch_primitives.attend(pattern, *exact, shared, 0.2, keep, bias)
    assert_near(attention.forward(pattern, scores, x, shared, 0.2, keep, bias), expected.detach())
    attention.forward(pattern, scores, x, shared, 0.2, keep, bias, coefficients)
    actual = attention.backward(pattern, scores, x, shared, 0.2, keep, coefficients, grad, for_x=True)
    for got, wanted in zip(actual, torch.autograd.grad(expected, exact, grad.double()), strict=True):
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=1e-4 * max(1, wanted.abs().max()))


def test_the_exponential_is_accurate_over_its_range():
    logits = torch.linspace(-75, 0, 5000)
    pattern = build_pattern(torch.zeros(5000, dtype=torch.long), torch.arange(5000), (5000, 5000))
    scores, coefficients = torch.stack([logits, torch.zeros(5000)], dim=1), torch.empty(1, 5000)
    attention.forward(pattern, scores, torch.ones(5000, 1), False, 1.0, None, None, coefficients)
    torch.testing.assert_close(coefficients[0].double(), logits.double().softmax(0), rtol=2e-6, atol=0)


@given(sizes, sizes, st.integers(0, 500), st.sampled_from(Loops))
def test_both_sorts_build_the_same_pattern(rows, columns, entries, loops):
    edges = torch.randint(rows, (entries,)), torch.randint(columns, (entries,))
    ours, plain = (
        build(*edges, (rows, columns), loops) for build in (build_pattern, build_pattern_with_torch)
    )
    for part in ("indptr", "columns", "origin"):
        assert torch.equal(getattr(ours, part), getattr(plain, part))


@pytest.mark.parametrize("place", [0, 4095, 4096, 50_000, 100_002])
def test_one_changed_index_is_found(place):
    edges = torch.arange(100_003)
    changed = edges.clone()
    assert same_contents(edges, changed)
    changed[place] += 2**40
    assert not same_contents(edges, changed)


def test_a_buffer_is_reused_only_once_every_view_has_gone():
    first = buffers.new_floats(1234, 567)
    address, view = first.data_ptr(), first[5:].detach()
    del first
    second = buffers.new_floats(1234, 567)
    assert second.data_ptr() != address
    del view
    assert buffers.new_floats(1234, 567).data_ptr() == address


def test_idle_buffers_are_bounded(monkeypatch):
    monkeypatch.setattr(buffers, "MOST_IDLE_BYTES", 10 * 2**20)
    lent = [buffers.new_floats(2**20) for _ in range(6)]
    del lent
    assert 0 < sum(buffer.nbytes for buffer in buffers._idle) <= 10 * 2**20


@pytest.mark.slow
def test_kernels_on_a_processor_without_wide_vectors(tmp_path):
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", str(Path(__file__))]
    child = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert child.returncode == 0 and " passed" in child.stdout, child.stdout
