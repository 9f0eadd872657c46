"""The steps of a pipeline that run in the ONNX graph. Each pairs the step's own computation with its conversion."""

import copy
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA, FactorAnalysis, FastICA, TruncatedSVD
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model._base import LinearModel
from sklearn.preprocessing import MaxAbsScaler, MinMaxScaler, RobustScaler, StandardScaler
from sklearn.svm import SVR, NuSVR
from xgboost import XGBRegressor

from edge_runtime.core.errors import ModelError
from trainer.export.converters import add_rbf_sum, convert_to_onnx, convert_with_skl2onnx
from trainer.export.graph import INPUT_NAME, GraphBuilder
from trainer.preprocessing.spectra import SNV, ScatterTransformer

SCALER_TYPES = (StandardScaler, MinMaxScaler, MaxAbsScaler, RobustScaler)
_PROJECTION_TYPES = (PCA, TruncatedSVD, FactorAnalysis, FastICA, PLSRegression)
_MAX_REASON_LENGTH = 160  # characters of a converter's own message

type _Compute = Callable[[np.ndarray], Any]
type _Convert = Callable[[GraphBuilder, str], str]


class Operation(NamedTuple):
    """One step on a (row, column) matrix: `compute` runs it, and `convert` adds it to a graph.

    The tensor that `convert` gets may be float32 or of the graph's type, and so may the one that it returns.
    """

    compute: _Compute
    convert: _Convert


@dataclass(frozen=True)
class OperationChain:
    """Operations in sequence, from a model's features to its estimate."""

    operations: Sequence[Operation]

    def compute_matrix(self, x: np.ndarray) -> np.ndarray:
        """Return the (row, column) output of the last operation for `x`. A row that is undefined stays NaN."""
        for operation in self.operations:
            is_defined = np.isfinite(x).all(axis=1)
            with np.errstate(all="ignore"):
                outputs = np.asarray(operation.compute(x[is_defined]), float).reshape(is_defined.sum(), -1)
            x = np.full((len(x), outputs.shape[1]), np.nan)
            x[is_defined] = outputs
        return x

    def predict(self, x: np.ndarray) -> np.ndarray:
        """Return the estimate for each row of `x`."""
        return self.compute_matrix(x)[:, 0]

    def add_nodes(self, graph: GraphBuilder, x: str) -> str:
        """Add the operations to `graph`, and return the name of their output."""
        for operation in self.operations:
            x = operation.convert(graph, x)
        return x


@convert_to_onnx.register
def _convert_chain(chain: OperationChain, graph: GraphBuilder, x: str) -> str:
    return graph.cast_tensor(chain.add_nodes(graph, x), np.float32)


def make_column_selection(column_indices: Sequence[int]) -> Operation:
    """Return the operation that takes the columns at `column_indices`."""
    indices = np.array(column_indices, np.int64)
    return Operation(
        lambda x: x[:, indices],
        lambda graph, x: graph.add_node("Gather", x, graph.add_constant(indices, np.int64), axis=1),
    )


def make_concatenation(chains: Sequence[OperationChain]) -> Operation:
    """Return the operation that applies each of `chains` to its input, and joins their columns."""

    def convert(graph: GraphBuilder, x: str) -> str:
        outputs = [graph.cast_tensor(chain.add_nodes(graph, x), graph.dtype) for chain in chains]
        return graph.add_node("Concat", *outputs, axis=1)

    return Operation(lambda x: np.hstack([chain.compute_matrix(x) for chain in chains]), convert)


def make_affine(compute: _Compute, column_count: int) -> Operation:
    """Return the operation of the affine function `compute`, whose coefficients are its values at the unit vectors."""
    values = np.asarray(compute(np.eye(column_count + 1, column_count)), float).reshape(column_count + 1, -1)
    offsets = values[-1]
    matrix = values[:-1] - offsets
    return Operation(
        compute, lambda graph, x: graph.add_node("Gemm", graph.cast_tensor(x, graph.dtype), matrix, offsets)
    )


def make_scaling(compute: _Compute, column_count: int) -> Operation:
    """Return the operation of `compute`, which applies a gain and an offset to each column."""
    offsets, ones = np.asarray(compute(np.repeat([[0.0], [1.0]], column_count, axis=1)), float)

    def convert(graph: GraphBuilder, x: str) -> str:
        return graph.add_node("Add", graph.add_node("Mul", graph.cast_tensor(x, graph.dtype), ones - offsets), offsets)

    return Operation(compute, convert)


class _Function(NamedTuple):
    """An elementwise function, as a formula of `{}` and as ONNX operators with their constant operands."""

    template: str
    nodes: Sequence[tuple[Any, ...]]


FUNCTIONS: dict[Callable[..., Any], _Function] = {
    np.log: _Function("log({})", [("Log",)]),
    np.log10: _Function(f"log({{}}) / {np.log(10)}", [("Log",), ("Div", np.log(10))]),
    np.log1p: _Function("log(1 + {})", [("Add", 1), ("Log",)]),
    np.exp: _Function("exp({})", [("Exp",)]),
    np.expm1: _Function("exp({}) - 1", [("Exp",), ("Sub", 1)]),
    np.sqrt: _Function("sqrt({})", [("Sqrt",)]),
    np.square: _Function("({}) ** 2", [("Pow", 2)]),
    np.reciprocal: _Function("1 / ({})", [("Reciprocal",)]),
}


