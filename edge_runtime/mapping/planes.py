"""The four bands of a map.

A flagged pixel is outside the model's training data, in one of two ways. If its estimate is under the summary's
`paler_than`, it is *paler* than the readings: a finding, whose estimate is a rank between 0 and that bound. Otherwise
it is *unlike* any plant that the model knows, and its estimate is not evidence.
"""

from typing import Any

import numpy as np

from edge_runtime.core.jit import compile_kernel

PLANE_COUNT = 4
ESTIMATE, UNCERTAINTY, FLAGS, COVER = range(PLANE_COUNT)
MIN_WEIGHT = 1e-4  # of a pixel with an estimate, since quantisation may have rounded its cover to zero
# A paler pixel's flag in a mean: non-zero, but too small to offset the 1 of an out-of-domain pixel.
_ENCODED_PALER_FLAG = np.float32(-(2.0**-20))


def get_plane_labels(target: str, unit: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the descriptions and the units of the four planes."""
    return (target, "uncertainty", "flags", "cover"), (unit, unit, "", "")


def encode_flags(planes: np.ndarray, paler_bound: float) -> np.ndarray:
    """Return a copy of `planes` in a form that can be averaged.

    A plain mean of paler and healthy pixels could be flagged and yet above `paler_bound`, and so read as out of domain.
    """
    encoded = planes.copy()
    _encode_paler_flags(encoded[ESTIMATE].ravel(), encoded[FLAGS].ravel(), planes.dtype.type(paler_bound))
    return encoded


def decode_flags(means: np.ndarray, paler_bound: float) -> np.ndarray:
    """Return a copy of `means`, which are averages of `encode_flags`, with the flags as fractions again.

    A mean under `paler_bound` is paler if any of its pixels was flagged. Any other mean has its fraction of
    out-of-domain pixels.
    """
    decoded = means.copy()
    _decode_paler_flags(decoded[ESTIMATE].ravel(), decoded[FLAGS].ravel(), means.dtype.type(paler_bound))
    return decoded


@compile_kernel
def _encode_paler_flags(estimates: np.ndarray, flags: np.ndarray, paler_bound: np.floating) -> None:
    for i in range(len(flags)):
        flag = flags[i]
        flags[i] = _ENCODED_PALER_FLAG if (estimates[i] < paler_bound) & (flag > 0) else flag


@compile_kernel
def _decode_paler_flags(estimates: np.ndarray, flags: np.ndarray, paler_bound: np.floating) -> None:
    for i in range(len(flags)):
        flag = flags[i]
        fraction = np.float32(0) if flag < 0 else flag
        flags[i] = np.float32(1) if (estimates[i] < paler_bound) & (flag != 0) else fraction


def compute_paler_mask(estimates: np.ndarray, flags: np.ndarray, paler_bound: float) -> np.ndarray:
    """Return whether each pixel or row is paler than the model's readings."""
    return np.asarray((estimates < paler_bound) & (flags > 0))


def round_flags(planes: np.ndarray) -> np.ndarray:
    """Round the averaged flags of `planes` in place: a pixel is flagged if at least half of its plants were."""
    planes[FLAGS] = np.floor(planes[FLAGS] + 0.5)
    return planes


def is_paler_mean(mean: Any, paler_fraction: Any, paler_than: float) -> Any:
    """Return whether a mean over plants is shown as "under `paler_than`": it is, and paler plants contribute to it."""
    return (mean < paler_than) & (paler_fraction > 0)
