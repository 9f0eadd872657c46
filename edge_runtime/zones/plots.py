"""Reads plots and trees from a user's file, and projects them onto a map as zones."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cachetools import FIFOCache

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import buffer_inward
from edge_runtime.core.scene import Grid
from edge_runtime.io.tables.text_table import TextTable, normalise_label
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import LOCATION_COLUMN_NAMES, Location, VectorFile, project_locations
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.identifiers import (
    ColumnNameRank,
    KeyColumn,
    find_id_candidates,
    is_id_column_name,
    list_key_columns,
    require_key_columns,
)
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, compute_zone_rows
from edge_runtime.zones.zone_rows import MAX_ID_LENGTH, ZoneRow

log = logging.getLogger(__name__)
MAX_PLOT_COUNT = 100_000
_CACHED_MAP_COUNT = 2  # a change measures two maps, and a table or a report needs one of them again
_PLOTS_NUMBERED = DiagnosticType(
    "plots-numbered",
    Severity.NOTE,
    "the plots are numbered in the order of {file_name}, as {titles} does not tell them apart",
)
_PLOTS_NAMED = DiagnosticType(
    "plots-named", Severity.NOTE, "the plots are named by {title!r}{alternatives}; --id chooses another column"
)


@dataclass(frozen=True)
class Plots:
    """The plots of one file.

    Attributes
    ----------
    reference_indices : frozenset of int
        The indices of the well-fertilised plots.
    strips : list of Location
        Well-fertilised ground from a file of its own.
    """

    path: Path
    ids: list[str]
    locations: list[Location | None]
    table: TextTable
    options: ZoneOptions
    reference_indices: frozenset[int]
    strips: list[Location | None]

    @classmethod
    def from_options(cls, options: ZoneOptions, *, log_notes: bool = True) -> Plots | None:
        """Read `options.plots`, if given. A note says which column gave the ids, where another choice was possible."""
        if not (path := options.plots):
            if options.id or options.radius or options.buffer:
                raise InputError("--id, --radius and --buffer need --plots")
            return None
        options = options.with_shared_paths(options.reference)
        vector_file = VectorFile.from_path(path, options)
        if len(vector_file.table.rows) > MAX_PLOT_COUNT:
            raise InputError(f"{path}: {len(vector_file.table.rows):,} plots are over the limit of {MAX_PLOT_COUNT:,}")
        if (locations := vector_file.build_locations(options.radius)) is None:
            raise InputError(
                f"{path}: no columns hold the plots' positions; give longitude and latitude, x and y, or wkt. "
                f"It has {format_list(vector_file.table.header, 20)}"
            )
        id_columns, diagnostics = _select_id_columns(vector_file.table, options.id)
        if log_notes:
            for diagnostic in diagnostics:
                log.warning("note: %s", diagnostic)
        ids = _format_ids(vector_file.table, id_columns)
        references = _find_references(vector_file.table, ids, options.reference)
        if options.reference and references and not options.id:
            _check_reference(vector_file.table, id_columns, options.reference, references)
        strips = [] if references or options.reference is None else read_strips(options.reference, options)
        if options.reference is not None and not (references or strips):
            raise InputError(
                f"{path}: no plot is called {options.reference!r}; it has {format_list(ids)}. "
                "For a treatment, give COLUMN=VALUE"
            )
        return cls(path, ids, locations, vector_file.table, options, references, strips)

    def build_zones(self, grid: Grid) -> list[Zone]:
        """Return a zone for each plot, with its outline in the pixels of `grid` and without `options.buffer`."""
        outlines = project_locations(self.locations, grid)
        if self.options.buffer:
            outlines = [outline or None for outline in buffer_inward(outlines, grid, self.options.buffer)]
        table = self.table
        omitted_indices = set(map(table.find_column, LOCATION_COLUMN_NAMES))
        id_copies = [index for index in range(len(table.header)) if table.get_texts(index) == self.ids]
        # A column that names the plots under an unrecognised name, such as a variety, may also be needed for --by.
        if self.options.id or any(is_id_column_name(table.header[index]) for index in id_copies):
            omitted_indices.update(id_copies)
        attribute_indices = {
            column_name: index
            for index, column_name in enumerate(table.header)
            if column_name and index not in omitted_indices
        }
        return [
            Zone(
                id=name,
                outline=outline,
                attributes={column_name: row[column_index] for column_name, column_index in attribute_indices.items()},
                is_reference=plot_index in self.reference_indices,
            )
            for plot_index, (name, outline, row) in enumerate(zip(self.ids, outlines, table.rows, strict=True))
        ]

    def measure_zones(self, map_file: MapFile) -> tuple[list[Zone], list[ZoneRow]]:
        """Return each plot's zone on `map_file`, and its row. `strips` only set the reference level, and get no row."""
        with prefix_errors(map_file.path):
            zones = self.build_zones(map_file.grid)
            strips = build_strip_zones(self.strips, map_file.grid)
        settings = ZoneSettings(self.options.below, self.options.reference is not None)
        return zones, compute_zone_rows(map_file, [*zones, *strips], settings)[: len(zones)]


