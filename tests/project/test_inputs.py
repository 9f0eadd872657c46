"""How `add` recognises its inputs, asks for options and remembers them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.io.vector.geojson import write_geojson
from edge_runtime.mapping.map_file import MapFile
from tests.support.builders import read_raster, write_raster, write_rows
from tests.support.cameras import CaptureSpec, make_panel_capture_spec, write_dji_capture
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.projects import read_files, read_outlines, read_zone_rows, update_project

pytestmark = pytest.mark.slow
DAY_SECONDS = 86_400


def get_option_names(project, inputs, **options):
    """Assert that `add` fails and stores nothing, and return the options that it asks for."""
    files = read_files(project.directory)
    with pytest.raises(InputError) as error:
        project.add(inputs, options)
    assert read_files(project.directory) == files
    return error.value.option_names


def write_card(directory, day, *, has_panel=True):
    for spec in [make_panel_capture_spec()] * has_panel + [CaptureSpec(1)]:
        write_dji_capture(
            directory, replace(spec, number=spec.number + 10 * day, seconds=spec.seconds + day * DAY_SECONDS)
        )
    return directory


def test_panel_value_is_asked_for_once(empty_project, tmp_path):
    card = write_card(tmp_path / "first", 0)
    assert get_option_names(empty_project, [card]) == ("panel_reflectance", "light")
    empty_project.add([card], {"panel_reflectance": 0.5})
    empty_project.add([write_card(tmp_path / "second", 1)])
    empty_project.add([write_card(tmp_path / "third", 2, has_panel=False)])
    surveys = empty_project.get_settings().surveys.values()
    assert [survey.inputs.panel_reflectance for survey in surveys] == ["0.5", "0.5", None]


def test_changed_option_calibrates_again_while_the_source_is_there(empty_project, tmp_path):
    card = write_card(tmp_path / "card", 0)
    empty_project.add([card], {"panel_reflectance": 0.5})
    survey = empty_project.get_survey()
    first_mean = np.nanmean(read_raster(survey.reflectance_path))
    empty_project.change_settings({"surveys": {survey.id: {"inputs": {"panel_reflectance": 0.4}}}})
    update_project(empty_project)
    assert np.nanmean(read_raster(survey.reflectance_path)) == pytest.approx(0.8 * first_mean, rel=1e-3)
    run_cli("map", card, panel_reflectance=0.4, out=tmp_path / "map.tif")
    actual, expected = map(MapFile.open, (empty_project.get_survey().map_path, tmp_path / "map.tif"))
    assert actual.summary.model_dump(exclude={"id"}) == expected.summary.model_dump(exclude={"id"})
    np.testing.assert_array_equal(actual.read(), expected.read())
    shutil.rmtree(card)
    assert update_project(empty_project) == set()
    empty_project.change_settings({"surveys": {survey.id: {"inputs": {"panel_reflectance": 0.5}}}})
    (failure,) = empty_project.update().failed
    assert "add that again" in failure.error
    assert empty_project.get_survey().map_path is None
    empty_project.add([write_card(card, 0)])
    assert np.nanmean(read_raster(survey.reflectance_path)) == first_mean


def test_bands_and_scale_are_remembered_only_for_files_that_lack_them(empty_project, sources, tmp_path):
    values = np.nan_to_num(read_raster(sources / "first.tif"))
    for name, factor in (("a", 10_000), ("b", 9000)):
        write_raster(tmp_path / f"{name}.tif", (values * factor).astype(np.uint16))
    bands = "green,red,rededge,nir"
    assert get_option_names(empty_project, [tmp_path / "a.tif"]) == ("bands",)
    assert get_option_names(empty_project, [tmp_path / "a.tif"], bands=bands) == ("scale",)
    empty_project.add([tmp_path / "a.tif"], {"bands": bands, "scale": 10_000})
    empty_project.add([tmp_path / "b.tif"])
    empty_project.add([sources / "first.tif"])
    assert [survey.inputs.scale for survey in empty_project.get_settings().surveys.values()] == [10_000, 10_000, None]


def test_repeated_inputs_change_nothing(adapted_project, sources):
    files = read_files(adapted_project.directory)
    added = adapted_project.add([sources / "first.csv", sources / "first.tif"])
    assert [(item.kind, item.is_new) for item in added] == [("survey", False), ("readings", False)]
    assert update_project(adapted_project) == set()
    assert read_files(adapted_project.directory) == files


def test_polygons_are_plots_or_a_boundary_or_ask(ranked_project, tmp_path):
    first, second = (shape.envelope for shape in list(read_outlines(ranked_project).values())[:3:2])
    for name in ("export", "fields", "plots"):
        write_geojson(
            tmp_path / f"{name}.geojson", [(first, {"name": "a", "n": "0"}), (second, {"name": "b", "n": "60"})]
        )
    write_geojson(tmp_path / "one.geojson", [(first, {})])
    write_geojson(tmp_path / "far.geojson", [(shapely.box(1, 1, 2, 2), {})])
    assert get_option_names(ranked_project, [tmp_path / "export.geojson"]) == ("kind",)
    assert get_option_names(ranked_project, [tmp_path / "far.geojson"]) == ("crs",)
    kinds = [ranked_project.add([tmp_path / f"{name}.geojson"])[0].kind for name in ("one", "fields", "plots")]
    assert kinds == ["boundary", "boundary", "plots"]
    ranked_project.clear_boundary()
    update_project(ranked_project)
    assert {name: row["n"] for name, row in read_zone_rows(ranked_project).items()} == {"a": "0", "b": "60"}


def test_unusable_inputs_and_options_are_named(ranked_project, sources, tmp_path):
    write_rows(tmp_path / "values.csv", ["tree", "greenness"], [("T001", 40)])
    assert get_option_names(ranked_project, [tmp_path / "values.csv"]) == ("target", "kind")
    assert get_option_names(ranked_project, [sources / "first.csv"], bands="red") == ("bands",)
    assert "no such file" in run_cli_expecting_error("project", "add", tmp_path / "new", tmp_path / "missing")
    assert not (tmp_path / "new").exists()


def test_model_is_the_base_of_a_project_without_readings(ranked_project, adapted_directory):
    ranked_project.add([adapted_directory / "model.onnx"])
    update_project(ranked_project)
    assert ranked_project.get_survey().summary["unit"] == "SPAD"


@pytest.mark.parametrize("name", ["field-20260615T040000Z-IMG_0001-ba9876543210", "other"])
def test_flight_that_was_mapped_again_replaces_its_survey(
    empty_project, ranked_directory, adapted_directory, tmp_path, name
):
    paths = [tmp_path / "field-20260615T040000Z-IMG_0001-0123456789ab.tif", tmp_path / f"{name}.tif"]
    for directory, path in zip((ranked_directory, adapted_directory), paths, strict=True):
        path.write_bytes((directory / "surveys/2026-06-15/map.tif").read_bytes())
        empty_project.add([path])
    assert [(survey.id, survey.source) for survey in empty_project.get_surveys()] == [("2026-06-15", name)]


def test_received_maps_are_aligned_and_readings_do_not_calibrate_them(empty_project, sources, tmp_path):
    mosaics = tmp_path / "received/drone/mosaics"
    for name in ("first", "second"):
        run_cli("map", sources / f"{name}.tif", out=mosaics / f"field-{name}.tif")
    empty_project.add([tmp_path / "received", sources / "first.csv"])
    update_project(empty_project)
    first, second = empty_project.get_surveys()
    assert first.reflectance_path is None
    assert second.summary["ranking"]
    assert [row["marked"] for row in read_zone_rows(empty_project).values()].count("lost") == 1
    assert len(empty_project.get_plan()) == 15
    assert len(empty_project.get_accuracy().unused) == 15


def test_gps_error_of_readings_is_remembered(ranked_project, sources):
    ranked_project.add([sources / "first.csv"])
    ranked_project.add([sources / "first.csv"], {"gps_error": 0.5})
    assert ranked_project.get_settings().plan.gps_error == 0.5
