import csv
import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import workbench
from workbench import WorkbenchError
from workbench.core import machine, recording
from workbench.core.delimited import read_delimited
from workbench.core.style import new_figure, styled


@pytest.fixture
def run(tmp_path):
    return workbench.start_run("demo", {"width": np.int64(3), "file": Path("a.csv")}, out=tmp_path)


def test_a_finished_run_loads_after_a_move(run, tmp_path):
    table = pd.DataFrame({"id": ["007", "NA", ""], "n": [2**60 + 1, 0, -1], "x": [0.1 + 0.2, np.nan, np.inf]})
    run.table("numbers", table)
    run.table("times", workbench.compare({"a": int, "b": int}, rounds=6))
    with styled():
        figure = new_figure()
        figure.subplots().set_title(r"costs $\oops$")
    run.figure("plot", figure)
    assert workbench.load_run(run.folder).manifest["status"] == "running"
    loaded = workbench.load_run(shutil.move(run.finish(), tmp_path / "moved é"))
    assert (loaded.manifest["format"], loaded.manifest["status"]) == (1, "complete")
    assert loaded.manifest["parameters"] == {"width": 3, "file": "a.csv"}
    pd.testing.assert_frame_equal(loaded.tables["numbers"], table, check_exact=True)
    assert loaded.samples["times"].groupby("row").size().tolist() == [6, 6]
    assert loaded.figures["plot"].with_suffix(".pdf").read_bytes().startswith(b"%PDF")
    with Image.open(loaded.figures["plot"]) as picture:
        assert picture.width == 8 * 300
    assert "verdict" in loaded.tables["scorecard"]
    assert str(tmp_path) not in json.dumps(loaded.manifest)


@given(st.lists(st.text("=+-@'\t\r\n\",a1 é"), min_size=1, max_size=4))
def test_text_stays_text(run, texts):
    run.table("t", pd.DataFrame({"=name": texts}))
    assert workbench.load_run(run.folder).tables["t"]["=name"].tolist() == texts
    with (run.folder / "tables/t.csv").open(newline="", encoding="utf-8") as file:
        assert not any(cell.startswith(("=", "+", "-", "@")) for row in csv.reader(file) for cell in row)


def test_a_notebook_shows_three_digits_and_whole_text(run):
    table = run.table(
        "t", pd.DataFrame({"x": [1.23456, np.nan], "why": ["<b>" + "long " * 30 + "end", None]})
    )
    shown = table._repr_html_()
    assert all(text in shown for text in (">1.23<", "&lt;b&gt;long", "long end"))
    assert "NaN" not in shown
    assert table.x[0] == 1.23456
    assert type(table[table.x > 0]) is pd.DataFrame


def test_labels_and_missing_values_survive(run):
    run.table(
        "t", pd.DataFrame({"ok": [True, None], "why": [None, "x"]}, index=pd.Index(["a", "b"], name="k"))
    )
    table = workbench.load_run(run.folder).tables["t"]
    assert table.k.tolist() == ["a", "b"]
    assert table.isna().sum().tolist() == [0, 1, 1]


def test_the_key_follows_parameters_and_data_but_not_their_order(tmp_path):
    def key(parameters, content="1,2\n"):
        run = workbench.start_run("demo", parameters, out=tmp_path)
        (tmp_path / "in.csv").write_text(content)
        read_delimited(tmp_path / "in.csv")
        return workbench.load_run(run.finish()).manifest["key"]

    assert key({"a": 1, "b": 2}) == key({"b": 2, "a": 1})
    assert len({key({"a": 1}), key({"a": 2}), key({"a": 1}, "1,3\n")}) == 3
    assert len(list((tmp_path / "demo").iterdir())) == 5


def test_a_run_hashes_the_users_own_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_method.py").write_text("WIDTH = 3\n")
    (tmp_path / "never_imported.py").touch()
    run = workbench.start_run("demo", {})
    importlib.import_module("my_method")
    code = workbench.load_run(run.finish()).manifest["code"]
    del sys.modules["my_method"]
    assert [name for name in code if name.startswith("file:")] == ["file:my_method.py"]


