"""Converters from fitted estimators to ONNX operators, which map a float32 matrix to a float32 column."""

from functools import singledispatch

import numpy as np
import onnxmltools
import skl2onnx
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.base import BaseEstimator
from sklearn.ensemble import BaggingRegressor
from sklearn.linear_model import Ridge
from sklearn.svm import SVR
from xgboost import XGBRegressor

from trainer.export.graph import OPSETS, GraphBuilder
from trainer.learners.ensembles import BlendRegressor, StackRegressor
from trainer.learners.estimators import BPNetwork, NeighboursRegressor, StandardisedRegressor
from trainer.learners.gaussian_process import GaussianProcess
from trainer.learners.kelm import KELM
from trainer.learners.pls import PLSR


@singledispatch
def convert_to_onnx(estimator: BaseEstimator, graph: GraphBuilder, x: str) -> str:
    """Add the nodes of the fitted `estimator` to `graph`, and return the name of their output.

    `x` names a float32 (row, feature) tensor, and the output is float32 (row, 1). An estimator type with no
    registered converter is converted by skl2onnx.
    """
    return convert_with_skl2onnx(estimator, graph, x)


def convert_with_skl2onnx(estimator: BaseEstimator, graph: GraphBuilder, x: str) -> str:
    """As `convert_to_onnx`, for a regressor or a transformer that skl2onnx supports."""
    example = np.zeros((1, estimator.n_features_in_), np.float32)
    return graph.inline_model(skl2onnx.to_onnx(estimator, example, target_opset=OPSETS), x)


@convert_to_onnx.register(XGBRegressor)
def _convert_xgboost(estimator: BaseEstimator, graph: GraphBuilder, x: str) -> str:
    inputs = [("x", FloatTensorType([None, estimator.n_features_in_]))]
    return graph.inline_model(onnxmltools.convert_xgboost(estimator, initial_types=inputs, target_opset=OPSETS[""]), x)


@convert_to_onnx.register
def _convert_plsr(estimator: PLSR, graph: GraphBuilder, x: str) -> str:
    # Centred first: neighbouring bands have large coefficients of opposite sign.
    centred = graph.add_node("Sub", graph.cast_tensor(x, graph.dtype), estimator.centre_)
    return graph.cast_tensor(graph.add_node("Gemm", centred, estimator.coef_[:, None], [estimator.y_mean_]), np.float32)


@convert_to_onnx.register
def _convert_standardised(estimator: StandardisedRegressor, graph: GraphBuilder, x: str) -> str:
    centred = graph.add_node("Sub", graph.cast_tensor(x, graph.dtype), estimator.centre_)
    inner_prediction = _convert_scaled(
        estimator.estimator_, graph, graph.add_node("Mul", centred, 1 / estimator.x_scale_)
    )
    scaled = graph.add_node("Mul", inner_prediction, estimator.y_scale_)
    return graph.cast_tensor(graph.add_node("Add", scaled, estimator.y_mean_), np.float32)


@convert_to_onnx.register
def _convert_gaussian_process(estimator: GaussianProcess, graph: GraphBuilder, x: str) -> str:
    centred = graph.add_node("Sub", graph.cast_tensor(x, graph.dtype), estimator.centre_)
    scaled = graph.add_node("Mul", centred, estimator.scale_)
    result = graph.add_node("Gemm", scaled, estimator.coef_[:, None], [estimator.intercept_])
    if estimator.centres_.size:
        features = graph.slice_columns(scaled, 1, estimator.n_features_in_)
        kernel_term = add_rbf_sum(
            graph, features, estimator.centres_, estimator.weights_, gamma=estimator.gamma_, intercept=0.0
        )
        result = graph.add_node("Add", result, kernel_term)
    return graph.cast_tensor(result, np.float32)


@convert_to_onnx.register
def _convert_blend(estimator: BlendRegressor, graph: GraphBuilder, x: str) -> str:
    weights = np.ones(len(estimator.members_)) if estimator.weights is None else np.array(estimator.weights)
    member_predictions = _concatenate_members(estimator, graph, x)
    return graph.add_node(
        "MatMul", member_predictions, graph.add_constant(weights[:, None] / weights.sum(), np.float32)
    )


@convert_to_onnx.register
def _convert_stack(estimator: StackRegressor, graph: GraphBuilder, x: str) -> str:
    return convert_to_onnx(estimator.final_, graph, _concatenate_members(estimator, graph, x))


def _concatenate_members(estimator: BlendRegressor | StackRegressor, graph: GraphBuilder, x: str) -> str:
    return graph.add_node("Concat", *(convert_to_onnx(member, graph, x) for member in estimator.members_), axis=1)


