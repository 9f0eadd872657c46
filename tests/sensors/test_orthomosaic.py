"""Orthomosaics as each stitcher writes them: band labels, no-data conventions, scaling and directories."""

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.enums import ColorInterp

from edge_runtime.core.scene import Grid
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import make_identity_model, read_raster, read_scene, write_file, write_raster
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    requires_shared_data,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
)

BAND_NAMES = ["green", "red", "rededge", "nir"]


@pytest.fixture
def values(orchard):
    """A crop of the orchard's reflectance, with no data in the top rows."""
    values = orchard.scene.values[:, :100, :110].copy()
    values[:, :9] = np.nan
    return values


def run_calibrate(*inputs, **options):
    """Run `calibrate` on `inputs`, check the band order of its output, and return the values."""
    output_path = inputs[0].parent / "out" / "reflectance.tif"
    run_cli("calibrate", *inputs, out=output_path, **options)
    with rasterio.open(output_path) as dataset:
        assert list(dataset.descriptions) == BAND_NAMES
        return dataset.read()


def append_alpha_band(values, opaque):
    """Return `values` with an alpha band, which is `opaque` where they have data, and with 0.5 in place of NaN."""
    return np.concatenate([np.nan_to_num(values, nan=0.5), opaque * np.isfinite(values[:1])]).astype(values.dtype)


def test_odm_bands_are_reordered_and_alpha_applied(values, tmp_path):
    path = write_raster(
        tmp_path / "odm_orthophoto.tif",
        append_alpha_band(values[[1, 0, 3, 2]], 255),
        ["Red", "Green", "NIR", "RedEdge", ""],
    )
    with rasterio.open(path, "r+") as dataset:
        dataset.colorinterp = [ColorInterp.gray] * 4 + [ColorInterp.alpha]
    np.testing.assert_array_equal(run_calibrate(path), values)


def test_unflagged_alpha_band_is_detected(values, tmp_path):
    np.testing.assert_array_equal(
        run_calibrate(write_raster(tmp_path / "a.tif", append_alpha_band(values, 255)), bands=",".join(BAND_NAMES)),
        values,
    )


@pytest.mark.parametrize("nodata", [-10000, None])
def test_pix4d_band_files_are_combined(values, tmp_path, nodata):
    (tmp_path / "in").mkdir()
    for band, name in zip(values, ["green", "red", "red edge", "nir"], strict=True):
        write_raster(
            tmp_path / "in" / f"Red Farm_transparent_reflectance_{name}.tif",
            np.nan_to_num(band[None], nan=-10000),
            nodata=nodata,
        )
    np.testing.assert_array_equal(run_calibrate(tmp_path / "in"), values)


def test_terra_zero_fill_is_masked_and_rgb_mosaic_skipped(values, tmp_path):
    (tmp_path / "in").mkdir()
    write_raster(tmp_path / "in" / "result.tif", np.zeros((3, 20, 20), np.uint8))
    for band, name in zip(values, ["Green", "Red", "RedEdge", "NIR"], strict=True):
        write_raster(tmp_path / "in" / f"result_{name}.tif", np.nan_to_num(band[None]))
    np.testing.assert_array_equal(run_calibrate(tmp_path / "in"), values)


def test_metashape_integers_are_scaled(values, tmp_path):
    path = write_raster(tmp_path / "a.tif", np.nan_to_num(values * 32768, nan=65535).round().astype(np.uint16))
    np.testing.assert_allclose(run_calibrate(path, bands="560,650,730,860", scale=32768), values, atol=2e-5)


def test_file_scale_is_applied(values, tmp_path):
    path = write_raster(
        tmp_path / "a.tif", np.nan_to_num(values * 1e4, nan=-1).round().astype(np.int16), BAND_NAMES, nodata=-1
    )
    with rasterio.open(path, "r+") as dataset:
        dataset.scales = [1e-4] * 4
    np.testing.assert_allclose(run_calibrate(path), values, atol=6e-5)


