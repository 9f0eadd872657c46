"""Selection of example cells of the crop and of its alleys, from the planting geometry of one tile of an overview.

`ground_cover.py` classifies the tile's plants by these examples.
All thresholds were chosen on the real and simulated scenes that docs/accuracy.md scores.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.core.arrays import compute_median
from edge_runtime.features.morphology import MaskedSmoother, close_mask, dilate_mask, smooth_masked
from edge_runtime.features.overview import NIR
from edge_runtime.features.planting_pattern import (
    PatternFinder,
    PlantingPattern,
    compute_squareness,
    find_round_components,
    predict_mask,
)

# Feature indices; all are natural logs. The colours are the other bands over NIR, and the last rises as leaves pale.
BRIGHTNESS, ROUGHNESS, FIRST_COLOUR = range(3)
_MIN_REFLECTANCE_RATIO = 1e-3  # of the median NIR
_MIN_ROUGHNESS = 0.01  # sensor noise
MIN_FEATURE_SD = (0.03, 0.15, 0.02, 0.02, 0.015)

_MIN_PLANT_RADIUS_METRES = 0.24
RIM_METRES = 0.45  # mixed cells and stray shoots around a crown
MIN_CELL_COUNT = 60
_MIN_CROWN_COUNT = 6
_MIN_ROUND_FRACTION = 0.6
_MAX_SQUARENESS = 0.2  # a trial's plots have more
MAX_ALLEY_PREDICTION = 0.2
MIN_REPEAT_PREDICTION = 0.45
MIN_SITE_PREDICTION = 0.6
_MIN_COVER_BETWEEN_CROWNS = 0.03
_MIN_COVER_BETWEEN_ROWS = 0.35
_MIN_CROP_FRACTION = 0.025  # of the pattern's extent
_MIN_ALLEY_FRACTION = 0.1  # of the pattern's extent
_MIN_RELATIVE_DENSITY = 0.6
_COVER_ADJACENCY_METRES = 2.5
_MIN_ADJOINING_FRACTION = 0.4
MIN_LOG_ROUGHNESS_RATIO = 0.4
_DECISIVE_LOG_RATIO = 0.75  # of roughness or brightness, which needs no difference in colour
_MIN_LOG_BRIGHTNESS_RATIO = -0.65  # a darker pattern is the crowns' shadows
_MAX_FLANK_LOG_BRIGHTNESS_RATIO = -0.1  # a row's flanks are rougher and darker than its top
MIN_COLOUR_SEPARATION = 2.5  # in pooled SDs
_MIN_EDGE_SHARPNESS = 0.55
_MIN_SHADOW_FRACTION = 0.1  # of the cells around the crowns
_MAX_CROP_LIKE_FRACTION = 0.25  # of the alleys' cells within one spacing
_MAX_CROWN_SQUARE_METRES = 80.0  # 10 m wide
CROWN_AREA_RATIOS = (0.3, 3.0)
_MAX_SAMPLE_COUNT = 2000  # cells from which a class's statistics are computed
SMOOTHING_KERNEL_SIZE = 3  # in cells
_OTSU_SAMPLE_STEP = 7  # every n-th plant cell enters the histogram
_OTSU_RANGE_QUANTILES = (0.02, 0.98)  # the values that map to the ends of the 8-bit histogram
_OUTLINE_WIDTH_CELLS = 2  # the band on each side of a crown's outline


@dataclass(frozen=True)
class Tile:
    """The cells of one tile. `features` is (feature, row, column), and is valid only where `is_plant`."""

    features: np.ndarray
    is_plant: np.ndarray
    has_data: np.ndarray
    cell_metres: float

    @cached_property
    def is_interior(self) -> np.ndarray:
        """The plant cells whose eight neighbours are plants."""
        return cv2.erode(self.is_plant.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)

    @cached_property
    def plant_smoother(self) -> MaskedSmoother:
        """Averages a plane over the plant cells in a square of `SMOOTHING_KERNEL_SIZE`."""
        return MaskedSmoother(self.is_plant, SMOOTHING_KERNEL_SIZE)

    @cached_property
    def plant_indices(self) -> np.ndarray:
        """The flat indices of the plant cells."""
        return np.flatnonzero(self.is_plant)

    @cached_property
    def round_plants(self) -> tuple[np.ndarray, np.ndarray]:
        """`find_round_components` of the plants."""
        return find_round_components(self.remove_small_regions(self.is_plant))

    def remove_small_regions(self, mask: np.ndarray) -> np.ndarray:
        """Return `mask` opened by a square of half-width `_MIN_PLANT_RADIUS_METRES`."""
        kernel_size = 2 * int(_MIN_PLANT_RADIUS_METRES / self.cell_metres) + 1
        return cv2.morphologyEx(
            mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((kernel_size, kernel_size), np.uint8)
        ).view(bool)

    def compute_medians(self, mask: np.ndarray) -> np.ndarray:
        """Return the median of each feature over a subsample of `mask`."""
        return compute_median(self.get_samples(mask))

    def get_samples(self, mask: np.ndarray) -> np.ndarray:
        """Return the (feature, sample) values of at most `_MAX_SAMPLE_COUNT` evenly spaced cells of `mask`."""
        cell_indices = np.flatnonzero(mask)
        step = 1 + len(cell_indices) // _MAX_SAMPLE_COUNT
        return self.features.reshape(len(self.features), -1).take(cell_indices[::step], axis=1)


@dataclass(frozen=True)
class Candidate:
    """A `mask` that may be the crop, and the `pattern` in which it repeats."""

    mask: np.ndarray
    pattern: PlantingPattern
    has_data: np.ndarray

    @cached_property
    def prediction(self) -> np.ndarray:
        """For each cell, the fraction of the cells one lag away that are in `mask`."""
        return predict_mask(self.mask, self.has_data, self.pattern.lags)

    @cached_property
    def repeated(self) -> np.ndarray:
        """The cells of `mask` that the pattern predicts."""
        return self.mask & (self.prediction > MIN_REPEAT_PREDICTION)

    @cached_property
    def extent(self) -> np.ndarray:
        """The repeated crowns or rows with the ground between them."""
        return close_mask(self.repeated, self.pattern.spacing) & self.has_data

    def compute_surrounded_mask(self) -> np.ndarray:
        """Return the cells with nearly as much crop around them as is usual: not a block's fringe, nor a wide gap."""
        density = smooth_masked(self.repeated, self.has_data, 2 * round(self.pattern.spacing / 2) + 1)
        return np.asarray(density > _MIN_RELATIVE_DENSITY * compute_median(density[self.repeated]))


