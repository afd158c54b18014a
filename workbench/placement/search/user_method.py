"""A user's `place(problem, seed)` as a method. Only its placement and its order are taken from it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from workbench.core.checks import number, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import WrongAnswerError, name_of
from workbench.placement.names import as_arrays, as_batch
from workbench.placement.plan import Plan
from workbench.placement.problem import Problem
from workbench.placement.search.scoring import Scorer
from workbench.placement.search.simple import SAMPLES
from workbench.placement.task import DEFAULT_LIMIT_S, Found, Task

# `place(problem, seed)`, with any of the arguments in OFFERED.
Place = Callable[..., Plan | Mapping[str, str] | np.ndarray]
OFFERED = ("objective", "contiguous", "samples", "time_limit_s", "score")


class _BudgetSpent(BaseException):
    """Ends a search from within `score`. A method's own `except Exception` lets it pass."""


def parameters_of(place: Place) -> dict[str, inspect.Parameter]:
    """Those after the problem and the seed."""
    try:
        signature = inspect.signature(place)
        filled = signature.bind_partial("problem", "seed").arguments
    except (TypeError, ValueError):
        raise WorkbenchError(f"The method {name_of(place)} must take a problem and a seed.") from None
    return {name: parameter for name, parameter in signature.parameters.items() if name not in filled}


def takes_samples(place: Place) -> bool:
    return not parameters_of(place).keys().isdisjoint(("samples", "score"))


def run(place: Place, task: Task, /, **options: Any) -> Found:
    wanted = parameters_of(place)
    defaults = {name: p.default for name, p in wanted.items() if p.default is not p.empty}
    if "time_limit_s" in wanted and math.isinf(task.time_limit_s):  # it may search until the time is up
        limit_s = defaults.get("time_limit_s") or DEFAULT_LIMIT_S
        task = task.within(number("time_limit_s", limit_s, positive=True, finite=False))
    scorer = Scorer(task, whole_number("samples", defaults.get("samples") or SAMPLES, 1, floats=True))

    def score(placements: Any, order: Any = None) -> Any:
        if not scorer.batch(1):
            raise _BudgetSpent
        devices, orders, is_batch = as_batch(task.problem, placements, order)
        left = scorer.budget - scorer.spent
        cost_ms = scorer.without_repair(devices[:left], None if orders is None else orders[:left])
        if len(devices) > left:
            raise _BudgetSpent
        return cost_ms if is_batch else float(cost_ms[0])

    problem = _copy_of(task.problem, task.objective)
    offers = zip(
        OFFERED, (task.objective, task.pipeline, scorer.budget, task.remaining_s, score), strict=True
    )
    given = {name: value for name, value in offers if name in wanted} | options
    try:
        inspect.signature(place).bind(problem, task.seed, **given)
    except TypeError as error:
        raise WorkbenchError(f"The method {name_of(place)} cannot be called: {error}.") from None
    spent = None
    try:
        answer = place(problem, task.seed, **given)
    except _BudgetSpent:
        spent = scorer.found()
    for name, array in _arrays_of(task.problem).items():
        if not np.array_equal(getattr(problem, name), array):
            raise WrongAnswerError(f"The method changed problem.{name} in place; change a copy of it.")
    if spent:
        return spent
    try:
        return scorer.with_effort(Found(*as_arrays(task.problem, answer, None)))
    except WorkbenchError as error:
        raise WrongAnswerError(str(error)) from None


def _arrays_of(problem: Problem) -> dict[str, np.ndarray]:
    values = {field.name: getattr(problem, field.name) for field in fields(problem)}
    return {name: value for name, value in values.items() if isinstance(value, np.ndarray)}


def _copy_of(problem: Problem, objective: str) -> Problem:
    """Read-only arrays would be cheaper, but Numba would compile every kernel again for them."""
    copies: dict[str, Any] = {name: array.copy() for name, array in _arrays_of(problem).items()}
    kernels = None if problem.kernels is None else problem.kernels.copy()
    return replace(problem, **copies, objective=objective, kernels=kernels, source=None)
