"""One spectrometer scan."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_runtime.core.errors import InputError

_SILICON_LIMIT_NM = 1000.0  # the first detector is used up to this wavelength
_JOIN_NM = 10  # the range of each detector from which its level at a join is estimated
# Empirical limits on the joins at which detectors are matched.
_MIN_JOIN_REFLECTANCE = 0.02
_MAX_JOIN_RELATIVE_NOISE = 0.05
_MAX_JOIN_RATIO = 1.5
_MIN_CHANNEL_COUNT = 16  # of a spectrum, and of one detector
_MAX_FINITE_REFLECTANCE = 1e6  # larger magnitudes become NaN
_WHITE_PANEL_TOLERANCE = 0.1


@dataclass(frozen=True)
class Spectrum:
    """Reflectance as a fraction, at rising wavelengths. `processing` names what the vendor's software did to it."""

    wavelengths: np.ndarray
    reflectance: np.ndarray
    processing: str = ""
    caution: str | None = None

    @classmethod
    def from_detectors(
        cls,
        wavelengths: np.ndarray,
        reflectance: np.ndarray,
        join_wavelengths: Sequence[float] = (),
        processing: str = "",
        caution: str | None = None,
    ) -> Spectrum:
        """Join the segments of a scan's detectors, scaling each to be continuous with the previous one.

        Parameters
        ----------
        wavelengths, reflectance : ndarray of shape (channel,)
            The scan, in nm and as fractions. A new detector starts wherever the wavelength does not increase.
        join_wavelengths : sequence of float
            The wavelengths in nm after which a new detector starts. They apply only if `wavelengths` always
            increase.
        processing : str
            What the vendor's software did to the scan.
        caution : str, optional
            A warning for the user. By default, one is set if two detectors cannot be matched.

        Returns
        -------
        Spectrum

        Raises
        ------
        InputError
            If the scan has too few channels or does not span 700 nm.
        """
        if len(wavelengths) < _MIN_CHANNEL_COUNT or not 100 < wavelengths.min() < 700 <= wavelengths.max() < 5000:
            raise InputError("the spectrum does not span 700 nm; the file is truncated or damaged")
        steps_back = np.diff(wavelengths) <= 0
        crossings = [
            (wavelengths[:-1] <= join_nm) & (wavelengths[1:] > join_nm)
            for join_nm in join_wavelengths
            if not steps_back.any()
        ]
        start_indices = np.flatnonzero(np.any([steps_back, *crossings], axis=0)) + 1
        # Row 0 of scan, merged and detector is the wavelength, and row 1 is the reflectance.
        scan = np.array([wavelengths, np.where(np.abs(reflectance) < _MAX_FINITE_REFLECTANCE, reflectance, np.nan)])
        merged, *detectors = np.split(scan, start_indices, axis=1)
        for detector in detectors:
            if detector.shape[1] < _MIN_CHANNEL_COUNT or detector[0, -1] <= merged[0, -1] + _JOIN_NM:
                continue  # spurious rows after the last detector
            midpoint_nm = (merged[0, -1] + detector[0, 0]) / 2
            join_nm = min(merged[0, -1], max(midpoint_nm, _SILICON_LIMIT_NM))
            merged = merged[:, merged[0] <= join_nm]
            detector = detector[:, detector[0] > join_nm]
            level_before = _estimate_join_level(merged, join_nm)
            level_after = _estimate_join_level(detector, join_nm)
            if (
                min(level_before, level_after) > _MIN_JOIN_REFLECTANCE
                and 1 / _MAX_JOIN_RATIO < level_before / level_after < _MAX_JOIN_RATIO
            ):
                detector = detector * [[1], [level_before / level_after]]
            else:
                caution = caution or f"too dark or noisy near {round(join_nm, -2):.0f} nm to match the detectors there"
            merged = np.hstack([merged, detector])
        if merged.shape[1] < _MIN_CHANNEL_COUNT or merged[0, -1] < 700:
            raise InputError("the spectrum does not span 700 nm; the file is truncated or damaged")
        return cls(merged[0], merged[1], processing, caution)

    @property
    def is_white_panel(self) -> bool:
        """Whether the reflectance is close to 1 everywhere from 450 to 900 nm."""
        vnir_reflectance = self.reflectance[(self.wavelengths > 450) & (self.wavelengths < 900)]
        return bool(np.all(np.abs(vnir_reflectance - 1) < _WHITE_PANEL_TOLERANCE))


def _estimate_join_level(detector: np.ndarray, join_nm: float) -> float:
    """Return the reflectance of `detector` at `join_nm` from a linear fit, or 0 if the nearest values are too noisy."""
    distances = np.abs(detector[0] - join_nm)
    nearest = detector[:, (distances <= max(_JOIN_NM, *np.sort(distances)[:3], 0)) & np.isfinite(detector[1])]
    if nearest.shape[1] < 3:
        return 0.0
    coefficients = np.polyfit(nearest[0] - join_nm, nearest[1], 1)
    _, intercept = coefficients
    residual_sd = np.std(nearest[1] - np.polyval(coefficients, nearest[0] - join_nm))
    return float(intercept) if residual_sd < _MAX_JOIN_RELATIVE_NOISE * intercept else 0.0
