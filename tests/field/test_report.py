"""The client report, on simulated orchards and row crops of known truth."""

import re
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely

from edge_runtime.field.change.detection import compare_maps
from edge_runtime.field.change.series import compute_zone_series
from edge_runtime.field.prescription.files import prescribe
from edge_runtime.field.report.ground import load_ground_image
from edge_runtime.field.report.page import write_report
from edge_runtime.field.report.readings import Reading
from edge_runtime.field.report.stops import MAX_STOP_COUNT, find_stops
from edge_runtime.field.report.zones import ReportZone, ZoneCategory, assess_zones
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots
from edge_runtime.zones.zone_preview import ZonalResult
from edge_runtime.zones.zone_tables import zone_table
from tests.support.browser import DESKTOP_VIEWPORT, PHONE_VIEWPORT, open_page
from tests.support.builders import make_identity_model, write_file, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.fields import DEFICIT_PATCH, convert_to_degrees, convert_to_metres
from tests.support.orchard_surveys import TREE_SPACING_METRES, get_tree_name, write_orchard_map, write_orchard_trees
from tests.support.prescription_maps import CLASS_OPTIONS, select_box, simulate_spad, write_spad_map
from tests.support.processes import require_program
from tests.support.reports import Report, render_report
from tests.support.tree_maps import get_tree_position, make_tree_grid, write_tree_map

pytestmark = pytest.mark.slow

SHAPE = (12, 18)
MARKUP = "</script><img src=x onerror=alert(1)>"
FIRST_SPAD = np.random.default_rng(1).normal(46, 1.2, SHAPE)
FALLS = np.zeros(SHAPE)
FALLS[2:6, 3:9] = np.linspace(12, 9, 24).reshape(4, 6)
FALLS[9:11, 12:17] = np.linspace(9, 12, 10).reshape(2, 5)
FALL_BY_NAME = {get_tree_name(*index): fall for index, fall in np.ndenumerate(FALLS)}


@pytest.fixture(scope="module")
def surveys(spad_model, tmp_path_factory):
    """Return a directory with an even orchard, and its maps after 34 trees lost 9 to 12 SPAD and after worse."""
    directory = tmp_path_factory.mktemp("surveys")
    worse_spad = FIRST_SPAD - FALLS
    worse_spad[0, 15] = np.nan
    worse_spad[7, 1] = 12
    write_orchard_map(directory, "first", FIRST_SPAD, "2026-06-15", spad_model)
    write_orchard_map(directory, "second", FIRST_SPAD - FALLS, "2026-06-22", spad_model)
    write_orchard_map(directory, "worse", worse_spad, "2026-06-23", spad_model)
    write_orchard_map(directory, "halved", FIRST_SPAD / 2 + 6, "2026-06-16", spad_model)
    write_orchard_map(directory, "ranked", FIRST_SPAD - FALLS, "2026-06-01")
    write_orchard_trees(directory / "trees.csv", SHAPE)
    return directory


def report_trees(surveys, output_directory, *names, **options):
    return render_report(
        output_directory, *(surveys / f"{name}.tif" for name in names), plots=surveys / "trees.csv", **options
    )


def parse_number(text):
    return float(text.replace("\N{MINUS SIGN}", "-"))


def parse_position(text):
    latitude, longitude = map(float, text.split(","))
    return convert_to_metres(longitude, latitude)[0]


def test_two_dates_give_each_tree_its_true_change(surveys, tmp_path):
    report = report_trees(surveys, tmp_path, "first", "second")
    least, most = re.fullmatch(
        r"34 of 216 trees are .*paler than on 15 June 2026, by (\d+) to (\d+) SPAD\.", report.headline
    ).groups()
    assert [int(least), int(most)] == pytest.approx([9, 12], abs=2)
    rows = report.tables["zones"]
    assert len(rows) == FALLS.size
    for row in rows:
        assert parse_number(row["Change"]) == pytest.approx(-FALL_BY_NAME[row["Tree"]], abs=2)
        assert float(row["SPAD now"]) - float(row["SPAD before"]) == pytest.approx(
            parse_number(row["Change"]), abs=0.16
        )
        assert row["Is it clear?"].endswith("paler") == bool(FALL_BY_NAME[row["Tree"]])
    assert sorted(row["What is there"].split()[0] for row in report.tables["walk"]) == ["10", "24"]
    assert "the 34 trees that got paler" in report.texts["change"]


