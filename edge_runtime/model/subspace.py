"""The applicability domain of a spectral model: Hotelling's T² on a few scores, and the residual Q.

Both are computed from a few linear projections of the spectrum. So the projections of an image can be averaged over
the support in place of its bands. See docs/methods.md.
"""

from typing import Literal

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.strict_model import StrictModel

MAX_AXIS_COUNT = 64
_BLOCK_SIZE = 2048  # samples at a time, so that the kernel's buffers stay in the CPU cache

Normalisation = Literal["none", "brightness", "snv"]


class Subspace(StrictModel):
    """The limits of T² and Q, on the coordinates ``y = axes @ x`` of a sample's `channels` ``x``.

    T² is the sum of ``((y - centre) / radii)**2`` over the first `score_count` coordinates, and Q is that sum over the
    others. A sample is outside the domain if either is over 1.

    Attributes
    ----------
    axes : tuple of tuple of float
        (coordinate, channel). The first `score_count` rows span the principal components. The others are a sketch of
        the remaining dimensions, whose sum of squares estimates that of the residual.
    normalisation : {"none", "brightness", "snv"}
        Unless it is "none", ``y`` is divided by its length first. With "snv", that length estimates the standard
        deviation of the spectrum, by which the standard normal variate divides.
    """

    channels: tuple[str, ...] = Field(min_length=1)
    axes: tuple[tuple[float, ...], ...] = Field(min_length=1, max_length=MAX_AXIS_COUNT)
    centre: tuple[float, ...]
    radii: tuple[PositiveFloat, ...]
    score_count: PositiveInt
    normalisation: Normalisation = "none"

    @model_validator(mode="after")
    def _validate_shape(self) -> Subspace:
        if set(map(len, self.axes)) != {len(self.channels)}:
            raise ValueError(f"each axis of a subspace needs a weight for each of its {len(self.channels)} channels")
        if not self.score_count <= len(self.axes) == len(self.centre) == len(self.radii):
            raise ValueError(
                f"a subspace needs a centre and a radius for each of its {len(self.axes)} axes, "
                f"and score_count={self.score_count} must not exceed that number"
            )
        return self

    def compute_distances(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the larger of T² and Q for each sample of the float32 (coordinate, sample) `coordinates`."""
        distances = np.empty(coordinates.shape[1], np.float32)
        if self.normalisation == "none":
            gains = np.ones(len(distances), np.float32)
        else:
            with np.errstate(divide="ignore"):
                gains = 1 / compute_lengths(coordinates)
        _fill_distances(
            coordinates,
            gains,
            centre=np.array(self.centre, np.float32),
            weights=1 / np.array(self.radii, np.float32),
            score_count=self.score_count,
            buffers=np.empty((2, _BLOCK_SIZE), np.float32),
            distances=distances,
        )
        return distances


def compute_lengths(coordinates: np.ndarray) -> np.ndarray:
    """Return the Euclidean length of each sample of (coordinate, sample) `coordinates`, summed in a fixed order."""
    return np.sqrt(sum(map(np.square, coordinates)))


@compile_kernel
def _fill_distances(
    coordinates: np.ndarray,
    gains: np.ndarray,
    centre: np.ndarray,
    weights: np.ndarray,
    score_count: int,
    buffers: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Fill `distances` with the larger of T² and Q, or with infinity where either is undefined."""
    t_squared = buffers[0]
    residual = buffers[1]
    for first in range(0, len(distances), _BLOCK_SIZE):
        block = distances[first : first + _BLOCK_SIZE]
        block_gains = gains[first:]
        buffers[:] = 0
        for axis in range(len(centre)):
            values = coordinates[axis, first:]
            sums = t_squared if axis < score_count else residual
            centre_value = centre[axis]
            weight = weights[axis]
            for i in range(len(block)):
                deviation = weight * (block_gains[i] * values[i] - centre_value)
                sums[i] += deviation * deviation
        for i in range(len(block)):
            is_defined = t_squared[i] + residual[i] < np.inf
            block[i] = max(t_squared[i], residual[i]) if is_defined else np.inf
