"""The study in a sentence or two, against the strongest rival or control of a run."""

from collections.abc import Mapping

import pandas as pd

from workbench.core.timing import geomean


def headline(tables: Mapping[str, pd.DataFrame]) -> str:
    tasks = tables["headline"]
    worst = tasks.loc[tasks.speedup.idxmin()]
    return (
        f'Embedding, reranking and classifying with `precision="auto"`: {geomean(tasks.speedup):.2f}x over '
        f"the fastest rival that keeps its answers, as a geometric mean of {len(tasks)} tasks; at worst "
        f"{worst.speedup:.2f}x ({worst.low:.2f} to {worst.high:.2f}), over "
        f"{worst['fastest rival that passes']}. It is {geomean(tasks['over float32']):.2f}x over our float32."
    )
