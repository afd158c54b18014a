"""What each scale simulates."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from importlib import util
from typing import Any

import torch

from workbench.core.checks import one_of, whole_number
from workbench.core.claims import published_claims
from workbench.core.errors import WorkbenchError
from workbench.core.extras import how_to_install
from workbench.core.progress import progress
from workbench.core.rivals import Rivals, load_rivals
from workbench.models import stand_ins
from workbench.translation import Design, Trace, kernel_trace, trace
from workbench.translation.engine.designs import DESIGNS
from workbench.translation.study.experiments import Experiment
from workbench.translation.study.fitting import frozen
from workbench.translation.study.papers import PAPERS


@dataclass(frozen=True)
class Pass:
    """One way to run one model."""

    model: str
    batch: int = 1  # of each GPU; of all four under tensor parallelism
    parallelism: str = "data"
    training: bool = False

    @property
    def name(self) -> str:
        return self.model + " training" * self.training + " tensor-parallel" * (self.parallelism == "tensor")


@dataclass(frozen=True)
class Scale:
    passes: tuple[Pass, ...]  # in every table
    further_passes: tuple[Pass, ...]  # in the tables of networks and workloads alone
    kernels: tuple[str, ...]
    kernel_mb: float
    mixes: tuple[str, ...]  # on least-TLB's machine, a GPU each
    mix_mb: float
    star_mixes: tuple[str, ...]  # on STAR's, with 3, 2 and 2 clusters
    star_mb: float
    swept_kernels: tuple[str, ...]
    swept_mb: float  # where the footprint is not what moves
    footprints_mb: tuple[float, ...]
    gpu_counts: tuple[int, ...]
    timing_rounds: int
    long_run_requests: int
    fits: int  # for each paper
    size: float  # of the papers' applications, over the fitted one
    varies_mixes: bool  # in the sensitivity studies


_CLASSIC = ("MT", "ST", "MM", "PR", "FIR", "ATAX")
SCALES = {
    "smoke": Scale(
        passes=(Pass("CNN"),),
        further_passes=(Pass("Transformer", parallelism="tensor", training=True),),
        kernels=("MT", "ST"),
        kernel_mb=2,
        mixes=("MT+MT+ST+ST",),
        mix_mb=6,
        star_mixes=("MT+ATAX+ST",),
        star_mb=2,
        swept_kernels=("MT",),
        swept_mb=2,
        footprints_mb=(1, 4),
        gpu_counts=(2, 4),
        timing_rounds=1,
        long_run_requests=10**6,
        fits=1,
        size=1 / 64,
        varies_mixes=False,
    ),
    "quick": Scale(
        passes=(Pass("ResNet-50"),),
        further_passes=(),
        kernels=_CLASSIC,
        kernel_mb=24,
        mixes=("FIR+FFT+AES+SC", "MT+MT+ST+ST"),
        mix_mb=12,
        star_mixes=("MT+ATAX+ST",),
        star_mb=64,
        swept_kernels=("MT", "ST"),
        swept_mb=12,
        footprints_mb=(4, 20, 32),
        gpu_counts=(2, 4, 8),
        timing_rounds=1,
        long_run_requests=10**7,
        fits=1,
        size=1,
        varies_mixes=False,
    ),
    "paper": Scale(
        passes=(Pass("ResNet-50"), Pass("BERT"), Pass("GPT-2")),
        further_passes=(Pass("ResNet-50", training=True), Pass("GPT-2", 4, "tensor")),
        kernels=_CLASSIC,
        kernel_mb=48,
        mixes=("FIR+FFT+AES+SC", "FIR+AES+MT+ST", "MM+KM+MT+ST", "MT+MT+ST+ST"),
        mix_mb=16,
        star_mixes=("MT+ATAX+BICG", "MT+ATAX+ST", "FFT+FFT+FIR"),
        star_mb=512,
        swept_kernels=("MT", "ST"),
        swept_mb=32,
        footprints_mb=(4, 8, 16, 20, 24, 32, 64),
        gpu_counts=(2, 4, 8, 16),
        timing_rounds=3,
        long_run_requests=10**9,
        fits=3,
        size=1,
        varies_mixes=True,
    ),
}
_STAND_IN_FOR = {"ResNet-50": "CNN", "BERT": "Transformer", "GPT-2": "Transformer"}


@dataclass
class Setup:
    scale_name: str
    seed: int
    has_transformers: bool
    models: dict[str, Trace] = field(default_factory=dict)
    further_models: dict[str, Trace] = field(default_factory=dict)
    kernels: dict[str, Trace] = field(default_factory=dict)
    rivals: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def experiments(self) -> dict[str, list[Experiment]]:
        """For each paper, its best fit first."""
        return {
            paper: [Experiment(paper, each, self.scale.size, self.seed) for each in fits[: self.scale.fits]]
            for paper, fits in frozen().items()
        }

    @property
    def scale(self) -> Scale:
        return SCALES[self.scale_name]

    @property
    def workloads(self) -> dict[str, Trace]:
        return self.models | self.kernels

    def available(self, wanted: Pass) -> Pass:
        model = wanted.model if self.has_transformers else _STAND_IN_FOR.get(wanted.model, wanted.model)
        return Pass(model, wanted.batch, wanted.parallelism, wanted.training)

    def network(self, run: Pass) -> stand_ins.Network:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            if run.model in _STAND_IN_FOR:
                return stand_ins.published(run.model, run.batch)
            return stand_ins.stand_in(run.model, run.batch, 128 if self.scale_name == "smoke" else 512)

    def kernel(self, name: str, footprint_mb: float, gpus: int = 4) -> Trace:
        # PageRank makes a request for every edge, so a quarter of the bytes already makes the most requests.
        return kernel_trace(name, footprint_mb / (4 if name == "PR" else 1), gpus, seed=self.seed)


def papers_of(design: Any) -> list[str]:
    """Those whose experiments a rival enters."""
    asked = getattr(getattr(design, "func", design), "papers", ())
    return [
        one_of("paper", name, PAPERS) for name in ([asked] if isinstance(asked, str) else asked) or PAPERS
    ]


def load_designs(rivals: Rivals, taken: Iterable[str] = ()) -> dict[str, Any]:
    given = (
        rivals.values() if isinstance(rivals, Mapping) else rivals if isinstance(rivals, list) else [rivals]
    )
    if any(isinstance(each, Design) for each in given):
        raise WorkbenchError("Pass a rival's class and not an instance, as each simulation needs its own.")
    designs = load_rivals(rivals, {*taken, *DESIGNS, *PAPERS, *published_claims(__package__)})
    for design in designs.values():
        papers_of(design)  # so that a wrong name shows before any experiment
    return designs


def prepare(scale: str = "quick", seed: int = 0, rivals: Rivals = ()) -> Setup:
    """Trace the scale's workloads. Without transformers, models of torch's own layers stand in."""
    one_of("scale", scale, SCALES)
    seed = whole_number("seed", seed, 0, 2**63 - 1)
    setup = Setup(scale, seed, scale != "smoke" and util.find_spec("transformers") is not None)
    setup.rivals = load_designs(rivals)
    if scale != "smoke" and not setup.has_transformers:
        print(
            "A small CNN and transformer stand in for ResNet-50, BERT and GPT-2.",
            how_to_install("translation"),
        )
    for passes, traces in (
        (setup.scale.passes, setup.models),
        (setup.scale.further_passes, setup.further_models),
    ):
        for run in progress(dict.fromkeys(map(setup.available, passes)), "tracing"):
            traces[run.name] = trace(*setup.network(run), parallelism=run.parallelism, training=run.training)
    setup.kernels = {name: setup.kernel(name, setup.scale.kernel_mb) for name in setup.scale.kernels}
    return setup
