"""Preparation of features for the tree kernel: each pixel's rank among the thresholds, in a grouped order."""

from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel

_CELLS_PER_THRESHOLD = 16
_MAX_CELLS = 65536
_BLOCK_SIZE = 2048  # pixels that are ranked at a time
_TAIL_DIVISOR = 400  # one threshold in this many, at each end, is outside the grid of cells
_SAMPLE_STEP = 61  # every n-th pixel estimates a feature's mean and SD
GROUPED_FEATURE_COUNT = 3
_GROUP_BITS = 4
_ONE = np.uint64(1)  # numba promotes a mix of signed and unsigned integers to float


class ThresholdBins(NamedTuple):
    """Each used feature's sorted thresholds, with an even grid of cells that narrows the search among them."""

    features: np.ndarray
    threshold_starts: np.ndarray
    thresholds: np.ndarray  # per feature, each followed by an infinity
    counts: np.ndarray
    lows: np.ndarray
    gains: np.ndarray
    cell_starts: np.ndarray
    cell_ranks: np.ndarray  # how many thresholds are in preceding cells; per feature, followed by their total


def build_bins(thresholds: dict[int, np.ndarray]) -> ThresholdBins:
    """Build the search grid for `thresholds`, which maps each feature's index to its sorted float32 thresholds."""
    cell_ranks: list[np.ndarray] = [np.empty(0, np.uint32)]
    padded_thresholds: list[np.ndarray] = [np.empty(0, np.float32)]
    lows = []
    gains = []
    for values in thresholds.values():
        cell_count = min(_CELLS_PER_THRESHOLD * len(values), _MAX_CELLS)
        # The grid spans the bulk, so that one far threshold does not crowd the rest into a cell.
        low = values[len(values) // _TAIL_DIVISOR]
        high = values[-1 - len(values) // _TAIL_DIVISOR]
        gain = np.float32(cell_count / max(float(high) - float(low), 1e-30))
        cells = np.empty(len(values), np.uint32)
        _compute_cell_indices(values, low, gain, cell_count, cells)
        padded_thresholds.append(np.append(values, np.float32("inf")))
        cell_ranks.append(np.searchsorted(cells, np.arange(cell_count + 2)).astype(np.uint32))
        lows.append(low)
        gains.append(gain)
    rank_dtype = np.uint16 if max(map(len, padded_thresholds)) < 2**16 else np.uint32
    return ThresholdBins(
        features=np.array(list(thresholds), np.int64),
        threshold_starts=np.cumsum([len(part) for part in padded_thresholds])[:-1],
        thresholds=np.concatenate(padded_thresholds),
        counts=np.array([len(values) for values in thresholds.values()], np.int64),
        lows=np.array(lows, np.float32),
        gains=np.array(gains, np.float32),
        cell_starts=np.cumsum([len(part) for part in cell_ranks]),
        cell_ranks=np.concatenate(cell_ranks).astype(rank_dtype),
    )


@compile_kernel
def _compute_cell_indices(
    values: np.ndarray, low: np.float32, gain: np.float32, last_cell: int, cells: np.ndarray
) -> None:
    """Fill `cells` with the grid cell of each value, clipped to between 0 and `last_cell`.

    The mapping is monotonic and is applied to both thresholds and pixels, so rounding cannot change their order.
    """
    max_position = np.float32(last_cell)
    for i in range(len(values)):
        position = (values[i] - low) * gain
        position = position if position > 0 else np.float32(0)
        cells[i] = np.int32(position if position < max_position else max_position)


def compute_z_order_indices(columns: np.ndarray, bins: ThresholdBins, leading_features: np.ndarray) -> np.ndarray:
    """Return each pixel's index along a Z-order curve through `leading_features`.

    In that order, the pixels of a block have similar features and so reach few leaves. `columns` is (feature, pixel),
    and `leading_features` are indices into `bins.features`.
    """
    keys = np.zeros(columns.shape[1], np.uint32)
    cells = np.empty(columns.shape[1], np.uint32)
    for feature_index in leading_features if len(keys) else ():
        values = columns[bins.features[feature_index]]
        start = bins.threshold_starts[feature_index]
        # All values beyond the outermost thresholds reach the same leaves, so clip them.
        last_threshold = bins.thresholds[start + bins.counts[feature_index] - 1]
        sample = np.fmin(np.fmax(values[::_SAMPLE_STEP], bins.thresholds[start]), last_threshold)
        half_range = 2 * max(float(sample.std(dtype=float)), 1e-15)
        low = np.float32(sample.mean(dtype=float) - half_range)
        gain = np.float32(2**_GROUP_BITS / (2 * half_range))
        _compute_cell_indices(values, low, gain, 2**_GROUP_BITS - 1, cells)
        _interleave_bits(cells, keys)
    _sort_by_counting(keys, np.zeros(2 ** (GROUPED_FEATURE_COUNT * _GROUP_BITS), np.uint32), cells)
    return cells


@compile_kernel
def _interleave_bits(cells: np.ndarray, keys: np.ndarray) -> None:
    """Shift `keys` left by one bit, and interleave the bits of `cells` into them."""
    for i in range(len(keys)):
        key = np.int64(keys[i]) << 1
        for bit in range(_GROUP_BITS):
            key |= (np.int64(cells[i]) >> bit & 1) << GROUPED_FEATURE_COUNT * bit
        keys[i] = key


@compile_kernel
def _sort_by_counting(keys: np.ndarray, starts: np.ndarray, sorted_indices: np.ndarray) -> None:
    """Fill `sorted_indices` with each key's index in a stable sort. `starts` is a zeroed histogram buffer."""
    for i in range(len(keys)):
        starts[keys[i]] += 1
    cumulative_count = 0
    for cell in range(len(starts)):
        starts[cell], cumulative_count = cumulative_count, cumulative_count + starts[cell]
    for i in range(len(keys)):
        sorted_indices[i] = starts[keys[i]]
        starts[keys[i]] += 1


def compute_ranks(columns: np.ndarray, bins: ThresholdBins, sorted_indices: np.ndarray) -> np.ndarray:
    """Return the number of thresholds that each pixel exceeds, as (used feature, sorted pixel)."""
    ranks = np.empty((len(bins.features), len(sorted_indices)), bins.cell_ranks.dtype)
    _fill_ranks(columns, bins, sorted_indices, np.empty(_BLOCK_SIZE, np.uint32), ranks)
    return ranks


@compile_kernel
def _fill_ranks(
    columns: np.ndarray, bins: ThresholdBins, sorted_indices: np.ndarray, cells: np.ndarray, ranks: np.ndarray
) -> None:
    for feature_index in range(len(ranks)):
        cell_ranks = bins.cell_ranks[bins.cell_starts[feature_index] : bins.cell_starts[feature_index + 1]]
        thresholds = bins.thresholds[bins.threshold_starts[feature_index] :]
        for first in range(0, len(sorted_indices), _BLOCK_SIZE):
            values = columns[bins.features[feature_index], first : first + _BLOCK_SIZE]
            _compute_cell_indices(
                values, bins.lows[feature_index], bins.gains[feature_index], len(cell_ranks) - 2, cells
            )
            _rank_values(values, cells, cell_ranks, thresholds, sorted_indices[first:], ranks[feature_index])


@compile_inner_kernel
def _rank_values(
    values: np.ndarray,
    cells: np.ndarray,
    cell_ranks: np.ndarray,
    thresholds: np.ndarray,
    sorted_indices: np.ndarray,
    ranks: np.ndarray,
) -> None:
    """Write the number of `thresholds` that each of `values` exceeds to `ranks`, at its one of `sorted_indices`."""
    for i in range(len(values)):
        value = values[i]
        rank = np.uint64(cell_ranks[cells[i]])
        rank += np.uint64(value > thresholds[rank])
        if value > thresholds[rank]:  # rare: the cell contains several thresholds, so bisect them
            high = np.uint64(cell_ranks[np.uint64(cells[i]) + _ONE])
            rank += _ONE
            while rank < high:
                middle = (rank + high) >> _ONE
                rank, high = (middle + _ONE, high) if value > thresholds[middle] else (rank, middle)
        ranks[sorted_indices[i]] = rank
