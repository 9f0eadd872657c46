"""The Python API for mapping files and arrays."""

import numpy as np
import pytest

import spadmap
from tests.support.builders import read_scene, write_raster
from tests.support.commands import run_cli_json

BAND_NAMES = ["green", "red", "rededge", "nir"]


@pytest.mark.slow
def test_map_images_and_map_array_match_cli(orchard, tmp_path):
    values = read_scene(orchard.scene)
    image_path = write_raster(tmp_path / "field.tif", values)
    expected = run_cli_json("map", image_path, bands=",".join(BAND_NAMES), camera="mavic3m", out=tmp_path / "a.tif")
    (map_file,) = spadmap.map_images(
        str(image_path), tmp_path / "b.tif", options=spadmap.InputOptions(bands=BAND_NAMES, camera="mavic3m")
    )
    assert map_file.summary.model_dump(mode="json") == expected
    planes, summary = spadmap.map_array(values, BAND_NAMES, camera="mavic3m", pixel_size=0.06)
    np.testing.assert_array_equal(planes, map_file.read())
    np.testing.assert_array_equal(values, read_scene(orchard.scene))
    assert summary.mean == map_file.summary.mean
    assert summary.ranking is True


@pytest.mark.slow
def test_map_array_takes_micrometres(orchard):
    values = read_scene(orchard.scene)
    wavelengths = np.array([560, 650, 730, 860])
    expected_planes, expected_summary = spadmap.map_array(values, wavelengths)
    planes, summary = spadmap.map_array(values, (wavelengths / 1000).astype(np.float32))
    np.testing.assert_array_equal(planes, expected_planes)
    assert summary == expected_summary


@pytest.mark.parametrize(
    ("corrupt_values", "message"),
    [
        (lambda values: 100 * values, "fractions"),
        (lambda values: np.moveaxis(values, 0, 2), "4 bands, rows, columns"),
        (lambda values: values[[0, 1, 3, 2]], "brighter in rededge"),
    ],
)
def test_map_array_rejects_invalid_values(orchard, corrupt_values, message):
    with pytest.raises(spadmap.SpadmapError, match=message):
        spadmap.map_array(corrupt_values(read_scene(orchard.scene)), BAND_NAMES)
