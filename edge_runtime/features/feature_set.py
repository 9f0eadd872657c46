"""A model's features, and their computation for both table rows and image windows."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count

import numpy as np
from pydantic import Field, field_validator, model_validator

from edge_runtime.core.bands import Band
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.formula import Channel, parse_channel, parse_formula
from edge_runtime.features.scatter import SCATTER_METHODS, Scatter
from edge_runtime.features.spectra import BandMixer, Smoothing
from edge_runtime.features.texture import TextureSettings, compute_textures

MAX_FEATURES = 10_000
_SAMPLES_PER_BLOCK = 131_072  # with smaller blocks, threads contend for the GIL between NumPy calls


class Feature(StrictModel):
    """The name and the formula of one column of a model's input."""

    name: str = Field(min_length=1, max_length=1000)
    formula: str

    @field_validator("formula")
    @classmethod
    def _validate_formula(cls, formula: str) -> str:
        parse_formula(formula)
        return formula

    @property
    def channels(self) -> tuple[Channel, ...]:
        """The channels that the formula reads."""
        return parse_formula(self.formula).channels


class FeatureSet(StrictModel):
    """An ordered list of features, with the settings that their formulas depend on.

    Features are computed in a *table*: a float32 (row, sample) array whose first rows are the features. A feature that
    is a bare channel shares its row with that channel. The other channels have rows after the features.

    Attributes
    ----------
    features : tuple of Feature
        The model's input columns, in order.
    bands : tuple of Band
        The band that each band name in a formula refers to.
    smoothing : Smoothing
        The filter for smoothed and derivative channels.
    texture : TextureSettings or None
        Required if a formula reads a texture.
    scatter : Scatter or None
        Required if a formula reads an SNV or MSC channel.
    """

    features: tuple[Feature, ...] = Field(min_length=1, max_length=MAX_FEATURES)
    bands: tuple[Band, ...] = ()
    smoothing: Smoothing = Smoothing()
    texture: TextureSettings | None = None
    scatter: Scatter | None = Field(default=None, exclude_if=lambda scatter: scatter is None)

    @model_validator(mode="after")
    def _validate_channels(self) -> FeatureSet:
        band_names = {band.name for band in self.bands}
        if self._scatter_channels and not self.scatter:
            raise ValueError(f"the features use {self._scatter_channels[0]}, which has no scatter settings")
        for channel in self.channels:
            if channel.wavelength is None and channel.source not in band_names:
                raise ValueError(f"the features use {channel.source}, which is not among the bands")
            if channel.statistic and not (self.texture and str(channel.base) in self.texture.ranges):
                raise ValueError(f"the features use {channel}, which has no texture settings")
        return self

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        """The channels that the formulas read: the linear channels, then the textures grouped by band."""
        formula_channels = [channel for feature in self.features for channel in feature.channels]
        # A scatter-corrected channel is computed from the smoothed channel at the same wavelength.
        measured_channels = [
            channel._replace(source="S") if channel.source in SCATTER_METHODS else channel
            for channel in formula_channels
        ]
        if self.scatter:
            measured_channels += self.scatter.channels
        unique_channels = dict.fromkeys(measured_channels)
        linear_channels = [channel for channel in unique_channels if not channel.statistic]
        texture_channels = [channel for channel in unique_channels if channel.statistic]
        return (*linear_channels, *sorted(texture_channels, key=lambda channel: str(channel.base)))

    @cached_property
    def _scatter_channels(self) -> list[Channel]:
        return [
            channel for feature in self.features for channel in feature.channels if channel.source in SCATTER_METHODS
        ]

    @property
    def texture_channels(self) -> tuple[Channel, ...]:
        """The channels that are texture statistics."""
        return tuple(channel for channel in self.channels if channel.statistic)

    @property
    def names(self) -> list[str]:
        """The names of the features, in order."""
        return [feature.name for feature in self.features]

    def build_mixer(self, channels: Sequence[Channel], bands: Sequence[Band]) -> BandMixer:
        """Return the mixer that computes the linear `channels` from an input's `bands`."""
        return BandMixer(channels, {band.symbol: band for band in self.bands}, self.smoothing, bands)

    def compute_features(self, channels: np.ndarray) -> np.ndarray:
        """Return float32 (feature, sample) values from (channel, sample) `channels`; NaN where undefined."""
        return self.fill_feature_rows(self.build_table(channels))

    @property
    def channel_row_indices(self) -> np.ndarray:
        """The table row of each of `channels`."""
        return np.array(self._row_indices)

    @cached_property
    def _row_indices(self) -> tuple[int, ...]:
        feature_rows = {parse_channel(feature.formula): row for row, feature in enumerate(self.features)}
        extra_rows = count(len(self.features))
        return tuple(
            feature_rows[channel] if channel in feature_rows else next(extra_rows) for channel in self.channels
        )

    @property
    def table_row_count(self) -> int:
        """The number of rows of a table: the features, and the channels that are not features."""
        return max(len(self.features), max(self._row_indices) + 1)

    def build_table(self, channels: np.ndarray) -> np.ndarray:
        """Return a table that contains the (channel, sample) `channels`. Its other rows are uninitialised."""
        table = np.empty((self.table_row_count, channels.shape[1]), np.float32)
        table[self.channel_row_indices] = channels
        return table

    def fill_feature_rows(self, table: np.ndarray) -> np.ndarray:
        """Compute the features in place from the channels in `table`, and return a view of the feature rows."""
        formula_rows = sorted(set(range(len(self.features))).difference(self._row_indices))
        sample_count = table.shape[1] if formula_rows else 0
        for start in range(0, sample_count, _SAMPLES_PER_BLOCK):
            block = table[:, start : start + _SAMPLES_PER_BLOCK]
            values = {channel: block[row] for channel, row in zip(self.channels, self._row_indices, strict=True)}
            if self.scatter:
                values |= self.scatter.correct_channels(self._scatter_channels, values)
            for row in formula_rows:
                block[row] = parse_formula(self.features[row].formula).compute_values(values)
        return table[: len(self.features)]

    def compute_sample_channels(
        self, bands: Sequence[Band], values: np.ndarray, texture_values: Mapping[Channel, np.ndarray]
    ) -> np.ndarray:
        """Compute the channels of the rows of a sample table.

        Parameters
        ----------
        bands : sequence of Band
            The sample table's bands.
        values : ndarray
            (band, sample) reflectance.
        texture_values : mapping of Channel to ndarray
            The value of each of `texture_channels`, by sample.

        Returns
        -------
        ndarray
            float32 (channel, sample), in the order of `channels`.
        """
        mixer = self.build_mixer([channel for channel in self.channels if not channel.statistic], bands)
        rows = [
            *mixer.mix_bands(values[mixer.used_band_indices]),
            *(texture_values[channel] for channel in self.texture_channels),
        ]
        return np.array(rows, np.float32)


