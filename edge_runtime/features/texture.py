"""The eight grey-level co-occurrence (GLCM) statistics of a moving window.

They equal scikit-image's `graycoprops` of a symmetric, normalised matrix: entropy is in nats, the second moment is
its ASM, and a flat window has a correlation of 1. No matrix is built; each statistic is a sum over the window's pairs.

The image is flattened, so each pair of a window is at a fixed offset from its top left pixel, and every inner loop runs
over consecutive windows and vectorises. The windows that wrap around the image's edge get NaN.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
from pydantic import Field, model_validator

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.core.strict_model import StrictModel

STATISTICS = ("mean", "variance", "homogeneity", "contrast", "dissimilarity", "entropy", "second_moment", "correlation")
_MEAN, _VARIANCE, _HOMOGENEITY, _CONTRAST, _DISSIMILARITY, _ENTROPY, _SECOND_MOMENT, _CORRELATION = range(8)
_STATISTIC_COUNT = len(STATISTICS)
_CHUNK_LENGTH = 1024  # windows; their sums fit in the L1 cache
# A pair's key identifies its cell of the matrix. It packs the lower of its grey levels above their absolute difference.
_DIFFERENCE_BITS = 8
_DIFFERENCE_MASK = (1 << _DIFFERENCE_BITS) - 1
# Default tops of the grey scale, in reflectance.
_MAX_VISIBLE_REFLECTANCE = 0.32
_MAX_INFRARED_REFLECTANCE = 0.8
_RED_EDGE_START_NM = 695


class TextureSettings(StrictModel):
    """The settings that a texture depends on, apart from the pixel size.

    Attributes
    ----------
    ranges : dict of str to (float, float)
        Each band's reflectance at the bottom and the top of the grey scale. It is fixed before extraction and never
        taken from a scene, so that textures are comparable between scenes.
    window : int
        The side of the moving window in pixels; odd.
    offset : (int, int)
        The (row, column) offset between the two pixels of a pair.
    levels : int
        The number of grey levels.
    """

    ranges: dict[str, tuple[float, float]]
    window: int = Field(default=3, ge=3, le=15)
    offset: tuple[int, int] = (1, 1)
    levels: int = Field(default=64, ge=2, le=256)

    @model_validator(mode="after")
    def _validate_settings(self) -> TextureSettings:
        if self.window % 2 == 0:
            raise ValueError(f"the texture window must be odd, got {self.window}")
        if not 0 < max(map(abs, self.offset)) < self.window:
            raise ValueError(
                f"the texture offset must be non-zero and fit in the window of {self.window} pixels, got {self.offset}"
            )
        if any(low >= high for low, high in self.ranges.values()):
            raise ValueError(f"a grey range must run from low to high, got {self.ranges}")
        return self


def get_default_grey_range(wavelength: float) -> tuple[float, float]:
    """Return a reflectance range that covers green and yellow foliage at `wavelength` (nm), with little above it."""
    max_reflectance = _MAX_VISIBLE_REFLECTANCE if wavelength < _RED_EDGE_START_NM else _MAX_INFRARED_REFLECTANCE
    return 0.0, max_reflectance


def compute_textures(
    image: np.ndarray, band: str, settings: TextureSettings, statistics: Sequence[str], out: np.ndarray | None = None
) -> np.ndarray:
    """Compute GLCM statistics of one band in a moving window.

    Parameters
    ----------
    image : ndarray
        (row, column) reflectance.
    band : str
        The band's key in `settings.ranges`.
    settings : TextureSettings
        The window, the offset and the grey scale.
    statistics : sequence of str
        Names from `STATISTICS`.
    out : ndarray, optional
        The C-contiguous array to fill.

    Returns
    -------
    ndarray
        float32 (statistic, row, column); NaN where the window contains a NaN or extends beyond the image.
    """
    result = np.empty((len(statistics), *image.shape), np.float32) if out is None else out
    if min(image.shape) < settings.window:
        result[:] = np.nan
        return result
    low, high = settings.ranges[band]
    grey = np.empty(image.shape, np.uint8)
    is_valid = np.empty(image.shape, np.uint8)
    _quantise_image(image, np.float32(low), np.float32(settings.levels / (high - low)), settings.levels, grey, is_valid)
    kernel = np.ones((settings.window, settings.window), np.uint8)
    is_complete = cv2.erode(is_valid, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)).ravel()
    flat_result = result.reshape(len(result), -1, copy=False)
    centre = settings.window // 2 * (image.shape[1] + 1)  # the offset of a window's centre
    flat_result[:, :centre] = flat_result[:, -centre:] = np.nan
    pairs = _build_pairs(grey, settings)
    plane_indices = np.array([statistics.index(name) if name in statistics else -1 for name in STATISTICS])
    _fill_statistics(pairs, is_complete, centre, plane_indices, _allocate_sums(), flat_result)
    return result


class _Pairs(NamedTuple):
    """The pairs of pixels of a flattened image, each at the index of its earlier pixel."""

    keys: np.ndarray
    homogeneity_terms: np.ndarray
    offsets: np.ndarray  # of each pair of a window, from the window's top left pixel
    entropy_terms: np.ndarray  # by the count in a cell of the symmetric matrix


class _Sums(NamedTuple):
    """Sums over the pairs of each window of a chunk. A level is the sum of a pair's two grey levels."""

    levels: np.ndarray
    squared_levels: np.ndarray
    differences: np.ndarray
    squared_differences: np.ndarray
    homogeneity: np.ndarray
    entropy: np.ndarray
    cell_counts: np.ndarray
    pair_cell_counts: np.ndarray  # of one pair
    validity: np.ndarray  # 1, or NaN for a window that is not complete


