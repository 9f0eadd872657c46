"""Tests of the plant mask, on simulated spectra and real captures."""

import numpy as np
import pytest

from edge_runtime.core.bands import Band
from edge_runtime.features.mask import PlantMask
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.sensors.options import InputOptions
from tests.support import light
from tests.support.builders import MAVIC_BANDS, make_feature_set, make_scene, read_scene
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data
from tests.support.pale_plants import CHLOROTIC_CANOPIES
from trainer.samples.table import read_sample_table
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

WAVELENGTHS = np.array([band.centre for band in MAVIC_BANDS])


def compute_plant_mask(scene):
    mask = PlantMask.from_scene(scene)
    return mask.compute_plant_mask(*read_scene(scene)[list(mask.bands)])


def make_noisy_image(spectrum, size=80):
    rng = np.random.default_rng(0)
    return (
        np.reshape(spectrum, (-1, 1, 1))
        * rng.normal(1, 0.15, (size, size))
        * rng.normal(1, 0.05, (len(spectrum), size, size))
    )


def test_closed_canopy_is_plant():
    assert compute_plant_mask(make_scene(make_noisy_image(compute_leaf_reflectance(WAVELENGTHS, 45.0)))).mean() > 0.99


def test_bare_soil_is_not_plant():
    assert not compute_plant_mask(make_scene(make_noisy_image(compute_soil_reflectance(WAVELENGTHS)))).any()
    assert (
        compute_plant_mask(make_scene(make_noisy_image([0.09, 0.14, 0.24, 0.33]))).mean() < 0.001
    )  # red soil, with an NDVI of 0.4


def test_crowns_are_separated_from_soil_and_shadow(orchard):
    is_plant = compute_plant_mask(orchard.scene)
    is_crown = np.isfinite(orchard.true_spad)
    assert is_plant[is_crown].mean() > 0.97
    assert is_plant[~is_crown].mean() < 0.01


def test_soil_shaded_by_leaves_is_not_plant():
    values = make_noisy_image(compute_leaf_reflectance(WAVELENGTHS, 45.0))
    values[:, :20] = np.reshape([0.03, 0.03, 0.1, 0.17], (4, 1, 1))  # an NDVI of 0.7
    assert not compute_plant_mask(make_scene(values))[:20].any()


def test_shaded_litter_is_separated_from_red_leaves():
    values = make_noisy_image(compute_leaf_reflectance(WAVELENGTHS, 45.0))
    values[:, :15] = np.reshape([0.04, 0.045, 0.17, 0.3], (4, 1, 1))
    values[:, 15:30] = np.reshape([0.04, 0.045, 0.3, 0.5], (4, 1, 1))
    assert not compute_plant_mask(make_scene(values))[:15].any()
    assert compute_plant_mask(make_scene(values))[15:30].all()


def test_reddish_canopy_is_plant():
    assert compute_plant_mask(make_scene(make_noisy_image([0.04, 0.05, 0.3, 0.5]))).mean() > 0.97


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("name", ["vineyard 9", "orchard", "maize"])
def test_real_shaded_alleys_are_separated_from_sunlit_canopy(name):
    scene = light.open_real_frame(name)
    _, green, red, _, nir = read_scene(scene)
    is_plant = compute_plant_mask(scene)
    level = np.median(nir[is_plant])
    ndvi = (nir - red) / (nir + red)
    assert is_plant[(red > green) & (nir < 0.8 * level) & (ndvi > 0.4)].mean() < 0.02
    assert is_plant[(nir > level) & (ndvi > 0.6)].mean() > 0.96


def build_scene_with_strip(spectrum, ground=None, **metadata):
    """Return green foliage and `ground`, with `spectrum` in the first 15 rows."""
    values = make_noisy_image(compute_leaf_reflectance(WAVELENGTHS, 45.0))
    values[:, 50:] = make_noisy_image(compute_soil_reflectance(WAVELENGTHS) if ground is None else ground)[:, 50:]
    values[:, :15] = make_noisy_image(spectrum)[:, :15]
    return make_scene(values, **metadata)


@pytest.mark.parametrize("spectrum", CHLOROTIC_CANOPIES)
def test_chlorotic_foliage_is_plant(spectrum):
    is_plant = compute_plant_mask(build_scene_with_strip(spectrum))
    assert is_plant[:15].mean() > 0.9
    assert not is_plant[50:].any()


