"""Reads a Frame from the tags of a Parrot Sequoia file."""

import base64
import re

import numpy as np

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import InputError
from edge_runtime.sensors.cameras.frame import (
    CameraDriver,
    Frame,
    Lens,
    PanelTags,
    RadiometricResponse,
    compute_saturation_level,
)
from edge_runtime.sensors.cameras.pix4d import read_gps_pose, read_rig_rotation, read_vignetting_surface
from edge_runtime.sensors.cameras.tags import Tags

_IRRADIANCE_RECORD = np.dtype(
    [
        ("microseconds", "<u8"),
        ("count", "<u2"),
        ("infrared", "<u2"),
        ("gain", "<u2"),
        ("ms", "<u2"),
        ("angles", "<f4", 3),
    ]
)
_MAX_IRRADIANCE_COUNT = 65535


def read_frame(tags: Tags) -> Frame | None:
    """Return the frame that `tags` describe, or None if they name no spectral band."""
    named_band = parse_band(tags.get_text("Camera:BandName", ""))
    if named_band is None:
        return None
    # Its attitude tags have never been checked against a flight, so the attitude comes from the overlaps alone.
    pose = read_gps_pose(tags, None)
    return Frame(
        path=tags.path,
        camera="Parrot Sequoia",
        serial=tags.get_text("BodySerialNumber", ""),
        capture_id=tags.get_text("Camera:CaptureUUID"),
        capture_name=re.sub(r"_(GRE|RED|REG|NIR)$", "", tags.path.stem, flags=re.IGNORECASE),
        band=Band(
            name=named_band.name,
            wavelength=tags.get_positive_number("Camera:CentralWavelength"),
            fwhm=tags.get_positive_number("Camera:WavelengthFWHM"),
        ),
        band_count=4,
        shape=(tags.shape[0], tags.shape[1]),
        time=tags.get_utc_time() if pose else None,  # the clock is set by GPS
        response=_read_response(tags),
        irradiance=_read_irradiance(tags),
        is_level_known=False,
        are_ratios_known=False,
        lens=_fit_lens(tags),
        from_rig=read_rig_rotation(tags),
        pose=pose,
        panel=PanelTags(None, None) if tags.get_number("Camera:CalibrationPicture", 0) else None,
    )


def _read_response(tags: Tags) -> RadiometricResponse:
    """Return the response from the SensorModel tag. Its offset is the black level, subtracted before vignetting."""
    if "Camera:SensorModel" not in tags:
        raise InputError(f"{tags.path}: no calibration tags; use the file as written by firmware 1.2.1 or later")
    slope, offset, intercept = tags.get_numbers("Camera:SensorModel", 3)
    exposure = slope * tags.get_rationals("ExposureTime")[0] * tags.get_positive_number("ISOSpeedRatings") + intercept
    if not exposure > 0:
        raise InputError(f"{tags.path}: the tag Camera:SensorModel or the exposure is damaged")
    return RadiometricResponse(
        black_level=offset,
        saturation=compute_saturation_level(tags.bit_depth),
        gain=tags.get_rationals("FNumber")[0] ** 2 / exposure,
        row_slope=0.0,
        centre=(0.0, 0.0),
        radial=np.zeros(6),
        radial_divides=True,
        surface=read_vignetting_surface(tags),
    )


def _read_irradiance(tags: Tags) -> float | None:
    """Return the light sensor's latest reading in counts per ms at its second gain, or None if it is unusable."""
    if not tags.get_text("Camera:IrradianceList", "") or "Camera:IrradianceCalibrationMeasurement" not in tags:
        return None
    try:
        records = np.frombuffer(base64.b64decode(tags.get_text("Camera:IrradianceList")), _IRRADIANCE_RECORD)
        latest_record = records[records["microseconds"].argmax()]
    except ValueError:
        raise InputError(f"{tags.path}: the tag Camera:IrradianceList is damaged") from None
    # The factory's count at each gain index, under the same light.
    gain_counts = tags.get_numbers("Camera:IrradianceCalibrationMeasurement", 16)[2::4]
    measured_count = int(latest_record["count"])
    reference_count = gain_counts[1]
    gain_count = gain_counts[latest_record["gain"]] if latest_record["gain"] < len(gain_counts) else 0
    counts = [measured_count, reference_count, gain_count]
    if not latest_record["ms"] or min(counts) <= 0 or max(counts) >= _MAX_IRRADIANCE_COUNT:
        return None
    return measured_count * reference_count / gain_count / int(latest_record["ms"])


def _fit_lens(tags: Tags) -> Lens:
    """Fit a pinhole with radial distortion to the camera's fisheye model. The fit is within a tenth of a pixel."""
    fx, _, _, fy = tags.get_numbers("Camera:FisheyeAffineMatrix", 4)
    principal_point_mm = tags.get_numbers("Camera:PrincipalPoint", 2)
    pixels_per_mm = tags.get_rationals("FocalPlaneXResolution")[0]
    cx, cy = np.multiply(principal_point_mm, pixels_per_mm).tolist()
    polynomial = tags.get_numbers("Camera:FisheyePolynomial", 4)
    if min(fx, fy) <= 0 or polynomial[:2] != [0, 1] or max(map(abs, polynomial)) > 1:
        raise InputError(
            f"{tags.path}: the fisheye tags are damaged: got focal lengths {fx:g} and {fy:g}, "
            f"and the polynomial {polynomial}"
        )
    ray_radii = np.linspace(0.01, 1.05, 100)  # to beyond the frame's corners
    image_radii = np.polynomial.polynomial.polyval(2 / np.pi * np.arctan(ray_radii), polynomial)
    scale, *terms = np.linalg.lstsq(ray_radii[:, None] ** [1, 3, 5, 7], image_radii)[0].tolist()
    k1, k2, k3 = (term / scale for term in terms)
    return Lens(fx * scale, fy * scale, cx, cy, k1=k1, k2=k2, k3=k3)


MAKER = CameraDriver(
    {"sequoia": [(550, 40), (660, 40), (735, 10), (790, 40)]},
    lambda tags: tags.get_text("Make", "") == "Parrot" and "Camera:CaptureUUID" in tags,
    read_frame,
)
