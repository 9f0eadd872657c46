"""Adaptation of a base model to a few readings, and its Gaussian process."""

import numpy as np
import onnxruntime
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, DotProduct

from edge_runtime.model.model import Model
from tests.support import real_tables
from tests.support.builders import (
    MAVIC_BANDS,
    get_float_column,
    make_forest_model,
    read_raster,
    read_rows,
    write_file,
    write_rows,
)
from tests.support.commands import requires_shared_data, run_cli, run_cli_expecting_error, run_cli_json
from trainer.adaptation.conversion import to_spad
from trainer.learners.gaussian_process import GaussianProcess, _Kernel, _Samples, _solve_weights
from trainer.simulation.orchard import METER_ERROR_SD
from trainer.simulation.spectra import compute_leaf_reflectance

BAND_NAMES = [band.name for band in MAVIC_BANDS]


def write_table(path, row_count=15, transform_readings=lambda spad: spad, wavelengths=None, seed=0, **constants):
    """Write simulated leaves with noisy readings, in the Mavic 3M's bands unless `wavelengths` is given."""
    rng = np.random.default_rng(seed)
    spad = rng.uniform(20, 55, row_count)
    centres = np.array([band.centre for band in MAVIC_BANDS]) if wavelengths is None else wavelengths
    reflectance = compute_leaf_reflectance(centres, spad)
    readings = transform_readings(spad + rng.normal(0, 1, row_count))
    rows = zip(readings, *reflectance, *([value] * row_count for value in constants.values()), strict=True)
    return write_rows(path, ["spad", *(BAND_NAMES if wavelengths is None else wavelengths), *constants], rows)


@pytest.mark.slow
def test_adapted_starter_maps_spad(field, orchard, tmp_path):
    orchard.write_readings(tmp_path / "readings.csv", tree_step=5)
    run_cli("extract", field / "orchard.tif", samples=tmp_path / "readings.csv", out=tmp_path / "samples.csv")
    results = run_cli_json("adapt", "mavic3m", tmp_path / "samples.csv", target="spad", out=tmp_path / "model.onnx")
    assert results["estimate"]["rmse"] < 0.5 * min(results["rmse_before"], results["rmse_of_mean"])
    summary = run_cli_json("map", field / "orchard.tif", model=tmp_path / "model.onnx", out=tmp_path / "map.tif")
    assert summary["target"] == "spad"
    assert summary["unit"] == "SPAD"
    assert summary["ranking"] is False
    assert "the starter mavic3m was trained on simulated data, then adapted to 16 readings" in summary["notes"]
    assert summary["outside_domain"] < 0.1
    estimate, uncertainty = read_raster(tmp_path / "map.tif")[:2]
    is_finite = np.isfinite(estimate + orchard.true_spad)
    errors = (estimate - orchard.true_spad)[is_finite]
    assert real_tables.compute_rms(errors) < 3
    errors_against_meter = errors + np.random.default_rng(0).normal(0, METER_ERROR_SD, len(errors))
    assert 0.8 < np.mean(np.abs(errors_against_meter) <= uncertainty[is_finite]) < 0.98


@pytest.mark.slow
def test_forest_adapted_twice_keeps_tree_kernel(tmp_path):
    base_path = write_file(make_forest_model("NDRE", "GCI"), tmp_path / "0.onnx")
    test_path = write_table(tmp_path / "test.csv", 200, lambda spad: 0.8 * spad + 15, seed=1)
    train_path = write_table(tmp_path / "t.csv", 15, lambda spad: 0.8 * spad + 15)
    results = run_cli_json("adapt", base_path, train_path, target="spad", out=tmp_path / "1.onnx")
    run_cli("adapt", tmp_path / "1.onnx", train_path, target="spad", out=tmp_path / "2.onnx")
    predictions = []
    for name in "012":
        outputs = {"out": tmp_path / f"{name}.csv", "features": tmp_path / f"x{name}.csv"}
        run_cli("predict", test_path, model=tmp_path / f"{name}.onnx", **outputs)
        predictions.append(get_float_column(read_rows(outputs["out"]), "prediction"))
    true_spad = get_float_column(read_rows(test_path), "spad")
    base_rmse, adapted_rmse, readapted_rmse = (real_tables.compute_rms(values - true_spad) for values in predictions)
    assert results["adaptation"]["slope"] == pytest.approx(0.8, abs=0.1)
    assert max(adapted_rmse, readapted_rmse) < 0.5 * base_rmse
    assert Model.load(tmp_path / "2.onnx").engine.name == "kernel"
    features = np.loadtxt(tmp_path / "x2.csv", np.float32, delimiter=",", skiprows=1)
    onnx_predictions = onnxruntime.InferenceSession(tmp_path / "2.onnx").run(None, {"features": features})[0]
    assert onnx_predictions.ravel() == pytest.approx(predictions[2], abs=1e-3)


