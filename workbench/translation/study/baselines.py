"""What each paper says of its baseline (baselines.csv), beside the same figure of ours.

No function here runs a paper's design. A key is a function's name and then its arguments; "mean" before it
takes the mean over the applications. A figure's weight in the fit is 3 if it is the ailment that the paper's
design is to cure, and 0 if it is held out.
"""

import math
from collections.abc import Callable
from functools import cache
from importlib import resources
from typing import Any

import numpy as np
import pandas as pd

from workbench.translation.study.experiments import Experiment

TOLERANCE = 1 / 3  # of a figure
LEAST_RANK_CORRELATION = 0.7  # Spearman's, of a figure that has a value for each application
_THREADS = 64  # of a wavefront
_ENDLESS = 4096
_RATIOS, _READ_FROM_BARS_TO = {"speed", "no_faults", "on_touch", "counter", "duplication"}, 0.02


@cache
def published() -> pd.DataFrame:
    def parsed(text: str) -> Any:
        if "=" not in text:
            return float(text)
        return pd.Series(dict(pair.split("=") for pair in text.split())).astype(float)

    with resources.files(__package__).joinpath("baselines.csv").open(encoding="utf-8") as file:
        table = pd.read_csv(file, dtype=str)
    weight = table.weight.astype(int)
    return table.assign(value=[parsed(text) for text in table.published], weight=weight, fitted=weight > 0)


def _of_alone(expression: str) -> Callable[[Experiment], pd.Series]:
    return lambda experiment: experiment.alone().eval(expression)


def _tenants(experiment: Experiment, mix: str = "", name: str = "") -> pd.DataFrame:
    tenants = experiment.together(mixes=[mix] if mix else None)
    return tenants[tenants.application == name] if name else tenants


def _speed(experiment: Experiment, *which: str) -> float:
    """STAR takes the harmonic mean of a mix's tenants, and least-TLB their plain mean."""
    tenants, power = _tenants(experiment, *which), -1 if experiment.name == "STAR" else 1
    return float(((tenants.speed**power).groupby(tenants.mix).mean() ** power).mean())


def _reuse_misses(experiment: Experiment, *which: str) -> float:
    return float(_tenants(experiment, *which).eval("other_walks / (other_walks + shared_hits)").mean())


def _no_faults(experiment: Experiment) -> pd.Series:
    """Every page is in each GPU's own table."""
    return experiment.speedups(placement=None, shared=None, host_walkers=0, host_link_cycles=0)


def _miss_saving(experiment: Experiment) -> pd.Series:
    free, real = (
        experiment.alone(each).eval("miss_cycles / l2_misses") for each in ("free-invalidation", "baseline")
    )
    return 1 - free / real


def _per_fault(column: str) -> Callable[[Experiment], float]:
    """The mean over the applications that fault."""
    return lambda experiment: float(experiment.alone().eval(f"{column} / faults").mean())


_GPU_QUEUE = "(queue_cycles - register_cycles - host_queue_cycles)"
_GPU_WALK = "(walk_cycles - host_walk_cycles)"
_FIGURES: dict[str, Callable[..., Any]] = {
    "misses": _of_alone("1000 * l2_misses / instructions"),
    "misses_per_thread": _of_alone(f"1000 * l2_misses / instructions / {_THREADS}"),
    "faults": _of_alone("1000 * faults / instructions"),
    "l2_hit_rates": _of_alone("1 - l2_misses / (requests - l1_hits)"),
    "shared_hit_rates": _of_alone("shared_hits / l2_misses"),
    "sharing": Experiment.sharing,
    "speed": _speed,
    "loss": lambda experiment, *which: 1 - _speed(experiment, *which),
    "gpu_queue": _of_alone(f"{_GPU_QUEUE} / miss_cycles"),
    "gpu_walk": _of_alone(f"{_GPU_WALK} / miss_cycles"),
    "host_queue": _of_alone("host_queue_cycles / miss_cycles"),
    "host_walk": _of_alone("host_walk_cycles / miss_cycles"),
    "after_fault": _of_alone(f"1 - ({_GPU_QUEUE} + {_GPU_WALK}) / miss_cycles"),
    "endless_walk_cache": lambda experiment: experiment.speedups("endless-walk-cache") - 1,
    "endless_walkers": lambda experiment: (
        experiment.speedups(gpu_walkers=_ENDLESS, host_walkers=_ENDLESS) - 1
    ),
    "free_migration": lambda experiment: experiment.speedups("free-migration") - 1,
    "free_invalidation": lambda experiment: experiment.speedups("free-invalidation") - 1,
    "no_faults": _no_faults,
    "short_walks": _of_alone("short_gpu_walks / gpu_walks"),
    "peer_cache_hits": _per_fault("peer_cache_hits"),
    "short_peer_cache_hits": _per_fault("short_peer_cache_hits"),
    "invalidations": _of_alone("invalidations / (invalidations + gpu_walks)"),
    "needless": _of_alone("needless_invalidations / invalidations"),
    "miss_saving": _miss_saving,
    "miss_cycles": _of_alone("miss_cycles / l2_misses"),
    "move_cycles": _of_alone("move_cycles / migrations"),
    "move_wait_cycles": _of_alone("move_wait_cycles / migrations"),
    "on_touch": lambda experiment: experiment.speedups(placement="on-touch"),
    "counter": lambda experiment: experiment.speedups(placement="counter"),
    "duplication": lambda experiment: experiment.speedups(placement="duplication"),
    "slots": lambda experiment, name: experiment.alone().slots_at_eviction[name],
    "fit_alone": lambda experiment: (
        experiment.alone().slots_at_eviction[["ATAX", "BICG", "BFS", "NW"]].isna().sum()
    ),
    "reuse_misses": _reuse_misses,
}


