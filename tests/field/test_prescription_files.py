"""The files of a prescription: terminals' layouts, the product's name, failed writes and the antimeridian."""

import resource
from xml.etree import ElementTree

import numpy as np
import pyogrio.raw
import pytest
import shapely
import xmlschema
from rasterio.warp import transform as transform_points

from edge_runtime.core.errors import OutputError
from spadmap import prescribe
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli, run_cli_expecting_error
from tests.support.prescription_maps import (
    EAST,
    HEIGHT,
    SOUTH,
    SUFFICIENCY_OPTIONS,
    WIDTH,
    Site,
    sample_isoxml_rates,
    sample_shapefile_rates,
    select_box,
    simulate_spad,
    write_spad_map,
)

RULE = {name: value for name, value in SUFFICIENCY_OPTIONS.items() if name != "format"} | {"least_rate": 20}
SPAD = simulate_spad() - 8 * select_box(40, 24, 80, 48)


@pytest.fixture(scope="module")
def map_path(tmp_path_factory):
    return write_spad_map(tmp_path_factory.mktemp("map") / "map.tif", SPAD)


def get_antimeridian_site(west_metres):
    """Return a site in Fiji whose western edge is `west_metres` from 180°."""
    (x,), (y,) = transform_points("EPSG:4326", "EPSG:32760", [180], [-16.8])
    return Site("EPSG:32760", x - west_metres, y)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("terminal", "expected_path"),
    [
        ("john-deere", "Rx/rx.shp"),
        ("case-ih", "Shapefile/rx.shp"),
        ("new-holland", "Shapefile/rx.shp"),
        ("trimble-gfx", "AgData/Prescriptions/rx.shp"),
        ("trimble-fmx", "AgGPS/Prescriptions/rx.shp"),
        ("raven-crx", "rx.shp"),
        ("raven-viper", "rxMaps/rx.shp"),
        ("ag-leader", "rx.shp"),
        ("agco", "TASKDATA/TASKDATA.XML"),
    ],
)
def test_terminal_sets_the_format_and_the_directory(map_path, tmp_path, terminal, expected_path):
    result = run_cli("prescribe", map_path, terminal=terminal, out=tmp_path, **RULE)
    written_paths = {str(path) for path in tmp_path.rglob("*") if path.is_file()}
    assert str(tmp_path / expected_path) in written_paths
    assert written_paths == {line for line in result.stdout.splitlines() if line.startswith(str(tmp_path))}
    assert ("is unconfirmed" in result.stderr) == (terminal != "raven-crx")


def test_prescription_for_another_terminal_is_not_left_beside_a_new_one(map_path, tmp_path):
    run_cli("prescribe", map_path, terminal="john-deere", out=tmp_path / "rx", **RULE)
    message = run_cli_expecting_error(
        "prescribe", map_path, terminal="case-ih", out=tmp_path / "rx", overwrite=True, **RULE
    )
    assert "another format or terminal" in message


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({}, "give --format or --terminal"),
        ({"terminal": "agco", "format": "shapefile"}, "leave out --format"),
        ({"terminal": "agco", "product": "x" * 33}, "--product"),
        ({"terminal": "agco", "product": "a\x01"}, "not printable"),
    ],
)
def test_invalid_output_options_are_refused(map_path, tmp_path, options, expected_message):
    assert expected_message in run_cli_expecting_error("prescribe", map_path, out=tmp_path / "rx", **RULE | options)


def test_isoxml_rates_refer_to_the_named_product(map_path, tmp_path):
    prescribe(map_path, tmp_path, format="isoxml", product="Urée <46 & S>", **RULE)
    root = ElementTree.parse(tmp_path / "TASKDATA/TASKDATA.XML")
    product = root.find("PDT").attrib
    assert product["B"] == "Urée <46 & S>"
    assert {variable.get("C") for variable in root.iter("PDV")} == {product["A"]}


@pytest.mark.slow
@pytest.mark.parametrize("west_metres", [30, 90])
@pytest.mark.parametrize("file_format", ["shapefile", "isoxml"])
def test_field_across_the_antimeridian(tmp_path, file_format, west_metres):
    site = get_antimeridian_site(west_metres)
    prescription = prescribe(write_spad_map(tmp_path / "m.tif", SPAD, site), tmp_path, format=file_format, **RULE)
    sample_rates = sample_shapefile_rates if file_format == "shapefile" else sample_isoxml_rates
    assert sample_rates(tmp_path, [10, 45, 75, 110], [36] * 4, site).tolist() == [20, 120, 120, 20]
    assert sum(rate_class.hectares for rate_class in prescription.classes) == pytest.approx(WIDTH * HEIGHT / 1e4, 0.02)
    if file_format == "shapefile":
        west, _, east, _ = shapely.bounds(
            shapely.get_parts(shapely.from_wkb(pyogrio.raw.read(tmp_path / "rx.shp")[2]))
        ).T
        assert (east - west).max() < 0.01
        assert [west.min(), east.max()] == [-180, 180]


@pytest.mark.slow
@requires_shared_data
def test_isoxml_with_a_product_across_the_antimeridian_is_valid(tmp_path):
    map_path = write_spad_map(tmp_path / "m.tif", SPAD, get_antimeridian_site(30))
    prescribe(map_path, tmp_path, terminal="agco", product="urea", **RULE)
    schema = xmlschema.XMLSchema(SHARED_DATA_DIRECTORY / "isoxml/xsd/ISO11783_TaskFile_V3-3.xsd")
    text = (tmp_path / "TASKDATA/TASKDATA.XML").read_text()
    schema.validate(text)
    assert not schema.is_valid(text.replace('C="PDT1"', 'C="PDT2"'))


@pytest.mark.slow
@pytest.mark.parametrize("file_format", ["shapefile", "isoxml"])
@pytest.mark.parametrize("max_file_bytes", [50, 2000])
def test_failed_write_is_one_error_and_leaves_no_file(tmp_path, file_format, max_file_bytes):
    map_path = write_spad_map(tmp_path / "m.tif", SPAD - 8 * (np.sin(EAST / 3) * np.sin(SOUTH / 3) > 0.3))
    prescribe(map_path, tmp_path / "complete", format=file_format, **RULE)  # which also caches the compiled kernels
    existing_paths = set(tmp_path.rglob("*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))
    try:
        with pytest.raises(OutputError, match="cannot write the prescription"):
            prescribe(map_path, tmp_path / "rx", format=file_format, **RULE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert set(tmp_path.rglob("*")) == existing_paths