class ImageChannels:
    """Computes a feature set's channels at every pixel of an input with the given bands.

    Attributes
    ----------
    mixer : BandMixer
        Computes the linear channels, followed by any other channel that a texture is computed from.
    margin : int
        The radius of the texture window in pixels, or 0 if there are no textures.
    """

    def __init__(self, features: FeatureSet, bands: Sequence[Band]) -> None:
        self._texture_settings = features.texture
        self._linear_channel_count = len(features.channels) - len(features.texture_channels)
        self._statistics_by_channel: dict[Channel, list[str]] = {}
        for channel in features.texture_channels:
            self._statistics_by_channel.setdefault(channel.base, []).append(str(channel.statistic))
        linear_channels = features.channels[: self._linear_channel_count]
        mixed_channels = list(dict.fromkeys([*linear_channels, *self._statistics_by_channel]))
        self.mixer = features.build_mixer(mixed_channels, bands)
        self.margin = (
            self._texture_settings.window // 2 if self._texture_settings and self._statistics_by_channel else 0
        )

    def compute_linear_channels(self, bands: np.ndarray) -> np.ndarray:
        """Return the linear (channel, row, column) planes from the planes of `mixer.used_band_indices`."""
        return self.mixer.mix_bands(bands)[: self._linear_channel_count]

    def compute_texture_channels(self, bands: np.ndarray) -> np.ndarray:
        """Return the texture (channel, row, column) planes from the planes of `mixer.used_band_indices`."""
        mixed = self.mixer.mix_bands(bands) if self._statistics_by_channel else bands
        texture_count = sum(map(len, self._statistics_by_channel.values()))
        planes = np.empty((texture_count, *bands.shape[1:]), np.float32)
        start = 0
        for base, statistics in self._statistics_by_channel.items():
            assert self._texture_settings is not None
            image = mixed[self.mixer.channels.index(base)]
            stop = start + len(statistics)
            compute_textures(image, str(base), self._texture_settings, statistics, out=planes[start:stop])
            start = stop
        return planes
