"""What a run does at each scale, and on which problems."""

import math
import multiprocessing
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.catalogue import DataUnavailableError
from workbench.core.checks import of_type, one_of, whole_number
from workbench.core.machine import usable_cores
from workbench.core.progress import progress
from workbench.core.rivals import OK, Rivals, attempt, load_rivals
from workbench.placement import Plan, Problem, generate, load, solve
from workbench.placement.search.user_method import Place, parameters_of, takes_samples
from workbench.placement.study.networks import BERT, INCEPTION, MINIATURE, RESNET, Network, network
from workbench.placement.study.rows import OUR_NAMES

PHONES = ("redmi", "vivo_z3", "oneplus5t", "huawei_p40")
_MOST_WORKERS = 8


@dataclass(frozen=True, kw_only=True)
class Scale:
    name: str
    phones: tuple[str, ...]
    held_out: int  # how many of the phones are, in turn, kept from a policy's training
    seeds: int
    samples: int  # for random search and the learned methods on a phone
    paper_samples: int  # for the paper's recipe there; each costs 100 times as much
    table_samples: int  # for all of them, in the paper's tables
    all_machines: int  # how many of the fitted machines get an optimum
    machines: int  # and how many get every method
    ablated_machines: int  # and the ablation, on networks other than Inception-V3
    unseen: int  # how many of the split's test problems
    yardstick_effort: float  # of the searches for their best plans, in units of `auto`'s
    time_limit_s: float  # for a rival that takes one
    training_steps: int
    networks: tuple[str, ...]
    deployed: tuple[str, ...]
    wide: tuple[str, ...]
    largest: tuple[int, int]  # operators and devices
    rounds: int  # of timing


_SCALES = (
    Scale(
        name="smoke",
        phones=PHONES[:2],
        held_out=1,
        seeds=1,
        samples=100,
        paper_samples=21,
        table_samples=21,
        all_machines=2,
        machines=1,
        ablated_machines=1,
        unseen=1,
        yardstick_effort=0.1,
        time_limit_s=0.5,
        training_steps=3,
        networks=(MINIATURE,),
        deployed=(MINIATURE,),
        wide=PHONES[:1],
        largest=(30, 3),
        rounds=7,
    ),
    Scale(
        name="quick",
        phones=PHONES[:2],
        held_out=1,
        seeds=2,
        samples=1500,
        paper_samples=60,
        table_samples=41,
        all_machines=10,
        machines=1,
        ablated_machines=1,
        unseen=2,
        yardstick_effort=0.25,
        time_limit_s=2,
        training_steps=60,
        networks=(INCEPTION, RESNET),
        deployed=(RESNET,),
        wide=PHONES[:1],
        largest=(300, 8),
        rounds=7,
    ),
    Scale(
        name="paper",
        phones=PHONES,
        held_out=4,
        seeds=3,
        samples=20_000,
        paper_samples=2000,
        table_samples=2000,
        all_machines=100,
        machines=5,
        ablated_machines=2,
        unseen=6,
        yardstick_effort=4,
        time_limit_s=15,
        training_steps=1500,
        networks=(INCEPTION, RESNET, BERT),
        deployed=(INCEPTION, RESNET, BERT),
        wide=PHONES,
        largest=(10_000, 8),
        rounds=31,
    ),
)


class Outcome(NamedTuple):
    """What the tables hold of one search. The defaults are those of a method that gave no plan."""

    status: str
    cost_ms: float = math.nan
    bound_ms: float = math.nan
    proved: bool = False
    samples: int = 0
    search_s: float = math.nan
    history: tuple[tuple[int, float], ...] = ()

    @staticmethod
    def of(plan: Plan) -> "Outcome":
        return Outcome(
            OK, plan.cost_ms, plan.bound_ms, plan.optimal, plan.samples, plan.search_s, plan.history
        )


