"""The digits, the models and the ranks of each scale."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from math import isqrt
from typing import Any

import torch
from torch import nn

from workbench.core.checks import of_type, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import Rivals, load_rivals
from workbench.core.user_code import load_model
from workbench.movement.distillation import methods as distillation
from workbench.movement.distillation.gradient_matching import Schedule
from workbench.movement.partitioning import methods as partitioning
from workbench.movement.study.condensing import PAPER_WIDTH, Budget
from workbench.movement.study.digits import Digits, all_of_mnist, few_digits
from workbench.ranks.pool import Ranks, rank_count

ALL_DATA, OURS, UNSPLIT = "all data", "ours", "unsplit, 1 thread"
# A seed owns this many inner ones: a few, each with offsets for the ranks and for fine-tuning.
_SEED_STRIDE = 10_000
FINE_TUNING_SEED_OFFSET = 1000


@dataclass(frozen=True)
class Scale:
    seeds: int
    budgets: tuple[int, ...]  # samples a class
    distil_steps: int
    train_steps: int
    rank_counts: tuple[int, ...]
    width: int  # of the partitioned MLP
    fit_steps: int  # to train it, and again to fine-tune it
    further_keeps: tuple[float, ...]
    rounds: int
    condensing: Budget
    cnn_steps: int  # under ScaleDNN
    swept_keeps: tuple[float, ...]
    sweep_steps: int  # to train the swept MLP, and again to fine-tune it


SCALES = {
    "smoke": Scale(
        *(1, (10,), 5, 20, (2, 4), 32, 30, (), 1),
        condensing=Budget((1,), 8, Schedule(2, 1, 8), 5, 8),
        cnn_steps=5,
        swept_keeps=(0.3, 0.1),
        sweep_steps=20,
    ),
    "quick": Scale(
        *(1, (1, 10), 400, 300, (2, 4, 8), 256, 600, (), 7),
        condensing=Budget((1, 4), 16, Schedule(10, 3, 16), 100, 16),
        cnn_steps=100,
        swept_keeps=(0.08, 0.02, 0.006),
        sweep_steps=400,
    ),
    "paper": Scale(
        *(3, (1, 10, 50), 400, 300, (2, 4, 8), 256, 600, (), 15),
        condensing=Budget((2, 5, 12, 25, 50), 32, Schedule(10, 10, 64), 300, PAPER_WIDTH),
        cnn_steps=600,
        swept_keeps=(0.16, 0.08, 0.04, 0.02, 0.011, 0.006),
        sweep_steps=1200,
    ),
}


@dataclass
class Setup:
    scale_name: str
    seed: int
    digits: Digits
    own: tuple[nn.Module, Any] | None
    distillation_rivals: dict[str, distillation.Method] = field(default_factory=dict)
    partition_rivals: dict[str, partitioning.Method] = field(default_factory=dict)
    loaded: tuple[str, nn.Module] | None = None  # the `model` parameter, and what it gave
    _pools: dict[int, Ranks] = field(default_factory=dict)

    @property
    def scale(self) -> Scale:
        return SCALES[self.scale_name]

    @cached_property
    def all_digits(self) -> Digits:
        return self.digits if self.scale_name == "smoke" else all_of_mnist(self.digits)

    @property
    def first_seed(self) -> int:
        return self.seed * _SEED_STRIDE % 2**61

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.scale.seeds)

    @property
    def own_name(self) -> str:
        """Of the model that `own_model` runs, whatever the notebook's `model` has been set to since."""
        if not self.own:
            return "an untrained MLP (a stand-in)"
        location, model = self.loaded or ("", None)
        return location if model is self.own[0] else f"your {type(self.own[0]).__name__}"

    def ranks(self, count: int) -> Ranks:
        count = rank_count(count)
        if count not in self._pools:
            self._pools[count] = Ranks(count, preload=["torch._dynamo", "torch.distributed.tensor.parallel"])
        return self._pools[count]

    def close(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close()

    def mlp(self, hidden: list[int], seed: int, digits: Digits | None = None) -> nn.Sequential:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            layers = [
                nn.Linear(*pair) for pair in pairwise([(digits or self.digits).inputs.shape[1], *hidden, 10])
            ]
        return nn.Sequential(*[one for layer in layers for one in (layer, nn.ReLU())][:-1])

    def cnn(self, seed: int, digits: Digits | None = None) -> nn.Sequential:
        side, layers = isqrt((digits or self.digits).inputs.shape[1]), []
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            for before, after in pairwise([1, 16, 32, 64]):
                layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
            head = nn.Linear(64 * (-(-side // 8)) ** 2, 10)
        return nn.Sequential(nn.Unflatten(1, (1, side, side)), *layers, nn.Flatten(), head)


def _by_kind(rivals: Rivals) -> list[dict[str, Callable[..., Any]]]:
    """The ways to distil, and the ways to partition. The first parameter's name tells them apart."""
    kinds: dict[str, dict[str, Callable[..., Any]]] = {"classes": {}, "graph": {}}
    taken = (*distillation.METHODS, *partitioning.METHODS, ALL_DATA, OURS, UNSPLIT)
    for name, method in load_rivals(rivals, taken).items():
        try:
            signature = inspect.signature(method)
            first = next(iter(signature.parameters), "")
            signature.bind(*range({"classes": 4, "graph": 3}[first]))
        except (KeyError, TypeError, ValueError):
            raise WorkbenchError(
                f"The rival {name} must take (classes, counts, steps, seed) to distil, or "
                "(graph, ranks, rng) to partition. The name of its first parameter says which."
            ) from None
        kinds[first][name] = method
    return list(kinds.values())


def prepare(scale: str = "quick", seed: int = 0, model: str = "", rivals: Rivals = ()) -> Setup:
    """Load the digits, the user's model and the rivals. Ranks start when an experiment needs them."""
    one_of("scale", scale, SCALES)
    of_type("model", model or "", str, "file.py:function")
    seed, (to_distil, to_partition) = whole_number("seed", seed, 0, 2**62), _by_kind(rivals)
    setup = Setup(scale, seed, few_digits(scale == "smoke"), None, to_distil, to_partition)
    if model:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(setup.first_seed)
            setup.own = load_model(model)
        setup.loaded = model, setup.own[0]
    return setup
