"""Reads a cube's stored values from ENVI or TIFF, and pairs headers with their data files."""

import math
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.scene import Grid
from edge_runtime.core.segments import Runs
from edge_runtime.core.windows import Shape, Window
from edge_runtime.io.raster.datasets import open_raster
from edge_runtime.io.raster.envi_header import EnviHeader, read_header
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.sensors.cameras.tags import TIFF_SUFFIXES

DATA_SUFFIXES = ("", ".raw", ".dat", ".img", ".bin", ".bil", ".bip", ".bsq", ".hyspex", ".spe", ".cue")
_MAPPED_BYTES = 16_000_000  # read through one memory map
_TRANSPOSED_BYTES = 4_000_000  # of a BIP file at a time, to stay in the CPU cache
_MIN_TRANSPOSED_BAND_FRACTION = 0.1  # fewer bands of a BIP file are gathered one by one
_OPENCV_TYPES = {1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.float64}  # by size in bytes


class StoredRuns(NamedTuple):
    """Run ``k`` of band ``i`` has consecutive values from ``values[band_offsets[i] + starts[k]]`` on."""

    values: np.ndarray
    band_offsets: np.ndarray
    starts: np.ndarray


class StoredLines(NamedTuple):
    """Lines of some bands in their stored type, in a form that a kernel can read whatever the file's interleave.

    Sample ``x`` of line ``y`` of band ``i`` is ``values[band_offsets[i] + y * line_step + x * sample_step]``.
    """

    values: np.ndarray
    band_offsets: np.ndarray
    line_step: int
    sample_step: int

    @classmethod
    def from_planes(cls, planes: np.ndarray) -> StoredLines:
        """Return the lines of (band, line, sample) `planes`."""
        band_count, line_count, sample_count = planes.shape
        band_offsets = np.arange(band_count) * line_count * sample_count
        return cls(_flatten_read_only(planes), band_offsets, line_step=sample_count, sample_step=1)

    def select_lines(self, top: int, bands: slice) -> StoredLines:
        """Return the lines of `bands` from the line `top` on."""
        return self._replace(band_offsets=self.band_offsets[bands] + top * self.line_step)

    def locate_runs(self, runs: Runs) -> StoredRuns:
        """Return the values of `runs`. They are copied only if the bands are interleaved by pixel."""
        starts = runs.rows * self.line_step + runs.columns * self.sample_step
        if self.sample_step == 1 or not len(starts):
            return StoredRuns(self.values, self.band_offsets, starts)
        pixel_count = runs.lengths.sum()
        if len(self.band_offsets) < _MIN_TRANSPOSED_BAND_FRACTION * self.sample_step:
            plane_indices = np.arange(len(self.band_offsets))
            planes = np.empty((len(plane_indices), pixel_count), self.values.dtype)
            _gather_samples(self.values, self.band_offsets, self.sample_step, starts, runs.lengths, planes)
        else:
            plane_indices = self.band_offsets % self.sample_step
            first_pixels = (self.band_offsets[0] + starts) // self.sample_step
            planes = _transpose_runs(self.values.reshape(-1, self.sample_step), first_pixels, runs)
        return StoredRuns(_flatten_read_only(planes), plane_indices * pixel_count, runs.packed_starts)

    def copy_planes(self, shape: Shape) -> np.ndarray:
        """Return float32 (band, line, sample), for the `shape` (line count, sample count)."""
        size = self.values.itemsize
        strides = self.line_step * size, self.sample_step * size
        planes = np.empty((len(self.band_offsets), *shape), np.float32)
        for plane, offset in zip(planes, self.band_offsets.tolist(), strict=True):
            plane[:] = np.ndarray(shape, self.values.dtype, self.values, offset * size, strides)
        return planes


def _flatten_read_only(array: np.ndarray) -> np.ndarray:
    """Return `array` as read-only values, like those of a memory map, so that a kernel is compiled only once."""
    values = array.ravel()
    values.flags.writeable = False
    return values


