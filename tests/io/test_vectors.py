"""The reader's rules for rings, nested polygons, layers, the CRS and the encoding."""

import shutil

import numpy as np
import pytest
import shapely
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.io.vector.options import VectorFileOptions, VectorOptions
from edge_runtime.io.vector.reader import VectorFile
from edge_runtime.mapping.boundary import read_boundary
from tests.support.builders import write_rows
from tests.support.vector_inputs import (
    FIELD_CRS,
    FIELD_SHAPE,
    FIELD_TRANSFORM,
    PIXEL_SIZE,
    format_partfields,
    format_polygons,
    project_geometry,
    write_features,
    write_kml,
    write_layer,
    write_task_data,
    write_wkt_table,
)

GRID = Grid.from_georeference(FIELD_SHAPE, CRS.from_user_input(FIELD_CRS), FIELD_TRANSFORM)
FIELD = shapely.box(0, 0, 30, 20)
POND = shapely.box(10, 5, 20, 15)
ISLAND = shapely.box(14, 9, 16, 11)


def measure_boundary(path, other_path=None, **options):
    """Return the boundary's area in square metres."""
    polygons = read_boundary(path, GRID, VectorFileOptions(**options).with_shared_paths(other_path))
    return round(shapely.union_all([outline for _, outline in polygons]).area * PIXEL_SIZE**2, 2)


@pytest.mark.parametrize(
    ("polygons", "expected_area", "expected_note"),
    [
        ([FIELD, POND], 500, "is an obstacle"),
        ([FIELD, POND, POND], 500, "is an obstacle"),
        ([FIELD, FIELD, POND], 500, "is an obstacle"),
        ([FIELD, POND, ISLAND], 504, "is an obstacle"),
        ([FIELD, shapely.box(-0.5, 5, 10, 15)], 500, "is an obstacle"),
        ([FIELD, FIELD], 600, ""),
        ([FIELD, shapely.box(25, 0, 35, 20)], 700, "overlaps another"),
        ([FIELD, shapely.box(29.5, 0, 40, 20)], 800, ""),
        ([FIELD, shapely.box(-2, 5, 10, 15)], 500, "is an obstacle"),
        ([FIELD.difference(POND), ISLAND], 504, ""),
        ([FIELD, shapely.box(2, 2, 28, 18)], 600, "counted as field"),
        ([FIELD, shapely.box(0, 0, 12, 20), shapely.box(12, 0, 24, 20)], 600, "counted as field"),
    ],
)
def test_nested_polygon_area_is_order_independent(tmp_path, caplog, polygons, expected_area, expected_note):
    for ordered_polygons in (polygons, polygons[::-1]):
        path = write_features(tmp_path / "b.geojson", project_geometry(ordered_polygons))
        assert measure_boundary(path) == expected_area
    assert expected_note in caplog.text
    assert bool(caplog.text) == bool(expected_note)


def test_nested_polygon_with_block_name_is_kept(tmp_path):
    path = write_layer(tmp_path / "b.gpkg", project_geometry([FIELD, POND]), block=["north", "trial"])
    assert [name for name, _ in read_boundary(path, GRID)] == ["north", "trial"]


@pytest.mark.parametrize(
    ("geometry", "expected_area"),
    [
        (shapely.Polygon([(0, 0), (30, 20), (30, 0), (0, 20)]), 300),
        (shapely.Polygon([*FIELD.exterior.coords] * 2), 600),
        (shapely.Polygon(POND.exterior, [FIELD.exterior]), 500),
        (shapely.Polygon(FIELD.exterior, [shapely.box(25, 5, 35, 15).exterior]), 550),
        (shapely.MultiPolygon([POND, FIELD]), 500),
        (shapely.MultiPolygon([FIELD, shapely.box(25, 0, 35, 20)]), 700),
        (shapely.GeometryCollection([FIELD, shapely.Point(1, 1), shapely.LineString([(0, 0), (50, 50)])]), 600),
    ],
    ids=["crossed", "traced twice", "hole first", "hole at edge", "hole as part", "overlap", "collection"],
)
def test_invalid_geometry_is_repaired_equally_as_boundary_and_plot(tmp_path, geometry, expected_area):
    path = write_wkt_table(tmp_path / "b.csv", [project_geometry(geometry, FIELD_CRS)], ["a"])
    assert measure_boundary(path) == expected_area
    (location,) = VectorFile.from_path(path, VectorOptions()).build_locations(None)
    assert location.geometry.is_valid
    assert location.geometry.area == pytest.approx(expected_area)


