"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    ours = tables["headline"].query("name == '2 ranks'")
    each = "; ".join(f"{row.over_best_rival:.2f}x on {row.workload}" for row in ours.itertuples())
    return f"The speed of two CPU ranks over the better of torch's own two threads and DTensor: {each}."
