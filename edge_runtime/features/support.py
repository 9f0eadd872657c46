"""The support: the window over which plant pixels are averaged before prediction.

Models are trained on means over a plot or a leaf patch, so their inputs must be means too.
"""

import re
from typing import Literal

from pydantic import NonNegativeFloat

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel

DEFAULT_METRES = 0.25
DEFAULT_PIXELS = 5
MAX_PIXELS = 301
_MAX_DEFAULT_PIXELS = 51  # bounds the default support in images with very small pixels
_UNITS_PER_METRE = {"m": 1, "cm": 100, "mm": 1000}


class Support(StrictModel):
    """The side of the square over which pixels are averaged."""

    size: NonNegativeFloat
    unit: Literal["m", "px"]

    @classmethod
    def from_text(cls, text: str) -> Support:
        """Parse a size such as ``0.5m``, ``30cm``, ``4mm``, ``7px`` or ``0``. Raise InputError for any other `text`."""
        match = re.fullmatch(r"(?P<size>\d{0,6}[.,]?\d{1,9}) ?(?P<unit>m|cm|mm|px|)", text.strip().lower())
        size = float(match["size"].replace(",", ".")) if match else 0.0
        if not match or (size and not match["unit"]):
            raise InputError(f"the support {text!r} needs a unit, as in 0.5m, 30cm or 7px; 0 gives raw pixels")
        if match["unit"] in ("px", ""):
            return cls(size=size, unit="px")
        return cls(size=size / _UNITS_PER_METRE[match["unit"]], unit="m")

    def __str__(self) -> str:
        return f"{self.size:g} {self.unit}"


def compute_support_radius(support: Support | None, pixel_size: float | None) -> int:
    """Return the number of pixels on each side of the centre of the support window.

    Parameters
    ----------
    support : Support or None
        None selects `DEFAULT_METRES`.
    pixel_size : float or None
        In metres. Without it, a support in metres is replaced by `DEFAULT_PIXELS`.

    Returns
    -------
    int
        The radius; 0 for single pixels.

    Raises
    ------
    InputError
        If the window is wider than `MAX_PIXELS`.
    """
    if support and (support.unit == "px" or support.size == 0):
        size_pixels = support.size
    elif pixel_size:
        size_pixels = support.size / pixel_size if support else min(DEFAULT_METRES / pixel_size, _MAX_DEFAULT_PIXELS)
    else:
        size_pixels = DEFAULT_PIXELS
    if size_pixels > MAX_PIXELS:
        raise InputError(
            f"a support of {size_pixels:.0f} pixels is over the limit of {MAX_PIXELS}; give a smaller --support"
        )
    return int(size_pixels // 2)
