"""Averages a map to larger cells, on any grid and in bounded memory."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from affine import Affine

from edge_runtime.core.geodesy import apply_affine, build_metric_grid, compute_pixel_transform
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import COVER, ESTIMATE, FLAGS, MIN_WEIGHT, UNCERTAINTY, is_paler_mean
from edge_runtime.mapping.summary import MAX_FLAGGED_FRACTION

if TYPE_CHECKING:
    import shapely

_MIN_CELL_WIDTH_PIXELS = 8  # the coarsest overview level with at least this resolution is read
_NOISE_METRES = 4.0  # the largest cell size at which differences between neighbours count as noise
_WINDOW_SHAPE = (1024, 1024)
_MIN_DATA_FRACTION = 0.5  # of a valid cell's area
_MIN_RELATIVE_PLANT_FRACTION = 0.15  # of the median plant fraction; empirical
_MAD_PER_SD = 0.6745  # the median absolute deviation of a standard normal distribution
_MAX_UNDIVIDED_PIXEL_AREA = 1 / 16  # in cells; a larger pixel is divided into subpixels
_SUBPIXELS_PER_AXIS = 3
_SUM_COUNT = 6  # the planes of `_accumulate_cells`
AREA_SUM_COUNT = 2  # the first of them, which are areas


class CellStatistics(NamedTuple):
    """The statistics of a map in each cell of `grid`.

    Each array has the grid's shape. Those from `mean` on are over plant pixels only, and NaN in a cell without any.
    Plants that are paler than the model's readings are valid data: they contribute their rank, from 0 to `paler_than`,
    to `mean`, and count in `paler_fraction` but not in `flagged_fraction`.
    """

    grid: Grid
    data_fraction: np.ndarray  # the fraction of the cell that has data
    plant_fraction: np.ndarray  # the fraction of the cell that has an estimate
    mean: np.ndarray
    uncertainty: np.ndarray
    flagged_fraction: np.ndarray  # the fraction of the plants outside the applicability domain
    paler_fraction: np.ndarray | float = 0.0  # the fraction of the plants that is paler than the readings
    paler_than: float = -math.inf  # the lowest estimate inside the model's domain: `Summary.paler_bound`

    @property
    def is_paler(self) -> np.ndarray:
        """Whether each cell's `mean` is only a rank, to be shown as "under `paler_than`"."""
        return np.asarray(is_paler_mean(self.mean, self.paler_fraction, self.paler_than))

    @property
    def is_valid(self) -> np.ndarray:
        """Whether each cell's `mean` is representative: mostly mapped, not nearly bare, and not mostly flagged."""
        median_plant_fraction = (
            np.median(self.plant_fraction[self.plant_fraction > 0]) if self.plant_fraction.any() else 1.0
        )
        return np.asarray(
            (self.data_fraction >= _MIN_DATA_FRACTION)
            & (self.plant_fraction > _MIN_RELATIVE_PLANT_FRACTION * median_plant_fraction)
            & (self.flagged_fraction <= MAX_FLAGGED_FRACTION)
        )


def estimate_cell_noise(map_file: MapFile, cells: CellStatistics) -> float:
    """Return the standard deviation of a cell's mean, in the map's unit and at least its `repeat_sd`.

    It is estimated from cells of at most `_NOISE_METRES`, since differences over longer distances are real variation.
    """
    cell_size = cells.grid.pixel_size or 1
    if cell_size > _NOISE_METRES > (map_file.grid.pixel_size or 0):
        fine_cells = aggregate_map(map_file, build_metric_grid(map_file.grid, _NOISE_METRES))
        return max(
            estimate_cell_noise(map_file, fine_cells) * math.sqrt(_NOISE_METRES / cell_size),
            map_file.summary.repeat_sd or 0,
        )
    values = np.where(cells.is_valid, cells.mean, np.nan)
    # One plant spans adjacent small cells, so those are compared at a lag of 2.
    lag = 2 if cell_size < _NOISE_METRES / 2 else 1
    # Second differences cancel a linear trend. Their variance is 6 times that of the noise.
    differences = [(lines[2 * lag :] - 2 * lines[lag:-lag] + lines[: -2 * lag]).ravel() for lines in (values, values.T)]
    magnitudes = np.abs(np.concatenate(differences))
    noise = float(np.nanmedian(magnitudes)) / _MAD_PER_SD / math.sqrt(6) if np.isfinite(magnitudes).any() else 0.0
    return max(noise, map_file.summary.repeat_sd or 0)


