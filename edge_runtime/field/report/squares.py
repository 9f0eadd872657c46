"""Cuts the crop of a map that has no plots into squares, which a report joins into patches."""

import math
from dataclasses import replace

import numpy as np
import shapely
from rasterio.features import rasterize

from edge_runtime.core.geodesy import apply_affine, build_metric_grid, compute_pixel_transform
from edge_runtime.core.scene import Grid
from edge_runtime.field.change.detection import Change
from edge_runtime.field.change.map_pair import divide_or_nan
from edge_runtime.field.change.scale import RANK_UNIT
from edge_runtime.field.report.zones import ReportZone, ZoneCategory, ZoneChange
from edge_runtime.mapping.aggregation import aggregate_map
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import is_paler_mean
from edge_runtime.mapping.summary import Summary
from edge_runtime.mapping.unsampled_blocks import find_unsampled_zones
from edge_runtime.zones.detection.blocks import find_blocks

# Chosen on three real flights.
_MIN_SQUARE_METRES = 2.0  # about one vine or one row's spacing
_MAX_SQUARE_COUNT = 20_000
# A square's plants are scattered if their fraction or their solidity is under these ratios to the block's median.
_MIN_PLANT_RATIO = 0.5
_MIN_SOLIDITY_RATIO = 0.75
_SUBCELLS_PER_AXIS = 4  # in which solidity is measured


def describe_squares(map_file: MapFile, change: Change | None, earlier: Summary) -> list[ReportZone]:
    """Return the squares with plants inside the blocks of a georeferenced map.

    Each has its part of any `change` since the map whose summary is `earlier`.
    """
    cell_metres = max(_MIN_SQUARE_METRES, map_file.grid.pixel_size or 0)
    cells = aggregate_map(map_file, build_metric_grid(map_file.grid, cell_metres, _MAX_SQUARE_COUNT))
    blocks = find_blocks(map_file)
    if not blocks:
        return []
    features = [(block.outline, number) for number, block in enumerate(blocks, 1)]
    block_numbers = rasterize(features, cells.grid.shape, transform=cells.grid.transform, dtype="int32")
    has_plants = cells._replace(flagged_fraction=0 * cells.flagged_fraction).is_valid & (block_numbers > 0)
    is_scattered = np.zeros(cells.grid.shape, bool)
    solidity = _compute_solidity(map_file, cells.grid)
    for number in np.unique(block_numbers[has_plants]):
        is_member = has_plants & (block_numbers == number)
        for plane, min_ratio in ((cells.plant_fraction, _MIN_PLANT_RATIO), (solidity, _MIN_SOLIDITY_RATIO)):
            is_scattered |= is_member & (plane < min_ratio * np.median(plane[is_member]))
    differences, marks = _resample_change(change, cells.grid)
    is_bare = (marks == "lost") & (is_scattered | ~has_plants)

    rows, columns = np.nonzero(has_plants | is_bare)
    boxes = shapely.box(columns, rows, columns + 1, rows + 1)
    outlines = apply_affine(boxes, ~compute_pixel_transform(map_file.grid, cells.grid))
    conditions = {
        ZoneCategory.UNSAMPLED: find_unsampled_zones(map_file, outlines),
        ZoneCategory.NO_PLANTS: is_bare[rows, columns],
        ZoneCategory.UNKNOWN: ~cells.is_valid[rows, columns],
        ZoneCategory.PALER: cells.is_paler[rows, columns],
        ZoneCategory.SCATTERED: (is_scattered & (marks != "fell"))[rows, columns],
    }
    categories = np.select([*conditions.values()], [*conditions], ZoneCategory.MEASURED)
    has_mean = np.isin(categories, (ZoneCategory.SCATTERED, ZoneCategory.PALER, ZoneCategory.MEASURED))
    block_names = ["", *(block.id for block in blocks)]
    squares = []
    for index, cell in enumerate(zip(rows, columns, strict=True)):
        mean = float(cells.mean[cell]) if has_mean[index] else None
        zone_change = None
        if np.isfinite(difference := float(differences[cell])):
            previous = None if mean is None or (change and change.unit == RANK_UNIT) else mean - difference
            was_paler = previous is not None and is_paler_mean(previous, earlier.paler, earlier.paler_bound)
            zone_change = ZoneChange(previous, difference, str(marks[cell]), was_paler)
        category = ZoneCategory(categories[index])
        block = block_names[block_numbers[cell]]
        is_paler = category == ZoneCategory.PALER
        squares.append(ReportZone("", outlines[index], category, mean, block, change=zone_change, is_paler=is_paler))
    return squares


def _compute_solidity(map_file: MapFile, grid: Grid) -> np.ndarray:
    """Return for each cell of `grid` the plant fraction of the subcell in which its average plant pixel lies."""
    count = min(_SUBCELLS_PER_AXIS, max(int((grid.pixel_size or 0) / (map_file.grid.pixel_size or math.inf)), 1))
    row_count, column_count = grid.shape
    subcells = replace(grid.scale_pixel_size(1 / count), shape=(row_count * count, column_count * count))
    fractions = aggregate_map(map_file, subcells).plant_fraction.reshape(row_count, count, column_count, count)
    return divide_or_nan(np.square(fractions).sum(axis=(1, 3)), fractions.sum(axis=(1, 3)))


def _resample_change(change: Change | None, grid: Grid) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean difference in each cell of `grid`, and the mark that most of its compared cells have."""
    if change is None:
        return np.full(grid.shape, np.nan), np.full(grid.shape, "")
    is_compared = np.isfinite(change.marked)
    centres = np.array(np.nonzero(is_compared))[::-1] + 0.5
    matrix = np.reshape(compute_pixel_transform(change.grid, grid)[:6], (2, 3))
    columns, rows = matrix[:, :2] @ centres + matrix[:, 2:]
    edges = [np.arange(length + 1) for length in grid.shape]
    count, total, lost, fallen, risen = (
        np.histogram2d(rows, columns, edges, weights=plane[is_compared])[0]
        for plane in (is_compared, change.difference, change.lost, change.marked < 0, change.marked > 0)
    )
    marks = np.select([2 * lost > count, 2 * fallen > count, 2 * risen > count], ["lost", "fell", "rose"], "")
    return divide_or_nan(total, count), marks
