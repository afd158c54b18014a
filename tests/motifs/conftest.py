"""A brute-force oracle, which shares no code with the package, and small graphs for it."""

import itertools

import numpy as np
import pandas as pd
import pytest

from workbench import motifs
from workbench.core.catalogue import DataUnavailableError


def _brute_force(rows, motif, delta, ties="input"):
    """Try every subsequence of the edges in time order."""
    pattern = motif.split()
    matches = 0
    for edges in itertools.combinations(sorted(rows, key=lambda row: row[2]), len(pattern)):
        times = [time for *_, time in edges]
        if times[-1] - times[0] > delta or (ties == "strict" and len(set(times)) < len(times)):
            continue
        cast = {(roles[end], edge[end]) for roles, edge in zip(pattern, edges, strict=True) for end in (0, 1)}
        matches += len(cast) == len({role for role, _ in cast}) == len({vertex for _, vertex in cast})
    return matches


@pytest.fixture(scope="session")
def brute_force():
    return _brute_force


@pytest.fixture(scope="session")
def graph_of():
    def build(rows, **options):
        return motifs.load_graph(pd.DataFrame(rows, columns=["source", "target", "time"]), **options)

    return build


@pytest.fixture(scope="session")
def dense(graph_of):
    """Few vertices and many ties, so that every motif has many matches."""
    rng = np.random.default_rng(0)
    return graph_of(np.column_stack([rng.integers(6, size=(500, 2)), rng.integers(150, size=500)]))


@pytest.fixture(scope="session")
def bursts():
    return motifs.generate(20_000)


@pytest.fixture(scope="session")
def real_graph():
    loaded = {}

    def load(name):
        try:
            return loaded.get(name) or loaded.setdefault(name, motifs.load_graph(name))
        except DataUnavailableError as error:
            pytest.skip(str(error))

    return load
