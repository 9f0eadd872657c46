"""Reading a raster's windows from raw tiles, and from the spool of its decoded tiles."""

import errno
import gc
import io
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.io.raster import raw_tiles, tile_cache, tile_spool
from edge_runtime.io.raster.raster_file import RasterFile, enable_spools
from tests.support.builders import write_raster

SHAPE = (300, 530)
VALUES = np.random.default_rng(0).integers(1, 4000, (5, *SHAPE))
WINDOWS = [Window.from_shape(SHAPE), Window(31, 290, 63, 129), Window(299, 300, 529, 530)]
TILES = {"tiled": True, "blockxsize": 64, "blockysize": 32}


def assert_windows_equal(file, values):
    for window in WINDOWS:
        np.testing.assert_array_equal(file.read_window(window, [5, 2, 3]), values[[4, 1, 2]][:, *window.slices])


@pytest.mark.parametrize(
    ("dtype", "profile"),
    [
        ("float32", {}),
        ("float64", {"bigtiff": "yes"}),
        ("int16", {}),
        ("uint16", {"endianness": "big"}),
        ("uint16", {"nbits": 12}),
        ("uint16", {"interleave": "band"}),
    ],
)
def test_uncompressed_tiles_read_correctly(tmp_path, monkeypatch, dtype, profile):
    monkeypatch.setattr(raw_tiles, "_MAX_READ_BYTES", 10_000)
    path = write_raster(tmp_path / "image.tif", VALUES.astype(dtype), **TILES, **profile)
    assert_windows_equal(RasterFile(path), VALUES)


def test_absent_tiles_read_as_no_data(tmp_path):
    values = VALUES.astype(np.float32)
    values[:, :64, :128] = -9999
    path = write_raster(tmp_path / "image.tif", values, nodata=-9999, sparse_ok=True, **TILES)
    assert_windows_equal(RasterFile(path), values)


def test_truncated_tiles_are_refused(tmp_path):
    path = write_raster(tmp_path / "image.tif", VALUES.astype(np.float32), **TILES)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(InputError, match="damaged"):
        RasterFile(path).read_window(WINDOWS[0], [1, 2, 3])


@pytest.fixture
def decode_counts(monkeypatch):
    """The number of times that each (file name, chunk, band) was decoded."""
    counts = Counter()
    decode_window = RasterFile._decode_window

    def count_and_decode(self, window, band_numbers):
        counts.update((self.path.name, window, number) for number in band_numbers)
        return decode_window(self, window, band_numbers)

    monkeypatch.setattr(RasterFile, "_decode_window", count_and_decode)
    return counts


def open_spooled_file(path, **profile):
    file = RasterFile(write_raster(path, VALUES.astype(np.float32), compress="deflate", **TILES, **profile))
    enable_spools([file])
    return file


def read_all_windows(file, band_numbers):
    tile_cache._chunk_cache.clear()
    for window in make_tiles(SHAPE, (200, 200)):
        expected = VALUES[np.subtract(band_numbers, 1)][:, *window.slices]
        np.testing.assert_array_equal(file.read_window(window, band_numbers), expected)


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_each_tile_is_decoded_once_over_several_passes(tmp_path, decode_counts, interleave):
    file = open_spooled_file(tmp_path / "image.tif", interleave=interleave)
    for band_numbers in ([2, 3, 5], [2, 3, 5, 4], [5, 4, 3, 2, 1]):
        read_all_windows(file, band_numbers)
    assert set(decode_counts.values()) == {1}


def test_threads_decode_each_spooled_tile_once(tmp_path, decode_counts):
    file = open_spooled_file(tmp_path / "image.tif")
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(assert_windows_equal, [file] * 4, [VALUES] * 4))
    assert set(decode_counts.values()) == {1}


def test_newer_spool_empties_oldest(tmp_path, monkeypatch, decode_counts):
    monkeypatch.setattr(tile_spool, "MAX_SPOOL_BYTES", 6 * VALUES.size)
    older, newer = (open_spooled_file(tmp_path / name) for name in ("older.tif", "newer.tif"))
    for file in (older, newer, newer, older):
        read_all_windows(file, [1, 2])
    assert {(name, count) for (name, _, _), count in decode_counts.items()} == {("older.tif", 2), ("newer.tif", 1)}


def test_spool_is_released_with_its_file(tmp_path):
    gc.collect()
    spool_count = len(tile_spool._reservations)
    file = open_spooled_file(tmp_path / "image.tif")
    read_all_windows(file, [1])
    assert len(tile_spool._reservations) == spool_count + 1
    del file
    assert len(tile_spool._reservations) == spool_count


class FullFile(io.BytesIO):
    """A file on a disk that fills after its first plane."""

    def write(self, content):
        if self.tell():
            raise OSError(errno.ENOSPC, "No space left on device")
        return super().write(content)


def test_full_disk_does_not_fail_reads(tmp_path, monkeypatch, decode_counts):
    file = open_spooled_file(tmp_path / "image.tif")
    monkeypatch.setattr(tile_spool.tempfile, "TemporaryFile", FullFile)
    read_all_windows(file, [1, 2])
    decode_counts.clear()
    read_all_windows(file, [1, 2])
    assert set(decode_counts.values()) == {1}  # the memory cache has replaced the spool
