"""Detection of a table's header, units and data rows in a sheet."""

import re
from collections.abc import Callable
from itertools import compress
from pathlib import Path

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS, is_number, parse_angle, parse_number
from edge_runtime.io.tables.files import HEADER_SEARCH_ROWS, MAX_COLUMNS, Row, Sheet, count_filled_cells, read_sheets
from edge_runtime.io.tables.summary_rows import find_summary_rows
from edge_runtime.io.tables.text_table import TextTable

HeaderPredicate = Callable[[Row], bool]

_MAX_UNIT_LENGTH = 20  # characters
_MIN_FULL_ROW_FRACTION = 0.6  # of the median count of non-empty cells; empirical
_MAX_QUOTED_LABEL_LENGTH = 30  # characters
_MAX_REPORTED_LINES = 200


def read_text_table(path: Path, is_header: HeaderPredicate, encoding: str | None = None) -> TextTable:
    """Read the table in a CSV file or workbook, without its preamble, comments, units row and summary rows.

    Parameters
    ----------
    path : Path
        The file to read.
    is_header : callable
        Returns whether a row has the column names that the caller needs. If the first column has them, the table is
        transposed.
    encoding : str, optional
        The encoding of a text file. By default it is detected.

    Returns
    -------
    TextTable
        The cells as text. Its `notes` list the lines that were skipped.

    Raises
    ------
    InputError
        If the file is unreadable, has no table or no header, or has several matching tables.
    """
    notes: list[str] = []
    located = [_locate_header(sheet, is_header) for sheet in read_sheets(path, encoding, notes)]
    candidates = [(sheet, index) for sheet, index in located if index is not None]
    matches = [(sheet, index) for sheet, index in candidates if is_header(_get_cells(sheet, index))]
    if len(matches) > 1:
        raise InputError(
            f"{path}: {len(matches)} worksheets hold such a table; save the required one as a separate file"
        )
    if not candidates:
        raise InputError(f"{path}: no table with a header and at least one row was found")
    sheet, header_index = (matches or candidates)[0]
    if not matches:
        line_number, header = sheet[header_index]
        numeric_mask = _get_numeric_mask(header)
        if any(numeric_mask) and numeric_mask == _get_numeric_mask(_get_cells(sheet, header_index + 1)):
            raise InputError(f"{path}, line {line_number}: these are values, not titles; add a header row above them")
    return _build_table(path, sheet, header_index, notes)


def _get_cells(sheet: Sheet, index: int) -> Row:
    _, cells = sheet[index]
    return cells


def _get_numeric_mask(row: Row) -> list[bool]:
    return [is_number(cell) or bool(parse_angle(cell)) for cell in row]


def _locate_header(sheet: Sheet, is_header: HeaderPredicate) -> tuple[Sheet, int | None]:
    """Return `sheet`, transposed if its samples are in columns, and the index of its header row or None."""
    rows = [row for _, row in sheet[:HEADER_SEARCH_ROWS]]
    cell_counts = [count_filled_cells(row) for row in rows]
    candidates = [i for i, count in enumerate(cell_counts) if count >= min(2, max(cell_counts)) and i + 1 < len(sheet)]
    # A title or a setting above the table fills few cells. So may a header, if there are notes beside the data.
    full_indices = [
        i
        for i in candidates
        if cell_counts[i] >= _MIN_FULL_ROW_FRACTION * np.median(cell_counts)
        and not _is_comment(rows[i], cell_counts[i + 1 :])
    ]
    header_indices = (
        i for i in [*full_indices, *candidates] if is_header(rows[i]) and not _is_data_row(sheet, i, full_indices)
    )
    header_index = next(header_indices, None)
    if header_index is not None:
        next_row = _get_cells(sheet, header_index + 1)
        full_indices_above = [i for i in full_indices if i < header_index]
        # Reflectance in ten-thousandths resembles wavelengths, but then the next row does too.
        is_data = (
            full_indices_above
            and is_header(next_row)
            and _get_numeric_mask(next_row) == _get_numeric_mask(rows[header_index])
        )
        if not is_data:
            return sheet, header_index
        full_indices = full_indices_above[-1:]
    if not full_indices:
        return sheet, None

    table_rows = [row for _, row in sheet[full_indices[0] :]]
    if len(table_rows) <= MAX_COLUMNS and is_header([row[0] for row in table_rows]):
        width = max(map(len, table_rows))
        columns = zip(*(row + [""] * (width - len(row)) for row in table_rows), strict=True)
        transposed = [(number, list(cells)) for number, cells in enumerate(columns, 1) if any(cells)]
        return transposed, 0 if width > 1 else None
    return sheet, full_indices[0]


