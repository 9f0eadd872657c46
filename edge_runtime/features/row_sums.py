"""Sums of image rows, from which moving windows are built."""

import numpy as np

from edge_runtime.core.jit import compile_inner_kernel

_VECTOR_LENGTH = 32  # a multiple of the number of pixels in one iteration of a vectorised loop


@compile_inner_kernel
def sum_row_segments(values: np.ndarray, starts: np.ndarray, sums: np.ndarray) -> None:
    """Fill `sums` with the element-wise sum of the segments of `values` that begin at `starts`.

    Each pass over `sums` adds four segments, ``a`` to ``d``. The order of the additions is fixed, so the rounding is
    too.
    """
    first = values[starts[0] :]
    summed_count = 1
    if len(starts) >= 4:
        b = values[starts[1] :]
        c = values[starts[2] :]
        d = values[starts[3] :]
        summed_count = 4
        for x in range(len(sums)):
            sums[x] = (first[x] + b[x]) + (c[x] + d[x])
    else:
        for x in range(len(sums)):
            sums[x] = first[x]
    while summed_count + 4 <= len(starts):
        a = values[starts[summed_count] :]
        b = values[starts[summed_count + 1] :]
        c = values[starts[summed_count + 2] :]
        d = values[starts[summed_count + 3] :]
        summed_count += 4
        for x in range(len(sums)):
            sums[x] += (a[x] + b[x]) + (c[x] + d[x])
    if summed_count + 2 <= len(starts):
        a = values[starts[summed_count] :]
        b = values[starts[summed_count + 1] :]
        summed_count += 2
        for x in range(len(sums)):
            sums[x] = (sums[x] + a[x]) + b[x]
    if summed_count < len(starts):
        a = values[starts[summed_count] :]
        for x in range(len(sums)):
            sums[x] += a[x]


def pad_to_vector_length(length: int) -> int:
    """Round `length` up to a multiple of `_VECTOR_LENGTH`.

    The scalar remainder of a vectorised loop takes as long as about a hundred vectorised pixels.
    """
    return (length + _VECTOR_LENGTH - 1) // _VECTOR_LENGTH * _VECTOR_LENGTH
