"""Computes the statistics of a map's pixels within each zone. See docs/zones.md."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, format_diagnostics
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import escape_surrogates
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import is_paler_mean
from edge_runtime.mapping.position_errors import find_small_outlines, read_position_errors
from edge_runtime.mapping.summary import MAX_FLAGGED_FRACTION, Summary
from edge_runtime.mapping.unsampled_blocks import find_unsampled_zones
from edge_runtime.model.thin_canopy import SPARSE_CANOPY_NDVI
from edge_runtime.zones import zone_diagnostics
from edge_runtime.zones.zone_rows import ZoneRow
from edge_runtime.zones.zone_sums import PERCENTILES, ZoneMeasurement, measure_outlines

if TYPE_CHECKING:
    import shapely

CHLOROSIS_SPAD = 33.0  # the default threshold of the column `below`
_LOW_COVER_RATIO = 0.5  # of the median cover of a block's zones
_REFERENCE_PERCENTILE = 95  # of the zones' means, where no reference is named
_FULLY_ON_MAP_FRACTION = 0.9  # of a zone's area; with less, the zone is noted as partly off the map
_MIN_ON_MAP_FRACTION = 0.5  # of a zone's area, for it to count in the reference level and in the median cover
_RANGE_TOLERANCE = 0.01  # relative to the summary's range, since a received map is quantised
_MAX_VALID_COVER = 1.001


class Zone(NamedTuple):
    """An area of a map to be measured.

    `outline` is a shapely polygon in the map's pixels, or None if the zone has no usable outline on that map.
    `attributes` are the plot file's other columns, and `is_reference` marks a well-fertilised zone.
    """

    id: str
    outline: shapely.Geometry
    diagnostics: tuple[Diagnostic, ...] = ()
    attributes: Mapping[str, str] = MappingProxyType({})
    is_reference: bool = False


@dataclass(frozen=True)
class ZoneSettings:
    """How zones are compared.

    `explicit_threshold` is the value of ``--below``. With `has_reference`, the zones that have `is_reference` set the
    reference level; otherwise the best zones do.
    """

    explicit_threshold: float | None = None
    has_reference: bool = False

    def resolve_threshold(self, summary: Summary) -> float | None:
        """Return the threshold for the map of `summary`: `CHLOROSIS_SPAD` by default for SPAD, None for a ranking."""
        return None if summary.ranking else self.resolve_unit_threshold(summary.unit)

    def resolve_unit_threshold(self, unit: str) -> float | None:
        """Return the threshold for estimates in `unit`."""
        if self.explicit_threshold is None and unit.upper() == "SPAD":
            return CHLOROSIS_SPAD
        return self.explicit_threshold


def compute_zone_rows(map_file: MapFile, zones: Sequence[Zone], settings: ZoneSettings) -> list[ZoneRow]:
    """Compute the statistics of each zone of a map.

    Parameters
    ----------
    map_file : MapFile
        The map.
    zones : sequence of Zone
        With outlines in the map's (column, row). They may overlap.
    settings : ZoneSettings
        The threshold and the choice of reference.

    Returns
    -------
    list of ZoneRow
        One for each of `zones`, in order, with values rounded to six significant digits.

    Raises
    ------
    InputError
        If a zone's mean or cover is outside the range that the map's summary allows.
    """
    summary = map_file.summary
    threshold = settings.resolve_threshold(summary)
    outlines = np.array([zone.outline for zone in zones], object)
    with map_file.open_dataset() as dataset:
        measurements = measure_outlines(dataset, outlines, threshold or 0, summary.paler_bound)
    return build_zone_rows(map_file, zones, measurements, settings)


def build_zone_rows(
    map_file: MapFile, zones: Sequence[Zone], measurements: Iterable[ZoneMeasurement], settings: ZoneSettings
) -> list[ZoneRow]:
    """Return the result of `compute_zone_rows`, given the `measurements` of `zones` on the map."""
    summary = map_file.summary
    threshold = settings.resolve_threshold(summary)
    zone_statistics = []
    for zone, measurement in zip(zones, measurements, strict=True):
        statistics = _compute_statistics(measurement, summary, zone.outline, threshold)
        statistics["diagnostics"][:0] = zone.diagnostics
        zone_statistics.append(statistics)
    _check_ranges(map_file, zone_statistics)
    _flag_low_cover(zones, zone_statistics)
    _add_position_errors(map_file, zones, zone_statistics)
    has_unit = ~find_unsampled_zones(map_file, [zone.outline for zone in zones])
    for statistics in compress(zone_statistics, ~has_unit):
        _remove_unit_statistics(statistics)
    reference = _compute_reference_level(
        list(compress(zones, has_unit)), list(compress(zone_statistics, has_unit)), settings
    )
    for statistics in compress(zone_statistics, has_unit):
        if reference and "mean" in statistics:
            statistics |= {"reference": reference, "sufficiency": statistics["mean"] / reference}
    map_fields = {name: getattr(summary, name) for name in ("captured_at", "target", "unit", "verdict")}
    map_fields |= {"map": summary.id, "file": escape_surrogates(map_file.path.name)}
    return [_build_row(zone, statistics, map_fields) for zone, statistics in zip(zones, zone_statistics, strict=True)]


def _build_row(zone: Zone, statistics: dict[str, Any], map_fields: Mapping[str, Any]) -> ZoneRow:
    diagnostics = tuple(statistics.pop("diagnostics"))
    return ZoneRow(
        id=zone.id,
        attributes=dict(zone.attributes),
        note="; ".join(format_diagnostics(diagnostics)),
        diagnostics=diagnostics,
        **map_fields,
        **{name: _round_value(value) for name, value in statistics.items()},
    )


def _flag_low_cover(zones: Sequence[Zone], zone_statistics: Sequence[dict[str, Any]]) -> None:
    """Note each zone with a mean whose cover is far under the median of its block's zones.

    Dead foliage has soil's colour, so the remainder of such a zone may read as healthy.
    """
    blocks: dict[str | None, list[dict[str, Any]]] = defaultdict(list)
    for zone, statistics in zip(zones, zone_statistics, strict=True):
        if statistics.get("pixels") and statistics["on_map"] >= _MIN_ON_MAP_FRACTION:
            blocks[zone.attributes.get("block")].append(statistics)
    for members in blocks.values():
        min_cover = _LOW_COVER_RATIO * np.median([statistics["cover"] for statistics in members])
        for statistics in members:
            if "mean" in statistics and statistics["cover"] < min_cover:
                statistics["diagnostics"].append(zone_diagnostics.LOW_COVER())


def _remove_unit_statistics(statistics: dict[str, Any]) -> None:
    """Remove what compares a zone in a block without readings with a threshold or with another crop's readings."""
    for name in ("threshold", "below", "below_low", "below_high", "paler", "paler_than"):
        statistics.pop(name, None)
    paler_code = zone_diagnostics.PALER_THAN_READINGS.code
    remaining = [diagnostic for diagnostic in statistics["diagnostics"] if diagnostic.code != paler_code]
    statistics["diagnostics"] = [*remaining, zone_diagnostics.UNSAMPLED_BLOCK()]


