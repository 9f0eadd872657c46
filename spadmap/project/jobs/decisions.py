"""The steps that users act on: the prescription and the report."""

import shutil
import statistics
from collections.abc import Iterator

from edge_runtime.field.prescription.files import prescribe
from edge_runtime.field.report.page import write_report
from edge_runtime.field.report.readings import Reading as ReportReading
from spadmap.project.graph import MODEL, PRESCRIPTION
from spadmap.project.jobs.job import Job
from spadmap.project.jobs.zones import compare_with_previous, measure_zones, read_series
from spadmap.project.layout import REPORT_NAME
from spadmap.project.prescriptions import build_prescription_arguments
from spadmap.project.readings import Reading
from spadmap.project.steps import StepKey, StepResult


def write_prescription(job: Job) -> StepResult:
    """Write the latest survey's prescription, as a directory for a USB stick and as an archive of it."""
    survey = job.snapshot.find_latest_field_survey()
    assert survey is not None
    assert job.settings.prescription is not None
    directory = job.stage_path(job.layout.prescription)
    options, zone_options = build_prescription_arguments(job.snapshot, job.settings.prescription)
    prescription = prescribe(job.open_map(survey), directory, plots=zone_options, **dict(options))
    shutil.make_archive(str(job.staging.prescription_archive.with_suffix("")), "zip", directory)
    return StepResult({"survey_id": survey.id, "summary": prescription.format_summary()}, prescription.notes)


def write_survey_report(job: Job) -> StepResult:
    """Write the report of a field's latest survey, or of a scan. That of the project's latest is its report.html."""
    survey = job.survey
    maps = [job.open_map(survey)]
    change = None
    if job.schedule.is_current(StepKey("change", survey.id)):
        maps, change = compare_with_previous(job)
    is_latest = survey.id == job.snapshot.surveys[-1].id
    has_prescription = job.schedule.get_data(PRESCRIPTION).get("survey_id") == survey.id
    zones = measure_zones(job)
    # The map's own picture ends at the boundary, and so lacks the roads and landmarks by which a client finds a stop.
    is_clipped = survey.is_georeferenced_field and survey.has_reflectance and job.boundary
    write_report(
        maps,
        job.stage_path(job.layout.report) if is_latest else job.stage_survey_file(REPORT_NAME),
        plots=job.get_zone_options(survey) if zones else None,
        title=job.settings.title or (job.layout.directory.name if survey.kind == "field" else survey.id),
        readings=list(_iter_report_readings(job)) or None,
        prescription=job.layout.prescription if has_prescription else None,
        ground=survey.get_raster_path(job.layout) if is_clipped else None,
        zones=zones,
        series=read_series(job),
        change=change,
    )
    return StepResult()


def _iter_report_readings(job: Job) -> Iterator[ReportReading]:
    """Yield one reading for each location of the job's survey, in the order in which they were taken."""
    fit = job.schedule.get_data(MODEL)
    plot_ids = fit.get("plot_ids", {})
    unused_ids = fit["accuracy"]["unused"] if job.survey.id in fit.get("survey_ids", ()) else {}
    groups: dict[object, list[Reading]] = {}
    for reading in job.snapshot.list_readings(job.survey.id):
        key = plot_ids.get(reading.id) or reading.location, reading.id in unused_ids
        groups.setdefault(key, []).append(reading)
    for number, readings in enumerate(groups.values(), 1):
        first = readings[0]
        zone_id = plot_ids.get(first.id) or first.plot or (first.leaf and str(first.leaf)) or None
        position = None if first.longitude is None or first.latitude is None else (first.longitude, first.latitude)
        value = statistics.fmean(value for reading in readings for value in reading.values)
        name = zone_id or str(first.point or number)
        yield ReportReading(f"{name} (not used)" if first.id in unused_ids else name, value, zone_id, position)
