"""Divides a block into square cells that follow its rows, and computes the map's statistics in each."""

import math
from typing import TYPE_CHECKING

import cv2
import numpy as np
from affine import Affine
from rasterio.crs import CRS
from rasterio.features import geometry_mask

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.mapping.aggregation import CellStatistics, aggregate_map
from edge_runtime.mapping.map_file import MapFile

if TYPE_CHECKING:
    import shapely

MAX_CELL_COUNT = 1_000_000
_MAX_SLIVER_FRACTION = 0.5  # a cell with less of its area in the block is pooled with its neighbours
_SAMPLES_PER_AXIS = 4  # to measure that fraction
_TOLERANCE_CELLS = 1e-6


def build_row_grid(outline: shapely.Geometry, crs: CRS, row_azimuth: float, cell_size: float) -> Grid:
    """Return a grid over `outline` whose columns run along the crop's rows.

    Parameters
    ----------
    outline : shapely geometry
        In the metres of `crs`.
    crs : CRS
        Projected.
    row_azimuth : float
        Degrees clockwise from the north of `crs`.
    cell_size : float
        In metres.
    """
    # Square cells repeat every 90 degrees, so the least rotation serves.
    to_ground = Affine.rotation(-((row_azimuth + 45) % 90 - 45)) @ Affine.scale(cell_size, -cell_size)
    left, top, right, bottom = apply_affine(outline, ~to_ground).bounds
    row_count = max(math.ceil(bottom - top - _TOLERANCE_CELLS), 1)
    column_count = max(math.ceil(right - left - _TOLERANCE_CELLS), 1)
    return Grid((row_count, column_count), crs, to_ground @ Affine.translation(left, top), cell_size)


def check_cell_count(cell_count: float, cell_size: float) -> None:
    """Raise `InputError` if `cell_count` is over `MAX_CELL_COUNT`."""
    if cell_count > MAX_CELL_COUNT:
        raise InputError(f"--cell {cell_size:g} makes {cell_count:,.0f} cells, over the limit of {MAX_CELL_COUNT:,}")


def convert_to_cells(outline: shapely.Geometry, grid: Grid) -> shapely.Geometry:
    """Return `outline`, in the CRS of `grid`, in its (column, row)."""
    assert grid.transform is not None
    return apply_affine(outline, ~grid.transform)


def find_touched_cells(outline: shapely.Geometry, grid: Grid) -> np.ndarray:
    """Return the mask of the cells whose interior intersects `outline`, which is in (column, row)."""
    interior = outline.buffer(-_TOLERANCE_CELLS)
    if interior.is_empty:
        return np.zeros(grid.shape, bool)
    return np.asarray(geometry_mask([interior], grid.shape, Affine.translation(0, 1e-9), all_touched=True, invert=True))


def measure_machine_cells(map_file: MapFile, grid: Grid, outline: shapely.Geometry) -> CellStatistics:
    """Return the statistics of the ground within `outline`, in (column, row), so that a neighbour sets no rate.

    `data_fraction` and `plant_fraction` are relative to the part of each cell that is within `outline`.
    """
    cells = aggregate_map(map_file, grid, outline)
    row_count, column_count = grid.shape
    fine_window = Window.from_shape((_SAMPLES_PER_AXIS * row_count, _SAMPLES_PER_AXIS * column_count))
    samples = rasterise_polygon(apply_affine(outline, Affine.scale(_SAMPLES_PER_AXIS)), fine_window)
    samples = samples.reshape(row_count, _SAMPLES_PER_AXIS, column_count, _SAMPLES_PER_AXIS)
    inside_fractions = np.maximum(samples.mean(axis=(1, 3), dtype=np.float32), cells.data_fraction)

    def pool_slivers(plane: np.ndarray) -> np.ndarray:
        sums = cv2.sepFilter2D(plane, -1, np.ones(3), np.ones(3), borderType=cv2.BORDER_CONSTANT)
        return np.where(inside_fractions < _MAX_SLIVER_FRACTION, sums, plane)

    def average_over_plants(plane: np.ndarray | float) -> np.ndarray:
        return np.asarray(
            pool_slivers(np.where(cells.plant_fraction > 0, cells.plant_fraction * plane, 0)) / plant_areas
        )

    plant_areas = pool_slivers(cells.plant_fraction)
    inside_areas = pool_slivers(inside_fractions)
    with np.errstate(invalid="ignore", divide="ignore"):
        return cells._replace(
            data_fraction=np.nan_to_num(pool_slivers(cells.data_fraction) / inside_areas),
            plant_fraction=np.nan_to_num(plant_areas / inside_areas),
            mean=average_over_plants(cells.mean),
            uncertainty=average_over_plants(cells.uncertainty),
            flagged_fraction=average_over_plants(cells.flagged_fraction),
            paler_fraction=average_over_plants(cells.paler_fraction),
        )
