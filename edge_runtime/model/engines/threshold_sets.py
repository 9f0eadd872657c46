"""The set of a block's pixels that exceed a threshold, from two small tables for each feature.

A pixel exceeds threshold ``j`` if its rank is at least ``j + 1``. Ranks are divided into a high and a low digit, and
each digit's table has the pixels whose digit is at least 0, 1, 2 and so on. A feature with 1,500 thresholds thus needs
98 sets and not 1,500, so that they are quick to build and stay in the CPU cache.
"""

from typing import Any, NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_inlined_kernel, compile_inner_kernel
from edge_runtime.model.engines.bitsets import (
    BITSET_BITS,
    allocate_bitsets,
    bitwise_and,
    bitwise_or,
    broadcast_word,
    load_bitset,
    store_bitset,
    transpose_planes,
)

_MAX_RANK_BITS = 32


class DigitTables(NamedTuple):
    """The layout of the tables. Each array has the shape (used feature, digit), with the low digit first."""

    bit_counts: np.ndarray
    first_slots: np.ndarray
    slot_count: int  # of all tables

    @classmethod
    def from_threshold_counts(cls, counts: list[int]) -> DigitTables:
        """Return the layout for features that have `counts` thresholds."""
        rank_bits = np.array([count.bit_length() for count in counts], np.int64)
        bit_counts = np.column_stack([rank_bits // 2, rank_bits - rank_bits // 2])
        sizes = 2**bit_counts + 1
        return cls(bit_counts, sizes.cumsum().reshape(sizes.shape) - sizes, int(sizes.sum()))

    def find_slots(self, features: np.ndarray, threshold_indices: np.ndarray) -> np.ndarray:
        """Return the (threshold, digit) slots for `load_exceeding_set`, given each threshold's used feature."""
        high_digits, low_digits = np.divmod(threshold_indices + 1, 2 ** self.bit_counts[features, 0])
        return self.first_slots[features] + np.column_stack([low_digits, high_digits])


class ThresholdSets(NamedTuple):
    """The tables of one block, and a buffer for the bit planes of one feature's ranks."""

    sets: np.ndarray
    rank_planes: np.ndarray

    @classmethod
    def allocate(cls, tables: DigitTables) -> ThresholdSets:
        """Return uninitialised sets with the layout of `tables`."""
        return cls(allocate_bitsets(tables.slot_count), allocate_bitsets(_MAX_RANK_BITS))


@compile_inlined_kernel
def load_exceeding_set(sets: np.ndarray, low_slot: int, high_slot: int) -> Any:
    """Return the pixels that exceed the threshold whose slots these are."""
    has_both_digits = bitwise_and(load_bitset(sets, high_slot), load_bitset(sets, low_slot))
    return bitwise_or(load_bitset(sets, high_slot + 1), has_both_digits)


@compile_inner_kernel
def fill_threshold_sets(ranks: np.ndarray, first_pixel: int, tables: DigitTables, output: ThresholdSets) -> None:
    """Fill `output` for the block from `first_pixel` of the (used feature, pixel) `ranks`, which it overwrites."""
    for feature in range(len(ranks)):
        block_ranks = ranks[feature, first_pixel : first_pixel + BITSET_BITS]
        low_bit_count, high_bit_count = tables.bit_counts[feature, 0], tables.bit_counts[feature, 1]
        for first_bit in range(0, low_bit_count + high_bit_count, 8):
            rank_bytes = output.rank_planes[first_bit // 8 * BITSET_BITS :]
            for i in range(len(block_ranks)):
                rank_bytes[i] = block_ranks[i]
                block_ranks[i] >>= 8
            transpose_planes(output.rank_planes, first_bit)
        _fill_digit_table(output, 0, low_bit_count, tables.first_slots[feature, 0])
        _fill_digit_table(output, low_bit_count, high_bit_count, tables.first_slots[feature, 1])


@compile_inner_kernel
def _fill_digit_table(output: ThresholdSets, first_bit: int, bit_count: int, first_slot: int) -> None:
    """Fill the table from `first_slot` by bisection, for the digit of `bit_count` bits from `first_bit`."""
    sets = output.sets
    last_slot = first_slot + (1 << bit_count)
    store_bitset(sets, first_slot, broadcast_word(-1))
    store_bitset(sets, last_slot, broadcast_word(0))
    for bit in range(bit_count - 1, -1, -1):
        step = 1 << bit
        has_bit = load_bitset(output.rank_planes, first_bit + bit)
        slot = first_slot + step
        while slot < last_slot:
            in_upper_half = bitwise_and(load_bitset(sets, slot - step), has_bit)
            store_bitset(sets, slot, bitwise_or(load_bitset(sets, slot + step), in_upper_half))
            slot += 2 * step
