"""What a run measures at each scale, on which graphs, and the exact counts that it is judged by."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from workbench.core.catalogue import DataUnavailableError
from workbench.core.checks import one_of, whole_number
from workbench.core.rivals import OK, Rivals, WrongAnswerError, attempt, load_rivals
from workbench.motifs.estimation import METHODS, compile_kernels, estimate
from workbench.motifs.exact import count_exactly
from workbench.motifs.generator import generate
from workbench.motifs.graph import TemporalGraph
from workbench.motifs.loading import is_generated, load_graph
from workbench.motifs.own_methods import Method, options_of
from workbench.motifs.problem import Problem, pose
from workbench.motifs.results import EXACT, Estimate
from workbench.motifs.workers import Workers

EMAIL, COLLEGE, _SMALL = "email-eu-core", "collegemsg", "bursts-20000"
_TABLE_MOTIFS = ("M3-0", "M4-1", "M4-4")  # those of the published table
_STAND_INS = {EMAIL: "bursts-330000", COLLEGE: "bursts-60000"}
OURS = "tilted"  # the default sampler, which the headline and our targets are about
STOCK = (*METHODS, "exact trees", "backtracking")
# With these, a rival could be mistaken for a stock row or column.
_TAKEN = (*STOCK, EXACT, "presto_a", "presto_e", "exact_trees", "motifs.count", "Raphtory")
_FEWEST_SEEDS_TO_CALL_CONSTANT = 5


class Case(NamedTuple):
    graph: str
    motif: str
    delta: str


@dataclass(frozen=True, kw_only=True)
class Scale:
    races: tuple[Case, ...]  # the cases of the headline
    one_percent: Case
    grid: tuple[Case, ...]
    heavy_tailed: Case
    coverage: tuple[tuple[Case, float], ...]  # with the error to ask for
    ablations: tuple[Case, ...]
    windows: tuple[str, ...]  # for the graph and motif of `one_percent`
    sizes: tuple[int, ...]
    largest_edges: int
    samples: int  # wherever their number is fixed
    repeats: int  # seeds, wherever an error is reported
    coverage_seeds: int
    patience_s: float  # for an exact count that is only timed
    against_exact: tuple[Case, ...]
    large: tuple[tuple[str, int], ...]  # graphs for the papers' experiment, the largest last, and the samples

    @property
    def large_cases(self) -> list[Case]:
        return published_cases(self.large[-1][0])


def published_cases(graph: str) -> list[Case]:
    """The motifs and window of the paper's smallest graph, wiki-talk."""
    return [Case(graph, motif, "4w") for motif in _TABLE_MOTIFS]


def _ablations(graph: str, other: str) -> tuple[Case, ...]:
    dense = [Case(other, "M4-2", "1w"), Case(other, "path6", "1w"), Case(other, "star6", "1d")]
    return Case(graph, "M4-1", "1d"), *dense


