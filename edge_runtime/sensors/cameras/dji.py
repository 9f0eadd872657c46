"""Reads a Frame from the tags of a DJI Mavic 3M or P4 Multispectral file."""

import math
import re
from datetime import UTC, datetime

import numpy as np

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.frame import (
    DEFAULT_ALTITUDE_ERROR,
    DEFAULT_POSITION_ERROR,
    CameraDriver,
    Frame,
    Lens,
    Pose,
    RadiometricResponse,
    compute_saturation_level,
    make_attitude_rotation,
)
from edge_runtime.sensors.cameras.tags import FIRST_VALID_YEAR, Tags

# A gimbal's forward axis is the line of sight.
_CAMERA_TO_BODY = np.array([[0.0, 0, 1], [1, 0, 0], [0, 1, 0]])
_RTK_FIXED = "50"
_RTK_ERROR = 0.05  # metres, of a fixed solution that states no accuracy
_MIN_HOMOGRAPHY_DETERMINANT = 0.1  # a smaller one means a damaged tag


def read_frame(tags: Tags) -> Frame | None:
    """Return the frame that `tags` describe, or None for the colour camera's image."""
    named_band = parse_band(tags.get_text("dji:BandName", ""))
    if named_band is None:
        return None
    is_p4m = tags.get_text("Model") == "FC6360"
    centre = tags.get_number("dji:CalibratedOpticalCenterX"), tags.get_number("dji:CalibratedOpticalCenterY")
    fx, fy, cx, cy, *distortion = tags.get_numbers("dji:DewarpData", 9)
    if min(fx, fy) <= 0:
        raise InputError(
            f"{tags.path}: the tag dji:DewarpData is damaged: expected positive focal lengths, got {fx:g} and {fy:g}"
        )
    if tags.get_number("dji:DewarpFlag", 0):  # the camera has already undistorted the image
        distortion = []
    lens = Lens(fx, fy, centre[0] + cx, centre[1] + cy, *distortion)
    has_irradiance = tags.get_number("dji:LS_status", 1) != 0 and tags.get_number("dji:Irradiance", 0) > 0
    return Frame(
        path=tags.path,
        camera="DJI P4 Multispectral" if is_p4m else f"DJI {tags.get_text('Model').replace('M3M', 'Mavic 3M')}",
        serial=tags.get_text("dji:DroneID", ""),
        capture_id=tags.get_text("dji:CaptureUUID"),
        capture_name=re.sub(r"_MS_(G|R|RE|NIR)$", "", tags.path.stem),
        band=Band(
            name=named_band.name,
            wavelength=tags.get_positive_number("Camera:CentralWavelength"),
            fwhm=2 * tags.get_positive_number("Camera:WavelengthFWHM"),  # DJI writes the half width
        ),
        band_count=5 if is_p4m else 4,
        shape=(tags.shape[0], tags.shape[1]),
        time=_read_time(tags),
        response=_read_response(tags, centre, is_p4m),
        irradiance=tags.get_number("dji:Irradiance") if has_irradiance else None,
        is_level_known=False,
        lens=lens,
        from_rig=np.linalg.inv(lens.matrix) @ _read_rig_homography(tags, centre),
        pose=_read_pose(tags),
    )


def _read_time(tags: Tags) -> datetime | None:
    """Return the exposure time: in UTC if the tags have it, else as naive local time, or None if it is invalid."""
    has_utc_time = "dji:UTCAtExposure" in tags
    text = tags.get_text("dji:UTCAtExposure" if has_utc_time else "DateTime", "")
    fields = [int(field) for field in re.findall(r"\d+", text)]
    try:
        year, month, day, hour, minute, second = fields[:6]
        microsecond = fields[6] if len(fields) > 6 else 0
        time = datetime(year, month, day, hour, minute, second, microsecond, tzinfo=UTC if has_utc_time else None)
    except ValueError, OverflowError:
        return None
    return time if year >= FIRST_VALID_YEAR else None


