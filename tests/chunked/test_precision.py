"""`precision=` on small generated models: the answers, the race, and the warnings."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from workbench import WorkbenchError
from workbench.chunked import Classifier, Encoder, Reranker
from workbench.chunked.study.models import WORDS, generated_bert
from workbench.chunked.text import engines, model, race
from workbench.chunked.text.engines import FLOAT32, Engine
from workbench.chunked.text.tokenizing import Tokens

pytestmark = pytest.mark.filterwarnings(
    "ignore:(int8|bfloat16) runs at"
)  # these models are too small to gain
LENGTHS = (3, 90, 1, 12, 90, 13, 70, 3, 12, 3, 61, 62, 61, 30, 31, 12, 5)
TEXTS = [" ".join(WORDS[start : start + n]) for start, n in enumerate(LENGTHS)]
PAIRS = [("ban bara", text) for text in TEXTS]
INT8 = Engine("ONNX Runtime", "int8")


@pytest.fixture(scope="module")
def bert():
    return generated_bert(64, 2)


@pytest.fixture
def only(monkeypatch):
    """Limits the race to these ladders, and makes each later candidate the faster."""

    def timed(calls, **_):
        return pd.DataFrame({"speedup": 1.0 + np.arange(len(calls))})

    monkeypatch.setattr("workbench.core.timing.compare", timed)
    return lambda *ladders: monkeypatch.setattr(model, "ladders", lambda _: list(ladders))


def cosines(first, second):
    return (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)


def test_int8_is_near_float32_and_the_same_alone_or_in_any_batch(bert, eager_to_merge):
    encoder, exact = Encoder(bert, precision="int8"), Encoder(bert).encode(TEXTS)
    together = encoder.encode(TEXTS)
    assert encoder.choice.engine == INT8
    assert 0 < encoder.choice.error < 0.01
    assert cosines(together, exact).min() > 0.999
    assert abs(together - exact).max() > 1e-4
    assert max(map(len, encoder.session.trace(None, encoder.feeds(TEXTS)).parts)) > 1
    for policy in ("auto", "one", "proportional"):
        np.testing.assert_array_equal([encoder.encode(text, policy=policy) for text in TEXTS], together)
    np.testing.assert_array_equal(encoder.encode(TEXTS[::-2]), together[::-2])


def test_int8_scores_are_near_float32_and_the_same_alone(with_head):
    folder = with_head(num_labels=1)
    reranker, exact = Reranker(folder, precision="int8", max_error=1), Reranker(folder).predict(PAIRS)
    together = reranker.predict(PAIRS)
    assert reranker.choice.engine == INT8
    np.testing.assert_allclose(together, exact, atol=0.03)
    np.testing.assert_allclose([reranker.predict(pair) for pair in PAIRS], together, atol=1e-6)


@pytest.mark.parametrize(
    "engine",
    [
        Engine("OpenVINO", "float32"),
        Engine("OpenVINO", "bfloat16", "a text a call"),
        Engine("CTranslate2", "int8"),
    ],
    ids=str,
)
def test_the_other_back_ends_embed_and_score(engine, bert, with_head, only, fresh_cache):
    only([engine])
    folder, tolerance = with_head(num_labels=1), 1e-4 if engine.precision == "float32" else 0.08
    encoder, reranker = Encoder(bert, precision="auto"), Reranker(folder, precision="auto", max_error=1)
    np.testing.assert_allclose(encoder.encode(TEXTS), Encoder(bert).encode(TEXTS), atol=tolerance)
    np.testing.assert_allclose(reranker.predict(PAIRS), Reranker(folder).predict(PAIRS), atol=tolerance)
    assert encoder.choice.engine == reranker.choice.engine == engine
    np.testing.assert_allclose(encoder.encode(TEXTS[1]), encoder.encode(TEXTS)[1], atol=1e-3)


def test_bfloat16_without_the_instructions_says_so_and_runs_float32(bert, monkeypatch, fresh_cache):
    monkeypatch.setattr(engines, "has_bfloat16", lambda: False)
    with pytest.warns(UserWarning, match="no instructions for it.*runs in float32"):
        encoder = Encoder(bert, precision="bfloat16")
    assert encoder.choice.engine == FLOAT32
    monkeypatch.setattr(engines, "has_bfloat16", lambda: True)
    assert Encoder(bert, precision="bfloat16").choice.engine[:2] == ("OpenVINO", "bfloat16")


def test_int8_that_is_slow_or_over_the_bar_says_so_in_every_process(bert, monkeypatch, fresh_cache):
    monkeypatch.setattr("workbench.core.timing.compare", lambda *_, **__: pd.DataFrame({"speedup": [1, 0.5]}))
    for _ in range(2):
        with pytest.warns(UserWarning, match="int8 runs at 0.50 times the speed"):
            Encoder(bert, precision="int8")
        with pytest.warns(UserWarning, match="int8 has an error of .* over max_error=0"):
            choice = Encoder(bert, precision="int8", max_error=0).choice
    errors = choice.table.error[1:]
    assert (len(errors), choice.error) == (4, errors.min())
    assert errors.iloc[-1] < errors.iloc[0]


def test_auto_races_once_on_the_users_texts_and_a_later_process_reads_the_choice(bert, only, fresh_cache):
    only([INT8])
    encoder = Encoder(bert, precision="auto")
    assert (encoder.choice, encoder.dimension) == (None, 64)
    with ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(encoder.encode, [TEXTS] * 3)
    np.testing.assert_array_equal(others, [first] * 2)
    assert (encoder.choice.engine, encoder.choice.own_texts) == (INT8, len(TEXTS))
    assert list(encoder.choice.table.fate) == ["slower", "chosen"]
    script = """import sys
