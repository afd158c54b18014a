"""The study's tables, from the long tables of timings."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.rivals import OK
from workbench.core.timing import geomean, paired_speedup
from workbench.gnn import expressions
from workbench.gnn.compositions import derived
from workbench.gnn.ir import Expression
from workbench.gnn.study.methods import labelled
from workbench.gnn.study.ratios import (
    best_rival,
    comparisons,
    fastest,
    geomean_interval,
    method_of,
    of_method,
    over_best_rival,
    published,
    ratio,
    round_ratios,
    status_of,
)
from workbench.gnn.study.setup import (
    DGL,
    HINDSIGHT,
    OURS,
    PAPER_LAYERS,
    PYG_DEFAULT,
    TORCH_CHOSEN,
    TORCH_FIXED,
    Setup,
)

EXPRESSIONS: dict[str, Expression] = {
    "GCN": expressions.gcn(),
    "GAT": expressions.gat(),
    "GIN": expressions.gin(),
    "SGC": expressions.sgc(),
    "TAGCN": expressions.tagcn(),
    "GraphSAGE": expressions.sage(),
}
_OVER_OURS = ("over_ours", "over_ours_low", "over_ours_high")


def _inputs(labels: pd.Series) -> str:
    return " and ".join(sorted(set(labels), reverse=True))


def _by_comparison(times: pd.DataFrame, columns: Callable[[pd.DataFrame], dict[str, Any]]) -> pd.DataFrame:
    def row(rows: pd.DataFrame) -> dict[str, Any]:
        status = status_of(rows)
        return (columns(rows) if status == OK else {}) | ({"status": status} if "status" in rows else {})

    return pd.DataFrame({**labels, **row(rows), "kind": "measured"} for labels, rows in comparisons(times))


def _without_empty_ratios(table: pd.DataFrame) -> pd.DataFrame:
    return table.drop(columns=[name for name in table if "over_" in name and table[name].isna().all()])


def compact(times: pd.DataFrame) -> pd.DataFrame:
    """A long table to four significant digits, which is more than a timing has, and half the file."""
    numbers = times.select_dtypes("float")
    return times.assign(**{name: numbers[name].map(lambda value: float(f"{value:.4g}")) for name in numbers})


def inputs(setup: Setup) -> pd.DataFrame:
    """A row for each graph: its size, and whether it is real, generated or a stand-in."""
    return pd.DataFrame(
        {
            **graph.labels,
            "nodes": graph.nodes,
            "edges": graph.edge_index.shape[1],
            "largest_degree": int(graph.edge_index[1].bincount().max()),
            "layers": "all" if graph in setup.grid else "GCN and GAT",
            "note": graph.note,
        }
        for graph in setup.grid + setup.further
    )


def candidate_counts() -> pd.DataFrame:
    """How many trees each built-in layer has, before and after pruning."""
    return pd.DataFrame(
        {
            "layer": layer,
            "expression": str(expression),
            "enumerated": len(derived(expression, prune=False)),
            "kept": len(derived(expression)),
        }
        for layer, expression in EXPRESSIONS.items()
    )


def speedups(times: pd.DataFrame) -> pd.DataFrame:
    """A row a comparison: its method over the best rival, over each, and a rival over ours."""

    def columns(rows: pd.DataFrame) -> dict[str, Any]:
        method = method_of(rows)
        over_ours = (np.nan,) * 3 if method == OURS else paired_speedup(*rows.samples_ms[[OURS, method]])
        return {
            **over_best_rival(rows),
            "over_pyg_default": ratio(rows, PYG_DEFAULT, method),
            "over_pyg_best": ratio(rows, fastest(rows, "PyG"), method),
            "over_dgl": ratio(rows, DGL, method),
            **dict(zip(_OVER_OURS, over_ours, strict=True)),
        }

    return _without_empty_ratios(_by_comparison(times, columns))


def overall_speedup(times: pd.DataFrame, method: str = OURS) -> tuple[float, float, float]:
    """A method's geomean over the best rival in each comparison, with its interval."""
    compared = comparisons(of_method(times, method))
    return geomean_interval([round_ratios(rows, best_rival(rows), method) for _, rows in compared])


def on_grid(times: pd.DataFrame, setup: Setup) -> pd.DataFrame:
    """The rows of the graphs that every layer ran on."""
    return times[times.graph.isin([graph.name for graph in setup.grid])]


