"""The register of a project's outlines: every tree and row segment that any survey has shown.

Outlines are only ever added. A tree that has died therefore keeps its outline, and no id is used twice.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.geodesy import WGS84, reproject_shapes
from edge_runtime.io.vector.geojson import write_geojson
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.planting import Planting
from edge_runtime.zones.detection.rows import Segment, cut_segments, read_rows
from edge_runtime.zones.detection.segment_ids import find_new_segments
from edge_runtime.zones.detection.tree_ids import generate_tree_ids
from edge_runtime.zones.detection.trees import Tree
from edge_runtime.zones.options import RowOptions
from edge_runtime.zones.planting_plots import check_segment_count, sort_trees

type OutlineKind = Literal["tree", "hedge", "segment", "cell", "block", "drawn"]
type DetectionKind = Literal["auto", "trees", "rows"]

_DETECTED_KINDS = ("tree", "hedge", "segment")
# These are design choices, checked on simulated plantings and on three real flights.
_MIN_CROWN_FRACTION = 0.6  # of a block's plant area, for the block to be of trees
_MIN_CROWN_COUNT = 6
_MIN_ROW_SPACING_METRES = 1.0  # narrower rows are a field crop, which is not managed row by row
_MIN_SAME_PLANT_OVERLAP = 0.2  # of the smaller outline; neighbouring crowns that have grown overlap by less

_OUTLINES_ADDED = DiagnosticType(
    "outlines-added", Severity.NOTE, "block {block_id}: {count} {noun} were found, in addition to {known_count}"
)
_BLOCK_WITHOUT_OUTLINES = DiagnosticType(
    "block-without-outlines", Severity.NOTE, "{area:,.0f} m² of crop show no {noun}"
)
_NOUNS = {"auto": "trees or wide rows", "trees": "trees", "rows": "rows"}


@dataclass(frozen=True)
class Outline:
    """A tree, a row segment or another plot.

    Attributes
    ----------
    geometry : shapely Polygon or MultiPolygon
        In longitude and latitude.
    row, segment : int or None
        A segment's numbers in its block and in its row.
    is_cut : bool
        Whether a crown reaches the edge of the survey that it was found in.
    is_retired : bool
        Whether it is kept only to reserve its id.
    """

    id: str
    geometry: shapely.Geometry
    kind: OutlineKind
    block: str = ""
    row: int | None = None
    segment: int | None = None
    is_cut: bool = False
    is_retired: bool = False

    @property
    def columns(self) -> dict[str, object]:
        """The attributes that are set, by their names in a plot file."""
        columns = {"id": self.id, "kind": self.kind, "block": self.block, "row": self.row, "segment": self.segment}
        flags = {"cut": self.is_cut, "retired": self.is_retired}
        return {name: value for name, value in columns.items() if value} | {
            name: "yes" for name, is_set in flags.items() if is_set
        }


class OutlineUpdate(NamedTuple):
    """The register after a survey, and what was added to it."""

    outlines: list[Outline]
    diagnostics: list[Diagnostic]


def write_outlines(path: Path, outlines: Iterable[Outline]) -> None:
    """Write `outlines` as a GeoJSON plot file whose id column is ``id``."""
    write_geojson(path, ((outline.geometry, outline.columns) for outline in outlines))


def read_outlines(path: Path) -> list[Outline]:
    """Read a file that `write_outlines` wrote."""
    content = path.read_bytes()
    rows = (feature["properties"] for feature in json.loads(content)["features"])
    return [
        Outline(
            id=columns["id"],
            geometry=geometry,
            kind=columns["kind"],
            block=columns.get("block", ""),
            row=columns.get("row"),
            segment=columns.get("segment"),
            is_cut="cut" in columns,
            is_retired="retired" in columns,
        )
        for columns, geometry in zip(rows, shapely.get_parts(shapely.from_geojson(content)), strict=True)
    ]


def retire_outlines(register: Iterable[Outline]) -> list[Outline]:
    """Return `register` with every outline retired, so that the next detection starts afresh with new ids."""
    return [replace(outline, is_retired=True) for outline in register]


def measure_overlaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the indices into `first` and into `second` of each pair of polygons that intersect, and their overlap."""
    first_indices, second_indices = shapely.STRtree(second).query(first, "intersects")
    areas = shapely.area(shapely.intersection(first[first_indices], second[second_indices]))
    return first_indices, second_indices, areas


