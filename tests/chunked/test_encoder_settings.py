"""Every file and setting that sentence-transformers acts on is followed, or refused by name."""

import json
import shutil
import warnings
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from workbench import WorkbenchError
from workbench.chunked import Encoder
from workbench.chunked.text import lengths, model_files

pytestmark = pytest.mark.filterwarnings("ignore:Text .* is longer")
slow = pytest.mark.slow

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "A", "user", "system", "end", "["]
TEXTS = ["a b", "a " * 9 + "b " * 20 + "A", "", "A [SEP] b", "b a " * 40 + "A"]
SIZES = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 16, "max_position_embeddings": 64, "initializer_range": 0.3}
FLAT = "{% for m in messages %}{{ m.role }} {{ m.content }} end {% endfor %}"
FLAT += "{% if add_generation_prompt %}b {{ sep_token }}{% endif %}"
STRUCTURED = "{% for m in messages %}{{ m.role }} {{ m.content[0].text }} end {% endfor %}"
SETTINGS, OVERALL = "sentence_bert_config.json", "config_sentence_transformers.json"


def output(name, module_output="token_embeddings", **more):
    modality = {"text": {"method": "forward", "method_output_name": name} | more}
    return {"modality_config": modality, "module_output_name": module_output}


CHAT = output("last_hidden_state")
CHAT["modality_config"]["message"] = CHAT["modality_config"]["text"]


def save_plain(folder, model=transformers.BertModel, seed=0, **config):
    torch.manual_seed(seed)
    model(model.config_class(**SIZES | config)).save_pretrained(folder)
    words = {word: index for index, word in enumerate(VOCABULARY)}
    transformers.BertTokenizer(vocab=words, do_lower_case=False).save_pretrained(folder)
    return folder


def save_modules(folder, plain, *after, **options):
    first = modules.Transformer(str(plain), **options)
    SentenceTransformer(modules=[first, *after], device="cpu").save(str(folder), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save_plain(tmp_path_factory.mktemp("plain"))


@pytest.fixture(scope="module")
def stock(plain, tmp_path_factory):
    return save_modules(tmp_path_factory.mktemp("stock"), plain, modules.Pooling(16))


@pytest.fixture
def folder(stock, tmp_path):
    return shutil.copytree(stock, tmp_path / "model")


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def assert_as_library(folder, texts=TEXTS, **options):
    expected = SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1, **options)
    actual = Encoder(folder).encode(texts, **options)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, atol=5e-5)
    return expected


@pytest.fixture(scope="module")
def unchanged(stock):
    return assert_as_library(stock)


@pytest.mark.parametrize(
    "settings",
    [
        {"processing_kwargs": {"text": {"max_length": 8}}, "max_seq_length": 20},
        {"processing_kwargs": {"text": {"max_length": 8}, "common": {"max_length": 12}}},
        {"processing_kwargs": {"text": {"add_special_tokens": False, "max_length": 8}}},
        {"processing_kwargs": {"common": {"split_special_tokens": True, "padding": "max_length"}}},
        {"tokenizer_args": {"model_max_length": 8}, "max_seq_length": 20},
        {"processor_kwargs": {"truncation_side": "left", "trust_remote_code": True}},
        {"processor_kwargs": {"split_special_tokens": True}},
        {"processor_kwargs": {"do_lower_case": True}},
        {"do_lower_case": True, "query_length": 4, "model_args": {"attn_implementation": "sdpa"}},
        {"config_args": {"layer_norm_eps": 0.1}},
        pytest.param({"config_kwargs": {"num_hidden_layers": 1}}, marks=slow),
        pytest.param(output(["hidden_states", -2]), marks=slow),
    ],
    ids=str,
)
def test_a_setting_of_the_transformer_is_followed(settings, folder, unchanged):
    change(folder / SETTINGS, **settings)
    rows = [0, 1, 3, 4]  # without special tokens, the library cannot take an empty text
    assert not np.allclose(assert_as_library(folder, [TEXTS[i] for i in rows]), unchanged[rows], atol=1e-3)


def test_truncation_can_be_off_and_the_users_limit_overrules_the_models(folder):
    change(folder / SETTINGS, max_seq_length=8, processing_kwargs={"text": {"truncation": False}})
    assert_as_library(folder, TEXTS[:4])
    assert Encoder(folder, max_length=5).feeds(TEXTS[1:2])[0]["input_ids"].tolist() == [[2, 5, 5, 5, 3]]


