"""Detection of the band columns in a table's header."""

import re
from collections import defaultdict

import numpy as np

from edge_runtime.core.bands import BAND_LETTERS, SPECTRUM_MIN_BANDS, Band, is_spectrum, parse_band
from edge_runtime.core.errors import BandError
from edge_runtime.io.tables.cell_parsing import is_number
from edge_runtime.io.tables.files import Row

READING_COLUMN_PREFIX = "reading_"  # `extract` prepends it to a readings column whose name would parse as a band

_REFLECTANCE_MARKER = re.compile(r"[(\[]?%[)\]]?|reflectance|refl\b", re.IGNORECASE)
# The last number of a column name. Programs that allow no point in a name write 400.5 as 400_5 or 400p5.
_NUMBERED_NAME = re.compile(r"(.*?)(?<!\d)(\d{3,4}[_p]\d{1,6}|\d{1,4}(?:[.,]\d+)?)(\D*)")
_WAVELENGTH_STEM = re.compile(r"(?:wave(?:length)?|wvl?|wl|lambda|λ|refl?|rfl|rho|nm|um|r|x)+")
_OTHER_QUANTITY = re.compile(
    r"\b(?:a|abs\w*|t|tr|trans\w*|rad\w*|irr\w*|dn|raw|counts?|intensity|dark|white|spad"
    r"|sd|std\w*|se|cv|var\w*|err\w*|unc\w*|d|fd|deriv\w*|log|snv)\b"
)
_MIN_WAVELENGTH_NM = 180  # where UV spectrometers start; a series that starts lower counts bands or samples
_BAND_INDICES = frozenset(range(1, 301))  # X1 to X2151 are indices, although X300 and beyond resemble wavelengths
_MIN_SPAN_NM = 100
_WATER_ABSORPTION_NM = 1300  # beyond it, spectra are often published with gaps
_MAX_STEP_RATIO = 10  # to the median step; plot numbers such as 301 to 324 and 401 to 424 exceed it
_MIN_WAVELENGTH_FRACTION = 0.95  # of a header's numbers
_YEAR_RANGE = (1980, 2100)  # exclusive

BandColumn = tuple[Band, int]


def find_band_columns(column_names: Row) -> list[BandColumn]:
    """Return each band with its column index. The result is empty for a row of data.

    Raises
    ------
    BandError
        If two series of column names could each be the spectrum.
    """
    lowercase_names = {column_name.lower() for column_name in column_names}
    # A single letter is ambiguous: it may be a meter's colour channel in a table that also has green and red bands.
    if {"g", "r", "nir"} <= lowercase_names and not {"green", "red"} <= lowercase_names:
        column_names = [BAND_LETTERS.get(column_name.lower(), column_name) for column_name in column_names]
    series = _group_numbered_names(column_names)
    counter_columns = {
        column for numbers in series.values() if _BAND_INDICES.issubset(numbers.values()) for column in numbers
    }
    bands = {
        column: band
        for column, column_name in enumerate(column_names)
        if (band := _parse_column_name(column_name)) and (band.name or column not in counter_columns)
    }
    for stem, numbers in series.items():
        if _WAVELENGTH_STEM.fullmatch(stem.replace(" ", "")) and counter_columns.isdisjoint(numbers):
            bands = _convert_to_bands(numbers) | bands
    wavelength_bands = {column: band for column, band in bands.items() if not band.name}
    spectrum = wavelength_bands | _parse_formatted_wavelengths(column_names)
    if is_spectrum(list(spectrum.values())):
        bands = spectrum
    else:  # in a table of a few camera bands, a column named 2024 is a year
        bands = {
            column: band
            for column, band in bands.items()
            if not (column_names[column].isdigit() and _YEAR_RANGE[0] < band.centre < _YEAR_RANGE[1])
        }
    if len(bands) < 2:
        bands = _find_spectrum_with_any_stem(column_names, series) or bands
    return [(band, column) for column, band in sorted(bands.items())]


def has_band_column_names(row: Row) -> bool:
    """Return whether `row` is the header of a sample table."""
    try:
        return len(find_band_columns(row)) >= 2
    except BandError:
        return True


