"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

from collections.abc import Iterator, Mapping

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.checks import table_with
from workbench.core.claims import Ours, Rule, paper_claims, target
from workbench.core.intervals import mean_with_interval
from workbench.core.scorecard import Claim
from workbench.movement.study.condensing import MATCHED, PAPER_ITERATIONS, RANDOM
from workbench.movement.study.digits import ALL_MNIST, MNIST
from workbench.movement.study.distilling import HEADLINE_BUDGET
from workbench.movement.study.rival_rows import with_marks
from workbench.movement.study.setup import Setup
from workbench.movement.study.splitting import DTENSOR, HEADLINE_RANKS, KEEP, pruned_name
from workbench.ranks.claims import byte_target

Tables = Mapping[str, pd.DataFrame]
_NEEDED = {
    "distillation": "method per_class accuracy over_random",
    "scalednn": "sync accuracy speedup",
    "ddp": "sync weight_error",
    "bytes": "ranks predicted_bytes sent_bytes",
    "partitioning": "model ranks method times_less",
}


def _targets(setup: Setup, tables: Tables) -> Iterator[Claim]:
    unless = (
        ""
        if (setup.scale_name, setup.digits.name) == ("paper", MNIST)
        else "the target is for the paper scale, on MNIST's digits"
    )
    splits = tables["partitioning"]
    backward = splits[["ranks"]].assign(
        predicted_bytes=splits.backward_predicted_bytes, sent_bytes=splits.backward_sent_bytes
    )
    yield byte_target(pd.concat([tables["bytes"], splits, backward[backward.predicted_bytes.notna()]]))

    gains = tables["distillation"].query(f"per_class == {HEADLINE_BUDGET}").set_index("method").over_random
    others = ", ".join(f"{method} {gain:.1f}" for method, gain in gains.drop(["random", "kernel"]).items())
    reason = f"the default method, kernel, over {setup.scale.seeds} seeds; the others: {others}"
    claim = "Distillation at 10 digits a class, over a random subset"
    yield target(claim, Rule("at least", 12), "points", Ours(gains["kernel"], note=reason), unless)

    for model, count in [*(("MLP", count) for count in setup.scale.rank_counts), ("CNN", HEADLINE_RANKS)]:
        rows = splits[(splits.model == model) & (splits.ranks == count)].set_index("method")
        ours, dtensors = rows.loc[pruned_name(KEEP)], rows.predicted_bytes.reindex(list(DTENSOR)).dropna()
        reason = (
            f"{ours.points_lost:.2f} points lost (1 allowed), imbalance {ours.imbalance:.3f} (1.1 allowed)"
        )
        if len(dtensors):
            reason += f"; {ours.predicted_bytes:,.0f} bytes for 256 samples"
            reason += f", beside DTensor's {dtensors.min():,.0f} at its best"
        else:
            share = ours.input_values / ours.values_per_sample
            reason += f"; {share:.0%} of what is left is the one input channel, which every rank needs"
        fails = "" if ours.points_lost <= 1 and ours.imbalance <= 1.1 else "it is past a limit"
        claim = f"Partition traffic against all-gather: {model} on {count} ranks"
        yield target(
            claim, Rule("at least", 10), "x less", Ours(ours.times_less, note=reason, fails=fails), unless
        )

    errors = tables["ddp"].set_index("sync").weight_error
    reason = f"DDP with our weights {errors['ddp']:.1g}, and without them {errors['ddp-unweighted']:.1g}"
    error = Ours(errors["all-reduce"], note=reason)
    yield target(
        "Unequal ranks train as one process does", Rule("at most", 1e-5), "largest weight error", error
    )
    error = Ours(splits[["output_error", "gradient_error"]].max().max(), note="outputs and gradients")
    yield target("Split models match unsplit ones", Rule("at most", 1e-4), "relative error", error)


def _papers_figures(tables: Tables) -> dict[str, Ours]:
    figures = {"packed_time": Ours(100 * (1 - 1 / tables["scalednn"].set_index("sync").speedup["packed"]))}
    if "condensed" in tables:
        last, control = (
            tables["condensed"].set_index("samples").loc[[each]].iloc[-1] for each in (MATCHED, RANDOM)
        )
        note = (
            f"{last.iterations} of the paper's {PAPER_ITERATIONS:,} iterations, each shorter, on networks "
            f"{last.matched_width} wide; tested on one {last.tested_width} wide, where random digits give "
            f"{control.accuracy:.1f}%"
        )
        figures["digits"] = Ours(last.accuracy, note=note)
    if "packed_cnn" in tables:
        runs = tables["packed_cnn"]
        note = f"a small CNN at {runs.broadcast.mean():.1f}% on MNIST, {len(runs)} seeds; ours rounds"
        figures["packed_accuracy"] = Ours(*mean_with_interval(runs.points_lost), note=note)
    return figures


def _over_the_control(equal_accuracy: pd.DataFrame, unless: str) -> Claim:
    row = equal_accuracy.set_index("method").loc["assigned"]
    note = f"from {row.from_accuracy:.1f}% to {row.to_accuracy:.1f}%, with the range of {row.seeds} seeds"
    ours = Ours(row.times_fewer_bytes, row.lowest, row.highest, note=note)
    return target(
        "The assignment over a random split, at equal accuracy", Rule("at least", 1.5), "x less", ours, unless
    )


def scorecard(setup: Setup, **tables: pd.DataFrame) -> pd.DataFrame:
    """From `distillation`, `scalednn`, `ddp`, `bytes` and `partitioning`, leaving out rivals' rows.

    What is judged on all of MNIST needs `condensed`, `packed_cnn` and `over_control` too.
    """
    for name, columns in _NEEDED.items():
        tables[name] = with_marks(table_with(name, tables.get(name), columns)).query("not is_rival")
    is_full = setup.scale_name == "paper" and "condensed" in tables and setup.all_digits.name == ALL_MNIST
    unless = "" if is_full else "it is judged at the paper scale, on all of MNIST"
    claims = paper_claims(__package__, _papers_figures(tables), unless)
    claims += [_over_the_control(tables["over_control"], unless)] if "over_control" in tables else []
    return core.scorecard([*claims, *_targets(setup, tables)])
