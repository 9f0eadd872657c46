"""Adds the values of the leaves that a block's pixels reach, by one table lookup for several trees.

A tree gives the code of each pixel's leaf as bit planes. Eight planes transpose to one byte per pixel, which indexes a
table. Trees that reach few leaves need few planes, so they share a table of the sums of their values. The values are
integers, so that no sum depends on which pixels shared a block.
"""

from typing import Any, NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_inlined_kernel, compile_inner_kernel
from edge_runtime.model.engines.bitsets import (
    BITSET_BITS,
    allocate_bitsets,
    bitwise_xor,
    load_bitset,
    store_bitset,
    transpose_planes,
)

_PLANES_PER_TABLE = 8
TABLE_SIZE = 2**_PLANES_PER_TABLE
_TABLE_COUNT = 8  # summed in one pass over the pixels


class LeafTables(NamedTuple):
    """The tables that are not yet added to the sums."""

    planes: np.ndarray
    used_plane_counts: np.ndarray  # of each table
    values: np.ndarray  # by table and code, flattened
    tree_values: np.ndarray  # by code, of the tree that is being entered

    @classmethod
    def allocate(cls) -> LeafTables:
        """Return empty tables."""
        planes = allocate_bitsets(_TABLE_COUNT * _PLANES_PER_TABLE)
        planes[:] = 0
        values = np.zeros(_TABLE_COUNT * TABLE_SIZE, np.int32)
        return cls(planes, np.zeros(_TABLE_COUNT, np.int64), values, np.zeros(TABLE_SIZE, np.int32))


@compile_inlined_kernel
def reserve_planes(tables: LeafTables, plane_count: int, sums: np.ndarray) -> int:
    """Return the first of `plane_count` clear planes of one table. If no table has them, flush all to `sums` first."""
    for table in range(_TABLE_COUNT):
        used_count = tables.used_plane_counts[table]
        if used_count + plane_count <= _PLANES_PER_TABLE:
            tables.used_plane_counts[table] += plane_count
            return table * _PLANES_PER_TABLE + used_count
    flush_tables(tables, sums)
    tables.used_plane_counts[0] = plane_count
    return 0


@compile_inlined_kernel
def toggle_plane(tables: LeafTables, plane: int, pixels: Any) -> None:
    """Invert the bits of the set `pixels` in `plane`."""
    store_bitset(tables.planes, plane, bitwise_xor(load_bitset(tables.planes, plane), pixels))


@compile_inlined_kernel
def merge_tree_values(tables: LeafTables, first_plane: int, plane_count: int) -> None:
    """Extend a table to all sums of its values with `tables.tree_values`, whose codes are in the given planes."""
    table, previous_plane_count = divmod(first_plane, _PLANES_PER_TABLE)
    values = tables.values[table * TABLE_SIZE :]
    if not previous_plane_count:
        for code in range(1 << plane_count):
            values[code] = tables.tree_values[code]
        return
    previous_size = 1 << previous_plane_count
    for code in range((1 << plane_count) - 1, -1, -1):  # descending, as code 0 overwrites the previous values
        value = tables.tree_values[code]
        for previous_code in range(previous_size):
            values[np.uint64(code * previous_size + previous_code)] = values[previous_code] + value


@compile_inner_kernel
def flush_tables(tables: LeafTables, sums: np.ndarray) -> None:
    """Add each pixel's entry of every table to `sums`, and empty the tables."""
    codes, values = tables.planes, tables.values
    for table in range(_TABLE_COUNT):
        transpose_planes(codes, table * _PLANES_PER_TABLE)
    for i in range(BITSET_BITS):
        total = sums[i]
        for table in range(_TABLE_COUNT):
            total = np.int32(total + values[np.uint64(table * TABLE_SIZE) + codes[table * BITSET_BITS + i]])
        sums[i] = total
    codes[:] = 0
    tables.used_plane_counts[:] = 0
    values[::TABLE_SIZE] = 0
