"""The regular pattern of crowns or rows in a binary mask, from its autocorrelation."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from edge_runtime.features.morphology import MaskedSmoother, compute_distance

# Vine rows are at least 1.5 m apart, and nut trees at most about 12 m.
_MIN_SPACING_METRES = 1.4
_MAX_SPACING_METRES = 12.5
_CORRELATION_CELL_METRES = 0.32
# The correlation at a lag less that at half the lag: at most 2. Chosen on the real and simulated test scenes.
_MIN_CONTRAST = 0.3
_MIN_CORRELATION = 0.15
_MIN_RELATIVE_CONTRAST = 0.6  # of the best lag's, for the further lags
_PEAK_WINDOW_SHAPE = (5, 5)  # a peak of the autocorrelation is the maximum of this many lags
_MAX_LAG_COUNT = 4
_MAX_PEAK_COUNT = 16
_MIN_OVERLAP_FRACTION = 0.3  # of the cells with data, at a lag
# Area over that of the largest inscribed disc: 1 for a disc, 1.27 for a square, 2.5 for a 2:1 rectangle.
_MAX_CROWN_AREA_RATIO = 2.2


@dataclass(frozen=True)
class PlantingPattern:
    """The offsets at which a mask repeats, as (lag, 2) rows and columns in cells.

    `lags` are the shortest ones, and `contrast` is the best of theirs. `peak_lags` include their multiples and sums,
    which reach across a gap of several plants.
    """

    lags: np.ndarray
    peak_lags: np.ndarray
    contrast: float

    @cached_property
    def spacing(self) -> float:
        """The median length of the lags, in cells."""
        return float(np.median(np.hypot(*self.lags.T)))


def predict_mask(mask: np.ndarray, has_data: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return, for each cell, the fraction of the cells one of `lags` away that are in `mask`."""
    margin = int(np.abs(lags).max())
    # Cells are numbered row by row in the padded image, so that each lag is one contiguous slice.
    row_count, column_count = mask.shape
    width = column_count + margin
    padded = np.zeros((2, row_count + 2 * margin + 2, width), np.uint8)
    padded[:, margin + 1 : margin + 1 + row_count, :column_count] = mask & has_data, has_data
    cells = padded.reshape(2, -1)
    counts = np.zeros((2, row_count * width), np.uint8)
    for start in (margin + 1) * width + np.concatenate([lags, -lags]) @ (width, 1):
        counts += cells[:, start : start + row_count * width]
    mask_counts, data_counts = counts.reshape(2, row_count, width)[:, :, :column_count]
    return cv2.divide(mask_counts, np.maximum(data_counts, 2), dtype=cv2.CV_32F)


