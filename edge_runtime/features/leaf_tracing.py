"""Traces the outlines of numbered leaves as polygons."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely

from edge_runtime.core.windows import Window


def trace_outlines(numbers: np.ndarray, leaf_bounds: Sequence[Window]) -> np.ndarray:
    """Return a valid multipolygon along the edges of each leaf's pixels, in (column, row).

    `numbers` has each pixel's leaf number, and `leaf_bounds` has the bounding window of each leaf.
    """
    outlines = np.full(len(leaf_bounds), shapely.MultiPolygon(), object)
    contours = []
    polygon_indices = []  # of each contour
    leaf_indices: list[int] = []  # of each polygon
    for index, bounds in enumerate(leaf_bounds):
        for polygon in _find_doubled_contours(numbers[bounds.slices] == index + 1, bounds.left, bounds.top):
            contours += polygon
            polygon_indices += [len(leaf_indices)] * len(polygon)
            leaf_indices.append(index)
    if not contours:
        return outlines
    corners = (np.concatenate(contours)[:, 0] + 1) // 2
    ring_indices = np.repeat(np.arange(len(contours)), [len(contour) for contour in contours])
    # Two vertices of a contour fall on each concave corner.
    is_distinct = np.r_[True, np.diff(corners, axis=0).any(axis=1) | (np.diff(ring_indices) > 0)]
    rings = shapely.linearrings(corners[is_distinct], indices=ring_indices[is_distinct])
    shapely.multipolygons(shapely.polygons(rings, indices=polygon_indices), indices=leaf_indices, out=outlines)
    # A contour touches itself where two pixels share only a corner.
    for index in np.flatnonzero(~shapely.is_valid(outlines)).tolist():
        outlines[index] = shapely.multipolygons(shapely.get_parts(shapely.make_valid(outlines[index])))
    return outlines


def _find_doubled_contours(mask: np.ndarray, left: int, top: int) -> list[list[np.ndarray]]:
    """Return the outer contour, followed by any holes, of each part of `mask`, at twice its resolution.

    OpenCV's contours run through pixel centres. At twice the resolution, each is next to a corner of `mask`'s pixels.
    """
    doubled = cv2.resize(mask.view(np.uint8), None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(2 * left, 2 * top))
    parents = hierarchy[0, :, 3].tolist() if contours else []
    polygons = {index: [contours[index]] for index, parent in enumerate(parents) if parent < 0}
    for contour, parent in zip(contours, parents, strict=True):
        if parent >= 0:
            polygons[parent].append(contour)
    return list(polygons.values())
