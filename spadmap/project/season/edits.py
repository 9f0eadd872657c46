"""A user's corrections of the outlines. They are stored by geometry, so they apply to any later detection too."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.core.polygon_repair import repair_polygon
from edge_runtime.core.strict_model import StrictModel
from spadmap.project.season.outlines import Outline, measure_overlaps

_ID_PREFIX = "A"
# These are design choices.
_MIN_COVERED_FRACTION = 0.5  # of an outline, for an edit to apply to it
_MIN_REPLACED_FRACTION = 0.25  # of a drawn outline; a smaller detected one is a plant inside a zone, and stays
_MAX_DEGREES = (180, 90)  # of longitude and latitude


class OutlineEdit(StrictModel):
    """An outline that the user added or deleted. `geometry` is GeoJSON, in longitude and latitude."""

    action: Literal["add", "delete"]
    id: str
    geometry: dict[str, Any]

    @property
    def shape(self) -> shapely.Geometry:
        """`geometry` as a shapely polygon."""
        return shapely.geometry.shape(self.geometry)


def add_outline(edits: Sequence[OutlineEdit], geometry: dict[str, Any], first_number: int = 1) -> OutlineEdit:
    """Return the edit that adds the GeoJSON polygon `geometry`, to be appended to `edits`.

    Its id is A and a number, which is at least `first_number` and above that of every outline added by `edits`.
    InputError is raised unless `geometry` is a polygon in degrees that has an area.
    """
    numbers = (int(edit.id.removeprefix(_ID_PREFIX)) + 1 for edit in edits if edit.action == "add")
    outline_id = f"{_ID_PREFIX}{max([first_number, *numbers])}"
    return OutlineEdit(action="add", id=outline_id, geometry=parse_polygon(geometry).__geo_interface__)


def parse_polygon(geometry: dict[str, Any]) -> shapely.Geometry:
    """Return the GeoJSON `geometry` as a valid polygon in degrees, or raise InputError."""
    try:
        shape = shapely.force_2d(shapely.geometry.shape(geometry))
    except (AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError) as error:
        raise InputError(f"geometry is not a GeoJSON polygon: {error}") from None
    if shape.geom_type not in ("Polygon", "MultiPolygon"):
        raise InputError(f"geometry is a {shape.geom_type}; expected a Polygon or a MultiPolygon")
    if not (np.abs(shapely.get_coordinates(shape)) <= _MAX_DEGREES).all():
        raise InputError(f"geometry has the bounds {shape.bounds}; expected longitude and latitude in degrees")
    if not (polygon := repair_polygon(shape)).area:
        raise InputError("geometry has no area; expected at least three corners that are not on one line")
    return polygon


def delete_outline(visible: Sequence[Outline], outline_id: str) -> OutlineEdit:
    """Return the edit that deletes the outline `outline_id` of `visible`, or raise InputError if there is none."""
    for outline in visible:
        if outline.id == outline_id:
            return OutlineEdit(action="delete", id=outline_id, geometry=outline.geometry.__geo_interface__)
    raise InputError(f"no outline has the id {outline_id!r}")


def apply_edits(
    register: Sequence[Outline], edits: Sequence[OutlineEdit], boundary: shapely.Geometry | None = None
) -> list[Outline]:
    """Return the outlines that are in use.

    Parameters
    ----------
    register : sequence of Outline
        The detected outlines, or those of a plot file.
    edits : sequence of OutlineEdit
        In the order in which they were made. A deletion hides whatever lies mostly on its ground, and an addition
        hides an outline of the same plant. Deleting an added outline only reverses the addition.
    boundary : shapely geometry, optional
        In longitude and latitude. Outlines whose middle is outside it are omitted.

    Returns
    -------
    list of Outline
        Those of `register` in their order, and then the added ones.
    """
    additions: dict[str, OutlineEdit] = {}
    deletions = []
    for edit in edits:
        if edit.action == "add":
            additions[edit.id] = edit
        elif not additions.pop(edit.id, None):
            deletions.append(edit)
    outlines = [outline for outline in register if not outline.is_retired]
    hidden_indices = _find_hidden_indices(outlines, [*deletions, *additions.values()])
    outlines = [outline for index, outline in enumerate(outlines) if index not in hidden_indices]
    outlines += [Outline(edit.id, edit.shape, "drawn") for edit in additions.values()]
    if boundary is None:
        return outlines
    shapely.prepare(boundary)
    middles = shapely.point_on_surface(np.array([outline.geometry for outline in outlines], object))
    return [outline for outline, is_in in zip(outlines, shapely.intersects(boundary, middles), strict=True) if is_in]


def _find_hidden_indices(outlines: Sequence[Outline], edits: Sequence[OutlineEdit]) -> set[int]:
    shapes = np.array([outline.geometry for outline in outlines], object)
    edit_shapes = np.array([edit.shape for edit in edits], object)
    hidden_indices = set()
    for edit_index, index, area in zip(*measure_overlaps(edit_shapes, shapes), strict=True):
        edit = edits[edit_index]
        is_covered = area >= _MIN_COVERED_FRACTION * shapes[index].area
        if edit.action == "delete":
            is_hidden = is_covered or edit.id == outlines[index].id  # a cut crown may have been redrawn since
        else:
            is_hidden = is_covered and area >= _MIN_REPLACED_FRACTION * edit_shapes[edit_index].area
        if is_hidden:
            hidden_indices.add(int(index))
    return hidden_indices