@singledispatch
def _convert_scaled(estimator: BaseEstimator, graph: GraphBuilder, x: str) -> str:
    """As `convert_to_onnx`, but `x` and the output are in `graph.dtype`."""
    return graph.cast_tensor(convert_to_onnx(estimator, graph, graph.cast_tensor(x, np.float32)), graph.dtype)


@_convert_scaled.register(Ridge)
def _convert_ridge(estimator: Ridge, graph: GraphBuilder, x: str) -> str:
    return graph.add_node("Gemm", x, estimator.coef_[:, None], [estimator.intercept_])


def add_rbf_sum(
    graph: GraphBuilder, x: str, centres: np.ndarray, weights: np.ndarray, *, gamma: float, intercept: float
) -> str:
    """Add ``intercept + sum(weight * exp(-gamma * |x - centre|^2))`` to `graph`.

    It is two matrix products, which are several times faster than SVMRegressor.
    """
    if not len(centres):
        centres = np.zeros((1, centres.shape[1]))
        weights = np.zeros(1)
    # ONNX Runtime is fastest with the samples along the rows of every product, and the constant terms folded in.
    augmented = graph.add_node("Concat", x, graph.add_node("ReduceSumSquare", x, axes=[1]), axis=1)
    augmented = graph.add_node("Pad", augmented, graph.add_constant([0, 0, 0, 1], np.int64), 1.0)
    matrix = gamma * np.column_stack([2 * centres, -np.ones(len(centres)), -(centres**2).sum(axis=1)])
    kernel = graph.add_node("Exp", graph.add_node("Gemm", matrix, augmented, transB=1))
    sums = graph.add_node("MatMul", weights[None], kernel)
    return graph.add_node("Add", graph.add_node("Reshape", sums, graph.add_constant([-1, 1], np.int64)), intercept)


@_convert_scaled.register(SVR)
def _convert_svr(estimator: SVR, graph: GraphBuilder, x: str) -> str:
    return add_rbf_sum(
        graph,
        x,
        estimator.support_vectors_,
        estimator.dual_coef_[0],
        gamma=estimator.gamma,
        intercept=estimator.intercept_[0],
    )


@_convert_scaled.register
def _convert_kelm(estimator: KELM, graph: GraphBuilder, x: str) -> str:
    return add_rbf_sum(graph, x, estimator.centres_, estimator.weights_, gamma=estimator.gamma, intercept=0.0)


@_convert_scaled.register(BaggingRegressor)
def _convert_bagged_svr(estimator: BaggingRegressor, graph: GraphBuilder, x: str) -> str:
    """Merge the members into one kernel sum. They share a kernel and training rows, so it costs no more than one."""
    members = estimator.estimators_
    support_vectors = np.vstack([member.support_vectors_ for member in members])
    centres, centre_indices = np.unique(support_vectors, axis=0, return_inverse=True)
    coefficients = np.concatenate([member.dual_coef_[0] for member in members])
    weights = np.bincount(centre_indices.ravel(), coefficients) / len(members)
    intercept = np.mean([member.intercept_[0] for member in members])
    return add_rbf_sum(graph, x, centres, weights, gamma=members[0].gamma, intercept=intercept)


@_convert_scaled.register
def _convert_neighbours(estimator: NeighboursRegressor, graph: GraphBuilder, x: str) -> str:
    # Shuffle the rows: if sorted, each would displace one of the nearest so far, and TopK would take twice as long.
    order = np.random.default_rng(0).permutation(len(estimator.rows_))
    rows = estimator.rows_[order]
    # The negative squared distance, without the |x|^2 term that is the same for every neighbour.
    similarity = graph.add_node("Gemm", x, 2 * rows.T, -(rows**2).sum(axis=1) - estimator.tie_breakers_[order])
    nearest_indices = graph.add_node(
        "TopK", similarity, graph.add_constant([estimator.neighbour_count_], np.int64), output_count=2, sorted=0
    )
    return graph.add_node("ReduceMean", graph.add_node("Gather", estimator.values_[order], nearest_indices), axes=[1])


@_convert_scaled.register
def _convert_network(estimator: BPNetwork, graph: GraphBuilder, x: str) -> str:
    hidden = graph.add_node("Tanh", graph.add_node("Gemm", x, estimator.hidden_weights_, estimator.hidden_biases_))
    return graph.add_node("Gemm", hidden, estimator.output_weights_[:, None], [estimator.output_bias_])
