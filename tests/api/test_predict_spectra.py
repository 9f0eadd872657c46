"""`Model.predict_spectra` equals `spadmap-train predict`, and refuses what it could misread."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import spadmap
from tests.support.builders import write_rows
from tests.support.commands import requires_shared_data, run_cli
from tests.support.real_tables import SPECTRAL_TABLES, STARTERS, read_real_table
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return spadmap.Model.load("leaf-chlorophyll")


@pytest.fixture(scope="module")
def leaves(tmp_path_factory):
    """Return (spectra, wavelengths) of six simulated leaf pixels."""
    directory = tmp_path_factory.mktemp("scan")
    write_specim(directory / "tray", "leaves", simulate_leaf_scan(1, 3)[0])
    scene = spadmap.open_scene(directory / "tray")
    (map_file,) = spadmap.map_images(scene)
    spectra = scene.read()[:, np.isfinite(map_file.read()[0])].T
    return spectra[:: len(spectra) // 6][:6].astype(float), scene.wavelengths


def assert_equals_command(predictions, spectra, wavelengths, model_name, directory):
    table_path = write_rows(directory / "table.csv", wavelengths, spectra.tolist())
    result = run_cli("predict", table_path, model=model_name, out=directory / "predicted.csv")
    expected = pd.read_csv(directory / "predicted.csv")
    for actual, name in zip(predictions, ("prediction", "lower", "upper", "outside_domain"), strict=True):
        np.testing.assert_array_equal(actual, expected[name].to_numpy(np.float32))
    assert len(predictions.notes) == result.stderr.count("note: ")


def test_predictions_equal_the_command(model, leaves, tmp_path):
    spectra, wavelengths = leaves
    spectra = np.vstack([spectra, np.full_like(spectra[0], np.nan), np.linspace(0.1, 0.3, len(wavelengths))])
    predictions = model.predict_spectra(spectra, wavelengths)
    assert np.isnan(predictions.values[-2])
    assert predictions.flags[-1] == 1
    assert_equals_command(predictions, np.nan_to_num(spectra), wavelengths, "leaf-chlorophyll", tmp_path)


def test_series_and_dict_label_their_bands(model, leaves):
    spectra, wavelengths = leaves
    expected = model.predict_spectra(spectra, wavelengths).values
    np.testing.assert_array_equal(
        model.predict_spectra(dict(zip(wavelengths, spectra.T, strict=True))).values, expected
    )
    reversed_series = pd.Series(spectra[0], wavelengths).iloc[::-1]
    np.testing.assert_allclose(model.predict_spectra(reversed_series).values, expected[:1], rtol=1e-5)
    with pytest.raises(spadmap.SpadmapError, match="correct wavelengths"):
        model.predict_spectra(reversed_series, wavelengths)


def test_column_numbers_above_300_are_not_wavelengths(model, leaves):
    wavelengths = np.arange(400, 1000)
    spectra = np.array([np.interp(wavelengths, leaves[1], spectrum) for spectrum in leaves[0]])
    expected = model.predict_spectra(spectra, wavelengths).values
    np.testing.assert_array_equal(model.predict_spectra(pd.DataFrame(spectra), wavelengths).values, expected)


def test_data_frame_of_predictions_aligns_with_a_sorted_frame(model, leaves):
    frame = pd.DataFrame(leaves[0], columns=leaves[1]).iloc[::-1]
    predictions = model.predict_spectra(frame)
    assigned = frame.assign(prediction=predictions.to_pandas()["prediction"])
    np.testing.assert_array_equal(assigned["prediction"], predictions.values)


@requires_shared_data
@pytest.mark.parametrize("name", SPECTRAL_TABLES)
def test_real_table_equals_the_command(name, tmp_path):
    measurements = read_real_table(name).measurements
    spectra = measurements.reflectance.T[:40].astype(float)
    wavelengths = [band.wavelength or band.name for band in measurements.bands]
    predictions = spadmap.Model.load(STARTERS[name]).predict_spectra(spectra, wavelengths)
    assert np.isfinite(predictions.values).any()
    assert_equals_command(predictions, spectra, wavelengths, STARTERS[name], tmp_path)


@pytest.mark.parametrize(
    "convert_arguments",
    [
        lambda spectra, wavelengths: (spectra * 100, wavelengths),
        lambda spectra, wavelengths: (spectra, (wavelengths / 1000).astype(np.float32)),
        lambda spectra, wavelengths: (spectra[:, ::-1], wavelengths[::-1]),
        lambda spectra, wavelengths: (spectra.tolist(), [f"R{nm}" for nm in wavelengths]),
        lambda spectra, wavelengths: (pd.DataFrame(spectra), wavelengths),
        lambda spectra, wavelengths: (pd.DataFrame(spectra, columns=wavelengths),),
        lambda spectra, wavelengths: (pl.DataFrame(spectra, list(map(str, wavelengths)), orient="row"),),
        lambda spectra, wavelengths: (xr.DataArray(spectra.T, {"wavelength": wavelengths}, ("wavelength", "leaf")),),
    ],
)
def test_other_forms_give_the_same_values(model, leaves, convert_arguments):
    actual = model.predict_spectra(*convert_arguments(*leaves))
    np.testing.assert_allclose(actual.values, model.predict_spectra(*leaves).values, rtol=1e-4)


@pytest.mark.parametrize(
    ("convert_arguments", "message"),
    [
        (lambda spectra, wavelengths: (spectra.T, wavelengths), "transpose it"),
        (lambda spectra, wavelengths: (np.resize(spectra, (len(wavelengths),) * 2).T, wavelengths), "looks like"),
        (lambda spectra, wavelengths: (spectra * 10000, wavelengths), "give scale="),
        (lambda spectra, wavelengths: (spectra * [[1], [1], [1], [100], [100], [100]], wavelengths), "all one way"),
        (lambda spectra, wavelengths: (spectra, range(len(wavelengths))), "'0' is not a band"),
        (lambda spectra, wavelengths: (spectra, 1e7 / wavelengths), "is not a band"),
        (lambda spectra, wavelengths: (spectra, np.minimum(wavelengths, 900)), "900 nm is given twice"),
        (lambda spectra, wavelengths: (spectra[:, :30], wavelengths[:30]), "the model needs"),
        (lambda spectra, wavelengths: (pd.DataFrame(spectra, columns=wavelengths), wavelengths[::-1]), "calls the"),
        (lambda spectra, wavelengths: (pd.DataFrame(spectra, columns=wavelengths).assign(spad=40),), "'spad' is not"),
        (lambda spectra, _: (spectra,), "give wavelengths="),
    ],
)
def test_ambiguous_input_is_refused(model, leaves, convert_arguments, message):
    with pytest.raises(spadmap.SpadmapError, match=message):
        model.predict_spectra(*convert_arguments(*leaves))


@pytest.mark.parametrize("keywords", [{"position": (40, 120)}, {"date": "15/06/2026"}, {"light": "auto"}, {"scale": 0}])
def test_invalid_keyword_is_named(model, leaves, keywords):
    with pytest.raises(spadmap.SpadmapError, match=f"^{next(iter(keywords))}"):
        model.predict_spectra(*leaves, **keywords)
