"""Tests of the export, the checksum and the validation of model files."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.errors import ModelError
from edge_runtime.model.file import deserialise_model, serialise_model
from edge_runtime.model.model import Model
from tests.support.builders import export_estimator, make_forest_model, make_identity_model, write_file
from tests.support.commands import run_cli
from trainer.learners.catalogue import LEARNER_NAMES, LearnerConfig
from trainer.learners.pls import PLSR
from trainer.study.split_run import build_estimator

FOREST_BYTES = make_forest_model("NDVI", "NDRE")


@pytest.mark.slow
@pytest.mark.parametrize("unit", [40, 0.1])
@pytest.mark.parametrize("learner", LEARNER_NAMES)
def test_exported_learner_matches_estimator_in_onnx_runtime(learner, unit):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(160, 4)) * [1, 0.001, 30, 0] + [0, 0.5, 100, 1]).astype(np.float32)
    y = unit * (1 + 0.2 * np.sin(x[:, 0]) + 0.003 * (x[:, 2] - 100))
    estimator = build_estimator(learner, {}, LearnerConfig(100, 4, 0, 0.3)).fit(
        x[:100].astype(float), y[:100].astype(float)
    )
    session = onnxruntime.InferenceSession(export_estimator(estimator, x[:100].astype(float)))
    actual = session.run(["estimate"], {"features": x[100:]})[0][:, 0]
    np.testing.assert_allclose(actual, estimator.predict(x[100:].astype(float)), atol=1e-3 * y.std())
    assert np.corrcoef(actual, y[100:])[0, 1] > 0.7
    assert json.loads(session.get_modelmeta().custom_metadata_map["spadmap.card"])["format"] == 3


def test_mismatched_export_is_rejected():
    class BiasedPLSR(PLSR):
        def predict(self, X):
            return 1.01 * super().predict(X)

    x = np.linspace(0, 1, 20)[:, None]
    with pytest.raises(ModelError, match="differs from the fitted one"):
        export_estimator(BiasedPLSR(1).fit(x, x[:, 0]), x)


@given(st.integers(0, len(FOREST_BYTES) - 1), st.integers(0, 7))
def test_flipped_bit_is_detected(byte_index, bit):
    damaged = bytearray(FOREST_BYTES)
    damaged[byte_index] ^= 1 << bit
    with pytest.raises(ModelError, match="damaged"):
        deserialise_model(bytes(damaged))


@given(st.integers(0, len(FOREST_BYTES) - 1))
def test_truncated_file_is_detected(length):
    with pytest.raises(ModelError, match="damaged"):
        deserialise_model(FOREST_BYTES[:length])


def test_newer_format_error_advises_upgrade():
    file = deserialise_model(FOREST_BYTES)
    with pytest.warns(UserWarning, match="serializ"), pytest.raises(ModelError, match=r"format 9.*upgrade"):
        deserialise_model(serialise_model(file.graph, file.card.model_copy(update={"format": 9, "unit": 1})))


def test_code_in_formula_is_rejected():
    file = deserialise_model(FOREST_BYTES)
    feature = file.card.inputs.features[0].model_copy(update={"formula": "__import__('os').getcwd()"})
    inputs = file.card.inputs.model_copy(update={"features": (feature, feature)})
    with pytest.raises(ModelError, match="not allowed"):
        deserialise_model(serialise_model(file.graph, file.card.model_copy(update={"inputs": inputs})))


def test_graph_with_wrong_feature_count_is_rejected():
    ndvi_graph = onnx.load_from_string(make_identity_model("NDVI"))
    content = serialise_model(ndvi_graph, deserialise_model(FOREST_BYTES).card)
    with pytest.raises(ModelError, match="does not take the card's 2 features"):
        Model(deserialise_model(content))


def test_missing_execution_provider_is_named():
    with pytest.raises(ModelError, match=r"no AbacusExecutionProvider.*CPUExecutionProvider"):
        Model(deserialise_model(FOREST_BYTES), providers=["AbacusExecutionProvider"])


def test_inspect_shows_bands_and_card(tmp_path):
    path = write_file(FOREST_BYTES, tmp_path / "model.onnx")
    assert "rededge 730 nm" in run_cli("inspect", path).stdout
    assert json.loads(run_cli("inspect", path, json=True).stdout)["unit"] == "SPAD"
