"""Forests and boosting for scoring only: a tree keeps the leaf of each row, and not its splits.

A study fits thousands of ensembles to a few hundred rows, where the libraries spend most of their time on overhead.
These kernels select the same splits. The exported model is always fitted by the library itself.
"""

from typing import NamedTuple

import numpy as np

from edge_runtime.core.jit import compile_allocating_kernel, compile_kernel
from trainer.learners.split_search import RankedFeatures, TreeParams
from trainer.learners.tree_growth import TREE_NODE, GrowthBuffers, count_max_nodes, draw_integer, grow_tree

UNLIMITED_DEPTH = 1000


class Forest(NamedTuple):
    """A grown random forest. Its first trees, pruned, are the forests with fewer trees and with tighter limits."""

    trees: np.ndarray  # (tree, node), of `TREE_NODE`; unused nodes are zero
    leaf_indices: np.ndarray  # (tree, row)
    target_mean: float
    gains: np.ndarray  # by feature

    @property
    def byte_count(self) -> int:
        """The memory of the trees and leaves."""
        return self.trees.nbytes + self.leaf_indices.nbytes

    def predict_by_tree(
        self, tree_count: int, max_depth: int = UNLIMITED_DEPTH, min_samples_split: int = 2
    ) -> np.ndarray:
        """Return the (tree, row) predictions of the first `tree_count` trees, pruned to the two limits."""
        leaf_indices = self.leaf_indices[:tree_count]
        predictions = np.empty(leaf_indices.shape)
        node_count = self.trees.shape[1]
        _predict_pruned_trees(
            self.trees,
            leaf_indices,
            max_depth,
            min_samples_split,
            np.empty(node_count),
            np.empty(node_count, int),
            predictions,
        )
        return predictions + self.target_mean


@compile_kernel
def _predict_pruned_trees(
    trees: np.ndarray,
    leaf_indices: np.ndarray,
    max_depth: int,
    min_samples_split: int,
    values: np.ndarray,
    depths: np.ndarray,
    predictions: np.ndarray,
) -> None:
    """Fill `predictions`. A pruned node takes its parent's value. `values` and `depths` are buffers by node."""
    for tree_index in range(len(predictions)):
        tree = trees[tree_index]
        values[0] = tree[0].value
        depths[0] = 0
        for node in range(1, len(tree)):
            parent = np.uint64(tree[node].parent)
            depths[node] = depths[parent] + 1
            is_pruned = (depths[node] > max_depth) | (tree[parent].row_count < min_samples_split)
            values[node] = values[parent] if is_pruned else tree[node].value
        for row in range(predictions.shape[1]):
            predictions[tree_index, row] = values[leaf_indices[tree_index, row]]


def grow_forest(
    ranked_features: RankedFeatures,
    target: np.ndarray,
    bootstrap_counts: np.ndarray,
    feature_indices: np.ndarray,
    tree_params: TreeParams,
    seed: int,
) -> Forest:
    """Grow a random forest.

    Parameters
    ----------
    ranked_features : RankedFeatures
    target : ndarray of shape (train_row_count,)
    bootstrap_counts : ndarray of shape (tree_count, train_row_count)
        How often each tree draws each row.
    feature_indices : ndarray
        The features that the trees may use.
    tree_params : TreeParams
    seed : int
        The seed of the feature sampling.

    Returns
    -------
    Forest
        With the leaves of the training rows, followed by those of the test rows.
    """
    tree_count = len(bootstrap_counts)
    max_node_count = count_max_nodes(np.count_nonzero(bootstrap_counts, axis=1).max(), tree_params)
    forest = Forest(
        trees=np.zeros((tree_count, max_node_count), TREE_NODE),
        leaf_indices=np.empty((tree_count, ranked_features.values.shape[1]), np.uint32),
        target_mean=float(target.mean()),
        gains=np.zeros(len(ranked_features.values)),
    )
    _grow_bagged_trees(
        ranked_features,
        target - forest.target_mean,
        bootstrap_counts.astype(float),
        feature_indices.copy(),
        tree_params,
        GrowthBuffers.allocate(ranked_features, tree_params, seed),
        forest,
    )
    return forest


@compile_kernel
def _grow_bagged_trees(
    ranked_features: RankedFeatures,
    target: np.ndarray,
    weights: np.ndarray,
    features: np.ndarray,
    tree_params: TreeParams,
    buffers: GrowthBuffers,
    forest: Forest,
) -> None:
    for index in range(len(weights)):
        tree = forest.trees[index]
        leaf_indices = forest.leaf_indices[index]
        grow_tree(
            ranked_features, target, weights[index], features, tree_params, buffers, tree, leaf_indices, forest.gains
        )


def predict_boosting(
    ranked_features: RankedFeatures,
    target: np.ndarray,
    tree_count: int,
    learning_rate: float,
    subsample: float,
    tree_params: TreeParams,
    seed: int,
) -> np.ndarray:
    """Boost `tree_count` trees on the training rows and `target`, and return the predictions of the test rows."""
    predictions = np.full(ranked_features.values.shape[1], target.mean())
    _add_boosted_trees(
        ranked_features,
        np.ascontiguousarray(target, float),
        tree_count,
        learning_rate,
        subsample,
        tree_params,
        GrowthBuffers.allocate(ranked_features, tree_params, seed),
        np.empty(count_max_nodes(len(target), tree_params), TREE_NODE),
        predictions,
    )
    return predictions[len(target) :]


@compile_allocating_kernel
def _add_boosted_trees(
    ranked_features: RankedFeatures,
    target: np.ndarray,
    tree_count: int,
    learning_rate: float,
    subsample: float,
    tree_params: TreeParams,
    buffers: GrowthBuffers,
    tree: np.ndarray,
    predictions: np.ndarray,
) -> None:
    train_row_count = len(target)
    leaf_indices = np.empty(len(predictions), np.uint32)
    features = np.arange(len(ranked_features.values))
    gains = np.zeros(len(features))
    weights = np.ones(train_row_count)
    residuals = np.empty(train_row_count)
    for _ in range(tree_count):
        # Selection sampling draws exactly this many rows without replacement.
        remaining_draw_count = max(1, int(subsample * train_row_count))
        for row in range(train_row_count if subsample < 1 else 0):
            is_drawn = draw_integer(buffers.random_state, train_row_count - row) < remaining_draw_count
            weights[row] = is_drawn
            remaining_draw_count -= is_drawn
        for row in range(train_row_count):
            residuals[row] = target[row] - predictions[row]
        grow_tree(ranked_features, residuals, weights, features, tree_params, buffers, tree, leaf_indices, gains)
        for row in range(len(predictions)):
            predictions[row] += learning_rate * tree[leaf_indices[row]].value


def draw_bootstrap_counts(groups: np.ndarray, tree_count: int, seed: int) -> np.ndarray:
    """Return how often each tree draws each row, as (tree, row), when whole `groups` are drawn with replacement."""
    labels, group_codes = np.unique(groups, return_inverse=True)
    group_count = len(labels)
    draws = np.random.default_rng(seed).integers(group_count, size=(tree_count, group_count))
    counts = np.bincount((draws + group_count * np.arange(tree_count)[:, None]).ravel(), minlength=draws.size)
    return np.ascontiguousarray(counts.reshape(draws.shape)[:, group_codes])
