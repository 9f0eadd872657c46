"""The `prescribe` command, on maps of a simulated row crop."""

import numpy as np
import pyogrio.raw
import pytest
import shapely
import xmlschema
from isoxml.converter.np_grid import to_numpy_array
from isoxml.models.ddi_entities import DDEntity
from isoxml.util.isoxml_io import isoxml_from_path

from spadmap import prescribe
from tests.support.builders import UTM_PROFILE
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli, run_cli_expecting_error
from tests.support.fields import (
    DEFICIT_PATCH,
    FIELD_HEIGHT_METRES,
    FIELD_WIDTH_METRES,
    convert_to_degrees,
    convert_to_metres,
    make_smooth_noise,
    make_utm_box,
    write_row_crop_map,
)
from tests.support.plot_files import write_plots
from tests.support.prescription_maps import simulate_spad, write_spad_map

pytestmark = pytest.mark.slow

SPREADER = {"cell": 4, "fallback": 55, "unit": "kg/ha", "format": "shapefile"}
RULE = SPREADER | {"rule": "holland-schepers", "full_rate": 120}
CLASSES = SPREADER | {"rates": "150,100,50"}


def read_polygons(output_directory):
    """Return the shapefile's polygons in metres from the field's corner, and their rates."""
    metadata, _, shapes, fields = pyogrio.raw.read(output_directory / "rx.shp")
    assert metadata["crs"] == "EPSG:4326"
    assert metadata["fields"][0] == "RATE"
    shapes = shapely.from_wkb(shapes)
    assert shapely.is_valid(shapes).all()
    return shapely.transform(shapes, lambda xy: convert_to_metres(*xy.T)), fields[0]


def read_rate_at(output_directory, east, south):
    shapes, rates = read_polygons(output_directory)
    (rate,) = rates[shapely.contains_xy(shapes, east, south)]
    return rate


@pytest.mark.parametrize("cell", [1, 4, 12])
@pytest.mark.parametrize("method", [RULE, RULE | {"rule": "sufficiency"}, CLASSES])
def test_uniform_field_gets_a_single_rate(row_crop_maps, tmp_path, method, cell):
    prescription = prescribe(row_crop_maps / "even.tif", tmp_path / "rx", **method | {"cell": cell})
    assert [rate_class.rate for rate_class in prescription.classes if not rate_class.is_fallback] == [
        100 if "rates" in method else 0
    ]


@pytest.mark.parametrize(
    ("method", "pale", "dark"),
    [(RULE, 120, 0), (RULE | {"rule": "sufficiency", "least_rate": 20}, 120, 20), (CLASSES, 150, 100)],
)
def test_deficient_patch_gets_a_higher_rate_in_a_complete_shapefile(row_crop_maps, tmp_path, method, pale, dark):
    result = run_cli("prescribe", row_crop_maps / "pale-today.tif", out=tmp_path / "rx", **method)
    assert [read_rate_at(tmp_path / "rx", *point) for point in (DEFICIT_PATCH[:2], (60, 15), (20, 45))] == [
        pale,
        dark,
        dark,
    ]
    shapes, rates = read_polygons(tmp_path / "rx")
    assert not shapely.get_num_interior_rings(shapes).any()
    assert shapely.union_all(shapes).area == pytest.approx(shapely.area(shapes).sum(), rel=1e-4)
    assert (
        shapely.union_all(shapes)
        .buffer(0.01)
        .contains(shapely.box(3, 3, FIELD_WIDTH_METRES - 1, FIELD_HEIGHT_METRES - 1))
    )
    total = float(result.stdout.partition("total: ")[2].split()[0])
    assert total == pytest.approx(shapely.area(shapes) @ rates / 1e4, abs=0.06)
    assert "no terminal has loaded" in result.stderr


def test_reference_strip_reveals_uniform_deficiency(spad_model, tmp_path):
    spad = np.where(np.arange(FIELD_WIDTH_METRES * 10) < 30, 48.0, 48 * 0.925 - 4.4)
    map_path = write_row_crop_map(tmp_path, "m", spad_model, spad=spad)
    strip = write_plots(tmp_path / "s.gpkg", {"a": make_utm_box(0, 0, 3, 60)})
    run_cli("prescribe", map_path, reference=strip, out=tmp_path / "rx", **RULE)
    assert read_rate_at(tmp_path / "rx", 40, 30) == pytest.approx(89, abs=5)  # 120 x the root of (1 - 40 / 48) / 0.3


