"""Fits a common scale to two maps, and finds the smallest difference on it that is a clear change."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.field.change.map_pair import MapPair, estimate_roughness
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.traits import detect_trait

RANK_UNIT = "percentiles"
SIGNIFICANCE_Z_SCORE = 3.5  # of a difference; Gaussian noise exceeds it once in 2,000 times
_MIN_RELATIVE_CHANGE = 0.025  # of each map's median; the two add up
# The unchanged part of a field is sought between these percentiles of the differences.
_SAME_MODEL_PERCENTILES = (5, 95)
_OTHER_MODEL_PERCENTILE = 75


class ChangeScale(NamedTuple):
    """The conversion of the later map's values to the earlier map's scale, and the noise of their difference.

    Attributes
    ----------
    gain, offset : float
        1 and 0 for maps with a unit.
    noise_sd : float
        The SD of the difference in a cell of about 1 m, with the disagreement between each flight's frames.
    min_change : float
        The smallest change that can be clear, however many cells show it.
    """

    gain: float
    offset: float
    noise_sd: float
    min_change: float

    def convert_values(self, current_values: np.ndarray) -> np.ndarray:
        """Return `current_values` on the earlier map's scale."""
        return self.gain * current_values + self.offset


def needs_ranks(maps: Sequence[MapFile]) -> bool:
    """Return whether `maps` can be compared only as ranks, since one is a ranking or has no uncertainty."""
    return any(map_file.summary.ranking or not map_file.summary.uncertainty for map_file in maps)


def check_comparable(maps: Sequence[MapFile]) -> None:
    """Raise `InputError` if one of `maps` is unfit, or if their traits or units cannot be compared."""
    for map_file in maps:
        map_file.require_valid_verdict()
    summaries = [map_file.summary for map_file in maps]
    is_ranked = needs_ranks(maps)
    traits = {
        (detect_trait(summary.label) or summary.target.removeprefix("relative ")).casefold() for summary in summaries
    }
    if len(traits) > 1 or (not is_ranked and len({summary.unit.casefold() for summary in summaries}) > 1):
        labels = dict.fromkeys(summary.label for summary in summaries)
        raise InputError(f"the maps are of {' and '.join(labels)}, which do not compare")


def fit_change_scale(pair: MapPair, previous_map: MapFile, current_map: MapFile, *, is_ranked: bool) -> ChangeScale:
    """Fit the conversion of `current_map` to the scale of `previous_map`, and measure the noise of their difference.

    A ranking has no fixed level, so the level is matched on the part of the field that appears unchanged.
    """
    previous_values = pair.compute_mean(pair.sums.previous)
    current_values = pair.compute_mean(pair.sums.current)
    cell_size = pair.grid.pixel_size or 1
    previous_summary = previous_map.summary
    current_summary = current_map.summary
    is_same_scale = (
        previous_summary.model_sha256 == current_summary.model_sha256
        and previous_summary.ranking == current_summary.ranking
    )
    gain = _estimate_gain(previous_values, current_values, cell_size) if is_ranked and not is_same_scale else 1.0
    differences = gain * current_values - previous_values
    noise = estimate_roughness(differences, cell_size)
    repeat_sd = math.hypot(previous_summary.repeat_sd or 0, gain * (current_summary.repeat_sd or 0))
    min_change = max(
        _MIN_RELATIVE_CHANGE * (abs(previous_summary.median or 0) + gain * abs(current_summary.median or 0)),
        SIGNIFICANCE_Z_SCORE * repeat_sd,
    )
    offset = 0.0
    if is_ranked and np.isfinite(differences).any():
        finite_differences = differences[np.isfinite(differences)]
        offset = -_estimate_level_shift(finite_differences, noise, min_change, is_same_scale=is_same_scale)
    return ChangeScale(gain, offset, math.hypot(noise, repeat_sd), min_change)


def _estimate_gain(previous_values: np.ndarray, current_values: np.ndarray, cell_size: float) -> float:
    """Return the ratio of the maps' local contrasts, which a changed patch hardly affects, or else of their SDs."""
    previous_contrast = estimate_roughness(previous_values, cell_size)
    current_contrast = estimate_roughness(current_values, cell_size)
    if not (previous_contrast and current_contrast) and np.isfinite(previous_values).any():
        previous_contrast = float(np.nanstd(previous_values))
        current_contrast = float(np.nanstd(current_values))
    return previous_contrast / current_contrast if previous_contrast and current_contrast else 1.0


def _estimate_level_shift(differences: np.ndarray, noise: float, min_change: float, *, is_same_scale: bool) -> float:
    """Return the difference that counts as no change.

    If most of a field became paler, the median would make the rest rise. So it is 0 if only part of the field kept
    its value. Otherwise it is the median, unless that is clearly far from the level nearest to 0 or, between scales,
    from the upper quartile.
    """
    median = float(np.median(differences))
    if is_same_scale:
        low, high = np.percentile(differences, _SAME_MODEL_PERCENTILES)
        if low <= 0 <= high and abs(median) > min_change / 2:
            return 0.0
        level = float(np.clip(0, low, high))
    else:
        level = float(np.percentile(differences, _OTHER_MODEL_PERCENTILE))
    return level if abs(level - median) > max(min_change / 2, SIGNIFICANCE_Z_SCORE * noise) else median


def compute_model_threshold(differences: np.ndarray, *map_uncertainties: tuple[MapFile, np.ndarray]) -> np.ndarray:
    """Return the difference that the models' uncertainties can explain.

    Each of `map_uncertainties` is a map and its uncertainties at the positions of `differences`. A day without readings
    may shift a whole map, so a position that moved further than the field did is judged without that shared part.
    """
    total = np.hypot(*(uncertainties for _, uncertainties in map_uncertainties))
    independent = np.hypot(
        *(map_file.summary.remove_shared_uncertainty(uncertainties) for map_file, uncertainties in map_uncertainties)
    )
    field_shift = np.nanmedian(differences) if np.isfinite(differences).any() else 0
    return np.asarray(np.minimum(total, independent + np.maximum(np.sign(differences) * field_shift, 0)))


class RankScale:
    """Percentile ranks among the `values` of all dates, so that a fall of some plants raises no others.

    Values within `tie_margin` of each other count as ties.
    """

    def __init__(self, values: np.ndarray, tie_margin: float) -> None:
        self._sorted_values = np.sort(values[np.isfinite(values)])
        self._tie_margin = tie_margin

    def compute_ranks(self, values: np.ndarray) -> np.ndarray:
        """Return the ranks of `values` from 0 to 100, and NaN for NaN."""
        lower = np.searchsorted(self._sorted_values, values - self._tie_margin)
        upper = np.searchsorted(self._sorted_values, values + self._tie_margin, "right")
        return np.where(np.isfinite(values), 50 * (lower + upper) / max(len(self._sorted_values), 1), np.nan)

    def convert_change(
        self, previous_values: np.ndarray, difference: np.ndarray, threshold: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a `difference` from `previous_values`, and its `threshold` in the same direction, in percentiles."""
        previous_ranks = self.compute_ranks(previous_values)
        threshold_ranks = self.compute_ranks(previous_values + np.copysign(threshold, difference))
        return self.compute_ranks(previous_values + difference) - previous_ranks, np.abs(
            threshold_ranks - previous_ranks
        )
