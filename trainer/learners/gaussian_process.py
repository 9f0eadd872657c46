"""A Gaussian process whose prior mean is another model's estimate. It suits tables of ten to thousands of rows."""

from itertools import product
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist
from scipy.special import softmax
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from trainer.learners.kelm import MAX_CENTRE_COUNT
from trainer.learners.pls import compute_column_scales

# All values are in standard deviations of the training rows. See docs/methods.md.
_PRIOR_SLOPE = 0.55  # of the target against the prior estimate
_PRIOR_SLOPE_VARIANCE = 0.12
# The grid of hyperparameters that are averaged by marginal likelihood:
_LINEAR_VARIANCES = (0, 0.1, 1)
_RBF_VARIANCES = (0.2, 1.3)
_RBF_SQUARED_LENGTHS = (2, 8, 32)
_OFFSET_VARIANCES = (0.03, 0.3)
_NOISE_VARIANCES = np.array([0.005, 0.02, 0.06, 0.15, 0.35, 0.7])
_IN_UNIT_LOG_ODDS = 3.0  # in favour of a prior estimate that needs no correction
_MAX_TUNING_ROW_COUNT = 160  # bounds the cost of the eigendecompositions
_CENTRE_RIDGE = 0.01  # regularises the covariance of sampled centres


class _Kernel(NamedTuple):
    """The variances of the linear, RBF and session offset terms, and the RBF's squared length scale."""

    linear: float
    curved: float
    length: float
    offset: float

    def compute_covariance(self, first: _Samples, second: _Samples) -> np.ndarray:
        """Return the covariance between the rows of `first` and those of `second`."""
        linear_term = (
            1 + _PRIOR_SLOPE_VARIANCE * np.outer(first.prior, second.prior) + self.linear * first.x @ second.x.T
        )
        rbf_term = np.exp(cdist(first.x, second.x, "sqeuclidean") / -self.length) if self.curved else 0
        return np.asarray(
            linear_term
            + self.curved * rbf_term
            + self.offset * (first.session_indices[:, None] == second.session_indices)
        )


class _Samples(NamedTuple):
    prior: np.ndarray
    x: np.ndarray
    session_indices: np.ndarray

    def select_rows(self, row_indices: np.ndarray) -> _Samples:
        """Return the samples at `row_indices`."""
        return _Samples(self.prior[row_indices], self.x[row_indices], self.session_indices[row_indices])


class GaussianProcess(RegressorMixin, BaseEstimator):
    """Gaussian process regression in which the first column is a prior estimate, and the others are features.

    Parameters
    ----------
    rises : bool
        Whether the target is known to increase with the prior estimate.
    in_unit : bool
        Whether the prior estimate has the target's unit, so that it may need no correction.

    Attributes
    ----------
    offsets_ : ndarray of shape (session_count,)
        The offset of each sampling session, which `predict` does not add.
    """

    def __init__(self, *, rises: bool = False, in_unit: bool = False) -> None:
        self.rises = rises
        self.in_unit = in_unit

    def fit(self, X: Any, y: Any, session_indices: np.ndarray | None = None) -> GaussianProcess:
        """Fit the process to `X` and `y`. `session_indices` numbers each row's sampling session from 0."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        session_indices = np.zeros(len(y), int) if session_indices is None else session_indices
        self.centre_ = x.mean(axis=0)
        self.scale_ = 1 / compute_column_scales(x)
        self.scale_[1:] /= np.sqrt(max(x.shape[1] - 1, 1))
        scaled = (x - self.centre_) * self.scale_
        target_scale = y.std() or 1.0
        samples = _Samples(scaled[:, 0], scaled[:, 1:], session_indices)
        target = (y - y.mean()) / target_scale
        slope = _PRIOR_SLOPE if self.rises or samples.prior @ target >= 0 else -_PRIOR_SLOPE
        residuals = target - slope * samples.prior
        order = np.random.default_rng(0).permutation(len(y))
        tuning_indices = order[:_MAX_TUNING_ROW_COUNT]
        prior_errors = (y - x[:, 0])[tuning_indices] / target_scale if self.in_unit else None
        kernel, noise, uncorrected_probability = _tune_kernel(
            samples.select_rows(tuning_indices), residuals[tuning_indices], prior_errors
        )
        # Every session has a centre, so that it gets an offset.
        _, first_session_rows = np.unique(session_indices, return_index=True)
        centres = samples.select_rows(np.union1d(order[:MAX_CENTRE_COUNT], first_session_rows))
        weights = _solve_weights(kernel, noise, samples, centres, residuals)

        gain = target_scale * (1 - uncorrected_probability)
        self.coef_ = (
            gain * np.r_[slope + _PRIOR_SLOPE_VARIANCE * centres.prior @ weights, kernel.linear * weights @ centres.x]
        )
        self.coef_[0] += uncorrected_probability / self.scale_[0]
        self.intercept_ = (
            gain * weights.sum() + (1 - uncorrected_probability) * y.mean() + uncorrected_probability * self.centre_[0]
        )
        self.centres_ = centres.x
        self.weights_ = gain * kernel.curved * weights
        self.gamma_ = 1 / kernel.length
        self.offsets_ = gain * kernel.offset * np.bincount(centres.session_indices, weights)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the posterior mean for each row of `X`, without any session offset."""
        check_is_fitted(self)
        scaled = (validate_data(self, X, reset=False) - self.centre_) * self.scale_
        rbf_term = np.exp(-self.gamma_ * cdist(scaled[:, 1:], self.centres_, "sqeuclidean")) @ self.weights_
        return np.asarray(scaled @ self.coef_ + rbf_term + self.intercept_)


