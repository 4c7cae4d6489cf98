"""SIMD vectors of float32 for Numba. LLVM maps 16 lanes to one AVX-512, two AVX2 or four NEON registers.

Vectors take + - * / with each other and with numbers. A `count` below the number of lanes makes a load or store
partial, which is how any channel count is served without padding.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

Vector: TypeAlias = Any

LANES = 16
HAS_AVX512 = bool(binding.get_host_cpu_features().get("avx512f")) and not numba.config.CPU_NAME

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def whole_vectors(count: int) -> int:
    """`count` rounded up to a multiple of LANES."""
    return -(-count // LANES) * LANES


class VectorType(types.Type):
    def __init__(self, lanes: int, bits: int = 32) -> None:
        self.lanes, self.element = lanes, ir.FloatType() if bits == 32 else ir.DoubleType()
        super().__init__(f"float{bits}x{lanes}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, ir.VectorType(kind.element, kind.lanes))


_VECTOR = VectorType(LANES)


def _indices(values: Any) -> ir.Constant:
    return ir.VectorType(_I32, len(values))(list(values))


def _repeat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, _I32(0))
    return builder.shuffle_vector(single, single, _indices([0] * lanes))


def _as_vectors(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    lanes = signature.return_type.lanes
    return [
        x if isinstance(kind, VectorType) else _repeat(builder, context.cast(builder, x, kind, types.float32), lanes)
        for kind, x in zip(signature.args, values, strict=True)
    ]


def _address(builder: Any, pointer: Any, index: Any, vector: ir.VectorType) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector.as_pointer())


def _call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _first_lanes(builder: Any, count: Any, lanes: int) -> Any:
    return builder.icmp_signed("<", _indices(range(lanes)), _repeat(builder, builder.trunc(count, _I32), lanes))


def _emit_load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    (pointer, index, count), vector = arguments[:3], context.get_value_type(signature.return_type)
    address, result = _address(builder, pointer, index, vector), cgutils.alloca_once(builder, vector)
    with builder.if_else(builder.icmp_signed(">=", count, _I64(vector.count)), likely=True) as (whole, partial):
        with whole:  # a branch, because masked moves are slow on some processors
            builder.store(builder.load(address, align=4), result)
        with partial:
            operands = [address, _I32(4), _first_lanes(builder, count, vector.count), vector(None)]
            builder.store(_call(builder, f"llvm.masked.load.v{vector.count}f32.p0", vector, operands), result)
    return builder.load(result)


@intrinsic
def load(_: Any, pointer: Any, index: Any, count: Any) -> Any:
    """pointer[index : index + 16], with zeros from lane `count` on."""
    return _VECTOR(pointer, types.int64, types.int64), _emit_load


@intrinsic
def load_like(_: Any, pointer: Any, index: Any, count: Any, like: Any) -> Any:
    """As `load`, with as many lanes as the vector `like`."""
    return like(pointer, types.int64, types.int64, like), _emit_load


def _store_some(builder: Any, vector: Any, address: Any, count: Any) -> None:
    lanes = vector.type.count
    if HAS_AVX512:
        operands = [vector, address, _I32(4), _first_lanes(builder, count, lanes)]
        _call(builder, f"llvm.masked.store.v{lanes}f32.p0", ir.VoidType(), operands)
        return
    spare = cgutils.alloca_once_value(builder, vector)  # AVX2's masked store is slower than this, and NEON has none
    cgutils.raw_memcpy(builder, address, spare, count, 4)


@intrinsic
def store(_: Any, pointer: Any, index: Any, count: Any, value: Any) -> Any:
    """Write the first `count` lanes of `value` from pointer[index] on. `count` may not be negative."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, index, count, vector = arguments
        address, lanes = _address(builder, pointer, index, vector.type), vector.type.count
        with builder.if_else(builder.icmp_signed(">=", count, _I64(lanes)), likely=True) as (whole, partial):
            with whole:
                builder.store(vector, address, align=4)
            with partial:
                _store_some(builder, vector, address, count)

    return types.void(pointer, types.int64, types.int64, value), emit


