"""How a canopy's reflectance changes with the direction from which it is seen. See docs/light.md.

Log reflectance is a sum of angular terms, each of which is zero straight down.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_runtime.core.bands import Band, find_band
from edge_runtime.flight.camera import Camera, change_heading
from edge_runtime.flight.cell_observations import CellObservations

# The slope of log reflectance per radian of phase angle, at these wavelengths, as measured on a real vineyard.
_PRIOR_SLOPES = ([475, 560, 668, 700, 717, 750], [-0.62, -0.71, -0.71, -0.66, -0.55, -0.305])
# Sun effects are fractions of those slopes.
NO_SUN_EFFECT = 0.2
_FULL_SUN_EFFECT = 0.6
_MIN_CELL_COUNT = 12
_MIN_PHASE_SD = 0.04  # radians


def compute_angular_terms(camera: Camera, pixels: np.ndarray, sun: np.ndarray | None) -> np.ndarray:
    """Return the terms (..., term) at `pixels` (..., 2).

    They are the phase angle, its square and the squared view zenith angle. With no `sun`, they are a quadratic in the
    view direction.
    """
    to_camera = -camera.compute_directions(pixels)
    east, north, up = np.moveaxis(to_camera, -1, 0)
    if sun is None:
        return np.stack([east, north, east**2, north**2, east * north], axis=-1)
    phase = np.arccos((to_camera @ sun).clip(-1, 1)) - np.arccos(sun[2])
    return np.stack([phase, phase**2, np.arccos(up.clip(-1, 1)) ** 2], axis=-1)


def get_prior_slopes(bands: Sequence[Band]) -> np.ndarray:
    """Return each band's slope of log reflectance per radian of phase angle, in full sun."""
    return np.interp([band.centre for band in bands], *_PRIOR_SLOPES)


def measure_sun_effect(
    bands: Sequence[Band], observations: CellObservations, sun: np.ndarray, heading_change: float = 0.0
) -> float:
    """Return the fraction of the prior slopes that one frame shows, after a `heading_change` in radians.

    Sunlight brightens red and NIR together, so the weaker of the two counts. Chlorophyll leaves NIR alone, and a
    denser canopy moves the two apart.
    """
    camera = observations.camera
    rotated_camera = replace(camera, rotation=change_heading(camera.rotation, heading_change))
    phase = compute_angular_terms(rotated_camera, observations.pixels, sun)[:, 0]
    if len(phase) < _MIN_CELL_COUNT or phase.std() < _MIN_PHASE_SD:
        return 0.0
    deviations = phase - phase.mean()
    fractions = observations.log_reflectance @ deviations / (deviations @ deviations) / get_prior_slopes(bands)
    return float(min(fractions[find_band(bands, name)] for name in ("red", "nir")))


def compute_prior_weight(sun_effect: float) -> float:
    """Return how much of the prior slopes to apply, from 0 to 1, to a frame that shows `sun_effect`."""
    return float(np.interp(sun_effect, [NO_SUN_EFFECT, _FULL_SUN_EFFECT], [0, 1]))
