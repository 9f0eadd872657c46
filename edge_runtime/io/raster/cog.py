"""Cloud Optimized GeoTIFFs of float32 bands, compressed while their windows are still being computed."""

import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import batched, chain
from pathlib import Path
from typing import IO

import numpy as np
from isal import isal_zlib
from rasterio.io import DatasetWriter, MemoryFile

from edge_runtime.core.errors import OutputError
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.io.raster.cog_header import (
    LEADER_BYTES,
    TRAILER_BYTES,
    LevelLayout,
    add_leader_and_trailer,
    build_header,
    read_tiff_tags,
)
from edge_runtime.io.raster.datasets import open_raster
from edge_runtime.io.raster.overviews import AveragingCodec, OverviewPyramid, Tile

_SYNC_INTERVAL_BYTES = 32_000_000
_BATCH_PIXELS = 256 * 256  # the largest tile; each queued batch keeps its planes in memory
_COMPRESSION_LEVEL = 1
_PROBE_ROW_STEP = 16  # a test of every 16th row rejects most non-constant tiles cheaply


def write_cog(
    path: Path,
    grid: Grid,
    band_count: int,
    blocks: Iterable[tuple[Window, np.ndarray]],
    write_metadata: Callable[[DatasetWriter], None],
    threads: int | None = None,
    strip_width: int | None = None,
    codec: AveragingCodec | None = None,
) -> None:
    """Write a Cloud Optimized GeoTIFF with overviews, from a stream of windows.

    Parameters
    ----------
    path : Path
        The file to write. A temporary spool file is created in the same directory.
    grid : Grid
        The image's size and georeference.
    band_count : int
        The number of bands.
    blocks : iterable of (Window, ndarray)
        Float32 planes (band, row, column), in row-major order within each vertical strip. Gaps are written as NaN.
    write_metadata : callable
        Sets the band descriptions and tags of a dataset. It is called after the last block has been consumed.
    threads : int, optional
        The number of compression threads.
    strip_width : int, optional
        The width in pixels of the strips of `blocks`. The default is the image's width.
    codec : AveragingCodec, optional
        For bands whose overviews cannot be plain means.

    Raises
    ------
    OutputError
        If the file cannot be written.
    """
    pyramid = OverviewPyramid(grid.shape, band_count, strip_width or grid.shape[1], codec)
    blank_tile = _compress_plane(np.full((pyramid.tile_size, pyramid.tile_size), np.nan, np.float32))
    # For each level, the (offset, length) in the spool of each (band, row, column). The default is `blank_tile`.
    extents = [
        np.full((band_count, *pyramid.count_tiles(level), 2), (0, len(blank_tile)))
        for level in range(len(pyramid.shapes))
    ]
    try:
        with tempfile.TemporaryFile(dir=path.parent) as spool, path.open("wb") as file:
            spool_size = spool.write(blank_tile)
            # Dispatching one small tile to a thread would cost as much as compressing it.
            batches = batched(pyramid.iter_tiles(blocks), _BATCH_PIXELS // pyramid.tile_size**2, strict=False)
            compressed_batches = map_threaded(_compress_tiles, batches, threads)
            for (level, row, column), compressed_planes in chain.from_iterable(compressed_batches):
                for band, content in enumerate(compressed_planes):
                    extents[level][band, row, column] = spool_size, len(content)
                    spool_size += spool.write(content)
            tags = read_tiff_tags(_build_template(grid, band_count, write_metadata))
            file.write(build_header(tags, _compute_level_layouts(pyramid, extents), pyramid.tile_size))
            ordered_extents = np.concatenate([level_extents.reshape(-1, 2) for level_extents in extents[::-1]])
            _copy_tiles(spool, ordered_extents, file)
    except OSError as error:
        if error.filename not in (None, str(path)):  # raised while an input was read
            raise
        raise OutputError(f"cannot write {path.name}; is the disk full? ({error.strerror or error})") from error


def _copy_tiles(spool: IO[bytes], extents: np.ndarray, file: IO[bytes]) -> None:
    """Copy each (offset, length) of `extents` from `spool` to `file`, and close `spool`.

    Each part is synced in the background while the next is copied, so that the final sync is short.
    """
    _, lengths = extents.T
    with ThreadPoolExecutor(1) as executor:
        sync_futures = []
        for part in np.array_split(extents, 1 + lengths.sum() // _SYNC_INTERVAL_BYTES):
            for offset, length in part.tolist():
                spool.seek(offset)
                file.write(spool.read(length))
            sync_futures.append(executor.submit(os.fsync, file.fileno()))
        spool.close()  # which frees its pages during the last sync
    for future in sync_futures:
        future.result()


def _compress_plane(plane: np.ndarray) -> bytes:
    """Return one band of a tile as it is stored. Constant tiles, common in flags and uncertainties, are cached."""
    bits = plane.view(np.uint32)
    probe = bits[::_PROBE_ROW_STEP]
    if bits[0, 0] == bits[-1, -1] and probe.min() == probe.max() and bits.min() == bits.max():
        return _compress_constant(int(bits[0, 0]), plane.size)
    return add_leader_and_trailer(isal_zlib.compress(plane.data, _COMPRESSION_LEVEL))


@lru_cache(maxsize=16)
def _compress_constant(bits: int, pixel_count: int) -> bytes:
    return add_leader_and_trailer(isal_zlib.compress(np.full(pixel_count, bits, np.uint32).data, _COMPRESSION_LEVEL))


def _compress_tiles(tiles: Iterable[Tile]) -> list[tuple[tuple[int, int, int], list[bytes]]]:
    return [((tile.level, tile.row, tile.column), list(map(_compress_plane, tile.planes))) for tile in tiles]


def _compute_level_layouts(pyramid: OverviewPyramid, extents: list[np.ndarray]) -> list[LevelLayout]:
    """Return the layout of each level, from full resolution down. In the file, the coarsest level comes first."""
    layouts = []
    level_offset = 0
    for shape, level_extents in zip(pyramid.shapes[::-1], extents[::-1], strict=True):
        lengths = level_extents[..., 1]
        offsets = level_offset + np.cumsum(lengths).reshape(lengths.shape) - lengths
        layouts.append(LevelLayout(shape, offsets + LEADER_BYTES, lengths - LEADER_BYTES - TRAILER_BYTES))
        level_offset += int(lengths.sum())
    return layouts[::-1]


def _build_template(grid: Grid, band_count: int, write_metadata: Callable[[DatasetWriter], None]) -> bytes:
    """Return a one-pixel GeoTIFF with the image's georeference and metadata, from which its tags are copied."""
    with MemoryFile() as memory:
        with open_raster(
            memory.name,
            "w",
            driver="GTiff",
            width=1,
            height=1,
            count=band_count,
            crs=grid.crs,
            transform=grid.transform,
            dtype="float32",
            nodata=float("nan"),
            tiled=True,
            interleave="band",
            compress="deflate",
            endianness="little",
            sparse_ok=True,
        ) as dataset:
            write_metadata(dataset)
        return bytes(memory.read())
