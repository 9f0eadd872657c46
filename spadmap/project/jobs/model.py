"""The step that fits the season's model to all readings."""

from edge_runtime.core.diagnostics import format_diagnostics
from spadmap.project.jobs.job import Job
from spadmap.project.season.model import fit_season_model
from spadmap.project.season.readings import PlantReading, SeasonSurvey
from spadmap.project.steps import StepKey, StepResult

_TRAINER_MISSING_CODE = "trainer-missing"
_NO_REFLECTANCE = "its survey is a finished map with no reflectance, so the reading is only compared with that map"


def check_readings(job: Job) -> StepResult:
    """Fail if readings.csv cannot be read."""
    job.snapshot.require_readings()
    return StepResult()


def fit_model(job: Job) -> StepResult:
    """Write model.onnx if the readings suffice. The result's data has the fields of `Accuracy`."""
    layout = job.layout
    surveys = [
        SeasonSurvey(
            survey.id,
            survey.date,
            survey.get_raster_path(layout),
            job.get_sampling_options(survey),
            survey.shift_metres,
        )
        for survey in job.snapshot.surveys
        if survey.has_reflectance and job.schedule.is_current(StepKey("reflectance", survey.id))
    ]
    usable_ids = {survey.id for survey in surveys}
    map_ids = {survey.id for survey in job.snapshot.surveys if not survey.has_reflectance}
    readings = []
    unused = {}
    for reading in job.snapshot.list_readings():
        if reading.survey in usable_ids:
            readings.append(PlantReading(**reading.model_dump(include=set(PlantReading._fields))))
        elif reading.survey in map_ids:
            unused[reading.id] = _NO_REFLECTANCE
        else:
            unused[reading.id] = f"the project has no usable survey {reading.survey!r}"
    fit = fit_season_model(
        readings,
        surveys,
        layout.model_cache,
        base_model=layout.base_model if layout.base_model.exists() else None,
        target=job.settings.target,
        map_options=job.settings.map,
        gps_error=job.settings.plan.gps_error,
    )
    if fit.model:
        job.stage_path(layout.model).write_bytes(fit.model)
    accuracy = {
        "reading_count": fit.plant_count,
        "min_reading_count": fit.min_plant_count,
        "is_adapted": fit.model is not None,
        "unit": fit.unit,
        "rmse": fit.rmse,
        "history": fit.history,
        "has_plateaued": fit.has_plateaued,
        "unused": unused | dict(fit.unused),
    }
    data = {
        "accuracy": accuracy,
        "survey_ids": sorted(fit.survey_ids) if fit.model else [],
        "plot_ids": dict(fit.plot_ids),
        "is_trainer_missing": any(diagnostic.code == _TRAINER_MISSING_CODE for diagnostic in fit.diagnostics),
    }
    return StepResult(data, format_diagnostics(fit.diagnostics))
