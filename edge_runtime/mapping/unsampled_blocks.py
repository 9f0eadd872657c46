"""The blocks of a map in which its model has no readings: their tag, and the withdrawal of their intervals."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from pydantic import TypeAdapter, ValidationError

from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.polygons import rasterise_polygon
from edge_runtime.core.windows import Window
from edge_runtime.mapping.map_file import PREVIEW_SIZE, MapFile, write_map
from edge_runtime.mapping.planes import UNCERTAINTY
from edge_runtime.mapping.summary import MapStatistics, Summary, build_note_fields
from edge_runtime.mapping.verdict import DOMAIN_CAUTION_FRACTION, ID_DIGEST_LENGTH
from edge_runtime.render import drawing
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG

UNSAMPLED_TAG = "SPADMAP_UNSAMPLED_BLOCKS"
_SAMPLED_FIELDS = ("mean", "sd", "p02", "median", "p98", "uncertainty")
_WINDOW_SHAPE = (512, 1024)

BLOCKS_UNSAMPLED = DiagnosticType(
    "blocks-unsampled",
    Severity.NOTE,
    "the model has no readings in {blocks}, which may be another crop, so the values there have no unit or interval"
    " and only rank its plants; take readings there, and adapt again",
)


class UnsampledBlock(NamedTuple):
    """A block that has no readings, with its `outline` in the map's pixels."""

    name: str
    outline: shapely.Geometry


def build_block_tags(blocks: Sequence[UnsampledBlock]) -> dict[str, str]:
    """Return the GeoTIFF tags that store `blocks`, or no tag if there are none."""
    outlines = {block.name: shapely.to_wkt(block.outline, rounding_precision=2) for block in blocks}
    return {UNSAMPLED_TAG: json.dumps(outlines)} if blocks else {}


def read_unsampled_blocks(map_file: MapFile) -> list[UnsampledBlock]:
    """Return the blocks without readings that `map_file` stores, which are none if it has no such tag.

    Raises
    ------
    InputError
        If the tag is not a JSON object from names to WKT.
    """
    with map_file.open_dataset() as dataset:
        text = dataset.tags().get(UNSAMPLED_TAG)
    if not text:
        return []
    try:
        outlines = TypeAdapter(dict[str, str]).validate_json(text)
        return [UnsampledBlock(name, shapely.make_valid(shapely.from_wkt(wkt))) for name, wkt in outlines.items()]
    except ValidationError, shapely.errors.ShapelyError:
        raise InputError(f"{map_file.path}: invalid {UNSAMPLED_TAG} tag; make the map again") from None


def find_unsampled_zones(map_file: MapFile, outlines: Sequence[shapely.Geometry]) -> np.ndarray:
    """Return whether each outline, in the map's pixels or None, has its interior point in such a block."""
    unsampled_outline = shapely.union_all([block.outline for block in read_unsampled_blocks(map_file)])
    if unsampled_outline.is_empty:
        return np.zeros(len(outlines), bool)
    return np.asarray(shapely.intersects(unsampled_outline, shapely.point_on_surface(np.array(outlines, object))))


def withdraw_intervals(
    map_file: MapFile, blocks: Sequence[UnsampledBlock], threads: int | None = None, *, map_id: str | None = None
) -> MapFile:
    """Rewrite a staged map, with no interval in `blocks` and a note that names them.

    The summary's mean, spread and uncertainty are then of the other blocks, which alone have the unit. Its id is
    `map_id`, or by default ends in a new digest.
    """
    outline = shapely.union_all([block.outline for block in blocks])
    paler_bound = map_file.summary.paler_bound
    sampled_statistics = MapStatistics(paler_bound)

    def iter_blocks() -> Iterator[tuple[Window, np.ndarray]]:
        for window in Window.from_shape(map_file.grid.shape).split_tiles(_WINDOW_SHAPE):
            planes = dataset.read(window=window.ranges)
            is_unsampled = rasterise_polygon(outline, window)
            sampled_statistics.add_block(np.where(is_unsampled, np.float32("nan"), planes))
            planes[UNCERTAINTY, is_unsampled] = np.nan
            yield window, planes

    def build_summary() -> Summary:
        return _revise_summary(map_file.summary, blocks, sampled_statistics, map_id)

    revised_path = map_file.path.with_suffix(".revised")
    with map_file.open_dataset() as dataset:
        tags = {name: text for name, text in dataset.tags().items() if name.startswith("SPADMAP_")}
        del tags[SUMMARY_TAG]
        tags |= build_block_tags(blocks)
        revised = write_map(
            revised_path, map_file.grid, iter_blocks(), build_summary, threads, tags, paler_bound=paler_bound
        )
    return replace(revised, path=revised_path.replace(map_file.path))


def _revise_summary(
    summary: Summary, blocks: Sequence[UnsampledBlock], sampled_statistics: MapStatistics, map_id: str | None
) -> Summary:
    note = BLOCKS_UNSAMPLED(blocks=format_list(block.name for block in blocks))
    changes: dict[str, Any] = {
        name: value for name, value in sampled_statistics.compute_summary_fields().items() if name in _SAMPLED_FIELDS
    }
    digest = hashlib.sha256(f"{summary.id} {note}".encode()).hexdigest()
    changes["id"] = map_id or summary.id[:-ID_DIGEST_LENGTH] + digest[:ID_DIGEST_LENGTH]
    # Most flights see the edge of a neighbour's crop. So, as for flagged pixels, the verdict depends on its fraction.
    unsampled_fraction = 1 - sampled_statistics.pixel_count / summary.pixels
    if unsampled_fraction > DOMAIN_CAUTION_FRACTION and summary.verdict != "unfit":
        changes |= {"verdict": "caution", **build_note_fields([note, *summary.diagnostics])}
    else:
        changes |= build_note_fields([*summary.diagnostics, note])
    return summary.model_copy(update=changes)


def render_marked_image(
    map_file: MapFile, blocks: Sequence[UnsampledBlock], max_size: int = PREVIEW_SIZE
) -> np.ndarray:
    """Return `MapFile.render_image` with `blocks` in grey, since the colour scale's unit does not apply to them."""
    image = map_file.render_image(max_size)
    if not blocks:
        return image
    window = Window.from_shape((image.shape[0], image.shape[1]))
    zoom = np.divide(window.shape, map_file.grid.shape)[::-1]
    grey_image = cv2.cvtColor(image, cv2.COLOR_BGR2GRAY)
    outlines = shapely.transform([block.outline for block in blocks], lambda points: points * zoom)
    for outline in outlines:
        is_inside = rasterise_polygon(outline, window)
        image[is_inside] = grey_image[is_inside, None]
    for block, outline in zip(blocks, outlines, strict=True):
        drawing.draw_label(image, f"{block.name}: no readings", *shapely.get_coordinates(outline.point_on_surface())[0])
    return image