def _geomeans(times: pd.DataFrame, method: str) -> dict[str, float]:
    cells = speedups(times)
    means = dict(zip(("over_best_rival", "low", "high"), overall_speedup(times, method), strict=True))
    means["worst_cell"] = cells.speedup.min()
    means |= {name: geomean(cells[name]) for name in cells if name.startswith(("over_pyg", "over_dgl"))}
    ratios = [round_ratios(rows, None if method == OURS else OURS, method) for _, rows in comparisons(times)]
    return means | dict(zip(_OVER_OURS, geomean_interval(ratios), strict=True))


def headline(times: pd.DataFrame) -> pd.DataFrame:
    """Geomeans by layer, mode and method. A method that failed in one cell has a status and no figures."""
    times = times if "method" in times else labelled(times, method=OURS)
    rows = [
        {
            "layer": layer,
            "mode": mode,
            "method": method,
            **(_geomeans(group, method) if status_of(group) == OK else {}),
            "status": status_of(group),
            "input": _inputs(group.input),
            "kind": "measured",
        }
        for (layer, mode, method), group in times.groupby(["layer", "mode", "method"], sort=False)
    ]
    return _without_empty_ratios(pd.DataFrame(rows))


def _pick(rows: pd.DataFrame, selector: str) -> str:
    return rows.index[rows[f"picked_by_{selector}"]][0]


def reassociation_gain(compositions: pd.DataFrame) -> tuple[float, float, float]:
    """The choice among the paper's candidates over DGL's association, both on torch's operators."""
    return geomean_interval(
        [round_ratios(rows, TORCH_FIXED, TORCH_CHOSEN) for _, rows in comparisons(compositions)]
    )


def sources_of_gain(compositions: pd.DataFrame) -> pd.DataFrame:
    """A row a cell. `reassociation` times `kernels` times `our_choice` is `total`, but for timing noise."""

    def columns(rows: pd.DataFrame) -> dict[str, Any]:
        on_torch, chosen = _pick(rows, "torch"), _pick(rows, "learned")
        return {
            "choice_on_torch": on_torch,
            "choice_on_kernels": chosen,
            "reassociation": ratio(rows, TORCH_FIXED, TORCH_CHOSEN),
            "kernels": ratio(rows, TORCH_CHOSEN, on_torch),
            "our_choice": ratio(rows, on_torch, chosen),
            "total": ratio(rows, TORCH_FIXED, chosen),
        }

    return _by_comparison(compositions[compositions.layer.isin(PAPER_LAYERS)], columns)


def table_iii(compositions: pd.DataFrame) -> pd.DataFrame:
    """Our geomeans over DGL's association, then the published ones."""
    gains, rows = sources_of_gain(compositions), []
    for (layer, mode), group in gains.groupby(["layer", "mode"], sort=False):
        alone = reassociation_gain(
            compositions[(compositions.layer == layer) & (compositions["mode"] == mode)]
        )
        rows.append(
            {
                "setting": f"{layer} {mode} over DGL's association, this CPU",
                **dict(zip(("reassociation", "low", "high"), alone, strict=True)),
                "largest": group.reassociation.max(),
                **{name: geomean(group[name]) for name in ("kernels", "our_choice", "total")},
                "kind": "measured",
                "source": f"{_inputs(group.input)} graphs",
            }
        )
    paper = published()[published().index.str.match("v1|III|inference|training")]
    rows += [
        {"setting": row.claim, "reassociation": row.value, "kind": "published", "source": row.source}
        for row in paper.itertuples()
    ]
    return pd.DataFrame(rows)


def _with_published(table: pd.DataFrame, keys: list[str], setting: bool = False) -> pd.DataFrame:
    paper = published().reindex(keys)
    source = paper.claim + "; " + paper.source if setting else paper.source
    return table.assign(published=paper.value.to_numpy(), published_source=source.fillna("").to_numpy())


def table_iv(models: pd.DataFrame) -> pd.DataFrame:
    """Whole models by method, with our gain from re-association alone beside the published one."""
    table = _by_comparison(
        models, lambda rows: over_best_rival(rows) | {"reassociation": ratio(rows, TORCH_FIXED, TORCH_CHOSEN)}
    )
    keys = [
        f"IV {row.layer} {row.hidden} {row.depth}" if getattr(row, "method", OURS) == OURS else ""
        for row in table.itertuples()
    ]
    return _with_published(table, keys, setting=True)


