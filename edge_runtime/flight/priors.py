"""Priors on a capture's camera, from its tags, the telemetry and the options. The adjustment may override them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from rasterio.crs import CRS
from rasterio.warp import transform as transform_points

from edge_runtime.flight.camera import Intrinsics
from edge_runtime.flight.json_array import JsonArray
from edge_runtime.flight.splitting import TrackPoint
from edge_runtime.sensors.cameras.frame import make_axis_rotation
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.radiometry.sun import compute_sun_direction

MAX_TILT_DEGREES = 35
MIN_HEIGHT = 2.0  # metres above the ground
MAX_HEIGHT = 1000.0  # metres above the ground
GIMBAL_TILT_ERROR = 0.01  # radians
MIN_GPS_ERROR = 0.03  # metres; an RTK fix states less, but not the error of its timing and lever arm

_NED_TO_ENU = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])
_MIN_SUN_ELEVATION_SINE = 0.1  # below this, the clock is more likely wrong
_PANEL_CAPTURE_HEIGHT_METRES = 1.0
_MAX_PANEL_DISTANCE_METRES = 1000
_MAX_BAROMETER_DISAGREEMENT_METRES = 10
# Standard errors: of a height as a fraction of itself, and of (tilt, heading) in radians.
_EXPLICIT_HEIGHT_ERROR = 0.05
_TAKE_OFF_HEIGHT_ERROR = 0.2
_GIMBAL_ERRORS = (GIMBAL_TILT_ERROR, 0.05)
_LIGHT_SENSOR_ERRORS = (0.08, 0.25)
_UNKNOWN_ATTITUDE_ERRORS = (0.1, math.inf)


class HeightPrior(NamedTuple):
    """A height above the ground in metres, and its standard error as a fraction of it."""

    height: float
    relative_error: float


@dataclass(frozen=True, eq=False)
class FramePrior:
    """The prior of one frame. Vectors are in ground coordinates, and errors are standard errors in metres.

    Attributes
    ----------
    position, position_errors : ndarray of shape (3,)
        The GPS fix.
    rotation : ndarray of shape (3, 3) or None
        As `Camera.rotation`. None if the tags state no attitude, or an implausible one.
    is_stabilised : bool
        Whether `rotation` comes from a gimbal or an autopilot, and not from a light sensor's compass.
    sun : ndarray of shape (3,) or None
        The unit vector to the sun, if the capture has a UTC time.
    source : str
        Where the position and the attitude come from, for the summary.
    """

    name: str
    intrinsics: Intrinsics
    track_point: TrackPoint
    position: JsonArray
    position_errors: JsonArray
    rotation: JsonArray | None
    is_stabilised: bool
    height: HeightPrior | None
    sun: JsonArray | None
    source: str

    @property
    def attitude_errors(self) -> tuple[float, float]:
        """The standard errors of tilt and heading, in radians."""
        if self.rotation is None:
            return _UNKNOWN_ATTITUDE_ERRORS
        return _GIMBAL_ERRORS if self.is_stabilised else _LIGHT_SENSOR_ERRORS


def get_track_point(capture: Capture) -> TrackPoint:
    """Return the time and position of a capture that has a GPS fix."""
    assert capture.pose is not None
    return TrackPoint(capture.time, capture.pose.longitude, capture.pose.latitude)


def build_prior(capture: Capture, height: HeightPrior | None, crs: CRS) -> FramePrior:
    """Convert the pose of a capture that has a GPS fix to the projected `crs`."""
    pose = capture.pose
    assert pose is not None
    eastings, northings = transform_points(
        "EPSG:4326", crs, [pose.longitude] * 2, [pose.latitude, pose.latitude + 1e-4]
    )
    convergence = math.atan2(eastings[0] - eastings[1], northings[1] - northings[0])  # up to 3 degrees
    to_ground = make_axis_rotation(2, convergence) @ _NED_TO_ENU
    rotation = None
    if pose.rotation is not None and (pose.tilt or 0) <= MAX_TILT_DEGREES:
        rotation = to_ground @ pose.rotation
    sun = None
    if capture.time and capture.time.tzinfo:
        sun = to_ground @ compute_sun_direction(capture.time, pose.latitude, pose.longitude)
    return FramePrior(
        name=capture.name,
        intrinsics=Intrinsics.from_capture(capture),
        track_point=get_track_point(capture),
        position=np.array([eastings[0], northings[0], pose.altitude]),
        position_errors=np.maximum([pose.position_error, pose.position_error, pose.altitude_error], MIN_GPS_ERROR),
        rotation=rotation,
        is_stabilised=pose.is_stabilised,
        height=height if height and height.height >= MIN_HEIGHT else None,
        sun=sun if sun is not None and sun[2] > _MIN_SUN_ELEVATION_SINE else None,
        source=pose.source,
    )


def estimate_height(
    capture: Capture, panel_captures: Sequence[Capture], explicit_height: float | None
) -> HeightPrior | None:
    """Return `explicit_height`, or else the height above the take-off point or the nearest panel capture."""
    pose = capture.pose
    if explicit_height:
        return HeightPrior(explicit_height, _EXPLICIT_HEIGHT_ERROR)
    if pose is None:
        return None
    if pose.height_above_take_off is not None:
        return HeightPrior(pose.height_above_take_off, _TAKE_OFF_HEIGHT_ERROR)
    panel_pose = min(
        (panel_capture.pose for panel_capture in panel_captures if panel_capture.pose),
        key=pose.compute_distance,
        default=None,
    )
    if panel_pose is None or pose.compute_distance(panel_pose) > _MAX_PANEL_DISTANCE_METRES:
        return None
    climb = pose.altitude - panel_pose.altitude
    if pose.pressure_altitude and panel_pose.pressure_altitude:
        # Within a flight the barometer drifts less than the GPS altitude, but it jumps after a restart.
        barometric_climb = pose.pressure_altitude - panel_pose.pressure_altitude
        if abs(barometric_climb - climb) < _MAX_BAROMETER_DISAGREEMENT_METRES:
            climb = barometric_climb
    return HeightPrior(climb + _PANEL_CAPTURE_HEIGHT_METRES, _TAKE_OFF_HEIGHT_ERROR)
