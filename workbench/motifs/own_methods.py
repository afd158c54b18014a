"""Calling a user's estimator or exact counter, and checking what it returns. See docs/motifs.md."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np

from workbench.core.checks import number, whole_number
from workbench.core.errors import WorkbenchError
from workbench.core.rivals import WrongAnswerError, name_of
from workbench.motifs.problem import Problem
from workbench.motifs.results import EXACT, Estimate, exact_result

Method = str | Callable[..., Any]
OPTIONS = ("seed", "rel_error", "samples", "time_limit_s", "ties", "threads", "tree", "exact_fallback")


def options_of(method: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Those of `OPTIONS` that the function names. One that takes no `seed` is an exact counter."""
    try:
        signature = inspect.signature(method)
        named = {name: each for name, each in signature.parameters.items() if name in OPTIONS}
        signature.bind("graph", "motif", "delta", **named)
    except (TypeError, ValueError) as error:
        raise WorkbenchError(
            f"{name_of(method)} must take (graph, motif, delta), then any of {', '.join(OPTIONS)}: {error}."
        ) from None
    return named


def call_method(method: Callable[..., Any], problem: Problem, **options: Any) -> Estimate:
    """An option that is None leaves the function's default. The time and `converged` are ours to measure."""
    name, named = name_of(method), options_of(method)
    if not problem.directed:
        raise WorkbenchError(f"{name} is given directed motifs alone, so directed must be True.")
    options["ties"] = "strict" if problem.strict else "input"
    for option, default in (("ties", "input"), ("samples", None), ("tree", None)):
        if options.get(option, default) != default and option not in named:
            raise WorkbenchError(
                f"{name} has no parameter {option}, so it cannot follow {options[option]!r}."
            )
    given = {
        option: options.get(option)
        for option, parameter in named.items()
        if options.get(option) is not None or parameter.default is parameter.empty
    }
    graph, started = problem.graph._in_ticks(), perf_counter()
    answer = method(graph, problem.motif.edges, problem.delta_ticks, **given)
    seconds = perf_counter() - started
    try:
        if "seed" in named and not (isinstance(answer, Estimate) and answer.exact):
            return _checked_estimate(answer, name, seconds, options)
        matches = answer.count if isinstance(answer, Estimate) and answer.exact else answer
        what = "An exact count" if "seed" in named else f"{name} takes no seed, so its count is exact and"
        return exact_result(whole_number(what, matches, floats=True), seconds)
    except WorkbenchError as error:
        raise WrongAnswerError(str(error)) from None


def _checked_estimate(answer: Any, name: str, seconds: float, options: Mapping[str, Any]) -> Estimate:
    if not isinstance(answer, Estimate):
        has_interval = isinstance(answer, tuple | list) and len(answer) == 3
        count, low, high = answer if has_interval else (answer, math.nan, math.nan)
        answer = Estimate(count, low, high, has_interval, False, name, seconds)
    count = number(f"The estimate of {name}", answer.count) if not _is_nan(answer.count) else math.nan
    if _is_nan(answer.low) and _is_nan(answer.high):
        low = high = math.nan
    else:
        low, high = (
            number(f"An end of the interval of {name}", end, -math.inf, finite=False)
            for end in (answer.low, answer.high)
        )
    if count < low or high < count:
        raise WorkbenchError(f"The estimate of {name}, {count:g}, lies outside its interval.")
    if not count > 0:
        answer = replace(answer, note=answer.note or "none found, which does not prove that there are none")
        count, low, high = math.nan, 0.0, math.inf
    trusted = bool(answer.trusted) and math.isfinite(high)
    method = f"{name}()" if name == EXACT else name
    result = replace(answer, count=count, low=max(low, 0.0), high=high, method=method, seconds=seconds)
    return replace(result, trusted=trusted, converged=trusted and result.rel_error <= options["rel_error"])


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)
