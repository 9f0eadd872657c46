"""Rasterisation of shapely polygons whose coordinates are (column, row)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.windows import Window

_MAX_PIXEL = 2.0**53  # keeps distant vertices within int64
_STRIP_HEIGHT_PIXELS = 512  # polygons that start in one strip of this height are ordered from left to right


def compute_bounding_window(outline: shapely.Geometry) -> Window:
    """Return the smallest window that contains `outline`."""
    left, top, right, bottom = outline.bounds
    return Window(math.floor(top), math.ceil(bottom), math.floor(left), math.ceil(right))


def compute_bounding_windows(outlines: np.ndarray) -> np.ndarray:
    """Return the fields of each outline's smallest window, as (outline, 4). They are 0 for None or an empty outline."""
    lefts, tops, rights, bottoms = np.nan_to_num(shapely.bounds(outlines)).clip(-_MAX_PIXEL, _MAX_PIXEL).T
    return np.column_stack([np.floor(tops), np.ceil(bottoms), np.floor(lefts), np.ceil(rights)]).astype(np.int64)


class PackedPolygons(NamedTuple):
    """The vertices of many outlines in flat arrays, for `fill_outline`.

    Each array of offsets has the index at which each of its items starts in the array before it, and then the end.
    """

    vertices: np.ndarray
    ring_offsets: np.ndarray
    polygon_offsets: np.ndarray
    outline_offsets: np.ndarray

    @classmethod
    def from_outlines(cls, outlines: np.ndarray) -> PackedPolygons:
        """Pack the polygons of `outlines`. None, points and lines have none."""
        polygons = outlines
        outline_indices = np.arange(len(outlines))
        while (shapely.get_type_id(polygons) > shapely.GeometryType.POLYGON).any():
            polygons, indices = shapely.get_parts(polygons, return_index=True)
            outline_indices = outline_indices[indices]
        has_area = shapely.area(polygons) > 0
        rings, polygon_indices = shapely.get_rings(polygons[has_area], return_index=True)
        return cls(
            vertices=shapely.get_coordinates(rings),
            ring_offsets=np.append(0, shapely.get_num_coordinates(rings).cumsum(dtype=np.int64)),
            polygon_offsets=polygon_indices.searchsorted(np.arange(np.count_nonzero(has_area) + 1)),
            outline_offsets=outline_indices[has_area].searchsorted(np.arange(len(outlines) + 1)),
        )

    def rasterise_outline(self, index: int, window: Window) -> np.ndarray:
        """Return a mask (row, column) of the pixels of `window` whose centres are inside the outline `index`."""
        is_inside = np.empty(window.shape, np.uint8)
        fill_outline(tuple(self), index, int(window.top), int(window.left), is_inside)
        return is_inside.view(bool)


def rasterise_polygon(outline: shapely.Geometry, window: Window) -> np.ndarray:
    """Return a mask (row, column) of the pixels of `window` whose centres are inside `outline`."""
    return PackedPolygons.from_outlines(np.array([outline], object)).rasterise_outline(0, window)


@compile_kernel
def fill_outline(packed: tuple[np.ndarray, ...], index: int, top: int, left: int, mask: np.ndarray) -> None:
    """Set the uint8 `mask`, whose corner is at (`top`, `left`), to 1 inside the outline `index` and to 0 elsewhere.

    `packed` has the fields of `PackedPolygons`.
    """
    vertices, ring_offsets, polygon_offsets, outline_offsets = packed
    row_count, column_count = mask.shape
    for row in range(row_count):
        for column in range(column_count):
            mask[row, column] = 0
    for polygon in range(outline_offsets[index], outline_offsets[index + 1]):
        # In each row, the second bit is toggled in the first pixel whose centre is to the right of an edge.
        for ring in range(polygon_offsets[polygon], polygon_offsets[polygon + 1]):
            for vertex in range(ring_offsets[ring], ring_offsets[ring + 1] - 1):
                x0, y0 = vertices[vertex, 0] - left, vertices[vertex, 1] - top
                x1, y1 = vertices[vertex + 1, 0] - left, vertices[vertex + 1, 1] - top
                start = min(max(min(y0, y1) - 0.5, 0.0), row_count)
                stop = min(max(max(y0, y1) - 0.5, 0.0), row_count)
                for row in range(math.ceil(start), math.ceil(stop)):
                    x = max(x0 + (x1 - x0) * (row + 0.5 - y0) / (y1 - y0) + 0.5, 0.0)
                    if x < column_count:
                        mask[row, math.floor(x)] ^= 2
        for row in range(row_count):
            parity = 0
            for column in range(column_count):
                parity ^= mask[row, column] >> 1
                mask[row, column] = (mask[row, column] | parity) & 1


def compute_tile_order(outlines: Sequence[shapely.Geometry]) -> list[int]:
    """Return the indices of `outlines` in strips from top to bottom, so that neighbours reuse cached tiles."""
    lefts, tops, _, _ = np.nan_to_num(shapely.bounds(np.array(outlines, object)).reshape(-1, 4)).T
    return list(np.lexsort((lefts, tops // _STRIP_HEIGHT_PIXELS)).tolist())