_SCALES = {
    "smoke": Scale(
        races=(Case(_SMALL, "M4-1", "1w"),),
        one_percent=Case(_SMALL, "M4-1", "1w"),
        grid=(Case(_SMALL, "M3-0", "1w"), Case(_SMALL, "M4-1", "1w")),
        heavy_tailed=Case(_SMALL, "M4-1", "1d"),
        coverage=((Case(_SMALL, "cycle4", "1d"), 0.1),),
        ablations=(Case(_SMALL, "M4-1", "1d"), Case(_SMALL, "path6", "1h")),
        windows=("1d", "4d"),
        sizes=(5_000, 20_000),
        largest_edges=20_000,
        samples=30_000,
        repeats=1,
        coverage_seeds=20,
        patience_s=0.3,
        against_exact=(Case(_SMALL, "cycle3", "1d"),),
        large=(("bursts-3000", 20_000),),
    ),
    "quick": Scale(
        races=(Case(EMAIL, "M4-1", "5d"),),
        one_percent=Case(EMAIL, "M4-1", "1w"),
        grid=tuple(Case(EMAIL, motif, "1w") for motif in _TABLE_MOTIFS),
        heavy_tailed=Case(COLLEGE, "M4-1", "1d"),
        coverage=((Case(COLLEGE, "M4-1", "1d"), 0.1), (Case(COLLEGE, "cycle4", "1d"), 0.1)),
        ablations=_ablations(COLLEGE, EMAIL),
        windows=("1d", "3d", "1w", "2w", "4w"),
        sizes=(10_000, 100_000, 1_000_000),
        largest_edges=2_000_000,
        samples=300_000,
        repeats=3,
        coverage_seeds=100,
        patience_s=1,
        against_exact=(Case(EMAIL, "cycle3", "1d"), Case(COLLEGE, "M4-1", "1w"), Case(EMAIL, "cycle4", "1w")),
        large=(("bursts-100000", 1_000_000),),
    ),
    "paper": Scale(
        races=(Case(EMAIL, "M4-1", "7d"), Case(EMAIL, "M4-4", "9d")),
        one_percent=Case(EMAIL, "M4-1", "4w"),
        grid=tuple(Case(graph, motif, "4w") for graph in (EMAIL, COLLEGE) for motif in _TABLE_MOTIFS),
        heavy_tailed=Case(COLLEGE, "M4-1", "1d"),
        coverage=(
            (Case(COLLEGE, "M4-1", "1d"), 0.05),
            (Case(COLLEGE, "cycle4", "1d"), 0.05),
            (Case(EMAIL, "M4-1", "4w"), 0.05),
            (Case(EMAIL, "M4-4", "4w"), 0.1),
        ),
        ablations=_ablations(COLLEGE, EMAIL),
        windows=("1d", "3d", "1w", "2w", "4w", "16w"),
        sizes=(10_000, 100_000, 1_000_000, 3_000_000),
        largest_edges=50_000_000,
        samples=500_000,
        repeats=3,
        coverage_seeds=200,
        patience_s=2,
        against_exact=(
            *(
                Case(EMAIL, motif, delta)
                for motif, delta in (("cycle3", "1d"), ("cycle4", "1w"), ("cycle5", "1w"))
            ),
            *(Case(COLLEGE, motif, "4w") for motif in _TABLE_MOTIFS),
            *(Case(EMAIL, motif, delta) for motif, delta in (("M4-1", "1d"), ("M4-1", "7d"), ("M4-4", "9d"))),
            *published_cases(EMAIL),
        ),
        # As many edges as wiki-talk, with the generator's defaults, and the paper's number of samples.
        large=(("bursts-1000000", 10_000_000), ("bursts-8000000", 100_000_000)),
    ),
}


class Exact(NamedTuple):
    matches: int | None  # None if it was stopped
    seconds: float


