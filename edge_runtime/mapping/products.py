"""Computes a whole map, and writes it with its preview and sidecar files."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np
from isal import isal_zlib

from edge_runtime.core.position_accuracy import UncertainRegion
from edge_runtime.core.progress import track_progress
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.io.outputs import get_ground_image_path, get_preview_path, stage_outputs
from edge_runtime.mapping.corrections import Correction, build_correction_tags
from edge_runtime.mapping.ground_preview import draw_ground_image
from edge_runtime.mapping.leaf_outlines import build_leaf_tags
from edge_runtime.mapping.map_file import MapFile, write_map
from edge_runtime.mapping.mapper import MapBlock, compute_map_block, plan_windows
from edge_runtime.mapping.plan import MapPlan
from edge_runtime.mapping.planes import ESTIMATE
from edge_runtime.mapping.summary import MapStatistics, Summary
from edge_runtime.mapping.uncertain_regions import build_region_tags, write_regions_geojson
from edge_runtime.mapping.verdict import summarise_map
from edge_runtime.mapping.vigour import VigourAccumulator
from edge_runtime.render.drawing import build_colour_scale
from edge_runtime.render.qgis_style import get_style_path, write_style
from edge_runtime.render.thumbnail import Thumbnail, ThumbnailRecorder

type MapReviser = Callable[[MapFile, MapPlan, int | None], MapFile]


class TableWriter(Protocol):
    """Accumulates a table from the windows of a map, and writes it beside the map."""

    def add_block(self, window: Window, planes: np.ndarray) -> None:
        """Add one window of the map. It follows the windows above it and to its left."""

    def write_table(self, map_file: MapFile) -> None:
        """Write the table beside the finished `map_file`."""


def get_regions_path(map_path: Path) -> Path:
    """Return the path of the GeoJSON file of a map's uncertain regions."""
    return map_path.with_suffix(".uncertain.geojson")


def _get_regions(plan: MapPlan) -> tuple[UncertainRegion, ...]:
    accuracy = plan.metadata.position_accuracy
    return accuracy.regions if accuracy else ()


def list_output_paths(plan: MapPlan, path: Path, table_paths: Sequence[Path] = ()) -> list[Path]:
    """Return the paths of all files of the map at `path`, with the caller's `table_paths` among them."""
    region_paths = [get_regions_path(path)] if _get_regions(plan) else []
    return [
        path,
        get_preview_path(path),
        get_ground_image_path(path),
        *table_paths,
        *region_paths,
        get_style_path(path),
    ]


class MapPass:
    """One pass over a map's windows, which accumulates its statistics and any `thumbnail` and table."""

    def __init__(
        self, plan: MapPlan, thumbnail: Thumbnail | None = None, table_writer: TableWriter | None = None
    ) -> None:
        self._table_writer = table_writer
        self.plan = plan
        self._thumbnail = thumbnail
        self._windows, self.strip_width = plan_windows(plan)
        self._statistics = MapStatistics(plan.estimator.paler_bound)
        self._estimate_count = 0
        self._data_pixel_count = 0
        self._thin_pixel_count = 0
        self._checksum = 0
        has_vigour = not plan.metadata.close_range and plan.estimator.evidence_reader.channels.keys() >= {"red", "nir"}
        self._vigour = VigourAccumulator(plan.source.scene.grid.shape) if has_vigour else None

    def iter_blocks(self, threads: int | None) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield (window, planes) for each window that has at least one pixel with data."""
        blocks = map_threaded(self._compute_block, self._windows, threads)
        for block in track_progress(blocks, len(self._windows), "mapping"):
            self._estimate_count += block.estimate_count
            self._data_pixel_count += block.data_pixel_count
            self._thin_pixel_count += block.thin_pixel_count
            if block.estimate_count:
                self._statistics.add_block(block.planes)
                self._checksum = isal_zlib.crc32(block.planes[ESTIMATE].data, self._checksum)
            if self._table_writer:
                self._table_writer.add_block(block.window, block.planes)
            if block.data_pixel_count:
                yield block.window, block.planes

    def build_summary(self) -> Summary:
        """Return the map's summary, once every block is computed."""
        cover = self._estimate_count / max(self._data_pixel_count, 1)
        thin_fraction = self._thin_pixel_count / max(self._estimate_count, 1)
        return summarise_map(self.plan, self._statistics, cover, thin_fraction, self._checksum)

    def build_vigour_tags(self) -> dict[str, str]:
        """Return the map's tag of vigour, once every block is computed."""
        return self._vigour.build_tags(self.plan.reduction) if self._vigour else {}

    def _compute_block(self, window: Window) -> MapBlock:
        if self._thumbnail is None:
            return compute_map_block(self.plan, window, self._vigour)
        source = copy.copy(self.plan.source)
        source_window = Window(*(math.floor(edge * self.plan.reduction) for edge in window))
        core = source_window.clip_to_shape(source.scene.grid.shape)
        source.scene = ThumbnailRecorder(source.scene, self._thumbnail, core)
        return compute_map_block(replace(self.plan, source=source), window, self._vigour)


