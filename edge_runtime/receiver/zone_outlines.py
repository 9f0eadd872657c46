"""The outlines of the rows of a received map's table."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress

import shapely
from pydantic import ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.zones import PlotOutline
from edge_runtime.receiver.field_records import FieldRecord
from edge_runtime.receiver.frames import is_field_map, read_plot_outlines
from edge_runtime.zones.leaf_table import read_leaf_zones


def read_zone_outlines(map_file: MapFile, zone_ids: Sequence[str]) -> list[shapely.Geometry | None]:
    """Return the outline of each row of the map's CSV table, whose column `id` is `zone_ids`, or None if unknown.

    A plot's outline is in longitude and latitude, and a leaf's is in the map's pixels.
    """
    if leaf_zones := read_leaf_zones(map_file):
        leaf_outlines = {zone.id: zone.outline for zone in leaf_zones}
        return [leaf_outlines.get(zone_id) for zone_id in zone_ids]
    texts: list[str | None] = [None] * len(zone_ids)
    with suppress(InputError, OSError, ValidationError):  # another thread may be replacing the files
        if is_field_map(map_file.path):
            plots = FieldRecord.from_id(map_file.path.parent.parent, map_file.summary.id).read_plots()
            if [plot.id for plot in plots] == list(zone_ids):
                texts = [plot.wkt for plot in plots]
        else:
            texts_by_id = index_unique_outlines(read_plot_outlines(map_file.path.parent, map_file.summary.id))
            texts = [texts_by_id.get(zone_id) for zone_id in zone_ids]
    return [shapely.from_wkt(text, "ignore") for text in texts]


def index_unique_outlines(outlines: Iterable[PlotOutline]) -> dict[str, str]:
    """Return the WKT of each plot by its id. An id that separate plots share is left out."""
    texts_by_id = defaultdict(set)
    for outline in outlines:
        texts_by_id[outline.id].add(outline.wkt)
    return {plot_id: texts.pop() for plot_id, texts in texts_by_id.items() if len(texts) == 1}
