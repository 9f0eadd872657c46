"""Routes that edit the boundary and the outlines. Geometries are GeoJSON in WGS 84."""

import json
from pathlib import Path
from typing import Any

from fastapi import APIRouter

from edge_runtime.core.errors import InputError
from spadmap.app.routes.base import create_router
from spadmap.app.workspace import Workspace
from spadmap.project import Project


def build_router(workspace: Workspace) -> APIRouter:
    """Return the routes ``/app/boundary`` and ``/app/outlines``."""
    router = create_router(workspace)
    project = workspace.project

    @router.put("/boundary", status_code=204)
    def replace_boundary(areas: list[dict[str, Any]]) -> None:
        if areas:
            project.set_boundary(areas)
        else:
            project.clear_boundary()
        workspace.schedule_update()

    @router.post("/outlines")
    def add_outline(geometry: dict[str, Any]) -> dict[str, str]:
        outline_id = project.add_outline(geometry)
        workspace.schedule_update()
        return {"id": outline_id}

    @router.delete("/outlines", status_code=204)
    def delete_outline(outline: str) -> None:
        project.delete_outline(outline)
        workspace.schedule_update()

    @router.put("/outlines/reference", status_code=204)
    def set_reference_outline(outline: str | None = None) -> None:
        if outline is not None:
            _check_reference(project, outline)
        project.change_settings({"plots": {"reference": outline}})
        workspace.schedule_update()

    @router.post("/outlines/undo")
    def undo_outline_edit() -> dict[str, bool]:
        was_undone = project.undo_outline_edit()
        workspace.schedule_update()
        return {"was_undone": was_undone}

    return router


def _check_reference(project: Project, outline_id: str) -> None:
    """Raise InputError unless `outline_id` names only an outline, since a reference may also be a file's path."""
    plots_path = project.get_plots_path()
    features = json.loads(plots_path.read_bytes())["features"] if plots_path else []
    if all(feature["properties"]["id"] != outline_id for feature in features) or Path(outline_id).exists():
        raise InputError(f"the outline {outline_id!r} cannot be the reference; choose another on the map")
