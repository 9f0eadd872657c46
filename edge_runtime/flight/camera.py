"""A pinhole camera in ground coordinates, which are (east, north, up) in metres."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from edge_runtime.core.windows import Shape
from edge_runtime.flight.json_array import JsonArray
from edge_runtime.sensors.cameras.frame import make_axis_rotation
from edge_runtime.sensors.capture import Capture

_MAX_SQUARED_RADIUS = 2.0  # beyond any frame's corner; further out, a cubic would fold back into the frame
_NADIR_ROTATION = np.diag([1.0, -1.0, -1.0])  # the image's top points north


@dataclass(frozen=True, eq=False)
class Intrinsics:
    """The pinhole model of a frame of `shape`.

    `matrix` converts a ray (right, down, forward) to the reference band's undistorted pixels.
    """

    matrix: JsonArray
    shape: Shape

    @classmethod
    def from_capture(cls, capture: Capture) -> Intrinsics:
        """Return the intrinsics of the capture's reference band."""
        return cls(np.linalg.inv(capture.pixels_to_rays), capture.reference.shape)

    @property
    def focal_length(self) -> float:
        """The focal length in pixels."""
        return float(self.matrix[0, 0] / self.matrix[2, 2])

    @property
    def relative_width(self) -> float:
        """The width of the footprint, per metre of height."""
        return self.shape[1] / self.focal_length

    @property
    def corners(self) -> np.ndarray:
        """The pixel coordinates of the frame's four outer corners."""
        return np.array([(0, 0), (1, 0), (1, 1), (0, 1)]) * self.shape[::-1] - 0.5

    @cached_property
    def outline(self) -> np.ndarray:
        """The pixel coordinates of the frame's corners and of the middles of its edges, in order around it."""
        corners = self.corners
        return np.stack([corners, (corners + np.roll(corners, -1, axis=0)) / 2], axis=1).reshape(-1, 2)

    @cached_property
    def _inverse(self) -> np.ndarray:
        return np.linalg.inv(self.matrix)

    def compute_rays(self, pixels: np.ndarray) -> np.ndarray:
        """Convert pixels (..., 2) to the (right, down) components of rays whose forward component is 1."""
        rays = pixels @ self._inverse[:, :2].T + self._inverse[:, 2]
        return rays[..., :2] / rays[..., 2:]

    def normalise_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Scale pixels (..., 2) so that the frame spans -1 to 1 on both axes."""
        return 2 * (pixels + 0.5) / self.shape[::-1] - 1


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera at `position`.

    `rotation` converts a ray to ground coordinates. `radial_term` is added to the k1 of the factory's lens model.
    """

    intrinsics: Intrinsics
    position: np.ndarray
    rotation: np.ndarray
    radial_term: float = 0.0

    @property
    def projection(self) -> np.ndarray:
        """The 3 x 4 matrix from (east, north, up, 1) to homogeneous pixels, without `radial_term`."""
        return self.intrinsics.matrix @ self.rotation.T @ np.column_stack([np.eye(3), -self.position])

    def project_points(self, points: np.ndarray) -> np.ndarray:
        """Convert ground points (..., 3) to pixels (..., 2). A point behind the camera lands far outside the frame."""
        rays = (points - self.position) @ self.rotation
        distorted = undistort_rays(rays[..., :2] / np.maximum(rays[..., 2:], 1e-6), -self.radial_term)
        pixels = distorted @ self.intrinsics.matrix[:, :2].T + self.intrinsics.matrix[:, 2]
        return pixels[..., :2] / pixels[..., 2:]

    def compute_directions(self, pixels: np.ndarray) -> np.ndarray:
        """Convert pixels (..., 2) to unit vectors (..., 3) from the camera, in ground coordinates."""
        rays = undistort_rays(self.intrinsics.compute_rays(pixels), self.radial_term)
        directions = rays @ self.rotation[:, :2].T + self.rotation[:, 2]
        return directions / np.linalg.norm(directions, axis=-1, keepdims=True)


def undistort_rays(rays: np.ndarray, radial_term: float) -> np.ndarray:
    """Remove a small radial distortion from rays (..., 2), to first order. The negative term applies it."""
    squared_radii = np.minimum(rays[..., :1] ** 2 + rays[..., 1:] ** 2, _MAX_SQUARED_RADIUS)
    return rays * (1 - radial_term * squared_radii)


def make_nadir_rotation(heading: float) -> np.ndarray:
    """Return the rotation of a camera that looks straight down. See `compute_heading` for `heading`."""
    return make_axis_rotation(2, heading) @ _NADIR_ROTATION


def compute_heading(rotations: np.ndarray) -> np.ndarray:
    """Return the angle from north to the image's top, anticlockwise in radians, of rotations (..., 3, 3)."""
    return np.arctan2(rotations[..., 1, 0] + rotations[..., 0, 1], rotations[..., 0, 0] - rotations[..., 1, 1])


def compute_tilt(rotation: np.ndarray) -> float:
    """Return the angle between the line of sight and straight down, in degrees."""
    return float(np.degrees(np.arccos(np.clip(-rotation[2, 2], -1, 1))))


def change_heading(rotation: np.ndarray, angle: float) -> np.ndarray:
    """Rotate a camera about its line of sight, so that its heading grows by `angle` radians."""
    return rotation @ make_axis_rotation(2, -angle)


def apply_rotation_vectors(rotations: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Rotate each of `rotations` (camera, 3, 3) by one of `vectors` (camera, 3), which are in ground coordinates."""
    return np.array([cv2.Rodrigues(vector)[0] for vector in vectors]) @ rotations
