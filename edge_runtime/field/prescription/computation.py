"""Computes a prescription from a map: each block gets its own cells, reference and rates."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import apply_affine, compute_pixel_transform, get_metric_crs
from edge_runtime.core.scene import Grid
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.field.prescription import rates as rating
from edge_runtime.field.prescription.application_blocks import ApplicationBlock, find_application_blocks
from edge_runtime.field.prescription.block_levels import TILE_METRES, BaselineLevel, BlockLevels, compute_block_levels
from edge_runtime.field.prescription.dead_band import compute_dead_band, measure_map_noise
from edge_runtime.field.prescription.machine_cells import (
    build_row_grid,
    check_cell_count,
    convert_to_cells,
    find_touched_cells,
    measure_machine_cells,
)
from edge_runtime.field.prescription.reference_strips import measure_references
from edge_runtime.field.prescription.result import BlockPrescription, Prescription
from edge_runtime.mapping.aggregation import CellStatistics, aggregate_map
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.position_errors import PositionErrors, format_distance, read_position_errors
from edge_runtime.mapping.summary import MAX_FLAGGED_FRACTION, Summary
from edge_runtime.zones.options import ZoneOptions

type BlockFinder = Callable[[MapFile, PrescriptionOptions], list[ApplicationBlock]]

_MAX_AMBIGUOUS_FRACTION = 0.5  # of a block's cells; if more are within the error of a break, a note says so
_RATE_DECIMAL_COUNT = 2  # ISOXML counts kg/ha in hundredths
_HALF_WIDTH_PER_RMSE = 1.645  # of a 90 % interval of normal errors
_UNSAMPLED_BLOCK_FALLBACK = DiagnosticType(
    "unsampled-block-fallback",
    Severity.NOTE,
    "{block} has no readings, so no rule or break applies and it gets the fallback; take readings there and adapt "
    "again, or give --rates alone to rank its plants",
)
_UNSAMPLED_BLOCK_RANKED = DiagnosticType(
    "unsampled-block-ranked", Severity.NOTE, "{block} has no readings, so its classes only rank its own plants"
)
_CELLS_NEAR_BREAK = DiagnosticType(
    "cells-near-break",
    Severity.NOTE,
    "{share:.0%} of the cells of {block} lie within the map's error of a break, so their class is in doubt",
)
_SINGLE_CLASS = DiagnosticType(
    "single-class", Severity.NOTE, "every cell of {block} falls in one class; check --breaks"
)
_ERROR_EXCEEDS_DEAD_BAND = DiagnosticType(
    "error-exceeds-dead-band",
    Severity.NOTE,
    "in {block}, the model's error of {model_error:.2g} exceeds the dead band, so a small difference in rate may not "
    "be real; more readings reduce that error",
)
_BEST_CROP_REFERENCE = DiagnosticType(
    "best-crop-reference",
    Severity.NOTE,
    "in {blocks}, the reference is the block's own best tenth, so a block that is short everywhere gets too little; "
    "--reference names a well-fertilised strip",
)
_PALER_CELLS = DiagnosticType(
    "paler-cells",
    Severity.NOTE,
    "{cell_count} cell(s) are paler than the model's readings, and get {rate:g} {unit}; inspect them, as the cause "
    "may not be nitrogen",
)
_CELLS_OUTSIDE_DOMAIN = DiagnosticType(
    "cells-outside-domain",
    Severity.NOTE,
    "{cell_count} cell(s) are unlike the model's training data and get the fallback",
)
_MISPLACED_CELLS = DiagnosticType(
    "misplaced-cells",
    Severity.NOTE,
    "{cell_count} cell(s) get the fallback, as their position error of up to {distance} is too large for --cell "
    "{cell_size:g}",
)
_RISING_RATES = DiagnosticType(
    "rising-rates", Severity.NOTE, "--rates go from the palest class to the darkest, so these give paler plants less"
)
_RANKED_CELLS = DiagnosticType(
    "ranked-cells",
    Severity.NOTE,
    "a ranking only orders the cells, so it does not say whether even the palest are short",
)
_MAP_CAUTION = DiagnosticType("map-caution", Severity.NOTE, "the map's verdict is caution: {note}")
_PRESCRIPTION_POSITION_ERROR = DiagnosticType("prescription-position-error", Severity.NOTE, "{caveat}")


class _MeasuredBlock(NamedTuple):
    """A block with the map's statistics in its machine cells. `outline` is in the (column, row) of `cells.grid`."""

    block: ApplicationBlock
    outline: shapely.Geometry
    cells: CellStatistics
    levels: BlockLevels | None
    is_inside: np.ndarray
    is_rated: np.ndarray  # where the map can set a rate
    is_paler: np.ndarray  # than the readings
    misplacements: np.ndarray  # the position error of each cell that is not rated because of it


