"""Stitchers' project directories, and the metadata in which rasters store their wavelengths."""

import numpy as np
import pytest
import rasterio
import tifffile

from edge_runtime.core.bands import parse_band
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from edge_runtime.service.directory_watcher import DirectoryWatcher
from tests.support.builders import read_scene, write_raster
from tests.support.cameras import CaptureSpec, write_dji_capture
from tests.support.commands import run_cli_json

BAND_NAMES = ["green", "red", "rededge", "nir"]
WAVELENGTHS = [560, 650, 730, 860]
# The path of each stitcher's product, with the paths of its other rasters.
PROJECTS = {
    "4_index/reflectance/f_transparent_reflectance_{}.tif": [
        "3_dsm_ortho/2_mosaic/f_transparent_mosaic_{}.tif",
        "4_index/reflectance/tiles/f_transparent_reflectance_{}_1_1.tif",
        "4_index/indices/{0}/f_index_{0}.tif",
    ],
    "odm_orthophoto/odm_orthophoto.tif": ["odm_orthophoto/odm_orthophoto.original.tif", "opensfm/undistorted/a.tif"],
    "map/result_{}.tif": ["map/index_map/{}.tif"],
    "exports/ortho.tif": ["field.files/0/0/orthomosaic/tile-0-0.tif"],
}


@pytest.fixture
def values(orchard):
    return orchard.scene.values[:, :112, :112]


def write_bands(directory, pattern, values):
    """Write `values` to one file for each band if `pattern` has a placeholder, and otherwise to one file."""
    files = zip(BAND_NAMES, values[:, None], strict=True) if "{" in pattern else [("", values)]
    for name, planes in files:
        path = directory / pattern.format(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        write_raster(path, planes, None if name else BAND_NAMES)


def open_by_cli_and_service(directory):
    """Return the only scene in `directory` twice: as the CLI finds it, and as the service's watcher does."""
    jobs = DirectoryWatcher(directory, InputOptions(), 0).scan_jobs()
    assert not any(job.error or job.capture for job in jobs)
    (inputs,) = (job.inputs for job in jobs if job.inputs)
    (cli_scene,) = open_scenes([directory], InputOptions())
    (service_scene,) = open_scenes(inputs, InputOptions())
    return cli_scene, service_scene


@pytest.mark.slow
@pytest.mark.parametrize("product", PROJECTS)
def test_project_directory_gives_only_its_product(tmp_path, values, product):
    write_bands(tmp_path, product, values)
    for other_pattern in PROJECTS[product]:
        write_bands(tmp_path, other_pattern, values / 2)
    write_raster(tmp_path / "dsm.tif", 100 + values[:1])
    write_dji_capture(tmp_path / "images", CaptureSpec())
    if "ortho.tif" in product:
        (tmp_path / "field.psx").touch()
    for scene in open_by_cli_and_service(tmp_path):
        np.testing.assert_array_equal(read_scene(scene), values[[BAND_NAMES.index(band.name) for band in scene.bands]])


@pytest.mark.parametrize(
    ("text", "name", "wavelength"),
    [
        ("Blue ( 475 Nanometers)", "blue", 475),
        ("Band 4: Red Edge 717nm", "rededge", 717),
        ("B1_475", None, 475),
        ("842 nm NIR", "nir", 842),
        ("0.668 Micrometers", None, 668),
        ("Red edge-705", "rededge", 705),
        ("green (550-570 nm)", "green", 560),
        ("NIR 860 ± 26 nm", "nir", 860),
        ("reflectance_red", "red", None),
    ],
)
def test_parse_band_accepts_label_variants(text, name, wavelength):
    band = parse_band(text)
    assert band.name == name
    assert band.wavelength == wavelength


@pytest.mark.parametrize(
    "text", ["Band 1", "red_mean", "NDVI red edge", "chl_550", "550 nm sd", "green 2", "2026-06-15"]
)
def test_parse_band_rejects_other_labels(text):
    assert parse_band(text) is None


@pytest.mark.parametrize("location", ["imagery", "dataset", "band tags", "header", "file names"])
def test_wavelengths_are_read_from_each_location(tmp_path, values, location):
    if location == "file names":
        for wavelength, band in zip(WAVELENGTHS, values, strict=True):
            write_raster(tmp_path / f"field_{wavelength}nm.tif", band[None])
    else:
        with rasterio.open(write_raster(tmp_path / "a.tif", values), "r+") as dataset:
            for number, wavelength in enumerate(WAVELENGTHS, 1):
                if location == "imagery":
                    dataset.update_tags(number, ns="IMAGERY", CENTRAL_WAVELENGTH_UM=wavelength / 1000)
                elif location == "band tags":
                    dataset.update_tags(**{f"Band_{number}": f"{wavelength} Nanometers"})
            if location == "dataset":
                dataset.update_tags(wavelength="{560, 650, 730, 860}")
    if location == "header":
        (tmp_path / "a.hdr").write_text("ENVI\nsamples=112\nlines=112\nbands=4\nwavelength={560,650,730,860}")
    for scene in open_by_cli_and_service(tmp_path):
        assert [band.wavelength for band in scene.bands] == WAVELENGTHS


def test_multipage_tiff_is_read_as_bands(tmp_path, values):
    path = tmp_path / "a <&>.tif"
    with tifffile.TiffWriter(path) as file:
        for wavelength, band in zip(WAVELENGTHS, values, strict=True):
            file.write(band, description=f"{wavelength} nm", metadata=None)
        file.write(values[0, ::4, ::4], metadata=None)  # a thumbnail
    (scene,) = open_scenes([path], InputOptions())
    np.testing.assert_array_equal(read_scene(scene), values)
    assert [band.wavelength for band in scene.bands] == WAVELENGTHS


@pytest.mark.slow
@pytest.mark.parametrize(("level", "options"), [(0.1, {}), (0.01, {}), (0.1, {"scale": 0.1})])
def test_dim_mosaic_gives_same_map(tmp_path, values, level, options):
    def map_scaled(gain, **input_options):
        path = write_raster(tmp_path / f"{gain}.tif", gain * values, BAND_NAMES)
        return run_cli_json("map", path, out=tmp_path / f"m{gain}.tif", camera="mavic3m", **input_options)

    expected = map_scaled(1)
    actual = map_scaled(level, **options)
    assert actual["cover"] == pytest.approx(expected["cover"], rel=0.002)
    assert actual["mean"] == pytest.approx(expected["mean"], rel=0.002)
    assert any("the level is unknown" in note for note in actual["notes"]) == (not options)
