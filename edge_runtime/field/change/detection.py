"""Detects the changes between two maps of one field that exceed their uncertainty.

Every decision is made in the cells of `MapPair`. The output's cell size only sets how the decisions are aggregated.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity, format_diagnostics
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.geodesy import build_metric_grid
from edge_runtime.core.scene import Grid
from edge_runtime.field.change.coregistration import MIN_SHIFT_METRES, coregister_map
from edge_runtime.field.change.map_pair import (
    MAX_CELL_COUNT,
    MapPair,
    MapPairer,
    divide_or_nan,
    has_new_ground_cover,
    pair_maps,
)
from edge_runtime.field.change.scale import (
    RANK_UNIT,
    SIGNIFICANCE_Z_SCORE,
    ChangeScale,
    RankScale,
    check_comparable,
    compute_model_threshold,
    fit_change_scale,
    needs_ranks,
)
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.plots import Plots
from edge_runtime.zones.zone_tables import DIFFERENT_MODELS

_MIN_COVER_ADVANTAGE = 1.1  # of the plots' cover on a later map, for that map to be the fixed one
_MIN_NOTED_OUT_OF_DOMAIN_FRACTION = 0.02
# The constants below were chosen on simulated fields and on one real vineyard.
_MIN_CELL_CANOPY_RATIO = 0.15  # of the median cell's, for a cell to have a value
_MIN_NOISE_SDS = 1.5  # the smallest threshold, in standard deviations of the noise
_CONSENSUS_CELLS = 5  # the side of the window in which a majority confirms a change that is within the noise
_MIN_CONSENSUS_CELLS = 5  # of canopy in that window, in median cells
_MAP_NOT_COREGISTERED = DiagnosticType(
    "map-not-coregistered", Severity.NOTE, "nothing ties {map_name} to {fixed_name}, so each lies where its GPS put it"
)
_MAP_SHIFTED = DiagnosticType(
    "map-shifted", Severity.NOTE, "the map {map_name} was moved by {metres:.2f} m to fit {fixed_name}"
)
_RANKS_COMPARED = DiagnosticType(
    "ranks-compared", Severity.NOTE, "a ranking has no unit, so only each spot's rank within the field is compared"
)
_NEW_GROUND_COVER = DiagnosticType(
    "new-ground-cover",
    Severity.NOTE,
    "{map_name} leaves out more weeds or grass, and with them the crop's rims, so only whole plants count as lost "
    "canopy",
)
_CROP_LEFT_DOMAIN = DiagnosticType(
    "crop-left-domain",
    Severity.NOTE,
    "{share:.0%} of the crop became unlike the model's training data, and is not compared; look at it",
)


class ChangeAreas(NamedTuple):
    """Canopy areas in m². `total` is the compared and the lost canopy, and `decreased` includes `lost`."""

    total: float
    decreased: float
    increased: float
    lost: float


@dataclass(frozen=True)
class Change:
    """The comparison of two maps.

    Attributes
    ----------
    difference, uncertainty : ndarray
        On `grid`, in `unit`; NaN where nothing was compared or lost. Lost canopy falls by its whole earlier value.
    marked : ndarray
        1 for a clear rise, -1 for a clear fall or lost canopy, and 0 for neither.
    lost : ndarray
        The mask of the cells whose fall is mostly lost canopy.
    out_of_domain : ndarray
        The mask of the cells that are not compared, as their plants became unlike the model's training data.
    areas : ChangeAreas
        Independent of the cell size of `grid`.
    mean_difference, mean_uncertainty : float
        Over the canopy that both maps show, and likewise independent.
    diagnostics : tuple of Diagnostic
        The findings of the co-registration, and the caveats of the comparison.
    """

    grid: Grid
    difference: np.ndarray
    uncertainty: np.ndarray
    marked: np.ndarray
    lost: np.ndarray
    out_of_domain: np.ndarray
    areas: ChangeAreas
    mean_difference: float
    mean_uncertainty: float
    unit: str
    diagnostics: tuple[Diagnostic, ...]

    @property
    def notes(self) -> list[str]:
        """The message of each diagnostic."""
        return list(format_diagnostics(self.diagnostics))

    @property
    def changed_fractions(self) -> tuple[float, float]:
        """The fractions of the canopy that fell, lost canopy included, and that rose."""
        return self.areas.decreased / self.areas.total, self.areas.increased / self.areas.total

    @property
    def lost_fraction(self) -> float:
        """The fraction of the canopy that was lost."""
        return self.areas.lost / self.areas.total

    def format_summary(self) -> str:
        """Return the changed fractions and the mean change as sentences."""
        decreased, increased = self.changed_fractions
        if self.unit == RANK_UNIT:
            sentences = [
                f"{decreased:.1%} of the crop clearly fell in rank within the field, and {increased:.1%} clearly rose."
            ]
        else:
            sentences = [f"{decreased:.1%} of the crop clearly fell and {increased:.1%} clearly rose."]
        if self.areas.lost:
            sentences.append(f"The fall includes {self.lost_fraction:.1%} as lost canopy ({self.areas.lost:,.0f} m²).")
        if self.unit != RANK_UNIT and np.isfinite(self.mean_difference):
            sentences.append(
                f"The mean {'of the remaining canopy ' if self.areas.lost else ''}changed by "
                f"{self.mean_difference:+.3g} {self.unit}; a clear change is over about {self.mean_uncertainty:.2g}."
            )
        return " ".join(sentences)


def coregister_maps(maps: Sequence[MapFile], plots: Plots | None) -> tuple[list[MapFile], list[Diagnostic]]:
    """Return `maps` co-registered to the first, or to the one on whose plants `plots` clearly sit best.

    Each shift, and each failure to find one, is returned as a diagnostic.
    """
    covers = [_compute_plot_cover(map_file, plots) for map_file in maps] if plots else [0.0]
    fixed_index = int(np.argmax(covers)) if max(covers) > _MIN_COVER_ADVANTAGE * covers[0] else 0
    fixed = maps[fixed_index]
    corrected_maps = []
    diagnostics = []
    for map_file in maps:
        with prefix_errors(map_file.path):
            corrected, metres = (map_file, 0.0) if map_file is fixed else coregister_map(map_file, fixed)
        corrected_maps.append(corrected)
        if metres is None:
            diagnostics.append(_MAP_NOT_COREGISTERED(map_name=map_file.path.name, fixed_name=fixed.path.name))
        elif metres >= MIN_SHIFT_METRES:
            diagnostics.append(_MAP_SHIFTED(map_name=map_file.path.name, metres=metres, fixed_name=fixed.path.name))
    return corrected_maps, diagnostics


def _compute_plot_cover(map_file: MapFile, plots: Plots) -> float:
    _, rows = plots.measure_zones(map_file)
    covers = [row.cover for row in rows if row.cover is not None]
    return float(np.mean(covers or [0]))


def compare_maps(
    previous_map: MapFile,
    current_map: MapFile,
    cell_metres: float | None,
    coregistration_diagnostics: Sequence[Diagnostic] = (),
    pairer: MapPairer = pair_maps,
) -> Change:
    """Compare two co-registered maps.

    Parameters
    ----------
    previous_map, current_map : MapFile
        The maps of the earlier and the later date.
    cell_metres : float or None
        The side of the result's cells in metres. By default, that of the cells in which change is decided.
    coregistration_diagnostics : sequence of Diagnostic
        From `coregister_maps`. They precede the comparison's own in the result.
    pairer : callable
        A cache of `pair_maps`, to share its result with `compute_zone_series`.

    Returns
    -------
    Change
        In the maps' unit, or in percentiles if either map is a ranking.

    Raises
    ------
    InputError
        If the maps are unfit, of different traits, or have no crop in common.
    """
    check_comparable([previous_map, current_map])
    is_ranked = needs_ranks([previous_map, current_map])
    pair = pairer(previous_map, current_map)
    canopy = pair.sums.compared + pair.sums.lost
    if not canopy.any():
        raise InputError(f"{previous_map.path} and {current_map.path} have no mapped crop in common")
    typical_area = float(np.median(canopy[canopy > 0]))
    compared = pair.sums.compared * (pair.sums.compared >= _MIN_CELL_CANOPY_RATIO * typical_area)
    scale = fit_change_scale(pair, previous_map, current_map, is_ranked=is_ranked)
    previous_values = divide_or_nan(pair.sums.previous, compared)
    difference = scale.convert_values(divide_or_nan(pair.sums.current, compared)) - previous_values
    threshold = np.full(previous_values.shape, max(scale.min_change, _MIN_NOISE_SDS * scale.noise_sd), np.float32)
    if not is_ranked:
        map_uncertainties = (
            (previous_map, pair.compute_mean(pair.sums.previous_uncertainty)),
            (current_map, pair.compute_mean(pair.sums.current_uncertainty)),
        )
        threshold = np.fmax(threshold, compute_model_threshold(difference, *map_uncertainties))
    marks = _mark_changes(pair, difference, threshold, scale, typical_area)
    lost_value = np.abs(divide_or_nan(pair.sums.lost_value, pair.sums.lost))
    if is_ranked:
        ranks = RankScale(np.array([previous_values, previous_values + difference]), scale.min_change / 2)
        difference, threshold = ranks.convert_change(previous_values, difference, threshold)
        lost_value = np.full(previous_values.shape, 100.0)
    diagnostics = (
        *coregistration_diagnostics,
        *_iter_comparison_diagnostics(pair, previous_map, current_map, is_ranked=is_ranked),
    )
    grid = build_metric_grid(previous_map.grid, cell_metres, MAX_CELL_COUNT) if cell_metres else pair.grid
    decisions = _Decisions(compared, difference, threshold, marks, pair.sums.lost, lost_value)
    return _aggregate_decisions(
        decisions, pair, grid, RANK_UNIT if is_ranked else current_map.summary.unit, diagnostics
    )


def _mark_changes(
    pair: MapPair, difference: np.ndarray, threshold: np.ndarray, scale: ChangeScale, typical_area: float
) -> np.ndarray:
    """Return 1 for a clear rise, -1 for a clear fall and 0 elsewhere.

    A difference over `threshold` is clear if it also exceeds the noise and a neighbour's does too, or if most of the
    canopy around it exceeds `threshold`. Plants that became paler than the readings need not exceed `threshold`, as
    their later value is only a rank under a bound. A cell that lost canopy never rises.
    """
    area = np.where(np.isfinite(difference), pair.sums.compared, 0)
    window_area = _sum_window(area, _CONSENSUS_CELLS)
    min_majority = np.maximum(window_area, _MIN_CONSENSUS_CELLS * typical_area) / 2
    became_paler = (2 * pair.sums.became_paler > pair.sums.compared) & (difference < -_MIN_NOISE_SDS * scale.noise_sd)
    marks = np.zeros(difference.shape, np.int8)
    decrease_mask = (difference < -threshold) | became_paler
    increase_mask = (difference > threshold) & (pair.sums.lost == 0)
    for sign, exceeds in ((-1, decrease_mask), (1, increase_mask)):
        is_strong = exceeds & (np.abs(difference) > SIGNIFICANCE_Z_SCORE * scale.noise_sd)
        has_neighbour = _sum_window(is_strong, 3) > 1
        has_majority = _sum_window(area * exceeds, _CONSENSUS_CELLS) > min_majority
        marks[(is_strong & has_neighbour) | (exceeds & has_majority)] = sign
    return marks


def _sum_window(plane: np.ndarray, window_size: int) -> np.ndarray:
    return cv2.boxFilter(
        plane.astype(np.float32), -1, (window_size, window_size), normalize=False, borderType=cv2.BORDER_CONSTANT
    )


def _iter_comparison_diagnostics(
    pair: MapPair, previous_map: MapFile, current_map: MapFile, *, is_ranked: bool
) -> Iterator[Diagnostic]:
    if is_ranked:
        yield _RANKS_COMPARED()
    if previous_map.summary.model_sha256 != current_map.summary.model_sha256:
        yield DIFFERENT_MODELS()
    if has_new_ground_cover(previous_map, current_map):
        yield _NEW_GROUND_COVER(map_name=current_map.path.name)
    out_of_domain_area = pair.sums.out_of_domain.sum()
    out_of_domain_fraction = out_of_domain_area / (out_of_domain_area + pair.sums.compared.sum() + pair.sums.lost.sum())
    if out_of_domain_fraction > _MIN_NOTED_OUT_OF_DOMAIN_FRACTION:
        yield _CROP_LEFT_DOMAIN(share=float(out_of_domain_fraction))


class _Decisions(NamedTuple):
    """For each cell of a `MapPair`: the compared area and its result, then the lost area and the fall it stands for."""

    compared: np.ndarray
    difference: np.ndarray
    threshold: np.ndarray
    marks: np.ndarray
    lost: np.ndarray
    lost_value: np.ndarray


def _aggregate_decisions(
    decisions: _Decisions, pair: MapPair, grid: Grid, unit: str, diagnostics: tuple[Diagnostic, ...]
) -> Change:
    """Return the `decisions` of `pair` on `grid`. A cell is marked as most of its canopy is."""
    compared = decisions.compared
    differences = np.nan_to_num(decisions.difference * compared)
    thresholds = np.nan_to_num(decisions.threshold * compared)
    decreased = compared * (decisions.marks < 0) + decisions.lost
    increased = compared * (decisions.marks > 0)
    canopy = compared + decisions.lost
    compared_area = float(compared.sum(dtype=float))
    mean_difference = float(differences.sum(dtype=float)) / compared_area if compared_area else np.nan
    mean_uncertainty = float(thresholds.sum(dtype=float)) / compared_area if compared_area else np.nan

    def resample(plane: np.ndarray) -> np.ndarray:
        return _resample_sums(plane, pair.grid, grid)

    cell_canopy = resample(canopy)
    cell_lost = resample(decisions.lost)
    cell_decreased = resample(decreased)
    difference = divide_or_nan(
        resample(differences - np.nan_to_num(decisions.lost * decisions.lost_value)), cell_canopy
    )
    uncertainty = divide_or_nan(resample(thresholds), resample(compared))
    uncertainty[np.isnan(uncertainty) & (cell_canopy > 0)] = np.nan_to_num(mean_uncertainty)
    marked = np.where(cell_canopy > 0, 0, np.nan).astype(np.float32)
    marked[(2 * cell_decreased >= cell_canopy) & (difference <= 0)] = -1
    marked[(2 * resample(increased) > cell_canopy) & (difference > 0)] = 1
    return Change(
        grid=grid,
        difference=difference,
        uncertainty=uncertainty,
        marked=marked,
        lost=(marked < 0) & (2 * cell_lost >= cell_decreased),
        out_of_domain=(cell_canopy <= 0) & (resample(pair.sums.out_of_domain) > 0),
        areas=ChangeAreas(*(float(plane.sum(dtype=float)) for plane in (canopy, decreased, increased, decisions.lost))),
        mean_difference=mean_difference,
        mean_uncertainty=mean_uncertainty,
        unit=unit,
        diagnostics=diagnostics,
    )


def _resample_sums(plane: np.ndarray, source: Grid, target: Grid) -> np.ndarray:
    """Distribute the sums of `plane` over the cells of `target` by overlap. The grids share their top left corner."""
    ratio = (target.pixel_size or 1) / (source.pixel_size or 1)
    for size in target.shape:
        # Split the rows at the edges of both grids, and add up the pieces of each target row.
        target_edges = np.minimum(np.round(np.arange(size + 1) * ratio, 6), len(plane))
        edges = np.union1d(target_edges, np.arange(len(plane) + 1))
        edges = edges[edges <= target_edges[-1]]
        pieces = plane[edges[:-1].astype(int)] * np.diff(edges)[:, None].astype(np.float32)
        pieces = np.pad(pieces, [(0, 1), (0, 0)])
        plane = np.add.reduceat(pieces, np.searchsorted(edges, target_edges[:-1]), axis=0).T
    return plane
