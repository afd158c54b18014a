import inspect
import json
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

from workbench import WorkbenchError, placement
from workbench.models import inception
from workbench.placement import study
from workbench.placement.study import figures, split, tables
from workbench.placement.study.ir_graph import IrGraph
from workbench.placement.study.setup import _SCALES, Setup

MANUAL = (Path(__file__).parents[2] / "docs" / "placement.md").read_text(encoding="utf-8")
NET = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()), torch.ones(2, 8)
"""
RIVALS = """
from workbench import placement

def raises(problem, seed):
    raise RuntimeError("no licence")

def cheats(problem, seed):
    problem.cost_ms[:] = 0
    return placement.solve(problem, "single")

def _one_device(problem, seed, time_limit_s):
    assert 0 < time_limit_s <= 0.5
    return dict.fromkeys(problem.operators, problem.devices[0])
"""
GRAPH = IrGraph.of_rows([["x", "Parameter", [1], []], ["y", "Relu", [1], [0]]])
NAMES = ["hill_climbing", "raises", "cheats", "_one_device"]


@pytest.fixture(scope="module")
def run(smoke_run, tmp_path_factory):
    example = Path(__file__).parents[2] / "examples" / "placement_rival.py"
    rivals = [f"{example}:hill_climbing", *(f"mine.py:{name}" for name in NAMES[1:])]
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WORKBENCH_DATA", raising=False)
        patch.setenv("WORKBENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        files = {"net.py": NET, "mine.py": RIVALS}
        return smoke_run("placement", files, model="net.py:build", rivals=json.dumps(rivals))


def test_rivals_enter_every_table_of_methods(run):
    assert len(run.manifest["parameters"]["rivals"]) == len(NAMES)
    for name in ("headline", "runs", "latency", "search_times", "generalisation", "wide", "pipelines"):
        table = run.tables[name]
        statuses = table.groupby("method").status.first()
        assert statuses.pop("raises").startswith("failed: RuntimeError: no licence"), name
        assert statuses.pop("cheats").startswith("wrong: The method changed problem.cost_ms"), name
        assert set(statuses) == {"ok"} and {"hill_climbing", "_one_device"} < set(statuses.index), name
    runs = run.tables["runs"].set_index(["method", "phone"]).sort_index()
    assert runs.cost_ms["_one_device"].tolist() == pytest.approx(runs.cost_ms["cpu"].tolist())
    assert runs.cost_ms["cheats"].isna().all()
    for column in ("samples", "seed"):
        assert runs[column]["hill_climbing"].equals(runs[column]["hsdag"])
    assert "hill_climbing" in set(run.tables["curves"].method)


def test_rivals_change_no_verdict(run):
    setup = Setup(next(scale for scale in _SCALES if scale.name == "paper"), 0, "real", {})
    labels = {label: method for method, label in tables.LABELS.items()}
    found = {**run.tables, "latency": run.tables["latency"].replace({"method": labels})}
    alone = {name: t[~t.method.isin(NAMES)] if "method" in t else t for name, t in found.items()}
    pd.testing.assert_frame_equal(study.scorecard(setup, found), study.scorecard(setup, alone))


def test_rows_added_by_hand_enter_the_tables_and_figures(run):
    stored = run.tables["runs"].query("method not in @NAMES").drop(columns="status")  # as in format 1
    added = [("phone 1", "mine", 2.0), ("phone 1", "mine", 4.0), ("phone 2", "mine", -5.0)]
    added += [("phone 1", "patchy", 1.0), ("phone 2", "patchy", 1.0), ("phone 2", "patchy", None)]
    runs = pd.concat([stored, pd.DataFrame(added, columns=["phone", "method", "gap_pct"])])
    gaps = tables.gaps(runs).set_index("method")
    pd.testing.assert_frame_equal(gaps[:-2], tables.gaps(stored).set_index("method"), check_dtype=False)
    figures_of = gaps[["phone 1_pct", "phone 2_pct", "worst_pct"]]
    assert figures_of.loc["mine"].tolist() == [3, -5, 4] and gaps.status["mine"] == "ok"
    assert figures_of.loc["patchy"].isna().tolist() == [False, True, True]
    assert gaps.status["patchy"] == "failed: no gap_pct (1 of 3 runs)"
    pd.testing.assert_frame_equal(tables.optima(runs), tables.optima(stored), check_dtype=False)

    (axes,) = figures.plot_gaps(runs).axes
    assert [label.get_text() for label in axes.get_yticklabels()][-2:] == ["mine", "patchy (failed)"]
    assert axes.get_xlim()[0] < -5
    (legend,) = figures.plot_learning(run.tables["curves"], runs).legends
    assert {"HEFT", "hill_climbing", "mine"} < {text.get_text() for text in legend.get_texts()}

    row = pd.DataFrame([{"network": "n", "method": "mine", "cost_ms": 1.0, "search_s": 2.0}])
    latency = pd.concat([run.tables["latency"].assign(search_s=1.0, published_search_s=1.0), row])
    assert tables.latency(latency).method.iloc[-1] == tables.search_times(latency).method.iloc[-1] == "mine"


@pytest.mark.parametrize(
    ("rivals", "message"),
    [
        ({"heft": lambda problem, seed: {}}, "named 'heft'"),
        ({"CPU alone": lambda problem, seed: {}}, "named 'CPU alone'"),
        ([lambda problem: {}], "must take a problem and a seed"),
        (["absent.py:place"], "existing file"),
    ],
)
def test_a_bad_rival_is_refused_before_any_experiment(rivals, message):
    with pytest.raises(WorkbenchError, match=message):
        study.prepare("smoke", rivals=rivals)


def test_the_points_of_a_sweep_share_no_seed(monkeypatch):
    plan, seeds = placement.solve(placement.generate(4), "single"), []

    def solve(problem, method="auto", objective=None, seed=None, **options):
        seeds.append(seed)
        return plan

    for module in ("setup", "phones", "paper", "scaling", "unseen"):
        monkeypatch.setattr(f"workbench.placement.study.{module}.solve", solve)
    for module in ("phones", "unseen"):
        monkeypatch.setattr(
            f"workbench.placement.study.{module}.train", lambda *_, seed, steps: seeds.append(seed) or Mock()
        )
    used = []
    for seed in (0, 1):
        setup = study.prepare("smoke", seed, [lambda problem, seed: {}])
        setup = replace(setup, scale=replace(setup.scale, seeds=3, machines=2))
        vars(setup)["networks"] = {"network": Mock(graph=GRAPH)}
        seeds.clear()
        for experiment in (
            study.race,
            study.recipe_ablation,
            study.unseen_phones,
            study.unseen_networks,
            study.latency_by_method,
            study.feature_ablation,
            study.wide_networks,
            study.pipelines,
        ):
            experiment(setup)
        used.append(set(seeds) - {None})
    assert used == [set(range(9)), set(range(100, 109))]


def test_the_stand_in_is_named_as_one(run, monkeypatch):
    monkeypatch.setattr("workbench.placement.study.deployments.profile", lambda *_: placement.generate(4))
    assert study.own_problem().problem.name == "miniature Inception (a stand-in)"
    assert run.manifest["tables"]["own_model"]["caption"].startswith("Sequential: ")


@pytest.mark.parametrize("wrong", [None, "runs", pd.DataFrame({"method": ["mine"]})])
def test_the_studys_functions_refuse_a_wrong_first_argument(wrong):
    functions = [
        getattr(study, name)
        for name in study.__all__
        if name not in ("figures", "tables", "fitted_rates", "own_problem", "prepare")
    ]
    functions += [tables.gaps, tables.optima, tables.latency, tables.search_times]
    functions += [tables.reach, tables.unseen_summary]
    functions += [getattr(figures, name) for name in vars(figures) if name.startswith(("plot_", "draw_"))]
    for function in functions:
        needed = [p for p in inspect.signature(function).parameters.values() if p.default is p.empty]
        with pytest.raises(WorkbenchError):
            function(*[wrong] * len(needed))


def test_no_method_beats_the_proof(run):
    runs = run.tables["runs"]
    assert set(runs.method) == {*tables.LABELS, *NAMES} - {"HOPE's own plan"}
    assert set(runs.input) == {"generated"}
    assert runs.gap_pct.min() > -1e-6 and runs[runs.method == "exact"].proved.all()
    assert runs[runs.method.isin(["hsdag", "rnn", "placeto", "random"])].samples.nunique() == 1
    last = run.tables["curves"].groupby(["phone", "method"]).gap_pct.last()
    assert last.to_numpy() == pytest.approx(runs.set_index(["phone", "method"]).gap_pct[last.index], abs=1e-3)


def test_the_papers_tables_are_marked_simulated(run):
    latency = run.tables["latency"].set_index("method")
    assert set(latency.kind) == set(run.tables["features"].kind) == {"simulated"}
    assert latency.gain_over_cpu_pct["CPU alone"] == 0 <= latency.gain_over_best_single_pct["exact"]
    assert latency.cost_ms.drop("auto, devices at once").min() == pytest.approx(latency.cost_ms["exact"])
    assert set(run.tables["published"].kind) == {"published"}


def test_no_policy_beats_the_best_plan_known(run):
    unseen = run.tables["generalisation"].query("method not in @NAMES").set_index("method")
    assert unseen.gap_pct.min() > -1e-9 and (unseen.bound_ms <= unseen.best_known_ms).all()
    assert {"beam", "beam, no network", "HSDAG, trained", "heft", "annealing, equal time"} < set(unseen.index)
    assert set(split.TRAINING).isdisjoint(split.TEST)
    for part in (1, 2):  # networks, and phones
        assert {n.split("/")[part] for n in split.TRAINING}.isdisjoint(n.split("/")[part] for n in split.TEST)


def test_a_claim_is_judged_on_the_range_over_the_machines(run):
    setup = Setup(next(scale for scale in _SCALES if scale.name == "paper"), 0, "real", {})

    def verdict(low, middle, high):
        gains = {
            "low_pct": low,
            "gain_over_best_single_pct": middle,
            "high_pct": high,
            "gain_over_cpu_pct": 18,
        }
        latency = pd.DataFrame({"network": "Inception-V3", "method": ["hsdag-paper", "exact"], **gains})
        card = study.scorecard(setup, {**run.tables, "latency": latency}).set_index("claim").verdict
        assert card["HSDAG's gain over the CPU, Inception-V3"] == "not comparable"
        return card["HSDAG's gain over the best single device, Inception-V3"]

    assert [verdict(9, 12, 15), verdict(2, 12, 15), verdict(0, 2, 8)] == ["met", "inconclusive", "missed"]


def test_plans_really_ran(run):
    deployed = run.tables["deployed"].set_index("plan")
    assert deployed.segments["2 parts"] == 2 < deployed.segments["8 parts"] and set(deployed.kind) == {
        "measured"
    }
    assert deployed.predicted_ms["8 parts"] > deployed.predicted_ms["auto"]
    assert run.tables["agreement"].error.max() < 1e-4
    assert {"plan", "torch"} < set(run.tables["own_model"].name)
    assert "plan.json" in run.manifest["files"]  # so it went through the writer, which refuses a finished run
    assert len(placement.Plan.load(run.folder / "plan.json").device_of) == 2


def test_a_smoke_run_meets_no_target(run):
    assert set(run.tables["scorecard"].query("source == 'project target'").verdict) == {"not comparable"}


def test_the_sliders_redraw():
    speed, link, box = study.explorer(placement.generate(12)).children
    pictures = [box.children[0].value]
    for slider in (speed, link):
        slider.value = 1 / 16
        pictures.append(box.children[0].value)
    assert len(set(map(bytes, pictures))) == 3


def test_a_saved_problem_is_solved_and_wrong_parameters_are_refused(tmp_path):
    placement.generate(9).save(tmp_path / "costs.json")
    setup = Setup(_SCALES[0], 0, "generated", {}, {"mine": lambda problem, seed: None})
    plan, table, _ = study.own_plans(study.own_problem(problem=str(tmp_path / "costs.json")), setup=setup)
    assert table.set_index("name").status["mine"].startswith("wrong: A placement maps")
    assert table.cost_ms.min() == plan.cost_ms < table.cost_ms.max()
    np.savez(tmp_path / "inputs.npz", x=np.array([{}], dtype=object))
    for parameters, message in [
        ({"model": Path("m.onnx")}, "needs inputs"),
        ({"model": 5}, "model must be text"),
        ({"model": "m.onnx", "inputs": str(tmp_path / "inputs.npz")}, "Cannot read"),
        ({"model": "net.py:build", "problem": "costs.json"}, "not both"),
    ]:
        with pytest.raises(WorkbenchError, match=message):
            study.own_problem(**parameters)


def test_inception_has_the_published_size():
    with torch.device("meta"):
        model = inception.inception_v3()
    assert sum(parameter.numel() for parameter in model.parameters()) == 23_834_568  # without the side head


@pytest.mark.filterwarnings("ignore:The plan is slower")
def test_the_manuals_examples(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)), {})
    assert re.search(r"Deployed\(use .*gpu \(simulated\)", capsys.readouterr().out, re.DOTALL)
    (example,) = re.findall(r"```json\n(.*?)```", MANUAL, re.DOTALL)
    assert placement.solve(placement.load(json.loads(example))).cost_ms == pytest.approx(1 + 0.06 + 1.5)
