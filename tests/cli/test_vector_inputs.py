"""Every command reads a vector file by the same rules."""

import shutil

import numpy as np
import pytest
import shapely
from affine import Affine

from edge_runtime.mapping.boundary import read_boundary
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.service.zoning import ZoneTableBuilder
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.zone_tables import zone_table
from tests.support.builders import get_float_column, read_rows, write_raster, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error, run_cli_json
from tests.support.prescription_maps import read_rate_polygons
from tests.support.vector_inputs import (
    BAND_NAMES,
    FIELD_CRS,
    PIXEL_SIZE,
    format_partfields,
    format_polygons,
    project_geometry,
    simulate_reflectance,
    write_features,
    write_kml,
    write_layer,
    write_mapped_field,
    write_task_data,
    write_wkt_table,
)

SPREADER = {"cell": 5, "fallback": 80, "unit": "kg/ha", "format": "shapefile"}
RATES = SPREADER | {"rates": "120,80,40", "breaks": "32,38"}
# Two lobes of unequal size. No edge passes through a pixel's centre.
CROSSED_RING = shapely.Polygon([(0.31, 0.23), (39.63, 24.11), (39.63, 6.07), (0.31, 29.71)])
LOBES = shapely.make_valid(CROSSED_RING)
DECOY = shapely.box(0, 0, 10, 10)
LOCAL_CRS = 'LOCAL_CS["Site",LOCAL_DATUM["Site",0],UNIT["{}",{}]]'


@pytest.fixture(scope="module")
def field_directory(tmp_path_factory):
    directory = write_mapped_field(tmp_path_factory.mktemp("site"))
    write_rows(directory / "readings.csv", ["name", "spad"], [["A", 40]])
    write_features(directory / "plots.geojson", [project_geometry(DECOY)], ["other"])
    return directory


def read_outlines(path):
    return shapely.get_parts(shapely.from_geojson(path.read_text()))


def run_map(field_directory, output_directory, **options):
    options |= {"model": field_directory / "model.onnx", "light": "panel", "out": output_directory / "map.tif"}
    summary = run_cli_json("map", field_directory / "image.tif", **options)
    return [summary["pixels"], summary["mean"]]


def run_zones(field_directory, output_directory, **options):
    options = {"plots": field_directory / "plots.geojson", "buffer": 0.3} | options
    run_cli("zones", field_directory / "map.tif", out=output_directory / "zones.csv", **options)
    column_names = ["reference"] if "reference" in options else ["pixels", "mean"]
    return [get_float_column(read_rows(output_directory / "zones.csv"), column_name)[0] for column_name in column_names]


def run_prescribe(field_directory, output_directory, **options):
    method = SPREADER | {"rule": "sufficiency", "full_rate": 120} if "reference" in options else RATES
    run_cli("prescribe", field_directory / "map.tif", out=output_directory, **method, **options)
    polygons, rates = read_rate_polygons(output_directory)
    return [shapely.area(polygons).sum(), shapely.area(polygons) @ rates]


def run_plan(field_directory, output_directory, **options):
    run_cli("plan", field_directory / "map.tif", count=3, out=output_directory / "plan.csv", **options)
    return sorted(1e5 * (get_float_column(read_rows(output_directory / "plan.csv"), "longitude") - 87))


def run_plots(field_directory, output_directory, **options):
    run_cli("plots", field_directory / "map.tif", trees=True, out=output_directory / "trees.geojson", **options)
    return [1e10 * shapely.area(read_outlines(output_directory / "trees.geojson")).sum()]


def run_extract(field_directory, output_directory, **options):
    options = {"samples": field_directory / "readings.csv", "light": "panel", "no_textures": True} | options
    run_cli("extract", field_directory / "image.tif", out=output_directory / "samples.csv", **options)
    (row,) = read_rows(output_directory / "samples.csv")
    return [float(value) for column_name, value in row.items() if column_name.startswith("rededge")]


def run_service_zones(field_directory, _, **options):
    (row,) = ZoneTableBuilder(ZoneOptions(**options)).compute_rows(MapFile.open(field_directory / "map.tif"))
    return [row.pixels, row.mean]


