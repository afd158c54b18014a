import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import nbformat
import pandas as pd
import pytest

import workbench
from workbench import WorkbenchError
from workbench.core import provenance
from workbench.translation import study
from workbench.translation.study import claims, setup

EXAMPLE = f"{Path(__file__).parents[2]}/examples/translation_rival.py:NextPage"
OWN_MODEL = """
import torch
from workbench import translation

class Broken(translation.Design):
    papers = ("STAR",)

    def miss(self, event):
        return [][event.page]

def build():
    return torch.nn.Bilinear(64, 64, 8), {"input1": torch.randn(9, 64), "input2": torch.randn(9, 64)}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translation")
    (folder / "net.py").write_text(OWN_MODEL)
    options = ["--scale", "smoke", "--out", "out", "-p", "model", "net.py:build"]
    options += ["-p", "gpus", "2", "-p", "training", "true", "-p", "rivals", f"{EXAMPLE},net.py:Broken"]
    command = [sys.executable, "-m", "workbench", "run", "translation", *options]
    child = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return workbench.load_run(next((folder / "out" / "translation").glob("*/manifest.json")).parent)


def test_the_manifest_hashes_the_package_and_the_users_file(run):
    assert run.manifest["status"] == "complete"
    assert run.manifest["code"]["translation"] == provenance.package_hash("translation")
    assert "file:net.py" in run.manifest["data"]


def test_the_caption_tells_the_users_model_from_the_stand_in(run):
    assert (
        run.manifest["tables"]["own_model"]["caption"] == "every design, simulated on your trace (Bilinear)"
    )
    cells = nbformat.read(Path(__file__).parents[2] / "notebooks/translation.ipynb", 4).cells
    (source,) = (cell.source for cell in cells if '"own_model"' in cell.source)
    names = {
        "run": Mock(),
        "study": Mock(),
        "setup": Mock(),
        "own": None,
        "torch": Mock(),
        "translation": Mock(),
    }
    names["model"] = "set_too_late.py:build"
    for _ in range(2):  # a cell that is run again must not take the stand-in for the user's
        exec(source, names)
        assert (
            names["run"].table.call_args.args[2] == "every design, simulated on a stand-in transformer layer"
        )


def test_only_the_simulators_own_speed_is_called_measured(run):
    kinds = {name: set(table.kind) for name, table in run.tables.items() if "kind" in table}
    assert kinds.pop("scorecard") == {"measured", "simulated"}
    assert {name for name, kind in kinds.items() if kind != {"simulated"}} == {
        "engines",
        "module_to_table",
        "long_run",
    }
    assert {"headline", "baselines", "gains", "sensitivity", "networks"} <= set(kinds)


def test_the_tlb_table_accounts_for_every_request(run):
    table = run.tables["tlbs"]
    outcomes = ["l1_hits", "l2_hits", "shared_hits", "peer_hits", "cold_walks", "other_walks"]
    assert (table[outcomes].sum(axis=1) == table.requests).all()
    assert (table.groupby("workload").cold_walks.nunique() == 1).all()
    assert (table.query("design == 'infinite'").other_walks == 0).all()
    assert (table.query("design == 'baseline'").speedup == 1).all()


def test_the_papers_tables_are_whole(run):
    headline, baselines = run.tables["headline"], run.tables["baselines"]
    assert next(iter(run.tables)) == "headline" and headline.dropna(subset="published").ours.count() == 16
    assert baselines.paper.nunique() == 6 and 0 < baselines.matched.sum() < len(baselines)
    stars = run.tables["gains"].query("design == 'star'")
    assert len(stars) == 11 and headline.set_index("design").ours["star"] == pytest.approx(
        stars.speedup.mean()
    )
    assert (run.tables["sensitivity"].ours > 0).all()
    assert run.tables["worked_examples"].ours.equals(run.tables["worked_examples"].published)


def test_rivals_have_rows_and_a_broken_one_is_marked(run):
    for name, paper in (("headline", "paper"), ("networks", "machine"), ("own_model", "machine")):
        rows = run.tables[name].set_index("design")
        assert set(rows.loc["NextPage", paper]) == {"least-TLB", "IDYLL"}
        assert (rows.loc["NextPage"].status == "ok").all()
        assert rows.loc[["Broken"]].status.str.startswith("failed: IndexError").all()
    assert "prefetched" in run.tables["headline"].query("design == 'NextPage'").counters.iloc[0]
    with pytest.raises(WorkbenchError, match="paper 'Star'"):
        study.prepare("smoke", rivals=[type("Mine", (), {"papers": ("Star",)})])


def test_the_tables_of_the_presets_hold_their_invariants(run):
    prepared, tables = study.prepare("smoke"), study.tables
    walks, placement = tables.walks(prepared.workloads), tables.placement(prepared.workloads)
    mixes = tables.mixes(tables.tenants(prepared))
    assert (tables.workloads(prepared).unpatterned_share == 0).all()
    assert set(study.sweeps.designs(prepared).sweep) == {"footprint (MB)", "page (KB)", "GPUs"}
    assert (walks.wrong_mappings == 0).all()
    invalidations = walks.query("machine == 'idyll'").groupby("design").invalidations.sum()
    assert 0 < invalidations["idyll"] < invalidations["baseline"]
    assert (placement.over_optimum >= 1).all() and placement.policy.nunique() == 5
    assert (mixes.query("design == 'baseline'").speedup == 1).all() and (mixes.worst_slowdown > 1).any()
    found = {"tlbs": tables.tlbs(prepared.kernels), "mixes": mixes, "walks": walks, "placement": placement}
    found |= {name: run.tables[name] for name in ("engines", "module_to_table", "long_run")}
    card = study.scorecard(prepared, **found)
    assert card.ours[:20].notna().all() and set(card.verdict) == {"not comparable"}
    shares = tables.time_spent(found["tlbs"], walks)[list(study.tables.TIME_PARTS)]
    assert shares.sum(axis=1).tolist() == pytest.approx([1] * len(shares), abs=1e-4)


def test_the_sweeps_show_where_a_design_helps_and_where_it_does_nothing(run):
    walks = run.tables["reach"].pivot_table("other_walks", ["loop", "footprint"], "design")
    pages, sparse, dense = (walks.loc[name] for name in ("private pages", "4 of 16 pages", "12 of 16 pages"))
    assert pages.index[pages["least-tlb"] < pages.baseline].tolist() == [5120, 6144]
    assert [sparse.index[sparse[design] == 0].max() for design in ("baseline", "star")] == [1024, 2048]
    assert dense.star.equals(dense.baseline)


def test_the_users_model_is_raced_and_its_gap_is_named(run):
    designs = run.tables["own_model"].query("status == 'ok'")
    assert {"least-TLB", "STAR", "GRIT", "Trans-FW + IDYLL + OASIS"} <= set(
        designs.design[designs.speedup > 0]
    )
    patterns = run.tables["own_model_operators"].set_index("operator").pattern
    assert patterns["_trilinear"] == "none" and "weight update" in patterns


def test_smoke_has_every_figure_and_judges_none(run):
    card = run.tables["scorecard"]
    assert set(card.verdict) == {"not comparable"}
    assert card.ours.notna().all()


def test_a_target_can_be_met_and_missed():
    tables = {
        "engines": pd.DataFrame(
            {"workload": "GPT-2", "engine": ["counting", "counting", "timing"], "million_per_s": [30, 8, 5]}
        ),
        "module_to_table": pd.DataFrame([{"workload": "GPT-2", "total_s": 61}]),
        "long_run": pd.DataFrame([{"requests": 10**9, "peak_gb": 1.5}]),
    }
    verdicts = [claim.verdict for claim in claims._targets(setup.Setup("paper", 0, True), tables)]
    assert verdicts == ["missed", "met", "missed", "met"]


def test_without_transformers_other_models_stand_in_under_their_own_names(monkeypatch, capsys):
    monkeypatch.setattr(setup.util, "find_spec", lambda name: None)
    prepared = study.prepare("quick")
    assert [*prepared.models, *prepared.further_models] == ["CNN"]
    assert "stand in" in capsys.readouterr().out


def test_a_users_trace_file_is_raced(tmp_path):
    (tmp_path / "mine.csv").write_text(
        "page,gpu,cu\n" + "".join(f"{n % 50},{n % 6},{n % 100}\n" for n in range(600))
    )
    mine = study.load_own("", str(tmp_path / "mine.csv"))
    assert (study.race(mine).modelled_ms > 0).all() and (study.on_networks({"mine": mine}).speedup > 0).all()
    with pytest.raises(WorkbenchError, match="not both"):
        study.load_own("net.py:build", "mine.csv")
    with pytest.raises(WorkbenchError, match="existing file and a function"):
        study.load_own("absent.py:build", "")


def test_the_widget_redraws():
    *controls, box = study.explorer().children
    before = box.children[0].value
    controls[1].value = 1
    assert bytes(box.children[0].value) != bytes(before)
