"""The effect of a map's position errors on plans, prescriptions, zone tables and reports."""

import numpy as np
import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.field.prescription.files import prescribe
from edge_runtime.field.sampling.files import plan_sampling
from edge_runtime.zones.zone_diagnostics import SMALL_ZONE
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import run_cli
from tests.support.fields import PIXEL_SIZE_METRES, convert_to_degrees, convert_to_metres, make_utm_box
from tests.support.uncertain_fields import GPS_ACCURACY, RTK_ACCURACY, add_region, write_field_map

pytestmark = pytest.mark.slow

REGION_BOUNDS = (8, 4, 32, 28)  # it contains the pale patch, which a plan would otherwise visit
ACCURACIES = {
    "rtk": RTK_ACCURACY,
    "gps": GPS_ACCURACY,
    "region": add_region(RTK_ACCURACY, *REGION_BOUNDS),
    "mostly uncertain": add_region(RTK_ACCURACY, 0, 0, 68, 60),
    "unmeasured": None,
}
RATES = {"rates": (120, 40), "fallback": 80, "unit": "kg/ha", "format": "isoxml"}


@pytest.fixture(scope="module")
def map_paths(tmp_path_factory):
    return {name: write_field_map(tmp_path_factory.mktemp("map"), accuracy) for name, accuracy in ACCURACIES.items()}


def count_in_region(plan):
    return shapely.contains_xy(shapely.box(*REGION_BOUNDS), plan.pixels * PIXEL_SIZE_METRES).sum()


def test_plan_avoids_uncertain_regions(map_paths, tmp_path):
    assert count_in_region(plan_sampling(map_paths["rtk"], tmp_path / "rtk.csv", count=12)) > 0
    plan = plan_sampling(map_paths["region"], tmp_path / "region.csv", count=12)
    assert count_in_region(plan) == 0
    assert "avoid the outlined ground" in plan.notes[-1]


def test_plan_uses_uncertain_regions_as_a_last_resort(map_paths, tmp_path):
    plan = plan_sampling(map_paths["mostly uncertain"], tmp_path / "plan.csv", count=20)
    assert len(plan.places) == 20
    assert 5 <= np.count_nonzero(plan.pixels[:, 0] * PIXEL_SIZE_METRES > 70) < 20
    assert "may be 6 m off" in plan.notes[-1]


def test_plan_margin_includes_the_measured_error(map_paths, tmp_path):
    def measure_margin(name):
        points = (
            plan_sampling(map_paths[name], tmp_path / f"{name}.csv", count=60, gps_error=0).pixels * PIXEL_SIZE_METRES
        )
        return min(points.min(), ((80, 60) - points).min())

    assert measure_margin("rtk") < 3
    assert measure_margin("gps") > 3.2


@pytest.mark.parametrize(
    ("name", "caveat"), [("rtk", None), ("gps", "accurate to 2.5 m"), ("unmeasured", "a few metres")]
)
def test_plan_and_prescription_state_the_error(map_paths, tmp_path, name, caveat):
    plan = plan_sampling(map_paths[name], tmp_path / "plan.csv", count=5)
    prescription = prescribe(map_paths[name], tmp_path / "rx", cell=4, **RATES)
    for notes in (plan.notes, prescription.notes):
        position_notes = [note for note in notes if "position" in note or "metres" in note]
        assert len(position_notes) == (1 if caveat else 0)
        assert all(caveat in note for note in position_notes)


