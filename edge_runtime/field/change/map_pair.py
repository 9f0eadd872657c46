"""Two co-registered maps, matched plant by plant: the canopy that both show, the canopy that was lost, and the noise.

The constants were chosen on simulated fields and on one real vineyard.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.geodesy import build_metric_grid
from edge_runtime.core.scene import Grid
from edge_runtime.features.morphology import dilate_mask
from edge_runtime.mapping.aggregation import aggregate_map
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import MAX_FLAGGED_FRACTION

MAX_CELL_COUNT = 6_000_000
DECISION_CELL_METRES = 1.0  # the side of the square over which a difference is averaged before it is judged
_MATCH_METRES = 0.25  # the size of the cells in which plants are matched
_MIN_DATA_FRACTION = 0.5  # of such a cell, on both maps
_MIN_RETAINED_COVER_RATIO = 0.5  # of a cell's earlier cover; with less, its later mean is of other plants
# Canopy is lost where under these fractions of it remain within a window, which absorbs a co-registration's error.
_LOSS_WINDOW_METRES = 1.25
_MAX_LOSS_REMAINDER = 0.25
_THINNING_WINDOW_METRES = 5.0
_MAX_THINNING_REMAINDER = 0.55
_MIN_OVERLAP_FRACTION = 0.7  # of the smaller canopy, for maps that are co-registered
_MIN_WINDOW_COVER_RATIO = 0.5  # of the median canopy cell's, so that scattered weeds do not count
# Excluding ground cover also removes the crop's rims, and the weeds that a map with few of them had kept.
_MIN_WEED_AREA_RATIO = 2.0  # of the later map to the earlier
_TRIMMED_RIM_METRES = 0.75
_MIN_CANOPY_COVER_RATIO = 0.5  # of the fullest cell's
_DENSITY_WINDOW_METRES = 1.25
_MIN_CROP_DENSITY_RATIO = 0.7  # of the median canopy cell's; scattered weeds have less
_NOISE_LAG_METRES = 2.0  # of the second differences
_MIN_NOISE_SAMPLES = 20  # in one direction
_MAX_ANISOTROPY = 2.0  # the roughness of the roughest direction over that of the smoothest
_SECOND_DIFFERENCE_TO_SD = 1 / (0.6745 * math.sqrt(6))  # from the median absolute value, for Gaussian noise


class PairSums(NamedTuple):
    """Sums over the canopy of each cell, with areas in m². They add up to the sums of any larger cell.

    Attributes
    ----------
    compared, lost, out_of_domain : ndarray
        The canopy area that both maps show, that only the earlier shows, and that became unlike the training data.
    became_paler : ndarray
        The part of `compared` that became paler than the model's readings.
    previous, current, previous_uncertainty, current_uncertainty : ndarray
        The estimates and their uncertainties, integrated over `compared`.
    lost_value : ndarray
        The earlier estimate, integrated over `lost`.
    """

    compared: np.ndarray
    lost: np.ndarray
    out_of_domain: np.ndarray
    became_paler: np.ndarray
    previous: np.ndarray
    current: np.ndarray
    previous_uncertainty: np.ndarray
    current_uncertainty: np.ndarray
    lost_value: np.ndarray


@dataclass(frozen=True)
class MapPair:
    """Two matched maps: `sums` on a metric `grid` over the earlier map, in cells of about `DECISION_CELL_METRES`."""

    grid: Grid
    sums: PairSums

    def compute_mean(self, integral: np.ndarray) -> np.ndarray:
        """Return a plane of `sums` as its mean over the compared canopy, or NaN where there is none."""
        return divide_or_nan(integral, self.sums.compared)


type MapPairer = Callable[[MapFile, MapFile], MapPair]  # `pair_maps`, or a cache of it


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient as float32, with NaN where `denominator` is not positive."""
    quotient = np.full(numerator.shape, np.nan, np.float32)
    return np.asarray(np.divide(numerator, denominator, out=quotient, where=denominator > 0))


