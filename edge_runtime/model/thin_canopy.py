"""Detection of canopy that is too thin for a ranking to follow chlorophyll.

``python -m benchmarks thin_canopy`` measures its accuracy.
"""

import math
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.jit import compile_kernel
from edge_runtime.features.mask import PaleFoliageLimits
from edge_runtime.model.evidence import Evidence

# Under this NDVI of the plant pixels, a ranking follows leaf area more than chlorophyll. See docs/accuracy.md.
THIN_NDVI = 0.7
THIN_TARGET = "relative vigour"  # the name of a ranking that is mostly of thin canopy
# Chlorosis lowers NDVI too, but it raises green over red, and soil lowers it. In PROSAIL, a canopy of 10 µg/cm² has
# over 2 from a leaf area index of 1.5, and one of 40 µg/cm² has under 1.45 up to a leaf area index of 1.
MAX_GREEN_TO_RED = 1.5
# Where ground shows within the support, the mask has kept only the greenest pixels of a thin canopy, so both limits
# rise linearly to these with the fraction of ground. They were chosen on one real flight; see docs/accuracy.md.
_SPARSE_GROUND_FRACTION = 0.4
SPARSE_CANOPY_NDVI = 0.78
_SPARSE_GREEN_TO_RED = 1.8
GROUND_CODE = 255  # of a support that is all ground
# Chlorosis also lowers log(NIR / red edge) / log(NIR / red), and soil raises it. By the red edge's centre in nm, these
# are about that quotient for a closed PROSAIL canopy of 30 µg/cm².
_MIN_INDEX_QUOTIENTS = {705.0: 0.45, 717.0: 0.24, 730.0: 0.11, 740.0: 0.05}


class SampleContext(NamedTuple):
    """The surroundings of each sample in an image."""

    in_thin_stand: np.ndarray  # bool; no other sample is found thin
    ground_codes: np.ndarray  # uint8: the fraction of the support that is ground, times GROUND_CODE
    pale_limits: PaleFoliageLimits | None = None  # of the scene's plant mask

    def compute_chlorosis_mask(self, evidence: Evidence) -> np.ndarray:
        """Return which samples are chlorotic foliage by the plant mask's own limits."""
        if not self.pale_limits or evidence.green is None or evidence.red is None or evidence.nir is None:
            return np.zeros(len(self.in_thin_stand), bool)
        return self.pale_limits.compute_pale_mask(evidence.green, evidence.red, evidence.nir)


def find_thin_canopy(evidence: Evidence, rededge_band: Band | None, context: SampleContext | None) -> np.ndarray | None:
    """Return whether each sample has an NDVI under `THIN_NDVI` that chlorosis does not explain.

    Parameters
    ----------
    evidence : Evidence
        The mean reflectance of the plant pixels around each sample.
    rededge_band : Band or None
        The band of `evidence.rededge`.
    context : SampleContext or None
        None for rows of a table, and for an image with no plant mask.

    Returns
    -------
    ndarray of bool, or None
        None if `evidence` lacks red or NIR, or if no sample is in a thin stand.
    """
    if evidence.red is None or evidence.nir is None or (context and not context.in_thin_stand.any()):
        return None
    centre = rededge_band.centre if rededge_band else 0.0
    min_quotient = float(np.interp(centre, list(_MIN_INDEX_QUOTIENTS), list(_MIN_INDEX_QUOTIENTS.values())))
    green, rededge = (np.empty(0, np.float32) if band is None else band for band in (evidence.green, evidence.rededge))
    is_thin = np.empty(len(evidence.red), bool)
    ground_codes = context.ground_codes if context else np.zeros(len(is_thin), np.uint8)
    _find_thin_samples(green, evidence.red, rededge, evidence.nir, ground_codes, min_quotient, is_thin)
    return is_thin & context.in_thin_stand if context else is_thin


@compile_kernel
def _find_thin_samples(
    green: np.ndarray,
    red: np.ndarray,
    rededge: np.ndarray,
    nir: np.ndarray,
    ground_codes: np.ndarray,
    min_quotient: float,
    is_thin: np.ndarray,
) -> None:
    """Fill `is_thin`. A missing `green` or `rededge` band is an empty array, which skips its test."""
    f32 = np.float32
    sparse_code = np.uint8(_SPARSE_GROUND_FRACTION * GROUND_CODE)
    ndvi_slope = f32((SPARSE_CANOPY_NDVI - THIN_NDVI) / sparse_code)
    hue_slope = f32((_SPARSE_GREEN_TO_RED - MAX_GREEN_TO_RED) / sparse_code)
    for i in range(len(is_thin)):
        max_ndvi = f32(THIN_NDVI) + ndvi_slope * f32(min(ground_codes[i], sparse_code))
        is_thin[i] = nir[i] - red[i] < max_ndvi * (nir[i] + red[i])
    for i in range(len(green)):
        max_hue = f32(MAX_GREEN_TO_RED) + hue_slope * f32(min(ground_codes[i], sparse_code))
        is_thin[i] &= green[i] < max_hue * red[i]
    for i in range(len(rededge)):
        if is_thin[i] and rededge[i] > 0 and nir[i] > 0:
            is_thin[i] = math.log(nir[i] / rededge[i]) >= np.float32(min_quotient) * math.log(nir[i] / red[i])
