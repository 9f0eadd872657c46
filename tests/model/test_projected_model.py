"""Spectral models: their domain by T² and Q, and their maps from projections."""

from functools import cache

import numpy as np
import pytest
from pydantic import ValidationError

from edge_runtime.core.bands import Band
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.scatter import Scatter
from edge_runtime.features.spectra import Smoothing
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.mapping.mapper import compute_map_block
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.model.card import Card
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from edge_runtime.model.projected_model import MAX_ERROR_RMSE_FRACTION, project_model
from edge_runtime.sensors.options import InputOptions
from tests.support import real_tables as real
from tests.support.builders import make_model_card, make_scene, map_scene, write_rows
from tests.support.commands import requires_shared_data
from trainer.adaptation.adapt import adapt_model
from trainer.domain import add_domain_limits, fit_domain, fit_ellipsoid_domain
from trainer.export.verification import export_model
from trainer.learners.pls import PLSR
from trainer.samples.table import Measurements, read_sample_table
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan, simulate_raw_counts, write_envi
from trainer.simulation.spectra import compute_leaf_reflectance

BANDS = tuple(Band(wavelength=wavelength) for wavelength in SCAN_WAVELENGTHS)
GRID_NM = list(range(450, 900, 10))
SOURCES = [("R",), ("S", "D"), ("SNV",), ("MSC",)]


def simulate_spectra(spad, seed=0):
    rng = np.random.default_rng(seed)
    spectra = compute_leaf_reflectance(SCAN_WAVELENGTHS, np.asarray(spad, float)) * rng.normal(1, 0.04, len(spad))
    return spectra + rng.normal(0, 0.001, spectra.shape)


def train_plsr(sources, measurements, readings, fit=fit_domain, component_count=4):
    names = [f"{source}{wavelength}" for source in sources for wavelength in GRID_NM]
    reference = compute_leaf_reflectance(np.array(GRID_NM, float), np.array([40.0]))[:, 0]
    inputs = FeatureSet(
        features=[Feature(name=name, formula=name) for name in names],
        smoothing=Smoothing(window=24),
        scatter=Scatter(wavelengths=GRID_NM, reference=reference.tolist()) if sources[0] in ("SNV", "MSC") else None,
    )
    x = measurements.compute_features(inputs).T
    domain = fit(inputs, measurements.compute_channels(inputs), np.arange(len(readings)))
    card = make_model_card(inputs, x, domain=add_domain_limits(domain, inputs, measurements, readings))
    return export_model(PLSR(component_count).fit(x, readings), x, card)


@cache
def build_model(sources, fit=fit_domain):
    spad = np.linspace(30, 58, 80)
    return train_plsr(sources, Measurements(BANDS, simulate_spectra(spad), {}), spad, fit)


def load_model(content, engine="auto"):
    return Model(deserialise_model(content), engine)


@cache
def build_scene():
    return make_scene(simulate_leaf_scan()[0], BANDS, close_range=True)


@pytest.mark.parametrize("mask", ["auto", "none"])
@pytest.mark.parametrize("sources", SOURCES)
def test_projected_map_equals_map_of_all_channels(sources, mask):
    content = build_model(sources)
    options = MapOptions(mask=mask)
    plans = [plan_map(build_scene(), load_model(content, engine), options) for engine in ("auto", "onnxruntime")]
    window = Window.from_shape(build_scene().grid.shape)
    actual, expected = (compute_map_block(plan, window).planes for plan in plans)
    assert len(plans[0].source.image_channels.mixer.channels) <= 16
    assert len(plans[1].source.image_channels.mixer.channels) >= len(GRID_NM)
    is_leaf = np.isfinite(simulate_leaf_scan()[1])
    assert np.mean(expected[2][is_leaf] == 0) > 0.2
    np.testing.assert_array_equal(actual[2][is_leaf], expected[2][is_leaf])
    np.testing.assert_allclose(actual[0][is_leaf], expected[0][is_leaf], atol=0.01)


def test_projected_canopy_map_equals_map_of_all_channels():
    scene = make_scene(simulate_leaf_scan()[0], BANDS, pixel_size=0.05)
    actual = map_scene(scene, build_model(("S", "D")))
    plan = plan_map(scene, load_model(build_model(("S", "D")), "onnxruntime"), MapOptions())
    expected = compute_map_block(plan, Window.from_shape(scene.grid.shape)).planes
    assert np.mean(expected[2] == 0) > 0.1
    np.testing.assert_allclose(actual[[0, 2, 3]], expected[[0, 2, 3]], atol=0.01)