def test_chlorotic_foliage_is_plant_without_visible_ground():
    values = make_noisy_image(compute_leaf_reflectance(WAVELENGTHS, 45.0))
    values[:, :30] = make_noisy_image(CHLOROTIC_CANOPIES[-2])[:, :30]
    assert compute_plant_mask(make_scene(values))[:30].mean() > 0.9


@pytest.mark.parametrize(
    "spectrum",
    [[0.25, 0.32, 0.38, 0.45], [0.3, 0.31, 0.32, 0.33], [0.5, 0.5, 0.5, 0.5], [0.05, 0.045, 0.06, 0.08]],
    ids=["straw", "concrete", "white film", "shaded soil"],
)
def test_pale_ground_is_not_plant(spectrum):
    assert compute_plant_mask(build_scene_with_strip(spectrum))[:15].mean() < 0.005


def test_greenish_soil_in_uncalibrated_scene_is_not_plant():
    soil = [0.3, 0.27, 0.32, 0.38]
    assert compute_plant_mask(build_scene_with_strip(soil, soil, level_known=False))[50:].mean() < 0.01


def test_noise_on_black_stage_is_not_plant():
    noise = np.abs(np.random.default_rng(0).normal(0.005, 0.01, (4, 60, 60)))
    assert not compute_plant_mask(make_scene(noise, close_range=True)).any()


def open_real_capture(directory_name, capture, light_source, panel_capture=None, reflectance=None):
    directory = SHARED_DATA_DIRECTORY / "drone" / directory_name
    options = InputOptions(
        light=light_source,
        panel=(directory / f"{panel_capture}_1.tif",) if panel_capture else (),
        panel_reflectance=reflectance,
    )
    return open_scenes([directory / f"{capture}_*.tif"], options, allow_panel_only=True)[0]


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("light", ["sensor", "panel"])
def test_real_closed_canopy_is_separated_from_red_soil(light):
    panel_capture = "IMG_0005" if light == "panel" else None
    field, ground = (
        open_real_capture("rededge-p-maize", capture, light, panel_capture) for capture in ("IMG_0010", "IMG_0005")
    )
    maize = read_scene(field)[:, 150:450, 1050:1400]
    soil = read_scene(ground)[:, 600:1000, 100:1300]
    assert compute_plant_mask(field)[150:450, 1050:1400].mean() >= 0.95
    assert compute_plant_mask(field)[60:160, 120:360].mean() <= 0.05
    assert compute_plant_mask(make_scene(maize, field.bands)).mean() >= 0.95
    assert compute_plant_mask(make_scene(soil, ground.bands)).mean() <= 0.05


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("camera", ["mavic3m", "rededge"])
def test_angers_leaves_above_6_ug_are_plant(camera):
    table = read_sample_table(SHARED_DATA_DIRECTORY / "tables/angers2003-leaf-chl/tidy.csv")
    bands = CAMERAS[camera]
    leaves = table.measurements.compute_features(make_feature_set(*(band.name for band in bands), bands=bands))
    chlorophyll = table.raw_table.parse_numbers(table.raw_table.require_column("chl_ab"))
    wavelengths = np.array([band.centre for band in bands])
    values = make_noisy_image(compute_soil_reflectance(wavelengths), 2 * len(chlorophyll))
    values[:, 300:] = make_noisy_image(compute_leaf_reflectance(wavelengths, 50.0), values.shape[1])[:, 300:]
    values[:, 5, ::2] = leaves  # isolated pixels, which are the hardest case
    is_plant = compute_plant_mask(make_scene(values, [Band(name=band.name) for band in bands]))
    assert is_plant[5, ::2][chlorophyll > 6].all()


@pytest.mark.slow
@pytest.mark.parametrize("corner", range(100, 2900, 500))
def test_small_trial_in_bare_field_is_sampled(corner):
    values = np.array([0.13, 0.19, 0.22, 0.25], np.float32)[:, None, None] * np.ones((3000, 3000), np.float32)
    values[:, corner : corner + 100, corner : corner + 100] = np.array([0.1, 0.03, 0.3, 0.6])[:, None, None]
    assert PlantMask.from_scene(make_scene(values)).nir_level == pytest.approx(0.6)
