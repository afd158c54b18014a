"""The notebook as a user runs it, and the study's own arithmetic."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from workbench import WorkbenchError
from workbench.chunked import study
from workbench.chunked.costs import CostModel
from workbench.chunked.study.claims import _precision_claims
from workbench.chunked.study.inputs import Corpus
from workbench.chunked.study.models import WORDS, generated_bert
from workbench.chunked.study.simulation import simulated_ms
from workbench.chunked.study.strategies import batches_of
from workbench.chunked.study.tables import measuring

BASELINES = {"padded batch", "one at a time", "sorted buckets"}
SMOKE = study.grid_for("smoke")


STATUS = {"greedy_buckets": "ok", "raises": "failed: ZeroDivisionError", "drops_a_part": "wrong: "}
FAULTY = """
def raises(sizes, cores, job):
    sizes.clear()
    return 1 / 0

def drops_a_part(sizes, cores, job):
    return [([part], 1) for part in range(1, len(sizes))]
"""


@pytest.fixture(scope="module")
def run(smoke_run):
    example = (Path(__file__).parents[2] / "examples/chunked_rival.py").read_text(encoding="utf-8")
    rivals = "mine.py:greedy_buckets,faulty.py:raises,faulty.py:drops_a_part"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("WORKBENCH_DATA", "")
        return smoke_run("chunked", {"mine.py": example, "faulty.py": FAULTY}, rivals=rivals)


@pytest.fixture(scope="module")
def model():
    return study.load_models(SMOKE)[0]


def test_the_run_is_complete_on_generated_inputs_with_all_its_figures(run):
    assert run.manifest["status"] == "complete"
    assert set(run.tables["inputs"].input) == {"generated"}
    assert set(run.manifest["figures"]) == {"timeline", "headline", "text", "mixes", "gain", "scaling", "ocr"}


@pytest.mark.parametrize(
    ("name", "by", "also"),
    [
        ("text", "data", {"Encoder", "sentence-transformers, 32", "fastembed, 256", "dense multiply"}),
        ("mixes_timings", "mix", {"prun proportional", "prun auto"}),
        ("receipts_timings", "page", {"RapidOCR", "prun proportional", "prun auto"}),
        ("ocr_boxes", "boxes", {"RapidOCR", "prun proportional", "prun auto"}),
        ("pages_timings", "page", {"RapidOCR", "prun auto"}),
    ],
)
def test_every_comparison_has_every_rival(name, by, also, run):
    table = run.tables[name]
    assert ((table.median_ms > 0) == (table.status == "ok")).all()
    assert set(table.method[table.from_user]) == set(STATUS)
    for _, rows in table.groupby(by):
        assert set(rows.method) >= BASELINES | also | set(STATUS)


@pytest.mark.parametrize(
    "name",
    ["float32", "text", "mixes_timings", "scaling", "simulation_error", "receipts", "ocr_stages", "pages"],
)
def test_a_users_policy_has_rows_and_a_faulty_one_is_marked(name, run):
    table = run.tables[name].rename(columns={"Encoder over": "method"})
    assert set(table.method) >= set(STATUS)
    figures = table.error_percent if name == "simulation_error" else table.speedup
    for method, status, figure in zip(table.method, table.status, figures, strict=True):
        assert status.startswith(STATUS.get(method, "ok"))
        assert np.isfinite(figure) == (status == "ok")


@pytest.mark.parametrize("name", ["mixes", "simulated"])
def test_a_users_policy_has_a_column(name, run):
    table = run.tables[name]
    assert (table.greedy_buckets > 0).all()
    assert table[["raises", "drops_a_part"]].isna().all(axis=None)
    assert table.status.str.contains(r"^wrong: .*\[drops_a_part\]; failed: .*\[raises\]$").all()


def test_a_rival_that_cannot_enter_is_refused_before_anything_loads():
    with pytest.raises(WorkbenchError, match="named 'cores'"):
        study.prepare(model="/absent", rivals={"cores": len})


def test_runs_with_neighbouring_seeds_share_no_page():
    grids = [replace(study.grid_for("smoke", seed), receipts=3) for seed in range(3)]
    assert len({page.rgb.tobytes() for grid in grids for page in study.load_pages(grid)}) == 9


def test_the_methods_agree_and_read_the_labels(run):
    tables = {name: rows[rows.status == "ok"] for name, rows in run.tables.items() if "status" in rows}
    text = tables["text"]
    assert (text.error[text.method != "dense multiply"] < 1e-4).all()
    assert (tables["mixes_timings"].error < 1e-4).all()
    assert (tables["receipts"].accuracy_percent == 100).all()
    assert (tables["pages"].same_text > 0.95).all()


def test_precisions_and_waits_are_set_beside_their_rivals(run):
    precision, waiting = run.tables["precision"].set_index("method"), run.tables["waiting"]
    assert set(precision.status) == {"ok"}
    assert precision.passes[["ours, float32", "ours, auto", "fastembed"]].all()
    assert precision.lowest_cosine["fastembed"] == pytest.approx(1, abs=1e-5)
    assert precision.change_in_a_batch["ours, auto"] < 1e-5 < precision.change_in_a_batch.max()
    assert run.tables["headline"]["fastest rival that passes"][0] in precision.index[2:]
    assert list(waiting.method) == ["fastembed", "ours, float32", "ours, auto"] * 2


def test_the_back_ends_of_the_float32_graph_agree(model):
    backends = study.backends_table(model, study.load_corpora(SMOKE), SMOKE)
    assert set(backends.method) == {"plain graph", "fused attention (Encoder's)", "OpenVINO streams"}
    assert (backends.error < 1e-4).all()


@pytest.mark.slow
def test_every_rival_reranks_and_classifies_as_we_do(model, with_head):
    grid = replace(SMOKE, scale="paper", calls=2)
    named = {"reranker": str(with_head(num_labels=1)), "classifier": str(with_head())}
    tasks = study.load_tasks(grid, [model], study.load_corpora(SMOKE), **named)
    table = study.precision_table(tasks, grid)
    table = table[~table.method.str.endswith("bfloat16")]
    assert set(table.status) == {"ok"}
    assert list(table.job.unique()) == ["embed", "rerank", "classify"]
    exact = table[table.method.str.endswith(("float32", "ONNX", "fastembed"))]
    assert exact.passes.all() and (exact.groupby("job").score.nunique() <= 1).all()
    assert (table.lowest_cosine.dropna() > 0.95).all()


def test_a_task_is_scored_on_the_calls_that_tuned_nothing(model):
    grid, texts = replace(SMOKE, calls=2), ["ban", "ban ban", "ban ban ban", "ban ban ban ban"]
    corpus = Corpus("four", "real", texts, questions=[["0"], ["1"], ["2"], ["3"]])
    (task,) = study.load_tasks(grid, [model], [corpus])
    assert task.calls == [texts[::2], texts[1::2]]
    vectors, queries = np.eye(4), {"1": [0, 0, 1, 0], "3": [0.9, 0, 0, 0.1]}  # found first, and second
    score = task.score(vectors, vectors, lambda asked: np.array([queries[each] for each in asked]))
    assert score == pytest.approx(100 * (1 + 1 / np.log2(3)) / 2)


def test_the_headline_is_against_the_fastest_rival_that_passes(monkeypatch):
    monkeypatch.setattr("workbench.chunked.study.claims.has_vnni", lambda: False)
    times_ms = {"ours, float32": 15, "ours, auto": 10, "reckless": 5, "careful": 13, "slow": 30}
    tables = [timings(times_ms, task=str(n), job="embed", input="real", setting="") for n in range(6)]
    table = pd.concat(tables, ignore_index=True).eval("speedup = 15 / median_ms")
    table = table.assign(low=table.speedup, high=table.speedup, passes=table.method != "reckless")
    assert set(study.precision_summary(table)["fastest rival that passes"]) == {"careful"}
    claims = list(_precision_claims(table, ""))
    assert [claim.ours for claim in claims] == pytest.approx([1.5, 1.3, 1.3])
    assert {claim.verdict for claim in claims} == {"met"}
    table.loc[1, "passes"] = False
    assert {claim.verdict for claim in _precision_claims(table, "")} == {"missed"}


def test_the_papers_experiments_are_there_and_the_gain_multiplies_out(run):
    mixes, gain = run.tables["mixes"], run.tables["gain"].set_index("mix")
    assert set(mixes.experiment) == {
        "random lengths",
        "preset mixes",
        "one long, many short",
        "equal lengths",
    }
    assert set(run.tables["ocr_stages"].stage) == {"detection", "orientation", "recognition"}
    np.testing.assert_allclose(gain.padding_removed * gain.parallelism, mixes["prun auto"], rtol=1e-4)
    assert gain.padded_tokens["16-64-256"] == pytest.approx(3 * 256 / 336, rel=1e-4)


def test_simulated_figures_say_so_and_the_policies_part_only_beyond_two_cores(run):
    simulated, errors = run.tables["simulated"], run.tables["simulation_error"]
    assert set(simulated.kind) == set(errors.kind) == {"simulated"}
    assert set(errors.cores) == set(run.tables["scaling"].cores)
    distinct = simulated[["prun proportional", "prun one", "prun equal"]].nunique(axis=1)
    assert (distinct[simulated.cores <= 2] == 1).all()
    assert simulated.cores.max() == 64


def test_a_smoke_run_claims_no_target(run):
    assert len(run.tables["scorecard"]) == 15
    assert set(run.tables["scorecard"].verdict) == {"not comparable"}


@pytest.mark.slow
def test_the_notebook_takes_the_users_model_texts_and_picture(tmp_path, smoke_run):
    (tmp_path / "mine.txt").write_text("\n".join(" ".join(WORDS[:n]) for n in range(1, 9)))
    Image.fromarray(study.generated_page(4, seed=5).rgb).save(tmp_path / "mine.png")
    chosen = {
        "model": generated_bert(32, 1),
        "texts_file": tmp_path / "mine.txt",
        "image": tmp_path / "mine.png",
    }
    tables = smoke_run("chunked", **chosen).tables
    assert set(tables["text"].status) == {"ok"}
    assert set(tables["float32"].data) == {"mine.txt"}
    assert list(tables["headline"].task) == [f"{chosen['model'].name}: embed mine.txt"]
    assert set(tables["mixes"].model) == {chosen["model"].name}
    assert "mine.png" in set(tables["pages_timings"].page)


def timings(times_ms, **labels):
    return pd.DataFrame(
        {**labels, "method": name, "median_ms": ms, "samples_ms": [ms] * 7} for name, ms in times_ms.items()
    )


def test_verdicts_follow_the_timings_against_each_rivals_best_setting(monkeypatch):
    monkeypatch.setattr("workbench.chunked.study.claims.usable_cores", lambda: 2)
    name = "all-MiniLM-L6-v2"
    libraries = {"sentence-transformers, 32": 21, "fastembed, 256": 20, "fastembed, 8": 12}
    times_ms = {**libraries, "Encoder": 10, "dense multiply": 8}
    text = pd.concat(
        [timings(times_ms, data=data, model=name) for data in ("SST-2", "XQuAD")], ignore_index=True
    )
    text = text.assign(library=text.method.str.partition(",")[0], dense_scale=1)
    times_ms = {"padded batch": 30, "prun proportional": 10, "prun auto": 12}
    mixes = timings(times_ms, model=name, experiment="random lengths", mix="8 random", draw=0)
    memory = pd.DataFrame([{"model": name, "method": "Session", "ratio": 1.05}])
    times_ms = {"RapidOCR": 18, "prun proportional": 10, "prun auto": 10}
    receipts = timings(times_ms, page="a", input="real", boxes=100).assign(correct=[95, 93, 93])
    card = study.scorecard_table(study.grid_for("paper"), text, mixes, memory, receipts, receipts)
    assert list(card.query("origin == 'paper'").verdict) == ["met", "met"]
    swapped = {"padded batch": "prun proportional", "prun proportional": "padded batch"}
    slow = mixes.assign(method=mixes.method.replace(swapped))
    missed = study.scorecard_table(study.grid_for("paper"), text, slow, memory, receipts, receipts)
    assert missed.verdict[0] == "missed"

    def with_fast_rival(table):
        rival = table[table.method == table.method[0]].assign(method="fastembed2", library="fastembed2")
        rival = rival.assign(median_ms=1, samples_ms=[[1] * 7] * len(rival), from_user=True)
        return pd.concat([rival, table.assign(from_user=False)], ignore_index=True)

    text, mixes, receipts = map(with_fast_rival, (text, mixes, receipts))
    assert card.equals(
        study.scorecard_table(study.grid_for("paper"), text, mixes, memory, receipts, receipts)
    )
    assert list(study.mixes_summary(mixes)["best fixed"]) == ["prun proportional"]
    card = card.query("origin == 'target'")
    assert list(card.ours) == pytest.approx([2.1, 1.2, 1.2, 2.5, 1.2, 1.05, 1.8, 2])
    assert list(card.verdict) == ["met", "missed", "missed", "met", "missed", "met", "met", "missed"]


def test_the_pause_after_a_spinning_rival_is_billed_to_nobody(monkeypatch):
    clock = SimpleNamespace(now_s=0.0)

    def spend(seconds):
        clock.now_s += seconds

    for module in ("workbench.core.timing", measuring.__name__):
        monkeypatch.setattr(f"{module}.perf_counter", lambda: clock.now_s)
    monkeypatch.setattr(measuring, "sleep", spend)
    methods = {"rival": lambda: spend(0.03), "ours": lambda: spend(0.01)}
    table = measuring.measure(methods, {}, spinning=["rival"], rounds=3)
    assert clock.now_s == pytest.approx(4 * 0.14)
    assert [*table.median_ms, *table.speedup] == pytest.approx([30, 10, 1, 3])


def test_sorted_buckets_keep_unlike_lengths_apart():
    assert batches_of("sorted buckets", [16, 256, 200, 14, 100]) == [[1, 2], [4], [0, 3]]
    assert list(map(len, batches_of("sorted buckets", [16] * 10))) == [8, 2]


def test_the_simulator_on_a_model_that_scales_perfectly():
    costs = CostModel({1: (0, 1, 0), 2: (0, 0.5, 0)})
    expected_ms = {"padded batch": 48, "one at a time": 21, "prun one": 256, "prun equal": 51.2}
    expected_ms["prun proportional"] = 64 / 3
    assert {name: simulated_ms(name, [16, 64, 256], 16, costs) for name in expected_ms} == pytest.approx(
        expected_ms
    )


def test_the_count_of_arithmetic_is_berts(model):
    assert model.gflop([10]) * 1e9 == pytest.approx(2 * 2 * (10 * 12 * 64**2 + 2 * 10**2 * 64))


def test_the_widget_draws_the_mix_that_its_sliders_set(model, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    study.explore_mixes(model).f(long_count=1, long_length=200, short_count=2, short_length=8)
    panels = shown[-1].axes
    titles = [axes.get_title("left").partition(":")[0] for axes in panels]
    assert titles == ["padded batch", "prun proportional", "prun auto"]
    assert [label.get_text() for label in panels[0].texts] == ["200 + 2x8"]


def test_without_a_network_the_study_falls_back_but_never_for_a_named_input(monkeypatch, tmp_path, with_hub):
    def unreachable(*_, **__):
        raise OSError("no network")

    for call in ("model_info", "snapshot_download"):
        monkeypatch.setattr(huggingface_hub, call, unreachable)
    monkeypatch.setattr("workbench.chunked.study.models.generated_bert", lambda *_: generated_bert(64, 2))
    monkeypatch.delenv("WORKBENCH_DATA", raising=False)
    grid = study.grid_for("quick")
    used = study.inputs_table(study.load_models(grid), study.load_corpora(grid), study.load_pages(grid))
    assert set(used.input) == {"generated"}
    assert (used.note != "").all()
    with pytest.raises(WorkbenchError, match=r"'my/model' is not a folder.*no network"):
        study.load_models(grid, "my/model")
    for load in (study.load_corpora, study.load_pages):
        with pytest.raises(WorkbenchError, match="absent"):
            load(grid, str(tmp_path / "absent"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_users_texts_are_read_however_they_were_saved(encoding, tmp_path):
    (tmp_path / "texts.txt").write_bytes('café, "au lait"\r\n\r\n# two\r\n'.encode(encoding))
    assert study.load_corpora(SMOKE, str(tmp_path / "texts.txt"))[0].texts == ['café, "au lait"', "# two"]