@pytest.mark.slow
def test_leaf_adapted_model_ranks_canopy(field, tmp_path):
    run_cli("example", "lab", out=tmp_path)
    run_cli("extract", tmp_path / "tray", samples=tmp_path / "leaves.csv", out=tmp_path / "t.csv")
    run_cli("adapt", "mavic3m", tmp_path / "t.csv", target="spad", out=tmp_path / "m.onnx")
    for image, unit in ((tmp_path / "tray", "SPAD"), (field / "orchard.tif", "")):
        assert run_cli_json("map", image, model=tmp_path / "m.onnx", out=tmp_path / f"{image.stem}.tif")["unit"] == unit


@pytest.mark.slow
@pytest.mark.parametrize("mistype", [lambda spad: spad - 20, lambda _: 0])
def test_mistyped_reading_is_dropped_and_reported(mistype, tmp_path):
    def mistype_fifth_reading(spad):
        return np.where(np.arange(15) == 4, mistype(spad), spad)

    clean_path = write_table(tmp_path / "clean.csv")
    mistyped_path = write_table(tmp_path / "mistyped.csv", transform_readings=mistype_fifth_reading)
    clean_results = run_cli_json("adapt", "mavic3m", clean_path, target="spad", out=tmp_path / "a.onnx")
    results = run_cli_json("adapt", "mavic3m", mistyped_path, target="spad", out=tmp_path / "b.onnx")
    assert clean_results["rows"] == 15
    assert results["rows"] == 14
    assert "left out line 6" in str(results["notes"])
    assert results["adaptation"]["slope"] == pytest.approx(clean_results["adaptation"]["slope"], rel=0.05)


def test_chlorophyll_converts_to_spad():
    assert to_spad(np.array([14.7, 40.9, 82.0])) == pytest.approx([20, 40, 60], abs=0.1)


def test_spad_conversion_is_reported(tmp_path):
    leaves_path = write_table(tmp_path / "t.csv", wavelengths=np.arange(400, 901, 5))
    result = run_cli("adapt", "leaf-chlorophyll", leaves_path, target="spad", out=tmp_path / "m.onnx")
    for text in (result.stdout, run_cli("inspect", tmp_path / "m.onnx").stdout):
        assert "converted to SPAD by Markwell 1995" in text


def test_adapted_model_takes_unit_of_readings(tmp_path):
    readings = write_table(tmp_path / "t.csv", transform_readings=lambda spad: spad / 1000)
    results = run_cli_json("adapt", "mavic3m", readings, target="spad", unit="g/g", out=tmp_path / "m.onnx")
    assert results["unit"] == "g/g"
    assert results["rmse_before"] is None
    assert results["estimate"]["r2"] > 0.9


def test_light_sensor_model_ranks_other_radiometry(tmp_path):
    sensor_path = write_table(tmp_path / "t.csv", radiometry="sensor-only")
    model = tmp_path / "m.onnx"
    run_cli("adapt", "mavic3m", sensor_path, target="spad", out=model)
    assert "ranking" not in run_cli("predict", sensor_path, model=model, out=tmp_path / "a.csv").stderr
    assert "ranking" in run_cli("predict", write_table(tmp_path / "u.csv"), model=model, out=tmp_path / "b.csv").stderr


