"""Pointers and explicit vectors for Numba.

Numba's own vectoriser stores an accumulator after every sparse entry. A `Vector` stays in registers, and
LLVM maps it to whatever the processor has.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding
from llvmlite import ir
from numba import config, njit, types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = llvmlite.binding.get_host_cpu_features().flatten()
HAS_FMA256 = "+avx2" in _FEATURES and "+fma" in _FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8
LINE_FLOATS = 16  # in a cache line

_F32, _I1, _I32, _I64 = ir.FloatType(), ir.IntType(1), ir.IntType(32), ir.IntType(64)

inlined = njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_F32, vector.lanes))


def _typed(result: Any, parameters: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic's signature and code generator, from `emit(builder, *arguments)`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if result == types.void else value

    return result(*parameters), generate


def _llvm(builder: Any, name: str, result: Any, *arguments: Any, **options: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}")
    return builder.call(function, arguments, **options)


def _spread(builder: Any, scalar: Any, lanes: int) -> Any:
    vector = ir.Constant(ir.VectorType(scalar.type, lanes), None)
    first = builder.insert_element(vector, scalar, _I32(0))
    return builder.shuffle_vector(first, vector, ir.Constant(ir.VectorType(_I32, lanes), None))


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    positions = ir.Constant(ir.VectorType(_I32, lanes), list(range(lanes)))
    return builder.icmp_signed("<", positions, _spread(builder, builder.trunc(count, _I32), lanes))


def _vector_at(builder: Any, pointer: Any, offset: Any, lanes: int) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), ir.VectorType(_F32, lanes).as_pointer())


def _pointer_to(element: Any, llvm_element: Any) -> Any:
    @intrinsic
    def cast(_context: Any, address: Any) -> Any:
        pointer = llvm_element.as_pointer()
        return _typed(types.CPointer(element), (types.int64,), lambda b, value: b.inttoptr(value, pointer))

    return cast


floats = _pointer_to(types.float32, _F32)
ints = _pointer_to(types.int32, _I32)
longs = _pointer_to(types.int64, _I64)


@intrinsic
def keep_alive(_context: Any, array: Any) -> Any:
    """Numba frees an array after its last use, and a pointer into it is no use; this is one."""
    return _typed(types.void, (array,), lambda _builder, _array: None)


@intrinsic
def present(_context: Any, pointer: Any) -> Any:
    """Whether an optional operand was given; an absent one has address 0."""
    return _typed(types.boolean, (pointer,), cgutils.is_not_null)


@intrinsic
def shifted(_context: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`, where an absent operand stays absent."""
    return _typed(
        pointer,
        (pointer, types.int64),
        lambda b, base, at: b.select(cgutils.is_null(b, base), base, b.gep(base, [at])),
    )