def _selectors(compositions: pd.DataFrame) -> list[str]:
    """Ours, and then the rivals'."""
    names = (name.removeprefix("picked_by_") for name in compositions if name.startswith("picked_by_"))
    return [name for name in names if name != "torch"]


def _speedup_by_selector(compositions: pd.DataFrame) -> pd.DataFrame:
    """For each cell, the speed-up over DGL's association that each selector's pick has on our kernels."""
    timed = compositions[~compositions.name.isin([TORCH_FIXED, TORCH_CHOSEN])]
    cell = ["layer", "mode", "graph", "widths"]
    by_selector = {"optimal": timed.groupby(cell, sort=False).speedup.max()}
    for selector in _selectors(compositions):
        by_selector[selector] = timed[timed[f"picked_by_{selector}"].eq(True)].set_index(cell).speedup
    for selector, known in HINDSIGHT.items():
        group = ["layer", "mode", *known]
        scores = np.log(timed.speedup).groupby([timed[name] for name in (*group, "name")]).mean()
        best = set(scores.groupby(level=group).idxmax())
        is_best = [key in best for key in timed[[*group, "name"]].itertuples(index=False, name=None)]
        by_selector[selector] = timed[is_best].set_index(cell).speedup
    return pd.DataFrame(by_selector)


def table_vi(compositions: pd.DataFrame) -> pd.DataFrame:
    """Inference speed-up by selector. Those that see one factor get their best choice in hindsight."""
    cells = _speedup_by_selector(compositions).rename(columns={"smaller_width": "smaller width"})
    table = pd.DataFrame(
        {
            "layer": layer,
            "selector": selector,
            "speedup": geomean(cells.loc[layer].loc["inference"][selector]),
        }
        for layer in PAPER_LAYERS
        for selector in cells
    ).assign(input=_inputs(compositions.input), kind="measured")
    table.insert(3, "status", np.where(table.speedup.isna(), "failed: it picked no candidate in a cell", OK))
    return _with_published(table, [f"VI {row.layer} {row.selector}" for row in table.itertuples()])


def regret(compositions: pd.DataFrame) -> pd.DataFrame:
    """Time lost against the fastest candidate measured, in percent. Noise counts against a selector."""
    cells = _speedup_by_selector(compositions)
    groups = {
        f"{layer} {mode}": group
        for (layer, mode), group in cells.groupby(level=["layer", "mode"], sort=False)
    }
    return pd.DataFrame(
        {
            "cells_of": name,
            "cells": len(group),
            **{
                f"{selector}_pct": 100 * (geomean(group.optimal / group[selector]) - 1)
                for selector in _selectors(compositions)
            },
            "learned_worst_pct": 100 * ((group.optimal / group.learned).max() - 1),
            "input": _inputs(compositions.input),
            "kind": "measured",
        }
        for name, group in (groups | {"all": cells}).items()
    )


def overheads(times: pd.DataFrame) -> pd.DataFrame:
    """A row a graph: the time to choose and to prepare, beside one call."""

    def columns(rows: pd.DataFrame) -> dict[str, Any]:
        once = rows.median_ms[["select", "sort edges"]].sum() / rows.median_ms["one call"]
        return {f"{name.replace(' ', '_')}_ms": ms for name, ms in rows.median_ms.items()} | {
            "select_and_sort_in_calls": once
        }

    return _by_comparison(times, columns)


def floors(times: pd.DataFrame) -> pd.DataFrame:
    """A row a cell: our time beside the dense multiply alone and the memory traffic alone."""

    def columns(rows: pd.DataFrame) -> dict[str, Any]:
        multiply = fastest(rows, "multiply")
        return {
            "ours_ms": rows.median_ms[OURS],
            "multiply_ms": rows.median_ms[multiply],
            "multiply_gflops": rows.flop[multiply] / rows.median_ms[multiply] / 1e6,
            "memory_ms": rows.median_ms["memory"],
            "memory_gb_per_s": rows.bytes["memory"] / rows.median_ms["memory"] / 1e6,
            "floor_over_ours": max(ratio(rows, multiply), ratio(rows, "memory")),
        }

    return _by_comparison(times, columns)
