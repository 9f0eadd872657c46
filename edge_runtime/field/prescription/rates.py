"""Rates from the means of machine cells. See docs/field.md.

Every rate is monotone in the cell's own mean, and depends on other cells only through one level and the dead band.
The rules are also continuous in all three. Classes keep the rates that the user gave.
"""

import math

import numpy as np

from edge_runtime.field.options import PrescriptionOptions

SUFFICIENT_INDEX = 0.95  # maize needs nitrogen below this fraction of its reference (Penn State, Agronomy Facts 53)
_TRANSITION_FRACTION = 0.05  # of the reference; a rule takes full effect over this interval beyond the dead band
_DEFAULT_UNFERTILISED_INDEX = 0.7  # a common choice for Holland and Schepers' rule
MOSTLY_PALER_FRACTION = 0.5  # a cell with more plants paler than the readings gets the palest crop's rate
_PALER_ONSET_FRACTION = 0.35  # a rule's rate rises from this fraction; pixel noise alone can give a smaller one
_PALER_TRANSITION_FRACTION = 0.01  # of `paler_than`; narrow, so that it leaves the readings' own range to the rule
_MAX_RESOLUTION_FRACTION = 0.01  # of the full rate, which is finer than a spreader's metering
_MIN_RESOLUTION = 0.01  # ISOXML counts kg/ha in hundredths


def get_palest_rate(options: PrescriptionOptions) -> float:
    """Return the rate for the palest crop: the first of `rates`, or a rule's `full_rate`."""
    return options.rates[0] if options.rates else options.full_rate or 0.0


def compute_break_rates(means: np.ndarray, options: PrescriptionOptions) -> np.ndarray:
    """Return the rate of each mean's class, where `options.breaks` separate the classes."""
    return np.array(options.rates)[np.searchsorted(options.breaks or (), means, "right")]


def compute_class_rates(
    means: np.ndarray, options: PrescriptionOptions, typical_level: float, dead_band: float
) -> np.ndarray:
    """Return the middle rate within `dead_band` of `typical_level`, and the next rate for each further band.

    An even number of rates has no middle one. The fallback then takes that role, limited to the interval between the
    two central rates so that the rates stay in order.
    """
    rates = list(options.rates or ())
    half_count = len(rates) // 2
    if len(rates) % 2 == 0:
        lower_rate, upper_rate = sorted(rates[half_count - 1 : half_count + 1])
        rates.insert(half_count, min(max(options.fallback, lower_rate), upper_rate))
    offsets = dead_band * np.arange(1, half_count + 1)
    breaks = typical_level + np.concatenate([-offsets[::-1], offsets])
    return np.array(rates)[np.searchsorted(breaks, means, "right")]


def compute_rule_rates(
    means: np.ndarray,
    options: PrescriptionOptions,
    reference: float,
    dead_band: float,
    paler_weights: np.ndarray | float = 0.0,
) -> np.ndarray:
    """Return the rates of `options.rule`, rounded to `compute_rate_resolution`.

    Parameters
    ----------
    means : ndarray
        Of each cell, in SPAD.
    options : PrescriptionOptions
        With a `rule`.
    reference : float
        The level of a well-fertilised crop, in SPAD.
    dead_band : float
        A cell that is no further below `reference` gets the least rate. In SPAD.
    paler_weights : ndarray or float
        From `compute_paler_weights`. Each rate is moved this fraction of the way to the full rate.

    Returns
    -------
    ndarray
        The rate of each cell in `options.unit`, from `options.least_rate` to `options.full_rate`.

    Notes
    -----
    With SI = mean / reference, "sufficiency" calls for the full rate where SI < 0.95, and "holland-schepers" for
    full_rate * sqrt((1 - SI) / (1 - unfertilised)), after Holland and Schepers (2010), Agronomy Journal 102:1415.
    Either is faded in linearly, from the edge of the dead band to 0.05 of SI beyond it.
    """
    min_rate = options.least_rate or 0.0
    full_rate = get_palest_rate(options)
    reference = max(reference, float(np.finfo(np.float32).eps))
    deficits = 1 - means.astype(float) / reference
    onset_deficit = dead_band / reference
    if options.rule == "sufficiency":
        onset_deficit = max(onset_deficit, 1 - SUFFICIENT_INDEX)
        target_rates = np.full(means.shape, full_rate)
    else:
        unfertilised_deficit = 1 - (options.unfertilised or _DEFAULT_UNFERTILISED_INDEX)
        target_rates = np.maximum(full_rate * np.sqrt(np.clip(deficits / unfertilised_deficit, 0, 1)), min_rate)
    rates = min_rate + (target_rates - min_rate) * np.clip((deficits - onset_deficit) / _TRANSITION_FRACTION, 0, 1)
    rates += (full_rate - rates) * paler_weights
    resolution = compute_rate_resolution(full_rate)
    rounded_rates = np.clip(resolution * np.rint(rates / resolution), min_rate, full_rate)
    return np.select([np.isclose(rates, full_rate), rates <= min_rate], [full_rate, min_rate], rounded_rates)


def compute_paler_weights(means: np.ndarray, paler_fractions: np.ndarray, paler_than: float) -> np.ndarray:
    """Return weights that rise continuously from 0 to 1 as cells become paler than the model's readings.

    Parameters
    ----------
    means : ndarray
        Of each cell, in the map's unit.
    paler_fractions : ndarray
        The fraction of each cell's plants that is paler than the readings.
    paler_than : float
        The lowest value that the model's readings support, or -inf if the map states none.
    """
    weights = np.interp(paler_fractions, [_PALER_ONSET_FRACTION, MOSTLY_PALER_FRACTION], [0, 1])
    if paler_than <= 0:
        return np.asarray(weights)
    return np.asarray(np.maximum(weights, np.interp(means / paler_than - 1, [0, _PALER_TRANSITION_FRACTION], [1, 0])))


def compute_rate_resolution(full_rate: float) -> float:
    """Return the largest step of 1, 2 or 5 times a power of ten that is at most 1 % of `full_rate`."""
    max_resolution = max(_MAX_RESOLUTION_FRACTION * full_rate, _MIN_RESOLUTION)
    power = 10.0 ** math.floor(math.log10(max_resolution))
    return max((factor * power for factor in (2, 5) if factor * power <= max_resolution), default=power)
