"""Sums and percentiles of the pixels of many zones. Nearby small zones share one read and one call of the kernel."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import shapely
from rasterio.io import DatasetReader

from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.core.polygons import PackedPolygons, compute_bounding_windows, fill_outline
from edge_runtime.core.progress import track_progress
from edge_runtime.core.windows import Shape, Window
from edge_runtime.mapping.planes import COVER, ESTIMATE, FLAGS, MIN_WEIGHT, UNCERTAINTY
from edge_runtime.mapping.vigour import read_vigour_grid

PERCENTILES = {"p05": 5, "p25": 25, "median": 50, "p75": 75, "p95": 95}
_PERCENTS = np.array(list(PERCENTILES.values()), float)
_MAX_SORTED_PIXEL_COUNT = 4_000_000  # a larger zone's percentiles are of evenly spaced pixels
_TILE_SHAPE = (1024, 1024)  # pixels that are read at a time
# The small zones that start in one square of this side are a batch, since one read costs as much as many pixels.
_SQUARE_PIXELS = 512
_MAX_SMALL_ZONE_PIXELS = 64  # along a side
_MAX_BATCH_ZONE_COUNT = 512  # bounds the memory of the samples where zones overlap


class ZoneSums(NamedTuple):
    """Sums over a zone's pixels. From `weight` on, they are over its plants, each pixel weighted by its cover."""

    inside_count: float  # pixels inside the outline
    valid_count: float  # those with data
    plant_count: float  # those with an estimate
    cover: float
    weight: float
    value: float
    squared_value: float
    half_width: float
    flagged: float
    paler: float
    below: float
    surely_below: float  # under the threshold, and not unlike the training data
    possibly_below: float  # under the threshold, or flagged
    vigour_weight: float
    vigour: float


class ZoneMeasurement(NamedTuple):
    """One zone's sums, and the weighted `PERCENTILES` of its estimates, which are NaN if it has no plants.

    `is_clipped` is true if its bounding box reaches beyond the map.
    """

    sums: ZoneSums
    percentiles: list[float]
    is_clipped: bool


def measure_outlines(
    dataset: DatasetReader, outlines: np.ndarray, threshold: float, paler_bound: float
) -> Iterator[ZoneMeasurement]:
    """Measure a map within each of `outlines`.

    Parameters
    ----------
    dataset : DatasetReader
        The open map.
    outlines : ndarray of shapely geometry or None
        In the map's (column, row). They may overlap.
    threshold, paler_bound : float
        The estimates under which a pixel counts in `ZoneSums.below`, and a flagged one in `ZoneSums.paler`.

    Returns
    -------
    iterator of ZoneMeasurement
        In the order of `outlines`.
    """
    accumulator = ZoneAccumulator(outlines, dataset.shape, threshold, paler_bound)
    vigour_grid = read_vigour_grid(dataset)
    batches = _group_zones(accumulator.windows)
    for indices in track_progress(batches, len(batches), "measuring zones"):
        tops, bottoms, lefts, rights = accumulator.windows[indices].T.tolist()
        for tile in Window(min(tops), max(bottoms), min(lefts), max(rights)).split_tiles(_TILE_SHAPE):
            if shapely.box(tile.left, tile.top, tile.right, tile.bottom).intersects(outlines[indices]).any():
                ndvi = vigour_grid.read_window(tile) if vigour_grid else None
                accumulator.add_tile(indices, tile, dataset.read(window=tile.ranges), ndvi)
        accumulator.finish_zones(indices)
    return accumulator.iter_measurements()