def compute_prescription(
    map_file: MapFile,
    options: PrescriptionOptions,
    zone_options: ZoneOptions,
    find_blocks: BlockFinder = find_application_blocks,
) -> Prescription:
    """Return the rates of every block of `map_file`. A caller that tries many rates may give a cached `find_blocks`.

    Raises
    ------
    InputError
        If the options do not suit the map, or no cell has crop that can set a rate.
    """
    _check_options(map_file, options, zone_options)
    with prefix_errors(map_file.path):
        blocks = find_blocks(map_file, options)
        crs = get_metric_crs(map_file.grid)
        check_cell_count(sum(block.outline.area for block in blocks) / options.cell**2, options.cell)
        grids = [build_row_grid(block.outline, crs, block.row_azimuth, options.cell) for block in blocks]
        check_cell_count(sum(math.prod(grid.shape) for grid in grids), options.cell)
    position_errors = read_position_errors(map_file)
    measured_blocks = [
        _measure_block(map_file, block, grid, position_errors) for block, grid in zip(blocks, grids, strict=True)
    ]
    _check_cells(map_file, measured_blocks, options)

    references, diagnostics = measure_references(map_file, zone_options, blocks)
    prescribed_blocks = []
    for measured, reference in zip(measured_blocks, references, strict=True):
        prescribed_block, block_diagnostics = _prescribe_block(measured, reference, map_file, options)
        prescribed_blocks.append(prescribed_block)
        diagnostics += block_diagnostics
    diagnostics += _iter_reference_diagnostics(measured_blocks, references, options)
    diagnostics += _iter_cell_diagnostics(measured_blocks, options)
    diagnostics += _iter_map_diagnostics(map_file.summary, position_errors, options)
    return Prescription(prescribed_blocks, options, tuple(diagnostics))


def _check_options(map_file: MapFile, options: PrescriptionOptions, zone_options: ZoneOptions) -> None:
    summary = map_file.summary
    map_file.require_valid_verdict()
    if options.rule and (summary.ranking or summary.unit.upper() != "SPAD"):
        raise InputError(f"{map_file.path} is {summary.label}, but a rule needs SPAD; adapt the model, or give --rates")
    if zone_options.reference is not None and not options.rule:
        raise InputError("--reference belongs to a --rule")
    if zone_options.reference is None and zone_options.plots:
        raise InputError("--plots only serves to name a --reference; to limit the field, give --boundary")
    if not map_file.grid.compute_corners():
        raise InputError(f"{map_file.path} is not georeferenced: expected a CRS and a geotransform")
    if options.cell < (pixel_size := map_file.grid.pixel_size or 0):
        raise InputError(f"{map_file.path}: --cell {options.cell:g} is smaller than its pixels of {pixel_size:g} m")


def _measure_block(
    map_file: MapFile, block: ApplicationBlock, grid: Grid, position_errors: PositionErrors
) -> _MeasuredBlock:
    outline = convert_to_cells(block.outline, grid)
    cells = measure_machine_cells(map_file, grid, outline)
    tile_size = max(TILE_METRES, map_file.grid.pixel_size or 0)
    tile_grid = build_row_grid(block.outline, grid.crs, block.row_azimuth, tile_size)
    levels = compute_block_levels(aggregate_map(map_file, tile_grid, convert_to_cells(block.outline, tile_grid)))
    is_inside = find_touched_cells(outline, grid)
    is_valid = is_inside & cells.is_valid & (levels is not None)
    errors = _compute_region_errors(map_file, position_errors, grid)
    # An error of the whole map moves all rates together, and gets a note instead.
    is_misplaced = is_valid & (errors > math.hypot(grid.pixel_size or 0, position_errors.base_error))
    is_rated = is_valid & ~is_misplaced
    # The readings of another crop say nothing of how pale this one is.
    is_paler = is_rated & (cells.is_paler | (cells.paler_fraction > rating.MOSTLY_PALER_FRACTION)) & block.has_readings
    return _MeasuredBlock(
        block=block,
        outline=outline,
        cells=cells,
        levels=levels,
        is_inside=is_inside,
        is_rated=is_rated,
        is_paler=is_paler,
        misplacements=errors[is_misplaced],
    )


