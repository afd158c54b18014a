from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.nn import GCNConv

from workbench import WorkbenchError, gnn
from workbench.gnn import study
from workbench.gnn.cost_model import ANALYTIC
from workbench.gnn.study import figures, implementations, paper_grid, ratios, setup, tables

OWN_MODEL = """
import torch
from torch_geometric.nn import GAT

def build():
    return GAT(6, 8, 2, v2=False), (torch.randn(30, 6), torch.randint(30, (2, 90)))
"""


BAD_RIVALS = """
def raises(layer):
    raise ValueError("no such kernel")

def doubles(layer):
    return lambda x, edges: 2 * layer(x, edges)
"""
EXAMPLE = Path(__file__).parents[2] / "examples/gnn_rival.py"


@pytest.fixture(scope="module")
def run(smoke_run):
    files = {
        "net.py": OWN_MODEL,
        "bad.py": BAD_RIVALS,
        "my edges.csv": "".join(f"n{i},n{(7 * i + 1) % 50}\n" for i in range(50)),
    }
    rivals = [f"{EXAMPLE}:rule_of_thumb", "bad.py:raises", "bad.py:doubles"]
    return smoke_run(
        "gnn", files, graph="my edges.csv", model="net.py:build", rivals=rivals, widths=[[8, 16]]
    )


@pytest.fixture(scope="module")
def tiny():
    """One graph and one pair of widths, with no calibration."""
    graphs = [setup._load("powerlaw-200-6", 0)]
    scale = replace(setup._SCALES["smoke"], widths=((8, 4),))
    return setup.Setup(scale, 0, graphs, [], graphs, ANALYTIC, pd.DataFrame())


@pytest.mark.parametrize("table", ["headline", "speedups", "table_iv", "mini_batches", "epochs"])
def test_rivals_enter_the_tables_and_bad_ones_are_marked(run, table):
    rows = run.tables[table]
    figure = rows.over_best_rival if table == "headline" else rows.speedup
    assert rows.method.value_counts().nunique() == 1
    assert set(zip(rows.method, rows.status.str.partition(":")[0], figure > 0, strict=True)) == {
        ("ours", "ok", True),
        ("rule_of_thumb", "ok", True),
        ("raises", "failed", False),
        ("doubles", "wrong", False),
    }


def test_a_rivals_selector_enters_table_vi(run):
    by_selector = run.tables["table_vi"].set_index(["selector", "layer"]).speedup
    assert by_selector["rule_of_thumb"]["GCN"] == by_selector["smaller width"]["GCN"]  # the same pick here
    assert "rule_of_thumb_pct" in run.tables["regret"] and "doubles" not in by_selector


def remembers(layer):
    answers = []
    return lambda x, edges: answers[0] if answers else answers.append(layer(x, edges)) or answers[0]


def remembers_by_address(layer):
    answers = {}
    return lambda x, edges: answers.setdefault(x.data_ptr(), layer(x, edges))


def after_calls(spoil):
    def method(layer):
        calls = []

        def call(x, edges):
            calls.append(out := layer(x, edges))
            if len(calls) == 2:
                spoil(x, edges)
            return out

        return call

    return method


def halves_gradients(layer):
    layer.lin.weight.register_hook(lambda grad: grad / 2)
    return layer


def one_thread_more(layer):
    torch.manual_seed(5)
    torch.set_num_threads(torch.get_num_threads() + 1)
    return layer


def gcn_times(chosen, monkeypatch):
    monkeypatch.setattr(
        "workbench.gnn.study.layer_speed.cells", lambda _: [implementations.Cell("GCN", chosen.grid[0], 8, 4)]
    )
    torch.manual_seed(0)
    return study.time_layers(chosen), torch.get_rng_state()


