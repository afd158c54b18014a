"""The best plan soonest: a proof where one is cheap, and annealing elsewhere."""

from dataclasses import replace

from workbench.placement.exact import bounds, loads, min_cut, pipeline
from workbench.placement.search.annealing import anneal_from, first_plan
from workbench.placement.search.simple import on_each_device
from workbench.placement.task import Found, Task

_PROOF_S = 5.0


def auto(task: Task) -> Found:
    """It leaves the best single device, if the model fits one, only for a gain beyond the costs' noise."""
    found = _best(task)
    single = task.best(*on_each_device(task)) if task.problem.noise else None
    if single and task.cost_ms(found) >= (1 - task.problem.noise) * task.cost_ms(single):
        return replace(single, bound_ms=found.bound_ms)
    return found


def _best(task: Task) -> Found:
    problem, found = task.problem, first_plan(task)
    if min_cut.applies(task):
        return min_cut.solve(task, found)
    if task.pipeline:
        found = pipeline.solve(task.within(min(_PROOF_S, task.remaining_s / 2)), found)
    if task.cost_ms(found) <= max(found.bound_ms, bounds.quick_ms(problem, task.objective)) * (1 + 1e-9):
        return found
    if task.objective == "sequential" and problem.cost_ms.size <= loads.QUICK_COSTS:
        found = anneal_from(task.within(task.remaining_s / 2), found)
        return loads.solve(task.within(_PROOF_S), found)
    return anneal_from(task, found)
