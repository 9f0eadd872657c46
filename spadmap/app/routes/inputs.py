"""Routes that upload files and add them to the project, and that remove a survey."""

from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, HTTPException, Request

from spadmap.app.routes.base import create_router
from spadmap.app.uploads import DeclaredFile, Upload
from spadmap.app.workspace import Workspace


def build_router(workspace: Workspace) -> APIRouter:
    """Return the routes ``/app/uploads`` and ``/app/surveys``."""
    router = create_router(workspace)

    def get_upload(upload_id: str) -> Upload:
        if upload := workspace.uploads.find_upload(upload_id):
            return upload
        raise HTTPException(HTTPStatus.NOT_FOUND, "The app no longer has these files. Choose them again.")

    @router.post("/uploads")
    def create_upload(files: list[DeclaredFile]) -> dict[str, Any]:
        upload = workspace.uploads.create_upload(files)
        return {"id": upload.id, "indices": list(upload.files)}

    @router.put("/uploads/{upload_id}/files/{index}", status_code=204)
    async def receive_file(upload_id: str, index: int, request: Request) -> None:
        upload = get_upload(upload_id)
        if index not in upload.files:
            raise HTTPException(HTTPStatus.NOT_FOUND, f"The upload has no file with the index {index}.")
        if index in upload.missing_indices:  # otherwise this is a repeat after a lost response
            await upload.receive_file(index, request.stream())

    @router.post("/uploads/{upload_id}/add", status_code=204)
    def add_upload(upload_id: str, answers: dict[str, str | bool]) -> None:
        is_repeat = any(job.id == upload_id and job.state != "failed" for job in workspace.jobs.list_jobs())
        if not is_repeat:
            workspace.schedule_add(get_upload(upload_id), answers)

    @router.delete("/surveys", status_code=204)
    def remove_survey(survey: str) -> None:
        workspace.project.remove_survey(survey)
        workspace.schedule_update()

    return router