@intrinsic
def prefetch(_context: Any, pointer: Any, offset: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(builder: Any, base: Any, at: Any) -> Any:
        return _llvm(
            builder, "prefetch.p0", ir.VoidType(), builder.gep(base, [at]), _I32(0), _I32(2), _I32(1)
        )

    return _typed(types.void, (pointer, types.int64), emit)


def _zeros_of(lanes: int) -> Any:
    @intrinsic
    def zeros(_context: Any) -> Any:
        return _typed(Vector(lanes), (), lambda _: ir.Constant(ir.VectorType(_F32, lanes), None))

    return zeros


# Zero vectors of 1, 2, 4 and 8 registers. Functions below take their width from such a `like` argument.
zeros1, zeros2, zeros4, zeros8 = (_zeros_of(registers * LANES) for registers in (1, 2, 4, 8))


@intrinsic
def lanes_of(_context: Any, like: Any) -> Any:
    return _typed(types.int64, (like,), lambda _builder, _like: _I64(like.lanes))


@intrinsic
def spread(_context: Any, scalar: Any, like: Any) -> Any:
    return _typed(like, (types.float32, like), lambda builder, value, _: _spread(builder, value, like.lanes))


@intrinsic
def load(_context: Any, pointer: Any, offset: Any, count: Any, like: Any) -> Any:
    """The first `count` lanes from memory and the others from `like`. A constant count costs no mask."""

    def emit(builder: Any, base: Any, at: Any, wanted: Any, rest: Any) -> Any:
        source, mask = _vector_at(builder, base, at, like.lanes), _first_lanes(builder, wanted, like.lanes)
        return _llvm(builder, f"masked.load.v{like.lanes}f32.p0", rest.type, source, _I32(4), mask, rest)

    return _typed(like, (pointer, types.int64, types.int64, like), emit)


@intrinsic
def store(_context: Any, pointer: Any, offset: Any, count: Any, vector: Any) -> Any:
    """Write the first `count` lanes."""

    def emit(builder: Any, base: Any, at: Any, wanted: Any, value: Any) -> Any:
        target, mask = (
            _vector_at(builder, base, at, vector.lanes),
            _first_lanes(builder, wanted, vector.lanes),
        )
        return _llvm(
            builder, f"masked.store.v{vector.lanes}f32.p0", ir.VoidType(), value, target, _I32(4), mask
        )

    return _typed(types.void, (pointer, types.int64, types.int64, vector), emit)


@intrinsic
def fma(_context: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, for vectors."""
    return _typed(
        c, (a, b, c), lambda builder, *abc: _llvm(builder, f"fmuladd.v{c.lanes}f32", abc[2].type, *abc)
    )


def _define_operator(symbol: Any, instruction: str) -> None:
    @intrinsic
    def apply(_context: Any, a: Any, b: Any) -> Any:
        return _typed(a, (a, b), lambda builder, x, y: getattr(builder, instruction)(x, y))

    @overload(symbol, strict=False)
    def _for_vectors(a: Any, b: Any) -> Any:
        return (lambda a, b: apply(a, b)) if isinstance(a, Vector) and a == b else None


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def where_greater(_context: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then if a > b else otherwise`."""
    return _typed(
        a, (a, a, a, a), lambda ir_, x, y, yes, no: ir_.select(ir_.fcmp_ordered(">", x, y), yes, no)
    )


@intrinsic
def first_of(_context: Any, count: Any, vector: Any, rest: Any) -> Any:
    """The first `count` lanes of `vector` and the others of `rest`."""
    return _typed(
        vector,
        (types.int64, vector, vector),
        lambda builder, wanted, yes, no: builder.select(_first_lanes(builder, wanted, vector.lanes), yes, no),
    )


@intrinsic
def total(_context: Any, vector: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        name = f"vector.reduce.fadd.v{vector.lanes}f32"
        return _llvm(builder, name, _F32, _F32(-0.0), value, fastmath=("reassoc",))

    return _typed(types.float32, (vector,), emit)


@intrinsic
def largest(_context: Any, vector: Any) -> Any:
    """The largest lane, of a vector without NaN."""

    def emit(builder: Any, value: Any) -> Any:
        return _llvm(builder, f"vector.reduce.fmax.v{vector.lanes}f32", _F32, value, fastmath=("nnan",))

    return _typed(types.float32, (vector,), emit)


@intrinsic
def nonzero_bits(_context: Any, vector: Any) -> Any:
    """A bit for each lane that is not zero; NaN counts. At most 64 lanes."""

    def emit(builder: Any, value: Any) -> Any:
        mask = builder.fcmp_unordered("!=", value, ir.Constant(value.type, None))
        return builder.zext(builder.bitcast(mask, ir.IntType(vector.lanes)), _I64)

    return _typed(types.int64, (vector,), emit)


@intrinsic
def lowest_bit(_context: Any, bits: Any) -> Any:
    return _typed(types.int64, (types.int64,), lambda builder, value: builder.cttz(value, _I1(0)))


def _compressed(builder: Any, vector: Any, numbers: Any, mask: Any) -> tuple[Any, Any]:
    """The masked lanes of both vectors, moved to the front."""
    if LANES == 16:
        return (
            _llvm(builder, "x86.avx512.mask.compress.v16f32", vector.type, vector, vector, mask),
            _llvm(builder, "x86.avx512.mask.compress.v16i32", numbers.type, numbers, numbers, mask),
        )
    orders = b"".join(bytes(sorted(range(8), key=lambda lane: ~bits >> lane & 1)) for bits in range(256))
    table = builder.module.globals.get("lane_orders") or cgutils.global_constant(
        builder.module, "lane_orders", cgutils.make_bytearray(orders)
    )
    rows = builder.bitcast(table, ir.VectorType(ir.IntType(8), 8).as_pointer())
    row = builder.gep(rows, [builder.zext(builder.bitcast(mask, ir.IntType(8)), _I64)])
    order = builder.zext(builder.load(row, align=1), numbers.type)
    first = _spread(builder, builder.extract_element(numbers, _I32(0)), 8)
    return _llvm(builder, "x86.avx2.permps", vector.type, vector, order), builder.add(first, order)


@intrinsic
def append_nonzeros(
    _context: Any, vector: Any, first_column: Any, columns: Any, values: Any, count: Any
) -> Any:
    """Write a register's non-zeros and their columns at `count`, and return the new count. Needs AVX2.

    It writes whole vectors, so the arrays need `LANES` spare places.
    """

    def emit(builder: Any, value: Any, first: Any, column_array: Any, value_array: Any, at: Any) -> Any:
        mask = builder.fcmp_unordered("!=", value, ir.Constant(value.type, None))
        lanes = ir.Constant(ir.VectorType(_I32, LANES), list(range(LANES)))
        numbers = builder.add(lanes, _spread(builder, builder.trunc(first, _I32), LANES))
        for packed, array in zip(
            _compressed(builder, value, numbers, mask), (value_array, column_array), strict=True
        ):
            builder.store(
                packed, builder.bitcast(builder.gep(array, [at]), packed.type.as_pointer()), align=4
            )
        return builder.add(at, builder.ctpop(builder.zext(builder.bitcast(mask, ir.IntType(LANES)), _I64)))

    return _typed(types.int64, (vector, types.int64, columns, values, types.int64), emit)


@intrinsic
def _power_of_two(_context: Any, biased: Any) -> Any:
    """2**n, from a float whose low mantissa bits hold n + 127."""

    def emit(builder: Any, value: Any) -> Any:
        bits = builder.bitcast(value, ir.VectorType(_I32, biased.lanes))
        return builder.bitcast(builder.shl(bits, _spread(builder, _I32(23), biased.lanes)), value.type)

    return _typed(biased, (biased,), emit)


_LN2_HIGH = 0.693359375  # few enough bits that its product with the exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127


@inlined
def exp(x: Any) -> Any:
    """e**x for x <= 80, to about 2 units in the last place; 0 below -80, which keeps subnormals out."""
    biased = fma(x, spread(1 / math.log(2), x), spread(_ROUNDER, x))
    exponent = biased - spread(_ROUNDER, x)
    r = fma(exponent, spread(-_LN2_LOW, x), fma(exponent, spread(-_LN2_HIGH, x), x))
    series = fma(spread(1 / 720, x), r, spread(1 / 120, x))
    series = fma(fma(fma(series, r, spread(1 / 24, x)), r, spread(1 / 6, x)), r, spread(1 / 2, x))
    series = fma(fma(series, r, spread(1, x)), r, spread(1, x))
    return where_greater(spread(-80, x), x, spread(0, x), series * _power_of_two(biased))
