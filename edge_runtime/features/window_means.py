"""Means of plant pixels over a moving window."""

from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.core.windows import Window
from edge_runtime.features.row_sums import pad_to_vector_length, sum_row_segments


class _PixelList(NamedTuple):
    """Some of the selected pixels, in row-major order.

    Those of row ``top + i`` are from ``row_starts[i]`` to ``row_starts[i + 1]`` in `columns` and `output_indices`. An
    output index is the pixel's index among all selected pixels.
    """

    top: int
    row_starts: np.ndarray
    columns: np.ndarray
    output_indices: np.ndarray


def fill_window_means(
    channels: np.ndarray,
    is_valid: np.ndarray,
    regions: np.ndarray,
    core: Window,
    radius: int,
    means: np.ndarray,
    row_indices: np.ndarray,
    is_selected: np.ndarray,
) -> None:
    """Compute each channel's mean over a square window around each selected pixel.

    A mean includes only the valid pixels of the centre pixel's own region, so it never spans two leaves. It is NaN
    where there are none.

    Parameters
    ----------
    channels : ndarray
        float32 (channel, row, column).
    is_valid : ndarray of bool
        (row, column): the pixels that may contribute to a mean.
    regions : ndarray
        (row, column): a plant mask, or positive region labels with 0 for the background.
    core : Window
        The part of the arrays for which means are computed.
    radius : int
        The radius of the window, in pixels.
    means : ndarray
        The output table, with a column for each selected pixel in row-major order.
    row_indices : ndarray
        The row of `means` for each channel.
    is_selected : ndarray of bool
        The pixels of `core` that get a mean.
    """
    if not means.size or not len(row_indices):
        return
    labels = (
        [True] if regions.dtype == bool else np.flatnonzero(np.bincount(regions[core.slices][is_selected])).tolist()
    )
    for label in labels:
        is_member = regions == label
        pixels = _list_pixels(np.ascontiguousarray(is_member[core.slices]), is_selected, core, means.shape[1])
        if radius == 0 and is_valid[core.slices].all():
            _copy_pixels(channels, *pixels, means, row_indices)
        else:
            _fill_box_means(channels, is_member & is_valid, pixels, radius, means, row_indices)


def _list_pixels(is_member: np.ndarray, is_selected: np.ndarray, core: Window, selected_count: int) -> _PixelList:
    """Return the selected pixels of `is_member`. Both masks cover `core`."""
    row_starts = np.empty(len(is_member) + 1, np.int64)
    columns, output_indices = np.empty((2, selected_count + 1), np.uint32)
    _fill_pixel_list(is_member, np.ascontiguousarray(is_selected), core.left, row_starts, columns, output_indices)
    return _PixelList(core.top, row_starts, columns[: row_starts[-1]], output_indices[: row_starts[-1]])


@compile_kernel
def _fill_pixel_list(
    is_member: np.ndarray,
    is_selected: np.ndarray,
    left: int,
    row_starts: np.ndarray,
    columns: np.ndarray,
    output_indices: np.ndarray,
) -> None:
    """Fill the arrays of a `_PixelList`. To avoid a branch, every pixel is written, and the next one may replace it."""
    count = np.uint64(0)
    output_index = np.uint64(0)
    for row in range(len(is_member)):
        row_starts[row] = count
        for x in range(is_member.shape[1]):
            columns[count] = left + x
            output_indices[count] = output_index
            count += np.uint64(is_member[row, x] & is_selected[row, x])
            output_index += np.uint64(is_selected[row, x])
    row_starts[len(is_member)] = count


