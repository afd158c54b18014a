from dataclasses import replace
from pathlib import Path

import pytest

import workbench
from workbench import motifs
from workbench.motifs import study
from workbench.motifs.sampling import PILOT, Draws, Goal
from workbench.motifs.study import accuracy, setup, three_edges

OWN_EDGES = "x;Ann;Bob;28.02.2024\nx;Bob;Cy;29.02.2024\nx;Cy;Ann;01.03.2024\nx;Cy;Ann;02.03.2024\n"


BAD_RIVALS = """
from workbench import motifs

def vandal(graph, motif, delta, seed, samples, rel_error):
    graph.num_edges = 0
    graph.ticks[:] = 0

def off_by_one(graph, motif, delta):
    return motifs.count(graph, motif, delta) + 1
"""
EXAMPLE = Path(__file__).parents[2] / "examples/motifs_rival.py"


@pytest.fixture(scope="module")
def run(smoke_run):
    files = {"my edges.csv": OWN_EDGES, "bad.py": BAD_RIVALS}
    rivals = f"{EXAMPLE}:block_sampling,bad.py:vandal,bad.py:off_by_one"
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("WORKBENCH_DATA", raising=False)
        return smoke_run("motifs", files, edges="my edges.csv", columns="1,2,3", delta="2d", rivals=rivals)


@pytest.fixture(scope="module")
def smoke():
    return study.prepare("smoke")


def test_the_headline_is_against_the_best_exact_method(run):
    rows = run.tables["headline"].query("method == 'tilted'")
    assert rows.converged.all() and (rows.error_pct.fillna(0) < 2).all() and rows.counted_exactly.any()
    assert ((rows.lowest <= rows.speedup) & (rows.speedup <= rows.highest)).all()
    assert run.tables["headline"].query("method == 'off_by_one'").status.str.startswith("wrong").all()


def test_the_papers_errors_are_judged_at_their_size_alone(run):
    def verdicts(**sizes):
        runs = run.tables["paper_size"].assign(**sizes)
        runs["error_pct"] = runs.method.map({"teacups": 4.5, "timest": 6, "presto-a": 9, "presto-e": 5})
        tables = (run.tables[name] for name in ("race", "one_percent", "paper_runs", "coverage", "largest"))
        return study.scorecard(*tables, at_paper_size=runs).verdict.tolist()[2:5]

    assert verdicts(edges=8e6, samples=1e8) == ["met", "met", "missed"]
    assert verdicts(edges=8e6, samples=1e7) == verdicts(edges=1e6, samples=1e8) == ["not comparable"] * 3


def test_the_race_counts_every_match(run, bursts):
    ours = run.tables["race"].iloc[0]
    assert ours.matches == motifs.count(bursts, ours.motif, ours.delta) > 0
    assert ours.method == "tilted" and ours.converged and ours.sampling_error_pct < 5
    assert ours.low <= ours.speedup <= ours.high
    assert ours.speedup == pytest.approx(ours.backtracking_s / ours.sampling_s)
    assert run.tables["one_percent"].error_pct[0] < 2


def test_rivals_stand_in_the_tables_that_they_can_enter(run):
    def statuses(table):
        rows = run.tables[table].query("method not in @setup.STOCK")
        return {(row.method, row.status.partition(":")[0]) for row in rows.itertuples()}

    example, vandal, counter = ("block_sampling", "ok"), ("vandal", "failed"), ("off_by_one", "wrong")
    for table in ("race", "one_percent", "paper_runs", "paper_size"):
        assert statuses(table) == {example, vandal, counter}
    assert statuses("growth_window") >= {example, vandal}
    assert statuses("coverage") == {example, vandal}
    assert statuses("error_curve") == {vandal}
    assert run.tables["three_edge_times"].status.iloc[-1].startswith("wrong")

    rows = run.tables["race"].set_index("method")
    assert rows.sampling_error_pct["block_sampling"] < 5 and rows.equal_time_s["block_sampling"] > 0
    assert rows.status["off_by_one"] == "wrong: it counts 2,642, and there are 2,641 matches"
    assert rows.speedup[["vandal", "off_by_one"]].isna().all()
    labels = [
        text.get_text() for text in study.figures.plot_paper_table(run.tables["paper_table"]).legends[0].texts
    ]
    assert {"block_sampling", "vandal (failed)", "off_by_one (wrong)"} < set(labels)


