"""An engine that runs the nodes that it can in compiled kernels, and the others in ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
import onnx

from edge_runtime.model.engines.neighbours import NearestNeighbours
from edge_runtime.model.engines.network import compile_network
from edge_runtime.model.engines.onnx_runtime import compute_batch_size, open_session, run_batches
from edge_runtime.model.engines.trees import TreeEnsemble, is_supported


class KernelEngine:
    """Runs the supported tree ensembles of `graph`, and `neighbours`, in kernels that feed the remaining nodes.

    With `allows_network`, the remaining nodes run in the network kernel if it supports them all. Otherwise they run in
    ONNX Runtime.
    """

    name = "kernel"

    def __init__(
        self,
        graph: onnx.ModelProto,
        providers: Sequence[str],
        neighbours: Sequence[NearestNeighbours] = (),
        *,
        allows_network: bool = False,
    ) -> None:
        graph_input = graph.graph.input[0]
        self._input_name = graph_input.name
        self.ensembles = {node.output[0]: TreeEnsemble(node) for node in find_kernel_nodes(graph)}
        self._kernels = self.ensembles | {kernel.nodes[-1].output[0]: kernel for kernel in neighbours}
        replaced_outputs = {node.output[0] for kernel in neighbours for node in kernel.nodes}.union(self.ensembles)
        remaining_nodes = [node for node in graph.graph.node if node.output[0] not in replaced_outputs]
        self._input_widths = dict.fromkeys(self._kernels, 1)  # of the tensors that the remaining nodes read
        if any(graph_input.name in node.input for node in remaining_nodes):
            self._input_widths[graph_input.name] = graph_input.type.tensor_type.shape.dim[1].dim_value
        self.network = None
        self._session = None
        self._batch_size = compute_batch_size(graph)
        if remaining_nodes:
            remaining_graph = _make_subgraph(graph, remaining_nodes, self._input_widths)
            if allows_network:
                self.network = compile_network(remaining_graph, self._input_widths)
            if self.network is None and self._kernels:
                self._session = open_session(remaining_graph, providers)

    @property
    def has_kernels(self) -> bool:
        """Whether any node runs in a kernel. If none does, the engine cannot predict."""
        return bool(self._kernels or self.network)

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """Return the estimate of each sample of the float32 (feature, sample) `columns`."""
        feeds = {name: kernel.predict(columns)[None] for name, kernel in self._kernels.items()}
        if self._input_name in self._input_widths:
            feeds[self._input_name] = columns
        if self.network:
            return self.network.predict(np.vstack(list(feeds.values())) if self._kernels else columns)
        if self._session:
            return run_batches(self._session, feeds, self._batch_size)
        return next(iter(feeds.values()))[0]

    def move_to_thresholds(self, columns: np.ndarray) -> None:
        """Overwrite (feature, sample) `columns` with split thresholds and their adjacent floats.

        These are the values at which a comparison error in the kernel would show.
        """
        rng = np.random.default_rng(0)
        for ensemble_index, ensemble in enumerate(self.ensembles.values()):
            for feature, thresholds in ensemble.thresholds.items():
                samples = columns[feature, ensemble_index :: len(self.ensembles)]
                sampled_thresholds = rng.choice(thresholds, len(samples))
                directions = rng.choice(np.array([-1e30, 0, 1e30], np.float32), len(samples))
                samples[:] = np.nextafter(sampled_thresholds, sampled_thresholds + directions)


def _make_subgraph(
    graph: onnx.ModelProto, nodes: list[onnx.NodeProto], input_widths: dict[str, int]
) -> onnx.ModelProto:
    """Return the model of `nodes`, with the output and constants of `graph`, and float32 inputs of `input_widths`."""
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, width])
        for name, width in input_widths.items()
    ]
    subgraph = onnx.helper.make_graph(nodes, "rest", inputs, graph.graph.output, graph.graph.initializer)
    return onnx.helper.make_model(subgraph, opset_imports=graph.opset_import, ir_version=graph.ir_version)


def find_kernel_nodes(graph: onnx.ModelProto) -> list[onnx.NodeProto]:
    """Return the tree ensembles of `graph` that the kernel supports and that read the graph's input directly."""
    return [node for node in graph.graph.node if is_supported(node) and node.input[0] == graph.graph.input[0].name]
