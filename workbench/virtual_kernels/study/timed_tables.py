"""The tables of timed comparisons."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from workbench.core.checks import as_annotated
from workbench.core.progress import progress
from workbench.core.rivals import OK, attempt
from workbench.core.threads import torch_threads
from workbench.core.timing import compare, paired_speedup
from workbench.ranks.dtensor import BatchParallel, TensorParallel
from workbench.ranks.pool import Ranks
from workbench.virtual_kernels import Runtime
from workbench.virtual_kernels.study import slowing
from workbench.virtual_kernels.study.setup import (
    ALONE,
    DTENSOR_BATCH,
    DTENSOR_COLUMN,
    DYNAMIC,
    EVEN,
    ONE_RANK,
    ONE_THREAD,
    STOCK_RIVALS,
    TWO_RANKS,
    TWO_THREADS,
    Setup,
    Workload,
    two_ranks,
)

NO_SLOWING, SPINNING, SHARED_CORE = "none", "spinning", "shared core"
_TIMES = ["median_ms", "speedup", "low", "high", "verdict", "error", "rounds", "first_call_ms"]
_OVER_BEST = ["over_best_rival", "best_low", "best_high"]
_MARKS = ["is_rival", "status", "kind", "samples_ms"]
_SETTLING_RUNS = 4  # a change of speed takes three launches to be believed


def _with_threads(count: int, workload: Workload) -> Any:
    with torch_threads(count):
        return workload.eager()


def _arrays(run: Callable[[], Any]) -> Any:
    """The tensors of a result. A cache of keys and values, say, cannot be compared."""
    return [one for one in torch.utils._pytree.tree_leaves(run()) if isinstance(one, torch.Tensor)]


@contextmanager
def _with_rivals(setup: Setup, ours: Mapping[str, Runtime]) -> Iterator[dict[str, Runtime]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(one) for name, one in {**ours, **setup.rival_runtimes()}.items()}


def _timed(
    setup: Setup, calls: Mapping[str, Callable[[], Any]], runtimes: Mapping[str, Runtime], **options: Any
) -> tuple[pd.DataFrame, dict[str, Runtime]]:
    """The table, and the runtimes that did not fail."""
    checked = {name: partial(_arrays, call) for name, call in calls.items()}
    table = compare(checked, rtol=1e-3, may_fail=[*setup.rivals, DTENSOR_BATCH, DTENSOR_COLUMN], **options)
    table = table.assign(is_rival=table.name.isin(setup.rivals), status=table.get("status", OK))
    return table, {name: runtimes[name] for name in table.name[table.status == OK] if name in runtimes}


@contextmanager
def _dtensors(workload: Workload) -> Iterator[dict[str, Callable[[], Any]]]:
    """The ways in which DTensor can cut it. They have their own ranks, which a failure would end."""
    model, (inputs, *others) = workload.model, workload.inputs or (None,)
    makers: dict[str, Callable[[Any, Ranks], Any]] = {}
    if (
        isinstance(model, torch.nn.Module)
        and isinstance(inputs, torch.Tensor)
        and not (others or workload.keywords)
    ):
        if inputs.dim() == 2 and TensorParallel.fits(model, 2):
            makers[DTENSOR_COLUMN] = partial(TensorParallel, first="column")
        if inputs.dim() > 1 and len(inputs) % 2 == 0:
            makers[DTENSOR_BATCH] = BatchParallel
    with ExitStack() as stack:
        pools = {name: stack.enter_context(two_ranks()) for name in makers}
        made = cache(lambda name: makers[name](model, pools[name]))  # in the first call, which may fail
        yield {name: partial(lambda name: made(name)(inputs), name) for name in makers}


def _against_eager(setup: Setup, workload: Workload, rounds: int) -> pd.DataFrame:
    ours = {ONE_RANK: Runtime(1), TWO_RANKS: Runtime(setup.ranks)}
    with _with_rivals(setup, ours) as runtimes, _dtensors(workload) as dtensors:
        calls: dict[str, Any] = {
            ONE_THREAD: partial(_with_threads, 1, workload),
            TWO_THREADS: partial(_with_threads, 2, workload),
            **dtensors,
            **{name: partial(workload.on, runtime) for name, runtime in runtimes.items()},
        }
        table, working = _timed(setup, calls, runtimes, rounds=rounds, warmup=0)
    best = table.loc[table.median_ms[table.name.isin(STOCK_RIVALS)].idxmin()]
    table["best_rival"] = best["name"]
    table[_OVER_BEST] = [
        paired_speedup(best.samples_ms, own) if own else [np.nan] * 3 for own in table.samples_ms
    ]
    one_rank_ms = table.set_index("name").samples_ms[ONE_RANK]
    table["over_one_rank"] = [
        paired_speedup(one_rank_ms, own)[0] if own else np.nan for own in table.samples_ms
    ]
    table["peer_bytes"] = table.name.map(
        {name: one.totals["predicted_bytes"] for name, one in working.items() if name != ONE_RANK}
    )
    table.insert(0, "workload", workload.name)
    return table[
        [
            "workload",
            "name",
            "median_ms",
            "best_rival",
            *_OVER_BEST,
            *_TIMES[1:5],
            "over_one_rank",
            *_TIMES[5:],
            "peer_bytes",
            *_MARKS,
        ]
    ]


@as_annotated
def speed(setup: Setup) -> pd.DataFrame:
    """Two one-thread ranks against torch's own two threads, DTensor, one thread, one rank, and each rival."""
    workloads = progress([*setup.models, *setup.batches_of_one, *setup.mlps], "timing")
    return pd.concat([_against_eager(setup, one, setup.scale.rounds) for one in workloads], ignore_index=True)