@dataclass(frozen=True)
class Setup:
    scale: Scale
    seed: int
    graphs: dict[str, TemporalGraph]  # by the name asked for, which a stand-in does not bear
    _truths: dict[Case, Exact] = field(default_factory=dict)
    rivals: dict[str, Callable[..., Any]] = field(default_factory=dict)

    def rivals_with(self, option: str = "", *, counters: bool = False) -> list[str]:
        """The user's estimators that take `option`, and with `counters` the user's exact counters."""
        named = {name: options_of(method) for name, method in self.rivals.items()}
        return [name for name, has in named.items() if (option in has if "seed" in has else counters)]

    def problem(self, case: Case) -> Problem:
        return pose(self.graphs[case.graph], case.motif, case.delta)

    def labels(self, case: Case) -> dict[str, str]:
        """The columns that name a case in a table."""
        name = self.graphs[case.graph].name
        source = "generated" if is_generated(name) else "real"
        return {"graph": name, "input": source, "motif": case.motif, "delta": case.delta}

    def seeds(self, count: int) -> range:
        """No two values of `seed` share any of these."""
        return range(1000 * self.seed, 1000 * self.seed + count)

    def estimate(
        self, case: Case, rel_error: float, seed: int, method: Method = OURS, **options: Any
    ) -> Estimate:
        """By a stock sampler or a rival, with no exact fallback and from nothing but the graph's index."""
        method = self.rivals.get(method, method) if isinstance(method, str) else method
        options = {"exact_fallback": False, "progress": False, **options}
        return estimate(
            self.graphs[case.graph], case.motif, case.delta, rel_error, seed, method=method, **options
        )

    def runs(
        self, case: Case, method: str, rel_error: float, seeds: Iterable[int], **options: Any
    ) -> tuple[list[Estimate], str]:
        """A checked result for each seed, and the row's status. A rival that fails has no results."""
        results = (self.estimate(case, rel_error, seed, method, **options) for seed in seeds)
        return self.checked(method, results, self.exact(case).matches, rel_error)

    def checked(
        self, method: str, results: Iterable[Estimate], truth: int | None, rel_error: float
    ) -> tuple[list[Estimate], str]:
        """Collect `results`. Only a rival may fail, and its own interval does not make it `converged`."""
        if method not in self.rivals:
            return list(results), OK
        runs, status = attempt(lambda: _unless_wrong(list(results), truth))

        def judged(run: Estimate) -> Estimate:
            return (
                replace(run, converged=False) if truth and abs(run.count / truth - 1) > 2 * rel_error else run
            )

        return [judged(run) for run in runs or []], status

    def time_exact(self, case: Case, method: str, limit_s: float = math.inf) -> Exact:
        with Workers(time_limit_s=limit_s) as workers:
            return Exact(count_exactly(self.problem(case), workers, method), workers.elapsed_s)

    def exact(self, case: Case) -> Exact:
        """By trees, however long it takes, and only once."""
        if case not in self._truths:
            self._truths[case] = self.time_exact(case, "trees")
        return self._truths[case]

    def error_pct(self, case: Case, count: float) -> float:
        """An estimate of nothing is 100% off."""
        truth, count = self.exact(case).matches, 0 if math.isnan(count) else count
        return 100 * abs(count / truth - 1) if truth else math.nan


def _unless_wrong(runs: list[Estimate], truth: int | None) -> list[Estimate]:
    """An estimate may be far off by chance, which the tables show. An answer that never varies may not."""
    if truth is None:
        return runs
    if wrong := [run.count for run in runs if run.exact and run.count != truth]:
        raise WrongAnswerError(f"it counts {wrong[0]:,}, and there are {truth:,} matches")
    count = runs[0].count
    is_constant = len(runs) >= _FEWEST_SEEDS_TO_CALL_CONSTANT and all(run.count == count for run in runs)
    if is_constant and not math.isnan(count) and not math.isclose(count, truth):
        raise WrongAnswerError(f"it gives {count:.6g} on every seed, and there are {truth:,} matches")
    return runs


def prepare(scale: str = "quick", seed: int = 0, rivals: Rivals = ()) -> Setup:
    """Load the graphs and your `rivals`, and compile the kernels, so that no timing holds any of that."""
    one_of("scale", scale, _SCALES)
    chosen, seed = _SCALES[scale], whole_number("seed", seed, 0, floats=True)
    methods = load_rivals(rivals, _TAKEN)
    for method in methods.values():
        options_of(method)
        # A first call may compile. If it fails, so will those that the tables report.
        attempt(partial(estimate, generate(300), "cycle3", "1w", 0.5, method=method, time_limit_s=0.05))
    compile_kernels()
    names = dict.fromkeys(case.graph for case in (*chosen.races, *chosen.grid, *chosen.ablations))
    return Setup(chosen, seed, _Graphs({name: _load_or_stand_in(name) for name in names}), rivals=methods)


class _Graphs(dict[str, TemporalGraph]):
    """A large generated graph is made when an experiment first asks for it."""

    def __missing__(self, name: str) -> TemporalGraph:
        return self.setdefault(name, load_graph(name))


def _load_or_stand_in(name: str) -> TemporalGraph:
    try:
        return load_graph(name)
    except DataUnavailableError as error:
        print(f"Using the generated {_STAND_INS[name]}: {error}", file=sys.stderr)
        return load_graph(_STAND_INS[name])