def test_rivals_change_no_verdict_or_figure_of_ours(run):
    tables = [run.tables[name] for name in ("race", "one_percent", "paper_runs", "coverage")]
    alone = [table[table.method.isin(setup.STOCK)] for table in tables]
    assert study.scorecard(*tables, run.tables["largest"]).equals(
        study.scorecard(*alone, run.tables["largest"])
    )


def test_a_rival_gets_our_seeds_and_samples(smoke):
    def again(graph, motif, delta, seed, samples):
        return motifs.estimate(graph, motif, delta, seed=seed, samples=samples, method="teacups")

    small = replace(smoke, seed=3, scale=replace(smoke.scale, samples=3000), rivals={"again": again})
    curve = study.error_against_samples(small).set_index(["method", "samples"])
    assert curve.loc["again"].equals(curve.loc["teacups"])


def test_a_rival_does_not_grade_itself(smoke):
    def boaster(graph, motif, delta, seed):
        return (5000.0 + seed,) * 3

    rivals = {"boaster": boaster, "constant": lambda graph, motif, delta, seed: 42.0}
    judge, case = replace(smoke, rivals=rivals), smoke.scale.one_percent
    runs, status = judge.runs(case, "boaster", 0.05, range(7))
    assert status == "ok" and [run.converged for run in runs] == [False] * 7
    assert judge.runs(case, "constant", 0.05, range(7)) == (
        [],
        "wrong: it gives 42 on every seed, and there are 2,641 matches",
    )


@pytest.mark.parametrize(
    ("rivals", "message"),
    [
        ({"presto_a": lambda graph, motif, delta: 0}, "named 'presto_a'"),
        ([lambda graph: 0], r"must take \(graph, motif, delta\)"),
        ("nowhere.py:f", "existing file"),
    ],
)
def test_a_bad_rival_is_refused_before_any_experiment(rivals, message):
    with pytest.raises(workbench.WorkbenchError, match=message):
        study.prepare("smoke", rivals=rivals)


def test_sweep_points_share_no_seed(smoke, monkeypatch):
    seen, real = {0: set(), 1: set()}, Draws.__init__
    scale = replace(smoke.scale, samples=200, windows=("1h",), ablations=smoke.scale.ablations[:1])
    for seed, used in seen.items():
        monkeypatch.setattr(Draws, "__init__", lambda *given, used=used: used.add(given[2]) or real(*given))
        for experiment in (study.error_against_samples, study.ablate_constraints, study.grow_window):
            experiment(replace(smoke, scale=scale, seed=seed))
    assert seen[0] & seen[1] == {PILOT}


def test_the_papers_table_has_every_method(run):
    runs = run.tables["paper_runs"]
    assert set(runs.method) > {"exact trees", "backtracking", *study.tables.SAMPLERS}
    assert runs[runs.method == "tilted"].error_pct.max() < 25
    assert list(run.tables["paper_table"].motif) == ["M3-0", "M4-1"]
    assert set(run.tables["published"].kind) == {"published"}


def test_errors_fall_and_intervals_hold(run):
    curve = run.tables["error_curve"].query("method == 'tilted'").rms_error_pct
    assert curve.iloc[-1] < curve.iloc[0] / 3
    as_users_run_it = run.tables["coverage"].iloc[0]
    assert as_users_run_it.trusted_pct == 100 and as_users_run_it.held_of_trusted_pct >= 80


def test_each_ablation_does_what_it_says(run):
    assert len(run.tables["trees"]) == 18 and run.tables["trees"].picked_by_authors.sum() == 2
    steps = run.tables["constraints"].set_index(["motif", "design"])
    assert steps.total_weight["M4-1", "+ distinct ends"] < steps.total_weight["M4-1", "order and delta"]
    assert steps.hit_pct["M4-1", "+ tilt"] > 3 * steps.hit_pct["M4-1", "+ windows (TIMEST)"]
    assert steps.hit_pct["path6", "+ windows (TIMEST)"] > steps.hit_pct["path6", "+ sorted twins"]