def test_earlier_ranking_does_not_turn_the_change_into_ranks(surveys, tmp_path):
    rows = report_trees(surveys, tmp_path, "ranked", "first", "second").tables["zones"]
    assert [float(row["SPAD before"]) for row in rows] == pytest.approx([46] * len(rows), abs=6)


def test_ranking_then_spad_shows_the_earlier_value_as_a_rank(surveys, tmp_path):
    row, *_ = report_trees(surveys, tmp_path, "ranked", "second").tables["zones"]
    assert re.fullmatch(r"\d+(st|nd|rd|th)", row["Rank before"])
    assert "Change" not in row


def test_even_orchard_says_so_and_gets_no_pins_and_one_colour(surveys, tmp_path):
    report = report_trees(surveys, tmp_path, "first")
    assert report.headline.startswith("The field is even")
    assert report.pins == []
    low, _, high = map(float, report.texts["findings"].split()[-3:])
    assert np.ptp([float(row["SPAD"]) for row in report.tables["zones"]]) < (high - low) / 2


def test_evenly_pale_orchard_is_not_reported_as_healthy(surveys, tmp_path):
    assert "the crop is pale" in report_trees(surveys, tmp_path, "halved").headline
    assert report_trees(surveys, tmp_path, "first", "halved").headline.startswith("216 of 216 trees are clearly paler")


def test_very_pale_tree_leads_the_walk_and_a_dead_one_is_on_it(surveys, tmp_path):
    report = report_trees(surveys, tmp_path, "second", "worse")
    very_pale, *_, dead = report.tables["walk"]
    assert dead["Start at"] == get_tree_name(0, 15)
    assert very_pale["SPAD"].startswith("under ")
    assert very_pale["Change"].endswith(" or more")
    assert parse_position(very_pale["Position"]) == pytest.approx(TREE_SPACING_METRES * np.array([1.5, 7.5]), abs=0.5)


def test_ranking_has_no_value_and_says_that_no_leaf_was_measured(surveys, tmp_path):
    report = report_trees(surveys, tmp_path, "ranked", title="North")
    assert "No leaf was measured" in report.texts["findings"]
    assert not re.search(r"SPAD|--\w|spadmap-train|starter", report.text)
    assert [row["Rank"] for row in report.tables["zones"][:3]] == ["1st", "2nd", "3rd"]
    assert report.texts["header"] == "North Chlorophyll report · Survey of 1 June 2026"


def test_reference_is_used_or_its_failure_is_stated(surveys, tmp_path):
    assert "Of the reference" in report_trees(surveys, tmp_path, "worse", reference="R1-1").tables["zones"][0]
    for name in (get_tree_name(0, 15), get_tree_name(7, 1)):
        report = report_trees(surveys, tmp_path, "worse", reference=name)
        assert f"reference, {name}, could not be measured" in report.texts["findings"]


def test_unfit_map_promises_nothing(tmp_path):
    narrow_model = write_file(make_identity_model("50 + nir", low=45, high=46), tmp_path / "narrow.onnx")
    report = render_report(tmp_path, write_orchard_map(tmp_path, "m", FIRST_SPAD[:4, :4], "2026-06-15", narrow_model))
    assert "do not act on it" in report.headline
    assert not report.tables
    assert "in ten" not in report.text
    assert report.text.count("%") == 1


def test_patch_without_plots_is_outlined_and_pinned(row_crop_maps, tmp_path):
    report = render_report(tmp_path, row_crop_maps / "even.tif", row_crop_maps / "pale.tif")
    east, south, radius = DEFICIT_PATCH
    (stop,) = report.tables["walk"]
    assert np.hypot(*(parse_position(stop["Position"]) - (east, south))) < radius
    assert float(stop["What is there"].split()[0]) == pytest.approx(np.pi * radius**2, rel=0.2)
    assert "paler than on 15 June 2026" in report.headline
    assert '<path class="stop"' in (tmp_path / "report.html").read_text("utf-8")


def test_unchanged_row_crop_is_even(row_crop_maps, tmp_path):
    report = render_report(tmp_path, row_crop_maps / "even.tif", row_crop_maps / "still-even.tif")
    assert report.headline.startswith("The field is even")
    assert "Nothing has clearly declined" in report.texts["findings"]


