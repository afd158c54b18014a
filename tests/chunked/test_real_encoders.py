"""Real models by name, against sentence-transformers and transformers."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import pipeline

from workbench.chunked import Classifier, Encoder, Reranker
from workbench.chunked.study import generated_page
from workbench.chunked.study.tasks import CLASSIFIER, RERANKER
from workbench.models.hub import ModelUnavailableError

pytestmark = pytest.mark.usefixtures("with_hub")

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "The night train to the coast was late again, and nobody on the platform seemed surprised. "
TEXTS = ["", "Hi", "  Crème brûlée, 東京 🙂\n", *(SENTENCE * n for n in (1, 2, 5, 5, 6, 40)), "UPPER case?"]


def loaded(name, kind=Encoder, **options):
    try:
        return kind(name, **options)
    except ModelUnavailableError as error:
        pytest.skip(str(error))


def encoded(name, **options):
    encoder = loaded(name, **options)
    with pytest.warns(UserWarning, match="Text 8 is longer"):
        return encoder.encode(TEXTS)


@pytest.mark.parametrize(
    "name",
    [
        MINI_LM,
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.slow),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.slow),
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
    ],
)
def test_embeddings_are_sentence_transformers(name):
    actual = encoded(name)
    np.testing.assert_allclose(actual, SentenceTransformer(name, device="cpu").encode(TEXTS), atol=1e-4)


@pytest.mark.slow
def test_a_repository_of_onnx_alone_whose_tokenizer_file_pads_and_cuts_at_128():
    actual = encoded("Xenova/all-MiniLM-L6-v2", max_length=256)
    actual /= np.linalg.norm(actual, axis=1, keepdims=True)
    np.testing.assert_allclose(actual, SentenceTransformer(MINI_LM, device="cpu").encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [
        MINI_LM,
        pytest.param("google-bert/bert-base-uncased", marks=pytest.mark.slow),
        pytest.param("Xenova/all-MiniLM-L6-v2", marks=pytest.mark.slow),
    ],
)
@pytest.mark.filterwarnings("ignore:int8 runs at")
def test_int8_keeps_its_cosine_and_a_text_its_vector(name):
    encoder, texts = loaded(name, precision="int8"), [*TEXTS[2:8], SENTENCE.upper(), SENTENCE.title()]
    actual, exact = encoder.encode(texts), loaded(name).encode(texts)
    assert (encoder.choice.precision, encoder.choice.variant) == ("int8", "")
    assert encoder.similarity_pairwise(actual, exact).min() > 0.99
    np.testing.assert_allclose([encoder.encode(text) for text in texts], actual, atol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Text .* is longer", "ignore:int8 runs at")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("int8", 0.4)])
def test_scores_are_cross_encoders_and_labels_the_pipelines(precision, tolerance):
    pairs = [(query, text) for query in ("Was the train late?", "dessert") for text in TEXTS]
    scores = loaded(RERANKER, Reranker, precision=precision).predict(pairs)
    np.testing.assert_allclose(scores, CrossEncoder(RERANKER, device="cpu").predict(pairs), atol=tolerance)
    actual = loaded(CLASSIFIER, Classifier, precision=precision)(TEXTS[1:])
    expected = pipeline("text-classification", CLASSIFIER, device="cpu")(TEXTS[1:], truncation=True)
    assert actual == [best | {"score": pytest.approx(best["score"], abs=tolerance / 4)} for best in expected]


@pytest.mark.slow
def test_the_manuals_examples_run(tmp_path, monkeypatch, capsys):
    encoder = loaded(MINI_LM)
    manual = (Path(__file__).parents[2] / "docs/chunked.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    Path("model.onnx").symlink_to(encoder.onnx_path)
    Image.fromarray((page := generated_page(lines=2)).rgb).save("receipt.jpg")
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {"feeds": encoder.feeds(TEXTS[:4])}
    )
    printed = capsys.readouterr().out
    assert printed.startswith("(2, 384)\n")
    assert page.labels[0] in printed
