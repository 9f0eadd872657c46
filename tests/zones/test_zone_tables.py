"""The `run_zones` command, on a map of four strips with known values and on a real plot."""

import json

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from rasterio.warp import transform_geom

from edge_runtime.render.drawing import DEFAULT_COLOURMAP
from tests.support.builders import (
    UTM_PROFILE,
    get_float_column,
    make_identity_model,
    read_rows,
    write_file,
    write_raster,
    write_rows,
)
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    requires_shared_data,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
)
from tests.support.fields import MAVIC_BAND_NAMES
from tests.support.plot_files import STRIP_PLOTS, make_pixel_box, write_plots
from trainer.simulation.scans import simulate_leaf_scan, write_envi


def write_strip_map(directory, name="map", shift=0.0, **options):
    """Write a map of four strips of 50 columns: SPAD 50, a ramp from 20 to 45, flagged, and half soil.

    The top 20 rows have no data. `shift` is added to every SPAD value.
    """
    spad = np.tile(np.concatenate([[50] * 50, np.linspace(20, 45, 50), [10] * 30, [30] * 20, [40] * 50]), (120, 1))
    values = np.array([np.full_like(spad, 0.1), np.full_like(spad, 0.03), (spad + shift) / 100, 0 * spad + 0.7])
    values[:, :, 175:] = np.array([0.13, 0.19, 0.22, 0.25])[:, None, None]
    values[:, :20] = np.nan
    image = write_raster(directory / f"{name}-bands.tif", values.astype(np.float32), MAVIC_BAND_NAMES)
    model = write_file(make_identity_model("100 * rededge", low=15), directory / "model.onnx")
    run_cli("map", image, model=model, support=0, out=directory / f"{name}.tif", **({"light": "panel"} | options))
    return directory / f"{name}.tif"


def run_zones(directory, *maps, shapes=STRIP_PLOTS, **options):
    """Return the rows that `zones` writes for `maps`, or else for a new strip map."""
    plots = options.pop("plots", None) or write_plots(directory / "plots.gpkg", shapes)
    run_cli("zones", *(maps or [write_strip_map(directory)]), plots=plots, out=directory / "zones.csv", **options)
    return read_rows(directory / "zones.csv")


@pytest.fixture(scope="module")
def strip_map(tmp_path_factory):
    return write_strip_map(tmp_path_factory.mktemp("strips"))


@pytest.fixture(scope="module")
def rows_by_id(strip_map, tmp_path_factory):
    """Return the zone table of the four strips and three more plots, by id as the CSV file spells it."""
    extra_plots = {
        "edge": make_pixel_box(0, -30, 50, 70),
        "soil": make_pixel_box(180, 30, 190, 40),
        "far": make_pixel_box(900, 0, 950, 50),
    }
    rows = run_zones(tmp_path_factory.mktemp("zones"), strip_map, shapes=STRIP_PLOTS | extra_plots, reference="RICH")
    return {row["id"]: row for row in rows}


def test_rows_follow_the_plot_file_with_escaped_ids(rows_by_id):
    assert list(rows_by_id) == ["rich", "ramp", "odd", "'=sparse", "edge", "soil", "far"]


def test_statistics_match_the_known_values(rows_by_id):
    spad = np.linspace(20, 45, 50)
    expected = {"pixels": 5000, "cover": 1, "mean": 32.5, "sd": spad.std(), "median": 32.5, "uncertainty": 3.25}
    expected |= {"sufficiency": 0.65, "threshold": 33, "below_low": 0.52, "below": 0.52, "below_high": 0.52}
    assert {name: float(rows_by_id["ramp"][name]) for name in expected} == pytest.approx(expected, rel=1e-4)


def test_reference_plot_has_sufficiency_one(rows_by_id):
    assert float(rows_by_id["rich"]["sufficiency"]) == 1


def test_mostly_flagged_plot_has_bounds_but_no_mean(rows_by_id):
    row = rows_by_id["odd"]
    assert {row[name] for name in ("mean", "p95", "sufficiency", "below")} == {""}
    assert float(row["outside_domain"]) == 0.6
    assert float(row["below_low"]) == 0.4
    assert float(row["below_high"]) == 1


def test_soil_lowers_cover(rows_by_id):
    assert float(rows_by_id["'=sparse"]["cover"]) == 0.5


def test_plot_partly_off_the_map_is_noted(rows_by_id):
    row = rows_by_id["edge"]
    assert float(row["cover"]) == 1
    assert float(row["on_map"]) == 0.5
    assert row["note"] == "partly off the map"


def test_plot_without_plants_is_noted(rows_by_id):
    row = rows_by_id["soil"]
    assert row["pixels"] == "0"
    assert float(row["cover"]) == 0
    assert row["note"] == "no plants"


