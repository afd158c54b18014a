"""What users stored with a release opens whole. The files in `format1/` were written by c1f583e."""

import json
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import GCNConv

import workbench
from workbench import gnn, placement, snip
from workbench.chunked.calibration import Calibration
from workbench.core.machine import machine_facts
from workbench.gnn import cost_model
from workbench.placement.learning.policy import Policy
from workbench.runner.report.page import write_report

STORED = Path(__file__).with_name("format1")
EXPECTED = json.loads((STORED / "expected.json").read_text())  # what that release computed from them


def test_a_run_folder_opens_and_its_claims_get_an_origin(tmp_path):
    run = workbench.load_run(STORED / "run")
    assert (run.manifest["format"], run.manifest["status"]) == (1, "complete")
    assert run.tables["labels"].text.tolist() == ["=1+1", "Zoë, 007"]
    assert len(run.samples["headline"]) == 14 and run.figures["curve"].is_file()
    card = run.tables["scorecard"]
    assert card[["ours", "verdict", "origin"]].to_numpy().tolist() == [
        [1.1, "missed", "paper"],
        [2.5, "met", "target"],
        [0.02, "met", "target"],
    ]
    page = write_report(STORED / "run", tmp_path).page.read_text()
    text = re.sub("<[^>]+>", "", page)
    assert "Of the papers' 1 claim: 1 missed" in text and "counted apart: 2 met" in text


def test_a_problem_a_plan_and_a_policy_give_the_same_costs(tmp_path):
    problem, plan = placement.load(STORED / "problem.json"), placement.Plan.load(STORED / "plan.json")
    assert placement.evaluate(problem, plan).cost_ms == pytest.approx(EXPECTED["plan_ms"])
    assert placement.solve(problem, "exact").cost_ms == pytest.approx(EXPECTED["plan_ms"])
    learned = placement.solve(problem, "hsdag", policy=STORED / "policy.json", samples=200)
    assert learned.cost_ms == pytest.approx(EXPECTED["policy_ms"], rel=0.05)
    Policy.load(STORED / "policy.json").save(again := tmp_path / "policy.json")
    assert json.loads(again.read_text()) == json.loads((STORED / "policy.json").read_text())


def test_calibrations_are_used(private_cache):
    (private_cache / "gnn").mkdir()
    shutil.copy(
        STORED / "cost-model.json", private_cache / "gnn" / f"cost-model-{machine_facts()['id']}.json"
    )
    forests = cost_model.this_machines_model().forests
    features = cost_model.feature_vector(cost_model.Work("spmm", 1000, 32))
    assert {name: forest.predict(features) for name, forest in forests.items()} == pytest.approx(
        EXPECTED["gnn"]
    )
    layer, inputs = GCNConv(8, 4), (torch.randn(30, 8), torch.randint(30, (2, 90)))
    torch.testing.assert_close(gnn.optimize(layer)(*inputs), layer(*inputs))
    costs = Calibration(STORED / "chunked-costs.json", cores=2).model
    assert costs.time_ms(2, 3, 40) == pytest.approx(EXPECTED["chunked_ms"])


def trained(steps, checkpoint):
    torch.manual_seed(0)
    model, x = (
        nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16), nn.Linear(16, 4)),
        torch.randn(8, 16),
    )

    def loss(model, batch):
        return model(batch).square().mean()

    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    return snip.train(
        model, optimizer, lambda step: x, steps, 0.5, loss, checkpoint=checkpoint, progress=False
    )


def test_a_checkpoint_resumes_under_its_plan(tmp_path):
    resumed = trained(6, shutil.copy(STORED / "checkpoint.pt", tmp_path))
    losses = resumed.history.loss.tolist()
    assert losses[:3] == EXPECTED["losses"][:3]
    assert losses == pytest.approx(
        EXPECTED["losses"], rel=0.02
    )  # another CPU may round a few values otherwise
    assert resumed.plan.precision_of == snip.Plan.load(STORED / "snip-plan.json").precision_of


def test_an_optimized_model_loads_and_answers():
    with warnings.catch_warnings(action="ignore"):  # that it was saved on another kind of CPU
        fast = workbench.load_optimized(STORED / "optimized")
    assert fast(np.float32([[1, -2, 3]]))[0].tolist() == [[-1, 2, -3]]
    assert fast.table.name[0] == "original"
