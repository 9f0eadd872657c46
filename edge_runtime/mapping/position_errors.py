"""The position error of each part of a map, for the commands that act on positions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.core.scene import Grid
from edge_runtime.mapping.map_file import MapFile

# In metres, for a map of raw captures that states no measured error.
ASSUMED_POSITION_ERROR = 3.0
ASSUMED_ERROR_CAVEAT = "raw captures are placed only to a few metres"
_NEGLIGIBLE_POSITION_ERROR = 0.5  # metres


@dataclass(frozen=True)
class PositionErrors:
    """90th percentiles of the distance from the true position, in metres. They include the GPS bias of the whole map.

    Attributes
    ----------
    base_error : float
        The error outside the uncertain regions. It is 0 if the map states nothing, as an orthomosaic's map does.
    is_measured : bool
        False if `base_error` is assumed.
    region_outlines : tuple of shapely geometries
        The uncertain regions, in the map's pixels.
    region_errors : tuple of float
        The error in each region, which is at least `base_error`.
    """

    base_error: float
    is_measured: bool
    region_outlines: tuple[shapely.Geometry, ...] = ()
    region_errors: tuple[float, ...] = ()

    def compute_errors(self, geometries: Sequence[shapely.Geometry] | np.ndarray) -> np.ndarray:
        """Return the largest error of the ground that each geometry, in the map's pixels, intersects."""
        errors = np.full(len(geometries), self.base_error)
        region_indices, geometry_indices = self._query_regions(geometries)
        np.maximum.at(errors, geometry_indices, np.array(self.region_errors)[region_indices])
        return errors

    def compute_uncertain_mask(
        self, geometries: Sequence[shapely.Geometry] | np.ndarray, feature_size: float = math.inf
    ) -> np.ndarray:
        """Return whether each geometry intersects a region whose error matters at `feature_size` metres."""
        is_uncertain = np.zeros(len(geometries), bool)
        region_indices, geometry_indices = self._query_regions(geometries)
        is_significant = np.array(self.region_errors) > compute_error_tolerance(feature_size)
        is_uncertain[geometry_indices[is_significant[region_indices]]] = True
        return is_uncertain

    def build_caveat(self, feature_size: float) -> str | None:
        """Return a note that states `base_error`, or None if it is negligible at `feature_size` metres."""
        if self.base_error <= compute_error_tolerance(feature_size):
            return None
        if not self.is_measured:
            return ASSUMED_ERROR_CAVEAT
        return f"the map's positions are accurate to {format_distance(self.base_error)}"

    def _query_regions(self, geometries: Sequence[shapely.Geometry] | np.ndarray) -> np.ndarray:
        if not self.region_outlines:
            return np.empty((2, 0), int)
        return np.asarray(shapely.STRtree(geometries).query(self.region_outlines, "intersects"))


def read_position_errors(map_file: MapFile) -> PositionErrors:
    """Return the position errors that the summary and the uncertain regions of `map_file` state."""
    summary = map_file.summary
    if not map_file.grid.compute_corners():
        return PositionErrors(0.0, is_measured=False)
    if summary.position_error is None:
        return PositionErrors(ASSUMED_POSITION_ERROR if summary.placement else 0.0, is_measured=False)
    regions, outlines = map_file.read_region_outlines()
    accuracy = PositionAccuracy(
        summary.position_error,
        summary.shared_position_error or 0.0,
        regions=regions,
        main_block_error=summary.main_block_position_error,
    )
    return build_position_errors(accuracy, outlines)


def build_position_errors(accuracy: PositionAccuracy, region_outlines: Sequence[shapely.Geometry]) -> PositionErrors:
    """Return the errors of `accuracy`, each with its shared error added in quadrature."""
    base_error = accuracy.error if accuracy.main_block_error is None else accuracy.main_block_error
    region_errors = [max(region.error, base_error) for region in accuracy.regions]
    return PositionErrors(
        base_error=math.hypot(base_error, accuracy.shared_error),
        is_measured=True,
        region_outlines=tuple(region_outlines),
        region_errors=tuple(math.hypot(error, accuracy.shared_error) for error in region_errors),
    )


def find_small_outlines(
    outlines: Sequence[shapely.Geometry] | np.ndarray, errors: np.ndarray, grid: Grid
) -> np.ndarray:
    """Return whether each outline is so small that its position error can move every point of it outside.

    Parameters
    ----------
    outlines : sequence of shapely polygons or None
        In the pixels of `grid`. None gives False.
    errors : ndarray
        Each outline's position error in metres, which is compared with the radius of its inscribed circle.
    grid : Grid
        Georeferenced.
    """
    metric_outlines = apply_affine(np.array(outlines, object), compute_metric_transform(grid))
    return np.asarray(shapely.is_empty(shapely.buffer(metric_outlines, -errors, quad_segs=2)))


def compute_error_tolerance(feature_size: float) -> float:
    """Return the position error in metres that needs no caveat, for circles or cells of `feature_size` metres."""
    return min(_NEGLIGIBLE_POSITION_ERROR, feature_size / 2)


def format_distance(metres: float) -> str:
    """Return `metres` with two significant digits and its unit, such as "0.25 m" or "120 m"."""
    return f"{float(f'{metres:.2g}'):g} m"
