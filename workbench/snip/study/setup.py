"""The three scales, and what the experiments share."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any, TypeVar

from workbench import snip
from workbench.core import provenance
from workbench.core.catalogue import ABSENT
from workbench.core.checks import number, of_type, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import OK, Rivals, attempt, load_rivals
from workbench.models.hub import ModelUnavailableError
from workbench.snip.policies import UNIFORM, Policy, PolicyFunction
from workbench.snip.study import texts, workloads
from workbench.snip.study.workloads import SMOLLM2, STATISTICS, Workload
from workbench.snip.training import Training

T = TypeVar("T")
# The paper's baselines. The verdicts count these alone, and no rival of the user's.
RIVALS = ("min-abs-err", "min-rel-err", "layer-type", "layer-position", "random")
PAPER_FORMULAS = "snip-paper"
BUDGETED = ("snip", PAPER_FORMULAS, "loss-only", "weight-only", *RIVALS)
# In the paper's tables, "rivals" names a row too.
_TAKEN = (*UNIFORM, *BUDGETED, "rivals")
_SEEDS_PER_RUN = 1000  # more than any scale uses


@dataclass(frozen=True, kw_only=True)
class Scale:
    seeds: int
    shares: tuple[float, ...]
    width: int  # of the small Llama
    blocks: int
    scratch_steps: int
    warm_up_steps: int  # of a pretrained model's moments
    held_out_windows: int  # for a pretrained model
    continued_steps: int
    truth_seeds: int
    truth_batches: int
    sampled_truth: tuple[int, int]  # a pretrained model's layers, and batches
    timed_width: int
    rounds: int
    resumed_widths: tuple[int, ...]  # of the small Llamas that are trained to a plateau, and resumed
    plateau_steps: int
    resumed_steps: int
    resumed_windows: int  # held out
    trial_steps: int  # of a pretrained model under each rival
    pretrained_steps: int


_SHARES = (0, 0.25, 0.5, 0.75, 0.8, 0.9, 1)
SCALES = {
    "smoke": Scale(
        seeds=2,
        shares=(0, 0.75, 0.8, 1),
        width=32,
        blocks=2,
        scratch_steps=10,
        warm_up_steps=1,
        held_out_windows=1,
        continued_steps=2,
        truth_seeds=1,
        truth_batches=2,
        sampled_truth=(4, 1),
        timed_width=32,
        rounds=1,
        resumed_widths=(32,),
        plateau_steps=10,
        resumed_steps=1,
        resumed_windows=4,
        trial_steps=1,
        pretrained_steps=2,
    ),
    "quick": Scale(
        seeds=3,
        shares=_SHARES,
        width=128,
        blocks=4,
        scratch_steps=80,
        warm_up_steps=3,
        held_out_windows=4,
        continued_steps=6,
        truth_seeds=1,
        truth_batches=16,
        sampled_truth=(7, 2),
        timed_width=256,
        rounds=7,
        resumed_widths=(32, 64),
        plateau_steps=300,
        resumed_steps=10,
        resumed_windows=32,
        trial_steps=2,
        pretrained_steps=10,
    ),
    "paper": Scale(
        seeds=3,
        shares=_SHARES,
        width=128,
        blocks=4,
        scratch_steps=250,
        warm_up_steps=8,
        held_out_windows=8,
        continued_steps=12,
        truth_seeds=3,
        truth_batches=16,
        sampled_truth=(21, 16),
        timed_width=256,
        rounds=11,
        resumed_widths=(32, 64, 128),
        plateau_steps=2000,
        resumed_steps=100,
        resumed_windows=128,
        trial_steps=6,
        pretrained_steps=100,
    ),
}


def first_seed(seed: int) -> int:
    """Each value of the notebook's `seed` has a range of its own, so a sweep's runs share no draw."""
    return _SEEDS_PER_RUN * whole_number("seed", seed, most=2**53)


def users_policies(rivals: Rivals) -> dict[str, PolicyFunction]:
    return load_rivals(rivals, _TAKEN)


def with_status(is_users: bool, call: Callable[[], T]) -> tuple[T | None, str]:
    """A failure of the user's policy becomes its row's status. One of ours ends the run."""
    return attempt(call) if is_users else (call(), OK)


@dataclass(eq=False)
class Setup:
    """Remembers trained models, statistics and losses, so that no table computes them again."""

    scale_name: str
    seeds: range
    fp4_share: float
    scratch_text: texts.Text
    pretrained: Workload | None
    rivals: dict[str, PolicyFunction] = field(default_factory=dict)  # the user's
    _trained: dict[tuple[str, int], tuple[Workload, Training]] = field(default_factory=dict)
    _measured: dict[tuple[int, str], snip.Sensitivity] = field(default_factory=dict)
    _losses: dict[tuple[object, ...], float] = field(default_factory=dict)

    @property
    def scale(self) -> Scale:
        return SCALES[self.scale_name]

    @cached_property
    def workload(self) -> Workload:
        """The model that the policies are compared on."""
        return self.pretrained or self.from_scratch("high", self.seeds[0])[0]

    @property
    def is_full_size(self) -> bool:
        """Whether this is the run that the project's targets speak of."""
        on_smollm2 = SMOLLM2.endswith(f"/{self.workload.name}") and self.workload.text.name == "wikitext-2"
        return on_smollm2 and self.scale_name == "paper" and self.fp4_share == 0.75

    def policy(self, name: str) -> Policy:
        return self.rivals.get(name, name)

    def from_scratch(self, policy: str, seed: int) -> tuple[Workload, Training]:
        if (policy, seed) not in self._trained:
            sizes = (self.scale.width, self.scale.blocks, self.scale.scratch_steps)
            options: dict[str, Any] = {"estimator": "paper"} if policy == PAPER_FORMULAS else {}
            chosen = "snip" if options else policy
            self._trained[policy, seed] = workloads.from_scratch(
                self.scratch_text, *sizes, seed, self.policy(chosen), self.fp4_share, **options
            )
        return self._trained[policy, seed]

    def sensitivity(self, seed: int | None = None, estimator: str = "ours") -> snip.Sensitivity:
        seed = self.seeds[0] if seed is None else seed
        if (seed, estimator) not in self._measured:
            model, optimizer, batch = (
                self.workload.model,
                self.workload.optimizer,
                self.workload.batch(STATISTICS, seed),
            )
            self._measured[seed, estimator] = snip.measure(
                model, optimizer, batch, estimator=estimator, seed=seed
            )
        return self._measured[seed, estimator]

    def plan(self, policy: str, share: float, seed: int) -> snip.Plan:
        if policy == PAPER_FORMULAS:
            return self.sensitivity(seed, "paper").plan(share)
        return self.sensitivity(seed).plan(share, policy=self.policy(policy), seed=seed)

    def held_out_loss(self, plan: snip.Plan, seed: int) -> float:
        key = (seed, *plan.precision_of.values())
        if key not in self._losses:
            self._losses[key] = self.workload.held_out_loss(plan, seed)
        return self._losses[key]


