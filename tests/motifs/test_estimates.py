import math
from itertools import product

import numpy as np
import pytest

from workbench import WorkbenchError, motifs
from workbench.motifs.estimation import METHODS
from workbench.motifs.intervals import Moments
from workbench.motifs.patterns import parse_motif
from workbench.motifs.problem import pose
from workbench.motifs.sampler import Design, TreeSampler
from workbench.motifs.sampling import Draws, Goal
from workbench.motifs.trees import given_tree, ranked_trees
from workbench.motifs.workers import Workers

SAMPLED = {"exact_fallback": False, "progress": False}


def assert_unbiased(moments, truth, most_error):
    """Within 4.5 standard errors, which must be small enough for a bias to show."""
    assert moments.rel_error < most_error
    assert abs(moments.mean / truth - 1) < 2.3 * moments.rel_error


@pytest.mark.parametrize("ties", ["input", "strict"])
@pytest.mark.parametrize(
    "motif", ["01 10 01", "01 12 10 21", "01 02 03 04", "01 23 12 30 01", "01 21 31 14", "01 12 23 34 10"]
)
def test_every_design_is_unbiased(dense, motif, ties):
    truth, problem = motifs.count(dense, motif, 14, ties=ties), pose(dense, motif, 14, ties)
    trees = ranked_trees(problem.motif)
    designs = [Design(), Design(windows=True, tilt=1), Design(True, True), Design(True, True, True, 0.75)]
    for tree, design in product({trees[0], trees[-1]}, designs):
        with Workers(time_limit_s=30) as workers:
            draws = Draws(TreeSampler(problem, tree, design, workers), 0, workers)
            draws.pursue(Goal(0.03))
        assert_unbiased(draws.moments, truth, 0.03)


@pytest.mark.parametrize("method", ["presto-a", "presto-e"])
@pytest.mark.parametrize(
    ("motif", "delta"), [("01 12 20", 6), ("01 10 12 01", 20), ("01 12", 0), ("01 12", 999)]
)
def test_presto_is_unbiased(dense, method, motif, delta):
    result = motifs.estimate(dense, motif, delta, 0.04, method=method, **SAMPLED)
    assert result.converged
    assert result.count == pytest.approx(motifs.count(dense, motif, delta), rel=2.3 * result.rel_error)


def test_the_total_weight_counts_the_relaxed_trees(graph_of):
    rng = np.random.default_rng(2)
    rows = sorted(np.c_[rng.integers(5, size=(60, 2)), rng.permutation(60)].tolist(), key=lambda row: row[2])
    rows = [row for row in rows if row[0] != row[1]]
    paths = [
        (a, b, c)
        for a, b, c in product(rows, repeat=3)
        if a[1] == b[0] and b[1] == c[0] and 0 < b[2] - a[2] <= 9 and 0 < c[2] - b[2] <= 9
    ]
    problem = pose(graph_of(rows), "01 12 23", 9)
    with Workers() as workers:
        tree = given_tree(problem.motif, [0, 2, 1])
        weights = [
            TreeSampler(problem, tree, Design(distinct), workers).total_weight for distinct in (False, True)
        ]
    assert weights == [len(paths), sum(a[0] != b[1] and b[0] != c[1] for a, b, c in paths)]


@pytest.mark.parametrize("method", METHODS)
def test_a_seed_gives_one_estimate_on_any_number_of_threads(bursts, method):
    def run(seed, threads):
        result = motifs.estimate(
            bursts, "01 12 20 01", "6h", 0.2, seed, method=method, threads=threads, **SAMPLED
        )
        return result.count, result.low, result.high, result.samples, result.tree

    assert run(3, 1) == run(3, 2) == run(3, 7) != run(4, 2)


def test_sampling_stops_at_the_asked_error(bursts):
    rough, fine = (motifs.estimate(bursts, "cycle4", "1d", error, **SAMPLED) for error in (0.05, 0.01))
    assert fine.converged and fine.trusted and not fine.note
    assert 0.005 < (fine.high - fine.low) / 2 / fine.count <= 0.01
    assert fine.samples > 4 * rough.samples


def test_the_time_limit_returns_what_there_is(bursts):
    result = motifs.estimate(bursts, "cycle4", "1d", 1e-7, time_limit_s=0.3, **SAMPLED)
    assert not result.converged
    assert "time limit of 0.3 s" in str(result)
    assert result.count == pytest.approx(motifs.count(bursts, "cycle4", "1d"), rel=3 * result.rel_error)
    assert motifs.estimate(bursts, "cycle4", "1d", time_limit_s=1e-9).samples > 0


def test_it_counts_exactly_where_that_is_cheaper(bursts, dense):
    for graph, motif, delta, error in [(dense, "01 12 20", 5, 0.01), (bursts, "cycle5", "1w", 1e-4)]:
        result, truth = motifs.estimate(graph, motif, delta, error), motifs.count(graph, motif, delta)
        assert (result.count, result.low, result.high, result.rel_error) == (truth, truth, truth, 0)
        assert result.exact and result.trusted
    assert not motifs.estimate(bursts, "M4-1", "26w", 0.05).exact


