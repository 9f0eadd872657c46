"""Paints a cloud's shadow or weeds on a scene, and reads the real flights that they are painted on."""

from functools import lru_cache

import cv2
import numpy as np

from edge_runtime.core.scene import ArrayScene, Scene
from edge_runtime.features.mask import PlantMask
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import read_scene
from tests.support.commands import SHARED_DATA_DIRECTORY

_REAL_FLIGHTS = {
    "orchard": ("rededge3-orchard", {"panel_reflectance": "blue=0.67,green=0.69,red=0.68,nir=0.61,rededge=0.67"}),
    "vineyard": ("rededge3-vineyard", {"panel_reflectance": "0.5"}),
    "four lines": ("rededge-p-four-lines", {}),
    "maize": ("rededge-p-maize", {}),
}
# The weeds among the real orchard's young trees, as rows and columns of its mosaic.
_WEED_SLICES = (slice(500, 670), slice(450, 620))


def copy_scene(scene: Scene, values: np.ndarray | None = None) -> ArrayScene:
    """Return `scene` in memory, with `values` of shape (band, row, column) as its pixels if they are given."""
    return ArrayScene(read_scene(scene) if values is None else values, scene.bands, scene.grid, scene.metadata)


@lru_cache(maxsize=1)
def read_real_scene(name: str) -> ArrayScene:
    """Return a real flight in memory. It is shared between tests, so copy it before changing it."""
    directory_name, options = _REAL_FLIGHTS[name]
    scenes = open_scenes([SHARED_DATA_DIRECTORY / "drone" / directory_name], InputOptions(**options))
    return copy_scene(scenes[0])


def paint_cloud_shadow(scene, centre_fractions=(0.5, 0.5), radius_metres=14.0, edge_metres=2.0):
    """Return the scene with 36 % of the light in blue and 21 % in NIR, and each pixel's depth of shadow from 0 to 1."""
    rows, columns = np.indices(scene.grid.shape) - np.multiply(centre_fractions, scene.grid.shape)[:, None, None]
    distances = np.hypot(rows, columns) * scene.grid.pixel_size
    depth = (1 - np.tanh((distances - radius_metres) / edge_metres)) / 2
    transmittance = np.interp([band.centre for band in scene.bands], [475, 560, 668, 840], [0.36, 0.3, 0.25, 0.21])
    return copy_scene(scene, read_scene(scene) * (1 - depth * (1 - transmittance[:, None, None]))), depth


def find_orchard_regions(scene):
    """Return the real orchard's (crop, weeds, young block) pixels. Weeds are the plants under 0.65 m wide."""
    mask = PlantMask.from_scene(scene)
    is_plant = mask.compute_plant_mask(*read_scene(scene)[list(mask.bands)])
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (13, 13))
    cores = cv2.morphologyEx(is_plant.view(np.uint8), cv2.MORPH_OPEN, disc)
    is_crop = is_plant & (cv2.dilate(cores, np.ones((9, 9), np.uint8)) > 0)
    is_weed = np.zeros_like(is_plant)
    is_weed[_WEED_SLICES] = (is_plant & ~is_crop)[_WEED_SLICES]
    rows, columns = np.indices(is_plant.shape)
    return is_crop, is_weed, columns < 640 + 0.27 * (rows - 250)


def paint_orchard_alleys(scene, style):
    """Return the real orchard with its own weeds' spectrum on the ground, in one of four styles."""
    values = read_scene(scene)
    rng = np.random.default_rng(0)
    _, is_weed, is_young_block = find_orchard_regions(scene)
    mask = PlantMask.from_scene(scene)
    is_ground = np.isfinite(values).all(axis=0) & ~mask.compute_plant_mask(*values[list(mask.bands)])
    weed_pixels = values[:, is_weed]
    spectrum = np.median(weed_pixels, axis=1)[:, None, None]
    nir = values[mask.bands[2]]
    if style == "all ground":
        painted_values = spectrum * rng.normal(1, 0.03, values.shape)
    elif style == "with shadows":
        painted_values = spectrum * nir / np.median(nir[is_ground & is_young_block])
    elif style == "sunlit alleys":
        is_ground &= is_young_block & (nir > 0.2)
        painted_values = spectrum * rng.normal(1, 0.08, nir.shape)
    else:
        assert style == "resampled pixels"
        is_ground &= is_young_block
        painted_values = weed_pixels[:, rng.integers(weed_pixels.shape[1], size=nir.shape)]
    return copy_scene(scene, np.where(is_ground, painted_values, values))
