"""Text, the colour map and the decorations of preview images."""

import cv2
import numpy as np
import pytest
from affine import Affine
from rasterio.crs import CRS
from skimage.color import rgb2lab

from edge_runtime.core.scene import Grid
from edge_runtime.render import decorations
from edge_runtime.render.drawing import DEFAULT_COLOURMAP, draw_text
from tests.support.builders import UTM_PROFILE


def test_draw_text_renders_distinct_glyphs_across_scripts():
    letters = "?éeŁLµu²Жжλ밀콩小麦こ"
    rendered_glyphs = set()
    for letter in letters:
        image = np.full((30, 30, 3), 255, np.uint8)
        draw_text(image, letter, 4, 20)
        assert image.min() < 200, letter
        rendered_glyphs.add(image.tobytes())
    assert len(rendered_glyphs) == len(letters)


# Machado, Oliveira and Fernandes 2009, on linear RGB.
VISION_MATRICES = {
    "normal": np.eye(3),
    "protanopia": [[0.152286, 1.052583, -0.204868], [0.114503, 0.786281, 0.099216], [-0.003882, -0.048116, 1.051998]],
    "deuteranopia": [[0.367322, 0.860646, -0.227968], [0.280085, 0.672501, 0.047413], [-0.01182, 0.04294, 0.968881]],
}


@pytest.mark.parametrize("vision", VISION_MATRICES)
def test_colormap_is_monotonic_and_perceptually_uniform(vision):
    linear_rgb = (DEFAULT_COLOURMAP[::17, ::-1] / 255) ** 2.2
    perceived_rgb = (linear_rgb @ np.transpose(VISION_MATRICES[vision])).clip(0, 1) ** (1 / 2.2)
    steps = np.diff(rgb2lab(perceived_rgb), axis=0)
    lengths = np.linalg.norm(steps, axis=1)
    assert (steps[:, 0] < 0).all()
    assert lengths.max() / lengths.min() < (1.3 if vision == "normal" else 2)


@pytest.mark.parametrize("rotation_degrees", [0, 90])
def test_scale_bar_and_north_arrow_match_grid(rotation_degrees, monkeypatch):
    texts = []
    arrows = []
    monkeypatch.setattr(decorations, "draw_text", lambda _, text, *__: texts.append(text))
    monkeypatch.setattr(
        cv2, "arrowedLine", lambda _, tail, tip, *__, **___: arrows.append(np.sign(tip - tail).tolist())
    )
    grid = Grid(
        (1000, 1000),
        CRS.from_string(UTM_PROFILE["crs"]),
        UTM_PROFILE["transform"] @ Affine.rotation(rotation_degrees),
        0.06,
    )
    decorated_image = decorations.add_scale_bar_and_north_arrow(np.full((500, 500, 3), 255, np.uint8), grid)
    assert np.ptp(np.flatnonzero((decorated_image < 128).any(axis=(0, 2)))) == pytest.approx(10 / 0.12 + 2, abs=1.5)
    assert texts[2:] == ["10 m", "N"]
    assert texts[0].endswith("41.55166° N, 87.00000° E")
    assert arrows == [[-1, 0] if rotation_degrees else [0, -1]]
