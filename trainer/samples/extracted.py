"""The result of `extract`, and the files that it is written to."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.tables.csv_output import format_cell, write_csv
from edge_runtime.io.tables.text_table import TextTable
from trainer.samples.band_titles import READING_COLUMN_PREFIX, is_band_column_name
from trainer.samples.settings import RADIOMETRY_COLUMN, SETTINGS_COLUMN, TableSettings, get_settings_path


@dataclass
class ExtractionResult:
    """The measurements of each reading, or the reason why it has none.

    `rows` and `unmatched_reasons` are keyed by the row index in `readings_table`. The values of a row are in the
    order of `column_names`.
    """

    readings_table: TextTable
    column_names: list[str]
    settings: TableSettings
    rows: dict[int, list[object]] = field(default_factory=dict)
    unmatched_reasons: dict[int, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def add_row(self, row_index: int, values: np.ndarray, *leading_values: object) -> None:
        """Store `leading_values`, then `values` as float32, for the reading at `row_index`."""
        self.rows[row_index] = [*leading_values, *values.astype(np.float32)]

    def build_sample_table(self) -> TextTable:
        """Return the matched readings with their measurements. Raise InputError if no reading was matched."""
        readings = self.readings_table
        if not self.rows:
            lines = format_unmatched_lines(self.build_unmatched_table())
            raise InputError(f"{readings.path}: no reading matched the input; {'; '.join(lines[:3])}")
        added_names = [RADIOMETRY_COLUMN, *self.column_names]
        # Prefix the readings' columns that would otherwise be parsed as measurements or settings.
        header = [
            READING_COLUMN_PREFIX + column_name
            if column_name.lower() in (*added_names, SETTINGS_COLUMN) or is_band_column_name(column_name)
            else column_name
            for column_name in readings.header
        ]
        rows = [
            [*readings.rows[row], self.settings.radiometry, *map(format_cell, values)]
            for row, values in sorted(self.rows.items())
        ]
        return TextTable(readings.path, [*header, *added_names], rows, list(range(2, len(rows) + 2)))

    def build_unmatched_table(self) -> TextTable:
        """Return the unmatched readings, with their line numbers and a last column of reasons."""
        readings = self.readings_table
        reasons = sorted(self.unmatched_reasons.items())
        return TextTable(
            readings.path,
            [*readings.header, "reason"],
            [[*readings.rows[row], reason] for row, reason in reasons],
            [readings.line_numbers[row] for row, _ in reasons],
        )


def format_unmatched_lines(unmatched_table: TextTable) -> list[str]:
    """Return a message for each unmatched reading, with its line number and its id if the table has one."""
    id_column = unmatched_table.find_column("id", "sample", "name", "plot", "tree", "file")
    lines = []
    for row, line_number in zip(unmatched_table.rows, unmatched_table.line_numbers, strict=True):
        id_suffix = "" if id_column is None else f" ({row[id_column]})"
        lines.append(f"line {line_number}{id_suffix}: {row[-1]}")
    return lines


def get_unmatched_path(table_path: Path) -> Path:
    """Return the path of the CSV file of unmatched readings for the table at `table_path`."""
    return table_path.with_suffix(".unmatched.csv")


def list_extraction_files(table_path: Path) -> list[Path]:
    """Return the paths of all files that `write_sample_files` may write for `table_path`."""
    return [table_path, get_settings_path(table_path), get_unmatched_path(table_path)]


def write_sample_files(
    path: Path, table: TextTable, settings: TableSettings | None, unmatched_table: TextTable | None
) -> None:
    """Write `table` to `path`, with its settings and unmatched readings. An earlier table's files are deleted."""
    with stage_outputs(path.parent) as temp_directory:
        write_csv(temp_directory / path.name, table.header, table.rows)
        if settings:
            get_settings_path(temp_directory / path.name).write_text(settings.model_dump_json(indent=1), "utf-8")
        if unmatched_table:
            write_csv(get_unmatched_path(temp_directory / path.name), unmatched_table.header, unmatched_table.rows)
    if not settings:
        get_settings_path(path).unlink(missing_ok=True)
    if not unmatched_table:
        get_unmatched_path(path).unlink(missing_ok=True)
