"""Reads the tags that Pix4D defined, which MicaSense and Parrot both write."""

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.frame import DEFAULT_ALTITUDE_ERROR, DEFAULT_POSITION_ERROR, Pose, make_axis_rotation
from edge_runtime.sensors.cameras.tags import Tags

_MAX_SURFACE_POWER = 7


def read_rig_rotation(tags: Tags) -> np.ndarray:
    """Return the rotation from the rig's rays to this lens's rays."""
    x, y, z = np.radians(tags.get_numbers("Camera:RigRelatives", 3) if "Camera:RigRelatives" in tags else [0, 0, 0])
    return (make_axis_rotation(0, x) @ make_axis_rotation(1, y) @ make_axis_rotation(2, z)).T


def read_vignetting_surface(tags: Tags) -> np.ndarray:
    """Return the 2-D vignetting polynomial, laid out as `RadiometricResponse.surface`."""
    terms = tags.get_numbers("Camera:VignettingPolynomial2D")
    powers = np.reshape(tags.get_numbers("Camera:VignettingPolynomial2DName", 2 * len(terms)), (-1, 2))
    if powers.min() < 0 or powers.max() > _MAX_SURFACE_POWER:
        raise InputError(
            f"{tags.path}: the tag Camera:VignettingPolynomial2DName is damaged: "
            f"expected powers from 0 to {_MAX_SURFACE_POWER}"
        )
    surface = np.zeros(powers.max(axis=0).astype(int) + 1)
    surface[*powers.T.astype(int)] = terms
    return surface


def _read_degrees(tags: Tags, key: str) -> float:
    """Return the EXIF degrees, minutes and seconds in `key` as degrees, negative to the south and west."""
    degrees = sum(part / 60**power for power, part in enumerate(tags.get_rationals(key)[:3]))
    return degrees * (-1 if tags.get_text(f"{key}Ref") in "SW" else 1)


def read_gps_pose(tags: Tags, rotation: np.ndarray | None) -> Pose | None:
    """Return the pose from the EXIF GPS tags and `rotation`, or None if there is no valid fix."""
    if any(key not in tags for key in ("GPSLatitude", "GPSLongitude", "GPSAltitude")):
        return None
    latitude = _read_degrees(tags, "GPSLatitude")
    longitude = _read_degrees(tags, "GPSLongitude")
    if latitude == longitude == 0 or abs(latitude) > 90 or abs(longitude) > 180:
        return None
    altitude = tags.get_rationals("GPSAltitude")[0] * (-1 if tags.get_number("GPSAltitudeRef", 0) else 1)
    return Pose(
        latitude,
        longitude,
        altitude,
        rotation,
        is_stabilised=False,
        position_error=tags.get_accuracy("Camera:GPSXYAccuracy", DEFAULT_POSITION_ERROR),
        altitude_error=tags.get_accuracy("Camera:GPSZAccuracy", DEFAULT_ALTITUDE_ERROR),
    )
