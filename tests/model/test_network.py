"""Tests that the network kernel runs adapted models and kernel machines, and matches ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR

from edge_runtime.model.engines import network
from edge_runtime.model.engines.onnx_runtime import CPU_PROVIDER, RuntimeEngine
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.support.builders import export_estimator
from trainer.adaptation.estimator import AdaptedEstimator
from trainer.export.graph import INPUT_NAME, GraphBuilder
from trainer.learners.ensembles import StackRegressor
from trainer.learners.estimators import BPNetwork, NeighboursRegressor, StandardisedRegressor
from trainer.learners.gaussian_process import GaussianProcess
from trainer.learners.kelm import KELM

STORED_ADAPTED_PATH = Path(__file__).parents[1] / "released/format-2/adapted.onnx"
LEARNERS = {
    "svr": StandardisedRegressor(SVR(gamma=0.1)),
    "kelm": StandardisedRegressor(KELM()),
    "network": StandardisedRegressor(BPNetwork()),
    "process": GaussianProcess(),
    "stack": StackRegressor(
        [StandardisedRegressor(SVR(gamma=0.1)), RandomForestRegressor(4), StandardisedRegressor(NeighboursRegressor())],
        StandardisedRegressor(SVR(gamma=0.05)),
    ),
}


def make_samples(row_count, seed=0):
    """Return five features that vary little about their means, as indices do, and a target."""
    scores = np.random.default_rng(seed).normal(size=(row_count, 5))
    x = (0.8 + 0.01 * scores).astype(np.float32).astype(float)
    return x, 40 + 5 * np.sin(scores[:, 0]) + scores @ [3, 2, 0, 1, 1]


def assert_network_matches_reference(file, columns):
    model = Model(file)
    assert model.engine.network is not None
    estimates = model.predict(columns)
    np.testing.assert_allclose(estimates, Model(file, "onnxruntime").predict(columns), rtol=0, atol=5e-4)
    np.testing.assert_array_equal(model.predict(columns[:, :2:-1])[::-1], estimates[3:])


def draw_domain_columns(model):
    domain = model.card.domain
    return np.random.default_rng(1).uniform(domain.low, domain.high, (1001, len(domain.low))).T


@pytest.mark.parametrize("name", LEARNERS)
def test_learner_runs_in_network_kernel(name):
    x, y = make_samples(120)
    file = deserialise_model(export_estimator(LEARNERS[name].fit(x, y), x))
    assert_network_matches_reference(file, make_samples(1001, seed=1)[0].T)


@pytest.mark.parametrize("converts_to_spad", [False, True])
@pytest.mark.parametrize("base", [StandardisedRegressor(Ridge()), RandomForestRegressor(4), LEARNERS["network"]])
def test_adapted_model_runs_in_network_kernel(base, converts_to_spad):
    x, y = make_samples(40)
    base_model = Model(deserialise_model(export_estimator(base.fit(x[:, :2], y), x[:, :2])))
    estimator = AdaptedEstimator(base_model, converts_to_spad, GaussianProcess())
    estimator.gaussian_process.fit(estimator.compute_process_inputs(x), y)
    columns = make_samples(1001, seed=1)[0].T
    columns[:2, :10] = 0.6  # where the linear base model is negative, and the conversion clips it
    assert_network_matches_reference(deserialise_model(export_estimator(estimator, x)), columns)


def test_collinear_features_need_fewer_products_and_match_for_any_input():
    x, y = make_samples(100)
    x = np.column_stack([x[:, :3], x[:, 1:3] @ np.random.default_rng(0).normal(size=(2, 8))])
    file = deserialise_model(export_estimator(GaussianProcess().fit(x, y), x))
    model = Model(file)
    assert len(model.engine.network.term_weights) < x.size / 2
    assert_network_matches_reference(file, np.hstack([x.T, draw_domain_columns(model)]))


@pytest.mark.parametrize("path_or_name", [STORED_ADAPTED_PATH, "leaf-chlorophyll", "leaf-anthocyanin"])
def test_stored_model_runs_in_network_kernel(path_or_name):
    model = Model.load(path_or_name)
    assert_network_matches_reference(model.file, draw_domain_columns(model))


@pytest.mark.parametrize("sample_count", [0, 1, 31, 33])
def test_network_handles_partial_vector_and_undefined_sample(sample_count):
    model = Model.load(STORED_ADAPTED_PATH)
    columns = draw_domain_columns(model).astype(np.float32, order="C")
    expected = model.engine.predict(columns)[:sample_count]
    columns[-1, 0] = expected[:1] = np.nan
    np.testing.assert_array_equal(model.engine.predict(columns[:, :sample_count].copy()), expected)


def test_error_in_rbf_term_is_detected_at_load(monkeypatch):
    monkeypatch.setattr(network, "_LOG2_E", 1.05 * network._LOG2_E)
    assert Model.load(STORED_ADAPTED_PATH).engine.name == "onnxruntime"


def test_exponential_matches_onnx_runtime_over_float32_range():
    builder = GraphBuilder()
    graph = builder.build_model(builder.add_node("MatMul", builder.add_node("Exp", INPUT_NAME), [[1.0]]), 1)
    kernel = network.compile_network(graph, {INPUT_NAME: 1})
    columns = np.linspace([-1e3, -85, -1], [-100, 85, 1], 999, dtype=np.float32).reshape(1, -1)
    expected = RuntimeEngine(graph, 1, [CPU_PROVIDER]).predict(columns)
    np.testing.assert_allclose(kernel.predict(columns), expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize(("operator", "constants"), [("Sigmoid", ()), ("Pow", (2.0,)), ("Div", (0.0,))])
def test_unsupported_node_is_left_to_onnx_runtime(operator, constants):
    builder = GraphBuilder()
    graph = builder.build_model(builder.add_node(operator, INPUT_NAME, *constants), 1)
    assert network.compile_network(graph, {INPUT_NAME: 1}) is None