def test_no_hits_is_none_found_and_only_a_proof_is_zero(graph_of):
    chain = graph_of([(i, i + 1, i) for i in range(50)])
    result = motifs.estimate(chain, "01 12 20", 9, samples=1000, tree=[0, 1], method="timest")
    assert math.isnan(result.count)
    assert (result.low, result.high, result.trusted, result.hits) == (0, math.inf, False, 0)
    assert str(result).startswith("none found in 1,000 samples")
    assert str(motifs.estimate(chain, "01 12 20", 9)) == "0 (exact)"
    assert str(motifs.estimate(chain, "01 21", 9, **SAMPLED)) == "0 (exact)"  # no tree has any weight


def test_few_hits_are_not_trusted(bursts):
    result = motifs.estimate(bursts, "M4-1", "1d", samples=20_000, method="teacups")
    assert result.samples == 20_000
    assert result.hits and not result.trusted
    assert "NOT TRUSTED" in str(result) and "effective samples" in result.note


def test_a_lone_giant_among_many_draws_is_not_trusted():
    values = np.r_[np.ones(100_000), 1000.0]
    assert Moments.of(values, 0).effective_samples > 5000
    assert "dominate the variance" in Moments.of(values, 0).doubt
    assert not Moments.of(values[:-1], 0).doubt


def test_moments_add_up_and_do_not_overflow():
    values = np.random.default_rng(0).pareto(3, 1000) * (np.arange(1000) % 3 > 0)
    joined = Moments() + Moments.of(1e200 * values[:300], 1) + Moments.of(1e200 * values[300:], 2)
    assert joined.mean == pytest.approx(1e200 * values.mean())
    assert joined.textbook_error == pytest.approx(1.96 * values.std() / math.sqrt(1000) / values.mean())
    assert joined.behind_variance == pytest.approx((values**2).sum() ** 2 / (values**4).sum())
    assert joined.rel_error > joined.textbook_error


def test_an_estimate_past_2_to_the_63(graph_of):
    graph = graph_of([(0, 1, moment) for moment in range(1000)])
    result = motifs.estimate(graph, "01 " * 16, 1000, **SAMPLED)
    assert result.count == pytest.approx(math.comb(1000, 16), rel=0.01)


def test_the_largest_motif_is_estimated():
    motif = "01 23 45 67 12 34 56 70 04 15 26 37 10 32 54 76"
    graph = motifs.generate(5000, planted=motif, copies=40)
    result = motifs.estimate(graph, motif, "1h", 0.05, **SAMPLED)
    assert result.converged
    assert result.count == pytest.approx(motifs.count(graph, motif, "1h"), rel=0.1)


def coverage(graph, motif, delta, seeds):
    truth = motifs.count(graph, motif, delta)
    tree = motifs.estimate(graph, motif, delta, 0.1, **SAMPLED).tree
    results = [motifs.estimate(graph, motif, delta, 0.1, seed, tree=tree, **SAMPLED) for seed in range(seeds)]
    trusted = [result for result in results if result.trusted]
    return len(trusted) / seeds, np.mean([result.low <= truth <= result.high for result in trusted])


@pytest.mark.slow
def test_intervals_hold(bursts):
    marked, held = coverage(bursts, "M4-1", "1d", 60)
    assert marked >= 0.8
    assert held >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("motif", ["M4-1", "cycle4"])
def test_intervals_hold_on_real_messages(real_graph, motif):
    marked, held = coverage(real_graph("collegemsg"), motif, "1d", 200)
    assert marked >= 0.8
    assert held >= 0.93


def test_teacups_takes_the_authors_path(dense):
    assert motifs.estimate(dense, "M4-1", 30, method="teacups", samples=10).tree == (0, 8, 4)


def test_every_ranked_tree_spans_the_motif_from_its_first_edge():
    motif = parse_motif("M4-1")
    edge_sets = {frozenset(tree.edges) for tree in ranked_trees(motif)}
    assert edge_sets == {frozenset((0, middle, last)) for middle in (1, 4, 7) for last in (2, 3, 8)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rel_error": 0}, "rel_error must be"),
        ({"rel_error": 5}, "such as 0.05 for 5%"),
        ({"rel_error": math.nan}, "rel_error must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": 0.5}, "seed must be"),
        ({"samples": 0}, "samples must be"),
        ({"time_limit_s": "1m"}, "time_limit_s must be"),
        ({"tree": [1, 2]}, "first edge"),
        ({"tree": [0, 1]}, "not a spanning tree"),
        ({"tree": [0, 9]}, "from 0 to 3"),
        ({"tree": [0, 2], "method": "presto-a"}, "takes no tree"),
        ({"motif": "01 02 03", "method": "teacups"}, "TEACUPS needs"),
        ({"motif": "cycle5", "method": "teacups"}, "TEACUPS needs"),
        ({"motif": "01 02 03", "method": "teacups", "tree": [0, 1, 2]}, "TEACUPS samples paths"),
    ],
)
def test_bad_options_name_their_cause(dense, change, message):
    with pytest.raises(WorkbenchError, match=message):
        motifs.estimate(**{"graph": dense, "motif": "01 01 12 12", "delta": 5} | change)
