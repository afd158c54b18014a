"""The calls that users of sentence-transformers write, made on both."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from workbench import WorkbenchError
from workbench.chunked import Encoder, Session
from workbench.chunked.study.models import WORDS, generated_bert

TEXTS = [" ".join(WORDS[n : 2 * n]) for n in (3, 20, 1, 12, 3)]
pytestmark = pytest.mark.filterwarnings("ignore:Text .* is longer")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    transformer = modules.Transformer(str(generated_bert(64, 2)), query_length=6, document_length=16)
    prompts = {"query": "ban ", "document": "dilo dilo ", "title": "fon "}
    model = SentenceTransformer(modules=[transformer, modules.Pooling(64)], prompts=prompts, truncate_dim=48)
    model.save(str(folder := tmp_path_factory.mktemp("model")))
    return folder


def both(folder, **options):
    return Encoder(str(folder), device="cpu", **options), SentenceTransformer(
        str(folder), device="cpu", **options
    )


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("method", ["encode", "encode_query", "encode_document"])
def test_the_options_of_encode(method, folder):
    ours, library = (getattr(model, method) for model in both(folder))
    for options in [
        {},
        {"normalize_embeddings": True, "truncate_dim": 8, "show_progress_bar": False},
        {"truncate_dim": 60, "batch_size": 2, "convert_to_tensor": True},
        {"prompt_name": "title", "convert_to_numpy": False},
        {"prompt": "gin ", "prompt_name": "title", "device": "cpu"},
    ]:
        for texts in (TEXTS, TEXTS[1]):
            assert_same(ours(texts, **options), library(texts, **options))


@pytest.mark.parametrize("name", [None, "dot", "euclidean", "manhattan"])
def test_similarity(name, folder):
    ours, library = both(folder, similarity_fn_name=name)
    first, second = ours.encode(TEXTS), ours.encode_query(TEXTS, convert_to_tensor=True)
    assert_same(ours.similarity(first[0], second), library.similarity(first[0], second))
    assert_same(ours.similarity(first, first[:2].tolist()), library.similarity(first, first[:2].tolist()))
    assert_same(ours.similarity_pairwise(first, second), library.similarity_pairwise(first, second))


def test_the_constructors_options_the_dimension_and_a_new_limit(folder):
    ours, library = both(folder, truncate_dim=10, prompts={"mine": "lin "}, default_prompt_name="mine")
    assert (
        ours.get_sentence_embedding_dimension() == ours.dimension == library.get_embedding_dimension() == 10
    )
    assert ours.max_seq_length == library.max_seq_length
    ours.max_seq_length = library.max_seq_length = 7
    assert_same(ours.encode(TEXTS), library.encode(TEXTS))
    assert_same(np.concatenate(list(ours.stream(TEXTS))), library.encode(TEXTS))
    assert ours.encode([]).shape == (0, 10)
    ours.default_prompt_name = library.default_prompt_name = "title"
    ours.session = Session(ours.onnx_path, 1, merge=False)
    with pytest.warns(UserWarning, match="is longer") as warned:
        assert_same(ours.encode(sentences=iter(TEXTS), precision="float32"), library.encode(TEXTS))
    assert (warned[0].filename, ours.session.cores) == (__file__, 1)


def test_batch_size_bounds_a_batch(folder, eager_to_merge, fresh_cache, monkeypatch):
    encoder, sizes = Encoder(folder), []
    encoder.encode(TEXTS * 4)
    join = encoder.session._merger.join
    monkeypatch.setattr(
        encoder.session._merger, "join", lambda parts: sizes.append(len(parts)) or join(parts)
    )
    encoder.encode(TEXTS * 4, batch_size=3)
    assert max(sizes) == 3


def test_bad_options_are_named(folder):
    encoder = Encoder(folder)
    for options, message in [
        ({"prompt_name": "passage"}, "no prompt named 'passage'. It has: query, document, title"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"truncate_dim": -1}, "truncate_dim must be"),
        ({"output_value": "token_embeddings"}, "output_value='token_embeddings' is not supported"),
        ({"device": "cuda"}, "on the CPU"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            encoder.encode(TEXTS, **options)
    with pytest.raises(WorkbenchError, match="embeddings of one length"):
        encoder.similarity(np.ones(3), np.ones(4))
    settings = json.loads((path := folder / "sentence_bert_config.json").read_text())
    path.write_text(json.dumps(settings | {"query_expansion": {"strategy": "fixed", "length": 6}}))
    with pytest.raises(WorkbenchError, match="query_expansion"):
        Encoder(folder).encode_query("ban")
    path.write_text(json.dumps(settings))
