"""Running a kernel on torch's number of threads."""

import inspect
import os
import struct
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workbench.core.compiling import cached_cfunc, cached_njit
from workbench.gnn.kernels.simd import inlined, longs

_MOST_ARGUMENTS = 22
_SERIAL_BELOW_OPERATIONS = 60_000  # waking a second thread costs about as much

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True  # GNU OpenMP's threads do not survive a fork, and Numba ends a child that asks for them


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@intrinsic
def _call(_context: Any, address: Any, team: Any, member: Any, arguments: Any) -> Any:
    """Call a C function. It may take fewer arguments than are passed, as in C the caller clears them."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        places = (builder.gep(values[3], [ir.IntType(64)(i)]) for i in range(_MOST_ARGUMENTS))
        passed = [*values[1:3], *map(builder.load, places)]
        function_type = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(passed))
        builder.call(builder.inttoptr(values[0], function_type.as_pointer()), passed)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64, arguments), generate


@intrinsic
def next_ticket(_context: Any, team: Any) -> Any:
    """0, 1, 2, ..., each to one member: dynamic scheduling, so a slow core holds nobody up."""

    def generate(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        counter = builder.inttoptr(values[0], ir.IntType(64).as_pointer())
        return builder.atomic_rmw("add", counter, ir.IntType(64)(1), "monotonic")

    return types.int64(types.int64), generate


@inlined
def team_size(team: int) -> int:
    return longs(team)[1]


@inlined
def own_share(team: int, member: int, count: int) -> tuple[int, int]:
    """A fixed share of `count` items, for sums whose rounding must not depend on timing."""
    return count * member // team_size(team), count * (member + 1) // team_size(team)


@numba.njit(nogil=True)
def _run_member(address: int, team: np.ndarray, member: int, arguments: np.ndarray) -> None:
    _call(address, team.ctypes.data, member, longs(arguments.ctypes.data))


@cached_njit(nogil=True)
def _run_serially(address: int, members: int, packed: bytes) -> int:
    team, arguments = np.array([0, members]), np.frombuffer(packed, np.int64)
    for member in range(members):
        _run_member(address, team, member, arguments)
    return team[0]


@cached_njit(nogil=True, parallel=True)
def _run_threaded(address: int, members: int, packed: bytes) -> int:
    team, arguments = np.array([0, members]), np.frombuffer(packed, np.int64)
    for member in numba.prange(members):
        _run_member(address, team, member, arguments)
    return team[0]


@cache
def _thread_pool_guard() -> AbstractContextManager[Any]:
    threads = torch.get_num_threads()
    numba.get_num_threads()  # starts the pool, which resets the OpenMP thread count that torch shares
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    # Numba's last-resort pool aborts the process if two threads enter it.
    return threading.Lock() if numba.threading_layer() == "workqueue" else nullcontext()


def members_for(operations: int) -> int:
    """How many threads a job of this many multiply-adds deserves."""
    if operations < _SERIAL_BELOW_OPERATIONS:
        return 1
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


class Kernel:
    """A function `(team, member, *integers)` that each thread of a team runs once.

    Call it as `kernel(members, *arguments)`. A tensor arrives as its address and None as 0, and the call
    returns the number of tickets drawn. All kernels share one parallel loop, because Numba takes seconds
    to compile each such loop.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._arity = len(inspect.signature(function).parameters) - 2
        self._pack = packer(self._arity)
        signature = types.void(*[types.int64] * (self._arity + 2))
        self._callback = cached_cfunc(function, signature, error_model="numpy")

    @cached_property
    def _address(self) -> int:
        self._callback.compile()
        return self._callback.address

    def __call__(self, members: int, *arguments: Any) -> int:
        packed = self._pack(*[0 if a is None else a if type(a) is int else a.data_ptr() for a in arguments])
        return launch(self._address, members, packed)


def launch(address: int, members: int, packed: bytes) -> int:
    """Run the machine code at `address` on a team. `packed` comes from a `packer`."""
    if members == 1 or _forked:
        return _run_serially(address, members, packed)
    with _thread_pool_guard():
        if members == numba.config.NUMBA_NUM_THREADS:
            return _run_threaded(address, members, packed)
        users_threads = numba.get_num_threads()
        numba.set_num_threads(members)  # else the whole pool would wake, most of it for nothing
        try:
            return _run_threaded(address, members, packed)
        finally:
            numba.set_num_threads(users_threads)


def packer(arity: int) -> Callable[..., bytes]:
    """Numba takes longer to unbox a tuple than a small kernel runs, so arguments travel as bytes."""
    return struct.Struct(f"{arity}q{8 * (_MOST_ARGUMENTS - arity)}x").pack