def _allocate_sums() -> _Sums:
    dtypes = (np.int32, np.int32, np.int32, np.int32, np.float32, np.float32, np.int32, np.uint16, np.float32)
    return _Sums._make(np.empty(_CHUNK_LENGTH, dtype) for dtype in dtypes)


@compile_kernel
def _quantise_image(
    image: np.ndarray, low: np.float32, gain: np.float32, levels: int, grey: np.ndarray, is_valid: np.ndarray
) -> None:
    """Fill `grey` with the grey levels of `image`, and `is_valid` with 0 for NaN."""
    max_level = np.float32(levels - 1)
    for row in range(image.shape[0]):
        for column in range(image.shape[1]):
            value = (image[row, column] - low) * gain
            is_valid[row, column] = value == value
            grey[row, column] = np.int32(min(value, max_level) if value > 0 else np.float32(0))


@cache
def _list_pair_positions(window: int, offset: tuple[int, int]) -> np.ndarray:
    """Return the (row, column) of the first pixel of each pair in a window."""
    indices = range(window)
    return np.array(
        [
            (row, column)
            for row in indices
            for column in indices
            if row + offset[0] in indices and column + offset[1] in indices
        ]
    )


def _build_pairs(grey: np.ndarray, settings: TextureSettings) -> _Pairs:
    positions = _list_pair_positions(settings.window, settings.offset)
    strides = np.array([grey.shape[1], 1])
    shift = int(strides @ settings.offset)
    pair_weight = np.float32(1 / len(positions))
    total_count = 2 * len(positions)
    log_probabilities = np.log(np.arange(total_count + 1).clip(1) / total_count).astype(np.float32)
    keys = np.empty(grey.size - abs(shift), np.uint16)
    homogeneity_terms = np.empty(len(keys), np.float32)
    _encode_pairs(grey.ravel(), grey.ravel()[abs(shift) :], pair_weight, keys, homogeneity_terms)
    return _Pairs(keys, homogeneity_terms, positions @ strides + min(shift, 0), pair_weight * log_probabilities)


