"""The costly stages of resumed training. They are cached until this code, or what it calls, changes."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from workbench import snip
from workbench.core.stages import cached_table, stage_path
from workbench.snip.emulation import installed, quantized_forwards
from workbench.snip.sandbox import sandboxed
from workbench.snip.study.fast_products import fast_products
from workbench.snip.study.texts import Text
from workbench.snip.study.texts import windows as windows_of
from workbench.snip.study.workloads import (
    CONTINUING,
    HELD_OUT,
    TRAINING,
    Workload,
    cosine_schedule,
    small_llama,
)

_PLATEAU_WINDOWS = 256


def _scores(workload: Workload, plan: snip.Plan | None, ids_BT: torch.Tensor) -> tuple[float, float]:
    """The loss, and the percentage of next tokens that are the model's first choice."""
    model = workload.model
    forwards = quantized_forwards(model, plan.precision_of, plan.recipe) if plan else {}
    with sandboxed(model), installed(model, forwards), torch.no_grad():
        output = model(ids_BT)
    logits, targets = getattr(output, "logits", output)[:, :-1].flatten(0, 1), ids_BT[:, 1:].flatten()
    loss = torch.nn.functional.cross_entropy(logits, targets).item()
    return loss, 100 * (logits.argmax(1) == targets).double().mean().item()


def at_a_plateau(text: Text, origin: list[Any]) -> tuple[Workload, float]:
    """A small Llama whose learning rate has decayed to a tenth, and what its last tenth of steps gained."""
    _, width, blocks, steps, seed = origin
    workload = small_llama(text, width, blocks, seed)
    ids = windows_of(workload.held_out_ids, _PLATEAU_WINDOWS, workload.shape[1], HELD_OUT, seed)
    options = {"policy": "high", "every": None, "scheduler": cosine_schedule(workload, steps)}

    def loss_at(step: int) -> float:
        workload.train(TRAINING, seed, step, checkpoint=stage_path(__name__, origin, ".pt"), **options)
        return _scores(workload, None, ids)[0]

    earlier = cached_table(__name__, origin, lambda: pd.DataFrame({"loss": [loss_at(steps * 9 // 10)]}))
    return workload, earlier.loss[0] - loss_at(steps)


def resume(start: Workload, plan: snip.Plan, seed: int, steps: int, parts: int, windows: int) -> pd.DataFrame:
    """Train a copy under the plan, and score `parts` of the held-out text with it and without."""
    workload, rows = start.copy(), []
    if workload.folder:  # a pretrained model: half its batch, for twice the steps in the same time
        workload = replace(workload, shape=(1, workload.shape[1]))
    with fast_products(bool(workload.folder)):
        workload.train(CONTINUING, seed, steps, plan=plan, every=None, max_grad_norm=1.0)
        for part in range(parts):
            ids = windows_of(workload.held_out_ids, windows, workload.shape[1], HELD_OUT, seed, part)
            rows.append((part, *_scores(workload, plan, ids), *_scores(workload, None, ids), plan.fp4_share))
    columns = ["part", "loss", "accuracy", "unquantised_loss", "unquantised_accuracy", "fp4_share"]
    return pd.DataFrame(rows, columns=columns)
