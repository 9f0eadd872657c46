"""The maps and the devices of a receiver, as the page's source."""

import json
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

import shapely

from edge_runtime.core.errors import SpadmapError
from edge_runtime.io.file_signature import find_file_signature
from edge_runtime.io.outputs import get_preview_path
from edge_runtime.io.tables.csv_output import read_written_csv
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import Summary
from edge_runtime.mqtt.control import Status as DeviceStatus
from edge_runtime.receiver.field_map import get_refly_path
from edge_runtime.receiver.field_records import get_record_path, get_records_directory
from edge_runtime.receiver.frames import MOSAICS_DIRECTORY, is_field_map
from edge_runtime.receiver.map_index import MapIndex
from edge_runtime.receiver.subscriber import Subscriber
from edge_runtime.receiver.zone_outlines import read_zone_outlines
from edge_runtime.web.source import (
    MapContent,
    MapEntry,
    MapNotFoundError,
    Overlay,
    SourceState,
    Status,
    StatusLevel,
    ZoneTable,
    compute_version,
)
from edge_runtime.zones.zone_rows import get_zone_table_path

STALE_SECONDS = 12
_MAX_AGE_IN_SECONDS = 120  # a greater age is shown in minutes
_CACHED_MAP_COUNT = 32
_STATE_LEVELS: dict[str, StatusLevel] = {"online": "ok", "paused": "caution", "stopped": "caution"}


class ReceiverSource:
    """A `MapSource` of the maps under `directory`, whose ids are ``<device>/<map id>``."""

    title = "Live maps"

    def __init__(self, directory: Path, map_index: MapIndex, subscriber: Subscriber) -> None:
        self._directory = directory
        self._map_index = map_index
        self._subscriber = subscriber
        self._get_content = lru_cache(_CACHED_MAP_COUNT)(self._read_content)

    def get_state(self) -> SourceState:
        """Return the state of the broker and of each device, with their problems."""
        subscriber = self._subscriber
        device_statuses = subscriber.statuses.copy()
        statuses = [_describe_link("broker", "online", subscriber.broker_last_seen_at)]
        problems = list(subscriber.errors.messages)
        devices = sorted(device_statuses.keys() | self._map_index.paths.copy().keys())
        for device in devices:
            status = device_statuses.get(device)
            statuses.append(_describe_link(device, status.state if status else "", subscriber.last_seen_at.get(device)))
            if status:
                statuses += _describe_queues(device, status)
                problems += [f"{device}: {problem}" for problem in status.problems]
        featured_map = self._map_index.featured_map
        version = compute_version(*map(self._get_list_version, devices))
        return SourceState(version, "/".join(featured_map) if featured_map else None, statuses, problems)

    def iter_entries(self) -> Iterator[MapEntry]:
        """Yield the maps of each device: field maps first, newest first. The featured map's device is first."""
        featured_device, _ = self._map_index.featured_map or ("", "")
        for device in sorted(self._map_index.paths.copy(), key=lambda name: (name != featured_device, name)):
            for map_file in self._map_index.iter_newest_maps(device):
                yield _build_entry(device, map_file)

    def open_map(self, map_id: str) -> MapContent:
        """Return the map `map_id`, or raise MapNotFoundError."""
        device, _, file_id = map_id.partition("/")
        try:
            map_file = self._map_index.open_map(device, file_id)
        except (KeyError, OSError, SpadmapError) as error:
            raise MapNotFoundError(f"there is no map {map_id!r}") from error
        return self._get_content(device, map_file, self._get_list_version(device))

    def read_zones(self, map_id: str) -> ZoneTable:
        """Return the plots or leaves that were received with the map `map_id`."""
        map_file = self.open_map(map_id).map_file
        table_path = get_zone_table_path(map_file.path, is_leaf_table=False)
        rows = []
        with suppress(FileNotFoundError):
            rows = [row for row in read_written_csv(table_path, errors="replace") if "id" in row]
        outlines = read_zone_outlines(map_file, [row["id"] for row in rows])
        noun = "plot" if map_file.grid.crs else "leaf"
        return ZoneTable(rows, outlines, noun)

    def _get_list_version(self, device: str) -> str:
        """Return a value that changes whenever a file of `device` is indexed, replaced or deleted."""
        map_ids = list(self._map_index.paths.get(device, {}).copy())
        directory = self._directory / device
        directories = (directory, directory / MOSAICS_DIRECTORY, get_records_directory(directory))
        return compute_version(len(map_ids), map_ids[-1:], *map(find_file_signature, directories))

    def _read_content(self, device: str, map_file: MapFile, _list_version: str) -> MapContent:
        path = map_file.path
        candidates = {
            "Map (GeoTIFF)": path,
            "Picture (PNG)": get_preview_path(path),
            "Table (CSV)": get_zone_table_path(path, is_leaf_table=False),
        }
        refly_overlay = _read_refly_overlay(path)
        if refly_overlay.shapes:
            candidates["Ground to fly again (GeoJSON)"] = get_refly_path(path)
        series = self._list_series(device, map_file)
        paths = [*candidates.values(), get_record_path(self._directory / device, path.stem)]
        return MapContent(
            _build_entry(device, map_file),
            map_file,
            compute_version(*map(find_file_signature, paths), series),
            downloads={label: candidate for label, candidate in candidates.items() if candidate.exists()},
            series=series,
            overlays=[refly_overlay],
        )

    def _list_series(self, device: str, map_file: MapFile) -> list[MapEntry]:
        """Return the field maps of `device` that overlap `map_file`, oldest first, if it is a field map itself."""
        if not is_field_map(map_file.path):
            return []
        extent = _get_extent(map_file.summary)
        field_maps = takewhile(lambda other: is_field_map(other.path), self._map_index.iter_newest_maps(device))
        entries = [_build_entry(device, other) for other in field_maps if extent.intersects(_get_extent(other.summary))]
        return sorted(
            entries, key=lambda entry: entry.summary.captured_at.timestamp() if entry.summary.captured_at else 0
        )


