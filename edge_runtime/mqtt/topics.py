"""The topic tree; see docs/mqtt.md."""

import re
import socket
from typing import NamedTuple

from edge_runtime.core.errors import InputError
from edge_runtime.mapping.summary import ID_PATTERN

TOPIC_ROOT = "spadmap/v1"
MAX_MESSAGE_BYTES = 60_000

_NAME_PATTERN = ID_PATTERN.strip("^$")
_MAX_HOST_NAME_LENGTH = 64
MAX_LEVEL = 17
_LEVEL_PATTERN = f"({'|'.join(map(str, range(MAX_LEVEL + 1)))})"
_DEVICE_TOPIC = re.compile(rf"{TOPIC_ROOT}/({_NAME_PATTERN})/(.+)", re.ASCII)
_INDEX_PATTERN = r"(\d{1,5})"
_MAP_SUBTOPIC = re.compile(
    rf"map/({_NAME_PATTERN})/(?:item(?:/{_LEVEL_PATTERN})?|tile/{_LEVEL_PATTERN}-{_INDEX_PATTERN}-{_INDEX_PATTERN}|zones/{_INDEX_PATTERN})",
    re.ASCII,
)


class MapTopic(NamedTuple):
    """The topic of a tile, a zone table part or a manifest.

    Level n has pixels ``2**n`` times as wide as the map's. `tile` is (column, row). With neither `tile` nor
    `zone_part`, it is the manifest's topic.
    """

    device: str
    map_id: str
    level: int = 0
    tile: tuple[int, int] | None = None
    zone_part: int | None = None

    @classmethod
    def from_topic(cls, topic: str) -> MapTopic | None:
        """Parse `topic`. Return None unless it is a map's topic whose names are safe as file names."""
        device, subtopic = split_topic(topic)
        if not (match := _MAP_SUBTOPIC.fullmatch(subtopic)):
            return None
        map_id, item_level, tile_level, column, row, zone_part = match.groups()
        return cls(
            device,
            map_id,
            level=int(item_level or tile_level or 0),
            tile=(int(column), int(row)) if column else None,
            zone_part=int(zone_part) if zone_part else None,
        )

    def __str__(self) -> str:
        if self.zone_part is not None:
            subtopic = f"zones/{self.zone_part}"
        elif self.tile:
            column, row = self.tile
            subtopic = f"tile/{self.level}-{column}-{row}"
        else:
            subtopic = f"item/{self.level}" if self.level else "item"
        return build_device_topic(self.device, f"map/{self.map_id}/{subtopic}")


def build_device_topic(device: str, subtopic: str) -> str:
    """Return the full topic of `subtopic` under `device`."""
    return f"{TOPIC_ROOT}/{device}/{subtopic}"


def split_topic(topic: str) -> tuple[str, str]:
    """Return (device, subtopic), or two empty strings if `topic` is not a device's topic under `TOPIC_ROOT`."""
    match = _DEVICE_TOPIC.fullmatch(topic)
    return (match[1], match[2]) if match else ("", "")


def resolve_device_name(configured_name: str | None) -> str:
    """Return `configured_name`, or a name derived from the host name if it is None.

    Raise InputError unless the name is a single topic level without wildcards.
    """
    name = configured_name
    if name is None:
        name = re.sub(r"[^A-Za-z0-9]+", "-", socket.gethostname())[:_MAX_HOST_NAME_LENGTH].strip("-") or "device"
    if not re.fullmatch(_NAME_PATTERN, name):
        raise InputError(f"the name {name!r} may hold only letters, digits, - and _, up to 100 of them")
    return name
