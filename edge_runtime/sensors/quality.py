"""Checks captures for saturation, changes of light and tilt, so that an operator can fly again in time."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.sensors.alignment.warp import load_counts
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.radiometry.irradiance import LIGHT_CHANGE_THRESHOLD

MAX_SATURATION = 0.02  # of a band's pixels
MAX_TILT_DEGREES = 15
_NEIGHBOUR_SECONDS = 120  # the irradiance of captures further apart is not compared

SATURATED = DiagnosticType(
    "saturated", Severity.CAUTION, "{fraction:.0%} of a band is saturated and has no values; lower the exposure"
)
LIGHT_CHANGED_BETWEEN_CAPTURES = DiagnosticType(
    "light-changed-between-captures",
    Severity.CAUTION,
    "the light changed by a factor of {factor:.2f} between captures; cloud shadows may show, so fly again in "
    "steadier light",
)
CAMERA_TILTED = DiagnosticType(
    "camera-tilted",
    Severity.CAUTION,
    "the camera was tilted by {degrees:.0f} degrees, which shifts reflectance and place; check its mounting, or fly"
    " slower",
)


class CaptureQuality(NamedTuple):
    """The largest saturated fraction, factor of light change and tilt in degrees, with their cautions."""

    saturation: float
    light_change: float | None
    tilt: float | None
    cautions: list[Diagnostic]


def compute_saturated_fraction(capture: Capture) -> float:
    """Return the largest saturated fraction of any band, from every fourth row and column."""
    fractions = [0.0]
    for frame in capture.frames:
        rows = load_counts(frame).read_all()[::4]
        if rows.max() >= frame.response.saturation:  # much faster than the count, and seldom true
            samples = rows[:, ::4]
            fractions.append(np.count_nonzero(samples >= math.ceil(frame.response.saturation)) / samples.size)
    return float(max(fractions))


def assess_capture_quality(
    captures: Sequence[Capture],
    previous_capture: Capture | None,
    saturation: float,
    light_change_since_panel: float | None,
    tilt: float | None,
) -> CaptureQuality:
    """Return the worst quality among `captures`, which are in chronological order.

    `saturation` is their largest saturated fraction, and `tilt` their largest tilt in degrees.
    """
    pairs = pairwise(filter(None, [previous_capture, *captures]))
    steps = [step for pair in pairs if (step := _compute_light_change(*pair))]
    cautions = []
    if saturation > MAX_SATURATION:
        cautions.append(SATURATED(fraction=saturation))
    if steps and max(steps) > LIGHT_CHANGE_THRESHOLD:
        cautions.append(LIGHT_CHANGED_BETWEEN_CAPTURES(factor=max(steps)))
    if tilt and tilt > MAX_TILT_DEGREES:
        cautions.append(CAMERA_TILTED(degrees=tilt))
    light_change = max(filter(None, [*steps, light_change_since_panel]), default=None)
    return CaptureQuality(
        round(saturation, 4), light_change and round(light_change, 2), tilt and round(tilt, 1), cautions
    )


def _compute_light_change(first: Capture, second: Capture) -> float | None:
    """Return the factor, at least 1, between two captures' irradiance, or None if they are not comparable."""
    first_irradiance, second_irradiance = first.reference.irradiance, second.reference.irradiance
    if (
        not (first_irradiance and second_irradiance and first.time and second.time)
        or first.reference.serial != second.reference.serial
    ):
        return None
    is_recent = abs(first.time.timestamp() - second.time.timestamp()) <= _NEIGHBOUR_SECONDS
    return max(first_irradiance / second_irradiance, second_irradiance / first_irradiance) if is_recent else None
