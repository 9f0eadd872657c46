"""Samples one plant pixel in each square of the stride, for a costly model to run on. See docs/maps.md."""

import cv2
import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.windows import Window
from edge_runtime.features.plant_channels import ChannelPatch


def sample_strided_pixels(
    patch: ChannelPatch, core: Window, radius: int, stride: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (is_valid, is_sampled, sample_indices) for `core` of `patch`.

    `is_valid` marks the plant pixels that have a texture within `radius`, if the model needs one. `is_sampled` marks
    one of them in each square of `stride` pixels a side. ``sample_indices[i]`` is the index of the sampled pixel whose
    prediction valid pixel ``i`` reuses. Both are counted in row-major order.
    """
    is_valid = patch.regions[core.slices] != 0
    if len(patch.textures):
        kernel = np.ones((2 * radius + 1,) * 2, np.uint8)
        is_valid &= cv2.dilate(patch.has_texture.view(np.uint8), kernel)[core.slices] > 0
    # The (row, column) of each pixel of a square, from the nearest to its centre to the farthest.
    offsets = np.argwhere(np.ones((stride, stride), bool))
    offsets = offsets[np.argsort(np.square(offsets - stride // 2).sum(axis=1), kind="stable")]
    column_squares = (np.arange(core.shape[1]) // stride).astype(np.uint32)
    square_samples, sampled_rows = np.empty((2, -(-core.shape[1] // stride)), np.int64)
    is_sampled = np.zeros(core.shape, bool)
    sample_indices = np.empty(np.count_nonzero(is_valid) + 1, np.intp)
    _sample_squares(is_valid, stride, offsets, column_squares, square_samples, sampled_rows, is_sampled, sample_indices)
    return is_valid, is_sampled, sample_indices[:-1]


@compile_kernel
def _sample_squares(
    is_valid: np.ndarray,
    stride: int,
    offsets: np.ndarray,
    column_squares: np.ndarray,
    square_samples: np.ndarray,
    sampled_rows: np.ndarray,
    is_sampled: np.ndarray,
    sample_indices: np.ndarray,
) -> None:
    """Sample the first valid pixel among the `offsets` of each square, for one row of squares at a time.

    `column_squares` has the square of each column. `square_samples` and `sampled_rows` are work buffers with one
    element for each square in a row. `sample_indices` has a spare element, so that it is filled without a branch.
    """
    rows, columns = is_valid.shape
    sample_count = 0
    valid_index = np.uint64(0)
    for top in range(0, rows, stride):
        bottom = min(top + stride, rows)
        for square in range(len(square_samples)):
            sampled_rows[square] = -1
            for index in range(len(offsets)):
                row = top + offsets[index, 0]
                column = square * stride + offsets[index, 1]
                if row < rows and column < columns and is_valid[np.uint64(row), np.uint64(column)]:
                    sampled_rows[square] = row
                    is_sampled[row, column] = True
                    break
        for row in range(top, bottom):  # number the samples in row-major order
            for square in range(len(square_samples)):
                if sampled_rows[square] == row:
                    square_samples[square] = sample_count
                    sample_count += 1
        for row in range(top, bottom):
            line = is_valid[row]
            for column in range(columns):
                sample_indices[valid_index] = square_samples[column_squares[column]]
                valid_index += np.uint64(line[column])
