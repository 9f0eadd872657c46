"""Simulated fields with known SPAD, for tests of the commands that read a map."""

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.warp import transform

from tests.support.builders import MAVIC_BANDS, UTM_PROFILE, write_raster
from tests.support.commands import run_cli
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

PIXEL_SIZE_METRES = 0.1
FIELD_WIDTH_METRES = 80
FIELD_HEIGHT_METRES = 60
WEST, NORTH = UTM_PROFILE["transform"] @ (0, 0)
DEFICIT_PATCH = (20, 15, 9)  # metres east and south of the north-west corner, and the radius
_FIELD_SHAPE = (int(FIELD_HEIGHT_METRES / PIXEL_SIZE_METRES), int(FIELD_WIDTH_METRES / PIXEL_SIZE_METRES))
MAVIC_BAND_NAMES = [band.name for band in MAVIC_BANDS]


def convert_to_degrees(east_metres, south_metres):
    """Return (longitude, latitude) of each offset from the field's north-west corner."""
    x = WEST + np.ravel(east_metres)
    y = NORTH - np.ravel(south_metres)
    return np.array(transform(UTM_PROFILE["crs"], "EPSG:4326", x, y)).T.squeeze()


def convert_to_metres(longitudes, latitudes):
    """Return each point's metres (east, south) of the field's north-west corner."""
    x, y = transform("EPSG:4326", UTM_PROFILE["crs"], np.ravel(longitudes), np.ravel(latitudes))
    return np.column_stack([np.array(x) - WEST, NORTH - np.array(y)])


def make_utm_box(left, top, right, bottom):
    """Return a rectangle in UTM, from edges in metres east and south of the field's north-west corner."""
    return shapely.box(WEST + left, NORTH - bottom, WEST + right, NORTH - top)


def make_smooth_noise(seed, blur_sigma, shape=_FIELD_SHAPE):
    """Return Gaussian noise with an SD of 1, blurred by `blur_sigma` pixels."""
    noise = cv2.GaussianBlur(np.random.default_rng(seed).standard_normal(shape, np.float32), (0, 0), blur_sigma)
    return noise / noise.std()


def _write_field_raster(path, values, gps_error):
    east_error, north_error = gps_error
    geotransform = Affine(PIXEL_SIZE_METRES, 0, WEST + east_error, 0, -PIXEL_SIZE_METRES, NORTH + north_error)
    return write_raster(path, values.astype(np.float32), MAVIC_BAND_NAMES, transform=geotransform)


def write_row_crop(path, spad=45.0, deficit=0, day=0, gps_error=(0, 0), nodata_bounds=None):
    """Write a reflectance mosaic of a row crop whose SPAD is lower by `deficit` in DEFICIT_PATCH, and return `path`.

    Plants differ by 2 SPAD. `day` seeds the illumination, the noise and a gain error of 1 % in each band.
    """
    south, east = (np.indices(_FIELD_SHAPE) + 0.5) * PIXEL_SIZE_METRES
    patch_east, patch_south, patch_radius = DEFICIT_PATCH
    spad = spad - deficit * (np.hypot(east - patch_east, south - patch_south) < patch_radius)
    spad = spad + 2 * make_smooth_noise(1, 3) + make_smooth_noise([2, day], 2)
    wavelengths = np.array([band.centre for band in MAVIC_BANDS])
    rng = np.random.default_rng(day)
    leaves = compute_leaf_reflectance(wavelengths, spad.clip(8, 68)) * np.exp(0.1 * make_smooth_noise([3, day], 0.8))
    soil = compute_soil_reflectance(wavelengths)[:, None, None] * (1 + 0.08 * make_smooth_noise(4, 1))
    is_plant = np.cos(2 * np.pi * south / 1.5) + 0.35 * make_smooth_noise(5, 3) > -0.4
    values = np.where(is_plant, leaves, soil)
    values *= rng.normal(1, 0.02, values.shape) * rng.normal(1, 0.01, (len(MAVIC_BANDS), 1, 1))
    if nodata_bounds:
        values[:, shapely.contains_xy(shapely.box(*nodata_bounds), east, south)] = np.nan
    return _write_field_raster(path, values, gps_error)


def write_row_crop_map(output_directory, name, model=None, date="2026-06-15", **crop_options):
    """Write a row crop and its map, and return the map's path. Without `model`, the map is a ranking."""
    image = write_row_crop(output_directory / f"{name}-bands.tif", **crop_options)
    options = {"model": model} if model else {}
    run_cli("map", image, light="panel", camera="mavic3m", date=date, out=output_directory / f"{name}.tif", **options)
    return output_directory / f"{name}.tif"


def write_dense_orchard(path, seed=0, spacing=2.3, angle=20, missing=0.05, gps_error=(0, 0), radii=(1.1, 1.5)):
    """Write an orchard of touching crowns and weeds, and return each tree's metres (east, south).

    The rows are rotated by `angle` degrees. `missing` is the fraction of absent trees, and `radii` is the range of
    the crown radius in metres.
    """
    rng = np.random.default_rng(seed)
    field_centre = np.array([FIELD_WIDTH_METRES / 2, FIELD_HEIGHT_METRES / 2])
    lattice = (np.arange(-20, 21) * spacing + 5j * np.arange(-10, 11)[:, None]).ravel() * np.exp(1j * np.radians(angle))
    positions = np.column_stack([lattice.real, lattice.imag]) + field_centre + rng.normal(0, 0.08, (len(lattice), 2))
    crown_radii = rng.uniform(*radii, len(positions))
    is_alive = rng.random(len(positions)) >= missing
    is_drawn = is_alive & (np.abs(positions - field_centre) < field_centre - 2).all(axis=1)
    crowns = np.zeros(_FIELD_SHAPE, np.float32)
    for position, radius in zip(positions[is_drawn], crown_radii[is_drawn], strict=True):
        centre_pixel = np.rint(position / PIXEL_SIZE_METRES - 0.5).astype(int)
        cv2.circle(crowns, centre_pixel, round(radius / PIXEL_SIZE_METRES), 1, cv2.FILLED)
    is_crown = cv2.GaussianBlur(crowns, (0, 0), 1.5) + 0.12 * make_smooth_noise(seed, 1.5) > 0.5
    is_weed = make_smooth_noise(seed + 1, 1.5) > 2.6
    wavelengths = np.array([band.centre for band in MAVIC_BANDS])
    leaves = compute_leaf_reflectance(wavelengths, np.full(_FIELD_SHAPE, 45.0))
    values = np.where(is_crown | is_weed, leaves, compute_soil_reflectance(wavelengths)[:, None, None])
    _write_field_raster(path, values * rng.normal(1, 0.03, values.shape), gps_error)
    return positions[is_drawn]
