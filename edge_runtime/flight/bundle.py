"""The bundle adjustment of cameras, tie points and terrain, by Gauss-Newton steps with a Cauchy loss.

The shared unknowns are six for each camera (a shift, then a rotation vector), the lens's radial term, the two
components of the gimbal's bias, and the terrain's heights. Tie points are constrained to a smooth terrain. That
propagates the scale from one pair of frames to the next where no point is seen three times, and it lets a single
flight line fall back on level ground.

The radial term must be free: a factory calibration that is off by two pixels in the corners bends a block into a dome,
and moves the ground by a metre with hardly any residual (James and Robson 2014, doi:10.1002/esp.3609).
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from edge_runtime.flight.camera import Camera, apply_rotation_vectors, compute_heading, undistort_rays
from edge_runtime.flight.keypoints import compute_pixel_angle
from edge_runtime.flight.least_squares import Equations, ReducedSystem, compute_robust_weights
from edge_runtime.flight.priors import GIMBAL_TILT_ERROR, MIN_GPS_ERROR, FramePrior
from edge_runtime.flight.surface import Surface, compute_ray_slopes
from edge_runtime.flight.terrain import TerrainMesh
from edge_runtime.flight.tracks import Observations

SAMPLE_COUNT = 24

_MAX_ITERATIONS = 30
_MAX_ROTATION_STEP = 0.3  # radians
_TOLERANCE = 1e-3  # the motion of the tie points in one step, as a fraction of the flight height
_OUTLIER_SCALE = 2.5  # in standard errors
_RAYLEIGH_MEDIAN = 1.177  # of the length of a two-dimensional standard normal vector
NORMAL_MEDIAN = 0.674  # of the absolute value of a standard normal variable
_STATED_ERROR_WEIGHT = 2  # in degrees of freedom, of a stated error against the measured one
# The equations whose errors their residuals measure, and how many of their degrees of freedom the fit takes.
_MEASURED_ERRORS = {"reprojection": 0, "relief": 0, "curvature": 0, "position": 4, "altitude": 3}
_TILES_PER_AXIS = 4  # of a frame, within each of which residuals may be correlated
_COMPASS_ERROR_FACTOR = 3  # a light sensor's compass is often grossly wrong, so even a short track overrules it
_SLOPE_TAIL_FACTOR = 2.0  # most fields are level, but the stated error must allow for those that are not
_NODE_SPACING_FRACTION = 0.3  # of the flight height
# Standard errors.
_KEYPOINT_ERROR_PIXELS = 0.4
RELIEF_ERROR = 0.04  # of a point above the terrain, as a fraction of the flight height
_CURVATURE_ERROR = 0.05  # the change of slope from one node to the next
_SLOPE_ERROR = 0.04
_RADIAL_TERM_ERROR = 0.005


class ErrorSamples(NamedTuple):
    """Draws from the adjustment's error distribution."""

    cameras: np.ndarray  # (camera, 6, sample)
    radial_terms: np.ndarray  # (sample,)
    heights: np.ndarray  # (node, sample)
    mesh: TerrainMesh
    gps_scatter: float  # the measured standard error of one fix along one horizontal axis, in metres


