"""ONNX Runtime sessions by thread count. A session's pool is fixed, so each count needs its own."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

MAX_WIDE_SESSIONS = 32
_POOLED_THREADS_PER_CORE = 8  # idle ones sleep, but each holds a stack and counts against the process's limit


class SessionPool:
    """One session that all 1-thread runs share, and a bounded set of wider ones, lent to a run at a time."""

    def __init__(self, open_session: Callable[[int], Any], cores: int) -> None:
        self._open = open_session
        self._most_threads = _POOLED_THREADS_PER_CORE * cores
        self.single = open_session(1)
        self._idle: list[tuple[int, Any]] = []  # least recently used first
        self._widths: list[int] = []  # of every wide session, idle or lent
        self._changed = threading.Condition()

    @contextmanager
    def borrow(self, threads: int) -> Iterator[Any]:
        if threads == 1:
            yield self.single
            return
        session = self._take_idle_or_make_room(threads)
        try:
            session = session or self._open(threads)
            yield session
        finally:
            with self._changed:
                if session is None:
                    self._widths.remove(threads)
                else:
                    self._idle.append((threads, session))
                self._changed.notify_all()

    def _take_idle_or_make_room(self, threads: int) -> Any:
        with self._changed:
            while True:
                for position in reversed(range(len(self._idle))):
                    if self._idle[position][0] == threads:
                        return self._idle.pop(position)[1]
                has_room = sum(self._widths) + threads <= self._most_threads
                if has_room and len(self._widths) < MAX_WIDE_SESSIONS:
                    self._widths.append(threads)
                    return None
                if self._idle:
                    self._widths.remove(self._idle.pop(0)[0])
                else:
                    self._changed.wait()
