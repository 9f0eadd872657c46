"""The surface through which frames are projected: the ground, or the canopy where that is what the frames show."""

from collections.abc import Collection
from dataclasses import dataclass

import cv2
import numpy as np

from edge_runtime.core.windows import Window
from edge_runtime.flight.camera import Camera
from edge_runtime.flight.lattice import Lattice

MAX_VIEW_SLOPE = 0.9  # the tangent of 42 degrees; in a more oblique view, every error of height is one of position

_INTERSECTION_ITERATIONS = 5
_MIN_DESCENT = 0.25  # of a unit ray; a flatter one is treated as this steep, so that it meets the ground
_DETAIL_SPACING_FRACTION = 1 / 60  # of the flight height
_DETAIL_BLUR_NODES = (10.0, 3.0, 1.0, 1.0)  # the last pass sharpens the edges of crowns
_DETAIL_PRIOR_WEIGHT = 0.3  # in points, of the assumption that there is no detail
_MAX_NODE_COUNT = 4_000_000


@dataclass(frozen=True, eq=False)
class Surface:
    """`heights` at the nodes of `lattice`, bilinear between them and constant beyond."""

    lattice: Lattice
    heights: np.ndarray

    @classmethod
    def from_height(cls, height: float) -> Surface:
        """Return level ground."""
        return cls(Lattice(1.0, Window(0, 2, 0, 2)), np.full((2, 2), height))

    def sample_heights(self, points: np.ndarray) -> np.ndarray:
        """Return the height at points (..., 2 or 3)."""
        indices, weights = self.lattice.compute_bilinear_weights(points)
        return (self.heights.ravel()[indices] * weights).sum(axis=-1)

    def append_heights(self, points: np.ndarray) -> np.ndarray:
        """Append the surface's height to points (..., 2)."""
        return np.concatenate([points, self.sample_heights(points)[..., None]], axis=-1)

    def intersect_rays(self, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the points (..., 3) where rays meet the surface, by fixed-point iteration."""
        slopes = compute_ray_slopes(directions)
        points = np.broadcast_to(origins[..., :2], slopes.shape)
        for _ in range(_INTERSECTION_ITERATIONS):
            points = origins[..., :2] + slopes * (origins[..., 2] - self.sample_heights(points))[..., None]
        return self.append_heights(points)

    def locate_pixels(self, camera: Camera, pixels: np.ndarray) -> np.ndarray:
        """Return the ground points (..., 3) that pixels (..., 2) of `camera` show."""
        return self.intersect_rays(camera.position, camera.compute_directions(pixels))

    def compute_footprints(self, cameras: Collection[Camera]) -> np.ndarray:
        """Return (camera, point, 2): the ground at each frame's `outline`, without far oblique ground."""
        positions = np.array([camera.position for camera in cameras])[:, None]
        directions = np.array([camera.compute_directions(camera.intrinsics.outline) for camera in cameras])
        offsets = self.intersect_rays(positions, directions) - positions
        max_offsets = MAX_VIEW_SLOPE * np.abs(offsets[..., 2:])
        return positions[..., :2] + np.clip(offsets[..., :2], -max_offsets, max_offsets)

    def compute_clearance(self, camera: Camera) -> float:
        """Return the camera's height above the surface."""
        return float(camera.position[2] - self.sample_heights(camera.position))


def compute_ray_slopes(directions: np.ndarray) -> np.ndarray:
    """Return the metres (east, north) that rays (..., 3) travel for each metre of descent."""
    return directions[..., :2] / np.maximum(-directions[..., 2:], _MIN_DESCENT)


def add_surface_detail(terrain: Surface, points: np.ndarray, flight_height: float) -> Surface:
    """Refine the coarse `terrain` with triangulated points, by normalised convolution from coarse to fine.

    Parameters
    ----------
    terrain : Surface
        The result stays on it where there are no points, so no detail is extrapolated.
    points : ndarray of shape (point, 3)
    flight_height : float
        Sets the resolution.
    """
    lattice = Lattice.from_points(terrain.lattice.corners, _DETAIL_SPACING_FRACTION * flight_height, _MAX_NODE_COUNT)
    rows, columns = terrain.lattice.locate_points(lattice.compute_points())
    heights = cv2.remap(
        terrain.heights.astype(np.float32),
        columns.astype(np.float32),
        rows.astype(np.float32),
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )
    indices, node_weights = lattice.compute_bilinear_weights(points)

    def accumulate_values(values: np.ndarray, blur: float) -> np.ndarray:
        sums = np.bincount(indices.ravel(), (node_weights * values[:, None]).ravel(), heights.size)
        return 2 * np.pi * blur**2 * cv2.GaussianBlur(sums.reshape(lattice.shape).astype(np.float32), (0, 0), blur)

    for blur in _DETAIL_BLUR_NODES:
        residuals = points[:, 2] - (heights.ravel()[indices] * node_weights).sum(axis=1)
        total_weights = accumulate_values(np.ones(len(points)), blur) + _DETAIL_PRIOR_WEIGHT
        heights += accumulate_values(residuals, blur) / total_weights
    return Surface(lattice, heights)