def test_prescription_gives_uncertain_cells_the_fallback(map_paths, tmp_path):
    baseline = prescribe(map_paths["rtk"], tmp_path / "rtk", cell=4, **RATES)
    prescription = prescribe(map_paths["region"], tmp_path / "region", cell=4, **RATES)
    (block,) = prescription.blocks
    rows, columns = np.nonzero(block.is_fallback & ~baseline.blocks[0].is_fallback)
    centres = convert_to_metres(*convert_pixels_to_degrees(block.grid, np.column_stack([columns, rows]) + 0.5).T)
    assert 36 <= len(centres) <= 49
    assert shapely.contains_xy(shapely.box(*REGION_BOUNDS).buffer(3), centres).all()
    assert (block.rates[rows, columns] == 80).all()
    expected_note = f"{len(centres)} cell(s) get the fallback, as their position error of up to 6 m"
    assert any(note.startswith(expected_note) for note in prescription.notes)

    wide_cell_prescription = prescribe(map_paths["region"], tmp_path / "wide", cell=8, **RATES)
    assert not any("position error" in note for note in wide_cell_prescription.notes)


def test_error_of_the_whole_map_changes_no_rate(map_paths, tmp_path):
    exact, shifted = (prescribe(map_paths[name], tmp_path / name, cell=2, **RATES) for name in ("rtk", "gps"))
    np.testing.assert_array_equal(shifted.blocks[0].rates, exact.blocks[0].rates)


def test_prescription_refuses_if_all_crop_is_uncertain(tmp_path):
    map_path = write_field_map(tmp_path, add_region(RTK_ACCURACY, -10, -10, 200, 200))
    with pytest.raises(InputError, match=r"error of 6 m is too large for --cell 2; give --cell 7 or more"):
        prescribe(map_path, tmp_path / "rx", cell=2, **RATES)


@pytest.mark.parametrize(
    ("name", "expected_errors", "expected_small", "caveat"),
    [
        ("rtk", [0.0854] * 3, [], None),
        ("gps", [2.5] * 3, ["tree", "uncertain tree"], "up to 2.5 m"),
        ("region", [0.0854, 6, 6], ["uncertain tree"], "up to 6 m"),
        ("unmeasured", [np.nan] * 3, [], "a few metres"),
    ],
)
def test_zones_have_position_errors(map_paths, tmp_path, name, expected_errors, expected_small, caveat):
    outlines = {
        "tree": make_utm_box(50, 40, 52, 42),
        "uncertain tree": make_utm_box(20, 10, 22, 12),
        "block": make_utm_box(30, 20, 70, 50),
        "off the map": make_utm_box(200, 0, 202, 2),
    }
    plots_path = write_rows(tmp_path / "plots.csv", ["id", "wkt"], [[key, box.wkt] for key, box in outlines.items()])
    output = run_cli("zones", map_paths[name], plots=plots_path, out=tmp_path / "zones.csv").output
    rows = read_rows(tmp_path / "zones.csv")
    np.testing.assert_allclose(get_float_column(rows, "position_error"), [*expected_errors, np.nan])
    assert [row["id"] for row in rows if row["note"] == str(SMALL_ZONE())] == expected_small
    assert caveat in output if caveat else "neighbour" not in output


def test_report_states_the_accuracy(map_paths, tmp_path):
    pages = {}
    for name in ("gps", "region", "unmeasured"):
        run_cli("report", map_paths[name], out=tmp_path / f"{name}.html")
        pages[name] = (tmp_path / f"{name}.html").read_text()
    assert "drawn within 2.5 m" in pages["gps"]
    assert "within about 0.7 m" in pages["gps"]
    assert "outlined in purple may be 6 m off" in pages["region"]
    assert "may be several metres off" in pages["unmeasured"]


@pytest.mark.parametrize(("name", "has_note"), [("rtk", False), ("region", True)])
def test_extract_notes_readings_in_uncertain_regions(map_paths, tmp_path, name, has_note):
    rows = [[*convert_to_degrees(east, 15), 1, 40] for east in (60, 20, 70)]
    readings_path = write_rows(tmp_path / "readings.csv", ["longitude", "latitude", "radius", "spad"], rows)
    image_path = map_paths[name].with_name("reflectance.tif")
    output = run_cli("extract", image_path, samples=readings_path, out=tmp_path / "samples.csv").output
    assert ("1 reading(s) lie on ground that may be 6 m off" in output) == has_note
    assert ("line(s) 3" in output) == has_note
