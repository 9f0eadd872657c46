"""The receiver's GeoPackage of flights, plots and figures. It is derived from the field records."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime
from pathlib import Path
from sqlite3 import Connection
from typing import Any, NamedTuple

import shapely
from filelock import FileLock
from pyogrio.errors import DataLayerError, DataSourceError

from edge_runtime.core.clock import Clock
from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, SpadmapError
from edge_runtime.io.database import Database, is_database_corrupt
from edge_runtime.io.outputs import replace_file
from edge_runtime.io.vector.geopackage_database import (
    GEOMETRY_COLUMN,
    create_geopackage,
    encode_geometry,
    format_datetime,
    record_layer_change,
)
from edge_runtime.receiver.field_records import FieldPlot, FieldRecord

log = logging.getLogger(__name__)

DATABASE_NAME = "spadmap.gpkg"
_ERROR_KEY = "database"
_RETRY_SECONDS = 30  # each attempt may wait 5 s for another program's lock

_FLIGHT_COLUMNS: dict[str, type] = {
    **dict.fromkeys(["device", "id", "state"], str),
    "complete": bool,
    **dict.fromkeys(["captured_at", "ended_at"], datetime),
    **dict.fromkeys(["target", "unit"], str),
    "ranking": bool,
    **dict.fromkeys(["mean", "sd", "p02", "median", "p98", "uncertainty", "cover", "position_error"], float),
    **dict.fromkeys(["map_count", "omitted_map_count", "plot_count"], int),
    **dict.fromkeys(["verdict", "notes", "codes", "radiometry", "model_sha256", "file", "revision"], str),
    "written_at": datetime,
}
_FIGURE_COLUMNS: dict[str, type] = {
    **dict.fromkeys(["device", "flight", "id"], str),
    "captured_at": datetime,
    **dict.fromkeys(["target", "unit"], str),
    **dict.fromkeys(["mean", "sd", "p05", "p25", "median", "p75", "p95", "uncertainty"], float),
    **dict.fromkeys(["threshold", "below", "below_low", "below_high", "reference", "sufficiency"], float),
    **dict.fromkeys(["cover", "on_map", "outside_domain", "paler", "paler_than", "vigour", "position_error"], float),
    **dict.fromkeys(["pixels", "looks"], int),
    "looks_sd": float,
    **dict.fromkeys(["verdict", "note", "codes"], str),
}
_LAYERS = {"flights": _FLIGHT_COLUMNS, "plots": _FIGURE_COLUMNS, "figures": _FIGURE_COLUMNS}
_SETUP_SCRIPT = """
CREATE INDEX IF NOT EXISTS flights_id ON flights (device, id);
CREATE INDEX IF NOT EXISTS figures_flight ON figures (device, flight);
CREATE INDEX IF NOT EXISTS figures_id ON figures (device, id);
CREATE INDEX IF NOT EXISTS plots_id ON plots (device, id);
"""
_COLUMN_LISTS = {
    layer_name: ", ".join(f'"{name}"' for name in (GEOMETRY_COLUMN, *columns))
    for layer_name, columns in _LAYERS.items()
}
# Separate plots may share an id, so a plot is an id with an outline.
_INSERT_LATEST_FIGURES = f"""
INSERT INTO plots ({_COLUMN_LISTS["plots"]}) SELECT {_COLUMN_LISTS["figures"]} FROM (
    SELECT *, rank() OVER (PARTITION BY {GEOMETRY_COLUMN} ORDER BY captured_at DESC, flight DESC) AS recency
    FROM figures WHERE device = ? AND id = ?
) WHERE recency = 1
"""

type _DeviceRecords = dict[str, FieldRecord]

_NO_RECORDS: _DeviceRecords = {}


class _RecordVersion(NamedTuple):
    """The columns of the layer `flights` that show whether a row is out of date."""

    state: str
    written_at: str
    revision: str


class FieldDatabase:
    """The GeoPackage at `path`. Only the rows of `devices` are changed, or all rows if it is empty.

    A failure is reported to `errors`, and a later call tries again.
    """

    def __init__(
        self, path: Path, devices: Sequence[str], errors: ErrorRegistry, clock: Clock = time.monotonic
    ) -> None:
        self._path = path
        self._devices = devices
        self._errors = errors
        self._clock = clock
        self._database: Database | None = None
        self._file_id: int | None = None
        self._synchronised: dict[str, _DeviceRecords | None] = {}
        self._retry_at = -math.inf

    def close(self) -> None:
        """Close the file. The next synchronisation checks it, and opens it again."""
        if self._database:
            self._database.close()
        self._database = None

    def synchronise_fields(self, records: Mapping[str, _DeviceRecords]) -> None:
        """Make the layers equal to `records`, from `FieldCatalog.get_records`, in one transaction for each device."""
        if self._clock() < self._retry_at:
            return
        try:
            database = self._get_database()
            for device in {*records, *self._synchronised}:
                device_records = records.get(device, _NO_RECORDS)
                if device_records is not self._synchronised.get(device):
                    with database.begin_transaction(durable=False) as connection:
                        connection.execute("BEGIN IMMEDIATE")
                        is_synchronised = _synchronise_device(connection, device, device_records)
                    self._synchronised[device] = device_records if is_synchronised else None
        except (SpadmapError, OSError, DataSourceError, DataLayerError) as error:
            self._errors.report_error(_ERROR_KEY, f"the database is out of date: {error}")
            self._retry_at = self._clock() + _RETRY_SECONDS
            self.close()
        else:
            self._errors.clear_error(_ERROR_KEY)

    def _get_database(self) -> Database:
        """Return the open database. One that is missing, damaged or lacks a column is created again, empty."""
        if self._database and self._path.exists() and self._path.stat().st_ino == self._file_id:
            return self._database
        self.close()
        with FileLock(self._path.with_name(f".{self._path.name}.lock")):  # receivers may share a directory
            if not _is_usable(self._path):
                _discard_database(self._path)
                create_geopackage(self._path, _LAYERS)
            self._database = Database(self._path)
        self._file_id = self._path.stat().st_ino
        with self._database.begin_transaction(durable=False) as connection:
            connection.executescript(_SETUP_SCRIPT)
        stored_devices = [device for (device,) in self._database.fetch_all("SELECT DISTINCT device FROM flights")]
        self._synchronised = dict.fromkeys(self._devices or stored_devices)
        return self._database


def _is_usable(path: Path) -> bool:
    if not path.exists() or is_database_corrupt(path):
        return False
    with closing(Database(path, read_only=True)) as database:
        return all(
            {GEOMETRY_COLUMN, *columns}
            <= {name for (name,) in database.fetch_all("SELECT name FROM pragma_table_info(?)", layer_name)}
            for layer_name, columns in _LAYERS.items()
        )


def _discard_database(path: Path) -> None:
    """Rename the file, since a user may have added layers to it, and delete its journal files."""
    if path.exists():
        damaged_path = path.with_name(f"{path.name}.damaged")
        replace_file(path, damaged_path)
        log.warning("%s is damaged or lacks a column; it is kept as %s, and is rebuilt", path, damaged_path.name)
    for suffix in ("-wal", "-shm", "-journal"):
        path.with_name(f"{path.name}{suffix}").unlink(missing_ok=True)


def _synchronise_device(connection: Connection, device: str, records: _DeviceRecords) -> bool:
    """Write the device's flights that differ from `records`. Return false if a record could not be read."""
    query = "SELECT id, state, written_at, revision FROM flights WHERE device = ?"
    stored_versions = {
        field_id: _RecordVersion(*version) for field_id, *version in connection.execute(query, (device,))
    }
    changed_plot_ids = set[str]()
    is_synchronised = True
    for field_id in stored_versions.keys() - records.keys():
        connection.execute("DELETE FROM flights WHERE device = ? AND id = ?", (device, field_id))
        changed_plot_ids |= _replace_figures(connection, device, field_id, [])
    for field_id, record in records.items():
        summary = record.summary
        stored_version = stored_versions.get(field_id)
        if stored_version == _RecordVersion(summary.state, format_datetime(record.header.written_at), summary.revision):
            continue
        try:
            if not stored_version or stored_version.revision != summary.revision:
                changed_plot_ids |= _replace_figures(connection, device, field_id, record.read_plots())
        except InputError, OSError:
            is_synchronised = False
        else:
            _replace_flight(connection, device, record)
    plot_keys = [(device, plot_id) for plot_id in sorted(changed_plot_ids)]
    connection.executemany("DELETE FROM plots WHERE device = ? AND id = ?", plot_keys)
    connection.executemany(_INSERT_LATEST_FIGURES, plot_keys)
    return is_synchronised


