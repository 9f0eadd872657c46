"""Thread-safe access to one GeoTIFF's band labels and raw values."""

import math
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp, Interleaving, MaskFlags
from rasterio.io import DatasetReader

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.io.raster.band_labels import read_band_labels
from edge_runtime.io.raster.datasets import convert_read_errors, open_raster
from edge_runtime.io.raster.raw_tiles import RawTileReader
from edge_runtime.io.raster.tiff_pages import build_multipage_vrt
from edge_runtime.io.raster.tile_cache import TileCache
from edge_runtime.io.raster.tile_spool import BandNumbers, TileSpool, can_spool

MAX_BLOCK_BYTES = 10**9
IGNORED_BAND_LABELS = {"skip", "-", "pan", "panchro", "panchromatic", "thermal", "lwir"}
_MAX_NARROW_STRIP_WIDTH = 1024  # pixels; a file with wider strips is read in wide windows
_MAX_JOINT_BAND_COUNT = 12  # of an interleaved file whose bands are all spooled when one is read
_ALPHA_PROBE_SIZE = 64  # pixels a side


@dataclass(frozen=True)
class Layer:
    """One band of one file. `band_number` counts from 1, and `band` is None if the layer is unlabelled or alpha."""

    file: RasterFile
    band_number: int
    band: Band | None
    is_alpha: bool = False


class RasterFile:
    """The GeoTIFF at `path`, with a pool of dataset handles, since threads cannot share a GDAL handle."""

    _compressed_band_count = 0
    _spool: TileSpool | None = None

    def __init__(self, path: Path) -> None:
        self.path = path
        self._idle_datasets: queue.SimpleQueue[DatasetReader] = queue.SimpleQueue()
        with convert_read_errors(path):
            first_page = _open_dataset(path, "GTiff")
            self._multipage_vrt = build_multipage_vrt(path, first_page)
            if not self._multipage_vrt:
                self._idle_datasets.put(first_page)
        with self.acquire_dataset() as dataset:
            if not dataset.count or "complex" in dataset.dtypes[0]:
                raise InputError(f"{path}: the file holds no real-valued bands")
            with prefix_errors(path):
                self.grid = Grid.from_georeference(dataset.shape, dataset.crs, dataset.transform)
            self._interleaved_band_count = dataset.count if dataset.interleaving == Interleaving.pixel else 1
            self.dtype = np.dtype(dataset.dtypes[0])
            block_shape = dataset.block_shapes[0]
            if math.prod(block_shape) * self._interleaved_band_count * self.dtype.itemsize > MAX_BLOCK_BYTES:
                raise InputError(f"{path}: its strips or tiles are over the limit of 1 GB each; export it tiled")
            self.tags = dataset.tags()
            self.nodata = dataset.nodata
            self.scales = dataset.scales
            self.offsets = dataset.offsets
            _, block_width = block_shape
            self.is_striped = block_width == dataset.width > _MAX_NARROW_STRIP_WIDTH
            has_raw_tiles = not (dataset.compression or self._multipage_vrt) and block_width < dataset.width
            self._tile_cache = None if has_raw_tiles else TileCache(dataset.shape, block_shape, self.dtype)
            # GDAL converts YCbCr and CMYK to RGB, and then states the source's colour space.
            is_plain = has_raw_tiles and "SOURCE_COLOR_SPACE" not in dataset.tags(ns="IMAGE_STRUCTURE")
            self._raw_tile_reader = RawTileReader(path) if is_plain and self._interleaved_band_count > 1 else None
            self._compressed_band_count = dataset.count if dataset.compression else 0
            self.has_mask = dataset.mask_flag_enums[0] == [MaskFlags.per_dataset]
            self._labels = [
                (None, True) if _is_alpha(dataset, number, band) else (band, False)
                for number, band in enumerate(read_band_labels(path, dataset), 1)
            ]

    @property
    def layers(self) -> list[Layer]:
        """The file's layers, in order.

        They are not cached: the reference cycle would keep the file open until a garbage collection, and exhaust the
        file descriptors.
        """
        return [Layer(self, number, band, is_alpha) for number, (band, is_alpha) in enumerate(self._labels, 1)]

    @contextmanager
    def acquire_dataset(self) -> Iterator[DatasetReader]:
        """Yield a dataset handle for the calling thread's exclusive use, and return it to the pool afterwards."""
        with convert_read_errors(self.path):
            try:
                dataset = self._idle_datasets.get_nowait()
            except queue.Empty:
                dataset = _open_dataset(self._multipage_vrt or self.path, "VRT" if self._multipage_vrt else "GTiff")
            yield dataset
            self._idle_datasets.put(dataset)

    def read_window(self, window: Window, band_numbers: Sequence[int]) -> np.ndarray:
        """Return a new float32 array (band, row, column) of `window`. `band_numbers` count from 1."""
        if self._tile_cache is not None:
            return self._tile_cache.read_window(self._decode_window, window, tuple(band_numbers), self._spool)
        values = None
        if self._raw_tile_reader:
            with self.acquire_dataset() as dataset, suppress(OSError):  # GDAL then reports the fault
                values = self._raw_tile_reader.read_window(dataset, window, band_numbers)
        if values is None:
            values = self._decode_window(window, tuple(band_numbers)).astype(np.float32, copy=False)
        return values

    def _decode_window(self, window: Window, band_numbers: BandNumbers) -> np.ndarray:
        with self.acquire_dataset() as dataset:
            return dataset.read(band_numbers, window=window.ranges)

    def is_ignored_band(self, band_number: int) -> bool:
        """Return whether the description of band `band_number` is in `IGNORED_BAND_LABELS`."""
        with self.acquire_dataset() as dataset:
            return (dataset.descriptions[band_number - 1] or "").strip().lower() in IGNORED_BAND_LABELS

    def has_alpha_values(self, band_number: int) -> bool:
        """Return whether a decimated read of band `band_number` has at most one positive valid value."""
        with self.acquire_dataset() as dataset:
            probe_shape = min(dataset.height, _ALPHA_PROBE_SIZE), min(dataset.width, _ALPHA_PROBE_SIZE)
            values = np.unique(dataset.read(band_number, out_shape=probe_shape))
        return len(values[(values > 0) & (values != self.nodata)]) <= 1


def enable_spools(files: Sequence[RasterFile]) -> None:
    """Make the compressed `files` keep their decoded tiles in temporary files, if there is room for all of them."""
    sizes = {
        file: math.prod(file.grid.shape) * file._compressed_band_count * file.dtype.itemsize
        for file in files
        if file._compressed_band_count
    }
    if not sizes or not can_spool(list(sizes.values())):
        return
    for file, size in sizes.items():
        band_count = file._interleaved_band_count
        joint_band_numbers = range(1, band_count + 1) if 1 < band_count <= _MAX_JOINT_BAND_COUNT else ()
        file._spool = TileSpool(size, file.dtype, tuple(joint_band_numbers))


def _open_dataset(source: Path | str, driver: str) -> DatasetReader:
    """Open `source` with direct I/O, which reads only the requested pixels of an uncompressed file."""
    with rasterio.Env(GTIFF_DIRECT_IO=True):
        return open_raster(source, driver=driver)


def _is_alpha(dataset: DatasetReader, number: int, band: Band | None) -> bool:
    """A label overrides the alpha flag, which GDAL sets by default on band 4 of a four-band uint8 file."""
    description = (dataset.descriptions[number - 1] or "").strip().lower()
    is_flagged = dataset.colorinterp[number - 1] == ColorInterp.alpha
    return description == "alpha" or (is_flagged and band is None)
