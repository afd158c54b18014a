"""The study's tables, from its runs. Nothing here trains or times a model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench import snip
from workbench.core.checks import number, of_type, table_with
from workbench.core.errors import WorkbenchError
from workbench.core.intervals import mean_with_interval
from workbench.core.rivals import OK
from workbench.snip import knapsack
from workbench.snip.numbers.formats import FORMATS
from workbench.snip.study.experiments import ranked_rivals
from workbench.snip.study.setup import RIVALS, first_seed

# The columns that predict (ours, the paper's formulas), and the true one.
MEASURES = {
    "loss": ("ours_loss", "paper_loss", "true_loss"),
    "weight": ("ours_weight", "paper_weight", "true_weight"),
    "loss, against this batch alone": ("ours_loss", "paper_loss", "true_batch"),
    "this batch's change": ("ours_batch", "paper_loss", "true_batch"),
}
ALIKE = "cannot be told apart"
_LABELS = "model text input kind"


def _labels(runs: pd.DataFrame) -> dict[str, str]:
    return runs[_LABELS.split()].iloc[0].to_dict()


def _statuses(runs: pd.DataFrame) -> pd.Series:
    """By policy, its first failure or "ok". The tables of older runs have no status."""
    statuses = runs.get("status", pd.Series(OK, runs.index))
    return statuses.where(statuses != OK).groupby(runs.policy).first().fillna(OK)


def _by_seed(runs: pd.DataFrame, column: str, *needed: str) -> pd.DataFrame:
    """A column a policy. One that failed on any seed has no figures, as its other seeds would flatter it."""
    if runs.duplicated(["seed", "policy"]).any() or set(needed) - set(runs.policy):
        raise WorkbenchError(f"The table needs one row for each policy and seed, with {', '.join(needed)}.")
    values = runs[column].where(runs.policy.map(_statuses(runs)) == OK)
    return runs.assign(value=values).pivot(index="seed", columns="policy", values="value")


def published() -> pd.DataFrame:
    """The paper's results, as far as we could find them."""
    return pd.read_csv(Path(__file__).with_name("paper_tables.csv")).assign(kind="published")


def formats(seed: int = 0) -> pd.DataFrame:
    """Each format's relative error on Gaussian values, and with one value in a hundred 30 times as large."""
    generator = torch.Generator().manual_seed(first_seed(seed))
    plain = torch.randn(256, 1024, generator=generator)
    spiky = plain * torch.where(torch.rand(plain.shape, generator=generator) < 0.01, 30, 1)
    rows = []
    for name, format in FORMATS.items():
        row = {"format": name, "bits": format.bits, "largest": format.largest, "tile": format.tile[1]}
        for label, x in (("gaussian", plain), ("outliers", spiky)):
            row[f"{label}_error_pct"] = 100 * ((snip.quantize(x, name) - x).norm() / x.norm()).item()
        rows.append(
            row | {"outliers_zeroed_pct": 100 * (snip.quantize(spiky, name) == 0).float().mean().item()}
        )
    return pd.DataFrame(rows).assign(input="generated", kind="measured")


def headline(runs: pd.DataFrame) -> pd.DataFrame:
    """Mean loss added over high precision, and its ratio to that of `best_rival`, the best stock baseline.

    `over_best_rival` is the mean of the seeds' ratios, weighted by the size of the baseline's added loss,
    and `lowest` and `highest` are their range. Below 1 is better than the baseline.
    """
    table_with("runs", runs, f"policy seed fp4_share loss added {_LABELS}", "study.compare_policies")
    best = next(iter(ranked_rivals(runs)), RIVALS[0])
    added = _by_seed(runs, "added", "snip", best)
    # This is added / best, but keeps its sense on a seed where the baseline happens to lower the loss.
    gaps, size = added.sub(added[best], axis=0), added[best].abs()
    ratios = 1 + gaps.div(size, axis=0).mask(gaps == 0, 0)
    mean = 1 + (gaps.mean() / size.mean()).mask(gaps.mean() == 0, 0)
    table = pd.DataFrame({name: _by_seed(runs, name).mean() for name in ("fp4_share", "loss", "added")})
    table = table.assign(**_with_range("over_best_rival", mean, ratios))
    table["against_snip"] = [paired(added[policy] - added["snip"])[-1] for policy in table.index]
    table.loc["snip", "against_snip"] = ""
    table = table.assign(best_rival=best, status=_statuses(runs))
    return table.sort_values("added", kind="stable").reset_index().assign(seeds=len(added), **_labels(runs))


def _with_range(name: str, mean: Any, by_seed: Any) -> dict[str, Any]:
    """Rounding can put the mean of equal values just outside them."""
    lowest, highest = by_seed.min(), by_seed.max()
    return {name: np.clip(mean, lowest, highest), "lowest": lowest, "highest": highest}


def paired(differences: pd.Series) -> tuple[float, float, float, str]:
    """The mean of a loss's differences over seeds, Student's 95% interval, and what that allows us to say."""
    if not isinstance(differences, pd.Series) or not pd.api.types.is_numeric_dtype(differences):
        raise WorkbenchError(f"differences must be a Series of numbers, not {differences!r:.60}.")
    if (differences := differences.dropna()).empty:
        return np.nan, np.nan, np.nan, ""
    mean, low, high = mean_with_interval(differences)
    return mean, low, high, "worse" if low > 0 else "better" if high < 0 else ALIKE


