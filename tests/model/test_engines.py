"""Tests that the compiled kernels match ONNX Runtime and the fitted estimators."""

import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, RandomForestRegressor
from sklearn.linear_model import Ridge
from xgboost import XGBRegressor

from edge_runtime.core.errors import ModelError
from edge_runtime.model.engines import trees
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.support.builders import export_estimator
from trainer.learners.ensembles import BlendRegressor
from trainer.learners.estimators import NeighboursRegressor, StandardisedRegressor
from trainer.learners.pls import PLSR

ENSEMBLES = {
    "stumps": GradientBoostingRegressor(n_estimators=37, max_depth=1),
    "gbm": GradientBoostingRegressor(n_estimators=40, max_depth=6, min_samples_leaf=20),
    "xgboost": XGBRegressor(n_estimators=40, max_depth=5),
    "1500 leaves": RandomForestRegressor(5, random_state=0),
    "257 leaves": ExtraTreesRegressor(3, max_leaf_nodes=257, random_state=0),
    "256 leaves": ExtraTreesRegressor(3, max_leaf_nodes=256, random_state=0),
    "no splits": RandomForestRegressor(3, min_samples_split=10_000),
    "in a blend": BlendRegressor(
        [PLSR(2), RandomForestRegressor(4, max_depth=5), GradientBoostingRegressor(n_estimators=9)]
    ),
}


def make_training_data(row_count=2400):
    rng = np.random.default_rng(0)
    x = np.column_stack(
        [rng.normal(size=row_count), rng.integers(-2, 3, row_count), rng.lognormal(0, 4, row_count), np.ones(row_count)]
    )
    x = x.astype(np.float32).astype(float)
    return x, 40 + 5 * np.sin(3 * x[:, 0]) + x[:, 1] + np.log(x[:, 2]) + rng.normal(size=row_count)


def load_kernel_and_reference(estimator, x, y):
    file = deserialise_model(export_estimator(estimator.fit(x, y), x))
    return Model(file), Model(file, "onnxruntime")


@pytest.mark.slow
@pytest.mark.parametrize("name", ENSEMBLES)
def test_kernel_matches_onnx_runtime_at_thresholds(name):
    x, y = make_training_data()
    kernel, reference = load_kernel_and_reference(ENSEMBLES[name], x, y)
    assert kernel.engine.name == "kernel"
    assert reference.engine.name == "onnxruntime"
    probes = [x.T.astype(np.float32), np.full((4, 2), [-3e38, 3e38], np.float32)]
    rng = np.random.default_rng(1)
    for ensemble in kernel.engine.ensembles.values():
        for feature, thresholds in ensemble.thresholds.items():
            for direction in (-np.inf, thresholds, np.inf):
                probes.append(probes[0][:, rng.integers(len(x), size=len(thresholds))])
                probes[-1][feature] = np.nextafter(thresholds, np.float32(direction))
    columns = np.hstack(probes)
    np.testing.assert_allclose(kernel.predict(columns), reference.predict(columns), rtol=3e-6)


@pytest.mark.slow
@pytest.mark.parametrize("threshold_count", [1, 2, 3, 255, 256, 1023, 1024, 65_535, 65_536])
def test_kernel_matches_estimator_at_digit_boundaries_of_ranks(threshold_count):
    x = np.arange(threshold_count + 1.0)[:, None]
    forest = RandomForestRegressor(1, bootstrap=False).fit(x, 1 + x[:, 0] / len(x))
    (ensemble,) = Model(deserialise_model(export_estimator(forest, x[:: len(x) // 100 + 1]))).engine.ensembles.values()
    assert len(ensemble.thresholds[0]) == threshold_count
    np.testing.assert_allclose(ensemble.predict(x.T.astype(np.float32)), forest.predict(x), rtol=3e-7)


def test_kernel_handles_degenerate_deep_tree():
    x = np.arange(60.0)[:, None]
    y = 10 + np.arange(60.0) % 2
    forest = RandomForestRegressor(1, bootstrap=False)
    kernel, reference = load_kernel_and_reference(forest, x, y)
    assert kernel.engine.name == "kernel"
    assert forest.estimators_[0].get_depth() > 50
    np.testing.assert_allclose(kernel.predict(x.T), reference.predict(x.T), rtol=1e-6)


def test_wide_range_of_leaf_values_keeps_precision():
    x = np.arange(60.0)[:, None]
    forest = RandomForestRegressor(1, bootstrap=False)
    kernel, reference = load_kernel_and_reference(forest, x, 3 ** x[:, 0])
    np.testing.assert_allclose(kernel.predict(x.T), reference.predict(x.T), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 511, 513, 70_000])
def test_prediction_is_independent_of_block_and_threads(count):
    x, y = make_training_data(200)
    kernel, _ = load_kernel_and_reference(ENSEMBLES["xgboost"], x, y)
    rows = np.arange(count) % len(x)
    np.testing.assert_array_equal(kernel.predict(x[rows].T, threads=3), kernel.predict(x.T)[rows])


@pytest.mark.slow
def test_non_finite_feature_gives_nan():
    x, y = make_training_data(100)
    columns = np.array([[np.nan, 0, 1, 1], [0, np.inf, 1, 1], [0, 0, 1, 1]]).T
    for model in load_kernel_and_reference(ENSEMBLES["xgboost"], x, y):
        assert np.isnan(model.predict(columns)).tolist() == [True, True, False]


def test_threshold_error_in_kernel_is_detected_at_load(monkeypatch):
    x, y = make_training_data(300)
    file = deserialise_model(export_estimator(ENSEMBLES["gbm"].fit(x, y), x))
    build_bins = trees.build_bins

    def build_shifted_bins(thresholds):
        return build_bins({feature: np.nextafter(values, np.float32("-inf")) for feature, values in thresholds.items()})

    monkeypatch.setattr(trees, "build_bins", build_shifted_bins)
    with pytest.raises(ModelError, match="differs from ONNX Runtime"):
        Model(file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("estimator", "engine"),
    [
        (PLSR(2), "linear"),
        (StandardisedRegressor(Ridge()), "linear"),
        (StandardisedRegressor(NeighboursRegressor(1)), "kernel"),
        (StandardisedRegressor(NeighboursRegressor(25)), "kernel"),
        (BlendRegressor([StandardisedRegressor(NeighboursRegressor(5)), PLSR(2), RandomForestRegressor(4)]), "kernel"),
    ],
)
def test_linear_and_neighbour_engines_match_estimator_in_any_order(estimator, engine):
    rng = np.random.default_rng(0)
    x, pixels = (rng.normal(size=(count, 4)).astype(np.float32) for count in (200, 3000))
    model, _ = load_kernel_and_reference(estimator, x.astype(float), 40 + x @ [5, 3, 0, 1] + rng.normal(size=200))
    assert model.engine.name == engine
    np.testing.assert_allclose(model.predict(pixels.T), estimator.predict(pixels.astype(float)), rtol=1e-5)
    np.testing.assert_array_equal(model.predict(pixels[::-1].T)[::-1], model.predict(pixels.T))
