"""The runs behind the tables: a row for each policy, seed, step or layer."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

from workbench import snip
from workbench.core.checks import table_with
from workbench.core.progress import progress
from workbench.snip.estimating.truth import true_divergences
from workbench.snip.policies import UNIFORM
from workbench.snip.study.fast_products import fast_products
from workbench.snip.study.setup import BUDGETED, PAPER_FORMULAS, RIVALS, Setup, check_setup, with_status
from workbench.snip.study.workloads import CONTINUING, STATISTICS, TRUTH, Workload
from workbench.snip.training import Training

_FROM_SCRATCH = ("high", "all-fp8", "all-fp4", "snip", PAPER_FORMULAS)
_ESTIMATORS = ("ours", "paper")


def _held_out(setup: Setup, cases: list[tuple[str, float, int]], title: str) -> pd.DataFrame:
    rows = []
    for policy, budget, seed in progress(cases, title):
        exact = setup.held_out_loss(setup.plan("high", 0, seed), seed)
        plan, status = with_status(policy in setup.rivals, partial(setup.plan, policy, budget, seed))
        share, loss = (plan.fp4_share, setup.held_out_loss(plan, seed)) if plan else (np.nan, np.nan)
        case = {"policy": policy, "budget": budget, "seed": seed, "fp4_share": share}
        rows.append(case | {"loss": loss, "added": loss - exact, "status": status})
    return pd.DataFrame(rows).assign(**setup.workload.labels)


def compare_policies(setup: Setup) -> pd.DataFrame:
    """Held-out loss at the budget. A seed picks the batch for the statistics and the held-out windows."""
    check_setup(setup)
    policies = (*UNIFORM, *BUDGETED, *setup.rivals)
    cases = [(policy, setup.fp4_share, seed) for seed in setup.seeds for policy in policies]
    return _held_out(setup, cases, "policies")


def sweep_budgets(setup: Setup) -> pd.DataFrame:
    """Held-out loss at every budget, for the first seed."""
    check_setup(setup)
    uniform = [("high", 0.0), ("all-fp8", 0.0), ("all-fp4", 1.0)]
    budgeted = product((*BUDGETED, *setup.rivals), setup.scale.shares)
    return _held_out(setup, [(*case, setup.seeds[0]) for case in (*uniform, *budgeted)], "budgets")


def ranked_rivals(runs: pd.DataFrame) -> list[str]:
    return list(runs[runs.policy.isin(RIVALS)].groupby("policy").added.mean().sort_values().index)


def _trainings(
    setup: Setup, ours: Iterable[str], train: Callable[[str, int], tuple[Workload, Training]], title: str
) -> tuple[pd.DataFrame, pd.DataFrame]:
    finals: list[dict[str, object]] = []
    curves = []
    for seed, policy in progress(product(setup.seeds, (*ours, *setup.rivals)), title):
        trained, status = with_status(policy in setup.rivals, partial(train, policy, seed))
        loss = unquantised = np.nan
        if trained:  # ours come first, so a failed row has their labels
            workload, (history, plan) = trained
            loss = workload.held_out_loss(plan, seed)
            unquantised = loss if policy == "high" else workload.held_out_loss(None, seed)
            labels = workload.labels | {"steps": len(history)}
            curves.append(history.assign(policy=policy, seed=seed))
        row = {"policy": policy, "seed": seed, "loss": loss, "unquantised_loss": unquantised}
        finals.append(row | labels | {"status": status})
    steps = pd.concat(curves, ignore_index=True)[["policy", "seed", "step", "loss", "refreshed"]]
    return pd.DataFrame(finals), steps.round({"loss": 5}).assign(kind="measured")


def continue_training(setup: Setup, runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """High precision, SNIP, the two best baselines of `runs` and the user's rivals, on the same batches.

    Returns the held-out losses at the end, under the plan and without it, and the training losses.
    """
    check_setup(setup)
    table_with("runs", runs, "policy added", "study.compare_policies")
    steps = setup.scale.continued_steps * (1 if setup.pretrained else 3)

    def train(policy: str, seed: int) -> tuple[Workload, Training]:
        plan, workload = setup.plan(policy, setup.fp4_share, seed), setup.workload.copy()
        return workload, workload.train(CONTINUING, seed, steps, plan=plan, every=None)

    return _trainings(setup, ("high", "snip", *ranked_rivals(runs)[:2]), train, "continuing")


def train_from_scratch(setup: Setup) -> tuple[pd.DataFrame, pd.DataFrame]:
    """As `continue_training`, for the small Llama from its first step, with plans that refresh."""
    check_setup(setup)
    return _trainings(setup, _FROM_SCRATCH, setup.from_scratch, "from scratch")


def _against_truth(
    setup: Setup,
    workload: Workload,
    seed: int,
    found: list[snip.Sensitivity],
    layers: int | None,
    batches: int,
) -> pd.DataFrame:
    ours, paper = (sensitivity.table for sensitivity in found)
    # Evenly through the model, with a stride that visits every kind of layer.
    stride, kinds = max(1, len(ours) // (layers or len(ours))), ours.kind.nunique()
    stride = next(step for step in range(stride, 0, -1) if np.gcd(step, kinds) == 1)
    names = ours.index[stride // 2 :: stride][:layers]
    batch, others = workload.batch(STATISTICS, seed), [workload.batch(TRUTH, seed, n) for n in range(batches)]
    subject = (workload.model, workload.optimizer, batch)
    with fast_products(bool(workload.folder)):
        truth = true_divergences(
            *subject, progress(names, "truth"), list(ours.index), others, seed=setup.seeds[0]
        )
    columns = {
        "true_loss": truth.loss,
        "ours_loss": ours.loss_fp4,
        "paper_loss": paper.loss_fp4,
        "true_batch": truth.batch_change.abs(),
        "ours_batch": ours.batch_change_fp4.abs(),
        "true_weight": truth.weight,
        "ours_weight": ours.weight_fp4,
        "paper_weight": paper.weight_fp4,
    }
    table = pd.DataFrame(columns).loc[names].rename_axis("layer").reset_index()
    return table.assign(seed=seed, batches=batches, **workload.labels)


def check_estimates(setup: Setup) -> pd.DataFrame:
    """Predicted and true divergences: for every layer of the small Llama, and some of a pretrained model."""
    check_setup(setup)
    tables = []
    for seed in setup.seeds[: setup.scale.truth_seeds]:
        small = setup.from_scratch("high", seed)[0]
        subject = (small.model, small.optimizer, small.batch(STATISTICS, seed))
        found = [snip.measure(*subject, estimator=estimator, seed=seed) for estimator in _ESTIMATORS]
        tables.append(_against_truth(setup, small, seed, found, None, setup.scale.truth_batches))
    if setup.pretrained:
        found = [setup.sensitivity(estimator=estimator) for estimator in _ESTIMATORS]
        tables.append(
            _against_truth(setup, setup.pretrained, setup.seeds[0], found, *setup.scale.sampled_truth)
        )
    return pd.concat(tables, ignore_index=True)
