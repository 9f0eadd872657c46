"""A table of text cells, with column lookup and parsing."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from edge_runtime.core.bands import parse_band
from edge_runtime.core.errors import InputError
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS, parse_angle, parse_number
from edge_runtime.io.tables.files import Row

_COMMA_NUMBER = re.compile(r"-?\d*,\d+(?:e[+-]?\d+)?%?", re.IGNORECASE)
_COMMA_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_POINT_THOUSANDS = re.compile(r"[1-9]\d?\.\d{3}")
_MISSING_VALUE_CODES = (-999, -9999)
_MAX_REPORTED_COLUMNS = 25
_UNIT = re.compile(r"[(\[]([^()\[\]]*)[)\]]$")
_METRES_PER_UNIT = {
    "": 1,
    "m": 1,
    "metres": 1,
    "meters": 1,
    "cm": 0.01,
    "mm": 0.001,
    "ft": 0.3048,
    "feet": 0.3048,
    "in": 0.0254,
}


@dataclass(frozen=True)
class TextTable:
    """A table whose cells stay text, so that ids such as 007 are preserved.

    `line_numbers` has the line in the file of each of `rows`. The parsing methods raise `InputError` for an invalid
    cell.
    """

    path: Path
    header: Row
    rows: list[Row]
    line_numbers: list[int]
    units: dict[int, str] = field(default_factory=dict)  # by column, from a row under the header
    notes: tuple[str, ...] = ()

    def find_column(self, *names: str) -> int | None:
        """Return the index of the column that has the first of `names`, or None.

        An exact match is preferred. Otherwise letter case and spacing are ignored, and then a unit in brackets.
        """
        for name in names:
            for normalise in (str.strip, normalise_column_name, normalise_name_without_unit):
                key = name.strip() if normalise is str.strip else normalise_column_name(name)
                indices = [i for i, column_name in enumerate(self.header) if key and normalise(column_name) == key]
                if len({tuple(self.get_texts(index)) for index in indices}) > 1:
                    raise InputError(f"{self.path}: two columns are called {name!r}, and they differ; rename one")
                if indices:
                    return indices[0]
        return None

    def require_column(self, name: str) -> int:
        """Return the index of the column `name`, or raise an `InputError` that lists the available columns."""
        index = self.find_column(name)
        if index is None:
            names = [column_name for column_name in self.header if not _is_wavelength(column_name)]
            available = ", ".join(names[:_MAX_REPORTED_COLUMNS]) or "only bands"
            raise InputError(f"{self.path}: no column {name!r}; it has {available}")
        return index

    def get_texts(self, column_index: int) -> list[str]:
        """Return the cells of a column."""
        return [row[column_index] for row in self.rows]

    def parse_numbers(self, column_index: int) -> np.ndarray:
        """Return a column as floats, with NaN for a missing value. ``12%`` is 0.12."""
        texts = self.get_texts(column_index)
        try:
            numbers = np.array(texts, float)
        except ValueError:
            cells = zip(texts, self.line_numbers, strict=True)
            numbers = np.array(
                [self._parse_cell(text, line_number, column_index) for text, line_number in cells], float
            )
        # In a column that has values from 500 to 999, "1.234" may mean 1234.
        if (numbers >= 500).any():
            dotted_texts = [text for text in texts if "." in text]
            is_ambiguous = dotted_texts and all(_POINT_THOUSANDS.fullmatch(text) for text in dotted_texts)
            if is_ambiguous and np.isin(numbers // 100, range(5, 10)).any():
                location = self._format_location(self.line_numbers[texts.index(dotted_texts[0])], column_index)
                raise InputError(f"{location}: {dotted_texts[0]!r} could be thousands; write it without the point")
        return np.where(np.isfinite(numbers) & ~np.isin(numbers, _MISSING_VALUE_CODES), numbers, np.nan)

    def parse_matrix(self, *column_indices: int | None) -> np.ndarray | None:
        """Return the columns as floats (row, column), or None if there are no `column_indices` or one is None."""
        if not column_indices or None in column_indices:
            return None
        return np.transpose([self.parse_numbers(index) for index in column_indices if index is not None])

    def parse_metres(self, column_index: int) -> np.ndarray:
        """Return a column of lengths, converted from its stated unit to metres."""
        unit = self._get_unit(column_index).lower()
        if unit not in _METRES_PER_UNIT:
            raise InputError(f"{self.path}: the column {self.header[column_index]!r} is in {unit!r}; give it in metres")
        return self.parse_numbers(column_index) * _METRES_PER_UNIT[unit]

    def parse_degrees(self, longitude_index: int | None, latitude_index: int | None) -> np.ndarray | None:
        """Return (row, 2) longitudes and latitudes in degrees, or None if an index is None.

        The cells may have minutes, seconds and a hemisphere.
        """
        if longitude_index is None or latitude_index is None:
            return None
        return np.transpose([self._parse_angles(longitude_index, "EW"), self._parse_angles(latitude_index, "NS")])

    def _parse_angles(self, column_index: int, hemispheres: str) -> np.ndarray:
        angles = []
        for text, line_number in zip(self.get_texts(column_index), self.line_numbers, strict=True):
            degrees, hemisphere = parse_angle(text) or (self._parse_cell(text, line_number, column_index), "")
            if hemisphere not in hemispheres:
                raise InputError(
                    f"{self._format_location(line_number, column_index)}: {text!r}; longitude and latitude look swapped"
                )
            angles.append(degrees)
        return -np.abs(angles) if self._get_unit(column_index).strip("° ") in ("W", "S") else np.array(angles)

    def _get_unit(self, column_index: int) -> str:
        header_match = _UNIT.search(self.header[column_index])
        return (header_match[1] if header_match else self.units.get(column_index, "")).strip("()[] ")

    def _format_location(self, line_number: int, column_index: int) -> str:
        return f"{self.path}, line {line_number}, column {self.header[column_index]!r}"

    def _parse_cell(self, text: str, line_number: int, column_index: int) -> float:
        if text.lower() in MISSING_VALUE_TOKENS:
            return np.nan
        location = self._format_location(line_number, column_index)
        if _COMMA_THOUSANDS.fullmatch(text) and not self._has_decimal_commas:
            raise InputError(f"{location}: {text!r} could be a decimal or thousands; write it with a decimal point")
        number = parse_number(text)
        if number is None:
            raise InputError(f"{location}: {text[:40]!r} is not a number; correct it or empty the cell")
        return number

    @cached_property
    def _has_decimal_commas(self) -> bool:
        return any(
            _COMMA_NUMBER.fullmatch(cell) and not _COMMA_THOUSANDS.fullmatch(cell) for row in self.rows for cell in row
        )


def _is_wavelength(column_name: str) -> bool:
    band = parse_band(column_name)
    return band is not None and not band.name


def normalise_column_name(column_name: str) -> str:
    """Return `column_name` in lower case, without spaces, underscores, points and hyphens."""
    return re.sub(r"[\s_.-]+", "", unicodedata.normalize("NFKC", column_name).casefold())


def normalise_name_without_unit(column_name: str) -> str:
    """Normalise like `normalise_column_name`, and also remove a trailing unit in brackets."""
    return normalise_column_name(_UNIT.sub("", column_name))


def normalise_label(text: str) -> str:
    """Return the same key for `A1` and `a1`, `6` and `6.0`, `+N` and the escaped `'+N`, and any Unicode form."""
    normalised = " ".join(unicodedata.normalize("NFC", text.casefold()).split())
    return re.sub(r"^(\d+)[.,]0+$", r"\1", re.sub(r"^'(?=[=+@-])", "", normalised))
