"""Square lattices in ground coordinates, for surfaces, cells and gain fields."""

import math
from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.windows import Shape, Window

_EDGE_MARGIN = 1.000001  # keeps a clamped position before the last node, so that it has a next one


class Lattice(NamedTuple):
    """The nodes of `window`, where node (row, column) is at east = column x `spacing`, north = -row x `spacing`.

    Lattices of one spacing therefore share their nodes, whatever ground they cover.
    """

    spacing: float
    window: Window

    @classmethod
    def from_points(cls, points: np.ndarray, spacing: float, max_node_count: float = math.inf) -> Lattice:
        """Cover points (point, 2) with one node to spare. The spacing grows as far as `max_node_count` requires."""
        spacing = max(spacing, math.sqrt(np.prod(np.ptp(points, axis=0)) / max_node_count))
        west, south = np.floor(points.min(axis=0) / spacing).astype(int).tolist()
        east, north = np.ceil(points.max(axis=0) / spacing).astype(int).tolist()
        return cls(spacing, Window(-north - 1, -south + 2, west - 1, east + 2))

    @property
    def shape(self) -> Shape:
        """The number of rows and columns of nodes."""
        return self.window.shape

    @property
    def eastings(self) -> np.ndarray:
        """The easting of each column, ascending."""
        return self.spacing * np.arange(self.window.left, self.window.right)

    @property
    def northings(self) -> np.ndarray:
        """The northing of each row, descending."""
        return -self.spacing * np.arange(self.window.top, self.window.bottom)

    @property
    def corners(self) -> np.ndarray:
        """The north-west and south-east nodes, as (corner, 2)."""
        return np.column_stack([self.eastings[[0, -1]], self.northings[[0, -1]]])

    def compute_points(self) -> np.ndarray:
        """Return the nodes as (row, column, 2)."""
        return np.stack(np.meshgrid(self.eastings, self.northings), axis=-1)

    def locate_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the fractional rows and columns of points (..., 2), counted from the window's corner."""
        return -points[..., 1] / self.spacing - self.window.top, points[..., 0] / self.spacing - self.window.left

    def compute_bilinear_weights(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat indices (..., 4) and weights (..., 4) of the nodes around points, clamped to the lattice."""
        positions = np.empty((2, *points.shape[:-1]))
        positions[0], positions[1] = self.locate_points(points)
        indices = np.empty((*points.shape[:-1], 4), np.int64)
        weights = np.empty(indices.shape)
        _fill_bilinear_weights(positions.reshape(2, -1), self.shape, indices.reshape(-1, 4), weights.reshape(-1, 4))
        return indices, weights


@compile_kernel
def _fill_bilinear_weights(positions: np.ndarray, shape: Shape, indices: np.ndarray, weights: np.ndarray) -> None:
    """Fill `indices` and `weights` (point, 4) for the fractional rows and columns `positions` (2, point)."""
    row_count, column_count = shape
    for point in range(len(indices)):
        row = min(max(positions[0, point], 0), row_count - _EDGE_MARGIN)
        column = min(max(positions[1, point], 0), column_count - _EDGE_MARGIN)
        row_fraction = row - int(row)
        column_fraction = column - int(column)
        for corner in range(4):
            down, right = divmod(corner, 2)
            indices[point, corner] = (int(row) + down) * column_count + int(column) + right
            row_weight = row_fraction if down else 1 - row_fraction
            weights[point, corner] = row_weight * (column_fraction if right else 1 - column_fraction)
