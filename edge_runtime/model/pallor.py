"""Separation of flagged samples into those paler than a model's readings and those that are out of its domain.

A model cannot judge that itself: far from its data, a forest saturates and a Gaussian process returns to its mean.
The evidence is the absorption index ``log(NIR / red edge)``. Like the meter's reading it is the logarithm of a ratio,
is about proportional to SPAD, and is 0 for white tissue. See docs/methods.md.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.jit import compile_kernel
from edge_runtime.model.card import Card
from edge_runtime.model.domain import LIMIT_MEAN_FRACTION, LIMIT_RANGE_FRACTION, Ellipsoid, PallorScale
from edge_runtime.model.evidence import Evidence, list_reflectance_bands, select_index_bands
from edge_runtime.model.model import METER_RANGE
from edge_runtime.model.traits import detect_trait

# Flagged estimates stay this fraction away from the bound, so that the rounding of a tile cannot move them across it.
_BOUND_MARGIN = 0.02
_FORMAT_1_BOUND_MARGIN = 0.005  # still over half a tile's step of 0.1 SPAD
MIN_BOUND_FRACTION = 0.1  # of the typical reading, so that a range of ranks is left above 0
# The starters' bounds, and the middle of their simulated rows, in µg/cm². A canopy's index also varies with leaf area.
_STARTER_BOUNDS = {"leaves": 10.0, "canopy": 20.0}
_STARTER_TYPICAL_VALUE = 40.0
_PALEST_SDS = 1.7  # the expected distance of the least of 15 normal readings from their mean
_ELLIPSOID_SDS = 3.0  # about the radius that contains 96 % of normal rows in three to five dimensions
# log(R800 / R720) for each SPAD unit or µg/cm² of a PROSPECT-D leaf. A canopy's is larger, so it errs towards "unlike".
_LEAF_INDEX_PER_UNIT = 0.01
_MIN_FLOOR_FRACTION = 0.02  # of the physical estimate, so that ranks differ where a model's own estimate is negative
# An estimate among the readings contradicts an index under this fraction of the palest training rows'.
_CONTRADICTING_INDEX_FRACTION = 0.7
_MAX_YELLOW_BOUND_RATIO = 1.3  # of a flagged, yellow sample's estimate to the bound; chosen on the real orchard
_MIN_GREEN_LEAF_NDVI = 0.5  # PROSPECT-D leaves fall under it only below about 5 µg/cm²


def is_chlorophyll(target: str, unit: str) -> bool:
    """Return whether a model's target is chlorophyll, the only trait for which "paler" is defined."""
    return detect_trait(f"{target} {unit}") == "chlorophyll"


def round_bound(value: float) -> float:
    """Return `value` with the three significant digits that are shown."""
    return float(f"{value:.3g}")


def derive_pallor_scale(card: Card, typical_value: float, input_bands: Sequence[Band]) -> PallorScale | None:
    """Return the card's scale, or derive one from the domain of a card that stores none.

    Parameters
    ----------
    card : Card
        The model's card.
    typical_value : float
        From `Model.typical_value`.
    input_bands : sequence of Band
        The bands of the scene or table, which serve if the model's own include no chlorophyll index.

    Returns
    -------
    PallorScale or None
        None if the target is not chlorophyll, or if `typical_value` is in SPAD and is no possible reading.
    """
    if not is_chlorophyll(card.target, card.unit):
        return None
    if card.domain.pallor:
        return card.domain.pallor
    if card.unit.upper() == "SPAD" and typical_value > METER_RANGE[1]:
        return None
    bound, typical_value = _derive_values(card, typical_value)
    model_bands = list_reflectance_bands(card.inputs)
    ellipsoid = card.leverage or card.domain.ellipsoid
    if ellipsoid:
        channel_indices = {
            band: ellipsoid.channels.index(str(channel))
            for channel, band in model_bands.items()
            if str(channel) in ellipsoid.channels
        }
        if bands := select_index_bands(list(channel_indices)):
            index, radius = _measure_index(ellipsoid, *(channel_indices[band] for band in bands))
            radius_sds = math.sqrt(card.adaptations[-1].rows) if card.leverage and card.adaptations else _ELLIPSOID_SDS
            if index > 0:
                palest_index = max(index * bound / typical_value, index - _PALEST_SDS * radius / radius_sds)
                return PallorScale(bands=bands, indices=(palest_index, index), values=(bound, typical_value))
    bands = select_index_bands(list(model_bands.values()), input_bands)
    indices = _LEAF_INDEX_PER_UNIT * _STARTER_TYPICAL_VALUE * bound / typical_value, math.inf
    return PallorScale.model_construct(bands=bands, indices=indices, values=(bound, typical_value))