def _tune_kernel(
    samples: _Samples, residuals: np.ndarray, prior_errors: np.ndarray | None
) -> tuple[_Kernel, float, float]:
    """Return the kernel and noise variance, averaged by marginal likelihood, and the probability of no correction.

    `prior_errors` are the errors of the uncorrected prior estimate. If it is None, that probability is 0.
    """
    rbf_parameters = [(0, np.median(_RBF_SQUARED_LENGTHS)), *product(_RBF_VARIANCES, _RBF_SQUARED_LENGTHS)]
    offsets = _OFFSET_VARIANCES if np.ptp(samples.session_indices) else (0,)
    kernels = np.array(
        [(linear, *rbf, offset) for linear, rbf, offset in product(_LINEAR_VARIANCES, rbf_parameters, offsets)]
    )
    eigenvalues, eigenvectors = np.linalg.eigh(
        [_Kernel(*kernel).compute_covariance(samples, samples) for kernel in kernels]
    )
    evidence = _compute_log_likelihoods(residuals @ eigenvectors, eigenvalues)
    probabilities = softmax(evidence)
    kernel_probabilities = probabilities.sum(axis=1)
    linear, curved, _, offset = kernel_probabilities @ kernels
    _, rbf_variances, squared_lengths, _ = kernels.T
    length = np.exp(np.average(np.log(squared_lengths), weights=kernel_probabilities * rbf_variances + 1e-12))
    uncorrected_probability = 0.0
    if prior_errors is not None:
        uncorrected_evidence = (
            _compute_log_likelihoods(prior_errors[None], np.zeros((1, len(prior_errors)))) + _IN_UNIT_LOG_ODDS
        )
        uncorrected_probability = float(softmax(np.vstack([uncorrected_evidence, evidence]))[0].sum())
    return (
        _Kernel(linear, curved, length, offset),
        float(probabilities.sum(axis=0) @ _NOISE_VARIANCES),
        uncorrected_probability,
    )


def _compute_log_likelihoods(projections: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
    """Return the log likelihoods as (kernel, noise), from each kernel's eigenvalues and the target's projections."""
    variances = eigenvalues[..., None] + _NOISE_VARIANCES
    return np.asarray(-0.5 * (projections[..., None] ** 2 / variances + np.log(variances)).sum(axis=1))


def _solve_weights(
    kernel: _Kernel, noise: float, samples: _Samples, centres: _Samples, target: np.ndarray
) -> np.ndarray:
    """Return the weights of `centres`. If they are only a sample of `rows`, every row is still fitted."""
    centre_covariance = kernel.compute_covariance(centres, centres)
    identity = np.eye(len(centres.x))
    if len(centres.x) == len(samples.x):
        return np.asarray(scipy.linalg.solve(centre_covariance + noise * identity, target, assume_a="pos"))
    cross_covariance = kernel.compute_covariance(samples, centres)
    normal_matrix = cross_covariance.T @ cross_covariance + noise * (centre_covariance + _CENTRE_RIDGE * identity)
    return np.asarray(np.linalg.solve(normal_matrix, cross_covariance.T @ target))
