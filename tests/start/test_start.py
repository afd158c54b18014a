import json
from pathlib import Path

import pandas as pd
import pytest
from torch import nn
from torch_geometric import nn as pyg

import workbench
from workbench import WorkbenchError, gnn, motifs, start
from workbench.core.files import shipped_folder
from workbench.core.style import new_figure
from workbench.runner import studies
from workbench.runner.execute import run_study


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def later_studies(tmp_path, monkeypatch):
    """Two studies that nothing in the package knows of, one with a guide."""
    folder = tmp_path / "shipped"
    folder.mkdir()
    cell = {"cell_type": "markdown", "source": "# Prune it", "metadata": {}}
    for name in ("guided", "bare"):
        (folder / f"{name}.ipynb").write_text(json.dumps({"cells": [cell]}))
    (folder / "guided.toml").write_text(
        'purpose = "CNNs"\ncall = "go(model)"\nclasses = ["torch.nn.*.Conv2d"]\nfiles = ["*.onnx"]\n'
    )
    monkeypatch.setattr(studies, "shipped_folder", lambda name: folder)


def test_a_new_study_appears_with_no_edit(later_studies):
    assert start.studies().purpose.tolist() == ["Prune it", "CNNs"]
    best = start.advise(nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU(), nn.Linear(1, 1))).iloc[0]
    assert best.tolist() == ["guided", True, "it handles 1 Conv2d, and not 1 Linear", "go(model)", ""]
    Path("Net.ONNX").touch()
    assert start.advise("Net.ONNX").study[0] == "guided"


def test_the_advice_may_be_none_and_names_the_layers(later_studies):
    advice = start.advise(nn.LSTM(2, 2)).set_index("study")
    assert advice.index[0] == "none"
    assert not advice.fits.any()
    assert advice.reason["guided"] == "it does not handle 1 LSTM"
    assert start.advise("owner/model").study[0] == "none"


@pytest.mark.parametrize("name", ["models/absent.onnx", "absent", "", Path("owner/model")])
def test_a_missing_file_is_an_error(name):
    with pytest.raises(WorkbenchError, match="no file or folder"):
        start.advise(name)


@pytest.mark.parametrize("name", ["bert-base-uncased", "gpt2"])
def test_a_hub_name_needs_no_owner(name):
    assert start.advise(name).set_index("study").fits["optimize"]


def test_a_notebook_finds_files_where_the_lab_was_started(monkeypatch):
    for folder, rows in ((".", 3), ("notebooks", 1), ("other", 0)):
        Path(folder).mkdir(exist_ok=True)
        if rows:
            Path(folder, "both.csv").write_text("source,target,time\n" + "1,2,3\n" * rows)
    Path("edges.csv").write_text("source,target,time\n1,2,3\n2,3,4\n")
    monkeypatch.chdir("notebooks")
    assert start.advise("edges.csv").study[0] == "motifs"
    assert motifs.load_graph("edges.csv").num_edges == gnn.load_graph("edges.csv").num_edges == 2
    assert motifs.load_graph("both.csv").num_edges == 1
    monkeypatch.chdir("../other")
    with pytest.raises(WorkbenchError, match="no file or folder"):
        start.advise("edges.csv")


def test_the_table_of_studies_names_the_papers_and_links():
    table = start.studies()
    assert table.set_index("study").papers["bitset"] == "BitSET, BitFair"
    shown = table._repr_html_()
    assert '<a href="gnn.ipynb">' in shown and '2409.08975">TEACUPS</a>' in shown


@pytest.mark.parametrize("kind", ["GCNConv", "GATConv", "SAGEConv", "SGConv", "TAGConv", "GATv2Conv"])
@pytest.mark.parametrize("is_subclass", [False, True])
def test_the_gnn_guide_agrees_with_the_library(kind, is_subclass):
    layer = (type("Mine", (getattr(pyg, kind),), {}) if is_subclass else getattr(pyg, kind))(4, 4)
    fits = start.advise(layer).set_index("study").fits["gnn"]
    assert fits == gnn.explain(gnn.optimize(layer)).rewritten.any()


@pytest.mark.parametrize(
    ("config", "first", "unfit"),
    [
        ({"architectures": ["ResNetForImageClassification"]}, "workbench.optimize", {"chunked", "snip"}),
        (
            {"architectures": ["WhisperModel"], "vocab_size": 9, "num_mel_bins": 80},
            "workbench.optimize",
            {"chunked"},
        ),
        ({"architectures": ["GPT2LMHeadModel"], "vocab_size": 9}, "workbench.optimize", {"gnn"}),
        ({"architectures": ["BertModel"], "vocab_size": 9}, "chunked.Encoder", {"gnn"}),
        (
            {"architectures": ["BertForSequenceClassification"], "vocab_size": 9},
            "chunked.Classifier",
            {"gnn"},
        ),
    ],
)
def test_a_hub_models_config_decides_the_route(config, first, unfit, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "any"}))
    advice = start.advise(tmp_path)
    assert advice.next_step[0].startswith(first)
    assert unfit <= set(advice.study[~advice.fits])


def test_for_a_module_optimize_leads_and_the_simulators_come_last():
    advice = start.advise(nn.Linear(2, 2)).query("fits")
    assert advice.study[0] == "optimize"
    assert list(advice.kind[-3:]) == ["simulator"] * 3


def test_every_guide_has_its_notebook_and_loads():
    assert {path.stem for path in shipped_folder("notebooks").glob("*.toml")} <= {
        "start",
        *start.studies().study,
    }


def make_run(width, label):
    run = workbench.start_run("demo", {"width": width, "seed": 0})
    run.table("headline", pd.DataFrame({"label": [label]}))
    run.table(f"only {width}", pd.DataFrame({"x": [1]}))
    run.figure("curve", new_figure(1, 1))
    return run.finish()


def test_two_runs_stand_side_by_side():
    left, right = make_run(1, "<b>first"), make_run(2, "second")
    facts = start.side_by_side(left, right)
    assert facts.loc["parameter width"].tolist() == ["1", "2", "yes"]
    assert facts.differs["parameter seed"] == ""
    assert len(start.plot_side_by_side(left, right).axes) == 2

    past = start.past_runs()
    shown, sides, differences = start.browser(past[past.study == "demo"]).children
    (left_picker, left_pane), (right_picker, right_pane) = (side.children for side in sides.children)
    left_picker.value, right_picker.value = (str(folder.relative_to(Path.cwd())) for folder in (left, right))
    assert "&lt;b&gt;first" in left_pane.value
    assert "second" in right_pane.value
    assert "parameter width" in differences.value
    shown.value = "table only 1"
    assert "has no table" in right_pane.value
    shown.value = "figure curve"
    assert "data:image/png" in right_pane.value


def test_the_notebook_gives_a_first_result_and_advice(tmp_path):
    (study,) = studies.find_studies(["start"])
    outcome = run_study(study, {"scale": "smoke"}, tmp_path / "out")
    assert outcome.status == "complete", outcome.cause
    run = workbench.load_run(outcome.folder)
    candidates = run.tables["headline"].set_index("name")
    assert {"original", "ONNX Runtime float32", "OpenVINO float32"} < set(candidates.index)
    assert list(candidates.fate).count("chosen") == 1
    assert candidates.error.max() < 1e-4
    assert run.tables["advice"].study[0] == "optimize"
    assert run.manifest["command"] == "workbench run start --scale smoke"
