"""When, where and under which calibration a model's readings were taken.

This module defines a field and a day, for the trainer and for maps alike. A field is known by its position. Its name
counts only where no position is stated, since an image has no name. A day is the local one, by the sun.
"""

import math
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, timedelta

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from edge_runtime.core.geodesy import compute_degree_lengths
from edge_runtime.core.strict_model import StrictModel

Bounds = tuple[float, float, float, float]  # west, south, east and north, in degrees
MAX_FIELD_DISTANCE_METRES = 500  # what is farther than this from every reading is another field
MAX_POSITION_COUNT = 5000
SCOPE_REVISION = 2
_DEGREES_PER_HOUR = 15
Position = tuple[float, float]  # longitude and latitude, in degrees


class SamplingSession(StrictModel):
    """The readings of one field on one day. What the table did not state is None."""

    day: date | None = None
    field: str | None = Field(default=None, description="its name in the table")
    bounds: Bounds | None = Field(default=None, description="of the field's readings on all days")
    images: tuple[str, ...] = Field(default=(), description="fingerprints of those whose calibration was not stated")
    readings: int
    offset: float = Field(default=0, description="added to the graph's estimate on this occasion")


class Scope(StrictModel):
    """The sessions in which a model's readings were taken, and its uncertainty outside them.

    `other_day` and `other_field` are half-widths that are added to the interval in quadrature, on another day or in
    another field. If `other_field` is None, the estimates in another field are only a ranking.
    """

    occasions: tuple[SamplingSession, ...] = Field(min_length=1, max_length=1000)
    other_day: NonNegativeFloat
    other_field: NonNegativeFloat | None = None
    days_tested: bool = Field(default=False, description="whether held-out days set `other_day`")
    panel: tuple[PositiveFloat, ...] | None = Field(default=None, description="its stated reflectance, by band")
    # Stored beside the card and not in it, since a device rejects a card with a key that it does not know.
    positions: tuple[Position, ...] = Field(default=(), max_length=MAX_POSITION_COUNT, exclude=True)
    # In revision 1, a name could divide a field, so an input that matches several occasions gets no offset.
    revision: PositiveInt = Field(default=1, exclude=True)


def compute_solar_day(time: datetime, longitude: float) -> date:
    """Return the date of `time` in local mean solar time at `longitude`, in degrees east."""
    return (time.astimezone(UTC) + timedelta(hours=longitude / _DEGREES_PER_HOUR)).date()


def compute_bounds_distance(first: Bounds, second: Bounds) -> float:
    """Return the distance in metres between two bounding boxes, which is 0 if they overlap."""
    first_west, first_south, first_east, first_north = first
    second_west, second_south, second_east, second_north = second
    longitude_distance = max(first_west - second_east, second_west - first_east, 0)
    latitude_distance = max(first_south - second_north, second_south - first_north, 0)
    return math.hypot(*compute_degree_lengths(first_south) * (longitude_distance, latitude_distance))


def is_same_field(first: Bounds, second: Bounds) -> bool:
    """Return whether two bounding boxes, each of a reading, a field or an image, belong to one field."""
    return compute_bounds_distance(first, second) <= MAX_FIELD_DISTANCE_METRES


def add_to_fields(fields: Sequence[Bounds], bounds: Bounds) -> list[Bounds]:
    """Return the bounding boxes of `fields` with `bounds` added. All boxes that are then of one field are merged."""
    while neighbours := {field for field in fields if is_same_field(field, bounds)}:
        fields = [field for field in fields if field not in neighbours]
        bounds = _compute_enclosing_bounds([bounds, *neighbours])
    return [*fields, bounds]


def _compute_enclosing_bounds(boxes: Iterable[Bounds]) -> Bounds:
    west, south, east, north = zip(*boxes, strict=True)
    return min(west), min(south), max(east), max(north)
