"""Approximate leaf and soil spectra, for demos and tests."""

from pathlib import Path

import numpy as np
from scipy.interpolate import RegularGridInterpolator

SPAD_RANGE = (15.0, 60.0)
# `make models` writes it: a row for each wavelength, and a column for each SPAD.
PROSPECT_TABLE_PATH = Path(__file__).with_name("prospect-leaves.csv")
PROSPECT_GRID = np.arange(400, 1001, 5), np.arange(10, 71, 10)


def _compute_gaussian(wavelengths: np.ndarray, centre: float, width: float) -> np.ndarray:
    return np.exp(-0.5 * ((wavelengths - centre) / width) ** 2)


def compute_leaf_reflectance(
    wavelengths: np.ndarray, spad: np.ndarray, anthocyanin: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return approximate leaf reflectance of shape (band, ...), for `wavelengths` in nm and `spad` of any shape.

    An `anthocyanin` of 0.1 is a faint reddening.
    """
    nm = np.reshape(wavelengths, (-1, *[1] * np.ndim(spad)))
    chlorophyll = (
        0.3 * _compute_gaussian(nm, 440, 38)
        + 0.2 * _compute_gaussian(nm, 672, 17)
        + 0.06 * _compute_gaussian(nm, 640, 50)
        + 0.012 * _compute_gaussian(nm, 560, 70)
    )
    absorption = (
        0.3
        + 0.4 * _compute_gaussian(nm, 470, 35)
        + chlorophyll * spad * 1.6
        + 8 * anthocyanin * _compute_gaussian(nm, 540, 28)
    )
    return 0.03 + 0.6 / (1 + absorption) ** 1.1


def interpolate_prospect_reflectance(wavelengths: np.ndarray, spad: np.ndarray) -> np.ndarray:
    """Return leaf reflectance as `compute_leaf_reflectance` does, but from a table of PROSPECT-D's spectra."""
    interpolator = RegularGridInterpolator(
        PROSPECT_GRID,
        np.loadtxt(PROSPECT_TABLE_PATH, delimiter=","),
        method="linear",
        bounds_error=False,
        fill_value=None,
    )
    return np.asarray(interpolator((np.reshape(wavelengths, (-1, *[1] * np.ndim(spad))), spad)))


def compute_soil_reflectance(wavelengths: np.ndarray) -> np.ndarray:
    """Return the approximate reflectance of bare soil at `wavelengths` in nm."""
    return np.interp(wavelengths, [400, 550, 670, 1000], [0.06, 0.13, 0.19, 0.3])
