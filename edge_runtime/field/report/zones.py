"""Classifies the zones of a map for a report: its plots, trees or leaves, or else squares of its crop."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
import shapely

from edge_runtime.field.prescription.rates import SUFFICIENT_INDEX
from edge_runtime.mapping.summary import Summary
from edge_runtime.zones import zone_diagnostics
from edge_runtime.zones.zone_preview import ZonalResult
from edge_runtime.zones.zone_rows import ZoneRow

type ZoneKind = Literal["tree", "tree or hedge", "row section", "block", "plot", "leaf", "square"]

# The thresholds were chosen on simulated orchards and on three real flights, which have no ground truth.
_LEVEL_PERCENTILE = 75  # of a block's means; it holds until three quarters of the block are pale
_MIN_BLOCK_ZONE_COUNT = 10  # for a block to have its own level; a smaller one is compared with the whole map
_MAX_CHANCE_FRACTION = 0.15  # of the level; a larger deficit is reported however much neighbours differ
_MAX_SQUARE_CHANCE_FRACTION = 0.1  # lower, since a square counts only together with an adjacent one
_MAX_EVEN_SPREAD_FRACTION = 0.15  # of the level, between the 5th and the 95th percentile of an even field
_NORMAL_QUARTILE = 0.6745  # the upper quartile of a standard normal distribution, and its median absolute deviation
# Of the median plot's cover. The mask drops dead foliage, so what is left of such a plot may well read as healthy.
_MIN_COVER_RATIO = 0.2
_MIN_ON_MAP_FRACTION = 0.5  # of a plot with no plants; with less, they may stand off the map
_MAX_LOCAL_FALL_FRACTION = 0.5  # of the zones; a wider fall is a finding about the field, and not about a location


class ZoneCategory(IntEnum):
    """What is known of a zone, worst first."""

    NO_PLANTS = 0  # or hardly any
    LOW_COVER = 1  # its mean is only of the plants that are left
    PALER = 2  # than the model's readings
    PALE = 3  # clearly under the level of its block
    FELL = 4  # since the previous map
    SCATTERED = 5  # a pale square of scattered plants, which may be weeds
    UNKNOWN = 6  # mostly unlike the training data, or too thin to rank
    MEASURED = 7
    UNSAMPLED = 8  # in a block without readings, so its mean has no unit
    OFF_MAP = 9

    @property
    def needs_inspection(self) -> bool:
        """Whether a zone of this category is a reason to walk there."""
        return self < ZoneCategory.MEASURED


class ZoneChange(NamedTuple):
    """A zone's value on the previous map, and its change since.

    `mark` is that of `SeriesRow.marked`, or "dipped" for a fall that the models' error could explain but that stands
    out from the other zones' changes. `was_paler` is true if `previous` is only a rank under that map's bound.
    """

    previous: float | None
    difference: float | None
    mark: str
    was_paler: bool = False

    @property
    def is_decline(self) -> bool:
        """Whether the zone fell or lost canopy."""
        return self.mark in ("fell", "dipped", "lost")


@dataclass(frozen=True, slots=True)
class ReportZone:
    """One zone of a report.

    Attributes
    ----------
    outline : shapely geometry or None
        In the pixels of the latest map.
    mean : float or None
        In the map's unit. None where `category` says that it is not evidence.
    block : str
        The name of its block, or an empty string.
    level : float
        The value of the healthy crop with which it was compared.
    is_paler : bool
        Whether `mean` is only a rank under the map's bound, as it is where a table has `paler_than`.
    """

    name: str
    outline: shapely.Geometry | None
    category: ZoneCategory
    mean: float | None
    block: str = ""
    level: float = 0.0
    change: ZoneChange | None = None
    is_paler: bool = False


@dataclass(frozen=True)
class ZoneAssessment:
    """The classified zones of a map.

    Attributes
    ----------
    zones : sequence of ReportZone
        By category, and within one by rising mean.
    margin : float
        The deficit from which a zone is pale, in the map's unit.
    spacing : float
        The median distance in pixels between the centres of neighbouring zones.
    reference : float or None
        The mean of the well-fertilised zones that the user named, if they could be measured.
    pale_blocks : sequence of str
        The blocks whose level is more than `margin` under the best block's.
    has_narrow_spread : bool
        Whether the means of most zones hardly differ.
    """

    kind: ZoneKind = "square"
    zones: Sequence[ReportZone] = field(default=(), repr=False)
    margin: float = 0.0
    spacing: float = 0.0
    reference: float | None = None
    pale_blocks: Sequence[str] = ()
    has_narrow_spread: bool = False

    def count_zones(self, *categories: ZoneCategory) -> int:
        """Return the number of zones in any of `categories`."""
        return sum(zone.category in categories for zone in self.zones)

    def group_by_block(self) -> dict[str, list[ReportZone]]:
        """Return the zones on the map by the name of their block, with B2 before B10."""
        zones_by_block = defaultdict(list)
        for zone in self.zones:
            if zone.block and zone.category != ZoneCategory.OFF_MAP:
                zones_by_block[zone.block].append(zone)
        return {name: zones_by_block[name] for name in sorted(zones_by_block, key=lambda name: (len(name), name))}


def describe_plots(result: ZonalResult) -> list[ReportZone]:
    """Return a zone for each row of `result`, in the category that the row alone shows."""
    min_cover = _MIN_COVER_RATIO * float(np.median([row.cover or 0 for row in result.rows if row.pixels] or [0]))
    zones = []
    for zone, row in zip(result.zones, result.rows, strict=True):
        category = _categorise_row(row, min_cover)
        has_mean = category in (ZoneCategory.PALER, ZoneCategory.LOW_COVER, ZoneCategory.MEASURED)
        block = zone.attributes.get("block", "")
        mean = row.mean if has_mean else None
        zones.append(ReportZone(row.id, zone.outline, category, mean, block, is_paler=category == ZoneCategory.PALER))
    return zones


def _categorise_row(row: ZoneRow, min_cover: float) -> ZoneCategory:
    is_on_map = row.on_map >= _MIN_ON_MAP_FRACTION
    if not row.pixels and not is_on_map:
        return ZoneCategory.OFF_MAP
    if row.has_diagnostic(zone_diagnostics.UNSAMPLED_BLOCK):
        return ZoneCategory.UNSAMPLED
    if row.paler_than is not None:
        return ZoneCategory.PALER
    if is_on_map and (row.cover or 0) <= min_cover:
        return ZoneCategory.NO_PLANTS
    if row.has_diagnostic(zone_diagnostics.LOW_COVER):
        return ZoneCategory.LOW_COVER
    return ZoneCategory.UNKNOWN if row.mean is None else ZoneCategory.MEASURED


def find_usable_reference(result: ZonalResult) -> float | None:
    """Return the level of the named reference, unless it has no mean or is itself paler than the readings."""
    reference = next((row.reference for row in result.rows if row.reference), None)
    return reference if reference and reference >= result.map_file.summary.paler_bound else None


def assess_zones(
    zones: Sequence[ReportZone],
    kind: ZoneKind,
    summary: Summary,
    reference: float | None = None,
    threshold: float | None = None,
) -> ZoneAssessment:
    """Find the zones that are pale or have fallen, and sort all zones with the worst first.

    Blocks may be different crops, so each has its own level. A zone is pale if it is under that level by more than the
    map's error, than 5 %, and than the scatter between neighbours explains.

    Parameters
    ----------
    zones : sequence of ReportZone
        From `describe_plots` or `describe_squares`, with any `change` set.
    kind : str
        What the zones are.
    summary : Summary
        Of their map.
    reference : float, optional
        The mean of the well-fertilised crop. No block's level is lower.
    threshold : float, optional
        A zone under it is compared with the best block, so that a wholly chlorotic block is pale too.

    Returns
    -------
    ZoneAssessment
    """
    measured = [zone for zone in zones if zone.mean is not None and zone.category != ZoneCategory.SCATTERED]
    means = np.array([zone.mean for zone in measured], float)
    overall_level = float(np.percentile(means, _LEVEL_PERCENTILE)) if measured else 0.0
    block_levels = _compute_block_levels(measured)
    best_level = max(overall_level, reference or -math.inf, *block_levels.values())
    spacing, scatter_sd = _compare_neighbours(measured)
    margin = _compute_margin(scatter_sd, len(measured), abs(overall_level), kind, summary)
    has_paler_zones = any(zone.category == ZoneCategory.PALER for zone in zones)
    is_fall_local = sum(bool(zone.change and zone.change.is_decline) for zone in zones) <= (
        _MAX_LOCAL_FALL_FRACTION * len(zones)
    )

    def classify_zone(zone: ReportZone) -> ReportZone:
        if zone.mean is None:
            return zone
        is_chlorotic = threshold is not None and zone.mean < threshold
        level = max(block_levels.get(zone.block, overall_level), reference or -math.inf)
        if is_chlorotic or zone.category == ZoneCategory.PALER:
            level = best_level
        category = zone.category
        if category == ZoneCategory.SCATTERED and zone.mean >= level - margin:
            category = ZoneCategory.MEASURED
        if category == ZoneCategory.MEASURED:
            # An unflagged mean may be under the bound too. It is listed with the ranks, but keeps its number.
            if has_paler_zones and zone.mean < summary.paler_bound:
                category = ZoneCategory.PALER
            elif zone.mean < level - margin:
                category = ZoneCategory.PALE
            elif is_fall_local and zone.change and zone.change.is_decline:
                category = ZoneCategory.FELL
        return replace(zone, category=category, level=level)

    classified = sorted(map(classify_zone, zones), key=lambda zone: (zone.category, zone.mean or 0))
    pale_blocks = [name for name, level in block_levels.items() if level < max(block_levels.values()) - margin]
    has_narrow_spread = (
        len(measured) > 1
        and not pale_blocks
        and np.ptp(np.percentile(means, [5, 95])) <= _MAX_EVEN_SPREAD_FRACTION * abs(overall_level)
    )
    return ZoneAssessment(kind, classified, margin, spacing, reference, pale_blocks, bool(has_narrow_spread))


def _compute_block_levels(zones: Sequence[ReportZone]) -> dict[str, float]:
    means_by_block: dict[str, list[float]] = defaultdict(list)
    for zone in zones:
        means_by_block[zone.block].append(zone.mean or 0)
    return {
        block: float(np.percentile(means, _LEVEL_PERCENTILE))
        for block, means in sorted(means_by_block.items())
        if block and len(means) >= _MIN_BLOCK_ZONE_COUNT
    }


def _compare_neighbours(zones: Sequence[ReportZone]) -> tuple[float, float]:
    """Return the median distance in pixels to a zone's nearest neighbour, and the SD that their differences imply."""
    centres = shapely.centroid(np.array([zone.outline for zone in zones], object))
    pairs, distances = shapely.STRtree(centres).query_nearest(
        centres, return_distance=True, exclusive=True, all_matches=False
    )
    if not len(distances):
        return 0.0, 0.0
    means, neighbour_means = np.array([zone.mean for zone in zones], float)[pairs]
    return float(np.median(distances)), estimate_sd(means - neighbour_means) / math.sqrt(2)


