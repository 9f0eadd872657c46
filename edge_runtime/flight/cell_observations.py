"""Each frame's mean plant reflectance in the cells of a lattice on the ground, on which frames are compared."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from edge_runtime.core.errors import BandError
from edge_runtime.core.scene import ArrayScene, Grid, SceneMetadata
from edge_runtime.features.mask import PlantMask
from edge_runtime.flight.camera import Camera
from edge_runtime.flight.lattice import Lattice
from edge_runtime.flight.surface import Surface
from edge_runtime.sensors.calibrated_capture import CalibratedCapture

_CELL_METRES = 3.3
_CELLS_PER_FOOTPRINT = (12, 24)  # the minimum and the maximum, across a frame
_THUMBNAIL_WIDTH = 80
_MAX_SAMPLES_PER_PIXEL = 12  # along each side of a thumbnail's pixel; 8 raise the vineyard's repeat SD by a tenth
_MAX_LONE_SAMPLES_PER_PIXEL = 4  # a lone frame's cells are not compared singly, but only give a trend
_MIN_VALID_FRACTION = 0.98
_MIN_PLANT_FRACTION = 0.1
_MASK_FRAME_COUNT = 12
_MASK_SAMPLE_WIDTH = 160


@dataclass(frozen=True)
class CellObservations:
    """The cells of `lattice` where `is_observed` (row, column) is true, in row-major order, as `camera` shows them.

    Attributes
    ----------
    log_reflectance : ndarray of shape (band, cell)
        The logarithm of the plants' mean reflectance.
    pixels : ndarray of shape (cell, 2)
        The cell's centre in the frame.
    """

    camera: Camera
    lattice: Lattice
    is_observed: np.ndarray
    log_reflectance: np.ndarray
    pixels: np.ndarray

    @cached_property
    def cell_ids(self) -> np.ndarray:
        """Integers that are the same for one cell in every frame."""
        rows, columns = np.nonzero(self.is_observed)
        return (rows + self.lattice.window.top) * 2**32 + columns + self.lattice.window.left


def fit_plant_mask(sources: Sequence[CalibratedCapture], *, is_level_known: bool) -> PlantMask | None:
    """Set the mask's thresholds from frames all over a flight. Return None if the bands cannot find plants."""
    indices = np.unique(np.linspace(0, len(sources) - 1, _MASK_FRAME_COUNT).astype(int))
    values = np.concatenate([sources[index].read_downsampled(_MASK_SAMPLE_WIDTH) for index in indices], axis=1)
    metadata = SceneMetadata("", "reflectance", "", level_known=is_level_known)
    with suppress(BandError):
        return PlantMask.from_scene(ArrayScene(values, sources[0].capture.bands, Grid(values.shape[1:]), metadata))
    return None


def make_thumbnail(source: CalibratedCapture, mask: PlantMask, *, is_lone_frame: bool = False) -> np.ndarray:
    """Reduce a frame to planes of the valid fraction, the plant fraction, and each band's sum over the plants.

    The thumbnail is in the frame's own pixels, so it stays valid when the camera is adjusted again.
    """
    max_sample_count = _MAX_LONE_SAMPLES_PER_PIXEL if is_lone_frame else _MAX_SAMPLES_PER_PIXEL
    sample_count = min(max_sample_count, math.ceil(source.capture.reference.shape[1] / _THUMBNAIL_WIDTH))
    values = source.read_downsampled(_THUMBNAIL_WIDTH * sample_count)
    is_valid = np.isfinite(values).all(axis=0)
    is_plant = is_valid & mask.classify_by_colour(*values[list(mask.bands)])
    size = (_THUMBNAIL_WIDTH, max(1, round(values.shape[1] / sample_count)))
    planes = [is_valid, is_plant, *(cv2.copyTo(plane, is_plant.view(np.uint8)) for plane in values)]
    return np.array([cv2.resize(np.asarray(plane, np.float32), size, interpolation=cv2.INTER_AREA) for plane in planes])


def compute_cell_size(footprint_width: float) -> float:
    """Return the side of a cell in metres."""
    min_count, max_count = _CELLS_PER_FOOTPRINT
    return float(np.clip(_CELL_METRES, footprint_width / max_count, footprint_width / min_count))


def sample_cells(
    thumbnail: np.ndarray, camera: Camera, terrain: Surface, footprint: np.ndarray, cell_size: float
) -> CellObservations:
    """Average a thumbnail over each cell, by a Gaussian of a square cell's variance, which no heading changes."""
    lattice = Lattice.from_points(footprint, cell_size)
    pixels = camera.project_points(terrain.append_heights(lattice.compute_points()))
    thumbnail_size = np.array(thumbnail.shape[:0:-1])
    positions = ((camera.intrinsics.normalise_pixels(pixels) + 1) / 2 * thumbnail_size - 0.5).astype(np.float32)
    footprint_width = max(terrain.compute_clearance(camera) * camera.intrinsics.relative_width, cell_size)
    blur = cell_size / footprint_width * _THUMBNAIL_WIDTH / math.sqrt(12)
    blurred_planes = (cv2.GaussianBlur(plane, (0, 0), blur, borderType=cv2.BORDER_CONSTANT) for plane in thumbnail)
    valid_fraction, plant_fraction, *band_sums = (
        cv2.remap(plane, positions, None, cv2.INTER_LINEAR) for plane in blurred_planes
    )
    sums = np.array(band_sums)
    is_observed = (valid_fraction >= _MIN_VALID_FRACTION) & (plant_fraction >= _MIN_PLANT_FRACTION)
    is_observed &= (sums > 0).all(axis=0)
    log_reflectance = np.log(sums[:, is_observed] / plant_fraction[is_observed])
    return CellObservations(camera, lattice, is_observed, log_reflectance, pixels[is_observed].astype(np.float32))
