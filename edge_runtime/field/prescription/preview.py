"""Draws a prescription north up, with its blocks outlined and named."""

import cv2
import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.core.scene import Grid
from edge_runtime.field.prescription.result import Prescription
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.render import drawing
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow
from edge_runtime.render.outlines import extract_rings, label_outlines

_PREVIEW_SIZE = 900  # pixels
_MAX_LISTED_BLOCK_COUNT = 4  # more do not fit in the legend
_MIN_LABELLED_AREA = 60**2  # in pixels; a label would hide the colour of a smaller polygon


def draw_prescription(prescription: Prescription, map_file: MapFile) -> bytes:
    """Return a PNG in which the highest rate has the colour of the palest crop."""
    grid = _build_preview_grid(prescription, map_file)
    assert grid.transform is not None
    to_pixels = Affine.translation(-0.5, -0.5) @ ~grid.transform
    options = prescription.options
    rates = options.rates or (options.least_rate or 0, options.full_rate or 0)
    scale = drawing.ColourScale(min(rates), max(rates), drawing.DEFAULT_COLOURMAP[::-1])
    image = np.full((*grid.shape, 3), drawing.GROUND_COLOUR, np.uint8)
    rate_labels: list[tuple[shapely.Geometry, str]] = []
    block_outlines = []
    for block in prescription.blocks:
        for outline, rate, is_fallback in block.polygons:
            pixel_outline = apply_affine(block.convert_to_metres(outline), to_pixels)
            cv2.fillPoly(image, extract_rings(pixel_outline), drawing.GREY if is_fallback else scale.get_colour(rate))
            if pixel_outline.area >= _MIN_LABELLED_AREA:
                rate_labels.append((pixel_outline, f"{rate:g}"))
        block_outlines.append(apply_affine(block.convert_to_metres(block.outline), to_pixels))
    for outline in block_outlines:
        cv2.polylines(image, extract_rings(outline), True, drawing.FOREGROUND_COLOUR, 2, cv2.LINE_AA)
    label_outlines(image, rate_labels)
    if len(block_outlines) > 1:
        for block, outline in zip(prescription.blocks, block_outlines, strict=True):
            _draw_block_name(image, block.name, outline)

    lines = [prescription.describe_total(), *map(prescription.describe_block, prescription.blocks)]
    heading = f"rates in {options.unit}  |  {map_file.path.stem}"
    keys = {f"fallback, {options.fallback:g}": drawing.GREY, "outside blocks": drawing.GROUND_COLOUR}
    framed_image = add_scale_bar_and_north_arrow(image, grid)
    legend_scale = scale if scale.low < scale.high else None
    return drawing.encode_png(
        drawing.append_legend(
            framed_image, heading, legend_scale, map_file.summary, lines[: 1 + _MAX_LISTED_BLOCK_COUNT], keys
        )
    )


def _build_preview_grid(prescription: Prescription, map_file: MapFile) -> Grid:
    """Return a grid over the blocks and, unless a boundary limits them, over the whole map."""
    outlines = [block.convert_to_metres(block.outline) for block in prescription.blocks]
    if not prescription.options.boundary:
        outlines.append(
            apply_affine(shapely.box(0, 0, *map_file.grid.shape[::-1]), compute_metric_transform(map_file.grid))
        )
    west, south, east, north = shapely.total_bounds(outlines).tolist()
    pixel_size = max(east - west, north - south) / _PREVIEW_SIZE
    shape = max(1, round((north - south) / pixel_size)), max(1, round((east - west) / pixel_size))
    return Grid(shape, prescription.blocks[0].grid.crs, Affine(pixel_size, 0, west, 0, -pixel_size, north), pixel_size)


def _draw_block_name(image: np.ndarray, name: str, outline: shapely.Geometry) -> None:
    """Write `name` at the northernmost vertex of `outline`, clear of the rates' labels and of the image's edge."""
    vertices = shapely.get_coordinates(outline)
    column, row = vertices[vertices[:, 1].argmin()]
    half_width = 5 * len(name)
    drawing.draw_label(image, name, min(max(column, half_width), image.shape[1] - half_width), max(row, 10))