def update_outlines(
    register: Sequence[Outline],
    planting: Planting,
    kind: DetectionKind = "auto",
    *,
    segment: float | None = None,
    spacing: float | None = None,
) -> OutlineUpdate:
    """Add the trees and row segments of a survey that are not in `register` yet.

    Parameters
    ----------
    register : sequence of Outline
        The result of the previous call, which may be empty.
    planting : Planting
        Of the survey's map, without a boundary. The map must be aligned to the earlier surveys of its field.
    kind : {"auto", "trees", "rows"}
        What to look for. With "auto", a block has trees if single crowns are most of its plants, or else rows if they
        are at least 1 m apart. A block that has outlines keeps their kind.
    segment : float, optional
        The length of a row segment in metres, 5 by default.
    spacing : float, optional
        Cut hedges into trees this many metres apart.

    Returns
    -------
    OutlineUpdate
        `register`, followed by the new outlines. Only a crown that was cut by a survey's edge is ever redrawn.

    Raises
    ------
    InputError
        If the map is not georeferenced, or `segment` gives too many segments.
    """
    reader = planting.reader
    editor = _RegisterEditor(register, reader)
    segment_metres = segment or RowOptions().segment
    diagnostics = []
    for block in planting.blocks:
        known_outlines = editor.list_block_outlines(block)
        block_kind = _get_majority_kind(known_outlines) if known_outlines else kind
        trees = [] if block_kind == "rows" else planting.find_trees(block, spacing)
        if block_kind == "auto":
            block_kind = _select_kind(reader, block, trees)
        block_id = editor.select_block_id(block, known_outlines)
        previous_count = len(editor.outlines)
        if block_kind == "trees" and trees:
            editor.add_trees(sort_trees(trees), block_id)
        elif block_kind == "rows" and block.row_spacing:
            check_segment_count(reader, [block], segment_metres)
            editor.add_segments(cut_segments(read_rows(reader, block), replace(block, id=block_id), segment_metres))
        elif not known_outlines:
            diagnostics.append(_BLOCK_WITHOUT_OUTLINES(area=block.outline.area, noun=_NOUNS[kind]))
        if known_outlines and (count := len(editor.outlines) - previous_count):
            noun = "trees" if block_kind == "trees" else "row segments"
            diagnostics.append(
                _OUTLINES_ADDED(block_id=block_id, count=count, noun=noun, known_count=len(known_outlines))
            )
    return OutlineUpdate(editor.outlines, diagnostics)


def _get_majority_kind(outlines: Sequence[Outline]) -> DetectionKind:
    return "rows" if 2 * sum(outline.kind == "segment" for outline in outlines) > len(outlines) else "trees"


def _select_kind(reader: CanopyReader, block: Block, trees: Sequence[Tree]) -> DetectionKind:
    """Return the kind of outline that the plants of `block` support, or "auto" for neither."""
    canopy = reader.overview.crop_to_outline(block.outline)
    plant_area = float(canopy.cover.sum()) * canopy.cell_size**2
    crown_areas = shapely.area([tree.outline for tree in trees if not tree.is_hedge])
    if len(crown_areas) >= _MIN_CROWN_COUNT and crown_areas.sum() >= _MIN_CROWN_FRACTION * plant_area:
        return "trees"
    return "rows" if (block.row_spacing or 0) >= _MIN_ROW_SPACING_METRES else "auto"


