"""Routes for the project's result files. A name is looked up among them, and is never used as a path."""

from http import HTTPStatus

from fastapi import APIRouter, HTTPException
from fastapi.responses import FileResponse

from spadmap.app.routes.base import create_router
from spadmap.app.workspace import Workspace
from spadmap.project import Download

# The report has inline styles and images. The sandbox gives it no script, and no access to the app.
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; font-src data:; style-src 'unsafe-inline'"


def build_router(workspace: Workspace) -> APIRouter:
    """Return the route ``/app/download``."""
    router = create_router(workspace)

    def find_download(name: str) -> Download:
        for download in workspace.project.get_downloads():
            if download.name == name:
                return download
        raise HTTPException(HTTPStatus.NOT_FOUND, "The project has no such file, or is updating it. Try again shortly.")

    @router.get("/download")
    def download_file(name: str, inline: bool = False) -> FileResponse:
        download = find_download(name)
        if inline and download.kind == "report":
            headers = {"Content-Security-Policy": _REPORT_POLICY}
            return FileResponse(download.path, headers=headers, media_type="text/html")
        file_name = "-".join(filter(None, [workspace.directory.name, download.survey_id, download.path.name]))
        return FileResponse(download.path, media_type="application/octet-stream", filename=file_name)

    return router
