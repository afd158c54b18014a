"""How every method is checked and timed, `gnn.optimize` and the user's rivals alike."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from workbench.core.agreement import relative_error, snapshot
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import OK, WrongAnswerError, attempt
from workbench.core.timing import SAMPLES_COLUMN
from workbench.gnn.study.implementations import Applied
from workbench.gnn.study.ratios import best_rival, fastest
from workbench.gnn.study.setup import OURS, Method, Setup

# Of a parameter's gradient, in norm. Rounding puts a few units on the other side of a ReLU's kink.
SMOOTH_RTOL, KINKED_RTOL = 1e-3, 5e-2


class Job(NamedTuple):
    """One input, with each implementation's model of it and the call to time."""

    x: Tensor
    models: dict[str, nn.Module]
    calls: dict[str, Callable[[], Any]]


def labelled(times: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    """`compare`'s table, with the columns that say what was compared in front."""
    return pd.concat([pd.DataFrame(labels, index=times.index), times], axis=1)


def time_methods(
    setup: Setup,
    jobs_for: Callable[[dict[str, Method]], list[Job]],
    gradient_rtol: float | None,
    **options: Any,
) -> pd.DataFrame:
    """A comparison for each method, named in the column `method`; `gradient_rtol` is None for inference.

    A rival is compared with the libraries and with ours on operands made afresh from the same random
    numbers, so that it can touch neither another method's inputs nor the rounds that they are given.
    """
    methods, start = setup.methods, torch.get_rng_state()

    def timed(name: str, baseline: str) -> pd.DataFrame:
        jobs = jobs_for({OURS: methods[OURS], name: methods[name]})
        return _checked_times(setup, jobs, name, gradient_rtol, baseline=baseline, **options)

    tables = {OURS: timed(OURS, OURS)}
    strongest = best_rival(tables[OURS].set_index("name"))  # as the baseline it sits out no round
    for name in setup.rivals:
        times, status = attempt_rival(partial(timed, name, strongest), start)
        failure = {"name": name, "status": status, "rounds": 0, "kind": "measured", SAMPLES_COLUMN: []}
        tables[name] = pd.DataFrame([failure]) if times is None else times
    return pd.concat([labelled(times, method=name) for name, times in tables.items()], ignore_index=True)


def attempt_rival(call: Callable[[], Any], random_state: Tensor) -> tuple[Any, str]:
    """`core.rivals.attempt`, after which torch's random numbers and settings are as they were."""
    return attempt(_undone(random_state)(call))


@contextmanager
def _undone(random_state: Tensor) -> Iterator[None]:
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.set_rng_state(random_state)
            yield
        if torch.get_num_threads() != threads:
            raise WrongAnswerError("it changed torch's number of threads")
    finally:
        torch.set_num_threads(threads)
        torch.set_default_dtype(dtype)


def _checked_times(
    setup: Setup, jobs: list[Job], method: str, gradient_rtol: float | None, check: Any = True, **options: Any
) -> pd.DataFrame:
    features = [job.x.detach().clone() for job in jobs]
    names = sorted(jobs[0].calls, key=lambda name: name == method != OURS)  # a rival is first called last
    times = setup.compare(
        {name: partial(_in_turn, [job.calls[name] for job in jobs]) for name in names},
        check=check is True or (lambda actual, expected: all(map(check, actual, expected))),
        may_fail=[method] * (method != OURS),
        **options,
    )
    if "status" not in times:
        times = times.assign(status=OK)
    if times.status.iloc[-1] != OK:
        return times.tail(1)
    reference = fastest(times[times.name != method].set_index("name"), "PyG")
    for job, x in zip(jobs, features, strict=True):
        model = job.models[method]
        parts = (part for part in model.modules() if isinstance(part, Applied))
        if not torch.equal(x.to_dense(), job.x.to_dense()) or any(part.has_changed_edges for part in parts):
            raise WrongAnswerError(f"{method!r} changed its inputs")
        job.x.detach().mul_(0.5)  # in place, or an answer remembered by the tensor's address would pass
        try:
            _check_again(model, job.models[str(reference)], job.x, gradient_rtol)
        finally:
            job.x.detach().mul_(2)
    return times


def _in_turn(calls: list[Callable[[], Any]]) -> list[Any]:
    return [call() for call in calls]


def _check_again(model: nn.Module, pyg: nn.Module, x: Tensor, gradient_rtol: float | None) -> None:
    """After the timed calls and on other features, so that no remembered answer passes."""
    with torch.no_grad():
        for theirs, own in zip(pyg.parameters(), model.parameters(), strict=True):
            theirs.copy_(own)  # timed epochs have trained each model for a time of its own
    with torch.set_grad_enabled(gradient_rtol is not None):
        expected, actual = pyg(x), model(x)
    try:
        error = relative_error(snapshot(actual), snapshot(expected))
    except WorkbenchError as cause:
        raise WrongAnswerError(f"on other features, {cause}") from None
    if error > 1e-4:
        raise WrongAnswerError(f"on other features, its output is {error:.2g} from PyG's")
    if gradient_rtol is None or not list(pyg.parameters()):
        return
    grad = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    wanted = torch.autograd.grad(expected, list(pyg.parameters()), grad)
    floor = 1e-4 * max(each.norm() for each in wanted)  # for those that are zero in exact arithmetic
    for found, right in zip(torch.autograd.grad(actual, list(model.parameters()), grad), wanted, strict=True):
        if not (found - right).norm() <= gradient_rtol * right.norm() + floor:
            raise WrongAnswerError("a parameter's gradient is not PyG's")
