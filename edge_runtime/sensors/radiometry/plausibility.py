"""Checks whether values that are declared to be reflectance are plausible."""

from collections.abc import Sequence

import numpy as np

from edge_runtime.core.bands import Band, find_band
from edge_runtime.core.errors import BandError

# The range of a valid pixel. Values outside it have no data.
MIN_REFLECTANCE = -0.5
MAX_REFLECTANCE = 2.0
_MIN_SCENE_REFLECTANCE = 0.03  # the 95th percentile of the brightest band
_MIN_CANOPY_NIR = 0.2  # the 99th percentile of NIR
_MIN_PLANT_NIR_TO_RED = 4  # an NDVI of 0.6
_MIN_PLANT_PIXELS = 50
_MIN_PLANT_FRACTION = 0.01  # of the sampled pixels
_MAX_REDEDGE_TO_NIR = 1.1  # of the plants' medians; above it, the two bands are swapped


def describe_scale_error(pixels: np.ndarray, scale: float | None, has_unscaled_integers: bool) -> str | None:
    """Return the reason why the sample `pixels` (band, pixel) is not reflectance, or None if it is plausible."""
    peak_value = float(np.percentile(pixels, 95, axis=1).max()) if pixels.size else 0.5
    if has_unscaled_integers or (peak_value > MAX_REFLECTANCE and not scale):
        return (
            f"the values reach {peak_value:.0f}, so they are raw counts or reflectance of unknown scale; "
            "calibrate counts first, or give --scale with the value that means a reflectance of 1 "
            "(32768 for Metashape, 100 for percent)"
        )
    if not _MIN_SCENE_REFLECTANCE <= peak_value <= MAX_REFLECTANCE:
        remedy = f"check --scale {scale:g}, the stored value that means 1" if scale else "calibrate it against a panel"
        return (
            f"the brightest band comes to a reflectance of {peak_value:.2g}, which no scene with plants has; {remedy}"
        )
    return None


def detect_low_canopy_nir(bands: Sequence[Band], pixels: np.ndarray) -> float | None:
    """Return the 95th percentile of the plants' NIR if it is too low to be reflectance, or None.

    Only the ratios between the bands of such an image are calibrated. `pixels` is a sample (band, pixel).
    """
    band_indices = [find_band(bands, name) for name in ("red", "nir")]
    if None in band_indices or len(pixels) != len(bands):
        return None
    red, nir = (pixels[index] for index in band_indices)
    is_plant = (red > 0) & (nir > _MIN_PLANT_NIR_TO_RED * red)
    # If other pixels are much brighter in NIR, these are plants in shade, or noise on water.
    if (
        is_plant.sum() < max(_MIN_PLANT_PIXELS, _MIN_PLANT_FRACTION * len(nir))
        or np.percentile(nir, 99) > _MIN_CANOPY_NIR
    ):
        return None
    return float(np.percentile(nir[is_plant], 95)) if np.median(nir[is_plant]) >= np.median(nir) / 2 else None


def check_band_order(bands: Sequence[Band], pixels: np.ndarray) -> None:
    """Raise BandError if the plants in the sample `pixels` (band, pixel) are brighter in the red edge than in NIR.

    Stitchers differ in which of the two comes first, and the plant mask does not reveal a swap.
    """
    band_indices = [find_band(bands, name) for name in ("red", "rededge", "nir")]
    if None in band_indices or len(pixels) != len(bands):
        return
    red, rededge, nir = (pixels[index] for index in band_indices)
    is_plant = np.maximum(nir, rededge) > _MIN_PLANT_NIR_TO_RED * np.maximum(red, 1e-6)
    if is_plant.sum() >= _MIN_PLANT_PIXELS and np.median(rededge[is_plant]) > _MAX_REDEDGE_TO_NIR * np.median(
        nir[is_plant]
    ):
        raise BandError(
            "plants are brighter in rededge than in nir, which they never are; swap the two in --bands"
        ).with_options("bands")
