"""Frames: the reduced copies of a device's maps from which field maps are blended. Users may move the originals."""

import logging
import math
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from pydantic import TypeAdapter, ValidationError
from rasterio.crs import CRS

from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.geodesy import convert_pixels_to_degrees
from edge_runtime.core.windows import Window
from edge_runtime.flight.splitting import TrackPoint
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.io.truncation import is_truncated
from edge_runtime.mapping.corrections import NODES_PER_AXIS, Correction, build_correction_tags, read_corrections
from edge_runtime.mapping.map_file import MapFile, write_map
from edge_runtime.mapping.planes import COVER, ESTIMATE, encode_flags
from edge_runtime.mapping.reading_positions import build_position_tags, read_reading_positions
from edge_runtime.mapping.verdict import MISSING_UNFIT_FRACTION, find_capture_defect
from edge_runtime.mqtt.zones import PlotOutline, is_single_capture
from edge_runtime.receiver.frame_warp import FrameWarp

log = logging.getLogger(__name__)

MOSAICS_DIRECTORY = "mosaics"
FIELD_ID_PREFIX = "field-"
MIN_PIXEL_SIZE_METRES = 0.25  # a field map's pixel, which shows single trees
_MAX_FRAME_PIXELS = 1024  # along a frame's longer side
_MIN_HULL_FRACTION = 0.25  # of a saturated map's area; a smaller hull does not show the ground that was flown
OUTLINES_ADAPTER = TypeAdapter(list[PlotOutline])


def get_frames_directory(device_directory: Path) -> Path:
    """Return the hidden directory of the frames under `device_directory`."""
    return device_directory / MOSAICS_DIRECTORY / ".frames"


def get_field_map_path(device_directory: Path, field_id: str) -> Path:
    """Return the path of the GeoTIFF of the field map `field_id`."""
    return device_directory / MOSAICS_DIRECTORY / f"{field_id}.tif"


def is_field_map(path: Path) -> bool:
    """Return whether `path` is that of a field map, and not of a map as it was received."""
    return path.name.startswith(FIELD_ID_PREFIX) and path.parent.name == MOSAICS_DIRECTORY


def get_outlines_path(device_directory: Path, map_id: str) -> Path:
    """Return the path of the JSON of the plot outlines that were sent with `map_id`."""
    return get_frames_directory(device_directory) / f"{map_id}.json"


def read_plot_outlines(device_directory: Path, map_id: str) -> list[PlotOutline]:
    """Return the plot outlines that were sent with the map `map_id`."""
    return _read_outlines_file(get_outlines_path(device_directory, map_id))


def _read_outlines_file(path: Path) -> list[PlotOutline]:
    return OUTLINES_ADAPTER.validate_json(path.read_bytes()) if path.exists() else []


def can_blend(map_file: MapFile) -> bool:
    """Return whether `map_file` is of a single capture, and has a capture time and a north-up grid in metres."""
    if not is_single_capture(map_file.summary):
        return False
    crs = map_file.grid.crs
    transform = map_file.grid.transform
    is_north_up = transform and transform.is_rectilinear and transform.a > 0 > transform.e
    return bool(
        map_file.summary.captured_at and is_north_up and crs and crs.is_projected and crs.linear_units == "metre"
    )


def copy_frame(map_file: MapFile, path: Path) -> MapFile:
    """Write an overview of `map_file` at about a field map's resolution to `path`, and return the copy."""
    target_level = max(
        math.floor(math.log2(MIN_PIXEL_SIZE_METRES / (map_file.grid.pixel_size or 1))),
        math.ceil(math.log2(max(map_file.grid.shape) / _MAX_FRAME_PIXELS)),
    )
    if target_level <= 0:  # as for most coarse copies
        with stage_outputs(path.parent) as temp_directory:
            shutil.copyfile(map_file.path, temp_directory / path.name)
        return MapFile(path, map_file.grid, map_file.summary)
    with map_file.open_dataset() as dataset:
        level = min(target_level, len(dataset.overviews(1)))
    with map_file.open_dataset(level) as dataset, stage_outputs(path.parent) as temp_directory:
        grid = map_file.grid.scale_pixel_size(2**level)
        tags = build_correction_tags(read_corrections(map_file)) | build_position_tags(read_reading_positions(map_file))
        blocks = [(Window.from_shape(grid.shape), dataset.read())]
        write_map(
            temp_directory / path.name,
            grid,
            blocks,
            lambda: map_file.summary,
            threads=1,
            tags=tags,
            paler_bound=map_file.summary.paler_bound,
        )
    return MapFile(path, grid, map_file.summary)


def repair_frames(device_directory: Path) -> None:
    """Copy each damaged frame again from its map, and delete the damaged files that cannot be restored."""
    for path in filter(is_truncated, sorted(get_frames_directory(device_directory).glob("[!.]*.tif"))):
        path.unlink()
        try:
            copy_frame(MapFile.open(device_directory / path.name), path)
        except (SpadmapError, OSError, ValidationError) as error:
            log.warning("%s was damaged, and is left out of later field maps: %s", path, error)
        else:
            log.warning("%s was damaged, and is copied again from its map", path)
    for path in sorted(get_frames_directory(device_directory).glob("[!.]*.json")):
        try:
            OUTLINES_ADAPTER.validate_json(path.read_bytes())
        except ValidationError:
            log.warning("%s was damaged; the field's table omits the plots that only this map shows", path)
            path.unlink()


