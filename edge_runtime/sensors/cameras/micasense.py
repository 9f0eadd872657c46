"""Reads a Frame from the tags of a MicaSense RedEdge, RedEdge Dual or Altum file."""

import math
import re
from dataclasses import replace
from datetime import datetime

import numpy as np

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.frame import (
    NADIR_CAMERA_TO_BODY,
    CameraDriver,
    Frame,
    Lens,
    PanelTags,
    Pose,
    RadiometricResponse,
    compute_saturation_level,
    make_attitude_rotation,
)
from edge_runtime.sensors.cameras.pix4d import read_gps_pose, read_rig_rotation, read_vignetting_surface
from edge_runtime.sensors.cameras.tags import Tags
from edge_runtime.sensors.radiometry.sun import compute_horizontal_irradiance, compute_sun_direction

_REDEDGE = [(475, 20), (560, 20), (668, 10), (717, 10), (840, 40)]
_REDEDGE_P = [(475, 32), (560, 27), (668, 14), (717, 12), (842, 57)]
_BLUE_CAMERA = [(444, 28), (531, 14), (650, 16), (705, 10), (740, 18)]  # the second camera of a Dual
_MIN_16_BIT_BLACK_LEVEL = 1000  # in 16 bits, black is 3,800 to 4,900; in 12 bits, a sixteenth of that
# The firmware writes the first exposure, in seconds, where it means the second. The Altum does not.
_MISREPORTED_EXPOSURE = 1 / 6329
_CORRECTED_EXPOSURE = 0.000274


def read_frame(tags: Tags) -> Frame | None:
    """Return the frame that `tags` describe, or None for the panchromatic and thermal bands, which no model uses."""
    if "MicaSense:RadiometricCalibration" not in tags and "Camera:BandName" not in tags:
        raise InputError(f"{tags.path}: no calibration tags; use the file as written by firmware 2.1.0 or later")
    named_band = parse_band(tags.get_text("Camera:BandName"))
    if named_band is None:
        return None
    # A Dual's second camera has wavelengths in its band names. Its first is identified only by the directory name.
    is_dual = bool(named_band.wavelength or re.fullmatch(r"SYNC\d{4}SET", tags.path.absolute().parent.parent.name))
    time = tags.get_utc_time()
    body_rotation = None
    if "DLS:Yaw" in tags:
        body_rotation = make_attitude_rotation(*(tags.get_number(f"DLS:{angle}") for angle in ("Yaw", "Pitch", "Roll")))
    pose = read_gps_pose(tags, None if body_rotation is None else body_rotation @ NADIR_CAMERA_TO_BODY)
    if pose:
        pose = replace(pose, pressure_altitude=tags.get_number("MicaSense:PressureAlt", 0) or None)
    return Frame(
        path=tags.path,
        camera=f"MicaSense {tags.get_text('Model')}",
        serial=tags.get_text("BodySerialNumber", ""),
        capture_id=tags.get_text("MicaSense:CaptureId"),
        capture_name=re.sub(r"_\d\d?$", "", tags.path.stem),
        band=Band(
            name=None if named_band.wavelength else named_band.name,
            wavelength=named_band.wavelength or tags.get_positive_number("Camera:CentralWavelength"),
            fwhm=tags.get_positive_number("Camera:WavelengthFWHM"),
        ),
        band_count=10 if is_dual else 5,
        shape=(tags.shape[0], tags.shape[1]),
        time=time,
        response=_read_response(tags),
        irradiance=_read_irradiance(tags, time, pose, body_rotation),
        is_level_known=True,
        lens=_read_lens(tags),
        from_rig=read_rig_rotation(tags),
        pose=pose,
        panel=_read_panel_tags(tags),
    )


def _read_response(tags: Tags) -> RadiometricResponse:
    a1, a2, a3 = tags.get_numbers("MicaSense:RadiometricCalibration", 3)
    exposure = tags.get_rationals("ExposureTime")[0]
    if exposure <= 0 or a1 <= 0:
        raise InputError(f"{tags.path}: the exposure or calibration tag is zero; the file is damaged")
    if tags.get_text("Model") != "Altum" and abs(exposure - _MISREPORTED_EXPOSURE) < 1e-6:
        exposure = _CORRECTED_EXPOSURE
    radial: np.ndarray = np.zeros(6)
    centre = [0.0, 0.0]
    surface = np.ones((1, 1))
    if "Camera:VignettingPolynomial2D" in tags:
        surface = read_vignetting_surface(tags)
    else:
        radial = np.array(tags.get_numbers("Camera:VignettingPolynomial", 6))
        centre = tags.get_numbers("Camera:VignettingCenter", 2)
    bit_depth = tags.bit_depth
    black_level = float(np.mean(tags.get_numbers("BlackLevel")))
    return RadiometricResponse(
        black_level=black_level / 2 ** (16 - bit_depth) if black_level > _MIN_16_BIT_BLACK_LEVEL else black_level,
        saturation=compute_saturation_level(bit_depth),
        gain=a1 / (tags.get_positive_number("ISOSpeed") / 100 * exposure * 2**bit_depth),
        row_slope=a2 / exposure - a3,
        centre=(centre[0], centre[1]),
        radial=radial,
        radial_divides=True,
        surface=surface,
    )


