"""`solve` and `evaluate`: every plan is checked and scored here, by the simulator."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from workbench.core.checks import number, of_type, one_of, whole_number
from workbench.core.errors import WorkbenchError, unknown_name
from workbench.core.rivals import WrongAnswerError, name_of
from workbench.placement import simulation
from workbench.placement.exact import bounds
from workbench.placement.exact.packing import packed
from workbench.placement.names import as_batch, by_name
from workbench.placement.plan import Plan
from workbench.placement.problem import OBJECTIVES, Problem
from workbench.placement.search import user_method
from workbench.placement.search.user_method import Place
from workbench.placement.task import Found, Task

# Each is `function(task, **options) -> Found`. They load on demand, since the learned ones bring in torch.
METHODS = {
    "auto": "search.auto:auto",
    "exact": "search.proving:exact",
    "single": "search.simple:single",
    "heft": "search.heft:heft",
    "annealing": "search.annealing:annealing",
    "beam": "beam.searching:beam",
    "random": "search.simple:random_search",
    "hsdag": "learning.improved:hsdag",
    "hsdag-paper": "learning.paper:hsdag_paper",
    "rnn": "learning.rnn:rnn",
    "placeto": "learning.placeto:placeto",
}
SAMPLING = ("beam", "random", "hsdag", "hsdag-paper", "rnn", "placeto")
_PROOF_TOLERANCE = 2e-6  # of the cost: what the solvers' own tolerances and rounding can add up to

Reward = str | Callable[[dict[str, str]], float]


def solve(
    problem: Problem,
    method: str | Place = "auto",
    objective: str | None = None,
    seed: int = 0,
    *,
    time_limit_s: float | None = None,
    samples: int | None = None,
    reward: Reward = "simulator",
    contiguous: bool = True,
    **options: Any,
) -> Plan:
    """Find a device for each operator, and the order to run them in.

    Whichever method finds the placement, it is checked here (memory, unsupported operators, co-location,
    the order, and a pipeline's stages) and its cost is the simulator's.

    Args:
        problem: from `load`, `profile` or `generate`.
        method: auto, exact, single, heft, annealing, beam, random, hsdag, hsdag-paper, rnn or placeto; or
            your own function `place(problem, seed)`, which returns one placement as `evaluate` takes it. If
            it has a parameter named `objective`, `contiguous`, `samples` or `time_limit_s`, it is given that
            too. One named `score` is given a function from a placement or a batch to the cost in ms, which
            counts samples and, once the budget is spent, ends the search with the best of them.
        objective: sequential, makespan or throughput; by default the problem's own.
        seed: equal seeds give equal plans, unless a time limit cuts the search short.
        time_limit_s: stop by then with the best plan so far. For `exact`, and for your function if it takes
            one, it defaults to 60.
        samples: how many placements random search, a learned method or your function may score. For `beam`
            it is the width.
        reward: what those learn from: "simulator", "execution" (of a profiled model), or your own function
            from `device_of` to milliseconds.
        contiguous: for throughput, whether each device holds one stage that data passes once.
        options: the method's own, which docs/placement.md lists.

    Returns:
        The `Plan`, with its simulated cost and a lower bound on the optimum.

    Example:
        >>> from workbench import placement
        >>> problem = placement.generate(operators=12)
        >>> best = placement.solve(problem, "exact")
        >>> round(best.cost_ms, 1), best.optimal
        (11.8, True)
        >>> def fastest_device(problem, seed):
        ...     choices = problem.cost_ms.argmin(axis=1)
        ...     return {name: problem.devices[d] for name, d in zip(problem.operators, choices)}
        >>> mine = placement.solve(problem, fastest_device)
        >>> mine.method, round(mine.cost_ms, 1)
        ('fastest_device', 16.3)
    """
    objective, name = checked_objective(problem, objective), name_of(method)
    function, known, is_sampling = _looked_up(method)
    if not is_sampling and (samples is not None or reward != "simulator"):
        raise WorkbenchError(
            f"samples and reward are for {', '.join(SAMPLING)} and functions that take samples or score, "
            f"and not for {name}."
        )
    if callable(method) and reward != "simulator" and "score" not in user_method.parameters_of(method):
        raise WorkbenchError(f"A reward reaches a function through score, which {name} does not take.")
    for option in options.keys() - (options if known is None else known):
        raise unknown_name(f"option of {name}", option, [*(known or ()), "time_limit_s", "samples", "reward"])
    limit_s = math.inf if time_limit_s is None else time_limit_s
    task = Task(
        problem,
        objective,
        whole_number("seed", seed, 0),
        pipeline=objective == "throughput" and bool(contiguous),
        time_limit_s=number("time_limit_s", limit_s, positive=True, finite=False),
        samples=None if samples is None else whole_number("samples", samples, 1),
        reward=_reward(problem, objective, reward),
    )
    if problem.memory_binds and is_sampling:
        packed(replace(task, pipeline=False))  # if nothing fits, this names the operator
    return _scored(task, function(task, **options), name)


def _looked_up(method: str | Place) -> tuple[Callable[..., Found], list[str] | None, bool]:
    """The method as a function of a task, its options (None if it takes any), and whether it samples."""
    if callable(method):
        parameters = user_method.parameters_of(method)
        takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        known = None if takes_any else [name for name in parameters if name not in user_method.OFFERED]
        return partial(user_method.run, method), known, user_method.takes_samples(method)
    module, name = METHODS[one_of("method", method, METHODS)].split(":")
    function = getattr(import_module(f"workbench.placement.{module}"), name)
    return function, list(inspect.signature(function).parameters)[1:], method in SAMPLING


def evaluate(problem: Problem, device_of: Any, objective: str | None = None, order: Any = None) -> Any:
    """Check and score your own placement, a batch of them, or a plan on another problem.

    Args:
        problem: from `load`, `profile` or `generate`.
        device_of: a device's name for each operator's name; an array or tensor of N devices' numbers, in the
            order of `problem.operators`; or a `Plan`, with its objective and order. A batch is a [B, N] array
            or a list of any of those.
        objective: sequential, makespan or throughput; by default the problem's own. A throughput plan is not
            held to contiguous stages here.
        order: the operators' names or numbers, each after those that it reads; for a batch, also [B, N].
            Without one, a makespan plan runs the longest remaining path first.

    Returns:
        For one placement the `Plan`, with its simulated cost; one that cannot run raises `WorkbenchError`.
        For a batch an array of B costs in ms, which are infinite for those that cannot run.

    Example:
        >>> from workbench import placement
        >>> problem = placement.generate(operators=12)
        >>> on_gpu = placement.evaluate(problem, dict.fromkeys(problem.operators, "gpu"))
        >>> round(on_gpu.cost_ms, 1)
        17.7
        >>> round(placement.evaluate(problem.scaled({"gpu": 2}), on_gpu).cost_ms, 1)
        8.9
        >>> placement.evaluate(problem, [[0] * 12, [1] * 12]).round(1).tolist()
        [20.1, 17.7]
    """
    first = device_of[0] if isinstance(device_of, list | tuple) and device_of else device_of
    objective = checked_objective(
        problem, objective or (first.objective if isinstance(first, Plan) else None)
    )
    devices, orders, is_batch = as_batch(problem, device_of, order)
    if is_batch:
        return simulation.batch_cost_ms(problem, objective, devices, orders)
    return _scored(
        Task(problem, objective), Found(devices[0], None if orders is None else orders[0]), "given"
    )


def checked_objective(problem: Problem, objective: str | None) -> str:
    of_type("The problem", problem, Problem, "one from load or profile")
    return problem.objective if objective is None else one_of("objective", objective, OBJECTIVES)


def _reward(problem: Problem, objective: str, reward: Reward) -> Callable[[np.ndarray], float] | None:
    if callable(reward):
        return lambda device: number("A reward's time", reward(by_name(problem, device)), finite=False)
    if reward == "execution":
        return import_module("workbench.placement.runtime.reward").ExecutionReward(problem, objective)
    if reward != "simulator":
        raise unknown_name("reward", reward, ("simulator", "execution"))
    return None


def _scored(task: Task, found: Found, method: str) -> Plan:
    problem, device, order = task.problem, found.device, found.order
    if fault := simulation.fault(problem, device, order):
        raise WrongAnswerError(f"The placement cannot run: {fault}.")
    if task.pipeline and not task.is_valid(device):
        raise WrongAnswerError(
            "The placement is no pipeline of contiguous stages, since data comes back to a device that it "
            "has left; contiguous=False allows that."
        )
    if order is None:
        concurrent = task.objective == "makespan"
        order = simulation.decoded_order(problem, device) if concurrent else np.arange(len(device))
    cost_ms = simulation.cost_ms(problem, task.objective, device, order)
    bound_ms = float(max(found.bound_ms, bounds.quick_ms(problem, task.objective)))
    return Plan(
        device_of=by_name(problem, device),
        order=tuple(problem.operators[v] for v in order),
        objective=task.objective,
        cost_ms=cost_ms,
        bound_ms=cost_ms if math.isclose(bound_ms, cost_ms, rel_tol=_PROOF_TOLERANCE) else bound_ms,
        contiguous=task.pipeline,
        method=method,
        search_s=perf_counter() - task.started,
        samples=found.samples,
        history=found.history,
        measured_ms=found.measured_ms,
        problem=problem,
    )
