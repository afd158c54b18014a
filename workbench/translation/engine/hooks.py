"""The engines' side of a design of one's own: compiled code calls Python through `sim.callback`."""

import ctypes
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types

from workbench.translation.engine.compiling import compiled, rarely_called
from workbench.translation.engine.state import NONE, State
from workbench.translation.requests import BATCH_BITS

# A bit of `sim.hooks` for each method that the design has. WRONG reports a lookup's wrong answer.
LOOKUP, MISS, FILL, EVICT, FAULT, INVALIDATE, WRONG = (1 << bit for bit in range(7))
_WORDS = 8  # hook, gpu, key, mapping or holders, cycle, request, its allocation and write bit, kernel
Callback = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * _WORDS)


def _call_address(address: int, *words: int) -> int:
    return Callback(address)(*map(int, words))


@extending.type_callable(_call_address)
def _type_call_address(_context: Any) -> Any:
    def typer(address: Any, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any) -> Any:
        return types.int64(*[types.int64] * (1 + _WORDS))

    return typer


@extending.lower_builtin(_call_address, *[types.int64] * (1 + _WORDS))
def _compile_call_address(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
    address, *words = arguments
    function = ir.FunctionType(address.type, [address.type] * _WORDS)
    return builder.call(builder.inttoptr(address, function.as_pointer()), words)


@rarely_called
def call(sim: State, hook: int, gpu: int, key: int, value: int, request: int) -> int:
    facts = kernel = 0
    if request != NONE:
        facts = int(np.int64(sim.requests[request].allocation) << 1 | sim.requests[request].write)
        kernel = sim.streams[request >> BATCH_BITS].kernel
    return _call_address(sim.callback, hook, gpu, key, value, sim.run.now, request, facts, kernel)


@compiled
def next_wish(sim: State) -> int:
    """The position of the first walk that the design has asked for and not yet been given."""
    position = sim.run.granted
    sim.run.granted += 1
    if sim.run.granted == sim.run.wished:
        sim.run.granted = sim.run.wished = 0
    return position
