"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd

from workbench.movement.study.splitting import HEADLINE_RANKS


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    row = tables["headline"].set_index("method").loc["assigned"]
    return (
        f"For a pruned MLP on {HEADLINE_RANKS} ranks and all of MNIST, at equal accuracy, the control, "
        f"a random split, sends {row.times_fewer_bytes:.2f}x the bytes of our assignment "
        f"({row.lowest:.2f}x to {row.highest:.2f}x over the seeds)."
    )