def _replace_flight(connection: Connection, device: str, record: FieldRecord) -> None:
    header = record.header
    fields = dict(record.summary) | {
        "device": device,
        "file": record.relative_map_path,
        "written_at": header.written_at,
        "notes": "; ".join(record.summary.notes),
        "wkt": header.footprint,
    }
    connection.execute("DELETE FROM flights WHERE device = ? AND id = ?", (device, record.summary.id))
    _insert_rows(connection, "flights", [fields])
    record_layer_change(connection, "flights", _compute_bounds([header.footprint]))


def _replace_figures(connection: Connection, device: str, field_id: str, plots: Sequence[FieldPlot]) -> set[str]:
    """Replace the figures of one flight by `plots`. Return the ids of the old and the new plots."""
    deletion = "DELETE FROM figures WHERE device = ? AND flight = ? RETURNING id"
    old_ids = {plot_id for (plot_id,) in connection.execute(deletion, (device, field_id))}
    _insert_rows(connection, "figures", [vars(plot) | {"device": device, "flight": field_id} for plot in plots])
    bounds = _compute_bounds([plot.wkt for plot in plots if plot.wkt])
    for layer_name in ("figures", "plots"):
        record_layer_change(connection, layer_name, bounds)
    return old_ids | {plot.id for plot in plots}


def _insert_rows(connection: Connection, layer_name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """Insert `rows`, which have a value for each of the layer's columns, and their geometry under "wkt"."""
    columns = _LAYERS[layer_name]
    connection.executemany(
        f"INSERT INTO {layer_name} ({_COLUMN_LISTS[layer_name]}) VALUES (?{', ?' * len(columns)})",
        ((encode_geometry(row["wkt"]), *(_convert_value(row[name]) for name in columns)) for row in rows),
    )


def _convert_value(value: object) -> object:
    if isinstance(value, datetime):
        return format_datetime(value)
    return " ".join(value) if isinstance(value, tuple) else value


def _compute_bounds(texts: Sequence[str]) -> tuple[float, ...] | None:
    return tuple(shapely.total_bounds(shapely.from_wkt(texts)).tolist()) if texts else None