def _compute_region_errors(map_file: MapFile, position_errors: PositionErrors, grid: Grid) -> np.ndarray:
    """Return the largest position error, in metres, of the uncertain regions that touch each cell."""
    errors = np.zeros(grid.shape)
    to_cells = compute_pixel_transform(map_file.grid, grid)
    for outline, error in zip(position_errors.region_outlines, position_errors.region_errors, strict=True):
        np.maximum(errors, error, out=errors, where=find_touched_cells(apply_affine(outline, to_cells), grid))
    return errors


def _check_cells(map_file: MapFile, measured_blocks: list[_MeasuredBlock], options: PrescriptionOptions) -> None:
    means = np.concatenate([measured.cells.mean[measured.is_rated] for measured in measured_blocks])
    misplacements = np.concatenate([measured.misplacements for measured in measured_blocks])
    if not len(means) and len(misplacements):
        smallest_error = misplacements.min()
        raise InputError(
            f"{map_file.path}: all crop lies in regions whose position error of {format_distance(smallest_error)} is "
            f"too large for --cell {options.cell:g}; give --cell {math.ceil(smallest_error)} or more"
        )
    if not len(means):
        raise InputError(f"{map_file.path}: no cell of the field is mostly mapped crop; check --cell and --boundary")
    if options.breaks and map_file.summary.ranking:
        if not any(means.min() < value < means.max() for value in options.breaks):
            raise InputError(
                f"{map_file.path} is a ranking from {means.min():.3g} to {means.max():.3g}, so leave out --breaks"
            )
    elif _needs_unit(options) and not any(measured.block.has_readings for measured in measured_blocks):
        raise InputError(
            f"{map_file.path}: the model has no readings in this field, so its values have no unit for a rule or "
            "--breaks; take readings there and adapt again, or give --rates alone"
        )


def _needs_unit(options: PrescriptionOptions) -> bool:
    return bool(options.rule or options.breaks)


def _prescribe_block(
    measured: _MeasuredBlock, reference: float | None, map_file: MapFile, options: PrescriptionOptions
) -> tuple[BlockPrescription, list[Diagnostic]]:
    diagnostics: list[Diagnostic] = []
    block = measured.block
    rates = np.where(measured.is_inside, options.fallback, np.nan)
    is_rated = measured.is_rated
    if not is_rated.any():
        basis = "no cell is mostly mapped crop"
    elif not block.has_readings and _needs_unit(options):
        is_rated = np.zeros_like(is_rated)
        basis = "no readings, so no unit"
        diagnostics = [_UNSAMPLED_BLOCK_FALLBACK(block=block.name)]
    else:
        rates[is_rated], basis, diagnostics = _compute_rates(measured, reference, map_file, options)
        rates[measured.is_paler] = rating.get_palest_rate(options)
    is_fallback = measured.is_inside & ~is_rated
    rates = rates.round(_RATE_DECIMAL_COUNT)
    return BlockPrescription(block.name, measured.cells.grid, measured.outline, rates, is_fallback, basis), diagnostics


