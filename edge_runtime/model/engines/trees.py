"""Compilation of an ONNX TreeEnsembleRegressor node into a program for the tree kernel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from edge_runtime.core.errors import ModelError
from edge_runtime.model.engines import tree_kernel
from edge_runtime.model.engines.binning import GROUPED_FEATURE_COUNT, build_bins
from edge_runtime.model.engines.threshold_sets import DigitTables
from edge_runtime.model.engines.tree_kernel import LEAF_FLAG, MAX_BATCH_TREE_COUNT, TreeProgram

_MAX_LEAF_RATIO = 1000  # of the largest leaf value to the median of its tree
_QUANTISATION_STEP_COUNT = 2**30  # over the summed ranges of the trees, so that the kernel's sums fit in int32
_LEADING_DEPTH = 4  # the levels from the roots in which the uses of each feature are counted
_TARGET_BATCH_LEAF_COUNT = 2000
_SUPPORTED_MODES = {b"LEAF", b"BRANCH_LEQ", b"BRANCH_LT"}


def is_supported(node: onnx.NodeProto) -> bool:
    """Return whether the tree kernel can compute `node`. ONNX Runtime computes all other nodes."""
    if node.op_type != "TreeEnsembleRegressor":
        return False
    attributes = {attribute.name: attribute for attribute in node.attribute}
    strings = {name: attribute.s for name, attribute in attributes.items()}
    return (
        {"nodes_values", "target_weights", "n_targets"} <= attributes.keys()
        and "base_values_as_tensor" not in attributes
        and attributes["n_targets"].i == 1
        and strings.get("aggregate_function", b"SUM") == b"SUM"
        and strings.get("post_transform", b"NONE") == b"NONE"
        and set(attributes["nodes_modes"].strings) <= _SUPPORTED_MODES
        and _can_quantise_leaves(
            np.abs(attributes["target_weights"].floats), np.array(attributes["target_treeids"].ints)
        )
    )


def _can_quantise_leaves(magnitudes: np.ndarray, trees: np.ndarray) -> bool:
    """Return whether 30-bit integers resolve the leaves of the tree that has the largest leaf value."""
    tree_magnitudes = magnitudes[(trees == trees[magnitudes.argmax()]) & (magnitudes > 0)]
    return not len(tree_magnitudes) or bool(tree_magnitudes.max() <= _MAX_LEAF_RATIO * np.median(tree_magnitudes))


class TreeEnsemble:
    """A tree ensemble compiled from an ONNX `node`. `thresholds` contains each used feature's sorted thresholds."""

    def __init__(self, node: onnx.NodeProto) -> None:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        forest = _Forest.from_attributes(attributes)
        self.thresholds = {
            int(feature): np.unique(forest.thresholds[forest.is_branch & (forest.features == feature)])
            for feature in np.unique(forest.features[forest.is_branch])
        }
        self._bins = build_bins(self.thresholds)
        self._program = _compile_program(forest, self.thresholds, sum(attributes.get("base_values", [])))

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """Return the estimate of each pixel of the contiguous, finite, float32 (feature, pixel) `columns`."""
        result = np.empty(columns.shape[1], np.float32)
        tree_kernel.evaluate_ensemble(columns, self._bins, self._program, result)
        return result


@dataclass(frozen=True)
class _Forest:
    """All nodes of all trees. A branch goes left when its feature is at most its threshold."""

    trees: np.ndarray  # each node's tree index
    roots: np.ndarray
    is_branch: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    left: np.ndarray
    right: np.ndarray
    values: np.ndarray

    @classmethod
    def from_attributes(cls, attributes: dict[str, Any]) -> _Forest:
        """Build the node arrays from the `attributes` of an ONNX node."""
        trees = np.array(attributes["nodes_treeids"], np.int64) << 32
        keys = trees + attributes["nodes_nodeids"]
        order = np.argsort(keys)

        def find_node_indices(node_keys: np.ndarray) -> np.ndarray:
            return order[np.minimum(np.searchsorted(keys[order], node_keys), len(keys) - 1)]

        modes = np.array(attributes["nodes_modes"])
        thresholds = np.array(attributes["nodes_values"], np.float32)
        is_strict = modes == b"BRANCH_LT"
        thresholds[is_strict] = np.nextafter(thresholds[is_strict], np.float32("-inf"))
        leaves = find_node_indices(
            (np.array(attributes["target_treeids"], np.int64) << 32) + attributes["target_nodeids"]
        )
        _, roots, tree_indices = np.unique(trees, return_index=True, return_inverse=True)
        return cls(
            trees=tree_indices,
            roots=roots,
            is_branch=modes != b"LEAF",
            features=np.array(attributes["nodes_featureids"]),
            thresholds=thresholds,
            left=find_node_indices(trees + attributes["nodes_truenodeids"]),
            right=find_node_indices(trees + attributes["nodes_falsenodeids"]),
            values=np.bincount(leaves, attributes["target_weights"], len(keys)),
        )