@as_annotated
def own_model(setup: Setup) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The same comparison on the user's model or on a stand-in, and what became of its operators."""
    workload = setup.own or setup.kernels[1]
    rounds = max(setup.scale.rounds, 7 * (setup.scale_name != "smoke"))
    with Runtime(setup.ranks) as runtime:
        workload.on(runtime)
        return _against_eager(setup, workload, rounds), runtime.operators


def _plan(runtime: Runtime) -> str:
    """The axis along which most of the time was spent, and rank 0's share of it, weighted by that time."""
    kernels = runtime.kernels
    axis = kernels.groupby("axis").duration_ms.sum().idxmax()
    if not axis:
        placement = kernels[kernels.axis == ""].groupby("placement").duration_ms.sum().idxmax()
        return "mostly replicated" if placement == "replicated" else "one rank"
    cut = kernels[kernels.axis == axis].eval("length = stop - start")
    sums = cut.assign(first=cut.length * (cut["rank"] == 0)).groupby("kernel").sum(numeric_only=True)
    share = np.average(sums["first"] / sums.length, weights=sums.duration_ms)
    return f"mostly {axis}, {share:.0%} on rank 0"


def _splits(
    setup: Setup, workload: Workload, with_one_rank: bool
) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """The table, and the physical kernels of each way to use both ranks."""
    ours = {EVEN: Runtime(setup.ranks, "even"), DYNAMIC: Runtime(setup.ranks)}
    rounds = setup.scale.slow_rounds
    with _with_rivals(setup, ours | ({ALONE: Runtime(1)} if with_one_rank else {})) as runtimes:
        calls = {name: partial(workload.on, runtime) for name, runtime in runtimes.items()}
        measuring = [DYNAMIC, *setup.rivals]
        for name in measuring * (_SETTLING_RUNS if rounds > 1 else 0):
            attempt(calls[name])  # a failure comes again in the comparison
        table, working = _timed(setup, calls, runtimes, rounds=rounds, min_sample_s=0.02)
    found = {
        "plan": {name: _plan(one) for name, one in working.items()},
        "peer_bytes": {name: one.totals["predicted_bytes"] for name, one in working.items()},
        "measured_speed": {
            name: one.speeds[1] / one.speeds[0] for name, one in working.items() if name in measuring
        },
    }
    table = table.assign(**{column: table.name.map(by_name) for column, by_name in found.items()})
    return table, {name: one.kernels for name, one in working.items() if name != ALONE}


@as_annotated
def slow_rank(setup: Setup) -> tuple[pd.DataFrame, dict[str, pd.DataFrame]]:
    """One rank and each way to split, with and without a slow rank; and the first model's timelines."""
    scale, (first, second) = setup.scale, setup.models
    cases = [(one, how) for one in (first, *setup.kernels) for how in (NO_SLOWING, SPINNING)]
    cases[2:2] = [(second, SPINNING)] * scale.slows_transformer
    cases += [
        (one, SHARED_CORE)
        for one in (first, setup.kernels[0])
        if scale.shares_core and slowing.can_share_core()
    ]
    slowed: dict[str, Any] = {
        NO_SLOWING: lambda _: nullcontext(),
        SPINNING: slowing.spinning,
        SHARED_CORE: slowing.sharing_core,
    }
    tables, timelines = [], {}
    for workload, how in progress(cases, "slow rank"):
        with slowed[how]([setup.ranks, *setup.rival_ranks.values()]):
            table, found = _splits(setup, workload, how != SHARED_CORE and workload is not second)
        tables.append(table.assign(workload=workload.name, slowing=how))
        if workload is first and how == NO_SLOWING:
            timelines["equal ranks, dynamic"] = found[DYNAMIC]
        elif workload is first and how == SPINNING:
            timelines |= {f"rank 1 at half speed, {name}": kernels for name, kernels in found.items()}
    columns = [
        "workload",
        "slowing",
        "name",
        *_TIMES[:6],
        "plan",
        "measured_speed",
        "peer_bytes",
        "rounds",
        *_MARKS,
    ]
    return pd.concat(tables, ignore_index=True)[columns], timelines
