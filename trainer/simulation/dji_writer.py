"""Reflectance images written as the raw band files of a DJI Mavic 3M."""

from pathlib import Path

import numpy as np
import tifffile
from scipy.spatial.transform import Rotation

from trainer.simulation.survey import Attitude, CaptureTags

# File name suffix: (band name, centre in nm, half width in nm).
_BANDS = {"G": ("Green", 560, 16), "R": ("Red", 650, 16), "RE": ("RedEdge", 730, 16), "NIR": ("NIR", 860, 26)}
MAVIC_3M_WAVELENGTHS = tuple(centre for _, centre, _ in _BANDS.values())
_MAX_COUNT = 65535
# With these, a reflectance of 1 is _MAX_COUNT.
_RADIOMETRIC_TAGS = {
    "VignettingFlag": 1,
    "BlackLevel": 0,
    "SensorGain": 1,
    "SensorGainAdjustment": 1,
    "ExposureTime": 1000,
    "Irradiance": 1000 * np.pi,
}
_XMP_TEMPLATE = (
    '<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    '<rdf:Description xmlns:drone-dji="http://www.dji.com/drone-dji/1.0/" xmlns:Camera="http://pix4d.com/camera/1.0" '
    "{}/></rdf:RDF></x:xmpmeta>"
)


def write_dji_capture(
    output_directory: Path,
    reflectance: np.ndarray,
    tags: CaptureTags,
    focal_length: float,
    radial_distortion: float = 0.0,
) -> list[Path]:
    """Write one capture as four 16-bit TIFF files.

    Parameters
    ----------
    output_directory : Path
        An existing directory.
    reflectance : ndarray
        (band, row, column), at `MAVIC_3M_WAVELENGTHS`. It is clipped to the range 0 to 1.
    tags : CaptureTags
        The identity, time and pose to state.
    focal_length : float
        In pixels. The principal point is at (column_count / 2, row_count / 2), where pixel centres are integers.
    radial_distortion : float
        The coefficient k1 of the Brown model.

    Returns
    -------
    list of Path
        One file for each band.
    """
    _, row_count, column_count = reflectance.shape
    lens_tags = {
        "CalibratedOpticalCenterX": column_count / 2,
        "CalibratedOpticalCenterY": row_count / 2,
        "CalibratedFocalLength": focal_length,
        "DewarpData": f"{focal_length},{focal_length},0,0,{radial_distortion},0,0,0,0",
    }
    common_tags = _format_capture_tags(tags) | lens_tags | _RADIOMETRIC_TAGS
    paths = []
    for (suffix, (name, centre, half_width)), plane in zip(_BANDS.items(), reflectance, strict=True):
        attributes = {f"drone-dji:{key}": value for key, value in (common_tags | {"BandName": name}).items()}
        attributes |= {"Camera:CentralWavelength": centre, "Camera:WavelengthFWHM": half_width}
        xmp = _XMP_TEMPLATE.format(" ".join(f'{key}="{value}"' for key, value in attributes.items())).encode()
        tiff_tags = [(271, "s", 0, "DJI", False), (272, "s", 0, "M3M", False), (700, "B", len(xmp), xmp, False)]
        path = output_directory / f"SIMULATED_{tags.number:04}_MS_{suffix}.TIF"
        tifffile.imwrite(path, (_MAX_COUNT * plane.clip(0, 1)).astype(np.uint16), extratags=tiff_tags)
        paths.append(path)
    return paths


def _format_capture_tags(tags: CaptureTags) -> dict[str, object]:
    attributes: dict[str, object] = {
        "CaptureUUID": tags.number,
        "UTCAtExposure": f"{tags.time:%Y-%m-%dT%H:%M:%S.%f}",
        "GpsLatitude": tags.latitude,
        "GpsLongitude": tags.longitude,
        "AbsoluteAltitude": round(tags.absolute_altitude, 3),
        "RelativeAltitude": round(tags.relative_altitude, 3),
    }
    if tags.attitude is not None:
        yaw, pitch, roll = _compute_gimbal_angles(tags.attitude)
        attributes |= {"GimbalYawDegree": yaw, "GimbalPitchDegree": pitch, "GimbalRollDegree": roll}
    if tags.rtk_flag is not None:
        attributes["RtkFlag"] = tags.rtk_flag
    if tags.gps_sd is not None:
        horizontal_sd, vertical_sd = tags.gps_sd
        attributes |= {"RtkStdLat": horizontal_sd, "RtkStdLon": horizontal_sd, "RtkStdHgt": vertical_sd}
    return attributes


def _compute_gimbal_angles(attitude: Attitude) -> list[float]:
    """Return the yaw, pitch and roll of the line of sight. Near pitch -90, the heading is yaw plus roll."""
    gimbal = Rotation.from_euler("ZYX", attitude, degrees=True) * Rotation.from_euler("Y", -90, degrees=True)
    return gimbal.as_euler("ZYX", degrees=True, suppress_warnings=True).round(4).tolist()
