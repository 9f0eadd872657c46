"""Tests of the ranking of samples that are paler than a model's readings."""

import numpy as np
import pytest

from edge_runtime.core.bands import Band
from edge_runtime.model.applicability import Applicability
from edge_runtime.model.estimator import Estimator
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.released.test_format_1 import FORMAT_1_DIRECTORY
from tests.support.builders import MAVIC_BANDS, get_float_column, read_rows, write_file, write_rows
from tests.support.commands import run_cli
from tests.support.fields import MAVIC_BAND_NAMES
from tests.support.pale_plants import MODEL_TYPES, READING_RANGE, WAVELENGTHS, build_model
from trainer.samples.table import Measurements
from trainer.simulation.spectra import compute_leaf_reflectance

MODELS = [(model_type, card_format) for model_type in MODEL_TYPES for card_format in (2, 3)]


def predict_leaves(model, reflectance, bands=MAVIC_BANDS):
    """Return the values, the flags and the bound."""
    estimator = Estimator(model, bands, is_ranking=False, is_leaves=True, is_masked=True)
    inputs = estimator.evidence_reader.inputs
    table = inputs.build_table(Measurements(bands, reflectance, {}).compute_channels(inputs))
    values, _, flags = estimator.predict_table(table, Applicability()).predictions
    return values, flags, estimator.paler_than


def compute_dead_leaves(wavelengths):
    """Return the reflectance of a white, a straw-coloured and a dark brown leaf."""
    levels = ([0.8, 0.8, 0.8], [0.15, 0.4, 0.55], [0.03, 0.13, 0.33])
    return np.transpose([np.interp(wavelengths, [450, 660, 860], level) for level in levels])


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "card_format"), MODELS)
def test_paler_leaves_are_ordered_under_bound(model_type, card_format):
    spad = np.array([45, 25, 20, 15, 10, 5, 1.0])
    values, flags, bound = predict_leaves(
        Model(deserialise_model(build_model(model_type, card_format))), compute_leaf_reflectance(WAVELENGTHS, spad)
    )
    assert bound == pytest.approx(READING_RANGE[0], abs=0.5)
    assert values[0] == pytest.approx(45, abs=3)
    assert (np.diff(values) < 0).all()
    assert flags[2:].all()
    assert values[1] < bound
    assert values.min() >= 0


@pytest.mark.parametrize(("model_type", "card_format"), [*MODELS, ("adapted", 1)])
def test_dead_leaves_are_ranked_under_mildly_pale_leaf(model_type, card_format):
    model = (
        Model.load(FORMAT_1_DIRECTORY / "adapted.onnx")
        if card_format == 1
        else Model(deserialise_model(build_model(model_type, card_format)))
    )
    mildly_pale = compute_leaf_reflectance(WAVELENGTHS, np.array([33.0]))
    values, flags, bound = predict_leaves(model, np.hstack([mildly_pale, compute_dead_leaves(WAVELENGTHS)]))
    assert flags[1:].all()
    assert values[1:].max() < min(values[0], bound)
    assert values[1] == pytest.approx(0, abs=0.1)


def test_raw_kernel_model_predicts_white_leaf_as_healthy():
    """Without the pallor test, a kernel model returns to its mean far from its data."""
    model = Model(deserialise_model(build_model("kernel")))
    features = Measurements(MAVIC_BANDS, compute_dead_leaves(WAVELENGTHS), {}).compute_features(model.card.inputs)
    assert model.predict(features).min() > 40


def test_leaf_starter_ranks_dead_leaves_under_bound():
    wavelengths = np.arange(400.0, 901, 5)
    bands = [Band(wavelength=wavelength) for wavelength in wavelengths]
    values, flags, bound = predict_leaves(Model.load("leaf-chlorophyll"), compute_dead_leaves(wavelengths), bands)
    assert flags[:2].all()
    assert values.min() >= 0
    assert values[:2].max() < bound


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_format_2_card_keeps_unflagged_estimates(model_type):
    model = Model(deserialise_model(build_model(model_type, 2)))
    reflectance = compute_leaf_reflectance(WAVELENGTHS, np.linspace(10, 70, 200))
    values, flags, _ = predict_leaves(model, reflectance)
    table = model.card.inputs.build_table(
        Measurements(MAVIC_BANDS, reflectance, {}).compute_channels(model.card.inputs)
    )
    expected_values, expected_flags = model.predict_flagged(table, Applicability())
    np.testing.assert_array_equal(flags, expected_flags)
    assert 20 < np.count_nonzero(flags) < 180
    np.testing.assert_array_equal(values[flags == 0], expected_values[flags == 0])


@pytest.mark.parametrize(("model_type", "card_format"), MODELS)
def test_foreign_spectrum_with_strong_red_edge_is_not_paler(model_type, card_format):
    foreign = np.array([[0.01], [0.2], [0.15], [0.7]])
    values, flags, bound = predict_leaves(Model(deserialise_model(build_model(model_type, card_format))), foreign)
    assert flags[0] == 1
    assert values[0] > bound


def test_predict_reports_bound_of_paler_rows(tmp_path):
    table = write_rows(
        tmp_path / "leaves.csv", MAVIC_BAND_NAMES, compute_leaf_reflectance(WAVELENGTHS, np.array([45, 15, 5.0])).T
    )
    model = write_file(build_model("kernel"), tmp_path / "model.onnx")
    result = run_cli("predict", table, model=model, camera="mavic3m", out=tmp_path / "predictions.csv")
    rows = read_rows(tmp_path / "predictions.csv")
    np.testing.assert_array_equal(get_float_column(rows, "paler_than"), [np.nan, 35, 35])
    np.testing.assert_array_equal(get_float_column(rows, "lower")[1:], 0)
    assert "2 of 3 rows are paler than the model's readings: under 35" in result.stderr
    assert "unlike" not in result.stderr