def test_unclosed_ring_is_closed(tmp_path):
    ring = shapely.get_coordinates(project_geometry(FIELD))[:-1].tolist()
    geojson_path = write_features(tmp_path / "b.geojson", [{"type": "Polygon", "coordinates": [ring]}])
    table_path = write_rows(tmp_path / "b.csv", ["wkt"], [[f"POLYGON (({', '.join(f'{x} {y}' for x, y in ring)}))"]])
    assert measure_boundary(geojson_path) == measure_boundary(table_path, crs="4326") == 600


def test_truncated_wkt_is_rejected(tmp_path):
    table_path = write_rows(tmp_path / "b.csv", ["wkt"], [[project_geometry(FIELD, FIELD_CRS).wkt], [POND.wkt[:30]]])
    with pytest.raises(InputError, match=r"line 3, column 'wkt'.* is not valid WKT"):
        measure_boundary(table_path)


def test_infinite_coordinate_is_rejected(tmp_path):
    table_path = write_rows(tmp_path / "b.csv", ["wkt"], [["POLYGON ((0 0, 1 0, inf 1, 0 0))"]])
    with pytest.raises(InputError, match="row 2: a coordinate is NaN or infinite"):
        measure_boundary(table_path)


def test_malformed_geojson_geometry_is_rejected(tmp_path):
    geojson_path = write_features(
        tmp_path / "b.geojson", [project_geometry(FIELD), {"type": "Polygon", "coordinates": 3}]
    )
    with pytest.raises(InputError, match="feature 2 is malformed"):
        measure_boundary(geojson_path)


def test_malformed_kml_coordinates_are_rejected(tmp_path):
    path = write_kml(tmp_path / "b.kml", Fields={"north": project_geometry(FIELD)})
    path.write_text(path.read_text().replace(",0 ", ",0 x ", 2))
    with pytest.raises(InputError, match=r"placemark 1 spans .* malformed"):
        measure_boundary(path)


def test_antimeridian_field_keeps_shape_and_obstacle(tmp_path):
    crs = CRS.from_dict(proj="aeqd", lon_0=180, lat_0=-17)
    grid = Grid((20, 30), crs, Affine.translation(-15, 0))
    notched_field = FIELD.difference(shapely.Polygon([(0, 0), (20, 2), (0, 4)]))
    field, pond = convert_shapes_to_degrees([notched_field, POND], grid)
    content = format_partfields({"a": format_polygons(field) + format_polygons(pond, 6)})
    for path in (write_features(tmp_path / "b.geojson", [field, pond]), write_task_data(tmp_path, content)):
        ((_, outline),) = read_boundary(path, grid)
        assert outline.area == pytest.approx(460, abs=0.01)


def test_swapped_axes_are_reported(tmp_path):
    swapped_path = write_features(tmp_path / "b.geojson", [shapely.transform(project_geometry(FIELD), np.fliplr)])
    with pytest.raises(InputError, match="look swapped"):
        measure_boundary(swapped_path)


def test_unsupported_input_lists_formats(tmp_path):
    for path in (tmp_path, tmp_path / "b.dxf"):
        with pytest.raises(InputError, match="the formats are GeoJSON"):
            measure_boundary(path)


def test_default_layer_is_only_usable_layer_or_boundary(tmp_path):
    gates = {"gate": project_geometry(shapely.Point(1, 1))}
    fields = {"north": project_geometry(FIELD)}
    passes = {"pass": project_geometry(POND)}
    assert measure_boundary(write_kml(tmp_path / "a.kml", Empty={}, Gates=gates, Fields=fields)) == 600
    guidance_path = write_kml(tmp_path / "b.kml", Coverage=passes, Boundaries=fields)
    assert measure_boundary(guidance_path) == 600
    assert measure_boundary(guidance_path, layer="Coverage") == 100
    with pytest.raises(InputError, match="choose one of Fields, Coverage with --layer"):
        measure_boundary(write_kml(tmp_path / "c.kml", Gates=gates, Fields=fields, Coverage=passes))


