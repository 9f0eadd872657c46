"""Identification of a raster's bands from its descriptions, tags and ENVI sidecar header."""

import re
from collections.abc import Mapping
from pathlib import Path

from rasterio.io import DatasetReader

from edge_runtime.core.bands import Band, parse_band
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.io.raster.envi_header import read_header

_WAVELENGTH_KEYS = ("wavelength", "centralwavelength", "centerwavelength", "centralwavelengthum", "wavelengthnm")
_WIDTH_KEYS = ("fwhm", "fwhmum", "wavelengthfwhm")
_NAME_KEYS = ("bandname", "name", "description", "longname")
# Smaller values are in micrometres, and others in nanometres.
_MAX_MICROMETRE_WAVELENGTH = 20
_MAX_MICROMETRE_WIDTH = 0.3


def read_band_labels(path: Path, dataset: DatasetReader) -> list[Band | None]:
    """Return the band of each layer of `dataset`, which was opened from `path`, or None for an unlabelled layer.

    The colour interpretation is ignored, since stitchers mark any first three bands as red, green and blue.
    """
    dataset_tags = _normalise_keys(dataset.tags(ns="ENVI") | dataset.tags())
    wavelength_list = dataset_tags.get("wavelength") or dataset_tags.get("wavelengths", "")
    dataset_wavelengths = re.findall(r"\d+(?:\.\d+)?", wavelength_list)
    header_bands = _read_header_bands(path, dataset.count)
    labels = []
    for number, description in enumerate(dataset.descriptions, 1):
        tags = _normalise_keys(dataset.tags(number, ns="IMAGERY") | dataset.tags(number))
        texts = [description, *map(tags.get, _NAME_KEYS), dataset_tags.get(f"band{number}")]
        band = next(filter(None, (parse_band(text, allow_surrounding_text=True) for text in texts if text)), None)
        header_band = header_bands[number - 1] if number <= len(header_bands) else None

        wavelength_texts = [tags.get(key) for key in _WAVELENGTH_KEYS]
        if len(dataset_wavelengths) == dataset.count:
            wavelength_texts.append(dataset_wavelengths[number - 1])
        wavelength = (
            _parse_nanometres(wavelength_texts, _MAX_MICROMETRE_WAVELENGTH)
            or (band and band.wavelength)
            or (header_band and header_band.wavelength)
        )
        if wavelength:
            width = _parse_nanometres([tags.get(key) for key in _WIDTH_KEYS], _MAX_MICROMETRE_WIDTH)
            band = Band(name=band.name if band else None, wavelength=wavelength, fwhm=width)
        labels.append(band or header_band)
    return labels


def find_sidecar_header(path: Path) -> Path | None:
    """Return the ENVI header that some programs write beside the TIFF `path`, or None."""
    candidates = (path.with_name(stem + suffix) for stem in (path.name, path.stem) for suffix in (".hdr", ".HDR"))
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _read_header_bands(path: Path, layer_count: int) -> tuple[Band, ...]:
    """Return the bands of the sidecar header of `path`, if it describes all its layers or all but one."""
    header_path = find_sidecar_header(path)
    if not header_path:
        return ()
    try:
        header = read_header(header_path)
    except InputError:  # other formats use the extension too
        return ()
    with prefix_errors(header_path):
        if header.parse_integer("bands") not in (layer_count, layer_count - 1):
            return ()
        return header.bands or ()


def _normalise_keys(tags: Mapping[str, str]) -> dict[str, str]:
    return {re.sub(r"[\W_]", "", key.lower()): value for key, value in tags.items()}


def _parse_nanometres(texts: list[str | None], max_micrometre_value: float) -> float | None:
    """Return the number that starts the first non-empty text, in nm. Return None if it is absent or zero."""
    match = re.match(r"\s*(\d{1,6}(?:[.,]\d+)?)", next(filter(None, texts), ""))
    if not match:
        return None
    value = float(match[1].replace(",", "."))
    if value < max_micrometre_value:
        value = round(value * 1000, 6)
    return value or None
