"""The columns of a pipeline as formulas that a device can compute, and the bands and settings that those need."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import is_spectrum
from edge_runtime.core.errors import BandError, FormulaError, ModelError
from edge_runtime.core.formatting import format_list
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.formula import Channel, parse_channel, parse_formula
from edge_runtime.features.indices import get_index_formula
from edge_runtime.features.spectra import BandMixer, Smoothing
from trainer.samples.band_titles import find_band_columns
from trainer.samples.table import SampleTable

_IDENTIFIER = re.compile(r"(?<![\w.])[A-Za-z][\w.]*")


class Source(NamedTuple):
    """One column of a pipeline, whose value is `gain` times `formula`.

    Attributes
    ----------
    formula : str or None
        None for a column that a device cannot compute.
    gain : float
        100 for reflectance in percent.
    band_index : int or None
        The column's index among the table's bands, if it is one of them unchanged.
    """

    name: str
    formula: str | None
    gain: float = 1.0
    band_index: int | None = None

    def format_formula(self, factor: float = 1.0) -> str:
        """Return the formula of the column's value times `factor`."""
        weight = f"{self.gain * factor:.9g}"
        return str(self.formula) if weight == "1" else f"{weight} * ({self.formula})"


def list_table_sources(table: SampleTable, column_names: Sequence[str]) -> list[Source]:
    """Return the source of each of the columns `column_names` of `table`."""
    raw_table = table.raw_table
    measurements = table.measurements
    band_columns = sorted(find_band_columns(raw_table.header), key=lambda entry: entry[0].centre)
    band_indices = {band: index for index, band in enumerate(dict(band_columns))}
    band_index_by_column = {column: band_indices[band] for band, column in band_columns}
    sources = []
    for name in column_names:
        column = raw_table.find_column(name)
        if column in band_index_by_column:
            band_index = band_index_by_column[column]
            sources.append(Source(name, measurements.bands[band_index].symbol, 1.0, band_index))
        else:
            channel = parse_channel(name)
            sources.append(Source(name, str(channel) if channel in measurements.textures else None))
    gain = _measure_gain(table, band_index_by_column)
    return [source if source.band_index is None else source._replace(gain=gain) for source in sources]


def _measure_gain(table: SampleTable, band_index_by_column: dict[int, int]) -> float:
    """Return the value in the cells of `table` that means a reflectance of 1."""
    reflectance = table.measurements.reflectance
    column = max(band_index_by_column, key=lambda column: np.nansum(reflectance[band_index_by_column[column]]))
    fractions = reflectance[band_index_by_column[column]]
    row = np.nanargmax(fractions)
    return float(f"{table.raw_table.parse_numbers(column)[row] / fractions[row]:.6g}")


def check_computable(sources: Sequence[Source]) -> None:
    """Raise ModelError if a device cannot compute one of `sources`."""
    if names := [repr(source.name) for source in sources if source.formula is None]:
        raise ModelError(
            f"the pipeline reads {format_list(names)}, which a device cannot compute; it may read only the table's "
            "bands, and the textures of extract with their settings. Compute indices in the pipeline, with Indices"
        )


def substitute_channels(formula: str, formula_by_channel: dict[Channel, str]) -> str:
    """Return `formula` with its index names expanded, and the channels in `formula_by_channel` replaced."""

    def replace_identifier(match: re.Match[str]) -> str:
        if index_formula := get_index_formula(match[0]):
            return f"({substitute_channels(index_formula, formula_by_channel)})"
        channel = parse_channel(match[0])
        replacement = formula_by_channel.get(channel, match[0]) if channel else match[0]
        return replacement if _IDENTIFIER.fullmatch(replacement) else f"({replacement})"

    return _IDENTIFIER.sub(replace_identifier, formula)


class FeatureRegistry:
    """Collects the bands and the one smoothing filter that a card's formulas refer to."""

    def __init__(self, table: SampleTable) -> None:
        self._table = table
        bands = table.measurements.bands
        self._bands = {} if is_spectrum(bands) else {band.symbol: band for band in bands if band.name}
        self._smoothing: Smoothing | None = None

    def register_channels(self, inputs: FeatureSet, mixer: BandMixer, sources: Sequence[Source]) -> bool:
        """Adopt the settings of a transformer's `inputs`, if the runtime then computes the channels of its `mixer`.

        `sources` are the columns of `mixer.matrix`. The result is False if those are not the table's own bands, if the
        filter is cut off at another wavelength, or if the card already has other settings.
        """
        band_indices = [source.band_index for source in sources if source.band_index is not None]
        has_filter = any(channel.source in ("S", "D") for channel in mixer.channels)
        if len(band_indices) < len(sources) or (has_filter and self._smoothing not in (None, inputs.smoothing)):
            return False
        bands = {band.symbol: band for band in inputs.bands}
        bands |= {symbol: band for symbol, band in self._bands.items() if band.wavelength or symbol not in bands}
        table_bands = self._table.measurements.bands
        try:
            runtime_mixer = BandMixer(mixer.channels, bands, inputs.smoothing, table_bands)
        except BandError:
            return False
        difference = np.zeros((len(mixer.channels), len(table_bands)))
        difference[:, band_indices] = mixer.matrix
        difference[:, runtime_mixer.used_band_indices] -= runtime_mixer.matrix
        if not np.allclose(difference, 0):
            return False
        self._bands = bands
        self._smoothing = inputs.smoothing if has_filter else self._smoothing
        return True

    def build_feature_set(self, sources: Sequence[Source]) -> FeatureSet:
        """Return `sources` as a card's inputs, with only the bands and settings that they need."""
        check_computable(sources)
        features = []
        for source in sources:
            try:
                parse_formula(source.format_formula())
            except FormulaError as error:
                raise ModelError(f"{source.name} has no formula for a card: {error}; put Indices first") from None
            features.append(Feature(name=source.name, formula=source.format_formula()))
        channels = [channel for feature in features for channel in feature.channels]
        symbols = {str(channel.base) for channel in channels}
        return FeatureSet(
            features=tuple(features),
            bands=tuple(band for symbol, band in self._bands.items() if symbol in symbols),
            smoothing=self._smoothing or Smoothing(),
            texture=self._table.settings.texture if any(channel.statistic for channel in channels) else None,
        )
