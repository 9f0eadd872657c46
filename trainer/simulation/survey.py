"""The poses of a simulated survey flight, and the errors in what its camera records. Angles are in degrees."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from trainer.simulation.landscape import Landscape, convert_to_degrees

START_TIME = datetime(2026, 6, 15, 3, tzinfo=UTC)
DATUM_ALTITUDE = 100.0  # metres above sea level of elevation 0
MAX_BAND_COUNT = 10
_CAPTURE_INTERVAL_SECONDS = 2
_ISOLATED_SPACING_DIAGONALS = 1.3  # in diagonals of a footprint
# Axes: the camera's are right, down and forward; the body's are forward, right and down.
_CAMERA_TO_BODY = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])
_NED_TO_ENU = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])


class Attitude(NamedTuple):
    """Aircraft Euler angles. With all three 0, the camera points straight down and the image's top is north."""

    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0

    def compute_rotation(self) -> np.ndarray:
        """Return the matrix from the camera's (right, down, forward) to (east, north, up)."""
        return _NED_TO_ENU @ Rotation.from_euler("ZYX", self, degrees=True).as_matrix() @ _CAMERA_TO_BODY


@dataclass(frozen=True)
class SurveyPlan:
    """Parallel lines flown in alternate directions, centred on the origin.

    Parameters
    ----------
    line_count, captures_per_line : int
        The size of the block.
    forward_overlap, side_overlap : float
        Fractions of a footprint at `height`. A negative overlap leaves gaps.
    height : float
        Metres above the mean ground under the cameras, or above the ground under each if `follows_terrain`.
    heading : float
        The compass direction of the first line.
    follows_terrain : bool
        If false, the altitude is constant.
    turns_on_return : bool
        If false, the aircraft keeps its heading and flies every second line backwards.
    attitude_jitter, position_jitter : float
        Standard deviations of the true pose about the planned one, in degrees and metres on each axis.
    take_off_elevation : float
        Metres by which the take-off point is above the mean ground. It affects only the relative altitude.
    hover_count : int
        Extra captures at the first planned position.
    isolated_count : int
        Extra captures beyond the end of the last line, which overlap no other.
    frame_shape : tuple of int
        Rows and columns. The columns run across the lines.
    field_of_view : float
        The angle across the columns.
    """

    line_count: int = 4
    captures_per_line: int = 6
    forward_overlap: float = 0.75
    side_overlap: float = 0.7
    height: float = 30.0
    heading: float = 0.0
    follows_terrain: bool = False
    turns_on_return: bool = True
    attitude_jitter: float = 1.5
    position_jitter: float = 0.2
    take_off_elevation: float = 0.0
    hover_count: int = 0
    isolated_count: int = 0
    frame_shape: tuple[int, int] = (300, 400)
    field_of_view: float = 61.0

    @property
    def focal_length(self) -> float:
        """The focal length in pixels."""
        return self.frame_shape[1] / 2 / math.tan(math.radians(self.field_of_view / 2))


@dataclass(frozen=True)
class GpsModel:
    """The errors of a GPS receiver in metres, and what its tags state.

    Parameters
    ----------
    horizontal_sd, vertical_sd : float
        White noise on each axis.
    bias : tuple of float
        An (east, north, up) error common to all captures.
    rtk_flag : int or None
        DJI's solution type: 50 is RTK fixed and 16 is single point. With None, no accuracy is tagged.
    stated_sd : tuple of float, optional
        The tagged (horizontal, vertical) accuracy. The default is that of the white noise.
    """

    horizontal_sd: float = 0.02
    vertical_sd: float = 0.03
    bias: tuple[float, float, float] = (0.0, 0.0, 0.0)
    rtk_flag: int | None = 50
    stated_sd: tuple[float, float] | None = None


RTK_GPS = GpsModel()
SINGLE_POINT_GPS = GpsModel(1.0, 1.5, rtk_flag=16)
UNTAGGED_GPS = GpsModel(1.0, 1.5, rtk_flag=None)


