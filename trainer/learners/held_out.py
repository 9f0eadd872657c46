"""Fast predictions of held-out rows, which reuse the work that different hyperparameters have in common.

`predict_fold` dispatches on the estimator's type. Any type or parameter without a fast path is fitted normally.
"""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from functools import singledispatch
from typing import Any

import numpy as np
import scipy.linalg
from sklearn.base import BaseEstimator
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from xgboost import XGBRegressor

from trainer.folds import Split
from trainer.learners import fast_trees
from trainer.learners.estimators import BPNetwork, StandardisedRegressor, fit_clone
from trainer.learners.fast_trees import UNLIMITED_DEPTH, Forest
from trainer.learners.kelm import KELM, KernelSystem, compute_rbf_kernel
from trainer.learners.pls import PLSR, compute_column_scales, compute_pls_path
from trainer.learners.split_search import RankedFeatures, TreeParams

_PATH_COMPONENT_COUNT = 20  # one cached PLS path serves every `n_components` up to this
_MAX_FOREST_CACHE_BYTES = 8_000_000  # per fold: about 25 forests on 250 rows


class Fold:
    """Training rows (`x`, `y`, `groups`) and the rows to predict (`x_test`), with a cache of intermediate results."""

    def __init__(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray, x_test: np.ndarray) -> None:
        self.x = x
        self.y = y
        self.groups = groups
        self.x_test = x_test
        self._kernel_cache: tuple[float, KernelSystem, np.ndarray] | None = None
        self._forests: dict[tuple[TreeParams, int], Forest] = {}
        self._cache: dict[Hashable, Any] = {}

    def get_cached[Value](self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return the value cached under `key`, calling `compute` on first use."""
        if key not in self._cache:
            self._cache[key] = compute()
        return self._cache[key]

    @property
    def ranked_features(self) -> RankedFeatures:
        """The presorted features, for `fast_trees`."""
        return self.get_cached("ranked", lambda: RankedFeatures.from_rows(self.x, self.x_test))

    def get_forest(self, tree_count: int, tree_params: TreeParams, seed: int) -> Forest:
        """Return a forest of at least `tree_count` trees that predicts `x_test`, before it is pruned.

        It ignores the `max_depth` and `min_samples_split` of `tree_params`, so that it serves all their values.
        """
        growth_params = tree_params._replace(max_depth=UNLIMITED_DEPTH, min_samples_split=2)
        forest = self._forests.pop((growth_params, seed), None)
        if forest is None or len(forest.trees) < tree_count:
            bootstrap_counts = fast_trees.draw_bootstrap_counts(np.arange(len(self.y)), tree_count, seed)
            forest = fast_trees.grow_forest(
                self.ranked_features, self.y, bootstrap_counts, np.arange(self.x.shape[1]), growth_params, seed
            )
            forest = forest._replace(leaf_indices=forest.leaf_indices[:, len(self.y) :].copy())
        self._forests[growth_params, seed] = forest
        while sum(cached.byte_count for cached in self._forests.values()) > _MAX_FOREST_CACHE_BYTES:
            del self._forests[next(iter(self._forests))]  # the least recently used
        return forest

    def get_kernel_system(self, gamma: float) -> tuple[KernelSystem, np.ndarray]:
        """Return the system for `gamma`, and the kernel from `x_test` to its centres.

        Only the last result is cached, since each is large.
        """
        if self._kernel_cache is not None:
            cached_gamma, system, test_kernel = self._kernel_cache
            if cached_gamma == gamma:
                return system, test_kernel
        system = KernelSystem.from_samples(self.x, self.y, gamma)
        test_kernel = compute_rbf_kernel(self.x_test, system.centres, gamma)
        self._kernel_cache = gamma, system, test_kernel
        return system, test_kernel


class CrossValidation:
    """The folds of `x` and `y` given by `splits`. Their caches persist across estimators."""

    def __init__(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray, splits: Sequence[Split]) -> None:
        self._y = y
        self._folds = [(Fold(x[train], y[train], groups[train], x[test]), test) for train, test in splits]

    def predict_out_of_fold(self, estimator: BaseEstimator) -> np.ndarray:
        """Return each row's prediction by `estimator` fitted without its fold, or NaN if no fold tests the row."""
        predicted = np.full(len(self._y), np.nan)
        for fold, test in self._folds:
            predicted[test] = predict_fold(estimator, fold)
        return predicted

    def compute_mse(self, estimator: BaseEstimator) -> float:
        """Return the mean squared out-of-fold error of `estimator`."""
        return compute_mean_square(self.predict_out_of_fold(estimator) - self._y)


def compute_mean_square(errors: np.ndarray) -> float:
    """Return the mean square of `errors`, or infinity if any is NaN, so that a failed estimator never wins."""
    return float(np.nan_to_num(np.mean(errors**2), nan=np.inf, posinf=np.inf))


def predict_by_fitting(estimator: BaseEstimator, fold: Fold) -> np.ndarray:
    """Fit a clone of `estimator` to the training rows of `fold`, and predict its test rows."""
    return np.ravel(fit_clone(estimator, fold.x, fold.y, fold.groups).predict(fold.x_test))


predict_fold = singledispatch(predict_by_fitting)


def _has_defaults_except(estimator: BaseEstimator, *names: str) -> bool:
    """Return whether all parameters except `names` have their defaults, so that a fast path fits the same model."""
    defaults = _DEFAULT_PARAMETERS.get(type(estimator), {})
    return bool(defaults) and all(
        name in names or repr(getattr(estimator, name)) == value for name, value in defaults.items()
    )


_DEFAULT_PARAMETERS = {
    estimator_type: {name: repr(getattr(estimator_type(), name)) for name in estimator_type().get_params(deep=False)}
    for estimator_type in (Ridge, RandomForestRegressor, GradientBoostingRegressor, XGBRegressor)
}


@predict_fold.register
def _predict_standardised(estimator: StandardisedRegressor, fold: Fold) -> np.ndarray:
    target_mean = fold.y.mean()
    target_scale = fold.y.std() or 1.0

    def standardise_fold() -> Fold:
        column_means = fold.x.mean(axis=0)
        column_scales = compute_column_scales(fold.x)
        return Fold(
            x=(fold.x - column_means) / column_scales,
            y=(fold.y - target_mean) / target_scale,
            groups=fold.groups,
            x_test=(fold.x_test - column_means) / column_scales,
        )

    standardised_fold = fold.get_cached("standardised", standardise_fold)
    return predict_fold(estimator.estimator, standardised_fold) * target_scale + target_mean


@predict_fold.register
def _predict_plsr(estimator: PLSR, fold: Fold) -> np.ndarray:
    component_count = max(estimator.n_components, _PATH_COMPONENT_COUNT)

    def predict_path() -> np.ndarray:
        coefficients = compute_pls_path(fold.x, fold.y, component_count, estimator.scale)
        return coefficients @ (fold.x_test - fold.x.mean(axis=0)).T

    path_predictions = fold.get_cached(("pls", component_count, estimator.scale), predict_path)
    return path_predictions[estimator.n_components - 1] + fold.y.mean()


@predict_fold.register(Ridge)
def _predict_ridge(estimator: Ridge, fold: Fold) -> np.ndarray:
    if not _has_defaults_except(estimator, "alpha") or estimator.alpha <= 0:
        return predict_by_fitting(estimator, fold)

    def compute_svd() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        u, singular_values, vt = scipy.linalg.svd(fold.x - fold.x.mean(axis=0), full_matrices=False)
        return (fold.x_test - fold.x.mean(axis=0)) @ vt.T, singular_values, u.T @ (fold.y - fold.y.mean())

    projected_x_test, singular_values, projected_y = fold.get_cached("svd", compute_svd)
    return projected_x_test @ (singular_values * projected_y / (singular_values**2 + estimator.alpha)) + fold.y.mean()


@predict_fold.register
def _predict_network(estimator: BPNetwork, fold: Fold) -> np.ndarray:
    return copy(estimator).train_weights(fold.x, fold.y).compute_outputs(fold.x_test)


@predict_fold.register
def _predict_kelm(estimator: KELM, fold: Fold) -> np.ndarray:
    system, test_kernel = fold.get_kernel_system(estimator.gamma)
    return test_kernel @ system.solve_weights(estimator.alpha)


def _resolve_max_features(max_features: float | None, feature_count: int) -> int:
    """Return `max_features` as a count. As in scikit-learn, a float is a fraction and None means all."""
    if max_features is None:
        return feature_count
    if isinstance(max_features, float):
        return max(1, int(max_features * feature_count))
    return max(1, max_features)


_TREE_PARAMETER_NAMES = (
    "n_estimators",
    "max_depth",
    "min_samples_split",
    "min_samples_leaf",
    "max_features",
    "random_state",
)


def _get_tree_params(estimator: BaseEstimator, fold: Fold, *extra_names: str) -> TreeParams | None:
    """Return the tree parameters of `estimator`, or None if it uses any that the fast path does not support."""
    has_counts = isinstance(estimator.min_samples_split, int) and isinstance(estimator.min_samples_leaf, int)
    if not has_counts or isinstance(estimator.max_features, str) or not isinstance(estimator.random_state, int):
        return None
    if not _has_defaults_except(estimator, *_TREE_PARAMETER_NAMES, *extra_names):
        return None
    feature_count = fold.x.shape[1]
    return TreeParams(
        max_depth=estimator.max_depth or UNLIMITED_DEPTH,
        min_samples_split=estimator.min_samples_split,
        min_samples_leaf=estimator.min_samples_leaf,
        max_features=min(_resolve_max_features(estimator.max_features, feature_count), feature_count),
    )


@predict_fold.register(RandomForestRegressor)
def _predict_forest(estimator: RandomForestRegressor, fold: Fold) -> np.ndarray:
    tree_params = _get_tree_params(estimator, fold)
    if tree_params is None:
        return predict_by_fitting(estimator, fold)
    forest = fold.get_forest(estimator.n_estimators, tree_params, estimator.random_state)
    return forest.predict_by_tree(estimator.n_estimators, tree_params.max_depth, tree_params.min_samples_split).mean(0)


def _predict_boosted_trees(estimator: BaseEstimator, fold: Fold, tree_params: TreeParams) -> np.ndarray:
    return fast_trees.predict_boosting(
        fold.ranked_features,
        fold.y,
        tree_count=estimator.n_estimators,
        learning_rate=float(estimator.learning_rate),
        subsample=float(estimator.subsample or 1),
        tree_params=tree_params,
        seed=estimator.random_state,
    )


@predict_fold.register(GradientBoostingRegressor)
def _predict_gradient_boosting(estimator: GradientBoostingRegressor, fold: Fold) -> np.ndarray:
    tree_params = _get_tree_params(estimator, fold, "learning_rate", "subsample")
    return _predict_boosted_trees(estimator, fold, tree_params) if tree_params else predict_by_fitting(estimator, fold)


@predict_fold.register(XGBRegressor)
def _predict_xgboost(estimator: BaseEstimator, fold: Fold) -> np.ndarray:
    required_names = ("n_estimators", "learning_rate", "max_depth", "min_child_weight", "reg_lambda", "random_state")
    optional_names = ("subsample", "colsample_bylevel", "n_jobs", "tree_method")
    has_extra_parameters = hasattr(estimator, "kwargs")
    is_supported = _has_defaults_except(estimator, *required_names, *optional_names) and not has_extra_parameters
    if (
        not is_supported
        or estimator.tree_method != "exact"
        or any(getattr(estimator, name) is None for name in required_names)
    ):
        return predict_by_fitting(estimator, fold)
    tree_params = TreeParams(
        max_depth=estimator.max_depth or UNLIMITED_DEPTH,
        min_samples_split=2,
        min_samples_leaf=max(1, int(np.ceil(estimator.min_child_weight))),
        max_features=_resolve_max_features(float(estimator.colsample_bylevel or 1), fold.x.shape[1]),
        l2_penalty=float(estimator.reg_lambda),
    )
    return _predict_boosted_trees(estimator, fold, tree_params)
