"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    row = tables["by_size"].iloc[-1]
    return (
        f"With {row.budget:.0%} of {row.model}'s linear FLOPs in emulated FP4, and after {row.steps} steps "
        f"of training, our plan adds {row.snip:.2f} nats to the loss of all-FP8. The paper's method, as we "
        f"understand it, adds {row.snip_paper:.2f}. The best simple heuristic ({row.rival}) adds "
        f"{row.best_rival:.2f}."
    )
