"""The rows that a study can use, with their target, groups and bands."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from edge_runtime.core.bands import NOMINAL_CENTRES, Band, is_spectrum
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.formula import Channel, parse_formula
from edge_runtime.features.scatter import SCATTER_METHODS, Scatter
from edge_runtime.features.spectra import BandMixer, Smoothing
from edge_runtime.features.texture import TextureSettings
from edge_runtime.sensors.cameras.registry import get_camera_bands
from trainer.samples.table import Measurements, SampleTable
from trainer.samples.target import read_target

MIN_ROW_COUNT = 12
MAX_ROW_COUNT = 20_000

_MAX_MISSING_FRACTION = 0.2  # of the rows with a reading; a column with more missing cells is dropped
_WATER_VAPOUR_START_NM = 1300  # from here on, a band with any missing cell is dropped
_MIN_SCATTER_WAVELENGTH_COUNT = 3  # MSC fits a gain and an offset
_MIN_EXPECTED_BAND_COUNT = 3  # fewer bands suggest that column names were not recognised


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a sample table.

    Attributes
    ----------
    measurements : Measurements
        Each row's reflectance and textures.
    named_bands : tuple of Band
        The band that each band name in a formula refers to.
    is_spectrum : bool
        Whether the bands are a spectrum that is not resampled to a camera.
    texture : TextureSettings or None
        The settings with which the textures were extracted.
    target, groups, table_row_indices : ndarray of shape (row_count,)
        Each row's reading, group code and index in the table.
    smoothing, scatter : Smoothing, Scatter or None
        The spectral preprocessing that features use.
    """

    measurements: Measurements
    named_bands: tuple[Band, ...]
    is_spectrum: bool
    texture: TextureSettings | None
    target: np.ndarray
    groups: np.ndarray
    table_row_indices: np.ndarray
    smoothing: Smoothing = field(default_factory=Smoothing)
    scatter: Scatter | None = None

    def __len__(self) -> int:
        return len(self.target)

    @property
    def band_symbols(self) -> list[str]:
        """The symbols of the table's bands, or of the camera's if the spectra are resampled to a camera."""
        is_resampled = is_spectrum(self.measurements.bands) and not self.is_spectrum
        return [band.symbol for band in (self.named_bands if is_resampled else self.measurements.bands)]

    def select_rows(self, row_indices: np.ndarray) -> Dataset:
        """Return the dataset of the rows at `row_indices`."""
        return replace(
            self,
            measurements=self.measurements.select_rows(row_indices),
            target=self.target[row_indices],
            groups=self.groups[row_indices],
            table_row_indices=self.table_row_indices[row_indices],
        )

    def build_feature_set(self, features: Sequence[Feature]) -> FeatureSet:
        """Return `features` with only the bands and settings that they need, so that a model requires no more."""
        channels = [channel for feature in features for channel in feature.channels]
        symbols = {str(channel.base) for channel in channels}
        return FeatureSet(
            features=tuple(features),
            bands=tuple(band for band in self.named_bands if band.symbol in symbols),
            smoothing=self.smoothing,
            texture=self.texture if any(channel.statistic for channel in channels) else None,
            scatter=self.scatter if any(channel.source in SCATTER_METHODS for channel in channels) else None,
        )

    def fit_scatter_correction(self, wavelengths: Sequence[float]) -> Scatter | None:
        """Return a correction with the mean spectrum as reference, or None with too few `wavelengths` (nm)."""
        if len(wavelengths) < _MIN_SCATTER_WAVELENGTH_COUNT:
            return None
        smoothed = self.compute_feature_matrix(
            [Feature(name=f"S{wavelength:g}", formula=f"S{wavelength:g}") for wavelength in wavelengths]
        )
        return Scatter(
            wavelengths=tuple(float(f"{wavelength:g}") for wavelength in wavelengths),
            reference=smoothed.mean(axis=0).tolist(),
        )

    def compute_feature_matrix(self, features: Sequence[Feature]) -> np.ndarray:
        """Return the runtime's float32 values of `features` as float64, of shape (row_count, feature_count)."""
        return np.ascontiguousarray(self.measurements.compute_features(self.build_feature_set(features)).T, float)

    def can_compute(self, feature: Feature) -> bool:
        """Return whether the dataset has every band, texture and correction that `feature` needs."""
        names = {band.name for band in self.named_bands}
        for channel in feature.channels:
            if channel.source in SCATTER_METHODS:
                is_available = self.scatter is not None
            elif channel.statistic:
                is_available = channel in self.measurements.textures
            elif channel.wavelength is None:
                is_available = channel.source in names
            else:
                is_available = _can_mix(channel, Band(wavelength=channel.wavelength), self.measurements.bands)
            if not is_available:
                return False
        return True


