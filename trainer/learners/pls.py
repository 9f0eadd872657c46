"""Partial least squares from a Gram matrix, which makes a fit on any subset of columns take microseconds."""

from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from edge_runtime.core.jit import compile_inlined_kernel, compile_inner_kernel, compile_kernel
from edge_runtime.core.vectors import (
    DOUBLE_LANE_COUNT,
    broadcast_double,
    load_doubles,
    multiply_add,
    select_greater,
    store_vector,
)
from trainer.learners.constraints import BOOLEAN, Constraints, require_integer

# A direction with a smaller fraction of the total variance is float32 rounding, as between SRI and CIRE = SRI - 1.
_MIN_VARIANCE_FRACTION = 1e-12
_MIN_SCORE_SQUARES = 1e-250  # keeps its reciprocal finite
_ROWS_PER_PASS = 4  # of a matrix, for each load and store of a product
_MIN_RELATIVE_DEVIATION = 1e-6  # of a column's largest magnitude; smaller variation is float32 rounding


@compile_kernel
def fill_coefficient_paths(
    gram: np.ndarray, covariance: np.ndarray, masks: np.ndarray, paths: np.ndarray, workspace: np.ndarray
) -> None:
    """Fill ``paths[a]`` with the PLS coefficients of ``a + 1`` components, for one subset of columns in each lane.

    This is Dayal and MacGregor's kernel algorithm for one target. The subsets share each pass over `gram`, which takes
    longer than the arithmetic.

    Parameters
    ----------
    gram, covariance : ndarray
        ``X.T @ X`` and ``X.T @ y`` of centred data.
    masks : ndarray of shape (column_count, DOUBLE_LANE_COUNT)
        1 where a lane's subset has the column, and 0 elsewhere.
    paths : ndarray of shape (component_count, column_count, DOUBLE_LANE_COUNT)
        The output. Components beyond the rank of a subset repeat the previous coefficients.
    workspace : ndarray of shape (2 * component_count + 1, column_count, DOUBLE_LANE_COUNT)
    """
    column_count = len(masks)
    residual_covariance = workspace[-1]
    zero = total_variance = subset_size = broadcast_double(0)
    for i in range(column_count):
        mask = load_doubles(masks, i)
        store_vector(residual_covariance, i, mask * broadcast_double(covariance[i]))
        total_variance = multiply_add(mask, broadcast_double(gram[i, i]), total_variance)
        subset_size = subset_size + mask
    for a in range(len(paths)):
        rotation = workspace[2 * a]
        loading = workspace[2 * a + 1]
        for i in range(column_count):
            store_vector(rotation, i, load_doubles(residual_covariance, i))
        for b in range(a):
            overlap = _compute_dot_products(workspace[2 * b + 1], residual_covariance)
            _add_multiples(rotation, zero - overlap, workspace[2 * b])
        multiply_transposed(gram, rotation, loading)
        score_squares = _compute_dot_products(rotation, loading)
        explained = _compute_dot_products(rotation, residual_covariance)
        squared_norm = _compute_dot_products(rotation, rotation)
        min_squares = broadcast_double(_MIN_VARIANCE_FRACTION) * total_variance * squared_norm
        # The inverse is 0 beyond the rank of the subset.
        inverse = select_greater(score_squares, min_squares, broadcast_double(1) / score_squares, zero)
        inverse = select_greater(score_squares, broadcast_double(_MIN_SCORE_SQUARES), inverse, zero)
        inverse = select_greater(subset_size, broadcast_double(a), inverse, zero)
        for i in range(column_count):
            store_vector(loading, i, load_doubles(loading, i) * load_doubles(masks, i) * inverse)
            store_vector(paths[a], i, load_doubles(paths[a - 1], i) if a else zero)
        _add_multiples(paths[a], explained * inverse, rotation)
        _add_multiples(residual_covariance, zero - explained, loading)


@compile_inlined_kernel
def _compute_dot_products(first: np.ndarray, second: np.ndarray) -> Any:
    """Return the dot product in each lane of two (column, lane) arrays."""
    total = broadcast_double(0)
    for i in range(len(first)):
        total = total + load_doubles(first, i) * load_doubles(second, i)
    return total


@compile_inlined_kernel
def _add_multiples(total: np.ndarray, factors: Any, addend: np.ndarray) -> None:
    """Add `addend`, times each lane's one of `factors`, to `total`. Both arrays are (column, lane)."""
    for i in range(len(total)):
        store_vector(total, i, multiply_add(factors, load_doubles(addend, i), load_doubles(total, i)))