def write_equivalent_files(directory):
    """Return files that all describe `LOBES`, each with the options that it needs."""
    lobes = project_geometry(LOBES)
    kml_path = write_kml(
        directory / "farm.kml",
        Gates={"gate": project_geometry(DECOY.centroid)},
        Old={"A": project_geometry(DECOY)},
        New={"A": lobes},
    )
    return [
        (write_features(directory / "crossed.geojson", [project_geometry(CROSSED_RING)], ["A"]), {}),
        (kml_path, {"layer": "New"}),
        (write_wkt_table(directory / "mercator.csv", [project_geometry(LOBES, "EPSG:3857")], ["A"]), {"crs": "3857"}),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run_command", "file_option"),
    [
        (run_map, "boundary"),
        (run_zones, "plots"),
        (run_zones, "reference"),
        (run_prescribe, "boundary"),
        (run_prescribe, "reference"),
        (run_plan, "boundary"),
        (run_plots, "boundary"),
        (run_extract, "plots"),
        (run_extract, "samples"),
        (run_service_zones, "plots"),
    ],
)
def test_equivalent_files_give_same_result(field_directory, tmp_path, run_command, file_option):
    baseline_path = write_wkt_table(tmp_path / "no-crs.csv", [project_geometry(LOBES, FIELD_CRS)], ["A"])
    expected = run_command(field_directory, tmp_path / "expected", **{file_option: baseline_path})
    assert len(expected)
    for index, (path, options) in enumerate(write_equivalent_files(tmp_path)):
        actual = run_command(field_directory, tmp_path / str(index), **{file_option: path}, **options)
        assert actual == pytest.approx(expected, rel=1e-3), path.name

    # An ISOXML field is one named block, whereas each lobe of an unnamed polygon is a block.
    named_path = write_layer(
        tmp_path / "named.gpkg", [project_geometry(LOBES, FIELD_CRS)], FIELD_CRS, name=["A"], block=["A"]
    )
    expected = run_command(field_directory, tmp_path / "named", **{file_option: named_path})
    task_path = write_task_data(tmp_path, format_partfields({"A": format_polygons(project_geometry(LOBES))}))
    assert run_command(field_directory, tmp_path / "task", **{file_option: task_path.parent}) == pytest.approx(
        expected, rel=1e-3
    )


@pytest.mark.parametrize("command", ["map", "zones", "report", "prescribe", "plan", "plots", "extract"])
def test_command_help_lists_vector_options_once(command):
    help_lines = run_cli(command, help=True).stdout.splitlines()
    option_names = [line.split()[0] for line in help_lines if line.startswith("  --")]
    assert [option_names.count(name) for name in ("--layer", "--crs", "--encoding")] == [1, 1, 1]


def test_layer_option_without_vector_file_is_rejected(field_directory, tmp_path):
    map_path = field_directory / "map.tif"
    messages = [
        run_cli_expecting_error("map", field_directory / "image.tif", layer="a", out=tmp_path / "map.tif"),
        run_cli_expecting_error("prescribe", map_path, layer="a", out=tmp_path / "rx", **RATES),
        run_cli_expecting_error("plan", map_path, count=3, layer="a", out=tmp_path / "plan.csv"),
        run_cli_expecting_error("plots", map_path, trees=True, layer="a", out=tmp_path / "trees.geojson"),
    ]
    assert all("--layer need" in message for message in messages)


def test_corners_accept_layer_and_crs_options(field_directory, tmp_path):
    corners = shapely.points([(2, 2), (38, 2), (38, 26), (2, 26)])
    kml_path = write_kml(
        tmp_path / "farm.kml", Old={"A": project_geometry(DECOY)}, New=dict(enumerate(project_geometry(corners)))
    )
    table_path = write_wkt_table(tmp_path / "corners.csv", project_geometry(corners, "EPSG:3857"), "abcd")
    for path, options in ((kml_path, {"layer": "New"}), (table_path, {"crs": "3857"})):
        output_path = tmp_path / path.stem / "plots.geojson"
        run_cli("plots", field_directory / "map.tif", grid="2x3", corners=path, out=output_path, **options)
        assert read_outlines(output_path)[0].hausdorff_distance(project_geometry(shapely.box(2, 2, 14, 14))) < 1e-7


