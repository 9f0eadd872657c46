"""A base model followed by a Gaussian process."""

from dataclasses import dataclass

import numpy as np

from edge_runtime.model.model import Model
from trainer.adaptation import conversion
from trainer.export.converters import convert_to_onnx
from trainer.export.graph import GraphBuilder
from trainer.learners.gaussian_process import GaussianProcess


@dataclass(frozen=True)
class AdaptedEstimator:
    """A base model whose prediction is the first input of a Gaussian process.

    The columns of `x` are the base model's features, then the process's other inputs. If `converts_to_spad`, the
    base prediction is converted from µg/cm² first.
    """

    base_model: Model
    converts_to_spad: bool
    gaussian_process: GaussianProcess

    def compute_process_inputs(self, x: np.ndarray) -> np.ndarray:
        """Return the (row, input) matrix of the process: the base prediction, then the remaining columns of `x`."""
        base_count = len(self.base_model.card.inputs.features)
        estimates = self.base_model.predict(x[:, :base_count].T).astype(float)
        return np.column_stack(
            [conversion.to_spad(estimates) if self.converts_to_spad else estimates, x[:, base_count:]]
        )

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the adapted prediction for each row of `x`, which has shape (row, feature)."""
        return self.gaussian_process.predict(self.compute_process_inputs(x))


@convert_to_onnx.register
def _convert_adapted_estimator(estimator: AdaptedEstimator, graph: GraphBuilder, x: str) -> str:
    base_count = len(estimator.base_model.card.inputs.features)
    added_count = estimator.gaussian_process.n_features_in_ - 1
    estimates = graph.inline_model(estimator.base_model.file.graph, x, has_extra_columns=added_count > 0)
    if estimator.converts_to_spad:
        spad = conversion.add_spad_conversion(graph, graph.cast_tensor(estimates, graph.dtype))
        estimates = graph.cast_tensor(spad, np.float32)
    added_features = graph.slice_columns(x, base_count, base_count + added_count)
    process_inputs = graph.add_node("Concat", estimates, added_features, axis=1)
    return convert_to_onnx(estimator.gaussian_process, graph, process_inputs)
