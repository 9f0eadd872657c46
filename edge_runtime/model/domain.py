"""The applicability domain: whether a sample is like the rows that a model was trained on."""

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from edge_runtime.core.bands import Band
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.formula import parse_channel
from edge_runtime.features.projection import DenseMatrix
from edge_runtime.features.scatter import SCATTER_METHODS
from edge_runtime.model.subspace import Subspace

MAX_ELLIPSOID_CHANNELS = 12
# `Domain.estimates` reach beyond the readings by the larger of these fractions of their range and of their mean.
LIMIT_RANGE_FRACTION = 0.5
LIMIT_MEAN_FRACTION = 0.25
_BLOCK_SIZE = 2048  # samples at a time, so that the kernels' buffers stay in the CPU cache


class Ellipsoid(StrictModel):
    """A region of channel space, which contains a sample ``x`` if ``|whitening @ (x - centre)| <= 1``.

    Each band of a senescent crop may be in range while their combination is not. The ellipsoid is over the channels,
    since the few features that a study selects often hide that. With `any_brightness`, for features that are all
    ratios, `x` is first scaled to have the centre's sum.
    """

    channels: tuple[str, ...] = Field(min_length=1, max_length=MAX_ELLIPSOID_CHANNELS)
    centre: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    any_brightness: bool = False

    @model_validator(mode="after")
    def _validate_shape(self) -> Ellipsoid:
        if {len(self.centre), len(self.whitening), *map(len, self.whitening)} != {len(self.channels)}:
            raise ValueError(
                f"an ellipsoid needs one centre, row and column for each of its {len(self.channels)} channels"
            )
        return self


class PallorScale(StrictModel):
    """The readings and the absorption index ``log(reference / absorbing)`` of the training rows. See `pallor.py`."""

    bands: tuple[Band, Band] | None = Field(description="the absorbing and the reference band")
    indices: tuple[PositiveFloat, PositiveFloat] = Field(description="of the palest and of the typical rows")
    values: tuple[PositiveFloat, PositiveFloat] = Field(description="the palest and the typical reading")


class Domain(StrictModel):
    """The region that the training rows cover.

    Attributes
    ----------
    low, high : tuple of float
        The range of each feature.
    ellipsoid : Ellipsoid or None
        The joint range of the channels.
    subspace : Subspace or None
        The joint range of a spectrum. It replaces the range of each feature that is one point of that spectrum.
    estimates : (float, float) or None
        The range of plausible estimates.
    least_ndvi : float or None
        A sample with a lower NDVI is not a leaf.
    pallor : PallorScale or None
        The scale by which samples paler than the readings are ranked.
    """

    low: tuple[float, ...]
    high: tuple[float, ...]
    ellipsoid: Ellipsoid | None = None
    subspace: Subspace | None = Field(default=None, exclude_if=lambda subspace: subspace is None)
    estimates: tuple[float, float] | None = None
    least_ndvi: float | None = Field(default=None, description="a sample with a lower NDVI is not a leaf")
    pallor: PallorScale | None = Field(default=None, exclude_if=lambda pallor: pallor is None)

    @property
    def is_scale_invariant(self) -> bool:
        """Whether the subspace, or else the ellipsoid, ignores a sample's overall brightness."""
        if self.subspace:
            return self.subspace.normalisation != "none"
        return bool(self.ellipsoid and self.ellipsoid.any_brightness)


class EllipsoidDistance:
    """The squared distance from an ellipsoid's centre, which is 1 on its surface. With no ellipsoid it is 0."""

    def __init__(self, ellipsoid: Ellipsoid | None, inputs: FeatureSet) -> None:
        rows = dict(zip(map(str, inputs.channels), inputs.channel_row_indices, strict=True))
        row_indices = [rows[name] for name in ellipsoid.channels] if ellipsoid else []
        channel_count = len(row_indices)
        self._row_indices = np.array(row_indices, np.int64)
        self._centre = np.array(ellipsoid.centre if ellipsoid else (), np.float32)
        whitening = np.array(ellipsoid.whitening if ellipsoid else (), np.float32)
        self._whitening = whitening.reshape(channel_count, channel_count)
        self._is_scale_invariant = bool(ellipsoid and ellipsoid.any_brightness)

    def __call__(self, table: np.ndarray) -> np.ndarray:
        """Return the float32 squared distance of each sample of `table`, a table of the model's inputs."""
        distances = np.zeros(table.shape[1], np.float32)
        projections, gains = np.empty((2, _BLOCK_SIZE), np.float32)
        _add_squared_distances(
            table,
            self._row_indices,
            self._centre,
            self._whitening,
            self._is_scale_invariant,
            projections=projections,
            gains=gains,
            distances=distances,
        )
        return distances


