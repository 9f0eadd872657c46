"""A kernel for k-nearest-neighbour regression.

Each pixel's search starts from the previous pixel's neighbours, which are usually nearly the same.
"""

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from edge_runtime.core.jit import compile_allocating_kernel
from edge_runtime.model.engines.linear import find_affine_chain

_MAX_FEATURE_COUNT = 40  # beyond this, ONNX Runtime's matrix product gains more than its TopK loses
_TIE_BREAK_STEP = 1e-12  # per training row, so that a tie does not depend on the previous pixel


class NearestNeighbours:
    """Replaces `nodes`: an affine similarity to each training row, then TopK, Gather and ReduceMean.

    `similarity` contains the values from `find_affine_chain`, and `values` the target of each training row.
    """

    def __init__(
        self, nodes: list[onnx.NodeProto], similarity: np.ndarray, neighbour_count: int, values: np.ndarray
    ) -> None:
        self.nodes = nodes
        self._weights = similarity[1:] - similarity[0]
        self._offsets = similarity[0] - _TIE_BREAK_STEP * np.arange(len(values))
        self._neighbour_count = neighbour_count
        self._values = values.astype(float)

    @classmethod
    def find_in_graph(cls, graph: onnx.ModelProto) -> list[NearestNeighbours]:
        """Return a replacement for each nearest-neighbour subgraph of `graph`."""
        producers = {name: node for node in graph.graph.node for name in node.output}
        constants = {constant.name: constant for constant in graph.graph.initializer}
        matches = []
        for mean in (node for node in graph.graph.node if node.op_type == "ReduceMean"):
            gather = producers.get(mean.input[0])
            top_k = producers.get(gather.input[1]) if gather and gather.op_type == "Gather" else None
            if not (
                gather and top_k and top_k.op_type == "TopK" and constants.keys() >= {gather.input[0], top_k.input[1]}
            ):
                continue
            values = to_array(constants[gather.input[0]])
            neighbour_count = int(to_array(constants[top_k.input[1]])[0])
            chain = find_affine_chain(graph, top_k.input[0], _MAX_FEATURE_COUNT)
            if chain is None:
                continue
            nodes, similarity = chain
            has_value_per_row = values.dtype == np.float32 and values.shape == similarity.shape[1:]
            if has_value_per_row and 0 < neighbour_count <= len(values):
                matches.append(cls([*nodes, top_k, gather, mean], similarity, neighbour_count, values))
        return matches

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """Return the mean target of the nearest training rows, for float32 (feature, sample) `columns`."""
        return np.asarray(
            _compute_neighbour_means(columns, self._weights, self._offsets, self._neighbour_count, self._values)
        )


@compile_allocating_kernel
def _compute_neighbour_means(
    columns: np.ndarray, weights: np.ndarray, offsets: np.ndarray, neighbour_count: int, values: np.ndarray
) -> np.ndarray:
    means = np.empty(columns.shape[1], np.float32)
    similarities = np.empty(len(values))
    nearest = np.arange(neighbour_count)
    nearest_similarities = np.empty(neighbour_count)
    for pixel in range(len(means)):
        for row in range(len(values)):
            similarities[row] = offsets[row]
        for feature in range(len(weights)):
            value = np.float64(columns[feature, pixel])
            for row in range(len(values)):
                similarities[row] += value * weights[feature, row]
        for k in range(neighbour_count):
            nearest_similarities[k] = similarities[nearest[k]]
            similarities[nearest[k]] = -np.inf
        farthest = nearest_similarities.argmin()
        min_similarity = nearest_similarities[farthest]
        for row in range(len(values)):
            if similarities[row] > min_similarity:
                nearest[farthest] = row
                nearest_similarities[farthest] = similarities[row]
                farthest = nearest_similarities.argmin()
                min_similarity = nearest_similarities[farthest]
        total = 0.0
        for k in range(neighbour_count):
            total += values[nearest[k]]
        means[pixel] = total / neighbour_count
    return means