def _read_lens(tags: Tags) -> Lens:
    pixels_per_mm = tags.get_rationals("FocalPlaneXResolution")[0]
    is_in_mm = tags.get_text("Camera:PerspectiveFocalLengthUnits", "px") == "mm"
    focal_length = tags.get_positive_number("Camera:PerspectiveFocalLength") * (pixels_per_mm if is_in_mm else 1)
    cx, cy = tags.get_numbers("Camera:PrincipalPoint", 2)
    k1, k2, k3, p1, p2 = tags.get_numbers("Camera:PerspectiveDistortion", 5)
    return Lens(
        fx=focal_length,
        fy=focal_length,
        cx=cx * pixels_per_mm,
        cy=cy * pixels_per_mm,
        k1=k1,
        k2=k2,
        p1=p1,
        p2=p2,
        k3=k3,
    )


def _read_irradiance(
    tags: Tags, time: datetime | None, pose: Pose | None, body_rotation: np.ndarray | None
) -> float | None:
    """Return the horizontal irradiance in W/m2/nm, or None if the light sensor gave no usable reading."""
    sun_direction = compute_sun_direction(time, pose.latitude, pose.longitude) if time and pose else None
    irradiance: float | None = None
    if "DLS:HorizontalIrradiance" in tags or "DLS:DirectIrradiance" in tags:
        scale = tags.get_number(
            "DLS:IrradianceScaleToSIUnits", tags.get_number("Camera:IrradianceScaleToSIUnits", 0.01)
        )
        if "DLS:HorizontalIrradiance" in tags and _is_horizontal_tag_valid(tags):
            irradiance = scale * tags.get_number("DLS:HorizontalIrradiance")
        elif sun_direction is not None:
            irradiance = scale * (
                tags.get_number("DLS:DirectIrradiance") * -sun_direction[2] + tags.get_number("DLS:ScatteredIrradiance")
            )
    elif "DLS:SpectralIrradiance" in tags and sun_direction is not None and body_rotation is not None:
        irradiance = compute_horizontal_irradiance(
            tags.get_number("DLS:SpectralIrradiance"), sun_direction, -body_rotation[:, 2]
        )
    return irradiance if irradiance and math.isfinite(irradiance) and irradiance > 0 else None


def _is_horizontal_tag_valid(tags: Tags) -> bool:
    """Return whether the firmware computes HorizontalIrradiance correctly, which early versions did not.

    The RedEdge-P and Altum-PT are later products with version numbers of their own, so all of those are accepted.
    """
    min_version = {"RedEdge": (5, 1, 7), "RedEdge-M": (5, 1, 7), "Altum": (1, 2, 3)}.get(tags.get_text("Model"), ())
    return tuple(int(part) for part in re.findall(r"\d+", tags.get_text("Software", "0"))) >= min_version


def _read_panel_tags(tags: Tags) -> PanelTags | None:
    if tags.get_number("Camera:CalibrationPicture", 0) != 2:
        return None
    corners = None
    if tags.get_text("Camera:ReflectArea", ""):
        corners = np.reshape(tags.get_numbers("Camera:ReflectArea", 8), (4, 2))
    has_corners = corners is not None and corners.any()
    return PanelTags(corners if has_corners else None, tags.get_number("Camera:Albedo", 0) or None)


def _is_raw_frame(tags: Tags) -> bool:
    is_exposure = tags.get_text("Make", "") == "MicaSense" and "ExposureTime" in tags and "BlackLevel" in tags
    return is_exposure or "MicaSense:CaptureId" in tags


MAKER = CameraDriver(
    {"rededge": _REDEDGE, "rededge-p": _REDEDGE_P, "altum": _REDEDGE_P, "rededge-dual": _REDEDGE_P + _BLUE_CAMERA},
    _is_raw_frame,
    read_frame,
)