def test_prescription_excludes_obstacle(field_directory, tmp_path):
    obstacle = shapely.box(12, 11, 22, 19)
    path = write_kml(
        tmp_path / "b.kml",
        Boundaries={"A": project_geometry(shapely.box(0, 0, 40, 30)), "": project_geometry(obstacle)},
    )
    assert run_prescribe(field_directory, tmp_path / "rx", boundary=path)[0] == pytest.approx(1200 - 80, abs=0.5)
    assert not shapely.intersects(read_rate_polygons(tmp_path / "rx")[0], obstacle.buffer(-0.01)).any()


def test_prescription_does_not_overwrite_boundary_task(field_directory, tmp_path):
    write_task_data(tmp_path, format_partfields({"A": format_polygons(project_geometry(DECOY))}))
    options = RATES | {"format": "isoxml", "boundary": tmp_path, "overwrite": True}
    assert "is an input" in run_cli_expecting_error("prescribe", field_directory / "map.tif", out=tmp_path, **options)


@pytest.mark.slow
def test_one_file_supplies_two_options(field_directory, tmp_path):
    path = write_layer(tmp_path / "farm.gpkg", [project_geometry(shapely.box(0, 0, 20, 30))], layer="fields")
    run_cli("plots", field_directory / "map.tif", trees=True, boundary=path, out=tmp_path / "first.geojson")
    crowns = read_outlines(tmp_path / "first.geojson")
    write_layer(path, crowns, layer="trees", tree=[f"oak{number}" for number in range(len(crowns))])
    options = {"boundary": path, "previous": path, "layer": "boundary=fields,previous=trees"}
    result = run_cli("plots", field_directory / "map.tif", trees=True, out=tmp_path / "second.geojson", **options)
    assert "24 trees kept their ids, 0 are new" in result.stderr
    options = {"boundary": path, "plots": path, "layer": "boundary=fields,plots=trees"}
    run_cli("plan", field_directory / "map.tif", count=3, out=tmp_path / "plan.csv", **options)
    assert (tmp_path / "plan.csv").read_text().count("oak") == 3


@pytest.mark.slow
def test_files_without_crs_use_national_grid_of_map(tmp_path):
    write_mapped_field(tmp_path, "EPSG:27700", Affine(PIXEL_SIZE, 0, 450_000, 0, -PIXEL_SIZE, 250_000))
    west_half = shapely.box(450_000, 249_970, 450_020, 250_000)
    boundary_path = write_wkt_table(tmp_path / "boundary.csv", [west_half], ["A"])
    trees = [(f"T{x}-{y}", 450_002.5 + 5 * x, 249_997.5 - 5 * y, 1) for x in range(4) for y in range(6)]
    previous_path = write_rows(tmp_path / "previous.csv", ["tree", "easting", "northing", "radius"], trees)
    options = {"boundary": boundary_path, "previous": previous_path, "out": tmp_path / "trees.geojson"}
    assert "24 trees kept their ids, 0 are new" in run_cli("plots", tmp_path / "map.tif", trees=True, **options).stderr
    result = run_cli("prescribe", tmp_path / "map.tif", boundary=boundary_path, out=tmp_path / "rx", **RATES)
    assert "on 0.06 ha" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("unit_name", "metres_per_unit"), [("metre", 1), ("foot", 0.3048)])
def test_local_crs_works_through_map_zones_and_extract(field_directory, tmp_path, unit_name, metres_per_unit):
    crs = LOCAL_CRS.format(unit_name, metres_per_unit)
    step = PIXEL_SIZE / metres_per_unit
    write_mapped_field(tmp_path, crs, Affine(step, 0, 0, 0, -step, 0))
    assert MapFile.open(tmp_path / "map.tif").summary.pixel_size == PIXEL_SIZE
    shutil.copy(field_directory / "readings.csv", tmp_path)
    local_lobes = shapely.transform(LOBES, lambda points: points * (1, -1) / metres_per_unit)
    local_path = write_layer(tmp_path / "local.shp", [local_lobes], crs, name=["A"])
    degrees_path = write_features(tmp_path / "degrees.geojson", [project_geometry(LOBES)], ["A"])
    for run_command, option in ((run_map, "boundary"), (run_zones, "plots"), (run_extract, "plots")):
        expected = run_command(field_directory, tmp_path / "expected", **{option: degrees_path})
        assert run_command(tmp_path, tmp_path / "actual", **{option: local_path}) == pytest.approx(expected, rel=1e-3)

    point = (12.5 / metres_per_unit, -12.5 / metres_per_unit)
    points_path = write_rows(tmp_path / "points.csv", ["x", "y", "spad"], [(*point, 40)])
    (row,) = zone_table(tmp_path / "map.tif", points_path, radius=1)
    assert (row.pixels, row.mean) == pytest.approx((52, 25 + 12.5 / 2))
    joined_means = run_extract(tmp_path, tmp_path / "joined", samples=points_path, plots=local_path)
    assert joined_means == pytest.approx(expected, rel=1e-3)
    assert "local CRS" in run_cli_expecting_error(
        "zones", tmp_path / "map.tif", plots=degrees_path, out=tmp_path / "zones.csv"
    )


