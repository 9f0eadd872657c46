"""The position accuracy of a flight, from evidence that its fit did not use. See docs/flight-adjustment.md.

A ground point's error has three parts, which are added as random samples:

- the error of its camera and of the terrain, propagated through the adjustment from the measured residuals;
- the parallax of what stands above or below the surface, from the heights of the held-out tracks;
- the distance by which the rays of the held-out tracks miss each other.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS
from rasterio.features import shapes as trace_shapes

from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.core.position_accuracy import PositionAccuracy, RegionType, UncertainRegion
from edge_runtime.core.scene import Grid
from edge_runtime.flight.block_adjustment import MIN_CONVERGENCE, AdjustedBlocks
from edge_runtime.flight.bundle import NORMAL_MEDIAN, RELIEF_ERROR, SAMPLE_COUNT
from edge_runtime.flight.geometry import FlightGeometry
from edge_runtime.flight.lattice import Lattice
from edge_runtime.flight.priors import FramePrior
from edge_runtime.flight.surface import Surface, compute_ray_slopes
from edge_runtime.flight.tracks import triangulate_tracks

_PERCENTILE = 90
_RAYLEIGH_PERCENTILE = 2.146  # the 90th, of the length of a two-dimensional standard normal vector
_NORMAL_PERCENTILE = 1.645  # the 90th, of the absolute value of a standard normal variable
_NODES_PER_FOOTPRINT = 20
_MAX_NODE_COUNT = 1_000_000
_MIN_HELD_OUT_COUNT = 10
_COVERAGE_SPACING_FRACTION = 0.05  # of the flight height
_COVERAGE_CLOSING_KERNEL = np.ones((7, 7), np.uint8)  # the fitted tracks are four times as dense
_UNKNOWN_SLOPE = 0.1  # of the ground between the tied frames and an untied one
_WEAK_ERROR_RATIO = 3.0  # of a weakly tied frame's error to the main block's median
_MIN_WEAK_ERROR = 1.0  # metres
_MIN_DETOUR_RATIO = 1.5  # of the flown to the direct distance, between frames of different lines
_MAX_LINE_SECONDS = 60


class _HeldOutErrors(NamedTuple):
    """The errors of the held-out tracks, in metres.

    Attributes
    ----------
    relief_errors : ndarray of shape (2,)
        The standard errors of the detailed surface and of the terrain. The first comes from the median, since
        keypoints cluster at the edges of crowns, which have few pixels.
    misfits : ndarray of shape (frame,)
        Each tied frame's median ray residual.
    coverage : Surface
        1 near the tracks, and 0 where the surface has no detail, as on ground that only one frame shows.
    """

    relief_errors: np.ndarray
    misfits: np.ndarray
    coverage: Surface


class AccuracyModel:
    """Samples the position errors of a flight's georeferenced frames."""

    def __init__(self, geometry: FlightGeometry, crs: CRS) -> None:
        self._geometry = geometry
        self._crs = crs
        self._tied_indices = {frame: index for index, frame in enumerate(geometry.blocks)}
        self._held_out = _measure_held_out(geometry.adjusted) if geometry.adjusted else None
        width = geometry.compute_footprint_width()
        corners = geometry.selector.bounds.reshape(-1, 2)
        self._lattice = Lattice.from_points(corners, width / _NODES_PER_FOOTPRINT, _MAX_NODE_COUNT)
        selected = geometry.selector.select_frames(self._lattice.eastings, self._lattice.northings)
        self._selected_frames = np.array([*geometry.cameras, -1])[selected]
        self._mosaic_errors = dict(self._sample_mosaic_errors())

    def _sample_mosaic_errors(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each frame that the mosaic uses, with samples of the errors on the ground that it contributes."""
        rows, columns = np.nonzero(self._selected_frames >= 0)
        frames = self._selected_frames[rows, columns]
        points = np.column_stack([self._lattice.eastings[columns], self._lattice.northings[rows]])
        for frame in np.unique(frames).tolist():
            yield frame, self._sample_errors(frame, self._geometry.terrain.append_heights(points[frames == frame]))

    def _sample_errors(self, frame: int, points: np.ndarray) -> np.ndarray:
        """Return the horizontal errors (point, sample) in metres at points (point, 3), as `frame` shows them."""
        rng = np.random.default_rng(frame)
        shape = (len(points), SAMPLE_COUNT)
        camera = self._geometry.cameras[frame]
        offsets = points - camera.position
        adjusted = self._geometry.adjusted
        if adjusted and self._held_out and frame in self._tied_indices:
            index = self._tied_indices[frame]
            camera_errors = adjusted.error_samples.cameras[index].T
            unknowns, weights = adjusted.error_samples.mesh.compute_weights(points)
            height_errors = np.einsum("pns,pn->ps", adjusted.error_samples.heights[unknowns], weights)
            has_detail = self._held_out.coverage.sample_heights(points) > 0.5
            relief_errors = np.where(has_detail, *self._held_out.relief_errors)
            height_errors += relief_errors[:, None] * rng.standard_normal(shape)
            radial_errors = adjusted.error_samples.radial_terms
            misfit = self._held_out.misfits[index]
        else:
            camera_errors = rng.standard_normal((*shape, 6)) * self._get_tag_errors(frame)
            height_errors = np.zeros(shape)
            radial_errors = np.zeros(SAMPLE_COUNT)
            misfit = 0.0
        motions = camera_errors[..., :3] + np.cross(camera_errors[..., 3:], offsets[:, None])
        depths = offsets @ camera.rotation[:, 2:]
        off_axis = offsets - depths * camera.rotation[:, 2]
        by_radial_term = -off_axis * np.square(off_axis / depths).sum(axis=1, keepdims=True)
        motions += by_radial_term[:, None] * radial_errors[:, None]
        slopes = compute_ray_slopes(offsets / np.linalg.norm(offsets, axis=1, keepdims=True))
        errors = motions[..., :2] + slopes[:, None] * (motions[..., 2] - height_errors)[..., None]
        errors += misfit * rng.standard_normal((*shape, 2))
        return np.linalg.norm(errors, axis=-1).astype(np.float32)

    def _get_tag_errors(self, frame: int) -> np.ndarray:
        """Return the standard errors of an untied camera's position and rotation vector."""
        prior = self._geometry.priors[frame]
        tilt_error, heading_error = prior.attitude_errors
        if adjusted := self._geometry.adjusted:
            distance = min(math.dist(prior.position[:2], camera.position[:2]) for camera in adjusted.cameras)
            height_error = math.hypot(prior.position_errors[2], _UNKNOWN_SLOPE * distance)
        else:
            assert prior.height is not None
            height_error = prior.height.height * prior.height.relative_error
        return np.array([*prior.position_errors[:2], height_error, tilt_error, tilt_error, heading_error])

    def compute_frame_error(self, frame: int, *, full_footprint: bool = False) -> float:
        """Return the 90th percentile over the ground that `frame` contributes to the mosaic, or over all of it."""
        if frame in self._mosaic_errors and not full_footprint:
            return _compute_percentile([self._mosaic_errors[frame]])
        camera = self._geometry.cameras[frame]
        fractions = np.stack(np.meshgrid(*[np.linspace(0.1, 0.9, 5)] * 2), axis=-1).reshape(-1, 2)
        points = self._geometry.terrain.locate_pixels(camera, fractions * camera.intrinsics.shape[::-1])
        return _compute_percentile([self._sample_errors(frame, points)])

    def count_mosaic_nodes(self, frame: int) -> int:
        """Return a measure of the area that `frame` contributes to the mosaic."""
        return len(self._mosaic_errors.get(frame, ()))

    def summarise_mosaic(self) -> PositionAccuracy:
        """Return the accuracy of the mosaic of all frames."""
        error = _compute_percentile(list(self._mosaic_errors.values()))
        accuracy = self._build_accuracy(error, list(self._geometry.cameras))
        groups = self._group_uncertain_frames()
        if not groups:
            return accuracy
        uncertain_frames = {frame for _, frames in groups for frame in frames}
        main_errors = [errors for frame, errors in self._mosaic_errors.items() if frame not in uncertain_frames]
        return replace(
            accuracy,
            regions=tuple(self._build_region(region_type, frames) for region_type, frames in groups),
            main_block_error=_compute_percentile(main_errors) if main_errors else None,
        )

    def summarise_frame(self, frame: int) -> PositionAccuracy:
        """Return the accuracy of one frame by itself, with the tie and GPS figures of the whole flight."""
        return self._build_accuracy(self.compute_frame_error(frame, full_footprint=True), [frame])

    def _build_accuracy(self, error: float, frames: Sequence[int]) -> PositionAccuracy:
        adjusted = self._geometry.adjusted
        tied_frame_count = sum(frame in self._tied_indices for frame in frames)
        if not (adjusted and tied_frame_count):
            return PositionAccuracy(error, 0.0, frame_count=len(frames))
        priors = [self._geometry.priors[frame] for frame in adjusted.frames]
        distances, is_cross_line = _compare_held_out(adjusted, priors)
        residuals = [
            camera.position[:2] - prior.position[:2] for camera, prior in zip(adjusted.cameras, priors, strict=True)
        ]
        return PositionAccuracy(
            error=error,
            shared_error=_round_metres(_estimate_shared_error(adjusted, priors)),
            tie_error=_compute_percentile([distances]),
            cross_line_error=_compute_percentile([distances[is_cross_line]]) if is_cross_line.any() else None,
            gps_residual=_round_metres(np.sqrt(2 * np.mean(np.square(residuals)))),
            frame_count=len(frames),
            tied_frame_count=tied_frame_count,
        )

    def _group_uncertain_frames(self) -> list[tuple[RegionType, list[int]]]:
        blocks = self._geometry.blocks
        if not blocks:
            return []
        block_frames: dict[int | None, list[int]] = {}
        for frame in self._mosaic_errors:
            block_frames.setdefault(blocks.get(frame), []).append(frame)
        main_errors = {frame: self.compute_frame_error(frame) for frame in block_frames.pop(0, [])}
        max_error = max(_WEAK_ERROR_RATIO * np.median(list(main_errors.values()) or 0), _MIN_WEAK_ERROR)
        groups: list[tuple[RegionType, list[int]]] = [
            ("untied" if block is None else "separate block", frames) for block, frames in block_frames.items()
        ]
        if weak_frames := [frame for frame, error in main_errors.items() if error > max_error]:
            groups.append(("weakly tied", weak_frames))
        return groups

    def _build_region(self, region_type: RegionType, frames: Sequence[int]) -> UncertainRegion:
        is_inside = np.isin(self._selected_frames, frames)
        polygons = [shapely.geometry.shape(shape) for shape, _ in trace_shapes(is_inside.view(np.uint8), is_inside)]
        spacing = self._lattice.spacing
        west = self._lattice.eastings[0] - spacing / 2
        north = self._lattice.northings[0] + spacing / 2
        grid = Grid(self._lattice.shape, self._crs, Affine(spacing, 0, west, 0, -spacing, north))
        outline = convert_shapes_to_degrees(shapely.union_all(polygons).simplify(0.75), grid)
        return UncertainRegion(
            kind=region_type,
            captures=tuple(self._geometry.priors[frame].name for frame in frames),
            error=_compute_percentile([self._mosaic_errors[frame] for frame in frames]),
            outline=shapely.to_wkt(outline, 7),
        )


def _measure_held_out(adjusted: AdjustedBlocks) -> _HeldOutErrors:
    observations = adjusted.held_out
    points, misfits, convergences = triangulate_tracks(observations, adjusted.cameras)
    points = points[convergences > MIN_CONVERGENCE]
    surfaces = adjusted.surface, adjusted.terrain
    reliefs = np.column_stack([np.abs(points[:, 2] - surface.sample_heights(points)) for surface in surfaces])
    relief_errors = np.full(2, RELIEF_ERROR * adjusted.flight_height)
    if len(reliefs) >= _MIN_HELD_OUT_COUNT:  # a hover measures no heights
        relief_errors = np.array(
            [np.median(reliefs[:, 0]) / NORMAL_MEDIAN, np.percentile(reliefs[:, 1], 90) / _NORMAL_PERCENTILE]
        )
    extent = adjusted.terrain.lattice.corners
    lattice = Lattice.from_points(extent, _COVERAGE_SPACING_FRACTION * adjusted.flight_height, _MAX_NODE_COUNT)
    coverage = np.zeros(lattice.shape)
    node_indices, _ = lattice.compute_bilinear_weights(points)
    coverage.flat[node_indices] = 1
    order = np.argsort(observations.frames)
    ends = np.cumsum(np.bincount(observations.frames, minlength=len(adjusted.frames)))
    by_frame = np.split(misfits[observations.tracks[order]], ends[:-1])
    frame_misfits = np.array([np.median(values if len(values) else misfits) for values in by_frame])
    return _HeldOutErrors(
        relief_errors,
        frame_misfits,
        Surface(lattice, cv2.morphologyEx(coverage, cv2.MORPH_CLOSE, _COVERAGE_CLOSING_KERNEL)),
    )


def _compare_held_out(adjusted: AdjustedBlocks, priors: Sequence[FramePrior]) -> tuple[np.ndarray, np.ndarray]:
    """Return how far apart on the surface two frames put each held-out match, and whether their lines differ."""
    observations = adjusted.held_out
    positions = np.array([camera.position for camera in adjusted.cameras])
    directions = observations.compute_directions(adjusted.cameras)
    points = adjusted.surface.intersect_rays(positions[observations.frames], directions)
    order = np.lexsort((observations.frames, observations.tracks))
    is_match = np.diff(observations.tracks[order]) == 0
    first = order[:-1][is_match]
    second = order[1:][is_match]
    first_frames = observations.frames[first]
    second_frames = observations.frames[second]
    path_lengths = np.cumsum([0, *(math.dist(start[:2], end[:2]) for start, end in pairwise(positions))])
    direct_distances = np.linalg.norm(positions[second_frames, :2] - positions[first_frames, :2], axis=1)
    seconds = np.array([time.timestamp() if (time := prior.track_point.time) else 0.0 for prior in priors])
    is_detour = path_lengths[second_frames] - path_lengths[first_frames] > _MIN_DETOUR_RATIO * direct_distances
    is_later = seconds[second_frames] - seconds[first_frames] > _MAX_LINE_SECONDS
    return np.linalg.norm(points[first, :2] - points[second, :2], axis=1), is_detour | is_later


def _estimate_shared_error(adjusted: AdjustedBlocks, priors: Sequence[FramePrior]) -> float:
    """Return the 90th percentile of the error common to all fixes: the stated variance not in the residuals."""
    stated_error = np.median([prior.position_errors[0] for prior in priors])
    scatter_bound = adjusted.error_samples.gps_scatter * (1 + 1 / math.sqrt(len(priors)))  # two standard errors up
    return _RAYLEIGH_PERCENTILE * math.sqrt(max(stated_error**2 - scatter_bound**2, 0))


def _compute_percentile(errors: Sequence[np.ndarray]) -> float:
    """Return the percentile over the points of errors (point, ...), averaged over any samples."""
    return _round_metres(np.percentile(np.concatenate(errors), _PERCENTILE, axis=0).mean())


def _round_metres(metres: float) -> float:
    return float(f"{metres:.2g}")
