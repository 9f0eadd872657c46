"""The radiometric adjustment: a flat field for each band, a gain for each frame, and the view angle.

    log reflectance = ground(cell) + gain(frame) + flat field(u, v) + angular terms

The ground is a free unknown of each cell, so only differences between frames count, and a real trend across the field
cannot enter the fit. Where all frames have one heading, a linear flat field and a trend of the gains explain those
differences equally well. The prior that keeps the gains near the light sensor's then decides. See docs/light.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.scene import OverlapObservations
from edge_runtime.flight.camera import Camera
from edge_runtime.flight.cell_observations import CellObservations
from edge_runtime.flight.least_squares import Equations, ReducedSystem, compute_robust_weights
from edge_runtime.flight.shared_cells import SharedCells
from edge_runtime.flight.view_angle import (
    compute_angular_terms,
    compute_prior_weight,
    get_prior_slopes,
    measure_sun_effect,
)

_MIN_SHARED_CELL_COUNT = 10
_MAX_FITTED_OBSERVATIONS = 150_000
_MAX_STORED_OBSERVATIONS = 20_000
_ITERATION_COUNT = 3
_MAX_LOG_GAIN = 0.7
_MAX_FRAME_OFFSET = 1.25  # the flat field is not extrapolated further than this, where the frame's edge is 1
_FLAT_FIELD_TERM_COUNT = 5
_OUTLIER_SCALE = 2.5
# Standard errors in log reflectance.
_CELL_ERROR = 0.05
_BRIGHTNESS_GAIN_ERROR = 0.04
_COLOUR_GAIN_ERROR = 0.01
_FLAT_FIELD_ERROR = 0.04
_ANGULAR_ERROR = 0.18


@dataclass(frozen=True)
class FrameCorrection:
    """`coefficients` (term, band) are the flight's, and `log_gains` (band,) are this frame's."""

    camera: Camera
    sun: np.ndarray | None
    coefficients: np.ndarray
    log_gains: np.ndarray

    def compute_log_gains(self, pixels: np.ndarray) -> np.ndarray:
        """Return what to add to the log reflectance at `pixels` (..., 2), as (..., band)."""
        errors = _compute_terms(self.camera, pixels, self.sun) @ self.coefficients
        return -errors.clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN) - self.log_gains


class RadiometricAdjustment:
    """The radiometric correction of a flight's frames, fitted on construction. Sequences have one entry per frame.

    Attributes
    ----------
    corrections : list of FrameCorrection
    method : str
        What was done, for the summary.
    """

    def __init__(
        self,
        bands: Sequence[Band],
        observations: Sequence[CellObservations],
        sun_directions: Sequence[np.ndarray | None],
        blocks: Sequence[int | None],
    ) -> None:
        self.observations = observations
        self._shared = SharedCells(observations, blocks)
        self._is_fitted = self._shared.cell_count >= _MIN_SHARED_CELL_COUNT
        valid_sun_directions = [sun for sun in sun_directions if sun is not None]
        has_sun = len(valid_sun_directions) == len(sun_directions)
        sun_directions = valid_sun_directions if has_sun else [None] * len(sun_directions)
        prior_weight = _estimate_prior_weight(bands, observations, valid_sun_directions) if has_sun else 0.0
        terms = [
            _compute_terms(frame.camera, frame.pixels, sun)
            for frame, sun in zip(observations, sun_directions, strict=True)
        ]
        coefficients = np.zeros((terms[0].shape[1], len(bands)))
        coefficients[_FLAT_FIELD_TERM_COUNT] = prior_weight * get_prior_slopes(bands)
        log_gains = np.zeros((len(observations), len(bands)))
        self.method = _describe_prior(has_sun, prior_weight)
        if self._is_fitted:
            coefficients, log_gains = self._fit_overlaps(self._shared.gather_values(terms), coefficients)
            self.method = (
                f"fitted on {self._shared.cell_count} ground cells that several frames saw, "
                "with each band's flat field and each frame's gain"
            )
        self.corrections = [
            FrameCorrection(frame.camera, sun, coefficients, frame_gains)
            for frame, sun, frame_gains in zip(observations, sun_directions, log_gains, strict=True)
        ]

    @cached_property
    def _raw_logs(self) -> np.ndarray:
        return self._shared.gather_values([frame.log_reflectance.T for frame in self.observations])

    @cached_property
    def _corrected_logs(self) -> np.ndarray:
        pairs = zip(self.corrections, self.observations, strict=True)
        log_gains = [correction.compute_log_gains(frame.pixels) for correction, frame in pairs]
        return self._raw_logs + self._shared.gather_values(log_gains)

    def _fit_overlaps(self, terms: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients (term, band) and the log gains (frame, band).

        Light changes in brightness far more than in colour, so the two are fitted with different priors.
        """
        rows, cells = self._shared.select_sample(_MAX_FITTED_OBSERVATIONS)
        terms = terms[rows]
        frames = self._shared.frames[rows]
        residuals = terms @ prior - self._raw_logs[rows]
        brightness = residuals.mean(axis=1, keepdims=True)
        frame_count = len(self.observations)
        step = _solve_unknowns(residuals - brightness, terms, frames, cells, np.full(frame_count, _COLOUR_GAIN_ERROR))
        step += _solve_unknowns(brightness, terms, frames, cells, np.full(frame_count, _BRIGHTNESS_GAIN_ERROR))
        return prior + step[: len(prior)], step[len(prior) :]

    def sample_overlaps(self) -> OverlapObservations | None:
        """Return the reflectance of shared cells before and after the correction, without the seam corrections."""
        if not self._is_fitted:
            return None
        rows, cells = self._shared.select_sample(_MAX_STORED_OBSERVATIONS)
        before, after = (np.exp(logs[rows].T) for logs in (self._raw_logs, self._corrected_logs))
        return OverlapObservations(cells, before, after, self.observations[0].lattice.spacing)

    def compute_seam_corrections(self) -> list[np.ndarray] | None:
        """Return each frame's remaining log gain (band, row, column) on its lattice, to level it with the others."""
        return self._shared.compute_seam_corrections(self._corrected_logs) if self._is_fitted else None


