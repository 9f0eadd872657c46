"""Writes the records of the maps that are not blended here: maps of whole fields, and field maps without a record."""

import csv
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from pydantic import ValidationError

from edge_runtime.core.diagnostics import UNKNOWN_CODE
from edge_runtime.core.errors import SpadmapError
from edge_runtime.io.tables.csv_output import read_written_csv
from edge_runtime.io.truncation import is_truncated
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.unsampled_blocks import BLOCKS_UNSAMPLED
from edge_runtime.mqtt.zones import SentZoneRow, is_single_capture
from edge_runtime.receiver.field_records import (
    FieldRecord,
    build_field_plots,
    delete_field_record,
    get_record_path,
    get_records_directory,
    list_record_ids,
    read_field_records,
    write_field_record,
)
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.receiver.frames import FIELD_ID_PREFIX, MOSAICS_DIRECTORY, get_frames_directory, read_plot_outlines
from edge_runtime.receiver.zone_outlines import index_unique_outlines
from edge_runtime.zones.zone_rows import get_zone_table_path

log = logging.getLogger(__name__)

_SCAN_MARKER = "scanned"  # an empty file, whose mtime is that of the last search for maps without a record
_REQUIRED_COLUMNS = {"id": "", "unit": "", "captured_at": None}


def is_whole_field(map_file: MapFile) -> bool:
    """Return whether `map_file` is a georeferenced map of an orthomosaic or of a whole flight."""
    corners = map_file.grid.compute_corners()
    return bool(corners and np.isfinite(corners).all() and not is_single_capture(map_file.summary))


def record_whole_field(
    map_file: MapFile,
    rows: Sequence[SentZoneRow] | None,
    records: Collection[FieldRecord],
    replaced_ids: Collection[str] = (),
) -> list[FieldRecord]:
    """Write the record of `map_file`, in place of those among `records` of the same image or of `replaced_ids`.

    If `rows` is None, they are read from the map's table. A finer copy of a recorded map changes nothing, and neither
    does a map that arrives after its replacement. Return the device's records after the change.
    """
    summary = map_file.summary
    device_directory = map_file.path.parent
    other_summaries = [record.summary for record in records if record.summary.id not in replaced_ids]
    if any(summary.id in (other.id, *other.replaces) for other in other_summaries):
        return list(records)
    same_image_ids = [record.summary.id for record in records if _is_same_image(record, map_file)]
    superseded_ids = tuple(sorted({*replaced_ids, *same_image_ids}))
    row_fields = _read_table(map_file) if rows is None else [row.model_dump() for row in rows]
    plots = build_field_plots(row_fields, [None] * len(row_fields))
    # In this order, since the next start restores a missing record, but a superseded one would stay current for good.
    for field_id in superseded_ids:
        delete_field_record(device_directory, field_id)
    new_record = write_field_record(device_directory, map_file, plots, map_count=1, replaces=superseded_ids)
    return [*(record for record in records if record.summary.id not in superseded_ids), new_record]


def import_missing_records(device_directory: Path, tracker: FlightTracker) -> None:
    """Write the records that are missing or damaged, as in an earlier release's directory. No map is changed."""
    records_directory = get_records_directory(device_directory)
    marker_path = records_directory / _SCAN_MARKER
    scanned_at = marker_path.stat().st_mtime if marker_path.exists() else 0
    records = read_field_records(device_directory)
    intact_ids = {record.summary.id for record in records}
    damaged_ids = set(list_record_ids(device_directory)) - intact_ids
    for field_id in damaged_ids:
        get_record_path(device_directory, field_id).unlink()
    frame_ids = {path.stem for path in get_frames_directory(device_directory).glob("*.tif")}
    paths = [
        path
        for path in device_directory.glob("*.tif")
        if path.stem in damaged_ids or (path.stem not in frame_ids and path.stat().st_mtime >= scanned_at)
    ]
    paths += (device_directory / MOSAICS_DIRECTORY).glob(f"{FIELD_ID_PREFIX}*.tif")
    for path in sorted(paths, key=lambda path: path.stat().st_mtime):
        map_file = None if path.stem in intact_ids else _open_intact_map(path)
        try:
            if map_file and path.parent != device_directory:
                _import_field_map(device_directory, map_file, tracker)
            elif map_file and is_whole_field(map_file):
                records = record_whole_field(map_file, None, records)
        except (SpadmapError, OSError, ValidationError, UnicodeError, csv.Error) as error:
            log.warning("%s is left out of the database: %s", path, error)
    records_directory.mkdir(parents=True, exist_ok=True)
    marker_path.touch()


def _open_intact_map(path: Path) -> MapFile | None:
    """Return None for another file that a user keeps here, and for a damaged map, which is restored elsewhere."""
    with suppress(SpadmapError, OSError):
        map_file = MapFile.open(path)
        if map_file.summary.id == path.stem and not is_truncated(get_zone_table_path(path, is_leaf_table=False)):
            return map_file
    return None


def _import_field_map(device_directory: Path, map_file: MapFile, tracker: FlightTracker) -> None:
    frames = tracker.list_field_frames(map_file.summary.id)
    first_source, _, last_source = map_file.summary.source.partition(" to ")
    if not frames and first_source == last_source:  # an earlier release blended two maps of one orthomosaic
        return
    unique_outlines = index_unique_outlines(
        outline for frame in frames for outline in read_plot_outlines(device_directory, frame.map_id)
    )
    rows = _read_table(map_file)
    if BLOCKS_UNSAMPLED.code in map_file.summary.codes:
        # As in `SentZoneRow.from_row`. Without the codes, only its missing interval shows that a plot is in a block.
        rows = [row if "uncertainty" in row or "mean" not in row else row | {"unit": ""} for row in rows]
    write_field_record(
        device_directory,
        map_file,
        build_field_plots(rows, [unique_outlines.get(row["id"]) for row in rows]),
        frame_ids=[frame.map_id for frame in frames],
        ended_at=frames[-1].track_point.time if frames else None,
    )


def _is_same_image(record: FieldRecord, map_file: MapFile) -> bool:
    """Stitchers give every orthomosaic the same name, so the time and the ground must match too."""
    summary = map_file.summary
    has_same_name = (record.summary.source, record.summary.captured_at) == (summary.source, summary.captured_at)
    if not (has_same_name and summary.captured_at and record.map_path.parent == map_file.path.parent):
        return False
    footprint = shapely.from_wkt(record.header.footprint)
    new_footprint = shapely.Polygon(map_file.grid.compute_corners())
    return bool(footprint.contains(new_footprint.centroid) and new_footprint.contains(footprint.centroid))


def _read_table(map_file: MapFile) -> list[dict[str, Any]]:
    """Return the rows of the map's CSV table without their empty cells. The table stores no codes."""
    path = get_zone_table_path(map_file.path, is_leaf_table=False)
    rows = read_written_csv(path) if path.exists() else []
    return [_REQUIRED_COLUMNS | row | {"codes": [UNKNOWN_CODE] if "note" in row else []} for row in rows]
