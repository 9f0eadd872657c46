"""Refinement of the border between a crop and its ground cover from the overview's cells to finer ones.

A rim is a fifth of a young crown, and often its palest part, so it can be neither dropped nor kept with its grass.
Each sample of it is compared with the crown and the cover beside it, so that a pale crown is judged by its own colour.
The thresholds were chosen on the real and simulated scenes that docs/accuracy.md scores.
"""

from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.area_means import average_blocks
from edge_runtime.features.ground_cover import GroundCover
from edge_runtime.features.morphology import dilate_mask, erode_mask, smooth_masked
from edge_runtime.features.overview import NIR

REFERENCE_RADIUS_CELLS = 5  # the cells that give a sample its crop and cover colours are at most this far away
_RIM_CELLS = 2.0  # on each side of the border
_MIXED_CELLS = 1.5  # cells this near to the border are not used as examples
_MIN_LOG_SD = 0.02  # sensor noise
_MIN_REFLECTANCE = 1e-4
_MIN_SAMPLE_COUNT = 100
_OVERALL_MEAN_WEIGHT = 1e-5  # gives a mean to the cells that have no example around them
_MAX_LOG_ODDS = 6.0
_CELL_LOG_ODDS = 2.0  # the prior from the cell's class, which decides where the two colours are alike
_MIN_SEPARATION = 3.0  # between the two colours, in SDs of the cover's
_MAX_COVER_BRIGHTNESS_SCORE = 2.0  # in SDs
_MAX_COVER_FRACTION = 0.35  # of a mixed sample on the border
_SMOOTHING_KERNEL_SIZE = 3  # in samples
_MIN_MIXTURE_SEPARATION = 2.0  # in SDs of the crop's colour; under it, that fraction is noise


class _Residuals(NamedTuple):
    """The (plane, sample) `values` of the rim less a class's local mean, and that class's triangular `whitening`."""

    values: np.ndarray
    whitening: np.ndarray

    def compute_log_density(self) -> np.ndarray:
        """Return each sample's Gaussian log density, up to a constant."""
        scores = self.whitening @ self.values
        return np.asarray(np.log(np.diag(self.whitening)).sum() - np.square(scores).sum(axis=0) / 2)