def _derive_values(card: Card, typical_value: float) -> tuple[float, float]:
    """Return the palest and the typical reading of a card that does not store them."""
    if card.provenance.starter and not card.adaptations:
        return _STARTER_BOUNDS[card.subject or "leaves"], _STARTER_TYPICAL_VALUE
    if card.domain.estimates:  # undo the margin that the trainer added to the range of the readings
        low, high = card.domain.estimates
        range_margin = (high - low) * LIMIT_RANGE_FRACTION / (1 + 2 * LIMIT_RANGE_FRACTION)
        palest = low + max(range_margin, LIMIT_MEAN_FRACTION * typical_value)
    elif card.interval and len(card.interval.estimates) > 1 and not card.adaptations:
        palest = card.interval.estimates[0]  # a study's lowest quantile of its held-out estimates
    else:
        palest = typical_value - _PALEST_SDS * card.estimate.rmse * card.estimate.rpd
    palest = max(palest, MIN_BOUND_FRACTION * typical_value)
    palest = min(palest, (1 - _BOUND_MARGIN) * typical_value)
    return round_bound(palest), typical_value


def _measure_index(ellipsoid: Ellipsoid, absorbing: int, reference: int) -> tuple[float, float]:
    """Return the index of two channels at the ellipsoid's centre, and how far it ranges within the ellipsoid."""
    centre = np.array(ellipsoid.centre)
    if min(centre[absorbing], centre[reference]) <= 0:
        return 0.0, 0.0
    gradient = np.zeros(len(centre))
    gradient[absorbing] = -1 / centre[absorbing]
    gradient[reference] = 1 / centre[reference]
    radius = np.linalg.norm(gradient @ np.linalg.pinv(np.array(ellipsoid.whitening)))
    return math.log(centre[reference] / centre[absorbing]), float(radius)


class _RankLimits(NamedTuple):
    """The parameters of `_rank_samples`, in the order in which it unpacks them. NaN disables a test."""

    ceiling_gain: float  # a paler sample reads at most bound * ceiling_gain * index / palest_index
    max_ceiling: float  # as a fraction of bound
    palest_index: float
    typical_index: float
    bound: float
    typical_value: float
    floor_fraction: float  # of the ceiling
    contradicting_ratio: float  # reference / absorbing, under which an unflagged estimate over bound is flagged
    dead_ratio: float  # NIR / red, under which tissue is dead
    green_ratio: float  # NIR / red, under which tissue is not green


