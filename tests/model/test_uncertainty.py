"""Tests of prediction intervals and of the applicability domain."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.model.domain import DomainTest
from edge_runtime.model.uncertainty import Interval
from tests.support import real_tables as real
from tests.support.builders import (
    MAVIC_BANDS,
    get_float_column,
    make_feature_set,
    read_raster,
    read_rows,
    read_scene,
    write_raster,
)
from tests.support.commands import requires_shared_data, run_cli, run_cli_json
from trainer.domain import fit_domain, recentre_domain
from trainer.predict import predict_table
from trainer.simulation.spectra import compute_leaf_reflectance
from trainer.uncertainty import fit_interval


@given(st.integers(0, 1000), st.integers(1, 8))
def test_half_widths_are_interpolated_and_rounded_up(seed, knot_count):
    rng = np.random.default_rng(seed)
    interval = Interval(estimates=np.cumsum(rng.uniform(1, 9, knot_count)), half_widths=rng.uniform(1, 9, knot_count))
    estimates = np.append(rng.uniform(-10, 80, 100), np.nan).astype(np.float32)
    ratios = interval.compute_half_widths(estimates) / np.interp(estimates, interval.estimates, interval.half_widths)
    assert np.isnan(ratios[-1])
    assert 0.9999 < ratios[:-1].min() <= ratios[:-1].max() < 1.016


def test_interval_covers_heteroscedastic_errors():
    rng = np.random.default_rng(0)
    estimates = rng.uniform(10, 60, 20_600)
    errors = rng.normal(0, estimates / 10)
    widths = fit_interval(estimates[:600], errors[:600], np.arange(600) // 5).compute_half_widths(estimates[600:])
    is_covered = np.abs(errors[600:]) <= widths
    test_estimates = estimates[600:]
    assert widths[test_estimates > 50].mean() > 2 * widths[test_estimates < 20].mean()
    for subset in (is_covered, is_covered[test_estimates < 25], is_covered[test_estimates > 45]):
        assert 0.85 < subset.mean() < 0.97


def simulate_leaves(rng, count, brightness_sd=0.1):
    spectra = compute_leaf_reflectance(np.array([band.centre for band in MAVIC_BANDS]), rng.uniform(20, 55, count))
    return spectra * rng.lognormal(0, brightness_sd, count) * rng.normal(1, 0.01, spectra.shape)


def compute_flagged_fraction(domain, inputs, values):
    table = inputs.build_table(inputs.compute_sample_channels(MAVIC_BANDS, values, {}))
    inputs.fill_feature_rows(table)
    return DomainTest(domain, inputs).compute_outside_flags(table).mean()


def fit_leaf_domain(inputs, rng):
    return fit_domain(
        inputs, inputs.compute_sample_channels(MAVIC_BANDS, simulate_leaves(rng, 200), {}), np.arange(200)
    )


def test_unusual_combination_of_bands_is_flagged():
    rng = np.random.default_rng(0)
    inputs = make_feature_set("green", "red", "rededge", "nir")
    domain = fit_leaf_domain(inputs, rng)
    new_leaves = simulate_leaves(rng, 2000)
    shuffled_leaves = rng.permuted(new_leaves, axis=1)
    assert compute_flagged_fraction(domain, inputs, new_leaves) < 0.08
    assert compute_flagged_fraction(domain.model_copy(update={"ellipsoid": None}), inputs, shuffled_leaves) < 0.08
    assert compute_flagged_fraction(domain, inputs, shuffled_leaves) > 0.8


@pytest.mark.parametrize(("formulas", "low", "high"), [(("NDRE", "GNDVI"), 0, 0.08), (("NDRE", "DVI"), 0.95, 1)])
def test_shade_is_flagged_only_for_brightness_dependent_features(formulas, low, high):
    rng = np.random.default_rng(0)
    inputs = make_feature_set(*formulas)
    assert (
        low <= compute_flagged_fraction(fit_leaf_domain(inputs, rng), inputs, 0.4 * simulate_leaves(rng, 1000)) <= high
    )


def test_recentred_domain_accepts_only_new_field():
    rng = np.random.default_rng(0)
    inputs = make_feature_set("green", "red", "rededge", "nir")
    domain = fit_leaf_domain(inputs, rng)
    gains = np.array([[1.3], [1], [0.8], [1.1]])
    field = gains * simulate_leaves(rng, 1000)
    recentred_domain = recentre_domain(domain, inputs, inputs.compute_sample_channels(MAVIC_BANDS, field[:, :15], {}))
    assert compute_flagged_fraction(domain, inputs, field) > 0.9
    assert compute_flagged_fraction(recentred_domain, inputs, field) < 0.2
    assert compute_flagged_fraction(recentred_domain, inputs, field[::-1]) == 1


@pytest.fixture(scope="module")
def study(field, tmp_path_factory):
    """The results of a ridge study of the simulated field, and the path of its model."""
    directory = tmp_path_factory.mktemp("study")
    results = run_cli_json("study", field / "samples.csv", target="spad", learner="ridge", out=directory)
    return results, directory / "model.onnx"


@pytest.mark.slow
def test_study_interval_has_nominal_coverage(study):
    results, _ = study
    assert 0.8 <= results["coverage"] <= 0.97


@pytest.mark.slow
def test_interval_and_flags_agree_between_map_and_table(study, field, tmp_path):
    _, model = study
    run_cli("predict", field / "samples.csv", model=model, out=tmp_path / "p.csv")
    rows = read_rows(tmp_path / "p.csv")
    widths = get_float_column(rows, "upper") - get_float_column(rows, "prediction")
    assert np.ptp(widths) > 0
    summary = run_cli_json("map", field / "orchard.tif", model=model, out=tmp_path / "map.tif")
    estimate, uncertainty, flags, _ = read_raster(tmp_path / "map.tif")
    assert np.array_equal(np.isnan(uncertainty), np.isnan(estimate))
    assert summary["uncertainty"] == pytest.approx(np.nanmean(uncertainty), rel=1e-3)
    assert summary["uncertainty"] == pytest.approx(widths.mean(), rel=0.1)
    assert np.nanmean(flags) == pytest.approx(summary["outside_domain"], abs=1e-4)
    assert summary["outside_domain"] < 0.15


@pytest.mark.slow
def test_map_without_support_notes_larger_errors(study, field, tmp_path):
    _, model = study
    raw_summary = run_cli_json("map", field / "orchard.tif", model=model, out=tmp_path / "raw.tif", support=0)
    assert "stray further than the interval" in str(raw_summary["notes"])


@pytest.mark.slow
def test_scene_outside_domain_is_unfit(study, orchard, tmp_path):
    _, model = study
    band_names = [band.name for band in MAVIC_BANDS]
    unfit_image = write_raster(
        tmp_path / "other.tif", read_scene(orchard.scene) * np.float32([[[1]], [[1]], [[0.7]], [[1]]]), band_names
    )
    summary = run_cli_json("map", unfit_image, model=model, out=tmp_path / "unfit.tif")
    assert summary["verdict"] == "unfit"
    assert summary["notes"][0].startswith("the model does not fit this scene")


@pytest.mark.slow
@requires_shared_data
def test_senescent_wheat_is_flagged_by_green_wheat_model(tmp_path):
    table = real.read_real_table("korea")
    stages = real.get_text_column(table, "stage")
    is_early = ~np.isin(stages, real.LATE_STAGES)
    in_domain_flag_rates = []
    for plots in (["2", "7"], ["1", "5"], ["3", "8"], ["4", "6"]):
        is_held_out = is_early & np.isin(real.get_text_column(table, "plot"), plots)
        model, results = real.run_study(
            real.select_table_rows(table, is_early & ~is_held_out), "korea", tmp_path / plots[0]
        )
        flags = predict_table(table, model).estimates.outside_domain
        assert flags[stages == "harvest"].mean() >= 0.9
        assert flags[stages == "flowering_plus_4wk"].mean() >= 0.8
        assert 0.85 <= results.coverage <= 0.95
        in_domain_flag_rates.append(flags[is_held_out].mean())
    assert np.mean(in_domain_flag_rates) <= 0.1