@intrinsic
def prefetch(_: Any, pointer: Any, index: Any) -> Any:
    """Start loading pointer[index] into the second-level cache, without waiting. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for_reading, locality, of_data = _I32(0), _I32(2), _I32(1)
        address = builder.bitcast(builder.gep(arguments[0], arguments[1:]), cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, for_reading, locality, of_data])

    return types.void(pointer, types.int64), emit


@intrinsic
def add_to_doubles(_: Any, pointer: Any, index: Any, value: Any) -> Any:
    """pointer[index : index + 16] += value, in float64."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        doubles = ir.VectorType(ir.DoubleType(), LANES)
        address = _address(builder, arguments[0], arguments[1], doubles)
        builder.store(builder.fadd(builder.load(address, align=8), builder.fpext(arguments[2], doubles)), address, 8)

    return types.void(pointer, types.int64, value), emit


@intrinsic
def widen(_: Any, vector: Any) -> Any:
    """The vector in float64, which takes + - * / with others of its kind."""
    doubles = ir.VectorType(ir.DoubleType(), LANES)
    return VectorType(LANES, 64)(vector), lambda _, builder, __, arguments: builder.fpext(arguments[0], doubles)


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """One number in all 16 lanes."""
    return _VECTOR(number), lambda *arguments: _as_vectors(*arguments)[0]


@intrinsic(prefer_literal=True)
def zero_vector(_: Any, lanes: Any) -> Any:
    """Zeros in a constant number of lanes."""
    kind = VectorType(lanes.literal_value)
    return kind(lanes), lambda context, *_: context.get_constant_null(kind)


@intrinsic
def lanes_of(_: Any, vector: Any) -> Any:
    return types.int64(vector), lambda *_: _I64(vector.lanes)


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    name = f"llvm.sqrt.v{vector.lanes}f32"
    return vector(vector), lambda _, builder, __, arguments: _call(builder, name, arguments[0].type, list(arguments))


@intrinsic
def interleave(_: Any, a: Any, b: Any) -> Any:
    """a0 b0 a1 b1 ... as two vectors."""
    order = [lane + offset for lane in range(LANES) for offset in (0, LANES)]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        halves = [builder.shuffle_vector(*arguments, _indices(half)) for half in (order[:LANES], order[LANES:])]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(_VECTOR, 2)(a, b), emit


def _selector(test: Callable[[Any, Any, Any], Any]) -> Any:
    """Makes f(x, y, yes, no): in each lane, `yes` if x and y pass the test, otherwise `no`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x, y, yes, no = _as_vectors(context, builder, signature, arguments)
        return builder.select(test(builder, x, y), yes, no)

    return intrinsic(lambda _, x, y, yes, no: (_VECTOR(x, y, yes, no), emit))


if_equal = _selector(lambda builder, x, y: builder.fcmp_ordered("==", x, y))
if_at_most = _selector(lambda builder, x, y: builder.fcmp_ordered("<=", x, y))
# For a running maximum y, in which the first of equals stays and NaN beats every number.
if_beats = _selector(
    lambda builder, x, y: builder.and_(builder.fcmp_unordered(">", x, y), builder.fcmp_ordered("==", y, y))
)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded alike wherever it is used, which the operators do not promise."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", arguments[0].type, list(arguments))

    return _VECTOR(a, b, c), emit


def _define_operator(function: Any, instruction: str) -> None:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, arguments), flags=["contract"])

    type_callable(function)(lambda _: lambda a, b: next((x for x in (a, b) if isinstance(x, VectorType)), None))
    for operands in (VectorType, VectorType), (types.Number, VectorType), (VectorType, types.Number):
        lower_builtin(function, *operands)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def at(_: Any, pointer: Any, index: Any) -> Any:
    """The pointer to pointer[index]."""
    return pointer(pointer, types.int64), lambda _, builder, __, arguments: builder.gep(arguments[0], arguments[1:])


@intrinsic
def floats_at(_: Any, address: Any) -> Any:
    """An address as a pointer to float32."""
    kind = ir.FloatType().as_pointer()
    return types.CPointer(types.float32)(address), lambda _, builder, __, arguments: builder.inttoptr(*arguments, kind)


def _stack_allocator(element: Any) -> Any:
    """Makes f(size): room for a constant number of elements, which lasts until the calling function returns."""

    def allocate(_: Any, size: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            block = cgutils.alloca_once(builder, context.get_value_type(element), size=size.literal_value)
            block.align = 64
            return block

        return types.CPointer(element)(size), emit

    return intrinsic(prefer_literal=True)(allocate)


stack_floats, stack_ints = _stack_allocator(types.float32), _stack_allocator(types.int64)