def refine_alleys(samples: np.ndarray, is_plant: np.ndarray, ground_cover: GroundCover, subdivision: int) -> np.ndarray:
    """Return which samples are in an alley.

    Parameters
    ----------
    samples : ndarray
        (plane, row, column) reflectance, with `subdivision` samples along each side of a cell of `ground_cover`.
    is_plant : ndarray of bool
        The samples that have a plant's colour.
    ground_cover : GroundCover
        The classes of the cells.
    subdivision : int
        The number of samples along the side of a cell.

    Returns
    -------
    ndarray of bool
        (row, column), true for the samples that are not crop and are inside the planting.
    """
    is_alley = _expand_cells(ground_cover.is_alley, subdivision)
    is_plant = is_plant & np.isfinite(samples).all(axis=0)
    crop_cells = erode_mask(ground_cover.is_crop, _MIXED_CELLS) & ~ground_cover.is_presumed
    cover_cells = ground_cover.is_cover & ~dilate_mask(ground_cover.is_crop, _MIXED_CELLS)
    is_crop_example = _expand_cells(crop_cells, subdivision) & is_plant
    is_cover_example = _expand_cells(cover_cells, subdivision) & is_plant
    if min(np.count_nonzero(is_crop_example), np.count_nonzero(is_cover_example)) < _MIN_SAMPLE_COUNT:
        return is_alley
    rim_cells = dilate_mask(ground_cover.is_crop, _RIM_CELLS) & dilate_mask(~ground_cover.is_crop, _RIM_CELLS)
    rim_cells |= ground_cover.is_presumed
    rim_cells &= ground_cover.extent & dilate_mask(crop_cells, REFERENCE_RADIUS_CELLS)
    is_rim = _expand_cells(rim_cells, subdivision)

    log_reflectance = np.log(np.fmax(samples, np.float32(_MIN_REFLECTANCE)))
    colours = np.delete(log_reflectance, NIR, axis=0) - log_reflectance[NIR]
    crop_residuals = _compute_residuals(colours, is_crop_example, is_rim, subdivision)
    cover_residuals = _compute_residuals(colours, is_cover_example, is_rim, subdivision)
    log_odds = _compare_colours(crop_residuals, cover_residuals) + _compare_brightness(
        log_reflectance[NIR], is_cover_example, is_rim, subdivision
    )
    prior = np.where(is_alley[is_rim], -_CELL_LOG_ODDS, _CELL_LOG_ODDS)
    scores = np.where(is_alley, np.float32(-_MAX_LOG_ODDS), np.float32(_MAX_LOG_ODDS))
    scores[is_rim] = log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS) + prior
    is_alley[is_rim] = (smooth_masked(scores, is_plant, _SMOOTHING_KERNEL_SIZE) < 0)[is_rim]

    is_border = cv2.dilate((is_alley & is_plant).view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    is_alley[is_rim] |= is_border[is_rim] & _find_mixtures(crop_residuals, cover_residuals)
    return is_alley


def _expand_cells(cells: np.ndarray, subdivision: int) -> np.ndarray:
    return cells.repeat(subdivision, axis=-2).repeat(subdivision, axis=-1)


def _subtract_local_means(planes: np.ndarray, is_example: np.ndarray, subdivision: int) -> np.ndarray:
    """Return (plane, row, column) `planes` less the Gaussian-weighted mean of the examples around each cell."""
    cells = average_blocks(np.concatenate([planes * is_example, is_example[None]], dtype=np.float32), subdivision)
    kernel_size = 2 * REFERENCE_RADIUS_CELLS + 1
    sums = np.array(
        [cv2.GaussianBlur(plane, (kernel_size, kernel_size), REFERENCE_RADIUS_CELLS / 3) for plane in cells]
    )
    sums += np.float32(_OVERALL_MEAN_WEIGHT) * cells.sum(axis=(1, 2), keepdims=True) / cells[-1].sum()
    return np.asarray(planes - _expand_cells(sums[:-1] / sums[-1], subdivision))


def _compute_residuals(colours: np.ndarray, is_example: np.ndarray, is_rim: np.ndarray, subdivision: int) -> _Residuals:
    """Return the rim's colours less the local mean of the examples, with the examples' whitening matrix."""
    residuals = _subtract_local_means(colours, is_example, subdivision)
    examples = residuals[:, is_example]
    covariance = examples @ examples.T / examples.shape[1] + _MIN_LOG_SD**2 * np.eye(len(examples))
    return _Residuals(residuals[:, is_rim], np.linalg.inv(np.linalg.cholesky(covariance)).astype(np.float32))


def _compare_colours(crop: _Residuals, cover: _Residuals) -> np.ndarray:
    """Return each rim sample's log odds of being crop; 0 where the crop has the cover's own colour."""
    separations = np.linalg.norm(cover.whitening @ (crop.values - cover.values), axis=0)
    return np.where(separations > _MIN_SEPARATION, crop.compute_log_density() - cover.compute_log_density(), 0)


def _compare_brightness(
    log_nir: np.ndarray, is_cover_example: np.ndarray, is_rim: np.ndarray, subdivision: int
) -> np.ndarray:
    """Return the log odds of being crop for rim samples that are brighter than the cover. A darker one may be shade."""
    excess = _subtract_local_means(log_nir[None], is_cover_example, subdivision)[0].clip(0)
    variance = 2 * np.square(excess[is_cover_example]).mean() + _MIN_LOG_SD**2
    return np.asarray((np.square(excess[is_rim]) / variance - _MAX_COVER_BRIGHTNESS_SCORE**2).clip(0) / 2)


def _find_mixtures(crop: _Residuals, cover: _Residuals) -> np.ndarray:
    """Return which rim samples are over `_MAX_COVER_FRACTION` of the way from the crop's colour to the cover's."""
    differences = crop.whitening @ (crop.values - cover.values)
    squared_separations = np.square(differences).sum(axis=0)
    projections = (crop.whitening @ crop.values * differences).sum(axis=0)
    is_separated = squared_separations > _MIN_MIXTURE_SEPARATION**2
    return np.asarray(is_separated & (projections > _MAX_COVER_FRACTION * squared_separations))
