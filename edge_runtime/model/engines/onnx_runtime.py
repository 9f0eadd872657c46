"""An engine that runs any graph in ONNX Runtime. It is the reference for the other engines."""

from collections.abc import Sequence

import cv2
import numpy as np
import onnx
import onnxruntime

from edge_runtime.core.errors import ModelError

CPU_PROVIDER = "CPUExecutionProvider"
_VALUES_PER_RUN = 200_000  # in the graph's widest tensor, so that it stays in cache
_MIN_BATCH_SIZE = 128
_MAX_BATCH_SIZE = 8192
_LOG_SEVERITY_FATAL = 4


def open_session(graph: onnx.ModelProto, providers: Sequence[str]) -> onnxruntime.InferenceSession:
    """Open a single-threaded session for `graph`, since callers run their own threads.

    ModelError is raised if one of `providers` is unavailable, or if the graph cannot be loaded.
    """
    available = onnxruntime.get_available_providers()
    if missing := [provider for provider in providers if provider not in available]:
        raise ModelError(f"this ONNX Runtime has no {missing[0]}; it offers {', '.join(available)}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_SEVERITY_FATAL
    try:
        return onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=list(providers))
    except Exception as error:  # ONNX Runtime's errors share no base
        raise ModelError(f"ONNX Runtime cannot load the model: {str(error).splitlines()[0]}") from error


class RuntimeEngine:
    """Runs `graph`, which must take one float32 matrix with `feature_count` columns."""

    name = "onnxruntime"

    def __init__(self, graph: onnx.ModelProto, feature_count: int, providers: Sequence[str]) -> None:
        self._session = open_session(graph, providers)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or inputs[0].type != "tensor(float)" or inputs[0].shape[1:] != [feature_count]:
            raise ModelError(f"the graph does not take the card's {feature_count} features as one float32 matrix")
        self.input_name = inputs[0].name
        self._batch_size = compute_batch_size(graph)

    def predict(self, columns: np.ndarray) -> np.ndarray:
        """Return the estimate of each sample of the float32 (feature, sample) `columns`."""
        return run_batches(self._session, {self.input_name: columns}, self._batch_size)


def compute_batch_size(graph: onnx.ModelProto) -> int:
    """Return the number of samples per run, from the largest dimension of the constants of `graph`."""
    max_width = max((size for constant in graph.graph.initializer for size in constant.dims), default=1)
    return max(_MIN_BATCH_SIZE, min(_MAX_BATCH_SIZE, _VALUES_PER_RUN // max(max_width, 1)))


def run_batches(session: onnxruntime.InferenceSession, feeds: dict[str, np.ndarray], batch_size: int) -> np.ndarray:
    """Run `session` on the (column, sample) arrays of `feeds` in batches, and return its first output by sample."""
    result = np.empty(next(iter(feeds.values())).shape[1], np.float32)
    for start in range(0, len(result), batch_size):
        rows = slice(start, start + batch_size)
        block = {name: cv2.transpose(columns[:, rows]) for name, columns in feeds.items()}
        result[rows] = session.run(None, block)[0].reshape(-1)
    return result
