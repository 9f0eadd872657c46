"""The learners by name: each one's estimator, hyperparameter ranges and cost per pixel. See docs/methods.md."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.ensemble import BaggingRegressor, GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR
from xgboost import XGBRegressor

from trainer.learners.ensembles import BlendRegressor, StackRegressor
from trainer.learners.estimators import BPNetwork, NeighboursRegressor, StandardisedRegressor
from trainer.learners.gaussian_process import GaussianProcess
from trainer.learners.kelm import KELM, MAX_CENTRE_COUNT
from trainer.learners.pls import PLSR
from trainer.learners.space import Integer, Real, SearchSpace, Vector

ParameterGrid = Mapping[str, Sequence[Any]]
_BP_HIDDEN_UNIT_COUNT = 6
_MAX_UNSAMPLED_FEATURE_COUNT = 30  # with more features, each node of a tree tries a sample of them
_MIN_TREE_COUNT = 10
_MAX_PLS_COMPONENT_COUNT = 20
_MAX_NEIGHBOUR_COUNT = 25
_BAGGING_MEMBER_COUNT = 10
_ACTIVATION_OPERATION_COUNT = 10  # the nominal cost of one kernel or activation function, beyond its dot product


@dataclass(frozen=True)
class LearnerConfig:
    """The inputs that a learner's hyperparameters depend on. `effort` scales the number of trees and epochs."""

    row_count: int
    feature_count: int
    seed: int
    effort: float = 1.0

    def scale_tree_count(self, tree_count: int) -> int:
        """Return `tree_count` scaled by `effort`."""
        return max(_MIN_TREE_COUNT, round(tree_count * self.effort))

    def scale_gammas(self, *widths: float) -> list[float]:
        """Divide `widths` by `feature_count`, with which squared distances between standardised rows grow."""
        return [width / self.feature_count for width in widths]

    @property
    def max_feature_fraction(self) -> float:
        """The fraction of the features to try at each node of a tree. Adjacent bands are largely redundant."""
        return 1.0 if self.feature_count <= _MAX_UNSAMPLED_FEATURE_COUNT else 2 / math.sqrt(self.feature_count)


@dataclass(frozen=True)
class Learner:
    """An estimator with its hyperparameter ranges, by `set_params` key.

    `default_grid` is searched if a recipe names no search, `grid` by grid search, and `space` by the other searches.
    """

    display_name: str
    estimator: BaseEstimator
    default_grid: ParameterGrid = field(default_factory=dict)
    grid: ParameterGrid = field(default_factory=dict)
    space: SearchSpace = field(default_factory=dict)


