"""The storage, drawing and export of a map's position accuracy and uncertain regions."""

import json

import cv2
import numpy as np
import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.position_accuracy import UncertainRegion
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.uncertain_regions import read_uncertain_regions, write_regions_geojson
from edge_runtime.render.drawing import UNCERTAIN_OUTLINE_COLOUR
from tests.support.builders import write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.fields import convert_to_metres, make_utm_box
from tests.support.uncertain_fields import RTK_ACCURACY, add_region, write_field_map

pytestmark = pytest.mark.slow

ACCURACY = add_region(RTK_ACCURACY, 50, 10, 70, 40)


def find_outline_pixels(image_path):
    return (cv2.imread(str(image_path)) == UNCERTAIN_OUTLINE_COLOUR).all(axis=2)


def test_map_stores_and_outlines_the_accuracy(tmp_path):
    map_file = MapFile.open(write_field_map(tmp_path, ACCURACY))
    expected_fields = {
        "position_error": 0.08,
        "shared_position_error": 0.03,
        "tie_error": 0.04,
        "cross_line_error": 0.05,
        "gps_residual": 0.02,
        "frame_count": 40,
        "tied_frame_count": 38,
    }
    assert map_file.summary.model_dump(include=set(expected_fields)) == expected_fields
    assert read_uncertain_regions(map_file) == ACCURACY.regions

    (feature,) = json.loads((tmp_path / "map.uncertain.geojson").read_text())["features"]
    assert feature["properties"] == {"kind": "untied", "position_error": 6, "captures": "IMG_0007, IMG_0008"}
    corners = convert_to_metres(*np.transpose(feature["geometry"]["coordinates"][0]))
    assert shapely.MultiPoint(corners).bounds == pytest.approx((50, 10, 70, 40), abs=0.01)

    is_outline = find_outline_pixels(tmp_path / "map.png")
    _, columns = np.nonzero(is_outline[:600])
    assert [columns.min(), columns.max()] == pytest.approx([500, 700], abs=3)
    assert is_outline[680:].any()  # the legend


def test_overwrite_deletes_stale_regions(tmp_path):
    map_path = write_field_map(tmp_path, ACCURACY)
    write_field_map(tmp_path, RTK_ACCURACY, overwrite=True)
    assert not (tmp_path / "map.uncertain.geojson").exists()
    assert read_uncertain_regions(MapFile.open(map_path)) == ()
    assert not find_outline_pixels(tmp_path / "map.png").any()


@pytest.mark.parametrize("name", ["other.uncertain.geojson", "other.ground.png"])
def test_existing_sidecar_file_needs_overwrite(tmp_path, name):
    write_field_map(tmp_path, RTK_ACCURACY)
    (tmp_path / name).write_text("the user's file")
    assert f"{name} exists" in run_cli_expecting_error("map", tmp_path / "reflectance.tif", out=tmp_path / "other.tif")


def test_boundary_and_gsd_keep_the_accuracy(tmp_path):
    boundary_path = write_rows(tmp_path / "boundary.csv", ["wkt"], [[make_utm_box(5, 5, 75, 55).wkt]])
    map_file = MapFile.open(write_field_map(tmp_path, ACCURACY, boundary=boundary_path, gsd=0.5))
    assert map_file.summary.position_error == ACCURACY.error
    assert map_file.read_region_outlines()[1][0].bounds == pytest.approx((100, 20, 140, 80), abs=0.1)
    output = run_cli("map", tmp_path / "reflectance.tif", out=tmp_path / "listed.tif").stdout
    assert "listed.uncertain.geojson" in output
    assert "listed.ground.png" in output


@pytest.mark.parametrize("outline", ["not WKT", "POINT (1 2)"])
def test_invalid_outline_is_refused(tmp_path, outline):
    with pytest.raises(InputError, match="expected a WKT polygon"):
        write_regions_geojson(tmp_path / "regions.geojson", [UncertainRegion("untied", (), 1, outline)])
