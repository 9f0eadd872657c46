"""The viewer's routes: tiles and values agree with the map, wherever and however it lies."""

import math

import cv2
import numpy as np
import pytest
import shapely
from fastapi.testclient import TestClient

from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.render.drawing import GROUND_COLOUR, ColourScale
from edge_runtime.web.access import AccessPolicy
from edge_runtime.web.projection import TILE_SIZE, GridProjection
from edge_runtime.web.server import build_application
from edge_runtime.web.source import ZoneTable
from tests.support.builders import write_raster
from tests.support.map_sources import MemorySource
from tests.support.tree_maps import SPACING_PIXELS, make_tree_grid, make_tree_table, write_tree_map

SPAD = np.array([[30.0, 35, 40], [45, 50, 55]])
GRIDS = {
    "north up": make_tree_grid(SPAD.shape),
    "rotated": make_tree_grid(SPAD.shape, angle=125),
    "antimeridian": make_tree_grid(SPAD.shape, crs="EPSG:32760", origin=(819_783, 8_140_148)),
    "lab scan": Grid(make_tree_grid(SPAD.shape).shape),
}


def make_client(map_file, table=None, **options):
    source = MemorySource()
    source.add_map("m", map_file, table, **options)
    client = TestClient(build_application(source, AccessPolicy()), base_url="http://localhost")
    client.source = source
    return client


def fetch_json(client, name, **query):
    return client.get(f"/viewer/{name}", params={"id": "m", **query}).raise_for_status().json()


def fetch_tile_pixel(client, name, position, zoom, **query):
    """Return the (blue, green, red, alpha) at `position`, by the published formulas of the XYZ scheme."""
    latitude = math.radians(position[1])
    x = (position[0] + 180) / 360 * 2**zoom
    y = (1 - math.log(math.tan(latitude) + 1 / math.cos(latitude)) / math.pi) / 2 * 2**zoom
    query |= {"id": "m", "version": "", "zoom": zoom, "x": math.floor(x), "y": math.floor(y)}
    content = client.get(f"/viewer/{name}", params=query).raise_for_status().content
    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    return image[int(y % 1 * TILE_SIZE), int(x % 1 * TILE_SIZE)].tolist()


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_tiles_and_values_match_each_tree_at_its_outline(tmp_path, grid):
    client = make_client(write_tree_map(tmp_path / "m.tif", SPAD, grid), make_tree_table(grid, SPAD))
    description = fetch_json(client, "map")
    west, _, east, _ = description["bounds"]
    assert description["is_georeferenced"] == bool(grid.crs)
    assert 0 < east - west < 0.001
    centres = fetch_json(client, "zones")["centres"]
    for centre, spad in zip(centres, SPAD.flat, strict=True):
        assert fetch_json(client, "value", longitude=centre[0], latitude=centre[1])["estimate"] == spad
        for zoom_offset in (-1, 2):
            zoom = round(description["native_zoom"]) + zoom_offset
            pixel = fetch_tile_pixel(client, "tile", centre, zoom, low=30, high=55)
            assert pixel == pytest.approx([*ColourScale(30, 55).get_colour(spad), 255], abs=1)
    soil = np.mean([centres[0], centres[4]], axis=0)
    assert fetch_json(client, "value", longitude=soil[0], latitude=soil[1]) == {"estimate": None}
    assert fetch_tile_pixel(client, "tile", soil, zoom, low=30, high=55) == [*GROUND_COLOUR, 255]


def test_antimeridian_grid_has_continuous_longitudes():
    west, _, east, _ = GridProjection(GRIDS["antimeridian"]).compute_bounds()
    assert west < 180 < east or west < -180 < east


def test_position_finds_its_own_pixel_in_a_field_of_five_kilometres():
    grid = make_tree_grid((1250, 1250), angle=20)
    projection = GridProjection(grid)
    pixels = np.random.default_rng(0).integers(0, grid.shape[0], (30, 2))
    positions = convert_pixels_to_degrees(grid, pixels + 0.5)
    assert [projection.find_pixel(*position)[::-1] for position in positions] == list(map(tuple, pixels))