def test_scattered_pale_plants_are_not_among_the_palest_patches(tmp_path):
    spad = simulate_spad()
    weed_mask = select_box(20, 20, 32, 32)
    spad[weed_mask] = np.where(np.random.default_rng(0).random(weed_mask.sum()) < 0.25, 32, np.nan)
    spad[select_box(80, 40, 90, 50)] = 36
    rows = render_report(tmp_path, write_spad_map(tmp_path / "map.tif", spad)).tables["walk"]
    assert [row["What is there"].partition(", ")[2] for row in rows] == ["pale", "weeds or a thin crop"]


def test_maps_of_different_fields_are_reported_without_a_change(surveys, tmp_path):
    other_map = MapFile.open(surveys / "first.tif")
    moved_grid = replace(
        other_map.grid, transform=other_map.grid.transform @ other_map.grid.transform.translation(9000, 0)
    )
    write_report([replace(other_map, grid=moved_grid), surveys / "second.tif"], tmp_path / "report.html")
    assert "do not show the same plants" in Report(tmp_path / "report.html").texts["change"]


def test_leaf_scan_lists_leaves_and_has_no_walk(tmp_path):
    run_cli("example", "lab", out=tmp_path)
    run_cli("map", tmp_path / "tray", out=tmp_path / "leaves.tif")
    report = render_report(tmp_path, tmp_path / "leaves.tif")
    assert re.match(r"\d+ of 24 leaves are clearly paler", report.headline)
    assert len(report.tables["zones"]) == 24
    assert "No leaf was measured" in report.texts["findings"]
    assert not re.search(r"\b(walk|field|crop|GPS)\b", report.text)


def test_readings_are_joined_by_tree_or_by_position(surveys, tmp_path):
    position = convert_to_degrees(*TREE_SPACING_METRES * np.array([3.5, 2.5]))
    rows = [["7", "R1-1", "", "", 45, 47], ["8", "", *position, 33, 35], ["9", "R2-2", "", "", "", ""]]
    table = write_rows(tmp_path / "readings.csv", ["id", "tree", "longitude", "latitude", "spad1", "spad2"], rows)
    by_tree, by_position = report_trees(surveys, tmp_path, "second", readings=table).tables["readings"]
    assert [by_tree["Meter"], by_position["Meter"]] == ["46.0", "34.0"]
    assert float(by_tree["Map"]) == pytest.approx(FIRST_SPAD[0, 0], abs=2)
    assert float(by_position["Map"]) == pytest.approx(FIRST_SPAD[2, 3] - 12, abs=2)


def test_pooled_readings_are_limited_to_the_survey_day(surveys, tmp_path):
    rows = [["R1-1", "2026-06-15", 40], ["R1-1", "2026-06-22", 45]]
    table = write_rows(tmp_path / "readings.csv", ["tree", "date", "spad"], rows)
    assert [row["Meter"] for row in report_trees(surveys, tmp_path, "second", readings=table).tables["readings"]] == [
        "45.0"
    ]
    assert "several dates" in run_cli_expecting_error(
        "report", surveys / "ranked.tif", readings=table, out=tmp_path / "r.html"
    )


@pytest.mark.parametrize("layout", [None, {"format": "isoxml"}, {"format": None, "terminal": "john-deere"}])
def test_prescription_has_its_total_from_memory_or_from_files(surveys, tmp_path, layout):
    prescription = prescribe(surveys / "second.tif", tmp_path / "rx", product="urea", **CLASS_OPTIONS | (layout or {}))
    write_report(surveys / "second.tif", tmp_path / "r.html", prescription=tmp_path / "rx" if layout else prescription)
    total = re.search(r"Apply ([\d.]+) kg of urea", Report(tmp_path / "r.html").texts["prescription"])[1]
    assert float(total) == pytest.approx(prescription.total, rel=0.02)


def test_directory_without_a_prescription_is_refused(surveys, tmp_path):
    assert "has no rx.shp" in run_cli_expecting_error(
        "report", surveys / "first.tif", prescription=tmp_path, out=tmp_path / "r.html"
    )


def test_ground_from_the_sidecar_and_from_the_mosaic_lies_under_the_plants(surveys):
    map_file = MapFile.open(surveys / "worse.tif")
    is_plant = np.isfinite(map_file.read()[0])
    for image_path in (None, surveys / "worse-bands.tif"):
        _, green, red = cv2.split(load_ground_image(map_file, map_file.grid.shape, image_path))
        assert ((green > red) == is_plant).mean() > 0.97


