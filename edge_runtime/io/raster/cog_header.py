"""The header of a Cloud Optimized GeoTIFF: all its image file directories (IFDs), which precede the pixel data.

GDAL's COG driver needs the whole image on disk first, and then takes several times as long as the model did. So only
the image's tags come from GDAL, and the tiles are laid out here.
"""

import io
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tifffile

from edge_runtime.core.windows import Shape

MAX_CLASSIC_TIFF_BYTES = 4_000_000_000  # larger offsets are written as BigTIFF
LEADER_BYTES = 4
TRAILER_BYTES = 4

# GDAL recognises a COG by this "ghost area". Each tile is preceded by its size, and followed by its last four bytes.
_STRUCTURAL_METADATA = (
    "LAYOUT=IFDS_BEFORE_DATA\nBLOCK_ORDER=ROW_MAJOR\nBLOCK_LEADER=SIZE_AS_UINT4\n"
    "BLOCK_TRAILER=LAST_4_BYTES_REPEATED\nKNOWN_INCOMPATIBLE_EDITION=NO\n "
)
_GHOST_AREA = f"GDAL_STRUCTURAL_METADATA_SIZE={len(_STRUCTURAL_METADATA):06} bytes\n{_STRUCTURAL_METADATA}".encode()

# TIFF tag codes.
_NEW_SUBFILE_TYPE = 254
_IMAGE_WIDTH = 256
_IMAGE_LENGTH = 257
_TILE_WIDTH = 322
_TILE_LENGTH = 323
_TILE_OFFSETS = 324
_TILE_BYTE_COUNTS = 325
_FIRST_PRIVATE_TAG = 32768
_GDAL_NODATA = 42113

_REDUCED_RESOLUTION = 1  # the NewSubfileType of an overview
_TIFF_TYPE_BY_DTYPE = {"<u4": 4, "<u8": 16}


class _TiffFormat(NamedTuple):
    """The fields that differ between classic TIFF and BigTIFF. The codes are those of `struct`."""

    magic: bytes
    offset_code: str
    entry_count_code: str
    offset_dtype: str


_CLASSIC_TIFF = _TiffFormat(magic=b"II*\0", offset_code="I", entry_count_code="H", offset_dtype="<u4")
_BIG_TIFF = _TiffFormat(magic=b"II+\0\x08\0\0\0", offset_code="Q", entry_count_code="Q", offset_dtype="<u8")


class TiffTag(NamedTuple):
    """The type code, value count and little-endian bytes of one TIFF tag."""

    data_type: int
    value_count: int
    content: bytes


class LevelLayout(NamedTuple):
    """The tile offsets and sizes (band, row, column) of one level. `offsets` count from the end of the header."""

    shape: Shape
    offsets: np.ndarray
    sizes: np.ndarray


def add_leader_and_trailer(tile: bytes) -> bytes:
    """Return the compressed `tile`, preceded by its size and followed by a copy of its last bytes."""
    return struct.pack("<I", len(tile)) + tile + tile[-TRAILER_BYTES:]


def read_tiff_tags(template: bytes) -> dict[int, TiffTag]:
    """Return the tags of `template` by code. It is a little-endian TIFF that differs from the image only in size."""
    with tifffile.TiffFile(io.BytesIO(template)) as file:
        return {
            tag.code: TiffTag(int(tag.dtype), tag.count, template[tag.valueoffset :][: tag.valuebytecount])
            for tag in file.pages.first.tags
        }


def build_header(tags: dict[int, TiffTag], levels: Sequence[LevelLayout], tile_size: int) -> bytes:
    """Return the header of a COG with `tags` and the tiles of `levels`, of which the first is at full resolution."""
    max_offset = max(int(level.offsets.max()) for level in levels)
    tiff_format = _BIG_TIFF if max_offset > MAX_CLASSIC_TIFF_BYTES else _CLASSIC_TIFF

    def pack(header_size: int) -> bytes:
        directories = [
            _build_directory(tags, level, tile_size, is_overview=index > 0)
            | {_TILE_OFFSETS: _make_integer_tag(level.offsets + header_size, tiff_format.offset_dtype)}
            for index, level in enumerate(levels)
        ]
        return _pack_directories(directories, tiff_format)

    # The tile offsets depend on the header's size, which does not depend on their values.
    return pack(len(pack(0)))


def _build_directory(
    tags: dict[int, TiffTag], level: LevelLayout, tile_size: int, *, is_overview: bool
) -> dict[int, TiffTag]:
    """Return the tags of `level`, except its tile offsets. An overview has no private tag other than no-data."""
    height, width = level.shape
    level_values = {
        _IMAGE_WIDTH: width,
        _IMAGE_LENGTH: height,
        _TILE_WIDTH: tile_size,
        _TILE_LENGTH: tile_size,
        _TILE_BYTE_COUNTS: level.sizes,
    }
    if is_overview:
        tags = {code: tag for code, tag in tags.items() if code < _FIRST_PRIVATE_TAG or code == _GDAL_NODATA}
        level_values[_NEW_SUBFILE_TYPE] = _REDUCED_RESOLUTION
    return tags | {code: _make_integer_tag(values) for code, values in level_values.items()}


def _pack_directories(directories: Sequence[dict[int, TiffTag]], tiff_format: _TiffFormat) -> bytes:
    """Serialise the signature, the ghost area, `directories`, and the values that are too long for their entries."""
    offset_struct = struct.Struct(f"<{tiff_format.offset_code}")
    count_struct = struct.Struct(f"<{tiff_format.entry_count_code}")
    entry_struct = struct.Struct(f"<HH{tiff_format.offset_code}")  # followed by the value, or by its offset
    entry_size = entry_struct.size + offset_struct.size
    sizes = [count_struct.size + len(directory) * entry_size + offset_struct.size for directory in directories]
    ghost_area = _pad_to_even(_GHOST_AREA)
    first_offset = len(tiff_format.magic) + offset_struct.size + len(ghost_area)
    *directory_offsets, values_offset = (first_offset + np.cumsum([0, *sizes])).tolist()

    content = bytearray(tiff_format.magic + offset_struct.pack(first_offset) + ghost_area)
    long_values = bytearray()
    for directory, next_offset in zip(directories, [*directory_offsets[1:], 0], strict=True):
        content += count_struct.pack(len(directory))
        for code, tag in sorted(directory.items()):
            content += entry_struct.pack(code, tag.data_type, tag.value_count)
            if len(tag.content) <= offset_struct.size:
                content += tag.content.ljust(offset_struct.size, b"\0")
            else:
                content += offset_struct.pack(values_offset + len(long_values))
                long_values += _pad_to_even(tag.content)
        content += offset_struct.pack(next_offset)
    return bytes(content + long_values)


def _pad_to_even(content: bytes) -> bytes:
    return content + bytes(len(content) % 2)


def _make_integer_tag(values: object, dtype: str = "<u4") -> TiffTag:
    array = np.asarray(values).astype(dtype)
    return TiffTag(_TIFF_TYPE_BY_DTYPE[dtype], array.size, array.tobytes())