def test_plot_off_the_map_has_no_values(rows_by_id):
    row = rows_by_id["far"]
    assert row["cover"] == row["mean"] == ""
    assert row["note"] == "off the map"


def test_default_reference_is_the_95th_percentile_of_means(tmp_path):
    rows = run_zones(tmp_path, below=45)
    assert float(rows[0]["reference"]) == pytest.approx(np.percentile([50, 32.5, 40], 95))
    assert get_float_column(rows, "below")[[0, 3]].tolist() == [0, 1]


def test_cover_survives_a_coarser_map(tmp_path):
    rows = run_zones(tmp_path, write_strip_map(tmp_path, gsd=0.6))
    assert get_float_column(rows, "cover") == pytest.approx([1, 1, 1, 0.5], abs=0.01)


def test_stray_weeds_weigh_no_more_on_a_coarser_map(tmp_path):
    values = np.array([0.13, 0.19, 0.22, 0.25], np.float32)[:, None, None] * np.ones((100, 100), np.float32)
    values[:, ::10, ::10] = np.c_[[0.1, 0.03, 0.2, 0.7]][..., None]  # weeds of 20 SPAD
    values[:, :30, :30] = np.c_[[0.1, 0.03, 0.5, 0.7]][..., None]  # crop of 50 SPAD
    model = write_file(make_identity_model("100 * rededge"), tmp_path / "m.onnx")
    image = write_raster(tmp_path / "i.tif", values, MAVIC_BAND_NAMES)
    summary = run_cli_json("map", image, model=model, support=0, gsd=0.6, light="panel", out=tmp_path / "map.tif")
    (row,) = run_zones(tmp_path, tmp_path / "map.tif", shapes={"all": make_pixel_box(0, 0, 100, 100)})
    assert [float(row["mean"]), summary["mean"]] == pytest.approx([(900 * 50 + 91 * 20) / 991] * 2, rel=1e-4)
    assert [float(row[name]) for name in ("below", "median")] == pytest.approx([91 / 991, 50], rel=0.01)


def test_reference_mostly_off_the_map_gives_no_sufficiency(tmp_path):
    rows = run_zones(tmp_path, shapes=STRIP_PLOTS | {"sliver": make_pixel_box(-50, 20, 2, 120)}, reference="sliver")
    assert {row["sufficiency"] for row in rows} == {""}


def test_map_preserves_unrelated_leaves_csv(tmp_path):
    (tmp_path / "map.leaves.csv").write_text("leaf,spad")
    write_strip_map(tmp_path)
    write_strip_map(tmp_path, overwrite=True)
    assert (tmp_path / "map.leaves.csv").read_text() == "leaf,spad"


def test_ranking_is_not_compared_with_spad_values(tmp_path):
    ranking = write_strip_map(tmp_path, "ranking", light="sensor")
    absolute = write_strip_map(tmp_path)
    row = run_zones(tmp_path, ranking, below=33)[1]
    assert row["target"] == "relative chlorophyll"
    assert row["unit"] == ""
    assert {row[name] for name in ("threshold", "below", "below_low", "below_high", "uncertainty")} == {""}
    message = run_cli_expecting_error(
        "zones", ranking, absolute, plots=tmp_path / "plots.gpkg", out=tmp_path / "both.csv"
    )
    assert "cannot share a scale" in message


def test_dates_share_one_colour_scale(tmp_path):
    rows = run_zones(tmp_path, write_strip_map(tmp_path, "june"), write_strip_map(tmp_path, "july", -4))
    assert get_float_column(rows, "mean")[[0, 4]] == pytest.approx([50, 46], abs=1e-3)
    preview = cv2.imread(str(tmp_path / "zones.png"))
    for panel, mean in enumerate((50, 46)):
        assert preview[150, 708 * panel + 60] == pytest.approx(
            DEFAULT_COLOURMAP[int(255 * (mean - 28.5) / 21.5)], abs=3
        )


def test_point_plots_are_written_as_geojson_circles(tmp_path):
    x, y = UTM_PROFILE["transform"] @ (25, 70)
    trees = write_rows(tmp_path / "trees.csv", ["Tree", "Easting", "Northing"], [["007", x, y], ["lost", "", ""]])
    run_cli("zones", write_strip_map(tmp_path), plots=trees, radius=0.6, out=tmp_path / "trees.geojson")
    tree, unlocated_tree = json.loads((tmp_path / "trees.geojson").read_text())["features"]
    assert tree["properties"]["id"] == "007"
    assert unlocated_tree["geometry"] is None
    assert tree["properties"]["pixels"] == pytest.approx(np.pi * 100, rel=0.03)
    circle = shapely.geometry.shape(transform_geom("EPSG:4326", UTM_PROFILE["crs"], tree["geometry"]))
    assert circle.centroid.distance(shapely.Point(x, y)) < 0.01