def pair_maps(previous_map: MapFile, current_map: MapFile) -> MapPair:
    """Match two co-registered maps in cells of about 0.25 m, and sum the result in cells of about 1 m.

    Only plants that both maps show are compared, so that removing the palest cannot raise a mean.
    """
    max_pixel_size = max(map_file.grid.pixel_size or 0 for map_file in (previous_map, current_map))
    grid = build_metric_grid(previous_map.grid, max(_MATCH_METRES, max_pixel_size), MAX_CELL_COUNT)
    cell_size = grid.pixel_size or 1
    previous_cells = aggregate_map(previous_map, grid)
    current_cells = aggregate_map(current_map, grid)
    valid_mask = (previous_cells.data_fraction >= _MIN_DATA_FRACTION) & (
        current_cells.data_fraction >= _MIN_DATA_FRACTION
    )
    previous_cover = np.nan_to_num(
        divide_or_nan(previous_cells.plant_fraction, previous_cells.data_fraction * valid_mask)
    )
    current_cover = np.nan_to_num(divide_or_nan(current_cells.plant_fraction, current_cells.data_fraction * valid_mask))
    retained_mask = current_cover >= _MIN_RETAINED_COVER_RATIO * previous_cover
    common_cover = np.minimum(previous_cover, current_cover) * (
        retained_mask & (previous_cells.flagged_fraction <= MAX_FLAGGED_FRACTION)
    )
    comparable_mask = current_cells.flagged_fraction <= MAX_FLAGGED_FRACTION
    if current_map.summary.paler_than is None:
        # This map does not tell paler plants from unlike ones, so a flagged estimate that fell counts as paler.
        comparable_mask |= current_cells.mean < previous_cells.mean
    compared = common_cover * comparable_mask
    if has_new_ground_cover(previous_map, current_map):
        previous_cover = _remove_trimmed_cover(previous_cover, current_cover, cell_size)
    lost = np.maximum(previous_cover - current_cover, 0) * _find_loss_area(
        previous_cover, current_cover, retained_mask, cell_size
    )
    factor = max(round(DECISION_CELL_METRES / cell_size), 1)

    def integrate(cover: np.ndarray, values: np.ndarray | float = 1.0) -> np.ndarray:
        return _sum_blocks(np.where(cover > 0, cover * values, 0), factor) * np.float32(cell_size**2)

    sums = PairSums(
        compared=integrate(compared),
        lost=integrate(lost),
        out_of_domain=integrate(common_cover - compared),
        became_paler=integrate(compared, current_cells.is_paler & ~previous_cells.is_paler),
        previous=integrate(compared, previous_cells.mean),
        current=integrate(compared, current_cells.mean),
        previous_uncertainty=integrate(
            compared, np.nan_to_num(previous_cells.uncertainty, nan=previous_map.summary.uncertainty or 0)
        ),
        current_uncertainty=integrate(
            compared, np.nan_to_num(current_cells.uncertainty, nan=current_map.summary.uncertainty or 0)
        ),
        lost_value=integrate(lost, previous_cells.mean),
    )
    return MapPair(grid.scale_pixel_size(factor), sums)


def has_new_ground_cover(previous_map: MapFile, current_map: MapFile) -> bool:
    """Return whether `current_map` excluded far more weeds or grass than `previous_map`."""
    return current_map.summary.weed_area > _MIN_WEED_AREA_RATIO * previous_map.summary.weed_area