def test_a_table_lost_to_a_full_disk_blocks_completion(run, monkeypatch):
    run.table("first", pd.DataFrame({"x": [1]}))

    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(WorkbenchError, match="No space left"):
            run.table("second", pd.DataFrame({"x": [2]}))
    with pytest.raises(WorkbenchError, match="table second was not saved"):
        run.finish()
    assert list(workbench.load_run(run.folder).tables) == ["first"]
    assert os.listdir(run.folder / "tables") == ["first.csv"]  # noqa: PTH208


def test_a_cell_run_again_after_the_end_shows_its_table_and_changes_nothing(run, monkeypatch, capsys):
    before = (run.finish() / "manifest.json").read_bytes()
    monkeypatch.setattr(recording, "ipython_shell", object)
    assert run.table("late", pd.DataFrame({"x": [1]})).x.tolist() == [1]
    assert "is not saved" in capsys.readouterr().out
    assert (run.folder / "manifest.json").read_bytes() == before


def test_a_gpu_makes_it_another_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_GPU_FOLDER", tmp_path)
    without = machine.machine_facts()
    (tmp_path / "0000:01:00.0").mkdir()
    (tmp_path / "0000:01:00.0/information").write_text("Model: \t\t NVIDIA H100\nIRQ:   \t\t 16\n")
    assert machine.machine_facts()["gpus"] == ["NVIDIA H100"]
    assert machine.machine_facts()["id"] != without["id"]


def test_misuse_is_named(run, tmp_path):
    with pytest.raises(WorkbenchError, match="name may hold"):
        run.table("../escape", pd.DataFrame({"x": [1]}))
    with pytest.raises(WorkbenchError, match="lacks the columns"):
        run.table("scorecard", pd.DataFrame({"claim": ["x"]}))
    with pytest.raises(WorkbenchError, match="plain values"):
        workbench.start_run("demo", {"f": object()}, out=tmp_path)
    with pytest.raises(WorkbenchError, match="must be text"):
        run.note_data(Path("a.csv"), b"")
    with pytest.raises(WorkbenchError, match="needs a function"):
        run.file("a.txt", "text")
    for folder, cause in (("~results", "Did you mean ~/results"), (None, "is not a path")):
        with pytest.raises(WorkbenchError, match=cause):
            workbench.load_run(folder)
    run.table("captioned", pd.DataFrame({"x": [1]}), Path("edges.csv"))
    assert workbench.load_run(run.finish()).manifest["tables"]["captioned"]["caption"] == "edges.csv"
    with pytest.raises(WorkbenchError, match="is finished"):
        run.table("late", pd.DataFrame({"x": [1]}))


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("manifest.json", None, "not a run folder"),
        ("manifest.json", "{", "damaged"),
        ("manifest.json", '{"format": 1}', "damaged"),
        ("manifest.json", '{"format": 2}', "upgrade"),
        ("tables/scorecard.csv", "claim\n", "scorecard.csv is damaged"),
        ("tables/scorecard.csv", None, "Cannot read"),
    ],
)
def test_a_damaged_run_is_named(run, file, content, cause):
    path = run.finish() / file
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(WorkbenchError, match=cause):
        workbench.load_run(run.folder)


def test_a_file_is_saved_with_its_hash_and_never_after_the_end(tmp_path):
    run = workbench.start_run("toy", {}, out=tmp_path)
    run.file("plan.json", lambda path: path.write_text("first"))
    with pytest.raises(WorkbenchError, match="keeps its own manifest"):
        run.file("manifest.json", Path.touch)
    folder = run.finish()
    with pytest.raises(WorkbenchError, match="finished"):
        run.file("plan.json", lambda path: path.write_text("second"))
    assert (folder / "plan.json").read_text() == "first"
    assert list(workbench.load_run(folder).manifest["files"]) == ["plan.json"]
