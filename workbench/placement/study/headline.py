"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd

from workbench.placement.study.rows import BEAM


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    searches = tables["searches"].query("network == 'Inception-V3' and features == 'all'")
    shares = 100 - searches.groupby("method").gain_over_best_single_pct.median()
    unseen = tables["unseen_summary"].set_index("method").gap_pct
    others = unseen.drop(BEAM)
    return (
        "Simulated on machines fitted to the paper's, its recipe's plan for Inception-V3 takes "
        f"{shares['hsdag-paper']:.0f}% of the best single device's time, and the optimum "
        f"{shares['exact']:.0f}%. On unseen networks and phones our shipped policy is "
        f"{unseen[BEAM]:.1f}% slower than the best plan known; the strongest rival or control "
        f"({others.idxmin()}) is {others.min():.1f}% slower."
    )
