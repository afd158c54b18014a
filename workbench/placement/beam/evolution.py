"""Training a guide by evolution strategies (Salimans et al., arXiv 1703.03864), on the beam's own result."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from workbench.core.progress import progress
from workbench.placement.beam.guide import Guide
from workbench.placement.beam.outlook import Outlook, outlook_of
from workbench.placement.beam.searching import best_schedule
from workbench.placement.generator import variant_of
from workbench.placement.problem import Problem

_WIDTH = 32  # narrower than in use, for speed
_PAIRS = 8  # of opposite changes to the parameters, in each step
_SPREAD = 0.1
_RATE = 0.03
_MOST_CHANGE = 0.03  # of the makespan, so that one failure does not steer a step


def train_guide(problems: Sequence[Problem], steps: int, seed: int, network: bool = True) -> Guide:
    """Each step draws a new variant of a problem. Larger problems are drawn more often."""
    rng = np.random.default_rng(seed)
    parameters = Guide.untrained(rng, network).parameters
    sizes = np.array([len(problem.operators) for problem in problems]) ** 0.5
    mean = parameters.copy()
    for step in progress(range(steps), "training a guide"):
        problem = variant_of(problems[rng.choice(len(problems), p=sizes / sizes.sum())], rng)
        cost = partial(_log_makespan, problem, outlook_of(problem))
        changes = rng.standard_normal((_PAIRS, len(parameters)))
        slopes = [cost(parameters + _SPREAD * each) - cost(parameters - _SPREAD * each) for each in changes]
        shares = np.nan_to_num(np.array(slopes) / _MOST_CHANGE).clip(-1, 1)
        parameters = parameters - _RATE * (1 - 0.7 * step / steps) * shares @ changes
        mean += (parameters - mean) / max(1, step - steps // 2)  # over the second half, against the noise
    return Guide(mean.round(4))


def _log_makespan(problem: Problem, outlook: Outlook, parameters: np.ndarray) -> float:
    best = best_schedule(problem, outlook, Guide(parameters), _WIDTH)
    return math.inf if best is None else math.log(best[1].max() + 1e-12)
