"""The camera-independent description of one band file of a raw capture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.geodesy import compute_distance
from edge_runtime.core.windows import Shape
from edge_runtime.sensors.cameras.tags import Tags

# From a ray to a body's (forward, right, down), for a camera that looks down with the top of its image forward.
NADIR_CAMERA_TO_BODY = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
# Of a GPS fix that states no accuracy, in metres.
DEFAULT_POSITION_ERROR = 1.5
DEFAULT_ALTITUDE_ERROR = 2.5
_SATURATION_FRACTION = 0.992  # of full scale


class RadiometricResponse(NamedTuple):
    """The conversion of counts to signal.

    ``signal = (count - black_level) * gain * radial(r) / surface(x, y) / (1 + row_slope * y)``, where ``r`` is the
    distance from `centre` in pixels. If `radial_divides`, ``radial(r)`` is a divisor instead. Counts of at least
    `saturation` are invalid.
    """

    black_level: float
    saturation: float
    gain: float
    row_slope: float
    centre: tuple[float, float]
    radial: np.ndarray  # the six coefficients after the leading 1
    radial_divides: bool
    surface: np.ndarray  # [m, n] multiplies (x / width) ** m (y / height) ** n


class Lens(NamedTuple):
    """A pinhole camera with Brown distortion. The intrinsics are in pixels, and the coefficients in OpenCV's order."""

    fx: float
    fy: float
    cx: float
    cy: float
    k1: float = 0.0
    k2: float = 0.0
    p1: float = 0.0
    p2: float = 0.0
    k3: float = 0.0

    @property
    def matrix(self) -> np.ndarray:
        """The 3 x 3 camera matrix, from rays to undistorted pixels."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])


@dataclass(frozen=True)
class Pose:
    """The camera's position, in degrees and metres, and its orientation.

    `rotation` takes a ray (right, down, forward) to (north, east, down).
    """

    latitude: float
    longitude: float
    altitude: float
    rotation: np.ndarray | None
    is_stabilised: bool  # the rotation is a gimbal's or an autopilot's, not a light sensor's
    height_above_take_off: float | None = None
    pressure_altitude: float | None = None
    position_error: float = DEFAULT_POSITION_ERROR  # the standard error along each horizontal axis, in metres
    altitude_error: float = DEFAULT_ALTITUDE_ERROR
    source: str = "GPS and attitude"

    @property
    def tilt(self) -> float | None:
        """The angle of the optical axis from nadir in degrees, or None if `rotation` is unknown."""
        return None if self.rotation is None else float(np.degrees(np.arccos(np.clip(self.rotation[2, 2], -1, 1))))

    def compute_distance(self, other: Pose) -> float:
        """Return the horizontal distance to `other`, in metres."""
        return compute_distance((self.longitude, self.latitude), (other.longitude, other.latitude))


@dataclass(frozen=True)
class PanelTags:
    """The pixel corners and the reflectance of a calibration panel that the camera detected, where stated."""

    corners: np.ndarray | None
    reflectance: float | None


@dataclass(frozen=True, eq=False)
class Frame:
    """The metadata of one band file. Its reflectance is ``pi * signal / irradiance``."""

    path: Path
    camera: str
    serial: str
    capture_id: str
    capture_name: str  # the file's name without its band
    band: Band
    band_count: int  # a complete capture has at least this many
    shape: Shape
    time: datetime | None  # naive where the camera writes local time alone
    response: RadiometricResponse
    irradiance: float | None
    is_level_known: bool
    lens: Lens
    from_rig: np.ndarray  # the factory's homography from the rig's rays to this lens's
    pose: Pose | None
    panel: PanelTags | None = None
    are_ratios_known: bool = True  # False where each band's irradiance has a unit of its own


class CameraDriver(NamedTuple):
    """The readers of one manufacturer's files.

    `cameras` maps each value of --camera to the (centre, width) of its bands in nm.
    """

    cameras: Mapping[str, Sequence[tuple[float, float]]]
    is_raw_frame: Callable[[Tags], bool] = lambda _: False  # a stitched mosaic may keep the maker's name
    read_frame: Callable[[Tags], Frame | None] = lambda _: None


def compute_saturation_level(bit_depth: float) -> float:
    """Return the lowest saturated count. Sensors of 10 and 12 bits saturate just below the file's maximum."""
    return _SATURATION_FRACTION * 2**bit_depth


def make_axis_rotation(axis: int, angle: float) -> np.ndarray:
    """Return the matrix of a right-handed rotation by `angle` radians about x (0), y (1) or z (2)."""
    a, b = (axis + 1) % 3, (axis + 2) % 3
    rotation = np.eye(3)
    rotation[[a, a, b, b], [a, b, a, b]] = np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)
    return rotation


def make_attitude_rotation(yaw: float, pitch: float, roll: float) -> np.ndarray:
    """Return the rotation from a body's (forward, right, down) to (north, east, down). Angles are in radians."""
    return make_axis_rotation(2, yaw) @ make_axis_rotation(1, pitch) @ make_axis_rotation(0, roll)
