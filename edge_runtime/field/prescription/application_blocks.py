"""The blocks that a prescription treats separately, and whether the map's model has readings in each."""

from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import apply_affine, build_metric_grid, compute_metric_transform
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.windows import Window
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription.machine_cells import MAX_CELL_COUNT, convert_to_cells
from edge_runtime.mapping.aggregation import CellStatistics, aggregate_map
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.unsampled_blocks import read_unsampled_blocks
from edge_runtime.zones.detection.blocks import find_blocks

_COVER_CELL_METRES = 1.0
_MIN_SPLIT_FRACTION = 0.05  # of a block's plants; fewer are weeds or a neighbour's edge, and do not split the block


class ApplicationBlock(NamedTuple):
    """An area with its own machine cells and reference level.

    `outline` is in the map's metric CRS, and `row_azimuth` in degrees clockwise from the north of that CRS.
    """

    name: str
    outline: shapely.Geometry
    row_azimuth: float
    has_readings: bool = True


def find_application_blocks(map_file: MapFile, options: PrescriptionOptions) -> list[ApplicationBlock]:
    """Return the blocks of the map, or the polygons of `options.boundary`.

    A block that contains both crop with readings and crop without is split in two, since they share no unit.

    Raises
    ------
    InputError
        If there is no block.
    """
    blocks = [
        ApplicationBlock(f"block {block.id}", block.outline, _get_azimuth(block.outline, block.row_direction))
        for block in find_blocks(map_file, options.boundary, options)
    ]
    if not blocks:
        raise InputError(f"it lies wholly outside {options.boundary}" if options.boundary else "it shows no crop")
    if not (unsampled_blocks := read_unsampled_blocks(map_file)):
        return blocks
    unsampled_outline = shapely.union_all([block.outline for block in unsampled_blocks])
    unsampled_outline = shapely.make_valid(apply_affine(unsampled_outline, compute_metric_transform(map_file.grid)))
    cell_size = max(_COVER_CELL_METRES, map_file.grid.pixel_size or 0)
    cover = aggregate_map(map_file, build_metric_grid(map_file.grid, cell_size, MAX_CELL_COUNT))
    return [part for block in blocks for part in _split_by_readings(block, unsampled_outline, cover)]


def _get_azimuth(outline: shapely.Geometry, row_direction: float | None) -> float:
    """Return `row_direction` or, where no rows show, the direction of the outline's least enclosing rectangle."""
    if row_direction is not None:
        return row_direction
    corners = shapely.get_coordinates(shapely.oriented_envelope(outline))
    return float(np.degrees(np.arctan2(*(corners[1] - corners[0]))))


def _split_by_readings(
    block: ApplicationBlock, unsampled_outline: shapely.Geometry, cover: CellStatistics
) -> list[ApplicationBlock]:
    unsampled_part = _keep_polygons(block.outline.intersection(unsampled_outline))
    unsampled_fraction = _sum_plants(unsampled_part, cover) / (_sum_plants(block.outline, cover) or 1)
    if unsampled_fraction < _MIN_SPLIT_FRACTION:
        return [block]
    if unsampled_fraction > 1 - _MIN_SPLIT_FRACTION:
        return [block._replace(has_readings=False)]
    return [
        block._replace(outline=_keep_polygons(block.outline.difference(unsampled_outline))),
        block._replace(name=f"{block.name} (unsampled part)", outline=unsampled_part, has_readings=False),
    ]


def _keep_polygons(shape: shapely.Geometry) -> shapely.Geometry:
    return shapely.MultiPolygon([part for part in shapely.get_parts(shapely.get_parts(shape)) if part.area])


def _sum_plants(outline: shapely.Geometry, cover: CellStatistics) -> float:
    is_inside = rasterise_polygon(convert_to_cells(outline, cover.grid), Window.from_shape(cover.grid.shape))
    return float(cover.plant_fraction[is_inside].sum())
