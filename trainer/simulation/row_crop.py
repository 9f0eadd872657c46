"""A simulated crop in north-south rows, with known chlorophyll, shadows and angular effects."""

from functools import cache

import cv2
import numpy as np
from scipy.ndimage import map_coordinates

from trainer.simulation.radiative import (
    PROSAIL_WAVELENGTHS,
    compute_canopy_components,
    compute_diffuse_fraction,
    mix_canopy_components,
)
from trainer.simulation.spectra import compute_soil_reflectance

ROW_SPACING_METRES = 3.0
ROW_WIDTH_METRES = 2.1
ROW_HEIGHT_METRES = 1.2
# The axes of the PROSAIL lookup table: µg/cm², and the view zenith and relative azimuth in degrees.
_CHLOROPHYLL = np.arange(20, 61, 10)
_ZENITHS = np.arange(0, 41, 4)
_AZIMUTHS = np.arange(0, 181, 15)
_SHOOT_ELONGATION = 2.5
_NOISE_SIZE_PIXELS = 1024


@cache
def _generate_noise_image(seed: int) -> np.ndarray:
    noise = cv2.GaussianBlur(
        np.random.default_rng(seed).standard_normal((_NOISE_SIZE_PIXELS,) * 2, np.float32), (0, 0), 2
    )
    return noise / noise.std()


def _sample_noise(seed: int, scale_metres: float, east: np.ndarray, north: np.ndarray) -> np.ndarray:
    """Return smooth noise with an SD of 1 and features about `scale_metres` wide, at `east` and `north` in metres."""
    x, y = (
        (_NOISE_SIZE_PIXELS / 2 + 5 * np.atleast_2d(axis) / scale_metres).astype(np.float32) for axis in (east, north)
    )
    return cv2.remap(_generate_noise_image(seed), x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT).reshape(
        np.shape(east)
    )


def compute_true_chlorophyll(east: np.ndarray, north: np.ndarray) -> np.ndarray:
    """Return the leaves' chlorophyll in µg/cm², at `east` and `north` in metres from the field's centre."""
    return np.clip(40 + 5 * _sample_noise(0, 14, east, north), _CHLOROPHYLL[0], _CHLOROPHYLL[-1])


class RowCrop:
    """A row crop under one sun and sky.

    Parameters
    ----------
    sun_direction : ndarray of shape (3,)
        The unit vector (east, north, up) towards the sun.
    diffuse_fraction : float
        The diffuse fraction of the irradiance at 550 nm, which is 1 under overcast.
    """

    def __init__(self, sun_direction: np.ndarray, diffuse_fraction: float) -> None:
        self._sun_direction = sun_direction
        self._diffuse_fraction = diffuse_fraction
        leaf = {"n": 1.5, "ant": 1, "cbrown": 0, "cw": 0.012, "cm": 0.006}
        canopy = {
            "lai": 4,
            "lidfa": 55,
            "hspot": 0.15,
            "rsoil": 1,
            "psoil": 0.5,
            "tts": np.degrees(np.arccos(sun_direction[2])),
        }
        self._lookup_table = np.reshape(
            [
                compute_canopy_components(**leaf, **canopy, cab=content, car=1.5 + content / 5, tto=zenith, psi=azimuth)
                for content in _CHLOROPHYLL.tolist()
                for zenith in _ZENITHS.tolist()
                for azimuth in _AZIMUTHS.tolist()
            ],
            (len(_CHLOROPHYLL), len(_ZENITHS), len(_AZIMUTHS), 3, -1),
        )

    def compute_reflectance(
        self, wavelength: float, east: np.ndarray, north: np.ndarray, camera_position: np.ndarray
    ) -> np.ndarray:
        """Compute the apparent reflectance from one viewpoint. The rows cast shadows, but have no parallax.

        Parameters
        ----------
        wavelength : float
            In nm.
        east, north : ndarray
            The ground points in metres, of equal shape.
        camera_position : ndarray of shape (3,)
            East, north and height in metres.

        Returns
        -------
        ndarray
            With the shape of `east`.
        """
        camera_east, camera_north, camera_height = camera_position
        # Horizontal vectors are complex numbers: east + 1j * north.
        to_camera = camera_east - east + 1j * (camera_north - north)
        zenith = np.degrees(np.arctan(np.abs(to_camera) / camera_height))
        azimuth = np.abs(np.angle(to_camera / complex(*self._sun_direction[:2]), deg=True))
        axes = zip(
            (compute_true_chlorophyll(east, north), zenith, azimuth), (_CHLOROPHYLL, _ZENITHS, _AZIMUTHS), strict=True
        )
        table_coordinates = [(values - axis[0]) / (axis[1] - axis[0]) for values, axis in axes]
        table = np.moveaxis(self._lookup_table[..., np.searchsorted(PROSAIL_WAVELENGTHS, wavelength)], -1, 0)
        components = np.array(
            [map_coordinates(component, table_coordinates, order=1, mode="nearest") for component in table]
        )

        row_position = self._compute_row_position(east, north)
        sun_east_slope = self._sun_direction[0] / self._sun_direction[2]
        clump_noise = _sample_noise(1, 0.3, east, north)
        diffuse_fraction = compute_diffuse_fraction(wavelength, self._diffuse_fraction)
        sunlit_ratio = self._compute_sunlit_ratio(to_camera / camera_height)
        direct_light_factor = (
            np.clip(1 + 0.8 * sun_east_slope * row_position + 0.25 * clump_noise, 0.1, None) * sunlit_ratio
        )
        leaves = mix_canopy_components(components, direct_light_factor, diffuse_fraction) * (1 + 0.08 * clump_noise)
        # Soil in a row's shadow is lit by the sky, and by light that the leaves scatter.
        is_sunlit = np.abs(self._compute_row_position(east + ROW_HEIGHT_METRES / 2 * sun_east_slope, north)) > 1
        soil_irradiance = 0.6 * diffuse_fraction + (1 - diffuse_fraction) * np.where(is_sunlit, 1, 0.6 * components[1])
        soil = (
            compute_soil_reflectance(np.array(wavelength))
            * soil_irradiance
            * (1 + 0.1 * _sample_noise(2, 0.4, east, north))
        )
        return np.where(np.abs(row_position) < 1, leaves, soil)

    def _compute_sunlit_ratio(self, view_slope: np.ndarray) -> np.ndarray:
        """Return the sunlit fraction of the visible shoots, relative to nadir: Li and Strahler's, for spheroids."""
        sun = _SHOOT_ELONGATION * complex(*self._sun_direction[:2]) / self._sun_direction[2]
        view = _SHOOT_ELONGATION * view_slope
        sun_cosine = 1 / np.hypot(1, abs(sun))
        return (1 + (1 + (sun * view.conj()).real) * sun_cosine / np.hypot(1, np.abs(view))) / (1 + sun_cosine)

    @staticmethod
    def _compute_row_position(east: np.ndarray, north: np.ndarray) -> np.ndarray:
        """Return the position across the nearest row, from -1 at its irregular west edge to 1 at its east edge."""
        offset = (east + ROW_SPACING_METRES / 2) % ROW_SPACING_METRES - ROW_SPACING_METRES / 2
        return offset / (ROW_WIDTH_METRES / 2 * (1 + 0.1 * _sample_noise(3, 0.8, east, north)))
