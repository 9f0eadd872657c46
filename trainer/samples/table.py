"""A sample table: mean reflectance and textures per row. No other column is ever a feature."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge_runtime.core.bands import Band, find_band
from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.features.formula import Channel, parse_channel
from edge_runtime.io.tables.files import Row
from edge_runtime.io.tables.layout import read_text_table
from edge_runtime.io.tables.text_table import TextTable, normalise_column_name
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.sensors.cameras.registry import complete_bands
from edge_runtime.sensors.radiometry.sample_scale import convert_to_fractions
from trainer.samples.band_titles import find_band_columns, has_band_column_names
from trainer.samples.settings import (
    DEFAULT_SETTINGS,
    RADIOMETRY_COLUMN,
    SETTINGS_COLUMN,
    TableSettings,
    apply_radiometry_column,
    get_settings_path,
    merge_settings,
    read_settings_column,
    read_settings_file,
)

OVERLAP_COLUMN = "overlap_group"
SWIR_START_NM = 1050


@dataclass(frozen=True)
class Measurements:
    """The inputs of features: `reflectance` of shape (band, row), and `textures` of shape (row,) by channel."""

    bands: tuple[Band, ...]
    reflectance: np.ndarray
    textures: dict[Channel, np.ndarray]

    def select_rows(self, row_indices: np.ndarray) -> Measurements:
        """Return the measurements of the rows at `row_indices`."""
        textures = {channel: values[row_indices] for channel, values in self.textures.items()}
        return Measurements(self.bands, self.reflectance[:, row_indices], textures)

    def select_wavelengths(self, wavelength_range: tuple[float, float] | None) -> Measurements:
        """Return the bands within the inclusive `wavelength_range` in nm, or all if it is None."""
        low, high = wavelength_range or (0, np.inf)
        indices = [index for index, band in enumerate(self.bands) if low <= band.centre <= high]
        if not indices:
            raise BandError(f"the table has no band from {low:g} to {high:g} nm")
        return Measurements(tuple(self.bands[index] for index in indices), self.reflectance[indices], self.textures)

    @property
    def has_swir(self) -> bool:
        """Whether any band is beyond `SWIR_START_NM`."""
        return self.bands[-1].centre > SWIR_START_NM

    def compute_features(self, inputs: FeatureSet) -> np.ndarray:
        """Return the features of `inputs`, of shape (feature, row), computed by the runtime's code."""
        return inputs.compute_features(self.compute_channels(inputs))

    def compute_channels(self, inputs: FeatureSet) -> np.ndarray:
        """Return the channels of `inputs`, of shape (channel, row). Raise BandError if one is missing."""
        if missing_channels := [channel for channel in inputs.texture_channels if channel not in self.textures]:
            raise BandError(
                f"the model needs the texture {missing_channels[0]}; make the table with spadmap-train extract"
            )
        return inputs.compute_sample_channels(self.bands, self.reflectance, self.textures)

    @property
    def red_and_nir(self) -> np.ndarray | None:
        """The red and NIR reflectance, of shape (2, row), or None if either band is missing."""
        red, nir = (find_band(self.bands, name) for name in ("red", "nir"))
        return None if red is None or nir is None else self.reflectance[[red, nir]]

    @property
    def nir_level(self) -> float | None:
        """The median of the positive NIR reflectances, or None if there are none."""
        nir_index = find_band(self.bands, "nir")
        positive_values = [] if nir_index is None else self.reflectance[nir_index][self.reflectance[nir_index] > 0]
        return float(np.median(positive_values)) if len(positive_values) else None


@dataclass(frozen=True)
class SampleTable:
    """A parsed sample table. `input_columns` are the indices of its band and texture columns in `raw_table`."""

    raw_table: TextTable
    measurements: Measurements
    settings: TableSettings
    input_columns: frozenset[int]
    notes: tuple[str, ...]


def read_sample_table(
    path: Path, camera: str | None = None, scale: float | None = None, encoding: str | None = None
) -> SampleTable:
    """Read a CSV or xlsx sample table, and the settings file that `extract` wrote for it.

    Parameters
    ----------
    path : Path
        The table.
    camera : str, optional
        The camera whose wavelengths apply to bands that have only a name.
    scale : float, optional
        The value that means a reflectance of 1. By default, fractions and percent are detected.
    encoding : str, optional
        The text encoding of a CSV file.

    Returns
    -------
    SampleTable
        Reflectance is a float32 fraction, and NaN where it is missing or implausible.

    Raises
    ------
    BandError
        If the table has no band columns, or they are ambiguous.
    InputError
        If the scale cannot be determined, or the table or its settings are invalid.
    """
    raw_table = read_text_table(path, has_band_column_names, encoding)
    return parse_sample_table(raw_table, read_settings_file(path), camera, scale)


