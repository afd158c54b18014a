"""Memory for what the kernels write.

The C allocator hands large blocks back to the system, so each call would fault its output in page by
page, which can take longer than computing it. A buffer comes back here once no tensor uses it.
"""

import math
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

MOST_IDLE_BYTES = 512 * 2**20
_ALIGNMENT_FLOATS = 16
_ANY_FLOATS = torch.from_numpy(np.empty(0, np.float32))

_pooled_from_floats: float = 2**17
_idle: list[np.ndarray] = []  # the most recently used last
_lock = threading.Lock()


@contextmanager
def without_pool() -> Iterator[None]:
    """To measure what the pool is worth. It acts on every thread."""
    global _pooled_from_floats
    usual, _pooled_from_floats = _pooled_from_floats, math.inf
    try:
        yield
    finally:
        _pooled_from_floats = usual


def _give_back(buffer: np.ndarray) -> None:
    # Never wait: the garbage collector may call this in a thread that holds the lock.
    if buffer.nbytes <= MOST_IDLE_BYTES and _lock.acquire(blocking=False):
        try:
            _idle.append(buffer)
            idle_bytes = sum(kept.nbytes for kept in _idle)
            while idle_bytes > MOST_IDLE_BYTES or len(_idle) > 32:
                idle_bytes -= _idle.pop(0).nbytes
        finally:
            _lock.release()


def _take(floats: int) -> np.ndarray:
    if _lock.acquire(blocking=False):
        try:
            for place in reversed(range(len(_idle))):
                if floats <= len(_idle[place]) <= 1.25 * floats:
                    return _idle.pop(place)
        finally:
            _lock.release()
    raw = np.empty(floats + _ALIGNMENT_FLOATS, np.float32)  # NumPy asks for huge pages
    start = -raw.ctypes.data // 4 % _ALIGNMENT_FLOATS
    return raw[start : start + floats]


def new_floats(*shape: int) -> torch.Tensor:
    """An uninitialised float32 tensor."""
    floats = math.prod(shape)
    if floats < _pooled_from_floats:
        return _ANY_FLOATS.new_empty(shape)
    buffer = _take(floats)
    lent = np.ndarray(shape, np.float32, buffer)  # lives exactly as long as the tensor's storage
    weakref.finalize(lent, _give_back, buffer).atexit = False
    return torch.from_numpy(lent)