def test_leaves_need_no_plots(tmp_path):
    scan = write_envi(tmp_path / "tray.raw", simulate_leaf_scan(2, 3)[0].astype(np.float32))
    run_cli("map", scan, out=tmp_path / "map.tif")
    run_cli("zones", tmp_path / "map.tif", below=30, reference=2, out=tmp_path / "zones.csv")
    rows = read_rows(tmp_path / "zones.csv")
    leaf_rows = read_rows(tmp_path / "map.leaves.csv")
    assert [(row["id"], row["mean"]) for row in rows] == [(row["id"], row["mean"]) for row in leaf_rows]
    assert len(rows) == 6
    assert rows[1]["sufficiency"] == "1.0"
    assert rows[0]["threshold"] == "30.0"
    assert leaf_rows[0]["threshold"] == ""


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"reference": "poor"}, "no plot is called 'poor'"), ({"id": "name"}, "no column 'name'")],
)
def test_unknown_plot_or_column_is_refused(strip_map, tmp_path, options, expected_message):
    plots = write_plots(tmp_path / "p.geojson", STRIP_PLOTS)
    message = run_cli_expecting_error("zones", strip_map, plots=plots, out=tmp_path / "z.csv", **options)
    assert expected_message in message


def test_plots_that_miss_the_map_are_refused(strip_map, tmp_path):
    plots = write_plots(tmp_path / "p.geojson", {"a": shapely.box(-90, 0, -89, 1)}, "EPSG:4326")
    assert "no plot lies on" in run_cli_expecting_error("zones", strip_map, plots=plots, out=tmp_path / "z.csv")


def test_map_without_leaves_requires_plots(strip_map, tmp_path):
    assert "--plots" in run_cli_expecting_error("zones", strip_map, out=tmp_path / "z.csv")


def test_image_instead_of_a_map_is_refused(strip_map, tmp_path):
    plots = write_plots(tmp_path / "p.geojson", STRIP_PLOTS)
    image = strip_map.with_name("map-bands.tif")
    assert "not a map" in run_cli_expecting_error("zones", image, plots=plots, out=tmp_path / "z.csv")


def test_output_that_would_replace_the_map_preview_is_refused(strip_map, tmp_path):
    plots = write_plots(tmp_path / "p.geojson", STRIP_PLOTS)
    output_path = strip_map.with_suffix(".csv")
    message = run_cli_expecting_error("zones", strip_map, plots=plots, overwrite=True, out=output_path)
    assert "would replace the map's" in message


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857", "EPSG:26996"])
def test_real_plot_matches_point_in_polygon_statistics(crs, tmp_path):
    data_directory = SHARED_DATA_DIRECTORY / "drone/ortho-plantcv-plot"
    map_path = tmp_path / "map.tif"
    model = write_file(make_identity_model("100 * NDVI", high=62), tmp_path / "model.onnx")
    run_cli(
        "map", data_directory / "615.tif", bands="blue,green,red,rededge,nir", model=model, light="panel", out=map_path
    )
    square = shapely.from_geojson((data_directory / "square_crop_with_plot_ids.geojson").read_text()).geoms[0]
    offsets = {"square": 0, "overlapping": 0.4, "half off": 3, "off": 50}
    shapes = {
        name: shapely.affinity.translate(square.buffer(offset / 3), offset / 2, offset)
        for name, offset in offsets.items()
    }
    rows = run_zones(tmp_path, map_path, plots=write_plots(tmp_path / "p.gpkg", shapes, "EPSG:32615", crs), below=50)
    with rasterio.open(map_path) as dataset, rasterio.open(data_directory / "615.tif") as source:
        estimate, _, flags, _ = dataset.read()
        has_data = source.read_masks(1) > 0
        xs, ys = dataset.transform @ (np.mgrid[: dataset.height, : dataset.width][::-1] + 0.5)
    for row, shape in zip(rows[:3], shapes.values(), strict=False):
        inside = shapely.contains_xy(shape, xs, ys)
        values, flagged = (plane[inside & np.isfinite(estimate)].astype(float) for plane in (estimate, flags))
        expected = {"pixels": len(values), "cover": len(values) / np.sum(inside & has_data), "mean": values.mean()}
        expected |= {"sd": values.std(), "p05": np.percentile(values, 5), "p95": np.percentile(values, 95)}
        expected |= {"below": np.mean(values < 50), "below_high": np.mean((values < 50) | (flagged > 0))}
        assert {name: float(row[name]) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert [row["note"] for row in rows[2:]] == ["partly off the map", "off the map"]
