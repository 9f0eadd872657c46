"""Results show themselves as small, escaped HTML, and have a short repr."""

from html import escape

import pandas as pd
import pytest

import spadmap

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("working_directory")]
MAX_HTML_LENGTH = 400_000
MAX_REPR_LENGTH = 300
MARKUP = "<img src=x onerror=alert(1)>"
RESULTS = {
    "scene": lambda: spadmap.open_scene("orchard.tif"),
    "map": lambda: spadmap.MapFile.open("map.tif"),
    "model": lambda: spadmap.Model.load("field.onnx"),
    "predictions": lambda: spadmap.Model.load("field.onnx").predict_spectra(
        pd.read_csv("samples.csv")[["green", "red", "rededge", "nir"]]
    ),
    "plots": lambda: spadmap.find_trees("map.tif"),
    "zones": lambda: spadmap.zone_table("map.tif", "trees.csv"),
    "plan": lambda: spadmap.plan_sampling("map.tif", count=3),
    "change": lambda: spadmap.map_change(["map.tif", "later.tif"], plots="trees.csv"),
    "prescription": lambda: spadmap.prescribe("map.tif", cell=4, rates=[120, 80, 40], fallback=80, unit="kg/ha"),
}


@pytest.mark.parametrize("name", RESULTS)
def test_result_has_small_html_and_repr(name):
    result = RESULTS[name]()
    html = result._repr_html_()
    assert len(html) < MAX_HTML_LENGTH
    assert ("<img" in html) == (name not in ("model", "predictions", "zones"))
    assert repr(result).startswith(f"<{type(result).__name__}: ")
    assert len(repr(result)) < MAX_REPR_LENGTH


def test_users_text_stays_text():
    trees = pd.read_csv("trees.csv").assign(**{MARKUP: MARKUP})
    trees["tree"] = MARKUP + trees["tree"].astype(str)
    table = spadmap.zone_table("map.tif", trees, id_field="tree")
    scene = spadmap.open_scene(spadmap.open_scene("orchard.tif").to_xarray().assign_attrs(source=MARKUP))
    for result in (table, spadmap.summarise_zones(table, MARKUP), scene, *spadmap.map_images(scene)):
        assert escape(MARKUP) in result._repr_html_()
        assert MARKUP not in result._repr_html_()


def test_notes_name_keywords():
    scene = spadmap.open_scene("vineyard.tif")
    (map_file,) = spadmap.map_images(scene, model="field.onnx")
    assert any("--light panel" in note for note in map_file.summary.notes)
    for result in (map_file, spadmap.zone_table(map_file, spadmap.find_rows(map_file))):
        assert any('light="panel"' in note for note in result.notes)
        assert "--light" not in result._repr_html_()
