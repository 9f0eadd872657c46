"""A spectrometer program's text export of one spectrum: any header lines, then wavelength and reflectance."""

import re

import numpy as np

from edge_runtime.core.bands import SPECTRUM_MIN_BANDS
from edge_runtime.core.errors import InputError
from edge_runtime.sensors.radiometry.plausibility import MAX_REFLECTANCE
from trainer.samples.spectrometers.spectrum import Spectrum

_NUMBER = r"[+-]?(?:\d+(?:[.,]\d+)?(?:e[+-]?\d+)?|nan|inf)"
# The comma is tried last, because it may be the decimal mark.
_ROW_FORMATS = (
    re.compile(rf"({_NUMBER})(?:\s*[;|]\s*|,?\s+)({_NUMBER})[;,]?", re.IGNORECASE),
    re.compile(rf"(\d+(?:\.\d+)?(?:e\+?\d+)?),({_NUMBER}),?", re.IGNORECASE),
)
_MALFORMED_WAVELENGTH_ROW = re.compile(rf"\d[\w.]*[\s;|,]+{_NUMBER}[;,]?", re.IGNORECASE)
_OTHER_QUANTITY = re.compile(r"(?:ir)?radiance|absorbance|transmi(?:ttance|ssion)|\bcounts\b", re.IGNORECASE)
_WAVELENGTH_RANGE_NM = (100, 5000)
_BRIGHT_PERCENTILE = 75  # above the visible range's fraction of a spectrum, and below that of its noisy bands
_MIN_MONOTONICITY = 0.9  # the mean sign of the steps; the wavelength may step back where detectors overlap


def is_text_export(text: str) -> bool:
    """Return whether `text` has rows of two numbers, the first of which are sorted wavelengths."""
    wavelengths = _convert_to_nanometres([row[0] for row in _parse_rows(text.splitlines()).values()])
    if len(wavelengths) < SPECTRUM_MIN_BANDS:
        return False
    steps = np.sign(np.diff(wavelengths))
    is_in_range = _WAVELENGTH_RANGE_NM[0] < wavelengths.min() and wavelengths.max() < _WAVELENGTH_RANGE_NM[1]
    return bool(is_in_range and abs(steps.mean()) > _MIN_MONOTONICITY)


def read_text_export(text: str) -> Spectrum:
    """Parse an export. Wavelengths are in nm or micrometres, and reflectance is a fraction or percent."""
    if not is_text_export(text):
        raise InputError("not a text export of one spectrum; expected two columns, wavelength and reflectance")
    lines = text.splitlines()
    rows = _parse_rows(lines)
    first_index = min(rows)
    last_index = max(rows)
    first_wavelength, second_wavelength = (wavelength for wavelength, _ in list(rows.values())[:2])
    for index in range(first_index):
        expected_distance = abs(second_wavelength - first_wavelength) * (first_index - index)
        if _is_malformed_row(lines[index], first_wavelength, expected_distance):
            first_index = index
            break
    for index in range(first_index, len(lines)):
        # A footer may follow the data, but does not start with a digit.
        if index not in rows and re.match(r"\W*\w" if index < last_index else r"\W*\d", lines[index]):
            raise InputError(f"line {index + 1} is {lines[index][:40]!r}; expected a wavelength and a reflectance")
    header = "\n".join(lines[:first_index])
    if (quantity := _OTHER_QUANTITY.search(header)) and "reflect" not in header.lower():
        raise InputError(f"its header says {quantity[0]!r}; export the spectrum as reflectance")
    wavelengths, values = np.transpose(list(rows.values()))
    wavelengths = _convert_to_nanometres(wavelengths.tolist())
    order = slice(None, None, 1 if wavelengths[0] < wavelengths[-1] else -1)
    level = np.percentile(np.where(np.isfinite(values), values, 0), _BRIGHT_PERCENTILE)
    if level > 100 * MAX_REFLECTANCE:
        raise InputError(f"its values reach {level:.0f}; expected reflectance as a fraction or in percent")
    return Spectrum.from_detectors(wavelengths[order], values[order] / (100 if level > MAX_REFLECTANCE else 1))


def _is_malformed_row(line: str, first_wavelength: float, expected_distance: float) -> bool:
    """Return whether a `line` above the first valid row is a data row, because one of its two fields is intact.

    `expected_distance` is how far a data row's wavelength would be from `first_wavelength`, in the file's unit.
    """
    line = line.replace('"', "").strip()
    if _MALFORMED_WAVELENGTH_ROW.fullmatch(line):
        return True
    # A comma after the digits may be a decimal mark or a separator.
    matches = (re.match(rf"\d+(?:{mark}\d+)?(?:e[+-]?\d+)?", line, re.IGNORECASE) for mark in (r"\.", ","))
    distances = [abs(float(match[0].replace(",", ".")) - first_wavelength) for match in matches if match]
    return any(distance <= 2 * expected_distance for distance in distances)


def _parse_rows(lines: list[str]) -> dict[int, tuple[float, float]]:
    """Return the two numbers of each data line, by line index."""
    lines = [line.replace('"', "").strip() for line in lines]
    candidates = (
        {index: match for index, line in enumerate(lines) if (match := row_format.fullmatch(line))}
        for row_format in _ROW_FORMATS
    )
    matches = max(candidates, key=len)
    return {
        index: (float(match[1].replace(",", ".")), float(match[2].replace(",", ".")))
        for index, match in matches.items()
    }


def _convert_to_nanometres(wavelengths: list[float]) -> np.ndarray:
    return np.round(np.array(wavelengths) * (1000 if max(wavelengths, default=0) < 10 else 1), 6)