def parse_sample_table(
    raw_table: TextTable, settings: TableSettings | None, camera: str | None = None, scale: float | None = None
) -> SampleTable:
    """Parse the bands and textures of `raw_table`. `scale` is the value that means a reflectance of 1.

    `settings` is None if the table has no settings file. Its own `SETTINGS_COLUMN` takes precedence.
    """
    path = raw_table.path
    with prefix_errors(path):
        band_columns = find_band_columns(raw_table.header)
    columns = _deduplicate_band_columns(raw_table, band_columns)
    stated_settings = read_settings_column(raw_table, list(columns.values())) or settings
    settings = apply_radiometry_column(stated_settings or DEFAULT_SETTINGS, raw_table)
    reflectance = np.array([raw_table.parse_numbers(column) for column in columns.values()])
    texture_columns = {
        channel: column
        for column, column_name in enumerate(raw_table.header)
        if (channel := parse_channel(column_name)) and channel.statistic
    }
    notes = list(raw_table.notes)
    with prefix_errors(path):
        if not columns:
            raise BandError(
                "no band columns; name them blue, green, red, rededge and nir, or by wavelength in nm, or give "
                "what spadmap-train extract makes of these readings. "
                f"It has {', '.join(raw_table.header[:20])}"
            )
        stated_bands = {band.name: band for band in settings.bands if band.name}
        bands = complete_bands(
            [band if band.wavelength else stated_bands.get(str(band.name), band) for band in columns], camera
        )
        reflectance, diagnostics = convert_to_fractions(reflectance, bands, scale)
    notes += format_diagnostics(diagnostics)
    valid_texture_columns = {
        channel: column
        for channel, column in texture_columns.items()
        if settings.texture and str(channel.base) in settings.texture.ranges
    }
    missing_settings = f"{get_settings_path(path).name}, from extract, is not beside the table"
    if isinstance(path, TemporaryPath):
        missing_settings = f"the data has no column {SETTINGS_COLUMN}; open the file of extract with read_samples()"
    if raw_table.find_column(RADIOMETRY_COLUMN) is not None and not stated_settings:
        notes.append(f"the wavelengths, mask and support of extract are not known: {missing_settings}")
    if len(valid_texture_columns) < len(texture_columns):
        reason = "the rows do not all have the same texture settings" if stated_settings else missing_settings
        notes.append(f"the texture columns were left out: {reason}")
    measurements = Measurements(
        bands,
        reflectance,
        {
            channel: raw_table.parse_numbers(column).astype(np.float32)
            for channel, column in valid_texture_columns.items()
        },
    )
    input_columns = frozenset([*columns.values(), *texture_columns.values()])
    return SampleTable(raw_table, measurements, settings, input_columns, tuple(notes))


def concatenate_tables(tables: Sequence[SampleTable]) -> SampleTable:
    """Return the rows of `tables` as one table, with merged settings and consecutive line numbers.

    Raises InputError if the tables differ in their bands, calibration or shade correction.
    """
    first_table = tables[0]
    for table in tables[1:]:
        if (
            table.measurements.bands != first_table.measurements.bands
            or table.settings.radiometry != first_table.settings.radiometry
            or table.settings.shade != first_table.settings.shade
        ):
            raise InputError(
                f"{table.raw_table.path} has other bands, calibration or --shade than {first_table.raw_table.path}"
            )
    if len(tables) == 1:
        return first_table
    column_names_by_key = {
        normalise_column_name(column_name): column_name
        for table in tables[::-1]
        for column_name in table.raw_table.header
    }
    header = list(column_names_by_key.values())
    rows: list[Row] = []
    line_numbers: list[int] = []
    for table in tables:
        columns = list(map(table.raw_table.find_column, header))
        line_offset = line_numbers[-1] if line_numbers else 0
        rows += [["" if column is None else row[column] for column in columns] for row in table.raw_table.rows]
        line_numbers += [line_offset + line for line in table.raw_table.line_numbers]
    parts = [table.measurements for table in tables]
    settings = merge_settings([table.settings for table in tables])
    common_channels = [
        channel for channel in parts[0].textures if settings.texture and all(channel in part.textures for part in parts)
    ]
    textures = {channel: np.concatenate([part.textures[channel] for part in parts]) for channel in common_channels}
    measurements = Measurements(parts[0].bands, np.hstack([part.reflectance for part in parts]), textures)
    raw_table = TextTable(first_table.raw_table.path, header, rows, line_numbers)
    notes = tuple(note for table in tables for note in table.notes)
    input_columns = frozenset(
        raw_table.require_column(first_table.raw_table.header[column]) for column in first_table.input_columns
    )
    return SampleTable(raw_table, measurements, settings, input_columns, tuple(dict.fromkeys(notes)))


def _deduplicate_band_columns(raw_table: TextTable, columns: list[tuple[Band, int]]) -> dict[Band, int]:
    """Return each band's column index, in wavelength order. A band may repeat only with identical cells."""
    column_by_band: dict[Band, int] = {}
    for band, column in sorted(columns, key=lambda entry: entry[0].centre):
        if raw_table.get_texts(column_by_band.setdefault(band, column)) != raw_table.get_texts(column):
            raise BandError(f"{raw_table.path}: two columns hold {band}, and they differ; remove one")
    return column_by_band
