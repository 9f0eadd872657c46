"""The computation of map blocks: windowing, support, flags, textures and stride."""

import numpy as np
import pytest
from scipy.ndimage import uniform_filter

from edge_runtime.core.errors import InputError
from edge_runtime.core.resampling import ResampledScene
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.support import Support
from edge_runtime.features.window_means import fill_window_means
from edge_runtime.mapping.mapper import compute_map_block
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import MapPlan, plan_map
from edge_runtime.mapping.planes import FLAGS
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.support.builders import make_forest_model, make_identity_model, make_scene, map_scene, read_scene
from tests.support.commands import run_cli

pytestmark = pytest.mark.slow

RAW_PIXELS = Support.from_text("0")
TEXTURE_FEATURES = ("NDVI", "log(CIRE)", "nir_contrast", "red_entropy / green_mean")


@pytest.mark.parametrize(
    ("card", "settings"),
    [
        ({}, {}),
        ({}, {"support": RAW_PIXELS, "mask": "none"}),
        ({"pixel_size": 0.1}, {"support": Support.from_text("1.3m")}),
        ({}, {"gsd": 0.25}),
    ],
)
@pytest.mark.parametrize("close_range", [False, True])
def test_windowed_map_equals_whole_map(orchard, card, settings, close_range):
    values = orchard.scene.values[:, :150, :170].copy()
    values[1, 20:30, 25:28] = np.nan
    scene = make_scene(values, pixel_size=0.06, close_range=close_range and "gsd" not in settings)
    plan = plan_map(
        scene,
        Model(deserialise_model(make_forest_model(*TEXTURE_FEATURES, **({"pixel_size": 0.06} | card)))),
        MapOptions(**settings),
    )
    expected = compute_map_block(plan, Window.from_shape(plan.grid.shape)).planes
    actual = np.zeros_like(expected)
    for window in make_tiles(plan.grid.shape, (23, 17)):
        actual[:, window.slices[0], window.slices[1]] = compute_map_block(plan, window).planes
    assert np.isfinite(expected[0]).mean() > 0.2
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("radius", [0, 1, 2, 3, 6, 11, 25])
def test_window_means_use_pixels_of_same_leaf(radius):
    rng = np.random.default_rng(0)
    channels = rng.random((2, 30, 40), np.float32)
    leaves = rng.integers(3, size=(30, 40))
    leaves[10:20] = 0
    expected = np.zeros(channels.shape)
    window_size = 2 * radius + 1
    for leaf in (1, 2):
        sums = uniform_filter(channels * (leaves == leaf), (1, window_size, window_size), float, mode="constant")
        counts = uniform_filter(1.0 * (leaves == leaf), window_size, mode="constant")
        np.divide(sums, counts, expected, where=leaves == leaf)
    actual = np.empty((len(channels), np.count_nonzero(leaves)), np.float32)
    fill_window_means(
        np.where(leaves, channels, np.float32("nan")),
        leaves > 0,
        leaves,
        Window(0, 30, 0, 40),
        radius,
        actual,
        np.arange(len(actual)),
        leaves > 0,
    )
    np.testing.assert_allclose(actual, expected[:, leaves > 0], rtol=1e-6)


def test_index_is_computed_from_mean_reflectance():
    values = np.full((4, 3, 3), 0.5)
    values[1] = np.arange(1, 10).reshape(3, 3) / 100
    actual = map_scene(
        make_scene(values), make_identity_model("nir / red"), mask="none", support=Support.from_text("3px")
    )
    assert actual[0, 1, 1] == pytest.approx(0.5 / 0.05)


@pytest.mark.parametrize(
    ("card", "support_option", "pixel_size", "window_size"),
    [
        ("0.9m", None, 0.1, 9),
        ("0.9m", "30cm", 0.1, 3),
        ("7px", None, 0.1, 7),
        (None, None, 0.02, 13),
        (None, None, None, 5),
        ("1m", "0", 0.1, 1),
    ],
)
def test_support_precedence_is_option_card_default(card, support_option, pixel_size, window_size):
    model = Model(deserialise_model(make_identity_model("NDVI", support=card and Support.from_text(card))))
    scene = make_scene(np.full((4, 9, 9), 0.3), pixel_size=pixel_size)
    assert (
        2 * plan_map(scene, model, MapOptions(support=support_option and Support.from_text(support_option))).radius + 1
        == window_size
    )


