import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from workbench.models.int8 import int8_weights, quantize
from workbench.models.int8_convolutions import quantize_convolutions
from workbench.models.runtimes import onnxruntime_session

BLOCK = """<ir_version: 8, opset_import: ["": {opset}]>
block (float[batch, length, 32] x) => (float[batch, length, 32] y) {{
  root = Constant<value = float {{1.4142135}}>()
  one = Constant<value = float {{1}}>()
  half = Constant<value = float {{{half}}}>()
  wide = MatMul(x, up)
  biased = Add(bias, wide)
  divided = Div(biased, root)
  erf = Erf(divided)
  lifted = Add(erf, one)
  twice = Mul(biased, lifted)
  bent = Mul(twice, half)
  y = MatMul(bent, down)
}}"""
RNG = np.random.default_rng(0)
OUTLIERS = np.where(np.arange(32) == 5, 40, 1)
X = (RNG.standard_normal((6, 90, 32)) * OUTLIERS).astype(np.float32)


def block(opset=17, half=0.5):
    model, rng = onnx.parser.parse_model(BLOCK.format(opset=opset, half=half)), np.random.default_rng(1)
    weights = {"up": rng.normal(0, 0.2, (32, 96)) / OUTLIERS[:, None], "bias": rng.normal(size=96)}
    for name, value in (weights | {"down": rng.normal(size=(96, 32))}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype(np.float32), name))
    return model


@pytest.fixture
def run(tmp_path):
    def outputs(model, x):
        onnx.save(model, tmp_path / "model.onnx")
        return onnxruntime_session(tmp_path / "model.onnx", 1).run(None, {"x": x})[0]

    return outputs


@given(
    arrays(np.float32, st.tuples(st.integers(1, 9), st.integers(1, 3)), elements=st.floats(-8, 8, width=32))
)
def test_no_pair_of_weights_can_saturate_16_bits(weight):
    codes, scales = int8_weights(weight)
    pairs = codes[: len(codes) - 1 : 2].astype(int) + codes[1::2]
    assert 255 * abs(pairs).max(initial=0) < 2**15
    assert (abs(codes * scales - weight) <= 0.501 * scales).all()


def test_the_runtime_adds_the_largest_inputs_exactly(run):
    """Which it would not on AVX2, if its kernel paired other weights than we do."""
    weight = np.random.default_rng(0).choice([1.0, -1.0], (128, 1, 256)) * np.array([1, -1])[:, None]
    text = (
        '<ir_version: 8, opset_import: ["": 17]> g (float[n, 256] x) => (float[n, 256] y) {y = MatMul(x, w)}'
    )
    model, weight = onnx.parser.parse_model(text), weight.reshape(256, 256).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    x = np.ones((300, 256), np.float32)
    assert quantize(model, [{"x": x}]) == 1
    np.testing.assert_allclose(run(model, 2 * x), 0, atol=1e-4)


@pytest.mark.parametrize(("opset", "by_token", "half"), [(11, False, 0.5), (18, True, 0.5), (17, False, 0.7)])
def test_an_outlier_channel_does_not_spoil_the_rest_and_rows_keep_to_themselves(opset, by_token, half, run):
    expected = run(model := block(opset, half), X[3:])
    assert quantize(model, [{"x": X[:3]}], by_token) == 2
    actual = run(model, X[3:])
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)
    np.testing.assert_array_equal(run(model, X[4:5, :7]), actual[1:2, :7])
    assert ("FastGelu" in {node.op_type for node in model.graph.node}) == (half == 0.5)
    assert not model.graph.initializer


def test_only_scales_by_token_follow_inputs_beyond_the_calibration(run):
    expected, errors = run(block(), 10 * X), {}
    for by_token in (False, True):
        quantize(model := block(), [{"x": X}], by_token)
        errors[by_token] = np.linalg.norm(run(model, 10 * X) - expected) / np.linalg.norm(expected)
    assert errors[True] < 0.03 < errors[False]


def test_a_share_of_the_weights_stays_in_float(run):
    assert quantize(block(), [{"x": X}], float_share=0.2) == 1
    model = block()
    assert quantize(model, [{"x": X}], float_share=1) == 0
    np.testing.assert_allclose(run(model, X), run(block(), X), atol=0.02)


def test_linear_layers_on_rows_are_quantised_too(run, tmp_path):
    torch.manual_seed(0)
    mlp, rows = torch.nn.Sequential(torch.nn.Linear(32, 48), torch.nn.ReLU(), torch.nn.Linear(48, 5)), X[0]
    torch.onnx.export(mlp, (torch.from_numpy(rows),), tmp_path / "mlp.onnx", input_names=["x"], dynamo=False)
    expected = run(model := onnx.load(tmp_path / "mlp.onnx"), rows)
    assert quantize(model, [{"x": rows}]) == 2
    assert np.linalg.norm(run(model, rows) - expected) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize(("float_share", "in_int8"), [(0, 3), (0.3, 2)])
def test_convolutions_stay_near_float32(float_share, in_int8, run, tmp_path):
    torch.manual_seed(0)
    nn, x = torch.nn, torch.rand(8, 3, 16, 16)
    layers = [
        nn.Conv2d(3, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 32, 3, groups=4, bias=False),
        nn.ReLU(),
        nn.Conv2d(32, 16, 1),
    ]
    torch.onnx.export(nn.Sequential(*layers), (x,), tmp_path / "cnn.onnx", input_names=["x"], dynamo=False)
    expected = run(model := onnx.load(tmp_path / "cnn.onnx"), x.numpy())
    quantize_convolutions(model, [{"x": x.numpy()}], tmp_path / "int8.onnx", float_share)
    model = onnx.load(tmp_path / "int8.onnx")
    assert (
        sum(each.data_type == each.INT8 and len(each.dims) == 4 for each in model.graph.initializer)
        == in_int8
    )
    assert np.linalg.norm(run(model, x.numpy()) - expected) < 0.02 * np.linalg.norm(expected)
