"""Tracks, which are the keypoints of several frames that show one ground point, and their triangulation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from edge_runtime.flight.camera import Camera, undistort_rays
from edge_runtime.flight.matching import Matches
from edge_runtime.flight.surface import compute_ray_slopes

_HOLDOUT_FRACTION = 0.2
_SELECTION_GRID = 3  # cells along each side of a pair's overlap
_TRACKS_PER_CELL = 2
_LARGE_PAIR_COUNT = 2500  # a block of more pairs is rigid with one track a cell, which bounds the solver's memory


class Observations(NamedTuple):
    """Rays (observation, 2), each with the index of its frame and of its track. Tracks are numbered without gaps."""

    frames: np.ndarray
    tracks: np.ndarray
    rays: np.ndarray

    @property
    def track_count(self) -> int:
        """The number of tracks."""
        return int(self.tracks.max(initial=-1)) + 1

    def select_tracks(self, is_selected: np.ndarray) -> Observations:
        """Keep the tracks for which `is_selected` is true, and renumber them."""
        rows = is_selected[self.tracks]
        return Observations(self.frames[rows], (np.cumsum(is_selected) - 1)[self.tracks[rows]], self.rays[rows])

    def average_by_track(self, values: np.ndarray) -> np.ndarray:
        """Reduce values (observation, component) to means (track, component)."""
        sums = np.column_stack([np.bincount(self.tracks, component) for component in values.T])
        return sums / np.bincount(self.tracks)[:, None]

    def compute_directions(self, cameras: Sequence[Camera]) -> np.ndarray:
        """Return the rays (observation, 3) in ground coordinates, given each frame's camera. They share one lens."""
        axes = np.array([camera.rotation.T for camera in cameras], np.float32)
        rays = undistort_rays(self.rays, float(cameras[0].radial_term))
        directions = axes[self.frames, 2]
        for axis in range(2):
            directions += axes[self.frames, axis] * rays[:, axis, None]
        return directions.astype(float)


class TrackSets(NamedTuple):
    """`bundle` is a well-spread subset of `fitted`. No fit sees `held_out`, so it measures the accuracy."""

    bundle: Observations
    fitted: Observations
    held_out: Observations


class Triangulation(NamedTuple):
    """For each track: its point (3,), the RMS distance in metres of its rays from it, and their RMS convergence."""

    points: np.ndarray
    rms_residuals: np.ndarray
    convergences: np.ndarray


