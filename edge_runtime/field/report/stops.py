"""Joins adjacent zones that need inspection into the stops of a walk."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.field.report.zones import ReportZone, ZoneAssessment, ZoneCategory

MAX_STOP_COUNT = 8  # their table then fits under their picture on A4
_MAX_UNJOINED_ZONE_COUNT = 40  # the plots of a trial are inspected one by one
_MAX_GAP_SPACINGS = 1.2  # between the outlines of one stop, in median distances between neighbouring zones
_MAX_SQUARE_GAP_SPACINGS = 0.1  # squares must touch
# The least number of squares in a stop, by its worst one. Fewer are noise, or the rims of crowns.
_MIN_SQUARE_COUNTS = {ZoneCategory.PALE: 2, ZoneCategory.FELL: 2, ZoneCategory.SCATTERED: 4, ZoneCategory.UNKNOWN: 4}
# The fraction of its chlorophyll that a zone is taken to lack, where its mean does not say.
_ASSUMED_DEFICITS = {ZoneCategory.NO_PLANTS: 1.0, ZoneCategory.LOW_COVER: 0.5}
_DOUBTFUL_DEFICIT = 0.05
_MIN_DEFICIT = 0.1
_VALUE_CATEGORIES = (ZoneCategory.PALER, ZoneCategory.PALE, ZoneCategory.FELL)


class Stop(NamedTuple):
    """Adjacent `zones` that need inspection, worst first."""

    zones: Sequence[ReportZone]

    @property
    def palest_zone(self) -> ReportZone | None:
        """The zone with the lowest mean among those that are listed for their mean."""
        candidates = (zone for zone in self.zones if zone.category in _VALUE_CATEGORIES)
        return min(candidates, key=lambda zone: zone.mean or 0, default=None)

    @property
    def target_zone(self) -> ReportZone:
        """The zone to walk to: the palest, or else the most central."""
        return self.palest_zone or find_central_zone(self.zones)

    @property
    def pixel(self) -> np.ndarray:
        """A (column, row) of the latest map inside `target_zone`."""
        return np.asarray(shapely.get_coordinates(shapely.point_on_surface(self.target_zone.outline))[0])


def find_central_zone(zones: Sequence[ReportZone]) -> ReportZone:
    """Return the zone that is nearest to the mean of the centres of `zones`, which all have outlines."""
    centres = shapely.get_coordinates(shapely.centroid([zone.outline for zone in zones]))
    return zones[int(np.hypot(*(centres - centres.mean(axis=0)).T).argmin())]


def find_stops(assessment: ZoneAssessment) -> list[Stop]:
    """Return every stop. The first `MAX_STOP_COUNT` are those to walk to, in the order in which a report lists them.

    They are the stops that lack the most chlorophyll in total, and the one with the palest zone. They are ordered by
    their palest zone. Those without one follow, so that single gaps in an orchard do not precede a large pale patch.
    """
    zones = [zone for zone in assessment.zones if zone.category.needs_inspection]
    stops = list(map(Stop, _group_adjacent_zones(zones, assessment)))
    if assessment.kind == "square":
        stops = [stop for stop in stops if len(stop.zones) >= _MIN_SQUARE_COUNTS.get(stop.zones[0].category, 1)]
    palest_stop = min((stop for stop in stops if stop.palest_zone), key=_get_display_key, default=None)
    stops.sort(key=lambda stop: (stop is not palest_stop, -sum(map(_compute_deficit, stop.zones))))
    return [*sorted(stops[:MAX_STOP_COUNT], key=_get_display_key), *stops[MAX_STOP_COUNT:]]


def _get_display_key(stop: Stop) -> tuple[bool, float]:
    zone = stop.palest_zone
    return (False, zone.mean or 0) if zone else (True, stop.zones[0].category)


def _compute_deficit(zone: ReportZone) -> float:
    """Return the fraction of its chlorophyll that `zone` lacks against its level."""
    if zone.category > ZoneCategory.FELL:
        return _DOUBTFUL_DEFICIT
    deficit = 1 - zone.mean / zone.level if zone.mean is not None and zone.level > 0 else 0
    return max(deficit, _ASSUMED_DEFICITS.get(zone.category, _MIN_DEFICIT))


def _group_adjacent_zones(zones: Sequence[ReportZone], assessment: ZoneAssessment) -> list[list[ReportZone]]:
    """Return the connected groups of `zones`, each in their order. Doubtful zones join only their own category."""
    is_square = assessment.kind == "square"
    is_sparse = not is_square and len(assessment.zones) <= _MAX_UNJOINED_ZONE_COUNT
    if not zones or is_sparse or assessment.kind == "leaf":
        return [[zone] for zone in zones]
    max_gap = assessment.spacing * (_MAX_SQUARE_GAP_SPACINGS if is_square else _MAX_GAP_SPACINGS)
    boxes = shapely.oriented_envelope(np.array([zone.outline for zone in zones], object))
    pairs = shapely.STRtree(boxes).query(boxes, "dwithin", max_gap)
    classes = np.array([max(zone.category, ZoneCategory.FELL) for zone in zones])
    parents = list(range(len(zones)))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in pairs.T[classes[pairs[0]] == classes[pairs[1]]].tolist():
        parents[find_root(first)] = find_root(second)
    groups = defaultdict(list)
    for index, zone in enumerate(zones):
        groups[find_root(index)].append(zone)
    return list(groups.values())
