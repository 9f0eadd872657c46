"""A simulated orchard with a yellowing patch, seen from above, and meter readings from some of its trees."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import cv2
import numpy as np
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.scene import ArrayScene, Grid, SceneMetadata
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.sensors.cameras.registry import get_camera_bands
from trainer.simulation.spectra import SPAD_RANGE, compute_leaf_reflectance, compute_soil_reflectance

PIXEL_SIZE_METRES = 0.06
METER_ERROR_SD = 1.5  # SPAD
_TREE_SPACING_PIXELS = 56
_SAMPLE_RADIUS_METRES = 0.7
_SHADOW_OFFSET_PIXELS = 5


@dataclass(frozen=True)
class Orchard:
    """A simulated orchard and its ground truth.

    Attributes
    ----------
    scene : ArrayScene
        The orthomosaic.
    true_spad : ndarray of shape (row, column)
        The SPAD of each crown pixel, and NaN elsewhere.
    trees : ndarray of shape (tree, 3)
        The easting, northing and noisy meter reading of each tree.
    tree_spad : ndarray of shape (tree,)
        The true SPAD of each tree, and NaN for one that was removed.
    """

    scene: ArrayScene
    true_spad: np.ndarray
    trees: np.ndarray
    tree_spad: np.ndarray

    def write_readings(self, path: Path, tree_step: int = 1, *, includes_readings: bool = True) -> None:
        """Write every `tree_step`-th tree to the CSV file `path`, with its reading only if `includes_readings`."""
        rows = [
            [f"T{number:03}", round(easting, 2), round(northing, 2), _SAMPLE_RADIUS_METRES, round(spad, 1)]
            for number, (easting, northing, spad) in enumerate(self.trees.tolist(), 1)
        ]
        header = ["tree", "easting", "northing", "radius"]
        if includes_readings:
            header.append("spad")
        write_csv(path, header, [row[: len(header)] for row in rows[::tree_step]])


@dataclass(frozen=True)
class Grass:
    """Simulated ground cover between the trees.

    Parameters
    ----------
    spad : float
        Of its leaves.
    cover : float
        The mean fraction of the soil that it hides, from 0 to 1.
    cover_sd : float
        The SD of that fraction between patches about 2 m wide.
    brightness : float
        Its reflectance over that of a crown of the same SPAD.
    roughness : float
        The SD of its log brightness between tufts. A crown's is 0.05 to 0.14.
    bare_strip_metres : float
        The width of a strip without grass along each row of trees.
    """

    spad: float = 30.0
    cover: float = 1.0
    cover_sd: float = 0.1
    brightness: float = 0.9
    roughness: float = 0.03
    bare_strip_metres: float = 0.0

    def mix_with_soil(self, wavelengths: np.ndarray, soil: np.ndarray, seed: int) -> np.ndarray:
        """Return the sunlit (band, row, column) reflectance of `soil` under this grass."""
        rng = np.random.default_rng([seed, 1])
        shape = soil.shape[1:]
        cover = np.clip(self.cover + self.cover_sd * _generate_noise(rng, shape, 12), 0, 1)
        row_distances = (
            np.abs(np.arange(shape[0]) % _TREE_SPACING_PIXELS + 0.5 - _TREE_SPACING_PIXELS / 2) * PIXEL_SIZE_METRES
        )
        cover[row_distances < self.bare_strip_metres / 2] = 0
        leaves = compute_leaf_reflectance(wavelengths, self.spad + 1.5 * _generate_noise(rng, shape, 12))
        leaves *= self.brightness * np.exp(self.roughness * _generate_noise(rng, shape, 0.8))
        return np.asarray(soil + cover * (leaves - soil))


@dataclass(frozen=True)
class LaterDate:
    """How a simulated orchard differs on a later date, on which the sun and all fine texture differ too.

    Parameters
    ----------
    spad_changes : ndarray of shape (tree,)
        Added to each tree's SPAD. NaN removes the tree.
    growth_metres : float
        Added to the radius of every crown.
    """

    spad_changes: np.ndarray
    growth_metres: float = 0.05


def _generate_noise(rng: np.random.Generator, shape: tuple[int, ...], blur_pixels: float) -> np.ndarray:
    """Return Gaussian noise with an SD of 1, blurred by `blur_pixels` pixels."""
    noise = cv2.GaussianBlur(rng.standard_normal(shape, np.float32), (0, 0), blur_pixels)
    return np.asarray(noise / noise.std())


def simulate_orchard(
    row_count: int = 12,
    column_count: int = 18,
    camera: str = "mavic3m",
    seed: int = 0,
    grass: Grass | None = None,
    later_date: LaterDate | None = None,
) -> Orchard:
    """Simulate the orthomosaic of an orchard with a patch of low SPAD.

    Parameters
    ----------
    row_count, column_count : int
        The number of trees along each axis.
    camera : str
        The camera whose bands are simulated.
    seed : int
        For one seed, the trees are identical with and without `grass`.
    grass : Grass, optional
        The ground cover. The default is bare soil.
    later_date : LaterDate, optional
        Simulate the same trees, for one `seed`, on a later date.

    Returns
    -------
    Orchard
    """
    rng = np.random.default_rng(seed)
    bands = get_camera_bands(camera)
    shape = row_count * _TREE_SPACING_PIXELS, column_count * _TREE_SPACING_PIXELS

    def draw_noise(blur_pixels: float) -> np.ndarray:
        return _generate_noise(rng, shape, blur_pixels)

    def expand_to_pixels(tree_values: np.ndarray) -> np.ndarray:
        """Return an image in which each pixel has the value of the tree whose square contains it."""
        return np.kron(tree_values, np.ones((_TREE_SPACING_PIXELS, _TREE_SPACING_PIXELS)))

    tree_rows, tree_columns = np.mgrid[:row_count, :column_count] + 0.5
    patch = np.exp(-(((tree_rows / row_count - 0.6) / 0.3) ** 2 + ((tree_columns / column_count - 0.68) / 0.22) ** 2))
    tree_spad = np.clip(50 - 27 * patch - 6 * tree_rows / row_count + rng.normal(0, 3, patch.shape), *SPAD_RANGE)
    centres = _TREE_SPACING_PIXELS * np.array([tree_rows, tree_columns]) + rng.normal(
        0, 1.2, (2, row_count, column_count)
    )
    dy, dx = np.mgrid[: shape[0], : shape[1]] + 0.5 - np.array([expand_to_pixels(centre) for centre in centres])
    radius = expand_to_pixels(rng.uniform(16, 20, patch.shape)) + 1.3 * draw_noise(2)
    shadow_dx = _SHADOW_OFFSET_PIXELS
    if later_date:
        rng = np.random.default_rng([seed, 2])
        tree_spad = np.clip(tree_spad + later_date.spad_changes.reshape(patch.shape), *SPAD_RANGE)
        radius += later_date.growth_metres / PIXEL_SIZE_METRES
        radius[np.isnan(expand_to_pixels(tree_spad))] = 0
        shadow_dx = -_SHADOW_OFFSET_PIXELS
    is_crown = np.hypot(dx, dy) < radius
    is_shadow = np.hypot(dx - shadow_dx, dy - _SHADOW_OFFSET_PIXELS) < radius
    spad = np.clip(expand_to_pixels(np.nan_to_num(tree_spad)) + 1.5 * draw_noise(5), *SPAD_RANGE)

    wavelengths = np.array([band.centre for band in bands])
    # Yellowing crowns are sparser, so their light and shade is coarser: texture carries some of the signal.
    sunlight = expand_to_pixels(rng.normal(1, 0.04, patch.shape)) * np.exp((0.17 - 0.002 * spad) * draw_noise(0.8))
    soil = compute_soil_reflectance(wavelengths)[:, None, None] * (1 + 0.08 * draw_noise(1) + 0.05 * draw_noise(20))
    ground = grass.mix_with_soil(wavelengths, soil, seed) if grass else soil
    values = np.where(
        is_crown, compute_leaf_reflectance(wavelengths, spad) * sunlight, ground * np.where(is_shadow, 0.3, 1)
    )
    values = np.array([cv2.GaussianBlur(band, (0, 0), 0.5) for band in values]) * rng.normal(1, 0.02, values.shape)

    transform = Affine(PIXEL_SIZE_METRES, 0, 500_000, 0, -PIXEL_SIZE_METRES, 4_600_000)
    metadata = SceneMetadata(
        "simulated orchard", "reflectance", "simulated", datetime(2026, 6, 15, 5, tzinfo=UTC), simulated=True
    )
    scene = ArrayScene(values, bands, Grid(shape, CRS.from_epsg(32645), transform, PIXEL_SIZE_METRES), metadata)
    centre_rows, centre_columns = centres
    eastings, northings = transform @ (centre_columns.ravel(), centre_rows.ravel())
    readings = tree_spad.ravel() + rng.normal(0, METER_ERROR_SD, tree_spad.size)
    trees = np.column_stack([eastings, northings, readings])
    return Orchard(scene, np.where(is_crown, spad, np.nan), trees, tree_spad.ravel())
