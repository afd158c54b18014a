"""`workbench sweep` on one machine, on a stub notebook."""

import json
import random
import signal
import time
from contextlib import suppress
from itertools import pairwise

import pandas as pd
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench
from workbench import WorkbenchError
from workbench.core.catalogue import catalogue
from workbench.core.files import sha256_of
from workbench.core.provenance import package_hash
from workbench.runner.freshness import named_inputs, what_changed
from workbench.runner.grid import grid_points
from workbench.runner.parameters import Parameter
from workbench.runner.studies import read_study


@pytest.fixture
def study(bench):
    study = read_study(bench.folder / "toy.ipynb")
    study.parameters["widths"] = Parameter("widths", [1], "")
    return study


def merged(bench, name="headline"):
    return pd.read_csv(max(bench.out.glob(f"sweeps/*/{name}.csv"), key=lambda path: path.stat().st_mtime))


def test_a_grid_is_every_combination_once(study):
    points = grid_points(study, ["seed=1, 2,01", "widths=[1,2],[3]"], {"width": "5"})
    assert [point.parameters for point in points] == [
        {"width": 5, "seed": seed, "widths": widths} for seed in (1, 2) for widths in ([1, 2], [3])
    ]


@given(st.lists(st.text('a,"\\[{ é=', max_size=5), min_size=1, max_size=4, unique=True))
def test_quoted_text_survives_the_grid(study, texts):
    points = grid_points(study, ["edges=" + ",".join(map(json.dumps, texts))], {})
    assert [point.varied["edges"] for point in points] == texts


@pytest.mark.parametrize(
    ("axes", "cause"),
    [
        (["sead=1"], "Did you mean 'seed'"),
        (["seed=1,x"], "takes a whole number"),
        (["seed=1,,2"], "is missing"),
        (["seed"], "is missing"),
        (["seed=1", "seed=2"], "given twice"),
        (["width=1"], "given twice"),
        (["scale=smoke,huge"], "Unknown scale"),
        (["widths=[1,2"], "open"),
        ([f"{name}={','.join(map(str, range(101)))}" for name in ("seed", "edges")], "the limit"),
    ],
)
def test_a_bad_grid_is_refused(study, axes, cause):
    with pytest.raises(WorkbenchError, match=cause):
        grid_points(study, axes, {"width": "2"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-g", "sead=1"], "Did you mean"),
        (["-g", "seed=1", "--partition", "cpu"], "need --slurm"),
        (["-g", "seed=1", "--slurm", "--partition", "cpu\nrm x"], "not a Slurm partition"),
    ],
)
def test_a_typo_starts_nothing(bench, arguments, cause):
    code, output = bench.sweep(*arguments)
    assert code == 2
    assert cause in output
    assert not bench.out.exists()


def test_a_sweep_resumes_after_a_failure_and_ctrl_c_in_any_order(bench):
    for name in ("fail-1", "hold-3"):
        (bench.folder / name).touch()
    process = bench.start("-g", "seed=1,2,3", "-g", "width=10")
    bench.wait_for("began-3")
    process.send_signal(signal.SIGINT)
    code, output = bench.finish(process)
    assert code == 130
    assert "told to fail" in output
    assert [bench.seeds(status) for status in ("failed", "complete", "interrupted")] == [[1], [2], [3]]
    assert merged(bench).seed.tolist() == [2]

    for name in ("fail-1", "hold-3"):
        (bench.folder / name).unlink()
    code, output = bench.sweep("--scale", "quick", "-g", "width=10", "-g", "seed=3,2,1")
    assert code == 0, output
    assert bench.seeds("complete") == [1, 2, 3]
    table = merged(bench)
    assert table[["seed", "width", "product"]].to_numpy().tolist() == [[3, 10, 30], [2, 10, 20], [1, 10, 10]]
    assert set(table.run) == {manifest["id"] for manifest in bench.manifests("complete")}
    assert len(list(bench.out.glob("sweeps/*"))) == 1


