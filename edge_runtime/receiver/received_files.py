"""Writes the files of a received map: its GeoTIFF, its preview and its QGIS style."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import shapely

from edge_runtime.core.polygon_repair import repair_polygon
from edge_runtime.core.windows import Window
from edge_runtime.io.outputs import get_preview_path, stage_outputs
from edge_runtime.mapping.corrections import build_correction_tags
from edge_runtime.mapping.leaf_outlines import LEAVES_TAG, MERGED_LEAVES_TAG
from edge_runtime.mapping.map_file import PREVIEW_SIZE, MapFile, write_map
from edge_runtime.mapping.reading_positions import build_position_tags
from edge_runtime.mapping.unsampled_blocks import UnsampledBlock, build_block_tags, render_marked_image
from edge_runtime.mqtt.manifest import Manifest
from edge_runtime.mqtt.messages import MAX_COARSE_SIZE
from edge_runtime.mqtt.zones import LeafOutline, is_single_capture
from edge_runtime.render.drawing import build_colour_scale, draw_label, encode_png
from edge_runtime.render.qgis_style import write_style

# Enlarging a coarse frame further shows no more, and took a quarter of the receiver's time for each map.
_COARSE_FRAME_PREVIEW_SIZE = 2 * MAX_COARSE_SIZE
_MAX_COORDINATE_PIXELS = 2**31  # GDAL's limit on a raster's side


def write_received_map(
    path: Path, manifest: Manifest, blocks: Iterable[tuple[Window, np.ndarray]], leaves: Sequence[LeafOutline]
) -> MapFile:
    """Write the map of `manifest` from its (window, planes) `blocks`, either all files or none."""
    summary = manifest.summary
    grid = manifest.build_grid()
    is_small = max(grid.shape) <= MAX_COARSE_SIZE
    leaf_outlines = [_parse_outline(leaf.wkt, summary.reduction) for leaf in leaves]
    unsampled_blocks = [
        UnsampledBlock(name, outline)
        for name, wkt in manifest.unsampled_blocks.items()
        if (outline := repair_polygon(_parse_outline(wkt, summary.reduction)))
    ]
    tags = build_correction_tags(manifest.corrections)
    tags |= build_position_tags(manifest.reading_positions) | build_block_tags(unsampled_blocks)
    if leaves:
        tags[LEAVES_TAG] = json.dumps([outline.wkt for outline in leaf_outlines])
        tags[MERGED_LEAVES_TAG] = json.dumps([number for number, leaf in enumerate(leaves, 1) if leaf.is_merged])
    preview_size = _COARSE_FRAME_PREVIEW_SIZE if is_small and is_single_capture(summary) else PREVIEW_SIZE
    with stage_outputs(path.parent) as temp_directory:
        map_file = write_map(
            temp_directory / path.name,
            grid,
            blocks,
            lambda: summary,
            threads=1 if is_small else None,
            tags=tags,
            paler_bound=summary.paler_bound,
        )
        image = render_marked_image(map_file, unsampled_blocks, preview_size)
        get_preview_path(map_file.path).write_bytes(_render_preview(map_file, image, leaf_outlines))
        write_style(map_file.path, build_colour_scale(summary))
    return MapFile(path, grid, summary)


def _parse_outline(wkt: str, reduction: int) -> shapely.Geometry:
    """Return the outline in the pixels of a copy whose pixels are `reduction` times as wide as the full map's.

    It is empty unless `wkt` is a polygon with coordinates under `_MAX_COORDINATE_PIXELS`.
    """
    is_polygon = wkt.startswith(("POLYGON", "MULTIPOLYGON"))
    outline = shapely.from_wkt(wkt, "ignore") if is_polygon else None
    if not (outline and (np.abs(shapely.get_coordinates(outline)) < _MAX_COORDINATE_PIXELS).all()):
        return shapely.MultiPolygon()
    return shapely.transform(outline, lambda points: points / reduction)


def _render_preview(map_file: MapFile, image: np.ndarray, leaf_outlines: Sequence[shapely.Geometry]) -> bytes:
    scale = image.shape[1] / map_file.grid.shape[1]
    extent = shapely.box(0, 0, *map_file.grid.shape[::-1])
    for number, point in enumerate(map(shapely.point_on_surface, leaf_outlines), 1):
        if extent.contains(point):
            draw_label(image, str(number), scale * point.x, scale * point.y)
    return encode_png(map_file.decorate_image(image))
