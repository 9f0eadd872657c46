"""Outlines for a crop that shows neither trees nor rows: square cells, or whole blocks."""

import math
from collections.abc import Sequence

import numpy as np
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import WGS84, reproject_shapes
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.plots import MAX_PLOT_COUNT
from spadmap.project.season.outlines import Outline, measure_overlaps

# These are design choices.
_MIN_CELL_FRACTION = 0.25  # of a cell; a smaller part of it in a block is a sliver
_MAX_KNOWN_FRACTION = 0.5  # of a new outline; if earlier ones cover more, it is not added
_ID_MODULUS = 10_000  # of a cell's UTM column and row, so ids repeat only after 10 km or more


def add_cells(register: Sequence[Outline], blocks: Sequence[Block], cell_metres: float | None) -> list[Outline]:
    """Return `register` with outlines for those of `blocks` that have no trees or rows.

    Parameters
    ----------
    register : sequence of Outline
        All outlines so far.
    blocks : sequence of Block
        The blocks of one survey.
    cell_metres : float or None
        The side of the cells, which are on a UTM lattice and are named by their column and row in it. With None, each
        block is one outline.

    Raises
    ------
    InputError
        If there would be more than `MAX_PLOT_COUNT` cells.
    """
    outlines = list(register)
    for block in blocks:
        in_use = [outline for outline in outlines if not outline.is_retired]
        shapes = reproject_shapes(np.array([outline.geometry for outline in in_use], object), WGS84, block.crs)
        inside_indices = shapely.STRtree(shapely.centroid(shapes)).query(block.outline, "contains")
        if any(in_use[index].kind not in ("cell", "block") for index in inside_indices):
            continue
        candidates = _cut_cells(block, cell_metres) if cell_metres else {_name_block(block, in_use): block.outline}
        candidate_shapes = np.array(list(candidates.values()), object)
        indices, _, areas = measure_overlaps(candidate_shapes, shapes)
        is_new = np.bincount(indices, areas, len(candidates)) <= _MAX_KNOWN_FRACTION * shapely.area(candidate_shapes)
        used_ids = {outline.id for outline in in_use}
        geometries = reproject_shapes(candidate_shapes, block.crs, WGS84)
        for name, geometry, is_added in zip(candidates, geometries, is_new, strict=True):
            if is_added:
                outline_id = f"{name}-{block.id}" if name in used_ids else name  # a cell that two blocks share
                if outline_id not in used_ids:
                    outlines.append(Outline(outline_id, geometry, "cell" if cell_metres else "block", block.id))
    return outlines


def _name_block(block: Block, in_use: Sequence[Outline]) -> str:
    used_ids = {outline.id for outline in in_use}
    names = (block.id, *(f"B{number}" for number in range(1, len(used_ids) + 2)))
    return next(name for name in names if name not in used_ids)


def _cut_cells(block: Block, cell_metres: float) -> dict[str, shapely.Geometry]:
    """Return the part of each cell that is in `block`, in metres and by id, row by row from the north."""
    if (cell_count := block.outline.envelope.area / cell_metres**2) > MAX_PLOT_COUNT:
        raise InputError(
            f"cells of {cell_metres:g} m give about {cell_count:,.0f} plots, over the limit of {MAX_PLOT_COUNT:,}; "
            "raise cell under [plots] in project.toml"
        )
    west, south, east, north = (math.floor(edge / cell_metres) for edge in block.outline.bounds)
    columns, rows = (axis.ravel() for axis in np.meshgrid(range(west, east + 1), range(north, south - 1, -1)))
    squares = shapely.box(*(cell_metres * np.array([columns, rows, columns + 1, rows + 1])))
    parts = shapely.intersection(squares, block.outline).tolist()
    return {
        f"E{column % _ID_MODULUS}N{row % _ID_MODULUS}": part.buffer(0)  # drops the lines of a collection
        for column, row, part in zip(columns, rows, parts, strict=True)
        if part.area >= _MIN_CELL_FRACTION * cell_metres**2
    }
