"""Shape descriptors of a binary region, which do not depend on its position or orientation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.jit import compile_kernel

# An ellipse fills 0.79 of its bounding rectangle. A rasterised rectangle or disc fills over 0.9 of its own shape.
_MIN_GEOMETRIC_FILL = 0.88
# Tolerances between leaves of one scan, chosen on simulated scans.
_MAX_AREA_RATIO = 1.7
_MAX_ELONGATION_RATIO = 1.4
_MAX_SOLIDITY_DIFFERENCE = 0.06
_MAX_FILL_DIFFERENCE = 0.08


class OutlineShape(NamedTuple):
    """Descriptors of one region. Lengths and areas are in pixels.

    Attributes
    ----------
    area : float
        The area inside the outer contour, holes included.
    length, width : float
        The sides of the smallest rotated bounding rectangle.
    solidity : float
        `area` over the area of the convex hull.
    rectangle_fill, circle_fill : float
        The area of the convex hull over that of the smallest enclosing rectangle, and circle.
    """

    area: float
    length: float
    width: float
    solidity: float
    rectangle_fill: float
    circle_fill: float

    @property
    def elongation(self) -> float:
        """The ratio of `length` to `width`."""
        return self.length / self.width

    @property
    def is_geometric(self) -> bool:
        """Whether the region is a rectangle or a disc, as a tile, a label or a ruler is."""
        return max(self.rectangle_fill, self.circle_fill) > _MIN_GEOMETRIC_FILL

    def is_similar_to(self, other: OutlineShape) -> bool:
        """Return whether both regions have about the same size and shape."""
        return (
            abs(math.log(self.area / other.area)) < math.log(_MAX_AREA_RATIO)
            and abs(math.log(self.elongation / other.elongation)) < math.log(_MAX_ELONGATION_RATIO)
            and abs(self.solidity - other.solidity) < _MAX_SOLIDITY_DIFFERENCE
            and abs(self.rectangle_fill - other.rectangle_fill) < _MAX_FILL_DIFFERENCE
        )


def measure_shape(mask: np.ndarray) -> OutlineShape:
    """Return the descriptors of a boolean `mask`, which must have at least one true pixel."""
    return measure_contours(find_outer_contours(mask))


def measure_contours(contours: Sequence[np.ndarray]) -> OutlineShape:
    """Return the descriptors of the region that has the outer `contours`."""
    hull = cv2.convexHull(np.concatenate(contours))
    hull_area = _compute_pixel_area(hull)
    area = sum(_compute_pixel_area(contour) for contour in contours)
    # Contours run through pixel centres, so each extent is one pixel short.
    _, rectangle_size, _ = cv2.minAreaRect(hull)
    width, length = sorted(extent + 1 for extent in rectangle_size)
    _, contour_radius = cv2.minEnclosingCircle(hull)
    radius = contour_radius + 0.5
    return OutlineShape(
        area=area,
        length=length,
        width=width,
        solidity=min(area / hull_area, 1.0),
        rectangle_fill=hull_area / (length * width),
        circle_fill=hull_area / (math.pi * radius**2),
    )


def find_outer_contours(mask: np.ndarray) -> list[np.ndarray]:
    """Return the outer contour of each 8-connected part of a boolean `mask`."""
    return list(cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0])


def fill_convex_hull(mask: np.ndarray) -> np.ndarray:
    """Return the convex hull of a boolean `mask`, as a mask."""
    hull = cv2.convexHull(np.concatenate(find_outer_contours(mask)))
    return cv2.fillConvexPoly(np.zeros(mask.shape, np.uint8), hull, (1,)) > 0


def dilate_by_square(mask: np.ndarray, radius: int) -> np.ndarray:
    """Return a boolean `mask` dilated by a square that extends `radius` pixels from its centre."""
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


def _compute_pixel_area(contour: np.ndarray) -> float:
    """Return the number of pixels on or inside `contour`, by Pick's theorem."""
    return cv2.contourArea(contour) + float(_count_boundary_points(contour.reshape(-1, 2))) / 2 + 1


@compile_kernel
def _count_boundary_points(vertices: np.ndarray) -> int:
    """Return the number of lattice points on the closed polygon with the integer (vertex, 2) `vertices`."""
    point_count = 0
    for i in range(len(vertices)):
        point_count += math.gcd(vertices[i, 0] - vertices[i - 1, 0], vertices[i, 1] - vertices[i - 1, 1])
    return point_count
