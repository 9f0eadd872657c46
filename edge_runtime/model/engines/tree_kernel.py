"""Evaluates a tree ensemble on 1,024 pixels at a time, with one bit per pixel and no branch on the data.

A node splits its set of pixels with one AND, and a child that gets none is never visited. A block's pixels are chosen
to be alike, so most of a tree is skipped. The leaves that were reached are then numbered. Bit b of the Gray code of
that number flips at every odd multiple of 2**b, so each bit plane is an exclusive-or of running unions of the leaves'
sets. `leaf_tables.py` turns those planes into sums of leaf values.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from edge_runtime.core.jit import compile_inlined_kernel, compile_inner_kernel, compile_kernel
from edge_runtime.model.engines.binning import ThresholdBins, compute_ranks, compute_z_order_indices
from edge_runtime.model.engines.bitsets import (
    BITSET_BITS,
    allocate_bitsets,
    bitwise_and,
    bitwise_xor,
    broadcast_word,
    has_any_bit,
    load_bitset,
    store_bitset,
)
from edge_runtime.model.engines.leaf_tables import (
    TABLE_SIZE,
    LeafTables,
    flush_tables,
    merge_tree_values,
    reserve_planes,
    toggle_plane,
)
from edge_runtime.model.engines.threshold_sets import (
    DigitTables,
    ThresholdSets,
    fill_threshold_sets,
    load_exceeding_set,
)

LEAF_FLAG = 1 << 31  # marks a child as a leaf's number, not a branch's
MAX_BATCH_TREE_COUNT = 16
# These are unsigned, because numba promotes a mix of signed and unsigned integers to float.
_ONE = np.uint64(1)
_BRANCH_FIELD_COUNT = np.uint64(4)
# A queue entry packs a node's index, LEAF_FLAG, its tree's index in the batch, and the slot of its set of pixels.
_NODE_MASK = np.uint64(LEAF_FLAG - 1)
_LEAF_SHIFT = np.uint64(31)
_TREE_SHIFT = np.uint64(32)
_TREE_MASK = np.uint64(MAX_BATCH_TREE_COUNT - 1) << _TREE_SHIFT
_SLOT_SHIFT = np.uint64(36)


class TreeProgram(NamedTuple):
    """A tree ensemble as flat arrays. The estimate is `base` plus `step` times the sum of the leaves' `values`."""

    branches: np.ndarray  # four fields per branch: its threshold's two slots, its left child and its right child
    digit_tables: DigitTables
    roots: np.ndarray
    batch_starts: np.ndarray  # trees are walked several at a time, so that their memory reads overlap
    leaf_starts: np.ndarray  # each tree's first leaf
    values: np.ndarray
    base: float
    step: float
    leading_features: np.ndarray  # the used features that most pixels are tested on
    max_leaf_count: int  # in a batch


class _Buffers(NamedTuple):
    """The scratch arrays of one call of `evaluate_ensemble`."""

    bitsets: np.ndarray
    queue: np.ndarray
    reached_leaves: np.ndarray
    branch_fields: np.ndarray  # of the queue's entries
    children: np.ndarray
    is_child_reached: np.ndarray
    leaves_by_tree: np.ndarray
    tree_ends: np.ndarray
    leaf_tables: LeafTables


@compile_inner_kernel
def _traverse_trees(branches: np.ndarray, roots: np.ndarray, threshold_sets: np.ndarray, buffers: _Buffers) -> int:
    """Traverse the trees of `roots` breadth first, fill `buffers.reached_leaves`, and return their number."""
    queue, children, reached_leaves = buffers.queue, buffers.children, buffers.reached_leaves
    queue_length = next_slot = np.uint64(len(roots))
    leaf_count = np.uint64(0)
    for tree in range(queue_length):
        store_bitset(buffers.bitsets, tree, broadcast_word(-1))
        queue[tree] = roots[tree] | np.uint64(tree) << _TREE_SHIFT | np.uint64(tree) << _SLOT_SHIFT
    while queue_length:
        # Separate loops for each level. In a single loop, each load would wait for the previous children.
        _split_branches(branches, queue[:queue_length], threshold_sets, next_slot, buffers)
        next_slot += queue_length
        child_count = queue_length + queue_length
        queue_length = np.uint64(0)
        for i in range(child_count):
            entry = children[np.uint64(i)]
            is_reached = np.uint64(buffers.is_child_reached[np.uint64(i)])
            # The entry is written to both lists, and only the length of the right one advances.
            queue[queue_length] = reached_leaves[leaf_count] = entry
            is_reached_leaf = is_reached & (entry >> _LEAF_SHIFT)
            queue_length += is_reached - is_reached_leaf
            leaf_count += is_reached_leaf
    return int(leaf_count)


@compile_inlined_kernel
def _split_branches(
    branches: np.ndarray, queue: np.ndarray, threshold_sets: np.ndarray, next_slot: np.uint64, buffers: _Buffers
) -> None:
    """Fill `buffers.children` with the two children of each entry of `queue`.

    The left child's pixels replace those of its parent, and the right child's take the slots from `next_slot`.
    """
    fields = buffers.branch_fields
    for i in range(len(queue)):  # copy the fields first, so that their cache misses overlap
        first_field = (queue[i] & _NODE_MASK) * _BRANCH_FIELD_COUNT
        for field in range(4):
            fields[4 * i + field] = branches[first_field + np.uint64(field)]
    for i in range(len(queue)):
        parent_slot = queue[i] >> _SLOT_SHIFT
        pixels = load_bitset(buffers.bitsets, parent_slot)
        right = bitwise_and(pixels, load_exceeding_set(threshold_sets, fields[4 * i], fields[4 * i + 1]))
        for child, members, slot in (
            (0, bitwise_xor(pixels, right), parent_slot),
            (1, right, next_slot + np.uint64(i)),
        ):
            store_bitset(buffers.bitsets, slot, members)
            buffers.is_child_reached[np.uint64(2 * i + child)] = has_any_bit(members)
            buffers.children[np.uint64(2 * i + child)] = (
                fields[np.uint64(4 * i + 2 + child)] | queue[i] & _TREE_MASK | slot << _SLOT_SHIFT
            )


