"""Tests that a cloud's shadow is mapped as no data, and not as bare ground or as a ring of false values."""

import cv2
import numpy as np
import pytest

from edge_runtime.core.windows import Window
from edge_runtime.features import overview
from edge_runtime.features.crop_mask import CropMask
from edge_runtime.mapping.mapper import compute_map_block
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.mapping.planes import COVER, ESTIMATE
from edge_runtime.mapping.preview import SHADOW_COLOUR
from tests.support.builders import make_scene, write_raster
from tests.support.commands import requires_shared_data, run_cli_json
from tests.support.painting import paint_cloud_shadow, read_real_scene
from tests.support.plantings import PIXEL_METRES, get_coordinates, render_field
from trainer.simulation.orchard import Grass, simulate_orchard

pytestmark = pytest.mark.slow

ALONG, ACROSS = get_coordinates()
IS_PATCH = np.hypot(ALONG - 20, ACROSS - 20) < 10


def compute_map_planes(scene):
    plan = plan_map(scene, None, MapOptions())
    return compute_map_block(plan, Window.from_shape(plan.grid.shape)).planes


def assert_shadow_is_marked(scene, **shadow):
    shaded_scene, depth = paint_cloud_shadow(scene, **shadow)
    expected = compute_map_planes(scene)
    actual = compute_map_planes(shaded_scene)
    assert np.isnan(actual[COVER][depth > 0.1]).all()
    is_mapped = (expected[COVER] == 1) & np.isfinite(actual[COVER])
    assert is_mapped[(expected[COVER] == 1) & (depth < 1e-4)].mean() > 0.85
    assert actual[COVER][is_mapped].mean() > 0.95
    is_ring = is_mapped & (depth >= np.quantile(depth[is_mapped], 0.9))
    assert abs(np.nanmean((actual - expected)[ESTIMATE][is_ring])) < 0.01


@pytest.mark.parametrize("grass", [None, Grass()], ids=["soil", "grass"])
def test_shadow_is_masked_on_simulated_orchard(grass):
    assert_shadow_is_marked(simulate_orchard(14, 14, grass=grass).scene, radius_metres=10)


@pytest.mark.parametrize("max_cached_cell_count", [0, overview.MAX_CACHED_CELL_COUNT], ids=["probed", "cached"])
@pytest.mark.parametrize("is_level_known", [True, False])
def test_shadow_is_masked_on_simulated_closed_crop(max_cached_cell_count, is_level_known, monkeypatch):
    monkeypatch.setattr(overview, "MAX_CACHED_CELL_COUNT", max_cached_cell_count)
    scene = make_scene(render_field(40).values, pixel_size=PIXEL_METRES, level_known=is_level_known)
    assert_shadow_is_marked(scene, centre_fractions=(0.2, 0.3), radius_metres=12)


@requires_shared_data
@pytest.mark.parametrize(
    ("centre_fractions", "radius_metres", "edge_metres"),
    [((0.6, 0.45), 14, 2), ((0.9, 0.3), 35, 5), ((-1.67, 0.5), 200, 2)],
    ids=["on vines", "on a corner", "on all of the road and the rows' ends"],
)
def test_painted_shadow_is_masked_on_real_vineyard(centre_fractions, radius_metres, edge_metres):
    scene = read_real_scene("vineyard")
    assert_shadow_is_marked(
        scene, centre_fractions=centre_fractions, radius_metres=radius_metres, edge_metres=edge_metres
    )


@pytest.mark.parametrize(
    "field",
    [
        {"spad": np.where(IS_PATCH, 55, 25), "brightness": np.where(IS_PATCH, 0.7, 1.5)},
        {"spad": 40, "cover": np.where(IS_PATCH, 0.5, 1)},
        {"spad": 40, "cover": np.where(IS_PATCH, 0, 1), "brightness": 1.4},
        {"spad": np.where(IS_PATCH, 12, 50)},
        {"spad": 40, "cover": np.where(IS_PATCH, 0.4, 1) * (ACROSS % 3 < 1.5)},
    ],
    ids=["dark crop", "thin", "dead", "yellow", "thin rows"],
)
def test_sunlit_patch_is_not_shadow(field):
    assert CropMask.from_scene(render_field(**field)).shadow is None


def test_shadow_is_reported_unless_keep_option_is_given(tmp_path):
    scene, _ = paint_cloud_shadow(simulate_orchard(12, 12).scene, radius_metres=9)
    write_raster(tmp_path / "shaded.tif", scene.values, [f"{band.wavelength:g} nm" for band in scene.bands])
    masked_summary = run_cli_json("map", tmp_path / "shaded.tif", out=tmp_path / "marked.tif")
    unmasked_summary = run_cli_json("map", tmp_path / "shaded.tif", cloud_shadow="keep", out=tmp_path / "kept.tif")
    assert masked_summary["verdict"] == "caution"
    assert any("cloud's shadow" in note for note in masked_summary["notes"])
    assert not any("cloud" in note for note in unmasked_summary["notes"])
    assert unmasked_summary["cover"] < 0.9 * masked_summary["cover"]
    assert (cv2.imread(str(tmp_path / "marked.png")) == SHADOW_COLOUR).all(axis=2).mean() > 0.1
    assert (cv2.imread(str(tmp_path / "kept.png")) == SHADOW_COLOUR).all(axis=2).mean() < 0.001
