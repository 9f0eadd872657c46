"""The trees and hedges of a block: its crowns that stand on the planting pattern.

The thresholds were chosen on three real flights and on simulated orchards, which also test them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.polygons import PackedPolygons, compute_bounding_windows
from edge_runtime.core.windows import Window
from edge_runtime.features.morphology import close_gaps, dilate_mask, fill_holes, label_components, open_mask
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.canopy import Canopy, CanopyReader
from edge_runtime.zones.detection.crowns import (
    Component,
    compute_elongation,
    cut_run,
    fill_small_holes,
    split_components,
)
from edge_runtime.zones.detection.patches import compute_weighted_median
from edge_runtime.zones.detection.periodicity import CoverSpectrum
from edge_runtime.zones.detection.rows import RowField, trace_rows
from edge_runtime.zones.mask_polygons import polygonise_mask

_CELL_METRES = 0.06
_MAX_CELL_COUNT = 2.5e7
_CLOSING_METRES = 0.25
_OPENING_METRES = 0.5  # narrower vegetation is weeds
_MARGIN_METRES = 2.0  # a detected block's outline may clip its outer crowns
_MIN_ROW_SPACING = 1.5  # metres; narrower rows are a field crop
_MAX_CLOSED_COVER = 0.97
_MAX_CROWN_AREA = 320.0  # m², a crown 20 m wide
_MIN_AREA_FRACTION = 0.12  # of the typical crown's area
_MAX_ROW_OFFSET = 0.22  # row spacings, from a crown's centre to its row
_MAX_ROW_WIDTH = 1.25  # row spacings; a wider component spans an alley
_MIN_ON_ROW_FRACTION = 0.7  # of the crown area; with less, the trees do not stand in the rows that were found
_MIN_PLANT_DISTANCE_RATIO = 0.55  # of the median distance along a row; the smaller of two nearer crowns is a weed
_MIN_ROUNDNESS = 0.45  # a crown's area over that of its enclosing circle; a square has 0.64
_MIN_HEDGE_SOLIDITY = 0.6  # a hedge's area over that of its enclosing rectangle
_MIN_COVER_OVERLAP = 0.6  # intersection over union, of the plant cover and the trees of a block without rows


class Tree(NamedTuple):
    """A crown, or a hedge whose crowns do not show.

    `outline` is in the block's UTM metres. `is_cut` is true if it reaches the edge of the map or the boundary.
    """

    outline: shapely.Geometry
    block: str
    is_hedge: bool
    is_cut: bool


def find_block_trees(
    reader: CanopyReader, block: Block, detected_blocks: Sequence[Block] | None, tree_spacing: float | None = None
) -> list[Tree]:
    """Find the trees and hedges of one block.

    Parameters
    ----------
    reader : CanopyReader
        The plant cover of the map or image.
    block : Block
        The block to search.
    detected_blocks : sequence of Block, or None
        The map's detected blocks. None if `block` is a boundary's polygon, so that nothing outside it is read.
    tree_spacing : float, optional
        Cut every run of touching crowns into trees this many metres apart.

    Returns
    -------
    list of Tree
        Empty for a field crop or closed cover.
    """
    if block.row_spacing and block.row_spacing < _MIN_ROW_SPACING:
        return []
    outline = block.outline
    if detected_blocks is not None:
        neighbours = shapely.union_all([other.outline for other in detected_blocks if other.id != block.id])
        outline = outline.buffer(_MARGIN_METRES).difference(neighbours)
    canopy = reader.read_canopy(_CELL_METRES, _MAX_CELL_COUNT, outline, block.axis_angle)
    if not 0 < canopy.cover.sum() <= _MAX_CLOSED_COVER * canopy.has_data.sum():
        return []
    mask = close_gaps(canopy.cover > 0.5, _CLOSING_METRES / canopy.cell_size)
    # Holes are filled first, since the opening would turn one near a crown's edge into a notch that splits it.
    mask = open_mask(fill_small_holes(mask), _OPENING_METRES / 2 / canopy.cell_size)
    rows = trace_rows(canopy, block.row_spacing) if block.row_spacing else None
    components = split_components(_split_at_alleys(mask, rows) if rows else mask)
    crowns, hedges = _select_crowns(components, canopy, rows, tree_spacing)
    outlines = np.array(crowns + hedges, object)
    is_hedge = np.arange(len(outlines)) >= len(crowns)
    is_tree = _classify_trees(outlines, is_hedge, canopy, rows)
    edge = polygonise_mask(dilate_mask(~fill_holes(np.pad(canopy.has_data, 1)), 1)[1:-1, 1:-1])
    shapely.prepare(edge)
    is_cut = shapely.dwithin(edge, outlines, 1)
    if rows is None and is_cut[is_tree].all():
        return []  # fragments of a crop that is mostly beyond the map's edge
    outlines = apply_affine(outlines, canopy.transform)
    is_tree &= shapely.dwithin(block.outline, shapely.centroid(outlines), _MARGIN_METRES / 2)
    return [
        Tree(outlines[index], block.id, bool(is_hedge[index]), bool(is_cut[index])) for index in np.flatnonzero(is_tree)
    ]


def _split_at_alleys(mask: np.ndarray, rows: RowField) -> np.ndarray:
    """Cut the components that span an alley along its middle."""
    labels, boxes = label_components(mask, connectivity=4)
    is_wide = boxes[:, cv2.CC_STAT_HEIGHT] > _MAX_ROW_WIDTH * rows.spacing
    alleys = np.zeros(mask.shape, np.uint8)
    lines = [np.column_stack([rows.node_x, y]).astype(np.int32) for y in rows.trace_lines(rows.row_indices + 0.5)]
    cv2.polylines(alleys, lines, False, (1,))
    is_cut = alleys.view(bool)
    is_cut[is_cut] = is_wide[labels[is_cut]]
    return np.asarray(mask & ~is_cut)


def _select_crowns(
    components: list[Component], canopy: Canopy, rows: RowField | None, tree_spacing: float | None
) -> tuple[list[shapely.Geometry], list[shapely.Geometry]]:
    """Return the outlines of the crowns and of the hedges."""
    areas = np.array([component.area for component in components])
    hedge_area = areas.sum(where=np.array([component.is_hedge for component in components], bool))
    # The wider parts of a hedge can resemble crowns, but they are not evenly spaced.
    is_hedge_block = (
        rows is not None and hedge_area > areas.sum() / 2 and CoverSpectrum(canopy).find_wave(excluded_wave=1j) is None
    )
    crowns = []
    hedges = []
    for component in components:
        if tree_spacing and component.is_run:
            crowns += cut_run(component.trace_outline(), tree_spacing / canopy.cell_size)
        elif component.is_hedge or (is_hedge_block and not tree_spacing):
            hedges.append(component.trace_outline())
        else:
            crowns += component.pieces
    return crowns, hedges


def _classify_trees(outlines: np.ndarray, is_hedge: np.ndarray, canopy: Canopy, rows: RowField | None) -> np.ndarray:
    """Return whether each outline is a tree or a hedge, and not weeds or closed cover."""
    areas = shapely.area(outlines)
    crown_areas = areas.copy()
    crown_areas[is_hedge] /= compute_elongation(outlines[is_hedge])
    is_tree = crown_areas * canopy.cell_size**2 <= _MAX_CROWN_AREA
    if not is_tree.any():
        return np.asarray(is_tree)
    # The median is weighted by area, so that many weeds do not lower it.
    is_tree &= areas >= _MIN_AREA_FRACTION * compute_weighted_median(crown_areas[is_tree], areas[is_tree])
    if rows:
        centres = shapely.get_coordinates(shapely.centroid(outlines))
        coordinates = rows.locate_points(centres)
        is_on_row = is_tree & (np.abs(coordinates - np.rint(coordinates)) <= _MAX_ROW_OFFSET)
        if areas[is_on_row].sum() >= _MIN_ON_ROW_FRACTION * areas[is_tree].sum():
            is_crown = is_on_row & ~is_hedge
            is_on_row[is_crown] = ~_find_crowded(centres[is_crown, 0], np.rint(coordinates[is_crown]), areas[is_crown])
            return np.asarray(is_on_row)
    is_round = areas >= _MIN_ROUNDNESS * np.pi * shapely.minimum_bounding_radius(outlines) ** 2
    is_solid = areas >= _MIN_HEDGE_SOLIDITY * shapely.area(shapely.oriented_envelope(outlines))
    is_shaped = np.where(is_hedge, is_solid, is_round)
    return np.asarray(is_tree & (_compute_cover_overlap(outlines[is_tree & is_shaped], canopy) >= _MIN_COVER_OVERLAP))


def _compute_cover_overlap(outlines: np.ndarray, canopy: Canopy) -> float:
    """Return the intersection over union of the plant cover and `outlines`, which must not overlap each other.

    Closing a thin cover gives patches that are half soil, and splitting those gives compact pieces. So shape alone
    is no evidence of trees. This ratio cannot exceed the mean cover inside the outlines, however the patches are split.
    """
    polygons = PackedPolygons.from_outlines(outlines)
    intersection = 0.0
    for index, bounds in enumerate(compute_bounding_windows(outlines).tolist()):
        window = Window(*bounds).clip_to_shape(canopy.cover.shape)
        intersection += canopy.cover[window.slices].sum(where=polygons.rasterise_outline(index, window))
    return float(intersection / (shapely.area(outlines).sum() + canopy.cover.sum() - intersection))


def _find_crowded(positions: np.ndarray, row_indices: np.ndarray, areas: np.ndarray) -> np.ndarray:
    """Return whether each crown is nearer to a larger one in its row than trees are planted."""
    order = np.lexsort((positions, row_indices))
    is_same_row = np.diff(row_indices[order]) == 0
    distances = np.diff(positions[order])
    is_crowded = np.zeros(len(positions), bool)
    if is_same_row.any():
        is_too_close = is_same_row & (distances < _MIN_PLANT_DISTANCE_RATIO * np.median(distances[is_same_row]))
        smaller = np.where(np.diff(areas[order]) > 0, order[:-1], order[1:])
        is_crowded[smaller[is_too_close]] = True
    return is_crowded