@dataclass(frozen=True)
class CachingPlots(Plots):
    """Plots that keep their latest measurements, for a job during which the maps do not change."""

    _measurements: FIFOCache[MapFile, tuple[list[Zone], list[ZoneRow]]] = field(
        default_factory=lambda: FIFOCache(_CACHED_MAP_COUNT), init=False
    )

    def measure_zones(self, map_file: MapFile) -> tuple[list[Zone], list[ZoneRow]]:
        """Return the result of `Plots.measure_zones`, which the caller must not change."""
        if map_file not in self._measurements:
            self._measurements[map_file] = super().measure_zones(map_file)
        return self._measurements[map_file]


def read_strips(path: str, options: VectorFileOptions | None = None) -> list[Location | None]:
    """Return the polygons of the file `path`, or an empty list if there is no such file."""
    if not Path(path).exists():
        return []
    return VectorFile.from_path(Path(path), options or VectorFileOptions(), role="reference").list_areas()


def build_strip_zones(strips: list[Location | None], grid: Grid) -> list[Zone]:
    """Return `strips` as reference zones in the pixels of `grid`."""
    return [
        Zone("strip", outline, is_reference=True) for outline in (project_locations(strips, grid) if strips else ())
    ]


def _find_references(table: TextTable, ids: list[str], reference: str | None) -> frozenset[int]:
    """Return the indices of the plots that `reference` names, by their id or as COLUMN=VALUE."""
    if reference is None:
        return frozenset()
    column_name, separator, value = reference.partition("=")
    if separator and normalise_label(reference) not in map(normalise_label, ids):
        return _find_rows(table.get_texts(table.require_column(column_name)), value)
    return _find_rows(ids, reference)


def _find_rows(texts: Sequence[str], value: str) -> frozenset[int]:
    key = normalise_label(value)
    return frozenset(index for index, text in enumerate(texts) if normalise_label(text) == key)


def _check_reference(table: TextTable, id_columns: list[KeyColumn], reference: str, rows: frozenset[int]) -> None:
    """Raise InputError if `reference` names other plots in a column that is as likely to hold the user's ids."""
    id_rank = id_columns[0].rank if id_columns else ColumnNameRank.UNKNOWN
    if id_rank == ColumnNameRank.SPECIFIC:
        return
    for column in list_key_columns(table):
        is_alternative_id = column.rank > ColumnNameRank.FEATURE_NUMBER if column.rank else column.is_numbering
        other_rows = _find_rows(table.get_texts(column.index), reference)
        if is_alternative_id and column.is_identifier and other_rows and other_rows != rows:
            source = repr(id_columns[0].name) if id_columns else "the order of the file"
            raise InputError(
                f"{table.path}: --reference {reference} is one plot by {source} and another by {column.name!r}; "
                "name the column of ids with --id"
            )


def _select_id_columns(table: TextTable, id_option: str | None) -> tuple[list[KeyColumn], list[Diagnostic]]:
    """Return the columns that name the plots, which are none if the plots are numbered, and any diagnostic of it."""
    if id_option:
        return require_key_columns(table, id_option), []
    candidates = find_id_candidates(table)
    if not candidates:
        column_names = [repr(column.name) for column in list_key_columns(table) if column.rank and column.filled_count]
        if not column_names:
            return [], []
        return [], [_PLOTS_NUMBERED(file_name=table.path.name, titles=format_list(column_names))]
    best_column = candidates[0]
    other_names = [repr(column.name) for column in candidates if column.keys != best_column.keys]
    if best_column.rank and not other_names:
        return [best_column], []
    alternatives = f", not by {format_list(other_names)}" if other_names else ""
    return [best_column], [_PLOTS_NAMED(title=best_column.name, alternatives=alternatives)]


def _format_ids(table: TextTable, id_columns: Sequence[KeyColumn]) -> list[str]:
    """Return each plot's id, which is its number in the file if there are no `id_columns`."""
    if not any(column.filled_count for column in id_columns):
        return [str(number) for number in range(1, len(table.rows) + 1)]
    texts = ["-".join(row[column.index] for column in id_columns) for row in table.rows]
    if max(map(len, texts)) > MAX_ID_LENGTH:
        raise InputError(f"{table.path}: an id is over the limit of {MAX_ID_LENGTH} characters; choose another --id")
    return [text or f"row {line}" for text, line in zip(texts, table.line_numbers, strict=True)]
