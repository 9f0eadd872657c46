"""Blocks, row segments and trees as plots: their outlines in UTM metres, their columns, and diagnostics."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.planting import Planting
from edge_runtime.zones.detection.rows import Segment, cut_segments, read_rows
from edge_runtime.zones.detection.segment_ids import TracedBlock, inherit_segments
from edge_runtime.zones.detection.tree_ids import compute_row_major_order, inherit_tree_ids
from edge_runtime.zones.detection.trees import Tree
from edge_runtime.zones.options import BlockOptions, RowOptions, TreeOptions, ZoneOptions
from edge_runtime.zones.plots import MAX_PLOT_COUNT, Plots
from edge_runtime.zones.trial_grid import Plot, PlotLayout
from edge_runtime.zones.zonal_statistics import Zone

_EDGE_MARGIN_METRES = 1.0  # a block that is nearer to the map's edge may continue beyond it
_SEGMENT_LENGTH_MARGIN = 1.1  # a factor on the suggested --segment, since the segment count is an estimate
_BLOCK_WITHOUT_ROWS = DiagnosticType("block-without-rows", Severity.NOTE, "block {block_id} shows no rows")
_BLOCK_ROWS = DiagnosticType(
    "block-rows", Severity.NOTE, "block {block_id} has rows {spacing:.2f} m apart, heading {direction:.0f}° from north"
)
_TREES_INHERITED = DiagnosticType(
    "trees-inherited",
    Severity.NOTE,
    "{kept_count} trees kept their ids, {new_count} are new, and {missing_count} were not found",
)
_SEGMENTS_INHERITED = DiagnosticType(
    "segments-inherited",
    Severity.NOTE,
    "{kept_count} segments kept their ids and lengths, and were moved by up to {max_shift:.1f} m; {new_count} are "
    "new, and {missing_count} are off the map",
)
_ROWS_UNVERIFIED = DiagnosticType(
    "rows-unverified",
    Severity.NOTE,
    "the outer rows of {block_ids} do not show on both dates, so each earlier row was matched to the nearest one; "
    "that is wrong if the two positions differ by over half the row spacing",
)
_HEDGES = DiagnosticType(
    "hedges",
    Severity.NOTE,
    "{hedge_count} run(s) show no single crowns, and are kept whole as hedges; --rows cuts them into segments, and "
    "--spacing into trees",
)
_CUT_OUTLINES = DiagnosticType(
    "cut-outlines",
    Severity.NOTE,
    "{cut_count} outline(s) reach the edge of the map or the boundary, and have cut = yes",
)
_BLOCKS_WITHOUT_CROWNS = DiagnosticType(
    "blocks-without-crowns", Severity.NOTE, "block(s) {block_ids} show no crowns; use --rows or --blocks for them"
)


def build_block_plots(reader: CanopyReader, options: BlockOptions) -> PlotLayout:
    """Return a plot for each block."""
    blocks = _require_planting(reader, options).blocks
    plots: list[Plot] = []
    for block in blocks:
        columns: dict[str, object] = {"id": block.id, "block": block.id, "area_m2": round(block.outline.area, 1)}
        columns["row_direction"] = block.row_direction and round(block.row_direction, 1)
        columns["row_spacing_m"] = block.row_spacing and round(block.row_spacing, 2)
        plots.append((block.outline, columns))
    return PlotLayout(plots, list(map(_describe_block, blocks)))


def build_row_plots(reader: CanopyReader, options: RowOptions) -> PlotLayout:
    """Return a plot for each segment of each row."""
    blocks = _require_planting(reader, options).blocks
    check_segment_count(reader, blocks, options.segment)
    traced_blocks = []
    for block in blocks:
        if block.row_spacing:
            rows = read_rows(reader, block)
            is_complete = not options.boundary and reader.footprint.contains(block.outline.buffer(_EDGE_MARGIN_METRES))
            traced_blocks.append(TracedBlock(rows, cut_segments(rows, block, options.segment), is_complete))
    segments = [segment for traced_block in traced_blocks for segment in traced_block.segments]
    diagnostics = list(map(_describe_block, blocks))
    if options.previous:
        segments, inheritance_diagnostics = _reuse_previous_segments(reader, traced_blocks, blocks, options)
        diagnostics += inheritance_diagnostics
    if not segments:
        raise InputError(
            "no rows were found: the cover is closed or irregular, or has under three rows. "
            "Use --blocks for whole blocks, or --grid for a trial"
        )
    plots: list[Plot] = [
        (segment.outline, {"id": segment.id, "block": segment.block, "row": segment.row, "segment": segment.number})
        for segment in segments
    ]
    return PlotLayout(plots, diagnostics)


def build_tree_plots(reader: CanopyReader, options: TreeOptions) -> PlotLayout:
    """Return a plot for each tree and hedge, block by block."""
    planting = _require_planting(reader, options)
    blocks = planting.blocks
    trees: list[Tree] = []
    for block in blocks:
        trees += sort_trees(planting.find_trees(block, options.spacing))
    if not trees:
        raise InputError(
            "no crowns were found; they must be over half a metre wide, with gaps or necks between them. "
            "For a row crop use --rows, and for closed cover --blocks"
        )
    previous_zones = _read_previous(reader, options.previous, options) if options.previous else []
    tree_ids = inherit_tree_ids(
        _get_centres([tree.outline for tree in trees]),
        _get_centres([zone.outline for zone in previous_zones]),
        [zone.id for zone in previous_zones],
    )
    plots: list[Plot] = []
    areas = shapely.area([tree.outline for tree in trees]).tolist()
    for tree, tree_id, area in zip(trees, tree_ids, areas, strict=True):
        columns: dict[str, object] = {"tree": tree_id, "kind": "hedge" if tree.is_hedge else "tree"}
        columns |= {"area_m2": round(area, 2), "block": tree.block, "cut": "yes" if tree.is_cut else "no"}
        plots.append((tree.outline, columns))
    diagnostics = list(_iter_tree_diagnostics(trees, blocks))
    if options.previous:
        retained_count = len({zone.id for zone in previous_zones}.intersection(tree_ids))
        diagnostics.append(
            _TREES_INHERITED(
                kept_count=retained_count,
                new_count=len(tree_ids) - retained_count,
                missing_count=len(previous_zones) - retained_count,
            )
        )
    return PlotLayout(plots, diagnostics)


def check_segment_count(reader: CanopyReader, blocks: list[Block], segment_metres: float) -> None:
    """Raise InputError if the rows of `blocks` would give over `MAX_PLOT_COUNT` segments of `segment_metres`."""
    segment_count = sum(
        block.outline.intersection(reader.extent).area / block.row_spacing / segment_metres
        for block in blocks
        if block.row_spacing
    )
    if segment_count > MAX_PLOT_COUNT:
        suggested_length = math.ceil(_SEGMENT_LENGTH_MARGIN * segment_metres * segment_count / MAX_PLOT_COUNT)
        raise InputError(
            f"--segment {segment_metres:g} gives about {segment_count:,.0f} segments, over the limit of "
            f"{MAX_PLOT_COUNT:,}; give --segment {suggested_length} or more"
        ).with_options("segment")


def sort_trees(trees: list[Tree]) -> list[Tree]:
    """Return the crowns of one block row by row, and then its hedges."""
    sorted_trees = []
    for is_hedge in (False, True):
        group = [tree for tree in trees if tree.is_hedge is is_hedge]
        order = compute_row_major_order(_get_centres([tree.outline for tree in group]))
        sorted_trees += [group[index] for index in order]
    return sorted_trees


def _require_planting(reader: CanopyReader, options: BlockOptions) -> Planting:
    planting = Planting(reader, options.boundary, options)
    if planting.blocks:
        return planting
    raise InputError(f"no polygon of {options.boundary} overlaps it" if options.boundary else "it shows no plants")


def _get_centres(outlines: list[shapely.Geometry]) -> np.ndarray:
    return np.asarray(shapely.get_coordinates(shapely.centroid(np.array(outlines, object))))


def _read_previous(reader: CanopyReader, path: Path, options: BlockOptions) -> list[Zone]:
    """Return the plots of `path` with their outlines in UTM metres."""
    plots = Plots.from_options(ZoneOptions(plots=path).inherit_from(options))
    assert plots is not None
    grid = reader.source.grid
    transform = compute_metric_transform(grid)
    return [
        zone._replace(outline=apply_affine(zone.outline, transform)) for zone in plots.build_zones(grid) if zone.outline
    ]


def _reuse_previous_segments(
    reader: CanopyReader, traced_blocks: list[TracedBlock], blocks: list[Block], options: RowOptions
) -> tuple[list[Segment], list[Diagnostic]]:
    """Return the segments of `options.previous` that are on the map and in any boundary, and the new ones."""
    path = options.previous
    assert path is not None
    try:
        previous_segments = [
            Segment(
                zone.attributes["block"], int(zone.attributes["row"]), int(zone.attributes["segment"]), zone.outline
            )
            for zone in _read_previous(reader, path, options)
        ]
    except KeyError, ValueError:
        raise InputError(f"--previous {path} needs the columns block, row and segment, as --rows writes them") from None
    extent = reader.footprint
    if options.boundary:
        extent = extent.intersection(shapely.union_all([block.outline for block in blocks]))
    inherited = inherit_segments(traced_blocks, previous_segments, extent)
    diagnostics = [
        _SEGMENTS_INHERITED(
            kept_count=inherited.retained_count,
            max_shift=max(inherited.shifts.values(), default=0),
            new_count=len(inherited.segments) - inherited.retained_count,
            missing_count=len(previous_segments) - inherited.retained_count,
        )
    ]
    if inherited.unverified_block_ids:
        diagnostics.append(_ROWS_UNVERIFIED(block_ids=format_list(inherited.unverified_block_ids)))
    return inherited.segments, diagnostics


def _describe_block(block: Block) -> Diagnostic:
    if block.row_spacing is None or block.row_direction is None:
        return _BLOCK_WITHOUT_ROWS(block_id=block.id)
    return _BLOCK_ROWS(block_id=block.id, spacing=block.row_spacing, direction=block.row_direction)


def _iter_tree_diagnostics(trees: list[Tree], blocks: list[Block]) -> Iterator[Diagnostic]:
    if hedge_count := sum(tree.is_hedge for tree in trees):
        yield _HEDGES(hedge_count=hedge_count)
    if cut_count := sum(tree.is_cut for tree in trees):
        yield _CUT_OUTLINES(cut_count=cut_count)
    planted_ids = {tree.block for tree in trees}
    if treeless_ids := [block.id for block in blocks if block.id not in planted_ids]:
        yield _BLOCKS_WITHOUT_CROWNS(block_ids=format_list(treeless_ids))
