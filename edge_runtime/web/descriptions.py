"""Describes maps and their zones to the page's script, as JSON-compatible values."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import shapely

from edge_runtime.core.geodesy import convert_shapes_to_degrees
from edge_runtime.field.change.series import LOST_COLOUR
from edge_runtime.field.report.wording import OMITTED_CODES, SENTENCES
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import compute_paler_mask
from edge_runtime.mapping.summary import Summary
from edge_runtime.mqtt.zones import is_single_capture
from edge_runtime.render.drawing import (
    CHANGE_COLOURMAP,
    DEFAULT_COLOURMAP,
    PALER_COLOUR,
    build_colour_scale,
    build_flag_keys,
)
from edge_runtime.web.projection import GridProjection
from edge_runtime.web.source import MapContent, MapEntry, Overlay, ZoneTable

_ENTRY_SUMMARY_KEYS = {"captured_at", "verdict", "mean", "ranking"}
_NUMBER_COLUMNS = (
    "mean",
    "paler_than",
    "uncertainty",
    "change",
    "sufficiency",
    "below",
    "threshold",
    "cover",
    "vigour",
    "looks",
    "looks_sd",
)
_TEXT_COLUMNS = ("marked", "note")
_NUMBER_DIGITS = 6
_DEGREE_DECIMALS = 8  # about 1 mm on the ground, and a hundredth of a lab scan's pixel
_MAX_TOLERANCE_PIXELS = 0.9  # just removes the steps of an outline that was traced along pixels
_MAX_TOLERANCE_FRACTION = 0.004  # of the perimeter, which leaves a circle 16 sides
_COLOUR_STEP = 5  # between the indices of a colour map that are sent, from 0 to 255


def describe_entry(entry: MapEntry) -> dict[str, Any]:
    """Return what a list of maps shows of `entry`."""
    summary_fields = entry.summary.model_dump(mode="json", include=_ENTRY_SUMMARY_KEYS)
    return {"id": entry.id, "title": entry.title, "group": entry.group, **summary_fields}


def describe_extent(projection: GridProjection) -> dict[str, Any]:
    """Return where a layer's tiles are, and the zoom of their full detail."""
    return {"bounds": projection.compute_bounds(), "native_zoom": projection.native_zoom}


def describe_map(content: MapContent, projection: GridProjection) -> dict[str, Any]:
    """Return all that the page shows of a map, but for its tiles, its zones and its picture of the ground."""
    map_file = content.map_file
    summary = map_file.summary
    overlays = [*content.overlays, _read_uncertain_overlay(map_file)]
    return describe_entry(content.entry) | {
        "version": content.version,
        "summary": summary.model_dump(mode="json") | {"label": summary.label},
        "notes": [*content.notes, *_list_plain_notes(summary)],
        "is_georeferenced": projection.is_georeferenced,
        "is_single_frame": projection.is_georeferenced and is_single_capture(summary),
        "pixel_size": map_file.grid.pixel_size,
        **describe_extent(projection),
        "legend": _describe_legend(content),
        "series": [describe_entry(entry) for entry in content.series],
        "overlays": [
            {"label": overlay.label, "shapes": _list_rings(projection.convert_shapes(np.array(overlay.shapes)))}
            for overlay in overlays
            if len(overlay.shapes)
        ],
        "downloads": [{"label": label, "name": path.name} for label, path in content.downloads.items()],
    }


def _list_plain_notes(summary: Summary) -> list[str]:
    """Return the notes of `summary` in a grower's words, as a report has them. One that has no such words is kept."""
    notes = (SENTENCES.get(note.code, str(note)) for note in summary.diagnostics if note.code not in OMITTED_CODES)
    return list(dict.fromkeys(notes))


def _read_uncertain_overlay(map_file: MapFile) -> Overlay:
    _, outlines = map_file.read_region_outlines()
    return Overlay("position in doubt", [convert_shapes_to_degrees(outline, map_file.grid) for outline in outlines])


def _describe_legend(content: MapContent) -> dict[str, Any]:
    """Return the colour scale. Dates whose estimates have the same unit share one, so that colours are comparable."""
    summary = content.map_file.summary
    comparable_summaries = [summary] + [
        entry.summary
        for entry in content.series
        if entry.summary.label == summary.label and entry.summary.verdict in ("ok", "caution")
        if not (entry.summary.ranking or summary.ranking or entry.id == content.entry.id)
    ]
    scales = [build_colour_scale(comparable) for comparable in comparable_summaries]
    scale = build_colour_scale(summary, min(scale.low for scale in scales), max(scale.high for scale in scales))
    return {
        "low": scale.low,
        "high": scale.high,
        "is_shared": len(scales) > 1,
        "colours": [_format_colour(colour) for colour in DEFAULT_COLOURMAP[::_COLOUR_STEP].tolist()],
        "change_colours": [_format_colour(colour) for colour in CHANGE_COLOURMAP[::_COLOUR_STEP].tolist()],
        "paler_colour": _format_colour(PALER_COLOUR),
        "lost_colour": _format_colour(LOST_COLOUR),
        "keys": [
            {"label": label, "colour": _format_colour(colour)}
            for label, colour in build_flag_keys(summary).items()
            if summary.outside_domain
        ],
    }


