"""The learners, their fast paths and the splits, compared with scikit-learn and XGBoost."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor, StackingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.svm import SVR
from sklearn.tree import DecisionTreeRegressor
from xgboost import XGBRegressor

from trainer import folds
from trainer.learners import fast_trees, held_out
from trainer.learners.catalogue import LEARNER_NAMES, LearnerConfig
from trainer.learners.ensembles import StackRegressor
from trainer.learners.estimators import NeighboursRegressor, _apply_tanh
from trainer.learners.held_out import Fold, predict_by_fitting, predict_fold
from trainer.learners.kelm import KELM
from trainer.learners.pls import PLSR
from trainer.study.split_run import build_estimator


def make_fold(column_count=5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, column_count)).astype(np.float32).astype(float)
    x[:, 1] = x[:, 1].round()
    y = 40 + 4 * np.sin(2 * x[:, 0]) + 3 * x[:, 1] + x[:, 2] ** 2 + rng.normal(size=400)
    return Fold(x[:250], y[:250], np.arange(250), x[250:])


@pytest.mark.parametrize(
    ("estimator", "reference"),
    [
        (PLSR(3), PLSRegression(3, scale=False)),
        (PLSR(4, scale=True), PLSRegression(4)),
        (NeighboursRegressor(4), KNeighborsRegressor(4)),
        (
            StackRegressor([Ridge(), SVR()], SVR()),
            StackingRegressor([("r", Ridge()), ("s", SVR())], SVR(), cv=folds.make_k_fold_splits(np.arange(250), 5, 0)),
        ),
    ],
)
def test_estimator_matches_scikit_learn(estimator, reference):
    fold = make_fold()
    np.testing.assert_allclose(predict_by_fitting(estimator, fold), predict_by_fitting(reference, fold), rtol=1e-6)


def test_plsr_stops_at_column_rank():
    fold = make_fold(3)
    x_train, x_test = (np.column_stack([x, np.float32(x[:, 0] + 1), -x[:, 2]]) for x in (fold.x, fold.x_test))
    np.testing.assert_allclose(
        PLSR(20).fit(x_train, fold.y).predict(x_test), predict_by_fitting(PLSR(3), fold), rtol=1e-5
    )


@pytest.mark.parametrize(
    "estimator",
    [
        *(build_estimator(name, {}, LearnerConfig(250, 5, 0)) for name in ("plsr", "ridge", "kelm")),
        GradientBoostingRegressor(
            n_estimators=30, max_depth=4, min_samples_leaf=12, min_samples_split=30, random_state=0
        ),
        GradientBoostingRegressor(n_estimators=5, loss="huber", random_state=0),
        XGBRegressor(
            n_estimators=20,
            learning_rate=0.2,
            max_depth=3,
            min_child_weight=10,
            reg_lambda=4,
            tree_method="exact",
            random_state=0,
        ),
    ],
)
def test_fast_path_matches_library(estimator):
    fold = make_fold()
    np.testing.assert_allclose(predict_fold(estimator, fold), predict_by_fitting(estimator, fold), rtol=1e-5)


@pytest.mark.parametrize("column_count", [3, 4, 9])
@pytest.mark.parametrize("has_ties", [False, True])
def test_pruned_forest_matches_library_trees_on_equal_bootstraps(column_count, has_ties):
    fold = make_fold(column_count)
    if not has_ties:
        fold.x[:, 1] += np.linspace(0, 0.25, len(fold.x), dtype=np.float32)
        fold.x[:] = fold.x.astype(np.float32)
    assert fold.ranked_features.has_ties == has_ties
    limits = {"max_depth": 4, "min_samples_split": 40, "min_samples_leaf": 12}
    trees = [
        DecisionTreeRegressor(**limits).fit(fold.x, fold.y, sample_weight=counts)
        for counts in fast_trees.draw_bootstrap_counts(np.arange(len(fold.y)), 5, 0)
    ]
    expected = np.mean([tree.predict(fold.x_test) for tree in trees], axis=0)
    np.testing.assert_allclose(predict_fold(RandomForestRegressor(5, random_state=0, **limits), fold), expected)


@pytest.mark.parametrize("cache_bytes", [0, 10**7])
def test_forest_prediction_is_independent_of_earlier_forests(cache_bytes, monkeypatch):
    monkeypatch.setattr(held_out, "_MAX_FOREST_CACHE_BYTES", cache_bytes)
    shared_fold = make_fold()
    for tree_count, max_depth, max_features in [(10, 3, 2), (30, 8, 2), (20, 5, 2), (20, 5, 4)]:
        forest = RandomForestRegressor(tree_count, max_depth=max_depth, max_features=max_features, random_state=0)
        np.testing.assert_array_equal(predict_fold(forest, shared_fold), predict_fold(forest, make_fold()))


def test_network_activation_matches_tanh():
    arguments = np.linspace(-50, 50, 10_001)
    values = arguments.copy()
    _apply_tanh(values)
    np.testing.assert_allclose(values, np.tanh(arguments), rtol=0, atol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize("column_count", [5, 60])
@pytest.mark.parametrize("name", LEARNER_NAMES)
def test_fast_path_is_within_seed_variation(name, column_count):
    fold = make_fold(column_count)
    estimator, *reseeded = (build_estimator(name, {}, LearnerConfig(250, column_count, seed)) for seed in range(3))
    expected = predict_by_fitting(estimator, fold)
    seed_variation = max(np.linalg.norm(predict_by_fitting(other, fold) - expected) for other in reseeded)
    rounding = 1e-4 * np.linalg.norm(expected - expected.mean())
    assert np.linalg.norm(predict_fold(estimator, fold) - expected) <= 1.15 * seed_variation + rounding


@given(
    st.lists(st.integers(0, 12), min_size=12, max_size=60).filter(lambda groups: len(set(groups)) >= 3),
    st.integers(0, 99),
)
def test_splits_preserve_groups_and_rows(groups, seed):
    groups = np.array(groups)
    rng = np.random.default_rng(seed)
    x = rng.random((len(groups), 3))
    y = rng.random(len(groups))
    partitions = [folds.make_k_fold_splits(groups, 5, seed), folds.make_interleaved_splits(y, groups, 4)]
    holdouts = [
        folds.make_random_holdout(groups, 0.3, seed),
        folds.make_stratified_holdout(y, groups, 0.25, seed),
        folds.make_spxy_holdout(x, y, groups, 0.3),
    ]
    for train, test in [*partitions[0], *partitions[1], *holdouts]:
        assert sorted([*train, *test]) == list(range(len(groups)))
        assert min(len(train), len(test)) > 0
        assert not set(groups[train]) & set(groups[test])
    for partition in partitions:
        assert sorted(row for _, test in partition for row in test) == list(range(len(groups)))


def test_stratified_holdout_covers_target_range():
    _, test_indices = folds.make_stratified_holdout(np.arange(40.0), np.arange(40), 0.25, 0)
    assert (test_indices // 4).tolist() == list(range(10))


def test_spxy_holdout_trains_on_extremes():
    y = np.arange(40.0)
    assert {0, 39} <= set(folds.make_spxy_holdout(y[:, None] ** 2, y, np.arange(40), 0.5)[0])


@pytest.mark.parametrize(("row_count", "tolerance"), [(200, 1e-9), (1500, 0.03)])
def test_kelm_matches_kernel_ridge(row_count, tolerance):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count + 200, 4))
    y = np.sin(x[:, 0]) + x[:, 1] * x[:, 2] / 2 + rng.normal(0, 0.2, len(x))
    estimator = KELM(gamma=0.1).fit(x[:row_count], y[:row_count])
    reference = KernelRidge(0.1, kernel="rbf", gamma=0.1).fit(x[:row_count], y[:row_count])
    assert np.std(estimator.predict(x[row_count:]) - reference.predict(x[row_count:])) < tolerance
    assert len(estimator.centres_) == min(row_count, 600)
