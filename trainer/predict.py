"""A model's predictions for the rows of a sample table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.inputs.discovery import expand_input_paths
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.model.card import Card
from edge_runtime.model.model import Model, SamplePredictions
from edge_runtime.model.predictions import PREDICTION_COLUMNS, Predictions
from edge_runtime.model.samples import check_band_matching, predict_samples
from edge_runtime.model.starters import select_starter
from trainer.samples.conditions import read_row_conditions
from trainer.samples.from_spectra import tabulate_spectra
from trainer.samples.settings import is_comparable_pixel_size
from trainer.samples.spectrometers.files import SPECTRUM_FORMATS, find_spectrum_files, is_spectrum_file
from trainer.samples.table import SampleTable, read_sample_table


@dataclass(frozen=True)
class TablePredictions:
    """The result of `predict_table`. `features` has shape (feature, row). A ranking has no interval."""

    feature_names: list[str]
    features: np.ndarray
    result: Predictions
    notes: tuple[str, ...]  # those of the table, then those of `result`

    @property
    def estimates(self) -> SamplePredictions:
        """The value, half-width and flag of each row."""
        return SamplePredictions(self.result.values, self.result.half_widths, self.result.flags)

    @property
    def paler_than(self) -> np.ndarray:
        """The bound, in each row that is paler than the readings, and NaN in the others."""
        return self.result.paler_than

    @property
    def is_ranking(self) -> bool:
        """Whether the estimates have no unit."""
        return self.result.ranking


def read_sample_inputs(
    inputs: Sequence[Path], camera: str | None, scale: float | None, encoding: str | None
) -> SampleTable:
    """Read one table, or any number of spectrometer files and directories of them, as a sample table.

    `camera`, `scale` and `encoding` are as in `read_sample_table`. The last two apply only to a table.
    """
    paths = expand_input_paths(inputs)
    if len(inputs) == 1 and inputs[0].is_file() and not is_spectrum_file(inputs[0]):
        try:
            return read_sample_table(inputs[0], camera, scale, encoding)
        except InputError:  # a spectrometer's text export may have no header row
            if scale or not find_spectrum_files(paths):
                raise
    spectrum_paths = find_spectrum_files(paths)
    other_paths = sorted(set(paths) - set(spectrum_paths))
    if not spectrum_paths:
        raise InputError(f"{format_list(inputs)}: expected one table, or spectrometer files: {SPECTRUM_FORMATS}")
    if scale or encoding:
        raise InputError("--scale and --encoding apply to a table, and not to spectrometer files; leave them out")
    table = tabulate_spectra(spectrum_paths, camera)
    notes = []
    if other_paths:
        notes.append(f"not read, as no spectrometer file: {format_list(path.name for path in other_paths)}")
    return replace(table, notes=(*table.notes, *notes))


def predict_table(table: SampleTable, model: Model | None = None) -> TablePredictions:
    """Predict the target for each row of a sample table.

    Parameters
    ----------
    table : SampleTable
        The samples.
    model : Model, optional
        By default, the starter that fits the table's bands. For that choice, spectra are assumed to be of leaves
        unless the table's settings say canopy.

    Returns
    -------
    TablePredictions
        The predictions, with their intervals, flags and notes.

    Raises
    ------
    BandError
        If the table lacks a band or a texture that the model needs.
    InputError
        If the table's texture settings or pixel size differ from the model's.
    """
    measurements = table.measurements
    with prefix_errors(table.raw_table.path):
        model = model or Model(select_starter(measurements.bands, close_range=table.settings.subject != "canopy"))
        channels = compute_model_channels(table, model)
        notes = list(table.notes)
        conditions = read_row_conditions(table, notes)
        result = predict_samples(model, measurements.bands, measurements.reflectance, measurements.textures, conditions)
    inputs = model.card.inputs
    return TablePredictions(inputs.names, inputs.compute_features(channels), result, (*notes, *result.notes))


def describe_band_matching(table: SampleTable, card: Card) -> str | None:
    """Return a note on the bands of `card` that are matched to `table` by name only, or None if there are none."""
    diagnostic = check_band_matching(table.measurements.bands, card)
    return str(diagnostic) if diagnostic else None


def compute_model_channels(table: SampleTable, model: Model) -> np.ndarray:
    """Return the (channel, row) inputs of `model`, after checking the bands and texture settings of `table`."""
    card = model.card
    _check_textures(table, model)
    try:
        return table.measurements.compute_channels(card.inputs)
    except BandError as error:
        if not card.provenance.starter or card.adaptations:
            raise
        matching_starter = select_starter(table.measurements.bands, close_range=False).card.provenance.starter
        raise BandError(f"{error}; the starter {matching_starter} fits") from None


def _check_textures(table: SampleTable, model: Model) -> None:
    """Raise InputError if the table's textures were computed with other settings or pixels than the model's."""
    expected = model.card.inputs.texture
    actual = table.settings.texture
    if not (model.card.inputs.texture_channels and expected and actual):
        return
    bands = {str(channel.base) for channel in model.card.inputs.texture_channels}
    has_same_ranges = all(actual.ranges.get(band) == expected.ranges[band] for band in bands)
    if not has_same_ranges or actual.model_copy(update={"ranges": expected.ranges}) != expected:
        raise InputError("its texture settings differ from the model's; extract again with the model's settings")
    table_size = table.settings.pixel_size
    model_size = model.card.pixel_size
    if not is_comparable_pixel_size(table_size, model_size):
        raise InputError(
            f"its textures are of {table_size:g} m pixels, the model's of {model_size:g} m; "
            f"extract with --gsd {model_size:g}"
        )


def write_predictions(path: Path, table: SampleTable, predictions: TablePredictions) -> None:
    """Write `table` to the CSV file `path`, with `PREDICTION_COLUMNS` appended.

    Existing columns with those names get the prefix ``earlier_``.
    """
    header = list(map(rename_earlier_column, table.raw_table.header))
    result = predictions.result
    columns = (result.values, result.lower, result.upper, result.to_dict()["outside_domain"], result.paler_than)
    rows = [[*row, *values] for row, *values in zip(table.raw_table.rows, *columns, strict=True)]
    write_csv(path, [*header, *PREDICTION_COLUMNS], rows)


def rename_earlier_column(name: str) -> str:
    """Return a column's `name`, with the prefix ``earlier_`` if it holds earlier predictions."""
    return f"earlier_{name}" if name.replace("earlier_", "") in PREDICTION_COLUMNS else name