class PallorTest:
    """Gives paler samples a rank under the bound, and keeps the estimates of other flagged samples above it.

    Parameters
    ----------
    card : Card
        The model's card.
    scale : PallorScale
        From `derive_pallor_scale`.
    divisor : float or None
        What a ranking's estimates were divided by, or None if they have the card's unit.
    is_leaves : bool
        Whether the samples are single leaves, so that a low NDVI cannot be soil.
    min_ndvi : float or None
        A sample under this NDVI is dead tissue. None if no mask has separated plants from the ground.

    Attributes
    ----------
    bound : float
        The lowest estimate that the training readings support, in the unit of the estimates.
    """

    def __init__(
        self, card: Card, scale: PallorScale, divisor: float | None, *, is_leaves: bool, min_ndvi: float | None
    ) -> None:
        palest, typical_value = scale.values
        self.bound = round_bound(palest / (divisor or 1))
        # Unflagged estimates reach down to the domain's limit, and a paler sample must not read higher than those.
        lowest_unflagged = card.domain.estimates[0] if card.domain.estimates else 0.0
        floor_fraction = min(max(lowest_unflagged / palest, _MIN_FLOOR_FRACTION), 1.0)
        green_ndvi = _MIN_GREEN_LEAF_NDVI if is_leaves and min_ndvi is not None else min_ndvi
        # Maps of a format 1 model must not change between releases, so only a contradicting index lowers an estimate.
        is_format_1 = card.format == 1
        # A scatter-corrected model expects spectra with an offset, which lowers the index of a healthy leaf.
        palest_index, typical_index = scale.indices
        if card.inputs.scatter:
            typical_index = math.inf
        # The unflagged estimates of a card that stores no scale are never contradicted.
        contradicting_ratio = math.nan
        if card.domain.pallor:
            contradicting_ratio = math.exp(_CONTRADICTING_INDEX_FRACTION * palest_index)
        self._limits = _RankLimits(
            ceiling_gain=1 / _CONTRADICTING_INDEX_FRACTION if is_format_1 else 1.0,
            max_ceiling=1 - (_FORMAT_1_BOUND_MARGIN if is_format_1 else _BOUND_MARGIN),
            palest_index=palest_index,
            typical_index=typical_index,
            bound=self.bound,
            typical_value=typical_value / (divisor or 1),
            floor_fraction=math.nan if divisor else floor_fraction,  # a ranking has no lower limit
            contradicting_ratio=contradicting_ratio,
            dead_ratio=_convert_ndvi_to_ratio(min_ndvi),
            green_ratio=_convert_ndvi_to_ratio(green_ndvi),
        )

    def rank_flagged_samples(self, values: np.ndarray, flags: np.ndarray, evidence: Evidence) -> None:
        """Update `values` and `flags` in place. An unflagged sample keeps its value."""
        bands = evidence.absorbing, evidence.reference, evidence.red, evidence.nir
        missing = np.empty(0, np.float32)
        _rank_samples(values, flags, *(missing if band is None else band for band in bands), tuple(self._limits))

    def mark_paler(self, values: np.ndarray, flags: np.ndarray, is_yellow: np.ndarray) -> None:
        """Move the flagged samples in `is_yellow` under the bound, if their estimates are only slightly above it."""
        mask = is_yellow & (flags == 1) & (values < _MAX_YELLOW_BOUND_RATIO * self.bound)
        np.minimum(values, np.float32(self.bound * (1 - _BOUND_MARGIN)), out=values, where=mask)

    def mark_out_of_domain(self, values: np.ndarray, flags: np.ndarray, mask: np.ndarray) -> None:
        """Flag the samples in `mask` that have an estimate, as out of domain and not as paler."""
        mask = mask & np.isfinite(values)
        np.copyto(flags, 1, where=mask)
        np.maximum(values, np.float32(self.bound * (1 + _BOUND_MARGIN)), out=values, where=mask)


def _convert_ndvi_to_ratio(ndvi: float | None) -> float:
    """Return NIR / red at `ndvi`, or NaN, which no sample is under."""
    return math.nan if ndvi is None or ndvi <= 0 else (1 + ndvi) / (1 - ndvi)


@compile_kernel
def _rank_samples(
    values: np.ndarray,
    flags: np.ndarray,
    absorbing: np.ndarray,
    reference: np.ndarray,
    red: np.ndarray,
    nir: np.ndarray,
    limits: tuple[float, ...],
) -> None:
    """Move each flagged value under the bound if its index shows it to be paler, and otherwise above it.

    Unflagged samples that are dead, or whose index contradicts their value, are flagged first. A missing band is an
    empty array.
    """
    ceiling_gain, max_ceiling, palest_index, typical_index, bound, typical_value = limits[:6]
    floor_fraction, contradicting_ratio, dead_ratio, green_ratio = limits[6:]
    has_index = len(absorbing) > 0
    has_ndvi = len(red) > 0 and len(nir) > 0
    for i in range(len(values)):
        value = values[i]
        if flags[i] == 0:
            is_dead = has_ndvi and nir[i] < dead_ratio * red[i]
            is_contradicted = has_index and reference[i] < contradicting_ratio * absorbing[i] and value >= bound
            if not (is_dead or is_contradicted):
                continue
        elif flags[i] != 1:
            continue
        flags[i] = 1
        index = math.inf
        if has_index and absorbing[i] > 0:
            index = math.log(max(reference[i] / absorbing[i], 1.0))
        index_fraction = index / palest_index
        # Brown tissue slopes through the red edge as a green leaf does, but it does not absorb red.
        if has_ndvi and red[i] > 0 and nir[i] < green_ratio * red[i]:
            index_fraction = min(index_fraction, math.log(max(nir[i] / red[i], 1.0)) / math.log(green_ratio))
        if index_fraction < 1 or (value < bound and index <= typical_index):
            ceiling = bound * min(ceiling_gain * index_fraction, max_ceiling)
            value = min(value, ceiling)
            if floor_fraction > 0:
                value = max(value, floor_fraction * ceiling)
        else:
            if index < typical_index < math.inf:
                value = min(
                    value, bound + (typical_value - bound) * (index - palest_index) / (typical_index - palest_index)
                )
            value = max(value, bound * (1 + _BOUND_MARGIN))
        values[i] = value
