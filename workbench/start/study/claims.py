"""This project's targets for `optimize`. No paper makes a claim here."""

import pandas as pd

from workbench.core.claims import Ours, Rule, target
from workbench.core.machine import has_vnni
from workbench.core.scorecard import scorecard
from workbench.core.timing import geomean
from workbench.start.study.cases import RESNET
from workbench.start.study.tables import LOSSY, MAX_DROP, Benchmark

_MODELS = 5


def scorecard_table(results: Benchmark) -> pd.DataFrame:
    """The targets were set for all five models."""
    summary = results.summary
    unless = "" if summary.model.nunique() == _MODELS else "the target is for all five models"
    lossy = summary.dropna(subset="within a point")

    def worst(rows: pd.DataFrame, column: str, rival: str) -> Ours:
        if rows.empty:
            return Ours(float("nan"))
        row = rows.loc[rows[column].idxmin()]
        note = f"{row.model} at batch {row.batch}, against {row[rival]}"
        return Ours(row[column], row[f"{column}, low"], row[f"{column}, high"], note=note)

    goal, cpu = (2.2, "with VNNI") if has_vnni() else (1.5, "without VNNI")
    means = (geomean(lossy[f"within a point{end}"]) for end in ("", ", low", ", high"))
    mean = Ours(*means, note=f"geometric mean of {len(lossy)} cases, on a CPU {cpu}")
    lost = Ours(
        100 * lossy["drop"].max(),
        note=", ".join(
            f"{row.model} {100 * row.drop:.1f}" for row in lossy.drop_duplicates("model").itertuples()
        ),
    )
    resnet = results.searches[(results.searches.model == RESNET) & (results.searches.search == LOSSY)]
    cut = resnet.name[resnet.fate.str.contains("budget|stopped after")]
    search = Ours(resnet.search_s.max(), fails=f"its budget cut out {'; '.join(cut)}" * bool(len(cut)))
    start = Ours(float("nan"))
    for row in results.starts.sort_values("ratio").tail(1).itertuples() if len(results.starts) else ():
        start = Ours(row.ratio, row.low, row.high, note=f"the worst of {len(results.starts)}: {row.model}")
    rows = [
        (
            "No loss, over the best in float32, at worst",
            "at least",
            0.97,
            "x",
            worst(summary, "no loss", "best in float32"),
        ),
        ("Within a point, over the best in float32", "at least", goal, "x", mean),
        (
            "Within a point, over the best default recipe that keeps it, at worst",
            "at least",
            0.95,
            "x",
            worst(lossy, "over that", "best that keeps the point"),
        ),
        ("Accuracy lost on unseen data, at most", "at most", 100 * MAX_DROP, "points", lost),
        ("The search for ResNet-50, at most", "at most", 180, "s", search),
        (
            "Start to first result from a saved folder, over the bare runtime's, at most",
            "at most",
            1.25,
            "x",
            start,
        ),
    ]
    return scorecard(
        target(claim, Rule(way, value), unit, ours, unless) for claim, way, value, unit, ours in rows
    )
