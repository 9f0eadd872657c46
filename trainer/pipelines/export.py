"""`export_pipeline`, which validates a user's fitted pipeline, gives it a card and converts it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_regressor
from sklearn.exceptions import NotFittedError
from sklearn.model_selection._search import BaseSearchCV
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from edge_runtime.core.diagnostics import DiagnosedResult, Diagnostic
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError, ModelError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.input_types import PathInput, TableInput
from edge_runtime.core.strict_model import validate_model
from edge_runtime.core.tabular import Tabular
from edge_runtime.model.model import Model
from edge_runtime.sensors.options import InputOptions
from trainer.api.adapted_regressor import AdaptedRegressor
from trainer.api.results import check_model_output, convert_notes
from trainer.api.samples import to_table_path
from trainer.pipelines.refitting import PipelineData
from trainer.pipelines.tracing import trace_pipeline
from trainer.pipelines.validation import validate_pipeline
from trainer.pipelines.verification import check_row_predictions, convert_chain, select_closest_chain
from trainer.samples.band_titles import find_band_columns
from trainer.samples.table import SampleTable, read_sample_table
from trainer.samples.target import read_target
from trainer.study.dataset import MAX_ROW_COUNT, MIN_ROW_COUNT
from trainer.study.grouping import group_rows


@dataclass(frozen=True, repr=False, eq=False)
class ExportedPipeline(Tabular, DiagnosedResult):
    """The result of `export_pipeline`. As a table, it has each row's held-out prediction.

    Attributes
    ----------
    model : Model
        The exported model. Its cross-validated errors are `model.card.estimate`.
    rows, groups, measured, predicted : ndarray of shape (row,)
        Each validated row's index in the table, its group, its reading, and its prediction when held out.
    max_difference : float
        The largest difference between the model and the pipeline on those rows, in the target's unit.
    notes : list of str
        What was left out or assumed.

    Examples
    --------
    >>> from sklearn.linear_model import LinearRegression
    >>> from spadmap.train import export_pipeline
    >>> samples = pd.read_csv("samples.csv")
    >>> regression = LinearRegression().fit(samples[["rededge", "nir"]], samples["spad"])
    >>> list(export_pipeline(regression, "samples.csv", target="spad").to_pandas())
    ['row', 'group', 'measured', 'predicted']
    """

    model: Model
    rows: np.ndarray
    groups: np.ndarray
    measured: np.ndarray
    predicted: np.ndarray
    max_difference: float
    diagnostics: tuple[Diagnostic, ...]

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns row, group, measured and predicted."""
        columns = {"row": self.rows, "group": self.groups, "measured": self.measured, "predicted": self.predicted}
        return {name: values.tolist() for name, values in columns.items()}

    def __repr__(self) -> str:
        card = self.model.card
        return format_repr(self, card.provenance.method, f"RMSE {card.estimate.rmse:.3g} {card.unit}".rstrip())

    def _repr_html_(self) -> str:
        properties = {"largest difference from the pipeline": f"{self.max_difference:.2g}"}
        return self.model._repr_html_() + render_card("Exported pipeline", properties, notes=self.notes)


def export_pipeline(
    pipeline: Any,
    table: TableInput,
    *,
    target: str,
    unit: str | None = None,
    group: str | None = None,
    columns: Sequence[str] | None = None,
    camera: str | None = None,
    scale: float | None = None,
    encoding: str | None = None,
    out: PathInput | None = None,
    overwrite: bool = False,
) -> ExportedPipeline:
    """Export a fitted scikit-learn regressor, pipeline or search as a model that maps images.

    The card's errors and intervals come from fitting clones of the whole pipeline in ten folds of whole groups. The
    model is checked against the pipeline on the table's rows, with the features that a device computes.

    Parameters
    ----------
    pipeline : estimator
        Fitted to all rows of `table`. It is not changed.
    table : path, data frame or the result of `extract_samples`
        The bands, textures and readings, with any dates, positions and groups.
    target : str
        The column of readings that `pipeline` predicts.
    unit : str, optional
        The readings' unit. The default is SPAD if `target` says so.
    group : str, optional
        Rows that share a value in this column are held out together. By default, groups are detected as in a study.
    columns : sequence of str, optional
        The columns of `table` in the array that `pipeline` was fitted to. The default is the names that it saw, or else
        all bands in the table's order.
    camera : str, optional
        The camera whose wavelengths apply to bands that have only a name.
    scale : float, optional
        The value that means a reflectance of 1. By default, fractions and percent are detected.
    encoding : str, optional
        The text encoding of a CSV file.
    out : path, optional
        The .onnx file to write.
    overwrite : bool
        Whether `out` may replace a file.

    Returns
    -------
    ExportedPipeline
        With `model`, `notes` and the held-out predictions.

    Raises
    ------
    SpadmapError
        If `pipeline` is not fitted to these rows, reads a column that a device cannot compute, has a step that cannot
        be converted, or differs from its conversion.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.pipeline import make_pipeline
    >>> from sklearn.preprocessing import StandardScaler
    >>> from spadmap.train import Indices, export_pipeline
    >>> samples = pd.read_csv("samples.csv")
    >>> pipeline = make_pipeline(Indices(["NDRE", "GNDVI"]), StandardScaler(), Ridge()).fit(samples, samples["spad"])
    >>> model = export_pipeline(pipeline, "samples.csv", target="spad").model
    >>> model.card.inputs.names, model.card.unit
    (['NDRE', 'GNDVI'], 'SPAD')
    """
    _check_fitted_regressor(pipeline)
    options = validate_model(InputOptions, {"camera": camera, "scale": scale})
    table_path = to_table_path(table)
    check_model_output(out, overwrite=overwrite, inputs=[table_path])
    samples = read_sample_table(table_path, options.camera, options.scale, encoding)
    result = _export_for_table(pipeline, samples, target=target, unit=unit, group=group, columns=columns)
    if out is not None:
        result.model.save(out, overwrite=overwrite)
    return result


