"""The registry of camera drivers: every module of this package that defines a `MAKER`."""

import pkgutil
from collections.abc import Sequence
from importlib import import_module

from edge_runtime.core.bands import Band, assign_band_names, get_wavelength_tolerance, is_spectrum
from edge_runtime.core.errors import BandError
from edge_runtime.sensors import cameras
from edge_runtime.sensors.cameras.frame import CameraDriver, Frame
from edge_runtime.sensors.cameras.tags import Tags

_MODULES = [import_module(f"{cameras.__name__}.{module.name}") for module in pkgutil.iter_modules(cameras.__path__)]
_DRIVERS: list[CameraDriver] = [module.MAKER for module in _MODULES if hasattr(module, "MAKER")]
CAMERAS = {
    camera: assign_band_names([Band(wavelength=centre, fwhm=width) for centre, width in sorted(bands)])
    for driver in _DRIVERS
    for camera, bands in driver.cameras.items()
}


def is_raw_frame(tags: Tags) -> bool:
    """Return whether any driver recognises `tags` as those of a raw band file."""
    return any(driver.is_raw_frame(tags) for driver in _DRIVERS)


def read_frame(tags: Tags) -> Frame | None:
    """Return the frame of a raw file, or None for a camera's colour, panchromatic or thermal image."""
    return next(driver for driver in _DRIVERS if driver.is_raw_frame(tags)).read_frame(tags)


def get_camera_bands(camera: str) -> tuple[Band, ...]:
    """Return the bands of `camera` in wavelength order, or raise BandError if it is unknown."""
    if camera.lower() not in CAMERAS:
        raise BandError(f"unknown camera {camera!r}; choose from {', '.join(CAMERAS)}")
    return CAMERAS[camera.lower()]


def complete_bands(bands: Sequence[Band], camera: str | None) -> tuple[Band, ...]:
    """Return `bands` with names, and with missing wavelengths and widths taken from `camera`."""
    if not camera or is_spectrum(bands):
        return assign_band_names(bands)
    return tuple(_complete_band(band, camera) if band.name else band for band in assign_band_names(bands))


def _complete_band(band: Band, camera: str) -> Band:
    camera_band = next((candidate for candidate in get_camera_bands(camera) if candidate.name == band.name), None)
    if camera_band is None:
        raise BandError(f"the {camera} has no {band.name} band; check --camera")
    if band.wavelength and abs(band.wavelength - camera_band.centre) > get_wavelength_tolerance(camera_band.centre):
        raise BandError(f"found {band}, but the {camera} has {camera_band}; check --camera")
    return Band(
        name=band.name, wavelength=band.wavelength or camera_band.wavelength, fwhm=band.fwhm or camera_band.fwhm
    )
