"""The sample table of the Python API, and the conversion of every table argument to a file with its settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from edge_runtime.core.diagnostics import DiagnosedResult, Diagnostic
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.core.input_types import PathInput, TableInput
from edge_runtime.core.keywords import OUTPUT_TRANSLATOR
from edge_runtime.core.tabular import Tabular
from edge_runtime.io.in_memory import to_input_path
from edge_runtime.io.outputs import check_output_paths, check_suffix
from edge_runtime.io.tables.csv_output import unescape_cell
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.model.sample_record import SAMPLE_RECORD_ATTRIBUTE, SampleRecord
from trainer.api.results import Records
from trainer.samples.band_titles import find_band_columns
from trainer.samples.conditions import parse_row_conditions
from trainer.samples.extracted import list_extraction_files, write_sample_files
from trainer.samples.settings import (
    DEFAULT_SETTINGS,
    RADIOMETRY_COLUMN,
    SETTINGS_COLUMN,
    TableSettings,
    apply_radiometry_column,
    read_settings_column,
)
from trainer.samples.table import OVERLAP_COLUMN

_CONSTANT_COLUMNS_ATTRIBUTE = "spadmap"  # in `pandas.DataFrame.attrs`
_FIRST_ROW_LINE = 2  # in the file of a table in memory
# The columns of `extract` without which a model would claim too much: any day, field or panel, or a lower error.
_CONDITION_COLUMNS = (
    *("image_date", "image_longitude", "image_latitude", "image_panel"),
    *(OVERLAP_COLUMN, RADIOMETRY_COLUMN, SETTINGS_COLUMN),
)
_TEXT_COLUMNS = ("source", "file", "image_id", "image_panel")  # their cells may resemble numbers
_ZERO_PADDED_NUMBER = re.compile(r"0\d+")
_INTEGER = re.compile(r"-?\d+")


@dataclass(frozen=True, repr=False, eq=False)
class Samples(Tabular, DiagnosedResult):
    """Readings with the mean reflectance and textures at each, as `extract_samples` and `read_samples` return them.

    Its data frame has the column ``spadmap_settings``, so a frame that you filter, join, concatenate or save still
    gives a model the wavelengths, calibration, mask, support and texture settings.

    Attributes
    ----------
    settings : TableSettings or None
        The `bands`, `radiometry`, `mask`, `shade`, `support`, `pixel_size` and `texture` of the extraction. None for a
        table that has no settings file.
    unmatched : Records
        The readings that have no row, each with its `reason`.
    notes : list of str
        What was assumed or left out.

    Examples
    --------
    >>> from spadmap import train
    >>> samples = train.extract_samples("orchard.tif", "readings.csv")
    >>> len(samples), len(samples.unmatched)
    (36, 0)
    >>> frame = samples.to_pandas().query("spad > 25").merge(pd.read_csv("trees.csv")[["tree"]])
    >>> train.adapt_model("mavic3m", frame, target="spad").model.card.support
    Support(size=0.9, unit='m')
    """

    table: TextTable
    settings: TableSettings | None
    unmatched_table: TextTable | None = None
    diagnostics: tuple[Diagnostic, ...] = ()

    @property
    def unmatched(self) -> Records:
        """The readings that have no row."""
        columns = parse_columns(self.unmatched_table) if self.unmatched_table else {}
        return Records(dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns that ``spadmap-train extract`` writes, and the settings as a column of JSON."""
        settings = {SETTINGS_COLUMN: [self.settings.model_dump_json()] * len(self)} if self.settings else {}
        columns = parse_columns(self.table)
        return columns if SETTINGS_COLUMN in columns else columns | settings

    def to_pandas(self) -> Any:
        """Return the table as a ``pandas.DataFrame``, whose `attrs` keep the conditions if columns are dropped."""
        frame = super().to_pandas()
        if SETTINGS_COLUMN in frame:
            columns = {name: frame[name] for name in _CONDITION_COLUMNS if name in frame and frame[name].notna().any()}
            frame.attrs[_CONSTANT_COLUMNS_ATTRIBUTE] = {
                name: str(values.iloc[0]) if values.nunique(dropna=False) == 1 else None
                for name, values in columns.items()
            }
        frame.attrs[SAMPLE_RECORD_ATTRIBUTE] = self._build_record(frame).model_dump_json()
        return frame

    def save(self, out: PathInput, *, overwrite: bool = False) -> Path:
        """Write the table with its settings and any unmatched readings, as ``spadmap-train extract`` does.

        Parameters
        ----------
        out : path
            The ``.csv`` file, which is returned.
        overwrite : bool
            Whether to replace existing files.

        Examples
        --------
        >>> from spadmap import train
        >>> train.extract_samples("orchard.tif", "readings.csv").save("june.csv").name
        'june.csv'
        """
        path = Path(out)
        with OUTPUT_TRANSLATOR.translate_errors(path):
            check_suffix(path, ".csv")
            check_output_paths(list_extraction_files(path), overwrite=overwrite)
        write_sample_files(path, self.table, self.settings, self.unmatched_table)
        return path

    def _build_record(self, frame: Any) -> SampleRecord:
        """Return the record of `frame`. If the rows' settings conflict, their calibration is unstated."""
        table = self.table
        band_columns: list[int] = []
        try:
            band_columns = [column for _, column in find_band_columns(table.header)]
            stated_settings = read_settings_column(table, band_columns) or self.settings
            settings = apply_radiometry_column(stated_settings or DEFAULT_SETTINGS, table)
        except BandError, InputError:
            settings = TableSettings(radiometry="unstated")
        numeric_names = set(frame.select_dtypes("number"))
        band_names = [name for column in band_columns if (name := table.header[column]) in numeric_names]
        return SampleRecord.from_frame(frame, band_names, settings.bands, parse_row_conditions(table, settings, []))

    def __len__(self) -> int:
        return len(self.table.rows)

    def __repr__(self) -> str:
        unmatched = self.unmatched_table and f"{len(self.unmatched_table.rows):,} unmatched"
        return format_repr(self, f"{len(self):,} rows", self.settings and self.settings.radiometry, unmatched)

    def _repr_html_(self) -> str:
        properties: dict[str, object] = {"unmatched readings": len(self.unmatched) or None}
        if settings := self.settings:
            properties |= {
                "radiometry": settings.radiometry,
                "support": settings.support and str(settings.support),
                "pixel size": settings.pixel_size and f"{settings.pixel_size:g} m",
                "simulated": "yes" if settings.simulated else None,
            }
        columns = parse_columns(self.table)
        shown_columns = [name for name in columns if not name.startswith(("image_", RADIOMETRY_COLUMN))]
        return render_card("Sample table", properties, columns=columns, shown_columns=shown_columns, notes=self.notes)