def _can_mix(channel: Channel, band: Band, bands: Sequence[Band]) -> bool:
    try:
        BandMixer([channel], {band.symbol: band}, Smoothing(), bands)
    except BandError:
        return False
    return True


def make_dataset(table: SampleTable, target: str, unit: str | None, camera: str | None, notes: list[str]) -> Dataset:
    """Return the usable rows of `table`, each in a separate group. Omissions are appended to `notes`."""
    raw_table = table.raw_table
    readings = read_target(table, target, notes, unit)
    measurements = _drop_sparse_columns(table.measurements, np.isfinite(readings), notes)
    has_bands = np.isfinite([*measurements.reflectance, *measurements.textures.values()]).all(axis=0)
    for is_missing, reason in (
        (np.isnan(readings), f"no {target}"),
        (np.isfinite(readings) & ~has_bands, "a missing or impossible band"),
    ):
        if is_missing.any():
            line_list = format_list(raw_table.line_numbers[row_index] for row_index in np.flatnonzero(is_missing))
            notes.append(f"left out {is_missing.sum()} row(s) with {reason} (line {line_list})")
    row_indices = np.flatnonzero(np.isfinite(readings) & has_bands)
    if not MIN_ROW_COUNT <= len(row_indices) <= MAX_ROW_COUNT:
        message = f"{len(row_indices)} complete rows, but a study takes from {MIN_ROW_COUNT} to {MAX_ROW_COUNT:,}"
        raise InputError(f"{raw_table.path}: {'; '.join([message, *notes])}")
    if np.ptp(readings[row_indices]) == 0:
        raise InputError(
            f"{raw_table.path}: {target} is {readings[row_indices[0]]:g} in every row, so there is nothing to learn"
        )
    measurements = measurements.select_rows(row_indices)
    groups = np.arange(len(row_indices))
    has_spectrum = is_spectrum(measurements.bands)
    if len(measurements.bands) < _MIN_EXPECTED_BAND_COUNT:
        notes.append(f"the only bands found were {format_list(measurements.bands)}; check the other columns' titles")
    if has_spectrum:
        named_bands = _resolve_named_bands(measurements.bands, camera, notes)
    else:
        named_bands = tuple(band for band in measurements.bands if band.name)
    return Dataset(
        measurements=measurements,
        named_bands=named_bands,
        is_spectrum=has_spectrum and not camera,
        texture=table.settings.texture,
        target=readings[row_indices],
        groups=groups,
        table_row_indices=row_indices,
    )


def _drop_sparse_columns(measurements: Measurements, has_reading: np.ndarray, notes: list[str]) -> Measurements:
    def is_filled(values: np.ndarray) -> bool:
        return bool(np.isnan(values[has_reading]).sum() <= _MAX_MISSING_FRACTION * has_reading.sum())

    # In sunlight, water vapour absorbs parts of the SWIR. Drop those bands, and not the rows that lack them.
    has_data = np.isfinite(measurements.reflectance).any(axis=0) & has_reading
    band_indices = [
        band_index
        for band_index, (band, values) in enumerate(zip(measurements.bands, measurements.reflectance, strict=True))
        if is_filled(values) and (band.centre < _WATER_VAPOUR_START_NM or np.isfinite(values[has_data]).all())
    ]
    if not band_indices:
        raise InputError("every band column is empty in over a fifth of the rows that have a reading")
    textures = {channel: values for channel, values in measurements.textures.items() if is_filled(values)}
    dropped_names = [
        band.symbol for band_index, band in enumerate(measurements.bands) if band_index not in band_indices
    ]
    dropped_names += [str(channel) for channel in measurements.textures if channel not in textures]
    if dropped_names:
        notes.append(f"left out {len(dropped_names)} column(s) with many missing cells: {format_list(dropped_names)}")
    return Measurements(
        tuple(measurements.bands[band_index] for band_index in band_indices),
        measurements.reflectance[band_indices],
        textures,
    )


def _resolve_named_bands(bands: Sequence[Band], camera: str | None, notes: list[str]) -> tuple[Band, ...]:
    """Return the named bands that the spectrum `bands` covers: `camera`'s, or narrow bands at nominal centres."""
    requested_bands = (
        get_camera_bands(camera)
        if camera
        else [Band(name=name, wavelength=wavelength) for name, wavelength in NOMINAL_CENTRES.items()]
    )
    named_bands = tuple(
        band for band in requested_bands if _can_mix(parse_formula(band.symbol).channels[0], band, bands)
    )
    if camera and not named_bands:
        raise BandError(f"the spectra cover none of the {camera}'s bands")
    if camera:
        note = f"the spectra were resampled to the {camera}'s bands"
        if uncovered_bands := [str(band) for band in requested_bands if band not in named_bands]:
            note += f", bar {format_list(uncovered_bands)}"
        notes.append(note)
    return named_bands
