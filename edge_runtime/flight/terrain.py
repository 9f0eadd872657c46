"""The coarse terrain that the bundle adjustment estimates together with the cameras."""

from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.flight.lattice import Lattice
from edge_runtime.flight.surface import Surface

_MAX_NODE_COUNT = 250_000
# Each stencil is a list of (row offset, column offset, coefficient).
_SLOPE_STENCILS = ([(0, 0, -1), (0, 1, 1)], [(0, 0, -1), (1, 0, 1)])
_CURVATURE_STENCILS = (
    [(0, 0, 1), (0, 1, -2), (0, 2, 1), (0, 0, 0)],
    [(0, 0, 1), (1, 0, -2), (2, 0, 1), (0, 0, 0)],
    [(0, 0, 1.414), (0, 1, -1.414), (1, 0, -1.414), (1, 1, 1.414)],
)


class Differences(NamedTuple):
    """Finite differences of heights: `unknowns` and `coefficients` (difference, entry), and each one's stencil."""

    unknowns: np.ndarray
    coefficients: np.ndarray
    stencil_indices: np.ndarray


class TerrainMesh:
    """A lattice with one unknown height at each node under a frame. Every other node copies the nearest of those.

    Attributes
    ----------
    node_count : int
        The number of unknown heights.
    slopes, curvatures : Differences
        All first and second differences.
    """

    def __init__(self, footprints: np.ndarray, spacing: float) -> None:
        """`footprints` are convex polygons (frame, corner, 2)."""
        self.lattice = Lattice.from_points(footprints.reshape(-1, 2), spacing, _MAX_NODE_COUNT)
        covered = np.zeros(self.lattice.shape, np.uint8)
        rows, columns = self.lattice.locate_points(footprints)
        for polygon in np.rint(np.stack([columns, rows], axis=-1)).astype(np.int32):
            cv2.fillConvexPoly(covered, polygon, (1,))
        self._is_unknown = cv2.dilate(covered, np.ones((5, 5), np.uint8)) > 0
        _, labels = cv2.distanceTransformWithLabels(
            (~self._is_unknown).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
        )
        self._unknown_indices = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
        self.node_count = int(self._is_unknown.sum())
        self.slopes = self._apply_stencils(np.array(_SLOPE_STENCILS))
        self.curvatures = self._apply_stencils(np.array(_CURVATURE_STENCILS))

    def _apply_stencils(self, stencils: np.ndarray) -> Differences:
        indices = np.pad(np.where(self._is_unknown, self._unknown_indices, -1), (0, 2), constant_values=-1)
        rows, columns = np.nonzero(self._is_unknown)
        offsets = stencils[..., :2].astype(int)
        unknowns = indices[rows[:, None, None] + offsets[..., 0], columns[:, None, None] + offsets[..., 1]]
        is_complete = (unknowns >= 0).all(axis=-1)
        stencil_indices = np.nonzero(is_complete)[1]
        return Differences(unknowns[is_complete], stencils[stencil_indices, :, 2], stencil_indices)

    def compute_weights(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the unknowns (point, 4) and the weights (point, 4) that give the height at points."""
        indices, weights = self.lattice.compute_bilinear_weights(points)
        return self._unknown_indices.ravel()[indices], weights

    def fill_heights(self, points: np.ndarray) -> np.ndarray:
        """Return starting heights: the mean of the points (point, 3) at each node, or else their median."""
        unknowns, weights = self.compute_weights(points)
        median = np.median(points[:, 2])
        sums = np.bincount(unknowns.ravel(), (weights * (points[:, 2:] - median)).ravel(), self.node_count)
        return median + sums / (np.bincount(unknowns.ravel(), weights.ravel(), self.node_count) + 1e-3)

    def build_surface(self, heights: np.ndarray) -> Surface:
        """Return the surface whose unknown nodes have `heights` (node,)."""
        return Surface(self.lattice, heights[self._unknown_indices])
