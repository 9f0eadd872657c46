"""Selects the frame that a mosaic uses for each ground point."""

from collections.abc import Sequence

import numpy as np

from edge_runtime.flight.camera import Camera
from edge_runtime.flight.surface import MAX_VIEW_SLOPE, Surface

_MAX_FRAME_OFFSET_FRACTION = 0.92  # of the way to the frame's edge; beyond it, not all bands overlap
_RANK_COST = 1000.0  # more than any view angle costs


class FrameSelector:
    """Selects, among the frames of the lowest rank that show a point, the one whose view is closest to nadir.

    Attributes
    ----------
    bounds : ndarray of shape (frame, 2, 2)
        The south-west and north-east corners around each frame's footprint.
    """

    def __init__(
        self, cameras: Sequence[Camera], footprints: np.ndarray, ranks: Sequence[int], terrain: Surface
    ) -> None:
        self._cameras = cameras
        self._rank_costs = _RANK_COST * np.array(ranks)
        self._terrain = terrain
        self._positions = np.array([camera.position for camera in cameras])
        self.bounds = np.stack([footprints.min(axis=1), footprints.max(axis=1)], axis=1)

    def select_frames(self, eastings: np.ndarray, northings: np.ndarray) -> np.ndarray:
        """Return the frame index or -1 at (row, column), for ascending `eastings` and descending `northings`."""
        points = self._terrain.append_heights(np.stack(np.meshgrid(eastings, northings), axis=-1))
        selected = np.full(points.shape[:2], -1, np.int32)
        best_costs = np.full(points.shape[:2], np.inf)
        column_ranges = np.searchsorted(eastings, self.bounds[:, :, 0])
        row_ranges = np.searchsorted(-northings, -self.bounds[:, ::-1, 1])
        candidates = np.flatnonzero(np.diff(column_ranges) * np.diff(row_ranges) > 0)
        min_costs = self._compute_min_costs(candidates, points)
        for min_cost, index in sorted(zip(min_costs.tolist(), candidates.tolist(), strict=True)):
            slices = slice(*row_ranges[index]), slice(*column_ranges[index])
            if min_cost > best_costs[slices].max():
                continue
            camera = self._cameras[index]
            east, north, up = (points[*slices, axis] - camera.position[axis] for axis in range(3))
            squared_slopes = (east**2 + north**2) / up**2
            costs = squared_slopes + self._rank_costs[index]
            # Of equal costs, the lowest index wins, so that the result does not depend on the order of this loop.
            is_better = (costs < best_costs[slices]) | ((costs == best_costs[slices]) & (index < selected[slices]))
            is_better &= squared_slopes < MAX_VIEW_SLOPE**2
            offsets = np.abs(camera.intrinsics.normalise_pixels(camera.project_points(points[slices][is_better])))
            is_better[is_better] = np.maximum(offsets[:, 0], offsets[:, 1]) < _MAX_FRAME_OFFSET_FRACTION
            selected[slices][is_better] = index
            best_costs[slices][is_better] = costs[is_better]
        return selected

    def _compute_min_costs(self, frames: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return a lower bound on the cost of each of `frames` anywhere in the bounding box of `points` (..., 3)."""
        box = np.array([(points[..., axis].min(), points[..., axis].max()) for axis in range(3)])
        positions = self._positions[frames]
        east, north, _ = (positions.clip(*box.T) - positions).T
        max_heights = np.abs(box[2] - positions[:, 2:]).max(axis=1)
        return (east**2 + north**2) / max_heights**2 + self._rank_costs[frames]
