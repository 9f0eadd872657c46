"""A small builder of ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from edge_runtime import __version__

INPUT_NAME = "features"
OUTPUT_NAME = "estimate"
# Old enough for the ONNX Runtime builds that ship for companion computers.
OPSETS = {"": 15, "ai.onnx.ml": 1}
_IR_VERSION = 8


class GraphBuilder:
    """Accumulates the nodes and constants of a graph. Tensors are referred to by name.

    `dtype` is the default type of constants, and so the precision of the converters' own arithmetic.
    """

    def __init__(self, dtype: type = np.float32) -> None:
        self.dtype = dtype
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._name_count = 0

    def _generate_name(self) -> str:
        self._name_count += 1
        return f"t{self._name_count}"

    def add_constant(self, values: Any, dtype: type | None = None) -> str:
        """Add `values` as an initializer of `dtype`, by default the graph's, and return its name."""
        self._constants.append(numpy_helper.from_array(np.asarray(values, dtype or self.dtype), self._generate_name()))
        return self._constants[-1].name

    def add_node(self, operator: str, *inputs: Any, output_count: int = 1, **attributes: Any) -> str:
        """Add an `operator` node, and return its last output. `inputs` that are not names become constants."""
        input_names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output_names = [self._generate_name() for _ in range(output_count)]
        self._nodes.append(helper.make_node(operator, input_names, output_names, **attributes))
        return self._nodes[-1].output[-1]

    def cast_tensor(self, tensor: str, dtype: type) -> str:
        """Add a node that casts `tensor` to `dtype`, and return the name of its output."""
        return self.add_node("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def slice_columns(self, tensor: str, start: int, stop: int) -> str:
        """Add a node that takes the columns `start:stop` of `tensor`, and return the name of its output."""
        return self.add_node("Slice", tensor, *(self.add_constant([index], np.int64) for index in (start, stop, 1)))

    def inline_model(self, model: onnx.ModelProto, tensor: str, *, has_extra_columns: bool = False) -> str:
        """Add the nodes of a one-input, one-output `model` that reads `tensor`, and return the name of its output.

        If `has_extra_columns`, `tensor` is wider than the model's input, and the model reads its first columns.
        """
        column_count = model.graph.input[0].type.tensor_type.shape.dim[1].dim_value
        first_columns = self.slice_columns(tensor, 0, column_count) if has_extra_columns else tensor
        graph = onnx.compose.add_prefix_graph(model.graph, f"{self._generate_name()}_")
        for node in graph.node:
            # Trees index their own columns, and the runtime's tree kernel only handles those that read the graph input.
            source = tensor if node.op_type == "TreeEnsembleRegressor" else first_columns
            node.input[:] = [source if name == graph.input[0].name else name for name in node.input]
        self._nodes += graph.node
        self._constants += graph.initializer
        return graph.output[0].name

    def build_model(self, output_tensor: str, feature_count: int) -> onnx.ModelProto:
        """Return the model, with `feature_count` input columns. The last node must produce `output_tensor`."""
        self._nodes[-1].output[list(self._nodes[-1].output).index(output_tensor)] = OUTPUT_NAME
        graph = helper.make_graph(
            self._nodes,
            "spadmap",
            [_make_matrix_info(INPUT_NAME, feature_count)],
            [_make_matrix_info(OUTPUT_NAME, 1)],
            self._constants,
        )
        opsets: Sequence[onnx.OperatorSetIdProto] = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="spadmap", producer_version=__version__
        )


def _make_matrix_info(name: str, column_count: int) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["rows", column_count])
