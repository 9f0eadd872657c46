"""The --boundary option of `map`."""

import json

import numpy as np
import pytest
import shapely
from rasterio.warp import transform_geom

from tests.support.builders import read_raster, write_rows
from tests.support.commands import run_cli_expecting_error, run_cli_json

FIELD = shapely.box(500_000, 4_599_979.84, 500_013.44, 4_600_000)  # 4 trees across and 6 down


def write_boundary(path, *shapes):
    """Write `shapes`, in UTM, as GeoJSON in longitude and latitude, and return `path`."""
    geometries = [transform_geom("EPSG:32645", "EPSG:4326", shape.__geo_interface__) for shape in shapes]
    features = [{"type": "Feature", "properties": {}, "geometry": geometry} for geometry in geometries]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.mark.slow
def test_boundary_limits_map_and_statistics(field, tmp_path):
    boundary = write_boundary(tmp_path / "field.geojson", FIELD, shapely.Point(500_020, 4_599_990))
    summary = run_cli_json("map", field / "orchard.tif", boundary=boundary, out=tmp_path / "part.tif")
    run_cli_json("map", field / "orchard.tif", out=tmp_path / "all.tif")
    bounded_planes, full_planes = read_raster(tmp_path / "part.tif"), read_raster(tmp_path / "all.tif")
    assert np.isnan(bounded_planes[:, 336:]).all()
    assert np.isnan(bounded_planes[:, :, 224:]).all()
    assert summary["mean"] == pytest.approx(np.nanmean(full_planes[0, :336, :224]), abs=0.05)
    assert summary["cover"] == pytest.approx(full_planes[3, :336, :224].mean(), abs=0.005)


def test_disjoint_boundary_gives_empty_map_with_note(field, tmp_path):
    boundary = write_boundary(tmp_path / "far.geojson", shapely.affinity.translate(FIELD, 1000))
    summary = run_cli_json("map", field / "orchard.tif", boundary=boundary, out=tmp_path / "map.tif")
    assert summary["verdict"] == "empty"
    assert "outside the boundary in far.geojson" in summary["notes"][-1]


def test_boundary_without_polygon_is_rejected(field, tmp_path):
    points = write_rows(tmp_path / "points.csv", ["x", "y"], [[500_001, 4_599_999]])
    assert "needs a polygon" in run_cli_expecting_error(
        "map", field / "orchard.tif", boundary=points, out=tmp_path / "map.tif"
    )