def test_layer_option_applies_to_two_files(tmp_path):
    farm_path = write_layer(tmp_path / "farm.gpkg", [project_geometry(FIELD)], layer="fields")
    write_layer(farm_path, [project_geometry(POND)], layer="trial, 2026")
    write_layer(farm_path, [project_geometry(ISLAND)], layer="strips")
    single_path = write_features(tmp_path / "single.geojson", [project_geometry(ISLAND)])
    assert measure_boundary(farm_path, layer="trial, 2026") == 100
    assert measure_boundary(farm_path, single_path, layer="single,fields") == 600
    assert measure_boundary(farm_path, layer="plots=strips, boundary=fields") == 600
    assert measure_boundary(single_path, farm_path, layer="fields") == 4
    with pytest.raises(InputError, match="has no layer 'fields'"):
        measure_boundary(single_path, layer="fields")
    with pytest.raises(InputError, match="has no layer 'feilds'"):
        measure_boundary(single_path, farm_path, layer="feilds")
    with pytest.raises(InputError, match="--layer boundary=fields"):
        measure_boundary(farm_path, layer="fields,strips")


def test_duplicate_names_in_zip_are_separate_layers(tmp_path):
    for year, polygon in (("2025", POND), ("2026", FIELD)):
        (tmp_path / "in" / year).mkdir(parents=True)
        write_layer(tmp_path / "in" / year / "field.shp", [project_geometry(polygon)])
    shutil.make_archive(tmp_path / "fields", "zip", tmp_path / "in")
    with pytest.raises(InputError, match="several layers"):
        measure_boundary(tmp_path / "fields.zip")
    assert measure_boundary(tmp_path / "fields.zip", layer="2026/field.shp:field") == 600


def test_crs_option_skips_shared_file_with_stated_crs(tmp_path):
    table_path = write_wkt_table(tmp_path / "a.csv", [project_geometry(FIELD, "EPSG:3857")], ["a"])
    mislabelled_path = write_features(tmp_path / "b.geojson", [project_geometry(FIELD, "EPSG:3857")])
    degrees_path = write_features(tmp_path / "c.geojson", [project_geometry(FIELD)])
    projected_path = write_layer(tmp_path / "d.gpkg", [project_geometry(FIELD, FIELD_CRS)], FIELD_CRS)
    assert measure_boundary(table_path, degrees_path, crs="3857") == 600
    for path in (mislabelled_path, degrees_path, projected_path):
        assert measure_boundary(path, table_path, crs="3857") == 600
    wrong_path = write_layer(tmp_path / "e.gpkg", [project_geometry(FIELD, "EPSG:3857")], FIELD_CRS)
    assert measure_boundary(wrong_path, crs="3857") == 600


@pytest.mark.filterwarnings("ignore:'crs' was not provided")
@pytest.mark.parametrize("name", ["b.gpkg", "b.shp"])
def test_file_without_crs_uses_image_crs(tmp_path, name):
    assert measure_boundary(write_layer(tmp_path / name, [project_geometry(FIELD, FIELD_CRS)], crs=None)) == 600


def test_encoding_option_skips_files_with_known_encoding(tmp_path):
    names = ["Bağ ş"]
    turkish_path = tmp_path / "turkish.csv"
    turkish_path.write_text(f'name,wkt\n{names[0]},"{FIELD.wkt}"\n', "cp1254")
    shapefile_path = write_layer(tmp_path / "no-cpg.shp", [project_geometry(FIELD)], encoding="cp1254", name=names)
    shapefile_path.with_suffix(".cpg").unlink()
    paths = [
        turkish_path,
        shapefile_path,
        write_wkt_table(tmp_path / "utf8.csv", [FIELD], names),
        write_features(tmp_path / "a.geojson", [project_geometry(FIELD)], names),
        write_layer(tmp_path / "a.gpkg", [project_geometry(FIELD)], name=names),
        write_layer(tmp_path / "a.shp", [project_geometry(FIELD)], name=names),
    ]
    options = VectorFileOptions(encoding="cp1254").with_shared_paths(*paths)
    assert [VectorFile.from_path(path, options).table.get_texts(0) for path in paths] == [names] * len(paths)
