"""A cache that decodes each tile of a file once, although windows overlap and are read by different threads."""

import math
import threading
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from operator import attrgetter

import numpy as np
from cachetools import FIFOCache, LRUCache, cached

from edge_runtime.core.scene import SAMPLE_PATCH_SIZE
from edge_runtime.core.windows import Shape, Window
from edge_runtime.io.raster.tile_spool import BandNumbers, Decoder, TileSpool

type _ChunkReader = Callable[[Window, BandNumbers], Iterable[np.ndarray]]

_MIN_CHUNK_PIXELS = 256 * 256
_MAX_CHUNK_BYTES = 8_000_000  # larger chunks bypass the cache
_OVERLAP_ROW_COUNT = 128
_CHUNK_CACHE_BYTES = 32_000_000
_OVERLAP_CACHE_BYTES = 12_000_000
_PATCH_CACHE_BYTES = 12_000_000


def _get_cache_cost(chunk: np.ndarray) -> int:
    """Count the bytes of a small chunk twice: small chunks fit a window more closely, so fewer bytes are needed."""
    return chunk.nbytes * (2 if chunk[0].size <= _MIN_CHUNK_PIXELS else 1)


# Shared by all files, so that the memory use does not depend on the file count.
_chunk_cache: LRUCache[Hashable, np.ndarray] = LRUCache(_CHUNK_CACHE_BYTES, _get_cache_cost)
_overlap_cache: FIFOCache[Hashable, np.ndarray] = FIFOCache(_OVERLAP_CACHE_BYTES, attrgetter("nbytes"))
_patch_cache: FIFOCache[Hashable, np.ndarray] = FIFOCache(_PATCH_CACHE_BYTES, attrgetter("nbytes"))
_cache_lock = threading.Condition()


class TileCache:
    """Caches the decoded chunks of one file of `shape`. A chunk is one tile, or several small tiles.

    Adjacent windows in a row share whole chunks. A full row of chunks is too large to cache, so a window that ends on
    a chunk boundary saves its last rows for the window below, whose margin overlaps them.
    """

    def __init__(self, shape: Shape, tile_shape: Shape, dtype: np.dtype) -> None:
        self._shape = shape
        self._itemsize = dtype.itemsize
        tile_height, tile_width = tile_shape
        chunk_width = tile_width * max(1, math.isqrt(_MIN_CHUNK_PIXELS) // tile_width)
        chunk_height = tile_height * max(1, _MIN_CHUNK_PIXELS // (tile_height * chunk_width))
        self._chunk_shape = chunk_height, chunk_width

    def read_window(
        self, decode: Decoder, window: Window, band_numbers: BandNumbers, spool: TileSpool | None = None
    ) -> np.ndarray:
        """Return a new float32 array (band, row, column) of `window`, and call `decode` for uncached chunks.

        A working `spool` replaces the caches. Neither it nor `decode` is stored, because the caches would then keep
        their files open.
        """
        if spool and not spool.has_failed and self._is_cacheable(band_numbers):
            values = np.empty((len(band_numbers), *window.shape), np.float32)
            self._copy_chunks(partial(spool.read_chunk, decode), window, band_numbers, values)
            return values
        if math.prod(window.shape) > SAMPLE_PATCH_SIZE**2:
            return self._assemble_window(decode, window, band_numbers)
        # A scene is sampled twice at the same small patches, each of which costs a whole tile's decoding.
        keys = [(self, window, number) for number in band_numbers]
        with _cache_lock:
            if all(key in _patch_cache for key in keys):
                return np.array([_patch_cache[key] for key in keys])
        values = self._assemble_window(decode, window, band_numbers)
        with _cache_lock:
            _patch_cache.update({key: plane.copy() for key, plane in zip(keys, values, strict=True)})
        return values

    def _is_cacheable(self, band_numbers: BandNumbers) -> bool:
        return math.prod(self._chunk_shape) * len(band_numbers) * self._itemsize <= _MAX_CHUNK_BYTES

    def _assemble_window(self, decode: Decoder, window: Window, band_numbers: BandNumbers) -> np.ndarray:
        chunk_height, _ = self._chunk_shape
        if not self._is_cacheable(band_numbers):
            return decode(window, band_numbers).astype(np.float32, copy=False)
        values = np.empty((len(band_numbers), *window.shape), np.float32)

        row_count = 0
        boundary_row = math.ceil(window.top / chunk_height) * chunk_height
        with _cache_lock:
            overlap = _overlap_cache.pop((self, band_numbers, window.left, window.right, boundary_row), None)
        if overlap is not None and window.top < boundary_row <= min(window.top + overlap.shape[1], window.bottom):
            row_count = boundary_row - window.top
            values[:, :row_count] = overlap[:, -row_count:]

        remainder = window._replace(top=window.top + row_count)
        self._copy_chunks(partial(self._decode_chunk, decode), remainder, band_numbers, values[:, row_count:])

        last_rows = values[:, -_OVERLAP_ROW_COUNT:]
        ends_on_boundary = window.bottom % chunk_height == 0
        if chunk_height > _OVERLAP_ROW_COUNT and ends_on_boundary and last_rows.nbytes <= _overlap_cache.maxsize:
            with _cache_lock:
                _overlap_cache[self, band_numbers, window.left, window.right, window.bottom] = last_rows.copy()
        return values

    def _copy_chunks(
        self, read_chunk: _ChunkReader, window: Window, band_numbers: BandNumbers, values: np.ndarray
    ) -> None:
        """Fill `values` with the parts of the chunks that are in `window`."""
        chunk_height, chunk_width = self._chunk_shape
        aligned = window._replace(
            top=window.top // chunk_height * chunk_height, left=window.left // chunk_width * chunk_width
        )
        # To avoid waiting for another thread's chunk, go from right to left, in a row order specific to `window`.
        for top, _, left, _ in sorted(
            aligned.split_tiles(self._chunk_shape), key=lambda chunk: (-chunk.left, hash((chunk, window)))
        ):
            chunk = Window(top, top + chunk_height, left, left + chunk_width).clip_to_shape(self._shape)
            source = window.to_relative(chunk).clip_to_shape(chunk.shape)
            target = chunk.to_relative(window).clip_to_shape(window.shape)
            for plane, chunk_plane in zip(values, read_chunk(chunk, band_numbers), strict=True):
                plane[target.slices] = chunk_plane[source.slices]

    @cached(_chunk_cache, key=lambda self, _, chunk, band_numbers: (self, chunk, band_numbers), condition=_cache_lock)
    def _decode_chunk(self, decode: Decoder, chunk: Window, band_numbers: BandNumbers) -> np.ndarray:
        return decode(chunk, band_numbers)
