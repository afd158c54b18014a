"""`Reranker` and `Classifier` on small generated models, against `CrossEncoder` and the pipeline."""

import json
import shutil

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from workbench import WorkbenchError
from workbench.chunked import Classifier, Reranker
from workbench.chunked.study.models import WORDS, generated_bert

TEXTS = [" ".join(WORDS[n : 2 * n]) for n in (3, 90, 1, 12, 70, 3)] + ["", "naïve 你好 🙂 [SEP]"]
PAIRS = [(" ".join(WORDS[n : n + 4]), text) for n, text in enumerate(TEXTS)]


@pytest.fixture(scope="module")
def reranker(with_head):
    return Reranker(with_head(num_labels=1))


@pytest.fixture(scope="module")
def classifier(with_head):
    return Classifier(with_head(id2label={0: "no", 1: "maybe", 2: "yes"}))


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert actual == expected | {"score": pytest.approx(expected["score"], abs=2e-5)}
    elif isinstance(expected, list):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    else:
        torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 2, "show_progress_bar": False, "convert_to_tensor": True},
        {"activation_fn": torch.nn.Identity(), "prompt": "ban "},
        {"convert_to_numpy": False},
    ],
)
def test_predict_is_cross_encoders(options, reranker):
    library = CrossEncoder(str(reranker.folder), device="cpu")
    assert np.ptp(library.predict(PAIRS)) > 0.05
    for pairs in (PAIRS, PAIRS[0], list(PAIRS[0]), np.array(PAIRS[:2]), [list(pair) for pair in PAIRS[:2]]):
        assert_same(reranker.predict(pairs, **options), library.predict(pairs, **options))


def test_rank_is_cross_encoders(reranker):
    library, documents = CrossEncoder(str(reranker.folder), device="cpu"), TEXTS[1:]
    assert_same(reranker.rank("ban", documents), library.rank("ban", documents))
    assert_same(reranker.rank("ban", pd.Series(documents), 3, True), library.rank("ban", documents, 3, True))
    assert reranker.rank("ban", []) == []
    assert reranker.predict([]).shape == (0,)


def test_a_saved_cross_encoder_keeps_its_activation_prompt_and_limit(reranker, tmp_path):
    options = {"prompts": {"q": "dilo "}, "default_prompt_name": "q", "activation_fn": torch.nn.Tanh()}
    CrossEncoder(str(reranker.folder), device="cpu", max_length=20, **options).save(str(tmp_path))
    pairs = [*PAIRS, (TEXTS[1], TEXTS[4])]
    with pytest.warns(UserWarning, match="limit of 20 tokens"):
        assert_same(
            Reranker(tmp_path).predict(pairs), CrossEncoder(str(tmp_path), device="cpu").predict(pairs)
        )


def test_a_cross_encoder_with_several_labels(classifier):
    ours, library = Reranker(classifier.folder), CrossEncoder(str(classifier.folder), device="cpu")
    for softmax in (False, True):
        assert_same(ours.predict(PAIRS, apply_softmax=softmax), library.predict(PAIRS, apply_softmax=softmax))
    with pytest.raises(WorkbenchError, match="one score, and this has 3"):
        ours.rank("ban", TEXTS)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": None},
        {"top_k": 1},
        {"top_k": 2, "function_to_apply": "sigmoid", "batch_size": 3},
        {"function_to_apply": "none", "truncation": True, "max_length": 10},
    ],
)
@pytest.mark.filterwarnings("ignore:Text .* is longer")
def test_a_classifier_is_the_pipeline(options, classifier):
    pipeline = transformers.pipeline("text-classification", str(classifier.folder), device="cpu")
    pairs = [{"text": first, "text_pair": second} for first, second in PAIRS]
    for texts in (TEXTS, TEXTS[0], TEXTS[:1], pairs, pairs[0]):
        assert_same(classifier(texts, **options), pipeline(texts, **options))


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_the_kind_of_problem_sets_the_function(problem, classifier, tmp_path):
    folder = shutil.copytree(classifier.folder, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"problem_type": problem}))
    pipeline = transformers.pipeline("text-classification", str(folder), device="cpu")
    assert_same(Classifier(folder)(TEXTS, top_k=None), pipeline(TEXTS, top_k=None))


def last_layer_is_cut(model):
    return any("/first/" in node.name for node in onnx.load(model.session.onnx_path).graph.node)


@pytest.mark.parametrize(
    ("family", "options", "is_cut"),
    [
        ("Bert", {}, True),
        pytest.param("DistilBert", {}, True, marks=pytest.mark.slow),
        pytest.param("Roberta", {"max_position_embeddings": 514}, True, marks=pytest.mark.slow),
        ("GPT2", {"pad_token_id": 0}, False),
    ],
)
def test_the_last_layer_runs_on_one_token_only_where_the_head_reads_no_more(
    family, options, is_cut, with_head
):
    folder = with_head(family, **options)
    classifier, pipeline = Classifier(folder), transformers.pipeline("text-classification", str(folder))
    assert_same(classifier(TEXTS, top_k=None), pipeline(TEXTS, top_k=None))
    assert last_layer_is_cut(classifier) == is_cut


def test_a_folder_with_only_an_onnx_graph(reranker, tmp_path):
    folder = shutil.copytree(reranker.folder, tmp_path / "model")
    (folder / "model.safetensors").unlink()
    shutil.copy(reranker.onnx_path, folder)
    assert_same(Reranker(folder).predict(PAIRS), reranker.predict(PAIRS))


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (["ban", "bara", "dilo"], "Pair 0 is 'ban', not two strings"),
        ([("ban", "bara"), ("ban",)], "Pair 1 is"),
        ([("ban", None)], "Text 0 is None"),
        ("ab", "pairs must be a list of pairs"),
        (pd.DataFrame({"query": ["a", "b"], "passage": ["c", "d"]}), "not a DataFrame"),
    ],
)
def test_bad_pairs_are_named(pairs, message, reranker):
    with pytest.raises(WorkbenchError, match=message):
        reranker.predict(pairs)


def test_other_bad_input_is_named(reranker, classifier):
    for call, message in [
        (lambda: Classifier(generated_bert(64, 2)), "BertModel, which has no head"),
        (lambda: Reranker(reranker.folder, device="cuda"), "on the CPU, not on 'cuda'"),
        (lambda: reranker.rank("ban", "a passage"), "documents must be a list"),
        (lambda: reranker.predict(PAIRS, prompt_name="title"), "no prompt named 'title'"),
        (lambda: classifier([{"sentence": "ban"}]), "has the keys"),
        (lambda: classifier(TEXTS, top_k=0), "top_k must be"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            call()