@pytest.mark.parametrize(
    ("method", "mode", "status"),
    [
        (remembers, "inference", "wrong: on other features"),
        (remembers_by_address, "inference", "wrong: on other features"),
        (after_calls(lambda x, _: x.detach().zero_()), "inference", "wrong: 'mine' changed its inputs"),
        (after_calls(lambda _, edges: edges.zero_()), "inference", "wrong: 'mine' changed its inputs"),
        (halves_gradients, "training", "wrong: a parameter's gradient"),
        (lambda layer: None, "inference", "wrong: it returned a NoneType"),
        (lambda layer: lambda x, edges: "fast", "inference", "wrong"),
        (one_thread_more, "inference", "wrong: it changed torch's number of threads"),
        (lambda layer: gnn.optimize(layer, selector=lambda *_: "best"), "inference", "failed"),
    ],
)
def test_a_rival_cannot_cheat_or_touch_another_method(tiny, monkeypatch, method, mode, status):
    threads, (alone, random_state) = torch.get_num_threads(), gcn_times(tiny, monkeypatch)
    times, after = gcn_times(
        replace(tiny, rivals={"mine": method, "plain": lambda layer: layer}), monkeypatch
    )
    statuses = tables.headline(times).set_index(["method", "mode"]).status
    assert statuses["mine", mode].startswith(status)
    assert set(statuses[["ours", "plain"]]) == {"ok"}
    assert ratios.of_method(times).name.tolist() == alone.name.tolist()
    assert torch.equal(after, random_state) and torch.get_num_threads() == threads


def test_a_rival_is_never_the_baseline_and_changes_no_verdict(tiny):
    def times(method, **labels):
        times_ms = {"ours": 1, "PyG default": 3} | ({} if method == "ours" else {method: 0.01})
        cell = {
            "graph": tiny.grid[0].name,
            "input": "generated",
            "widths": "8->4",
            **labels,
            "method": method,
        }
        return [cell | {"name": n, "median_ms": ms, "samples_ms": [ms] * 7} for n, ms in times_ms.items()]

    def table(*methods):
        cases = [{"layer": layer, "mode": mode} for layer in setup.LAYERS for mode in setup.MODES]
        return pd.DataFrame(r for c in cases for m in methods for r in times(m, **c, features="dense"))

    compositions = study.time_compositions(tiny)
    memory = pd.DataFrame([{"nodes": 1, "edges": 1, "attention_dropout": 0, "peak_gb": 1}])
    cards = [
        study.scorecard(tiny, t, compositions, t, t, memory) for t in (table("ours"), table("ours", "PyG2"))
    ]
    pd.testing.assert_frame_equal(*cards)
    cells = tables.speedups(table("ours", "PyG2"))
    assert cells.set_index("method").loc["PyG2"].iloc[0][["speedup", "over_ours"]].tolist() == [300, 100]
    assert "GCN: PyG2" in [
        label.get_text() for label in figures.plot_headline(cells).axes[0].get_yticklabels()
    ]


def test_the_caption_names_what_was_timed(tiny, tmp_path, messy_edges):
    (tmp_path / "net.py").write_text(OWN_MODEL)
    location, pair = f"{tmp_path}/net.py:build", (GCNConv(4, 4), (torch.randn(40, 4), messy_edges()))
    for model, name, kind in (
        ("", "an example GraphSAGE on powerlaw-200-6", "SAGEConv"),
        (location, location, "GATConv"),
        (pair, "your GCNConv", "GCNConv"),
    ):
        own = study.time_own_model(model, tiny)
        assert (own.name, own.choices.type[0]) == (name, kind)
    with pytest.raises(WorkbenchError, match="existing file"):
        study.time_own_model(5, tiny)


def test_runs_with_different_seeds_train_from_different_ones(tiny):
    seeds = [replace(tiny, scale=setup._SCALES["paper"], seed=seed).training_seeds for seed in range(3)]
    assert [list(each) for each in seeds] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_every_layer_is_timed_and_agrees_with_its_rivals(run):
    assert run.manifest["status"] == "complete"
    assert set(run.tables["headline"].layer) == set(setup.LAYERS)
    times = run.tables["layer_times"].query("status == 'ok'")
    assert {"ours", "PyG default", "PyG CSR"} <= set(times.name)
    assert ("DGL" in set(times.name)) == bool(implementations.installed_dgl())
    assert (times[times["mode"] == "inference"].error <= 1e-4).all() and (times.median_ms > 0).all()


