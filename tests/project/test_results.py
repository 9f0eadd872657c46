"""What a project computes, against the simulated truth."""

import zipfile

import numpy as np
import pyogrio.raw
import pytest
import shapely
from affine import Affine

from edge_runtime.core.errors import InputError
from spadmap.project import Project, Reading
from tests.support.builders import read_rows, write_raster
from tests.support.commands import run_cli
from tests.support.projects import RATES, read_outlines, read_zone_rows, update_project
from trainer.simulation.season import PALING_SPAD, simulate_season

pytestmark = pytest.mark.slow


def list_tree_ids(project, season):
    """Return the id of the outline at each simulated tree."""
    outlines = read_outlines(project)
    indices = shapely.STRtree(list(outlines.values())).nearest(shapely.points(season.positions))
    return [list(outlines)[index] for index in indices]


def test_survey_without_readings_gets_ranking_trees_plan_and_report(ranked_project):
    assert ranked_project.get_survey().summary["ranking"]
    assert ranked_project.get_plot_kind() == "trees"
    assert len(read_zone_rows(ranked_project)) == 48
    assert [point.is_done for point in ranked_project.get_plan()] == [False] * 15
    assert "15 points" in ranked_project.get_status().next_action
    visible_names = {path.name for path in ranked_project.directory.glob("[!.]*")}
    assert visible_names == {"project.toml", "report.html", "zones.csv", "plots.gpkg", "surveys", "inputs"}


def test_readings_give_each_tree_its_spad(adapted_project, project_season):
    rows = read_zone_rows(adapted_project)
    means = np.array([float(rows[tree_id]["mean"]) for tree_id in list_tree_ids(adapted_project, project_season)])
    assert np.sqrt(np.mean((means - project_season.surveys[0].true_spad) ** 2)) < 2.5
    assert adapted_project.get_survey().summary["unit"] == "SPAD"
    assert adapted_project.get_accuracy().reading_count == 15


def test_report_marks_a_reading_that_the_model_left_out(adapted_project):
    reading = adapted_project.get_readings()[0]
    adapted_project.put_readings([reading.model_copy(update={"values": (4.1,)})])
    update_project(adapted_project)
    assert (adapted_project.directory / "report.html").read_text("utf-8").count("(not used)") == 1


def test_second_date_marks_the_trees_that_changed(two_date_project, project_season):
    tree_ids = list_tree_ids(two_date_project, project_season)
    expected = dict.fromkeys((tree_ids[index] for index in project_season.paled_indices), "fell")
    expected[tree_ids[project_season.removed_index]] = "lost"
    rows = read_zone_rows(two_date_project)
    assert {tree_id: row["marked"] for tree_id, row in rows.items() if row["marked"]} == expected
    assert rows.keys() == read_zone_rows(two_date_project, "2026-06-15").keys()
    assert len(two_date_project.get_plan()) == 5


def test_second_card_and_five_readings_give_each_trees_change(empty_project):
    season = simulate_season()
    for survey in season.surveys:
        empty_project.add([survey.write_card(empty_project.directory.parent / str(survey.day))])
        update_project(empty_project)
        readings = []
        for point in empty_project.get_plan():
            tree_index = np.hypot(*(season.positions - (point.longitude, point.latitude)).T).argmin()
            values = (survey.meter_readings[tree_index],)
            readings.append(
                Reading(id=f"{survey.day}-{point.id}", survey=str(survey.day), values=values, point=point.id)
            )
        empty_project.put_readings(readings)
    update_project(empty_project)
    assert len(readings) == 5
    rows = read_zone_rows(empty_project)
    tree_ids = list_tree_ids(empty_project, season)
    paled_ids = [tree_ids[index] for index in season.paled_indices]
    expected = dict.fromkeys(paled_ids, "fell") | {tree_ids[season.removed_index]: "lost"}
    assert {tree_id: row["marked"] for tree_id, row in rows.items() if row["marked"]} == expected
    assert [float(rows[tree_id]["change"]) for tree_id in paled_ids] == pytest.approx([-PALING_SPAD] * 6, abs=3)


