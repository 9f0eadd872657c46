"""Routes that preview and save the prescription of the latest survey."""

from typing import Any

import numpy as np
import shapely
from fastapi import APIRouter

from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription.antimeridian import convert_to_degrees
from edge_runtime.field.prescription.result import Prescription
from spadmap.app.forms import PRESCRIPTION_LABELS, check_option_names
from spadmap.app.routes.base import create_router
from spadmap.app.workspace import Workspace

_DEGREE_DECIMALS = 7  # about 1 cm


def build_router(workspace: Workspace) -> APIRouter:
    """Return the routes under ``/app/prescription``."""
    router = create_router(workspace)
    project = workspace.project

    @router.post("/prescription/preview")
    def preview_prescription(options: dict[str, Any]) -> dict[str, Any]:
        check_option_names(options, PRESCRIPTION_LABELS)
        prescription = project.preview_prescription(options)
        return {
            "options": describe_options(prescription.options),
            "unit": prescription.options.unit,
            "total": prescription.total,
            "classes": [rate_class._asdict() for rate_class in prescription.classes],
            "blocks": [workspace.reword_message(prescription.describe_block(block)) for block in prescription.blocks],
            "notes": [workspace.reword_message(note) for note in prescription.notes],
            "polygons": _describe_polygons(prescription),
        }

    @router.put("/prescription", status_code=204)
    def save_prescription(options: dict[str, Any]) -> None:
        check_option_names(options, PRESCRIPTION_LABELS)
        project.set_prescription(options)
        workspace.schedule_update()

    @router.delete("/prescription", status_code=204)
    def delete_prescription() -> None:
        project.set_prescription(None)
        workspace.schedule_update()

    return router


def describe_options(options: PrescriptionOptions) -> dict[str, Any]:
    """Return the options that the page's form has."""
    return options.model_dump(include=set(PRESCRIPTION_LABELS))


def _describe_polygons(prescription: Prescription) -> list[dict[str, Any]]:
    """Return each polygon's rate and rings. A ring is a list of [longitude, latitude]."""
    descriptions = []
    for block in prescription.blocks:
        outlines = convert_to_degrees(np.array([polygon.outline for polygon in block.polygons]), block, prescription)
        for polygon, outline in zip(block.polygons, outlines, strict=True):
            rings = [shapely.get_coordinates(ring).round(_DEGREE_DECIMALS) for ring in shapely.get_rings(outline)]
            descriptions.append(
                {"rate": polygon.rate, "is_fallback": polygon.is_fallback, "rings": [ring.tolist() for ring in rings]}
            )
    return descriptions
