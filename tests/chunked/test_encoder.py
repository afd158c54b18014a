"""`Encoder` on small generated models, against sentence-transformers."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice

import huggingface_hub
import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from workbench import WorkbenchError
from workbench.chunked import Encoder
from workbench.chunked.study.models import WORDS, generated_bert
from workbench.chunked.text import model as model_module
from workbench.chunked.text.fusion import fused_graph
from workbench.chunked.text.model_files import model_folder

TEXTS = [" ".join(WORDS[n : 2 * n]) for n in (3, 90, 1, 12, 90, 13, 70, 3)]
TEXTS += ["", "  ", " BAN bara\n", "naïve 你好 🙂 [SEP] \0"]


@pytest.fixture(scope="module")
def bert():
    return generated_bert(width=64, layers=2)


@pytest.fixture(scope="module")
def encoder(bert):
    return Encoder(bert)


@pytest.fixture
def copied(bert, tmp_path):
    return shutil.copytree(bert, tmp_path / "model")


def assert_as_library(folder, texts=TEXTS, library_folder=None, **options):
    expected = SentenceTransformer(str(library_folder or folder), device="cpu").encode(texts, **options)
    actual = Encoder(folder).encode(texts, **options)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def saved(bert, folder, *after, length=128, **options):
    torch.manual_seed(0)
    transformer = modules.Transformer(str(bert), max_seq_length=length)
    SentenceTransformer(modules=[transformer, *after], device="cpu", **options).save(str(folder))
    return folder


def test_a_plain_transformer_is_pooled_by_its_mean(bert):
    assert_as_library(bert)


@pytest.mark.parametrize("mode", ["cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_each_pooling_mode(mode, bert, tmp_path):
    assert_as_library(saved(bert, tmp_path, modules.Pooling(64, mode)))


def test_layers_after_pooling_and_prompts(bert, tmp_path):
    layers = [modules.Dense(64, 16), modules.LayerNorm(16), modules.Normalize()]
    prompts = {"prompts": {"query": "ban bara "}, "default_prompt_name": "query"}
    folder = saved(bert, tmp_path, modules.Pooling(64, "mean", include_prompt=False), *layers, **prompts)
    assert_as_library(folder)
    assert_as_library(folder, prompt="dilo ")


def test_the_older_format_with_a_flag_for_each_mode(bert, tmp_path):
    folder = saved(bert, tmp_path, modules.Pooling(64))
    flags = {"word_embedding_dimension": 64, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    assert_as_library(folder)


def test_long_text_is_cut_at_the_models_limit_with_one_warning(bert, tmp_path):
    with pytest.warns(UserWarning, match="Text 1 is longer than the limit of 20 tokens") as warned:
        assert_as_library(saved(bert, tmp_path, modules.Pooling(64), length=20))
    assert sum("is longer than" in str(warning.message) for warning in warned) == 1
    with pytest.warns(UserWarning, match="limit of 512 tokens"):
        assert_as_library(bert, [" ".join(WORDS * 30)])


@pytest.mark.parametrize("family", ["Roberta", "DistilBert", "MPNet"])
def test_other_architectures(family, copied):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = getattr(transformers, f"{family}Config")(vocab_size=300, max_position_embeddings=514, **sizes)
    torch.manual_seed(0)
    transformers.AutoModel.from_config(config).save_pretrained(copied)
    settings = {"model_max_length": 512, "tokenizer_class": "DistilBertTokenizer"}
    (copied / "tokenizer_config.json").write_text(json.dumps(settings))
    assert_as_library(copied)


def test_attention_is_fused_and_a_fusion_that_changes_the_outputs_is_dropped(encoder):
    graph = onnx.load(encoder.session.onnx_path).graph
    branches = [attribute.g for node in graph.node if node.op_type == "If" for attribute in node.attribute]
    assert sum(branch.node[0].op_type == "MultiHeadAttention" for branch in branches) == 2
    # What ONNX Runtime up to 1.30 needs in order to save it.
    assert all(node.op_type != "Constant" for branch in branches for node in branch.node)
    assert len({node.name for node in graph.node if node.op_type == "If"}) == 2
    assert fused_graph(encoder.onnx_path, heads=4) == encoder.onnx_path


def test_none_one_and_any_sequence_of_texts(encoder):
    expected = encoder.encode(TEXTS)
    assert encoder.encode([]).shape == encoder.encode(iter([])).shape == (0, 64)
    torch.testing.assert_close(encoder.encode(TEXTS[0]), expected[0], atol=1e-5, rtol=1e-7)
    for texts in (tuple(TEXTS), iter(TEXTS), np.array(TEXTS, object), pd.Series(TEXTS, range(12, 0, -1))):
        torch.testing.assert_close(encoder.encode(texts), expected, atol=1e-5, rtol=1e-7)


def test_a_policy_of_ones_own_plans_the_texts(encoder):
    def one_batch(sizes, cores, job):
        seen.append(sizes)
        return [(group, cores) for group in job.groups]

    seen, texts = [], ["ban", "ban bara dilo"]
    np.testing.assert_allclose(encoder.encode(texts, policy=one_batch), encoder.encode(texts), atol=1e-5)
    encoder.encode("ban", policy=one_batch)
    assert seen == [[9, 15], [9]]
    with pytest.raises(WorkbenchError, match="Unknown policy 'fast'"):
        encoder.encode([], policy="fast")


def test_threads_share_an_encoder(encoder):
    expected = encoder.encode(TEXTS)
    with ThreadPoolExecutor(4) as callers:
        for start, result in enumerate(callers.map(lambda start: encoder.encode(TEXTS[start:]), range(12))):
            np.testing.assert_allclose(result, expected[start:], atol=1e-5)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["ban", None], "Text 1 is None"),
        (["ban", "ban", float("nan")], "Text 2 is nan"),
        (["\ud800"], "Text 0 is not valid Unicode"),
        (None, "texts must be a list"),
        (b"ban", "texts must be a list"),
        (np.array("ban"), "texts must be a list"),
        (pd.DataFrame({"text": ["ban"]}), "not a DataFrame"),
    ],
)
def test_bad_texts_are_named(texts, message, encoder):
    with pytest.raises(WorkbenchError, match=message):
        encoder.encode(texts)
    assert encoder.encode(["ban"]).shape == (1, 64)


def test_an_endless_stream_is_read_a_window_at_a_time_in_order(bert):
    encoder, taken = Encoder(bert, cores=1), count()
    endless = (WORDS[next(taken) % len(WORDS)] for _ in count())
    streamed = np.concatenate(list(islice(encoder.stream(endless), 3)))
    assert next(taken) == len(streamed) == 3 * 512
    np.testing.assert_allclose(streamed, np.resize(encoder.encode(WORDS), streamed.shape), atol=1e-5)


def test_memory_does_not_grow_with_the_stream(bert):
    encoder, peaks = Encoder(bert, cores=1), []
    encoder.encode(WORDS)
    for texts in (1024, 8192):
        tracemalloc.start()
        assert sum(map(len, encoder.stream(islice(cycle(WORDS), texts)))) == texts
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_progress_counts_the_texts_unless_turned_off(encoder, monkeypatch, capsys):
    bar, at_once = model_module.tqdm, {"delay": 0, "mininterval": 0}
    monkeypatch.setattr(model_module, "tqdm", lambda **options: bar(**options | at_once))
    encoder.encode(TEXTS)  # into a log
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    encoder.encode(TEXTS, progress=False)
    assert capsys.readouterr().err == ""
    encoder.encode(TEXTS)
    assert "12/12" in capsys.readouterr().err


@pytest.mark.slow
def test_a_million_texts_stream_in_bounded_memory(encoder):
    import psutil

    texts = (" ".join(WORDS[n % 97 : n % 97 + n % 9]) for n in range(10**6))
    blocks = [(len(block), psutil.Process().memory_info().rss) for block in encoder.stream(texts)]
    assert sum(rows for rows, _ in blocks) == 10**6
    assert blocks[-1][1] - blocks[len(blocks) // 20][1] < 50 * 2**20


def test_a_later_process_exports_nothing_and_loads_no_torch(encoder, bert):
    script = """import sys
