"""Exact counts by SNAP, Raphtory and the TEACUPS authors' programs, from temporal/motif_truth.csv."""

import os
from functools import cache
from pathlib import Path

import pandas as pd
import pytest

from workbench import motifs


@pytest.fixture(scope="module")
def truth():
    path = Path(os.environ.get("WORKBENCH_DATA", "absent")) / "temporal" / "motif_truth.csv"
    if not path.is_file():
        pytest.skip("WORKBENCH_DATA holds no temporal/motif_truth.csv")
    return pd.read_csv(path).assign(path=lambda table: [path.with_name(name) for name in table.graph])


@cache
def graph_for(path, preprocessing):
    if preprocessing == "none":
        return motifs.load_graph(path)
    rows = pd.read_csv(path, sep=" ", names=["source", "target", "time"])
    return motifs.load_graph(rows[rows.source != rows.target].drop_duplicates("time"))


def mismatches(rows, method):
    """Where no times are equal, the strict rule must give the same count."""
    wrong = []
    for row in rows.itertuples():
        graph = graph_for(row.path, row.preprocessing)
        for ties in ["input", "strict"] if row.ties == "no-ties" else ["input"]:
            ours = motifs.count(graph, row.edges, row.delta_seconds, ties=ties, method=method)
            if ours != row.count:
                wrong.append(
                    (row.graph, row.preprocessing, row.delta_seconds, row.motif, ties, ours, row.count)
                )
    return wrong


@pytest.mark.parametrize("method", ["trees", "backtracking"])
def test_a_spread_of_the_table(truth, method):
    rows = pd.concat([truth[:-27:13], truth[-27::2]])
    assert rows.graph.nunique() == 3
    assert mismatches(rows, method) == []


@pytest.mark.slow
@pytest.mark.parametrize("method", ["trees", "backtracking"])
def test_the_whole_table(truth, method):
    assert len(truth) == 311
    assert mismatches(truth, method) == []
