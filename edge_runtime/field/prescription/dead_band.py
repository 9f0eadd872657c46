"""The least difference from a level that earns another rate, and the map noise that it allows for.

Noise is measured between adjacent square metres, with weights that do not depend on the estimates. Making a patch
paler changes only the pairs across its edge, which a median nearly ignores. The noise also has an upper limit, so
that scattered pale plants cannot pass for it. The model's interval is not used, since it widens for pale plants and
would lower their rate.
"""

import math
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.io import DatasetReader

from edge_runtime.core.geodesy import apply_affine, compute_pixel_transform
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription.block_levels import TILE_METRES, BaselineLevel
from edge_runtime.field.prescription.machine_cells import build_row_grid, convert_to_cells
from edge_runtime.field.prescription.rates import SUFFICIENT_INDEX
from edge_runtime.mapping.aggregation import CellStatistics, aggregate_blocks
from edge_runtime.mapping.map_file import MapFile

_SAMPLE_METRES = 1.0  # about one plant, and the usual support of a canopy model
_WINDOW_SIZE_SAMPLES = 12
_MAX_WINDOW_COUNT = 24  # over 6,000 pairs, which give the median to about 2 %
_READ_SHAPE = (1024, 1024)
_SD_PER_MEDIAN_DIFFERENCE = 1.048  # for the absolute difference of two independent normal values
# Adjacent samples share part of their noise, so their differences understate it. Fitted to a simulated row crop.
_CORRELATION_FACTOR = 2.2
_NOMINAL_SPAD = 45.0  # of a healthy crop
# More variation than this fraction of a healthy value counts as real differences between plants. It is the noise of
# the simulated row crop, and just under that of the real vineyard and orchard.
_MAX_RELATIVE_NOISE = 0.025


class MapNoise(NamedTuple):
    """The noise of a map. `sample_sd` is in its unit, and measured between adjacent squares of `sample_size` metres."""

    sample_sd: float
    sample_size: float
    repeat_sd: float = 0.0  # between a flight's views of the same ground

    def compute_cell_sd(self, cell_size: float) -> float:
        """Return the SD of the mean over a square of `cell_size` metres: the larger for white or correlated noise."""
        size_ratio = cell_size / self.sample_size
        return self.sample_sd * max(1 / size_ratio, _CORRELATION_FACTOR / math.hypot(size_ratio, 1))


def compute_dead_band(
    level: BaselineLevel, noise: MapNoise, cell_count: int, options: PrescriptionOptions, *, is_spad: bool
) -> float:
    """Return the larger of 5 % of the level and the furthest that noise is expected to carry a cell from it.

    Parameters
    ----------
    level : BaselineLevel
        What the cells are compared with.
    noise : MapNoise
        Of the block.
    cell_count : int
        The number of cells in the block.
    options : PrescriptionOptions
        Their `cell` and `rule` are used.
    is_spad : bool
        Whether the block's values are in SPAD. The limit on noise and the width of a class are then fractions of
        a fixed value and not of `level`, so that no threshold falls further than `level` does.
    """
    scale = _NOMINAL_SPAD if is_spad else abs(level.value)
    min_difference = (1 - SUFFICIENT_INDEX) * (abs(level.value) if options.rule else scale)
    noise = noise._replace(sample_sd=min(noise.sample_sd, _MAX_RELATIVE_NOISE * scale))
    cell_sd = max(noise.compute_cell_sd(options.cell), noise.repeat_sd)
    level_bias = level.z_score * noise.compute_cell_sd(max(TILE_METRES, noise.sample_size))
    return max(min_difference, level_bias + cell_sd * math.sqrt(2 * math.log(cell_count)))


def measure_map_noise(map_file: MapFile, outline: shapely.Geometry, crs: CRS, row_azimuth: float) -> MapNoise:
    """Return the noise of the map within `outline`, from windows that are spread evenly over it.

    Parameters
    ----------
    map_file : MapFile
        A georeferenced map.
    outline : shapely geometry
        In the metres of `crs`.
    crs : CRS
        Projected.
    row_azimuth : float
        Degrees clockwise from the north of `crs`.
    """
    sample_size = max(_SAMPLE_METRES, map_file.grid.pixel_size or 0)
    differences = [np.empty(0)]
    weights = [np.empty(0)]
    with map_file.open_dataset() as dataset:
        for grid in _select_sample_grids(map_file, outline, build_row_grid(outline, crs, row_azimuth, sample_size)):
            samples = _read_samples(dataset, map_file.grid, grid, convert_to_cells(outline, grid))
            for means, plants in ((samples.mean, samples.plant_fraction), (samples.mean.T, samples.plant_fraction.T)):
                pair_weights = np.minimum(plants[1:], plants[:-1])
                differences.append(np.abs(np.diff(means, axis=0))[pair_weights > 0])
                weights.append(pair_weights[pair_weights > 0])
    median = 0.0
    if any(map(len, weights)):
        median = np.quantile(np.concatenate(differences), 0.5, weights=np.concatenate(weights), method="inverted_cdf")
    return MapNoise(float(_SD_PER_MEDIAN_DIFFERENCE * median), sample_size, map_file.summary.repeat_sd or 0)


def _select_sample_grids(map_file: MapFile, outline: shapely.Geometry, block_grid: Grid) -> list[Grid]:
    """Return up to `_MAX_WINDOW_COUNT` square parts of `block_grid` that touch both `outline` and the map."""
    assert block_grid.transform is not None
    size = _WINDOW_SIZE_SAMPLES
    map_extent = apply_affine(
        shapely.box(0, 0, *map_file.grid.shape[::-1]), compute_pixel_transform(map_file.grid, block_grid)
    )
    mapped_outline = convert_to_cells(outline, block_grid).intersection(map_extent)
    shapely.prepare(mapped_outline)
    tops, lefts = np.mgrid[: block_grid.shape[0] : size, : block_grid.shape[1] : size].reshape(2, -1)
    indices = np.flatnonzero(shapely.intersects(mapped_outline, shapely.box(lefts, tops, lefts + size, tops + size)))
    if len(indices) > _MAX_WINDOW_COUNT:
        indices = indices[np.linspace(0, len(indices) - 1, _MAX_WINDOW_COUNT).astype(int)]
    transforms = (block_grid.transform @ Affine.translation(lefts[index], tops[index]) for index in indices)
    return [Grid((size, size), block_grid.crs, transform, block_grid.pixel_size) for transform in transforms]


def _read_samples(dataset: DatasetReader, map_grid: Grid, grid: Grid, outline: shapely.Geometry) -> CellStatistics:
    """Return the map's statistics on `grid`, of the ground within `outline`, which is in its (column, row)."""
    to_pixels = ~compute_pixel_transform(map_grid, grid)
    left, top, right, bottom = apply_affine(shapely.box(0, 0, *grid.shape), to_pixels).bounds
    window = Window(int(top), int(bottom), int(left), int(right)).expand_by_margin(1, map_grid.shape)
    pixel_outline = apply_affine(outline, to_pixels)
    tiles = (
        (tile, np.where(rasterise_polygon(pixel_outline, tile), dataset.read(window=tile.ranges), np.float32("nan")))
        for tile in window.split_tiles(_READ_SHAPE)
    )
    return aggregate_blocks(map_grid, tiles, grid)
