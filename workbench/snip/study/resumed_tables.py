"""What the runs of `resume_training` show. A difference is between runs that share their batches."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from workbench.core.checks import table_with
from workbench.core.rivals import OK
from workbench.snip.study.resuming import CONTROL
from workbench.snip.study.setup import PAPER_FORMULAS, RIVALS
from workbench.snip.study.tables import paired

_SCORES = "loss accuracy unquantised_loss unquantised_accuracy"


def _with_interval(name: str, differences: pd.Series) -> dict[str, Any]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), paired(differences), strict=False))


def _rows(runs: pd.DataFrame) -> Iterator[dict[str, Any]]:
    of_case = {
        case: rows.set_index(["seed", "part"])
        for case, rows in runs.groupby(["policy", "budget"], sort=False)
    }
    control = runs[runs.policy == CONTROL].set_index(["seed", "part"])
    for (policy, budget), own in of_case.items():
        status = next((each for each in own.status if each != OK), OK)
        row = own.iloc[0][["model", "parameters", "policy", "budget", "steps", "last_gain"]].to_dict()
        if status == OK:  # a policy's other seeds would flatter it
            row |= {"loss": own.loss.mean(), **_with_interval("added", own.loss - control.loss)}
            row |= _with_interval("points_lost", control.accuracy - own.accuracy)
            row["unquantised_added"] = (own.unquantised_loss - control.unquantised_loss).mean()
            row["unquantised_points_lost"] = (control.unquantised_accuracy - own.unquantised_accuracy).mean()
            for name, other in (("over_snip", "snip"), ("over_paper", PAPER_FORMULAS)):
                row |= _with_interval(name, own.loss - of_case[other, budget].loss) if policy != other else {}
        paired_by = "seeds" if runs.seed.nunique() > 1 else "parts of the held-out text"
        yield row | {
            "pairs": f"{len(own)} {paired_by}",
            "status": status,
            **own.iloc[0][["text", "input", "kind"]],
        }


def resumed(runs: pd.DataFrame) -> pd.DataFrame:
    """Loss `added` and next-token accuracy lost against all-FP8, and loss over each estimator's.

    The intervals are Student's, at 95%. `unquantised` scores the trained weights with the plan taken off.
    """
    table_with(
        "runs", runs, f"model policy budget seed part last_gain status {_SCORES}", "study.resume_training"
    )
    return pd.DataFrame(row for _, of_model in runs.groupby("model", sort=False) for row in _rows(of_model))


def by_size(summary: pd.DataFrame) -> pd.DataFrame:
    """From `resumed`: a row for each model and budget, with the loss that each kind of plan adds to FP8's."""
    rows = []
    for (model, budget), own in summary.groupby(["model", "budget"], sort=False):
        added, rivals = own.set_index("policy").added, own[own.policy.isin(RIVALS)]
        best = rivals.loc[rivals.loss.idxmin()]
        row = {"model": model, "budget": budget, "steps": best.steps, "all_fp4": added.get("all-fp4")}
        row |= {"snip": added["snip"], "snip_paper": added[PAPER_FORMULAS], "best_rival": best.added}
        lead = {"lead": best.over_snip, "low": best.over_snip_low, "high": best.over_snip_high}
        rows.append(row | {"rival": best.policy} | lead | best[["pairs", "input", "kind"]].to_dict())
    return pd.DataFrame(rows)
