"""Writes one flight's field map, with its preview, its plot table and the ground to fly again."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.io import DatasetReader

from edge_runtime.core.geodesy import apply_affine, convert_shapes_to_degrees
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.io.outputs import get_preview_path, stage_outputs
from edge_runtime.io.vector.geojson import write_geojson
from edge_runtime.mapping.map_file import MapFile, write_map
from edge_runtime.mapping.planes import COVER
from edge_runtime.mapping.summary import MapStatistics, Summary
from edge_runtime.mapping.uncertain_regions import build_region_tags
from edge_runtime.mapping.unsampled_blocks import UnsampledBlock, render_marked_image, withdraw_intervals
from edge_runtime.mqtt.zones import SentZoneRow
from edge_runtime.receiver.blend import TILE_SIZE, blend_tile
from edge_runtime.receiver.coverage import CoverageDefect, find_coverage_defects
from edge_runtime.receiver.field_accuracy import compute_field_accuracy, find_untied_regions
from edge_runtime.receiver.field_blocks import FieldBlocks
from edge_runtime.receiver.field_records import build_field_plots, delete_field_record, write_field_record
from edge_runtime.receiver.field_summary import summarise_field
from edge_runtime.receiver.field_table import FieldTable
from edge_runtime.receiver.frames import MIN_PIXEL_SIZE_METRES, CorrectedMap, get_field_map_path
from edge_runtime.receiver.replacements import archive_file
from edge_runtime.render import drawing
from edge_runtime.render.outlines import extract_rings
from edge_runtime.render.qgis_style import write_style
from edge_runtime.zones.zone_rows import ZoneRow, get_zone_table_path, write_zone_csv

_FOOTPRINT_TOLERANCE_METRES = 0.5
_MAX_PIXEL_COUNT = 50_000_000
_MAX_FRAME_PIXELS = 512  # field map pixels across a typical frame


def get_refly_path(field_map_path: Path) -> Path:
    """Return the path of the GeoJSON of the coverage defects of the field map at `field_map_path`."""
    return field_map_path.with_suffix(".refly.geojson")


def list_field_map_paths(field_map_path: Path) -> list[Path]:
    """Return the files of the field map at `field_map_path` that exist."""
    return list(field_map_path.parent.glob(f"{field_map_path.stem}.*"))


def delete_field_map(device_directory: Path, field_id: str) -> None:
    """Delete the record and the files of a field map."""
    delete_field_record(device_directory, field_id)
    for path in list_field_map_paths(get_field_map_path(device_directory, field_id)):
        path.unlink()


def archive_field_map(device_directory: Path, field_id: str) -> None:
    """Delete the record of a replaced field map, and move its files into `REPLACED_DIRECTORY`."""
    for path in list_field_map_paths(get_field_map_path(device_directory, field_id)):
        archive_file(path)
    delete_field_record(device_directory, field_id)


class _TileRecord(NamedTuple):
    """What is kept of a blended tile, whose pixels are in the file. See `BlendedTile`."""

    frames: list[CorrectedMap]
    agreement: np.ndarray
    pixel_counts: Counter[CorrectedMap]


class _Layout(NamedTuple):
    """A field map's pixel size in metres, and its extent in pixels from the origin of the CRS."""

    pixel_size: float
    extent: Window


