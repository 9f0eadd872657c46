"""Ground distances and coordinate transforms for images in any CRS."""

import math
from typing import Any

import numpy as np
import shapely
from affine import Affine
from rasterio._err import CPLE_BaseError as GdalError  # rasterio has no public name for it
from rasterio.crs import CRS
from rasterio.warp import transform as transform_points

from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Grid, is_local_crs
from edge_runtime.core.windows import Window

WGS84 = CRS.from_epsg(4326)
METRES_PER_DEGREE = 111_195  # of latitude, on a sphere of the Earth's mean radius

_UTM_ZONE_1_NORTH_EPSG = 32601
_UTM_ZONE_1_SOUTH_EPSG = 32701
_UTM_ZONE_WIDTH_DEGREES = 6
_UTM_ZONE_COUNT = 60
_ROUNDING_TOLERANCE_CELLS = 1e-6  # prevents a rounding error from adding a row or column

type Shapes = Any  # a `shapely.Geometry`, or a sequence or array of them


def get_utm_crs(longitude: float, latitude: float) -> CRS:
    """Return the WGS 84 UTM zone that contains a position in degrees."""
    first_zone_epsg = _UTM_ZONE_1_NORTH_EPSG if latitude >= 0 else _UTM_ZONE_1_SOUTH_EPSG
    zone_index = int((longitude + 180) // _UTM_ZONE_WIDTH_DEGREES) % _UTM_ZONE_COUNT
    return CRS.from_epsg(first_zone_epsg + zone_index)


def compute_degree_lengths(latitude: float) -> np.ndarray:
    """Return the metres per degree of longitude and of latitude at `latitude`, in degrees."""
    return METRES_PER_DEGREE * np.array([math.cos(math.radians(latitude)), 1])


def compute_displacement(start: tuple[float, float], end: tuple[float, float]) -> np.ndarray:
    """Return the metres east and north from `start` to `end`, which are nearby (longitude, latitude) positions."""
    degrees = math.remainder(end[0] - start[0], 360), end[1] - start[1]
    return compute_degree_lengths(start[1]) * degrees


def compute_distance(first: tuple[float, float], second: tuple[float, float]) -> float:
    """Return the horizontal distance in metres between two nearby (longitude, latitude) positions."""
    return math.hypot(*compute_displacement(first, second))


def unwrap_longitudes(shapes: Shapes, origin: float) -> Shapes:
    """Return `shapes`, which are in degrees, with each longitude within 180° of `origin`."""
    return shapely.transform(shapes, lambda xy: xy - (360, 0) * np.round((xy - origin) / 360))


def convert_pixels_to_degrees(grid: Grid, pixels: np.ndarray) -> np.ndarray:
    """Convert `pixels`, an (n, 2) array of (column, row) in `grid`, to (longitude, latitude)."""
    return _convert_pixels_to_crs(grid, pixels, WGS84)


def _convert_pixels_to_crs(grid: Grid, pixels: np.ndarray, crs: CRS) -> np.ndarray:
    if not grid.transform or not grid.crs:
        raise InputError("it is not georeferenced: expected a CRS and a geotransform")
    if is_local_crs(grid.crs):
        raise InputError("it has a local CRS, but longitude and latitude are required; georeference it")
    xy = grid.transform @ np.reshape(pixels, (-1, 2)).T
    return np.column_stack(xy if crs == grid.crs else transform_points(grid.crs, crs, *xy))


def compute_crs_transform(grid: Grid, crs: CRS, fit_window: Window | None = None) -> Affine:
    """Return the affine transform from the pixels of `grid` to `crs`.

    It is fitted to the corners of `fit_window`, by default the whole grid. Over a field, its error is a few
    centimetres.
    """
    if crs == grid.crs and grid.transform:
        return grid.transform
    window = fit_window or Window.from_shape(grid.shape)
    corners = np.array([(x, y) for x in (window.left, window.right) for y in (window.top, window.bottom)], float)
    coefficients, *_ = np.linalg.lstsq(np.c_[corners, np.ones(4)], _convert_pixels_to_crs(grid, corners, crs))
    return Affine(*coefficients.T.ravel())


def get_metric_crs(grid: Grid) -> CRS:
    """Return the UTM zone of the centre of `grid`."""
    return get_utm_crs(*convert_pixels_to_degrees(grid, np.array(grid.shape[::-1]) / 2)[0])


def compute_metric_transform(grid: Grid) -> Affine:
    """Return the transform from pixels to metres east and north, in the grid's UTM zone or local CRS."""
    if grid.crs and grid.transform and is_local_crs(grid.crs):
        return Affine.scale(grid.crs.units_factor[1]) @ grid.transform
    return compute_crs_transform(grid, get_metric_crs(grid))


def build_metric_grid(grid: Grid, cell_metres: float, max_cell_count: float = math.inf) -> Grid:
    """Return a north-up UTM grid that covers `grid`.

    Its cells are `cell_metres` wide, or wider if their count would exceed `max_cell_count`.
    """
    west, south, east, north = apply_affine(shapely.box(0, 0, *grid.shape[::-1]), compute_metric_transform(grid)).bounds
    cell_metres = max(cell_metres, math.sqrt((east - west) * (north - south) / max_cell_count))
    row_count = math.ceil((north - south) / cell_metres - _ROUNDING_TOLERANCE_CELLS)
    column_count = math.ceil((east - west) / cell_metres - _ROUNDING_TOLERANCE_CELLS)
    transform = Affine(cell_metres, 0, west, 0, -cell_metres, north)
    return Grid((row_count, column_count), get_metric_crs(grid), transform, cell_metres)


def compute_pixel_transform(source: Grid, target: Grid, fit_window: Window | None = None) -> Affine:
    """Return the transform from the pixels of `source` to those of `target`, fitted over `fit_window`."""
    assert target.transform is not None
    return ~target.transform @ compute_crs_transform(source, target.crs, fit_window)


def apply_affine(shapes: Shapes, transform: Affine) -> Shapes:
    """Return the shapely geometries `shapes` with `transform` applied to their coordinates."""
    return shapely.transform(shapes, lambda xy: np.column_stack(transform @ xy.T))


def reproject_shapes(shapes: np.ndarray, source: CRS, target: CRS) -> np.ndarray:
    """Return `shapes` in the CRS `target`, with None for each that is outside its domain."""
    if not len(shapely.get_coordinates(shapes)):
        return shapes
    try:
        projected = shapely.transform(shapes, lambda xy: np.column_stack(transform_points(source, target, *xy.T)))
    except GdalError:  # one such shape fails the whole call
        halves = (reproject_shapes(half, source, target) for half in np.array_split(shapes, 2))
        return np.concatenate(list(halves)) if len(shapes) > 1 else np.array([None])
    return np.where(np.isfinite(shapely.bounds(projected)).all(axis=1), projected, np.array(None))


def convert_shapes_to_degrees(shapes: Shapes, grid: Grid) -> Shapes:
    """Convert `shapes` from the pixels of `grid` to longitude and latitude."""
    return shapely.transform(shapes, lambda xy: convert_pixels_to_degrees(grid, xy))


def buffer_inward(outlines: Shapes, grid: Grid, distance_metres: float) -> Shapes:
    """Return `outlines`, which are in the pixels of `grid`, buffered inwards by `distance_metres`."""
    to_metres = compute_metric_transform(grid)
    buffered = shapely.buffer(apply_affine(outlines, to_metres), -distance_metres, join_style="mitre")
    return apply_affine(buffered, ~to_metres)
