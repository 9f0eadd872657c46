"""Tests of the correction for the tint of shaded leaves."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, uniform_filter

from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.shade import ShadeCorrection
from edge_runtime.mapping.mapper import compute_map_block
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.support import light
from tests.support.builders import MAVIC_BANDS, make_forest_model, make_identity_model, make_scene, map_scene
from tests.support.commands import requires_shared_data
from trainer.simulation.spectra import compute_leaf_reflectance

WAVELENGTHS = np.array([band.centre for band in MAVIC_BANDS])
SHAPE = (300, 300)


def make_gaussian_field(seed, sigma):
    field = gaussian_filter(np.random.default_rng(seed).normal(size=SHAPE), sigma)
    return field / field.std()


def simulate_canopy(sunlit=1.0, spad=40.0):
    """Return the reflectance of a canopy that is lit by `sunlit` direct light plus the light of other leaves."""
    leaves = compute_leaf_reflectance(WAVELENGTHS, np.broadcast_to(spad, SHAPE))
    noise = np.random.default_rng(0).normal(1, 0.01, leaves.shape)
    return 0.7 * noise * leaves * (sunlit + compute_leaf_reflectance(WAVELENGTHS, np.full((1, 1), 40.0)))


PATCHY_CANOPY = simulate_canopy(spad=np.clip(35 + 10 * make_gaussian_field(2, 6), 12, 60))
SHADED_CANOPY = simulate_canopy(np.clip(1 + 0.3 * make_gaussian_field(1, 3), 0.3, None))


def compute_estimates(values, formula="nir / rededge", close_range=False, **options):
    scene = make_scene(values, pixel_size=0.05, close_range=close_range)
    return map_scene(scene, make_identity_model(formula, pixel_size=0.05), **options)[0]


def test_correction_reduces_shade_variation():
    uncorrected = compute_estimates(SHADED_CANOPY, shade="none")
    corrected = compute_estimates(SHADED_CANOPY)
    assert np.nanstd(corrected) < 0.35 * np.nanstd(uncorrected)


@pytest.mark.parametrize("band", ["green", "rededge"])
def test_correction_preserves_band_mean(band):
    expected = np.nanmean(compute_estimates(SHADED_CANOPY, band, shade="none"))
    assert np.nanmean(compute_estimates(SHADED_CANOPY, band)) == pytest.approx(expected, rel=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [
        simulate_canopy(),
        simulate_canopy() * np.exp(0.2 * make_gaussian_field(1, 3)),
        PATCHY_CANOPY,
        PATCHY_CANOPY * np.exp(0.2 * make_gaussian_field(1, 3)),
    ],
    ids=["even", "brighter and darker", "paler and greener", "both"],
)
def test_unshaded_scene_is_unchanged(values):
    np.testing.assert_array_equal(compute_estimates(values), compute_estimates(values, shade="none"))


@pytest.mark.parametrize("options", [{"close_range": True}, {"formula": "rededge_contrast"}], ids=["leaves", "texture"])
def test_leaf_scans_and_textures_are_not_corrected(options):
    np.testing.assert_array_equal(
        compute_estimates(SHADED_CANOPY, **options), compute_estimates(SHADED_CANOPY, shade="none", **options)
    )


def test_model_trained_without_correction_disables_it():
    actual = map_scene(make_scene(SHADED_CANOPY, pixel_size=0.05), make_identity_model("nir / rededge", shade=False))[0]
    np.testing.assert_array_equal(actual, compute_estimates(SHADED_CANOPY, shade="none"))


@pytest.mark.slow
def test_correction_is_window_independent():
    values = SHADED_CANOPY.copy()
    values[:, 100:130] = 0.2
    values[1, 20:30, 25:28] = np.nan
    scene = make_scene(values, pixel_size=0.05)
    content = make_forest_model("NDRE", "GCI", "nir_contrast", pixel_size=0.05)
    plan = plan_map(scene, Model(deserialise_model(content)), MapOptions())
    expected = map_scene(scene, content)
    assert plan.source.shade_correction
    for window in make_tiles(SHAPE, (47, 61)):
        np.testing.assert_array_equal(compute_map_block(plan, window).planes, expected[:, *window.slices])


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("name", ["vineyard 9", "orchard", "maize"])
def test_real_shade_is_removed_and_pale_plants_are_preserved(name):
    scene = light.open_real_frame(name)
    painted_masks = []
    if name == "orchard":
        painted_masks.append(light.make_isolated_crown_mask(scene))
    painted_masks.append(light.make_patch_mask(scene))
    for painted_mask in painted_masks:
        response = light.measure_patch_response(scene, painted_mask)
        assert response >= 0.9 * light.measure_patch_response(scene, painted_mask, shade="none")
    assert np.abs(light.measure_shade_bias(scene)).max() < 0.15 * response


@pytest.mark.parametrize("core", [Window(0, 90, 0, 70), Window(20, 70, 20, 50), Window(3, 40, 30, 70)])
def test_contrast_matches_box_filters(core):
    rng = np.random.default_rng(0)
    red, nir = rng.integers(1, 4000, (2, 90, 70)).astype(np.float32)
    is_plant = rng.random(red.shape) < 0.6
    correction = ShadeCorrection(weights=(1, 1), radii=(1, 20), slopes=np.zeros(1), offsets=np.ones(1))

    def compute_plant_means(radius):
        sums, counts = (
            uniform_filter(plane.astype(float), 2 * radius + 1, mode="constant")
            for plane in ((red + nir) * is_plant, is_plant)
        )
        return sums[core.slices][is_plant[core.slices]] / counts[core.slices][is_plant[core.slices]]

    local, background = map(compute_plant_means, correction.radii)
    expected = np.clip(2 * (local - background) / (local + background), -1, 0.45)
    actual = correction.compute_contrast(red, nir, is_plant, core)[is_plant[core.slices]]
    np.testing.assert_allclose(actual, expected, atol=1e-5)
