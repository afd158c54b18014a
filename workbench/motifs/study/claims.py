"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

import math
from collections.abc import Iterator

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.claims import Ours, Rule, paper_claims, target
from workbench.core.scorecard import Claim
from workbench.core.timing import geomean
from workbench.motifs.study.accuracy import TO_THE_ERROR
from workbench.motifs.study.against_exact import LONG_S, REL_ERROR
from workbench.motifs.study.comparisons import PRESTOS
from workbench.motifs.study.setup import STOCK

_OTHER_SCALE = "the target is set for the paper scale on the real data"
_PAPER_EDGES, _PAPER_SAMPLES = 8_000_000, 100_000_000
_TIMED_CASES = ("email-eu-core, M4-1, 7d", "email-eu-core, M4-4, 9d")


def scorecard(
    races: pd.DataFrame,
    one_percent: pd.DataFrame,
    grid: pd.DataFrame,
    coverage: pd.DataFrame,
    largest: pd.DataFrame,
    against_exact: pd.DataFrame | None = None,
    at_paper_size: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """From the tables of `race`, `reach_one_percent`, `paper_grid`, and the other experiments."""
    races, one_percent, coverage = map(_without_rivals, (races, one_percent, coverage))
    targets = [*_speed(races), _one_percent(one_percent), *_coverage(coverage), *_largest(largest)]
    if against_exact is not None:
        targets[:0] = _against_exact(_without_rivals(against_exact))
    runs = _without_rivals(grid.assign(edges=0) if at_paper_size is None else at_paper_size)
    return core.scorecard([*_paper_claims(races, runs), *targets])


def _without_rivals(table: pd.DataFrame) -> pd.DataFrame:
    return table[table.method.isin(STOCK)] if "method" in table else table


def _unless_converged(converged: bool) -> str:
    return "" if converged else "the estimate did not reach its interval"


def _name(row: pd.Series) -> str:
    return f"{row.graph}, {row.motif}, {row.delta}"


def _paper_claims(timings: pd.DataFrame, runs: pd.DataFrame) -> list[Claim]:
    runs = runs[runs.edges == runs.edges.max()]
    errors = runs.pivot_table("error_pct", ["graph", "motif", "delta"], "method")
    samples = runs[runs.method == "teacups"].samples.min()
    is_full = runs.edges.max() >= _PAPER_EDGES and samples >= _PAPER_SAMPLES
    drawn = f"{len(errors)} cases on {runs.graph.iloc[0]} ({runs.input.iloc[0]}), {samples:,.0f} samples"
    wins = errors.teacups < errors[list(PRESTOS)].min(axis=1)
    note = "ours is the tilted sampler over backtracking on the same CPU"
    speedup = Ours(geomean(timings.speedup), note=note)
    ours = {
        "teacups/speed": speedup,
        "timest/speed": speedup,
        "teacups/error": Ours(errors.teacups.median(), note=drawn),
        "teacups/wins": Ours(
            100 * wins.mean(), note=f"{drawn}; our PRESTO derives counts, so it is the faster"
        ),
        "timest/error": Ours(errors.timest.median(), note=f"the median of {drawn}"),
    }
    return paper_claims(
        __package__, ours, "" if is_full else "it is judged on 8 million edges and 1e8 samples"
    )


def _against_exact(table: pd.DataFrame) -> Iterator[Claim]:
    is_full = f"bursts-{_PAPER_EDGES}" in set(table.graph) and (table.input == "real").any()
    unless, worst = "" if is_full else _OTHER_SCALE, table.loc[table.speedup.idxmin()]
    note, fails = (
        f"the worst of {len(table)} cases ({_name(worst)})",
        _unless_converged(table.converged.all()),
    )
    if table.error_pct.max() > 2 * 100 * REL_ERROR:
        fails = f"an estimate was off by {table.error_pct.max():.1f}%"
    ours = Ours(1 / worst.speedup, 1 / worst.highest, 1 / worst.lowest, note=note, fails=fails)
    yield target("Time to 1% over the best exact method's, at worst", Rule("at most", 1.2), "x", ours, unless)
    long = table[table.exact_s > LONG_S]
    note = f"geomean of {len(long)} cases, from {long.speedup.min():.3g} to {long.speedup.max():.3g}"
    ours = Ours(geomean(long.speedup), note=note, fails=fails) if len(long) else Ours(math.nan)
    yield target(
        "Over the best exact method, where that takes over 10 s", Rule("at least", 10), "x", ours, unless
    )


def _speed(timings: pd.DataFrame) -> Iterator[Claim]:
    for _, row in timings.iterrows():
        unless = "" if _name(row) in _TIMED_CASES and row.input == "real" else _OTHER_SCALE
        note = f"{row.sampling_s:.2f} s against {row.backtracking_s:.0f} s"
        ours = Ours(row.speedup, row.low, row.high, note=note, fails=_unless_converged(row.converged))
        yield target(
            f"Over backtracking at 5% error ({_name(row)})", Rule("at least", 100), "x", ours, unless
        )
        presto_pct = min(row.presto_a_error_pct, row.presto_e_error_pct)
        ratio = (
            presto_pct / row.sampling_error_pct if row.sampling_error_pct else math.inf if presto_pct else 1
        )
        ours = Ours(ratio, note=f"{row.sampling_error_pct:.1f}% against {presto_pct:.0f}%")
        claim = f"The better PRESTO's error over ours in equal time ({_name(row)})"
        yield target(claim, Rule("above", 1), "x", ours, unless)


def _one_percent(runs: pd.DataFrame) -> Claim:
    slowest = runs.loc[runs.seconds.idxmax()]
    note = f"the slowest of {len(runs)} seeds; the largest error was {runs.error_pct.max():.2f}%"
    ours = Ours(slowest.seconds, note=note, fails=_unless_converged(runs.converged.all()))
    unless = "" if _name(slowest) == "email-eu-core, M4-1, 4w" else _OTHER_SCALE
    return target(f"A 95% interval of 1%, at most ({_name(slowest)})", Rule("at most", 60), "s", ours, unless)


def _coverage(coverage: pd.DataFrame) -> Iterator[Claim]:
    cases = coverage[coverage.stopping == TO_THE_ERROR].fillna({"held_of_trusted_pct": 0})
    unless = "" if (cases.seeds >= 200).all() and (cases.input == "real").all() else _OTHER_SCALE
    for claim, column, goal in (
        ("Trusted intervals that hold the truth", "held_of_trusted_pct", 93),
        ("Intervals marked trusted", "trusted_pct", 80),
    ):
        worst = cases.loc[cases[column].idxmin()]
        note = f"the worst of {len(cases)} cases ({_name(worst)}); their mean is {cases[column].mean():.1f}%"
        yield target(claim, Rule("at least", goal), "%", Ours(worst[column], note=note), unless)


def _largest(largest: pd.DataFrame) -> Iterator[Claim]:
    row = largest.iloc[0]
    note = f"to {row.half_width_pct:.2f}%, generating and indexing included"
    unless = "" if row.edges >= 50_000_000 else "the target is set for 50 million edges"
    for what, used, goal, unit in (("Time", row.total_s, 300, "s"), ("Peak memory", row.peak_gb, 8, "GB")):
        claim = f"{what} for a 5-vertex motif on {row.edges:,} generated edges, at most"
        ours = Ours(used, note=note, fails=_unless_converged(row.converged))
        yield target(claim, Rule("at most", goal), unit, ours, unless)
