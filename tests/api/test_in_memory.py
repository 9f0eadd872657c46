"""Tables and geometries in memory give the numbers of their files, and no file is written unless `out` is given."""

import gc
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import shapely
from rasterio.warp import transform_geom

import spadmap
from tests.support.commands import run_cli

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
RATES = {"cell": 4, "rates": [120, 80, 40], "fallback": 80, "unit": "kg/ha"}


class FrameWithCrs(pd.DataFrame):
    """Stands in for a GeoDataFrame in UTM, since geopandas is not a dependency."""

    @property
    def crs(self):
        return spadmap.MapFile.open("map.tif").grid.crs


def get_means(plots, **options):
    return [(row.id, row.mean) for row in spadmap.zone_table("map.tif", plots, **options)]


@pytest.mark.parametrize(
    "read_table",
    [
        pd.read_csv,
        pl.read_csv,
        pl.scan_csv,
        lambda path: pd.read_csv(path, index_col="tree"),
        lambda path: pd.read_csv(path).convert_dtypes().assign(note=["a;b\tc", None] * 18),
        lambda path: pd.read_csv(path).to_dict("list"),
        lambda path: pd.read_csv(path).to_dict("records"),
    ],
)
def test_table_gives_the_rows_of_its_file(read_table):
    assert get_means(read_table("trees.csv")) == get_means("trees.csv")


def test_geometries_give_the_rows_of_their_file():
    trees = spadmap.find_trees("map.tif", "crowns.geojson")
    expected = get_means("crowns.geojson")
    collection = json.loads(Path("crowns.geojson").read_text("utf-8"))
    assert get_means(trees) == get_means(collection) == get_means(collection["features"]) == expected
    crs = spadmap.MapFile.open("map.tif").grid.crs
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in collection["features"]]
    utm_shapes = [shapely.geometry.shape(transform_geom("EPSG:4326", crs, shape)) for shape in shapes]
    ids = [name for name, _ in expected]
    assert get_means(dict(zip(ids, shapes, strict=True))) == expected
    for plots in (shapes, utm_shapes, FrameWithCrs({"tree": ids, "geometry": utm_shapes}), trees.to_pandas()):
        assert [mean for _, mean in get_means(plots)] == pytest.approx([mean for _, mean in expected], abs=0.01)


def test_boundary_and_reference_may_be_geometries():
    west, south, east, north = spadmap.MapFile.open("map.tif").grid.compute_bounds().values()
    half = shapely.box(west, south, (west + east) / 2, north)
    Path("half.geojson").write_text(shapely.to_geojson(half), "utf-8")
    actual, expected = (spadmap.map_images("orchard.tif", boundary=boundary)[0] for boundary in (half, "half.geojson"))
    np.testing.assert_array_equal(actual.read(), expected.read())
    assert spadmap.zone_table("map.tif", "trees.csv", reference=half) == spadmap.zone_table(
        "map.tif", "trees.csv", reference="half.geojson"
    )


@pytest.mark.parametrize(
    ("plots", "message"),
    [
        (3.5, "^plots: expected a path, a data frame.*got float"),
        (pd.DataFrame({"x": []}), "^plots: expected at least one row"),
        ({"x": [1, 2], "y": [1]}, "columns of one length"),
        (pd.DataFrame({"plot": [1], "yield": [2]}), "^plots.tsv: no columns hold the plots' positions"),
        (shapely.Point(1, 2), "^plots.geojson, row 1: a point needs a radius.*give radius="),
    ],
)
def test_invalid_plots_are_named(plots, message):
    with pytest.raises(spadmap.SpadmapError, match=message):
        spadmap.zone_table("map.tif", plots)


