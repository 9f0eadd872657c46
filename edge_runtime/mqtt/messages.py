"""Encodes a map as MQTT messages: summary, preview, zone table, tiles and manifest."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from edge_runtime.core.progress import track_progress
from edge_runtime.core.windows import make_tiles
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import COVER, round_flags
from edge_runtime.mqtt.control import Detail, Serial
from edge_runtime.mqtt.manifest import TileSet, encode_item, hash_tile_digests
from edge_runtime.mqtt.tiles import TILE_SIZE, Quantisation, encode_tile
from edge_runtime.mqtt.topics import MapTopic, build_device_topic
from edge_runtime.mqtt.zones import PlotOutline, encode_zones, is_single_capture, read_leaf_outlines
from edge_runtime.zones.zone_rows import ZoneRow

_MAX_PREVIEW_BYTES = 30_000  # delays a new summary by at most 2.4 s at 100 kbit/s
MAX_COARSE_SIZE = 2 * TILE_SIZE  # pixels along the longer side of a coarse copy
_MAX_COARSE_LEVEL = 4  # so that a large mosaic's coarse map still shows its plots


class Priority(IntEnum):
    """The sending order of messages. Lower values are sent first."""

    SUMMARY = 0
    PREVIEW = 1
    ZONES = 2
    COARSE = 3
    FULL = 4


class Message(NamedTuple):
    """An MQTT message with its sending priority."""

    topic: str
    payload: bytes
    priority: Priority

    @property
    def retain(self) -> bool:
        """Whether the broker should retain it, which applies to summaries and previews."""
        return self.priority <= Priority.PREVIEW


def iter_summary_messages(map_file: MapFile, device: str, serial: Serial | None = None) -> Iterator[Message]:
    """Yield the summary message and the preview message of `map_file`."""
    summary = map_file.summary.model_dump(mode="json") | (serial.model_dump(exclude_none=True) if serial else {})
    yield Message(build_device_topic(device, "summary"), json.dumps(summary).encode(), Priority.SUMMARY)
    yield Message(
        build_device_topic(device, "preview"), map_file.render_compact_preview(_MAX_PREVIEW_BYTES), Priority.PREVIEW
    )


def compute_overview_level(map_file: MapFile, detail: Detail) -> int:
    """Return how many times the resolution of `map_file` is halved for a copy in `detail`."""
    level = math.ceil(math.log2(max(map_file.grid.shape) / MAX_COARSE_SIZE))
    return min(max(level, 0), _MAX_COARSE_LEVEL) if detail == "coarse" else 0


def iter_map_messages(
    map_file: MapFile,
    rows: Sequence[ZoneRow],
    device: str,
    details: Sequence[Detail],
    serial: Serial | None = None,
    outlines: Sequence[PlotOutline] = (),
) -> Iterator[Message]:
    """Yield the zone table of `rows` and `outlines`, then the tiles and manifest for each of `details`."""
    zone_payloads = encode_zones(
        map_file.summary.id,
        rows,
        [*outlines, *read_leaf_outlines(map_file)],
        provisional=is_single_capture(map_file.summary),
    )
    for part_index, payload in enumerate(zone_payloads):
        yield Message(str(MapTopic(device, map_file.summary.id, zone_part=part_index)), payload, Priority.ZONES)
    for detail in details:
        yield from _iter_tile_messages(map_file, device, detail, serial, len(zone_payloads))


def _iter_tile_messages(
    map_file: MapFile, device: str, detail: Detail, serial: Serial | None, zone_parts: int
) -> Iterator[Message]:
    """Yield each tile that has data, and then the manifest."""
    level = compute_overview_level(map_file, detail)
    priority = Priority.COARSE if detail == "coarse" else Priority.FULL
    summary = map_file.summary.model_copy(update={"reduction": 2**level})
    grid = map_file.grid.scale_pixel_size(2**level)
    quantisation = Quantisation.from_summary(summary)
    digests = []
    windows = make_tiles(grid.shape, (TILE_SIZE, TILE_SIZE))
    with map_file.open_dataset(level) as dataset:
        for window in track_progress(windows, len(windows), "cutting tiles"):
            planes = round_flags(dataset.read(window=window.ranges))
            if not np.isnan(planes[COVER]).all():
                payload = encode_tile(planes, window, grid, summary, quantisation)
                digests.append(hashlib.sha256(payload).digest())
                position = (window.left // TILE_SIZE, window.top // TILE_SIZE)
                yield Message(str(MapTopic(device, summary.id, level, position)), payload, priority)
    tiles = TileSet(side=TILE_SIZE, count=len(digests), sha256=hash_tile_digests(digests), quantisation=quantisation)
    yield Message(
        str(MapTopic(device, summary.id, level)),
        encode_item(map_file, summary, grid, tiles, serial, zone_parts),
        priority,
    )
