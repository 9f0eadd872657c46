"""Divides a fitted pipeline into a card's features, which the runtime computes, and the operations of the graph.

The leading steps that have a formula become features, so that a device reads only the bands that are selected.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import StackingRegressor, VotingRegressor
from sklearn.feature_selection import SelectorMixin
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from xgboost import XGBRegressor

from edge_runtime.core.errors import ModelError
from edge_runtime.features.feature_set import FeatureSet
from trainer.pipelines import operations
from trainer.pipelines.operations import Operation, OperationChain
from trainer.pipelines.sources import FeatureRegistry, Source, check_computable, list_table_sources, substitute_channels
from trainer.preprocessing.indices import Indices
from trainer.preprocessing.spectra import LinearTransformer, ScatterTransformer
from trainer.samples.table import SampleTable
from trainer.search.search_cv import SearchCV


class _Trace(NamedTuple):
    """The output of the steps so far: `operations` applied to the columns `sources`."""

    sources: Sequence[Source]
    operations: Sequence[Operation] = ()

    def append_operation(self, operation: Operation) -> _Trace:
        check_computable(self.sources)
        return _Trace(self.sources, (*self.operations, operation))

    def select_columns(self, column_indices: Sequence[int]) -> _Trace:
        if self.operations:
            return self.append_operation(operations.make_column_selection(column_indices))
        return _Trace([self.sources[index] for index in column_indices])


def trace_pipeline(
    pipeline: Any, table: SampleTable, column_names: Sequence[str], threshold_margin: float = 0.0
) -> tuple[FeatureSet, OperationChain]:
    """Return the features and the operations that together compute the predictions of the fitted `pipeline`.

    Its input is the columns `column_names` of `table`, and `threshold_margin` is that of `lower_split_thresholds`.
    Raises ModelError if a device cannot compute a column or a step.
    """
    registry = FeatureRegistry(table)
    trace = _Tracer(registry, threshold_margin).trace_regressor(
        pipeline, _Trace(list_table_sources(table, column_names))
    )
    return registry.build_feature_set(trace.sources), OperationChain(trace.operations)


class _Tracer:
    """Follows the columns through each step."""

    def __init__(self, registry: FeatureRegistry, threshold_margin: float) -> None:
        self._threshold_margin = threshold_margin
        self._registry = registry

    def trace_regressor(self, step: Any, trace: _Trace) -> _Trace:
        """Return `trace` followed by the `predict` of `step`."""
        _check_not_frozen(step)
        match step:
            case BaseSearchCV() | SearchCV():
                return self.trace_regressor(step.best_estimator_, trace)
            case Pipeline():
                for _, transformer in step.steps[:-1]:
                    trace = self._trace_transformer(transformer, trace)
                return self.trace_regressor(step[-1], trace)
            case TransformedTargetRegressor():
                return _append_inverse(step.transformer_, self.trace_regressor(step.regressor_, trace))
            case VotingRegressor():
                members = _join_branches(trace, [self.trace_regressor(member, trace) for member in step.estimators_])
                weights = step._weights_not_none
                mean = operations.make_affine(lambda x: np.average(x, 1, weights), len(step.estimators_))
                return members.append_operation(mean)
            case StackingRegressor():
                branches = [self.trace_regressor(member, trace) for member in step.estimators_]
                inputs = _join_branches(trace, [*branches, trace] if step.passthrough else branches)
                return self.trace_regressor(step.final_estimator_, inputs)
            case XGBRegressor() if self._threshold_margin:
                step = operations.lower_split_thresholds(step, self._threshold_margin)
        check_computable(trace.sources)
        return trace.append_operation(operations.make_regressor_operation(step))

    def _trace_transformer(self, step: Any, trace: _Trace) -> _Trace:
        """Return `trace` followed by the `transform` of `step`."""
        _check_not_frozen(step)
        match step:
            case None | "passthrough" | FunctionTransformer(func=None):
                return trace
            case Pipeline():
                for _, transformer in step.steps:
                    trace = self._trace_transformer(transformer, trace)
                return trace
            case ColumnTransformer() | FeatureUnion():
                return self._trace_union(step, trace)
            case LinearTransformer():
                return self._trace_linear(step, trace.select_columns(step.column_indices_))
            case Indices():
                return self._trace_indices(step, trace)
            case ScatterTransformer():
                correction = operations.make_scatter_correction(step)
                return trace.select_columns(step.column_indices_).append_operation(correction)
        # A selector could choose any of its columns in another fold, so a device must be able to compute them all.
        check_computable(trace.sources)
        match step:
            case SelectorMixin():
                return trace.select_columns(step.get_support(indices=True))
            case SimpleImputer(add_indicator=False) if np.isnan(np.array(step.missing_values, float)):
                # A sample with an undefined feature gets no estimate, so nothing is imputed on a device.
                return trace.select_columns(np.flatnonzero(~np.isnan(step.statistics_)).tolist())
            case FunctionTransformer():
                return _trace_function(step.func, trace)
        return trace.append_operation(operations.make_transformer_operation(step))

    def _trace_union(self, union: ColumnTransformer | FeatureUnion, trace: _Trace) -> _Trace:
        if isinstance(union, FeatureUnion):
            parts = [(step, trace) for _, step in union.transformer_list if step != "drop"]
        else:
            indices = union._transformer_to_input_indices
            parts = [
                (step, trace.select_columns(indices[name]))
                for name, step, _ in union.transformers_
                if step != "drop" and len(indices[name])
            ]
        if union.transformer_weights:
            raise ModelError(f"the transformer_weights of {type(union).__name__} cannot be converted; leave them out")
        return _join_branches(trace, [self._trace_transformer(step, inputs) for step, inputs in parts])

    def _trace_linear(self, step: LinearTransformer, trace: _Trace) -> _Trace:
        check_computable(trace.sources)
        if not trace.operations and self._registry.register_channels(step.feature_set_, step.mixer_, trace.sources):
            return _Trace([Source(name, name, trace.sources[0].gain) for name in step.feature_set_.names])
        matrix = step.mixer_.matrix
        return trace.append_operation(operations.make_affine(lambda x: x @ matrix.T, matrix.shape[1]))

    def _trace_indices(self, step: Indices, trace: _Trace) -> _Trace:
        if trace.operations:
            raise ModelError(
                "Indices follows a step that has no formula; it must come first, or follow only selectors, "
                "or a Resampler or SavitzkyGolay that reads all of the table's bands"
            )
        inputs = step.feature_set_
        sources = trace.select_columns(step.column_indices_).sources
        mixer = inputs.build_mixer([channel for channel in inputs.channels if not channel.statistic], step.bands_)
        band_sources = [sources[index] for index in mixer.used_band_indices]
        texture_sources = sources[len(step.bands_) :]
        check_computable([*band_sources, *texture_sources])
        formulas = dict(zip(inputs.texture_channels, map(Source.format_formula, texture_sources), strict=True))
        has_table_scale = all(source.gain == step.scale_ for source in band_sources)
        if not (has_table_scale and self._registry.register_channels(inputs, mixer, band_sources)):
            for channel, weights in zip(mixer.channels, mixer.matrix / step.scale_, strict=True):
                formulas[channel] = " + ".join(band_sources[i].format_formula(weights[i]) for i in weights.nonzero()[0])
        return _Trace([Source(item.name, substitute_channels(item.formula, formulas)) for item in inputs.features])


def _check_not_frozen(step: Any) -> None:
    if isinstance(step, FrozenEstimator):
        raise ModelError("a FrozenEstimator is not refitted in cross-validation, so it would see its test rows")


def _trace_function(function: Any, trace: _Trace) -> _Trace:
    operation = operations.make_function(function)
    if trace.operations:
        return trace.append_operation(operation)
    template = operations.FUNCTIONS[function].template
    return _Trace(
        [
            Source(f"{function.__name__}({source.name})", template.format(source.format_formula()))
            for source in trace.sources
        ]
    )


def _append_inverse(transformer: Any, trace: _Trace) -> _Trace:
    """Return `trace` followed by the inverse of the `transformer` of a target."""
    if isinstance(transformer, FunctionTransformer):
        inverse = transformer.inverse_func
        return trace.append_operation(operations.make_function(inverse)) if inverse else trace
    if not isinstance(transformer, operations.SCALER_TYPES):
        raise ModelError(f"the inverse of the target's {type(transformer).__name__} cannot be converted to ONNX")
    return trace.append_operation(operations.make_scaling(transformer.inverse_transform, 1))


def _join_branches(trunk: _Trace, branches: Sequence[_Trace]) -> _Trace:
    """Return the trace whose columns are those of all `branches`, each of which continues `trunk`."""
    if trunk.operations:
        chains = [OperationChain(branch.operations[len(trunk.operations) :]) for branch in branches]
        return trunk.append_operation(operations.make_concatenation(chains))
    sources = [source for branch in branches for source in branch.sources]
    if not any(branch.operations for branch in branches):
        return _Trace(sources)
    indices = {source: index for index, source in enumerate(dict.fromkeys(sources))}
    chains = [
        OperationChain([operations.make_column_selection([indices[key] for key in branch.sources]), *branch.operations])
        for branch in branches
    ]
    return _Trace(list(indices)).append_operation(operations.make_concatenation(chains))
