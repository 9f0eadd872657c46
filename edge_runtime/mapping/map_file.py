"""Reads and writes a map: a GeoTIFF with its summary in a tag, and a PNG preview beside it."""

import math
import re
import shutil
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import rasterio
from pydantic import ValidationError
from rasterio.io import DatasetReader, DatasetWriter

from edge_runtime.core.allocator import GDAL_CACHE_BYTES
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput, XarrayLike
from edge_runtime.core.keywords import KeywordTranslator
from edge_runtime.core.optional import Dataset, import_optional
from edge_runtime.core.position_accuracy import UncertainRegion
from edge_runtime.core.scene import Grid
from edge_runtime.core.strict_model import format_validation_error
from edge_runtime.core.windows import Shape, Window, make_tiles
from edge_runtime.features.leaves import Leaves
from edge_runtime.io.outputs import (
    check_output_paths,
    check_suffix,
    get_ground_image_path,
    get_preview_path,
    stage_outputs,
)
from edge_runtime.io.raster.cog import write_cog
from edge_runtime.io.raster.datasets import convert_read_errors, open_raster
from edge_runtime.io.raster.overviews import AveragingCodec
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.io.raster.xarray_grids import build_coordinates, build_variable_encoding, read_grid, read_time
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.planes import (
    COVER,
    ESTIMATE,
    FLAGS,
    PLANE_COUNT,
    decode_flags,
    encode_flags,
    get_plane_labels,
)
from edge_runtime.mapping.preview import (
    SHADOW_COLOUR,
    apply_colormap,
    compute_preview_shape,
    decorate_preview,
    has_cloud_shadow,
)
from edge_runtime.mapping.summary import Summary
from edge_runtime.mapping.uncertain_regions import project_outlines, read_uncertain_regions
from edge_runtime.render.inline_images import INLINE_IMAGE_SIZE, encode_inline_image
from edge_runtime.render.png import encode_bgr_png, encode_palette_png
from edge_runtime.render.qgis_style import get_style_path
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import SUMMARY_TAG

if TYPE_CHECKING:
    import shapely

PREVIEW_SIZE = 1280  # pixels along the longer side
_COMPACT_PREVIEW_SIZES = (120, 180, 270, 400)
_MAX_OVERVIEW_ENLARGEMENT = 1.2  # as in GDAL
_TAG_PREFIX = "SPADMAP_"
_GRID_ATTRIBUTE = "grid"
_TILE_SHAPE = (512, 512)
_MAX_NAME_LENGTH = 50  # characters, of up to 4 bytes each
PLANE_NAMES = ("estimate", "uncertainty", "flags", "cover")

type MapInput = MapFile | PathInput | XarrayLike


