"""Turns the arguments of `Model.predict_spectra` into bands and reflectance."""

from collections.abc import Mapping, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from edge_runtime.core.bands import Band, assign_band_names, convert_to_nanometres, parse_band
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.io.raster.xarray_grids import is_xarray
from edge_runtime.sensors.arrays import check_band_coordinates
from edge_runtime.sensors.cameras.registry import complete_bands

_LABEL_TOLERANCE_NM = 1  # a label may be rounded


def read_spectra(
    reflectance: Any, wavelengths: Any, camera: str | None, stated_bands: Sequence[Band] = ()
) -> tuple[tuple[Band, ...], np.ndarray]:
    """Return the bands in wavelength order, and the unscaled values as (band, sample), with NaN where missing.

    A band that has only a name gets its wavelength from `stated_bands`, or else from `camera`.

    Raises
    ------
    InputError
        If `reflectance` is not (sample, band) numbers, or if `wavelengths` are invalid or contradict its labels.
    """
    if wavelengths is None and is_xarray(reflectance):
        check_band_coordinates(reflectance)
    reflectance, labels = _split_labels(reflectance)
    if wavelengths is None and labels is None:
        raise BandError("reflectance does not label its bands; give wavelengths=, in nm or as band names")
    bands = parse_band_labels(labels if wavelengths is None else wavelengths, labels)
    try:
        values = np.atleast_2d(np.ma.filled(np.ma.asarray(reflectance, float), np.nan))
    except (TypeError, ValueError) as error:
        raise InputError(f"reflectance must be numbers of shape (sample, band): {error}") from None
    if values.ndim != 2 or values.shape[1] != len(bands) or not values.size:
        remedy = "; transpose it" if values.ndim == 2 and len(values) == len(bands) else ""
        raise InputError(f"expected reflectance of shape (samples, {len(bands)} bands), got {values.shape}{remedy}")
    values = np.where(np.isfinite(values), values, np.nan)
    if len(set(bands)) < len(bands):
        raise BandError(f"the band {next(band for band in bands if bands.count(band) > 1)} is given twice")
    _check_square_orientation(values)
    band_by_name = {band.name: band for band in stated_bands}
    bands = [band if band.wavelength else band_by_name.get(band.name, band) for band in bands]
    order = sorted(range(len(bands)), key=lambda index: bands[index].centre)
    return complete_bands([bands[index] for index in order], camera), values.T[order]


def get_row_labels(table: Any) -> Any:
    """Return the index of a pandas frame, or None for anything else."""
    return table.index if nw.dependencies.is_pandas_dataframe(table) else None


def parse_band_labels(wavelengths: Any, labels: Sequence[Any] | None) -> list[Band]:
    """Return the band of each of `wavelengths`. Raise `BandError` if one is invalid or contradicts `labels`."""
    bands = [_parse_label(label) for label in list_band_labels(wavelengths)]
    if labels is not None and labels is not wavelengths and len(labels) == len(bands):
        _check_labels(labels, bands)
    return bands


def _split_labels(reflectance: Any) -> tuple[Any, list[Any] | None]:
    """Return the values and band labels of a frame, series, dict or DataArray, or else `reflectance` and None."""
    if isinstance(reflectance, Mapping):
        return list(zip(*map(np.atleast_1d, reflectance.values()), strict=True)), list(reflectance)
    if nw.dependencies.is_pandas_series(reflectance):
        return reflectance.to_numpy(), reflectance.index.tolist()
    frame = nw.from_native(reflectance, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return frame.to_numpy(), frame.columns
    coordinate = getattr(reflectance, "coords", {}).get("wavelength")
    if coordinate is not None and coordinate.ndim == 1:
        labels = coordinate.values.tolist()
        if "band_name" in reflectance.coords:
            names = reflectance["band_name"].values.tolist()
            labels = [name if np.isnan(label) else label for label, name in zip(labels, names, strict=True)]
        return reflectance.transpose(..., *coordinate.dims).values, labels
    return reflectance, None


def list_band_labels(wavelengths: Any) -> list[Any]:
    """Return the items of a sequence, an array or a coordinate. Raise `BandError` unless it has one dimension."""
    if np.ndim(wavelengths) != 1:
        raise BandError(f"wavelengths must be a sequence with one item for each band, got {wavelengths!r:.60}")
    return list(wavelengths.values if is_xarray(wavelengths) else wavelengths)


def normalise_band_label(label: object) -> str:
    """Return `label` as text for `parse_band`, with a number of micrometres converted to nm."""
    text = str(label)  # so that a float32 keeps its shortest decimal
    if text.isdecimal():  # 1 and 2 are column numbers
        return text
    try:
        return str(convert_to_nanometres(float(text)))
    except ValueError:
        return text


def _find_band(label: Any) -> Band | None:
    """Return the band of a name, of a label such as ``R550``, or of a wavelength in nm or micrometres."""
    return label if isinstance(label, Band) else parse_band(normalise_band_label(label))


def _parse_label(label: Any) -> Band:
    band = _find_band(label)
    if band is None:
        raise BandError(
            f"{str(label)!r} is not a band's name or a wavelength from 300 to 2600 nm; "
            "give only the columns of reflectance, with their wavelengths"
        )
    return band


def _check_labels(labels: Sequence[Any], bands: Sequence[Band]) -> None:
    """Raise `BandError` if one of the data's own `labels` is another band than the argument gives it."""
    if any(str(label).isdecimal() and _find_band(label) is None for label in labels):
        return  # they number the rows or columns, as pandas does by default, even where they pass 300
    for label, band in zip(labels, bands, strict=True):
        if (labelled_band := _find_band(label)) is None:
            continue
        if labelled_band.wavelength and band.wavelength:
            is_same = abs(labelled_band.wavelength - band.wavelength) <= _LABEL_TOLERANCE_NM
        else:
            is_same = assign_band_names([labelled_band])[0].name == assign_band_names([band])[0].name
        if not is_same:
            raise BandError(f"wavelengths calls the column {label!r} {band}; correct wavelengths or leave it out")


def _check_square_orientation(values: np.ndarray) -> None:
    """Raise `InputError` if square `values` look transposed: plants differ more between bands than between samples."""
    if values.shape[0] != values.shape[1] or not np.isfinite(values).any():
        return
    masked_values = np.ma.masked_invalid(values)
    band_std, sample_std = (np.ma.median(masked_values, axis=axis).std() for axis in (0, 1))
    if sample_std > band_std:
        raise InputError(
            f"reflectance of shape {values.shape} varies more between its rows than between its columns, so it looks "
            "like (band, sample); transpose it, or if it is (sample, band), predict it in two parts"
        )