def test_results_equal_the_commands_and_write_nothing(working_directory):
    paths_before = set(working_directory.iterdir())
    table = spadmap.zone_table(["map.tif", "later.tif"], "trees.csv").to_pandas()
    plan = spadmap.plan_sampling("map.tif", count=3, image=spadmap.open_scene("orchard.tif")).to_pandas()
    trees = spadmap.find_trees(spadmap.open_scene("orchard.tif"))
    change = spadmap.map_change(["map.tif", "later.tif"], plots="trees.csv")
    prescription = spadmap.prescribe("map.tif", **RATES)
    assert set(working_directory.iterdir()) == paths_before

    run_cli("zones", "map.tif", "later.tif", plots="trees.csv", out="zones.csv")
    expected_table = pd.read_csv("zones.csv")
    assert list(table) == list(expected_table)
    numeric_names = list(table.select_dtypes("number"))
    pd.testing.assert_frame_equal(table[numeric_names], expected_table[numeric_names])
    run_cli("plan", "map.tif", count=3, image="orchard.tif", out="plan.csv")
    pd.testing.assert_frame_equal(plan, pd.read_csv("plan.csv"))
    run_cli("plots", "orchard.tif", trees=True, out="crowns.geojson")
    assert json.loads(json.dumps(trees.__geo_interface__)) == json.loads(Path("crowns.geojson").read_text("utf-8"))
    run_cli("change", "map.tif", "later.tif", plots="trees.csv", out="change.tif")
    np.testing.assert_allclose(change.series.to_pandas()["value"], pd.read_csv("change.zones.csv")["value"])
    output = run_cli("prescribe", "map.tif", out="rx", format="shapefile", **RATES | {"rates": "120,80,40"}).stdout
    assert prescription.format_summary() in output


def test_temporary_map_lasts_as_long_as_its_result():
    (map_file,) = spadmap.map_images("orchard.tif", model="field.onnx")
    directory = Path(str(map_file.path.parent))
    saved = map_file.save("june.tif")
    with pytest.raises(spadmap.SpadmapError, match="add overwrite=True"):
        map_file.save("june.tif")
    assert directory.is_dir()
    del map_file
    gc.collect()
    assert not directory.exists()
    assert saved.path.read_bytes() == Path("map.tif").read_bytes()
    assert Path("june.png").is_file()


def test_pickled_temporary_map_outlives_its_result():
    data = pickle.dumps(spadmap.map_images("orchard.tif", model="field.onnx"))
    gc.collect()
    (map_file,) = pickle.loads(data)
    assert map_file.save("june.tif").path.read_bytes() == Path("map.tif").read_bytes()
    assert Path("june.png").is_file()


def test_open_scene_refuses_other_options_and_keeps_its_files():
    scene = spadmap.open_scene("orchard.tif")
    with pytest.raises(spadmap.SpadmapError, match="scale= does not apply to a scene that is open"):
        spadmap.map_images(scene, options=spadmap.InputOptions(scale=100))
    with pytest.raises(spadmap.SpadmapError, match="is an input"):
        spadmap.map_images(scene, "orchard.tif", overwrite=True)


@pytest.mark.parametrize(
    ("day_offset", "longitude_offset", "light", "expected_code"),
    [
        (0, 0, "panel", None),
        (1, 0, "panel", "day-unsampled"),
        (60, 0, "panel", "ranking-distant-day"),
        (0, 1, "panel", "ranking-other-field"),
        (0, 0, "sensor", "ranking-no-panel"),
    ],
)
def test_map_array_and_predict_spectra_follow_the_rules_on_units(day_offset, longitude_offset, light, expected_code):
    scene = spadmap.open_scene("orchard.tif")
    longitude, latitude = np.mean(scene.grid.compute_corners(), axis=0)
    conditions = {
        "position": (longitude + longitude_offset, latitude),
        "date": scene.metadata.captured_at + pd.Timedelta(days=day_offset),
        "light": light,
    }
    model = spadmap.Model.load("field.onnx")
    planes, summary = spadmap.map_array(scene.read(), scene.wavelengths, model, pixel_size=0.06, **conditions)
    predictions = model.predict_spectra(pd.read_csv("samples.csv")[["green", "red", "rededge", "nir"]], **conditions)
    assert summary.ranking == predictions.ranking == str(expected_code).startswith("ranking")
    if expected_code:
        assert expected_code in summary.codes
        assert expected_code in [diagnostic.code for diagnostic in predictions.diagnostics]
    if not summary.ranking:
        np.testing.assert_array_equal(planes, spadmap.MapFile.open("later.tif" if day_offset else "map.tif").read())
