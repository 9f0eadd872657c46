"""A source of maps for the page, from maps and tables that are already in memory."""

from contextlib import contextmanager

from edge_runtime.web.access import AccessPolicy
from edge_runtime.web.server import build_application, serve_application
from edge_runtime.web.source import MapContent, MapEntry, MapNotFoundError, SourceState, ZoneTable


class MemorySource:
    """The maps that `add_map` was given. The newest is featured, and maps with the same `series` are its dates."""

    title = "Test farm"

    def __init__(self):
        self._entries = {}
        self._options = {}
        self._series = {}
        self._tables = {}
        self._map_files = {}
        self._revision = 0

    def add_map(self, map_id, map_file, table=None, *, title=None, group="farm", series=None, **content_options):
        self._map_files[map_id] = map_file
        self._options[map_id] = content_options
        self._series[map_id] = series or map_id
        self._tables[map_id] = table or ZoneTable()
        self._entries = self._entries | {map_id: MapEntry(map_id, title or map_id, group, map_file.summary)}
        self._revision += 1

    def get_state(self):
        return SourceState(str(self._revision), next(reversed(self._entries), None))

    def iter_entries(self):
        return reversed(self._entries.values())

    def open_map(self, map_id):
        if map_id not in self._entries:
            raise MapNotFoundError(f"there is no map {map_id!r}")
        series = [entry for entry in self._entries.values() if self._series[entry.id] == self._series[map_id]]
        map_file = self._map_files[map_id]
        version = f"{id(map_file)}-{id(self._tables[map_id])}-{len(series)}"
        return MapContent(self._entries[map_id], map_file, version, series=series, **self._options[map_id])

    def read_zones(self, map_id):
        return self._tables[map_id]


@contextmanager
def serve_source(source, access=None, extension=None):
    """Serve `source` on a free port of loopback, and yield the page's URL."""
    access = access or AccessPolicy()
    with serve_application(build_application(source, access, extension), "127.0.0.1", 0, access) as (url,):
        yield url
