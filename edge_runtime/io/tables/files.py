"""Reading of CSV files and workbooks as sheets of text rows."""

import csv
import io
import mmap
import re
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from edge_runtime.core.errors import InputError
from edge_runtime.io.text import check_file, read_text

MAX_BYTES = 300_000_000
MAX_COLUMNS = 5000
MAX_ROWS = 1_000_000
HEADER_SEARCH_ROWS = 50

_SEPARATORS = "\t;|, "  # in order of preference; the comma is late because it may be the decimal mark
_SEPARATOR_SAMPLE_CHARACTERS = 1_000_000
_SEPARATOR_SAMPLE_LINES = 200
_MIN_HEADERLESS_COLUMNS = 5  # a separator that no header line contains must give this many columns

Row = list[str]
Sheet = list[tuple[int, Row]]  # the (line number, cells) of each non-empty row

csv.field_size_limit(MAX_BYTES)  # a traced outline is one long cell


def read_sheets(path: Path, encoding: str | None, notes: list[str]) -> list[Sheet]:
    """Return the sheets of a workbook, or the single sheet of a text file.

    Without `encoding`, a text file's is detected, and an uncertain guess is appended to `notes`.
    """
    check_file(path, MAX_BYTES)
    if path.suffix.lower() in (".xlsx", ".xlsm", ".xls", ".ods"):
        return _read_workbook_sheets(path)
    _check_row_count(path)
    text, used_encoding = read_text(path, MAX_BYTES, encoding)
    if not encoding and not used_encoding.lower().startswith("utf"):
        non_ascii_word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)
        if non_ascii_word:
            notes.append(
                f"{path.name} states no encoding, and was read as {used_encoding}; if {non_ascii_word[0]!r} is "
                "misspelt, give --encoding, such as cp1254 for Turkish, or save the file as UTF-8"
            )
    try:
        return [_build_sheet(path, _iter_text_rows(path, text))]
    except csv.Error as error:
        raise InputError(f"{path}: not a readable table ({error})") from error


def count_filled_cells(row: Row) -> int:
    """Return the number of non-empty cells in `row`."""
    return sum(map(bool, row))


def _make_size_error(path: Path) -> InputError:
    return InputError(f"{path}: the table is over the limit of {MAX_ROWS:,} rows or {MAX_COLUMNS:,} columns")


def _check_row_count(path: Path) -> None:
    """Raise `InputError` if `path` has more than `MAX_ROWS` rows, without reading it into memory."""
    if path.stat().st_size > MAX_ROWS:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if sum(1 for _ in islice(re.finditer(rb"\w[^\r\n]*", content), MAX_ROWS + 1)) > MAX_ROWS:
                raise _make_size_error(path)


def _build_sheet(path: Path, rows: Iterable[Row]) -> Sheet:
    """Return `rows` stripped and without empty rows. Empty trailing cells do not count towards `MAX_COLUMNS`.

    Stray cell formatting produces any number of both.
    """
    sheet: Sheet = []
    for line_number, row in enumerate(rows, 1):
        cells = [cell.strip() for cell in row]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            sheet.append((line_number, cells + [""] * (min(len(row), MAX_COLUMNS) - len(cells))))
        if len(sheet) > MAX_ROWS or len(cells) > MAX_COLUMNS:
            raise _make_size_error(path)
    return sheet


def _iter_text_rows(path: Path, text: str) -> Iterator[Row]:
    sample = text[:_SEPARATOR_SAMPLE_CHARACTERS]
    separator = next((candidate for candidate in _SEPARATORS if _is_separator(sample, candidate)), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    width = 0
    for row_number, row in enumerate(reader, 1):
        width = max(width, len(row))
        # A quoted cell may contain line breaks, but not whole rows.
        if width > 1 and reader.line_num > row_number:
            quoted_lines = (line for cell in row for line in cell.splitlines()[1:])
            if any(line.count(separator) == width - 1 and re.search(r"\d", line) for line in quoted_lines):
                raise InputError(
                    f"{path}, line {row_number}: a quotation mark is not closed, so its cell includes the rows below"
                )
        yield row


def _is_separator(text: str, separator: str) -> bool:
    """Return whether `separator` splits at least half of the first lines of `text` into several cells."""
    lines = [line for line in text.splitlines() if line.strip()][:_SEPARATOR_SAMPLE_LINES]
    widths = Counter(len(next(csv.reader([line], delimiter=separator, skipinitialspace=True))) for line in lines)
    split_line_count = sum(count for width, count in widths.items() if width > 1)
    # The header must split too. That rejects a character that only separates the items of a note in every row.
    splits_header = any(separator in line and not re.search(r"\d[.,]\d", line) for line in lines[:HEADER_SEARCH_ROWS])
    return split_line_count >= max(2, len(lines) / 2) and (splits_header or max(widths) >= _MIN_HEADERLESS_COLUMNS)


def _read_workbook_sheets(path: Path) -> list[Sheet]:
    import openpyxl  # imported lazily, since it takes 0.1 s and CSV files do not need it

    try:
        with zipfile.ZipFile(path) as archive:
            uncompressed_bytes = sum(entry.file_size for entry in archive.infolist())
        if uncompressed_bytes > MAX_BYTES:
            raise InputError(f"{path}: the workbook unpacks to over {MAX_BYTES // 10**6} MB; save it as CSV")
        sheets = []
        with path.open("rb") as file:
            for worksheet in openpyxl.load_workbook(file, read_only=True, data_only=True):
                worksheet.reset_dimensions()  # the stated size counts cells that are only formatted
                sheet = _build_sheet(
                    path, (["" if cell is None else str(cell) for cell in row] for row in worksheet.values)
                )
                width = max((i for _, row in sheet for i, cell in enumerate(row, 1) if cell), default=0)
                sheets.append([(line_number, (row + [""] * width)[:width]) for line_number, row in sheet])
        return sheets
    except InputError:
        raise
    except Exception as error:  # openpyxl raises errors of many types for a corrupt workbook
        raise InputError(f"{path}: not a readable xlsx workbook; save it again as xlsx or CSV") from error