def _format_colour(blue_green_red: Sequence[int]) -> str:
    return f"#{bytes(blue_green_red[::-1]).hex()}"


def describe_zones(table: ZoneTable, projection: GridProjection) -> dict[str, Any]:
    """Return `table` by column, without its empty columns, and with each zone's rings and the position of its label."""
    columns: dict[str, list[Any]] = {"id": [str(row["id"]) for row in table.rows]}
    for name in _NUMBER_COLUMNS:
        numbers = [_parse_number(row, name) for row in table.rows]
        if any(number is not None for number in numbers):
            columns[name] = numbers
    for name in _TEXT_COLUMNS:
        if any(row.get(name) for row in table.rows):
            columns[name] = [str(row.get(name) or "") for row in table.rows]
    outlines = _simplify_outlines(projection.convert_shapes(np.array(table.outlines, object)), projection)
    return {
        "noun": table.noun,
        "change_unit": table.change_unit,
        "columns": columns,
        "rings": _list_rings(outlines),
        "centres": _list_coordinates(_find_centres(outlines)),
    }


def _find_centres(outlines: np.ndarray) -> np.ndarray:
    """Return the centroid of each of `outlines`, or a point inside it if the centroid is outside."""
    centroids = shapely.centroid(outlines)
    is_outside = ~shapely.intersects(outlines, centroids)
    centroids[is_outside] = shapely.point_on_surface(outlines[is_outside])
    return np.asarray(centroids)


def _simplify_outlines(outlines: np.ndarray, projection: GridProjection) -> np.ndarray:
    """Remove the vertices that do not change how `outlines` look. Those of a lab scan are traced along its pixels."""
    tolerance = _MAX_TOLERANCE_PIXELS * projection.pixel_degrees
    if projection.is_georeferenced:
        tolerance = np.minimum(tolerance, _MAX_TOLERANCE_FRACTION * np.nan_to_num(shapely.length(outlines)))
    return np.asarray(shapely.simplify(outlines, tolerance))


def _parse_number(row: Mapping[str, Any], column_name: str) -> float | None:
    """Return the finite number in `column_name`, or None. A user may have edited the table."""
    try:
        number = float(row.get(column_name, ""))
    except TypeError, ValueError:
        return None
    return float(f"{number:.{_NUMBER_DIGITS}g}") if math.isfinite(number) else None


def _list_coordinates(shapes: np.ndarray) -> list[list[float]]:
    """Return [x, y, x, y, ...] for each of `shapes`. It is empty for None."""
    coordinates = shapely.get_coordinates(shapes).round(_DEGREE_DECIMALS).ravel().tolist()
    offsets = [0, *np.cumsum(2 * shapely.get_num_coordinates(shapes)).tolist()]
    return [coordinates[start:end] for start, end in pairwise(offsets)]


def _list_rings(shapes: np.ndarray) -> list[list[list[float]]]:
    """Return the coordinates of each ring of each of `shapes`."""
    polygons, shape_indices = shapely.get_parts(shapes, return_index=True)
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    shape_rings: list[list[list[float]]] = [[] for _ in shapes]
    for shape_index, coordinates in zip(shape_indices[polygon_indices].tolist(), _list_coordinates(rings), strict=True):
        shape_rings[shape_index].append(coordinates)
    return shape_rings


def describe_pixel(map_file: MapFile, pixel: tuple[int, int] | None) -> dict[str, Any]:
    """Return the estimate at `pixel`, a row and column, with the half-width of its interval and its flags."""
    if pixel is None:
        return {"estimate": None}
    row, column = pixel
    with map_file.open_dataset() as dataset:
        estimate, uncertainty, flags, _ = dataset.read(window=((row, row + 1), (column, column + 1))).ravel()
    if not np.isfinite(estimate):
        return {"estimate": None}
    return {
        "estimate": float(estimate),
        "uncertainty": float(uncertainty) if np.isfinite(uncertainty) else None,
        "is_flagged": bool(flags > 0),
        "is_paler": bool(compute_paler_mask(estimate, flags, map_file.summary.paler_bound)),
    }
