"""The policies that have names: our reading of the paper's three, and our own."""

import math
from collections.abc import Iterable
from fractions import Fraction
from functools import wraps
from numbers import Integral, Real
from typing import Any

from workbench.chunked.costs import CostModel
from workbench.chunked.job import Job, Policy, job_of, planned
from workbench.chunked.parts import Part
from workbench.chunked.planning import auto_plan
from workbench.core.checks import one_of, whole_number
from workbench.core.errors import WorkbenchError


def one(sizes: list[Any], cores: int, job: Job) -> list[int]:
    return [1] * len(sizes)


def equal(sizes: list[Any], cores: int, job: Job) -> list[int]:
    return [max(1, cores // len(sizes))] * len(sizes)


def proportional(sizes: list[Any], cores: int, job: Job) -> list[int]:
    if len(sizes) > cores:
        return [1] * len(sizes)
    exact = list(map(Fraction, sizes))  # so that rounding never breaks a tie
    total = sum(exact)
    shares = [cores * size / total if total else Fraction(cores, len(exact)) for size in exact]
    threads = [max(1, math.floor(share)) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda i: threads[i] - shares[i])
    for i in by_remainder[: max(0, cores - sum(threads))]:
        threads[i] += 1
    return threads


def auto(sizes: list[Any], cores: int, job: Job) -> list[tuple[list[int], int]]:
    if len(sizes) == 1 and not job.is_measured:  # a lone part is not worth a calibration
        return [([0], cores)]
    families = [[Part(i, {}, *job.shapes[i], has_batch_axis=True) for i in group] for group in job.groups]
    steps = auto_plan(families, job.costs, cores)
    return [([part.index for part in step.parts], step.threads) for step in steps]


PAPER_POLICIES: dict[str, Policy] = {"proportional": proportional, "one": one, "equal": equal}
POLICIES: dict[str, Policy] = {"auto": auto, **PAPER_POLICIES}


def checked_policy(policy: str | Policy) -> Policy:
    return policy if callable(policy) else POLICIES[one_of("policy", policy, POLICIES)]


def at_most(policy: Policy, parts: int) -> Policy:
    """The policy, with its larger batches cut into pieces of that many parts."""

    @wraps(policy)
    def limited(sizes: list[Any], cores: int, job: Job) -> list[tuple[list[int], int]]:
        return [
            ([part.index for part in step.parts[start : start + parts]], step.threads)
            for step in planned(policy, job, cores)[0]
            for start in range(0, len(step.parts), parts)
        ]

    return limited


def allocate(sizes: Iterable[float], cores: int, policy: str | Policy = "proportional") -> list[int]:
    """A thread count for each part, by our reading of the rules in Kogan (arXiv 2301.05099).

    With C cores and k parts, "one" gives each part 1 thread and "equal" gives each max(1, C // k).
    "proportional" gives part i max(1, floor(q_i)), where q_i = C * s_i / sum(s), then hands the cores left
    over to the largest remainders, the lower index first. The floor of 1 can lift the sum above C.
    With more parts than cores, all three give 1 each.

    Args:
        sizes: each part's size s_i, such as its number of tokens.
        cores: how many there are to share out.
        policy: "proportional", "one", "equal", or your own `policy(sizes, cores, job)`; see `Job`. With no
            model to measure, its job has one group, and a batch takes its padded size over its threads.

    Returns:
        For each part, the threads of the run that holds it.

    Example:
        >>> from workbench import chunked
        >>> chunked.allocate([16, 64, 256], cores=16)
        [1, 3, 12]
    """
    cores = whole_number("cores", cores, 1)
    if not callable(policy):
        policy = PAPER_POLICIES[one_of("allocation policy", policy, PAPER_POLICIES)]
    perfect_scaling = CostModel({threads: (0.0, 1 / threads, 0.0) for threads in (1, cores)})
    steps, _ = planned(policy, job_of(_checked_sizes(sizes), perfect_scaling), cores)
    threads = {part.index: step.threads for step in steps for part in step.parts}
    return [threads[index] for index in sorted(threads)]


def _checked_sizes(sizes: Iterable[float]) -> list[float]:
    if not isinstance(sizes, Iterable):
        raise WorkbenchError(f"sizes must be a list of numbers, not {sizes!r}.")
    checked: list[float] = []
    for index, size in enumerate(sizes):
        if not isinstance(size, Real) or not 0 <= float(size) < math.inf:
            raise WorkbenchError(f"Part {index} has size {size!r}; a size is a finite number, 0 or more.")
        checked.append(int(size) if isinstance(size, Integral) else float(size))
    return checked