def _compute_rates(
    measured: _MeasuredBlock, reference: float | None, map_file: MapFile, options: PrescriptionOptions
) -> tuple[np.ndarray, str, list[Diagnostic]]:
    """Return the rates of a block's rated cells, what they were derived from, and any diagnostics."""
    assert measured.levels is not None
    block = measured.block
    cells = measured.cells
    means = cells.mean[measured.is_rated]
    unit = map_file.summary.unit if block.has_readings else ""
    if options.rule:
        level = measured.levels.reference if reference is None else BaselineLevel(reference)
    else:
        level = measured.levels.typical
    dead_band = options.dead_band
    if dead_band is None:
        noise = measure_map_noise(map_file, block.outline, cells.grid.crs, block.row_azimuth)
        cell_count = int(measured.is_inside.sum())
        dead_band = compute_dead_band(level, noise, cell_count, options, is_spad=unit.upper() == "SPAD")
    median_uncertainty = np.median(cells.uncertainty[measured.is_rated])
    model_error = map_file.summary.remove_shared_uncertainty(median_uncertainty) / _HALF_WIDTH_PER_RMSE

    diagnostics = []
    if options.breaks:
        rates = rating.compute_break_rates(means, options)
        break_distances = np.abs(means[:, None] - options.breaks).min(axis=1)
        ambiguous_fraction = np.mean(break_distances < np.fmax(dead_band, model_error) / 2)
        if ambiguous_fraction > _MAX_AMBIGUOUS_FRACTION:
            diagnostics.append(_CELLS_NEAR_BREAK(share=float(ambiguous_fraction), block=block.name))
        if np.ptp(rates) == 0:
            diagnostics.append(_SINGLE_CLASS(block=block.name))
        return rates, "by --breaks", diagnostics
    if model_error > dead_band and options.dead_band is None:
        diagnostics.append(_ERROR_EXCEEDS_DEAD_BAND(block=block.name, model_error=float(model_error)))
    level_name = "reference" if options.rule else "typical level"
    basis = f"{level_name} {level.value:.3g} {unit}".rstrip() + f", dead band {dead_band:.2g}"
    if options.rule:
        paler_weights = rating.compute_paler_weights(
            means, np.asarray(cells.paler_fraction)[measured.is_rated], cells.paler_than
        )
        return rating.compute_rule_rates(means, options, level.value, dead_band, paler_weights), basis, diagnostics
    if not block.has_readings:
        diagnostics.append(_UNSAMPLED_BLOCK_RANKED(block=block.name))
    return rating.compute_class_rates(means, options, level.value, dead_band), basis, diagnostics


def _iter_reference_diagnostics(
    measured_blocks: list[_MeasuredBlock], references: list[float | None], options: PrescriptionOptions
) -> Iterator[Diagnostic]:
    names = [
        measured.block.name
        for measured, reference in zip(measured_blocks, references, strict=True)
        if reference is None and measured.block.has_readings and measured.is_rated.any()
    ]
    if options.rule and names:
        yield _BEST_CROP_REFERENCE(blocks=format_list(names))


def _iter_cell_diagnostics(measured_blocks: list[_MeasuredBlock], options: PrescriptionOptions) -> Iterator[Diagnostic]:
    """Yield the counts of the cells whose rate their mean did not set."""
    if paler_count := sum(measured.is_paler.sum() for measured in measured_blocks):
        yield _PALER_CELLS(cell_count=int(paler_count), rate=rating.get_palest_rate(options), unit=options.unit)
    out_of_domain_masks = (
        measured.is_inside & (measured.cells.flagged_fraction > MAX_FLAGGED_FRACTION) for measured in measured_blocks
    )
    if out_of_domain_count := sum(mask.sum() for mask in out_of_domain_masks):
        yield _CELLS_OUTSIDE_DOMAIN(cell_count=int(out_of_domain_count))
    misplacements = np.concatenate([measured.misplacements for measured in measured_blocks])
    if len(misplacements):
        distance = format_distance(misplacements.max())
        yield _MISPLACED_CELLS(cell_count=len(misplacements), distance=distance, cell_size=options.cell)


def _iter_map_diagnostics(
    summary: Summary, position_errors: PositionErrors, options: PrescriptionOptions
) -> Iterator[Diagnostic]:
    if options.rates and list(options.rates) != sorted(options.rates, reverse=True):
        yield _RISING_RATES()
    if summary.ranking:
        yield _RANKED_CELLS()
    if summary.verdict == "caution":
        yield _MAP_CAUTION(note=summary.notes[0])
    if caveat := position_errors.build_caveat(options.cell):
        yield _PRESCRIPTION_POSITION_ERROR(caveat=str(caveat))