def test_band_description_overrides_the_alpha_flag(field_directory, tmp_path):
    counts = (250 * simulate_reflectance()).round().astype(np.uint8)
    options = {"model": field_directory / "model.onnx", "light": "panel", "scale": 250, "overwrite": True}
    means = []
    for profile in ({"photometric": "RGB", "alpha": "YES"}, {"photometric": "MINISBLACK"}):
        image_path = write_raster(tmp_path / "image.tif", counts, BAND_NAMES, **profile)
        means.append(run_cli_json("map", image_path, out=tmp_path / "map.tif", **options)["mean"])
    assert means[0] == means[1] == pytest.approx(35, abs=0.1)


def reorder_rings(polygon, rng):
    """Return `polygon` with a random first vertex and direction for each ring."""
    rings = [
        np.roll(ring.coords[:-1], rng.integers(20), axis=0)[:: rng.choice([-1, 1])]
        for ring in shapely.get_rings(polygon)
    ]
    return shapely.Polygon(rings[0], rings[1:])


def write_random_encoding(directory, suffix, polygons, rng):
    """Write the named `polygons` in a random order and CRS. Return the path and the options that it needs."""
    names = rng.permutation(list(polygons)).tolist()
    crs = str(rng.choice(["EPSG:4326", "EPSG:3857", "EPSG:32644", FIELD_CRS]))
    if suffix in (".geojson", ".kml", ".xml"):
        crs = "EPSG:4326"
    geometries = [project_geometry(reorder_rings(polygons[name], rng), crs) for name in names]
    path = directory / f"input{suffix}"
    match suffix:
        case ".csv":
            return write_wkt_table(path, geometries, names), {"crs": crs}
        case ".geojson":
            return write_features(path, geometries, names), {}
        case ".kml":
            return write_kml(path, Plots=dict(zip(names, geometries, strict=True))), {}
        case ".xml":
            contents = dict(zip(names, map(format_polygons, geometries), strict=True))
            return write_task_data(directory, format_partfields(contents)), {}
    return write_layer(path, geometries, crs, name=names), {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_area_and_mean_are_independent_of_order_format_and_crs(field_directory, tmp_path, seed):
    rng = np.random.default_rng(seed)
    outer = shapely.box(*rng.uniform(0, 3, 2), *rng.uniform(15, 18, 2))
    polygons = {
        "holed": outer.difference(shapely.Point(rng.uniform(7, 11, 2)).buffer(3, quad_segs=2)),
        "crossed": shapely.Polygon(rng.normal([(20, 2), (38, 14), (38, 2), (20, 14)], 0.5)),
        "random": shapely.MultiPoint(rng.uniform((0, 19), (40, 30), (9, 2))).convex_hull,
    }
    expected_area = sum(shapely.make_valid(polygon).area for polygon in polygons.values())
    grid = MapFile.open(field_directory / "map.tif").grid
    results = []
    for suffix in (".geojson", ".csv", ".kml", ".xml", ".gpkg", ".shp", ".fgb"):
        path, options = write_random_encoding(tmp_path, suffix, polygons, rng)
        outlines = [outline for _, outline in read_boundary(path, grid, ZoneOptions(**options))]
        assert shapely.area(outlines).sum() * PIXEL_SIZE**2 == pytest.approx(expected_area), suffix
        rows = zone_table(field_directory / "map.tif", path, buffer=0.3, **options)
        results.append({row.id: (row.pixels, round(row.mean, 3)) for row in rows})
        assert results[-1] == results[0], suffix
    assert results[0].keys() == polygons.keys()
