"""The commands and the service discover the same inputs in a directory."""

import shutil

import pytest

from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from edge_runtime.service.directory_watcher import DirectoryWatcher
from tests.support.builders import write_raster
from trainer.simulation.scans import simulate_leaf_scan, write_specim

BAND_NAMES = ["green", "red", "rededge", "nir"]


def write_mosaics(directory, orchard):
    values = orchard.scene.values[:, :80, :80]
    write_raster(directory / "north.tif", values, BAND_NAMES)
    write_raster(directory / "red field.tif", values, BAND_NAMES)
    for name, band in zip(BAND_NAMES, values, strict=True):
        write_raster(directory / f"south_{name}.tif", band[None])
    shutil.copy(directory / "north.tif", directory / ".north.tif")
    return ["north", "red field", "south"]


def write_scans(directory, _):
    for name in ("first", "second"):
        write_specim(directory / name, name, simulate_leaf_scan()[0])
    return ["first", "second"]


@pytest.mark.parametrize("write_inputs", [write_mosaics, write_scans])
def test_commands_and_service_discover_same_inputs(write_inputs, orchard, tmp_path):
    expected = write_inputs(tmp_path, orchard)
    options = InputOptions()
    jobs = DirectoryWatcher(tmp_path, options, 0).scan_jobs()
    service_scenes = [scene for job in jobs for scene in open_scenes(job.inputs, options)]
    for scenes in (open_scenes([tmp_path], options), service_scenes):
        assert sorted(scene.metadata.source for scene in scenes) == expected