@dataclass(frozen=True)
class SurveyErrors:
    """How the files differ from the truth.

    Parameters
    ----------
    gps : GpsModel
        The errors of the tagged positions.
    has_attitude_tags : bool
        If false, no angle is tagged.
    attitude_bias : tuple of float
        The (yaw, pitch, roll) added to every capture's tags.
    attitude_sd : float
        White noise on each tagged angle.
    flat_field : float
        Each band's untagged log gain changes by this much from one side of the frame to the other, in a direction
        of its own, and has quadratic terms of about a quarter of that.
    light_sd, band_light_sd : float
        Standard deviations of each capture's log gain that the light sensor misses: common to the bands, and for each.
    sensor_noise : float
        The standard deviation of each pixel, as reflectance.
    """

    gps: GpsModel = RTK_GPS
    has_attitude_tags: bool = True
    attitude_bias: tuple[float, float, float] = (0.0, 0.0, 0.0)
    attitude_sd: float = 0.0
    flat_field: float = 0.0
    light_sd: float = 0.0
    band_light_sd: float = 0.0
    sensor_noise: float = 0.001


class CaptureTags(NamedTuple):
    """What the files of one capture state. Altitudes and the (horizontal, vertical) `gps_sd` are in metres."""

    number: int
    time: datetime
    longitude: float
    latitude: float
    absolute_altitude: float
    relative_altitude: float
    attitude: Attitude | None
    rtk_flag: int | None = None
    gps_sd: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class SimulatedCapture:
    """The truth of one capture, and its tags.

    Parameters
    ----------
    position : ndarray
        The true (east, north, up) in metres.
    attitude : Attitude
        The true attitude.
    tags : CaptureTags
        What the files state.
    log_gain_terms : ndarray
        (band, 6): coefficients of 1, u, v, u², v² and uv, where u and v span -1 to 1 across and down the frame.
    """

    position: np.ndarray
    attitude: Attitude
    tags: CaptureTags
    log_gain_terms: np.ndarray

    def compute_gain(self, band_index: int, shape: tuple[int, int]) -> np.ndarray:
        """Return the (row, column) factor of the light and flat-field errors in one band."""
        u = np.linspace(-1, 1, shape[1], dtype=np.float32)
        v = np.linspace(-1, 1, shape[0], dtype=np.float32)[:, None]
        constant, u_term, v_term, uu_term, vv_term, uv_term = self.log_gain_terms[band_index].tolist()
        return np.exp((constant + v_term * v + vv_term * v**2) + u * (u_term + uu_term * u + uv_term * v))


@dataclass(frozen=True)
class Survey:
    """A simulated flight, before it is rendered. `captures` are in flight order, and are numbered from 1."""

    landscape: Landscape
    plan: SurveyPlan
    errors: SurveyErrors
    captures: tuple[SimulatedCapture, ...]
    seed: int

    def get_trees(self) -> np.ndarray:
        """Return (tree, 3): the east, north and SPAD of each tree within the bounding box of the cameras."""
        east, north, _ = np.transpose([capture.position for capture in self.captures])
        return self.landscape.get_trees((east.min(), east.max()), (north.min(), north.max()))