def test_unmapped_ground_inside_the_boundary_gets_the_fallback(spad_model, tmp_path):
    map_path = write_row_crop_map(tmp_path, "m", spad_model, nodata_bounds=(40, 20, 60, 40))
    boundary = write_plots(tmp_path / "b.gpkg", {"field": make_utm_box(10, 10, 100, 50)})
    run_cli("prescribe", map_path, boundary=boundary, out=tmp_path / "rx", **RULE)
    assert [read_rate_at(tmp_path / "rx", *point) for point in ((50, 30), (95, 30), (20, 30))] == [55, 55, 0]
    assert (
        shapely.union_all(read_polygons(tmp_path / "rx")[0]).symmetric_difference(shapely.box(10, 10, 100, 50)).area < 1
    )


def test_patchy_field_is_simplified_to_max_polygons(spad_model, tmp_path):
    map_path = write_row_crop_map(tmp_path, "m", spad_model, spad=38 + 8 * make_smooth_noise(9, 15))
    options = CLASSES | {"cell": 1, "breaks": "34,42"}
    run_cli("prescribe", map_path, out=tmp_path / "all", **options)
    result = run_cli("prescribe", map_path, out=tmp_path / "few", max_polygons=100, **options)
    assert "took a neighbour's rate" in result.stderr
    assert len(read_polygons(tmp_path / "few")[0]) <= 100 < len(read_polygons(tmp_path / "all")[0])


@pytest.mark.parametrize(("unit", "base_unit_scale"), [("kg/ha", 100), ("L/ha", 100)])  # mg/m², and mm³/m²
def test_independent_isoxml_reader_finds_the_rates(row_crop_maps, tmp_path, unit, base_unit_scale):
    run_cli("prescribe", row_crop_maps / "pale-today.tif", out=tmp_path, **CLASSES | {"format": "isoxml", "unit": unit})
    data, files = isoxml_from_path(tmp_path / "TASKDATA")
    (grid,) = data.tasks[0].grids
    zone = data.tasks[0].treatment_zones[0]
    quantity = DDEntity.from_bytes(zone.process_data_variables[0].process_data_ddi)
    assert ("Mass Per Area" if unit == "kg/ha" else "Volume Per Area") in quantity.name
    rates = to_numpy_array(files[grid.filename], grid, [quantity])[..., 0] / base_unit_scale
    for point, rate in ((DEFICIT_PATCH[:2], 150), ((60, 15), 100), ((20, 45), 100)):
        longitude, latitude = convert_to_degrees(*point)
        row = (latitude - float(grid.minimum_north_position)) / grid.cell_north_size
        column = (longitude - float(grid.minimum_east_position)) / grid.cell_east_size
        assert rates[int(row), int(column)] == pytest.approx(rate)


@requires_shared_data
def test_isoxml_conforms_to_the_schema(row_crop_maps, tmp_path):
    ring = make_utm_box(5, 5, 70, 55).difference(make_utm_box(40, 20, 50, 30))
    boundary = write_plots(tmp_path / "b.gpkg", {"a": ring, "b": make_utm_box(72, 5, 78, 55)}, UTM_PROFILE["crs"])
    run_cli(
        "prescribe",
        row_crop_maps / "pale-today.tif",
        boundary=boundary,
        out=tmp_path / "rx",
        **RULE | {"format": "isoxml"},
    )
    schema = xmlschema.XMLSchema(SHARED_DATA_DIRECTORY / "isoxml/xsd/ISO11783_TaskFile_V3-3.xsd")
    task = tmp_path / "rx/TASKDATA/TASKDATA.XML"
    schema.validate(task)
    assert not schema.is_valid(task.read_text().replace('I="2" J="1"', 'I="7" J="1"'))


def test_rule_is_refused_for_a_ranking(row_crop_maps, tmp_path):
    message = run_cli_expecting_error("prescribe", row_crop_maps / "ranked-pale.tif", out=tmp_path / "rx", **RULE)
    assert "a rule needs SPAD" in message


def test_breaks_outside_a_ranking_are_refused(row_crop_maps, tmp_path):
    map_path = row_crop_maps / "ranked-pale.tif"
    message = run_cli_expecting_error("prescribe", map_path, breaks="35,45", out=tmp_path / "rx", **CLASSES)
    assert "leave out --breaks" in message


