"""Applies a project's boundary and reference plots to a prescription, and previews one."""

from collections.abc import Mapping
from typing import Any

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import validate_model
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription.application_blocks import ApplicationBlock, find_application_blocks
from edge_runtime.field.prescription.computation import compute_prescription
from edge_runtime.field.prescription.polygon_limit import limit_polygon_count
from edge_runtime.field.prescription.result import Prescription
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.options import ZoneOptions
from spadmap.project.digests import compute_file_digest, compute_raster_digest
from spadmap.project.settings import FORMAT, Settings
from spadmap.project.snapshot import Snapshot

_cached_blocks: dict[tuple[object, ...], list[ApplicationBlock]] = {}


def _find_cached_blocks(map_file: MapFile, options: PrescriptionOptions) -> list[ApplicationBlock]:
    """Return the blocks of `map_file`. The latest are kept, as they take most of a preview's time."""
    key = compute_raster_digest(map_file.path), options.boundary and compute_file_digest(options.boundary)
    if (blocks := _cached_blocks.get(key)) is None:
        blocks = find_application_blocks(map_file, options)
        _cached_blocks.clear()
        _cached_blocks[key] = blocks
    return blocks


def build_prescription_arguments(
    snapshot: Snapshot, options: PrescriptionOptions
) -> tuple[PrescriptionOptions, ZoneOptions]:
    """Return `options` with the project's boundary, and the plots that a rule takes as well fertilised."""
    layout = snapshot.layout
    if layout.boundary.exists():
        options = options.model_copy(update={"boundary": layout.boundary})
    if options.rule and (reference := snapshot.settings.plots.reference):
        return options, ZoneOptions(plots=layout.visible_plots, id="id", reference=reference)
    return options, ZoneOptions()


def preview_prescription(snapshot: Snapshot, fields: Mapping[str, Any], survey_id: str | None) -> Prescription:
    """Return the prescription that the option `fields` would write, for a survey or else the latest field survey."""
    options = validate_model(Settings, {"format": FORMAT, "prescription": dict(fields)}).prescription
    assert options is not None
    survey = (None if survey_id else snapshot.find_latest_field_survey()) or snapshot.require_survey(survey_id)
    if not (map_path := snapshot.layout.get_map_path(survey.id)).exists():
        raise InputError(f"the survey {survey.id} has no map yet; update the project")
    map_file = MapFile.open(map_path)
    prescription = compute_prescription(map_file, *build_prescription_arguments(snapshot, options), _find_cached_blocks)
    return limit_polygon_count(prescription) if options.layout.format == "shapefile" else prescription
