"""Stores the boundary and the user's edits of the outlines, and applies both."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import shapely
from pydantic import ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel, format_validation_error
from edge_runtime.io.vector.geojson import Feature, write_geojson
from edge_runtime.io.vector.options import VectorFileOptions
from edge_runtime.io.vector.reader import VectorFile
from spadmap.project.layout import Layout, write_atomically, write_text_atomically
from spadmap.project.season import edits
from spadmap.project.season.outlines import Outline, read_outlines
from spadmap.project.snapshot import Snapshot


class _EditLog(StrictModel):
    """The content of outline-edits.json. `next_number` outlives an undone addition, so that no id is used twice."""

    entries: tuple[edits.OutlineEdit, ...] = ()
    next_number: int = 1


def _read_edit_log(layout: Layout) -> _EditLog:
    if not layout.outline_edits.exists():
        return _EditLog()
    try:
        return _EditLog.model_validate_json(layout.outline_edits.read_bytes())
    except ValidationError as error:
        reason = format_validation_error(error)
        raise InputError(f"{layout.outline_edits} is invalid ({reason}); delete it to discard the edits") from None


def _write_edit_log(layout: Layout, entries: Sequence[edits.OutlineEdit], next_number: int) -> None:
    edit_log = _EditLog(entries=tuple(entries), next_number=next_number)
    write_text_atomically(layout.outline_edits, edit_log.model_dump_json())


def add_outline(layout: Layout, geometry: dict[str, Any]) -> str:
    """Store the addition of the GeoJSON polygon `geometry`, and return its id."""
    with layout.lock("edit"):
        edit_log = _read_edit_log(layout)
        edit = edits.add_outline(edit_log.entries, geometry, edit_log.next_number)
        _write_edit_log(layout, [*edit_log.entries, edit], edit_log.next_number + 1)
    return edit.id


def delete_outline(snapshot: Snapshot, outline_id: str) -> None:
    """Store the deletion of the outline `outline_id`, unless it is deleted already."""
    layout = snapshot.layout
    if any(edit.action == "delete" and edit.id == outline_id for edit in _read_edit_log(layout).entries):
        return
    outlines, _ = read_visible_outlines(snapshot)
    edit = edits.delete_outline(outlines, outline_id)
    with layout.lock("edit"):
        edit_log = _read_edit_log(layout)
        _write_edit_log(layout, [*edit_log.entries, edit], edit_log.next_number)


def undo_outline_edit(layout: Layout) -> bool:
    """Drop the latest edit, and return whether there was one."""
    with layout.lock("edit"):
        edit_log = _read_edit_log(layout)
        if edit_log.entries:
            _write_edit_log(layout, edit_log.entries[:-1], edit_log.next_number)
    return bool(edit_log.entries)


def write_features(layout: Layout, path: Path, features: Sequence[Feature]) -> bool:
    """Replace the project's GeoJSON file `path`, and return whether its content has changed."""
    with layout.lock("edit"):
        previous_content = path.read_bytes() if path.exists() else None
        with write_atomically(path) as temp_path:
            write_geojson(temp_path, features)
        return path.read_bytes() != previous_content


def set_boundary(layout: Layout, geometries: Sequence[dict[str, Any]]) -> None:
    """Store `geometries` as the boundary. Each is a GeoJSON polygon, or a Feature that may name its `block`."""
    if not geometries:
        raise InputError("geometries is empty; a boundary needs at least one polygon")
    features: list[Feature] = []
    for item in geometries:
        is_feature = item.get("type") == "Feature"
        properties = item.get("properties")
        block_name = properties.get("block") if isinstance(properties, dict) else None
        shape = edits.parse_polygon(item.get("geometry", {}) if is_feature else item)
        features.append((shape, {"block": str(block_name or "")}))
    write_features(layout, layout.boundary, features)


def read_boundary_area(layout: Layout) -> shapely.Geometry | None:
    """Return the ground inside the boundary, in degrees, or None if there is no boundary."""
    if not layout.boundary.exists():
        return None
    areas = VectorFile.from_path(layout.boundary, VectorFileOptions(), role="boundary").build_areas()
    return shapely.union_all([area.geometry for area in areas.values()])


def read_visible_outlines(snapshot: Snapshot) -> tuple[list[Outline], dict[str, dict[str, object]]]:
    """Return the outlines with the edits and the boundary applied, and the columns of each that is of a plot file."""
    layout = snapshot.layout
    columns: dict[str, dict[str, object]] = {}
    if not snapshot.has_user_plots:
        outlines = read_outlines(layout.register) if layout.register.exists() else []
    elif layout.user_plots.exists():
        features = json.loads(layout.user_plots.read_bytes())["features"]
        columns = {feature["properties"]["id"]: feature["properties"] for feature in features}
        shapes = (shapely.geometry.shape(feature["geometry"]) for feature in features)
        outlines = [Outline(plot_id, shape, "drawn") for plot_id, shape in zip(columns, shapes, strict=True)]
    else:
        raise InputError('kind is "file" under [plots] in project.toml, but no plot file has been added')
    return edits.apply_edits(outlines, _read_edit_log(layout).entries, read_boundary_area(layout)), columns
