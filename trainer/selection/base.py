"""The base class of the selectors."""

from abc import abstractmethod
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from trainer.learners.constraints import Constraints
from trainer.learners.pls import compute_column_scales


class Selector(SelectorMixin, BaseEstimator):
    """A feature selector that follows scikit-learn's conventions. Subclasses implement `_select_columns`.

    Attributes
    ----------
    support_ : ndarray of shape (feature_count,)
        The mask of the selected columns.
    path_ : list of (int, float)
        The subset's size and the selector's own RMSE at each step.
    note_ : str or None
        Any assumption or fallback that the selector had to make.
    importances_ : dict of int to float
        By column index, for selectors that compute importances.
    steps_ : list of dict
        Selector-specific statistics of each step, for selectors that record them.
    """

    _parameter_constraints: ClassVar[Constraints] = {}

    def fit(self, X: Any, y: Any, groups: Any = None) -> Selector:
        """Select at least one column of `X`. Constant and duplicate columns are excluded first.

        Parameters
        ----------
        X : array_like of shape (row_count, feature_count)
            At least four rows.
        y : array_like of shape (row_count,)
        groups : array_like of shape (row_count,), optional
            Rows with equal values stay together in any validation that the selector does.

        Returns
        -------
        self
        """
        self._validate_params()
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=4)
        groups = np.arange(len(y)) if groups is None else np.asarray(groups)
        check_consistent_length(y, groups)
        self.path_: list[tuple[int, float]] = []
        self.note_: str | None = None
        self.steps_: list[dict[str, float]] = []
        self.importances_: dict[int, float] = {}
        # Constant and repeated columns add nothing, and would make most methods singular.
        # Adding 0.0 turns -0.0 into 0.0. In reverse order, the first of equal columns is stored last.
        first_indices = {column.tobytes(): index for index, column in reversed(list(enumerate(x.T + 0.0)))}
        distinct_indices = np.sort(list(first_indices.values()))
        valid_indices = distinct_indices[
            x[:, distinct_indices].std(axis=0) == compute_column_scales(x[:, distinct_indices])
        ]
        selected_indices = np.array([0])
        if len(valid_indices) > 1 and np.ptp(y) > 0:
            selected_indices = valid_indices[
                self._select_columns(np.ascontiguousarray(x[:, valid_indices]), y.astype(float), groups)
            ]
            self.importances_ = {
                int(valid_indices[column]): importance for column, importance in self.importances_.items()
            }
        elif len(valid_indices):
            selected_indices = valid_indices[:1]
        self.support_ = np.isin(np.arange(x.shape[1]), selected_indices)
        return self

    @abstractmethod
    def _select_columns(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> Any:
        """Return the indices of at least one column of `x`, whose columns are distinct and not constant."""

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def standardise_columns(x: np.ndarray) -> np.ndarray:
    """Return `x` with each column centred and scaled to unit variance. A constant column is only centred."""
    return (x - x.mean(axis=0)) / compute_column_scales(x)
