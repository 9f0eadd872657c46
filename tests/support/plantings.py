"""Simulated fields of any layout, from a SPAD value, a leaf cover and a roughness per pixel."""

import cv2
import numpy as np

from tests.support.builders import MAVIC_BANDS, make_scene
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

PIXEL_METRES = 0.08
FIELD_SIZE_METRES = 40


def get_coordinates(angle_degrees=0.0):
    """Return each pixel's metres along and across rows that run at `angle_degrees`."""
    rows, columns = np.indices((round(FIELD_SIZE_METRES / PIXEL_METRES),) * 2) * PIXEL_METRES
    cosine = np.cos(np.radians(angle_degrees))
    sine = np.sin(np.radians(angle_degrees))
    return cosine * columns + sine * rows, cosine * rows - sine * columns


def render_field(spad, cover=1.0, roughness=0.06, brightness=1.0):
    """Return a scene. Each argument is a number or a plane, and `roughness` is the SD of the leaves' log brightness."""
    rng = np.random.default_rng(0)
    shape = get_coordinates()[0].shape
    wavelengths = np.array([band.centre for band in MAVIC_BANDS])
    noise = cv2.GaussianBlur(rng.standard_normal(shape), (0, 0), 1)
    leaves = (
        compute_leaf_reflectance(wavelengths, spad + np.zeros(shape))
        * brightness
        * np.exp(roughness * noise / noise.std())
    )
    values = cover * leaves + (1 - cover) * compute_soil_reflectance(wavelengths)[:, None, None]
    return make_scene(values * rng.normal(1, 0.02, values.shape), pixel_size=PIXEL_METRES)
