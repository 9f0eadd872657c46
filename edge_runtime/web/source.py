"""The protocol by which the page gets its maps, from a receiver or from a project."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import shapely

from edge_runtime.core.errors import SpadmapError
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import Summary

type StatusLevel = Literal["info", "ok", "caution", "error"]


class MapNotFoundError(SpadmapError, LookupError):
    """The source has no map with the requested id, or its file is gone. The response has status 404."""


class MapEntry(NamedTuple):
    """A map as it is listed."""

    id: str  # any text that is unique within the source
    title: str
    group: str  # the device or the farm; may be empty
    summary: Summary


class Overlay(NamedTuple):
    """Areas that are outlined on the map, such as the ground to fly again. `label` is their key in the legend."""

    label: str
    shapes: Sequence[shapely.Geometry]  # in WGS 84


@dataclass(frozen=True)
class MapContent:
    """What the page shows of one map, apart from its zones.

    Attributes
    ----------
    entry : MapEntry
        Its id and title.
    map_file : MapFile
        Its pixels.
    version : str
        Changes whenever the map, its zones or any attribute here does. It is the key of every cache.
    ground_path : Path or None
        A reflectance GeoTIFF, which is shown under the map in true colour.
    downloads : mapping of str to Path
        The files that are offered, by label. No other file can be requested.
    series : sequence of MapEntry
        The maps of the same ground, oldest first, including this one.
    overlays : sequence of Overlay
        Areas to outline.
    notes : sequence of str
        Sentences to show beside those of the summary.
    """

    entry: MapEntry
    map_file: MapFile
    version: str
    ground_path: Path | None = None
    downloads: Mapping[str, Path] = field(default_factory=dict)
    series: Sequence[MapEntry] = ()
    overlays: Sequence[Overlay] = ()
    notes: Sequence[str] = ()


class ZoneTable(NamedTuple):
    """The plots, trees or leaves of one map.

    Attributes
    ----------
    rows : sequence of mapping
        Numbers or text, by the column names of a zone table. `change` and `marked` may be added, as in a
        `SeriesRow`.
    outlines : sequence of shapely.Geometry or None
        One for each row. They are in WGS 84, or in the map's pixels if it is not georeferenced.
    noun : str
        What a row is, in the singular.
    change_unit : str
        The unit of `change`, if it is not that of the map.
    """

    rows: Sequence[Mapping[str, object]] = ()
    outlines: Sequence[shapely.Geometry | None] = ()
    noun: str = "plot"
    change_unit: str = ""


class Status(NamedTuple):
    """An item of the page's status line."""

    text: str
    level: StatusLevel


class SourceState(NamedTuple):
    """What the page polls every second."""

    version: str  # changes whenever the list of maps does
    featured_id: str | None = None  # the map that the page opens on
    statuses: Sequence[Status] = ()
    problems: Sequence[str] = ()


def compute_version(*values: object) -> str:
    """Return a short text that changes whenever the representation of one of `values` does."""
    return hashlib.blake2b(ascii(values).encode(), digest_size=8).hexdigest()


class MapSource(Protocol):
    """A collection of maps. Its methods are called from several threads at once."""

    @property
    def title(self) -> str:
        """The name of the collection, for the page's header."""

    def get_state(self) -> SourceState:
        """Return the current state."""

    def iter_entries(self) -> Iterable[MapEntry]:
        """Yield the maps in the order in which they are listed."""

    def open_map(self, map_id: str) -> MapContent:
        """Return the map `map_id`, or raise MapNotFoundError. It is called for every tile, so it must be quick."""

    def read_zones(self, map_id: str) -> ZoneTable:
        """Return the zones of the map `map_id`. The result is cached by `MapContent.version`."""