@dataclass(frozen=True, repr=False)
class MapFile:
    """A map on disk: a GeoTIFF of estimate, uncertainty, flags and cover. Use `MapFile.open` to open one.

    Attributes
    ----------
    path : Path
        The GeoTIFF. For a map that was made without `out`, it is a temporary file, which is deleted with the map.
    grid : Grid
        Its shape and georeference.
    summary : Summary
        Its statistics and verdict.

    Examples
    --------
    >>> (result,) = spadmap.map_images("orchard.tif", model="field.onnx")
    >>> result.summary.unit, str(result.grid.crs)
    ('SPAD', 'EPSG:32645')
    """

    path: Path
    grid: Grid
    summary: Summary

    @classmethod
    def open(cls, path: PathInput) -> MapFile:
        """Open a map, and read its grid and summary.

        Parameters
        ----------
        path : path
            A map's GeoTIFF.

        Returns
        -------
        MapFile
            The map. No pixels are read yet.

        Raises
        ------
        InputError
            If `path` does not exist, is not a map, or has an invalid summary.

        Examples
        --------
        >>> spadmap.MapFile.open("map.tif").summary.unit
        'SPAD'
        """
        path = Path(path)
        if not path.is_file():
            raise InputError(f"{path}: no such file")
        file = RasterFile(path)
        if SUMMARY_TAG not in file.tags or len(file.layers) != PLANE_COUNT:
            raise InputError(f"{path}: not a map; spadmap map makes one")
        try:
            return cls(path, file.grid, Summary.model_validate_json(file.tags[SUMMARY_TAG]))
        except ValidationError as error:
            raise InputError(
                f"{path}: not a map that this release can read ({format_validation_error(error)})"
            ) from None

    @contextmanager
    def open_dataset(self, overview_level: int = 0) -> Iterator[DatasetReader]:
        """Open the rasterio dataset, with its resolution halved `overview_level` times."""
        overview = {"overview_level": overview_level - 1} if overview_level else {}
        with (
            convert_read_errors(self.path),
            rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES),
            open_raster(self.path, driver="GTiff", **overview) as dataset,
        ):
            yield dataset

    def require_valid_verdict(self) -> None:
        """Raise InputError, with the first note as its reason, if the verdict is `unfit` or `empty`."""
        if self.summary.verdict in ("unfit", "empty"):
            raise InputError(f"{self.path} is {self.summary.verdict}: {next(iter(self.summary.notes), '')}")

    def read(self) -> np.ndarray:
        """Read the whole map.

        Returns
        -------
        ndarray of shape (4, row, column)
            The estimate, uncertainty, flags and cover, as float32.

        Examples
        --------
        >>> estimate, uncertainty, flags, cover = spadmap.MapFile.open("map.tif").read()
        >>> bool(20 < np.nanmean(estimate) < 60)
        True
        """
        with self.open_dataset() as dataset:
            return np.asarray(dataset.read())

    @property
    def notes(self) -> list[str]:
        """The notes of `summary`, with the Python API's keywords in place of command-line flags."""
        return list(map(KeywordTranslator(InputOptions, MapOptions).translate_message, self.summary.notes))

    def to_xarray(self) -> Dataset:
        """Read the map as an ``xarray.Dataset`` of (y, x), in the conventions of rioxarray.

        Its variables are `estimate`, `uncertainty`, `flags` and `cover`. Its attributes keep the summary, so that every
        function that takes a map takes it too, unless it was cropped or resampled.

        Examples
        --------
        >>> dataset = spadmap.MapFile.open("map.tif").to_xarray()
        >>> list(dataset), dataset.estimate.units
        (['estimate', 'uncertainty', 'flags', 'cover'], 'SPAD')
        """
        xarray = import_optional("xarray")
        summary = self.summary
        with self.open_dataset() as file:
            tags = {name: text for name, text in file.tags().items() if name.startswith(_TAG_PREFIX)}
        labels = zip(PLANE_NAMES, self.read(), *get_plane_labels(summary.target, summary.unit), strict=True)
        variables = {
            name: xarray.Variable(("y", "x"), plane, {"long_name": label, "units": unit}, build_variable_encoding())
            for name, plane, label, unit in labels
        }
        attributes = {
            "source": summary.source,
            "verdict": summary.verdict,
            _GRID_ATTRIBUTE: _format_grid(self.grid),
            **tags,
            SUMMARY_TAG: summary.model_dump_json(),
        }
        dataset: Dataset = xarray.Dataset(variables, build_coordinates(self.grid, summary.captured_at), attributes)
        return dataset

    def save(self, out: PathInput, *, overwrite: bool = False) -> MapFile:
        """Copy the map, with the previews and the QGIS style beside it, and return the copy.

        Parameters
        ----------
        out : path
            The ``.tif`` or ``.tiff`` file.
        overwrite : bool
            Whether to replace existing files.

        Examples
        --------
        >>> (result,) = spadmap.map_images("orchard.tif", model="field.onnx")
        >>> result.save("june.tif").path.name
        'june.tif'
        """
        path = Path(out)
        copies = {path: self.path} | {
            get_path(path): get_path(self.path)
            for get_path in (get_preview_path, get_ground_image_path, get_style_path)
            if get_path(self.path).exists()
        }
        with KeywordTranslator(out="out=", overwrite="overwrite=True").translate_errors(path):
            check_suffix(path, ".tif", ".tiff")
            check_output_paths(copies, overwrite=overwrite, inputs=[self.path])
        with stage_outputs(path.parent) as temp_directory:
            for destination, source in copies.items():
                shutil.copyfile(source, temp_directory / destination.name)
        return MapFile(path, self.grid, self.summary)

    def __reduce__(self) -> tuple[Callable[..., MapFile], tuple[Any, ...]]:
        if not isinstance(self.path, TemporaryPath):
            return MapFile, (self.path, self.grid, self.summary)
        # The pickle outlives the temporary files, so it holds their contents.
        contents = {path.name: path.read_bytes() for path in self.path.parent.iterdir()}
        return _restore_temporary_map, (self.path.name, contents, self.grid, self.summary)

    def __repr__(self) -> str:
        summary = self.summary
        rows, columns = self.grid.shape
        mean = "no plants" if summary.mean is None else f"mean {summary.format_estimate(summary.mean)}"
        return format_repr(self, self.path.name, f"{columns} x {rows} px", summary.label, mean, summary.verdict)

    def _repr_html_(self) -> str:
        summary = self.summary
        lines = summary.model_copy(update={"notes": ()}).format_text().splitlines()
        properties = {name: value for name, _, value in (line.partition(": ") for line in lines)}
        captured_at = summary.captured_at and f"{summary.captured_at:%Y-%m-%d %H:%M} UTC"
        jpeg = encode_inline_image(self.decorate_image(self.render_image(INLINE_IMAGE_SIZE), has_notes=False))
        return render_card(
            f"Map of {summary.source}", properties | {"captured": captured_at}, jpeg=jpeg, notes=self.notes
        )

    def read_region_outlines(self) -> tuple[tuple[UncertainRegion, ...], list[shapely.Geometry]]:
        """Return the uncertain regions, and the outline of each in the map's pixels."""
        regions = read_uncertain_regions(self) if self.grid.compute_corners() else ()
        # The outlines refer to the stored georeference, which differs from `grid` after co-registration.
        return regions, project_outlines(regions, RasterFile(self.path).grid) if regions else []

    def decorate_image(self, image: np.ndarray, leaves: Leaves | None = None, *, has_notes: bool = True) -> np.ndarray:
        """Return `image`, from `render_image`, with the uncertain regions, the scale bar and the legend."""
        summary = self.summary if has_notes else self.summary.model_copy(update={"notes": ()})
        _, region_outlines = self.read_region_outlines()
        return decorate_preview(image, self.grid, summary, leaves, region_outlines)

    def render_preview(self, max_size: int = PREVIEW_SIZE, leaves: Leaves | None = None) -> bytes:
        """Return a PNG of the map, at most `max_size` pixels a side, with its legend and the numbers of `leaves`."""
        return encode_bgr_png(self.decorate_image(self.render_image(max_size), leaves))

    def render_image(self, max_size: int = PREVIEW_SIZE) -> np.ndarray:
        """Return the map as a BGR image of at most `max_size` pixels a side, without a legend."""
        with self.open_dataset() as dataset:
            shape = compute_preview_shape(self.grid.shape, max_size)
            estimates, flags = _read_nearest(dataset, [ESTIMATE, FLAGS], shape)
            image = apply_colormap(estimates, flags, self.summary)
            if has_cloud_shadow(self.summary):
                (cover,) = _read_nearest(dataset, [COVER], shape)
                image[np.isnan(cover)] = SHADOW_COLOUR
        return image

    def render_compact_preview(self, max_bytes: int) -> bytes:
        """Return the largest PNG of at most `max_bytes`, or the smallest if none fits.

        Its legend has the verdict but not the notes, which would take more bytes than the map.
        """

        @cache
        def render_png(size: int) -> bytes:
            return encode_palette_png(self.decorate_image(self.render_image(size), has_notes=False))

        fitting_count = bisect_right(_COMPACT_PREVIEW_SIZES, max_bytes, key=lambda size: len(render_png(size)))
        return render_png(_COMPACT_PREVIEW_SIZES[max(fitting_count - 1, 0)])


