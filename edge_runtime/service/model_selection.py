"""Orders a device's deployed models for one flight, by where and when their readings were taken."""

from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import compute_displacement
from edge_runtime.model.applicability import (
    DAY_UNSAMPLED,
    FIELD_UNSAMPLED,
    SCOPE_UNCOMPARED,
    SCOPE_UNRECORDED,
    InputConditions,
    assess_applicability,
)
from edge_runtime.model.card import Card
from edge_runtime.model.scope import Bounds, Position, is_same_field

_TIE_METRES = 10  # about twice the error of a phone's GPS: readings that are no farther apart are of one field
_MAX_TRACK_POINT_COUNT = 50  # enough for a mean distance
_UNSAMPLED_CODES = {note.code for note in (DAY_UNSAMPLED, FIELD_UNSAMPLED, SCOPE_UNCOMPARED, SCOPE_UNRECORDED)}


class Grade(IntEnum):
    """How well a model's readings support its estimates on an input."""

    UNUSABLE = -1
    RANKING = 0
    UNSAMPLED = 1  # it has its unit, but no reading is known to be of this field and day
    SAMPLED = 2


def grade_model(card: Card, conditions: InputConditions) -> Grade:
    """Return the grade of the model with this `card` on an input with these `conditions`."""
    try:
        applicability = assess_applicability(card, conditions, typical_value=1)
    except InputError:
        return Grade.UNUSABLE
    if applicability.ranking_reason:
        return Grade.RANKING
    is_unsampled = any(note.code in _UNSAMPLED_CODES for note in applicability.notes)
    return Grade.UNSAMPLED if is_unsampled else Grade.SAMPLED


def get_field_bounds(card: Card) -> list[Bounds]:
    """Return the distinct bounding boxes of the fields in which the model's readings were taken."""
    sessions = card.scope.occasions if card.scope else ()
    return list(dict.fromkeys(session.bounds for session in sessions if session.bounds))


def is_general(card: Card) -> bool:
    """Return whether the model is for any field: it records no position, or was validated on unseen fields."""
    return not card.scope or card.scope.other_field is not None or not get_field_bounds(card)


def rank_models(cards: Mapping[str, Card], track: Sequence[Bounds], conditions: InputConditions) -> list[str]:
    """Return the keys of the models that apply to a flight, the best first.

    The models of the nearest field come first, then those of other fields within `MAX_FIELD_DISTANCE_METRES`, then the
    general ones. Within each group, a model with readings of the flight's day precedes a newer one without.

    Parameters
    ----------
    cards : mapping of str to Card
        The newest model first.
    track : sequence of Bounds
        The position or extent of each input of the flight, in degrees. If it is empty, every model applies.
    conditions : InputConditions
        Those of one input of the flight.
    """
    keys = sorted(cards, key=lambda key: grade_model(cards[key], conditions) != Grade.SAMPLED)
    if not track:
        return keys
    track = track[:: -(-len(track) // _MAX_TRACK_POINT_COUNT)]
    origin = track[0][:2]
    footprints = [_compute_hull(_list_corners(bounds), origin) for bounds in track]
    areas = {key: area for key in keys if (area := _compute_sampled_area(cards[key], track, origin))}
    general_keys = [key for key in keys if key not in areas and is_general(cards[key])]
    if not areas:
        return general_keys
    distances = {key: float(np.mean(shapely.distance(area, footprints))) for key, area in areas.items()}
    nearest_key = min(distances, key=distances.__getitem__)
    field_keys = [key for key, area in areas.items() if area.distance(areas[nearest_key]) <= _TIE_METRES]
    neighbour_keys = sorted((key for key in areas if key not in field_keys), key=distances.__getitem__)
    return [*field_keys, *neighbour_keys, *general_keys]


def is_superseded(card: Card, newer_card: Card) -> bool:
    """Return whether `newer_card`'s model precedes `card`'s on every new flight to which that applies."""
    if is_general(card) and not is_general(newer_card):
        return False
    for bounds in get_field_bounds(card):
        area, newer_area = (_compute_sampled_area(other, [bounds], bounds[:2]) for other in (card, newer_card))
        if not (area and newer_area and area.distance(newer_area) <= _TIE_METRES):
            return False
    return True


def _compute_sampled_area(card: Card, track: Sequence[Bounds], origin: Position) -> shapely.Geometry | None:
    """Return the hull of the readings in the fields near `track`, in metres from `origin`, or None."""
    fields = [field for field in get_field_bounds(card) if any(is_same_field(field, bounds) for bounds in track)]
    if not (fields and card.scope):
        return None
    positions = [
        position
        for position in card.scope.positions
        if any(is_same_field(field, (*position, *position)) for field in fields)
    ]
    return _compute_hull(positions or [corner for field in fields for corner in _list_corners(field)], origin)


def _list_corners(bounds: Bounds) -> list[Position]:
    west, south, east, north = bounds
    return [(west, south), (east, south), (east, north), (west, north)]


def _compute_hull(positions: Sequence[Position], origin: Position) -> shapely.Geometry:
    return shapely.MultiPoint([compute_displacement(origin, position) for position in positions]).convex_hull
