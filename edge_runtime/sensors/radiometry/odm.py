"""Whether ODM, or WebODM's engine ODX, divided a mosaic by the irradiance, according to its project's files.

ODM's `compute_irradiance` takes a frame's horizontal irradiance, or a DJI frame's irradiance. Other light-sensor tags
count only under `--radiometric-calibration camera+sun`. With none of these it divides by 1, without an error. The
mosaic then contains radiance, which resembles reflectance in level but has the sun's spectrum in its band ratios.
"""

from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

_PRODUCT_NAME = "odm_orthophoto"
_SOFTWARE_PREFIXES = ("ODM", "ODX", "WebODM")
_IGNORED_BANDS = ("RGB", "REDGREENBLUE", "LWIR")
_MAX_RAW_BITS = 16


class PixelQuantity(Enum):
    """What the pixels of a mosaic represent."""

    REFLECTANCE = auto()
    RADIANCE = auto()
    COUNTS = auto()
    AMBIGUOUS = auto()  # the project's files show that it may be radiance, in whole or in part
    UNKNOWN = auto()  # the project's files are absent, or the frames were calibrated before ODM read them


class CalibrationEvidence(NamedTuple):
    """What a project's files show the pixels to contain, with the `reason` to give if the mosaic is rejected."""

    quantity: PixelQuantity
    reason: str = ""


class _Options(BaseModel):
    """The processing options in ODM's `log.json`."""

    radiometric_calibration: str


class _Log(BaseModel):
    """The part of ODM's `log.json` that records the processing options."""

    options: _Options


class _Photo(BaseModel):
    """An entry of `images.json`. The irradiance fields are required, since early releases did not record them."""

    horizontal_irradiance: float | None
    spectral_irradiance: float | None
    sun_sensor: float | None = None
    camera_make: str | None = None
    band_name: str = ""
    bits_per_sample: int | None = None

    def has_irradiance(self, *, uses_sun_sensor: bool) -> bool:
        """Return whether ODM finds an irradiance for this frame. `uses_sun_sensor` means `camera+sun`."""
        if self.horizontal_irradiance is not None:
            return True
        if self.camera_make == "DJI" and self.spectral_irradiance is not None:
            return True
        return uses_sun_sensor and bool(self.sun_sensor or self.spectral_irradiance)


def is_odm_mosaic(path: Path, tags: Mapping[str, str]) -> bool:
    """Return whether ODM wrote `path`. Only releases since 2024 set the Software tag, so its names also count."""
    names = (path.stem, path.absolute().parent.name)
    is_signed = tags.get("TIFFTAG_SOFTWARE", "").startswith(_SOFTWARE_PREFIXES)
    return is_signed or any(_PRODUCT_NAME in name for name in names)


def is_original_product(path: Path) -> bool:
    """Return whether `path` has ODM's own file name, so that no other program is likely to have calibrated it."""
    return path.stem == _PRODUCT_NAME


def read_calibration_evidence(path: Path, *, is_dji: bool) -> CalibrationEvidence:
    """Read `log.json` and `images.json` of the project of an ODM mosaic.

    Parameters
    ----------
    path : Path
        The mosaic, in the project's directory or in its `odm_orthophoto` directory.
    is_dji : bool
        Whether its bands are those of a DJI camera. This is used only if `images.json` is absent.
    """
    directory = path.absolute().parent
    if directory.name == _PRODUCT_NAME:
        directory = directory.parent
    log_path = directory / "log.json"
    log = _read_json(log_path, _Log)
    option = log.options.radiometric_calibration if log else None
    photos = _read_json(directory / "images.json", list[_Photo]) or []
    photos = [photo for photo in photos if photo.band_name.upper() not in _IGNORED_BANDS]
    statement = f"{log_path} states --radiometric-calibration {option}"
    if option == "none":
        if photos and all((photo.bits_per_sample or 0) > _MAX_RAW_BITS for photo in photos):
            return CalibrationEvidence(PixelQuantity.UNKNOWN)
        return CalibrationEvidence(PixelQuantity.COUNTS, statement)
    if photos:
        return _assess_photos(photos, option, directory / "images.json")
    if is_dji or option == "camera+sun":
        return CalibrationEvidence(PixelQuantity.REFLECTANCE)
    if option:
        return CalibrationEvidence(
            PixelQuantity.AMBIGUOUS, f"{statement}, and no images.json shows which light sensor the frames had"
        )
    return CalibrationEvidence(PixelQuantity.UNKNOWN)


def _assess_photos(photos: list[_Photo], option: str | None, path: Path) -> CalibrationEvidence:
    """Return the evidence from the `photos` of `images.json` at `path`. `option` is None if the log is absent."""
    missing_count = sum(not photo.has_irradiance(uses_sun_sensor=option != "camera") for photo in photos)
    if missing_count:
        setting = f" under --radiometric-calibration {option}" if option else ""
        reason = f"{missing_count} of the {len(photos)} frames in {path} have no irradiance that ODM uses{setting}"
        return CalibrationEvidence(
            PixelQuantity.RADIANCE if missing_count == len(photos) else PixelQuantity.AMBIGUOUS, reason
        )
    if option or all(photo.has_irradiance(uses_sun_sensor=False) for photo in photos):
        return CalibrationEvidence(PixelQuantity.REFLECTANCE)
    return CalibrationEvidence(
        PixelQuantity.AMBIGUOUS, f"the frames in {path} need camera+sun, and no log.json states the option"
    )


def _read_json[Content](path: Path, content_type: type[Content]) -> Content | None:
    """Return the content of `path`, or None if the file is absent, truncated or not of `content_type`."""
    try:
        return TypeAdapter(content_type).validate_json(path.read_bytes())
    except OSError, ValidationError:
        return None
