"""Small estimators that the learners need and scikit-learn lacks."""

import math
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted, has_fit_parameter, validate_data

from edge_runtime.core.jit import compile_fastmath_kernel
from trainer.learners.pls import compute_column_scales

_TIE_BREAK_DISTANCE = 1e-10  # added to a squared distance per row index

# The step sizes of iRprop-, in units of a weight, and their factors.
_INITIAL_STEP = 0.01
_MIN_STEP = 1e-6
_MAX_STEP = 0.5
_STEP_DECREASE = 0.5
_STEP_INCREASE = 1.2

# exp(2 x) is computed as a Taylor series of the argument 2 x / 2**_SQUARING_COUNT, squared that many times.
_TANH_SATURATION = 20.0  # beyond this, tanh is 1 in float64
_SQUARING_COUNT = 6
_EXP_TAYLOR_COEFFICIENTS = tuple(1 / math.factorial(power) for power in reversed(range(10)))


def fit_clone(
    estimator: BaseEstimator, x: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None
) -> BaseEstimator:
    """Return a fitted clone of `estimator`. `groups` is passed on if its `fit` accepts that parameter."""
    fit_params = {"groups": groups} if has_fit_parameter(estimator, "groups") else {}
    return clone(estimator).fit(x, y, **fit_params)


class StandardisedRegressor(RegressorMixin, BaseEstimator):
    """Standardise the features and target of `estimator`, so that one hyperparameter range suits any unit."""

    def __init__(self, estimator: BaseEstimator) -> None:
        self.estimator = estimator

    def fit(self, X: Any, y: Any) -> StandardisedRegressor:
        """Fit a clone of `estimator` to standardised `X` and `y`."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        self.centre_ = x.mean(axis=0)
        self.x_scale_ = compute_column_scales(x)
        self.y_mean_ = y.mean()
        self.y_scale_ = y.std() or 1.0
        self.estimator_ = fit_clone(
            self.estimator, (x - self.centre_) / self.x_scale_, (y - self.y_mean_) / self.y_scale_
        )
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predictions for `X` in the target's unit."""
        check_is_fitted(self)
        scaled = (validate_data(self, X, reset=False) - self.centre_) / self.x_scale_
        return self.estimator_.predict(scaled) * self.y_scale_ + self.y_mean_


class NeighboursRegressor(RegressorMixin, BaseEstimator):
    """Predict the mean target of the `n_neighbors` nearest rows.

    Identical rows are merged, so that an exported model cannot break a tie differently.
    """

    def __init__(self, n_neighbors: int = 5) -> None:
        self.n_neighbors = n_neighbors

    def fit(self, X: Any, y: Any) -> NeighboursRegressor:
        """Store the distinct rows of `X` with their mean `y`."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        self.rows_, row_codes, counts = np.unique(x, axis=0, return_inverse=True, return_counts=True)
        self.values_ = np.bincount(row_codes.ravel(), y) / counts
        # Evenly spaced values also tie. These offsets break such ties by row order.
        self.tie_breakers_ = np.arange(len(self.rows_)) * _TIE_BREAK_DISTANCE
        self.neighbour_count_ = min(self.n_neighbors, len(self.rows_))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the mean target of the nearest stored rows for each row of `X`."""
        check_is_fitted(self)
        distances = cdist(validate_data(self, X, reset=False), self.rows_, "sqeuclidean") + self.tie_breakers_
        nearest_indices = np.argpartition(distances, self.neighbour_count_ - 1, axis=1)[:, : self.neighbour_count_]
        return self.values_[nearest_indices].mean(axis=1)


