"""The `plots` command: trees in a dense orchard, and the grid of a trial."""

import json

import numpy as np
import pytest
import rasterio
import shapely
from rasterio.warp import transform_geom

from edge_runtime.zones.detection.tree_ids import inherit_tree_ids
from spadmap import find_trees, grid_plots
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli, run_cli_expecting_error
from tests.support.fields import NORTH, WEST, convert_to_degrees, convert_to_metres, make_utm_box, write_dense_orchard
from tests.support.plot_files import write_plots

pytestmark = pytest.mark.slow


def read_features(path):
    """Return the outlines of a GeoJSON file in (east, south) metres, and their properties."""
    features = json.loads(path.read_text("utf-8"))["features"]
    shapes = np.array([shapely.geometry.shape(feature["geometry"]) for feature in features])
    outlines = shapely.transform(shapes, lambda xy: convert_to_metres(*xy.T))
    return outlines, [feature["properties"] for feature in features]


def read_tree_centres(path):
    """Return the (east, south) metres of each tree of a GeoJSON file, by id."""
    outlines, properties = read_features(path)
    return dict(zip([columns["tree"] for columns in properties], compute_centres(outlines), strict=True))


def compute_centres(shapes):
    return shapely.get_coordinates(shapely.centroid(shapes))


@pytest.mark.parametrize(("seed", "spacing", "angle"), [(0, 2.3, 20), (1, 2.4, 90), (2, 3.5, 0), (3, 2.3, 135)])
def test_touching_crowns_are_detected(tmp_path, seed, spacing, angle):
    trees = write_dense_orchard(tmp_path / "o.tif", seed, spacing, angle)
    run_cli("plots", tmp_path / "o.tif", trees=True, light="panel", out=tmp_path / "t.geojson")
    shapes, _ = read_features(tmp_path / "t.geojson")
    is_match = np.linalg.norm(compute_centres(shapes)[:, None] - trees, axis=2) < 0.6
    assert is_match.any(axis=0).mean() >= 0.98
    assert len(shapes) - is_match.any(axis=0).sum() < 0.02 * len(shapes)
    assert shapely.is_valid(shapes).all()


def test_tree_ids_persist_despite_missing_trees_and_gps_shift(tmp_path):
    write_dense_orchard(tmp_path / "a.tif", spacing=3.5, missing=0)
    write_dense_orchard(tmp_path / "b.tif", spacing=3.5, missing=0.1, gps_error=(0.9, 0.6))
    run_cli("plots", tmp_path / "a.tif", trees=True, out=tmp_path / "a.geojson")
    run_cli("plots", tmp_path / "b.tif", trees=True, previous=tmp_path / "a.geojson", out=tmp_path / "b.geojson")
    first = read_tree_centres(tmp_path / "a.geojson")
    second = read_tree_centres(tmp_path / "b.geojson")
    assert len(second) < 0.95 * len(first)
    assert max(np.hypot(*(centre - first[name] - (0.9, -0.6))) for name, centre in second.items()) < 0.4


def test_hedge_is_split_only_with_spacing(tmp_path):
    write_dense_orchard(tmp_path / "o.tif", spacing=1.0, angle=0, missing=0, radii=(1.25, 1.35))
    hedges = find_trees(tmp_path / "o.tif", tmp_path / "a.geojson")
    assert [columns["kind"] for columns in hedges.columns] == ["hedge"] * 11
    assert len(find_trees(tmp_path / "o.tif", tmp_path / "b.geojson", spacing=2.13).outlines) == 11 * 20


@pytest.fixture
def corners(tmp_path):
    return write_rows(
        tmp_path / "c.csv", ["longitude", "latitude"], convert_to_degrees([10, 70, 70, 10], [10, 10, 40, 40]).tolist()
    )


def test_corners_and_design_give_treatment_means(row_crop_maps, corners, tmp_path):
    design = [
        (row, column, "N0" if (row, column) == (1, 2) else "N120", f"B{row}")
        for row in (3, 2, 1)
        for column in range(1, 9)
    ]
    table = write_rows(tmp_path / "d.csv", ["Row", "Column", "treatment", "block"], design)
    plots = tmp_path / "p.geojson"
    run_cli(
        "plots",
        row_crop_maps / "even.tif",
        grid="3x8",
        corners=corners,
        buffer=0.5,
        design=table,
        serpentine=True,
        out=plots,
    )
    shapes, properties = read_features(plots)
    assert shapes[8].bounds == pytest.approx((63, 20.5, 69.5, 29.5), abs=0.01)
    assert properties[8] == {"plot": "9", "row": 2, "column": 8, "treatment": "N120", "block": "B2"}
    run_cli(
        "zones",
        row_crop_maps / "pale.tif",
        plots=plots,
        by="Treatment",
        reference="treatment=N120",
        out=tmp_path / "z.csv",
    )
    rows = read_rows(tmp_path / "z.csv")
    groups = read_rows(tmp_path / "z.groups.csv")
    assert [row["block"] for row in rows[7:9]] == ["B1", "B2"]
    assert [(row["Treatment"], row["plots"]) for row in groups] == [("N120", "23"), ("N0", "1")]
    assert get_float_column(groups, "mean")[0] == pytest.approx(
        np.delete(get_float_column(rows, "mean"), 1).mean(), abs=1e-3
    )
    assert get_float_column(groups, "sufficiency") == pytest.approx([1, 32 / 44], abs=0.04)