def test_ground_tiles_share_one_exposure_and_are_transparent_without_data(tmp_path):
    grid = make_tree_grid((2, 40))
    values = np.tile(np.array([0.04, 0.08, 0.16, 0.4], np.float32)[:, None, None], (1, *grid.shape))
    values[:, :, grid.shape[1] // 2 :] /= 4
    values[:, :SPACING_PIXELS] = np.nan
    ground_path = write_raster(tmp_path / "r.tif", values, ["blue", "green", "red", "nir"], transform=grid.transform)
    client = make_client(write_tree_map(tmp_path / "m.tif", np.full((2, 40), 40.0)), ground_path=ground_path)
    positions = convert_pixels_to_degrees(grid, np.array([[30, 24], [600, 24], [30, 8]]))
    bright, dark, empty = (fetch_tile_pixel(client, "ground-tile", position, 20) for position in positions)
    assert bright[0] < bright[1] < bright[2]
    assert dark[2] == pytest.approx(bright[0], abs=6)  # both reflect 0.04
    assert empty[3] == 0
    soil = convert_pixels_to_degrees(grid, np.array([32, 16]))[0]
    assert fetch_tile_pixel(client, "tile", soil, 20, low=30, high=55)[3] == 0


def test_map_is_shown_without_a_damaged_ground_file(tmp_path):
    (tmp_path / "r.tif").write_bytes(b"damaged")
    client = make_client(write_tree_map(tmp_path / "m.tif", SPAD), ground_path=tmp_path / "r.tif")
    assert fetch_json(client, "map")["ground"] is None


def test_dates_share_a_colour_scale_unless_they_are_rankings_or_unfit(tmp_path):
    client = make_client(write_tree_map(tmp_path / "m.tif", SPAD))
    client.source.add_map("later", write_tree_map(tmp_path / "later.tif", SPAD + 10), series="m")
    client.source.add_map("unfit", write_tree_map(tmp_path / "unfit.tif", SPAD + 90, verdict="unfit"), series="m")
    client.source.add_map("ranking", write_tree_map(tmp_path / "r.tif", SPAD + 50, ranking=True), series="m")
    expected_ranges = {"m": [30.5, 64.5], "later": [30.5, 64.5], "ranking": [80.5, 104.5]}
    for map_id, expected_range in expected_ranges.items():
        legend = fetch_json(client, "map", id=map_id)["legend"]
        assert [legend["low"], legend["high"]] == expected_range


def test_zones_accept_text_cells_and_missing_outlines(tmp_path):
    rows = [{"id": "a", "mean": "41.5", "cover": ""}, {"id": 2, "mean": "edited"}, {"id": "c", "mean": math.nan}]
    table = ZoneTable(rows, [None, shapely.Polygon(), shapely.Point(87, 41)])
    zones = fetch_json(make_client(write_tree_map(tmp_path / "m.tif", SPAD), table), "zones")
    assert zones["columns"] == {"id": ["a", "2", "c"], "mean": [41.5, None, None]}
    assert zones["rings"] == [[], [], []]
    assert zones["centres"] == [[], [], [87, 41]]


@pytest.mark.parametrize(
    ("search", "utc_offset", "is_found"),
    [
        ("STRASSE", 0, True),
        ("farm · 15 Jun 2026, 12:00", 0, True),
        ("20260615", 0, True),
        ("2026-06-16", 0, False),
        ("16 jun", 13 * 60, True),
    ],
)
def test_search_matches_what_the_list_shows(tmp_path, search, utc_offset, is_found):
    client = make_client(write_tree_map(tmp_path / "m.tif", SPAD), title="Straße 4")
    assert bool(fetch_json(client, "maps", count=5, search=search, utc_offset=utc_offset)["maps"]) == is_found


@pytest.mark.parametrize(
    ("query", "expected_status"),
    [
        ("download?id=m&label=Map", 200),
        ("download?id=m&label=Deleted", 404),
        ("download?id=m&label=m.tif", 404),
        ("map?id=../m", 404),
        ("zones?id=m", 200),
        ("value?id=m&longitude=nan&latitude=0", 422),
        ("value?id=m&longitude=0&latitude=90", 200),
        ("tile?id=m&version=&low=1&high=1&zoom=0&x=0&y=0", 200),
        ("tile?id=m&version=&low=0&high=1&zoom=32&x=0&y=0", 204),
        ("tile?id=m&version=&low=0&high=1&zoom=99&x=0&y=0", 422),
        ("ground-tile?id=m&version=&zoom=0&x=0&y=0", 204),
        ("maps?count=-1", 422),
    ],
)
def test_unusual_request_gets_its_status(tmp_path, query, expected_status):
    map_file = write_tree_map(tmp_path / "m.tif", SPAD)
    client = make_client(map_file, downloads={"Map": map_file.path, "Deleted": tmp_path / "deleted.csv"})
    assert client.get(f"/viewer/{query}").status_code == expected_status


def test_browser_may_keep_only_a_tile_of_the_current_version(tmp_path):
    client = make_client(write_tree_map(tmp_path / "m.tif", SPAD))
    query = {"id": "m", "low": 0, "high": 1, "zoom": 0, "x": 0, "y": 0}
    for version, expected in ((fetch_json(client, "map")["version"], "immutable"), ("earlier", "no-store")):
        assert expected in client.get("/viewer/tile", params=query | {"version": version}).headers["Cache-Control"]
