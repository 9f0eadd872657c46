"""Array operations that NumPy has only in a slower form."""

import numpy as np

from edge_runtime.core.jit import compile_kernel

_MIN_BRACKETED_COUNT = 20_000  # values, from which a median is searched for between two quantiles of a sample
_BRACKET_SAMPLE_COUNT = 2000
_BRACKET_QUANTILES = (0.45, 0.55)


def compute_finite_mask(planes: np.ndarray) -> np.ndarray:
    """Return a mask of where every plane is finite. `planes` is a contiguous float32 array (plane, ...)."""
    is_finite = np.ones(planes.shape[1:], bool)
    _clear_non_finite(planes.reshape(len(planes), is_finite.size), is_finite.reshape(-1))
    return is_finite


def compute_median(values: np.ndarray) -> np.ndarray:
    """Return the median of the finite, non-empty `values` along their last axis.

    `numpy.median` partitions at several ranks, which NumPy does not vectorise, and takes five times as long. Without
    AVX it vectorises no partition, so only the values near the median are partitioned.
    """
    count = values.shape[-1]
    rank = count // 2
    if count >= _MIN_BRACKETED_COUNT:
        if values.ndim > 1:
            return np.array([compute_median(row) for row in values])
        values, rank = _bracket_rank(values, rank)
    partitioned = np.partition(values, rank)
    upper = partitioned[..., rank]
    return upper if count % 2 else (partitioned[..., :rank].max(axis=-1) + upper) / 2


def _bracket_rank(values: np.ndarray, rank: int) -> tuple[np.ndarray, int]:
    """Return a subset of `values` that has those of the middle ranks `rank` and ``rank - 1``, and `rank` within it."""
    sample = np.sort(values[:: len(values) // _BRACKET_SAMPLE_COUNT | 1])
    low, high = (sample[int(quantile * len(sample))] for quantile in _BRACKET_QUANTILES)
    is_above_low = values >= low
    subset_rank = rank - int(np.count_nonzero(~is_above_low))
    (subset,) = select_pixels(values[None], is_above_low & (values <= high))
    return (subset, subset_rank) if 0 < subset_rank < len(subset) else (values, rank)


def select_pixels(planes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return ``planes[:, mask]`` as a contiguous (plane, pixel) array. If `mask` is all true, it may be a view."""
    flat_planes = np.ascontiguousarray(planes).reshape(len(planes), mask.size)
    if mask.all():
        return flat_planes
    selected = np.empty((len(planes), np.count_nonzero(mask)), planes.dtype)
    _copy_selected(flat_planes, mask.ravel(), selected)
    return selected


@compile_kernel
def _copy_selected(planes: np.ndarray, mask: np.ndarray, selected: np.ndarray) -> None:
    """To avoid a branch, every pixel is written, and the next one may replace it."""
    for plane in range(len(planes)):
        values = planes[plane]
        target = selected[plane]
        source_index = target_index = np.uint64(0)
        while target_index < np.uint64(len(target)):
            target[target_index] = values[source_index]
            target_index += np.uint64(mask[source_index])
            source_index += np.uint64(1)


@compile_kernel
def _clear_non_finite(planes: np.ndarray, is_finite: np.ndarray) -> None:
    for plane in range(len(planes)):
        values = planes[plane]
        for i in range(len(is_finite)):
            is_finite[i] &= values[i] - values[i] == 0  # the difference is NaN for NaN and for infinity
