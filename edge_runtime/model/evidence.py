"""Reading of the bands that indicate pale or thin plants, whether or not a model's features use them."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from edge_runtime.core.bands import NOMINAL_CENTRES, Band, find_band, get_wavelength_tolerance, is_spectrum
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.formula import Channel
from edge_runtime.features.projection import ProjectedFeatureSet

# The bands in which chlorophyll absorbs, from the one that saturates last to the one that saturates first.
_ABSORBING_BAND_NAMES = ("rededge", "green", "red")
# A spectral channel stands for a named band only this near its nominal centre, in nm. At 745 nm, for example,
# chlorophyll hardly absorbs.
_MAX_OFFSETS_NM = {"green": 15.0, "red": 20.0, "rededge": 20.0, "nir": 100.0}


class Evidence(NamedTuple):
    """Reflectance by sample. A band that the input lacks is None."""

    absorbing: np.ndarray | None = None  # the two bands of the card's `PallorScale`
    reference: np.ndarray | None = None
    green: np.ndarray | None = None
    red: np.ndarray | None = None
    rededge: np.ndarray | None = None
    nir: np.ndarray | None = None


class _ExtendedFeatureSet(FeatureSet):
    """A feature set whose tables have further linear channels, in rows after those of `original`."""

    original: FeatureSet
    added_channels: tuple[Channel, ...]

    @cached_property
    def channels(self) -> tuple[Channel, ...]:
        """The original linear channels, the added channels, and then the original textures."""
        linear_channels = [channel for channel in self.original.channels if not channel.statistic]
        return (*linear_channels, *self.added_channels, *self.original.texture_channels)

    @cached_property
    def _row_indices(self) -> tuple[int, ...]:
        rows = dict(zip(self.original.channels, self.original.channel_row_indices.tolist(), strict=True))
        rows |= {channel: row for row, channel in enumerate(self.added_channels, self.original.table_row_count)}
        return tuple(rows[channel] for channel in self.channels)


def list_reflectance_bands(inputs: FeatureSet) -> dict[Channel, Band]:
    """Return the band of each channel of `inputs` that is a reflectance, and not a derivative or a texture."""
    named_bands = {band.symbol: band for band in inputs.bands}
    return {
        channel: named_bands.get(str(channel)) or Band(wavelength=channel.wavelength)
        for channel in inputs.channels
        if not channel.statistic and channel.source != "D"
    }


def select_band(bands: Sequence[Band], name: str) -> Band | None:
    """Return the member of `bands` that represents the band `name`, or None."""
    index = find_band(bands, name)
    if index is None:
        return None
    band = bands[index]
    is_match = band.name == name or abs(band.centre - NOMINAL_CENTRES[name]) <= _MAX_OFFSETS_NM[name]
    return band if is_match else None


def select_index_bands(*band_lists: Sequence[Band]) -> tuple[Band, Band] | None:
    """Return the (absorbing, reference) bands of the best chlorophyll index, from the first list that has both."""
    for name in _ABSORBING_BAND_NAMES:
        for bands in band_lists:
            absorbing = select_band(bands, name)
            reference = select_band(bands, "nir")
            if absorbing and reference:
                return absorbing, reference
    return None


class EvidenceReader:
    """Extends a model's input table by the evidence bands that its features do not read.

    Parameters
    ----------
    inputs : FeatureSet
        The model's inputs.
    input_bands : sequence of Band
        The bands of the scene or table.
    index_bands : (Band, Band) or None
        The absorbing and the reference band of the chlorophyll index.
    names : sequence of str
        The named bands of `Evidence` to read.
    projections : ndarray, optional
        The (projection, channel) weights of a model that reads only projections of its channels.

    Attributes
    ----------
    inputs : FeatureSet
        The layout of the extended table. Its first rows are the model's own table, or its projections.
    channels : dict of str to Channel
        The channel of each field of `Evidence` that the input has.
    bands : dict of str to Band
        The band of each of those fields.
    """

    def __init__(
        self,
        inputs: FeatureSet,
        input_bands: Sequence[Band],
        index_bands: tuple[Band, Band] | None,
        names: Sequence[str],
        projections: np.ndarray | None = None,
    ) -> None:
        model_bands = list_reflectance_bands(inputs)
        channels = {band: channel for channel, band in model_bands.items()}
        selected_bands = {name: select_band(list(channels), name) or select_band(input_bands, name) for name in names}
        if index_bands and all(band in channels or _is_available(band, input_bands) for band in index_bands):
            selected_bands |= dict(zip(("absorbing", "reference"), index_bands, strict=True))
        self.bands = {field: band for field, band in selected_bands.items() if band}
        self.channels = {
            field: channels.get(band) or _find_channel(band, model_bands, input_bands)
            for field, band in self.bands.items()
        }
        added_bands = {
            channel: self.bands[field] for field, channel in self.channels.items() if channel not in model_bands
        }
        self.inputs = inputs
        textured_symbols = {str(channel.base) for channel in inputs.texture_channels}
        new_bands = [band for band in added_bands.values() if band.symbol not in textured_symbols]
        bands = {band.symbol: band for band in (*inputs.bands, *new_bands)}
        fields = {name: getattr(inputs, name) for name in FeatureSet.model_fields}
        fields["bands"] = tuple(bands.values())
        if projections is not None:
            self.inputs = ProjectedFeatureSet.model_construct(
                source_channels=inputs.channels,
                weights=tuple(map(tuple, projections.tolist())),
                direct_channels=tuple(dict.fromkeys(self.channels.values())),
                **fields,
            )
        elif added_bands:
            self.inputs = _ExtendedFeatureSet.model_construct(
                original=inputs, added_channels=tuple(added_bands), **fields
            )
        rows = dict(zip(self.inputs.channels, self.inputs.channel_row_indices.tolist(), strict=True))
        self._row_indices = {field: rows[channel] for field, channel in self.channels.items()}

    def read_evidence(self, table: np.ndarray) -> Evidence:
        """Return views of the evidence in a table that is laid out by `inputs`."""
        return Evidence(**{field: table[row] for field, row in self._row_indices.items()})


def _is_available(band: Band, input_bands: Sequence[Band]) -> bool:
    """Return whether any of `input_bands` matches `band`: by wavelength if both state one, otherwise by name."""
    return any(_is_same_band(band, other) for other in input_bands)


def _is_same_band(band: Band, other: Band) -> bool:
    if band.wavelength and other.wavelength:
        return abs(band.wavelength - other.wavelength) <= get_wavelength_tolerance(band.wavelength)
    return bool(band.name) and band.name == other.name


def _find_channel(band: Band, model_bands: dict[Channel, Band], input_bands: Sequence[Band]) -> Channel:
    """Return a channel that reads `band`. A camera's filter may serve only one channel that is named by wavelength."""
    if band.name:
        return Channel(band.name)
    if not is_spectrum(input_bands):
        for channel, model_band in model_bands.items():
            if _is_available(band, [model_band]):
                return channel
    return Channel("R", float(f"{band.centre:g}"))