def _transpose_runs(pixels: np.ndarray, first_pixels: np.ndarray, runs: Runs) -> np.ndarray:
    """Return (band, pixel) of the `runs` of the (pixel, band) `pixels`, which start at the indices `first_pixels`."""
    offsets = first_pixels - runs.packed_starts
    pixel_count = runs.lengths.sum()
    if offsets[0] == offsets[-1]:  # the runs have no gaps between them
        selected = pixels[offsets[0] :][:pixel_count]
    else:
        selected = pixels.take(offsets.repeat(runs.lengths) + np.arange(pixel_count), axis=0)
    # OpenCV transposes with vector instructions. It only moves the values, so any type of their size will do.
    return cv2.transpose(selected.view(_OPENCV_TYPES[pixels.itemsize])).view(pixels.dtype)


@compile_kernel
def _gather_samples(
    values: np.ndarray, band_offsets: np.ndarray, step: int, starts: np.ndarray, lengths: np.ndarray, planes: np.ndarray
) -> None:
    """Fill the (band, pixel) `planes` with runs of `lengths` values, `step` apart, from `starts` in each band."""
    pixel_index = np.uint64(0)
    for run, length in enumerate(lengths):
        for index in range(starts[run], starts[run] + length * step, step):
            for plane, offset in enumerate(band_offsets):
                planes[plane, pixel_index] = values[np.uint64(offset + index)]
            pixel_index += np.uint64(1)


