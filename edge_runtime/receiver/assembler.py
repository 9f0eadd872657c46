"""Stores a map's messages on disk, in any order, and assembles the map once all have arrived."""

import hashlib
import logging
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from edge_runtime.core.errors import InputError, MessageError, OutputError
from edge_runtime.core.windows import Window
from edge_runtime.io.outputs import replace_file, stage_outputs
from edge_runtime.io.truncation import is_truncated
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.control import MAX_REQUESTED_MAPS, Inventory, Serial
from edge_runtime.mqtt.inventory import build_inventory
from edge_runtime.mqtt.manifest import Manifest, decode_item, hash_tile_digests
from edge_runtime.mqtt.tiles import decode_tile
from edge_runtime.mqtt.topics import MAX_LEVEL, MAX_MESSAGE_BYTES, MapTopic
from edge_runtime.mqtt.zones import LeafOutline, SentZoneRow, decode_zones, read_leaf_outlines
from edge_runtime.receiver.frames import OUTLINES_ADAPTER, get_outlines_path
from edge_runtime.receiver.map_cache import open_cached_map
from edge_runtime.receiver.received_files import write_received_map
from edge_runtime.receiver.replacements import archive_map
from edge_runtime.zones.zone_rows import get_zone_table_path, write_zone_csv

log = logging.getLogger(__name__)

MAX_PENDING_BYTES = 2_000_000_000
# A map's pixel count is limited by its tile count, since a vast, empty map would take hours to write.
_BASE_PIXEL_LIMIT = 500_000_000
_PIXEL_LIMIT_PER_TILE = 1_000_000
_MANIFEST_FILE = "item.json"
_MAX_INVENTORY_BYTES = 3500  # for all inventories of one request
_INVENTORY_OVERHEAD_BYTES = 170  # for the fields of one inventory other than its bitmap
_FILE_OVERHEAD_BYTES = 4096  # one file system block
# A map's id ends in a digest. Users may keep other files beside the maps.
_MAP_FILE_NAME = re.compile(r"([A-Za-z0-9][\w-]{0,86})?[0-9a-f]{12}\.(tif|png|qml|zones\.csv)", re.ASCII)


class ReceivedMap(NamedTuple):
    """An assembled map. `is_new` is false if a copy in at least the same detail was already stored.

    `rows` is its zone table, or None if an earlier copy brought that.
    """

    device: str
    map_file: MapFile
    serial: Serial | None
    is_new: bool
    rows: list[SentZoneRow] | None = None

    @property
    def replaced_ids(self) -> set[str]:
        """The ids of the earlier maps of the same input."""
        return set(self.serial.replaced_ids) - {self.map_file.summary.id} if self.serial else set()