def test_ranking_is_divided_into_classes(row_crop_maps, tmp_path):
    result = run_cli("prescribe", row_crop_maps / "ranked-pale.tif", out=tmp_path / "rx", **CLASSES)
    assert "only orders" in result.stderr
    assert read_rate_at(tmp_path / "rx", *DEFICIT_PATCH[:2]) > read_rate_at(tmp_path / "rx", 60, 15)


def test_unfit_map_is_refused(tmp_path):
    map_path = write_spad_map(tmp_path / "m.tif", simulate_spad(), verdict="unfit")
    assert "is unfit" in run_cli_expecting_error("prescribe", map_path, out=tmp_path / "rx", **CLASSES)


def test_field_that_is_wholly_paler_than_the_readings_gets_the_full_rate(spad_model, tmp_path):
    prescription = prescribe(write_row_crop_map(tmp_path, "m", spad_model, spad=9.0), tmp_path / "rx", **RULE)
    assert [rate_class.rate for rate_class in prescription.classes] == [120]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (SPREADER, "either --rates or --rule"),
        (SPREADER | {"rule": "sufficiency"}, "--full-rate"),
        (CLASSES | {"rates": "100,-5"}, "rates"),
        (CLASSES | {"rates": "100,nan"}, "rates"),
        (CLASSES | {"breaks": "40,30"}, "--breaks must rise"),
        (CLASSES | {"cell": 0.01}, "smaller than its pixels"),
        (RULE | {"reference": "nowhere"}, "--reference nowhere"),
    ],
)
def test_invalid_options_are_refused(row_crop_maps, tmp_path, options, expected_message):
    assert expected_message in run_cli_expecting_error(
        "prescribe", row_crop_maps / "pale-today.tif", out=tmp_path / "rx", **options
    )


def test_gradient_is_not_noise_with_wide_cells(spad_model, tmp_path):
    map_path = write_row_crop_map(tmp_path, "m", spad_model, spad=np.linspace(32, 50, FIELD_WIDTH_METRES * 10))
    run_cli("prescribe", map_path, out=tmp_path / "rx", **RULE | {"rule": "sufficiency", "cell": 16})
    assert [read_rate_at(tmp_path / "rx", east, 30) for east in (8, 40, 72)] == [120, 120, 0]
    assert read_rate_at(tmp_path / "rx", 56, 30) == pytest.approx(60, abs=15)  # its sufficiency index is near 0.925
    assert shapely.area(read_polygons(tmp_path / "rx")[0]).sum() == pytest.approx(
        FIELD_WIDTH_METRES * FIELD_HEIGHT_METRES, rel=0.01
    )


def test_darker_crop_outside_the_boundary_sets_no_rate(spad_model, tmp_path):
    map_path = write_row_crop_map(
        tmp_path, "m", spad_model, spad=np.where(np.arange(FIELD_WIDTH_METRES * 10) < 420, 38.0, 50)
    )
    boundary = write_plots(tmp_path / "b.gpkg", {"field": make_utm_box(2, 2, 41, 58)})
    prescription = prescribe(map_path, tmp_path / "rx", boundary=boundary, **RULE | {"cell": 12})
    assert [(rate_class.rate, rate_class.is_fallback) for rate_class in prescription.classes] == [(0, False)]


def test_small_deficient_patch_gets_its_class(spad_model, tmp_path):
    spad = np.full((FIELD_HEIGHT_METRES * 10, FIELD_WIDTH_METRES * 10), 48.0)
    spad[200:240, 300:340] = 25
    map_path = write_row_crop_map(tmp_path, "m", spad_model, spad=spad)
    run_cli("prescribe", map_path, out=tmp_path / "rx", **CLASSES | {"cell": 2})
    assert read_rate_at(tmp_path / "rx", 32, 22) == 150
    assert read_rate_at(tmp_path / "rx", 60, 40) == 100


def test_uniform_field_with_two_rates_gets_the_fallback(row_crop_maps, tmp_path):
    prescription = prescribe(row_crop_maps / "even.tif", tmp_path / "rx", **CLASSES | {"rates": "120,0"})
    assert {rate_class.rate for rate_class in prescription.classes} == {55}
