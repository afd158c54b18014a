"""What each scale runs. Times do not depend on the weights, so these are random and nothing is downloaded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import util
from typing import Any

import torch
from torch import nn

from workbench.core.checks import of_type, one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.extras import how_to_install
from workbench.core.rivals import Rivals, load_rivals
from workbench.core.user_code import load_model
from workbench.models import stand_ins
from workbench.ranks.pool import Ranks
from workbench.virtual_kernels import Runtime
from workbench.virtual_kernels.sharing import Method

ONE_THREAD, TWO_THREADS, ONE_RANK, TWO_RANKS = "eager, 1 thread", "eager, 2 threads", "1 rank", "2 ranks"
EVEN, DYNAMIC, ALONE = "even", "dynamic", "one rank"
DTENSOR_BATCH, DTENSOR_COLUMN = "DTensor, by batch", "DTensor, column then row"
STOCK_RIVALS = (TWO_THREADS, DTENSOR_BATCH, DTENSOR_COLUMN)
_TAKEN = (*STOCK_RIVALS, ONE_THREAD, ONE_RANK, TWO_RANKS, EVEN, DYNAMIC, ALONE, "auto", "DTensor")


@dataclass(frozen=True)
class Scale:
    rounds: int
    slow_rounds: int
    side: int  # of the single kernels' matrices
    rank_counts: tuple[int, ...]  # for bytes and correctness
    slows_transformer: bool
    shares_core: bool  # whether a rank is also slowed by a busy process


SCALES = {
    "smoke": Scale(1, 1, 128, (2, 4), slows_transformer=False, shares_core=False),
    "quick": Scale(3, 3, 1024, (2, 4, 8), slows_transformer=False, shares_core=False),
    "paper": Scale(21, 15, 2048, (2, 4, 8), slows_transformer=True, shares_core=True),
}


@dataclass(frozen=True)
class Workload:
    name: str
    model: Callable[..., Any]
    inputs: tuple[Any, ...]
    keywords: dict[str, Any] = field(default_factory=dict)

    @torch.no_grad()
    def eager(self) -> Any:
        return self.model(*self.inputs, **self.keywords)

    def on(self, runtime: Any) -> Any:
        return runtime.run(self.model, *self.inputs, **self.keywords)


def two_ranks() -> Ranks:
    return Ranks(2, preload=["torch.distributed.tensor.parallel"])


@dataclass
class Setup:
    """Each rival has two ranks of its own, since one rank's failure ends its whole pool."""

    scale_name: str
    has_transformers: bool
    models: list[Workload]
    batches_of_one: list[Workload]
    kernels: list[Workload]
    own: Workload | None
    seed: int
    rivals: dict[str, Method]
    mlps: list[Workload] = field(default_factory=list)  # which DTensor can cut by column and row too
    ranks: Ranks = field(init=False)
    rival_ranks: dict[str, Ranks] = field(init=False)

    def __post_init__(self) -> None:
        self.ranks, self.rival_ranks = two_ranks(), {name: two_ranks() for name in self.rivals}

    @property
    def scale(self) -> Scale:
        return SCALES[self.scale_name]

    def rival_runtimes(self) -> dict[str, Runtime]:
        return {name: Runtime(self.rival_ranks[name], split) for name, split in self.rivals.items()}

    def close(self) -> None:
        """End the ranks. A cell that is run again starts new ones."""
        for ranks in (self.ranks, *self.rival_ranks.values()):
            ranks.close()
        self.__post_init__()


def _kernels(side: int) -> list[Workload]:
    image = torch.randn(1, side // 16, side // 8, side // 8)
    return [
        Workload(f"product of {side}x{side}", nn.Linear(side, side), (torch.randn(side, side),)),
        Workload("3x3 convolution of one image", nn.Conv2d(side // 16, side // 16, 3, padding=1), (image,)),
        Workload(f"softmax of {side}x{side}", nn.Softmax(1), (torch.randn(side, side),)),
        Workload("product of 16x16", nn.Linear(16, 16), (torch.randn(16, 16),)),
    ]


def _own(location: str) -> Workload:
    model, inputs = load_model(location)
    if isinstance(inputs, dict):
        return Workload(location, model.eval(), (), inputs)
    if not isinstance(inputs, torch.Tensor | tuple | list):
        raise WorkbenchError(f"{location} must return its inputs as a tensor, a tuple or a dict.")
    return Workload(location, model.eval(), (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs))


def prepare(scale: str = "quick", seed: int = 0, model: str = "", rivals: Rivals = ()) -> Setup:
    """Build the workloads. Without transformers, models of torch's own layers stand in."""
    one_of("scale", scale, SCALES)
    seed = whole_number("seed", seed, -(2**63), 2**64 - 1, floats=True)
    of_type("model", model or "", str, "file.py:function")
    methods = load_rivals(rivals, _TAKEN)
    has_transformers = scale != "smoke" and util.find_spec("transformers") is not None
    if scale != "smoke" and not has_transformers:
        print(
            "A small CNN and transformer stand in for ResNet-18 and GPT-2.", how_to_install("virtual-kernels")
        )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        own, width = _own(model) if model else None, 128 if scale == "smoke" else 512
        if has_transformers:
            built = {
                "ResNet-18": stand_ins.published("ResNet-18", 8),
                "GPT-2": stand_ins.published("GPT-2", 4),
            }
        else:
            built = {
                "CNN": stand_ins.stand_in("CNN", 8, width),
                "Transformer": stand_ins.stand_in("Transformer", 4, width),
            }
        kernels, side = _kernels(SCALES[scale].side), SCALES[scale].side
        mlp = nn.Sequential(nn.Linear(side, 4 * side), nn.GELU(), nn.Linear(4 * side, side))
        mlps = [
            Workload(f"MLP of width {side}, batch {batch}", mlp, (torch.randn(batch, side),))
            for batch in (256, 8)
        ]
    models = [Workload(f"{name}, batch {len(x)}", net.eval(), (x,)) for name, (net, (x,)) in built.items()]
    singles = [Workload(f"{name}, batch 1", net, (x[:1],)) for name, (net, (x,)) in built.items()]
    return Setup(scale, has_transformers, models, singles, kernels, own, seed, methods, mlps)
