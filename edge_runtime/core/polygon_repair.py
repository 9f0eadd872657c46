"""Valid polygons from invalid rings, and the nesting of polygons. Coordinates may be in any unit."""

import numpy as np
import shapely

# A part of a polygon is inside another if this fraction of its area is, and a polygon with this fraction of
# another's area is too large to be nested in it. The value is a design choice, not a measurement.
_MIN_NESTED_FRACTION = 0.9
# The fraction for the polygons of a boundary, where an obstacle such as a pond may cross the field's edge. It is a
# design choice too.
MIN_OBSTACLE_INSIDE_FRACTION = 0.6
_MIN_OVERLAP_FRACTION = 0.1  # of the smaller polygon; neighbours that were drawn by hand overlap by less
# Nested polygons are holes only if together they cover less of their container than this. Otherwise they subdivide
# it (blocks in a farm's outline), repeat it, or mark its headland. It is a design choice too.
_MAX_HOLE_FRACTION = 0.5


def repair_polygon(geometry: shapely.Geometry) -> shapely.Geometry:
    """Return the area of `geometry` as a valid Polygon or MultiPolygon, which may be empty.

    Every lobe of a self-intersecting ring is kept, overlapping parts are merged, and a part inside another part is a
    hole. The result does not depend on the order, direction or first vertex of the rings.
    """
    if geometry.is_valid and geometry.geom_type in ("Polygon", "MultiPolygon"):
        return geometry
    parts = shapely.get_parts(shapely.get_parts(geometry))
    polygons = np.array([_repair_part(part) for part in parts if part.geom_type == "Polygon"], object)
    polygons = polygons[shapely.area(polygons) > 0]
    if not len(polygons):
        return shapely.Polygon()
    containers = find_containers(polygons)
    return shapely.union_all(list(subtract_holes(polygons, containers, np.full(len(polygons), True)).values()))


def _repair_part(polygon: shapely.Geometry) -> shapely.Geometry:
    """Repair one Polygon. Its largest ring is the exterior, even if the writer listed it as an interior ring."""
    if polygon.is_valid:
        return polygon
    rings = sorted(shapely.get_rings(polygon), key=lambda ring: -ring.convex_hull.area)
    return shapely.make_valid(shapely.Polygon(rings[0], rings[1:]), method="structure", keep_collapsed=False)


def find_containers(polygons: np.ndarray, min_inside_fraction: float = _MIN_NESTED_FRACTION) -> dict[int, int]:
    """Return the index of the smallest container of each of the valid `polygons` that is inside another.

    `min_inside_fraction` of its area must be inside. Of two polygons of similar area, neither is a container.
    """
    areas = shapely.area(polygons)
    inner, outer = shapely.STRtree(polygons).query(polygons, "intersects")
    is_smaller = areas[inner] < _MIN_NESTED_FRACTION * areas[outer]
    inner = inner[is_smaller]
    outer = outer[is_smaller]
    is_nested = (
        shapely.area(shapely.intersection(polygons[inner], polygons[outer])) >= min_inside_fraction * areas[inner]
    )
    pairs = zip(inner[is_nested].tolist(), outer[is_nested].tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -areas[pair[1]]))


def find_partial_overlaps(polygons: np.ndarray) -> list[int]:
    """Return the indices of the valid `polygons` that are partly, but not wholly, inside one that is no smaller."""
    areas = shapely.area(polygons)
    inner, outer = shapely.STRtree(polygons).query(polygons, "overlaps")
    overlap_fractions = shapely.area(shapely.intersection(polygons[inner], polygons[outer])) / areas[inner]
    is_partial = (
        (areas[inner] <= areas[outer])
        & (overlap_fractions >= _MIN_OVERLAP_FRACTION)
        & (overlap_fractions < _MIN_NESTED_FRACTION)
    )
    return sorted(set(inner[is_partial].tolist()))


def find_obstacles(polygons: np.ndarray, containers: dict[int, int]) -> np.ndarray:
    """Return a mask of the nested polygons that are small enough, with their siblings, to be holes."""
    children: dict[int, list[int]] = {}
    for index, container in containers.items():
        children.setdefault(container, []).append(index)
    is_obstacle = np.full(len(polygons), False)
    for container, indices in children.items():
        is_obstacle[indices] = shapely.union_all(polygons[indices]).area < _MAX_HOLE_FRACTION * polygons[container].area
    return is_obstacle


def subtract_holes(
    polygons: np.ndarray, containers: dict[int, int], can_be_hole: np.ndarray
) -> dict[int, shapely.Geometry]:
    """Subtract nested polygons from the polygons around them.

    Parameters
    ----------
    polygons : ndarray of valid shapely polygons
    containers : dict
        The result of `find_containers`.
    can_be_hole : ndarray of bool
        Whether each polygon is a hole if it is nested. A polygon inside a hole is an island, never a hole.

    Returns
    -------
    dict
        The remainder of each polygon that is not a hole, by ascending index.
    """
    areas = shapely.area(polygons)
    holes: set[int] = set()
    for index in sorted(containers, key=lambda index: -areas[index]):
        if can_be_hole[index] and containers[index] not in holes:
            holes.add(index)
    hole_indices = np.array(sorted(holes), int)
    hole_tree = shapely.STRtree(polygons[hole_indices])
    remainders = {}
    for index, polygon in enumerate(polygons):
        if index not in holes:
            # Duplicates of the container lose the hole too. An island is smaller than its hole, and is not affected.
            inner = [hole for hole in hole_indices[hole_tree.query(polygon)] if areas[hole] < areas[index]]
            remainders[index] = polygon.difference(shapely.union_all(polygons[inner])) if inner else polygon
    return remainders
