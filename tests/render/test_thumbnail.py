"""True-colour thumbnails and the ground image of a map."""

from unittest.mock import patch

import cv2
import numpy as np
import pytest

from edge_runtime.core.bands import Band, parse_band_list
from edge_runtime.core.scene import ArrayScene
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.mapping.products import make_map
from edge_runtime.render.thumbnail import Thumbnail
from edge_runtime.render.true_colour import select_colour_bands, synthesise_blue
from tests.support.builders import MAVIC_BANDS, make_scene, read_scene
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.uncertain_fields import open_field_scene

RGB_BANDS = parse_band_list(["red", "green", "blue"])


@pytest.mark.parametrize(
    ("bands", "dead_bands", "expected_indices", "description"),
    [
        (RGB_BANDS, (), (2, 1, 0), "true colour"),
        (RGB_BANDS, (2,), (1, 0), "not true colour: blue is estimated"),
        (MAVIC_BANDS, (), (0, 1), "not true colour: blue is estimated"),
        ([Band(wavelength=nm) for nm in range(400, 900, 10)], (), (6, 15, 24), "true colour"),
        (parse_band_list(["nir", "rededge"]), (), (1,), "not true colour: rededge in grey"),
    ],
)
def test_colour_band_selection(bands, dead_bands, expected_indices, description):
    colour_bands = select_colour_bands(make_scene(np.ones((len(bands), 2, 2)), bands, dead_bands=dead_bands))
    assert colour_bands.indices == expected_indices
    assert colour_bands.description.startswith(description)


def test_synthetic_blue_is_plausible():
    foliage, soil, grey, black = synthesise_blue(np.array([0.1, 0.15, 0.3, 0]), np.array([0.05, 0.2, 0.3, -0.01]))
    assert 0.03 < foliage < 0.05
    assert 0.09 < soil < 0.15
    assert grey == pytest.approx(0.3)
    assert black == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("max_size", [2000, 333, 40])
@pytest.mark.parametrize("window_shape", [(128, 100), (3, 700)])
def test_windows_fill_the_thumbnail(max_size, window_shape):
    values = np.full((3, 500, 700), 0.05, np.float32)
    values[0, :, :350] = 0.2
    values[:, 400:] = np.nan
    scene = make_scene(values, RGB_BANDS)
    thumbnail = Thumbnail(scene, max_size)
    for window in make_tiles(scene.grid.shape, window_shape):
        thumbnail.add_window(window, [0, 1, 2], scene.read_window(window, [0, 1, 2]))
    image = thumbnail.render_image()
    rows, columns, _ = image.shape
    assert columns == min(max_size, 700)
    assert (image[int(0.83 * rows) :] == 255).all()
    visible = image[: int(0.77 * rows)]
    assert (visible[..., 0] == visible[0, 0, 1]).all()
    assert (visible[:, : int(0.47 * columns), 2] > 1.5 * visible[0, 0, 0]).all()
    assert (visible[:, int(0.53 * columns) :] == visible[0, 0, 0]).all()


@pytest.mark.parametrize("value", [np.nan, 0, -0.1])
def test_blank_scene_renders(value):
    scene = make_scene(np.full((4, 9, 9), value))
    thumbnail = Thumbnail(scene)
    thumbnail.add_window(Window.from_shape((9, 9)), range(4), read_scene(scene))
    assert thumbnail.render_image()[..., 1].max() == (255 if np.isnan(value) else 0)


@pytest.mark.slow
@pytest.mark.parametrize("gsd", [None, 0.37])
def test_ground_image_adds_no_reads_and_keeps_map_id(tmp_path, gsd):
    scene = open_field_scene(tmp_path, None)
    values = read_scene(scene)
    scene = ArrayScene(np.vstack([values, values[1:2]]), [*scene.bands, Band(name="blue")], scene.grid, scene.metadata)
    plan = plan_map(scene, None, MapOptions(gsd=gsd))
    with patch.object(scene, "read_window", wraps=scene.read_window) as read_window:
        baseline_map = make_map(plan, tmp_path / "plain.tif", 1)
        read_count = read_window.call_count
        map_with_image = make_map(plan, tmp_path / "pictured.tif", 1, has_ground_image=True)
    assert read_window.call_count == 2 * read_count
    assert map_with_image.summary.id == baseline_map.summary.id
    assert not (tmp_path / "plain.ground.png").exists()
    ground = cv2.imread(str(tmp_path / "pictured.ground.png"))[22:622]
    assert ground.shape == (600, 800, 3)
    assert ground[..., 0].max() < 255  # no pixel was left without data


def test_map_and_calibrate_write_same_ground_image(field, tmp_path):
    for command in ("map", "calibrate"):
        output = run_cli(command, field / "orchard.tif", out=tmp_path / f"{command}.tif").stdout
        assert f"{command}.ground.png" in output
    assert (tmp_path / "map.ground.png").read_bytes() == (tmp_path / "calibrate.ground.png").read_bytes()
    (tmp_path / "calibrate.tif").unlink()
    assert "calibrate.ground.png exists" in run_cli_expecting_error(
        "calibrate", field / "orchard.tif", out=tmp_path / "calibrate.tif"
    )
