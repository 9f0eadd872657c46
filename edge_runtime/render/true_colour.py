"""Converts reflectance to a natural-looking colour image. Channels are blue, green, red, as in OpenCV."""

from dataclasses import dataclass

import cv2
import numpy as np

from edge_runtime.core.bands import BAND_RANGES_NM
from edge_runtime.core.scene import Scene

_CHANNEL_WAVELENGTHS = {"blue": 460.0, "green": 550.0, "red": 640.0}
_MIN_REFLECTANCE = np.float32(1e-4)
# Blue over red on foliage, as a power of red over green.
_FOLIAGE_BLUE_EXPONENT = np.float32(0.4)
_WHITE_PERCENTILE = 99.5
# Limits the white level to a multiple of the upper quartile, so that a bright road or roof does not darken the crop.
_MAX_WHITE_TO_QUARTILE = 4.0
_MIN_WHITE_TO_MEDIAN = 2.5  # so that a scene with little contrast is not overexposed
_EXPOSURE_SAMPLE_COUNT = 50_000
_GAMMA = 1.8  # lower than a display's 2.2, which adds contrast
_NO_DATA_LEVEL = 255


@dataclass(frozen=True)
class ColourBands:
    """The bands of a scene that its colour image shows.

    Attributes
    ----------
    indices : tuple of int
        The indices of the blue, green and red bands; of green and red if there is no blue; or of one band otherwise.
    description : str
        The caption, which says whether the image is in true colour.
    """

    indices: tuple[int, ...]
    description: str

    def compose_channels(self, planes: np.ndarray) -> np.ndarray:
        """Return linear (row, column, channel) from the reflectance (band, row, column) of the bands `indices`."""
        if len(planes) == 1:
            return cv2.merge([planes[0]] * 3)
        if len(planes) == 2:
            return cv2.merge([synthesise_blue(*planes), *planes])
        return cv2.merge(list(planes))


def select_colour_bands(scene: Scene) -> ColourBands:
    """Return the valid bands of `scene` that come nearest to true colour."""
    blue, green, red = (_find_channel_band(scene, name) for name in _CHANNEL_WAVELENGTHS)
    if green is None or red is None:
        green_wavelength = _CHANNEL_WAVELENGTHS["green"]
        index = min(
            scene.valid_band_indices, key=lambda band: abs(scene.bands[band].centre - green_wavelength), default=0
        )
        return ColourBands((index,), f"not true colour: {scene.bands[index]} in grey")
    if blue is None:
        return ColourBands((green, red), "not true colour: blue is estimated from green and red")
    return ColourBands((blue, green, red), "true colour")


def _find_channel_band(scene: Scene, name: str) -> int | None:
    min_nm, max_nm = BAND_RANGES_NM[name]
    candidates = [band for band in scene.valid_band_indices if min_nm <= scene.bands[band].centre <= max_nm]
    return min(candidates, key=lambda band: abs(scene.bands[band].centre - _CHANNEL_WAVELENGTHS[name]), default=None)


def synthesise_blue(green: np.ndarray, red: np.ndarray) -> np.ndarray:
    """Estimate blue reflectance, for display only.

    Parameters
    ----------
    green, red : ndarray
        Reflectance, of one shape.

    Returns
    -------
    ndarray
        Where red exceeds green, as on soil, the slope continues: ``green**2 / red``. Elsewhere chlorophyll absorbs
        blue as it does red: ``red * (red / green)**0.4``. Grey stays grey.
    """
    green = np.maximum(green, _MIN_REFLECTANCE)
    red = np.maximum(red, _MIN_REFLECTANCE)
    ratio = red / green
    return np.asarray(np.minimum(green / ratio, red * ratio**_FOLIAGE_BLUE_EXPONENT))


def encode_for_display(channels: np.ndarray, white_level: float | None = None) -> np.ndarray:
    """Apply one exposure and gamma to all channels, which keeps the hues.

    Parameters
    ----------
    channels : ndarray of float16
        Linear (row, column, channel).
    white_level : float, optional
        The reflectance that is shown as white. By default, `compute_white_level` of `channels`.

    Returns
    -------
    ndarray of uint8
        The image. NaN, which marks no-data and saturation, is white.
    """
    white_level = white_level or compute_white_level(channels)
    all_float16_values = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        levels = 255 * np.clip(all_float16_values.astype(np.float32) / white_level, 0, 1) ** (1 / _GAMMA)
        lookup_table = np.nan_to_num(np.rint(levels), nan=_NO_DATA_LEVEL).astype(np.uint8)
    return cv2.LUT(channels.view(np.uint16), lookup_table)


def compute_white_level(channels: np.ndarray) -> float:
    """Return the reflectance that a well-exposed image of the linear `channels` shows as white."""
    pixels = channels.reshape(-1, 3)
    step = (len(pixels) // _EXPOSURE_SAMPLE_COUNT) | 1
    brightness = pixels[::step].astype(np.float32).max(axis=1)
    brightness = brightness[np.isfinite(brightness)]
    if not brightness.size:
        return 1.0
    median, upper_quartile, highlight = np.percentile(brightness, [50, 75, _WHITE_PERCENTILE])
    # The bound from below keeps a few leaves on a black stage from being overexposed.
    white_level = np.clip(_MAX_WHITE_TO_QUARTILE * upper_quartile, highlight / 2, max(highlight, 0))
    return float(max(white_level, _MIN_WHITE_TO_MEDIAN * median, _MIN_REFLECTANCE))