from workbench.chunked import Encoder
encoder = Encoder(sys.argv[1], precision="auto")
encoder.encode("ban")
print(encoder.choice.engine, {"torch", "transformers", "pandas", "scipy", "onnx"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script, bert], text=True) == f"{INT8} set()\n"
    for stored in (fresh_cache / "choices").iterdir():
        stored.write_text(stored.read_text().replace("int8", "int4"))
    assert Encoder(bert, precision="auto").choice is None


def test_a_choice_made_on_one_query_is_made_again_on_a_corpus_but_never_within_an_object(
    bert, only, fresh_cache
):
    only([INT8])
    first = Encoder(bert, precision="auto")
    first.encode("ban")
    first.encode(TEXTS)
    (second := Encoder(bert, precision="auto")).encode(TEXTS)
    assert (first.choice.own_texts, second.choice.own_texts) == (1, len(TEXTS))
    assert first.calibrate(TEXTS[:5]).own_texts == 5


def test_a_choice_is_not_reused_with_other_settings_or_after_a_full_disk(
    bert, only, fresh_cache, monkeypatch, tmp_path
):
    only([INT8])
    folder = shutil.copytree(bert, tmp_path / "model")
    with monkeypatch.context() as patch:
        patch.setattr(engines, "save", mock.Mock(side_effect=OSError(28, "No space left on device")))
        assert Encoder(folder, precision="auto").calibrate(TEXTS).engine == FLOAT32
    Encoder(folder, precision="auto").calibrate(TEXTS, cache=False)
    encoder = Encoder(folder, precision="auto")
    assert encoder.choice is None
    encoder.encode(TEXTS)
    assert Encoder(folder, precision="auto").choice.engine == INT8
    assert Encoder(folder, precision="auto", truncate_dim=4).choice is None
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    assert Encoder(folder, precision="auto").choice is None


def test_one_product_may_feed_the_next_as_in_albert(with_head):
    classifier = Classifier(with_head("Albert", embedding_size=16), precision="int8", max_error=1)
    assert classifier.choice.engine == INT8


def test_auto_keeps_float32_under_a_strict_bar(with_head, only, fresh_cache):
    only([INT8])
    classifier = Classifier(folder := with_head(), precision="auto", max_error=1e-6)
    assert classifier(TEXTS[0]) == Classifier(folder)(TEXTS[0])
    assert list(classifier.choice.table.fate) == ["chosen", "over the bar"]


def test_the_race_drops_what_fails_strays_or_depends_on_its_batch(only):
    def opened(engine):
        def answers(texts):
            exact = np.array([[len(text.ids)] for text in texts], float)
            return exact + {
                "strays": 1,
                "mixes": len(texts) / 1000,
                "overflows": np.nan,
                "crashes": None,
            }.get(engine.variant, 0)

        return answers

    names = ["strays", "sound", "never tried"], ["mixes"], ["overflows"], ["crashes", "never tried"]
    ladders = [[INT8._replace(variant=name) for name in ladder] for ladder in names]
    sample = [Tokens([1] * n, [0] * n, False) for n in range(1, 9)]
    choice = race.race(opened, ladders, sample, lambda a, b: abs(a - b).max(), 0.1, is_forced=False)
    assert choice.variant == "sound"
    assert [fate.partition(":")[0] for fate in choice.table.fate] == [
        "slower",
        "over the bar",
        "chosen",
        "its answers depend on the batch",
        "its answers are not finite",
        "failed",
    ]


def test_bad_arguments_are_named(bert):
    with pytest.raises(WorkbenchError, match="Unknown precision 'bf16'"):
        Encoder(bert, precision="bf16")
    with pytest.raises(WorkbenchError, match="max_error must be"):
        Encoder(bert, max_error=-1)
    with pytest.raises(WorkbenchError, match="at least one text"):
        Encoder(bert).calibrate([])
