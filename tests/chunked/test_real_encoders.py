"""`Encoder` on real models by name, against sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from workbench.chunked import Encoder
from workbench.chunked.text.model_files import ModelUnavailableError

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCE = "The night train to the coast was late again, and nobody on the platform seemed surprised. "
TEXTS = ["", "Hi", "  Crème brûlée, 東京 🙂\n", *(SENTENCE * n for n in (1, 2, 5, 5, 6, 40)), "UPPER case?"]


def encoded(name, **options):
    try:
        encoder = Encoder(name, **options)
    except ModelUnavailableError as error:
        pytest.skip(str(error))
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


def test_a_repository_of_onnx_alone_whose_tokenizer_file_pads_and_cuts_at_128():
    actual = encoded("Xenova/all-MiniLM-L6-v2", max_length=256)
    actual /= np.linalg.norm(actual, axis=1, keepdims=True)
    np.testing.assert_allclose(actual, SentenceTransformer(MINI_LM, device="cpu").encode(TEXTS), atol=1e-4)