class FieldMap:
    """The writer of the field map at `path`.

    Only the tiles whose frames have changed are blended again. The others are copied from the previous file.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._table = FieldTable()
        self.blocks = FieldBlocks()
        self._previous_layout: _Layout | None = None
        self._tiles: dict[Window, _TileRecord] = {}

    def write_outputs(
        self, frames: Sequence[CorrectedMap], replaced_ids: Sequence[str] = (), omitted_count: int = 0
    ) -> MapFile:
        """Blend `frames`, which are in time order, and write the field map, its sidecar files and its record.

        `replaced_ids` are the field maps that it supersedes, and `omitted_count` is the number of their frames that
        have no successor. Return the map.
        """
        pixel_size, extent = _compute_layout(frames)
        transform = Affine(pixel_size, 0, extent.left * pixel_size, 0, -pixel_size, -extent.top * pixel_size)
        grid = Grid(extent.shape, frames[0].map_file.grid.crs, transform, pixel_size)
        defects = find_coverage_defects(frames)
        paler_bound = frames[0].map_file.summary.paler_bound
        statistics = MapStatistics(paler_bound)
        cover_sums = np.zeros(2)  # the number of pixels with data, and the sum of their cover
        regions = find_untied_regions(frames)
        self.blocks.register_frames(frames)
        if self.blocks.is_search_due:
            self._discard_marked_tiles()

        def iter_blocks() -> Iterator[tuple[Window, np.ndarray]]:
            for window, planes in self._iter_blended_tiles(frames, pixel_size, extent):
                statistics.add_block(planes)
                cover_sums[:] += np.isfinite(planes[COVER]).sum(), np.nansum(planes[COVER])
                yield window, planes

        def build_summary() -> Summary:
            agreement = np.sum([record.agreement for record in self._tiles.values()], axis=0)
            pixel_counts = Counter[CorrectedMap]()
            for record in self._tiles.values():
                pixel_counts.update(record.pixel_counts)
            accuracy = compute_field_accuracy(frames, pixel_counts, regions)
            summaries = [frame.map_file.summary for frame in frames]
            return summarise_field(
                summaries,
                grid,
                statistics,
                cover_sums,
                agreement,
                defects,
                accuracy,
                field_id=self._path.stem,
                omitted_count=omitted_count,
            )

        with stage_outputs(self._path.parent) as temp_directory:
            map_file = write_map(
                temp_directory / self._path.name,
                grid,
                iter_blocks(),
                build_summary,
                threads=1,
                tags=build_region_tags(regions),
                paler_bound=paler_bound,
            )
            if unsampled_blocks := self.blocks.find_blocks(map_file):
                map_file = withdraw_intervals(map_file, unsampled_blocks, threads=1, map_id=self._path.stem)
            pixel_defects = [defect._replace(outline=apply_affine(defect.outline, ~transform)) for defect in defects]
            get_preview_path(map_file.path).write_bytes(_render_preview(map_file, unsampled_blocks, pixel_defects))
            write_style(map_file.path, drawing.build_colour_scale(map_file.summary))
            write_geojson(
                get_refly_path(map_file.path),
                (
                    (convert_shapes_to_degrees(defect.outline, grid), {"reason": defect.reason})
                    for defect in pixel_defects
                ),
            )
            table = self._table.compute_rows(frames, map_file)
            if table:
                write_zone_csv(get_zone_table_path(map_file.path, is_leaf_table=False), [row for row, _ in table])
        self._previous_layout = _Layout(pixel_size, extent)
        map_file = MapFile(self._path, grid, map_file.summary)
        write_field_record(
            self._path.parent.parent,
            map_file,
            build_field_plots([_build_row_fields(row) for row, _ in table], [wkt for _, wkt in table]),
            footprint=convert_shapes_to_degrees(apply_affine(_compute_footprint(frames), ~transform), grid),
            frame_ids=[frame.map_id for frame in frames],
            ended_at=frames[-1].track_point.time,
            replaces=tuple(replaced_ids),
            omitted_map_count=omitted_count,
        )
        return map_file

    def _discard_marked_tiles(self) -> None:
        """Have the tiles of the blocks without readings blended again, since the file lacks their intervals."""
        if not (self._previous_layout and self.blocks.ground_blocks):
            return
        pixel_size = self._previous_layout.pixel_size
        outline = shapely.union_all([block.outline for block in self.blocks.ground_blocks])
        outline = apply_affine(outline, ~Affine.scale(pixel_size, -pixel_size))
        self._tiles = {
            tile: record
            for tile, record in self._tiles.items()
            if outline.disjoint(shapely.box(tile.left, tile.top, tile.right, tile.bottom))
        }

    def _iter_blended_tiles(
        self, frames: Sequence[CorrectedMap], pixel_size: float, extent: Window
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield (window, planes) for each tile that has frames, and record the tile in `_tiles`."""
        previous_layout = self._previous_layout
        previous_tiles = self._tiles
        self._previous_layout = None
        self._tiles = {}
        spatial_index = shapely.STRtree([frame.outline for frame in frames])
        with ExitStack() as stack:
            can_reuse_file = previous_layout and previous_layout.pixel_size == pixel_size and self._path.exists()
            dataset = stack.enter_context(MapFile.open(self._path).open_dataset()) if can_reuse_file else None
            for tile in extent.align_to_step(TILE_SIZE).split_tiles((TILE_SIZE, TILE_SIZE)):
                to_ground = Affine(pixel_size, 0, tile.left * pixel_size, 0, -pixel_size, -tile.top * pixel_size)
                frame_indices = spatial_index.query(
                    apply_affine(shapely.box(0, 0, TILE_SIZE, TILE_SIZE), to_ground), "intersects"
                )
                tile_frames = [frames[index] for index in sorted(frame_indices)]
                if not tile_frames:
                    continue
                if (
                    dataset
                    and previous_layout
                    and tile in previous_tiles
                    and previous_tiles[tile].frames == tile_frames
                ):
                    planes = _read_padded(dataset, tile.to_relative(previous_layout.extent))
                    self._tiles[tile] = previous_tiles[tile]
                else:
                    planes, agreement, pixel_counts = blend_tile(tile_frames, to_ground)
                    self._tiles[tile] = _TileRecord(tile_frames, agreement, pixel_counts)
                window_in_tile = extent.to_relative(tile).clip_to_shape(tile.shape)
                window = tile.to_relative(extent).clip_to_shape(extent.shape)
                yield window, np.ascontiguousarray(planes[:, *window_in_tile.slices])