@compile_kernel
def _encode_pairs(
    first: np.ndarray, second: np.ndarray, pair_weight: np.float32, keys: np.ndarray, homogeneity_terms: np.ndarray
) -> None:
    """Fill `keys` and `homogeneity_terms` for the pairs of the grey levels `first` and `second`."""
    for x in range(len(keys)):
        lower = min(first[x], second[x])
        difference = np.uint8(max(first[x], second[x]) - lower)
        keys[x] = np.uint16(lower << _DIFFERENCE_BITS) | difference
        homogeneity_terms[x] = pair_weight / (np.float32(1) + np.float32(difference) * np.float32(difference))


@compile_kernel
def _fill_statistics(
    pairs: _Pairs, is_complete: np.ndarray, centre: int, plane_indices: np.ndarray, sums: _Sums, result: np.ndarray
) -> None:
    """Fill the flattened planes of `result`. `plane_indices` has the plane of each of `STATISTICS`, or -1."""
    window_count = len(is_complete) - 2 * centre
    for start in range(0, window_count, _CHUNK_LENGTH):
        length = min(_CHUNK_LENGTH, window_count - start)
        has_value = is_complete[centre + start :]
        complete_count = 0
        for x in range(length):
            complete_count += has_value[x]
        if not complete_count:  # a rotated frame leaves much of its grid empty
            result[:, centre + start : centre + start + length] = np.nan
            continue
        for x in range(length):
            sums.validity[x] = np.float32(1) if has_value[x] else np.float32(np.nan)
        _sum_pair_terms(pairs, start, length, sums)
        if plane_indices[_ENTROPY] >= 0 or plane_indices[_SECOND_MOMENT] >= 0:
            _sum_cell_terms(pairs, start, length, sums)
        for statistic in range(_STATISTIC_COUNT):
            if plane_indices[statistic] >= 0:
                target = result[plane_indices[statistic], centre + start : centre + start + length]
                _compute_statistic(statistic, sums, len(pairs.offsets), target)


@compile_inner_kernel
def _sum_pair_terms(pairs: _Pairs, start: int, length: int, sums: _Sums) -> None:
    """Fill the sums of the terms that depend on one pair, for the `length` windows from `start`."""
    for x in range(length):
        sums.levels[x] = sums.squared_levels[x] = sums.differences[x] = sums.squared_differences[x] = 0
        sums.homogeneity[x] = 0
    keys = pairs.keys[start:]
    terms = pairs.homogeneity_terms[start:]
    offsets = pairs.offsets
    grouped_count = len(offsets) // 4 * 4
    for k in range(0, grouped_count, 4):
        _add_pair_terms(keys, terms, (offsets[k], offsets[k + 1], offsets[k + 2], offsets[k + 3]), length, sums)
    for k in range(grouped_count, len(offsets)):
        _add_pair_terms(keys, terms, (offsets[k],), length, sums)


@compile_inner_kernel
def _add_pair_terms(keys: np.ndarray, terms: np.ndarray, offsets: tuple[int, ...], length: int, sums: _Sums) -> None:
    """Add the pairs at `offsets` to `sums`. It is compiled for each length of tuple, which unrolls the inner loops."""
    i32 = np.int32  # numba would otherwise widen every result to 64 bits
    for x in range(length):
        levels = squared_levels = differences = squared_differences = i32(0)
        for offset in offsets:
            key = keys[np.uint64(offset + x)]
            difference = i32(key & _DIFFERENCE_MASK)
            level = i32(2 * i32(key >> _DIFFERENCE_BITS) + difference)
            levels = i32(levels + level)
            squared_levels = i32(squared_levels + i32(level * level))
            differences = i32(differences + difference)
            squared_differences = i32(squared_differences + i32(difference * difference))
        sums.levels[x] += levels
        sums.squared_levels[x] += squared_levels
        sums.differences[x] += differences
        sums.squared_differences[x] += squared_differences
    for x in range(length):
        total = sums.homogeneity[x]
        for offset in offsets:
            total += terms[np.uint64(offset + x)]
        sums.homogeneity[x] = total