from workbench.chunked import Encoder
print(Encoder(sys.argv[1]).encode("ban").shape, {"torch", "transformers"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script, bert], text=True) == "(64,) set()\n"


def test_a_shipped_graph_is_used_even_where_its_weights_are_links(encoder, bert, copied, tmp_path):
    (copied / "model.safetensors").unlink()
    graph = copied / "model.onnx"
    onnx.save(onnx.load(encoder.onnx_path), graph, save_as_external_data=True, location="model.onnx_data")
    assert Encoder(copied).onnx_path == graph
    weights = copied / "model.onnx_data"
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    assert_as_library(copied, library_folder=bert)


def test_weights_are_fetched_beside_a_shipped_graph_only_on_request(monkeypatch, tmp_path, with_hub):
    def snapshot_download(name, allow_patterns, **_):
        (tmp_path / "model.onnx").touch()
        if "model*.safetensors" in allow_patterns:
            (tmp_path / "model.safetensors").touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: None)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    assert not (model_folder("some/model") / "model.safetensors").exists()
    assert (model_folder("some/model", with_weights=True) / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "junk", "Cannot export the model in"),
        ("model.safetensors", None, "holds no model.onnx"),
        ("model.onnx", "junk", "model.onnx is damaged"),
        ("config.json", "{", "Cannot read .*config.json"),
        ("config.json", None, "lacks .*config.json"),
        ("vocab.txt", None, "tokenizer"),
        ("modules.json", "[{}]", "modules.json is damaged"),
        ("modules.json", '[{"type": "x.CNN", "path": ""}]', "has the modules 'x.CNN'"),
    ],
)
def test_a_damaged_folder_is_named(name, content, message, copied):
    (copied / name).unlink() if content is None else (copied / name).write_text(content)
    with pytest.raises(WorkbenchError, match=message):
        Encoder(copied)


def test_bad_arguments_are_named(bert, tmp_path):
    with pytest.raises(WorkbenchError, match="absent is not a model's folder"):
        Encoder(tmp_path / "absent")
    with pytest.raises(WorkbenchError, match="max_length must be from 3 to 512"):
        Encoder(bert, max_length=513)
