"""Ground cover is excluded from the crop, and nothing else is. All scenes are simulated unless a test says real."""

import json

import cv2
import numpy as np
import pytest
import shapely
from rasterio.warp import transform_geom

from edge_runtime.core.area_means import average_blocks
from edge_runtime.core.scene import ArrayScene
from edge_runtime.core.windows import Window
from edge_runtime.features import overview, weeds
from edge_runtime.features.crop_mask import CropMask
from edge_runtime.features.morphology import dilate_mask
from edge_runtime.mapping.boundary import BoundedScene
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.mapper import compute_map_block
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.mapping.planes import COVER, ESTIMATE
from tests.support.builders import (
    get_float_column,
    make_forest_model,
    make_scene,
    map_scene,
    read_rows,
    read_scene,
    write_raster,
)
from tests.support.commands import invoke_cli, requires_shared_data, run_cli, run_cli_json
from tests.support.painting import copy_scene, find_orchard_regions, paint_orchard_alleys, read_real_scene
from tests.support.plantings import PIXEL_METRES, get_coordinates, render_field
from trainer.simulation.orchard import Grass, simulate_orchard
from trainer.simulation.spectra import compute_leaf_reflectance

pytestmark = pytest.mark.slow

ROW_COUNT = 8
COLUMN_COUNT = 10
TREE_PIXELS = 56
GRASSES = {
    "pale": Grass(spad=15, cover_sd=0),
    "as pale as the worst trees": Grass(spad=30),
    "as green as the trees": Grass(spad=42, brightness=1),
    "greener than the trees": Grass(spad=55),
    "as rough as the trees": Grass(spad=30, brightness=1, roughness=0.1),
    "patchy": Grass(spad=35, cover=0.5, cover_sd=0.4, brightness=1.1),
    "sparse": Grass(spad=40, cover=0.3, cover_sd=0.2),
    "with a bare strip": Grass(spad=45, cover=0.8, bare_strip_metres=2.4),
}

