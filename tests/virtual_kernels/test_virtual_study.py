import math
import os
import re
import signal
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch

from workbench import WorkbenchError, virtual_kernels
from workbench.ranks.claims import byte_target
from workbench.virtual_kernels import study
from workbench.virtual_kernels.study import claims, figures, slowing, tables, timed_tables

EXAMPLE = Path(__file__).parents[2] / "examples" / "virtual_kernels_rival.py"
BAD_RIVALS = """
def no_cut(kernel, speeds, room):
    raise ValueError("mine")

def bad_axis(kernel, speeds, room):
    return [("rows", speeds)]
"""

OWN_MODELS = """
import torch
from torch import nn
import math

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.gate, self.head = nn.Linear(6, 30), nn.Linear(6, 30), nn.Linear(30, 3)

    def forward(self, x):
        return self.head(self.value(x) * self.gate(x).sigmoid()).tril(9)

def by_keyword():
    return Gated(), {"x": torch.randn(9, 6)}
"""


@pytest.fixture(scope="module")
def run(smoke_run):
    rivals = ["bad.py:no_cut", "bad.py:bad_axis", f"{EXAMPLE}:by_batch"]
    files = {"net.py": OWN_MODELS, "bad.py": BAD_RIVALS}
    return smoke_run("virtual_kernels", files, model="net.py:by_keyword", rivals=rivals)


@pytest.fixture(scope="module")
def virtual(run):
    """The tables without the rivals' rows."""
    return {
        name: table[~table.is_rival] if "is_rival" in table else table for name, table in run.tables.items()
    }


@pytest.mark.parametrize("name", ["headline", "slow_rank", "dtensor", "own_model"])
def test_rivals_enter_the_tables_and_bad_ones_are_marked(run, virtual, name):
    rows = run.tables[name].query("is_rival")
    statuses = set(zip(rows.name, rows.status.str.partition(":")[0], strict=True))
    assert statuses == {("by_batch", "ok"), ("no_cut", "failed"), ("bad_axis", "wrong")}
    assert (rows.query("name == 'by_batch'").error < 1e-4).all() and set(virtual[name].status) == {"ok"}


def test_rivals_enter_the_figures_and_change_no_verdict(run, virtual):
    for axes in (
        figures.plot_speed(run.tables["headline"]).axes[0],
        figures.plot_slow_rank(run.tables["slow_rank"]).axes[0],
    ):
        assert "by_batch" in [one.get_text() for one in axes.get_legend().texts]
        assert {one.get_text() for one in axes.texts} == {"no_cut: failed", "bad_axis: wrong"}
    setup, names = study.prepare("smoke"), ("headline", "slow_rank", "correctness")
    cards = (study.scorecard(setup, *(found[name] for name in names)) for found in (run.tables, virtual))
    pd.testing.assert_frame_equal(*cards)


def test_the_ranks_stand_against_the_fastest_of_two_threads_and_dtensor(virtual):
    rows = virtual["headline"].query("workload == 'MLP of width 128, batch 8'").set_index("name")
    rivals = rows.median_ms[["eager, 2 threads", "DTensor, by batch", "DTensor, column then row"]]
    assert set(rows.best_rival) == {rivals.idxmin()} and rivals.notna().all()
    assert list(rows.over_best_rival) == pytest.approx(list(rivals.min() / rows.median_ms))


def test_a_rivals_ranks_are_slowed_alike_and_fail_alone(two):
    def fatal(kernel, speeds, room):
        os.kill(setup.rival_ranks["fatal"].pids[1], signal.SIGKILL)
        return [(None, [1, 1])]

    setup = study.prepare("smoke", rivals=[fatal])
    pools = [setup.ranks, *setup.rival_ranks.values()]
    with slowing.spinning(pools):
        assert [pool.run(lambda rank: rank.slowdown) for pool in pools] == [[1, 2], [1, 2]]
    pids, (table, _) = setup.ranks.pids, study.own_model(setup)
    assert "rank 1 died" in table.status.iloc[-1] and set(table.status[:-1]) == {"ok"}
    assert setup.ranks.pids == pids
    setup.close()


def test_sweep_points_share_no_inputs():
    first, second = (study.prepare("smoke", seed) for seed in (0, 1))
    for one, other in (
        (first.kernels[0], second.kernels[0]),
        (tables._awkward(first.seed)[0][0], tables._awkward(second.seed)[0][0]),
    ):
        assert not torch.equal(one.inputs[0], other.inputs[0])


