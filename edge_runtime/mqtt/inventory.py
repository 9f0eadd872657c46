"""Bitmaps of the tiles that a receiver has of an incomplete map, so that only the others are resent."""

import base64
import binascii
import zlib
from collections.abc import Collection

import numpy as np

from edge_runtime.mqtt.control import Inventory

_MAX_TILE_COUNT = 8_000_000


def build_inventory(map_id: str, level: int, tiles: Collection[tuple[int, int]], max_length: int) -> Inventory:
    """Return the inventory of `tiles`, which are (column, row) pairs.

    The last rows are omitted if the encoded bitmap would exceed `max_length` characters.
    """
    columns, rows = np.array(list(tiles)).T
    column_count = int(columns.max()) + 1
    indices = rows * column_count + columns
    bitmap = np.zeros(min(indices.max() + 1, _MAX_TILE_COUNT), bool)
    bitmap[indices[indices < len(bitmap)]] = True
    bits = _encode_bitmap(bitmap)
    while len(bits) > max_length and len(bitmap):
        bitmap = bitmap[: len(bitmap) * 3 // 4]
        bits = _encode_bitmap(bitmap)
    return Inventory(id=map_id, level=level, columns=column_count, bits=bits.decode())


def _encode_bitmap(bitmap: np.ndarray) -> bytes:
    return base64.b64encode(zlib.compress(np.packbits(bitmap).tobytes(), level=9))


class TileLookup:
    """Supports ``(column, row) in lookup`` for an inventory. An inventory that cannot be decoded is empty."""

    def __init__(self, inventory: Inventory) -> None:
        self._column_count = inventory.columns
        try:
            self._bits = zlib.decompressobj().decompress(base64.b64decode(inventory.bits), _MAX_TILE_COUNT // 8)
        except zlib.error, binascii.Error:
            self._bits = b""

    def __contains__(self, tile: object) -> bool:
        if not isinstance(tile, tuple) or tile[0] >= self._column_count:
            return False
        column, row = tile
        byte_index, bit_index = divmod(row * self._column_count + column, 8)
        return byte_index < len(self._bits) and bool(self._bits[byte_index] & (0x80 >> bit_index))