def check_names(**names: Any) -> None:
    for parameter, name in names.items():
        if not isinstance(name, str | PathLike | None):
            raise WorkbenchError(f"{parameter} must be a name or a path, not a {type(name).__name__}.")


def check_setup(setup: Any) -> None:
    of_type("setup", setup, Setup, "a Setup, from study.prepare")


def prepare(
    scale: str,
    seed: int = 0,
    fp4_share: float = 0.75,
    pretrained: str = "",
    text: str = "",
    rivals: Rivals = (),
) -> Setup:
    """What the experiments share, from the notebook's parameters of these names.

    `paper` compares the policies on SmolLM2-135M; the other scales, on a small Llama that they train.
    """
    one_of("scale", scale, SCALES)
    sizes, seed, fp4_share = SCALES[scale], first_seed(seed), number("fp4_share", fp4_share, most=1)
    policies = users_policies(rivals)
    check_names(pretrained=pretrained, text=text)

    def text_for(name: str) -> texts.Text:
        return (
            texts.own_text(text)
            if text
            else texts.generated()
            if scale == "smoke"
            else texts.named_text(name)
        )

    workload = None
    if name := pretrained or (SMOLLM2 if scale == "paper" else ""):
        try:
            workload = workloads.pretrained(
                name, text_for("wikitext-2"), sizes.warm_up_steps, sizes.held_out_windows, seed
            )
        except ModelUnavailableError as error:
            if pretrained:
                raise
            provenance.note_data(name, ABSENT)
            print(f"A small Llama stands in: {error} Set `pretrained` to a copy's folder.", file=sys.stderr)
    seeds = range(seed, seed + sizes.seeds)
    return Setup(scale, seeds, fp4_share, text_for("tinyshakespeare"), workload, policies)