def parse_columns(table: TextTable) -> dict[str, list[Any]]:
    """Return the columns of `table` as integers, floats or text, with None for an empty cell.

    A repeated name gets the prefix ``repeated_``, unless its cells are repeated too.
    """
    columns: dict[str, list[Any]] = {}
    for index, name in enumerate(table.header):
        values = _parse_column(table, index)
        while columns.setdefault(name, values) != values:
            name = f"repeated_{name}"
    return columns


def _parse_column(table: TextTable, column_index: int) -> list[Any]:
    texts = table.get_texts(column_index)
    labels = [unescape_cell(text) or None for text in texts]
    if table.header[column_index] in _TEXT_COLUMNS or any(map(_ZERO_PADDED_NUMBER.fullmatch, texts)):
        return labels
    if all(map(_INTEGER.fullmatch, texts)):
        return list(map(int, texts))
    try:
        numbers = table.parse_numbers(column_index)
    except InputError:
        return labels
    return labels if np.isnan(numbers).all() else [None if number != number else number for number in numbers.tolist()]


def to_table_path(table: TableInput) -> Path:
    """Return `table` if it is a path, or else a temporary file that lasts as long as the returned object.

    Raises
    ------
    InputError
        If `table` is no table, or is a frame of `Samples.to_pandas` that lost a column which cannot be restored.
    """
    if isinstance(table, Samples):
        path = TemporaryPath.create("samples.csv")
        table.save(path)
        return path
    with prefix_errors("table"):
        return to_input_path(_restore_conditions(table), "samples")


def list_table_paths(tables: TableInput | Sequence[TableInput]) -> list[Path]:
    """Return the distinct paths of one table or of a list of tables. A list of dicts of single values is one table."""
    is_list = isinstance(tables, list | tuple) and tables and not any(map(_is_row, tables))
    items: Any = tables if is_list else [tables]
    return list(dict.fromkeys(map(to_table_path, items)))


def get_row_indices(table: TextTable) -> list[int]:
    """Return each row's index in the data that `to_table_path` wrote. The reader skips empty and summary rows."""
    return [line_number - _FIRST_ROW_LINE for line_number in table.line_numbers]


def _is_row(item: object) -> bool:
    return isinstance(item, Mapping) and any(np.ndim(value) == 0 for value in item.values())


def _restore_conditions(table: Any) -> Any:
    """Return a pandas frame with the constant condition columns that it has lost, or else `table` itself."""
    attrs = getattr(table, "attrs", None)
    if not isinstance(attrs, Mapping) or _CONSTANT_COLUMNS_ATTRIBUTE not in attrs:
        return table
    column_names = {*table.columns, *table.index.names}
    lost_values = {
        name: value for name, value in attrs[_CONSTANT_COLUMNS_ATTRIBUTE].items() if name not in column_names
    }
    if varying_names := [name for name, value in lost_values.items() if value is None]:
        raise InputError(
            f"the data frame has lost {format_list(varying_names)}, by which a model knows where its readings apply "
            "and which of them overlap; keep these columns of the sample table. No such column becomes a feature"
        )
    return table.assign(**lost_values)
