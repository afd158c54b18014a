"""On all of MNIST: condensing it, ScaleDNN on a CNN, and what an assignment adds to pruning."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.core.checks import as_annotated, table_with
from workbench.core.progress import progress
from workbench.core.rivals import OK
from workbench.movement import RankProfile, distill, partition
from workbench.movement.study.condensing import accuracy_by_iteration
from workbench.movement.study.rival_rows import Row, rows_of, table_of, without_partial_results
from workbench.movement.study.setup import FINE_TUNING_SEED_OFFSET, Setup
from workbench.movement.study.splitting import HEADLINE_RANKS, LEARNING_RATE

CONTROL = "random"
_LEVELS = 5  # of accuracy, at which two methods' bytes are compared


@as_annotated
def condensed(setup: Setup) -> pd.DataFrame:
    """Gradient matching's accuracy against its iterations."""
    return accuracy_by_iteration(setup.all_digits, setup.scale.condensing, setup.first_seed)


@as_annotated
def packed_cnn(setup: Setup) -> pd.DataFrame:
    """A CNN's accuracy with whole and with packed weights, on two ranks, by seed."""
    digits, steps = setup.all_digits, setup.scale.cnn_steps
    options: Any = {"per_class": len(digits.labels), "profiles": [RankProfile(1e9, 3e4)] * 2}
    whole, rows = distill(digits.inputs, digits.labels, setup.ranks(2), **options), []
    for seed in progress(setup.seeds, "ScaleDNN on a CNN"):
        row: Row = {"seed": seed, "steps": steps}
        for sync in ("broadcast", "packed"):
            optimizer = partial(torch.optim.SGD, lr=0.02, momentum=0.9)
            # Twice the seed, as each rank adds its number to it.
            trained = whole.train(
                setup.cnn(seed, digits), steps, sync=sync, optimizer=optimizer, seed=2 * seed % 2**61
            )
            row[sync] = digits.accuracy(trained.model.eval())
        rows.append(row | {"points_lost": row["broadcast"] - row["packed"]})
    return pd.DataFrame(rows).assign(data=digits.name, kind="measured")


@as_annotated
def pruning_sweep(setup: Setup) -> pd.DataFrame:
    """The MLP's traffic and accuracy at each share that pruning keeps, by assignment and seed."""
    digits, rows = setup.all_digits, []
    tuning: Any = {"steps": setup.scale.sweep_steps, "learning_rate": LEARNING_RATE}
    tuned: Any = partial(partition, inputs=digits.inputs, targets=digits.labels, **tuning)

    def pruned(start: torch.nn.Module, method: str, keep: float, seed: int) -> Iterator[Row]:
        how = setup.partition_rivals.get(method, method)
        split = tuned(start, ranks=HEADLINE_RANKS, method=how, keep=keep, seed=seed + FINE_TUNING_SEED_OFFSET)
        accuracy = digits.accuracy(split.unsplit().eval())
        yield {
            "bytes_per_sample": 4 * split.values_per_sample,
            "accuracy": accuracy,
            "imbalance": split.imbalance,
        }

    for seed in setup.seeds:
        start = tuned(setup.mlp([setup.scale.width] * 3, seed, digits), ranks=1, seed=seed).unsplit()
        for keep in progress(setup.scale.swept_keeps, "pruning"):
            for method in ("assigned", CONTROL, *setup.partition_rivals):
                case, is_rival = (
                    {"method": method, "keep": keep, "seed": seed},
                    method in setup.partition_rivals,
                )
                rows += rows_of(case, is_rival, partial(pruned, start, method, keep, seed))
    table = without_partial_results(table_of(rows), ["method"])
    return table.assign(ranks=HEADLINE_RANKS, data=digits.name, kind="measured")


def _bytes_for(runs: pd.DataFrame, levels: np.ndarray) -> np.ndarray:
    """The fewest bytes that reach each accuracy, interpolated in their logarithm between the shares."""
    curve = runs.groupby("keep")[["bytes_per_sample", "accuracy"]].mean().sort_values("bytes_per_sample")
    frontier = curve[curve.accuracy > curve.accuracy.cummax().shift(fill_value=-1)]
    return np.exp(np.interp(levels, frontier.accuracy, np.log(frontier.bytes_per_sample), np.nan, np.nan))


def _fewer_bytes(own: pd.DataFrame, control: pd.DataFrame) -> tuple[float, float, float]:
    """The geomean of the control's bytes over a method's, across the accuracies that both pass through."""
    curves = [runs.groupby("keep").accuracy.mean() for runs in (own, control)]
    lowest, highest = max(curve.iloc[0] for curve in curves), min(curve.max() for curve in curves)
    levels = np.linspace(lowest, highest, _LEVELS)
    return np.exp(np.log(_bytes_for(control, levels) / _bytes_for(own, levels)).mean()), lowest, highest


def at_equal_accuracy(sweep: pd.DataFrame) -> pd.DataFrame:
    """From `pruning_sweep`: how many times fewer bytes than a random split, with the range over the seeds."""
    table_with("sweep", sweep, "method keep seed bytes_per_sample accuracy status", "whole_set.pruning_sweep")
    control, rows = sweep[sweep.method == CONTROL], []
    for method, own in sweep[sweep.method != CONTROL].groupby("method", sort=False):
        row: Row = {"method": method}
        if (own.status == OK).all():
            fewer, lowest, highest = _fewer_bytes(own, control)
            by_seed = pd.Series(
                [_fewer_bytes(runs, control[control.seed == seed])[0] for seed, runs in own.groupby("seed")]
            )
            row |= {
                "times_fewer_bytes": fewer,
                "lowest": min(by_seed.min(), fewer),
                "highest": max(by_seed.max(), fewer),
            }
            row |= {"seeds": by_seed.count(), "from_accuracy": lowest, "to_accuracy": highest}
            row["points_at_equal_share"] = own.accuracy.mean() - control.accuracy.mean()
        status = next((each for each in own.status if each != OK), OK)
        rows.append(row | {"is_rival": own.is_rival.iloc[0], "status": status})
    return pd.DataFrame(rows).assign(data=sweep.data.iloc[0], kind="measured")