def ours(experiment: Experiment, key: str) -> Any:
    name, *arguments = key.split()
    if name == "mean":
        return float(ours(experiment, " ".join(arguments)).mean())
    return _FIGURES[name](experiment, *arguments)


def rank_correlation(found: pd.Series, wanted: pd.Series) -> float:
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.corrcoef(found[wanted.index].rank(), wanted.rank())[0, 1])


def is_matched(found: Any, wanted: Any, key: str = "") -> bool:
    """A ratio of speeds is judged by its distance from 1, or having no effect would match it."""
    if isinstance(wanted, pd.Series):
        return rank_correlation(found, wanted) >= LEAST_RANK_CORRELATION
    if _RATIOS.intersection(key.split()):
        return bool(abs(found - wanted) <= max(TOLERANCE * abs(wanted - 1), _READ_FROM_BARS_TO))
    return bool(abs(found - wanted) <= TOLERANCE * wanted)


def _distance(found: Any, wanted: Any) -> float:
    """About 1 at the edge of a match. It grows slowly beyond, so that one hopeless figure decides nothing."""
    if not isinstance(wanted, pd.Series):
        off = abs(math.log(max(found, wanted / 100) / wanted) / math.log(1 + TOLERANCE))
        return math.log2(1 + (8 if math.isnan(off) else off) ** 2)
    found = found[wanted.index]
    # A share is judged by its difference, and a rate, which spans powers of ten, by its ratio.
    floor = 0.3 if wanted.max() <= 1 else wanted.min() / 2
    each = np.mean([_distance(one + floor, other + floor) for one, other in zip(found, wanted, strict=True)])
    disorder = (1 - np.nan_to_num(rank_correlation(found, wanted))) / (1 - LEAST_RANK_CORRELATION)
    return float(each / 2 + math.log2(1 + disorder**2))


def misfit(experiment: Experiment) -> float:
    """The mean distance of the fitted figures from the paper's."""
    rows = published().query("paper == @experiment.name and fitted")
    distances = [_distance(ours(experiment, row.key), row.value) for row in rows.itertuples()]
    return float(np.average(distances, weights=rows.weight))


def compared(experiment: Experiment) -> pd.DataFrame:
    """A row for each figure. One with a value for each application is shown by its rank correlation."""
    rows = []
    for row in published().query("paper == @experiment.name").itertuples():
        found, by_rank = ours(experiment, row.key), isinstance(row.value, pd.Series)
        rows.append(
            {
                "paper": row.paper,
                "figure": f"{row.figure}: rank correlation over the applications" if by_rank else row.figure,
                "published": 1.0 if by_rank else row.value,
                "ours": rank_correlation(found, row.value) if by_rank else float(found),
                "by_rank": by_rank,
                "matched": is_matched(found, row.value, row.key),
                "fitted": row.fitted,
                "source": row.source,
            }
        )
    return pd.DataFrame(rows)


def by_application(experiment: Experiment) -> pd.DataFrame:
    """The values behind each rank correlation."""
    return pd.DataFrame(
        {
            "paper": row.paper,
            "figure": row.figure,
            "application": name,
            "published": value,
            "ours": found[name],
        }
        for row in published().query("paper == @experiment.name").itertuples()
        if isinstance(row.value, pd.Series)
        for found in [ours(experiment, row.key)]
        for name, value in row.value.items()
    )