class DomainTest:
    """Flags the samples that are outside a `domain`, given tables that are laid out by `inputs`."""

    def __init__(self, domain: Domain, inputs: FeatureSet) -> None:
        self._distance = EllipsoidDistance(domain.ellipsoid, inputs)
        self._ranges = np.array([domain.low, domain.high], np.float32)
        self._subspace = domain.subspace
        if domain.subspace:
            rows = dict(zip(map(str, inputs.channels), inputs.channel_row_indices, strict=True))
            row_indices = np.array([rows[name] for name in domain.subspace.channels])
            self._axes = DenseMatrix(np.array(domain.subspace.axes), row_indices)
            self._ranges[:, find_spectrum_features(inputs, domain.subspace)] = [[-np.inf], [np.inf]]

    def compute_outside_flags(self, table: np.ndarray) -> np.ndarray:
        """Return 1 for each sample outside the domain, 0 inside it, and NaN where a feature is undefined.

        The feature rows of `table` must already be filled.
        """
        flags = self._distance(table)
        if self._subspace:
            coordinates = np.empty((self._axes.output_count, table.shape[1]), np.float32)
            self._axes.fill_product(table, coordinates)
            np.maximum(flags, self._subspace.compute_distances(coordinates), out=flags)
        _convert_to_flags(table, self._ranges, flags)
        return flags


def find_spectrum_features(inputs: FeatureSet, subspace: Subspace) -> np.ndarray:
    """Return whether each feature is one point of the spectrum that `subspace` tests, after any scatter correction."""
    names = set(subspace.channels)
    channels = [parse_channel(feature.formula) for feature in inputs.features]
    return np.array(
        [bool(channel and (channel.source in SCATTER_METHODS or str(channel) in names)) for channel in channels]
    )


@compile_kernel
def _add_squared_distances(
    table: np.ndarray,
    row_indices: np.ndarray,
    centre: np.ndarray,
    whitening: np.ndarray,
    is_scale_invariant: bool,
    projections: np.ndarray,
    gains: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Add each sample's squared whitened distance from `centre` to `distances`."""
    centre_sum = np.float32(0)
    for centre_value in centre:
        centre_sum += centre_value
    for first in range(0, len(distances), _BLOCK_SIZE):
        block = distances[first : first + _BLOCK_SIZE]
        gains[:] = not is_scale_invariant
        if is_scale_invariant:
            for k in row_indices:
                values = table[k, first:]
                for i in range(len(block)):
                    gains[i] += values[i]
            for i in range(len(block)):
                gains[i] = centre_sum / gains[i]
        # Explicit loops, because BLAS rounding would depend on the window's size.
        for axis in range(len(row_indices)):
            projections[:] = 0
            for k in range(len(row_indices)):
                values = table[row_indices[k], first:]
                centre_value = centre[k]
                weight = whitening[axis, k]
                for i in range(len(block) if weight else 0):
                    projections[i] += weight * (gains[i] * values[i] - centre_value)
            for i in range(len(block)):
                block[i] += projections[i] * projections[i]


@compile_kernel
def _convert_to_flags(table: np.ndarray, ranges: np.ndarray, distances: np.ndarray) -> None:
    """Replace `distances` by flags: 1 if a distance is over 1 or a feature is outside its range, else 0.

    Adding ``values[i] - values[i]`` makes the flag NaN for a feature that is not finite.
    """
    for first in range(0, len(distances), _BLOCK_SIZE):
        block = distances[first : first + _BLOCK_SIZE]
        for i in range(len(block)):
            block[i] = np.float32(block[i] > 1)
        for feature in range(ranges.shape[1]):
            values = table[feature, first:]
            low = ranges[0, feature]
            high = ranges[1, feature]
            for i in range(len(block)):
                is_outside = (block[i] == 0) & ((values[i] < low) | (values[i] > high))
                block[i] = (np.float32(1) if is_outside else block[i]) + (values[i] - values[i])
