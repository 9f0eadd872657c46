"""The agreement of a flight's frames on the same ground, which tests a map's pattern without any readings."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from edge_runtime.core.scene import OverlapObservations
from edge_runtime.core.windows import make_tiles
from edge_runtime.features.plant_channels import PlantChannels
from edge_runtime.model.model import Model

_TEXTURE_PATCH_COUNT = 8  # random patches over which the textures are averaged
_MIN_CELL_COUNT = 10
_MIN_SD_RATIO = 2.0  # the SD between cells over that between frames
_TEXTURE_PATCH_SHAPE = (128, 128)


class Repeatability(NamedTuple):
    """SDs of a ground cell's estimate: between frames after and before correction, and between cells.

    `uncorrected_sd` is None for a field map, whose frames arrive corrected.
    """

    corrected_sd: float
    uncorrected_sd: float | None
    cell_sd: float
    cell_metres: float

    @classmethod
    def from_sums(cls, sums: np.ndarray, cell_metres: float) -> Repeatability | None:
        """Return the repeatability with its SDs rounded, or None for fewer than `_MIN_CELL_COUNT` cells.

        Parameters
        ----------
        sums : ndarray of shape (5,)
            Over the cells that several frames saw: the squared deviations from each cell's mean, their degrees of
            freedom, the cell count, the cells' means, and the squares of those means.
        cell_metres : float
            The side of a cell.
        """
        squared_deviations, degrees_of_freedom, cell_count, total, squares = sums
        if cell_count < _MIN_CELL_COUNT:
            return None
        corrected = math.sqrt(squared_deviations / degrees_of_freedom)
        cell_sd = math.sqrt(max(squares / cell_count - (total / cell_count) ** 2, 0))
        return cls(_round_significant(corrected), None, _round_significant(cell_sd), cell_metres)

    @property
    def is_pattern_unclear(self) -> bool:
        """Whether frames differ on one cell nearly as much as cells differ."""
        return self.cell_sd < _MIN_SD_RATIO * self.corrected_sd

    def round_figures(self) -> Repeatability:
        """Return a copy with three significant digits in each figure."""
        uncorrected = None if self.uncorrected_sd is None else _round_significant(self.uncorrected_sd)
        return Repeatability(
            _round_significant(self.corrected_sd),
            uncorrected,
            _round_significant(self.cell_sd),
            _round_significant(self.cell_metres),
        )

    def build_summary_fields(self) -> dict[str, float | None]:
        """Return the `Summary` fields that state this repeatability."""
        return {
            "repeat_sd": self.corrected_sd,
            "repeat_sd_uncorrected": self.uncorrected_sd,
            "cell_sd": self.cell_sd,
            "cell_size": self.cell_metres,
        }


def _round_significant(value: float) -> float:
    return float(f"{value:.3g}")


def compute_repeatability(
    overlaps: OverlapObservations, source: PlantChannels, model: Model, unit_scale: float
) -> Repeatability | None:
    """Estimate how well the frames of a flight agree on the same ground cells.

    Parameters
    ----------
    overlaps : OverlapObservations
        Each frame's mean reflectance in each cell, before and after correction.
    source : PlantChannels
        The scene's channels, which supply the bands, the gain and the mean textures.
    model : Model
        Predicts a value from each observation.
    unit_scale : float
        The predictions are divided by this.

    Returns
    -------
    Repeatability or None
        None if no cell has valid observations from more than one frame.
    """
    estimate_cells = make_cell_estimator(source, model, unit_scale)
    corrected = estimate_cells(overlaps.corrected)
    uncorrected = estimate_cells(overlaps.uncorrected)
    is_finite = np.isfinite(uncorrected + corrected)
    if not is_finite.any():
        return None
    _, cell_indices, observation_counts = np.unique(
        overlaps.cell_indices[is_finite], return_inverse=True, return_counts=True
    )
    if len(observation_counts) == len(cell_indices):
        return None

    def compute_pooled_sd(estimates: np.ndarray) -> float:
        deviations = estimates - (np.bincount(cell_indices, estimates) / observation_counts)[cell_indices]
        return float(np.sqrt(deviations @ deviations / (len(cell_indices) - len(observation_counts))))

    cell_sd = float(np.std(np.bincount(cell_indices, corrected[is_finite]) / observation_counts))
    return Repeatability(
        corrected_sd=compute_pooled_sd(corrected[is_finite]),
        uncorrected_sd=compute_pooled_sd(uncorrected[is_finite]),
        cell_sd=cell_sd,
        cell_metres=overlaps.cell_metres,
    )


def make_cell_estimator(source: PlantChannels, model: Model, unit_scale: float) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from mean reflectance (band, cell) to each cell's estimate over `unit_scale`."""
    inputs = model.card.inputs
    mean_textures = _compute_mean_textures(source, model)

    def estimate_cells(values: np.ndarray) -> np.ndarray:
        textures = dict(zip(inputs.texture_channels, np.outer(mean_textures, np.ones(values.shape[1])), strict=True))
        channels = inputs.compute_sample_channels(source.scene.bands, source.gain * values, textures)
        return model.predict(inputs.compute_features(channels)) / unit_scale

    return estimate_cells


def _compute_mean_textures(source: PlantChannels, model: Model) -> np.ndarray:
    """Return the mean of each of the model's textures over random patches, since cells have only band values."""
    means = []
    windows = make_tiles(source.scene.grid.shape, _TEXTURE_PATCH_SHAPE)
    for index in np.random.default_rng(0).permutation(len(windows)) if model.card.inputs.texture_channels else ():
        patch = source.read_patch(windows[index])
        if patch.has_texture.any():
            planes = patch.textures.reshape(len(patch.textures), -1)
            means.append(planes.compress(patch.has_texture.ravel(), axis=1).mean(axis=1))
        if len(means) == _TEXTURE_PATCH_COUNT:
            break
    return np.mean(means, axis=0) if means else np.full(len(model.card.inputs.texture_channels), np.nan)