def test_uncorrelated_readings_give_unfit_maps(field, tmp_path):
    noise_path = write_table(
        tmp_path / "t.csv", transform_readings=lambda _: np.random.default_rng(3).normal(40, 2, 15)
    )
    assert (
        "palest and the darkest"
        in run_cli("adapt", "mavic3m", noise_path, target="spad", out=tmp_path / "m.onnx").stdout
    )
    summary = run_cli_json("map", field / "orchard.tif", model=tmp_path / "m.onnx", out=tmp_path / "map.tif")
    assert summary["verdict"] == "unfit"


@pytest.mark.parametrize(
    ("table_options", "message"),
    [
        ({"row_count": 9}, "9 usable readings"),
        ({"transform_readings": lambda spad: 80 - spad}, "falls where the model's estimate rises"),
        ({"transform_readings": lambda spad: 0 * spad + 40}, "the same in every row"),
        ({"transform_readings": lambda spad: 10 * spad}, "no meter reads"),
    ],
)
def test_unusable_readings_are_rejected(table_options, message, tmp_path):
    readings = write_table(tmp_path / "t.csv", **table_options)
    assert message in run_cli_expecting_error("adapt", "mavic3m", readings, target="spad", out=tmp_path / "m.onnx")


def make_nonlinear_samples():
    x = np.random.default_rng(0).uniform(-1, 1, (900, 3))
    return x, x[:, 0] + np.sin(3 * x[:, 1])


def test_gaussian_process_learns_nonlinear_term():
    x, y = make_nonlinear_samples()
    errors = [
        real_tables.compute_rms(GaussianProcess().fit(x[:row_count], y[:row_count]).predict(x[800:]) - y[800:])
        for row_count in (15, 60, 800)
    ]
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.1


def test_gaussian_process_extrapolates_along_prior():
    x, y = make_nonlinear_samples()
    assert GaussianProcess().fit(x, y).predict([[5, 0, 0]]) == pytest.approx([5], abs=0.3)


def test_gaussian_process_weights_match_sklearn():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 30, 3))
    rows = _Samples(x[:, 0], x[:, 1:], np.zeros(30))
    kernel = _Kernel(linear=0.12, curved=2, length=8, offset=0)
    oracle_kernel = 0.12 * DotProduct(sigma_0=0.12**-0.5) + 2 * RBF([1e9, 2, 2])
    oracle = GaussianProcessRegressor(oracle_kernel, alpha=0.1, optimizer=None).fit(x, y[:, 0])
    assert _solve_weights(kernel, 0.1, rows, rows, y[:, 0]) == pytest.approx(oracle.alpha_, abs=1e-6)


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("name", real_tables.SPECTRAL_TABLES)
def test_real_data_adaptation_against_plsr_and_linear_baselines(name):
    adapted_rmse, plsr_rmse, line_rmse, *_, coverage = real_tables.run_adaptation_trial(name, 15, 40)
    assert adapted_rmse <= min(0.9 * plsr_rmse, 1.03 * line_rmse)
    assert 0.85 <= coverage <= 0.95


@pytest.mark.slow
def test_adapted_model_keeps_scatter_correction(tmp_path):
    wavelengths = np.arange(450.0, 900, 10)
    recipe = tmp_path / "snv.toml"
    recipe.write_text(
        'name = "snv"\nbaselines = false\n[[stage]]\nname = "only"\n'
        '[[stage.candidates]]\nfeatures = ["snv"]\nlearners = ["plsr"]\n',
    )
    table = write_table(tmp_path / "study.csv", 40, wavelengths=wavelengths)
    run_cli("study", table, target="spad", recipe=recipe, budget="quick", out=tmp_path / "study")
    readings = write_table(tmp_path / "readings.csv", wavelengths=wavelengths, seed=1)
    results = run_cli_json("adapt", tmp_path / "study/model.onnx", readings, target="spad", out=tmp_path / "new.onnx")
    base_scatter = Model.load(tmp_path / "study/model.onnx").card.inputs.scatter
    assert base_scatter is not None
    assert Model.load(tmp_path / "new.onnx").card.inputs.scatter == base_scatter
    assert results["estimate"]["rmse"] < 0.5 * results["rmse_of_mean"]