def test_the_first_settings_file_that_holds_anything_counts(folder):
    (folder / SETTINGS).write_text("{}")
    change(folder / "sentence_roberta_config.json", max_seq_length=8)
    change(folder / "sentence_xlnet_config.json", max_seq_length=12)
    assert_as_library(folder)
    assert Encoder(folder).max_length == 8


def test_without_modules_json_the_settings_are_ignored_aloud(folder):
    change(folder / SETTINGS, max_seq_length=8)
    change(folder / OVERALL, truncate_dim=4)
    (folder / "modules.json").unlink()
    with pytest.warns(UserWarning, match="is ignored, since there is no modules.json"):
        assert assert_as_library(folder).shape == (5, 16)


@pytest.mark.parametrize(
    ("template", "processing"),
    [
        (FLAT, {}),
        (STRUCTURED, {}),
        (
            FLAT,
            {"chat_template": {"add_generation_prompt": True, "max_length": 9}, "text": {"max_length": 20}},
        ),
        (
            FLAT,
            {"chat_template": {"restore_suffix": False}, "common": {"max_length": 9, "truncation": False}},
        ),
    ],
    ids=["flat", "structured", "options", "no suffix"],
)
def test_a_chat_template_is_followed_with_prompts_and_cuts(template, processing, folder, unchanged):
    (folder / "chat_template.jinja").write_text(template)
    np.testing.assert_allclose(Encoder(folder).encode(TEXTS), unchanged, atol=5e-5)  # saved as one for text
    change(folder / SETTINGS, **CHAT, processing_kwargs=processing)
    change(folder / "1_Pooling/config.json", include_prompt=False)
    assert_as_library(folder)
    assert_as_library(folder, prompt="b b")


def test_a_plain_models_chat_template_counts_from_the_moment_it_is_there(plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "model")
    assert Encoder(folder).feeds(["a"])[0]["input_ids"].tolist() == [[2, 5, 3]]
    (folder / "chat_template.jinja").write_text(FLAT)
    assert Encoder(folder).feeds(["a"])[0]["input_ids"].tolist() == [[8, 5, 10]]
    assert_as_library(folder)
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Only pairs') }}")
    with pytest.raises(WorkbenchError, match="chat template failed: Only pairs"):
        Encoder(folder)


def test_layers_before_and_after_pooling(plain, tmp_path):
    tokens = {"module_input_name": "token_embeddings"}
    layers = [
        modules.Dense(16, 8, activation_function=torch.nn.GELU(), use_residual=True, **tokens),
        modules.Normalize(**tokens),
        modules.Pooling(8, "max"),
        modules.Dropout(0.5),
        modules.Dense(8, 8, bias=False, activation_function=torch.nn.SiLU(), use_residual=True),
        modules.Dense(8, 6, activation_function=torch.nn.LeakyReLU()),
    ]
    change(save_modules(tmp_path, plain, *layers) / OVERALL, truncate_dim=5)
    assert assert_as_library(tmp_path).shape == (5, 5)


def test_a_text_that_is_all_prompt(folder):
    change(folder / SETTINGS, processing_kwargs={"text": {"add_special_tokens": False}})
    change(folder / "1_Pooling/config.json", include_prompt=False, pooling_mode=["cls", "mean", "lasttoken"])
    assert_as_library(folder, prompt="b b ")


@slow
def test_a_model_that_pools_itself(plain, tmp_path):
    options = output("pooler_output", "sentence_embedding")
    assert_as_library(save_modules(tmp_path, plain, modules.Normalize(), **options))


@slow
def test_a_model_gets_no_token_types_where_its_tokenizer_gives_none(tmp_path):
    save_plain(tmp_path, transformers.GPT2LMHeadModel)
    change(tmp_path / "tokenizer_config.json", tokenizer_class="DistilBertTokenizer")
    assert_as_library(tmp_path)