def test_wavelengths_survive_calibrate(values, tmp_path):
    run_calibrate(write_raster(tmp_path / "a.tif", values, BAND_NAMES), camera="mavic3m")
    assert (
        "green 560 nm, red 650 nm, rededge 730 nm, nir 860 nm"
        in run_cli("inspect", tmp_path / "out/reflectance.tif").stdout
    )


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (None, {"bands": "green,red,nir,rededge"}, "swap the two"),
        (None, {"bands": "green,red,nir"}, "lists 3 bands, but the input has 4"),
        (None, {"bands": "green,red,red,nir"}, "red is given twice"),
        (None, {"bands": "green,red,edge,nir"}, "'edge' is not"),
        (BAND_NAMES, {"bands": "red,green,rededge,nir"}, "it is labelled green"),
        (BAND_NAMES, {"scale": 32768}, "check --scale"),
        (BAND_NAMES, {"camera": "kodak"}, "unknown camera"),
        (BAND_NAMES, {"height": 30}, "--height does not apply"),
    ],
)
def test_invalid_options_are_rejected(values, tmp_path, names, options, message):
    assert message in run_cli_expecting_error(
        "calibrate", write_raster(tmp_path / "a.tif", values, names), out=tmp_path / "r.tif", **options
    )


def test_band_files_on_different_grids_are_rejected(values, tmp_path):
    red = write_raster(tmp_path / "red.tif", values[1:2])
    nir = write_raster(tmp_path / "nir.tif", values[3:], transform=Affine(0.06, 0, 500_000.06, 0, -0.06, 4_600_000))
    assert "not on one grid" in run_cli_expecting_error("calibrate", red, nir, out=tmp_path / "r.tif")


@pytest.mark.slow
def test_striped_and_tiled_files_give_same_map(orchard, tmp_path):
    values = np.tile(orchard.scene.values, (2, 10))[:, :600, :4300]
    model = write_file(make_identity_model("NDRE"), tmp_path / "model.onnx")
    assert values.shape == (4, 600, 4300)  # more than one strip and one row of windows
    for tiled in (False, True):
        run_cli(
            "map",
            write_raster(tmp_path / "a.tif", values, BAND_NAMES, tiled=tiled),
            model=model,
            out=tmp_path / f"{tiled}.tif",
            mask="none",
        )
    np.testing.assert_array_equal(read_raster(tmp_path / "False.tif"), read_raster(tmp_path / "True.tif"))


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", Affine(0.1 / 55_800, 0, 10, 0, -0.1 / 111_412, 60)),
        ("EPSG:3857", Affine(0.2, 0, 0, 0, -0.2, 8_399_738)),
        ("EPSG:2227", Affine(0.328, 0, 6_561_667, 0, -0.328, 2_000_000)),
    ],
)
def test_pixel_size_is_in_ground_metres(crs, transform):
    grid = Grid.from_georeference((10, 10), rasterio.CRS.from_string(crs), transform)
    assert grid.pixel_size == pytest.approx(0.1, rel=0.005)


@requires_shared_data
def test_real_mosaic_with_wrong_colour_labels_requires_bands(tmp_path):
    path = SHARED_DATA_DIRECTORY / "drone/ortho-plantcv-plot/615.tif"
    bands = "blue,green,red,rededge,nir"
    model = write_file(make_identity_model("NDVI"), tmp_path / "model.onnx")
    assert "--bands" in run_cli_expecting_error("map", path, model=model, out=tmp_path / "m.tif")
    scene = open_scenes([path], InputOptions(bands=bands))[0]
    assert np.isnan(read_scene(scene)).mean() == pytest.approx(0.59, abs=0.01)
    assert run_cli_json("map", path, model=model, out=tmp_path / "m.tif", bands=bands)["pixels"] > 1000


@pytest.mark.slow
def test_directory_maps_each_mosaic_and_skips_other_files(values, tmp_path):
    (tmp_path / "in" / "tiles").mkdir(parents=True)
    for name in ("north", "green_valley"):
        write_raster(tmp_path / "in" / f"{name}.tif", values, BAND_NAMES)
    for band, letters in zip(values, ["G", "R", "RE", "NIR"], strict=True):
        write_raster(tmp_path / "in" / f"south_{letters}.tif", band[None])
        write_raster(tmp_path / "in" / "tiles" / f"south_{letters}.tif", band[None, :20])
    write_raster(tmp_path / "in" / "dsm.tif", 100 + values[:1])
    options = {
        "model": write_file(make_identity_model("NDRE"), tmp_path / "model.onnx"),
        "out": tmp_path / "in" / "map.tif",
        "overwrite": True,
    }
    for _ in range(2):  # the second run also finds the maps of the first
        assert "dsm.tif" in run_cli("map", tmp_path / "in", **options).stderr
    assert sorted(path.stem for path in tmp_path.glob("in/map*.tif")) == ["map-green_valley", "map-north", "map-south"]
    np.testing.assert_array_equal(
        read_raster(tmp_path / "in/map-north.tif"), read_raster(tmp_path / "in/map-south.tif")
    )