def test_the_users_graph_and_model_are_used(run):
    own = run.tables["inputs"].set_index("graph").loc["my edges.csv"]
    assert (own.nodes, own.input) == (50, "real")
    assert set(run.tables["own_model"].model) == {"net.py:build"}
    assert run.tables["own_model_layers"][["type", "rewritten"]].values.tolist() == [["GATConv", True]] * 2


def test_published_figures_stand_apart_and_a_smoke_run_claims_nothing(run):
    assert set(run.tables["table_iii"].kind) == {"measured", "published"}
    assert run.tables["table_vi"].set_index(["layer", "selector"]).published["GCN", "optimal"] == 1.98
    assert set(run.tables["scorecard"].verdict) == {"not comparable"}
    assert (run.tables["regret"].filter(like="_pct") >= 0).all(axis=None)


def test_training_reaches_pygs_loss(run):
    np.testing.assert_allclose(run.tables["accuracy"].ours_loss, run.tables["accuracy"].pyg_loss, rtol=1e-3)


def test_speedups_are_over_the_fastest_rival_of_each_cell():
    def cell(graph, **times_ms):
        return [
            {"graph": graph, "name": name, "median_ms": ms, "samples_ms": [ms] * 7}
            for name, ms in times_ms.items()
        ]

    times = pd.DataFrame(cell("a", ours=1, PyG=8, DGL=2) + cell("b", ours=1, PyG=8, DGL=50))
    assert tables.speedups(times)[["best_rival", "speedup"]].values.tolist() == [["DGL", 2], ["PyG", 8]]
    assert tables.overall_speedup(times) == pytest.approx((4, 4, 4))
    assert np.isnan(ratios.geomean_interval([np.ones(3)])[1])


def test_the_check_for_kinks_passes_a_stray_row_and_no_wrong_gradient():
    check, out, grad = implementations.check_for("GAT", "training"), torch.ones(3), torch.randn(10_000, 8)
    stray = grad.clone()
    stray[5] += 0.1
    assert check((out, stray), (out, grad))
    assert not check((out, 1.001 * grad), (out, grad)) and not check((1.001 * out, grad), (out, grad))


def test_a_graph_that_the_user_named_is_never_replaced(monkeypatch):
    monkeypatch.delenv("WORKBENCH_DATA", raising=False)
    assert "stands in for cora" in setup._load_or_stand_in("cora", 0).note
    with pytest.raises(WorkbenchError, match="cora"):
        study.prepare("quick", graph="cora")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"scale": "huge"}, "scale"),
        ({"widths": [32, 64]}, "pairs"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**40}, "seed"),
        ({"graph": 7}, "graph"),
        ({"rivals": "no.py:f"}, "rival"),
        ({"rivals": {"ours": print}}, "rename"),
    ],
)
def test_bad_parameters(options, cause):
    with pytest.raises(WorkbenchError, match=cause):
        study.prepare(**options)


def test_bad_models(tmp_path):
    (tmp_path / "net.py").write_text("def build():\n    return 3\n")
    for location, cause in (
        ("net.py", "existing file"),
        ("net.py:make", "no function"),
        ("net.py:build", "return"),
    ):
        with pytest.raises(WorkbenchError, match=cause):
            study.load_model(str(tmp_path / location))


def test_timing_leaves_the_model_in_its_mode(messy_edges):
    model = GCNConv(4, 4)
    times, choices = study.race(model, (torch.randn(40, 4), messy_edges()))
    assert model.training and list(times.name) == ["original", "optimized"] and choices.rewritten.all()


