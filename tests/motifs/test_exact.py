import _thread
import math
import sys
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workbench import WorkbenchError, motifs

METHODS = ("trees", "backtracking")


@st.composite
def cases(draw):
    """A connected motif in any order, and a graph that holds a copy of it among random rows."""
    roles = draw(st.integers(2, 5))
    pairs = [draw(st.permutations([role, draw(st.integers(0, role - 1))])) for role in range(1, roles)]
    extra = st.lists(st.integers(0, roles - 1), min_size=2, max_size=2, unique=True)
    pairs = draw(st.permutations(pairs + draw(st.lists(extra, max_size=6 - len(pairs)))))
    vertex, moment = st.integers(0, roles), st.integers(-1, 7)
    noise = draw(st.lists(st.tuples(vertex, vertex, moment), max_size=4))
    echoes = draw(st.lists(st.tuples(st.sampled_from(pairs), moment), min_size=2, max_size=5))
    rows = [(*pair, i) for i, pair in enumerate(pairs)] + noise + [(*pair, at) for pair, at in echoes]
    return draw(st.permutations(rows)), " ".join(f"{a}{b}" for a, b in pairs), draw(st.integers(0, 8))


@settings(max_examples=300)
@given(cases(), st.sampled_from(["input", "strict"]))
def test_both_methods_equal_brute_force(brute_force, graph_of, case, ties):
    rows, motif, delta = case
    expected = brute_force(rows, motif, delta, ties)
    for method in METHODS:
        assert motifs.count(graph_of(rows), motif, delta, ties=ties, method=method) == expected


@pytest.mark.parametrize("motif", ["01 02 03", "10 20 30", "01 23 02", "01 12 01"])
@pytest.mark.parametrize("ties", ["input", "strict"])
def test_long_lists_equal_brute_force(brute_force, graph_of, motif, ties):
    """Lists this long are counted by subtraction, not scanned."""
    rng = np.random.default_rng(1)
    ends = rng.choice(6, size=(100, 2), p=[0.5, 0.1, 0.1, 0.1, 0.1, 0.1])
    rows = [(u, v, int(rng.integers(36))) for u, v in ends.tolist() if u != v]
    rows += [(0, 1, 30)] * 12 + [(2, 0, 31)] * 12
    expected = brute_force(rows, motif, 35, ties)
    assert expected > 0
    assert [motifs.count(graph_of(rows), motif, 35, ties=ties, method=m) for m in METHODS] == [expected] * 2


@pytest.mark.parametrize("motif", ["M3-0", "M3-1", "M4-1", "M4-2", "M4-3", "M4-4", "scatter-gather"])
@pytest.mark.parametrize("ties", ["input", "strict"])
def test_derived_counts_equal_backtracking(dense, motif, ties):
    by_trees, by_backtracking = (motifs.count(dense, motif, 40, ties=ties, method=m) for m in METHODS)
    assert by_trees == by_backtracking > 0


def test_the_window_is_inclusive_and_ties_follow_the_rule(graph_of):
    cycle = [("a", "b", 0), ("b", "c", 5), ("c", "a", 10)]
    assert [motifs.count(graph_of(cycle), "01 12 20", delta) for delta in (9, 10, math.inf)] == [0, 1, 1]
    tied = [("a", "b", 1), ("b", "c", 1)]
    assert motifs.count(graph_of(tied), "01 12", 0) == 1
    assert motifs.count(graph_of(tied[::-1]), "01 12", 0) == 0
    assert motifs.count(graph_of(tied), "01 12", 5, ties="strict") == 0


def test_duplicates_are_distinct_edges_and_self_loops_never_match(graph_of):
    graph = graph_of([(0, 1, 1), (0, 1, 1), (1, 1, 2), (1, 2, 3)])
    assert (graph.num_edges, graph.self_loops) == (3, 1)
    assert [motifs.count(graph, motif, 9) for motif in ("01", "01 01", "01 12")] == [3, 1, 2]