@dataclass(frozen=True)
class Setup:
    scale: Scale
    seed: int
    input: str  # of the phones: real or generated
    phones: dict[str, Problem]
    rivals: dict[str, Place] = field(default_factory=dict)
    kept: dict[str, Any] = field(default_factory=dict, init=False, compare=False)  # what several tables share

    @property
    def first_seed(self) -> int:
        """Each `seed` of a sweep has a hundred seeds of its own, and every search takes one of those."""
        return 100 * self.seed

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.scale.seeds)

    @cached_property
    def optima(self) -> dict[str, Plan]:
        """By `exact`, one at a time since it is timed."""
        return {
            name: solve(self.phones[name], "exact", seed=self.first_seed)
            for name in progress(self.phones, "proofs")
        }

    def gap_pct(self, phone: str, plan: Plan | Outcome) -> float:
        """Over the optimum or, where that was not proved, over its lower bound."""
        return 100 * (plan.cost_ms / self.optima[phone].bound_ms - 1)

    @cached_property
    def networks(self) -> dict[str, Network]:
        names = progress(self.scale.networks, "exporting")
        return {name: network(name, pretrained=self.scale.name == "paper") for name in names}

    def side_by_side(
        self, function: Callable[..., Any], jobs: Sequence[tuple[Any, ...]], description: str
    ) -> list[Any]:
        """Single-threaded jobs, one a core. A short run would spend longer starting the processes."""
        workers = min(usable_cores(), len(jobs), _MOST_WORKERS)
        if workers < 2 or self.scale.name != "paper":
            return [function(*job) for job in progress(jobs, description)]
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _warm_up)
        try:
            return [
                future.result()
                for future in progress([pool.submit(function, *job) for job in jobs], description)
            ]
        finally:
            pool.shutdown(cancel_futures=True)

    def solve_all(self, jobs: Sequence[tuple[Problem, str, dict[str, Any]]], description: str) -> list[Plan]:
        return self.side_by_side(_solve, jobs, description)

    def solve_rivals(
        self, problem: Problem, seed: int, samples: int, objective: str | None = None
    ) -> dict[str, Outcome]:
        """One at a time and in this process, so that none slows a search of ours or breaks the pool."""
        outcomes = {}
        for name, place in self.rivals.items():
            budget: dict[str, Any] = {"samples": samples} if takes_samples(place) else {}
            if "time_limit_s" in parameters_of(place):
                budget["time_limit_s"] = self.scale.time_limit_s
            plan, status = attempt(partial(solve, problem, place, objective, seed, **budget))
            outcomes[name] = Outcome(status) if plan is None else Outcome.of(plan)
        return outcomes


def check_setup(setup: Setup) -> None:
    of_type("setup", setup, Setup, "what prepare returns")


def _solve(problem: Problem, method: str, options: dict[str, Any]) -> Plan:
    return solve(problem, method, **options)


def _warm_up() -> None:
    """Compile or load the kernels, and torch's optimiser, so that no search's time holds them."""
    problem = generate(8)
    solve(problem, "exact")
    solve(problem, "exact", "throughput")
    solve(problem, "beam")
    solve(problem, "hsdag", samples=8)


def prepare(scale: str = "quick", seed: int = 0, rivals: Rivals = ()) -> Setup:
    """The phones' problems and the sizes of a run, which every experiment takes.

    `rivals` are your own methods, each a function `place(problem, seed)` or its `file.py:name`.
    """
    scales = {each.name: each for each in _SCALES}
    one_of("scale", scale, scales)
    chosen, seed, methods = scales[scale], whole_number("seed", seed, 0), load_rivals(rivals, OUR_NAMES)
    for place in methods.values():
        parameters_of(place)  # refuses one that takes no problem and seed
    _warm_up()
    if scale != "smoke":
        try:
            phones = {phone: load(Path("hope/inception-v3", phone)) for phone in chosen.phones}
            return Setup(chosen, seed, "real", phones, methods)
        except DataUnavailableError as error:
            print(f"Using generated phones: {error}", file=sys.stderr)
    operators = 16 if scale == "smoke" else 100
    phones = {f"phone {i + 1}": generate(operators, seed=i) for i in range(len(chosen.phones))}
    return Setup(chosen, seed, "generated", phones, methods)
