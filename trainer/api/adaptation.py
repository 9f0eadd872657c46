"""Adapting a model to a few readings, and the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike, fspath

from pydantic import PositiveFloat

from edge_runtime.core.diagnostics import DiagnosedResult, Diagnostic
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput, TableInput
from edge_runtime.core.strict_model import StrictModel, validate_keywords
from edge_runtime.model.card import ValidationMetrics
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from edge_runtime.model.starters import resolve_model_path
from trainer.adaptation.adapt import AdaptationProblem, AdaptationResults, fit_adaptation, prepare_adaptation
from trainer.api.results import Records, check_model_output, convert_notes
from trainer.api.samples import list_table_paths
from trainer.samples.table import concatenate_tables, read_sample_table


class _AdaptOptions(StrictModel):
    target: str
    unit: str | None = None
    group: str | None = None
    camera: str | None = None
    scale: PositiveFloat | None = None


@dataclass(frozen=True, repr=False, eq=False)
class AdaptationResult(DiagnosedResult):
    """An adapted model, with its errors before and after the adaptation.

    Attributes
    ----------
    model : Model
        For `map_images`, `predict_table` and `Model.save`.
    estimate : ValidationMetrics
        The cross-validated `rmse`, `mae`, `bias`, `r2` and 90 % `interval`, and the `quality` that they imply.
    held_out : Records
        The `line`, the `measured` value and the cross-validated `predicted` value of each reading that was used.
    summary : AdaptationResults
        What ``spadmap-train adapt --json`` prints, such as `rmse_before` and `rmse_of_mean`.
    notes : list of str
        What was assumed or left out.

    Examples
    --------
    >>> from spadmap import train
    >>> adaptation = train.adapt_model("mavic3m", "samples.csv", target="spad")
    >>> adaptation.estimate.rmse < adaptation.summary.rmse_of_mean
    True
    """

    model: Model
    summary: AdaptationResults
    problem: AdaptationProblem
    diagnostics: tuple[Diagnostic, ...]

    @property
    def estimate(self) -> ValidationMetrics:
        """The cross-validated errors."""
        return self.summary.estimate

    @cached_property
    def held_out(self) -> Records:
        """Each reading, with its prediction by a model that was not fitted to it."""
        data = self.problem.data
        line_numbers = self.problem.table.raw_table.line_numbers
        predictions = data.predict_held_out(data.make_splits())
        return Records(
            {"line": line_numbers[row], "measured": measured, "predicted": predicted}
            for row, measured, predicted in zip(
                self.problem.rows, data.readings.tolist(), predictions.tolist(), strict=True
            )
        )

    def __repr__(self) -> str:
        summary = self.summary
        rmse = f"RMSE {self.estimate.rmse:.3g} {summary.unit}".rstrip()
        return format_repr(self, f"{summary.rows:,} readings of {summary.target}", rmse, self.estimate.quality)

    def _repr_html_(self) -> str:
        summary = self.summary
        estimate = self.estimate
        properties = {
            "unit": summary.unit or None,
            "RMSE before": summary.rmse_before,
            "RMSE after": estimate.rmse,
            "RMSE of the readings' mean": summary.rmse_of_mean,
            "R²": estimate.r2,
            "R² within one field and day": estimate.within_stage_r2,
            "90 % interval": f"±{estimate.interval:.3g} among the readings, and wider beyond them",
            "quality": estimate.quality,
            "validation": estimate.validation,
        }
        return render_card(f"Adaptation to {summary.rows:,} readings of {summary.target}", properties, notes=self.notes)


def adapt_model(
    model: Model | PathInput,
    table: TableInput | Sequence[TableInput],
    *,
    target: str,
    unit: str | None = None,
    group: str | None = None,
    camera: str | None = None,
    scale: float | None = None,
    encoding: str | None = None,
    out: PathInput | None = None,
    overwrite: bool = False,
) -> AdaptationResult:
    """Fit a model to ten or more readings, and cross-validate the result, as ``spadmap-train adapt`` does.

    Parameters
    ----------
    model : Model, path or str
        The base model, its file or a starter's name.
    table : Samples, path, data frame or a list of them
        The readings with their reflectance. They may be of several days and fields.
    target : str
        The column of readings.
    unit : str, optional
        The readings' unit. By default, SPAD if `target` says so.
    group : str, optional
        Rows that share a value in this column are held out together. By default, a repeated plot or tree, and any
        replicates.
    camera : str, optional
        The camera that supplies the wavelengths of named bands.
    scale : float, optional
        The value that means a reflectance of 1. By default, fractions and percent are detected.
    encoding : str, optional
        The text encoding of a CSV file.
    out : path, optional
        An ``.onnx`` file to write the model to.
    overwrite : bool
        Whether to replace an existing file.

    Returns
    -------
    AdaptationResult
        With the `model` and its `estimate` of error.

    Raises
    ------
    SpadmapError
        If the table lacks a band of the model, or its readings are too few, constant, or fall as the model's
        estimates rise.

    Examples
    --------
    >>> from spadmap import train
    >>> samples = train.extract_samples("orchard.tif", "readings.csv")
    >>> adaptation = train.adapt_model("mavic3m", samples, target="spad")
    >>> (result,) = spadmap.map_images("orchard.tif", model=adaptation.model)
    >>> result.summary.unit
    'SPAD'
    """
    options = validate_keywords(_AdaptOptions, locals())
    if not isinstance(model, Model | str | PathLike):
        raise InputError(f"model: expected a Model, a path or a starter's name; got {type(model).__name__}")
    table_paths = list_table_paths(table)
    model_paths = [resolve_model_path(fspath(model))] if isinstance(model, str | PathLike) else []
    check_model_output(out, overwrite=overwrite, inputs=[*table_paths, *model_paths])
    base_model = model if isinstance(model, Model) else Model.load(model)
    tables = [read_sample_table(path, options.camera, options.scale, encoding) for path in table_paths]
    problem = prepare_adaptation(base_model, concatenate_tables(tables), options.target, options.unit, options.group)
    content, summary = fit_adaptation(problem)
    adapted_model = Model(deserialise_model(content))
    if out is not None:
        adapted_model.save(out, overwrite=overwrite)
    return AdaptationResult(adapted_model, summary, problem, convert_notes(summary.notes))
