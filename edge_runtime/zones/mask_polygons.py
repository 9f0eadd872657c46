"""Converts binary masks and label images to valid polygons."""

from array import array
from itertools import chain

import numpy as np
import shapely
from affine import Affine
from rasterio.features import shapes

from edge_runtime.core.geodesy import apply_affine


def _trace_polygons(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygon in (column, row) of each 4-connected region of one label above 0, and that label."""
    coordinates = array("d")
    ring_offsets = [0]
    polygon_offsets = [0]
    polygon_labels = []
    for geometry, label in shapes(labels, labels > 0):
        for ring in geometry["coordinates"]:
            coordinates.extend(chain.from_iterable(ring))
            ring_offsets.append(len(coordinates) // 2)
        polygon_offsets.append(len(ring_offsets) - 1)
        polygon_labels.append(label)
    offsets = np.array(ring_offsets), np.array(polygon_offsets)
    polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, np.reshape(coordinates, (-1, 2)), offsets)
    return polygons, np.array(polygon_labels, int)


def polygonise_mask(mask: np.ndarray) -> shapely.Geometry:
    """Return the true cells as a multipolygon in (column, row), simplified to one cell."""
    polygons, _ = _trace_polygons(np.ascontiguousarray(mask).view(np.uint8))
    return shapely.simplify(shapely.MultiPolygon(list(polygons)), 1)


def polygonise_labels(labels: np.ndarray) -> dict[int, shapely.Geometry]:
    """Return the largest polygon of each label above 0, by rising label, as `polygonise_mask` would outline it."""
    dtype = np.uint16 if labels.max() <= np.iinfo(np.uint16).max else np.int32  # GDAL copies the array
    polygons, polygon_labels = _trace_polygons(labels.astype(dtype))
    order = np.argsort(-shapely.area(polygons), kind="stable")
    unique_labels, first_indices = np.unique(polygon_labels[order], return_index=True)
    polygons = polygons[order[first_indices]]
    # Preserving the topology is ten times as slow, so it is left to the polygons that lose a ring or fall apart.
    simplified = shapely.simplify(polygons, 1, preserve_topology=False)
    is_damaged = shapely.get_num_interior_rings(simplified) != shapely.get_num_interior_rings(polygons)
    is_damaged |= shapely.is_empty(simplified) | (shapely.get_num_geometries(simplified) != 1)
    simplified[is_damaged] = shapely.simplify(polygons[is_damaged], 1)
    return dict(zip(unique_labels.tolist(), simplified, strict=True))


def polygonise_in_metres(mask: np.ndarray, transform: Affine) -> shapely.Geometry:
    """Return the true cells as a valid polygon or multipolygon, under `transform`."""
    return merge_polygons(apply_affine(polygonise_mask(mask), transform))


def merge_polygons(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return the parts of `geometry` that have area, as a valid polygon or multipolygon."""
    parts = shapely.get_parts(shapely.make_valid(geometry, method="structure", keep_collapsed=False))
    return shapely.union_all(parts[shapely.area(parts) > 0])


def select_largest_polygon(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return the largest polygon of `geometry`, or None if it has no area."""
    parts = shapely.get_parts(shapely.get_parts(geometry))
    return max((part for part in parts if part.area), key=lambda part: part.area, default=None)