def test_the_widget_redraws():
    *controls, box = study.explorer(SimpleNamespace(cost_model=ANALYTIC)).children
    picture = box.children[0]
    pictures = set()
    for layer in controls[0].options:
        controls[0].value = layer
        pictures.add(bytes(picture.value))
    assert len(pictures) == 6 and all(png.startswith(b"\x89PNG") for png in pictures)


def test_the_papers_figure_leaves_out_our_folding(run):
    assert set(run.tables["sources_of_gain"].query("layer == 'GAT'").choice_on_torch) <= {
        "reuse",
        "recompute",
    }


def test_traced_layers_and_convolutions_are_tabled(run):
    times = run.tables["traced_times"].query("method == 'ours'")
    assert {"ours", "PyG default", "PyG prepared"} <= set(times.name) and len(set(times.layer)) == 2
    rows = run.tables["convolutions"].set_index("convolution")
    assert rows.outcome[["CuGraphSAGEConv", "WLConv"]].tolist() == ["not run", "left alone"]
    assert rows.loc["LGConv", ["output_error", "gradient_error"]].max() <= 1e-4


@pytest.mark.slow
def test_every_rival_of_every_traced_layer_agrees(tiny):
    scale = replace(tiny.scale, traced_layers=setup.TRACED_LAYERS, memory_layers=("GINE",))
    cells = tables.speedups(study.time_traced_layers(replace(tiny, scale=scale)))
    assert cells.groupby("layer").size().to_dict() == dict.fromkeys(setup.TRACED_LAYERS, 2)
    assert study.traced_peak_memory(replace(tiny, scale=scale)).share_of_pyg[0] > 0


@pytest.mark.skipif(
    not implementations.installed_dgl(), reason="DGL has no wheel for this Python or platform"
)
def test_the_papers_grid_has_its_candidates_and_none_of_ours(run):
    names = run.tables["paper_grid_times"].groupby("layer").name.agg(set)
    assert names["GAT"] == {"DGL", "reuse", "recompute"} and len(names["GCN"]) == 5
    cells = run.tables["paper_cells"]
    assert (cells.optimal >= cells.speedup).all() and cells.family.nunique() == 5


def test_the_papers_grid_is_as_large_as_promised_and_favours_no_widths():
    cells = paper_grid.grid(SimpleNamespace(scale=setup._SCALES["paper"])).query("is_largest")
    assert {"mycielski-15", "road-1000000"} <= set(cells.graph)
    assert set(cells.groupby(["width_in", "width_out"]).size()) == {5}
    assert (cells.width_in < cells.width_out).sum() == (cells.width_in > cells.width_out).sum() == 15


def test_table_vi_from_times_worked_by_hand():
    def cell(layer, family, widths, first_ms, second_ms, is_largest=True):
        labels = {"layer": layer, "widths": widths, "family": family, "is_largest": is_largest}
        return [
            {
                **labels,
                "name": name,
                "median_ms": ms,
                "samples_ms": [ms] * 3,
                "picked_by_learned": name == "a",
            }
            | dict.fromkeys(("picked_by_analytic", "picked_by_smaller_width"), name == "b")
            for name, ms in (("DGL", 8), ("a", first_ms), ("b", second_ms))
        ]

    cases = [("x", "1->2", 1, 8), ("y", "1->2", 8, 4), ("x", "2->1", 8, 4), ("y", "2->1", 8, 4)]
    times = pd.DataFrame(
        row
        for layer in setup.PAPER_LAYERS
        for case in [*cases, ("x", "1->2", 99, 1, False)]
        for row in cell(layer, *case)
    )
    speedups = study.paper_selectors(times).query("layer == 'GAT'").set_index("selector").speedup ** 4
    wanted = {
        "optimal": 64,
        "learned": 8,
        "analytic": 8,
        "widths only": 32,
        "graph only": 32,
        "system only": 8,
    }
    assert speedups[list(wanted)].to_dict() == pytest.approx(wanted)
