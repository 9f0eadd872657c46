"""Writes the full-size raw captures of a survey over closed canopy, without tracing each one's rays."""

from dataclasses import replace

import cv2
import numpy as np

from benchmarks.size import select_size
from tests.support.cameras import CaptureSpec, compute_closed_canopy_reflectance
from tests.support.captures import read_captures

FLIGHT_HEIGHT = 40  # metres
_CAPTURES_PER_LINE = 8
_STEP_METRES = 7  # 75 to 80 % of overlap
_LINE_SPACING_METRES = 11  # 70 to 77 % of overlap
_HEADING_DEGREES = 20
_GPS_ERROR_METRES = 0.5
_COMPASS_ERROR_DEGREES = 2
_GROUND_PIXEL_METRES = select_size(0.03, tiny=0.1)
_FOOTPRINT_RADIUS_METRES = 32
_TEMPLATE_REFLECTANCE = 0.25
_STRIP_ROW_COUNT = 32  # keeps the temporary arrays in the cache


def plan_survey(capture_count):
    """Return the CaptureSpec of each capture, in lines of alternating direction."""
    rng = np.random.default_rng(0)
    specs = []
    for number in range(capture_count):
        line, step = divmod(number, _CAPTURES_PER_LINE)
        along = _STEP_METRES * (step - (_CAPTURES_PER_LINE - 1) / 2) * (-1) ** line
        position = complex(_LINE_SPACING_METRES * line, along) * np.exp(-1j * np.radians(_HEADING_DEGREES))
        specs.append(
            CaptureSpec(
                number + 1,
                east=position.real,
                north=position.imag,
                height=FLIGHT_HEIGHT,
                yaw=_HEADING_DEGREES + 180 * (line % 2),
                seconds=2 * number,
                gps_error=tuple(rng.normal(0, _GPS_ERROR_METRES, 2)),
                yaw_error=rng.normal(0, _COMPASS_ERROR_DEGREES),
            )
        )
    return specs


def write_survey(write_capture, directory, capture_count):
    """Write `capture_count` captures by `write_capture(directory, capture_spec)`, and return the paths of each.

    One capture of uniform ground gives each pixel's offset on the ground and its sensitivity. The others resample an
    image of the ground through those.
    """
    offsets = {}

    def record_offsets(wavelength, east, north):
        offsets[wavelength] = np.dstack([east, north]).astype(np.float32) / _GROUND_PIXEL_METRES
        return np.full(east.shape, _TEMPLATE_REFLECTANCE)

    template_spec = CaptureSpec(0, height=FLIGHT_HEIGHT, yaw=_HEADING_DEGREES, surface=record_offsets)
    template_paths = write_capture(directory / "template", template_spec)
    black_level = read_captures(template_paths)[0].reference.response.black_level
    sensitivities = [
        (cv2.imread(path, cv2.IMREAD_UNCHANGED) - np.float32(black_level)) / _TEMPLATE_REFLECTANCE
        for path in template_paths
    ]
    specs = plan_survey(capture_count)
    positions = np.array([(spec.east, spec.north) for spec in specs])
    ground_origin = positions.min(axis=0) - _FOOTPRINT_RADIUS_METRES
    eastings, northings = (
        np.arange(start, stop, _GROUND_PIXEL_METRES, np.float32)
        for start, stop in zip(ground_origin, positions.max(axis=0) + _FOOTPRINT_RADIUS_METRES, strict=True)
    )
    grounds = np.empty((len(offsets), len(northings), len(eastings)), np.float32)
    for top in range(0, len(northings), _STRIP_ROW_COUNT):
        rows = slice(top, top + _STRIP_ROW_COUNT)
        points = np.meshgrid(eastings, northings[rows])
        grounds[:, rows] = [compute_closed_canopy_reflectance(wavelength, *points) for wavelength in offsets]

    def render_counts(spec):
        centre = ((spec.east, spec.north) - ground_origin) / _GROUND_PIXEL_METRES
        direction = 1 if spec.yaw == _HEADING_DEGREES else -1
        matrix = np.column_stack([direction * np.eye(2), centre])
        for ground, band_offsets, sensitivity in zip(grounds, offsets.values(), sensitivities, strict=True):
            reflectance = cv2.remap(ground, cv2.transform(band_offsets, matrix), None, cv2.INTER_LINEAR)
            yield (black_level + sensitivity * reflectance).astype(np.uint16)

    return [write_capture(directory / "survey", replace(spec, counts=tuple(render_counts(spec)))) for spec in specs]
