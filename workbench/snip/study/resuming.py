"""The paper's experiment: training is resumed under each policy, on the same batches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from workbench import snip
from workbench.core.progress import progress
from workbench.core.stages import cached_table
from workbench.core.threads import torch_threads
from workbench.snip.policies import UNIFORM
from workbench.snip.study import stages
from workbench.snip.study.setup import PAPER_FORMULAS, RIVALS, Setup, check_setup, with_status
from workbench.snip.study.workloads import STATISTICS, Workload

CONTROL = "all-fp8"
SHARES = (0.75, 0.8)  # the paper's
_ESTIMATED = ("snip", PAPER_FORMULAS)
_HELD_OUT_PARTS = 8  # of a pretrained model, which is trained once


def _resumed(
    workload: Workload, origin: Any, plan: snip.Plan, seed: int, steps: int, **scoring: int
) -> pd.DataFrame:
    """A stage is known by its plan, so a policy's name and code do not matter."""
    inputs = [origin, plan.precision_of, seed, steps, scoring]
    return cached_table(
        stages.__name__, inputs, partial(stages.resume, workload, plan, seed, steps, **scoring)
    )


def _labelled(setup: Setup, workload: Workload, case: dict[str, Any], run: Any) -> pd.DataFrame:
    scores, status = with_status(case["policy"] in setup.rivals, run)
    parameters = sum(each.numel() for each in workload.model.parameters())
    scores = pd.DataFrame({"part": [0], "loss": np.nan}) if scores is None else scores
    return scores.assign(**case, parameters=parameters, status=status, **workload.labels)


def _small_llama(setup: Setup, width: int) -> Iterator[pd.DataFrame]:
    scale, text = setup.scale, setup.scratch_text
    origin = [text.digest, width, scale.blocks, scale.plateau_steps, setup.seeds[0]]
    workload, last_gain = stages.at_a_plateau(text, origin)
    shares = dict.fromkeys((setup.fp4_share, *(SHARES if width == scale.resumed_widths[-1] else ())))
    budgeted = [(policy, share) for share in shares for policy in (*_ESTIMATED, *RIVALS, *setup.rivals)]
    for seed in setup.seeds:
        subject = workload.model, workload.optimizer, workload.batch(STATISTICS, seed)
        with torch_threads(1):  # a plan names its stage, so it must not hang on the number of cores
            ours, paper = (snip.measure(*subject, estimator=each, seed=seed) for each in ("ours", "paper"))

        def run(policy: str, share: float, seed: int = seed, found: Any = (ours, paper)) -> pd.DataFrame:
            if policy == PAPER_FORMULAS:
                plan = found[1].plan(share)
            else:
                plan = found[0].plan(share, policy=setup.policy(policy), seed=seed)
            return _resumed(
                workload, origin, plan, seed, scale.resumed_steps, parts=1, windows=scale.resumed_windows
            )

        for policy, share in progress(
            [*((each, setup.fp4_share) for each in UNIFORM), *budgeted], workload.name
        ):
            case = {"policy": policy, "budget": share, "seed": seed, "steps": scale.resumed_steps}
            yield _labelled(setup, workload, case | {"last_gain": last_gain}, partial(run, policy, share))


def _pretrained(setup: Setup, workload: Workload) -> Iterator[pd.DataFrame]:
    """One seed is all that two cores allow, so the held-out text is scored in parts, to pair by."""
    scale, seed = setup.scale, setup.seeds[0]
    origin = [workload.digest, workload.text.digest, scale.warm_up_steps]

    def run(policy: str, steps: int, parts: int) -> pd.DataFrame:
        plan = setup.plan(policy, setup.fp4_share, seed)
        return _resumed(
            workload, origin, plan, seed, steps, parts=parts, windows=scale.held_out_windows // 2 + 1
        )

    # The best rival before any training need not be the best after it.
    trials = {
        name: run(name, scale.trial_steps, 1).loss.mean() for name in progress(RIVALS, "the best rival")
    }
    for policy in progress(
        (CONTROL, "all-fp4", *_ESTIMATED, min(trials, key=trials.__getitem__), *setup.rivals), workload.name
    ):
        case = {"policy": policy, "budget": setup.fp4_share, "seed": seed, "steps": scale.pretrained_steps}
        yield _labelled(setup, workload, case, partial(run, policy, scale.pretrained_steps, _HELD_OUT_PARTS))


def resume_training(setup: Setup) -> pd.DataFrame:
    """Held-out scores after training on under each policy: a row for each model, policy, budget and seed.

    Small Llamas start from a plateau. `last_gain` is what the last tenth of their steps to it took off the
    held-out loss. A pretrained model runs all-FP8, all-FP4, both estimators, and a short trial's best rival.
    """
    check_setup(setup)
    runs = [run for width in setup.scale.resumed_widths for run in _small_llama(setup, width)]
    runs += _pretrained(setup, setup.pretrained) if setup.pretrained else []
    table = pd.concat(runs, ignore_index=True)
    first = ["model", "parameters", "policy", "budget", "seed", "part", "steps"]
    return table[[*first, *table.columns.drop(first)]]