def estimate_sd(deviations: np.ndarray) -> float:
    """Return the SD of normal `deviations` from zero, by their median magnitude, which outliers hardly affect."""
    return float(np.median(np.abs(deviations))) / _NORMAL_QUARTILE


def _compute_margin(scatter_sd: float, zone_count: int, level: float, kind: ZoneKind, summary: Summary) -> float:
    """Return the deficit under `level` that neither the map's error nor chance among `zone_count` zones explains."""
    map_error = float(summary.remove_shared_uncertainty(summary.uncertainty or 0))
    # The least of n normal samples is seldom more than sqrt(2 ln n) SDs under their mean.
    chance_deficit = scatter_sd * (_NORMAL_QUARTILE + math.sqrt(2 * math.log(max(zone_count, 1))))
    max_fraction = _MAX_SQUARE_CHANCE_FRACTION if kind == "square" else _MAX_CHANCE_FRACTION
    return max(map_error, (1 - SUFFICIENT_INDEX) * level, min(chance_deficit, max_fraction * level))


def detect_zone_kind(result: ZonalResult, id_column_names: Sequence[str] = ()) -> ZoneKind:
    """Return what the plots of `result` are, from their columns and the `id_column_names` that those omit."""
    attributes = result.zones[0].attributes if result.zones else {}
    column_names = {name.casefold() for name in (*attributes, *id_column_names)}
    if any(zone.attributes.get("kind") == "hedge" for zone in result.zones):
        return "tree or hedge"
    if "tree" in column_names or attributes.get("kind") == "tree":
        return "tree"
    if {"row", "segment"} <= column_names:
        return "row section"
    is_block = all(zone.id == zone.attributes.get("block") for zone in result.zones)
    return "block" if is_block else "plot"