def test_computed_figures_are_not_computed_again(surveys, tmp_path, monkeypatch):
    maps = [MapFile.open(surveys / name) for name in ("first.tif", "second.tif")]
    plots = Plots.from_options(ZoneOptions(plots=surveys / "trees.csv"))
    figures = {
        "zones": ZonalResult(maps[1], *plots.measure_zones(maps[1])),
        "series": compute_zone_series(maps, plots),
        "change": compare_maps(*maps, None),
    }
    monkeypatch.delattr(Plots, "measure_zones")
    monkeypatch.delattr("edge_runtime.field.report.survey.compare_maps")
    write_report(maps, tmp_path / "report.html", readings=[Reading("a", 44.0, "R1-1")], **figures)
    assert Report(tmp_path / "report.html").headline.startswith("34 of 216 plots")


def assess_grid(means, summary, paler_indices=()):
    zones = [
        ReportZone(
            str(index),
            shapely.Point(10 * row, 10 * column).buffer(4),
            ZoneCategory.PALER if index in paler_indices else ZoneCategory.MEASURED,
            mean,
        )
        for index, ((row, column), mean) in enumerate(np.ndenumerate(means))
    ]
    return assess_zones(zones, "tree", summary)


def test_report_shows_a_bound_only_where_the_zone_table_has_one(tmp_path):
    spad = np.full((4, 4), 45.0)
    spad[0, :2] = 20, 27.4
    # The summary's bound is above the first two trees, but only the first has flagged pixels.
    maps = [
        write_tree_map(tmp_path / f"{day}.tif", spad, day=day, paler_than=33.0, minimum=20, maximum=45).path
        for day in (15, 22)
    ]
    grid = make_tree_grid(spad.shape)
    trees = [(index, *get_tree_position(grid, *cell), 1) for index, cell in enumerate(np.ndindex(spad.shape))]
    plots = write_rows(tmp_path / "trees.csv", ["tree", "longitude", "latitude", "radius"], trees)
    assert [row.paler_than for row in zone_table(maps[1], plots)[:2]] == [33, None]
    rows = render_report(tmp_path, *maps, plots=plots).tables["zones"][:2]
    assert [row["SPAD now"] for row in rows] == ["under 33", "27.4"]
    assert [row["SPAD before"] for row in rows] == ["under 33", "27.4"]


def test_unflagged_mean_under_the_bound_is_sorted_among_the_paler_zones(surveys):
    summary = MapFile.open(surveys / "first.tif").summary.model_copy(update={"paler_than": 26.6})
    zones = assess_grid(np.array([[24, 20.9, 30, *[45] * 9]]), summary, paler_indices=[0]).zones
    assert [zone.name for zone in zones[:3]] == ["1", "0", "2"]
    assert [zone.category for zone in zones[:3]] == [ZoneCategory.PALER, ZoneCategory.PALER, ZoneCategory.PALE]


@pytest.mark.parametrize("seed", range(3))
def test_paling_trees_stay_listed_and_the_palest_gets_a_stop(surveys, seed):
    summary = MapFile.open(surveys / "first.tif").summary
    rng = np.random.default_rng(seed)
    means = rng.normal(46, 1.5, (30, 30))
    paled_indices = rng.choice(means.size, 40, replace=False)
    previous_names = set()
    for _ in range(5):
        means.flat[paled_indices] -= rng.uniform(2, 5, len(paled_indices))
        stops = find_stops(assess_grid(means, summary))
        names = {zone.name for stop in stops for zone in stop.zones} & set(map(str, paled_indices))
        assert previous_names <= names
        previous_names = names
    listed_means = [stop.palest_zone.mean for stop in stops[:MAX_STOP_COUNT]]
    assert len(names) == len(paled_indices)
    assert listed_means == sorted(listed_means)
    assert listed_means[0] == means.min()


@pytest.fixture(scope="module")
def page_path(surveys, tmp_path_factory):
    """Return a two-date report with every section, in which a fallen tree and the title have markup."""
    directory = tmp_path_factory.mktemp("page")
    write_report(
        [surveys / "first.tif", surveys / "second.tif"],
        directory / "report.html",
        plots=write_orchard_trees(directory / "trees.csv", SHAPE, {(2, 3): MARKUP}),
        title="<b>Ann's $field",
        readings=[Reading(MARKUP, 40.0 + column, get_tree_name(0, column)) for column in range(5)],
        prescription=prescribe(surveys / "second.tif", directory / "rx", product="<i>urea", **CLASS_OPTIONS),
    )
    return directory / "report.html"