def is_band_column_name(column_name: str) -> bool:
    """Return whether `column_name` would be parsed as a band in a table of camera bands."""
    return bool(_parse_column_name(column_name) or find_band_columns([column_name]))


def _parse_column_name(column_name: str) -> Band | None:
    return parse_band(_REFLECTANCE_MARKER.sub("", column_name).strip(" _"))


def _group_numbered_names(column_names: Row) -> dict[str, dict[int, float]]:
    """Return {stem: {column: number}}. The stem is the words of the name: `wave nm` for `Wave_500nm`."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for column, column_name in enumerate(column_names):
        if not column_name.startswith(READING_COLUMN_PREFIX) and (
            match := _NUMBERED_NAME.fullmatch(column_name[:200].lower())
        ):
            tokens = re.findall(
                r"[^\W\d_]+", _REFLECTANCE_MARKER.sub("refl", f"{match[1]} {match[3].replace('%', '')}")
            )
            series[" ".join(tokens)][column] = float(re.sub("[,_p]", ".", match[2]))
    return series


def _convert_to_bands(numbers: dict[int, float]) -> dict[int, Band]:
    """Return the band of each number that is a wavelength, in nanometres or in fractional micrometres."""
    is_micrometres = max(numbers.values()) < 10 and any(number % 1 for number in numbers.values())
    factor = 1000 if is_micrometres else 1
    return {column: band for column, number in numbers.items() if (band := parse_band(f"{number * factor:.7g}"))}


def _find_spectrum_with_any_stem(column_names: Row, series: dict[str, dict[int, float]]) -> dict[int, Band]:
    """Return the series, such as `spc.400` to `spc.900`, whose numbers are spaced as a spectrometer's are."""
    spectra = []
    for stem, numbers in series.items():
        if not stem or len(numbers) < SPECTRUM_MIN_BANDS or _OTHER_QUANTITY.search(stem):
            continue
        bands = _convert_to_bands(numbers)
        wavelengths = np.unique([band.centre for band in bands.values()])
        is_counter = any(number < _MIN_WAVELENGTH_NM for column, number in numbers.items() if column not in bands)
        if is_counter or len(wavelengths) < SPECTRUM_MIN_BANDS or np.ptp(wavelengths) < _MIN_SPAN_NM:
            continue
        steps = np.diff(wavelengths)
        if (steps[wavelengths[1:] < _WATER_ABSORPTION_NM] <= _MAX_STEP_RATIO * np.median(steps)).all():
            spectra.append(bands)
    if len(spectra) > 1:
        first, second = (column_names[min(bands)] for bands in spectra[:2])
        raise BandError(
            f"the columns like {first!r} and those like {second!r} could each be reflectance; remove one set"
        )
    return spectra[0] if spectra else {}


def _parse_formatted_wavelengths(column_names: Row) -> dict[int, Band]:
    """Parse numbers as a spreadsheet may show them: `4.00E+02`, `1 000`, or micrometres with no unit.

    Reflectances such as 0.45 and 2.289 % have the same form. So the row's numbers must either be sorted or nearly
    all be wavelengths.
    """
    numbers = {}
    for column, column_name in enumerate(column_names):
        if re.fullmatch(r"\d[.,\s]\d+(e\+?0?[23])?", column_name, re.IGNORECASE):
            number = float(re.sub(r"[,\s]", ".", column_name))
            numbers[column] = number * 1000 if number < 10 else number  # 1,000 is the same in nm and in micrometres
    bands = {column: band for column, number in numbers.items() if (band := parse_band(f"{number:g}"))}
    if not bands:
        return {}
    other_numbers = [
        column_name for column, column_name in enumerate(column_names) if column not in bands and is_number(column_name)
    ]
    invalid_count = sum(not parse_band(column_name) for column_name in other_numbers)
    is_sorted = bool((np.diff(list(numbers.values())) > 0).all())
    return bands if is_sorted or len(bands) >= _MIN_WAVELENGTH_FRACTION * (len(bands) + invalid_count) else {}
