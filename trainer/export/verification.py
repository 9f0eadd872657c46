"""Model export, verified by running the exported file against its estimator."""

import numpy as np
import onnx
from sklearn.base import BaseEstimator

from edge_runtime.core.errors import ModelError
from edge_runtime.model.card import Card
from edge_runtime.model.file import deserialise_model, serialise_model
from edge_runtime.model.model import Model
from trainer.export.converters import convert_to_onnx
from trainer.export.graph import INPUT_NAME, GraphBuilder

EXPORT_TOLERANCE = 1e-3  # of the standard deviation of the estimator's own predictions
_PROBE_COUNT = 1000


def export_model(estimator: BaseEstimator, x: np.ndarray, card: Card, remedy: str = "try another --learner") -> bytes:
    """Convert a fitted estimator to a model file, in float32 if that is accurate enough and else in float64.

    Parameters
    ----------
    estimator : estimator
        A fitted regressor that `convert_to_onnx` supports.
    x : ndarray of shape (row, feature)
        Its training rows, from which the test inputs are drawn.
    card : Card
        The model card to embed.
    remedy : str
        What the error message advises.

    Returns
    -------
    bytes
        The content of the .onnx file.

    Raises
    ------
    ModelError
        If an engine's predictions differ from the estimator's by more than `EXPORT_TOLERANCE` at both precisions.
    """
    rng = np.random.default_rng(0)
    first, second = x[rng.integers(len(x), size=(2, _PROBE_COUNT))]
    # The probes are the rows themselves, and points between and beyond pairs of rows.
    mixtures = first + rng.uniform(-0.2, 1.2, (_PROBE_COUNT, 1)) * (second - first)
    probes = np.vstack([x[:_PROBE_COUNT], mixtures]).astype(np.float32)
    expected = np.ravel(estimator.predict(probes.astype(float)))
    is_defined = np.isfinite(expected)  # a logarithm may be undefined beyond the rows
    probes = probes[is_defined]
    expected = expected[is_defined]
    tolerance = compute_export_tolerance(expected)
    for dtype in (np.float32, np.float64):
        graph = GraphBuilder(dtype)
        model = graph.build_model(convert_to_onnx(estimator, graph, INPUT_NAME), x.shape[1])
        onnx.checker.check_model(model, full_check=True)
        content = serialise_model(model, card)
        model_file = deserialise_model(content)
        max_error = max(
            np.abs(Model(model_file, engine).predict(probes.T) - expected).max() for engine in ("onnxruntime", "auto")
        )
        if max_error <= tolerance:
            return content
    raise ModelError(
        f"the exported model differs from the fitted one by {max_error:.3g}, so it was not written; {remedy}"
    )


def compute_export_tolerance(expected: np.ndarray) -> float:
    """Return how far an exported model may differ from the `expected` predictions of its estimator."""
    return float(EXPORT_TOLERANCE * expected.std() + 1e-5 * np.abs(expected).max())
