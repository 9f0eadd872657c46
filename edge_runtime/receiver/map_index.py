"""The index of the maps in a receiver's output directory, which also keeps the field maps up to date."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import SpadmapError
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import ID_PATTERN
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.receiver.frames import MOSAICS_DIRECTORY, is_field_map
from edge_runtime.receiver.map_cache import open_cached_map

log = logging.getLogger(__name__)

MAX_INDEXED_MAP_COUNT = 1000  # of each device's single maps; older ones are found on the disk


class MapIndex:
    """The maps of `devices`, or of all devices, under `directory`.

    `paths` is keyed by device and then by id, in order of arrival. It has every field map, and the newest
    `MAX_INDEXED_MAP_COUNT` single maps. Other threads must copy it before iterating.
    """

    def __init__(self, directory: Path, devices: Sequence[str] = (), errors: ErrorRegistry | None = None) -> None:
        self._directory = directory
        self._errors = errors
        self.paths: dict[str, dict[str, Path]] = {}
        self.featured_map: tuple[str, str] | None = None  # the device and id that a reader should see first
        self.trackers: dict[str, FlightTracker] = {}
        self._newest_map: tuple[str, str] | None = None
        newest_paths = []
        for device_directory in [directory / device for device in devices] or sorted(directory.glob("[!.]*/")):
            field_paths = (device_directory / MOSAICS_DIRECTORY).glob("*.tif")
            paths = [*_list_single_maps(device_directory)[-MAX_INDEXED_MAP_COUNT:], *field_paths]
            if paths or (device_directory / MOSAICS_DIRECTORY).exists():
                paths.sort(key=_get_mtime)
                self.paths[device_directory.name] = {path.stem: path for path in paths}
                self.trackers[device_directory.name] = FlightTracker(device_directory, errors)
                newest_paths += paths[-1:]
        if newest_path := max(newest_paths, key=_get_mtime, default=None):
            self.featured_map = newest_path.relative_to(directory).parts[0], newest_path.stem

    def add_map(self, device: str, map_file: MapFile, replaced_ids: Collection[str] = ()) -> None:
        """Index `map_file` and add it to its flight, in place of the maps `replaced_ids`."""
        if device not in self.trackers:
            self.trackers[device] = FlightTracker(self._directory / device, self._errors)
        tracker = self.trackers[device]
        try:
            tracker.add_map(map_file, replaced_ids)
        except (SpadmapError, OSError) as error:
            log.warning("%s is left out of its field map: %s", map_file.path.name, error)
        paths = self.paths.setdefault(device, {})
        map_id = map_file.path.stem
        for replaced_id in replaced_ids:
            paths.pop(replaced_id, None)
        if map_id in paths or not map_file.path.exists():  # another copy, or archived at once
            return
        paths[map_id] = map_file.path
        if len(paths) > MAX_INDEXED_MAP_COUNT:
            single_ids = [key for key, path in paths.items() if not is_field_map(path)]
            for old_id in single_ids[:-MAX_INDEXED_MAP_COUNT]:
                del paths[old_id]
        self._newest_map = device, map_id
        # A growing field map stays featured as frames arrive. The next update corrects this for a new flight.
        if not (tracker.has_frame(map_id) and self._is_field_map_featured()):
            self.featured_map = self._newest_map

    def update_field_maps(self, devices: Collection[str] | None = None) -> list[MapFile]:
        """Rewrite the changed field maps of `devices`, or of all devices, and return them."""
        written_maps = []
        for device in list(self.trackers) if devices is None else devices:
            for field_map in self.trackers[device].update_field_maps():
                self.paths[device].setdefault(field_map.summary.id, field_map.path)
                written_maps.append(field_map)
            self.remove_missing_field_maps(device)
            if self._newest_map and self._newest_map[0] == device:
                _, map_id = self._newest_map
                field_id = self.trackers[device].find_field_id(map_id)
                self.featured_map = device, field_id if field_id and field_id in self.paths[device] else map_id
        return written_maps

    def remove_missing_field_maps(self, device: str) -> None:
        """Remove from the index the device's field maps that were archived, deleted or moved."""
        paths = self.paths[device]
        for field_id in [key for key, path in paths.items() if is_field_map(path) and not path.exists()]:
            del paths[field_id]
            if self.featured_map == (device, field_id):
                self.featured_map = (device, next(reversed(paths))) if paths else None

    def open_map(self, device: str, map_id: str) -> MapFile:
        """Return the map `map_id` of `device`. Raise KeyError, OSError or SpadmapError if it is unavailable."""
        path = self.paths[device].get(map_id)
        if not (path or re.fullmatch(ID_PATTERN, map_id)):
            raise KeyError(map_id)
        return open_cached_map(path or self._directory / device / f"{map_id}.tif")

    def iter_newest_maps(self, device: str) -> Iterator[MapFile]:
        """Yield the maps of `device`: field maps first, newest first. Missing files are skipped."""
        paths = self.paths.get(device, {}).copy()
        indexed_paths = sorted(paths.values(), key=is_field_map)[::-1]
        for path in chain(indexed_paths, self._iter_older_paths(device, paths)):
            with suppress(SpadmapError, OSError):  # users may keep other files here
                yield open_cached_map(path)

    def _iter_older_paths(self, device: str, indexed_ids: Collection[str]) -> Iterator[Path]:
        if device in self.paths:
            paths = _list_single_maps(self._directory / device)
            yield from (path for path in reversed(paths) if path.stem not in indexed_ids)

    def _is_field_map_featured(self) -> bool:
        device, map_id = self.featured_map or ("", "")
        path = self.paths.get(device, {}).get(map_id)
        return path is not None and is_field_map(path)


def _list_single_maps(device_directory: Path) -> list[Path]:
    """Return the GeoTIFFs in `device_directory`, oldest first."""
    return sorted(device_directory.glob("*.tif"), key=_get_mtime)


def _get_mtime(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:  # it was moved after it was listed
        return 0
