"""The scorecard: our figures for the claims in published.csv, and this project's targets."""

from collections.abc import Iterator

import pandas as pd

from workbench.core import scorecard as core
from workbench.core.checks import table_with
from workbench.core.claims import Ours, Rule, paper_claims, target
from workbench.core.scorecard import Claim
from workbench.ranks.claims import byte_target
from workbench.virtual_kernels.study.setup import DYNAMIC, TWO_RANKS, Setup
from workbench.virtual_kernels.study.timed_tables import SHARED_CORE, SPINNING


def _claims(
    setup: Setup, speed: pd.DataFrame, slow_rank: pd.DataFrame, correctness: pd.DataFrame
) -> Iterator[Claim]:
    is_full = setup.scale_name == "paper" and setup.has_transformers
    unless = "" if is_full else "the target is for the paper scale, with transformers installed"
    ours = speed[speed.name == TWO_RANKS].set_index("workload")
    models = [workload.name for workload in setup.models]
    mean = Ours(ours.speedup[models].mean(), note="the mean of two whole models")
    yield from paper_claims(__package__, {"speedup": mean})
    for row in ours.loc[[*models, *(workload.name for workload in setup.mlps)]].itertuples():
        speedup = Ours(row.over_best_rival, row.best_low, row.best_high, note=f"against {row.best_rival}")
        yield target(f"{row.Index}: 2 ranks over the best rival", Rule("at least", 1), "x", speedup, unless)
    for row in ours.loc[models].itertuples():
        fails = "" if row.over_one_rank >= 1.6 else "it must reach the target over one rank too"
        note = f"{row.over_one_rank:.3g}x over the runtime on one rank"
        speedup = Ours(row.speedup, row.low, row.high, note=note, fails=fails)
        yield target(f"{row.Index}: 2 ranks over one thread", Rule("at least", 1.6), "x", speedup, unless)
    dynamic = slow_rank[(slow_rank.name == DYNAMIC) & slow_rank.slowing.isin([SPINNING, SHARED_CORE])]
    for row in dynamic[
        dynamic.workload.isin([*models, *(one.name for one in setup.kernels[:2])])
    ].itertuples():
        claim = f"{row.workload}, one rank at half speed ({row.slowing}): dynamic over even"
        note = f"the ceiling is 1.5x; rank 1's speed was measured at {row.measured_speed:.2f}"
        yield target(
            claim, Rule("at least", 1.3), "x", Ours(row.speedup, row.low, row.high, note=note), unless
        )
    yield byte_target(correctness)
    error = Ours(correctness.error.max(), note=f"over {len(correctness)} even splits")
    yield target("Largest error against eager PyTorch", Rule("at most", 1e-4), "relative", error)


def scorecard(
    setup: Setup, speed: pd.DataFrame, slow_rank: pd.DataFrame, correctness: pd.DataFrame
) -> pd.DataFrame:
    """The paper's claim, then our targets. Rivals' rows count for neither."""
    table_with("speed", speed, "workload name speedup over_one_rank over_best_rival")
    table_with("slow_rank", slow_rank, "workload name slowing speedup measured_speed")
    table_with("correctness", correctness, "ranks predicted_bytes sent_bytes error")
    return core.scorecard(_claims(setup, speed, slow_rank, correctness))
