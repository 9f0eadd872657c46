"""Spectral bands, and the parsing of their names and wavelengths."""

import re
from collections.abc import Sequence

from pydantic import PositiveFloat, model_validator

from edge_runtime.core.errors import BandError
from edge_runtime.core.strict_model import StrictModel

# The wavelength range of each band name, and the nominal centre that represents the name in a spectrum, in nm.
BAND_RANGES_NM = {
    "blue": (430.0, 510.0),
    "green": (520.0, 570.0),
    "red": (620.0, 690.0),
    "rededge": (700.0, 750.0),
    "nir": (760.0, 920.0),
}
NOMINAL_CENTRES = {"blue": 475.0, "green": 555.0, "red": 670.0, "rededge": 720.0, "nir": 800.0}
BAND_NAMES = tuple(BAND_RANGES_NM)
BAND_LETTERS = {"b": "blue", "g": "green", "r": "red", "re": "rededge"}  # only where context says that they are bands
SPECTRUM_MIN_BANDS = 16

_MAX_LABEL_LENGTH = 200  # characters; the rest of a label is not parsed
_MAX_BAND_WIDTH_NM = 200  # a wider range, such as "400-1000", is not one band
_MAX_MICROMETRE_VALUE = 10  # a smaller wavelength is in micrometres
_MIN_WAVELENGTH_NM = 300
_MAX_WAVELENGTH_NM = 2600

_RED_EDGE_START_NM = 690
_RED_EDGE_END_NM = 760
_VISIBLE_TOLERANCE_NM = 15.0
_RED_EDGE_TOLERANCE_NM = 5.0
_NIR_TOLERANCE_NM = 25.0

_SPELLINGS = {name: name for name in BAND_NAMES} | {"nearinfrared": "nir", "nearir": "nir"}
_NANOMETRES = r"nm|nano-?met(?:er|re)s?"
_MICROMETRES = r"[uµμ]m|micro-?met(?:er|re)s?|microns?"
_DECIMAL = r"\d{1,4}(?:[.,]\d+)?"
# A wavelength, optionally followed by the end of a range or by a width.
_WAVELENGTH = re.compile(
    rf"(?<![\d.,])(?P<first>\d{{3,4}}(?:[.,]\d+)?|\d[.,]\d+(?= ?(?:{_MICROMETRES})))"
    rf"(?: ?(?:{_NANOMETRES})? ?(?:[-\u2013] ?(?P<last>\d{{3,4}})|(?:/|±|\+/?-) ?{_DECIMAL}))?"
    rf"[ _]?(?P<unit>{_NANOMETRES}|{_MICROMETRES})?"
)
_BAND_NUMBER_PREFIX = re.compile(r"^(?:b|band|channel|layer)[ _]?\d{1,3}(?=[ _:(-]+\w)")
_IGNORED_TOKENS = re.compile(r"\b(?:band|channel|reflectance|wavelength|wl|nm)\b")


class Band(StrictModel):
    """A band, known by its name, its centre in nm, or both."""

    name: str | None = None
    wavelength: PositiveFloat | None = None
    fwhm: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_identity(self) -> Band:
        if self.name is None and self.wavelength is None:
            raise ValueError("a band needs a name or a wavelength")
        if self.name is not None and self.name not in BAND_NAMES:
            raise ValueError(f"a band's name is one of {', '.join(BAND_NAMES)}")
        return self

    @property
    def centre(self) -> float:
        """The wavelength in nm, or the name's nominal centre. Use it to sort bands, never to match them."""
        return self.wavelength or NOMINAL_CENTRES[str(self.name)]

    @property
    def symbol(self) -> str:
        """The identifier of this band in a formula, such as ``red`` or ``R550``."""
        return self.name or f"R{self.wavelength:g}"

    def __str__(self) -> str:
        if self.name and self.wavelength:
            return f"{self.name} {self.wavelength:g} nm"
        return self.name or f"{self.wavelength:g} nm"


def parse_band(text: str, *, allow_surrounding_text: bool = False) -> Band | None:
    """Parse a label such as ``Red Edge``, ``550``, ``R550``, ``0.55 um`` or ``Band 3: red (668 nm)``.

    Return None if `text` names no band. With `allow_surrounding_text`, a wavelength that has a unit is accepted among
    any other words.
    """
    text = _BAND_NUMBER_PREFIX.sub("", text[:_MAX_LABEL_LENGTH].strip().lower())
    matches = list(_WAVELENGTH.finditer(text))
    if not matches:
        name = _SPELLINGS.get(_normalise_name(text))
        return Band(name=name) if name else None

    match = next((candidate for candidate in matches if candidate["unit"]), matches[0])
    word = _normalise_name(text[: match.start()] + " " + text[match.end() :])
    is_band = word in (*_SPELLINGS, "", "r", "x", "b") or (allow_surrounding_text and match["unit"])
    wavelength = _parse_wavelength(match)
    if not is_band or wavelength is None:
        return None
    return Band(name=_SPELLINGS.get(word), wavelength=wavelength)


