"""The `plan` command, on maps of a simulated row crop."""

from itertools import permutations

import numpy as np
import pyogrio.raw
import pytest
import shapely

from edge_runtime.field.sampling.planning import compute_route_order
from spadmap import plan_sampling
from tests.support import real_tables
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import requires_shared_data, run_cli, run_cli_expecting_error
from tests.support.fields import DEFICIT_PATCH, FIELD_HEIGHT_METRES, FIELD_WIDTH_METRES, convert_to_metres, make_utm_box
from tests.support.plot_files import write_plots
from tests.support.sampling_trials import measure_table_sampling_errors

GPS_SHIFT = (1.3, 0.8)  # of the pale maps, in metres east and south
PATCH_RADIUS = DEFICIT_PATCH[2]


def read_positions(path):
    """Return the (east, south) metres of each point of the field sheet `path`."""
    rows = read_rows(path)
    return convert_to_metres(get_float_column(rows, "longitude"), get_float_column(rows, "latitude"))


@pytest.fixture(scope="module")
def sheet_path(row_crop_maps, tmp_path_factory):
    """Return the field sheet of a plan of 12 points on the ranking with a pale patch."""
    path = tmp_path_factory.mktemp("plan") / "plan.csv"
    run_cli("plan", row_crop_maps / "ranked-pale.tif", count=12, image=row_crop_maps / "pale-bands.tif", out=path)
    return path


def compute_patch_distances(sheet_path):
    """Return the distance in metres of each point from the centre of the pale patch."""
    return np.hypot(*(read_positions(sheet_path) - GPS_SHIFT - DEFICIT_PATCH[:2]).T)


@pytest.mark.slow
def test_sheet_has_a_column_for_readings(sheet_path):
    assert list(read_rows(sheet_path)[0]) == ["id", "longitude", "latitude", "radius", "block", "spad"]


def test_plan_samples_the_rare_pale_patch(sheet_path):
    assert 2 <= np.sum(compute_patch_distances(sheet_path) < PATCH_RADIUS) <= 5  # the patch is 5 % of the field


def test_plan_avoids_the_patch_edge(sheet_path):
    assert np.abs(compute_patch_distances(sheet_path) - PATCH_RADIUS).min() > 2  # a GPS error could cross the edge


def test_plan_avoids_the_field_edge(sheet_path):
    half_size = np.array([FIELD_WIDTH_METRES, FIELD_HEIGHT_METRES]) / 2
    assert (np.abs(read_positions(sheet_path) - GPS_SHIFT - half_size) < half_size - 3.9).all()


@pytest.mark.slow
def test_completed_sheet_is_accepted_by_extract(sheet_path, row_crop_maps, tmp_path):
    rows = read_rows(sheet_path)
    completed_rows = [
        (row | {"spad": 32 if distance < PATCH_RADIUS else 45}).values()
        for row, distance in zip(rows, compute_patch_distances(sheet_path), strict=True)
    ]
    readings = write_rows(tmp_path / "readings.csv", list(rows[0]), completed_rows)
    run_cli("extract", row_crop_maps / "pale-bands.tif", samples=readings, light="panel", out=tmp_path / "s.csv")
    assert len(read_rows(tmp_path / "s.csv")) == 12


@pytest.mark.parametrize("suffix", [".kml", ".gpx"])
def test_waypoints_match_the_sheet(sheet_path, suffix):
    _, _, geometries, _ = pyogrio.raw.read(sheet_path.with_suffix(suffix), layer=0)
    positions = convert_to_metres(*shapely.get_coordinates(shapely.from_wkb(geometries)).T)
    assert positions == pytest.approx(read_positions(sheet_path), abs=0.01)


@pytest.mark.slow
def test_plan_names_escaped_plots_inside_the_boundary(row_crop_maps, tmp_path):
    plots = write_plots(tmp_path / "p.gpkg", {f"=<b>{x}": make_utm_box(x, 12, x + 4, 18) for x in range(4, 76, 5)})
    boundary = write_plots(tmp_path / "b.gpkg", {"west": make_utm_box(0, 0, 45, 60)})
    plan = plan_sampling(row_crop_maps / "pale.tif", tmp_path / "p.geojson", count=5, plots=plots, boundary=boundary)
    assert read_positions(tmp_path / "p.csv")[:, 0] == pytest.approx(
        [int(point.plot[4:]) + 2 for point in plan.places], abs=0.01
    )
    assert read_positions(tmp_path / "p.csv")[:, 0].max() < 45
    assert "<b>" not in (tmp_path / "p.kml").read_text()
    assert not read_rows(tmp_path / "p.csv")[0]["plot"].startswith("=")


@pytest.mark.slow
def test_count_above_capacity_is_refused(row_crop_maps, tmp_path):
    assert "has room for only" in run_cli_expecting_error(
        "plan", row_crop_maps / "even.tif", count=200, gps_error=10, out=tmp_path / "p.csv"
    )


@pytest.mark.parametrize("seed", range(6))
def test_route_is_within_ten_percent_of_the_shortest(seed):
    points = np.random.default_rng(seed).random((8, 2))
    order = compute_route_order(points)
    routes = points[[order, *permutations(range(8))]]
    lengths = np.linalg.norm(np.diff(routes, axis=1), axis=2).sum(axis=1)
    assert sorted(order) == list(range(8))
    assert lengths[0] <= 1.1 * lengths.min()


@pytest.mark.slow
def test_sheet_joins_back_to_plots_whose_ids_look_like_formulas(row_crop_maps, tmp_path):
    plot_rows = [
        [name, make_utm_box(10 * index, 10, 10 * index + 8, 20).wkt] for index, name in enumerate(["+N", "-N", "@N"], 1)
    ]
    plots = write_rows(tmp_path / "plots.csv", ["plot", "wkt"], plot_rows)
    run_cli("plan", row_crop_maps / "pale.tif", count=3, plots=plots, out=tmp_path / "plan.csv")
    readings = [[row["plot"], 40] for row in read_rows(tmp_path / "plan.csv")]
    samples = write_rows(tmp_path / "sheet.csv", ["plot", "spad"], readings)
    image = row_crop_maps / "pale-bands.tif"
    run_cli("extract", image, light="panel", samples=samples, plots=plots, out=tmp_path / "out.csv")
    assert sorted(row["plot"] for row in read_rows(tmp_path / "out.csv")) == ["'+N", "'-N", "'@N"]


@pytest.mark.slow
@requires_shared_data
def test_selected_readings_beat_random_readings_on_real_tables():
    errors = np.array([measure_table_sampling_errors(name, 8) for name in real_tables.SPECTRAL_TABLES])
    assert np.exp(np.log(errors[:, 2] / errors[:, 0]).mean()) < 0.98