@pytest.mark.parametrize("rows", [[], [(1, 1, 5)]])
def test_a_graph_with_nothing_to_match_counts_zero(graph_of, rows):
    assert motifs.count(graph_of(rows), "01 12", "1d") == 0
    result = motifs.estimate(graph_of(rows), "01 12", "1d", exact_fallback=False)
    assert (result.count, result.exact) == (0, True)


def test_the_largest_motif_is_found():
    motif = "01 23 45 67 12 34 56 70 04 15 26 37 10 32 54 76"
    graph = motifs.generate(3000, planted=motif, copies=7, within="1min")
    assert [motifs.count(graph, motif, "1min", method=method) for method in METHODS] == [7, 7]
    assert motifs.count(motifs.generate(3000, copies=0), motif, "1min") == 0


@pytest.mark.parametrize(("ties", "rows_per_time"), [("input", 1), ("strict", 2)])
def test_counts_past_2_to_the_63_are_exact(graph_of, ties, rows_per_time):
    graph = graph_of([(0, 1, moment) for moment in range(300)] * rows_per_time)
    expected = math.comb(300, 16) * rows_per_time**16
    assert expected > 2**80
    matches = motifs.count(graph, "01 " * 16, 300, ties=ties)
    assert type(matches) is int
    assert matches == expected


def test_huge_counts_multiply_across_gaps(graph_of):
    graph = graph_of([(0, 1, 0)] * 150 + [(1, 2, 1)] + [(1, 0, 2)] * 200)
    expected = math.comb(150, 8) * math.comb(200, 7)
    assert motifs.count(graph, "01 " * 8 + "12 " + "10 " * 7, 2) == expected > 2**63


def test_threads_do_not_change_a_count(bursts):
    assert len({motifs.count(bursts, "cycle4", "1d", threads=threads) for threads in (1, 2, 5)}) == 1


@pytest.mark.parametrize("run", ["count", "estimate"])
def test_a_long_call_shows_progress_and_can_be_interrupted(dense, capsys, monkeypatch, run):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    endless = "01 12 23 34 " * 4
    motifs.estimate(dense, "01 12", 1)  # compiles
    options = {"count": {"method": "backtracking"}, "estimate": {"rel_error": 1e-9, "exact_fallback": False}}
    timer = threading.Timer(1.6, _thread.interrupt_main)
    started = time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        getattr(motifs, run)(dense, endless, math.inf, **options[run])
    assert time.monotonic() - started < 20
    assert "%|" in capsys.readouterr().err
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("motifs")]


@pytest.mark.parametrize(
    "motif", ["01 12 20", "ab, bc, ca", "x->y y -> z z>x", [(5, 3), (3, 9), (9, 5)], "Cycle3"]
)
def test_a_motif_can_be_written_several_ways(dense, motif):
    assert motifs.count(dense, motif, 5) == motifs.count(dense, "01 12 20", 5) > 0


@pytest.mark.parametrize("run", [motifs.count, motifs.estimate])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"motif": "01 23"}, "disconnected: no edge joins 2, 3"),
        ({"motif": "01 12 23 34 45 56 67 78"}, "too large: it has 9 vertices"),
        ({"motif": "01 " * 17}, "17 edges"),
        ({"motif": "01 11"}, "Edge 2 .* self-loop"),
        ({"motif": " "}, "no edges"),
        ({"motif": "012 20"}, "Cannot read '012'"),
        ({"motif": 7}, "list of .* pairs"),
        ({"delta": -1}, "must not be negative"),
        ({"delta": "-1d"}, "must not be negative"),
        ({"delta": math.nan}, "delta is a number"),
        ({"delta": None}, "delta is a number"),
        ({"delta": True}, "delta is a number"),
        ({"delta": "soon"}, "delta is a number"),
        ({"delta": "1M"}, "Unknown unit of time 'M'"),
        ({"ties": "random"}, "Unknown rule for ties"),
        ({"method": "magic"}, "Unknown .*method"),
        ({"threads": 0}, "threads must be"),
        ({"graph": "edges.csv"}, "load_graph"),
    ],
)
def test_bad_input_names_its_cause(dense, run, change, message):
    with pytest.raises(WorkbenchError, match=message):
        run(**{"graph": dense, "motif": "01 12", "delta": 5} | change)