def _prefix_parameter_names(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {f"estimator__{name}": value for name, value in parameters.items()}


def _make_standardised_learner(
    display_name: str, estimator: BaseEstimator, *, default_grid: ParameterGrid, grid: ParameterGrid, space: SearchSpace
) -> Learner:
    return Learner(
        display_name,
        StandardisedRegressor(estimator),
        default_grid=_prefix_parameter_names(default_grid),
        grid=_prefix_parameter_names(grid),
        space=_prefix_parameter_names(space),
    )


def _make_plsr(config: LearnerConfig) -> Learner:
    max_component_count = max(1, min(_MAX_PLS_COMPONENT_COUNT, config.feature_count, config.row_count // 2))
    grid: ParameterGrid = {"scale": [False, True], "n_components": range(1, max_component_count + 1)}
    space = {"n_components": Integer(min(2, max_component_count), min(8, max_component_count))}
    return Learner("PLSR", PLSR(min(3, max_component_count), scale=True), default_grid=grid, grid=grid, space=space)


def _make_ridge(_: LearnerConfig) -> Learner:
    grid = {"alpha": np.logspace(4, -3, 15).tolist()}
    return _make_standardised_learner(
        "ridge", Ridge(), default_grid=grid, grid=grid, space={"alpha": Real(1e-3, 1e4, log=True)}
    )


def _make_knn(config: LearnerConfig) -> Learner:
    max_neighbour_count = max(2, min(_MAX_NEIGHBOUR_COUNT, config.row_count // 2))
    grid = {"n_neighbors": [count for count in (25, 15, 10, 7, 5, 3, 2) if count <= max_neighbour_count]}
    return _make_standardised_learner(
        "KNN",
        NeighboursRegressor(),
        default_grid=grid,
        grid=grid,
        space={"n_neighbors": Integer(1, max_neighbour_count)},
    )


def _make_svr(config: LearnerConfig) -> Learner:
    min_gamma, default_gamma, max_gamma = config.scale_gammas(0.003, 0.1, 3)
    return _make_standardised_learner(
        "SVR",
        SVR(C=3, gamma=default_gamma),
        default_grid={"C": [1, 10], "gamma": config.scale_gammas(0.03, 0.3)},
        grid={"C": [0.3, 1, 3, 10, 30], "gamma": config.scale_gammas(0.01, 0.03, 0.1, 0.3, 1), "epsilon": [0.2, 0.05]},
        space={
            "C": Real(0.1, 100, log=True),
            "gamma": Real(min_gamma, max_gamma, log=True),
            "epsilon": Real(0.01, 0.3, log=True),
        },
    )


def _make_kelm(config: LearnerConfig) -> Learner:
    min_gamma, default_gamma, max_gamma = config.scale_gammas(0.003, 0.1, 3)
    grid = {"gamma": config.scale_gammas(0.01, 0.03, 0.1, 0.3, 1), "alpha": [3, 0.3, 0.03, 0.003]}
    space = {"alpha": Real(1e-3, 10, log=True), "gamma": Real(min_gamma, max_gamma, log=True)}
    return _make_standardised_learner("KELM", KELM(gamma=default_gamma), default_grid=grid, grid=grid, space=space)


def _make_gaussian_process(_: LearnerConfig) -> Learner:
    return Learner("Gaussian process", GaussianProcess())


def _make_bp_network(config: LearnerConfig) -> Learner:
    network = BPNetwork(_BP_HIDDEN_UNIT_COUNT, epochs=max(40, round(100 * config.effort)), random_state=config.seed)
    space = {"start": Vector(-1, 1, BPNetwork.count_weights(config.feature_count, _BP_HIDDEN_UNIT_COUNT))}
    grid: ParameterGrid = {"hidden": [3, 6, 12], "alpha": [10, 1, 0.1]}
    return _make_standardised_learner("BP network", network, default_grid={}, grid=grid, space=space)


def _make_tree_count_range(config: LearnerConfig) -> Integer:
    return Integer(config.scale_tree_count(50), config.scale_tree_count(300))


def _make_random_forest(config: LearnerConfig) -> Learner:
    feature_fraction = config.max_feature_fraction
    # Smaller leaves memorise readings, which makes maps noisy and large tables' forests slow.
    min_leaf_size = max(min(5, config.row_count // 20), config.row_count // 400, 1)
    return Learner(
        "random forest",
        RandomForestRegressor(
            config.scale_tree_count(150),
            max_features=max(feature_fraction / 2, min(feature_fraction, 0.34)),
            min_samples_leaf=min_leaf_size,
            random_state=config.seed,
        ),
        grid={
            "max_features": [feature_fraction / 3, feature_fraction],
            "max_depth": [4, 7, 10],
            "min_samples_split": [10, 2],
        },
        space={
            "n_estimators": _make_tree_count_range(config),
            "max_depth": Integer(3, 10),
            "min_samples_split": Integer(2, 10),
            "max_features": Real(feature_fraction / 5, feature_fraction),
        },
    )


def _make_gbm(config: LearnerConfig) -> Learner:
    tree_count = config.scale_tree_count(150)
    return Learner(
        "GBM",
        GradientBoostingRegressor(
            n_estimators=tree_count,
            learning_rate=min(0.3, 6 / tree_count),
            min_samples_leaf=3,
            subsample=0.7,
            max_features=config.max_feature_fraction,
            random_state=config.seed,
        ),
        grid={
            "learning_rate": [0.02, 0.06, 0.2],
            "max_depth": [3, 6, 10],
            "min_samples_leaf": [5, 2],
            "subsample": [0.6, 1.0],
        },
        space={
            "n_estimators": _make_tree_count_range(config),
            "learning_rate": Real(0.01, 0.5, log=True),
            "max_depth": Integer(3, 10),
            "min_samples_split": Integer(2, 10),
            "min_samples_leaf": Integer(2, 5),
            "subsample": Real(0.5, 1),
        },
    )


def _make_xgboost(config: LearnerConfig) -> Learner:
    tree_count = config.scale_tree_count(150)
    return Learner(
        "XGBoost",
        XGBRegressor(
            n_estimators=tree_count,
            learning_rate=min(0.3, 7.5 / tree_count),
            max_depth=4,
            min_child_weight=3,
            reg_lambda=1.0,
            subsample=0.7,
            colsample_bylevel=config.max_feature_fraction,
            tree_method="exact",
            n_jobs=1,
            random_state=config.seed,
        ),
        grid={
            "learning_rate": [0.03, 0.1],
            "max_depth": [2, 4, 6],
            "min_child_weight": [5, 1],
            "reg_lambda": [10.0, 1.0],
        },
        space={
            "n_estimators": _make_tree_count_range(config),
            "learning_rate": Real(0.01, 0.5, log=True),
            "max_depth": Integer(2, 10),
            "min_child_weight": Integer(1, 10),
            "reg_lambda": Real(0.1, 30, log=True),
            "subsample": Real(0.5, 1),
        },
    )


@dataclass(frozen=True)
class EnsembleLearner:
    """A learner whose members are tuned separately, and then combined by `combine_members`."""

    display_name: str
    member_names: tuple[str, ...]
    combine_members: Callable[[list[BaseEstimator], LearnerConfig], BaseEstimator]


def _build_stacking(members: list[BaseEstimator], config: LearnerConfig) -> StackRegressor:
    return StackRegressor(members, StandardisedRegressor(SVR(C=1, gamma=0.05)), random_state=config.seed)


def _build_bagging(members: list[BaseEstimator], config: LearnerConfig) -> StandardisedRegressor:
    return StandardisedRegressor(
        BaggingRegressor(members[0].estimator, _BAGGING_MEMBER_COUNT, random_state=config.seed)
    )


SINGLE_LEARNERS: dict[str, Callable[[LearnerConfig], Learner]] = {
    "plsr": _make_plsr,
    "ridge": _make_ridge,
    "knn": _make_knn,
    "svr": _make_svr,
    "rf": _make_random_forest,
    "gbm": _make_gbm,
    "xgboost": _make_xgboost,
    "bp": _make_bp_network,
    "kelm": _make_kelm,
    "gp": _make_gaussian_process,
}
ENSEMBLE_LEARNERS = {
    "stacking": EnsembleLearner("stacking", ("svr", "rf", "knn", "ridge"), _build_stacking),
    "bagging": EnsembleLearner("bagged SVR", ("svr",), _build_bagging),
    "blend": EnsembleLearner("blend", ("plsr", "ridge", "gp", "rf", "gbm"), lambda members, _: BlendRegressor(members)),
}
LEARNER_NAMES = (*SINGLE_LEARNERS, *ENSEMBLE_LEARNERS)


def get_learner_display_name(name: str) -> str:
    """Return the name of the learner `name` as reports show it."""
    if name in ENSEMBLE_LEARNERS:
        return ENSEMBLE_LEARNERS[name].display_name
    return SINGLE_LEARNERS[name](LearnerConfig(row_count=20, feature_count=1, seed=0)).display_name


def estimate_operation_count(estimator: BaseEstimator, config: LearnerConfig) -> int:
    """Estimate the arithmetic operations per pixel of `estimator`. Unlike a timing, a count is reproducible."""
    match estimator:
        case BlendRegressor() | StackRegressor():
            final_operation_count = 4 * config.row_count if isinstance(estimator, StackRegressor) else 0
            return final_operation_count + sum(estimate_operation_count(member, config) for member in estimator.members)
        case StandardisedRegressor():
            return estimate_operation_count(estimator.estimator, config)
        case RandomForestRegressor() | GradientBoostingRegressor() | XGBRegressor():
            return int((estimator.n_estimators or 0) * min(estimator.max_depth or 99, math.log2(config.row_count)))
        case BPNetwork():
            return (config.feature_count + _ACTIVATION_OPERATION_COUNT) * estimator.hidden
        case KELM() | GaussianProcess():
            return (config.feature_count + _ACTIVATION_OPERATION_COUNT) * min(config.row_count, MAX_CENTRE_COUNT)
        case PLSR() | Ridge():
            return config.feature_count
    return (config.feature_count + _ACTIVATION_OPERATION_COUNT) * config.row_count
