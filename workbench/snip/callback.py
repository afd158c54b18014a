"""SNIP inside Hugging Face's `Trainer`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from workbench.core.errors import WorkbenchError
from workbench.core.provenance import hash_of
from workbench.snip import planning
from workbench.snip.checkpoints import plain_values
from workbench.snip.linears import unwrapped
from workbench.snip.losses import LossFn
from workbench.snip.plans import Plan
from workbench.snip.replicas import Replicas
from workbench.snip.training import Refresher

_STATE_KEY = "workbench.snip"  # in a checkpoint's trainer_state.json


class TrainerCallback:
    """Makes Hugging Face's `Trainer` train under a plan, which it refreshes every so many optimizer steps.

    The plan comes from the first batch of a step. It is stored in each checkpoint, so a run that is resumed
    with `resume_from_checkpoint` has the losses of one that was never stopped; if the options have
    changed, it plans again at once. On several ranks, the first plans for all.
    The last plan stays applied; `snip.remove(model)` takes it off.

    Args:
        fp4_share: as for `snip.plan`.
        every: the optimizer steps between refreshes; None never plans again.
        loss_fn: `loss_fn(model, batch)`, where the batch is a dict of the model's arguments. It is needed
            only if the model neither returns its loss nor predicts the next token. With label smoothing or a
            `compute_loss_func` the batch has no labels; then give a `plan`, and `every=None`.
        options: for `Refresher` and `snip.plan`, such as `policy`, `plan` or `seed`.

    Example:
        >>> import torch
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from workbench import snip
        >>> model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2))
        >>> rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (32, 16))]
        >>> callback = snip.TrainerCallback(fp4_share=0.75, every=2)
        >>> settings = TrainingArguments("out", max_steps=3, save_strategy="no", use_cpu=True)
        >>> trainer = Trainer(model, settings, train_dataset=rows, callbacks=[callback])
        >>> _ = trainer.train()  # doctest: +ELLIPSIS
        {...}
        >>> callback.refreshes, callback.plan.fp4_share >= 0.75
        (2, True)
    """

    def __init__(
        self,
        fp4_share: planning.Shares = 0.75,
        every: int | None = 1000,
        *,
        loss_fn: LossFn | None = None,
        **options: Any,
    ) -> None:
        if "accumulation" in options:
            raise WorkbenchError("The callback counts optimizer steps itself, so it takes no accumulation.")
        self._options = {"fp4_share": fp4_share, "every": every, "loss_fn": loss_fn, **options}
        self._refresher = Refresher(nn.Module(), None, **self._options)  # which checks the options now
        self._hook: Any = None

    @property
    def plan(self) -> Plan | None:
        """The plan in force, or None before the first step."""
        return self._refresher.plan

    @property
    def refreshes(self) -> int:
        """How many plans have been made."""
        return self._refresher.refreshes

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """`Trainer` calls this: carry on from a checkpoint's plan, if there is one."""
        if args.n_gpu > 1:
            raise WorkbenchError("DataParallel's replicas cannot be quantised; start a process for each GPU.")
        self._refresher = Refresher(parts["model"], parts["optimizer"], **self._options)
        if args.world_size > 1:
            self._refresher._replicas = Replicas(torch.distributed.group.WORLD, args.device)
        stored = state.stateful_callbacks.get(_STATE_KEY, {})
        if state.global_step and stored.get("settings") == self._settings():
            self._refresher.load_state_dict(stored)

    def on_step_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """`Trainer` calls this. It shows callbacks no batch, so the next call of the model has to."""
        self._stop_waiting()
        self._refresher.steps = state.global_step
        hook = torch.compiler.disable(self._first_call)
        self._hook = unwrapped(parts["model"]).register_forward_pre_hook(hook, with_kwargs=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """`Trainer` calls this, before it saves a checkpoint."""
        if self._hook is not None:
            self._stop_waiting()
            raise WorkbenchError("This Trainer never calls its model, so no batch reached the plan.")
        state.stateful_callbacks[_STATE_KEY] = self._refresher.state_dict() | {"settings": self._settings()}

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Trainer's other events are ignored. A subclass of its own callback would need transformers here."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *_arguments, **_parts: None

    def _settings(self) -> str:
        return hash_of(plain_values(self._refresher._settings))

    def _stop_waiting(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = None

    def _first_call(self, model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self._stop_waiting()
        names = inspect.signature(model.forward).parameters
        batch = dict(zip(names, arguments, strict=False)) | keywords
        is_frozen = self._options["every"] is None and self.plan is not None
        if "labels" in names and "labels" not in batch and not (is_frozen or self._options["loss_fn"]):
            raise WorkbenchError(
                "Trainer keeps the labels from the model, as it does for label smoothing or a "
                "compute_loss_func, so there is no loss to plan by. Make a plan with snip.plan, and pass it "
                "as TrainerCallback(plan=plan, every=None)."
            )
        batch.pop("num_items_in_batch", None)  # of the whole step; without it the loss is this batch's mean
        self._refresher.step(batch)
