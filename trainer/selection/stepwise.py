"""The Spearman filter, and the potato paper's two forward selections."""

from typing import ClassVar

import numpy as np
from scipy.stats import rankdata
from scipy.stats import t as t_distribution
from sklearn.base import BaseEstimator

from trainer.folds import make_k_fold_splits
from trainer.learners.constraints import FRACTION, REGRESSOR, SEED, Constraints, require_integer
from trainer.learners.held_out import CrossValidation
from trainer.selection.base import Selector, standardise_columns

# If other columns leave a smaller fraction of a column's variance, the remainder is rounding error.
COLLINEARITY_TOLERANCE = 1e-9


class SpearmanFilter(Selector):
    """Select the features whose rank correlation with the target is strong and significant.

    Parameters
    ----------
    threshold : float
        The value that the absolute Spearman correlation must exceed.
    p_value : float
        The two-sided significance level.
    fallback : int
        The number of most correlated features to keep if none passes. `note_` then says so.

    Examples
    --------
    >>> from spadmap.train import SpearmanFilter
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> SpearmanFilter(0.5).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "threshold": FRACTION,
        "p_value": FRACTION,
        "fallback": require_integer(1),
    }

    def __init__(self, threshold: float = 0.65, *, p_value: float = 0.01, fallback: int = 5) -> None:
        self.threshold = threshold
        self.p_value = p_value
        self.fallback = fallback

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        rho = np.abs(standardise_columns(rankdata(x, axis=0)).T @ standardise_columns(rankdata(y))) / len(y)
        t_statistics = rho * np.sqrt((len(y) - 2) / np.maximum(1 - rho**2, 1e-30))
        p_values = 2 * t_distribution.sf(t_statistics, len(y) - 2)
        passing_columns = np.flatnonzero((rho > self.threshold) & (p_values < self.p_value))
        if len(passing_columns):
            return passing_columns
        self.note_ = f"no feature passed the Spearman filter's |rho| > {self.threshold}, so the best few were kept"
        return np.argsort(-rho, kind="stable")[: self.fallback]


def compute_forward_order(x: np.ndarray, y: np.ndarray, max_column_count: int) -> tuple[list[int], list[float]]:
    """Order up to `max_column_count` columns of `x` by greedy least squares on `y`.

    Return their indices, and the fraction of the target's variance that is unexplained after each.
    """
    deflated_x = standardise_columns(x) / np.sqrt(len(y))
    residual = standardise_columns(y) / np.sqrt(len(y))
    order: list[int] = []
    unexplained = []
    while len(order) < max_column_count:
        norms = (deflated_x**2).sum(axis=0)
        is_independent = norms > COLLINEARITY_TOLERANCE
        if not is_independent.any():
            break
        gains = (residual @ deflated_x) ** 2 / np.maximum(norms, COLLINEARITY_TOLERANCE)
        column = int(np.where(is_independent, gains, -1).argmax())
        order.append(column)
        direction = deflated_x[:, column] / np.sqrt(norms[column])
        deflated_x = deflated_x - np.outer(direction, direction @ deflated_x)
        residual = residual - direction * (direction @ residual)
        unexplained.append(float(residual @ residual))
    return order, unexplained


class FFS(Selector):
    """Select features by fast forward selection, which adds the column that most lowers the least-squares error.

    Parameters
    ----------
    min_gain : float
        Selection stops when a column would remove less than this fraction of the remaining squared error.
    max_features : int
        The maximum number of selected columns.

    Examples
    --------
    >>> from spadmap.train import FFS
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> FFS(max_features=2).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "min_gain": FRACTION,
        "max_features": require_integer(1),
    }

    def __init__(self, *, min_gain: float = 0.01, max_features: int = 10) -> None:
        self.min_gain = min_gain
        self.max_features = max_features

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> list[int]:
        order, unexplained = compute_forward_order(x, y, min(self.max_features, len(y) - 2))
        self.path_ = [(size, float(np.sqrt(fraction) * y.std())) for size, fraction in enumerate(unexplained, 1)]
        stalled_sizes = (
            size
            for size in range(1, len(order))
            if unexplained[size] >= (1 - self.min_gain) * unexplained[size - 1] - 1e-12
        )
        return order[: next(stalled_sizes, len(order))]


class AFFS(Selector):
    """Select features for one learner by adaptive forward selection.

    Each step adds the column with the largest product of its gain in cross-validated error and its fraction of the
    standardised regression coefficients. It then drops any column whose removal lowers the error.

    Parameters
    ----------
    estimator : regressor
        The learner that scores each subset.
    max_features : int
        The maximum number of selected columns.
    candidates : int
        The number of columns to try at each step: those with the lowest least-squares error.
    folds : int
        The number of cross-validation folds.
    random_state : int
        The seed of the folds.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from spadmap.train import AFFS
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> AFFS(LinearRegression(), max_features=2).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "estimator": REGRESSOR,
        "max_features": require_integer(1),
        "candidates": require_integer(1),
        "folds": require_integer(2),
        "random_state": SEED,
    }

    def __init__(
        self,
        estimator: BaseEstimator,
        *,
        max_features: int = 8,
        candidates: int = 20,
        folds: int = 5,
        random_state: int = 0,
    ) -> None:
        self.estimator = estimator
        self.max_features = max_features
        self.candidates = candidates
        self.folds = folds
        self.random_state = random_state

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> list[int]:
        splits = make_k_fold_splits(groups, self.folds, self.random_state)
        scaled = standardise_columns(x)
        mse_cache: dict[frozenset[int], float] = {frozenset(): float(np.var(y))}

        def compute_mse(columns: list[int]) -> float:
            key = frozenset(columns)
            if key not in mse_cache:
                mse_cache[key] = CrossValidation(x[:, sorted(columns)], y, groups, splits).compute_mse(self.estimator)
            return mse_cache[key]

        selected: list[int] = []
        while len(selected) < self.max_features:
            fractions = self._find_candidates(scaled, y - y.mean(), selected)
            if not fractions:
                break
            gains = {
                column: (compute_mse(selected) - compute_mse([*selected, column])) * fraction
                for column, fraction in fractions.items()
            }
            best_column = max(gains, key=lambda column: gains[column])
            if selected and gains[best_column] <= 0:
                break
            selected.append(best_column)
            while len(selected) > 2:
                subsets = ([column for column in selected if column != dropped] for dropped in selected)
                best_subset = min(subsets, key=compute_mse)
                if compute_mse(best_subset) >= compute_mse(selected):
                    break
                selected = best_subset
            self.path_.append((len(selected), float(np.sqrt(compute_mse(selected)))))
        return selected

    def _find_candidates(self, x: np.ndarray, y: np.ndarray, selected: list[int]) -> dict[int, float]:
        """Return the columns that best extend `selected` by least squares, each with its fraction of the
        coefficients.
        """
        fits = []
        for column in range(x.shape[1]):
            columns = x[:, [*selected, column]]
            coefficients, _, rank, _ = np.linalg.lstsq(columns, y, rcond=np.sqrt(COLLINEARITY_TOLERANCE))
            if rank > len(selected):
                fraction = abs(coefficients[-1]) / (np.abs(coefficients).sum() or 1)
                fits.append((float(((columns @ coefficients - y) ** 2).sum()), column, float(fraction)))
        return {column: fraction for _, column, fraction in sorted(fits)[: self.candidates]}
