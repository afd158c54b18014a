"""`train`: a policy for problems that it has not seen."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from workbench.core.checks import one_of, whole_number
from workbench.core.errors import WorkbenchError
from workbench.placement.beam.evolution import train_guide
from workbench.placement.beam.guide import Guide
from workbench.placement.beam.searching import check_fits
from workbench.placement.problem import Problem
from workbench.placement.solving import checked_objective

if TYPE_CHECKING:
    from workbench.placement.learning.policy import Policy


def train(
    problems: Iterable[Problem],
    objective: str | None = None,
    seed: int = 0,
    *,
    steps: int = 1500,
    method: str = "hsdag",
) -> "Policy | Guide":
    """Train a policy on these problems, and on copies with other device and link speeds.

    Apply the result with `solve(problem, method, policy=policy)`. HSDAG's fits any problem with as many
    devices. The beam's fits any number of devices, and one is shipped, so `beam` works without training.

    Args:
        problems: one or more, with the same number of devices.
        objective: sequential, makespan or throughput; by default the problems' own. `beam` needs makespan.
        seed: for the weights and the samples.
        steps: for hsdag, of REINFORCE, each on 16 placements of 6 problems; for beam, of evolution
            strategies, each on 16 searches of one problem.
        method: hsdag or beam.

    Returns:
        The policy. `policy.save(path)` writes it as JSON, and `solve` also takes that path.

    Example:
        >>> from workbench import placement
        >>> policy = placement.train([placement.generate(12, seed=seed) for seed in (0, 1)], steps=3)
        >>> policy
        Policy(makespan on 2 devices)
        >>> placement.solve(placement.generate(20, seed=2), "hsdag", policy=policy).samples
        100
    """
    listed = list(problems) if isinstance(problems, Iterable) else [problems]
    objectives = {checked_objective(problem, objective) for problem in listed}
    if len(objectives) != 1 or len({len(problem.devices) for problem in listed}) != 1:
        raise WorkbenchError(
            "train needs one or more problems with the same objective and number of devices."
        )
    objective, steps, seed = objectives.pop(), whole_number("steps", steps, 1), whole_number("seed", seed, 0)
    if one_of("method", method, ("hsdag", "beam")) == "beam":
        check_fits(listed[0], objective)
        return train_guide(listed, steps, seed)
    from workbench.placement.learning.improved import train_policy

    return train_policy(listed, objective, steps, seed)