def _export_for_table(
    pipeline: Any,
    table: SampleTable,
    *,
    target: str,
    unit: str | None,
    group: str | None,
    columns: Sequence[str] | None,
) -> ExportedPipeline:
    notes = list(table.notes)
    input_step = _find_input_step(pipeline)
    column_names = _resolve_column_names(input_step, table, columns)
    inputs, _ = trace_pipeline(pipeline, table, column_names)
    features = table.measurements.compute_features(inputs).T.astype(float)
    readings = read_target(table, target, notes, unit)
    rows = _select_complete_rows(table, target, readings, features, notes)
    grouping = group_rows(table, rows, readings[rows], group, notes)
    groups = np.full(len(readings), -1)
    groups[rows] = grouping.codes
    frame_names = column_names if hasattr(input_step, "feature_names_in_") else None
    data = PipelineData(pipeline, _read_cells(table, column_names), frame_names, readings, groups)
    data.check_training_rows(rows)

    card, predictions = validate_pipeline(data, table, inputs, rows, grouping, target=target, unit=unit, notes=notes)
    expected = data.predict_values(pipeline, data.values[rows])
    chain = select_closest_chain(
        lambda margin: trace_pipeline(pipeline, table, column_names, margin)[1], features[rows], expected
    )
    model = convert_chain(chain, features[rows], card)
    max_difference = check_row_predictions(data, rows, model.predict(features[rows].T), card.estimate.rmse, notes)
    if card.estimate.quality == "of no use":
        notes.append("the model does not tell held-out readings apart, so its maps will be marked unfit")
    if unlocated_names := [band.symbol for band in inputs.bands if not band.wavelength]:
        notes.append(f"{format_list(unlocated_names)} will be matched by name alone; give camera= for the wavelengths")
    return ExportedPipeline(
        model, rows, groups[rows], readings[rows], predictions, max_difference, convert_notes(notes)
    )


def _check_fitted_regressor(pipeline: Any) -> None:
    if not isinstance(pipeline, BaseEstimator) or not is_regressor(pipeline):
        raise ModelError(f"pipeline must be a scikit-learn regressor or end in one, got {pipeline!r:.80}")
    if isinstance(pipeline, AdaptedRegressor):
        raise ModelError("an AdaptedRegressor needs no export; use its model_")
    if not getattr(pipeline, "refit", True):
        raise ModelError("the search has refit=False, so it has no fitted model; fit it with refit=True")
    try:
        check_is_fitted(pipeline)
    except NotFittedError:
        raise ModelError("the pipeline is not fitted; call its fit on the rows of the table first") from None


def _find_input_step(estimator: Any) -> Any:
    """Return the step that recorded the input columns. A pipeline that starts with passthrough has none."""
    if isinstance(estimator, BaseSearchCV):
        return _find_input_step(estimator.best_estimator_)
    if isinstance(estimator, Pipeline):
        return _find_input_step(next(step for _, step in estimator.steps if step not in (None, "passthrough")))
    return estimator


def _resolve_column_names(pipeline: Any, table: SampleTable, columns: Sequence[str] | None) -> list[str]:
    """Return the names of the pipeline's input columns, in its order."""
    if hasattr(pipeline, "feature_names_in_"):
        names = list(pipeline.feature_names_in_)
        if columns is not None and list(map(str, columns)) != names:
            raise InputError(f"columns differs from the pipeline's own, {format_list(names)}; leave it out")
        return list(map(str, names))
    header = table.raw_table.header
    if columns is None:
        columns = [header[column] for column in sorted(column for _, column in find_band_columns(header))]
    if len(columns) != getattr(pipeline, "n_features_in_", len(columns)):
        raise InputError(
            f"the pipeline was fitted to {pipeline.n_features_in_} unnamed columns, which cannot be the "
            f"{len(columns)} columns {format_list(columns)}; name them with columns=, or fit it to a data frame"
        )
    return list(map(str, columns))


def _read_cells(table: SampleTable, column_names: Sequence[str]) -> np.ndarray:
    """Return the (row, column) cells. The pipeline drops any column that is no band or texture, so that is 0."""
    raw_table = table.raw_table
    values = np.zeros((len(raw_table.rows), len(column_names)))
    for index, column in enumerate(map(raw_table.find_column, column_names)):
        if column is not None and column in table.input_columns:
            values[:, index] = raw_table.parse_numbers(column)
    return values


def _select_complete_rows(
    table: SampleTable, target: str, readings: np.ndarray, features: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return the indices of the rows with a reading and with all of their (row, feature) `features`."""
    is_complete = np.isfinite(readings) & np.isfinite(features).all(axis=1)
    if not is_complete.all():
        line_list = format_list(table.raw_table.line_numbers[row] for row in np.flatnonzero(~is_complete))
        notes.append(
            f"left out {np.sum(~is_complete)} row(s) with no {target} or an undefined feature (line {line_list})"
        )
    if not MIN_ROW_COUNT <= is_complete.sum() <= MAX_ROW_COUNT:
        message = f"{is_complete.sum()} complete rows, but validation takes from {MIN_ROW_COUNT} to {MAX_ROW_COUNT:,}"
        raise InputError(f"{table.raw_table.path}: {'; '.join([message, *notes])}")
    if not np.ptp(readings[is_complete]):
        raise InputError(f"{table.raw_table.path}: {target} is the same in every row")
    return np.flatnonzero(is_complete)