class _RegisterEditor:
    """Appends a survey's outlines to a copy of a register. They are compared in the UTM metres of that survey."""

    def __init__(self, register: Sequence[Outline], reader: CanopyReader) -> None:
        self.outlines = list(register)
        self._crs = reader.crs
        self._tree_ids = generate_tree_ids(outline.id for outline in register)
        self._block_ids = {outline.block for outline in register if outline.kind in _DETECTED_KINDS}
        shapes = [
            outline.geometry if outline.kind in _DETECTED_KINDS and not outline.is_retired else None
            for outline in register
        ]
        self._shapes = reproject_shapes(np.array(shapes, object), WGS84, self._crs)
        self._centres = shapely.STRtree(shapely.centroid(self._shapes))

    def list_block_outlines(self, block: Block) -> list[Outline]:
        """Return the earlier outlines whose centre is in `block`."""
        return [self.outlines[index] for index in np.sort(self._centres.query(block.outline, "contains"))]

    def select_block_id(self, block: Block, known_outlines: Sequence[Outline]) -> str:
        """Return the block id of most `known_outlines`, or else one that no outline has."""
        if known_outlines:
            return Counter(outline.block for outline in known_outlines).most_common(1)[0][0]
        candidates = itertools.chain([block.id], (f"B{number}" for number in itertools.count(1)))
        return next(block_id for block_id in candidates if block_id not in self._block_ids)

    def add_trees(self, trees: Sequence[Tree], block_id: str) -> None:
        """Add the `trees` that stand where there is no outline, and redraw the cut crowns that they show whole."""
        shapes = np.array([tree.outline for tree in trees], object)
        pairs = self._find_same_plants(shapes)
        match_counts = Counter(index for index, _ in pairs)
        geometries = reproject_shapes(shapes, self._crs, WGS84)
        for index, known_index in pairs:
            known = self.outlines[known_index]
            is_whole = not (trees[index].is_cut or trees[index].is_hedge)
            if known.kind == "tree" and known.is_cut and is_whole and match_counts[index] == 1:
                self.outlines[known_index] = replace(known, geometry=geometries[index], is_cut=False)
        for index, tree in enumerate(trees):
            if index not in match_counts:
                kind: OutlineKind = "hedge" if tree.is_hedge else "tree"
                self._append(Outline(next(self._tree_ids), geometries[index], kind, block_id, is_cut=tree.is_cut))

    def add_segments(self, segments: Sequence[Segment]) -> None:
        """Add the `segments` of one block that lie on new ground, numbered after the block's earlier ones."""
        shapes = np.array([segment.outline for segment in segments], object)
        tree_pairs = self._find_same_plants(shapes)
        on_trees = {index for index, known_index in tree_pairs if self.outlines[known_index].kind != "segment"}
        segments = [segment for index, segment in enumerate(segments) if index not in on_trees]
        if segments and segments[0].block in self._block_ids:
            known_segments = [
                Segment(outline.block, outline.row or 0, outline.segment or 0, self._get_shape(index))
                for index, outline in enumerate(self.outlines)
                if outline.kind == "segment"
            ]
            segments = find_new_segments(segments, known_segments)
        geometries = reproject_shapes(np.array([segment.outline for segment in segments], object), self._crs, WGS84)
        for segment, geometry in zip(segments, geometries, strict=True):
            self._append(Outline(segment.id, geometry, "segment", segment.block, segment.row, segment.number))

    def _get_shape(self, index: int) -> shapely.Geometry:
        """Return the shape in metres of an earlier outline that is in use. The others only reserve their numbers."""
        return self._shapes[index] if index < len(self._shapes) else None

    def _find_same_plants(self, shapes: np.ndarray) -> list[tuple[int, int]]:
        """Return the index into `shapes` and into the register of each pair that overlaps too much to be two plants."""
        indices, known_indices, areas = measure_overlaps(shapes, self._shapes)
        smaller_areas = np.minimum(shapely.area(shapes[indices]), shapely.area(self._shapes[known_indices]))
        is_same = areas >= _MIN_SAME_PLANT_OVERLAP * smaller_areas
        return list(zip(indices[is_same].tolist(), known_indices[is_same].tolist(), strict=True))

    def _append(self, outline: Outline) -> None:
        self.outlines.append(outline)
        self._block_ids.add(outline.block)