class BundleAdjustment:
    """The adjustment of a flight's tied frames. Call `solve_bundle`, then read `cameras` and `terrain`.

    Parameters
    ----------
    priors, cameras, ground_altitudes, blocks : sequences with one entry for each frame
        The priors, the initial cameras, the altitude of level ground under them, and the index of each one's block.
    observations : Observations
        The tie points.
    """

    def __init__(
        self,
        priors: Sequence[FramePrior],
        cameras: Sequence[Camera],
        ground_altitudes: np.ndarray,
        blocks: np.ndarray,
        observations: Observations,
    ) -> None:
        self._priors = priors
        self._observations = observations
        self._positions = np.array([camera.position for camera in cameras])
        self._rotations = np.array([camera.rotation for camera in cameras])
        self._fixes = np.array([prior.position for prior in priors])
        self._fix_errors = np.array([prior.position_errors for prior in priors])
        self._pixel_angle = compute_pixel_angle(priors[0].intrinsics)
        self._camera_columns = np.arange(6 * len(priors), dtype=np.int32).reshape(-1, 6)
        self._radial_column = self._camera_columns.size
        self._bias_columns = self._radial_column + np.array([1, 2])
        self._first_height_column = self._radial_column + 3
        self.radial_term = 0.0
        self._tilt_bias = np.zeros(2)
        self._has_gimbal = np.array([prior.is_stabilised and prior.rotation is not None for prior in priors])
        # A tag's error is shared by all frames of a block, so together they count as one measurement.
        self._tag_weights = np.bincount(blocks)[blocks] ** -0.5
        heights = self._positions[:, 2] - ground_altitudes
        self.flight_height = float(np.median(heights))
        frames = observations.frames
        offsets = compute_ray_slopes(observations.compute_directions(cameras)) * heights[frames, None]
        self._points = observations.average_by_track(
            np.column_stack([self._positions[frames, :2] + offsets, ground_altitudes[frames]])
        )
        footprints = Surface.from_height(0.0).compute_footprints(
            [
                replace(camera, position=np.append(camera.position[:2], height))
                for camera, height in zip(cameras, heights, strict=True)
            ]
        )
        self._mesh = TerrainMesh(footprints, _NODE_SPACING_FRACTION * self.flight_height)
        self._heights = self._mesh.fill_heights(self._points)

    @property
    def cameras(self) -> list[Camera]:
        """The current estimate of each frame's camera."""
        return [
            Camera(prior.intrinsics, position, rotation, self.radial_term)
            for prior, position, rotation in zip(self._priors, self._positions, self._rotations, strict=True)
        ]

    @property
    def terrain(self) -> Surface:
        """The current estimate of the terrain."""
        return self._mesh.build_surface(self._heights)

    def solve_bundle(self) -> ErrorSamples:
        """Iterate until convergence, and return samples of the remaining error."""
        for _ in range(_MAX_ITERATIONS):
            step, point_steps = self._build_system(self._build_equations()).compute_step()
            if self._apply_step(step, point_steps) < _TOLERANCE * self.flight_height:
                break
        return self._sample_errors()

    def _build_system(self, equations: dict[str, Equations]) -> ReducedSystem:
        unknown_count = self._first_height_column + self._mesh.node_count
        return ReducedSystem(list(equations.values()), unknown_count, len(self._points), 3)

    def _apply_step(self, step: np.ndarray, point_steps: np.ndarray) -> float:
        """Return the 90th percentile of the tie points' motion, in metres."""
        camera_steps = step[self._camera_columns]
        fraction = _MAX_ROTATION_STEP / max(np.percentile(np.abs(camera_steps[:, 3:]), 99), _MAX_ROTATION_STEP)
        self._positions = self._positions + fraction * camera_steps[:, :3]
        self._rotations = apply_rotation_vectors(self._rotations, fraction * camera_steps[:, 3:])
        self.radial_term += fraction * step[self._radial_column]
        self._tilt_bias = self._tilt_bias + fraction * step[self._bias_columns]
        self._heights = self._heights + fraction * step[self._first_height_column :]
        self._points = self._points + fraction * point_steps
        return float(np.percentile(np.linalg.norm(point_steps, axis=1), 90))

    def _build_equations(self) -> dict[str, Equations]:
        reprojection = self._build_reprojection_equations()
        return {
            "reprojection": reprojection,
            "relief": self._build_relief_equations(),
            "curvature": self._build_curvature_equations(),
            "slope": self._build_slope_equations(),
            "position": self._build_gps_equations([0, 1], _RAYLEIGH_MEDIAN, _MEASURED_ERRORS["position"]),
            "altitude": self._build_gps_equations([2], NORMAL_MEDIAN, _MEASURED_ERRORS["altitude"]),
            "tilt": self._build_tilt_equations(),
            "calibration": self._build_calibration_equations(reprojection),
            "heading": self._build_heading_equations(),
            "height": self._build_height_equations(),
        }

    def _build_reprojection_equations(self) -> Equations:
        frames, tracks, rays = self._observations
        offsets = self._points[tracks] - self._positions[frames]
        axes = self._rotations.transpose(0, 2, 1)[frames]
        in_camera = np.einsum("oij,oj->oi", axes, offsets)
        depths = np.maximum(in_camera[:, 2:], 0.05 * self.flight_height)
        projected = in_camera[:, :2] / depths
        residuals = projected - undistort_rays(rays, self.radial_term)
        by_point = (axes[:, :2] - projected[:, :, None] * axes[:, 2:]) / depths[:, :, None]
        by_radial_term = rays * np.square(rays).sum(axis=1, keepdims=True)
        derivatives = np.dstack([-by_point, np.cross(by_point, offsets[:, None]), by_radial_term])
        columns = np.insert(self._camera_columns, 6, self._radial_column, axis=1)
        distances = np.linalg.norm(residuals, axis=1)
        # The error follows the residuals down, so that the loss is nearly quadratic while the fit is still poor.
        error = max(_KEYPOINT_ERROR_PIXELS * self._pixel_angle, float(np.median(distances)) / _RAYLEIGH_MEDIAN)
        return Equations(
            residuals.ravel(),
            np.repeat(compute_robust_weights(distances, _OUTLIER_SCALE * error) / error, 2),
            columns[np.repeat(frames, 2)],
            derivatives.reshape(-1, 7),
            np.repeat(tracks, 2),
            by_point.reshape(-1, 3),
        )

    def _build_relief_equations(self) -> Equations:
        terrain = self.terrain
        unknowns, weights = self._mesh.compute_weights(self._points)
        heights = terrain.sample_heights(self._points)
        residuals = self._points[:, 2] - heights
        step = 0.1 * self._mesh.lattice.spacing
        by_position = [(heights - terrain.sample_heights(self._points + step * axis)) / step for axis in np.eye(3)[:2]]
        error = RELIEF_ERROR * self.flight_height
        return Equations(
            residuals,
            compute_robust_weights(residuals, _OUTLIER_SCALE * error) / error,
            self._first_height_column + unknowns,
            -weights,
            np.arange(len(residuals)),
            np.column_stack([*by_position, np.ones(len(residuals))]),
        )

    def _build_curvature_equations(self) -> Equations:
        unknowns, coefficients, _ = self._mesh.curvatures
        residuals = (self._heights[unknowns] * coefficients).sum(axis=1)
        weights = np.full(len(residuals), 1 / (_CURVATURE_ERROR * self._mesh.lattice.spacing))
        return Equations(residuals, weights, self._first_height_column + unknowns, coefficients)

    def _build_slope_equations(self) -> Equations:
        """Return the equations that favour level terrain. Together they count as one measurement along each axis."""
        unknowns, coefficients, _ = self._mesh.slopes
        residuals = (self._heights[unknowns] * coefficients).sum(axis=1)
        error = _SLOPE_ERROR * self._mesh.lattice.spacing
        robust_weight = compute_robust_weights(np.sqrt(np.mean(residuals**2)), _OUTLIER_SCALE * error)
        weights = np.full(len(residuals), robust_weight / (error * np.sqrt(len(residuals) / 2)))
        return Equations(residuals, weights, self._first_height_column + unknowns, coefficients)

    def _build_gps_equations(self, axes: list[int], expected_median: float, fitted_count: int) -> Equations:
        """Return the equations that keep the cameras near their GPS fixes along `axes`.

        The stated accuracy includes a bias common to all fixes. Consistently small residuals therefore raise the
        weights.
        """
        residuals = (self._positions - self._fixes)[:, axes]
        distances = np.linalg.norm(residuals, axis=1)
        stated_errors = self._fix_errors[:, axes[0]]
        ratio = float(np.median(distances / stated_errors)) / expected_median
        ratio = max(ratio, _blend_error_ratio(ratio**2 * residuals.size, residuals.size - fitted_count))
        errors = np.maximum(ratio * stated_errors, MIN_GPS_ERROR)
        weights = compute_robust_weights(distances, 2 * _OUTLIER_SCALE * errors) / errors
        columns = self._camera_columns[:, axes].reshape(-1, 1)
        return Equations(residuals.ravel(), np.repeat(weights, len(axes)), columns, np.ones(columns.shape))

    def _compute_tag_weights(self, distances: np.ndarray, errors: np.ndarray) -> np.ndarray:
        return self._tag_weights * compute_robust_weights(distances, _OUTLIER_SCALE * errors) / errors

    def _build_tilt_equations(self) -> Equations:
        """Return the equations that keep each line of sight near the tagged one, or else near nadir.

        Apart from their bias, a gimbal's errors are independent, so its tags also keep the block from bending.
        """
        tagged = np.array([(0, 0) if prior.rotation is None else prior.rotation[:2, 2] for prior in self._priors])
        errors = np.array([prior.attitude_errors[0] for prior in self._priors])
        has_gimbal = self._has_gimbal
        sight_lines = self._rotations[:, :, 2]
        residuals = sight_lines[:, :2] - tagged - np.outer(has_gimbal, self._tilt_bias)
        distances = np.linalg.norm(residuals, axis=1)
        errors *= max(1.0, float(np.median(distances / errors)) / _RAYLEIGH_MEDIAN)
        weights = self._compute_tag_weights(distances, errors) / np.where(has_gimbal, self._tag_weights, 1)
        columns = np.repeat(self._camera_columns[:, 3:], 2, axis=0)
        by_rotation = np.cross(sight_lines[:, None], np.eye(3)[:2]).reshape(-1, 3)
        return Equations(
            residuals.ravel(),
            np.repeat(weights, 2),
            np.column_stack([columns, np.tile(self._bias_columns, len(weights))]),
            np.column_stack([by_rotation, -1.0 * np.repeat(has_gimbal, 2)]),
        )

    def _build_calibration_equations(self, reprojection: Equations) -> Equations:
        """Return the equations that keep the radial term and the gimbal's bias near zero.

        Residuals above the keypoints' own error come from bent images, which are no evidence about the lens.
        """
        excess_variance = (reprojection.weights.max() * _KEYPOINT_ERROR_PIXELS * self._pixel_angle) ** -2
        residuals = np.array([self.radial_term, *self._tilt_bias])
        errors = np.array([_RADIAL_TERM_ERROR, GIMBAL_TILT_ERROR, GIMBAL_TILT_ERROR])
        factors = np.array([excess_variance, 1, 1])
        weights = factors * compute_robust_weights(residuals, factors * _OUTLIER_SCALE * errors) / errors
        return Equations(residuals, weights, np.array([[self._radial_column, *self._bias_columns]]).T, np.ones((3, 1)))

    def _build_heading_equations(self) -> Equations:
        tagged = np.array([np.eye(3) if prior.rotation is None else prior.rotation for prior in self._priors])
        errors = np.array([prior.attitude_errors[1] for prior in self._priors])
        errors[~self._has_gimbal] *= _COMPASS_ERROR_FACTOR
        residuals = np.angle(np.exp(1j * (compute_heading(self._rotations) - compute_heading(tagged))))
        columns = self._camera_columns[:, 5:]
        return Equations(residuals, self._compute_tag_weights(residuals, errors), columns, np.ones(columns.shape))

    def _build_height_equations(self) -> Equations:
        tagged, relative_errors = np.array([prior.height or (1.0, np.inf) for prior in self._priors]).T
        unknowns, weights = self._mesh.compute_weights(self._positions)
        residuals = self._positions[:, 2] - (self._heights[unknowns] * weights).sum(axis=1) - tagged
        return Equations(
            residuals,
            self._compute_tag_weights(residuals, relative_errors * np.maximum(tagged, self.flight_height)),
            np.column_stack([self._camera_columns[:, 2], self._first_height_column + unknowns]),
            np.column_stack([np.ones(len(residuals)), -weights]),
        )

    def _sample_errors(self) -> ErrorSamples:
        """Propagate random errors of every equation, each as large as its residuals show, to the unknowns."""
        equations = self._build_equations()
        system = self._build_system(equations)
        scales = dict.fromkeys(equations, 1.0)
        for name, fitted_count in (_MEASURED_ERRORS | ({"tilt": 2} if self._has_gimbal.all() else {})).items():
            weighted = equations[name].residuals * equations[name].weights
            scales[name] = _blend_error_ratio(weighted @ weighted, len(weighted) - fitted_count)
        scales["reprojection"] *= np.sqrt(self._measure_design_effect(equations["reprojection"]))
        rng = np.random.default_rng(0)
        slope_axes = self._mesh.slopes.stencil_indices

        def draw_errors() -> np.ndarray:
            errors = {name: scales[name] * rng.standard_normal(len(part.weights)) for name, part in equations.items()}
            # The field's true slope is one error along each axis, which all of its equations share.
            errors["slope"] = _SLOPE_TAIL_FACTOR * rng.standard_normal(2)[slope_axes] / np.sqrt(len(slope_axes) / 2)
            return np.concatenate(list(errors.values()))

        solutions = (system.solve_residuals(draw_errors()) for _ in range(SAMPLE_COUNT))
        steps = np.column_stack([shared_step for shared_step, _ in solutions])
        gps_scatter = scales["position"] / float(np.median(equations["position"].weights))
        return ErrorSamples(
            steps[self._camera_columns],
            steps[self._radial_column],
            steps[self._first_height_column :],
            self._mesh,
            gps_scatter,
        )

    def _measure_design_effect(self, reprojection: Equations) -> float:
        """Return the factor by which correlated residuals, as a bent image has, raise the variance of their mean."""
        residuals = (reprojection.residuals * reprojection.weights).reshape(-1, 2)
        frames, _, rays = self._observations
        tiles = np.floor(_TILES_PER_AXIS * (rays - rays.min(axis=0)) / (np.ptp(rays, axis=0) + 1e-4)).astype(int)
        keys = (frames * _TILES_PER_AXIS + tiles[:, 0]) * _TILES_PER_AXIS + tiles[:, 1]
        sums = np.array([np.bincount(keys, axis) for axis in residuals.T])
        return max(1.0, float(np.sum(sums**2) / (np.sum(residuals**2) + 1e-12)))


def _blend_error_ratio(sum_of_squares: float, degrees_of_freedom: int) -> float:
    """Return the measured over the stated standard error, from residuals in units of the latter. Few give about 1."""
    return math.sqrt((sum_of_squares + _STATED_ERROR_WEIGHT) / (max(degrees_of_freedom, 0) + _STATED_ERROR_WEIGHT))