@pytest.mark.parametrize("interleave", ["bil", "bip", "bsq"])
def test_projected_map_is_window_independent_and_omits_saturated_pixels(tmp_path, interleave):
    reflectance = simulate_leaf_scan()[0]
    counts = simulate_raw_counts(reflectance)
    counts[40, 15, 13] = 4095
    white, dark = (
        write_envi(tmp_path / f"{level}.raw", simulate_raw_counts(np.full_like(reflectance[:, :8], level)), interleave)
        for level in (1, 0)
    )
    (scene,) = open_scenes([write_envi(tmp_path / "s.raw", counts, interleave)], InputOptions(white=white, dark=dark))
    expected = map_scene(scene, build_model(("S", "D")))
    assert np.argwhere(np.isnan(expected[0, 12:19, 10:17])).tolist() == [[3, 3]]
    plan = plan_map(scene, load_model(build_model(("S", "D"))), MapOptions())
    for window in make_tiles(scene.grid.shape, (17, 29)):
        np.testing.assert_array_equal(compute_map_block(plan, window).planes, expected[:, *window.slices])


@pytest.mark.parametrize("sources", SOURCES)
def test_table_rows_equal_single_pixels(sources):
    planes = map_scene(build_scene(), build_model(sources), support="0")
    is_leaf = np.isfinite(planes[0])
    spectra = build_scene().values[:, is_leaf].T
    predictions = load_model(build_model(sources)).predict_spectra(spectra, SCAN_WAVELENGTHS, leaves=True)
    np.testing.assert_array_equal(predictions.values, planes[0][is_leaf])
    np.testing.assert_array_equal(predictions.flags > 0, planes[2][is_leaf] > 0)


@pytest.mark.parametrize("sources", SOURCES)
def test_residual_flags_fault_in_any_band_but_few_normal_rows(sources):
    model = load_model(build_model(sources))
    spectra = simulate_spectra(np.linspace(33, 55, 60), seed=1)
    assert np.mean(model.predict_spectra(spectra.T, SCAN_WAVELENGTHS).flags > 0) < 0.16  # two limits of 8 %
    spikes = 0.15 * (np.abs(SCAN_WAVELENGTHS[:, None] - np.linspace(460, 880, 60)) < 8)
    assert (model.predict_spectra((spectra + spikes).T, SCAN_WAVELENGTHS).flags > 0).all()


@pytest.mark.parametrize("sources", SOURCES)
def test_paler_leaves_are_flagged_and_ranked(sources):
    spectra = compute_leaf_reflectance(SCAN_WAVELENGTHS, np.array([3.0, 7, 12, 17, 40]))
    predictions = load_model(build_model(sources)).predict_spectra(spectra.T, SCAN_WAVELENGTHS, leaves=True)
    assert (np.diff(predictions.values) > 0).all()
    assert np.isfinite(predictions.paler_than).tolist() == [True, True, True, True, False]


def test_only_card_with_subspace_has_format_4_and_is_projected():
    model = load_model(build_model(("R",)))
    stored_model = load_model(build_model(("R",), fit_ellipsoid_domain))
    assert model.card.format == 4
    assert stored_model.card.format == 3
    assert "subspace" not in stored_model.card.model_dump_json()
    assert project_model(stored_model) is None


@pytest.mark.parametrize("changes", [{"channels": ["R123"] * len(GRID_NM)}, {"radii": [1.0]}, {"score_count": 99}])
def test_inconsistent_subspace_is_rejected(changes):
    fields = load_model(build_model(("R",))).card.model_dump()
    fields["domain"]["subspace"] |= changes
    with pytest.raises(ValidationError, match="subspace"):
        Card.model_validate(fields)


@pytest.mark.parametrize("sources", [("R",), ("SNV",)])
def test_adaptation_recentres_subspace(tmp_path, sources):
    spad = np.linspace(32, 55, 40)
    spectra = simulate_spectra(spad, seed=2) * np.linspace(0.8, 1.3, len(BANDS))[:, None]
    model = load_model(build_model(sources))
    path = write_rows(tmp_path / "t.csv", ["spad", *SCAN_WAVELENGTHS], np.vstack([spad, spectra]).T[::2])
    adapted_model = load_model(adapt_model(model, read_sample_table(path), "spad")[0])
    assert adapted_model.card.format == 4
    assert (model.predict_spectra(spectra.T, SCAN_WAVELENGTHS).flags > 0).all()
    assert np.mean(adapted_model.predict_spectra(spectra.T[1::2], SCAN_WAVELENGTHS).flags > 0) <= 0.2


@requires_shared_data
@pytest.mark.parametrize("name", ["angers", "arctic", "grass", "tomato"])
def test_snv_projection_error_is_bounded_on_real_tables(name):
    table = real.read_real_table(name)
    measurements = table.measurements
    rows = np.arange(0, measurements.reflectance.shape[1], 2)
    readings = real.get_readings(table, name)[rows]
    content = train_plsr(("SNV",), measurements.select_rows(rows), readings, component_count=8)
    wavelengths = [band.centre for band in measurements.bands]
    actual, expected = (
        load_model(content, engine).predict_spectra(measurements.reflectance.T, wavelengths)
        for engine in ("auto", "onnxruntime")
    )
    errors = np.abs(actual.values - expected.values)
    assert project_model(load_model(content))
    assert errors[expected.flags == 0].max() < MAX_ERROR_RMSE_FRACTION * load_model(content).card.estimate.rmse
