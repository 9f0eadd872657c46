"""Runs of pixels, and their segments: 16 consecutive pixels that a kernel processes as one SIMD vector.

A run is covered by whole segments, so its last one may extend beyond it. Segments are stored in ascending order, so
the next run overwrites that excess. A loop therefore needs no scalar remainder, however short the runs are.
A segment may extend beyond its array too, but must start inside it.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.vectors import VectorType, intrinsic, make_broadcast_intrinsic, make_load_intrinsic
from edge_runtime.core.windows import Shape

SEGMENT_LENGTH = 16  # pixels
_SEGMENT = VectorType(ir.VectorType(ir.FloatType(), SEGMENT_LENGTH))
_INT32 = ir.IntType(32)
_PREFETCH_OPTIONS = (0, 3, 1)  # for reading, into every cache level, of data


class Runs(NamedTuple):
    """Some pixels of an image as horizontal runs, in row-major order.

    Attributes
    ----------
    rows, columns : ndarray
        The position of each run's first pixel.
    lengths : ndarray
        The number of pixels in each run.
    """

    rows: np.ndarray
    columns: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_shape(cls, shape: Shape) -> Runs:
        """Return the rows of an image of `shape`."""
        row_count, column_count = shape
        return cls(np.arange(row_count), np.zeros(row_count, np.int64), np.full(row_count, column_count))

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Runs:
        """Return the runs of true pixels in the (row, column) `mask`."""
        row_count, column_count = mask.shape
        padded = np.zeros((row_count, column_count + 2), bool)
        padded[:, 1:-1] = mask
        edges = np.flatnonzero(padded[:, 1:] != padded[:, :-1])
        rows, columns = np.divmod(edges[::2], column_count + 1)
        return cls(rows, columns, edges[1::2] - edges[::2])

    @property
    def packed_starts(self) -> np.ndarray:
        """The index of each run's first pixel among the pixels of all runs."""
        return self.lengths.cumsum() - self.lengths

    def unpack_pixels(self, pixels: np.ndarray, planes: np.ndarray, top: int) -> None:
        """Copy (plane, pixel) `pixels` to their positions in (plane, row, column) `planes`, from the row `top` on.

        Both are contiguous float32. The values that follow a run within its last segment become undefined.
        """
        starts = (top + self.rows) * planes.shape[2] + self.columns
        _copy_runs(pixels, self.packed_starts, planes.reshape(len(planes), planes[:1].size), starts, self.lengths)


@compile_kernel
def _copy_runs(
    source: np.ndarray, source_starts: np.ndarray, target: np.ndarray, target_starts: np.ndarray, lengths: np.ndarray
) -> None:
    for plane in range(len(source)):
        source_plane = source[plane]
        target_plane = target[plane]
        for run, length in enumerate(lengths):
            for x in range(0, length, SEGMENT_LENGTH):
                store_segment(target_plane, target_starts[run] + x, load_segment(source_plane, source_starts[run] + x))


def _emit_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [index])


def _emit_bounds(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> tuple[Any, Any]:
    """Emit whether the segment at `index` is wholly inside `array`, and the number of values from `index` on."""
    length = context.make_array(array_type)(context, builder, array).nitems
    is_in_bounds = builder.icmp_signed("<=", index, builder.sub(length, length.type(SEGMENT_LENGTH)))
    return is_in_bounds, builder.sub(length, index)


@intrinsic
def load_segment(_: Any, array: Any, index: Any) -> Any:
    """Return the values of the contiguous 1-D `array` from `index` on as float32, with 0 beyond its end."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector_type = ir.VectorType(context.get_data_type(array.dtype), SEGMENT_LENGTH)
        pointer = _emit_pointer(context, builder, array, *arguments)
        is_in_bounds, value_count = _emit_bounds(context, builder, array, *arguments)
        result = cgutils.alloca_once(builder, vector_type)
        with builder.if_else(is_in_bounds, likely=True) as (full_segment, partial_segment):
            with full_segment:
                builder.store(builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1), result)
            with partial_segment:
                buffer = cgutils.alloca_once(builder, vector_type, zfill=True)
                cgutils.raw_memcpy(builder, buffer, pointer, value_count, array.dtype.bitwidth // 8)
                builder.store(builder.load(buffer), result)
        vector = builder.load(result)
        if array.dtype in types.integer_domain:
            convert = builder.sitofp if array.dtype in types.signed_domain else builder.uitofp
            return convert(vector, _SEGMENT.llvm_type)
        return vector if array.dtype == types.float32 else builder.fptrunc(vector, _SEGMENT.llvm_type)

    return _SEGMENT(array, types.intp), generate_code


@intrinsic
def store_segment(_: Any, array: Any, index: Any, segment: Any) -> Any:
    """Write `segment` to the contiguous 1-D float32 `array` from `index` on, without the lanes beyond its end."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, first_index, vector = arguments
        pointer = _emit_pointer(context, builder, array, values, first_index)
        is_in_bounds, value_count = _emit_bounds(context, builder, array, values, first_index)
        with builder.if_else(is_in_bounds, likely=True) as (full_segment, partial_segment):
            with full_segment:
                builder.store(vector, builder.bitcast(pointer, vector.type.as_pointer()), align=1)
            with partial_segment:
                buffer = cgutils.alloca_once_value(builder, vector)
                cgutils.raw_memcpy(builder, pointer, buffer, value_count, array.dtype.bitwidth // 8)

    return types.void(array, types.intp, _SEGMENT), generate_code


@intrinsic
def prefetch_value(_: Any, array: Any, index: Any) -> Any:
    """Start loading `index` of the contiguous 1-D `array` into the CPU cache. An index beyond its end is harmless."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.bitcast(_emit_pointer(context, builder, array, *arguments), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [pointer.type, *[_INT32] * len(_PREFETCH_OPTIONS)])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [pointer, *map(_INT32, _PREFETCH_OPTIONS)])

    return types.void(array, types.intp), generate_code


@intrinsic
def select_equal(_: Any, first: Any, second: Any, if_equal: Any, otherwise: Any) -> Any:
    """Return the segment `if_equal` in the lanes where `first` equals `second`, and else `otherwise`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered("==", *arguments[:2]), *arguments[2:])

    return _SEGMENT(*[_SEGMENT] * 4), generate_code


# This reads an array as a sequence of whole segments, as `store_vector` writes it.
load_nth_segment = make_load_intrinsic(_SEGMENT)
broadcast_to_segment = make_broadcast_intrinsic(_SEGMENT, types.float32)
