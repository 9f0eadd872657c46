"""Measures the level of the user's well-fertilised plots or strips, for each block that they represent."""

from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.field.prescription.application_blocks import ApplicationBlock
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.position_errors import find_small_outlines
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots, build_strip_zones, read_strips
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, compute_zone_rows

_MIN_OVERLAP_FRACTION = 0.1  # of a strip's area; less is taken for an error of position or of drawing
_SMALL_REFERENCE = DiagnosticType(
    "small-reference",
    Severity.NOTE,
    "the reference is small against the position error, so the value may be a neighbour's",
)


class _StripLevel(NamedTuple):
    """`value` is None if the strips have no mean. `is_small` is set if one is small against the position error."""

    value: float | None
    is_small: bool


def measure_references(
    map_file: MapFile, zone_options: ZoneOptions, blocks: list[ApplicationBlock]
) -> tuple[list[float | None], list[Diagnostic]]:
    """Return the reference of each block, or None for a block that is to use its own best crop, and diagnostics.

    A strip stands for the blocks that contain it, each with its own part of it. If no strip is in any block, as
    when they are outside the boundary, together they stand for every block.

    Raises
    ------
    InputError
        If `zone_options.reference` is given, and has no mean on the map.
    """
    if zone_options.reference is None:
        return [None] * len(blocks), []
    strips = _read_reference_zones(map_file, zone_options)
    overall_level = _measure_level(map_file, strips)
    if overall_level.value is None:
        raise InputError(
            f"--reference {zone_options.reference} has no mean on the map; give a strip's file, or a plot of --plots"
        )
    levels = [overall_level] * len(blocks)
    if len(blocks) > 1:
        to_pixels = ~compute_metric_transform(map_file.grid)
        block_strips = [_clip_strips(strips, apply_affine(block.outline, to_pixels)) for block in blocks]
        if any(block_strips):
            levels = [_measure_level(map_file, parts) for parts in block_strips]
    has_small_strip = any(level.is_small for level in (overall_level, *levels))
    return [level.value for level in levels], [_SMALL_REFERENCE()] if has_small_strip else []


def _read_reference_zones(map_file: MapFile, zone_options: ZoneOptions) -> list[Zone]:
    if plots := Plots.from_options(zone_options):
        zones = [*plots.build_zones(map_file.grid), *build_strip_zones(plots.strips, map_file.grid)]
    else:
        zones = build_strip_zones(read_strips(str(zone_options.reference), zone_options), map_file.grid)
    return [zone for zone in zones if zone.is_reference and zone.outline]


def _clip_strips(strips: list[Zone], block_outline: shapely.Geometry) -> list[Zone]:
    parts = [shapely.make_valid(strip.outline).intersection(block_outline) for strip in strips]
    return [
        strip._replace(outline=part)
        for strip, part in zip(strips, parts, strict=True)
        if part.area > _MIN_OVERLAP_FRACTION * strip.outline.area
    ]


def _measure_level(map_file: MapFile, strips: list[Zone]) -> _StripLevel:
    if not strips:
        return _StripLevel(None, is_small=False)
    rows = compute_zone_rows(map_file, strips, ZoneSettings(has_reference=True))
    errors = np.array([row.position_error or 0 for row in rows])
    small_mask = find_small_outlines([strip.outline for strip in strips], errors, map_file.grid)
    return _StripLevel(next((row.reference for row in rows if row.reference), None), bool(small_mask.any()))