def _remove_trimmed_cover(previous_cover: np.ndarray, current_cover: np.ndarray, cell_size: float) -> np.ndarray:
    """Return `previous_cover` without what the exclusion of ground cover removes: rims, and scattered plants."""
    if not previous_cover.any():
        return previous_cover
    density = cv2.blur(previous_cover, _compute_window_shape(_DENSITY_WINDOW_METRES, cell_size))
    min_cover = _MIN_CANOPY_COVER_RATIO * previous_cover.max()
    is_dense = density >= _MIN_CROP_DENSITY_RATIO * np.median(density[previous_cover >= min_cover])
    is_crop = dilate_mask(is_dense, _DENSITY_WINDOW_METRES / 2 / cell_size)
    is_rim = dilate_mask(current_cover >= min_cover, _TRIMMED_RIM_METRES / cell_size)
    return np.where(is_crop & ~is_rim, previous_cover, np.minimum(previous_cover, current_cover))


def _compute_window_shape(size_metres: float, cell_size: float) -> tuple[int, int]:
    size = int(size_metres / cell_size) | 1
    return size, size


def _sum_blocks(plane: np.ndarray, factor: int) -> np.ndarray:
    """Return the sums of `plane` over blocks of `factor` cells on a side."""
    padded = np.pad(plane.astype(np.float32, copy=False), [(0, -size % factor) for size in plane.shape])
    row_sums = padded.reshape(-1, factor, padded.shape[1]).sum(axis=1)
    return np.add.reduceat(row_sums, np.arange(0, plane.shape[1], factor), axis=1)


def _find_loss_area(
    previous_cover: np.ndarray, current_cover: np.ndarray, retained_mask: np.ndarray, cell_size: float
) -> np.ndarray:
    """Return the cells in which a decrease of cover is lost canopy, and not noise or an offset between the maps."""
    if not previous_cover.any():
        return np.zeros(previous_cover.shape, bool)

    def find_windows(size_metres: float, max_remaining_fraction: float) -> np.ndarray:
        window = _compute_window_shape(size_metres, cell_size)
        previous_mean = cv2.blur(previous_cover, window)
        min_cover = _MIN_WINDOW_COVER_RATIO * np.median(previous_mean[previous_cover > 0])
        centre_mask = (previous_mean >= min_cover) & (
            cv2.blur(current_cover, window) < max_remaining_fraction * previous_mean
        )
        return cv2.dilate(centre_mask.view(np.uint8), np.ones(window, np.uint8)) > 0

    thinned_mask = find_windows(_THINNING_WINDOW_METRES, _MAX_THINNING_REMAINDER)
    # If much canopy has both vanished and appeared, the maps are offset, and a small gap is no evidence.
    if np.minimum(previous_cover, current_cover).sum() < _MIN_OVERLAP_FRACTION * min(
        previous_cover.sum(), current_cover.sum()
    ):
        return thinned_mask
    return np.asarray(thinned_mask | (find_windows(_LOSS_WINDOW_METRES, _MAX_LOSS_REMAINDER) & ~retained_mask))


def estimate_roughness(values: np.ndarray, cell_size: float) -> float:
    """Estimate the SD of the cell-to-cell variation of `values`, which are NaN where unknown.

    It is the median absolute second difference, to which a gradient or a patch adds nothing, in the roughest of four
    directions. It is limited to a multiple of the smoothest direction's, so that a change of alternate rows is not
    noise. On a difference of two maps, the crop's own pattern has cancelled. It is 0 if there are too few cells.
    """
    lag = max(round(_NOISE_LAG_METRES / cell_size), 1)
    padded = np.pad(values, lag, constant_values=np.nan)
    row_count, column_count = values.shape
    medians = []
    for row_step, column_step in ((0, lag), (lag, 0), (lag, lag), (lag, -lag)):
        forward = padded[lag + row_step :, lag + column_step :][:row_count, :column_count]
        backward = padded[lag - row_step :, lag - column_step :][:row_count, :column_count]
        second_differences = np.abs(forward - 2 * values + backward)
        if np.count_nonzero(np.isfinite(second_differences)) >= _MIN_NOISE_SAMPLES:
            medians.append(float(np.nanmedian(second_differences)))
    return _SECOND_DIFFERENCE_TO_SD * min(max(medians), _MAX_ANISOTROPY * min(medians)) if medians else 0.0
