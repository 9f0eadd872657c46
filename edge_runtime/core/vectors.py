"""SIMD vectors as values inside numba code, and arithmetic on vectors of float32 and of float64.

They are LLVM's generic vectors, which it lowers to whatever the processor has: NEON, SSE, AVX. Unlike numba's own
vectoriser, they keep a sum in registers across loops, and round every sample alike wherever it is in an array.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

# Callers leave out the first argument, which numba's own annotations do not allow for.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic

FLOAT_LANE_COUNT = 32  # four AVX registers, whose instructions overlap, or eight of 128 bits
DOUBLE_LANE_COUNT = 4
_ALIGNMENT_BYTES = 128  # the largest vector, and a multiple of a cache line
_MANTISSA_BITS = 23
_EXPONENT_BIAS = 127
# Adding this rounds a float32 to an integer, and leaves that integer plus the bias in the lowest bits.
_ROUNDING_SHIFT = 1.5 * 2**_MANTISSA_BITS + _EXPONENT_BIAS
_EXPONENT_LIMITS = (-100, 128)  # the lower limit avoids slow subnormal products, and the upper one gives infinity
# The minimax polynomial of 2**x from -0.5 to 0.5, highest power first. Its relative error is under 1e-7.
_EXP2_COEFFICIENTS = (0.00132764720, 0.00967554133, 0.0555071327, 0.240221197, 0.693146967, 1.00000007)


class VectorType(types.Type):
    """The numba type of the LLVM vector `llvm_type`."""

    def __init__(self, llvm_type: ir.VectorType) -> None:
        super().__init__(name=f"Vector{llvm_type}")
        self._llvm_type = llvm_type

    @property
    def llvm_type(self) -> ir.VectorType:
        """The type of the values in LLVM."""
        return self._llvm_type


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, numba_type.llvm_type)


def allocate_aligned(count: int, dtype: type) -> np.ndarray:
    """Return `count` uninitialised values of `dtype`, aligned so that no vector of them touches an extra cache line."""
    byte_count = count * np.dtype(dtype).itemsize
    raw = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    padding = -raw.ctypes.data % _ALIGNMENT_BYTES
    return raw[padding : padding + byte_count].view(dtype)


def _emit_address(context: Any, builder: Any, signature: Any, arguments: Any, vector_type: VectorType) -> Any:
    """Emit the pointer to the vector that the first two `arguments`, an array and an index, refer to."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(data, vector_type.llvm_type.as_pointer()), [index])


def _emit_vector(builder: Any, vector_type: VectorType, elements: Sequence[Any]) -> Any:
    """Emit the vector whose lanes are `elements`."""
    vector = ir.Constant(vector_type.llvm_type, ir.Undefined)
    for lane, element in enumerate(elements):
        vector = builder.insert_element(vector, element, ir.IntType(32)(lane))
    return vector