@compile_kernel
def _copy_pixels(
    channels: np.ndarray,
    top: int,
    row_starts: np.ndarray,
    columns: np.ndarray,
    output_indices: np.ndarray,
    means: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """Copy the pixels of a `_PixelList` to `means`, for a window of one pixel."""
    for plane in range(len(channels)):
        target = means[row_indices[plane]]
        for row in range(len(row_starts) - 1):
            source = channels[plane, top + row]
            for i in range(np.uint64(row_starts[row]), np.uint64(row_starts[row + 1])):
                target[output_indices[i]] = source[columns[i]]


def _fill_box_means(
    channels: np.ndarray,
    is_valid: np.ndarray,
    pixels: _PixelList,
    radius: int,
    means: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """Allocate the kernel's buffers, and fill `means` for `pixels`.

    Each sum adds the same terms in the same order wherever its window starts. Running sums would round differently.
    """
    window_size = 2 * radius + 1
    if not len(pixels.columns):
        return
    left = int(pixels.columns.min()) - radius
    right = int(pixels.columns.max()) + 1 + radius
    width = pad_to_vector_length(right - left)
    # A window's side is divided into groups of four pixels, followed by single pixels.
    offsets = np.concatenate((np.arange(0, window_size - 3, 4), np.arange(window_size - window_size % 4, window_size)))
    is_group = np.arange(len(offsets)) < window_size // 4
    reciprocal_counts = np.empty(len(pixels.columns), np.float32)
    ones = np.ones(is_valid.shape[1], np.float32)
    lines = np.zeros((2 * window_size + 4, width), np.float32)
    starts = np.empty((2, window_size + 4), np.int64)
    _compute_pixel_means(
        channels,
        is_valid,
        tuple(pixels._replace(columns=pixels.columns - np.uint32(left + radius))),
        left=left,
        sums_width=pad_to_vector_length(width - window_size + 1),
        terms=np.stack((offsets, is_group.astype(np.int64))),
        buffers=(lines, lines.ravel(), reciprocal_counts, ones, starts),
        means=means,
        row_indices=row_indices,
    )


@compile_kernel
def _compute_pixel_means(
    channels: np.ndarray,
    is_valid: np.ndarray,
    pixels: tuple[int, np.ndarray, np.ndarray, np.ndarray],
    left: int,
    sums_width: int,
    terms: np.ndarray,
    buffers: tuple[np.ndarray, ...],
    means: np.ndarray,
    row_indices: np.ndarray,
) -> None:
    """Fill `means` with separable box sums divided by the number of valid pixels.

    `pixels` has the fields of a `_PixelList`, whose columns count from ``left + radius``.

    ``terms[0]`` contains the offset of each term along a window's side, and ``terms[1]`` is 1 if the term is a group of
    four.

    ``lines`` starts with two ring buffers of ``window_size`` rows: the latest image rows, and their sums in groups of
    four. Its last four rows are the current row's window sums, its column sums in groups of four, its column sums, and
    padding for reads beyond the end.
    """
    top, row_starts, columns, output_indices = pixels
    lines, flat_lines, reciprocal_counts, ones, starts = buffers
    window_size = len(lines) // 2 - 2
    width = lines.shape[1]
    term_count = terms.shape[1]
    radius = window_size // 2
    first_column = max(left, 0)
    stop_column = min(left + width, is_valid.shape[1])
    group_starts = starts[0, :4]
    vertical_starts = starts[0, 4 : 4 + term_count]
    horizontal_starts = starts[1, 4 : 4 + term_count]
    for k in range(4):
        starts[1, k] = (2 * window_size + 2) * width + k
    for k in range(term_count):
        horizontal_starts[k] = (2 * window_size + 2 - terms[1, k]) * width + terms[0, k]
    for plane in range(-1, len(channels)):  # plane -1 counts the valid pixels
        next_row = top - radius
        ring_index = 0
        for row in range(top, top + len(row_starts) - 1):
            first_pixel = np.uint64(row_starts[row - top])
            stop_pixel = np.uint64(row_starts[row - top + 1])
            if first_pixel == stop_pixel:
                continue
            for y in range(max(next_row, row - radius), row + radius + 1):
                ring_index = _wrap_index(ring_index + 1, window_size)
                target = lines[ring_index, first_column - left : stop_column - left]
                if 0 <= y < len(is_valid):
                    source = ones if plane < 0 else channels[plane, y, first_column:]
                    _copy_valid_values(source, is_valid[y, first_column:], target)
                else:
                    target[:] = 0
                if window_size > 4:
                    for k in range(4):
                        group_starts[k] = _wrap_index(ring_index + window_size - 3 + k, window_size) * width
                    group_index = _wrap_index(ring_index + window_size - 3, window_size)
                    sum_row_segments(flat_lines, group_starts, lines[window_size + group_index])
            for k in range(term_count):
                term_index = _wrap_index(ring_index + 1 + terms[0, k], window_size)
                vertical_starts[k] = (terms[1, k] * window_size + term_index) * width
            sum_row_segments(flat_lines, vertical_starts, lines[-2])
            if window_size > 4:
                sum_row_segments(flat_lines, starts[1, :4], lines[-3])
            sum_row_segments(flat_lines, horizontal_starts, lines[-4, :sums_width])
            next_row = row + radius + 1
            sums = lines[-4]
            if plane < 0:
                for x in range(sums_width):
                    sums[x] = np.float32(1) / sums[x]
                for i in range(first_pixel, stop_pixel):
                    reciprocal_counts[i] = sums[columns[i]]
            else:
                plane_means = means[row_indices[plane]]
                for i in range(first_pixel, stop_pixel):
                    plane_means[output_indices[i]] = sums[columns[i]] * reciprocal_counts[i]


@compile_inner_kernel
def _wrap_index(index: int, size: int) -> int:
    """Return `index` modulo `size`, for a `index` under twice `size`."""
    return index - size if index >= size else index


@compile_inner_kernel
def _copy_valid_values(values: np.ndarray, is_valid: np.ndarray, target: np.ndarray) -> None:
    """Copy `values` to `target`, with 0 where `is_valid` is false."""
    for x in range(len(target)):
        value = values[x]
        target[x] = value if is_valid[x] else np.float32(0)