def _add_position_errors(map_file: MapFile, zones: Sequence[Zone], zone_statistics: Sequence[dict[str, Any]]) -> None:
    """Set `position_error` of each zone on the map, and note those whose inscribed radius is smaller than it."""
    position_errors = read_position_errors(map_file)
    indices = [index for index, statistics in enumerate(zone_statistics) if statistics.get("on_map")]
    if not position_errors.is_measured or not indices:
        return
    outlines = np.array([zones[index].outline for index in indices], object)
    errors = position_errors.compute_errors(outlines)
    small_mask = find_small_outlines(outlines, errors, map_file.grid)
    for index, error, is_small in zip(indices, errors, small_mask, strict=True):
        statistics = zone_statistics[index]
        statistics["position_error"] = float(f"{error:.3g}")
        if is_small:
            statistics["diagnostics"].append(zone_diagnostics.SMALL_ZONE())


def _check_ranges(map_file: MapFile, zone_statistics: Sequence[dict[str, Any]]) -> None:
    """Raise `InputError` if `zone_statistics` contradict the map's summary, as after damage or an edit in a GIS."""
    low = map_file.summary.minimum or 0
    high = map_file.summary.maximum or 0
    margin = _RANGE_TOLERANCE * max(abs(low), abs(high))
    if not all(
        low - margin <= statistics.get("mean", low) <= high + margin
        and 0 <= statistics.get("cover", 0) <= _MAX_VALID_COVER
        for statistics in zone_statistics
    ):
        raise InputError(
            f"{map_file.path}: its values do not fit its summary, so it is damaged or was edited; map it again"
        )


