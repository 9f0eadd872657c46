"""An engine for graphs that are one weighted sum. Transposing the input for ONNX Runtime takes longer than the sum."""

from collections.abc import Callable

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from edge_runtime.core.jit import compile_kernel

_MAX_FEATURE_COUNT = 2000
_BLOCK_SIZE = 2048  # samples whose sums are accumulated at a time
_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "Cast": lambda x: x,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Gemm": lambda x, matrix, offset=0: x @ matrix + offset,
}


def find_affine_chain(
    graph: onnx.ModelProto, tensor_name: str, max_feature_count: int
) -> tuple[list[onnx.NodeProto], np.ndarray] | None:
    """Find the affine function from the input of `graph` to one of its tensors.

    Parameters
    ----------
    graph : onnx.ModelProto
        A graph with one (sample, feature) input.
    tensor_name : str
        The tensor at the end of the chain.
    max_feature_count : int
        The largest number of input features that is accepted.

    Returns
    -------
    (list of onnx.NodeProto, ndarray) or None
        The chain's nodes, and the tensor's values for a zero input followed by those for each unit vector. None if a
        node is not an affine function of its predecessor, or if there are too many features.
    """
    producers = {node.output[0]: node for node in graph.graph.node if node.input}
    constants = {constant.name: constant for constant in graph.graph.initializer}
    graph_input = graph.graph.input[0]
    feature_count = graph_input.type.tensor_type.shape.dim[1].dim_value
    chain: list[onnx.NodeProto] = []
    while node := producers.get(tensor_name):
        is_affine = node.op_type == "Cast" or (node.op_type in _OPERATORS and not node.attribute)
        if not is_affine or not constants.keys() >= set(node.input[1:]):
            return None
        chain = [node, *chain]
        tensor_name = node.input[0]
    if tensor_name != graph_input.name or feature_count > max_feature_count:
        return None
    values = np.eye(feature_count + 1, feature_count, -1)
    for node in chain:
        values = _OPERATORS[node.op_type](values, *(to_array(constants[name]) for name in node.input[1:]))
    return chain, values


class LinearEngine:
    """Computes ``weights @ features + offset``."""

    name = "linear"

    def __init__(self, weights: np.ndarray, offset: float) -> None:
        self.weights = weights
        self.offset = offset

    @classmethod
    def from_graph(cls, graph: onnx.ModelProto) -> LinearEngine | None:
        """Return the engine for `graph`, or None if its output is not an affine function of its input."""
        chain = find_affine_chain(graph, graph.graph.output[0].name, _MAX_FEATURE_COUNT)
        if chain is None:
            return None
        _, outputs = chain
        values = outputs[:, 0]
        return cls(values[1:] - values[0], float(values[0]))

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """Return the estimate of each sample of the float32 (feature, sample) `columns`."""
        estimates = np.empty(columns.shape[1], np.float32)
        _compute_weighted_sums(columns, self.weights, self.offset, np.empty(_BLOCK_SIZE), estimates)
        return estimates


@compile_kernel
def _compute_weighted_sums(
    columns: np.ndarray, weights: np.ndarray, offset: float, sums: np.ndarray, estimates: np.ndarray
) -> None:
    """Fill `estimates`. The sums are float64, since adjacent bands have large weights of opposite sign."""
    for first in range(0, len(estimates), len(sums)):
        block = estimates[first : first + len(sums)]
        sums[:] = offset
        for feature in range(len(weights)):
            values = columns[feature, first:]
            weight = weights[feature]
            for i in range(len(block)):
                sums[i] += weight * values[i]
        for i in range(len(block)):
            block[i] = sums[i]