def _get_extent(summary: Summary) -> shapely.Geometry:
    if summary.west is None:
        return shapely.Polygon()
    return shapely.box(summary.west, summary.south, summary.east, summary.north)


def _build_entry(device: str, map_file: MapFile) -> MapEntry:
    source = map_file.summary.source
    title = f"Field: {source}" if is_field_map(map_file.path) else source
    return MapEntry(f"{device}/{map_file.path.stem}", title, device, map_file.summary)


def _read_refly_overlay(map_path: Path) -> Overlay:
    shapes = []
    with suppress(FileNotFoundError):
        features = json.loads(get_refly_path(map_path).read_text("utf-8"))["features"]
        shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    return Overlay("worth flying again", shapes)


def _describe_link(name: str, state: str, last_seen_at: float | None) -> Status:
    """Return the `state` that `name` last reported, or "stale" if that was `STALE_SECONDS` or longer ago."""
    age_seconds = math.inf if last_seen_at is None else time.monotonic() - last_seen_at
    if state not in ("offline", "stopped") and (age_seconds >= STALE_SECONDS or not state):
        state = "stale"
    return Status(f"{name} {state}, {_format_age(age_seconds)}", _STATE_LEVELS.get(state, "error"))


def _format_age(seconds: float) -> str:
    if math.isinf(seconds):
        return "not heard yet"
    return f"{int(seconds)} s ago" if seconds < _MAX_AGE_IN_SECONDS else f"{round(seconds / 60)} min ago"


def _describe_queues(device: str, status: DeviceStatus) -> list[Status]:
    """Return the counts of `status` that are not zero, and its use of the disk."""
    counts = {"to map": status.waiting, "undelivered": status.undelivered}
    parts = [f"{count} {label}" for label, count in counts.items() if count]
    if status.disk_budget:
        parts.append(f"{status.disk_used / 1e6:.0f} of {status.disk_budget / 1e6:.0f} MB used")
    statuses = [Status(f"{device}: {status.set_aside} set aside", "caution")] if status.set_aside else []
    if parts:
        statuses.append(Status(f"{device}: {', '.join(parts)}", "info"))
    return statuses
