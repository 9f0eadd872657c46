"""Ensembles of other learners: blending and stacking."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from trainer.folds import make_k_fold_splits
from trainer.learners.estimators import fit_clone
from trainer.learners.held_out import CrossValidation, Fold, predict_fold

_MIN_MSE = 1e-300  # avoids a division by zero for a perfect fit
_BLEND_WEIGHT_EXPONENT = 3  # of the ratio of MSEs; empirical


class BlendRegressor(RegressorMixin, BaseEstimator):
    """Predict the mean of the predictions of `members`, weighted by `weights` if they are given."""

    def __init__(self, members: Sequence[BaseEstimator], weights: Sequence[float] | None = None) -> None:
        self.members = members
        self.weights = weights

    def fit(self, X: Any, y: Any) -> BlendRegressor:
        """Fit a clone of each member to `X` and `y`."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        self.members_ = [fit_clone(member, x, y) for member in self.members]
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the weighted mean of the members' predictions for `X`."""
        check_is_fitted(self)
        return np.average([member.predict(X) for member in self.members_], axis=0, weights=self.weights)


def compute_blend_weights(member_mses: Sequence[float]) -> list[float]:
    """Return weights that sum to 1: nearly equal for similar `member_mses`, and near 0 for a far larger MSE."""
    weights = (max(min(member_mses), _MIN_MSE) / np.maximum(member_mses, _MIN_MSE)) ** _BLEND_WEIGHT_EXPONENT
    return list(map(float, weights / weights.sum()))


class StackRegressor(RegressorMixin, BaseEstimator):
    """Fit `final` to the out-of-fold predictions of `members`. Unlike scikit-learn's, the folds respect groups."""

    def __init__(
        self, members: Sequence[BaseEstimator], final: BaseEstimator, *, folds: int = 5, random_state: int = 0
    ) -> None:
        self.members = members
        self.final = final
        self.folds = folds
        self.random_state = random_state

    def fit(self, X: Any, y: Any, groups: Any = None) -> StackRegressor:
        """Fit the members and the final estimator to `X` and `y`. Rows with equal `groups` stay in one fold."""
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True)
        y = y.astype(float)
        self.members_ = [fit_clone(member, x, y) for member in self.members]
        self.final_ = self.fit_final_estimator(x, y, np.arange(len(y)) if groups is None else np.asarray(groups))
        return self

    def fit_final_estimator(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray) -> BaseEstimator:
        """Return a clone of `final` that is fitted to the members' out-of-fold predictions."""
        validation = CrossValidation(x, y, groups, make_k_fold_splits(groups, self.folds, self.random_state))
        member_predictions = np.column_stack([validation.predict_out_of_fold(member) for member in self.members])
        return fit_clone(self.final, member_predictions, y)

    def predict(self, X: Any) -> np.ndarray:
        """Return the final estimator's predictions from the members' predictions for `X`."""
        check_is_fitted(self)
        return self.final_.predict(np.column_stack([member.predict(X) for member in self.members_]))


@predict_fold.register
def _predict_blend(estimator: BlendRegressor, fold: Fold) -> np.ndarray:
    return np.average([predict_fold(member, fold) for member in estimator.members], axis=0, weights=estimator.weights)


@predict_fold.register
def _predict_stack(estimator: StackRegressor, fold: Fold) -> np.ndarray:
    member_predictions = np.column_stack([predict_fold(member, fold) for member in estimator.members])
    return estimator.fit_final_estimator(fold.x, fold.y, fold.groups).predict(member_predictions)