class Assembler:
    """Writes each map to ``<output_directory>/<device>/<id>.tif``.

    Pending parts are stored under ``<output_directory>/.incoming``, and persist across restarts.
    """

    def __init__(self, output_directory: Path) -> None:
        self._output_directory = output_directory
        self._incoming_directory = output_directory / ".incoming"
        self._lock = threading.Lock()  # one thread stores parts while another deletes them
        self._pending_bytes = _measure_directory_bytes(self._incoming_directory)
        self._damaged_paths = _find_damaged_maps(output_directory)

    def store_message(self, topic: MapTopic, payload: bytes) -> list[MapTopic]:
        """Store one message. Return the manifest topics of the map's copies that may now be complete."""
        if len(payload) > MAX_MESSAGE_BYTES:
            raise MessageError(f"a message of {len(payload)} bytes is over the limit of {MAX_MESSAGE_BYTES}")
        parts_directory = self._get_parts_directory(topic)
        if topic.zone_part is not None:
            if self._has_intact_copy(topic):
                return []
            table = decode_zones(payload)
            if (table.id, table.part) != (topic.map_id, topic.zone_part):
                raise MessageError(f"the zone table is for another topic: it is part {table.part} of {table.id}")
            parts_directory = self._get_zones_directory(topic)
            path = parts_directory / f"{topic.zone_part:05}.json"
        elif topic.tile:
            if self._open_existing_map(topic):
                return []
            column, row = topic.tile
            path = parts_directory / f"{row:05}-{column:05}.tile"
        else:
            _validate_manifest(decode_item(payload), topic)
            path = parts_directory / _MANIFEST_FILE
        with self._lock:
            if self._pending_bytes > MAX_PENDING_BYTES:
                raise OutputError(
                    f"{self._incoming_directory} holds over {MAX_PENDING_BYTES // 10**9} GB of parts; "
                    "empty it and restart"
                )
            if not path.exists():
                self._pending_bytes += _estimate_disk_bytes(len(payload))
            parts_directory.mkdir(parents=True, exist_ok=True)
            (parts_directory / "part").write_bytes(payload)
            replace_file(parts_directory / "part", path)
        levels = [topic.level] if topic.zone_part is None else range(MAX_LEVEL + 1)
        copies = (MapTopic(topic.device, topic.map_id, level) for level in levels)
        return [copy for copy in copies if (self._get_parts_directory(copy) / _MANIFEST_FILE).exists()]

    def assemble_map(self, topic: MapTopic) -> ReceivedMap | None:
        """Write the map of `topic`, or return None if parts are missing.

        Invalid parts raise MessageError and are deleted, so that they can be sent again.
        """
        parts_directory = self._get_parts_directory(topic)
        if not (parts_directory / _MANIFEST_FILE).exists():
            return None
        try:
            manifest = decode_item((parts_directory / _MANIFEST_FILE).read_bytes())
            existing_map = self._open_existing_map(topic)
            if not (existing_map or self._has_parts(topic, manifest)):
                return None
            if self._has_intact_copy(topic):
                rows = None
                leaves = [] if existing_map else read_leaf_outlines(open_cached_map(self._get_map_path(topic)))
            else:
                rows, leaves = self._write_zones(topic, manifest)
            map_file = existing_map or self._write_map(topic, manifest, leaves)
            received_map = ReceivedMap(topic.device, map_file, manifest.serial, is_new=not existing_map, rows=rows)
        except MessageError:
            self._delete_parts(parts_directory)
            raise
        if topic.level == 0:  # the receipt log may list the damaged copy as full detail
            self._damaged_paths.discard(self._get_map_path(topic))
        for replaced_id in received_map.replaced_ids:
            archive_map(self._output_directory / topic.device, replaced_id)
            for directory in list((self._incoming_directory / topic.device).glob(f"{replaced_id}.*")):
                self._delete_parts(directory)  # the device has deleted that map, so it sends no more of them
        self._delete_parts(parts_directory)
        self._delete_parts(self._get_zones_directory(topic))
        return received_map

    def list_incomplete_topics(self, device: str = "*") -> list[MapTopic]:
        """Return the manifest topic of each copy that has pending parts, from `device` or from every device."""
        directories = (
            parts_directory
            for parts_directory in sorted(self._incoming_directory.glob(f"{device}/*.*"))
            if parts_directory.suffix[1:].isdecimal()
        )
        topics = [
            MapTopic(parts_directory.parent.name, parts_directory.stem, int(parts_directory.suffix[1:]))
            for parts_directory in directories
        ]
        return [topic for topic in topics if not self._open_existing_map(topic)]

    def build_inventories(self, device: str) -> tuple[Inventory, ...]:
        """Return the inventories of the largest incomplete copies from `device`, as many as fit in a request."""
        tile_paths = {topic: self._list_tile_paths(topic) for topic in self.list_incomplete_topics(device)}
        inventories = []
        remaining_bytes = _MAX_INVENTORY_BYTES
        for topic in sorted(tile_paths, key=lambda topic: -len(tile_paths[topic]))[:MAX_REQUESTED_MAPS]:
            if tile_paths[topic] and remaining_bytes > 2 * _INVENTORY_OVERHEAD_BYTES:
                positions = [(int(path.stem[6:]), int(path.stem[:5])) for path in tile_paths[topic]]
                inventories.append(
                    build_inventory(topic.map_id, topic.level, positions, remaining_bytes - _INVENTORY_OVERHEAD_BYTES)
                )
                remaining_bytes -= len(inventories[-1].bits) + _INVENTORY_OVERHEAD_BYTES
        return tuple(inventories)

    def get_damaged_ids(self, device: str) -> list[str]:
        """Return the ids of the device's maps whose files are damaged. Each is listed until its full copy arrives."""
        return sorted(path.stem for path in self._damaged_paths.copy() if path.parent.name == device)

    def has_all_parts(self, topic: MapTopic) -> bool:
        """Return whether the copy of `topic` is assembled, or has all its parts stored."""
        with self._lock:  # parts are cleared only once the map is written
            path = self._get_parts_directory(topic) / _MANIFEST_FILE
            if self._open_existing_map(topic):
                return True
            return path.exists() and self._has_parts(topic, decode_item(path.read_bytes()))

    def _has_parts(self, topic: MapTopic, manifest: Manifest) -> bool:
        """Return whether all tiles are stored, and the zone table too, unless a coarse copy has supplied it."""
        has_zones = self._has_intact_copy(topic) or all(map(Path.exists, self._iter_zone_paths(topic, manifest)))
        return has_zones and len(self._list_tile_paths(topic)) >= manifest.tiles.count

    def _iter_zone_paths(self, topic: MapTopic, manifest: Manifest) -> Iterator[Path]:
        return (self._get_zones_directory(topic) / f"{index:05}.json" for index in range(manifest.zone_parts))

    def _list_tile_paths(self, topic: MapTopic) -> list[Path]:
        return sorted(self._get_parts_directory(topic).glob("*.tile"))

    def _write_zones(self, topic: MapTopic, manifest: Manifest) -> tuple[list[SentZoneRow], list[LeafOutline]]:
        """Write the zone table and the plot outlines, if the map has any. Return the rows and the leaves."""
        if not manifest.zone_parts:
            return [], []
        try:
            zone_parts = [decode_zones(path.read_bytes()) for path in self._iter_zone_paths(topic, manifest)]
        except MessageError:
            self._delete_parts(self._get_zones_directory(topic))
            raise
        table_path = get_zone_table_path(self._get_map_path(topic), is_leaf_table=False)
        rows = [row for part in zone_parts for row in part.rows]
        with stage_outputs(table_path.parent) as temp_directory:
            write_zone_csv(temp_directory / table_path.name, rows)
            outlines = [outline for part in zone_parts for outline in part.outlines]
            if outlines:
                path = get_outlines_path(temp_directory, topic.map_id)
                path.parent.mkdir(parents=True)
                path.write_bytes(OUTLINES_ADAPTER.dump_json(outlines))
        return rows, [leaf for part in zone_parts for leaf in part.leaves]

    def _write_map(self, topic: MapTopic, manifest: Manifest, leaves: list[LeafOutline]) -> MapFile:
        tiles = self._list_tile_paths(topic)
        if hash_tile_digests(hashlib.sha256(tile.read_bytes()).digest() for tile in tiles) != manifest.tiles.sha256:
            raise MessageError("the tiles do not match the manifest's checksum")
        return write_received_map(self._get_map_path(topic), manifest, _iter_tile_blocks(tiles, manifest), leaves)

    def _open_existing_map(self, topic: MapTopic) -> MapFile | None:
        """Return the stored map if it has at least the detail of `topic`. Ids are content hashes, so it is the same."""
        if not self._has_intact_copy(topic):
            return None
        try:
            existing_map = open_cached_map(self._get_map_path(topic))
        except FileNotFoundError:  # the other thread has archived it
            return None
        except InputError as error:
            log.warning("%s; asking the device for it again", error)
            self._damaged_paths.add(self._get_map_path(topic))
            return None
        return existing_map if existing_map.summary.reduction <= 2**topic.level else None

    def _has_intact_copy(self, topic: MapTopic) -> bool:
        return self._get_map_path(topic) not in self._damaged_paths and self._get_map_path(topic).exists()

    def _delete_parts(self, parts_directory: Path) -> None:
        with self._lock:
            self._pending_bytes -= _measure_directory_bytes(parts_directory)
            shutil.rmtree(parts_directory, ignore_errors=True)

    def _get_parts_directory(self, topic: MapTopic) -> Path:
        return self._incoming_directory / topic.device / f"{topic.map_id}.{topic.level}"

    def _get_zones_directory(self, topic: MapTopic) -> Path:
        return self._incoming_directory / topic.device / f"{topic.map_id}.zones"

    def _get_map_path(self, topic: MapTopic) -> Path:
        return self._output_directory / topic.device / f"{topic.map_id}.tif"


