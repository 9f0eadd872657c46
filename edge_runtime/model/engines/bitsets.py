"""Sets of 1,024 pixels as vectors inside numba code. numba does not vectorise loops as short as one set."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from edge_runtime.core.jit import compile_inner_kernel
from edge_runtime.core.vectors import (
    VectorType,
    allocate_aligned,
    intrinsic,
    make_broadcast_intrinsic,
    make_lanewise_intrinsic,
    make_load_intrinsic,
    store_vector,
)

BITSET_WORDS = 16
BITSET_BYTES = 8 * BITSET_WORDS
BITSET_BITS = 8 * BITSET_BYTES
_BITSET = VectorType(ir.VectorType(ir.IntType(64), BITSET_WORDS))

load_bitset = make_load_intrinsic(_BITSET)
store_bitset = store_vector
broadcast_word = make_broadcast_intrinsic(_BITSET, types.int64)
bitwise_and = make_lanewise_intrinsic("and_")
bitwise_or = make_lanewise_intrinsic("or_")
bitwise_xor = make_lanewise_intrinsic("xor")
shift_left = make_lanewise_intrinsic("shl")
shift_right = make_lanewise_intrinsic("lshr")


def allocate_bitsets(count: int) -> np.ndarray:
    """Return uninitialised bytes for `count` bitsets."""
    return allocate_aligned(count * BITSET_BYTES, np.uint8)


@intrinsic
def has_any_bit(_: Any, value: Any) -> Any:
    """Return 1 if any bit of `value` is set, otherwise 0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide_integer = ir.IntType(BITSET_BITS)
        return builder.zext(
            builder.icmp_unsigned("!=", builder.bitcast(arguments[0], wide_integer), wide_integer(0)), ir.IntType(64)
        )

    return types.uint64(value), generate_code


@compile_inner_kernel
def _swap_bits(first: Any, second: Any, distance: int, mask: int) -> tuple[Any, Any]:
    """Exchange the bits of `second` under `mask` with the bits of `first` that are `distance` positions higher."""
    difference = bitwise_and(bitwise_xor(shift_right(first, broadcast_word(distance)), second), broadcast_word(mask))
    return bitwise_xor(first, shift_left(difference, broadcast_word(distance))), bitwise_xor(second, difference)


@compile_inner_kernel
def transpose_planes(planes: np.ndarray, first_plane: int) -> None:
    """Turn the eight bit planes from `first_plane` into one byte per pixel, or such bytes into bit planes."""
    for start in (first_plane, first_plane + 4):
        a, b = _swap_bits(load_bitset(planes, start), load_bitset(planes, start + 1), 1, 0x5555555555555555)
        c, d = _swap_bits(load_bitset(planes, start + 2), load_bitset(planes, start + 3), 1, 0x5555555555555555)
        a, c = _swap_bits(a, c, 2, 0x3333333333333333)
        b, d = _swap_bits(b, d, 2, 0x3333333333333333)
        store_bitset(planes, start, a)
        store_bitset(planes, start + 1, b)
        store_bitset(planes, start + 2, c)
        store_bitset(planes, start + 3, d)
    for start in range(first_plane, first_plane + 4):
        a, b = _swap_bits(load_bitset(planes, start), load_bitset(planes, start + 4), 4, 0x0F0F0F0F0F0F0F0F)
        store_bitset(planes, start, a)
        store_bitset(planes, start + 4, b)
