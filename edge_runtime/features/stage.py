"""The stage behind scanned leaves: its green, red and NIR reflectance as a smooth function of position."""

import math
from dataclasses import dataclass

import numpy as np

# Chlorophyll does not absorb NIR, so tissue of any colour has about the NIR of the green leaves. These multiples of
# their median bound it: necrotic tissue is the darkest, and paper or a white reference is brighter.
MIN_TISSUE_NIR = 0.3
MAX_TISSUE_NIR = 1.5
_WHITE_TISSUE_LEVELS = (0.9, 1.2)
# A pixel differs from the stage if one band is off by the largest of these, which were chosen on simulated scans.
_LEVEL_TOLERANCE_FRACTION = 0.15  # of the leaves' NIR
_BRIGHTNESS_TOLERANCE_FRACTION = 0.15  # of the stage's own reflectance
_NOISE_SDS = 4.0
_MAD_TO_SD = 1.4826  # for a normal distribution
# A stage with the NIR of tissue is distinguished from tissue by the fraction of the frame's border that it covers.
_MIN_NEUTRAL_BORDER_FRACTION = 0.1
_MIN_BROWN_BORDER_FRACTION = 0.75
_MIN_BROWN_NIR_TO_GREEN = 1.5
_MAX_SAMPLES = 3000
_MIN_SAMPLES = 30
_MODE_CANDIDATES = 48
_FIT_ITERATIONS = 8
_RIDGE = 1e-3  # per sample; keeps the surface flat where the stage is not visible