def simulate_survey(
    landscape: Landscape, plan: SurveyPlan | None = None, errors: SurveyErrors | None = None, seed: int = 0
) -> Survey:
    """Draw the true poses and the tags of a flight.

    Parameters
    ----------
    landscape : Landscape
        The ground.
    plan : SurveyPlan, optional
        The default is four lines of six captures.
    errors : SurveyErrors, optional
        The default is RTK positions and otherwise true tags.
    seed : int
        With equal seeds and plans, surveys have the same true poses whatever their `errors`.

    Returns
    -------
    Survey
    """
    plan = plan or SurveyPlan()
    errors = errors or SurveyErrors()
    rng = np.random.default_rng(seed)
    east, north, yaw = _compute_waypoints(plan)
    capture_count = len(yaw)
    ground = landscape.terrain.compute_elevation(east, north)
    up = plan.height + (ground if plan.follows_terrain else np.full(capture_count, ground.mean()))
    positions = np.column_stack([east, north, up]) + rng.normal(0, plan.position_jitter, (capture_count, 3))
    angles = rng.normal(0, plan.attitude_jitter, (capture_count, 3))
    angles[:, 0] += yaw

    gps = errors.gps
    gps_noise = rng.normal(0, [gps.horizontal_sd, gps.horizontal_sd, gps.vertical_sd], (capture_count, 3))
    fixes = positions + gps.bias + gps_noise
    longitudes, latitudes = convert_to_degrees(fixes[:, 0], fixes[:, 1])
    relative_altitudes = positions[:, 2] - ground.mean() - plan.take_off_elevation
    tagged_angles = angles + errors.attitude_bias + rng.normal(0, errors.attitude_sd, angles.shape)
    log_gain_terms = _draw_log_gain_terms(errors, capture_count, rng)

    captures = []
    for index in range(capture_count):
        tags = CaptureTags(
            number=index + 1,
            time=START_TIME + timedelta(seconds=_CAPTURE_INTERVAL_SECONDS * index),
            longitude=float(longitudes[index]),
            latitude=float(latitudes[index]),
            absolute_altitude=DATUM_ALTITUDE + float(fixes[index, 2]),
            relative_altitude=float(relative_altitudes[index]),
            attitude=Attitude(*tagged_angles[index].tolist()) if errors.has_attitude_tags else None,
            rtk_flag=gps.rtk_flag,
            gps_sd=None if gps.rtk_flag is None else gps.stated_sd or (gps.horizontal_sd, gps.vertical_sd),
        )
        attitude = Attitude(*angles[index].tolist())
        captures.append(SimulatedCapture(positions[index], attitude, tags, log_gain_terms[index]))
    return Survey(landscape, plan, errors, tuple(captures), seed)


def _compute_waypoints(plan: SurveyPlan) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the planned east, north and yaw of each capture."""
    footprint_length, footprint_width = np.multiply(plan.frame_shape, plan.height / plan.focal_length)
    line_indices, station_indices = np.divmod(
        np.arange(plan.line_count * plan.captures_per_line), plan.captures_per_line
    )
    direction = np.where(line_indices % 2, -1, 1)
    along_track = direction * (station_indices - (plan.captures_per_line - 1) / 2)
    along_track *= footprint_length * (1 - plan.forward_overlap)
    cross_track = (line_indices - (plan.line_count - 1) / 2) * footprint_width * (1 - plan.side_overlap)
    yaw = plan.heading + np.where(plan.turns_on_return & (direction < 0), 180.0, 0.0)

    padding = (plan.hover_count, plan.isolated_count)
    along_track, cross_track, yaw = (np.pad(values, padding, "edge") for values in (along_track, cross_track, yaw))
    isolated_step = direction[-1] * _ISOLATED_SPACING_DIAGONALS * math.hypot(footprint_length, footprint_width)
    along_track[len(along_track) - plan.isolated_count :] += isolated_step * np.arange(1, plan.isolated_count + 1)
    sine = math.sin(math.radians(plan.heading))
    cosine = math.cos(math.radians(plan.heading))
    return along_track * sine + cross_track * cosine, along_track * cosine - cross_track * sine, yaw


def _draw_log_gain_terms(errors: SurveyErrors, capture_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (capture, band, 6), as in `SimulatedCapture.log_gain_terms`."""
    terms = np.zeros((capture_count, MAX_BAND_COUNT, 6))
    terms[..., 0] = rng.normal(0, errors.light_sd, (capture_count, 1))
    terms[..., 0] += rng.normal(0, errors.band_light_sd, (capture_count, MAX_BAND_COUNT))
    # Consecutive bands differ by more than a right angle, so that the gradient does not cancel in their ratio.
    gradient_angles = rng.uniform(0, 2 * math.pi) + np.cumsum(rng.uniform(0.6, 1.4, MAX_BAND_COUNT) * math.pi)
    terms[..., 1] = errors.flat_field / 2 * np.cos(gradient_angles)
    terms[..., 2] = errors.flat_field / 2 * np.sin(gradient_angles)
    terms[..., 3:] = rng.normal(0, errors.flat_field / 4, (MAX_BAND_COUNT, 3))
    return terms
