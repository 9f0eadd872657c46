"""Field boundaries from ISO 11783-10 task data."""

import shutil
import zipfile

import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import reproject_shapes
from edge_runtime.io.vector import isoxml
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import VectorFile
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data
from tests.support.vector_inputs import (
    FIELD_CRS,
    format_line_string,
    format_partfields,
    format_polygons,
    project_geometry,
    write_task_data,
)

FIELD = project_geometry(shapely.box(0, 0, 30, 20))
POND = project_geometry(shapely.box(10, 5, 20, 15))
NORTH_FIELD = format_partfields({"north": format_polygons(FIELD)})


def measure_fields(path, area_crs=FIELD_CRS, **options):
    """Return each field's area in square metres, by name."""
    vector_file = VectorFile.from_path(path, VectorFileOptions(**options), role="boundary")
    areas = shapely.area(reproject_shapes(vector_file.shapes, vector_file.crs, area_crs)).round(2)
    return dict(zip(vector_file.get_block_names(), areas, strict=True))


def test_file_directory_parent_and_zip_give_same_boundary(tmp_path):
    path = write_task_data(tmp_path / "usb", NORTH_FIELD)
    shutil.make_archive(tmp_path / "task", "zip", tmp_path / "usb")
    for source in (path, path.parent, tmp_path / "usb", tmp_path / "task.zip"):
        assert measure_fields(source) == {"north": 600}


@pytest.mark.parametrize(
    ("content", "expected_area"),
    [
        (format_polygons(FIELD.difference(POND)), 500),
        (format_polygons(POND, 6) + format_polygons(FIELD), 500),
        (format_polygons(FIELD) + format_polygons(POND), 500),
        (format_polygons(FIELD) + f'<PLN A="1">{format_line_string(POND.exterior, 2)}</PLN>', 500),
        (format_line_string(FIELD.exterior, 1) + format_line_string(POND.exterior, 2), 500),
        (format_polygons(FIELD) + format_polygons(POND, 2) + format_polygons(POND, 10), 600),
        (format_polygons(FIELD) + f"<GGP><GPN>{format_polygons(POND)}</GPN></GGP>", 600),
        (format_polygons(FIELD) + format_line_string(POND.exterior, 5), 600),
        (format_polygons(FIELD, 10) + format_polygons(POND, 9), 600),
    ],
    ids=["hole", "obstacle", "nested", "separate hole", "bare rings", "zones", "guidance", "line", "headland"],
)
def test_only_holes_and_obstacles_are_excluded(tmp_path, content, expected_area):
    assert measure_fields(write_task_data(tmp_path, format_partfields({"a": content}))) == {"a": expected_area}


def test_layer_option_selects_field_from_external_file(tmp_path):
    path = write_task_data(tmp_path, f'{NORTH_FIELD}<XFR A="PFD00001" B="1"/><XFR A="CTR00001" B="1"/>')
    with pytest.raises(InputError, match=r"references PFD00001\.XML"):
        measure_fields(path)
    path.with_name("pfd00001.xml").write_text(f"<XFC>{format_partfields({'south': format_polygons(POND)})}</XFC>")
    shutil.make_archive(tmp_path / "task", "zip", path.parent)
    assert measure_fields(path) == measure_fields(tmp_path / "task.zip") == {"north": 600, "south": 100}
    assert measure_fields(path, layer="south") == {"south": 100}
    with pytest.raises(InputError, match="choose one of north, south"):
        measure_fields(path, layer="west")


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><ISO11783_TaskData A="&c;"/>', "DOCTYPE"),
        ("<ISO11783_TaskData>" + "<a>" * 100, "nested over the limit"),
        pytest.param("<ISO11783_TaskData>" + "<a/>" * 1_000_000, "1,000,000 XML tags", id="tag count"),
        ("<gpx/>", "root element is 'gpx'"),
        ("", "cannot be read as ISOXML"),
        ('<?xml version="1.0" encoding="unknown"?><ISO11783_TaskData/>', "cannot be read as ISOXML"),
        (f"<ISO11783_TaskData>{NORTH_FIELD}", "cannot be read as ISOXML"),
        ('<ISO11783_TaskData><PFD A="PFD1"/></ISO11783_TaskData>', "no field .* has a boundary"),
        (f"<XFC>{NORTH_FIELD.replace('41.', '41,')}</XFC>", "field PFD1: a point .* has C='41,"),
    ],
)
def test_invalid_task_data_is_rejected(tmp_path, text, expected_message):
    path = tmp_path / "task.xml"
    path.write_text(text)
    with pytest.raises(InputError, match=rf"task\.xml.*{expected_message}"):
        measure_fields(path)


def test_size_limit_is_checked_before_parsing(tmp_path):
    content = bytes(isoxml.MAX_TASK_BYTES + 1)
    with zipfile.ZipFile(tmp_path / "task.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("TASKDATA/TASKDATA.XML", content)
    (tmp_path / "task.xml").write_bytes(content)
    for name in ("task.zip", "task.xml"):
        with pytest.raises(InputError, match="over the limit of 30 MB"):
            measure_fields(tmp_path / name)


@requires_shared_data
def test_real_tasks_match_stated_areas():
    equal_area_crs = "EPSG:6933"
    actual = measure_fields(SHARED_DATA_DIRECTORY / "isoxml/farmfacts-v3", equal_area_crs)
    actual |= measure_fields(SHARED_DATA_DIRECTORY / "isoxml/task_with_grid.zip", equal_area_crs)
    assert actual == pytest.approx({"BH-Feld 2023": 17_470, "Test Field 1": 2_437_830}, rel=0.01)
