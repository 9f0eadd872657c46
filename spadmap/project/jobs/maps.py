"""The steps that lead from a survey's source to its map."""

import shutil
from pathlib import Path

from edge_runtime.core.errors import InputError
from edge_runtime.io.outputs import get_preview_path
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.render.drawing import build_colour_scale
from edge_runtime.render.qgis_style import write_style
from edge_runtime.zones.map_files import map_images
from edge_runtime.zones.zone_rows import get_zone_table_path
from spadmap.project.graph import MODEL
from spadmap.project.intake.surveys import recalibrate_survey
from spadmap.project.jobs.job import Job
from spadmap.project.steps import StepKey, StepResult


def update_reflectance(job: Job) -> StepResult:
    """Check that the survey's reflectance is stored with its present options, and otherwise calibrate it again."""
    if error := job.snapshot.survey_errors.get(job.key.survey_id or ""):
        raise error
    survey = job.survey
    raster_path = survey.get_raster_path(job.layout)
    settings = job.settings.surveys.get(survey.id)
    has_new_options = settings and settings.inputs.model_dump(mode="json", exclude_defaults=True) != survey.options
    if has_new_options or not raster_path.exists():
        if not (settings and settings.source and all(path.exists() for path in settings.source)):
            reason = f"its options differ from {survey.options}" if has_new_options else f"{raster_path} is missing"
            raise FileNotFoundError(f"{reason}, and its source {survey.source} is not there; add that again")
        recalibrate_survey(job.layout, survey, settings)
    try:
        RasterFile(raster_path)
    except InputError as error:
        raise InputError(f"{error}; delete this file, and add {survey.source} again") from error
    # The digest of the inputs makes the later steps depend on the raster, which is not among this step's files.
    return StepResult({"inputs": job.schedule.compute_fingerprint(job.schedule.steps[job.key])}, survey.notes)


def write_base_map(job: Job) -> StepResult:
    """Map the survey with the base model. Outlines and plans use this map, so new readings do not move them."""
    path = job.stage_path(job.layout.get_base_map_path(job.survey.id))
    if job.survey.has_reflectance:
        map_file = _map_reflectance(job, path, job.layout.base_model if job.layout.base_model.exists() else None)
    else:
        map_file = MapFile.open(shutil.copyfile(job.survey.get_raster_path(job.layout), path))
        get_preview_path(path).write_bytes(map_file.render_preview())
        write_style(path, build_colour_scale(map_file.summary))
    return _describe_map(map_file)


def write_map(job: Job) -> StepResult:
    """Map the survey with the season's model, or copy the base model's map if that model does not apply to it."""
    survey = job.survey
    path = job.stage_path(job.layout.get_map_path(survey.id))
    if survey.has_reflectance and survey.id in job.schedule.get_data(MODEL).get("survey_ids", ()):
        return _describe_map(_map_reflectance(job, path, job.layout.model))
    for name in job.schedule.records[StepKey("base-map", survey.id)].files:
        shutil.copyfile(job.layout.directory / name, path.with_name(Path(name).name))
    return _describe_map(MapFile.open(path))


def _map_reflectance(job: Job, path: Path, model_path: Path | None) -> MapFile:
    options = {name: value for name, value in job.settings.map if name in job.settings.map.model_fields_set}
    if job.survey.is_georeferenced_field and job.boundary:
        options["boundary"] = job.boundary
    (map_file,) = map_images(job.survey.get_raster_path(job.layout), path, model_path, **options)
    get_zone_table_path(path, is_leaf_table=True).unlink(missing_ok=True)  # the step "zones" writes these rows
    return map_file


def _describe_map(map_file: MapFile) -> StepResult:
    return StepResult({"summary": map_file.summary.model_dump(mode="json")})
