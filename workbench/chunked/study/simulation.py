"""What each method would take on more cores than this machine has. Nothing here is a measurement."""

from collections.abc import Sequence

from workbench.chunked.allocation import allocate
from workbench.chunked.costs import CostModel, thread_ladder
from workbench.chunked.parts import Part
from workbench.chunked.planning import auto_plan, paper_plan, simulate
from workbench.chunked.study.strategies import AUTO, FIXED_RIVALS, batches_of


def extrapolated(measured: CostModel, thread_counts: Sequence[int]) -> CostModel:
    """Amdahl's law for each term of the cost, through one thread and the most that were measured.

    It knows nothing of memory bandwidth or of the cost of waking many threads.
    """
    most = max(measured.coefficients)
    terms = []
    for alone, shared in zip(measured.coefficients[1], measured.coefficients[most], strict=True):
        divisible = min(alone, max(0.0, (alone - shared) * most / (most - 1))) if most > 1 else 0.0
        terms.append((alone - divisible, divisible))
    coefficients = {}
    for threads in thread_counts:
        fixed, linear, quadratic = (serial + divisible / threads for serial, divisible in terms)
        coefficients[threads] = (fixed, linear, quadratic)
    return CostModel(coefficients)


def simulated_ms(method: str, lengths: Sequence[int], cores: int, measured: CostModel) -> float:
    """The time of one of `sequence_methods`, from a cost model whose widths are in tokens."""
    costs = extrapolated(measured, range(1, cores + 1))
    if method in FIXED_RIVALS:
        batches = batches_of(method, lengths)
        return sum(costs.time_ms(cores, len(batch), max(lengths[i] for i in batch)) for batch in batches)
    parts = [Part(index, {}, 1, length, has_batch_axis=True) for index, length in enumerate(lengths)]
    policy = method.removeprefix("prun ")
    if method == AUTO:
        family = sorted(parts, key=lambda part: -part.width)
        steps = auto_plan([family], extrapolated(measured, thread_ladder(cores)), cores)
    elif len(parts) > cores:
        steps = paper_plan(parts, cores, policy)[0]
    else:
        threads = allocate(lengths, cores, policy)
        return _all_at_once_ms([(costs.time_ms(n, 1, lengths[i]), n) for i, n in enumerate(threads)], cores)
    return max(span.end_ms for span in simulate(steps, costs, cores))


def _all_at_once_ms(jobs: list[tuple[float, int]], cores: int) -> float:
    """(time, threads) jobs that start together, all slowed alike while their threads outnumber the cores."""
    elapsed_ms, done_ms, running = 0.0, 0.0, sum(threads for _, threads in jobs)
    for time_ms, threads in sorted(jobs):
        elapsed_ms += (time_ms - done_ms) * max(1.0, running / cores)
        done_ms, running = time_ms, running - threads
    return elapsed_ms
