"""The notebook, its verdicts, and the manual's examples."""

import inspect
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench
from workbench import snip
from workbench.snip import study
from workbench.snip.study import fast_products, figures, setup, stages, tables, texts, workloads

CHECKOUT = Path(__file__).parents[2]

OWN_MODEL = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 3))
    return model, (torch.randn(64, 8), torch.randint(3, (64,)))
"""
RIVALS = """
def raises(layers, fp4_share, rng):
    raise ValueError("no idea")

def cheats(layers, fp4_share, rng):
    return layers.index[:1]

def vandal(layers, fp4_share, rng):
    layers.loc[:, "loss_fp4"] = 0.0
    return layers.index
"""
FAILURES = {
    "raises": "failed: ValueError: no idea",
    "cheats": "wrong: The policy cheats put",
    "vandal": "wrong: The policy vandal changed its table",
}
ENDS = ("", "_low", "_high")
USERS = ["gradient_weighted", *FAILURES]


@pytest.fixture(scope="module")
def run(smoke_run):
    example = (CHECKOUT / "examples" / "snip_rival.py").read_text(encoding="utf-8")
    files = {"net.py": OWN_MODEL, "mine.py": example + RIVALS}
    return smoke_run("snip", files, model="net.py:build", rivals=[f"mine.py:{name}" for name in USERS])


def test_every_policy_is_measured_at_its_budget(run):
    headline = run.tables["headline"].set_index("policy")
    assert set(headline.index) == {"high", "all-fp8", "all-fp4", *setup.BUDGETED, *USERS}
    assert headline.fp4_share[list(setup.BUDGETED)].between(0.75, 0.8).all()
    assert headline.added["high"] == 0 and abs(headline.added["all-fp8"]) < headline.added["all-fp4"]
    assert headline.over_best_rival[list(setup.RIVALS)].min() == 1
    assert headline.over_best_rival[headline.best_rival.iloc[0]] == 1
    ours = run.tables["paper_table"].set_index("policy")
    assert set(ours["added_at_100%"].dropna()) == {ours["added_at_100%"]["all-fp4"]}
    assert list(ours.published_score[["high", "snip-paper", "layer-type"]]) == [44.22, 44.21, 33]
    stages = run.tables["stages"]
    assert list(stages.ilp_cost) == pytest.approx(list(stages.exact_cost))


def test_training_is_paired_and_timing_is_in_steps(run):
    first = (
        run.tables["scratch_curves"].query("step == 0").pivot(index="policy", columns="seed", values="loss")
    )
    assert first.shape == (6, 2) and first.std().max() < 0.01 and first.nunique().min() > 1
    assert run.tables["scratch"].against_snip.dropna().isin(["", "worse", "better", tables.ALIKE]).all()
    assert len(run.tables["estimates"]) == 14 and (run.tables["correlations"].ours > 0.4).all()
    costs = run.tables["costs"].set_index("name")
    assert list(costs.fp32_steps) == pytest.approx(list(costs.median_ms / costs.median_ms["FP32 step"]))


def test_resumed_training_is_cached_by_plan_and_gives_the_same_table_again(monkeypatch):
    prepared = study.prepare("smoke", rivals={"the same": lambda layers, fp4_share, rng: layers.cost})
    runs = study.resume_training(prepared)
    losses = runs.pivot_table("loss", ["budget", "seed"], "policy")
    assert losses["the same"].equals(losses["snip"]) and losses.snip.nunique() > 1
    monkeypatch.setattr(stages, "resume", lambda *_, **__: pytest.fail("it was not cached"))
    pd.testing.assert_frame_equal(study.resume_training(study.prepare("smoke", rivals=prepared.rivals)), runs)
    assert study.continue_training(prepared, study.compare_policies(prepared))[0].policy.nunique() == 5


def test_resumed_differences_are_paired_by_seed():
    losses = {
        "all-fp8": [1, 2, 3],
        "snip": [1.1, 2.1, 3.1],
        "snip-paper": [1.2, 2.3, 3.4],
        "random": [1.5, 2.5, 3.5],
    }
    labels = {
        "model": "m",
        "parameters": 1,
        "budget": 0.75,
        "part": 0,
        "steps": 1,
        "status": "ok",
        "last_gain": 0,
    }
    runs = pd.DataFrame(
        {"policy": policy, "seed": seed, "loss": loss, "accuracy": 50 - 10 * loss, **labels}
        for policy, by_seed in losses.items()
        for seed, loss in enumerate(by_seed)
    ).assign(unquantised_loss=1, unquantised_accuracy=1, text="t", input="real", kind="measured")
    summary = study.resumed_tables.resumed(runs)
    paper = summary.set_index("policy").loc["snip-paper"]
    assert (paper.added, paper.added_high, paper.points_lost) == pytest.approx(
        (0.3, 0.3 + 4.303 * 0.1 / 3**0.5, 3), 1e-3
    )
    row = study.resumed_tables.by_size(summary).iloc[0]
    assert (row.rival, row.lead, row.low) == ("random", pytest.approx(0.4), pytest.approx(0.4))


def test_fast_products_give_the_same_gradients_and_leave_torch_as_it_was(monkeypatch):
    monkeypatch.setattr(fast_products, "_is_faster", lambda: hasattr(torch.ops.mkldnn, "_linear_pointwise"))
    layer, inputs = torch.nn.Linear(96, 80, bias=False), torch.randn(2, 64, 96, requires_grad=True)

    def gradients():
        return torch.autograd.grad(layer(inputs).square().mean(), [inputs, layer.weight])

    before = gradients()
    with fast_products.fast_products():
        torch.testing.assert_close(gradients(), before)
    torch.testing.assert_close(gradients(), before, rtol=0, atol=0)


def test_the_users_model_leaves_with_its_plan(run):
    assert list(snip.Plan.load(run.folder / "plan.json").layers) == ["0", "2", "4"]
    assert set(run.tables["own_model"].model) == {"Sequential"} and "file:net.py" in run.manifest["data"]
    assert "plan.json" in run.manifest["files"]  # so it went through the writer, which guards a finished run
    assert run.manifest["tables"]["own_model"]["caption"].endswith("your model, net.py:build")
    assert set(run.tables["sensitivity"].model) == set(run.tables["headline"].model) != {"Sequential"}


def test_the_own_model_cells_follow_a_parameter_set_midway_and_spare_a_finished_run(tmp_path, monkeypatch):
    cells = json.loads((CHECKOUT / "notebooks" / "snip.ipynb").read_text(encoding="utf-8"))["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    (own_model,) = (source for source in sources if '.table("own_model"' in source)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(OWN_MODEL)
    exec("\n".join([*sources[:2], own_model]), names := {})
    assert names["own"].caption.startswith("a stand-in") and "your" not in names["own"].caption
    exec(f"model = 'net.py:build'\n{own_model}", names)
    stored = workbench.load_run(names["run"].finish())
    assert set(stored.tables["own_model"].model) == {"Sequential"}
    with pytest.raises(workbench.WorkbenchError, match="This run is finished"):
        exec(f"fp4_share = 0\n{own_model}", names)
    assert snip.Plan.load(stored.folder / "plan.json").fp4_share >= 0.75


@pytest.mark.parametrize("name", ["headline", "paper_table", "resumed", "scratch", "own_model"])
def test_rivals_enter_the_tables_or_are_marked(run, name):
    table = run.tables[name].drop_duplicates("policy").set_index("policy")
    added = table["added_at_75%" if name == "paper_table" else "added"]
    assert set(table.status.drop(list(FAILURES))) == {"ok"} and np.isfinite(added["gradient_weighted"])
    for rival, status in FAILURES.items():
        assert table.status[rival].startswith(status) and np.isnan(added[rival])


def test_rivals_enter_the_figures(run):
    found = run.tables
    for figure in (
        figures.plot_sweep(found["sweep"]),
        figures.plot_training(found["scratch_runs"], found["scratch_curves"]),
    ):
        labels = {text.get_text() for text in figure.legends[0].texts}
        assert "gradient_weighted" in labels and "raises" not in labels


def test_a_rival_that_wins_changes_no_other_row_and_no_verdict(run):
    def card_and_headline(edit):
        found = {name: edit(run.tables[name]) for name in ("policy_runs", "resumed_runs", "scratch_runs")}
        headline, scratch = (
            tables.headline(found["policy_runs"]),
            tables.training_summary(found["scratch_runs"]),
        )
        others = run.tables["correlations"], run.tables["costs"], True
        resumed = study.resumed_tables.resumed(found["resumed_runs"])
        card = study.scorecard(headline, edit(run.tables["sweep"]), None, scratch, *others, resumed)
        return card, headline[~headline.policy.isin(USERS)].reset_index(drop=True)

    stored = run.tables["policy_runs"].query("policy not in @USERS")  # an older run has no status
    pd.testing.assert_frame_equal(tables.headline(stored.drop(columns="status")), tables.headline(stored))

    def winning(table):
        lead = table.policy == "gradient_weighted"
        return table.assign(**{name: table[name] - lead for name in ("loss", "added") if name in table})

    without = card_and_headline(lambda table: table[~table.policy.isin(USERS)])
    for found, expected in zip(card_and_headline(winning), without, strict=True):
        pd.testing.assert_frame_equal(found, expected)


def runs_with(added):
    rows = [(policy, seed, each) for policy, values in added.items() for seed, each in enumerate(values)]
    labels = dict.fromkeys(("model", "text", "input", "kind"), "")
    return pd.DataFrame(rows, columns=["policy", "seed", "added"]).assign(fp4_share=1, loss=1, **labels)


@pytest.mark.parametrize(
    ("baseline", "ours", "expected"),
    [([1, 3], [0.5, 2.5], (0.75, 0.5, 2.5 / 3)), ([-1, 3], [1, 3], (1.5, 1, 3)), ([0, 0], [0, 0], (1, 1, 1))],
)
def test_the_ratio_to_the_best_baseline(baseline, ours, expected):
    row = tables.headline(runs_with({"snip": ours, "random": baseline})).set_index("policy").loc["snip"]
    assert (row.over_best_rival, row.lowest, row.highest) == pytest.approx(expected)


@settings(max_examples=20)
@given(st.lists(st.tuples(*[st.integers(-20, 20).map(lambda n: n / 10)] * 3), min_size=2, max_size=4))
def test_the_ratio_lies_in_its_range_and_orders_the_policies(seeds):
    added = dict(zip(("snip", "random", "layer-type"), zip(*seeds, strict=True), strict=True))
    table = tables.headline(runs_with(added))
    assert table.over_best_rival.between(table.lowest, table.highest).all()
    gap = table.added - table.added[table.policy == table.best_rival].item()
    assert (np.sign(table.over_best_rival - 1) == np.sign(gap))[gap.abs() > 1e-9].all()


def test_a_rival_that_fails_on_one_seed_has_no_mean():
    runs = runs_with({"snip": [1, 2], "random": [2, 3], "mine": [0, np.nan]})
    row = tables.headline(runs.assign(status=["ok"] * 5 + ["failed: x"])).iloc[-1]
    assert (row.policy, row.status, row.against_snip) == ("mine", "failed: x", "")
    assert row[["loss", "added", "over_best_rival", "lowest"]].isna().all()


def test_sweep_points_share_no_seed(monkeypatch):
    def note(ids, count, length, stream, seed, step=0):
        seen.add(seed)
        return texts.windows(ids, count, length, stream, seed, step)

    points = [study.prepare("smoke", seed) for seed in range(3)]
    assert [list(point.seeds) for point in points] == [[0, 1], [1000, 1001], [2000, 2001]]
    assert all(scale.seeds <= setup.first_seed(1) for scale in setup.SCALES.values())
    seen = set()
    monkeypatch.setattr(workloads, "windows", note)
    study.try_model(seed=1)
    assert seen == {1000} and not tables.formats(0).equals(tables.formats(1))


def test_bad_arguments_to_any_export_are_refused(run, sensitivity, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, batch = torch.nn.Linear(4, 4), (torch.ones(3, 4), torch.ones(3, 4))
    basics = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    plan, found, prepared = snip.plan(**basics, batch=batch), run.tables, study.prepare("smoke")
    refresher = snip.Refresher(**basics)
    card = ("headline", "sweep", "continued", "scratch", "correlations", "costs")
    training = {"finals": found["scratch_runs"], "curves": found["scratch_curves"]}
    calls = {
        snip.plan: basics | {"batch": batch},
        snip.measure: basics | {"batch": batch},
        snip.apply: {"model": model, "plan": plan},
        snip.remove: {"model": model},
        snip.quantize: {"x": batch[0], "format": "e2m1"},
        snip.train: basics | {"batch_at": lambda _: batch, "steps": 1},
        snip.Refresher: basics,
        refresher.load_state_dict: {"state": {}},
        snip.Recipe: {},
        snip.Recipe().operands: {"precision": "fp4"},
        snip.Plan: {"layers": plan.layers},
        snip.Plan.load: {"path": "absent"},
        snip.Plan.from_json: {"text": "{}"},
        plan.save: {"path": "plan.json"},
        sensitivity.plan: {},
        study.prepare: {"scale": "smoke"},
        study.check_model: {"model": ""},
        study.explorer: {"sensitivity": sensitivity},
        study.continue_training: {"setup": prepared, "runs": found["policy_runs"]},
        study.scorecard: {name: found.get(name) for name in card} | {"full_size": False},
        tables.headline: {"runs": None},
        tables.paired: {"differences": None},
        tables.paper_table: {"sweep": None},
        tables.each_divergence: {"runs": found["policy_runs"], "sensitivity": sensitivity},
        tables.training_summary: {"finals": None},
        tables.correlations: {"estimates": None},
        tables.stages: {"sensitivity": sensitivity, "fp4_share": 0.5},
        figures.plot_budget: {"sensitivity": sensitivity},
        figures.plot_sweep: {"sweep": None},
        figures.plot_estimates: {"estimates": None},
        figures.plot_training: training,
    }
    for name in (
        "compare_policies",
        "sweep_budgets",
        "train_from_scratch",
        "check_estimates",
        "measure_costs",
    ):
        calls[getattr(study, name)] = {"setup": None}
    bad_values = [object(), -1, "~nobody/x", [[1.5]], np.ones((2, 2)), torch.ones(2), found["formats"], print]
    raw = []
    for function, good in calls.items():
        for name in set(inspect.signature(function).parameters) - {"options", "progress", "full_size"}:
            for bad in (None, *bad_values):
                try:
                    function(**good | {name: bad})
                except workbench.WorkbenchError:
                    pass
                except Exception as error:
                    raw.append((function.__name__, name, type(bad).__name__, repr(error)[:90]))
    assert not raw, "\n".join(map(str, raw))
    for wrong in ((torch.ones(3, 5), batch[1]), (batch[0], torch.tensor([0, 1, 9])), {"x": batch[0]}):
        with pytest.raises(workbench.WorkbenchError, match=r"cannot run on this batch|targets do not fit"):
            snip.plan(**basics, batch=wrong)


def test_without_resumed_training_the_scorecard_keeps_its_figures_and_judges_no_claim(run):
    found = run.tables
    continued = found["scratch"].replace({"policy": {"all-fp4": "random"}})
    others = found["scratch"], found["correlations"], found["costs"], True
    card = study.scorecard(found["headline"], found["sweep"], continued, *others)
    published = card[card.origin == "paper"]
    assert set(published.verdict) == {"not comparable"} and published.ours.notna().sum() == 3
    lead = card[card.claim.str.contains("continued")].ours
    assert lead.tolist() == continued.query("policy == 'random'").over_snip.tolist()


@pytest.mark.parametrize(
    ("factor", "lost_to_fp4", "verdict"), [(1, 2, "met"), (2, 2, "missed"), (1, 0.9, "met")]
)
def test_verdicts_follow_the_figures(run, factor, lost_to_fp4, verdict):
    found = run.tables
    assert set(found["scorecard"].verdict) == {"not comparable"}
    lost = np.where(found["resumed"].policy == "all-fp4", lost_to_fp4, 0.6 * factor)
    card = study.scorecard(
        found["headline"].assign(over_best_rival=0.3 * factor, lowest=0.2 * factor, highest=0.33 * factor),
        found["sweep"],
        None,
        found["scratch"].assign(
            loss=100, added=1.3 * factor, added_low=1.2 * factor, added_high=1.4 * factor
        ),
        found["correlations"].assign(ours=0.9 / factor, seeds=1),
        found["costs"]
        .assign(fp32_steps=[1, 1, 1.2 * factor, 5 * factor], peak_gb=[None] * 3 + [5 * factor])
        .eval("low = 0.9 * fp32_steps\nhigh = 1.1 * fp32_steps")
        .astype({"peak_gb": float}),
        full_size=True,
        resumed=found["resumed"].assign(
            **{name + end: 1.5 - factor for name in ("added", "over_snip", "over_paper") for end in ENDS},
            **{"points_lost" + end: lost for end in ENDS},
        ),
    )
    kept = verdict if lost_to_fp4 > 1 else "not comparable"  # a rule that all-FP4 meets tells nothing
    assert list(card.verdict) == [verdict, kept] * 2 + ["not comparable"] + [verdict] * 8


def test_policies_are_told_apart_only_by_their_interval():
    verdicts = [tables.paired(pd.Series(gaps))[-1] for gaps in ([1, 1.1, 1.2], [-1, -1.1, -1.2], [0.1, 1, 2])]
    assert verdicts == ["worse", "better", tables.ALIKE]


def test_generated_inputs_stand_in_but_never_for_named_ones(monkeypatch, capsys, tmp_path, with_hub):
    def no_network(*_, **__):
        raise OSError("no network")

    monkeypatch.delenv("WORKBENCH_DATA", raising=False)
    for call in ("model_info", "snapshot_download"):
        monkeypatch.setattr(pytest.importorskip("huggingface_hub"), call, no_network)
    prepared = study.prepare("paper")
    assert prepared.pretrained is None and prepared.scratch_text.input == "generated"
    said = capsys.readouterr().err
    assert "A small Llama stands in" in said and "workbench data fetch tinyshakespeare" in said
    (short := tmp_path / "short.txt").write_text("too little")
    for call, message in [
        (lambda: study.prepare("paper", pretrained=workloads.SMOLLM2), "did not provide it: no network"),
        (lambda: study.try_model(str(tmp_path)), "no causal language model"),
        (lambda: study.check_model(str(tmp_path)), "no causal language model"),
        (lambda: study.prepare("smoke", rivals={"random": print}), "rename your rival"),
        (lambda: study.prepare("smoke", text=str(tmp_path / "absent.txt")), "Cannot read"),
        (lambda: study.prepare("smoke", text=str(short)).workload, "too short"),
    ]:
        with pytest.raises(workbench.WorkbenchError, match=message):
            call()


@pytest.mark.slow
def test_the_whole_study_on_a_hugging_face_folder(gpt2, tmp_path):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.train_from_iterator(
        [texts.generated_text(3000)], tokenizers.trainers.BpeTrainer(vocab_size=100)
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    gpt2.save_pretrained(tmp_path)
    (text := tmp_path / "notes.txt").write_text(texts.generated_text(20_000), "utf-16")
    prepared = study.prepare("smoke", pretrained=str(tmp_path), text=str(text))
    finals, _ = study.continue_training(prepared, study.compare_policies(prepared))
    assert set(finals.text) == {"notes.txt"} and finals.loss.between(3, 6).all()
    assert list(tables.correlations(study.check_estimates(prepared)).layers) == [14] * 4 + [4] * 4
    assert 0.1 < study.measure_costs(prepared).peak_gb.iloc[-1] < 2
    assert study.try_model(str(tmp_path), text=str(text)).plan.fp4_share >= 0.75


def test_the_manuals_examples(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    manual = (CHECKOUT / "docs" / "snip.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names := {})
    assert "transformer.h.0.attn.c_attn" in capsys.readouterr().out
    assert len(names["history"]) == 4 and (tmp_path / "run.pt").exists()
    assert snip.Plan.from_json(re.findall(r"```json\n(.*?)```", manual, re.DOTALL)[0]).fp4_share == 1