def make_map(
    plan: MapPlan,
    path: Path,
    threads: int | None = None,
    on_computed: Callable[[], None] = lambda: None,
    corrections: Sequence[Correction] = (),
    *,
    extra_tags: Mapping[str, str] | None = None,
    has_preview: bool = True,
    has_ground_image: bool = False,
    revise: MapReviser | None = None,
    table_writer: TableWriter | None = None,
) -> MapFile:
    """Compute the map of `plan`, and write it with its preview and sidecar files, either all files or none.

    Parameters
    ----------
    plan : MapPlan
        From `plan_map`.
    path : Path
        The output GeoTIFF.
    threads : int, optional
        The number of worker threads.
    on_computed : callable, optional
        Called after the last window. From then on, only one core is busy.
    corrections : sequence of Correction
        Corrections to previous maps, to store in a tag.
    extra_tags : mapping of str to str, optional
        Further GeoTIFF tags.
    has_preview : bool
        Whether to write the PNG preview.
    has_ground_image : bool
        Whether to write a colour image of the scene too.
    revise : callable, optional
        May rewrite the staged map and its preview, before they are moved to `path`.
    table_writer : TableWriter, optional
        Writes a table beside the staged map, which is moved with it.

    Returns
    -------
    MapFile
        The map at `path`.
    """
    thumbnail = Thumbnail(plan.source.scene) if has_ground_image else None
    map_pass = MapPass(plan, thumbnail, table_writer)
    leaves = plan.source.leaves
    regions = _get_regions(plan)
    tags = build_leaf_tags(leaves) if leaves else build_correction_tags(corrections)
    tags |= build_region_tags(regions)
    tags.update(extra_tags or {})

    ground_image: Future[bytes] | None = None

    def iter_blocks() -> Iterator[tuple[Window, np.ndarray]]:
        nonlocal ground_image
        yield from map_pass.iter_blocks(threads)
        if thumbnail:  # drawn while the map's file is completed and its preview is drawn
            ground_image = executor.submit(draw_ground_image, thumbnail, plan.metadata)
        tags.update(map_pass.build_vigour_tags())
        on_computed()

    with stage_outputs(path.parent) as temp_directory, ThreadPoolExecutor(1) as executor:
        map_file = write_map(
            temp_directory / path.name,
            plan.grid,
            iter_blocks(),
            map_pass.build_summary,
            threads,
            tags,
            map_pass.strip_width,
            paler_bound=plan.estimator.paler_bound,
        )
        if has_preview:
            get_preview_path(map_file.path).write_bytes(map_file.render_preview(leaves=leaves))
        if revise:
            map_file = revise(map_file, plan, threads)
        write_style(map_file.path, build_colour_scale(map_file.summary))
        if ground_image:
            get_ground_image_path(map_file.path).write_bytes(ground_image.result())
        if regions:
            write_regions_geojson(get_regions_path(map_file.path), regions)
        if table_writer:
            table_writer.write_table(map_file)
    if not regions:
        get_regions_path(path).unlink(missing_ok=True)
    return replace(map_file, path=path)
