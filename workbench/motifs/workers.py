"""The threads of one call, with its time limit, its progress bar and its answer to Ctrl-C."""

import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from time import perf_counter
from typing import Self, TypeVar

from tqdm import tqdm

from workbench.core.checks import whole_number
from workbench.core.machine import usable_cores
from workbench.core.progress import bar_options

T = TypeVar("T")
R = TypeVar("R")
_POLL_S = 0.1
_MOST_THREADS = 1024  # more would only exhaust the system's, and no result depends on their number


def thread_count(threads: int | None) -> int:
    asked = usable_cores() if threads is None else whole_number("threads", threads, 1, floats=True)
    return min(asked, _MOST_THREADS)


class Workers:
    """A context manager. Tasks are short or poll `must_stop`, so leaving it never waits long."""

    def __init__(self, threads: int | None = None, time_limit_s: float = math.inf, title: str = "") -> None:
        """With a `title`, a call that takes over a second shows a bar."""
        self.threads = thread_count(threads)
        self.time_limit_s = time_limit_s
        self.share_done = 0.0
        self._started = perf_counter()
        self._left = threading.Event()
        self._pool = ThreadPoolExecutor(self.threads, "motifs")
        layout = "{desc}: {percentage:5.1f}%|{bar}| {elapsed}"
        options = bar_options() | {"miniters": 0}
        self._bar = tqdm(total=1.0, desc=title, bar_format=layout, **options) if title else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._pool.shutdown(cancel_futures=True)
        if self._bar is not None:
            self._bar.close()

    @property
    def elapsed_s(self) -> float:
        return perf_counter() - self._started

    def must_stop(self) -> bool:
        return self._left.is_set() or self.elapsed_s > self.time_limit_s

    def map(self, task: Callable[[T], R], items: Iterable[T], *, until_stop: bool = False) -> list[R]:
        """Results in the order of `items`. With `until_stop`, only of those begun within the time limit."""
        waiting, lock = enumerate(items), threading.Lock()
        results: dict[int, R] = {}

        def work() -> None:
            while not (self.must_stop() if until_stop else self._left.is_set()):
                with lock:
                    numbered = next(waiting, None)
                if numbered is None:
                    return
                results[numbered[0]] = task(numbered[1])

        running = {self._pool.submit(work) for _ in range(self.threads)}
        while running:
            finished, running = wait(running, _POLL_S)
            for future in finished:
                future.result()
            if self._bar is not None:
                self._bar.update(min(self.share_done, 1.0) - self._bar.n)
        return [results[number] for number in range(len(results))]
