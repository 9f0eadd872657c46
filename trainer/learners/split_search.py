"""The search for a tree node's best split, in which each lane of a vector scans the rows in one feature's order."""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from edge_runtime.core.jit import compile_inlined_kernel
from edge_runtime.core.vectors import broadcast_double, pack_doubles, select_greater, store_vector

# The rows of the (field, lane) array that `find_lane_splits` fills.
SCORE, POSITION, LEFT_SUM, LEFT_WEIGHT = SPLIT_FIELDS = range(4)
_ONE = np.uint64(1)  # numba promotes a mix of signed and unsigned integers to float


class RankedFeatures(NamedTuple):
    """Presorted features, each array of shape (feature, row). `values` has the training rows, then the test rows."""

    values: np.ndarray  # rounded to float32, as by the libraries
    ranks: np.ndarray  # each training row's index in sorted order
    sorted_rows: np.ndarray  # the training row of each rank
    has_ties: bool  # whether any feature has equal values in two training rows

    @classmethod
    def from_rows(cls, x_train: np.ndarray, x_test: np.ndarray) -> RankedFeatures:
        """Sort the columns of `x_train`, and append `x_test`. Both have shape (row, feature)."""
        values = np.ascontiguousarray(np.vstack([x_train, x_test]).astype(np.float32).T, float)
        order = np.argsort(values[:, : len(x_train)], axis=1, kind="stable")
        has_ties = not np.diff(np.take_along_axis(values, order, axis=1)).all()
        return cls(values, np.argsort(order, axis=1).astype(np.uint32), order.astype(np.uint32), has_ties)


class TreeParams(NamedTuple):
    """The limits on a tree's growth, with scikit-learn's names."""

    max_depth: int
    min_samples_split: int
    min_samples_leaf: int
    max_features: int  # features tried at each node
    l2_penalty: float = 0.0  # XGBoost's lambda


@compile_inlined_kernel
def filter_rows(rows: np.ndarray, weights: np.ndarray, result: np.ndarray) -> None:
    """Write the `rows` with non-zero `weights` to the start of `result`, which must be as long as `rows`."""
    count = np.uint64(0)
    for row in rows:
        result[count] = row
        count += np.uint64(weights[row] > 0)


@compile_inlined_kernel
def sort_rows(
    ranked_features: RankedFeatures, feature: int, rows: np.ndarray, rank_bits: np.ndarray, result: np.ndarray
) -> None:
    """Write `rows` to `result` in the order of `feature`.

    Setting the rows' ranks in `rank_bits` sorts them in one pass. The bit set is all zeros before and after.
    """
    ranks = ranked_features.ranks[feature]
    sorted_rows = ranked_features.sorted_rows[feature]
    for row in rows:
        rank = ranks[row]
        rank_bits[np.uint64(rank >> 6)] |= _ONE << np.uint64(rank & 63)
    count = np.uint64(0)
    for word in range(len(rank_bits)):
        bits = rank_bits[word]
        rank_bits[word] = 0
        while bits:
            result[count] = sorted_rows[np.uint64(64 * word) + trailing_zeros(bits)]  # type: ignore[call-arg]
            bits &= bits - _ONE
            count += _ONE


@compile_inlined_kernel
def _select_lane_rows(array: np.ndarray, indices: Any, count: int) -> tuple[np.ndarray, ...]:
    """Return a row of `array` for each lane, by the first `count` of `indices`. Any further lanes repeat the last."""
    last = count - 1
    return array[indices[0]], array[indices[min(1, last)]], array[indices[min(2, last)]], array[indices[min(3, last)]]


@compile_inlined_kernel
def find_lane_splits(
    ranked_features: RankedFeatures,
    features: np.ndarray,
    orders: np.ndarray,
    node: Any,
    weighted_targets: np.ndarray,
    weights: np.ndarray,
    tree_params: TreeParams,
    splits: np.ndarray,
) -> None:
    """Fill the (field, lane) `splits` with the best split of `node` on each of the first four `features`.

    ``orders[lane, node.start : node.stop]`` are the node's rows in the order of ``features[lane]``. A split's position
    is that of its first right row there, and its score is 0 if the feature allows no split.
    """
    lane_orders = _select_lane_rows(orders, (0, 1, 2, 3), len(features))
    values = _select_lane_rows(ranked_features.values, features, len(features))
    has_unit_weights = node.weight == node.stop - node.start
    zero = broadcast_double(0)
    one = broadcast_double(1)
    penalty = broadcast_double(tree_params.l2_penalty)
    node_sum = broadcast_double(node.target_sum)
    node_weight = broadcast_double(node.weight)
    left_sum = left_weight = previous_values = best_score = best_position = best_sum = best_weight = zero
    position = broadcast_double(node.start)
    first_position = np.uint64(node.start + tree_params.min_samples_leaf)
    for i in range(np.uint64(node.start), np.uint64(node.stop - tree_params.min_samples_leaf + 1)):
        a, b, c, d = lane_orders[0][i], lane_orders[1][i], lane_orders[2][i], lane_orders[3][i]
        right_sum = node_sum - left_sum
        left_divisor = left_weight + penalty
        right_divisor = node_weight - left_weight + penalty
        numerator = left_sum * left_sum * right_divisor + right_sum * right_sum * left_divisor
        score = numerator / (left_divisor * right_divisor)  # the two children's scores, with only one division
        if ranked_features.has_ties:
            lane_values = pack_doubles(values[0][a], values[1][b], values[2][c], values[3][d])
            score = select_greater(lane_values, previous_values, score, zero)
            previous_values = lane_values
        if i >= first_position:
            best_position = select_greater(score, best_score, position, best_position)
            best_sum = select_greater(score, best_score, left_sum, best_sum)
            best_weight = select_greater(score, best_score, left_weight, best_weight)
            best_score = select_greater(score, best_score, score, best_score)
        position = position + one
        left_sum = left_sum + pack_doubles(
            weighted_targets[a], weighted_targets[b], weighted_targets[c], weighted_targets[d]
        )
        left_weight = left_weight + (
            one if has_unit_weights else pack_doubles(weights[a], weights[b], weights[c], weights[d])
        )
    store_vector(splits, SCORE, best_score)
    store_vector(splits, POSITION, best_position)
    store_vector(splits, LEFT_SUM, best_sum)
    store_vector(splits, LEFT_WEIGHT, best_weight)