def label_components(edges: np.ndarray, node_count: int) -> np.ndarray:
    """Return the connected component of each node of a graph with `edges` (edge, 2)."""
    graph = scipy.sparse.coo_array((np.ones(len(edges), bool), edges.T), shape=(node_count, node_count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def sample_pair_rays(rays: Sequence[np.ndarray], matches: Matches, count: int) -> np.ndarray:
    """Return `count` evenly spaced matches of each pair, as (pair, frame, match, 2). They repeat if it has fewer."""
    match_counts = np.array([len(indices) for indices in matches.values()])
    rows = np.linspace(0, match_counts - 1, count, axis=1).astype(int) + (match_counts.cumsum() - match_counts)[:, None]
    first_keypoints = np.cumsum([0, *map(len, rays)])[np.array(list(matches))]
    keypoints = np.concatenate(list(matches.values()))[rows].transpose(0, 2, 1) + first_keypoints[:, :, None]
    return np.concatenate(rays)[keypoints]


def build_tracks(rays: Sequence[np.ndarray], matches: Matches) -> TrackSets:
    """Chain the matches into tracks. `rays` are each frame's keypoints."""
    keypoint_counts = [len(frame_rays) for frame_rays in rays]
    starts = np.cumsum([0, *keypoint_counts], dtype=np.int32)
    edges = [starts[list(pair)] + indices for pair, indices in matches.items()]
    tracks = label_components(np.concatenate(edges), starts[-1])
    frames = np.repeat(np.arange(len(rays), dtype=np.int32), keypoint_counts)
    observations = Observations(frames, tracks, np.concatenate(rays))
    lengths = np.bincount(tracks)
    is_valid = lengths > 1
    for start, count in zip(starts, keypoint_counts, strict=False):
        frame_tracks, repeats = np.unique(tracks[start : start + count], return_counts=True)
        is_valid[frame_tracks[repeats > 1]] = False  # two keypoints of one frame cannot be one point
    draws = np.random.default_rng(0).random(len(lengths))
    is_held_out = is_valid & (draws < _HOLDOUT_FRACTION)
    is_fitted = is_valid & ~is_held_out
    priorities = lengths + draws
    is_in_bundle = np.zeros(len(lengths), bool)
    tracks_per_cell = 1 if len(matches) > _LARGE_PAIR_COUNT else _TRACKS_PER_CELL
    keypoints = np.concatenate(edges)[:, 0]
    pair_indices = np.repeat(np.arange(len(edges)), list(map(len, edges)))
    is_candidate = is_fitted[tracks[keypoints]]
    keypoints = keypoints[is_candidate]
    if len(keypoints):
        cells = _compute_cells(observations.rays[keypoints], pair_indices[is_candidate])
        selected_indices = _select_per_cell(cells, priorities[tracks[keypoints]], tracks_per_cell)
        is_in_bundle[tracks[keypoints[selected_indices]]] = True
    return TrackSets(*map(observations.select_tracks, (is_in_bundle, is_fitted, is_held_out)))


def _compute_cells(rays: np.ndarray, pair_indices: np.ndarray) -> np.ndarray:
    """Return each ray's cell in a grid over the rays of its pair. `pair_indices` ascend, and pairs share no cell."""
    starts = np.flatnonzero(np.diff(pair_indices, prepend=-1))
    counts = np.diff(starts, append=len(rays))
    offsets = rays - np.minimum.reduceat(rays, starts).repeat(counts, axis=0)
    extents = (np.maximum.reduceat(offsets, starts) + 1e-4).repeat(counts, axis=0)
    columns, rows = (_SELECTION_GRID * offsets / extents).astype(int).T
    return (pair_indices * _SELECTION_GRID + rows) * _SELECTION_GRID + columns


def _select_per_cell(cells: np.ndarray, priorities: np.ndarray, count_per_cell: int) -> np.ndarray:
    """Return the indices of the highest of the positive `priorities` in each of `cells`."""
    order = np.argsort(cells - priorities / (priorities.max() + 1))  # many times as fast as np.lexsort
    ranks = np.arange(len(order)) - np.searchsorted(cells[order], cells[order])
    return order[ranks < count_per_cell]


def triangulate_tracks(observations: Observations, cameras: Sequence[Camera]) -> Triangulation:
    """Find the height at which each track's rays are closest horizontally, given the cameras of all frames."""
    tracks = observations.tracks
    slopes = compute_ray_slopes(observations.compute_directions(cameras))
    origins = np.array([camera.position for camera in cameras])[observations.frames]
    intercepts = origins[:, :2] + slopes * origins[:, 2:]  # a ray is at intercept - slope x height
    mean_slopes = observations.average_by_track(slopes)
    mean_intercepts = observations.average_by_track(intercepts)
    slopes -= mean_slopes[tracks]
    intercepts -= mean_intercepts[tracks]

    def average_product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return observations.average_by_track((first * second).sum(axis=1, keepdims=True))[:, 0]

    slope_variances = average_product(slopes, slopes) + 1e-12
    heights = average_product(slopes, intercepts) / slope_variances
    residuals = intercepts - slopes * heights[tracks, None]
    points = np.column_stack([mean_intercepts - mean_slopes * heights[:, None], heights])
    return Triangulation(points, np.sqrt(average_product(residuals, residuals)), np.sqrt(slope_variances))
