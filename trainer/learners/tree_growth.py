"""The growth of one regression tree, which also finds the leaf of each row that it is not fitted to.

A node owns a range of positions in each of `orders`, which list its rows in the order of one feature. Levels of even
and odd depth have separate lists, so that a node reads its parent's while it writes its own.
"""

from typing import Any, NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_inlined_kernel, compile_inner_kernel
from edge_runtime.core.vectors import DOUBLE_LANE_COUNT
from trainer.learners.split_search import (
    LEFT_SUM,
    LEFT_WEIGHT,
    POSITION,
    SCORE,
    SPLIT_FIELDS,
    RankedFeatures,
    TreeParams,
    filter_rows,
    find_lane_splits,
    sort_rows,
)

_MIN_RELATIVE_GAIN = 1e-12  # a split that improves a node's score by less is rounding error
# Knuth's 64-bit linear congruential generator. NumPy's would take a fifth of a small tree's time.
_RANDOM_MULTIPLIER = np.uint64(6364136223846793005)
_RANDOM_INCREMENT = np.uint64(1442695040888963407)
_HALF_WORD_BITS = np.uint64(32)
# A tree is an array of these, in which a parent precedes its children.
TREE_NODE = np.dtype([("value", float), ("parent", np.int32), ("row_count", np.int32)])
_PENDING_NODE = np.dtype(
    [
        ("start", int),  # its range of each order
        ("stop", int),
        ("other_start", int),  # its range of `other_rows`
        ("other_stop", int),
        ("depth", int),
        ("parent", int),
        ("parent_order", int),  # the one of its parent's orders that was split, and so lists its rows
        ("target_sum", float),
        ("weight", float),
    ]
)