def test_table_and_geopackage_have_every_date(two_date_project):
    rows = read_rows(two_date_project.directory / "zones.csv")
    path = two_date_project.directory / "plots.gpkg"
    metadata, _, _, columns = pyogrio.raw.read(path, layer="figures")
    figures = dict(zip(metadata["fields"], columns, strict=True))
    assert figures["survey"].tolist() == [row["survey"] for row in rows] == ["2026-06-15"] * 48 + ["2026-06-29"] * 48
    assert figures["mean"][0] == float(rows[0]["mean"])
    assert len(pyogrio.raw.read(path, layer="plots")[2]) == 48


def test_prescription_files_equal_the_preview_and_go_with_their_settings(adapted_project):
    preview = adapted_project.preview_prescription(RATES)
    adapted_project.set_prescription(RATES)
    assert update_project(adapted_project) == {"prescription", "report"}
    assert preview.format_summary() == adapted_project.preview_prescription(RATES).format_summary()
    _, _, _, (rates, _) = pyogrio.raw.read(adapted_project.directory / "prescription/rx.shp")
    assert set(rates) == {rate_class.rate for rate_class in preview.classes}
    with zipfile.ZipFile(adapted_project.directory / "prescription.zip") as archive:
        assert "rx.shp" in archive.namelist()
    with pytest.raises(InputError, match="boundary"):
        adapted_project.preview_prescription(RATES | {"boundary": "elsewhere.geojson"})
    adapted_project.set_prescription(None)
    update_project(adapted_project)
    assert not list(adapted_project.directory.glob("prescription*"))


def test_outline_edits_and_boundary_survive_another_survey(ranked_project, sources):
    outlines = read_outlines(ranked_project)
    west, south, east, north = shapely.total_bounds(list(outlines.values()))
    boundary = shapely.box(west - 1, south - 1, (west + east) / 2, north + 1)
    deleted_id, redrawn_id, *kept_ids = (name for name, shape in outlines.items() if boundary.contains(shape.centroid))
    ranked_project.delete_outline(deleted_id)
    ranked_project.delete_outline(deleted_id)
    added_id = ranked_project.add_outline(outlines[redrawn_id].convex_hull.__geo_interface__)
    ranked_project.delete_outline(kept_ids[0])
    assert ranked_project.undo_outline_edit()
    ranked_project.set_boundary([boundary.__geo_interface__])
    ranked_project.add([sources / "second.tif"])
    update_project(ranked_project)
    assert read_zone_rows(ranked_project).keys() == {added_id, *kept_ids}
    assert all(point.longitude < boundary.bounds[2] for point in ranked_project.get_plan())


def test_closed_crop_gets_cells(empty_project, tmp_path):
    noise = np.random.default_rng(0).normal(1, 0.02, (4, 200, 200))
    reflectance = np.array([0.08, 0.04, 0.3, 0.5])[:, None, None] * noise
    transform = Affine(0.25, 0, 500_000, 0, -0.25, 4_600_000)
    bands = ["green", "red", "rededge", "nir"]
    write_raster(tmp_path / "crop.tif", reflectance.astype(np.float32), bands, crs="EPSG:32645", transform=transform)
    empty_project.add([tmp_path / "crop.tif"], {"date": "2026-06-15", "camera": "mavic3m"})
    update_project(empty_project)
    assert empty_project.get_plot_kind() == "cells"
    assert all(row["mean"] for row in read_zone_rows(empty_project).values())
    assert not any(point.plot for point in empty_project.get_plan())
    empty_project.change_settings({"plots": {"kind": "blocks"}})
    assert "map" not in update_project(empty_project)
    assert list(read_zone_rows(empty_project)) == ["B1"]


def test_scan_and_readings_give_spad_for_each_leaf(tmp_path):
    run_cli("example", "lab", out=tmp_path)
    run_cli("project", "add", tmp_path / "trial", tmp_path / "tray")
    assert "SPAD" in run_cli("project", "add", tmp_path / "trial", tmp_path / "leaves.csv").stdout
    rows = read_zone_rows(Project.open(tmp_path / "trial"))
    errors = [float(rows[row["leaf"]]["mean"]) - float(row["spad"]) for row in read_rows(tmp_path / "leaves.csv")]
    assert len(errors) == 24
    assert np.sqrt(np.mean(np.square(errors))) < 2.5
    report = (tmp_path / "trial" / "report.html").read_text("utf-8")
    assert "24 leaves were measured" in report
    assert "It is not known whether" not in report
