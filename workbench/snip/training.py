"""Keeping a plan fresh during training, and a loop that survives being killed."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import nn

from workbench.core.checks import number, of_type, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.files import file_path
from workbench.core.progress import progress as with_bar
from workbench.snip import planning
from workbench.snip.applying import apply
from workbench.snip.checkpoints import load_checkpoint, save_checkpoint
from workbench.snip.emulation import stand_ins
from workbench.snip.linears import unwrapped
from workbench.snip.losses import LossFn, check_loss_fn, loss_of
from workbench.snip.optimizers import is_optimizer
from workbench.snip.plans import Plan
from workbench.snip.replicas import Replicas
from workbench.snip.selection import patterns_of

_NOT_SETTINGS = ("model", "optimizer", "batch", "loss_fn")


class Refresher:
    """Plans on the first batch and again `every` so many steps. Call `step(batch)` before each forward pass.

    With a model in `DistributedDataParallel`, every rank calls `step`, and the first plans for all.

    Args:
        model: the model in training. Each plan is applied to it in place.
        optimizer, fp4_share, loss_fn: as for `snip.plan`.
        every: the steps between refreshes; None never plans again.
        accumulation: the calls of `step` that make one step of the optimizer. A plan lasts for whole steps.
            Every step must have that many, so drop an epoch's last, shorter one.
        plan: a plan to start with, in place of one from the first batch.
        seed: for `snip.plan`, and for the stochastic rounding.
        options: for `snip.plan`, such as `stages`, or `policy` with a name or your own function.

    Attributes:
        plan: the plan in force, or None before the first.
        steps, refreshes: how many of each there have been.

    Example:
        >>> import torch
        >>> from workbench import snip
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> batch = (torch.randn(32, 16), torch.randn(32, 16))
        >>> refresher = snip.Refresher(model, optimizer, fp4_share=0.5, every=2)
        >>> for _ in range(3):
        ...     plan = refresher.step(batch)
        ...     torch.nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
        ...     optimizer.step()
        ...     optimizer.zero_grad()
        >>> refresher.refreshes, plan.fp4_share
        (2, 0.5)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        fp4_share: planning.Shares = 0.75,
        loss_fn: LossFn | None = None,
        *,
        every: int | None = 1000,
        accumulation: int = 1,
        plan: Plan | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        if not isinstance(options.get("exclude"), str | set | None):  # each refresh reads it again
            options["exclude"] = patterns_of(options["exclude"])
        try:
            call = inspect.signature(planning.plan).bind(
                model, optimizer, None, fp4_share, loss_fn, **options
            )
        except TypeError as error:
            raise WorkbenchError(f"snip.plan {error}.") from None
        call.apply_defaults()
        planning.checked_request(*map(call.arguments.get, ("fp4_share", "policy", "stages", "weight_factor")))
        check_loss_fn(loss_fn)
        if plan is not None:
            of_type("plan", plan, Plan, "a Plan, from snip.plan or Plan.load")
        self.plan, self.steps, self.refreshes = plan, 0, 0
        self._model, self._optimizer, self._seed = unwrapped(model), optimizer, whole_number("seed", seed)
        self._every = None if every is None else whole_number("every", every, 1)
        self._accumulation, self._calls_in_step = whole_number("accumulation", accumulation, 1), 0
        self._replicas = Replicas.of(model)
        self._applied: tuple[Plan | None, dict[str, Any]] = (None, {})
        asked = {name: value for name, value in call.arguments.items() if name not in _NOT_SETTINGS}
        self._settings = asked | {"every": every, "plan": plan, "seed": seed}
        self._options = {"fp4_share": fp4_share, "loss_fn": loss_fn, "seed": seed, **options}

    def step(self, batch: Any) -> Plan:
        """Refresh the plan if that is due, and return the one in force."""
        is_due = self._every and self.steps and self.steps % self._every == 0 and not self._calls_in_step
        if self.plan is None or is_due:
            self.plan = self._new_plan(batch)
            self.refreshes += 1
        if self._applied != (self.plan, stand_ins(self._model)):
            apply(self._model, self.plan, seed=self._seed)
            self._applied = (self.plan, stand_ins(self._model))
        # Each call on each rank starts its own noise, so a resumed run needs no more than their numbers.
        call = self.steps * self._accumulation + self._calls_in_step
        for forward in self._applied[1].values():
            forward.start_step(call * self._replicas.count + self._replicas.rank)
        self.steps, self._calls_in_step = divmod(call + 1, self._accumulation)
        return self.plan

    def _new_plan(self, batch: Any) -> Plan:
        plan = partial(planning.plan, self._model, self._optimizer, batch, **self._options)
        if self._replicas.count == 1:
            return plan()
        return Plan.from_json(self._replicas.from_each(lambda: self._replicas.rank or plan().to_json())[0])

    def state_dict(self) -> dict[str, Any]:
        """Plain values, to store beside the model's and the optimizer's."""
        state = {"format": 1, "steps": self.steps, "refreshes": self.refreshes}
        state |= {"calls_in_step": self._calls_in_step} if self._calls_in_step else {}
        return state | {"plan": self.plan and self.plan.to_json()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a `state_dict`, and apply its plan. It holds no policy: pass that again."""
        if not isinstance(state, dict) or state.get("format") != 1 or "plan" not in state:
            raise WorkbenchError("This is not a Refresher's state of format 1.")
        steps, refreshes = (whole_number(name, state.get(name)) for name in ("steps", "refreshes"))
        calls = whole_number(
            "The state's calls_in_step", state.get("calls_in_step", 0), 0, self._accumulation - 1
        )
        plan = None if state["plan"] is None else Plan.from_json(state["plan"])
        if plan:
            apply(self._model, plan, seed=self._seed, step=steps)
        self.plan, self.steps, self.refreshes, self._calls_in_step = plan, steps, refreshes, calls


class Training(NamedTuple):
    history: pd.DataFrame  # a row a step, from the first: `step`, `loss`, `fp4_share` and `refreshed`
    plan: Plan  # the last one, which stays applied


def _check_parts(optimizer: Any, batch_at: Any, scheduler: Any, is_saved: bool) -> None:
    if not _can_call(batch_at, 0):
        raise WorkbenchError("batch_at must be a function of the step, as lambda step: batches[step].")
    if not is_optimizer(optimizer):
        raise WorkbenchError(f"train needs a torch optimizer, not {type(optimizer).__name__}.")
    if getattr(optimizer, "scaler", None) is not None:  # Accelerate's, under float16
        raise WorkbenchError("train scales no loss. With a GradScaler, use snip.Refresher in your own loop.")
    if scheduler is not None and not _can_call(getattr(scheduler, "step", None)):
        raise WorkbenchError(
            f"scheduler must have a step() without arguments; a {type(scheduler).__name__} has none."
        )
    for part in (optimizer, scheduler):
        if is_saved and part is not None and not hasattr(part, "load_state_dict"):
            raise WorkbenchError(f"A {type(part).__name__} has no load_state_dict, so it cannot be resumed.")


def _can_call(function: Any, *arguments: Any) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # a built-in that has no signature
    return True


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    batch_at: Callable[[int], Any],
    steps: int,
    fp4_share: planning.Shares = 0.75,
    loss_fn: LossFn | None = None,
    *,
    scheduler: Any = None,
    max_grad_norm: float | None = None,
    checkpoint: str | Path | None = None,
    save_every: int = 100,
    progress: bool = True,
    **options: Any,
) -> Training:
    """Train up to step `steps` under a `Refresher`.

    If `checkpoint` exists, training resumes from it and gives the losses of a run that was never stopped.
    Of a policy that is a function it holds the name and a hash, so pass the function again to resume.

    Args:
        model, optimizer: trained in place.
        batch_at: gives the batch for a step's number, and the same one when asked again.
        steps: the number of steps in all, with those in the checkpoint.
        fp4_share, loss_fn: as for `snip.plan`.
        scheduler: a learning-rate scheduler, stepped after each step.
        max_grad_norm: clip the gradient to this norm.
        checkpoint: the file to save to, and to resume from.
        save_every: the steps between saves. The last step is saved too.
        progress: whether a run of over a second shows a bar.
        options: for `Refresher` and `snip.plan`, such as `every` or `policy`.

    Returns:
        `(history, plan)`. The history has a row a step: `step`, `loss`, `fp4_share` and `refreshed`.
        The plan is the last one, which stays applied.

    Example:
        >>> import torch
        >>> from workbench import snip
        >>> model = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(4)))
        >>> optimizer = torch.optim.AdamW(model.parameters())
        >>> batch = (torch.randn(32, 16), torch.randn(32, 16))
        >>> first = snip.train(model, optimizer, lambda step: batch, 2, every=3, checkpoint="run.pt")
        >>> history, plan = snip.train(model, optimizer, lambda step: batch, 4, every=3, checkpoint="run.pt")
        >>> history.refreshed.tolist()
        [True, False, False, True]
    """
    steps, save_every = whole_number("steps", steps, 1), whole_number("save_every", save_every, 1)
    if max_grad_norm is not None:
        number("max_grad_norm", max_grad_norm)
    _check_parts(optimizer, batch_at, scheduler, checkpoint is not None)
    if options.get("accumulation", 1) != 1:
        raise WorkbenchError(
            "train takes a step for each batch. To accumulate, use Refresher in your own loop."
        )
    refresher = Refresher(model, optimizer, fp4_share, loss_fn, **options)
    parts = {
        "model": unwrapped(model),
        "optimizer": optimizer,
        "refresher": refresher,
        "scheduler": scheduler,
    }
    given = refresher._settings | {"max_grad_norm": max_grad_norm}
    path = None if checkpoint is None else file_path(checkpoint)
    history = load_checkpoint(path, parts, given, steps, refresher._replicas) if path else []

    model.train()
    remaining = range(len(history), steps)
    for step in with_bar(remaining, "training") if progress else remaining:
        batch, refreshes = batch_at(step), refresher.refreshes
        plan = refresher.step(batch)
        optimizer.zero_grad()
        loss = loss_of(model, batch, loss_fn)
        if not loss.requires_grad:
            raise WorkbenchError("The loss has no gradient: is the model frozen, or torch.no_grad on?")
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or math.inf)
        if not (loss.isfinite() and norm.isfinite()):
            raise WorkbenchError(
                f"Training diverged at step {step}: the loss is {loss.item():.4g} and the gradient's norm "
                f"{norm.item():.4g}. That step was not taken, and no checkpoint was overwritten."
            )
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        history.append((step, loss.item(), plan.fp4_share, refresher.refreshes > refreshes))
        if path and ((step + 1) % save_every == 0 or step + 1 == steps):
            save_checkpoint(path, parts, given, history, refresher._replicas)
    assert refresher.plan is not None
    return Training(pd.DataFrame(history, columns=["step", "loss", "fp4_share", "refreshed"]), refresher.plan)