class Examples(NamedTuple):
    """Cells that the geometry assigns to the crop and to the vegetation of its alleys."""

    candidate: Candidate
    crop: np.ndarray
    cover: np.ndarray
    is_crop_rougher: bool
    crown_area: float  # in cells; 0 for rows


def find_candidates(tile: Tile) -> list[Candidate]:
    """Return the splits of the plants that repeat regularly, the most regular first."""
    finder = PatternFinder(tile.has_data, tile.cell_metres)
    patterns = [(mask, finder.find_pattern(mask)) for mask in _iter_candidate_masks(tile)]
    candidates = [Candidate(mask, pattern, tile.has_data) for mask, pattern in patterns if pattern]
    return sorted(candidates, key=lambda candidate: -candidate.pattern.contrast)


def compute_features(cells: np.ndarray, is_plant: np.ndarray) -> np.ndarray:
    """Return the log brightness, log roughness and log band-to-NIR ratios as (feature, row, column)."""
    level = compute_median(cells[NIR][is_plant])
    logs = np.log(np.fmax(cells / level, np.float32(_MIN_REFLECTANCE_RATIO)))
    brightness = logs[NIR]
    # Use the deviation from a median filter, so that a straight edge of a shadow or a bare strip is not roughness.
    deviation = np.abs(brightness - cv2.medianBlur(brightness, 3))
    roughness = np.log(smooth_masked(deviation, is_plant, SMOOTHING_KERNEL_SIZE) + np.float32(_MIN_ROUGHNESS))
    return np.array([brightness, cv2.medianBlur(roughness, 3), *(np.delete(logs, NIR, axis=0) - brightness)])


def _iter_candidate_masks(tile: Tile) -> Iterator[np.ndarray]:
    """Yield splits of the plants, one of which may be the crop: by each feature, and by distance from the median."""
    samples = tile.get_samples(tile.is_plant)
    medians = compute_median(samples)
    deviations = compute_median(np.abs(samples - medians[:, None])) + MIN_FEATURE_SD[: len(medians)]
    scores = (tile.features - medians[:, None, None]) / deviations.astype(np.float32)[:, None, None]
    distance = np.log(1 + np.square(scores).sum(axis=0))  # log1p is not vectorised
    structure_planes = (tile.features[BRIGHTNESS], tile.features[ROUGHNESS], distance)
    for plane in structure_planes:
        yield tile.remove_small_regions(_split_plants(tile, plane))
    for plane in tile.features[-2:]:
        is_high = _split_plants(tile, plane)
        yield tile.remove_small_regions(is_high)
        yield tile.remove_small_regions(tile.is_plant & ~is_high)