@slow
def test_a_shipped_graph_gives_way_to_weights_or_settings_that_differ(folder, tmp_path):
    shipped = shutil.copy(Encoder(folder).onnx_path, folder / "model.onnx")
    assert Encoder(folder).onnx_path == shipped
    shutil.copy(save_plain(tmp_path / "tuned", seed=1) / "model.safetensors", folder)
    assert_as_library(folder)
    (folder / "model.safetensors").unlink()
    change(folder / SETTINGS, config_args={"layer_norm_eps": 0.1})
    with pytest.raises(WorkbenchError, match="no PyTorch weights, sets layer_norm_eps"):
        Encoder(folder)


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        (SETTINGS, {"new_idea": 1}, "new_idea"),
        (SETTINGS, {"transformer_task": "fill-mask"}, "transformer_task"),
        (SETTINGS, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (SETTINGS, {"max_seq_length": "long"}, "max_seq_length"),
        (SETTINGS, {"model_args": {"variant": "fp16"}}, "variant"),
        (SETTINGS, {"tokenizer_args": {"vocab_file": "other.txt"}}, "vocab_file"),
        (SETTINGS, {"config_args": {"layer_norm_epsilon": 1}}, "layer_norm_epsilon"),
        (SETTINGS, {"processing_kwargs": {"text": {"text_pair": "a"}}}, "text_pair"),
        (SETTINGS, {"processing_kwargs": {"text": {"return_attention_mask": False}}}, "attention_mask"),
        (
            SETTINGS,
            {"processing_kwargs": {"text": {"padding": "max_length", "padding_side": "left"}}},
            "left",
        ),
        (SETTINGS, {"processing_kwargs": {"text": 8}}, "damaged"),
        (SETTINGS, output("logits"), "method_output_name"),
        (SETTINGS, output("last_hidden_state", "scores"), "module_output_name"),
        (SETTINGS, output("last_hidden_state", method="get_text_features"), "get_text_features"),
        (SETTINGS, {"modality_config": {"image": {}}}, "image"),
        (OVERALL, {"model_type": "CrossEncoder"}, "CrossEncoder"),
        (OVERALL, {"default_prompt_name": "title"}, "title"),
        (OVERALL, {"requirements": {"pytorch": ">=99"}}, "requires pytorch>=99"),
        ("1_Pooling/config.json", {"pooling_mode_attention": True}, "pooling_mode_attention"),
        ("config.json", {"vision_config": {}}, "vision_config"),
        ("adapter_config.json", {"r": 8}, "PEFT"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(file, settings, named, folder):
    change(folder / file, **settings)
    with pytest.raises(WorkbenchError, match=named):
        Encoder(folder)


@pytest.mark.parametrize(
    ("index", "entry", "named"),
    [
        (0, {"type": "custom_st.Transformer"}, "custom_st.Transformer"),
        (1, {"type": "my.models.Pooling"}, "my.models.Pooling"),
        (0, {"type": "sentence_transformers.models.Router"}, "modules Router"),
        (1, {"type": "sentence_transformers.models.Normalize"}, "modules Transformer, Normalize"),
        (1, {"path": "../1_Pooling"}, "sets path"),
    ],
)
def test_a_module_that_is_not_run_is_refused_by_name(index, entry, named, folder):
    listed = json.loads((folder / "modules.json").read_text())
    listed[index] |= entry
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(WorkbenchError, match=named):
        Encoder(folder)


@pytest.mark.parametrize("settings", [{"activation_function": "mine.ReLU"}, {"module_output_name": "other"}])
def test_a_dense_layer_that_is_not_run_is_refused_by_name(settings, plain, tmp_path):
    save_modules(tmp_path, plain, modules.Pooling(16), modules.Dense(16, 4))
    change(tmp_path / "2_Dense/config.json", **settings)
    with pytest.raises(WorkbenchError, match=min(settings)):
        Encoder(tmp_path)


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        (OVERALL, {"new_idea": 1, "requirements": {"transformers": ">=4"}}, "new_idea"),
        (SETTINGS, {"processing_kwargs": {"max_length": 8}}, "max_length"),
        (SETTINGS, {"model_args": {"dtype": "bfloat16"}}, "bfloat16"),
        pytest.param("config.json", {"auto_map": {"AutoModel": "mine.Bert"}}, "auto_map", marks=slow),
    ],
)
def test_what_is_ignored_is_named(file, settings, named, folder, unchanged):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        Encoder(folder)
    change(folder / file, **settings)
    with pytest.warns(UserWarning, match=named):
        np.testing.assert_allclose(Encoder(folder).encode(TEXTS), unchanged, atol=5e-5)


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}}