@dataclass(frozen=True)
class Stage:
    """A quadratic surface for each of green, red and NIR.

    Attributes
    ----------
    coefficients : ndarray
        (band, term), for coordinates that run from -1 to 1 across the frame.
    min_tolerance : float
        The smallest difference in reflectance that is not noise.
    colour : ndarray
        The median green, red and NIR of the stage.
    """

    coefficients: np.ndarray
    min_tolerance: float
    colour: np.ndarray

    def predict_reflectance(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return (band, row, column) at the row coordinates `y` and the column coordinates `x`."""
        constant, by_x, by_y, by_xx, by_yy, by_xy = self.coefficients.T[:, :, None, None].astype(np.float32)
        y = y[:, None]
        return np.asarray((constant + by_y * y + by_yy * y**2) + (by_x * x + by_xx * x**2) + (by_xy * y) * x)

    def compute_contrast(self, values: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """Return the largest difference of a band of `values` from `expected`, in multiples of the tolerance."""
        return _compute_contrast(values, expected, self.min_tolerance)

    def is_similar_to_white_tissue(self, leaf_nir: float) -> bool:
        """Return whether tissue that reflects about `leaf_nir` in every band can have the stage's reflectance."""
        white_colours = np.outer(np.ones(3), _WHITE_TISSUE_LEVELS) * leaf_nir
        return bool((self.compute_contrast(white_colours, self.colour[:, None]) < 1).any())


def compute_coordinates(indices: np.ndarray, size: int) -> np.ndarray:
    """Return pixel `indices` along a side of `size` pixels as coordinates from -1 to 1."""
    return ((indices + 0.5) * (2 / size) - 1).astype(np.float32)


def fit_stage(
    values: np.ndarray, background_mask: np.ndarray, surround_mask: np.ndarray, leaf_nir: float
) -> Stage | None:
    """Fit the stage to the most frequent colour of the background.

    Parameters
    ----------
    values : ndarray
        Green, red and NIR as (band, row, column), over the whole frame.
    background_mask : ndarray
        The valid pixels that are not green tissue.
    surround_mask : ndarray
        The pixels near the green leaves. A sheet under the leaves is the stage, even if it is the smaller part.
    leaf_nir : float
        The median NIR of the green leaves.

    Returns
    -------
    Stage or None
        None if tissue fills the frame.
    """
    stage = _fit_dominant_surface(values, background_mask & surround_mask, leaf_nir)
    if stage is None or _has_tissue_nir(stage, leaf_nir):
        stage = _fit_dominant_surface(values, background_mask, leaf_nir)
    if stage is None or not _has_tissue_nir(stage, leaf_nir):
        return stage
    green, _, nir = stage.colour
    is_brown = nir > _MIN_BROWN_NIR_TO_GREEN * green
    min_fraction = _MIN_BROWN_BORDER_FRACTION if is_brown else _MIN_NEUTRAL_BORDER_FRACTION
    return stage if _compute_border_fraction(stage, values, background_mask) >= min_fraction else None


def _has_tissue_nir(stage: Stage, leaf_nir: float) -> bool:
    _, _, nir = stage.colour
    return bool(MIN_TISSUE_NIR * leaf_nir < nir < MAX_TISSUE_NIR * leaf_nir)


def _compute_contrast(values: np.ndarray, expected: np.ndarray, min_tolerance: float) -> np.ndarray:
    tolerance = np.maximum(_BRIGHTNESS_TOLERANCE_FRACTION * expected.max(axis=0), min_tolerance)
    return np.asarray(np.abs(values - expected).max(axis=0) / tolerance)


def _compute_border_fraction(stage: Stage, values: np.ndarray, background_mask: np.ndarray) -> float:
    """Return the fraction of the valid pixels on the frame's border that are stage."""
    _, _, nir = values
    valid_mask = np.isfinite(nir)
    rows = np.flatnonzero(valid_mask.any(axis=1))
    columns = np.flatnonzero(valid_mask.any(axis=0))
    stage_count = 0
    valid_count = 0
    for border_rows, border_columns in ((rows[[0, -1]], columns), (rows, columns[[0, -1]])):
        index = np.ix_(border_rows, border_columns)
        y = compute_coordinates(border_rows, values.shape[1])
        x = compute_coordinates(border_columns, values.shape[2])
        contrast = stage.compute_contrast(values[:, *index], stage.predict_reflectance(y, x))
        stage_count += int(np.count_nonzero((contrast < 1) & background_mask[index]))
        valid_count += int(np.count_nonzero(valid_mask[index]))
    return stage_count / valid_count


def _fit_dominant_surface(values: np.ndarray, mask: np.ndarray, leaf_nir: float) -> Stage | None:
    """Start from the modal colour within `mask`, and refit to the inliers so that they follow uneven lighting."""
    indices = np.flatnonzero(mask)
    if len(indices) < _MIN_SAMPLES:
        return None
    rows, columns = np.divmod(indices[:: math.ceil(len(indices) / _MAX_SAMPLES)], mask.shape[1])
    samples = values[:, rows, columns].astype(float)
    y = compute_coordinates(rows, mask.shape[0])
    x = compute_coordinates(columns, mask.shape[1])
    terms = np.array([np.ones(len(x)), x, y, x * x, y * y, x * y])
    tolerance = _LEVEL_TOLERANCE_FRACTION * leaf_nir
    candidates = samples[:, :: math.ceil(len(x) / _MODE_CANDIDATES), None]
    matches = _compute_contrast(samples[:, None], candidates, tolerance) < 1
    inliers = matches[matches.sum(axis=1).argmax()]
    penalty = _RIDGE * np.diag([0.0, 1, 1, 1, 1, 1])
    for _ in range(_FIT_ITERATIONS):
        design = terms[:, inliers]
        normal_matrix = design @ design.T + penalty * design.shape[1]
        coefficients = np.linalg.solve(normal_matrix, design @ samples[:, inliers].T).T
        expected = coefficients @ terms
        new_inliers = _compute_contrast(samples, expected, tolerance) < 1
        if not new_inliers.any() or (new_inliers == inliers).all():
            break
        inliers = new_inliers
    noise = _MAD_TO_SD * float(np.median(np.abs(samples - expected)[:, inliers]))
    return Stage(coefficients, max(tolerance, _NOISE_SDS * noise), np.median(samples[:, inliers], axis=1))
