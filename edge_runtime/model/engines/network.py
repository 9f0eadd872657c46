"""Compilation of ONNX nodes into a `Network`: adapted models, Gaussian processes, SVR, KELM and neural networks.

Each tensor is traced as an affine function of the network's planes, so that scaling, slicing, concatenation and
matrix products all fold into the weights of the next non-linear layer. The tracing assumes the tensor layouts that the
trainer writes. The registry's comparison with ONNX Runtime rejects a graph that has others.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from edge_runtime.model.engines.network_kernel import Activation, Network

_MAX_INPUT_COUNT = 400  # the tracing needs memory in proportion to its square
_MAX_LAYER_COUNT = 64
_MIN_SINGULAR_VALUE_RATIO = 3e-6  # to the largest; a smaller one is the float32 rounding of collinear features
_MAX_FACTORISED_RANK = 12
_LOG2_E = math.log2(math.e)


class _UnsupportedNodeError(Exception):
    """A node that a `Network` cannot express."""


class _Affine(NamedTuple):
    """The (sample, column) tensor ``planes @ weights + offsets``."""

    weights: np.ndarray  # (plane, column)
    offsets: np.ndarray

    def scale(self, factors: Any) -> _Affine:
        """Return the tensor with its columns multiplied by `factors`."""
        return _Affine(self.weights * factors, self.offsets * factors)

    def shift(self, addends: Any) -> _Affine:
        """Return the tensor with `addends` added to its columns."""
        return _Affine(self.weights, self.offsets + np.broadcast_to(addends, self.offsets.shape))


class _HiddenUnits(NamedTuple):
    """The tensor ``activation(arguments)``. It becomes a layer once a later node sums its columns."""

    activation: Activation
    arguments: _Affine


def compile_network(graph: onnx.ModelProto, input_widths: dict[str, int]) -> Network | None:
    """Compile a graph for the network kernel.

    Parameters
    ----------
    graph : onnx.ModelProto
        A graph whose output is a float32 column.
    input_widths : dict of str to int
        The column count of each input tensor. In this order, their columns are the inputs of the network.

    Returns
    -------
    Network or None
        None if a node is not supported. That includes float64 nodes, which the trainer writes only where float32 is
        not accurate enough.
    """
    if sum(input_widths.values()) > _MAX_INPUT_COUNT:
        return None
    tracer = _Tracer(graph.graph.initializer, input_widths)
    try:
        for node in graph.graph.node:
            tracer.trace_node(node)
        return tracer.build_network(graph.graph.output[0].name)
    except _UnsupportedNodeError, ValueError:  # NumPy raises ValueError for shapes that do not match
        return None


class _Tracer:
    """Collects the layers that a graph's nodes amount to."""

    def __init__(self, constants: Sequence[onnx.TensorProto], input_widths: dict[str, int]) -> None:
        self._input_count = sum(input_widths.values())
        self._identity = np.eye(self._input_count + _MAX_LAYER_COUNT)
        self._centres = np.zeros(len(self._identity), np.float32)
        self._layers: list[tuple[_HiddenUnits, np.ndarray]] = []
        self._tensors: dict[str, Any] = {constant.name: to_array(constant) for constant in constants}
        first_plane = 0
        for name, width in input_widths.items():
            self._tensors[name] = self._select_planes(first_plane, width)
            first_plane += width

    def trace_node(self, node: onnx.NodeProto) -> None:
        """Record the output of `node`."""
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        operands = [self._tensors.get(name) for name in node.input]
        self._tensors[node.output[0]] = self._trace_operator(node.op_type, operands, attributes)

    def _trace_operator(self, operator: str, operands: list[Any], attributes: dict[str, Any]) -> Any:
        match operator, *operands:
            case "Cast", tensor if attributes["to"] == onnx.TensorProto.FLOAT:
                return tensor
            case "Identity", tensor:
                return tensor
            case "Reshape", _Affine() as tensor, np.ndarray() as shape if list(shape) == [-1, len(tensor.offsets)]:
                return tensor
            case "Add", _Affine() as first, _Affine() as second:
                return _Affine(first.weights + second.weights, first.offsets + second.offsets)
            case "Add", _Affine() as tensor, np.ndarray() as addends:
                return tensor.shift(addends)
            case "Sub", _Affine() as tensor, np.ndarray() as centres:
                self._record_centres(tensor, centres)
                return tensor.shift(-centres)
            case "Mul", _Affine() as tensor, np.ndarray() as factors if factors.ndim <= 1:
                return tensor.scale(factors)
            case "Div", _Affine() as tensor, np.ndarray() as divisors if divisors.ndim <= 1 and divisors.all():
                return tensor.scale(1 / divisors.astype(float))
            case "Slice", _Affine() as tensor, start, stop, np.ndarray() as axes if list(axes) == [1]:
                columns = slice(*start, *stop)
                return _Affine(tensor.weights[:, columns], tensor.offsets[columns])
            case "Concat", *tensors if attributes["axis"] == 1 and all(type(part) is _Affine for part in tensors):
                return _Affine(*map(np.hstack, zip(*tensors, strict=True)))
            case "Pad", _Affine() as tensor, pads, np.ndarray() as value if list(pads) == [0, 0, 0, 1]:
                return _Affine(np.pad(tensor.weights, ((0, 0), (0, 1))), np.append(tensor.offsets, value))
            case "Gemm" | "MatMul", np.ndarray() as matrix, tensor if attributes in ({}, {"transB": 1}):
                return self._multiply_matrix(tensor, matrix.T)  # an RBF sum has its samples along the rows
            case "Gemm" | "MatMul", tensor, np.ndarray() as matrix if not attributes:
                return self._multiply_matrix(tensor, matrix)
            case "Gemm", tensor, np.ndarray() as matrix, np.ndarray() as addends if not attributes:
                return self._multiply_matrix(tensor, matrix).shift(addends)
            case _, _Affine() as tensor, *constants:
                return self._trace_activation(operator, tensor, constants, attributes)
        raise _UnsupportedNodeError

    def _trace_activation(
        self, operator: str, tensor: _Affine, constants: list[Any], attributes: dict[str, Any]
    ) -> _Affine | _HiddenUnits:
        """Trace a non-linear `operator` on `tensor`. `Max`, `Log` and `Pow` convert a single column to SPAD."""
        match operator, *constants:
            case ("Exp",):
                return _HiddenUnits(Activation.EXP2, self._factorise(tensor.scale(_LOG2_E)))
            case ("Tanh",):
                return _HiddenUnits(Activation.TANH, tensor)
            case ("ReduceSumSquare",) if attributes == {"axes": [1]}:
                return self._add_layer(_HiddenUnits(Activation.SQUARE, tensor), np.ones(len(tensor.offsets)))
            case ("Log",):
                return self._activate_column(Activation.LOG2, tensor).scale(1 / _LOG2_E)
            case "Max", np.ndarray() as limit:
                return self._activate_column(Activation.RELU, tensor.shift(-limit)).shift(limit)
            case "Pow", np.ndarray() as exponent if exponent.item() % 1:  # so that a negative base gives NaN
                logarithms = self._activate_column(Activation.LOG2, tensor)
                return self._activate_column(Activation.EXP2, logarithms.scale(exponent.item()))
        raise _UnsupportedNodeError

    def _select_planes(self, first_plane: int, plane_count: int) -> _Affine:
        return _Affine(self._identity[:, first_plane : first_plane + plane_count], np.zeros(plane_count))

    def _record_centres(self, tensor: _Affine, centres: np.ndarray) -> None:
        """Have the kernel subtract `centres` from the inputs that are columns of `tensor`, which limits rounding."""
        is_plane = (np.count_nonzero(tensor.weights, axis=0) == 1) & (tensor.offsets == 0)
        inputs, columns = np.nonzero((tensor.weights[: self._input_count] == 1) & is_plane)
        self._centres[inputs] = np.broadcast_to(centres, tensor.offsets.shape)[columns]

    def _factorise(self, tensor: _Affine) -> _Affine:
        """Return `tensor` as a function of fewer, new planes, if its weights have a rank that saves products.

        The ten log ratios of five bands have rank four, and so have the RBF centres of a model that is adapted on them.
        """
        norms = np.linalg.norm(tensor.weights, axis=1)
        used = np.flatnonzero(norms)
        left, singular_values, right = np.linalg.svd(tensor.weights[used] / norms[used, None], full_matrices=False)
        rank = np.count_nonzero(singular_values > _MIN_SINGULAR_VALUE_RATIO * singular_values.max(initial=0))
        if rank > _MAX_FACTORISED_RANK or rank * (len(used) + len(tensor.offsets)) >= np.count_nonzero(tensor.weights):
            return tensor
        first_plane = self._input_count + len(self._layers)
        for axis in range(rank):
            weights = self._identity[:, used] @ (norms[used] * singular_values[axis] * left[:, axis])[:, None]
            self._activate_column(Activation.IDENTITY, _Affine(weights, -self._centres @ weights))
        scores = self._select_planes(first_plane, int(rank))
        return self._multiply_matrix(scores, right[:rank]).shift(tensor.offsets + self._centres @ tensor.weights)

    def _multiply_matrix(self, tensor: Any, matrix: np.ndarray) -> _Affine:
        if isinstance(tensor, _Affine) and matrix.ndim == 2:
            return _Affine(tensor.weights @ matrix, tensor.offsets @ matrix)
        if isinstance(tensor, _HiddenUnits) and matrix.shape[1:] == (1,):
            return self._add_layer(tensor, matrix[:, 0])
        raise _UnsupportedNodeError

    def _activate_column(self, activation: Activation, column: _Affine) -> _Affine:
        return self._add_layer(_HiddenUnits(activation, column), np.ones(1))

    def _add_layer(self, units: _HiddenUnits, unit_weights: np.ndarray) -> _Affine:
        """Add the layer that sums `units` with `unit_weights`, and return its plane."""
        if len(self._layers) == _MAX_LAYER_COUNT or units.arguments.offsets.shape != unit_weights.shape:
            raise _UnsupportedNodeError
        self._layers.append((units, unit_weights))
        return self._select_planes(self._input_count + len(self._layers) - 1, 1)

    def build_network(self, output_name: str) -> Network:
        """Return the network whose last plane is the tensor `output_name`."""
        output = self._tensors.get(output_name)
        if not isinstance(output, _Affine):
            raise _UnsupportedNodeError
        self._activate_column(Activation.IDENTITY, output)
        weights = np.vstack([units.arguments.weights.T for units, _ in self._layers])
        offsets = np.concatenate([units.arguments.offsets for units, _ in self._layers])
        term_units, term_planes = np.nonzero(weights)
        return Network(
            centres=self._centres[: self._input_count],
            activations=np.array([units.activation for units, _ in self._layers], np.int64),
            unit_starts=np.cumsum([0, *(len(unit_weights) for _, unit_weights in self._layers)]).astype(np.uint32),
            unit_offsets=(offsets + weights @ self._centres).astype(np.float32),
            unit_weights=np.concatenate([unit_weights for _, unit_weights in self._layers]).astype(np.float32),
            term_starts=np.searchsorted(term_units, np.arange(len(weights) + 1)).astype(np.uint32),
            term_planes=term_planes.astype(np.uint32),
            term_weights=weights[term_units, term_planes].astype(np.float32),
        )
