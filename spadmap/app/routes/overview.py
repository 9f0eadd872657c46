"""Routes for the state of the project and of its jobs, and for its settings."""

import threading
from collections import Counter
from dataclasses import asdict
from typing import Any, Literal

from cachetools import LRUCache, cached
from fastapi import APIRouter

from spadmap.app.forms import INITIAL_FIELD_NAMES, describe_fields
from spadmap.app.jobs import Job
from spadmap.app.routes.base import RequestModel, create_router
from spadmap.app.routes.prescription import describe_options
from spadmap.app.workspace import Workspace
from spadmap.project import Survey
from spadmap.project.digests import compute_file_digest


class PlotChanges(RequestModel):
    """How outlines are found. None restores the default."""

    kind: Literal["auto", "trees", "rows", "cells", "blocks", "file"] | None = None
    segment: float | None = None


class PlanChanges(RequestModel):
    """The number of plants in a plan."""

    count: int | None = None


class SettingChanges(RequestModel):
    """The settings that the page may change. The others include paths."""

    title: str | None = None
    plots: PlotChanges | None = None
    plan: PlanChanges | None = None


def build_router(workspace: Workspace) -> APIRouter:
    """Return the routes ``/app/project``, ``/app/jobs`` and ``/app/settings``."""
    router = create_router(workspace)
    project = workspace.project

    @cached(LRUCache(1), condition=threading.Condition())  # every open page asks after each step of an update
    def describe_revision(_revision: str) -> dict[str, Any]:
        return _describe_project(workspace)

    @router.get("/project")
    def get_project() -> dict[str, Any]:
        workspace.schedule_update_if_stale()
        return describe_revision(project.get_revision())

    @router.get("/jobs")
    def list_jobs() -> list[dict[str, Any]]:
        workspace.uploads.remove_abandoned_uploads()
        jobs = [*workspace.jobs.list_jobs(), *workspace.deployments.list_jobs()]
        return [_describe_job(workspace, job) for job in jobs]

    @router.delete("/jobs/{job_id}", status_code=204)
    def dismiss_job(job_id: str) -> None:
        workspace.dismiss_job(job_id)

    @router.patch("/settings", status_code=204)
    def change_settings(changes: SettingChanges) -> None:
        project.change_settings(changes.model_dump(exclude_unset=True))
        workspace.schedule_update()

    return router


def _describe_project(workspace: Workspace) -> dict[str, Any]:
    project = workspace.project
    status = project.get_status()
    settings = project.get_settings()
    accuracy = project.get_accuracy()
    prescription = settings.prescription
    plots_path = project.get_plots_path()
    reading_counts = Counter(reading.survey for reading in project.get_readings())
    return {
        "id": workspace.project_id,
        "title": settings.title,
        "is_pending": any(step.state == "pending" for step in status.steps),
        "notes": [workspace.reword_message(note) for note in status.notes],
        "failures": [
            {"step": step.step, "survey": step.survey_id, "message": workspace.reword_message(step.error or "")}
            for step in status.steps
            if step.state == "failed"
        ],
        "surveys": [_describe_survey(survey, reading_counts[survey.id]) for survey in project.get_surveys()],
        "accuracy": asdict(accuracy)
        | {
            "notes": [workspace.reword_message(note) for note in accuracy.notes],
            "unused": {reading_id: workspace.reword_message(reason) for reading_id, reason in accuracy.unused.items()},
        },
        "downloads": [
            {"name": download.name, "kind": download.kind, "survey": download.survey_id}
            for download in project.get_downloads()
        ],
        "boundary": project.get_boundary(),
        "plots": {"kind": settings.plots.kind, "segment": settings.plots.segment},
        "plots_digest": plots_path and compute_file_digest(plots_path),
        "reference": settings.plots.reference,
        "plan_count": settings.plan.count,
        "prescription": prescription and describe_options(prescription),
        "add_fields": describe_fields(INITIAL_FIELD_NAMES),
    }


def _describe_survey(survey: Survey, reading_count: int) -> dict[str, Any]:
    summary = survey.summary or {}
    return {
        "id": survey.id,
        "kind": survey.kind,
        "date": survey.date,
        "source": survey.source,
        "state": survey.state,
        "has_map": bool(summary),
        "map_id": summary.get("id"),
        "is_ranking": summary.get("ranking"),
        "unit": summary.get("unit"),
        "verdict": summary.get("verdict"),
        "reading_count": reading_count,
        "position_error": survey.position_error,
    }


def _describe_job(workspace: Workspace, job: Job) -> dict[str, Any]:
    """Return the state of `job`. If it failed and its upload was kept, `fields` is the form for another attempt."""
    description: dict[str, Any] = {
        name: getattr(job, name) for name in ("id", "kind", "title", "state", "step", "fraction")
    }
    description["message"] = workspace.reword_message(job.message)
    upload = workspace.uploads.find_upload(job.id)
    if upload and description["state"] == "failed":
        description["answers"] = upload.answers
        description["fields"] = describe_fields(
            list(dict.fromkeys([*job.option_names, *upload.answers])),
            file_paths=[file.path for file in upload.files.values()],
            survey_ids=[survey.id for survey in workspace.project.get_surveys()],
        )
    return description
