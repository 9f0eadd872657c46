"""The steps that detect outlines, and apply the user's edits to them."""

import secrets
from collections import Counter
from dataclasses import replace

import numpy as np
import shapely

from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.io.vector.geojson import write_geojson
from spadmap.project.edits import read_visible_outlines
from spadmap.project.graph import get_detection_settings
from spadmap.project.jobs.cells import add_cells
from spadmap.project.jobs.job import Job
from spadmap.project.layout import write_atomically
from spadmap.project.register_origin import RegisterOrigin
from spadmap.project.season.outlines import Outline, read_outlines, retire_outlines, update_outlines, write_outlines
from spadmap.project.steps import StepResult

_AREA_KINDS = ("segment", "cell", "block")  # unmarked in the field, and too large for one reading to represent
_MAX_AREA_KIND_FRACTION = 0.2  # of all outlines, for a plan to name plots and not positions; a design choice
_PLOT_KINDS = {"tree": "trees", "hedge": "trees", "segment": "rows", "cell": "cells", "block": "blocks"}


def detect_outlines(job: Job) -> StepResult:
    """Add the survey's new outlines to the register. A repeat adds nothing, so a kill at any point is harmless."""
    layout = job.layout
    settings = job.settings.plots
    register, origin = _retire_outdated_outlines(job)
    planting = job.open_planting(None)
    notes: tuple[str, ...] = ()
    if settings.kind in ("auto", "trees", "rows"):
        register, diagnostics = update_outlines(
            register, planting, settings.kind, segment=settings.segment, spacing=settings.spacing
        )
        notes = format_diagnostics(diagnostics)
    if settings.kind in ("auto", "cells", "blocks"):
        register = add_cells(register, planting.blocks, None if settings.kind == "blocks" else settings.cell)
    with layout.lock("edit"):
        with write_atomically(layout.register) as temp_path:
            write_outlines(temp_path, register)
        origin.write(layout)
    return StepResult({"generation": origin.generation}, notes)


def _retire_outdated_outlines(job: Job) -> tuple[list[Outline], RegisterOrigin]:
    """Return the register and its origin for a detection on the job's survey.

    Outlines are retired if they were found with other settings, or on this ground by surveys that have all been
    removed: nothing ties those to this survey, so they may be off by a plant.
    """
    survey = job.survey
    assert survey.field
    assert survey.bounds
    register = read_outlines(job.layout.register) if job.layout.register.exists() else []
    origin = RegisterOrigin.read(job.layout)
    settings = get_detection_settings(job.snapshot)
    field_bounds = dict(origin.field_bounds)
    generation = origin.generation or secrets.token_hex(4)
    if origin.settings not in (None, settings):
        register = retire_outlines(register)
        generation = secrets.token_hex(4)
    extent = shapely.box(*survey.bounds)
    for field in field_bounds.keys() - {other.field for other in job.snapshot.surveys}:
        if extent.intersects(shapely.box(*field_bounds[field])):
            removed_extent = shapely.box(*field_bounds.pop(field))
            register = [
                replace(outline, is_retired=True) if removed_extent.intersects(outline.geometry) else outline
                for outline in register
            ]
            generation = secrets.token_hex(4)
    field_bounds[survey.field] = extent.union(shapely.box(*field_bounds.get(survey.field, survey.bounds))).bounds
    return register, RegisterOrigin(generation=generation, settings=settings, field_bounds=field_bounds)


def write_visible_plots(job: Job) -> StepResult:
    """Write the outlines that are in use, and decide whether a plan should name them."""
    outlines, columns = read_visible_outlines(job.snapshot)
    if outlines:
        features = ((outline.geometry, columns.get(outline.id) or outline.columns) for outline in outlines)
        write_geojson(job.stage_path(job.layout.visible_plots), features)
    counts = Counter(_PLOT_KINDS.get(outline.kind, "file") for outline in outlines)
    areas = shapely.area([outline.geometry for outline in outlines])
    is_area_kind = np.array([outline.kind in _AREA_KINDS for outline in outlines], bool)
    is_sampled_by_plot = bool(areas[is_area_kind].sum() < _MAX_AREA_KIND_FRACTION * areas.sum())
    return StepResult({"counts": dict(counts.most_common()), "is_sampled_by_plot": is_sampled_by_plot})