def test_buffer_excludes_plot_edges(row_crop_maps, tmp_path):
    plots = write_plots(
        tmp_path / "p.gpkg", {"wide": make_utm_box(8, 3, 34, 29), "narrow": make_utm_box(50, 10, 52, 40)}
    )
    run_cli("zones", row_crop_maps / "pale.tif", plots=plots, buffer=8, out=tmp_path / "z.csv")
    wide, narrow = read_rows(tmp_path / "z.csv")
    assert float(wide["mean"]) == pytest.approx(32, abs=2)
    assert narrow["mean"] == ""
    assert narrow["note"] != ""


@pytest.mark.parametrize(
    ("options", "design", "expected_message"),
    [
        ({"grid": "3 by 8"}, None, "such as 4x12"),
        ({"grid": "3x8", "buffer": 4}, None, "leaves nothing"),
        ({"grid": "3x8", "spacing": 2}, None, "--spacing does not apply"),
        ({"grid": "9000x9000"}, None, "a grid has from 1"),
        ({"grid": "3x8"}, [(8, 3, "a")], "line 2: this plot is not in the grid"),
        ({"grid": "3x8"}, [(1, 1, "a"), (1, 1, "b")], "was listed before"),
    ],
)
def test_invalid_grid_is_refused(row_crop_maps, corners, tmp_path, options, design, expected_message):
    if design:
        options = options | {"design": write_rows(tmp_path / "d.csv", ["row", "column", "treatment"], design)}
    assert expected_message in run_cli_expecting_error(
        "plots", row_crop_maps / "even.tif", corners=corners, out=tmp_path / "p.geojson", **options
    )


def test_corners_may_be_row_major_in_the_image_crs(row_crop_maps, corners, tmp_path):
    row_major_corners = write_rows(
        tmp_path / "xy.csv", ["x", "y"], [(WEST + x, NORTH - y) for y in (10, 40) for x in (10, 70)]
    )
    first, second = (
        grid_plots(row_crop_maps / "even.tif", tmp_path / f"{path.stem}.geojson", 2, 3, corners=path)
        for path in (corners, row_major_corners)
    )
    assert shapely.equals_exact(first.outlines, second.outlines, 1e-8).all()


@requires_shared_data
def test_grid_matches_the_rows_of_a_real_trial(tmp_path):
    """Its corners are those of the clip, and the source marks one point in each row."""
    (data_directory,) = SHARED_DATA_DIRECTORY.glob("*/ortho-plantcv-plot")
    with rasterio.open(data_directory / "615.tif") as dataset:
        rows, columns = np.nonzero(dataset.read_masks(1))
        clip = shapely.oriented_envelope(
            shapely.multipoints(np.column_stack(dataset.transform @ (columns + 0.5, rows + 0.5)))
        )
    points = shapely.get_coordinates(clip)[:4]
    points = np.roll(points, int(np.hypot(*(points[1] - points[0])) > np.hypot(*(points[2] - points[1]))), axis=0)
    corners = write_rows(tmp_path / "c.csv", ["x", "y"], points.tolist())
    run_cli(
        "plots",
        data_directory / "615.tif",
        bands="blue,green,red,rededge,nir",
        grid="8x1",
        corners=corners,
        out=tmp_path / "p.geojson",
    )
    features = json.loads((tmp_path / "p.geojson").read_text())["features"]
    plots = [
        shapely.geometry.shape(transform_geom("EPSG:4326", "EPSG:32615", feature["geometry"])) for feature in features
    ]
    marks = shapely.get_parts(shapely.from_geojson((data_directory / "single_test_pts.geojson").read_text()))
    assert sorted(np.argwhere(shapely.contains(np.array(plots)[:, None], marks))[:, 0]) == list(range(8))


def test_partial_previous_file_names_only_its_trees():
    trees = 4.0 * np.array([(x, y) for x in range(19) for y in range(9)])
    ids = inherit_tree_ids(trees + 0.4, trees[:27], [f"T{number:03}" for number in range(1, 28)])
    assert ids == [f"T{number:03}" for number in range(1, 172)]


def test_corners_as_a_shapefile_polygon_are_refused(row_crop_maps, tmp_path):
    polygon = write_plots(tmp_path / "c.shp", {"trial": make_utm_box(10, 10, 70, 40)})
    message = run_cli_expecting_error(
        "plots", row_crop_maps / "even.tif", grid="1x3", corners=polygon, out=tmp_path / "p.geojson"
    )
    assert "four points" in message


def test_plot_missing_from_the_design_is_named_by_position(row_crop_maps, corners, tmp_path):
    design = write_rows(tmp_path / "d.csv", ["plot", "row", "column"], [(3, 1, 1), (2, 1, 2)])
    result = grid_plots(row_crop_maps / "even.tif", tmp_path / "p.geojson", 1, 3, corners=corners, design=design)
    assert [columns["plot"] for columns in result.columns] == ["3", "2", "r1c3"]
    assert result.notes[0] == "row 1 heads 90° from north, and each plot spans 20 m of it by 30 m"