class PatternFinder:
    """Finds the lags at which the masks of one tile repeat.

    Parameters
    ----------
    has_data : ndarray of bool
        (row, column).
    cell_metres : float
        The cell size.
    """

    def __init__(self, has_data: np.ndarray, cell_metres: float) -> None:
        self._step = max(1, round(_CORRELATION_CELL_METRES / cell_metres))
        self._step_metres = self._step * cell_metres
        self._max_lag = max_lag = round(_MAX_SPACING_METRES / self._step_metres)
        self._has_data = np.ascontiguousarray(has_data[:: self._step, :: self._step])
        self._trend_smoother = MaskedSmoother(self._has_data, max_lag | 1)
        self._overlap_counts = self._sum_products(self._has_data)

    def find_pattern(self, mask: np.ndarray) -> PlantingPattern | None:
        """Return the pattern of `mask`, or None if it does not repeat at any planting distance.

        A lag counts if the autocorrelation peaks there and dips at half of it, which a trend or one large patch does
        not.
        """
        correlation = self._compute_autocorrelation(np.ascontiguousarray(mask[:: self._step, :: self._step]))
        local_maxima = cv2.dilate(correlation, np.ones(_PEAK_WINDOW_SHAPE, np.uint8))
        is_peak = (correlation == local_maxima) & (correlation > _MIN_CORRELATION)
        lags = np.column_stack(np.divmod(np.flatnonzero(is_peak), len(is_peak))) - self._max_lag
        # The autocorrelation is symmetric, so keep one lag of each opposite pair.
        lags = lags[(lags[:, 0] > 0) | ((lags[:, 0] == 0) & (lags[:, 1] > 0))]
        lags = lags[np.hypot(*lags.T) * self._step_metres >= _MIN_SPACING_METRES]
        heights = correlation[*(lags + self._max_lag).T]
        contrasts = heights - correlation[*(lags // 2 + self._max_lag).T]
        if not len(lags) or contrasts.max() < _MIN_CONTRAST:
            return None
        is_high = heights >= _MIN_RELATIVE_CONTRAST * heights.max()
        peak_lags = lags[is_high][np.argsort(-heights[is_high], kind="stable")[:_MAX_PEAK_COUNT]]
        lags = lags[contrasts >= _MIN_RELATIVE_CONTRAST * contrasts.max()]
        shortest = np.argsort(np.hypot(*lags.T), kind="stable")[:_MAX_LAG_COUNT]
        return PlantingPattern(self._step * lags[shortest], self._step * peak_lags, float(contrasts.max()))

    def _compute_autocorrelation(self, mask: np.ndarray) -> np.ndarray:
        """Return the autocorrelation of the detrended `mask`, with lag 0 at the centre."""
        residual = (mask - self._trend_smoother.smooth_plane(mask)) * self._has_data
        counts = self._overlap_counts
        centre = self._max_lag, self._max_lag
        covariance = self._sum_products(residual) / np.maximum(counts, 1)
        covariance[counts < _MIN_OVERLAP_FRACTION * counts[centre]] = 0
        return np.asarray(covariance / max(covariance[centre], np.float32(1e-9)))

    def _sum_products(self, plane: np.ndarray) -> np.ndarray:
        """Return the sum of the products of `plane` with itself at each lag."""
        max_lag = self._max_lag
        padded_shape = [cv2.getOptimalDFTSize(max(length, max_lag + 1) + max_lag) for length in plane.shape]
        padded = np.zeros(padded_shape, np.float32)
        padded[: plane.shape[0], : plane.shape[1]] = plane
        spectrum = cv2.dft(padded)
        sums = cv2.idft(cv2.mulSpectrums(spectrum, spectrum, 0, conjB=True), flags=cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)
        lags = np.arange(-max_lag, max_lag + 1)
        return sums.take(lags, axis=0).take(lags, axis=1)


def find_round_components(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the label image of `mask`, and each label's area in cells if it is as compact as a crown, else 0."""
    label_count, label_image = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    labels = label_image.astype(np.intp)  # which NumPy indexes with fastest
    cell_indices = np.flatnonzero(mask)
    cell_labels = labels.take(cell_indices)
    radii = np.zeros(label_count, np.float32)
    np.maximum.at(radii, cell_labels, compute_distance(~mask).take(cell_indices))
    areas = np.bincount(cell_labels, minlength=label_count)
    return labels, np.where(areas <= _MAX_CROWN_AREA_RATIO * np.pi * radii.astype(float) ** 2, areas, 0)


def compute_squareness(labels: np.ndarray) -> float:
    """Return the fourth angular moment of the non-zero `labels`: 0 for discs, 0.43 for squares in one orientation."""
    cell_indices = np.flatnonzero(labels != 0)
    rows, columns = np.divmod(cell_indices, labels.shape[1])
    indices = labels.take(cell_indices)
    sizes = np.maximum(np.bincount(indices), 1)
    row_offsets, column_offsets = (axis - (np.bincount(indices, axis) / sizes)[indices] for axis in (rows, columns))
    moments = np.square(np.square(column_offsets + 1j * row_offsets))
    norms = np.bincount(indices, np.square(np.square(column_offsets) + np.square(row_offsets)))
    # Medians over the components, since those that an edge of the data cuts have any shape.
    parts = [np.bincount(indices, part)[norms > 0] / norms[norms > 0] for part in (moments.real, moments.imag)]
    return float(np.hypot(*np.median(parts, axis=1)))
