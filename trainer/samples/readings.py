"""Meter readings and where each was taken: points, polygons, pixel rectangles, leaf numbers or file names."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edge_runtime.core.windows import Window
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.io.vector.reader import RADIUS_COLUMN_NAMES, Location, VectorFile

_FILE_COLUMN_NAMES = ("file", "file name", "image", "scan", "spectrum", "cube")
_LEAF_COLUMN_NAMES = ("leaf", "leaf number", "leaf no")
_RECTANGLE_COLUMN_NAMES = ("left", "top", "right", "bottom")

Region = Location | Window | int | None  # an int is a leaf's number


@dataclass(frozen=True)
class Readings:
    """A table of readings, with the file and the region of each row.

    `file_names` and `regions` are None if the table has no such columns. An element of `regions` is None for a row
    whose location is empty.
    """

    raw_table: TextTable
    file_names: list[str] | None
    regions: list[Region] | None
    unlocated_reasons: dict[int, str] = field(default_factory=dict)  # by row, why it has no region
    notes: tuple[str, ...] = ()
    is_joined: bool = False  # whether `regions` are those of a plot file


def make_file_keys(file_name: str) -> set[str]:
    """Return the keys by which a reading may name a file: case-folded, with and without the extension."""
    return {file_name.casefold(), Path(file_name.casefold()).stem}


def read_readings(
    path: Path, options: VectorOptions, id_column_names: Sequence[str] = (), point_radius: float | None = None
) -> Readings:
    """Read the table or vector file of readings at `path`.

    `id_column_names` are further names that identify the header row. `point_radius`, in metres, applies to points if
    neither `options` nor a column gives a radius.
    """
    vector_file = VectorFile.from_path(
        path,
        options,
        (*_FILE_COLUMN_NAMES, *_LEAF_COLUMN_NAMES, *_RECTANGLE_COLUMN_NAMES, *id_column_names),
        role="samples",
    )
    column = vector_file.table.find_column(*_FILE_COLUMN_NAMES)
    radius = options.radius or (point_radius if vector_file.table.find_column(*RADIUS_COLUMN_NAMES) is None else None)
    return Readings(
        vector_file.table,
        None if column is None else vector_file.table.get_texts(column),
        _read_regions(vector_file, radius),
    )


def _read_regions(vector_file: VectorFile, radius: float | None) -> list[Region] | None:
    """Return each row's pixel rectangle, location or leaf number, or None if the table has none of these."""
    raw_table = vector_file.table
    if vector_file.shapes is None:
        rectangles = raw_table.parse_matrix(*map(raw_table.find_column, _RECTANGLE_COLUMN_NAMES))
        if rectangles is not None:
            return [_make_window(rectangle) for rectangle in rectangles]
    if (locations := vector_file.build_locations(radius)) is not None:
        return list(locations)
    column = raw_table.find_column(*_LEAF_COLUMN_NAMES)
    # In readings for spectrometer files, a leaf column may contain labels instead of numbers.
    if column is None or not all(text.removesuffix(".0").isdecimal() for text in raw_table.get_texts(column) if text):
        return None
    return [None if np.isnan(number) else int(number) for number in raw_table.parse_numbers(column)]


def _make_window(rectangle: np.ndarray) -> Window | None:
    if np.isnan(rectangle).any():
        return None
    left, top, right, bottom = (round(edge) for edge in rectangle)
    return Window(top, bottom, left, right)