class CubeFile(ABC):
    """A cube on disk. `files` has all of its paths, and `bands` is None if it states no wavelengths."""

    path: Path
    files: tuple[Path, ...]
    header: EnviHeader
    band_count: int
    bands: tuple[Band, ...] | None
    grid: Grid
    dtype: np.dtype

    @abstractmethod
    def iter_stored_lines(self, window: Window, bands: Sequence[int]) -> Iterator[tuple[Window, StoredLines]]:
        """Yield the parts of `window` from top to bottom, each with its stored values of `bands`."""

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the stored values of `bands` in `window`, as float32 (band, line, sample)."""
        values = np.empty((len(bands), *window.shape), np.float32)
        for part, stored in self.iter_stored_lines(window, bands):
            values[:, *part.to_relative(window).slices] = stored.copy_planes(part.shape)
        return values


class EnviCube(CubeFile):
    """An ENVI header with its raw data file, in BSQ, BIL or BIP order."""

    def __init__(self, header_path: Path) -> None:
        self.path = header_path
        with prefix_errors(header_path):
            self.header = header = read_header(header_path)
            self.band_count, lines, samples = header.shape
            self.bands = header.bands
            self.dtype = header.dtype
            self._interleave = header.interleave
            self._offset = header.parse_integer("header offset", 0)
            self._data_path = _find_data_file(header_path)
            expected_size = self._offset + math.prod(header.shape) * self.dtype.itemsize
            actual_size = self._data_path.stat().st_size
            if actual_size != expected_size:
                cause = (
                    "is cut short; copy it again" if actual_size < expected_size else "does not belong to this header"
                )
                raise InputError(
                    f"it describes {expected_size:,} bytes, but {self._data_path.name} has {actual_size:,} "
                    f"and so {cause}"
                )
            self.grid = self._read_georeferenced_grid() if "map info" in header.entries else Grid((lines, samples))
        self.files = (header_path, self._data_path)

    def _read_georeferenced_grid(self) -> Grid:
        with open_raster(self._data_path, driver="ENVI") as dataset:
            return Grid.from_georeference(dataset.shape, dataset.crs, dataset.transform)

    def iter_stored_lines(self, window: Window, bands: Sequence[int]) -> Iterator[tuple[Window, StoredLines]]:
        """Yield the parts of `window` with their values, which are views of a memory map."""
        lines, samples = self.grid.shape
        band_step, line_step, sample_step = {
            "bsq": (lines * samples, samples, 1),
            "bil": (samples, self.band_count * samples, 1),
            "bip": (1, self.band_count * samples, self.band_count),
        }[self._interleave]
        band_offsets = np.array(bands, np.int64) * band_step + window.left * sample_step
        # Each part has a new memory map, so that pages already read do not stay in the resident set.
        byte_count = _MAPPED_BYTES if sample_step == 1 else _TRANSPOSED_BYTES
        part_height = max(1, byte_count // (self.band_count * samples * self.dtype.itemsize))
        for part in window.split_tiles((part_height, samples)):
            # A part of a BSQ file would keep a huge page of every band in the resident set.
            memory_map = _map_file(self._data_path, use_huge_pages=self._interleave != "bsq")
            values = np.frombuffer(memory_map, self.dtype, offset=self._offset)
            stored = StoredLines(values, band_offsets + part.top * line_step, line_step, sample_step)
            if not (values.dtype.isnative and values.flags.aligned):
                stored = StoredLines.from_planes(stored.copy_planes(part.shape))
            yield part, stored


def _map_file(path: Path, *, use_huge_pages: bool) -> mmap.mmap:
    """Return a read-only memory map of `path`. Huge pages, which only Linux has for files, are mapped faster."""
    with path.open("rb", buffering=0) as file:
        memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux" and use_huge_pages:
        with suppress(OSError):  # the kernel has no transparent huge pages
            memory_map.madvise(mmap.MADV_HUGEPAGE)
    return memory_map


class TiffCube(CubeFile):
    """A cube in a multi-band TIFF. Its `header` is empty."""

    def __init__(self, path: Path) -> None:
        self._file = file = RasterFile(path)
        self.path = path
        self.files = (path,)
        self.header = EnviHeader({})
        self.band_count = len(file.layers)
        self.grid = Grid(file.grid.shape)
        self.dtype = file.dtype
        bands = tuple(layer.band for layer in file.layers if layer.band)
        self.bands = bands if len(bands) == self.band_count else None

    def iter_stored_lines(self, window: Window, bands: Sequence[int]) -> Iterator[tuple[Window, StoredLines]]:
        """Yield all of `window` as one part, with its values."""
        yield window, StoredLines.from_planes(self._file.read_window(window, [band + 1 for band in bands]))


def _find_sibling_file(path: Path, names: Sequence[str]) -> Path | None:
    """Return the first of `names` that is a file in the directory of `path`, ignoring letter case."""
    entries = {entry.name.lower(): entry for entry in path.absolute().parent.iterdir()}
    candidates = (path.with_name(entries[name.lower()].name) for name in names if name.lower() in entries)
    return next((entry for entry in candidates if entry.is_file()), None)


def _find_data_file(header_path: Path) -> Path:
    if data_path := _find_sibling_file(header_path, [header_path.stem + suffix for suffix in DATA_SUFFIXES]):
        return data_path
    raise InputError(
        f"its data file is missing; expected {header_path.stem} or {header_path.stem}.raw, "
        ".dat, .img or the like beside it"
    )


def find_header_path(path: Path) -> Path | None:
    """Return the ENVI header of `path`, which is `path` itself for a `.hdr` file, or None."""
    if path.suffix.lower() == ".hdr":
        return path
    stem_names = [f"{path.stem}.hdr"] if path.suffix.lower() in DATA_SUFFIXES else []
    return None if path.suffix.lower() in TIFF_SUFFIXES else _find_sibling_file(path, [f"{path.name}.hdr", *stem_names])


def find_tiff_for_header(header_path: Path) -> Path | None:
    """Return the TIFF that `header_path` describes, or None if it has an ENVI data file or no TIFF."""
    if header_path.suffix.lower() != ".hdr":
        return None
    data_path = _find_sibling_file(
        header_path, [header_path.stem + suffix for suffix in (*DATA_SUFFIXES, *TIFF_SUFFIXES)]
    )
    return data_path if data_path and data_path.suffix.lower() in TIFF_SUFFIXES else None


def open_cube_file(path: Path) -> CubeFile:
    """Open `path` as an ENVI cube if it has a header, and otherwise as a TIFF."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    header_path = find_header_path(path)
    return EnviCube(header_path) if header_path else TiffCube(path)
