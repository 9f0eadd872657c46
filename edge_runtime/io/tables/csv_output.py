"""CSV output that is safe from formula injection in spreadsheets."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?[\d.,]*(e[+-]?\d+)?%?", re.IGNORECASE)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Write `header` and `rows` to `path` in UTF-8.

    None and NaN become empty cells. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(format_cell, header))
        writer.writerows(map(format_cell, row) for row in rows)


def read_written_csv(path: Path, *, errors: str = "strict") -> list[dict[str, str]]:
    """Return the rows of a file that `write_csv` wrote, as text by column name, without their empty cells.

    `errors` says how to decode bytes that are not UTF-8, as for `open`.
    """
    with path.open(newline="", encoding="utf-8-sig", errors=errors) as file:
        rows = csv.DictReader(file)
        return [{name: unescape_cell(text) for name, text in row.items() if name and text} for row in rows]


def unescape_cell(text: str) -> str:
    """Return a cell's `text` without the apostrophe that `write_csv` puts before a formula."""
    return text[1:] if text.startswith("'") and text[1:].startswith(_FORMULA_START) else text


def format_cell(value: object) -> str:
    """Return the text that `write_csv` writes for `value`. That text is itself written unchanged."""
    if not isinstance(value, str):
        return "" if value is None or value != value else str(value)
    value = value.replace("\0", "")  # spreadsheets drop it, which could uncover a formula
    text = f"'{value}" if value.startswith(_FORMULA_START) and not _NUMBER.fullmatch(value) else value
    return text.replace("\r\n", "\n").replace(
        "\r", "\n"
    )  # csv would leave a lone CR unquoted, and it would start a row