def _split_plants(tile: Tile, plane: np.ndarray) -> np.ndarray:
    """Return the plants whose smoothed `plane` is above Otsu's threshold."""
    smoothed = tile.plant_smoother.smooth_plane(plane)
    values = np.sort(smoothed.take(tile.plant_indices[::_OTSU_SAMPLE_STEP]))
    low, high = np.interp(_OTSU_RANGE_QUANTILES, np.linspace(0, 1, len(values)), values)
    scale = 255 / max(high - low, 1e-6)
    levels = np.clip((values - low) * scale, 0, 255).astype(np.uint8)
    threshold, _ = cv2.threshold(levels[None], 0, 1, cv2.THRESH_OTSU)
    return np.asarray(tile.is_plant & (smoothed > np.float32(low + (threshold + 1) / scale)))


def select_examples(tile: Tile, candidate: Candidate) -> Examples | None:
    """Return the examples of `candidate`, or None unless it is crowns or rows with lower vegetation between them."""
    # Interior cells only: the flanks of a row are rough and off-colour, but they are not a second species.
    crop = candidate.repeated & tile.is_interior
    if np.count_nonzero(crop) < MIN_CELL_COUNT:
        return None
    is_adjacent = dilate_mask(candidate.repeated, RIM_METRES / tile.cell_metres)
    alleys = _find_alleys(tile, candidate, is_adjacent)
    if alleys is None:
        return None
    cover = alleys & tile.is_plant
    alley_count = np.count_nonzero(alleys)
    if np.count_nonzero(cover) < _MIN_COVER_BETWEEN_CROWNS * alley_count:  # the lower limit, which needs no crowns
        return None
    crown_area = _measure_crown_area(candidate.mask, candidate.repeated)
    # Round plants that stand alone are further trees, such as another variety.
    labels, round_areas = tile.round_plants
    max_area = _MAX_CROWN_SQUARE_METRES / tile.cell_metres**2
    min_area_ratio, _ = CROWN_AREA_RATIOS
    is_tree = (round_areas > min_area_ratio * crown_area) & (round_areas < max_area)
    cover &= ~is_tree.take(labels)
    min_cover = _MIN_COVER_BETWEEN_CROWNS if crown_area else _MIN_COVER_BETWEEN_ROWS
    if np.count_nonzero(cover) < max(MIN_CELL_COUNT, min_cover * alley_count):
        return None
    # Ground cover runs past many plants, whereas a pale patch or a second crop touches only a few.
    is_adjacent_to_cover = dilate_mask(cover, _COVER_ADJACENCY_METRES / tile.cell_metres)
    if is_adjacent_to_cover[candidate.repeated].mean() < _MIN_ADJOINING_FRACTION:
        return None
    differences = tile.compute_medians(crop) - tile.compute_medians(cover)
    is_rougher = bool(differences[ROUGHNESS] > MIN_LOG_ROUGHNESS_RATIO)
    is_distinct = _compute_colour_separation(tile, crop, cover) > MIN_COLOUR_SEPARATION
    if crown_area:
        is_accepted = is_rougher or (is_distinct and _has_crown_outlines(tile, candidate, differences))
    else:
        # Stripes need two differences or a decisive one, since a closed crop has stripes too.
        is_decisive = differences[:FIRST_COLOUR].max() > _DECISIVE_LOG_RATIO
        is_flank = differences[BRIGHTNESS] < _MAX_FLANK_LOG_BRIGHTNESS_RATIO
        is_accepted = is_rougher and (is_distinct or (is_decisive and not is_flank))
    if differences[BRIGHTNESS] < _MIN_LOG_BRIGHTNESS_RATIO or not is_accepted:
        return None
    is_site = tile.is_plant & (candidate.prediction > MIN_SITE_PREDICTION) & is_adjacent
    cover &= ~_find_second_crop(tile, crop, cover, alleys, candidate.pattern.spacing)
    if np.count_nonzero(cover) < MIN_CELL_COUNT:
        return None
    return Examples(
        candidate, crop=candidate.repeated | is_site, cover=cover, is_crop_rougher=is_rougher, crown_area=crown_area
    )


