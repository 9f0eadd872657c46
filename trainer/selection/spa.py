"""The successive projections algorithm (Araujo et al. 2001, with Galvao's final elimination)."""

from typing import ClassVar

import numpy as np
from scipy.stats import f as f_distribution
from sklearn.base import BaseEstimator

from edge_runtime.core.jit import compile_allocating_kernel
from trainer.folds import make_interleaved_splits
from trainer.learners.constraints import BOOLEAN, Constraints, require_integer
from trainer.learners.estimators import fit_clone
from trainer.selection.base import Selector, standardise_columns

_COLLINEARITY_TOLERANCE = 1e-11  # a column with a smaller fraction of its squared norm left is collinear
_GROUP_FOLD_COUNT = 10
_F_TEST_QUANTILE = 0.75  # a shorter prefix wins unless its PRESS is significantly higher at this quantile


class SPA(Selector):
    """Select features by the successive projections algorithm [Araujo2001]_.

    Each column starts a chain of minimally collinear columns. The prefix with the lowest predicted residual sum of
    squares (PRESS) is selected, and then pruned by an F test. PRESS is by leave-one-out or, if rows are grouped, by up
    to ten folds of whole groups.

    Parameters
    ----------
    min_features, max_features : int
        The bounds on the number of selected columns.
    scale : bool
        Whether to standardise the columns before the projections.

    References
    ----------
    .. [Araujo2001] Araújo et al. (2001). Chemometrics and Intelligent Laboratory Systems 57(2), 65-73.
       doi:10.1016/S0169-7439(01)00119-8

    Examples
    --------
    >>> from spadmap.train import SPA
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> SPA(max_features=2).fit(x, y).get_support(indices=True).tolist()
    [3, 7]
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "min_features": require_integer(1),
        "max_features": require_integer(1),
        "scale": BOOLEAN,
    }

    def __init__(self, *, min_features: int = 1, max_features: int = 25, scale: bool = False) -> None:
        self.min_features = min_features
        self.max_features = max_features
        self.scale = scale

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        if self.min_features > self.max_features:
            raise ValueError(f"min_features={self.min_features} must not exceed max_features={self.max_features}")
        has_groups = len(np.unique(groups)) < len(y)
        test_folds = [test for _, test in make_interleaved_splits(y, groups, _GROUP_FOLD_COUNT)] if has_groups else None
        max_test_row_count = max(map(len, test_folds or []), default=1)
        max_length = max(1, min(self.max_features, x.shape[1], len(y) - 1 - max_test_row_count))
        centred = standardise_columns(x) if self.scale else x - x.mean(axis=0)
        gram = centred.T @ centred
        chains = [compute_projection_chain(gram, start, max_length) for start in range(x.shape[1])]
        press_by_chain = [compute_prefix_press(x[:, columns], y, test_folds) for columns in chains]
        min_length = min(self.min_features, max(map(len, chains)))
        start = min(range(len(chains)), key=lambda i: press_by_chain[i][min_length - 1 :].min(initial=np.inf))
        columns = chains[start][: min_length + press_by_chain[start][min_length - 1 :].argmin()]
        relevance = np.abs(np.linalg.lstsq(standardise_columns(x[:, columns]), y - y.mean())[0])
        ranked_columns = columns[np.argsort(-relevance, kind="stable")]
        press = compute_prefix_press(x[:, ranked_columns], y, test_folds)
        self.path_ = [(size, float(np.sqrt(value / len(y)))) for size, value in enumerate(press, 1)]
        max_press = press.min() * f_distribution.ppf(_F_TEST_QUANTILE, len(y), len(y))
        return ranked_columns[: max(min_length, 1 + int(np.argmax(press <= max_press)))]


@compile_allocating_kernel
def compute_projection_chain(gram: np.ndarray, start_column: int, max_length: int) -> np.ndarray:
    """Return up to `max_length` columns from `start_column` on, by a pivoted Cholesky factorisation of `gram`.

    Each next column has the largest norm once the previous ones are projected out.
    """
    columns = np.empty(max_length, np.int64)
    factors = np.empty((max_length, len(gram)))
    norms = np.diag(gram).copy()
    for step in range(max_length):
        column = norms.argmax() if step else start_column
        if norms[column] <= 0:
            return columns[:step]
        columns[step] = column
        factors[step] = gram[column]
        for previous_step in range(step):
            factors[step] -= factors[previous_step, column] * factors[previous_step]
        factors[step] /= np.sqrt(norms[column])
        norms -= factors[step] ** 2
        norms[norms < _COLLINEARITY_TOLERANCE * np.diag(gram)] = 0
    return columns


def compute_prefix_press(x: np.ndarray, y: np.ndarray, test_folds: list[np.ndarray] | None) -> np.ndarray:
    """Return the PRESS of least squares on the first 1, 2, ... columns of `x`, without refitting.

    `test_folds` has the row indices of each fold. None means leave-one-out.
    """
    basis = np.linalg.qr(np.column_stack([np.ones(len(y)), x - x.mean(axis=0)]))[0]
    if test_folds is None:
        residuals = y[:, None] - np.cumsum(basis * (basis.T @ y), axis=1)
        return ((residuals / np.maximum(1 - np.cumsum(basis**2, axis=1), 1e-9)) ** 2).sum(axis=0)[1:]
    press = np.zeros(basis.shape[1])
    for test_indices in test_folds:
        # A Cholesky factor's leading blocks are those of the leading columns, so one serves every prefix.
        factor = np.linalg.cholesky(np.eye(len(press)) * (1 + 1e-9) - basis[test_indices].T @ basis[test_indices])
        solved = np.linalg.solve(
            factor, np.column_stack([basis.T @ y - basis[test_indices].T @ y[test_indices], basis[test_indices].T])
        )
        press += ((y[test_indices] - np.cumsum(solved[:, :1] * solved[:, 1:], axis=0)) ** 2).sum(axis=1)
    return press[1:]


class ChainedSelector(Selector):
    """Apply the selector `first`, and then `second` to the columns that remain, as in IRIV-SPA."""

    def __init__(self, first: BaseEstimator, second: BaseEstimator) -> None:
        self.first = first
        self.second = second

    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> np.ndarray:
        first = fit_clone(self.first, x, y, groups)
        second = fit_clone(self.second, first.transform(x), y, groups)
        self.path_ = first.path_ + second.path_[::-1]
        self.note_ = first.note_ or second.note_
        self.steps_ = first.steps_
        return first.get_support(indices=True)[second.support_]