def measure_smallest_font(page):
    """Return the size in CSS pixels of the smallest visible text, with the scaling of SVG."""
    return page.evaluate(
        """Math.min(...[...document.querySelectorAll("body *")]
            .filter(node => node.checkVisibility() && !node.children.length && node.textContent.trim())
            .map(node => parseFloat(getComputedStyle(node).fontSize) * (node.getScreenCTM?.().a ?? 1)))"""
    )


@pytest.mark.parametrize("viewport", [DESKTOP_VIEWPORT, PHONE_VIEWPORT], ids=["desktop", "phone"])
def test_page_is_legible_offline_and_its_table_can_be_searched(page_path, viewport):
    with open_page(page_path.as_uri(), viewport) as page:
        assert page.inner_text("h1") == "<b>Ann's $field"
        assert page.inner_text("h2").startswith("34 of 216 trees")
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 4
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        assert page.evaluate("[...document.querySelectorAll('.table')].every(t => t.scrollWidth <= t.clientWidth + 1)")
        assert measure_smallest_font(page) >= 12
        picture = page.locator("#walk .picture").bounding_box()
        assert picture["width"] > 0.6 * viewport["width"]
        for pin in page.locator("#walk .pin").all():
            box = pin.bounding_box()
            column = (box["x"] + box["width"] / 2 - picture["x"]) / picture["width"] * SHAPE[1]
            assert FALLS[:, int(column)].any()

        names = page.locator("#zone-table td:first-child")
        page.get_by_role("searchbox").fill("onerror")
        assert names.all_inner_texts() == [MARKUP]
        page.get_by_role("searchbox").fill("")
        page.get_by_role("button", name="Change").click()
        assert {FALL_BY_NAME.get(name, 12) > 0 for name in names.all_inner_texts()[:34]} == {True}
        page.get_by_role("button", name="Change").click()
        assert FALL_BY_NAME[names.first.inner_text()] == 0
        assert page.faults == []
        assert [url for url in page.fetched if not url.startswith("data:")] == [page.url]


def test_a4_print_has_a_large_map_with_its_table_and_no_small_text(page_path, tmp_path):
    pdf_path = tmp_path / "report.pdf"
    with open_page(page_path.as_uri()) as page:
        page.pdf(path=pdf_path, prefer_css_page_size=True)

    def run_poppler(program, *arguments):
        return subprocess.run([require_program(program), *arguments], capture_output=True, check=True).stdout.decode()

    assert "(A4)" in run_poppler("pdfinfo", pdf_path)
    images = [line.split() for line in run_poppler("pdfimages", "-list", pdf_path).splitlines()[2:]]
    widths = [25.4 * int(image[3]) / int(image[12]) for image in images if image[8] == "jpeg"]
    assert min(widths[:2]) > 170
    assert min(widths) > 150
    sizes = re.findall(
        r'<fontspec [^>]*size="(\d+)"', run_poppler("pdftohtml", "-xml", "-i", "-zoom", "1", "-stdout", pdf_path)
    )
    assert min(map(int, sizes)) >= 8
    sheets = run_poppler("pdftotext", "-layout", pdf_path, "-").split("\f")
    assert "34 of 216 trees" in sheets[0]
    assert "Where to walk first" in sheets[1]
    assert "24 trees" in sheets[1]
    names_by_sheet = [set(re.findall(r"R\d+-\d+", sheet)) for sheet in sheets]
    assert set().union(*names_by_sheet) == FALL_BY_NAME.keys() - {get_tree_name(2, 3)}
    assert all("Finding" in sheet for sheet, names in zip(sheets, names_by_sheet, strict=True) if len(names) > 20)


def test_long_table_prints_its_worst_rows_and_finds_the_others(surveys, tmp_path, monkeypatch):
    monkeypatch.setattr("edge_runtime.field.report.page._MAX_PRINTED_ZONE_COUNT", 100)
    rows = report_trees(surveys, tmp_path, "second").tables["zones"]
    assert len(rows) == 90
    (unlisted_name, *_) = sorted(FALL_BY_NAME.keys() - {row["Tree"] for row in rows})
    with open_page((tmp_path / "report.html").as_uri()) as page:
        page.get_by_role("searchbox").fill(unlisted_name)
        assert unlisted_name in page.locator("#zone-table td:first-child").all_inner_texts()
        page.get_by_role("searchbox").fill("")
        page.get_by_role("button", name="Show more").click()
        assert page.locator("#zone-table tbody tr").count() == FALLS.size