class BPNetwork(RegressorMixin, BaseEstimator):
    """A network with one tanh layer of `hidden` units, trained by resilient back-propagation for `epochs`.

    `alpha` is the L2 penalty. `start` has the initial weights, which a search may optimise; the default is random.
    """

    def __init__(
        self, hidden: int = 6, *, epochs: int = 100, alpha: float = 1.0, start: Any = None, random_state: int = 0
    ) -> None:
        self.hidden = hidden
        self.epochs = epochs
        self.alpha = alpha
        self.start = start
        self.random_state = random_state

    @staticmethod
    def count_weights(feature_count: int, hidden_unit_count: int) -> int:
        """Return the number of weights and biases, which is the length of `start`."""
        return hidden_unit_count * (feature_count + 2) + 1

    def fit(self, X: Any, y: Any) -> BPNetwork:
        """Train the network on `X` and `y`, which should be standardised."""
        return self.train_weights(*validate_data(self, X, y, dtype=float, y_numeric=True))

    def train_weights(self, x: np.ndarray, y: np.ndarray) -> BPNetwork:
        """As `fit`, for float arrays that need no validation."""
        weight_count = self.count_weights(x.shape[1], self.hidden)
        hidden_weight_count = self.hidden * (x.shape[1] + 1)
        rng = np.random.default_rng(self.random_state)
        weights = (
            rng.uniform(-1, 1, weight_count)
            if self.start is None
            else np.array(self.start, float).reshape(weight_count)
        )
        weights[:hidden_weight_count] /= np.sqrt(x.shape[1])
        inputs = np.ascontiguousarray(np.vstack([x.T, np.ones(len(x))]))
        _train_network(inputs, y.astype(float), weights, self.hidden, self.epochs, float(self.alpha))
        layer = weights[:hidden_weight_count].reshape(-1, self.hidden)
        self.hidden_weights_ = layer[:-1]
        self.hidden_biases_ = layer[-1]
        self.output_weights_ = weights[hidden_weight_count:-1]
        self.output_bias_ = weights[-1]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the network's output for each row of `X`."""
        check_is_fitted(self)
        return self.compute_outputs(validate_data(self, X, reset=False))

    def compute_outputs(self, x: np.ndarray) -> np.ndarray:
        """As `predict`, for a float array that needs no validation."""
        activations = np.tanh(x @ self.hidden_weights_ + self.hidden_biases_)
        return activations @ self.output_weights_ + self.output_bias_


@compile_fastmath_kernel
def _apply_tanh(values: np.ndarray) -> None:
    """Replace `values` with their tanh, to within 1e-14. Unlike the C library's functions, this loop vectorises."""
    for i in range(len(values)):
        reduced = min(max(values[i], -_TANH_SATURATION), _TANH_SATURATION) * (2 / 2**_SQUARING_COUNT)
        exponential = 0.0
        for coefficient in _EXP_TAYLOR_COEFFICIENTS:
            exponential = exponential * reduced + coefficient
        for _ in range(_SQUARING_COUNT):
            exponential *= exponential
        values[i] = 1 - 2 / (exponential + 1)


@compile_fastmath_kernel
def _train_network(
    inputs: np.ndarray, y: np.ndarray, weights: np.ndarray, hidden_unit_count: int, epoch_count: int, alpha: float
) -> None:
    """Update `weights` in place by iRprop-: each weight's step grows while its gradient keeps its sign.

    `inputs` is (feature, row), with a last feature of ones.
    """
    hidden_weight_count = hidden_unit_count * len(inputs)
    hidden_weights = weights[:hidden_weight_count].reshape(-1, hidden_unit_count)
    output_weights = weights[hidden_weight_count:-1]
    steps = np.full(len(weights), _INITIAL_STEP)
    gradient = np.empty(len(weights))
    previous_gradient = np.zeros(len(weights))
    activations = np.empty((hidden_unit_count, len(y)))
    deltas = np.empty_like(activations)
    errors = np.empty(len(y))
    for _ in range(epoch_count):
        np.dot(hidden_weights.T, inputs, activations)
        _apply_tanh(activations.reshape(-1))
        np.dot(output_weights, activations, errors)
        for row in range(len(y)):
            errors[row] += weights[-1] - y[row]
        for unit in range(hidden_unit_count):
            output_weight = output_weights[unit]
            for row in range(len(y)):
                deltas[unit, row] = errors[row] * output_weight * (1 - activations[unit, row] ** 2)
        np.dot(inputs, deltas.T, gradient[:hidden_weight_count].reshape(-1, hidden_unit_count))
        np.dot(activations, errors, gradient[hidden_weight_count:-1])
        for i in range(len(weights) - 1):
            gradient[i] += alpha * weights[i]
        gradient[-1] = errors.sum()
        for i in range(len(weights)):
            if gradient[i] * previous_gradient[i] < 0:
                steps[i] = max(steps[i] * _STEP_DECREASE, _MIN_STEP)
                gradient[i] = 0.0
            elif previous_gradient[i] != 0:
                steps[i] = min(steps[i] * _STEP_INCREASE, _MAX_STEP)
            weights[i] -= np.sign(gradient[i]) * steps[i]
            previous_gradient[i] = gradient[i]
