"""Converts the mean reflectance of samples to fractions, for a table's columns and for an array alike."""

from collections.abc import Sequence

import numpy as np

from edge_runtime.core.bands import Band, is_spectrum
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.sensors.radiometry.plausibility import MAX_REFLECTANCE, MIN_REFLECTANCE, describe_scale_error

# These thresholds are empirical.
_MAX_CAMERA_BAND_COUNT = 15  # the levels of more bands may span a wider ratio than `_MAX_BAND_LEVEL_RATIO`
_MAX_BAND_LEVEL_RATIO = 75  # between the medians of two bands that are on the same scale
_MAX_PERCENT_ROW_FRACTION = 0.02  # of the rows of a table of fractions that may exceed MAX_REFLECTANCE
_PERCENT_SCALE = 100.0

_READ_AS_PERCENT = DiagnosticType("read-as-percent", Severity.NOTE, "reflectance was read as percent")


def convert_to_fractions(
    values: np.ndarray, bands: Sequence[Band], scale: float | None
) -> tuple[np.ndarray, list[Diagnostic]]:
    """Return the reflectance of samples as fractions, and any diagnostic of their scale.

    Parameters
    ----------
    values : ndarray of shape (band, sample)
        Reflectance, with NaN where it is missing.
    bands : sequence of Band
        One for each row of `values`.
    scale : float or None
        The value that means a reflectance of 1. With None, fractions and percent are detected.

    Returns
    -------
    reflectance : ndarray of float32, shape (band, sample)
        NaN where a value is missing or implausible.
    diagnostics : list of Diagnostic
        States that percent was detected, if it was.

    Raises
    ------
    InputError
        If the scale cannot be determined, or `scale` is implausible.
    """
    # A mean of zero is a no-data marker. Only the noisy ends of a spectrum can be that low.
    is_missing = ~values.any(axis=0) if is_spectrum(bands) else values <= 0
    values = np.where(is_missing, np.nan, values)
    divisor = scale or detect_scale(values)
    if scale and (message := describe_scale_error(np.nan_to_num(values) / scale, scale, has_unscaled_integers=False)):
        raise InputError(message)
    is_plausible = (values > MIN_REFLECTANCE * divisor) & (values <= MAX_REFLECTANCE * divisor)
    reflectance = (np.where(is_plausible, values, np.nan) / divisor).astype(np.float32)
    return reflectance, [_READ_AS_PERCENT()] if not scale and divisor == _PERCENT_SCALE else []


def detect_scale(reflectance: np.ndarray) -> float:
    """Return 1 if `reflectance` is in fractions and 100 if in percent. Raise InputError for any other scale."""
    brightest = np.sort(np.nan_to_num(reflectance), axis=0)[-1 - len(reflectance) // 10]
    brightest = brightest[brightest > 0]
    if not len(brightest):
        raise InputError("the band columns are empty")
    is_percent = brightest > MAX_REFLECTANCE
    if np.median(brightest) > _PERCENT_SCALE:
        raise InputError(
            f"the bands reach {brightest.max():.0f}, so they are raw counts or reflectance of unknown scale; "
            "calibrate counts first, or give --scale with the value that means a reflectance of 1"
        )
    levels = np.array([np.median(band[np.isfinite(band)]) for band in reflectance if np.isfinite(band).any()])
    has_mixed_columns = (
        len(levels) <= _MAX_CAMERA_BAND_COUNT
        and levels.max() > MAX_REFLECTANCE
        and levels.min() < levels.max() / _MAX_BAND_LEVEL_RATIO
    )
    has_mixed_rows = is_percent.any() and not is_percent.all() and is_percent.mean() > _MAX_PERCENT_ROW_FRACTION
    if has_mixed_columns or has_mixed_rows:
        raise InputError("some reflectances are fractions and some are percent; give them all one way")
    return 1.0 if is_percent.mean() < 0.5 else _PERCENT_SCALE
