"""The paper's tables, from the long table of `time_paper_grid`."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.core.timing import geomean
from workbench.gnn.study.ratios import comparisons, geomean_interval, published, ratio, round_ratios
from workbench.gnn.study.setup import DGL, HINDSIGHT, PAPER_LAYERS

SELECTORS = {
    "learned": "picked_by_learned",
    "analytic": "picked_by_analytic",
    "smaller width": "picked_by_smaller_width",
}
_CHANGES = {"rising": 1, "equal": 0, "falling": -1}
Picks = list[str]  # a composition for each cell


def _marked(rows: pd.DataFrame, column: str) -> str:
    return rows.index[rows[column]][0]


def _fastest(rows: pd.DataFrame) -> str:
    return max(rows.index.drop(DGL), key=lambda name: ratio(rows, DGL, name))


def paper_cells(times: pd.DataFrame) -> pd.DataFrame:
    """A row a cell. `speedup` is the learned selector's choice over DGL's layer, and `optimal` the fastest's.

    `order_alone` is over the composition with DGL's order of the sparse and the dense product.
    """

    def columns(rows: pd.DataFrame) -> dict[str, Any]:
        choice = _marked(rows, SELECTORS["learned"])
        return {
            "dgl_ms": rows.median_ms[DGL],
            "choice": choice,
            "speedup": ratio(rows, DGL, choice),
            "order_alone": ratio(rows, _marked(rows, "is_dgls_order"), choice),
            "fastest": _fastest(rows),
            "optimal": ratio(rows, DGL, _fastest(rows)),
            "selection_ms": rows.selection_ms[DGL],
            "selection_in_calls": rows.selection_ms[DGL] / rows.median_ms[DGL],
        }

    return pd.DataFrame(
        {**labels, **columns(rows), "kind": "measured"} for labels, rows in comparisons(times)
    )


class Judged:
    """One layer's cells at their largest sizes, and what each selector picks in them."""

    def __init__(self, times: pd.DataFrame, layer: str) -> None:
        labelled = list(comparisons(times[times.is_largest & (times.layer == layer)]))
        self.cells = [rows for _, rows in labelled]
        self.picks: dict[str, Picks] = {"optimal": list(map(_fastest, self.cells))}
        self.picks |= {
            name: [_marked(rows, column) for rows in self.cells] for name, column in SELECTORS.items()
        }
        logs = pd.DataFrame(
            [{name: np.log(ratio(rows, DGL, name)) for name in rows.index.drop(DGL)} for rows in self.cells]
        )
        for selector, known in HINDSIGHT.items():
            # A kind of graph counts as one graph, although its size follows the widths.
            groups = [
                str([labels["family" if name == "graph" else name] for name in known])
                for labels, _ in labelled
            ]
            self.picks[selector] = logs.groupby(groups).transform("mean").idxmax(axis=1).tolist()

    def speedup(self, selector: str, over: str = "") -> tuple[float, float, float]:
        """The geomean and its interval, over DGL's layer or over another selector's picks."""
        slow = self.picks[over] if over else [DGL] * len(self.cells)
        return geomean_interval(
            list(map(round_ratios, self.cells, slow, self.picks[selector])), fewest_rounds=1
        )


def reassociation(times: pd.DataFrame) -> pd.DataFrame:
    """The learned selector over DGL's layers at the largest sizes, by how the width changes."""
    cells, rows = paper_cells(times).query("is_largest"), []
    change = cells.widths.map(
        lambda widths: np.sign(np.diff([int(width) for width in widths.split("->")]).item())
    )
    for layer in PAPER_LAYERS:
        own, paper = cells[cells.layer == layer], published().loc[f"v1 {layer}"]
        interval = dict(zip(("low", "high"), Judged(times, layer).speedup("learned")[1:], strict=True))
        groups = {"all": own} | {name: own[change[own.index] == sign] for name, sign in _CHANGES.items()}
        rows += [
            {
                "layer": layer,
                "widths": name,
                "cells": len(group),
                "speedup": geomean(group.speedup),
                **(interval if name == "all" else {}),
                "largest": group.speedup.max(),
                "order_alone": geomean(group.order_alone),
                **({"published": paper.value, "published_source": paper.source} if name == "all" else {}),
            }
            for name, group in groups.items()
        ]
    return pd.DataFrame(rows).assign(input="generated", kind="measured")


def paper_selectors(times: pd.DataFrame) -> pd.DataFrame:
    """Table VI: speed-up over DGL's layers by selector. Those that see one factor choose in hindsight."""
    rows = []
    for layer in PAPER_LAYERS:
        judged = Judged(times, layer)
        for selector in judged.picks:
            paper = published().reindex([f"VI {layer} {selector}"]).iloc[0]
            figures = dict(zip(("speedup", "low", "high"), judged.speedup(selector), strict=True))
            rows.append(
                {
                    "layer": layer,
                    "selector": selector,
                    **figures,
                    "published": paper.value,
                    "published_source": paper.source,
                }
            )
    return pd.DataFrame(rows).assign(input="generated", kind="measured")