class ZoneAccumulator:
    """Measures `outlines` on a map of `shape`, from its tiles. The other parameters are those of `measure_outlines`.

    Attributes
    ----------
    windows : ndarray
        The (outline, 4) fields of each outline's bounding window within the map.
    """

    def __init__(self, outlines: np.ndarray, shape: Shape, threshold: float, paler_bound: float) -> None:
        bounding_windows = compute_bounding_windows(outlines)
        self.windows = _clip_windows(bounding_windows, Window.from_shape(shape))
        self._is_clipped = (self.windows != bounding_windows).any(axis=1)
        self._strides = (-(-_compute_shapes(self.windows).prod(axis=1) // _MAX_SORTED_PIXEL_COUNT) | 1).tolist()
        self._packed = tuple(PackedPolygons.from_outlines(outlines))
        self._limits = float(threshold), np.float32(paler_bound)
        self._sums = np.zeros(len(outlines), [(name, float) for name in ZoneSums._fields])
        self._percentiles = np.full((len(outlines), len(PERCENTILES)), np.nan)
        self._samples: dict[int, list[np.ndarray]] = defaultdict(list)  # (estimate and weight, sample) by zone

    def add_block(self, window: Window, planes: np.ndarray) -> None:
        """Add a window of a map without vigour. It must follow the windows above it and to its left."""
        indices = np.flatnonzero(_compute_shapes(_clip_windows(self.windows, window)).all(axis=1))
        self.add_tile(indices, window, planes)
        _, bottoms, _, rights = self.windows[indices].T
        self.finish_zones(indices[(bottoms <= window.bottom) & (rights <= window.right)])

    def add_tile(self, indices: np.ndarray, tile: Window, planes: np.ndarray, ndvi: np.ndarray | None = None) -> None:
        """Add the map's `planes` and the plants' `ndvi` in `tile` to the zones `indices`."""
        windows = _clip_windows(self.windows[indices], tile)
        if ndvi is None:
            ndvi = np.full(tile.shape, np.nan, np.float32)
        block = planes, np.ascontiguousarray(ndvi, np.float32), tile.top, tile.left
        mask_buffer = np.empty(tile.shape, np.uint8)
        samples = np.empty((2, _compute_shapes(windows).prod(axis=1).sum()), np.float32)
        offsets = np.zeros(len(indices) + 1, np.int64)
        _sum_zones(block, self._packed, indices, windows, self._limits, mask_buffer, self._sums, samples, offsets)
        for index, (start, stop) in zip(indices.tolist(), itertools.pairwise(offsets.tolist()), strict=True):
            if start < stop:
                self._samples[index].append(samples[:, start : stop : self._strides[index]].copy())

    def finish_zones(self, indices: np.ndarray) -> None:
        """Compute the percentiles of the zones `indices`, all of whose tiles were added, and free their samples."""
        for index in indices.tolist():
            if index not in self._samples:
                continue
            values, weights = np.concatenate(self._samples.pop(index), axis=1)
            if weights.min() == weights.max():
                values.sort()  # several times as fast as argsort
            else:
                order = values.argsort()
                values, weights = values[order], weights[order]
            _find_percentiles(values, weights, _PERCENTS, self._percentiles[index])

    def iter_measurements(self) -> Iterator[ZoneMeasurement]:
        """Return the measurement of each outline, once every zone is finished."""
        all_sums = map(ZoneSums._make, self._sums.tolist())
        return map(ZoneMeasurement, all_sums, self._percentiles.tolist(), self._is_clipped.tolist(), strict=True)


def _clip_windows(windows: np.ndarray, tile: Window) -> np.ndarray:
    """Return the part in `tile` of each of `windows`, relative to `tile`."""
    return np.asarray((windows - np.repeat([tile.top, tile.left], 2)).clip(0, np.repeat(tile.shape, 2)))


def _compute_shapes(windows: np.ndarray) -> np.ndarray:
    return np.asarray(windows[:, 1::2] - windows[:, ::2])


def _group_zones(windows: np.ndarray) -> list[np.ndarray]:
    """Return batches of indices into `windows`, square by square. A large window is alone, and an empty one in none."""
    shapes = _compute_shapes(windows)
    indices = np.flatnonzero(shapes.all(axis=1))
    large_numbers = np.where(shapes[indices].max(axis=1) > _MAX_SMALL_ZONE_PIXELS, indices, -1)
    keys = np.column_stack([windows[indices, ::2] // _SQUARE_PIXELS, large_numbers])
    order = np.lexsort(keys.T[::-1])
    groups = np.split(indices[order], np.flatnonzero(np.diff(keys[order], axis=0).any(axis=1)) + 1)
    return [
        group[start : start + _MAX_BATCH_ZONE_COUNT]
        for group in groups
        for start in range(0, len(group), _MAX_BATCH_ZONE_COUNT)
    ]


@compile_kernel
def _sum_zones(
    block: tuple[np.ndarray, np.ndarray, int, int],
    packed: tuple[np.ndarray, ...],
    indices: np.ndarray,
    windows: np.ndarray,
    limits: tuple[float, np.float32],
    mask_buffer: np.ndarray,
    sums: np.ndarray,
    samples: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Add the pixels of `block` (planes, NDVI, top, left) to the `sums` of the zones `indices`.

    `windows` are relative to `block`. The samples of the zone `indices[i]` are written from `offsets[i]` on.
    """
    planes, ndvi, block_top, block_left = block
    for i in range(len(indices)):
        top, left = windows[i, 0], windows[i, 2]
        mask = mask_buffer[: windows[i, 1] - top, : windows[i, 3] - left]
        fill_outline(packed, indices[i], block_top + top, block_left + left, mask)
        sample_count = _sum_pixels(planes, ndvi, top, left, mask, limits, sums[indices[i]], samples[:, offsets[i] :])
        offsets[i + 1] = offsets[i] + sample_count


@compile_inner_kernel
def _sum_pixels(
    planes: np.ndarray,
    ndvi: np.ndarray,
    top: int,
    left: int,
    inside_mask: np.ndarray,
    limits: tuple[float, np.float32],
    sums: Any,
    samples: np.ndarray,
) -> int:
    """Add the pixels of `inside_mask`, whose corner is at (`top`, `left`), to the `ZoneSums` record `sums`.

    The estimate and the weight of each plant pixel are written to the two rows of `samples`. Returns their count.
    """
    threshold, paler_bound = limits
    sample_count = 0
    for row in range(top, top + inside_mask.shape[0]):
        for column in range(left, left + inside_mask.shape[1]):
            if not inside_mask[row - top, column - left]:
                continue
            sums.inside_count += 1
            cover = np.float64(planes[COVER, row, column])
            if math.isfinite(cover):
                sums.valid_count += 1
                sums.cover += cover
            value = np.float64(planes[ESTIMATE, row, column])
            if not math.isfinite(value):
                continue
            weight = cover if cover > MIN_WEIGHT else MIN_WEIGHT
            is_flagged = planes[FLAGS, row, column] > 0
            is_paler = is_flagged and value < paler_bound
            is_below = value < threshold
            sums.plant_count += 1
            sums.weight += weight
            sums.value += weight * value
            sums.squared_value += weight * value * value
            sums.half_width += weight * planes[UNCERTAINTY, row, column]
            sums.flagged += weight * is_flagged
            sums.paler += weight * is_paler
            sums.below += weight * is_below
            sums.surely_below += weight * (is_below and (is_paler or not is_flagged))
            sums.possibly_below += weight * (is_below or is_flagged)
            if math.isfinite(ndvi[row, column]):
                sums.vigour_weight += weight
                sums.vigour += weight * ndvi[row, column]
            samples[0, sample_count] = value
            samples[1, sample_count] = weight
            sample_count += 1
    return sample_count


@compile_kernel
def _find_percentiles(values: np.ndarray, weights: np.ndarray, percents: np.ndarray, percentiles: np.ndarray) -> None:
    """Write the rising `percents` of the sorted `values` to `percentiles`.

    As in ``np.percentile``, they are interpolated if all `weights` are 1, and are otherwise by the inverted CDF.
    """
    total_weight = 0.0
    is_unweighted = True
    for weight in weights:
        total_weight += weight
        is_unweighted &= weight == 1
    last_rank = len(values) - 1
    rank = 0
    cumulative_weight = np.float64(weights[0])
    for i in range(len(percents)):
        if is_unweighted:
            position = percents[i] * (last_rank / 100)
            lower = np.float64(values[int(position)])
            upper = np.float64(values[min(int(position) + 1, last_rank)])
            percentiles[i] = lower + (upper - lower) * (position - int(position))
        else:
            while rank < last_rank and cumulative_weight / total_weight < percents[i] / 100:
                rank += 1
                cumulative_weight += weights[rank]
            percentiles[i] = values[rank]
