"""Routes for a survey's plan and readings."""

from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException
from pydantic import Field

from edge_runtime.core.strict_model import validate_model
from edge_runtime.model.traits import is_spad
from spadmap.app.operation_log import OPERATION_ID_PATTERN
from spadmap.app.routes.base import RequestModel, create_router
from spadmap.app.workspace import Workspace
from spadmap.project.readings import MAX_SPAD, MIN_SPAD, Reading
from spadmap.project.season.fit import MAX_DAY_DIFFERENCE

_MAX_READING_COUNT = 500  # the latest of a survey; the page keeps them in its storage, which holds about 5 MB


class ReadingOperation(RequestModel):
    """A change that a page made to one reading, perhaps long before it could send it.

    Attributes
    ----------
    id : str
        Chosen by the page. An operation takes effect once, however often it is sent.
    project : str
        The id of the project that the page showed.
    reading : dict or None
        The fields of the `Reading` with the id `reading_id`, or None to delete it.
    """

    id: str = Field(pattern=OPERATION_ID_PATTERN)
    project: str
    reading_id: str
    reading: dict[str, Any] | None


def build_router(workspace: Workspace) -> APIRouter:
    """Return the route ``/app/readings``."""
    router = create_router(workspace)
    project = workspace.project

    @router.get("/readings")
    def get_readings(survey: str) -> dict[str, Any]:
        return {
            "points": [asdict(point) for point in project.get_plan(survey)],
            "readings": [reading.model_dump() for reading in project.get_readings(survey)[-_MAX_READING_COUNT:]],
            "max_day_difference": MAX_DAY_DIFFERENCE,
            "limits": {"min": MIN_SPAD, "max": MAX_SPAD} if is_spad(project.get_settings().target) else None,
        }

    @router.post("/readings", status_code=204)
    def apply_operation(operation: ReadingOperation) -> None:
        if operation.project != workspace.project_id:
            raise HTTPException(HTTPStatus.CONFLICT, "Another project is open on the computer.")

        def change_reading() -> None:
            if operation.reading is None:
                project.delete_reading(operation.reading_id)
            else:
                project.put_readings([validate_model(Reading, operation.reading | {"id": operation.reading_id})])

        workspace.operations.apply_once(operation.id, change_reading)
        workspace.schedule_update()

    return router