def _find_alleys(tile: Tile, candidate: Candidate, is_adjacent: np.ndarray) -> np.ndarray | None:
    """Return the cells between the crowns or rows of `candidate`, or None if they are too few or have too few plants.

    Each condition only removes cells, so the counts are tested after each, from the cheapest to the costliest.
    """
    alleys = (candidate.prediction < MAX_ALLEY_PREDICTION) & ~is_adjacent
    if np.count_nonzero(alleys & tile.is_plant) < MIN_CELL_COUNT:
        return None
    extent_count = np.count_nonzero(candidate.extent)
    if np.count_nonzero(candidate.repeated) < _MIN_CROP_FRACTION * extent_count:
        return None
    for compute_condition in (
        lambda: candidate.extent,
        lambda: predict_mask(candidate.mask, tile.has_data, candidate.pattern.peak_lags) < MAX_ALLEY_PREDICTION,
        candidate.compute_surrounded_mask,
    ):
        alleys &= compute_condition()
        has_enough_plants = np.count_nonzero(alleys & tile.is_plant) >= MIN_CELL_COUNT
        if not has_enough_plants or np.count_nonzero(alleys) < _MIN_ALLEY_FRACTION * extent_count:
            return None
    return alleys


def _find_second_crop(
    tile: Tile, crop: np.ndarray, cover: np.ndarray, alleys: np.ndarray, spacing: float
) -> np.ndarray:
    """Return the areas where much of `alleys` is more like `crop` than `cover`, such as a hedge."""
    crop_samples = tile.get_samples(crop)
    cover_samples = tile.get_samples(cover)
    crop_medians = np.median(crop_samples, axis=1)
    cover_medians = np.median(cover_samples, axis=1)
    min_variance = np.square(MIN_FEATURE_SD[: len(crop_medians)])
    covariance = (np.cov(crop_samples) + np.cov(cover_samples)) / 2 + np.diag(min_variance)
    # Fisher's linear discriminant.
    weights = np.linalg.solve(covariance, crop_medians - cover_medians)
    scores = np.tensordot(weights.astype(np.float32), tile.features, 1)
    is_like_crop = scores > weights @ (crop_medians + cover_medians) / 2
    return smooth_masked(is_like_crop & cover, alleys, round(spacing) | 1) > _MAX_CROP_LIKE_FRACTION


def _has_crown_outlines(tile: Tile, candidate: Candidate, differences: np.ndarray) -> bool:
    """Return whether round spots are separate plants, and neither the tops of a closed canopy nor pale spots in one.

    `differences` are the spots' median features less their background's.
    """
    is_adjacent = dilate_mask(candidate.repeated, _OUTLINE_WIDTH_CELLS)
    outer_band = is_adjacent & ~candidate.mask & tile.has_data
    inner_band = candidate.repeated & dilate_mask(~candidate.mask, _OUTLINE_WIDTH_CELLS)
    if np.count_nonzero(outer_band & tile.is_plant) < MIN_CELL_COUNT:
        return True
    has_shadows = (~tile.is_plant[outer_band]).mean() > _MIN_SHADOW_FRACTION
    steps = tile.compute_medians(inner_band) - tile.compute_medians(outer_band & tile.is_plant)
    colours = differences[FIRST_COLOUR:]
    sharpness = steps[FIRST_COLOUR:] @ colours / (colours @ colours)
    return bool(sharpness > _MIN_EDGE_SHARPNESS and (has_shadows or colours[-1] < 0))


def _measure_crown_area(mask: np.ndarray, repeated: np.ndarray) -> float:
    """Return the median area in cells of the round components that contain most of `repeated`, or else 0."""
    labels, round_areas = find_round_components(mask)
    repeated_counts = np.bincount(labels[repeated], minlength=len(round_areas))
    is_crown = (round_areas > 0) & (repeated_counts > round_areas / 3)
    if is_crown.sum() < _MIN_CROWN_COUNT or repeated_counts[is_crown].sum() < _MIN_ROUND_FRACTION * repeated.sum():
        return 0.0
    if compute_squareness(labels * is_crown.take(labels)) > _MAX_SQUARENESS:
        return 0.0
    return float(np.median(round_areas[is_crown]))


def _compute_colour_separation(tile: Tile, crop: np.ndarray, cover: np.ndarray) -> float:
    """Return the Mahalanobis distance between the mean colours of `crop` and `cover`."""
    crop_colours = tile.get_samples(crop)[FIRST_COLOUR:]
    cover_colours = tile.get_samples(cover)[FIRST_COLOUR:]
    difference = crop_colours.mean(axis=1) - cover_colours.mean(axis=1)
    min_variance = np.square(MIN_FEATURE_SD[FIRST_COLOUR : len(tile.features)])
    covariance = (np.cov(crop_colours) + np.cov(cover_colours)) / 2 + np.diag(min_variance)
    return float(np.sqrt(difference @ np.linalg.solve(covariance, difference)))