def _build_row_fields(row: ZoneRow) -> dict[str, Any]:
    """Return the fields of `row` with its codes, and with its attributes `looks` and `looks_sd`."""
    return SentZoneRow.from_row(row).model_dump() | {name: text or None for name, text in row.attributes.items()}


def _compute_footprint(frames: Sequence[CorrectedMap]) -> shapely.Geometry:
    return shapely.union_all([frame.outline for frame in frames]).simplify(_FOOTPRINT_TOLERANCE_METRES)


def _read_padded(dataset: DatasetReader, window: Window) -> np.ndarray:
    planes = np.full((dataset.count, *window.shape), np.nan, np.float32)
    clipped_window = window.clip_to_shape(dataset.shape)
    planes[:, *clipped_window.to_relative(window).slices] = dataset.read(window=clipped_window.ranges)
    return planes


def _compute_layout(frames: Sequence[CorrectedMap]) -> tuple[float, Window]:
    """Return the pixel size in metres, and the field's extent in pixels from the origin of the CRS."""
    boxes = shapely.bounds([frame.outline for frame in frames])
    west, south = boxes[:, :2].min(axis=0)
    east, north = boxes[:, 2:].max(axis=0)
    min_pixel_size = max(
        np.median(boxes[:, 2:] - boxes[:, :2]) / _MAX_FRAME_PIXELS,
        math.sqrt((east - west) * (north - south) / _MAX_PIXEL_COUNT),
    )
    pixel_size = MIN_PIXEL_SIZE_METRES * 2 ** max(0, math.ceil(math.log2(min_pixel_size / MIN_PIXEL_SIZE_METRES)))
    return pixel_size, Window(
        math.floor(-north / pixel_size),
        math.ceil(-south / pixel_size),
        math.floor(west / pixel_size),
        math.ceil(east / pixel_size),
    )


def _render_preview(map_file: MapFile, blocks: Sequence[UnsampledBlock], defects: Sequence[CoverageDefect]) -> bytes:
    image = render_marked_image(map_file, blocks)
    for outline, _ in defects:
        scaled_outline = apply_affine(outline, Affine.scale(image.shape[1] / map_file.grid.shape[1]))
        cv2.polylines(image, extract_rings(scaled_outline), True, drawing.WARNING_COLOUR, 2, cv2.LINE_AA)
    return drawing.encode_png(map_file.decorate_image(image))