def _read_nearest(dataset: DatasetReader, plane_indices: Sequence[int], shape: Shape) -> list[np.ndarray]:
    """Return planes resampled to `shape` from the best overview. GDAL resamples ten times as slowly as OpenCV."""
    max_factor = _MAX_OVERVIEW_ENLARGEMENT * max(dataset.shape) / max(shape)
    factor = 2 ** min(int(math.log2(max(max_factor, 1))), len(dataset.overviews(1)))
    overview_shape = tuple(math.ceil(length / factor) for length in dataset.shape)
    planes = (dataset.read(index + 1, out_shape=overview_shape) for index in plane_indices)
    return [cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) for plane in planes]


def _restore_temporary_map(name: str, contents: Mapping[str, bytes], grid: Grid, summary: Summary) -> MapFile:
    """Return a map in a new temporary directory, which has a file for each of `contents`."""
    path = TemporaryPath.create(name)
    for file_name, data in contents.items():
        path.with_name(file_name).write_bytes(data)
    return MapFile(path, grid, summary)


def to_map_file(map_or_path: MapInput) -> MapFile:
    """Return a map that was given as a MapFile, as its path, or as the result of `MapFile.to_xarray`."""
    if isinstance(map_or_path, MapFile):
        return map_or_path
    if isinstance(map_or_path, str | PathLike):
        return MapFile.open(map_or_path)
    if is_xarray_map(map_or_path):
        return _write_xarray_map(map_or_path)
    remedy = "; map_images returns a list, so unpack it" if isinstance(map_or_path, list) else ""
    raise InputError(
        f"expected a MapFile, its path or its to_xarray() with all four variables, got {type(map_or_path).__name__}"
        f"{remedy}"
    )