def _solve_unknowns(
    residuals: np.ndarray, terms: np.ndarray, frames: np.ndarray, cells: np.ndarray, gain_errors: np.ndarray
) -> np.ndarray:
    """Return the changes to the coefficients and then the log gains, as (unknown, band), that cancel `residuals`."""
    observation_count, term_count = terms.shape
    angular_errors = np.full(term_count - _FLAT_FIELD_TERM_COUNT, _ANGULAR_ERROR)
    prior_errors = np.concatenate([np.full(_FLAT_FIELD_TERM_COUNT, _FLAT_FIELD_ERROR), angular_errors, gain_errors])
    unknown_count = len(prior_errors)
    columns = np.column_stack([np.tile(np.arange(term_count), (observation_count, 1)), term_count + frames])
    ones = np.ones((observation_count, 1))
    cell_equations = Equations(residuals, ones[:, 0] / _CELL_ERROR, columns, np.hstack([terms, ones]), cells, ones)
    prior_equations = Equations(
        np.zeros((unknown_count, residuals.shape[1])),
        1 / prior_errors,
        np.arange(unknown_count)[:, None],
        np.ones((unknown_count, 1)),
    )
    for _ in range(_ITERATION_COUNT):
        system = ReducedSystem([cell_equations, prior_equations], unknown_count, cells.max() + 1, 1)
        step, ground = system.compute_step()
        # A cloud's shadow biases some cells, and the light sensor misses a change in some frames.
        errors = _compute_rms(residuals + terms @ step[:term_count] + step[term_count + frames] + ground[cells, 0])
        cell_weights = compute_robust_weights(errors, _OUTLIER_SCALE * np.median(errors) + 1e-4)
        cell_equations = cell_equations._replace(weights=cell_weights / _CELL_ERROR)
        prior_weights = compute_robust_weights(_compute_rms(step), _OUTLIER_SCALE * prior_errors)
        prior_equations = prior_equations._replace(weights=prior_weights / prior_errors)
    return step


def _compute_terms(camera: Camera, pixels: np.ndarray, sun: np.ndarray | None) -> np.ndarray:
    """Return the flat field's terms, which are zero at the frame's centre, and then the angular terms."""
    u, v = np.moveaxis(camera.intrinsics.normalise_pixels(pixels).clip(-_MAX_FRAME_OFFSET, _MAX_FRAME_OFFSET), -1, 0)
    flat_field = np.stack([u, v, u**2, v**2, u * v], axis=-1)
    return np.concatenate([flat_field, compute_angular_terms(camera, pixels, sun)], axis=-1, dtype=np.float32)


def _compute_rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt(np.mean(values**2, axis=1))


def _estimate_prior_weight(
    bands: Sequence[Band], observations: Sequence[CellObservations], suns: Sequence[np.ndarray]
) -> float:
    pairs = zip(observations, suns, strict=True)
    weights = [compute_prior_weight(measure_sun_effect(bands, frame, sun)) for frame, sun in pairs]
    return float(np.average(weights, weights=[len(frame.pixels) + 1e-9 for frame in observations]))


def _describe_prior(has_sun: bool, prior_weight: float) -> str:
    if not has_sun:
        return "not corrected, as the frames hardly overlap and the sun's position is unknown"
    if not prior_weight:
        return "not corrected, as the frames hardly overlap and show no effect of the sun"
    return f"corrected by {prior_weight:.0%} of the prior for the sun's position, as the frames hardly overlap"
