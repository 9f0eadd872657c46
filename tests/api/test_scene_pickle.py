"""A pickled scene reads the same pixels, in any working directory."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import spadmap
from tests.support.builders import write_raster
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
WAVELENGTHS = [560, 650, 730, 860]


def open_array_scene():
    options = spadmap.InputOptions(bands=WAVELENGTHS, light="sensor")
    return spadmap.open_scene(spadmap.open_scene("orchard.tif").read(), options)


def open_scene_with_date():
    """Return a scene that got its date after it was opened."""
    path = write_raster(Path("undated.tif"), spadmap.open_scene("orchard.tif").read())
    scene = spadmap.open_scene(path, spadmap.InputOptions(bands=WAVELENGTHS))
    return spadmap.open_scene(scene, spadmap.InputOptions(date="2026-06-15"))


def open_second_scan():
    for leaf_count in (1, 2):
        write_specim(Path("scans", f"tray{leaf_count}"), f"leaves{leaf_count}", simulate_leaf_scan(1, leaf_count)[0])
    return spadmap.open_all_scenes("scans")[1]


@pytest.mark.parametrize(
    "open_scene",
    [
        lambda: spadmap.open_scene("orchard.tif"),
        lambda: spadmap.open_scene(spadmap.open_scene("orchard.tif").to_xarray()),
        open_array_scene,
        open_scene_with_date,
        open_second_scan,
    ],
)
def test_scene_round_trips(open_scene, monkeypatch):
    expected = open_scene()
    expected_values = expected.read()
    monkeypatch.chdir("..")
    actual = pickle.loads(pickle.dumps(expected))
    np.testing.assert_array_equal(actual.read(), expected_values)
    assert actual.bands == expected.bands
    assert actual.grid == expected.grid
    assert actual.metadata == expected.metadata


def test_removed_scan_is_not_replaced_by_another():
    pickled = pickle.dumps(open_second_scan())
    shutil.move("scans/tray2", "scans/tray3")
    with pytest.raises(spadmap.SpadmapError, match="files of the pickled scene have changed"):
        pickle.loads(pickled)