@compile_inner_kernel
def _sum_trees(program: TreeProgram, threshold_sets: np.ndarray, buffers: _Buffers, sums: np.ndarray) -> None:
    """Fill `sums` with the sum of the integer leaf values of all trees, for one block of pixels."""
    tree_ends = buffers.tree_ends
    leaves_by_tree = buffers.leaves_by_tree
    sums[:] = 0
    constant_sum = 0  # of the trees in which all pixels reach one leaf
    for batch in range(len(program.batch_starts) - 1):
        low = program.batch_starts[batch]
        high = program.batch_starts[batch + 1]
        first_leaf = program.leaf_starts[low]
        for tree in range(low, high):
            tree_ends[tree - low] = program.leaf_starts[tree] - first_leaf
        leaf_count = _traverse_trees(program.branches, program.roots[low:high], threshold_sets, buffers)
        for entry in buffers.reached_leaves[:leaf_count]:
            tree_index = (entry & _TREE_MASK) >> _TREE_SHIFT
            end = tree_ends[tree_index]
            tree_ends[tree_index] = end + _ONE
            leaves_by_tree[end] = entry
        for tree in range(low, high):
            leaves = leaves_by_tree[program.leaf_starts[tree] - first_leaf : np.int64(tree_ends[tree - low])]
            if len(leaves) == 1:
                constant_sum += program.values[leaves[0] & _NODE_MASK]
            else:
                _add_leaves(leaves, program.values, buffers, sums)
    flush_tables(buffers.leaf_tables, sums)
    for i in range(BITSET_BITS):
        sums[i] += constant_sum


@compile_inlined_kernel
def _add_leaves(leaves: np.ndarray, values: np.ndarray, buffers: _Buffers, sums: np.ndarray) -> None:
    """Enter the reached `leaves` of one tree in the leaf tables, which are added to `sums` whenever they are full."""
    tables = buffers.leaf_tables
    for start in range(0, len(leaves), TABLE_SIZE - 1):
        part = leaves[start : start + TABLE_SIZE - 1]
        # The last code is for the pixels that reach no earlier leaf: those of the last leaf, or of another part.
        has_all_leaves = len(part) == len(leaves)
        last_number = len(part) - has_all_leaves
        bit_count = 64 - leading_zeros(last_number)  # type: ignore[call-arg]
        first_plane = reserve_planes(tables, bit_count, sums)
        union = broadcast_word(0)
        for number in range(last_number):
            entry = part[number]
            union = bitwise_xor(union, load_bitset(buffers.bitsets, entry >> _SLOT_SHIFT))
            toggle_plane(tables, first_plane + trailing_zeros(number + 1), union)
            tables.tree_values[np.uint64(number ^ (number >> 1))] = values[entry & _NODE_MASK]
        last_code = last_number ^ (last_number >> 1)
        tables.tree_values[last_code] = values[part[-1] & _NODE_MASK] if has_all_leaves else 0
        for bit in range(bit_count):
            toggle_plane(tables, first_plane + bit, broadcast_word(-(last_code >> bit & 1)))
        merge_tree_values(tables, first_plane, bit_count)


def evaluate_ensemble(columns: np.ndarray, bins: ThresholdBins, program: TreeProgram, result: np.ndarray) -> None:
    """Fill `result` with the estimate of each pixel of the float32 (feature, pixel) `columns`."""
    capacity = program.max_leaf_count + 1
    buffers = _Buffers(
        bitsets=allocate_bitsets(capacity),
        queue=np.empty(capacity, np.uint64),
        reached_leaves=np.empty(capacity, np.uint64),
        children=np.empty(2 * capacity, np.uint64),
        branch_fields=np.empty(4 * capacity, np.uint32),
        is_child_reached=np.empty(2 * capacity, np.uint8),
        leaves_by_tree=np.empty(capacity, np.uint64),
        tree_ends=np.empty(MAX_BATCH_TREE_COUNT, np.uint64),
        leaf_tables=LeafTables.allocate(),
    )
    sorted_indices = compute_z_order_indices(columns, bins, program.leading_features)
    ranks = compute_ranks(columns, bins, sorted_indices)
    sums = np.empty(len(sorted_indices) + BITSET_BITS, np.int32)
    _sum_blocks(ranks, program, ThresholdSets.allocate(program.digit_tables), buffers, sums)
    _restore_pixel_order(sums, sorted_indices, program.base, program.step, result)


@compile_kernel
def _sum_blocks(
    ranks: np.ndarray, program: TreeProgram, threshold_sets: ThresholdSets, buffers: _Buffers, sums: np.ndarray
) -> None:
    for first in range(0, ranks.shape[1], BITSET_BITS):
        fill_threshold_sets(ranks, first, program.digit_tables, threshold_sets)
        _sum_trees(program, threshold_sets.sets, buffers, sums[first : first + BITSET_BITS])


@compile_kernel
def _restore_pixel_order(
    sums: np.ndarray, sorted_indices: np.ndarray, base: float, step: float, result: np.ndarray
) -> None:
    """Convert the integer `sums` to estimates, in the original order of the pixels."""
    for i in range(len(sorted_indices)):
        result[i] = base + step * sums[sorted_indices[i]]
