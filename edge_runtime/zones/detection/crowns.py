"""Single crowns in a plant mask, also where they touch. Lengths are in cells, and time is linear in the area."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from shapely.affinity import rotate, translate

from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.morphology import compute_depth, fill_holes, label_components
from edge_runtime.zones.mask_polygons import polygonise_labels, select_largest_polygon

_STRIP_ROW_COUNT = 256  # bounds the memory of the search for maxima
# These were chosen on a real orchard and on simulated ones.
_MAX_SADDLE_RATIO = 0.96  # the depth of the saddle between two crowns over that of the smaller crown
_MIN_PEAK_DISTANCE_RADII = 1.3  # of the larger crown's radius; nearer maxima are lobes of one tree
_MIN_PEAK_DEPTH_FRACTION = 0.3  # of the component's deepest point
_LEVEL_RATIO = 1.03  # between the depths at which saddles are tested, so that a long row needs few passes
_MAX_HOLE_AREA_RATIO = 0.5  # of the squared depth; a smaller hole is shade, and a larger one the ground between trees
_MIN_RUN_ELONGATION = 2.5  # length over width
_MAX_CROWN_ELONGATION = 1.4  # length over width
_MAX_ELONGATED_FRACTION = 0.3  # of a run's area; with more, its crowns do not show


class Component(NamedTuple):
    """A connected part of the mask, and the crowns into which its constrictions split it.

    `is_run` is true if it is much longer than wide, and `is_hedge` if its pieces are also too long to be crowns.
    `trace_outline` returns its outline. That is slow around thousands of touching crowns, which do not need it.
    """

    trace_outline: Callable[[], shapely.Geometry]
    pieces: list[shapely.Geometry]
    area: int
    is_run: bool
    is_hedge: bool


class _Maxima(NamedTuple):
    """Local maxima of the depth in one component, deepest first. `cells` is (maximum, 2), as column and row."""

    cells: np.ndarray
    depths: np.ndarray


def split_components(mask: np.ndarray) -> list[Component]:
    """Split each 4-connected component of `mask` into crowns. Outlines are in (column, row)."""
    labels, boxes = label_components(np.pad(mask, 1), connectivity=4)
    pieces = _split_at_saddles(labels, boxes)
    shapes = np.array([parts[0] if len(parts) == 1 else shapely.multipolygons(parts) for parts in pieces], object)
    is_run = compute_elongation(shapes) > _MIN_RUN_ELONGATION
    components = []
    for label, (parts, is_shape_run) in enumerate(zip(pieces, is_run.tolist(), strict=True), 1):
        area = int(boxes[label, cv2.CC_STAT_AREA])
        is_hedge = is_shape_run and _compute_elongated_area(np.array(parts, object)) > _MAX_ELONGATED_FRACTION * area
        components.append(Component(partial(_trace_outline, labels, boxes, label), parts, area, is_shape_run, is_hedge))
    return components


def _trace_outline(labels: np.ndarray, boxes: np.ndarray, label: int) -> shapely.Geometry:
    """Return the outline of one of `labels`, which are padded by one cell, in the cells of the unpadded mask."""
    window = _get_padded_window(boxes[label])
    (outline,) = polygonise_labels(labels[window.slices] == label).values()
    return translate(outline, window.left - 1, window.top - 1)


def _compute_elongated_area(pieces: np.ndarray) -> float:
    return float(shapely.area(pieces[compute_elongation(pieces) > _MAX_CROWN_ELONGATION]).sum())


def _get_padded_window(box: np.ndarray) -> Window:
    """Return a component's `box` with one more cell on each side."""
    left, top, width, height, _ = box.tolist()
    return Window(top - 1, top + height + 1, left - 1, left + width + 1)