def _round_value(value: Any) -> Any:
    if not isinstance(value, float) or value.is_integer():
        return value
    return float(f"{value:.6g}") if math.isfinite(value) else None


def _compute_statistics(
    measurement: ZoneMeasurement, summary: Summary, outline: shapely.Geometry | None, threshold: float | None
) -> dict[str, Any]:
    """Return the fields of a zone's row that do not depend on other zones."""
    if outline is None:
        return {"diagnostics": [zone_diagnostics.NO_OUTLINE()]}
    sums = measurement.sums
    if not sums.valid_count:
        is_narrow = not (measurement.is_clipped or sums.inside_count)
        return {"diagnostics": [zone_diagnostics.NARROWER_THAN_PIXEL() if is_narrow else zone_diagnostics.OFF_MAP()]}
    zone_area = outline.area if measurement.is_clipped else sums.inside_count
    on_map = min(sums.valid_count / zone_area, 1.0)
    statistics: dict[str, Any] = {
        "pixels": int(sums.plant_count),
        "cover": sums.cover / sums.valid_count,
        "on_map": on_map,
    }
    if not sums.plant_count:
        return statistics | {"diagnostics": [zone_diagnostics.NO_PLANTS()]}
    mean = sums.value / sums.weight
    flagged_fraction = sums.flagged / sums.weight
    paler_fraction = sums.paler / sums.weight
    vigour = round(sums.vigour / sums.vigour_weight, 3) if sums.vigour_weight else None
    statistics |= {"outside_domain": flagged_fraction, "paler": paler_fraction, "vigour": vigour}
    if threshold is not None:
        statistics |= {
            "threshold": threshold,
            "below_low": sums.surely_below / sums.weight,
            "below_high": sums.possibly_below / sums.weight,
        }
    if flagged_fraction - paler_fraction > MAX_FLAGGED_FRACTION:
        is_thin = summary.thin > 0 and vigour is not None and vigour < SPARSE_CANOPY_NDVI
        reason = zone_diagnostics.THIN_CANOPY() if is_thin else zone_diagnostics.OUTSIDE_DOMAIN()
        return statistics | {"diagnostics": [reason]}
    diagnostics = []
    if is_paler_mean(mean, paler_fraction, summary.paler_bound):
        statistics["paler_than"] = summary.paler_than
        diagnostics.append(zone_diagnostics.PALER_THAN_READINGS(bound=summary.paler_label))
    if on_map < _FULLY_ON_MAP_FRACTION:
        diagnostics.append(zone_diagnostics.PARTLY_OFF_MAP())
    return statistics | {
        "mean": mean,
        "sd": math.sqrt(max(sums.squared_value / sums.weight - mean**2, 0)),
        **dict(zip(PERCENTILES, measurement.percentiles, strict=True)),
        "uncertainty": sums.half_width / sums.weight,
        "below": None if threshold is None else sums.below / sums.weight,
        "diagnostics": diagnostics,
    }


def _compute_reference_level(
    zones: Sequence[Zone], zone_statistics: Sequence[dict[str, Any]], settings: ZoneSettings
) -> float | None:
    """Return the reference plots' mean or, with none named, the 95th percentile of the zones' means."""
    measured = [
        (zone, statistics) for zone, statistics in zip(zones, zone_statistics, strict=True) if "mean" in statistics
    ]
    measured = [(zone, statistics) for zone, statistics in measured if statistics["on_map"] >= _MIN_ON_MAP_FRACTION]
    if not settings.has_reference:
        # Of means and not of pixels, whose noise alone would put a healthy field below its own reference.
        means = [statistics["mean"] for _, statistics in measured]
        level = np.percentile(means, _REFERENCE_PERCENTILE) if len(means) > 1 else 0
    else:
        strips = [statistics for zone, statistics in measured if zone.is_reference]
        means = [strip["mean"] for strip in strips]
        level = np.average(means, weights=[strip["pixels"] for strip in strips]) if strips else 0
    return float(level) if level > 0 else None