def _read_response(tags: Tags, centre: tuple[float, float], is_p4m: bool) -> RadiometricResponse:
    bit_depth = tags.bit_depth
    black_level_key = next((key for key in ("dji:BlackLevel", "BlackLevel") if key in tags), "Camera:BlackCurrent")
    # The EXIF copies of exposure and gain are rounded.
    exposure = tags.get_positive_number("dji:SensorGain") * tags.get_positive_number("dji:ExposureTime") / 1e6
    is_vignetting_corrected = tags.get_number("dji:VignettingFlag", 0)
    return RadiometricResponse(
        black_level=tags.get_number(black_level_key),
        saturation=compute_saturation_level(bit_depth),
        gain=tags.get_positive_number("dji:SensorGainAdjustment") / ((2**bit_depth - is_p4m) * exposure),
        row_slope=0.0,
        centre=centre,
        radial=np.zeros(6) if is_vignetting_corrected else np.array(tags.get_numbers("dji:VignettingData", 6)),
        radial_divides=False,
        surface=np.ones((1, 1)),
    )


def _read_rig_homography(tags: Tags, centre: tuple[float, float]) -> np.ndarray:
    """Return the homography from the rig's rays to this band's undistorted pixels."""
    focal_length = tags.get_positive_number("dji:CalibratedFocalLength")
    if "dji:CalibratedHMatrix" in tags:
        to_ideal = np.reshape(tags.get_numbers("dji:CalibratedHMatrix", 9), (3, 3))
        if abs(np.linalg.det(to_ideal)) < _MIN_HOMOGRAPHY_DETERMINANT:
            raise InputError(f"{tags.path}: the tag dji:CalibratedHMatrix is damaged: the matrix is nearly singular")
        return np.linalg.inv(to_ideal) @ Lens(focal_length, focal_length, *centre).matrix
    fx, fy = tags.get_numbers("dji:DewarpData", 9)[:2]
    dx = tags.get_number("dji:RelativeOpticalCenterX", 0)
    dy = tags.get_number("dji:RelativeOpticalCenterY", 0)
    return Lens(fx, fy, centre[0] + dx, centre[1] + dy).matrix


def _read_pose(tags: Tags) -> Pose | None:
    latitude = tags.get_number("dji:GpsLatitude", 0)
    longitude = tags.get_number("dji:GpsLongitude", tags.get_number("dji:GpsLongtitude", 0))  # sic, on some models
    if latitude == longitude == 0 or abs(latitude) > 90 or abs(longitude) > 180:
        return None
    angles = (math.radians(tags.get_number(f"dji:Gimbal{angle}Degree")) for angle in ("Yaw", "Pitch", "Roll"))
    return Pose(
        latitude,
        longitude,
        altitude=tags.get_number("dji:AbsoluteAltitude"),
        rotation=make_attitude_rotation(*angles) @ _CAMERA_TO_BODY,
        is_stabilised=True,
        height_above_take_off=tags.get_number("dji:RelativeAltitude"),
        position_error=max(_read_accuracy(tags, axis, DEFAULT_POSITION_ERROR) for axis in ("Lat", "Lon")),
        altitude_error=_read_accuracy(tags, "Hgt", DEFAULT_ALTITUDE_ERROR),
    )


def _read_accuracy(tags: Tags, axis: str, default: float) -> float:
    """Return the fix's standard error along `axis` in metres. The RtkStd tags apply only if RtkFlag is not 0."""
    flag = tags.get_text("dji:RtkFlag", "0")
    if flag == "0":
        return default
    return tags.get_accuracy(f"dji:RtkStd{axis}", _RTK_ERROR if flag == _RTK_FIXED else default)


_COMMON_BANDS = [(560, 32), (650, 32), (730, 32)]
MAKER = CameraDriver(
    {"mavic3m": [*_COMMON_BANDS, (860, 52)], "p4m": [(450, 32), *_COMMON_BANDS, (840, 52)]},
    lambda tags: "dji:CaptureUUID" in tags,
    read_frame,
)
