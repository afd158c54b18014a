"""The scorecard: the papers' claims and the project's targets, each with a computed verdict."""

import math
from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.scorecard import Claim
from workbench.motifs.study import tables
from workbench.motifs.study.accuracy import TO_THE_ERROR

_OTHER_SCALE = "the target is set for the paper scale on the real data"
_OTHER_GRAPHS = "the papers' graphs have 8 to 640 million edges"


def scorecard(
    races: pd.DataFrame,
    one_percent: pd.DataFrame,
    grid: pd.DataFrame,
    coverage: pd.DataFrame,
    largest: pd.DataFrame,
) -> pd.DataFrame:
    """From the tables of `race`, `reach_one_percent`, `paper_grid`, `coverage` and `largest_graph`."""
    targets = [*_speed(races), _one_percent(one_percent), *_coverage(coverage), *_largest(largest)]
    return core.scorecard([*_paper_claims(races, grid), *targets])


def _target(
    claim: str,
    goal: float,
    ours: float,
    unit: str,
    *,
    met: bool,
    applies: bool,
    note: str = "",
    interval: tuple[float, float] = (math.nan, math.nan),
    obstacle: str = _OTHER_SCALE,
) -> Claim:
    verdict, reason = ("met" if met else "missed", note) if applies else ("not comparable", obstacle)
    figures: dict[str, Any] = {"published": goal, "ours": ours, "low": interval[0], "high": interval[1]}
    return Claim(claim=claim, source="project target", unit=unit, verdict=verdict, reason=reason, **figures)


def _name(row: pd.Series) -> str:
    return f"{row.graph}, {row.motif}, {row.delta}"


def _paper_claims(races: pd.DataFrame, grid: pd.DataFrame) -> Iterator[Claim]:
    ours, theirs = tables.paper_table(grid), tables.published()
    source, speedup = theirs.source[0], races.speedup.prod() ** (1 / len(races))

    def beats_presto_pct(table: pd.DataFrame) -> float:
        table = table.dropna(subset="teacups_error_pct")
        best = table[["presto_a_error_pct", "presto_e_error_pct"]].min(axis=1)
        return 100 * (table.teacups_error_pct < best).mean()

    on_gpu = "theirs is over a GPU; ours is the tilted sampler over backtracking on the same CPU"
    fewer = f"{_OTHER_GRAPHS}, and TEACUPS drew 1e8 samples where we draw {grid.samples.max():,.0f}"
    rows = [
        ("TEACUPS over exact counting (mean)", 30, "arXiv 2409.08975, abstract", speedup, "x", on_gpu),
        ("TIMEST over exact counting (mean)", 28, "arXiv 2507.20441, abstract", speedup, "x", on_gpu),
        (
            "TEACUPS's median error",
            theirs.teacups_error_pct.median(),
            source,
            ours.teacups_error_pct.median(),
            "%",
            fewer,
        ),
        (
            "Cases where TEACUPS errs less than PRESTO",
            beats_presto_pct(theirs),
            source,
            beats_presto_pct(ours),
            "%",
            fewer,
        ),
        (
            "TIMEST's error is mostly under",
            5,
            "arXiv 2507.20441, abstract",
            ours.timest_error_pct.median(),
            "%",
            f"ours is the median; {_OTHER_GRAPHS}",
        ),
    ]
    for claim, figure, origin, measured, unit, why in rows:
        yield Claim(
            claim=claim,
            published=figure,
            source=origin,
            ours=measured,
            unit=unit,
            verdict="not comparable",
            reason=why,
        )


def _speed(races: pd.DataFrame) -> Iterator[Claim]:
    for _, row in races.iterrows():
        applies, obstacle = row.backtracking_s > 60, "backtracking needs under a minute here"
        yield _target(
            f"Over backtracking at 5% error ({_name(row)})",
            100,
            row.speedup,
            "x",
            met=row.speedup >= 100 and row.converged,
            applies=applies,
            note=f"{row.sampling_s:.2f} s against {row.backtracking_s:.0f} s",
            interval=(row.low, row.high),
            obstacle=obstacle,
        )
        presto_pct = min(row.presto_a_error_pct, row.presto_e_error_pct)
        yield _target(
            f"The better PRESTO's error over ours in equal time ({_name(row)})",
            1,
            presto_pct / row.sampling_error_pct if row.sampling_error_pct else math.nan,
            "x",
            met=row.sampling_error_pct < presto_pct,
            applies=applies,
            note=f"{row.sampling_error_pct:.1f}% against {presto_pct:.0f}%",
            obstacle=obstacle,
        )


def _one_percent(runs: pd.DataFrame) -> Claim:
    slowest = runs.loc[runs.seconds.idxmax()]
    return _target(
        f"A 95% interval of 1%, at most ({_name(slowest)})",
        60,
        slowest.seconds,
        "s",
        met=slowest.seconds <= 60 and runs.converged.all(),
        applies=_name(slowest) == "email-eu-core, M4-1, 4w",
        note=f"the slowest of {len(runs)} seeds; the largest error was {runs.error_pct.max():.2f}%",
    )


def _coverage(coverage: pd.DataFrame) -> Iterator[Claim]:
    cases = coverage[coverage.stopping == TO_THE_ERROR].fillna({"held_of_trusted_pct": 0})
    applies = (cases.seeds >= 200).all() and (cases.input == "real").all()
    for claim, column, goal in (
        ("Trusted intervals that hold the truth", "held_of_trusted_pct", 93),
        ("Intervals marked trusted", "trusted_pct", 80),
    ):
        worst = cases.loc[cases[column].idxmin()]
        note = f"the worst of {len(cases)} cases ({_name(worst)}); their mean is {cases[column].mean():.1f}%"
        yield _target(claim, goal, worst[column], "%", met=worst[column] >= goal, applies=applies, note=note)


def _largest(largest: pd.DataFrame) -> Iterator[Claim]:
    row = largest.iloc[0]
    for what, ours, goal, unit in (("Time", row.total_s, 300, "s"), ("Peak memory", row.peak_gb, 8, "GB")):
        yield _target(
            f"{what} for a 5-vertex motif on {row.edges:,} generated edges, at most",
            goal,
            ours,
            unit,
            met=ours <= goal and row.converged,
            applies=row.edges >= 50_000_000,
            note=f"to {row.half_width_pct:.2f}%, generating and indexing included",
            obstacle="the target is set for 50 million edges",
        )
