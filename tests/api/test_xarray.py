"""Scenes and maps as xarray objects, with rioxarray as the oracle."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine

import spadmap
from edge_runtime.core.diagnostics import restore_diagnostic
from tests.support.builders import UTM_PROFILE, write_raster
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
BAND_NAMES = ["green", "red", "rededge", "nir"]
WAVELENGTHS = [560, 650, 730, 860]
ROTATED_TRANSFORM = UTM_PROFILE["transform"] @ Affine.rotation(25)


def map_one(inputs, model="field.onnx", **options):
    (map_file,) = spadmap.map_images(inputs, model=model, options=spadmap.InputOptions(**options))
    return map_file


def mask_by_band(array):
    """Return `array` unchanged, after a mask from one of its bands."""
    return array.where(array.isel(band=0, drop=True) != -1)


def convert_to_micrometres(array):
    """Return `array` with its wavelengths in micrometres, and its widths still in nm."""
    return array.assign_coords(wavelength=array.wavelength / 1000)


def open_sensor_array():
    """Return the example orchard as if a light sensor alone had calibrated it."""
    scene = spadmap.open_scene("orchard.tif")
    options = spadmap.InputOptions(bands=WAVELENGTHS, light="sensor", date="2026-06-16")
    return spadmap.open_scene(scene.read(), options, crs=scene.grid.crs, transform=scene.grid.transform).to_xarray()


def concatenate_with_copy(days=0, **metadata_fields):
    """Return a time series of the example orchard, and of a copy that is `days` later and has `metadata_fields`."""
    scene = spadmap.open_scene("orchard.tif")
    metadata = replace(scene.metadata, captured_at=scene.metadata.captured_at + timedelta(days), **metadata_fields)
    copy = spadmap.Scene(scene.reader.copy_with(metadata=metadata), scene.options)
    return xr.concat([scene.to_xarray(), copy.to_xarray()], "time", coords="different", compat="equals")


def assert_same_map(actual, expected):
    np.testing.assert_array_equal(actual.read(), expected.read())
    assert actual.grid == expected.grid
    assert actual.summary == expected.summary


def assert_same_georeference(actual, path):
    expected = rioxarray.open_rasterio(path)
    assert actual.rio.crs == expected.rio.crs
    assert actual.rio.transform().almost_equals(expected.rio.transform(), 1e-8)
    for name in {"x", "y", "xc", "yc"} & set(expected.coords):
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=1e-7)


@pytest.fixture
def reflectance():
    return spadmap.open_scene("orchard.tif").read()


def test_scene_matches_rioxarray():
    array = spadmap.open_scene("orchard.tif").to_xarray()
    assert_same_georeference(array, "orchard.tif")
    np.testing.assert_array_equal(array, rioxarray.open_rasterio("orchard.tif"))
    np.testing.assert_array_equal(array.sel(wavelength=725, method="nearest"), array[2])
    assert array.time.dt.date.item() == spadmap.open_scene("orchard.tif").metadata.captured_at.date()


def test_map_matches_rioxarray_and_converts_back():
    map_file = spadmap.MapFile.open("map.tif")
    dataset = map_file.to_xarray()
    assert_same_georeference(dataset, "map.tif")
    np.testing.assert_array_equal(dataset.to_dataarray(), rioxarray.open_rasterio("map.tif"))
    expected = spadmap.zone_table(map_file, "trees.csv").to_pandas().drop(columns="file")
    assert spadmap.zone_table(dataset, "trees.csv").to_pandas().drop(columns="file").equals(expected)
    with pytest.raises(spadmap.SpadmapError, match="cropped or resampled"):
        spadmap.zone_table(dataset.isel(x=slice(5, None)), "trees.csv")


@pytest.mark.parametrize(
    "open_array",
    [
        lambda path: spadmap.open_scene(path).to_xarray(),
        lambda path: spadmap.open_scene(path).to_xarray().transpose("x", "band", "y").expand_dims("flight"),
        lambda path: spadmap.open_scene(path).to_xarray().isel(band=[3, 0, 2, 1]),
        lambda path: mask_by_band(spadmap.open_scene(path).to_xarray().isel(band=[3, 0, 2, 1])),
        lambda path: convert_to_micrometres(spadmap.open_scene(path).to_xarray()),
        rioxarray.open_rasterio,
        lambda path: rioxarray.open_rasterio(path, masked=True).sel(band=[4, 2, 3, 1]),
        lambda path: rioxarray.open_rasterio(path, band_as_variable=True),
        lambda path: xr.open_dataset(path, engine="rasterio"),
    ],
)
def test_xarray_maps_like_its_file(open_array):
    assert_same_map(map_one(open_array("orchard.tif")), spadmap.MapFile.open("map.tif"))


@pytest.mark.parametrize("options", [{}, {"masked": True}])
def test_scaled_integers_of_unstated_calibration_map_like_their_file(reflectance, tmp_path, options):
    counts = np.round(np.nan_to_num(reflectance) * 32768).astype(np.uint16)
    counts[:, :20, :20] = 0
    counts[3, 100:110, 100:110] = 65535
    path = write_raster(tmp_path / "mosaic.tif", counts, BAND_NAMES, nodata=0)
    actual = map_one(rioxarray.open_rasterio(path, **options), scale=32768, camera="mavic3m")
    assert_same_map(actual, map_one(path, scale=32768, camera="mavic3m"))
    assert actual.summary.ranking
    with pytest.raises(spadmap.SpadmapError, match="give scale="):
        map_one(rioxarray.open_rasterio(path, **options))


def test_light_sensor_calibration_stays_a_ranking(reflectance, tmp_path):
    path = write_raster(tmp_path / "mosaic.tif", reflectance, BAND_NAMES)
    options = spadmap.InputOptions(light="sensor", camera="mavic3m", date="2026-06-15")
    summary = map_one(spadmap.open_scene(path, options).to_xarray() * 1).summary
    assert (summary.ranking, summary.radiometry, summary.captured_at.day) == (True, "sensor-only", 15)


def test_slice_of_a_time_series_keeps_its_own_date():
    paths = ("orchard.tif", "later-orchard.tif")
    series = xr.concat([spadmap.open_scene(path).to_xarray() for path in paths], "time")
    expected = spadmap.MapFile.open("later.tif")
    np.testing.assert_array_equal(map_one(series.isel(time=1)).read(), expected.read())
    maps = xr.concat([spadmap.MapFile.open("map.tif").to_xarray(), expected.to_xarray()], "time")
    with pytest.raises(spadmap.SpadmapError, match="of another time"):
        spadmap.zone_table(maps.isel(time=1), "trees.csv")
    with pytest.raises(spadmap.SpadmapError, match="of another time"):
        spadmap.zone_table(maps.isel(time=1, drop=True), "trees.csv")


@pytest.mark.parametrize(
    "reduce_series",
    [
        lambda series: series.isel(time=1, drop=True),
        lambda series: series.mean("time"),
        lambda series: series.assign_coords(time=["june", "august"]).sel(time="august"),
    ],
)
def test_array_without_its_time_needs_a_date(reduce_series):
    array = reduce_series(concatenate_with_copy(days=60))
    model = spadmap.Model.load("field.onnx")
    spectrum = array.max(["y", "x"])
    for call in (map_one, lambda array: spadmap.map_array(array, WAVELENGTHS, model)):
        with pytest.raises(spadmap.SpadmapError, match=r"lost the coordinate time.*date="):
            call(array)
    with pytest.raises(spadmap.SpadmapError, match=r"lost the coordinate time.*date="):
        model.predict_spectra(spectrum)
    assert "ranking-distant-day" in map_one(array, date="2026-08-14").summary.codes
    assert model.predict_spectra(spectrum, date="2026-08-14").ranking


def test_spectra_of_a_time_series_have_their_own_days():
    spectra = concatenate_with_copy(days=60).max(["y", "x"])
    model = spadmap.Model.load("field.onnx")
    assert model.predict_spectra(spectra).ranking
    assert not model.predict_spectra(spectra[:1]).ranking


@pytest.mark.parametrize("fields", [{"panel": (0.5,) * 4}, {"cautions": (restore_diagnostic("the light changed"),)}])
def test_slice_of_a_time_series_is_refused_with_the_panel_or_cautions_of_another(fields):
    series = concatenate_with_copy(days=1, **fields)
    assert spadmap.open_scene(series.isel(time=0)).notes == []
    with pytest.raises(spadmap.SpadmapError, match="another calibration or other cautions"):
        spadmap.open_scene(series.isel(time=1))


def test_reassigned_wavelengths_never_revert():
    wavelengths = [560, 650, 717, 860]
    array = spadmap.open_scene("orchard.tif").to_xarray().assign_coords(wavelength=("band", wavelengths))
    assert spadmap.open_scene(mask_by_band(array)).wavelengths.tolist() == wavelengths
    unlabelled = array.where(array[3] > 0.3)
    with pytest.raises(spadmap.SpadmapError, match=r"drop=True.*bands="):
        spadmap.open_scene(unlabelled)
    with pytest.raises(spadmap.SpadmapError, match=r"drop=True.*wavelengths="):
        spadmap.Model.load("field.onnx").predict_spectra(unlabelled.mean(["y", "x"]))
    assert spadmap.open_scene(unlabelled, spadmap.InputOptions(bands=wavelengths)).wavelengths.tolist() == wavelengths


def test_slice_of_a_time_series_is_refused_with_the_calibration_of_another():
    arrays = [spadmap.open_scene("orchard.tif").to_xarray(), open_sensor_array()]
    series = xr.concat(arrays, "time", coords="different", compat="equals")
    assert map_one(series.isel(time=0)).summary.unit == "SPAD"
    with pytest.raises(spadmap.SpadmapError, match="another calibration"):
        map_one(series.isel(time=1))


@pytest.mark.parametrize("combine", [lambda first, second: (first + second) / 2, xr.DataArray.combine_first])
def test_composite_of_different_calibrations_is_a_ranking(combine):
    array = spadmap.open_scene("orchard.tif").to_xarray()
    composite = combine(array, open_sensor_array())
    assert map_one(composite).summary.ranking
    assert spadmap.map_array(composite, WAVELENGTHS, "field.onnx")[1].ranking
    assert spadmap.Model.load("field.onnx").predict_spectra(composite.max(["y", "x"])).ranking
    assert not map_one(composite, light="panel").summary.ranking
    assert not map_one(combine(array, array)).summary.ranking


def test_map_array_keeps_the_labels_and_calibration_of_a_data_array():
    array = open_sensor_array()
    assert spadmap.map_array(array, array.wavelength, "field.onnx")[1].ranking
    with pytest.raises(spadmap.SpadmapError, match="labelled red"):
        spadmap.map_array(array.isel(band=[1, 0, 2, 3]), WAVELENGTHS, "field.onnx")


def test_spectrum_of_a_scene_has_a_unit_only_where_its_map_has(reflectance, tmp_path):
    other_path = write_raster(tmp_path / "other.tif", reflectance, BAND_NAMES, crs="EPSG:32631")
    other_field = spadmap.open_scene(other_path, spadmap.InputOptions(light="panel")).to_xarray()
    model = spadmap.Model.load("field.onnx")
    cases = [(spadmap.open_scene("orchard.tif").to_xarray(), "SPAD"), (open_sensor_array(), ""), (other_field, "")]
    for array, expected_unit in cases:
        spectrum = array.where(array.isel(band=3, drop=True) > 0.35).mean(["y", "x"])
        assert model.predict_spectra(spectrum).unit == map_one(array).summary.unit == expected_unit


def test_rotated_grid_round_trips(reflectance, tmp_path):
    path = write_raster(tmp_path / "rotated.tif", reflectance, BAND_NAMES, transform=ROTATED_TRANSFORM)
    expected = map_one(path, camera="mavic3m")
    array = spadmap.open_scene(path, spadmap.InputOptions(camera="mavic3m")).to_xarray()
    assert_same_georeference(array, path)
    assert_same_georeference(expected.to_xarray(), path)
    assert_same_map(map_one(array), expected)
    assert_same_map(map_one(rioxarray.open_rasterio(path), camera="mavic3m"), expected)
    cropped = spadmap.open_scene(array.isel(x=slice(30, None), y=slice(10, None)))
    assert cropped.grid.transform.almost_equals(ROTATED_TRANSFORM @ Affine.translation(30, 10), 1e-6)


def test_scan_without_position_round_trips(tmp_path):
    write_specim(tmp_path / "tray", "leaves", simulate_leaf_scan(1, 3)[0])
    array = spadmap.open_scene(tmp_path / "tray").to_xarray()
    assert array.rio.crs is None
    expected = map_one(tmp_path / "tray", None)
    assert_same_map(map_one(array, None), expected)
    assert_same_map(map_one(mask_by_band(array), None), expected)
    assert len(spadmap.zone_table(expected.to_xarray())) == 3


@pytest.mark.parametrize(
    "change_array",
    [
        lambda array: array.isel(x=slice(17, 200), y=slice(40, None)),
        lambda array: array.isel(y=slice(None, None, -1)),
        lambda array: array.coarsen(x=2, y=2, boundary="trim").mean(),
        lambda array: array.rio.reproject("EPSG:4326"),
    ],
)
def test_georeference_follows_the_coordinates(change_array):
    array = change_array(spadmap.open_scene("orchard.tif").to_xarray())
    grid = spadmap.open_scene(array).grid
    assert grid.crs == array.rio.crs
    assert (~grid.transform @ array.rio.transform(recalc=True)).almost_equals(Affine.identity(), 1e-5)


@pytest.mark.parametrize(
    ("change_array", "message"),
    [
        (lambda array: array * 100, "scale it back"),
        (lambda array: array.isel(x=[0, 1, 2, 9, 50]), "not evenly spaced"),
        (lambda array: array.rename(x="u"), "expected the dimensions y and x"),
        (lambda array: array.expand_dims(flight=2), "one dimension of bands"),
        (lambda array: array.drop_vars(["wavelength", "band_name", "band"]), "which of its 4 bands is which.*bands="),
        (
            lambda _: rioxarray.open_rasterio("orchard.tif")[[0, 1, 3, 2]].assign_coords(band=[1, 2, 3, 4]),
            "brighter in",
        ),
        (lambda _: rioxarray.open_rasterio("orchard.tif") * 1, "rioxarray keeps only the first"),
    ],
)
def test_ambiguous_xarray_is_refused(change_array, message):
    with pytest.raises(spadmap.SpadmapError, match=message):
        spadmap.open_scene(change_array(spadmap.open_scene("orchard.tif").to_xarray()))


def test_window_equals_that_part_of_the_scene():
    scene = spadmap.open_scene("orchard.tif")
    with rasterio.open("orchard.tif") as dataset:
        np.testing.assert_array_equal(scene.read(slice(-30, None), slice(7, 90)), dataset.read()[:, -30:, 7:90])
    with pytest.raises(spadmap.SpadmapError, match="no step"):
        scene.read(slice(None, None, 2))