def _compile_program(forest: _Forest, thresholds: dict[int, np.ndarray], base: float) -> TreeProgram:
    """Return the program for `forest` and its sorted `thresholds`. Raise ModelError if its nodes do not form trees."""
    branches = np.flatnonzero(forest.is_branch)
    has_branches = forest.is_branch[forest.roots]
    children = np.concatenate([forest.left[branches], forest.right[branches]])
    # The kernel does no bounds checks, so every node must have exactly one parent, in its own tree.
    parent_counts = np.bincount(np.concatenate([children, forest.roots]), minlength=len(forest.trees))
    if (parent_counts != 1).any() or (forest.trees[children] != np.tile(forest.trees[branches], 2)).any():
        raise ModelError("the nodes of its tree ensemble do not form trees")
    leaves = np.flatnonzero(~forest.is_branch & has_branches[forest.trees])
    leaves = leaves[np.argsort(forest.trees[leaves], kind="stable")]
    _, starts, leaf_trees = np.unique(forest.trees[leaves], return_index=True, return_inverse=True)
    node_codes = np.zeros(len(forest.trees), np.uint32)
    node_codes[branches] = np.arange(len(branches))
    node_codes[leaves] = LEAF_FLAG + np.arange(len(leaves))

    values = forest.values[leaves]
    lows, highs = (extreme.reduceat(values, starts) for extreme in (np.minimum, np.maximum))
    step = float((highs - lows).sum()) / _QUANTISATION_STEP_COUNT or 1.0
    leaf_starts = np.append(starts, len(leaves))
    batch_size = max(1, min(MAX_BATCH_TREE_COUNT, _TARGET_BATCH_LEAF_COUNT * len(starts) // max(len(leaves), 1)))
    batch_starts = np.append(np.arange(0, len(starts), batch_size), len(starts))
    left_codes, right_codes = node_codes[children].reshape(2, -1)
    digit_tables = DigitTables.from_threshold_counts([len(values) for values in thresholds.values()])
    slots = digit_tables.find_slots(*_index_thresholds(forest, branches, thresholds))
    branch_fields = np.column_stack([slots, left_codes, right_codes])
    return TreeProgram(
        branches=branch_fields.astype(np.uint32).ravel(),
        digit_tables=digit_tables,
        roots=node_codes[forest.roots[has_branches]],
        batch_starts=batch_starts,
        leaf_starts=leaf_starts,
        values=np.rint((values - lows[leaf_trees]) / step).astype(np.int32),
        base=float(base + lows.sum() + forest.values[forest.roots[~has_branches]].sum()),
        step=step,
        leading_features=_find_leading_features(forest),
        max_leaf_count=int(np.diff(leaf_starts[batch_starts]).max(initial=0)),
    )


def _index_thresholds(
    forest: _Forest, branches: np.ndarray, thresholds: dict[int, np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of each branch's feature among `thresholds`, and of its threshold among that feature's."""
    feature_indices = np.searchsorted(list(thresholds), forest.features[branches])
    threshold_indices = np.zeros(len(branches), np.int64)
    for feature_index, values in enumerate(thresholds.values()):
        uses_feature = feature_indices == feature_index
        threshold_indices[uses_feature] = np.searchsorted(values, forest.thresholds[branches[uses_feature]])
    return feature_indices, threshold_indices


def _find_leading_features(forest: _Forest) -> np.ndarray:
    """Return the indices, among the used features, of those that are tested most often near the roots."""
    used_features = np.unique(forest.features[forest.is_branch])
    nodes = forest.roots
    weights = np.zeros(len(used_features))
    for depth in range(_LEADING_DEPTH):
        nodes = nodes[forest.is_branch[nodes]]
        weights += (
            np.bincount(np.searchsorted(used_features, forest.features[nodes]), minlength=len(used_features)) / 3**depth
        )
        nodes = np.concatenate([forest.left[nodes], forest.right[nodes]])
    return np.argsort(-weights, kind="stable")[:GROUPED_FEATURE_COUNT].copy()
