"""What `auto` may and may not put in one batch. The costs are rigged so that it merges whatever it may."""

from types import SimpleNamespace

import numpy as np
import pytest
from onnxruntime.quantization import quantize_dynamic, quantize_static

from workbench import WorkbenchError
from workbench.chunked import Session

pytestmark = pytest.mark.usefixtures("fresh_cache", "eager_to_merge")
LENGTHS = [5, 9, 5, 7, 9, 5]
PAD = {"ids": 0, "mask": 0}


@pytest.fixture
def batches(assert_as_onnxruntime):
    """The parts of each call and the reason given, once the results are checked."""

    def run(path, feeds, **options):
        session = Session(path, 1, **options)
        assert_as_onnxruntime(session.prun(None, feeds), path, feeds)
        trace = session.trace(None, feeds)
        return sorted(map(sorted, trace.parts)), trace.merging[0]

    return run


def floats(*shapes):
    rng = np.random.default_rng(0)
    return [{"x": rng.random(shape, np.float32)} for shape in shapes]


def test_without_leave_to_pad_only_equal_shapes_are_merged(batches, token_model, token_feeds):
    assert batches(token_model(), token_feeds(LENGTHS)) == ([[0, 2, 5], [1, 4], [3]], "equal shapes only")


def test_inputs_that_may_be_padded_are_merged_and_cut_back(batches, token_model, token_feeds):
    assert batches(token_model(), token_feeds(LENGTHS), pad=PAD) == ([list(range(6))], "with padding")


def test_an_output_as_wide_as_the_longest_part_is_not_cut(batches, token_model, token_feeds):
    assert batches(token_model(), token_feeds([32, 30, 8]), pad=PAD)[0] == [[0, 1, 2]]


def test_an_input_left_out_of_pad_is_never_padded(batches, token_model, token_feeds):
    assert batches(token_model(), token_feeds(LENGTHS), pad={"ids": 0})[0] == [[0, 2, 5], [1, 4], [3]]


def test_padding_that_changes_the_results_is_refused_with_a_warning(batches, token_model, token_feeds):
    with pytest.warns(UserWarning, match="padding changes the results"):
        groups, _ = batches(token_model(), token_feeds(LENGTHS), pad={"ids": 0, "mask": 1})
    assert groups == [[0, 2, 5], [1, 4], [3]]
    with pytest.warns(UserWarning, match="padding changes the results"):
        batches(token_model(), token_feeds(LENGTHS), pad={"ids": 0, "mask": 1}, merge="always")


def test_merge_false_and_a_fixed_batch_size_keep_parts_apart(batches, token_model, token_feeds):
    alone, feeds = [[index] for index in range(6)], token_feeds(LENGTHS)
    assert batches(token_model(), feeds, pad=PAD, merge=False) == (alone, "never: merge=False")
    assert batches(token_model(batch=1), feeds, pad=PAD) == (alone, "never: the batch size is fixed")


def test_a_dynamic_int8_model_is_never_merged(batches, token_model, token_feeds, tmp_path):
    quantize_dynamic(token_model(), tmp_path / "int8.onnx")
    groups, reason = batches(tmp_path / "int8.onnx", token_feeds(LENGTHS), pad=PAD)
    assert len(groups) == 6
    assert "dynamic quantisation" in reason


def test_a_dynamic_int8_model_is_merged_when_the_caller_allows_it(token_model, token_feeds, tmp_path):
    quantize_dynamic(token_model(), path := tmp_path / "int8.onnx")
    session, feeds = Session(path, 1, pad=PAD, merge="always"), token_feeds(LENGTHS)
    assert len(session.trace(None, feeds)) == 1
    for (states, _), (alone, _) in zip(
        session.prun(None, feeds), session.prun(None, feeds, "one"), strict=True
    ):
        np.testing.assert_allclose(states, alone, rtol=0.01)
    with pytest.raises(WorkbenchError, match="Unknown way to merge 'never'"):
        Session(path, merge="never")


def test_a_static_int8_model_is_merged_unasked(batches, token_model, token_feeds, tmp_path):
    feeds = iter(token_feeds(LENGTHS))
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantize_static(token_model(), tmp_path / "int8.onnx", reader, op_types_to_quantize=["MatMul"])
    assert batches(tmp_path / "int8.onnx", token_feeds(LENGTHS), pad=PAD) == (
        [list(range(6))],
        "with padding",
    )


@pytest.mark.parametrize(
    ("output", "body", "reason"),
    [
        ("float[n, 4] y", "top = ReduceMax(x)\n y = Div(x, top)", "results depend on batch mates"),
        ("float[1, 4] y", "y = ReduceMean<axes = [0]>(x)", "an output has no batch axis"),
    ],
)
def test_a_trial_finds_other_models_that_mix_their_rows(output, body, reason, batches, save_model):
    path = save_model(f"g (float[n, 4] x) => ({output}) {{ {body} }}")
    same = floats((1, 4)) * 2
    assert batches(path, [*floats((1, 4), (1, 4)), *same]) == ([[0], [1], [2], [3]], f"never: {reason}")


def test_empty_scalar_and_string_inputs_pass_through(batches, save_model):
    relu = save_model("g (float[n, m] x) => (float[n, m] y) { y = Relu(x) }")
    assert batches(relu, floats((0, 3), (2, 3), (1, 0), (1, 3)))[0] == [[0], [1, 3], [2]]
    scaled = save_model("g (float[n] x, float k) => (float[n] y) { y = Mul(x, k) }", "scaled.onnx")
    feeds = [{**feed, "k": np.array(k, np.float32)} for k, feed in enumerate(floats(3, 3))]
    assert batches(scaled, feeds)[0] == [[0], [1]]
    words = Session(save_model("g (string[n] x) => (string[n] y) { y = Identity(x) }", "words.onnx"))
    results = words.prun(None, [{"x": np.array(["a", "bc"])}, {"x": np.array(["def"])}])
    assert [result[0].tolist() for result in results] == [["a", "bc"], ["def"]]
