import json

import numpy as np
import pytest
import torch
import torch_geometric.nn as pyg

from workbench import WorkbenchError, gnn
from workbench.gnn import calibration, cost_model, expressions
from workbench.gnn.compositions import candidates_of
from workbench.gnn.cost_model import ANALYTIC, CostModel, Forest, Work
from workbench.gnn.graph_features import GraphFeatures, graph_features
from workbench.gnn.pattern import build_pattern
from workbench.gnn.selection import Problem, plans_for

GRAPH = GraphFeatures(20_000, 20_000, 1_000_000)


def choice(expression, width_in, width_out, trained=(), model=ANALYTIC, calls=100):
    problem = Problem(GRAPH, width_in, width_out, 1, frozenset(trained), 1.0, False, True, 2, calls)
    return plans_for(candidates_of(expression), problem, model)[0].candidate.name


def constant_forest(log_factor):
    zero = np.zeros(1, int)
    return Forest(log_factor, 0, zero, zero, np.zeros(1), zero, zero, np.zeros(1))


def test_aggregation_goes_to_the_narrow_side():
    assert "aggregate first" in choice(expressions.gcn, 32, 256)
    assert "transform first" in choice(expressions.gcn, 256, 32)
    assert choice(expressions.gat, 32, 256) == "folded"
    assert "reuse" in choice(expressions.gat, 256, 32)


def test_the_backward_pass_changes_the_choice():
    # With constant features, aggregating first has no sparse backward pass.
    assert "transform first" in choice(expressions.gcn, 96, 64)
    assert "aggregate first" in choice(expressions.gcn, 96, 64, trained=["W"])
    assert "transform first" in choice(expressions.gcn, 96, 64, trained=["H", "W"])


def test_a_learned_cost_changes_the_choice():
    dear, cheap = (CostModel({"entry scaling": constant_forest(factor)}) for factor in (20, -20))
    assert choice(expressions.gcn, 32, 256, model=dear).startswith("dynamic")
    assert "precomputed" in choice(expressions.gcn, 32, 256, model=cheap)


def test_flattened_trees_predict_what_scikit_learn_does():
    inputs = np.random.default_rng(0).random((200, 5))
    regressor = calibration._fit(inputs, np.sin(6 * inputs[:, 0]) + inputs[:, 3], 0)
    forest = calibration._flattened(regressor)
    np.testing.assert_allclose([forest.predict(list(row)) for row in inputs], regressor.predict(inputs))


def test_features_tell_a_road_from_a_power_law():
    def features(name):
        graph = gnn.load_graph(name)
        return graph_features(build_pattern(*graph.edge_index, (graph.num_nodes,) * 2))

    road, social = features("road-10000"), features("powerlaw-10000-8")
    assert road.largest_degree == 4 and social.largest_degree > 100
    assert road.distance < 0.02 < 0.2 < social.distance
    assert road.degree_variation < 1 < social.degree_variation


@pytest.mark.slow
def test_calibration_is_used_at_once_and_saved(messy_edges, private_cache):
    fast, inputs = gnn.optimize(pyg.GCNConv(8, 8)), (torch.randn(40, 8), messy_edges())
    with torch.no_grad():
        for _ in range(5):
            fast(*inputs)
        assert gnn.explain(fast).cost_model[0] == "analytic"
        report = gnn.calibrate(budget_s=0.2)
        fast(*inputs)
    assert gnn.explain(fast).cost_model[0] == "learned"
    assert {"spmm", "attention", "tiled", "blas gradient"} <= set(report.primitive)
    (path,) = private_cache.rglob("cost-model-*.json")
    work = Work("spmm", 20_000, 64, graph=GRAPH)
    saved_ms = cost_model.read_model(path).predict_ms(work, 2)
    assert saved_ms == cost_model.this_machines_model().predict_ms(work, 2) != ANALYTIC.predict_ms(work, 2)


def _stored(**changes):
    forest = {"offset": 0.5, "depth": 1, "roots": [0], "feature": [0, 0, 0], "threshold": [100.0, 0, 0]}
    forest |= {"left": [1, 1, 2], "right": [2, 1, 2], "value": [0, -0.5, 0.5]}
    return json.dumps({"format": 1, "forests": {"spmm": forest | changes}})


def test_format_1_opens(tmp_path):
    (tmp_path / "model.json").write_text(_stored())
    model = cost_model.read_model(tmp_path / "model.json")
    for rows, factor in ((50, 1), (500, np.e)):
        work = Work("spmm", rows, 8)
        assert model.predict_ms(work, 2) == pytest.approx(factor * ANALYTIC.predict_ms(work, 2))


@pytest.mark.parametrize(
    "text",
    [
        "",
        _stored()[:50],
        "[]",
        '{"format": 99}',
        _stored(left=[7, 1, 2]),
        _stored(feature=[99, 0, 0]),
        _stored(depth="x"),
    ],
)
def test_a_damaged_model_gives_way_to_the_analytic(tmp_path, text):
    (tmp_path / "model.json").write_text(text)
    with pytest.warns(UserWarning, match="calibrate"):
        assert cost_model.read_model(tmp_path / "model.json") is ANALYTIC


def test_a_bad_budget_is_refused():
    with pytest.raises(WorkbenchError, match="budget_s"):
        gnn.calibrate(budget_s=0)
