"""`directed=False`, against brute force."""

import itertools

import numpy as np
import pytest

from workbench import WorkbenchError, motifs
from workbench.motifs.estimation import METHODS


def brute_force(rows, motif, delta, ties):
    """Sets of edges in time order that match the motif with each of them turned some way."""
    pattern, matches = motif.split(), 0
    for edges in itertools.combinations(sorted(rows, key=lambda row: row[2]), len(pattern)):
        times = [time for *_, time in edges]
        if times[-1] - times[0] > delta or (ties == "strict" and len(set(times)) < len(times)):
            continue
        for turned in itertools.product(*((edge[:2], edge[1::-1]) for edge in edges)):
            cast = {
                pair
                for roles, edge in zip(pattern, turned, strict=True)
                for pair in zip(roles, edge, strict=True)
            }
            if len(cast) == len({role for role, _ in cast}) == len({vertex for _, vertex in cast}):
                matches += 1
                break
    return matches


@pytest.mark.parametrize("ties", ["input", "strict"])
@pytest.mark.parametrize(
    "motif", ["01", "01 10", "01 01 10", "01 12", "01 12 20", "01 23 12", "01 10 12 21", "01 02 03"]
)
def test_counts_equal_brute_force(graph_of, motif, ties):
    rng = np.random.default_rng(1)
    rows = np.column_stack([rng.integers(4, size=(24, 2)), rng.integers(12, size=24)]).tolist()
    truth, graph = brute_force(rows, motif, 6, ties), graph_of(rows)
    assert truth > 0
    for method in ("trees", "backtracking"):
        assert motifs.count(graph, motif, 6, ties=ties, directed=False, method=method) == truth
    assert motifs.estimate(graph, motif, 6, ties=ties, directed=False).count == truth


@pytest.mark.parametrize(
    ("motif", "method"), [*(("01 12 10 20", each) for each in METHODS), ("01 10 01", "tilted")]
)
def test_every_sampler_finds_the_undirected_count(dense, motif, method):
    truth = motifs.count(dense, motif, 20, directed=False)
    found = motifs.estimate(dense, motif, 20, 0.02, directed=False, method=method, exact_fallback=False)
    assert found.converged and found.count == pytest.approx(truth, rel=0.04)
    assert truth > 2 * motifs.count(dense, motif, 20)


def test_a_count_beyond_a_float_is_exact(graph_of):
    from math import comb

    graph = graph_of([(time % 2, 1 - time % 2, time // 3) for time in range(300)])
    assert motifs.count(graph, " ".join(["01"] * 14), 1000, directed=False) == comb(300, 14) > 2**53


def test_bad_requests_are_refused(dense):
    with pytest.raises(WorkbenchError, match="True or False"):
        motifs.count(dense, "01", 1, directed="no")
    with pytest.raises(WorkbenchError, match="directed must be True"):
        motifs.count(dense, "01", 1, directed=False, method=lambda graph, motif, delta: 0)
