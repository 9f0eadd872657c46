"""Fits a card's interval to held-out errors. See docs/methods.md."""

import math

import numpy as np
from scipy.stats import rankdata

from edge_runtime.model.uncertainty import Interval

INTERVAL_COVERAGE = 0.9
_KNOT_QUANTILES = np.array([0.03, 0.2, 0.4, 0.6, 0.8, 0.97])  # of the estimates
_KNOT_BANDWIDTH = 0.12  # the SD of each knot's Gaussian weights, in quantiles of the estimates
_PRIOR_ROW_COUNT = 10  # pseudo-rows with the overall mean error, which shrink each knot towards that mean


def compute_conformal_quantile(scores: np.ndarray, coverage: float = INTERVAL_COVERAGE) -> float:
    """Return the split-conformal bound that a new score stays within with probability `coverage`.

    It is the maximum of `scores` if there are too few of them for that coverage.
    """
    rank = min(math.ceil((len(scores) + 1) * coverage), len(scores))
    return float(np.sort(scores)[rank - 1])


def fit_interval(estimates: np.ndarray, errors: np.ndarray, groups: np.ndarray) -> Interval:
    """Fit a prediction interval whose half-width varies with the estimate.

    The half-width is the local mean absolute error times a conformal factor. That factor is calibrated with each
    row's own group left out of the local mean.

    Parameters
    ----------
    estimates, errors : ndarray of shape (row,)
        The held-out predictions and their errors, in the target's unit.
    groups : ndarray of shape (row,)
        Each row's group.

    Returns
    -------
    Interval
        The half-widths for `INTERVAL_COVERAGE` at up to six knots.
    """
    absolute_errors = np.maximum(np.abs(errors), 1e-30)
    knots, knot_indices = np.unique(np.quantile(estimates, _KNOT_QUANTILES).astype(np.float32), return_index=True)
    row_quantiles = (rankdata(estimates) - 0.5) / len(absolute_errors)
    weights = np.exp(-0.5 * ((row_quantiles - _KNOT_QUANTILES[knot_indices, None]) / _KNOT_BANDWIDTH) ** 2)
    error_sums = weights @ absolute_errors + _PRIOR_ROW_COUNT * absolute_errors.mean()
    weight_sums = weights.sum(axis=1) + _PRIOR_ROW_COUNT
    scores = np.empty(len(absolute_errors))
    for group in np.unique(groups):
        rows = np.flatnonzero(groups == group)
        other_error_sums = error_sums - weights[:, rows] @ absolute_errors[rows]
        other_weight_sums = weight_sums - weights[:, rows].sum(axis=1)
        scores[rows] = absolute_errors[rows] / np.interp(estimates[rows], knots, other_error_sums / other_weight_sums)
    half_widths = compute_conformal_quantile(scores) * error_sums / weight_sums
    return Interval(estimates=knots.tolist(), half_widths=half_widths.tolist())


def widen_interval(interval: Interval, estimates: np.ndarray, errors: np.ndarray) -> Interval:
    """Return `interval`, scaled up if necessary so that it also has its coverage on `estimates` with `errors`."""
    scores = np.abs(errors) / np.maximum(interval.compute_half_widths(estimates), 1e-30)
    factor = max(1.0, compute_conformal_quantile(scores))
    return interval.model_copy(update={"half_widths": tuple(factor * width for width in interval.half_widths)})
