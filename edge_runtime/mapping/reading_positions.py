"""The positions of a model's readings, which a service's map of one capture carries in a tag and in its manifest.

One frame shows too little of a block, so the receiver finds the blocks without readings on the field map.
"""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, TypeAdapter

from edge_runtime.core.geodesy import compute_distance, convert_pixels_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.scope import MAX_FIELD_DISTANCE_METRES, Position, Scope

MAX_SENT_POSITION_COUNT = 100  # 2.4 kB with each map; a field map has those of all its frames
_DEGREE_DECIMALS = 6  # about 0.1 m
_TAG = "SPADMAP_READING_POSITIONS"

_Longitude = Annotated[float, Field(ge=-360, le=360)]
_Latitude = Annotated[float, Field(ge=-90, le=90)]
ReadingPositions = Annotated[tuple[tuple[_Longitude, _Latitude], ...], Field(max_length=MAX_SENT_POSITION_COUNT)]
_adapter = TypeAdapter[ReadingPositions](ReadingPositions)


def select_nearest_positions(scope: Scope | None, grid: Grid) -> list[Position]:
    """Return the distinct positions of the readings in the field of `grid`, the nearest to its centre first.

    There are at most `MAX_SENT_POSITION_COUNT`, and none if `grid` is not georeferenced.
    """
    if not (scope and grid.compute_corners()):
        return []
    centre = tuple(convert_pixels_to_degrees(grid, np.array(grid.shape[::-1]) / 2)[0])
    positions = [(round(x, _DEGREE_DECIMALS), round(y, _DEGREE_DECIMALS)) for x, y in scope.positions]
    distances = {position: compute_distance(centre, position) for position in positions}
    nearby_positions = [position for position, metres in distances.items() if metres <= MAX_FIELD_DISTANCE_METRES]
    return sorted(nearby_positions, key=distances.__getitem__)[:MAX_SENT_POSITION_COUNT]


def build_position_tags(positions: Sequence[Position]) -> dict[str, str]:
    """Return the GeoTIFF tags that store `positions` as JSON, or no tag if there are none."""
    return {_TAG: _adapter.dump_json(tuple(positions)).decode()} if positions else {}


def read_reading_positions(map_file: MapFile) -> ReadingPositions:
    """Return the positions that `map_file` carries, which are none if it has no such tag."""
    with map_file.open_dataset() as dataset:
        return _adapter.validate_json(dataset.tags().get(_TAG, "[]"))