def aggregate_map(map_file: MapFile, grid: Grid, clip_outline: shapely.Geometry | None = None) -> CellStatistics:
    """Average a map to the cells of `grid`.

    Parameters
    ----------
    map_file : MapFile
        The map.
    grid : Grid
        The cells, which must be no smaller than the map's pixels.
    clip_outline : shapely geometry, optional
        In the (column, row) of `grid`. Pixels outside it count as having no data.

    Returns
    -------
    CellStatistics
        Arrays of the shape of `grid`.
    """
    cell_width_pixels = 1 / math.sqrt(abs(compute_pixel_transform(map_file.grid, grid).determinant))
    with map_file.open_dataset() as dataset:
        level = min(len(dataset.overviews(1)), int(math.log2(max(cell_width_pixels / _MIN_CELL_WIDTH_PIXELS, 1))))
    with map_file.open_dataset(level) as dataset:
        source_grid = map_file.grid.scale_pixel_size(2**level)
        outline = clip_outline and apply_affine(clip_outline, ~compute_pixel_transform(source_grid, grid))

        def read_block(window: Window) -> tuple[Window, np.ndarray]:
            planes = dataset.read(window=window.ranges)
            if outline:
                planes = np.where(rasterise_polygon(outline, window), planes, np.float32("nan"))
            return window, planes

        blocks = map(read_block, Window.from_shape(dataset.shape).split_tiles(_WINDOW_SHAPE))
        return aggregate_blocks(source_grid, blocks, grid, map_file.summary.paler_bound)


def aggregate_blocks(
    source_grid: Grid, blocks: Iterable[tuple[Window, np.ndarray]], grid: Grid, paler_than: float = -math.inf
) -> CellStatistics:
    """Average the (window, planes) `blocks` of a map on `source_grid` to the cells of `grid`."""
    sums = sum_blocks(source_grid, blocks, grid, _SUM_COUNT, paler_than)
    data_fraction, plant_fraction, *totals = sums
    with np.errstate(invalid="ignore"):
        mean, uncertainty, flagged_fraction, paler_fraction = (total / plant_fraction for total in totals)
    return CellStatistics(
        grid=grid,
        data_fraction=data_fraction,
        plant_fraction=plant_fraction,
        mean=mean,
        uncertainty=uncertainty,
        flagged_fraction=flagged_fraction,
        paler_fraction=paler_fraction,
        paler_than=paler_than,
    )


def sum_blocks(
    source_grid: Grid,
    blocks: Iterable[tuple[Window, np.ndarray]],
    grid: Grid,
    sum_count: int,
    paler_than: float = -math.inf,
) -> np.ndarray:
    """Return the sums of `blocks` in each cell of `grid`, as (sum, row, column).

    With a `sum_count` of `AREA_SUM_COUNT`, they are only the cell's data fraction and its plant fraction.
    """
    sums = np.zeros((sum_count, *grid.shape), np.float32)
    for window, planes in blocks:
        to_cells = compute_pixel_transform(source_grid, grid, window) @ Affine.translation(window.left, window.top)
        pixel_area = abs(to_cells.determinant)
        subdivisions = 1 if pixel_area < _MAX_UNDIVIDED_PIXEL_AREA else _SUBPIXELS_PER_AXIS
        centres = (np.indices((subdivisions, subdivisions))[::-1].reshape(2, -1) + 0.5) / subdivisions
        subpixel_area = pixel_area / subdivisions**2
        _accumulate_cells(planes, tuple(map(float, to_cells[:6])), centres, subpixel_area, np.float32(paler_than), sums)
    return sums


@compile_kernel
def _accumulate_cells(
    planes: np.ndarray,
    to_cells: tuple[float, ...],
    centres: np.ndarray,
    subpixel_area: float,
    paler_than: np.float32,
    sums: np.ndarray,
) -> None:
    """Add each subpixel of `planes` to the cell of `sums` that contains its centre under the affine `to_cells`.

    `centres` is (x and y, subpixel) within a pixel. The planes of `sums` are the data area, the plant area, and the
    sums weighted by plant area of the estimate, the uncertainty, the out-of-domain flag and the paler flag. The last
    four may be absent.
    """
    a, b, c, d, e, f = to_cells
    sum_count, row_count, column_count = sums.shape
    for row in range(planes.shape[1]):
        for column in range(planes.shape[2]):
            cover = planes[COVER, row, column]
            if cover != cover:
                continue
            value = planes[ESTIMATE, row, column]
            weight = subpixel_area * max(cover, MIN_WEIGHT)
            for subpixel in range(centres.shape[1]):
                x = column + centres[0, subpixel]
                y = row + centres[1, subpixel]
                cell_x = a * x + b * y + c
                cell_y = d * x + e * y + f
                if not (0 <= cell_y < row_count and 0 <= cell_x < column_count):
                    continue
                cell_row, cell_column = np.uint32(cell_y), np.uint32(cell_x)
                sums[0, cell_row, cell_column] += subpixel_area
                if value != value:
                    continue
                sums[1, cell_row, cell_column] += weight
                if sum_count > AREA_SUM_COUNT:
                    sums[2, cell_row, cell_column] += weight * value
                    sums[3, cell_row, cell_column] += weight * planes[UNCERTAINTY, row, column]
                    sums[5 if value < paler_than else 4, cell_row, cell_column] += weight * planes[FLAGS, row, column]