def _find_damaged_maps(directory: Path) -> set[Path]:
    """Log each truncated file of a received map, and return the GeoTIFFs among them."""
    map_paths = set()
    for path in sorted(directory.glob("[!.]*/*.*")):
        if _MAP_FILE_NAME.fullmatch(path.name) and is_truncated(path):
            if path.suffix == ".tif":
                log.warning("%s is damaged; asking the device for it again", path)
                map_paths.add(path)
            else:
                log.warning("%s is empty or truncated; do not use it", path)
    return map_paths


def _estimate_disk_bytes(size: int) -> int:
    return size + _FILE_OVERHEAD_BYTES


def _measure_directory_bytes(directory: Path) -> int:
    return sum(_estimate_disk_bytes(path.stat().st_size) for path in directory.rglob("*") if path.is_file())


def _validate_manifest(manifest: Manifest, topic: MapTopic) -> None:
    if (manifest.summary.id, manifest.summary.reduction) != (topic.map_id, 2**topic.level):
        raise MessageError(
            f"the manifest is for another map than its topic: expected {topic.map_id} at reduction {2**topic.level}, "
            f"got {manifest.summary.id} at {manifest.summary.reduction}"
        )
    if manifest.shape[0] * manifest.shape[1] > _BASE_PIXEL_LIMIT + _PIXEL_LIMIT_PER_TILE * manifest.tiles.count:
        raise MessageError(f"the manifest's shape {manifest.shape} is too large for its {manifest.tiles.count} tiles")


def _iter_tile_blocks(tiles: list[Path], manifest: Manifest) -> Iterator[tuple[Window, np.ndarray]]:
    tile_size = manifest.tiles.side
    row_count, column_count = manifest.shape
    for tile_path in tiles:
        top, left = (tile_size * int(index) for index in tile_path.stem.split("-"))
        if top >= row_count or left >= column_count:
            raise MessageError(f"the tile at row {top}, column {left} is outside the map of shape {manifest.shape}")
        window = Window(top, min(top + tile_size, row_count), left, min(left + tile_size, column_count))
        yield window, decode_tile(tile_path.read_bytes(), window.shape, manifest.tiles.quantisation)