ALONG, ACROSS = get_coordinates(angle_degrees=20)
RADII = np.hypot(ALONG % 4 - 2, ACROSS % 4 - 2)
IS_TREE = RADII < 1.3
IS_SQUARE_PLOT = (ALONG % 6 < 3) & (ACROSS % 6 < 3)
IS_ODD_ROW = ACROSS // 4 % 2 == 1
IS_TARGET_TREE = IS_TREE & (ALONG // 4 == 5) & (ACROSS // 4 == 3)
PLOT_SPAD = np.random.default_rng(0).uniform(20, 55, (20, 20))[(ALONG // 3).astype(int), (ACROSS // 6).astype(int)]
FIELDS_WITHOUT_WEEDS = {
    "closed": {"spad": 40},
    "fertiliser stripes": {"spad": np.where(ACROSS % 6 < 2, 50, 30), "brightness": np.where(ACROSS % 6 < 2, 1.3, 1)},
    "trial with paths": {"spad": PLOT_SPAD, "cover": 1.0 * ((ALONG % 3 > 0.5) & (ACROSS % 6 > 1))},
    "trial without paths": {"spad": PLOT_SPAD},
    "green plots in a pale crop": {"spad": np.where(IS_SQUARE_PLOT, 55, 32)},
    "chequered trial": {"spad": np.where((ALONG // 3 + ACROSS // 3) % 2, 55, 25)},
    "regular pale spots": {"spad": np.where(IS_TREE, 20, 48)},
    "closed crowns": {"spad": 45 - 5 * RADII, "roughness": 0.12, "brightness": 1.2 - 0.25 * RADII},
    "two varieties": {
        "spad": np.where(IS_ODD_ROW, 25, 52),
        "cover": 1.0 * IS_TREE,
        "roughness": np.where(IS_ODD_ROW, 0.05, 0.15),
    },
    "orchard beside wheat": {
        "spad": np.where(ALONG > 22, 30, 48),
        "cover": 1.0 * (IS_TREE | (ALONG > 22)),
        "roughness": np.where(ALONG > 22, 0.03, 0.12),
    },
}


def compute_crop_mask(scene):
    mask = CropMask.from_scene(scene)
    planes = read_scene(scene)[list(mask.colour_mask.bands)]
    has_data = np.isfinite(planes).all(axis=0)
    is_crop, _ = mask.classify_window(Window.from_shape(scene.grid.shape), planes, has_data)
    return is_crop


def compute_tree_means(estimates):
    return np.nanmean(estimates.reshape(ROW_COUNT, TREE_PIXELS, COLUMN_COUNT, TREE_PIXELS), axis=(1, 3))


def write_orchard(path, grass):
    orchard = simulate_orchard(ROW_COUNT, COLUMN_COUNT, grass=grass)
    write_raster(path, orchard.scene.values, [f"{band.wavelength:g} nm" for band in orchard.scene.bands])
    return orchard


def misalign_bands(scene, sd_pixels):
    """Return `scene` with each band shifted by a random fraction of a pixel, to first order."""
    shifts = np.random.default_rng(0).normal(0, sd_pixels, (2, len(scene.bands), 1, 1)).astype(np.float32)
    gradients = np.nan_to_num(np.gradient(scene.values, axis=(1, 2)))
    return copy_scene(scene, scene.values + (shifts * gradients).sum(axis=0))


@pytest.fixture(scope="module")
def model():
    return make_forest_model("(nir - rededge) / (nir + rededge)", "green / nir")


@pytest.mark.parametrize("name", GRASSES)
def test_grass_has_small_effect_on_tree_means(name, model):
    bare, grassed = (simulate_orchard(ROW_COUNT, COLUMN_COUNT, grass=grass).scene for grass in (None, GRASSES[name]))
    actual, expected = (map_scene(scene, model)[0] for scene in (grassed, bare))
    assert np.isfinite(actual[np.isfinite(expected)]).mean() > 0.85
    errors = np.abs(compute_tree_means(actual) - compute_tree_means(expected))
    assert np.isfinite(errors).all()
    assert errors.mean() < 0.4
    assert np.quantile(errors, 0.95) < 0.8
    assert errors.max() < 2


@pytest.mark.parametrize("name", GRASSES)
def test_plots_detects_trees_in_grass(name, tmp_path):
    orchard = write_orchard(tmp_path / "orchard.tif", GRASSES[name])
    run_cli("plots", tmp_path / "orchard.tif", trees=True, out=tmp_path / "trees.geojson")
    features = json.loads((tmp_path / "trees.geojson").read_text())["features"]
    outlines = [
        shapely.geometry.shape(transform_geom("EPSG:4326", "EPSG:32645", feature["geometry"])) for feature in features
    ]
    contains = shapely.contains_xy(np.array(outlines)[:, None], *orchard.trees[:, :2].T)
    assert np.count_nonzero(contains.sum(axis=1) == 1) >= 0.95 * len(orchard.trees)
    assert len(outlines) <= 1.05 * len(orchard.trees)


@pytest.mark.parametrize("name", FIELDS_WITHOUT_WEEDS)
def test_field_without_weeds_has_no_exclusions(name):
    mask = CropMask.from_scene(render_field(**FIELDS_WITHOUT_WEEDS[name]))
    assert mask.weeds is None
    assert mask.shadow is None


def test_trees_between_periodic_pale_trees_are_crop():
    values = np.tile(simulate_orchard(4, 4).scene.values, (1, 4, 4))
    assert CropMask.from_scene(make_scene(values, pixel_size=0.05)).weeds is None


@pytest.mark.parametrize("grass_spad", [25, 42, 55])
def test_grass_between_vine_rows_is_excluded(grass_spad):
    is_vine = ACROSS % 2.7 < 0.9
    scene = render_field(np.where(is_vine, 42, grass_spad), roughness=np.where(is_vine, 0.15, 0.03))
    is_crop = compute_crop_mask(scene)
    assert is_crop[is_vine].mean() > 0.9
    assert is_crop[~is_vine].mean() < 0.05


@pytest.mark.parametrize(("spad", "roughness"), [(28, 0.12), (8, 0.12), (20, 0.04)])
def test_pale_tree_in_grass_is_crop(spad, roughness):
    spad_values = np.select([IS_TARGET_TREE, IS_TREE], [spad, 45], 28)
    is_crop = compute_crop_mask(
        render_field(spad_values, roughness=np.select([IS_TARGET_TREE, IS_TREE], [roughness, 0.12], 0.04))
    )
    assert is_crop[IS_TARGET_TREE].mean() > 0.7
    assert is_crop[~IS_TREE].mean() < 0.05


def test_pale_trees_with_grass_colour_are_crop():
    orchard = simulate_orchard(ROW_COUNT, COLUMN_COUNT, seed=3, grass=GRASSES["as rough as the trees"])
    crop_fractions = compute_tree_means(
        np.where(np.isfinite(orchard.true_spad), compute_crop_mask(orchard.scene), np.nan)
    )
    assert crop_fractions.min() > 0.4


def test_hedges_beside_grassed_orchard_are_crop():
    is_hedge = (ALONG > 24) & (np.abs(ACROSS % 4 - 2) < 1.2)
    is_planted = is_hedge | (IS_TREE & (ALONG < 20))
    is_crop = compute_crop_mask(render_field(np.where(is_planted, 45, 28), roughness=np.where(is_planted, 0.12, 0.04)))
    assert is_crop[is_planted].mean() > 0.97
    assert is_crop[~is_planted].mean() < 0.05


@pytest.mark.parametrize("pixel_size", [0.02, 0.03, 0.12])
def test_crown_rims_are_crop_at_any_pixel_size(pixel_size):
    field = render_field(np.where(IS_TREE, 45, 28), roughness=np.where(IS_TREE, 0.12, 0.04))
    size = (round(300 * PIXEL_METRES / pixel_size),) * 2
    planes = [*field.values, IS_TREE.astype(np.float32)]
    *bands, tree_fraction = (cv2.resize(plane[:300, :300], size, interpolation=cv2.INTER_AREA) for plane in planes)
    is_crop = compute_crop_mask(make_scene(np.array(bands), pixel_size=pixel_size))
    assert is_crop[tree_fraction > 0.9].mean() > 0.95
    assert is_crop[tree_fraction < 0.1].mean() < 0.02


def test_grass_at_vacant_site_is_excluded():
    is_tree = IS_TREE & ~IS_TARGET_TREE
    is_crop = compute_crop_mask(render_field(np.where(is_tree, 45, 28), roughness=np.where(is_tree, 0.12, 0.04)))
    assert is_crop[IS_TARGET_TREE].mean() < 0.1


def test_wheat_beside_grassed_orchard_is_crop():
    is_wheat = ALONG > 22
    is_tree = IS_TREE & ~is_wheat
    scene = render_field(np.select([is_wheat, is_tree], [45, 48], 28), roughness=np.where(is_tree, 0.12, 0.04))
    is_crop = compute_crop_mask(scene)
    assert is_crop[is_wheat].mean() > 0.99
    assert is_crop[~is_wheat & ~is_tree].mean() < 0.05


@pytest.mark.parametrize("max_cached_cell_count", [0, overview.MAX_CACHED_CELL_COUNT])
def test_weed_mask_is_window_independent(max_cached_cell_count, monkeypatch):
    monkeypatch.setattr(overview, "MAX_CACHED_CELL_COUNT", max_cached_cell_count)
    orchard = simulate_orchard(6, 24, grass=Grass())
    plan = plan_map(orchard.scene, None, MapOptions())
    window = Window.from_shape(plan.grid.shape)
    expected = compute_map_block(plan, window).planes
    assert (expected[COVER][np.isnan(orchard.true_spad)] == 1).mean() < 0.05
    for part in window.split_tiles((170, 311)):
        np.testing.assert_allclose(compute_map_block(plan, part).planes, expected[:, *part.slices], rtol=1e-5)


def test_tile_without_pattern_is_retried_with_shifted_context(monkeypatch):
    scene = simulate_orchard(16, 16, grass=GRASSES["pale"]).scene
    expected_area = CropMask.from_scene(scene).weeds.weed_area
    examine_tile = weeds._examine_tile

    def fail_on_second_tile(scene_overview, mask, tile, direction):
        is_second_tile = tile.top == 0 and tile.left == tile.shape[1]
        return None if is_second_tile and direction == (0, 0) else examine_tile(scene_overview, mask, tile, direction)

    monkeypatch.setattr(weeds, "_examine_tile", fail_on_second_tile)
    assert CropMask.from_scene(scene).weeds.weed_area == pytest.approx(expected_area, rel=0.02)


def test_vegetation_outside_boundary_does_not_affect_mask(tmp_path):
    scene = simulate_orchard(ROW_COUNT, 16, grass=Grass()).scene
    field = shapely.geometry.mapping(shapely.box(500_000, 4_599_970, 500_030, 4_600_000))
    (tmp_path / "field.geojson").write_text(json.dumps(transform_geom("EPSG:32645", "EPSG:4326", field)))
    scene_with_meadow = copy_scene(scene)
    scene_with_meadow.values[:, :, 502:] = np.array([0.08, 0.02, 0.4, 0.8])[:, None, None]
    expected, actual = (
        compute_crop_mask(BoundedScene(variant, tmp_path / "field.geojson")) for variant in (scene, scene_with_meadow)
    )
    assert 0.2 < expected[:, :500].mean() < 0.4
    np.testing.assert_array_equal(actual, expected)


def test_excluded_area_is_reported_unless_keep_option_is_given(tmp_path):
    write_orchard(tmp_path / "orchard.tif", Grass())
    crop_summary = run_cli_json("map", tmp_path / "orchard.tif", out=tmp_path / "crop.tif")
    full_summary = run_cli_json("map", tmp_path / "orchard.tif", weeds="keep", out=tmp_path / "all.tif")
    (note,) = (note for note in MapFile.open(tmp_path / "crop.tif").summary.notes if "--weeds keep" in note)
    assert float(note.split()[0]) == pytest.approx(
        (full_summary["pixels"] - crop_summary["pixels"]) * 0.06**2, rel=0.05
    )
    assert not any("weeds" in note for note in full_summary["notes"])


def test_plots_keep_option_includes_grass(tmp_path):
    write_orchard(tmp_path / "orchard.tif", Grass())
    options = {"blocks": True, "out": tmp_path / "blocks.geojson", "overwrite": True}
    assert "weeds or grass" in invoke_cli(["plots", tmp_path / "orchard.tif"], options).output
    result = invoke_cli(["plots", tmp_path / "orchard.tif"], options | {"weeds": "keep"})
    assert result.exit_code == 0
    assert "weeds or grass" not in result.output


@pytest.mark.parametrize("option", ["weeds", "cloud_shadow"])
def test_plots_rejects_mask_option_for_map_input(option, tmp_path):
    scene = simulate_orchard(3, 3).scene
    write_raster(tmp_path / "orchard.tif", scene.values, [f"{band.wavelength:g} nm" for band in scene.bands])
    run_cli("map", tmp_path / "orchard.tif", out=tmp_path / "map.tif")
    result = invoke_cli(
        ["plots", tmp_path / "map.tif"], {"trees": True, "out": tmp_path / "trees.geojson", option: "keep"}
    )
    assert result.exit_code != 0
    assert f"--{option.replace('_', '-')} keep needs an image" in result.output


def test_cached_overview_reads_scene_once(monkeypatch):
    monkeypatch.setattr(overview, "MAX_SMALL_CELL_COUNT", 0)
    scene = simulate_orchard(ROW_COUNT, 16).scene
    read_part = overview.Overview._read_part
    pixel_counts = []

    def count_pixels(self, part, subdivision):
        pixel_counts.append(part.shape[0] * part.shape[1])
        return read_part(self, part, subdivision)

    monkeypatch.setattr(overview.Overview, "_read_part", count_pixels)
    plan_map(scene, None, MapOptions())
    assert sum(pixel_counts) == np.prod(scene.grid.shape)


@pytest.mark.parametrize("is_striped", [False, True])
@pytest.mark.parametrize("subdivision", [1, 4])
def test_cell_means_are_correct_across_read_boundaries(is_striped, subdivision):
    values = np.random.default_rng(0).random((4, 513, 523), np.float32)
    values[:, 100, 511] = np.nan
    scene = make_scene(values, pixel_size=0.032)
    scene = ArrayScene(values, scene.bands, scene.grid, scene.metadata, stored_in_rows=is_striped)
    scene_overview = overview.Overview(scene, range(4), weeds.CELL_METRES)
    factor = scene_overview.factor
    # Enlarged by `subdivision`, each subcell is a whole number of samples. Those beyond the scene have no data.
    samples = values.repeat(subdivision, axis=1).repeat(subdivision, axis=2)
    means = average_blocks(samples, factor)
    padding = [
        (0, subdivision * cells - size) for cells, size in zip(scene_overview.shape, means.shape[1:], strict=True)
    ]
    expected = np.pad(means, [(0, 0), *padding], constant_values=np.nan)[:, 2 * subdivision :, 7 * subdivision :]
    actual = scene_overview.read_subcells(Window(2, scene_overview.shape[0], 7, scene_overview.shape[1]), subdivision)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_extract_excludes_grass_within_reading_radius(tmp_path):
    orchard = write_orchard(tmp_path / "orchard.tif", Grass())
    readings = [f"{easting},{northing},1.6,{spad}" for easting, northing, spad in orchard.trees[:5]]
    (tmp_path / "readings.csv").write_text("\n".join(["easting,northing,radius,spad", *readings]))
    pixel_counts = {}
    for mode in ("auto", "keep"):
        output_path = tmp_path / f"{mode}.csv"
        run_cli("extract", tmp_path / "orchard.tif", samples=tmp_path / "readings.csv", weeds=mode, out=output_path)
        pixel_counts[mode] = get_float_column(read_rows(output_path), "pixels")
    assert (pixel_counts["auto"] < 0.7 * pixel_counts["keep"]).all()


@requires_shared_data
@pytest.mark.parametrize("name", ["orchard", "vineyard", "four lines", "maize"])
def test_real_flights_have_no_exclusions(name):
    mask = CropMask.from_scene(read_real_scene(name))
    assert mask.weeds is None
    assert mask.shadow is None


@requires_shared_data
@pytest.mark.parametrize(
    ("style", "misalignment_pixels"),
    [("all ground", 0), ("with shadows", 0), ("sunlit alleys", 0), ("resampled pixels", 0), ("with shadows", 0.02)],
)
def test_painted_alleys_have_small_effect_on_real_orchard_means(style, misalignment_pixels):
    scene = read_real_scene("orchard")
    if misalignment_pixels:
        scene = misalign_bands(scene, misalignment_pixels)
    is_crop, _, is_young_block = find_orchard_regions(scene)
    plans = [plan_map(variant, None, MapOptions()) for variant in (scene, paint_orchard_alleys(scene, style))]
    expected, actual = (compute_map_block(plan, Window.from_shape(scene.grid.shape)).planes[ESTIMATE] for plan in plans)
    for is_block, min_mapped_fraction in ((is_young_block, 0.75), (~is_young_block, 0.9)):
        assert np.nanmean(actual[is_block]) == pytest.approx(np.nanmean(expected[is_block & is_crop]), rel=0.02)
        assert np.isfinite(actual[is_block & is_crop]).mean() > min_mapped_fraction
    # The hedges' ends are examined together with the young trees.
    is_hedge_end = is_crop & ~is_young_block & (np.arange(scene.grid.shape[1]) < 960)
    assert np.isfinite(actual[is_hedge_end]).mean() > 0.9
    is_alley = is_young_block & ~dilate_mask(np.isfinite(expected), 3)
    assert np.count_nonzero(np.isfinite(actual[is_alley])) * scene.grid.pixel_size**2 < 20


@requires_shared_data
def test_real_crowns_with_weed_colour_are_not_alley():
    scene = read_real_scene("orchard")
    is_crop, is_weed, is_young_block = find_orchard_regions(scene)
    rows, columns = np.indices(scene.grid.shape)
    is_pale = is_crop & is_young_block & (np.hypot(rows - 800, columns - 400) < 120)
    painted = paint_orchard_alleys(scene, "sunlit alleys")
    ratios = np.median(scene.values[:, is_weed], axis=1) / np.median(scene.values[:, is_pale], axis=1)
    painted.values[:, is_pale] *= ratios[:, None]
    is_alley = CropMask.from_scene(painted).weeds.read_window(Window.from_shape(scene.grid.shape))
    assert is_alley[is_pale].mean() < 0.2


@requires_shared_data
@pytest.mark.parametrize("centre", [(600, 1100), (800, 400)], ids=["hedges", "trees"])
@pytest.mark.parametrize("radius", [200, 400])
def test_painted_yellow_patch_on_real_orchard_is_crop(centre, radius):
    scene = copy_scene(read_real_scene("orchard"))
    rows, columns = np.indices(scene.grid.shape)
    is_painted = find_orchard_regions(scene)[0] & (np.hypot(rows - centre[0], columns - centre[1]) < radius)
    scene.values[:, is_painted] = compute_leaf_reflectance(
        np.array([band.centre for band in scene.bands]), np.array([15.0])
    )
    assert compute_crop_mask(scene)[is_painted].mean() > 0.98
