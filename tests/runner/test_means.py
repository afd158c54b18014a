"""A sweep's means over seeds, in the library and in the report."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import workbench
from workbench import WorkbenchError
from workbench.core.table_files import write_table
from workbench.runner.report.page import write_report

NOISE = {0: 0.0, 1: 0.4, 2: 1.1}


def make_run(out, table, **parameters):
    run = workbench.start_run("toy", parameters, out=out)
    run.table("headline", pd.DataFrame(table))
    return run.finish()


def race(out, width, seed):
    """Its rows change places from seed to seed, as they do in a table that is sorted by time."""
    rows = [
        {"wins": 7 * seed + n, "method": method, "batch": batch, "time_ms": width * batch + n + NOISE[seed]}
        | {"low": 0.0, "verdict": f"v{seed}{n}", "kind": "measured"}
        for n, method in enumerate(["ours", "theirs"])
        for batch in (1, 8)
    ]
    return make_run(out, rows[:: -1 if seed else 1], width=width, seed=seed)


@pytest.fixture
def folders(tmp_path):
    return [race(tmp_path, width, seed) for width in (2, 32) for seed in NOISE]


def test_means_and_intervals_are_students(folders):
    means = workbench.load_sweep(folders).means()
    assert list(means.columns) == [
        "width",
        "method",
        "batch",
        "verdict",
        "kind",
        "quantity",
        "mean",
        "low",
        "high",
        "seeds",
    ]
    assert set(means.quantity) == {"wins", "time_ms"} and set(means.seeds) == {3} and len(means) == 16
    row = means.query("width == 32 and method == 'theirs' and batch == 8 and quantity == 'time_ms'").iloc[0]
    values = 257 + np.array(list(NOISE.values()))
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_the_plot_and_the_latex_show_those_intervals(folders):
    sweep = workbench.load_sweep(folders)
    (axes,) = sweep.plot(columns="time_ms").axes
    assert (axes.get_xlabel(), len(axes.containers)) == ("width", 4)
    first = sweep.means(columns="time_ms").query("method == 'ours' and batch == 1")
    bars = axes.containers[0].lines[2][0].get_segments()
    assert np.array(bars)[:, :, 1] == pytest.approx(first[["low", "high"]].to_numpy())
    assert r"2 & ours & 1 & $2.5 \pm 1.4$" in sweep.latex(columns=["time_ms"])


def test_machines_are_never_pooled_and_a_repeat_counts_once(tmp_path):
    folders = [make_run(tmp_path, {"x": [1.5]}, seed=seed) for seed in (0, 0, 1)]
    manifest = json.loads((folders[2] / "manifest.json").read_text())
    manifest["machine"]["id"] = "other"
    (folders[2] / "manifest.json").write_text(json.dumps(manifest))
    means = workbench.load_sweep(folders).means()
    assert means.seeds.tolist() == [1, 1] and means.low.isna().all() and "other" in set(means.machine)


def test_a_runs_own_seeds_count_as_one_and_a_gap_is_not_averaged(tmp_path):
    tables = [{"seed": [0, 1], "x": [1.0, 3.0]}, {"seed": [2], "x": [6.0]}, {"seed": [3], "x": [np.nan]}]
    sweep = workbench.load_sweep([make_run(tmp_path, table, seed=n) for n, table in enumerate(tables)])
    assert sweep.means()[["mean", "seeds"]].values.tolist() == [[4, 2]]
    assert sweep.plot().axes


def test_rows_with_no_names_are_matched_by_place(tmp_path):
    sweep = workbench.load_sweep([make_run(tmp_path, {"x": [n, 10.0 + n]}, seed=n) for n in (0, 1)])
    assert sweep.means()[["row", "mean"]].values.tolist() == [[1, 0.5], [2, 10.5]]


def test_a_missing_row_or_figure_shifts_no_other_and_shows_in_the_count(tmp_path):
    tables = [{"batch": [1, 8, 64], "x": [1.5, 8.5, 64.5], "y": 2.5}, {"batch": [1, 64], "x": [2.5, 65.5]}]
    sweep = workbench.load_sweep([make_run(tmp_path, table, seed=n) for n, table in enumerate(tables)])
    means = sweep.means(columns="x")[["batch", "mean", "seeds"]]
    assert means.values.tolist() == [[1, 2, 2], [8, 8.5, 1], [64, 65, 2]]
    assert "64 & 1 to 2 &" in sweep.latex()
    with pytest.raises(WorkbenchError, match="differ in length"):
        sweep.means(by=[])


def test_a_parameter_that_is_also_a_column_can_be_plotted(tmp_path):
    folders = [make_run(tmp_path, {"share": [n - 0.5], "x": [n]}, share=n, seed=0) for n in (1, 2)]
    assert list(workbench.load_sweep(folders).plot(across="share").axes[0].get_xticks()) == [1, 2]


def test_a_seed_that_failed_its_check_shows_and_a_constant_is_not_drawn(tmp_path):
    tables = [{"published": 2.0, "x": [1.0 + seed], "passes": seed != 1} for seed in range(3)]
    sweep = workbench.load_sweep([make_run(tmp_path, table, seed=n) for n, table in enumerate(tables)])
    assert set(sweep.means().passes) == {"True (2 of 3); False (1 of 3)"}
    assert len(sweep.plot().axes) == 1


def test_the_report_also_compares_and_averages_the_users_own_table(tmp_path):
    ids = []
    for delta in ("1h", "1d"):
        run = workbench.start_run("toy", {"delta": delta, "seed": 0}, out=tmp_path)
        run.table("headline", pd.DataFrame({"delta": ["4w"], "x": [1.5]}))
        run.table("own_edges", pd.DataFrame({"count": [len(ids) + 7]}))
        ids.append(run.finish().name)
    merged = pd.DataFrame({"run": ids, "machine": "m", "x": 1.5})
    write_table(tmp_path, "sweeps/toy-1/headline.csv", merged)
    exports = write_report(tmp_path).page.with_name("exports")
    assert sorted(pd.read_csv(exports / "toy/compared_own_edges.csv")["count"]) == [7, 8]
    assert pd.read_csv(exports / "sweeps/toy-1/means_own_edges.csv")["mean"].tolist() == [7, 8]
    assert set(pd.read_csv(exports / "sweeps/toy-1/means.csv").delta) == {"4w"}


def test_bad_requests_name_their_cause(folders, tmp_path):
    sweep = workbench.load_sweep(folders)
    for call, cause in [
        (lambda: sweep.means("headlin"), "Did you mean 'headline'"),
        (lambda: sweep.means(columns="time"), "Did you mean 'time_ms'"),
        (lambda: sweep.means(columns="verdict"), "has no mean"),
        (lambda: sweep.plot(across="depth"), "Unknown swept parameter"),
        (lambda: workbench.load_sweep(tmp_path), "holds no sweep"),
        (lambda: workbench.load_sweep([]), "of one study"),
        (lambda: workbench.load_sweep([tmp_path]), "cannot enter the sweep"),
        (lambda: workbench.load_sweep(folders, over="trial"), "Unknown parameter"),
    ]:
        with pytest.raises(WorkbenchError, match=cause):
            call()


def test_the_commands_sweep_opens_and_has_a_section_in_the_report(bench):
    for seeds in ("1", "1,2"):  # the second extends the first
        assert bench.sweep("-g", f"seed={seeds}", "-p", "width", "3")[0] == 0
    means = workbench.load_sweep(bench.out).means(columns="product")
    assert means[["mean", "seeds"]].values.tolist() == [[4.5, 2]]
    for _ in range(2):  # its own exports are no sweep
        report = write_report(bench.out)
    assert report.passed_over == {}
    assert "seed=1 | 2" in report.page.read_text(encoding="utf-8")
    (folder,) = (bench.out / "exports/sweeps").iterdir()
    assert sorted(path.suffix for path in folder.glob("means.*")) == [".csv", ".pdf", ".png", ".tex"]
