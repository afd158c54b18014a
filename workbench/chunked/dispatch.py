"""Running a plan's steps at once, within a budget of cores."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter

from workbench.chunked.planning import Span, Step


class CoreBudget:
    """Numbered cores that steps take and give back, first come first served, so that none starves."""

    def __init__(self, cores: int) -> None:
        self.cores = cores
        self._free = list(range(cores))
        self._turn = threading.Lock()
        self._returned = threading.Condition()

    def take(self, count: int) -> list[int]:
        with self._turn, self._returned:
            self._returned.wait_for(lambda: len(self._free) >= count)
            taken, self._free = self._free[:count], self._free[count:]
            return taken

    def give_back(self, cores: list[int]) -> None:
        with self._returned:
            self._free = sorted(self._free + cores)
            self._returned.notify_all()


def dispatch(
    steps: Sequence[Step], run: Callable[[Step], None], budget: CoreBudget, helpers: ThreadPoolExecutor
) -> list[Span]:
    """Start the steps in order, each once its cores are free. The calling thread works too.

    After a failure or an interrupt no further step starts; those under way end before it is raised.
    """
    if len(steps) == 1:
        cores, began_s = budget.take(steps[0].threads), perf_counter()
        try:
            run(steps[0])
        finally:
            budget.give_back(cores)
        return [Span(steps[0], tuple(cores), 0.0, 1e3 * (perf_counter() - began_s))]
    waiting = iter(steps)
    next_in_line = threading.Lock()
    spans: list[Span] = []
    failures: list[BaseException] = []
    began_s = perf_counter()

    def work() -> None:
        while not failures:
            cores: list[int] = []
            try:
                with next_in_line:
                    if (step := next(waiting, None)) is None:
                        return
                    cores = budget.take(step.threads)
                if not failures:
                    start_ms = 1e3 * (perf_counter() - began_s)
                    run(step)
                    spans.append(Span(step, tuple(cores), start_ms, 1e3 * (perf_counter() - began_s)))
            except BaseException as error:
                failures.append(error)
            finally:
                budget.give_back(cores)

    at_once = min(len(steps), budget.cores // min((step.threads for step in steps), default=1))
    futures = [helpers.submit(work) for _ in range(at_once - 1)]
    work()
    wait([future for future in futures if not future.cancel()])
    if failures:
        raise next((error for error in failures if not isinstance(error, Exception)), failures[0])
    return sorted(spans, key=lambda span: span.start_ms)