@compile_inner_kernel
def multiply_transposed(matrix: np.ndarray, vectors: np.ndarray, result: np.ndarray) -> None:
    """Write ``matrix.T @ vectors`` to `result`, which like `vectors` has a column for each lane."""
    for j in range(len(result)):
        store_vector(result, j, broadcast_double(0))
    row_count = len(vectors)
    for first in range(0, row_count - _ROWS_PER_PASS + 1, _ROWS_PER_PASS):
        rows = matrix[first:]
        a, b = load_doubles(vectors, first), load_doubles(vectors, first + 1)
        c, d = load_doubles(vectors, first + 2), load_doubles(vectors, first + 3)
        for j in range(len(result)):
            total = multiply_add(a, broadcast_double(rows[0, j]), load_doubles(result, j))
            total = multiply_add(b, broadcast_double(rows[1, j]), total)
            total = multiply_add(c, broadcast_double(rows[2, j]), total)
            store_vector(result, j, multiply_add(d, broadcast_double(rows[3, j]), total))
    for i in range(row_count - row_count % _ROWS_PER_PASS, row_count):
        a = load_doubles(vectors, i)
        for j in range(len(result)):
            store_vector(result, j, multiply_add(a, broadcast_double(matrix[i, j]), load_doubles(result, j)))


def solve_pls_path(gram: np.ndarray, covariance: np.ndarray, component_count: int) -> np.ndarray:
    """Return the (component, column) PLS coefficients from ``X.T @ X``, which may be larger, and ``X.T @ y``."""
    masks = np.ones((len(covariance), DOUBLE_LANE_COUNT))
    paths = np.empty((component_count, *masks.shape))
    fill_coefficient_paths(gram, covariance, masks, paths, np.empty((2 * component_count + 1, *masks.shape)))
    return paths[:, :, 0]


def compute_column_scales(x: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column of `x`, or 1 where it is constant up to float32 rounding."""
    deviations = x.std(axis=0)
    return np.where(deviations > _MIN_RELATIVE_DEVIATION * np.abs(x).max(axis=0), deviations, 1.0)


def compute_pls_path(x: np.ndarray, y: np.ndarray, component_count: int, scale: bool = False) -> np.ndarray:
    """Return the PLS coefficients for 1 to `component_count` components, as (component_count, column_count).

    They apply to centred `x` and `y` in their original units. With `scale`, the columns are standardised for the fit.
    """
    divisors = compute_column_scales(x) if scale else np.ones(x.shape[1])
    centred = (x - x.mean(axis=0)) / divisors
    return solve_pls_path(centred.T @ centred, centred.T @ (y - y.mean()), component_count) / divisors


def compute_vip_scores(x: np.ndarray, y: np.ndarray, component_count: int, scale: bool = False) -> np.ndarray:
    """Return each column's variable importance in projection (VIP).

    Parameters
    ----------
    x : ndarray of shape (row_count, column_count)
    y : ndarray of shape (row_count,)
    component_count : int
        The maximum number of PLS components.
    scale : bool
        Whether to standardise the columns.

    Returns
    -------
    ndarray of shape (column_count,)
        Scores whose mean square is 1.
    """
    deflated_x = (x - x.mean(axis=0)) / (compute_column_scales(x) if scale else 1)
    centred_y = y - y.mean()
    weighted_squares = np.zeros(x.shape[1])
    total_explained = 0.0
    variance = float((deflated_x**2).sum())
    for _ in range(min(component_count, x.shape[1])):
        weights = deflated_x.T @ centred_y
        weights /= np.linalg.norm(weights) or 1
        scores = deflated_x @ weights
        if scores @ scores <= _MIN_VARIANCE_FRACTION * variance:
            break
        explained = (centred_y @ scores) ** 2 / (scores @ scores)
        weighted_squares = weighted_squares + explained * weights**2
        total_explained = total_explained + explained
        deflated_x = deflated_x - np.outer(scores, scores @ deflated_x / (scores @ scores))
    return np.sqrt(x.shape[1] * weighted_squares / (total_explained or 1))


class PLSR(RegressorMixin, BaseEstimator):
    """Partial least squares regression for one target.

    It equals scikit-learn's `PLSRegression`, but stops adding components at the rank of the columns.

    Parameters
    ----------
    n_components : int
        The maximum number of components.
    scale : bool
        Whether to standardise the columns. They are always centred.

    Attributes
    ----------
    coef_ : ndarray of shape (feature_count,)
        The coefficients of the centred columns, in their original units.

    Examples
    --------
    >>> from spadmap.train import PLSR
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> PLSR(5).fit(x, y).coef_[[3, 7]].round(1).tolist()
    [2.0, -2.0]
    """

    _parameter_constraints: ClassVar[Constraints] = {"n_components": require_integer(1), "scale": BOOLEAN}

    def __init__(self, n_components: int = 2, *, scale: bool = False) -> None:
        self.n_components = n_components
        self.scale = scale

    def fit(self, X: Any, y: Any) -> PLSR:
        """Fit the coefficients to `X`, of shape (row_count, feature_count), and `y`, of shape (row_count,)."""
        self._validate_params()
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        self.coef_ = compute_pls_path(x, y.astype(float), self.n_components, self.scale)[-1]
        self.centre_ = x.mean(axis=0)
        self.y_mean_ = y.mean()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the prediction for each row of `X`."""
        check_is_fitted(self)
        return (validate_data(self, X, reset=False) - self.centre_) @ self.coef_ + self.y_mean_