def paper_table(sweep: pd.DataFrame) -> pd.DataFrame:
    """Held-out loss added, by policy and budget, beside the paper's figures at 75%."""
    table_with("sweep", sweep, f"policy budget added {_LABELS}", "study.sweep_budgets")
    if sweep.duplicated(["policy", "budget"]).any():
        raise WorkbenchError("sweep must have one row for each policy and budget, from study.sweep_budgets.")
    table = sweep.pivot(index="policy", columns="budget", values="added").loc[sweep.policy.unique()]
    table.columns = [f"added_at_{budget:.0%}" for budget in table.columns]
    theirs = published().query("fp4_share <= 0.75")
    names = table.index.map(lambda policy: "rivals" if policy in RIVALS and policy != "random" else policy)
    for column, setting in (
        ("published_score", "TinyLlama 1B, resumed"),
        ("published_loss", "1B, from scratch"),
    ):
        table[column] = names.map(theirs[theirs.setting == setting].set_index("policy").value)
    table["status"] = _statuses(sweep)
    return table.reset_index().assign(**_labels(sweep) | {"kind": "measured, but for published_*"})


def each_divergence(runs: pd.DataFrame, sensitivity: snip.Sensitivity) -> pd.DataFrame:
    """Planning by one divergence alone, and how many layers that moves."""
    of_type("sensitivity", sensitivity, snip.Sensitivity, "a Sensitivity, from snip.measure")
    table_with("runs", runs, "budget", "study.compare_policies")
    table = headline(runs).set_index("policy").reindex(["snip", "loss-only", "weight-only"])
    plans = [sensitivity.plan(runs.budget.iloc[0], policy=policy).precision_of for policy in table.index]
    loss, weight = sensitivity.table.loss_fp4.median(), sensitivity.table.weight_fp4.median()
    return (
        table[["added", "over_best_rival", "against_snip"]]
        .assign(layers_unlike_snip=[len(plan.items() - plans[0].items()) for plan in plans])
        .assign(
            median_cost=[(sensitivity.table.loss_fp4 + sensitivity.table.weight_fp4).median(), loss, weight]
        )
        .reset_index()
        .assign(**_labels(runs))
    )


def training_summary(finals: pd.DataFrame) -> pd.DataFrame:
    """Held-out loss after training, its spread over seeds, and each policy against SNIP, seed by seed."""
    table_with(
        "finals", finals, f"policy seed loss unquantised_loss steps {_LABELS}", "a training experiment"
    )
    loss, unquantised = (_by_seed(finals, column, "high", "snip") for column in ("loss", "unquantised_loss"))
    rows = []
    for policy in finals.policy.unique():
        row = {"policy": policy, "loss": loss[policy].mean(), "spread": loss[policy].std()}
        row |= zip(("added", "added_low", "added_high"), paired(loss[policy] - loss["high"]), strict=False)
        if policy != "snip":
            row |= zip(
                ("over_snip", "low", "high", "against_snip"), paired(loss[policy] - loss["snip"]), strict=True
            )
        row["unquantised_added"] = (unquantised[policy] - unquantised["high"]).mean()
        if policy != "snip":
            row["unquantised_against_snip"] = paired(unquantised[policy] - unquantised["snip"])[-1]
        rows.append(row)
    table = pd.DataFrame(rows).join(_statuses(finals).rename("status"), on="policy")
    return table.assign(steps=finals.steps.iloc[0], seeds=len(loss), **_labels(finals))


def correlations(estimates: pd.DataFrame) -> pd.DataFrame:
    """Spearman's correlation of predicted with true divergence over a model's layers: the mean over seeds."""
    measures = " ".join(column for columns in MEASURES.values() for column in columns)
    table_with("estimates", estimates, f"{measures} seed batches {_LABELS}", "study.check_estimates")
    rows = []
    for _, of_model in estimates.groupby("model", sort=False):
        seeds = [layers for _, layers in of_model.groupby("seed")]
        for label, (*predictors, true) in MEASURES.items():
            ours, paper = (
                pd.Series([layers[by].corr(layers[true], "spearman") for layers in seeds])
                for by in predictors
            )
            row = {"divergence": label} | _with_range("ours", ours.mean(), ours)
            sizes = {"layers": len(seeds[0]), "seeds": len(seeds), "batches": of_model.batches.iloc[0]}
            rows.append(row | {"paper_formulas": paper.mean()} | sizes | _labels(of_model))
    return pd.DataFrame(rows).set_index("model").reset_index()


def stages(sensitivity: snip.Sensitivity, fp4_share: float) -> pd.DataFrame:
    """What a budget for each pipeline stage costs, by the integer programme and by dynamic programming."""
    table, rows = (
        of_type("sensitivity", sensitivity, snip.Sensitivity, "a Sensitivity, from snip.measure").table,
        [],
    )
    costs = (table.loss_fp4 - table.loss_fp8 + table.weight_fp4 - table.weight_fp8).to_numpy()
    flops, fp4_share = table.flops.to_numpy(), number("fp4_share", fp4_share, most=1)
    for count in (count for count in (1, 2, 4) if count <= table.block.nunique()):
        frame = sensitivity.plan(fp4_share, stages=count).to_frame()
        in_fp4, members = (frame.precision == "fp4").to_numpy(), list(frame.groupby("stage").indices.values())
        row = {
            "stages": count,
            "lowest_stage_share": min(np.average(in_fp4[m], weights=flops[m]) for m in members),
        }
        exact = sum(knapsack.least_cost(costs[m], flops[m], fp4_share) for m in members)
        rows.append(row | {"ilp_cost": costs.clip(0)[in_fp4].sum(), "exact_cost": exact})
    return pd.DataFrame(rows).assign(kind="measured")