def test_growth_compares_equal_counts(run):
    for name in ("growth_edges", "growth_window"):
        counts = (
            run.tables[name].query("finished and method in @setup.STOCK").groupby(["graph", "delta"])["count"]
        )
        assert len(counts) == 2 and (counts.max() / counts.min() < 1.1).all()
    (largest,) = run.tables["largest"].itertuples()
    assert largest.converged and 0.05 < largest.peak_gb < 2


def test_the_36_motifs(run, bursts):
    counts = run.tables["three_edge_counts"].set_index("motif").matches
    assert counts.index.is_unique and len(counts) == 36
    assert counts["01 12 20"] == motifs.count(bursts, "01 12 20", "1h")


def test_raphtory_agrees_on_all_36(dense):
    pytest.importorskip("raphtory")
    assert three_edges._raphtory(dense)() == [motifs.count(dense, m, 3600) for m in three_edges._GRID]


def test_the_users_own_edges_are_counted(run):
    (own,) = run.tables["own_edges"].itertuples()
    assert (own.graph, own.input, own.edges, own.result) == ("my edges.csv", "real", 4, "1 (exact)")
    assert run.manifest["tables"]["own_edges"]["caption"] == "01 12 20 in my edges.csv (real)"
    assert "file:my edges.csv" in run.manifest["data"]


def test_a_smoke_run_claims_nothing(run):
    assert set(run.tables["scorecard"].verdict) == {"not comparable"}


@pytest.mark.parametrize(("factor", "verdict"), [(1, "met"), (10, "missed")])
def test_verdicts_follow_the_figures(run, factor, verdict):
    tables, real = run.tables, {"graph": "email-eu-core", "input": "real", "delta": "4w"}
    errors = {"sampling_error_pct": 2 * factor, "presto_a_error_pct": 9, "presto_e_error_pct": 50}
    speedup = {"speedup": 150 / factor, "low": 120 / factor, "high": 180 / factor}
    shares = {"trusted_pct": 90 / factor, "held_of_trusted_pct": 95 / factor}
    card = study.scorecard(
        tables["race"].assign(
            backtracking_s=70, graph="email-eu-core", input="real", delta="7d", **speedup, **errors
        ),
        tables["one_percent"].assign(seconds=30 * factor, **real),
        tables["paper_runs"],
        tables["coverage"].assign(seeds=200, **shares, **real),
        tables["largest"].assign(edges=50_000_000, total_s=100 * factor, peak_gb=4 * factor),
    )
    assert list(card[card.origin == "target"].verdict) == [verdict] * 7


def test_coverage_measures_what_estimate_returns(smoke):
    case, goal = smoke.scale.heavy_tailed, Goal(0.05)
    measured, _ = accuracy._draw(accuracy._sampler(smoke, case, "tilted", goal), "tilted", goal, seed=5)
    result = smoke.estimate(case, 0.05, seed=5)
    assert replace(measured, seconds=0) == replace(result, seconds=0)


def test_generated_graphs_stand_in_for_missing_data(monkeypatch, capsys):
    monkeypatch.delenv("WORKBENCH_DATA", raising=False)
    inputs = study.tables.inputs(study.prepare("quick"))
    assert list(inputs.input) == ["generated"] * 2
    assert "stands in for email-eu-core" in inputs.note[0]
    assert "workbench data fetch collegemsg" in capsys.readouterr().err
    with pytest.raises(workbench.WorkbenchError, match="not on this machine"):
        motifs.load_graph(setup.COLLEGE)  # named by the user, so never replaced


def test_the_widget_redraws_and_reports_a_bad_motif(bursts):
    motif, window, box = study.explorer(bursts).children
    message = box.children[1]
    first = bytes(box.children[0].value)
    window.value = "1h"
    assert bytes(box.children[0].value) != first
    motif.value = "01 23"
    assert "disconnected" in message.value
    motif.value = "ab bc"
    assert message.value == ""
