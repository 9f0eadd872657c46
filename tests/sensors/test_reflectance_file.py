"""The overlaps and the position accuracy that a reflectance file stores in its tags."""

import json

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.core.resampling import downsample_scene
from edge_runtime.core.scene import ArrayScene, OverlapObservations
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.mapping.boundary import BoundedScene
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.overlaps_tag import OVERLAPS_TAG, build_overlap_tags, parse_overlaps
from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support.builders import MAVIC_BANDS, make_forest_model, read_scene, write_rows
from tests.support.commands import run_cli
from tests.support.fields import make_utm_box
from tests.support.uncertain_fields import GPS_ACCURACY, add_region, open_field_scene
from trainer.simulation.spectra import compute_leaf_reflectance


def build_overlaps(observation_count):
    rng = np.random.default_rng(0)
    cells = np.arange(observation_count) // 4
    wavelengths = np.array([band.centre for band in MAVIC_BANDS])
    truth = compute_leaf_reflectance(wavelengths, rng.uniform(25, 55, observation_count))[:, cells]
    return OverlapObservations(
        cells, truth * rng.normal(1, 0.05, truth.shape), truth * rng.normal(1, 0.01, truth.shape), 1.5
    )


@pytest.fixture
def scene(tmp_path):
    """A scene with overlaps, whose bands are in descending order of wavelength."""
    ascending = open_field_scene(tmp_path, add_region(GPS_ACCURACY, 0, 0, 9, 9))
    overlaps = build_overlaps(20_000)
    overlaps = overlaps._replace(uncorrected=overlaps.uncorrected[::-1], corrected=overlaps.corrected[::-1])
    return ArrayScene(
        read_scene(ascending)[::-1], ascending.bands[::-1], ascending.grid, ascending.metadata, overlaps=overlaps
    )


@pytest.mark.slow
def test_quality_metrics_survive_repeated_calibration(scene, tmp_path):
    write_reflectance(scene, tmp_path / "first.tif")
    run_cli("calibrate", tmp_path / "first.tif", out=tmp_path / "second.tif")
    (restored,) = open_scenes([tmp_path / "second.tif"], InputOptions())
    assert restored.metadata.position_accuracy == scene.metadata.position_accuracy
    for model in (None, Model(deserialise_model(make_forest_model("nir / rededge", "green")))):
        expected = plan_map(scene, model, MapOptions()).repeatability
        np.testing.assert_allclose(plan_map(restored, model, MapOptions()).repeatability, expected, rtol=1e-3)


def test_skipped_band_is_dropped_from_the_overlaps(scene, tmp_path):
    write_reflectance(scene, tmp_path / "file.tif")
    (restored,) = open_scenes([tmp_path / "file.tif"], InputOptions(bands="skip,red,rededge,nir"))
    np.testing.assert_allclose(restored.overlaps.corrected, scene.overlaps.corrected[[2, 1, 0]], rtol=2e-5)


def test_wrappers_keep_the_quality_metrics(scene, tmp_path):
    boundary_path = write_rows(tmp_path / "boundary.csv", ["wkt"], [[make_utm_box(5, 5, 75, 55).wkt]])
    for wrapper in (downsample_scene(scene, 0.3), BoundedScene(scene, boundary_path)):
        assert wrapper.overlaps is scene.overlaps
        assert wrapper.metadata.position_accuracy is scene.metadata.position_accuracy


def test_tag_is_compact_and_keeps_nan():
    overlaps = build_overlaps(20_000)
    overlaps.corrected[0, 0] = np.nan
    text = build_overlap_tags(overlaps, range(4))[OVERLAPS_TAG]
    assert len(text) < 600_000
    np.testing.assert_allclose(parse_overlaps(text, range(4)).corrected, overlaps.corrected, rtol=2e-5)


@pytest.mark.parametrize(
    "damage",
    [
        {"look_count": 39},
        {"look_count": 41},
        {"band_count": 10**9},
        {"cells": "AAAA"},
        {"reflectance": "?"},
        {"format": 2},
    ],
)
def test_damaged_tag_is_refused(damage):
    fields = json.loads(build_overlap_tags(build_overlaps(40), range(4))[OVERLAPS_TAG])
    with pytest.raises(InputError, match=f"invalid {OVERLAPS_TAG} tag"):
        parse_overlaps(json.dumps(fields | damage), range(4))
