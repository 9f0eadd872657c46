"""The kernel extreme learning machine, which is ridge regression on an RBF kernel."""

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

MAX_CENTRE_COUNT = 600  # fitting time is cubic in the number of centres, and each adds a cost at every pixel
_CENTRE_RIDGE = 1e-3  # keeps the weights of sampled centres from cancelling beyond the precision of float32


def compute_rbf_kernel(rows: np.ndarray, centres: np.ndarray, gamma: float) -> np.ndarray:
    """Return ``exp(-gamma * squared distance)`` between `rows` and `centres`, as (row, centre)."""
    exponents = rows @ (2 * gamma * centres.T)  # updated in place, since temporaries take as long as the exponentials
    exponents -= gamma * (rows**2).sum(axis=1)[:, None]
    exponents -= gamma * (centres**2).sum(axis=1)
    np.minimum(exponents, 0, out=exponents)
    return np.asarray(np.exp(exponents, out=exponents))


class KernelSystem(NamedTuple):
    """The part of a fit that is independent of alpha. The weights solve ``(products + alpha * penalty) w = target``.

    Up to `MAX_CENTRE_COUNT` rows, each row is a centre. Beyond that the centres are a sample, and every row is still
    fitted.
    """

    centres: np.ndarray
    products: np.ndarray
    penalty: np.ndarray
    target: np.ndarray

    @classmethod
    def from_samples(cls, x: np.ndarray, y: np.ndarray, gamma: float) -> KernelSystem:
        """Build the system for the rows `x`, the target `y` and the RBF parameter `gamma`."""
        if len(x) <= MAX_CENTRE_COUNT:
            return cls(centres=x, products=compute_rbf_kernel(x, x, gamma), penalty=np.eye(len(x)), target=y)
        centres = x[np.random.default_rng(0).permutation(len(x))[:MAX_CENTRE_COUNT]]
        kernel = compute_rbf_kernel(x, centres, gamma)
        return cls(
            centres=centres,
            products=kernel.T @ kernel,
            penalty=compute_rbf_kernel(centres, centres, gamma) + _CENTRE_RIDGE * np.eye(len(centres)),
            target=kernel.T @ y,
        )

    def solve_weights(self, alpha: float) -> np.ndarray:
        """Return the centres' weights for the ridge penalty `alpha`."""
        matrix = alpha * self.penalty
        matrix += self.products
        # The matrix is symmetric, and its transpose has LAPACK's memory order.
        factor = scipy.linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
        return np.asarray(scipy.linalg.cho_solve(factor, self.target, check_finite=False))


class KELM(RegressorMixin, BaseEstimator):
    """Kernel ridge regression with the RBF parameter `gamma`. The penalty `alpha` is the wheat paper's 1 / C."""

    def __init__(self, alpha: float = 0.1, *, gamma: float = 0.1) -> None:
        self.alpha = alpha
        self.gamma = gamma

    def fit(self, X: Any, y: Any) -> KELM:
        """Fit the centres' weights to `X` and `y`. There is no intercept."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        system = KernelSystem.from_samples(x, y, self.gamma)
        self.centres_ = system.centres
        self.weights_ = system.solve_weights(self.alpha)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the prediction for each row of `X`."""
        check_is_fitted(self)
        kernel = compute_rbf_kernel(validate_data(self, X, reset=False), self.centres_, self.gamma)
        return np.asarray(kernel @ self.weights_)
