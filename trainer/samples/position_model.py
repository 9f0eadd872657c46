"""The probability that a GPS reading was taken in each plot, given the positions of all readings.

A recorded position is the true position plus a shift that all readings share plus an error of its own. The true
position is either a plot's centroid or anywhere in it. The shift, the size of the errors and that choice are unknown,
so their posterior is computed on a grid and marginalised. Exact readings thus get a small noise level, and on a regular
planting a shift stays ambiguous with the shifts that differ from it by one spacing.

The constants are priors, chosen by reasoning and checked on simulated orchards only.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import shapely
from threadpoolctl import threadpool_limits

MIN_PROBABILITY = 0.95  # of a join or a shift that counts as certain

_RADIUS_90_PER_SD = math.sqrt(-2 * math.log(0.1))  # of a circular normal distribution
_MIN_CELL_METRES = 0.2
_CELLS_PER_SD = 7  # the cell grows with a large GPS error, which bounds the work
_SHIFT_RANGE_SDS = 4.5
_MAX_SHIFT_CELLS = 50  # a larger shift is not found; the readings then fit no plots, or several
_NOISE_RANGE_SDS = 3.5
_NOISE_LEVEL_COUNT = 6
_MIN_NOISE_CELLS = 0.75  # it covers the rounding of positions to cells
_MAX_NOISE_RATIO = 1.5  # the largest noise level, relative to the stated error
_MIN_OUTLIER_SD_METRES = 0.5  # even with an exact receiver, a person may stand beside the plant
_OUTLIER_FRACTION = 0.05  # of the readings that have the full stated error, however good the others are
_BACKGROUND_DENSITY = 1e-4  # per m², of readings that belong to no plot
_LARGE_PLOT_AREA = 25.0  # m²; a larger plot is expected to get readings in proportion to its area
# The shift's prior has two components. Positions from the map or from a corrected receiver have no shift. For any
# other, all shifts within the stated error are equally probable, so that being shorter is no evidence for a shift.
_NO_SHIFT_WEIGHT = 0.6
_NO_SHIFT_SD_METRES = 0.1
_SHIFT_TAIL_EXPONENT = 6  # beyond the stated error the density falls with this power, to 5 % at 1.65 times that error
_SAME_FIX_METRES = 0.5  # readings this close together share one error, and count as one
_NEGLIGIBLE_SHIFT_METRES = 0.4
_MAX_NEGLIGIBLE_PROBABILITY = 0.1  # a shift is reported if a negligible one is less probable than this
_SHIFT_TOLERANCE_METRES = 1.0  # shifts this close together are the same one
_MIN_FIT_RATIO = 0.2  # a reading fits a shift that has this fraction of its best likelihood
_MIN_ALTERNATIVE_FIT_FRACTION = 0.6  # of the readings that fit the best shift


class SharedShift(NamedTuple):
    """(east, north) in metres, from the plots to the readings. `alternative` is None if `offset` is certain."""

    offset: np.ndarray
    alternative: np.ndarray | None


class _Support(NamedTuple):
    """The raster cells in which one reading may have been taken, with the plot and prior weight of each."""

    cells: np.ndarray  # flat indices
    plot_indices: np.ndarray
    weights: np.ndarray


class PositionModel:
    """Fits the shared shift and the noise of readings to plots.

    Parameters
    ----------
    points : ndarray of shape (reading, 2)
        East and north in metres.
    outlines : ndarray of shapely polygons or None
        The plots, in the same coordinates.
    gps_error, map_error : float
        The 90th percentile of the readings' error and of the map's, in metres.
    local_errors : ndarray of shape (reading,)
        The map's further error at each reading, as in an uncertain region, in metres.
    """

    def __init__(
        self, points: np.ndarray, outlines: np.ndarray, gps_error: float, map_error: float, local_errors: np.ndarray
    ) -> None:
        total_sd = math.hypot(gps_error, map_error) / _RADIUS_90_PER_SD
        self._cell_metres = max(_MIN_CELL_METRES, gps_error / _RADIUS_90_PER_SD / _CELLS_PER_SD)
        self._shift_sd = max(total_sd, self._cell_metres / 2)
        min_noise = _MIN_NOISE_CELLS * self._cell_metres
        max_noise = max(_MAX_NOISE_RATIO * gps_error / _RADIUS_90_PER_SD, min_noise)
        outlier_sd = max(gps_error / _RADIUS_90_PER_SD, _MIN_OUTLIER_SD_METRES)
        self._noise_sds = np.append(np.geomspace(min_noise, max_noise, _NOISE_LEVEL_COUNT), outlier_sd)
        shift_radius = min(math.ceil(_SHIFT_RANGE_SDS * self._shift_sd / self._cell_metres), _MAX_SHIFT_CELLS)
        self._shift_steps = np.arange(-shift_radius, shift_radius + 1)
        self._radius_cells = shift_radius + math.ceil(_NOISE_RANGE_SDS * self._noise_sds.max() / self._cell_metres)
        self._shifts = self._cell_metres * np.stack(np.meshgrid(self._shift_steps, self._shift_steps), axis=-1)
        self._points = points
        self._local_sds = np.round(local_errors / _RADIUS_90_PER_SD, 1)
        self._outlines = outlines
        self._tree = shapely.STRtree(outlines)
        shapely.prepare(outlines)
        self._areas = shapely.area(outlines)
        self._centroids = shapely.centroid(outlines)
        self._get_kernels = lru_cache(maxsize=8)(self._build_kernels)
        self._get_plot_cells = lru_cache(maxsize=1024)(self._rasterise_plot)
        with threadpool_limits(1):  # on matrices this small, BLAS threads only add overhead
            self._posterior = self._compute_posterior()  # (true position, noise level, north shift, east shift)

    @property
    def noise_sd(self) -> float:
        """The posterior mean of the SD of each reading's own error along one axis, in metres."""
        return float(self._posterior.sum(axis=(0, 2, 3)) @ self._noise_sds[:-1])

    def find_shift(self) -> SharedShift | None:
        """Return the shift that the readings share, or None if they show none."""
        probabilities = self._posterior.sum(axis=(0, 1))
        if probabilities[self._measure_distances(0) <= _NEGLIGIBLE_SHIFT_METRES].sum() > _MAX_NEGLIGIBLE_PROBABILITY:
            return None
        tolerance = max(_SHIFT_TOLERANCE_METRES, 2 * self.noise_sd)
        offset, is_in_peak = self._locate_peak(probabilities, tolerance)
        if probabilities[is_in_peak].sum() >= MIN_PROBABILITY:
            return SharedShift(offset, None)
        alternative_offset, _ = self._locate_peak(np.where(is_in_peak, 0, probabilities), tolerance)
        return SharedShift(offset, alternative_offset)

    def compute_probabilities(self) -> list[dict[int, float]]:
        """Return for each reading the probability of each nearby plot, by index. The remainder is that of no plot."""
        with threadpool_limits(1):
            return list(map(self._compute_plot_probabilities, range(len(self._points))))

    def _compute_plot_probabilities(self, reading_index: int) -> dict[int, float]:
        supports = self._build_supports(reading_index)
        kernels = self._get_kernels(self._local_sds[reading_index])
        ratios = self._posterior / self._compute_likelihoods(supports, kernels)
        probabilities: dict[int, float] = {}
        for support, ratio in zip(supports, ratios, strict=True):
            weighted = np.concatenate(
                [(1 - _OUTLIER_FRACTION) * ratio, _OUTLIER_FRACTION * ratio.sum(0, keepdims=True)]
            )
            cell_factors = (kernels.transpose(0, 2, 1) @ weighted @ kernels).sum(axis=0).ravel()
            plot_indices, inverse = np.unique(support.plot_indices, return_inverse=True)
            totals = np.bincount(inverse, support.weights * cell_factors[support.cells])
            for plot_index, total in zip(plot_indices.tolist(), totals.tolist(), strict=True):
                probabilities[plot_index] = probabilities.get(plot_index, 0) + total
        return probabilities

    def _compute_posterior(self) -> np.ndarray:
        """Return the posterior over (true position, noise level, north shift, east shift). It sums to 1."""
        shape = (2, _NOISE_LEVEL_COUNT, *self._shifts.shape[:2])
        log_posterior = np.broadcast_to(np.log(self._compute_shift_prior()), shape).copy()
        fit_counts = np.zeros(shape)
        points = shapely.points(self._points)
        neighbour_counts = np.bincount(shapely.STRtree(points).query(points, "dwithin", _SAME_FIX_METRES)[0])
        for reading_index, neighbour_count in enumerate(neighbour_counts):
            kernels = self._get_kernels(self._local_sds[reading_index])
            likelihoods = self._compute_likelihoods(self._build_supports(reading_index), kernels)
            log_posterior += np.log(likelihoods) / neighbour_count
            is_fit = likelihoods - _BACKGROUND_DENSITY > _MIN_FIT_RATIO * likelihoods.max(axis=(2, 3), keepdims=True)
            fit_counts += is_fit / neighbour_count
        posterior = np.exp(log_posterior - log_posterior.max())
        return self._add_alternative_shift(posterior / posterior.sum(), fit_counts)

    def _add_alternative_shift(self, posterior: np.ndarray, fit_counts: np.ndarray) -> np.ndarray:
        """Give half of the probability to a smaller shift that most readings also fit.

        On a regular planting, only the readings at its edge favour the larger shift. They may instead belong to
        plants that the plot file leaves out, so they are no proof.
        """
        best_index = np.unravel_index(posterior.argmax(), posterior.shape)
        offset = self._shifts[best_index[2:]]
        counts = fit_counts[best_index[:2]]
        lengths = self._measure_distances(0)
        is_alternative = (lengths < np.hypot(*offset)) & (
            counts >= _MIN_ALTERNATIVE_FIT_FRACTION * counts[best_index[2:]]
        )
        is_alternative &= self._measure_distances(offset) > _SHIFT_TOLERANCE_METRES + 2 * self._noise_sds[best_index[1]]
        if not is_alternative.any():
            return posterior
        is_alternative &= counts == counts[is_alternative].max()
        posterior[best_index[:2]] += is_alternative / is_alternative.sum()
        return posterior / 2

    def _compute_shift_prior(self) -> np.ndarray:
        lengths = self._measure_distances(0)
        no_shift = np.exp(-((lengths / _NO_SHIFT_SD_METRES) ** 2) / 2)
        any_shift = np.maximum(lengths / (_RADIUS_90_PER_SD * self._shift_sd), 1) ** -_SHIFT_TAIL_EXPONENT
        prior = _NO_SHIFT_WEIGHT * no_shift / no_shift.sum() + (1 - _NO_SHIFT_WEIGHT) * any_shift / any_shift.sum()
        return np.asarray(prior)

    def _measure_distances(self, offset: np.ndarray | float) -> np.ndarray:
        """Return the distance in metres of each shift of the grid from `offset`."""
        return np.asarray(np.linalg.norm(self._shifts - offset, axis=-1))

    def _locate_peak(self, probabilities: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean shift within `tolerance` metres of the most probable one, and the mask of those shifts."""
        peak = self._shifts[np.unravel_index(probabilities.argmax(), probabilities.shape)]
        is_in_peak = self._measure_distances(peak) <= tolerance
        return np.average(self._shifts[is_in_peak], axis=0, weights=probabilities[is_in_peak]), is_in_peak

    def _build_kernels(self, local_sd: float) -> np.ndarray:
        """Return the normal density along one axis, as (noise level, shift, cell). The last level is for outliers."""
        residuals = self._cell_metres * (
            np.arange(-self._radius_cells, self._radius_cells + 1) + self._shift_steps[:, None]
        )
        sds = np.hypot(self._noise_sds, local_sd)[:, None, None]
        densities = np.exp(-((residuals / sds) ** 2) / 2) / (sds * math.sqrt(2 * math.pi))
        return np.where(densities > np.finfo(float).eps, densities, 0)  # subnormal products are slow

    def _compute_likelihoods(self, supports: list[_Support], kernels: np.ndarray) -> np.ndarray:
        """Return one reading's density per m², in the shape of the posterior."""
        raster_size = 2 * self._radius_cells + 1
        rasters = np.array([np.bincount(support.cells, support.weights, raster_size**2) for support in supports], float)
        blurred = kernels @ rasters.reshape(-1, 1, raster_size, raster_size) @ kernels.transpose(0, 2, 1)
        densities = (1 - _OUTLIER_FRACTION) * blurred[:, :-1] + _OUTLIER_FRACTION * blurred[:, -1:]
        return np.asarray(densities + _BACKGROUND_DENSITY)

    def _build_supports(self, reading_index: int) -> list[_Support]:
        """Return the plots' centroids, and their whole areas, in the raster that is centred on `reading_index`."""
        centre = np.rint(self._points[reading_index] / self._cell_metres).astype(int)
        origin = centre - self._radius_cells
        end = centre + self._radius_cells
        plot_indices = self._tree.query(shapely.box(*(self._cell_metres * origin), *(self._cell_metres * end)))
        masses = np.maximum(self._areas[plot_indices] / _LARGE_PLOT_AREA, 1)
        centroid_cells = np.rint(shapely.get_coordinates(self._centroids[plot_indices]) / self._cell_metres).astype(int)
        plot_cells = list(self._iter_plot_cells(plot_indices, origin, end))
        cell_counts = np.array(list(map(len, plot_cells)), int)
        area_weights = masses * np.minimum(self._cell_metres**2 / self._areas[plot_indices], 1)
        raster_size = 2 * self._radius_cells + 1
        supports = []
        for cells, indices, weights in (
            (centroid_cells, plot_indices, masses),
            (
                np.concatenate([np.empty((0, 2), int), *plot_cells]),
                np.repeat(plot_indices, cell_counts),
                np.repeat(area_weights, cell_counts),
            ),
        ):
            columns, rows = (cells - origin).T
            is_inside = (np.minimum(columns, rows) >= 0) & (np.maximum(columns, rows) < raster_size)
            supports.append(_Support((rows * raster_size + columns)[is_inside], indices[is_inside], weights[is_inside]))
        return supports

    def _iter_plot_cells(self, plot_indices: np.ndarray, origin: np.ndarray, end: np.ndarray) -> Iterator[np.ndarray]:
        """Yield each plot's cells. A large plot is clipped to the raster, and a small one is cached whole."""
        all_bounds = np.rint(shapely.bounds(self._outlines[plot_indices]) / self._cell_metres).astype(int)
        is_large = (all_bounds[:, 2:] - all_bounds[:, :2]).max(axis=1, initial=0) > self._radius_cells
        all_bounds[is_large] = np.clip(all_bounds[is_large], np.tile(origin, 2), np.tile(end, 2))
        for plot_index, bounds in zip(plot_indices.tolist(), all_bounds.tolist(), strict=True):
            yield self._get_plot_cells(plot_index, *bounds)

    def _rasterise_plot(self, plot_index: int, west: int, south: int, east: int, north: int) -> np.ndarray:
        """Return the (cell, 2) east and north indices of the plot within the bounds, or else its centroid's."""
        cells = np.mgrid[west : east + 1, south : north + 1].reshape(2, -1).T
        is_inside = shapely.contains_xy(self._outlines[plot_index], self._cell_metres * cells)
        if is_inside.any():
            return np.asarray(cells[is_inside])
        return np.asarray(np.rint(shapely.get_coordinates(self._centroids[plot_index]) / self._cell_metres).astype(int))