def _normalise_name(text: str) -> str:
    """Return `text` without punctuation, spaces and `_IGNORED_TOKENS`."""
    return re.sub(r"[\s=:,()\[\]-]", "", _IGNORED_TOKENS.sub("", text.replace("_", " ")))


def _parse_wavelength(match: re.Match[str]) -> float | None:
    """Return the centre in nm of a match of `_WAVELENGTH`, or None if it is implausible for a band."""
    wavelength = float(match["first"].replace(",", "."))
    if match["last"]:
        range_end = float(match["last"])
        if not 0 < range_end - wavelength < _MAX_BAND_WIDTH_NM:
            return None
        wavelength = (wavelength + range_end) / 2
    wavelength = convert_to_nanometres(wavelength)
    return wavelength if _MIN_WAVELENGTH_NM <= wavelength <= _MAX_WAVELENGTH_NM else None


def convert_to_nanometres(wavelength: float) -> float:
    """Return `wavelength`, which is in nm or in micrometres, in nm."""
    return round(wavelength * 1000, 6) if wavelength < _MAX_MICROMETRE_VALUE else wavelength


def parse_band_list(tokens: Sequence[str]) -> tuple[Band, ...]:
    """Return the band of each of `tokens`, with names assigned. Raise `BandError` for an invalid token."""
    if invalid_tokens := [token for token in tokens if not parse_band(token)]:
        raise BandError(f"{invalid_tokens[0].strip()!r} is not {', '.join(BAND_NAMES)} or a wavelength in nm")
    return assign_band_names(list(filter(None, map(parse_band, tokens))))


def is_spectrum(bands: Sequence[Band]) -> bool:
    """Return whether `bands` sample a continuous spectrum, as opposed to a multispectral camera's filters."""
    return len(bands) >= SPECTRUM_MIN_BANDS and all(band.wavelength for band in bands)


def assign_band_names(bands: Sequence[Band]) -> tuple[Band, ...]:
    """Return `bands` with names derived from their wavelengths. The bands of a spectrum are unchanged."""
    if is_spectrum(bands):
        return tuple(bands)
    named_bands = [band.model_copy(update={"name": _resolve_band_name(band, bands)}) for band in bands]
    symbols = [band.symbol for band in named_bands]
    if duplicates := sorted({symbol for symbol in symbols if symbols.count(symbol) > 1}):
        raise BandError(f"the band {duplicates[0]} is given twice")
    return tuple(named_bands)


def _resolve_band_name(band: Band, bands: Sequence[Band]) -> str | None:
    """Return the name of `band`, or None.

    If several of `bands` are in one name's range, as on a ten-band camera, the nearest to the nominal centre gets the
    name.
    """
    if not band.wavelength:
        return band.name
    for name, (min_nm, max_nm) in BAND_RANGES_NM.items():
        candidates = [
            other for other in bands if other.name == name or (not other.name and min_nm <= other.centre <= max_nm)
        ]
        if band in candidates:
            nearest = min(candidates, key=lambda other: (not other.name, abs(other.centre - NOMINAL_CENTRES[name])))
            return name if nearest == band else None
    return None


def get_wavelength_tolerance(wavelength: float) -> float:
    """Return the maximum distance in nm between `wavelength` and a band that substitutes for it.

    The tolerance is smallest on the red edge, where reflectance changes fastest with wavelength.
    """
    if _RED_EDGE_START_NM <= wavelength < _RED_EDGE_END_NM:
        return _RED_EDGE_TOLERANCE_NM
    return _NIR_TOLERANCE_NM if wavelength >= _RED_EDGE_END_NM else _VISIBLE_TOLERANCE_NM


def find_band(bands: Sequence[Band], name: str) -> int | None:
    """Return the index of the band that best represents `name` in masks and previews, or None."""
    min_nm, max_nm = BAND_RANGES_NM[name]
    candidates = [i for i, band in enumerate(bands) if band.name == name or min_nm <= band.centre <= max_nm]
    return min(candidates, key=lambda i: abs(bands[i].centre - NOMINAL_CENTRES[name]), default=None)


def describe_bands(bands: Sequence[Band]) -> str:
    """Return a list of `bands` for a message, or the band count and range of a spectrum."""
    if is_spectrum(bands):
        centres = [band.centre for band in bands]
        return f"{len(bands)} bands from {min(centres):g} to {max(centres):g} nm"
    return ", ".join(map(str, bands))