def test_no_data_and_zero_over_zero_give_no_estimate():
    values = np.full((4, 1, 3), 0.2)
    values[:, 0, 0] = 0
    values[3, 0, 1] = np.nan
    actual = map_scene(make_scene(values), make_identity_model("NDVI"), mask="none", support=RAW_PIXELS)
    np.testing.assert_allclose(
        actual[:, 0], [[np.nan, np.nan, 0], [np.nan, np.nan, 3.25], [np.nan, np.nan, 0], [0, np.nan, 1]], atol=1e-6
    )


def test_pixels_outside_training_range_are_flagged():
    values = np.tile([0.1, 0.3, 0.6], (4, 1, 1))
    planes = map_scene(
        make_scene(values), make_identity_model("nir", low=0.2, high=0.5), mask="none", support=RAW_PIXELS
    )
    assert planes[FLAGS].tolist() == [[1, 0, 1]]


def test_texture_is_computed_at_model_pixel_size(orchard):
    coarse_values = orchard.scene.values[:, :60, :60]
    model = make_identity_model("nir_contrast", pixel_size=0.06)
    actual = map_scene(make_scene(np.kron(coarse_values, np.ones((2, 2))), pixel_size=0.03), model)
    np.testing.assert_allclose(actual, map_scene(make_scene(coarse_values, pixel_size=0.06), model), rtol=1e-5)


@pytest.mark.parametrize(("pixel_size", "message"), [(0.1, "too coarse"), (None, "--gsd")])
def test_texture_model_rejects_coarse_or_unknown_pixel_size(orchard, pixel_size, message):
    scene = make_scene(orchard.scene.values[:, :60, :60], pixel_size=pixel_size)
    model = make_identity_model("nir_contrast", pixel_size=0.06)
    with pytest.raises(InputError, match=message):
        map_scene(scene, model)


def test_fractional_downsampling_is_area_weighted():
    values = np.random.default_rng(0).random((4, 10, 15))
    expected = np.kron(values, np.ones((2, 2))).reshape(4, 4, 5, 6, 5).mean(axis=(2, 4))
    np.testing.assert_allclose(read_scene(ResampledScene(make_scene(values), 2.5)), expected, rtol=1e-6)


def compute_rms(values):
    return np.sqrt(np.nanmean(values**2))


@pytest.fixture(scope="module")
def forest_model(field, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("forest")
    run_cli("study", field / "samples.csv", target="spad", learner="rf", out=output_directory)
    return Model.load(output_directory / "model.onnx")


@pytest.fixture(scope="module", params=["13px", "21px"])
def strided_map(orchard, forest_model, request):
    """The plan and the planes of the orchard's map, at a support that is wide enough for a stride."""
    plan = plan_map(orchard.scene, forest_model, MapOptions(support=request.param))
    return plan, compute_map_block(plan, Window.from_shape(plan.grid.shape)).planes


def test_strided_prediction_is_window_independent(strided_map):
    plan, planes = strided_map
    window = Window(67, 200, 73, 311)
    np.testing.assert_array_equal(compute_map_block(plan, window).planes, planes[:, *window.slices])


def test_strided_prediction_reuses_nearby_exact_prediction(orchard, forest_model, strided_map, monkeypatch):
    plan, actual = strided_map
    assert plan.stride == 3
    monkeypatch.setattr(MapPlan, "stride", 1)
    exact = compute_map_block(plan, Window.from_shape(plan.grid.shape)).planes[0]
    np.testing.assert_array_equal(np.isnan(actual[0]), np.isnan(exact))
    offsets = range(-2, 3)
    nearby = np.array(
        [np.roll(exact, (row_offset, column_offset), (0, 1)) for row_offset in offsets for column_offset in offsets]
    )
    assert ((nearby == actual[0]).any(axis=0) | np.isnan(exact)).all()
    stride_rms = compute_rms(actual[0] - exact)
    error = compute_rms(actual[0] - orchard.true_spad)
    exact_error = compute_rms(exact - orchard.true_spad)
    assert stride_rms < 0.25 * forest_model.card.estimate.rmse
    assert error < 1.005 * exact_error
    assert abs(np.nanmean(actual[0] - exact)) < 0.02