def make_load_intrinsic(vector_type: VectorType) -> Callable[..., Any]:
    """Return ``load(array, index)``, which reads a contiguous array as a sequence of `vector_type`."""

    def load_vector(_: Any, array: Any, index: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(_emit_address(context, builder, signature, arguments, vector_type), align=1)

        return vector_type(array, index), generate_code

    return intrinsic(load_vector)


def make_broadcast_intrinsic(vector_type: VectorType, element_type: types.Type) -> Callable[..., Any]:
    """Return ``broadcast(value)``, which gives a `vector_type` with `value` in every lane."""

    def broadcast_value(_: Any, value: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return _emit_vector(builder, vector_type, [arguments[0]] * vector_type.llvm_type.count)

        return vector_type(element_type), generate_code

    return intrinsic(broadcast_value)


def make_lanewise_intrinsic(instruction: str) -> Callable[..., Any]:
    """Return an intrinsic that applies the LLVM `instruction` to each lane of two vectors of one type."""

    def define_operation(_: Any, first: Any, second: Any) -> Any:
        return first(first, first), lambda _, builder, __, arguments: getattr(builder, instruction)(*arguments)

    return intrinsic(define_operation)


@intrinsic
def store_vector(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write `value` at `index` of the contiguous `array`, which is read as a sequence of such vectors."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_address(context, builder, signature, arguments, value), align=1)

    return types.void(array, index, value), generate_code


@intrinsic
def select_greater(_: Any, first: Any, second: Any, if_greater: Any, otherwise: Any) -> Any:
    """Return `if_greater` in the lanes where the floating-point `first` exceeds `second`, and else `otherwise`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return first(first, first, first, first), generate_code


_FLOATS = VectorType(ir.VectorType(ir.FloatType(), FLOAT_LANE_COUNT))
load_floats = make_load_intrinsic(_FLOATS)
broadcast_float = make_broadcast_intrinsic(_FLOATS, types.float32)
_DOUBLES = VectorType(ir.VectorType(ir.DoubleType(), DOUBLE_LANE_COUNT))
load_doubles = make_load_intrinsic(_DOUBLES)
broadcast_double = make_broadcast_intrinsic(_DOUBLES, types.float64)


@intrinsic
def pack_doubles(_: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Return the float64 vector of four numbers."""
    signature = _DOUBLES(*[types.float64] * DOUBLE_LANE_COUNT)
    return signature, lambda _, builder, __, arguments: _emit_vector(builder, _DOUBLES, arguments)


def _overload_operator(function: Callable[..., Any], instruction: str) -> None:
    """Define the operator `function` on two floating-point vectors of one type as the LLVM `instruction`."""
    operation = make_lanewise_intrinsic(instruction)

    def apply_operation(first: Any, second: Any) -> Any:
        return operation(first, second)

    @overload(function)
    def select_implementation(first: Any, second: Any) -> Any:
        return apply_operation if isinstance(first, VectorType) and first == second else None


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


def _emit_call(builder: Any, name: str, *arguments: Any) -> Any:
    """Emit a call of the LLVM intrinsic `name` on floating-point vectors of one type."""
    vector = arguments[0].type
    function_type = ir.FunctionType(vector, [vector] * len(arguments))
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, arguments)


def _make_constant(value: float) -> ir.Constant:
    return ir.Constant(_FLOATS.llvm_type, [float(value)] * FLOAT_LANE_COUNT)


def _emit_clip(builder: Any, values: Any, comparison: str, limit: float) -> Any:
    """Emit `values`, with `limit` in each lane where ``value comparison limit`` is true. NaN is preserved."""
    limits = _make_constant(limit)
    return builder.select(builder.fcmp_ordered(comparison, values, limits), limits, values)


@intrinsic
def multiply_add(_: Any, first: Any, second: Any, addend: Any) -> Any:
    """Return ``first * second + addend``, in one instruction if the processor has it."""
    return first(first, first, first), lambda _, builder, __, arguments: _emit_call(builder, "fmuladd", *arguments)


@intrinsic
def compute_log2(_: Any, values: Any) -> Any:
    """Return the base-2 logarithm of each lane, by the C library's scalar function."""
    return _FLOATS(values), lambda _, builder, __, arguments: _emit_call(builder, "log2", *arguments)


@intrinsic
def clip_negative(_: Any, values: Any) -> Any:
    """Return `values` with 0 in each negative lane."""
    return _FLOATS(values), lambda _, builder, __, arguments: _emit_clip(builder, arguments[0], "<", 0)


@intrinsic
def compute_exp2(_: Any, exponents: Any) -> Any:
    """Return 2 to the power of each lane, to within 3e-7 of its value. The smallest result is 2**-100."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low, high = _EXPONENT_LIMITS
        clipped = _emit_clip(builder, _emit_clip(builder, arguments[0], "<", low), ">", high)
        shifted = builder.fadd(clipped, _make_constant(_ROUNDING_SHIFT))
        fractions = builder.fsub(clipped, builder.fsub(shifted, _make_constant(_ROUNDING_SHIFT)))
        polynomial = _make_constant(_EXP2_COEFFICIENTS[0])
        for coefficient in _EXP2_COEFFICIENTS[1:]:
            polynomial = _emit_call(builder, "fmuladd", polynomial, fractions, _make_constant(coefficient))
        integer_type = ir.VectorType(ir.IntType(32), FLOAT_LANE_COUNT)
        power_bits = builder.shl(
            builder.bitcast(shifted, integer_type), ir.Constant(integer_type, [_MANTISSA_BITS] * FLOAT_LANE_COUNT)
        )
        return builder.fmul(polynomial, builder.bitcast(power_bits, _FLOATS.llvm_type))

    return _FLOATS(exponents), generate_code
