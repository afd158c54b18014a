"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

import math
from collections.abc import Iterator

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.checks import table_with
from workbench.core.claims import Ours, Rule, published_claims, target
from workbench.snip.study import tables
from workbench.snip.study.costs import FP4_STEP, REFRESH
from workbench.snip.study.resuming import SHARES
from workbench.snip.study.setup import PAPER_FORMULAS, RIVALS

_OTHER_SCALE = "it is judged at the paper scale, on SmolLM2-135M and WikiText-2 at 75%"
Target = tuple[str, Rule, str, Ours]


def scorecard(
    headline: pd.DataFrame,
    sweep: pd.DataFrame,
    continued: pd.DataFrame | None,
    scratch: pd.DataFrame,
    correlations: pd.DataFrame,
    costs: pd.DataFrame,
    full_size: bool,
    resumed: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """From the tables of those names. The paper's claims are judged only with `resumed`."""
    for name, table, columns in (
        ("headline", headline, "policy added over_best_rival lowest highest seeds"),
        ("sweep", sweep, "policy budget loss added model"),
        ("scratch", scratch, "policy loss added against_snip model"),
        ("correlations", correlations, "model divergence ours lowest highest paper_formulas"),
        ("costs", costs, "model name median_ms fp32_steps low high peak_gb"),
    ):
        table_with(name, table, columns, "the notebook's cell of that name")
    unless, refresh = "" if full_size else _OTHER_SCALE, costs[costs.name == REFRESH].iloc[-1]
    figures = {"refresh": Ours(refresh.median_ms / 1e3, note=f"ours is {refresh.model}")}
    figures["scratch"] = _from_scratch(scratch.set_index("policy"))
    targets = [_before_training(headline.set_index("policy")), *_estimates(correlations), *_costs(costs)]
    if resumed is not None:
        table_with(
            "resumed",
            resumed,
            "model policy budget points_lost over_paper last_gain",
            "resumed_tables.resumed",
        )
        figures |= _after_training(resumed)
        targets[1:1] = _leads(resumed)
    else:
        figures["order"] = _order_before_training(sweep)
    if continued is not None:
        table_with("continued", continued, "policy loss over_snip low high steps", "the summary of that name")
        targets.insert(1, _continued_lead(continued))
    unjudged = "the run did not resume training" if resumed is None else unless
    idle = set() if resumed is None else _unable_to_fail(resumed)
    claims = [
        claim.judged(
            figures.get(key, Ours(math.nan)), unjudged or "all-FP4 meets this rule too" * (key in idle)
        )
        for key, claim in published_claims(__package__).items()
    ]
    return core.scorecard([*claims, *(target(*each, unless) for each in targets)])


def _before_training(headline: pd.DataFrame) -> Target:
    rival, row = headline.added[list(RIVALS)].idxmin(), headline.loc["snip"]
    note = (
        f"our estimator against {rival}, before training, with the range of {row.seeds} seeds; "
        f"the recalled formulas give {headline.over_best_rival[PAPER_FORMULAS]:.2f}"
    )
    ours = Ours(row.over_best_rival, row.lowest, row.highest, note=note)
    return "loss that SNIP adds, over the best rival's (at most)", Rule("at most", 0.35), "x", ours


def _order_before_training(sweep: pd.DataFrame) -> Ours:
    losses = sweep.pivot(index="budget", columns="policy", values="loss").loc[list(SHARES)]
    beaten = losses[list(RIVALS)].gt(losses[PAPER_FORMULAS], axis=0).mean(axis=None)
    return Ours(100 * beaten, note="by held-out loss before any training")


def _continued_lead(continued: pd.DataFrame) -> Target:
    rivals = continued[continued.policy.isin(RIVALS)]
    row = rivals.loc[rivals.loss.idxmin()]
    note = f"{row.policy} after {row.steps} steps, with a 95% interval from the lowest end of any rival"
    ours = Ours(row.over_snip, rivals.low.min(), row.high, note=note)
    return "SNIP's lead over the best rival after continued training (above)", Rule("above", 0), "nats", ours


def _largest(resumed: pd.DataFrame, policy: str) -> pd.DataFrame:
    """The rows of the largest model that was resumed under the policy."""
    return resumed[resumed.parameters == resumed[resumed.policy == policy].parameters.max()]


def _leads(resumed: pd.DataFrame) -> Iterator[Target]:
    row = _largest(resumed, "all-fp4").query("policy == 'all-fp4'").iloc[0]
    note = f"{row.model}, {row.pairs}; it loses {row.points_lost:.2f} points of accuracy"
    ours = Ours(row.added, row.added_low, row.added_high, note=note)
    yield "loss that all-FP4 adds to all-FP8's in resumed training (above)", Rule("above", 0), "nats", ours
    rows = _largest(resumed, "snip")
    row = rows[rows.policy.isin(RIVALS) & (rows.budget == rows.budget.iloc[0])].sort_values("loss").iloc[0]
    note = f"over {row.policy} on {row.model} after {row.steps} steps, with a 95% interval over {row.pairs}"
    ours = Ours(row.over_snip, row.over_snip_low, row.over_snip_high, note=note)
    yield "SNIP's lead over the best rival after resumed training (above)", Rule("above", 0), "nats", ours


def _lost_to_all_fp4(rows: pd.DataFrame) -> float:
    return float(rows[rows.policy == "all-fp4"].points_lost.iloc[0])


def _unable_to_fail(resumed: pd.DataFrame) -> set[str]:
    """The claims of kept quality that even all-FP4 would meet, on the model that judges them."""
    judged_on = {"resumed": resumed, "share": resumed[resumed.last_gain.notna()]}
    rules = published_claims(__package__)
    return {
        key
        for key, rows in judged_on.items()
        if not rules[key].rule.is_missed_by(_lost_to_all_fp4(_largest(rows, "all-fp4")))
    }


def _after_training(resumed: pd.DataFrame) -> dict[str, Ours]:
    """On the paper's estimator. Quality is next-token accuracy under the plan, against all-FP8's."""

    def points_lost(rows: pd.DataFrame, share: float) -> Ours:
        found = rows[(rows.policy == PAPER_FORMULAS) & (rows.budget == share)]
        if found.empty:
            return Ours(math.nan)
        row = found.iloc[0]
        note = f"{row.model}, {row.steps} steps; with the plan taken off, {row.unquantised_points_lost:.2f}"
        note += f"; all-FP4 loses {_lost_to_all_fp4(rows):.2f}"
        return Ours(row.points_lost, row.points_lost_low, row.points_lost_high, note=note)

    small = _largest(resumed[resumed.last_gain.notna()], "all-fp4")
    rivals = small[small.policy.isin(RIVALS) & small.budget.isin(SHARES)]
    beaten = (100 * (rivals[f"over_paper{end}"] > 0).mean() for end in ("", "_low", "_high"))
    note = f"{small.model.iloc[0]}: {len(rivals)} cases; the interval is from clearly won to not lost"
    return {
        "resumed": points_lost(_largest(resumed, PAPER_FORMULAS), 0.75),
        "share": points_lost(small, 0.8),
        "order": Ours(*beaten, note=note),
    }


def _from_scratch(scratch: pd.DataFrame) -> Ours:
    if PAPER_FORMULAS not in scratch.index:  # a table that the first release stored
        return Ours(math.nan)
    high = scratch.loc["high"]
    added_pct = 100 * scratch[["added", "added_low", "added_high"]] / high.loss
    note = f"{high.model}, {high.steps} steps; all-FP4 adds {added_pct.added['all-fp4']:.1f}%"
    return Ours(*added_pct.loc[PAPER_FORMULAS], note=note)


def _estimates(correlations: pd.DataFrame) -> Iterator[Target]:
    """The two divergences that plans are made from."""
    ours = correlations.set_index(["model", "divergence"]).ours
    for row in correlations[correlations.divergence.isin(("loss", "weight"))].itertuples():
        name, truth = row.divergence, ""
        if name == "loss":
            alone, change = (ours[row.model, label] for label in list(tables.MEASURES)[2:])
            truth = (
                f"; the truth is the root mean square over {row.batches} other batches. Against the planning "
                f"batch alone it is {alone:.2f}, and {change:.2f} for our predictor of that batch's change"
            )
        claim = f"rank correlation of predicted with true {name} divergence, {row.model} (at least)"
        note = f"{row.layers} layers{truth}; the recalled formulas give {row.paper_formulas:.2f}"
        span = (row.lowest, row.highest) if row.seeds > 1 else ()
        yield claim, Rule("at least", 0.8), "Spearman", Ours(row.ours, *span, note=note)


def _costs(costs: pd.DataFrame) -> Iterator[Target]:
    for row in costs[costs.name.isin((FP4_STEP, REFRESH))].itertuples():
        goal, what = (1.35, "an emulated FP4 step") if row.name == FP4_STEP else (6, "one refresh")
        ours = Ours(row.fp32_steps, row.low, row.high, note=f"{row.tokens} tokens, {row.rounds} rounds")
        yield f"{what}, {row.model} (at most)", Rule("at most", goal), "FP32 steps", ours
        if not math.isnan(row.peak_gb):
            ours = Ours(row.peak_gb, note="the whole process: weights, gradients and moments too")
            yield f"memory of a refresh, {row.model} (under)", Rule("below", 8), "GB", ours