def _is_data_row(sheet: Sheet, index: int, full_indices: list[int]) -> bool:
    """Return whether a row is below a possible header and has unsorted numbers in the same columns as a neighbour.

    Its values may resemble wavelengths, but those are sorted.
    """
    if not full_indices or index <= full_indices[0]:
        return False
    row = _get_cells(sheet, index)
    steps = np.diff([parse_number(cell) or 0 for cell in row if is_number(cell)])
    if (steps > 0).all() or (steps < 0).all():
        return False
    return any(_has_same_numeric_columns(row, _get_cells(sheet, neighbour)) for neighbour in (index - 1, index + 1))


def _has_same_numeric_columns(row: Row, other_row: Row) -> bool:
    return all(
        is_number(cell) == is_number(other_cell)
        for cell, other_cell in zip(row, other_row, strict=False)
        if MISSING_VALUE_TOKENS.isdisjoint((cell.lower(), other_cell.lower()))
    )


def _is_comment(row: Row, data_cell_counts: list[int]) -> bool:
    """Return whether `row` is a ``#`` comment. A label such as ``#1`` with a value beside it is data."""
    if not row[0].startswith("#"):
        return False
    cell_count = count_filled_cells(row)
    return cell_count == 1 or (row[0].startswith("# ") and cell_count not in data_cell_counts)


def _build_table(path: Path, sheet: Sheet, header_index: int, notes: list[str]) -> TextTable:
    header = _get_cells(sheet, header_index)
    header_cell_counts = [count_filled_cells(header)]
    skip_reasons = {line_number: "above the header" for line_number, _ in sheet[:header_index]}
    body = []
    for line_number, row in sheet[header_index + 1 :]:
        if row == header:
            skip_reasons[line_number] = "the header again"
        elif _is_comment(row, header_cell_counts):
            skip_reasons[line_number] = "a comment"
        elif not re.search(r"\w", "".join(row)):
            skip_reasons[line_number] = "only punctuation"
        elif any(row[len(header) :]):
            raise InputError(
                f"{path}, line {line_number}: {len(row)} cells under {len(header)} titles; look for a stray separator"
            )
        else:
            body.append((line_number, row[: len(header)] + [""] * (len(header) - len(row))))

    units = [""] * len(header)
    if _has_units_row(body):
        line_number, units = body.pop(0)
        skip_reasons[line_number] = "the units"
    summary_indices = find_summary_rows(path, body)
    for index in summary_indices:
        line_number, row = body[index]
        label = next(filter(None, row))[:_MAX_QUOTED_LABEL_LENGTH]
        skip_reasons[line_number] = f"the summary {label!r}"
    if skip_reasons:
        descriptions = (f"line {line_number} ({reason})" for line_number, reason in sorted(skip_reasons.items()))
        notes.append(f"not read as data in {path.name}: {format_list(descriptions, _MAX_REPORTED_LINES)}")
    body = [entry for index, entry in enumerate(body) if index not in summary_indices]
    if not body:
        raise InputError(f"{path}: no table with a header and at least one row was found")

    used_columns = [i for i, name in enumerate(header) if name or any(row[i] for _, row in body)]
    return TextTable(
        path,
        header=[header[i] for i in used_columns],
        rows=[row if len(used_columns) == len(header) else [row[i] for i in used_columns] for _, row in body],
        line_numbers=[line_number for line_number, _ in body],
        units={new_index: units[old_index] for new_index, old_index in enumerate(used_columns)},
        notes=tuple(notes),
    )


def _has_units_row(body: Sheet) -> bool:
    """Return whether the first row of `body` has no number, and has short words above the numeric columns."""
    if len(body) < 2:
        return False
    first_row = _get_cells(body, 0)
    if any(_get_numeric_mask(first_row)):
        return False
    above_numbers = list(compress(first_row, _get_numeric_mask(_get_cells(body, 1))))
    unit_texts = [cell for cell in above_numbers if cell.lower() not in MISSING_VALUE_TOKENS]
    if (
        not unit_texts
        or max(map(len, unit_texts)) > _MAX_UNIT_LENGTH
        or any(re.search(r"\d\d", text) for text in unit_texts)
    ):
        return False
    return 2 * len(unit_texts) >= len(above_numbers) or not first_row[0] or unit_texts[0].startswith(("(", "["))