def is_xarray_map(data: Any) -> bool:
    """Return whether `data` has the variables and attributes of a result of `MapFile.to_xarray`."""
    has_planes = set(PLANE_NAMES) <= set(getattr(data, "data_vars", ()))
    return has_planes and {SUMMARY_TAG, _GRID_ATTRIBUTE} <= data.attrs.keys()


def _format_grid(grid: Grid) -> str:
    return f"{grid.shape} {tuple(grid.transform or ())}"


def _write_xarray_map(dataset: Any) -> MapFile:
    """Write `dataset` to a temporary file. Its grid must be unchanged, since the map's tags are in its pixels."""
    grid = read_grid(dataset[PLANE_NAMES[ESTIMATE]])
    if _format_grid(grid) != dataset.attrs[_GRID_ATTRIBUTE]:
        raise InputError(
            "the map was cropped or resampled, so its summary does not describe it; "
            "crop the scene before mapping it, or give a boundary"
        )
    summary = Summary.model_validate_json(dataset.attrs[SUMMARY_TAG])
    if read_time(dataset) != summary.captured_at:
        raise InputError(
            "the map's attributes may be of another time, as after xarray.concat; "
            "give each map separately, with its coordinate time"
        )
    planes = np.array([dataset[name].transpose("y", "x") for name in PLANE_NAMES], np.float32)
    blocks = (
        (window, np.ascontiguousarray(planes[:, *window.slices])) for window in make_tiles(grid.shape, _TILE_SHAPE)
    )
    tags = {name: text for name, text in dataset.attrs.items() if name.startswith(_TAG_PREFIX) and name != SUMMARY_TAG}
    path = TemporaryPath.create(build_temporary_map_name(summary.source))
    return write_map(path, grid, blocks, lambda: summary, tags=tags, paler_bound=summary.paler_bound)


def build_temporary_map_name(source: str) -> str:
    """Return the file name of a map that is made without an output path. Tables and messages show it."""
    return f"{re.sub(r'[^\w-]+', '-', source)[:_MAX_NAME_LENGTH]}-map.tif"


def write_map(
    path: Path,
    grid: Grid,
    blocks: Iterable[tuple[Window, np.ndarray]],
    build_summary: Callable[[], Summary],
    threads: int | None = None,
    tags: Mapping[str, str] | None = None,
    strip_width: int | None = None,
    *,
    paler_bound: float = -math.inf,
) -> MapFile:
    """Write the (window, planes) `blocks` to `path` as a cloud-optimised GeoTIFF.

    `build_summary` is called, and `tags` is read, after the last block. `paler_bound` must equal the summary's: it is a
    separate parameter because the overviews are averaged before the summary exists.
    """
    build_summary = cache(build_summary)

    def write_metadata(dataset: DatasetWriter) -> None:
        dataset.descriptions, dataset.units = get_plane_labels(build_summary().target, build_summary().unit)
        dataset.update_tags(**{SUMMARY_TAG: build_summary().model_dump_json()}, **(tags or {}))

    codec = AveragingCodec(
        partial(encode_flags, paler_bound=paler_bound), partial(decode_flags, paler_bound=paler_bound)
    )
    write_cog(path, grid, PLANE_COUNT, blocks, write_metadata, threads, strip_width, codec)
    return MapFile(path, grid, build_summary())
