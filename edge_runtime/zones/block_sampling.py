"""Finds the blocks of a new map in which its model has no readings. See docs/trust.md."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import shapely
from rasterio.warp import transform as transform_points

from edge_runtime.core.geodesy import (
    WGS84,
    apply_affine,
    compute_distance,
    compute_metric_transform,
    convert_pixels_to_degrees,
    get_metric_crs,
)
from edge_runtime.core.scene import Grid
from edge_runtime.io.outputs import get_preview_path
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.plan import MapPlan
from edge_runtime.mapping.position_errors import ASSUMED_POSITION_ERROR
from edge_runtime.mapping.unsampled_blocks import UnsampledBlock, render_marked_image, withdraw_intervals
from edge_runtime.model.scope import MAX_FIELD_DISTANCE_METRES, Position
from edge_runtime.render.drawing import encode_png
from edge_runtime.zones.detection.block_outlines import find_block_outlines
from edge_runtime.zones.detection.canopy import OVERVIEW_CELL_COUNT, Canopy, CanopyReader

_EDGE_METRES = 1.0  # leaves that overhang a block's outline belong to it
# Cells for a first search, at a sixth of the cost. Chosen on three real flights, whose blocks it finds all of.
_SCREENING_CELL_METRES = 0.3


class _ScreeningReader(CanopyReader):
    """A reader with a coarser overview, so that a map whose blocks all have readings is hardly delayed."""

    @cached_property
    def overview(self) -> Canopy:
        return self.read_canopy(_SCREENING_CELL_METRES, OVERVIEW_CELL_COUNT)


def mark_unsampled_blocks(map_file: MapFile, plan: MapPlan, threads: int | None = None) -> MapFile:
    """Return the staged `map_file`, rewritten if it has a unit and a block of it has none of the model's readings."""
    scope = plan.model.card.scope
    has_unit = bool(map_file.summary.pixels) and not map_file.summary.ranking
    if not (has_unit and scope and scope.positions):
        return map_file
    if not map_file.grid.compute_corners() or plan.metadata.close_range:
        return map_file
    blocks = find_unsampled_blocks(map_file, scope.positions)
    if blocks:
        map_file = withdraw_intervals(map_file, blocks, threads)
        image = map_file.decorate_image(render_marked_image(map_file, blocks))
        get_preview_path(map_file.path).write_bytes(encode_png(image))
    return map_file


def find_unsampled_blocks(map_file: MapFile, positions: Sequence[Position]) -> list[UnsampledBlock]:
    """Return the blocks that are not the nearest block to any reading.

    A block can continue beyond the map, so a reading outside the map counts too. If no reading is in any block,
    nothing tells the sampled crop from the others, and none is returned.

    Parameters
    ----------
    map_file : MapFile
        Georeferenced.
    positions : sequence of (longitude, latitude)
        Of the model's readings.
    """
    extent = apply_affine(shapely.box(0, 0, *map_file.grid.shape[::-1]), compute_metric_transform(map_file.grid))
    points = _project_nearby_positions(positions, map_file.grid, extent)
    if not shapely.intersects(extent, points).any():
        return []
    reader = _ScreeningReader(map_file)
    if not _find_unsampled_outlines(find_block_outlines(reader.overview, reader.footprint), points).any():
        return []

    from edge_runtime.zones.detection.blocks import find_blocks  # its libraries take a tenth of a second to load

    blocks = find_blocks(map_file)
    is_unsampled = _find_unsampled_outlines([block.outline for block in blocks], points)
    sampled_outline = shapely.union_all([blocks[index].outline for index in np.flatnonzero(~is_unsampled)])
    unsampled_blocks = []
    for index in np.flatnonzero(is_unsampled):
        outline = blocks[index].outline.buffer(_EDGE_METRES, quad_segs=2).difference(sampled_outline)
        unsampled_blocks.append(
            UnsampledBlock(f"block {blocks[index].id}", apply_affine(outline, ~compute_metric_transform(map_file.grid)))
        )
    return unsampled_blocks


def _project_nearby_positions(positions: Sequence[Position], grid: Grid, extent: shapely.Geometry) -> np.ndarray:
    """Return the positions that may be of this field, as points in the metric CRS of `grid`."""
    centre = tuple(convert_pixels_to_degrees(grid, np.array(grid.shape[::-1]) / 2)[0])
    max_distance = MAX_FIELD_DISTANCE_METRES + shapely.minimum_bounding_radius(extent)
    nearby_positions = [position for position in positions if compute_distance(position, centre) <= max_distance]
    if not nearby_positions:
        return np.empty(0, object)
    return np.asarray(shapely.points(*transform_points(WGS84, get_metric_crs(grid), *np.transpose(nearby_positions))))


def _find_unsampled_outlines(outlines: list[shapely.Geometry], points: np.ndarray) -> np.ndarray:
    """Return whether each outline is the nearest to none of `points`. All are False if no point is in any."""
    is_unsampled = np.zeros(len(outlines), bool)
    if len(outlines) > 1:
        (_, nearest_indices), distances = shapely.STRtree(outlines).query_nearest(points, return_distance=True)
        is_unsampled[:] = distances.min() <= ASSUMED_POSITION_ERROR
        is_unsampled[nearest_indices] = False
    return is_unsampled
