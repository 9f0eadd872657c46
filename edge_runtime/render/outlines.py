"""Polygon outlines and their labels on a rendered image."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import shapely

from edge_runtime.render.drawing import draw_label

# Lengths in pixels.
_MIN_LABEL_DISTANCE = 70
_LABEL_HEIGHT = 30
_LABEL_CHARACTER_WIDTH = 9
_LABEL_PADDING = 16
_MAX_COORDINATE = 1e6  # keeps distant vertices within int32


def extract_rings(outlines: shapely.Geometry | np.ndarray) -> list[np.ndarray]:
    """Return the rings of one outline or of several, as the int32 (vertex, 2) arrays that OpenCV draws."""
    is_single_ring = isinstance(outlines, shapely.Polygon) and not shapely.get_num_interior_rings(outlines)
    rings = [outlines] if is_single_ring else shapely.get_rings(shapely.get_parts(outlines))
    vertices = np.rint(shapely.get_coordinates(rings).clip(-_MAX_COORDINATE, _MAX_COORDINATE)).astype(np.int32)
    offsets = accumulate(shapely.get_num_coordinates(rings).tolist(), initial=0)
    return [vertices[start:stop] for start, stop in pairwise(offsets)]


def label_outlines(image: np.ndarray, named_outlines: Sequence[tuple[shapely.Geometry, str]]) -> None:
    """Label each (outline, name) that is large enough for its name, and the others that are far from any label."""
    outlines = np.array([outline for outline, _ in named_outlines], object)
    name_lengths = np.array([len(name) for _, name in named_outlines])
    has_room = shapely.area(outlines) > _LABEL_HEIGHT * (_LABEL_CHARACTER_WIDTH * name_lengths + _LABEL_PADDING)
    positions = shapely.get_coordinates(shapely.point_on_surface(outlines))
    is_crowded = np.zeros(len(outlines), bool)
    for index in np.argsort(~has_room, kind="stable").tolist():
        if has_room[index] or not is_crowded[index]:
            draw_label(image, named_outlines[index][1], *positions[index])
            is_crowded |= np.maximum(*np.abs(positions - positions[index]).T) <= _MIN_LABEL_DISTANCE