def test_the_users_model_is_captioned_by_its_name(run):
    assert set(run.tables["own_model"].workload) == {"net.py:by_keyword"}
    assert run.manifest["tables"]["own_model"]["caption"].endswith("net.py:by_keyword")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: study.prepare("smoke", seed="1"), "seed"),
        (lambda: study.prepare("smoke", model=torch.nn.ReLU()), "file.py:function"),
        (lambda: study.prepare("smoke", rivals={"dynamic": print}), "rename your rival"),
        (lambda: study.speed("smoke"), "setup must be a Setup"),
        (lambda: study.plot_split(2), "ranks must be a Ranks"),
        (lambda: study.plot_split(virtual_kernels.Ranks(2), pixels=2), "pixels"),
        (lambda: figures.plot_speed(pd.DataFrame({"a": [1]})), "a column 'workload'"),
        (lambda: figures.plot_timelines({"a": None}), "must be a DataFrame"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(WorkbenchError, match=message):
        call()


def test_the_runtime_is_right_wherever_it_is_timed(virtual):
    assert (
        max(
            virtual[name].error.max()
            for name in ("headline", "slow_rank", "correctness", "dtensor", "own_model")
        )
        < 1e-4
    )
    assert set(virtual["slow_rank"].name) == {"one rank", "even", "dynamic"}
    assert set(virtual["slow_rank"].query("workload == 'product of 16x16' and name == 'dynamic'").plan) == {
        "one rank"
    }
    assert virtual["own_model_operators"].set_index("op").whole["tril"] == 1
    assert (virtual["correctness"].predicted_bytes > 0).all()


def test_a_plan_is_described_by_its_shares_even_if_one_rank_takes_far_longer(two):
    with virtual_kernels.Runtime(two, speeds=[1, 0.5]) as runtime:
        runtime.run(torch.nn.Linear(1024, 1024), torch.randn(1536, 1024))
        kernels = runtime.kernels.eval("duration_ms = 1 + 100 * rank")
    assert (
        timed_tables._plan(SimpleNamespace(kernels=kernels.query("op == 'addmm'")))
        == "mostly dim 0, 67% on rank 0"
    )


def test_a_target_can_be_met_and_missed():
    models = [SimpleNamespace(name=name) for name in "ab"]
    setup = SimpleNamespace(scale_name="paper", has_transformers=True, models=models, kernels=[], mlps=[])
    common = {"workload": ["a", "b"], "low": math.nan, "high": math.nan}
    speed = pd.DataFrame({**common, "name": "2 ranks", "speedup": 1.9, "over_best_rival": [1.1, 0.9]})
    speed = speed.assign(
        over_one_rank=[1.5, 1.7], best_low=math.nan, best_high=math.nan, best_rival="DTensor, by batch"
    )
    slow = pd.DataFrame(
        {**common, "name": "dynamic", "slowing": "spinning", "speedup": [1.29, 1.31], "measured_speed": 0.5}
    )
    counts = pd.DataFrame(
        {"ranks": [2, 4, 8], "predicted_bytes": 100, "sent_bytes": [100, 100, 102], "error": 0}
    )
    assert claims.scorecard(setup, speed, slow, counts).verdict.tolist()[1:8] == [
        "met",
        "missed",
        "missed",
        "met",
        "missed",
        "met",
        "missed",
    ]
    assert byte_target(counts.assign(sent_bytes=100.5)).verdict == "met"


def test_without_transformers_other_models_stand_in(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert study.prepare("quick").models[0].name == "CNN, batch 8"
    assert "stand in" in capsys.readouterr().out


def test_smoke_judges_only_correctness(virtual):
    verdicts = virtual["scorecard"].verdict.value_counts()
    assert verdicts["met"] == 1 and "missed" not in verdicts


@pytest.mark.slow
def test_the_widget_redraws(two):
    first, *_, box = study.explorer().children
    before = bytes(box.children[0].value)
    first.index = 0
    assert bytes(box.children[0].value) != before


def test_the_docs_examples_run(two, capsys):
    text = (Path(__file__).parents[2] / "docs" / "virtual_kernels.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {"__name__": "__main__"})
    assert "convolution" in capsys.readouterr().out
