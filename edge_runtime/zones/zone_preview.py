"""Draws zones coloured by their means, with a panel for each map and one colour scale for all."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from edge_runtime.core.polygons import compute_bounding_window
from edge_runtime.core.windows import Window
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import COVER
from edge_runtime.mapping.summary import Summary, select_worst_summary
from edge_runtime.render import drawing
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow
from edge_runtime.render.outlines import extract_rings, label_outlines
from edge_runtime.zones.zonal_statistics import Zone
from edge_runtime.zones.zone_diagnostics import LOW_COVER
from edge_runtime.zones.zone_rows import ZoneRow

# Lengths are in pixels of the preview.
_IMAGE_WIDTH = 1400
_MIN_PANEL_SIZE = 340
_MAX_PANEL_SIZE = 1000
_HEADING_HEIGHT = 28
_PANEL_SPACING = 8
_MIN_OUTLINED_AREA = 60  # in square pixels; an outline would hide the colour of a smaller zone
_MIN_RELATIVE_HALF_RANGE = 0.1  # of the colour scale, relative to its midpoint
_MIN_PLANT_COVER = 0.5  # of a pixel, for it to be drawn in _PLANT_COLOUR
_PLANT_COLOUR = (200, 226, 212)


class ZonalResult(NamedTuple):
    """One map's zones, and a row for each."""

    map_file: MapFile
    zones: Sequence[Zone]
    rows: Sequence[ZoneRow]


def draw_zones(results: Sequence[ZonalResult], notes: Sequence[str]) -> bytes:
    """Return a PNG with a panel for each of `results`, and a legend that lists `notes`."""
    summary = select_worst_summary([result.map_file.summary for result in results])
    rows = [row for result in results for row in result.rows]
    scale = _build_zone_scale(rows, summary)
    panels_per_row = min(math.ceil(math.sqrt(len(results))), _IMAGE_WIDTH // _MIN_PANEL_SIZE)
    panel_size = min(_IMAGE_WIDTH // panels_per_row, _MAX_PANEL_SIZE)
    panels = [_draw_panel(result, scale, panel_size) for result in results]
    height = max(len(panel) for panel in panels) + _PANEL_SPACING
    image = np.full(
        (height * math.ceil(len(panels) / panels_per_row), (panel_size + _PANEL_SPACING) * panels_per_row, 3),
        drawing.BACKGROUND_COLOUR,
        np.uint8,
    )
    for index, panel in enumerate(panels):
        top = index // panels_per_row * height
        left = index % panels_per_row * (panel_size + _PANEL_SPACING)
        image[top : top + len(panel), left : left + panel_size] = panel
    # The key states the highest bound of the maps, which applies to every paler zone.
    bound = max((row.paler_than for row in rows if row.paler_than is not None), default=None)
    keyed_summary = summary.model_copy(update={"paler": float(bound is not None), "paler_than": bound})
    keys = drawing.build_flag_keys(keyed_summary) | {"no plants": drawing.GROUND_COLOUR}
    return drawing.encode_png(
        drawing.append_legend(image, f"{summary.label}: mean of each zone", scale, summary, notes, keys)
    )


def _build_zone_scale(rows: Sequence[ZoneRow], summary: Summary) -> drawing.ColourScale | None:
    """Return a colour scale for the zones' means, or None if there are none.

    It is wide enough that a difference within the uncertainty, or of a few percent, does not span the whole colourmap.
    """
    means = [row.mean for row in rows if row.mean is not None and row.paler_than is None]
    if not means:
        return None
    midpoint = (min(means) + max(means)) / 2
    half_range = max(
        max(means) - midpoint,
        _MIN_RELATIVE_HALF_RANGE * abs(midpoint),
        float(np.median([row.uncertainty or 0 for row in rows])),
    )
    return drawing.build_colour_scale(
        summary.model_copy(update={"paler": 0.0}), midpoint - half_range, midpoint + half_range
    )


def _get_zone_colour(row: ZoneRow, scale: drawing.ColourScale | None) -> drawing.Colour:
    if row.mean is not None and row.paler_than is not None:
        return drawing.ColourScale(0, row.paler_than, drawing.PALER_COLOURMAP).get_colour(row.mean)
    return scale.get_colour(row.mean) if scale and row.mean is not None else drawing.GREY


def _draw_panel(result: ZonalResult, scale: drawing.ColourScale | None, panel_size: int) -> np.ndarray:
    visible_zones = [(zone, row) for zone, row in zip(result.zones, result.rows, strict=True) if row.on_map]
    view = Window.from_shape(result.map_file.grid.shape)
    if visible_zones:
        bounding_window = compute_bounding_window(
            shapely.GeometryCollection([zone.outline for zone, _ in visible_zones])
        )
        view = bounding_window.expand_by_margin(max(bounding_window.shape) // 20 + 1, view.shape)
    zoom = panel_size / max(view.shape)
    rows, columns = (max(1, int(length * zoom)) for length in view.shape)
    with result.map_file.open_dataset() as dataset:
        cover = dataset.read(COVER + 1, window=view.ranges, out_shape=(rows, columns))
    base_colours = np.array([drawing.BACKGROUND_COLOUR, drawing.GROUND_COLOUR, _PLANT_COLOUR], np.uint8)
    image = base_colours[np.isfinite(cover).astype(int) + (cover >= _MIN_PLANT_COVER)]
    pixel_outlines = shapely.transform(
        [zone.outline for zone, _ in visible_zones], lambda xy: (xy - (view.left, view.top)) * zoom - 0.5
    )
    outlines = list(zip(pixel_outlines, (row for _, row in visible_zones), strict=True))
    outlines.sort(key=lambda pair: -pair[0].area)  # so that a field does not hide its plots
    for outline, row in outlines:
        rings = extract_rings(outline)
        if row.has_diagnostic(LOW_COVER) and row.paler_than is None:
            # Only the plants that are left take the colour of their mean.
            is_inside = cv2.fillPoly(np.zeros(cover.shape, np.uint8), rings, (1,)) > 0
            image[is_inside & (cover > 0)] = _get_zone_colour(row, scale)
        elif row.pixels:
            cv2.fillPoly(image, rings, _get_zone_colour(row, scale))
        if outline.area > _MIN_OUTLINED_AREA:
            cv2.polylines(image, rings, True, drawing.FOREGROUND_COLOUR, 1, cv2.LINE_AA)
    label_outlines(image, [(outline, row.id) for outline, row in outlines])
    image = add_scale_bar_and_north_arrow(image, result.map_file.grid.crop_to_window(view))
    panel = np.full((len(image) + _HEADING_HEIGHT, panel_size, 3), drawing.BACKGROUND_COLOUR, np.uint8)
    panel[_HEADING_HEIGHT:, : image.shape[1]] = image
    captured_at = result.map_file.summary.captured_at
    heading = result.map_file.path.stem
    if captured_at:
        heading += f"  {captured_at:%Y-%m-%d}"
    drawing.draw_text(panel, heading, 4, 19, drawing.HEADING_FONT_SIZE)
    return panel