def fill_small_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` without the holes that are small for the component around them."""
    filled = np.pad(mask, 1)
    is_enclosed = fill_holes(filled) & ~filled
    if not is_enclosed.any():
        return mask
    labels, boxes = label_components(filled, connectivity=4)
    for label in np.unique(labels[:-1][is_enclosed[1:] & filled[:-1]]):
        slices = _get_padded_window(boxes[label]).slices
        component_mask = labels[slices] == label
        holes, hole_boxes = label_components(~component_mask, connectivity=4)
        is_small = hole_boxes[:, cv2.CC_STAT_AREA] < _MAX_HOLE_AREA_RATIO * compute_depth(component_mask).max() ** 2
        is_small[holes[0, 0]] = False
        filled[slices] |= is_small[holes]
    return filled[1:-1, 1:-1]


def _split_at_saddles(labels: np.ndarray, boxes: np.ndarray) -> list[list[shapely.Geometry]]:
    """Return the crowns of each component, in the order of `labels`."""
    crown_labels, component_labels = _label_crowns(labels, boxes)
    crowns: list[list[shapely.Geometry]] = [[] for _ in boxes]
    for crown_label, outline in polygonise_labels(crown_labels[1:-1, 1:-1]).items():
        crowns[component_labels[crown_label]].append(outline)
    return crowns[1:]


def _label_crowns(labels: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return the crown of each cell, from 1, and the component of each crown label."""
    depth = compute_depth(labels > 0)
    cv2.GaussianBlur(depth, (0, 0), 1, dst=depth)
    crown_labels = labels.copy()
    component_labels = list(range(len(boxes)))
    for label, maxima in _iter_distant_maxima(depth, labels):
        window = _get_padded_window(boxes[label])
        box_labels = labels[window.slices]
        component_mask = box_labels == label
        own_depth = depth[window.slices] * (component_mask | (box_labels == 0))
        peaks = _select_separate_peaks(own_depth, maxima._replace(cells=maxima.cells - (window.left, window.top)))
        if len(peaks) > 1:
            nearest_labels = _label_nearest(peaks, window.shape) + (len(component_labels) - 1)
            np.copyto(crown_labels[window.slices], nearest_labels, where=component_mask)
            component_labels += [label] * len(peaks)
    return crown_labels, component_labels


def _find_local_maxima(depth: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the flat index of each labelled cell that has no deeper neighbour."""
    indices = []
    for strip in make_tiles(depth.shape, (_STRIP_ROW_COUNT, depth.shape[1])):
        outer = strip.expand_by_margin(1, depth.shape)
        highest = cv2.dilate(depth[outer.slices], np.ones((3, 3), np.uint8))[strip.to_relative(outer).slices]
        is_maximum = (depth[strip.slices] == highest) & (labels[strip.slices] > 0)
        indices.append(np.flatnonzero(is_maximum) + strip.top * depth.shape[1])
    return np.concatenate(indices)


def _iter_distant_maxima(depth: np.ndarray, labels: np.ndarray) -> Iterator[tuple[int, _Maxima]]:
    """Yield the label and the maxima of each component that has one too far from its deepest to be a lobe."""
    rows, columns = np.divmod(_find_local_maxima(depth, labels), depth.shape[1])
    order = np.lexsort((-depth[rows, columns], labels[rows, columns]))
    rows = rows[order]
    columns = columns[order]
    cells = np.column_stack([columns, rows])
    depths = depth[rows, columns]
    unique_labels, starts, counts = np.unique(labels[rows, columns], return_index=True, return_counts=True)
    deepest = np.repeat(starts, counts)
    is_deep = depths > _MIN_PEAK_DEPTH_FRACTION * depths[deepest]
    is_distant = np.hypot(*(cells - cells[deepest]).T) > _MIN_PEAK_DISTANCE_RADII * depths[deepest]
    for index in np.flatnonzero(np.isin(starts, deepest[is_deep & is_distant])):
        members = starts[index] + np.flatnonzero(is_deep[starts[index] : starts[index] + counts[index]])
        yield int(unique_labels[index]), _Maxima(cells[members], depths[members])


def _select_separate_peaks(depth: np.ndarray, maxima: _Maxima) -> np.ndarray:
    """Return the (column, row) of each of `maxima` that a saddle of `depth` separates from every deeper one."""
    columns, rows = maxima.cells.T
    levels = _LEVEL_RATIO ** np.floor(np.log(_MAX_SADDLE_RATIO * maxima.depths) / np.log(_LEVEL_RATIO))
    is_separate = np.zeros(len(rows), bool)
    for level in np.unique(levels):
        parts = cv2.connectedComponents((depth > level).view(np.uint8))[1][rows, columns]
        deepest = np.unique(parts, return_index=True)[1]
        is_separate[deepest[levels[deepest] == level]] = True
    peaks = maxima.cells[is_separate]
    points = shapely.points(peaks)
    deeper, lobes = shapely.STRtree(points).query(
        points, "dwithin", _MIN_PEAK_DISTANCE_RADII * maxima.depths[is_separate]
    )
    return np.delete(peaks, lobes[lobes > deeper], axis=0)


def _label_nearest(peaks: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Label each cell by its nearest peak, from 1: a raster Voronoi partition."""
    background = np.ones(shape, np.uint8)
    background[peaks[:, 1], peaks[:, 0]] = 0
    return cv2.distanceTransformWithLabels(background, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)[1]


def _measure_sides(outlines: np.ndarray) -> np.ndarray:
    """Return two adjacent sides of each outline's smallest enclosing rectangle, as (outline, side, x and y)."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(outlines)).reshape(-1, 5, 2)
    return np.diff(corners[:, :3], axis=1)


def compute_elongation(outlines: np.ndarray) -> np.ndarray:
    """Return the length of each outline's smallest enclosing rectangle over its width."""
    lengths = np.hypot(*_measure_sides(outlines).T)
    return np.asarray(lengths.max(axis=0) / lengths.min(axis=0))


def cut_run(outline: shapely.Geometry, spacing: float) -> list[shapely.Geometry]:
    """Cut a run across its length into equal parts of about `spacing`."""
    (sides,) = _measure_sides(np.array([outline]))
    long_side_x, long_side_y = sides[np.hypot(*sides.T).argmax()]
    angle = math.atan2(long_side_y, long_side_x)
    left, top, right, bottom = rotate(outline, -angle, (0, 0), True).bounds
    edges = np.linspace(left, right, 1 + max(1, round((right - left) / spacing)))
    slices = [rotate(part, angle, (0, 0), True) for part in shapely.box(edges[:-1], top - 1, edges[1:], bottom + 1)]
    return list(filter(None, map(select_largest_polygon, shapely.intersection(slices, outline))))
