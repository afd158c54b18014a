import json
import os
import shutil

import numpy as np
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

# States of tokens, each mixed with the masked mean of its sequence: padding is harmless only with the mask.
_TOKENS = """
tokens (int64[{batch}, length] ids, int64[{batch}, length] mask)
    => (float[{batch}, length, 32] states, float[{batch}, 32] pooled) {{
  first = Constant<value_ints = [1]>()
  last = Constant<value_ints = [2]>()
  embedded = Gather(table, ids)
  bent = Tanh(embedded)
  projected = MatMul(bent, weight)
  real = Cast<to = 1>(mask)
  column = Unsqueeze(real, last)
  kept = Mul(projected, column)
  total = ReduceSum(kept, first)
  count = ReduceSum(column, first)
  mean = Div(total, count)
  states = Add(projected, mean)
  pooled = Squeeze(mean, first)
}}"""


@pytest.fixture(autouse=True, scope="module")
def private_cache(tmp_path_factory):
    """One for a module and its fixtures, so that each model is exported and prepared once."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WORKBENCH_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "chunked"


@pytest.fixture
def save_model(tmp_path):
    def save(text, name="model.onnx", **weights):
        graph = parser.parse_graph(text)
        graph.initializer.extend(numpy_helper.from_array(array, key) for key, array in weights.items())
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(model, tmp_path / name)
        return tmp_path / name

    return save


@pytest.fixture
def token_model(save_model):
    def build(batch="batch", seed=0):
        rng = np.random.default_rng(seed)
        table, weight = rng.random((100, 64), np.float32), rng.random((64, 32), np.float32)
        return save_model(_TOKENS.format(batch=batch), table=table, weight=weight)

    return build


@pytest.fixture
def token_feeds():
    def build(lengths, rows=1):
        rng = np.random.default_rng(0)
        return [
            {"ids": rng.integers(0, 100, (rows, n)), "mask": np.ones((rows, n), np.int64)} for n in lengths
        ]

    return build


@pytest.fixture
def assert_as_onnxruntime():
    """The oracle: a plain session, one feed at a time."""

    def check(results, path, feeds, outputs=None):
        plain = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
        for result, feed in zip(results, feeds, strict=True):
            for actual, expected in zip(result, plain.run(outputs, feed), strict=True):
                assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)

    return check


@pytest.fixture
def eager_to_merge(monkeypatch):
    """Costs under which merging always pays, so that what is merged does not hang on a timing."""
    from workbench.chunked.costs import CostModel

    def fit(samples):
        return CostModel({sample.threads: (10.0, 1e-4 / sample.threads, 0.0) for sample in samples})

    monkeypatch.setattr(CostModel, "fit", fit)


@pytest.fixture(scope="module")
def with_head(tmp_path_factory):
    """Saves a small classifier, with weights large enough for its scores to differ between texts."""
    import torch
    import transformers

    from workbench.chunked.study.models import generated_bert

    def save(family="Bert", **options):
        folder = shutil.copytree(generated_bert(64, 2), tmp_path_factory.mktemp("head") / "model")
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=300, initializer_range=0.2, **sizes, **options
        )
        torch.manual_seed(0)
        transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
        tokenizer = "BertTokenizer" if family == "Bert" else "DistilBertTokenizer"
        settings = {"model_max_length": 512, "tokenizer_class": tokenizer}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
        return folder

    return save
