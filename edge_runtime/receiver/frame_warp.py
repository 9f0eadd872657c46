"""The forward and inverse mapping between a corrected map's pixels and the ground."""

import math
from dataclasses import dataclass

import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.geodesy import apply_affine
from edge_runtime.core.jit import compile_inner_kernel, compile_kernel
from edge_runtime.mapping.corrections import NODES_PER_AXIS, Correction

_METRES_PER_CENTIMETRE = 0.01
_SEGMENTS_PER_CELL = 8  # into which a straight edge is divided before it is warped
_OUTLINE_TOLERANCE_METRES = 0.02
_TOLERANCE_PIXELS = 1e-3
_MAX_ITERATION_COUNT = 60
_MIN_DETERMINANT = 0.01  # of the Jacobian; below it, the shifts fold the map over itself


@dataclass(frozen=True, eq=False)
class FrameWarp:
    """The mapping ``ground = similarity @ (pixel + displacement(pixel))``.

    Pixel coordinates are (column, row), with (0, 0) at the map's top left corner.

    Attributes
    ----------
    similarity : Affine
        From pixels to the ground, with the correction's `move` but without its `shifts`.
    extent : tuple of float
        The map's width and height in pixels. The nodes span it from corner to corner.
    displacements : ndarray of shape (NODES_PER_AXIS, NODES_PER_AXIS, 2), or None
        The correction's `shifts`, in pixels. They are bilinear between the nodes, and constant beyond the extent.
    """

    similarity: Affine
    extent: tuple[float, float]
    displacements: np.ndarray | None = None

    @classmethod
    def from_correction(
        cls, transform: Affine, extent: tuple[float, float], correction: Correction | None
    ) -> FrameWarp:
        """Build the warp of a map that was sent with the geotransform `transform`."""
        if correction is None:
            return cls(transform, extent)
        east, north, degrees, scale = correction.move
        x, y = transform @ (extent[0] / 2, extent[1] / 2)
        move = Affine.translation(x + east, y + north) @ Affine.rotation(degrees) @ Affine.scale(scale)
        similarity = move @ Affine.translation(-x, -y) @ transform
        if correction.shifts is None:
            return cls(similarity, extent)
        shifts = _METRES_PER_CENTIMETRE * np.array(correction.shifts, float).reshape(NODES_PER_AXIS, NODES_PER_AXIS, 2)
        return cls(similarity, extent, shifts @ _get_matrix(~similarity)[:, :2].T)

    @property
    def pixel_size(self) -> float:
        """The width of a pixel on the ground in metres, without the shifts."""
        return math.sqrt(abs(self.similarity.determinant))

    def project_points(self, pixels: np.ndarray) -> np.ndarray:
        """Return the ground positions of `pixels`. Both have the shape (point, 2)."""
        points = np.array(pixels, float, order="C")
        if self.displacements is not None:
            _add_displacements(points, self.displacements, *self._get_cell_size())
        return _apply_affine(self.similarity, points)

    def unproject_points(self, positions: np.ndarray) -> np.ndarray:
        """Return the pixel coordinates of the ground `positions`. Both have the shape (point, 2).

        A point is NaN if Newton's method finds no solution, which happens only where the shifts fold the map.
        """
        return self._remove_displacements(_apply_affine(~self.similarity, positions))

    def unproject_grid(self, transform: Affine, shape: tuple[int, int]) -> np.ndarray:
        """Return, as (row, column, 2), the pixel coordinates of the pixel centres of the grid `transform`, `shape`."""
        matrix = _get_matrix(~self.similarity @ transform @ Affine.translation(0.5, 0.5))
        points = np.empty((*shape, 2))
        for axis, (per_column, per_row, origin) in enumerate(matrix):
            np.add.outer(
                per_row * np.arange(shape[0]), per_column * np.arange(shape[1]) + origin, out=points[..., axis]
            )
        return self._remove_displacements(points.reshape(-1, 2)).reshape(points.shape)

    def project_polygon(self, polygon: shapely.Geometry) -> shapely.Geometry:
        """Return a polygon in pixels as a valid shape on the ground."""
        if self.displacements is None:
            return apply_affine(polygon, self.similarity)
        projected = shapely.transform(shapely.segmentize(polygon, self._get_segment_length()), self.project_points)
        valid = shapely.make_valid(projected, method="structure", keep_collapsed=False)
        return valid.simplify(_OUTLINE_TOLERANCE_METRES)

    def unproject_polygons(self, polygons: np.ndarray) -> np.ndarray:
        """Return an array of polygons on the ground in pixels, with None for each that has no solution."""
        if self.displacements is None:
            return np.asarray(apply_affine(polygons, ~self.similarity))
        divided = shapely.segmentize(polygons, self._get_segment_length() * self.pixel_size)
        positions, polygon_indices = shapely.get_coordinates(divided, return_index=True)
        # A ring's first and last points must stay identical, so each distinct position is solved once.
        distinct_positions, distinct_indices = np.unique(positions, axis=0, return_inverse=True)
        pixels = self.unproject_points(distinct_positions)[distinct_indices]
        unprojected = shapely.set_coordinates(divided, np.nan_to_num(pixels))
        unprojected[polygon_indices[np.isnan(pixels[:, 0])]] = None
        return np.asarray(unprojected)

    def _remove_displacements(self, points: np.ndarray) -> np.ndarray:
        if self.displacements is not None:
            _invert_displacements(points, self.displacements, *self._get_cell_size())
        return points

    def _get_cell_size(self) -> tuple[float, float]:
        return self.extent[0] / (NODES_PER_AXIS - 1), self.extent[1] / (NODES_PER_AXIS - 1)

    def _get_segment_length(self) -> float:
        return min(self._get_cell_size()) / _SEGMENTS_PER_CELL


