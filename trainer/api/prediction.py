"""Predicting the rows of a table, and the result."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from edge_runtime.core.display import render_card
from edge_runtime.core.errors import InputError, OutputError
from edge_runtime.core.input_types import PathInput, TableInput
from edge_runtime.core.strict_model import validate_keywords
from edge_runtime.inputs.discovery import expand_input_paths
from edge_runtime.io.outputs import check_output_paths, stage_outputs
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.model.model import Model
from edge_runtime.model.predictions import PREDICTION_COLUMNS, Predictions
from edge_runtime.model.spectra_input import get_row_labels
from edge_runtime.sensors.options import InputOptions
from trainer import predict
from trainer.api.results import convert_notes
from trainer.api.samples import get_row_indices, list_table_paths, parse_columns
from trainer.samples.table import SampleTable

_VISIBLE_LABEL_COUNT = 6  # of the table's own columns, so that the predictions stay in view


@dataclass(frozen=True, repr=False, eq=False)
class PredictedTable(Predictions):
    """The `Predictions` for the rows of a table. Its data frame has the table's own columns too.

    Examples
    --------
    >>> from spadmap import train
    >>> frame = train.predict_table("samples.csv", "field.onnx").to_pandas()
    >>> frame[["tree", "spad", "prediction", "lower", "upper"]].shape
    (36, 5)
    """

    table: SampleTable

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns that ``spadmap-train predict`` writes."""
        columns = parse_columns(self.table.raw_table)
        return {predict.rename_earlier_column(name): values for name, values in columns.items()} | super().to_dict()

    def _repr_html_(self) -> str:
        columns = self.to_dict()
        labels = [name for index, name in enumerate(columns) if index not in self.table.input_columns]
        shown_columns = list(dict.fromkeys([*labels[:_VISIBLE_LABEL_COUNT], *PREDICTION_COLUMNS]))
        return render_card(
            f"Predictions of {self._label}", columns=columns, shown_columns=shown_columns, notes=self.notes
        )


def predict_table(
    inputs: TableInput | Sequence[PathInput],
    model: Model | PathInput | None = None,
    *,
    camera: str | None = None,
    scale: float | None = None,
    encoding: str | None = None,
    out: PathInput | None = None,
    features: PathInput | None = None,
    overwrite: bool = False,
) -> PredictedTable:
    """Estimate each row of a table, or each spectrometer file, as ``spadmap-train predict`` does.

    Unlike `Model.predict_spectra`, it reads the columns of dates, positions and textures, and ignores any others.

    Parameters
    ----------
    inputs : Samples, data frame, path or sequence of paths
        One table, or spectrometer files and directories of them.
    model : Model, path or str, optional
        A model, its file or a starter's name. By default, the starter that fits the bands.
    camera : str, optional
        The camera that supplies the wavelengths of named bands.
    scale : float, optional
        The value that means a reflectance of 1. By default, fractions and percent are detected.
    encoding : str, optional
        The text encoding of a CSV file.
    out, features : path, optional
        CSV files to write: the table with its predictions, and the model's input matrix.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    PredictedTable
        Check its `ranking` before you use the values.

    Raises
    ------
    SpadmapError
        If the table lacks a band or a texture of the model, or its texture settings differ from the model's.

    Examples
    --------
    >>> from spadmap import train
    >>> predictions = train.predict_table(train.extract_samples("later-orchard.tif", "trees.csv"), "field.onnx")
    >>> predictions.values.shape, predictions.unit
    ((36,), 'SPAD')
    """
    scale = validate_keywords(InputOptions, {"scale": scale}).scale
    paths = list_table_paths(inputs)
    if len(paths) > 1 and any(isinstance(path, TemporaryPath) for path in paths):
        raise InputError(f"inputs: expected one table, got {len(paths)}; concatenate their data frames")
    output_paths = [Path(path) for path in (out, features) if path is not None]
    _check_csv_outputs(output_paths)
    model_paths = [] if model is None or isinstance(model, Model) else [Path(model)]
    check_output_paths(output_paths, overwrite=overwrite, inputs=[*expand_input_paths(paths), *model_paths])
    loaded_model = model if model is None or isinstance(model, Model) else Model.load(model)
    table = predict.read_sample_inputs(paths, camera, scale, encoding)
    predictions = predict.predict_table(table, loaded_model)
    with ExitStack() as stack:
        staged_paths = {path: stack.enter_context(stage_outputs(path.parent)) / path.name for path in output_paths}
        if out is not None:
            predict.write_predictions(staged_paths[Path(out)], table, predictions)
        if features is not None:
            write_csv(staged_paths[Path(features)], predictions.feature_names, predictions.features.T)
    result = predictions.result
    table_notes = [note for note in predictions.notes if note not in result.notes]
    values = {field.name: getattr(result, field.name) for field in fields(result)}
    values["diagnostics"] = (*convert_notes(table_notes), *result.diagnostics)
    values["index"] = _select_row_labels(inputs, table)
    return PredictedTable(**values, table=table)


def _select_row_labels(inputs: Any, table: SampleTable) -> Any:
    """Return the labels of the rows of the pandas frame `inputs` that `table` has, or None if it has other rows."""
    labels = get_row_labels(inputs)
    band_column_name = table.raw_table.header[min(table.input_columns)]
    if labels is None or band_column_name not in (str(name).strip() for name in inputs.columns):
        return None  # the reader has transposed a frame whose rows are bands
    return labels[get_row_indices(table.raw_table)]


def _check_csv_outputs(paths: Sequence[Path]) -> None:
    if any(path.suffix.lower() in (".xlsx", ".xls") for path in paths):
        raise OutputError("predict writes CSV; give a name that ends in .csv")
    if len({path.resolve() for path in paths}) < len(paths):
        raise OutputError("--features and --out name the same file")