class GrowthBuffers(NamedTuple):
    """The scratch arrays of `grow_tree`, which serve all trees of an ensemble."""

    orders: np.ndarray  # (parity of the depth, tried feature, position)
    other_rows: np.ndarray  # those with no weight, and the test rows
    weighted_targets: np.ndarray
    rank_bits: np.ndarray
    splits: np.ndarray
    stack: np.ndarray
    random_state: np.ndarray  # of `draw_integer`

    @classmethod
    def allocate(cls, ranked_features: RankedFeatures, tree_params: TreeParams, seed: int) -> GrowthBuffers:
        """Return the buffers for trees on `ranked_features`, with the random state of `seed`."""
        train_row_count = ranked_features.ranks.shape[1]
        return cls(
            orders=np.empty((2, tree_params.max_features, train_row_count), np.uint32),
            other_rows=np.empty(ranked_features.values.shape[1], np.uint32),
            weighted_targets=np.empty(train_row_count),
            rank_bits=np.zeros(train_row_count // 64 + 1, np.uint64),
            splits=np.empty((len(SPLIT_FIELDS), DOUBLE_LANE_COUNT)),
            stack=np.empty(min(tree_params.max_depth, train_row_count) + 2, _PENDING_NODE),
            random_state=np.random.SeedSequence(seed).generate_state(1, np.uint64),
        )


class _Split(NamedTuple):
    """A node's best split. `order` is the index of its feature among those tried, or -1 if there is no split."""

    order: int
    score: float
    position: int
    left_sum: float
    left_weight: float


def count_max_nodes(row_count: int, tree_params: TreeParams) -> int:
    """Return the largest number of nodes in a tree that is fitted to `row_count` distinct rows."""
    return 2 * (row_count // tree_params.min_samples_leaf) + 1


@compile_inlined_kernel
def draw_integer(random_state: np.ndarray, stop: int) -> int:
    """Advance `random_state`, and return a uniform random integer from 0 to below `stop`, from its high bits."""
    state = random_state[0] * _RANDOM_MULTIPLIER + _RANDOM_INCREMENT
    random_state[0] = state
    return np.int64((state >> _HALF_WORD_BITS) * np.uint64(stop) >> _HALF_WORD_BITS)  # type: ignore[return-value]


@compile_inner_kernel
def grow_tree(
    ranked_features: RankedFeatures,
    target: np.ndarray,
    weights: np.ndarray,
    features: np.ndarray,
    tree_params: TreeParams,
    buffers: GrowthBuffers,
    tree: np.ndarray,
    leaf_indices: np.ndarray,
    gains: np.ndarray,
) -> None:
    """Grow `tree` on the rows with non-zero `weights`, which are whole numbers as float64.

    Write every row's leaf to `leaf_indices`, and add each split's gain to its feature's entry in `gains`.
    """
    _push_root(target, weights, buffers)
    stack_size = 1
    node_index = -1
    while stack_size:
        stack_size -= 1
        node_index += 1
        node = buffers.stack[stack_size]
        rows = buffers.orders[~node.depth & 1, node.parent_order][node.start : node.stop]
        other_rows = buffers.other_rows[node.other_start : node.other_stop]
        value = node.target_sum / max(node.weight + tree_params.l2_penalty, 1.0)
        tree[node_index].value = value
        tree[node_index].parent = node.parent
        tree[node_index].row_count = len(rows)
        split = _Split(-1, value * node.target_sum * (1 + _MIN_RELATIVE_GAIN), 0, 0.0, 0.0)
        if _can_split(len(rows), node.depth, tree_params):
            split = _improve_split(split, ranked_features, features, node, rows, weights, tree_params, buffers)
        if split.order < 0:
            for row in rows:
                leaf_indices[row] = node_index
            for row in other_rows:
                leaf_indices[row] = node_index
            continue
        feature = features[split.order]
        gains[feature] += split.score - value * node.target_sum
        orders = buffers.orders[node.depth & 1]
        values = ranked_features.values[feature]
        first_right_row = orders[split.order, split.position]
        threshold = values[orders[split.order, split.position - 1]] / 2 + values[first_right_row] / 2
        other_middle = node.other_start + _partition_in_place(other_rows, values, threshold)
        max_child_size = max(split.position - node.start, node.stop - split.position)
        if tree_params.max_features == len(features) and _can_split(max_child_size, node.depth + 1, tree_params):
            ranks = ranked_features.ranks[feature]
            for order in range(len(features)):
                child_order = buffers.orders[~node.depth & 1, order]
                _partition_order(orders[order], node, split.position, ranks, ranks[first_right_row], child_order)
        _replace_with_children(buffers.stack, stack_size, node_index, split, other_middle)
        stack_size += 2


@compile_inlined_kernel
def _can_split(row_count: int, depth: int, tree_params: TreeParams) -> bool:
    min_row_count = max(tree_params.min_samples_split, 2 * tree_params.min_samples_leaf)
    return depth < tree_params.max_depth and row_count >= min_row_count


@compile_inlined_kernel
def _push_root(target: np.ndarray, weights: np.ndarray, buffers: GrowthBuffers) -> None:
    """Divide the rows into those with `weights` and the others, and put the root on the stack."""
    rows = buffers.orders[1, 0]
    row_count = 0
    target_sum = 0.0
    weight = 0.0
    for row in range(len(weights)):
        buffers.weighted_targets[row] = target[row] * weights[row]
        target_sum += buffers.weighted_targets[row]
        weight += weights[row]
        # The row is written to both lists, and only the length of the right one advances.
        rows[np.uint64(row_count)] = buffers.other_rows[np.uint64(row - row_count)] = row
        row_count += weights[row] > 0
    for row in range(len(weights), len(buffers.other_rows)):
        buffers.other_rows[np.uint64(row - row_count)] = row
    root = buffers.stack[0]
    root.start = root.other_start = root.depth = root.parent = root.parent_order = 0
    root.stop = row_count
    root.other_stop = len(buffers.other_rows) - row_count
    root.target_sum = target_sum
    root.weight = weight


@compile_inlined_kernel
def _improve_split(
    split: _Split,
    ranked_features: RankedFeatures,
    features: np.ndarray,
    node: Any,
    rows: np.ndarray,
    weights: np.ndarray,
    tree_params: TreeParams,
    buffers: GrowthBuffers,
) -> _Split:
    """Return the best split of `node`, or `split` if none is better. The tried `features` are moved to the front.

    If every node tries every feature, the parent has already sorted the node's `rows`.
    """
    orders = buffers.orders[node.depth & 1]
    is_sampled = tree_params.max_features < len(features)
    for order in range(tree_params.max_features):
        if is_sampled:
            drawn = order + draw_integer(buffers.random_state, len(features) - order)
            features[order], features[drawn] = features[drawn], features[order]
        if node.depth == 0:
            filter_rows(ranked_features.sorted_rows[features[order]], weights, orders[order])
        elif is_sampled:
            sort_rows(ranked_features, features[order], rows, buffers.rank_bits, orders[order][node.start :])
    splits = buffers.splits
    for first in range(0, tree_params.max_features, DOUBLE_LANE_COUNT):
        lane_features = features[first : min(first + DOUBLE_LANE_COUNT, tree_params.max_features)]
        find_lane_splits(
            ranked_features, lane_features, orders[first:], node, buffers.weighted_targets, weights, tree_params, splits
        )
        for lane in range(len(lane_features)):
            if splits[SCORE, lane] > split.score:
                position = int(splits[POSITION, lane])
                split = _Split(
                    first + lane, splits[SCORE, lane], position, splits[LEFT_SUM, lane], splits[LEFT_WEIGHT, lane]
                )
    return split


@compile_inlined_kernel
def _partition_in_place(rows: np.ndarray, values: np.ndarray, threshold: float) -> int:
    """Move the `rows` whose value is at most `threshold` to the front, and return their count."""
    left_count = np.uint64(0)
    for i in range(len(rows)):
        row = rows[i]
        rows[i], rows[left_count] = rows[left_count], row
        left_count += np.uint64(values[row] <= threshold)
    return np.int64(left_count)  # type: ignore[return-value]


@compile_inlined_kernel
def _partition_order(
    order: np.ndarray, node: Any, middle: int, ranks: np.ndarray, first_right_rank: int, result: np.ndarray
) -> None:
    """Copy the rows of `node` from `order` to `result`, with those from `first_right_rank` on from `middle` on."""
    left = np.uint64(node.start)
    for i in range(np.uint64(node.start), np.uint64(node.stop)):
        row = order[i]
        is_left = ranks[row] < first_right_rank
        result[left if is_left else np.uint64(middle) + i - left] = row
        left += np.uint64(is_left)


@compile_inlined_kernel
def _replace_with_children(stack: np.ndarray, top: int, node_index: int, split: _Split, other_middle: int) -> None:
    """Replace the node at `top` of `stack` with its left child, followed by its right child."""
    left = stack[top]
    left.depth += 1
    left.parent = node_index
    left.parent_order = split.order
    stack[top + 1] = left
    right = stack[top + 1]
    left.stop = right.start = split.position
    left.other_stop = right.other_start = other_middle
    left.target_sum = split.left_sum
    left.weight = split.left_weight
    right.target_sum -= split.left_sum
    right.weight -= split.left_weight