@compile_inner_kernel
def _sum_cell_terms(pairs: _Pairs, start: int, length: int, sums: _Sums) -> None:
    """Fill the sums of the terms that depend on the count in a pair's cell of the matrix."""
    for x in range(length):
        sums.entropy[x] = sums.cell_counts[x] = 0
    keys = pairs.keys[start:]
    offsets = pairs.offsets
    counts = sums.pair_cell_counts[:length]
    grouped_count = len(offsets) // 4 * 4
    for offset in offsets:
        own_keys = keys[offset:]
        counts[:] = 0
        for k in range(0, grouped_count, 4):
            _count_equal_keys(own_keys, keys, (offsets[k], offsets[k + 1], offsets[k + 2], offsets[k + 3]), counts)
        for k in range(grouped_count, len(offsets)):
            _count_equal_keys(own_keys, keys, (offsets[k],), counts)
        for x in range(length):
            sums.cell_counts[x] += counts[x]
        for x in range(length):
            sums.entropy[x] -= pairs.entropy_terms[counts[x]]


@compile_inner_kernel
def _count_equal_keys(own_keys: np.ndarray, keys: np.ndarray, offsets: tuple[int, ...], counts: np.ndarray) -> None:
    """Add to `counts` the pairs at `offsets` that are in the cell of `own_keys`."""
    for x in range(len(counts)):
        # The symmetric matrix counts a pair of equal grey levels twice in one cell.
        increment = np.uint16(1 if own_keys[x] & _DIFFERENCE_MASK else 2)
        count = counts[x]
        for offset in offsets:
            count = np.uint16(count + increment) if keys[np.uint64(offset + x)] == own_keys[x] else count
        counts[x] = count


@compile_inner_kernel
def _compute_statistic(statistic: int, sums: _Sums, pair_count: int, target: np.ndarray) -> None:
    """Fill `target` with `statistic`, which is an index into `STATISTICS`."""
    pair_weight = np.float32(1 / pair_count)
    validity = sums.validity
    if statistic == _MEAN:
        for x in range(len(target)):
            target[x] = np.float32(sums.levels[x] * (0.5 / pair_count)) * validity[x]
    elif statistic == _VARIANCE:
        for x in range(len(target)):
            variance = _compute_scaled_variance(sums, pair_count, x) * (0.25 / (pair_count * pair_count))
            target[x] = np.float32(variance) * validity[x]
    elif statistic == _CORRELATION:
        for x in range(len(target)):
            scaled_variance = _compute_scaled_variance(sums, pair_count, x)
            correlation = 1.0 - 2.0 * pair_count * sums.squared_differences[x] / max(scaled_variance, 1.0)
            target[x] = np.float32(correlation) * validity[x]
    elif statistic == _CONTRAST:
        _scale_values(sums.squared_differences, pair_weight, validity, target)
    elif statistic == _DISSIMILARITY:
        _scale_values(sums.differences, pair_weight, validity, target)
    elif statistic == _SECOND_MOMENT:
        _scale_values(sums.cell_counts, np.float32(0.5 / (pair_count * pair_count)), validity, target)
    else:
        _scale_values(sums.homogeneity if statistic == _HOMOGENEITY else sums.entropy, np.float32(1), validity, target)


@compile_inner_kernel
def _compute_scaled_variance(sums: _Sums, pair_count: int, x: int) -> float:
    """Return the variance of window `x` times the square of twice `pair_count`, which is an integer."""
    squares = np.int32(sums.squared_levels[x] + sums.squared_differences[x])
    return float(1.0 * pair_count * squares - 1.0 * sums.levels[x] * sums.levels[x])


@compile_inner_kernel
def _scale_values(values: np.ndarray, factor: np.float32, validity: np.ndarray, target: np.ndarray) -> None:
    for x in range(len(target)):
        target[x] = np.float32(values[x]) * factor * validity[x]