def _get_matrix(transform: Affine) -> np.ndarray:
    return np.reshape(transform[:6], (2, 3))


def _apply_affine(transform: Affine, points: np.ndarray) -> np.ndarray:
    return np.column_stack(transform @ points.T)


@compile_inner_kernel
def _interpolate_nodes(nodes: np.ndarray, axis: int, u: float, v: float) -> tuple[float, float, float]:
    """Return ``nodes[..., axis]`` at the fractional column `u` and row `v`, and its derivatives by `u` and `v`."""
    last = len(nodes) - 1
    clipped_u = min(u, last) if u > 0 else 0.0
    clipped_v = min(v, last) if v > 0 else 0.0
    column = min(int(clipped_u), last - 1)
    row = min(int(clipped_v), last - 1)
    top_slope = nodes[row, column + 1, axis] - nodes[row, column, axis]
    bottom_slope = nodes[row + 1, column + 1, axis] - nodes[row + 1, column, axis]
    top = nodes[row, column, axis] + (clipped_u - column) * top_slope
    bottom = nodes[row + 1, column, axis] + (clipped_u - column) * bottom_slope
    by_u = top_slope + (clipped_v - row) * (bottom_slope - top_slope) if u == clipped_u else 0.0
    by_v = bottom - top if v == clipped_v else 0.0
    return top + (clipped_v - row) * (bottom - top), by_u, by_v


@compile_kernel
def _add_displacements(points: np.ndarray, nodes: np.ndarray, cell_width: float, cell_height: float) -> None:
    for index in range(len(points)):
        u = points[index, 0] / cell_width
        v = points[index, 1] / cell_height
        for axis in range(2):
            displacement, _, _ = _interpolate_nodes(nodes, axis, u, v)
            points[index, axis] += displacement


@compile_kernel
def _invert_displacements(points: np.ndarray, nodes: np.ndarray, cell_width: float, cell_height: float) -> None:
    """Replace each point by the p for which ``p + displacement(p)`` equals it, by Newton's method with backtracking."""
    u_per_pixel = 1 / cell_width
    v_per_pixel = 1 / cell_height
    # Neighbouring points have similar displacements, so each solution is the initial guess for the next point.
    guess_x = guess_y = 0.0
    for index in range(len(points)):
        target_x = points[index, 0]
        target_y = points[index, 1]
        x = target_x + guess_x
        y = target_y + guess_y
        step_x = step_y = 0.0
        min_error = math.inf
        points[index, 0] = points[index, 1] = math.nan
        for _ in range(_MAX_ITERATION_COUNT):
            shift_x, x_by_u, x_by_v = _interpolate_nodes(nodes, 0, x * u_per_pixel, y * v_per_pixel)
            shift_y, y_by_u, y_by_v = _interpolate_nodes(nodes, 1, x * u_per_pixel, y * v_per_pixel)
            residual_x = target_x - x - shift_x
            residual_y = target_y - y - shift_y
            error = residual_x * residual_x + residual_y * residual_y
            if error < _TOLERANCE_PIXELS**2:
                points[index, 0] = x
                points[index, 1] = y
                guess_x = x - target_x
                guess_y = y - target_y
                break
            if error >= min_error and abs(step_x) + abs(step_y) > _TOLERANCE_PIXELS:
                step_x /= 2
                step_y /= 2
                x -= step_x
                y -= step_y
                continue
            min_error = error
            x_by_x = 1 + x_by_u * u_per_pixel
            x_by_y = x_by_v * v_per_pixel
            y_by_x = y_by_u * u_per_pixel
            y_by_y = 1 + y_by_v * v_per_pixel
            determinant = x_by_x * y_by_y - x_by_y * y_by_x
            if determinant > _MIN_DETERMINANT:
                step_x = (y_by_y * residual_x - x_by_y * residual_y) / determinant
                step_y = (x_by_x * residual_y - y_by_x * residual_x) / determinant
            else:  # a fixed-point step, which leaves the fold
                step_x = residual_x
                step_y = residual_y
                min_error = math.inf
            x += step_x
            y += step_y