class CompatibilityKey(NamedTuple):
    """What the frames of one field map have in common. Equal CRSs may differ in their WKT, and so in their hash."""

    ranking: bool
    paler_than: float | None
    model_sha256: str
    radiometry: str
    crs: CRS


class Precedence(NamedTuple):
    """Frames with a greater value are blended only where no frame with a smaller value has data."""

    is_untied: bool
    is_defective: bool


@dataclass(frozen=True, eq=False)
class CorrectedMap:
    """One map with its latest correction. A new correction or a finer copy makes a new frame."""

    map_file: MapFile
    correction: Correction | None = None

    @property
    def map_id(self) -> str:
        """The map's id."""
        return self.map_file.summary.id

    @cached_property
    def warp(self) -> FrameWarp:
        """The mapping between this copy's pixels and the ground."""
        assert self.map_file.grid.transform is not None
        return FrameWarp.from_correction(self.map_file.grid.transform, self.extent, self.correction)

    @cached_property
    def extent(self) -> tuple[float, float]:
        """The map's width and height in this copy's pixels. The copy's own size is rounded up at each halving."""
        summary = self.map_file.summary
        row_count, column_count = self.map_file.grid.shape
        reduction = 2 ** round(math.log2(summary.width / column_count))
        return min(summary.width / reduction, column_count), min(summary.height / reduction, row_count)

    @cached_property
    def track_point(self) -> TrackPoint:
        """The capture time and the centre of the map as sent, so that no correction moves it to another flight."""
        longitude, latitude = convert_pixels_to_degrees(self.map_file.grid, np.array(self.extent) / 2)[0].tolist()
        return TrackPoint(self.map_file.summary.captured_at, longitude, latitude)

    @cached_property
    def compatibility_key(self) -> CompatibilityKey:
        """What this frame must share with the others of its field map."""
        summary = self.map_file.summary
        return CompatibilityKey(
            summary.ranking, summary.paler_than, summary.model_sha256, summary.radiometry, self.map_file.grid.crs
        )

    @cached_property
    def hull(self) -> np.ndarray:
        """The (column, row) vertices of the convex hull of the pixels with data. Saturated spots inside are no edge."""
        has_data = np.isfinite(self.map_file.read()[COVER])
        rows = np.flatnonzero(has_data.any(axis=1))
        first_columns = has_data[rows].argmax(axis=1)
        last_columns = has_data.shape[1] - 1 - has_data[rows, ::-1].argmax(axis=1)
        row_ends = np.column_stack([np.r_[first_columns, last_columns], np.r_[rows, rows]]).astype(np.int32)
        hull = cv2.convexHull(row_ends).reshape(-1, 2) if len(rows) else row_ends
        return hull if len(hull) > 2 else hull[:0]

    @cached_property
    def outline(self) -> shapely.Geometry:
        """The polygon of the ground that the map covers, in its CRS."""
        hull = shapely.Polygon(self.hull + 0.5)
        if self.is_saturated and hull.area < _MIN_HULL_FRACTION * math.prod(self.extent):
            hull = shapely.box(0, 0, *self.extent)
        return self.warp.project_polygon(hull)

    @property
    def position_error(self) -> float | None:
        """The latest 90th percentile of the position error in metres, or None if the device has stated none."""
        if self.correction and self.correction.position_error is not None:
            return self.correction.position_error
        return self.map_file.summary.position_error

    @property
    def is_tied(self) -> bool | None:
        """Whether the capture matches another, by the latest statement. None if the device has made none."""
        if self.correction and self.correction.is_tied is not None:
            return self.correction.is_tied
        tied_count = self.map_file.summary.tied_frame_count
        return None if tied_count is None else tied_count > 0

    @property
    def is_untied(self) -> bool:
        """Whether the device has stated that it matches no other capture."""
        return self.is_tied is False

    @cached_property
    def precedence(self) -> Precedence:
        """The order in which this frame is preferred in a blend."""
        return Precedence(self.is_untied, is_defective=find_capture_defect(self.map_file.summary) is not None)

    @property
    def is_saturated(self) -> bool:
        """Whether so many pixels are saturated that only darker plants remain, which would bias the estimate high."""
        return (self.map_file.summary.saturation or 0) > MISSING_UNFIT_FRACTION

    def read_planes(self) -> np.ndarray:
        """Return the corrected planes, with flags as `encode_flags` gives them."""
        summary = self.map_file.summary
        planes = encode_flags(self.map_file.read(), summary.paler_bound)
        _, row_count, column_count = planes.shape
        columns, rows = np.meshgrid(np.arange(column_count) + 0.5, np.arange(row_count) + 0.5)
        planes[ESTIMATE] += self.interpolate_offsets(columns, rows)
        if summary.paler_than is not None and not summary.ranking:
            np.maximum(planes[ESTIMATE], 0, out=planes[ESTIMATE])
        return planes

    def interpolate_offsets(self, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the correction's offset to the estimate at the pixel coordinates `columns` and `rows`."""
        if not self.correction:
            return np.zeros(columns.shape, np.float32)
        x, y = (
            (NODES_PER_AXIS - 1) * pixels.astype(np.float32) / length
            for pixels, length in zip((columns, rows), self.extent, strict=True)
        )
        nodes = np.array(self.correction.offsets, np.float32).reshape(NODES_PER_AXIS, NODES_PER_AXIS)
        return cv2.remap(nodes, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def read_plot_outlines(self) -> list[PlotOutline]:
        """Return the plot outlines that were sent with the map."""
        return _read_outlines_file(self.map_file.path.with_suffix(".json"))
