"""Parses the scaling of a cube's stored values. Each scaling entry of a header is applied, or rejected by name."""

from typing import NamedTuple

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.io.raster.envi_header import EnviHeader

_FACTOR_KEY = "reflectance scale factor"
_MIN_FACTOR = 1e-9
_MAX_FACTOR = 1e12


class Scaling(NamedTuple):
    """The terms of ``reflectance = raw * gain + offset``. Each has one value, or one for each band."""

    gain: np.ndarray
    offset: np.ndarray

    @classmethod
    def from_full_scale(cls, full_scale: float) -> Scaling:
        """Return the scaling under which the stored value `full_scale` is a reflectance of 1."""
        return cls(np.array([1 / full_scale]), np.zeros(1))


def parse_header_scaling(header: EnviHeader) -> Scaling | None:
    """Return the scaling that `header` states, or None.

    Raises InputError if its entries are out of range, conflict with each other, or give radiance.
    """
    factor = header.parse_float(_FACTOR_KEY)
    if factor in (0, 1):  # 0 means that there is no factor
        factor = None
    if factor is not None and not _MIN_FACTOR < factor < _MAX_FACTOR:
        raise InputError(f"the header's {_FACTOR_KEY!r} is {factor:g}; give --scale with the stored value that means 1")
    reflectance_terms = header.parse_linear_scaling("data reflectance")
    data_terms = header.parse_linear_scaling("data")
    if factor and (reflectance_terms or data_terms):
        entry = "data reflectance" if reflectance_terms else "data"
        raise InputError(
            f"the header has both {_FACTOR_KEY!r} and '{entry} gain values' or offsets; "
            "remove the one that does not hold"
        )
    # GDAL writes one scale for all bands here. Gains that differ by band are a sensor's, and give radiance.
    if data_terms and not reflectance_terms and np.ptp(data_terms[0]):
        raise InputError("the header's 'data gain values' give radiance; give its references with --white and --dark")
    if terms := reflectance_terms or data_terms:
        return Scaling(*terms)
    return Scaling.from_full_scale(factor) if factor else None


def find_scaling_mismatch(scan_header: EnviHeader, reference_header: EnviHeader) -> str | None:
    """Return the name of a scaling entry that differs between the headers, or None. An equal scaling cancels."""
    if len({header.parse_float(_FACTOR_KEY) or 1 for header in (scan_header, reference_header)}) > 1:
        return _FACTOR_KEY
    for prefix in ("data", "data reflectance"):
        scan_terms, reference_terms = (
            header.parse_linear_scaling(prefix) or (np.ones(1), np.zeros(1))
            for header in (scan_header, reference_header)
        )
        if not all(
            np.allclose(scan_term, reference_term)
            for scan_term, reference_term in zip(scan_terms, reference_terms, strict=True)
        ):
            return f"{prefix} gain values"
    return None
