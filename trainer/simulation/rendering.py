"""Perspective images of a simulated survey, through a lens with radial distortion."""

from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from trainer.simulation.dji_writer import MAVIC_3M_WAVELENGTHS, write_dji_capture
from trainer.simulation.survey import Survey

RADIAL_DISTORTION = -0.04  # k1 of the Brown model
_UNDISTORTION_ITERATION_COUNT = 12
_LENS_BLUR_PIXELS = 0.5


def render_capture(survey: Survey, index: int) -> np.ndarray:
    """Render one capture with its radiometric errors and noise. The bands share one lens.

    Parameters
    ----------
    survey : Survey
        The flight.
    index : int
        Into `survey.captures`.

    Returns
    -------
    ndarray
        float32 (band, row, column) apparent reflectance in the Mavic 3M's bands.
    """
    capture = survey.captures[index]
    shape = survey.plan.frame_shape
    rotation = capture.attitude.compute_rotation().astype(np.float32)
    directions = np.einsum("ij,jrc->irc", rotation, _compute_camera_rays(shape, survey.plan.focal_length))
    reflectance = survey.landscape.render_rays(MAVIC_3M_WAVELENGTHS, capture.position, directions, capture.tags.number)
    rng = np.random.default_rng([survey.seed, capture.tags.number])
    for band_index, plane in enumerate(reflectance):
        plane[:] = cv2.GaussianBlur(plane, (3, 3), _LENS_BLUR_PIXELS) * capture.compute_gain(band_index, shape)
        plane += survey.errors.sensor_noise * rng.standard_normal(shape, np.float32)
    return reflectance


def write_survey(survey: Survey, output_directory: Path, indices: Iterable[int] | None = None) -> list[Path]:
    """Render captures one at a time, and write them as Mavic 3M band files.

    Parameters
    ----------
    survey : Survey
        The flight.
    output_directory : Path
        It is created if necessary.
    indices : iterable of int, optional
        Into `survey.captures`. The default is all. A capture's files do not depend on which others are written.

    Returns
    -------
    list of Path
        Four files for each capture.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index in range(len(survey.captures)) if indices is None else indices:
        reflectance = render_capture(survey, index)
        tags = survey.captures[index].tags
        paths += write_dji_capture(output_directory, reflectance, tags, survey.plan.focal_length, RADIAL_DISTORTION)
    return paths


@lru_cache(maxsize=2)
def _compute_camera_rays(shape: tuple[int, int], focal_length: float) -> np.ndarray:
    """Return (3, row, column): the right, down and forward components of each pixel's ray."""
    rows, columns = np.indices(shape)
    distorted = np.array([columns - shape[1] / 2, rows - shape[0] / 2]) / focal_length
    undistorted = distorted
    for _ in range(_UNDISTORTION_ITERATION_COUNT):
        undistorted = distorted / (1 + RADIAL_DISTORTION * (undistorted**2).sum(axis=0))
    return np.array([*undistorted, np.ones(shape)], np.float32)
