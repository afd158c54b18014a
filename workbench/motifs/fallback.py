"""When `estimate` counts exactly: so that it is never much slower than `count`, and often far faster."""

import math

from workbench.motifs.exact import count_exactly, search_exactly
from workbench.motifs.problem import Problem
from workbench.motifs.sampling import STEPS_PER_SECOND
from workbench.motifs.workers import Workers

_PROBE_STRIDE = 61
_STAKE = 0.1  # of the exact count's work: what may be lost in finding out whether sampling is cheaper
_DEARER = 2  # a step of sampling, which reads at random, than one of counting; measured at 1.4 to 3.6
_PATIENCE = 0.75  # of the time limit on one thread: the most work that an exact count is begun with
_OVERRUN = 4  # of the work that the probe foretold, after which the count is given up


class ExactFallback:
    """Each question counts exactly if the answer is yes, and leaves the result in `matches`."""

    def __init__(self, problem: Problem, workers: Workers, is_allowed: bool) -> None:
        self.matches: int | None = None
        self._problem, self._workers, self._is_allowed = problem, workers, is_allowed
        self._exact_steps, self._probed_steps = math.inf, 0.0

    def beats_trying(self, steps: float) -> bool:
        """Whether it is too much to stake these steps on sampling."""
        return self.beats(steps / _STAKE)

    def beats_tuning(self, tuning_steps: float, job_steps: float) -> bool:
        """Whether it beats the best tree so far, and trying another would stake too much."""
        return self.beats(min(job_steps, tuning_steps / _STAKE))

    def beats(self, steps: float) -> bool:
        """Whether counting beats so many steps of sampling. A probe from a spread of first edges tells."""
        problem, workers = self._problem, self._workers
        if not self._is_allowed:
            return False
        steps = min(_DEARER * steps, _PATIENCE * workers.time_limit_s * STEPS_PER_SECOND)
        if math.isinf(self._exact_steps) and steps > self._probed_steps:
            self._probed_steps, spread = 2 * steps, range(0, problem.edges, _PROBE_STRIDE)
            found, taken = search_exactly(problem, workers, "trees", spread, 2 * steps / _PROBE_STRIDE)
            self._exact_steps = math.inf if found is None else taken * _PROBE_STRIDE
        if self._exact_steps <= steps:
            self.matches = count_exactly(problem, workers, most_steps=_OVERRUN * steps)
            self._is_allowed = False
        return self.matches is not None