def make_function(function: Callable[..., Any]) -> Operation:
    """Return the operation of `function`, or raise ModelError unless it is one of `FUNCTIONS`."""
    if function not in FUNCTIONS:
        raise ModelError(
            f"the function {getattr(function, '__name__', function)} is Python code, which a model file cannot "
            f"contain; use Indices for a formula, or one of NumPy's {', '.join(key.__name__ for key in FUNCTIONS)}"
        )

    def convert(graph: GraphBuilder, x: str) -> str:
        x = graph.cast_tensor(x, graph.dtype)
        for operator, *operands in FUNCTIONS[function].nodes:
            x = graph.add_node(operator, x, *operands)
        return x

    return Operation(function, convert)


def make_scatter_correction(step: ScatterTransformer) -> Operation:
    """Return the operation of a fitted SNV or MSC, on the columns that it reads."""
    centred_reference = step.reference_ - step.reference_.mean()

    def convert(graph: GraphBuilder, x: str) -> str:
        x = graph.cast_tensor(x, graph.dtype)
        centred = graph.add_node("Sub", x, graph.add_node("ReduceMean", x, axes=[1]))
        if isinstance(step, SNV):
            variance = graph.add_node(
                "Div", graph.add_node("ReduceSumSquare", centred, axes=[1]), len(centred_reference) - 1
            )
            return graph.add_node("Div", centred, graph.add_node("Sqrt", variance))
        gain = graph.add_node("MatMul", x, centred_reference[:, None] / (centred_reference @ centred_reference))
        # The square of the root is NaN for a negative gain, as in the runtime.
        positive_gain = graph.add_node("Pow", graph.add_node("Sqrt", gain), 2)
        return graph.add_node("Add", graph.add_node("Div", centred, positive_gain), step.reference_.mean())

    return Operation(lambda x: step.transform_values(x.T).T, convert)


def make_transformer_operation(step: Any) -> Operation:
    """Return the operation of a fitted scikit-learn transformer."""
    step = copy_without_feature_names(step)
    if isinstance(step, SCALER_TYPES) and not getattr(step, "clip", False):
        return make_scaling(step.transform, step.n_features_in_)
    if isinstance(step, _PROJECTION_TYPES):
        return make_affine(step.transform, step.n_features_in_)
    return _make_converted_operation(step, step.transform, convert_with_skl2onnx)


def make_regressor_operation(step: Any) -> Operation:
    """Return the operation of a fitted regressor."""
    step = copy_without_feature_names(step)
    match step:
        case LinearModel() | PLSRegression() | SVR(kernel="linear") | KernelRidge(kernel="linear"):
            return make_affine(step.predict, step.n_features_in_)
        case SVR(kernel="rbf") | NuSVR(kernel="rbf"):
            return _make_rbf_operation(step, step.support_vectors_, step._gamma, step.intercept_[0])
        case KernelRidge(kernel="rbf"):
            return _make_rbf_operation(step, np.asarray(step.X_fit_), step.gamma or 1 / step.n_features_in_, 0.0)
    return _make_converted_operation(step, step.predict, convert_to_onnx)


def _make_rbf_operation(step: Any, centres: np.ndarray, gamma: float, intercept: float) -> Operation:
    def convert(graph: GraphBuilder, x: str) -> str:
        x = graph.cast_tensor(x, graph.dtype)
        return add_rbf_sum(graph, x, centres, np.ravel(step.dual_coef_), gamma=gamma, intercept=intercept)

    return Operation(step.predict, convert)


def _make_converted_operation(step: Any, compute: _Compute, converter: Callable[..., str]) -> Operation:
    """Return the operation that `converter` gives for `step`, or raise ModelError if it gives none."""

    def convert(graph: GraphBuilder, x: str) -> str:
        # The runtime's tree kernel only handles trees that read the graph's input.
        if x == INPUT_NAME:
            return converter(step, graph, x)
        x = graph.cast_tensor(x, np.float32)
        # A tree would turn an earlier step's NaN into a number. This term is NaN for such a row, and 0 for any other.
        undefined = graph.add_node("ReduceSumSquare", graph.add_node("Sub", x, x), axes=[1])
        return graph.add_node("Add", converter(step, graph, x), undefined)

    try:
        convert(GraphBuilder(), INPUT_NAME)
    except Exception as error:  # the converter libraries have no common error type
        reason = " ".join(str(error).split()).split(". ")[0][:_MAX_REASON_LENGTH]
        raise ModelError(f"the step {type(step).__name__} cannot be converted to ONNX: {reason}") from error
    return Operation(compute, convert)


def lower_split_thresholds(step: XGBRegressor, margin: float) -> XGBRegressor:
    """Return a copy of `step` whose split thresholds are lower by `margin` times their feature's largest one.

    XGBoost's thresholds are training values. If a device rounds such a value down, it would take the other branch.
    """
    step = copy.deepcopy(step)
    document = json.loads(step.get_booster().save_raw("json"))
    trees = document["learner"]["gradient_booster"].get("model", {}).get("trees", [])
    splits = [
        (tree["split_conditions"], node, tree["split_indices"][node])
        for tree in trees
        for node, child in enumerate(tree["left_children"])
        if child >= 0
    ]
    magnitudes = np.zeros(step.n_features_in_)
    for thresholds, node, feature in splits:
        magnitudes[feature] = max(magnitudes[feature], abs(thresholds[node]))
    for thresholds, node, feature in splits:
        thresholds[node] -= margin * magnitudes[feature]
    step.get_booster().load_model(bytearray(json.dumps(document), "utf-8"))
    return step


def copy_without_feature_names(step: Any) -> Any:
    """Return a copy of `step` that takes an array, though it may have been fitted to a data frame."""
    if isinstance(step, XGBRegressor):
        step = copy.deepcopy(step)
        step.get_booster().feature_names = None
        return step
    step = copy.copy(step)
    vars(step).pop("feature_names_in_", None)
    return step
