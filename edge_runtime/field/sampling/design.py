"""Selects the candidates that inform `adapt` most, by I-optimal design for a Gaussian process like its own."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np

MAX_CANDIDATE_COUNT = 1500  # bounds the covariance matrix
# The prior of the process, on standardised inputs. The values are empirical.
_ESTIMATE_WEIGHT = 0.5  # of the linear kernel on the estimates
_LINEAR_WEIGHT = 0.3  # of the linear kernel on the features
_RBF_WEIGHT = 0.3  # of the RBF kernel on both
_RBF_SQUARED_LENGTH = 4.0
_NOISE_VARIANCE = 0.25  # of a reading
_MAX_Z_SCORE = 3  # outliers are as likely to be weeds as crop


class Quotas(NamedTuple):
    """The minimum numbers of readings. `groups` has each candidate's group, and `min_counts` each group's minimum."""

    groups: np.ndarray
    min_counts: np.ndarray

    def find_required(self, selected_indices: list[int], is_available: np.ndarray) -> np.ndarray:
        """Return the mask of the candidates that may be selected next.

        They are the available ones of the unmet groups with the fewest readings, or else all available ones.
        """
        counts = np.bincount(self.groups[selected_indices], minlength=len(self.min_counts))[self.groups]
        is_unmet = is_available & (counts < self.min_counts[self.groups])
        return np.asarray(is_unmet & (counts == counts[is_unmet].min())) if is_unmet.any() else is_available


def select_optimal_candidates(
    estimates: np.ndarray,
    features: np.ndarray,
    sample_count: int,
    errors: np.ndarray | None = None,
    find_conflicts: Callable[[int], np.ndarray] | None = None,
    is_low_priority: np.ndarray | None = None,
    quotas: Quotas | None = None,
) -> list[int]:
    """Greedily select the candidates whose readings most lower the summed posterior variance at all candidates.

    Parameters
    ----------
    estimates : ndarray
        (candidate,): the map's value at each candidate.
    features : ndarray
        (candidate, feature). There may be no features.
    sample_count : int
        The number of candidates to select.
    errors : ndarray, optional
        (candidate,): the error that a missed position adds to a reading, in the unit of `estimates`.
    find_conflicts : callable, optional
        Takes the index of a selected candidate, and returns the mask of the candidates that it excludes.
    is_low_priority : ndarray of bool, optional
        The candidates that are selected only when no other is allowed.
    quotas : Quotas, optional
        They are met as far as the conflicts allow.

    Returns
    -------
    list of int
        Indices in order of selection. There are fewer than `sample_count` if no candidate remains available.
    """
    covariance = _compute_prior_covariance(estimates, features)
    noise_variances = np.full(len(estimates), _NOISE_VARIANCE)
    if errors is not None:
        noise_variances += (errors / (estimates.std() or 1)) ** 2
    selected_indices: list[int] = []
    is_available = np.ones(len(estimates), bool)
    while len(selected_indices) < sample_count and is_available.any():
        is_allowed = is_available
        if quotas:
            is_allowed = is_available & quotas.find_required(selected_indices, is_available)
        is_preferred = is_allowed if is_low_priority is None else is_allowed & ~is_low_priority
        is_eligible = is_preferred if is_preferred.any() else is_allowed
        variances = np.diag(covariance) + noise_variances
        variance_reductions = np.einsum("ij,ij->i", covariance, covariance) / variances
        best_index = int(np.where(is_eligible, variance_reductions, -1).argmax())
        covariance -= np.outer(covariance[best_index], covariance[best_index] / variances[best_index])
        selected_indices.append(best_index)
        is_available[best_index] = False
        if find_conflicts:
            is_available &= ~find_conflicts(best_index)
    return selected_indices


def _compute_prior_covariance(estimates: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return the (candidate, candidate) sum of a constant, two linear kernels and an RBF kernel."""
    scaled_estimates = _standardise_columns(estimates[:, None])
    scaled_features = _standardise_columns(features) / np.sqrt(max(features.shape[1], 1))
    inputs = np.hstack([scaled_estimates, scaled_features])
    products = inputs @ inputs.T
    squared_distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
    covariance: np.ndarray = (
        1
        + _ESTIMATE_WEIGHT * scaled_estimates @ scaled_estimates.T
        + _LINEAR_WEIGHT * scaled_features @ scaled_features.T
    )
    covariance += _RBF_WEIGHT * np.exp(-squared_distances / _RBF_SQUARED_LENGTH)
    return covariance


def compute_log_band_ratios(reflectance: np.ndarray) -> np.ndarray:
    """Return the log ratio of each pair of bands as (candidate, pair), from `reflectance` as (candidate, band)."""
    log_reflectance = np.log(np.maximum(reflectance, 1e-6))
    return np.column_stack(
        [
            log_reflectance[:, second_band] - log_reflectance[:, first_band]
            for first_band, second_band in combinations(range(log_reflectance.shape[1]), 2)
        ]
    )


def _standardise_columns(columns: np.ndarray) -> np.ndarray:
    """Return the z-scores of each column, clipped to `_MAX_Z_SCORE`."""
    z_scores = (columns - columns.mean(axis=0)) / np.maximum(columns.std(axis=0), 1e-9)
    return np.clip(z_scores, -_MAX_Z_SCORE, _MAX_Z_SCORE)