def test_what_an_edit_made_stale_runs_again(bench):
    method, edges = bench.folder / "method.py", bench.folder / "edges.csv"
    method.write_text("GAIN = 1\n")
    edges.write_text("1,2\n")
    bench.write_notebook("import method\n")

    def sweep_says(text):
        code, output = bench.sweep("-g", "seed=1", "-p", "edges", "edges.csv")
        assert code == 0
        assert text in output

    sweep_says("Running seed=1\n")
    sweep_says("already complete")
    method.write_text("GAIN = 20\n")
    sweep_says("again: method.py changed")
    edges.write_text("1,3\n")
    sweep_says("again: what edges names changed")
    edges.write_text("1,2\n")
    sweep_says("already complete")
    for table in bench.out.glob("toy/*/tables/end.csv"):
        table.unlink()
    sweep_says("Running seed=1 again")
    assert len(bench.manifests("complete")) == 4


def test_another_machines_run_is_not_reused(bench):
    bench.sweep("-g", "seed=1")
    (path,) = bench.out.glob("toy/*/manifest.json")
    path.write_text(path.read_text().replace(bench.manifests()[0]["machine"]["id"], "elsewhere"))
    assert "again: it ran on another machine" in bench.sweep("-g", "seed=1")[1]
    assert len(merged(bench)) == 1


def test_each_kind_of_source_can_go_stale(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path))
    (tmp_path / "images").mkdir()
    (tmp_path / "read.csv").write_text("1,2\n")
    votes, parameters = catalogue()["wiki-vote"], {"edges": "images"}
    code = {"notebook": study.code_hash, "core": package_hash("core")}
    data = {
        "wiki-vote": "absent",
        "file:read.csv": sha256_of(tmp_path / "read.csv"),
        **named_inputs(parameters),
    }

    def change(new_code=(), new_data=()):
        manifest = {"code": {**code, **dict(new_code)}, "data": {**data, **dict(new_data)}}
        return what_changed(manifest, study, parameters)

    assert change() is None
    assert change(new_data={"wiki-vote": votes.sha256}) is None
    assert change({"notebook": "old"}) == "the notebook changed"
    assert change({"gnn": "old"}) == "workbench.gnn changed"
    assert change(new_data={"wiki-vote": "old"}) == "wiki-vote changed"
    (tmp_path / "images/cat.png").touch()
    assert change() == "what edges names changed"
    (tmp_path / "read.csv").unlink()
    assert change() == "read.csv changed"
    (tmp_path / "graphs").mkdir()
    (tmp_path / votes.files[0].path).write_bytes(bytes(votes.size_bytes))
    assert change() == "wiki-vote is now on this machine"


def test_two_sweeps_into_one_folder_take_turns(bench):
    processes = [bench.start("-g", "seed=1,2,3"), bench.start("-g", "seed=3,2,1")]
    assert [bench.finish(process)[0] for process in processes] == [0, 0]
    assert bench.seeds(None) == [1, 2, 3]
    spans = sorted(zip(merged(bench).began, merged(bench, "end").ended, strict=True))
    assert all(earlier[1] < later[0] for earlier, later in pairwise(spans))


@pytest.mark.slow
def test_twenty_kills_lose_no_finished_run_and_complete_no_unfinished_one(bench):
    rng, began = random.Random(0), time.monotonic()
    bench.sweep("-g", "seed=0")
    one_run_s = time.monotonic() - began
    finished = set()

    def grid(seeds):
        return "-g", f"seed={','.join(map(str, range(seeds)))}"

    for kill in range(20):
        process = bench.start(*grid(200))
        time.sleep(rng.uniform(0.1, 1.6) * one_run_s)
        family = psutil.Process(process.pid).children(recursive=True)
        assert process.poll() is None
        process.kill()
        for child in family if kill % 2 else []:  # as when the power fails
            with suppress(psutil.NoSuchProcess):
                child.kill()
        bench.finish(process)
        complete = bench.manifests("complete")
        assert finished <= {manifest["id"] for manifest in complete}
        finished = {manifest["id"] for manifest in complete}
        for run in (workbench.load_run(bench.out / "toy" / name) for name in finished):
            assert list(run.tables) == ["headline", "end", "scorecard"]
            assert json.loads((run.folder / "notebook.ipynb").read_text())["cells"][-1]["outputs"]
    assert 1 < len(finished) < len(bench.manifests())
    assert bench.sweep(*grid(len(finished) + 1))[0] == 0
    assert bench.seeds("complete") == list(range(len(finished) + 1))
    print(f"{len(finished)} runs finished; {len(bench.manifests('running'))} were cut short")
