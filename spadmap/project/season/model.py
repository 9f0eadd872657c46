"""The season's model: the readings of all surveys, pooled. This module does not need the trainer until it fits."""

from collections.abc import Sequence
from pathlib import Path

from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.mapping.options import MapOptions
from spadmap.project.season.fit import SeasonFit
from spadmap.project.season.readings import PlantReading, SeasonSurvey

_DEFAULT_GPS_ERROR_METRES = 3.0  # as `plan` assumes for a phone
_TRAINER_MISSING = DiagnosticType(
    "trainer-missing",
    Severity.CAUTION,
    "the readings are stored but not used, as the trainer is not installed; run pip install 'spadmap[train]'",
)


def fit_season_model(
    readings: Sequence[PlantReading],
    surveys: Sequence[SeasonSurvey],
    output_directory: Path,
    *,
    base_model: Path | str | None = None,
    target: str = "spad",
    map_options: MapOptions | None = None,
    gps_error: float = _DEFAULT_GPS_ERROR_METRES,
) -> SeasonFit:
    """Adapt a model to the readings of a season, with an offset for each field and date.

    Parameters
    ----------
    readings : sequence of PlantReading
        In the order in which they were taken. One that cannot be used is reported, and raises no error.
    surveys : sequence of SeasonSurvey
        If they differ in camera or calibration, the model is for those that have the most readings.
    output_directory : Path
        Receives the pooled table samples.csv, and caches. Deleting it only costs time.
    base_model : path or str, optional
        A model's file or a starter's name. By default, the starter that fits the surveys.
    target : str
        What the readings measure.
    map_options : MapOptions, optional
        The maps' options, so that the plants are measured through the same mask and corrections.
    gps_error : float
        The 90th percentile of the error of the readings' positions, in metres.

    Returns
    -------
    SeasonFit

    Raises
    ------
    SpadmapError
        If `base_model` cannot be loaded, or lacks the surveys' bands.
    """
    if not readings:
        return SeasonFit()
    try:
        from spadmap.project.season.training import SeasonTrainer
    except ModuleNotFoundError:
        return SeasonFit(diagnostics=(_TRAINER_MISSING(),))
    trainer = SeasonTrainer(output_directory, base_model, target, map_options or MapOptions(), gps_error)
    return trainer.fit_model(readings, surveys)