@pytest.mark.parametrize(
    ("model", "config"),
    [
        ("BigBirdModel", {"block_size": 4, "num_random_blocks": 1}),
        ("LlamaModel", DYNAMIC_ROPE | {"max_position_embeddings": 28}),
    ],
    ids=["sparse attention", "dynamic RoPE"],
)
def test_a_text_beyond_a_branch_on_the_length_is_refused(model, config, folder):
    save_plain(folder, getattr(transformers, model), num_hidden_layers=1, **config)
    change(folder / SETTINGS, max_seq_length=64)
    assert_as_library(folder, ["a b", "a b " * 13])  # the 28 tokens up to which both keep to one side
    encoder = Encoder(folder)
    for call in (encoder.encode, encoder.feeds):
        with pytest.raises(WorkbenchError, match=r"text of 42 tokens is too long .* changes its steps"):
            call(["a", "a b " * 20])
    change(folder / SETTINGS, processing_kwargs={"text": {"padding": "max_length"}})
    with pytest.raises(WorkbenchError, match="processing_kwargs gives padding to 64"):
        Encoder(folder).encode("a b " * 10)


def test_a_long_limit_is_checked_only_as_far_as_the_texts_go_and_once(tmp_path, monkeypatch):
    def compare(self, length):
        compared.append(length)
        original(self, length)

    compared, original = [], lengths.LengthCheck._compare
    monkeypatch.setattr(lengths.LengthCheck, "_compare", compare)
    save_plain(tmp_path, max_position_embeddings=8192, num_hidden_layers=1)
    assert_as_library(tmp_path, ["a", "a b " * 300])
    Encoder(tmp_path).encode(["a b " * 290])
    assert compared == [512, 602]


def test_fixed_padding_is_refused_where_it_changes_the_result(folder, unchanged):
    paddings = [{"padding": "max_length", "max_length": 64}, {"pad_to_multiple_of": 8}]
    for padding in paddings:
        change(folder / SETTINGS, processing_kwargs={"text": padding})
        np.testing.assert_allclose(assert_as_library(folder), unchanged, atol=5e-5)
    save_plain(folder, transformers.ConvBertModel, embedding_size=16, num_hidden_layers=1)
    for padding in paddings:
        change(folder / SETTINGS, processing_kwargs={"text": padding})
        with pytest.raises(WorkbenchError, match="depend on padding, sets processing_kwargs"):
            Encoder(folder)
    change(folder / SETTINGS, processing_kwargs={"text": {"pad_to_multiple_of": 8, "padding": False}})
    assert_as_library(folder, ["a b"])


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        ("LongformerModel", {"attention_window": 16}, "longformer.* depends on the input's length"),
        ("FNetModel", {}, "fnet.* operator 'aten::fft_fftn'"),
    ],
    ids=["Longformer", "FNet"],
)
def test_a_failed_export_names_its_cause_and_prints_nothing(model, config, cause, tmp_path, capfd):
    save_plain(tmp_path, getattr(transformers, model), num_hidden_layers=1, **config)
    capfd.readouterr()
    with pytest.raises(WorkbenchError, match=cause):
        Encoder(tmp_path)
    assert capfd.readouterr() == ("", "")


def test_a_scoring_head_is_not_dropped_in_silence(tmp_path):
    save_plain(tmp_path, transformers.BertForSequenceClassification)
    with pytest.warns(UserWarning, match="BertForSequenceClassification. Encoder drops its head"):
        assert_as_library(tmp_path)


def test_a_cached_copy_must_hold_what_decides_the_answers_and_no_more(monkeypatch):
    monkeypatch.setattr(model_files.hub, "model_folder", lambda _, needed, **__: needed)
    deciding = ["chat_template.jinja", "additional_chat_templates/default.jinja", "adapter_config.json"]
    deciding += [
        "sentence_roberta_config.json",
        "0_Transformer/sentence_bert_config.json",
        "2_Dense/config.json",
    ]
    spare = ["vocab.txt", "onnx/config.json", "onnx/model.onnx", "generation_config.json", "README.md"]
    needed = model_files.model_folder("some/model")
    assert [file for file in deciding + spare if any(fnmatch(file, each) for each in needed)] == deciding
