"""Surveys of a simulated orchard in which each tree's SPAD is given."""

import numpy as np
from affine import Affine

from tests.support.builders import MAVIC_BANDS, write_raster, write_rows
from tests.support.commands import run_cli
from tests.support.fields import MAVIC_BAND_NAMES, NORTH, WEST
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

TREE_SPACING_METRES = 4.0
_SPACING_PIXELS = 16
_CROWN_RADIUS_PIXELS = (4.8, 6.4)
_PIXEL_SIZE_METRES = TREE_SPACING_METRES / _SPACING_PIXELS


def get_tree_name(row, column):
    """Return the id of the tree at the zero-based (`row`, `column`)."""
    return f"R{row + 1}-{column + 1}"


def write_orchard_map(directory, name, spad, date, model=None):
    """Write the map of an orchard whose trees have `spad` (row, column), in which NaN is a missing tree."""
    wavelengths = np.array([band.centre for band in MAVIC_BANDS])
    rows, columns = np.indices(np.multiply(spad.shape, _SPACING_PIXELS))
    trees = rows // _SPACING_PIXELS, columns // _SPACING_PIXELS
    radii = np.random.default_rng(0).uniform(*_CROWN_RADIUS_PIXELS, spad.shape) * np.isfinite(spad)
    offsets = np.array([rows, columns]) % _SPACING_PIXELS - (_SPACING_PIXELS - 1) / 2
    leaves = compute_leaf_reflectance(wavelengths, np.nan_to_num(spad, nan=40)).astype(np.float32)
    soil = compute_soil_reflectance(wavelengths).astype(np.float32)[:, None, None]
    values = np.where(np.hypot(*offsets) < radii[trees], leaves[:, *trees], soil)
    rng = np.random.default_rng(list(date.encode()))
    values *= rng.normal(1, 0.05, rows.shape).astype(np.float32)
    values *= rng.normal(1, 0.01, values.shape).astype(np.float32)
    transform = Affine(_PIXEL_SIZE_METRES, 0, WEST, 0, -_PIXEL_SIZE_METRES, NORTH)
    image = write_raster(directory / f"{name}-bands.tif", values, MAVIC_BAND_NAMES, transform=transform)
    options = {"model": model} if model else {}
    run_cli("map", image, light="panel", camera="mavic3m", date=date, out=directory / f"{name}.tif", **options)
    return directory / f"{name}.tif"


def write_orchard_trees(path, shape, names=None):
    """Write a circle around each tree of an orchard of `shape`. `names` replaces the ids of some (row, column)."""
    rows = [
        [
            (names or {}).get((row, column), get_tree_name(row, column)),
            WEST + (column + 0.5) * TREE_SPACING_METRES,
            NORTH - (row + 0.5) * TREE_SPACING_METRES,
            0.45 * TREE_SPACING_METRES,
        ]
        for row, column in np.ndindex(shape)
    ]
    return write_rows(path, ["tree", "x", "y", "radius"], rows)
