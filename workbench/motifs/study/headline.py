"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd

from workbench.core.timing import geomean
from workbench.motifs.study.against_exact import LONG_S
from workbench.motifs.study.setup import OURS


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    rows = tables["headline"][tables["headline"].method == OURS]
    long = rows.speedup[rows.exact_s > LONG_S]
    return (
        f"Where the best exact method, our own, takes over {LONG_S} s, an estimate to 1% is "
        f"{geomean(long):.1f}x as fast ({len(long)} cases, from {long.min():.1f}x to {long.max():.0f}x). "
        f"Over all {len(rows)} cases it takes at worst {1 / rows.speedup.min():.2f}x the time."
    )
